"""Writes that survive a kill, a power cut or another job, and the check that there is room for them."""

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


def check_free_space(folder: Path, needed: float, work: str, way_out: str) -> None:
    """Refuse `work` if the disk of `folder`, which need not exist yet, has fewer than `needed` bytes free."""
    folder = folder.absolute()
    usage = shutil.disk_usage(next(path for path in (folder, *folder.parents) if path.exists()))
    if usage.total and usage.free < needed:  # some network file systems report no size at all
        raise UserError(
            f"{work} needs about {format_bytes(needed)} in {folder}, which has {format_bytes(usage.free)} free. "
            f"{way_out}"
        )


def fsync_path(path: Path) -> None:
    """Push a file's bytes, or a folder's entries, to the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def write_atomically(path: Path, text: str) -> None:
    """Afterwards `path` holds either its old content or all of `text`."""
    draft = _draft_of(path)
    try:
        draft.write_text(text, encoding="utf-8")
        fsync_path(draft)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
    fsync_path(path.parent)


@contextmanager
def file_lock(path: Path, report: Callable[[str], None], remove_stale: bool = False) -> Iterator[None]:
    """Keep two jobs from making `path` at once. The system releases the lock of a killed job.

    Some cluster file systems have no locks. That costs only time, as both jobs then write the same bytes.
    With `remove_stale`, earlier drafts of the folder are removed, if the lock proves that no job is writing one.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.with_name(f".{path.name}.lock").open("a") as file:
        with suppress(OSError):
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                report(f"Waiting for another job, which is preparing {path}")
                fcntl.flock(file, fcntl.LOCK_EX)
            for left_by_a_kill in path.parent.glob(f".{glob.escape(path.name)}.*.draft") if remove_stale else ():
                shutil.rmtree(left_by_a_kill, ignore_errors=True)
        yield


@contextmanager
def atomic_directory(folder: Path) -> Iterator[Path]:
    """An empty folder that becomes `folder` once it is complete."""
    draft = _draft_of(folder)
    draft.mkdir(parents=True)
    try:
        yield draft
        for file in draft.iterdir():
            fsync_path(file)
        try:
            draft.rename(folder)
        except OSError:
            if not folder.is_dir():  # or else another job was first
                raise
        fsync_path(folder.parent)
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def _draft_of(path: Path) -> Path:
    # Not by process id, which jobs on different nodes may have in common.
    return path.with_name(f".{path.name}.{uuid.uuid4().hex}.draft")
