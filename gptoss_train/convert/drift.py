"""Estimating how much of the experts' training survives rounding to MXFP4, from a sample of their values.

MXFP4's "grid" is the set of values that it can represent, which lie at least a twelfth of a block's largest value
apart. A weight that begins on the grid, as the experts of OpenAI's release do, is rounded back to where it began unless
training has moved it by half of that spacing.

The sample consists of bands. A band is 32 whole rows of a matrix, so it cuts no block of values that share a scale.
"""

import torch
from torch import Tensor

from gptoss_train.config.model import MXFP4_BLOCK
from gptoss_train.kernels.fusion import fusion
from gptoss_train.kernels.mxfp4 import fake_quantize_mxfp4
from gptoss_train.model.lora import merge_adapters
from gptoss_train.model.spec import ModelSpec
from gptoss_train.model.weights import Weights, parameter_declarations

_BANDS_PER_PARAMETER = 8


def sample_mxfp4_experts(weights: Weights) -> list[Tensor] | None:
    """Return a fixed sample of the routed experts' matrices, or None unless all of it lies on MXFP4's grid.

    Each tensor is one band, [32, output features], on the CPU.
    """
    if weights.config.hidden_size % MXFP4_BLOCK or weights.config.intermediate_size % MXFP4_BLOCK:
        return None
    merged = merge_adapters(ModelSpec.of(weights))
    sample = []
    for name, start, stop in _list_bands(weights):
        band = merged.read(name, start, stop).cpu().view(MXFP4_BLOCK, -1)
        if not band.equal(_round_to_grid(band)):
            return None
        sample.append(band)
    return sample


def changed_fraction(sample: list[Tensor], trained: Weights) -> float:
    """Return the fraction of the sample's values for which an MXFP4 export of `trained` has another value."""
    merged = merge_adapters(ModelSpec.of(trained))
    changed = 0
    total = 0
    for before, (name, start, stop) in zip(sample, _list_bands(trained), strict=True):
        band = merged.read(name, start, stop).cpu().view_as(before)
        after = _round_to_grid(band)
        changed += int(torch.count_nonzero(after != before))
        total += before.numel()
    return changed / total


def _list_bands(weights: Weights) -> list[tuple[str, int, int]]:
    """Return the parameter's name and the flat range of each band of the sample."""
    bands = []
    for name, declaration in parameter_declarations(weights.config).items():
        if not (declaration.split_by_expert and declaration.matrices):
            continue
        band_size = MXFP4_BLOCK * declaration.shape[-1]
        for index in _spread_indices(declaration.size // band_size):
            start = index * band_size
            bands.append((name, start, start + band_size))
    return bands


def _spread_indices(band_count: int) -> list[int]:
    """Return the indices of evenly spaced bands. The nth is shifted by n, so they do not all begin an expert."""
    indices = set()
    for number in range(_BANDS_PER_PARAMETER):
        evenly_spaced = number * band_count // _BANDS_PER_PARAMETER
        indices.add((evenly_spaced + number) % band_count)
    return sorted(indices)


@fusion(False)
def _round_to_grid(band: Tensor) -> Tensor:
    return fake_quantize_mxfp4(band)
