"""Sources that another tool has tokenized."""

import hashlib
from array import array
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gptoss_train.config.data import SourceConfig
from gptoss_train.data.cache import Report, digest
from gptoss_train.data.leftovers import is_unfinished
from gptoss_train.data.sources.arrays import ARRAY_FORMATS, TokenArray, check_ids, companion_names, open_array
from gptoss_train.data.sources.file import File, LocalFile, beside, identity, unreadable
from gptoss_train.data.sources.files import FileSource, file_content
from gptoss_train.data.sources.listing import Listing
from gptoss_train.data.sources.readers import JSON_FORMATS
from gptoss_train.data.sources.source import ArrayInput, Input, RowsInput
from gptoss_train.data.sources.tables import TABLE_FORMATS, table_batches
from gptoss_train.errors import UserError
from gptoss_train.remote.fetch import copy_of, fetch_all
from gptoss_train.remote.store import RemoteFile

IDS_FIELD, MASK_FIELD = "input_ids", "attention_mask"
_SUMMARIES = (".ds.metadata", ".csv.gz")  # that datatrove and Dolma write beside their ids
_END_BYTES = 2**20  # of each end of a binary file, by which it is known again after a move


class TokenSource(FileSource):
    def __init__(self, key: str, config: SourceConfig, cache: Path, report: Report) -> None:
        self._key, self._config, self._cache, self._report = key, config, cache, report
        self._field = IDS_FIELD if config.text_field == SourceConfig.text_field else config.text_field
        self._companions: set[str] = set()
        super().__init__(key, config, cache)
        self.ignored = [name for name in self.ignored if name not in self._companions and not name.endswith(_SUMMARIES)]

    def _listing(self, pattern: str) -> Listing:
        """Megatron names a pair of files by their prefix."""
        listings = map(super()._listing, (pattern, f"{pattern}.idx", f"{pattern}.bin") if pattern else [pattern])
        return next((listing for listing in listings if listing.exists), None) or super()._listing(pattern)

    def _choose(self, listing: Listing) -> list[File]:
        files, names = {}, set(listing)
        for name in listing:
            if (ids := _ids_of_index(name)) and ids not in names:
                if (file := beside(listing.file(name), ids)) is None:
                    raise UserError(f"{name} is the index of {ids}, which is missing. Fetch it, or leave both out.")
                files[ids] = file
            # A folder's other .json files are settings, such as its tokenizer's.
            elif name.lower().endswith(ARRAY_FORMATS) or (
                self._has_rows(name) and (name in listing.named or not name.lower().endswith(".json"))
            ):
                files[name] = listing.file(name)
        if not files and self._config.dtype:
            return [
                listing.file(name)
                for name in listing.named
                if not self._reader.format(name) and not name.endswith((".gz", ".zst")) and not is_unfinished(name)
            ]
        return list(files.values())

    def _formats(self, names: list[str]) -> str:
        return (
            f"Use Megatron's .idx and .bin, .npy, .ds, raw ids with {self._key}.dtype, or a column {self._field} in "
            ".jsonl, .parquet or .arrow. Binary files must not be compressed. Text needs the kind files."
        )

    def _has_rows(self, name: str) -> bool:
        return self._reader.format(name) in JSON_FORMATS + TABLE_FORMATS

    def _input(self, file: File) -> Input:
        if self._has_rows(file.name):
            reading = ["ids", self._reader.format(file.name), self._field, self._config.encoding]
            stamp, content = digest(reading, *identity(file)), partial(file_content, file, reading)
            return RowsInput(file.name, file.size, stamp, content, partial(self._rows, file))
        index, counts = (beside(file, name) if name else None for name in companion_names(file.name))
        self._companions.update(each.name for each in (index, counts) if each)
        # Without the time of its last chmod: checksums notice an edit that keeps the size and the date.
        stamp = digest(self._config.dtype, [each and identity(each)[:3] for each in (file, index, counts)])
        content, opened = partial(self._array_content, file, index), partial(self._array, file, index, counts)
        return ArrayInput(file.name, file.size, stamp, content, opened)

    def _array_content(self, file: File, index: File | None, first_bytes: int | None) -> str:
        try:
            with file.open() as stream:
                ends = hashlib.sha256(stream.read(first_bytes or _END_BYTES))
                stream.seek(max(0, file.size - _END_BYTES))
                ends.update(b"" if first_bytes else stream.read())
        except OSError as error:
            raise unreadable(file.name, error) from None
        indexed = index and not first_bytes and file_content(index, "index", None)
        return digest("array", self._config.dtype, file.size, ends.hexdigest(), indexed)

    def _array(self, file: File, index: File | None, counts: File | None, vocabulary: int) -> TokenArray:
        remote = [each for each in (file, index, counts) if isinstance(each, RemoteFile)]
        fetch_all({copy_of(each.name, self._cache): each for each in remote}, self._report)
        companions = (self._local(each) if each else None for each in (index, counts))
        key, dtype = self._key, self._config.dtype
        return open_array(self._local(file), *companions, label=file.name, key=key, dtype=dtype, vocabulary=vocabulary)

    def _local(self, file: File) -> LocalFile:
        return file if isinstance(file, LocalFile) else LocalFile.at(str(copy_of(file.name, self._cache)))

    def _rows(self, file: File, vocabulary: int) -> Iterator[NDArray[np.integer]]:
        is_table = self._reader.format(file.name) in TABLE_FORMATS
        for ids, mask, where in self._table_rows(file) if is_table else self._json_rows(file):
            if ids is None or (ids.ndim == 1 and not len(ids)):
                yield np.empty(0, np.uint8)
                continue
            if ids.ndim != 1 or ids.dtype.kind not in "iu":
                raise self._not_ids(where)
            if len(ids) > self._reader.limit:
                raise self._reader.too_large(where)
            if mask is not None and mask.shape != ids.shape:
                raise UserError(f"{where}: '{MASK_FIELD}' and '{self._field}' differ in length. Mend the row.")
            ids = ids if mask is None else ids[mask != 0]
            check_ids(ids, vocabulary, where)
            yield ids

    def _json_rows(self, file: File) -> Iterator[tuple[Any, Any, str]]:
        for row, where in self._reader.json_rows(file, self._field):
            try:
                ids, mask = (
                    None if row.get(name) is None else np.asarray(array("q", row[name]))
                    for name in (self._field, MASK_FIELD)
                )
            except (TypeError, OverflowError):
                raise self._not_ids(where) from None
            yield ids, mask, where

    def _table_rows(self, file: File) -> Iterator[tuple[Any, Any, str]]:
        number, limit = 0, 8 * self._reader.limit
        for batch in table_batches(file, [self._field], [MASK_FIELD], limit, self._reader):
            masks = batch[MASK_FIELD] if MASK_FIELD in batch.schema.names else [None] * len(batch)
            for pair in zip(batch[self._field], masks, strict=True):
                where = f"{file.name}, row {(number := number + 1)}"
                try:
                    ids, mask = (
                        each.values.to_numpy(False) if each is not None and each.is_valid else None for each in pair
                    )
                except AttributeError:
                    raise self._not_ids(where) from None
                yield ids, mask, where

    def _not_ids(self, where: str) -> UserError:
        return UserError(
            f"{where}: '{self._field}' is not a flat list of whole numbers. Mend the row, or set "
            f"{self._key}.text_field to the field that holds the ids."
        )


def _ids_of_index(name: str) -> str | None:
    if name.lower().endswith(".idx"):
        return name[:-3] + ("BIN" if name.endswith("IDX") else "bin")
    return name.rpartition(".")[0] if name.endswith(".ds.index") else None
