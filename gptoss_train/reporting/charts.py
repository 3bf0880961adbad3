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

from gptoss_train.evaluation.report import source_losses
from gptoss_train.reporting.journal import ENTRY_LOSS

Record = Mapping[str, Any]

MOST_POINTS = 1000  # a longer curve is drawn as means over neighbouring steps
THOUSANDS = FuncFormatter(lambda value, _: f"{value:,.0f}")


def loss_chart(steps: Sequence[Record], evaluations: Sequence[Record]) -> Figure:
    """With several entries or sources, each has its curve in a second row."""
    entries = sorted({key for step in steps for key in step if key.startswith(ENTRY_LOSS)})
    apart = len(entries) > 1 or any(map(source_losses, evaluations))
    figure = Figure((9, 8.5 if apart else 4.5), layout="constrained")
    grid = figure.add_gridspec(1 + apart, 2)
    axes = figure.add_subplot(grid[0, :])
    stride = math.ceil(len(steps) / MOST_POINTS)
    curve = means(np.array([[step["step"], step["loss"]] for step in steps], float), stride)
    label = "training" if stride == 1 else f"training, mean of {stride:,} steps"
    axes.plot(*curve.T, linewidth=1, marker="." if len(steps) < 30 else None, label=label)
    if trained := [record for record in evaluations if record["moment"] in ("during", "end")]:
        points = np.array([[record["step"], record["loss"]] for record in trained], float)
        axes.plot(*points.T, "o", color="C1", label="held out")
    if skipped := [step["step"] for step in steps if step.get("skipped")]:
        axes.plot(
            skipped, [0.02] * len(skipped), "x", color="C3", transform=axes.get_xaxis_transform(), label="skipped"
        )
    _mark_stages(axes, steps)
    axes.set(xlabel="step", ylabel="loss (nats per token)")
    axes.grid(axis="y", alpha=0.3)
    figure.legend(loc="outside upper right", ncols=3, frameon=False)
    if apart:
        training = figure.add_subplot(grid[1, 0])
        _draw_sources(training, figure.add_subplot(grid[1, 1], sharey=training), steps, entries, evaluations)
    return figure


def _draw_sources(
    training: Axes, held_out: Axes, steps: Sequence[Record], entries: Sequence[str], evaluations: Sequence[Record]
) -> None:
    """`entries` are keys of the steps. An entry and a source of one name share a colour."""
    scored = [record for record in evaluations if record["moment"] in ("during", "end")]
    sources = sorted({name for record in scored for name in record.get("sources", {})})
    names = sorted({*sources, *(key.removeprefix(ENTRY_LOSS) for key in entries)})
    for key in entries:
        curve = np.array([[step["step"], step[key]] for step in steps if key in step], float)
        name, curve = key.removeprefix(ENTRY_LOSS), means(curve, math.ceil(len(curve) / (MOST_POINTS / 4)))
        marker = "." if len(curve) < 30 else None
        training.plot(*curve.T, linewidth=1, marker=marker, color=f"C{names.index(name)}", label=literal(name))
    for name in sources:
        points = [[each["step"], each["sources"][name]["loss"]] for each in scored if name in each.get("sources", {})]
        held_out.plot(
            *np.array(points, float).T, "o-", markersize=4, color=f"C{names.index(name)}", label=literal(name)
        )
    for axes, title in ((training, "Training, by entry of the mixture"), (held_out, "Held out, by source")):
        _mark_stages(axes, steps)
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
    busiest = means(busiest, math.ceil(len(steps) / 200))
    for layer in range(layers):
        color = f"C{layer}" if layers <= 10 else colormaps["viridis"](layer / (layers - 1))
        label = f"layer {layer}" if layers <= 10 or layer in (0, layers // 2, layers - 1) else None
        marker = "." if len(steps) < 30 else None
        history.plot(busiest[:, 0], busiest[:, layer + 1], linewidth=1, marker=marker, color=color, label=label)
    _mark_stages(history, steps)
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


def means(table: NDArray[np.float64], stride: int) -> NDArray[np.float64]:
    """The mean of every `stride` rows, without the values that are missing."""
    starts = np.arange(0, len(table), stride)
    sums, counts = (np.add.reduceat(x, starts) for x in (np.nan_to_num(table), np.isfinite(table).astype(int)))
    return np.where(counts > 0, sums / np.maximum(counts, 1), np.nan)


def _mark_stages(axes: Axes, steps: Sequence[Record]) -> None:
    for number, (name, records) in enumerate(itertools.groupby(steps, lambda step: step["stage"])):
        first = next(records)["step"]
        if number:
            axes.axvline(first - 0.5, color="gray", linestyle="--", linewidth=1)
        # Neighbouring labels stand at different heights, as a stage may be very short.
        place = (first - 0.5 * bool(number), 0.98 - 0.06 * (number % 4))
        label = axes.annotate(literal(name), place, (4, 0), axes.get_xaxis_transform(), "offset points", va="top")
        label.set(color="dimgray", bbox={"facecolor": "white", "edgecolor": "none", "alpha": 0.85, "pad": 1.5})
    margin = 0.5 + (steps[-1]["step"] - steps[0]["step"]) / 50
    axes.set_xlim(steps[0]["step"] - margin, steps[-1]["step"] + margin)
    axes.xaxis.set(
        major_locator=MaxNLocator("auto", steps=[1, 2, 5, 10], integer=True, min_n_ticks=1), major_formatter=THOUSANDS
    )


def literal(text: str) -> str:
    """matplotlib reads what lies between dollar signs as a formula."""
    return text.replace("$", r"\$")
