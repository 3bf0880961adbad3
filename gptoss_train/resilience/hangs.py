"""The watchdog's decision whether a job hangs, as pure functions of a small state and one poll's observations.

The watchdog polls once a second. `track_progress` counts the polls in which this rank has not moved, and decides when
to ask all ranks for heartbeats. `diagnose` then judges those heartbeats. There are three kinds of hang:

| Heartbeats                      | Cause                           | The job ends after        |
| ------------------------------- | ------------------------------- | ------------------------- |
| A rank sends none               | It is frozen, killed or cut off | parallel.frozen_minutes   |
| A rank is at an earlier point   | It is stuck in code of its own  | parallel.timeout_minutes  |
| All ranks are at the same point | A callback, or a shared disk    | parallel.timeout_minutes  |

Durations are counted in polls and not read from a clock, so time in which the whole job was suspended does not count.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from gptoss_train.config.parallelism import ParallelConfig
from gptoss_train.resilience.heartbeat import MissingRanks

# A live rank answers a request for heartbeats within this many polls.
POLLS_TO_RESPOND = 5
# Heartbeats are requested after this many polls without progress at the latest.
_MAX_STALLED_POLLS = 60
# A rank that has sent no heartbeat for this many polls is not merely late.
_MAX_UNRESPONSIVE_POLLS = 60
# A process on a CPU is computing if it uses more than one part in this many of a core.
_IDLE_CPU_RATIO = 20
# A warning comes when a sixth of the limit has passed.
_WARNING_SECONDS_PER_LIMIT_MINUTE = 10


@dataclass(frozen=True)
class Observation:
    """What one poll sees of its own rank.

    Attributes:
        progress: A count of collectives and forward passes, which changes whenever the rank moves.
        is_training: Whether a step has been taken. Until then, native code may silence a healthy rank for long.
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
        idle_polls: Those of them that came after the last save.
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
        setting: The key under `parallel` that limits it.
        limit_minutes: That key's value.
        is_limited: Whether the job will end at the limit.
        is_fatal: Whether the job must end now. Otherwise the hang gets a warning.
    """

    seconds: int
    setting: str
    limit_minutes: float
    is_limited: bool
    is_fatal: bool


def track_progress(state: HangState, observation: Observation, config: ParallelConfig) -> HangState:
    """Return the state after one more poll."""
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

    # A launcher that has lost a rank signals the others, and kills them half a minute later.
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
        hang = None
    else:
        hang = _hang_under_timeout(state.stalled_polls, config, is_limited=True)
    if hang is None or hang.is_fatal:
        return state, hang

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

    # The shorter limit does not hold during a save, which may keep the disk too busy for a heartbeat.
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
    # A process that is alone may be waiting for a person.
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
