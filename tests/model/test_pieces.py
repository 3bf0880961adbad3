"""A block that runs by tiles of tokens and groups of heads computes what the whole block does."""

import random
from collections import Counter
from dataclasses import replace
from unittest import mock

import pytest
import torch

from gptoss_train.kernels.attention.backend import WithSinks
from gptoss_train.kernels.experts.backends import LoopedExperts
from gptoss_train.model.execution import MetricAccumulator
from tests.support.models import relative_error
from tests.support.parity import LITE, ROLES
from tests.support.pieces import FOUR_KV_HEADS, compute_loss, make_model, run_pass

LENGTHS = (70, 1, 29)
IN_PIECES = {"groups": 4, "tile_tokens": 32, "recompute_layers": 2}


def worst_error(found, expected):
    assert found.keys() == expected.keys()
    return max((relative_error(found[name], expected[name]), name) for name in expected)


@pytest.mark.parametrize("seed", range(16))
def test_the_loss_and_every_gradient_are_those_of_whole_blocks_in_float64(seed):
    rng = random.Random(seed)
    changes = rng.choice([{}, LITE, {"qk_norm": True}, LITE | {"qk_norm": True, "num_hidden_layers": 3}])
    freeze = rng.sample(sorted(ROLES.keys() - {"head"}), rng.choice([0, 0, 2, 4]))
    model = make_model(replace(FOUR_KV_HEADS, **changes), lora=seed % 2, freeze=freeze, dtype=torch.float64)
    lengths = [rng.randint(1, 40) for _ in range(rng.randint(1, 3))] + [20]
    router_logits = rng.random() < 0.5
    expected = run_pass(model, lengths, backend="reference", router_logits=router_logits)
    found = run_pass(
        model,
        lengths,
        groups=rng.choice([1, 2, 4]),
        tile_tokens=rng.choice([7, 19, 1000]),
        recompute_layers=rng.choice([1, 3, 3]),
        backend=rng.choice(["torch", "torch", "reference"]),
        router_logits=router_logits,
    )
    assert relative_error(found.pop("bounds"), expected.pop("bounds")) < 1e-6  # They are kept in fp32.
    assert worst_error(found, expected)[0] < 1e-10


@pytest.mark.parametrize("role", ROLES)
def test_one_role_alone_gets_the_gradients_of_whole_blocks(role):
    model = make_model(freeze=ROLES.keys() - {role})
    assert worst_error(run_pass(model, LENGTHS, **IN_PIECES), run_pass(model, LENGTHS))[0] < 1e-5


def test_many_tiles_in_bf16_are_as_close_to_float64_as_whole_blocks_are():
    # With every expert chosen, rounding cannot change the routing.
    config = replace(FOUR_KV_HEADS, num_local_experts=2)
    model = make_model(config, lora=True, dtype=torch.bfloat16)
    whole = run_pass(model, [256])
    pieces = run_pass(model, [256], groups=4, tile_tokens=8, recompute_layers=2)
    exact = run_pass(model.double(), [256])
    for name in exact:
        assert relative_error(pieces[name], exact[name]) < 1.5 * relative_error(whole[name], exact[name]) + 2e-3, name


def test_a_pass_without_gradients_gives_the_same_loss_and_runs_every_layer_in_pieces():
    model, seen = make_model(), []
    expected, _ = compute_loss(model, LENGTHS)
    model.layers[1].attention.qkv.register_forward_hook(lambda module, inputs, out: seen.append(len(out)))
    with torch.no_grad():
        found, _ = compute_loss(model, LENGTHS, groups=2, tile_tokens=32)
    assert relative_error(found, expected) < 1e-6
    assert max(seen) == 32


def test_full_attention_and_the_experts_second_matmul_run_only_once():
    tokens_by_step = Counter()
    attend, multiply = WithSinks.forward, LoopedExperts.forward

    def counted_attend(kernel, inputs):
        tokens_by_step["window" if inputs.window else "full"] += inputs.q.shape[0] * inputs.q.shape[1] / 8
        return attend(kernel, inputs)

    def counted_multiply(kernel):
        results, projected = multiply(kernel)
        tokens_by_step["experts"] += len(results) / 2
        return results, projected

    with (
        mock.patch.object(WithSinks, "forward", counted_attend),
        mock.patch.object(LoopedExperts, "forward", counted_multiply),
    ):
        run_pass(make_model(), LENGTHS, **IN_PIECES)
    assert tokens_by_step == {"full": 100, "window": 2 * 100, "experts": 2 * 100}


def test_a_hook_with_a_parameter_acts_and_its_metric_counts_once():
    model = make_model()
    attention = model.layers[0].attention
    attention.gate = torch.nn.Parameter(torch.linspace(-1, 1, model.config.hidden_size))
    attention.register_forward_pre_hook(lambda _, inputs: inputs[3].tally.sum("seen", inputs[3].membership.sum()))
    attention.register_forward_hook(lambda _, inputs, out: out * (inputs[0] * attention.gate).sigmoid())
    tally = MetricAccumulator()
    assert worst_error(run_pass(model, LENGTHS, tally=tally, **IN_PIECES), run_pass(model, LENGTHS))[0] < 1e-5
    assert tally.reduce(lambda flat: flat, torch.device("cpu"), 0, 1)["seen"] == 97


def test_the_gradient_that_a_block_is_given_is_left_as_it_was():
    model, seen = make_model(), []

    def watch(module, inputs, outputs):
        outputs[0].register_hook(lambda grad: seen.extend([grad, grad.clone()]))

    model.layers[0].register_forward_hook(watch)
    run_pass(model, LENGTHS, **IN_PIECES)
    assert torch.equal(*seen)
