"""Rounding to MXFP4, whose blocks of 32 four-bit floats share a power-of-two scale. Training and export share it."""

import torch
from torch import Tensor

from gptoss_train.config.model import MXFP4_BLOCK
from gptoss_train.kernels.fusion import fused, is_fusing

GRID = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
# The values to round at once. Uncompiled, the search makes many passes, which should stay in a CPU's cache.
CPU_CHUNK_VALUES, _GPU_VALUES = 2**17, 2**24


def fake_quantize_mxfp4(matrices: Tensor) -> Tensor:
    """The nearest MXFP4 values to [..., inputs, outputs], in the same type. Blocks run along the inputs."""
    blocks = matrices.detach().reshape(-1, MXFP4_BLOCK, matrices.shape[-1])
    if is_fusing():
        return _on_grid(blocks).view_as(matrices)
    out, count = (
        torch.empty_like(blocks),
        max(1, (CPU_CHUNK_VALUES if blocks.is_cpu else _GPU_VALUES) // blocks[0].numel()),
    )
    for part, target in zip(blocks.split(count), out.split(count), strict=True):
        target.copy_(_on_grid(part))
    return out.view_as(matrices)


@fused()
def _on_grid(blocks: Tensor) -> Tensor:
    points, exponents = find_nearest_grid_points(blocks.float().abs())
    return points.mul_(power_of_two(exponents)).copysign_(blocks).to(blocks.dtype)


def find_nearest_grid_points(sizes: Tensor) -> tuple[Tensor, Tensor]:
    """The points of `GRID` and the exponents with the least squared error. It overwrites `sizes`.

    sizes, points: [blocks, 32, ...] in fp32. exponents: [blocks, 1, ...].

    The usual scale puts a block's largest value in [4, 8), and only it and its two neighbours can be the best. Twice
    the usual scale clips nothing, so a larger one only loses grid points. A quarter of it adds 2.5^2 or more to the
    error of the largest value, and saves at most 0.25^2 on each of the other 31.
    """
    usual = ((sizes.amax(1, keepdim=True).view(torch.int32) >> 23) - 129).clamp_(min=-126)  # floor(log2(largest)) - 2
    sizes *= power_of_two(-usual)
    same, coarser, finer = (_rounded(sizes, scale).sub_(sizes).square_().sum(1, True) for scale in (1.0, 2.0, 0.5))
    shift = ((coarser < same) & (coarser <= finer)).int() - (finer < same.minimum(coarser)).int()
    return _rounded(sizes.mul_(power_of_two(-shift)), 1.0), usual + shift


def _rounded(sizes: Tensor, scale: float) -> Tensor:
    """The nearest of `scale` times the grid, with ties to the even code."""
    sizes = sizes.clamp(max=GRID[-1] * scale)
    # The spacing is half of the power of two below a value. Adding 2^23 spacings makes fp32 round the rest away.
    shifter = (sizes.view(torch.int32) & 0x7F800000).view(torch.float32).clamp_(min=scale).mul_(2.0**22)
    return sizes.add_(shifter).sub_(shifter)


def power_of_two(exponents: Tensor) -> Tensor:
    """Exact for int32 exponents from -127 to 127."""
    return ((exponents + 127) << 23).clamp_(min=1 << 22).view(torch.float32)
