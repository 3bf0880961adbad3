"""Dropless expert parallelism: rank r of a group holds the r-th block of experts, and rows travel to them.

There is one all-to-all for each expert that a rank holds. Rows then arrive sorted by expert, with no further pass over
them, and the first experts can start while the rows of the others are on their way.
"""

import itertools
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar

import torch
import torch.distributed as dist
from torch import Tensor

from gptoss_train.config.parallelism import choose_experts_per_chunk
from gptoss_train.kernels.experts.dispatch import Route, RowTransfer, TokenDispatcher

Sizes = list[list[int]]  # rows, for each expert of a route and each rank


@dataclass(frozen=True)
class _RouteAcrossRanks(Route):
    first: int  # of the tile's rows that take this route
    sent: Sizes
    received: Sizes
    exchange: "ExpertParallelExchange"
    crosses_ranks: ClassVar[bool] = True

    @cached_property
    def sizes(self) -> list[int]:
        return [sum(each) for each in self.received]

    def dispatch(self, values: Tensor) -> RowTransfer:
        return _AllToAllTransfer(values, self)


class _AllToAllTransfer(RowTransfer):
    """The answers land where the values came from."""

    def __init__(self, values: Tensor, route: _RouteAcrossRanks) -> None:
        super().__init__(values)
        self._route, self._own = route, values.narrow(0, route.first, sum(map(sum, route.sent)))
        self._values.append(values.new_empty(sum(route.sizes), *values.shape[1:]))
        self._start(self._own, route.sent, self._values[-1], route.received)

    def wait_dispatch(self) -> Tensor:
        self._wait()
        return super().wait_dispatch()

    def combine(self, values: Tensor) -> None:
        self._start(values, self._route.received, self._own, self._route.sent)

    def wait_combine(self) -> Tensor:
        self._wait()
        return super().wait_combine()

    def _start(self, source: Tensor, send: Sizes, target: Tensor, receive: Sizes) -> None:
        exchange = self._route.exchange
        parts = zip(target.split([*map(sum, receive)]), source.split([*map(sum, send)]), receive, send, strict=True)
        self._handles = [dist.all_to_all_single(*part, exchange.group, async_op=exchange.overlap) for part in parts]

    def _wait(self) -> None:
        while self._handles:
            if (handle := self._handles.pop(0)) is not None:
                handle.wait()


@dataclass(frozen=True)
class ExpertParallelExchange(TokenDispatcher):
    group: dist.ProcessGroup
    overlap: bool = False

    @property
    def degree(self) -> int:
        return self.group.size()

    def routes(self, counts: Tensor) -> list[list[Route]]:
        outgoing = counts.permute(2, 0, 1).contiguous()  # [ranks, tiles, held]
        incoming = torch.empty_like(outgoing)
        dist.all_to_all_single(incoming, outgoing, group=self.group)
        sizes = zip(incoming.sum(0), *self._sizes_to_host(counts, incoming.permute(1, 2, 0)), strict=True)
        return [self._routes(*tile) for tile in sizes]

    def _sizes_to_host(self, sent: Tensor, received: Tensor) -> list[list[Sizes]]:
        """The layer's one host sync: an all-to-all takes its sizes from the host."""
        return torch.stack([sent, received]).tolist()

    def _routes(self, counts: Tensor, sent: Sizes, received: Sizes) -> list[Route]:
        step, firsts = choose_experts_per_chunk(len(sent), self.overlap), [0, *itertools.accumulate(map(sum, sent))]
        spans = [slice(start, start + step) for start in range(0, len(sent), step)]
        return [
            _RouteAcrossRanks(held, counts[held], firsts[held.start], sent[held], received[held], self)
            for held in spans
        ]
