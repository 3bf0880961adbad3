"""The work on one batch of documents, whether they come as text, as rows of ids or in a binary file."""

import hashlib
import re
from collections.abc import Callable, Iterable, Iterator, Sized
from dataclasses import dataclass, field
from functools import cached_property, partial
from itertools import chain
from os.path import commonprefix
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

from gptoss_train.data.preparation.holdout import text_hash
from gptoss_train.data.preparation.scan import Span
from gptoss_train.data.sources.arrays import TokenArray, check_ids
from gptoss_train.data.spelling import Spelling
from gptoss_train.data.store.shards import DOCUMENT, PLACED_DOCUMENT, UNCLOSED, token_dtype
from gptoss_train.data.tokenizer import Tokenizer
from gptoss_train.errors import UserError

S = TypeVar("S", bound=Sized)

BATCH_BYTES = 250_000
_BATCHES_BETWEEN_ROUND_TRIPS = 32
_CHAT_MARKER = re.compile(rb"<\|(im_start|start|message|start_header_id|user|assistant)\|>|\[INST\]|<start_of_turn>")
_SPACES = (re.escape(chr(code).encode()) for code in range(0x80, 0x3001) if chr(code).isspace())
is_blank = re.compile(rb"(?:[\t-\r\x1c- ]++|%s)*+" % b"|".join(_SPACES)).fullmatch  # as str.isspace, or empty
_HOLE_IDS, _PADDING_IDS = 4096, 3


@dataclass(frozen=True)
class Encoded:
    documents: NDArray[np.void]
    kept: NDArray[np.int64]  # the row of each document in the batch; the others are skipped
    ids: NDArray[np.integer]  # as they are stored
    rows: int
    warnings: dict[str, tuple[int, str]] = field(default_factory=dict)  # by kind: a row, and what is said of it


Job = tuple[Callable[[], Encoded], int]  # and its size


class Batches:
    """Makes jobs that threads can do. Every kind of input gives a document the hash of its text."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer, self._dtype = tokenizer, token_dtype(tokenizer.size)

    @cached_property
    def spelling(self) -> Spelling:
        return Spelling(self._tokenizer)

    def of_texts(self, rows: Iterable[bytes]) -> Iterator[Job]:
        for number, (batch, size) in enumerate(batched(rows)):
            yield partial(self._tokenize, batch, number % _BATCHES_BETWEEN_ROUND_TRIPS == 0), size

    def of_rows(self, rows: Iterable[NDArray[np.integer]]) -> Iterator[Job]:
        self.spelling  # noqa: B018  (made once, and not by each thread)
        return ((partial(self._copy, batch), size) for batch, size in batched(rows))

    def of_spans(self, array: TokenArray, spans: Iterable[Span]) -> Iterator[Job]:
        self.spelling  # noqa: B018
        np.empty(2**24, np.uint8)  # once glibc has freed this much at once, it keeps each span's memory for the next
        return ((partial(self._describe, array, span), len(span.ids)) for span in spans)

    def spell(
        self, ids: NDArray[np.integer], ends: NDArray[np.int64]
    ) -> tuple[list[memoryview], NDArray[np.int64], NDArray[np.int64]]:
        """Of the documents that end there: their texts, starts and stops, all without a closing separator."""
        starts = np.append(0, ends[:-1])
        closed = (ends > starts) & (ids[ends - 1] == self._tokenizer.separator) if len(ids) else 0
        return self.spelling.texts(ids, starts, ends - closed), starts, ends - closed

    def _tokenize(self, rows: list[bytes], round_trip: bool) -> Encoded:
        kept = [number for number, row in enumerate(rows) if row]
        texts, warnings = [rows[number].decode() for number in kept], {}
        try:
            encoded = self._tokenizer.encode_batch(texts)
        except Exception as error:  # tokenizers raises nothing narrower
            raise UserError(f"The tokenizer cannot encode this corpus: {error}. Choose another.") from None
        for number, text, ids in zip(kept, texts, encoded, strict=True):
            if round_trip and "lossy" not in warnings and (loss := self._loss(text, ids)):
                warnings["lossy"] = number, loss
            if "chat" not in warnings and (marker := _chat_marker(rows[number])):
                warnings["chat"] = number, marker
            ids.append(self._tokenizer.separator)
        documents = np.zeros(len(kept), DOCUMENT)
        documents["hash"] = [text_hash(rows[number]) for number in kept]
        documents["length"] = [len(ids) for ids in encoded]
        stored = np.fromiter(chain.from_iterable(encoded), self._dtype, int(documents["length"].sum()))
        return Encoded(documents, np.array(kept, np.int64), stored, len(rows), warnings)

    def _loss(self, text: str, ids: list[int]) -> str | None:
        given, back = text.strip(), self._tokenizer.decode(ids).strip()
        if given == back:
            return None
        at = max(0, len(commonprefix([given, back])) - 10)  # noqa: RUF071
        return (
            f"does not come back from the tokenizer as it went in: {given[at : at + 40]!r} becomes "
            f"{back[at : at + 40]!r}. The model learns, and bits per byte counts, only what is left. "
            "A byte-level tokenizer loses nothing."
        )

    def _copy(self, rows: list[NDArray[np.integer]]) -> Encoded:
        ids = np.concatenate(rows, dtype=self._dtype, casting="unsafe")
        ends = np.cumsum([len(row) for row in rows])
        documents, kept, starts, stops = self._documents(ids, ends, DOCUMENT)
        separator = np.array([self._tokenizer.separator], self._dtype)
        parts = [part for start, stop in zip(starts, stops, strict=True) for part in (ids[start:stop], separator)]
        return Encoded(documents, kept, np.concatenate([separator[:0], *parts]), len(rows), self._doubts(ids, ends))

    def _describe(self, array: TokenArray, span: Span) -> Encoded:
        check_ids(ids := span.ids, self._tokenizer.size, array.label, array.hint)
        documents, kept, starts, stops = self._documents(ids, span.ends, PLACED_DOCUMENT)
        documents["start"] = span.position + starts + UNCLOSED * (stops == span.ends[kept])
        warnings = self._doubts(ids, span.ends)
        if array.ends is None and ids[-1] != (separator := self._tokenizer.separator):
            fault = "ends the file without a separator, so that may be truncated."
            if len(ids) == array.count and len(span.ends) == 1:
                fault = f"is the whole file, which has no separator (id {separator}). Check tokenizer.separator."
            warnings["unclosed"] = len(span.ends) - 1, fault
        return Encoded(documents, kept, ids, len(span.ends), warnings)

    def _doubts(self, ids: NDArray[np.integer], ends: NDArray[np.int64]) -> dict[str, tuple[int, str]]:
        warnings = {}
        filled = ids[: len(ids) // _HOLE_IDS * _HOLE_IDS].reshape(-1, _HOLE_IDS).any(1)
        if not filled.all():
            row = int(ends.searchsorted(int(filled.argmin()) * _HOLE_IDS, "right"))
            warnings["hole"] = row, "has thousands of zeros in a row, as an unfinished download or write leaves them."
        rows = np.flatnonzero(np.diff(ends, prepend=0) >= _PADDING_IDS)
        tails = ids[ends[rows, None] - np.arange(1, _PADDING_IDS + 1)]
        if len(padded := rows[np.isin(tails, self._tokenizer.special).all(1)]):
            warnings["padded"] = (
                int(padded[0]),
                "ends in padding, which is trained on like any token. Remove it, or give the table an attention_mask.",
            )
        return warnings

    def _documents(
        self, ids: NDArray[np.integer], ends: NDArray[np.int64], kind: np.dtype
    ) -> tuple[NDArray[np.void], NDArray[np.int64], NDArray[np.int64], NDArray[np.int64]]:
        """Records, rows, starts and stops of the documents that are not blank."""
        texts, starts, stops = self.spell(ids, ends)
        kept = np.array([number for number, text in enumerate(texts) if not is_blank(text)], np.int64)
        documents = np.zeros(len(kept), kind)
        digests = b"".join([hashlib.sha256(texts[number]).digest() for number in kept.tolist()])
        documents["hash"], documents["length"] = np.frombuffer(digests, "<u8")[::4], (stops - starts + 1)[kept]
        return documents, kept, starts[kept], stops[kept]


def _chat_marker(text: bytes) -> str | None:
    if (b"<|" in text or b"[INST]" in text or b"<start_of_turn>" in text) and (found := _CHAT_MARKER.search(text)):
        return (
            f"has the chat marker {found[0].decode()}. Markers stay text, and are split into ordinary tokens. "
            "To train on conversations as such, give them as messages to data=chat."
        )
    return None


def batched(rows: Iterable[S]) -> Iterator[tuple[list[S], int]]:
    batch, size = [], 0
    for row in rows:
        batch.append(row)
        size += len(row) or 1
        if size >= BATCH_BYTES:
            yield batch, size
            batch, size = [], 0
    if batch:
        yield batch, size
