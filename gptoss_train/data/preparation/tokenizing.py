"""Turns batches of text or of conversations into the document records and token ids of a shard.

Each batch becomes an `EncodeJob`, which a worker thread can run by itself. pretokenized.py does the same for inputs
that already are ids. Whatever the input, a document gets the hash of its text.
"""

import json
import re
from collections.abc import Callable, Iterable, Iterator, Sized
from dataclasses import dataclass, field
from functools import cached_property, partial
from itertools import chain
from os.path import commonprefix
from typing import NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from gptoss_train.data.chat.encoder import ChatEncoder, EncodedChat
from gptoss_train.data.chat.messages import ASSISTANT
from gptoss_train.data.preparation.holdout import text_hash
from gptoss_train.data.sources.chat_reader import ConversationJson
from gptoss_train.data.store.shards import (
    CHAT_DOCUMENT_DTYPE,
    DOCUMENT_DTYPE,
    LOSSY_DOCUMENT_DTYPE,
    MASKED_TOKEN_DTYPE,
    MAX_ANSWER_HASHES,
    token_dtype,
)
from gptoss_train.data.tokenizer.core import Tokenizer
from gptoss_train.data.tokenizer.decoded_text import LostBytesCounter, may_lose_bytes
from gptoss_train.errors import UserError, as_user_error

RowT = TypeVar("RowT", bound=Sized)

BATCH_BYTES = 250_000
_ROUND_TRIP_INTERVAL = 32  # One batch in so many is decoded again, to see whether the tokenizer loses text.

_CHAT_MARKER = re.compile(rb"<\|(im_start|start|message|start_header_id|user|assistant)\|>|\[INST\]|<start_of_turn>")
# A batch of text counts as rendered conversations if enough of its documents have a marker near their start.
_MARKER_SEARCH_BYTES = 200
_MIN_RENDERED_DOCUMENTS = 8
_MIN_RENDERED_SHARE = 0.9


class RowProblem(NamedTuple):
    """Something wrong with one row of a batch. `text` continues the sentence "Document N of FILE"."""

    row: int
    text: str


@dataclass(frozen=True)
class EncodedBatch:
    """A batch of input rows, ready to be appended to a shard.

    Attributes:
        documents: The records for documents.bin (store/shards.py). The shard builder fills in their `skipped` field.
        document_rows: The row of the batch that gave each document. The other rows are empty.
        ids: The ids as they are stored.
        row_count: The rows in the batch, including the empty ones.
        warnings: The first problem of each kind. Kinds and texts are stored in the shard's state.
        errors: The first problem of each kind that stops the work. Under reader version 1 they are only warnings.
    """

    documents: NDArray[np.void]
    document_rows: NDArray[np.int64]
    ids: NDArray[np.integer]
    row_count: int
    warnings: dict[str, RowProblem] = field(default_factory=dict)
    errors: dict[str, RowProblem] = field(default_factory=dict)


class EncodeJob(NamedTuple):
    """The work on one batch, and the size of its input in bytes or ids, by which memory is bounded."""

    run: Callable[[], EncodedBatch]
    size: int


def batch_rows(rows: Iterable[RowT]) -> Iterator[tuple[list[RowT], int]]:
    """Group rows into batches of about `BATCH_BYTES`. Yields each batch with its size."""
    batch = []
    size = 0
    for row in rows:
        batch.append(row)
        size += len(row) or 1  # Empty rows count too, or a batch of them would have no bound.
        if size >= BATCH_BYTES:
            yield batch, size
            batch = []
            size = 0
    if batch:
        yield batch, size


class TextBatchEncoder:
    """Tokenizes rows of UTF-8 text. Each row that is not empty becomes one document, closed by the separator."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._dtype = token_dtype(tokenizer.size)
        self._lost_bytes = LostBytesCounter(tokenizer) if may_lose_bytes(tokenizer) else None

    def jobs(self, rows: Iterable[bytes]) -> Iterator[EncodeJob]:
        """Yield the job for each batch of `rows`."""
        for number, (batch, size) in enumerate(batch_rows(rows)):
            check_round_trip = number % _ROUND_TRIP_INTERVAL == 0
            yield EncodeJob(partial(self._encode, batch, check_round_trip), size)

    def _encode(self, rows: list[bytes], check_round_trip: bool) -> EncodedBatch:
        """Tokenize one batch. This runs on a worker thread.

        Args:
            rows: UTF-8 texts. An empty one stands for a row that gives no document.
            check_round_trip: Whether to decode the ids again, in order to warn of a tokenizer that loses text.
        """
        row_numbers = [number for number, row in enumerate(rows) if row]
        contents = [rows[number] for number in row_numbers]
        texts = [content.decode() for content in contents]
        try:
            token_lists = self._tokenizer.encode_batch(texts)
        except Exception as error:  # The tokenizers library raises nothing narrower.
            raise UserError(f"The tokenizer cannot encode this corpus: {error}. Choose another.") from None

        warnings = {}
        for number, text, ids in zip(row_numbers, texts, token_lists, strict=True):
            if check_round_trip and "lossy" not in warnings:
                loss = self._describe_round_trip_loss(text, ids)
                if loss:
                    warnings["lossy"] = RowProblem(number, loss)
            if "chat" not in warnings:
                marker = _describe_chat_marker(rows[number])
                if marker:
                    warnings["chat"] = RowProblem(number, marker)
            ids.append(self._tokenizer.separator)

        documents = self._make_records(contents, token_lists)
        token_count = int(documents["length"].sum())
        return EncodedBatch(
            documents=documents,
            document_rows=np.array(row_numbers, np.int64),
            ids=np.fromiter(chain.from_iterable(token_lists), self._dtype, token_count),
            row_count=len(rows),
            warnings=warnings,
            errors=self._find_rendered_chats(contents, row_numbers),
        )

    def _make_records(self, contents: list[bytes], token_lists: list[list[int]]) -> NDArray[np.void]:
        """Return the record of each document, given its UTF-8 text and its ids with the separator."""
        dtype = LOSSY_DOCUMENT_DTYPE if self._lost_bytes else DOCUMENT_DTYPE
        documents = np.zeros(len(contents), dtype)
        documents["hash"] = [text_hash(content) for content in contents]
        documents["length"] = [len(ids) for ids in token_lists]
        if self._lost_bytes:
            documents["lost_bytes"] = list(map(self._lost_bytes.count, contents, token_lists))
        return documents

    def _describe_round_trip_loss(self, text: str, ids: list[int]) -> str | None:
        """Show where decoding `ids` first differs from `text`. Returns None if it does not."""
        original = text.strip()
        decoded = self._tokenizer.decode(ids).strip()
        if original == decoded:
            return None

        first_difference = len(commonprefix([original, decoded]))  # noqa: RUF071
        start = max(0, first_difference - 10)
        excerpt = slice(start, start + 40)
        return (
            f"does not come back from the tokenizer as it went in: {original[excerpt]!r} becomes "
            f"{decoded[excerpt]!r}. The model learns only what is left. "
            "A byte-level tokenizer loses nothing."
        )

    def _find_rendered_chats(self, contents: list[bytes], row_numbers: list[int]) -> dict[str, RowProblem]:
        """Return an error if the rows are conversations in a chat template, whose markers would stay plain text."""
        matches = [_CHAT_MARKER.search(content, 0, _MARKER_SEARCH_BYTES) for content in contents]
        markers = [match[0] for match in matches if match]
        if len(markers) < max(_MIN_RENDERED_DOCUMENTS, _MIN_RENDERED_SHARE * len(contents)):
            return {}

        marker = markers[0].decode()
        if self._tokenizer.backend.token_to_id(marker) not in self._tokenizer.special_ids:
            return {}

        text = (
            f"and those after it are conversations in a chat template. As text, {marker} is split into ordinary "
            "tokens, which no served prompt has. Give their messages to data=chat, or their ids to data=tokens."
        )
        return {"chat": RowProblem(row_numbers[0], text)}


def _describe_chat_marker(text: bytes) -> str | None:
    """Return the warning for a text that has a chat template's marker, or None if it has none."""
    # Searching for substrings is much faster than the pattern, and rules out nearly every text.
    if b"<|" not in text and b"[INST]" not in text and b"<start_of_turn>" not in text:
        return None

    match = _CHAT_MARKER.search(text)
    if match is None:
        return None

    return (
        f"has the chat marker {match[0].decode()}. Markers stay text, and are split into ordinary tokens. "
        "To train on conversations as such, give them as messages to data=chat."
    )


class ChatBatchEncoder:
    """Tokenizes rows of conversations, with a loss mask.

    A row may give several documents. They all have the row's hash, so they are trained on or held out together.
    """

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer

    @cached_property
    def _chat_encoder(self) -> ChatEncoder:
        return ChatEncoder(self._tokenizer)

    def jobs(self, rows: Iterable[bytes]) -> Iterator[EncodeJob]:
        """Yield the job for each batch of `rows`."""
        for batch, size in batch_rows(rows):
            yield EncodeJob(partial(_encode_conversations, self._chat_encoder, batch), size)


def _encode_conversations(encoder: ChatEncoder, rows: list[bytes]) -> EncodedBatch:
    """Tokenize one batch of conversations. This runs on a worker thread.

    Args:
        encoder: Applies the chat template, and knows which tokens take a loss.
        rows: Each is a `ConversationJson`, or is empty for a row that gives no document.
    """
    document_rows = []
    hashes = []
    answer_hashes = []
    token_arrays = []
    warnings: dict[str, RowProblem] = {}
    for number, row in enumerate(rows):
        if not row:
            continue

        assert isinstance(row, ConversationJson)
        with as_user_error(f"{row.where}: "):
            chats = _encode_row(encoder, row)
        if not chats:
            text = "has no message of the assistant to learn. Such rows count as empty."
            warnings.setdefault("unanswered", RowProblem(number, text))

        row_hash = text_hash(row)
        for chat in chats:
            if chat.dropped:
                text = f"has {chat.dropped} that the chat template leaves out. No answer is learnt without it."
                warnings.setdefault("left out", RowProblem(number, text))
            document_rows.append(number)
            hashes.append(row_hash)
            answer_hashes.append(_pad_answer_hashes(row.answer_hashes))
            token_arrays.append(np.where(chat.loss_mask, chat.ids, ~chat.ids))

    documents = np.zeros(len(document_rows), CHAT_DOCUMENT_DTYPE)
    documents["hash"] = hashes
    documents["length"] = [len(ids) for ids in token_arrays]
    if any(answer_hashes):  # Reader version 1 does not hash answers.
        documents["answers"] = np.array(answer_hashes, np.uint64)
    return EncodedBatch(
        documents=documents,
        document_rows=np.array(document_rows, np.int64),
        ids=np.concatenate([np.empty(0, MASKED_TOKEN_DTYPE), *token_arrays]),
        row_count=len(rows),
        warnings=warnings,
    )


def _pad_answer_hashes(hashes: list[int]) -> list[int]:
    """Repeat the last hash up to `MAX_ANSWER_HASHES`. An empty list stays empty."""
    return hashes + hashes[-1:] * (MAX_ANSWER_HASHES - len(hashes))


def _encode_row(encoder: ChatEncoder, row: ConversationJson) -> list[EncodedChat]:
    """Encode one row. A run that began under reader version 1 keeps getting one document with every answer."""
    if not row.is_first_reader:
        return encoder.encode(row.row, row.field)

    conversation = json.loads(row)
    answers = [message for message in conversation["messages"] if message["role"] == ASSISTANT]
    # Version 1 refused rows that exclude an answer from the loss, so no run depends on how it would encode them.
    if any(answer.get("weight") == 0 or answer.get("train") == 0 for answer in answers):
        return encoder.encode(row.row, row.field)
    return [encoder.encode_whole(conversation)] if answers else []
