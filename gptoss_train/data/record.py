"""What a checkpoint stores about its run's data: the text that is held out, and the text that was trained on.

A *table* lists the documents of one source's training split or held-out split (store/index.py). A *launch* is one start
or resume of a run. A *slice* is the random part of a source that one entry of a stage's mixture takes (slices.py).

`DataRecord` goes into every checkpoint. It has the fingerprints and paths of tables, and no documents. So it stays
small, and a later launch can still tell whether the data has changed, and keep held-out text out of training. It also
counts the epochs over each source. Its field names, and those of its parts, belong to the checkpoint format.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from gptoss_train.data.cache import read_record
from gptoss_train.data.sampling.stream import SequenceStream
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
