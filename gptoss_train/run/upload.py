"""`checkpoint.upload`: a thread of rank 0 that keeps the store's copy up to date. Training never waits for it."""

import contextlib
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass

from gptoss_train.config.train import CheckpointConfig
from gptoss_train.distributed.peers import Peers
from gptoss_train.errors import AllRanksError
from gptoss_train.metrics.console import Console
from gptoss_train.remote.filesystem import RemoteError, StoreUnreachable
from gptoss_train.remote.retry import backoff_seconds
from gptoss_train.resilience.signals import StopRequests
from gptoss_train.run.directory import RunDir
from gptoss_train.run.lease import LeaseLost
from gptoss_train.run.mirror import Mirror
from gptoss_train.run.provenance import Conflict

POLL_SECONDS = 0.5
LAST_PATIENCE_SECONDS = 45.0  # with a store that fails or is silent, once training is over
_REFUSED_PAUSE_SECONDS, _SECONDS_BETWEEN_WARNINGS = 60.0, 1800.0
# A client tells nothing of a file until this much of it has gone, which takes a while on the slowest link.
_UNTOLD_BYTES, _SLOWEST_BYTES_PER_SECOND = 2**29, 2**17


@dataclass
class Upload:
    """How the upload ended. It is the same on every rank."""

    failure: str | None = None  # what the store lacks, why, and the way out


@contextlib.contextmanager
def uploading(
    config: CheckpointConfig, folder: RunDir, peers: Peers, console: Console, stop: StopRequests
) -> Iterator[Upload]:
    """Upload in the background. At its end all ranks wait for what is left, as long as that moves.

    If the store turns out to be another job's, the run is asked to `stop`.
    """
    upload = Upload()
    if config.upload is None:
        yield upload
        return
    uploader = _Uploader(config, folder, console, stop) if peers.rank == 0 else None

    def finish() -> str | None:
        return peers.run_and_broadcast(lambda: uploader.finish() if uploader else None)

    try:
        yield upload
    except Exception as error:
        can_wait = isinstance(error, AllRanksError) or peers.size == 1  # or else the other ranks must learn of it now
        if can_wait and (failure := finish()):
            console.alert("An upload failed", failure)
        raise
    else:
        upload.failure = finish()
    finally:
        if uploader:
            uploader.abandon()


class _Uploader:
    def __init__(self, config: CheckpointConfig, folder: RunDir, console: Console, stop: StopRequests) -> None:
        self._url, self._folder, self._console, self._stop = config.upload, folder, console, stop
        self._mirror = Mirror(str(config.upload), config.upload_keep, folder, console, self._on_sending)
        self._ending = threading.Event()
        self._deadline = 0.0
        self._fault = "The store does not answer."
        self._conflict: Conflict | None = None
        self._is_complete = False
        self._thread = threading.Thread(target=self._serve, name="upload", daemon=True)
        self._thread.start()

    def finish(self) -> str | None:
        """Wait for the rest of the upload. Returns what went wrong, unless the store has all of the run."""
        self._deadline = max(self._deadline, time.monotonic() + LAST_PATIENCE_SECONDS)
        self._ending.set()
        self._thread.join(1)
        if self._thread.is_alive() and self._mirror.waiting():
            self._console.info(f"Waiting for the upload to {self._url}.")
        while self._thread.is_alive() and time.monotonic() < self._deadline:
            self._thread.join(POLL_SECONDS)
        if self._is_complete:
            return None
        left = self._mirror.waiting()
        missing = left[-1] if left else f"The last state of the journals in {self._folder.path}"
        if self._conflict:
            return f"{missing} was not uploaded. {self._conflict}"
        return (
            f"{missing} was not uploaded to {self._url}. {self._fault} "
            f"Keep {self._folder.path}. Once that is mended, the same command uploads what is missing."
        )

    def abandon(self) -> None:
        self._mirror.close()
        self._ending.set()

    def _on_sending(self, sizes: list[int]) -> None:
        untold = sum(min(size, _UNTOLD_BYTES) for size in sizes)  # the files share the link
        self._deadline = time.monotonic() + LAST_PATIENCE_SECONDS + untold / _SLOWEST_BYTES_PER_SECOND

    def _serve(self) -> None:
        failures, warned = 0, dict[type, float]()
        sent, moved_at = -1, 0.0  # whole files, and when their number last rose since the end of training
        while not self._mirror.closed:
            last = self._ending.is_set()
            try:
                if last or self._mirror.is_behind:
                    self._mirror.catch_up()
            except Conflict as conflict:  # to go on would be to train for a store that will never take the result
                self._conflict = conflict
                self._stop.upload_conflict = True
                return
            except Exception as error:  # no failure of the store may end training
                failures, now = failures + 1, time.monotonic()
                is_no_fault = isinstance(error, LeaseLost | FileNotFoundError)  # the latter: pruned in the meantime
                passing = is_no_fault or isinstance(error, StoreUnreachable)
                self._fault = str(error) if isinstance(error, RemoteError) else f"{error!r}."
                if last and sent != self._mirror.files_sent:
                    sent, moved_at = self._mirror.files_sent, now
                if self._mirror.closed or (last and (not passing or now - moved_at >= LAST_PATIENCE_SECONDS)):
                    return
                if now >= warned.get(type(error), now) and (failures > 1 or not is_no_fault):
                    warned[type(error)] = now + _SECONDS_BETWEEN_WARNINGS
                    text = f"The upload to {self._url} failed, and will be tried again. {self._fault}"
                    self._console.alert("An upload failed", text)
                self._ending.wait(backoff_seconds(failures) if passing else _REFUSED_PAUSE_SECONDS)
                time.sleep(POLL_SECONDS * last)
            else:
                failures = 0
                if last:
                    self._is_complete = True
                    return
                self._ending.wait(POLL_SECONDS)
