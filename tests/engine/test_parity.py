"""Layout never changes the maths: real DeepSpeed on real ranks against one plain process."""

import pytest
import torch

from tests.support.parity import ROLES, errors, plain_process, under_layout
from tests.support.runs import thorough

FP32 = {"loss": 1e-5, "norm": 1e-5, "gradients": 1e-4, "weights": 1e-4}
# A step of 1e-4 on a weight of 1 has only three or four digits in fp32.
FP32 |= {"bounds": 1e-5, "grad_norm": 1e-4, "update_norm": 2e-3, "moves": 5e-3}
MUON = {"name": "muon", "vector_lr_ratio": 2.0}
CLIPPED = {"qk_clip": 9.0}
BF16 = {"loss": 5e-3, "norm": 5e-2}


def within(found, limits):
    return all(found[name] < limit for name, limit in limits.items())


def cases(*listed):
    """Of the cases that differ in their ZeRO stage or frozen roles alone, one runs by default. They take turns.

    On four ranks, which are slow on two cores, that holds for every other such group.
    """
    alike, params = {}, []
    for count, case in listed:
        alike.setdefault(str([count, case | {"zero": None, "freeze": None}]), []).append((count, case))
    for turn, group in enumerate(alike.values()):
        for index, (count, case) in enumerate(group):
            name = f"{count}ranks-" + "-".join(f"{key}={value}" for key, value in case.items()).replace(" ", "")
            by_default = index == turn % len(group) and (count < 4 or turn % 2)
            params.append((pytest.param if by_default else thorough)(count, case, id=name))
    return pytest.mark.parametrize(("count", "case"), params)


@cases(
    *(
        (count, {"zero": zero, "micro_rows": rows})
        for count in (1, 2)
        for zero in (1, 2, 3)
        for rows in ((1, 3), (4, 1))
    ),
    *((count, {"zero": zero, "offload": True, "recompute": 2}) for count in (1, 2) for zero in (1, 2, 3)),
    *((2, {"zero": zero, "sequence": (1, 2)}) for zero in (1, 2, 3)),
    *((2, {"zero": zero, "expert": 2}) for zero in (1, 2, 3)),
    *((2, {"zero": zero, "expert": 2, "variant": "disjoint"}) for zero in (2, 3)),
    (2, {"zero": 3, "variant": "disjoint"}),
    *((2, {"zero": zero, "expert": 2, "sequence": (2, 1), "variant": "lite"}) for zero in (1, 3)),
    *((4, {"zero": zero, "expert": 2, "sequence": (4, 2), "recompute": 2, "offload": True}) for zero in (1, 2, 3)),
    *((4, {"zero": zero, "expert": 4, "sequence": (2, 4)}) for zero in (1, 3)),
    *((4, {"zero": zero, "expert": 2, "sequence": (1, 4), "recompute": 2}) for zero in (2, 3)),
    (4, {"zero": 2}),
    *((4, {"zero": zero, "expert": 2, "sequence": (4, 2), "recompute": 1, "variant": "qk_norm"}) for zero in (1, 2, 3)),
    (1, {"zero": 3, "backend": "grouped", "recompute": 1, "overlap": True}),
    *((2, {"zero": zero, "expert": 2, "overlap": True, "recompute": zero - 1}) for zero in (1, 2, 3)),
    (2, {"zero": 3, "expert": 2, "overlap": True, "backend": "grouped", "variant": "disjoint", "recompute": 2}),
    (2, {"zero": 2, "expert": 2, "overlap": True, "backend": "grouped", "variant": "lite", "recompute": 1}),
    (4, {"zero": 3, "expert": 4, "overlap": True, "backend": "grouped", "sequence": (1, 2)}),
)
def test_every_layout_matches_one_plain_process(ranks, count, case, record_property):
    variant = case.get("variant", "skewed")
    results = ranks(count, under_layout, **case)
    found = errors(results, variant)
    record_property("errors", found)
    assert within(found, FP32), found
    state = plain_process(variant, (), False, ())[2]
    sinks = torch.stack([state[f"layers.{layer}.attention.sinks"][0] for layer in range(2)])
    assert torch.allclose(torch.tensor(results[-1]["sinks"]), sinks, atol=1e-6)
    load = torch.tensor(results[0]["load"])
    assert load.max() > 2 / 8 or variant == "lite", "the routing was meant to be skewed"
    assert variant != "disjoint" or not load[:, 4:].any()


@cases(
    (1, {"zero": 1}),
    (2, {"zero": 1, "expert": 2, "sequence": (1, 2)}),
    (2, {"zero": 2, "offload": True}),
    (2, {"zero": 1, "expert": 2, "freeze": ["experts", "embedding"]}),
    (2, {"zero": 1, "expert": 2, "freeze": [role for role in ROLES if role != "experts"], "variant": "lite"}),
    (4, {"zero": 2, "expert": 2, "sequence": (2, 4)}),
    (4, {"zero": 3, "expert": 2, "sequence": (4, 2), "recompute": 2}),
)
def test_bf16_stays_close_to_fp32_in_every_layout(ranks, count, case, record_property):
    found = errors(
        ranks(count, under_layout, precision="bf16", **case), case.get("variant", "skewed"), case.get("freeze", ())
    )
    record_property("errors", found)
    assert within(found, BF16), found


def only(*trained):
    return [role for role in ROLES if role not in trained]


@cases(
    *((2, {"zero": zero, "expert": 2, "freeze": ["experts"], "recompute": zero - 1}) for zero in (1, 2, 3)),
    *((2, {"zero": zero, "freeze": ["embedding", "router", "norms"], "offload": True}) for zero in (1, 2, 3)),
    *((2, {"zero": zero, "expert": 2, "freeze": only("experts"), "variant": "lite"}) for zero in (1, 2, 3)),
    *((4, {"zero": zero, "expert": 2, "freeze": only("sinks"), "sequence": (2, 4)}) for zero in (1, 2, 3)),
    *((2, {"zero": 3, "expert": 2, "freeze": only(role), "recompute": 1}) for role in ROLES),
    (2, {"zero": 1, "freeze": only("head"), "recompute": 2}),
    (1, {"zero": 3, "freeze": ["experts", "embedding"], "backend": "grouped"}),
    (4, {"zero": 3, "expert": 2, "overlap": True, "freeze": ["experts", "embedding"], "offload": True, "recompute": 2}),
    (4, {"zero": 2, "expert": 2, "freeze": ["experts", "head"], "backend": "grouped", "sequence": (1, 2)}),
)
def test_frozen_parts_stay_bit_for_bit_and_the_rest_matches_one_plain_process(ranks, count, case):
    found = errors(ranks(count, under_layout, **case), case.get("variant", "skewed"), case["freeze"])
    assert within(found, FP32), found


@cases(
    (1, {"zero": 1}),
    (2, {"zero": 2, "sequence": (2, 1), "recompute": 1}),
    (2, {"zero": 3, "expert": 2, "freeze": ["embedding", "head"]}),
    (4, {"zero": 3, "expert": 2, "sequence": (4, 2), "recompute": 2}),
)
def test_a_users_loss_term_has_the_same_value_and_gradients_in_every_layout(ranks, count, case):
    found = errors(ranks(count, under_layout, term=True, **case), freeze=case.get("freeze", ()), term=True)
    assert within(found, FP32), found


@cases(
    (1, {"zero": 3}),
    *((2, {"zero": zero, "expert": 2, "variant": "lite", "sequence": (2, 1)}) for zero in (1, 2, 3)),
    *((2, {"zero": zero, "offload": True, "freeze": ["attention"]}) for zero in (1, 2, 3)),
    *((2, {"zero": zero, "expert": 2, "variant": "disjoint"}) for zero in (3, 1, 2)),
    *((4, {"zero": zero, "expert": 4, "freeze": ["experts"]}) for zero in (1, 2, 3)),
    *((4, {"zero": zero, "expert": 2, "sequence": (4, 2), "offload": True}) for zero in (1, 2, 3)),
    *((3, {"zero": zero}) for zero in (3, 1, 2)),  # which cut through the experts
    *((4, {"zero": zero, "expert": 2, "overlap": True, "recompute": 2}) for zero in (1, 3, 2)),
)
def test_muon_matches_one_plain_process_in_every_layout(ranks, count, case, record_property):
    results = ranks(count, under_layout, optimizer=MUON, **case)
    found = errors(results, case.get("variant", "skewed"), case.get("freeze", ()), optimizer=MUON)
    record_property("errors", found)
    assert within(found, FP32), found


@cases(*((2, {"zero": zero, "expert": 2, "sequence": (1, 2)}) for zero in (1, 2, 3)), (3, {"zero": 1, "offload": True}))
def test_muon_in_bf16_takes_the_steps_of_fp32(ranks, count, case, record_property):
    found = errors(ranks(count, under_layout, optimizer=MUON, precision="bf16", **case), optimizer=MUON)
    record_property("errors", found)
    assert within(found, BF16 | {"update_norm": 0.2}), found


@cases(
    *((2, {"zero": zero, "sequence": (2, 1), "optimizer": MUON | CLIPPED}) for zero in (3, 1, 2)),
    *((2, {"zero": zero, "variant": "qk_norm", "offload": True, "optimizer": {"qk_clip": 6.0}}) for zero in (3, 1, 2)),
    *((4, {"zero": zero, "expert": 2, "variant": "lite", "recompute": 2, "optimizer": CLIPPED}) for zero in (1, 2, 3)),
)
def test_qk_clip_matches_one_plain_process_in_every_layout(ranks, count, case):
    variant, settings = case.get("variant", "skewed"), case["optimizer"]
    found = errors(ranks(count, under_layout, **case), variant, optimizer=settings)
    assert within(found, FP32), found
    first = plain_process(variant, (), False, tuple(settings.items()))[4][0]["bounds"]
    assert first.min() < settings["qk_clip"] < first.max(), f"only some heads were meant to be clipped: {first}"


@pytest.mark.parametrize("broken", ["halo", "sinks", "experts"])
def test_a_broken_exchange_fails_the_comparison(ranks, broken):
    found = errors(ranks(2, under_layout, expert=2, sequence=(2, 2), broken=broken))
    assert found["norm"] > 10 * FP32["norm"] and found["gradients"] > 10 * FP32["gradients"], found
