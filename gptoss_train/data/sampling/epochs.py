"""Any row of any epoch over a set of documents, with no index of rows.

The documents, which are sorted by length, are dealt into blocks like cards. Each block is therefore a fair sample,
and the histogram of lengths gives its number of rows. An epoch shuffles the blocks, the documents in a block, and
the rows that they make. Only the block in use is ever laid out.

The rows of an entry that has several slices of its source, as it does once its stage has been lengthened.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from gptoss_train.data.sampling.packing import (
    ConcatAndChunk,
    Layout,
    Piece,
    WholeDocuments,
    chunked_rows,
    pack,
    shared_rows,
)
from gptoss_train.data.sampling.shuffle import derive_key, permutation, permuted_index
from gptoss_train.data.sequence import IGNORE_INDEX, PackedSequence
from gptoss_train.data.store.index import DocumentTable

# These decide which rows a seed gives: changing one breaks the resume of existing runs.
BLOCK_DOCUMENTS = 4096
RIBBON_BLOCK_ROWS, WHOLE_BLOCK_ROWS = 2048, 256
MOST_PADDING = Fraction(2, 100)


@dataclass(frozen=True)
class DocumentSpan:
    """Of a document, in a row."""

    document_start: int  # of the document, in the store
    document_length: int  # of the document
    offset: int
    size: int


@dataclass(frozen=True)
class _Block:
    numbers: list[int]  # of its documents, among all
    lengths: list[int]
    layout: Layout
    key: int


class EpochSampler:
    def __init__(self, documents: DocumentTable, seq_len: int, keep_whole: bool, key: int) -> None:
        self.documents, self._seq_len, self._keep_whole, self._key = documents, seq_len, keep_whole, key
        self._class_ends = np.cumsum(documents.histogram["count"])
        block_tokens = seq_len * (WHOLE_BLOCK_ROWS if keep_whole else RIBBON_BLOCK_ROWS)
        self._blocks = max(1, min(len(documents) // BLOCK_DOCUMENTS, documents.tokens // block_tokens))
        self._block_rows = self._rows_of_blocks()
        self.sequences_per_epoch = int(self._block_rows.sum())  # in each epoch
        self.fill = Fraction(
            documents.tokens, self.sequences_per_epoch * seq_len
        )  # the share of a row that is not padding
        self._order = lru_cache(maxsize=2)(self._shuffle_blocks)
        self._block = lru_cache(maxsize=2)(self._lay_out)

    def sequence(self, index: int) -> PackedSequence:
        return self._read(*self._locate(index))

    def lengths(self, index: int) -> tuple[int, ...]:
        """`row(index).lengths`, without reading a token."""
        return tuple(size for *_, size in self._locate(index)[1])

    def parts(self, index: int) -> list[DocumentSpan]:
        """What `row(index)` is made of."""
        block, pieces = self._locate(index)
        start = self.documents.start
        return [
            DocumentSpan(start(block.numbers[number]), block.lengths[number], first, size)
            for number, first, size in pieces
        ]

    def evenly_spaced(self, count: int) -> list[PackedSequence]:
        """Up to `count` different rows, at even steps through the documents of as few blocks as have that many."""
        rows: list[PackedSequence] = []
        for number in range(self._blocks):
            available = int(self._block_rows[number])
            if not (wanted := min(available, count - len(rows))):
                break
            block = self._block(0, number)
            chosen = ((2 * step + 1) * available // (2 * wanted) for step in range(wanted))
            rows += [self._read(block, block.layout.pieces(row)) for row in chosen]
        return rows

    def share_beyond(self, rope: int) -> float:
        """The share of tokens at a later position than `rope` in their piece, from a sample of the rows."""
        if min(self._seq_len, self.documents.longest) <= rope:
            return 0.0
        sizes = np.array([size for pieces in self._typical_rows() for *_, size in pieces])
        return float(np.maximum(sizes - rope, 0).sum() / sizes.sum())

    def _locate(self, index: int) -> tuple[_Block, list[Piece]]:
        epoch, position = divmod(index, self.sequences_per_epoch)
        order, ends = self._order(epoch)
        turn = int(ends.searchsorted(position, "right"))
        block, rows = self._block(epoch, int(order[turn])), int(self._block_rows[order[turn]])
        return block, block.layout.pieces(permuted_index(position - int(ends[turn]) + rows, rows, block.key))

    def _typical_rows(self) -> list[list[Piece]]:
        number = (len(self.documents) - self._blocks // 2 - 1) % self._blocks  # its lengths are the most typical
        block, rows = self._block(0, number), int(self._block_rows[number])
        return [block.layout.pieces(row) for row in range(0, rows, -(-rows // 4096))]

    def _rows_of_blocks(self) -> NDArray[np.int64]:
        lengths, seq_len = self.documents.histogram["length"], self._seq_len
        if not self._keep_whole:
            return chunked_rows(self._block_sums(lengths), seq_len)
        full, rests = np.divmod(lengths, seq_len)
        return self._block_sums(full) + shared_rows(self._block_sums(rests), self._block_sums(np.sign(rests)), seq_len)

    def _layout(self, lengths: NDArray[np.int64]) -> Layout:
        return (WholeDocuments if self._keep_whole else ConcatAndChunk)(lengths, self._seq_len)

    def _lengths_of(self, numbers: NDArray[np.int64]) -> NDArray[np.int64]:
        return self.documents.histogram["length"][self._class_ends.searchsorted(numbers, "right")]

    def _block_sums(self, values: NDArray[np.int64]) -> NDArray[np.int64]:
        """For each block, the sum over its documents of a value that depends on their length alone."""
        blocks, counts = self._blocks, self.documents.histogram["count"]
        rounds, extra = np.divmod(counts, blocks)
        # The documents of one length go around all blocks `rounds` times, and then to `extra` consecutive ones.
        first, steps = (self._class_ends - counts) % blocks, np.zeros(2 * blocks, np.int64)
        np.add.at(steps, first, values)
        np.add.at(steps, first + extra, -values)
        return rounds @ values + np.cumsum(steps).reshape(2, blocks).sum(0)

    def _shuffle_blocks(self, epoch: int) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        order = permutation(self._blocks, derive_key(self._key, epoch))
        return order, np.cumsum(self._block_rows[order])

    def _lay_out(self, epoch: int, block: int) -> _Block:
        numbers = np.arange(block, len(self.documents), self._blocks)
        numbers = numbers[permutation(len(numbers), derive_key(self._key, epoch, block, "documents"))]
        layout = self._layout(lengths := self._lengths_of(numbers))
        return _Block(numbers.tolist(), lengths.tolist(), layout, derive_key(self._key, epoch, block, "rows"))

    def _read(self, block: _Block, pieces: list[Piece]) -> PackedSequence:
        row, at = PackedSequence.empty(self._seq_len), 0
        start, read = self.documents.start, self.documents.store.read
        for document, first, size in pieces:
            # Where a document goes on, the token after the cut is still this piece's last label.
            count = min(size + 1, left := block.lengths[document] - first)
            tokens = read(start(block.numbers[document]) + first, count, count == left)
            row.tokens[at : at + size], row.labels[at : at + count - 1] = tokens[:size], tokens[1:]
            at += size
        # A token that is not predicted is stored as the complement of its id.
        labels = np.where(row.labels < 0, IGNORE_INDEX, row.labels)
        return PackedSequence(np.maximum(row.tokens, ~row.tokens), labels, tuple(size for *_, size in pieces))


class JoinedEpochs(EpochSampler):
    """With no padding: each epoch begins in the row where the last one ended. For one block of over a row."""

    def __init__(self, documents: DocumentTable, seq_len: int, key: int) -> None:
        super().__init__(documents, seq_len, True, key)
        self.fill, self._tokens, self._all = Fraction(1), documents.tokens, self._block(0, 0)
        self._epoch = lru_cache(maxsize=2)(self._pack)

    def _locate(self, index: int) -> tuple[_Block, list[Piece]]:
        return self._all, self._pieces(index)

    def _typical_rows(self) -> list[list[Piece]]:
        return [self._pieces(index) for index in range(64)]

    def _pieces(self, index: int) -> list[Piece]:
        start, tokens = index * self._seq_len, self._tokens
        epochs = range(start // tokens, (start + self._seq_len - 1) // tokens + 1)
        return [piece for epoch in epochs for piece in self._epoch(epoch)[index - epoch * tokens // self._seq_len]]

    def _pack(self, epoch: int) -> list[list[Piece]]:
        """The epoch's pieces in each row that it has a part of."""
        seq_len, lengths, begun = self._seq_len, self._all.lengths, epoch * self._tokens % self._seq_len
        pieces = [
            (document, start, min(seq_len, lengths[document] - start))
            for document in permutation(len(lengths), derive_key(self._key, epoch, "documents")).tolist()
            for start in range(0, lengths[document], seq_len)
        ]
        head = -begun % seq_len
        whole, tail = divmod(self._tokens - head, seq_len)
        first, *middle, last = pack(sorted(pieces, key=lambda piece: -piece[2]), [head, *[seq_len] * whole, tail])
        order = permutation(whole, derive_key(self._key, epoch, "rows"))
        return [row for row in (first, *(middle[number] for number in order), last) if row]


def stage_epochs(documents: DocumentTable, seq_len: int, extends: bool, key: int) -> EpochSampler:
    """Only a source of under 50 rows can pad too much, through the last row of each epoch."""
    epochs = EpochSampler(documents, seq_len, extends, key)
    if extends and 1 < epochs.sequences_per_epoch < 1 / MOST_PADDING and 1 - epochs.fill >= MOST_PADDING:
        return JoinedEpochs(documents, seq_len, key)
    return epochs


class Successive:
    """Gives one epoch of each slice in turn, and then repeats the last. A new slice changes no earlier row."""

    def __init__(self, slices: Sequence[EpochSampler], seq_len: int) -> None:
        self.first, self._last = slices[0], slices[-1]
        self._leading = [(each, each.documents.tokens // (each.fill * seq_len)) for each in slices[:-1]]

    def sequence(self, index: int) -> PackedSequence:
        epochs, own_index = self._locate(index)
        return epochs.sequence(own_index)

    def lengths(self, index: int) -> tuple[int, ...]:
        epochs, own_index = self._locate(index)
        return epochs.lengths(own_index)

    def parts(self, index: int) -> list[DocumentSpan]:
        epochs, own_index = self._locate(index)
        return epochs.parts(own_index)

    def _locate(self, index: int) -> tuple[EpochSampler, int]:
        for epochs, rows in self._leading:
            if index < rows:
                return epochs, index
            index -= rows
        return self._last, index
