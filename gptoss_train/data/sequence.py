"""The unit that the data pipeline hands to training and evaluation: one sequence of packed documents."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

# The label of a position that has no loss, as in torch's cross-entropy.
IGNORE_INDEX = -100


@dataclass(frozen=True)
class PackedSequence:
    """A sequence of `seq_len` tokens: documents laid end to end, and then padding.

    Attributes:
        tokens: [seq_len], the input ids.
        labels: [seq_len], the next token of the same document, or IGNORE_INDEX. They are already shifted.
        lengths: The length of each document or part of one, which is above 0. The tokens beyond their sum are padding.
        entry: The name of the entry in the stage's data mixture that the sequence was drawn from. For a held-out
            sequence it is the name of its source.
    """

    tokens: NDArray[np.int64]
    labels: NDArray[np.int64]
    lengths: tuple[int, ...]
    entry: str | None = None

    @staticmethod
    def empty(seq_len: int) -> "PackedSequence":
        """Return a sequence that is all padding."""
        return PackedSequence(
            tokens=np.zeros(seq_len, np.int64),
            labels=np.full(seq_len, IGNORE_INDEX, np.int64),
            lengths=(),
        )
