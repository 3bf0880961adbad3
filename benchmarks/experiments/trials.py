"""What the benchmarks of training recipes share: many short runs, of which finished ones are never run again."""

import argparse
import contextlib
import hashlib
import io
import json
import multiprocessing
import os
import statistics
from collections.abc import Iterable, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import gptoss_train
from gptoss_train.config.train import TrainConfig
from gptoss_train.errors import UserError
from gptoss_train.run.directory import CHECKPOINTS_DIR, EVALUATIONS_FILE, METRICS_FILE, checkpoint_name
from gptoss_train.run.journal import Record, read_records

LR_KEY = "stages.pretrain.lr"
STEPS_KEY = "stages.pretrain.steps"
SINGLE_LR = "optimizer.vector_lr_ratio=1"  # AdamW as it is usually run, without the default recipe's tuning
# The default recipe's first stage, with a larger sample of held-out text and nothing else to pay for.
_COMMON = ["run.until=pretrain", "eval.tokens=32768", "eval.retrieval.tasks=[]", "run.sample_tokens=0"]


@dataclass(frozen=True)
class Trial:
    """A finished run, read from its folder."""

    dir: Path

    @property
    def steps(self) -> list[Record]:
        """The metrics of each step."""
        return read_records(self.dir / METRICS_FILE)

    @property
    def checkpoints(self) -> dict[str, Path]:
        """The last checkpoint of each stage that has run."""
        return {step["stage"]: self.dir / CHECKPOINTS_DIR / checkpoint_name(step["step"]) for step in self.steps}

    @property
    def loss(self) -> float:
        """The final held-out loss. It is infinite for a run that diverged."""
        ends = [record for record in read_records(self.dir / EVALUATIONS_FILE) if record["moment"] == "end"]
        if ends and ends[-1]["loss"]:
            return ends[-1]["loss"]
        return float("inf")


def make_parser(doc: str) -> argparse.ArgumentParser:
    """Return a parser with the options that `Trials` takes."""
    parser = argparse.ArgumentParser(description=doc, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--out", type=Path, default=Path("runs/trials"), help="keeps the runs, so a restart goes on")
    parser.add_argument("--jobs", type=int, default=os.cpu_count(), help="runs at a time, each on one thread")
    return parser


def file_overrides(path: Path) -> list[str]:
    """Return the overrides that train on the text in `path`."""
    return ["data=files", f"data.paths=[{quoted(path)}]"]


def quoted(path: Path) -> str:
    """Return an absolute path, quoted as a value of an override."""
    return json.dumps(str(path.resolve()), ensure_ascii=False)


def width_overrides(hidden: int) -> list[str]:
    """Return the overrides that give `model=tiny` this hidden size, with heads and experts in proportion."""
    return [
        f"model.hidden_size={hidden}",
        f"model.intermediate_size={hidden}",
        f"model.num_attention_heads={hidden // 32}",
        f"model.num_key_value_heads={max(1, hidden // 64)}",
    ]


def mean_and_range(values: Sequence[float], digits: int = 3) -> str:
    """Format values as "mean (least to most)", or a single value as it is."""
    if len(values) == 1:
        return f"{values[0]:.{digits}f}"
    return f"{statistics.mean(values):.{digits}f} ({min(values):.{digits}f} to {max(values):.{digits}f})"


def print_row(*cells: object) -> None:
    """Print a row of a Markdown table."""
    print(f"| {' | '.join(map(str, cells))} |", flush=True)


def print_header(*cells: object) -> None:
    """Begin a Markdown table with these columns."""
    print()
    print_row(*cells)
    print_row(*["---"] * len(cells))


class Trials:
    """A pool of processes that train short runs, each on one thread, into folders under `--out`."""

    def __init__(self, arguments: argparse.Namespace) -> None:
        os.environ["OMP_NUM_THREADS"] = "1"
        self.out = arguments.out.resolve()
        self.out.mkdir(parents=True, exist_ok=True)
        self.pool = ProcessPoolExecutor(arguments.jobs, multiprocessing.get_context("spawn"))

    def configure(self, overrides: Sequence[str]) -> TrainConfig:
        """Return the settings of a run. Its folder is named after them, so the same settings find it again."""
        config = gptoss_train.compose([*_COMMON, "wandb.mode=disabled", "guard.divergence_margin=null", *overrides])
        settings = json.dumps(_without_none(asdict(config)), sort_keys=True)
        name = hashlib.sha256(settings.encode()).hexdigest()[:12]
        config.run.dir = str(self.out / name)
        config.data.cache_dir = str(self.out / "cache")
        return config

    def __call__(self, runs: Iterable[Sequence[str]]) -> list[Trial]:
        """Train a run for each list of overrides, and return the runs in that order."""
        configs = [self.configure(overrides) for overrides in runs]
        list(self.pool.map(train, {config.run.dir: config for config in configs}.values()))
        return [Trial(Path(config.run.dir)) for config in configs]

    def search(self, overrides: Sequence[str], key: str, start: float) -> dict[float, float]:
        """Halve and double `key` until its best value has both neighbours. Returns the held-out loss by value."""
        losses: dict[float, float] = {}
        best = start
        while True:
            untried = [value for value in (best / 2, best, best * 2) if value not in losses]
            if not untried:
                return dict(sorted(losses.items()))
            runs = self([*overrides, f"{key}={value:g}"] for value in untried)
            for value, run in zip(untried, runs, strict=True):
                losses[value] = run.loss
            best = best_value(losses)


def best_value(losses: dict[float, float]) -> float:
    """Return the key with the lowest loss."""
    return min(losses, key=losses.__getitem__)


def format_search(losses: dict[float, float]) -> str:
    """Format each value that a search has tried, with its loss."""
    return ", ".join(f"{value:g}: {loss:.3f}" for value, loss in losses.items())


def train(config: TrainConfig) -> None:
    """Train a run unless it is done. Its output goes only to its log, and a run of skipped steps counts as done."""
    done = Path(config.run.dir, "DONE")
    if done.exists():
        return
    with contextlib.redirect_stdout(io.StringIO()):
        try:
            result = gptoss_train.train(config)
            if result.interrupted:
                # Marked as done, it would never be resumed, and would count as diverged.
                raise SystemExit(f"{config.run.dir} was interrupted. The same command resumes it.")
        except UserError as error:
            if "in a row were skipped" not in str(error):
                raise
    done.touch()


def _without_none(value: Any) -> Any:
    """Drop the unset keys at every depth, so that a new optional setting does not rename the runs' folders."""
    if not isinstance(value, dict):
        return value
    return {key: _without_none(item) for key, item in value.items() if item is not None}
