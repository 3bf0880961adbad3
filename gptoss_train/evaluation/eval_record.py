"""An evaluation's JSON record, as text for a terminal."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from gptoss_train.evaluation.tasks.ruler import TASKS


def describe_rope(yarn_factor: float) -> str:
    return "plain RoPE" if yarn_factor == 1 else f"YaRN x{yarn_factor:g}"


def describe_model(record: Mapping[str, Any]) -> str:
    """How the model computed in an evaluation."""
    return describe_rope(record["yarn_factor"]) + " and MXFP4 experts" * bool(record.get("quantize"))


def depth_labels(edges: list[float]) -> list[str]:
    return [f"{low * 100:.0f}-{high:.0%}" for low, high in itertools.pairwise(edges)]


def source_losses(record: Mapping[str, Any]) -> dict[str, float]:
    """Empty where the record's own loss says it all."""
    sources = record["sources"]
    losses = {name: each["loss"] for name, each in sources.items() if each["loss"] is not None}
    return {} if list(losses.values()) == [record["loss"]] else losses


def task_metrics(record: Mapping[str, Any]) -> dict[tuple[str, str], tuple[float | None, float | None]]:
    """By task and metric, the value and its standard error. RULER's are left to its own table."""
    found, of_ruler = {}, (record.get("ruler") or {}).get("scores", {})
    for task, figures in record.get("tasks", {}).items():
        for key, value in figures.items():
            metric, _, applied = key.partition(",")
            if applied and not metric.endswith("_stderr") and task not in of_ruler:
                found[task, metric if applied == "none" else key] = value, figures.get(f"{metric}_stderr,{applied}")
    return found


def format_task_lines(record: Mapping[str, Any]) -> Iterator[str]:
    metrics = task_metrics(record)
    tasks, names = (max((len(key[at]) for key in metrics), default=0) for at in (0, 1))
    for (task, metric), (value, error) in metrics.items():
        yield f"  {task:<{tasks}}  {metric:<{names}}  {_figure(value)}" + (f" +- {error:.4f}" if error else "")
    for task, text in record.get("task_texts", {}).items():
        if text["cut"]:
            yield f"  {task}: {text['cut']:,} of {text['requests']:,} requests were cut to fit the context"
    if not (ruler := record.get("ruler")):
        return
    yield f"  {'RULER, in percent':<18}" + "".join(f"{length:>9,}" for length in ruler["lengths"])
    for task, scores in (ruler["scores"] | {"mean": ruler["mean"]}).items():
        yield f"  {task:<18}" + "".join(f"{'failed':>9}" if each is None else f"{100 * each:>9.1f}" for each in scores)
    yield f"  {describe_effective_length(ruler)}"


def describe_effective_length(ruler: Mapping[str, Any]) -> str:
    length, lengths, count = ruler["effective_length"], ruler["lengths"], len(ruler["scores"])
    next_mean = [*ruler["mean"], None][lengths.index(length) + 1 if length else 0]
    if next_mean is None:
        reach = f"{length:,} or more" if length else "unknown"
    else:
        reach = f"{length:,}" if length else f"under {lengths[0]:,}"
    return f"Effective length: {reach}, for a mean above {100 * ruler['threshold']:g} on {count} of {len(TASKS)} tasks"


def format_eval_lines(record: Mapping[str, Any]) -> Iterator[str]:
    if record["tokens"] or "tasks" not in record:
        yield from _held_out_lines(record)
    if tasks := list(format_task_lines(record)):
        yield from ("Tasks", *tasks)


def _held_out_lines(record: Mapping[str, Any]) -> Iterator[str]:
    yield f"Loss {_describe_loss(record)}"
    for name in source_losses(record):
        yield f"  {name}: loss {_describe_loss(record['sources'][name])}"
    yield "Loss by position in the document, or in the row that cuts it"
    for band in record["loss_by_position"]:
        yield f"  {band['start']:>9,} to {band['stop']:>9,}  {_figure(band['loss'])}  ({band['tokens']:,} tokens)"
    if distant := record["distant_context"]:
        gain = _estimate(distant["gain"], distant["interval"])
        yield (
            f"Gain from context beyond {distant['short_length']:,} tokens: {gain} "
            f"(loss {_figure(distant['long_loss'])} with it and {_figure(distant['short_loss'])} without, "
            f"on {distant['tokens']:,} tokens)"
        )
    else:
        yield "Gain from distant context: no document is long enough"
    for task, grid in record["retrieval"].items():
        yield f"Retrieval: {task}, by length and depth (a guess in the right form: 1 in {1 / grid['chance']:,.0f})"
        yield " " * 11 + "".join(f"{label:>10}" for label in depth_labels(grid["depths"])) + "  lift, in nats"
        rows = zip(grid["lengths"], grid["correct"], grid["trials"], grid["lift_by_length"], strict=True)
        for length, correct, trials, lift in rows:
            cells = "".join(f"{f'{found}/{count}':>10}" for found, count in zip(correct, trials, strict=True))
            yield f"  {length:>9,}{cells}  {_estimate(lift['mean'], lift['interval'])}"
        overall = _estimate(grid["lift"]["mean"], grid["lift"]["interval"])
        yield f"  The fact lifts its answer's log-probability by {overall}. Intervals are at 95%."


def _describe_loss(figures: Mapping[str, Any]) -> str:
    bits = "" if figures["bits_per_byte"] is None else f", {figures['bits_per_byte']:.4f} bits per byte"
    return f"{_figure(figures['loss'])}{bits}, over {figures['tokens']:,} tokens"


def _estimate(value: float | None, interval: Sequence[float] | None) -> str:
    return _figure(value) + (f" +- {(interval[1] - interval[0]) / 2:.4f}" if interval else "")


def _figure(value: float | None) -> str:
    return "not finite" if value is None else f"{value:.4f}"
