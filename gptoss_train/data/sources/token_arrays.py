"""Opens binary files of token ids: Megatron's, datatrove's, those with a header, and raw ones.

Such a file may hold terabytes, so it is never copied or loaded. Opening it works out the type of its ids, where they
begin and where its documents end, from its header, its index or the user's settings, and checks that against its size.

| Writer         | Files                             | The type is in     | Documents end at |
| -------------- | --------------------------------- | ------------------ | ---------------- |
| Megatron       | X.bin, X.idx                      | the index          | the index        |
| datatrove      | X.ds, X.ds.index, X.ds.metadata   | the metadata       | the index        |
| NumPy          | X.npy                             | the header         | separators       |
| llm.c, Lit-GPT | X.bin                             | the header         | separators       |
| any other      | X.bin                             | the setting dtype  | separators       |
"""

import re
import struct
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np
from numpy.typing import NDArray

from gptoss_train.config.data import SourceConfig
from gptoss_train.data.sources.input_file import LocalFile, open_checked, unreadable_file_error
from gptoss_train.data.sources.mask_files import MaskFile
from gptoss_train.data.sources.token_headers import (
    DTYPE_OF_MEGATRON_CODE,
    NUMPY_MAGIC,
    ArrayHeader,
    check_may_be_raw_ids,
    check_not_archive,
    read_numpy_header,
    read_token_header,
    unpack_header,
)
from gptoss_train.errors import UserError

ARRAY_FORMATS = (".bin", ".npy", ".ds")

# How many entries of an index are read at once.
INDEX_CHUNK = 2**17
# How much of a file's start is read to recognize it.
_HEAD_BYTES = 2**16

# Yields where each document ends, counted in ids from the file's first, a chunk at a time.
DocumentEndsFn = Callable[[], Iterator[NDArray[np.int64]]]


@dataclass(frozen=True)
class TokenArray:
    """The layout of a binary file of token ids: all that is needed to read them.

    Attributes:
        label: Its path or its URL, for messages.
        path: The local file.
        dtype: The type of its ids, as NumPy writes it.
        offset: The bytes before the first id.
        count: The number of ids.
        document_ends: Reads its index. It is None where only separator tokens tell the documents apart.
        dtype_hint: Text for error messages, such as ", and check data.dtype=uint16". It is empty if the file itself
            declares its type.
        has_known_size: Whether its size is known to be complete, which rules out a truncated file.
        is_padded: Whether its writer pads it to a fixed size with separators.
        first_id: Its first id, if it has any.
        masks: Its loss mask files, without any that mask no token.
    """

    label: str
    path: str
    dtype: str
    offset: int
    count: int
    document_ends: DocumentEndsFn | None
    dtype_hint: str = ""
    has_known_size: bool = False
    is_padded: bool = False
    first_id: int | None = None
    masks: tuple[MaskFile, ...] = ()


@dataclass(frozen=True)
class _DeclaredLayout:
    """What a file's header, index or metadata say of its ids. A raw file declares nothing."""

    dtype: str | None = None
    count: int | None = None
    document_ends: DocumentEndsFn | None = None
    offset: int = 0
    is_padded: bool = False


def index_name(name: str) -> str | None:
    """Return the name of the index that says where a file's documents end, if its format has one."""
    if name.lower().endswith(".bin"):
        return name[:-3] + ("IDX" if name.endswith("BIN") else "idx")
    return f"{name}.index" if name.endswith(".ds") else None


def indexed_file_name(name: str) -> str | None:
    """Return the name of the file of ids that an index belongs to, or None if the name is not that of an index."""
    if name.lower().endswith(".idx"):
        return name[:-3] + ("BIN" if name.endswith("IDX") else "bin")
    return name.removesuffix(".index") if name.endswith(".ds.index") else None


def metadata_name(name: str) -> str | None:
    """Return the name of the file in which datatrove gives the type and the number of a file's ids."""
    return f"{name}.metadata" if name.endswith(".ds") else None


def check_ids_in_vocabulary(
    ids: NDArray[np.integer],
    vocabulary: int,
    where: str,
    hint: str = "",
) -> None:
    """Refuse an id that the tokenizer lacks, which shows that another tokenizer made the ids or their type is wrong.

    Args:
        vocabulary: The size of the tokenizer's vocabulary.
        where: The file or the row that the ids come from.
        hint: The file's `TokenArray.dtype_hint`.
    """
    if len(ids) == 0:
        return
    if ids.max() >= vocabulary:
        bad_id = ids.max()
    elif ids.dtype.kind == "i" and ids.min() < 0:
        bad_id = ids.min()
    else:
        return
    raise UserError(
        f"{where} has the id {int(bad_id)}, outside the tokenizer's vocabulary of {vocabulary}. Name the tokenizer "
        f"that made it{hint}."
    )


def open_token_array(
    file: LocalFile,
    index: LocalFile | None,
    metadata: LocalFile | None,
    *,
    label: str,
    key: str,
    config: SourceConfig,
    vocabulary: int,
) -> TokenArray:
    """Find the type and the place of a file's ids, and refuse a file that does not match them.

    Args:
        index: Megatron's .idx or datatrove's .ds.index, if the file has one.
        metadata: datatrove's .ds.metadata, if the file has one.
        label: The file's name for messages.
        key: The key of the source's settings.
        vocabulary: The size of the tokenizer's vocabulary.
    """
    try:
        # A file with an index or metadata is known to hold ids. With reader_version 1, every file is assumed to.
        is_known = bool(index or metadata or config.is_first_reader)
        head, header = _read_head(file, label, config.dtype, is_known)
        declared = _read_declared_layout(file, header, index, metadata)
    except OSError as error:
        raise unreadable_file_error(error.filename or label, error) from None

    if declared.dtype:
        _check_dtype_setting(declared.dtype, config.dtype, label, key)
        dtype = np.dtype(declared.dtype)
        dtype_hint = ""
        count = _check_size(file, declared, dtype, label, dtype_hint)
    else:
        dtype_name = config.dtype or _infer_dtype(file, declared, label, key)
        dtype = np.dtype(dtype_name).newbyteorder("<")
        dtype_hint = f", and check {key}.dtype={dtype_name}"
        count = _check_size(file, declared, dtype, label, dtype_hint)
        wider = _find_wider_dtype(head, dtype, vocabulary)
        if wider:
            raise UserError(
                f"{label} holds {wider} ids: read as {dtype_name}, every second would be padding. "
                f"Set {key}.dtype={wider}."
            )

    first_id = None
    if len(head) >= declared.offset + dtype.itemsize:
        first_id = int(np.frombuffer(head, dtype, count=1, offset=declared.offset)[0])
    return TokenArray(
        label=label,
        path=file.real_path,
        dtype=dtype.str,
        offset=declared.offset,
        count=count,
        document_ends=declared.document_ends,
        dtype_hint=dtype_hint,
        has_known_size=declared.count is not None,
        is_padded=declared.is_padded,
        first_id=first_id,
    )


def _read_head(
    file: LocalFile,
    label: str,
    dtype: str | None,
    is_known: bool,
) -> tuple[bytes, ArrayHeader | None]:
    """Return the start of a file, and its header if it has one. Refuses a file that holds something other than ids.

    Args:
        dtype: The user's setting, if there is one.
        is_known: Whether the file is already known to hold ids. Then only NumPy's header is looked for.
    """
    with open_checked(file) as stream:
        head = stream.read(_HEAD_BYTES)
        stream.seek(0)
        check_not_archive(head, label)
        if head.startswith(NUMPY_MAGIC):
            return head, read_numpy_header(stream, label)
        if is_known:
            return head, None
        header = read_token_header(head, label)
        if header is None:
            check_may_be_raw_ids(stream, head, file.size, label, dtype)
        return head, header


def _read_declared_layout(
    file: LocalFile,
    header: ArrayHeader | None,
    index: LocalFile | None,
    metadata: LocalFile | None,
) -> _DeclaredLayout:
    """Take the layout from the header if there is one, and else from Megatron's or datatrove's index and metadata."""
    if header:
        return _DeclaredLayout(
            dtype=header.dtype,
            count=header.count,
            offset=header.header_bytes,
            is_padded=header.is_padded,
        )
    if index and not file.name.endswith(".ds"):
        megatron = _MegatronIndex(index)
        return _DeclaredLayout(
            dtype=megatron.dtype,
            count=megatron.count_ids(),
            document_ends=megatron.document_ends,
        )
    if index or metadata:
        return _read_datatrove_layout(index, metadata)
    return _DeclaredLayout()


def _check_dtype_setting(
    declared: str,
    setting: str | None,
    label: str,
    key: str,
) -> None:
    """Refuse a setting `dtype` of another width than the file declares."""
    if setting and np.dtype(declared).itemsize != np.dtype(setting).itemsize:
        raise UserError(
            f"{label} holds {np.dtype(declared).name} by its own account, and {key}.dtype={setting}. Drop that "
            "setting, or give files of another type a source of their own."
        )


def _infer_dtype(
    file: LocalFile,
    declared: _DeclaredLayout,
    label: str,
    key: str,
) -> str:
    """Work out a type that neither the file nor the user gives. That is possible for a .ds file with its index."""
    count = declared.count
    if count and file.size in (2 * count, 4 * count):
        return f"uint{8 * file.size // count}"
    message = f"{label} does not tell the type of its ids. Set {key}.dtype, such as uint16 or uint32."
    if label.endswith(".bin"):
        message += f" If Megatron wrote it, {index_name(label)} is missing."
    raise UserError(message)


def _check_size(
    file: LocalFile,
    declared: _DeclaredLayout,
    dtype: np.dtype,
    label: str,
    dtype_hint: str,
) -> int:
    """Refuse a file whose size does not fit its ids, and return their number.

    A file that declares its number of ids must have exactly their size. Any other must hold a whole number of ids.
    """
    if declared.count is not None:
        expected = declared.offset + declared.count * dtype.itemsize
        if file.size != expected:
            problem = "is truncated" if file.size < expected else "does not match its header or index"
            raise UserError(
                f"{label} {problem}: it has {file.size:,} bytes, not {expected:,}. Fetch it again{dtype_hint}."
            )
        return declared.count

    if file.size == 0:
        raise UserError(f"{label} is empty. If it is truncated, fetch it again. Otherwise leave it out.")
    if file.size % dtype.itemsize:
        raise UserError(
            f"{label} has {file.size:,} bytes, which is no whole number of {dtype.name} ids. If it is truncated, "
            f"fetch it again{dtype_hint}."
        )
    return file.size // dtype.itemsize


def _find_wider_dtype(head: bytes, dtype: np.dtype, vocabulary: int) -> str | None:
    """Return the file's real type if it is wider than `dtype`, or else None.

    Ids that are read with too narrow a type all look valid, so no later check would notice. With too wide a type, they
    fall outside the vocabulary. So a wider type under which all ids are valid is the real one.

    For example, the uint32 ids [7, 9] read as uint16 give [7, 0, 9, 0], which are all in the vocabulary. The uint16
    ids [7, 9] read as uint32 give [589831], which is not.
    """
    for width, name in ((8, "int64"), (4, "uint32"), (2, "uint16")):
        if width <= dtype.itemsize or len(head) < 8 * width:
            continue
        ids = np.frombuffer(head, f"<u{width}", count=len(head) // width)
        if ids.max() < vocabulary and np.count_nonzero(ids) >= 4:
            return name
    return None


class _MegatronIndex:
    """Megatron's .idx file, in which a document is a run of *sequences*, such as sentences.

    After the header come three arrays:

        lengths      each sequence's length in ids
        pointers     each sequence's offset in the .bin file, in bytes
        boundaries   the number of each document's first sequence, and finally the number of all sequences
    """

    _HEADER = struct.Struct("<9sQBQQ")  # magic, version, type code, sequences, documents plus one

    def __init__(self, file: LocalFile) -> None:
        """Read and check the header. The arrays are read only when they are needed."""
        with open_checked(file) as stream:
            head = stream.read(self._HEADER.size)
        magic, version, type_code, num_sequences, num_boundaries = unpack_header(self._HEADER, head)
        if magic != b"MMIDIDX\0\0" or version != 1:
            raise UserError(
                f"{file.name} is truncated, or is not version 1 of Megatron's index. Fetch or write it again."
            )

        lengths_offset = self._HEADER.size
        pointers_offset = lengths_offset + 4 * num_sequences
        boundaries_offset = pointers_offset + 8 * num_sequences
        expected_size = boundaries_offset + 8 * num_boundaries
        if file.size < expected_size:
            raise UserError(
                f"{file.name} is truncated: it has {file.size:,} bytes, not {expected_size:,}. Fetch it again."
            )
        if type_code not in DTYPE_OF_MEGATRON_CODE:
            raise UserError(f"{file.name} has the type code {type_code}, which is not one of Megatron's integers.")

        self.dtype = DTYPE_OF_MEGATRON_CODE[type_code]
        self._file = file
        self._id_bytes = np.dtype(self.dtype).itemsize
        self._num_sequences = num_sequences
        self._num_boundaries = num_boundaries
        # Each of these functions takes a start and a stop, and returns that slice of its array.
        self._read_lengths = partial(_read_index_entries, file, "<i4", lengths_offset)
        self._read_pointers = partial(_read_index_entries, file, "<i8", pointers_offset)
        self._read_boundaries = partial(_read_index_entries, file, "<i8", boundaries_offset)

    def count_ids(self) -> int:
        """Return the number of ids in the .bin file, which is where the last sequence ends."""
        count = self._num_sequences
        if count == 0:
            return 0
        last_start = self._read_pointers(count - 1, count)[0] // self._id_bytes
        last_length = self._read_lengths(count - 1, count)[0]
        return int(last_start + last_length)

    def document_ends(self) -> Iterator[NDArray[np.int64]]:
        """Yield where each document ends, a chunk at a time, and refuse an index whose entries do not add up."""
        sequences_done = 0
        ids_done = 0
        for start in range(0, self._num_boundaries, INDEX_CHUNK):
            is_first_chunk = start == 0
            boundaries = self._read_boundaries(start, min(start + INDEX_CHUNK, self._num_boundaries))
            is_sorted = (np.diff(boundaries, prepend=sequences_done) >= 0).all()
            is_in_range = boundaries[-1] <= self._num_sequences
            begins_late = is_first_chunk and boundaries[0] != 0
            if not is_sorted or not is_in_range or begins_late:
                raise _damaged_index_error(self._file)

            # Convert the boundaries from sequences to ids. They may span more sequences than fit into one chunk.
            ends = np.full(len(boundaries), ids_done)
            while sequences_done < boundaries[-1]:
                stop = min(sequences_done + INDEX_CHUNK, int(boundaries[-1]))
                sequence_ends = self._read_sequence_ends(sequences_done, stop, ids_done)
                is_covered = (boundaries > sequences_done) & (boundaries <= stop)
                ends[is_covered] = sequence_ends[boundaries[is_covered] - sequences_done - 1]
                sequences_done = stop
                ids_done = int(sequence_ends[-1])
            # The very first boundary is where the first document begins.
            yield ends[1:] if is_first_chunk else ends

        if sequences_done != self._num_sequences:
            raise _damaged_index_error(self._file)

    def _read_sequence_ends(
        self,
        start: int,
        stop: int,
        first_position: int,
    ) -> NDArray[np.int64]:
        """Return where the sequences in range(start, stop) end, counted in ids.

        It also checks that they lie end to end, beginning at `first_position` in the .bin file.
        """
        lengths = self._read_lengths(start, stop)
        ends = first_position + np.cumsum(lengths)
        expected_pointers = (ends - lengths) * self._id_bytes
        if (lengths < 0).any():
            raise _damaged_index_error(self._file)
        if (self._read_pointers(start, stop) != expected_pointers).any():
            raise _damaged_index_error(self._file)
        return ends


def _read_datatrove_layout(
    index: LocalFile | None,
    metadata: LocalFile | None,
) -> _DeclaredLayout:
    """Read datatrove's index, which has an int64 for each document's end, and its metadata. Either may be missing."""
    dtype = None
    count = None
    if metadata:
        with open_checked(metadata) as stream:
            # The first line is `tokenizer|bytes per id`, and the second is the number of ids.
            match = re.match(rb".*\|([24])\r?\n(\d+)", stream.read(_HEAD_BYTES))
        if match:
            dtype = f"<u{int(match[1])}"
            count = int(match[2])
    if index is None:
        return _DeclaredLayout(dtype, count)

    open_checked(index).close()  # This refuses the placeholder of a failed download.
    num_documents, extra_bytes = divmod(index.size, 8)
    last_end = 0
    if num_documents:
        last_entry = _read_index_entries(index, "<i8", offset=0, start=num_documents - 1, stop=num_documents)
        last_end = int(last_entry[0])
    if extra_bytes or count not in (None, last_end):
        raise _damaged_index_error(index)
    return _DeclaredLayout(
        dtype=dtype,
        count=last_end,
        document_ends=partial(_read_datatrove_ends, index, num_documents, last_end),
    )


def _read_datatrove_ends(
    index: LocalFile,
    num_documents: int,
    last_end: int,
) -> Iterator[NDArray[np.int64]]:
    """Yield the entries of datatrove's index in chunks, and check that they are sorted and at most `last_end`."""
    previous_end = 0
    for start in range(0, num_documents, INDEX_CHUNK):
        ends = _read_index_entries(
            index=index,
            dtype="<i8",
            offset=0,
            start=start,
            stop=min(start + INDEX_CHUNK, num_documents),
        )
        if (np.diff(ends, prepend=previous_end) < 0).any() or ends[-1] > last_end:
            raise _damaged_index_error(index)
        previous_end = int(ends[-1])
        yield ends


def _read_index_entries(
    index: LocalFile,
    dtype: str,
    offset: int,
    start: int,
    stop: int,
) -> NDArray[np.int64]:
    """Read the entries [start:stop] of the array at byte `offset` of an index, and refuse a truncated index."""
    try:
        entries = np.fromfile(
            index.name,
            dtype,
            stop - start,
            offset=offset + start * np.dtype(dtype).itemsize,
        )
    except OSError as error:
        raise unreadable_file_error(index.name, error) from None
    if len(entries) < stop - start:
        raise _damaged_index_error(index)
    return entries.astype(np.int64)


def _damaged_index_error(index: LocalFile) -> UserError:
    return UserError(f"{index.name} is truncated or damaged: its documents do not lie end to end. Fetch it again.")
