"""How many tokens, and how much time, does Muon need for the held-out loss that AdamW reaches?

    python -m benchmarks.experiments.muon PROSE [--seeds 3] [--wide 192] [--wide-seeds 1] [--out FOLDER]

Every run is the default recipe's first stage, with a whole schedule of its own length. `model=tiny` trains on the files
in PROSE and on the default corpus, and so does a wider model. Muon has no override but `optimizer=muon` and its length.
It is held against two runs of AdamW, each at the best rate for the first seed:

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
    ONE_RATE,
    RATE,
    STEPS,
    Trials,
    files,
    lowest,
    mean_and_range,
    options,
    print_header,
    print_row,
    width,
)
from benchmarks.speed.timing import seconds
from gptoss_train.engine.forward import PassLayout
from gptoss_train.engine.machine import set_up_machine
from gptoss_train.model.spec import ModelSpec
from gptoss_train.model.weights import RandomWeights
from gptoss_train.planning.job_spec import StagePlan
from gptoss_train.tools.bench.timed_steps import random_batches
from tests.support.tensor_meter import build_train_step

MUON, LENGTHS = "optimizer=muon", (200, 266, 400)  # the last is the recipe's own, and AdamW's
TUNINGS = ((10, 0.9), (10, 0.8), (20, 0.9))  # vector_lr_ratio and beta1
_TIMED_STEPS = 30


@dataclass(frozen=True)
class Contest:
    title: str
    rates: dict[str, dict[float, float]]  # for each kind of AdamW, the first seed's loss by rate
    adamw: dict[str, list[float]]  # and each seed's at the best rate
    muon: list[list[float]]  # for each seed, by length
    step_ratio: float  # Muon's time for a step over AdamW's

    def token_shares(self, kind: str) -> list[float]:
        return [steps_for(loss, curve) / LENGTHS[-1] for loss, curve in zip(self.adamw[kind], self.muon, strict=True)]


def steps_for(loss: float, curve: list[float]) -> float:
    """Beyond the lengths that were run, the nearest two are extended."""
    first = min(max(sum(each > loss for each in curve) - 1, 0), len(curve) - 2)
    (short, long), (worse, better) = LENGTHS[first : first + 2], curve[first : first + 2]
    return short * (long / short) ** ((worse - loss) / (worse - better))


def step_seconds(model: list[str]) -> dict[str, float]:
    """Medians, of a plain step and of one that also measures its norms by layer and role."""
    steps = {}
    for name in ("adamw", "muon"):
        config = gptoss_train.compose([*model, f"optimizer={name}", "device=cpu"])
        machine, stage = set_up_machine(config), config.resolved_stages()[0]
        work = StagePlan.for_stage(stage, 1, stage.global_batch_size)
        with contextlib.redirect_stdout(None):
            learner = build_train_step(RandomWeights(config.model, stage.rope, 0), config, machine)
        spec = ModelSpec.from_config(config.model, stage.rope)
        step = functools.partial(learner.run, random_batches(config.model, work, machine), PassLayout.of(work), spec)
        steps |= {
            name: functools.partial(step, 1e-4),
            f"{name} with norms": functools.partial(step, 1e-4, measure=True),
        }
    rounds = [{name: seconds(step) for name, step in steps.items()} for _ in range(_TIMED_STEPS)]
    return {name: statistics.median(each[name] for each in rounds) for name in steps}


def best_tuning(trials: Trials, data: list[str]) -> list[str]:
    tunings = [[f"optimizer.vector_lr_ratio={ratio}", f"optimizer.beta1={beta}"] for ratio, beta in TUNINGS]
    return tunings[int(np.argmin([run.loss for run in trials(data + each for each in tunings)]))]


def contest(trials: Trials, title: str, common: list[str], tuned: list[str], seeds: int, step_ratio: float) -> Contest:
    rates, adamw = {}, {}
    for kind, overrides in (("AdamW", [*common, ONE_RATE]), ("AdamW, tuned", common + tuned)):
        rates[kind] = trials.climb(overrides, RATE, 3e-3)
        runs = trials([*overrides, f"{RATE}={lowest(rates[kind]):g}", f"seed={seed}"] for seed in range(seeds))
        adamw[kind] = [run.loss for run in runs]
    runs = trials([*common, MUON, f"{STEPS}={steps}", f"seed={seed}"] for seed in range(seeds) for steps in LENGTHS)
    return Contest(title, rates, adamw, np.reshape([run.loss for run in runs], (seeds, -1)).tolist(), step_ratio)


def report(contests: list[Contest]) -> None:
    print_header("Runs", *(f"Muon, {steps} steps" for steps in LENGTHS))
    for each in contests:
        print_row(each.title, *map(mean_and_range, zip(*each.muon, strict=True)))
    print_header("Runs", "Against", "Its loss", "Muon's share of the tokens", "Of the time", "Its loss by rate")
    for each in contests:
        for kind, losses in each.adamw.items():
            shares = each.token_shares(kind)
            by_rate = ", ".join(f"{rate:g}: {loss:.3f}" for rate, loss in each.rates[kind].items())
            time = f"{statistics.mean(shares) * each.step_ratio:.2f}"
            print_row(each.title, kind, mean_and_range(losses), mean_and_range(shares, 2), time, by_rate)


def draw(contests: list[Contest], path: Path) -> None:
    figure = Figure((3.1 * len(contests), 3.9), layout="constrained")
    shares = np.array(LENGTHS) / LENGTHS[-1]
    for axes, each in zip(figure.subplots(1, len(contests)), contests, strict=True):
        axes.plot(shares, np.mean(each.muon, 0), color="C0", label="Muon")
        axes.plot(shares, np.transpose(each.muon), "o", color="C0", markersize=4)
        for color, (kind, losses) in zip(("C1", "C2"), each.adamw.items(), strict=True):
            axes.axhline(np.mean(losses), color=color, linestyle="--", label=f"{kind}, with all the tokens")
            axes.plot([1] * len(losses), losses, "o", color=color, markersize=4)
        axes.set_xticks(shares, ["1/2", "2/3", "1"])
        axes.set(title=each.title, xlabel="share of the recipe's tokens")
        axes.grid(alpha=0.3)
    figure.axes[0].set_ylabel("held-out loss (nats per token)")
    figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=3, frameon=False)
    figure.savefig(path, dpi=100)


def main() -> None:
    parser = options(__doc__)
    parser.add_argument("prose", type=Path)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--wide", type=int, default=192, help="the wider model's hidden size, a multiple of 64")
    parser.add_argument("--wide-seeds", type=int, default=1)
    arguments = parser.parse_args()
    trials, contests, corpora = Trials(arguments), [], {"Prose": files(arguments.prose), "Code": []}
    tunings = {name: best_tuning(trials, data) for name, data in corpora.items()}
    print(*(f"AdamW, tuned on {name.lower()}: {' '.join(tuned)}" for name, tuned in tunings.items()), sep="\n")
    print_header("Width", "Muon's step over AdamW's", "AdamW's step with norms", "Muon's step with norms")
    for hidden, seeds in ((128, arguments.seeds), (arguments.wide, arguments.wide_seeds)):
        taken = trials.pool.submit(step_seconds, width(hidden)).result()
        ratio = taken["muon"] / taken["adamw"]
        print_row(hidden, f"{ratio:.2f}", *(f"{taken[f'{k} with norms'] / taken[k]:.3f}" for k in ("adamw", "muon")))
        for name, data in corpora.items():
            contests.append(
                contest(trials, f"{name}, width {hidden}", data + width(hidden), tunings[name], seeds, ratio)
            )
    report(contests)
    draw(contests, trials.out / "muon.png")


if __name__ == "__main__":
    main()
