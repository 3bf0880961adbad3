"""All that a run's data depends on: its settings, its tokenizer, its stages and the slices that it is bound to."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from gptoss_train.config.data import FIRST_READER_VERSION, MAIN_SOURCE, DataConfig, MixtureEntry, TokenizerConfig
from gptoss_train.config.model import ModelConfig, RopeScaling
from gptoss_train.config.stages import Stage
from gptoss_train.config.train import TrainConfig
from gptoss_train.config.tree import unflatten
from gptoss_train.config.validation import settings_from_dict
from gptoss_train.data.record import RECORD_KEY, DataRecord
from gptoss_train.data.slices import DataDemand, SlicesBySource, slices_in
from gptoss_train.data.tokenizer.core import Tokenizer
from gptoss_train.secrets import resolve_secrets


@dataclass(frozen=True)
class DataHistory:
    """What a checkpoint tells of the data that its weights have seen."""

    checkpoint: Path
    step: int
    mixtures: dict[str, dict[str, MixtureEntry]]  # of the stages that have begun, without entries of weight 0
    settings: dict[str, Any]  # flat
    slices: SlicesBySource | None
    record: DataRecord | None  # checkpoint formats 1 to 4 have none

    @staticmethod
    def from_checkpoint(checkpoint: Path, training: dict[str, Any]) -> "DataHistory | None":
        """Read the `training` section of a manifest. Returns None for a checkpoint that no run wrote."""
        if "history" not in training:
            return None
        history, progress = training["history"], training["progress"]
        begun = history["stages"][: history["stages"].index(progress["stage"]) + 1]
        mixtures = {stage: _stored_mixture(history["settings"], stage) for stage in begun}
        record = DataRecord.from_json(training[RECORD_KEY]) if training.get(RECORD_KEY) else None
        return DataHistory(checkpoint, progress["step"], mixtures, history["settings"], slices_in(training), record)

    @property
    def stage(self) -> str:
        """The stage that the checkpoint was saved in."""
        return list(self.mixtures)[-1]

    def sources(self, stage: str | None = None) -> list[str]:
        """List the sources with documents that one stage has drawn on, or that any has."""
        mixtures = [self.mixtures[stage]] if stage else self.mixtures.values()
        return sorted({str(entry.source) for mixture in mixtures for entry in mixture.values()})

    def data(self) -> DataConfig:
        """Return the data settings of the launch that wrote the checkpoint."""
        flat = {key: value for key, value in resolve_secrets(self.settings).items() if key.startswith("data.")}
        return restore_data_config(unflatten(flat).get("data", {}))


def restore_data_config(values: dict[str, Any]) -> DataConfig:
    """Return the data settings that a run has stored. A source with no reader_version is older than that key."""
    first = {"reader_version": FIRST_READER_VERSION}
    sources = {name: first | source for name, source in values.get("sources", {}).items()}
    data: DataConfig = settings_from_dict(first | values | {"sources": sources}, DataConfig, "data")
    return data


def read_stage_mixture(settings: dict[str, Any], stage: str) -> dict[str, MixtureEntry]:
    """Read the entries that a stage draws on from flat settings. Those of weight 0 are left out."""
    prefix, mixture = f"stages.{stage}.mixture.", {}
    for key, source in settings.items():
        entry = key.removesuffix(".source")
        if key.startswith(prefix) and key.endswith(".source") and (weight := settings[f"{entry}.weight"]):
            min_length = settings[f"{entry}.min_length"]
            mixture[entry.removeprefix(prefix)] = MixtureEntry(source=source, weight=weight, min_length=min_length)
    return mixture


def _stored_mixture(settings: dict[str, Any], stage: str) -> dict[str, MixtureEntry]:
    """Return a stage's entries, with a synthetic source replaced by the main one, which fills its rows."""
    mixture = read_stage_mixture(settings, stage)
    for entry in mixture.values():
        if settings.get(f"data.sources.{entry.source}.kind") == "retrieval":
            entry.source = MAIN_SOURCE
    return mixture


@dataclass(frozen=True)
class DataStart:
    config: TrainConfig
    model: ModelConfig
    tokenizer: Tokenizer | TokenizerConfig
    stages: list[Stage]
    remaining: list[Stage]  # from the current stage on
    demand: DataDemand | None
    checkpoint: Path | None = None  # from which the run goes on
    history: DataHistory | None = None  # what that checkpoint tells of the run's data
    parent: DataHistory | None = None  # and what the checkpoint of init_from tells, for a new run

    @staticmethod
    def for_new_run(
        config: TrainConfig, model: ModelConfig, tokenizer: Tokenizer | TokenizerConfig, rope: RopeScaling | None
    ) -> "DataStart":
        stages = config.resolved_stages(rope)
        return DataStart(config, model, tokenizer, stages, stages, DataDemand(stages))

    @staticmethod
    def from_checkpoint(
        config: TrainConfig, checkpoint: Path, model: ModelConfig, training: dict[str, Any]
    ) -> "DataStart":
        """Return the start after a checkpoint, from the `model` and `training` of its manifest."""
        stages = config.resolved_stages(RopeScaling(**training["start"]) if training["start"] else None)
        left = training["history"]["stages"].index(training["progress"]["stage"])
        demand = DataDemand.from_checkpoint(stages, training)
        past = DataHistory.from_checkpoint(checkpoint, training)
        return DataStart(config, model, Tokenizer.load(checkpoint), stages, stages[left:], demand, checkpoint, past)
