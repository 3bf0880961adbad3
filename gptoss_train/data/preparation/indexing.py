"""Dividing a source's documents between training and held out, and writing its index and selections of it."""

import shutil
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gptoss_train.data.cache import ProgressFn, write_record
from gptoss_train.data.preparation.copies import HeldOutConversations, conversations_among
from gptoss_train.data.preparation.holdout import Holdout
from gptoss_train.data.preparation.sorting import Chunk, write_sorted
from gptoss_train.data.store.index import RECORD_FILE, SIDE, Selection, SourceIndex, describe_use, open_selection
from gptoss_train.data.store.shards import NO_SEPARATOR_FLAG, Shard
from gptoss_train.data.store.tokens import TokenStore
from gptoss_train.data.tokenizer.core import Tokenizer
from gptoss_train.files import atomic_directory, file_lock

Use = tuple[Shard, bool]  # the part of a shard that a source takes, and whether its inputs are held out


def write_index(folder: Path, uses: list[Use], holdout: Holdout, tokenizer: Tokenizer, extent: dict[str, Any]) -> None:
    """`extent` joins the record of an index that has only a part of its source."""
    split = _Split(uses, holdout, tokenizer)
    with atomic_directory(folder) as draft:
        seals = write_sorted(draft, "held_out", split.held_out) | write_sorted(draft, "train", split.train)
        warnings = {kind: text for shard, _ in reversed(uses) for kind, text in shard.state.warnings.items()}
        shards = [describe_use(*use) for use in uses]
        record = {"copies": split.copies(), "seals": seals, "warnings": warnings, "shards": shards}
        write_record(draft / RECORD_FILE, record | extent)


def make_selection(
    folder: Path, index: SourceIndex, chunks: Callable[[], Iterator[Chunk]], report: ProgressFn
) -> Selection:
    """Open a table of some of an index's documents, and first write it if the cache lacks it."""
    if selection := open_selection(folder, index):
        return selection
    with file_lock(folder, report, remove_stale=True):
        if open_selection(folder, index) is None:
            shutil.rmtree(folder, ignore_errors=True)
            with atomic_directory(folder) as draft:
                seals = write_sorted(draft, SIDE, chunks)
                write_record(draft / RECORD_FILE, {"seals": seals, "index": str(index.location.folder)})
    selection = open_selection(folder, index)
    assert selection is not None
    return selection


class _Split:
    """Passes over the shards' documents, divided between training and held out."""

    def __init__(self, uses: list[Use], holdout: Holdout, tokenizer: Tokenizer) -> None:
        self._uses, self._holdout = uses, holdout
        self._store = TokenStore([shard for shard, _ in uses], tokenizer)
        self._given = np.unique(np.concatenate([np.empty(0, np.uint64), *(chunk[0] for chunk in self._chunks(True))]))
        held_out = HeldOutConversations(conversations_among(self._store, [self._given], holdout.below))
        copies, _ = held_out.copies_in(self._store)
        self._given = np.union1d(self._given, copies[copies >= np.uint64(holdout.below)])
        self._cut = 0 if holdout.cut_hash is None else self._cut_token(tokenizer)

    def train(self) -> Iterator[Chunk]:
        for hashes, starts, whole in self._chunks(False):
            lengths = np.where(self._is_given(hashes), 0, self._trained_lengths(hashes, whole))
            starts = np.where(
                lengths < whole, starts % NO_SEPARATOR_FLAG, starts
            )  # the part before a cut has no separator
            yield hashes[lengths > 0], starts[lengths > 0], lengths[lengths > 0]

    def held_out(self) -> Iterator[Chunk]:
        yield from self._chunks(True)
        for hashes, starts, lengths in self._chunks(False):
            trained = self._trained_lengths(hashes, lengths)
            rest = trained < lengths
            yield hashes[rest], (starts + trained)[rest], (lengths - trained)[rest]

    def copies(self) -> int:
        return sum(int(self._is_given(hashes).sum()) for hashes, _, _ in self._chunks(False)) if len(self._given) else 0

    def _is_given(self, hashes: NDArray[np.uint64]) -> NDArray[np.bool_]:
        return self._given.searchsorted(hashes, "right") > self._given.searchsorted(hashes)

    def _trained_lengths(self, hashes: NDArray[np.uint64], lengths: NDArray[np.int64]) -> NDArray[np.int64]:
        if self._holdout.cut_hash is not None:
            lengths = np.where(hashes == np.uint64(self._holdout.cut_hash), np.minimum(self._cut, lengths), lengths)
        return np.where(hashes < np.uint64(self._holdout.below), 0, lengths)

    def _cut_token(self, tokenizer: Tokenizer) -> int:
        """The first token of the cut document that is held out. Where it can, each side keeps one to predict."""
        for hashes, starts, lengths in self._chunks(False):
            for found in np.flatnonzero(hashes == np.uint64(self._holdout.cut_hash or 0)):
                tokens = self._store.read(int(starts[found]), int(lengths[found]))
                cut = int(np.cumsum(tokenizer.token_byte_lengths()[tokens]).searchsorted(self._holdout.cut_at)) + 1
                return max(2, min(cut, len(tokens) - 2))
        return 0

    def _chunks(self, held_out: bool) -> Iterator[Chunk]:
        for (shard, side), shard_start in zip(self._uses, self._store.starts, strict=False):
            for records, starts in shard.documents() if side == held_out else ():
                yield records["hash"].copy(), shard_start + starts, records["length"].astype(np.int64)
