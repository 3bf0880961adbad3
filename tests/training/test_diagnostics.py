"""What a run logs for finding the cause of a spike, and QK-clip. tests/engine/test_parity.py checks the values."""

import math

import pytest
import torch


def test_norms_come_at_their_interval_add_up_and_change_nothing(run, whole_run):
    run.train("diagnostics.every_steps=3")
    assert torch.equal(run.state(7), whole_run.state(7))
    measured = [row for row in run.records() if "update_norm/layer_01/experts" in row]
    assert [row["step"] for row in measured] == [3, 6]
    for row in measured:
        parts = [value for key, value in row.items() if key.startswith("grad_norm/")]
        assert len(parts) == 3 + 2 * 5 and math.hypot(*parts) == pytest.approx(row["grad_norm"], rel=1e-5)


def test_idle_experts_are_those_that_no_token_of_the_whole_batch_chose(run):
    run.train("model.num_local_experts=64", "model.num_experts_per_tok=1", "run.stop_at_step=1", count=2)
    (row,) = run.records()
    assert row["idle_experts"] == sum(share == 0 for layer in row["expert_load"] for share in layer) > 0


def test_qk_clip_brings_large_logits_down_to_its_limit(run):
    run.train("model.initializer_range=1", "optimizer.qk_clip=12", "stages.pretrain.steps=8", "run.until=pretrain")
    first, *_, last = run.records()
    assert (
        first["max_attention_logit"] == pytest.approx(max(first["attention_logit_bounds"]))
        and first["max_attention_logit"] > 50
    )
    assert 8 < last["max_attention_logit"] < 15


def test_qk_clip_is_refused_with_frozen_queries_or_when_out_of_reach(run):
    assert "freeze has attention" in run.refusal("optimizer.qk_clip=30", "freeze=[attention]")
    assert "freeze has norms" in run.refusal("optimizer.qk_clip=30", "freeze=[norms]", "model.qk_norm=true")
    assert "shrink the queries without end" in run.refusal("optimizer.qk_clip=4")
