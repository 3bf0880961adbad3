"""Replicas change no maths and stay bit-identical: real DeepSpeed on real ranks against one plain process."""

import functools
import hashlib
import math
import re
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from gptoss_train.engine.batches import make_micro_batches
from gptoss_train.engine.forward import PassLayout
from gptoss_train.errors import AllRanksError
from gptoss_train.model.spec import ModelSpec
from tests.engine.test_parity import BF16, CLIPPED, FP32, MUON, only, within
from tests.support.parity import LR, STEPS, errors, make_train_step, row_for, under_layout, weights_for
from tests.support.runs import thorough


def digest(engine):
    """Of all that this rank updates, and of the weights that it computes with."""
    tensors = [tensor for shard in engine._updated_shards for tensor in shard.tensors.values()]
    tensors += [getattr(parameter, "ds_tensor", parameter).detach() for parameter in engine._model.parameters()]
    return hashlib.sha256(b"".join(tensor.cpu().view(torch.uint8).numpy().tobytes() for tensor in tensors)).hexdigest()


def with_replicas(**layout):
    """Runs on each rank, and notes what the engine holds at the end."""
    from gptoss_train.engine.zero.engine import ZeroEngine

    seen = {}

    def close(engine, real=ZeroEngine.close):
        seen["digest"] = digest(engine)
        seen["updated"] = sum(shard.stop - shard.start for shard in engine._updated_shards)
        seen["owned"] = sum(shard.stop - shard.start for shard in engine.shards)
        real(engine)

    with mock.patch.object(ZeroEngine, "close", close):
        return under_layout(**layout) | seen


def assert_identical(results, replicas):
    size = len(results) // replicas
    assert [result["digest"] for result in results] == [result["digest"] for result in results[:size]] * replicas


def check(results, case, limits):
    variant = case.get("variant", "skewed")
    found = errors(results, variant, case.get("freeze", ()), optimizer=case.get("optimizer"))
    assert within(found, limits), found
    assert_identical(results, case["replicas"])
    assert all(result["norms"] == results[0]["norms"] for result in results)
    assert "freeze" in case or min(results[0]["norms"]) > 1, "every step was meant to be clipped"

    tensors = weights_for(variant).tensors
    trained = sum(tensors[name].numel() for name in results[0]["trained"])
    assert sum(result["owned"] for result in results) == trained
    assert sum(result["updated"] for result in results) == trained * case["replicas"]
    sinks = torch.stack([tensors[f"layers.{layer}.attention.sinks"] for layer in range(2)])
    assert torch.allclose(torch.tensor(results[-1]["sinks"]), sinks, atol=1e-2)


@pytest.mark.parametrize(
    ("count", "case"),
    [
        (2, {"zero": 1, "sequence": (2, 1), "optimizer": MUON | CLIPPED}),
        (2, {"zero": 2, "offload": True}),
        (4, {"zero": 3, "expert": 2, "sequence": (4, 2), "recompute": 2, "optimizer": MUON}),
        *(thorough(2, {"zero": zero}) for zero in (1, 2, 3)),
        *(thorough(4, {"zero": zero, "optimizer": MUON | CLIPPED}) for zero in (1, 2, 3)),
        *(thorough(4, {"zero": zero, "offload": True, "sequence": (2, 4)}) for zero in (1, 2, 3)),
        *(thorough(4, {"zero": zero, "expert": 2, "overlap": True, "variant": "disjoint"}) for zero in (1, 2, 3)),
        *(thorough(4, {"zero": zero, "expert": 2, "offload": True, "variant": "lite"}) for zero in (1, 2, 3)),
        *(thorough(4, {"zero": zero, "expert": 2, "freeze": only("sinks")}) for zero in (1, 2, 3)),
        thorough(4, {"zero": 3, "freeze": ["experts", "sinks", "embedding"]}),
        thorough(4, {"zero": 2, "replicas": 4}),
        thorough(3, {"zero": 3, "replicas": 3, "optimizer": MUON}),
        thorough(8, {"zero": 3, "expert": 2, "sequence": (2, 4), "optimizer": MUON}),
        thorough(8, {"zero": 2, "expert": 2, "sequence": (2, 4)}),
    ],
    ids=str,
)
def test_replicas_match_one_plain_process_and_each_other(ranks, count, case):
    case = {"replicas": 2} | case
    check(ranks(count, with_replicas, **case), case, FP32)


@pytest.mark.parametrize(
    ("count", "case"),
    [
        (2, {"zero": 1}),
        *(thorough(4, {"zero": zero, "expert": 2}) for zero in (1, 2, 3)),
        *(thorough(4, {"zero": zero, "offload": True}) for zero in (1, 2, 3)),
        thorough(4, {"zero": 1, "optimizer": MUON}),
        thorough(4, {"zero": 3, "optimizer": {"state_precision": "bf16"}}),
        thorough(2, {"zero": 2, "offload": True, "optimizer": MUON | {"state_precision": "bf16"}}),
    ],
    ids=str,
)
def test_replicas_in_bf16_stay_close_to_fp32_and_equal_to_each_other(ranks, count, case):
    case = {"replicas": 2, "precision": "bf16"} | case
    check(ranks(count, with_replicas, **case), case, BF16)


@pytest.mark.parametrize(
    ("count", "case"),
    [
        (2, {"zero": 3, "offload": True}),
        *(thorough(2, {"zero": zero, "offload": True}) for zero in (1, 2)),
        *(thorough(4, {"zero": zero, "expert": 2, "overlap": True, "optimizer": MUON}) for zero in (1, 2, 3)),
    ],
    ids=str,
)
def test_replicas_on_the_gpu_match_one_plain_process_and_each_other(gpu_ranks, count, case):
    case = {"replicas": 2, "device": "cuda", "precision": "fp32", "compile": False} | case
    check(gpu_ranks(count, with_replicas, **case), case, FP32)


def begin(**layout):
    """Returns the engine, and a function that takes a step on the batch of a given number."""
    weights = weights_for("skewed")
    train_step, mesh = make_train_step(weights, **layout)
    train_step.engine.load(weights.read)
    rope, count = STEPS[0]

    def take_step(number):
        batches = make_micro_batches(functools.partial(row_for, "skewed", number), count, rope.length, 1, 1, mesh)
        return train_step.run(batches, PassLayout(1, 1), ModelSpec.from_config(weights.config, rope), LR)

    return train_step.engine, take_step


def meet_a_nan(**layout):
    """Runs on each rank. In the first step, one value of the last rank's gradient of the head is NaN."""
    engine, take_step = begin(**layout)
    before = digest(engine)
    is_poisoned = dist.get_rank() == dist.get_world_size() - 1

    def poison(gradient):
        if is_poisoned:
            gradient = gradient.clone()
            gradient[0, 0] = math.nan
        return gradient

    engine._model.head.weight.register_hook(poison)
    skipped = take_step(0)
    is_unchanged = digest(engine) == before
    is_poisoned = False
    applied = take_step(1).applied
    after_the_nan = digest(engine)
    engine.close()

    engine, take_step = begin(**layout)
    take_step(1)
    without_it = digest(engine)
    engine.close()
    return [skipped.applied, math.isnan(skipped.grad_norm), is_unchanged, applied, after_the_nan == without_it]


@pytest.mark.parametrize(
    ("count", "layout"),
    [
        (2, {"zero": 3, "offload": True}),
        *(
            thorough(4, {"zero": zero, "offload": offload, "precision": precision})
            for zero in (1, 2, 3)
            for offload in (False, True)
            for precision in ("fp32", "bf16")
        ),
    ],
    ids=str,
)
def test_a_nan_on_one_rank_skips_the_step_in_every_replica_and_leaves_no_trace(ranks, count, layout):
    assert ranks(count, meet_a_nan, replicas=2, **layout) == [[False, True, True, True, True]] * count


def drift(**layout):
    """Runs on each rank. After a first step, the last rank's first weight is moved by a thousandth."""
    engine, take_step = begin(**layout)
    take_step(0)
    if dist.get_rank() == dist.get_world_size() - 1:
        engine._updated_shards[0].tensors["weight"][0] += 1e-3
    with pytest.raises(AllRanksError) as raised:
        take_step(1)
    engine.close()
    return str(raised.value)


@pytest.mark.parametrize(
    ("count", "layout"),
    [(2, {"zero": 1}), thorough(4, {"zero": 2, "offload": True}), thorough(4, {"zero": 3, "precision": "bf16"})],
    ids=str,
)
def test_replicas_that_differ_end_the_step_on_every_rank_and_name_the_ranks(ranks, count, layout):
    (message,) = set(ranks(count, drift, replicas=2, **layout))
    assert re.search(rf"among the ranks {count // 2 - 1} on \S+, {count - 1} on ", message)
