"""A run's own settings in its checkpoints: writing them, finding them, and rebuilding those of earlier releases."""

import hashlib
import json
import math
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import yaml

from gptoss_train.checkpoint.manifest import Manifest
from gptoss_train.config.data import MAIN_SOURCE, MixtureEntry
from gptoss_train.config.model import RopeScaling
from gptoss_train.config.resume import LaunchHardware, RunSettings, train_config_to_dict
from gptoss_train.config.stages import NO_QUANTIZATION, StageConfig, resolve_stages
from gptoss_train.config.stated import ConfigProvenance
from gptoss_train.config.train import TrainConfig
from gptoss_train.config.tree import is_under, unflatten
from gptoss_train.config.validation import settings_from_dict
from gptoss_train.errors import UserError
from gptoss_train.remote.urls import normalize_location
from gptoss_train.run.directory import CONFIG_FILE, RunDir
from gptoss_train.run.history import History
from gptoss_train.run.selection import SavedManifest
from gptoss_train.secrets import redact_settings

_IN_HISTORY = (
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
_INHERITED = ("seq_len", "batch_tokens", "lr")
_SCHEDULE = ("schedule", "warmup", "warmup_steps", "decay", "final_lr_ratio")


def settings_to_yaml(settings: RunSettings) -> str:
    """Return settings as a checkpoint stores them. Unlike JSON, YAML keeps the numbers that are a dict's keys."""
    values = redact_settings(settings.values)
    values["resume_from"] = values["resume_from"] and normalize_location(
        values["resume_from"]
    )  # for another working folder
    return yaml.safe_dump(asdict(replace(settings, values=values)), sort_keys=False)


def read_run_settings(saved: SavedManifest, given: TrainConfig, amendment: str | None = None) -> RunSettings:
    """Return what a checkpoint was trained under, or else its `amendment`.

    `given` stands in for whatever an earlier release did not store.
    """
    folder, manifest = saved
    history = History.stored(manifest.training["history"], manifest.training["start"])
    text = amendment or history.run_settings
    if text is None:
        return _rebuilt(history, manifest, _last_launch(folder), given)
    fields = yaml.safe_load(text)
    hardware = fields["hardware"] and LaunchHardware(**fields["hardware"])
    return RunSettings(**fields | {"provenance": ConfigProvenance(**fields["provenance"]), "hardware": hardware})


def save_amendment(folder: RunDir, manifest: Manifest, settings: RunSettings) -> None:
    """Keep the settings of a launch that saves no checkpoint, for the launches that go on from the same one."""
    folder.note_amendment({_digest(manifest): settings_to_yaml(settings)})


def read_amendment(saved: SavedManifest) -> str | None:
    """Return the text that `amend` has kept for one of the run's own checkpoints."""
    checkpoint, manifest = saved
    return RunDir(checkpoint.parent.parent).amendment().get(_digest(manifest))


def _digest(manifest: Manifest) -> str:
    """Tell a checkpoint from the run's others, also from one of the same step that a rollback has replaced."""
    text = json.dumps([manifest.training["progress"], manifest.training["history"]], sort_keys=True)
    return hashlib.sha256(text.encode()).hexdigest()


def _last_launch(checkpoint: Path) -> dict[str, Any] | None:
    """Read the settings of the last launch of a checkpoint's run, unless they are gone."""
    try:
        written = yaml.safe_load((checkpoint.resolve().parents[1] / CONFIG_FILE).read_bytes())
        settings_from_dict(written, TrainConfig)
        return dict(written)
    except (OSError, IndexError, yaml.YAMLError, UserError):
        return None


def _rebuilt(history: History, manifest: Manifest, last: dict[str, Any] | None, given: TrainConfig) -> RunSettings:
    """Join the maths, which an earlier release's checkpoint has, and the rest, which its run's config.yaml has."""
    values = train_config_to_dict(settings_from_dict(last, TrainConfig) if last else given)
    kept = unflatten({key: value for key, value in history.settings.items() if is_under(key, *_IN_HISTORY)})
    kept["data"].setdefault("sources", {})
    kept["loss"].setdefault("terms", {})
    values |= kept
    if not last:
        values["model"] = asdict(manifest.model)
    values["stages"] = _written_stages(history, values["stages"])
    _keep_yarn(values, history, manifest)
    names_experiment = last is not None and "experiment" in last.get("run", {})
    choices = {"experiment": values["run"]["experiment"]} if names_experiment else {}
    ranks = sum(file.name.startswith("rank-") for file in manifest.files)
    uploads_from = last.get("run", {}).get("dir") if last else None
    provenance = ConfigProvenance(choices=choices, has_gaps=True)
    return RunSettings(values, provenance, LaunchHardware(ranks, None), uploads_from=uploads_from)


def _written_stages(history: History, written: dict[str, Any]) -> dict[str, Any]:
    """Return stages that resolve to those of `history`, and that leave unset what was inherited and still would be."""
    resolved = unflatten({key: value for key, value in history.settings.items() if key.startswith("stages.")})["stages"]
    previous: dict[str, Any] = {"mixture": {MAIN_SOURCE: asdict(MixtureEntry(source=MAIN_SOURCE))}, "quantize": None}
    stages = {}
    for name in history.stages:
        stage, trained = dict(written.get(name, {})), resolved[name]
        stage |= {key: trained[key] for key in _SCHEDULE}
        for key in (*_INHERITED, "mixture"):
            if stage.get(key) or trained[key] != previous.get(key):
                stage[key] = trained[key]
        if stage.get("quantize") or trained["quantize"] != previous["quantize"]:
            stage["quantize"] = trained["quantize"] or NO_QUANTIZATION
        if math.ceil((stage.get("tokens") or 0) / trained["batch_tokens"]) != trained["steps"]:
            stage |= {"steps": trained["steps"], "tokens": None}
        stages[name], previous = stage | {"before": None, "after": None}, trained
    return stages


def _keep_yarn(values: dict[str, Any], history: History, manifest: Manifest) -> None:
    """State each factor and each pair of betas that the stages would not derive by themselves."""
    start = RopeScaling(**manifest.training["start"]) if manifest.training["start"] else None
    for place, (name, stage) in enumerate(values["stages"].items()):
        factor, betas = (history.settings[f"stages.{name}.{key}"] for key in ("yarn_factor", "yarn_betas"))
        if _rope(values, place, start, history, manifest).yarn_factor != factor:
            stage["yarn_factor"] = factor
        if not betas or list(_rope(values, place, start, history, manifest).betas) != betas:
            stage["yarn_betas"] = betas


def _rope(values: dict[str, Any], place: int, start: RopeScaling | None, past: History, saved: Manifest) -> RopeScaling:
    written = settings_from_dict(values["stages"], dict[str, StageConfig])
    return resolve_stages(written, start, 1, False, model=None if past.has_first_defaults else saved.model)[place].rope
