"""Giving up the present weights, by a rollback to the last healthy checkpoint or by ending the run.

A rollback changes only the run folder. It renames the later checkpoints out of the way, and records in rollbacks.jsonl
which steps get other batches. The job then resumes from the folder, as a new process would.

`guards.py` decides when that is needed. A stage is a training phase.
"""

import time
from itertools import accumulate
from pathlib import Path
from typing import NoReturn

from gptoss_train.errors import AllRanksError, UnrecoverableError
from gptoss_train.metrics.console import Console
from gptoss_train.run.directory import RunDir
from gptoss_train.run.restore import fetch_checkpoint_before
from gptoss_train.run.saver import CheckpointManager
from gptoss_train.terminal import get_logger
from gptoss_train.training.startup import PreparedRun

logger = get_logger(__name__)


class RolledBack(AllRanksError):
    """Raised on all ranks at once, when the run folder is ready for the run to be resumed from an earlier step."""


def rollback_or_abort(
    cause: str,
    diverged: bool,
    run: PreparedRun,
    checkpoints: CheckpointManager,
    console: Console,
) -> NoReturn:
    """Roll back to the last healthy checkpoint, or end the run if guard.max_rollbacks is used up. Collective.

    Args:
        cause: A sentence that says what went wrong.
        diverged: Whether the weights are harmed. Otherwise too many steps were skipped, and the weights may be healthy.

    Raises:
        RolledBack: If the run is to go on.
        AllRanksError: If it ends.
    """
    checkpoints.wait()
    state = run.state
    peers = run.machine.mesh.peers
    max_rollbacks = run.config.guard.max_rollbacks
    rollbacks_used = peers.run_and_broadcast(lambda: len(run.run_dir.read_rollbacks()))
    may_roll_back = rollbacks_used < max_rollbacks
    abort_reason = cause
    if max_rollbacks:
        abort_reason += f" The run has used its guard.max_rollbacks={max_rollbacks}."

    if not may_roll_back and not diverged:
        raise UnrecoverableError(f"{abort_reason} {checkpoints.describe_newest()} {_advise_on_skipped_steps(run)}")

    # Even a run that ends here has its diverged checkpoints set aside, so that no command loads them.
    first_suspect = state.losses.first_suspect or state.step
    _require_healthy_checkpoint(cause, run, first_suspect, console)
    healthy = peers.run_and_broadcast(lambda: _set_aside_checkpoints(run.run_dir, first_suspect))
    where = f"The last healthy checkpoint is {healthy}" if healthy else "No checkpoint is older than that"
    if not may_roll_back:
        outcome = "resumes from it" if healthy else "begins anew"
        raise UnrecoverableError(
            f"{abort_reason} {where}, and the same command {outcome}. Lower stages.{state.stage}.lr, or set "
            f"guard.max_rollbacks={rollbacks_used + 1} to go past those batches. If the loss is meant to rise, set "
            "guard.divergence_margin=null."
        )

    last_replaced = _choose_last_replaced_step(run, first_suspect)
    record = {
        "number": len(state.replaced) + 1,
        "step": state.step,
        "stage": state.stage,
        "unix_time": round(time.time()),
        "cause": cause,
        "checkpoint": Path(healthy).name if healthy else None,
        "replaced": [first_suspect, last_replaced],
    }
    peers.run_on_rank0(lambda: run.run_dir.record_rollback(record))

    console.end_bar()
    target = "it" if healthy else "its start"
    logger.warning(
        f"{cause} {where}, so the run rolls back to {target}, and steps {first_suspect} to {last_replaced} get other "
        f"batches. That is rollback {rollbacks_used + 1} of guard.max_rollbacks={max_rollbacks}.",
        extra={"title": "The run rolls back"},
    )
    raise RolledBack(cause)


def _advise_on_skipped_steps(run: PreparedRun) -> str:
    """Say how to go on without the batches of the steps that have just been skipped."""
    state = run.state
    first_skipped = state.step - state.skipped_in_a_row + 1
    steps = {*run.config.guard.skip_batches, *range(first_skipped, state.step + 1)}
    listed = ",".join(map(str, sorted(steps)))
    return (
        f"To go on without their batches, run the same command with 'guard.skip_batches=[{listed}]'. "
        f"If that fails too, lower stages.{state.stage}.lr."
    )


def _choose_last_replaced_step(run: PreparedRun, first_suspect: int) -> int:
    """Return the last step that gets another batch after the rollback. It lies within the current stage.

    It depends only on when the loss began to rise, so that a run gives the same result on any number of ranks. The
    step at which the divergence was declared depends on rounding, and the steps of the checkpoints on the clock.
    """
    state = run.state
    guard = run.config.guard
    first_high = state.losses.high_from or first_suspect
    steps_to_detect = max(guard.divergence_steps, guard.max_bad_steps)
    stage_end = state.step - state.stage_step + run.current_stage.steps
    return min(first_high + steps_to_detect - 1, stage_end)


def _require_healthy_checkpoint(
    cause: str,
    run: PreparedRun,
    first_suspect: int,
    console: Console,
) -> None:
    """Raise if the checkpoints from before `first_suspect` are gone, and checkpoint.upload has none. Collective.

    Rolling back would then throw all of the training away, which is for a person to decide.
    """
    peers = run.machine.mesh.peers
    fetch_error = peers.run_and_broadcast(lambda: _fetch_healthy_checkpoint(run, first_suspect, console))
    if not peers.run_and_broadcast(lambda: _has_lost_checkpoints_before(run.run_dir, first_suspect)):
        return

    problem = f"{cause} {run.run_dir.checkpoints} no longer has a checkpoint from before step {first_suspect}"
    if fetch_error:
        raise AllRanksError(
            f"{problem}, and none could be fetched from checkpoint.upload. {fetch_error} Then run the same command."
        )
    raise UnrecoverableError(
        f"{problem}, and nothing was changed. Put one back from a copy, or go on from these with "
        "guard.divergence_margin=null and a lower learning rate."
    )


def _fetch_healthy_checkpoint(run: PreparedRun, first_suspect: int, console: Console) -> str | None:
    """Download a checkpoint from before `first_suspect` from checkpoint.upload, if the run folder lacks a good one.

    That is so if the folder has lost all such checkpoints, or if a stage has ended since the newest that it has.
    Returns an error message if the object store could not be asked, and otherwise None.
    """
    url = run.config.checkpoint.upload
    if not url:
        return None
    newest_healthy = max(_list_saved_steps_before(run.run_dir, first_suspect), default=0)
    stage_ends = accumulate(stage.steps for stage in run.stages)
    lacks_stage_end = any(newest_healthy < end < first_suspect for end in stage_ends)
    if lacks_stage_end or _has_lost_checkpoints_before(run.run_dir, first_suspect):
        return fetch_checkpoint_before(first_suspect, url, run.run_dir, console.info)
    return None


def _list_saved_steps_before(run_dir: RunDir, step: int) -> list[int]:
    """Return the steps of the folder's checkpoints from before `step`."""
    return [saved for saved in run_dir.saved_checkpoints() if saved < step]


def _has_lost_checkpoints_before(run_dir: RunDir, step: int) -> bool:
    """Return whether the run once had a checkpoint from before `step`, and its folder has none."""
    return not _list_saved_steps_before(run_dir, step) and run_dir.has_saved_before(step)


def _set_aside_checkpoints(run_dir: RunDir, first_suspect: int) -> str | None:
    """Rename the checkpoints from `first_suspect` on as diverged, and return the path of the newest that is left."""
    if not _list_saved_steps_before(run_dir, first_suspect):
        # This comes first, so that a kill never leaves a run that seems to have lost its checkpoints.
        run_dir.forget_saves()
    healthy = run_dir.roll_back(first_suspect)
    return str(healthy) if healthy else None
