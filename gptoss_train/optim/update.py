"""What the optimizer is told for one step, and what it tells of it."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from torch import Tensor


class Piece(NamedTuple):
    """The part of one parameter that this rank updates."""

    name: str
    start: int  # in the flattened whole
    stop: int
    offset: int  # in its flat tensor

    def of(self, flat: Tensor) -> Tensor:
        return flat.narrow(0, self.offset, self.stop - self.start)


class Rescaling(NamedTuple):
    """Multiplies a flattened parameter's first values: `length` of them by each factor in turn."""

    factors: Tensor
    length: int


@dataclass
class Update:
    lr: float
    rescalings: Mapping[str, Rescaling] = field(default_factory=dict)  # by parameter, after the step
    measures: bool = False
    # Of this rank's pieces, by parameter. They are filled if it `measures`, and the first also for a refused spike.
    gradient_norms: dict[str, Tensor] = field(default_factory=dict)  # after clipping
    step_norms: dict[str, Tensor] = field(default_factory=dict)  # without weight decay and rescaling

    def rescale(self, flat: Tensor, pieces: Iterable[Piece]) -> None:
        for piece in (piece for piece in pieces if piece.name in self.rescalings):
            factors, length = self.rescalings[piece.name]
            if (count := min(piece.stop, len(factors) * length) - piece.start) > 0:
                first, skipped = divmod(piece.start, length)
                reached = factors[first : first + math.ceil((skipped + count) / length)].to(flat.device)
                piece.of(flat)[:count] *= reached.repeat_interleave(length)[skipped : skipped + count]
