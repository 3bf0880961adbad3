"""Rotary position angles, plain and with YaRN.

They are computed in float64 at each pass and are never buffers, so no cast of the model to bf16 can coarsen them.
"""

import math

import torch
from torch import Tensor

from gptoss_train.config.model import ModelConfig, RopeScaling, yarn_bounds


def yarn_multiplier(rope: RopeScaling) -> float:
    """Return the factor by which YaRN scales both q and k, to keep attention as sharp over a longer context."""
    return 0.1 * math.log(rope.yarn_factor) + 1


def rope_frequencies(config: ModelConfig, rope: RopeScaling, device: torch.device) -> Tensor:
    """Return the radians by which each pair of a head's dimensions turns for each token: [head_dim / 2].

    YaRN leaves the fast pairs as they are, slows the slow ones by its factor, and blends the two in between.
    """
    index = torch.arange(config.head_dim // 2, dtype=torch.float64, device=device)
    plain = config.rope_theta ** (-2 * index / config.head_dim)
    if rope.yarn_factor == 1:
        return plain

    low, high = yarn_bounds(config.head_dim, config.rope_theta, rope)
    # Equal bounds give a step, and not a division by zero.
    ramp_length = (high - low) or 0.001
    ramp = ((index - low) / ramp_length).clamp(0, 1)
    return plain * (1 - ramp) + plain / rope.yarn_factor * ramp


def rope_cos_sin(
    config: ModelConfig,
    rope: RopeScaling,
    positions: Tensor,
    full: bool,
    dtype: torch.dtype,
) -> tuple[Tensor, Tensor]:
    """Return cos and sin, [tokens, head_dim / 2], in fp32 or better.

    Args:
        config: The architecture.
        rope: The scaling to apply.
        positions: [tokens], each token's position in its document.
        full: Whether they are for a layer with full attention. There the fastest `model.unrotated_fraction` of the
            pairs do not turn.
        dtype: The model's dtype. It matters only if it is wider than fp32.
    """
    frequencies = rope_frequencies(config, rope, positions.device)
    if full:
        unrotated_pairs = int(len(frequencies) * config.unrotated_fraction)
        frequencies[:unrotated_pairs].zero_()
    angles = positions[:, None] * frequencies
    multiplier = yarn_multiplier(rope)
    dtype = torch.promote_types(dtype, torch.float32)
    cos = (angles.cos() * multiplier).to(dtype)
    sin = (angles.sin() * multiplier).to(dtype)
    return cos, sin
