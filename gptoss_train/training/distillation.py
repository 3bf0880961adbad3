"""The part of start-up that opens a run's teacher, and checks it against the run and against the run's past."""

from dataclasses import replace
from pathlib import Path

from gptoss_train.config.stages import Stage
from gptoss_train.errors import AllRanksError
from gptoss_train.loading.teacher import (
    OpenedTeacher,
    check_teacher_layout,
    check_teacher_shape,
    needs_teacher,
    open_teacher,
)
from gptoss_train.metrics.console import Console
from gptoss_train.model.counts import ModelCounts
from gptoss_train.run.state import TEACHER_FINGERPRINT_KEY, History
from gptoss_train.terminal import get_logger
from gptoss_train.training.agenda import Agenda, StartPoint

logger = get_logger(__name__)


def open_run_teacher(start: StartPoint, agenda: Agenda, console: Console) -> OpenedTeacher | None:
    """Return the teacher if a step that is left needs it. Refuse one that has changed or does not suit. Collective."""
    config = start.config
    stages = _list_stages_with_steps(start, agenda)
    if not needs_teacher(stages):
        return None
    name = str(config.distill.teacher)
    if Path(name).expanduser().resolve() == start.run_dir.path.resolve():
        raise AllRanksError(
            f"distill.teacher={name} is the run itself, whose newest weights change with each save. Name one of its "
            "checkpoints, such as the last one of a stage, which is always kept."
        )

    console.info(f"Opening the teacher {name}")
    teacher = open_teacher(config, start.peers, start.machine.device)
    recorded = start.past and start.past.settings.get(TEACHER_FINGERPRINT_KEY)
    if start.past and recorded and recorded != teacher.fingerprint:
        raise AllRanksError(
            f"distill.teacher={name} has other weights or settings than the teacher that {start.origin.path} has been "
            f"distilled from, which was at {start.past.settings['distill.teacher']}. Name that teacher, wherever it "
            "lies now, and of a run the very checkpoint. For another teacher, choose a new run.dir, with "
            f"init_from={start.origin.path} to keep the weights."
        )

    def check() -> None:
        check_teacher_shape(teacher.spec.config, start.model.spec.config, name)
        check_teacher_layout(teacher.spec.config, stages, config.parallel, start.peers.size)

    start.peers.run_on_all_ranks(check)
    start.machine.verify_attention(teacher.spec.config)
    counts = ModelCounts.of(teacher.spec)
    # Nothing of it is trained, which goes without saying.
    console.info(f"The teacher has {replace(counts, trained=counts.total).describe()}.")
    if teacher.tokenizer is None:
        logger.warning(f"distill.teacher={name} has no tokenizer, so only the size of its vocabulary is checked.")
    return teacher


def _list_stages_with_steps(start: StartPoint, agenda: Agenda) -> list[Stage]:
    """Return the stages in which the run has yet to take a step."""
    current, *later = agenda.remaining
    if not agenda.has_steps:
        return []
    return later if start.state.stage_step == current.steps else agenda.remaining


def record_teacher(history: History, teacher: OpenedTeacher | None, past: History | None) -> History:
    """Return a launch's history with its teacher's fingerprint. The run keeps that while it names a teacher."""
    fingerprint = None
    if teacher:
        fingerprint = teacher.fingerprint
    elif past and history.settings["distill.teacher"]:
        fingerprint = past.settings.get(TEACHER_FINGERPRINT_KEY)
    if fingerprint is None:
        return history
    return replace(history, settings=history.settings | {TEACHER_FINGERPRINT_KEY: fingerprint})
