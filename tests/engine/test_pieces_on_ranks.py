"""Blocks that run in pieces, under each layout on real ranks, against one plain process."""

import pytest

from tests.engine.test_parity import BF16, CLIPPED, FP32, MUON, only, within
from tests.support.parity import errors, under_layout
from tests.support.runs import thorough

# On a CPU, offloading must do no harm.
MEMORY = {"attention_head_groups": 2, "offload_activations": True}


@pytest.mark.parametrize(
    ("count", "case"),
    [
        (2, {"zero": 3, "expert": 2, "overlap": True, "sequence": (1, 2), "term": True}),
        (2, {"zero": 2, "sequence": (2, 1), "variant": "qk_norm", "optimizer": MUON | CLIPPED}),
        (2, {"zero": 3, "variant": "lite", "freeze": ["experts", "embedding"], "recompute": 1}),
        thorough(1, {"zero": 1, "backend": "grouped"}),
        thorough(2, {"zero": 1, "expert": 2, "variant": "disjoint", "offload": True}),
        thorough(2, {"zero": 1, "expert": 2, "sequence": (1, 2), "precision": "bf16"}),
        thorough(2, {"zero": 3, "expert": 2, "freeze": only("router")}),
        thorough(2, {"zero": 2, "sequence": (2, 2), "freeze": only("sinks")}),
        thorough(2, {"zero": 1, "sequence": (2, 2), "expert": 2, "freeze": only("experts")}),
        thorough(4, {"zero": 3, "expert": 4, "overlap": True, "sequence": (4, 2), "optimizer": CLIPPED}),
    ],
    ids=str,
)
def test_every_layout_matches_one_plain_process(ranks, count, case):
    results = ranks(count, under_layout, memory=MEMORY, **{"recompute": 2} | case)
    found = errors(results, **{key: case[key] for key in ("variant", "freeze", "term", "optimizer") if key in case})
    assert within(found, BF16 if case.get("precision") else FP32), found
