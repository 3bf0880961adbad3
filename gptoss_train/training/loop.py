"""The training loop."""

import contextlib
import traceback
from collections.abc import Callable
from pathlib import Path

from gptoss_train.config.train import TrainConfig
from gptoss_train.kernels.fusion import fusion, is_fusing
from gptoss_train.reporting.console import Console
from gptoss_train.runtime.machine import set_up
from gptoss_train.training.callbacks.hooks import UserCodeFailed
from gptoss_train.training.callbacks.user_code import UserCode, load_together
from gptoss_train.training.failure import failing_together
from gptoss_train.training.persistence.folder import RunFolder
from gptoss_train.training.persistence.parent import check_apart
from gptoss_train.training.persistence.restore import restored
from gptoss_train.training.persistence.upload import uploading
from gptoss_train.training.progress import Result
from gptoss_train.training.run import Run, Unreadable
from gptoss_train.training.setup import prepare_run
from gptoss_train.training.stopping import Stop, StopRequests
from gptoss_train.training.summary import summarize


def _run_stages(run: Run) -> bool:
    """Whether the recipe has come to its end."""
    run.begin()
    for stage in run.stages:
        run.enter(stage)
        for batch in run.batches(stage):
            run.step(stage, batch)
            if run.check_in():
                run.save()
            if run.evaluation_due(stage):
                run.evaluate(stage, "during")
        run.leave(stage)
        if stage.name == run.config.run.until:
            return stage is run.stages[-1]
    return True


def train(config: TrainConfig, load_code: Callable[[], UserCode] = UserCode, may_exit: bool = False) -> Result:
    """Run or resume the recipe. Every rank calls it. With `may_exit`, another rank's failure ends this process."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(fusion(is_fusing()))  # the caller's setting comes back
        folder, machine = RunFolder(Path(config.run.dir)), set_up(config)
        peers = machine.mesh.peers
        code, console = load_together(load_code, peers), Console(speaks=peers.rank == 0)
        stop = StopRequests(folder.stop_file if peers.rank == 0 else None, config.run.max_minutes)
        if config.resume_from is not None:
            peers.together(lambda: check_apart(str(config.resume_from), folder))
        if not stack.enter_context(folder.claimed(peers)):
            console.warn(f"The file system of {folder.path} has no locks, so a second job there would go unnoticed.")
        with failing_together(folder.logs, peers, None if may_exit else stop.request):
            with restored(config.checkpoint.upload, folder, peers, console):
                setup = prepare_run(config, machine, folder, console)
            stack.enter_context(stop.listening())
            with uploading(config.checkpoint, folder, peers, console):
                if isinstance(setup, Result):
                    return setup
                run = Run(setup, code, console, stop, stack)
                outcome = _run_or_save(run, console)
        if isinstance(outcome, BaseException) and not isinstance(outcome, Stop):
            raise outcome
        if isinstance(outcome, bool) and peers.rank == 0:
            summarize(setup, run.checkpoints.newest, console)
    interrupted = isinstance(outcome, Stop) and outcome.interrupted
    return Result(outcome is True, run.checkpoints.newest, run.progress.step, folder.path, interrupted)


def _run_or_save(run: Run, console: Console) -> bool | BaseException:
    """What `_run_stages` gives, or else the `Stop` or the exception for which the run has saved."""
    try:
        try:
            return _run_stages(run)
        except Stop as stop:
            run.stop(str(stop))
            return stop
        except Unreadable as fault:
            console.log(f"error: {fault}")
            run.stop("its data cannot be read")
            return fault
    except UserCodeFailed as failure:
        console.log("".join(traceback.format_exception(failure.error)))
        run.stop("a callback or a loss term failed")
        return failure.error
