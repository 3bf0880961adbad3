"""The default corpus: the source code of the running Python's standard library, one document for each package.

It lets a first run start with no download and no data of the user's.
"""

import hashlib
import sys
import sysconfig
from pathlib import Path

from gptoss_train.data.cache import digest
from gptoss_train.data.sources.input_types import TextInput
from gptoss_train.errors import UserError

_HELD_OUT_MODULES = ("http", "logging")
# Generated tables, and packages that distributions often leave out.
_EXCLUDED_MODULES = (
    "encodings",
    "pydoc_data",
    "idlelib",
    "tkinter",
    "turtledemo",
    "lib2to3",
    "distutils",
    "ensurepip",
)


class StdlibSource:
    """The source behind `data=stdlib`. It holds all its text in memory."""

    warnings = ()

    def __init__(self) -> None:
        root = Path(sysconfig.get_path("stdlib"))
        self._inputs: dict[str, TextInput] = {}
        for name in sorted(sys.stdlib_module_names.difference(_EXCLUDED_MODULES)):
            text = _read_module(root, name)
            if text:
                self._inputs[name] = _make_input(name, text)
        if any(name not in self._inputs for name in _HELD_OUT_MODULES):
            raise UserError(f"data=stdlib found no Python source in {root}. Use data=files with your own text.")
        # These cache keys hash the content and not the files' dates, because each node may have its own copy of Python.
        self.stamp = digest([item.stamp for item in self._inputs.values()])

    def inputs(self) -> tuple[list[TextInput], list[TextInput]]:
        """Return the packages to train on, and the two that are held out."""
        train = [item for name, item in self._inputs.items() if name not in _HELD_OUT_MODULES]
        held_out = [self._inputs[name] for name in _HELD_OUT_MODULES]
        return train, held_out


def _read_module(root: Path, name: str) -> bytes:
    """Join the files of a module or a package, without its tests. A module that is written in C gives nothing."""
    files = [*root.glob(f"{name}.py"), *sorted((root / name).rglob("*.py"))]
    texts = [
        file.read_text(encoding="utf-8", errors="replace")
        for file in files
        if {"test", "tests"}.isdisjoint(file.relative_to(root).parts)
    ]
    return "\n".join(texts).strip().encode()


def _make_input(name: str, text: bytes) -> TextInput:
    stamp = hashlib.sha256(text).hexdigest()
    return TextInput(
        label=name,
        size=len(text),
        stamp=stamp,
        content_digest=lambda _: stamp,
        texts=lambda: iter([text]),
    )
