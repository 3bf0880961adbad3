"""Encoding and decoding MXFP4, against transformers."""

import pytest
import torch
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from gptoss_train.convert.tensor_mapping import from_bands, to_bands
from gptoss_train.kernels.packed import decode, encode

GRID = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6], dtype=torch.float64)


def unpack_mxfp4(blocks, scales):
    """OpenAI's [..., blocks, 16] and [..., blocks], as [..., values]."""
    count = scales.shape[-1]
    bands = to_bands(blocks.reshape(-1, count, 16), scales.reshape(-1, count))
    return decode(bands, torch.float32).T.reshape(*scales.shape[:-1], -1)


def pack_mxfp4(values):
    blocks, scales = from_bands(encode(values.reshape(-1, values.shape[-1]).T))
    return blocks.reshape(*values.shape[:-1], -1, 16), scales.reshape(*values.shape[:-1], -1)


def random_packed(seed, low, high):
    generator = torch.Generator().manual_seed(seed)
    blocks = torch.randint(256, (3, 50, 7, 16), dtype=torch.uint8, generator=generator)
    return blocks, torch.randint(low, high, (3, 50, 7), dtype=torch.uint8, generator=generator)


def test_dequantizing_equals_transformers_at_every_finite_scale():
    blocks, scales = random_packed(0, 0, 253)
    want = convert_moe_packed_tensors(blocks, scales, dtype=torch.float64).mT
    assert torch.equal(unpack_mxfp4(blocks, scales).double(), want)


def test_low_nibble_comes_first():
    blocks = torch.tensor([[0xF1] + [0] * 15], dtype=torch.uint8)
    assert unpack_mxfp4(blocks, torch.tensor([128], dtype=torch.uint8))[:3].tolist() == [1.0, -12.0, 0.0]


@pytest.mark.parametrize("mask", [0xFF, 0xBB, 0x99, 0x88])  # largest codes of 6, 1.5, 0.5 and 0
def test_values_on_the_grid_survive_bit_for_bit(mask):
    blocks, scales = random_packed(mask, 0, 253)
    values = unpack_mxfp4(blocks & mask, scales)
    assert torch.equal(unpack_mxfp4(*pack_mxfp4(values)).view(torch.int32), values.view(torch.int32))


@pytest.mark.parametrize("size", [1e-39, 1e-30, 0.02, 1e30])
def test_no_scale_and_no_rounding_has_less_error(size):
    generator = torch.Generator().manual_seed(0)
    normal, uniform = torch.randn(3, 40, 32, generator=generator), torch.rand(40, 32, generator=generator)
    # A lone value just past a power of two, among values between grid points, is best clipped hard.
    lone = torch.cat([torch.full((1, 1), 4.01), torch.full((1, 31), 0.25)], dim=1)
    spread = 1 + torch.rand(40, 1, generator=generator)
    values = torch.cat([normal[0], normal[1] ** 3, normal[2].exp(), uniform * spread, lone]) * size
    values[-1] = lone * 2.0 ** torch.tensor(size).log2().round()
    error = (unpack_mxfp4(*pack_mxfp4(values)).double() - values).square().sum(1)
    every_grid = GRID * 2.0 ** torch.arange(-127, 128, dtype=torch.float64)[:, None]
    best = (values.abs()[:, :, None, None] - every_grid).square().amin(3).sum(1).amin(1)
    assert (error <= best * (1 + 1e-6)).all()
