"""Opening weights on many ranks: all get the same checkpoint, even of a live run, and share the checksums."""

from pathlib import Path

from gptoss_train.checkpoint.manifest import Damaged
from gptoss_train.checkpoint.source import ModelSource, open_source
from gptoss_train.checkpoint.store import Checkpoint, checkpoint_folders, newest_good, warn_of_skipped
from gptoss_train.errors import SharedError, UserError
from gptoss_train.parallel.peers import Peers


def newest_good_together(folders: list[Path], peers: Peers) -> tuple[Checkpoint, dict[Path, str]]:
    """`newest_good` of rank 0's `folders`."""

    def verified(folder: Path) -> Checkpoint:
        def check() -> str | None:
            try:
                Checkpoint(folder).verify(peers.rank, peers.size)
            except Damaged as fault:
                return str(fault)
            return None

        if fault := peers.first_complaint(peers.together(check)):
            raise Damaged(fault)
        return Checkpoint(folder)

    try:
        return newest_good([Path(name) for name in peers.broadcast([str(each) for each in folders])], verified)
    except UserError as error:
        raise SharedError(str(error)) from None


def checkpoint_together(path: Path, peers: Peers) -> Checkpoint | None:
    """`find_checkpoint`. Every rank must call it."""
    folders = peers.together(lambda: checkpoint_folders(path) if peers.rank == 0 else [])
    if not peers.broadcast(bool(folders)):
        return None
    checkpoint, faults = newest_good_together(folders, peers)
    if peers.rank == 0:
        warn_of_skipped(checkpoint, faults)
    return checkpoint


def open_together(source: str, peers: Peers) -> ModelSource:
    """`open_source`. Every rank must call it."""
    if checkpoint := checkpoint_together(Path(source).expanduser(), peers):
        return checkpoint
    first = peers.on_first(lambda: open_source(source))  # a download happens once
    return peers.together(lambda: first or open_source(source))
