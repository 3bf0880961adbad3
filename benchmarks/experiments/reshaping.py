"""What does starting from trained weights of another shape save, against training that shape from scratch?

    python -m benchmarks.experiments.reshaping [--seeds 3] [--steps 600] [--only pruning|growth]

All runs are `model=tiny` on Python's standard library, with a learning rate that decays to 0. A run that starts from
weights reads the text in another order than the run that made them. Learning rates are searched on the first seed, but
the models that are reshaped take that of the run from scratch, and all rankings take that of the shipped one. FLOPs are
those that MFU counts, with a third of a training pass for a teacher's forward pass.
"""

import argparse
import contextlib
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from unittest import mock

import torch

from benchmarks.experiments.trials import (
    LR_KEY,
    STEPS_KEY,
    Trial,
    Trials,
    best_value,
    format_search,
    make_parser,
    mean_and_range,
    print_header,
    print_row,
    quoted,
)
from gptoss_train.config.data import DataConfig
from gptoss_train.config.reshape import ReshapeConfig, ReshapeTextConfig, ShapeConfig
from gptoss_train.loading.sources import open_source
from gptoss_train.model.counts import ModelCounts
from gptoss_train.reshaping.ranking import ExpertUse, measure_expert_use
from gptoss_train.run.directory import EVALUATIONS_FILE
from gptoss_train.run.journal import read_records
from gptoss_train.tools.reshape import reshape

ONE_STAGE = ["~stages.extend", "stages.pretrain.final_lr_ratio=0"]
FIRST_LR = 3e-3
SEQ_LEN = 256
SEQUENCES_PER_STEP = 8
OTHER_ORDER = 100  # is added to the seed of a run that starts from weights

# Each gives the scores by which experts are kept, from their use and a seed.
RANKINGS: dict[str, Callable[[ExpertUse, int], torch.Tensor]] = {
    "Weight x norm, summed (shipped)": lambda use, _: use.contributions,
    "Weight x norm, mean over its tokens": lambda use, _: use.contributions / use.counts.clamp(min=1),
    "Counts": lambda use, _: use.counts,
    "Random": lambda use, seed: torch.rand(use.counts.shape, generator=torch.Generator().manual_seed(seed)),
}
SHIPPED = next(iter(RANKINGS))


def step_flops(weights: Path) -> float:
    """Return the FLOPs of one training step of a model."""
    return SEQUENCES_PER_STEP * ModelCounts.of(open_source(weights).config).flops([SEQ_LEN])


def first_loss(run: Trial) -> float:
    """Return the held-out loss of the weights that a run began with."""
    return read_records(run.dir / EVALUATIONS_FILE)[0]["loss"]


class Experiment:
    """The runs of all seeds, and the rows of their table."""

    def __init__(self, arguments: argparse.Namespace) -> None:
        self.trials = Trials(arguments)
        self.seeds = range(arguments.seeds)
        self.steps = arguments.steps
        self.searches: list[str] = []

    def train(self, name: str, by_seed: Sequence[list[str]], steps: int, lr: float | None = None) -> list[Trial]:
        """Train a run for each seed's overrides, at `lr` or else at the learning rate that is best for the first."""
        by_seed = [[*ONE_STAGE, *overrides, f"{STEPS_KEY}={steps}"] for overrides in by_seed]
        if lr is None:
            losses = self.trials.search(by_seed[0], LR_KEY, FIRST_LR)
            self.searches.append(f"{name}: {format_search(losses)}")
            lr = best_value(losses)
        self.last_lr = lr
        return self.trials([*overrides, f"{LR_KEY}={lr:g}"] for overrides in by_seed)

    def from_scratch(self, name: str, shape: list[str], steps: int, lr: float | None = None) -> list[Trial]:
        """Train a shape from random weights."""
        return self.train(name, [[*shape, f"seed={seed}"] for seed in self.seeds], steps, lr)

    def go_on(
        self, name: str, starts: list[Path], steps: int, teachers: Sequence[Trial] = (), lr: float | None = None
    ) -> list[Trial]:
        """Train each seed's weights further, with the vectors' learning rate of a run from scratch."""
        by_seed = []
        for seed, start in zip(self.seeds, starts, strict=True):
            by_seed.append([f"init_from={quoted(start)}", f"seed={seed + OTHER_ORDER}", "optimizer.vector_lr_ratio=10"])
            if teachers:
                by_seed[-1].append(f"distill.teacher={quoted(teachers[seed].checkpoints['pretrain'])}")
        return self.train(name, by_seed, steps, lr)

    def reshape(self, runs: list[Trial], ranking: str = SHIPPED, **shape: int) -> list[Path]:
        """Reshape each seed's run, unless that has been done, and return the folders."""
        folders = []
        for seed, run in zip(self.seeds, runs, strict=True):
            label = "-".join([run.dir.name, str(list(RANKINGS).index(ranking)), *map(str, shape.values())])
            folders.append(self.trials.out / f"reshaped-{label}")
            settings = ReshapeConfig(
                source=str(run.dir),
                out=str(folders[-1]),
                model=ShapeConfig(**shape),
                data=DataConfig(kind="stdlib", cache_dir=str(self.trials.out / "cache")),
                text=ReshapeTextConfig(score_tokens=0),
                seed=seed,
            )
            if not folders[-1].exists():
                with ranked_by(ranking, seed):
                    reshape(settings, report=lambda _: None)
        return folders

    def print_result(self, name: str, runs: list[Trial], steps: int, flops: float, began: bool = True) -> None:
        """Print a row: the tokens and the FLOPs that a result has cost, and its losses."""
        tokens = steps * SEQUENCES_PER_STEP * SEQ_LEN
        start = mean_and_range([first_loss(run) for run in runs]) if began else ""
        print_row(name, f"{tokens / 1e6:.2f}", f"{flops / 1e12:.2f}", start, mean_and_range([run.loss for run in runs]))


def ranked_by(ranking: str, seed: int) -> contextlib.AbstractContextManager[object]:
    """Return a patch under which `reshape` keeps the experts that one of the rankings prefers."""

    def measure(*arguments) -> ExpertUse:
        use = measure_expert_use(*arguments)
        return replace(use, contributions=RANKINGS[ranking](use, seed))

    return mock.patch("gptoss_train.tools.reshape.measure_expert_use", measure)


def pruning(experiment: Experiment) -> None:
    """Cut 8 experts to 4, and heal for a fifth of the tokens."""
    steps = experiment.steps
    fifth = steps // 5
    scratch = experiment.from_scratch("4 experts", [], steps)
    parents = experiment.from_scratch("8 experts", ["model.num_local_experts=8"], steps, experiment.last_lr)
    flops = step_flops(scratch[0].dir)
    parent_flops = step_flops(parents[0].dir)
    # Ranking takes a forward pass, and that of the experts once more. It is counted as two whole ones.
    ranking_flops = 2 * parent_flops / 3 * ReshapeTextConfig.fit_tokens / (SEQUENCES_PER_STEP * SEQ_LEN)
    healing_flops = fifth * flops + ranking_flops

    experiment.print_result("The parent, with 8 experts", parents, steps, steps * parent_flops, began=False)
    experiment.print_result("4 experts from scratch", scratch, steps, steps * flops, began=False)
    short = experiment.from_scratch("4 experts, a fifth", [], fifth)
    experiment.print_result("The same for a fifth of the tokens", short, fifth, fifth * flops, began=False)

    pruned = experiment.reshape(parents, num_local_experts=4)
    healed = experiment.go_on("Pruned", pruned, fifth)
    healing_lr = experiment.last_lr
    experiment.print_result("Pruned to 4 and healed", healed, fifth, healing_flops)
    distilled = experiment.go_on("Pruned, with the teacher", pruned, fifth, parents)
    experiment.print_result("The same with the teacher", distilled, fifth, healing_flops + fifth * parent_flops / 3)
    for ranking in list(RANKINGS)[1:]:
        starts = experiment.reshape(parents, ranking, num_local_experts=4)
        healed = experiment.go_on(ranking, starts, fifth, lr=healing_lr)
        experiment.print_result(f"Pruned by: {ranking}", healed, fifth, healing_flops)


def growth(experiment: Experiment) -> None:
    """Spend a third of a budget on a smaller model, and the rest on what it is grown to."""
    scratch = experiment.from_scratch("4 experts", [], experiment.steps)
    lr = experiment.last_lr
    flops = step_flops(scratch[0].dir)
    budget = experiment.steps * flops
    experiment.print_result("4 layers of 4 experts from scratch", scratch, experiment.steps, budget, began=False)

    later_steps = 2 * experiment.steps // 3
    ways = {
        "2 layers": (["model.num_hidden_layers=2"], {"num_hidden_layers": 4}),
        "a dense model": (["model.num_local_experts=1", "model.num_experts_per_tok=1"], {"num_local_experts": 4}),
        "2 experts, of which a token takes 1": (
            ["model.num_local_experts=2", "model.num_experts_per_tok=1"],
            {"num_local_experts": 4},
        ),
    }
    for name, (small_shape, change) in ways.items():
        small_counts = ModelCounts.of(experiment.trials.configure(small_shape).model)
        small_flops = SEQUENCES_PER_STEP * small_counts.flops([SEQ_LEN])
        first_steps = int((budget - later_steps * flops) / small_flops)
        small = experiment.from_scratch(name, small_shape, first_steps, lr)
        grown = experiment.go_on(f"Grown from {name}", experiment.reshape(small, **change), later_steps)
        spent = first_steps * small_flops + later_steps * flops
        experiment.print_result(f"Grown from {name}", grown, first_steps + later_steps, spent)


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--steps", type=int, default=600, help="of a run from scratch")
    parser.add_argument("--only", choices=("pruning", "growth"))
    arguments = parser.parse_args()
    experiment = Experiment(arguments)
    for part in (pruning, growth):
        if arguments.only in (None, part.__name__):
            print_header("Run", "Tokens, millions", "TFLOPs", "Held-out loss at its start", "At its end")
            part(experiment)
    print("\nLearning rates:", *dict.fromkeys(experiment.searches), sep="\n  ")


if __name__ == "__main__":
    main()
