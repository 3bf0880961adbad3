"""`gptoss eval`: load weights, score held-out text, run the tasks of lm-evaluation-harness, and report the results.

Every rank runs this module. The output file, the tasks, the lengths, the tokenizer and the text are all validated
before the weights are loaded, so that a mistake costs little time.

Two things are called a source here. `source` is where the weights come from, and a data source is a named corpus under
`data`. The text of the *pooled* data sources is scored together, as one text.
"""

import shlex
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import Tensor

from gptoss_train.config.commands import EvalCommandConfig
from gptoss_train.config.data import TokenizerConfig
from gptoss_train.config.evaluation import EvalSuiteConfig
from gptoss_train.config.model import MXFP4, RopeScaling
from gptoss_train.data.cache import ProgressFn
from gptoss_train.data.corpus import Corpus
from gptoss_train.data.preparation.workload import PREPARE_COMMAND_PLACEHOLDER
from gptoss_train.data.sequence import PackedSequence
from gptoss_train.data.tokenizer.core import Tokenizer
from gptoss_train.distributed.peers import Peers
from gptoss_train.engine.inference import INFERENCE_TOKENS, Decoder, Scorer, Scores, make_scorer, open_for_inference
from gptoss_train.engine.machine import Machine
from gptoss_train.errors import UserError
from gptoss_train.evaluation.eval_record import describe_model, format_eval_lines
from gptoss_train.evaluation.eval_text import EvalText, TextLabel, choose_eval_text
from gptoss_train.evaluation.evaluator import Evaluation, evaluate
from gptoss_train.evaluation.inference_settings import choose_rope, choose_tokenizer, context_length_warning
from gptoss_train.evaluation.tasks.task_suite import TaskSuite, load_task_registry
from gptoss_train.files import check_result_file, write_result_file
from gptoss_train.loading.inference import inference_spec, quantized_dtype
from gptoss_train.loading.sources import ModelSource, open_source_collective
from gptoss_train.model.packing import pack_stored
from gptoss_train.model.spec import ModelSpec, Transform
from gptoss_train.terminal import get_logger, throttle

logger = get_logger(__name__)

_TOKENS_BETWEEN_PROGRESS_UPDATES = 32_768  # for each rank


def run_evaluation(
    config: EvalCommandConfig,
    machine: Machine,
    info: ProgressFn,
) -> dict[str, Any]:
    """Evaluate the weights at `config.source`, print the results, and write them to `config.out`. Collective.

    `info` prints a line of progress or of results.

    Returns:
        The JSON record of the results, whose keys are listed in eval_record.py.
    """
    peers = machine.mesh.peers
    out = config.out
    if out:
        peers.run_on_rank0(lambda: check_result_file("eval", out))

    inputs = _open_inputs(config, machine, info)
    record = {
        "source": config.source,
        "text": inputs.text_name,
        "held_out_by_run": inputs.is_held_out,
        "seq_len": inputs.seq_len,
        **_model_settings(inputs.source, inputs.rope),
        **_run_model(inputs, config.eval, machine, throttle(info)),
    }

    for line in format_eval_lines(record):
        info(line)
    if out:
        peers.run_on_rank0(lambda: write_result_file("eval", out, record))
        info(f"Wrote {out}")
    return record


@dataclass
class _EvalInputs:
    """All that an evaluation needs, opened and checked. The weights' tensors have not been read yet.

    Attributes:
        source: The weights.
        rope: The RoPE scaling to run them with.
        seq_len: The length of the sequences, and the context of the tasks.
        tasks: The harness's tasks, if `eval.tasks` names any.
        corpus: The held-out text, unless `eval.tokens` is 0.
        pooled_sources: The sources of `corpus` that are scored together.
        text_name: Where that text comes from, with any caveats, such as that it was trained on.
        is_held_out: Whether the run that trained the weights held out all of that text. None if that is not known.
    """

    source: ModelSource
    rope: RopeScaling
    seq_len: int
    tasks: TaskSuite | None = None
    corpus: Corpus | None = None
    pooled_sources: Sequence[str] = ()
    text_name: str | None = None
    is_held_out: bool | None = None


def _open_inputs(config: EvalCommandConfig, machine: Machine, info: ProgressFn) -> _EvalInputs:
    """Open the weights, the tasks and the text, and make the cheapest checks first. Collective."""
    peers = machine.mesh.peers
    task_registry = load_task_registry(config.eval, peers)

    source = open_source_collective(str(config.source), config.data.cache, peers, machine.device)
    rope = choose_rope(source, config.yarn_factor)
    seq_len = config.seq_len or source.rope.length
    peers.run_on_all_ranks(lambda: _check_retrieval_lengths(config.eval.retrieval.lengths, seq_len))
    tokenizer = _choose_tokenizer_collective(source, config.tokenizer, peers)
    inputs = _EvalInputs(source, rope, seq_len)

    def choose_text() -> EvalText:
        return choose_eval_text(
            source,
            data_config=config.data,
            held_out_names=config.held_out,
            extra_names=config.eval.sources,
        )

    text = None
    heading = f"Sequences of {seq_len:,} tokens with {describe_model(_model_settings(source, rope))}"
    if config.eval.tokens:
        text = peers.run_on_all_ranks(choose_text)
        inputs.text_name = peers.run_and_broadcast(text.describe)
        heading += f", from {inputs.text_name}"
    info(heading)
    length_warning = context_length_warning(source, config.yarn_factor, seq_len)
    if length_warning:
        logger.warning(length_warning)

    # The tasks are checked before the text is opened, since tokenizing that may take long.
    if config.eval.tasks:
        inputs.tasks = TaskSuite(
            config=config.eval,
            registry=task_registry,
            tokenizer=tokenizer,
            seq_lens=[seq_len],
            peers=peers,
            info=info,
        )
    if text is None:
        return inputs

    inputs.corpus, label = _open_text(
        text=text,
        tokenizer=tokenizer,
        source_name=str(config.source),
        machine=machine,
        info=info,
    )
    inputs.pooled_sources = text.pooled_sources
    inputs.is_held_out = label.is_held_out
    if label.remarks:
        info(f"This text {label.describe()}.")
        inputs.text_name = f"{inputs.text_name}, which {label.describe()}"
    for warning in inputs.corpus.held_out_warnings(seq_len, text.pooled_sources):
        logger.warning(warning)
    return inputs


def _model_settings(source: ModelSource, rope: RopeScaling) -> dict[str, Any]:
    """Return the keys of the record that say how the model computes."""
    return {
        "yarn_factor": rope.yarn_factor,
        "quantize": MXFP4 if quantized_dtype(source) else None,
    }


def _run_model(
    inputs: _EvalInputs,
    config: EvalSuiteConfig,
    machine: Machine,
    progress: ProgressFn,
) -> dict[str, Any]:
    """Load the weights, score the text, and run the tasks. Collective.

    Returns:
        The part of the record that holds the results.
    """
    spec = inference_spec(inputs.source, device=machine.device).with_rope(inputs.rope)
    spec = pack_stored(spec, frozen_only=False)
    spec_with_progress = spec.with_transforms(_ReportLoadProgress(progress))
    with open_for_inference(spec_with_progress, inputs.rope, machine, inputs.seq_len) as (forward, layout):
        evaluation = Evaluation.empty()
        if inputs.corpus is not None:
            scorer = make_scorer(forward, layout, spec, machine.mesh)
            evaluation = evaluate(
                score=_ScorerWithProgress(scorer, machine.mesh.size, progress),
                corpus=inputs.corpus,
                source_names=inputs.pooled_sources,
                seq_len=inputs.seq_len,
                config=config,
                pretrained_len=inputs.rope.original_length,
            )
        results = evaluation.to_json()

        if inputs.tasks is not None:
            decoder = Decoder(forward, spec, machine, INFERENCE_TOKENS)
            results |= inputs.tasks.run(decoder, inputs.seq_len, progress)
    return results


def _check_retrieval_lengths(lengths: list[int], seq_len: int) -> None:
    """Refuse a length of the needle or passkey test that is longer than a sequence."""
    if max(lengths, default=0) > seq_len:
        raise UserError(f"eval.retrieval.lengths={lengths} goes beyond seq_len={seq_len}. Set seq_len={max(lengths)}.")


def _choose_tokenizer_collective(
    source: ModelSource,
    config: TokenizerConfig,
    peers: Peers,
) -> Tokenizer:
    """Load the tokenizer on all ranks. Rank 0 goes first, so that a download happens once. Collective."""
    on_rank0 = peers.run_on_rank0(lambda: choose_tokenizer(source, config))

    def load_on_other_ranks() -> Tokenizer:
        return choose_tokenizer(source, config) if on_rank0 is None else on_rank0

    return peers.run_on_all_ranks(load_on_other_ranks)


def _open_text(
    text: EvalText,
    tokenizer: Tokenizer,
    source_name: str,
    machine: Machine,
    info: ProgressFn,
) -> tuple[Corpus, TextLabel]:
    """Open the text on all ranks, and refuse it if it is empty or has tokens that the model lacks. Collective."""
    peers = machine.mesh.peers
    try:
        corpus, label = text.open_collective(tokenizer, info, peers, machine.on_gpu)
    except UserError as error:
        # The data pipeline may advise tokenizing ahead of time, and leaves the command for its caller to fill in.
        command = shlex.join(["gptoss", "prepare", f"init_from={source_name}", "data.prepare_all=true"])
        advice = f"{command} (with the same data settings)"
        message = str(error).replace(PREPARE_COMMAND_PLACEHOLDER, advice)
        error.args = (message,)
        raise

    peers.run_on_all_ranks(lambda: _check_no_added_tokens(corpus.tokenizer, tokenizer))
    peers.run_on_all_ranks(lambda: corpus.check_has_held_out(text.required_extra_sources))
    peers.run_on_all_ranks(lambda: _check_not_empty(corpus))
    return corpus, label


def _check_no_added_tokens(data_tokenizer: Tokenizer, model_tokenizer: Tokenizer) -> None:
    """Refuse data whose preparation added tokens, such as a chat template's, that the weights do not have."""
    added_tokens = data_tokenizer.ids_to_tokens(range(model_tokenizer.size, data_tokenizer.size))
    if added_tokens:
        raise UserError(
            f"That data needs the tokens {', '.join(added_tokens[:3])}, which these weights lack. To score "
            "conversations, give weights of a run that has a source of kind chat."
        )


def _check_not_empty(corpus: Corpus) -> None:
    """Refuse sources that together hold out no token."""
    tokens = sum(corpus.held_out_table(name).tokens for name in corpus.indexes)
    if not tokens:
        raise UserError("No text is held out. Name the files to score, as in data.val_paths=[book.txt].")


@dataclass(frozen=True)
class _ReportLoadProgress(Transform):
    """A wrapper around the weights that changes no value, and reports which parameter is being loaded."""

    progress: ProgressFn

    def read(
        self,
        inner: ModelSpec,
        name: str,
        start: int,
        stop: int,
        kind: str | None,
    ) -> Tensor:
        self.progress(f"Loading {name}")
        return inner.read(name, start, stop, kind)


class _ScorerWithProgress:
    """A scorer that takes its sequences a few at a time, and reports its speed in between."""

    def __init__(self, score: Scorer, world_size: int, progress: ProgressFn) -> None:
        self._score = score
        self._world_size = world_size
        self._progress = progress
        self._tokens = 0
        self._start_time = time.monotonic()

    def __call__(self, sequences: Sequence[PackedSequence]) -> Scores:
        seq_len = len(sequences[0].tokens)
        part_size = self._world_size * max(1, _TOKENS_BETWEEN_PROGRESS_UPDATES // seq_len)
        parts = []
        for start in range(0, len(sequences), part_size):
            part = self._score(sequences[start : start + part_size])
            parts.append(part)
            self._tokens += part.losses.size
            speed = self._tokens / (time.monotonic() - self._start_time)
            self._progress(f"{self._tokens:,} tokens of text and trials so far, at {speed:,.0f} a second")
        return Scores(
            losses=np.concatenate([part.losses for part in parts]),
            hits=np.concatenate([part.hits for part in parts]),
        )
