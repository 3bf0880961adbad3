"""How many tokens, and how much time, does Muon need for the held-out loss that AdamW reaches?

    python -m benchmarks.experiments.muon PROSE [--seeds 3] [--wide 192] [--wide-seeds 1] [--out FOLDER]

Every run is the default recipe's first stage, with a whole schedule of its own length. `model=tiny` trains on the files
in PROSE and on the default corpus, and so does a wider model. Muon has no override but `optimizer=muon` and its length.
It is held against two runs of AdamW, each at the best learning rate for the first seed:

    "AdamW"         has one learning rate for all parameters.
    "AdamW, tuned"  also has the other settings that were tuned for Muon, as they serve it best on `model=tiny`.

Muon's tokens for a loss are interpolated between its lengths, over their logarithm, seed by seed. The time of a step
is measured apart, with the optimizers taking turns on one thread. The picture goes to OUT/muon.png.
"""

import contextlib
import functools
import statistics
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

import gptoss_train
from benchmarks.experiments.trials import (
    LR_KEY,
    SINGLE_LR,
    STEPS_KEY,
    Trials,
    best_value,
    file_overrides,
    make_parser,
    mean_and_range,
    print_header,
    print_row,
    width_overrides,
)
from benchmarks.speed.timing import time_call
from gptoss_train.engine.forward import PassLayout
from gptoss_train.engine.machine import set_up_machine
from gptoss_train.model.spec import ModelSpec
from gptoss_train.model.weights import RandomWeights
from gptoss_train.planning.job_spec import StagePlan
from gptoss_train.tools.bench.timed_steps import random_batches
from tests.support.tensor_meter import build_train_step

MUON = "optimizer=muon"
LENGTHS = (200, 266, 400)  # in steps; the last is the recipe's own, and AdamW's
TUNINGS = ((10, 0.9), (10, 0.8), (20, 0.9))  # vector_lr_ratio and beta1
_TIMED_STEPS = 30


@dataclass(frozen=True)
class Comparison:
    """The held-out losses of Muon and of each kind of AdamW, on one corpus at one width."""

    title: str
    loss_by_lr: dict[str, dict[float, float]]  # for each kind of AdamW, of the first seed
    adamw: dict[str, list[float]]  # for each kind, each seed's at the best learning rate
    muon: list[list[float]]  # for each seed, by length
    step_ratio: float  # Muon's time for a step over AdamW's

    def token_shares(self, kind: str) -> list[float]:
        """Return for each seed the share of this AdamW's tokens with which Muon reaches the same loss."""
        return [steps_for(loss, curve) / LENGTHS[-1] for loss, curve in zip(self.adamw[kind], self.muon, strict=True)]


def steps_for(loss: float, curve: list[float]) -> float:
    """Return the steps at which a curve over `LENGTHS` reaches a loss. Beyond its ends it is extrapolated."""
    points_above = sum(point > loss for point in curve)
    first = min(max(points_above - 1, 0), len(curve) - 2)
    short, long = LENGTHS[first : first + 2]
    worse, better = curve[first : first + 2]
    return short * (long / short) ** ((worse - loss) / (worse - better))


def step_seconds(model: list[str]) -> dict[str, float]:
    """Return each optimizer's median time for a plain step, and for one that also measures its norms by layer."""
    steps = {}
    for name in ("adamw", "muon"):
        config = gptoss_train.compose([*model, f"optimizer={name}", "device=cpu"])
        machine = set_up_machine(config)
        stage = config.resolved_stages()[0]
        plan = StagePlan.for_stage(stage, 1, stage.global_batch_size)
        with contextlib.redirect_stdout(None):
            train_step = build_train_step(RandomWeights(config.model, stage.rope, 0), config, machine)
        spec = ModelSpec.from_config(config.model, stage.rope)
        step = functools.partial(train_step.run, random_batches(config.model, plan, machine), PassLayout.of(plan), spec)
        steps |= {
            name: functools.partial(step, 1e-4),
            f"{name} with norms": functools.partial(step, 1e-4, measure=True),
        }
    rounds = [{name: time_call(step) for name, step in steps.items()} for _ in range(_TIMED_STEPS)]
    return {name: statistics.median(times[name] for times in rounds) for name in steps}


def best_tuning(trials: Trials, data: list[str]) -> list[str]:
    """Return the overrides from `TUNINGS` that serve AdamW best on this data."""
    tunings = [[f"optimizer.vector_lr_ratio={ratio}", f"optimizer.beta1={beta}"] for ratio, beta in TUNINGS]
    losses = [run.loss for run in trials(data + tuning for tuning in tunings)]
    return tunings[int(np.argmin(losses))]


def compare(
    trials: Trials, title: str, common: list[str], tuned: list[str], seeds: int, step_ratio: float
) -> Comparison:
    """Train both kinds of AdamW at their best learning rates, and Muon at each length."""
    loss_by_lr = {}
    adamw = {}
    for kind, overrides in (("AdamW", [*common, SINGLE_LR]), ("AdamW, tuned", common + tuned)):
        loss_by_lr[kind] = trials.search(overrides, LR_KEY, 3e-3)
        best_lr = best_value(loss_by_lr[kind])
        runs = trials([*overrides, f"{LR_KEY}={best_lr:g}", f"seed={seed}"] for seed in range(seeds))
        adamw[kind] = [run.loss for run in runs]
    runs = trials([*common, MUON, f"{STEPS_KEY}={steps}", f"seed={seed}"] for seed in range(seeds) for steps in LENGTHS)
    muon = np.reshape([run.loss for run in runs], (seeds, -1)).tolist()
    return Comparison(title, loss_by_lr, adamw, muon, step_ratio)


def report(comparisons: list[Comparison]) -> None:
    """Print Muon's losses, and then its share of each AdamW's tokens and time."""
    print_header("Runs", *(f"Muon, {steps} steps" for steps in LENGTHS))
    for comparison in comparisons:
        print_row(comparison.title, *map(mean_and_range, zip(*comparison.muon, strict=True)))
    print_header("Runs", "Against", "Its loss", "Muon's share of the tokens", "Of the time", "Its loss by LR")
    for comparison in comparisons:
        for kind, losses in comparison.adamw.items():
            shares = comparison.token_shares(kind)
            by_lr = ", ".join(f"{lr:g}: {loss:.3f}" for lr, loss in comparison.loss_by_lr[kind].items())
            time = f"{statistics.mean(shares) * comparison.step_ratio:.2f}"
            print_row(comparison.title, kind, mean_and_range(losses), mean_and_range(shares, 2), time, by_lr)


def draw(comparisons: list[Comparison], path: Path) -> None:
    """Draw Muon's loss by its share of the tokens, with a panel for each comparison."""
    figure = Figure((3.1 * len(comparisons), 3.9), layout="constrained")
    shares = np.array(LENGTHS) / LENGTHS[-1]
    for axes, comparison in zip(figure.subplots(1, len(comparisons)), comparisons, strict=True):
        axes.plot(shares, np.mean(comparison.muon, 0), color="C0", label="Muon")
        axes.plot(shares, np.transpose(comparison.muon), "o", color="C0", markersize=4)
        for color, (kind, losses) in zip(("C1", "C2"), comparison.adamw.items(), strict=True):
            axes.axhline(np.mean(losses), color=color, linestyle="--", label=f"{kind}, with all the tokens")
            axes.plot([1] * len(losses), losses, "o", color=color, markersize=4)
        axes.set_xticks(shares, ["1/2", "2/3", "1"])
        axes.set(title=comparison.title, xlabel="share of the recipe's tokens")
        axes.grid(alpha=0.3)
    figure.axes[0].set_ylabel("held-out loss (nats per token)")
    figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=3, frameon=False)
    figure.savefig(path, dpi=100)


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("prose", type=Path)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--wide", type=int, default=192, help="the wider model's hidden size, a multiple of 64")
    parser.add_argument("--wide-seeds", type=int, default=1)
    arguments = parser.parse_args()
    trials = Trials(arguments)
    corpora = {"Prose": file_overrides(arguments.prose), "Code": []}
    comparisons = []
    tunings = {name: best_tuning(trials, data) for name, data in corpora.items()}
    print(*(f"AdamW, tuned on {name.lower()}: {' '.join(tuned)}" for name, tuned in tunings.items()), sep="\n")
    print_header("Width", "Muon's step over AdamW's", "AdamW's step with norms", "Muon's step with norms")
    for hidden, seeds in ((128, arguments.seeds), (arguments.wide, arguments.wide_seeds)):
        seconds = trials.pool.submit(step_seconds, width_overrides(hidden)).result()
        ratio = seconds["muon"] / seconds["adamw"]
        norms_ratios = [seconds[f"{name} with norms"] / seconds[name] for name in ("adamw", "muon")]
        print_row(hidden, f"{ratio:.2f}", *(f"{value:.3f}" for value in norms_ratios))
        for name, data in corpora.items():
            comparisons.append(
                compare(trials, f"{name}, width {hidden}", data + width_overrides(hidden), tunings[name], seeds, ratio)
            )
    report(comparisons)
    draw(comparisons, trials.out / "muon.png")


if __name__ == "__main__":
    main()
