"""Holding frozen experts in 4 bits, as a transform of a `ModelSpec`.

Only values that lie on MXFP4's grid are packed, so packing changes no number and needs no setting. A source that stores
its experts packed says so. Any other source is checked, which for experts that are off the grid ends at the first band.
"""

from collections.abc import Iterable
from dataclasses import dataclass

import torch

from gptoss_train.config.model import MXFP4_BLOCK
from gptoss_train.kernels.fusion import fusion
from gptoss_train.kernels.mxfp4 import fake_quantize_mxfp4
from gptoss_train.model.gpt_oss import GptOss
from gptoss_train.model.parameters import make_packed
from gptoss_train.model.spec import ModelSpec, Transform
from gptoss_train.model.weights import CPU

# The most bands of 32 rows that are checked at once.
_CHECKED_BANDS = 64


@dataclass(frozen=True)
class Pack(Transform):
    """Holds these matrices of the routed experts packed. They must be on the grid, and get no gradient."""

    names: frozenset[str]

    def edit_model(self, model: GptOss) -> None:
        """Put a parameter of bytes in the place of each matrix."""
        for name in self.names:
            owner, _, attribute = name.rpartition(".")
            setattr(model.get_submodule(owner), attribute, make_packed(model.get_parameter(name)))


def pack(spec: ModelSpec, names: Iterable[str]) -> ModelSpec:
    """Return the model with these matrices packed."""
    packed = frozenset(names)
    return spec.with_transforms(Pack(packed)) if packed else spec


def pack_stored(spec: ModelSpec, frozen_only: bool = True) -> ModelSpec:
    """Pack the matrices that their source stores packed. It reads no weights.

    Inference trains nothing, and so can pack even those that are not declared frozen.
    """
    names = []
    for name, declared in spec.declarations.items():
        is_unchanging = declared.frozen or not frozen_only
        if is_unchanging and declared.is_on_grid and not declared.is_packed:
            names.append(name)
    return pack(spec, names)


def list_unchecked(spec: ModelSpec) -> list[str]:
    """Return the frozen matrices that are not packed, but could be if their values turn out to be on the grid."""
    return [
        name
        for name, declared in spec.declarations.items()
        if declared.frozen and declared.is_packable and not declared.is_packed
    ]


def is_on_grid(spec: ModelSpec, name: str, device: torch.device = CPU, bands: int | None = None) -> bool:
    """Return whether MXFP4 holds a matrix exactly. Given a number of `bands`, only that many are checked."""
    declared = spec.declarations[name]
    outputs = declared.shape[-1]
    band_values = MXFP4_BLOCK * outputs
    size = declared.size if bands is None else min(declared.size, bands * band_values)

    start = 0
    while start < size:
        # One band nearly always settles it for weights that are off the grid.
        step = _CHECKED_BANDS * band_values if start else band_values
        values = spec.read(name, start, min(start + step, size)).to(device).view(-1, outputs)
        # Each size of chunk would be compiled anew.
        with fusion(False):
            is_exact = torch.equal(fake_quantize_mxfp4(values), values)
        if not is_exact or not values.isfinite().all():
            return False
        start += step
    return True
