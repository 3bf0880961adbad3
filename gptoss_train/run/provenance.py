"""The one rule for whether a run folder may write to an upload: it must know the newest checkpoint there.

A folder knows the checkpoints that it has saved or restored. If it knows the store's newest, then all that the store
holds is the folder's own past. If not, another job has been there since, and its work must stay as it is.
"""

import contextlib
import hashlib
import json
import re
from typing import BinaryIO

from gptoss_train.checkpoint.manifest import MANIFEST_FILE, CheckpointDamaged, Manifest
from gptoss_train.files import write_atomically
from gptoss_train.remote.filesystem import RemoteError, RemoteFile
from gptoss_train.run.directory import CHECKPOINTS_DIR, LAST_UPLOAD_FILE, RunDir, checkpoint_name
from gptoss_train.run.download import Files, uploaded

WRITER_FILE = "writer.json"  # in the store
UPLOADS_FILE = "uploads.json"  # in the run folder
_FORMAT_VERSION = 1


class Conflict(RemoteError):
    """The store holds work that this job did not do, or another job is writing to it."""


class Provenance:
    """What a run folder knows of its upload. It is kept in the folder's `uploads.json`."""

    def __init__(self, folder: RunDir, url: str) -> None:
        self._folder, self._url = folder, url
        self._path = folder.path / UPLOADS_FILE
        stored = self._load()
        self.is_recorded = bool(stored)  # earlier releases kept no such file
        self.writer: str | None = stored.get("writer")  # the id under which the folder's last launch uploaded
        self._known: set[str] = set(stored.get("manifests", ()))  # as digests
        self._versions: dict[str, str] = stored.get("versions", {})
        self._digests: dict[RemoteFile, str] = {}

    def require_ours(self, files: Files) -> None:
        """Raise `Conflict` unless the folder may write to a store that holds `files`."""
        self.require_a_run(files)
        self.require_same_run(files)
        if (step := self.newest_by_others(files)) is not None:
            raise Conflict(
                f"Another job has uploaded step {step} of this run to checkpoint.upload={self._url}, and "
                f"{self._folder.path} has not followed it. To go on from the upload, choose an empty run.dir. To go on "
                "from this folder, give it a URL of its own."
            )

    def require_a_run(self, files: Files) -> None:
        """Raise `Conflict` if an upload would replace files that are no run's."""
        if uploaded(files) or WRITER_FILE in files or stored_id(files.get(self._folder.identity.name)):
            return
        records = {LAST_UPLOAD_FILE, *(path.name for path in self._folder.records)}
        for name in files:
            if name in records or re.match(rf"{CHECKPOINTS_DIR}/step-\d+/", name):
                raise Conflict(
                    f"checkpoint.upload={self._url} is not a run's upload, and its {name} would be lost. "
                    "Choose another URL."
                )

    def require_same_run(self, files: Files) -> None:
        """Raise `Conflict` if the store's checkpoints are those of another run."""
        steps = uploaded(files)
        if not steps or (run_id := stored_id(files.get(self._folder.identity.name))) == self._folder.run_id():
            return
        if run_id is None:
            is_ours = any(self.knows(step, files) for step in steps)
        else:  # the folder may have got a new id; equal checkpoints prove nothing, as equal settings give those too
            is_ours = any(self.digest(manifest_of(step, files)) in self._known for step in steps)
        if not is_ours:
            raise Conflict(
                f"checkpoint.upload={self._url} belongs to another run than the one in {self._folder.path}. "
                "Choose another URL, or an empty run.dir to resume the run that is there."
            )

    def newest_by_others(self, files: Files) -> int | None:
        """Return the step of the store's newest checkpoint, unless the folder knows it."""
        for step in reversed(uploaded(files)):
            if self.knows(step, files):
                return None
            if not is_garbled(manifest_of(step, files)):
                return step
        return None

    def knows(self, step: int, files: Files) -> bool:
        """Return whether the folder has saved or restored the store's checkpoint of that step."""
        digest = self.digest(manifest_of(step, files))
        if digest in self._known:
            return True
        copies = self._folder.checkpoints.glob(
            f"{checkpoint_name(step)}*/{MANIFEST_FILE}"
        )  # also those that were set aside
        if any(_digest(path.read_bytes()) == digest for path in copies):
            return True
        return not self.is_recorded and self._has_logged(step, files)

    def has_uploaded(self, manifest: bytes) -> bool:
        """Return whether a store has had the checkpoint with this manifest."""
        return _digest(manifest) in self._known

    def is_copy_of(self, stored: RemoteFile, manifest: bytes) -> bool:
        """Return whether a manifest in the store has these bytes."""
        return self.digest(stored) == _digest(manifest)

    def digest(self, stored: RemoteFile) -> str:
        """Return the digest of a manifest in the store, which is read once for each of its versions."""
        if stored not in self._digests or not stored.version:
            self._digests[stored] = _digest(stored.read())
        return self._digests[stored]

    def adopt(self, step: int, files: Files) -> None:
        """Record that the store's checkpoint of that step is part of the folder's past."""
        if (digest := self.digest(manifest_of(step, files))) not in self._known:
            self._known.add(digest)
            self.save()

    def note_sending(self, manifest: bytes) -> None:
        """Record a checkpoint before it reaches the store, so that no kill leaves one there that is unknown."""
        self._known.add(_digest(manifest))
        self._versions.pop(self._key(manifest), None)
        self.save()

    def note_writer(self, writer: str) -> None:
        self.writer = writer
        self.save()

    def is_untouched(self, manifest: bytes, stored: list[RemoteFile]) -> bool:
        """Return whether a checkpoint's files in the store have the versions that they had when first seen."""
        versions = _digest(json.dumps(sorted(file.version for file in stored)).encode())
        if self._key(manifest) not in self._versions:
            self._known.add(_digest(manifest))
            self._versions[self._key(manifest)] = versions
            self.save()
        return self._versions[self._key(manifest)] == versions

    def save(self) -> None:
        content = {"writer": self.writer, "manifests": sorted(self._known), "versions": self._versions}
        with contextlib.suppress(OSError):  # a full disk must not hold up the upload, and the next save tries again
            write_atomically(self._path, json.dumps({"format_version": _FORMAT_VERSION, **content}))
        self.is_recorded = True

    def _load(self) -> dict:
        try:
            stored = json.loads(self._path.read_bytes())
            require_known_format(str(self._path), stored["format_version"], _FORMAT_VERSION)
        except (FileNotFoundError, ValueError, KeyError, TypeError):
            return {}
        return stored

    def _key(self, manifest: bytes) -> str:
        return _digest(self._url.encode() + manifest)  # a copy under another URL has versions of its own

    def _has_logged(self, step: int, files: Files) -> bool:
        """Return whether both journals have the same row for that step. Its timings tell any two launches apart."""
        stored, own = files.get(self._folder.metrics.name), self._folder.metrics
        if stored is None or not own.exists():
            return False
        with own.open("rb") as own_lines, stored.open() as stored_lines:
            row = _row_of(step, own_lines)
            return row is not None and row == _row_of(step, stored_lines)


def standing(files: Files, folder: RunDir) -> list[int]:
    """Return the steps of the store's checkpoints that the folder has not undone, oldest first."""
    undone = folder.undone()
    return [step for step in uploaded(files) if all(step < first for first in undone)]


def manifest_of(step: int, files: Files) -> RemoteFile:
    return files[f"{uploaded(files)[step]}/{MANIFEST_FILE}"]


def is_garbled(manifest: RemoteFile) -> bool:
    """Return whether a manifest fails its checksum, so that its checkpoint is of no use to anyone."""
    try:
        Manifest.parse(manifest.read(), manifest.name)
    except CheckpointDamaged:
        return True
    return False


def stored_id(identity: RemoteFile | None) -> str | None:
    """Return the run's id from the store's `run.json`, or None if that is missing or unreadable."""
    try:
        return json.loads(identity.read())["id"] if identity else None
    except (ValueError, KeyError, TypeError):
        return None


def require_known_format(name: str, version: int, newest: int) -> None:
    if version > newest:
        raise Conflict(
            f"{name} has format {version}, and this release reads formats up to {newest}. Upgrade gptoss_train."
        )


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:24]


def _row_of(step: int, lines: BinaryIO) -> bytes | None:
    start = f'{{"step": {step},'.encode()
    return next((line for line in lines if line.startswith(start)), None)
