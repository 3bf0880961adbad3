"""Rotary position angles, plain and with YaRN. They are float64 and never buffers, so no cast can coarsen them."""

import math

import torch
from torch import Tensor

from gptoss_train.config.model import ModelConfig, RopeScaling, yarn_bounds


def yarn_multiplier(rope: RopeScaling) -> float:
    return 0.1 * math.log(rope.yarn_factor) + 1


def rope_frequencies(config: ModelConfig, rope: RopeScaling, device: torch.device) -> Tensor:
    index = torch.arange(config.head_dim // 2, dtype=torch.float64, device=device)
    plain = config.rope_theta ** (-2 * index / config.head_dim)
    if rope.yarn_factor == 1:
        return plain
    low, high = yarn_bounds(config.head_dim, config.rope_theta, rope)
    ramp = ((index - low) / (high - low or 0.001)).clamp(0, 1)
    return plain * (1 - ramp) + plain / rope.yarn_factor * ramp


def rope_cos_sin(
    config: ModelConfig, rope: RopeScaling, positions: Tensor, full: bool, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    """cos and sin, [tokens, head_dim / 2], for a full or a windowed layer. `dtype` is the model's."""
    rates = rope_frequencies(config, rope, positions.device)
    if full:
        rates[: int(len(rates) * config.unrotated_fraction)].zero_()
    angles, multiplier = positions[:, None] * rates, yarn_multiplier(rope)
    dtype = torch.promote_types(dtype, torch.float32)
    return (angles.cos() * multiplier).to(dtype), (angles.sin() * multiplier).to(dtype)
