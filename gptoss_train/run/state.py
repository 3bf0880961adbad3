"""The state of a run, as a checkpoint stores it beside the weights and the optimizer's state.

`TrainState` changes with every step. `RunState` adds all else that a resumed run needs, and is the only reader and
writer of a manifest's `training` section. The names of these classes' fields are stored keys.

`History` holds the settings that decide a run's maths. A launch (one invocation of `gptoss train`) that resumes a run
builds its own `History`, and compares it with the checkpoint's. `run.resume` then refuses any difference that would
have changed steps that are already done. A "stage" is one phase of training, such as pretraining or context extension.
"""

import copy
import math
import statistics
from collections.abc import Container, Sequence
from dataclasses import asdict, dataclass, field, replace
from itertools import accumulate
from typing import Any

from gptoss_train.checkpoint.manifest import Manifest
from gptoss_train.checkpoint.migrate import migrate_training
from gptoss_train.config.model import FULL_ATTENTION, SLIDING_ATTENTION, RopeScaling
from gptoss_train.config.resume import IN_PYTHON_KEY
from gptoss_train.config.stages import Stage
from gptoss_train.config.train import (
    CURRENT_DEFAULTS_VERSION,
    DEFAULTS_VERSION_KEY,
    FIRST_DEFAULTS_VERSION,
    TrainConfig,
    defaults_version,
)
from gptoss_train.config.tree import flatten, is_under
from gptoss_train.remote.urls import normalize_location
from gptoss_train.resilience.divergence import DivergenceDetector
from gptoss_train.secrets import redact_settings

# These can never change once the run has begun.
FIXED_SECTIONS = ("model", "seed", "init_from", "resume_from", "freeze", "lora")

# These may change on a resume, which then reports the change.
CHANGEABLE_SECTIONS = ("optimizer", "loss", "distill", "precision")

# A history has a digest of the teacher under this key, once the run has opened one.
TEACHER_FINGERPRINT_KEY = "teacher_fingerprint"

# These keys of a stage are fixed once the stage has begun.
STAGE_SHAPE_KEYS = (
    "seq_len",
    "batch_tokens",
    "initial_batch_tokens",
    "ramp_steps",
    "yarn_factor",
    "yarn_betas",
    "mixture",
    "quantize",
)

# These keys of a stage are fixed once the run has left the stage.
STAGE_SCHEDULE_KEYS = ("steps", "lr", "schedule", "warmup", "warmup_steps", "decay", "final_lr_ratio", "distill_weight")


@dataclass(frozen=True)
class History:
    """The settings and the data that a checkpoint was trained under.

    Attributes:
        settings: Flat values under the keys that users type, with the stages resolved. It also has each stage's
            `warmup_lengths.NAME` in steps, the `defaults_version`, and the `slices`, which are the parts of large data
            sources that the run has sampled (see `data.slices`). Its `readings` say how far each stage reads them (see
            `data.sampling.continuation`), and are None or missing if each stage of the run begins a new shuffle.
        stages: The names of all stages in order, including those that have not begun.
        streams: For each stage, a fingerprint of the content of its data.
        run_settings: All the settings and where each came from, as YAML. None in checkpoint formats 1 to 4.
    """

    settings: dict[str, Any]
    stages: list[str]
    streams: dict[str, str]
    run_settings: str | None = None

    @staticmethod
    def from_config(
        config: TrainConfig,
        stages: list[Stage],
        streams: dict[str, str],
        past: "History | None" = None,
    ) -> "History":
        """Record a launch's settings. `past` is the history of the checkpoint that the launch resumes."""
        values = redact_settings(asdict(config))
        sections = (*FIXED_SECTIONS, *CHANGEABLE_SECTIONS, "tokenizer", "data")
        recorded = {section: values[section] for section in sections}

        # Settings that can be written in several ways are recorded in one, so that equal meanings compare equal.
        recorded["model"]["layer_types"] = [
            SLIDING_ATTENTION if window else FULL_ATTENTION for window in config.model.windows
        ]
        recorded["freeze"] = sorted(set(config.freeze))
        recorded["lora"]["roles"] = sorted(set(config.lora.roles))
        terms = recorded["loss"]["terms"]
        recorded["loss"]["terms"] = {name: term for name, term in terms.items() if term}
        recorded["resume_from"] = config.resume_from and normalize_location(config.resume_from)
        if config.init_from:  # The weights bring their own architecture.
            del recorded["model"]

        for stage in stages:
            recorded[f"stages.{stage.name}"] = _stage_settings(stage)
            # It is recorded as written, so that a new teacher or `distill.weight` does not change a finished stage.
            recorded[f"stages.{stage.name}"]["distill_weight"] = config.stages[stage.name].distill_weight
        recorded["warmup_lengths"] = {stage.name: stage.warmup_length for stage in stages}
        recorded[DEFAULTS_VERSION_KEY] = defaults_version(past.settings) if past else CURRENT_DEFAULTS_VERSION
        return History(
            settings=dict(flatten(recorded)),
            stages=[stage.name for stage in stages],
            streams=streams,
        )

    @property
    def has_first_defaults(self) -> bool:
        """Whether the run began under version 1 of the defaults. It keeps their YaRN betas and micro-batches."""
        return defaults_version(self.settings) == FIRST_DEFAULTS_VERSION

    def stage_steps(self, name: str) -> int:
        """Return the number of steps that a stage was planned to have."""
        return self.settings[f"stages.{name}.steps"]

    def stages_through(self, name: str) -> list[str]:
        """Return the names of the stages from the first one up to and including `name`."""
        return self.stages[: self.stages.index(name) + 1]

    def keep_warmup(self, stage: Stage) -> Stage:
        """Cap the warm-up of a stage that has begun at its recorded length.

        Lengthening the stage therefore does not lengthen its warm-up. Raising `warmup` alone does.
        """
        recorded_warmup = self.settings[f"stages.{stage.name}.warmup"]
        if stage.warmup > recorded_warmup and stage.steps <= self.stage_steps(stage.name):
            return stage
        return replace(stage, longest_warmup=self.settings[f"warmup_lengths.{stage.name}"])

    def settings_under(self, key: str) -> dict[str, Any]:
        """Return the settings that have this key or lie under it."""
        return {name: value for name, value in self.settings.items() if is_under(name, key)}

    def changes(self, now: "History", *prefixes: str) -> list[str]:
        """Describe each setting under `prefixes` that differs in `now`, in the form "key (old -> new)"."""
        incomparable_terms = self._list_incomparable_terms(now)
        changes = []
        for key in self.settings | now.settings:
            if not is_under(key, *prefixes):
                continue
            if key.endswith(IN_PYTHON_KEY) or is_under(key, *incomparable_terms):
                continue
            # A key that only one side has comes from another release, unless it is in a section that the user names.
            is_in_both = key in self.settings and key in now.settings
            if not is_in_both and not _is_in_named_entry(key):
                continue

            old = self.settings.get(key)
            new = now.settings.get(key)
            if old != new:
                changes.append(f"{key} ({format_value(old)} -> {format_value(new)})")
        return changes

    def _list_incomparable_terms(self, now: "History") -> list[str]:
        """Return the keys of the loss terms whose settings cannot be compared between this history and `now`.

        They are the terms that a program passed as Python objects. An older history, without `run_settings`, holds only
        a name for such a term, and a wrong name if the object is a `functools.partial`.
        """
        if self.run_settings is not None:
            return []
        terms = [key.removesuffix(f".{IN_PYTHON_KEY}") for key in now.settings if key.endswith(IN_PYTHON_KEY)]
        return [term for term in terms if f"{term}._target_" in self.settings]


def format_value(value: Any) -> str:
    """Return a setting's value as users type it."""
    return "null" if value is None else str(value)


def _stage_settings(stage: Stage) -> dict[str, Any]:
    """Return what a history records of one resolved stage."""
    values = asdict(stage)
    values["yarn_factor"] = stage.rope.yarn_factor
    values["yarn_betas"] = None if stage.rope.yarn_factor == 1 else list(stage.rope.betas)
    return {key: values[key] for key in (*STAGE_SHAPE_KEYS, *STAGE_SCHEDULE_KEYS)}


def _is_in_named_entry(key: str) -> bool:
    """Return whether a key belongs to a mixture entry, a data source or a loss term."""
    return ".mixture." in key or key.startswith(("data.sources.", "loss.terms."))


# With this many high losses in a row, weights count as diverged. Fewer may just be hard batches.
HIGH_LOSSES_FOR_FAULT = 3

_GRAD_NORM_WINDOW = 32
_MIN_GRAD_NORMS_FOR_LIMIT = 8


@dataclass
class TrainState:
    """The counters and running statistics of a run. The next step depends on no other state of the trainer.

    Attributes:
        stage: The name of the current stage. Empty before the first.
        stage_step: The steps done in that stage.
        step: The steps done in the whole run, including skipped ones.
        tokens: The tokens in the batches of those steps.
        skipped: The steps whose update was not applied.
        skipped_in_a_row: How many of the latest steps were skipped.
        recent_norms: The gradient norms of this stage's last applied steps.
        losses: The state of the divergence detector, which watches the training loss.
        replaced: For each rollback, the first and the last step whose batches it replaced with other data.
        once_even_layers: The layers whose router has, in any step so far, balanced its load over the experts.
        routers_even_at: The last step in which all of those layers were balanced. None before the first is recorded.
    """

    stage: str = ""
    stage_step: int = 0
    step: int = 0
    tokens: int = 0
    skipped: int = 0
    skipped_in_a_row: int = 0
    recent_norms: list[float] = field(default_factory=list)
    losses: DivergenceDetector = field(default_factory=DivergenceDetector)
    replaced: list[list[int]] = field(default_factory=list)
    once_even_layers: list[int] = field(default_factory=list)
    routers_even_at: int | None = None

    def enter_stage(self, stage: str) -> None:
        """Reset the statistics that belong to one stage, unless the run is already in `stage`."""
        if stage == self.stage:
            return
        self.stage = stage
        self.stage_step = 0
        self.recent_norms = []
        self.losses = self.losses.for_next_stage(self.step)

    def advance(self, tokens: int, grad_norm: float, applied: bool) -> None:
        """Count one step. A skipped step still uses up its batch and its place in the schedule."""
        self.step += 1
        self.stage_step += 1
        self.tokens += tokens
        if applied:
            self.skipped_in_a_row = 0
            self.recent_norms = [*self.recent_norms, grad_norm][-_GRAD_NORM_WINDOW:]
        else:
            self.skipped += 1
            self.skipped_in_a_row += 1

    def record_balanced_layers(self, layers: set[int]) -> None:
        """Record the layers whose routers balanced their load in this step."""
        if layers.issuperset(self.once_even_layers):
            self.routers_even_at = self.step
        self.once_even_layers = sorted(layers.union(self.once_even_layers))

    def grad_norm_limit(self, spike_factor: float | None) -> float:
        """Return the gradient norm above which the next step counts as a spike, and is skipped."""
        if spike_factor is None or len(self.recent_norms) < _MIN_GRAD_NORMS_FOR_LIMIT:
            return math.inf
        return spike_factor * statistics.median(self.recent_norms)


@dataclass(frozen=True)
class Health:
    """What the checks for divergence and router collapse (`training.guards`) knew when a checkpoint was saved.

    Attributes:
        sound_steps: The last healthy step according to each guard. The first entry is the divergence guard's. The
            second, which may be missing, is that of the guard against router collapse.
        fault: What is wrong with this checkpoint's own weights, as a clause for a message. None if nothing is.
        stage_ends: Earlier steps at which a stage ended. That stage may have been lengthened since.
    """

    sound_steps: list[int] = field(default_factory=list)
    fault: str | None = None
    stage_ends: list[int] = field(default_factory=list)


@dataclass(frozen=True, kw_only=True)
class RunState:
    """All that a checkpoint stores about its run, whichever format it was saved in.

    Attributes:
        progress: Where the run stands.
        history: The settings and the data that it was trained under.
        init_rope: The RoPE settings of the weights of `init_from`. None for a run from random weights.
        generation: Those weights' sampling defaults, from their generation_config.json. They pass on to exports.
        merged: The matrices that came with an adapter merged into them. `loading.merged` explains them.
        data_record: Which documents are held out and which are trained on, as JSON. `data.record` defines it.
        health: The guards' findings.
        health_is_inferred: Whether the checkpoint is too old to store `health`, which was then worked out from the
            losses of earlier steps.
    """

    progress: TrainState
    history: History
    init_rope: RopeScaling | None
    generation: dict[str, Any]
    merged: list[str]
    data_record: dict[str, Any] | None
    health: Health = field(default_factory=Health)
    health_is_inferred: bool = False

    @staticmethod
    def from_manifest(manifest: Manifest) -> "RunState | None":
        """Read the state from a manifest. Returns None for a checkpoint that no run wrote.

        The caller may change the result's `progress` and `history.settings`, which share nothing with the manifest.
        """
        if "history" not in manifest.training:
            return None
        training = migrate_training(manifest.training)
        progress = copy.deepcopy(training["progress"])
        progress["losses"] = DivergenceDetector(**progress["losses"])
        init_rope = training["start"]
        return RunState(
            progress=TrainState(**progress),
            history=History(**training["history"]),
            init_rope=RopeScaling(**init_rope) if init_rope else None,
            generation=dict(training["generation"]),
            merged=list(training["merged"]),
            data_record=training["data"],
            health=Health(**training["health"]),
            health_is_inferred=training["health_is_inferred"],
        )

    def to_json(self) -> dict[str, Any]:
        """Return a manifest's `training` section. It is a snapshot, which later steps do not change."""
        training: dict[str, Any] = {
            "progress": asdict(self.progress),
            "history": asdict(self.history),
            "start": asdict(self.init_rope) if self.init_rope else None,
            "generation": self.generation,
        }
        if self.merged:
            training["merged"] = self.merged
        if self.data_record:
            training["data"] = self.data_record
        training["health"] = asdict(self.health)
        return training

    @property
    def step(self) -> int:
        """The steps done in the whole run."""
        return self.progress.step

    @property
    def stage(self) -> str:
        """The name of the stage that the checkpoint was saved in."""
        return self.progress.stage

    @property
    def stages(self) -> list[str]:
        """The names of all stages, in order."""
        return self.history.stages

    @property
    def begun_stages(self) -> list[str]:
        """The names of the stages up to and including the current one."""
        return self.history.stages_through(self.stage)

    @property
    def settings(self) -> dict[str, Any]:
        """The history's flat settings."""
        return self.history.settings

    def stage_ends(self) -> set[int]:
        """Return the steps, up to this one, at which a stage ended under the settings of that time."""
        planned = accumulate(self.history.stage_steps(name) for name in self.stages)
        return {step for step in (*planned, *self.health.stage_ends) if step <= self.step}

    def describe_position(self) -> str:
        """Say which step and stage the run had reached, and which stage was to come next."""
        steps_done = self.progress.stage_step
        steps = self.history.stage_steps(self.stage)
        if steps_done == steps:
            text = f"step {self.step}, the end of stage {self.stage}"
        else:
            text = f"step {self.step}, after {steps_done:,} of the {steps:,} steps of stage {self.stage}"

        later_stages = self.stages[len(self.begun_stages) :]
        if later_stages:
            text += f", before stage {later_stages[0]}"
        return text


def count_substitutions(step: int, skip_batches: Container[int], replaced: Sequence[Sequence[int]]) -> int:
    """Return how often a step's batch has been replaced, by `guard.skip_batches` and by rollbacks.

    The count selects the batch that the step gets, so a second rollback does not meet the first one's batches again.
    """
    count = 1 if step in skip_batches else 0
    for first, last in replaced:
        if first <= step <= last:
            count += 1
    return count
