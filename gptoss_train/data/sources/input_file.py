"""One input file, on this machine or in an object store."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

from gptoss_train.data.download_checks import HEAD_BYTES, check_head
from gptoss_train.errors import UserError
from gptoss_train.remote.filesystem import RemoteFile, RemotePath


@dataclass(frozen=True, slots=True)
class LocalFile:
    name: str  # its absolute path
    real: str  # the same without links
    size: int
    modified: int
    changed: int  # unlike `modified`, no program can set this time back

    @staticmethod
    def at(name: str, real: str | None = None) -> "LocalFile":
        try:
            status = os.stat(name)  # noqa: PTH116  (a source may have millions, and a Path takes longer than the call)
        except OSError as error:
            raise unreadable_file_error(name, error) from None
        return LocalFile(name, real or os.path.realpath(name), status.st_size, status.st_mtime_ns, status.st_ctime_ns)

    def open(self) -> BinaryIO:
        return Path(self.name).open("rb")


File = LocalFile | RemoteFile


def identity(file: File) -> list[str | int]:
    """Changes whenever the content may have."""
    if isinstance(file, RemoteFile):
        return [file.name, file.size, file.version]
    return [file.real, file.size, file.modified, file.changed]


def beside(file: File, name: str) -> File | None:
    """The file with that whole name, which is in the same folder."""
    if isinstance(file, RemoteFile):
        return RemotePath(name).file()
    return LocalFile.at(name) if Path(name).is_file() else None


def opened(file: File, may_be_html: bool = False) -> BinaryIO:
    """Unless it is only what a failed download left."""
    stream = file.open()
    try:
        check_head(file.name, stream.read(HEAD_BYTES), may_be_html)
        stream.seek(0)
    except BaseException:
        stream.close()
        raise
    return stream


def unreadable_file_error(name: str, error: Exception) -> UserError:
    cause = getattr(error, "strerror", None) or str(error).rstrip(".")
    return UserError(f"{name} cannot be read: {cause}. Replace it, or leave it out.")
