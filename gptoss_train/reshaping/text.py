"""The text that `gptoss reshape` runs a model on: training text to fit to, and held-out text to score."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from gptoss_train.config.data import MixtureEntry
from gptoss_train.config.reshape import DEFAULT_TEXT_SEQ_LEN, ReshapeConfig
from gptoss_train.config.stages import StageConfig, resolve_stages
from gptoss_train.data.pipeline import prepare_corpus
from gptoss_train.data.preparation.preparer import DataPreparer
from gptoss_train.data.sequence import IGNORE_INDEX, PackedSequence
from gptoss_train.data.slices import DataDemand
from gptoss_train.errors import UserError
from gptoss_train.loading.sources import ModelSource


@dataclass(frozen=True)
class ReshapeText:
    """Sequences of one length. Either list may be empty."""

    training: list[PackedSequence]
    held_out: list[PackedSequence]


def read_text(
    source: ModelSource,
    settings: ReshapeConfig,
    needs_training_text: bool,
    report: Callable[[str], None],
) -> ReshapeText:
    """Tokenize as much of `data` as is needed, with the source's tokenizer. Its sources get equal shares."""
    names = settings.data.named_sources
    if not names or not (needs_training_text or settings.text.score_tokens):
        return ReshapeText([], [])
    tokenizer = source.tokenizer
    if tokenizer is None:
        raise UserError(f"{settings.source} has no tokenizer to read data with. Put its tokenizer.json beside it.")

    seq_len = settings.text.seq_len or min(DEFAULT_TEXT_SEQ_LEN, source.rope.length)
    count = math.ceil(settings.text.fit_tokens / seq_len)
    # The sample is the one batch of a stage, so that no more of a large source is tokenized than training would take.
    mixture = {name: MixtureEntry(source=name) for name in names}
    written = StageConfig(seq_len=seq_len, batch_tokens=count * seq_len, steps=1, lr=0.0, mixture=mixture)
    (stage,) = resolve_stages({"reshape": written}, start=None, sequence_parallel=1, recompute=False)
    corpus = prepare_corpus(
        DataPreparer(settings.data, report),
        tokenizer,
        vocab_size=source.config.vocab_size,
        trained=names if needs_training_text else [],
        scored=names,
        summaries=False,
        demand=DataDemand([stage] if needs_training_text else []),
    )
    if corpus.tokenizer.size > tokenizer.size:
        (first_new,) = corpus.tokenizer.ids_to_tokens([tokenizer.size])
        raise UserError(f"data needs tokens that the source lacks, such as {first_new}. Give plain text.")

    training = []
    if needs_training_text:
        stream = corpus.stream(stage, settings.seed)
        training = [stream.sequence(index) for index in range(count)]
        available = sum(table.tokens for entry in corpus.entry_tables(stage).values() for table in entry.tables)
        if available < settings.text.fit_tokens:
            report(f"note: data has only {available:,} tokens to rank or fit on. More text gives a sounder result.")
    held_out = corpus.held_out_sequences(seq_len, math.ceil(settings.text.score_tokens / seq_len), names)
    held_out = [sequence for sequence in held_out if (sequence.labels != IGNORE_INDEX).any()]
    if settings.text.score_tokens and not held_out:
        report("note: data holds no text out, so no loss is taken. data.val_paths=[...] names some.")
    return ReshapeText(training, held_out)
