import math

import pytest
import torch

from gptoss_train.config.model import ModelConfig, RopeScaling, yarn_bounds
from gptoss_train.model.rope import rope_cos_sin, yarn_multiplier

RELEASE = RopeScaling(4096, 131_072, 32.0)


def test_yarn_has_the_releases_unrounded_bounds_and_multiplier():
    assert yarn_bounds(64, 150_000, RELEASE) == pytest.approx((8.0928, 17.3980), abs=1e-4)
    assert yarn_multiplier(RELEASE) == pytest.approx(1.34657, abs=1e-5)


def test_a_bf16_model_gets_exact_angles_at_the_last_position():
    cos, sin = rope_cos_sin(ModelConfig(), RELEASE, torch.tensor([131_071]), False, torch.bfloat16)
    slowest = 131_071 * 150_000 ** (-62 / 64) / 32
    assert cos.dtype == torch.float32
    assert [cos[0, 0], sin[0, -1]] == pytest.approx([1.346574 * math.cos(131_071), 1.346574 * math.sin(slowest)])
