"""Does the best learning rate carry over to a model four times as wide?

    python -m benchmarks.experiments.base_width TEXT [--narrow 32] [--out FOLDER]

`model=tiny` is made narrow and wide, and runs the default recipe's first stage on the files in TEXT. For each optimizer
the learning rate is halved and doubled until the best one has a worse one on either side. A parabola through those
three, over the logarithm of the learning rate, gives the best one between them.
"""

import math
from pathlib import Path

import numpy as np

from benchmarks.experiments.trials import (
    LR_KEY,
    SINGLE_LR,
    Trials,
    best_value,
    file_overrides,
    make_parser,
    print_header,
    print_row,
    width_overrides,
)

FIRST_LR = 6e-3


def fit_best_lr(losses: dict[float, float]) -> float:
    """Return the minimum of the parabola through the best learning rate and its two neighbours."""
    best = best_value(losses)
    around = [losses[best * factor] for factor in (0.5, 1, 2)]
    if not all(map(math.isfinite, around)):
        return best
    curvature, slope, _ = np.polyfit([-1, 0, 1], around, 2)
    return best * 2 ** (-slope / (2 * curvature))


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("--narrow", type=int, default=32, help="a multiple of 32")
    arguments = parser.parse_args()
    trials = Trials(arguments)
    narrow = arguments.narrow
    wide = 4 * narrow
    print_header("Optimizer", "Width", "base_width", "Best LR, fitted", "Over the narrow model's", "Loss by LR")
    for optimizer in ("adamw", "muon"):
        common = [*file_overrides(arguments.text), f"optimizer={optimizer}"]
        if optimizer == "adamw":
            common.append(SINGLE_LR)
        narrow_lr = fit_best_lr(trials.search([*common, *width_overrides(narrow)], LR_KEY, FIRST_LR))
        for hidden, base_width in ((narrow, "null"), (wide, narrow), (wide, "null")):
            overrides = [*common, *width_overrides(hidden), f"optimizer.base_width={base_width}"]
            losses = trials.search(overrides, LR_KEY, FIRST_LR)
            best_lr = fit_best_lr(losses)
            loss_by_lr = ", ".join(f"{lr:g}: {loss:.3f}" for lr, loss in losses.items())
            print_row(optimizer, hidden, base_width, f"{best_lr:.2g}", f"{best_lr / narrow_lr:.2f}", loss_by_lr)


if __name__ == "__main__":
    main()
