"""Reading metrics out of an evaluation's JSON record, and formatting the record for a terminal.

A *record* is the dict that `gptoss eval out=FILE` writes, and that a run appends to evaluations.jsonl. Most of it comes
from `Evaluation.to_json` and `TaskSuite.run`. Its main keys are:

- `loss`, `bits_per_byte`, `tokens`, `bytes`, `text_id`: the loss on the held-out text of all *pooled* data sources
  together, the size of that text, and its digest.
- `sources`: the same five keys for each data source by itself.
- `loss_by_position`, `distant_context`, `retrieval`: how the model uses its context.
- `tasks`, `task_texts`, `task_errors`, `ruler`: the results of lm-evaluation-harness (*the harness*). They are there
  only if tasks were run.
- `yarn_factor`, `quantize`: the RoPE scaling and the quantization that the model ran with.

This module imports no torch, so that the plots and `gptoss compare` can use it.
"""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from gptoss_train.evaluation.tasks import ruler

EvalRecord = Mapping[str, Any]


def source_losses(record: EvalRecord) -> dict[str, float]:
    """Return the loss of each data source, or an empty dict if that would only repeat the overall loss."""
    losses = {}
    for name, figures in record["sources"].items():
        if figures["loss"] is not None:
            losses[name] = figures["loss"]
    if list(losses.values()) == [record["loss"]]:
        return {}
    return losses


def task_metrics(record: EvalRecord) -> dict[tuple[str, str], tuple[float | None, float | None]]:
    """Return the value and the standard error of each of the harness's metrics.

    RULER's tasks are left out, since they have a table of their own.

    Returns:
        A dict such as {("arc_easy", "acc"): (0.41, 0.01)}. A number that the harness did not give is None.
    """
    ruler_scores = (record.get("ruler") or {}).get("scores", {})
    metrics = {}
    for task, figures in record.get("tasks", {}).items():
        if task in ruler_scores:
            continue
        for key, value in figures.items():
            # The harness's keys join a metric and the filter that post-processed the answers, as in "acc,none".
            metric, _, filter_name = key.partition(",")
            if not filter_name or metric.endswith("_stderr"):
                continue
            label = metric if filter_name == "none" else key
            standard_error = figures.get(f"{metric}_stderr,{filter_name}")
            metrics[task, label] = value, standard_error
    return metrics


def describe_rope(yarn_factor: float) -> str:
    """Name a RoPE scaling, as in "YaRN x32"."""
    return "plain RoPE" if yarn_factor == 1 else f"YaRN x{yarn_factor:g}"


def describe_model(record: EvalRecord) -> str:
    """Name the RoPE scaling and the quantization that the model was evaluated with."""
    text = describe_rope(record["yarn_factor"])
    if record.get("quantize"):
        text += " and MXFP4 experts"
    return text


def depth_labels(edges: list[float]) -> list[str]:
    """Return a label such as "20-40%" for each depth band of a retrieval grid."""
    percentages = [f"{edge * 100:.0f}" for edge in edges]
    return [f"{low}-{high}%" for low, high in itertools.pairwise(percentages)]


def describe_effective_length(summary: Mapping[str, Any]) -> str:
    """Say up to which length a model passes RULER. `summary` is the record's entry `ruler`."""
    lengths = summary["lengths"]
    means = summary["mean"]
    effective_length = summary["effective_length"]

    # The effective length is exact only if the next length was measured and fell short. Otherwise it is a lower bound.
    next_index = lengths.index(effective_length) + 1 if effective_length else 0
    next_length_was_measured = next_index < len(means) and means[next_index] is not None
    if effective_length and next_length_was_measured:
        length_text = f"{effective_length:,}"
    elif effective_length:
        length_text = f"{effective_length:,} or more"
    elif next_length_was_measured:
        length_text = f"under {lengths[0]:,}"
    else:
        length_text = "unknown"

    threshold = 100 * summary["threshold"]
    tasks_run = len(summary["scores"])
    all_tasks = len(ruler.TASKS)
    return f"Effective length: {length_text} (threshold: {threshold:g}; tasks run: {tasks_run} of {all_tasks})"


def format_eval_lines(record: EvalRecord) -> Iterator[str]:
    """Yield the lines that `gptoss eval` prints for a record.

    The results on held-out text are left out only if there are none and tasks were run instead.
    """
    if record["tokens"] or "tasks" not in record:
        yield from _format_loss_lines(record)
        yield _format_distant_context(record["distant_context"])
        for task, grid in record["retrieval"].items():
            yield from _format_retrieval_lines(task, grid)

    task_lines = list(format_task_lines(record))
    if task_lines:
        yield "Tasks"
        yield from task_lines


def format_task_lines(record: EvalRecord) -> Iterator[str]:
    """Yield a line for each task's metric, one for each task with truncated requests, and RULER's table."""
    metrics = task_metrics(record)
    task_width = max((len(task) for task, _ in metrics), default=0)
    metric_width = max((len(metric) for _, metric in metrics), default=0)
    for (task, metric), (value, standard_error) in metrics.items():
        label = f"{task.ljust(task_width)}  {metric.ljust(metric_width)}"
        line = f"  {label}  {_format_figure(value)}"
        if standard_error:
            line += f" +- {standard_error:.4f}"
        yield line

    for task, text in record.get("task_texts", {}).items():
        num_cut = text["cut"]
        if num_cut:
            yield f"  {task}: {num_cut:,} of {text['requests']:,} requests were cut to fit the context"

    if record.get("ruler"):
        yield from _format_ruler_lines(record["ruler"])


def _format_ruler_lines(summary: Mapping[str, Any]) -> Iterator[str]:
    """Yield RULER's table, with a row for each task and a column for each length, and then the effective length."""
    header = "".join(f"{length:>9,}" for length in summary["lengths"])
    yield f"  {'RULER, in percent':<18}{header}"

    rows = summary["scores"] | {"mean": summary["mean"]}
    for task, scores in rows.items():
        row = ""
        for score in scores:
            cell = "failed" if score is None else f"{100 * score:.1f}"
            row += cell.rjust(9)
        yield f"  {task:<18}{row}"
    yield f"  {describe_effective_length(summary)}"


def _format_loss_lines(record: EvalRecord) -> Iterator[str]:
    """Yield the pooled loss, the loss of each source, and the loss by position."""
    yield f"Loss {_format_loss(record)}"
    for name in source_losses(record):
        yield f"  {name}: loss {_format_loss(record['sources'][name])}"

    yield "Loss by position in the document, or in the sequence that cuts it"
    for band in record["loss_by_position"]:
        positions = f"{band['start']:>9,} to {band['stop']:>9,}"
        loss = _format_figure(band["loss"])
        yield f"  {positions}  {loss}  ({band['tokens']:,} tokens)"


def _format_distant_context(distant: Mapping[str, Any] | None) -> str:
    """Format the gain from distant context, with the two losses that it is the difference of."""
    if not distant:
        return "Gain from distant context: no document is long enough"
    gain = _format_estimate(distant["gain"], distant["interval"])
    long_loss = _format_figure(distant["long_loss"])
    short_loss = _format_figure(distant["short_loss"])
    return (
        f"Gain from context beyond {distant['short_length']:,} tokens: {gain} "
        f"(loss {long_loss} with it and {short_loss} without, on {distant['tokens']:,} tokens)"
    )


def _format_retrieval_lines(task: str, grid: Mapping[str, Any]) -> Iterator[str]:
    """Yield one task's table, with a row for each length and a column for each depth band."""
    yield f"Retrieval: {task}, by length and depth (a guess in the right form: 1 in {1 / grid['chance']:,.0f})"
    labels = depth_labels(grid["depths"])
    header = "".join(label.rjust(10) for label in labels)
    yield f"  {'':>9}{header}  lift, in nats"

    for index, length in enumerate(grid["lengths"]):
        correct_by_band = grid["correct"][index]
        trials_by_band = grid["trials"][index]
        cells = ""
        for correct, trials in zip(correct_by_band, trials_by_band, strict=True):
            cells += f"{correct}/{trials}".rjust(10)
        lift = _format_lift(grid["lift_by_length"][index])
        yield f"  {length:>9,}{cells}  {lift}"

    overall = _format_lift(grid["lift"])
    yield f"  The fact lifts its answer's log-probability by {overall}. Intervals are at 95%."


def _format_lift(lift: Mapping[str, Any]) -> str:
    """Format how much a hidden fact raises its answer's log-probability, in nats."""
    return _format_estimate(lift["mean"], lift["interval"])


def _format_loss(figures: Mapping[str, Any]) -> str:
    """Format a loss, with its bits per byte if those are known, and its number of tokens."""
    text = _format_figure(figures["loss"])
    if figures["bits_per_byte"] is not None:
        text += f", {figures['bits_per_byte']:.4f} bits per byte"
    return f"{text}, over {figures['tokens']:,} tokens"


def _format_estimate(value: float | None, interval: Sequence[float] | None) -> str:
    """Format a value with half the width of its confidence interval, if it has one."""
    if not interval:
        return _format_figure(value)
    low, high = interval
    return f"{_format_figure(value)} +- {(high - low) / 2:.4f}"


def _format_figure(value: float | None) -> str:
    """Format a number from a record, where None stands for NaN or infinity."""
    return "not finite" if value is None else f"{value:.4f}"
