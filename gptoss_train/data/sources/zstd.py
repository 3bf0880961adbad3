"""Reading .zst files. The library's own reader ends silently where a download was cut short."""

import io
from collections.abc import Iterator
from typing import Any, BinaryIO

import zstandard

READ_BYTES = 2**10  # small, as it may unpack to 32,768 times as much
LARGEST_WINDOW = 2**31  # what `zstd --long=31` writes


class ZstdFile(io.RawIOBase):
    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self._chunks = self._unpack()
        self._unread = memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        self._unread = self._unread or memoryview(next(filter(None, self._chunks), b""))
        count = min(len(buffer), len(self._unread))
        buffer[:count], self._unread = self._unread[:count], self._unread[count:]
        return count

    def close(self) -> None:
        self._file.close()
        super().close()

    def _unpack(self) -> Iterator[bytes]:
        decompressor = zstandard.ZstdDecompressor(max_window_size=LARGEST_WINDOW)
        packed = self._file.read(READ_BYTES)
        while packed:
            frame = decompressor.decompressobj()
            yield frame.decompress(packed)
            while not frame.eof:
                if not (packed := self._file.read(READ_BYTES)):
                    raise EOFError("the file ends before its compressed data does")
                yield frame.decompress(packed)
            packed = frame.unused_data or self._file.read(READ_BYTES)
