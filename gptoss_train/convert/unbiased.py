"""Rounding merged matrices to bf16 without losing their adapters.

A published matrix lies on bf16's grid, and an adapter often moves a weight by less than half of that grid's spacing.
Rounding to the nearest value would put such a weight back where it began. So each weight is rounded up or down at
random, with the odds that keep its expected value. The random bits depend only on the parameter's name and the weight's
index, so an export is the same every time.
"""

import math
import zlib
from dataclasses import dataclass

import torch
from torch import Tensor

from gptoss_train.model.spec import ModelSpec, Transform

# bf16 is fp32 without its low 16 bits.
_DROPPED_BITS = 0xFFFF
# How many consecutive weights get their random bits from one seed.
_SEED_BLOCK_VALUES = 2**16


@dataclass(frozen=True)
class RoundToBf16Unbiased(Transform):
    """Rounds the named parameters stochastically. A value that bf16 holds exactly stays as it is."""

    names: frozenset[str]

    def read(self, inner: ModelSpec, name: str, start: int, stop: int, kind: str | None) -> Tensor:
        """Read a range, and round it if it is one of the named parameters' weights."""
        values = inner.read(name, start, stop, kind)
        if name not in self.names or kind is not None or start == stop:
            return values
        bits = values.view(torch.int32) + _draw_bits(name, start, stop).to(values.device)
        return bits.bitwise_and_(~_DROPPED_BITS).view(torch.float32)


def _draw_bits(name: str, start: int, stop: int) -> Tensor:
    """Return 16 random bits for each of a parameter's elements start..stop."""
    first_block = start // _SEED_BLOCK_VALUES
    block_count = math.ceil(stop / _SEED_BLOCK_VALUES) - first_block
    blocks = torch.empty(block_count, _SEED_BLOCK_VALUES, dtype=torch.int32)
    for index, block in enumerate(blocks, first_block):
        generator = torch.Generator().manual_seed(zlib.crc32(f"{name}/{index}".encode()))
        block.random_(_DROPPED_BITS + 1, generator=generator)
    offset = first_block * _SEED_BLOCK_VALUES
    return blocks.flatten()[start - offset : stop - offset]
