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

from gptoss_train.config.data import SourceConfig
from gptoss_train.data.preparation.holdout import text_hash
from gptoss_train.data.preparation.token_scan import Padding, TokenSpan
from gptoss_train.data.sources.token_arrays import TokenArray, check_ids_in_vocabulary
from gptoss_train.data.store.shards import DOCUMENT, LOSSY_DOCUMENT, NO_SEPARATOR_FLAG, PLACED_DOCUMENT, token_dtype
from gptoss_train.data.tokenizer.core import Tokenizer
from gptoss_train.data.tokenizer.decoded_text import FastDecoder, LostBytesCounter, may_lose_bytes
from gptoss_train.errors import UserError

S = TypeVar("S", bound=Sized)

BATCH_BYTES = 250_000
_BATCHES_BETWEEN_ROUND_TRIPS = 32
_CHAT_MARKER = re.compile(rb"<\|(im_start|start|message|start_header_id|user|assistant)\|>|\[INST\]|<start_of_turn>")
_SPACES = (re.escape(chr(code).encode()) for code in range(0x80, 0x3001) if chr(code).isspace())
is_blank = re.compile(rb"(?:[\t-\r\x1c- ]++|%s)*+" % b"|".join(_SPACES)).fullmatch  # as str.isspace, or empty
_MARKER_BYTES = 200  # at the start of a document, within which a rendered conversation has a marker
_LEAST_RENDERED, _RENDERED_SHARE = 8, 0.9  # of a batch's documents, for its source to count as conversations

Remarks = dict[str, tuple[int, str]]  # by kind: a row, and what is said of it


@dataclass(frozen=True)
class Encoded:
    documents: NDArray[np.void]
    kept: NDArray[np.int64]  # the row of each document in the batch; the others are skipped
    ids: NDArray[np.integer]  # as they are stored
    rows: int
    warnings: Remarks = field(default_factory=dict)
    faults: Remarks = field(default_factory=dict)  # each stops the work, except for a run of the first reader


Job = tuple[Callable[[], Encoded], int]  # and its size


class Batches:
    """Makes jobs that threads can do. Every kind of input gives a document the hash of its text."""

    def __init__(self, key: str, config: SourceConfig, tokenizer: Tokenizer) -> None:
        self._key, self._config = key, config
        self._tokenizer, self._dtype = tokenizer, token_dtype(tokenizer.size)

    @cached_property
    def _padding(self) -> Padding:
        return Padding(self._tokenizer)

    @cached_property
    def spelling(self) -> FastDecoder:
        return FastDecoder(self._tokenizer)

    @cached_property
    def _lost_bytes(self) -> LostBytesCounter | None:
        return LostBytesCounter(self._tokenizer) if may_lose_bytes(self._tokenizer) else None

    def of_texts(self, rows: Iterable[bytes]) -> Iterator[Job]:
        self._lost_bytes  # noqa: B018  (made once, and not by each thread)
        for number, (batch, size) in enumerate(batched(rows)):
            yield partial(self._tokenize, batch, number % _BATCHES_BETWEEN_ROUND_TRIPS == 0), size

    def of_rows(self, rows: Iterable[NDArray[np.integer]]) -> Iterator[Job]:
        self.spelling  # noqa: B018  (made once, and not by each thread)
        return ((partial(self._copy, batch), size) for batch, size in batched(rows))

    def of_spans(self, array: TokenArray, spans: Iterable[TokenSpan]) -> Iterator[Job]:
        self.spelling  # noqa: B018
        np.empty(2**24, np.uint8)  # once glibc has freed this much at once, it keeps each span's memory for the next
        return ((partial(self._describe, array, span), len(span.ids)) for span in spans)

    def spell(
        self, ids: NDArray[np.integer], ends: NDArray[np.int64]
    ) -> tuple[list[memoryview], NDArray[np.int64], NDArray[np.int64]]:
        """Of the documents that end there: their texts, starts and stops, without padding or a closing separator."""
        starts = np.append(0, ends[:-1])
        if not self._config.is_first_reader:
            starts, ends = self._padding.trimmed(ids, starts, ends)
        closed = (ends > starts) & (ids[ends - 1] == self._tokenizer.separator) if len(ids) else 0
        return self.spelling.decode_ranges(ids, starts, ends - closed), starts, ends - closed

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
        documents = np.zeros(len(kept), LOSSY_DOCUMENT if self._lost_bytes else DOCUMENT)
        if self._lost_bytes:
            pairs = zip(kept, encoded, strict=True)
            documents["lost_bytes"] = [self._lost_bytes.count(rows[number], ids) for number, ids in pairs]
        documents["hash"] = [text_hash(rows[number]) for number in kept]
        documents["length"] = [len(ids) for ids in encoded]
        stored = np.fromiter(chain.from_iterable(encoded), self._dtype, int(documents["length"].sum()))
        return Encoded(
            documents, np.array(kept, np.int64), stored, len(rows), warnings, self._rendered_chats(rows, kept)
        )

    def _rendered_chats(self, rows: list[bytes], kept: list[int]) -> Remarks:
        """Find conversations that come as text, whose markers the model would never see as the tokens that they are."""
        markers = [found[0] for number in kept if (found := _CHAT_MARKER.search(rows[number], 0, _MARKER_BYTES))]
        if len(markers) < max(_LEAST_RENDERED, _RENDERED_SHARE * len(kept)):
            return {}
        marker = markers[0].decode()
        if self._tokenizer.backend.token_to_id(marker) not in self._tokenizer.special_ids:
            return {}
        fault = (
            f"and those after it are conversations in a chat template. As text, {marker} is split into ordinary "
            "tokens, which no served prompt has. Give their messages to data=chat, or their ids to data=tokens."
        )
        return {"chat": (kept[0], fault)}

    def _loss(self, text: str, ids: list[int]) -> str | None:
        given, back = text.strip(), self._tokenizer.decode(ids).strip()
        if given == back:
            return None
        at = max(0, len(commonprefix([given, back])) - 10)  # noqa: RUF071
        return (
            f"does not come back from the tokenizer as it went in: {given[at : at + 40]!r} becomes "
            f"{back[at : at + 40]!r}. The model learns only what is left. "
            "A byte-level tokenizer loses nothing."
        )

    def _copy(self, rows: list[NDArray[np.integer]]) -> Encoded:
        marked = np.concatenate(rows, dtype=np.int32, casting="unsafe")
        ids, ends = np.maximum(marked, ~marked), np.cumsum([len(row) for row in rows])
        documents, kept, starts, stops = self._documents(ids, ends, DOCUMENT)
        faults = self._holes(ids, ends, between=False)
        if marked.min(initial=0) >= 0:
            separator = np.array([self._tokenizer.separator], np.int32)
            parts = [part for start, stop in zip(starts, stops, strict=True) for part in (ids[start:stop], separator)]
            return Encoded(documents, kept, np.concatenate([separator[:0], *parts]), len(rows), faults=faults)
        places = zip(starts.tolist(), stops.tolist(), ends[kept].tolist(), strict=True)
        parts = [self._as_stored(marked[start:end], stop - start) for start, stop, end in places]
        documents["length"] = [len(part) for part in parts]
        is_learnt = documents["length"] > 0
        stored = np.concatenate([marked[:0], *parts])
        return Encoded(documents[is_learnt], kept[is_learnt], stored, len(rows), faults=faults)

    def _as_stored(self, marked: NDArray[np.int32], length: int) -> NDArray[np.int32]:
        """Return a document of a batch that has loss masks. Any separator and padding follow its first `length` ids.

        One that is predicted whole is stored as its text would be. Any other ends with its last predicted token.
        """
        separator = self._tokenizer.separator
        is_closed = length < len(marked) and marked[length] in (separator, ~separator)
        document = marked[: length + 1 if is_closed else length].copy()
        if document.max() < 0:
            return document[:0]
        document[0] = max(document[0], ~document[0])  # nothing predicts a first token
        has_hidden_padding = not is_closed and (marked[length:] < 0).any()
        if document.min() >= 0 and not has_hidden_padding:
            return document if is_closed else np.append(document, np.int32(separator))
        last = int(np.flatnonzero(document >= 0)[-1])
        return document[: last + 1 if last else 0]

    def _describe(self, array: TokenArray, span: TokenSpan) -> Encoded:
        check_ids_in_vocabulary(ids := span.ids, self._tokenizer.size, array.label, array.dtype_hint)
        documents, kept, starts, stops = self._documents(ids, span.ends, PLACED_DOCUMENT)
        is_closed = (stops < span.ends[kept]) & (ids.take(stops, mode="clip") == self._tokenizer.separator)
        documents["start"] = span.position + starts + np.where(is_closed, 0, NO_SEPARATOR_FLAG)
        return Encoded(documents, kept, ids, len(span.ends), faults=self.span_faults(array, span))

    def span_faults(self, array: TokenArray, span: TokenSpan) -> Remarks:
        """Find the signs of a binary file that is damaged, or has another separator."""
        ids = span.ids
        separator = self._tokenizer.separator
        faults = self._holes(ids, span.ends, between=not array.is_padded)
        if array.document_ends is not None or ids[-1] == separator or self._config.allow_unclosed:
            return faults
        last = len(span.ends) - 1
        way_out = f"If it is as it should be, set {self._key}.allow_unclosed=true."
        if len(ids) == array.count and not last:
            fault = f"is the whole file, which has no separator (id {separator}). Check tokenizer.separator."
            faults["unclosed"] = last, f"{fault} {way_out}"
        elif not array.has_known_size and array.first_id != separator:  # some writers put the separator first
            starts, stops = self._padding.trimmed(ids, np.append(0, span.ends)[-2:-1], span.ends[-1:])
            if stops[0] - starts[0] > 1:
                faults["unclosed"] = last, f"ends the file without a separator, so that may be truncated. {way_out}"
        return faults

    def _holes(self, ids: NDArray[np.integer], ends: NDArray[np.int64], between: bool) -> Remarks:
        if (place := self._padding.find_hole(ids, ends, between)) is None:
            return {}
        fault = (
            "has hundreds of zeros in a row, as an unfinished download or write leaves them. Fetch or write it again. "
            "If they are padding, remove it, or give a table with an attention_mask."
        )
        return {"hole": (int(ends.searchsorted(place, "right")), fault)}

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
