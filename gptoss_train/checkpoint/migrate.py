"""Bringing the content of an older checkpoint to the newest format, in memory. No stored file is ever rewritten.

    Format  What it added
    2       The list of the optimizer's state
    3       `quantize`, `precision`, and the divergence detector's state
    4       The sampling defaults of the starting weights
    5       The run's health, the record of its data, and all of its settings
    6       Adapters, and frozen weights in files that the checkpoints share
    7       Optimizer state in bf16, batch ramps, and how far each stage has read its sources
    8       Distillation, and the fingerprint of its teacher

The migration has three parts, so that a reader pays only for what it uses. `migrate_manifest` is enough to read the
weights. `migrate_training` covers the state of the run. `rebuild_run_settings` recovers the settings of formats 1 to 4,
for which it also needs the run's config.yaml. `run.state` describes the stored `progress`, `history` and `health`.

Whatever is filled in has the value that it had when the checkpoint was saved, and not today's default, so a run goes
on as it began.
"""

import math
from dataclasses import asdict
from typing import Any

from gptoss_train.config.data import FIRST_READER_VERSION, MAIN_SOURCE, MixtureEntry, SourceConfig
from gptoss_train.config.model import YARN_BETAS, ModelConfig, RopeScaling
from gptoss_train.config.resume import LaunchHardware, RunSettings, train_config_to_dict
from gptoss_train.config.stages import NO_QUANTIZATION, StageConfig, resolve_stages
from gptoss_train.config.stated import ConfigProvenance
from gptoss_train.config.train import FIRST_DEFAULTS_VERSION, TrainConfig, defaults_version
from gptoss_train.config.tree import flatten, is_under, unflatten
from gptoss_train.config.validation import settings_from_dict
from gptoss_train.secrets import redact_settings

# A JSON object of a manifest, or settings as flat or nested dicts.
_Json = dict[str, Any]

# Format 1 always trained every parameter, and always with AdamW.
_FORMAT_1_OPTIMIZER_STATE = ["exp_avg", "exp_avg_sq"]

# The values that were built into the code before these became settings, where they differ from today's defaults.
_VALUES_BEFORE_THE_SETTING = {
    "optimizer.name": "adamw",
    "optimizer.vector_lr_ratio": 1.0,
}

# With this many high losses in a row, a checkpoint without a stored health counts as diverged.
_HIGH_LOSSES_FOR_FAULT = 3

# The sections that a checkpoint's history holds in full.
_HISTORY_SECTIONS = (
    "seed",
    "init_from",
    "resume_from",
    "freeze",
    "precision",
    "optimizer",
    "loss",
    "tokenizer",
    "data",
)
_INHERITED_STAGE_KEYS = ("seq_len", "batch_tokens", "lr", "mixture")
_SCHEDULE_KEYS = ("schedule", "warmup", "warmup_steps", "decay", "final_lr_ratio")
_RAMP_KEYS = ("initial_batch_tokens", "ramp_steps")


def migrate_manifest(content: _Json, version: int) -> _Json:
    """Return the content of a manifest with every top-level key of the newest format."""
    content = {"quantize": None, "precision": None, "adapters": None, "frozen_files": []} | content
    if version == 1:
        optimizer_state: dict[str, list[str]] = {}
        for file in content["files"]:
            optimizer_state |= dict.fromkeys(file["ranges"], _FORMAT_1_OPTIMIZER_STATE)
        content["optimizer_state"] = optimizer_state
    return content


def migrate_training(training: _Json) -> _Json:
    """Return the `training` section of a manifest with every key of the newest format. The argument is not changed.

    This goes by the keys that are present, since settings are added without a new format. The result has one further
    key, `health_is_inferred`, which is true if the health had to be worked out from the stored losses.
    """
    progress = training["progress"]
    history = training["history"]
    init_rope = training["start"]  # The RoPE settings of the weights of `init_from`.
    no_losses_yet = {"since": progress["step"]}
    return {
        "progress": {"losses": no_losses_yet} | progress,
        "history": history | {"settings": _complete_settings(history, init_rope)},
        "start": init_rope,
        "generation": training.get("generation", {}),
        "merged": training.get("merged", []),
        "data": training.get("data"),
        "health": training.get("health") or _infer_health(progress),
        "health_is_inferred": "health" not in training,
    }


def _infer_health(progress: _Json) -> _Json:
    """Work out which steps were healthy from the divergence detector's state, as far as that was stored."""
    losses = progress.get("losses", {})
    first_suspect = progress["step"]
    if losses.get("rising_from"):
        first_suspect = max(losses["rising_from"] - 1, losses["since"] + 1)

    fault = None
    if losses.get("wild_in_a_row") or losses.get("high_in_a_row", 0) >= _HIGH_LOSSES_FOR_FAULT:
        fault = f"the loss had been high since step {losses['high_from']}"
    return {"sound_steps": [first_suspect - 1], "fault": fault}


def _complete_settings(history: _Json, init_rope: _Json | None) -> _Json:
    """Return a history's flat settings, with a value for each setting that was introduced after it was saved."""
    stored = history["settings"]
    sections = ["freeze", "lora", "resume_from", "optimizer", "loss", "distill", "precision"]
    if stored["init_from"] is None:  # Otherwise the weights bring the architecture, and the history has none.
        sections.append("model")

    defaults = asdict(TrainConfig())
    settings = dict(flatten({section: defaults[section] for section in sections}))
    settings |= _VALUES_BEFORE_THE_SETTING
    settings |= _source_defaults(stored)
    settings |= _stage_defaults(stored, history["stages"], init_rope)
    return settings | redact_settings(stored)


def _source_defaults(stored: _Json) -> _Json:
    """Return the flat defaults of every data source. A source with no `reader_version` is older than that key."""
    defaults = asdict(SourceConfig(reader_version=FIRST_READER_VERSION))
    sources = {}
    for key in stored:
        if is_under(key, "data") and key.endswith(".kind"):
            sources[key.removesuffix(".kind")] = defaults
    return dict(flatten(sources))


def _stage_defaults(stored: _Json, stages: list[str], init_rope: _Json | None) -> _Json:
    """Return the values that each stage had for the keys that older checkpoints did not store, as flat settings."""
    defaults: _Json = {}
    for name in stages:
        defaults[f"stages.{name}.warmup_steps"] = None
        defaults[f"stages.{name}.quantize"] = None
        defaults[f"stages.{name}.initial_batch_tokens"] = None
        defaults[f"stages.{name}.ramp_steps"] = None
        defaults[f"stages.{name}.distill_weight"] = None

    # The betas of the starting weights lasted until the first stage with plain RoPE.
    betas = RopeScaling(**init_rope).betas if init_rope else YARN_BETAS
    for name in stages:
        if stored[f"stages.{name}.yarn_factor"] == 1:
            betas = YARN_BETAS
            defaults[f"stages.{name}.yarn_betas"] = None
        else:
            defaults[f"stages.{name}.yarn_betas"] = list(betas)

    for name in stages:
        warmup_length = stored[f"stages.{name}.warmup"] * stored[f"stages.{name}.steps"]
        defaults[f"warmup_lengths.{name}"] = round(warmup_length)
    return defaults


def rebuild_run_settings(
    *,
    settings: _Json,
    stages: list[str],
    model: ModelConfig,
    init_rope: RopeScaling | None,
    world_size: int,
    last_launch: _Json | None,
    fallback: TrainConfig,
) -> RunSettings:
    """Recover all the settings of a checkpoint of formats 1 to 4, which stored only those that affect the maths.

    Args:
        settings: The flat settings of the checkpoint's history, after `migrate_training`.
        stages: The names of the history's stages.
        model: The checkpoint's architecture.
        init_rope: The RoPE settings of the weights of `init_from`.
        world_size: The number of ranks that saved the checkpoint.
        last_launch: The content of the run's config.yaml, which has the other settings. None if it is gone.
        fallback: The config that supplies those other settings if config.yaml is gone.
    """
    if last_launch:
        values = train_config_to_dict(settings_from_dict(last_launch, TrainConfig))
    else:
        values = train_config_to_dict(fallback)
        values["model"] = asdict(model)

    from_history = _nest_sections(settings, *_HISTORY_SECTIONS)
    from_history["data"].setdefault("sources", {})
    from_history["loss"].setdefault("terms", {})
    values |= from_history
    values["stages"] = _rebuild_stages(settings, stages, values["stages"])
    _pin_yarn(values["stages"], settings, model, init_rope)

    run_section = (last_launch or {}).get("run", {})
    choices = {}
    if "experiment" in run_section:
        choices["experiment"] = values["run"]["experiment"]
    return RunSettings(
        values=values,
        provenance=ConfigProvenance(choices=choices, has_gaps=True),
        hardware=LaunchHardware(ranks=world_size, device=None),
        uploads_from=run_section.get("dir"),
    )


def _nest_sections(settings: _Json, *sections: str) -> _Json:
    """Return the flat settings that lie in these sections, as nested dicts."""
    selected = {key: value for key, value in settings.items() if is_under(key, *sections)}
    return unflatten(selected)


def _rebuild_stages(settings: _Json, names: list[str], written: _Json) -> _Json:
    """Return stage configs that resolve to the stages of the history, starting from those `written` in config.yaml.

    A value that was inherited from the previous stage, and still would be, stays unset.
    """
    trained_stages = _nest_sections(settings, "stages")["stages"]
    previous: _Json = {
        "mixture": {MAIN_SOURCE: asdict(MixtureEntry(source=MAIN_SOURCE))},
        "quantize": None,
    }
    stages = {}
    for name in names:
        stages[name] = _rebuild_stage(written.get(name, {}), trained_stages[name], previous)
        previous = trained_stages[name]
    return stages


def _rebuild_stage(written: _Json, trained: _Json, previous: _Json) -> _Json:
    """Return the config of one stage that resolves to `trained` when it follows the stage `previous`."""
    stage = dict(written)
    for key in (*_SCHEDULE_KEYS, *_RAMP_KEYS):
        stage[key] = trained[key]
    for key in _INHERITED_STAGE_KEYS:
        if stage.get(key) or trained[key] != previous.get(key):
            stage[key] = trained[key]
    if stage.get("quantize") or trained["quantize"] != previous["quantize"]:
        stage["quantize"] = trained["quantize"] or NO_QUANTIZATION

    tokens = stage.get("tokens") or 0
    if math.ceil(tokens / trained["batch_tokens"]) != trained["steps"]:
        stage["steps"] = trained["steps"]
        stage["tokens"] = None

    # The stages are already in their final order.
    stage["before"] = None
    stage["after"] = None
    return stage


def _pin_yarn(stages: _Json, settings: _Json, model: ModelConfig, init_rope: RopeScaling | None) -> None:
    """Set a stage's YaRN factor and betas in `stages` wherever the derived defaults differ from what was trained."""
    has_first_defaults = defaults_version(settings) == FIRST_DEFAULTS_VERSION
    model_for_betas = None if has_first_defaults else model

    def derive_rope(index: int) -> RopeScaling:
        configs = settings_from_dict(stages, dict[str, StageConfig])
        resolved = resolve_stages(configs, init_rope, sequence_parallel=1, recompute=False, model=model_for_betas)
        return resolved[index].rope

    for index, (name, stage) in enumerate(stages.items()):
        factor = settings[f"stages.{name}.yarn_factor"]
        if derive_rope(index).yarn_factor != factor:
            stage["yarn_factor"] = factor

        betas = settings[f"stages.{name}.yarn_betas"]
        if not betas or list(derive_rope(index).betas) != betas:
            stage["yarn_betas"] = betas
