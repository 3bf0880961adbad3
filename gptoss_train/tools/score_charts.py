"""The figures of an evaluation's scores: retrieval, the tasks of lm-evaluation-harness, and RULER.

A retrieval grid counts the correct trials by context length and by the depth at which a fact was hidden. Its "lift" is
how much that fact raises the log-probability of the answer, which shows progress before any trial is correct.
"""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure, SubFigure
from matplotlib.image import AxesImage
from matplotlib.ticker import MaxNLocator, NullLocator, PercentFormatter

from gptoss_train.evaluation.eval_record import depth_labels, describe_effective_length, task_metrics
from gptoss_train.run.scored_texts import RecordView
from gptoss_train.tools.charts import THOUSANDS_FORMATTER, escape_math, new_figure, read_column

MAX_TASK_PANELS = 12

# The size of the panel of lifts, in inches.
_LIFT_WIDTH = 9
_LIFT_HEIGHT = 4.2

# A heat map gets room for at least this many cells each way, or its title would not fit.
_MIN_HEAT_MAP_CELLS = 4

_RULER_TASK_MARKERS = "sv^<>DpP*Xhd8"


class _TaskPoint(NamedTuple):
    """One metric of one task in one evaluation."""

    step: int
    value: float | None
    standard_error: float | None


# The points of one metric, by the digest of their prompts. Scores on different prompts get separate curves.
_Curves = dict[str | None, list[_TaskPoint]]


def retrieval_chart(grids: Mapping[str, RecordView], columns: int = 2) -> Figure:
    """Draw the lift of each retrieval grid, under its title.

    Below that goes a heat map for each grid that has a correct trial, or that has no finite lift to show.
    """
    with_lift = {}
    heat_maps = {}
    for title, grid in grids.items():
        has_lift = grid["lift"]["mean"] is not None
        if has_lift:
            with_lift[title] = grid
        if not has_lift or np.any(grid["correct"]):
            heat_maps[title] = grid
    columns = min(columns, len(heat_maps))
    map_width, map_height = _heat_map_inches(grids)

    width = map_width * columns + 1
    heights = []
    if with_lift:
        width = max(width, _LIFT_WIDTH)
        heights.append(_LIFT_HEIGHT)
    if heat_maps:
        rows = math.ceil(len(heat_maps) / columns)
        heights.append(map_height * rows)

    figure = new_figure(width, height=sum(heights))
    subfigures = figure.subfigures(len(heights), squeeze=False, height_ratios=heights)[:, 0]
    if with_lift:
        _draw_lifts(subfigures[0], with_lift, any_correct=bool(heat_maps))
    if heat_maps:
        _draw_heat_maps(subfigures[-1], heat_maps, columns)
    return figure


def _heat_map_inches(grids: Mapping[str, RecordView]) -> tuple[float, float]:
    """Return a width and a height in which the heat map of any of the grids fits."""
    columns = _MIN_HEAT_MAP_CELLS
    rows = _MIN_HEAT_MAP_CELLS
    for grid in grids.values():
        bands = len(grid["depths"]) - 1  # `depths` holds the edges of the bands.
        columns = max(columns, len(grid["lengths"]))
        rows = max(rows, bands)
    width = 1.3 + 0.7 * columns
    height = 1.3 + 0.4 * rows
    return width, height


def _draw_lifts(figure: SubFigure, grids: Mapping[str, RecordView], any_correct: bool) -> None:
    """Draw a curve of the lift by length for each grid. The title says if no trial is correct."""
    axes = figure.subplots()
    axes.axhline(0, color="gray", linewidth=1)
    middle = (len(grids) - 1) / 2
    for index, (title, grid) in enumerate(grids.items()):
        lifts = grid["lift_by_length"]
        means = read_column(lifts, "mean")
        half_intervals = [_half_width(lift["interval"]) for lift in lifts]
        # Each curve is shifted a little along the logarithmic axis, so that the error bars do not overlap.
        shift = 2 ** (0.04 * (index - middle))
        axes.errorbar(
            np.multiply(grid["lengths"], shift),
            means,
            half_intervals,
            marker="o",
            markersize=4,
            capsize=3,
            label=escape_math(title),
        )

    _set_length_axis(axes, grids)
    axes.set(ylabel="lift of the answer's log-probability (nats)")
    note = "" if any_correct else "\nNo trial is answered correctly yet"
    axes.set_title(f"How much the hidden fact helps, with 95% intervals{note}", fontsize=10)
    axes.legend(
        loc="center left",
        bbox_to_anchor=(1, 0.5),
        frameon=False,
        fontsize=9,
    )


def _half_width(interval: Sequence[float] | None) -> float:
    """Return the length of an error bar on each side of a mean. It is 0 where no interval was recorded."""
    if not interval:
        return 0.0
    return np.ptp(interval) / 2


def _draw_heat_maps(figure: SubFigure, grids: Mapping[str, RecordView], columns: int) -> None:
    """Draw the grids in rows of `columns`, with one colour bar for all."""
    rows = math.ceil(len(grids) / columns)
    for number, (title, grid) in enumerate(grids.items(), 1):
        axes = figure.add_subplot(rows, columns, number)
        image = _draw_heat_map(axes, title, grid)
    figure.colorbar(
        image,
        ax=figure.axes,
        format=PercentFormatter(1),
        label="correct",
        aspect=20 * rows,
    )


def _draw_heat_map(axes: Axes, title: str, grid: RecordView) -> AxesImage:
    """Draw one grid's accuracy, with the counts written into its cells."""
    correct = np.array(grid["correct"]).T  # [depth bands, lengths]
    trials = np.array(grid["trials"]).T
    accuracy = correct / trials
    image = axes.imshow(accuracy, cmap="viridis", vmin=0, vmax=1, aspect="auto")
    for cell in np.ndindex(trials.shape):
        band, length_index = cell
        is_bright = accuracy[cell] > 0.6
        axes.text(
            length_index,
            band,
            f"{correct[cell]}/{trials[cell]}",
            ha="center",
            va="center",
            color="black" if is_bright else "white",
            fontsize=9,
        )

    lengths = [f"{length:,}" for length in grid["lengths"]]
    axes.set_xticks(range(len(lengths)), lengths, fontsize=9)
    bands = depth_labels(grid["depths"])
    axes.set_yticks(range(len(bands)), bands, fontsize=9)
    axes.set(xlabel="length in tokens", ylabel="depth")
    possible_answers = 1 / grid["chance"]
    chance = f"chance: 1 in {possible_answers:,.0f}"
    axes.set_title(f"{escape_math(title)}\n{chance}", fontsize=10)
    return image


def task_chart(records: Sequence[RecordView]) -> Figure:
    """Draw a panel for each metric of each task, over the steps and with its standard error.

    Only the first `MAX_TASK_PANELS` metrics are shown.
    """
    curves = _collect_task_curves(records)
    shown = list(curves)[:MAX_TASK_PANELS]
    columns = min(3, len(shown))
    rows = math.ceil(len(shown) / columns)
    figure = new_figure(
        width=1 + 3.2 * columns,
        height=0.4 + 2.6 * rows,
    )

    has_steps = "step" in records[0]  # A result of `gptoss eval` has none.
    for number, title in enumerate(shown, 1):
        axes = figure.add_subplot(rows, columns, number)
        _draw_task_panel(axes, title, curves[title], has_steps)
    if len(shown) < len(curves):
        figure.suptitle(f"The first {MAX_TASK_PANELS} of {len(curves)} metrics", fontsize=10)
    return figure


def _collect_task_curves(records: Sequence[RecordView]) -> dict[str, _Curves]:
    """Return the curves of each task and metric, by the title of its panel."""
    curves: dict[str, _Curves] = {}
    for record in records:
        step = record.get("step", 0)
        for (task, metric), (value, error) in task_metrics(record).items():
            prompts_id = record["task_texts"][task]["text_id"]
            panel = curves.setdefault(f"{task}\n{metric}", {})
            points = panel.setdefault(prompts_id, [])
            points.append(_TaskPoint(step, value, error))
    return curves


def _draw_task_panel(axes: Axes, title: str, curves: _Curves, has_steps: bool) -> None:
    """Draw one metric's curves, and write the last one's final value beside it."""
    for points in curves.values():
        steps, values, errors = np.array(points, float).T
        axes.errorbar(
            steps,
            values,
            np.nan_to_num(errors),
            marker="o",
            markersize=4,
            capsize=3,
        )
    axes.annotate(
        f"{values[-1]:.4g}",
        xy=(steps[-1], values[-1]),
        xytext=(-6, 6),
        textcoords="offset points",
        ha="right",
    )
    axes.set_title(escape_math(title), fontsize=10)
    axes.grid(alpha=0.3)
    if has_steps:
        axes.xaxis.set(
            major_locator=MaxNLocator(4, integer=True, min_n_ticks=1),
            major_formatter=THOUSANDS_FORMATTER,
        )
        axes.set_xlabel("step")
    else:
        axes.set_xticks([])


def ruler_chart(rulers: Mapping[str, RecordView]) -> Figure:
    """Draw each evaluation's mean RULER score by length, under its label, and each task's score in the last one."""
    figure = new_figure(width=9, height=4.5)
    axes = figure.subplots()
    last = list(rulers.values())[-1]
    for (task, scores), marker in zip(last["scores"].items(), _RULER_TASK_MARKERS, strict=False):
        axes.plot(
            last["lengths"],
            np.array(scores, float),
            marker=marker,
            markersize=4,
            linewidth=1,
            label=task,
        )

    for number, (label, ruler) in enumerate(rulers.items(), 1):
        lightness = 0.8 * (1 - number / len(rulers))  # The last evaluation is black.
        axes.plot(
            ruler["lengths"],
            np.array(ruler["mean"], float),
            "o-",
            color=str(lightness),
            linewidth=2.5,
            label=escape_math(f"mean, {label}"),
        )

    axes.axhline(
        last["threshold"],
        color="gray",
        linestyle="--",
        linewidth=1,
        label="threshold",
    )
    _set_length_axis(axes, rulers)
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.set(ylabel="RULER score", ylim=(-0.03, 1.03))
    axes.set_title(describe_effective_length(last), fontsize=10)
    figure.legend(loc="outside right center", frameon=False, fontsize=9)
    return figure


def _set_length_axis(axes: Axes, results: Mapping[str, RecordView]) -> None:
    """Make the horizontal axis logarithmic, with a tick at each of the `lengths` of any of the results."""
    all_lengths = set()
    for result in results.values():
        all_lengths.update(result["lengths"])
    lengths = sorted(all_lengths)
    labels = [f"{length:,}" for length in lengths]

    axes.set_xscale("log", base=2)
    axes.set_xticks(lengths, labels)
    axes.xaxis.set_minor_locator(NullLocator())
    axes.set_xlabel("length in tokens")
    margin = 1.3  # a factor, on this axis
    axes.set_xlim(lengths[0] / margin, lengths[-1] * margin)
    axes.grid(alpha=0.3)
