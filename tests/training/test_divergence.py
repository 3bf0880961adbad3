"""A run that diverges: how that is noticed, and how the run stops or rolls back."""

import contextlib
import json
import math
import random
import re
import shutil
from dataclasses import asdict
from pathlib import Path
from unittest import mock

import pytest
import torch
from torch.multiprocessing.reductions import StorageWeakRef

from gptoss_train.resilience.divergence import DivergenceDetector, RouterCollapseDetector
from tests.support.faults import LONG, gradients_scaled, wrecked_at
from tests.support.ranks import wait_until
from tests.support.runs import command, thorough

VOCABULARY = 50_000


def verdict(losses, entries=None):
    """The step at which a run with the default settings stops, and its first suspect step."""
    watch = DivergenceDetector()
    for step, loss in enumerate(losses, 1):
        watch.observe(step, loss, {entries[step - 1] if entries else "main": loss}, 1.0, VOCABULARY)
        watch = (
            DivergenceDetector(**json.loads(json.dumps(asdict(watch)))) if step % 97 == 0 else watch
        )  # as in a checkpoint
        if watch.score >= 100:
            return step, watch.first_suspect
    return None


def healthy(steps, rng, noise=0.05):
    return [2.5 + 8.3 / math.sqrt(1 + step / 10) + rng.gauss(0, noise) for step in range(steps)]


@pytest.mark.parametrize("seed", range(5))
def test_noise_spikes_and_entries_with_losses_of_their_own_are_no_divergence(seed):
    rng = random.Random(seed)
    assert verdict(healthy(2000, rng, noise=0.8)) is None
    losses = healthy(2000, rng)
    for start, height in ((300, 3), (900, 6), (1500, 30)):  # each dies away, as real ones do
        for later in range(200):
            losses[start + later] += height * math.exp(-later / (4 if height > 10 else 30))
    assert verdict(losses) is None
    entries = ["needles"] * 200 + ["text"] * 200 + rng.choices(["text", "needles"], k=600)
    assert (
        verdict([rng.uniform(0, 0.2) if each == "needles" else rng.gauss(4, 0.3) for each in entries], entries) is None
    )


@pytest.mark.parametrize(
    ("after", "stops_at", "first"),
    [
        ([500.0] * 200, 1020, 1000),
        ([7.0] * 200, 1100, 1000),
        ([3.8] * 800 + [500.0] * 200, 1820, 1600),
        ([3.3 + step / 1000 for step in range(2000)], 2140, 1840),
    ],
    ids=["exploded", "on a plateau", "long after a small rise", "climbing slowly"],
)
def test_a_loss_that_stays_high_is_a_divergence(after, stops_at, first):
    found = verdict(healthy(1000, random.Random(0), noise=0.01) + after)
    assert found == (stops_at, first) if stops_at < 2000 else found == pytest.approx((stops_at, first), abs=40)


def test_a_diverged_run_stops_and_the_same_command_resumes_from_the_last_healthy_checkpoint(run):
    overrides = (*LONG, "checkpoint.every_steps=1")
    message = run.refusal(*overrides, count=2, fault=[wrecked_at, [6]])
    assert "diverged" in message and f"last healthy checkpoint is {run.checkpoint(5)}," in message
    assert run.saved_steps() == [5] and run.records()[-1]["loss"] > 10
    assert f"error: {message}" in (run.dir / "logs/train.log").read_text()
    assert "after step 5" in run.train(*overrides)
    assert run.saved_steps() == [24] and max(row["loss"] for row in run.records()) < 6


def test_a_run_that_diverges_at_once_fails_however_short_it_is_and_then_begins_anew(run, whole_run):
    overrides = ("stages.pretrain.lr=10", "optimizer.vector_lr_ratio=1", "checkpoint.every_steps=1")
    assert re.search("diverged.*begins anew", run.refusal(*overrides))
    run.train("checkpoint.every_steps=1")
    assert run.curve() == whole_run.curve()
    run.dir = run.dir.with_name("unguarded")
    assert "warning" not in run.train(*overrides, "guard.divergence_margin=null", "run.until=pretrain")


def test_a_stop_in_the_middle_of_a_divergence_warns_and_changes_no_verdict(run):
    overrides = (*LONG, "guard.divergence_steps=30", "checkpoint.every_steps=2")
    overrides = tuple(each for each in overrides if each != "guard.divergence_steps=15")
    assert "may have begun to diverge" in run.train(*overrides, "run.stop_at_step=9", fault=[wrecked_at, [6]])
    assert run.saved_steps() == [4, 9]
    assert re.search(r"rise at step 7, .* at step 12\. .*step-00000004", run.refusal(*overrides))


def test_checkpoints_are_never_set_aside_when_the_healthy_one_is_gone(run):
    run.train(*LONG, "checkpoint.every_steps=2", "run.stop_at_step=8", fault=[wrecked_at, [6]])
    run.checkpoint(4).rename(run.dir / "moved")
    assert "nothing was changed" in run.refusal(*LONG) and run.saved_steps() == [8]


def test_a_rollback_equals_skipping_those_batches_under_any_layout_and_any_checkpoints(run):
    overrides, fault = (*LONG, "guard.max_rollbacks=1"), [wrecked_at, [6]]
    run.train(*LONG, f"guard.skip_batches={list(range(6, 22))}")
    by_hand, curve = run.state(24), run.curve()

    run.dir = run.dir.with_name("from_a_checkpoint")
    assert "rolls back to it" in run.train(*overrides, "checkpoint.every_steps=2", fault=fault)
    assert torch.equal(run.state(24), by_hand) and run.curve() == curve
    (record,) = run.records("rollbacks")
    assert (record["step"], record["checkpoint"], record["replaced"]) == (9, "step-00000004", [6, 21])
    assert run.records()[-1]["rollbacks"] == 1 and run.records()[-1]["seconds/lost_steps"] > 0
    shown = run.ranks(1, command, name="inspect", arguments=[f"source={run.dir}", "step=6"])[0]["out"]
    assert "A rollback has put this batch" in shown

    run.dir = run.dir.with_name("from_the_start")
    layout = ("parallel.zero_stage=3", "parallel.expert=2", "checkpoint.every_steps=7")
    assert "rolls back to its start" in run.train(*overrides, *layout, "run.stop_at_step=12", count=2, fault=fault)
    (run.dir / "rollbacks.jsonl").rename(run.dir / "kept")  # the checkpoint knows the range too
    run.train(*overrides, fault=fault)
    assert json.loads((run.dir / "kept").read_text())["replaced"] == [6, 21]
    assert [row[2] for row in run.curve()] == pytest.approx([row[2] for row in curve], rel=1e-5)


def test_rollbacks_are_bounded_over_all_launches_and_each_draws_new_batches(run):
    overrides, fault = (*LONG, "guard.max_rollbacks=2", "checkpoint.every_steps=1"), [wrecked_at, [6], True]
    for _ in range(2):
        assert "has used its guard.max_rollbacks=2" in run.refusal(*overrides, fault=fault)
        assert [record["number"] for record in run.records("rollbacks")] == [1, 2] and run.saved_steps() == [5]
    assert len({record["cause"] for record in run.records("rollbacks")}) == 2


def test_steps_that_are_skipped_in_a_row_are_rolled_back_too(run):
    overrides = ("guard.max_bad_steps=2", "guard.max_rollbacks=1", "checkpoint.every_steps=1")
    message = run.refusal(*overrides, fault=[gradients_scaled, "inf", [5, 6]])  # whatever the batch
    assert "has used its guard.max_rollbacks=1" in message
    (record,) = run.records("rollbacks")
    assert (record["checkpoint"], record["replaced"]) == ("step-00000004", [5, 7])  # all within the stage


def test_a_wreck_in_the_last_steps_of_a_stage_ends_the_run_there(run):
    error = run.refusal("checkpoint.every_steps=1", "checkpoint.keep=1", fault=[wrecked_at, [3]])
    assert "at the end of stage pretrain" in error and f"healthy checkpoint is {run.checkpoint(2)}" in error
    assert run.saved_steps() == [2]


@contextlib.contextmanager
def wrecked_and_watched():
    """It fails the run if a model is built while the state of the last one is still in memory."""
    from gptoss_train.training.trainer import Trainer

    real, earlier = Trainer.__init__, []

    def build(self, *arguments):
        assert all(storage.expired() for storage in earlier)
        real(self, *arguments)
        train_step = self.train_step
        state = [tensor for share in train_step.shards for tensor in share.tensors.values()]
        held = [getattr(each, "ds_tensor", each) for each in train_step.model.parameters()]
        earlier.extend(StorageWeakRef(tensor.untyped_storage()) for tensor in (*state, *held))

    with mock.patch.object(Trainer, "__init__", build), wrecked_at([6]):
        yield


@pytest.mark.parametrize("zero", [1, thorough(2), 3])
def test_a_rollback_frees_the_old_model_first(run, zero):
    overrides = ("guard.max_rollbacks=1", "precision=bf16", f"parallel.zero_stage={zero}", "run.stop_at_step=10")
    assert "rolls back" in run.train(*LONG, *overrides, fault=[wrecked_and_watched])


class AwaitUpload:
    def __init__(self, store):
        self.store = Path(store)

    def on_checkpoint(self, run, path):
        wait_until((self.store / "checkpoints" / path.name / "manifest.json").exists)


def test_the_upload_of_a_diverged_run_ends_at_the_healthy_checkpoint(run, tmp_path):
    store = tmp_path / "store"
    overrides = (*LONG, "checkpoint.every_steps=4", f"checkpoint.upload=file://{store}")
    waiting = (f"callbacks.c._target_={__name__}.AwaitUpload", f"callbacks.c.store={store}")
    run.refusal(*overrides, *waiting, fault=[wrecked_at, [6]])
    assert (store / "checkpoints/step-00000008").is_dir()
    shutil.rmtree(run.dir)
    assert "after step 4" in run.train(*overrides, "callbacks.c=null", "run.stop_at_step=5")


def test_a_rollback_fetches_the_healthy_checkpoint_that_only_the_upload_has(run, tmp_path):
    store = tmp_path / "store"
    overrides = (*LONG, "checkpoint.every_steps=4", "guard.max_rollbacks=1", f"checkpoint.upload=file://{store}")
    run.train(*overrides, "run.stop_at_step=4")
    run.train(*overrides, "run.stop_at_step=8", fault=[wrecked_at, [6]])
    shutil.rmtree(run.dir)
    assert f"last healthy checkpoint is {run.checkpoint(4)}," in run.train(*overrides, "run.stop_at_step=10")
    assert run.records()[-1]["loss"] < 6 and len(run.records("rollbacks")) == 1


def test_a_collapsed_router_is_named_once_and_an_uneven_one_is_not():
    uneven, collapsed = torch.tensor([0.25, 0.25, 0.2, 0.2, 0.1, 0, 0, 0]), torch.tensor([0.5, 0, 0, 0.5, 0, 0, 0, 0])
    watch = RouterCollapseDetector(experts=8, top=2)
    assert not any(watch.observe(torch.stack([uneven, collapsed.roll(step)])) for step in range(100))
    (warning,) = filter(None, [watch.observe(torch.stack([uneven, collapsed])) for _ in range(100)])
    assert "collapsed in layer 1:" in warning
    every_expert_is_chosen = RouterCollapseDetector(experts=2, top=2)
    assert not any(every_expert_is_chosen.observe(torch.full((1, 2), 0.5)) for _ in range(100))


def test_a_run_warns_of_its_collapsed_router(run):
    overrides = ("stages.pretrain.steps=40", "stages.pretrain.lr=3e-2", "run.until=pretrain")
    assert "warning: The router has collapsed" in run.train(
        *overrides, "loss.terms.t._target_=tests.support.faults.Favour"
    )
