"""Syncing a run folder, one way, to its remote copy at the URL `checkpoint.upload`, which is called "the store" here.

A checkpoint's manifest is sent after all its other files, so a checkpoint in the store that has a manifest is
complete. The frozen weights, which the checkpoints share, go before the first. Every write follows the rules in
`run.ownership`. `run.upload` calls this from a background thread.
"""

import contextlib
import os
import re
import shutil
import threading
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import wait
from pathlib import Path

from gptoss_train.background import run_in_background
from gptoss_train.checkpoint.frozen import locate_frozen_file
from gptoss_train.checkpoint.manifest import FROZEN_DIR, MANIFEST_FILE, CheckpointDamaged, FrozenFile, Manifest
from gptoss_train.checkpoint.store import Checkpoint
from gptoss_train.remote.filesystem import RemoteError, RemotePath
from gptoss_train.run.directory import (
    CHECKPOINTS_DIR,
    FROZEN_FOLDER,
    LAST_UPLOAD_FILE,
    RunDir,
    checkpoint_step,
    encode_last_upload,
)
from gptoss_train.run.download import (
    SET_ASIDE_MANIFEST,
    Listing,
    files_under,
    list_unused_frozen_files,
    read_uploaded_manifest,
    uploaded_checkpoints,
)
from gptoss_train.run.ownership import (
    Lease,
    LeaseLost,
    UploadConflict,
    UploadHistory,
    is_manifest_damaged,
    list_valid_steps,
    read_uploaded_run_id,
)
from gptoss_train.run.retention import read_complete_manifest, select_prunable
from gptoss_train.terminal import get_logger

logger = get_logger(__name__)


class Mirror:
    """Uploads the files of a run folder that the store lacks. A failure is raised, and the next `sync` resumes there.

    Args:
        url: The value of `checkpoint.upload`.
        keep: How many of the newest checkpoints the store keeps. With None, nothing there is deleted.
        run_dir: The run folder.
        info: Shows a line of progress.
        on_progress: A function to call whenever the sync makes progress, with the sizes of the files in flight. The
            list is empty for progress that is no transfer, such as a deletion.

    Attributes:
        files_sent: The number of checkpoints' files that have arrived so far.
        is_closed: Whether `close` has been called.
    """

    def __init__(
        self,
        url: str,
        keep: int | None,
        run_dir: RunDir,
        info: Callable[[str], None],
        on_progress: Callable[[list[int]], None],
    ) -> None:
        self._remote = RemotePath(url, retries=False)
        self._keep = keep
        self._run_dir = run_dir
        self._info = info
        self._on_progress = on_progress
        self._history = UploadHistory(run_dir, self._remote.url)
        self._lease = Lease(self._remote, run_dir, self._history)

        # The step that this job resumed from. It becomes None once the store is known to hold no later step.
        self._unchecked_resume_step: int | None = max(run_dir.saved_checkpoints(), default=0)
        self._uploaded: set[Path] = set()
        self._damaged: set[Path] = set()
        # These files have been uploaded, but their checkpoint's manifest has not. A retry skips them.
        self._files_awaiting_manifest: set[Path] = set()
        self._sizes_in_flight: dict[str, int] = {}
        self._in_flight_lock = threading.Lock()
        self._is_sync_unfinished = False
        self._has_warned_of_pruning = False
        self.files_sent = 0
        self.is_closed = False

    @property
    def is_behind(self) -> bool:
        """Whether `sync` has work to do. Finding that out makes no request to the store."""
        return self._is_sync_unfinished or not self._lease.was_held or bool(self.pending_checkpoints())

    def pending_checkpoints(self) -> list[Path]:
        """Return the folder's checkpoints that are not known to be in the store, oldest first."""
        settled = self._uploaded | self._damaged
        return [folder for folder in self._run_dir.saved_checkpoints().values() if folder not in settled]

    def sync(self) -> None:
        """Send all that the store lacks. The newest checkpoint goes first, since that is what a lost run needs."""
        self._is_sync_unfinished = True
        sent: set[Path] = set()
        while not self.is_closed:
            files = self._acquire_store()
            self._set_aside_undone_steps(files)
            self._write_last_upload(files)
            local = list(self._run_dir.saved_checkpoints().values())
            self._uploaded = sent | {folder for folder in local if self._needs_no_upload(folder, files)}

            pending = self.pending_checkpoints()
            is_first_pass = not sent
            # The metrics and the config go before each checkpoint, so that they never end earlier than the weights.
            if pending or is_first_pass:
                self._send_records(files)
            if pending or local:
                self._send_frozen_files((pending or local)[-1], files)
            has_sent_newest = not is_first_pass or not pending
            if self._keep and has_sent_newest:
                self._prune_or_warn(self._keep, files)
            if not pending:
                self._is_sync_unfinished = False
                return
            self._send_checkpoint(pending[-1], files)
            sent.add(pending[-1])

    def close(self) -> None:
        """Begin no further file, and release the lease."""
        self.is_closed = True
        self._lease.release()
        shutil.rmtree(self._run_dir.upload_staging, ignore_errors=True)

    def _acquire_store(self) -> Listing:
        """Return the store's files once this job may change them, or raise `UploadConflict`."""
        if not self._lease.is_held():
            self._lease.wait_until_free(self._info)
            self._check_and_adopt(self._remote.files())
            self._lease.acquire()
            self._files_awaiting_manifest.clear()  # Another job may have written over them.

        # A store that cannot be reached may list as empty. Holding the lease shows that it answers, so list it again.
        files = self._remote.files()
        self._check_and_adopt(files)
        self._unchecked_resume_step = None
        return files

    def _check_and_adopt(self, files: Listing) -> None:
        """Raise `UploadConflict` unless this job may write to the store. Record its newest checkpoint as our own."""
        self._history.check_may_write(files)
        self._check_store_not_ahead(files)
        steps = uploaded_checkpoints(files)
        if steps:
            self._history.adopt(max(steps), files)

    def _check_store_not_ahead(self, files: Listing) -> None:
        """Raise `UploadConflict` if the store, unreachable at start-up, has a later step than this job resumed."""
        resume_step = self._unchecked_resume_step
        newest_step = max(list_valid_steps(files, self._run_dir), default=0)
        if resume_step is not None and newest_step > resume_step:
            raise UploadConflict(
                f"checkpoint.upload={self._remote.url} has step {newest_step}, and this launch went on from step "
                f"{resume_step}. To go on from the upload, choose an empty run.dir. To go on from "
                f"{self._run_dir.path}, give it a URL of its own."
            )

    def _set_aside_undone_steps(self, files: Listing) -> None:
        """Hide the store's checkpoints that were rolled back or found damaged, by renaming their manifests.

        `RunDir.mark_undone` has recorded from which step on. The listing `files` is updated to match.
        """
        marks = self._run_dir.undone_marks()
        if not marks:
            return
        first_undone = min(marks)
        checkpoints = uploaded_checkpoints(files)
        remaining = [step for step in checkpoints if step < first_undone]
        if remaining:
            self._history.adopt(remaining[-1], files)  # It is about to become the newest.

        # The newest is renamed last. The right to write is judged by the store's newest checkpoint, so after an
        # interruption that must still be one that this folder knows.
        for step, folder in checkpoints.items():
            if step < first_undone:
                continue
            manifest = f"{folder}/{MANIFEST_FILE}"
            renamed = f"{folder}/{SET_ASIDE_MANIFEST}"
            self._lease.check_held()
            self._remote.rename(manifest, renamed)
            files[renamed] = files.pop(manifest)
            logger.warning(
                f"The run has gone back to before {self._remote.url}/{folder}. "
                f"Its {MANIFEST_FILE} is now {SET_ASIDE_MANIFEST}."
            )
        self._run_dir.clear_undone_marks(marks)

    def _write_last_upload(self, files: Listing) -> None:
        """Record the step of the store's newest checkpoint there, so that readers notice if it goes missing."""
        steps = uploaded_checkpoints(files)
        existing = files.get(LAST_UPLOAD_FILE)
        if not steps and existing is None:
            return
        content = encode_last_upload(max(steps, default=0))
        if existing is None or existing.read() != content:
            self._lease.check_held()
            self._remote.write(LAST_UPLOAD_FILE, content)

    def _needs_no_upload(self, folder: Path, files: Listing) -> bool:
        """Return whether a local checkpoint can be left out of the upload.

        It can if the store has it intact, if the store has another job's checkpoint of that step, which must stay, or
        if the store has that step and the local files are gone.
        """
        uploaded = files_under(_name_in_store(folder), files)
        if MANIFEST_FILE not in uploaded:
            return False
        try:
            manifest = (folder / MANIFEST_FILE).read_bytes()
            sizes = {path.name: path.stat().st_size for path in folder.iterdir() if path.is_file()}
        except FileNotFoundError:  # The local checkpoint is damaged, or has just been pruned.
            return True

        if not self._history.is_copy_of(uploaded[MANIFEST_FILE], manifest):
            is_own = self._history.knows(checkpoint_step(folder), files)
            may_replace = is_own or is_manifest_damaged(uploaded[MANIFEST_FILE])
            return not may_replace
        for name, size in sizes.items():
            if name not in uploaded or uploaded[name].size != size:
                return False
        return self._history.is_untouched(manifest, [uploaded[name] for name in sizes])

    def _send_records(self, files: Listing) -> None:
        """Send the small files beside the checkpoints: run.json, config.yaml and the .jsonl journals."""
        previous_run_id = read_uploaded_run_id(files)
        for path in self._run_dir.record_files:
            if path.exists():
                self._put(path, path.name)
            elif path.name in files and not uploaded_checkpoints(files) and previous_run_id != self._run_dir.run_id():
                # The store's file was left by another run that never saved, and a restore would take it as ours.
                self._remove(path.name)

    def _send_frozen_files(self, folder: Path, files: Listing) -> None:
        """Send those of a checkpoint's frozen weights that the store lacks, or that have changed there."""
        uploaded = files_under(FROZEN_FOLDER, files)
        untouched = self._history.list_untouched(uploaded)
        paths = []
        damage = None
        for file in _list_frozen_files(folder):
            has_copy = file.name in uploaded and uploaded[file.name].size == file.size
            if has_copy and file.name in untouched:
                continue
            # Every checkpoint depends on the copy, so it is worth one more reading of the file.
            self._on_progress([file.size])
            path = locate_frozen_file(folder, file.name)
            problem = file.find_damage(path)
            if not problem:
                paths.append(path)
            elif not has_copy:
                damage = f"The frozen weights are damaged: {path} {problem}."

        shared = self._run_dir.frozen
        try:
            self._send_files(paths, shared)
        finally:
            sent = {path for path in self._files_awaiting_manifest if path.parent == shared}
            self._files_awaiting_manifest -= sent
            if sent:
                self._history.record_replaced([path.name for path in sent])
        if damage:
            raise RemoteError(damage)

    def _send_checkpoint(self, folder: Path, files: Listing) -> None:
        """Upload one checkpoint with its manifest last, in place of any copy of that step that the store has."""
        name = _name_in_store(folder)
        uploaded = files_under(name, files)
        uploaded_manifest = uploaded.get(MANIFEST_FILE)
        with self._link_files(folder) as links:
            manifest_path = links / MANIFEST_FILE
            # Checksums read every byte, so they are checked only before a copy is replaced, or if the manifest is gone.
            needs_verifying = uploaded_manifest is not None or not manifest_path.exists()
            if needs_verifying and not self._is_intact(links, folder):
                return

            manifest = manifest_path.read_bytes()
            if uploaded_manifest and not self._history.is_copy_of(uploaded_manifest, manifest):
                self._remove(f"{name}/{MANIFEST_FILE}")
            other_files = [path for path in sorted(links.iterdir()) if path != manifest_path and path.is_file()]
            self._send_files(other_files, folder)
            self._history.record_sending(manifest)
            self._send_files([manifest_path], folder)

        self._files_awaiting_manifest = {path for path in self._files_awaiting_manifest if path.parent != folder}
        if self.is_closed:
            return
        self._info(f"Uploaded {self._remote.url}/{name}")
        if SET_ASIDE_MANIFEST in uploaded:
            self._remove(f"{name}/{SET_ASIDE_MANIFEST}")

    def _is_intact(self, links: Path, folder: Path) -> bool:
        """Return whether a checkpoint passes its checksums. One that does not must never replace the store's copy."""
        try:
            checkpoint = Checkpoint(links)
            files = checkpoint.manifest.files
            for index, file in enumerate(files):
                self._on_progress([file.size])
                checkpoint.verify_own_files(part=index, parts=len(files))
        except CheckpointDamaged as error:
            self._damaged.add(folder)
            damage = str(error).replace(str(links), str(folder))
            logger.warning(f"{damage}. It is not uploaded.")
            return False
        finally:
            self._on_progress([])
        return True

    def _send_files(self, paths: list[Path], folder: Path) -> None:
        """Send files to the store's copy of `folder`, several at a time, except those that an earlier attempt sent.

        After a failure no further file begins, and the failure is raised once none is in flight.
        """
        queue = deque(path for path in paths if folder / path.name not in self._files_awaiting_manifest)
        if not queue:
            return

        def send_until_empty() -> None:
            while not self.is_closed:
                try:
                    path = queue.popleft()
                except IndexError:
                    return
                try:
                    self._put(path, f"{_name_in_store(folder)}/{path.name}")
                except BaseException:
                    queue.clear()
                    raise
                self._files_awaiting_manifest.add(folder / path.name)
                self.files_sent += 1

        # A thread pool would keep the process from exiting while a store hangs.
        senders = [run_in_background(send_until_empty, "upload") for _ in range(self._remote.max_parallel_files)]
        wait(senders)
        for sender in senders:
            sender.result()

    @contextlib.contextmanager
    def _link_files(self, folder: Path) -> Iterator[Path]:
        """Yield a folder of hard links to a checkpoint's files, which keep them readable if the run prunes it."""
        staging = self._run_dir.upload_staging
        shutil.rmtree(staging, ignore_errors=True)
        try:
            links = shutil.copytree(folder, staging, ignore=shutil.ignore_patterns(FROZEN_DIR), copy_function=os.link)
        except OSError:
            if not folder.exists():
                raise FileNotFoundError(folder) from None
            links = folder  # The file system has no hard links.
        try:
            yield links
        finally:
            shutil.rmtree(staging, ignore_errors=True)

    def _put(self, path: Path, name: str) -> None:
        """Upload one file under `name`, and break off with `LeaseLost` if another job takes over the store."""
        self._lease.check_held()
        size = path.stat().st_size

        def on_progress() -> None:
            if not self._lease.was_held:  # A large file would otherwise land on top of another job's.
                raise LeaseLost
            self._set_in_flight(name, size)

        self._set_in_flight(name, size)
        try:
            self._remote.put(path, name, on_progress)
        finally:
            self._set_in_flight(name, None)

    def _remove(self, name: str) -> None:
        self._lease.check_held()
        self._remote.remove(name)

    def _set_in_flight(self, name: str, size: int | None) -> None:
        """Report that a file of this size is in flight, or with None that it has ended."""
        with self._in_flight_lock:
            if size is None:
                del self._sizes_in_flight[name]
            else:
                self._sizes_in_flight[name] = size
            self._on_progress(list(self._sizes_in_flight.values()))

    def _prune_or_warn(self, keep: int, files: Listing) -> None:
        """Prune the store. A failure, as under a policy that forbids deleting, must not hold up the upload."""
        try:
            remaining = dict(files)
            for folder in self._list_prunable(keep, files):
                # The manifest goes first, so that what is left never passes for a complete checkpoint.
                names = sorted(files_under(folder, files), key=lambda name: name != MANIFEST_FILE)
                for name in names:
                    self._remove(f"{folder}/{name}")
                    del remaining[f"{folder}/{name}"]
                    self._on_progress([])
            local = self._run_dir.saved_checkpoints().values()
            in_use = [file.name for folder in local for file in _list_frozen_files(folder)]
            for name in list_unused_frozen_files(remaining, in_use):
                self._remove(f"{FROZEN_FOLDER}/{name}")
                self._on_progress([])
        except LeaseLost:
            raise
        except RemoteError as error:
            if not self._has_warned_of_pruning:
                logger.warning(f"The store keeps more than checkpoint.upload_keep={keep} for now. {error}")
            self._has_warned_of_pruning = True

    def _list_prunable(self, keep: int, files: Listing) -> list[str]:
        """Return the store's folders that may be deleted, including those of uploads that never finished.

        Checkpoints that the run folder still has stay, as do those that were set aside.
        """
        checkpoints = uploaded_checkpoints(files)

        def read_manifest(step: int) -> Manifest | None:
            return read_uploaded_manifest(files, checkpoints[step])

        prunable = {step: checkpoints[step] for step in select_prunable(checkpoints, keep, read_manifest)}
        newest_step = max(checkpoints, default=0)
        for step, folder in _list_checkpoint_folders(files).items():
            is_abandoned = step not in checkpoints and step < newest_step
            if is_abandoned and f"{folder}/{SET_ASIDE_MANIFEST}" not in files:
                prunable[step] = folder

        local = self._run_dir.saved_checkpoints()
        return [folder for step, folder in sorted(prunable.items()) if step not in local]


def _name_in_store(folder: Path) -> str:
    return f"{CHECKPOINTS_DIR}/{folder.name}"


def _list_frozen_files(folder: Path) -> list[FrozenFile]:
    """Return the files of a local checkpoint's frozen weights. One that is incomplete or has been pruned has none."""
    manifest = read_complete_manifest(folder)
    return manifest.frozen_files if manifest else []


def _list_checkpoint_folders(files: Listing) -> dict[int, str]:
    """Return the store's checkpoint folders by step, whether or not they are complete."""
    folders = {}
    for name in files:
        match = re.match(rf"({CHECKPOINTS_DIR}/step-(\d+))/", name)
        if match:
            folders[int(match[2])] = match[1]
    return folders
