"""From a document's place in the store back to the file and the row that it came from."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Callable, Iterable

import numpy as np

from gptoss_train.data.store.index import SourceIndex
from gptoss_train.data.store.shards import NO_SEPARATOR_FLAG

# For the number of one of an index's shards: the label of each of its inputs, and that input's first row in the shard.
Inputs = Callable[[int], list[tuple[str, int]]]


def find_document_origins(index: SourceIndex, inputs: Inputs, starts: Iterable[int]) -> dict[int, tuple[str, int]]:
    """For each document's start, its input and its row there, from 1. Each shard's list of documents is read once."""
    store, wanted, found = index.train.store, defaultdict(set), {}
    for start in starts:
        wanted[store.shard_at(start)].add(start)
    for number, left in wanted.items():
        labels, first_rows = zip(*inputs(number), strict=True)
        rows_before = 0
        for records, own_starts in store.shards[number].documents():
            places = store.starts[number] + own_starts % NO_SEPARATOR_FLAG
            rows = rows_before + np.cumsum(records["skipped"].astype(np.int64) + 1)
            for start in [start for start in left if start % NO_SEPARATOR_FLAG <= places[-1]]:
                row = int(rows[places.searchsorted(start % NO_SEPARATOR_FLAG)])
                which = bisect_right(first_rows, row - 1) - 1
                found[start] = labels[which], row - first_rows[which]
                left.remove(start)
            if not left:
                break
            rows_before = int(rows[-1])
    return found
