"""The watchdogs of several ranks, polled by hand in a random order, so that minutes pass at once."""

import random
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from gptoss_train.config.parallelism import ParallelConfig
from gptoss_train.launcher import RankInfo
from gptoss_train.resilience.watchdog import Watchdog


class Job:
    """Three ranks on GPUs, under the default limits."""

    def __init__(self, logs, seed):
        self.rng, self.collectives, self.console, self.saving = random.Random(seed), [0, 0, 0], mock.Mock(), False
        self.watchdogs = [self.watchdog(logs, rank) for rank in range(3)]

    def watchdog(self, logs, rank):
        mesh = SimpleNamespace(
            rank=rank, size=3, device=torch.device("cuda"), rank_info=RankInfo(rank, 3), describe_rank=lambda rank: f"rank {rank}",
            peers=SimpleNamespace(broadcast=lambda _: "launch"), collectives_begun=lambda: self.collectives[rank],
        )  # fmt: skip
        watchdog = Watchdog(logs, mesh, ParallelConfig(), self.console, SimpleNamespace(signalled=False), None)
        watchdog.training, watchdog.is_saving = True, lambda: self.saving
        return watchdog

    def wait(self, seconds, frozen=None):
        """When the job is ended, and why."""
        for second in range(seconds):
            for rank in self.rng.sample(range(3), 3):
                if rank != frozen and (message := self.watchdogs[rank]._poll()):
                    return second, message
        return None


@pytest.mark.parametrize("seed", range(10))
def test_ranks_that_leave_a_long_save_one_by_one_are_not_taken_for_silent(tmp_path, seed):
    job = Job(tmp_path, seed)
    for _ in range(3):
        job.saving = True
        assert job.wait(job.rng.randint(300, 2000)) is None
        job.saving = False
        for rank in job.rng.sample(range(3), 3):
            job.collectives[rank] += 1
            assert job.wait(job.rng.randint(1, 8)) is None
    assert job.wait(8) is None and not job.console.alert.called and not list(tmp_path.iterdir())


def test_a_step_of_an_hour_without_collectives_is_not_taken_for_a_hang(tmp_path):
    job = Job(tmp_path, 0)
    for _ in range(30):
        assert job.wait(120) is None
        for watchdog in job.watchdogs:
            watchdog.note_pass()
    assert not job.console.alert.called


@pytest.mark.parametrize(
    ("frozen", "collectives", "minutes", "culprit"),
    [
        (0, [5, 6, 6], 5, "rank 0 is silent"),
        (None, [6, 5, 6], 30, "rank 1 is stuck"),
        (None, [6] * 3, 30, "every rank"),
    ],
)
def test_the_job_ends_at_the_limit_for_its_fault_after_one_warning(tmp_path, frozen, collectives, minutes, culprit):
    job = Job(tmp_path, 0)
    job.collectives = collectives
    second, message = job.wait(3600, frozen)
    assert 60 * minutes <= second <= 60 * minutes + 5 and culprit in message
    ((_, warning),) = [call.args for call in job.console.alert.call_args_list]
    assert culprit in warning
