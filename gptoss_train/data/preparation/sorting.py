"""Writes a table of any number of documents, sorted by length and then by hash, in bounded memory.

This is an external bucket sort. Hashes are spread evenly, so a histogram of lengths tells about where each document
will stand. That estimate sends it to one of several files of about `BUCKET_DOCUMENTS`. The files are in order among
themselves, and are sorted one at a time.
"""

import io
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from gptoss_train.data.store.checksums import Checksum, write_checksummed
from gptoss_train.data.store.index import HISTOGRAM_DTYPE, PLACE_DTYPE, DocumentChunk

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
    distribution = _measure(read_chunks())
    bucket_paths = _distribute(read_chunks(), distribution, folder)

    histogram = distribution.histogram
    places_name = f"{side}.places.npy"
    lengths_name = f"{side}.lengths.npy"
    places_checksum = write_checksummed(folder / places_name, _sort_buckets(bucket_paths, histogram))
    lengths_content = [_npy_header(HISTOGRAM_DTYPE, len(histogram)), histogram.tobytes()]
    lengths_checksum = write_checksummed(folder / lengths_name, lengths_content)
    return {places_name: places_checksum, lengths_name: lengths_checksum}


def _measure(chunks: Iterator[DocumentChunk]) -> _Distribution:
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

    bins = [(length, counts[length], 0) for length in sorted(counts)]
    return _Distribution(
        histogram=np.array(bins, HISTOGRAM_DTYPE),
        lowest_hash=lowest_hash,
        highest_hash=highest_hash,
    )


def _distribute(chunks: Iterator[DocumentChunk], distribution: _Distribution, folder: Path) -> list[Path]:
    """The second pass: append each document to the bucket of its estimated rank. Returns the buckets in order."""
    bin_lengths = distribution.histogram["length"].copy()
    bin_counts = distribution.histogram["count"].copy()
    bin_firsts = np.cumsum(bin_counts) - bin_counts
    hash_range = max(distribution.highest_hash - distribution.lowest_hash, 1)

    paths: dict[int, Path] = {}
    for entries in _gather(chunks):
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


def _gather(chunks: Iterator[DocumentChunk]) -> Iterator[NDArray[np.void]]:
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
