"""How much of the experts' training survives rounding to MXFP4, judged from a sample of their values.

The grid's points lie at least a twelfth of a block's largest value apart. An expert that begins on it, as those of
OpenAI's release do, is rounded back to where it began unless training has moved it by half of that.
"""

import torch
from torch import Tensor

from gptoss_train.config.model import MXFP4_BLOCK
from gptoss_train.kernels.fusion import fusion
from gptoss_train.kernels.mxfp4 import fake_quantize_mxfp4
from gptoss_train.model.weights import Weights, parameter_declarations

_BANDS = 8  # of each parameter, spread over its experts. A band is 32 whole rows, so it cuts no block.


def sample_mxfp4_experts(weights: Weights) -> list[Tensor] | None:
    """Return a fixed sample of the routed experts' matrices, or None unless all of it is on MXFP4's grid."""
    if weights.config.hidden_size % MXFP4_BLOCK or weights.config.intermediate_size % MXFP4_BLOCK:
        return None
    sample = []
    for name, start, stop in _ranges(weights):
        band = weights.read(name, start, stop).cpu().view(MXFP4_BLOCK, -1)
        if not band.equal(_rounded(band)):
            return None
        sample.append(band)
    return sample


def changed_fraction(sample: list[Tensor], trained: Weights) -> float:
    """Return the share of the sample's values for which an MXFP4 export of `trained` has another value."""
    changed = 0
    for before, (name, start, stop) in zip(sample, _ranges(trained), strict=True):
        after = _rounded(trained.read(name, start, stop).view_as(before))
        changed += int(torch.count_nonzero(after != before))
    return changed / sum(band.numel() for band in sample)


def _ranges(weights: Weights) -> list[tuple[str, int, int]]:
    ranges = []
    for name, declared in parameter_declarations(weights.config).items():
        if declared.split_by_expert and declared.matrices:
            band_size = MXFP4_BLOCK * declared.shape[-1]
            bands = declared.size // band_size
            chosen = sorted({(number * bands // _BANDS + number) % bands for number in range(_BANDS)})
            ranges += [(name, band * band_size, (band + 1) * band_size) for band in chosen]
    return ranges


@fusion(False)
def _rounded(band: Tensor) -> Tensor:
    return fake_quantize_mxfp4(band)
