"""Files with a checksum for each block, so that every read is verified and no read needs the whole file.

The checksums of whole blocks are in a second file, NAME.sums. That of the last, partial block is in the `Checksum`,
which a JSON record keeps under the key "seals". A file can therefore grow while other jobs read its beginning under an
older `Checksum`.

    NAME        | block 0, 8 KiB | block 1, 8 KiB | tail |
    NAME.sums   | 8 bytes | 8 bytes |
    Checksum    size = the bytes up to the end of the tail, tail = the tail's digest
"""

import os
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple, Self

from xxhash import xxh3_64_digest

from gptoss_train.errors import UserError

BLOCK_BYTES = 2**13
_SUM_BYTES = 8  # The size of one block's checksum.
_CHUNK_BYTES = 2**22  # How much is read at a time on a pass over a whole file.


class Checksum(NamedTuple):
    """The valid size of a file in bytes, and the hex digest of its last, partial block."""

    size: int
    tail: str


EMPTY_CHECKSUM = Checksum(size=0, tail=xxh3_64_digest(b"").hex())


@dataclass(frozen=True)
class RepairHint:
    """What to do about a file that turns out to be damaged.

    Attributes:
        advice: The last sentence of the error.
        on_damage: It is called when damage is found, to make the next launch replace the file.
    """

    advice: str
    on_damage: Callable[[], object] = lambda: None


def sums_path_of(path: Path) -> Path:
    """Return the path of the file that holds the block checksums of `path`."""
    return path.with_name(f"{path.name}.sums")


def has_bytes(path: Path, size: int) -> bool:
    """Return whether a file exists and has at least `size` bytes."""
    try:
        return path.stat().st_size >= size
    except OSError:
        return False


@dataclass(frozen=True)
class ChecksummedFile:
    """An unopened handle to a file and its checksums.

    Attributes:
        path: The file with the data.
        sums_path: The file with the checksums of its whole blocks. For a user's file it lies in the cache.
        checksum: How much of the file is valid, and the checksum of its last, partial block.
        repair: What to do if a read fails its check.
        offset: The bytes of a header, which the checksums do not cover and reads skip.
    """

    path: Path
    sums_path: Path
    checksum: Checksum
    repair: RepairHint
    offset: int = 0

    @property
    def size(self) -> int:
        """The valid bytes, without the header."""
        return self.checksum.size

    def is_present(self) -> bool:
        """Return whether the file and its block checksums exist and are long enough. Neither is read."""
        sums_size = self.size // BLOCK_BYTES * _SUM_BYTES
        return has_bytes(self.path, self.offset + self.size) and has_bytes(self.sums_path, sums_size)

    def open(self) -> "FileReader":
        """Open the file for verified reads."""
        return _VerifyingReader(self)

    def chunks(self, size: int | None = None) -> Iterator[bytes]:
        """Yield the first `size` bytes, or all, in verified chunks of a few megabytes."""
        return self.open().chunks(self.size if size is None else size)

    def verify(self, size: int | None = None) -> int:
        """Check the first `size` bytes, or all, against their checksums. Returns the number of bytes."""
        return sum(len(chunk) for chunk in self.chunks(size))

    def damage_error(self, problem: str) -> UserError:
        """Arrange for the next launch to replace the file, and return the error that reports `problem`."""
        with suppress(OSError):
            self.repair.on_damage()
        return UserError(f"{self.path} {problem}. {self.repair.advice}")


class FileReader:
    """Reads byte ranges of a file from any thread. The file stays open until nothing refers to the reader.

    It is not memory-mapped: a page fault would read far more than one document, and an I/O error in a mapping kills the
    process with a signal where this class raises an exception.
    """

    def __init__(self, file: ChecksummedFile) -> None:
        self.file = file
        self._data_fd = self._open(file.path)

    def read(self, start: int, size: int) -> bytes:
        """Return exactly `size` bytes from byte `start` on.

        Raises:
            UserError: If the file cannot be read, is too short, or fails a check. The error says how to repair it.
        """
        try:
            data = os.pread(self._data_fd, size, start)
        except OSError as error:
            raise self._unreadable_error(self.file.path, error) from None
        if len(data) < size:
            raise self.file.damage_error("has been cut short")
        return data

    def chunks(self, size: int) -> Iterator[bytes]:
        """Yield the first `size` bytes in chunks of a few megabytes."""
        for start in range(0, size, _CHUNK_BYTES):
            yield self.read(start, min(_CHUNK_BYTES, size - start))

    def _open(self, path: Path) -> int:
        """Open a file descriptor that is closed when this reader is collected."""
        try:
            descriptor = os.open(path, os.O_RDONLY)
        except OSError as error:
            raise self._unreadable_error(path, error) from None
        weakref.finalize(self, os.close, descriptor)
        return descriptor

    def _unreadable_error(self, path: Path, error: OSError) -> UserError:
        return UserError(f"{path} cannot be read: {error.strerror}. If it is lost: {self.file.repair.advice}")


class _VerifyingReader(FileReader):
    """Widens each read to whole blocks, and checks those against their checksums."""

    def __init__(self, file: ChecksummedFile) -> None:
        super().__init__(file)
        self._sums_fd = self._open(file.sums_path)
        self._tail_sum = bytes.fromhex(file.checksum.tail)
        self._size = file.size
        self._offset = file.offset

    def read(self, start: int, size: int) -> bytes:
        first_block, skip = divmod(start, BLOCK_BYTES)
        aligned_start = start - skip
        end = skip + size

        # The end is rounded up to a block, except in the file's last block, which is partial.
        aligned_size = min(end + -end % BLOCK_BYTES, self._size - aligned_start)
        try:
            data = os.pread(self._data_fd, max(aligned_size, 0), self._offset + aligned_start)
            if len(data) < end:
                raise self.file.damage_error("has been cut short")
            expected = os.pread(self._sums_fd, aligned_size // BLOCK_BYTES * _SUM_BYTES, first_block * _SUM_BYTES)
        except OSError as error:
            raise self._unreadable_error(self.file.path, error) from None

        if aligned_size % BLOCK_BYTES:
            expected += self._tail_sum

        # Most documents lie within one block, so that case skips the loop over blocks.
        actual = xxh3_64_digest(data) if aligned_size <= BLOCK_BYTES else _block_sums(data)
        if actual != expected:
            raise self.file.damage_error(
                f"is damaged: it does not match its checksum near byte {self._offset + start:,}"
            )
        return data[skip:end]


class ChecksummingWriter:
    """Appends to a file and to its block checksums, after the bytes that `file.checksum` covers.

    It overwrites and never truncates, so it cannot harm a job that is reading.

    Args:
        file: The file. It is created if it is missing.
        checksums_only: Whether the data is taken to be in the file already, so that only the checksums are written.
    """

    def __init__(self, file: ChecksummedFile, checksums_only: bool = False) -> None:
        self._size = file.checksum.size
        whole_blocks, tail_size = divmod(self._size, BLOCK_BYTES)
        self._tail = b""
        if tail_size:
            self._tail = file.open().read(whole_blocks * BLOCK_BYTES, tail_size)

        self._sums_file = _open_for_writing(file.sums_path, whole_blocks * _SUM_BYTES)
        self._open_files = [self._sums_file]
        self._data_file: BinaryIO | None = None
        if not checksums_only:
            self._data_file = _open_for_writing(file.path, self._size)
            self._open_files.append(self._data_file)

    def write(self, data: Any) -> None:
        """Append `data`, which is bytes or a contiguous array."""
        if self._data_file is not None:
            self._data_file.write(data)
        unsummed = b"".join((self._tail, data))
        whole_bytes = len(unsummed) // BLOCK_BYTES * BLOCK_BYTES
        self._sums_file.write(_block_sums(memoryview(unsummed)[:whole_bytes]))
        self._size += len(unsummed) - len(self._tail)
        self._tail = unsummed[whole_bytes:]

    def commit(self) -> Checksum:
        """Flush everything to the disk, and return the checksum that covers it."""
        for file in self._open_files:
            file.flush()
            os.fsync(file.fileno())
        return Checksum(self._size, xxh3_64_digest(self._tail).hex())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for file in self._open_files:
            # Whatever matters has been committed, so a failure to flush the rest is harmless.
            with suppress(OSError):
                file.close()


def write_checksummed(path: Path, chunks: Iterable[Any], checksums_only: bool = False) -> Checksum:
    """Write `chunks` as a file with block checksums. With `checksums_only`, the file already has that content."""
    file = ChecksummedFile(path, sums_path_of(path), EMPTY_CHECKSUM, RepairHint(""))
    with ChecksummingWriter(file, checksums_only=checksums_only) as writer:
        for chunk in chunks:
            writer.write(chunk)
        return writer.commit()


def _block_sums(data: bytes | memoryview) -> bytes:
    """Return the checksums of consecutive blocks, joined."""
    view = memoryview(data)
    starts = range(0, len(view), BLOCK_BYTES)
    return b"".join([xxh3_64_digest(view[start : start + BLOCK_BYTES]) for start in starts])


def _open_for_writing(path: Path, offset: int) -> BinaryIO:
    """Open or create a file at byte `offset`, without truncating it."""
    path.touch()
    file = path.open("r+b")
    file.seek(offset)
    return file
