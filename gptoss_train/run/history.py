"""The settings that decide a run's maths, as its checkpoints record them.

A launch that resumes a run builds its own `History` and compares it with the checkpoint's. `run.resume` then refuses
any difference that would have changed steps that are already done.
"""

from dataclasses import asdict, dataclass, replace
from typing import Any

from gptoss_train.config.model import FULL_ATTENTION, SLIDING_ATTENTION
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
from gptoss_train.secrets import redact_settings

# These can never change once the run has begun.
FIXED_SECTIONS = ("model", "seed", "init_from", "resume_from", "freeze")

# These may change on a resume, which then reports the change.
CHANGEABLE_SECTIONS = ("optimizer", "loss", "precision")

# These keys of a stage are fixed once the stage has begun.
STAGE_SHAPE_KEYS = ("seq_len", "batch_tokens", "yarn_factor", "yarn_betas", "mixture", "quantize")

# These keys of a stage are fixed once the run has left the stage.
STAGE_SCHEDULE_KEYS = ("steps", "lr", "schedule", "warmup", "warmup_steps", "decay", "final_lr_ratio")


@dataclass(frozen=True)
class History:
    """The settings and the data that a checkpoint was trained under.

    Attributes:
        settings: Flat values under the keys that users type, with the stages resolved. It also has each stage's
            `warmup_lengths.NAME`, the `defaults_version`, and the `slices` that were sampled from large sources.
        stages: The names of all stages in order, including those that have not begun.
        streams: For each stage, a fingerprint of the content of its data.
        run_settings: All the settings with their provenance, as YAML. None in checkpoint formats 1 to 4.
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
        terms = recorded["loss"]["terms"]
        recorded["loss"]["terms"] = {name: term for name, term in terms.items() if term}
        recorded["resume_from"] = config.resume_from and normalize_location(config.resume_from)
        if config.init_from:  # The weights bring their own architecture.
            del recorded["model"]

        for stage in stages:
            recorded[f"stages.{stage.name}"] = _stage_settings(stage)
        recorded["warmup_lengths"] = {stage.name: stage.warmup_length for stage in stages}
        recorded[DEFAULTS_VERSION_KEY] = defaults_version(past.settings) if past else CURRENT_DEFAULTS_VERSION
        return History(
            settings=dict(flatten(recorded)),
            stages=[stage.name for stage in stages],
            streams=streams,
        )

    @property
    def has_first_defaults(self) -> bool:
        """Whether the run began under version 1 of the defaults, whose YaRN betas and micro-batches it keeps."""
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
            # A key that only one side has comes from another release, unless the user names such entries.
            is_in_both = key in self.settings and key in now.settings
            if not is_in_both and not _is_in_named_entry(key):
                continue

            old = self.settings.get(key)
            new = now.settings.get(key)
            if old != new:
                changes.append(f"{key} ({format_value(old)} -> {format_value(new)})")
        return changes

    def _list_incomparable_terms(self, now: "History") -> list[str]:
        """Return the loss terms that `now` has as Python objects, if this history could not describe such objects.

        A history without `run_settings` holds only a name for such a term, and no true one for a `functools.partial`.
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
