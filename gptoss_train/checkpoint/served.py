"""A checkpoint holds the exact weights that the optimizer updates. A quantised stage computed with rounded ones."""

import math

import torch
from torch import Tensor

from gptoss_train.checkpoint.store import Checkpoint
from gptoss_train.config.model import MXFP4_BLOCK
from gptoss_train.kernels.mxfp4 import on_grid
from gptoss_train.model.weights import Weights, declarations


def quantised_in(source: Weights) -> torch.dtype | None:
    """If it was saved in a quantised stage, the type in which that computed."""
    if not (isinstance(source, Checkpoint) and source.manifest.quantize):
        return None
    return torch.bfloat16 if source.manifest.precision == "bf16" else torch.float32


def as_served(weights: Weights, like: Weights | None = None) -> Weights:
    """Rounded as their last stage rounded them, or that of `like`."""
    return _Rounded(weights, dtype) if (dtype := quantised_in(like or weights)) else weights


class _Rounded:
    def __init__(self, weights: Weights, dtype: torch.dtype) -> None:
        self.config, self.rope, self._weights, self._dtype = weights.config, weights.rope, weights, dtype
        declared = declarations(weights.config).items()
        self._outputs = {name: each.shape[-1] for name, each in declared if each.split_by_expert and each.matrices}

    def read(self, name: str, start: int, stop: int) -> Tensor:
        if name not in self._outputs or start == stop:
            return self._weights.read(name, start, stop)
        band = MXFP4_BLOCK * self._outputs[name]  # the rows that make whole blocks
        first, last = start // band * band, math.ceil(stop / band) * band
        rows = self._weights.read(name, first, last).view(-1, self._outputs[name])
        return on_grid(rows.to(self._dtype)).flatten()[start - first : stop - first].float()
