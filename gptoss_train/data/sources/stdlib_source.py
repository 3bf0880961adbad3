"""The default corpus: the source of the running Python's standard library, one document for each package."""

import hashlib
import sys
import sysconfig
from pathlib import Path

from gptoss_train.data.cache import digest
from gptoss_train.data.sources.input_types import TextInput
from gptoss_train.errors import UserError

HELD_OUT = ("http", "logging")
# Generated tables, and packages that distributions often leave out.
LEFT_OUT = ("encodings", "pydoc_data", "idlelib", "tkinter", "turtledemo", "lib2to3", "distutils", "ensurepip")


class StdlibSource:
    warnings = ()

    def __init__(self) -> None:
        root = Path(sysconfig.get_path("stdlib"))
        names = sorted(sys.stdlib_module_names.difference(LEFT_OUT))
        self._inputs = {name: _input(name, text) for name in names if (text := _module_text(root, name))}
        if not set(HELD_OUT) <= set(self._inputs):
            raise UserError(f"data=stdlib found no Python source in {root}. Use data=files with your own text.")
        # By content, because each node may have its own copy of Python.
        self.stamp = digest([item.stamp for item in self._inputs.values()])

    def inputs(self) -> tuple[list[TextInput], list[TextInput]]:
        train = [item for name, item in self._inputs.items() if name not in HELD_OUT]
        return train, [self._inputs[name] for name in HELD_OUT]


def _module_text(root: Path, name: str) -> bytes:
    files = [*root.glob(f"{name}.py"), *sorted((root / name).rglob("*.py"))]
    kept = [file for file in files if not {"test", "tests"} & set(file.relative_to(root).parts)]
    return "\n".join(file.read_text(encoding="utf-8", errors="replace") for file in kept).strip().encode()


def _input(name: str, text: bytes) -> TextInput:
    stamp = hashlib.sha256(text).hexdigest()
    return TextInput(name, len(text), stamp, lambda _: stamp, lambda: iter([text]))
