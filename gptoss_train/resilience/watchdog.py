"""Ending the whole job, with the right message, when one rank fails or hangs.

The first rank that knows the cause writes it to a failure file in the run folder. The others learn of the failure when
a collective breaks. NCCL's collectives would rather wait, so each rank also has a thread that polls for the file. The
same thread watches for hangs: `hangs.py` has its decisions, and `heartbeat.py` how it finds the rank to blame.
"""

import contextlib
import os
import re
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from gptoss_train import terminal
from gptoss_train.config.parallelism import ParallelConfig
from gptoss_train.distributed.mesh import Mesh
from gptoss_train.errors import AllRanksError, RankFailedError, UserError, get_error_message, is_on_every_rank
from gptoss_train.launcher import TORCHRUN
from gptoss_train.resilience.hangs import POLLS_TO_RESPOND, HangState, Observation, diagnose, track_progress
from gptoss_train.resilience.heartbeat import Heartbeat
from gptoss_train.resilience.signals import StopRequests
from gptoss_train.terminal import get_logger

logger = get_logger(__name__)

_POLL_SECONDS = 1
# The main thread gets this long to meet the failure by itself, before its connections are broken.
_SECONDS_BEFORE_ABORT = 2
_BROKEN_CONNECTION = re.compile(r"gloo|NCCL|Timed out|Connection (closed|reset)")


@dataclass(frozen=True)
class TrainerActivity:
    """What the trainer is doing, as far as that decides how long a rank may stall."""

    is_training: bool = False  # It has taken a step.
    is_saving: bool = False


class Watchdog:
    """Watches one rank of a job from two background threads, and explains the exceptions of its main thread."""

    def __init__(
        self,
        logs: Path,
        mesh: Mesh,
        config: ParallelConfig,
        stop_requests: StopRequests,
        on_fatal: Callable[[str], None],
    ) -> None:
        """Agree with the other ranks on the names of this launch's files in the folder `logs`. Collective.

        Args:
            on_fatal: Called with the cause, on a background thread, when the job must end and the main thread may
                never find out. If it returns, the watchdog breaks off the collective in which the main thread waits.
        """
        self._mesh = mesh
        self._config = config
        self._stop_requests = stop_requests
        self._on_fatal = on_fatal
        self._launcher_pid = os.getppid()
        launch_id = mesh.peers.broadcast(f"{time.strftime('%Y%m%d-%H%M%S')}-{uuid.uuid4().hex[:6]}")
        self._failure_file = logs / f"failure-{launch_id}.txt"
        self._heartbeat = Heartbeat(logs, launch_id, mesh)

        # The main thread writes these.
        self._get_activity: Callable[[], TrainerActivity] = TrainerActivity
        self._forward_passes = 0
        self._is_raising = False
        self._main_thread_done = threading.Event()

        # The polling thread writes these.
        self._state = HangState()
        self._polls = 0
        self._polls_since_request = POLLS_TO_RESPOND
        self._beating_polls = 0

        # Any thread may set this, to end the background threads.
        self._polling_done = threading.Event()

    @contextlib.contextmanager
    def watch(self) -> Iterator[None]:
        """Run the background threads, and tell the other ranks of an exception that they do not know of."""
        for target in (self._watch_ranks, self._watch_disk):
            threading.Thread(target=target, name="watchdog", daemon=True).start()
        try:
            yield
        except BaseException as error:
            is_known_to_all = isinstance(error, AllRanksError) or is_on_every_rank(error)
            if is_known_to_all or self._main_thread_done.is_set():
                self.stop()
                raise
            self._is_raising = True
            if self._mesh.size == 1:
                raise
            if isinstance(error, Exception):
                raise self._explain(error) from error.__cause__
            # An interrupt or an exit stays what it is.
            self._write_failure(self._describe_error(error))
            raise
        else:
            self.stop()
        finally:
            self._polling_done.set()
            self._main_thread_done.set()

    def stop(self) -> None:
        """Stop watching, and remove this rank's files. Call it once the ranks need each other no more."""
        self._polling_done.set()
        with contextlib.suppress(OSError):
            self._heartbeat.remove()
            if self._state.wants_heartbeats:
                self._heartbeat.cancel_request()
        self._main_thread_done.set()

    @contextlib.contextmanager
    def follow(self, get_activity: Callable[[], TrainerActivity]) -> Iterator[None]:
        """Ask `get_activity` at each poll while the context lasts.

        The watchdog outlives a rollback, and must not keep the old trainer's model alive.
        """
        self._get_activity = get_activity
        try:
            yield
        finally:
            self._get_activity = TrainerActivity

    def record_forward_pass(self, *_: object) -> None:
        """Count a micro-batch as progress, since some layouts have no collective to show that a long step moves."""
        self._forward_passes += 1

    def poll(self) -> str | None:
        """Do one second's watching, and return why the job must end, if it must."""
        if self._mesh.rank_info.launcher == TORCHRUN and os.getppid() != self._launcher_pid:
            return "torchrun was killed. Its workers end too, so that they do not hold the run folder."

        collectives = self._mesh.collective_count()
        observation = self._observe(collectives)
        wanted_heartbeats = self._state.wants_heartbeats
        self._state = track_progress(self._state, observation, self._config)

        # On a full disk this fails, but the failure file may still be there.
        with contextlib.suppress(OSError):
            if self._state.wants_heartbeats:
                self._heartbeat.request()
            elif wanted_heartbeats:
                self._heartbeat.cancel_request()
            self._beat_if_requested(collectives)
        if self._failure_file.exists():
            return self._read_failure()

        have_ranks_responded = self._beating_polls > 0 and self._beating_polls % POLLS_TO_RESPOND == 0
        if self._state.wants_heartbeats and have_ranks_responded:
            return self._judge_heartbeats(observation)
        return None

    def _observe(self, collectives: int) -> Observation:
        """Take this poll's readings of the rank."""
        activity = self._get_activity()
        is_on_cpu = self._mesh.device.type == "cpu"
        return Observation(
            progress=collectives + self._forward_passes,
            is_training=activity.is_training,
            is_saving=activity.is_saving,
            is_signalled=self._stop_requests.signalled,
            is_raising=self._is_raising,
            cpu_seconds=time.process_time() if is_on_cpu else None,
        )

    def _beat_if_requested(self, collectives: int) -> None:
        """Send a heartbeat if any rank has asked for one lately, and otherwise remove the last one."""
        if self._heartbeat.is_requested():
            self._polls_since_request = 0
        else:
            self._polls_since_request += 1

        # A rank that moves on cancels the request, and a slower one makes it again. The heartbeats outlast that gap.
        if self._polls_since_request < POLLS_TO_RESPOND:
            self._beating_polls += 1
            self._heartbeat.beat(collectives)
            return
        self._beating_polls = 0
        # After a failure the stacks stay, for the user to read.
        if not self._failure_file.exists():
            self._heartbeat.remove()

    def _judge_heartbeats(self, observation: Observation) -> str | None:
        """Warn of a hang, or return the message with which it ends the job."""
        missing = self._heartbeat.find_missing_ranks()
        self._state, hang = diagnose(
            self._state,
            observation,
            missing,
            self._config,
            rank=self._mesh.rank,
            world_size=self._mesh.size,
        )
        if hang is None:
            return None

        cause = self._heartbeat.describe(missing)
        limit = f"parallel.{hang.setting}={hang.limit_minutes:g}"
        if not hang.is_fatal:
            text = f"For {hang.seconds} s now, {cause}."
            if hang.is_limited:
                text += f" The job ends after {limit}."
            logger.warning(text, extra={"title": "The run is held up", "any_rank": True})
            return None

        message = f"After {limit}, {cause}"
        if not self._write_failure(message):
            return self._read_failure()
        if not self._mesh.rank_info.is_node_reporter:
            # The rank that reports for this node may be the unresponsive one.
            terminal.write_error(message)
        return message

    def _watch_ranks(self) -> None:
        """Poll until the job is over. This is the first background thread."""
        while not self._polling_done.wait(_POLL_SECONDS):
            message = None
            # A kind of process group that the user's script has made may raise a RuntimeError.
            with contextlib.suppress(OSError, RuntimeError):
                message = self.poll()
            self._polls += 1
            if message and not self._is_raising and not self._polling_done.is_set():
                self._end_job(message)

    def _watch_disk(self) -> None:
        """End the job if the polls stop, as they do when the disk stalls. This is the second background thread."""
        limit_seconds = max(2 * POLLS_TO_RESPOND, 60 * self._config.timeout_minutes)
        last_polls = -1
        stuck_seconds = 0
        while not self._polling_done.wait(_POLL_SECONDS):
            polls = self._polls
            stuck_seconds = stuck_seconds + 1 if polls == last_polls else 0
            last_polls = polls
            if stuck_seconds >= limit_seconds:
                run_folder = self._failure_file.parents[1]
                name = self._mesh.describe_rank(self._mesh.rank)
                self._end_job(
                    f"The disk of {run_folder} has stalled: {name} has had no answer from it for {stuck_seconds} s "
                    "(parallel.timeout_minutes). Finished checkpoints are whole."
                )

    def _end_job(self, message: str) -> None:
        """Call `on_fatal`. If the process lives on, break off the collective in which the main thread waits."""
        self._polling_done.set()
        self._on_fatal(message)
        if self._mesh.size > 1 and not self._main_thread_done.wait(_SECONDS_BEFORE_ABORT):
            self._mesh.abort()

    def _explain(self, error: Exception) -> Exception:
        """Publish the cause of the main thread's exception, and return the exception to raise in its place."""
        culprit = None
        if isinstance(error, RuntimeError) and _BROKEN_CONNECTION.search(str(error)):
            culprit = self._find_culprit()
        message = culprit or self._describe_error(error)

        if not self._write_failure(message):
            return RankFailedError(self._read_failure())
        if culprit or isinstance(error, UserError):
            return UserError(message)
        error.add_note(f"error: {message}")
        return error

    def _describe_error(self, error: BaseException) -> str:
        """Say which rank has failed and why, for the other ranks to show."""
        rank = self._mesh.rank
        cause = get_error_message(error) if isinstance(error, UserError) else repr(error)
        return f"rank {rank} failed: {cause} (host {self._mesh.hosts[rank]})"

    def _find_culprit(self) -> str | None:
        """Name the ranks that broke a collective. Returns None if they cannot be told, or one has reported itself."""
        with contextlib.suppress(OSError):
            for _ in range(POLLS_TO_RESPOND):
                if self._failure_file.exists():
                    return None
                self._heartbeat.request()
                time.sleep(_POLL_SECONDS)
            missing = self._heartbeat.find_missing_ranks()
            do_others_lag = missing.lagging and self._mesh.rank not in missing.lagging
            if missing.unresponsive or do_others_lag:
                return self._heartbeat.describe(missing)
        return None

    def _write_failure(self, message: str) -> bool:
        """Create the failure file, and return whether this rank is the first to report a failure."""
        try:
            self._failure_file.parent.mkdir(exist_ok=True)
            with self._failure_file.open("x", encoding="utf-8", errors="backslashreplace") as file:
                file.write(terminal.sanitize(message))
        except FileExistsError:
            return False
        except OSError:
            # The other ranks then report a broken connection.
            pass
        return True

    def _read_failure(self) -> str:
        """Return the cause that the first rank to fail has written."""
        # Its writer may only just have created the file.
        time.sleep(0.2)
        message = self._failure_file.read_text(encoding="utf-8")
        return message or f"Another rank failed, and could not write to {self._failure_file}."
