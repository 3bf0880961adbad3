"""The part of start-up that opens a run's teacher, and checks it against the run and against the run's past."""

from dataclasses import replace
from pathlib import Path

from gptoss_train.config.stages import Stage
from gptoss_train.errors import AllRanksError, UserError
from gptoss_train.loading.teacher import (
    OpenedTeacher,
    check_teacher_layout,
    needs_teacher,
    open_teacher,
)
from gptoss_train.metrics.console import Console
from gptoss_train.model.counts import ModelCounts
from gptoss_train.run.directory import checkpoint_name
from gptoss_train.run.state import TEACHER_FINGERPRINT_KEY, History
from gptoss_train.training.agenda import Agenda, StartPoint


def open_run_teacher(start: StartPoint, agenda: Agenda, console: Console) -> OpenedTeacher | None:
    """Return the teacher if this launch needs it. Refuse one that has changed or does not suit. Collective."""
    config = start.config
    peers = start.peers
    stages = _list_stages_with_steps(start, agenda)
    if not needs_teacher(stages):
        return None
    name = str(config.distill.teacher)
    peers.run_on_all_ranks(lambda: _check_lasts_as_long_as_run(name, start))

    console.info(f"Opening the teacher {name}")
    teacher = open_teacher(config, peers, start.machine.device)
    _check_unchanged(teacher, start)
    peers.run_on_all_ranks(lambda: check_teacher_layout(teacher.spec.config, stages, peers.size))
    start.machine.verify_attention(teacher.spec.config)

    counts = ModelCounts.of(teacher.spec)
    # Nothing of it is trained, which goes without saying.
    console.info(f"The teacher has {replace(counts, trained=counts.total).describe()}.")
    return teacher


def _list_stages_with_steps(start: StartPoint, agenda: Agenda) -> list[Stage]:
    """Return the stages in which this launch may take a step."""
    if not agenda.has_steps:
        return []
    stages = agenda.remaining
    if start.config.run.until:
        stages = stages[: [stage.name for stage in stages].index(start.config.run.until) + 1]
    return stages[1:] if start.state.stage_step == stages[0].steps else stages


def _check_lasts_as_long_as_run(name: str, start: StartPoint) -> None:
    """Refuse a teacher among the run's own checkpoints, unless it ended a stage. The others are deleted in time."""
    path = Path(name).expanduser().resolve()
    checkpoints = start.run_dir.checkpoints.resolve()
    if path != checkpoints.parent and not path.is_relative_to(checkpoints):
        return
    stage_ends = start.stored.stage_ends() if start.stored and not start.origin.is_parent else set()
    if path not in [checkpoints / checkpoint_name(step) for step in stage_ends]:
        raise UserError(
            f"distill.teacher={name} is of the run itself, which replaces its checkpoints as it goes on. Name the last "
            "checkpoint of a finished stage, which is always kept, or an export."
        )


def _check_unchanged(teacher: OpenedTeacher, start: StartPoint) -> None:
    """Refuse other weights than those that the run has distilled from, unless they are named for a fresh start."""
    if start.past is None:
        return
    settings = start.past.settings
    if settings.get(TEACHER_FINGERPRINT_KEY) in (None, teacher.fingerprint):
        return
    is_stage_over = start.state.stage_step == start.past.stage_steps(start.state.stage)
    is_newly_named = teacher.name != settings["distill.teacher"]
    if is_newly_named and (is_stage_over or start.origin.is_parent):
        return
    raise AllRanksError(
        f"distill.teacher={teacher.name} has other weights or settings than the teacher that {start.origin.path} has "
        f"been distilled from, which was at {settings['distill.teacher']}. Name that teacher, wherever it lies now, "
        "and of a run the very checkpoint. Another teacher can be named at the end of a stage, or in a branch."
    )


def record_teacher(history: History, teacher: OpenedTeacher | None, past: History | None) -> History:
    """Return a launch's history with its teacher's fingerprint. A launch that opens none passes that on."""
    fingerprint = None
    if teacher:
        fingerprint = teacher.fingerprint
    elif past and history.settings["distill.teacher"] == past.settings["distill.teacher"]:
        fingerprint = past.settings.get(TEACHER_FINGERPRINT_KEY)
    if fingerprint is None:
        return history
    return replace(history, settings=history.settings | {TEACHER_FINGERPRINT_KEY: fingerprint})
