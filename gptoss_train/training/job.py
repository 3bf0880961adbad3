"""Running one training job, from joining the other ranks to its exit status.

`run_job` opens what lasts for as long as the process trains the run: the lock on the run folder, the console, the
metric loggers and the watchdog. It then prepares the run and hands it to a `Trainer`. After a rollback it does both
again from the newest checkpoint, exactly as a new process would, so there is no second way to load a state.

It returns a result only if the run is safe: saved, and also uploaded if `checkpoint.upload` names an object store.
"""

import contextlib
import os
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import torch

from gptoss_train import terminal
from gptoss_train.background import finishes_within, run_in_background
from gptoss_train.config.train import TrainConfig
from gptoss_train.distributed.mesh import Mesh
from gptoss_train.engine.machine import Machine, free_closed_engines, keep_traceback_as_text, set_up_machine
from gptoss_train.errors import NO_RESTART_STOPPED, NotUploadedError, UserError
from gptoss_train.evaluation.tasks.task_suite import TaskSuite
from gptoss_train.kernels.fusion import fusion, is_fusing
from gptoss_train.metrics.console import Console, ConsoleLogger
from gptoss_train.metrics.goodput import GoodputTimer
from gptoss_train.metrics.logger import JsonLinesLogger, MetricLogger, MetricLoggerList
from gptoss_train.metrics.wandb_logger import WandbLogger
from gptoss_train.resilience.signals import StopRequests
from gptoss_train.resilience.watchdog import Watchdog
from gptoss_train.run.directory import RunDir
from gptoss_train.run.lock import claim_run_dir
from gptoss_train.run.restore import restore_from_upload
from gptoss_train.run.resume import check_outside_parent
from gptoss_train.run.upload import UploadOutcome, upload_in_background
from gptoss_train.terminal import get_logger
from gptoss_train.training.agenda import NothingToTrain
from gptoss_train.training.interface import Result
from gptoss_train.training.reporter import DrawPlots
from gptoss_train.training.rollback import RolledBack
from gptoss_train.training.settings import LaunchSettings
from gptoss_train.training.startup import PreparedRun, prepare_run
from gptoss_train.training.trainer import JobServices, Trainer
from gptoss_train.training.user_code import UserCode, UserCodeFailed, load_user_code_collective

logger = get_logger(__name__)

# The disk may be what has failed, so a failure waits only this long for its line in the log file.
_LOG_TIMEOUT_SECONDS = 3
# A launcher ends the other ranks as soon as one exits. This gives them time to report the failure first.
_EXIT_DELAY_SECONDS = 2


def run_job(
    settings: LaunchSettings,
    load_code: Callable[[], UserCode],
    may_exit: bool,
    draw_plots: DrawPlots | None = None,
) -> Result:
    """Train or resume a run through its stages. However that ends, nothing is left on the device. Collective.

    Args:
        load_code: Builds the user's callbacks and loss terms.
        may_exit: Whether a hang or another rank's failure may end this process. If not, as under the Python API, this
            function raises instead.
        draw_plots: Draws the run's plots at the end of each stage, for the loggers that take images.
    """
    try:
        result = _set_up_and_train(settings, load_code, may_exit, draw_plots)
    except BaseException as error:
        if torch.cuda.is_initialized() and not may_exit:
            keep_traceback_as_text(error)
        raise
    finally:
        free_closed_engines()
    # This waits for the device, which may hang after a failure.
    torch.cuda.empty_cache()
    return result


def _make_metric_loggers(mesh: Mesh, run_dir: RunDir, console: Console) -> MetricLogger:
    """Return the loggers of this rank. Only rank 0 has any."""
    if mesh.rank != 0:
        return MetricLoggerList([])
    return MetricLoggerList([JsonLinesLogger(run_dir), WandbLogger(), ConsoleLogger(console)])


def _set_up_and_train(
    settings: LaunchSettings,
    load_code: Callable[[], UserCode],
    may_exit: bool,
    draw_plots: DrawPlots | None,
) -> Result:
    """Open the job's services, train, and close them in the reverse order."""
    config = settings.config
    goodput = GoodputTimer()
    with contextlib.ExitStack() as stack:
        # Setting up the machine may turn kernel fusion on or off. This restores the caller's choice afterwards.
        stack.enter_context(fusion(is_fusing()))
        machine = set_up_machine(config)
        mesh = machine.mesh
        if not may_exit:
            stack.enter_context(mesh.abort_on_failure())
        user_code = load_user_code_collective(load_code, mesh.peers)

        run_dir = RunDir(Path(config.run.dir))
        console = Console(enabled=mesh.rank == 0)
        loggers = _make_metric_loggers(mesh, run_dir, console)
        stack.enter_context(console.capture_warnings(loggers))
        stop_requests = StopRequests(
            stop_file=run_dir.stop_file if mesh.rank == 0 else None,
            max_minutes=config.run.max_minutes,
        )
        stack.enter_context(_hold_run_dir(config, run_dir, mesh))

        # A failure is reported before the trainer's resources are closed, since closing the engine may then hang.
        trainer_cleanup = stack.enter_context(contextlib.ExitStack())
        stack.enter_context(_report_outcome(mesh, console, loggers))

        def on_fatal(message: str) -> None:
            """End the job from the watchdog's thread. A process that must live on is asked to stop instead."""
            if mesh.rank_info.is_node_reporter:
                terminal.write_error(message)
            _report_failure(message, mesh, console, loggers)
            if may_exit:
                time.sleep(_EXIT_DELAY_SECONDS)
                os._exit(1)
            stop_requests.request()

        watchdog = Watchdog(
            logs=run_dir.logs,
            mesh=mesh,
            config=config.parallel,
            stop_requests=stop_requests,
            on_fatal=on_fatal,
        )
        services = JobServices(
            run_dir=run_dir,
            console=console,
            loggers=loggers,
            stop_requests=stop_requests,
            watchdog=watchdog,
            user_code=user_code,
            draw_plots=draw_plots,
        )
        with watchdog.watch():
            return _train_with_rollbacks(
                settings=settings,
                machine=machine,
                services=services,
                goodput=goodput,
                cleanup=trainer_cleanup,
            )


def _train_with_rollbacks(
    settings: LaunchSettings,
    machine: Machine,
    services: JobServices,
    goodput: GoodputTimer,
    cleanup: contextlib.ExitStack,
) -> Result:
    """Train from the newest checkpoint, and begin again after each rollback. `cleanup` closes one trainer."""
    config = settings.config
    tasks = None
    while True:
        try:
            run = _restore_and_prepare(settings, machine, services, tasks)
        except NothingToTrain as nothing:
            result = nothing.result
            break

        # The evaluation tasks are kept through a rollback, since loading their data again could fail.
        tasks = run.tasks
        with contextlib.suppress(RolledBack):
            return _train_and_upload(config, run, services, goodput, cleanup)

        # The next trainer needs the memory of this one.
        del run
        goodput = GoodputTimer()
        cleanup.close()
        free_closed_engines()
        torch.cuda.empty_cache()

    # There is nothing to train, but an earlier job may have left part of the upload undone. Leaving the context
    # waits for that upload.
    cleanup.enter_context(services.stop_requests.handle_signals())
    with _background_upload(config, machine.mesh, services) as upload:
        pass
    _check_uploaded(upload)
    return result


def _restore_and_prepare(
    settings: LaunchSettings,
    machine: Machine,
    services: JobServices,
    tasks: TaskSuite | None,
) -> PreparedRun:
    """Bring the run folder up to date from the remote copy at `checkpoint.upload`, if any, and prepare the run."""
    url = settings.config.checkpoint.upload
    run_dir = services.run_dir
    console = services.console
    with restore_from_upload(url, run_dir, machine.mesh.peers, console.info) as verified:
        return prepare_run(settings, machine, run_dir, console, verified, tasks)


def _train_and_upload(
    config: TrainConfig,
    run: PreparedRun,
    services: JobServices,
    goodput: GoodputTimer,
    cleanup: contextlib.ExitStack,
) -> Result:
    """Build a trainer, train until the run ends or stops, and wait for the upload of its checkpoints.

    Raises:
        RolledBack: If the run is to begin again from an earlier checkpoint.
    """
    cleanup.enter_context(services.stop_requests.handle_signals())
    user_error = None
    with _background_upload(config, run.machine.mesh, services) as upload:
        trainer = Trainer(run, services, goodput, cleanup)
        try:
            result = trainer.train()
        except UserCodeFailed as failure:
            user_error = failure.error

    # No collective follows, and rank 0 may take long over the summary.
    services.watchdog.stop()
    if user_error is not None:
        if isinstance(user_error, SystemExit):
            # Its exit status may well be 0, which would claim that the run is safe.
            _check_uploaded(upload, was_stopped=True, interrupted=True)
        elif upload.failure:
            logger.warning(upload.failure, extra={"title": "An upload failed"})
        raise user_error

    if not trainer.was_stopped:
        trainer.summarize()
    _check_uploaded(upload, was_stopped=trainer.was_stopped, interrupted=result.interrupted)
    return result


def _background_upload(
    config: TrainConfig, mesh: Mesh, services: JobServices
) -> contextlib.AbstractContextManager[UploadOutcome]:
    """Return a context that uploads the run in the background, and waits at its end for what is left. Collective."""
    return upload_in_background(
        config.checkpoint,
        services.run_dir,
        mesh.peers,
        info=services.console.info,
        on_conflict=services.stop_requests.report_upload_conflict,
    )


def _check_uploaded(upload: UploadOutcome, was_stopped: bool = False, interrupted: bool = False) -> None:
    """Raise if the upload is incomplete. If the run was stopped on request, the error forbids an automatic restart."""
    if not upload.failure:
        return
    error = NotUploadedError(upload.failure)
    error.interrupted = interrupted
    error.no_restart = NO_RESTART_STOPPED if was_stopped else None
    raise error


@contextlib.contextmanager
def _hold_run_dir(config: TrainConfig, run_dir: RunDir, mesh: Mesh) -> Iterator[None]:
    """Check that this job may write to the run folder, and lock it while the context lasts. Collective."""
    # A task of srun or mpirun that trains by itself is the likeliest reason for finding the folder locked.
    launcher_warning = mesh.rank_info.warning
    if launcher_warning:
        logger.warning(launcher_warning)
    if config.resume_from is not None:
        mesh.peers.run_on_all_ranks(lambda: check_outside_parent(str(config.resume_from), run_dir))
    with claim_run_dir(run_dir, mesh.peers, launcher_warning):
        yield


@contextlib.contextmanager
def _report_outcome(mesh: Mesh, console: Console, loggers: MetricLogger) -> Iterator[None]:
    """Report an exception that ends the context, and close the loggers in any case."""
    try:
        yield
    except BaseException as error:
        message = str(error) if isinstance(error, UserError) else repr(error)
        _report_failure(message, mesh, console, loggers)
        raise
    finally:
        loggers.close()


def _report_failure(message: str, mesh: Mesh, console: Console, loggers: MetricLogger) -> None:
    """Write why the job has failed to the log file and to the loggers. Any thread may call it."""
    if mesh.rank == 0:
        written = run_in_background(lambda: console.write_log(f"error: {message}"), "log")
        finishes_within(written, _LOG_TIMEOUT_SECONDS)
    loggers.fail(message)
