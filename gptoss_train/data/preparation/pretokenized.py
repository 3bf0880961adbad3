"""Turns token ids that another tool made into the documents of a shard.

The ids are decoded, so that a document gets the hash of its text, as it would from a text file. Padding and blank
documents are left out. Rows of a table are copied into the shard. A binary file stays where it is, and the shard only
records where its documents lie.

A binary file of ids may be huge, so it is scanned once from front to back for documents, padding and signs of damage.
The scan cuts it into *spans* of whole documents, which can be encoded independently. Work can resume after any span.

In *masked* ids, a token that takes no loss is the complement of its id, `~id`, which is negative.
"""

import hashlib
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import BinaryIO

import numpy as np
from numpy.typing import NDArray

from gptoss_train.config.data import SourceConfig
from gptoss_train.data.preparation.tokenizing import EncodedBatch, EncodeJob, RowProblem, batch_rows
from gptoss_train.data.sources.input_file import unreadable_file_error
from gptoss_train.data.sources.token_arrays import TokenArray, check_ids_in_vocabulary
from gptoss_train.data.store.shards import DOCUMENT_DTYPE, IN_PLACE_DOCUMENT_DTYPE, NO_SEPARATOR_FLAG
from gptoss_train.data.tokenizer.core import Tokenizer
from gptoss_train.data.tokenizer.decoded_text import FastDecoder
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
        ids: [tokens], as they are in the file, with any padding.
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
            between_documents: This matters only if id 0 is a special token, which makes zeros between documents look
                like padding. If it is set, a very long run there is reported too.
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


_NON_ASCII_SPACES = [re.escape(chr(code).encode()) for code in range(0x80, 0x3001) if chr(code).isspace()]
# This matches UTF-8 that is empty or for which `str.isspace` holds, without decoding it.
_BLANK_TEXT = re.compile(rb"(?:[\t-\r\x1c- ]++|%s)*+" % b"|".join(_NON_ASCII_SPACES))


def unmask(masked_ids: NDArray[np.integer]) -> NDArray[np.integer]:
    """Return the plain ids of masked ones, which must have a signed dtype."""
    return np.maximum(masked_ids, ~masked_ids)


@dataclass(frozen=True)
class _ScannedDocuments:
    """The documents of a batch that are not blank. Their bounds leave out padding and the closing separator."""

    records: NDArray[np.void]
    rows: NDArray[np.int64]  # The row of the batch that gave each.
    starts: Offsets
    stops: Offsets


class IdBatchEncoder:
    """Makes the jobs for the token ids of one source.

    Several methods take `ids`, of shape [tokens] and without masks, and `ends`, of shape [documents], which has the
    offset at which each document ends, after any separator and padding.

    Args:
        key: The source's key in the settings, for errors.
        config: The source's settings.
        tokenizer: The tokenizer that made the ids.
    """

    def __init__(self, key: str, config: SourceConfig, tokenizer: Tokenizer) -> None:
        self._key = key
        self._config = config
        self._separator = tokenizer.separator
        self._vocab_size = tokenizer.size
        self._padding = PaddingDetector(tokenizer)
        self._decoder = FastDecoder(tokenizer)

    def jobs_for_rows(self, rows: Iterable[NDArray[np.integer]]) -> Iterator[EncodeJob]:
        """Yield the jobs that copy rows of masked ids, one document to a row."""
        for batch, size in batch_rows(rows):
            yield EncodeJob(partial(self._copy_rows, batch), size)

    def jobs_for_spans(self, array: TokenArray, spans: Iterable[TokenSpan]) -> Iterator[EncodeJob]:
        """Yield the jobs that locate the documents of a binary file, which stays in place."""
        # Allocating and freeing a large array raises glibc's threshold for using mmap. The memory of each span is then
        # reused for the next, and is not mapped and unmapped again.
        np.empty(2**24, np.uint8)
        for span in spans:
            yield EncodeJob(partial(self._locate_documents, array, span), len(span.ids))

    def decode_documents(self, ids: NDArray[np.integer], ends: Offsets) -> Iterator[bytes]:
        """Yield the text of each document in `ids`. A document of nothing but white space gives an empty text."""
        starts, stops = self._find_text_bounds(ids, ends)
        for text in self._decoder.decode_ranges(ids, starts, stops):
            yield b"" if _BLANK_TEXT.fullmatch(text) else bytes(text)

    def find_span_errors(self, array: TokenArray, span: TokenSpan) -> dict[str, RowProblem]:
        """Look for the signs of a binary file that is damaged, or has another separator.

        Returns:
            At most one problem of each kind. "hole" is a long run of zeros, and "unclosed" is a file with no index that
            does not end in the separator.
        """
        errors = self._find_holes(span.ids, span.ends, between_documents=not array.is_padded)
        has_index = array.document_ends is not None
        ends_in_separator = span.ids[-1] == self._separator
        if has_index or ends_in_separator or self._config.allow_unclosed:
            return errors

        last_row = len(span.ends) - 1
        advice = f"If it is as it should be, set {self._key}.allow_unclosed=true."
        if len(span.ids) == array.count and last_row == 0:
            text = f"is the whole file, which has no separator (id {self._separator}). Check tokenizer.separator."
            errors["unclosed"] = RowProblem(last_row, f"{text} {advice}")
        elif self._may_be_truncated(array, span):
            text = "ends the file without a separator, so that may be truncated."
            errors["unclosed"] = RowProblem(last_row, f"{text} {advice}")
        return errors

    def _may_be_truncated(self, array: TokenArray, last_span: TokenSpan) -> bool:
        """Return whether truncation is the likely reason why a file does not end in a separator."""
        # Some writers put the separator before each document.
        if array.has_known_size or array.first_id == self._separator:
            return False
        bounds = np.append(0, last_span.ends)
        starts, stops = self._padding.trim(last_span.ids, bounds[-2:-1], bounds[-1:])
        return stops[0] - starts[0] > 1

    def _find_holes(self, ids: NDArray[np.integer], ends: Offsets, between_documents: bool) -> dict[str, RowProblem]:
        """Return the error for the first long run of zeros, under the kind "hole", or no error."""
        offset = self._padding.find_hole(ids, ends, between_documents)
        if offset is None:
            return {}

        text = (
            "has hundreds of zeros in a row, as an unfinished download or write leaves them. Fetch or write it again. "
            "If they are padding, remove it, or give a table with an attention_mask."
        )
        row = int(ends.searchsorted(offset, "right"))
        return {"hole": RowProblem(row, text)}

    def _find_text_bounds(self, ids: NDArray[np.integer], ends: Offsets) -> tuple[Offsets, Offsets]:
        """Return the starts and stops of the documents that have these `ends`, without padding or a last separator."""
        starts = np.append(0, ends[:-1])
        stops = ends
        if not self._config.is_first_reader:  # Reader version 1 kept the padding.
            starts, stops = self._padding.trim(ids, starts, stops)
        if len(ids):
            ends_in_separator = (stops > starts) & (ids[stops - 1] == self._separator)
            stops = np.where(ends_in_separator, stops - 1, stops)
        return starts, stops

    def _find_documents(self, ids: NDArray[np.integer], ends: Offsets, dtype: np.dtype) -> _ScannedDocuments:
        """Make records of `dtype`, with hashes and lengths, for the documents that have these `ends`."""
        starts, stops = self._find_text_bounds(ids, ends)
        texts = self._decoder.decode_ranges(ids, starts, stops)
        is_blank = _BLANK_TEXT.fullmatch
        row_list = [row for row, text in enumerate(texts) if not is_blank(text)]
        rows = np.array(row_list, np.int64)

        # This is `text_hash` for all texts at once: the first of the four words of each SHA-256.
        digests = b"".join([hashlib.sha256(texts[row]).digest() for row in row_list])
        records = np.zeros(len(rows), dtype)
        records["hash"] = np.frombuffer(digests, "<u8")[::4]
        records["length"] = stops[rows] - starts[rows] + 1
        return _ScannedDocuments(records, rows, starts[rows], stops[rows])

    def _locate_documents(self, array: TokenArray, span: TokenSpan) -> EncodedBatch:
        """Make the records of one span of a binary file. This runs on a worker thread.

        The batch has all ids of the span, with their padding, as the shard's checksums cover the user's file as it is.
        """
        check_ids_in_vocabulary(span.ids, self._vocab_size, array.label, array.dtype_hint)
        documents = self._find_documents(span.ids, span.ends, IN_PLACE_DOCUMENT_DTYPE)
        has_next_token = documents.stops < span.ends[documents.rows]
        has_separator = has_next_token & (span.ids.take(documents.stops, mode="clip") == self._separator)
        flags = np.where(has_separator, 0, NO_SEPARATOR_FLAG)
        documents.records["start"] = span.position + documents.starts + flags
        return EncodedBatch(
            documents=documents.records,
            document_rows=documents.rows,
            ids=span.ids,
            row_count=len(span.ends),
            errors=self.find_span_errors(array, span),
        )

    def _copy_rows(self, rows: list[NDArray[np.integer]]) -> EncodedBatch:
        """Make the records and the stored ids of a batch of rows of masked ids. This runs on a worker thread.

        A row that is blank, or in which no token takes a loss, gives no document.
        """
        masked_ids = np.concatenate(rows, dtype=np.int32, casting="unsafe")
        ids = unmask(masked_ids)
        ends = np.cumsum([len(row) for row in rows])
        documents = self._find_documents(ids, ends, DOCUMENT_DTYPE)
        starts = documents.starts.tolist()
        stops = documents.stops.tolist()

        pieces: list[NDArray[np.integer]] = []
        if masked_ids.min(initial=0) >= 0:
            separator = np.array([self._separator], np.int32)
            for start, stop in zip(starts, stops, strict=True):
                pieces += (ids[start:stop], separator)
        else:
            row_ends = ends[documents.rows].tolist()
            for start, stop, row_end in zip(starts, stops, row_ends, strict=True):
                document = self._trim_masked_document(masked_ids[start:row_end], text_length=stop - start)
                pieces.append(document)
            documents.records["length"] = [len(piece) for piece in pieces]

        has_loss = documents.records["length"] > 0
        return EncodedBatch(
            documents=documents.records[has_loss],
            document_rows=documents.rows[has_loss],
            ids=np.concatenate([np.empty(0, np.int32), *pieces]),
            row_count=len(rows),
            errors=self._find_holes(ids, ends, between_documents=False),
        )

    def _trim_masked_document(self, masked_ids: NDArray[np.int32], text_length: int) -> NDArray[np.int32]:
        """Return the ids to store for one row of a batch that has loss masks.

        A document whose tokens all take a loss is stored as its text would be. Any other ends with the last token that
        takes a loss. With S for the separator, P for padding, and ~ for a token that takes no loss:

            a  b  c ~P ~P   gives   a  b  c
            a  b  c         gives   a  b  c  S
            a ~b  c ~d ~S   gives   a ~b  c
            a ~b ~c ~S      gives   nothing

        Args:
            masked_ids: The row, without any padding at its beginning.
            text_length: How many of its ids come before any separator and padding.
        """
        separator = self._separator
        after_text = masked_ids[text_length:]
        has_separator = len(after_text) > 0 and after_text[0] in (separator, ~separator)
        length = text_length + 1 if has_separator else text_length
        document = masked_ids[:length].copy()
        if document.max() < 0:
            return document[:0]

        # Nothing predicts a first token, so its mask means nothing.
        document[0] = max(document[0], ~document[0])

        # Padding that is masked may hide the separator, as when the pad token is the one that ends a text.
        has_masked_padding = not has_separator and (after_text < 0).any()
        if document.min() >= 0 and not has_masked_padding:
            return document if has_separator else np.append(document, np.int32(separator))

        last_with_loss = int(np.flatnonzero(document >= 0)[-1])
        if last_with_loss == 0:
            return document[:0]
        return document[: last_with_loss + 1]
