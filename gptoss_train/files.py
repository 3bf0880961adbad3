"""Writing files safely: atomically, after a check of the free space, and never over a file of the user's.

A file or a folder is written under a hidden temporary name, flushed to the disk, and then renamed. So a reader finds
either all of it or none of it, even after a kill or a power cut.

A command replaces only its own earlier output, which it recognizes by its content. That needs no marker file, and
works for the outputs of every release. A prepared data folder is not handled here: it is recognized by its manifest,
which `prepare` reads in any case.
"""

import fcntl
import glob
import json
import os
import re
import shutil
import struct
import tempfile
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from gptoss_train.errors import UserError
from gptoss_train.formatting import format_bytes

if TYPE_CHECKING:
    from matplotlib.figure import Figure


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


# The rest of this module guards the outputs of the commands.

# How much of a binary file is read in order to recognize it.
_SIGNATURE_BYTES = 512
_MAX_RESULT_BYTES = 2**26
_DPI = 110

# The keys that every JSON result of a command has.
_RESULT_KEYS = {
    "eval": {"source", "seq_len", "yarn_factor"},
    "plan": {"parameters", "stages"},
    "bench": {"stages", "layouts", "hardware"},
}

# Our PNG files are told by Matplotlib's name and by our resolution, which the file gives in dots per metre.
_DOTS_PER_METRE = round(_DPI / 0.0254)
_PNG = rb"\x89PNG.*Software\x00Matplotlib.*pHYs" + re.escape(struct.pack(">II", _DOTS_PER_METRE, _DOTS_PER_METRE))
# Our safetensors files have spaces in their JSON header. The safetensors library writes none.
_SAFETENSORS = rb'.{8}\{"__metadata__": \{"format": "pt"(\}, "[\w.]+": \{"dtype"|, "companions_v1")'
# Our GGUF files have `general.file_type` as their second key, where llama.cpp's converter has `general.type`.
_GGUF = rb"GGUF.{28}general\.architecture.{12}gpt-oss.{8}general\.file_type"

# How the binary outputs of each command begin.
_SIGNATURES = {
    "plot": _PNG,
    "compare": _PNG,
    "export": _SAFETENSORS + b"|" + _GGUF,
}


def is_output_of(command: str, path: Path) -> bool:
    """Return whether `gptoss COMMAND` wrote this file."""
    if not path.is_file():
        return False
    if command in _RESULT_KEYS:
        return _RESULT_KEYS[command] <= _read_json_keys(path)
    with path.open("rb") as file:
        head = file.read(_SIGNATURE_BYTES)
    return re.match(_SIGNATURES[command], head, re.DOTALL) is not None


def check_replaceable(command: str, paths: Iterable[Path]) -> None:
    """Refuse unless each path is unused, an empty file such as `mktemp` makes, or an earlier output of the command."""
    for path in paths:
        if not path.exists():
            continue
        is_empty_file = path.is_file() and path.stat().st_size == 0
        if not is_empty_file and not is_output_of(command, path):
            raise not_replaceable_error(command, path)


def not_replaceable_error(command: str, path: Path) -> UserError:
    """Return the error for a file that is in the way of a command's output."""
    return UserError(
        f"{path} exists, and `gptoss {command}` did not write it, so it is not replaced. "
        "Choose another out=, or move that file away."
    )


def check_result_file(command: str, out: str) -> None:
    """Make the folder of a command's JSON file, and refuse a path that cannot or must not be written.

    A command calls this before its work, so that a bad `out` costs no time.
    """
    with _explain_write_errors(out):
        path = _follow_links(out)
        if out.endswith("/") or (path.exists() and not path.is_file()):
            raise UserError(f"out={out} is not a plain file. Name one, as in out=result.json.")
        check_replaceable(command, [Path(out).expanduser()])
        path.parent.mkdir(parents=True, exist_ok=True)
        # Only a real write shows that the folder is writable.
        tempfile.TemporaryFile(dir=path.parent).close()


def write_result_file(command: str, out: str, record: Mapping[str, Any]) -> None:
    """Write a command's result as JSON. If that fails, the file stays as it was."""
    # Another file may have appeared while the command worked.
    check_result_file(command, out)
    with _explain_write_errors(out):
        write_atomically(_follow_links(out), json.dumps(record, indent=2) + "\n")


def save_figures(command: str, figures: Mapping[Path, "Figure"]) -> list[Path]:
    """Write each figure to its PNG file, and return the paths. It first checks that none replaces a user's file."""
    check_replaceable(command, figures)
    for path, figure in figures.items():
        path.parent.mkdir(parents=True, exist_ok=True)
        figure.savefig(path, dpi=_DPI)
    return list(figures)


def _read_json_keys(path: Path) -> set[str]:
    """Return the top-level keys of a JSON object, and no keys for a file of any other kind."""
    if path.stat().st_size > _MAX_RESULT_BYTES:
        return set()
    try:
        content = json.loads(path.read_bytes())
    except (ValueError, RecursionError):
        return set()
    return set(content) if isinstance(content, dict) else set()


def _follow_links(out: str) -> Path:
    """Resolve symbolic links, so that a write replaces the file and not the link to it."""
    path = Path(out).expanduser()
    try:
        # From Python 3.13 on, only the strict form reports a loop of links.
        return path.resolve(strict=True)
    except FileNotFoundError:
        return path.resolve()


@contextmanager
def _explain_write_errors(out: str) -> Iterator[None]:
    """Turn a failure of the file system into a `UserError` that names `out`."""
    try:
        yield
    # pathlib raises RuntimeError for a loop of links and for an unknown ~user.
    except (OSError, RuntimeError) as error:
        cause = error.strerror if isinstance(error, OSError) else error
        raise UserError(f"out={out} cannot be written ({cause}). Choose another place.") from None
