"""The text that ids stand for, many times faster than a tokenizer's own decoder gives it.

The bytes of a text that its tokens do not spell, as unknown tokens and normalizers lose them.

Bits per byte counts them, or a tokenizer would gain from what it drops. They are recorded for each document as it is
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

_WORD = 8


class FastDecoder:
    def __init__(self, tokenizer: Tokenizer) -> None:
        pieces = tokenizer.token_utf8
        self._sizes = np.array([len(piece) for piece in pieces], np.int32)
        self._heads = np.array([piece[:_WORD] for piece in pieces], f"S{_WORD}").view(np.uint64)
        self._rests = np.array([piece[_WORD : 2 * _WORD] for piece in pieces], f"S{_WORD}").view(np.uint64)
        self._pieces, self._firsts = np.frombuffer(b"".join(pieces), np.uint8), np.cumsum(self._sizes) - self._sizes
        self._adds_space = b"".join(pieces[token] for token in tokenizer.encode("a")) == b" a"

    def decode_ranges(
        self, ids: NDArray[np.integer], starts: NDArray[np.int64], stops: NDArray[np.int64]
    ) -> list[memoryview]:
        """The UTF-8 of each `ids[start:stop]`."""
        ids = ids.astype(np.intp)
        sizes, edges = self._sizes.take(ids), np.zeros(len(ids) + 1, np.intp)
        np.cumsum(sizes, out=edges[1:], dtype=np.intp)
        text = np.zeros(edges[-1] + _WORD, np.uint8)
        # A word for every byte's place. What a word writes past its token's end, the next tokens' heads overwrite.
        words: NDArray[np.uint64] = np.ndarray(edges[-1] + 1, np.uint64, text, strides=(1,))
        longer = np.flatnonzero(sizes > _WORD)
        words[edges.take(longer) + _WORD] = self._rests.take(ids.take(longer))
        longest = longer[sizes.take(longer) > 2 * _WORD]  # so few that they go byte by byte
        counts = sizes[longest] - 2 * _WORD
        within = np.arange(counts.sum()) - np.repeat(np.cumsum(counts) - counts - 2 * _WORD, counts)
        text[np.repeat(edges[longest], counts) + within] = self._pieces[
            np.repeat(self._firsts[ids[longest]], counts) + within
        ]
        words[edges[:-1]] = self._heads.take(ids)
        begins, ends, view = edges[starts], edges[stops], text.data
        if self._adds_space:
            begins = begins + ((text[begins] == ord(" ")) & (begins < ends))
        return [view[begin:end] for begin, end in zip(begins.tolist(), ends.tolist(), strict=True)]


_MOST_DOCUMENTS_READ = 2**21  # of a larger source, the held-out documents among so many stand for the rest
_KEEPING_SPLITTERS = ("ByteLevel", "Split", "Digits", "Punctuation")


def may_lose_bytes(tokenizer: Tokenizer) -> bool:
    """Return False only for a tokenizer whose tokens are sure to spell every text exactly."""
    backend = tokenizer.backend
    if backend.normalizer is not None or backend.pre_tokenizer is None:
        return True
    steps = list(_steps(json.loads(backend.pre_tokenizer.__getstate__())))
    added = backend.get_added_tokens_decoder().values()
    return not (
        isinstance(backend.decoder, tokenizers.decoders.ByteLevel)
        and any(step["type"] == "ByteLevel" for step in steps)
        and all(map(_keeps_text, steps))
        and all(backend.token_to_id(byte) is not None for byte in tokenizers.pre_tokenizers.ByteLevel.alphabet())
        and all(token.special or not (token.lstrip or token.rstrip) for token in added)
    )


def _steps(pre_tokenizer: dict[str, Any]) -> Iterator[dict[str, Any]]:
    if pre_tokenizer["type"] != "Sequence":
        yield pre_tokenizer
    for step in pre_tokenizer.get("pretokenizers", ()):
        yield from _steps(step)


def _keeps_text(step: dict[str, Any]) -> bool:
    return step["type"] in _KEEPING_SPLITTERS and step.get("behavior") != "Removed" and not step.get("add_prefix_space")


class LostBytesCounter:
    """Counts, for a tokenizer that may lose some, how many more bytes a text has than its tokens spell."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._sizes = tokenizer.token_byte_lengths()
        self._pieces = tokenizer.token_utf8

    def count(self, text: bytes, ids: list[int]) -> int:
        """Return a text's lost bytes. They are negative where the tokens spell more, such as added spaces."""
        spelt = int(self._sizes[ids].sum())
        if self._sizes[ids[0]] and self._pieces[ids[0]].startswith(b" ") and not text.startswith(b" "):
            spelt -= 1  # An added opening space is part of the first token, which is never scored.
        return len(text) - spelt


def lost_bytes_per_token(table: DocumentTable) -> float | None:
    """Return the lost bytes of a table's documents for each predicted token. None if they were not recorded."""
    store = table.store
    if not all(shard.state.counts_lost_bytes for shard in store.shards):
        return None
    lost = 0.0
    predicted = 0
    read = 0
    starts, lengths = _in_stored_order(table)
    for number in np.unique(store.shards_at(starts)).tolist():
        for records, own_starts in store.shards[number].documents():
            places = store.starts[number] + own_starts
            first, stop = starts.searchsorted([places[0], places[-1] + records["length"][-1]])
            whole = records[places.searchsorted(starts[first:stop], "right") - 1]
            # The end of a document that is held out in part gets its share.
            lost += float((whole["lost_bytes"] * (lengths[first:stop] / whole["length"])).sum())
            predicted += int((lengths[first:stop] - 1).sum())
            read += len(records)
        if read >= _MOST_DOCUMENTS_READ:
            break
    return lost / predicted if predicted else 0.0


def _in_stored_order(table: DocumentTable) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """Return the starts and the lengths of a table's documents."""
    chunks = list(table.chunks())
    starts = np.concatenate([starts % NO_SEPARATOR_FLAG for _, starts, _ in chunks])
    lengths = np.concatenate([lengths for _, _, lengths in chunks])
    order = starts.argsort()
    return starts[order], lengths[order]


def has_unknown_token(ids: NDArray[np.int64], tokenizer: Tokenizer) -> bool:
    """Return whether any of the ids stands for text that the tokenizer cannot spell."""
    name = getattr(tokenizer.backend.model, "unk_token", None)
    unknown = {tokenizer.role_ids.get("unk_token"), tokenizer.backend.token_to_id(name) if name else None}
    # Many tokenizers give this role to the token that ends a text or a turn, and never use it.
    return bool(np.isin(ids, [each for each in unknown if each is not None and each not in tokenizer.stop_ids]).any())
