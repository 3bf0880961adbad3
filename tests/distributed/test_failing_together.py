"""From Python no process ends, so a rank that fails must make the others raise."""

import contextlib
import time
from unittest import mock

import pytest
import torch

import gptoss_train
from gptoss_train.distributed.mesh import init_distributed
from tests.support.ranks import Ranks, environment


def refuse_without_a_message(rank):
    peers = init_distributed(torch.device("cpu"), 30).peers

    def work():
        if peers.rank == rank:
            raise PermissionError

    try:
        peers.run_on_all_ranks(work)
    except gptoss_train.UserError as error:
        return str(error)
    except UnboundLocalError:
        return None


@pytest.mark.parametrize(("rank", "message"), [(0, "PermissionError"), (1, "on rank 1: PermissionError")])
def test_an_error_without_a_message_reaches_every_rank(ranks, rank, message):
    assert ranks(2, refuse_without_a_message, rank=rank) == [message] * 2


def train_and_catch(arguments, failing):
    """Runs on each rank. Those that are `failing` run out of memory in their first step."""
    config = gptoss_train.compose(arguments)
    rank = init_distributed(torch.device("cpu"), config.parallel.timeout_minutes).rank if failing else None
    failure = mock.patch("gptoss_train.training.trainer.learning_rate", side_effect=MemoryError)
    try:
        with failure if rank in failing else contextlib.nullcontext():
            gptoss_train.train(config)
    except Exception as error:
        return {"error": f"{type(error).__name__}: {error}", "time": time.time()}
    return None


def test_ranks_that_all_fail_at_one_point_can_train_again(run):
    arguments = run.arguments("run.stop_at_step=1")
    assert all(run.ranks(2, train_and_catch, arguments=arguments, failing=[0, 1]))
    assert run.ranks(2, train_and_catch, arguments=arguments, failing=[]) == [None, None]


def test_a_failure_on_one_rank_raises_on_the_other_within_seconds(run, tmp_path_factory):
    arguments = run.arguments("parallel.timeout_minutes=2")
    with contextlib.closing(
        Ranks(tmp_path_factory.mktemp, environment(DS_ACCELERATOR="cpu"))
    ) as ranks:  # it breaks them
        waiting, failed = ranks(2, train_and_catch, arguments=arguments, failing=[1])
        (note,) = run.dir.glob("logs/failure-*")
        assert waiting["time"] - note.stat().st_mtime < 30
        assert failed["error"] == "MemoryError: " and "rank 1 failed: MemoryError()" in waiting["error"]
        assert all(
            "Launch it again" in each["error"] for each in ranks(2, train_and_catch, arguments=arguments, failing=[])
        )
