"""What a run shows at its end: held-out losses, what became of MXFP4 experts, and a sample."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from torch import Tensor

from gptoss_train.checkpoint.store import Checkpoint
from gptoss_train.config.model import Role
from gptoss_train.convert.drift import changed_fraction, sample_mxfp4_experts
from gptoss_train.evaluation.eval_record import describe_model, format_task_lines, source_losses
from gptoss_train.evaluation.generation import generate
from gptoss_train.kernels.fusion import fusion
from gptoss_train.loading.inference import inference_spec
from gptoss_train.metrics.console import Console
from gptoss_train.metrics.goodput import GoodputTimer
from gptoss_train.model.counts import ModelCounts
from gptoss_train.model.spec import build_model
from gptoss_train.run.journal import Record, logged_evaluations
from gptoss_train.run.scored_texts import group_scores_by_text
from gptoss_train.training.stages import describe_no_extension
from gptoss_train.training.startup import PreparedRun

_LARGEST_TO_SAMPLE = 1_000_000_000  # parameters; the sample is drawn on one rank's CPU
_PROMPT_TOKENS = 24
_MOMENTS = {
    "before": "before {stage}",
    "untrained": "on entering {stage}",
    "during": "at step {step}",
    "end": "after {stage}",
}


def watch_experts(setup: PreparedRun, console: Console) -> list[Tensor] | None:
    """If experts that are about to be trained lie on MXFP4's grid, warn of that, and return a sample of them."""
    if setup.config.init_from is None or Role.EXPERTS in setup.config.freeze:
        return None
    if (sample := sample_mxfp4_experts(setup.weights)) is None:
        return None
    console.warn(
        "The experts begin on MXFP4's grid, and at a low learning rate most are rounded back to where they began. An "
        "MXFP4 export then lacks what they learnt. To train only what survives it, start with 'freeze=[experts]'."
    )
    return sample


def describe_evaluation(record: Record) -> list[str]:
    """Return the lines that a run shows for an evaluation as soon as it is over."""
    lines = []
    if record["tokens"] or record["sources"] or "tasks" not in record:
        by_source = "".join(f"; {name} {loss:.4f}" for name, loss in source_losses(record).items())
        lines.append(f"Held-out loss {_describe_moment(record)}: {_describe_loss(record)}{by_source}")
    return lines + _describe_tasks(record)


def _describe_results(evaluations: list[Record]) -> Iterator[str]:
    """Yield the losses at the stages' starts and ends, each under the text that it is of, and then the tasks."""
    evaluations = [record for record in evaluations if record["moment"] != "during"]
    texts = group_scores_by_text([evaluations])
    for text in texts:
        yield f"Held-out text of {text.name}, {text.scores[0].figures['tokens']:,} tokens"
        for score in text.scores:
            yield f"  Loss {_describe_moment(score.record)}: {_describe_loss(score.figures)}"
    if len(texts) > 1:
        yield "Each source and each row length has its own text, so compare losses within a text."
    for record in evaluations:
        yield from _describe_tasks(record)


def _describe_moment(record: Mapping[str, Any]) -> str:
    moment = _MOMENTS[record["moment"]].format(**record)
    return f"{moment}, at {record['seq_len']:,} tokens with {describe_model(record)}"


def _describe_loss(figures: Mapping[str, Any]) -> str:
    if figures["loss"] is None:
        return "not available"
    if figures["bits_per_byte"] is None:
        return f"{figures['loss']:.4f}"
    return f"{figures['loss']:.4f} ({figures['bits_per_byte']:.3f} bits per byte)"


def _describe_tasks(record: Record) -> list[str]:
    lines = list(format_task_lines(record))
    return [f"Tasks {_describe_moment(record)}", *lines] if lines else []


def summarize(
    setup: PreparedRun,
    checkpoint: Path | None,
    ledger: GoodputTimer,
    console: Console,
    experts_at_start: list[Tensor] | None,
) -> None:
    console.info(f"Summary after {setup.progress.step:,} steps and {setup.progress.tokens:,} tokens")
    for line in _describe_results(logged_evaluations(setup.folder.evaluations)):
        console.info(f"  {line}")
    for stage in setup.stages:
        if note := describe_no_extension(stage, setup):
            console.info(f"  Stage {stage.name} {note}")
    if checkpoint and experts_at_start:
        share = changed_fraction(experts_at_start, Checkpoint(checkpoint))
        console.info(
            f"  The experts began on MXFP4's grid. Rounded to it again, {share:.1%} of their values have changed."
        )
    if setup.progress.skipped:
        console.info(f"  Skipped steps: {setup.progress.skipped}")
    if setup.progress.replaced:
        console.info(f"  Rollbacks: {len(setup.progress.replaced)}")
    console.info(f"  {ledger.describe()}")
    console.info(f"  Checkpoint: {checkpoint}")
    if (
        checkpoint
        and setup.config.run.sample_tokens
        and ModelCounts.of(setup.weights.config).total <= _LARGEST_TO_SAMPLE
    ):
        prompt, continuation = _sample(setup, checkpoint)
        console.info(f"Sample. Prompt: {prompt!r}")
        console.info(prompt + continuation)


@fusion(False)
def _sample(setup: PreparedRun, checkpoint: Path) -> tuple[str, str]:
    """The opening of a held-out document, and how the saved model goes on from it."""
    tokenizer, config = setup.corpus.tokenizer, setup.config
    rows = setup.corpus.held_out_sequences(_PROMPT_TOKENS, 1, setup.corpus.indexes)
    prompt = rows[0].tokens[: rows[0].lengths[0]].tolist() if rows else [tokenizer.separator]
    model = build_model(inference_spec(Checkpoint(checkpoint))).eval()
    tokens = generate(model, prompt, config.run.sample_tokens, 0.8, 0.95, config.seed, tokenizer.size)
    return tokenizer.decode(prompt), tokenizer.decode(list(tokens))
