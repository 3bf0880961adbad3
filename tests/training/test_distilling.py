"""Runs that distill from a teacher: what they log, what they refuse, and how they resume."""

import json
import re
import shutil
from dataclasses import replace

import pytest
import torch
from safetensors.torch import save_file

from gptoss_train.checkpoint.store import Checkpoint
from gptoss_train.config.model import RopeScaling
from tests.convert.published import BLOCKY, save_hf, save_hf_mxfp4, small_tokenizer, tensors_in
from tests.support.runs import TinyRun, command, thorough


def save_teacher(folder, whole_run, save=save_hf, config=BLOCKY, rope=None):
    """Of another shape than the run's model, with its tokenizer."""
    save(folder, config, rope or RopeScaling(128, 128))
    Checkpoint(whole_run.checkpoint(7)).tokenizer.save(folder)
    return folder


@pytest.fixture(scope="module")
def teacher(whole_run, tmp_path_factory):
    return save_teacher(tmp_path_factory.mktemp("teacher"), whole_run)


@pytest.fixture(scope="module")
def distilled(ranks, corpus_file, teacher, tmp_path_factory):
    """A run that was never interrupted. Do not change it."""
    run = TinyRun(ranks, corpus_file, tmp_path_factory.mktemp("distilled") / "run")
    run.train(f"distill.teacher='{teacher}'")
    return run


def divergences(run):
    return [row.get("loss/distill") for row in run.records()]


def test_the_loss_stays_the_cross_entropy_and_the_divergence_is_logged_beside_it(distilled, whole_run):
    first, undistilled = distilled.records()[0], whole_run.records()[0]
    assert first["loss"] == pytest.approx(undistilled["loss"], rel=1e-6)
    assert first["grad_norm"] != pytest.approx(undistilled["grad_norm"], rel=0.01)
    assert all(value > 0.1 for value in divergences(distilled))
    assert first.keys() - undistilled.keys() == {"loss/distill"}


def test_a_model_that_is_its_own_teacher_begins_with_no_divergence(run, teacher):
    out = run.train(f"init_from='{teacher}'", f"distill.teacher='{teacher}'", "stages.pretrain.lr=1e-2")
    assert re.search(r"step 1 .* KL -?0.0000 ", out)
    first, second, *_ = divergences(run)
    assert abs(first) < 1e-7 and second > 1e-3


def test_a_stage_with_the_weight_0_trains_as_if_there_were_no_teacher(run, teacher, whole_run):
    run.train(f"distill.teacher='{teacher}'", "stages.pretrain.distill_weight=0", "stages.extend.distill_weight=1")
    assert run.curve()[:4] == whole_run.curve()[:4]
    assert [value is not None for value in divergences(run)] == [False] * 4 + [True] * 3


def test_an_extension_is_held_to_its_own_unextended_weights_as_far_as_their_context_goes(run):
    run.train("run.until=pretrain", f"distill.teacher='{run.checkpoint(4)}'", "stages.pretrain.distill_weight=0")
    assert "on the first 32 tokens of each document" in run.train()
    assert [value is not None for value in divergences(run)] == [False] * 4 + [True] * 3


@pytest.mark.parametrize(
    "layout",
    [[], thorough(["parallel.zero_stage=3", "parallel.expert=2", "parallel.sequence=2"])],
    ids=str,
)
def test_a_resume_needs_only_the_folder_and_finds_a_teacher_that_has_moved(run, teacher, distilled, tmp_path, layout):
    first = shutil.copytree(teacher, tmp_path / "first")
    run.train(f"distill.teacher='{first}'", "run.stop_at_step=2")
    run.train("run.stop_at_step=3")
    moved = first.rename(tmp_path / "moved")
    assert f"distill.teacher={first} cannot be opened" in run.refusal()
    run.train(f"distill.teacher='{moved}'", *layout, count=2 if layout else 1)
    assert divergences(run) == pytest.approx(divergences(distilled), rel=1e-5)
    assert layout or torch.equal(run.state(7), distilled.state(7))


@pytest.mark.parametrize("change", ["one weight", "a setting"])
def test_a_resume_refuses_a_teacher_that_has_changed(run, teacher, tmp_path, change):
    own = shutil.copytree(teacher, tmp_path / "own")
    run.train(f"distill.teacher='{own}'", "run.stop_at_step=2")
    if change == "one weight":
        tensors = tensors_in(own)
        tensors["model.layers.1.mlp.experts.down_proj"][-1, -1, -1] += 1e-3
        save_file(tensors, own / "model.safetensors")
    else:
        settings = json.loads((own / "config.json").read_text())
        (own / "config.json").write_text(json.dumps(settings | {"sliding_window": 8}))
    before = run.snapshot()
    assert "has other weights or settings" in run.refusal()
    assert run.snapshot() == before
    assert f"distill.teacher ({own} -> null)" in run.train("distill.teacher=null")
    assert divergences(run)[2:] == [None] * 5


def test_a_checkpoint_that_the_run_would_delete_is_refused_as_its_teacher(run):
    run.train("run.stop_at_step=2")
    for teacher in (run.checkpoint(2), run.dir / "checkpoints"):
        assert "is of the run itself" in run.refusal(f"distill.teacher='{teacher}'")


def test_another_teacher_can_be_named_at_a_stages_end_and_in_a_branch_but_not_within_a_stage(
    run, teacher, whole_run, tmp_path
):
    other = f"distill.teacher='{whole_run.checkpoint(7)}'"
    run.train(f"distill.teacher='{teacher}'", "run.stop_at_step=2")
    assert "has other weights or settings" in run.refusal(other)
    branch = TinyRun(run.ranks, run.corpus, tmp_path / "branch")
    assert "Changed from step 3 on: distill.teacher" in branch.train(f"resume_from='{run.dir}'", other)
    run.train("run.until=pretrain")
    assert "Changed from step 5 on: distill.teacher" in run.train(other, "run.stop_at_step=5")
    assert "has other weights or settings" in run.refusal(f"distill.teacher='{teacher}'")


def test_a_student_whose_vocabulary_grows_to_the_teachers_can_learn_from_it(run, whole_run, tmp_path):
    start = [f"init_from='{whole_run.dir}'", "tokenizer.add_tokens=['<|new|>']"]
    grown = TinyRun(run.ranks, run.corpus, tmp_path / "grown")
    assert "The vocabulary grows from 300 to 320" in grown.train(*start)
    assert "a vocabulary of 300 tokens, and the model one of 320" in run.refusal(
        *start, f"distill.teacher='{whole_run.dir}'"
    )
    run.train(*start, f"distill.teacher='{grown.dir}'")
    assert None not in divergences(run)


def test_nothing_needs_the_teacher_once_no_step_distills(run, teacher, tmp_path):
    own = shutil.copytree(teacher, tmp_path / "own")
    run.train(f"distill.teacher='{own}'", "stages.extend.distill_weight=0", "run.until=pretrain")
    shutil.rmtree(own)
    run.train()
    assert "already finished" in run.train()
    for name, arguments in {"eval": ["eval.tokens=256"], "export": [f"out='{tmp_path / 'out'}'"]}.items():
        (outcome,) = run.ranks(1, command, name=name, arguments=[f"source='{run.dir}'", *arguments])
        assert outcome["error"] is None
    assert len(tensors_in(tmp_path / "out")) == 3 + 2 * 17


def test_a_finished_stages_own_weight_cannot_change_but_the_runs_can(run, teacher):
    run.train(f"distill.teacher='{teacher}'", "run.stop_at_step=5")
    assert "stages.pretrain.distill_weight (null -> 0.1)" in run.refusal("stages.pretrain.distill_weight=0.1")
    assert "Changed from step 6 on: distill.weight (0.5 -> 0.9)" in run.train("distill.weight=0.9")


@pytest.mark.parametrize("count", [1, thorough(2)])
def test_a_teacher_in_mxfp4_stays_packed_and_teaches_as_its_values_do(run, whole_run, tmp_path, count):
    packed = save_teacher(tmp_path / "packed", whole_run, save_hf_mxfp4)
    arguments = [f"source='{packed}'", f"out='{tmp_path / 'unpacked'}'"]
    run.ranks(1, command, name="export", arguments=arguments)
    layout = ["parallel.zero_stage=3", f"parallel.expert={count}"]
    assert "packed in 4 bits" in run.train(f"distill.teacher='{packed}'", *layout, count=count)
    other = TinyRun(run.ranks, run.corpus, tmp_path / "other")
    assert "packed in 4 bits" not in other.train(f"distill.teacher='{tmp_path / 'unpacked'}'")
    assert divergences(run) == pytest.approx(divergences(other), rel=1e-5)


def test_another_vocabulary_is_refused_whether_its_size_or_its_tokens_differ(run, whole_run, tmp_path):
    larger = save_teacher(tmp_path / "larger", whole_run, config=replace(BLOCKY, vocab_size=320))
    assert "a vocabulary of 320 tokens, and the model one of 300" in run.refusal(f"distill.teacher='{larger}'")
    other = save_hf(tmp_path / "other")
    small_tokenizer().save(other)
    assert "has another vocabulary than the run" in run.refusal(f"distill.teacher='{other}'")
    assert run.saved_steps() == []


@pytest.mark.parametrize("zero_stage", [3, thorough(1), thorough(2)])
def test_a_teacher_with_one_expert_teaches_a_student_under_expert_parallelism(run, whole_run, tmp_path, zero_stage):
    dense = replace(BLOCKY, num_local_experts=1, num_experts_per_tok=1)
    teacher = f"distill.teacher='{save_teacher(tmp_path / 'dense', whole_run, config=dense)}'"
    run.train(teacher, "parallel.expert=2", f"parallel.zero_stage={zero_stage}", count=2)
    alone = TinyRun(run.ranks, run.corpus, tmp_path / "alone")
    alone.train(teacher)
    assert divergences(run) == pytest.approx(divergences(alone), rel=1e-5)
    assert [row[3] for row in run.curve()] == pytest.approx([row[3] for row in alone.curve()], rel=1e-5)


def test_a_sequence_degree_that_does_not_divide_the_teachers_heads_is_refused(run, whole_run, tmp_path):
    odd = save_teacher(
        tmp_path / "odd", whole_run, config=replace(BLOCKY, num_attention_heads=3, num_key_value_heads=3)
    )
    error = run.refusal(f"distill.teacher='{odd}'", "parallel.sequence=2", count=2)
    assert "for the teacher stages.pretrain.sequence_parallel=2 must divide" in error


@pytest.mark.parametrize(
    ("overrides", "words"),
    [
        (["distill.weight=0.3"], "has no effect without a teacher"),
        (["stages.extend.distill_weight=0.3"], "has no effect without a teacher"),
        (["distill.teacher=elsewhere", "distill.weight=1.5"], "distill.weight=1.5"),
        (["distill.teacher=''"], "distill.teacher is empty"),
        (["distill.teacher=nowhere"], "distill.teacher=nowhere cannot be opened"),
        (["distill.teacher=${run.dir}"], "is of the run itself"),
    ],
    ids=str,
)
def test_settings_that_cannot_work_are_refused(run, overrides, words):
    assert words in run.refusal(*overrides)


def test_a_teacher_without_a_tokenizer_is_refused_since_its_ids_may_be_others(run, whole_run, tmp_path):
    bare = save_teacher(tmp_path / "bare", whole_run)
    for path in bare.glob("tokenizer*"):
        path.unlink()
    assert "has no tokenizer.json" in run.refusal(f"distill.teacher='{bare}'")
