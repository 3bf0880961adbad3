"""Dropless expert parallelism: rank r of a group holds the r-th block of experts, and tokens are sent to them.

A *row* is the copy of a token that goes to one of its chosen experts. A *tile* is the part of a micro-batch's tokens
that the MoE layer works on at once. Each rank's local experts are split into *chunks*, and a *route* carries a tile's
rows to the same chunk on every rank. The base classes are in kernels/experts/dispatch.py.

There is one all-to-all for each local expert. Rows then arrive sorted by expert, with no further pass over them, and
the first experts can start while the rows of the others are on their way.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar

import torch
import torch.distributed as dist
from torch import Tensor

from gptoss_train.config.parallelism import choose_experts_per_chunk
from gptoss_train.kernels.experts.dispatch import Route, RowTransfer, TokenDispatcher

# Numbers of rows on the host, as [local experts][ranks].
SplitSizes = list[list[int]]


@dataclass(frozen=True)
class ExpertParallelExchange(TokenDispatcher):
    """A token dispatcher that sends rows to the ranks of their experts by all-to-all.

    Attributes:
        group: The ranks among which the experts are split.
        overlap: Whether the all-to-alls are asynchronous, so that they run while experts compute.
    """

    group: dist.ProcessGroup
    overlap: bool = False

    @property
    def degree(self) -> int:
        """The number of ranks among which the experts are split."""
        return self.group.size()

    def routes(self, counts: Tensor, is_packed: bool = False) -> list[list[Route]]:
        """Tell every rank how many rows it will get, and return each tile's routes. Collective over the group.

        Args:
            counts: [tiles, local experts, ranks], the number of rows that this rank sends to each expert.
            is_packed: Whether the experts are decoded a chunk at a time.
        """
        outgoing = counts.permute(2, 0, 1).contiguous()  # [ranks, tiles, local experts]
        incoming = torch.empty_like(outgoing)
        dist.all_to_all_single(incoming, outgoing, group=self.group)

        expert_counts = incoming.sum(0)  # [tiles, local experts]
        send_sizes, receive_sizes = self._sizes_to_host(counts, incoming.permute(1, 2, 0))
        tiles = zip(expert_counts, send_sizes, receive_sizes, strict=True)
        chunk_size = choose_experts_per_chunk(counts.shape[1], is_chunked=self.overlap or is_packed)
        return [self._routes_of_tile(*tile, chunk_size) for tile in tiles]

    def _sizes_to_host(self, sent: Tensor, received: Tensor) -> list[list[SplitSizes]]:
        """Copy both tensors of counts to the host, where an all-to-all needs them. It is the layer's only host sync."""
        return torch.stack([sent, received]).tolist()

    def _routes_of_tile(
        self,
        expert_counts: Tensor,
        send_sizes: SplitSizes,
        receive_sizes: SplitSizes,
        chunk_size: int,
    ) -> list[Route]:
        """Split the local experts into chunks, and return a route for each chunk."""
        local_experts = len(send_sizes)
        routes: list[Route] = []
        first_row = 0
        for start in range(0, local_experts, chunk_size):
            chunk = slice(start, start + chunk_size)
            route = _AllToAllRoute(
                chunk,
                expert_counts[chunk],
                first_row=first_row,
                send_sizes=send_sizes[chunk],
                receive_sizes=receive_sizes[chunk],
                dispatcher=self,
            )
            routes.append(route)
            first_row += route.rows_sent
        return routes


@dataclass(frozen=True)
class _AllToAllRoute(Route):
    """The split sizes of the all-to-alls that carry one tile's rows to one chunk of each rank's experts."""

    first_row: int  # The tile's rows that take this route are consecutive, and begin here.
    send_sizes: SplitSizes
    receive_sizes: SplitSizes
    dispatcher: ExpertParallelExchange
    crosses_ranks: ClassVar[bool] = True

    @cached_property
    def sizes(self) -> list[int]:
        """The number of rows that arrive for each expert of the chunk."""
        return _rows_per_expert(self.receive_sizes)

    @cached_property
    def rows_sent(self) -> int:
        """The number of rows that this rank sends along the route."""
        return sum(_rows_per_expert(self.send_sizes))

    def dispatch(self, values: Tensor) -> RowTransfer:
        """Start to send this route's part of `values`, which has all of the tile's rows."""
        return _AllToAllTransfer(values, self)


class _AllToAllTransfer(RowTransfer):
    """Rows on their way to their experts' ranks and back. The experts' outputs overwrite the rows that were sent."""

    def __init__(self, values: Tensor, route: _AllToAllRoute) -> None:
        super().__init__(values)
        self._route = route
        self._local_rows = values.narrow(0, route.first_row, route.rows_sent)
        received = values.new_empty(sum(route.sizes), *values.shape[1:])
        # This is a stack: `wait_dispatch` pops `received`, and `wait_combine` then pops `values`.
        self._values.append(received)
        self._start(self._local_rows, route.send_sizes, received, route.receive_sizes)

    def wait_dispatch(self) -> Tensor:
        """Wait for the rows of this rank's experts, and return them sorted by expert."""
        self._wait()
        return super().wait_dispatch()

    def combine(self, values: Tensor) -> None:
        """Start to send the experts' outputs back to the ranks that their rows came from."""
        self._start(values, self._route.receive_sizes, self._local_rows, self._route.send_sizes)

    def wait_combine(self) -> Tensor:
        """Wait for this route's outputs, and return the tensor of the whole tile that they were written into."""
        self._wait()
        return super().wait_combine()

    def _start(
        self,
        source: Tensor,
        send_sizes: SplitSizes,
        target: Tensor,
        receive_sizes: SplitSizes,
    ) -> None:
        """Start one all-to-all from `source` into `target` for each expert of the route."""
        dispatcher = self._route.dispatcher
        outputs = target.split(_rows_per_expert(receive_sizes))
        inputs = source.split(_rows_per_expert(send_sizes))
        self._handles = [
            dist.all_to_all_single(
                outputs[expert],
                inputs[expert],
                receive_sizes[expert],
                send_sizes[expert],
                dispatcher.group,
                async_op=dispatcher.overlap,
            )
            for expert in range(len(send_sizes))
        ]

    def _wait(self) -> None:
        """Wait for the all-to-alls that were started last. Synchronous ones have no handle."""
        while self._handles:
            handle = self._handles.pop(0)
            if handle is not None:
                handle.wait()


def _rows_per_expert(sizes: SplitSizes) -> list[int]:
    """Sum split sizes over the ranks."""
    return [sum(by_rank) for by_rank in sizes]
