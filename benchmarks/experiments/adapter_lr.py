"""Which learning rate suits adapters, beside the one that suits the matrices that they adapt?

    python -m benchmarks.experiments.adapter_lr TEXT_FOLDER [--widths 64 128 256] [--only widths recipes]

A two-layer model of each width is pretrained on Python, and then fine-tuned on the prose in TEXT_FOLDER.

widths    Only attention and the experts learn, in full or through adapters. Each has its learning rate searched.
recipes   The model of width 128 is fine-tuned by the supplied recipes, with the default ratio and with others.
"""

import math
from pathlib import Path

from benchmarks.experiments.trials import (
    LR_KEY,
    STEPS_KEY,
    Trials,
    best_value,
    file_overrides,
    format_search,
    make_parser,
    print_header,
    print_row,
    quoted,
    width_overrides,
)

PRETRAINING = [
    "~stages.extend", "optimizer=muon", "optimizer.base_width=128", "eval.tokens=0", "model.vocab_size=1024",
    "model.num_hidden_layers=2", f"{STEPS_KEY}=200",
]  # fmt: skip
ONLY_MATRICES = [
    "~stages.extend", f"{STEPS_KEY}=64", "stages.pretrain.batch_tokens=1024", "eval.tokens=8192",
    "freeze=[embedding,head,router,norms,sinks]", "optimizer.lora_lr_ratio=1",
]  # fmt: skip
# Each is a rank and an alpha.
ADAPTERS = [(4, 32), (16, 32), (4, 4)]
RECIPE_WIDTH = 128
RECIPE_RANK = "lora.rank=8"
# The supplied learning rates and schedules, with fewer steps and tokens.
DEFAULT_RECIPE = [f"{STEPS_KEY}=200", "stages.pretrain.batch_tokens=1024", "eval.tokens=8192", "~stages.extend"]
RECIPES = {
    "The default recipe": DEFAULT_RECIPE,
    "`optimizer=muon`": [*DEFAULT_RECIPE, "optimizer=muon"],
    "`recipe=extend_131k`": [
        "recipe=extend_131k", "run.until=null", "eval.tokens=8192", "parallel.zero_stage=1", "parallel.sequence=1",
        "memory.recompute=false", "stages.extend.seq_len=512", "stages.extend.batch_tokens=512",
        "stages.extend.steps=200", "stages.extend.mixture.long.min_length=0",
    ],
}  # fmt: skip


def interpolate_best(losses: dict[float, float]) -> float:
    """Return the lowest point of a parabola in the logarithm, through the best value and its two neighbours."""
    best = best_value(losses)
    below = losses[best / 2]
    above = losses[best * 2]
    if math.isinf(above):
        return best
    slope = (above - below) / 2
    curvature = below - 2 * losses[best] + above
    return best * 2 ** (-slope / curvature)


def compare_widths(trials: Trials, starts: dict[int, list[str]]) -> None:
    """Print the best learning rate of full training and of each kind of adapter, at each width."""
    print_header("Width", "Rank", "Alpha", "Best learning rate", "Ratio", "Loss", "Losses by learning rate")
    for width, start in starts.items():
        common = [*start, *ONLY_MATRICES]
        searches = {("full", ""): trials.search(common, LR_KEY, 4e-3 * 128 / width)}
        for rank, alpha in ADAPTERS:
            overrides = [*common, f"lora.rank={rank}", f"lora.alpha={alpha}"]
            searches[rank, alpha] = trials.search(overrides, LR_KEY, 4e-3)
        full_lr = interpolate_best(searches["full", ""])
        for (rank, alpha), losses in searches.items():
            lr = interpolate_best(losses)
            ratio = lr / full_lr
            least_loss = min(losses.values())
            print_row(width, rank, alpha, f"{lr:.1e}", f"{ratio:.2f}", f"{least_loss:.3f}", format_search(losses))


def compare_recipes(trials: Trials, start: list[str]) -> None:
    """Print the held-out loss of each recipe, in full and with adapters at several ratios."""
    arms = {
        "Full training": [],
        "Ratio 0.5": [RECIPE_RANK, "optimizer.lora_lr_ratio=0.5"],
        "Default ratio": [RECIPE_RANK],
        "Ratio 10": [RECIPE_RANK, "optimizer.lora_lr_ratio=10"],
    }
    print_header("", *arms)
    for name, recipe in RECIPES.items():
        runs = trials([*start, *recipe, *overrides] for overrides in arms.values())
        print_row(name, *(f"{run.loss:.3f}" for run in runs))


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("--widths", type=int, nargs="+", default=[64, 128, 256])
    parser.add_argument("--only", nargs="+", choices=["widths", "recipes"], default=["widths", "recipes"])
    arguments = parser.parse_args()
    trials = Trials(arguments)
    text = [*file_overrides(arguments.text), "data.val_fraction=0.2"]

    def start_from(width: int) -> list[str]:
        (run,) = trials([[*PRETRAINING, *width_overrides(width)]])
        return [f"init_from={quoted(run.dir)}", *text]

    if "widths" in arguments.only:
        compare_widths(trials, {width: start_from(width) for width in arguments.widths})
    if "recipes" in arguments.only:
        compare_recipes(trials, start_from(RECIPE_WIDTH))
    trials.pool.shutdown()


if __name__ == "__main__":
    main()
