"""Do the guards leave every shipped recipe alone, and tell a passing spike from a divergence?

    python -m benchmarks.experiments.guards [--out runs/guards] [--only recipes spikes]

recipes  Each recipe and each experiment for a CPU, with the default guards. `long_131k` and `extend_131k` keep their
         learning rates, schedules, mixtures and YaRN factor of 32, on `model=tiny` with shorter sequences and fewer
         steps.
spikes   The default recipe, where step 200 alone has a far higher learning rate.

The score is the divergence guard's, replayed from metrics.jsonl. At 100 the run stops. Finished runs are not run again.
"""

import argparse
import contextlib
import io
import shutil
from dataclasses import replace
from pathlib import Path
from unittest import mock

import gptoss_train
from benchmarks.experiments.trials import print_header, print_row
from gptoss_train.resilience.divergence import DivergenceDetector
from gptoss_train.run.directory import METRICS_FILE
from gptoss_train.run.journal import ENTRY_LOSS_PREFIX, read_records
from gptoss_train.training.trainer import Trainer

SHORTER = [
    "parallel.sequence=1", "parallel.zero_stage=1", "memory.recompute=false", "stages.extend.steps=120",
    "stages.extend.mixture.long.min_length=1024",
]  # fmt: skip
SPIKE_STEP = 200
SPIKE_LRS = (0.03, 0.1, 0.3, 3.0)


def recipes(out: Path) -> dict[str, list[str]]:
    """Return the overrides of each recipe, in an order in which a run comes after the one that it starts from."""

    def after_pretraining(name: str, step: int) -> str:
        return f"init_from='{out / name}/checkpoints/step-{step:08d}'"

    def shape(stage: str, length: int, batch: int) -> list[str]:
        return [f"stages.{stage}.seq_len={length}", f"stages.{stage}.batch_tokens={batch}"]

    long = [*shape("pretrain", 64, 2048), "stages.pretrain.steps=400", *shape("extend", 2048, 2048)]
    return {
        "quickstart": [],
        "quickstart with Muon": ["optimizer=muon"],
        "long_131k": ["recipe=long_131k", *SHORTER, *long],
        "extend_131k": [
            "recipe=extend_131k",
            after_pretraining("long_131k", 400),
            *SHORTER,
            *shape("extend", 2048, 2048),
        ],
        "retrieval": ["experiment=retrieval"],
        "retrieval_4_keys": ["experiment=retrieval_4_keys"],
        "retrieval_131k": ["experiment=retrieval_131k", after_pretraining("retrieval", 2300)],
    }


def train(run: Path, overrides: list[str]) -> tuple[str, int]:
    """Train or resume a run. Returns "finished" or "diverged", and the size of the vocabulary."""
    quiet = ["eval.tokens=0", "run.sample_tokens=0", "wandb.mode=disabled", f"data.cache_dir='{run.parent / 'cache'}'"]
    config = gptoss_train.compose([*overrides, *quiet, f"run.dir='{run}'"])
    try:
        with contextlib.redirect_stdout(io.StringIO()):
            result = gptoss_train.train(config)
    except gptoss_train.UserError as error:
        if "diverged" not in str(error):
            raise
        return "diverged", config.model.vocab_size
    return "finished", gptoss_train.load_model(result.checkpoint).config.vocab_size


def report(name: str, run: Path, ending: str, vocab_size: int, *cells: object) -> bool:
    """Print a run's row, with the highest divergence score. Returns whether it finished with no warning."""
    steps = read_records(run / METRICS_FILE)
    detectors: dict[str, DivergenceDetector] = {}
    scores = []
    for step in steps:
        detector = detectors.setdefault(step["stage"], DivergenceDetector())
        entries = {key: value for key, value in step.items() if key.startswith(ENTRY_LOSS_PREFIX)}
        detector.observe(step["step"], step["loss"], entries, margin=1.0, vocab_size=vocab_size)
        scores.append(detector.score)
    log = (run / "logs/train.log").read_text()
    warnings = [words for words in ("has collapsed", "has been high") if words in log]
    print_row(name, *cells, f"{ending} at step {len(steps):,}", max(scores), ", ".join(warnings) or "none")
    return ending == "finished" and not warnings


def spikes(out: Path) -> None:
    """Continue copies of one run, each with another learning rate in a single step, and print how they end."""
    print_header("Learning rate of one step", "Loss before", "Highest", "Last", "Ending", "Highest score", "Warnings")
    train(out / "trunk", [f"run.stop_at_step={SPIKE_STEP - 5}"])
    real_step = Trainer.step
    for lr in SPIKE_LRS:

        def step_with_spike(trainer, stage, batch, lr=lr):
            if trainer.state.step + 1 == SPIKE_STEP:
                stage = replace(stage, lr=lr)
            real_step(trainer, stage, batch)

        run = out / f"spike-{lr}"
        if not run.exists():
            shutil.copytree(out / "trunk", run)
        with mock.patch.object(Trainer, "step", step_with_spike):
            ending, vocab_size = train(run, ["run.until=pretrain"])
        losses = [step["loss"] for step in read_records(run / METRICS_FILE)][SPIKE_STEP - 1 :]
        cells = [f"{loss:.1f}" for loss in (losses[0], max(losses), losses[-1])]
        report(str(lr), run, ending, vocab_size, *cells)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--out", type=Path, default=Path("runs/guards"))
    parser.add_argument("--only", nargs="+", choices=["recipes", "spikes"], default=["recipes", "spikes"])
    options = parser.parse_args()
    passed = []
    if "spikes" in options.only:
        spikes(options.out)
    if "recipes" in options.only:
        print_header("Recipe", "Ending", "Highest score", "Warnings")
        for name, overrides in recipes(options.out).items():
            run = options.out / name
            ending, vocab_size = train(run, overrides)
            passed.append(report(name, run, ending, vocab_size))
    raise SystemExit(not all(passed))


if __name__ == "__main__":
    main()
