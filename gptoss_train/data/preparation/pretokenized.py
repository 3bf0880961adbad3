"""Turns token ids that another tool made into the documents of a shard.

The ids are decoded, so that a document gets the hash of its text, as it would from a text file. Padding and blank
documents are left out. Rows of a table are copied into the shard. A binary file stays where it is, and the shard only
records where its documents lie.

In *masked* ids, a token that takes no loss is the complement of its id, `~id`, which is negative.
"""

import hashlib
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np
from numpy.typing import NDArray

from gptoss_train.config.data import SourceConfig
from gptoss_train.data.preparation.batches import EncodedBatch, EncodeJob, RowProblem, batch_rows
from gptoss_train.data.preparation.token_scan import Offsets, PaddingDetector, TokenSpan
from gptoss_train.data.sources.token_arrays import TokenArray, check_ids_in_vocabulary
from gptoss_train.data.store.shards import DOCUMENT_DTYPE, IN_PLACE_DOCUMENT_DTYPE, NO_SEPARATOR_FLAG
from gptoss_train.data.tokenizer.core import Tokenizer
from gptoss_train.data.tokenizer.decoded_text import FastDecoder

_NON_ASCII_SPACES = [re.escape(chr(code).encode()) for code in range(0x80, 0x3001) if chr(code).isspace()]
# This matches UTF-8 that is empty or for which `str.isspace` holds, without decoding it.
_BLANK_TEXT = re.compile(rb"(?:[\t-\r\x1c- ]++|%s)*+" % b"|".join(_NON_ASCII_SPACES))


def unmask(masked_ids: NDArray[np.integer]) -> NDArray[np.integer]:
    """Return the plain ids of masked ones, which must have a signed dtype."""
    return np.maximum(masked_ids, ~masked_ids)


@dataclass(frozen=True)
class _Documents:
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
        # Once glibc has freed this much at once, it keeps each span's memory for the next.
        np.empty(2**24, np.uint8)
        for span in spans:
            yield EncodeJob(partial(self._locate_documents, array, span), len(span.ids))

    def decode_documents(self, ids: NDArray[np.integer], ends: Offsets) -> Iterator[bytes]:
        """Yield the text of each document that has one of these `ends`. That of a blank one is empty."""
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

    def _find_documents(self, ids: NDArray[np.integer], ends: Offsets, dtype: np.dtype) -> _Documents:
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
        return _Documents(records, rows, starts[rows], stops[rows])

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
        takes a loss. With S for the separator and P for padding:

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
