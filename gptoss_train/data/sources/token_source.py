"""Sources that another tool has tokenized."""

import hashlib
import re
from array import array
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gptoss_train.config.data import SourceConfig
from gptoss_train.data.cache import ProgressFn, digest
from gptoss_train.data.download_checks import finished_name
from gptoss_train.data.sources.arrow_tables import TABLE_FORMATS, table_batches
from gptoss_train.data.sources.file_source import FileSource, file_content
from gptoss_train.data.sources.input_file import File, LocalFile, beside, identity, unreadable_file_error
from gptoss_train.data.sources.input_types import ArrayInput, SourceInput, TokenRowsInput
from gptoss_train.data.sources.listing import Listing
from gptoss_train.data.sources.mask_files import DATATROVE_MASK, is_mask, open_mask, side_files
from gptoss_train.data.sources.skipped import is_archive, possible_data
from gptoss_train.data.sources.text_reader import JSON_FORMATS
from gptoss_train.data.sources.token_arrays import (
    ARRAY_FORMATS,
    TokenArray,
    check_ids_in_vocabulary,
    companion_names,
    open_array,
)
from gptoss_train.data.sources.token_fields import IDS, FieldError, TokenFields
from gptoss_train.errors import UserError
from gptoss_train.remote.copies import fetch_files, local_copy_path
from gptoss_train.remote.filesystem import RemoteFile

_COMPANIONS = (".idx", ".IDX", ".ds.index", ".ds.metadata", DATATROVE_MASK, ".csv.gz")  # the last is Dolma's
# The text that the ids were made from, and the files of their tokenizer and of their writer.
_HARMLESS = re.compile(
    r".*\.(txt|pkl)|.*(tokenizer|vocab|_tokens|config|index|meta|stat|info|manifest|summary|args).*\.json",
    re.IGNORECASE,
)
_END_BYTES = 2**20  # of each end of a binary file, by which it is known again after a move

Row = tuple[NDArray[Any] | None, dict[str, Any], str]  # the ids, the other fields that matter, and the place


class TokenSource(FileSource):
    def __init__(self, key: str, config: SourceConfig, cache_dir: Path, report: ProgressFn) -> None:
        self._cache, self._report = cache_dir, report
        self._field = IDS if config.text_field == SourceConfig.text_field else config.text_field
        self._fields = TokenFields(self._field, config)
        self._version: list[object] = (
            [] if config.is_first_reader else [config.reader_version]
        )  # joins the cache's keys
        self._side_files = cache(self._find_side_files)
        self._array_sizes: dict[str, int] = {}
        super().__init__(key, config, cache_dir)
        self._size_counts = Counter(self._array_sizes.values())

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
                if not self._reader.format(name) and not is_archive(name) and not finished_name(name)
            ]
        described = {side: name for name in files for side in self._sides_of(name) if side in files}
        for side, name in described.items():
            if not is_mask(side):
                raise UserError(
                    f"{side} describes the ids in {name}, in a form that is not read. Write both as the columns "
                    "input_ids and position_ids of a table. If separators end the documents, name only the ids."
                )
        return [file for name, file in files.items() if name not in described]

    def _sides_of(self, name: str) -> list[str]:
        """List the binary files beside a file of ids that are named after it."""
        if self._config.is_first_reader or not name.lower().endswith((".bin", ".npy")):
            return []
        return self._side_files(name.rpartition("/")[0])[0].get(name, [])

    def _find_side_files(self, folder: str) -> tuple[dict[str, list[str]], set[str]]:
        """Return a folder's side files by the ids that they describe, and all of them."""
        by_ids = side_files(name for name in self._names_in(folder) if name.lower().endswith((".bin", ".npy")))
        return by_ids, {side for sides in by_ids.values() for side in sides}

    def _is_companion(self, name: str) -> bool:
        if name.lower().endswith(ARRAY_FORMATS):
            return name in self._side_files(name.rpartition("/")[0])[1]
        return name.endswith(_COMPANIONS)

    def _possible_data(self, names: list[str]) -> list[str]:
        return [name for name in possible_data(names) if not _HARMLESS.fullmatch(name.rpartition("/")[2])]

    def _formats(self, names: list[str]) -> str:
        return (
            f"Use Megatron's .idx and .bin, .npy, .ds, llm.c's .bin, raw ids with {self._key}.dtype, or a column "
            f"{self._field} in .jsonl, .parquet or .arrow. A .json file must be named by its path or a glob. Binary "
            "files must not be compressed. Text needs the kind files."
        )

    def _has_rows(self, name: str) -> bool:
        return self._reader.format(name) in JSON_FORMATS + TABLE_FORMATS

    def _input(self, file: File) -> SourceInput:
        config = self._config
        if self._has_rows(file.name):
            reading = ["ids", self._reader.format(file.name), self._field, config.encoding]
            reading += [*map(str, self._version), *config.ignore_fields]
            stamp, content = digest(reading, *identity(file)), partial(file_content, file, reading)
            rows, may_mask = partial(self._documents, file), partial(self._may_mask, file)
            return TokenRowsInput(file.name, file.size, stamp, content, rows, may_mask)
        index, counts = (beside(file, name) if name else None for name in companion_names(file.name))
        masks = self._masks_of(file)
        self._array_sizes[file.name] = file.size
        # Without the time of its last chmod: checksums notice an edit that keeps the size and the date.
        identities = [each and identity(each)[:3] for each in (file, index, counts)]
        if masks:  # the ids are then copied, and no checksum covers the originals
            identities += map(identity, (file, *masks))
        stamp = digest(config.dtype, identities, *self._array_reading)
        content = partial(self._array_content, file, index)
        return ArrayInput(file.name, file.size, stamp, content, cache(partial(self._array, file, index, counts, masks)))

    @property
    def _array_reading(self) -> list[object]:
        """What the cache's keys hold, so that a file that passed under laxer rules is judged again."""
        return [*self._version, self._config.allow_unclosed] if self._version else []

    def _masks_of(self, file: File) -> list[File]:
        names = [name for name in self._sides_of(file.name) if is_mask(name)]
        if file.name.endswith(".ds") and not self._config.is_first_reader:
            names.append(file.name.removesuffix(".ds") + DATATROVE_MASK)
        return [mask for name in names if (mask := beside(file, name))]

    def _array_content(self, file: File, index: File | None, first_bytes: int | None) -> str:
        try:
            with file.open() as stream:
                ends = hashlib.sha256(stream.read(first_bytes or _END_BYTES))
                stream.seek(max(0, file.size - _END_BYTES))
                ends.update(b"" if first_bytes else stream.read())
        except OSError as error:
            raise unreadable_file_error(file.name, error) from None
        indexed = index and not first_bytes and file_content(index, "index", None)
        return digest("array", self._config.dtype, file.size, ends.hexdigest(), indexed, *self._array_reading)

    def _array(
        self, file: File, index: File | None, counts: File | None, masks: list[File], vocabulary: int
    ) -> TokenArray:
        remote = [each for each in (file, index, counts, *masks) if isinstance(each, RemoteFile)]
        fetch_files({local_copy_path(each.name, self._cache): each for each in remote}, self._report)
        companions = (self._local(each) if each else None for each in (index, counts))
        found = open_array(
            self._local(file), *companions, label=file.name, key=self._key, config=self._config, vocabulary=vocabulary
        )
        opened = (open_mask(self._local(mask), mask.name, file.name, found.count) for mask in masks)
        is_cut_to_size = self._size_counts[file.size] > 1  # one stream in equal shards, which end anywhere
        return replace(
            found,
            masks=tuple(mask for mask in opened if mask.hides_any()),
            has_known_size=found.has_known_size or is_cut_to_size,
        )

    def _local(self, file: File) -> LocalFile:
        return file if isinstance(file, LocalFile) else LocalFile.at(str(local_copy_path(file.name, self._cache)))

    def _documents(self, file: File, vocabulary: int) -> Iterator[NDArray[np.integer]]:
        is_table = self._reader.format(file.name) in TABLE_FORMATS
        is_first = True
        for ids, fields, where in self._table_rows(file) if is_table else self._json_rows(file):
            if ids is None or (ids.ndim == 1 and not len(ids)):
                yield np.empty(0, np.uint8)
                continue
            if ids.ndim != 1 or ids.dtype.kind not in "iu":
                raise self._not_ids(where)
            if len(ids) > self._reader.limit:
                raise self._reader.too_large(where)
            try:
                yield from self._fields.documents(
                    ids, fields, is_first, partial(check_ids_in_vocabulary, vocabulary=vocabulary, where=where)
                )
            except FieldError as error:
                raise error.at(where, self._key) from None
            is_first = False

    def _may_mask(self, file: File) -> bool:
        """A table's columns tell it. Any line of JSON may have fields that the others lack."""
        if self._reader.format(file.name) not in TABLE_FORMATS:
            return not self._config.is_first_reader
        first = next(self._batches(file), None)
        return first is not None and any(map(self._fields.may_mask, first.schema.names))

    def _json_rows(self, file: File) -> Iterator[Row]:
        for row, where in self._reader.json_rows(file, self._field):
            try:
                ids = None if row[self._field] is None else np.asarray(array("q", row[self._field]))
            except (TypeError, OverflowError):
                raise self._not_ids(where) from None
            wanted = (name for name, value in row.items() if self._fields.wanted(name, isinstance(value, list)))
            yield ids, {name: row[name] for name in wanted if row[name] is not None}, where

    def _batches(self, file: File) -> Iterator[Any]:
        def is_wanted(column: Any) -> bool:
            return self._fields.wanted(column.name, _is_list(column.type))

        return table_batches(file, [self._field], is_wanted, 8 * self._reader.limit, self._reader)

    def _table_rows(self, file: File) -> Iterator[Row]:
        number = 0
        for batch in self._batches(file):
            columns = {name: _values(batch[name]) for name in batch.schema.names}
            for values in zip(*columns.values(), strict=True):
                where = f"{file.name}, row {(number := number + 1)}"
                row = {name: value for name, value in zip(columns, values, strict=True) if value is not None}
                ids = row.pop(self._field, None)
                if ids is not None and not isinstance(ids, np.ndarray):
                    raise self._not_ids(where)
                yield ids, row, where

    def _not_ids(self, where: str) -> UserError:
        return UserError(
            f"{where}: '{self._field}' is not a flat list of whole numbers. Mend the row, or set "
            f"{self._key}.text_field to the field that holds the ids."
        )


def _is_list(kind: Any) -> bool:
    from pyarrow import types

    return bool(types.is_list(kind) or types.is_large_list(kind) or types.is_fixed_size_list(kind))


def _values(column: Any) -> Iterator[Any]:
    """Yield the values of an Arrow column, with each list as a NumPy array."""
    if not _is_list(column.type):
        return iter(column.to_pylist())
    return (each.values.to_numpy(False) if each.is_valid else None for each in column)


def _ids_of_index(name: str) -> str | None:
    if name.lower().endswith(".idx"):
        return name[:-3] + ("BIN" if name.endswith("IDX") else "bin")
    return name.rpartition(".")[0] if name.endswith(".ds.index") else None
