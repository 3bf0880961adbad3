"""Local copies of remote files.

A hidden file beside each copy says which version of the remote file it is, so a current copy is not fetched again. A
download goes into a hidden partial file, so one that is interrupted goes on from where it stopped.
"""

import hashlib
import os
import re
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from threading import Event

from gptoss_train.errors import UserError
from gptoss_train.files import check_free_space, file_lock, fsync_path, write_atomically
from gptoss_train.remote.filesystem import MAX_PARALLEL_FILES, RemoteFile

# The folder of the copies, within a cache.
FETCHED_DIR = "fetched"

_CHUNK_BYTES = 2**25
_FREE_SPACE_ADVICE = (
    "Free some space, or choose another folder: data.cache_dir, or XDG_CACHE_HOME for a command without it."
)


def user_cache() -> Path:
    """Return the cache folder of the commands that have no `data.cache_dir`."""
    root = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    return Path(root).expanduser() / "gptoss_train"


def local_copy_path(url: str, cache: Path) -> Path:
    """Return where the copy of a URL belongs. The cache mirrors the remote folder structure."""
    path = cache / FETCHED_DIR
    for part in re.split(r"::|://|/", url):
        if part in (".", ".."):  # These would lead out of the cache.
            path /= part.replace(".", "_")
        elif part:
            path /= part
    return path


def _report_nothing(text: str) -> None:
    pass


def fetch_files(files: Mapping[Path, RemoteFile], report: Callable[[str], None] = _report_nothing) -> None:
    """Copy each remote file to its path, several at a time, unless a current copy is there.

    `report` shows a line of progress. Free space is checked before anything is fetched.
    """
    stale = {path: file for path, file in files.items() if not _is_current(path, file)}
    if not stale:
        return

    first_path, first_file = next(iter(stale.items()))
    action = f"Fetching {first_file.name}"
    if len(stale) > 1:
        action += f" and {len(stale) - 1:,} more file(s)"
    missing_bytes = sum(_count_missing_bytes(path, file) for path, file in stale.items())
    check_free_space(first_path.parent, missing_bytes, action, _FREE_SPACE_ADVICE)
    total_bytes = sum(file.size for file in stale.values())
    report(f"{action}, {total_bytes / 1e6:,.1f} MB")

    cancelled = Event()
    with ThreadPoolExecutor(MAX_PARALLEL_FILES, "fetch") as pool:
        try:
            jobs = [pool.submit(_fetch_file, path, file, report, cancelled) for path, file in stale.items()]
            for job in jobs:
                job.result()
        except OSError as error:
            raise UserError(
                f"The copy of {first_file.name} cannot be written: {error}. Free some space. "
                "The same command goes on from where it stopped."
            ) from None
        finally:
            cancelled.set()  # After a failure, the pool would otherwise wait for every other download.


def invalidate_copies(folder: Path) -> None:
    """Make the copies in a folder count as stale, so that they are fetched again."""
    for path in folder.glob(".*.version"):
        path.unlink()


def _fetch_file(
    path: Path,
    file: RemoteFile,
    report: Callable[[str], None],
    cancelled: Event,
) -> None:
    """Download one file under a lock, continuing its partial file if there is one. Give up once `cancelled` is set."""
    if cancelled.is_set():
        return
    with file_lock(path, report):
        if _is_current(path, file):  # Another process has fetched it during the wait for the lock.
            return
        partial = _partial_file(path, file)
        partial.touch()
        with partial.open("r+b") as copy:
            bytes_so_far = copy.seek(0, os.SEEK_END)
            for start in range(bytes_so_far, file.size, _CHUNK_BYTES):
                if cancelled.is_set():
                    return
                stop = min(start + _CHUNK_BYTES, file.size)
                copy.write(file.remote.read(file, start, stop))
        fsync_path(partial)
        partial.replace(path)
        write_atomically(_version_file(path), _version_tag(file))


def _count_missing_bytes(path: Path, file: RemoteFile) -> int:
    """Return the bytes that are left to download, given what the partial file already has."""
    try:
        return file.size - _partial_file(path, file).stat().st_size
    except OSError:
        return file.size


def _is_current(path: Path, file: RemoteFile) -> bool:
    """Return whether `path` is a complete copy of this version of the remote file."""
    try:
        if path.stat().st_size != file.size:
            return False
        return _version_file(path).read_bytes() == _version_tag(file).encode()
    except OSError:
        return False


def _version_tag(file: RemoteFile) -> str:
    """Return a short text that changes whenever the remote file does."""
    return hashlib.sha256(f"{file.size} {file.version}".encode()).hexdigest()[:16]


def _partial_file(path: Path, file: RemoteFile) -> Path:
    # The name has the version, so a download never continues one of other content.
    return path.with_name(f".{path.name}.{_version_tag(file)}.part")


def _version_file(path: Path) -> Path:
    return path.with_name(f".{path.name}.version")
