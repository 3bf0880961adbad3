"""How one forward pass is carried out, and the metrics that modules record during it.

The caller passes an `ExecutionContext` down through the model. It has all that depends on the parallelism or on the
kind of pass. So the modules know no process group and no key-value cache, and the same modules train, evaluate and
generate.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence, Set
from dataclasses import dataclass, field
from typing import Protocol

import torch
from torch import Tensor

from gptoss_train.config.model import RopeScaling
from gptoss_train.kernels.attention.backend import LogitBounds
from gptoss_train.kernels.attention.operation import SavedAttention, attention
from gptoss_train.kernels.documents import Documents, to_device
from gptoss_train.kernels.experts.dispatch import TokenDispatcher
from gptoss_train.model.offload import Offloader


class Attend(Protocol):
    """Finds the keys that this rank's queries may see, and attends to them.

    The keys may be on this rank (`LocalAttention`), in a key-value cache, or on other ranks under sequence parallelism,
    which torchtitan calls context parallelism.
    """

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
        """Return the attention output for this rank's queries, [tokens, heads, dim].

        Args:
            layer: The layer's index.
            q: [tokens, heads, dim], with RoPE applied.
            k, v: [tokens, kv_heads, dim], of the same tokens.
            sinks: [heads].
            window: The number of keys that a query sees, its own included. None on a layer with full attention.
            saved: Under activation checkpointing, it carries the result to the recomputation.
        """


@dataclass(frozen=True)
class LocalAttention:
    """The `Attend` of a rank that holds every token of its documents."""

    documents: Documents
    backend: str
    # If given, it records a bound on each head's largest attention logit.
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
        """Attend within this rank's documents."""
        watch = self.bounds.watcher(layer) if self.bounds else None
        return attention(
            q,
            k,
            v,
            sinks,
            documents=self.documents,
            window=window,
            backend=self.backend,
            saved=saved,
            watch=watch,
        )


class MetricAccumulator:
    """A step's metrics, as named sums and maxima. They stay on the device until one collective reduces them all.

    Every rank must record the same names, each always with the same shape.
    """

    def __init__(self) -> None:
        self._sums: dict[str, list[Tensor]] = defaultdict(list)
        self._maxima: dict[str, list[Tensor]] = defaultdict(list)
        # For each sum that is to become a mean, the name of the sum to divide it by.
        self._divisors: dict[str, str] = {}

    def sum(self, name: str, value: Tensor | float, per: str | None = None) -> None:
        """Add to a sum over calls and ranks.

        With `per`, the metric is a mean over one of the batch's counts: "predicted" (the tokens that have a label),
        "tokens" (all but padding) or "rows" (the sequences).
        """
        self._sums[name].append(_to_detached_tensor(value))
        if per:
            self._divisors[name] = per

    def max(self, name: str, value: Tensor | float) -> None:
        """Keep the largest value over calls and ranks, element by element."""
        self._maxima[name].append(_to_detached_tensor(value))

    def merge(self, other: "MetricAccumulator") -> None:
        """Take over another accumulator's metrics, none of which may have the name of one here."""
        check_metric_names_unused(other._names(), taken=self._names())
        self._sums |= other._sums
        self._maxima |= other._maxima
        self._divisors |= other._divisors

    def reduce(
        self,
        all_reduce: Callable[[Tensor], Tensor],
        device: torch.device,
        rank: int,
        ranks: int,
    ) -> dict[str, Tensor]:
        """Return every metric over all ranks, in float64 on the host. All ranks must call it.

        `all_reduce` sums a tensor over the ranks, and is called once.
        """
        for name, per in self._divisors.items():
            if per not in self._sums:
                raise ValueError(f"The metric {name!r} has per={per!r}. Use one of: {', '.join(self._sums)}.")

        local = {}
        for name, values in self._sums.items():
            local[name] = _stack(values, device).sum(0)
        for name, values in self._maxima.items():
            # Each rank writes to a slot of its own, so that the all-reduce of the sums also gathers the maxima.
            largest = _stack(values, device).amax(0)
            slots = largest.new_zeros(ranks, *largest.shape)
            slots[rank] = largest
            local[name] = slots
        totals = _all_reduce_as_one(local, all_reduce)

        results = dict(totals)
        for name, per in self._divisors.items():
            results[name] = totals[name] / totals[per].clamp(min=1)
        for name in self._maxima:
            results[name] = totals[name].amax(0)
        return results

    def _names(self) -> set[str]:
        return {*self._sums, *self._maxima}


def check_metric_names_unused(names: Set[str], taken: Set[str]) -> None:
    """Raise if a metric that the user added has the name of a built-in one."""
    clashes = names & taken
    if clashes:
        raise ValueError(f"The run already has a metric called {min(clashes)!r}. Give yours another name.")


def _to_detached_tensor(value: Tensor | float) -> Tensor:
    """Return a value as a tensor that keeps no autograd graph alive."""
    if isinstance(value, Tensor):
        return value.detach()
    return torch.tensor(value, dtype=torch.float64)


def _stack(values: list[Tensor], device: torch.device) -> Tensor:
    """Stack tensors, some of which may be on the host, in float64 on the device."""
    on_device = [value if value.device == device else to_device(value, device) for value in values]
    return torch.stack(on_device).double()


def _all_reduce_as_one(tensors: dict[str, Tensor], all_reduce: Callable[[Tensor], Tensor]) -> dict[str, Tensor]:
    """Sum each tensor over the ranks, with one collective, and bring the results to the host."""
    # Ranks may have recorded their metrics in different orders.
    names = sorted(tensors)
    flat = torch.cat([tensors[name].flatten() for name in names])
    flat = all_reduce(flat).cpu()
    sizes = [tensors[name].numel() for name in names]
    parts = dict(zip(names, flat.split(sizes), strict=True))
    return {name: parts[name].view(tensor.shape) for name, tensor in tensors.items()}


@dataclass(frozen=True)
class ExecutionContext:
    """All that a forward pass needs beside the tokens and the weights."""

    attend: Attend
    # The RoPE scaling to use in place of the model's own.
    rope: RopeScaling | None = None
    # Takes tokens to the ranks that hold their experts.
    dispatcher: TokenDispatcher = field(default_factory=TokenDispatcher)
    experts_backend: str = "auto"
    # How many layers use activation checkpointing, counted from the first.
    recompute_layers: int = 0
    # If given, what those layers keep for the backward pass waits in host memory.
    offloader: Offloader | None = None
    # The most tokens that go through the experts at once. With None, all of them do.
    tile_tokens: int | None = None
    # If there are any, the checkpointed layers, or all layers of a pass without gradients, run in pieces: by tiles of
    # `tile_tokens`, and by equal groups of consecutive heads. These then stand in for `attend`, one for each group.
    head_groups: Sequence[Attend] = ()
    # [sequences, tokens]: 1 where the token belongs to that sequence and is not padding, and 0 elsewhere. Only a
    # training step gives it, and the pass then returns the routers' statistics.
    membership: Tensor | None = None
    # Whether those statistics include the routers' logits.
    router_logits: bool = False
    # Collects the metrics that modules record. A training step logs them, and other passes drop them.
    tally: MetricAccumulator = field(default_factory=MetricAccumulator)
    # Whether the routed experts' matrices are rounded to MXFP4 (fake quantization).
    quantize: bool = False
