"""How fast is one mixture-of-experts layer, forward and backward, beside transformers' layer?

    python -m benchmarks.speed.moe [--model 20b_slice] [--shapes 4x4096]

The router is part of it. Its weights are random, and nothing forces the experts' loads to be even.
"""

import functools
from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from benchmarks.speed.timing import DEVICE, MODELS, Table, fill, noise, options, peer_config, race
from gptoss_train.config.model import ModelConfig
from gptoss_train.kernels.documents import Documents
from gptoss_train.kernels.fusion import fusion
from gptoss_train.model.execution import ExecutionContext, LocalAttention
from gptoss_train.model.gpt_oss import MixtureOfExperts


def contenders(model: ModelConfig, x: Tensor, compiled: bool) -> dict[str, Callable[[], object]]:
    with torch.device("meta"):
        layer = MixtureOfExperts(model, expert_degree=1)
    layer, grad = fill(layer), torch.randn_like(x)
    execution = ExecutionContext(LocalAttention(Documents((len(x),), DEVICE), "torch"))

    def ours(backend: str = "auto") -> None:
        _, weights, experts = layer.route(x)
        work = layer.plan(experts, replace(execution, experts_backend=backend), keep=True)
        torch.autograd.grad(layer(x, weights, work), [x, *layer.parameters()], grad)

    @functools.cache
    def peer_layer(implementation: str) -> torch.nn.Module:
        from transformers.models.gpt_oss.modeling_gpt_oss import GptOssMLP

        with torch.device("meta"):
            peer = GptOssMLP(peer_config(model, experts_implementation=implementation))
        return fill(peer)

    def theirs(implementation: str) -> None:
        peer = peer_layer(implementation)
        torch.autograd.grad(peer(x[None])[0], [x, *peer.parameters()], grad[None])

    other = "grouped" if x.is_cpu else "looped"
    return {
        "gptoss": ours,
        f"gptoss, {other} experts": functools.partial(ours, other),
        **({"gptoss, not compiled": fusion(False)(ours)} if compiled else {}),
        **{f"transformers, {name}": functools.partial(theirs, name) for name in ("grouped_mm", "eager")},
    }


def main() -> None:
    arguments = options(__doc__, ("8x512", "4x4096")).parse_args()
    model, table = MODELS[arguments.model], Table(arguments)
    weights = model.hidden_size * (3 * model.intermediate_size * model.num_experts_per_tok + model.num_local_experts)
    for shape in arguments.shapes:
        x = noise(shape.tokens, model.hidden_size).requires_grad_()
        results = race(contenders(model, x, arguments.compile), arguments.rounds)
        table.add(f"{shape.tokens:,} tokens", 6 * weights * shape.tokens, results)


if __name__ == "__main__":
    main()
