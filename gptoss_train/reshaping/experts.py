"""Keeping some of each layer's experts, or copying them. An expert goes with its row of the router.

Copies that began equal and got the same tokens would get the same gradients, and stay equal for good. So they are set
apart, in one of three ways:

- The copies of a model's only expert get a random router. Any choice among them gives the same output, and each learns
  from other tokens.
- If a token takes all of an expert's copies, they share out its neurons. Each copy keeps the rows of `down` for its own
  neurons, multiplied by the number of copies, so that their mean is the expert.
- Otherwise a token has to choose among the copies, and noise on their rows of the router gives each its own tokens.
"""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from gptoss_train.model.parameters import PACKED, Init
from gptoss_train.model.spec import ModelSpec
from gptoss_train.model.weights import draw_initial_values
from gptoss_train.reshaping.shape import takes_all_copies

# The noise on a copy's row of the router, as a share of the root mean square of the router's weights.
_ROUTER_NOISE = 0.1


class SelectedExperts:
    """The weights of `inner` with other experts. `origins[layer]` lists the expert that each of them is."""

    def __init__(self, inner: ModelSpec, origins: Sequence[Sequence[int]], experts_per_token: int) -> None:
        self.config = replace(inner.config, num_local_experts=len(origins[0]), num_experts_per_tok=experts_per_token)
        self.rope = inner.rope
        self.packed = frozenset(name for name, declared in inner.declarations.items() if declared.is_on_grid)
        self._inner = inner
        self._origins = origins

    def read(self, name: str, start: int, stop: int) -> Tensor:
        """Return elements start..stop of a flattened parameter."""
        if ".moe." not in name:
            return self._inner.read(name, start, stop)
        return self._read_by_expert(name, start, stop, self._inner.declarations[name].size, kind=None)

    def read_packed(self, name: str, start: int, stop: int) -> Tensor:
        """Return bytes start..stop of one of the `packed` matrices, as the source stores them."""
        size = replace(self._inner.declarations[name], is_packed=True).held_size
        return self._read_by_expert(name, start, stop, size, PACKED)

    def _read_by_expert(self, name: str, start: int, stop: int, inner_size: int, kind: str | None) -> Tensor:
        """Read a range of a parameter whose first axis is the experts. It has `inner_size` elements in `inner`."""
        origins = self._origins[int(name.split(".")[1])]
        size = inner_size // self._inner.config.num_local_experts
        parts = []
        for expert, origin in enumerate(origins):
            first = max(start - expert * size, 0)
            last = min(stop - expert * size, size)
            if first < last:
                parts.append(self._inner.read(name, origin * size + first, origin * size + last, kind))
        return torch.cat(parts) if parts else self._inner.read(name, 0, 0, kind)


class CopiedExperts(SelectedExperts):
    """The weights of `inner` with `experts` experts in each layer. Expert e is a copy of e modulo the old number."""

    def __init__(self, inner: ModelSpec, experts: int, experts_per_token: int, seed: int) -> None:
        self._old_experts = inner.config.num_local_experts
        origins = [expert % self._old_experts for expert in range(experts)]
        super().__init__(inner, [origins] * inner.config.num_hidden_layers, experts_per_token)
        self._seed = seed
        self._shares_neurons = self._old_experts > 1 and takes_all_copies(inner.config, self.config)
        if self._shares_neurons:
            self.packed = frozenset(name for name in self.packed if not name.endswith("moe.down"))

    def read(self, name: str, start: int, stop: int) -> Tensor:
        """Return elements start..stop of a flattened parameter."""
        values = super().read(name, start, stop)
        if self._shares_neurons and name.endswith("moe.down"):
            return values * self._compute_shares(start, stop).to(values.device)
        if not self._shares_neurons and name.endswith("router.weight"):
            return values + self._draw_router_noise(name, start, stop)
        return values

    def _compute_shares(self, start: int, stop: int) -> Tensor:
        """Return the factors of a range of `down`, which is [experts, neurons, hidden]."""
        copies = self.config.num_local_experts // self._old_experts
        row = torch.arange(start, stop) // self.config.hidden_size
        copy = row // self.config.intermediate_size // self._old_experts
        neuron = row % self.config.intermediate_size
        return torch.where(neuron % copies == copy, copies, 0)

    def _draw_router_noise(self, name: str, start: int, stop: int) -> Tensor:
        """Return what is added to a range of a router's matrix."""
        if self._old_experts == 1:
            return draw_initial_values(name, Init(std=self.config.initializer_range), self._seed, start, stop)
        old_weights = self._inner.read(name, 0, self._inner.declarations[name].size)
        std = _ROUTER_NOISE * float(old_weights.square().mean().sqrt())
        return draw_initial_values(name, Init(std=std), self._seed, start, stop)
