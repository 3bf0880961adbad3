"""The rule for who may replace a file: a command replaces only its own earlier output.

An output is recognised by its content. That needs no record beside it, and holds for the outputs of every release.
A prepared folder is recognised by its manifest, which `prepare` reads in any case.
"""

import json
import re
import struct
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from gptoss_train.errors import UserError
from gptoss_train.files import write_atomically

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_HEAD_BYTES = 512
_LARGEST_RESULT_BYTES = 2**26
_DPI = 110

# The keys that every JSON result of a command has.
_RESULT_KEYS = {
    "eval": {"source", "seq_len", "yarn_factor"},
    "plan": {"parameters", "stages"},
    "bench": {"stages", "layouts", "hardware"},
}

# A PNG file names the program that drew it, and gives its resolution in dots per metre.
_RESOLUTION = struct.pack(">II", round(_DPI / 0.0254), round(_DPI / 0.0254))
_PICTURE = rb"\x89PNG.*Software\x00Matplotlib.*pHYs" + re.escape(_RESOLUTION)
# The safetensors library writes its header with no spaces, and llama.cpp's converter has `general.type` second.
_SAFETENSORS = rb'.{8}\{"__metadata__": \{"format": "pt"(\}, "[\w.]+": \{"dtype"|, "companions_v1")'
_GGUF = rb"GGUF.{28}general\.architecture.{12}gpt-oss.{8}general\.file_type"
_SIGNATURES = {"plot": _PICTURE, "compare": _PICTURE, "export": _SAFETENSORS + b"|" + _GGUF}


def is_output_of(command: str, path: Path) -> bool:
    """Return whether `gptoss COMMAND` wrote this file."""
    if not path.is_file():
        return False
    if command in _RESULT_KEYS:
        return _RESULT_KEYS[command] <= _json_keys(path)
    with path.open("rb") as file:
        return bool(re.match(_SIGNATURES[command], file.read(_HEAD_BYTES), re.DOTALL))


def check_replaceable(command: str, paths: Iterable[Path]) -> None:
    """Refuse unless each path is free, an empty file such as `mktemp` makes, or an earlier output of the command."""
    for path in paths:
        is_free = not path.exists() or (path.is_file() and path.stat().st_size == 0)
        if not is_free and not is_output_of(command, path):
            raise not_replaceable_error(command, path)


def not_replaceable_error(command: str, path: Path) -> UserError:
    return UserError(
        f"{path} exists, and `gptoss {command}` did not write it, so it is not replaced. "
        "Choose another out=, or move that file away."
    )


def check_result_file(command: str, out: str) -> None:
    """Make the folder of a command's JSON file, and refuse a place that cannot or must not be written."""
    with _naming_failures(out):
        path = _resolved(out)
        if out.endswith("/") or (path.exists() and not path.is_file()):
            raise UserError(f"out={out} is not a plain file. Name one, as in out=result.json.")
        check_replaceable(command, [Path(out).expanduser()])
        path.parent.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=path.parent).close()


def write_result_file(command: str, out: str, record: Mapping[str, Any]) -> None:
    """Write the whole record, or leave the file as it was."""
    check_result_file(command, out)  # Another file may have appeared while the command worked.
    with _naming_failures(out):
        write_atomically(_resolved(out), json.dumps(record, indent=2) + "\n")


def save_figures(command: str, pictures: Mapping[Path, "Figure"]) -> list[Path]:
    """Write each figure to its PNG file, or none if one would replace a file of the user's. Returns the paths."""
    check_replaceable(command, pictures)
    for path, figure in pictures.items():
        path.parent.mkdir(parents=True, exist_ok=True)
        figure.savefig(path, dpi=_DPI)
    return list(pictures)


def _json_keys(path: Path) -> set[str]:
    if path.stat().st_size > _LARGEST_RESULT_BYTES:
        return set()
    try:
        content = json.loads(path.read_bytes())
    except (ValueError, RecursionError):
        return set()
    return set(content) if isinstance(content, dict) else set()


def _resolved(out: str) -> Path:
    """Follow links, so that the file is replaced and the link is not."""
    path = Path(out).expanduser()
    try:
        return path.resolve(strict=True)  # from Python 3.13 on, only this reports a loop of links
    except FileNotFoundError:
        return path.resolve()


@contextmanager
def _naming_failures(out: str) -> Iterator[None]:
    try:
        yield
    except (OSError, RuntimeError) as error:  # the second is for a loop of links or an unknown ~user
        cause = error.strerror if isinstance(error, OSError) else error
        raise UserError(f"out={out} cannot be written ({cause}). Choose another place.") from None
