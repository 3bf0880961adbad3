"""`gptoss plot`: drawing a run's logs, or the result of `gptoss eval`, as PNG files.

This module chooses which records go into which picture. `charts` and `score_charts` draw them, and are imported only
then, since they import matplotlib.
"""

import json
import sys
from pathlib import Path

import numpy as np

from gptoss_train.errors import UserError
from gptoss_train.evaluation.eval_record import describe_model, task_metrics
from gptoss_train.files import save_figures
from gptoss_train.run.directory import METRICS_FILE, RunDir
from gptoss_train.run.journal import ENTRY_LOSS_PREFIX, Record, migrate_eval_record
from gptoss_train.run.scored_texts import pooled_name

_MAX_EVALUATIONS_PER_PICTURE = 6

# An evaluation's `moment` says when in a stage it was made. "before" and "untrained" both precede the stage's first
# step: "before" with the previous RoPE and quantization, and "untrained" with the stage's own.
_MOMENT_LABELS = {
    "before": "before {stage}",
    "untrained": "start of {stage}",
    "during": "step {step:,}",
    "end": "after {stage}",
}


def draw_run(run_dir: Path, out_dir: Path) -> list[Path]:
    """Draw whatever a run has logged so far into `out_dir`. Returns the pictures' paths."""
    run = RunDir(run_dir)
    steps = [_compact_step(record) for record in run.read_steps()]
    records = run.read_evaluations()
    evaluations = [record for record in records if record["tokens"] or record["sources"]]
    if not steps and not evaluations:
        raise UserError(f"{run_dir} has no step in {METRICS_FILE}. Give a run folder, not a checkpoint in it.")

    return _draw_pictures(
        steps=steps,
        evaluations=evaluations,
        featured=_choose_featured(evaluations),
        with_tasks={_label(record): record for record in records if record.get("tasks")},
        out_dir=out_dir,
    )


def draw_result(file: Path, out_dir: Path) -> list[Path]:
    """Draw the JSON file that `gptoss eval` wrote into `out_dir`. Returns the pictures' paths."""
    try:
        record = migrate_eval_record(json.loads(file.read_bytes()), file)
        label = f"{record['seq_len']:,} tokens, {describe_model(record)}"
    except (ValueError, KeyError, TypeError, AttributeError):
        raise UserError(f"{file} is not a result of `gptoss eval`. Give one of those, or a run folder.") from None

    has_scored_text = record.get("tokens", 1)
    return _draw_pictures(
        steps=[],
        evaluations=[],
        featured={label: record} if has_scored_text else {},
        with_tasks={label: record},
        out_dir=out_dir,
    )


def default_plot_dir(file: Path) -> Path:
    """Return the folder beside a result of `gptoss eval` that its pictures go into by default."""
    return file.with_name(f"{file.stem}-plots")


def _choose_featured(evaluations: list[Record]) -> dict[str, Record]:
    """Choose the evaluations to show in detail, by label: those at the stages' starts and ends, and the latest."""
    # `tokens` counts the pooled text, which is that of all the sources that a stage trains on.
    pooled = [record for record in evaluations if record["tokens"]]
    chosen = [record for record in pooled[:-1] if record["moment"] != "during"]
    chosen += pooled[-1:]
    featured = {_label(record): record for record in chosen[-_MAX_EVALUATIONS_PER_PICTURE:]}

    text_names = {pooled_name(record) for record in featured.values()}
    if len(text_names) <= 1:
        return featured

    # Losses of different texts share the picture, so each label says which text it is of.
    relabelled = {}
    for label, record in featured.items():
        relabelled[f"{label}, on {pooled_name(record)}"] = record
    return relabelled


def _draw_pictures(
    *,
    steps: list[Record],
    evaluations: list[Record],
    featured: dict[str, Record],
    with_tasks: dict[str, Record],
    out_dir: Path,
) -> list[Path]:
    """Draw and save each picture for which there is data.

    Args:
        steps: The steps, after `_compact_step`.
        evaluations: The evaluations whose losses are drawn beside the training loss.
        featured: The evaluations whose loss by position and retrieval are drawn, by label.
        with_tasks: The evaluations whose tasks are drawn, by label.
        out_dir: The folder for the pictures.
    """
    from gptoss_train.tools import charts, score_charts

    figures = {}
    if steps:
        figures["loss"] = charts.loss_chart(steps, evaluations)

    steps_with_load = [step for step in steps if np.isfinite(step["expert_load"]).all()]
    if steps_with_load:
        figures["expert_load"] = charts.expert_chart(steps_with_load)

    if featured:
        figures["loss_by_position"] = charts.position_chart(featured)

    grids = {}
    for label, record in featured.items():
        for task, grid in record["retrieval"].items():
            grids[f"{task}, {label}"] = grid
    if grids:
        figures["retrieval"] = score_charts.retrieval_chart(grids)

    with_metrics = [record for record in with_tasks.values() if task_metrics(record)]
    if with_metrics:
        figures["tasks"] = score_charts.task_chart(with_metrics)

    rulers = []
    for label, record in with_tasks.items():
        if record.get("ruler"):
            rulers.append((label, record["ruler"]))
    if rulers:
        latest_rulers = dict(rulers[-_MAX_EVALUATIONS_PER_PICTURE:])
        figures["ruler"] = score_charts.ruler_chart(latest_rulers)

    figures_by_path = {out_dir / f"{name}.png": figure for name, figure in figures.items()}
    return save_figures("plot", figures_by_path)


def _compact_step(record: Record) -> Record:
    """Keep only what the charts need of a step. As Python lists, a long run's expert loads would take gigabytes."""
    step = {key: record.get(key) for key in ("step", "stage", "loss", "skipped")}
    for key, value in record.items():
        if key.startswith(ENTRY_LOSS_PREFIX):
            step[sys.intern(key)] = value
    step["expert_load"] = np.array(record.get("expert_load") or np.nan, np.float32)
    return step


def _label(record: Record) -> str:
    """Return an evaluation's name in a legend, such as "after extend, YaRN x32"."""
    moment = _MOMENT_LABELS[record["moment"]].format(**record)
    return f"{moment}, {describe_model(record)}"
