"""Reading our own checkpoints, in any layout, and listing those of a run."""

import contextlib
import functools
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors import safe_open
from torch import Tensor

from gptoss_train.checkpoint.manifest import WEIGHT, CheckpointDamaged, Manifest, file_sha256
from gptoss_train.config.model import ModelConfig, RopeScaling
from gptoss_train.data.tokenizer.core import Tokenizer
from gptoss_train.errors import UserError


class Checkpoint:
    def __init__(self, folder: Path) -> None:
        self.folder, self.manifest = folder, Manifest.read(folder)
        self._pieces = self.manifest.pieces()
        if different := self.manifest.uncovered():
            raise UserError(
                f"{folder} and this code's model differ in {len(different)} parameter(s), such as {different[0]}. "
                "Open it with the code that trained it."
            )

    @property
    def config(self) -> ModelConfig:
        return self.manifest.model

    @property
    def rope(self) -> RopeScaling:
        return self.manifest.rope

    @functools.cached_property
    def tokenizer(self) -> Tokenizer:
        with self._in_use(self.folder):
            return Tokenizer.load(self.folder)

    def read(self, name: str, start: int, stop: int, kind: str = WEIGHT) -> Tensor:
        values = torch.empty(stop - start)
        for begin, end, file in self._pieces[name]:
            low, high = max(begin, start), min(end, stop)
            if low < high:
                # Opened for each read: a file that stayed mapped would keep all that was read in memory.
                with self._in_use(self.folder / file), safe_open(self.folder / file, "pt") as opened:
                    values[low - start : high - start] = opened.get_slice(f"{kind}/{name}")[low - begin : high - begin]
        return values

    def verify(self, part: int = 0, parts: int = 1) -> None:
        """Check every `parts`-th file, so that ranks can share the work."""
        for file in self.manifest.files[part::parts]:
            path = self.folder / file.name
            with self._in_use(self.folder):
                if not path.is_file():
                    raise CheckpointDamaged(f"{self.folder} is damaged: {file.name} is missing")
                if (size := path.stat().st_size) != file.size:
                    raise CheckpointDamaged(f"{self.folder} is damaged: {file.name} has {size} bytes, not {file.size}")
                if file_sha256(path) != file.sha256:
                    raise CheckpointDamaged(f"{self.folder} is damaged: {file.name} does not match its checksum")

    @contextlib.contextmanager
    def _in_use(self, path: Path) -> Iterator[None]:
        """Explain a failure to read `path` if it is gone. A live run may prune it between any two system calls."""
        try:
            yield
        except Exception:  # safetensors, torch and tokenizers each report a missing file in their own way
            if path.exists():
                raise
            raise UserError(
                f"{self.folder} was removed while it was in use. If its run is still training, name a "
                "stage's last checkpoint or a copy, or raise that run's checkpoint.keep."
            ) from None


def open_verified(folder: Path) -> Checkpoint:
    """Open a checkpoint, and check each of its files against its checksum."""
    checkpoint = Checkpoint(folder)
    checkpoint.verify()
    return checkpoint


@dataclass(frozen=True)
class ParamShard:
    """The part of one parameter that this rank owns."""

    name: str
    start: int  # in the flattened whole
    stop: int
    tensors: dict[str, Tensor]  # flat fp32 views of the live state, by kind
    frozen: bool = False  # then its one tensor is on the host, and never changes
