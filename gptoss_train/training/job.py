"""The training loop."""

import contextlib
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch

from gptoss_train.engine.machine import free_closed_engines, keep_traceback_as_text, set_up_machine
from gptoss_train.errors import NO_RESTART_STOPPED, NotUploadedError
from gptoss_train.kernels.fusion import fusion, is_fusing
from gptoss_train.metrics.console import Console
from gptoss_train.metrics.goodput import GoodputTimer
from gptoss_train.resilience.signals import StopTraining
from gptoss_train.run.directory import RunDir
from gptoss_train.run.restore import restored
from gptoss_train.run.upload import uploading
from gptoss_train.training.interface import Result
from gptoss_train.training.launch import Launch
from gptoss_train.training.rollback import RolledBack
from gptoss_train.training.settings import LaunchSettings
from gptoss_train.training.startup import prepare_run
from gptoss_train.training.trainer import Trainer, Unreadable
from gptoss_train.training.user_code import UserCode, UserCodeFailed, load_user_code_collective


@dataclass(frozen=True)
class _Ending:
    """How a launch's last attempt ended. The run is saved."""

    result: Result
    upload_failure: str | None
    run: Trainer | None = None  # unless there was nothing to train
    cause: BaseException | None = None  # the `StopTraining` or the exception that cut the run short


def _run_stages(run: Trainer) -> bool:
    """Whether the recipe has come to its end."""
    run.save_branch_point()
    for stage in run.stages:
        run.enter(stage)
        for batch in run.batches(stage):
            run.step(stage, batch)
            if run.synchronize():
                run.save()
            if run.evaluation_due(stage):
                run.evaluate(stage, "during")
        run.leave(stage)
        if stage.name == run.config.run.until:
            return stage is run.stages[-1]
    return True


def run_job(settings: LaunchSettings, load_code: Callable[[], UserCode], may_exit: bool) -> Result:
    """Run or resume the recipe. Every rank calls it. However it ends, it leaves nothing on the device.

    With `may_exit`, another rank's failure ends this process.
    """
    try:
        result = _train(settings, load_code, may_exit)
    except BaseException as error:
        if torch.cuda.is_initialized() and not may_exit:
            keep_traceback_as_text(error)
        raise
    finally:
        free_closed_engines()
    torch.cuda.empty_cache()  # it waits for the device, which may hang after a failure
    return result


def _train(settings: LaunchSettings, load_code: Callable[[], UserCode], may_exit: bool) -> Result:
    config = settings.config
    ledger = GoodputTimer()
    with contextlib.ExitStack() as stack:
        stack.enter_context(fusion(is_fusing()))  # the caller's setting comes back
        machine = set_up_machine(config)
        if not may_exit:
            stack.enter_context(machine.mesh.abort_on_failure())
        code = load_user_code_collective(load_code, machine.mesh.peers)
        launch = Launch(config, machine, RunDir(Path(config.run.dir)), may_exit, stack)
        with launch.watchdog.watching():
            while isinstance(ended := _attempt(launch, code, ledger, settings), RolledBack):
                del ended  # its traceback holds the old model
                ledger = GoodputTimer()
                launch.clear()
        return _conclude(ended, launch.console)


def _conclude(ending: _Ending, console: Console) -> Result:
    """Return the result only if the run is safe: saved, and in its store if it has one. Otherwise raise."""
    cause = ending.cause
    if ending.run and cause is None:
        ending.run.summarize()
    was_stopped = isinstance(cause, StopTraining | SystemExit)  # the latter may well have the status 0
    if ending.upload_failure and (cause is None or was_stopped):
        error = NotUploadedError(ending.upload_failure)
        error.interrupted = ending.result.interrupted or isinstance(cause, SystemExit)
        error.no_restart = NO_RESTART_STOPPED if was_stopped else None
        raise error
    if ending.upload_failure:
        console.alert("An upload failed", ending.upload_failure)
    if cause is not None and not isinstance(cause, StopTraining):
        raise cause
    return ending.result


def _attempt(launch: Launch, code: UserCode, ledger: GoodputTimer, settings: LaunchSettings) -> _Ending | RolledBack:
    """From the newest checkpoint on, as a new process would."""
    config, folder, console, peers = launch.config, launch.folder, launch.console, launch.machine.mesh.peers
    with restored(config.checkpoint.upload, folder, peers, console) as verified:
        setup = prepare_run(launch.machine, folder, console, settings, launch.tasks, verified)
    launch.opened.enter_context(launch.stop.listening())
    try:
        with uploading(config.checkpoint, folder, peers, console, launch.stop) as upload:
            if not isinstance(setup, Result):
                launch.tasks = setup.tasks
                run = Trainer(setup, code, launch, ledger)
                outcome = _run_or_save(run, console)
    except RolledBack as rolled_back:
        return rolled_back
    if isinstance(setup, Result):
        return _Ending(setup, upload.failure)
    interrupted = isinstance(outcome, StopTraining) and outcome.interrupted
    result = Result(outcome is True, run.checkpoints.newest, run.state.step, folder.path, interrupted)
    return _Ending(result, upload.failure, run, None if isinstance(outcome, bool) else outcome)


def _run_or_save(run: Trainer, console: Console) -> bool | BaseException:
    """What `_run_stages` gives, or else the `StopTraining` or the exception for which the run has saved."""
    try:
        try:
            return _run_stages(run)
        except StopTraining as stop:
            run.stop(stop)
            return stop
        except Unreadable as fault:
            run.stop(StopTraining("its data cannot be read"))
            return fault
    except UserCodeFailed as failure:
        console.log("".join(traceback.format_exception(failure.error)))
        run.stop(StopTraining("a callback or a loss term failed"))
        return failure.error
