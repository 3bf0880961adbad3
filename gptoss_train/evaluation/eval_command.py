"""The work of `gptoss eval`, on every rank, with the cheap refusals first."""

import logging
import shlex
import time
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np
from torch import Tensor

from gptoss_train.config.commands import EvalCommandConfig
from gptoss_train.config.model import MXFP4
from gptoss_train.data.cache import ProgressFn
from gptoss_train.data.corpus import Corpus
from gptoss_train.data.preparation.workload import PREPARE_COMMAND_PLACEHOLDER
from gptoss_train.data.sequence import PackedSequence
from gptoss_train.data.tokenizer.core import Tokenizer
from gptoss_train.engine.decoding import Decoder
from gptoss_train.engine.machine import Machine
from gptoss_train.engine.scoring import INFERENCE_TOKENS, Scorer, Scores, make_scorer, open_for_inference
from gptoss_train.errors import UserError
from gptoss_train.evaluation.eval_record import describe_model, format_eval_lines
from gptoss_train.evaluation.eval_text import EvalText, TextLabel, choose_eval_text
from gptoss_train.evaluation.evaluator import Evaluation, evaluate
from gptoss_train.evaluation.inference_settings import choose_rope, choose_tokenizer, context_length_warning
from gptoss_train.evaluation.tasks.task_suite import TaskSuite, load_task_registry
from gptoss_train.loading.inference import inference_spec, quantized_dtype
from gptoss_train.loading.sources import open_source_collective
from gptoss_train.model.weights import Weights
from gptoss_train.outputs import check_result_file, write_result_file

logger = logging.getLogger(__name__)

R = TypeVar("R")

_TOKENS_BETWEEN_LOOKS = 32_768  # for each rank
_SECONDS_BETWEEN_LINES = 10


def run_evaluation(config: EvalCommandConfig, machine: Machine, say: ProgressFn) -> dict[str, Any]:
    """Gives the record, which it has also printed and written."""
    peers = machine.mesh.peers

    def shared(work: Callable[[], R]) -> R:
        """Rank 0 goes first, so that whatever has to be downloaded or tokenized is done once."""
        first = peers.run_on_rank0(work)
        return peers.run_on_all_ranks(lambda: work() if first is None else first)

    out = config.out
    if out:
        peers.run_on_rank0(lambda: check_result_file("eval", out))
    catalogue = load_task_registry(config.eval, peers)
    source = open_source_collective(str(config.source), config.data.cache, peers, machine.device)
    rope, seq_len = choose_rope(source, config.yarn_factor), config.seq_len or source.rope.length
    peers.run_on_all_ranks(lambda: _check_lengths(config.eval.retrieval.lengths, seq_len))
    tokenizer = shared(lambda: choose_tokenizer(source, config.tokenizer))
    text = None
    if config.eval.tokens:
        text = peers.run_on_all_ranks(
            lambda: choose_eval_text(source, config.data, config.held_out, config.eval.sources)
        )
    text_name = peers.run_and_broadcast(text.describe) if text else None
    origin = f", from {text_name}" if text else ""
    computed = {"yarn_factor": rope.yarn_factor, "quantize": MXFP4 if quantized_dtype(source) else None}
    say(f"Rows of {seq_len:,} tokens with {describe_model(computed)}{origin}")
    if warning := context_length_warning(source, config.yarn_factor, seq_len):
        logger.warning(warning)
    tasks = TaskSuite(config.eval, catalogue, tokenizer, [seq_len], peers, say) if config.eval.tasks else None
    corpus, label = _open(text, tokenizer, str(config.source), machine, say) if text else (None, TextLabel())
    if label.remarks:
        say(f"This text {label.describe()}.")
    for warning in corpus.held_out_warnings(seq_len, text.names) if text and corpus else ():
        logger.warning(warning)

    described = text_name and text_name + (f", which {label.describe()}" if label.remarks else "")
    where = {"source": config.source, "text": described, "held_out_by_run": label.is_held_out, "seq_len": seq_len}
    found, now_and_then = Evaluation.empty(), _seldom(say)
    weights = _WithProgress(inference_spec(source, device=machine.device), now_and_then)
    with open_for_inference(weights, rope, machine, seq_len) as (forward, layout):
        if text and corpus:
            score = _with_progress(make_scorer(forward, layout, rope, machine.mesh), peers.size, now_and_then)
            found = evaluate(score, corpus, text.names, seq_len, config.eval, rope.original_length)
        record = where | computed | found.to_json()
        if tasks:
            decoder = Decoder(forward, source.config, rope, machine, INFERENCE_TOKENS)
            record |= tasks.run(decoder, seq_len, now_and_then)
    for line in format_eval_lines(record):
        say(line)
    if out:
        peers.run_on_rank0(lambda: write_result_file("eval", out, record))
        say(f"Wrote {out}")
    return record


def _open(
    text: EvalText, tokenizer: Tokenizer, source: str, machine: Machine, say: ProgressFn
) -> tuple[Corpus, TextLabel]:
    peers = machine.mesh.peers
    try:
        corpus, label = text.open_labelled(tokenizer, say, peers, machine.on_gpu)
    except UserError as error:
        advice = shlex.join(["gptoss", "prepare", f"init_from={source}", "data.prepare_all=true"])
        error.args = (str(error).replace(PREPARE_COMMAND_PLACEHOLDER, f"{advice} (with the same data settings)"),)
        raise
    peers.run_on_all_ranks(lambda: _check_tokens(corpus.tokenizer, tokenizer))
    peers.run_on_all_ranks(lambda: corpus.check_has_held_out(text.named_also))
    peers.run_on_all_ranks(lambda: _check_text(sum(corpus.held_out_table(name).tokens for name in corpus.indexes)))
    return corpus, label


def _check_lengths(lengths: list[int], seq_len: int) -> None:
    if max(lengths, default=0) > seq_len:
        raise UserError(f"eval.retrieval.lengths={lengths} goes beyond seq_len={seq_len}. Set seq_len={max(lengths)}.")


def _check_tokens(needed: Tokenizer, known: Tokenizer) -> None:
    if new := needed.ids_to_tokens(range(known.size, needed.size)):
        raise UserError(
            f"That data needs the tokens {', '.join(new[:3])}, which these weights lack. To score conversations, "
            "give weights of a run that has a source of kind chat."
        )


def _check_text(tokens: int) -> None:
    if not tokens:
        raise UserError("No text is held out. Name the files to score, as in data.val_paths=[book.txt].")


def _seldom(say: ProgressFn) -> ProgressFn:
    said = time.monotonic()

    def perhaps_say(text: str) -> None:
        nonlocal said
        if (now := time.monotonic()) - said > _SECONDS_BETWEEN_LINES:
            said = now
            say(text)

    return perhaps_say


class _WithProgress:
    """Weights that say which parameter is being read."""

    def __init__(self, weights: Weights, say: ProgressFn) -> None:
        self.config = weights.config
        self.rope = weights.rope
        self._weights = weights
        self._say = say

    def read(self, name: str, start: int, stop: int) -> Tensor:
        self._say(f"Loading {name}")
        return self._weights.read(name, start, stop)


def _with_progress(score: Scorer, ranks: int, say: ProgressFn) -> Scorer:
    tokens, began = 0, time.monotonic()

    def scored(rows: Sequence[PackedSequence]) -> Scores:
        nonlocal tokens
        seq_len, parts = len(rows[0].tokens), []
        count = ranks * max(1, _TOKENS_BETWEEN_LOOKS // seq_len)
        for start in range(0, len(rows), count):
            parts.append(score(rows[start : start + count]))
            tokens += parts[-1].losses.size
            say(f"{tokens:,} tokens of text and trials so far, at {tokens / (time.monotonic() - began):,.0f} a second")
        return Scores(np.concatenate([part.losses for part in parts]), np.concatenate([part.hits for part in parts]))

    return scored
