"""Finds documents that have the same content as a held-out one, but another hash.

A document's hash decides its place in the training order, so it covers the text exactly as it was read. A copy can
therefore have another hash, in two ways:

- A text may come with other white space around it, after a BOS token, or packed into one row with other texts. Each
  text in such a document has an *alias*, which is the hash of the normalized text. Aliases are found from a shard's
  tokens, in one pass.
- A conversation may be written in another format, or have more or fewer turns. Two conversations are copies if the last
  answer of one is also an answer of the other, after the same messages. Conversations that only open alike, as with a
  greeting, are not copies.
"""

from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple
from zipfile import BadZipFile

import numpy as np
from numpy.typing import NDArray

from gptoss_train.data.cache import DataCache, ReportTimer, digest
from gptoss_train.data.preparation.holdout import normalize_text, text_hash
from gptoss_train.data.preparation.pretokenized import unmask
from gptoss_train.data.store.shards import MAX_ANSWER_HASHES, NO_SEPARATOR_FLAG, Shard, TokenStore
from gptoss_train.data.tokenizer.core import Tokenizer
from gptoss_train.data.tokenizer.decoded_text import FastDecoder

Hashes = NDArray[np.uint64]

# The record of one alias. A document that is already a single normalized text has no alias.
ALIAS_DTYPE = np.dtype(
    [
        ("document", "<u8"),  # The document's own hash.
        ("hash", "<u8"),  # The hash of one normalized text in the document.
        ("size", "<u4"),  # The bytes of that text.
        ("is_part", "?"),  # Whether the text shares its document with others.
    ]
)

_BOUNDARY_ROLES = ("bos_token", "eos_token", "cls_token", "sep_token")  # These tokens divide the texts of a row.
_BATCH_TOKENS = 2**19
_MIN_CACHED_TOKENS = 2**20  # The aliases of a smaller shard are quick to compute, and are not cached.


def concatenate_hashes(arrays: Iterable[Hashes]) -> Hashes:
    """Join any number of arrays of hashes, even none."""
    return np.concatenate([np.empty(0, np.uint64), *arrays])


def find_equal_pairs(values: Hashes, sorted_values: Hashes) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
    """Return every pair (i, j) with `values[i] == sorted_values[j]`, as an array of i and an array of j.

    This is an inner join. For the values [7, 3] and the sorted values [3, 7, 7], it returns [0, 0, 1] and [1, 2, 0].
    """
    first_matches = sorted_values.searchsorted(values)
    match_counts = sorted_values.searchsorted(values, "right") - first_matches
    pairs_before = np.cumsum(match_counts) - match_counts
    match_numbers = np.arange(match_counts.sum()) - pairs_before.repeat(match_counts)
    value_indices = np.arange(len(values)).repeat(match_counts)
    sorted_indices = first_matches.repeat(match_counts) + match_numbers
    return value_indices, sorted_indices


class AliasFinder:
    """Finds the aliases of shards, and keeps those of large shards in the cache.

    Args:
        tokenizer: The tokenizer that made the shards' ids.
        cache: Where the aliases of large shards are kept. It may be read-only.
        workers: How many shards are read at once.
    """

    def __init__(self, tokenizer: Tokenizer, cache: DataCache, workers: int) -> None:
        self._tokenizer = tokenizer
        self._cache = cache
        self._workers = workers

    def find(self, shards: Sequence[Shard]) -> Iterator[NDArray[np.void]]:
        """Yield the aliases of each shard. Conversations have none, as their turns are not texts of their own.

        Yields:
            One array of `ALIAS_DTYPE` for each shard of text or ids, in order. It is usually empty.
        """
        shards = [shard for shard in shards if not shard.state.conversations]
        timer = ReportTimer()
        with ThreadPoolExecutor(self._workers, thread_name_prefix="aliases") as pool:
            for first in range(0, len(shards), self._workers):
                if timer.is_due():
                    self._cache.report(
                        f"Looking for copies of held-out text, in shard {first + 1:,} of {len(shards):,}"
                    )
                    timer.restart()
                # Each thread gets one shard at a time, which bounds the results that wait in memory.
                batch = shards[first : first + self._workers]
                yield from pool.map(self._load_or_compute, batch)

    def _load_or_compute(self, shard: Shard) -> NDArray[np.void]:
        """Return all aliases of one shard, from the cache if they are there. This runs on a worker thread."""
        state = shard.state
        identity = state.seals or str(shard.folder)
        key = digest(self._tokenizer.fingerprint, identity, state.documents, state.tokens)
        path = self._cache.record_path("aliases", key).with_suffix(".npz")

        # A file that is missing or damaged is made again.
        with suppress(OSError, ValueError, EOFError, BadZipFile), np.load(path) as stored:
            return stored["aliases"]

        aliases = np.concatenate([np.empty(0, ALIAS_DTYPE), *self._compute(shard)])
        if state.tokens >= _MIN_CACHED_TOKENS:
            # A run on prepared folders needs no cache that it can write to.
            with suppress(OSError):
                path.parent.mkdir(parents=True, exist_ok=True)
                np.savez(path, aliases=aliases)
        return aliases

    def _compute(self, shard: Shard) -> Iterator[NDArray[np.void]]:
        """Yield the aliases of a shard's documents, reading about `_BATCH_TOKENS` at a time."""
        reader = shard.open_tokens(self._tokenizer.size)
        dtype = np.dtype(shard.state.dtype)
        for records, offsets in shard.documents():
            starts = offsets % NO_SEPARATOR_FLAG
            stops = starts + records["length"] - 1  # This leaves out the separator.
            _, batch_firsts = np.unique(starts // _BATCH_TOKENS, return_index=True)
            batch_bounds = [*batch_firsts.tolist(), len(starts)]
            for first, end in pairwise(batch_bounds):
                batch_start = int(starts[first])
                token_count = int(stops[end - 1]) - batch_start
                if not token_count:
                    continue

                data = reader.read(batch_start * dtype.itemsize, token_count * dtype.itemsize)
                ids = np.frombuffer(data, dtype)
                yield self._normalizer.find_aliases(
                    ids=unmask(ids) if dtype.kind == "i" else ids,
                    hashes=records["hash"][first:end],
                    starts=starts[first:end] - batch_start,
                    stops=stops[first:end] - batch_start,
                )

    @cached_property
    def _normalizer(self) -> "_DocumentNormalizer":
        return _DocumentNormalizer(self._tokenizer)


class _DocumentNormalizer:
    """Computes aliases. It decodes only the documents whose tokens show that they may not be one normalized text."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._decoder = FastDecoder(tokenizer)
        role_ids = tokenizer.role_ids
        boundary_ids = [role_ids[role] for role in _BOUNDARY_ROLES if role in role_ids]

        # Each of these tables has a flag for every id of the vocabulary.
        self._is_boundary = np.zeros(tokenizer.size, bool)
        self._is_boundary[[tokenizer.separator, *boundary_ids]] = True
        self._is_chat_marker = np.zeros(tokenizer.size, bool)
        self._is_chat_marker[tokenizer.special_ids] = True
        self._is_chat_marker &= ~self._is_boundary

        tokens = tokenizer.token_utf8
        has_carriage_return = np.array([b"\r" in token for token in tokens])
        self._needs_normalizing = self._is_boundary | has_carriage_return

        # Only a visible ASCII character is certain not to be white space.
        self._may_begin_blank = np.array([not b"!" <= token[:1] <= b"~" for token in tokens])
        self._may_end_blank = np.array([not b"!" <= token[-1:] <= b"~" for token in tokens])

    def find_aliases(
        self,
        ids: NDArray[np.integer],
        hashes: Hashes,
        starts: NDArray[np.int64],
        stops: NDArray[np.int64],
    ) -> NDArray[np.void]:
        """Return the aliases of the documents `ids[start:stop]`, as records of `ALIAS_DTYPE`.

        Args:
            ids: [tokens], without masks.
            hashes: [documents], the hash of each document.
            starts: [documents], rising offsets into `ids`.
            stops: [documents], the end of each document, before its separator.
        """
        first_ids = ids.take(starts, mode="clip")
        last_ids = ids[stops - 1]
        is_candidate = self._may_begin_blank[first_ids] | self._may_end_blank[last_ids]
        is_candidate |= _any_in_ranges(self._needs_normalizing[ids], starts, stops)
        if not is_candidate.any():
            return np.empty(0, ALIAS_DTYPE)

        # The markers of a chat template would make a shared system prompt look like a text of its own.
        is_candidate &= ~_any_in_ranges(self._is_chat_marker[ids], starts, stops)

        # A text begins with a document or after a boundary token, and ends before the next boundary.
        boundaries = np.flatnonzero(self._is_boundary[ids])
        text_starts = np.union1d(starts, boundaries + 1)
        documents = starts.searchsorted(text_starts, "right") - 1
        boundaries_and_end = np.append(boundaries, len(ids))
        next_boundaries = boundaries_and_end[boundaries.searchsorted(text_starts)]
        text_stops = np.minimum(next_boundaries, stops[documents])

        is_kept = is_candidate[documents] & (text_starts < text_stops)
        documents = documents[is_kept]
        decoded = self._decoder.decode_ranges(ids, text_starts[is_kept], text_stops[is_kept])
        texts = [normalize_text(bytes(text)) for text in decoded]

        aliases = np.empty(len(texts), ALIAS_DTYPE)
        aliases["document"] = hashes[documents]
        aliases["hash"] = np.array([text_hash(text) for text in texts], np.uint64)
        aliases["size"] = [len(text) for text in texts]
        aliases["is_part"] = np.bincount(documents)[documents] > 1
        differs_from_document = aliases["hash"] != aliases["document"]
        return aliases[differs_from_document & (aliases["size"] > 0)]


def _any_in_ranges(flags: NDArray[np.bool_], starts: NDArray[np.int64], stops: NDArray[np.int64]) -> NDArray[np.bool_]:
    """Return `flags[start:stop].any()` for each range."""
    set_offsets = np.flatnonzero(flags)
    return set_offsets.searchsorted(stops) > set_offsets.searchsorted(starts)


class ConversationHashes(NamedTuple):
    """The hashes of some conversations, one for each input row.

    Attributes:
        rows: [conversations], the hash of each whole conversation.
        answers: [conversations, MAX_ANSWER_HASHES], with the last answer in the last column.
    """

    rows: Hashes
    answers: Hashes

    def last_answers(self) -> tuple[Hashes, Hashes]:
        """Return two parallel arrays: the hash of each conversation, and the hash of its last answer."""
        return self.rows, self.answers[:, -1]

    def all_answers(self) -> tuple[Hashes, Hashes]:
        """Return two parallel arrays with an element for each answer: its conversation's hash, and its own."""
        is_not_padding = np.ones(self.answers.shape, bool)
        is_not_padding[:, 1:] = self.answers[:, 1:] != self.answers[:, :-1]
        answer_counts = is_not_padding.sum(axis=1)
        return self.rows.repeat(answer_counts), self.answers[is_not_padding]


def _read_conversations(store: TokenStore) -> Iterator[ConversationHashes]:
    """Yield the conversations of a store, a bounded number at a time."""
    for shard in store.shards:
        if not shard.state.has_answers:
            continue
        for records, _ in shard.documents():
            first_of_each_row = records[records["skipped"] >= 0]
            yield ConversationHashes(first_of_each_row["hash"], first_of_each_row["answers"])


def select_conversations(store: TokenStore, hashes: Iterable[Hashes], below: int = 0) -> Iterator[ConversationHashes]:
    """Yield the conversations of a store that have one of these hashes, or a hash less than `below`.

    Args:
        store: The shards. Only those that have the hashes of answers are read.
        hashes: Arrays of hashes of rows. They are not consumed if the store has no conversations.
        below: The hash below which documents are held out, as in `HoldoutRule`.
    """
    if not any(shard.state.has_answers for shard in store.shards):
        return

    wanted = concatenate_hashes(hashes)
    for rows, answers in _read_conversations(store):
        is_wanted = np.isin(rows, wanted) | (rows < np.uint64(below))
        yield ConversationHashes(rows[is_wanted], answers[is_wanted])


class HeldOutConversations:
    """Held-out conversations, indexed by their answers in order to find their copies.

    The hash of an answer also covers the messages before it. So a conversation that is cut short shares its last answer
    with some answer of the original, and one that is continued has the original's last answer among its own.
    """

    def __init__(self, chunks: Iterable[ConversationHashes]) -> None:
        chunks = list(chunks)
        no_answers = np.empty((0, MAX_ANSWER_HASHES), np.uint64)
        held_out = ConversationHashes(
            rows=concatenate_hashes(chunk.rows for chunk in chunks),
            answers=np.concatenate([no_answers, *(chunk.answers for chunk in chunks)]),
        )
        self._is_empty = not len(held_out.rows)
        self._by_last_answer = _RowsByAnswer(*held_out.last_answers())
        self._by_any_answer = _RowsByAnswer(*held_out.all_answers())

    def find_copies(self, store: TokenStore) -> tuple[Hashes, Hashes]:
        """Return two parallel arrays: the hash of each copy in a store, and that of the conversation that it copies.

        A held-out conversation that is itself in the store counts as its own copy.
        """
        matches = []
        if not self._is_empty:
            for conversations in _read_conversations(store):
                matches.append(self._by_any_answer.join(*conversations.last_answers()))
                matches.append(self._by_last_answer.join(*conversations.all_answers()))
        copies = concatenate_hashes(rows for rows, _ in matches)
        originals = concatenate_hashes(held_out_rows for _, held_out_rows in matches)
        return copies, originals


class _RowsByAnswer:
    """The hashes of rows, sorted by the hash of an answer."""

    def __init__(self, rows: Hashes, answers: Hashes) -> None:
        distinct_pairs = np.unique(np.stack([answers, rows], axis=1), axis=0)
        self._answers = distinct_pairs[:, 0].copy()
        self._rows = distinct_pairs[:, 1]

    def join(self, rows: Hashes, answers: Hashes) -> tuple[Hashes, Hashes]:
        """Pair each of `rows` with every row here that has the same answer."""
        given_indices, stored_indices = find_equal_pairs(answers, self._answers)
        return rows[given_indices], self._rows[stored_indices]
