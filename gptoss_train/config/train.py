"""`TrainConfig`, which holds everything that `gptoss train` takes, and its sections on running the job.

A *run* is everything that is trained in one `run.dir`. A *launch* is one invocation of it, so a run that is resumed has
several. A *branch* is a new run that goes on from another run's checkpoint (`resume_from`). A *recipe* is a list of
stages, such as pretraining and then context extension.

A few defaults are worked out in code, and so are not among a run's stored settings. They have a version. A run's
checkpoints hold the version that it began under, and its branches inherit that. In version 1, a new extension had YaRN
betas of 32 and 1, and micro-batch sizes were chosen by another rule.
"""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Annotated, Any, TypeVar

from annotated_types import Ge, Le

from gptoss_train.config.data import DataConfig, TokenizerConfig, check_mixture
from gptoss_train.config.distill import DistillConfig
from gptoss_train.config.evaluation import EvalConfig
from gptoss_train.config.model import ModelConfig, Role, RopeScaling
from gptoss_train.config.optimization import StepConfig
from gptoss_train.config.parallelism import check_head_groups, check_offloading
from gptoss_train.config.stages import Stage, StageConfig, check_yarn_betas, resolve_stages
from gptoss_train.config.tree import Section
from gptoss_train.config.validation import (
    FINITE,
    MAX_SEQ_LEN,
    NonNegativeInt,
    OneOf,
    PositiveFloat,
    PositiveInt,
    check_choice,
    check_fields,
    check_targets,
)
from gptoss_train.errors import UserError
from gptoss_train.remote.urls import check_local_path, check_no_credentials, is_url

C = TypeVar("C", bound="TrainConfig")

FIRST_DEFAULTS_VERSION = 1
CURRENT_DEFAULTS_VERSION = 2
DEFAULTS_VERSION_KEY = "defaults_version"

MAX_FILE_NAME_BYTES = 255
# Linux allows 4,096 bytes, and the run's own files need some of those.
_MAX_RUN_DIR_BYTES = 3800


@dataclass(kw_only=True)
class RunConfig(Section):
    """Where the run lives, and when this launch (one invocation of `gptoss train`) stops."""

    dir: str = "runs/default"
    """The run folder, which all ranks must see. If it holds a run, that run is resumed. The default is
    `runs/<model>-<recipe>-<experiment>`, leaving out any part that is not chosen."""
    until: str | None = None
    """The name of the stage after which this launch saves and exits with status 0. No schedule changes."""
    stop_at_step: PositiveInt | None = None
    """The step after which this launch saves and exits with status 0. No schedule changes."""
    max_minutes: PositiveFloat | None = None
    """The wall-clock budget of this launch. It stops when the time left is about that of two steps and a save."""
    sample_tokens: Annotated[int, Ge(0), Le(MAX_SEQ_LEN)] = 64
    """The tokens of generated text to print when the run ends. A model above 1B parameters prints none: use
    `gptoss generate`."""
    experiment: str | None = None
    """The name of the chosen experiment, for the record."""
    based_on: str | None = None
    """The name of a shipped experiment that is meant for OpenAI's weights. Such an experiment sets this itself,
    and one of yours that is based on it inherits it. The run then refuses weights with plain RoPE."""


@dataclass(kw_only=True)
class CheckpointConfig(Section):
    """When checkpoints are saved, and how many are kept. Each stage's end and each stop also save one."""

    every_steps: PositiveInt | None = None
    """Save every so many steps."""
    every_minutes: PositiveFloat | None = 30.0
    """Save every so many minutes. `null` turns that off."""
    keep: PositiveInt = 3
    """The number of the newest checkpoints to keep. Each stage's final one stays too, and so does the newest one that
    the guards found healthy."""
    upload: str | None = None
    """A URL, such as `s3://BUCKET/RUN`, to which each checkpoint is also copied."""
    upload_keep: PositiveInt | None = None
    """The number of the newest uploaded checkpoints to keep, by the same rule as `keep`. If unset, all are kept."""


@dataclass(kw_only=True)
class GuardConfig(Section):
    """What the run does about bad steps and about a divergence. A step whose gradient is not finite is skipped."""

    max_bad_steps: PositiveInt = 5
    """The number of skipped steps in a row that stop the run, or roll it back."""
    spike_factor: Annotated[float, Ge(1), FINITE] | None = None
    """Also skip a step whose gradient norm is more than this many times the median of the stage's last 32."""
    skip_batches: list[int] = field(default_factory=list)
    """The steps whose batches are replaced by other data. Every other step keeps its batch."""
    divergence_margin: PositiveFloat | None = 1.0
    """How far above its recent level the loss must be to count as high. `null` turns the divergence guard off."""
    divergence_steps: PositiveInt = 100
    """The number of steps with a high loss that make a divergence."""
    max_rollbacks: NonNegativeInt = 0
    """How many times, over all its launches, the run may roll back to a healthy checkpoint by itself."""


@dataclass(kw_only=True)
class DiagnosticsConfig(Section):
    """The metrics that cost too much to take at every step."""

    every_steps: PositiveInt | None = 50
    """How often the norms of the gradient and of the update are logged by layer and role. `null` turns that off."""


@dataclass(kw_only=True)
class WandbConfig(Section):
    """Logging to Weights & Biases. If it fails, training goes on."""

    mode: Annotated[str, OneOf("auto", "online", "offline", "disabled")] = "auto"
    """`auto` follows `WANDB_MODE`. Without that it is offline if there is no API key. With a key it is online, unless
    `wandb offline` or `wandb disabled` has saved another mode."""
    project: str = "gptoss_train"
    """The project. `WANDB_PROJECT` replaces the default."""
    entity: str | None = None
    """The user or team. If unset, it is `WANDB_ENTITY`."""
    name: str | None = None
    """The run's name. If unset, it is `WANDB_NAME`, or else the run folder's name."""


@dataclass(kw_only=True)
class ProfileConfig(Section):
    """A trace by torch's profiler on rank 0, which is written to `profile/` in the run folder."""

    steps: NonNegativeInt = 0
    """The number of optimizer steps to trace. 0 turns the profiler off."""
    wait: NonNegativeInt = 2
    """The number of this launch's steps to let pass before the trace begins."""


@dataclass(kw_only=True)
class TrainConfig(StepConfig):
    """All the settings of `gptoss train`."""

    model: ModelConfig = field(default_factory=ModelConfig)
    data: DataConfig = field(default_factory=DataConfig)
    tokenizer: TokenizerConfig = field(default_factory=TokenizerConfig)
    stages: dict[str, StageConfig] = field(default_factory=dict)
    """The phases of training by name, which run in order. `+` adds a stage, as in `+stages.anneal.steps=100`, and
    `~` removes one, as in `'~stages.extend'`."""
    init_from: str | None = None
    """Weights to start from, with a fresh optimizer: a run folder, a checkpoint, a Hugging Face folder or Hub id, or a
    folder in OpenAI's original format. A folder may be in an object store."""
    resume_from: str | None = None
    """A checkpoint of another run. This run begins as a branch where that checkpoint left off, with its optimizer state
    and its place in the data."""
    distill: DistillConfig = field(default_factory=DistillConfig)
    run: RunConfig = field(default_factory=RunConfig)
    callbacks: dict[str, Any] = field(default_factory=dict)
    """Callbacks of your own, by name. Each has a `_target_` with its arguments beside it, as in
    `callbacks.NAME._target_=my_module.MyCallback`."""
    checkpoint: CheckpointConfig = field(default_factory=CheckpointConfig)
    guard: GuardConfig = field(default_factory=GuardConfig)
    diagnostics: DiagnosticsConfig = field(default_factory=DiagnosticsConfig)
    eval: EvalConfig = field(default_factory=EvalConfig)
    wandb: WandbConfig = field(default_factory=WandbConfig)
    profile: ProfileConfig = field(default_factory=ProfileConfig)

    def resolved_stages(
        self, start: RopeScaling | None = None, model: ModelConfig | None = None, whole_bounds: bool = True
    ) -> list[Stage]:
        """Check the stages, and return them in order with their defaults filled in.

        Args:
            start: The RoPE scaling of the weights of `init_from`.
            model: The architecture of the weights of `init_from`.
            whole_bounds: Whether a stage that turns YaRN on gets the betas of `with_integer_bounds`, and not 32 and 1.
        """
        knows_architecture = self.init_from is None or model is not None
        model = model or self.model
        stages = resolve_stages(
            self.stages,
            start,
            sequence_parallel=self.parallel.sequence,
            recompute=self.memory.recomputes,
            recompute_layers=self.memory.recompute_layers,
            model=model if whole_bounds else None,
            distill=self.distill,
        )
        check_offloading(self.memory, stages)
        if knows_architecture:
            check_yarn_betas(self.stages, stages, model)
            check_head_groups(self.memory.attention_head_groups, model)
        return stages

    def check(self) -> None:
        """Refuse whatever can be seen to be wrong without knowing the ranks or reading a file."""
        super().check()
        self.model.check()
        self.data.check()
        self.tokenizer.check()
        self.eval.check()
        for stage in self.resolved_stages():
            check_mixture(f"stages.{stage.name}.mixture", stage.mixture, self.data)
            if stage.quantize and Role.EXPERTS in self.lora.adapted_roles:
                raise UserError(
                    f"stages.{stage.name}.quantize={stage.quantize} trains for experts that are rounded, and their "
                    f"adapters would not be. Use 'lora.roles=[attention]', or stages.{stage.name}.quantize=none."
                )
        self.eval.check_sources(self.data)
        if self.init_from is None:
            self.check_freeze(self.model)
        if self.run.until is not None:
            check_choice("run.until", self.run.until, list(self.stages))
        check_targets("callbacks", self.callbacks)
        if self.distill.teacher and self.loss.terms.get("distill"):
            raise UserError("loss.terms.distill would be logged as loss/distill, like the teacher's KL. Rename it.")
        self.check_job()

    def check_job(self) -> None:
        """Refuse the settings that are wrong whatever the stages, the data and the model are.

        A resume can check these before it has read the run's own settings.
        """
        if self.resume_from == "":
            raise UserError("resume_from is empty. Name a checkpoint or a run folder, or drop the setting.")
        check_fields(self, only=["seed"])
        self.distill.check()
        check_fields(self.run, "run")
        check_fields(self.checkpoint, "checkpoint")
        self._check_paths()
        check_fields(self.guard, "guard")
        check_fields(self.diagnostics, "diagnostics")
        check_fields(self.wandb, "wandb")
        check_fields(self.profile, "profile")

    def _check_paths(self) -> None:
        """Refuse a run folder that the file system could not hold, and a URL that is misplaced or has a secret."""
        check_local_path("run.dir", self.run.dir, "checkpoint.upload copies a run's checkpoints to a store.")
        path = os.fsencode(self.run.dir)
        longest_name = max(map(len, path.split(b"/")))
        if len(path) > _MAX_RUN_DIR_BYTES or longest_name > MAX_FILE_NAME_BYTES:
            raise UserError(
                f"run.dir={self.run.dir[:60]}... is too long. Keep each folder's name within {MAX_FILE_NAME_BYTES} "
                f"bytes, and the path within {_MAX_RUN_DIR_BYTES:,}."
            )

        upload = self.checkpoint.upload
        check_no_credentials("init_from", self.init_from)
        check_no_credentials("resume_from", self.resume_from)
        check_no_credentials("checkpoint.upload", upload)
        if upload is not None and not is_url(upload):
            raise UserError(
                f"checkpoint.upload={upload} is not a URL. Give one such as s3://BUCKET/RUN or file:///PATH."
            )


def in_subfolder(config: C, subfolder: str) -> C:
    """Return the settings of one job of a sweep, which has its own subfolder of `run.dir` and of the upload."""
    if not subfolder:
        return config
    upload = config.checkpoint.upload
    if upload:
        upload = f"{upload.rstrip('/')}/{subfolder}"
    return replace(
        config,
        run=replace(config.run, dir=str(Path(config.run.dir) / subfolder)),
        checkpoint=replace(config.checkpoint, upload=upload),
    )


def defaults_version(settings: Mapping[str, Any]) -> int:
    """Return the version of the defaults under which the run with these flat, stored settings began."""
    return int(settings.get(DEFAULTS_VERSION_KEY, FIRST_DEFAULTS_VERSION))
