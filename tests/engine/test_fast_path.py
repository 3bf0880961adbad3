"""What a GPU runs, on real CPU ranks: bf16, fused operations and every kind of parallelism at once.

Each token's experts are fixed by its id, so no rounding can reroute it, and each gradient can be held to a tight bound.
"""

import contextlib
import functools
from dataclasses import replace
from unittest import mock

import pytest
import torch
import torch.nn.functional as F

from gptoss_train.config.model import RopeScaling
from gptoss_train.config.optimization import LossConfig, OptimizerConfig, StepConfig
from gptoss_train.config.parallelism import ExpertsConfig, MemoryConfig, ParallelConfig
from gptoss_train.engine.batches import make_micro_batches
from gptoss_train.engine.forward import PassLayout
from gptoss_train.engine.machine import set_up_machine
from gptoss_train.engine.step import TrainStep
from gptoss_train.kernels.attention.operation import attention_reference
from gptoss_train.kernels.documents import Documents
from gptoss_train.kernels.experts import routed as operation
from gptoss_train.kernels.experts.routed import routed_experts_reference
from gptoss_train.loading.resolve import build_spec
from gptoss_train.model.execution import ExecutionContext
from gptoss_train.model.gpt_oss import GptOss, MixtureOfExperts
from gptoss_train.model.spec import build_model
from tests.support.models import SMALL, NoisyWeights, relative_error
from tests.support.parity import ROLES, is_frozen, row_for
from tests.support.runs import thorough

ROWS, LENGTH = 4, 160
BOUND = 2e-2  # bf16 rounds to 4e-3, and a gradient passes through a few dozen roundings


def rounded_weights():
    """Rounding can move a value across a clamp. So biases put some columns far beyond, and the rest stay inside."""
    weights = NoisyWeights(replace(SMALL, num_local_experts=8), RopeScaling(LENGTH, LENGTH))
    for name, tensor in weights.tensors.items():
        if name.endswith(("gate_up", "qkv.weight")):
            tensor *= 0.25 if name.endswith("gate_up") else 0.5
        if name.endswith("gate_up_bias"):
            tensor[:, ::8] += 12 * tensor[:, ::8].sign()
        if name.endswith("down_bias"):
            tensor *= 10  # as large as the experts' results
        if name.endswith("sinks"):
            tensor += 3  # so that they take a share at every position
        tensor.copy_(tensor.bfloat16())
    return weights


@contextlib.contextmanager
def routing_by_token_id():
    seen, hidden = [], GptOss.hidden

    def route(moe, x):
        first = seen[-1] ** 2 % 11 % 8  # uneven, and never 2, 6 or 7
        logits, experts = moe.router(x), torch.stack([first, (first + 1 + seen[-1] % 3) % 8], dim=1)
        return logits, logits.gather(1, experts).softmax(-1), experts

    def noting(model, tokens, *rest):
        seen.append(tokens)
        return hidden(model, tokens, *rest)

    with mock.patch.object(GptOss, "hidden", noting), mock.patch.object(MixtureOfExperts, "route", route):
        yield


@functools.cache
def float64_gradients():
    def experts(moe, x, weights, work):
        return routed_experts_reference(
            x, weights, work.experts, moe.gate_up, moe.gate_up_bias, moe.down, moe.down_bias, moe.swiglu
        )

    model, rows = build_model(rounded_weights(), dtype=torch.float64), [row_for("", 0, n) for n in range(ROWS)]
    with routing_by_token_id(), mock.patch.object(MixtureOfExperts, "forward", experts):
        for row in rows:
            documents = Documents(row.lengths, torch.device("cpu"))
            tokens, labels = (torch.from_numpy(x[: documents.tokens]) for x in (row.tokens, row.labels))
            execution = ExecutionContext(
                lambda _, q, k, v, s, window, __, d=documents: attention_reference(q, k, v, s, d, window)
            )
            logits = model.head(model.hidden(tokens, documents.positions, execution)[0])
            F.cross_entropy(logits, labels, reduction="sum").backward()
    predicted = sum(int((row.labels >= 0).sum()) for row in rows)
    return {name: parameter.grad.flatten() / predicted for name, parameter in model.named_parameters()}


def bf16_gradients(backend, recompute_layers, compiled, lose_bias=False, zero=3, freeze=()):
    parallel, weights = ParallelConfig(zero_stage=zero, expert=2, overlap=True), rounded_weights()
    memory, experts = MemoryConfig(moe_tile_tokens=60), ExpertsConfig(backend=backend)
    config = StepConfig(
        parallel=parallel, memory=memory, experts=experts, precision="bf16", compile=compiled, freeze=list(freeze)
    )
    # With no momentum and no clipping, Adam's first moment is the gradient.
    config.optimizer = OptimizerConfig(beta1=0.0, clip_norm=0)
    config.loss = LossConfig(balance_coef=0, router_z_coef=0)
    machine = set_up_machine(config)
    spec = build_spec(weights, config)
    train_step = TrainStep(spec, config, machine)
    batches = make_micro_batches(functools.partial(row_for, "", 0), ROWS, LENGTH, 2, 2, machine.mesh)

    def through_bias(*arguments, real=operation.gradient_through_bias):
        return real(*arguments) * (not lose_bias)

    with (
        routing_by_token_id(),
        mock.patch.object(operation, "gradient_through_bias", through_bias),
        mock.patch.object(F, "grouped_mm", wraps=F.grouped_mm) as grouped_mm,
    ):
        for _ in range(2):  # by the second step, ZeRO-3 prefetches
            train_step.run(batches, PassLayout(2, 2, recompute_layers), spec, 0.0)
    assert grouped_mm.called == (backend == "grouped")
    shares = [[share.name, share.start, share.tensors["exp_avg"].tolist()] for share in train_step.shards]
    train_step.close()
    return shares


def errors(results):
    wanted = float64_gradients()
    found = {name: torch.full_like(gradient, torch.nan) for name, gradient in wanted.items()}
    for name, start, values in (share for shares in results for share in shares):
        found[name][start : start + len(values)] = torch.tensor(values)
    return {name: relative_error(found[name], wanted[name]) for name in wanted}


@pytest.mark.parametrize(
    ("count", "backend", "recompute_layers", "compiled"),
    [
        (2, "grouped", 2, True),
        thorough(2, "looped", 1, True),
        (2, "looped", 2, False),
        (4, "grouped", 1, False),
    ],
)
def test_each_parameters_bf16_gradient_matches_float64(
    ranks, count, backend, recompute_layers, compiled, record_property
):
    found = errors(ranks(count, bf16_gradients, backend=backend, recompute_layers=recompute_layers, compiled=compiled))
    record_property("worst", max(found.values()))
    assert all(error < BOUND for error in found.values()), found


@pytest.mark.parametrize(
    ("count", "zero", "freeze", "compiled"),
    [
        (4, 1, [role for role in ROLES if role != "sinks"], False),
        thorough(2, 3, ["experts", "embedding", "head"], True),
    ],
)
def test_with_frozen_parts_the_others_bf16_gradients_match_float64(ranks, count, zero, freeze, compiled):
    settings = {"backend": "grouped", "recompute_layers": 1, "compiled": compiled, "zero": zero, "freeze": freeze}
    found = errors(ranks(count, bf16_gradients, **settings))
    assert all(error < BOUND for name, error in found.items() if not is_frozen(name, freeze)), found


def test_losing_the_second_biass_part_of_the_routers_gradient_fails_the_comparison(ranks):
    found = errors(ranks(2, bf16_gradients, backend="grouped", recompute_layers=2, compiled=False, lose_bias=True))
    assert found["layers.1.moe.router.weight"] > 3 * BOUND
