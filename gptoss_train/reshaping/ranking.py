"""Ranking each layer's experts by what they add to the residual stream on some text."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from gptoss_train.data.sequence import PackedSequence
from gptoss_train.engine.machine import Machine
from gptoss_train.model.gpt_oss import MixtureOfExperts
from gptoss_train.model.weights import Weights
from gptoss_train.reshaping.layerwise import LayerwiseModel, TextBatch


@dataclass(frozen=True)
class ExpertUse:
    """How a model used its experts on some text. Both tensors are [layers, experts]."""

    # The tokens that chose each expert.
    counts: Tensor
    # The sum, over those tokens, of the routing weight times the norm of the expert's output.
    contributions: Tensor


def measure_expert_use(
    weights: Weights,
    sequences: Sequence[PackedSequence],
    machine: Machine,
    progress: Callable[[str], None],
) -> ExpertUse:
    """Run the model over the sequences, a layer at a time, and sum what each expert did. Padding does not count."""
    model = LayerwiseModel(weights, sequences, machine, progress)
    shape = (weights.config.num_hidden_layers, weights.config.num_local_experts)
    use = ExpertUse(torch.zeros(shape, dtype=torch.float64), torch.zeros(shape, dtype=torch.float64))
    for layer, block in enumerate(model.layers()):
        for batch in model.batches:
            with block.moe.register_forward_pre_hook(_make_recorder(model, batch, use, layer)):
                model.run(block, batch)
    return use


def _make_recorder(model: LayerwiseModel, batch: TextBatch, use: ExpertUse, layer: int) -> Callable[..., None]:
    """Return a hook for a layer's mixture of experts, which adds a batch to `use`."""

    def record(moe: MixtureOfExperts, arguments: tuple[Tensor, ...]) -> None:
        x = arguments[0][batch.is_text]
        _, routing_weights, experts = moe.route(x)
        # The kernel gives only the sum over a token's experts, so it gets one choice of each token at a time.
        for choice in range(moe.top):
            chosen = experts[:, choice : choice + 1]
            plan = moe.plan(chosen, model.make_context(batch), keep=False)
            weighted = moe.forward(x, routing_weights[:, choice : choice + 1], plan)
            norms = torch.linalg.vector_norm(weighted, dim=1, dtype=torch.float32).cpu().double()
            indices = chosen[:, 0].cpu()
            use.contributions[layer].index_add_(0, indices, norms)
            use.counts[layer].index_add_(0, indices, torch.ones_like(norms))

    return record


def choose_best_experts(scores: Tensor, count: int) -> list[list[int]]:
    """Return each layer's `count` experts with the highest scores, in their old order. scores: [layers, experts]."""
    best = scores.argsort(dim=1, descending=True, stable=True)[:, :count]
    return best.sort(dim=1).values.tolist()
