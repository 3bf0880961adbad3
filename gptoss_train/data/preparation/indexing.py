"""Divides a source's documents between training and held out, and writes its index (store/index.py).

It also writes selections, which are subsets of an index's tables in the same format.

Shards know nothing of this division. It is made only here, from the documents' hashes, so another `val_fraction` needs
a new index but, for a source that is tokenized whole, no new shards.

Each table of an index is sorted by length and then by hash, with an external bucket sort that needs bounded memory.
Hashes are spread evenly, so a histogram of lengths tells about where each document will stand. That estimate sends it
to one of several files of about `BUCKET_DOCUMENTS`. The files are in order among themselves, and are sorted one at a
time.
"""

import io
import shutil
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gptoss_train.data.cache import DataCache, write_record
from gptoss_train.data.preparation.duplicates import HeldOutConversations, concatenate_hashes, select_conversations
from gptoss_train.data.preparation.holdout import HoldoutRule
from gptoss_train.data.store.checksums import Checksum, write_checksummed
from gptoss_train.data.store.index import (
    HELD_OUT_SIDE,
    HISTOGRAM_DTYPE,
    INDEX_FILE,
    PLACE_DTYPE,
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

BUCKET_DOCUMENTS = 2**19
_BUCKET_DTYPE = np.dtype([("hash", "<u8"), ("start", "<i8"), ("length", "<u4")])

ReadChunksFn = Callable[[], Iterator[DocumentChunk]]  # Each call starts a new pass over the same documents.


@dataclass(frozen=True)
class _Distribution:
    """The lengths of all documents, and the range of their hashes."""

    histogram: NDArray[np.void]  # `hash_sum` is zero until the buckets are sorted.
    lowest_hash: float
    highest_hash: float


def write_sorted_table(folder: Path, side: str, read_chunks: ReadChunksFn) -> dict[str, Checksum]:
    """Write the two files of one table.

    Args:
        folder: The folder that gets them. It also holds the buckets meanwhile, which take 20 bytes for each document.
        side: The name with which both files' names begin.
        read_chunks: Yields the documents in any order, and is called twice.

    Returns:
        The checksum of each file, by its name.
    """
    distribution = _measure_distribution(read_chunks())
    bucket_paths = _write_buckets(read_chunks(), distribution, folder)

    histogram = distribution.histogram
    places_name = f"{side}.places.npy"
    lengths_name = f"{side}.lengths.npy"
    places_checksum = write_checksummed(folder / places_name, _sort_buckets(bucket_paths, histogram))
    lengths_content = [_npy_header(HISTOGRAM_DTYPE, len(histogram)), histogram.tobytes()]
    lengths_checksum = write_checksummed(folder / lengths_name, lengths_content)
    return {places_name: places_checksum, lengths_name: lengths_checksum}


def _measure_distribution(chunks: Iterator[DocumentChunk]) -> _Distribution:
    """The first pass: count the documents of each length."""
    counts: Counter[int] = Counter()
    lowest_hash = float(2**64)
    highest_hash = 0.0
    for hashes, _, lengths in chunks:
        distinct_lengths, chunk_counts = np.unique(lengths, return_counts=True)
        counts.update(dict(zip(distinct_lengths.tolist(), chunk_counts.tolist(), strict=True)))
        if len(hashes):
            lowest_hash = min(lowest_hash, float(hashes.min()))
            highest_hash = max(highest_hash, float(hashes.max()))

    hash_sum = 0
    bins = [(length, counts[length], hash_sum) for length in sorted(counts)]
    return _Distribution(
        histogram=np.array(bins, HISTOGRAM_DTYPE),
        lowest_hash=lowest_hash,
        highest_hash=highest_hash,
    )


def _write_buckets(chunks: Iterator[DocumentChunk], distribution: _Distribution, folder: Path) -> list[Path]:
    """The second pass: append each document to the bucket of its estimated rank. Returns the buckets in order."""
    bin_lengths = distribution.histogram["length"].copy()
    bin_counts = distribution.histogram["count"].copy()
    bin_firsts = np.cumsum(bin_counts) - bin_counts
    hash_range = max(distribution.highest_hash - distribution.lowest_hash, 1)

    paths: dict[int, Path] = {}
    for entries in _join_chunks(chunks):
        bins = bin_lengths.searchsorted(entries["length"])
        # The estimate never falls as the length or the hash rises, which keeps the buckets in order.
        hash_quantiles = (entries["hash"] - distribution.lowest_hash) / hash_range
        ranks_in_bin = hash_quantiles * (bin_counts[bins] - 1)
        ranks = bin_firsts[bins] + ranks_in_bin.astype(np.int64)
        buckets = ranks // BUCKET_DOCUMENTS

        order = np.argsort(buckets, kind="stable")
        distinct_buckets, bucket_starts = np.unique(buckets[order], return_index=True)
        parts = np.split(entries[order], bucket_starts[1:])
        for bucket, part in zip(distinct_buckets.tolist(), parts, strict=True):
            paths[bucket] = folder / f"bucket-{bucket}"
            with paths[bucket].open("ab") as file:
                file.write(part.tobytes())
    return [paths[bucket] for bucket in sorted(paths)]


def _join_chunks(chunks: Iterator[DocumentChunk]) -> Iterator[NDArray[np.void]]:
    """Join chunks into batches that are large enough to be worth a write to every bucket."""
    pending: list[NDArray[np.void]] = []
    pending_count = 0
    for hashes, starts, lengths in chunks:
        entries = np.empty(len(hashes), _BUCKET_DTYPE)
        entries["hash"] = hashes
        entries["start"] = starts
        entries["length"] = lengths
        pending.append(entries)
        pending_count += len(entries)
        if pending_count >= BUCKET_DOCUMENTS:
            yield np.concatenate(pending)
            pending = []
            pending_count = 0
    if pending_count:
        yield np.concatenate(pending)


def _sort_buckets(bucket_paths: list[Path], histogram: NDArray[np.void]) -> Iterator[bytes]:
    """Yield the content of the places file. This deletes the buckets, and fills in `hash_sum` of `histogram`.

    Only one bucket is in memory at a time. The histogram is complete once the last has been yielded.
    """
    bin_lengths = histogram["length"].copy()
    yield _npy_header(PLACE_DTYPE, int(histogram["count"].sum()))
    for path in bucket_paths:
        entries = np.fromfile(path, _BUCKET_DTYPE)
        path.unlink()
        order = np.lexsort((entries["hash"], entries["length"]))
        entries = entries[order]

        lengths, length_starts = np.unique(entries["length"], return_index=True)
        bins = bin_lengths.searchsorted(lengths)
        histogram["hash_sum"][bins] += np.add.reduceat(entries["hash"], length_starts)
        yield entries[["hash", "start"]].astype(PLACE_DTYPE).tobytes()


def _npy_header(dtype: np.dtype, count: int) -> bytes:
    """Return the header of a .npy file of `count` records."""
    header = io.BytesIO()
    layout = {"descr": dtype.descr, "fortran_order": False, "shape": (count,)}
    np.lib.format.write_array_header_1_0(header, layout)
    return header.getvalue()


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
        holdout: Says which documents of the training shards are held out.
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
        """Yield the held-out documents. Of a document that `holdout` cuts in two, only the end is yielded."""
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
        conversations = HeldOutConversations(select_conversations(self._store, [held_out_hashes], below=below))
        copies, _ = conversations.find_copies(self._store)

        # A copy whose hash is below the bound is itself held out, and so is not excluded.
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
