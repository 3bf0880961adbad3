"""Rows of whole conversations. One that is longer than a row has rows of its own, and no other is ever cut.

Such a packing has no formula for its number of rows. But the blocks are dealt from sorted lengths, so the k-th shortest
conversation of any block is at most as long as the last that was dealt in that round. Those lengths are packed once,
and every block uses the same places. That wastes less than one row in each block.
"""

from bisect import bisect_left, insort
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from gptoss_train.data.row import IGNORE, Row
from gptoss_train.data.sampling.epochs import Epochs
from gptoss_train.data.sampling.packing import Layout, Piece, chunked_rows
from gptoss_train.data.store.index import DocumentTable


class ConversationEpochs(Epochs):
    def __init__(self, documents: DocumentTable, seq_len: int, key: int) -> None:
        self.too_long = len(documents.at_least(seq_len + 1))
        self._places = lru_cache(maxsize=2)(self._pack)
        super().__init__(documents, seq_len, True, key)

    def row(self, index: int) -> Row:
        return _unmarked(super().row(index))

    def spread(self, count: int) -> list[Row]:
        return [_unmarked(row) for row in super().spread(count)]

    def _rows_of_blocks(self) -> NDArray[np.int64]:
        lengths = self.documents.classes["length"]
        fits = lengths <= self._seq_len
        shared = [len(self._places(count)) for count in self._block_sums(fits.astype(np.int64)).tolist()]
        return self._block_sums(np.where(fits, 0, chunked_rows(lengths, self._seq_len))) + shared

    def _layout(self, lengths: NDArray[np.int64]) -> Layout:
        order, sizes, seq_len = np.argsort(lengths, kind="stable").tolist(), lengths.tolist(), self._seq_len
        count = int((lengths <= seq_len).sum())
        rows = [[(order[rank], 0, sizes[order[rank]]) for rank in ranks] for ranks in self._places(count)]
        for each in order[count:]:
            rows += [[(each, first, min(seq_len, sizes[each] - first))] for first in range(0, sizes[each], seq_len)]
        return _Listed(rows)

    def _pack(self, count: int) -> list[list[int]]:
        """For each row, the ranks by length of its conversations. The longest goes first, to where it fits best."""
        last_dealt = np.minimum(np.arange(1, count + 1) * self._blocks, len(self.documents) - self.too_long) - 1
        lengths = self._lengths_of(last_dealt).tolist()
        rows: list[list[int]] = []
        rooms: list[tuple[int, int]] = []  # with their rows, rising
        for rank in reversed(range(count)):
            if (best := bisect_left(rooms, (lengths[rank], 0))) == len(rooms):
                rooms.append((self._seq_len, len(rows)))
                rows.append([])
            room, row = rooms.pop(best)
            rows[row].append(rank)
            insort(rooms, (room - lengths[rank], row))
        return rows


class _Listed:
    def __init__(self, rows: list[list[Piece]]) -> None:
        self._rows = rows

    def pieces(self, row: int) -> list[Piece]:
        return self._rows[row]


def _unmarked(row: Row) -> Row:
    """A token that is not predicted is stored as the complement of its id."""
    return Row(np.maximum(row.tokens, ~row.tokens), np.where(row.labels < 0, IGNORE, row.labels), row.lengths)


def epochs_of(documents: DocumentTable, seq_len: int, keep_whole: bool, key: int) -> Epochs:
    if documents.store.has_conversations:
        return ConversationEpochs(documents, seq_len, key)
    return Epochs(documents, seq_len, keep_whole, key)
