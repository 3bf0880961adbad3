"""Rows of whole conversations, so that no answer is learnt or scored without all that came before it.

Such a packing has no formula for its number of rows. But the blocks are dealt from sorted lengths, so the k-th shortest
conversation of any block is at most as long as the last that was dealt in that round. Those lengths are packed once,
and every block uses the same places. That wastes less than one row in each block.
"""

from bisect import bisect_left, insort
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from gptoss_train.data.sampling.epochs import EpochSampler
from gptoss_train.data.sampling.packing import Layout, Piece, chunked_rows
from gptoss_train.data.store.index import DocumentTable
from gptoss_train.errors import UserError

MOST_UNFIT = 0.05  # the share of an entry's conversations that may be skipped


class ConversationsTooLongError(UserError):
    """Too many conversations are longer than a stage's rows. Their tokens would still serve longer rows."""


@dataclass(frozen=True)
class Unfit:
    """Counts the conversations of a mixture's entry that cannot be learnt whole."""

    total: int
    incomplete: int  # as the template leaves something out
    too_long: int
    enough: int  # the length of a row that would hold nearly all
    longest: int

    @staticmethod
    def of(tables: Sequence[DocumentTable], seq_len: int, min_length: int) -> "Unfit":
        classes = np.concatenate([table.histogram for table in tables])
        classes = classes[(classes["length"] == 1) | (classes["length"] >= min_length)]
        classes = classes[np.argsort(classes["length"], kind="stable")]
        lengths, counts = classes["length"], classes["count"]
        total = int(counts.sum())
        incomplete = int(counts[lengths == 1].sum())  # a single token stands for each
        longer = total - np.cumsum(counts)
        enough = lengths[np.argmax(longer + incomplete <= max(MOST_UNFIT * total, incomplete))]
        return Unfit(total, incomplete, int(counts[lengths > seq_len].sum()), int(enough), int(lengths[-1]))

    def check(self, stage: str, entry: str, seq_len: int, first_incomplete: str) -> None:
        """Refuse to skip more than a few."""
        whole = f"of the {self.total:,} conversations of stages.{stage}.mixture.{entry}"
        limit = f"at most {MOST_UNFIT:.0%} may be skipped"
        if self.incomplete > MOST_UNFIT * self.total:
            raise UserError(
                f"The chat template leaves out a part of {self.incomplete:,} {whole}, and {limit}. {first_incomplete} "
                "Name a template that shows it in tokenizer.chat_template, or take it out of the rows."
            )
        if self.incomplete + self.too_long > MOST_UNFIT * self.total:
            raise ConversationsTooLongError(
                f"{self.too_long:,} {whole} are longer than a row of {seq_len:,} tokens. No answer is learnt without "
                f"all that came before it, and {limit}. Set stages.{stage}.seq_len to {self.enough:,} or more (the "
                f"longest has {self.longest:,} tokens), or take the long ones out."
            )


def fitting(documents: DocumentTable, seq_len: int) -> DocumentTable:
    """Return the conversations that a row holds whole."""
    return documents.with_min_length(2).with_max_length(seq_len)


def long_held_out_warning(source: str, documents: DocumentTable, seq_len: int) -> str | None:
    """Count the held-out conversations of which only a beginning is scored. None if a row holds each whole."""
    if not documents.store.has_conversations or not (count := len(documents.with_min_length(seq_len + 1))):
        return None
    return (
        f"{count:,} of the {len(documents):,} held-out conversations of '{source}' are longer than a row of "
        f"{seq_len:,} tokens, and what lies beyond it is not scored. Rows of {documents.longest:,} would hold them all."
    )


class ConversationSampler(EpochSampler):
    """Of a conversation that is longer than a row it has only the beginning, which suits scoring.

    With `cuts`, the later parts get rows too, as a run that began under version 1 of the readers has them.
    """

    def __init__(self, documents: DocumentTable, seq_len: int, key: int, cuts: bool) -> None:
        self._cuts = cuts
        self.too_long = len(documents.with_min_length(seq_len + 1))
        self._places = lru_cache(maxsize=2)(self._pack)
        super().__init__(documents, seq_len, True, key)

    def _rows_of_blocks(self) -> NDArray[np.int64]:
        lengths = self.documents.histogram["length"]
        fits = lengths <= self._seq_len
        shared = [len(self._places(count)) for count in self._block_sums(fits.astype(np.int64)).tolist()]
        own_rows = chunked_rows(lengths, self._seq_len) if self._cuts else 1
        return self._block_sums(np.where(fits, 0, own_rows)) + shared

    def _layout(self, lengths: NDArray[np.int64]) -> Layout:
        order, sizes, seq_len = np.argsort(lengths, kind="stable").tolist(), lengths.tolist(), self._seq_len
        count = int((lengths <= seq_len).sum())
        rows = [[(order[rank], 0, sizes[order[rank]]) for rank in ranks] for ranks in self._places(count)]
        for each in order[count:]:
            firsts = range(0, sizes[each], seq_len) if self._cuts else [0]
            rows += [[(each, first, min(seq_len, sizes[each] - first))] for first in firsts]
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


def make_sampler(
    documents: DocumentTable, seq_len: int, keep_whole: bool, key: int, cuts: bool = False
) -> EpochSampler:
    if documents.store.has_conversations:
        return ConversationSampler(documents, seq_len, key, cuts)
    return EpochSampler(documents, seq_len, keep_whole, key)
