"""Distillation under every layout: real DeepSpeed on real ranks against one plain process with two models."""

import pytest

from tests.engine.test_parity import BF16, FP32, within
from tests.support.parity import errors, plain_process, under_layout
from tests.support.runs import thorough

# One step goes without the teacher, between two that have it.
WEIGHTS = (0.5, 0.0, 1.0, 0.25)


def check(results, limits):
    found = errors(results, distill=WEIGHTS)
    assert within(found, limits), found
    expected = [seen["divergence"] for seen in plain_process("skewed", (), False, (), WEIGHTS)[-1]]
    assert [value is None for value in expected] == [False, True, False, False]
    for result in results:
        logged = [metrics.get("loss/distill") for metrics in result["metrics"]]
        assert logged == [value and pytest.approx(value, rel=limits["loss"]) for value in expected]


@pytest.mark.parametrize(
    ("count", "layout"),
    [
        (1, {"zero": 1}),
        (2, {"zero": 3, "expert": 2, "sequence": (1, 2), "recompute": 2}),
        (2, {"zero": 2, "sequence": (2, 1), "offload": True}),
        thorough(1, {"zero": 3, "micro_rows": (4, 1)}),
        thorough(2, {"zero": 3}),
        thorough(2, {"zero": 1, "expert": 2, "overlap": True}),
        thorough(2, {"zero": 3, "recompute": 2, "sequence": (1, 2), "memory": {"attention_head_groups": 2}}),
        thorough(4, {"zero": 3, "expert": 2, "sequence": (4, 2), "replicas": 2}),
        thorough(4, {"zero": 2, "expert": 4, "sequence": (2, 4), "recompute": 1}),
    ],
    ids=str,
)
def test_losses_divergences_and_gradients_match_one_plain_process(ranks, count, layout):
    check(ranks(count, under_layout, distill=WEIGHTS, **layout), FP32)


@pytest.mark.parametrize(
    ("count", "layout"),
    [
        (2, {"zero": 3, "recompute": 2, "sequence": (1, 2), "compile": False}),
        thorough(2, {"zero": 3, "expert": 2, "overlap": True, "recompute": 2, "memory": {"offload_activations": True}}),
        thorough(1, {"zero": 1}),
    ],
    ids=str,
)
def test_on_the_gpu_they_stay_close_in_bf16(gpu_ranks, count, layout):
    check(gpu_ranks(count, under_layout, distill=WEIGHTS, device="cuda", **layout), BF16)
