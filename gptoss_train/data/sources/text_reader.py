"""Reads the text documents in one file: plain text, JSON, CSV, Parquet or Arrow, and the first three compressed too.

The JSON and CSV loaders of `datasets` guess types and silently shift ragged rows, so those formats use Python's
own parsers, which also tell the line of an error. No more is read at once than one document may hold, so a bad file
gives an error and does not exhaust the memory. Throughout, `where` is a row's place for messages: "a.jsonl, line 3".

| Format                 | One document is                                               |
| ---------------------- | ------------------------------------------------------------- |
| .txt, .md              | the whole file                                                |
| .jsonl, .ndjson, .json | the field `text_field` of a line, or of an item of one array  |
| .csv, .tsv             | the column `text_field` of a row                              |
| .parquet, .arrow       | the column `text_field` of a row                              |
"""

import bz2
import csv
import gzip
import io
import json
import lzma
import sys
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import IO, Any, BinaryIO, ClassVar

from gptoss_train.config.data import SourceConfig
from gptoss_train.data.sources.arrow_tables import TABLE_FORMATS, read_table_batches
from gptoss_train.data.sources.input_file import InputFile, open_checked, unreadable_file_error
from gptoss_train.data.sources.input_types import TextInput
from gptoss_train.data.sources.token_fields import TEXT_ROW_MASK_FIELDS, FieldError, check_text_row_has_no_mask
from gptoss_train.errors import UserError

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

# A file of one of these formats is one document.
PLAIN_FORMATS = (".txt", ".md")
JSON_FORMATS = (".jsonl", ".ndjson", ".json")
_CSV_DELIMITERS = {".csv": ",", ".tsv": "\t"}
# The delimiters that a header is tested for when it lacks the text's column.
_DELIMITER_NAMES = {
    ";": "semicolons",
    "\t": "tabs",
    ",": "commas",
    "|": "bars",
}


def _open_zstd(stream: BinaryIO) -> Any:
    """Open a zstd stream, which may have several frames. Reading a truncated one raises EOFError."""
    # An empty file holds no rows, as with gzip, but the library would take it for a truncated one.
    is_empty = not stream.read(1)
    stream.seek(0)
    if is_empty:
        return stream
    # This allows the largest window, which `zstd --long=31` writes.
    return zstd.open(stream, options={zstd.DecompressionParameter.window_log_max: 31})


_DECOMPRESSORS: dict[str, Callable[[Any], Any]] = {
    ".gz": gzip.open,
    ".zst": _open_zstd,
    ".zstd": _open_zstd,
    ".xz": lzma.open,
    ".lzma": lzma.open,
    ".bz2": bz2.open,
}
COMPRESSIONS = tuple(_DECOMPRESSORS)
_VERSION_1_COMPRESSIONS = (".gz", ".zst", ".zstd")

# The kind of source that a field suggests, for the advice when the expected field is missing.
_SOURCE_KIND_OF_FIELD = {
    "text": "files",
    "input_ids": "tokens",
    "messages": "chat",
    "conversations": "chat",
}

# JSON may write one byte as \u0000, so a row may be this many times as long as its text.
_MAX_ESCAPE_GROWTH = 6
# The limit on the objects and lists in one JSON value, each of which takes about 100 bytes once it is parsed.
_MAX_JSON_CONTAINERS = 2**22
# A downloader may allocate a file first and fill it in any order, so an unfinished one has runs of zeros. They are
# valid UTF-8, and no parser of text would object.
_ZERO_RUN = "\0" * 512


@dataclass(frozen=True)
class TextReader:
    """Yields the text of each row as UTF-8, and b"" for a row that is null or blank.

    Attributes:
        key: The key of the source's settings, such as `data`, for messages.
        config: Those settings.
    """

    key: str
    config: SourceConfig

    # The formats that this reader knows besides Parquet and Arrow.
    text_formats: ClassVar[tuple[str, ...]] = (
        *PLAIN_FORMATS,
        *JSON_FORMATS,
        *_CSV_DELIMITERS,
    )
    # The class with which a source describes each file that this reader reads.
    input_type: ClassVar[type[TextInput]] = TextInput

    @property
    def max_document_bytes(self) -> int:
        """The size of the largest document that may be read."""
        return int(self.config.max_document_mb * 1e6)

    @property
    def cache_tag(self) -> str:
        """The part of a cache key that says how rows are read. `ConversationReader` gives a different one."""
        return self.config.text_field

    def format(self, name: str) -> str | None:
        """Return a file's extension without that of its compression, or None if this reader cannot read the file.

        For example, it is ".jsonl" for a.jsonl.zst. It is None for a.parquet.gz, since a table must allow seeking. An
        extension in the setting `extensions` gives ".txt", so that such a file is read whole.
        """
        name = name.lower()
        compressions = _VERSION_1_COMPRESSIONS if self.config.is_first_reader else COMPRESSIONS
        if name.endswith(compressions):
            name = name.rpartition(".")[0]
            known_formats = self.text_formats
        else:
            known_formats = self.text_formats + TABLE_FORMATS
        if self.config.extensions and name.endswith(tuple(self.config.whole_file_extensions)):
            return ".txt"
        extension = _extension(name)
        return extension if extension in known_formats else None

    def check_size(self, file: InputFile) -> None:
        """Refuse a plain text file that is too large for one document, without reading it."""
        if file.size <= self.max_document_bytes:
            return
        if self.format(file.name) in PLAIN_FORMATS and not file.name.lower().endswith(COMPRESSIONS):
            raise self.too_large_error(file.name)

    def read(self, file: InputFile) -> Iterator[bytes]:
        """Yield the documents of a file of any known format."""
        file_format = self.format(file.name)
        if file_format in TABLE_FORMATS:
            yield from self._read_table_file(file)
        elif file_format in JSON_FORMATS:
            yield from self._read_json_file(file)
        elif file_format in _CSV_DELIMITERS:
            yield from self._read_csv_file(file, self.config.csv_delimiter or _CSV_DELIMITERS[file_format])
        else:
            yield self._read_plain_file(file)

    def encode_text(self, value: object, where: str) -> bytes:
        """Check that a row's value is text of an allowed size, and return it as UTF-8."""
        if value is None:
            return b""
        if not isinstance(value, str):
            raise UserError(
                f"{where}: '{self.config.text_field}' holds {type(value).__name__}, not text. "
                f"Mend the row, or set {self.key}.text_field to a field of strings."
            )
        if len(value) > self.max_document_bytes:
            raise self.too_large_error(where)
        try:
            text = b"" if value.isspace() else value.encode()
        except UnicodeEncodeError as error:
            surrogate = ascii(value[error.start])
            raise UserError(f"{where} holds {surrogate}, half of a surrogate pair. Mend or remove the row.") from None
        if len(text) > self.max_document_bytes:
            raise self.too_large_error(where)
        return text

    # Plain text, and what the other text formats share with it.

    @contextmanager
    def _open_text(self, file: InputFile) -> Iterator[IO[str]]:
        """Open a file as text, decompressing it if need be. Errors in reading it become errors for the user."""
        name = file.name.lower()
        is_compressed = name.endswith(COMPRESSIONS)
        may_be_html = self.format(name) in PLAIN_FORMATS and not is_compressed
        try:
            with open_checked(file, may_be_html) as stream:
                decompressed = _DECOMPRESSORS[_extension(name)](stream) if is_compressed else stream
                with io.TextIOWrapper(decompressed, self.config.encoding) as text_stream:
                    yield text_stream
        except UnicodeError:
            raise self._wrong_encoding_error(file.name) from None
        except (OSError, EOFError, zlib.error, lzma.LZMAError, zstd.ZstdError) as error:
            raise unreadable_file_error(file.name, error) from None

    def _read_plain_file(self, file: InputFile) -> bytes:
        """Read a whole file as one document, without the blank lines before it and the white space after it."""
        with self._open_text(file) as stream:
            text = stream.read(self.max_document_bytes + 1)
        if len(text) > self.max_document_bytes:
            raise self.too_large_error(file.name)
        if _ZERO_RUN in text:
            raise _zero_run_error(file.name)
        if "\0" in text[:100]:  # UTF-16 without a byte order mark is valid UTF-8.
            raise self._wrong_encoding_error(file.name)
        return self.encode_text(text.lstrip("\ufeff\n").rstrip(), file.name)

    def _read_lines(self, path: str, stream: IO[str]) -> Iterator[str]:
        """Yield the lines of a file without byte order marks, and refuse a line that is too long for one row."""
        max_length = _MAX_ESCAPE_GROWTH * self.max_document_bytes
        lines = iter(lambda: stream.readline(max_length + 1), "")
        for number, line in enumerate(lines, start=1):
            if _ZERO_RUN in line:
                raise _zero_run_error(path)
            if len(line) > max_length:
                if number == 1 and line.lstrip("\ufeff ").startswith("["):
                    raise _large_json_error(path)
                raise self.too_large_error(f"{path}, line {number}")
            if number == 1 and "\0" in line[:4]:
                raise self._wrong_encoding_error(path)
            yield line.removeprefix("\ufeff")

    # JSON.

    def _read_json_file(self, file: InputFile) -> Iterator[bytes]:
        """Yield the text of each object in a file of JSON Lines, or in one JSON array."""
        field = self.config.text_field
        for row, where in self.read_json_rows(file, field):
            self._check_no_mask(row, where)
            if isinstance(row.get("metadata"), dict):  # datatrove keeps its no_loss_ranges there.
                self._check_no_mask(row["metadata"], where)
            yield self.encode_text(row[field], where)

    def read_json_rows(
        self,
        file: InputFile,
        field: str,
    ) -> Iterator[tuple[dict[str, Any], str]]:
        """Yield each object of a JSON file with its place, and refuse one that lacks `field`."""
        for row, where in self.read_json_objects(file, field):
            if field not in row:
                raise self.missing_field_error(where, field, row)
            yield row, where

    def read_json_objects(
        self,
        file: InputFile,
        example_field: str,
    ) -> Iterator[tuple[dict[str, Any], str]]:
        """Yield each object of a JSON file with its place. `example_field` is only used in an error message."""
        with self._open_text(file) as stream:
            for row, where in self._read_json_values(file.name, stream):
                if not isinstance(row, dict):
                    raise UserError(f'{where} is not a JSON object. Write each row as {{"{example_field}": ...}}.')
                yield row, where

    def _read_json_values(
        self,
        path: str,
        stream: IO[str],
    ) -> Iterator[tuple[object, str]]:
        """Read JSON Lines, or one array or object over many lines. The extension does not tell which it is."""
        is_first_value = True
        for number, line in enumerate(self._read_lines(path, stream), start=1):
            if not line or line.isspace():
                continue
            if is_first_value and (line.lstrip().startswith("[") or line.strip() == "{"):
                yield from self._read_one_json_value(
                    path=path,
                    stream=stream,
                    first_line=line,
                    line_number=number,
                )
                return
            is_first_value = False
            yield _parse_json(line.rstrip(), path, number), f"{path}, line {number}"

    def _read_one_json_value(
        self,
        path: str,
        stream: IO[str],
        first_line: str,
        line_number: int,
    ) -> Iterator[tuple[object, str]]:
        """Read the rest of a file as one value, and yield its items, or the value itself if it is no array.

        Args:
            first_line: The value's first line, which has already been read from `stream`.
            line_number: The number of that line in the file.
        """
        max_length = _MAX_ESCAPE_GROWTH * self.max_document_bytes
        text = first_line + stream.read(max_length + 1)
        if len(text) > max_length:
            raise _large_json_error(path)
        value = _parse_json(text, path, line_number)
        items = value if isinstance(value, list) else [value]
        for number, item in enumerate(items, start=1):
            yield item, f"{path}, item {number}"

    # CSV.

    def _read_csv_file(self, file: InputFile, delimiter: str) -> Iterator[bytes]:
        """Yield the text of each row of a CSV file.

        The first row that is not blank is the header. Every later one must have as many cells, unless it is blank.
        """
        field = self.config.text_field
        header: list[str] = []
        mask_columns: dict[str, int] = {}
        with self._open_text(file) as stream:
            for cells, where in self._read_csv_rows(file.name, stream, delimiter):
                if header and len(cells) == len(header):
                    masks = {}
                    for name, column in mask_columns.items():
                        masks[name] = _parse_csv_cell(cells[column])
                    self._check_no_mask(masks, where)
                    yield self.encode_text(cells[header.index(field)], where)
                elif not "".join(cells).strip():
                    continue
                elif not header:
                    header = [name.strip() for name in cells]
                    if field not in header:
                        raise self._missing_csv_column_error(where, header, delimiter)
                    mask_columns = {name: header.index(name) for name in self._mask_columns if name in header}
                else:
                    raise UserError(
                        f"{where} has {len(cells)} column(s), and the header has {len(header)}. "
                        f"Mend the row: a text that holds {delimiter!r} or a line break needs double quotes."
                    )

    def _read_csv_rows(
        self,
        path: str,
        stream: IO[str],
        delimiter: str,
    ) -> Iterator[tuple[list[str], str]]:
        """Yield the cells of each row, with the line at which it starts."""
        csv.field_size_limit(max(csv.field_size_limit(), self.max_document_bytes))
        rows = csv.reader(
            self._read_lines(path, stream),
            delimiter=delimiter,
            strict=True,
        )
        where = f"{path}, line 1"
        try:
            for cells in rows:
                yield cells, where
                where = f"{path}, line {rows.line_num + 1}"
        except csv.Error as error:
            if "field limit" in str(error):
                raise self.too_large_error(where) from None
            raise UserError(f"{where} is not valid CSV: {error}. Mend its quotes.") from None

    def _missing_csv_column_error(
        self,
        where: str,
        header: list[str],
        delimiter: str,
    ) -> UserError:
        """Explain a header without the text's column. The usual cause is another delimiter."""
        field = self.config.text_field
        line = delimiter.join(header)
        if line.lower().startswith("sep="):
            return UserError(
                f"{where} names the delimiter, as Excel does. Remove that line, and set {self.key}.csv_delimiter."
            )
        for other, name in _DELIMITER_NAMES.items():
            if other == delimiter or other not in line:
                continue
            if len(header) == 1 or field in line.split(other):
                advice = "rename it to .tsv" if other == "\t" else f"set \"{self.key}.csv_delimiter='{other}'\""
                return UserError(f"{where}: the delimiter of its header is {other!r}. To split it at {name}, {advice}.")
        return self.missing_field_error(f"{where}, its header,", field, header)

    # Parquet and Arrow.

    def _read_table_file(self, file: InputFile) -> Iterator[bytes]:
        """Yield the text of each row of a Parquet or Arrow file."""
        batches = read_table_batches(
            file,
            one_of=[self.config.text_field],
            optional=self._mask_columns,
            max_value_bytes=self.max_document_bytes,
            errors=self,
        )
        texts = self.read_batches(file.name, batches)
        if self.format(file.name) != ".arrow":
            # A run of zeros breaks Parquet's own structure, so its parser notices.
            yield from texts
            return
        # Arrow stores its texts end to end, so a run of zeros may span several short rows.
        zero_run = _ZERO_RUN.encode()
        recent = b""
        for text in texts:
            recent = recent[-len(zero_run) :] + text
            if zero_run in recent:
                raise _zero_run_error(file.name)
            yield text

    def read_batches(self, label: str, batches: Iterable[Any]) -> Iterator[bytes]:
        """Yield the documents in Arrow's tables or record batches. `label` names their file or shard."""
        field = self.config.text_field
        row_number = 0
        for batch in batches:
            columns = batch.schema.names
            if field not in columns:
                raise self.missing_field_error(label, field, columns)
            mask_columns = [name for name in self._mask_columns if name in columns]
            mask_rows: list[dict[str, Any]] = [{}] * len(batch)
            if mask_columns:
                mask_rows = batch.select(mask_columns).to_pylist()
            for value, masks in zip(batch[field], mask_rows, strict=True):
                row_number += 1
                where = f"{label}, row {row_number}"
                self._check_no_mask(masks, where)
                yield self.encode_text(value.as_py(), where)

    # Checks and errors.

    @property
    def _mask_columns(self) -> list[str]:
        """The columns beside a text that may mask or weight it, and so must be checked."""
        if self.config.is_first_reader:
            return []
        return sorted(TEXT_ROW_MASK_FIELDS.difference(self.config.ignore_fields, [self.config.text_field]))

    def _check_no_mask(self, row: dict[str, Any], where: str) -> None:
        """Refuse a row whose other fields mask or weight its text. Most rows have no such field."""
        if TEXT_ROW_MASK_FIELDS.isdisjoint(row):
            return
        try:
            check_text_row_has_no_mask(row, self.config)
        except FieldError as error:
            raise error.with_context(
                where=where,
                key=self.key,
                advice="Remove such rows, give their ids to data=tokens",
            ) from None

    def missing_field_error(
        self,
        where: str,
        wanted: str,
        fields: Iterable[str],
    ) -> UserError:
        """Return the error for a row that lacks the field `wanted`. It lists the row's `fields`, and suggests a fix."""
        names = list(fields)
        listed = ", ".join(repr(name[:60]) for name in names[:30]) or "none"
        advice = self._missing_field_advice(wanted, names)
        return UserError(f"{where} has no field '{wanted}'. Fields found: {listed}. {advice}")

    def _missing_field_advice(self, wanted: str, names: list[str]) -> str:
        """Suggest the likeliest fix: the field in other letter case, another kind of source, or another field."""
        for name in names:
            if name and name.strip().lower() == wanted.lower():
                return f"Case counts: set {self.key}.text_field={name}."
        # Only the first field that suggests a kind is considered.
        other = next((name for name in _SOURCE_KIND_OF_FIELD if name in names and name != wanted), None)
        if other:
            kind = _SOURCE_KIND_OF_FIELD[other]
            if kind != self.config.kind and (wanted in _SOURCE_KIND_OF_FIELD or kind == "chat"):
                return f"To read '{other}', set {kind_setting(self.key, kind)}."
        return f"Set {self.key}.text_field to the one that holds the documents."

    def too_large_error(self, where: str) -> UserError:
        """Return the error for a document that exceeds `max_document_mb`."""
        return UserError(
            f"{where} is one document of more than {self.key}.max_document_mb={self.config.max_document_mb:g}. "
            "Split it into several files or JSON Lines rows, or raise the limit if there is memory for it."
        )

    def _wrong_encoding_error(self, path: str) -> UserError:
        return UserError(
            f"{path} is not {self.config.encoding.upper()} text. Convert it, or set {self.key}.encoding "
            "to its encoding, such as cp1252 or utf-16."
        )


def kind_setting(key: str, kind: str) -> str:
    """Return the override that gives a source another kind. For the main source it is `data=KIND`."""
    return f"data={kind}" if key == "data" else f"{key}.kind={kind}"


def _extension(name: str) -> str:
    return name[name.rfind(".") :]


def _parse_json(text: str, path: str, first_line: int) -> object:
    """Parse a JSON value that begins at line `first_line` of a file."""
    if len(text) > 2**24:
        # Counting is only an estimate, but it needs no memory.
        containers = text.count("},") + text.count("],") + text.count("[[")
        if containers > _MAX_JSON_CONTAINERS:
            raise _large_json_error(path)
    try:
        return json.loads(text, strict=False)
    except json.JSONDecodeError as error:
        raise UserError(
            f"{path}, line {first_line + error.lineno - 1} is not valid JSON ({error.msg}: column {error.colno}). "
            "Mend or remove the line."
        ) from None
    except (ValueError, RecursionError) as error:  # Python limits the digits of a number, and the depth of nesting.
        raise UserError(f"{path}, line {first_line} cannot be read ({error}). Mend or remove the line.") from None


def _parse_csv_cell(text: str) -> object:
    """Read a number, a truth value or a list out of a cell. Anything else stays text."""
    try:
        return json.loads(text.lower())
    except (ValueError, RecursionError):
        return text


def _large_json_error(path: str) -> UserError:
    return UserError(
        f"{path} is one JSON value, too large to read at once. Convert it to JSON Lines, as with `jq -c '.[]'`."
    )


def _zero_run_error(path: str) -> UserError:
    return UserError(
        f"{path} has a run of zero bytes, as an unfinished download does. Fetch it again, or leave it out."
    )
