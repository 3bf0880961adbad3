"""One pass through a binary file of ids, in runs of whole documents.

Padding, and the zeros of an unfinished download, among ids that another tool made.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

import numpy as np
from numpy.typing import NDArray

from gptoss_train.data.sources.input_file import unreadable_file_error
from gptoss_train.data.sources.token_arrays import TokenArray
from gptoss_train.data.tokenizer.core import Tokenizer
from gptoss_train.errors import UserError

SPAN_TOKENS = 2**19


@dataclass(frozen=True)
class TokenSpan:
    position: int  # of its first id in the file
    ids: NDArray[np.integer]
    ends: NDArray[np.int64]  # of its documents, among its ids; the last is their number


def scan(
    array: TokenArray, separator: int, limit: int, key: str, position: int = 0, rows: int = 0
) -> Iterator[TokenSpan]:
    """From `position` on, which is after `rows` documents. One of more than `limit` ids is refused unread."""

    def too_long(start: int) -> UserError:
        advice = (
            ""
            if array.document_ends
            else f" It has no separator (id {separator}): check the tokenizer, tokenizer.separator{array.dtype_hint}."
        )
        return UserError(
            f"{array.label} has a document of more than {limit:,} tokens, from id number {start:,} on.{advice} "
            f"If it is meant, raise {key}.max_document_mb."
        )

    def read(file: BinaryIO, count: int) -> NDArray[np.integer]:
        if len(data := file.read(count * width)) < count * width:
            raise UserError(f"{array.label} has been cut short while it was read. Let it be written to its end first.")
        return np.frombuffer(data, array.dtype)

    def by_index(file: BinaryIO, chunks: Iterator[NDArray[np.int64]], position: int, rows: int) -> Iterator[TokenSpan]:
        for chunk in chunks:
            ends, rows = chunk[rows:], max(0, rows - len(chunk))
            while len(ends):
                count = max(1, int(ends.searchsorted(position + SPAN_TOKENS, "right")))
                taken, ends = ends[:count] - position, ends[count:]
                if np.diff(taken, prepend=0).max() > limit + 1:
                    raise too_long(position)
                yield TokenSpan(position, read(file, int(taken[-1])), taken)
                position += int(taken[-1])

    def by_separator(file: BinaryIO, position: int) -> Iterator[TokenSpan]:
        held: list[NDArray[np.integer]] = []  # the beginning of a document
        for start in range(position, array.count, SPAN_TOKENS):
            ids = read(file, min(SPAN_TOKENS, array.count - start))
            ends = np.flatnonzero(ids == separator) + 1
            if start + len(ids) == array.count and ids[-1] != separator:
                ends = np.append(ends, len(ids))
            if start - position + (ends[0] if len(ends) else len(ids)) > limit + 1:
                raise too_long(position)
            if len(ends):
                whole = np.concatenate([*held, ids[: ends[-1]]], dtype=array.dtype)
                yield TokenSpan(position, whole, ends + (start - position))
                position, held, ids = position + len(whole), [], ids[ends[-1] :]
            held.append(ids)

    width = np.dtype(array.dtype).itemsize
    try:
        with Path(array.path).open("rb") as file:
            file.seek(array.offset + position * width)
            yield from (
                by_index(file, array.document_ends(), position, rows)
                if array.document_ends
                else by_separator(file, position)
            )
    except OSError as error:
        raise unreadable_file_error(array.label, error) from None


_LEAST_RUN = 3  # of a special token that is neither the pad token nor the end of a text
_HOLE_IDS = 512
_HOLE_IDS_AMONG_PADDING = 4096  # where id 0 is a special token, a shorter run between documents is padding

Offsets = NDArray[np.int64]


class Padding:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._is_special = np.zeros(tokenizer.size, bool)
        self._is_special[tokenizer.special_ids] = True
        self._stops = tokenizer.stop_ids
        pad = tokenizer.role_ids["pad_token"]
        self._pad = pad if pad not in tokenizer.stop_ids else -1

    def trimmed(self, ids: NDArray[np.integer], starts: Offsets, stops: Offsets) -> tuple[Offsets, Offsets]:
        """Return the starts and stops of documents without the runs of a special token at either end."""
        longer = np.flatnonzero(stops - starts >= 2)
        begins_padded = self._is_run(ids[starts[longer]], ids[starts[longer] + 1])
        ends_padded = self._is_run(ids[stops[longer] - 1], ids[stops[longer] - 2])
        starts, stops = starts.copy(), stops.copy()
        for number in longer[ends_padded].tolist():
            backwards = ids[starts[number] : stops[number]][::-1]
            stops[number] -= self._padding(backwards, keeps_one=backwards[0] in self._stops)
        for number in longer[begins_padded].tolist():
            if len(document := ids[starts[number] : stops[number]]):
                is_beginning_of_text = document[0] not in (self._pad, *self._stops)
                starts[number] += self._padding(document, keeps_one=is_beginning_of_text)
        return starts, stops

    def find_hole(self, ids: NDArray[np.integer], ends: Offsets, between: bool) -> int | None:
        """Return the place of a long run of zeros within the documents that have these ends, or also `between` them."""
        holes = _zero_blocks(ids, _HOLE_IDS)
        if len(holes) and self._is_special[0]:
            starts, stops = self.trimmed(ids, np.append(0, ends[:-1]), ends)
            document = starts.searchsorted(holes, "right") - 1
            holes = holes[(document >= 0) & (holes + _HOLE_IDS <= stops[document])]
            if between and not len(holes):
                holes = _zero_blocks(ids, _HOLE_IDS_AMONG_PADDING)
        return int(holes[0]) if len(holes) else None

    def _is_run(self, outer: NDArray[np.integer], inner: NDArray[np.integer]) -> NDArray[np.bool_]:
        return self._is_special[outer] & ((outer == inner) | (outer.astype(np.int64) == self._pad))

    def _padding(self, ids: NDArray[np.integer], keeps_one: bool) -> int:
        """Count the padding with which `ids` begin."""
        run = int(np.append(ids != ids[0], True).argmax())
        if run < _LEAST_RUN and ids[0] not in (self._pad, *self._stops):
            return 0
        return run - 1 if keeps_one else run


def _zero_blocks(ids: NDArray[np.integer], size: int) -> NDArray[np.intp]:
    return np.flatnonzero(~ids[: len(ids) // size * size].reshape(-1, size).any(1)) * size
