"""Decodes token ids in bulk, and counts the bytes of text that tokenizing loses.

A document is identified by a hash of its text, so data that another tool has tokenized must be decoded first. That is
what `FastDecoder` is for.

The *lost bytes* of a text are those that its ids do not decode to, because of unknown tokens or a normalizer. Bits per
byte counts them, or else a tokenizer would gain from what it drops. They are recorded for each document while it is
tokenized, since the text is not kept.
"""

import json
from collections.abc import Iterator
from typing import Any

import numpy as np
import tokenizers
from numpy.typing import NDArray

from gptoss_train.data.store.index import DocumentTable
from gptoss_train.data.store.shards import NO_SEPARATOR_FLAG
from gptoss_train.data.tokenizer.core import Tokenizer

# The decoder copies tokens in machine words of this many bytes.
_WORD_BYTES = 8

# `lost_bytes_per_token` opens no further shard after this many documents, and takes those as a sample of the source.
_MAX_DOCUMENTS_READ = 2**21

# The pre-tokenizers that only split a text, unless one of their options says otherwise.
_LOSSLESS_PRE_TOKENIZERS = ("ByteLevel", "Split", "Digits", "Punctuation")


class FastDecoder:
    """Decodes ids with NumPy, many times faster than a tokenizer's own decoder.

    Each token's first 8 bytes are written as one unaligned machine word (a uint64), and so are its next 8 if it has
    any. Very few tokens are longer than that, and their remaining bytes are copied one by one.

    For example, "Hello" and " world" are written as two words, of which the second overwrites the padding of the first:

        offset   0 1 2 3 4 5 6 7 8 9 10 11 12
        word 1   H e l l o . . .
        word 2             _ w o r l d  .  .
    """

    def __init__(self, tokenizer: Tokenizer) -> None:
        token_utf8 = tokenizer.token_utf8
        # Each of these four is indexed by token id.
        self._lengths = np.array([len(utf8) for utf8 in token_utf8], np.int32)
        self._first_words = _as_words([utf8[:_WORD_BYTES] for utf8 in token_utf8])
        self._second_words = _as_words([utf8[_WORD_BYTES : 2 * _WORD_BYTES] for utf8 in token_utf8])
        self._vocabulary_offsets = np.cumsum(self._lengths) - self._lengths

        self._vocabulary_bytes = np.frombuffer(b"".join(token_utf8), np.uint8)
        round_trip = b"".join(token_utf8[token_id] for token_id in tokenizer.encode("a"))
        self._adds_prefix_space = round_trip == b" a"

    def decode_ranges(
        self,
        ids: NDArray[np.integer],
        starts: NDArray[np.int64],
        stops: NDArray[np.int64],
    ) -> list[memoryview]:
        """Decode several documents at once.

        Args:
            ids: [tokens], the ids of them all.
            starts: [documents], the index in `ids` at which each begins.
            stops: [documents], the index at which each ends.

        Returns:
            The UTF-8 text of each, as views of one buffer. A space that the tokenizer puts before a text is removed.
        """
        ids = ids.astype(np.intp)
        lengths = self._lengths.take(ids)
        offsets = np.zeros(len(ids) + 1, np.intp)  # of each token in the text, and of the text's end
        np.cumsum(lengths, out=offsets[1:], dtype=np.intp)
        text = np.zeros(offsets[-1] + _WORD_BYTES, np.uint8)

        # This view has a word at every byte of the text. A word may run past the end of its token, so the first words
        # are written last and in order, and each overwrites what the tokens before it have spilled.
        words: NDArray[np.uint64] = np.ndarray(
            offsets[-1] + 1,
            np.uint64,
            text,
            strides=(1,),
        )
        over_one_word = np.flatnonzero(lengths > _WORD_BYTES)
        second_word_offsets = offsets.take(over_one_word) + _WORD_BYTES
        words[second_word_offsets] = self._second_words.take(ids.take(over_one_word))
        over_two_words = over_one_word[lengths.take(over_one_word) > 2 * _WORD_BYTES]
        self._copy_tails(text, ids[over_two_words], offsets[over_two_words])
        words[offsets[:-1]] = self._first_words.take(ids)

        byte_starts = offsets[starts]
        byte_stops = offsets[stops]
        if self._adds_prefix_space:
            has_prefix_space = (text[byte_starts] == ord(" ")) & (byte_starts < byte_stops)
            byte_starts = np.where(has_prefix_space, byte_starts + 1, byte_starts)
        view = text.data
        return [view[start:stop] for start, stop in zip(byte_starts.tolist(), byte_stops.tolist(), strict=True)]

    def _copy_tails(
        self,
        text: NDArray[np.uint8],
        ids: NDArray[np.intp],
        offsets: NDArray[np.intp],
    ) -> None:
        """Copy the bytes beyond the second word of some long tokens, which begin at `offsets` in `text`."""
        tail_lengths = self._lengths[ids] - 2 * _WORD_BYTES
        tail_starts = np.cumsum(tail_lengths) - tail_lengths
        # The following arrays have one element for each byte that is copied.
        index_in_tail = np.arange(tail_lengths.sum()) - np.repeat(tail_starts, tail_lengths)
        index_in_token = index_in_tail + 2 * _WORD_BYTES
        sources = np.repeat(self._vocabulary_offsets[ids], tail_lengths) + index_in_token
        targets = np.repeat(offsets, tail_lengths) + index_in_token
        text[targets] = self._vocabulary_bytes[sources]


def _as_words(chunks: list[bytes]) -> NDArray[np.uint64]:
    """Pack each string of at most 8 bytes into one word, padded with zeros."""
    return np.array(chunks, f"S{_WORD_BYTES}").view(np.uint64)


def may_lose_bytes(tokenizer: Tokenizer) -> bool:
    """Return False only for a tokenizer whose ids are sure to decode to exactly the text that they came from."""
    backend = tokenizer.backend
    if backend.normalizer is not None or backend.pre_tokenizer is None:
        return True
    steps = list(_flatten_pre_tokenizer(json.loads(backend.pre_tokenizer.__getstate__())))
    byte_tokens = tokenizers.pre_tokenizers.ByteLevel.alphabet()
    ordinary_added_tokens = [token for token in backend.get_added_tokens_decoder().values() if not token.special]
    is_lossless = (
        isinstance(backend.decoder, tokenizers.decoders.ByteLevel)
        and any(step["type"] == "ByteLevel" for step in steps)
        and all(_is_lossless_step(step) for step in steps)
        and all(backend.token_to_id(token) is not None for token in byte_tokens)
        and not any(token.lstrip or token.rstrip for token in ordinary_added_tokens)
    )
    return not is_lossless


def _flatten_pre_tokenizer(pre_tokenizer: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """Yield the steps of a serialized pre-tokenizer, which may be nested in sequences."""
    if pre_tokenizer["type"] != "Sequence":
        yield pre_tokenizer
    for step in pre_tokenizer.get("pretokenizers", ()):
        yield from _flatten_pre_tokenizer(step)


def _is_lossless_step(step: dict[str, Any]) -> bool:
    """Return whether one step of a pre-tokenizer neither removes nor adds any text."""
    if step["type"] not in _LOSSLESS_PRE_TOKENIZERS:
        return False
    return step.get("behavior") != "Removed" and not step.get("add_prefix_space")


class LostBytesCounter:
    """Counts how many more bytes a text has than its ids decode to."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._token_lengths = tokenizer.token_byte_lengths()
        self._token_utf8 = tokenizer.token_utf8

    def count(self, text: bytes, ids: list[int]) -> int:
        """Return a text's lost bytes. The count is negative if the ids decode to more, as when spaces are added."""
        decoded_bytes = int(self._token_lengths[ids].sum())
        first_id = ids[0]
        opens_with_space = self._token_lengths[first_id] > 0 and self._token_utf8[first_id].startswith(b" ")
        if opens_with_space and not text.startswith(b" "):
            # An added opening space is part of the first token, which is never scored.
            decoded_bytes -= 1
        return len(text) - decoded_bytes


def lost_bytes_per_token(table: DocumentTable) -> float | None:
    """Return the mean lost bytes per predicted token of a table's documents, or None if they were not recorded."""
    store = table.store
    if not all(shard.state.counts_lost_bytes for shard in store.shards):
        return None

    lost_bytes = 0.0
    predicted_tokens = 0
    documents_read = 0
    starts, lengths = _starts_and_lengths_in_stored_order(table)
    for shard_number in np.unique(store.shards_at(starts)).tolist():
        for records, starts_in_shard in store.shards[shard_number].documents():
            # Find the table's documents that lie within this chunk of the shard's records.
            record_starts = store.starts[shard_number] + starts_in_shard
            chunk_end = record_starts[-1] + records["length"][-1]
            first, stop = starts.searchsorted([record_starts[0], chunk_end])
            matched = records[record_starts.searchsorted(starts[first:stop], "right") - 1]

            # The table may hold only the end of a document, which then gets its share of the lost bytes.
            shares = lengths[first:stop] / matched["length"]
            lost_bytes += float((matched["lost_bytes"] * shares).sum())
            predicted_tokens += int((lengths[first:stop] - 1).sum())
            documents_read += len(records)
        if documents_read >= _MAX_DOCUMENTS_READ:
            break
    return lost_bytes / predicted_tokens if predicted_tokens else 0.0


def _starts_and_lengths_in_stored_order(table: DocumentTable) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """Return where each of a table's documents begins in the store, and its length, both sorted by the former."""
    chunks = list(table.chunks())
    # A stored start may carry NO_SEPARATOR_FLAG as a high bit, which the modulo removes.
    starts = np.concatenate([chunk_starts % NO_SEPARATOR_FLAG for _, chunk_starts, _ in chunks])
    lengths = np.concatenate([chunk_lengths for _, _, chunk_lengths in chunks])
    order = starts.argsort()
    return starts[order], lengths[order]


def has_unknown_token(ids: NDArray[np.int64], tokenizer: Tokenizer) -> bool:
    """Return whether any of the ids stands for text that the tokenizer cannot represent."""
    candidates = [tokenizer.role_ids.get("unk_token")]
    model_unknown_token = getattr(tokenizer.backend.model, "unk_token", None)
    if model_unknown_token:
        candidates.append(tokenizer.backend.token_to_id(model_unknown_token))
    # Many tokenizers set `unk_token` to the token that ends a text or a turn, and never use it for unknown text.
    unknown_ids = []
    for token_id in candidates:
        if token_id is not None and token_id not in tokenizer.stop_ids:
            unknown_ids.append(token_id)
    return bool(np.isin(ids, unknown_ids).any())
