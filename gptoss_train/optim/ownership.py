"""Which rank orthogonalises which matrix. ZeRO cuts parameters anywhere, and Muon needs them whole."""

import bisect
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from gptoss_train.model.parameters import Declaration
from gptoss_train.optim import muon


class Span(NamedTuple):
    """What one rank has of a parameter, in the flattened whole."""

    start: int
    stop: int
    rank: int


@dataclass(frozen=True)
class Slab:
    """The shortest run of a flattened parameter that cuts no matrix: q, say, or one expert's gate and up."""

    start: int
    rows: int
    columns: tuple[int, ...]  # of each matrix, side by side

    @property
    def size(self) -> int:
        return self.rows * sum(self.columns)

    @property
    def flops(self) -> int:
        return sum(muon.flops(self.rows, columns) for columns in self.columns)

    def matrices(self, flat: Tensor) -> tuple[Tensor, ...]:
        """As views of the slab's values."""
        return flat.view(self.rows, -1).split(list(self.columns), dim=1)


@dataclass(frozen=True)
class Assignment:
    name: str  # of the parameter
    slab: Slab
    spans: list[Span]  # that make up the slab, in order
    owner: int


def slabs(declared: Declaration) -> Iterator[Slab]:
    """A plain weight is [outputs, inputs], and the experts' are [experts, inputs, outputs]."""
    if declared.per_expert:
        experts, inputs, outputs = declared.shape
        yield from (Slab(expert * inputs * outputs, inputs, declared.matrices) for expert in range(experts))
    else:
        inputs = declared.shape[1]
        for index, outputs in enumerate(declared.matrices):
            yield Slab(sum(declared.matrices[:index]) * inputs, outputs, (inputs,))


def assign(declared: Mapping[str, Declaration], held: Mapping[str, Sequence[Span]], ranks: int) -> list[Assignment]:
    """An owner for every slab of the parameters in `held`: of the ranks that hold some of it, the least busy.

    So a slab that one rank holds whole never travels.
    """
    found = []
    for name, spans in held.items():
        spans = sorted(span for span in spans if span.stop > span.start)
        starts = [span.start for span in spans]
        for slab in slabs(declared[name]):
            stop = slab.start + slab.size
            touching = spans[bisect.bisect_right(starts, slab.start) - 1 : bisect.bisect_left(starts, stop)]
            found.append((name, slab, [Span(max(a, slab.start), min(b, stop), rank) for a, b, rank in touching]))
    work, assignments = [0] * ranks, []
    # Those with the least choice go first, and among them the dearest.
    for name, slab, parts in sorted(found, key=lambda each: (len(each[2]), -each[1].flops)):
        owner = min((part.rank for part in parts), key=work.__getitem__)
        work[owner] += slab.flops
        assignments.append(Assignment(name, slab, parts, owner))
    return assignments
