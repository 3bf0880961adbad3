"""Reading and verifying a checkpoint.

Any range of any flattened parameter can be read, whichever ranks' files it spans. That is how a checkpoint is loaded
under a parallel layout other than the one that saved it.
"""

import contextlib
import functools
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors import safe_open
from torch import Tensor

from gptoss_train.checkpoint.manifest import WEIGHT, CheckpointDamaged, Manifest, StoredFile, file_sha256
from gptoss_train.config.model import ModelConfig, RopeScaling
from gptoss_train.data.tokenizer.core import Tokenizer
from gptoss_train.errors import UserError
from gptoss_train.model.weights import parameter_declarations


@dataclass(frozen=True)
class ParamShard:
    """The range of one flattened parameter that this rank owns, with the optimizer's state for it.

    Attributes:
        name: The parameter's name.
        start: The first index of the range.
        stop: The index after its last.
        tensors: Views of the live state by kind, such as `WEIGHT` and "exp_avg". Each is fp32, [stop - start].
        frozen: Whether the parameter is not trained. Its one tensor is then on the host, and never changes.
    """

    name: str
    start: int
    stop: int
    tensors: dict[str, Tensor]
    frozen: bool = False


class Checkpoint:
    """A checkpoint folder that is open for reading.

    Opening it reads the manifest, and checks that all of the model's parameters are there. Only `verify` checks the
    content of the other files.
    """

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.manifest = Manifest.read(folder)
        self._pieces = self.manifest.pieces()

        declarations = parameter_declarations(self.manifest.model)
        uncovered = self.manifest.uncovered(declarations)
        if uncovered:
            raise self._other_model_error(self._list_undeclared(declarations) + uncovered)

    @property
    def config(self) -> ModelConfig:
        """The architecture."""
        return self.manifest.model

    @property
    def rope(self) -> RopeScaling:
        """The RoPE settings that the weights were last trained with."""
        return self.manifest.rope

    @functools.cached_property
    def tokenizer(self) -> Tokenizer:
        """The tokenizer that was saved with the weights."""
        with self._explain_removal(self.folder):
            return Tokenizer.load(self.folder)

    def check_all_declared(self, declared: Collection[str]) -> None:
        """Refuse a checkpoint that holds parameters other than those `declared`, since they would be dropped."""
        undeclared = self._list_undeclared(declared)
        if undeclared:
            raise self._other_model_error(undeclared)

    def read(self, name: str, start: int, stop: int, kind: str = WEIGHT) -> Tensor:
        """Read a range of a flattened parameter, or of its optimizer state `kind`. Returns fp32 [stop - start]."""
        values = torch.empty(stop - start)
        for piece in self._pieces[name]:
            low = max(piece.start, start)
            high = min(piece.stop, stop)
            if low >= high:
                continue
            path = self.folder / piece.file_name
            # The file is opened for each read, because a mapping that stayed would keep all that was read in memory.
            with self._explain_removal(path), safe_open(path, "pt") as file:
                stored = file.get_slice(f"{kind}/{name}")
                overlap = stored[low - piece.start : high - piece.start]
                values[low - start : high - start] = overlap
        return values

    def verify(self, part: int = 0, parts: int = 1) -> None:
        """Raise `CheckpointDamaged` unless the files match their checksums.

        It checks every `parts`-th file from number `part` on, so that ranks or threads can share the work.
        """
        for file in self.manifest.files[part::parts]:
            with self._explain_removal(self.folder):
                self._verify_file(file)

    def _verify_file(self, file: StoredFile) -> None:
        path = self.folder / file.name
        if not path.is_file():
            raise CheckpointDamaged(f"{self.folder} is damaged: {file.name} is missing")
        size = path.stat().st_size
        if size != file.size:
            raise CheckpointDamaged(f"{self.folder} is damaged: {file.name} has {size} bytes, not {file.size}")
        if file_sha256(path) != file.sha256:
            raise CheckpointDamaged(f"{self.folder} is damaged: {file.name} does not match its checksum")

    def _list_undeclared(self, declared: Collection[str]) -> list[str]:
        return [name for name in self._pieces if name not in declared]

    def _other_model_error(self, names: list[str]) -> UserError:
        return UserError(
            f"{self.folder} and this code's model differ in {len(names)} parameter(s), such as {names[0]}. "
            "Open it with the code that trained it."
        )

    @contextlib.contextmanager
    def _explain_removal(self, path: Path) -> Iterator[None]:
        """Explain a failure to read `path` if it is gone. A live run may prune it between any two system calls."""
        try:
            yield
        except Exception:  # safetensors, torch and tokenizers each report a missing file in their own way.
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
