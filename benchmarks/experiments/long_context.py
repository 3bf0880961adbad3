"""Does a small model recall facts at 32 times its pretrained length, and how much of that is the extension's work?

    python -m benchmarks.experiments.long_context [--lengths 8192 131072] [--seeds 3]
        [overrides of `gptoss train`, such as data]

8192    `experiment=retrieval_4_keys`, with four keys in each text.
131072  `experiment=retrieval` and then `experiment=retrieval_131k`, with one needle, for seed 0.

The all-windowed control is trained for seed 0. The same command resumes, and leaves its pictures under --out.
"""

import math
from pathlib import Path

from benchmarks.experiments.held_out import score
from benchmarks.experiments.trials import Trials, mean_and_range, options, print_header, print_row, quoted
from gptoss_train.config.evaluation import EvalSuiteConfig, RetrievalGridConfig
from gptoss_train.config.model import SLIDING_ATTENTION
from gptoss_train.run.journal import Record
from gptoss_train.tools import charts, score_charts

STRETCH = 32
NEEDLES = {8192: 4, 131_072: 1}
TRIALS = {8192: 100, 131_072: 20}  # in each of four bands of depth
HELD_OUT_TOKENS = 131_072
WINDOWED = f"model.layer_types=[{SLIDING_ATTENTION},{SLIDING_ATTENTION}]"
# Whether it is the control, the stage whose last checkpoint is scored, and the YaRN factor.
ARMS = {
    "Plain RoPE": (False, "pretrain", 1),
    "YaRN, untrained": (False, "pretrain", STRETCH),
    "After extension": (False, "extend", STRETCH),
    "All-windowed control, after extension": (True, "extend", STRETCH),
}


def train(trials: Trials, length: int, models: list[list[str]], overrides: list[str]) -> list[dict[str, Path]]:
    common = ["run.until=null", "eval.tokens=0", "guard.divergence_margin=1", *overrides]
    if length == 8192:
        return [run.checkpoints for run in trials(["experiment=retrieval_4_keys", *each, *common] for each in models)]
    short = trials(["experiment=retrieval", *each, *common, "run.until=pretrain"] for each in models)
    starts = [f"init_from={quoted(run.checkpoints['pretrain'])}" for run in short]
    return [run.checkpoints for run in trials(["experiment=retrieval_131k", start, *common] for start in starts)]


def recalled(records: list[Record], row: int) -> str:
    """In percent for each seed, or with the 95% Wilson interval if there is only one."""
    grids = [record["retrieval"]["needle"] for record in records]
    counts = [(sum(grid["correct"][row]), sum(grid["trials"][row])) for grid in grids]
    if len(counts) > 1:
        return ", ".join(f"{100 * found / trials:.1f}" for found, trials in counts) + "%"
    ((found, trials),) = counts
    spread = 1.96 * math.sqrt(found * (trials - found) / trials + 1.96**2 / 4)
    low, high = ((found + 1.96**2 / 2 + sign * spread) / (trials + 1.96**2) for sign in (-1, 1))
    return f"{found}/{trials} ({abs(low) * 100:.0f}-{high:.0%})"


def report(out: Path, length: int, arms: dict[str, list[dict[str, Record]]]) -> None:
    short = length // STRETCH
    print_header(
        "", *(f"{what} at {each:,}" for what in ("Recall", "Loss") for each in (short, length)), "Gain", "Lift"
    )
    for name, seeds in arms.items():
        near, far = ([records[str(each)] for records in seeds] for each in (short, length))
        losses = (mean_and_range([record["loss"] for record in records]) for records in (near, far))
        lift = mean_and_range([record["retrieval"]["needle"]["lift_by_length"][-1]["mean"] for record in far], 1)
        gain = mean_and_range([record["distant_context"]["gain"] for record in far])
        print_row(name, recalled(far, 0), recalled(far, -1), *losses, gain, lift)
    first = {name: seeds[0][str(length)] for name, seeds in arms.items()}
    grids = {name: record["retrieval"]["needle"] for name, record in first.items()}
    score_charts.retrieval_chart(grids).savefig(out / f"retrieval-{length}.png", dpi=90)
    charts.position_chart(first).savefig(out / f"loss-by-position-{length}.png", dpi=90)


def main() -> None:
    parser = options(__doc__)
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("--lengths", type=int, nargs="+", choices=list(NEEDLES), default=list(NEEDLES))
    parser.add_argument("--seeds", type=int, default=3)
    arguments = parser.parse_args()
    trials = Trials(arguments)
    for length in arguments.lengths:
        short, seeds = length // STRETCH, range(arguments.seeds if length == 8192 else 1)
        *runs, control = train(trials, length, [*([f"seed={seed}"] for seed in seeds), [WINDOWED]], arguments.overrides)
        grid = RetrievalGridConfig(
            tasks=["needle"], lengths=[short, 8 * short, length], needles=NEEDLES[length], trials=TRIALS[length]
        )
        measures = {
            short: EvalSuiteConfig(tokens=HELD_OUT_TOKENS, retrieval=RetrievalGridConfig(tasks=[])),
            length: EvalSuiteConfig(tokens=HELD_OUT_TOKENS, retrieval=grid),
        }
        scoring = {
            name: [trials.pool.submit(score, run[stage], factor, measures) for run in ([control] if windowed else runs)]
            for name, (windowed, stage, factor) in ARMS.items()
        }
        report(trials.out, length, {name: [each.result() for each in jobs] for name, jobs in scoring.items()})


if __name__ == "__main__":
    main()
