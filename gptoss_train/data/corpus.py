"""A run's prepared sources, from which training and held-out rows are drawn."""

from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from gptoss_train.config.data import DataConfig, source_key
from gptoss_train.config.stages import Stage
from gptoss_train.data.preparation.overlap import HeldOutText, held_out_text
from gptoss_train.data.record import RECORD_KEY, DataRecord
from gptoss_train.data.sampling.chat_packing import long_held_out_warning, make_sampler
from gptoss_train.data.sampling.stream import SequenceStream
from gptoss_train.data.sequence import PackedSequence
from gptoss_train.data.slices import SlicesBySource, slices_from_json, slices_to_json
from gptoss_train.data.store.index import DocumentTable, Location, Selection, SourceIndex, open_index, open_selection
from gptoss_train.data.store.summary import summarize
from gptoss_train.data.tokenizer.core import Tokenizer
from gptoss_train.errors import UserError

# The keys of a source's selections, besides those of its slices.
HELD_OUT = "held out"
WHOLE = "whole"  # all its training documents, where other sources hold out some of them


@dataclass(frozen=True)
class Corpus:
    data: DataConfig
    tokenizer: Tokenizer
    indexes: dict[str, SourceIndex]
    scored: Sequence[str] = ()  # the sources that every evaluation scores, whatever the stage trains on
    slices: SlicesBySource | None = (
        None  # what the entries take of each source; those that are not listed are taken whole
    )
    selections: dict[str, dict[str, Selection]] = field(default_factory=dict)  # by source: its slices and held-out text
    dropped: dict[str, int] = field(default_factory=dict)  # by source: its documents that other sources hold out
    record: DataRecord | None = None  # of the run that it was prepared for

    def stream(self, stage: Stage, seed: int) -> SequenceStream:
        entries = self.entry_tables(stage)
        indexes = {name: self._trained_index(name) for name, _ in entries.values()}
        tables = {label: tables for label, (_, tables) in entries.items()}
        return SequenceStream(stage, seed, self.data, indexes, self.tokenizer, tables)

    def entry_tables(self, stage: Stage) -> dict[str, tuple[str, list[DocumentTable]]]:
        """Return the source and the training tables of each entry that a stage draws on."""
        entries = {}
        for label, entry in stage.mixture.items():
            if entry.weight:
                (name,) = self.data.text_sources([entry.source or label])
                entries[label] = name, self.tables(name, stage.name, label)
        return entries

    def held_out_text(self, name: str) -> HeldOutText:
        is_exact = self.data.settings_of(name).is_first_reader
        return held_out_text(name, self.held_out_table(name), self.indexes[name], is_exact)

    def held_out_table(self, name: str) -> DocumentTable:
        selection = self.selections.get(name, {}).get(HELD_OUT)
        return selection.documents if selection else self.indexes[name].held_out

    def tables(self, name: str, stage: str, entry: str) -> list[DocumentTable]:
        """Return the slices of its source that one entry takes, in their order."""
        source, whole = (self.slices or {}).get(name), self._whole_table(name)
        if source is None or stage not in source.stages:
            return [whole]
        return [
            whole if source.is_whole(part) else self.selections[name][slice_key(part.start, part.stop)].documents
            for part in source.stages[stage][entry]
        ]

    def trained_tables(self, name: str) -> dict[str, DocumentTable]:
        """Return every table of a source that a stage may draw on, under the key of its selection."""
        source = (self.slices or {}).get(name)
        tables = {key: each.documents for key, each in self.selections.get(name, {}).items() if key != HELD_OUT}
        if source is None or any(map(source.is_whole, source.slices)):
            tables[WHOLE] = self._whole_table(name)
        return tables

    def _whole_table(self, name: str) -> DocumentTable:
        selection = self.selections.get(name, {}).get(WHOLE)
        return selection.documents if selection else self.indexes[name].train

    def _trained_index(self, name: str) -> SourceIndex:
        return replace(self.indexes[name], train=self._whole_table(name))

    def held_out_sequences(self, seq_len: int, count: int, names: Iterable[str]) -> list[PackedSequence]:
        """Up to `rows` rows, shared evenly between the sources. With enough, every held-out token appears once."""
        tables = {name: self.held_out_table(name) for name in self.data.text_sources(names)}
        cuts = {name: self.data.settings_of(name).is_first_reader for name in tables}
        epochs = {name: make_sampler(table, seq_len, True, 0, cuts[name]) for name, table in tables.items() if table}
        chosen: list[PackedSequence] = []
        for done, name in enumerate(sorted(epochs, key=lambda name: epochs[name].sequences_per_epoch)):
            own = epochs[name].evenly_spaced((count - len(chosen)) // (len(epochs) - done))
            chosen += [replace(row, entry=name) for row in own]
        return chosen

    def held_out_warnings(self, seq_len: int, names: Iterable[str]) -> list[str]:
        """Count the conversations that are scored only in part, of the named sources and of those always scored."""
        names = [name for name in dict.fromkeys(self.data.text_sources([*names, *self.scored])) if name in self.indexes]
        whole = {name for name in names if self.data.settings_of(name).is_first_reader}
        found = (long_held_out_warning(name, self.held_out_table(name), seq_len) for name in names if name not in whole)
        return list(filter(None, found))

    def check_has_held_out(self, names: Iterable[str]) -> None:
        for name in self.data.text_sources(names):
            if not self.held_out_table(name):
                key = source_key(name)
                raise UserError(
                    f"eval.sources has '{name}', which holds nothing out. Set {key}.val_paths or {key}.val_fraction."
                )

    def summary(self, names: Iterable[str] | None = None) -> list[str]:
        """Describe the documents, tokens, skipped rows and lengths of the named sources, or of all."""
        lines = []
        for name in self.indexes if names is None else names:
            lines += summarize(name, self._trained_index(name), self.dropped.get(name, 0))
        return lines

    def for_checkpoint(self) -> dict[str, Any]:
        """Return what the `training` section of a checkpoint's manifest records of the data."""
        return {RECORD_KEY: self.record.to_json()} if self.record else {}

    def to_json(self) -> dict[str, Any]:
        """What `open_corpus` takes."""
        return {
            "tokenizer": self.tokenizer.to_json(),
            "indexes": {name: asdict(index.location) for name, index in self.indexes.items()},
            "scored": list(self.scored),
            "slices": slices_to_json(self.slices),
            "dropped": self.dropped,
            "record": self.record.to_json() if self.record else None,
            "selections": {
                name: {key: str(selection.folder) for key, selection in selections.items()}
                for name, selections in self.selections.items()
            },
        }


def open_corpus(data: DataConfig, described: dict[str, Any]) -> Corpus:
    """What another rank has prepared. This one looks at no input, and writes nothing."""
    tokenizer, indexes = Tokenizer.from_json(described["tokenizer"]), {}
    for name, fields in described["indexes"].items():
        index = open_index(location := Location(**fields), tokenizer)
        in_place = next((shard for shard in index.shards if shard.users_file), None) if index else None
        if index is None or (in_place and not in_place.is_whole()):
            raise _not_shared(in_place.users_file if in_place else location.folder)
        indexes[name] = index
    selections: dict[str, dict[str, Selection]] = {name: {} for name in described["selections"]}
    for name, folders in described["selections"].items():
        for key, folder in folders.items():
            if (selection := open_selection(Path(folder), indexes[name])) is None:
                raise _not_shared(folder)
            selections[name][key] = selection
    slices = slices_from_json(described["slices"])
    record = DataRecord.from_json(described["record"]) if described["record"] else None
    return Corpus(data, tokenizer, indexes, described["scored"], slices, selections, described["dropped"], record)


def _not_shared(path: object) -> UserError:
    return UserError(
        f"This rank cannot see {path}. Put data.cache_dir, prepared folders and binary files of ids on a file system "
        "that all nodes share under the same path."
    )


def slice_key(start: int, stop: int) -> str:
    return f"{start}-{stop}"
