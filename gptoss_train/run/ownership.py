"""The two rules for who may write to a run's remote copy, so that no job ever replaces another job's work.

The remote copy is called the run's "upload", and "the store" is the place that holds it: the URL `checkpoint.upload`.

A run folder may write only if it knows the newest checkpoint in the store. It "knows" the checkpoints that it has
saved or restored. If it knows the newest, then all that the store holds is the folder's own past. If not, another job
has been there since. `UploadHistory` keeps that knowledge.

Only one job may write at a time. `writer.json` in the store names that job, and carries its heartbeat. Stores have no
locks, and a killed job cannot say that it has gone. So a new job takes over once the heartbeat has stopped, and a job
reads the file again before each write, in case it was only suspended or cut off. `Lease` does that.
"""

import contextlib
import hashlib
import json
import re
import socket
import threading
import time
import uuid
from collections.abc import Callable
from dataclasses import asdict, dataclass
from typing import Any, BinaryIO

from gptoss_train.checkpoint.manifest import MANIFEST_FILE, CheckpointDamaged, Manifest
from gptoss_train.files import write_atomically
from gptoss_train.remote.filesystem import RemoteError, RemoteFile, RemotePath
from gptoss_train.run.directory import (
    CHECKPOINTS_DIR,
    IDENTITY_FILE,
    LAST_UPLOAD_FILE,
    METRICS_FILE,
    RECORD_FILES,
    WRITER_FILE,
    RunDir,
    checkpoint_name,
)
from gptoss_train.run.download import Listing, uploaded_checkpoints

HEARTBEAT_SECONDS = 10.0

# A job whose heartbeat has not changed for this long counts as gone.
SILENCE_SECONDS = 30.0

# A heartbeat that is older than this has stopped, however much the hosts' clocks differ.
_MAX_CLOCK_SKEW_SECONDS = 600

_RELEASE_TIMEOUT_SECONDS = 5
_DAMAGED_VERSION = "damaged"
_UPLOADS_FORMAT_VERSION = 1
_WRITER_FORMAT_VERSION = 1


class UploadConflict(RemoteError):
    """The store holds work that this job did not do, or another job is writing to it."""


class LeaseLost(RemoteError):
    """Another job has written `writer.json`. Whether that job is still running is not yet known."""

    def __init__(self, message: str = "Another job has begun to use that URL.") -> None:
        super().__init__(message)


class UploadHistory:
    """The record of which uploaded checkpoints a run folder has saved or restored, kept in its `uploads.json`.

    A checkpoint is identified by a digest of its manifest, which holds the checksums of all its other files.

    Attributes:
        is_recorded: Whether the folder has that file. Earlier releases did not write it.
        writer_id: The id under which the folder's last launch held the lease.
    """

    def __init__(self, run_dir: RunDir, url: str) -> None:
        self._run_dir = run_dir
        self._url = url
        stored = self._load()
        self.is_recorded = bool(stored)
        self.writer_id: str | None = stored.get("writer")
        self._known_digests: set[str] = set(stored.get("manifests", ()))
        # For each uploaded checkpoint, a digest of its files' versions in the store, which change with the content.
        # Each file of frozen weights has its version here too.
        self._file_versions: dict[str, str] = stored.get("versions", {})
        self._digest_cache: dict[RemoteFile, str] = {}

    def check_may_write(self, files: Listing) -> None:
        """Raise `UploadConflict` unless the folder may write to a store that holds `files`."""
        self.check_is_an_upload(files)
        self.check_same_run(files)
        step = self.find_foreign_newest(files)
        if step is not None:
            raise UploadConflict(
                f"Another job has uploaded step {step} of this run to checkpoint.upload={self._url}, and "
                f"{self._run_dir.path} has not followed it. To go on from the upload, choose an empty run.dir. "
                "To go on from this folder, give it a URL of its own."
            )

    def check_is_an_upload(self, files: Listing) -> None:
        """Raise `UploadConflict` if uploading would replace files that no run has put there."""
        if uploaded_checkpoints(files) or WRITER_FILE in files or read_uploaded_run_id(files):
            return
        for name in files:
            is_record = name == LAST_UPLOAD_FILE or name in RECORD_FILES
            if is_record or re.match(rf"{CHECKPOINTS_DIR}/step-\d+/", name):
                raise UploadConflict(
                    f"checkpoint.upload={self._url} is not a run's upload, and its {name} would be lost. "
                    "Choose another URL."
                )

    def check_same_run(self, files: Listing) -> None:
        """Raise `UploadConflict` if the store's checkpoints are those of another run."""
        steps = uploaded_checkpoints(files)
        if not steps:
            return
        run_id = read_uploaded_run_id(files)
        if run_id == self._run_dir.run_id():
            return

        if run_id is None:
            is_same_run = any(self.knows(step, files) for step in steps)
        else:
            # The folder may have got a new id. Only uploads.json counts then, and not the local checkpoints, since
            # another run with equal settings would have equal checkpoints too.
            digests = (self._step_digest(step, files) for step in steps)
            is_same_run = any(digest in self._known_digests for digest in digests)
        if not is_same_run:
            raise UploadConflict(
                f"checkpoint.upload={self._url} belongs to another run than the one in {self._run_dir.path}. "
                "Choose another URL, or an empty run.dir to resume the run that is there."
            )

    def find_foreign_newest(self, files: Listing) -> int | None:
        """Return the step of the store's newest usable checkpoint, unless the folder knows that checkpoint."""
        for step in reversed(uploaded_checkpoints(files)):
            if self.knows(step, files):
                return None
            if not is_manifest_damaged(uploaded_manifest_file(step, files)):
                return step
        return None

    def knows(self, step: int, files: Listing) -> bool:
        """Return whether the folder has saved or restored the store's checkpoint of that step."""
        digest = self._step_digest(step, files)
        if digest in self._known_digests:
            return True
        # The pattern also matches the checkpoints that were set aside.
        for path in self._run_dir.checkpoints.glob(f"{checkpoint_name(step)}*/{MANIFEST_FILE}"):
            if _digest(path.read_bytes()) == digest:
                return True
        return not self.is_recorded and self._has_same_metrics(step, files)

    def has_uploaded(self, manifest: bytes) -> bool:
        """Return whether the folder has ever sent the checkpoint with this manifest to a store, or found it in one."""
        return _digest(manifest) in self._known_digests

    def is_copy_of(self, uploaded: RemoteFile, manifest: bytes) -> bool:
        """Return whether a manifest in the store has these bytes."""
        return self._file_digest(uploaded) == _digest(manifest)

    def adopt(self, step: int, files: Listing) -> None:
        """Record the store's checkpoint of that step as this folder's own, so that `knows` accepts it from now on."""
        digest = self._step_digest(step, files)
        if digest not in self._known_digests:
            self._known_digests.add(digest)
            self.save()

    def record_sending(self, manifest: bytes) -> None:
        """Record a checkpoint before it reaches the store, so that no kill leaves an unknown one there."""
        self._known_digests.add(_digest(manifest))
        self._file_versions.pop(self._versions_key(manifest), None)
        self.save()

    def record_writer(self, writer_id: str) -> None:
        """Record the id under which this launch is about to take the lease."""
        self.writer_id = writer_id
        self.save()

    def is_untouched(self, manifest: bytes, uploaded: list[RemoteFile]) -> bool:
        """Return whether a checkpoint's files in the store still have the versions that they had when first seen.

        The first call for a checkpoint records those versions.
        """
        versions = sorted(file.version for file in uploaded)
        versions_digest = _digest(json.dumps(versions).encode())
        key = self._versions_key(manifest)
        if key not in self._file_versions:
            self._known_digests.add(_digest(manifest))
            self._file_versions[key] = versions_digest
            self.save()
        return self._file_versions[key] == versions_digest

    def list_untouched(self, uploaded: Listing) -> set[str]:
        """Return those of the store's files of frozen weights that have the version that they had when first seen."""
        keys = {name: self._versions_key(name.encode()) for name in uploaded}
        first_seen = {key: uploaded[name].version for name, key in keys.items() if key not in self._file_versions}
        if first_seen:
            self._file_versions |= first_seen
            self.save()
        return {name for name, key in keys.items() if self._file_versions[key] == uploaded[name].version}

    def record_damaged(self, name: str) -> None:
        """Record that the store's copy of a file of frozen weights fails its checksum."""
        self._file_versions[self._versions_key(name.encode())] = _DAMAGED_VERSION
        self.save()

    def record_replaced(self, names: list[str]) -> None:
        """Forget the versions of files of frozen weights that this job has sent."""
        for name in names:
            self._file_versions.pop(self._versions_key(name.encode()), None)
        self.save()

    def save(self) -> None:
        """Write `uploads.json`. A failure is ignored, since a full disk must not hold up the upload."""
        content = {
            "format_version": _UPLOADS_FORMAT_VERSION,
            "writer": self.writer_id,
            "manifests": sorted(self._known_digests),
            "versions": self._file_versions,
        }
        with contextlib.suppress(OSError):
            write_atomically(self._run_dir.uploads_file, json.dumps(content))
        self.is_recorded = True

    def _load(self) -> dict[str, Any]:
        path = self._run_dir.uploads_file
        try:
            stored = json.loads(path.read_bytes())
            _check_format(str(path), stored["format_version"], _UPLOADS_FORMAT_VERSION)
        except (FileNotFoundError, ValueError, KeyError, TypeError):
            return {}
        return stored

    def _step_digest(self, step: int, files: Listing) -> str:
        return self._file_digest(uploaded_manifest_file(step, files))

    def _file_digest(self, uploaded: RemoteFile) -> str:
        """Return the digest of a manifest in the store. It is read once for each version, if the store has versions."""
        if uploaded not in self._digest_cache or not uploaded.version:
            self._digest_cache[uploaded] = _digest(uploaded.read())
        return self._digest_cache[uploaded]

    def _versions_key(self, identity: bytes) -> str:
        # A copy of the checkpoint under another URL has versions of its own.
        return _digest(self._url.encode() + identity)

    def _has_same_metrics(self, step: int, files: Listing) -> bool:
        """Return whether both metrics.jsonl have the same line for a step. Its timings differ between any two jobs."""
        uploaded = files.get(METRICS_FILE)
        local = self._run_dir.metrics_file
        if uploaded is None or not local.exists():
            return False
        with local.open("rb") as local_lines, uploaded.open() as uploaded_lines:
            line = _find_step_line(step, local_lines)
            return line is not None and line == _find_step_line(step, uploaded_lines)


@dataclass(frozen=True)
class _Writer:
    """The content of `writer.json`."""

    id: str
    host: str
    folder: str
    unix_time: float  # of the last heartbeat
    released: bool


class Lease:
    """One job's exclusive right to write under a URL, kept in the store's `writer.json`.

    Attributes:
        was_held: Whether this job was the writer when the store was last asked. Unlike `is_held`, it makes no request.
    """

    def __init__(self, remote: RemotePath, run_dir: RunDir, history: UploadHistory) -> None:
        self._remote = remote
        self._history = history
        self._id = uuid.uuid4().hex
        self._folder = str(run_dir.path.absolute())
        self._releasing = threading.Event()
        self._heartbeat: threading.Thread | None = None
        self.was_held = False

    def wait_until_free(self, info: Callable[[str], None]) -> None:
        """Return once it is clear that no other job writes to the store. Raises `UploadConflict` if one does."""
        first_seen = _read_writer(self._remote)
        if first_seen is None or self._is_known_to_have_ended(first_seen):
            return

        info(f"Waiting {SILENCE_SECONDS:.0f} s to see whether the job on {first_seen.host} still uploads to this URL.")
        deadline = time.monotonic() + SILENCE_SECONDS
        while time.monotonic() < deadline:
            time.sleep(HEARTBEAT_SECONDS / 10)
            writer = _read_writer(self._remote)
            if writer is None or writer.released:
                return
            if writer != first_seen:
                raise UploadConflict(
                    f"Another job is uploading to checkpoint.upload={self._remote.url}, from {writer.folder} on "
                    f"{writer.host}. Wait for that job or stop it, or give this run a URL of its own."
                )

    def mark_free(self) -> None:
        """Write a released lease to a store that is free.

        That proves that the store can be written, and spares this launch a second wait for a job that was killed.
        """
        self._write(self._remote, released=True)

    def acquire(self) -> None:
        """Become the writer of a store that is free, and send heartbeats until `release`."""
        self._history.record_writer(self._id)
        self._write(self._remote, released=False)
        self.was_held = True
        if self._heartbeat is None:
            self._heartbeat = threading.Thread(target=self._send_heartbeats, name="upload-heartbeat", daemon=True)
            self._heartbeat.start()

    def is_held(self) -> bool:
        """Ask the store whether this job is still its writer."""
        return self._confirm(self._remote)

    def check_held(self) -> None:
        """Raise `LeaseLost` unless this job is still the store's writer."""
        if not self.is_held():
            raise LeaseLost

    def release(self) -> None:
        """Let the next job begin without a wait, if the store answers within a few seconds."""
        self._releasing.set()
        if self._heartbeat:
            self._heartbeat.join(_RELEASE_TIMEOUT_SECONDS)

    def _is_known_to_have_ended(self, writer: _Writer) -> bool:
        if writer.released:
            return True
        # This job holds the folder's lock, so the folder's previous job has ended. The path is compared because a
        # copy of the folder has the same id, and a lock of its own.
        if writer.id == self._history.writer_id and writer.folder == self._folder:
            return True
        return time.time() - writer.unix_time > _MAX_CLOCK_SKEW_SECONDS

    def _send_heartbeats(self) -> None:
        """Rewrite `writer.json` at intervals while the lease is held. The last write marks the lease as released."""
        remote = None
        is_last = False
        while not is_last:
            is_last = self._releasing.wait(HEARTBEAT_SECONDS)
            with contextlib.suppress(RemoteError):  # The upload's own thread reports a store that fails.
                if remote is None:  # FTP needs a connection for each thread.
                    remote = RemotePath(self._remote.url, retries=False)
                if self._confirm(remote):
                    self._write(remote, released=is_last)

    def _confirm(self, remote: RemotePath) -> bool:
        """Read `writer.json` again, unless the lease is already lost, and return whether it still names this job."""
        if not self.was_held:
            return False
        writer = _read_writer(remote)
        self.was_held = writer is not None and writer.id == self._id
        return self.was_held

    def _write(self, remote: RemotePath, released: bool) -> None:
        writer = _Writer(
            id=self._id,
            host=socket.gethostname(),
            folder=self._folder,
            unix_time=time.time(),
            released=released,
        )
        content = {"format_version": _WRITER_FORMAT_VERSION, **asdict(writer)}
        remote.write(WRITER_FILE, json.dumps(content).encode())


def list_valid_steps(files: Listing, run_dir: RunDir) -> list[int]:
    """Return the steps of the store's checkpoints, oldest first, without those that `RunDir.mark_undone` rules out."""
    marks = run_dir.undone_marks()
    steps = list(uploaded_checkpoints(files))
    if not marks:
        return steps
    return [step for step in steps if step < min(marks)]


def uploaded_manifest_file(step: int, files: Listing) -> RemoteFile:
    """Return the manifest of the store's checkpoint of that step."""
    folder = uploaded_checkpoints(files)[step]
    return files[f"{folder}/{MANIFEST_FILE}"]


def is_manifest_damaged(manifest: RemoteFile) -> bool:
    """Return whether an uploaded manifest fails its checksum, so that its checkpoint is of no use to any job."""
    try:
        Manifest.parse(manifest.read(), manifest.name)
    except CheckpointDamaged:
        return True
    return False


def read_uploaded_run_id(files: Listing) -> str | None:
    """Return the run's id from the store's `run.json`, or None if that file is missing or unreadable."""
    if IDENTITY_FILE not in files:
        return None
    try:
        return json.loads(files[IDENTITY_FILE].read())["id"]
    except (ValueError, KeyError, TypeError):
        return None


def _read_writer(remote: RemotePath) -> _Writer | None:
    """Read the store's `writer.json`. Returns None if it is unreadable or missing, as under earlier releases."""
    try:
        fields = json.loads(remote.content(WRITER_FILE) or b"")
        _check_format(f"{remote.url}/{WRITER_FILE}", fields.pop("format_version"), _WRITER_FORMAT_VERSION)
        return _Writer(**fields)
    except (ValueError, KeyError, TypeError, AttributeError):
        return None


def _check_format(name: str, version: int, newest: int) -> None:
    if version > newest:
        raise UploadConflict(
            f"{name} has format {version}, and this release reads formats up to {newest}. Upgrade gptoss_train."
        )


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:24]


def _find_step_line(step: int, lines: BinaryIO) -> bytes | None:
    """Return the line of a journal that records a step, without decoding the others."""
    prefix = f'{{"step": {step},'.encode()
    for line in lines:
        if line.startswith(prefix):
            return line
    return None
