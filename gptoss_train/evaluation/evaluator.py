"""Evaluating a model on held-out text: its loss, its use of distant context, and retrieval.

Training and `gptoss eval` both call `evaluate`. The main metrics are measured on the *pooled* text, which is that of
several data sources together, and each source's loss is also given by itself. Every loss comes with a digest of the
text that it was measured on, so that two losses are compared only when their text is the same.

The results become a JSON *record*, which eval_record.py describes.
"""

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
from gptoss_train.engine.inference import Scorer
from gptoss_train.evaluation.document_losses import (
    DistantContext,
    PositionBand,
    TokenLosses,
    loss_by_position,
    measure_distant_context,
    score_documents,
    split_documents,
)
from gptoss_train.evaluation.retrieval_grid import RetrievalGrid, choose_grid_lengths, evaluate_retrieval
from gptoss_train.run.journal import EVAL_RECORD_VERSION


@dataclass(frozen=True)
class HeldOutLoss:
    """The loss on some held-out text. The fields are keys of the evaluation's record."""

    loss: float  # in nats for each predicted token
    bits_per_byte: float
    tokens: int  # the number of predicted tokens
    bytes: int  # the UTF-8 size of the text that those tokens stand for
    text_id: str | None  # a digest of the scored text


_NO_LOSS = HeldOutLoss(
    loss=math.nan,
    bits_per_byte=math.nan,
    tokens=0,
    bytes=0,
    text_id=None,
)


@dataclass(frozen=True)
class Evaluation(HeldOutLoss):
    """All results on the pooled text, and the loss of each source. The fields are keys of the evaluation's record."""

    pooled: list[str]  # the sources whose text is pooled
    loss_by_position: list[PositionBand]
    distant_context: DistantContext | None
    retrieval: dict[str, RetrievalGrid]  # by task
    sources: dict[str, HeldOutLoss]

    @staticmethod
    def empty(sources: dict[str, HeldOutLoss] | None = None) -> "Evaluation":
        """Return the result for when there is no pooled text. Single sources may still have losses."""
        return Evaluation(
            **vars(_NO_LOSS),
            pooled=[],
            loss_by_position=[],
            distant_context=None,
            retrieval={},
            sources=sources or {},
        )

    def to_json(self) -> dict[str, Any]:
        """Return the results as a dict for the evaluation's record. A number that is not finite becomes null."""
        return {"version": EVAL_RECORD_VERSION, **asdict(self, dict_factory=_with_null_for_non_finite)}


@dataclass(frozen=True)
class _HeldOutSample:
    """Held-out sequences, split into documents, with the size and the digest of their text."""

    sequences: list[PackedSequence]
    documents: list[PackedSequence]
    predicted_tokens: int = 0
    text_bytes: int = 0
    has_all_bytes: bool = True  # False if the tokenizer has lost some bytes that could not be counted
    text_id: str | None = None


def evaluate(
    score: Scorer,
    corpus: Corpus,
    source_names: Iterable[str],
    seq_len: int,
    config: EvalSuiteConfig,
    pretrained_len: int,
    run_read: Callable[[Callable[[], Any]], Any] = lambda read: read(),
) -> Evaluation:
    """Evaluate a model on held-out text, in sequences of `seq_len`. Collective.

    Args:
        score: Runs the model on sequences, and returns their per-token losses.
        corpus: The text. The sources in `corpus.scored` are not pooled, and get only their own loss.
        source_names: The sources to pool.
        seq_len: The length of the sequences.
        config: How much to score, and the retrieval tasks.
        pretrained_len: The length that the model was pretrained at. Context beyond it counts as distant.
        run_read: Calls the function that it is given, which reads all the text, and returns the result. The trainer
            uses it to put a timeout on the disk. All reading is over before the first collective.
    """
    pooled = tuple(corpus.data.text_sources(source_names))
    single_sources = sorted({*pooled, *corpus.scored})
    # A group is a tuple of sources that get one loss. If only one source is pooled, the pooled group equals that
    # source's own group, and is read and scored once.
    single_groups = [(name,) for name in single_sources]
    groups = dict.fromkeys([pooled, *single_groups])
    num_sequences = math.ceil(config.tokens / seq_len)
    token_bytes = corpus.tokenizer.token_byte_lengths()

    def read_samples() -> dict[tuple[str, ...], _HeldOutSample]:
        return {
            group: _read_sample(
                corpus=corpus,
                source_names=group,
                seq_len=seq_len,
                num_sequences=num_sequences,
                token_bytes=token_bytes,
            )
            for group in groups
        }

    samples: dict[tuple[str, ...], _HeldOutSample] = run_read(read_samples)

    pooled_sample = samples[pooled]
    token_losses, pooled_loss = _score_sample(score, pooled_sample, seq_len)
    loss_by_source = {}
    for group, sample in samples.items():
        if len(group) != 1 or not sample.sequences:
            continue
        (name,) = group
        if group == pooled:
            loss_by_source[name] = pooled_loss
        else:
            _, loss_by_source[name] = _score_sample(score, sample, seq_len)
    if not pooled_loss.tokens:
        # A run may choose to hold nothing out.
        return Evaluation.empty(loss_by_source)

    retrieval = {}
    lengths = choose_grid_lengths(config.retrieval, seq_len, pretrained_len)
    for task in config.retrieval.tasks:
        grid = evaluate_retrieval(
            score=score,
            task=task,
            lengths=lengths,
            filler=pooled_sample.sequences,
            tokenizer=corpus.tokenizer,
            seq_len=seq_len,
            config=config.retrieval,
        )
        if grid is not None:
            retrieval[task] = grid

    # The gain from distant context compares the whole context with a short one. The short one has the pretraining
    # length if the sequences are longer than that, and otherwise a quarter of their length.
    short_length = pretrained_len if pretrained_len < seq_len else max(seq_len // 4, 1)
    return Evaluation(
        **vars(pooled_loss),
        pooled=list(pooled),
        loss_by_position=loss_by_position(pooled_sample.documents, token_losses),
        distant_context=measure_distant_context(
            score=score,
            documents=pooled_sample.documents,
            losses=token_losses,
            seq_len=seq_len,
            short_length=short_length,
        ),
        retrieval=retrieval,
        sources=loss_by_source,
    )


def _read_sample(
    corpus: Corpus,
    source_names: Sequence[str],
    seq_len: int,
    num_sequences: int,
    token_bytes: NDArray[np.int64],
) -> _HeldOutSample:
    """Read up to `num_sequences` held-out sequences of the named sources, and count their tokens and bytes.

    `token_bytes` is [tokenizer size], the number of UTF-8 bytes that each id decodes to.
    """
    sequences = corpus.held_out_sequences(seq_len, num_sequences, source_names)
    labels = _predicted_labels(sequences)
    if not len(labels):
        return _HeldOutSample(sequences, documents=[])

    documents = [document for sequence in sequences for document in split_documents(sequence)]
    decoded_bytes = int(token_bytes[labels].sum())
    lost_bytes = _count_lost_bytes(corpus, sequences)
    return _HeldOutSample(
        sequences=sequences,
        documents=documents,
        predicted_tokens=len(labels),
        text_bytes=decoded_bytes + round(lost_bytes or 0),
        has_all_bytes=lost_bytes is not None,
        text_id=_digest_text(corpus, source_names, documents, token_bytes),
    )


def _predicted_labels(sequences: Iterable[PackedSequence]) -> NDArray[np.int64]:
    """Return the labels of all sequences, end to end, without the ignored ones."""
    labels = [sequence.labels[sequence.labels != IGNORE_INDEX] for sequence in sequences]
    return np.concatenate(labels) if labels else np.empty(0, np.int64)


def _score_sample(
    score: Scorer,
    sample: _HeldOutSample,
    seq_len: int,
) -> tuple[list[TokenLosses], HeldOutLoss]:
    """Return the token losses of each of a sample's documents, and the loss of the whole sample. Collective."""
    if not sample.predicted_tokens:
        return [], _NO_LOSS
    token_losses = [losses for losses, _ in score_documents(score, sample.documents, seq_len)]
    total_nats = sum(float(losses.sum(dtype=np.float64)) for losses in token_losses)

    bits_per_byte = math.nan
    if sample.text_bytes > 0 and sample.has_all_bytes:
        bits_per_byte = total_nats / math.log(2) / sample.text_bytes
    return token_losses, HeldOutLoss(
        loss=total_nats / sample.predicted_tokens,
        bits_per_byte=bits_per_byte,
        tokens=sample.predicted_tokens,
        bytes=sample.text_bytes,
        text_id=sample.text_id,
    )


def _count_lost_bytes(corpus: Corpus, sequences: list[PackedSequence]) -> float | None:
    """Estimate the bytes of the sequences' text that a lossy tokenizer does not decode back.

    Returns None if some bytes are lost and their number was not recorded when the text was tokenized.
    """
    total = 0.0
    sequences_by_source = itertools.groupby(sequences, lambda sequence: str(sequence.entry))
    for source_name, source_sequences in sequences_by_source:
        labels = _predicted_labels(source_sequences)
        bytes_per_token = lost_bytes_per_token(corpus.held_out_table(source_name))
        if bytes_per_token is not None:
            total += bytes_per_token * len(labels)
            continue
        warnings = corpus.indexes[source_name].warnings
        if "lossy" in warnings or has_unknown_token(labels, corpus.tokenizer):
            return None
    return total


def _digest_text(
    corpus: Corpus,
    source_names: Sequence[str],
    documents: list[PackedSequence],
    token_bytes: NDArray[np.int64],
) -> str:
    """Return a digest of the scored text.

    If all of the held-out text is scored, the digest comes from the documents' hashes. It then does not depend on the
    tokenizer, so that runs with different tokenizers can be compared. Otherwise it comes from the scored tokens.
    """
    tables = [corpus.held_out_table(name) for name in source_names]
    tokens = np.concatenate([document.tokens for document in documents])
    scores_all_held_out_text = len(tokens) == sum(table.tokens for table in tables)
    if scores_all_held_out_text:
        # A document that is held out in part has the hash of the whole, so the bytes tell such parts apart.
        hash_sums = sorted(int(table.histogram["hash_sum"].sum()) for table in tables)
        return digest(hash_sums, int(token_bytes[tokens].sum()))
    labels = np.concatenate([document.labels for document in documents])
    token_digest = hashlib.sha256(tokens.tobytes() + labels.tobytes()).hexdigest()
    return digest(corpus.tokenizer.fingerprint, token_digest)


def _with_null_for_non_finite(fields: list[tuple[str, Any]]) -> dict[str, Any]:
    """Make a dict of a dataclass's fields, with None for NaN and infinity, which JSON cannot hold."""
    values = {}
    for name, value in fields:
        is_non_finite = isinstance(value, float) and not math.isfinite(value)
        values[name] = None if is_non_finite else value
    return values
