"""Bringing a run back from `checkpoint.upload` when its folder is lost, has been left behind, or is damaged.

A checkpoint is downloaded into a staging folder, verified, and only then moved into place. No local checkpoint is ever
deleted. If another job resumed from an earlier step and uploaded its own continuation, the local checkpoints after that
step are "superseded", and are set aside under another name.

The frozen weights are not fetched here. `run.frozen_repair` fetches those that the folder lacks.

The "upload" or "the store" is the run's remote copy. `run.directory` and `run.ownership` define the other terms.
"""

import contextlib
import shutil
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from gptoss_train.checkpoint.manifest import MANIFEST_FILE, CheckpointDamaged, Manifest
from gptoss_train.checkpoint.store import Checkpoint
from gptoss_train.distributed.peers import Peers
from gptoss_train.errors import AllRanksError, UserError
from gptoss_train.remote.copies import fetch_files
from gptoss_train.remote.filesystem import RemoteError, RemotePath
from gptoss_train.run.directory import (
    DAMAGED_SUFFIX,
    DIVERGED_SUFFIX,
    IDENTITY_FILE,
    RECORD_FILES,
    SUPERSEDED_SUFFIX,
    RunDir,
    checkpoint_step,
    link_to_frozen_weights,
    set_aside,
)
from gptoss_train.run.download import Listing, download_checkpoint, uploaded_checkpoints
from gptoss_train.run.ownership import (
    Lease,
    UploadConflict,
    UploadHistory,
    list_valid_steps,
    read_uploaded_run_id,
    uploaded_manifest_file,
)
from gptoss_train.run.resume import find_newest_intact
from gptoss_train.terminal import get_logger

logger = get_logger(__name__)

_WITHOUT_THE_STORE = "To go on from an earlier checkpoint instead, set checkpoint.upload to another URL or to null."


@contextlib.contextmanager
def restore_from_upload(
    url: str | None,
    run_dir: RunDir,
    peers: Peers,
    info: Callable[[str], None],
) -> Iterator[Checkpoint | None]:
    """Fetch the upload's newest intact checkpoint if the folder lacks it, or refuse another job's store. Collective.

    It yields the folder's newest checkpoint if its own files have been verified on the way, so that the caller need not
    verify them again. If the run was restored, an `AllRanksError` within the context also says where the run came from.
    """
    if url is None:
        yield None
        return

    was_restored = peers.run_and_broadcast(lambda: _Restorer(url, run_dir, info).catch_up())
    if not was_restored:
        yield _verify_or_replace_newest(url, run_dir, peers, info)
        return

    try:
        yield None
    except AllRanksError as error:
        error.args = (
            f"{error} ({run_dir.path} now holds the run from checkpoint.upload={url}. If you meant another run, "
            "give it a folder and a URL of its own.)",
        )
        raise


def fetch_checkpoint_before(
    first_step: int,
    url: str,
    run_dir: RunDir,
    info: Callable[[str], None],
) -> str | None:
    """Fetch the upload's newest intact checkpoint from before `first_step`, unless the folder has one as late.

    Returns the error's message if the store could not be used. Only rank 0 calls it.
    """
    try:
        _Restorer(url, run_dir, info).fetch_before(first_step)
    except UserError as error:
        return str(error)
    return None


def _verify_or_replace_newest(
    url: str,
    run_dir: RunDir,
    peers: Peers,
    info: Callable[[str], None],
) -> Checkpoint | None:
    """Return the folder's newest checkpoint if it is intact. Otherwise fetch what the store has, and return None."""
    checkpoint, damaged = find_newest_intact(run_dir, peers)
    if not damaged:
        return checkpoint
    errors_by_step = {checkpoint_step(folder): error for folder, error in damaged.items()}
    peers.run_on_rank0(lambda: _Restorer(url, run_dir, info).replace_damaged(errors_by_step))
    return None


@dataclass
class _Download:
    """The result of looking for an intact checkpoint in the store."""

    folder: Path | None = None  # the verified local copy, if one was found
    damaged: dict[int, str] = field(default_factory=dict)  # the error of each later checkpoint, by step, newest first

    def warn_of_damaged(self) -> None:
        for error in self.damaged.values():
            logger.warning(f"{error}. It is skipped.")


class _Restorer:
    """Fetches a run's own checkpoints into its folder, on rank 0. Each object serves one call."""

    def __init__(self, url: str, run_dir: RunDir, info: Callable[[str], None]) -> None:
        self._remote = RemotePath(url)
        self._url = self._remote.url
        self._run_dir = run_dir
        self._info = info
        self._history = UploadHistory(run_dir, self._url)
        self._staging = run_dir.restore_staging
        self._local = run_dir.saved_checkpoints()
        # A run that has rolled back to its start has no checkpoint either, but has lost nothing.
        self._is_folder_empty = not self._local and not run_dir.checkpoints_with_suffix(DIVERGED_SUFFIX)

    def catch_up(self) -> bool:
        """Fetch the run if the store is ahead of the folder. Returns whether a checkpoint was fetched."""
        if self._remote.is_folder(self._run_dir.path):
            raise UserError(f"checkpoint.upload={self._url} is run.dir itself. Choose a place on another disk.")
        self._mark_unrecorded_rollback()
        try:
            files = self._list_free_store()
            later_steps = self._list_later_steps(files)
        except UploadConflict:
            raise
        except RemoteError as error:
            self._check_can_train_without_store(error)
            return False  # The upload warns of the failure, and makes the same checks once the store is back.
        if not later_steps:
            return False
        return self._restore(later_steps, files)

    def fetch_before(self, first_step: int) -> None:
        """Fetch the newest intact checkpoint from before `first_step`, if it is later than the folder's."""
        files = self._remote.files()
        self._history.check_may_write(files)
        local_step = max((step for step in self._local if step < first_step), default=-1)
        steps = [step for step in list_valid_steps(files, self._run_dir) if local_step < step < first_step]

        download = self._download_newest_intact(steps, files)
        download.warn_of_damaged()
        if download.folder:
            self._install_checkpoint(download.folder)

    def replace_damaged(self, errors_by_step: dict[int, str]) -> None:
        """Fetch the store's newest intact checkpoint in place of the folder's damaged ones."""
        intact_step = max((step for step in self._local if step not in errors_by_step), default=-1)
        newest_step = max(errors_by_step)
        try:
            files = self._remote.files()
            self._history.check_may_write(files)
            steps = [step for step in list_valid_steps(files, self._run_dir) if intact_step < step <= newest_step]
            download = self._download_newest_intact(steps, files)
        except RemoteError as error:
            raise type(error)(
                f"{errors_by_step[newest_step]}, and checkpoint.upload may have it whole. {error} Then run the same "
                f"command. {_WITHOUT_THE_STORE}"
            ) from None

        download.warn_of_damaged()
        if download.damaged:
            self._run_dir.mark_undone(min(download.damaged))
        if download.folder is None:
            return
        for step, damage in errors_by_step.items():
            if self._local[step].name == download.folder.name:
                (kept,) = set_aside([self._local[step]], DAMAGED_SUFFIX)
                logger.warning(f"{damage}. It is kept as {kept.name}, and the copy from {self._url} replaces it.")
        self._install_checkpoint(download.folder)

    def _mark_unrecorded_rollback(self) -> None:
        """Call `mark_undone` for a rollback under an earlier release, which left only the diverged checkpoints."""
        if self._history.is_recorded:
            return
        newest_step = max(self._local, default=0)
        diverged = self._run_dir.checkpoints_with_suffix(DIVERGED_SUFFIX)
        if any(checkpoint_step(folder) > newest_step for folder in diverged):
            self._run_dir.mark_undone(newest_step + 1)

    def _list_free_store(self) -> Listing:
        """Return the store's files, once it is clear that no other job writes there and that this one can."""
        files = self._remote.files()
        if not files:
            self._remote.check_bucket()
        self._history.check_is_an_upload(files)

        lease = Lease(self._remote, self._run_dir, self._history)
        lease.wait_until_free(self._info)
        files = self._remote.files()  # The last job may have sent more during the wait.
        if not self._is_folder_empty or self._run_dir.has_saved():
            self._history.check_same_run(files)
        try:
            lease.mark_free()
        except RemoteError:
            if self._is_folder_empty:
                raise
        return files

    def _list_later_steps(self, files: Listing) -> list[int]:
        """Return the steps of the store's checkpoints that are later than the folder's newest.

        If there are none, this job is about to write to the store, so one that holds another job's work is refused.
        """
        if self._is_own_upload(files):
            steps = list_valid_steps(files, self._run_dir)
        else:
            steps = list(uploaded_checkpoints(files))
        newest_step = max(self._local, default=-1)
        later_steps = [step for step in steps if step > newest_step]
        if not later_steps:
            self._history.check_may_write(files)
        return later_steps

    def _is_own_upload(self, files: Listing) -> bool:
        """Return whether the store's newest checkpoint came from this folder, and not from another job."""
        return self._history.find_foreign_newest(files) is None

    def _check_can_train_without_store(self, error: RemoteError) -> None:
        """Raise the store's `error`, with an explanation, if the store may hold steps that the folder lacks."""
        path = self._run_dir.path
        if self._is_folder_empty:
            raise type(error)(
                f"{path} has no checkpoint, and checkpoint.upload may hold the run, so nothing was trained. "
                f"{error} Then run the same command."
            ) from None

        expected_step = self._run_dir.expected_step()
        if expected_step > max(self._local, default=0) and not self._run_dir.undone_marks():
            raise type(error)(
                f"{path} has lost step {expected_step}, and checkpoint.upload may have it, so nothing was trained. "
                f"{error} Then run the same command. {_WITHOUT_THE_STORE}"
            ) from None

    def _restore(self, later_steps: list[int], files: Listing) -> bool:
        """Put the newest intact checkpoint among `later_steps` into the folder. Returns whether there was one."""
        run_dir = self._run_dir
        is_own_upload = self._is_own_upload(files)
        self._announce(is_own_upload)

        superseded = self._list_superseded(files)
        download = self._download_newest_intact(later_steps, files)
        has_forked = bool(superseded) and not is_own_upload
        if download.folder is None and (not self._local or has_forked):
            raise UserError(
                f"{'. '.join(download.damaged.values())}. There is no good checkpoint to restore, and nothing was "
                "changed. Put a copy of one there, or choose another URL."
            )
        download.warn_of_damaged()

        if not is_own_upload:  # The folder's undone marks do not apply to another job's checkpoints.
            run_dir.clear_undone_marks(run_dir.undone_marks())
        if download.folder and run_dir.undone_marks():
            # The folder's journals know of a rollback and the store's do not, so the folder keeps its own.
            self._install_checkpoint(download.folder)
        elif download.folder:
            self._install_run(download.folder, superseded, files)

        if download.damaged:
            run_dir.mark_undone(min(download.damaged))
        self._history.adopt(later_steps[-1], files)
        return download.folder is not None

    def _announce(self, is_own_upload: bool) -> None:
        state = "has no checkpoint" if self._is_folder_empty else "is behind its upload"
        self._info(f"{self._run_dir.path} {state}. Restoring the run from {self._url}.")
        if is_own_upload and self._local:
            self._info(
                "To go back on purpose, remove the later checkpoints from both the folder and the upload. To keep "
                "them, branch: give resume_from= an earlier checkpoint, with a new run.dir and a new URL."
            )

    def _list_superseded(self, files: Listing) -> list[Path]:
        """Return the folder's checkpoints after the last one that it has in common with the upload, newest first."""
        superseded = []
        for step, folder in reversed(self._local.items()):
            if self._is_shared(step, folder, files):
                break
            superseded.append(folder)
        return superseded

    def _is_shared(self, step: int, folder: Path, files: Listing) -> bool:
        """Return whether the store has a local checkpoint, or had it until it was pruned."""
        manifest_path = folder / MANIFEST_FILE
        manifest = manifest_path.read_bytes() if manifest_path.exists() else b""
        if step in uploaded_checkpoints(files):
            return self._history.is_copy_of(uploaded_manifest_file(step, files), manifest)
        has_any_file = any(f"/{folder.name}/" in name for name in files)
        return not has_any_file and self._history.has_uploaded(manifest)

    def _download_newest_intact(self, steps: list[int], files: Listing) -> _Download:
        """Download the checkpoints of `steps` from the last one back, until one passes its checksums."""
        checkpoints = uploaded_checkpoints(files)
        download = _Download()
        for step in reversed(steps):
            try:
                checkpoint = download_checkpoint(self._url, files, checkpoints[step], self._staging, self._info)
            except CheckpointDamaged as error:
                download.damaged[step] = str(error)
            else:
                download.folder = checkpoint.folder
                return download
        shutil.rmtree(self._staging, ignore_errors=True)
        return download

    def _install_run(self, checkpoint: Path, superseded: list[Path], files: Listing) -> None:
        """Move a downloaded checkpoint into the folder, with the store's records in place of the folder's."""
        run_dir = self._run_dir
        names = [name for name in RECORD_FILES if name in files]
        if IDENTITY_FILE in names and not read_uploaded_run_id(files):
            names.remove(IDENTITY_FILE)
        fetch_files({self._staging / name: files[name] for name in names})

        # Without uploads.json, equal metrics count as proof that the store's checkpoints are this folder's. The metrics
        # are about to be copied from the store, so that file must exist first.
        self._history.save()
        if superseded:
            self._set_aside_superseded(superseded)

        # The records go first, so that the journals never end earlier than the newest checkpoint.
        run_dir.rollbacks_file.unlink(missing_ok=True)
        for name in names:
            (self._staging / name).replace(run_dir.path / name)
        self._install_checkpoint(checkpoint)
        run_dir.run_id()
        run_dir.record_save()

    def _set_aside_superseded(self, superseded: list[Path]) -> None:
        """Set the superseded checkpoints aside, and copy the folder's config and journals into the newest of them."""
        newest = set_aside(superseded, SUPERSEDED_SUFFIX)[0]
        for path in self._run_dir.record_files:
            if path.exists():
                shutil.copy(path, newest)
        logger.warning(
            f"The upload did not go on from {superseded[0]}, but from an earlier step. "
            f"That checkpoint is kept as {newest.name}, with the journals that led to it."
        )

    def _install_checkpoint(self, checkpoint: Path) -> None:
        """Move a downloaded checkpoint from the staging folder into the run's checkpoints."""
        for path in checkpoint.glob(".*"):  # These are the download's locks and version files.
            path.unlink()
        if Manifest.read(checkpoint).frozen_files:
            link_to_frozen_weights(checkpoint)
        self._run_dir.checkpoints.mkdir(exist_ok=True)
        checkpoint.replace(self._run_dir.checkpoints / checkpoint.name)
        shutil.rmtree(self._staging)
