"""Matrices that are held in MXFP4, at 17 bytes for 32 values, and decoded when a matmul needs them.

A matrix of [inputs, outputs] is cut into *bands* of 32 rows, so that each column of a band is one MXFP4 block. A packed
band has 17 rows of bytes. Row i of the first 16 holds the band's rows 2i and 2i + 1, in its low and its high four bits.
The last row holds the blocks' scales, as biased exponents. These are the bytes of the published formats, in an order
that decodes straight into our own layout.
"""

import torch
from torch import Tensor

from gptoss_train.config.model import MXFP4_BLOCK
from gptoss_train.kernels.fusion import fused, is_fusing
from gptoss_train.kernels.mxfp4 import CPU_CHUNK_VALUES, GPU_CHUNK_VALUES, find_nearest_grid_points, power_of_two

BAND_BYTE_ROWS = MXFP4_BLOCK // 2 + 1
SCALE_BIAS = 127
# MXFP4's largest value, 6, overflows fp32 and bf16 under any larger scale. The very largest scale stands for NaN.
LARGEST_SAFE_SCALE = SCALE_BIAS + 125

# The number of values that are decoded at once when uncompiled, which takes several passes over them.
DECODED_AT_ONCE = {"cpu": 2**19, "cuda": 2**25}


def packed_shape(shape: tuple[int, ...]) -> tuple[int, ...]:
    """Return the shape of the bytes that hold matrices of [..., inputs, outputs]."""
    *leading, inputs, outputs = shape
    return *leading, inputs // MXFP4_BLOCK, BAND_BYTE_ROWS, outputs


def count_packed_bytes(values: int) -> int:
    """Return how many bytes MXFP4 takes for this many values, which must be whole blocks."""
    return values // MXFP4_BLOCK * BAND_BYTE_ROWS


def decode(packed: Tensor, dtype: torch.dtype) -> Tensor:
    """Decode uint8 [..., bands, 17, outputs] to [..., bands * 32, outputs]. It is exact in bf16 and in wider types."""
    *leading, band_count, _, outputs = packed.shape
    bands = packed.reshape(-1, BAND_BYTE_ROWS, outputs)
    shape = (*leading, band_count * MXFP4_BLOCK, outputs)
    if is_fusing():
        return _decode_bands(bands, dtype).view(shape)

    values = bands.new_empty(len(bands), MXFP4_BLOCK, outputs, dtype=dtype)
    at_once = DECODED_AT_ONCE["cpu" if bands.is_cpu else "cuda"]
    chunk_size = max(1, at_once // (MXFP4_BLOCK * outputs))
    for chunk, target in zip(bands.split(chunk_size), values.split(chunk_size), strict=True):
        target.copy_(_decode_doubled(chunk)).mul_(_halved_scales(chunk, dtype))
    return values.view(shape)


@fused(bands=0)
def _decode_bands(bands: Tensor, dtype: torch.dtype) -> Tensor:
    """Decode [bands, 17, outputs] to [bands, 32, outputs], in one pass."""
    return _decode_doubled(bands).to(dtype) * _halved_scales(bands, dtype)


def _decode_doubled(bands: Tensor) -> Tensor:
    """Return twice the value of each four-bit float, which is a whole number: int8 [bands, 32, outputs]."""
    # The two halves of a byte are taken by broadcasting, since the compiler would write a stack of them to memory.
    shifts = torch.arange(0, 8, 4, dtype=torch.uint8, device=bands.device)[:, None]
    codes = ((bands[:, :-1, None] >> shifts) & 15).flatten(1, 2).to(torch.int8)
    # The codes x = 0 to 7 stand for 0, 1, 2, 3, 4, 6, 8, 12, which is max(x, 2x - 4, 4x - 16). The top bit is the sign.
    index = codes & 7
    magnitudes = index.maximum(2 * index - 4).maximum(4 * index - 16)
    signs = 1 - ((codes & 8) >> 2)
    return magnitudes * signs


def _halved_scales(bands: Tensor, dtype: torch.dtype) -> Tensor:
    """Return half of each block's scale: [bands, 1, outputs]."""
    exponents = bands[:, -1:].int() - SCALE_BIAS
    return power_of_two(exponents).to(dtype) / 2


def encode(matrices: Tensor) -> Tensor:
    """Encode finite [..., inputs, outputs] as `decode` takes them, with the least squared error that MXFP4 allows."""
    outputs = matrices.shape[-1]
    bands = matrices.reshape(-1, MXFP4_BLOCK, outputs)
    at_once = CPU_CHUNK_VALUES if bands.is_cpu else GPU_CHUNK_VALUES
    chunk_size = max(1, at_once // (MXFP4_BLOCK * outputs))
    encoded = [_encode_bands(chunk.float()) for chunk in bands.split(chunk_size)]
    return torch.cat(encoded).view(packed_shape(matrices.shape))


def _encode_bands(bands: Tensor) -> Tensor:
    """Encode fp32 [bands, 32, outputs] as uint8 [bands, 17, outputs]."""
    points, exponents = find_nearest_grid_points(bands.abs())

    # Doubled, the magnitudes are x = 0, 1, 2, 3, 4, 6, 8, 12. Their codes 0 to 7 are min(x, x // 2 + 2, x // 4 + 4).
    doubled = points.mul_(2).to(torch.uint8)
    codes = doubled.minimum((doubled >> 1) + 2).minimum((doubled >> 2) + 4)
    codes |= bands.signbit().view(torch.uint8) << 3

    pairs = codes[:, 0::2] | (codes[:, 1::2] << 4)
    scales = (exponents + SCALE_BIAS).to(torch.uint8)
    return torch.cat([pairs, scales], dim=1)
