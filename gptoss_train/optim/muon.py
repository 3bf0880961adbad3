"""Muon's orthogonalisation, of whole matrices."""

import math
from collections import defaultdict
from collections.abc import Iterable

import torch
from torch import Tensor

# Keller Jordan's quintic, as in torch.optim.Muon. Five rounds leave the singular values between about 0.7 and 1.2.
_LINEAR, _CUBIC, _QUINTIC, _ROUNDS = 3.4445, -4.7750, 2.0315, 5
_SMALLEST_NORM = 1e-7  # an expert that no token has reached stays where it is
_ADAM_RMS = 0.2  # of a typical step of Adam, for each unit of its rate
BATCH_ELEMENTS = 2**25  # matrices of one shape are worked on together, up to this many values
BATCH_COPIES = 4  # that a round holds of them


def orthogonalise(matrices: Iterable[Tensor], device: torch.device, dtype: torch.dtype) -> None:
    """Replace each with Muon's step in its direction, which is as large as Adam's. `device` does the work."""
    by_shape = defaultdict(list)
    for matrix in matrices:
        wide = matrix if matrix.shape[0] <= matrix.shape[1] else matrix.T  # for the smaller Gram matrix
        by_shape[wide.shape].append(wide)
    for (rows, columns), alike in by_shape.items():
        count = max(1, BATCH_ELEMENTS // (rows * columns))
        for first in range(0, len(alike), count):
            batch = alike[first : first + count]
            steps = _newton_schulz(torch.stack([each.to(device, dtype) for each in batch]))
            for matrix, step in zip(batch, steps.mul_(_ADAM_RMS * math.sqrt(columns)), strict=True):
                matrix.copy_(step)


def flops(rows: int, columns: int) -> int:
    """Of orthogonalising one matrix."""
    short, long = sorted((rows, columns))
    return _ROUNDS * 2 * short**2 * (2 * long + short)


def _newton_schulz(x: Tensor) -> Tensor:
    """x: [matrices, rows, columns], which is overwritten."""
    x /= torch.linalg.matrix_norm(x, keepdim=True).clamp(min=_SMALLEST_NORM)
    for _ in range(_ROUNDS):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=_CUBIC, alpha=_QUINTIC), x, beta=_LINEAR)
    return x
