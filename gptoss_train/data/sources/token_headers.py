"""Recognizes what a binary file holds from its first bytes.

Any bytes at all can be read as raw token ids, so a header that is taken for ids, or a file of another kind, would be
trained on silently. The headers of NumPy, llm.c and Lit-GPT are read. Other well-known formats are recognized and
refused. Throughout, `head` is the start of the file, and `label` is its name for messages.
"""

import re
import struct
from dataclasses import dataclass
from typing import BinaryIO

import numpy as np

from gptoss_train.errors import UserError

NUMPY_MAGIC = b"\x93NUMPY"

# Megatron's codes for integer types, which Lit-GPT shares.
DTYPE_OF_MEGATRON_CODE = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}

_LLMC_HEADER = struct.Struct("<iii")  # magic, version, number of ids
_LLMC_HEADER_BYTES = 1024
_LLMC_DTYPES = {(20240520, 1): "<u2", (20240801, 7): "<u4"}
# llm.c's magic numbers are dates. Its files of weights and of evaluation questions have other dates in this range.
_LLMC_MAGIC_RANGE = range(20240000, 20250000)

_LITGPT_HEADER = struct.Struct("<7sQBQ")  # magic, version, type code, number of ids
_MODALITIES_HEADER = struct.Struct("<QI")  # bytes of ids, bytes of each id

# Each pattern matches the start of a file, and comes with the description of that file.
_ARCHIVE_SIGNATURES = {
    rb"PK\x03\x04|\x1f\x8b\x08|\x28\xb5\x2f\xfd": "an archive, or a file of torch.save",
}
_OTHER_SIGNATURES = {
    rb"\xfd7zXZ\x00|BZh\d1AY&SY|\x04\x22\x4d\x18|7z\xbc\xaf\x27\x1c|Rar!\x1a\x07|.{257}ustar": "an archive",
    rb"\x80\x02\x8a\x0al\xfc\x9cF": "a file of torch.save",
    rb".{4}\x00{4}\{\s*\"": "a safetensors file",
    rb"\x89HDF\r\n": "an HDF5 file",
    rb"PAR1\x15|ARROW1|\xff{4}": "a Parquet or Arrow table under another extension",
    rb"MMIDIDX|TNTIDX": "the index of a file of ids",
    rb"GGUF.\x00{3}": "a GGUF file",
    rb"SQLite format 3": "an SQLite database",
}
_PICKLE_START = re.compile(rb"\x80[\x02-\x05][\x95\]}c(]")
# Text has no control characters and no decoding errors, except that its last character may be cut.
_PLAIN_TEXT = re.compile(r"[^\x00-\x08\x0e-\x1f\ufffd]*.?", re.DOTALL)
# Fewer bytes than this may look like text or a mask by chance.
_MIN_BYTES_TO_JUDGE = 64


@dataclass(frozen=True)
class ArrayHeader:
    """What a file's header says of the values that follow it."""

    dtype: str
    header_bytes: int
    count: int
    is_padded: bool = False  # whether the writer fills the file up with separators


def read_token_header(head: bytes, label: str) -> ArrayHeader | None:
    """Parse the header of llm.c or of Lit-GPT's packed chunks. Returns None if the file has neither."""
    magic, version, count = unpack_header(_LLMC_HEADER, head)
    if (magic, version) in _LLMC_DTYPES:
        return ArrayHeader(_LLMC_DTYPES[magic, version], _LLMC_HEADER_BYTES, count)
    if magic in _LLMC_MAGIC_RANGE and not any(head[_LLMC_HEADER_BYTES // 2 : _LLMC_HEADER_BYTES]):
        raise UserError(f"{label} is a file of llm.c that does not hold text to train on. Leave it out.")

    magic, version, type_code, count = unpack_header(_LITGPT_HEADER, head)
    if magic != b"LITPKDS":
        return None
    if version != 1 or type_code not in DTYPE_OF_MEGATRON_CODE:
        raise UserError(f"{label} is not version 1 of Lit-GPT's packed chunks of integers. Write it again.")
    return ArrayHeader(
        dtype=DTYPE_OF_MEGATRON_CODE[type_code],
        header_bytes=_LITGPT_HEADER.size,
        count=count,
        is_padded=True,
    )


def unpack_header(layout: struct.Struct, head: bytes) -> tuple:
    """Unpack the start of a file. One that is too short is padded with zeros, and so fails the caller's checks."""
    return layout.unpack_from(head.ljust(layout.size, b"\0"))


def read_numpy_header(stream: BinaryIO, label: str, kinds: str = "iu") -> ArrayHeader:
    """Read the header of a .npy file that holds a flat array. `kinds` has NumPy's letters for the allowed types."""
    try:
        if np.lib.format.read_magic(stream) == (1, 0):
            shape, _, dtype = np.lib.format.read_array_header_1_0(stream)
        else:
            shape, _, dtype = np.lib.format.read_array_header_2_0(stream)
    except Exception as error:  # NumPy evaluates the header as a Python literal, which can raise many errors.
        raise UserError(f"{label} is truncated or damaged: {error}. Fetch it again.") from None

    long_dimensions = [size for size in shape if size != 1]
    if dtype.kind not in kinds or len(long_dimensions) > 1:
        raise UserError(
            f"{label} is an array of {dtype} with the shape {shape}. Save one flat array of integers, with a separator "
            "after each document, or a column input_ids with a document in each row."
        )
    return ArrayHeader(dtype.str, header_bytes=stream.tell(), count=int(np.prod(shape)))


def check_not_archive(head: bytes, label: str) -> None:
    """Refuse a zip, gzip or zstd file."""
    _check_signatures(head, label, _ARCHIVE_SIGNATURES)


def check_may_be_raw_ids(
    stream: BinaryIO,
    head: bytes,
    size: int,
    label: str,
    dtype: str | None,
) -> None:
    """Refuse a file without a header of token ids if it looks like something else, such as a pickle, a mask or text.

    Args:
        stream: The open file, of which a few bytes beyond the head are read.
        size: Its size in bytes.
        dtype: The user's setting. With uint8, text is a valid file of ids.
    """
    _check_signatures(head, label, _OTHER_SIGNATURES)
    stream.seek(max(0, size - 1))
    ends_as_pickle = stream.read(1) == b"."
    if ends_as_pickle and _PICKLE_START.match(head):
        raise _not_ids_error(label, "a pickle")

    if len(head) < _MODALITIES_HEADER.size:
        return
    if _starts_with_offset_table(stream, head, size):
        raise _not_ids_error(
            label, "a chunk of litdata or a shard of MosaicML's MDS, which has offsets beside its samples"
        )
    ids_bytes, id_width = _MODALITIES_HEADER.unpack_from(head)
    if ends_as_pickle and id_width in (1, 2, 4) and _MODALITIES_HEADER.size + ids_bytes < size:
        raise _not_ids_error(label, "a packed file of Modalities, which ends in a pickled index")

    if len(head) < _MIN_BYTES_TO_JUDGE:
        return
    if max(head) == 1:
        raise UserError(
            f"{label} holds only the bytes 0 and 1, as a loss mask does. Put it beside its ids and name it after them, "
            "as in train.bin and train_mask.bin, or leave it out."
        )
    if dtype != "uint8" and _PLAIN_TEXT.fullmatch(head.decode(errors="replace")):
        raise UserError(f"{label} holds text, not ids. Leave it out, or read it in a source of the kind files.")


def _starts_with_offset_table(stream: BinaryIO, head: bytes, size: int) -> bool:
    """Return whether a file begins with a count of samples and then their offsets, all as uint32."""
    samples, first_offset = struct.unpack_from("<II", head)
    table_end = 4 * (samples + 2)
    if samples == 0 or table_end > first_offset or table_end > size:
        return False
    stream.seek(table_end - 4)
    last_offset = int.from_bytes(stream.read(4), "little")
    if last_offset == size:
        return True

    # In a truncated file the last offset is not the size, but the offsets still rise from the end of the table.
    offsets_in_head = min(samples + 1, len(head) // 4 - 1)
    offsets = np.frombuffer(head, "<u4", count=offsets_in_head, offset=4).astype(np.int64)
    if first_offset != table_end or len(offsets) <= 8:
        return False
    return bool((np.diff(offsets) > 0).all())


def _check_signatures(head: bytes, label: str, signatures: dict[bytes, str]) -> None:
    """Refuse a file that begins with any of the signatures."""
    for pattern, description in signatures.items():
        if re.match(pattern, head, re.DOTALL):
            raise _not_ids_error(label, description)


def _not_ids_error(label: str, description: str) -> UserError:
    return UserError(f"{label} is {description}. Write its ids to a .npy file, or to a column input_ids of a table.")
