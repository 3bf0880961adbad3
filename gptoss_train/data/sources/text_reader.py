"""The texts in one file, for each format.

The JSON and CSV loaders of `datasets` guess types and shift ragged rows without a word, so those formats use Python's
own parsers, which also tell the line of a fault.
"""

import bz2
import csv
import gzip
import io
import json
import lzma
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import IO, Any, ClassVar

import zstandard

from gptoss_train.config.data import SourceConfig
from gptoss_train.data.sources.arrow_tables import TABLE_FORMATS, table_batches
from gptoss_train.data.sources.input_file import File, opened, unreadable_file_error
from gptoss_train.data.sources.input_types import TextInput
from gptoss_train.data.sources.token_fields import TEXT_ROW_FIELDS, FieldError, check_text_row
from gptoss_train.data.sources.zstd import ZstdFile
from gptoss_train.errors import UserError

PLAIN_FORMATS, JSON_FORMATS = (".txt", ".md"), (".jsonl", ".ndjson", ".json")
TEXT_FORMATS = (*PLAIN_FORMATS, *JSON_FORMATS, ".csv", ".tsv")
_UNPACKERS: dict[str, Callable[[Any], Any]] = {
    ".gz": gzip.open,
    **dict.fromkeys((".zst", ".zstd"), lambda stream: io.BufferedReader(ZstdFile(stream))),
    **dict.fromkeys((".xz", ".lzma"), lzma.open),
    ".bz2": bz2.open,
}
COMPRESSIONS = tuple(_UNPACKERS)
_FIRST_COMPRESSIONS = (".gz", ".zst", ".zstd")  # that version 1 of the readers knew
_KIND_OF_FIELD = {"text": "files", "input_ids": "tokens", "messages": "chat", "conversations": "chat"}
ESCAPE_GROWTH = 6  # JSON may spell one byte as \u0000
_MOST_JSON_PARTS = 2**22  # objects and lists in one value, each of which takes about 100 bytes
_HOLE = "\0" * 512  # a downloader may claim a file's room first, and fill it in any order


@dataclass(frozen=True)
class TextReader:
    """Yields each row's text as UTF-8, and nothing (b"") for a row that is null or blank."""

    key: str  # of the source's settings, for messages
    config: SourceConfig
    formats: ClassVar[tuple[str, ...]] = TEXT_FORMATS  # beside the tables
    input_kind: ClassVar[type[TextInput]] = TextInput

    @property
    def limit(self) -> int:
        return int(self.config.max_document_mb * 1e6)

    @property
    def field(self) -> str:
        """For stamps, which must tell a text from a conversation."""
        return self.config.text_field

    def format(self, name: str) -> str | None:
        """The extension under any compression, or None if there is no reader for it."""
        name = name.lower()
        is_compressed = name.endswith(_FIRST_COMPRESSIONS if self.config.is_first_reader else COMPRESSIONS)
        known = self.formats if is_compressed else self.formats + TABLE_FORMATS
        name = name.rpartition(".")[0] if is_compressed else name
        if self.config.extensions and name.endswith(tuple(self.config.whole_file_extensions)):
            return ".txt"
        return suffix if (suffix := name[name.rfind(".") :]) in known else None

    def read(self, file: File) -> Iterator[bytes]:
        kind, field = self.format(file.name), self.config.text_field
        if kind in TABLE_FORMATS:
            recent = b""
            for text in self.table(file.name, table_batches(file, [field], self._checked, self.limit, self)):
                # Parquet's own structure shows a hole. In Arrow, one may run across short rows.
                if kind == ".arrow" and _HOLE.encode() in (recent := recent[-len(_HOLE) :] + text):
                    raise _has_hole(file.name)
                yield text
        elif kind in JSON_FORMATS:
            for row, where in self.json_rows(file, field):
                self._check_fields(row, where)
                if isinstance(row.get("metadata"), dict):  # where datatrove keeps its no_loss_ranges
                    self._check_fields(row["metadata"], where)
                yield self.encoded(row[field], where)
        else:
            with self._open(file) as stream:
                if kind in PLAIN_FORMATS:
                    yield self._plain(file.name, stream)
                else:
                    yield from self._csv(file.name, stream, self.config.csv_delimiter or ",\t"[kind == ".tsv"])

    def check_size(self, file: File) -> None:
        """Refuse a text file that is too large, without reading it."""
        if (
            file.size > self.limit
            and self.format(file.name) in PLAIN_FORMATS
            and not file.name.lower().endswith(COMPRESSIONS)
        ):
            raise self.too_large(file.name)

    def table(self, label: str, batches: Iterable[Any]) -> Iterator[bytes]:
        """The rows of Arrow's tables or record batches."""
        number, field = 0, self.config.text_field
        for batch in batches:
            if field not in batch.schema.names:
                raise self.no_field(label, field, batch.schema.names)
            checked = [name for name in self._checked if name in batch.schema.names]
            others = batch.select(checked).to_pylist() if checked else [{}] * len(batch)
            for value, row in zip(batch[field], others, strict=True):
                where = f"{label}, row {(number := number + 1)}"
                self._check_fields(row, where)
                yield self.encoded(value.as_py(), where)

    @property
    def _checked(self) -> list[str]:
        """The columns of a table of texts that may say how to train on them."""
        if self.config.is_first_reader:
            return []
        return sorted(TEXT_ROW_FIELDS.difference(self.config.ignore_fields, [self.config.text_field]))

    def _check_fields(self, row: dict[str, Any], where: str) -> None:
        if TEXT_ROW_FIELDS.isdisjoint(row):
            return
        try:
            check_text_row(row, self.config)
        except FieldError as error:
            raise error.at(where, self.key, "Remove such rows, give their ids to data=tokens") from None

    def json_rows(self, file: File, field: str) -> Iterator[tuple[dict[str, Any], str]]:
        """Objects that have `field`, each with its place."""
        for row, where in self.json_objects(file, field):
            if field not in row:
                raise self.no_field(where, field, row)
            yield row, where

    def json_objects(self, file: File, field: str) -> Iterator[tuple[dict[str, Any], str]]:
        with self._open(file) as stream:
            for row, where in self._json(file.name, stream):
                if not isinstance(row, dict):
                    raise UserError(f'{where} is not a JSON object. Write each row as {{"{field}": ...}}.')
                yield row, where

    @contextmanager
    def _open(self, file: File) -> Iterator[IO[str]]:
        name = file.name.lower()
        compressed = name.endswith(COMPRESSIONS)
        try:
            with opened(file, may_be_html=self.format(name) in PLAIN_FORMATS and not compressed) as stream:
                unpacked = _UNPACKERS[name[name.rfind(".") :]](stream) if compressed else stream
                with io.TextIOWrapper(unpacked, self.config.encoding) as text:
                    yield text
        except UnicodeError:
            raise self._wrong_encoding(file.name) from None
        except (OSError, EOFError, zlib.error, lzma.LZMAError, zstandard.ZstdError) as error:
            raise unreadable_file_error(file.name, error) from None

    def _plain(self, path: str, file: IO[str]) -> bytes:
        text = file.read(self.limit + 1)
        if len(text) > self.limit:
            raise self.too_large(path)
        if _HOLE in text:
            raise _has_hole(path)
        if "\0" in text[:100]:  # UTF-16 without a mark is valid UTF-8
            raise self._wrong_encoding(path)
        return self.encoded(text.lstrip("\ufeff\n").rstrip(), path)

    def _lines(self, path: str, file: IO[str]) -> Iterator[str]:
        most = ESCAPE_GROWTH * self.limit
        for number, line in enumerate(iter(lambda: file.readline(most + 1), ""), 1):
            if _HOLE in line:
                raise _has_hole(path)
            if len(line) > most:
                if number == 1 and line.lstrip("\ufeff ").startswith("["):
                    raise _large_array(path)
                raise self.too_large(f"{path}, line {number}")
            if number == 1 and "\0" in line[:4]:
                raise self._wrong_encoding(path)
            yield line.removeprefix("\ufeff")

    def _json(self, path: str, file: IO[str]) -> Iterator[tuple[object, str]]:
        """JSON Lines, or one array or object over many lines. The extension does not tell which."""
        lines, first = self._lines(path, file), True
        for number, line in enumerate(lines, 1):
            if not line or line.isspace():
                continue
            if first and (line.lstrip().startswith("[") or line.strip() == "{"):
                yield from self._whole_json(path, number, line + file.read(ESCAPE_GROWTH * self.limit + 1))
                return
            first = False
            yield _parse_json(line.rstrip(), path, number), f"{path}, line {number}"

    def _whole_json(self, path: str, first_line: int, text: str) -> Iterator[tuple[object, str]]:
        if len(text) > ESCAPE_GROWTH * self.limit:
            raise _large_array(path)
        value = _parse_json(text, path, first_line)
        for number, row in enumerate(value if isinstance(value, list) else [value], 1):
            yield row, f"{path}, item {number}"

    def _csv(self, path: str, file: IO[str], delimiter: str) -> Iterator[bytes]:
        csv.field_size_limit(max(csv.field_size_limit(), self.limit))
        rows = csv.reader(self._lines(path, file), delimiter=delimiter, strict=True)
        header: list[str] = []
        checked: dict[str, int] = {}  # the place of each column that may say how to train
        line = 1  # where the next row starts
        try:
            for row in rows:
                where, line = f"{path}, line {line}", rows.line_num + 1
                if not header:
                    header = [name.strip() for name in row] if "".join(row).strip() else []
                    if header and self.config.text_field not in header:
                        raise self._no_column(where, header, delimiter)
                    checked = {name: header.index(name) for name in self._checked if name in header}
                elif len(row) == len(header):
                    self._check_fields({name: _cell(row[at]) for name, at in checked.items()}, where)
                    yield self.encoded(row[header.index(self.config.text_field)], where)
                elif "".join(row).strip():
                    raise UserError(
                        f"{where} has {len(row)} column(s), and the header has {len(header)}. "
                        f"Mend the row: a text that holds {delimiter!r} or a line break needs double quotes."
                    )
        except csv.Error as error:
            if "field limit" in str(error):
                raise self.too_large(f"{path}, line {line}") from None
            raise UserError(f"{path}, line {line} is not valid CSV: {error}. Mend its quotes.") from None

    def _no_column(self, where: str, header: list[str], delimiter: str) -> UserError:
        field, line = self.config.text_field, delimiter.join(header)
        if line.lower().startswith("sep="):
            return UserError(
                f"{where} names the delimiter, as Excel does. Remove that line, and set {self.key}.csv_delimiter."
            )
        for other, name in ((";", "semicolons"), ("\t", "tabs"), (",", "commas"), ("|", "bars")):
            if other != delimiter and other in line and (len(header) == 1 or field in line.split(other)):
                setting = "rename it to .tsv" if other == "\t" else f"set \"{self.key}.csv_delimiter='{other}'\""
                return UserError(
                    f"{where}: the delimiter of its header is {other!r}. To split it at {name}, {setting}."
                )
        return self.no_field(f"{where}, its header,", field, header)

    def encoded(self, value: object, where: str) -> bytes:
        if value is None:
            return b""
        if not isinstance(value, str):
            raise UserError(
                f"{where}: '{self.config.text_field}' holds {type(value).__name__}, not text. "
                f"Mend the row, or set {self.key}.text_field to a field of strings."
            )
        if len(value) > self.limit:
            raise self.too_large(where)
        try:
            text = b"" if value.isspace() else value.encode()
        except UnicodeEncodeError as error:
            half = ascii(value[error.start])
            raise UserError(f"{where} holds {half}, half of a surrogate pair. Mend or remove the row.") from None
        if len(text) > self.limit:
            raise self.too_large(where)
        return text

    def no_field(self, where: str, wanted: str, fields: Iterable[str]) -> UserError:
        names = list(fields)
        found = ", ".join(repr(name[:60]) for name in names[:30]) or "none"
        advice = f"Set {self.key}.text_field to the one that holds the documents."
        if alike := next((name for name in names if name.strip().lower() == wanted.lower()), None):
            advice = f"Case counts: set {self.key}.text_field={alike}."
        elif other := next((name for name in _KIND_OF_FIELD if name in names and name != wanted), None):
            kind = _KIND_OF_FIELD[other]
            setting = f"{'data' if self.key == 'data' else f'{self.key}.kind'}={kind}"
            if kind != self.config.kind and (wanted in _KIND_OF_FIELD or kind == "chat"):
                advice = f"To read '{other}', set {setting}."
        return UserError(f"{where} has no field '{wanted}'. Fields found: {found}. {advice}")

    def too_large(self, where: str) -> UserError:
        return UserError(
            f"{where} is one document of more than {self.key}.max_document_mb={self.config.max_document_mb:g}. "
            "Split it into several files or JSON Lines rows, or raise the limit if there is memory for it."
        )

    def _wrong_encoding(self, path: str) -> UserError:
        return UserError(
            f"{path} is not {self.config.encoding.upper()} text. Convert it, or set {self.key}.encoding "
            "to its encoding, such as cp1252 or utf-16."
        )


def _cell(text: str) -> object:
    """Read a number, a truth value or a list out of a CSV's cell. Anything else stays text."""
    try:
        return json.loads(text.lower())
    except (ValueError, RecursionError):
        return text


def _large_array(path: str) -> UserError:
    return UserError(
        f"{path} is one JSON value, too large to read at once. Convert it to JSON Lines, as with `jq -c '.[]'`."
    )


def _has_hole(path: str) -> UserError:
    return UserError(
        f"{path} has a run of zero bytes, as an unfinished download does. Fetch it again, or leave it out."
    )


def _parse_json(text: str, path: str, first_line: int) -> object:
    if len(text) > 2**24 and text.count("},") + text.count("],") + text.count("[[") > _MOST_JSON_PARTS:
        raise _large_array(path)
    try:
        return json.loads(text, strict=False)
    except json.JSONDecodeError as error:
        raise UserError(
            f"{path}, line {first_line + error.lineno - 1} is not valid JSON ({error.msg}: column {error.colno}). "
            "Mend or remove the line."
        ) from None
    except (ValueError, RecursionError) as error:  # Python's limits on digits and on nesting
        raise UserError(f"{path}, line {first_line} cannot be read ({error}). Mend or remove the line.") from None
