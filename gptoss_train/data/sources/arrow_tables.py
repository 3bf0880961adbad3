"""Reads some columns of a Parquet or Arrow file, in small batches and with bounded memory.

A few kilobytes of either format can decompress to many gigabytes, and pyarrow has no limit of its own. So the size that
a chunk will have once it is decompressed is first read from the file's metadata, and a file that would exhaust the
memory is refused. A *chunk* is a column chunk of Parquet, or a record batch of Arrow.
"""

import struct
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, BinaryIO, Protocol

from gptoss_train.data.sources.input_file import InputFile, open_checked, unreadable_file_error
from gptoss_train.errors import UserError

TABLE_FORMATS = (".parquet", ".arrow")
BATCH_ROWS = 64

# A chunk that decompresses to no more than this always passes `_check_growth`.
_SAFE_CHUNK_BYTES = 2**26
# A chunk that decompresses to more than this is refused if its compression ratio is absurd.
_MAX_CHUNK_BYTES = 2**28
# Thresholds for the compression ratio, which is under 10 for ordinary text.
_UNUSUAL_GROWTH = 50
_ABSURD_GROWTH = 500
# The bytes of one item of a list in Arrow.
_ITEM_BYTES = 8
# An estimate of the bytes of that item once its batch has been converted to Python or NumPy.
_CONVERTED_ITEM_BYTES = 32

_ARROW_FILE_MAGIC = b"ARROW1"
_ARROW_MAGIC_BYTES = 8  # with its padding

# The names of some columns, or a predicate on Arrow's fields.
ColumnFilter = Sequence[str] | Callable[[Any], bool]


class RowErrors(Protocol):
    """Builds errors whose advice names the settings of the source that is being read. `TextReader` implements it."""

    def missing_field_error(
        self,
        where: str,
        wanted: str,
        fields: Iterable[str],
    ) -> UserError:
        """Return the error for a table that lacks a column."""

    def too_large_error(self, where: str) -> UserError:
        """Return the error for a value that is too large."""


def read_table_batches(
    file: InputFile,
    one_of: Sequence[str],
    optional: ColumnFilter,
    max_value_bytes: int,
    errors: RowErrors,
) -> Iterator[Any]:
    """Yield a file's rows as Arrow record batches, with those of the wanted columns that it has.

    Args:
        one_of: The table must have at least one of these columns.
        optional: Further columns to read.
        max_value_bytes: The size of the largest value that may be read.
    """
    from pyarrow import ArrowException

    reader = _TableReader(file.name, one_of, optional, max_value_bytes, errors)
    try:
        with open_checked(file) as stream:
            if file.name.lower().endswith(".parquet"):
                yield from reader.read_parquet(stream)
            else:
                yield from reader.read_arrow(stream)
    except (ArrowException, OSError, ValueError, struct.error) as error:
        raise unreadable_file_error(file.name, error) from None


@dataclass(frozen=True)
class _TableReader:
    """The arguments of `read_table_batches`, and the reading of each format."""

    name: str
    one_of: Sequence[str]
    optional: ColumnFilter
    max_value_bytes: int
    errors: RowErrors

    def read_parquet(self, stream: BinaryIO) -> Iterator[Any]:
        """Read a Parquet file one row group at a time, in smaller batches where its rows may be very large."""
        from pyarrow.parquet import ParquetFile

        table = ParquetFile(stream, buffer_size=2**20, pre_buffer=False)
        columns = self._select_columns(table.schema_arrow)
        # Parquet stores a nested column as one chunk for each of its leaves.
        leaves = []
        for leaf, path in enumerate(table.reader.column_paths):
            if path[0] in columns:
                leaves.append(leaf)
        for index in range(table.num_row_groups):
            row_group = table.metadata.row_group(index)
            batch_rows = BATCH_ROWS
            for leaf in leaves:
                chunk = row_group.column(leaf)
                safe_rows = self._check_parquet_chunk(
                    chunk,
                    rows=row_group.num_rows,
                    is_main_column=chunk.path_in_schema.split(".")[0] == columns[0],
                    where=f"{self.name}, row group {index + 1}",
                )
                batch_rows = min(batch_rows, safe_rows)
            yield from table.iter_batches(
                batch_rows,
                [index],
                columns,
                use_threads=False,
            )

    def _check_parquet_chunk(
        self,
        chunk: Any,
        rows: int,
        is_main_column: bool,
        where: str,
    ) -> int:
        """Refuse a column chunk that is too large, and return how many of its rows can safely be read at once.

        Args:
            chunk: The metadata of one leaf column in one row group.
            rows: The number of rows in that group.
            is_main_column: Whether the chunk holds the documents themselves, and not a field beside them.
            where: The file and the row group, for messages.
        """
        compressed = chunk.total_compressed_size
        uncompressed = chunk.total_uncompressed_size
        items_bytes = _ITEM_BYTES * chunk.num_values
        safe_rows = BATCH_ROWS
        # Run-length encoding can hide a huge list of ids in a tiny chunk, so lists are also checked by their number of
        # items. Other columns are exempt, as a mask has no more items than the ids and always compresses that well.
        holds_lists = chunk.num_values > rows
        if holds_lists and is_main_column:
            self._check_growth(where, rows, compressed, items_bytes)
            safe_rows = max(1, _SAFE_CHUNK_BYTES * rows // (_CONVERTED_ITEM_BYTES * chunk.num_values))
        if items_bytes > 2 * self.max_value_bytes * rows:
            raise self.errors.too_large_error(f"A row of {where}")
        self._check_growth(where, rows, compressed, uncompressed)
        if uncompressed > max(_UNUSUAL_GROWTH * compressed, _SAFE_CHUNK_BYTES // BATCH_ROWS):
            return 1  # With dictionary encoding, every row may expand to the chunk's largest value.
        return safe_rows

    def read_arrow(self, stream: BinaryIO) -> Iterator[Any]:
        """Read Arrow's file format or its stream format, which `datasets` writes."""
        from pyarrow import ipc

        is_file_format = stream.read(_ARROW_MAGIC_BYTES).startswith(_ARROW_FILE_MAGIC)
        stream.seek(_ARROW_MAGIC_BYTES if is_file_format else 0)
        self._check_arrow_messages(ipc.MessageReader.open_stream(stream))

        stream.seek(0)
        if is_file_format:
            reader = ipc.open_file(stream)
            batches = map(reader.get_batch, range(reader.num_record_batches))
        else:
            reader = ipc.open_stream(stream)
            batches = reader
        columns = self._select_columns(reader.schema)
        for batch in batches:
            selected = batch.select(columns)
            selected.validate(full=True)  # Damaged offsets would crash the process.
            for start in range(0, len(batch), BATCH_ROWS):
                yield selected.slice(start, BATCH_ROWS)

        # Zeros read as the end of a stream, so the parser does not notice them.
        if not is_file_format and stream.read(1):
            raise ValueError("its rows end before the file does, as in an unfinished download")

    def _check_arrow_messages(self, messages: Iterable[Any]) -> None:
        """Refuse a compressed batch that is too large. A writer compresses all of a file's batches, or none."""
        for message in messages:
            if message.type not in ("record batch", "dictionary"):
                continue
            sizes = _read_decompressed_size(message)
            if sizes is None:
                return
            rows, uncompressed = sizes
            self._check_growth(self.name, rows, message.body.size, uncompressed)

    def _select_columns(self, schema: Any) -> list[str]:
        """Return the wanted columns that a table has, beginning with those in `one_of`."""
        names = schema.names
        if set(self.one_of).isdisjoint(names):
            raise self.errors.missing_field_error(self.name, self.one_of[0], names)
        optional = self.optional
        if callable(optional):
            optional = [field.name for field in schema if optional(field)]
        columns = [column for column in (*self.one_of, *optional) if column in names]
        for column in columns:
            if names.count(column) > 1:
                raise UserError(f"{self.name} has several columns called '{column}'. Keep one.")
        return columns

    def _check_growth(
        self,
        where: str,
        rows: int,
        compressed: int,
        uncompressed: int,
    ) -> None:
        """Refuse a chunk whose average row is too large, or which is too large to decompress at once.

        `compressed` is its size in the file and `uncompressed` its size in memory, both in bytes.
        """
        # Rows may average twice the largest value, which leaves room for their encoding.
        limit_for_rows = max(
            _SAFE_CHUNK_BYTES,
            _UNUSUAL_GROWTH * compressed,
            2 * self.max_value_bytes * rows,
        )
        if uncompressed > limit_for_rows:
            raise self.errors.too_large_error(f"A row of {where}")

        limit_at_once = max(
            _MAX_CHUNK_BYTES,
            _ABSURD_GROWTH * compressed,
            2 * self.max_value_bytes,
        )
        if uncompressed > limit_at_once:
            raise self.errors.too_large_error(
                f"{where} unpacks from {compressed:,} bytes to {uncompressed:,} at once, and so counts as if it"
            )


def _read_decompressed_size(message: Any) -> tuple[int, int] | None:
    """Return the rows of an Arrow message and its bytes once decompressed, or None if it is not compressed.

    pyarrow tells these only by decompressing. The numbers of the fields are those of Arrow's Message.fbs.
    """
    metadata = _Flatbuffer(message.metadata.to_pybytes())
    root = metadata.follow(0)
    batch = metadata.follow(metadata.field(root, 2))  # Message.header
    if message.type == "dictionary":
        batch = metadata.follow(metadata.field(batch, 1))  # DictionaryBatch.data
    if not metadata.field(batch, 3):  # RecordBatch.compression
        return None

    total_bytes = 0
    buffers = metadata.follow(metadata.field(batch, 2))  # RecordBatch.buffers, a vector of (offset, length)
    for index in range(metadata.read("I", buffers)):
        entry = buffers + 4 + 16 * index
        offset = metadata.read("q", entry)
        length = metadata.read("q", entry + 8)
        if length >= 8:
            # A buffer begins with its decompressed length, which is -1 if it is stored as it is.
            (decompressed,) = struct.unpack_from("<q", message.body, offset)
            total_bytes += max(decompressed, length)

    length_field = metadata.field(batch, 0)  # RecordBatch.length
    rows = metadata.read("q", length_field) if length_field else 0
    return rows, total_bytes


@dataclass(frozen=True)
class _Flatbuffer:
    """Just enough of the FlatBuffers format to find a table's fields. All positions are in bytes."""

    data: bytes

    def read(self, struct_code: str, position: int) -> int:
        """Read one little-endian integer."""
        return struct.unpack_from(f"<{struct_code}", self.data, position)[0]

    def follow(self, position: int) -> int:
        """Return the position that the offset at `position` points to."""
        return position + self.read("I", position)

    def field(self, table: int, number: int) -> int:
        """Return the position of a table's field, or 0 if the field is absent."""
        vtable = table - self.read("i", table)
        slot = 4 + 2 * number
        if slot >= self.read("H", vtable):
            return 0
        offset = self.read("H", vtable + slot)
        return table + offset if offset else 0
