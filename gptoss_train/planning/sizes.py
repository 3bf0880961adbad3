"""A model's parameter counts, split as ZeRO and expert parallelism split them."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass

from torch import nn

from gptoss_train.config.model import ModelConfig
from gptoss_train.model.parameters import Declaration, declared_in
from gptoss_train.model.weights import empty_model
from gptoss_train.optim.ownership import slabs


@dataclass(frozen=True)
class Sizes:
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
    def of(model: ModelConfig, without: Collection[str] = ()) -> "Sizes":
        """A parameter whose role is in `without` counts as 0."""

        def sizes(module: nn.Module, split: bool = False) -> tuple[int, ...]:
            chosen = (each for each in declared_in(module).values() if each.split_by_expert == split)
            return tuple(each.size * (each.role not in without) for each in chosen)

        whole = empty_model(model)
        dense, experts = ([sizes(layer, split) for layer in whole.layers] for split in (False, True))
        all_dense = sum(sizes(whole))
        return Sizes(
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
        found = [(each.split_by_expert, slab.size, slab.flops) for each in parameters for slab in slabs(each)]
        dense, experts = (sum(size for split, size, _ in found if split == wanted) for wanted in (False, True))
        sizes, flops = [size for _, size, _ in found], [flops for *_, flops in found]
        return MuonSizes(dense, experts, sum(flops), max(sizes, default=0), max(flops, default=0))
