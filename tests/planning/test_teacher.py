"""What a plan counts for the teacher of a distillation."""

import pytest

from benchmarks.simulation.plan_accuracy import CPU_TARGET, Case, measure
from gptoss_train.config.model import ModelConfig
from gptoss_train.model.counts import ModelCounts
from tests.planning.plans import GIB, figures, plan, rows
from tests.support.runs import command

PRUNED = "experiment=prune_20b_8xh100"
TEACHER = "distill.teacher=openai/gpt-oss-20b"


@pytest.fixture(autouse=True)
def offline_in_an_empty_folder(monkeypatch, tmp_path):
    monkeypatch.setattr("gptoss_train.loading.resolve._fetch_hub_config", lambda _: None)
    monkeypatch.chdir(tmp_path)


def test_the_pruned_20b_fits_one_node_before_its_weights_are_made(tmp_path):
    assert figures(tmp_path, PRUNED)["heal"]["fits"]
    assert "does not exist yet" in plan(PRUNED)


def test_weights_that_the_user_names_must_exist():
    assert "elsewhere does not exist" in command("plan", [PRUNED, "init_from=elsewhere"])["error"]


def test_the_teachers_experts_count_in_4_bits_and_are_sharded():
    experts = 24 * 32 * 3 * 2880 * 2880
    others = ModelCounts.of(ModelConfig()).total - experts
    assert rows(plan(PRUNED), "teacher's weights") == [[f"{(experts * 17 / 32 + others * 2) / 8 / GIB:.1f} GiB"]]


def test_a_teacher_costs_about_a_forward_pass_and_only_in_the_stages_that_use_it(tmp_path):
    """A training step with recomputation is nearly four forward passes of the same active size."""
    stages = [PRUNED, "+stages.plain={steps:10,distill_weight:0}"]
    distilled, plain = figures(tmp_path, *stages).values()
    without = figures(tmp_path, *stages, "distill.teacher=null")["plain"]
    assert 1.22 < plain["tokens_per_second"] / distilled["tokens_per_second"] < 1.35
    assert plain["tokens_per_second"] == without["tokens_per_second"]
    assert plain["peak_memory_gib"] - without["peak_memory_gib"] == pytest.approx(1.6, abs=0.05)


def test_a_teacher_of_another_vocabulary_is_refused():
    assert "Distillation needs the same vocabulary" in command("plan", [TEACHER])["error"]


def test_a_teacher_whose_experts_do_not_divide_among_the_ranks_keeps_them_whole():
    """Under ZeRO-1, only expert parallelism shards weights."""
    arguments = [PRUNED, "model.num_local_experts=48", "parallel.zero_stage=1"]
    sizes = [
        rows(plan(*arguments, f"cluster.gpus={ranks}", f"parallel.expert={ranks}"), "teacher's weights")[0]
        for ranks in (1, 2, 3)
    ]
    assert sizes[0] == sizes[2] != sizes[1]


def measure_with_teacher(**case):
    return measure(Case(teacher=True, **case))[:2]


@pytest.mark.parametrize(
    "case", [{"shape": "logits", "precision": "bf16"}, {"shape": "state", "zero_stage": 3}], ids=str
)
def test_the_planned_peak_is_close_to_that_of_a_real_step(ranks, case):
    ((measured, planned),) = ranks(1, measure_with_teacher, **case)
    assert planned == pytest.approx(measured, rel=CPU_TARGET)
