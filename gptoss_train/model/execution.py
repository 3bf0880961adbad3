"""A step's metrics, as named sums and maxima. They stay on the device until one collective reduces them all.

How a forward pass is carried out. The caller passes this in, so the model knows no process group and no cache.
"""

from collections import defaultdict
from collections.abc import Callable, Set
from dataclasses import dataclass, field
from typing import Protocol

import torch
from torch import Tensor

from gptoss_train.config.model import RopeScaling
from gptoss_train.kernels.attention.backend import LogitBounds
from gptoss_train.kernels.attention.operation import SavedAttention, attention
from gptoss_train.kernels.documents import Documents, to_device
from gptoss_train.kernels.experts.dispatch import TokenDispatcher


class MetricAccumulator:
    """Every rank must record the same names, each always with the same shape."""

    def __init__(self) -> None:
        self._sums: dict[str, list[Tensor]] = defaultdict(list)
        self._maxima: dict[str, list[Tensor]] = defaultdict(list)
        self._per: dict[str, str] = {}

    def sum(self, name: str, value: Tensor | float, per: str | None = None) -> None:
        """Add up over calls and ranks. `per` names another sum to divide by: "predicted", "tokens" or "rows"."""
        self._sums[name].append(_detached(value))
        if per:
            self._per[name] = per

    def max(self, name: str, value: Tensor | float) -> None:
        """Keep the largest over calls and ranks, element by element."""
        self._maxima[name].append(_detached(value))

    def join(self, other: "MetricAccumulator") -> None:
        """Take over its records, which must have names of their own."""
        check_metric_names_unused({*other._sums, *other._maxima}, taken={*self._sums, *self._maxima})
        self._sums |= other._sums
        self._maxima |= other._maxima
        self._per |= other._per

    def reduce(
        self, all_reduce: Callable[[Tensor], Tensor], device: torch.device, rank: int, ranks: int
    ) -> dict[str, Tensor]:
        """The same on every rank, in float64 on the host. `all_reduce` sums over the ranks, and is called once."""

        def stacked(values: list[Tensor]) -> Tensor:
            return torch.stack([x if x.device == device else to_device(x, device) for x in values]).double()

        for name, per in self._per.items():
            if per not in self._sums:
                raise ValueError(f"The metric {name!r} has per={per!r}. Use one of: {', '.join(self._sums)}.")
        own = {name: stacked(values).sum(0) for name, values in self._sums.items()}
        for name, values in self._maxima.items():
            # Each rank has a place of its own, so that a maximum can ride on the sum.
            own[name] = torch.zeros(ranks, *values[0].shape, dtype=torch.float64, device=device)
            own[name][rank] = stacked(values).amax(0)
        names = sorted(own)
        flat = all_reduce(torch.cat([own[name].flatten() for name in names])).cpu()
        parts = dict(zip(names, flat.split([own[name].numel() for name in names]), strict=True))
        totals = {name: parts[name].view(value.shape) for name, value in own.items()}
        means = {name: totals[name] / totals[per].clamp(min=1) for name, per in self._per.items()}
        return totals | means | {name: totals[name].amax(0) for name in self._maxima}


def check_metric_names_unused(names: Set[str], taken: Set[str]) -> None:
    if both := names & taken:
        raise ValueError(f"The run already has a metric called {min(both)!r}. Give yours another name.")


def _detached(value: Tensor | float) -> Tensor:
    return value.detach() if isinstance(value, Tensor) else torch.tensor(value, dtype=torch.float64)


class Attend(Protocol):
    """Finds the keys that this rank's queries may see, and attends to them. Shapes are those of `attention`."""

    def __call__(
        self,
        layer: int,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        sinks: Tensor,
        window: int | None,
        saved: SavedAttention | None,
    ) -> Tensor: ...


@dataclass(frozen=True)
class LocalAttention:
    """Every token of the documents is at hand."""

    documents: Documents
    backend: str
    bounds: LogitBounds | None = None

    def __call__(
        self,
        layer: int,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        sinks: Tensor,
        window: int | None,
        saved: SavedAttention | None,
    ) -> Tensor:
        watch = self.bounds.watcher(layer) if self.bounds else None
        return attention(q, k, v, sinks, self.documents, window, self.backend, saved, watch)


@dataclass(frozen=True)
class ExecutionContext:
    attend: Attend
    rope: RopeScaling | None = None  # unset: the model's own
    exchange: TokenDispatcher = field(default_factory=TokenDispatcher)
    experts_backend: str = "auto"
    recompute_layers: int = 0  # the first so many
    tile_tokens: int | None = None  # the most tokens that go through the experts at once
    # [rows, tokens]: 1 where a token belongs to a row and is not padding. Given, the pass sums up the routing.
    membership: Tensor | None = None
    router_logits: bool = False  # whether it also returns those
    tally: MetricAccumulator = field(
        default_factory=MetricAccumulator
    )  # what a module records here in a training step is logged
    quantize: bool = False  # whether the routed experts are rounded to MXFP4
