"""What do the window, the clamp and a 4x extension cost a real dense model, and how much does training win back?

    python -m benchmarks.experiments.dense_start --paths FILES --val-path BOOK [--steps 40] [--long-steps 0]

It downloads `--source`, converts it with one expert, and scores each model on the same held-out book, which must be
longer than four times the source's context. All training has the weight 1 on a teacher, so that a model gains nothing
from merely learning the style of the text. The extension trains under YaRN at `--extension-seq-len` for `--steps`, and
then at the whole new length for `--long-steps`. Whatever is finished in `--out` is not done again.
"""

import argparse
import json
from pathlib import Path
from typing import Any

from benchmarks.experiments.trials import print_header, print_row, quoted
from gptoss_train.cli.main import run_command
from gptoss_train.loading.sources import open_source

AS_SERVED = ["model.sliding_window=128", "model.swiglu_limit=7"]
YARN_FACTOR = 4
SHORT_SEQ_LEN = 2048


class Experiment:
    """The commands of the experiment, each of which leaves a folder or a file in `--out`."""

    def __init__(self, arguments: argparse.Namespace) -> None:
        self.arguments = arguments
        self.out = arguments.out.resolve()
        paths = ",".join(map(quoted, arguments.paths))
        self.held_out = [
            f"data.val_paths=[{quoted(arguments.val_path)}]",
            f"data.cache_dir={quoted(self.out / 'cache')}",
        ]
        self.data = ["data=files", f"data.paths=[{paths}]", *self.held_out]

    def reshape(self, name: str, *overrides: str) -> Path:
        """Convert the source."""
        folder = self.out / name
        if not folder.exists():
            run_command("reshape", [f"source={self.arguments.source}", f"out={quoted(folder)}", *overrides])
        return folder

    def train(self, name: str, start: Path, teacher: Path, *overrides: str) -> Path:
        """Train by the recipe `heal`, with fewer and smaller steps."""
        folder = self.out / name
        settings = [
            "recipe=heal", f"init_from={quoted(start)}", f"distill.teacher={quoted(teacher)}", "distill.weight=1",
            f"stages.heal.steps={self.arguments.steps}", f"stages.heal.batch_tokens={self.arguments.batch_tokens}",
            f"run.dir={quoted(folder)}", "precision=bf16", "eval.tokens=0", "run.sample_tokens=0",
            "wandb.mode=disabled",
        ]  # fmt: skip
        run_command("train", [*settings, *self.data, *overrides])
        return folder

    def score(self, weights: Path, seq_len: int, tokens: int, yarn_factor: int = 1) -> dict[str, Any]:
        """Return the record of an evaluation."""
        result = self.out / f"{weights.name}-{seq_len}-{yarn_factor}.json"
        settings = [
            f"source={quoted(weights)}", f"seq_len={seq_len}", f"yarn_factor={yarn_factor}", f"eval.tokens={tokens}",
            "eval.retrieval.tasks=[]", "precision=bf16", f"out={quoted(result)}",
        ]  # fmt: skip
        if not result.exists():
            run_command("eval", [*settings, *self.held_out])
        return json.loads(result.read_text())

    def short_loss(self, weights: Path, yarn_factor: int = 1) -> str:
        """Return the loss on sequences that are well within the source's context."""
        return f"{self.score(weights, SHORT_SEQ_LEN, self.arguments.short_tokens, yarn_factor)['loss']:.3f}"


def mean_loss(record: dict[str, Any], start: int, stop: int) -> str:
    """Return an evaluation's loss over a range of positions."""
    bands = [band for band in record["loss_by_position"] if start <= band["start"] < stop]
    return f"{sum(band['loss'] * band['tokens'] for band in bands) / sum(band['tokens'] for band in bands):.3f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--source", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--paths", type=Path, nargs="+", required=True, help="the training text")
    parser.add_argument("--val-path", type=Path, required=True)
    parser.add_argument("--out", type=Path, default=Path("runs/dense_start"))
    parser.add_argument("--steps", type=int, default=40, help="of healing, and of the extension")
    parser.add_argument("--batch-tokens", type=int, default=4096)
    parser.add_argument("--extension-seq-len", type=int, default=4096)
    parser.add_argument("--long-steps", type=int, default=0)
    parser.add_argument("--short-tokens", type=int, default=16_384, help="that are scored at 2,048")
    arguments = parser.parse_args()
    experiment = Experiment(arguments)

    exact = experiment.reshape("exact")
    unfitted = experiment.reshape("unfitted", *AS_SERVED)
    fitted = experiment.reshape("fitted", *AS_SERVED, *experiment.data, "text.fit_tokens=16384", "text.score_tokens=0")
    healed = experiment.train("healed", fitted, exact)
    models = {"Converted exactly": exact, "With the window and the clamp": unfitted, "Fitted": fitted, "Healed": healed}
    short_rows = [(name, experiment.short_loss(weights)) for name, weights in models.items()]

    context = open_source(exact).rope.length
    length = YARN_FACTOR * context
    extension = [f"stages.heal.yarn_factor={YARN_FACTOR}", f"stages.heal.seq_len={arguments.extension_seq_len}"]
    if arguments.long_steps:
        long_stage = {"steps": arguments.long_steps, "seq_len": length, "batch_tokens": length, "recompute": "true"}
        extension += [f"+stages.long.{key}={value}" for key, value in long_stage.items()]
    extended = experiment.train("extended", healed, healed, *extension)

    long_rows = []
    for name, weights, factor in (
        ("Extended", extended, YARN_FACTOR),
        ("Healed, with untrained YaRN", healed, YARN_FACTOR),
        ("Healed, with plain RoPE", healed, 1),
    ):
        record = experiment.score(weights, length, length, factor)
        within, beyond = mean_loss(record, 0, context), mean_loss(record, context, length)
        long_rows.append((name, experiment.short_loss(weights, factor), within, beyond))

    print_header("Model", f"Loss at {SHORT_SEQ_LEN:,}")
    for row in short_rows:
        print_row(*row)
    print_header("Model", f"Loss at {SHORT_SEQ_LEN:,}", f"At {length:,}: up to {context:,}", "Beyond")
    for row in long_rows:
        print_row(*row)


if __name__ == "__main__":
    main()
