"""YaRN's default betas, against the ramps of transformers and of llama.cpp."""

import itertools
from dataclasses import replace

import numpy as np
import pytest
import torch

from gptoss_train import compose
from gptoss_train.config.model import ModelConfig, RopeScaling, with_integer_bounds, yarn_bounds
from gptoss_train.convert.compatibility import llama_cpp_notes
from gptoss_train.convert.huggingface import write_config
from gptoss_train.errors import UserError
from gptoss_train.model.rope import rope_frequencies

FACTOR = 8.0
# The shortest lengths clamp both bounds at 0, and the smallest theta clamps them at the head's end.
SHAPES = list(
    itertools.product([8, 24, 64, 96, 256], [2.0, 50.0, 1e4, 1.5e5, 5e7], [2, 6, 7, 64, 201, 202, 4096, 2**20])
)


def extended(head_dim, theta, length):
    model = ModelConfig(head_dim=head_dim, rope_theta=theta)
    return model, with_integer_bounds(model, RopeScaling(length, int(FACTOR * length), FACTOR))


def our_ramp(model, rope):
    plain = rope_frequencies(model, replace(rope, yarn_factor=1), "cpu")
    return ((1 - rope_frequencies(model, rope, "cpu") / plain) / (1 - 1 / FACTOR)).numpy()


def llama_cpp_ramp(model, length, betas):
    """Follows `ggml_rope_yarn_corr_dims` and `rope_yarn_ramp`, in NumPy's fp32."""
    f32 = np.float32
    turns = np.array(betas, f32)
    bounds = f32(model.head_dim) * np.log(f32(length) / (turns * 2 * f32(np.pi))) / (2 * np.log(f32(model.rope_theta)))
    assert bounds.dtype == f32
    low, high = max(0, np.floor(bounds[0])), min(model.head_dim - 1, np.ceil(bounds[1]))
    return np.clip((np.arange(model.head_dim // 2) - low) / max(0.001, high - low), 0, 1)


def test_the_releases_shape_gets_bounds_of_8_and_18():
    _, rope = extended(64, 150_000.0, 4096)
    assert rope.betas == pytest.approx((33.12, 0.799), rel=1e-3)
    assert yarn_bounds(64, 150_000.0, rope) == pytest.approx((8, 18), abs=2e-5)


def test_llama_cpp_has_our_ramp_whether_it_takes_our_betas_or_its_own():
    for head_dim, theta, length in SHAPES:
        model, rope = extended(head_dim, theta, length)
        for betas in (rope.betas, (32, 1)):
            theirs = llama_cpp_ramp(model, length, betas)
            assert our_ramp(model, rope) == pytest.approx(theirs, abs=1e-4), (head_dim, theta, length, betas)
        assert not list(llama_cpp_notes(model, rope))


def test_no_pretrained_length_lets_fp32_round_a_bound_the_wrong_way():
    for length in range(200, 9000, 3):
        model, rope = extended(64, 150_000.0, length)
        assert np.array_equal(llama_cpp_ramp(model, length, rope.betas), llama_cpp_ramp(model, length, (32, 1))), length


def test_transformers_has_our_frequencies_from_the_exported_config():
    from transformers import GptOssConfig
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    for shape in SHAPES:
        model, rope = extended(*shape)
        theirs, _ = ROPE_INIT_FUNCTIONS["yarn"](GptOssConfig(**write_config(model, rope, False)), "cpu")
        torch.testing.assert_close(
            theirs.double(), rope_frequencies(model, rope, "cpu"), rtol=1e-5, atol=0, msg=str(shape)
        )


def test_a_beta_whose_bound_is_clamped_stays():
    assert extended(64, 150_000.0, 64)[1].beta_fast == 32
    assert extended(8, 50.0, 8192)[1].beta_slow == 1


def test_later_stages_keep_the_betas_of_the_stage_that_turned_yarn_on():
    later = ["+stages.longer={seq_len:4096,batch_tokens:4096,steps:1}", "+stages.short={seq_len:64,steps:1}"]
    config = compose(later)
    pretrain, *others = config.resolved_stages()
    assert pretrain.rope == RopeScaling(256, 256)
    assert {stage.rope.betas for stage in others} == {others[0].rope.betas} != {(32, 1)}
    stated = compose([*later, "stages.extend.yarn_betas=[16,2]"]).resolved_stages()
    assert [stage.rope.betas for stage in stated[1:]] == [(16, 2)] * 3


def test_weights_with_yarn_keep_their_betas_when_they_are_extended_further():
    config = compose(["init_from=weights", "~stages.pretrain"])
    (stage,) = config.resolved_stages(RopeScaling(64, 512, 8.0, 4.0, 0.5), ModelConfig())
    assert stage.rope == RopeScaling(64, 2048, 32.0, 4.0, 0.5)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("extend.yarn_betas=[32]", "must be"),
        ("extend.yarn_betas=[1,32]", "must be"),
        ("extend.yarn_betas=[32,0]", "must be"),
        ("extend.yarn_betas=[inf,1]", "must be"),
        ("extend.yarn_betas=[nan,1]", "must be"),
        ("extend.yarn_betas=[900,800]", "outside the head's frequencies"),
        ("pretrain.yarn_betas=[32,1]", "has no effect"),
    ],
)
def test_unusable_betas_are_refused_by_name(override, message):
    with pytest.raises(UserError, match=f"stages.{override.partition('=')[0]}=.*{message}"):
        compose([f"stages.{override}"])


@pytest.mark.parametrize(
    ("change", "rounds", "options"),
    [({}, False, False), ({"beta_fast": 32.0}, True, False), ({"beta_fast": 4.0}, True, True)],
)
def test_llama_cpp_gets_a_note_only_where_its_ramp_differs(change, rounds, options):
    model, rope = extended(64, 150_000.0, 4096)
    notes = " ".join(llama_cpp_notes(model, replace(rope, **change)))
    assert ("rounds YaRN's bounds" in notes, "--yarn-beta-fast" in notes) == (rounds, options)
