"""Files with a checksum for each block, so that every read is checked and no read needs the whole file.

The checksums of whole blocks are in a second file. That of the last, partial block is in the `Seal`, which a record
keeps. A file can therefore grow while other jobs read its beginning under an older seal.
"""

import os
import weakref
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple, Self

from xxhash import xxh3_64_digest

from gptoss_train.errors import UserError

BLOCK, _SUM = 2**13, 8
_CHUNK_BYTES = 2**22


class Seal(NamedTuple):
    size: int
    tail: str


def sums_of(path: Path) -> Path:
    return path.with_name(f"{path.name}.sums")


def has_bytes(path: Path | str, size: int) -> bool:
    with suppress(OSError):
        return Path(path).stat().st_size >= size
    return False


@dataclass(frozen=True)
class Remedy:
    advice: str
    arrange: Callable[[], object] = lambda: None  # makes the next launch replace what is damaged


@dataclass(frozen=True)
class SealedFile:
    path: Path
    sums: Path
    seal: Seal | None  # None in format 1, which is read unchecked
    remedy: Remedy
    offset: int = 0  # the bytes before those that count

    def is_there(self, size: int) -> bool:
        if self.seal is None:
            return has_bytes(self.path, size)
        return has_bytes(self.path, self.offset + self.seal.size) and has_bytes(
            self.sums, self.seal.size // BLOCK * _SUM
        )

    def chunks(self, size: int) -> Iterator[bytes]:
        """Its first `size` bytes."""
        file = CheckedFile(self)
        return (file.read(start, min(_CHUNK_BYTES, size - start)) for start in range(0, size, _CHUNK_BYTES))

    def damaged(self, fault: str) -> UserError:
        with suppress(OSError):
            self.remedy.arrange()
        return UserError(f"{self.path} {fault}. {self.remedy.advice}")


class CheckedFile:
    """Open until no thread refers to it. Not mapped: a page fault fetches too much, and a failed one is a signal."""

    def __init__(self, file: SealedFile) -> None:
        self._file, self._seal, self._offset = file, file.seal, file.offset
        self._data = self._open(file.path)
        self._sums = self._open(file.sums) if file.seal else -1
        self._tail = bytes.fromhex(file.seal.tail) if file.seal else b""

    def read(self, start: int, size: int) -> bytes:
        try:
            if self._seal is None:
                return self._whole(os.pread(self._data, size, start), size)
            first, skipped = divmod(start, BLOCK)
            span = min(-(-(skipped + size) // BLOCK) * BLOCK, self._seal.size - first * BLOCK)
            data = self._whole(os.pread(self._data, max(span, 0), self._offset + first * BLOCK), skipped + size)
            sums = os.pread(self._sums, span // BLOCK * _SUM, first * _SUM)
        except OSError as error:
            raise self._unreadable(self._file.path, error) from None
        if (xxh3_64_digest(data) if span <= BLOCK else _sums(data)) != (sums + self._tail if span % BLOCK else sums):
            raise self._file.damaged(f"is damaged: it does not match its checksum near byte {self._offset + start:,}")
        return data[skipped : skipped + size]

    def _whole(self, data: bytes, size: int) -> bytes:
        if len(data) < size:
            raise self._file.damaged("has been cut short")
        return data

    def _open(self, path: Path) -> int:
        try:
            descriptor = os.open(path, os.O_RDONLY)
        except OSError as error:
            raise self._unreadable(path, error) from None
        weakref.finalize(self, os.close, descriptor)
        return descriptor

    def _unreadable(self, path: Path, error: OSError) -> UserError:
        return UserError(f"{path} cannot be read: {error.strerror}. If it is lost: {self._file.remedy.advice}")


class SealingWriter:
    """Goes on after `file.seal`. It overwrites and never truncates, so it cannot harm a job that is reading."""

    def __init__(self, file: SealedFile, only_sums: bool = False) -> None:
        self._size = file.seal.size if file.seal else 0
        blocks, partial = divmod(self._size, BLOCK)
        self._tail = CheckedFile(file).read(blocks * BLOCK, partial) if partial else b""
        self._sums = _open_at(file.sums, blocks * _SUM)
        self._data = [] if only_sums else [_open_at(file.path, self._size)]

    def write(self, data: Any) -> None:
        """`data` is bytes, or an array that lies in one piece."""
        for file in self._data:
            file.write(data)
        joined = b"".join((self._tail, data))
        whole = len(joined) // BLOCK * BLOCK
        self._sums.write(_sums(memoryview(joined)[:whole]))
        self._size, self._tail = self._size + len(joined) - len(self._tail), joined[whole:]

    def commit(self) -> Seal:
        for file in (self._sums, *self._data):
            file.flush()
            os.fsync(file.fileno())
        return Seal(self._size, xxh3_64_digest(self._tail).hex())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for file in (self._sums, *self._data):
            with suppress(OSError):  # what counts has been committed
                file.close()


def write_sealed(path: Path, chunks: Iterator[Any], only_sums: bool = False) -> Seal:
    with SealingWriter(SealedFile(path, sums_of(path), None, Remedy("")), only_sums) as writer:
        for chunk in chunks:
            writer.write(chunk)
        return writer.commit()


def _sums(data: bytes | memoryview) -> bytes:
    view = memoryview(data)
    return b"".join([xxh3_64_digest(view[start : start + BLOCK]) for start in range(0, len(view), BLOCK)])


def _open_at(path: Path, offset: int) -> BinaryIO:
    path.touch()
    file = path.open("r+b")
    file.seek(offset)
    return file
