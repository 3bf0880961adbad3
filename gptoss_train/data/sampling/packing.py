"""Two ways to lay documents into rows. Both use every token exactly once."""

import heapq
from bisect import bisect_right
from collections.abc import Iterable
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

Piece = tuple[int, int, int]  # a document's number, the first of its tokens, and how many
SPARE_PERCENT = 1  # the padding that buys room to keep documents whole


class Layout(Protocol):
    def pieces(self, row: int) -> list[Piece]: ...


def chunked_rows(tokens: NDArray[np.int64], seq_len: int) -> NDArray[np.int64]:
    return -(-tokens // seq_len)


def shared_rows(tokens: NDArray[np.int64], pieces: NDArray[np.int64], seq_len: int) -> NDArray[np.int64]:
    """The rows that `WholeDocuments` gives to so many pieces, each shorter than a row, of so many tokens in all."""
    roomy = tokens * 100 // (seq_len * (100 - SPARE_PERCENT))
    return np.minimum(np.maximum(chunked_rows(tokens, seq_len), roomy), pieces)


class ConcatAndChunk:
    """Documents end to end, cut wherever a row ends. Only the last row has padding."""

    def __init__(self, lengths: NDArray[np.int64], seq_len: int) -> None:
        self._seq_len = seq_len
        self._edges: list[int] = [0, *np.cumsum(lengths).tolist()]

    def pieces(self, row: int) -> list[Piece]:
        edges, start = self._edges, row * self._seq_len
        stop = min(start + self._seq_len, edges[-1])
        document, pieces = bisect_right(edges, start) - 1, []
        while start < stop:
            end = min(edges[document + 1], stop)
            pieces.append((document, start - edges[document], end - start))
            document, start = document + 1, end
        return pieces


class WholeDocuments:
    """A document longer than a row fills rows of its own. What is left of it, and all others, share rows.

    The number of shared rows is fixed first, which bounds the padding.
    """

    def __init__(self, lengths: NDArray[np.int64], seq_len: int) -> None:
        self._seq_len = seq_len
        full, rests = np.divmod(lengths, seq_len)
        self._full_edges: list[int] = [0, *np.cumsum(full).tolist()]
        count = int(shared_rows(rests.sum(), np.sign(rests).sum(), seq_len))
        order = np.argsort(-rests, kind="stable")[: np.count_nonzero(rests)]
        pieces = zip(order.tolist(), (lengths - rests)[order].tolist(), rests[order].tolist(), strict=True)
        self._shared = pack(pieces, [seq_len] * count)

    def pieces(self, row: int) -> list[Piece]:
        edges = self._full_edges
        if row >= edges[-1]:
            return self._shared[row - edges[-1]]
        document = bisect_right(edges, row) - 1
        return [(document, (row - edges[document]) * self._seq_len, self._seq_len)]


def pack(longest_first: Iterable[Piece], rooms: list[int]) -> list[list[Piece]]:
    """Each piece goes whole into the row with the most room. Only those that fit nowhere are cut, to fill the gaps."""
    rows: list[list[Piece]] = [[] for _ in rooms]
    heap, misfits = sorted((-room, row) for row, room in enumerate(rooms)), []

    def place(piece: Piece) -> None:
        negative_room, row = heap[0]
        rows[row].append(piece)
        heapq.heapreplace(heap, (negative_room + piece[2], row))

    for piece in longest_first:
        if piece[2] <= -heap[0][0]:
            place(piece)
        else:
            misfits.append(piece)
    for document, start, size in misfits:
        while size:
            taken = min(size, -heap[0][0])
            place((document, start, taken))
            start, size = start + taken, size - taken
    return rows
