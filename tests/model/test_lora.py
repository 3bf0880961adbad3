"""Adapters and packing on the whole model, beside plain matrices into which the adapters are merged by hand."""

import itertools
import random
from dataclasses import replace

import pytest
import torch

from gptoss_train.config.lora import LoraConfig
from gptoss_train.config.optimization import StepConfig
from gptoss_train.loading.resolve import build_spec
from gptoss_train.model.lora import merge_adapters
from gptoss_train.model.packing import is_on_grid, list_unchecked
from gptoss_train.model.parameters import PACKED
from gptoss_train.model.spec import ModelSpec, build_model
from tests.kernels.watch import Watch
from tests.support.adapted import BOTH, PACKABLE, AdaptedNoise, merged, values_of
from tests.support.models import NoisyWeights, relative_error
from tests.support.parity import LITE, is_frozen

TOKENS = torch.randint(PACKABLE.vocab_size, (2, 37), generator=torch.Generator().manual_seed(0))
ROLES = [("attention", "experts"), ("attention",), ("experts",)]
EXPERTS = [f"layers.{layer}.moe.{name}" for layer in (0, 1) for name in ("gate_up", "down")]


def spec_of(weights, freeze=(), **lora):
    return build_spec(weights, StepConfig(freeze=list(freeze), lora=LoraConfig(**lora)))


def packed_names(spec):
    return [name for name, declared in spec.declarations.items() if declared.is_packed]


def in_float64(weights):
    """The logits of a plain model with the merged matrices, and the tensors that they can be differentiated by."""
    leaves = {name: tensor.double().requires_grad_() for name, tensor in weights.tensors.items()}
    plain = build_model(NoisyWeights(weights.config), dtype=torch.float64)
    return torch.func.functional_call(plain, merged(weights.config, leaves, weights.adapters), TOKENS), leaves


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("is_packed", [True, False])
def test_new_adapters_start_as_the_base_model_bit_for_bit(is_packed, dtype):
    weights = AdaptedNoise(is_packed=is_packed)
    spec = spec_of(weights, rank=5)
    assert packed_names(spec) == EXPERTS * is_packed
    assert torch.equal(build_model(spec, dtype=dtype)(TOKENS), build_model(weights, dtype=dtype)(TOKENS))


@pytest.mark.parametrize("changes", [{}, LITE, {"qk_norm": True}], ids=["plain", "lite", "qk_norm"])
@pytest.mark.parametrize("roles", ROLES, ids="+".join)
def test_the_logits_and_every_gradient_match_float64(roles, changes):
    weights = AdaptedNoise(replace(PACKABLE, **changes), adapters=replace(BOTH, roles=roles))
    model = build_model(spec_of(weights, rank=BOTH.rank, alpha=BOTH.alpha, roles=list(roles)))
    logits, (expected, leaves) = model(TOKENS), in_float64(weights)
    assert relative_error(logits, expected) < 1e-5
    for each in (logits, expected):
        each.logsumexp(-1).sum().backward()
    for name, tensor in model.named_parameters():
        assert (tensor.grad is None) == (is_frozen(name, roles) and "_lora." not in name), name
        assert tensor.grad is None or relative_error(tensor.grad, leaves[name].grad) < 1e-4, name


@pytest.mark.parametrize("is_packed", [True, False])
def test_no_matmul_makes_anything_of_an_adapted_matrixs_shape(is_packed):
    def shapes_of_matmuls(spec):
        model = build_model(spec)
        with Watch() as watch:
            model(TOKENS).sum().backward()
        operands = [list(arguments.values()) for arguments in watch.arguments("mm")]
        operands += [[arguments["mat1"], arguments["mat2"]] for arguments in watch.arguments("addmm")]
        return {frozenset([left.shape[0], right.shape[1]]) for left, right, *_ in operands}

    weights = AdaptedNoise(replace(PACKABLE, num_attention_heads=6), is_packed=is_packed)
    adapted = {frozenset([64, width]) for width in (160, 96, 192)}  # qkv; out and down; gate_up
    assert adapted <= shapes_of_matmuls(spec_of(weights))
    assert not adapted & shapes_of_matmuls(spec_of(weights, rank=4))


@pytest.mark.parametrize("changes", [{}, LITE], ids=["plain", "lite"])
def test_any_range_of_a_merged_matrix_is_that_of_the_whole(changes):
    weights = AdaptedNoise(replace(PACKABLE, **changes), adapters=BOTH)
    spec, draw = merge_adapters(ModelSpec(weights)), random.Random(0)
    expected = merged(weights.config, {name: x.double() for name, x in weights.tensors.items()}, BOTH)
    assert list(spec.declarations) == list(expected) and spec.adapters is None and not spec.frozen_roles
    for name, tensor in expected.items():
        whole = spec.read(name, 0, tensor.numel())
        assert relative_error(whole, tensor.flatten()) < 1e-7
        edges = [0, *sorted(draw.choices(range(tensor.numel()), k=5)), tensor.numel()]
        assert torch.equal(torch.cat([spec.read(name, *span) for span in itertools.pairwise(edges)]), whole)


@pytest.mark.parametrize(
    ("lora", "stays_packed"),
    [
        ({"rank": 3, "alpha": 5}, True),
        ({"rank": 3, "alpha": 32}, True),
        ({"rank": 7, "alpha": 2}, True),
        ({"rank": 3, "roles": ["experts"]}, True),
        ({"rank": 5, "roles": ["attention"]}, True),
        ({"rank": 2}, False),
        ({}, True),
    ],
    ids=str,
)
def test_weights_with_adapters_start_as_the_same_function_under_any_settings(lora, stays_packed):
    weights = AdaptedNoise(adapters=BOTH)
    spec = spec_of(weights, freeze=["experts"], **lora)
    assert packed_names(spec) == EXPERTS * stays_packed
    model = build_model(spec)
    logits = model(TOKENS)
    assert relative_error(logits, in_float64(weights)[0]) < 1e-5
    # A rank whose rows were zero in both a and b could never learn.
    logits.logsumexp(-1).sum().backward()
    for name, tensor in model.named_parameters():
        if "moe" in name and "_lora." in name and "experts" not in LoraConfig(**lora).adapted_roles:
            assert tensor.grad is None, name
        elif name.endswith("_lora.b"):
            by_rank = tensor.grad.abs().sum((0, 2) if tensor.ndim == 3 else 0)
            assert len(by_rank) == lora["rank"] and by_rank.all(), name


def test_adapters_are_merged_into_experts_that_are_to_be_trained():
    weights = AdaptedNoise(adapters=BOTH)
    model = build_model(spec_of(weights))
    assert all(tensor.requires_grad and "_lora." not in name for name, tensor in model.named_parameters())
    assert relative_error(model(TOKENS), in_float64(weights)[0]) < 1e-5


def test_only_frozen_experts_are_packed():
    assert packed_names(spec_of(AdaptedNoise(), freeze=["experts"])) == EXPERTS
    assert packed_names(spec_of(AdaptedNoise(), freeze=["attention"])) == []
    assert packed_names(spec_of(AdaptedNoise(), rank=2, roles=["attention"])) == []


@pytest.mark.parametrize("wrong", [None, 0.123, float("nan"), float("inf")])
def test_one_value_off_the_grid_keeps_a_matrix_unpacked(wrong):
    weights = AdaptedNoise(replace(PACKABLE, num_local_experts=48), is_packed=False)
    if wrong is not None:
        weights.tensors[EXPERTS[1]][-1, -1, -1] = wrong
    spec = spec_of(weights, freeze=["experts"])
    assert list_unchecked(spec) == EXPERTS
    assert [is_on_grid(spec, name) for name in EXPERTS] == [True, wrong is None, True, True]


def test_experts_whose_width_is_no_multiple_of_a_block_are_not_packed():
    assert list_unchecked(spec_of(NoisyWeights(), freeze=["experts"])) == []


@pytest.mark.parametrize("is_packed", [True, False])
def test_any_range_of_packed_bytes_decodes_to_the_values(is_packed):
    weights, draw = AdaptedNoise(is_packed=is_packed), random.Random(1)
    for name, stored in weights.bytes.items():
        edges = [0, 0, *sorted(draw.choices(range(stored.numel()), k=5)), stored.numel()]
        parts = [ModelSpec(weights).read(name, *span, PACKED) for span in itertools.pairwise(edges)]
        found = torch.cat(parts).view_as(stored)
        assert torch.equal(values_of(found), values_of(stored))
        assert not is_packed or torch.equal(found, stored)
