"""Pictures of retrieval, of the harness's tasks and of RULER."""

import math
from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure, SubFigure
from matplotlib.ticker import MaxNLocator, NullLocator, PercentFormatter

from gptoss_train.evaluation.eval_record import depth_labels, describe_effective_length, task_metrics
from gptoss_train.tools.charts import THOUSANDS, Record, literal

MOST_PANELS = 12


def retrieval_chart(grids: Mapping[str, Record], columns: int = 2) -> Figure:
    """Draw the lift of each grid. Below that go the grids that have a correct trial, or no finite lift to show."""
    lifts = {title: grid for title, grid in grids.items() if grid["lift"]["mean"] is not None}
    shown = {title: grid for title, grid in grids.items() if title not in lifts or np.any(grid["correct"])}
    columns = min(columns, len(shown))
    width = 1.3 + 0.7 * max(4, *(len(grid["lengths"]) for grid in grids.values()))
    height = 1.3 + 0.4 * max(4, *(len(grid["depths"]) - 1 for grid in grids.values()))
    heights = [4.2] * bool(lifts) + [height * math.ceil(len(shown) / max(columns, 1))] * bool(shown)
    figure = Figure((max(width * columns + 1, 9 * bool(lifts)), sum(heights)), layout="constrained")
    parts = figure.subfigures(len(heights), squeeze=False, height_ratios=heights)[:, 0]
    if lifts:
        _draw_lifts(parts[0], lifts, any_correct=bool(shown))
    if shown:
        _draw_grids(parts[-1], shown, columns)
    return figure


def _draw_lifts(figure: SubFigure, grids: Mapping[str, Record], any_correct: bool) -> None:
    axes = figure.subplots()
    axes.axhline(0, color="gray", linewidth=1)
    for number, (title, grid) in enumerate(grids.items()):
        means = np.array([lift["mean"] for lift in grid["lift_by_length"]], float)
        spreads = [np.ptp(lift["interval"] or [0]) / 2 for lift in grid["lift_by_length"]]
        beside = np.multiply(grid["lengths"], 2 ** (0.04 * (number - (len(grids) - 1) / 2)))
        axes.errorbar(beside, means, spreads, marker="o", markersize=4, capsize=3, label=literal(title))
    _by_length(axes, sorted({length for grid in grids.values() for length in grid["lengths"]}))
    axes.set(ylabel="lift of the answer's log-probability (nats)")
    note = "" if any_correct else "\nNo trial is answered correctly yet"
    axes.set_title(f"How much the hidden fact helps, with 95% intervals{note}", fontsize=10)
    axes.legend(loc="center left", bbox_to_anchor=(1, 0.5), frameon=False, fontsize=9)


def _draw_grids(figure: SubFigure, grids: Mapping[str, Record], columns: int) -> None:
    rows = math.ceil(len(grids) / columns)
    for number, (title, grid) in enumerate(grids.items(), 1):
        axes = figure.add_subplot(rows, columns, number)
        correct, trials = np.array(grid["correct"]).T, np.array(grid["trials"]).T
        image = axes.imshow(correct / trials, cmap="viridis", vmin=0, vmax=1, aspect="auto")
        for (band, length), count in np.ndenumerate(trials):
            found = correct[band, length]
            color = "black" if found / count > 0.6 else "white"
            axes.text(length, band, f"{found}/{count}", ha="center", va="center", color=color, fontsize=9)
        axes.set_xticks(range(len(grid["lengths"])), [f"{length:,}" for length in grid["lengths"]], fontsize=9)
        bands = depth_labels(grid["depths"])
        axes.set_yticks(range(len(bands)), bands, fontsize=9)
        axes.set(xlabel="length in tokens", ylabel="depth")
        axes.set_title(f"{literal(title)}\nchance: 1 in {1 / grid['chance']:,.0f}", fontsize=10)
    figure.colorbar(image, ax=figure.axes, format=PercentFormatter(1), label="correct", aspect=20 * rows)


def task_chart(records: Sequence[Record]) -> Figure:
    """A panel for each task's metric, over the steps, with its standard error. Of many, the first are shown."""
    metrics = [task_metrics(record) for record in records]
    keys = list(dict.fromkeys(key for each in metrics for key in each))
    columns = min(3, len(keys))
    rows = math.ceil(min(len(keys), MOST_PANELS) / columns)
    figure = Figure((1 + 3.2 * columns, 0.4 + 2.6 * rows), layout="constrained")
    for number, key in enumerate(keys[:MOST_PANELS], 1):
        axes = figure.add_subplot(rows, columns, number)
        curves: dict[str | None, list[tuple[float | None, ...]]] = {}  # no line joins two sets of prompts
        for record, each in zip(records, metrics, strict=True):
            if key in each:
                text_id = record["task_texts"][key[0]]["text_id"]
                curves.setdefault(text_id, []).append((record.get("step", 0), *each[key]))
        for points in curves.values():
            steps, values, errors = np.array(points, float).T
            axes.errorbar(steps, values, np.nan_to_num(errors), marker="o", markersize=4, capsize=3)
        axes.set_title(literal("\n".join(key)), fontsize=10)
        axes.annotate(f"{values[-1]:.4g}", (steps[-1], values[-1]), (-6, 6), textcoords="offset points", ha="right")
        axes.grid(alpha=0.3)
        if "step" in records[0]:
            axes.xaxis.set(major_locator=MaxNLocator(4, integer=True, min_n_ticks=1), major_formatter=THOUSANDS)
            axes.set_xlabel("step")
        else:
            axes.set_xticks([])
    if len(keys) > MOST_PANELS:
        figure.suptitle(f"The first {MOST_PANELS} of {len(keys)} metrics", fontsize=10)
    return figure


def ruler_chart(rulers: Mapping[str, Record]) -> Figure:
    """The mean of each evaluation, under its label, and the tasks of the last."""
    figure = Figure((9, 4.5), layout="constrained")
    axes = figure.subplots()
    last = list(rulers.values())[-1]
    for (task, scores), marker in zip(last["scores"].items(), "sv^<>DpP*Xhd8", strict=False):
        axes.plot(last["lengths"], np.array(scores, float), marker=marker, markersize=4, linewidth=1, label=task)
    for number, (label, ruler) in enumerate(rulers.items(), 1):
        color, means = str(0.8 * (1 - number / len(rulers))), np.array(ruler["mean"], float)
        axes.plot(ruler["lengths"], means, "o-", color=color, linewidth=2.5, label=literal(f"mean, {label}"))
    axes.axhline(last["threshold"], color="gray", linestyle="--", linewidth=1, label="threshold")
    _by_length(axes, sorted({length for ruler in rulers.values() for length in ruler["lengths"]}))
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.set(ylabel="RULER score", ylim=(-0.03, 1.03))
    axes.set_title(describe_effective_length(last), fontsize=10)
    figure.legend(loc="outside right center", frameon=False, fontsize=9)
    return figure


def _by_length(axes: Axes, lengths: Sequence[int]) -> None:
    axes.set_xscale("log", base=2)
    axes.set_xticks(lengths, [f"{length:,}" for length in lengths])
    axes.xaxis.set_minor_locator(NullLocator())
    axes.set(xlabel="length in tokens", xlim=(lengths[0] / 1.3, lengths[-1] * 1.3))
    axes.grid(alpha=0.3)
