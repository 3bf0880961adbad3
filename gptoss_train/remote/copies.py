"""Local copies of remote files. A download goes on where it stopped, and a current copy is not fetched again."""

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

FETCHED_DIR = "fetched"  # the folder of copies, within a cache
_CHUNK_BYTES = 2**25


def user_cache() -> Path:
    """For commands that have no data.cache_dir."""
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser() / "gptoss_train"


def local_copy_path(url: str, cache: Path) -> Path:
    """Where a URL's copy belongs. Files that lie side by side in a store do so here too."""
    parts = [part for part in re.split(r"::|://|/", url) if part]
    return cache.joinpath(FETCHED_DIR, *(part.replace(".", "_") if part in (".", "..") else part for part in parts))


def fetch_files(files: Mapping[Path, RemoteFile], report: Callable[[str], None]) -> None:
    """Each file to its path. A hidden file beside each copy says which version it is."""
    if not (stale := {path: file for path, file in files.items() if not _is_current(path, file)}):
        return
    size, first = sum(file.size for file in stale.values()), next(iter(stale.values())).name
    others = f" and {len(stale) - 1:,} more file(s)" if len(stale) > 1 else ""
    missing = sum(_bytes_to_fetch(path, file) for path, file in stale.items())
    way_out = "Free some space, or choose another folder: data.cache_dir, or XDG_CACHE_HOME for a command without it."
    check_free_space(next(iter(stale)).parent, missing, f"Fetching {first}{others}", way_out)
    report(f"Fetching {first}{others}, {size / 1e6:,.1f} MB")
    over = Event()
    with ThreadPoolExecutor(MAX_PARALLEL_FILES, "fetch") as pool:
        try:
            for job in [pool.submit(_fetch, path, file, report, over) for path, file in stale.items()]:
                job.result()
        except OSError as error:
            raise UserError(
                f"The copy of {first} cannot be written: {error}. Free some space. "
                "The same command goes on from where it stopped."
            ) from None
        finally:
            over.set()


def invalidate_copies(folder: Path) -> None:
    """Have the copies in a folder fetched again."""
    for path in folder.glob(".*.version"):
        path.unlink()


def _fetch(path: Path, file: RemoteFile, report: Callable[[str], None], over: Event) -> None:
    if over.is_set():
        return
    with file_lock(path, report):
        if _is_current(path, file):
            return
        part = _part_file(path, file)
        part.touch()
        with part.open("r+b") as copy:
            for start in range(copy.seek(0, os.SEEK_END), file.size, _CHUNK_BYTES):
                if over.is_set():
                    return
                copy.write(file.remote.read(file, start, min(start + _CHUNK_BYTES, file.size)))
        fsync_path(part)
        part.replace(path)
        write_atomically(_version_file(path), _version(file))


def _bytes_to_fetch(path: Path, file: RemoteFile) -> int:
    try:
        return file.size - _part_file(path, file).stat().st_size
    except OSError:
        return file.size


def _part_file(path: Path, file: RemoteFile) -> Path:
    return path.with_name(f".{path.name}.{_version(file)}.part")


def _is_current(path: Path, file: RemoteFile) -> bool:
    try:
        return path.stat().st_size == file.size and _version_file(path).read_bytes() == _version(file).encode()
    except OSError:
        return False


def _version(file: RemoteFile) -> str:
    return hashlib.sha256(f"{file.size} {file.version}".encode()).hexdigest()[:16]


def _version_file(path: Path) -> Path:
    return path.with_name(f".{path.name}.version")
