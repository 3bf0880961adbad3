"""Traces a stored document back to the input file and the row that it came from, for `gptoss inspect`.

No row numbers are stored. Each document's record counts the empty rows before it, and each shard notes the row at
which each of its inputs begins, so the row follows from a running sum.
"""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator

import numpy as np

from gptoss_train.data.store.index import SourceIndex
from gptoss_train.data.store.shards import NO_SEPARATOR_FLAG, TokenStore

# Takes the number of a shard of an index. Returns the label of each of the shard's inputs, with the row of the shard at
# which that input begins.
ShardInputsFn = Callable[[int], list[tuple[str, int]]]


def find_document_origins(
    index: SourceIndex,
    inputs: ShardInputsFn,
    starts: Iterable[int],
) -> dict[int, tuple[str, int]]:
    """Map the start of each document to the label of its input and its row there, counted from 1.

    Each shard's list of documents is read at most once.

    Args:
        index: The source's index.
        inputs: Lists the inputs of each of the index's shards.
        starts: The starts of whole training documents, as the index's tables give them.
    """
    store = index.train.store
    starts_by_shard = defaultdict(set)
    for start in starts:
        starts_by_shard[store.shard_at(start)].add(start)

    origins = {}
    for shard_number, shard_starts in starts_by_shard.items():
        labels, first_rows = zip(*inputs(shard_number), strict=True)
        for start, row in _find_rows(store, shard_number, shard_starts):
            input_number = bisect_right(first_rows, row - 1) - 1
            input_row = row - first_rows[input_number]
            origins[start] = (labels[input_number], input_row)
    return origins


def _find_rows(store: TokenStore, shard_number: int, starts: set[int]) -> Iterator[tuple[int, int]]:
    """Yield each of `starts`, which lie in one shard, with the row of that shard, counted from 1."""
    remaining = set(starts)
    rows_before = 0
    for records, offsets in store.shards[shard_number].documents():
        addresses = store.starts[shard_number] + offsets % NO_SEPARATOR_FLAG
        # How many rows each document lies after the one before it.
        row_steps = records["skipped"].astype(np.int64) + 1
        rows = rows_before + np.cumsum(row_steps)
        in_chunk = [start for start in remaining if start % NO_SEPARATOR_FLAG <= addresses[-1]]
        for start in in_chunk:
            document_number = addresses.searchsorted(start % NO_SEPARATOR_FLAG)
            yield start, int(rows[document_number])
        remaining.difference_update(in_chunk)
        if not remaining:
            return
        rows_before = int(rows[-1])
