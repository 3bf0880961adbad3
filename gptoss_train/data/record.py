"""What a checkpoint records of its run's data: the text that is held out, and the text that was trained on.

The record holds fingerprints and the places of tables, and no documents. It therefore stays small, and a table can be
checked against it wherever the table is found or made again.

How often a whole run goes through the text of each source.
"""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from gptoss_train.data.cache import read_record
from gptoss_train.data.sampling.stream import SequenceStream
from gptoss_train.data.store.checksums import Remedy
from gptoss_train.data.store.index import RECORD_FILE, DocumentTable, Location, open_index, open_table, table_files
from gptoss_train.data.store.prepared_folder import PREPARED_MANIFEST
from gptoss_train.data.store.tokens import TokenStore
from gptoss_train.data.tokenizer.core import Tokenizer
from gptoss_train.errors import UserError

RECORD_KEY = "data"  # in the `training` section of a manifest


@dataclass(frozen=True)
class TableRecord:
    """A table of documents, by its content and by the place where it was."""

    source: str
    fingerprint: str
    path: str  # of the file that lists its documents
    min_length: int = 0  # shorter documents were not used

    @staticmethod
    def of(source: str, table: DocumentTable, min_length: int = 0) -> "TableRecord":
        return TableRecord(source, table.fingerprint, str(table.places.path), min_length)

    def find(self, cache: Path, tokenizer: Tokenizer) -> DocumentTable | None:
        """Open the table where it was, or else in `cache`. Its store is empty if its tokens are gone."""
        path = Path(self.path)
        side = path.name.partition(".")[0]
        for folder in (path.parent, cache / "indexes" / path.parent.name):
            try:
                record = read_record(folder / RECORD_FILE) or {}
                files = table_files(folder, record, [side], Remedy(f"Delete {folder}."))
                store = _store_of(Path(record.get("index", folder)), cache, tokenizer)
                table = open_table(files, side, store)
            except (OSError, UserError):
                continue
            if table.fingerprint == self.fingerprint:
                return table
        return None


def _store_of(index_folder: Path, cache: Path, tokenizer: Tokenizer) -> TokenStore:
    """Open the tokens of an index, where it was or else in `cache`."""
    for root in (index_folder.parents[1], cache):
        location = Location(
            str(root), index_folder.name, kind="prepared" if (root / PREPARED_MANIFEST).exists() else "cache"
        )
        index = open_index(location, tokenizer)
        if index and any(shard.state.offset is not None for shard in index.shards):
            # Only the records that point to an index know the user's files that it stands for.
            for pointer in map(read_record, (root / "records").glob("index-*.json")):
                if pointer and pointer["name"] == location.name:
                    index = open_index(replace(location, users_files=pointer["users_files"]), tokenizer)
                    if index and all(shard.is_whole() for shard in index.shards):
                        break
        if index and all(shard.is_whole() for shard in index.shards):
            return index.train.store
    return TokenStore([], tokenizer)


@dataclass(frozen=True)
class HeldOutRecord:
    """The text that one source holds out."""

    table: TableRecord  # without the `skipped` documents
    fingerprint: str  # with them
    choice: str  # a digest of the settings and the tokenizer that gave this text
    cut_hash: int | None = None
    cut_at: int = 0
    skipped: list[int] = field(default_factory=list)  # the hashes of documents that were already trained on
    has_dropped: bool = False  # whether another source has lost documents to it
    was_scored: bool = False  # before the launch that wrote this record
    is_share: bool = False  # these two are as in HeldOutText
    is_exact: bool = False
    unchecked: list[str] = field(default_factory=list)  # trained sources that it could not be compared with


@dataclass(frozen=True)
class StageRecord:
    """The text that one stage trains on."""

    tables: list[TableRecord]  # empty if it is not known
    inputs: str = ""  # a digest of its documents before any are dropped
    rows: str = ""  # and of those that its rows are made from
    whole_epochs: dict[str, float] = field(default_factory=dict)  # by source, summed over entries that take all of it
    sample_epochs: dict[str, float] = field(default_factory=dict)  # by source, the most of any entry with a sample


@dataclass(frozen=True)
class DataRecord:
    tokenizer: str  # its fingerprint
    held_out: dict[str, HeldOutRecord]  # by source, also for the sources of finished stages
    replaced: list[HeldOutRecord]  # what sources held out before they were changed; it is still never trained on
    scored: list[str]  # the sources that every evaluation scores
    stages: dict[str, StageRecord]  # also those that have not begun
    inherited: list[TableRecord]  # what the weights of init_from were trained on

    def to_json(self) -> dict[str, Any]:
        return asdict(self)

    @staticmethod
    def from_json(stored: dict[str, Any]) -> "DataRecord":
        def held_out(fields: dict[str, Any]) -> HeldOutRecord:
            return replace(HeldOutRecord(**fields), table=TableRecord(**fields["table"]))

        def stage(fields: dict[str, Any]) -> StageRecord:
            return replace(StageRecord(**fields), tables=[TableRecord(**table) for table in fields["tables"]])

        return DataRecord(
            stored["tokenizer"],
            {name: held_out(fields) for name, fields in stored["held_out"].items()},
            [held_out(fields) for fields in stored["replaced"]],
            stored["scored"],
            {name: stage(fields) for name, fields in stored["stages"].items()},
            [TableRecord(**table) for table in stored["inherited"]],
        )


MANY_EPOCHS = 4


def record_epochs(record: DataRecord, streams: Mapping[str, SequenceStream]) -> DataRecord:
    """Add the epochs of the stages that are left to a record, which has those of the finished ones."""
    stages = dict(record.stages)
    for name, stream in streams.items():
        whole: dict[str, float] = defaultdict(float)
        sampled: dict[str, float] = defaultdict(float)
        for source, epochs, is_sample in stream.epochs_per_entry():
            if is_sample:  # no two samples share a document
                sampled[source] = max(sampled[source], epochs)
            else:
                whole[source] += epochs
        stages[name] = replace(stages[name], whole_epochs=dict(whole), sample_epochs=dict(sampled))
    return replace(record, stages=stages)


def repetition_warnings(record: DataRecord) -> list[str]:
    """Name each source of which the run sees some document more than `MANY_EPOCHS` times."""
    warnings = []
    stages = record.stages
    for source in sorted({name for stage in stages.values() for name in (*stage.whole_epochs, *stage.sample_epochs)}):
        total = sum(stage.whole_epochs.get(source, 0) for stage in stages.values())
        total += max(stage.sample_epochs.get(source, 0) for stage in stages.values())
        if total > MANY_EPOCHS:
            users = [name for name, stage in stages.items() if source in stage.whole_epochs | stage.sample_epochs]
            warnings.append(
                f"The run repeats text of the source '{source}' {total:,.1f} times (in {', '.join(users)}), and may "
                "memorise it. Add text, lower its weight or shorten the stages."
            )
    return warnings
