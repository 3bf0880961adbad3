"""The other hashes by which a document is known when it is compared with held-out text.

A document's own hash decides its place in the order, so it covers the text exactly as it was read. The same text may
come with other white space around it, behind a token that begins a text, or packed into one row with others. Each text
in such a document has an alias: the hash of the bare text. Aliases are found from a shard's tokens, in one pass.
"""

import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cached_property
from itertools import pairwise
from pathlib import Path
from zipfile import BadZipFile

import numpy as np
from numpy.typing import NDArray

from gptoss_train.data.cache import ProgressFn, digest
from gptoss_train.data.preparation.holdout import bare_text, text_hash
from gptoss_train.data.preparation.shard_builder import REPORT_SECONDS
from gptoss_train.data.preparation.workload import usable_cores
from gptoss_train.data.store.checksums import CheckedFile
from gptoss_train.data.store.shards import NO_SEPARATOR_FLAG, TOKENS_FILE, Shard
from gptoss_train.data.tokenizer.core import Tokenizer
from gptoss_train.data.tokenizer.decoded_text import FastDecoder

# `is_part` marks a text that shares its document with others, and `size` counts its bytes.
ALIAS = np.dtype([("document", "<u8"), ("hash", "<u8"), ("size", "<u4"), ("is_part", "?")])
_BOUNDARY_ROLES = ("bos_token", "eos_token", "cls_token", "sep_token")
_BATCH_TOKENS = 2**19
_LEAST_CACHED_TOKENS = 2**20  # a smaller shard is read again in a moment


class AliasFinder:
    """Finds the aliases of shards, and keeps those of large shards in the cache."""

    def __init__(self, tokenizer: Tokenizer, cache: Path, workers: int | None, report: ProgressFn) -> None:
        self._tokenizer = tokenizer
        self._cache = cache
        self._report = report
        self._workers = workers or usable_cores()

    def of_shards(self, shards: Sequence[Shard]) -> Iterator[NDArray[np.void]]:
        """Yield the aliases of each shard. Conversations have none, as their turns are no texts of their own."""
        shards = [shard for shard in shards if not shard.state.conversations]
        reported_at = time.monotonic()
        with ThreadPoolExecutor(self._workers, "aliases") as pool:
            for done in range(0, len(shards), self._workers):
                if time.monotonic() - reported_at > REPORT_SECONDS:
                    self._report(f"Looking for copies of held-out text, in shard {done + 1:,} of {len(shards):,}")
                    reported_at = time.monotonic()
                yield from pool.map(self._of_shard, shards[done : done + self._workers])

    def _of_shard(self, shard: Shard) -> NDArray[np.void]:
        state = shard.state
        key = digest(self._tokenizer.fingerprint, state.seals or str(shard.folder), state.documents, state.tokens)
        path = self._cache / "records" / f"aliases-{key}.npz"
        with (
            suppress(OSError, ValueError, EOFError, BadZipFile),
            np.load(path) as stored,
        ):  # a damaged one is made again
            return stored["aliases"]
        aliases = np.concatenate([np.empty(0, ALIAS), *self._read(shard)])
        if state.tokens >= _LEAST_CACHED_TOKENS:
            with suppress(OSError):  # prepared folders need no cache
                path.parent.mkdir(parents=True, exist_ok=True)
                np.savez(path, aliases=aliases)
        return aliases

    def _read(self, shard: Shard) -> Iterator[NDArray[np.void]]:
        """Yield the aliases of a shard's documents, a batch at a time."""
        file, dtype = CheckedFile(shard.file(TOKENS_FILE)), np.dtype(shard.state.dtype)
        for records, places in shard.documents():
            starts = places % NO_SEPARATOR_FLAG
            stops = starts + records["length"] - 1  # without the separator
            batch_starts = np.unique(starts // _BATCH_TOKENS, return_index=True)[1]
            for first, end in pairwise([*batch_starts.tolist(), len(starts)]):
                begin, count = int(starts[first]), int(stops[end - 1] - starts[first])
                if count:
                    ids = np.frombuffer(file.read(begin * dtype.itemsize, count * dtype.itemsize), dtype)
                    ids = np.maximum(ids, ~ids) if dtype.kind == "i" else ids  # a masked id is its complement
                    batch = slice(first, end)
                    yield self._texts.aliases(ids, records["hash"][batch], starts[batch] - begin, stops[batch] - begin)

    @cached_property
    def _texts(self) -> "_BareTexts":
        return _BareTexts(self._tokenizer)


class _BareTexts:
    """Spells out only those documents whose tokens show that they may not be one bare text."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        pieces, roles = tokenizer.token_utf8, tokenizer.role_ids
        self._spelling = FastDecoder(tokenizer)
        self._is_boundary = np.zeros(tokenizer.size, bool)
        self._is_boundary[[tokenizer.separator, *(roles[role] for role in _BOUNDARY_ROLES if role in roles)]] = True
        self._is_marker = np.zeros(tokenizer.size, bool)
        self._is_marker[tokenizer.special_ids] = True
        self._is_marker &= ~self._is_boundary
        self._is_never_bare = self._is_boundary | np.array([b"\r" in piece for piece in pieces])
        self._may_begin_blank = np.array([not b"!" <= piece[:1] <= b"~" for piece in pieces])
        self._may_end_blank = np.array([not b"!" <= piece[-1:] <= b"~" for piece in pieces])

    def aliases(
        self, ids: NDArray[np.integer], hashes: NDArray[np.uint64], starts: NDArray[np.int64], stops: NDArray[np.int64]
    ) -> NDArray[np.void]:
        """Return the aliases of the documents `ids[start:stop]`, which have these hashes."""
        is_chosen = self._may_begin_blank[ids.take(starts, mode="clip")] | self._may_end_blank[ids[stops - 1]]
        is_chosen |= _has_any(self._is_never_bare[ids], starts, stops)
        if not is_chosen.any():
            return np.empty(0, ALIAS)
        # The markers of a chat template would make a shared system prompt look like a text of its own.
        is_chosen &= ~_has_any(self._is_marker[ids], starts, stops)

        boundaries = np.flatnonzero(self._is_boundary[ids])
        text_starts = np.union1d(starts, boundaries + 1)
        documents = starts.searchsorted(text_starts, "right") - 1
        next_boundaries = np.append(boundaries, len(ids))[boundaries.searchsorted(text_starts)]
        text_stops = np.minimum(next_boundaries, stops[documents])
        is_kept = is_chosen[documents] & (text_starts < text_stops)
        documents = documents[is_kept]
        texts = [
            bare_text(bytes(text))
            for text in self._spelling.decode_ranges(ids, text_starts[is_kept], text_stops[is_kept])
        ]

        aliases = np.empty(len(texts), ALIAS)
        aliases["document"] = hashes[documents]
        aliases["hash"] = np.array([text_hash(text) for text in texts], np.uint64)
        aliases["size"] = [len(text) for text in texts]
        aliases["is_part"] = np.bincount(documents)[documents] > 1
        return aliases[(aliases["hash"] != aliases["document"]) & (aliases["size"] > 0)]


def _has_any(flags: NDArray[np.bool_], starts: NDArray[np.int64], stops: NDArray[np.int64]) -> NDArray[np.bool_]:
    """Return whether each `flags[start:stop]` has one that is set."""
    places = np.flatnonzero(flags)
    return places.searchsorted(stops) > places.searchsorted(starts)
