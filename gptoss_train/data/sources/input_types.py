"""The interface between the sources and data preparation.

A source is a list of *inputs*, such as files, that can be read independently of each other. Listing them reads no data:
each input carries functions that do. An input has two cache keys. Its *stamp* is cheap, and changes whenever the
content may have. Its *content digest* needs the file to be read, and stays the same when the file is moved or touched.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from gptoss_train.data.sources.token_arrays import TokenArray


@dataclass(frozen=True, slots=True)
class SourceInput:
    """One file, or one shard of a data set on the Hub.

    Attributes:
        label: Its name in messages.
        size: Its bytes as stored, or a nominal figure where that is unknown.
        stamp: A digest of what is known without reading it, such as its path, size and date.
        content_digest: Takes a number of leading bytes, or None for the whole input. Returns a digest of those bytes
            and of the settings with which they are read.
    """

    label: str
    size: int
    stamp: str
    content_digest: Callable[[int | None], str]


@dataclass(frozen=True, slots=True)
class TextInput(SourceInput):
    """An input of text documents.

    Attributes:
        texts: Yields each row's text as UTF-8. A row that is to be skipped is empty.
        has_masks: Returns whether the texts were decoded from ids of which only some count in the loss.
    """

    texts: Callable[[], Iterator[bytes]]
    has_masks: Callable[[], bool] = lambda: False


@dataclass(frozen=True, slots=True)
class ChatInput(TextInput):
    """An input whose texts are conversations, each a `ConversationJson`."""


@dataclass(frozen=True, slots=True)
class TokenRowsInput(SourceInput):
    """A table or a JSON file with token ids in its rows.

    Attributes:
        rows: Takes the size of the vocabulary, and yields each document's ids. A row that is to be skipped is empty.
            A token that is masked out of the loss is given as the complement of its id, `~id`.
        may_mask: Returns whether any token may be masked.
    """

    rows: Callable[[int], Iterator[NDArray[np.integer]]]
    may_mask: Callable[[], bool]


@dataclass(frozen=True, slots=True)
class ArrayInput(SourceInput):
    """A binary file of token ids. It may be huge, so its content digest covers its index and only its two ends.

    Attributes:
        array: Takes the size of the vocabulary, and opens the file.
    """

    array: Callable[[int], TokenArray]


class DataSource(Protocol):
    """The interface of `FileSource`, `TokenSource`, `HubSource` and `StdlibSource`."""

    @property
    def stamp(self) -> str:
        """A digest that changes whenever the documents may have."""

    @property
    def warnings(self) -> Sequence[str]:
        """Messages about files that may be damaged or missing."""

    def inputs(self) -> tuple[Sequence[SourceInput], Sequence[SourceInput]]:
        """Return the inputs to train on, and those that the source itself holds out."""
