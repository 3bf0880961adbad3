"""What a checkpoint tells about its run's data, and the point from which a launch's data starts.

`DataHistory` is that record as it is read back from a checkpoint, and `DataStart` bundles all that is needed to prepare
a launch's data. `gptoss train`, `prepare`, `eval` and `inspect` all go through those two, so they agree on a run's data
without loading any weights.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from gptoss_train.config.data import MAIN_SOURCE, DataConfig, MixtureEntry, TokenizerConfig
from gptoss_train.config.model import ModelConfig, RopeScaling
from gptoss_train.config.stages import Stage
from gptoss_train.config.train import TrainConfig
from gptoss_train.config.tree import unflatten
from gptoss_train.config.validation import settings_from_dict
from gptoss_train.data import migrate
from gptoss_train.data.record import DataRecord
from gptoss_train.data.slices import DataDemand, SlicesBySource, read_slices
from gptoss_train.data.tokenizer.core import Tokenizer
from gptoss_train.secrets import resolve_secrets


class RunStateView(Protocol):
    """The part of a checkpoint's training state that the data depends on. `run.state.RunState` provides it."""

    @property
    def step(self) -> int:
        """The steps that the run has done."""

    @property
    def stage(self) -> str:
        """The name of the stage in which the checkpoint was saved."""

    @property
    def begun_stages(self) -> Sequence[str]:
        """The names of the stages up to and including that one."""

    @property
    def settings(self) -> dict[str, Any]:
        """The run's settings, under dotted keys."""

    @property
    def init_rope(self) -> RopeScaling | None:
        """The RoPE scaling of the weights from which the run began."""

    @property
    def data_record(self) -> dict[str, Any] | None:
        """The run's `DataRecord` as JSON, if the checkpoint has one."""


@dataclass(frozen=True)
class DataHistory:
    """What a checkpoint tells about the data that its weights have seen.

    Attributes:
        checkpoint: The checkpoint's folder.
        step: The steps that its run had done.
        mixtures: The mixture of each stage that has begun, in order, without the entries of weight 0.
        settings: The run's settings, under dotted keys.
        slices: The slices that the run takes, or None if it takes whole sources.
        record: What the run holds out and trains on. Checkpoints of formats 1 to 4 have no such record.
    """

    checkpoint: Path
    step: int
    mixtures: dict[str, dict[str, MixtureEntry]]
    settings: dict[str, Any]
    slices: SlicesBySource | None
    record: DataRecord | None

    @staticmethod
    def from_checkpoint(checkpoint: Path, state: RunStateView | None) -> "DataHistory | None":
        """Read the history from a checkpoint's state. A checkpoint that no run wrote has no state, and gives None."""
        if state is None:
            return None

        return DataHistory(
            checkpoint=checkpoint,
            step=state.step,
            mixtures={stage: _read_text_mixture(state.settings, stage) for stage in state.begun_stages},
            settings=state.settings,
            slices=read_slices(state),
            record=DataRecord.from_json(state.data_record) if state.data_record else None,
        )

    @property
    def stage(self) -> str:
        """The name of the stage in which the checkpoint was saved."""
        return list(self.mixtures)[-1]

    def sources(self, stage: str | None = None) -> list[str]:
        """List the sources that `stage` has trained on. Without a stage, list those of all stages that have begun."""
        stages = [stage] if stage else list(self.mixtures)
        names: set[str] = set()
        for name in stages:
            names.update(str(entry.source) for entry in self.mixtures[name].values())
        return sorted(names)

    def data(self) -> DataConfig:
        """Return the data settings of the launch that wrote the checkpoint."""
        settings = resolve_secrets(self.settings)
        data_settings = {key: value for key, value in settings.items() if key.startswith("data.")}
        return restore_data_config(unflatten(data_settings).get("data", {}))


@dataclass(frozen=True)
class DataStart:
    """Everything that decides the data of a launch.

    Attributes:
        config: The launch's settings.
        model: The architecture, whose vocabulary the tokenizer must fit.
        tokenizer: The tokenizer of the weights, or else the settings for making one.
        stages: All stages of the run.
        remaining: The stages from the current one on.
        demand: How much of each source those stages need, or None if the run takes whole sources.
        checkpoint: The checkpoint from which the run resumes, or None for a new run.
        history: The data history of that checkpoint.
        parent: For a new run, the data history of the checkpoint of init_from. Neither constructor below sets it. The
            caller adds it once it has opened that checkpoint.
    """

    config: TrainConfig
    model: ModelConfig
    tokenizer: Tokenizer | TokenizerConfig
    stages: list[Stage]
    remaining: list[Stage]
    demand: DataDemand | None
    checkpoint: Path | None = None
    history: DataHistory | None = None
    parent: DataHistory | None = None

    @staticmethod
    def for_new_run(
        config: TrainConfig,
        model: ModelConfig,
        tokenizer: Tokenizer | TokenizerConfig,
        rope: RopeScaling | None,
    ) -> "DataStart":
        """Return the start of a run that has done no step.

        If init_from is set, `model`, `tokenizer` and `rope` are those of its weights. The RoPE scaling of each stage
        follows from `rope`.
        """
        stages = config.resolved_stages(rope)
        return DataStart(
            config=config,
            model=model,
            tokenizer=tokenizer,
            stages=stages,
            remaining=stages,
            demand=DataDemand(stages),
        )

    @staticmethod
    def from_checkpoint(
        config: TrainConfig,
        checkpoint: Path,
        model: ModelConfig,
        state: RunStateView,
    ) -> "DataStart":
        """Return the start of a run that resumes from the folder `checkpoint`, which has this `model` and `state`."""
        stages = config.resolved_stages(state.init_rope)
        finished_count = len(state.begun_stages) - 1
        return DataStart(
            config=config,
            model=model,
            tokenizer=Tokenizer.load(checkpoint),
            stages=stages,
            remaining=stages[finished_count:],
            demand=DataDemand.from_checkpoint(stages, state),
            checkpoint=checkpoint,
            history=DataHistory.from_checkpoint(checkpoint, state),
        )


def restore_data_config(values: dict[str, Any]) -> DataConfig:
    """Rebuild the `data` section of the settings that a run has stored, as nested dicts."""
    data: DataConfig = settings_from_dict(migrate.upgrade_data_settings(values), DataConfig, "data")
    return data


def read_stage_mixture(settings: dict[str, Any], stage: str) -> dict[str, MixtureEntry]:
    """Read a stage's mixture from settings under dotted keys. Entries of weight 0 are left out."""
    prefix = f"stages.{stage}.mixture."
    mixture = {}
    for key, source in settings.items():
        if not key.startswith(prefix) or not key.endswith(".source"):
            continue

        entry_key = key.removesuffix(".source")
        weight = settings[f"{entry_key}.weight"]
        if weight:
            label = entry_key.removeprefix(prefix)
            mixture[label] = MixtureEntry(source=source, weight=weight, min_length=settings[f"{entry_key}.min_length"])
    return mixture


def _read_text_mixture(settings: dict[str, Any], stage: str) -> dict[str, MixtureEntry]:
    """Read a stage's mixture, with each synthetic source replaced by the main one, whose text fills its sequences."""
    mixture = read_stage_mixture(settings, stage)
    for entry in mixture.values():
        if settings.get(f"data.sources.{entry.source}.kind") == "retrieval":
            entry.source = MAIN_SOURCE
    return mixture
