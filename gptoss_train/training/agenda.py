"""Where a launch (one invocation of `gptoss train`) starts, and what it has left to do from there.

A launch starts from one of four places: the run's own newest checkpoint, the checkpoint of a parent run (`resume_from`,
which makes the run a branch), the weights of `init_from`, or random weights. `startup.py` finds that `StartPoint`.
This module compares it with the launch's settings, which gives the `Agenda`: the stages and steps that are left, and
the settings that change from here on. A stage is a training phase, and the recipe is the run's list of stages.
"""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import NoReturn

from gptoss_train.checkpoint.store import Checkpoint
from gptoss_train.config.model import RopeScaling
from gptoss_train.config.stages import Stage
from gptoss_train.config.train import TrainConfig
from gptoss_train.config.tree import is_under
from gptoss_train.data.preparation.preparer import DataPreparer
from gptoss_train.distributed.peers import Peers
from gptoss_train.engine.machine import Machine
from gptoss_train.loading.resolve import ResolvedModel
from gptoss_train.metrics.console import Console
from gptoss_train.resilience.divergence import DivergenceDetector
from gptoss_train.run.directory import RunDir
from gptoss_train.run.resume import (
    ResumeOrigin,
    check_settings_unchanged,
    save_amendment,
    settings_to_yaml,
)
from gptoss_train.run.selection import find_weight_fault
from gptoss_train.run.state import History, RunState, TrainState, format_value
from gptoss_train.training import checks
from gptoss_train.training.interface import Result
from gptoss_train.training.settings import LaunchSettings

_MAX_KEPT_SETTINGS_SHOWN = 12


class NothingToTrain(Exception):
    """Raised on all ranks when the run has already come as far as the launch asks. `result` says where it stands."""

    def __init__(self, result: Result) -> None:
        super().__init__("the run has nothing left to do")
        self.result = result


@dataclass(frozen=True)
class StartPoint:
    """Where a launch starts from, and under which settings.

    Attributes:
        origin: The path of the run that the launch resumes or branches from, and which of the two it does.
        checkpoint: The run's own checkpoint or its parent's, or None for a new run.
        stored: The counters, settings and data fingerprints in that checkpoint.
        damaged: The run's newer checkpoints that failed verification, each with its error.
        state: The run's counters at the start.
        model: The model, with the weights that the launch begins from.
        preparer: Finds and tokenizes the data sources.
    """

    settings: LaunchSettings
    machine: Machine
    run_dir: RunDir
    origin: ResumeOrigin
    checkpoint: Checkpoint | None
    stored: RunState | None
    damaged: dict[Path, str]
    state: TrainState
    model: ResolvedModel
    preparer: DataPreparer

    @property
    def config(self) -> TrainConfig:
        """The settings that the run trains under."""
        return self.settings.config

    @property
    def peers(self) -> Peers:
        """The host-side collectives of the job."""
        return self.machine.mesh.peers

    @property
    def past(self) -> History | None:
        """The settings and the data that the checkpoint was trained under."""
        return self.stored.history if self.stored else None

    @property
    def init_rope(self) -> RopeScaling | None:
        """The RoPE that the weights of `init_from` came with. A resumed run reads it from its checkpoint."""
        return self.stored.init_rope if self.stored else self.model.start_rope

    @property
    def has_first_defaults(self) -> bool:
        """Whether the run began under version 1 of the defaults, whose YaRN betas and micro-batch sizes it keeps."""
        return self.past is not None and self.past.has_first_defaults


@dataclass(frozen=True)
class Agenda:
    """What a launch has left to do.

    Attributes:
        stages: All of the recipe's stages.
        remaining: The current stage, which may have no steps left, and the stages after it.
        past: The settings and the data that the checkpoint was trained under, or None for a new run.
        history: The same for this launch. The fingerprints of the data are added once it has been prepared.
        changes: Each setting that differs from `past` and alters the maths of later steps, as "key (old -> new)".
        idle_reason: Why there is nothing to do, or an empty string if there is something.
        is_finished: Whether that reason is the end of the recipe.
        has_steps: Whether any step is left. Without one there may still be an evaluation to make.
    """

    stages: list[Stage]
    remaining: list[Stage]
    past: History | None
    history: History
    changes: list[str]
    idle_reason: str
    is_finished: bool
    has_steps: bool

    def is_new(self, key: str) -> bool:
        """Return whether the run is new, or this launch changes any setting under a dotted key."""
        return self.past is None or self.past.settings_under(key) != self.history.settings_under(key)


def make_agenda(start: StartPoint) -> Agenda:
    """Resolve the stages, refuse settings that would change the run's past, and find what is left to do. Collective."""
    config = start.config
    peers = start.peers
    state = start.state
    past = start.past

    stages = config.resolved_stages(start.init_rope, start.model.spec.config, whole_bounds=not start.has_first_defaults)
    if past:
        stages = [past.keep_warmup(stage) if stage.name == state.stage else stage for stage in stages]
    history = History.from_config(config, stages, {}, past)
    history = replace(history, run_settings=settings_to_yaml(start.settings.to_store))
    changes = []
    if past:
        changes = peers.run_on_all_ranks(
            lambda: check_settings_unchanged(then=past, now=history, progress=state, origin=start.origin)
        )

    # The weights are suspect if they were saved with signs of a divergence.
    is_suspect = False
    if start.checkpoint and config.guard.divergence_margin:
        is_suspect = bool(find_weight_fault(start.checkpoint))
    is_suspect = peers.broadcast(is_suspect)
    # New settings, such as a higher learning rate, may rightly raise the loss. So the divergence detector forgets its
    # baselines on a branch, and after a change, unless that would hide a divergence which has already begun.
    is_healthy = not state.losses.score and not is_suspect
    if start.origin.is_parent or (changes and is_healthy):
        state.losses = DivergenceDetector(since=state.step)

    names = [stage.name for stage in stages]
    remaining = stages[names.index(state.stage) :] if state.stage else stages
    idle_reason, is_finished = peers.broadcast(_explain_if_idle(start, remaining, is_suspect))
    are_steps_left = len(remaining) > 1 or state.stage_step < remaining[0].steps
    return Agenda(
        stages=stages,
        remaining=remaining,
        past=past,
        history=history,
        changes=changes,
        idle_reason=idle_reason,
        is_finished=is_finished,
        has_steps=are_steps_left and not idle_reason,
    )


def _explain_if_idle(start: StartPoint, remaining: list[Stage], is_suspect: bool) -> tuple[str, bool]:
    """Return why the launch has nothing to do, or an empty string, and whether the reason is the recipe's end."""
    state = start.state
    stage = remaining[0]
    until = start.config.run.until
    stop_at_step = start.config.run.stop_at_step
    subject = f"resume_from={start.origin.path}" if start.origin.is_parent else f"The run in {start.run_dir.path}"

    # A stage is not done while its weights are suspected of diverging, or if its final evaluation is still missing.
    is_stage_done = state.stage_step == stage.steps and not is_suspect
    if is_stage_done and start.config.eval.is_enabled:
        is_stage_done = state.step in start.run_dir.end_evaluations()

    if is_stage_done and len(remaining) == 1:
        advice = "To go on, lengthen its last stage or add one."
        return f"{subject} is already finished, at step {state.step}. {advice}", True
    unfinished = remaining[1:] if is_stage_done else remaining
    if until and all(other.name != until for other in unfinished):
        return f"{subject} has already finished run.until={until}. Drop that setting to go on.", False
    if stop_at_step and state.step >= stop_at_step:
        advice = "Raise or drop that setting to go on."
        return f"{subject} has already reached run.stop_at_step={stop_at_step}. {advice}", False
    return "", False


def check_resume(start: StartPoint, agenda: Agenda) -> None:
    """Refuse a resume whose changes would have no effect, that omits a stored callback, or that changes the model."""
    checks.check_changes_have_effect(
        start.settings,
        maths_changes=agenda.changes,
        state=start.state,
        origin=start.origin,
        has_steps=agenda.has_steps,
        idle_reason=agenda.idle_reason,
    )
    if not agenda.idle_reason:
        checks.check_code_is_named(start.settings, start.origin)
    # Old releases, which stored no settings, ignored `model.*` beside `init_from`. Their commands must still resume.
    has_stored_settings = start.past is not None and start.past.run_settings is not None
    if start.config.init_from and has_stored_settings:
        checks.check_architecture_unchanged(start.settings, start.model.spec.config, start.origin)


def end_without_training(start: StartPoint, agenda: Agenda, console: Console) -> NoReturn:
    """Store any changed settings, say why there is nothing to do, and raise `NothingToTrain`. Collective."""
    start.peers.run_on_rank0(lambda: store_settings_if_no_save_follows(start, agenda))
    console.info(agenda.idle_reason)
    result = Result(
        finished=agenda.is_finished,
        checkpoint=start.checkpoint.folder if start.checkpoint else None,
        step=start.state.step,
        dir=start.run_dir.path,
    )
    raise NothingToTrain(result)


def store_settings_if_no_save_follows(start: StartPoint, agenda: Agenda) -> None:
    """Store changed settings in the run folder, if the launch takes no step and so saves no checkpoint with them.

    Only rank 0 calls it.
    """
    if start.checkpoint is None or start.origin.is_parent:
        return
    stage = agenda.remaining[0]
    ends_at_checkpoint = start.config.run.until == stage.name and start.state.stage_step == stage.steps
    takes_steps = agenda.has_steps and not ends_at_checkpoint
    if not takes_steps and start.settings.has_changes_to_keep(agenda.is_finished):
        save_amendment(start.run_dir, start.checkpoint.manifest, start.settings.to_store)


def announce_resume(start: StartPoint, agenda: Agenda, console: Console) -> None:
    """Say which checkpoint the run goes on from, and which of its settings stay or change."""
    step = start.state.step
    if start.checkpoint:
        verb = "Branching" if start.origin.is_parent else "Resuming"
        console.info(f"{verb} from {start.checkpoint.folder}, after step {step}.")
    if start.settings.kept:
        console.info(_describe_kept_settings(start.settings))
    for change in agenda.changes:
        console.info(f"Changed from step {step + 1} on: {change}")

    stage = agenda.remaining[0]
    if stage.warmup_steps is None and stage.warmup_length < round(stage.warmup * stage.steps):
        console.info(
            f"Stage {stage.name} keeps the {stage.warmup_length:,} step(s) of warm-up that it began with. "
            f"stages.{stage.name}.warmup_steps would change that."
        )


def _describe_kept_settings(settings: LaunchSettings) -> str:
    """List the stored settings that override the command's defaults, beginning with those that affect the maths."""
    keys = sorted(settings.kept, key=lambda key: not is_under(key, "stages", "optimizer", "loss"))
    listed = " ".join(f"{key}={format_value(settings.kept[key])}" for key in keys[:_MAX_KEPT_SETTINGS_SHOWN])
    if len(keys) > _MAX_KEPT_SETTINGS_SHOWN:
        listed += f", and {len(keys) - _MAX_KEPT_SETTINGS_SHOWN} more that its config.yaml lists"
    return f"The run keeps its own settings: {listed}"
