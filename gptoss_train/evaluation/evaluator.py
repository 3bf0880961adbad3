"""Every measure of a model on held-out text."""

import hashlib
import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gptoss_train.config.evaluation import EvalSuiteConfig
from gptoss_train.data.cache import digest
from gptoss_train.data.corpus import Corpus
from gptoss_train.data.sequence import IGNORE_INDEX, PackedSequence
from gptoss_train.data.tokenizer.decoded_text import has_unknown_token, lost_bytes_per_token
from gptoss_train.engine.scoring import Scorer
from gptoss_train.evaluation.document_losses import (
    Band,
    DistantContext,
    distant_context,
    loss_by_position,
    score_documents,
    split_documents,
)
from gptoss_train.evaluation.retrieval_grid import RetrievalGrid, evaluate_retrieval, grid_lengths
from gptoss_train.run.journal import EVAL_RECORD_VERSION


@dataclass(frozen=True)
class Loss:
    loss: float  # in nats for each predicted token
    bits_per_byte: float
    tokens: int  # that were predicted
    bytes: int  # of the text that those tokens stand for
    text_id: str | None  # equal only where the same text was scored


@dataclass(frozen=True)
class Evaluation(Loss):
    pooled: list[str]  # the sources whose text the figures above are of
    loss_by_position: list[Band]
    distant_context: DistantContext | None
    retrieval: dict[str, RetrievalGrid]  # by task
    sources: dict[str, Loss]  # each by itself

    @staticmethod
    def empty(sources: dict[str, Loss] | None = None) -> "Evaluation":
        return Evaluation(math.nan, math.nan, 0, 0, None, [], [], None, {}, sources or {})

    def to_json(self) -> dict[str, Any]:
        """A figure that is not finite becomes null."""
        return {"version": EVAL_RECORD_VERSION, **asdict(self, dict_factory=_finite)}


@dataclass(frozen=True)
class _Sample:
    """Held-out rows, with all that is known of them before they are scored."""

    rows: list[PackedSequence]
    documents: list[PackedSequence]
    tokens: int
    bytes: int
    has_all_bytes: bool  # False if the tokenizer has lost some that were not counted
    text_id: str | None


def evaluate(
    score: Scorer,
    corpus: Corpus,
    names: Iterable[str],
    seq_len: int,
    config: EvalSuiteConfig,
    short_len: int,
    read: Callable[[Callable[[], Any]], Any] = lambda work: work(),
) -> Evaluation:
    """Score the held-out text of the named sources in rows of `seq_len`. `short_len` is the pretrained length.

    Each of them, and of `corpus.scored`, is also scored by itself. All text is first read, through `read`.
    """
    count, pooled = math.ceil(config.tokens / seq_len), tuple(corpus.data.text_sources(names))
    groups = dict.fromkeys([pooled, *((name,) for name in sorted({*pooled, *corpus.scored}))])
    sizes = corpus.tokenizer.token_byte_lengths()
    samples = read(lambda: {group: _draw(corpus, group, seq_len, count, sizes) for group in groups})
    rows, documents = samples[pooled].rows, samples[pooled].documents
    losses, whole = _score(score, samples[pooled], seq_len)
    sources = {
        group[0]: whole if group == pooled else _score(score, sample, seq_len)[1]
        for group, sample in samples.items()
        if len(group) == 1 and sample.rows
    }
    if not whole.tokens:  # a run may choose to hold nothing out
        return Evaluation.empty(sources)
    # Rows no longer than those of pretraining are compared with a quarter of themselves.
    near = short_len if short_len < seq_len else max(seq_len // 4, 1)
    lengths = grid_lengths(config.retrieval, seq_len, short_len)
    grids = {
        task: evaluate_retrieval(score, task, lengths, rows, corpus.tokenizer, seq_len, config.retrieval)
        for task in config.retrieval.tasks
    }
    return Evaluation(
        **vars(whole),
        pooled=list(pooled),
        loss_by_position=loss_by_position(documents, losses),
        distant_context=distant_context(score, documents, losses, seq_len, near),
        retrieval={task: grid for task, grid in grids.items() if grid},
        sources=sources,
    )


def _draw(corpus: Corpus, names: Sequence[str], seq_len: int, count: int, sizes: NDArray[np.int64]) -> _Sample:
    """Read up to `count` held-out rows of the named sources, and measure them. `sizes` has each token's bytes."""
    rows = corpus.held_out_sequences(seq_len, count, names)
    documents = [document for row in rows for document in split_documents(row)]
    labels = np.concatenate([np.empty(0, np.int64), *(row.labels[row.labels != IGNORE_INDEX] for row in rows)])
    if not len(labels):
        return _Sample(rows, [], 0, 0, True, None)
    lost = _lost_bytes(corpus, rows)
    size = int(sizes[labels].sum()) + round(lost or 0)
    return _Sample(rows, documents, len(labels), size, lost is not None, _text_id(corpus, names, documents, sizes))


def _score(score: Scorer, sample: _Sample, seq_len: int) -> tuple[list[NDArray[np.float32]], Loss]:
    """Return the losses of each of a sample's documents, and their total."""
    if not sample.tokens:
        return [], Loss(math.nan, math.nan, 0, 0, None)
    losses = [loss for loss, _ in score_documents(score, sample.documents, seq_len)]
    nats = sum(float(loss.sum(dtype=np.float64)) for loss in losses)
    bits_per_byte = nats / math.log(2) / sample.bytes if sample.bytes > 0 and sample.has_all_bytes else math.nan
    return losses, Loss(nats / sample.tokens, bits_per_byte, sample.tokens, sample.bytes, sample.text_id)


def _lost_bytes(corpus: Corpus, rows: list[PackedSequence]) -> float | None:
    """Count the bytes of the rows' text that their tokens do not spell. None if some are lost and were not counted."""
    total = 0.0
    for name, own in itertools.groupby(rows, lambda row: str(row.entry)):
        labels = np.concatenate([row.labels[row.labels != IGNORE_INDEX] for row in own])
        per_token = lost_bytes_per_token(corpus.held_out_table(name))
        if per_token is not None:
            total += per_token * len(labels)
        elif "lossy" in corpus.indexes[name].record.get("warnings", {}) or has_unknown_token(labels, corpus.tokenizer):
            return None
    return total


def _text_id(corpus: Corpus, names: Sequence[str], documents: list[PackedSequence], sizes: NDArray[np.int64]) -> str:
    """Return a digest of the scored text. If that is all that is held out, it does not depend on the tokenizer."""
    tables = [corpus.held_out_table(name) for name in names]
    tokens = np.concatenate([document.tokens for document in documents])
    if len(tokens) == sum(table.tokens for table in tables):
        # A document that is held out in part has the hash of the whole, so the bytes tell such parts apart.
        hashes = sorted(int(table.histogram["hash_sum"].sum()) for table in tables)
        return digest(hashes, int(sizes[tokens].sum()))
    labels = np.concatenate([document.labels for document in documents])
    return digest(corpus.tokenizer.fingerprint, hashlib.sha256(tokens.tobytes() + labels.tobytes()).hexdigest())


def _finite(fields: list[tuple[str, Any]]) -> dict[str, Any]:
    return {name: None if isinstance(value, float) and not math.isfinite(value) else value for name, value in fields}
