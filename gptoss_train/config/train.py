"""Everything that `gptoss train` takes.

The version of the defaults that are worked out in code, and so are not among a run's stored settings.

A run's checkpoints hold the version that it began under, and its branches inherit that. In version 1, a new extension
had YaRN betas of 32 and 1, and micro-batches were derived otherwise.
"""

import math
import os
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, TypeVar

from gptoss_train.config import limits
from gptoss_train.config.data import DataConfig, TokenizerConfig, check_mixture
from gptoss_train.config.evaluation import EvalConfig
from gptoss_train.config.model import ModelConfig, RopeScaling
from gptoss_train.config.optimization import StepConfig
from gptoss_train.config.stages import Stage, StageConfig, check_betas, resolve_stages
from gptoss_train.config.tree import Section
from gptoss_train.config.validation import (
    check_choice,
    require_at_most,
    require_positive,
    require_range,
    require_targets,
)
from gptoss_train.errors import UserError
from gptoss_train.remote.urls import check_local_path, check_no_credentials, is_url

C = TypeVar("C", bound="TrainConfig")

LONGEST_NAME = 255  # in bytes, of one file or folder
_LONGEST_PATH = 3800  # Linux allows 4,096 bytes, and the run's own files need some.


@dataclass(kw_only=True)
class RunConfig(Section):
    dir: str = "runs/default"
    until: str | None = None  # stop after this stage
    stop_at_step: int | None = None
    max_minutes: float | None = None  # wall-clock budget of this launch
    sample_tokens: int = 64  # length of the sample printed at the end
    experiment: str | None = None  # its name, for the record
    based_on: str | None = None  # set by a shipped experiment for OpenAI's release, and inherited by yours


@dataclass(kw_only=True)
class CheckpointConfig(Section):
    every_steps: int | None = None
    every_minutes: float | None = 30.0
    keep: int = 3  # besides each stage's final one
    upload: str | None = None  # a URL to which each is also copied
    upload_keep: int | None = None  # as `keep`, for the copies; unset: all


@dataclass(kw_only=True)
class GuardConfig(Section):
    max_bad_steps: int = 5  # this many skipped steps in a row stop the run
    spike_factor: float | None = None  # also skip a step whose gradient norm is this many times the recent median
    skip_batches: list[int] = field(default_factory=list)  # steps that get another batch in place of their own
    divergence_margin: float | None = 1.0  # a loss this far above its level is high; unset: the run never diverges
    divergence_steps: int = 100  # so many high steps are a divergence
    max_rollbacks: int = 0  # how often the run may go back to a healthy checkpoint by itself


@dataclass(kw_only=True)
class DiagnosticsConfig(Section):
    every_steps: int | None = 50  # log the norms of the gradient and of the update, by layer and role


@dataclass(kw_only=True)
class WandbConfig(Section):
    mode: str = "auto"
    project: str = "gptoss_train"
    entity: str | None = None
    name: str | None = None  # unset: the run folder's name


@dataclass(kw_only=True)
class ProfileConfig(Section):
    steps: int = 0  # optimizer steps to trace
    wait: int = 2  # steps of this launch to let pass first


@dataclass(kw_only=True)
class TrainConfig(StepConfig):
    model: ModelConfig = field(default_factory=ModelConfig)
    data: DataConfig = field(default_factory=DataConfig)
    tokenizer: TokenizerConfig = field(default_factory=TokenizerConfig)
    stages: dict[str, StageConfig] = field(default_factory=dict)
    seed: int = 0
    init_from: str | None = None
    resume_from: str | None = None  # a checkpoint of another run, from which this one goes on
    run: RunConfig = field(default_factory=RunConfig)
    callbacks: dict[str, Any] = field(default_factory=dict)  # each a `_target_` and its arguments
    checkpoint: CheckpointConfig = field(default_factory=CheckpointConfig)
    guard: GuardConfig = field(default_factory=GuardConfig)
    diagnostics: DiagnosticsConfig = field(default_factory=DiagnosticsConfig)
    eval: EvalConfig = field(default_factory=EvalConfig)
    wandb: WandbConfig = field(default_factory=WandbConfig)
    profile: ProfileConfig = field(default_factory=ProfileConfig)

    def resolved_stages(
        self, start: RopeScaling | None = None, model: ModelConfig | None = None, whole_bounds: bool = True
    ) -> list[Stage]:
        """Fill in the stages' defaults. `start` and `model` describe the weights of `init_from`.

        Without `whole_bounds`, a stage that turns YaRN on gets betas of 32 and 1.
        """
        knows_weights = self.init_from is None or model is not None
        model = model or self.model
        layout = (self.parallel.sequence, self.memory.recompute, self.memory.recompute_layers)
        stages = resolve_stages(self.stages, start, *layout, model if whole_bounds else None)
        if knows_weights:
            check_betas(self.stages, stages, model)
        return stages

    def check(self) -> None:
        """Everything that can be checked without knowing the ranks or reading a file."""
        super().check()
        for section in (self.model, self.data, self.tokenizer, self.eval):
            section.check()
        for stage in self.resolved_stages():
            check_mixture(f"stages.{stage.name}.mixture", stage.mixture, self.data)
        self.eval.check_sources(self.data)
        if self.init_from is None:
            self.check_freeze(self.model)
        if self.run.until is not None:
            check_choice("run.until", self.run.until, list(self.stages))
        require_targets("callbacks", self.callbacks)
        self.check_job()

    def check_job(self) -> None:
        """Check the settings that are right or wrong whatever the stages, the data and the model are."""
        if self.resume_from == "":
            raise UserError("resume_from is empty. Name a checkpoint or a run folder, or drop the setting.")
        if not 0 <= self.seed < 2**63:
            raise UserError(f"seed={self.seed} must be 0 or more, and below 2^63.")
        require_positive("run", self.run, "stop_at_step", "max_minutes")
        require_range("run", self.run, 0, math.inf, "sample_tokens")
        require_at_most("run", self.run, limits.ROW_TOKENS, "sample_tokens")
        require_positive("checkpoint", self.checkpoint, "every_steps", "every_minutes", "keep", "upload_keep")
        self._check_places()
        require_positive("guard", self.guard, "max_bad_steps", "divergence_margin", "divergence_steps")
        require_range("guard", self.guard, 0, math.inf, "max_rollbacks")
        require_range("guard", self.guard, 1, math.inf, "spike_factor")
        require_positive("diagnostics", self.diagnostics, "every_steps")
        check_choice("wandb.mode", self.wandb.mode, ("auto", "online", "offline", "disabled"))
        require_range("profile", self.profile, 0, math.inf, "steps", "wait")

    def _check_places(self) -> None:
        check_local_path("run.dir", self.run.dir, "checkpoint.upload copies a run's checkpoints to a store.")
        folder = os.fsencode(self.run.dir)
        if len(folder) > _LONGEST_PATH or any(len(name) > LONGEST_NAME for name in folder.split(b"/")):
            raise UserError(
                f"run.dir={self.run.dir[:60]}... is too long. Keep each folder's name within {LONGEST_NAME} bytes, "
                f"and the path within {_LONGEST_PATH:,}."
            )
        upload = self.checkpoint.upload
        for key, value in (
            ("init_from", self.init_from),
            ("resume_from", self.resume_from),
            ("checkpoint.upload", upload),
        ):
            check_no_credentials(key, value)
        if upload is not None and not is_url(upload):
            raise UserError(
                f"checkpoint.upload={upload} is not a URL. Give one such as s3://BUCKET/RUN or file:///PATH."
            )


def in_subfolder(config: C, subfolder: str) -> C:
    """Return the settings of one job of a sweep, which has a folder of its own, also in the store."""
    if not subfolder:
        return config
    upload = config.checkpoint.upload and f"{config.checkpoint.upload.rstrip('/')}/{subfolder}"
    run = replace(config.run, dir=str(Path(config.run.dir) / subfolder))
    return replace(config, run=run, checkpoint=replace(config.checkpoint, upload=upload))


FIRST_DEFAULTS_VERSION, CURRENT_DEFAULTS_VERSION = 1, 2
DEFAULTS_VERSION_KEY = "defaults_version"


def defaults_version(settings: Mapping[str, Any]) -> int:
    """Return the version of the defaults under which the run with these flat settings began."""
    return int(settings.get(DEFAULTS_VERSION_KEY, FIRST_DEFAULTS_VERSION))
