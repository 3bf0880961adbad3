"""optimizer.base_width."""

from dataclasses import replace

import pytest
import torch

import gptoss_train
from gptoss_train.config.optimization import OptimizerConfig
from gptoss_train.model.spec import ModelSpec, build_model
from gptoss_train.model.weights import RandomWeights
from gptoss_train.optim.optimizer import make_update_rules
from tests.support.faults import steps_that_change_nothing
from tests.support.models import PLAIN, SMALL

TIED = replace(SMALL, tie_word_embeddings=True)


@pytest.mark.parametrize(
    ("model", "name", "size", "adamw", "muon"),
    [
        (SMALL, "embedding.weight", 1, 1, 1),
        (SMALL, "layers.0.attention.qkv.weight", 1 / 2, 1 / 4, 1 / 2),
        (SMALL, "layers.1.moe.down", 1 / 2, 1 / 4, 1 / 2),
        (SMALL, "layers.0.moe.router.weight", 1 / 4, 1 / 4, 1 / 4),
        (SMALL, "layers.0.moe.router.bias", 1, 1, 1),
        (SMALL, "layers.0.moe_norm.weight", 1, 1, 1),
        (SMALL, "norm.weight", 1, 1, 1),
        (SMALL, "head.weight", 1 / 4, 1 / 4, 1 / 4),
        (TIED, "embedding.weight", 1, 1, 1),
        (TIED, "norm.weight", 1 / 4, 1 / 4, 1 / 4),
    ],
)
def test_four_times_the_width_scales_each_initial_weight_and_rate_and_no_decay(model, name, size, adamw, muon):
    plain, widened = (RandomWeights(model, PLAIN, 0, widening).read(name, 0, 4) for widening in (1, 4))
    assert torch.allclose(widened, size * plain)
    for optimizer, ratio in (("adamw", adamw), ("muon", muon)):
        base, wide = (
            make_update_rules(ModelSpec.from_config(model), OptimizerConfig(name=optimizer, base_width=width))[name]
            for width in (None, 10)
        )
        assert wide == replace(base, lr_ratio=ratio)


@pytest.mark.parametrize("optimizer", ["adamw", "muon"])
def test_a_step_changes_the_logits_no_more_at_eight_times_the_width(run, optimizer):
    tokens = torch.arange(32)[None]

    def change(hidden, *overrides):
        sizes = {"hidden_size": hidden, "intermediate_size": hidden, "num_attention_heads": hidden // 8}
        own = replace(run, dir=run.dir / f"{hidden}-{len(overrides)}")
        settings = [f"model.{key}={size}" for key, size in sizes.items()]
        own.train(f"optimizer={optimizer}", "run.stop_at_step=1", *settings, *overrides)
        after = gptoss_train.load_model(own.dir)
        before = build_model(RandomWeights(after.config, after.rope, 0, hidden / 16 if overrides else 1))
        return (after(tokens) - before(tokens)).detach().square().mean().sqrt()

    narrow, scaled = change(16), change(128, "optimizer.base_width=16")
    # The change stays the same where the step is aligned with the tokens, and falls as sqrt(width) where it is not.
    assert 0.9 / 8**0.5 < scaled / narrow < 1.1
    assert change(128) / scaled > 8**0.5, "without it, every matrix's rate is at least so much higher"


def test_at_the_base_width_nothing_changes(run, whole_run):
    run.train("optimizer.base_width=24", "run.stop_at_step=2")
    assert torch.equal(run.state(2), whole_run.state(2))


def test_the_weights_of_init_from_are_not_rescaled(run, whole_run):
    overrides = f"init_from={whole_run.dir}", "optimizer.base_width=8", "run.stop_at_step=1"
    run.train(*overrides, fault=[steps_that_change_nothing])
    assert torch.equal(run.state(1).chunk(3)[0], whole_run.state(7).chunk(3)[0])
