"""Reading and verifying the frozen weights, which all the checkpoints of a run share.

They lie in `checkpoints/frozen/`, in safetensors files that are named after their checksums. Each checkpoint's manifest
lists them, and its folder has a link `frozen` to them. A copy of the folder that follows the link is therefore whole.

A file holds one range of each of its parameters. A packed matrix is stored as its bytes, in whole bands (see
`kernels.packed`). Any other parameter is stored in bf16 if that is exact, and otherwise in fp32.
"""

import math
from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
from safetensors import safe_open
from torch import Tensor

from gptoss_train.checkpoint.manifest import (
    FROZEN_DIR,
    MISSING,
    WEIGHT,
    FrozenFile,
    FrozenWeightsDamaged,
    StoredRange,
    list_packed,
    list_pieces,
)
from gptoss_train.config.model import MXFP4_BLOCK
from gptoss_train.kernels.fusion import fusion
from gptoss_train.kernels.packed import BAND_BYTE_ROWS, count_packed_bytes, decode
from gptoss_train.model.parameters import PACKED, Declaration

_VERIFY_THREADS = 8


class FrozenWeights:
    """The frozen parameters of a model, as their files hold them.

    Args:
        checkpoint: The folder of a checkpoint that lists the files. It need not exist yet.
        files: The files, as its manifest lists them.
        declarations: The model's parameters.

    Attributes:
        packed: The matrices that are stored in MXFP4.
    """

    def __init__(self, checkpoint: Path, files: list[FrozenFile], declarations: Mapping[str, Declaration]) -> None:
        self.files = files
        self._checkpoint = checkpoint
        self.packed = list_packed(files)
        self._declarations = declarations
        self._pieces = list_pieces(files)

    def __contains__(self, name: str) -> bool:
        return name in self._pieces

    def locate(self, file_name: str) -> Path:
        """Return the path of one of the files."""
        return locate_frozen_file(self._checkpoint, file_name)

    def read(self, name: str, start: int, stop: int) -> Tensor:
        """Read a range of a flattened parameter, and decode it if it is packed. Returns fp32 [stop - start]."""
        if name not in self.packed or start == stop:
            return self._read_pieces(f"{WEIGHT}/{name}", self._pieces[name], start, torch.empty(stop - start))

        outputs = self._declarations[name].shape[-1]
        band_values = MXFP4_BLOCK * outputs
        bands_start = start // band_values * band_values
        bands_stop = math.ceil(stop / band_values) * band_values
        bands = self.read_packed(name, count_packed_bytes(bands_start), count_packed_bytes(bands_stop))
        # Each size of range would be compiled anew.
        with fusion(False):
            values = decode(bands.view(-1, BAND_BYTE_ROWS, outputs), torch.float32)
        return values.flatten()[start - bands_start : stop - bands_start]

    def read_packed(self, name: str, start: int, stop: int) -> Tensor:
        """Return bytes start..stop of a packed matrix."""
        pieces = [
            StoredRange(count_packed_bytes(piece.start), count_packed_bytes(piece.stop), piece.file_name)
            for piece in self._pieces[name]
        ]
        return self._read_pieces(f"{PACKED}/{name}", pieces, start, torch.empty(stop - start, dtype=torch.uint8))

    def find_damage(self, part: int = 0, parts: int = 1) -> dict[str, str]:
        """Check every `parts`-th file from number `part` on. Returns what is wrong with each bad one, by its name."""
        files = self.files[part::parts]
        with ThreadPoolExecutor(_VERIFY_THREADS) as pool:
            problems = list(pool.map(lambda file: file.find_damage(self.locate(file.name)), files))
        return {file.name: problem for file, problem in zip(files, problems, strict=True) if problem}

    def make_damage_error(self, damage: Mapping[str, str]) -> FrozenWeightsDamaged:
        """Return the error for what `find_damage` has found."""
        name, problem = next(iter(damage.items()))
        path = self.locate(name)
        if not path.parent.is_dir():
            return FrozenWeightsDamaged(
                f"The frozen weights of {self._checkpoint} are missing. Its run stores them once, in "
                f"checkpoints/{FROZEN_DIR}. Copy that folder to {path.parent.absolute()}. To copy one checkpoint "
                "whole, follow its link, as `cp -rL` does."
            )
        others = f", and {len(damage) - 1} more file(s) there are bad" if len(damage) > 1 else ""
        return FrozenWeightsDamaged(
            f"The frozen weights are damaged: {path} {problem}{others}. All of the run's checkpoints share them. "
            "Restore them from a copy."
        )

    def _read_pieces(self, key: str, pieces: Iterable[StoredRange], start: int, values: Tensor) -> Tensor:
        """Fill `values` with the elements of a stored tensor from `start` on, and return it."""
        for piece in pieces:
            if not piece.overlaps(start, start + len(values)):
                continue
            path = self.locate(piece.file_name)
            if not path.is_file():
                raise self.make_damage_error({piece.file_name: MISSING})
            copy_overlap(path, key, piece, start, values)
        return values


def copy_overlap(path: Path, key: str, piece: StoredRange, start: int, values: Tensor) -> None:
    """Copy what the file's tensor `key` has of `values`. That tensor is `piece`, and `values` begins at `start`."""
    low = max(piece.start, start)
    high = min(piece.stop, start + len(values))
    # The file is opened for each read, because a lasting memory map would keep every page that was read.
    with safe_open(path, "pt") as file:
        values[low - start : high - start] = file.get_slice(key)[low - piece.start : high - piece.start]


def locate_frozen_file(checkpoint: Path, file_name: str) -> Path:
    """Return the path of a file of frozen weights: in the checkpoint's own copy if it has one, and else beside it."""
    # A link to the checkpoint, or a path such as ".", has another parent than the checkpoint itself.
    is_indirect = checkpoint.is_symlink() or checkpoint.name in ("", "..")
    parent = checkpoint.resolve().parent if is_indirect else checkpoint.parent
    own = checkpoint / FROZEN_DIR / file_name
    shared = parent / FROZEN_DIR / file_name
    # The usual link leads to the shared file, whose own path outlasts the checkpoint.
    has_own_copy = own.is_file() and own.resolve() != shared.resolve()
    return own if has_own_copy else shared
