"""A model's parameter counts, split as ZeRO and expert parallelism split them.

How much ZeRO moves at a time. Training sets DeepSpeed from these, and the planner counts their memory.
"""

from collections.abc import Collection, Iterable
from dataclasses import dataclass

from torch import nn

from gptoss_train.config.model import ModelConfig
from gptoss_train.model.parameters import Declaration, collect_declarations
from gptoss_train.model.weights import build_meta_model
from gptoss_train.optim.muon import matrix_blocks


@dataclass(frozen=True)
class ParameterSizes:
    layers: int
    full_layers: int
    embedding: int
    head: int  # a tied one too, although `outside` has it once
    outside: int  # all that is in no layer
    layer_dense: tuple[int, ...]  # each parameter of the largest layer
    layer_experts: tuple[int, ...]
    dense: int  # of the whole model
    experts: int

    @staticmethod
    def of(model: ModelConfig, without: Collection[str] = ()) -> "ParameterSizes":
        """A parameter whose role is in `without` counts as 0."""

        def sizes(module: nn.Module, split: bool = False) -> tuple[int, ...]:
            chosen = (each for each in collect_declarations(module).values() if each.split_by_expert == split)
            return tuple(each.size * (each.role not in without) for each in chosen)

        whole = build_meta_model(model)
        dense, experts = ([sizes(layer, split) for layer in whole.layers] for split in (False, True))
        all_dense = sum(sizes(whole))
        return ParameterSizes(
            layers=model.num_hidden_layers,
            full_layers=model.windows.count(None),
            embedding=sum(sizes(whole.embedding)),
            head=sum(sizes(whole.head)),
            outside=all_dense - sum(map(sum, dense)),
            layer_dense=max(dense, key=sum),
            layer_experts=max(experts, key=sum),
            dense=all_dense,
            experts=sum(map(sum, experts)),
        )

    @property
    def vocabulary(self) -> int:
        return max(self.embedding, self.head)

    @property
    def total(self) -> int:
        return self.dense + self.experts


@dataclass(frozen=True)
class MuonSizes:
    """Of the whole model's parameters that Muon updates."""

    dense: int
    experts: int
    flops: int  # of orthogonalising them all
    largest: int  # of the slabs, each of which one rank takes whole
    dearest: int  # in FLOPs

    @staticmethod
    def of(parameters: Iterable[Declaration]) -> "MuonSizes":
        found = [(each.split_by_expert, slab.size, slab.flops) for each in parameters for slab in matrix_blocks(each)]
        dense, experts = (sum(size for split, size, _ in found if split == wanted) for wanted in (False, True))
        sizes, flops = [size for _, size, _ in found], [flops for *_, flops in found]
        return MuonSizes(dense, experts, sum(flops), max(sizes, default=0), max(flops, default=0))


@dataclass(frozen=True)
class ZeroBuckets:
    """In parameters."""

    size: int  # of gradients that are reduced together, and of weights that stages 1 and 2 gather together
    # Stage 3:
    stage3_reduce_size: int  # in place of `size`
    persistence_threshold: int  # a parameter up to this size stays whole
    prefetch_size: int
    max_live_parameters: int  # prefetching stops once this many are gathered

    @staticmethod
    def of(sizes: ParameterSizes, trained: ParameterSizes, expert_degree: int) -> "ZeroBuckets":
        size = bucket_size(sizes.total)
        # Norms and biases stay whole. A small model's matrices are still released, as a large one's are.
        persistent = min(size // 16, 100_000)
        experts = [each // expert_degree for each in sizes.layer_experts]
        # A layer's experts go in one reduction. A second one, queuing behind it, would hold up the exchange of rows.
        reduced = max(size, sum(trained.layer_experts) // expert_degree) if expert_degree > 1 else size
        layer = [*sizes.layer_dense, *experts]
        gathered = sum(each for each in layer if each > persistent)
        # A gather is launched after the reductions that were issued before it, so whole layers must be fetched ahead,
        # or the device waits for both. Without expert parallelism a layer has several reductions, which end later.
        ahead = 1 if expert_degree > 1 else 2
        live = ahead * gathered + max(gathered, sizes.vocabulary) + sizes.layers * (sum(layer) - gathered)
        return ZeroBuckets(size, reduced, persistent, gathered, live)


def bucket_size(parameters: int) -> int:
    return min(parameters // 4, 200_000_000)
