"""Binary files of ids: Megatron's, datatrove's, those with a header, and raw ones. They are read where they lie."""

import re
import struct
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np
from numpy.typing import NDArray

from gptoss_train.config.data import SourceConfig
from gptoss_train.data.sources.headers import (
    INDEX_TYPES,
    read_header,
    read_numpy_header,
    refuse_archive,
    refuse_other_content,
)
from gptoss_train.data.sources.input_file import LocalFile, opened, unreadable_file_error
from gptoss_train.data.sources.mask_files import Mask
from gptoss_train.errors import UserError

ARRAY_FORMATS = (".bin", ".npy", ".ds")
INDEX_CHUNK = 2**17  # entries that are read at once
_MEGATRON_HEADER = struct.Struct("<9sQBQQ")  # magic, version, type, sequences, documents plus one
_PROBE_BYTES = 2**16

Ends = Callable[[], Iterator[NDArray[np.int64]]]  # of the documents, in ids from the first, a chunk at a time


@dataclass(frozen=True)
class TokenArray:
    label: str  # its path or its URL
    path: str
    dtype: str
    offset: int  # the bytes before the first id
    count: int
    document_ends: Ends | None  # None where only separators tell them
    dtype_hint: str = ""  # for one who meets an id that cannot be
    has_known_size: bool = False  # whether its size is known to be the one that its writer gave it
    is_padded: bool = False  # whether its writer fills it up with separators
    first_id: int | None = None
    masks: tuple[Mask, ...] = ()  # those that leave out any token


def companion_names(name: str) -> tuple[str | None, str | None]:
    """Of the file that has the documents' ends, and of the one that has the type and number of the ids."""
    if name.lower().endswith(".bin"):
        return name[:-3] + ("IDX" if name.endswith("BIN") else "idx"), None
    return (f"{name}.index", f"{name}.metadata") if name.endswith(".ds") else (None, None)


def check_ids_in_vocabulary(ids: NDArray[np.integer], vocabulary: int, where: str, hint: str = "") -> None:
    if len(ids) and (ids.max() >= vocabulary or (ids.dtype.kind == "i" and ids.min() < 0)):
        bad = int(ids.max() if ids.max() >= vocabulary else ids.min())
        raise UserError(
            f"{where} has the id {bad}, outside the tokenizer's vocabulary of {vocabulary}. Name the tokenizer that "
            f"made it{hint}."
        )


def open_array(
    file: LocalFile,
    index: LocalFile | None,
    counts: LocalFile | None,
    *,
    label: str,
    key: str,
    config: SourceConfig,
    vocabulary: int,
) -> TokenArray:
    """Find the type and the place of a file's ids. `key` is that of the source's settings."""
    stated: str | None
    count: int | None
    ends: Ends | None
    dtype, header = config.dtype, None
    try:
        with opened(file) as stream:
            head = stream.read(_PROBE_BYTES)
            stream.seek(0)
            refuse_archive(head, label)
            if head.startswith(b"\x93NUMPY"):
                header = read_numpy_header(stream, label)
            elif not (index or counts or config.is_first_reader) and (header := read_header(head, label)) is None:
                refuse_other_content(stream, head, file.size, label, dtype)
        if header:
            stated, count, ends = header.dtype, header.count, None
        elif index and not file.name.endswith(".ds"):
            stated, count, ends = _megatron(index)
        else:
            stated, count, ends = _datatrove(index, counts)
    except OSError as error:
        raise unreadable_file_error(error.filename or label, error) from None
    offset, is_counted = header.size if header else 0, count is not None
    if stated and dtype and np.dtype(stated).itemsize != np.dtype(dtype).itemsize:
        raise UserError(
            f"{label} holds {np.dtype(stated).name} by its own account, and {key}.dtype={dtype}. Drop that setting, "
            "or give files of another type a source of their own."
        )
    if not stated and not dtype and count and file.size in (2 * count, 4 * count):  # a .ds file and its index
        dtype = f"uint{8 * file.size // count}"
    if not stated and not dtype:
        lost = f" If Megatron wrote it, {companion_names(label)[0]} is missing." * label.endswith(".bin")
        raise UserError(f"{label} does not tell the type of its ids. Set {key}.dtype, such as uint16 or uint32.{lost}")
    kind = np.dtype(stated) if stated else np.dtype(dtype).newbyteorder("<")
    hint = "" if stated else f", and check {key}.dtype={dtype}"
    if count is None:
        count, odd = divmod(file.size, kind.itemsize)
        if not file.size:
            raise UserError(f"{label} is empty. If it is truncated, fetch it again. Otherwise leave it out.")
        if odd:
            raise UserError(
                f"{label} has {file.size:,} bytes, which is no whole number of {kind.name} ids. If it is truncated, "
                f"fetch it again{hint}."
            )
    if file.size != (size := offset + count * kind.itemsize):
        fault = "is truncated" if file.size < size else "does not match its header or index"
        raise UserError(f"{label} {fault}: it has {file.size:,} bytes, not {size:,}. Fetch it again{hint}.")
    if not stated and (wider := _wider_type(head, kind, vocabulary)):
        raise UserError(
            f"{label} holds {wider} ids: read as {dtype}, every second would be padding. Set {key}.dtype={wider}."
        )
    first_id = int(np.frombuffer(head, kind, 1, offset)[0]) if len(head) >= offset + kind.itemsize else None
    is_padded = header is not None and header.is_padded
    return TokenArray(label, file.real, kind.str, offset, count, ends, hint, is_counted, is_padded, first_id)


def _wider_type(head: bytes, kind: np.dtype, vocabulary: int) -> str | None:
    """Ids that are read too narrow all look valid. Real ones, joined in pairs, do not."""
    for width in (width for width in (8, 4, 2) if width > kind.itemsize and len(head) >= 8 * width):
        joined = np.frombuffer(head, f"<u{width}", len(head) // width)
        if joined.max() < vocabulary and np.count_nonzero(joined) >= 4:
            return "int64" if width == 8 else f"uint{8 * width}"
    return None


def _megatron(index: LocalFile) -> tuple[str, int, Ends]:
    with opened(index) as stream:
        header = stream.read(_MEGATRON_HEADER.size)
    magic, version, code, sequences, edges = _MEGATRON_HEADER.unpack(header.ljust(_MEGATRON_HEADER.size, b"\0"))
    if (magic, version) != (b"MMIDIDX\0\0", 1):
        raise UserError(f"{index.name} is truncated, or is not version 1 of Megatron's index. Fetch or write it again.")
    if index.size < (size := _MEGATRON_HEADER.size + 12 * sequences + 8 * edges):
        raise UserError(f"{index.name} is truncated: it has {index.size:,} bytes, not {size:,}. Fetch it again.")
    if code not in INDEX_TYPES:
        raise UserError(f"{index.name} has the type code {code}, which is not one of Megatron's integers.")
    width = np.dtype(INDEX_TYPES[code]).itemsize
    lengths = partial(_entries, index, "<i4", _MEGATRON_HEADER.size)
    pointers = partial(_entries, index, "<i8", _MEGATRON_HEADER.size + 4 * sequences)
    firsts = partial(_entries, index, "<i8", _MEGATRON_HEADER.size + 12 * sequences)

    def ends() -> Iterator[NDArray[np.int64]]:
        done = position = 0  # sequences and ids
        for start in range(0, edges, INDEX_CHUNK):
            following = firsts(start, min(start + INDEX_CHUNK, edges))
            if (
                following[-1] > sequences
                or (np.diff(following, prepend=done) < 0).any()
                or (not start and following[0])
            ):
                raise _damaged(index)
            found = np.full(len(following), position)
            while done < following[-1]:
                sizes = lengths(done, stop := min(done + INDEX_CHUNK, int(following[-1])))
                reached = position + np.cumsum(sizes)
                if (sizes < 0).any() or (pointers(done, stop) != (reached - sizes) * width).any():
                    raise _damaged(index)
                within = (following > done) & (following <= stop)
                found[within] = reached[following[within] - done - 1]
                done, position = stop, int(reached[-1])
            yield found[not start :]
        if done != sequences:
            raise _damaged(index)

    last = (sequences - 1, sequences)
    return INDEX_TYPES[code], int(pointers(*last)[0] // width + lengths(*last)[0]) if sequences else 0, ends


def _datatrove(index: LocalFile | None, counts: LocalFile | None) -> tuple[str | None, int | None, Ends | None]:
    """A raw file has neither companion."""
    stated = count = None
    if counts:
        with opened(counts) as stream:
            if match := re.match(rb".*\|([24])\r?\n(\d+)", stream.read(_PROBE_BYTES)):
                stated, count = f"<u{int(match[1])}", int(match[2])
    if index is None:
        return stated, count, None
    opened(index).close()
    documents, odd = divmod(index.size, 8)
    last = int(_entries(index, "<i8", 0, documents - 1, documents)[0]) if documents else 0
    if odd or count not in (None, last):
        raise _damaged(index)

    def ends() -> Iterator[NDArray[np.int64]]:
        position = 0
        for start in range(0, documents, INDEX_CHUNK):
            found = _entries(index, "<i8", 0, start, min(start + INDEX_CHUNK, documents))
            if (np.diff(found, prepend=position) < 0).any() or found[-1] > last:
                raise _damaged(index)
            position = int(found[-1])
            yield found

    return stated, last, ends


def _entries(index: LocalFile, kind: str, offset: int, start: int, stop: int) -> NDArray[np.int64]:
    try:
        found = np.fromfile(index.name, kind, stop - start, offset=offset + start * np.dtype(kind).itemsize)
    except OSError as error:
        raise unreadable_file_error(index.name, error) from None
    if len(found) < stop - start:
        raise _damaged(index)
    return found.astype(np.int64)


def _damaged(index: LocalFile) -> UserError:
    return UserError(f"{index.name} is truncated or damaged: its documents do not lie end to end. Fetch it again.")
