"""The figures of a run's loss over time, its loss by position and its experts' load, drawn from its logged records.

They use matplotlib's `Figure` directly and never `pyplot`, so they need no display and keep no global state.

A *step* or an *evaluation* here is its record in the run's log. A *stage* is a phase of training, and an *entry* is one
weighted part of a stage's data mixture. An *eval set* is the held-out text of some data sources at one sequence length,
with its scores. The *pooled* set is that of all the sources that a stage trains on (see run/scored_texts.py).
"""

import itertools
import math
from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, MaxNLocator, NullLocator
from matplotlib.typing import ColorType
from numpy.typing import NDArray

from gptoss_train.run.journal import ENTRY_LOSS_PREFIX
from gptoss_train.run.scored_texts import RecordView, ScoredText, group_scores_by_text

# A longer curve is drawn as means over neighbouring steps.
MAX_POINTS = 1000
_MAX_LOAD_POINTS = 200

# matplotlib has this many default colours, named "C0" to "C9".
_DEFAULT_COLORS = 10

THOUSANDS_FORMATTER = FuncFormatter(lambda value, _: f"{value:,.0f}")

_LOSS_LABEL = "loss (nats per token)"
_LOAD_LABEL = "load over an even share"

# The eval sets of one source share a colour, and differ in their markers.
_EVAL_SET_MARKERS = "osD^vP*X"

# A curve with fewer points than this marks each of them.
_FEW_POINTS = 30


def loss_chart(steps: Sequence[RecordView], evaluations: Sequence[RecordView]) -> Figure:
    """Draw the training loss, and a curve for each eval set.

    If the mixture has several entries, or some sources have losses of their own, a second row shows each of them.
    """
    entry_keys = _list_entry_keys(steps)
    eval_sets = group_scores_by_text([evaluations])
    pooled_sets = [eval_set for eval_set in eval_sets if eval_set.is_pooled]
    has_second_row = len(entry_keys) > 1 or len(pooled_sets) < len(eval_sets)
    first_step = min(record["step"] for record in (steps[0], *evaluations))

    rows = 2 if has_second_row else 1
    figure = new_figure(width=9, height=0.5 + 4 * rows)
    grid = figure.add_gridspec(rows, 2)
    overall = figure.add_subplot(grid[0, :])
    _draw_overall_loss(overall, steps, pooled_sets, first_step)
    figure.legend(loc="outside upper right", ncols=2, frameon=False)
    if not has_second_row:
        return figure

    training = figure.add_subplot(grid[1, 0])
    held_out = figure.add_subplot(grid[1, 1], sharey=training)
    _draw_entries_and_sources(training, held_out, steps, entry_keys, eval_sets)
    _finish_panel(training, "Training, by entry of the mixture", steps, first_step)
    _finish_panel(held_out, "Held out, by source", steps, first_step)
    training.set(ylabel=_LOSS_LABEL)
    return figure


def _list_entry_keys(steps: Sequence[RecordView]) -> list[str]:
    """Return the keys of the losses of the mixture's entries. A step has only those of the entries in its batch."""
    keys: set[str] = set()
    for step in steps:
        keys.update(key for key in step if key.startswith(ENTRY_LOSS_PREFIX))
    return sorted(keys)


def _step_points(steps: Sequence[RecordView], key: str) -> NDArray[np.float64]:
    """Return rows of (step number, value of `key`) for the steps that have that key. A null becomes NaN."""
    points = []
    for step in steps:
        if key in step:
            points.append((step["step"], step[key]))
    return np.array(points, float)


def _draw_overall_loss(
    axes: Axes,
    steps: Sequence[RecordView],
    eval_sets: Sequence[ScoredText],
    first_step: int,
) -> None:
    """Draw the training loss, the pooled held-out losses, and a mark for each skipped step."""
    window = math.ceil(len(steps) / MAX_POINTS)
    points = _step_points(steps, "loss")
    axes.plot(
        *windowed_means(points, window).T,
        linewidth=1,
        marker=_marker_if_few(len(steps)),
        label="training" if window == 1 else f"training, mean of {window:,} steps",
    )
    for eval_set in eval_sets:
        label = escape_math(f"held out, {eval_set.label}")
        axes.plot(*_held_out_points(eval_set).T, "o-", linewidth=1, label=label)

    skipped = [step["step"] for step in steps if step.get("skipped")]
    if skipped:
        just_above_the_axis = [0.02] * len(skipped)
        axes.plot(
            skipped,
            just_above_the_axis,
            "x",
            color="C3",
            transform=axes.get_xaxis_transform(),
            label="skipped",
        )
    _mark_stages(axes, steps, first_step)
    axes.set(xlabel="step", ylabel=_LOSS_LABEL)
    axes.grid(axis="y", alpha=0.3)


def _draw_entries_and_sources(
    training: Axes,
    held_out: Axes,
    steps: Sequence[RecordView],
    entry_keys: Sequence[str],
    eval_sets: Sequence[ScoredText],
) -> None:
    """Draw each entry's training loss and each source's held-out loss. Curves of one name share a colour."""
    entries = [key.removeprefix(ENTRY_LOSS_PREFIX) for key in entry_keys]
    sources = sorted({eval_set.source for eval_set in eval_sets if eval_set.source})
    names = sorted({*sources, *entries})
    colors = {name: f"C{index}" for index, name in enumerate(names)}

    for entry, key in zip(entries, entry_keys, strict=True):
        points = _step_points(steps, key)
        # Several entries share these axes, so each is smoothed more than the total loss is.
        window = math.ceil(len(points) / (MAX_POINTS / 4))
        curve = windowed_means(points, window)
        training.plot(
            *curve.T,
            linewidth=1,
            marker=_marker_if_few(len(curve)),
            color=colors[entry],
            label=escape_math(entry),
        )

    for source in sources:
        source_sets = [eval_set for eval_set in eval_sets if eval_set.source == source]
        source_sets.sort(key=lambda eval_set: eval_set.seq_len)
        for eval_set, marker in zip(source_sets, itertools.cycle(_EVAL_SET_MARKERS)):
            held_out.plot(
                *_held_out_points(eval_set).T,
                marker=marker,
                markersize=4,
                color=colors[source],
                label=escape_math(eval_set.label),
            )


def _finish_panel(
    axes: Axes,
    title: str,
    steps: Sequence[RecordView],
    first_step: int,
) -> None:
    """Add the stage boundaries, the title and the legend to a panel of the second row."""
    _mark_stages(axes, steps, first_step)
    axes.set(xlabel="step", title=title)
    axes.grid(axis="y", alpha=0.3)
    # The labels are passed by hand, since matplotlib leaves out any that begin with an underscore.
    # The dashed lines are the stage boundaries, which get no entry.
    curves = [line for line in axes.lines if line.get_linestyle() == "-"]
    if curves:
        labels = [str(curve.get_label()) for curve in curves]
        axes.legend(curves, labels, loc="lower left", frameon=False)


def _held_out_points(eval_set: ScoredText) -> NDArray[np.float64]:
    """Return the step and the loss of each of an eval set's scores, as [scores, 2]."""
    points = []
    for score in eval_set.scores:
        points.append((score.record["step"], score.figures["loss"]))
    return np.array(points, float)


def expert_chart(steps: Sequence[RecordView]) -> Figure:
    """Draw each expert's recent load, and the load of each layer's busiest expert over the run.

    Each step must have an `expert_load` of shape [layers, experts], whose rows sum to 1.
    """
    figure = new_figure(width=11, height=4.5)
    recent, over_time = figure.subplots(1, 2)
    recent_count = math.ceil(len(steps) / 20)  # the last 5% of the run
    _draw_recent_load(figure, recent, steps[-recent_count:])
    _draw_busiest_experts(over_time, steps)
    return figure


def _draw_recent_load(figure: Figure, axes: Axes, steps: Sequence[RecordView]) -> None:
    """Draw a heat map of the mean load in `steps`. A small one also has the percentages written in."""
    load = np.mean([step["expert_load"] for step in steps], axis=0)
    layers, experts = load.shape
    # A load of 1 is an even share of the layer's tokens.
    image = axes.imshow(
        load * experts,
        cmap="RdBu_r",
        vmin=0,
        vmax=2,
        aspect="auto",
        interpolation="nearest",
    )
    if layers <= 12 and experts <= 8:
        for (layer, expert), share in np.ndenumerate(load):
            is_dark = abs(share * experts - 1) > 0.6
            color = "white" if is_dark else "black"
            axes.text(
                expert,
                layer,
                f"{share:.0%}",
                ha="center",
                va="center",
                color=color,
            )

    figure.colorbar(image, label=_LOAD_LABEL, extend="max")
    first_step = steps[0]["step"]
    last_step = steps[-1]["step"]
    title = f"Load in steps {first_step:,} to {last_step:,}"
    axes.set(xlabel="expert", ylabel="layer", title=title)
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))


def _draw_busiest_experts(axes: Axes, steps: Sequence[RecordView]) -> None:
    """Draw a curve for each layer, of the load of whichever of its experts is the busiest."""
    layers, experts = np.shape(steps[-1]["expert_load"])
    rows = []
    for step in steps:
        busiest = np.max(step["expert_load"], axis=1) * experts
        rows.append([step["step"], *busiest])
    window = math.ceil(len(steps) / _MAX_LOAD_POINTS)
    curves = windowed_means(np.array(rows), window)  # [points, 1 + layers]

    for layer in range(layers):
        axes.plot(
            curves[:, 0],
            curves[:, layer + 1],
            linewidth=1,
            marker=_marker_if_few(len(steps)),
            color=_layer_color(layer, layers),
            label=_layer_label(layer, layers),
        )
    _mark_stages(axes, steps, steps[0]["step"])
    axes.set(
        xlabel="step",
        ylabel=_LOAD_LABEL,
        title="The busiest expert",
        ylim=(1, None),
    )
    axes.legend(loc="lower left", bbox_to_anchor=(1, 0), frameon=False)


def _layer_color(layer: int, layers: int) -> ColorType:
    """Return one of the default colours, or a place on a colour scale if there are too few of those."""
    if layers <= _DEFAULT_COLORS:
        return f"C{layer}"
    depth = layer / (layers - 1)
    return colormaps["viridis"](depth)


def _layer_label(layer: int, layers: int) -> str | None:
    """Return a layer's entry in the legend. On a colour scale, only the first, middle and last layers have one."""
    landmarks = (0, layers // 2, layers - 1)
    if layers <= _DEFAULT_COLORS or layer in landmarks:
        return f"layer {layer}"
    return None


def position_chart(evaluations: Mapping[str, RecordView]) -> Figure:
    """Draw the held-out loss by position in the document, with a curve for each evaluation under its label."""
    figure = new_figure(width=9, height=4.5)
    axes = figure.subplots()
    for label, record in evaluations.items():
        bands = record["loss_by_position"]
        positions = read_column(bands, "stop")
        losses = read_column(bands, "loss")
        axes.plot(
            positions,
            losses,
            marker="o",
            markersize=4,
            label=escape_math(label),
        )

    axes.set_xscale("log", base=2)
    axes.xaxis.set(major_formatter=THOUSANDS_FORMATTER, minor_locator=NullLocator())
    axes.set(xlabel="position in the document (end of each band)", ylabel=f"held-out {_LOSS_LABEL}")
    axes.grid(alpha=0.3)
    figure.legend(loc="outside upper center", ncols=2, frameon=False)
    return figure


def new_figure(width: float, height: float) -> Figure:
    """Return an empty figure of that size in inches, whose layout makes room for labels and legends."""
    return Figure((width, height), layout="constrained")


def read_column(records: Sequence[RecordView], key: str) -> NDArray[np.float64]:
    """Return each record's value of `key`. A null becomes NaN, which matplotlib draws as a gap."""
    return np.array([record[key] for record in records], float)


def windowed_means(table: NDArray[np.float64], window: int) -> NDArray[np.float64]:
    """Return the mean of every `window` consecutive rows, leaving out the values that are NaN."""
    starts = np.arange(0, len(table), window)
    sums = np.add.reduceat(np.nan_to_num(table), starts)
    is_present = np.isfinite(table).astype(int)
    counts = np.add.reduceat(is_present, starts)
    means = sums / np.maximum(counts, 1)
    return np.where(counts > 0, means, np.nan)


def escape_math(text: str) -> str:
    """Escape dollar signs, since matplotlib reads what lies between two of them as a formula."""
    return text.replace("$", r"\$")


def _marker_if_few(points: int) -> str | None:
    return "." if points < _FEW_POINTS else None


def _mark_stages(axes: Axes, steps: Sequence[RecordView], first_step: int) -> None:
    """Mark and name the start of each stage, and lay out an axis of steps that begins at `first_step`."""
    stages = itertools.groupby(steps, lambda step: step["stage"])
    for index, (name, stage_steps) in enumerate(stages):
        start = next(stage_steps)["step"]
        if index > 0:
            start -= 0.5
            axes.axvline(start, color="gray", linestyle="--", linewidth=1)
        # Neighbouring names stand at different heights, since a stage may be very short.
        height = 0.98 - 0.06 * (index % 4)
        axes.annotate(
            escape_math(name),
            xy=(start, height),
            xytext=(4, 0),
            xycoords=axes.get_xaxis_transform(),
            textcoords="offset points",
            va="top",
            color="dimgray",
            bbox={"facecolor": "white", "edgecolor": "none", "alpha": 0.85, "pad": 1.5},
        )

    last_step = steps[-1]["step"]
    margin = 0.5 + (last_step - first_step) / 50
    axes.set_xlim(first_step - margin, last_step + margin)
    axes.xaxis.set(
        major_locator=MaxNLocator(
            "auto",
            steps=[1, 2, 5, 10],
            integer=True,
            min_n_ticks=1,
        ),
        major_formatter=THOUSANDS_FORMATTER,
    )
