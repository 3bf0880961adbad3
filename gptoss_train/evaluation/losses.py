"""What the losses of held-out documents say about the use of context."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from gptoss_train.data.row import IGNORE, Row
from gptoss_train.evaluation.documents import score_documents
from gptoss_train.evaluation.intervals import interval
from gptoss_train.runtime.scoring import Scorer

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


def loss_by_position(documents: Sequence[Row], losses: Losses) -> list[Band]:
    longest = max(map(len, losses))
    sums, counts = np.zeros(longest), np.zeros(longest, np.int64)
    for document, loss in zip(documents, losses, strict=True):
        sums[: len(loss)] += loss
        counts[: len(loss)] += document.labels != IGNORE
    edges = [0]
    while edges[-1] < longest:
        edges.append(min(max(FIRST_BAND, 2 * edges[-1]), longest))
    return [
        Band(start, stop, tokens, float(sums[start:stop].sum() / tokens))
        for start, stop in itertools.pairwise(edges)
        if (tokens := int(counts[start:stop].sum()))
    ]


def distant_context(
    score: Scorer, documents: Sequence[Row], losses: Losses, seq_len: int, short_length: int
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
            labels[: first - start] = IGNORE
            pieces.append(Row(document.tokens[start:stop], labels, (short_length,)))
            long_sums.append(loss[first:stop].sum(dtype=np.float64))
    counts = np.array([(piece.labels != IGNORE).sum() for piece in pieces], np.int64)
    if not (tokens := int(counts.sum())):
        return None
    short_sums = [loss.sum(dtype=np.float64) for loss, _ in score_documents(score, pieces, seq_len)]
    long_loss, short_loss = float(sum(long_sums) / tokens), float(sum(short_sums) / tokens)
    starts = np.unique(np.arange(STRETCHES) * len(pieces) // STRETCHES)
    gains, sizes = (np.add.reduceat(each, starts) for each in (np.subtract(short_sums, long_sums), counts))
    return DistantContext(short_length, tokens, long_loss, short_loss, short_loss - long_loss, interval(gains, sizes))
