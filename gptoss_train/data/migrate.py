"""Presents prepared data of every older format as the newest, so that other modules know only the newest.

| Format | What it lacks |
| --- | --- |
| 1 | Checksums, pointer records, a dtype for each shard, warnings, and the first row of each input of a shard |
| 2 | Conversations, and the chat template of a downloaded tokenizer |
| 3 | Counts of lost bytes, and several documents from one row |

The fields that formats 3 and 4 added are optional, so older records are valid without them. What else is missing is
filled in here, in memory, since a cache or a prepared folder may be read-only or shared with an older program. Only
`add_checksums` writes, and only for a shard that is about to be extended or indexed again.

Data of the newest format goes through these functions too, and comes out unchanged.

Cache keys are digests of records *as stored*. Never compute a key from what these functions return.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from gptoss_train.config.data import FIRST_READER_VERSION, TokenizerConfig
from gptoss_train.data.cache import digest
from gptoss_train.data.store.checksums import (
    EMPTY_CHECKSUM,
    Checksum,
    ChecksummedFile,
    FileReader,
    RepairHint,
    has_bytes,
    sums_path_of,
    write_checksummed,
)

if TYPE_CHECKING:
    from gptoss_train.data.sources.input_types import TextInput


def upgrade_index_record(record: dict[str, Any]) -> dict[str, Any]:
    """Return a copy of an index's record that has every required field of the newest format.

    "seals" is the stored name for the checksums of files. A record of format 1 gets none, for itself or for its shards,
    so `stored_file` reads its files unverified. The record of a selection has no shards, and is accepted too.
    """
    shard_defaults: dict[str, Any] = {
        "dtype": record.get("dtype"),  # Format 1 has one dtype for all shards.
        "seals": {},
        "offset": None,
        "span": None,
    }
    shards = [shard_defaults | entry for entry in record.get("shards", [])]
    return {"seals": {}, "warnings": {}, **record, "shards": shards}


def has_checksums(index_record: dict[str, Any]) -> bool:
    """Return whether an index, given by its stored record, can be verified without being built again."""
    return "seals" in index_record


def upgrade_pointer(pointer: dict[str, Any] | None, key: str) -> dict[str, Any]:
    """Return the pointer (see cache.py) to the folder of an index or of a trained tokenizer, or make up a missing one.

    Format 1 wrote no pointers. It named each folder by the `key` under which the pointer is looked up.
    """
    return pointer or {"name": key}


def upgrade_tokenizer_checksums(stored: dict[str, Any] | None, actual: dict[str, Any]) -> dict[str, Any]:
    """Return the checksums that a cached tokenizer must have. Format 1 stored none, so its files are trusted."""
    return actual if stored is None else stored


def downloaded_tokenizer_keys(config: TokenizerConfig, needs_chat_template: bool) -> list[str]:
    """List the cache keys under which a usable download of a tokenizer may be. The newest format's comes first."""
    keys = [digest(config.name, config.separator, "with its conventions")]
    if not needs_chat_template:
        keys.append(digest(config.name, config.separator))
    return keys


def upgrade_first_rows(stored: list[int], inputs: "Sequence[TextInput]") -> list[int]:
    """Return the row of a shard at which each of its inputs begins. For format 1, the inputs are read to count.

    Args:
        stored: The `first_rows` of the shard's state, which is empty in format 1.
        inputs: The shard's inputs, in order.
    """
    if stored:
        return stored
    row_counts = (sum(1 for _ in text_input.texts()) for text_input in inputs[:-1])
    return [0, *accumulate(row_counts)]


def upgrade_source_settings(settings: dict[str, Any]) -> dict[str, Any]:
    """Return the settings of a prepared folder's source, with the value that each newer key had before it existed."""
    return {
        "reader_version": FIRST_READER_VERSION,
        "extensions": [],
        "ignore_fields": [],
        **settings,
    }


def upgrade_data_settings(settings: dict[str, Any]) -> dict[str, Any]:
    """Return a run's stored `data` section, with `reader_version` set to 1 for each source that lacks that key."""
    first_reader = {"reader_version": FIRST_READER_VERSION}
    sources = {name: first_reader | source for name, source in settings.get("sources", {}).items()}
    return first_reader | settings | {"sources": sources}


@dataclass(frozen=True)
class _UnverifiedFile(ChecksummedFile):
    """A file that has no checksums, and is read as it is."""

    min_size: int = 0

    @property
    def size(self) -> int:
        return self.path.stat().st_size

    def is_present(self) -> bool:
        return has_bytes(self.path, self.min_size)

    def open(self) -> FileReader:
        return FileReader(self)


class _RangeCheckingReader(FileReader):
    """Reads token ids that have no checksums, and at least refuses those outside the vocabulary."""

    def __init__(self, file: ChecksummedFile, dtype: str, vocab_size: int) -> None:
        super().__init__(file)
        self._dtype = dtype
        self._vocab_size = vocab_size

    def read(self, start: int, size: int) -> bytes:
        data = super().read(start, size)
        highest_id = np.frombuffer(data, self._dtype).max(initial=0)
        if highest_id >= self._vocab_size:
            raise self.file.damage_error(f"is damaged: it has the id {highest_id}, which no text gives")
        return data


def stored_file(
    path: Path,
    checksum: Sequence[Any] | None,
    repair: RepairHint,
    min_size: int,
) -> ChecksummedFile:
    """Return an unopened handle to a file of a shard or an index, given the checksum in its record.

    Args:
        path: The file.
        checksum: Its entry under "seals". There is none in format 1, nor in a new shard before its first commit, and
            such a file is read unverified.
        repair: What to do if the file is damaged.
        min_size: The bytes that a file with no checksum must have in order to count as present.
    """
    sums_path = sums_path_of(path)
    if checksum is None:
        return _UnverifiedFile(path, sums_path, EMPTY_CHECKSUM, repair, min_size=min_size)
    return ChecksummedFile(path, sums_path, Checksum(*checksum), repair)


def open_token_file(file: ChecksummedFile, dtype: str, vocab_size: int) -> FileReader:
    """Open a file of token ids with the strongest check that its format allows."""
    if isinstance(file, _UnverifiedFile):
        return _RangeCheckingReader(file, dtype, vocab_size)
    return file.open()


def add_checksums(reader: FileReader, size: int) -> Checksum:
    """Write the block checksums of the first `size` bytes of a file of format 1. The file itself is not touched.

    Args:
        reader: The open file. For a file of ids, it should come from `open_token_file`, so that damage which is already
            there is not certified by the new checksums.
        size: The bytes that the shard's state counts as valid.
    """
    return write_checksummed(reader.file.path, reader.chunks(size), checksums_only=True)
