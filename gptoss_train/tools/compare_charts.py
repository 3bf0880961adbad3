"""The pictures of `gptoss compare`: the runs' losses on shared axes, against tokens and against time."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter
from numpy.typing import NDArray

from gptoss_train.files import save_figures
from gptoss_train.run.scored_texts import ScoredText, has_several_tokenizations
from gptoss_train.tools.charts import escape_math, new_figure, windowed_means
from gptoss_train.tools.compare import LoggedRun, list_scored_texts

# For each run, the place of each of its steps on the horizontal axis.
Positions = Sequence[NDArray[np.float64]]

# The longest run's curve is averaged down to about this many points. Otherwise the noise from step to step would hide
# the differences between runs.
_TRAINING_POINTS = 50

# Each further ten runs take the same ten colours with the next line style.
_LINE_STYLES = ("-", "--", ":", "-.")

_MAX_TEXTS = 11  # the held-out texts that get a panel
_MAX_COLUMNS = 3
_MAX_LABEL_CHARACTERS = 100
_AXIS_LABELS = {"loss": "loss (nats per token)", "bits_per_byte": "bits per byte"}
_SECONDS_PER_UNIT = {"days": 86_400, "hours": 3600, "minutes": 60}


def draw_comparison(runs: Sequence[LoggedRun], out: Path) -> list[Path]:
    """Draw the runs' losses against tokens and against time into the folder `out`. Returns the pictures' paths."""
    by_tokens = comparison_chart(runs, [run.tokens for run in runs], "tokens")
    for axes in by_tokens.axes:
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))

    unit, unit_seconds = _choose_time_unit(runs)
    times = [run.seconds / unit_seconds for run in runs]
    by_time = comparison_chart(runs, times, f"{unit} in the run's own steps")

    figures = {
        out / "loss_by_tokens.png": by_tokens,
        out / "loss_by_time.png": by_time,
    }
    return save_figures("compare", figures)


def comparison_chart(runs: Sequence[LoggedRun], positions: Positions, label: str) -> Figure:
    """Draw a panel for the training loss, and one for each held-out text. `label` names the horizontal axis."""
    all_texts = list_scored_texts(runs)
    texts = all_texts[:_MAX_TEXTS]
    panels = 1 + len(texts)
    columns = min(panels, _MAX_COLUMNS)
    rows = math.ceil(panels / columns)
    legend_columns = _count_legend_columns(runs)
    legend_rows = math.ceil(len(runs) / legend_columns)
    height = 0.8 + 3.5 * rows + 0.22 * legend_rows
    figure = new_figure(width=11, height=height)

    training = figure.add_subplot(rows, columns, 1)
    _draw_training_loss(training, runs, positions)
    for number, text in enumerate(texts, 2):
        axes = figure.add_subplot(rows, columns, number, sharex=training)
        _draw_held_out_loss(axes, text, runs, positions)

    for axes in figure.axes:
        axes.set(xlabel=label)
        axes.grid(alpha=0.3)
    if len(texts) < len(all_texts):
        title = f"The first {_MAX_TEXTS} of {len(all_texts):,} held-out texts"
        figure.suptitle(title, fontsize=10)
    figure.legend(loc="outside lower center", ncols=legend_columns, frameon=False)
    return figure


def _choose_time_unit(runs: Sequence[LoggedRun]) -> tuple[str, int]:
    """Return the largest unit of which the longest run took at least three, and its length in seconds."""
    longest = max(run.seconds.max(initial=0) for run in runs)
    for unit, seconds in _SECONDS_PER_UNIT.items():
        if longest >= 3 * seconds:
            return unit, seconds
    return "seconds", 1


def _count_legend_columns(runs: Sequence[LoggedRun]) -> int:
    """Return how many labels fit side by side. The figure is about 120 characters wide, and a legend key 10."""
    longest_label = max(len(_shorten(run.label)) for run in runs)
    fitting = 120 // (10 + longest_label)
    return max(1, min(4, fitting))


def _draw_training_loss(axes: Axes, runs: Sequence[LoggedRun], positions: Positions) -> None:
    """Draw each run's training loss, averaged over windows of one length for all runs."""
    most_steps = max(len(run.steps) for run in runs)
    window = max(1, most_steps // _TRAINING_POINTS)
    for index, run in enumerate(runs):
        curve = np.stack([positions[index], run.losses], 1)
        if len(curve):
            curve = windowed_means(curve, window)
        axes.plot(
            *curve.T,
            marker="." if len(curve) < 10 else None,
            label=escape_math(f"{index + 1} {_shorten(run.label)}"),
            **_line_style(index),
        )
    _zoom_past_first_drop(axes)

    title = "Training"
    if window > 1:
        title += f", mean of {window:,} steps"
    axes.set_title(title, fontsize=10)
    axes.set(ylabel=_AXIS_LABELS["loss"])


def _draw_held_out_loss(
    axes: Axes,
    text: ScoredText,
    runs: Sequence[LoggedRun],
    positions: Positions,
) -> None:
    """Draw each run's loss on one text. It is in bits per byte if the runs' tokenizers differ."""
    measure = "bits_per_byte" if has_several_tokenizations(text.scores) else "loss"
    for index, run in enumerate(runs):
        points = []
        for score in text.scores:
            if score.run == index:
                position = run.value_at(positions[index], score.record["step"])
                points.append((position, score.figures[measure]))
        if points:
            curve = np.array(points, float)
            axes.plot(*curve.T, marker="o", markersize=5, **_line_style(index))
    axes.set_title(escape_math(f"Held out, {text.label}"), fontsize=10)
    axes.set(ylabel=_AXIS_LABELS[measure])


def _line_style(run_index: int) -> dict[str, Any]:
    """Return the style that a run has in every panel."""
    style_index, color_index = divmod(run_index, 10)
    return {
        "color": f"C{color_index}",
        "linestyle": _LINE_STYLES[style_index % len(_LINE_STYLES)],
        "linewidth": 1.3,
    }


def _shorten(label: str) -> str:
    """Cut the middle out of a long label. The tables give the whole of it, under the same number."""
    if len(label) <= _MAX_LABEL_CHARACTERS:
        return label
    return f"{label[:30]}...{label[-67:]}"


def _zoom_past_first_drop(axes: Axes) -> None:
    """Fit the vertical axis to the curves without their first eighth, whose drop would take most of the height."""
    tails = []
    for line in axes.lines:
        losses = np.asarray(line.get_ydata(), float)
        tails.append(losses[len(losses) // 8 :])
    losses = np.concatenate(tails)
    losses = losses[np.isfinite(losses)]
    if len(losses) == 0:
        return

    spread = np.ptp(losses)
    if spread:
        axes.set_ylim(
            bottom=losses.min() - 0.05 * spread,
            top=losses.max() + 0.1 * spread,
        )
