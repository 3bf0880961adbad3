"""The unit that the data pipeline hands to training and evaluation."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

IGNORE_INDEX = -100


@dataclass(frozen=True)
class PackedSequence:
    """`seq_len` tokens: documents laid end to end, then padding."""

    tokens: NDArray[np.int64]  # [seq_len]
    labels: NDArray[np.int64]  # [seq_len]: the token that follows in the same document, or IGNORE
    lengths: tuple[int, ...]  # of the documents, each above 0; what they leave over is padding
    entry: str | None = None  # of the mixture that it is drawn from, or a held-out row's source

    @staticmethod
    def empty(seq_len: int) -> "PackedSequence":
        return PackedSequence(np.zeros(seq_len, np.int64), np.full(seq_len, IGNORE_INDEX, np.int64), ())
