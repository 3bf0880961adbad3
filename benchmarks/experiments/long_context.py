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
from benchmarks.experiments.trials import Trials, make_parser, mean_and_range, print_header, print_row, quoted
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
    """Train each model through the extension to `length`, and return the last checkpoint of each of its stages."""
    common = ["run.until=null", "eval.tokens=0", "guard.divergence_margin=1", *overrides]
    if length == 8192:
        return [run.checkpoints for run in trials(["experiment=retrieval_4_keys", *model, *common] for model in models)]
    short = trials(["experiment=retrieval", *model, *common, "run.until=pretrain"] for model in models)
    starts = [f"init_from={quoted(run.checkpoints['pretrain'])}" for run in short]
    return [run.checkpoints for run in trials(["experiment=retrieval_131k", start, *common] for start in starts)]


def format_recall(records: list[Record], length_index: int) -> str:
    """Format the recall at one length: in percent for each seed, or for a single seed with its 95% Wilson interval."""
    grids = [record["retrieval"]["needle"] for record in records]
    counts = [(sum(grid["correct"][length_index]), sum(grid["trials"][length_index])) for grid in grids]
    if len(counts) > 1:
        return ", ".join(f"{100 * correct / trials:.1f}" for correct, trials in counts) + "%"

    correct, trials = counts[0]
    z = 1.96
    center = correct + z**2 / 2
    spread = z * math.sqrt(correct * (trials - correct) / trials + z**2 / 4)
    low = (center - spread) / (trials + z**2)
    high = (center + spread) / (trials + z**2)
    return f"{correct}/{trials} ({abs(low) * 100:.0f}-{high:.0%})"


def report(out: Path, length: int, arms: dict[str, list[dict[str, Record]]]) -> None:
    """Print a row for each arm, over its seeds, and draw the first seed's charts."""
    short = length // STRETCH
    print_header(
        "", f"Recall at {short:,}", f"Recall at {length:,}", f"Loss at {short:,}", f"Loss at {length:,}", "Gain", "Lift"
    )
    for name, seeds in arms.items():
        near = [records[str(short)] for records in seeds]
        far = [records[str(length)] for records in seeds]
        lifts = [record["retrieval"]["needle"]["lift_by_length"][-1]["mean"] for record in far]
        print_row(
            name,
            format_recall(far, 0),
            format_recall(far, -1),
            mean_and_range([record["loss"] for record in near]),
            mean_and_range([record["loss"] for record in far]),
            mean_and_range([record["distant_context"]["gain"] for record in far]),
            mean_and_range(lifts, digits=1),
        )

    first_seed = {name: seeds[0][str(length)] for name, seeds in arms.items()}
    grids = {name: record["retrieval"]["needle"] for name, record in first_seed.items()}
    score_charts.retrieval_chart(grids).savefig(out / f"retrieval-{length}.png", dpi=90)
    charts.position_chart(first_seed).savefig(out / f"loss-by-position-{length}.png", dpi=90)


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("--lengths", type=int, nargs="+", choices=list(NEEDLES), default=list(NEEDLES))
    parser.add_argument("--seeds", type=int, default=3)
    arguments = parser.parse_args()
    trials = Trials(arguments)
    for length in arguments.lengths:
        short = length // STRETCH
        seeds = range(arguments.seeds if length == 8192 else 1)
        models = [[f"seed={seed}"] for seed in seeds]
        *runs, control = train(trials, length, [*models, [WINDOWED]], arguments.overrides)
        grid = RetrievalGridConfig(
            tasks=["needle"], lengths=[short, 8 * short, length], needles=NEEDLES[length], trials=TRIALS[length]
        )
        suites = {
            short: EvalSuiteConfig(tokens=HELD_OUT_TOKENS, retrieval=RetrievalGridConfig(tasks=[])),
            length: EvalSuiteConfig(tokens=HELD_OUT_TOKENS, retrieval=grid),
        }
        scoring = {}
        for name, (is_control, stage, yarn_factor) in ARMS.items():
            scored_runs = [control] if is_control else runs
            scoring[name] = [trials.pool.submit(score, run[stage], yarn_factor, suites) for run in scored_runs]
        report(trials.out, length, {name: [job.result() for job in jobs] for name, jobs in scoring.items()})


if __name__ == "__main__":
    main()
