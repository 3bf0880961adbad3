"""Do the guards leave every shipped recipe alone, and tell a passing spike from a divergence?

    python -m benchmarks.experiments.guards [--out runs/guards] [--only recipes spikes]

recipes  Each recipe and each experiment for a CPU, with the default guards. `long_131k` and `extend_131k` keep their
         rates, schedules, mixtures and YaRN factor of 32, on `model=tiny` with shorter rows and fewer steps.
spikes   The default recipe, where step 200 alone has a far higher rate.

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
SPIKE_STEP, SPIKE_RATES = 200, (0.03, 0.1, 0.3, 3.0)


def recipes(out: Path) -> dict[str, list[str]]:
    def after_pretraining(name: str, step: int) -> str:
        return f"init_from='{out / name}/checkpoints/step-{step:08d}'"

    def rows(stage: str, length: int, batch: int) -> list[str]:
        return [f"stages.{stage}.seq_len={length}", f"stages.{stage}.batch_tokens={batch}"]

    long = [*rows("pretrain", 64, 2048), "stages.pretrain.steps=400", *rows("extend", 2048, 2048)]
    return {
        "quickstart": [],
        "quickstart with Muon": ["optimizer=muon"],
        "long_131k": ["recipe=long_131k", *SHORTER, *long],
        "extend_131k": [
            "recipe=extend_131k",
            after_pretraining("long_131k", 400),
            *SHORTER,
            *rows("extend", 2048, 2048),
        ],
        "retrieval": ["experiment=retrieval"],
        "retrieval_4_keys": ["experiment=retrieval_4_keys"],
        "retrieval_131k": ["experiment=retrieval_131k", after_pretraining("retrieval", 2300)],
    }


def train(run: Path, overrides: list[str]) -> tuple[str, int]:
    """How it ended, and the size of the vocabulary."""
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


def report(name: str, run: Path, ending: str, vocabulary: int, *cells: object) -> bool:
    """Whether no guard had anything to say."""
    rows, watches, scores = read_records(run / METRICS_FILE), {}, []
    for row in rows:
        watch = watches.setdefault(row["stage"], DivergenceDetector())
        entries = {key: value for key, value in row.items() if key.startswith(ENTRY_LOSS_PREFIX)}
        watch.observe(row["step"], row["loss"], entries, 1.0, vocabulary)
        scores.append(watch.score)
    log = (run / "logs/train.log").read_text()
    warnings = [words for words in ("has collapsed", "has been high") if words in log]
    print_row(name, *cells, f"{ending} at step {len(rows):,}", max(scores), ", ".join(warnings) or "none")
    return ending == "finished" and not warnings


def spikes(out: Path) -> None:
    print_header("Rate of one step", "Loss before", "Highest", "Last", "Ending", "Highest score", "Warnings")
    train(out / "trunk", [f"run.stop_at_step={SPIKE_STEP - 5}"])
    take_step = Trainer.step
    for rate in SPIKE_RATES:

        def spiked(run, stage, batch, rate=rate):
            take_step(run, replace(stage, lr=rate) if run.state.step + 1 == SPIKE_STEP else stage, batch)

        if not (run := out / f"spike-{rate}").exists():
            shutil.copytree(out / "trunk", run)
        with mock.patch.object(Trainer, "step", spiked):
            ended = train(run, ["run.until=pretrain"])
        losses = [row["loss"] for row in read_records(run / METRICS_FILE)][SPIKE_STEP - 1 :]
        report(str(rate), run, *ended, *(f"{loss:.1f}" for loss in (losses[0], max(losses), losses[-1])))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--out", type=Path, default=Path("runs/guards"))
    parser.add_argument("--only", nargs="+", choices=["recipes", "spikes"], default=["recipes", "spikes"])
    options, quiet = parser.parse_args(), []
    if "spikes" in options.only:
        spikes(options.out)
    if "recipes" in options.only:
        print_header("Recipe", "Ending", "Highest score", "Warnings")
        for name, overrides in recipes(options.out).items():
            quiet.append(report(name, options.out / name, *train(options.out / name, overrides)))
    raise SystemExit(not all(quiet))


if __name__ == "__main__":
    main()
