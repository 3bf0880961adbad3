"""The one differentiable collective that both exchanges are built from.

Attention over tokens that are cut into equal, consecutive shards, one for each rank of a group.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from gptoss_train.kernels.attention.backend import LogitBounds, LogitWatcher
from gptoss_train.kernels.attention.operation import SavedAttention, attention
from gptoss_train.kernels.documents import Documents


def all_to_all(x: Tensor, send: list[int], receive: list[int], group: dist.ProcessGroup) -> Tensor:
    """Along the first axis, `send[r]` entries go to the group's rank r and `receive[r]` arrive from it."""
    return _AllToAll.apply(x, send, receive, group)


def _exchange(x: Tensor, send: list[int], receive: list[int], group: dist.ProcessGroup) -> Tensor:
    received = x.new_empty(sum(receive), *x.shape[1:])
    dist.all_to_all_single(received, x.contiguous(), receive, send, group)
    return received


class _AllToAll(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, send: list[int], receive: list[int], group: dist.ProcessGroup) -> Tensor:
        ctx.way_back = receive, send, group
        return _exchange(x, send, receive, group)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return _exchange(grad, *ctx.way_back), None, None, None


@dataclass(frozen=True)
class SequenceParallelAttention:
    documents: Documents  # of the whole group's tokens
    backend: str
    group: dist.ProcessGroup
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
        rank, heads = self.group.rank(), len(sinks) // self.group.size()
        if window is None:
            watch = self.bounds.watcher(layer, heads=slice(rank * heads, (rank + 1) * heads)) if self.bounds else None
            return self.ulysses_attention(q, k, v, sinks, window, saved, watch)
        watch = self.bounds.watcher(layer, tokens=slice(rank * len(q), (rank + 1) * len(q))) if self.bounds else None
        return self.with_halo(q, k, v, sinks, window, watch)

    def ulysses_attention(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        sinks: Tensor,
        window: int | None,
        saved: SavedAttention | None,
        watch: LogitWatcher | None = None,
    ) -> Tensor:
        """Ulysses: trade this shard of every head for every token of some heads, and trade the result back."""
        degree = self.group.size()
        if (copies := degree // k.shape[1]) > 1:
            k, v = (x[:, :, None].expand(-1, -1, copies, -1).flatten(1, 2) for x in (k, v))
        parts = [x.unflatten(1, (degree, -1)).transpose(0, 1) for x in (q, k, v)]  # [ranks, tokens, heads, dim]
        q, k, v = self._swap(torch.cat(parts, dim=2)).flatten(0, 1).split([part.shape[2] for part in parts], dim=1)
        own_sinks = sinks.chunk(degree)[self.group.rank()]
        out = attention(q, k, v, own_sinks, self.documents, window, self.backend, saved, watch)
        return self._swap(out.unflatten(0, (degree, -1))).transpose(0, 1).flatten(1, 2)

    def with_halo(
        self, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor, window: int, watch: LogitWatcher | None
    ) -> Tensor:
        """Fetch only the window - 1 keys and values before this shard, from as many ranks as hold them."""
        rank, shard, ranks = self.group.rank(), len(q), range(self.group.size())

        def needed(sender: int, receiver: int) -> int:
            return min(max(window - 1 - (receiver - sender - 1) * shard, 0), shard) if sender < receiver else 0

        send, receive = [needed(rank, other) for other in ranks], [needed(other, rank) for other in ranks]
        longest = max(send)
        tail = torch.stack([k[shard - longest :], v[shard - longest :]], dim=1)
        halo = all_to_all(torch.cat([tail[longest - count :] for count in send]), send, receive, self.group)
        # The halo gets queries of zeros, whose results are dropped: every kernel then sees plain self-attention.
        q = F.pad(q, (0, 0, 0, 0, len(halo), 0))
        k, v = torch.cat([halo[:, 0], k]), torch.cat([halo[:, 1], v])
        span = (rank * shard - len(halo), (rank + 1) * shard)
        if span not in self._spans:
            self._spans[span] = self.documents.between(*span)
        return attention(q, k, v, sinks, self._spans[span], window, self.backend, watch=watch)[len(halo) :]

    @cached_property
    def _spans(self) -> dict[tuple[int, int], Documents]:
        """Shared by the windowed layers, so the boundaries go to the device once."""
        return {}

    def _swap(self, x: Tensor) -> Tensor:
        one_each = [1] * self.group.size()
        return all_to_all(x, one_each, one_each, self.group)
