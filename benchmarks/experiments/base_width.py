"""Does the best learning rate carry over to a model four times as wide?

    python -m benchmarks.experiments.base_width TEXT [--narrow 32] [--out FOLDER]

`model=tiny` is made narrow and wide, and runs the default recipe's first stage on the files in TEXT. For each optimizer
the rate is halved and doubled until the best one has a worse one on either side. A parabola through those three, over
the logarithm of the rate, gives the best rate between them.
"""

import math
from pathlib import Path

import numpy as np

from benchmarks.experiments.trials import ONE_RATE, RATE, Trials, files, lowest, options, print_header, print_row, width

START = 6e-3


def fitted_best(losses: dict[float, float]) -> float:
    best = lowest(losses)
    around = [losses[best * factor] for factor in (0.5, 1, 2)]
    if not all(map(math.isfinite, around)):
        return best
    curvature, slope, _ = np.polyfit([-1, 0, 1], around, 2)
    return best * 2 ** (-slope / (2 * curvature))


def main() -> None:
    parser = options(__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("--narrow", type=int, default=32, help="a multiple of 32")
    arguments = parser.parse_args()
    trials, narrow, wide = Trials(arguments), arguments.narrow, 4 * arguments.narrow
    print_header("Optimizer", "Width", "base_width", "Best rate, fitted", "Over the narrow model's", "Loss by rate")
    for optimizer in ("adamw", "muon"):
        common = [*files(arguments.text), f"optimizer={optimizer}"]
        if optimizer == "adamw":
            common.append(ONE_RATE)
        tuned = trials.climb([*common, *width(narrow)], RATE, START)
        for hidden, base in ((narrow, "null"), (wide, narrow), (wide, "null")):
            losses = trials.climb([*common, *width(hidden), f"optimizer.base_width={base}"], RATE, START)
            best, listed = fitted_best(losses), ", ".join(f"{rate:g}: {loss:.3f}" for rate, loss in losses.items())
            print_row(optimizer, hidden, base, f"{best:.2g}", f"{best / fitted_best(tuned):.2f}", listed)


if __name__ == "__main__":
    main()
