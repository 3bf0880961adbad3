"""Single pictures, each drawn from the records that training and `eval` write."""

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, MaxNLocator, NullLocator
from numpy.typing import NDArray

from gptoss_train.run.journal import ENTRY_LOSS_PREFIX
from gptoss_train.run.scored_texts import Text, group_scores_by_text

Record = Mapping[str, Any]

MOST_POINTS = 1000  # a longer curve is drawn as means over neighbouring steps
_MARKERS = "osD^vP*X"  # for the texts of one source
THOUSANDS = FuncFormatter(lambda value, _: f"{value:,.0f}")


def loss_chart(steps: Sequence[Record], evaluations: Sequence[Record]) -> Figure:
    """Draw the training loss, and a curve for each held-out text. Several entries or sources get a second row."""
    entries = sorted({key for step in steps for key in step if key.startswith(ENTRY_LOSS_PREFIX)})
    texts = group_scores_by_text([evaluations])
    of_sources = [text for text in texts if text.scores[0].source]
    apart = len(entries) > 1 or not all(text.is_pooled for text in texts)
    first_step = min([steps[0]["step"], *(record["step"] for record in evaluations)])
    figure = Figure((9, 8.5 if apart else 4.5), layout="constrained")
    grid = figure.add_gridspec(1 + apart, 2)
    axes = figure.add_subplot(grid[0, :])
    stride = math.ceil(len(steps) / MOST_POINTS)
    curve = windowed_means(np.array([[step["step"], step["loss"]] for step in steps], float), stride)
    label = "training" if stride == 1 else f"training, mean of {stride:,} steps"
    axes.plot(*curve.T, linewidth=1, marker="." if len(steps) < 30 else None, label=label)
    for text in texts:
        if text.is_pooled:
            axes.plot(*_held_out_curve(text).T, "o-", linewidth=1, label=literal(f"held out, {text.label}"))
    if skipped := [step["step"] for step in steps if step.get("skipped")]:
        axes.plot(
            skipped, [0.02] * len(skipped), "x", color="C3", transform=axes.get_xaxis_transform(), label="skipped"
        )
    _mark_stages(axes, steps, first_step)
    axes.set(xlabel="step", ylabel="loss (nats per token)")
    axes.grid(axis="y", alpha=0.3)
    figure.legend(loc="outside upper right", ncols=2, frameon=False)
    if apart:
        training = figure.add_subplot(grid[1, 0])
        _draw_sources(training, figure.add_subplot(grid[1, 1], sharey=training), steps, entries, of_sources, first_step)
    return figure


def _held_out_curve(text: Text) -> NDArray[np.float64]:
    """Return a text's steps and losses, from before its stage's first step on."""
    return np.array([[score.record["step"], score.figures["loss"]] for score in text.scores], float)


def _draw_sources(
    training: Axes,
    held_out: Axes,
    steps: Sequence[Record],
    entries: Sequence[str],
    texts: Sequence[Text],
    first_step: int,
) -> None:
    """`entries` are keys of the steps. An entry and a source of one name share a colour."""
    sources = sorted({str(text.scores[0].source) for text in texts})
    names = sorted({*sources, *(key.removeprefix(ENTRY_LOSS_PREFIX) for key in entries)})
    for key in entries:
        curve = np.array([[step["step"], step[key]] for step in steps if key in step], float)
        name, curve = (
            key.removeprefix(ENTRY_LOSS_PREFIX),
            windowed_means(curve, math.ceil(len(curve) / (MOST_POINTS / 4))),
        )
        marker = "." if len(curve) < 30 else None
        training.plot(*curve.T, linewidth=1, marker=marker, color=f"C{names.index(name)}", label=literal(name))
    for name in sources:
        own = [text for text in texts if text.scores[0].source == name]
        own.sort(key=lambda text: text.seq_len)
        for text, marker in zip(own, itertools.cycle(_MARKERS)):
            color = f"C{names.index(name)}"
            held_out.plot(*_held_out_curve(text).T, marker=marker, markersize=4, color=color, label=literal(text.label))
    for axes, title in ((training, "Training, by entry of the mixture"), (held_out, "Held out, by source")):
        _mark_stages(axes, steps, first_step)
        axes.set(xlabel="step", title=title)
        axes.grid(axis="y", alpha=0.3)
        if lines := [line for line in axes.lines if line.get_linestyle() == "-"]:
            axes.legend(lines, [str(line.get_label()) for line in lines], loc="lower left", frameon=False)
    training.set(ylabel="loss (nats per token)")


def expert_chart(steps: Sequence[Record]) -> Figure:
    """Each step needs an `expert_load`: [layers, experts], as shares."""
    figure = Figure((11, 4.5), layout="constrained")
    latest, history = figure.subplots(1, 2)
    recent = steps[-math.ceil(len(steps) / 20) :]
    load = np.mean([step["expert_load"] for step in recent], axis=0)
    layers, experts = load.shape
    image = latest.imshow(load * experts, cmap="RdBu_r", vmin=0, vmax=2, aspect="auto", interpolation="nearest")
    if layers <= 12 and experts <= 8:
        for (layer, expert), share in np.ndenumerate(load):
            color = "white" if abs(share * experts - 1) > 0.6 else "black"
            latest.text(expert, layer, f"{share:.0%}", ha="center", va="center", color=color)
    figure.colorbar(image, label="load over an even share", extend="max")
    latest.set(xlabel="expert", ylabel="layer", title=f"Load in steps {recent[0]['step']:,} to {recent[-1]['step']:,}")
    busiest = np.array([[step["step"], *np.max(step["expert_load"], axis=1) * experts] for step in steps])
    busiest = windowed_means(busiest, math.ceil(len(steps) / 200))
    for layer in range(layers):
        color = f"C{layer}" if layers <= 10 else colormaps["viridis"](layer / (layers - 1))
        label = f"layer {layer}" if layers <= 10 or layer in (0, layers // 2, layers - 1) else None
        marker = "." if len(steps) < 30 else None
        history.plot(busiest[:, 0], busiest[:, layer + 1], linewidth=1, marker=marker, color=color, label=label)
    _mark_stages(history, steps, steps[0]["step"])
    history.set(xlabel="step", ylabel="load over an even share", title="The busiest expert", ylim=(1, None))
    history.legend(loc="lower left", bbox_to_anchor=(1, 0), frameon=False)
    for axis in (latest.xaxis, latest.yaxis):
        axis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    return figure


def position_chart(evaluations: Mapping[str, Record]) -> Figure:
    """A curve for each evaluation, under its label."""
    figure = Figure((9, 4.5), layout="constrained")
    axes = figure.subplots()
    for label, record in evaluations.items():
        points = np.array([[band["stop"], band["loss"]] for band in record["loss_by_position"]], float)
        axes.plot(*points.T, marker="o", markersize=4, label=literal(label))
    axes.set_xscale("log", base=2)
    axes.xaxis.set(major_formatter=THOUSANDS, minor_locator=NullLocator())
    axes.set(xlabel="position in the document (end of each band)", ylabel="held-out loss (nats per token)")
    axes.grid(alpha=0.3)
    figure.legend(loc="outside upper center", ncols=2, frameon=False)
    return figure


def windowed_means(table: NDArray[np.float64], stride: int) -> NDArray[np.float64]:
    """The mean of every `stride` rows, without the values that are missing."""
    starts = np.arange(0, len(table), stride)
    sums, counts = (np.add.reduceat(x, starts) for x in (np.nan_to_num(table), np.isfinite(table).astype(int)))
    return np.where(counts > 0, sums / np.maximum(counts, 1), np.nan)


def _mark_stages(axes: Axes, steps: Sequence[Record], first_step: int) -> None:
    """Mark where each stage begins, on an axis of steps that starts at `first_step`."""
    for number, (name, records) in enumerate(itertools.groupby(steps, lambda step: step["stage"])):
        first = next(records)["step"]
        if number:
            axes.axvline(first - 0.5, color="gray", linestyle="--", linewidth=1)
        # Neighbouring labels stand at different heights, as a stage may be very short.
        place = (first - 0.5 * bool(number), 0.98 - 0.06 * (number % 4))
        label = axes.annotate(literal(name), place, (4, 0), axes.get_xaxis_transform(), "offset points", va="top")
        label.set(color="dimgray", bbox={"facecolor": "white", "edgecolor": "none", "alpha": 0.85, "pad": 1.5})
    margin = 0.5 + (steps[-1]["step"] - first_step) / 50
    axes.set_xlim(first_step - margin, steps[-1]["step"] + margin)
    axes.xaxis.set(
        major_locator=MaxNLocator("auto", steps=[1, 2, 5, 10], integer=True, min_n_ticks=1), major_formatter=THOUSANDS
    )


def literal(text: str) -> str:
    """matplotlib reads what lies between dollar signs as a formula."""
    return text.replace("$", r"\$")
