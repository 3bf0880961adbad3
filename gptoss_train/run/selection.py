"""The rule for which checkpoint a command takes from a run: the newest, or none.

If the newest checkpoint is missing, damaged or diverged, the command refuses and names an older one that the user can
give instead. It never falls back silently. Only a run that resumes itself does that (see `run.resume`), since it then
trains the missing steps again.
"""

import contextlib
import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from gptoss_train import terminal
from gptoss_train.checkpoint.manifest import CheckpointDamaged, Manifest
from gptoss_train.checkpoint.store import Checkpoint, open_verified
from gptoss_train.distributed.peers import Peers
from gptoss_train.errors import UserError
from gptoss_train.run.directory import CHECKPOINTS_DIR, RunDir, checkpoint_name, list_checkpoints
from gptoss_train.run.retention import read_complete_manifest
from gptoss_train.run.state import RunState
from gptoss_train.terminal import get_logger

logger = get_logger(__name__)

# A function that returns the manifest of the checkpoint at a path or a URL, or None if that checkpoint is incomplete.
ManifestReader = Callable[[str], Manifest | None]

# Weights have diverged if their held-out loss is over this many times that of a uniform guess. Overfitting alone can
# make it somewhat worse than the guess.
_DIVERGED_LOSS_RATIO = 2


class SavedManifest(NamedTuple):
    """A checkpoint's folder with its manifest. The folder need not hold the weights."""

    folder: Path
    manifest: Manifest

    @property
    def state(self) -> RunState | None:
        """A fresh copy of the run's state, or None if no run wrote the checkpoint."""
        return RunState.from_manifest(self.manifest)


def find_checkpoint(path: Path) -> Checkpoint | None:
    """Open and verify the checkpoint that `path` stands for, and tell the user which it is.

    Returns None if `path` is neither a checkpoint nor a run.
    """
    folders = list_candidates(path)
    if not folders:
        return None
    checkpoint = open_candidate(path, folders)
    announce_checkpoint(checkpoint)
    return checkpoint


def find_newest_manifest(folders: list[Path]) -> SavedManifest | None:
    """Return the last of `folders` whose manifest is intact. No weights are read."""
    for folder in reversed(folders):
        with contextlib.suppress(CheckpointDamaged):
            return SavedManifest(folder, Manifest.read(folder))
    return None


def list_candidates(path: Path) -> list[Path]:
    """Return the folders of the checkpoints at `path`, oldest first. Refuse a run whose last save has gone missing."""
    run_dir = _as_run_dir(path)
    # This is read before the listing, since a live run may save and end between the two.
    expected_step = run_dir.expected_step()
    folders = list_checkpoints(path)
    newest_step = max(run_dir.saved_checkpoints(), default=expected_step)
    if folders and expected_step > newest_step:
        missing = run_dir.checkpoints / checkpoint_name(expected_step)
        alternative = describe_alternative([str(folder) for folder in folders], _read_local_manifest)
        raise UserError(
            f"The run in {run_dir.path} saved step {expected_step}, but {missing} is missing. Restore it from a copy, "
            f"or let the run's own `gptoss train` command fetch or make it again. {alternative}"
        )
    return folders


def open_candidate(
    path: Path,
    folders: Sequence[Path],
    open_checkpoint: Callable[[Path], Checkpoint] = open_verified,
) -> Checkpoint:
    """Open the last of the `folders` that `list_candidates` found for `path`. `open_checkpoint` must also verify it.

    A checkpoint that `path` names directly is opened even if its weights have diverged, so that they can be examined.
    """
    if list(folders) == [path]:
        return open_checkpoint(path)
    return open_newest(
        locations=[str(folder) for folder in folders],
        open_checkpoint=lambda location: open_checkpoint(Path(location)),
        read_manifest=_read_local_manifest,
    )


def open_newest(
    locations: Sequence[str],
    open_checkpoint: Callable[[str], Checkpoint],
    read_manifest: ManifestReader,
) -> Checkpoint:
    """Open the last of a run's checkpoints. If it is damaged or diverged, refuse and name the one to give instead.

    `locations` are paths or URLs, oldest first. `open_checkpoint` opens and verifies one of them.
    """
    *older, newest = locations
    try:
        checkpoint = open_checkpoint(newest)
    except CheckpointDamaged as damage:
        raise UserError(
            f"{damage}. Restore it from a copy, or let the run's own `gptoss train` command make it again. "
            f"{describe_alternative(older, read_manifest)}"
        ) from None

    fault = find_weight_fault(checkpoint)
    if fault:
        raise UserError(
            f"The weights of the run's newest checkpoint may have diverged: {fault}. "
            f"{describe_alternative(older, read_manifest)} To use them all the same, give {newest}."
        )
    return checkpoint


def verify_checkpoint_collective(folder: Path, peers: Peers) -> Checkpoint:
    """Open a checkpoint, with each rank verifying some of its files. If any finds damage, all raise. Collective."""
    checkpoint = verify_own_files_collective(folder, peers)
    damage = find_frozen_damage_collective(checkpoint, peers)
    if damage:
        raise checkpoint.frozen.make_damage_error(damage)
    return checkpoint


def verify_own_files_collective(folder: Path, peers: Peers) -> Checkpoint:
    """Open a checkpoint, and verify all but its frozen weights. All ranks raise `CheckpointDamaged`, or none."""

    def find_damage() -> str | None:
        try:
            Checkpoint(folder).verify_own_files(peers.rank, peers.size)
        except CheckpointDamaged as error:
            return str(error)
        return None

    damage = peers.first_error(peers.run_on_all_ranks(find_damage))
    if damage:
        raise CheckpointDamaged(damage)
    return Checkpoint(folder)


def find_frozen_damage_collective(checkpoint: Checkpoint, peers: Peers) -> dict[str, str]:
    """Return what is wrong with each bad file of a checkpoint's frozen weights, by the file's name. Collective."""
    if not checkpoint.frozen.files:
        return {}
    share = peers.run_on_all_ranks(lambda: checkpoint.frozen.find_damage(peers.rank, peers.size))
    damage: dict[str, str] = {}
    for found in peers.gather(share):
        damage |= found
    return peers.broadcast(damage)


def announce_checkpoint(checkpoint: Checkpoint) -> None:
    """Tell the user which step and stage a command has taken, and warn if those weights may have diverged."""
    state = RunState.from_manifest(checkpoint.manifest)
    terminal.write_stderr(f"Using {checkpoint.folder}: {_describe_position(state)}.")
    fault = find_weight_fault(checkpoint)
    if fault:
        logger.warning(f"The weights of {checkpoint.folder} may have diverged: {fault}.")


def describe_alternative(locations: Sequence[str], read_manifest: ManifestReader) -> str:
    """Return a sentence for an error message that names the last complete and healthy checkpoint among `locations`."""
    for location in reversed(locations):
        manifest = read_manifest(location)
        if manifest is None:
            continue
        state = RunState.from_manifest(manifest)
        if state is None or not state.health.fault:
            return f"To use an older checkpoint, give {location} ({_describe_position(state)})."
    return "The run has no sound older checkpoint."


def find_weight_fault(checkpoint: Checkpoint) -> str | None:
    """Return what is known to be wrong with a checkpoint's weights, as a clause for a message, or None."""
    state = RunState.from_manifest(checkpoint.manifest)
    if state is None:
        return None
    if state.health.fault:
        return state.health.fault
    if state.health_is_inferred:
        # No loss was taken on these weights before they were saved, so only a later evaluation can show a fault.
        return _find_fault_in_evaluation(checkpoint, state.step)
    return None


def _find_fault_in_evaluation(checkpoint: Checkpoint, step: int) -> str | None:
    """Judge a checkpoint by the evaluation that ended its stage, if its run has one."""
    run_dir = RunDir(checkpoint.folder.resolve().parent.parent)
    record = run_dir.end_evaluations().get(step)
    if not record or not record.get("tokens"):
        return None

    loss = record["loss"]
    if loss is None:
        return "their held-out loss is not finite"
    uniform_loss = math.log(checkpoint.config.vocab_size)
    if loss > _DIVERGED_LOSS_RATIO * uniform_loss:
        return f"their held-out loss is {loss:.3g}, where a blind guess has {uniform_loss:.3g}"
    return None


def _describe_position(state: RunState | None) -> str:
    return state.describe_position() if state else "of no known step"


def _as_run_dir(path: Path) -> RunDir:
    """Treat `path` as a run folder, or take its parent if it is a run's folder of checkpoints."""
    for candidate in (path, path.resolve()):
        if candidate.name == CHECKPOINTS_DIR and not RunDir(candidate).checkpoints.is_dir():
            return RunDir(candidate.parent)
    return RunDir(path)


def _read_local_manifest(location: str) -> Manifest | None:
    return read_complete_manifest(Path(location))
