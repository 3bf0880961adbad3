"""`plan` and `bench` work with the model that `train` would build, or refuse."""

import re
from unittest import mock

import pytest
from huggingface_hub import constants

from tests.planning.plans import plan, rows
from tests.support.runs import command

RELEASE = "init_from=openai/gpt-oss-120b"


def without_the_hub(cache):
    return mock.patch.multiple(constants, HF_HUB_OFFLINE=True, HF_HUB_CACHE=cache)


@pytest.fixture(autouse=True)
def offline(tmp_path):
    with without_the_hub(str(tmp_path)):
        yield


@pytest.mark.parametrize(
    "settings",
    [
        [RELEASE, "recipe=extend_131k"],
        [RELEASE, "recipe=extend_131k", "model.sliding_window=64"],
        [RELEASE, "experiment=extend_20b_8xh100"],
        ["init_from=someone/misspelt", "recipe=extend_131k"],
    ],
    ids=["default model", "one key of it", "model of another release", "misspelt Hub id"],
)
def test_no_plan_is_made_for_a_model_that_nobody_chose(settings):
    result = command("plan", settings)
    assert "name its architecture, as in model=gpt_oss_" in (result["error"] or result["out"])
    assert not result["out"]


def test_a_chosen_model_stands_in():
    assert "116,829,156,672 parameters" in plan(RELEASE, "recipe=extend_131k", "model=gpt_oss_120b", "cluster.gpus=64")


def test_bench_times_no_model_that_nobody_chose(ranks, tmp_path):
    settings = [RELEASE, "bench.seconds=0.01", "~stages.extend"]
    (result,) = ranks(1, command, name="bench", arguments=settings, fault=[__name__, "without_the_hub", str(tmp_path)])
    assert "name its architecture" in (result["error"] or result["out"])


def size(*settings):
    return re.search(r"[\d,]+ parameters", plan(*settings, "device=cpu"))[0]


@pytest.mark.parametrize("key", ["run.dir", "resume_from"])
def test_a_named_run_is_planned_by_its_own_settings_and_not_timed_as_another(ranks, whole_run, key):
    named = f"{key}='{whole_run.dir}'"
    shapes = [each for each in whole_run.arguments() if each.startswith("model.")]
    assert size(named) == size(*shapes)
    assert rows(plan(named, "device=cpu"), "RoPE")[0][-1] == "YaRN x4"
    assert "another model" in command("plan", [named, "model=lite_502m"])["error"]
    assert "another model" in ranks(1, command, name="bench", arguments=[named])[0]["error"]


def test_a_setting_stated_beside_init_from_is_planned_or_refused_as_in_training(whole_run):
    weights = f"init_from='{whole_run.dir}'", "~stages.pretrain"
    assert plan(*weights, "model.num_experts_per_tok=1") != plan(*weights)
    assert "do not have model.hidden_size=64" in command("plan", [*weights, "model.hidden_size=64"])["error"]
