"""The watchdog, with no process and no thread.

Its pure decision is given observations directly. Then the watchdogs of several ranks are polled by hand in a random
order, so that minutes pass at once.
"""

import contextlib
import random
from types import SimpleNamespace

import pytest
import torch

from gptoss_train.config.parallelism import ParallelConfig
from gptoss_train.launcher import RankInfo
from gptoss_train.resilience.heartbeat import MissingRanks
from gptoss_train.resilience.watchdog import HangState, Observation, TrainerActivity, Watchdog, diagnose, track_progress
from gptoss_train.terminal import redirect_warnings

CONFIG = ParallelConfig(timeout_minutes=30, frozen_minutes=5)
TRAINING = Observation(progress=7, is_training=True)
SAVING = Observation(progress=7, is_training=True, is_saving=True)
STARTING = Observation(progress=7)


def stalled_for(polls, observation=TRAINING):
    state = HangState()
    for _ in range(polls + 1):
        state = track_progress(state, observation, CONFIG)
    return state


def hangs_within_an_hour(missing, observe, rank=0, world_size=3):
    """Return what `rank` reports of a stall, up to the first fatal hang. `observe` gives each second's observation."""
    state = HangState()
    hangs = []
    for second in range(3600):
        state = track_progress(state, observe(second), CONFIG)
        if state.wants_heartbeats:
            state, hang = diagnose(state, observe(second), missing, CONFIG, rank, world_size)
            if hang:
                hangs.append(hang)
            if hang and hang.is_fatal:
                break
    return hangs


def test_heartbeats_are_requested_after_a_minute_without_progress():
    assert not stalled_for(60).wants_heartbeats
    assert stalled_for(61).wants_heartbeats


def test_a_signalled_rank_requests_heartbeats_before_its_launcher_kills_it():
    assert stalled_for(6, Observation(progress=7, is_signalled=True)).wants_heartbeats


def test_progress_ends_the_request_for_heartbeats():
    state = track_progress(stalled_for(100), Observation(progress=8), CONFIG)
    assert state == HangState(progress=8)


def test_a_rank_that_is_raising_keeps_its_request():
    state = track_progress(stalled_for(100), Observation(progress=8, is_raising=True), CONFIG)
    assert state.wants_heartbeats


@pytest.mark.parametrize(
    ("missing", "observation", "setting", "seconds"),
    [
        (MissingRanks(unresponsive=[1]), TRAINING, "frozen_minutes", 300),
        (MissingRanks(unresponsive=[1]), SAVING, "timeout_minutes", 1800),
        (MissingRanks(unresponsive=[1]), STARTING, "timeout_minutes", 1800),
        (MissingRanks(lagging=[1]), TRAINING, "timeout_minutes", 1800),
        (MissingRanks(), TRAINING, "timeout_minutes", 1800),
    ],
)
def test_a_hang_gets_one_warning_and_is_fatal_at_its_limit(missing, observation, setting, seconds):
    warning, fatal = hangs_within_an_hour(missing, lambda _: observation)
    assert not warning.is_fatal
    assert (fatal.is_fatal, fatal.setting, fatal.seconds) == (True, setting, seconds)


def test_only_the_lowest_rank_that_is_not_blamed_warns():
    missing = MissingRanks(lagging=[0])
    reports = [[hang.is_fatal for hang in hangs_within_an_hour(missing, lambda _: TRAINING, rank)] for rank in range(3)]
    assert reports == [[], [False, True], [True]]


def test_a_heartbeat_that_has_only_just_gone_missing_may_be_late():
    _, hang = diagnose(stalled_for(1000), TRAINING, MissingRanks(unresponsive=[1]), CONFIG, rank=0, world_size=2)
    assert hang is None


@pytest.mark.parametrize(("observation", "world_size"), [(TRAINING, 1), (STARTING, 3)])
def test_a_common_stall_of_a_lone_or_starting_job_only_warns(observation, world_size):
    (warning,) = hangs_within_an_hour(MissingRanks(), lambda _: observation, world_size=world_size)
    assert not warning.is_limited


def test_a_long_save_is_no_hang():
    assert not hangs_within_an_hour(MissingRanks(), lambda _: SAVING)


def test_a_rank_that_computes_on_a_cpu_does_not_hang():
    def busy(second):
        return Observation(progress=7, is_training=True, cpu_seconds=0.9 * second)

    assert not hangs_within_an_hour(MissingRanks(), busy)


class Job:
    """Three ranks on GPUs, under the default limits."""

    def __init__(self, logs, seed, stack):
        self.rng, self.collectives, self.warnings, self.saving = random.Random(seed), [0, 0, 0], [], False
        self.watchdogs = [self.watchdog(logs, rank) for rank in range(3)]
        stack.enter_context(redirect_warnings(self.warnings.append))
        for watchdog in self.watchdogs:
            stack.enter_context(watchdog.follow(lambda: TrainerActivity(is_training=True, is_saving=self.saving)))

    def watchdog(self, logs, rank):
        mesh = SimpleNamespace(
            rank=rank,
            size=3,
            device=torch.device("cuda"),
            rank_info=RankInfo(rank, 3),
            describe_rank=lambda rank: f"rank {rank}",
            peers=SimpleNamespace(broadcast=lambda _: "launch"),
            collective_count=lambda: self.collectives[rank],
        )
        return Watchdog(logs, mesh, ParallelConfig(), SimpleNamespace(signalled=False), None)

    def wait(self, seconds, frozen=None):
        """When the job is ended, and why."""
        for second in range(seconds):
            for rank in self.rng.sample(range(3), 3):
                if rank != frozen and (message := self.watchdogs[rank].poll()):
                    return second, message
        return None


@pytest.fixture
def make_job(tmp_path):
    with contextlib.ExitStack() as stack:
        yield lambda seed: Job(tmp_path, seed, stack)


@pytest.mark.parametrize("seed", range(10))
def test_ranks_that_leave_a_long_save_one_by_one_are_not_taken_for_silent(make_job, tmp_path, seed):
    job = make_job(seed)
    for _ in range(3):
        job.saving = True
        assert job.wait(job.rng.randint(300, 2000)) is None
        job.saving = False
        for rank in job.rng.sample(range(3), 3):
            job.collectives[rank] += 1
            assert job.wait(job.rng.randint(1, 8)) is None
    assert job.wait(8) is None and not job.warnings and not list(tmp_path.iterdir())


def test_a_step_of_an_hour_without_collectives_is_not_taken_for_a_hang(make_job):
    job = make_job(0)
    for _ in range(30):
        assert job.wait(120) is None
        for watchdog in job.watchdogs:
            watchdog.record_forward_pass()
    assert not job.warnings


@pytest.mark.parametrize(
    ("frozen", "collectives", "minutes", "culprit"),
    [
        (0, [5, 6, 6], 5, "rank 0 is silent"),
        (None, [6, 5, 6], 30, "rank 1 is stuck"),
        (None, [6] * 3, 30, "every rank"),
    ],
)
def test_the_job_ends_at_the_limit_for_its_fault_after_one_warning(make_job, frozen, collectives, minutes, culprit):
    job = make_job(0)
    job.collectives = collectives
    second, message = job.wait(3600, frozen)
    assert 60 * minutes <= second <= 60 * minutes + 5 and culprit in message
    (warning,) = job.warnings
    assert culprit in warning
