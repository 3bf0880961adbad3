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

RATE, STEPS = "stages.pretrain.lr", "stages.pretrain.steps"
ONE_RATE = "optimizer.vector_lr_ratio=1"  # AdamW as it is usually run, without the default recipe's tuning
# The default recipe's first stage, with a larger sample of held-out text and nothing else to pay for.
_COMMON = ["run.until=pretrain", "eval.tokens=32768", "eval.retrieval.tasks=[]", "run.sample_tokens=0"]


@dataclass(frozen=True)
class Trial:
    dir: Path

    @property
    def steps(self) -> list[Record]:
        return read_records(self.dir / METRICS_FILE)

    @property
    def checkpoints(self) -> dict[str, Path]:
        """At the end of each stage that has run."""
        return {step["stage"]: self.dir / CHECKPOINTS_DIR / checkpoint_name(step["step"]) for step in self.steps}

    @property
    def loss(self) -> float:
        """Held out, at the end. It is infinite for a run that diverged."""
        ends = [record for record in read_records(self.dir / EVALUATIONS_FILE) if record["moment"] == "end"]
        return (ends and ends[-1]["loss"]) or float("inf")


def options(doc: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=doc, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--out", type=Path, default=Path("runs/trials"), help="keeps the runs, so a restart goes on")
    parser.add_argument("--jobs", type=int, default=os.cpu_count(), help="runs at a time, each on one thread")
    return parser


def files(path: Path) -> list[str]:
    """The overrides that train on the text in `path`."""
    return ["data=files", f"data.paths=[{quoted(path)}]"]


def quoted(path: Path) -> str:
    return json.dumps(str(path.resolve()), ensure_ascii=False)


def width(hidden: int) -> list[str]:
    """The overrides that make `model=tiny` so wide, with more heads and larger experts in proportion."""
    sizes = {"hidden_size": hidden, "intermediate_size": hidden, "num_attention_heads": hidden // 32}
    return [f"model.{key}={value}" for key, value in (sizes | {"num_key_value_heads": max(1, hidden // 64)}).items()]


def mean_and_range(values: Sequence[float], digits: int = 3) -> str:
    if len(values) == 1:
        return f"{values[0]:.{digits}f}"
    return f"{statistics.mean(values):.{digits}f} ({min(values):.{digits}f} to {max(values):.{digits}f})"


def print_row(*cells: object) -> None:
    print(f"| {' | '.join(map(str, cells))} |", flush=True)


def print_header(*cells: object) -> None:
    print()
    print_row(*cells)
    print_row(*["---"] * len(cells))


class Trials:
    def __init__(self, arguments: argparse.Namespace) -> None:
        os.environ["OMP_NUM_THREADS"] = "1"
        self.out = arguments.out.resolve()
        self.out.mkdir(parents=True, exist_ok=True)
        self.pool = ProcessPoolExecutor(arguments.jobs, multiprocessing.get_context("spawn"))

    def configure(self, overrides: Sequence[str]) -> TrainConfig:
        """A run's folder is named after its settings."""
        config = gptoss_train.compose([*_COMMON, "wandb.mode=disabled", "guard.divergence_margin=null", *overrides])
        name = hashlib.sha256(json.dumps(_set(asdict(config)), sort_keys=True).encode()).hexdigest()[:12]
        config.run.dir, config.data.cache_dir = str(self.out / name), str(self.out / "cache")
        return config

    def __call__(self, runs: Iterable[Sequence[str]]) -> list[Trial]:
        """Each run is a list of overrides."""
        configs = [self.configure(overrides) for overrides in runs]
        list(self.pool.map(train, {config.run.dir: config for config in configs}.values()))
        return [Trial(Path(config.run.dir)) for config in configs]

    def climb(self, overrides: Sequence[str], key: str, start: float) -> dict[float, float]:
        """The held-out loss by the value of `key`, which is halved and doubled until the best has both neighbours."""
        losses: dict[float, float] = {}
        best = start
        while new := [value for value in (best / 2, best, best * 2) if value not in losses]:
            runs = self([*overrides, f"{key}={value:g}"] for value in new)
            losses |= {value: run.loss for value, run in zip(new, runs, strict=True)}
            best = lowest(losses)
        return dict(sorted(losses.items()))


def lowest(losses: dict[float, float]) -> float:
    return min(losses, key=losses.__getitem__)


def train(config: TrainConfig) -> None:
    """What it would print is in the run's log."""
    done = Path(config.run.dir, "DONE")
    if done.exists():
        return
    with contextlib.redirect_stdout(io.StringIO()):
        try:
            gptoss_train.train(config)
        except UserError as error:
            if "in a row were skipped" not in str(error):
                raise
    done.touch()


def _set(value: Any) -> Any:
    return {key: _set(each) for key, each in value.items() if each is not None} if isinstance(value, dict) else value
