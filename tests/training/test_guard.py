"""Single steps whose gradients are not finite, or unusually large."""

import re

import pytest
import torch

from tests.support.faults import gradients_scaled
from tests.support.runs import thorough


@pytest.mark.parametrize("zero", [1, 2, 3])
@pytest.mark.parametrize(
    "layout", [["precision=bf16", "parallel.expert=2"], thorough(["memory.offload_optimizer=true"]), thorough([])]
)
def test_a_non_finite_step_on_one_rank_is_skipped_on_all_and_counted(run, zero, layout):
    overrides = (*layout, f"parallel.zero_stage={zero}", "run.stop_at_step=3", "checkpoint.every_steps=1")
    with_nan = [gradients_scaled, "nan", [2]]
    assert "Step 2 was skipped" in run.train(
        *overrides[:-2], "run.stop_at_step=2", overrides[-1], count=2, fault=with_nan
    )
    assert torch.equal(run.state(2), run.state(1))
    resumed = run.train(*overrides, count=2) and run.state(3)
    assert [(row["skipped"], row["skipped_steps"]) for row in run.records()] == [(False, 0), (True, 1), (False, 1)]
    assert run.records()[1]["grad_norm"] is None

    run.dir = run.dir.with_name("uninterrupted")  # nothing of the bad step may linger in the gradient buffers
    run.train(*overrides, count=2, fault=with_nan)
    assert resumed.isfinite().all() and torch.equal(run.state(3), resumed)


@pytest.mark.parametrize("layout", [["precision=bf16"], ["parallel.zero_stage=2"], ["parallel.zero_stage=3"]])
def test_a_spike_is_skipped_when_asked_also_just_after_a_resume(run, layout):
    overrides = (*layout, "stages.pretrain.steps=12", "guard.spike_factor=5")
    run.train(*overrides, "run.stop_at_step=9", count=2)
    assert "is a spike" in run.train(*overrides, "run.stop_at_step=10", count=2, fault=[gradients_scaled, 100, [10]])
    assert torch.equal(run.state(10), run.state(9))


def test_a_spike_is_only_clipped_by_default(run):
    run.train("stages.pretrain.steps=10", "run.until=pretrain", fault=[gradients_scaled, 100, [10]])
    last = run.records()[-1]
    assert last["grad_norm"] > 20 * run.records()[-2]["grad_norm"] and not last["skipped"]


def test_bad_steps_in_a_row_stop_the_run_and_the_advice_gets_past_them(run, whole_run):
    overrides, fault = ("guard.max_bad_steps=2", "checkpoint.every_steps=1"), [gradients_scaled, "inf", [2, 3]]
    message = run.refusal(*overrides, count=2, fault=fault)
    assert f"last good checkpoint is {run.checkpoint(1)}" in message
    run.train(*overrides, re.search(r"'(guard.skip_batches=\[2,3\])'", message)[1], fault=fault)
    assert not any(row["skipped"] for row in run.records())
    same_batch = [abs(a["loss"] - b["loss"]) < 1e-3 for a, b in zip(run.records(), whole_run.records(), strict=True)]
    assert same_batch[:3] == [True, False, False]
