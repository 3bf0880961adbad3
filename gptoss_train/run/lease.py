"""One job at a time writes to a run's upload. `writer.json` in the store names that job, and carries its heartbeat.

Stores have no locks, and a killed job cannot say that it has gone. So a new job takes over once the heartbeat has
stopped, and a job reads the file again before each write, in case it was only suspended or cut off.
"""

import contextlib
import json
import socket
import threading
import time
import uuid
from collections.abc import Callable
from dataclasses import asdict, dataclass

from gptoss_train.remote.filesystem import RemoteError, RemotePath
from gptoss_train.run.directory import RunDir
from gptoss_train.run.provenance import WRITER_FILE, Conflict, Provenance, require_known_format

HEARTBEAT_SECONDS = 10.0
SILENCE_SECONDS = 30.0  # without a heartbeat, after which a job counts as gone
_CLOCK_SKEW_SECONDS = 600  # a heartbeat older than this has stopped, by any host's clock
_SECONDS_TO_RELEASE = 5
_FORMAT_VERSION = 1


class LeaseLost(RemoteError):
    """Another job has written `writer.json`. Whether that job is still running is not yet known."""


@dataclass(frozen=True)
class _Writer:
    id: str
    host: str
    folder: str
    unix_time: float
    released: bool


class Lease:
    """One launch's right to write under a URL."""

    def __init__(self, remote: RemotePath, folder: RunDir, provenance: Provenance) -> None:
        self._remote, self._provenance = remote, provenance
        self._id = uuid.uuid4().hex
        self._folder = str(folder.path.absolute())
        self._closing = threading.Event()
        self._heart: threading.Thread | None = None
        self.held = False  # when the store was last asked

    def wait_until_free(self, report: Callable[[str], None]) -> None:
        """Return if no other job writes to the store, and raise `Conflict` if one does."""
        first = _read(self._remote)
        if first is None or self._is_known_to_have_ended(first):
            return
        report(f"Waiting {SILENCE_SECONDS:.0f} s to see whether the job on {first.host} still uploads to this URL.")
        deadline = time.monotonic() + SILENCE_SECONDS
        while time.monotonic() < deadline:
            time.sleep(HEARTBEAT_SECONDS / 10)
            writer = _read(self._remote)
            if writer is None or writer.released:
                return
            if writer != first:
                raise Conflict(
                    f"Another job is uploading to checkpoint.upload={self._remote.url}, from {writer.folder} on "
                    f"{writer.host}. Wait for that job or stop it, or give this run a URL of its own."
                )

    def try_out(self) -> None:
        """Prove that a free store can be written, and spare this launch a second wait for a job that was killed."""
        self._write(self._remote, released=True)

    def take(self) -> None:
        """Become the writer of a free store, until `release`."""
        self._provenance.note_writer(self._id)
        self._write(self._remote, released=False)
        self.held = True
        if self._heart is None:
            self._heart = threading.Thread(target=self._beat, name="upload-heartbeat", daemon=True)
            self._heart.start()

    def is_held(self) -> bool:
        """Ask the store whether this job is still its writer."""
        return self.held and self._confirm(self._remote)

    def require(self) -> None:
        """Raise `LeaseLost` unless this job is still the store's writer."""
        if not self.is_held():
            raise LeaseLost("Another job has begun to use that URL.")

    def release(self) -> None:
        """Let the next job begin without a wait, if the store answers within a few seconds."""
        self._closing.set()
        if self._heart:
            self._heart.join(_SECONDS_TO_RELEASE)

    def _is_known_to_have_ended(self, writer: _Writer) -> bool:
        # The folder's lock proves that its earlier launch has ended. A copy of the folder has another path.
        is_from_this_folder = writer.id == self._provenance.writer and writer.folder == self._folder
        return writer.released or is_from_this_folder or time.time() - writer.unix_time > _CLOCK_SKEW_SECONDS

    def _beat(self) -> None:
        remote = None
        is_last = False
        while not is_last:
            is_last = self._closing.wait(HEARTBEAT_SECONDS)
            with contextlib.suppress(RemoteError):  # the upload reports a store that fails
                remote = remote or RemotePath(self._remote.url, patient=False)  # FTP needs a connection for each thread
                if self.held and self._confirm(remote):
                    self._write(remote, released=is_last)

    def _confirm(self, remote: RemotePath) -> bool:
        writer = _read(remote)
        self.held = writer is not None and writer.id == self._id
        return self.held

    def _write(self, remote: RemotePath, released: bool) -> None:
        writer = _Writer(self._id, socket.gethostname(), self._folder, time.time(), released)
        remote.write(WRITER_FILE, json.dumps({"format_version": _FORMAT_VERSION, **asdict(writer)}).encode())


def _read(remote: RemotePath) -> _Writer | None:
    """Return the store's writer, or None if it names none. Earlier releases named none."""
    try:
        fields = json.loads(remote.content(WRITER_FILE) or b"")
        require_known_format(f"{remote.url}/{WRITER_FILE}", fields.pop("format_version"), _FORMAT_VERSION)
        return _Writer(**fields)
    except (ValueError, KeyError, TypeError, AttributeError):
        return None
