"""Finds the documents, the padding and the signs of damage in token ids that another tool wrote.

A binary file of ids may be huge, so it is read once from front to back, in *spans* of whole documents.

A span always ends with a whole document, so spans can be encoded independently, and work can resume after any of them.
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

# A special token other than the pad token and the stop tokens is padding only in a run of at least this length.
_MIN_PADDING_RUN = 3
# A hole is a run of so many zeros, as an unfinished download leaves them.
_HOLE_TOKENS = 512
# Where id 0 is a special token, a shorter run of zeros between documents is padding.
_HOLE_TOKENS_BETWEEN_DOCUMENTS = 4096

Offsets = NDArray[np.int64]


@dataclass(frozen=True)
class TokenSpan:
    """Consecutive whole documents of a binary file.

    Attributes:
        position: The offset of the first id in the file, in ids.
        ends: The end of each document in `ids`. The last is `len(ids)`.
    """

    position: int
    ids: NDArray[np.integer]
    ends: Offsets


class ArrayScanner:
    """Splits a binary file into spans, by its index of documents if it has one and by its separators otherwise.

    Args:
        array: The file.
        separator: The id that ends a document.
        max_document_tokens: A longer document is refused before it is read, as it usually means a wrong separator.
        key: The source's key in the settings, for that error.
    """

    def __init__(
        self,
        array: TokenArray,
        separator: int,
        max_document_tokens: int,
        key: str,
    ) -> None:
        self._array = array
        self._separator = separator
        self._max_document_tokens = max_document_tokens
        self._key = key
        self._id_bytes = np.dtype(array.dtype).itemsize

    def spans(self, position: int = 0, documents_before: int = 0) -> Iterator[TokenSpan]:
        """Yield the spans from id `position` on, which lies after `documents_before` documents.

        A span has about `SPAN_TOKENS` ids, or more if one document does.
        """
        array = self._array
        try:
            with Path(array.path).open("rb") as file:
                file.seek(array.offset + position * self._id_bytes)
                if array.document_ends:
                    yield from self._split_by_index(
                        file=file,
                        end_chunks=array.document_ends(),
                        position=position,
                        documents_to_skip=documents_before,
                    )
                else:
                    yield from self._split_by_separator(file, position)
        except OSError as error:
            raise unreadable_file_error(array.label, error) from None

    def _split_by_index(
        self,
        file: BinaryIO,
        end_chunks: Iterator[Offsets],
        position: int,
        documents_to_skip: int,
    ) -> Iterator[TokenSpan]:
        """Yield the spans of a file whose index lists the ends of its documents.

        Args:
            file: The file, open at id `position`.
            end_chunks: The end of every document from the first on, in ids, a chunk at a time.
            position: The offset of the first id to read.
            documents_to_skip: The documents that end at or before `position`.
        """
        for chunk in end_chunks:
            ends = chunk[documents_to_skip:]
            documents_to_skip = max(0, documents_to_skip - len(chunk))
            while len(ends):
                count = max(1, int(ends.searchsorted(position + SPAN_TOKENS, "right")))
                span_ends = ends[:count] - position
                self._check_length(np.diff(span_ends, prepend=0).max(), position)
                span_length = int(span_ends[-1])
                yield TokenSpan(position, self._read(file, span_length), span_ends)
                position += span_length
                ends = ends[count:]

    def _split_by_separator(self, file: BinaryIO, position: int) -> Iterator[TokenSpan]:
        """Yield the spans of a file that is open at id `position`. Its last document may lack the separator."""
        total = self._array.count
        unfinished: list[NDArray[np.integer]] = []  # The beginning of the document at `position`.
        for start in range(position, total, SPAN_TOKENS):
            ids = self._read(file, min(SPAN_TOKENS, total - start))
            ends = np.flatnonzero(ids == self._separator) + 1
            is_end_of_file = start + len(ids) == total
            if is_end_of_file and ids[-1] != self._separator:
                ends = np.append(ends, len(ids))

            unfinished_length = start - position
            first_end = ends[0] if len(ends) else len(ids)
            self._check_length(unfinished_length + first_end, position)
            if len(ends):
                last_end = ends[-1]
                span_ids = np.concatenate([*unfinished, ids[:last_end]], dtype=self._array.dtype)
                yield TokenSpan(position, span_ids, ends + unfinished_length)
                position += len(span_ids)
                unfinished = [ids[last_end:]]
            else:
                unfinished.append(ids)

    def _read(self, file: BinaryIO, count: int) -> NDArray[np.integer]:
        """Read the next `count` ids."""
        size = count * self._id_bytes
        data = file.read(size)
        if len(data) < size:
            raise UserError(
                f"{self._array.label} has been cut short while it was read. Let it be written to its end first."
            )
        return np.frombuffer(data, self._array.dtype)

    def _check_length(self, length_with_separator: int, position: int) -> None:
        """Refuse a document that is too long. The error points to id number `position`."""
        if length_with_separator <= self._max_document_tokens + 1:
            return

        array = self._array
        advice = ""
        if not array.document_ends:
            advice = (
                f" It has no separator (id {self._separator}): check the tokenizer, "
                f"tokenizer.separator{array.dtype_hint}."
            )
        raise UserError(
            f"{array.label} has a document of more than {self._max_document_tokens:,} tokens, from id number "
            f"{position:,} on.{advice} If it is meant, raise {self._key}.max_document_mb."
        )


class PaddingDetector:
    """Tells padding, and the zeros of an unfinished download, from the tokens of documents."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._is_special = np.zeros(tokenizer.size, bool)
        self._is_special[tokenizer.special_ids] = True
        self._stop_ids = tokenizer.stop_ids
        # A pad token that also ends a text does not count as padding where it stands alone.
        pad_id = tokenizer.role_ids["pad_token"]
        self._pad_id = -1 if pad_id in tokenizer.stop_ids else pad_id

    def trim(self, ids: NDArray[np.integer], starts: Offsets, stops: Offsets) -> tuple[Offsets, Offsets]:
        """Return the bounds of the documents `ids[start:stop]` without a run of a special token at either end.

        One token of a run is kept if it belongs to the text: a stop token at the end, or at the beginning a token that
        is neither the pad token nor a stop token.

        Args:
            ids: [tokens], without masks.
            starts: [documents], the offset at which each document begins.
            stops: [documents], the offset at which each ends. Neither array is changed.
        """
        candidates = np.flatnonzero(stops - starts >= 2)
        firsts = starts[candidates]
        lasts = stops[candidates] - 1

        # Most documents have no padding, so those that need a closer look are picked out all at once.
        is_left_padded = self._may_be_padding(ids[firsts], neighbors=ids[firsts + 1])
        is_right_padded = self._may_be_padding(ids[lasts], neighbors=ids[lasts - 1])

        starts = starts.copy()
        stops = stops.copy()
        for number in candidates[is_right_padded].tolist():
            document = ids[starts[number] : stops[number]]
            backwards = document[::-1]
            is_stop_token = backwards[0] in self._stop_ids
            stops[number] -= self._count_leading_padding(backwards, keep_one=is_stop_token)

        for number in candidates[is_left_padded].tolist():
            document = ids[starts[number] : stops[number]]
            if len(document):
                is_beginning_of_text = not self._is_pad_or_stop(document[0])
                starts[number] += self._count_leading_padding(document, keep_one=is_beginning_of_text)
        return starts, stops

    def find_hole(self, ids: NDArray[np.integer], ends: Offsets, between_documents: bool) -> int | None:
        """Return the offset of a long run of zeros in the documents that have these `ends`, or None.

        Args:
            ids: [tokens], without masks.
            ends: [documents], the offset at which each document ends.
            between_documents: Where id 0 is a special token and so may be padding, whether a very long run between two
                documents counts too.
        """
        holes = _find_zero_blocks(ids, _HOLE_TOKENS)
        if len(holes) and self._is_special[0]:
            padded_starts = np.append(0, ends[:-1])
            starts, stops = self.trim(ids, padded_starts, ends)
            documents = starts.searchsorted(holes, "right") - 1
            is_within_document = (documents >= 0) & (holes + _HOLE_TOKENS <= stops[documents])
            holes = holes[is_within_document]
            if between_documents and not len(holes):
                holes = _find_zero_blocks(ids, _HOLE_TOKENS_BETWEEN_DOCUMENTS)
        return int(holes[0]) if len(holes) else None

    def _may_be_padding(self, outermost: NDArray[np.integer], neighbors: NDArray[np.integer]) -> NDArray[np.bool_]:
        """Return, for the outermost id of each document, whether it is the pad token or a repeated special token."""
        is_pad = outermost.astype(np.int64) == self._pad_id
        return self._is_special[outermost] & ((outermost == neighbors) | is_pad)

    def _is_pad_or_stop(self, token: int) -> bool:
        return token in (self._pad_id, *self._stop_ids)

    def _count_leading_padding(self, ids: NDArray[np.integer], keep_one: bool) -> int:
        """Count the padding with which `ids` begin. With `keep_one`, one token of the run belongs to the document."""
        run_length = int(np.append(ids != ids[0], True).argmax())
        if run_length < _MIN_PADDING_RUN and not self._is_pad_or_stop(ids[0]):
            return 0
        return run_length - 1 if keep_one else run_length


def _find_zero_blocks(ids: NDArray[np.integer], block_size: int) -> NDArray[np.intp]:
    """Return the offsets of the aligned blocks of `block_size` ids that are all zero."""
    block_count = len(ids) // block_size
    blocks = ids[: block_count * block_size].reshape(-1, block_size)
    return np.flatnonzero(~blocks.any(axis=1)) * block_size
