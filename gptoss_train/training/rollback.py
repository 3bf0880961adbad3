"""What a run does when it cannot go on from where it is: it goes back to a healthy checkpoint, or stops at one."""

import time
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path
from typing import NoReturn

from gptoss_train.errors import AllRanksError, UnrecoverableError
from gptoss_train.metrics.console import Console
from gptoss_train.run.directory import RunDir
from gptoss_train.run.journal import read_records, record_rollback
from gptoss_train.run.restore import fetch_before
from gptoss_train.training.persistence.checkpoints import Checkpoints
from gptoss_train.training.startup import PreparedRun


class RolledBack(AllRanksError):
    """Raised on all ranks at once. The run folder is ready for the run to be resumed."""


@dataclass(frozen=True)
class Setback:
    cause: str  # a sentence
    diverged: bool  # or else its steps were skipped, and the weights may be sound


def answer(setback: Setback, setup: PreparedRun, checkpoints: Checkpoints, console: Console) -> NoReturn:
    """Every rank must call it."""
    checkpoints.wait()
    guard, progress, folder, peers = setup.config.guard, setup.progress, setup.folder, setup.machine.mesh.peers
    used = peers.run_and_broadcast(lambda: len(read_records(folder.rollbacks)))
    spent = f" The run has used its guard.max_rollbacks={guard.max_rollbacks}." if guard.max_rollbacks else ""
    if used >= guard.max_rollbacks and not setback.diverged:
        bad = range(progress.step - progress.skipped_in_a_row + 1, progress.step + 1)
        steps = ",".join(map(str, sorted({*guard.skip_batches, *bad})))
        raise UnrecoverableError(
            f"{setback.cause}{spent} {checkpoints.describe_newest()} To go on without their batches, run the same "
            f"command with 'guard.skip_batches=[{steps}]'. If that fails too, lower stages.{progress.stage}.lr."
        )
    first = progress.losses.first_suspect or progress.step
    store_fault = peers.run_and_broadcast(lambda: _fetch_the_healthy(setup, first, console))
    if peers.run_and_broadcast(lambda: _has_lost_the_healthy(folder, first)):
        if store_fault:
            raise AllRanksError(
                f"{setback.cause} {folder.checkpoints} no longer has a checkpoint from before step {first}, and none "
                f"could be fetched from checkpoint.upload. {store_fault} Then run the same command."
            )
        raise UnrecoverableError(
            f"{setback.cause} {folder.checkpoints} no longer has a checkpoint from before step {first}, and nothing "
            "was changed. Put one back from a copy, or go on from these with "
            "guard.divergence_margin=null and a lower rate."
        )
    healthy = peers.run_and_broadcast(lambda: _go_back(folder, first))
    where = f"The last healthy checkpoint is {healthy}" if healthy else "No checkpoint is older than that"
    if used >= guard.max_rollbacks:
        raise UnrecoverableError(
            f"{setback.cause}{spent} {where}, and the same command {'resumes from it' if healthy else 'begins anew'}. "
            f"Lower stages.{progress.stage}.lr, or set guard.max_rollbacks={used + 1} to go past those batches. If the "
            "loss is meant to rise, set guard.divergence_margin=null."
        )
    # The range follows from how the rise began alone. Rounding decides how a diverged run goes on, and the clock
    # which checkpoints there are, so neither may count if every layout is to give the same result.
    stage = next(stage for stage in setup.stages if stage.name == progress.stage)
    last = (progress.losses.high_from or first) - 1 + max(guard.divergence_steps, guard.max_bad_steps)
    last = min(last, progress.step - progress.stage_step + stage.steps)
    record = {
        "number": len(progress.replaced) + 1,
        "step": progress.step,
        "stage": progress.stage,
        "unix_time": round(time.time()),
        "cause": setback.cause,
        "checkpoint": healthy and Path(healthy).name,
        "replaced": [first, last],
    }
    peers.run_on_rank0(lambda: record_rollback(folder.rollbacks, record))
    console.end_bar()
    console.alert(
        "The run rolls back",
        f"{setback.cause} {where}, so the run rolls back to {'it' if healthy else 'its start'}, and steps {first} to "
        f"{last} get other batches. That is rollback {used + 1} of guard.max_rollbacks={guard.max_rollbacks}.",
    )
    raise RolledBack(setback.cause)


def _fetch_the_healthy(setup: PreparedRun, first: int, console: Console) -> str | None:
    """Ask the upload, if the folder lacks every checkpoint before step `first` or a stage's end. Returns any error."""
    url, folder = setup.config.checkpoint.upload, setup.folder
    held = max((step for step in folder.saved_checkpoints() if step < first), default=0)
    lacks_a_stage_end = any(held < end < first for end in accumulate(stage.steps for stage in setup.stages))
    if url and (lacks_a_stage_end or _has_lost_the_healthy(folder, first)):
        return fetch_before(first, url, folder, console)
    return None


def _has_lost_the_healthy(folder: RunDir, first: int) -> bool:
    """Then going back would throw all of the training away, which takes a person."""
    return min(folder.saved_checkpoints(), default=first) >= first and folder.has_saved_before(first)


def _go_back(folder: RunDir, first: int) -> str | None:
    """Set aside the checkpoints from step `first` on. Returns the newest that is left."""
    if min(folder.saved_checkpoints(), default=first) >= first:
        folder.forget_saves()  # first, so that a kill never leaves a run that seems to have lost its checkpoints
    healthy = folder.roll_back(first)
    return str(healthy) if healthy else None
