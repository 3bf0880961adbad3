"""Finding the checkpoint that a run goes on from."""

from dataclasses import dataclass
from pathlib import Path

from gptoss_train.checkpoint.manifest import CheckpointDamaged
from gptoss_train.checkpoint.store import Checkpoint
from gptoss_train.config.optimization import StepConfig
from gptoss_train.distributed.peers import Peers
from gptoss_train.errors import AllRanksError, UserError
from gptoss_train.optim.optimizer import optimizer_state
from gptoss_train.remote.urls import is_url
from gptoss_train.run.directory import CHECKPOINTS_DIR, DAMAGED_SUFFIX, RunDir
from gptoss_train.run.history import _FIXED, _LOGGED, _SCHEDULE, _SHAPE, _TOKENIZER, History
from gptoss_train.run.selection import verify_checkpoint_collective
from gptoss_train.run.state import TrainState


@dataclass(frozen=True)
class ResumeOrigin:
    """Where the past comes from, as the user wrote it."""

    path: str
    is_parent: bool  # that of `resume_from`, and not the run's own folder


def check_settings_unchanged(then: History, now: History, progress: TrainState, origin: ResumeOrigin) -> list[str]:
    """Refuse what would rewrite the past. Returns the changes that are allowed but alter the maths."""
    begun = then.stages[: then.stages.index(progress.stage) + 1]
    *left, current = (f"stages.{name}" for name in begun)
    if now.stages[: len(begun)] != begun:
        raise _refusal([f"the order of the stages, which must begin {', '.join(begun)}"], progress, origin)
    length = f"{current}.steps"
    if progress.stage_step == then.settings[length] == now.settings[length] and begun != then.stages:
        left.append(current)  # it has ended, and the run is not going back to it
    # It is named as the group, which sets more than that key.
    fixed = [change.replace(".name", "") for change in then.changes(now, "optimizer.name")]
    if fixed := fixed + then.changes(now, *_FIXED, *_TOKENIZER, *left, *(f"{current}.{name}" for name in _SHAPE)):
        raise _refusal(fixed, progress, origin)
    if (steps := now.settings[length]) < progress.stage_step:
        raise _refusal([f"{length} ({progress.stage_step} are done -> {steps})"], progress, origin)
    return then.changes(now, *_LOGGED, *(f"{current}.{name}" for name in _SCHEDULE))


def check_data_unchanged(then: History, now: History, progress: TrainState, origin: ResumeOrigin) -> None:
    """Data is compared by content, so files and caches may move."""
    if then.streams[progress.stage] != now.streams[progress.stage]:
        keys = then.changes(now, "data", "tokenizer")
        raise _refusal(keys or ["data (its settings are the same, but the text in its files is not)"], progress, origin)


def _refusal(changes: list[str], progress: TrainState, origin: ResumeOrigin) -> UserError:
    path, past = origin.path, f"is at step {progress.step}, and these changes would rewrite its past"
    if origin.is_parent:
        return UserError(
            f"resume_from={path} {past}: {'; '.join(changes)}. Drop them, or use "
            f"init_from={path} in place of resume_from to keep the weights alone."
        )
    return UserError(
        f"The run in {path} {past}: {'; '.join(changes)}. Undo them, or choose a new run.dir, with init_from={path} "
        "to keep the weights."
    )


def find_resume_point(folder: RunDir, peers: Peers) -> tuple[Checkpoint | None, dict[Path, str]]:
    """Return the folder's newest good checkpoint, and the fault of each newer one. It changes nothing."""
    checkpoint, faults = find_newest_intact(folder, peers)
    if checkpoint:
        return checkpoint, faults
    if faults:
        raise AllRanksError(
            f"{'. '.join(faults.values())}. There is no good checkpoint to use, and nothing was changed. "
            "Restore one from a copy. To train from the start, choose another run.dir."
        )
    if peers.broadcast(folder.has_saved() or any(folder.checkpoints.glob(f"step-*{DAMAGED_SUFFIX}*"))):
        raise AllRanksError(
            f"The run in {folder.path} has saved before, but {folder.checkpoints} holds no checkpoint now. "
            "Restore one. To start again, choose another run.dir or remove this one."
        )
    return None, {}


def find_newest_intact(folder: RunDir, peers: Peers) -> tuple[Checkpoint | None, dict[Path, str]]:
    """Check the folder's checkpoints from the newest back. Returns the first good one, and the faults until then."""
    faults: dict[Path, str] = {}
    for name in reversed(peers.broadcast([str(path) for path in folder.saved_checkpoints().values()])):
        try:
            return verify_checkpoint_collective(Path(name), peers), faults
        except CheckpointDamaged as fault:
            faults[Path(name)] = str(fault)
    return None, faults


def check_optimizer_state(checkpoint: Checkpoint, config: StepConfig) -> None:
    """That it holds the state which the optimizer declares."""
    stored, wanted = checkpoint.manifest.optimizer_state, optimizer_state(config, checkpoint.config)
    if name := next((name for name in wanted | stored if stored.get(name) != wanted.get(name)), None):
        raise UserError(
            f"{checkpoint.folder} has the optimizer state {stored.get(name, [])} for {name}, and this run needs "
            f"{wanted.get(name, [])}. Choose a new run.dir, with init_from={checkpoint.folder} to keep the weights."
        )


def check_outside_parent(resume_from: str, folder: RunDir) -> None:
    """That nothing which the new run writes lies in its parent."""
    if is_url(resume_from):
        return
    parent, own = Path(resume_from).expanduser().resolve(), folder.path.resolve()
    stores = [path for path in (parent, parent.parent) if path.name == CHECKPOINTS_DIR]
    runs = [store.parent for store in stores if store.parent == own or RunDir(store.parent).identity.exists()]
    if any(own.is_relative_to(path) for path in (parent, *stores, *runs)):
        raise AllRanksError(
            f"resume_from={resume_from} begins a new run, and run.dir={folder.path} would write into its parent. "
            "Choose a run.dir outside it. To go on with the parent itself, drop resume_from."
        )
