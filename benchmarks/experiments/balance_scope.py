"""Is it better to balance the experts over the whole batch than over each row?

    python -m benchmarks.experiments.balance_scope TEXT [--seeds 3] [--out FOLDER]

`model=tiny` with 8 experts trains on equal parts of code and of the prose in TEXT, so that rows differ in kind and the
experts could specialise. The built-in loss weighs a row's router probabilities by that row's own shares of the
choices. The other weighs them by the whole previous step's shares, which no layout can change. Each runs at several
coefficients, so that the two can be compared at equal balance.
"""

import json
from pathlib import Path
from typing import ClassVar

import numpy as np
import torch

import gptoss_train
from benchmarks.experiments.trials import (
    ONE_RATE,
    STEPS,
    Trial,
    Trials,
    mean_and_range,
    options,
    print_header,
    print_row,
)

COEFFICIENTS, LAST_STEPS = (0.003, 0.01, 0.03), 50


class PreviousShares(gptoss_train.Callback):
    """One instance is the callback that notes the shares, and another the loss term."""

    shares: ClassVar[list[list[float]]] = []  # [layers, experts]

    def __init__(self, coefficient: float = 0.0) -> None:
        self.coefficient = coefficient
        self.shares.clear()

    def on_step(self, run: gptoss_train.RunView, metrics: dict) -> None:
        self.shares[:] = metrics["expert_load"]

    def __call__(self, tokens: gptoss_train.Tokens) -> torch.Tensor:
        probabilities = tokens.router_logits.softmax(-1)
        experts = probabilities.shape[-1]
        shares = probabilities.new_tensor(self.shares)[:, None] if self.shares else 1 / experts
        return self.coefficient * experts * (shares * probabilities).sum(-1).mean(0)


def scope(name: str, coefficient: float) -> list[str]:
    if name == "row":
        return [f"loss.balance_coef={coefficient}"]
    target, term = "_target_=benchmarks.experiments.balance_scope.PreviousShares", "loss.terms.balance"
    return [
        "loss.balance_coef=0",
        f"callbacks.shares.{target}",
        f"{term}.{target}",
        f"{term}.coefficient={coefficient}",
    ]


def runs(text: Path, name: str, coefficient: float, seeds: int) -> list[list[str]]:
    source = f"+data.sources.prose.paths=[{json.dumps(str(text.resolve()), ensure_ascii=False)}]"
    mixture = [f"+stages.pretrain.mixture.{entry}.weight=1" for entry in ("main", "prose")]
    common = [source, *mixture, "model.num_local_experts=8", f"{STEPS}=266", ONE_RATE]
    return [[*common, *scope(name, coefficient), f"seed={seed}"] for seed in range(seeds)]


def busiest(run: Trial) -> float:
    """The busiest expert's load in a step over an even share, as a mean over the layers and the last steps."""
    load = np.array([step["expert_load"] for step in run.steps[-LAST_STEPS:]])
    return float(load.max(-1).mean() * load.shape[-1])


def main() -> None:
    parser = options(__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("--seeds", type=int, default=3)
    arguments = parser.parse_args()
    trials = Trials(arguments)
    print_header("Balanced over", "Coefficient", "Busiest expert", "Held-out loss")
    for name in ("row", "previous step"):
        for coefficient in COEFFICIENTS:
            done = trials(runs(arguments.text, name, coefficient, arguments.seeds))
            balance, loss = (
                mean_and_range([busiest(run) for run in done], 2),
                mean_and_range([run.loss for run in done]),
            )
            print_row(name, coefficient, balance, loss)


if __name__ == "__main__":
    main()
