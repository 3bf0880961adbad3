"""Scoring documents of any lengths, and what their losses say about a model's use of its context.

The engine's `Scorer` takes sequences of one length, so `score_documents` packs documents into such sequences and splits
the results by document again. Here a *document* is a `PackedSequence` that has one document and no padding.

A function marked "Collective" must be called by all ranks, with the same documents.
"""

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike, NDArray

from gptoss_train.data.sequence import IGNORE_INDEX, PackedSequence
from gptoss_train.engine.inference import Scorer

BATCH_TOKENS = 2**22  # the most tokens in one call of the scorer: enough for many ranks, in under 100 MB
FIRST_BAND_POSITIONS = 16  # the width of the first band of positions; each later band ends twice as far in

# The losses of neighbouring tokens are correlated. So the confidence interval of the gain from distant context treats
# this many long stretches of the text as its independent samples, and not the tokens.
_INDEPENDENT_STRETCHES = 20

TokenLosses = NDArray[np.float32]  # [document length], in nats; 0 where a token has no label
TokenHits = NDArray[np.bool_]  # [document length]: whether the label was the likeliest token


@dataclass(frozen=True)
class PositionBand:
    """The mean loss of the predictions that were made at positions `start` to `stop` of their documents."""

    start: int
    stop: int
    tokens: int
    loss: float


@dataclass(frozen=True)
class DistantContext:
    """The loss of the same tokens with their whole context and with a short one.

    Attributes:
        short_length: The maximum length of the short context, in tokens.
        tokens: The number of predictions that are compared.
        long_loss: Their mean loss, in nats, given all that precedes them in their document.
        short_loss: Their mean loss given only the short context.
        gain: `short_loss - long_loss`. It is negative where the distant context does harm.
        interval: The gain's 95% confidence interval.
    """

    short_length: int
    tokens: int
    long_loss: float
    short_loss: float
    gain: float
    interval: tuple[float, float] | None


def split_documents(sequence: PackedSequence) -> Iterator[PackedSequence]:
    """Yield each document of a packed sequence as a sequence of its own length."""
    for start, stop in _document_bounds(sequence):
        yield PackedSequence(
            tokens=sequence.tokens[start:stop],
            labels=sequence.labels[start:stop],
            lengths=(stop - start,),
        )


def score_documents(
    score: Scorer,
    documents: Iterable[PackedSequence],
    seq_len: int,
) -> Iterator[tuple[TokenLosses, TokenHits]]:
    """Yield each document's per-token losses, and whether each label was the argmax, in order. Collective.

    No document may be longer than `seq_len`, the length of the sequences that `score` takes. `documents` is consumed
    lazily, one batch at a time.
    """
    sequences = _pack_documents(documents, seq_len)
    sequences_per_call = max(1, BATCH_TOKENS // seq_len)
    while batch := list(itertools.islice(sequences, sequences_per_call)):
        scores = score(batch)
        for sequence, losses, hits in zip(batch, scores.losses, scores.hits, strict=True):
            for start, stop in _document_bounds(sequence):
                yield losses[start:stop], hits[start:stop]


def _document_bounds(sequence: PackedSequence) -> Iterator[tuple[int, int]]:
    """Yield the start and the stop of each document in a packed sequence."""
    return itertools.pairwise(itertools.accumulate(sequence.lengths, initial=0))


def _pack_documents(documents: Iterable[PackedSequence], seq_len: int) -> Iterator[PackedSequence]:
    """Pack whole documents into padded sequences, in order. A document that does not fit starts the next sequence."""
    waiting: list[PackedSequence] = []
    waiting_tokens = 0
    for document in documents:
        if waiting_tokens + len(document.tokens) > seq_len:
            yield _join_documents(waiting, seq_len)
            waiting = []
            waiting_tokens = 0
        waiting.append(document)
        waiting_tokens += len(document.tokens)
    if waiting:
        yield _join_documents(waiting, seq_len)


def _join_documents(documents: list[PackedSequence], seq_len: int) -> PackedSequence:
    """Lay documents end to end, and pad them to `seq_len`."""
    padding = PackedSequence.empty(seq_len)
    lengths = tuple(len(document.tokens) for document in documents)
    sequence = PackedSequence(padding.tokens, padding.labels, lengths)
    bounds = _document_bounds(sequence)
    for document, (start, stop) in zip(documents, bounds, strict=True):
        sequence.tokens[start:stop] = document.tokens
        sequence.labels[start:stop] = document.labels
    return sequence


def loss_by_position(documents: Sequence[PackedSequence], losses: Sequence[TokenLosses]) -> list[PositionBand]:
    """Average the documents' losses over bands of positions: 0 to 16, 16 to 32, 32 to 64, and so on.

    A model that uses its context has a lower loss in each later band. A band with no predicted token is left out.
    """
    longest = max(len(document_losses) for document_losses in losses)
    loss_sums = np.zeros(longest)
    token_counts = np.zeros(longest, np.int64)
    for document, document_losses in zip(documents, losses, strict=True):
        length = len(document_losses)
        loss_sums[:length] += document_losses
        token_counts[:length] += document.labels != IGNORE_INDEX

    bands = []
    start = 0
    while start < longest:
        stop = min(max(FIRST_BAND_POSITIONS, 2 * start), longest)
        tokens = int(token_counts[start:stop].sum())
        if tokens:
            total_loss = loss_sums[start:stop].sum()
            mean_loss = float(total_loss / tokens)
            bands.append(PositionBand(start, stop, tokens, mean_loss))
        start = stop
    return bands


def measure_distant_context(
    score: Scorer,
    documents: Sequence[PackedSequence],
    losses: Sequence[TokenLosses],
    seq_len: int,
    short_length: int,
) -> DistantContext | None:
    """Measure how much the context beyond `short_length` tokens lowers the loss. Collective.

    Each document is scored again in separate windows of `short_length`, counted back from its end.

    Args:
        score: Runs the model on sequences, and returns their per-token losses.
        documents: The documents, which have already been scored whole.
        losses: The per-token losses from that scoring, for each document.
        seq_len: The length of the sequences that `score` takes.
        short_length: The length of a window.

    Returns:
        The comparison, or None if no document is longer than one window.
    """
    # These three lists have an entry for each window. `long_sums` is its summed loss with the whole context.
    windows = []
    long_sums = []
    token_counts = []
    for document, document_losses in zip(documents, losses, strict=True):
        for stop in range(len(document_losses), short_length, -short_length):
            start = stop - short_length
            # Only a window's second half counts, so that every token keeps half a window as its near context. And a
            # token within the first `short_length` of its document has no distant context.
            first_counted = max(start + short_length // 2, short_length)
            labels = document.labels[start:stop].copy()
            labels[: first_counted - start] = IGNORE_INDEX
            window = PackedSequence(
                tokens=document.tokens[start:stop],
                labels=labels,
                lengths=(short_length,),
            )
            windows.append(window)
            token_counts.append(np.count_nonzero(labels != IGNORE_INDEX))
            long_losses = document_losses[first_counted:stop]
            long_sums.append(long_losses.sum(dtype=np.float64))

    tokens = int(sum(token_counts))
    if not tokens:
        return None
    short_sums = []
    for window_losses, _ in score_documents(score, windows, seq_len):
        short_sums.append(window_losses.sum(dtype=np.float64))
    long_loss = float(sum(long_sums) / tokens)
    short_loss = float(sum(short_sums) / tokens)

    # Group consecutive windows into stretches of equal size. With few windows, each is a stretch by itself.
    even_starts = np.arange(_INDEPENDENT_STRETCHES) * len(windows) // _INDEPENDENT_STRETCHES
    stretch_starts = np.unique(even_starts)
    gain_by_window = np.subtract(short_sums, long_sums)
    gain_by_stretch = np.add.reduceat(gain_by_window, stretch_starts)
    tokens_by_stretch = np.add.reduceat(token_counts, stretch_starts)
    return DistantContext(
        short_length=short_length,
        tokens=tokens,
        long_loss=long_loss,
        short_loss=short_loss,
        gain=short_loss - long_loss,
        interval=confidence_interval(gain_by_stretch, tokens_by_stretch),
    )


def confidence_interval(sums: ArrayLike, counts: ArrayLike = 1) -> tuple[float, float] | None:
    """Return Student's 95% confidence interval for the mean of values that come in independent groups.

    Args:
        sums: [groups], the sum of each group's values.
        counts: [groups], the number of each group's values, or one number for all groups.

    Returns:
        The lower and the upper end. None with fewer than two groups, or with a sum that is not finite.
    """
    sums, counts = np.broadcast_arrays(np.asarray(sums, np.float64), counts)
    groups = len(sums)
    if groups < 2 or not np.isfinite(sums).all():
        return None
    mean = float(sums.sum() / counts.sum())
    squared_residuals = np.square(sums - mean * counts).sum()
    variance_of_sum = squared_residuals * groups / (groups - 1)
    standard_error = math.sqrt(variance_of_sum) / float(counts.sum())
    half_width = _student_t_quantile(groups - 1) * standard_error
    return mean - half_width, mean + half_width


def _student_t_quantile(degrees_of_freedom: int) -> float:
    """Return the 97.5% quantile of Student's t distribution, by numerical integration.

    With n degrees of freedom and t = sqrt(n) tan(a), the density of the angle a is proportional to cos(a)^(n - 1).
    """
    scale = math.sqrt(degrees_of_freedom)
    # With many degrees of freedom, nearly all the mass lies at small angles.
    largest_angle = min(math.pi / 2, 10 / scale)
    angles = np.linspace(0, largest_angle, 10_001)
    midpoints = (angles[1:] + angles[:-1]) / 2
    density = np.cos(midpoints) ** (degrees_of_freedom - 1)
    cumulative_mass = np.cumsum(density)
    # This covers the positive half of the distribution, 95% of which lies below the quantile.
    wanted_mass = 0.95 * cumulative_mass[-1]
    angle = np.interp(wanted_mass, cumulative_mass, angles[1:])
    return scale * math.tan(angle)
