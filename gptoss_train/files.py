"""Writes that survive a kill, a power cut or another job, and the check that there is room for them.

A file or a folder is written under a hidden temporary name, flushed to the disk, and then renamed. So a reader finds
either all of it or none of it.
"""

import fcntl
import glob
import os
import shutil
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from gptoss_train.errors import UserError
from gptoss_train.formatting import format_bytes

_TEMPORARY_SUFFIX = ".draft"


def check_free_space(folder: Path, needed: float, work: str, way_out: str) -> None:
    """Refuse if the disk of `folder`, which need not exist yet, has fewer than `needed` bytes free.

    The message begins with `work`, which names what needs the space, and ends with the sentence `way_out`.
    """
    folder = folder.absolute()
    existing = next(path for path in (folder, *folder.parents) if path.exists())
    usage = shutil.disk_usage(existing)
    # Some network file systems report no size at all.
    if usage.total and usage.free < needed:
        raise UserError(
            f"{work} needs about {format_bytes(needed)} in {folder}, which has {format_bytes(usage.free)} free. "
            f"{way_out}"
        )


def fsync_path(path: Path) -> None:
    """Flush a file's bytes, or a folder's entries, to the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def write_atomically(path: Path, text: str) -> None:
    """Write a text file so that it holds either its old content or all of `text`, whatever happens."""
    temporary = _temporary_path(path)
    try:
        temporary.write_text(text, encoding="utf-8")
        fsync_path(temporary)
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)
    fsync_path(path.parent)


@contextmanager
def atomic_directory(folder: Path) -> Iterator[Path]:
    """Yield an empty temporary folder, and rename it to `folder` if the block succeeds.

    If another job has made `folder` in the meantime, that job's folder stays.
    """
    temporary = _temporary_path(folder)
    temporary.mkdir(parents=True)
    try:
        yield temporary
        for file in temporary.iterdir():
            fsync_path(file)
        try:
            temporary.rename(folder)
        except OSError:
            if not folder.is_dir():
                raise
        fsync_path(folder.parent)
    finally:
        shutil.rmtree(temporary, ignore_errors=True)


@contextmanager
def file_lock(path: Path, report: Callable[[str], None], remove_stale: bool = False) -> Iterator[None]:
    """Keep two jobs from making `path` at once. The system releases the lock of a killed job.

    Some cluster file systems have no locks, and the block then runs without one. That costs only time, as both jobs
    write the same bytes.

    Args:
        path: The file or folder to be made. The lock is a hidden file beside it.
        report: Gets a line to show if the lock has to be waited for.
        remove_stale: Whether to delete the temporary folders of `path` that killed jobs have left. This happens only
            under the lock, which proves that no job is writing one.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.with_name(f".{path.name}.lock").open("a") as lock_file:
        with suppress(OSError):
            try:
                fcntl.flock(lock_file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                report(f"Waiting for another job, which is preparing {path}")
                fcntl.flock(lock_file, fcntl.LOCK_EX)
            if remove_stale:
                _remove_temporary_folders(path)
        yield


def _temporary_path(path: Path) -> Path:
    # A process id would not do here, since jobs on different nodes may have the same one.
    return path.with_name(f".{path.name}.{uuid.uuid4().hex}{_TEMPORARY_SUFFIX}")


def _remove_temporary_folders(path: Path) -> None:
    pattern = f".{glob.escape(path.name)}.*{_TEMPORARY_SUFFIX}"
    for temporary in path.parent.glob(pattern):
        shutil.rmtree(temporary, ignore_errors=True)
