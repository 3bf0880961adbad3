"""What `gptoss compare` prints."""

import json
from collections.abc import Iterator, Sequence
from datetime import timedelta

import numpy as np

from gptoss_train.evaluation.report import task_metrics
from gptoss_train.reporting.comparison.runs import LoggedRun
from gptoss_train.reporting.journal import Record

_LAST_STEPS = 20  # one step's loss depends more on its batch than on the run
_ABSENT = "-"


def describe(runs: Sequence[LoggedRun]) -> str:
    """The runs are numbered, so that the table of settings stays narrow."""
    return "\n\n".join(filter(None, [_results(runs), _held_out(runs), _tasks(runs), _settings(runs)]))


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
    """Each stage's latest evaluation. Every length has its own sample of the text, so it has its own table."""
    tables: dict[tuple[str, int], list[list[str]]] = {}
    for number, run in enumerate(runs, 1):
        for record in {record["stage"]: record for record in run.evaluations}.values():
            bits = _ABSENT if record["bits_per_byte"] is None else f"{record['bits_per_byte']:.4f}"
            step = f"{record['step']:,}{'' if record['moment'] == 'end' else ', unfinished'}"
            row = [f"{number} {run.label}", step, f"{record['loss']:.4f}", bits, _retrieval(record)]
            tables.setdefault((record["stage"], record["seq_len"]), []).append(row)
    return "\n\n".join(
        _table([[f"Held out, {stage} at {length:,} tokens", "step", "loss", "bits per byte", "retrieval"], *rows])
        for (stage, length), rows in tables.items()
    )


def _tasks(runs: Sequence[LoggedRun]) -> str:
    found = [{key: value for key, (value, _) in task_metrics(run.tasks).items()} for run in runs]
    for figures, run in zip(found, runs, strict=True):
        if ruler := run.tasks.get("ruler"):
            figures |= {("RULER", f"at {n:,}"): mean for n, mean in zip(ruler["lengths"], ruler["mean"], strict=True)}
    rows = [
        [" ".join(key), *(_ABSENT if figures.get(key) is None else f"{figures[key]:.4f}" for figures in found)]
        for key in dict.fromkeys(key for figures in found for key in figures)
    ]
    head = ["Tasks, as last run", *(f"run {number}" for number in range(1, len(runs) + 1))]
    return _table([head, *rows]) if rows else ""


def _retrieval(record: Record) -> str:
    """Over all tasks, lengths and depths."""
    correct, trials = (sum(np.sum(grid[key]) for grid in record["retrieval"].values()) for key in ("correct", "trials"))
    return f"{correct}/{trials}" if trials else _ABSENT


def _settings(runs: Sequence[LoggedRun]) -> str:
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
