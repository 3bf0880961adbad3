"""The background thread of rank 0 that keeps a run's copy under `checkpoint.upload` up to date.

Training never waits for it, and no failure of the object store ends training: the thread warns and tries again. Only
when training is over do the ranks wait for what is left, and only for as long as that makes progress.
"""

import contextlib
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from gptoss_train.config.train import CheckpointConfig
from gptoss_train.distributed.peers import Peers
from gptoss_train.errors import AllRanksError
from gptoss_train.remote.filesystem import RemoteError, StoreUnreachable
from gptoss_train.remote.retry import backoff_seconds
from gptoss_train.run.directory import RunDir
from gptoss_train.run.mirror import Mirror
from gptoss_train.run.ownership import LeaseLost, UploadConflict
from gptoss_train.terminal import get_logger

logger = get_logger(__name__)

# Once training is over, a store that fails or is silent for this long is given up on.
FINAL_TIMEOUT_SECONDS = 45.0

_POLL_SECONDS = 0.5
_PAUSE_AFTER_LASTING_ERROR_SECONDS = 60.0
_SECONDS_BETWEEN_WARNINGS = 1800.0
_ALERT_TITLE = "An upload failed"

# A store's client may report no progress until it has sent this much of a file, which takes a while on a slow link.
_UNREPORTED_BYTES = 2**29
_SLOWEST_BYTES_PER_SECOND = 2**17


@dataclass
class UploadOutcome:
    """How the upload ended. It is the same on every rank."""

    failure: str | None = None  # a message that says what the store lacks, why, and what to do


@contextlib.contextmanager
def upload_in_background(
    config: CheckpointConfig,
    run_dir: RunDir,
    peers: Peers,
    info: Callable[[str], None],
    on_conflict: Callable[[], None],
) -> Iterator[UploadOutcome]:
    """Upload the run for as long as the context lasts, and then wait for the upload to finish. Collective.

    The outcome that it yields is filled in once the context has ended. `on_conflict` is called from the upload's thread
    if the store turns out to be another job's, and should make the run stop.
    """
    outcome = UploadOutcome()
    if config.upload is None:
        yield outcome
        return
    uploader = None
    if peers.rank == 0:
        uploader = _Uploader(config.upload, config.upload_keep, run_dir, info, on_conflict)

    def finish() -> str | None:
        return peers.run_and_broadcast(lambda: uploader.finish() if uploader else None)

    try:
        yield outcome
    except Exception as error:
        # If only this rank has failed, the others must learn of that at once, and cannot join a wait.
        all_ranks_failed = isinstance(error, AllRanksError) or peers.size == 1
        failure = finish() if all_ranks_failed else None
        if failure:
            logger.warning(failure, extra={"title": _ALERT_TITLE})
        raise
    else:
        outcome.failure = finish()
    finally:
        if uploader:
            uploader.close()


class _Uploader:
    """The thread that calls `Mirror.sync` whenever the store is behind. Creating the object starts it."""

    def __init__(
        self,
        url: str,
        keep: int | None,
        run_dir: RunDir,
        info: Callable[[str], None],
        on_conflict: Callable[[], None],
    ) -> None:
        self._url = url
        self._run_dir = run_dir
        self._info = info
        self._on_conflict = on_conflict
        self._mirror = Mirror(url, keep, run_dir, info, self._extend_deadline)

        self._training_is_over = threading.Event()
        self._deadline = 0.0
        self._is_complete = False
        self._conflict: UploadConflict | None = None
        self._last_error = "The store does not answer."
        self._failures_in_a_row = 0
        self._next_warning_times: dict[type, float] = {}

        # These tell whether the retries after training get anywhere: the count of files that had been sent at the last
        # failure, and the time of the failure at which that count last rose.
        self._files_sent = -1
        self._files_sent_time = 0.0

        self._thread = threading.Thread(target=self._run, name="upload", daemon=True)
        self._thread.start()

    def finish(self) -> str | None:
        """Wait for the rest of the upload. Returns what went wrong, or None if the store has all of the run."""
        self._deadline = max(self._deadline, time.monotonic() + FINAL_TIMEOUT_SECONDS)
        self._training_is_over.set()
        self._thread.join(1)
        if self._thread.is_alive() and self._mirror.pending_checkpoints():
            self._info(f"Waiting for the upload to {self._url}.")
        while self._thread.is_alive() and time.monotonic() < self._deadline:
            self._thread.join(_POLL_SECONDS)
        if self._is_complete:
            return None

        pending = self._mirror.pending_checkpoints()
        missing = pending[-1] if pending else f"The last state of the journals in {self._run_dir.path}"
        if self._conflict:
            return f"{missing} was not uploaded. {self._conflict}"
        return (
            f"{missing} was not uploaded to {self._url}. {self._last_error} "
            f"Keep {self._run_dir.path}. Once that is mended, the same command uploads what is missing."
        )

    def close(self) -> None:
        """Make the thread end, without waiting for it."""
        self._mirror.close()
        self._training_is_over.set()

    def _extend_deadline(self, sizes_in_flight: list[int]) -> None:
        """Move the deadline of `finish` to when the files in flight must show progress again, even on a slow link."""
        unreported_bytes = sum(min(size, _UNREPORTED_BYTES) for size in sizes_in_flight)
        self._deadline = time.monotonic() + FINAL_TIMEOUT_SECONDS + unreported_bytes / _SLOWEST_BYTES_PER_SECOND

    def _run(self) -> None:
        """Sync whenever the store is behind, and once more when training is over. This is the thread's body."""
        while not self._mirror.is_closed:
            is_final = self._training_is_over.is_set()
            try:
                if is_final or self._mirror.is_behind:
                    self._mirror.sync()
            except UploadConflict as conflict:
                # The run is stopped, since none of its further checkpoints could be uploaded.
                self._conflict = conflict
                self._on_conflict()
                return
            except Exception as error:  # No failure of the store may end training.
                if not self._pause_after_failure(error, is_final):
                    return
                continue

            self._failures_in_a_row = 0
            if is_final:
                self._is_complete = True
                return
            self._training_is_over.wait(_POLL_SECONDS)

    def _pause_after_failure(self, error: Exception, is_final: bool) -> bool:
        """Record a failure, warn of it, and wait before the next attempt. Returns False if there is to be none."""
        self._failures_in_a_row += 1
        self._last_error = str(error) if isinstance(error, RemoteError) else f"{error!r}."

        # A file is missing if the run has pruned its checkpoint in the meantime.
        is_harmless = isinstance(error, LeaseLost | FileNotFoundError)
        is_transient = is_harmless or isinstance(error, StoreUnreachable)
        if self._mirror.is_closed:
            return False
        if is_final and (not is_transient or self._seconds_without_new_file() >= FINAL_TIMEOUT_SECONDS):
            return False

        if self._failures_in_a_row > 1 or not is_harmless:
            self._warn_rate_limited(type(error))
        pause = backoff_seconds(self._failures_in_a_row) if is_transient else _PAUSE_AFTER_LASTING_ERROR_SECONDS
        self._training_is_over.wait(pause)
        if is_final:
            time.sleep(_POLL_SECONDS)  # The wait above returns at once when training is over.
        return True

    def _seconds_without_new_file(self) -> float:
        """Return for how long the attempts have been failing without any further file reaching the store."""
        now = time.monotonic()
        if self._mirror.files_sent != self._files_sent:
            self._files_sent = self._mirror.files_sent
            self._files_sent_time = now
        return now - self._files_sent_time

    def _warn_rate_limited(self, error_type: type) -> None:
        """Warn of the last error, unless there has recently been a warning for one of its type."""
        now = time.monotonic()
        if now < self._next_warning_times.get(error_type, now):
            return
        self._next_warning_times[error_type] = now + _SECONDS_BETWEEN_WARNINGS
        logger.warning(
            f"The upload to {self._url} failed, and will be tried again. {self._last_error}",
            extra={"title": _ALERT_TITLE},
        )
