"""Is it better to balance the experts over the whole batch than over each sequence?

    python -m benchmarks.experiments.balance_scope TEXT [--seeds 3] [--out FOLDER]

`model=tiny` with 8 experts trains on equal parts of code and of the prose in TEXT, so that sequences differ in kind
and the experts could specialize. The built-in loss weighs a sequence's router probabilities by that sequence's own
shares of the choices. The other weighs them by the whole previous step's shares, which no layout can change. Each runs
at several coefficients, so that the two can be compared at equal balance.
"""

from pathlib import Path
from typing import ClassVar

import numpy as np
import torch

import gptoss_train
from benchmarks.experiments.trials import (
    SINGLE_LR,
    STEPS_KEY,
    Trial,
    Trials,
    make_parser,
    mean_and_range,
    print_header,
    print_row,
    quoted,
)

COEFFICIENTS = (0.003, 0.01, 0.03)
LAST_STEPS = 50


class PreviousShares(gptoss_train.Callback):
    """A balance loss on the previous step's expert loads. One instance is the callback, and another the loss term."""

    shares: ClassVar[list[list[float]]] = []  # [layers, experts]

    def __init__(self, coefficient: float = 0.0) -> None:
        self.coefficient = coefficient
        self.shares.clear()

    def on_step(self, run: gptoss_train.RunView, metrics: dict) -> None:
        """Keep the step's expert loads for the loss term."""
        self.shares[:] = metrics["expert_load"]

    def __call__(self, tokens: gptoss_train.Tokens) -> torch.Tensor:
        """Return each token's balance loss. Before the first step the loads count as even."""
        probabilities = tokens.router_logits.softmax(-1)
        experts = probabilities.shape[-1]
        shares = probabilities.new_tensor(self.shares)[:, None] if self.shares else 1 / experts
        return self.coefficient * experts * (shares * probabilities).sum(-1).mean(0)


def scope_overrides(name: str, coefficient: float) -> list[str]:
    """Return the overrides that balance over each sequence, or over the previous step."""
    if name == "sequence":
        return [f"loss.balance_coef={coefficient}"]
    target = "_target_=benchmarks.experiments.balance_scope.PreviousShares"
    term = "loss.terms.balance"
    return [
        "loss.balance_coef=0",
        f"callbacks.shares.{target}",
        f"{term}.{target}",
        f"{term}.coefficient={coefficient}",
    ]


def run_overrides(text: Path, name: str, coefficient: float, seeds: int) -> list[list[str]]:
    """Return the overrides of one run for each seed."""
    source = f"+data.sources.prose.paths=[{quoted(text)}]"
    mixture = [f"+stages.pretrain.mixture.{entry}.weight=1" for entry in ("main", "prose")]
    common = [source, *mixture, "model.num_local_experts=8", f"{STEPS_KEY}=266", SINGLE_LR]
    return [[*common, *scope_overrides(name, coefficient), f"seed={seed}"] for seed in range(seeds)]


def busiest_load(run: Trial) -> float:
    """Return the busiest expert's load over an even share, as a mean over the layers and the last steps."""
    load = np.array([step["expert_load"] for step in run.steps[-LAST_STEPS:]])
    return float(load.max(-1).mean() * load.shape[-1])


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("--seeds", type=int, default=3)
    arguments = parser.parse_args()
    trials = Trials(arguments)
    print_header("Balanced over", "Coefficient", "Busiest expert", "Held-out loss")
    for name in ("sequence", "previous step"):
        for coefficient in COEFFICIENTS:
            done = trials(run_overrides(arguments.text, name, coefficient, arguments.seeds))
            balance = mean_and_range([busiest_load(run) for run in done], digits=2)
            loss = mean_and_range([run.loss for run in done])
            print_row(name, coefficient, balance, loss)


if __name__ == "__main__":
    main()
