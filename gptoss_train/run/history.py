"""The settings that a checkpoint was trained under, and which of them a resumed run may change."""

from dataclasses import asdict, dataclass, replace
from typing import Any

from gptoss_train.config.data import FIRST_READER_VERSION, SourceConfig
from gptoss_train.config.model import FULL_ATTENTION, SLIDING_ATTENTION, YARN_BETAS, RopeScaling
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

_SHAPE = ("seq_len", "batch_tokens", "yarn_factor", "yarn_betas", "mixture", "quantize")  # fixed once a stage has begun
_SCHEDULE = ("steps", "lr", "schedule", "warmup", "warmup_steps", "decay", "final_lr_ratio")  # and once it is left
_FIXED = ("model", "seed", "init_from", "resume_from", "freeze")
_TOKENIZER = tuple(f"tokenizer.{name}" for name in ("kind", "name", "separator", "sample_mb"))  # the others only add
_LOGGED = ("optimizer", "loss", "precision")
_BEFORE_THEY_WERE_SETTINGS = {
    "optimizer.name": "adamw",
    "optimizer.vector_lr_ratio": 1.0,
}


@dataclass(frozen=True)
class History:
    settings: dict[str, Any]  # flat, under the keys that users type; the `warmup_lengths`; the `defaults_version`
    stages: list[str]
    streams: dict[str, str]  # each stage's data, as a fingerprint of its content
    run_settings: str | None = None  # all the settings and their provenance, as YAML; formats 1 to 4 lack them

    @staticmethod
    def from_config(
        config: TrainConfig, stages: list[Stage], streams: dict[str, str], past: "History | None" = None
    ) -> "History":
        """Record this launch's settings. `past` is the history of the checkpoint that it goes on from."""
        values = redact_settings(asdict(config))
        kept = {key: values[key] for key in (*_FIXED, *_LOGGED, "tokenizer", "data")}
        kept["model"]["layer_types"] = [
            SLIDING_ATTENTION if window else FULL_ATTENTION for window in config.model.windows
        ]
        kept["freeze"] = sorted(set(config.freeze))
        kept["loss"]["terms"] = {name: term for name, term in kept["loss"]["terms"].items() if term}
        if config.init_from:
            del kept["model"]  # the source's architecture is used
        for stage in stages:
            betas = None if stage.rope.yarn_factor == 1 else list(stage.rope.betas)
            fields = asdict(stage) | {"yarn_factor": stage.rope.yarn_factor, "yarn_betas": betas}
            kept[f"stages.{stage.name}"] = {name: fields[name] for name in (*_SHAPE, *_SCHEDULE)}
        kept["warmup_lengths"] = {stage.name: stage.warmup_length for stage in stages}
        kept["resume_from"] = config.resume_from and normalize_location(config.resume_from)
        kept[DEFAULTS_VERSION_KEY] = defaults_version(past.settings) if past else CURRENT_DEFAULTS_VERSION
        return History(dict(flatten(kept)), [stage.name for stage in stages], streams)

    @staticmethod
    def stored(fields: dict[str, Any], start: dict[str, Any] | None = None) -> "History":
        """Read a checkpoint's history. A setting that is newer than the checkpoint had its default then.

        `start` is the stored RoPE of the weights of `init_from`.
        """
        past, defaults = History(**fields), asdict(TrainConfig())
        sections = ["freeze", "resume_from", *_LOGGED, *["model"] * (past.settings["init_from"] is None)]
        unset: dict[str, Any] = {
            f"stages.{name}.{key}": None for name in past.stages for key in ("warmup_steps", "quantize")
        }
        betas = RopeScaling(**start).betas if start else YARN_BETAS
        for name in past.stages:
            is_plain = past.settings[f"stages.{name}.yarn_factor"] == 1
            betas = YARN_BETAS if is_plain else betas
            unset[f"stages.{name}.yarn_betas"] = None if is_plain else list(betas)
        then = dict(flatten({key: defaults[key] for key in sections})) | _BEFORE_THEY_WERE_SETTINGS
        sources = [
            key.removesuffix(".kind") for key in past.settings if is_under(key, "data") and key.endswith(".kind")
        ]
        then |= flatten(dict.fromkeys(sources, asdict(SourceConfig(reader_version=FIRST_READER_VERSION))))
        return replace(past, settings=then | unset | redact_settings(past.settings))

    @property
    def has_first_defaults(self) -> bool:
        """Whether the run began under version 1 of the defaults, whose YaRN betas and micro-batches it keeps."""
        return defaults_version(self.settings) == FIRST_DEFAULTS_VERSION

    def keep_warmup(self, stage: Stage) -> Stage:
        """A stage that has begun. Its warm-up does not grow with its length, but may be raised by itself."""
        steps, share = (self.settings[f"stages.{stage.name}.{name}"] for name in ("steps", "warmup"))
        length = self.settings.get(f"warmup_lengths.{stage.name}", round(share * steps))
        raised = stage.warmup > share and stage.steps <= steps
        return stage if raised else replace(stage, longest_warmup=length)

    def settings_under(self, key: str) -> dict[str, Any]:
        """Return the settings that have this key or lie under it."""
        return {name: value for name, value in self.settings.items() if is_under(name, key)}

    def changes(self, now: "History", *prefixes: str) -> list[str]:
        """Keys on one side only count where users name the entries. Elsewhere they come from another release."""

        # Formats 1 to 4 hold only a name for a term that a program gave, and no true one for a partial.
        described = [key.removesuffix(f".{IN_PYTHON_KEY}") for key in now.settings if key.endswith(IN_PYTHON_KEY)]
        unknown = [term for term in described if self.run_settings is None and f"{term}._target_" in self.settings]

        def counts(key: str) -> bool:
            if key.endswith(IN_PYTHON_KEY) or is_under(key, *unknown):
                return False
            optional = ".mixture." in key or key.startswith(("data.sources.", "loss.terms."))
            return optional or (key in self.settings and key in now.settings)

        return [
            f"{key} ({format_value(self.settings.get(key))} -> {format_value(now.settings.get(key))})"
            for key in {**self.settings, **now.settings}
            if is_under(key, *prefixes) and counts(key) and self.settings.get(key) != now.settings.get(key)
        ]


def format_value(value: Any) -> str:
    """Return a value as users type it."""
    return "null" if value is None else str(value)
