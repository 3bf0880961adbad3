"""The figures of an evaluation's scores: retrieval, the tasks of lm-evaluation-harness, and RULER.

A retrieval grid counts the correct trials by context length and by the depth at which a fact was hidden. Its "lift" is
how much that fact raises the log-probability of the answer, which shows progress before any trial is correct.
"""

import math
from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure, SubFigure
from matplotlib.image import AxesImage
from matplotlib.ticker import MaxNLocator, NullLocator, PercentFormatter

from gptoss_train.evaluation.eval_record import depth_labels, describe_effective_length, task_metrics
from gptoss_train.run.scored_texts import RecordView
from gptoss_train.tools.charts import THOUSANDS_FORMATTER, escape_math

MAX_TASK_PANELS = 12

# The size of the panel of lifts, in inches.
_LIFT_WIDTH = 9
_LIFT_HEIGHT = 4.2

_RULER_TASK_MARKERS = "sv^<>DpP*Xhd8"

# A metric's step, value and standard error in each evaluation.
_Points = list[tuple[float | None, ...]]


def retrieval_chart(grids: Mapping[str, RecordView], columns: int = 2) -> Figure:
    """Draw the lift of each retrieval grid, under its title.

    Below that goes a heat map for each grid that has a correct trial, or that has no finite lift to show.
    """
    with_lift = {title: grid for title, grid in grids.items() if grid["lift"]["mean"] is not None}
    heat_maps = {title: grid for title, grid in grids.items() if title not in with_lift or np.any(grid["correct"])}
    columns = min(columns, len(heat_maps))
    map_width, map_height = _heat_map_inches(grids)

    width = map_width * columns + 1
    heights = []
    if with_lift:
        width = max(width, _LIFT_WIDTH)
        heights.append(_LIFT_HEIGHT)
    if heat_maps:
        heights.append(map_height * math.ceil(len(heat_maps) / columns))

    figure = Figure((width, sum(heights)), layout="constrained")
    subfigures = figure.subfigures(len(heights), squeeze=False, height_ratios=heights)[:, 0]
    if with_lift:
        _draw_lifts(subfigures[0], with_lift, any_correct=bool(heat_maps))
    if heat_maps:
        _draw_heat_maps(subfigures[-1], heat_maps, columns)
    return figure


def _heat_map_inches(grids: Mapping[str, RecordView]) -> tuple[float, float]:
    """Return a width and a height in which the heat map of any of the grids fits."""
    most_lengths = max(len(grid["lengths"]) for grid in grids.values())
    # `depths` holds the edges of the bands.
    most_bands = max(len(grid["depths"]) - 1 for grid in grids.values())
    width = 1.3 + 0.7 * max(4, most_lengths)
    height = 1.3 + 0.4 * max(4, most_bands)
    return width, height


def _draw_lifts(figure: SubFigure, grids: Mapping[str, RecordView], any_correct: bool) -> None:
    axes = figure.subplots()
    axes.axhline(0, color="gray", linewidth=1)
    middle = (len(grids) - 1) / 2
    for index, (title, grid) in enumerate(grids.items()):
        lifts = grid["lift_by_length"]
        means = np.array([lift["mean"] for lift in lifts], float)
        half_intervals = [np.ptp(lift["interval"] or [0]) / 2 for lift in lifts]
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
    axes.legend(loc="center left", bbox_to_anchor=(1, 0.5), frameon=False, fontsize=9)


def _draw_heat_maps(figure: SubFigure, grids: Mapping[str, RecordView], columns: int) -> None:
    rows = math.ceil(len(grids) / columns)
    for number, (title, grid) in enumerate(grids.items(), 1):
        image = _draw_heat_map(figure.add_subplot(rows, columns, number), title, grid)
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
    for band, length in np.ndindex(trials.shape):
        axes.text(
            length,
            band,
            f"{correct[band, length]}/{trials[band, length]}",
            ha="center",
            va="center",
            color="black" if accuracy[band, length] > 0.6 else "white",
            fontsize=9,
        )

    lengths = [f"{length:,}" for length in grid["lengths"]]
    axes.set_xticks(range(len(lengths)), lengths, fontsize=9)
    bands = depth_labels(grid["depths"])
    axes.set_yticks(range(len(bands)), bands, fontsize=9)
    axes.set(xlabel="length in tokens", ylabel="depth")
    axes.set_title(f"{escape_math(title)}\nchance: 1 in {1 / grid['chance']:,.0f}", fontsize=10)
    return image


def task_chart(records: Sequence[RecordView]) -> Figure:
    """Draw a panel for each metric of each task, over the steps and with its standard error.

    Only the first `MAX_TASK_PANELS` metrics are shown.
    """
    curves = _collect_task_curves(records)
    shown = list(curves)[:MAX_TASK_PANELS]
    columns = min(3, len(shown))
    rows = math.ceil(len(shown) / columns)
    figure = Figure((1 + 3.2 * columns, 0.4 + 2.6 * rows), layout="constrained")

    has_steps = "step" in records[0]  # A result of `gptoss eval` has none.
    for number, (task, metric) in enumerate(shown, 1):
        axes = figure.add_subplot(rows, columns, number)
        _draw_task_panel(axes, f"{task}\n{metric}", list(curves[task, metric].values()), has_steps)
    if len(shown) < len(curves):
        figure.suptitle(f"The first {MAX_TASK_PANELS} of {len(curves)} metrics", fontsize=10)
    return figure


def _collect_task_curves(records: Sequence[RecordView]) -> dict[tuple[str, str], dict[str | None, _Points]]:
    """Return the points of each task and metric by the id of their prompts, so that no line joins different prompts."""
    curves: dict[tuple[str, str], dict[str | None, _Points]] = {}
    for record in records:
        for (task, metric), (value, error) in task_metrics(record).items():
            prompts_id = record["task_texts"][task]["text_id"]
            points = curves.setdefault((task, metric), {}).setdefault(prompts_id, [])
            points.append((record.get("step", 0), value, error))
    return curves


def _draw_task_panel(axes: Axes, title: str, curves: list[_Points], has_steps: bool) -> None:
    """Draw one metric's curves, and write the last one's final value beside it."""
    for points in curves:
        steps, values, errors = np.array(points, float).T
        axes.errorbar(steps, values, np.nan_to_num(errors), marker="o", markersize=4, capsize=3)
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
    figure = Figure((9, 4.5), layout="constrained")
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

    axes.axhline(last["threshold"], color="gray", linestyle="--", linewidth=1, label="threshold")
    _set_length_axis(axes, rulers)
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.set(ylabel="RULER score", ylim=(-0.03, 1.03))
    axes.set_title(describe_effective_length(last), fontsize=10)
    figure.legend(loc="outside right center", frameon=False, fontsize=9)
    return figure


def _set_length_axis(axes: Axes, results: Mapping[str, RecordView]) -> None:
    """Make the horizontal axis logarithmic, with a tick at each of the `lengths` of any of the results."""
    lengths = sorted({length for result in results.values() for length in result["lengths"]})
    axes.set_xscale("log", base=2)
    axes.set_xticks(lengths, [f"{length:,}" for length in lengths])
    axes.xaxis.set_minor_locator(NullLocator())
    axes.set(xlabel="length in tokens", xlim=(lengths[0] / 1.3, lengths[-1] * 1.3))
    axes.grid(alpha=0.3)
