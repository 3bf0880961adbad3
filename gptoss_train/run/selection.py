"""The one rule for which checkpoint a command takes from a run: the newest, or none.

Only a run that resumes itself falls back to an older one, since it then trains the missing steps again.
"""

import contextlib
import logging
import math
from collections.abc import Callable, Sequence
from pathlib import Path

from gptoss_train import terminal
from gptoss_train.checkpoint.manifest import CheckpointDamaged, Manifest
from gptoss_train.checkpoint.store import Checkpoint, open_verified
from gptoss_train.distributed.peers import Peers
from gptoss_train.errors import UserError
from gptoss_train.run.directory import (
    CHECKPOINTS_DIR,
    _CheckpointDir,
    checkpoint_name,
    list_checkpoints,
    read_whole_manifest,
)
from gptoss_train.run.state import HEALTH_KEY, Health, describe_position

SavedManifest = tuple[Path, Manifest]  # a checkpoint's folder and its manifest


def find_newest_manifest(folders: list[Path]) -> SavedManifest | None:
    """Return the last of `folders` whose manifest is whole. No weights are read."""
    for folder in reversed(folders):
        with contextlib.suppress(CheckpointDamaged):
            return folder, Manifest.read(folder)
    return None


logger = logging.getLogger(__name__)


def find_checkpoint(path: Path) -> Checkpoint | None:
    """Open the checkpoint that `path` stands for, and say which it is. None if `path` is no checkpoint and no run."""
    if not (folders := list_candidates(path)):
        return None
    checkpoint = open_candidate(path, folders)
    announce_checkpoint(checkpoint)
    return checkpoint


def list_candidates(path: Path) -> list[Path]:
    """Return the `checkpoint_folders` of `path`. A run whose last checkpoint has gone missing is refused."""
    run_dir = _CheckpointDir(_run_of(path))
    last_step = run_dir.expected_step()  # read first, as the run may end in the meantime
    folders = list_checkpoints(path)
    if folders and last_step > max(run_dir.saved_checkpoints(), default=last_step):
        raise UserError(
            f"The run in {run_dir.path} saved step {last_step}, but {run_dir.checkpoints / checkpoint_name(last_step)} is "
            "missing. Restore it from a copy, or let the run's own `gptoss train` command fetch or make it again. "
            f"{describe_alternative([str(folder) for folder in folders], _read_local)}"
        )
    return folders


def open_candidate(
    path: Path, folders: Sequence[Path], verified: Callable[[Path], Checkpoint] = open_verified
) -> Checkpoint:
    """Open the last of the `folders` that were found under `path`.

    A checkpoint that `path` names itself is taken even if its weights are wrecked, so that they can be examined.
    """
    if list(folders) == [path]:
        return verified(path)
    return take_newest([str(folder) for folder in folders], lambda name: verified(Path(name)), _read_local)


def take_newest(
    names: Sequence[str], verified: Callable[[str], Checkpoint], read: Callable[[str], Manifest | None]
) -> Checkpoint:
    """Open the last of a run's checkpoints. If it is damaged or wrecked, refuse and name the one to give instead.

    `names` are paths or URLs, oldest first. `verified` opens one, and `read` gives its manifest if it looks whole.
    """
    *older, newest = names
    try:
        checkpoint = verified(newest)
    except CheckpointDamaged as damage:
        way_out = "Restore it from a copy, or let the run's own `gptoss train` command make it again."
        raise UserError(f"{damage}. {way_out} {describe_alternative(older, read)}") from None
    if fault := find_weight_fault(checkpoint):
        raise UserError(
            f"The weights of the run's newest checkpoint may have diverged: {fault}. "
            f"{describe_alternative(older, read)} To use them all the same, give {newest}."
        )
    return checkpoint


def announce_checkpoint(checkpoint: Checkpoint) -> None:
    """Say which step and stage were taken."""
    terminal.write_stderr(f"Using {checkpoint.folder}: {describe_position(checkpoint.manifest)}.")
    if fault := find_weight_fault(checkpoint):
        logger.warning(f"The weights of {checkpoint.folder} may have diverged: {fault}.")


def describe_alternative(names: Sequence[str], read: Callable[[str], Manifest | None]) -> str:
    """Name the last of these checkpoints that looks whole and sound, in a sentence for a refusal."""
    for name in reversed(names):
        if (manifest := read(name)) and not Health.of(manifest).fault:
            return f"To use an older checkpoint, give {name} ({describe_position(manifest)})."
    return "The run has no sound older checkpoint."


def _run_of(path: Path) -> Path:
    """Return the run folder if `path` is its folder of checkpoints, and otherwise `path`."""
    for each in (path, path.resolve()):
        if each.name == CHECKPOINTS_DIR and not (each / CHECKPOINTS_DIR).is_dir():
            return each.parent
    return path


def _read_local(name: str) -> Manifest | None:
    return read_whole_manifest(Path(name))


_WRECKED_OVER_GUESSING = 2  # as a ratio of held-out losses; overfitting alone can be somewhat worse than a guess


def find_weight_fault(checkpoint: Checkpoint) -> str | None:
    """Say what is known to be wrong with a checkpoint's weights, as a clause.

    Formats that store no health were saved before any loss was seen on them. The run's closing evaluation shows it.
    """
    manifest = checkpoint.manifest
    if fault := Health.of(manifest).fault:
        return fault
    progress = manifest.training.get("progress")
    if HEALTH_KEY in manifest.training or not progress:
        return None
    record = _CheckpointDir(checkpoint.folder.resolve().parent.parent).end_evaluations().get(progress["step"])
    if not record or not record.get("tokens"):
        return None
    if record["loss"] is None:
        return "their held-out loss is not finite"
    guessing = math.log(manifest.model.vocab_size)
    if record["loss"] > _WRECKED_OVER_GUESSING * guessing:
        return f"their held-out loss is {record['loss']:.3g}, where a blind guess has {guessing:.3g}"
    return None


def verify_checkpoint_collective(folder: Path, peers: Peers) -> Checkpoint:
    """Open a checkpoint, with the ranks sharing its checksums. Every rank raises `CheckpointDamaged` if any finds damage."""

    def check() -> str | None:
        try:
            Checkpoint(folder).verify(peers.rank, peers.size)
        except CheckpointDamaged as fault:
            return str(fault)
        return None

    if fault := peers.first_error(peers.run_on_all_ranks(check)):
        raise CheckpointDamaged(fault)
    return Checkpoint(folder)
