"""A run's record of itself: its journals and W&B. Only rank 0 keeps it."""

import contextlib
from collections.abc import Callable, Iterator
from pathlib import Path

from gptoss_train.evaluation.eval_record import task_metrics
from gptoss_train.files import fsync_path
from gptoss_train.metrics.console import Console
from gptoss_train.metrics.goodput import LAUNCHES_FILE
from gptoss_train.metrics.wandb_logger import WandbLogger
from gptoss_train.run.directory import EVALUATIONS_FILE, METRICS_FILE
from gptoss_train.run.journal import Journal, Record, read_last_record


class Records:
    def __init__(self, folder: Path, keep: Callable[[Record], bool], tracker: WandbLogger, console: Console) -> None:
        """`keep` says which of an earlier launch's lines still hold."""
        self._folder, self._tracker, self._console = folder, tracker, console
        ends = [read_last_record(folder / name) for name in (METRICS_FILE, LAUNCHES_FILE)]
        self._metrics, self._evaluations = (Journal(folder / name, keep) for name in (METRICS_FILE, EVALUATIONS_FILE))
        self._launches = Journal(folder / LAUNCHES_FILE, lambda _: True)
        self.latest = max(ends, key=lambda record: record.get("unix_time", 0))  # that an earlier launch wrote
        self.kept = read_last_record(self._metrics.path)
        self._failing = False

    def launch(self, record: Record) -> None:
        self._append(self._launches, record)

    def step(self, row: Record) -> None:
        self._append(self._metrics, row)
        self._tracker.log(
            {key: value for key, value in row.items() if not isinstance(value, list)} | _layer_curves(row)
        )

    def evaluation(self, record: Record) -> None:
        self._append(self._evaluations, record)
        prefix = "eval" if record["moment"] in ("during", "end") else f"eval_{record['moment']}"
        numbers = {
            f"{prefix}/{key}": value for key, value in _evaluation_curves(record) if isinstance(value, int | float)
        }
        self._tracker.log({"step": record["step"], **numbers})

    def send_plots(self, step: int) -> None:
        if not self._tracker.active:
            return
        try:
            from gptoss_train.tools.plots import draw_run

            pictures = draw_run(self._folder, self._folder / "plots")
        except Exception as error:  # such as a host without matplotlib
            self._console.warn(f"The plots for W&B could not be drawn: {error}")
        else:
            self._tracker.log({"step": step, **{f"plots/{path.stem}": path for path in pictures}})

    def sync(self) -> None:
        """Before a checkpoint, so that no power cut leaves one that is ahead of the metrics."""
        with contextlib.suppress(OSError):
            fsync_path(self._metrics.path)

    def close(self) -> None:
        self._metrics.close()
        self._evaluations.close()
        self._launches.close()

    def _append(self, journal: Journal, record: Record) -> None:
        was_failing, self._failing = self._failing, False
        try:
            journal.append(record)
        except OSError as error:
            self._failing = True
            if not was_failing:
                text = f"Cannot write {journal.path}: {error}. Its lines are held until that works again."
                self._console.alert("The run folder cannot be written", text)


def _evaluation_curves(record: Record) -> Iterator[tuple[str, object]]:
    yield from record.items()
    for name, figures in record["sources"].items():
        yield from ((f"source/{name}/{key}", figures[key]) for key in ("loss", "bits_per_byte"))
    if distant := record["distant_context"]:
        yield "distant_context/gain", distant["gain"]
    for task, grid in record["retrieval"].items():
        yield f"retrieval/{task}/lift", grid["lift"]["mean"]
        yield f"retrieval/{task}/accuracy", sum(map(sum, grid["correct"])) / sum(map(sum, grid["trials"]))
    for (task, metric), (value, _) in task_metrics(record).items():
        yield f"tasks/{task}/{metric}", value
    if ruler := record.get("ruler"):
        yield "ruler/effective_length", ruler["effective_length"] or 0
        for task, scores in (ruler["scores"] | {"mean": ruler["mean"]}).items():
            yield from zip((f"ruler/{task}/{length}" for length in ruler["lengths"]), scores, strict=True)


def _layer_curves(row: Record) -> dict[str, float]:
    """W&B draws scalars. An expert's load is given relative to an even share."""
    curves = {}
    for layer, (load, sinks) in enumerate(zip(row.get("expert_load", ()), row.get("sinks", ()), strict=False)):
        curves[f"expert_load/layer_{layer:02d}_max"] = max(load) * len(load)
        curves[f"expert_load/layer_{layer:02d}_min"] = min(load) * len(load)
        curves[f"sinks/layer_{layer:02d}_mean"] = sum(sinks) / len(sinks)
        curves[f"sinks/layer_{layer:02d}_max"] = max(sinks)
    for layer, bound in enumerate(row.get("attention_logit_bounds", ())):
        curves[f"attention_logit_bounds/layer_{layer:02d}"] = bound
    return curves
