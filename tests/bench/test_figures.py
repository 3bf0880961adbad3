"""The arithmetic between a measurement and what is printed."""

import re
from dataclasses import replace

import pytest
import torch

from gptoss_train.config.model import ModelConfig, RopeScaling
from gptoss_train.model.weights import RandomWeights
from gptoss_train.planning.hardware import Cluster
from gptoss_train.tools.bench.bench_command import describe_calibration
from gptoss_train.tools.bench.timed_steps import (
    OnDeviceRandomWeights,
    StageTiming,
    extrapolate_step_seconds,
    load_imbalance,
)
from gptoss_train.tools.bench.trials import Trial, bench_record, describe_cluster, list_candidates
from tests.bench.hardware import compose, h100s
from tests.planning.plans import plan, rows
from tests.support.runs import thorough

EXPERIMENT = ["experiment=gpt_oss_20b_8xh100", "parallel.expert=8"]


def trial_of(survey, *step_seconds):
    config = compose(*EXPERIMENT)
    cluster = Cluster.from_config(replace(config.cluster, **describe_cluster(config.cluster, survey)))
    trial = Trial(list_candidates(config, config.model, None, cluster, None)[0], survey)
    for seconds in step_seconds:
        trial.add_timing(StageTiming(seconds, 1, 1, 1, [seconds], [], 60.0, 1.5, 1.1))
    return trial


def planned_speeds(*overrides):
    return [float(cell.replace(",", "")) for cell in rows(plan(*EXPERIMENT, *overrides), "tokens a second")[0]]


def test_the_optimizer_is_counted_once_in_a_scaled_step():
    assert extrapolate_step_seconds(single=0.5 + 2, several=0.5 + 4 * 2, count=4, wanted=64) == pytest.approx(
        0.5 + 64 * 2
    )


@pytest.mark.parametrize("single", [1.0, 9.0])
def test_timings_that_imply_a_negative_cost_are_scaled_in_proportion(single):
    assert extrapolate_step_seconds(single, several=8.0, count=4, wanted=64) == pytest.approx(128)


def test_the_busiest_rank_holds_consecutive_experts():
    load = torch.tensor([[0.4, 0.3, 0.2, 0.1], [0.25, 0.25, 0.25, 0.25]])
    assert [load_imbalance(load, holders) for holders in (4, 2, 1)] == pytest.approx([1.3, 1.2, 1.0])


def test_weights_drawn_on_the_device_have_the_spread_of_a_real_initialisation():
    weights = RandomWeights(ModelConfig(num_hidden_layers=8), RopeScaling(1, 1), 0)
    read = OnDeviceRandomWeights(weights, torch.Generator().manual_seed(0)).read
    for name, spread in (("embedding.weight", 0.02), ("layers.0.moe.down", 0.005), ("layers.0.moe.down_bias", 0)):
        values = read(name, 5, 1_000_005)
        assert len(values) == 1_000_000 and float(values.std()) == pytest.approx(spread, rel=0.01)
    assert read("norm.weight", 0, 2880).eq(1).all()


@pytest.mark.parametrize(
    ("survey", "step_seconds"),
    [
        (h100s(2), (30.0, 150.0)),
        thorough(h100s(2), (30.0, 20.0)),
        thorough(h100s(2, device="Some New GPU"), (30.0, 150.0)),
    ],
    ids=["as usual", "one stage beyond any efficiency", "an unknown GPU"],
)
def test_plan_gives_the_measured_speed_with_the_printed_values(survey, step_seconds):
    whole, *stages = re.findall(r"cluster\.\w+=.*", describe_calibration(trial_of(survey, *step_seconds)))
    tokens, steps = (4_194_304, 8_388_608), (24_000, 1200)
    seconds = [each / speed for each, speed in zip(tokens, planned_speeds(*whole.split()), strict=True)]
    assert steps[0] * seconds[0] + steps[1] * seconds[1] == pytest.approx(
        steps[0] * step_seconds[0] + steps[1] * step_seconds[1], rel=2e-3
    )
    speed = planned_speeds(*whole.split(), *stages[1].split())[1]
    assert speed == pytest.approx(tokens[1] / step_seconds[1], rel=2e-3)


def test_no_values_are_made_up_for_a_step_that_no_rates_explain():
    trial = trial_of(h100s(), 1e-6, 1e-6)
    assert (
        describe_calibration(trial).startswith("No cluster.* values") and bench_record([trial], [])["cluster"] is None
    )
