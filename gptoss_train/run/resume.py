"""Resuming a run: finding its checkpoint, reading its stored settings, and refusing changes to its past.

A launch (one invocation of `gptoss train`) resumes from its own folder's newest intact checkpoint. If the folder has
none, it may instead branch from the checkpoint that `resume_from` names, which is called its parent. Either way, the
steps already done must be exactly those that the launch's settings would have produced.

A launch that changes settings but takes no step saves no checkpoint that could hold them. It stores them in the run
folder as an "amendment" to the checkpoint that it resumed.
"""

import hashlib
import json
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import yaml

from gptoss_train.checkpoint.manifest import CheckpointDamaged, Manifest
from gptoss_train.checkpoint.migrate import rebuild_run_settings
from gptoss_train.checkpoint.store import Checkpoint
from gptoss_train.config.optimization import StepConfig
from gptoss_train.config.resume import LaunchHardware, RunSettings
from gptoss_train.config.stated import ConfigProvenance
from gptoss_train.config.train import TrainConfig
from gptoss_train.config.validation import settings_from_dict
from gptoss_train.distributed.peers import Peers
from gptoss_train.errors import AllRanksError, UserError
from gptoss_train.model.spec import ModelSpec
from gptoss_train.optim.optimizer import list_optimizer_state
from gptoss_train.remote.urls import is_url, normalize_location
from gptoss_train.run.directory import CHECKPOINTS_DIR, DAMAGED_SUFFIX, RunDir
from gptoss_train.run.selection import SavedManifest, verify_own_files_collective
from gptoss_train.run.state import (
    CHANGEABLE_SECTIONS,
    FIXED_SECTIONS,
    STAGE_SCHEDULE_KEYS,
    STAGE_SHAPE_KEYS,
    History,
    RunState,
    TrainState,
)
from gptoss_train.secrets import redact_settings

# These settings of the tokenizer cannot change on a resume. Its other settings only add to it, and so may change.
_FIXED_TOKENIZER_KEYS = ("tokenizer.kind", "tokenizer.name", "tokenizer.separator", "tokenizer.sample_mb")


@dataclass(frozen=True)
class ResumeOrigin:
    """The run that a launch goes on from, for use in messages."""

    path: str  # as the user wrote it
    is_parent: bool  # whether that is `resume_from`, and not the launch's own `run.dir`


# Finding the checkpoint


def find_resume_point(run_dir: RunDir, peers: Peers) -> tuple[Checkpoint | None, dict[Path, str]]:
    """Return the folder's newest intact checkpoint, and what is damaged in each newer one. Collective.

    The checkpoint is None only for a run that has never saved. One that has lost all its checkpoints is refused, so
    that it does not silently start again. Nothing in the folder is changed.
    """
    checkpoint, damaged = find_newest_intact(run_dir, peers)
    if checkpoint:
        return checkpoint, damaged
    if damaged:
        raise AllRanksError(
            f"{'. '.join(damaged.values())}. There is no good checkpoint to use, and nothing was changed. "
            "Restore one from a copy. To train from the start, choose another run.dir."
        )

    has_saved = run_dir.has_saved() or bool(run_dir.checkpoints_with_suffix(DAMAGED_SUFFIX))
    if peers.broadcast(has_saved):
        raise AllRanksError(
            f"The run in {run_dir.path} has saved before, but {run_dir.checkpoints} holds no checkpoint now. "
            "Restore one. To start again, choose another run.dir or remove this one."
        )
    return None, {}


def find_newest_intact(run_dir: RunDir, peers: Peers) -> tuple[Checkpoint | None, dict[Path, str]]:
    """Verify the folder's checkpoints from the newest back, until one passes. Collective.

    Returns that checkpoint, if there is one, and the error of each that failed, newest first. The frozen weights are
    left to `run.frozen_repair`, since they are the same for every checkpoint.
    """
    names = peers.broadcast([str(folder) for folder in run_dir.saved_checkpoints().values()])
    damaged: dict[Path, str] = {}
    for name in reversed(names):
        folder = Path(name)
        try:
            return verify_own_files_collective(folder, peers), damaged
        except CheckpointDamaged as error:
            damaged[folder] = str(error)
    return None, damaged


def check_outside_parent(resume_from: str, run_dir: RunDir) -> None:
    """Refuse a branch whose folder lies within its parent run, which must only ever be read."""
    if is_url(resume_from):
        return
    parent = Path(resume_from).expanduser().resolve()
    branch = run_dir.path.resolve()

    # `resume_from` may name a run, its folder of checkpoints, or one checkpoint.
    protected = [parent]
    for folder in (parent, parent.parent):
        if folder.name != CHECKPOINTS_DIR:
            continue
        protected.append(folder)
        if folder.parent == branch or RunDir(folder.parent).identity_file.exists():
            protected.append(folder.parent)

    if any(branch.is_relative_to(folder) for folder in protected):
        raise AllRanksError(
            f"resume_from={resume_from} begins a new run, and run.dir={run_dir.path} would write into its parent. "
            "Choose a run.dir outside it. To go on with the parent itself, drop resume_from."
        )


# The stored settings


def settings_to_yaml(settings: RunSettings) -> str:
    """Return a run's settings as a checkpoint stores them. Unlike JSON, YAML keeps numbers that are a dict's keys."""
    values = redact_settings(settings.values)
    if values["resume_from"]:
        # A later launch may spell the same place differently.
        values["resume_from"] = normalize_location(values["resume_from"])
    stored = replace(settings, values=values)
    return yaml.safe_dump(asdict(stored), sort_keys=False)


def read_run_settings(saved: SavedManifest, given: TrainConfig, amendment: str | None = None) -> RunSettings:
    """Return the settings that a run's checkpoint was trained under, or those of its `amendment` if there is one.

    `given` is the command's own config. It fills the gaps of an older checkpoint whose run has lost its config.yaml.
    """
    folder, manifest = saved
    state = RunState.from_manifest(manifest)
    assert state is not None, "only a checkpoint that a run wrote has settings"
    text = amendment or state.history.run_settings
    if text is None:
        return rebuild_run_settings(
            settings=state.settings,
            stages=state.stages,
            model=manifest.model,
            init_rope=state.init_rope,
            world_size=manifest.world_size,
            last_launch=_read_last_launch(folder),
            fallback=given,
        )

    fields = yaml.safe_load(text)
    fields["provenance"] = ConfigProvenance(**fields["provenance"])
    if fields["hardware"]:
        fields["hardware"] = LaunchHardware(**fields["hardware"])
    return RunSettings(**fields)


def save_amendment(run_dir: RunDir, manifest: Manifest, settings: RunSettings) -> None:
    """Keep the settings of a launch that saves no checkpoint, for the launches that resume from the same one."""
    run_dir.write_amendment(_checkpoint_id(manifest), settings_to_yaml(settings))


def read_amendment(saved: SavedManifest) -> str | None:
    """Return the YAML that `save_amendment` has kept for one of a run's own checkpoints."""
    folder, manifest = saved
    return RunDir(folder.parent.parent).read_amendment(_checkpoint_id(manifest))


def _checkpoint_id(manifest: Manifest) -> str:
    """Return a hash that tells a checkpoint from the run's others, even from one of the same step before a rollback.

    It is taken over the state as it was stored. The migrated state would give another hash whenever a setting is added.
    """
    stored = [manifest.training["progress"], manifest.training["history"]]
    text = json.dumps(stored, sort_keys=True)
    return hashlib.sha256(text.encode()).hexdigest()


def _read_last_launch(checkpoint: Path) -> dict[str, Any] | None:
    """Return the config.yaml of a checkpoint's run, or None if it is gone or no longer valid."""
    try:
        written = RunDir(checkpoint.resolve().parents[1]).read_config()
        settings_from_dict(written, TrainConfig)
        return dict(written)
    except (OSError, IndexError, yaml.YAMLError, UserError):
        return None


# What a resume may change


def check_settings_unchanged(then: History, now: History, progress: TrainState, origin: ResumeOrigin) -> list[str]:
    """Refuse settings that would have changed the steps already done.

    `then` and `progress` are the checkpoint's, and `now` is this launch's. Returns a description of each change that is
    allowed, but alters the maths of the steps to come.
    """
    begun = then.stages_through(progress.stage)
    if now.stages[: len(begun)] != begun:
        order = f"the order of the stages, which must begin {', '.join(begun)}"
        raise _changed_past_error([order], progress, origin)

    current = f"stages.{progress.stage}"
    planned_steps = now.stage_steps(progress.stage)
    finished = [f"stages.{name}" for name in begun[:-1]]
    has_ended = progress.stage_step == then.stage_steps(progress.stage) == planned_steps
    has_next_stage = begun != then.stages
    if has_ended and has_next_stage:  # The run is about to leave the stage, so its schedule is now fixed too.
        finished.append(current)

    # The message says `optimizer` for `optimizer.name`, since users choose it as a config group: `optimizer=muon`.
    forbidden = [change.replace(".name", "") for change in then.changes(now, "optimizer.name")]
    shape = [f"{current}.{key}" for key in STAGE_SHAPE_KEYS]
    forbidden += then.changes(now, *FIXED_SECTIONS, *_FIXED_TOKENIZER_KEYS, *finished, *shape)
    if forbidden:
        raise _changed_past_error(forbidden, progress, origin)
    if planned_steps < progress.stage_step:
        too_short = f"{current}.steps ({progress.stage_step} are done -> {planned_steps})"
        raise _changed_past_error([too_short], progress, origin)

    schedule = [f"{current}.{key}" for key in STAGE_SCHEDULE_KEYS]
    return then.changes(now, *CHANGEABLE_SECTIONS, *schedule)


def check_data_unchanged(then: History, now: History, progress: TrainState, origin: ResumeOrigin) -> None:
    """Refuse other data for the current stage. Data is compared by content, so files and caches may move."""
    if then.streams[progress.stage] == now.streams[progress.stage]:
        return
    changes = then.changes(now, "data", "tokenizer")
    if not changes:
        changes = ["data (its settings are the same, but the text in its files is not)"]
    raise _changed_past_error(changes, progress, origin)


def check_optimizer_state(checkpoint: Checkpoint, config: StepConfig, spec: ModelSpec) -> None:
    """Refuse a checkpoint that does not hold exactly the optimizer state that `spec` needs under these settings."""
    stored = checkpoint.manifest.optimizer_state
    needed = list_optimizer_state(spec, config.optimizer)
    for name in needed | stored:
        if stored.get(name) != needed.get(name):
            raise UserError(
                f"{checkpoint.folder} has the optimizer state {stored.get(name, [])} for {name}, and this run needs "
                f"{needed.get(name, [])}. Choose a new run.dir, with init_from={checkpoint.folder} to keep the weights."
            )


def _changed_past_error(changes: list[str], progress: TrainState, origin: ResumeOrigin) -> UserError:
    problem = f"is at step {progress.step}, and these changes would rewrite its past: {'; '.join(changes)}"
    if origin.is_parent:
        return UserError(
            f"resume_from={origin.path} {problem}. Drop them, or use init_from={origin.path} in place of resume_from "
            "to keep the weights alone."
        )
    return UserError(
        f"The run in {origin.path} {problem}. Undo them, or choose a new run.dir, with init_from={origin.path} "
        "to keep the weights."
    )
