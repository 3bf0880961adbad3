"""Muon's orthogonalisation, of whole matrices.

Which rank orthogonalises which matrix. ZeRO cuts parameters anywhere, and Muon needs them whole.

Orthogonalising matrices whose parts lie on several ranks. Each goes to its owner, and comes back.
"""

import bisect
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from gptoss_train.model.parameters import Declaration
from gptoss_train.optim.optimizer import ShardSlice

# Keller Jordan's quintic, as in torch.optim.Muon. Five rounds leave the singular values between about 0.7 and 1.2.
_LINEAR, _CUBIC, _QUINTIC, _ROUNDS = 3.4445, -4.7750, 2.0315, 5
_SMALLEST_NORM = 1e-7  # an expert that no token has reached stays where it is
_ADAM_RMS = 0.2  # of a typical step of Adam, for each unit of its rate
BATCH_ELEMENTS = 2**25  # matrices of one shape are worked on together, up to this many values
BATCH_COPIES = 4  # that a round holds of them


def orthogonalize(matrices: Iterable[Tensor], device: torch.device, dtype: torch.dtype) -> None:
    """Replace each with Muon's step in its direction, which is as large as Adam's. `device` does the work."""
    by_shape = defaultdict(list)
    for matrix in matrices:
        wide = matrix if matrix.shape[0] <= matrix.shape[1] else matrix.T  # for the smaller Gram matrix
        by_shape[wide.shape].append(wide)
    for (rows, columns), alike in by_shape.items():
        count = max(1, BATCH_ELEMENTS // (rows * columns))
        for first in range(0, len(alike), count):
            batch = alike[first : first + count]
            steps = _newton_schulz(torch.stack([each.to(device, dtype) for each in batch]))
            for matrix, step in zip(batch, steps.mul_(_ADAM_RMS * math.sqrt(columns)), strict=True):
                matrix.copy_(step)


def flops(rows: int, columns: int) -> int:
    """Of orthogonalising one matrix."""
    short, long = sorted((rows, columns))
    return _ROUNDS * 2 * short**2 * (2 * long + short)


def _newton_schulz(x: Tensor) -> Tensor:
    """x: [matrices, rows, columns], which is overwritten."""
    x /= torch.linalg.matrix_norm(x, keepdim=True).clamp(min=_SMALLEST_NORM)
    for _ in range(_ROUNDS):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=_CUBIC, alpha=_QUINTIC), x, beta=_LINEAR)
    return x


class RankRange(NamedTuple):
    """What one rank has of a parameter, in the flattened whole."""

    start: int
    stop: int
    rank: int


@dataclass(frozen=True)
class MatrixBlock:
    """The shortest run of a flattened parameter that cuts no matrix: q, say, or one expert's gate and up."""

    start: int
    rows: int
    columns: tuple[int, ...]  # of each matrix, side by side

    @property
    def size(self) -> int:
        return self.rows * sum(self.columns)

    @property
    def flops(self) -> int:
        return sum(flops(self.rows, columns) for columns in self.columns)

    def matrices(self, flat: Tensor) -> tuple[Tensor, ...]:
        """As views of the slab's values."""
        return flat.view(self.rows, -1).split(list(self.columns), dim=1)


@dataclass(frozen=True)
class Assignment:
    name: str  # of the parameter
    slab: MatrixBlock
    spans: list[RankRange]  # that make up the slab, in order
    owner: int


def matrix_blocks(declared: Declaration) -> Iterator[MatrixBlock]:
    """A plain weight is [outputs, inputs], and the experts' are [experts, inputs, outputs]."""
    if declared.per_expert:
        experts, inputs, outputs = declared.shape
        yield from (MatrixBlock(expert * inputs * outputs, inputs, declared.matrices) for expert in range(experts))
    else:
        inputs = declared.shape[1]
        for index, outputs in enumerate(declared.matrices):
            yield MatrixBlock(sum(declared.matrices[:index]) * inputs, outputs, (inputs,))


def assign_owners(
    declared: Mapping[str, Declaration], held: Mapping[str, Sequence[RankRange]], ranks: int
) -> list[Assignment]:
    """An owner for every slab of the parameters in `held`: of the ranks that hold some of it, the least busy.

    So a slab that one rank holds whole never travels.
    """
    found = []
    for name, spans in held.items():
        spans = sorted(span for span in spans if span.stop > span.start)
        starts = [span.start for span in spans]
        for slab in matrix_blocks(declared[name]):
            stop = slab.start + slab.size
            touching = spans[bisect.bisect_right(starts, slab.start) - 1 : bisect.bisect_left(starts, stop)]
            found.append((name, slab, [RankRange(max(a, slab.start), min(b, stop), rank) for a, b, rank in touching]))
    work, assignments = [0] * ranks, []
    # Those with the least choice go first, and among them the dearest.
    for name, slab, parts in sorted(found, key=lambda each: (len(each[2]), -each[1].flops)):
        owner = min((part.rank for part in parts), key=work.__getitem__)
        work[owner] += slab.flops
        assignments.append(Assignment(name, slab, parts, owner))
    return assignments


class ShardedOrthogonalizer:
    """For one of ZeRO's flat tensors. Every rank calls it at the same point of a step."""

    def __init__(
        self, assignments: Sequence[Assignment], pieces: Sequence[ShardSlice], device: torch.device, dtype: torch.dtype
    ) -> None:
        rank, ranks = dist.get_rank(), range(dist.get_world_size())
        self._device, self._dtype = device, dtype
        origins = {piece.name: piece.offset - piece.start for piece in pieces}  # where its first value would lie
        cut = [each for each in assignments if len(each.spans) > 1]
        self._exchanges = bool(cut)
        self._whole = [
            (each.slab, origins[each.name] + each.slab.start)
            for each in assignments
            if len(each.spans) == 1 and each.owner == rank
        ]
        # For each other rank: the places in the flat tensor that go to it, and those in the owned slabs that it fills.
        sent: list[list[slice]] = [[] for _ in ranks]
        received: list[list[slice]] = [[] for _ in ranks]
        self._owned, self._owned_size = [], 0
        for each in cut:
            for start, stop, holder in each.spans:
                if holder == rank:
                    sent[each.owner].append(slice(origins[each.name] + start, origins[each.name] + stop))
                if each.owner == rank:
                    origin = self._owned_size - each.slab.start
                    received[holder].append(slice(origin + start, origin + stop))
            if each.owner == rank:
                self._owned.append((each.slab, self._owned_size))
                self._owned_size += each.slab.size
        self._sent, self._received = sent, received

    def __call__(self, flat: Tensor) -> None:
        """In place. Under offload `flat` is on the host, and the work is still the device's."""
        owned = torch.empty(self._owned_size, device=self._device, dtype=self._dtype)
        if self._exchanges:
            self._move(flat, self._sent, owned, self._received)
        matrices = [
            matrix
            for values, places in ((flat, self._whole), (owned, self._owned))
            for slab, start in places
            for matrix in slab.matrices(values[start : start + slab.size])
        ]
        orthogonalize(matrices, self._device, self._dtype)
        if self._exchanges:
            self._move(owned, self._received, flat, self._sent)

    def _move(self, source: Tensor, taken: list[list[slice]], target: Tensor, filled: list[list[slice]]) -> None:
        outgoing, send, parts = self._buffer(taken)
        for place, part in parts:
            part.copy_(source[place])
        incoming, receive, parts = self._buffer(filled)
        dist.all_to_all_single(incoming, outgoing, receive, send)
        for place, part in parts:
            target[place].copy_(part)

    def _buffer(self, by_rank: list[list[slice]]) -> tuple[Tensor, list[int], list[tuple[slice, Tensor]]]:
        """Room for these places end to end, each rank's count of values, and each place with its part of the room."""
        counts = [sum(place.stop - place.start for place in places) for places in by_rank]
        buffer = torch.empty(sum(counts), device=self._device, dtype=self._dtype)
        places = [place for places in by_rank for place in places]
        parts = buffer.split([place.stop - place.start for place in places]) if places else ()
        return buffer, counts, list(zip(places, parts, strict=True))
