"""One pass through a binary file of ids, in runs of whole documents."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

import numpy as np
from numpy.typing import NDArray

from gptoss_train.data.sources.arrays import TokenArray
from gptoss_train.data.sources.file import unreadable
from gptoss_train.errors import UserError

SPAN_IDS = 2**19


@dataclass(frozen=True)
class Span:
    position: int  # of its first id in the file
    ids: NDArray[np.integer]
    ends: NDArray[np.int64]  # of its documents, among its ids; the last is their number


def scan(array: TokenArray, separator: int, limit: int, key: str, position: int = 0, rows: int = 0) -> Iterator[Span]:
    """From `position` on, which is after `rows` documents. One of more than `limit` ids is refused unread."""

    def too_long(start: int) -> UserError:
        advice = (
            ""
            if array.ends
            else f" It has no separator (id {separator}): check the tokenizer, tokenizer.separator{array.hint}."
        )
        return UserError(
            f"{array.label} has a document of more than {limit:,} tokens, from id number {start:,} on.{advice} "
            f"If it is meant, raise {key}.max_document_mb."
        )

    def read(file: BinaryIO, count: int) -> NDArray[np.integer]:
        if len(data := file.read(count * width)) < count * width:
            raise UserError(f"{array.label} has been cut short while it was read. Let it be written to its end first.")
        return np.frombuffer(data, array.dtype)

    def by_index(file: BinaryIO, chunks: Iterator[NDArray[np.int64]], position: int, rows: int) -> Iterator[Span]:
        for chunk in chunks:
            ends, rows = chunk[rows:], max(0, rows - len(chunk))
            while len(ends):
                count = max(1, int(ends.searchsorted(position + SPAN_IDS, "right")))
                taken, ends = ends[:count] - position, ends[count:]
                if np.diff(taken, prepend=0).max() > limit + 1:
                    raise too_long(position)
                yield Span(position, read(file, int(taken[-1])), taken)
                position += int(taken[-1])

    def by_separator(file: BinaryIO, position: int) -> Iterator[Span]:
        held: list[NDArray[np.integer]] = []  # the beginning of a document
        for start in range(position, array.count, SPAN_IDS):
            ids = read(file, min(SPAN_IDS, array.count - start))
            ends = np.flatnonzero(ids == separator) + 1
            if start + len(ids) == array.count and ids[-1] != separator:
                ends = np.append(ends, len(ids))
            if start - position + (ends[0] if len(ends) else len(ids)) > limit + 1:
                raise too_long(position)
            if len(ends):
                whole = np.concatenate([*held, ids[: ends[-1]]], dtype=array.dtype)
                yield Span(position, whole, ends + (start - position))
                position, held, ids = position + len(whole), [], ids[ends[-1] :]
            held.append(ids)

    width = np.dtype(array.dtype).itemsize
    try:
        with Path(array.path).open("rb") as file:
            file.seek(array.offset + position * width)
            yield from by_index(file, array.ends(), position, rows) if array.ends else by_separator(file, position)
    except OSError as error:
        raise unreadable(array.label, error) from None
