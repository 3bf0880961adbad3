"""A run's logs, or the result of `eval`, as PNG files."""

import json
import sys
from pathlib import Path
from typing import Any

import numpy as np

from gptoss_train.errors import UserError
from gptoss_train.evaluation.eval_record import describe_model, task_metrics
from gptoss_train.outputs import save_figures
from gptoss_train.run.directory import EVALUATIONS_FILE, METRICS_FILE
from gptoss_train.run.journal import ENTRY_LOSS_PREFIX, Record, logged_evaluations, logged_steps, migrate_eval_record
from gptoss_train.run.scored_texts import pooled_name

MOST_EVALUATIONS = 6  # in one picture
_MOMENTS = {
    "before": "before {stage}",
    "untrained": "start of {stage}",
    "during": "step {step:,}",
    "end": "after {stage}",
}


def draw_run(run_dir: Path, out_dir: Path) -> list[Path]:
    """Draw whatever the run has logged so far."""
    steps = [_slim(record) for record in logged_steps(run_dir / METRICS_FILE)]
    records = logged_evaluations(run_dir / EVALUATIONS_FILE)
    evaluations = [record for record in records if record["tokens"] or record["sources"]]
    if not steps and not evaluations:
        raise UserError(f"{run_dir} has no step in {METRICS_FILE}. Give a run folder, not a checkpoint in it.")
    pooled = [record for record in evaluations if record["tokens"]]
    shown = [record for record in pooled[:-1] if record["moment"] != "during"] + pooled[-1:]
    tasks = {_label(record): record for record in records if record.get("tasks")}
    labelled = {_label(record): record for record in shown[-MOST_EVALUATIONS:]}
    if len(set(map(pooled_name, labelled.values()))) > 1:
        labelled = {f"{label}, on {pooled_name(record)}": record for label, record in labelled.items()}
    return _draw(steps, evaluations, labelled, tasks, out_dir)


def draw_result(file: Path, out_dir: Path) -> list[Path]:
    """Draw the JSON that `eval` wrote."""
    try:
        record = migrate_eval_record(json.loads(file.read_bytes()), file)
        label = f"{record['seq_len']:,} tokens, {describe_model(record)}"
    except (ValueError, KeyError, TypeError, AttributeError):
        raise UserError(f"{file} is not a result of `gptoss eval`. Give one of those, or a run folder.") from None
    return _draw([], [], {label: record} if record.get("tokens", 1) else {}, {label: record}, out_dir)


def default_plot_dir(file: Path) -> Path:
    return file.with_name(f"{file.stem}-plots")


def _draw(
    steps: list[Record], evaluations: list[Record], shown: dict[str, Record], tasks: dict[str, Record], out_dir: Path
) -> list[Path]:
    from gptoss_train.tools import charts, score_charts  # they import matplotlib

    figures = {}
    if steps:
        figures["loss"] = charts.loss_chart(steps, evaluations)
    if routed := [step for step in steps if np.isfinite(step["expert_load"]).all()]:
        figures["expert_load"] = charts.expert_chart(routed)
    if shown:
        figures["loss_by_position"] = charts.position_chart(shown)
    grids = {f"{task}, {label}": grid for label, record in shown.items() for task, grid in record["retrieval"].items()}
    if grids:
        figures["retrieval"] = score_charts.retrieval_chart(grids)
    if scored := [record for record in tasks.values() if task_metrics(record)]:
        figures["tasks"] = score_charts.task_chart(scored)
    if rulers := {label: record["ruler"] for label, record in tasks.items() if record.get("ruler")}:
        figures["ruler"] = score_charts.ruler_chart(dict(list(rulers.items())[-MOST_EVALUATIONS:]))
    return save_figures("plot", {out_dir / f"{name}.png": figure for name, figure in figures.items()})


def _slim(record: dict[str, Any]) -> dict[str, Any]:
    """What the charts need of a step. As Python lists, a long run's expert loads would take many gigabytes."""
    load = np.array(record.get("expert_load") or np.nan, np.float32)
    entries = {sys.intern(key): value for key, value in record.items() if key.startswith(ENTRY_LOSS_PREFIX)}
    return {key: record.get(key) for key in ("step", "stage", "loss", "skipped")} | entries | {"expert_load": load}


def _label(record: dict[str, Any]) -> str:
    return _MOMENTS[record["moment"]].format(**record) + f", {describe_model(record)}"
