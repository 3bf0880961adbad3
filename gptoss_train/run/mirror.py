"""A run folder's copy in a store. A checkpoint's manifest goes last, so whatever has one is whole.

It writes only while it holds the store's lease, and only to a store whose newest checkpoint the folder knows.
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
from gptoss_train.checkpoint.manifest import MANIFEST_FILE, CheckpointDamaged, Manifest
from gptoss_train.checkpoint.store import Checkpoint
from gptoss_train.metrics.console import Console
from gptoss_train.remote.filesystem import RemoteError, RemotePath
from gptoss_train.run.directory import CHECKPOINTS_DIR, LAST_UPLOAD_FILE, RunDir, encode_last_upload
from gptoss_train.run.download import SET_ASIDE, Files, files_in, read_uploaded_manifest, uploaded
from gptoss_train.run.lease import Lease, LeaseLost
from gptoss_train.run.provenance import Conflict, Provenance, is_garbled, standing, stored_id
from gptoss_train.run.retention import prunable

_HELD = ".uploading"


class Mirror:
    """Brings a store up to date with a run folder. What fails is raised, and the next `catch_up` goes on from there."""

    def __init__(
        self, url: str, keep: int | None, folder: RunDir, console: Console, on_sending: Callable[[list[int]], None]
    ) -> None:
        """`on_sending` is given the sizes of the files in flight, whenever one of them begins, moves or ends."""
        self._remote, self._keep, self._folder = RemotePath(url, patient=False), keep, folder
        self._console, self._on_sending = console, on_sending
        self._provenance = Provenance(folder, self._remote.url)
        self._lease = Lease(self._remote, folder, self._provenance)
        self._held = folder.path / _HELD
        self._resumed_step: int | None = max(folder.saved_checkpoints(), default=0)  # until the store has answered
        self._done: set[Path] = set()  # checkpoints that the store has
        self._damaged: set[Path] = set()
        self._sent: set[Path] = set()  # files of a checkpoint that has not got its manifest yet
        self._in_flight: dict[str, int] = {}  # sizes by name
        self._in_flight_lock = threading.Lock()
        self._is_failing = self._pruning_has_failed = False
        self.files_sent = 0
        self.closed = False

    @property
    def is_behind(self) -> bool:
        return self._is_failing or not self._lease.held or bool(self.waiting())

    def waiting(self) -> list[Path]:
        """Return the checkpoints that are not known to be in the store, oldest first."""
        return [
            folder for folder in self._folder.saved_checkpoints().values() if folder not in self._done | self._damaged
        ]

    def catch_up(self) -> None:
        """Send all that the store lacks. The newest checkpoint goes first, since that is what a lost run needs."""
        self._is_failing = True
        sent: set[Path] = set()
        while not self.closed:
            files = self._claim()
            self._set_aside_undone_steps(files)
            self._note_newest(files)
            self._done = sent | {
                folder for folder in self._folder.saved_checkpoints().values() if self._is_stored(folder, files)
            }
            waiting = self.waiting()
            if waiting or not sent:  # before a manifest, so that the journals never end earlier than a checkpoint
                self._send_records(files)
            if self._keep and (sent or not waiting):
                self._prune_or_warn(self._keep, files)
            if not waiting:
                self._is_failing = False
                return
            self._send(waiting[-1], files)
            sent.add(waiting[-1])

    def close(self) -> None:
        self.closed = True
        self._lease.release()
        shutil.rmtree(self._held, ignore_errors=True)

    def _claim(self) -> Files:
        """Return the store's files once this job may change them, or raise `Conflict`."""
        if not self._lease.is_held():
            self._lease.wait_until_free(self._console.info)
            self._require_ours(self._remote.files())
            self._lease.take()
            self._sent.clear()  # another job may have written over them
        files = self._remote.files()  # listed under the lease, as a store that is away can look empty
        self._require_ours(files)
        self._resumed_step = None
        return files

    def _require_ours(self, files: Files) -> None:
        self._provenance.require_ours(files)
        self._require_not_behind(files)
        if steps := uploaded(files):
            self._provenance.adopt(max(steps), files)

    def _require_not_behind(self, files: Files) -> None:
        """Raise `Conflict` if the launch went on from an earlier checkpoint than the store's, as that was away."""
        newest = max(standing(files, self._folder), default=0)
        if self._resumed_step is not None and newest > self._resumed_step:
            raise Conflict(
                f"checkpoint.upload={self._remote.url} has step {newest}, and this launch went on from step "
                f"{self._resumed_step}. To go on from the upload, choose an empty run.dir. To go on from "
                f"{self._folder.path}, give it a URL of its own."
            )

    def _set_aside_undone_steps(self, files: Files) -> None:
        """Keep a restore from taking the steps that the guard has rolled back, or that a restore found damaged."""
        if not (undone := self._folder.undone()):
            return
        steps = uploaded(files)
        if kept := [step for step in steps if step < min(undone)]:
            self._provenance.adopt(kept[-1], files)  # it becomes the newest
        for step, name in steps.items():  # the newest goes last, as it is what shows the others to be ours
            if step >= min(undone):
                self._lease.require()
                self._remote.rename(f"{name}/{MANIFEST_FILE}", f"{name}/{SET_ASIDE}")
                files[f"{name}/{SET_ASIDE}"] = files.pop(f"{name}/{MANIFEST_FILE}")
                self._console.warn(
                    f"The run has gone back to before {self._remote.url}/{name}. Its {MANIFEST_FILE} is now {SET_ASIDE}."
                )
        self._folder.forget_undone(undone)

    def _note_newest(self, files: Files) -> None:
        """Record in the store which checkpoint is its newest, so that no reader takes an older one if that is lost."""
        if not (steps := uploaded(files)) and LAST_UPLOAD_FILE not in files:
            return
        content = encode_last_upload(max(steps, default=0))
        if LAST_UPLOAD_FILE not in files or files[LAST_UPLOAD_FILE].read() != content:
            self._lease.require()
            self._remote.write(LAST_UPLOAD_FILE, content)

    def _is_stored(self, folder: Path, files: Files) -> bool:
        """Return whether the store has that checkpoint intact, or has one in its place that must stay."""
        stored = files_in(f"{CHECKPOINTS_DIR}/{folder.name}", files)
        if MANIFEST_FILE not in stored:
            return False
        try:
            manifest = (folder / MANIFEST_FILE).read_bytes()
            sizes = {path.name: path.stat().st_size for path in folder.iterdir() if path.is_file()}
        except FileNotFoundError:  # it is damaged, or has just been pruned
            return True
        if not self._provenance.is_copy_of(stored[MANIFEST_FILE], manifest):
            step = int(folder.name.removeprefix("step-"))
            return not (self._provenance.knows(step, files) or is_garbled(stored[MANIFEST_FILE]))
        if any(name not in stored or stored[name].size != size for name, size in sizes.items()):
            return False
        return self._provenance.is_untouched(manifest, [stored[name] for name in sizes])

    def _send_records(self, files: Files) -> None:
        replaced_id = stored_id(files.get(self._folder.identity.name))
        for path in self._folder.records:
            if path.exists():
                self._put(path, path.name)
            elif path.name in files and not uploaded(files) and replaced_id != self._folder.run_id():
                self._remove(path.name)  # of a run that never saved, and a restore would take it for this run's

    def _send(self, folder: Path, files: Files) -> None:
        name = f"{CHECKPOINTS_DIR}/{folder.name}"
        stored = files_in(name, files)
        with self._holding(folder) as held:
            if (MANIFEST_FILE in stored or not (held / MANIFEST_FILE).exists()) and not self._verify(held, folder):
                return
            manifest = (held / MANIFEST_FILE).read_bytes()
            if MANIFEST_FILE in stored and not self._provenance.is_copy_of(stored[MANIFEST_FILE], manifest):
                self._remove(f"{name}/{MANIFEST_FILE}")
            self._send_files(
                [path for path in sorted(held.iterdir()) if path.name != MANIFEST_FILE and path.is_file()], folder
            )
            self._provenance.note_sending(manifest)
            self._send_files([held / MANIFEST_FILE], folder)
        self._sent = {path for path in self._sent if path.parent != folder}
        if not self.closed:
            self._console.info(f"Uploaded {self._remote.url}/{name}")
            if SET_ASIDE in stored:
                self._remove(f"{name}/{SET_ASIDE}")

    def _verify(self, held: Path, folder: Path) -> bool:
        """Return whether a checkpoint passes its checksums. One that does not must never replace the store's copy."""
        try:
            checkpoint = Checkpoint(held)
            for part, file in enumerate(checkpoint.manifest.files):
                self._on_sending([file.size])
                checkpoint.verify(part, len(checkpoint.manifest.files))
        except CheckpointDamaged as fault:
            self._damaged.add(folder)
            self._console.warn(f"{str(fault).replace(str(held), str(folder))}. It is not uploaded.")
            return False
        finally:
            self._on_sending([])
        return True

    def _send_files(self, paths: list[Path], folder: Path) -> None:
        """Send files of the checkpoint `folder`, several at a time. It ends only when none is in flight.

        After a failure no further file begins, and the failure is raised.
        """
        queue = deque(path for path in paths if folder / path.name not in self._sent)

        def send_until_empty() -> None:
            while not self.closed:
                try:
                    path = queue.popleft()
                except IndexError:
                    return
                try:
                    self._put(path, f"{CHECKPOINTS_DIR}/{folder.name}/{path.name}")
                except BaseException:
                    queue.clear()
                    raise
                self._sent.add(folder / path.name)
                self.files_sent += 1

        # A thread pool would keep the process from exiting while a store hangs.
        senders = [run_in_background(send_until_empty, "upload") for _ in range(self._remote.files_at_once)]
        wait(senders)
        for sender in senders:
            sender.result()

    @contextlib.contextmanager
    def _holding(self, folder: Path) -> Iterator[Path]:
        """Yield hard links to a checkpoint's files, which keep them while the run prunes it."""
        shutil.rmtree(self._held, ignore_errors=True)
        try:
            held = shutil.copytree(folder, self._held, copy_function=os.link)
        except OSError:  # a file system without links
            if not folder.exists():
                raise FileNotFoundError(folder) from None
            held = folder
        try:
            yield held
        finally:
            shutil.rmtree(self._held, ignore_errors=True)

    def _put(self, path: Path, name: str) -> None:
        self._lease.require()
        size = path.stat().st_size

        def on_progress() -> None:
            if not self._lease.held:  # a large file would otherwise land on another job's
                raise LeaseLost("Another job has begun to use that URL.")
            self._note_in_flight(name, size)

        self._note_in_flight(name, size)
        try:
            self._remote.put(path, name, on_progress)
        finally:
            self._note_in_flight(name, None)

    def _remove(self, name: str) -> None:
        self._lease.require()
        self._remote.remove(name)

    def _note_in_flight(self, name: str, size: int | None) -> None:
        with self._in_flight_lock:
            if size is None:
                del self._in_flight[name]
            else:
                self._in_flight[name] = size
            self._on_sending(list(self._in_flight.values()))

    def _prune_or_warn(self, keep: int, files: Files) -> None:
        """Prune the store. A failure, as under a policy that forbids deleting, must not hold up the upload."""
        try:
            for name in self._outdated(keep, files):
                for file in sorted(files_in(name, files), key=lambda file: file != MANIFEST_FILE):
                    self._remove(f"{name}/{file}")
                    self._on_sending([])
        except LeaseLost:
            raise
        except RemoteError as error:
            if not self._pruning_has_failed:
                self._console.warn(f"The store keeps more than checkpoint.upload_keep={keep} for now. {error}")
            self._pruning_has_failed = True

    def _outdated(self, keep: int, files: Files) -> list[str]:
        """Return the store's folders that pruning may delete, with those of uploads that never finished.

        Checkpoints that the run folder still has stay, as do those that were set aside.
        """
        whole = uploaded(files)

        def read(step: int) -> Manifest | None:
            return read_uploaded_manifest(files, whole[step])

        matches = (re.match(rf"{CHECKPOINTS_DIR}/step-(\d+)(?=/)", name) for name in files)
        begun = {int(match[1]): match[0] for match in matches if match}
        unfinished = {step: name for step, name in begun.items() if step not in whole and step < max(whole, default=0)}
        outdated = {step: whole[step] for step in prunable(whole, keep, read)}
        outdated |= {step: name for step, name in unfinished.items() if f"{name}/{SET_ASIDE}" not in files}
        here = self._folder.saved_checkpoints()
        return [name for step, name in sorted(outdated.items()) if step not in here]
