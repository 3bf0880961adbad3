"""Rounding to MXFP4, whose blocks of 32 four-bit floats share a power-of-two scale.

Quantization-aware training and export both round with these functions, so an export has the very weights that
training computed with. A block takes the scale with the least squared error, which is not always the one that its
largest value suggests.
"""

import torch
from torch import Tensor

from gptoss_train.config.model import MXFP4_BLOCK
from gptoss_train.kernels.fusion import fused, is_fusing

# The magnitudes that a four-bit float can take.
GRID = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)

# The number of values to round at once when uncompiled. The search for the scale then makes many passes over them, so
# on a CPU they should fit in the cache.
CPU_CHUNK_VALUES = 2**17
GPU_CHUNK_VALUES = 2**24

# The layout of an fp32 number.
_MANTISSA_BITS = 23
_EXPONENT_BIAS = 127
_EXPONENT_MASK = 0x7F800000


def fake_quantize_mxfp4(matrices: Tensor) -> Tensor:
    """Return the nearest MXFP4 values to [..., inputs, outputs], in the same dtype. Blocks run along the inputs."""
    blocks = matrices.detach().reshape(-1, MXFP4_BLOCK, matrices.shape[-1])
    if is_fusing():
        return _fake_quantize_blocks(blocks).view_as(matrices)

    chunk_values = CPU_CHUNK_VALUES if blocks.is_cpu else GPU_CHUNK_VALUES
    chunk_size = max(1, chunk_values // blocks[0].numel())
    out = torch.empty_like(blocks)
    for chunk, target in zip(blocks.split(chunk_size), out.split(chunk_size), strict=True):
        target.copy_(_fake_quantize_blocks(chunk))
    return out.view_as(matrices)


@fused()
def _fake_quantize_blocks(blocks: Tensor) -> Tensor:
    """Round [blocks, 32, outputs] to MXFP4, keeping each value's sign."""
    points, exponents = find_nearest_grid_points(blocks.float().abs())
    return points.mul_(power_of_two(exponents)).copysign_(blocks).to(blocks.dtype)


def find_nearest_grid_points(magnitudes: Tensor) -> tuple[Tensor, Tensor]:
    """Return the points of `GRID` and the blocks' exponents with the least squared error. Overwrites `magnitudes`.

    magnitudes, points: [blocks, 32, ...] in fp32. exponents: [blocks, 1, ...].

    The usual scale puts a block's largest value in [4, 8), and only it and its two neighbours can be the best. Twice
    the usual scale clips nothing, so a larger one only loses grid points. A quarter of it adds 2.5^2 or more to the
    error of the largest value, and saves at most 0.25^2 on each of the other 31.
    """
    # The usual exponent is floor(log2(largest)) - 2, which is read from the bits of the largest value.
    biased_exponent = magnitudes.amax(1, keepdim=True).view(torch.int32) >> _MANTISSA_BITS
    usual_exponent = (biased_exponent - (_EXPONENT_BIAS + 2)).clamp_(min=-126)
    del biased_exponent
    magnitudes *= power_of_two(-usual_exponent)

    usual_error = _squared_error(magnitudes, 1.0)
    coarser_error = _squared_error(magnitudes, 2.0)
    finer_error = _squared_error(magnitudes, 0.5)
    is_coarser_best = (coarser_error < usual_error) & (coarser_error <= finer_error)
    is_finer_best = finer_error < usual_error.minimum(coarser_error)
    # The best exponent is the usual one plus 1, 0 or -1.
    shift = is_coarser_best.int() - is_finer_best.int()

    points = _round_to_grid(magnitudes.mul_(power_of_two(-shift)), 1.0)
    return points, usual_exponent + shift


def _squared_error(magnitudes: Tensor, scale: float) -> Tensor:
    """Return each block's squared error on `scale` times the grid."""
    return _round_to_grid(magnitudes, scale).sub_(magnitudes).square_().sum(1, True)


def _round_to_grid(magnitudes: Tensor, scale: float) -> Tensor:
    """Return the nearest of `scale` times the grid, with ties to the point of even index."""
    magnitudes = magnitudes.clamp(max=GRID[-1] * scale)
    power_below = (magnitudes.view(torch.int32) & _EXPONENT_MASK).view(torch.float32)
    # The grid's spacing at a value is half of the power of two below that value. A sum with 2^23 spacings has no bits
    # for anything finer, so adding them and taking them off again rounds to the grid.
    shifter = power_below.clamp_(min=scale).mul_(2.0**22)
    return magnitudes.add_(shifter).sub_(shifter)


def power_of_two(exponents: Tensor) -> Tensor:
    """Return 2 ** exponents in fp32, built from its bits. It is exact for int32 exponents from -127 to 127."""
    bits = (exponents + _EXPONENT_BIAS) << _MANTISSA_BITS
    # 2^-127 is subnormal: its exponent field is zero, and the top bit of its mantissa is set.
    return bits.clamp_(min=1 << 22).view(torch.float32)
