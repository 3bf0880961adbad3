"""Finding runs, and reading what each has logged so far.

What `gptoss compare` prints.
"""

import json
import os
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from datetime import timedelta
from pathlib import Path
from typing import Any

import numpy as np
import yaml
from numpy.typing import NDArray

from gptoss_train.config.stages import StageConfig
from gptoss_train.config.train import TrainConfig
from gptoss_train.config.tree import flatten
from gptoss_train.data.cache import digest
from gptoss_train.errors import UserError
from gptoss_train.evaluation.eval_record import task_metrics
from gptoss_train.run.directory import CONFIG_FILE, EVALUATIONS_FILE, METRICS_FILE
from gptoss_train.run.journal import Record, logged_evaluations, logged_steps
from gptoss_train.run.scored_texts import Score, Text, differ_in_tokens, group_scores_by_text, with_id

# The last parts of the `data.*` keys that say which text is held out.
_DATA_ORIGINS = ("kind", "paths", "val_paths", "val_fraction", "dataset", "name", "split", "val_split")


@dataclass(frozen=True)
class LoggedRun:
    """The arrays have an entry for each step in its own log, which for a branch begins after the fork."""

    label: str
    settings: dict[str, Any]  # flat, under the keys that users type
    steps: NDArray[np.float64]
    tokens: NDArray[np.float64]  # so far
    seconds: NDArray[np.float64]  # so far, of the steps alone
    losses: NDArray[np.float64]
    skipped: int
    evaluations: list[Record]
    tasks: Record  # the last evaluation that ran any

    def at(self, values: NDArray[np.float64], step: int) -> float:
        """One of the arrays at a step, or at the nearest that the log has."""
        return float(np.interp(step, self.steps, values)) if len(values) else np.nan


def read_runs(sources: Sequence[Path]) -> list[LoggedRun]:
    """A run that is named twice appears once."""
    folders = {folder.resolve(): folder for source in sources for folder in _run_folders(source)}
    common = os.path.commonpath([path.parent for path in folders])
    return [_read(folder, str(path.relative_to(common))) for path, folder in folders.items()]


def texts_of(runs: Sequence[LoggedRun]) -> list[Text]:
    """Return every held-out text that any of the runs has scored."""

    def origin(run: LoggedRun) -> str:
        keys = sorted(key for key in run.settings if key.startswith("data.") and key.split(".")[-1] in _DATA_ORIGINS)
        return repr([(key, run.settings[key]) for key in keys])

    return group_scores_by_text([run.evaluations for run in runs], [origin(run) for run in runs])


def _run_folders(source: Path) -> list[Path]:
    """A folder may be a run and hold a sweep's runs too, as the default run.dir does after both."""
    if not source.is_dir():
        raise UserError(f"sources has {source}, which is not a folder. Give run folders, or the folder of a sweep.")
    found = [source] * (source / METRICS_FILE).is_file()
    found += sorted((path.parent for path in source.glob(f"*/{METRICS_FILE}")), key=_natural_order)
    if not found:
        raise UserError(
            f"sources has {source}, and neither it nor a folder in it has a {METRICS_FILE}. Give run folders, or the "
            "folder of a sweep."
        )
    return found


def _natural_order(folder: Path) -> list[str | float]:
    """So that lr=0.0003 comes before lr=1e-2, and seed=2 before seed=10."""
    parts = re.split(r"(\d+(?:\.\d+)?(?:e-?\d+)?)", folder.name)
    return [float(part) if index % 2 else part for index, part in enumerate(parts)]


def _read(folder: Path, label: str) -> LoggedRun:
    keys = ("step", "tokens", "tokens_per_second", "loss", "skipped_steps")
    rows = [[record.get(key) for key in keys] for record in logged_steps(folder / METRICS_FILE)]
    steps, tokens, speeds, losses, skipped = np.array(rows, float).reshape(-1, len(keys)).T
    batches = np.diff(tokens, prepend=0)
    if len(steps) and steps[0] > 1:  # a branch does not log the count that it began with
        batches[0] = batches[1] if len(steps) > 1 else tokens[0] / steps[0]
    evaluations = logged_evaluations(folder / EVALUATIONS_FILE)
    tasks = next((record for record in reversed(evaluations) if record.get("tasks")), {})
    seconds, skips = np.nancumsum(batches / speeds), int(np.nanmax(skipped, initial=0))
    return LoggedRun(label, _settings(folder / CONFIG_FILE), steps, tokens, seconds, losses, skips, evaluations, tasks)


def _settings(file: Path) -> dict[str, Any]:
    """A setting that is newer than the run had its default then."""
    try:
        stored = yaml.safe_load(file.read_bytes())
        defaults = asdict(TrainConfig(stages={name: StageConfig() for name in stored["stages"]}))
    except (OSError, yaml.YAMLError, KeyError, TypeError):
        raise UserError(f"{file} is missing or unreadable, so that run's settings are not known.") from None
    return dict(flatten(defaults)) | dict(flatten(stored))


_LAST_STEPS = 20  # one step's loss depends more on its batch than on the run
_ABSENT = "-"


def format_comparison(runs: Sequence[LoggedRun]) -> str:
    """The runs are numbered, so that the table of settings stays narrow."""
    return "\n\n".join(filter(None, [_results(runs), _held_out(runs), _tasks(runs), _settings_table(runs)]))


def _results(runs: Sequence[LoggedRun]) -> str:
    rows = [["Run", "steps", "tokens", "time in steps", "skipped", f"training loss, last {_LAST_STEPS}"]]
    for number, run in enumerate(runs, 1):
        figures = [_ABSENT] * 5
        if len(run.steps):
            last = run.losses[-_LAST_STEPS:]
            first = f"{run.steps[0]:,.0f} to " * int(run.steps[0] > 1)
            figures = [
                f"{first}{run.steps[-1]:,.0f}",
                f"{run.tokens[-1]:,.0f}",
                str(timedelta(seconds=round(run.seconds[-1]))),
                str(run.skipped),
                f"{np.nanmean(last):.4f}" if np.isfinite(last).any() else "not finite",
            ]
        rows.append([f"{number} {run.label}", *figures])
    return _table(rows)


def _held_out(runs: Sequence[LoggedRun]) -> str:
    """Show each stage's latest evaluation, in a table for each stage and text."""
    latest = [
        {record["stage"]: record for record in run.evaluations if record["moment"] in ("during", "end")} for run in runs
    ]
    tables: dict[str, dict[str, list[Score]]] = {}  # by stage and length, and then by text
    for text in texts_of(runs):
        for score in text.scores:
            stage = score.record["stage"]
            if score.record is latest[score.run].get(stage):
                title = f"Held out, {stage} at {text.seq_len:,} tokens"
                tables.setdefault(title, {}).setdefault(text.name, []).append(score)
    return "\n\n".join(
        _text_table(f"{title}: {name}" if len(by_text) > 1 else title, scores, runs)
        for title, by_text in tables.items()
        for name, scores in by_text.items()
    )


def _text_table(title: str, scores: list[Score], runs: Sequence[LoggedRun]) -> str:
    rows = [[title, "step", "loss", "bits per byte", "retrieval"]]
    for score in scores:
        record, figures = score.record, score.figures
        rows.append(
            [
                f"{score.run + 1} {runs[score.run].label}",
                f"{record['step']:,}{'' if record['moment'] == 'end' else ', unfinished'}",
                "not finite" if figures["loss"] is None else f"{figures['loss']:.4f}",
                _figure(figures["bits_per_byte"]),
                _retrieval(record) if score.is_pooled else _ABSENT,
            ]
        )
    if differ_in_tokens(scores):
        return _table(rows) + "\nThese runs split the text into different tokens, so compare bits per byte."
    return _table(rows)


def _tasks(runs: Sequence[LoggedRun]) -> str:
    """Show a row for each metric and set of prompts. A limit, examples, a template or a cut changes the prompts."""
    cells: dict[tuple[str, str], list[str]] = {}
    for place, run in enumerate(runs):
        for label, prompts, value in _task_figures(run):
            cells.setdefault((label, prompts), [_ABSENT] * len(runs))[place] = _figure(value)
    uses = Counter(label for label, _ in cells)
    rows = []
    for label in uses:
        variants = [(prompts, row) for (each, prompts), row in cells.items() if each == label]
        rows += [[with_id(label, prompts) if uses[label] > 1 else label, *row] for prompts, row in variants]
    head = ["Tasks, as last run", *(f"run {number}" for number in range(1, len(runs) + 1))]
    return _table([head, *rows]) if rows else ""


def _task_figures(run: LoggedRun) -> Iterator[tuple[str, str, float | None]]:
    """Yield each figure's label, a digest of its prompts, and its value."""
    by_settings = digest([run.settings[f"eval.task_{key}"] for key in ("limit", "fewshot", "chat_template")])
    for (task, metric), (value, _) in task_metrics(run.tasks).items():
        yield f"{task} {metric}", run.tasks["task_texts"][task]["text_id"] or by_settings, value
    if ruler := run.tasks.get("ruler"):
        for length, mean in zip(ruler["lengths"], ruler["mean"], strict=True):
            yield f"RULER at {length:,}", digest(sorted(ruler["scores"]), by_settings), mean


def _figure(value: float | None) -> str:
    return _ABSENT if value is None else f"{value:.4f}"


def _retrieval(record: Record) -> str:
    """Over all tasks, lengths and depths."""
    correct, trials = (sum(np.sum(grid[key]) for grid in record["retrieval"].values()) for key in ("correct", "trials"))
    return f"{correct}/{trials}" if trials else _ABSENT


def _settings_table(runs: Sequence[LoggedRun]) -> str:
    if not (rows := list(_differences(runs))):
        return "No setting differs, apart from run.dir."
    return _table([["Settings that differ", *(f"run {number}" for number in range(1, len(runs) + 1))], *rows])


def _differences(runs: Sequence[LoggedRun]) -> Iterator[list[str]]:
    for key in dict.fromkeys(key for run in runs for key in run.settings if key != "run.dir"):
        values = [run.settings.get(key) for run in runs]
        if any(value != values[0] for value in values):
            yield [key, *(_shown(run.settings[key]) if key in run.settings else _ABSENT for run in runs)]


def _shown(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)


def _table(rows: list[list[str]]) -> str:
    rows = [["".join(char if char.isprintable() else "?" for char in cell) for cell in row] for row in rows]
    first, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    return "\n".join(
        label.ljust(first) + "".join(cell.rjust(width + 3) for cell, width in zip(cells, widths, strict=True))
        for label, *cells in rows
    )
