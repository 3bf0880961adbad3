"""Bringing a run back from `checkpoint.upload`, when its folder is lost, has been left behind or is damaged."""

import contextlib
import shutil
from collections.abc import Iterator
from pathlib import Path

from gptoss_train.checkpoint.manifest import MANIFEST_FILE, CheckpointDamaged
from gptoss_train.checkpoint.store import Checkpoint
from gptoss_train.distributed.peers import Peers
from gptoss_train.errors import AllRanksError, UserError
from gptoss_train.metrics.console import Console
from gptoss_train.remote.copies import fetch_files
from gptoss_train.remote.filesystem import RemoteError, RemotePath
from gptoss_train.run.directory import DAMAGED_SUFFIX, DIVERGED_SUFFIX, RunDir, set_aside
from gptoss_train.run.download import Files, fetch_checkpoint, uploaded
from gptoss_train.run.lease import Lease
from gptoss_train.run.provenance import Conflict, Provenance, manifest_of, standing, stored_id
from gptoss_train.run.resume import find_newest_intact

_DRAFT = ".restoring"
_SUPERSEDED = ".superseded-"  # follows the name of a checkpoint from which the upload did not go on
_WITHOUT_THE_STORE = "To go on from an earlier checkpoint instead, set checkpoint.upload to another URL or to null."


@contextlib.contextmanager
def restored(url: str | None, folder: RunDir, peers: Peers, console: Console) -> Iterator[Checkpoint | None]:
    """Give the folder the newest good checkpoint of its upload, or refuse a store that this job may not write to.

    Yields the folder's newest checkpoint if that has been verified on the way. A refusal within the context says where
    a restored run came from. Every rank must call it.
    """
    brought = url is not None and peers.run_and_broadcast(lambda: _Restore(url, folder, console).catch_up())
    verified = _verify_or_replace_newest(url, folder, peers, console) if url and not brought else None
    try:
        yield verified
    except AllRanksError as refusal:
        if brought:
            refusal.args = (
                f"{refusal} ({folder.path} now holds the run from checkpoint.upload={url}. If you meant another run, "
                "give it a folder and a URL of its own.)",
            )
        raise


def fetch_before(first: int, url: str, folder: RunDir, console: Console) -> str | None:
    """Fetch the upload's newest good checkpoint from before step `first`, unless the folder has one as late.

    Returns the error if the store could not be asked. Only rank 0 calls it.
    """
    try:
        _Restore(url, folder, console).fetch_before(first)
    except UserError as error:
        return str(error)
    return None


def _verify_or_replace_newest(url: str, folder: RunDir, peers: Peers, console: Console) -> Checkpoint | None:
    """Return the folder's newest checkpoint if it is good. If it is damaged, fetch what the store has in its place."""
    checkpoint, faults = find_newest_intact(folder, peers)
    if not faults:
        return checkpoint
    damaged = {int(path.name.removeprefix("step-")): fault for path, fault in faults.items()}
    peers.run_on_rank0(lambda: _Restore(url, folder, console).replace(damaged))
    return None


class _Restore:
    """Rank 0's fetching of a run's own checkpoints."""

    def __init__(self, url: str, folder: RunDir, console: Console) -> None:
        self._remote, self._folder, self._console = RemotePath(url), folder, console
        self._url = self._remote.url
        self._provenance = Provenance(folder, self._url)
        self._draft = folder.path / _DRAFT
        self._here = folder.saved_checkpoints()
        # A run that has rolled back to its start has no checkpoint either, and has lost nothing.
        self._is_empty = not self._here and not any(folder.checkpoints.glob(f"step-*{DIVERGED_SUFFIX}*"))

    def catch_up(self) -> bool:
        """Fetch the run if the store is ahead of the folder, and return whether it was."""
        if self._remote.is_folder(self._folder.path):
            raise UserError(f"checkpoint.upload={self._url} is run.dir itself. Choose a place on another disk.")
        self._note_an_earlier_releases_rollback()
        try:
            files = self._inspect()
            later = self._later_steps(files)
        except Conflict:
            raise
        except RemoteError as error:
            if self._is_empty:
                raise type(error)(
                    f"{self._folder.path} has no checkpoint, and checkpoint.upload may hold the run, so nothing was "
                    f"trained. {error} Then run the same command."
                ) from None
            if (lost := self._folder.expected_step()) > max(self._here, default=0) and not self._folder.undone():
                raise type(error)(
                    f"{self._folder.path} has lost step {lost}, and checkpoint.upload may have it, so nothing was "
                    f"trained. {error} Then run the same command. {_WITHOUT_THE_STORE}"
                ) from None
            return False  # the upload warns of it, and makes the same checks once the store is back
        if not later:
            return False
        is_own = self._provenance.newest_by_others(files) is None
        state = "has no checkpoint" if self._is_empty else "is behind its upload"
        self._console.info(f"{self._folder.path} {state}. Restoring the run from {self._url}.")
        if is_own and self._here:
            self._console.info(
                "To go back on purpose, remove the later checkpoints from both the folder and the upload. To keep "
                "them, branch: give resume_from= an earlier checkpoint, with a new run.dir and a new URL."
            )
        unshared = self._unshared_checkpoints(files)
        checkpoint, faults = self._fetch_newest_good(later, files)
        if checkpoint is None and (not self._here or (unshared and not is_own)):
            raise UserError(
                f"{'. '.join(faults)}. There is no good checkpoint to restore, and nothing was changed. "
                "Put a copy of one there, or choose another URL."
            )
        for fault in faults:
            self._console.warn(f"{fault}. It is skipped.")
        if not is_own:
            self._folder.forget_undone(self._folder.undone())  # they were steps of another course
        if checkpoint and self._folder.undone():  # the folder's journals know of a rollback, and the store's do not
            self._install(checkpoint)
        elif checkpoint:
            self._install_run(checkpoint, unshared, files)
        if faults:
            self._folder.note_undone(later[-len(faults)])
        self._provenance.adopt(later[-1], files)
        return checkpoint is not None

    def fetch_before(self, first: int) -> None:
        files = self._remote.files()
        self._provenance.require_ours(files)
        held = max((step for step in self._here if step < first), default=-1)
        steps = [step for step in standing(files, self._folder) if held < step < first]
        checkpoint, faults = self._fetch_newest_good(steps, files)
        for fault in faults:
            self._console.warn(f"{fault}. It is skipped.")
        if checkpoint:
            self._install(checkpoint)

    def replace(self, damaged: dict[int, str]) -> None:
        """Fetch the store's newest good checkpoint, if it is later than the folder's. `damaged` are the faults."""
        good_step = max((step for step in self._here if step not in damaged), default=-1)
        try:
            files = self._remote.files()
            self._provenance.require_ours(files)
            steps = [step for step in standing(files, self._folder) if good_step < step <= max(damaged)]
            checkpoint, faults = self._fetch_newest_good(steps, files)
        except RemoteError as error:
            raise type(error)(
                f"{damaged[max(damaged)]}, and checkpoint.upload may have it whole. {error} Then run the same command. "
                f"{_WITHOUT_THE_STORE}"
            ) from None
        for fault in faults:
            self._console.warn(f"{fault}. It is skipped.")
        if faults:
            self._folder.note_undone(steps[-len(faults)])
        if checkpoint is None:
            return
        for step, fault in damaged.items():
            if self._here[step].name == checkpoint.name:
                (kept,) = set_aside([self._here[step]], DAMAGED_SUFFIX)
                self._console.warn(f"{fault}. It is kept as {kept.name}, and the copy from {self._url} replaces it.")
        self._install(checkpoint)

    def _note_an_earlier_releases_rollback(self) -> None:
        """Record a rollback that only the diverged checkpoints show, as earlier releases kept no note of it."""
        newest = max(self._here, default=0)
        diverged = (
            int(path.stem.removeprefix("step-")) for path in self._folder.checkpoints.glob(f"step-*{DIVERGED_SUFFIX}*")
        )
        if not self._provenance.is_recorded and max(diverged, default=0) > newest:
            self._folder.note_undone(newest + 1)

    def _inspect(self) -> Files:
        """Return the store's files, once it is clear that no other job writes there and that this one can."""
        files = self._remote.files()
        if not files:
            self._remote.check_bucket()
        self._provenance.require_a_run(files)
        lease = Lease(self._remote, self._folder, self._provenance)
        lease.wait_until_free(self._console.info)
        files = self._remote.files()  # the last job may have sent more in the meantime
        if not self._is_empty or self._folder.has_saved():
            self._provenance.require_same_run(files)
        try:
            lease.try_out()
        except RemoteError:
            if self._is_empty:
                raise
        return files

    def _later_steps(self, files: Files) -> list[int]:
        """Return the steps that the store has beyond the folder's, or refuse a fork that is behind it."""
        is_own = self._provenance.newest_by_others(files) is None
        steps = standing(files, self._folder) if is_own else list(uploaded(files))
        later = [step for step in steps if step > max(self._here, default=-1)]
        if not later:
            self._provenance.require_ours(files)
        return later

    def _unshared_checkpoints(self, files: Files) -> list[Path]:
        """Return the folder's checkpoints after the last one that the upload has in common with it."""
        unshared: list[Path] = []
        for step, path in reversed(self._here.items()):
            manifest = (path / MANIFEST_FILE).read_bytes() if (path / MANIFEST_FILE).exists() else b""
            if step in uploaded(files):
                is_shared = self._provenance.is_copy_of(manifest_of(step, files), manifest)
            else:
                was_pruned = not any(f"/{path.name}/" in name for name in files)
                is_shared = was_pruned and self._provenance.has_uploaded(manifest)
            if is_shared:
                break
            unshared.append(path)
        return unshared

    def _fetch_newest_good(self, steps: list[int], files: Files) -> tuple[Path | None, list[str]]:
        """Return a copy of the last of `steps` that passes its checksums, and the fault of each later one."""
        faults = []
        for step in reversed(steps):
            try:
                fetched = fetch_checkpoint(self._url, files, uploaded(files)[step], self._draft, self._console.info)
            except CheckpointDamaged as fault:
                faults.append(str(fault))
            else:
                return fetched.folder, faults
        shutil.rmtree(self._draft, ignore_errors=True)
        return None, faults

    def _install_run(self, checkpoint: Path, unshared: list[Path], files: Files) -> None:
        """Put a fetched checkpoint and the store's records in the folder. Its own other course is kept apart."""
        folder = self._folder
        usable = [path for path in folder.records if path != folder.identity or stored_id(files.get(path.name))]
        records = {self._draft / path.name: files[path.name] for path in usable if path.name in files}
        fetch_files(records, lambda _: None)
        self._provenance.save()  # from now on, equal journals prove nothing
        if unshared:
            kept, *_ = set_aside(unshared, _SUPERSEDED)
            for path in folder.records:
                if path.exists():
                    shutil.copy(path, kept)
            self._console.warn(
                f"The upload did not go on from {unshared[0]}, but from an earlier step. "
                f"That checkpoint is kept as {kept.name}, with the journals that led to it."
            )
        folder.rollbacks.unlink(missing_ok=True)
        for path in records:  # before the checkpoint, so that the journals never end earlier than it
            path.replace(folder.path / path.name)
        self._install(checkpoint)
        folder.run_id()
        folder.note_save()

    def _install(self, checkpoint: Path) -> None:
        for path in checkpoint.glob(".*"):  # the download's own notes
            path.unlink()
        self._folder.checkpoints.mkdir(exist_ok=True)
        checkpoint.replace(self._folder.checkpoints / checkpoint.name)
        shutil.rmtree(self._draft)
