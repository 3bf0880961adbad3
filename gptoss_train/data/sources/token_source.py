"""The source for data that another tool has tokenized.

Its files are of two kinds. Binary files hold one flat array of ids, and may have *sidecars*: an index, metadata, or a
loss mask. JSON files and tables have the ids of a document in each row. `TokenSource` sorts a folder's files into
those kinds. token_arrays.py opens the binary files, and `_TokenRowReader` reads the rows.
"""

import hashlib
import re
from array import array
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gptoss_train.config.data import SourceConfig
from gptoss_train.data.cache import ProgressFn, digest
from gptoss_train.data.download_checks import download_target, is_archive, select_possible_data
from gptoss_train.data.sources.arrow_tables import TABLE_FORMATS, read_table_batches
from gptoss_train.data.sources.file_source import FileSource, digest_file_content
from gptoss_train.data.sources.input_file import (
    InputFile,
    LocalFile,
    PathListing,
    base_name,
    file_identity,
    find_sibling,
    parent_folder,
    unreadable_file_error,
)
from gptoss_train.data.sources.input_types import ArrayInput, SourceInput, TokenRowsInput
from gptoss_train.data.sources.mask_files import DATATROVE_MASK, is_mask_file, match_sidecars, open_mask_file
from gptoss_train.data.sources.text_reader import JSON_FORMATS, TextReader
from gptoss_train.data.sources.token_arrays import (
    ARRAY_FORMATS,
    TokenArray,
    check_ids_in_vocabulary,
    index_name,
    indexed_file_name,
    metadata_name,
    open_token_array,
)
from gptoss_train.data.sources.token_fields import INPUT_IDS_FIELD, FieldError, TokenFields
from gptoss_train.errors import UserError
from gptoss_train.remote.copies import fetch_files, local_copy_path
from gptoss_train.remote.filesystem import RemoteFile

# Sidecars that are known by their extension. The .csv.gz is Dolma's list of documents.
_SIDECAR_EXTENSIONS = (
    ".idx",
    ".IDX",
    ".ds.index",
    ".ds.metadata",
    DATATROVE_MASK,
    ".csv.gz",
)
# In these formats, only the words in a file's name tell a sidecar from a file of ids (see mask_files.py).
_NAMED_SIDECAR_FORMATS = (".bin", ".npy")
# Files that may be skipped silently: the text that the ids were made from, and the tokenizing tool's own files.
_HARMLESS_FILE = re.compile(
    r".*\.(txt|pkl)|.*(tokenizer|vocab|_tokens|config|index|meta|stat|info|manifest|summary|args).*\.json",
    re.IGNORECASE,
)
# The content digest of a binary file covers this many bytes at each of its ends.
_END_BYTES = 2**20

# A row's ids or None, its other relevant fields, and its place for messages.
_RawRow = tuple[NDArray[Any] | None, dict[str, Any], str]


@dataclass(frozen=True)
class _ArrayFiles:
    """A binary file of ids with its sidecars."""

    ids: InputFile
    index: InputFile | None
    metadata: InputFile | None
    masks: list[InputFile]


@dataclass(frozen=True)
class _FolderSidecars:
    """The .bin and .npy sidecars of one folder."""

    by_ids: dict[str, list[str]]  # for each file of ids, its sidecars
    names: set[str]  # all of those sidecars


class TokenSource(FileSource):
    """A source made of files of token ids, as with `data=tokens`."""

    def __init__(
        self,
        key: str,
        config: SourceConfig,
        cache_dir: Path,
        report: ProgressFn,
    ) -> None:
        """List and check the files.

        Args:
            key: The key of the source's settings, such as `data`, for messages.
            config: Those settings.
            cache_dir: The cache of prepared data. Remote binary files are copied into it once they are opened.
            report: Receives messages about those downloads.
        """
        self._cache_dir = cache_dir
        self._report = report
        self._row_reader = _TokenRowReader(key, config)
        self._sidecars_in = cache(self._find_sidecars_in)
        self._array_sizes: dict[str, int] = {}
        # The base constructor calls the methods below, which need the attributes above.
        super().__init__(key, config, cache_dir)
        self._arrays_per_size = Counter(self._array_sizes.values())

    def _list(self, pattern: str) -> PathListing:
        """List a path's files. As in Megatron, the path may be the prefix of a pair of .idx and .bin files."""
        listing = super()._list(pattern)
        if listing.exists or not pattern:
            return listing
        for extension in (".idx", ".bin"):
            with_extension = super()._list(pattern + extension)
            if with_extension.exists:
                return with_extension
        return listing

    def _select_readable(self, listing: PathListing) -> list[InputFile]:
        """Return the listed files that hold ids. A listed index brings in the file that it belongs to."""
        listed = set(listing)
        files = {}
        for name in listing:
            ids_name = indexed_file_name(name)
            if ids_name and ids_name not in listed:
                ids_file = find_sibling(listing.file(name), ids_name)
                if ids_file is None:
                    raise UserError(
                        f"{name} is the index of {ids_name}, which is missing. Fetch it, or leave both out."
                    )
                files[ids_name] = ids_file
            elif self._holds_ids(name, is_named=name in listing.named):
                files[name] = listing.file(name)

        if not files and self._config.dtype:
            # If `dtype` is set, a file of any other extension that the user names is taken for raw ids.
            return [
                listing.file(name)
                for name in listing.named
                if not self._reader.format(name) and not is_archive(name) and not download_target(name)
            ]
        return self._without_sidecars(files)

    def _holds_ids(self, name: str, is_named: bool) -> bool:
        """Return whether a file is read for ids. `is_named` says whether the user's path matched it directly."""
        if name.lower().endswith(ARRAY_FORMATS):
            return True
        # The .json files that are merely in a folder are settings, such as those of its tokenizer.
        if name.lower().endswith(".json") and not is_named:
            return False
        return self._has_rows(name)

    def _has_rows(self, name: str) -> bool:
        return self._reader.format(name) in JSON_FORMATS + TABLE_FORMATS

    def _without_sidecars(self, files: dict[str, InputFile]) -> list[InputFile]:
        """Drop the sidecars from `files`. A sidecar of document boundaries cannot be applied, and is refused."""
        ids_by_sidecar = {}
        for name in files:
            for sidecar in self._sidecars_of(name):
                if sidecar in files:
                    ids_by_sidecar[sidecar] = name
        for sidecar, ids_name in ids_by_sidecar.items():
            if not is_mask_file(sidecar):
                raise UserError(
                    f"{sidecar} describes the ids in {ids_name}, in a form that is not read. Write both as the columns "
                    "input_ids and position_ids of a table. If separators end the documents, name only the ids."
                )
        return [file for name, file in files.items() if name not in ids_by_sidecar]

    def _sidecars_of(self, name: str) -> list[str]:
        """Return the binary files in the same folder that are named after a file of ids."""
        if self._config.is_first_reader or not name.lower().endswith(_NAMED_SIDECAR_FORMATS):
            return []
        return self._sidecars_in(parent_folder(name)).by_ids.get(name, [])

    def _find_sidecars_in(self, folder: str) -> _FolderSidecars:
        """Match all the binary files of a folder, since a mask counts even if the user's glob does not cover it."""
        binary_files = [name for name in self._list_folder(folder) if name.lower().endswith(_NAMED_SIDECAR_FORMATS)]
        by_ids = match_sidecars(binary_files)
        return _FolderSidecars(by_ids, names={name for sidecars in by_ids.values() for name in sidecars})

    def _is_sidecar(self, name: str) -> bool:
        """Return whether a file is the index, the metadata or the mask of a file of ids."""
        if name.lower().endswith(ARRAY_FORMATS):
            return name in self._sidecars_in(parent_folder(name)).names
        return name.endswith(_SIDECAR_EXTENSIONS)

    def _select_possible_data(self, unreadable: list[str]) -> list[str]:
        """Return the unreadable files that may be data, without those that tokenizing tools keep beside their ids."""
        return [name for name in select_possible_data(unreadable) if not _HARMLESS_FILE.fullmatch(base_name(name))]

    def _format_advice(self, unreadable: list[str]) -> str:
        """List the formats of ids that can be read."""
        return (
            f"Use Megatron's .idx and .bin, .npy, .ds, llm.c's .bin, raw ids with {self._key}.dtype, or a column "
            f"{self._row_reader.ids_field} in .jsonl, .parquet or .arrow. A .json file must be named by its path or a "
            "glob. Binary files must not be compressed. Text needs the kind files."
        )

    def _make_input(self, file: InputFile) -> SourceInput:
        """Describe one file of either kind as an input, without reading it."""
        if self._has_rows(file.name):
            return self._make_rows_input(file)
        return self._make_array_input(file)

    def _make_rows_input(self, file: InputFile) -> TokenRowsInput:
        """Describe a JSON file or a table. Its documents will be copied into the cache."""
        config = self._config
        read_settings = [
            "ids",
            self._reader.format(file.name),
            self._row_reader.ids_field,
            config.encoding,
        ]
        if not config.is_first_reader:
            read_settings.append(str(config.reader_version))
        read_settings += config.ignore_fields
        return TokenRowsInput(
            label=file.name,
            size=file.size,
            stamp=digest(read_settings, *file_identity(file)),
            content_digest=partial(digest_file_content, file, read_settings),
            rows=partial(self._row_reader.read_documents, file),
            may_mask=partial(self._row_reader.may_mask, file),
        )

    def _make_array_input(self, file: InputFile) -> ArrayInput:
        """Describe a binary file. Unless it has a mask, training reads it in place, with no copy."""
        files = self._find_array_files(file)
        self._array_sizes[file.name] = file.size
        # [:3] drops the ctime, so that a chmod does not invalidate the cache. Checksums notice an edit that keeps the
        # size and the mtime.
        identities: list[object] = []
        for part in (file, files.index, files.metadata):
            identities.append(file_identity(part)[:3] if part else None)
        if files.masks:
            # Masked ids are copied into the cache, and then no checksum covers the originals.
            identities += [file_identity(part) for part in (file, *files.masks)]
        return ArrayInput(
            label=file.name,
            size=file.size,
            stamp=digest(self._config.dtype, identities, *self._array_check_settings),
            content_digest=partial(self._digest_array_content, files),
            array=cache(partial(self._open_array, files)),
        )

    def _find_array_files(self, file: InputFile) -> _ArrayFiles:
        """Look beside a binary file for each sidecar that its format may have."""

        def find(name: str | None) -> InputFile | None:
            return find_sibling(file, name) if name else None

        mask_names = [name for name in self._sidecars_of(file.name) if is_mask_file(name)]
        if file.name.endswith(".ds") and not self._config.is_first_reader:
            mask_names.append(file.name.removesuffix(".ds") + DATATROVE_MASK)
        return _ArrayFiles(
            ids=file,
            index=find(index_name(file.name)),
            metadata=find(metadata_name(file.name)),
            masks=[mask for mask in map(find, mask_names) if mask],
        )

    @property
    def _array_check_settings(self) -> list[object]:
        """The settings that decide which binary files pass. They go into cache keys, so a change repeats the checks."""
        if self._config.is_first_reader:
            return []
        return [self._config.reader_version, self._config.allow_unclosed]

    def _digest_array_content(self, files: _ArrayFiles, first_bytes: int | None) -> str:
        """Return a digest of a file's first `first_bytes`, or with None of both its ends and its whole index."""
        file = files.ids
        try:
            with file.open() as stream:
                hashed = hashlib.sha256(stream.read(first_bytes or _END_BYTES))
                if not first_bytes:
                    stream.seek(max(0, file.size - _END_BYTES))
                    hashed.update(stream.read())
        except OSError as error:
            raise unreadable_file_error(file.name, error) from None

        # This value is part of stored cache keys, which tell None from False.
        index_digest: str | bool | None
        if files.index is None:
            index_digest = None
        elif first_bytes:
            index_digest = False
        else:
            index_digest = digest_file_content(files.index, "index", None)
        return digest(
            "array",
            self._config.dtype,
            file.size,
            hashed.hexdigest(),
            index_digest,
            *self._array_check_settings,
        )

    def _open_array(self, files: _ArrayFiles, vocabulary: int) -> TokenArray:
        """Open a binary file with its sidecars, after fetching any that are remote."""
        all_files = (files.ids, files.index, files.metadata, *files.masks)
        remote_files = {}
        for file in all_files:
            if isinstance(file, RemoteFile):
                remote_files[local_copy_path(file.name, self._cache_dir)] = file
        fetch_files(remote_files, self._report)

        token_array = open_token_array(
            self._local_copy(files.ids),
            index=self._local_copy(files.index) if files.index else None,
            metadata=self._local_copy(files.metadata) if files.metadata else None,
            label=files.ids.name,
            key=self._key,
            config=self._config,
            vocabulary=vocabulary,
        )
        masks = []
        for file in files.masks:
            mask = open_mask_file(
                file=self._local_copy(file),
                label=file.name,
                ids_label=files.ids.name,
                count=token_array.count,
            )
            if mask.masks_any_token():
                masks.append(mask)
        # Several files of the same size are one stream cut into equal shards, which may end in mid-document.
        is_equal_shard = self._arrays_per_size[files.ids.size] > 1
        return replace(
            token_array,
            masks=tuple(masks),
            has_known_size=token_array.has_known_size or is_equal_shard,
        )

    def _local_copy(self, file: InputFile) -> LocalFile:
        """Return a local file as it is, and a remote one as its copy in the cache, which must have been fetched."""
        if isinstance(file, LocalFile):
            return file
        return LocalFile.at(str(local_copy_path(file.name, self._cache_dir)))


class _TokenRowReader:
    """Reads the documents of a JSON file or a table that has token ids in its rows."""

    def __init__(self, key: str, config: SourceConfig) -> None:
        self._key = key
        self._config = config
        self._reader = TextReader(key, config)
        is_field_unset = config.text_field == SourceConfig.text_field
        self.ids_field = INPUT_IDS_FIELD if is_field_unset else config.text_field
        self._fields = TokenFields(self.ids_field, config)

    def read_documents(
        self,
        file: InputFile,
        vocabulary: int,
    ) -> Iterator[NDArray[np.integer]]:
        """Yield each document's ids, with `~id` for a masked token. A row without ids gives an empty document."""
        rows = self._read_table_rows(file) if self._is_table(file) else self._read_json_rows(file)
        is_first_row = True
        for ids, fields, where in rows:
            if ids is None or ids.shape == (0,):
                yield np.empty(0, np.uint8)
                continue
            if ids.ndim != 1 or ids.dtype.kind not in "iu":
                raise self._not_ids_error(where)
            if len(ids) > self._reader.max_document_bytes:
                raise self._reader.too_large_error(where)
            check_ids = partial(
                check_ids_in_vocabulary,
                vocabulary=vocabulary,
                where=where,
            )
            try:
                yield from self._fields.split_documents(ids, fields, is_first_row, check_ids)
            except FieldError as error:
                raise error.with_context(where, self._key) from None
            is_first_row = False

    def may_mask(self, file: InputFile) -> bool:
        """Return whether any token of a file may be masked out of the loss."""
        if not self._is_table(file):
            # Any line of JSON may have fields that the others lack.
            return not self._config.is_first_reader
        first_batch = next(self._read_batches(file), None)
        if first_batch is None:
            return False
        return any(self._fields.may_mask(name) for name in first_batch.schema.names)

    def _is_table(self, file: InputFile) -> bool:
        return self._reader.format(file.name) in TABLE_FORMATS

    def _read_json_rows(self, file: InputFile) -> Iterator[_RawRow]:
        """Yield the ids, the relevant fields and the place of each object in a JSON file."""
        for row, where in self._reader.read_json_rows(file, self.ids_field):
            raw_ids = row[self.ids_field]
            try:
                # Unlike NumPy, `array` refuses anything that is not a whole number.
                ids = None if raw_ids is None else np.asarray(array("q", raw_ids))
            except (TypeError, OverflowError):
                raise self._not_ids_error(where) from None
            fields = {
                name: value
                for name, value in row.items()
                if value is not None and self._fields.is_relevant(name, is_list=isinstance(value, list))
            }
            yield ids, fields, where

    def _read_batches(self, file: InputFile) -> Iterator[Any]:
        """Return a table's record batches, with the ids and the relevant columns alone."""

        def is_relevant(column: Any) -> bool:
            return self._fields.is_relevant(column.name, is_list=_is_list_type(column.type))

        return read_table_batches(
            file,
            one_of=[self.ids_field],
            optional=is_relevant,
            max_value_bytes=8 * self._reader.max_document_bytes,  # A document may have an int64 id for each byte.
            errors=self._reader,
        )

    def _read_table_rows(self, file: InputFile) -> Iterator[_RawRow]:
        """Yield the ids, the relevant fields and the place of each row of a table."""
        row_number = 0
        for batch in self._read_batches(file):
            columns = {name: _column_values(batch[name]) for name in batch.schema.names}
            for values in zip(*columns.values(), strict=True):
                row_number += 1
                where = f"{file.name}, row {row_number}"
                fields = {}
                for name, value in zip(columns, values, strict=True):
                    if value is not None:
                        fields[name] = value
                ids = fields.pop(self.ids_field, None)
                if ids is not None and not isinstance(ids, np.ndarray):
                    raise self._not_ids_error(where)
                yield ids, fields, where

    def _not_ids_error(self, where: str) -> UserError:
        return UserError(
            f"{where}: '{self.ids_field}' is not a flat list of whole numbers. Mend the row, or set "
            f"{self._key}.text_field to the field that holds the ids."
        )


def _is_list_type(arrow_type: Any) -> bool:
    from pyarrow import types

    return bool(types.is_list(arrow_type) or types.is_large_list(arrow_type) or types.is_fixed_size_list(arrow_type))


def _column_values(column: Any) -> Iterator[Any]:
    """Yield the values of an Arrow column, with each list as a NumPy array and each null as None."""
    if not _is_list_type(column.type):
        yield from column.to_pylist()
        return
    for scalar in column:
        yield scalar.values.to_numpy(zero_copy_only=False) if scalar.is_valid else None
