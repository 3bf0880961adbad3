"""Some columns of a Parquet or Arrow file. What a compressed part unpacks to is judged before it is unpacked."""

import struct
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, BinaryIO, Protocol

from gptoss_train.data.sources.input_file import File, opened, unreadable_file_error
from gptoss_train.errors import UserError

TABLE_FORMATS = (".parquet", ".arrow")
BATCH_ROWS = 64
_HARMLESS_BYTES, _MOST_BYTES = 2**26, 2**28
_UNUSUAL_GROWTH, _ABSURD_GROWTH = 50, 500  # text grows less than 10 times as it is unpacked


class Refusals(Protocol):
    def no_field(self, where: str, wanted: str, fields: Iterable[str]) -> UserError: ...

    def too_large(self, where: str) -> UserError: ...


Further = Sequence[str] | Callable[[Any], bool]  # the names of columns, or a test of Arrow's fields


@dataclass(frozen=True)
class _Columns:
    one_of: Sequence[str]
    optional: Further


def table_batches(
    file: File, one_of: Sequence[str], optional: Further, limit: int, refusals: Refusals
) -> Iterator[Any]:
    """Arrow's record batches, with those of the columns that are there. `limit` is the bytes of the largest value."""
    from pyarrow import ArrowException

    try:
        with opened(file) as stream:
            read = _parquet if file.name.lower().endswith(".parquet") else _arrow
            yield from read(stream, file.name, _Columns(one_of, optional), limit, refusals)
    except (ArrowException, OSError, ValueError, struct.error) as error:
        raise unreadable_file_error(file.name, error) from None


def _parquet(stream: BinaryIO, name: str, columns: _Columns, limit: int, refusals: Refusals) -> Iterator[Any]:
    from pyarrow.parquet import ParquetFile

    table = ParquetFile(stream, buffer_size=2**20, pre_buffer=False)
    present = _present(name, columns, table.schema_arrow, refusals)
    leaves = [number for number, path in enumerate(table.reader.column_paths) if path[0] in present]
    for number in range(table.num_row_groups):
        group, rows = table.metadata.row_group(number), BATCH_ROWS
        for chunk in map(group.column, leaves):
            packed, unpacked = chunk.total_compressed_size, chunk.total_uncompressed_size
            where = f"{name}, row group {number + 1}"
            # Ids in a list may take no room until they are read. A mask has no more values, and always packs well.
            if chunk.num_values > group.num_rows and chunk.path_in_schema.split(".")[0] == present[0]:
                _check_growth(where, group.num_rows, packed, 8 * chunk.num_values, limit, refusals)
                rows = min(rows, max(1, _HARMLESS_BYTES * group.num_rows // (32 * chunk.num_values)))
            if 8 * chunk.num_values > 2 * limit * group.num_rows:
                raise refusals.too_large(f"A row of {where}")
            _check_growth(where, group.num_rows, packed, unpacked, limit, refusals)
            if unpacked > max(_UNUSUAL_GROWTH * packed, _HARMLESS_BYTES // BATCH_ROWS):
                rows = 1  # a dictionary may give its largest value to every row
        yield from table.iter_batches(rows, [number], present, use_threads=False)


def _arrow(stream: BinaryIO, name: str, columns: _Columns, limit: int, refusals: Refusals) -> Iterator[Any]:
    from pyarrow import ipc

    is_file = stream.read(8).startswith(b"ARROW1")
    stream.seek(8 * is_file)
    for message in ipc.MessageReader.open_stream(stream):
        if message.type in ("record batch", "dictionary"):
            if (sizes := _unpacked_sizes(message)) is None:
                break
            _check_growth(name, sizes[0], message.body.size, sizes[1], limit, refusals)
    stream.seek(0)
    reader = ipc.open_file(stream) if is_file else ipc.open_stream(stream)
    present = _present(name, columns, reader.schema, refusals)
    for batch in map(reader.get_batch, range(reader.num_record_batches)) if is_file else reader:
        (wanted := batch.select(present)).validate(full=True)  # damaged offsets would crash the process
        yield from (wanted.slice(start, BATCH_ROWS) for start in range(0, len(batch), BATCH_ROWS))
    if not is_file and stream.read(1):
        raise ValueError("its rows end before the file does, as in an unfinished download")


def _present(name: str, columns: _Columns, schema: Any, refusals: Refusals) -> list[str]:
    fields, optional = schema.names, columns.optional
    if callable(optional):
        optional = [field.name for field in schema if optional(field)]
    if not set(columns.one_of) & set(fields):
        raise refusals.no_field(name, columns.one_of[0], fields)
    present = [column for column in (*columns.one_of, *optional) if column in fields]
    if twice := [column for column in present if fields.count(column) > 1]:
        raise UserError(f"{name} has several columns called '{twice[0]}'. Keep one.")
    return present


def _check_growth(where: str, rows: int, packed: int, unpacked: int, limit: int, refusals: Refusals) -> None:
    if unpacked > max(_HARMLESS_BYTES, _UNUSUAL_GROWTH * packed, 2 * limit * rows):
        raise refusals.too_large(f"A row of {where}")
    if unpacked > max(_MOST_BYTES, _ABSURD_GROWTH * packed, 2 * limit):
        raise refusals.too_large(
            f"{where} unpacks from {packed:,} bytes to {unpacked:,} at once, and so counts as if it"
        )


def _unpacked_sizes(message: Any) -> tuple[int, int] | None:
    """The rows and the bytes of an Arrow message, or None if it is not compressed. pyarrow tells only by unpacking."""
    header = message.metadata.to_pybytes()  # a flatbuffer, as Arrow's Message.fbs defines it

    def number(kind: str, at: int, data: Any = header) -> int:
        return struct.unpack_from(f"<{kind}", data, at)[0]

    def field(table: int, index: int) -> int:
        slots = table - number("i", table)
        offset = number("H", slots + 4 + 2 * index) if 4 + 2 * index < number("H", slots) else 0
        return offset and table + offset

    def follow(at: int) -> int:
        return at + number("I", at)

    batch = follow(field(follow(0), 2))
    batch = follow(field(batch, 1)) if message.type == "dictionary" else batch
    if not field(batch, 3):
        return None
    buffers = follow(field(batch, 2))
    spans = (struct.unpack_from("<qq", header, buffers + 4 + 16 * each) for each in range(number("I", buffers)))
    unpacked = sum(max(number("q", start, message.body), size) for start, size in spans if size >= 8)
    return field(batch, 0) and number("q", field(batch, 0)), unpacked
