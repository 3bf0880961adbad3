"""How far a mean can be trusted.

Scoring any number of documents, of any lengths, through a scorer that takes rows of one length.

What the losses of held-out documents say about the use of context.
"""

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike, NDArray

from gptoss_train.data.sequence import IGNORE_INDEX, PackedSequence
from gptoss_train.engine.scoring import Scorer


def confidence_interval(sums: ArrayLike, counts: ArrayLike = 1) -> tuple[float, float] | None:
    """Student's 95% interval for the mean of values that come in independent groups. None with under two groups."""
    sums, counts = np.broadcast_arrays(np.asarray(sums, np.float64), counts)
    if (groups := len(sums)) < 2 or not np.isfinite(sums).all():
        return None
    mean = float(sums.sum() / counts.sum())
    error = math.sqrt(np.square(sums - mean * counts).sum() * groups / (groups - 1)) / float(counts.sum())
    spread = _student(groups - 1) * error
    return mean - spread, mean + spread


def _student(freedom: int) -> float:
    """The 97.5% quantile. With t = sqrt(freedom) tan(a), the density of a is proportional to cos(a)^(freedom - 1)."""
    edges = np.linspace(0, min(math.pi / 2, 10 / math.sqrt(freedom)), 10_001)
    mass = np.cumsum(np.cos((edges[1:] + edges[:-1]) / 2) ** (freedom - 1))
    return math.sqrt(freedom) * math.tan(np.interp(0.95 * mass[-1], mass, edges[1:]))


BATCH_TOKENS = 2**22  # in one call of the scorer: enough rows for many ranks, in under 100 MB


def split_documents(row: PackedSequence) -> Iterator[PackedSequence]:
    """Each document as a row of its own length."""
    for start, stop in itertools.pairwise((0, *itertools.accumulate(row.lengths))):
        yield PackedSequence(row.tokens[start:stop], row.labels[start:stop], (stop - start,))


def score_documents(
    score: Scorer, documents: Iterable[PackedSequence], seq_len: int
) -> Iterator[tuple[NDArray[np.float32], NDArray[np.bool_]]]:
    """Each document's losses and hits, in order."""
    rows = _packed(documents, seq_len)
    while batch := list(itertools.islice(rows, max(1, BATCH_TOKENS // seq_len))):
        scores = score(batch)
        for row, losses, hits in zip(batch, scores.losses, scores.hits, strict=True):
            for start, stop in itertools.pairwise((0, *itertools.accumulate(row.lengths))):
                yield losses[start:stop], hits[start:stop]


def _packed(documents: Iterable[PackedSequence], seq_len: int) -> Iterator[PackedSequence]:
    row, used = PackedSequence.empty(seq_len), 0
    lengths: list[int] = []
    for document in documents:
        length = len(document.tokens)
        if used + length > seq_len:
            yield PackedSequence(row.tokens, row.labels, tuple(lengths))
            row, used, lengths = PackedSequence.empty(seq_len), 0, []
        row.tokens[used : used + length], row.labels[used : used + length] = document.tokens, document.labels
        lengths.append(length)
        used += length
    if lengths:
        yield PackedSequence(row.tokens, row.labels, tuple(lengths))


FIRST_BAND = 16  # positions; each later band doubles the context
STRETCHES = 20  # of the text, whose gains count as independent; neighbouring tokens' are not

Losses = Sequence[NDArray[np.float32]]  # for each document


@dataclass(frozen=True)
class Band:
    """The predictions made at positions start..stop of their documents."""

    start: int
    stop: int
    tokens: int
    loss: float


@dataclass(frozen=True)
class DistantContext:
    """The same tokens, predicted from all that precedes them and from at most `short_length` tokens."""

    short_length: int
    tokens: int
    long_loss: float
    short_loss: float
    gain: float  # in nats; negative where the distant context does harm
    interval: tuple[float, float] | None  # of the gain, at 95%


def loss_by_position(documents: Sequence[PackedSequence], losses: Losses) -> list[Band]:
    longest = max(map(len, losses))
    sums, counts = np.zeros(longest), np.zeros(longest, np.int64)
    for document, loss in zip(documents, losses, strict=True):
        sums[: len(loss)] += loss
        counts[: len(loss)] += document.labels != IGNORE_INDEX
    edges = [0]
    while edges[-1] < longest:
        edges.append(min(max(FIRST_BAND, 2 * edges[-1]), longest))
    return [
        Band(start, stop, tokens, float(sums[start:stop].sum() / tokens))
        for start, stop in itertools.pairwise(edges)
        if (tokens := int(counts[start:stop].sum()))
    ]


def distant_context(
    score: Scorer, documents: Sequence[PackedSequence], losses: Losses, seq_len: int, short_length: int
) -> DistantContext | None:
    """Rescore each document in pieces of `short_length`, counted back from its end. None if none is longer.

    Only the second half of a piece counts, so every token keeps half of `short_length` as its near context.
    """
    pieces, long_sums, half = [], [], short_length // 2
    for document, loss in zip(documents, losses, strict=True):
        for stop in range(len(loss), short_length, -short_length):
            start = stop - short_length
            # Each counted token lies beyond the first `short_length` of its document.
            first = max(start + half, short_length)
            labels = document.labels[start:stop].copy()
            labels[: first - start] = IGNORE_INDEX
            pieces.append(PackedSequence(document.tokens[start:stop], labels, (short_length,)))
            long_sums.append(loss[first:stop].sum(dtype=np.float64))
    counts = np.array([(piece.labels != IGNORE_INDEX).sum() for piece in pieces], np.int64)
    if not (tokens := int(counts.sum())):
        return None
    short_sums = [loss.sum(dtype=np.float64) for loss, _ in score_documents(score, pieces, seq_len)]
    long_loss, short_loss = float(sum(long_sums) / tokens), float(sum(short_sums) / tokens)
    starts = np.unique(np.arange(STRETCHES) * len(pieces) // STRETCHES)
    gains, sizes = (np.add.reduceat(each, starts) for each in (np.subtract(short_sums, long_sums), counts))
    return DistantContext(
        short_length, tokens, long_loss, short_loss, short_loss - long_loss, confidence_interval(gains, sizes)
    )
