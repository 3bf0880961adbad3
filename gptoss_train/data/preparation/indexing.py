"""Divides a source's documents between training and held out, and writes its index and selections from it.

Shards know nothing of this division. It is made only here, from the documents' hashes, so another `val_fraction` needs
a new index but, for a source that is tokenized whole, no new shards.
"""

import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gptoss_train.data.cache import DataCache, write_record
from gptoss_train.data.preparation.duplicates import HeldOutConversations, concatenate_hashes, select_conversations
from gptoss_train.data.preparation.holdout import HoldoutRule
from gptoss_train.data.preparation.sorting import ReadChunksFn, write_sorted_table
from gptoss_train.data.store.index import (
    HELD_OUT_SIDE,
    INDEX_FILE,
    SELECTED_SIDE,
    TRAIN_SIDE,
    DocumentChunk,
    IndexedShard,
    Selection,
    SourceIndex,
    open_selection,
)
from gptoss_train.data.store.shards import TokenStore
from gptoss_train.data.tokenizer.core import Tokenizer
from gptoss_train.files import atomic_directory


def write_index(
    folder: Path,
    shards: list[IndexedShard],
    holdout: HoldoutRule,
    tokenizer: Tokenizer,
    extent_fields: dict[str, Any],
) -> None:
    """Write the index of `shards` atomically.

    Args:
        folder: The index's folder, which must not exist.
        shards: The training shards, and then the shards of any held-out inputs.
        holdout: The share of the training shards that is held out.
        tokenizer: The tokenizer that made the ids. It finds the token at which a document is cut.
        extent_fields: Further fields of index.json. There are none unless the index has only a random part of its
            source.
    """
    splitter = _TrainHeldOutSplitter(shards, holdout, tokenizer)
    # Of each kind, the warning of the first shard is kept.
    warnings: dict[str, str] = {}
    for indexed in reversed(shards):
        warnings.update(indexed.shard.state.warnings)

    with atomic_directory(folder) as temporary:
        checksums = write_sorted_table(temporary, HELD_OUT_SIDE, splitter.held_out_chunks)
        checksums |= write_sorted_table(temporary, TRAIN_SIDE, splitter.train_chunks)
        record = {
            "copies": splitter.count_copies(),
            "seals": checksums,
            "warnings": warnings,
            "shards": [indexed.to_json() for indexed in shards],
            **extent_fields,
        }
        write_record(temporary / INDEX_FILE, record)


def make_selection(
    cache: DataCache,
    key: str,
    index: SourceIndex,
    read_chunks: ReadChunksFn,
) -> Selection:
    """Open the selection from `index` that the cache has under `key`, and first write it if the cache lacks it.

    Args:
        cache: The cache that holds the selection. The index may be elsewhere, as in a prepared folder.
        key: A digest of the index and of what is selected.
        index: The index whose shards hold the documents.
        read_chunks: Yields the selected documents, in any order. It is called twice if the selection is written.
    """
    folder = cache.index_folder(key)
    selection = open_selection(folder, index)
    if selection is not None:
        return selection

    with cache.lock(folder, remove_stale=True):
        if open_selection(folder, index) is None:
            shutil.rmtree(folder, ignore_errors=True)
            with atomic_directory(folder) as temporary:
                checksums = write_sorted_table(temporary, SELECTED_SIDE, read_chunks)
                write_record(temporary / INDEX_FILE, {"seals": checksums, "index": str(index.location.folder)})

    selection = open_selection(folder, index)
    assert selection is not None
    return selection


class _TrainHeldOutSplitter:
    """Makes passes over the documents of some shards, for training or for the held-out side.

    The held-out side has the documents of the held-out inputs, and what `holdout` takes of the training inputs. A copy
    of one of those among the training inputs goes to neither side.
    """

    def __init__(self, shards: list[IndexedShard], holdout: HoldoutRule, tokenizer: Tokenizer) -> None:
        self._shards = shards
        self._holdout = holdout
        self._store = TokenStore([indexed.shard for indexed in shards], tokenizer)
        self._excluded_hashes = self._find_excluded_hashes()
        self._cut_token = self._find_cut_token(tokenizer)

    def train_chunks(self) -> Iterator[DocumentChunk]:
        """Yield the training documents."""
        for chunk in self._read_chunks(from_held_out_inputs=False):
            is_copy = self._is_excluded(chunk.hashes)
            lengths = np.where(is_copy, 0, self._training_lengths(chunk))
            yield chunk.shortened(lengths)

    def held_out_chunks(self) -> Iterator[DocumentChunk]:
        """Yield the held-out documents. Of the one that is cut, that is the end."""
        yield from self._read_chunks(from_held_out_inputs=True)
        for chunk in self._read_chunks(from_held_out_inputs=False):
            training_lengths = self._training_lengths(chunk)
            remainders = DocumentChunk(
                hashes=chunk.hashes,
                starts=chunk.starts + training_lengths,
                lengths=chunk.lengths - training_lengths,
            )
            yield remainders.select(remainders.lengths > 0)

    def count_copies(self) -> int:
        """Count the documents of the training inputs that are dropped as copies of held-out ones."""
        if not len(self._excluded_hashes):
            return 0

        copies = 0
        for chunk in self._read_chunks(from_held_out_inputs=False):
            copies += int(self._is_excluded(chunk.hashes).sum())
        return copies

    def _read_chunks(self, from_held_out_inputs: bool) -> Iterator[DocumentChunk]:
        """Yield the documents of the held-out inputs, or those of the training inputs, in their stored order."""
        for indexed, shard_address in zip(self._shards, self._store.starts, strict=False):
            if indexed.is_held_out != from_held_out_inputs:
                continue

            for records, offsets in indexed.shard.documents():
                yield DocumentChunk(
                    hashes=records["hash"].copy(),
                    starts=shard_address + offsets,
                    lengths=records["length"].astype(np.int64),
                )

    def _find_excluded_hashes(self) -> NDArray[np.uint64]:
        """Return the sorted hashes of the held-out inputs' documents, and of the copies of held-out conversations."""
        chunks = self._read_chunks(from_held_out_inputs=True)
        held_out_hashes = np.unique(concatenate_hashes(chunk.hashes for chunk in chunks))
        below = self._holdout.below
        conversations = HeldOutConversations(
            select_conversations(
                store=self._store,
                hashes=[held_out_hashes],
                below=below,
            )
        )
        copies, _ = conversations.find_copies(self._store)

        # A copy with a lower hash is held out itself.
        return np.union1d(held_out_hashes, copies[copies >= np.uint64(below)])

    def _find_cut_token(self, tokenizer: Tokenizer) -> int:
        """Return the first held-out token of the cut document, or 0 if there is no such document."""
        if self._holdout.cut_hash is None:
            return 0

        for chunk in self._read_chunks(from_held_out_inputs=False):
            is_cut = chunk.hashes == np.uint64(self._holdout.cut_hash)
            matches = chunk.select(is_cut)
            if len(matches.hashes):
                ids = self._store.read(int(matches.starts[0]), int(matches.lengths[0]))
                byte_ends = np.cumsum(tokenizer.token_byte_lengths()[ids])
                cut_token = int(byte_ends.searchsorted(self._holdout.cut_at)) + 1
                # Where it can, each side keeps two tokens, so that it has one to predict.
                return max(2, min(cut_token, len(ids) - 2))
        return 0

    def _is_excluded(self, hashes: NDArray[np.uint64]) -> NDArray[np.bool_]:
        """Return whether each of these documents of the training inputs is a copy of a held-out one."""
        return self._excluded_hashes.searchsorted(hashes, "right") > self._excluded_hashes.searchsorted(hashes)

    def _training_lengths(self, chunk: DocumentChunk) -> NDArray[np.int64]:
        """Return how many tokens of each document the holdout rule leaves for training."""
        lengths = chunk.lengths
        if self._holdout.cut_hash is not None:
            is_cut = chunk.hashes == np.uint64(self._holdout.cut_hash)
            lengths = np.where(is_cut, np.minimum(self._cut_token, lengths), lengths)
        is_held_out = chunk.hashes < np.uint64(self._holdout.below)
        return np.where(is_held_out, 0, lengths)
