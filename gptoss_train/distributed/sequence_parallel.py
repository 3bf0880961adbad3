"""Sequence parallelism: attention over tokens that are cut into equal, consecutive shards, one for each rank.

This is what torchtitan calls context parallelism, and has nothing to do with tensor parallelism. The key
parallel.sequence sets its degree.

A full-attention layer uses Ulysses: an all-to-all trades this rank's shard of every head for all tokens of some heads,
and a second one trades the result back. A sliding-window layer needs only the last few keys and values before its
shard, called the halo, and fetches just those.

In this module q is [shard tokens, heads, head dim], k and v are [shard tokens, key-value heads, head dim], and sinks is
[heads]: gpt-oss's learned logit for each head, which joins the softmax's denominator. Every output has the shape of q.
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


@dataclass(frozen=True)
class SequenceParallelAttention:
    """Attention for one micro-batch whose tokens are sharded over `group`. Every call is a collective over the group.

    Attributes:
        documents: The document boundaries of the whole group's tokens.
        backend: The name of the attention kernel.
        bounds: Collects an upper bound on each head's attention logits, if QK-clip or the diagnostics want it.
    """

    documents: Documents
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
        """Return the attention output of this rank's shard.

        Args:
            window: The length of the sliding window, or None in a full-attention layer.
            saved: Under activation checkpointing, keeps the kernel's output so that it is not recomputed.
        """
        watch = None
        if window is None:
            if self.bounds:
                local_heads = self._local_slice(len(sinks) // self.group.size())
                watch = self.bounds.watcher(layer, heads=local_heads)
            return self.ulysses_attention(q, k, v, sinks, window, saved, watch)

        if self.bounds:
            watch = self.bounds.watcher(layer, tokens=self._local_slice(len(q)))
        return self.halo_attention(q, k, v, sinks, window, watch)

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
        """Trade this shard of every head for all tokens of some heads, attend, and trade the output back."""
        degree = self.group.size()
        # With fewer key-value heads than ranks, several ranks need a copy of the same head.
        copies = degree // k.shape[1]
        if copies > 1:
            k = _repeat_heads(k, copies)
            v = _repeat_heads(v, copies)

        # q, k and v travel in one all-to-all, side by side along the heads.
        parts = [x.unflatten(1, (degree, -1)).transpose(0, 1) for x in (q, k, v)]
        head_counts = [part.shape[2] for part in parts]
        qkv = torch.cat(parts, dim=2)  # [ranks, shard tokens, local heads, head dim]
        qkv = self._transpose_ranks(qkv).flatten(0, 1)  # [all tokens, local heads, head dim]
        q, k, v = qkv.split(head_counts, dim=1)

        local_sinks = sinks.chunk(degree)[self.group.rank()]
        output = attention(q, k, v, local_sinks, self.documents, window, self.backend, saved, watch)

        by_rank = self._transpose_ranks(output.unflatten(0, (degree, -1)))
        return by_rank.transpose(0, 1).flatten(1, 2)

    def halo_attention(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        sinks: Tensor,
        window: int,
        watch: LogitWatcher | None,
    ) -> Tensor:
        """Fetch the `window - 1` keys and values before this shard, from as many ranks as hold them, and attend."""
        rank = self.group.rank()
        ranks = range(self.group.size())
        shard_tokens = len(q)
        send = [_count_halo_tokens(rank, other, shard_tokens, window) for other in ranks]
        receive = [_count_halo_tokens(other, rank, shard_tokens, window) for other in ranks]

        # Each later rank gets the end of this shard, and the further away it is, the less.
        longest = max(send)
        tail_start = shard_tokens - longest
        tail = torch.stack([k[tail_start:], v[tail_start:]], dim=1)  # [tokens, 2, key-value heads, head dim]
        pieces = [tail[longest - count :] for count in send]
        halo = all_to_all(torch.cat(pieces), send, receive, self.group)
        halo_tokens = len(halo)

        # The halo gets queries of zeros, whose outputs are dropped. Every kernel then sees plain self-attention.
        q = F.pad(q, (0, 0, 0, 0, halo_tokens, 0))
        k = torch.cat([halo[:, 0], k])
        v = torch.cat([halo[:, 1], v])
        shard = self._local_slice(shard_tokens)
        documents = self._documents_between(shard.start - halo_tokens, shard.stop)
        output = attention(q, k, v, sinks, documents, window, self.backend, watch=watch)
        return output[halo_tokens:]

    def _local_slice(self, length: int) -> slice:
        """Return this rank's part of an axis of which every rank has `length` entries."""
        start = self.group.rank() * length
        return slice(start, start + length)

    def _documents_between(self, start: int, stop: int) -> Documents:
        """Return the document boundaries within a range of the group's tokens."""
        if (start, stop) not in self._documents_by_range:
            self._documents_by_range[start, stop] = self.documents.between(start, stop)
        return self._documents_by_range[start, stop]

    @cached_property
    def _documents_by_range(self) -> dict[tuple[int, int], Documents]:
        """A cache that the sliding-window layers share, so that the boundaries are copied to the device once."""
        return {}

    def _transpose_ranks(self, x: Tensor) -> Tensor:
        """Send `x[r]` to rank r, and return a tensor whose entry r has come from rank r."""
        one_per_rank = [1] * self.group.size()
        return all_to_all(x, one_per_rank, one_per_rank, self.group)


def _repeat_heads(x: Tensor, copies: int) -> Tensor:
    """Repeat each head of [tokens, heads, head dim], which gives [tokens, heads * copies, head dim]."""
    return x[:, :, None].expand(-1, -1, copies, -1).flatten(1, 2)


def _count_halo_tokens(sender: int, receiver: int, shard_tokens: int, window: int) -> int:
    """Return how many of the sender's last tokens lie in the window of the receiver's first token."""
    if sender >= receiver:
        return 0
    tokens_between = (receiver - sender - 1) * shard_tokens
    reach = max(window - 1 - tokens_between, 0)
    return min(reach, shard_tokens)


def all_to_all(x: Tensor, send: list[int], receive: list[int], group: dist.ProcessGroup) -> Tensor:
    """Run a differentiable all-to-all along the first axis. Collective over the group.

    `send[r]` entries go to the group's rank r, and `receive[r]` entries arrive from it.
    """
    return _AllToAll.apply(x, send, receive, group)


class _AllToAll(torch.autograd.Function):
    """An all-to-all whose backward pass is the same all-to-all in the other direction."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        send: list[int],
        receive: list[int],
        group: dist.ProcessGroup,
    ) -> Tensor:
        ctx.send = send
        ctx.receive = receive
        ctx.group = group
        return _run_all_to_all(x, send, receive, group)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        grad_x = _run_all_to_all(grad, send=ctx.receive, receive=ctx.send, group=ctx.group)
        return grad_x, None, None, None


def _run_all_to_all(x: Tensor, send: list[int], receive: list[int], group: dist.ProcessGroup) -> Tensor:
    """Allocate the output, and run the all-to-all into it."""
    received = x.new_empty(sum(receive), *x.shape[1:])
    dist.all_to_all_single(received, x.contiguous(), receive, send, group)
    return received
