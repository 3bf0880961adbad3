"""Ending the whole job, with the right message, when one rank fails or hangs.

The first rank that knows the cause writes it to a failure file in the run folder. The others learn of the failure when
a collective breaks. NCCL's collectives wait instead of breaking, so each rank also has a thread that polls for it.

The same thread watches for hangs, and polls once a second. Its decisions are two pure functions. `track_progress`
counts the polls in which this rank has not moved, and decides when to ask all ranks for heartbeats (see
`heartbeat.py`). `diagnose` then judges those heartbeats. There are three kinds of hang:

| Heartbeats                      | Cause                           | The job ends after        |
| ------------------------------- | ------------------------------- | ------------------------- |
| A rank sends none               | It is frozen, killed or cut off | parallel.frozen_minutes   |
| A rank is at an earlier point   | It is stuck in code of its own  | parallel.timeout_minutes  |
| All ranks are at the same point | A callback, or a shared disk    | parallel.timeout_minutes  |

Durations are counted in polls and not read from a clock, so time in which the whole job was suspended does not count.
"""

import contextlib
import os
import re
import threading
import time
import uuid
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

from gptoss_train import terminal
from gptoss_train.config.parallelism import ParallelConfig
from gptoss_train.distributed.mesh import Mesh
from gptoss_train.errors import AllRanksError, RankFailedError, UserError, get_error_message, is_on_every_rank
from gptoss_train.launcher import TORCHRUN
from gptoss_train.resilience.heartbeat import Heartbeat, MissingRanks
from gptoss_train.resilience.signals import StopRequests
from gptoss_train.terminal import get_logger

logger = get_logger(__name__)

_POLL_SECONDS = 1
# A live rank answers a request for heartbeats within this many polls.
POLLS_TO_RESPOND = 5
# Heartbeats are requested after this many polls without progress at the latest.
_MAX_STALLED_POLLS = 60
# A rank that has sent no heartbeat for this many polls is not merely late.
_MAX_UNRESPONSIVE_POLLS = 60
# A rank without a GPU is still computing if it uses more than one second of CPU time in this many seconds.
_IDLE_CPU_RATIO = 20
# A hang gets a warning after 10 s for each minute of its time limit, which is a sixth of that limit.
_WARNING_SECONDS_PER_LIMIT_MINUTE = 10
# The main thread gets this long to notice the failure by itself, before its connections are broken.
_SECONDS_BEFORE_ABORT = 2
_BROKEN_CONNECTION = re.compile(r"gloo|NCCL|Timed out|Connection (closed|reset)")


# Deciding whether the job hangs


@dataclass(frozen=True)
class Observation:
    """What one poll sees of its own rank.

    Attributes:
        progress: A count of collectives and forward passes, which changes whenever the rank moves.
        is_training: Whether a step has been taken. Until then, native code may block a healthy rank's heartbeats.
        is_saving: Whether a checkpoint is being written. A save has a time limit of its own.
        is_signalled: Whether a signal has asked the rank to stop.
        is_raising: Whether the main thread has raised, and is looking for the cause.
        cpu_seconds: The process's CPU time, or None if the rank computes on a GPU.
    """

    progress: int
    is_training: bool = False
    is_saving: bool = False
    is_signalled: bool = False
    is_raising: bool = False
    cpu_seconds: float | None = None


@dataclass(frozen=True)
class HangState:
    """What the watchdog remembers from one poll to the next.

    Attributes:
        progress: The last poll's `Observation.progress`.
        stalled_polls: The consecutive polls without progress.
        idle_polls: The consecutive polls without progress in which no checkpoint was being written either.
        cpu_seconds: The process's CPU time when `idle_polls` was last 0.
        wants_heartbeats: Whether this rank is asking for heartbeats.
        has_warned: Whether the present hang has had its warning.
        unresponsive_since: For each rank without a heartbeat, `stalled_polls` when that was first seen.
    """

    progress: int = -1
    stalled_polls: int = 0
    idle_polls: int = 0
    cpu_seconds: float = 0.0
    wants_heartbeats: bool = False
    has_warned: bool = False
    unresponsive_since: Mapping[int, int] = field(default_factory=dict)


@dataclass(frozen=True)
class Hang:
    """A hang that the watchdog must report.

    Attributes:
        seconds: How long it has lasted.
        setting: The key under `parallel` that sets its time limit: "timeout_minutes" or "frozen_minutes".
        limit_minutes: That key's value.
        is_limited: Whether the limit is enforced. If not, the job may wait for ever.
        is_fatal: Whether the job must end now. Otherwise the hang gets a warning.
    """

    seconds: int
    setting: str
    limit_minutes: float
    is_limited: bool
    is_fatal: bool


def track_progress(state: HangState, observation: Observation, config: ParallelConfig) -> HangState:
    """Return the state after one more poll: count a poll without progress, and decide whether to ask for heartbeats."""
    stalled_polls = state.stalled_polls + 1 if observation.progress == state.progress else 0
    is_idle = stalled_polls > 0 and not observation.is_saving
    state = replace(
        state,
        progress=observation.progress,
        stalled_polls=stalled_polls,
        idle_polls=state.idle_polls + 1 if is_idle else 0,
    )
    if not is_idle and observation.cpu_seconds is not None:
        state = replace(state, cpu_seconds=observation.cpu_seconds)

    # A launcher that has lost a rank signals the others, and kills them half a minute later. So after a signal there
    # is little time to name the lost rank.
    patience = POLLS_TO_RESPOND if observation.is_signalled else _MAX_STALLED_POLLS
    shortest_limit_seconds = 60 * min(config.timeout_minutes, config.frozen_minutes)
    if stalled_polls > min(patience, shortest_limit_seconds / 3):
        return replace(state, wants_heartbeats=True)
    if observation.is_raising:
        # The main thread may need the heartbeats to name the rank that has failed.
        return state
    return replace(
        state,
        wants_heartbeats=False,
        has_warned=False,
        unresponsive_since={},
    )


def diagnose(
    state: HangState,
    observation: Observation,
    missing: MissingRanks,
    config: ParallelConfig,
    rank: int,
    world_size: int,
) -> tuple[HangState, Hang | None]:
    """Judge the heartbeats, and return the next state with the hang that this rank must report, if any.

    Every waiting rank reports a fatal hang. Before that there is one warning, from the lowest rank that is not blamed.
    """
    unresponsive_since = {
        other: state.unresponsive_since.get(other, state.stalled_polls) for other in missing.unresponsive
    }
    state = replace(state, unresponsive_since=unresponsive_since)

    if missing.unresponsive:
        hang = _diagnose_unresponsive_rank(state, observation, config)
    elif not missing.lagging:
        hang = _diagnose_common_stall(state, observation, config, world_size)
    elif rank in missing.lagging:
        # The ranks that wait for this one report it.
        hang = None
    else:
        hang = _hang_under_timeout(state.stalled_polls, config, is_limited=True)
    if hang is None or hang.is_fatal:
        return state, hang

    # An unresponsive rank gets its warning at once, and any other hang only after a while.
    is_overdue = hang.seconds >= _WARNING_SECONDS_PER_LIMIT_MINUTE * hang.limit_minutes
    if state.has_warned or not (missing.unresponsive or is_overdue):
        return state, None
    state = replace(state, has_warned=True)
    reporter = min(set(range(world_size)) - set(missing.culprits))
    return state, (hang if rank == reporter else None)


def _diagnose_unresponsive_rank(state: HangState, observation: Observation, config: ParallelConfig) -> Hang | None:
    """Judge a stall in which some rank sends no heartbeat."""
    unresponsive_polls = state.stalled_polls - min(state.unresponsive_since.values())
    if unresponsive_polls == 0:
        # Its heartbeat may only be late.
        return None

    # The shorter limit, frozen_minutes, does not hold during a save, which may keep the disk too busy for a heartbeat.
    should_respond = observation.is_training and not observation.is_saving
    if should_respond and config.frozen_minutes < config.timeout_minutes:
        setting = "frozen_minutes"
        limit_minutes = config.frozen_minutes
    else:
        setting = "timeout_minutes"
        limit_minutes = config.timeout_minutes

    limit_seconds = 60 * limit_minutes
    is_certain = unresponsive_polls >= min(limit_seconds / 2, _MAX_UNRESPONSIVE_POLLS)
    return Hang(
        seconds=state.stalled_polls,
        setting=setting,
        limit_minutes=limit_minutes,
        is_limited=True,
        is_fatal=is_certain and state.stalled_polls >= limit_seconds,
    )


def _diagnose_common_stall(
    state: HangState,
    observation: Observation,
    config: ParallelConfig,
    world_size: int,
) -> Hang | None:
    """Judge a stall of all ranks at the same point. No rank waits for another, so no collective will time out."""
    if observation.cpu_seconds is not None:
        is_computing = observation.cpu_seconds - state.cpu_seconds > state.idle_polls / _IDLE_CPU_RATIO
        if is_computing:
            return None
    # A single process may be waiting for a person, as in a debugger.
    is_limited = observation.is_training and world_size > 1
    return _hang_under_timeout(state.idle_polls, config, is_limited)


def _hang_under_timeout(seconds: int, config: ParallelConfig, is_limited: bool) -> Hang:
    """Return a hang that is measured against parallel.timeout_minutes."""
    return Hang(
        seconds=seconds,
        setting="timeout_minutes",
        limit_minutes=config.timeout_minutes,
        is_limited=is_limited,
        is_fatal=is_limited and seconds >= 60 * config.timeout_minutes,
    )


# The background threads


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
        """Agree with the other ranks on the names of this job's files in the folder `logs`. Collective.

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
        self._beating_polls = 0  # The consecutive polls in which this rank has sent a heartbeat.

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
        """Count a micro-batch as progress, since a long step may have no collective before its end."""
        self._forward_passes += 1

    def poll(self) -> str | None:
        """Look once for a hang or for another rank's failure. Returns why the job must end, or None if it may go on."""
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
            # Counting the collectives may raise a RuntimeError for a process group that the user's script has made.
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
        """Name the ranks that broke a collective. Returns None if that is unclear, or one has reported itself."""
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
