"""What every kind of source offers: inputs that can be read independently of each other."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from gptoss_train.data.sources.token_arrays import TokenArray


@dataclass(frozen=True, slots=True)
class SourceInput:
    """A file, or a Hub data set's shard."""

    label: str
    size: int  # bytes as stored; a nominal figure where that is unknown
    stamp: str  # known without reading, and changes whenever the content may have
    content_digest: Callable[
        [int | None], str
    ]  # a digest of the first so many bytes, or of all, and of how they are read


@dataclass(frozen=True, slots=True)
class TextInput(SourceInput):
    texts: Callable[[], Iterator[bytes]]  # UTF-8; empty for a row to skip
    has_masks: Callable[[], bool] = lambda: False  # whether the texts spell ids of which only some are predicted


@dataclass(frozen=True, slots=True)
class ChatInput(TextInput):
    """Each text is a conversation as JSON."""


@dataclass(frozen=True, slots=True)
class TokenRowsInput(SourceInput):
    """A table of ids. Its documents have the complement of the id of each token that is not predicted."""

    rows: Callable[[int], Iterator[NDArray[np.integer]]]  # takes the size of the vocabulary; empty for a row to skip
    may_mask: Callable[[], bool]  # whether any token may be such a complement


@dataclass(frozen=True, slots=True)
class ArrayInput(SourceInput):
    """A binary file of ids. It may be huge, so `content` covers its index, but of its ids only the two ends."""

    array: Callable[[int], TokenArray]  # takes the size of the vocabulary


class DataSource(Protocol):
    @property
    def stamp(self) -> str:
        """Changes whenever the documents may have."""

    @property
    def warnings(self) -> Sequence[str]: ...

    def inputs(self) -> tuple[Sequence[SourceInput], Sequence[SourceInput]]:
        """Those to train on, and those that the source itself holds out."""
