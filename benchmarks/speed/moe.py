"""How fast is one mixture-of-experts layer, forward and backward, beside transformers' layer?

    python -m benchmarks.speed.moe [--model 20b_slice] [--shapes 4x4096]

The router is part of it. Its weights are random, and nothing forces the experts' loads to be even.
"""

import functools
from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from benchmarks.speed.timing import (
    DEVICE,
    MODELS,
    Table,
    make_parser,
    noise,
    randomize,
    time_in_turns,
    transformers_config,
)
from gptoss_train.config.model import ModelConfig
from gptoss_train.kernels.documents import Documents
from gptoss_train.kernels.fusion import fusion
from gptoss_train.model.execution import ExecutionContext, LocalAttention
from gptoss_train.model.gpt_oss import MixtureOfExperts


def contenders(model: ModelConfig, x: Tensor, compiled: bool) -> dict[str, Callable[[], object]]:
    """Return a forward and backward pass of our layer and of transformers' layer, with each kind of experts."""
    with torch.device("meta"):
        layer = MixtureOfExperts(model, expert_degree=1)
    layer = randomize(layer)
    grad = torch.randn_like(x)
    execution = ExecutionContext(LocalAttention(Documents((len(x),), DEVICE), "torch"))

    def ours(backend: str = "auto") -> None:
        _, weights, experts = layer.route(x)
        plan = layer.plan(experts, replace(execution, experts_backend=backend), keep=True)
        torch.autograd.grad(layer(x, weights, plan), [x, *layer.parameters()], grad)

    @functools.cache
    def reference_layer(implementation: str) -> torch.nn.Module:
        from transformers.models.gpt_oss.modeling_gpt_oss import GptOssMLP

        with torch.device("meta"):
            reference = GptOssMLP(transformers_config(model, experts_implementation=implementation))
        return randomize(reference)

    def theirs(implementation: str) -> None:
        reference = reference_layer(implementation)
        torch.autograd.grad(reference(x[None])[0], [x, *reference.parameters()], grad[None])

    other_backend = "grouped" if x.is_cpu else "looped"
    calls: dict[str, Callable[[], object]] = {"gptoss": ours}
    calls[f"gptoss, {other_backend} experts"] = functools.partial(ours, other_backend)
    if compiled:
        calls["gptoss, not compiled"] = fusion(False)(ours)
    for implementation in ("grouped_mm", "eager"):
        calls[f"transformers, {implementation}"] = functools.partial(theirs, implementation)
    return calls


def main() -> None:
    arguments = make_parser(__doc__, cpu_shapes="8x512", gpu_shapes="4x4096").parse_args()
    model = MODELS[arguments.model]
    table = Table(arguments)
    weights = model.hidden_size * (3 * model.intermediate_size * model.num_experts_per_tok + model.num_local_experts)
    for shape in arguments.shapes:
        x = noise(shape.tokens, model.hidden_size).requires_grad_()
        results = time_in_turns(contenders(model, x, arguments.compile), arguments.rounds)
        table.add(f"{shape.tokens:,} tokens", 6 * weights * shape.tokens, results)


if __name__ == "__main__":
    main()
