"""Offloading and groups of heads bring activation checkpointing with them, or are refused."""

import pytest

import gptoss_train
from gptoss_train.config.model import ModelConfig
from gptoss_train.config.parallelism import choose_head_groups
from gptoss_train.errors import UserError

OFFLOAD = "memory.offload_activations=true"


def recomputing(*overrides):
    config = gptoss_train.compose(overrides)
    return [stage.name for stage in config.resolved_stages(None, config.model) if stage.recompute]


@pytest.mark.parametrize(
    ("overrides", "stages"),
    [
        ([], []),
        ([OFFLOAD], ["pretrain", "extend"]),
        (["memory.attention_head_groups=1"], ["pretrain", "extend"]),
        ([OFFLOAD, "stages.pretrain.recompute=false"], ["extend"]),
        ([OFFLOAD, "memory.recompute=false", "stages.extend.recompute=true"], ["extend"]),
    ],
    ids=str,
)
def test_checkpointing_is_implied_unless_the_user_says_otherwise(overrides, stages):
    assert recomputing(*overrides) == stages


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ([OFFLOAD, "memory.recompute=false"], "Set stages.extend.recompute to true"),
        ([OFFLOAD, "memory.recompute_layers=0"], "Set stages.extend.recompute_layers to 1 or more"),
        (["model=gpt_oss_20b", "memory.attention_head_groups=3"], "does not divide the 8 KV heads. Use 1, 2, 4 or 8"),
    ],
    ids=str,
)
def test_a_setting_that_cannot_act_is_refused(overrides, message):
    with pytest.raises(UserError, match=message):
        recomputing(*overrides)


@pytest.mark.parametrize(("degree", "groups"), [(1, 8), (8, 8), (16, 4), (64, 1)])
def test_each_rank_of_a_sequence_group_gets_a_head_of_each_group(degree, groups):
    assert choose_head_groups(8, ModelConfig(), degree) == groups
