"""The runs' losses on shared axes, against tokens and against time."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter
from numpy.typing import NDArray

from gptoss_train.outputs import save_figures
from gptoss_train.run.scored_texts import Text, differ_in_tokens
from gptoss_train.tools.charts import literal, windowed_means
from gptoss_train.tools.compare import LoggedRun, texts_of

_POINTS = 50  # on the longest run's curve: runs differ by less than their steps' noise
_LINES = ("-", "--", ":", "-.")  # once the ten colours are used up
_MOST_TEXTS = 11
_MOST_COLUMNS = 3
_UNITS = {"loss": "loss (nats per token)", "bits_per_byte": "bits per byte"}
_TIME_UNITS = (("days", 86_400), ("hours", 3600), ("minutes", 60))


def draw_comparison(runs: Sequence[LoggedRun], out: Path) -> list[Path]:
    longest = max(run.seconds.max(initial=0) for run in runs)
    unit, seconds = next(((name, size) for name, size in _TIME_UNITS if longest >= 3 * size), ("seconds", 1))
    by_tokens = comparison_chart(runs, [run.tokens for run in runs], "tokens")
    for axes in by_tokens.axes:
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    by_time = comparison_chart(runs, [run.seconds / seconds for run in runs], f"{unit} in the run's own steps")
    return save_figures("compare", {out / "loss_by_tokens.png": by_tokens, out / "loss_by_time.png": by_time})


def comparison_chart(runs: Sequence[LoggedRun], positions: Sequence[NDArray[np.float64]], label: str) -> Figure:
    """Draw a panel for training, and one for each held-out text.

    `positions` has, for each run, the place of every step on the horizontal axis.
    """
    texts = texts_of(runs)
    shown = texts[:_MOST_TEXTS]
    legend_columns = max(1, min(4, 120 // (10 + max(len(_short(run.label)) for run in runs))))
    columns = min(1 + len(shown), _MOST_COLUMNS)
    rows = math.ceil((1 + len(shown)) / columns)
    figure = Figure((11, 0.8 + 3.5 * rows + 0.22 * math.ceil(len(runs) / legend_columns)), layout="constrained")
    training = figure.add_subplot(rows, columns, 1)
    _draw_training(training, runs, positions)
    for number, text in enumerate(shown, 2):
        _draw_text(figure.add_subplot(rows, columns, number, sharex=training), text, runs, positions)
    for axes in figure.axes:
        axes.set(xlabel=label)
        axes.grid(alpha=0.3)
    if len(shown) < len(texts):
        figure.suptitle(f"The first {len(shown)} of {len(texts):,} held-out texts", fontsize=10)
    figure.legend(loc="outside lower center", ncols=legend_columns, frameon=False)
    return figure


def _draw_training(axes: Axes, runs: Sequence[LoggedRun], positions: Sequence[NDArray[np.float64]]) -> None:
    stride = max(1, max(len(run.steps) for run in runs) // _POINTS)
    for index, (run, x) in enumerate(zip(runs, positions, strict=True)):
        curve = windowed_means(np.stack([x, run.losses], 1), stride) if len(x) else np.empty((0, 2))
        marker = "." if len(curve) < 10 else None
        axes.plot(*curve.T, marker=marker, label=literal(f"{index + 1} {_short(run.label)}"), **_style(index))
    _leave_out_the_first_drop(axes)
    axes.set_title("Training" if stride == 1 else f"Training, mean of {stride:,} steps", fontsize=10)
    axes.set(ylabel=_UNITS["loss"])


def _draw_text(axes: Axes, text: Text, runs: Sequence[LoggedRun], positions: Sequence[NDArray[np.float64]]) -> None:
    measure = "bits_per_byte" if differ_in_tokens(text.scores) else "loss"
    for index, (run, x) in enumerate(zip(runs, positions, strict=True)):
        scores = [score for score in text.scores if score.run == index]
        if points := [(run.at(x, score.record["step"]), score.figures[measure]) for score in scores]:
            axes.plot(*np.array(points, float).T, marker="o", markersize=5, **_style(index))
    axes.set_title(literal(f"Held out, {text.label}"), fontsize=10)
    axes.set(ylabel=_UNITS[measure])


def _style(run: int) -> dict[str, Any]:
    return {"color": f"C{run % 10}", "linestyle": _LINES[run // 10 % len(_LINES)], "linewidth": 1.3}


def _short(label: str) -> str:
    """The tables give the whole name, under the same number."""
    return label if len(label) <= 100 else f"{label[:30]}...{label[-67:]}"


def _leave_out_the_first_drop(axes: Axes) -> None:
    """It would take most of the height."""
    curves = [np.asarray(line.get_ydata(), float) for line in axes.lines]
    later = np.concatenate([curve[len(curve) // 8 :] for curve in curves])
    if len(later := later[np.isfinite(later)]) and (spread := np.ptp(later)):
        axes.set_ylim(later.min() - 0.05 * spread, later.max() + 0.1 * spread)
