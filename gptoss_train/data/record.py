"""What a checkpoint stores about its run's data: the text that is held out, and the text that was trained on.

A *table* lists the documents of one source's training split or held-out split (store/index.py). A *launch* is one start
or resume of a run. A *slice* is the random part of a source that one entry of a stage's mixture takes (slices.py).

`DataRecord` goes into every checkpoint. It has the fingerprints and paths of tables, and no documents. So it stays
small, and a later launch can still tell whether the data has changed, and keep held-out text out of training. It also
counts the epochs over each source. Its field names, and those of its parts, belong to the checkpoint format.

`DataHistory` is that record as it is read back from a checkpoint, and `DataStart` bundles all that is needed to prepare
a launch's data. `gptoss train`, `prepare`, `eval` and `inspect` all go through those two, so they agree on a run's data
without loading any weights.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, Protocol

from gptoss_train.config.data import MAIN_SOURCE, DataConfig, MixtureEntry, TokenizerConfig
from gptoss_train.config.model import ModelConfig, RopeScaling
from gptoss_train.config.stages import Stage
from gptoss_train.config.train import TrainConfig
from gptoss_train.config.tree import unflatten
from gptoss_train.config.validation import settings_from_dict
from gptoss_train.data import migrate
from gptoss_train.data.cache import read_record
from gptoss_train.data.sampling.stream import SequenceStream
from gptoss_train.data.slices import DataDemand, SlicesBySource, read_slices
from gptoss_train.data.store.checksums import RepairHint
from gptoss_train.data.store.index import (
    INDEX_FILE,
    DocumentTable,
    IndexLocation,
    SourceIndex,
    open_index,
    open_table,
    table_files,
)
from gptoss_train.data.store.prepared_folder import PREPARED_MANIFEST
from gptoss_train.data.store.shards import TokenStore
from gptoss_train.data.tokenizer.core import Tokenizer
from gptoss_train.errors import UserError
from gptoss_train.secrets import resolve_secrets

MANY_EPOCHS = 4  # A run that sees some text more often than this gets a warning.


@dataclass(frozen=True)
class TableRecord:
    """Identifies a table of documents by its content, and says where it was.

    Attributes:
        source: The name of the source that it belongs to.
        fingerprint: A digest of the table's documents. It is empty if only the source is known.
        path: The table's file of hashes and addresses, such as indexes/KEY/train.places.npy.
        min_length: The entry of the mixture did not use documents with fewer tokens.
    """

    source: str
    fingerprint: str
    path: str
    min_length: int = 0

    @staticmethod
    def from_table(source: str, table: DocumentTable, min_length: int = 0) -> "TableRecord":
        """Return the record of an open table."""
        return TableRecord(source, table.fingerprint, str(table.places.path), min_length)

    def find(self, cache_dir: Path, tokenizer: Tokenizer) -> DocumentTable | None:
        """Open the table at its recorded path, or else in `cache_dir`, in case the cache has been moved.

        A table is accepted only if it has the recorded fingerprint. If its shards of tokens are gone, its `store` is
        empty, and only the hashes and lengths of its documents can be read.

        Returns:
            The whole table, to which `min_length` has not been applied, or None if it is in neither place.
        """
        path = Path(self.path)
        side, _, _ = path.name.partition(".")
        for folder in (path.parent, cache_dir / "indexes" / path.parent.name):
            try:
                index_json = read_record(folder / INDEX_FILE) or {}
                files = table_files(folder, index_json, sides=[side], repair=RepairHint(f"Delete {folder}."))
                # A table that is a subset of another names the index whose shards it uses.
                index_folder = Path(index_json.get("index", folder))
                table = open_table(files, side, _find_token_store(index_folder, cache_dir, tokenizer))
            except (OSError, UserError):
                continue
            if table.fingerprint == self.fingerprint:
                return table
        return None


@dataclass(frozen=True)
class HeldOutRecord:
    """Identifies the text that one source holds out for evaluation.

    Attributes:
        table: The held-out documents that evaluations score, which leaves out the `skipped` ones.
        fingerprint: The fingerprint of the held-out table before any document was skipped. A later launch compares it
            to tell whether the source still holds out the same text.
        choice: A digest of the settings and the tokenizer that chose the text. If the fingerprint changes and this does
            not, the files have changed without the user asking for other text.
        cut_hash: The hash of a document whose beginning is trained on and whose end is held out, if there is one.
        cut_at: The offset, in tokens, at which the held-out end of that document begins.
        skipped: The hashes of held-out documents that are never scored, because the weights had already been trained
            on them (data.val_skip_trained).
        has_dropped: Whether some training table had copies of this text, which were dropped from it.
        was_scored: Whether a launch before the one that wrote this record evaluated on the text.
        is_share: Whether the text was split off the training files, and does not come from validation files.
        is_exact: Whether only a document with the same hash counts as a copy, and not one that differs in white space
            or in format. It is set for runs that began under version 1 of the input readers.
        unchecked: The sources that the weights were trained on, but that could not be found to compare with this text.
    """

    table: TableRecord
    fingerprint: str
    choice: str
    cut_hash: int | None = None
    cut_at: int = 0
    skipped: list[int] = field(default_factory=list)
    has_dropped: bool = False
    was_scored: bool = False
    is_share: bool = False
    is_exact: bool = False
    unchecked: list[str] = field(default_factory=list)

    @staticmethod
    def from_json(stored: dict[str, Any]) -> "HeldOutRecord":
        """Undo `asdict`."""
        return replace(HeldOutRecord(**stored), table=TableRecord(**stored["table"]))


@dataclass(frozen=True)
class StageRecord:
    """The text that one stage trains on.

    Attributes:
        tables: The tables that it trains on. The list is empty if they are not known.
        inputs: A digest of the stage's documents before held-out text is dropped from them. It covers the first slice
            of each entry.
        rows: The same digest after held-out text is dropped, and so of the documents that are really trained on.
        whole_epochs: For each source, the sum of the epochs of the mixture entries that take the whole source.
        sample_epochs: For each source, the highest number of epochs among the entries that take only a slice.
    """

    tables: list[TableRecord]
    inputs: str = ""
    rows: str = ""
    whole_epochs: dict[str, float] = field(default_factory=dict)
    sample_epochs: dict[str, float] = field(default_factory=dict)

    @staticmethod
    def from_json(stored: dict[str, Any]) -> "StageRecord":
        """Undo `asdict`."""
        tables = [TableRecord(**table) for table in stored["tables"]]
        return replace(StageRecord(**stored), tables=tables)


@dataclass(frozen=True)
class DataRecord:
    """All that a run holds out, and all that its weights are trained on.

    Attributes:
        tokenizer: The tokenizer's fingerprint.
        held_out: What each source holds out, including the sources that only finished stages use.
        replaced: The earlier held-out texts of sources that now hold out other text. They are still never trained on.
        scored: The sources that every evaluation scores.
        stages: What each stage trains on, by its name, including the stages that have not begun.
        inherited: What the weights of init_from were trained on.
    """

    tokenizer: str
    held_out: dict[str, HeldOutRecord]
    replaced: list[HeldOutRecord]
    scored: list[str]
    stages: dict[str, StageRecord]
    inherited: list[TableRecord]

    def list_held_out_causing_drops(self) -> list[HeldOutRecord]:
        """List the held-out texts, current and replaced, whose copies were dropped from a training table."""
        records = [*self.held_out.values(), *self.replaced]
        return [record for record in records if record.has_dropped]

    def to_json(self) -> dict[str, Any]:
        """Return the form in which a checkpoint stores the record."""
        return asdict(self)

    @staticmethod
    def from_json(stored: dict[str, Any]) -> "DataRecord":
        """Undo `to_json`."""
        return DataRecord(
            tokenizer=stored["tokenizer"],
            held_out={name: HeldOutRecord.from_json(fields) for name, fields in stored["held_out"].items()},
            replaced=[HeldOutRecord.from_json(fields) for fields in stored["replaced"]],
            scored=stored["scored"],
            stages={name: StageRecord.from_json(fields) for name, fields in stored["stages"].items()},
            inherited=[TableRecord(**table) for table in stored["inherited"]],
        )


def record_epochs(record: DataRecord, streams: Mapping[str, SequenceStream]) -> DataRecord:
    """Return `record` with the epochs of the remaining stages filled in. `streams` has those stages by name.

    The record already has the epochs of the finished stages, so `repetition_warnings` can then judge the whole run.
    """
    stages = dict(record.stages)
    for name, stream in streams.items():
        whole_epochs: dict[str, float] = defaultdict(float)
        sample_epochs: dict[str, float] = defaultdict(float)
        for source, epochs, is_sample in stream.epochs_per_entry():
            if is_sample:
                # No two slices share a document, so their epochs do not add up.
                sample_epochs[source] = max(sample_epochs[source], epochs)
            else:
                whole_epochs[source] += epochs
        stages[name] = replace(
            stages[name],
            whole_epochs=dict(whole_epochs),
            sample_epochs=dict(sample_epochs),
        )
    return replace(record, stages=stages)


def repetition_warnings(record: DataRecord) -> list[str]:
    """Return a warning for each source of which the whole run sees some document more than `MANY_EPOCHS` times."""
    stages_by_source = defaultdict(list)
    for name, stage in record.stages.items():
        for source in stage.whole_epochs | stage.sample_epochs:
            stages_by_source[source].append(name)

    warnings = []
    for source, stage_names in sorted(stages_by_source.items()):
        stages = [record.stages[name] for name in stage_names]
        epochs = sum(stage.whole_epochs.get(source, 0) for stage in stages)
        epochs += max(stage.sample_epochs.get(source, 0) for stage in stages)
        if epochs > MANY_EPOCHS:
            warnings.append(
                f"The run repeats text of the source '{source}' {epochs:,.1f} times (in {', '.join(stage_names)}), "
                "and may memorise it. Add text, lower its weight or shorten the stages."
            )
    return warnings


def _find_token_store(index_folder: Path, cache_dir: Path, tokenizer: Tokenizer) -> TokenStore:
    """Open an index's shards at their recorded path, or else in `cache_dir`. The store is empty if they are gone."""
    for root in (index_folder.parents[1], cache_dir):
        kind = "prepared" if (root / PREPARED_MANIFEST).exists() else "cache"
        location = IndexLocation(str(root), index_folder.name, kind=kind)
        for index in _open_index_variants(location, tokenizer):
            if all(shard.is_intact() for shard in index.shards):
                return index.train.store
    return TokenStore([], tokenizer)


def _open_index_variants(location: IndexLocation, tokenizer: Tokenizer) -> Iterator[SourceIndex]:
    """Yield each way of opening an index, for the caller to find one whose token files all exist.

    An in-place shard reads its ids from a pre-tokenized file of the user's, whose path the index does not store. The
    cache's pointer files (cache.py) have the paths, and several point to one index if the user's files were moved. So
    the index is yielded once with the paths of each such pointer, and last with no paths.
    """
    index = open_index(location, tokenizer)
    if index is None:
        return

    if any(shard.is_in_place for shard in index.shards):
        root = Path(location.root)
        for pointer in map(read_record, (root / "records").glob("index-*.json")):
            if pointer and pointer["name"] == location.name:
                external_paths = IndexLocation.from_pointer(root, pointer).external_paths
                variant = open_index(replace(location, external_paths=external_paths), tokenizer)
                if variant:
                    yield variant
    yield index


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
