"""Resuming a run, on the same layout and on others."""

import contextlib
import shutil
from dataclasses import replace
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from gptoss_train.checkpoint.manifest import file_sha256
from gptoss_train.run import directory
from tests.support.faults import steps_that_change_nothing
from tests.support.runs import write_corpus

LAYOUTS = [
    (3, ["parallel.zero_stage=3"]),
    (4, ["parallel.zero_stage=2", "parallel.expert=2", "parallel.sequence=2", "memory.offload_optimizer=true"]),
    (2, ["parallel.zero_stage=3", "parallel.expert=2", "memory.recompute=true", "memory.offload_optimizer=true"]),
    (3, ["parallel.zero_stage=1", "attention.backend=reference"]),
    (4, ["parallel.zero_stage=3", "parallel.expert=4", "stages.extend.sequence_parallel=4"]),
    (2, ["parallel.zero_stage=1", "parallel.expert=2", "stages.extend.micro_batch_tokens=128"]),
    (1, ["parallel.zero_stage=2"]),
]


def test_resume_is_bit_exact_in_mid_stage_and_at_the_boundary(run, whole_run):
    assert "run.stop_at_step is reached" in run.train("run.stop_at_step=2")
    assert "Resuming" in run.train("run.until=pretrain")
    assert run.saved_steps() == [2, 4]
    run.train("run.stop_at_step=5")
    run.train()
    assert run.curve() == whole_run.curve()
    assert torch.equal(run.state(7), whole_run.state(7))


@pytest.mark.parametrize(
    "layout",
    [
        ["parallel.zero_stage=1", "parallel.expert=2", "precision=bf16"],
        ["parallel.zero_stage=2", "memory.offload_optimizer=true", "precision=bf16"],
        ["parallel.zero_stage=3", "parallel.expert=2", "parallel.sequence=2", "precision=bf16"],
    ],
)
def test_resume_is_bit_exact_on_two_ranks_in_bf16(run, layout):
    run.train(*layout, "checkpoint.every_steps=3", count=2)
    curve, state = run.curve(), run.state(7)
    for step in (4, 6, 7):
        shutil.rmtree(run.checkpoint(step))
    run.train(*layout, count=2)
    assert run.curve() == curve
    assert torch.equal(run.state(7), state)


@pytest.mark.thorough
def test_a_run_that_changes_layout_at_every_step_keeps_its_curve(run, whole_run):
    for step, (count, layout) in enumerate(LAYOUTS, 1):
        run.train(*layout, f"run.stop_at_step={step}", count=count)
    for got, want in zip(run.curve(), whole_run.curve(), strict=True):
        assert got[:2] == want[:2] and got[2:] == pytest.approx(want[2:], rel=1e-5)
    assert torch.allclose(run.state(7), whole_run.state(7), atol=1e-6)


@pytest.mark.thorough
def test_weights_and_adam_state_pass_through_every_layout_bit_for_bit(stopped_at, whole_run):
    run = stopped_at(1)
    for step, (count, layout) in enumerate(LAYOUTS[:-1], 2):
        run.train(*layout, f"run.stop_at_step={step}", count=count, fault=[steps_that_change_nothing])
        assert torch.equal(run.state(step), whole_run.state(1)), layout
        sizes = [path.stat().st_size for path in run.checkpoint(step).glob("rank-*")]
        assert len(sizes) == count and max(sizes) < 1.3 * sum(sizes) / count, "each rank holds only its share"


@pytest.mark.thorough
def test_initial_weights_are_the_same_in_every_layout(run):
    states = []
    for number, (count, layout) in enumerate([(1, []), *LAYOUTS[:3]]):
        fresh = replace(run, dir=run.dir / str(number))
        fresh.train(*layout, "run.stop_at_step=1", count=count, fault=[steps_that_change_nothing])
        states.append(fresh.state(1))
    assert states[0].isfinite().all() and states[0].any()
    assert all(torch.equal(state, states[0]) for state in states)


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ("model.num_local_experts=8", "model.num_local_experts (4 -> 8)"),
        ("seed=1", "seed (0 -> 1)"),
        ("tokenizer.sample_mb=1", "tokenizer.sample_mb"),
        ("init_from=elsewhere", "init_from (null -> elsewhere)"),
        ("stages.pretrain.steps=9", "stages.pretrain.steps (4 -> 9)"),
        ("stages.pretrain.lr=1", "stages.pretrain.lr"),
        ("stages.extend.batch_tokens=512", "stages.extend.batch_tokens"),
        ("stages.extend.yarn_factor=8", "stages.extend.yarn_factor"),
        ("+stages.extend.mixture.main.min_length=50", "stages.extend.mixture.main.min_length"),
        ("stages.extend.steps=1", "stages.extend.steps (2 are done -> 1)"),
        ("data.val_fraction=0.3", "data.val_fraction"),
        ("~stages.pretrain", "the order of the stages"),
    ],
)
def test_a_change_that_rewrites_the_past_is_refused_by_name(stopped_at, change, named):
    run = stopped_at(6)
    before, message = run.snapshot(), run.refusal(change)
    assert named in message and "new run.dir" in message and f"init_from={run.dir}" in message
    assert run.snapshot() == before


def test_data_is_known_by_its_content_and_not_its_path(stopped_at, whole_run, tmp_path):
    run = replace(stopped_at(2), corpus=write_corpus(tmp_path / "moved.jsonl"))
    run.train("run.stop_at_step=3")
    assert run.curve() == whole_run.curve()[:3]
    write_corpus(run.corpus, seed=1)
    assert "the text in its files" in run.refusal()


def test_the_future_may_be_edited_and_the_change_is_logged(stopped_at):
    run = stopped_at(2)
    changes = ["stages.pretrain.steps=3", "stages.pretrain.lr=2e-4", "stages.extend.seq_len=64", "+stages.last.steps=1"]
    run.train(*changes)
    log = (run.dir / "logs/train.log").read_text()
    assert "stages.pretrain.steps (4 -> 3)" in log and "stages.pretrain.lr (0.0001 -> 0.0002)" in log
    assert [row["stage"] for row in run.records()] == ["pretrain"] * 3 + ["extend"] * 3 + ["last"]


def test_a_run_that_began_with_a_recipes_earlier_weights_keeps_them(run):
    mixture = "stages.extend.mixture"
    recipe = "recipe=long_131k", "parallel.sequence=1", "parallel.zero_stage=1", f"{mixture}.long.min_length=64"
    run.train(*recipe, f"{mixture}.long.weight=0.4", f"{mixture}.short.weight=0.6", "run.stop_at_step=2")
    assert f"keeps its own settings: {mixture}.long.weight=0.4" in run.train(*recipe, "run.stop_at_step=5")
    assert f"{mixture}.long.weight (0.4 -> 0.7)" in run.refusal(*recipe, f"{mixture}.long.weight=0.7")
    assert "long: 40.0% of the tokens" in run.train(*recipe)
    assert "already finished" in run.train(*recipe)


def test_a_finished_run_says_so_and_changes_nothing_but_may_be_lengthened(stopped_at):
    run = stopped_at(7)
    before = run.snapshot()
    assert "already finished" in run.train()
    assert "already finished" in run.train("parallel.zero_stage=3", count=2)
    assert run.snapshot() == before
    assert "stages.extend.steps (3 -> 4)" in run.train("stages.extend.steps=4")
    assert [row["step"] for row in run.records()] == list(range(1, 9))


def test_metrics_have_each_step_once_after_a_kill_in_mid_line(stopped_at, whole_run):
    run = stopped_at(3)
    lines = (run.dir / "metrics.jsonl").read_text().splitlines(keepends=True)
    (run.dir / "metrics.jsonl").write_text("".join(lines[:5]) + lines[5][:40])
    run.train()
    assert run.curve() == whole_run.curve()


def test_init_from_takes_weights_architecture_and_rope_but_no_optimizer_state(run, whole_run):
    overrides = [f"init_from={whole_run.dir}", "parallel.zero_stage=3", "parallel.expert=2"]
    out = run.train(*overrides, "run.stop_at_step=1", count=2, fault=[steps_that_change_nothing])
    weights, *moments = run.state(1).chunk(3)
    assert torch.equal(weights, whole_run.state(7).chunk(3)[0])
    assert not torch.cat(moments).any()
    assert "YaRN x4" in out
    assert "Resuming" in run.train("run.stop_at_step=2")


def test_a_folder_that_is_not_a_run_is_not_overwritten(run):
    run.dir.mkdir()
    (run.dir / "config.yaml").write_text("mine")
    assert "config.yaml would be lost" in run.refusal()
    assert (run.dir / "config.yaml").read_text() == "mine"


def test_a_run_whose_checkpoints_went_missing_does_not_start_again(stopped_at):
    run = stopped_at(0)
    before = run.snapshot()
    assert "has saved before" in run.refusal(count=2)
    assert run.snapshot() == before


def test_a_stage_that_has_ended_keeps_its_schedule_unless_it_is_lengthened(stopped_at):
    run = stopped_at(4)
    assert "stages.pretrain.lr" in run.refusal("stages.pretrain.lr=5e-4")
    run.train("stages.pretrain.lr=5e-4", "stages.pretrain.steps=5", "run.until=pretrain")
    assert [row["stage"] for row in run.records()] == ["pretrain"] * 5


@contextlib.contextmanager
def rank_1_sees_an_older_listing():
    """As when the source run commits a save between the ranks' looks. Also, no file may be hashed twice."""
    listing = directory._list_saved
    with (
        mock.patch(
            "gptoss_train.run.directory._list_saved",
            lambda path: dict(list(listing(path).items())[: 7 - dist.get_rank()]),
        ),
        mock.patch("gptoss_train.checkpoint.manifest.file_sha256", wraps=file_sha256) as digest,
        steps_that_change_nothing(),
    ):
        yield
    assert digest.call_count == 2 - dist.get_rank()


def test_all_ranks_start_from_one_checkpoint_of_a_live_run(run, whole_run):
    out = run.train(f"init_from={whole_run.dir}", "run.stop_at_step=1", count=2, fault=[rank_1_sees_an_older_listing])
    assert f"Starting from {whole_run.checkpoint(7)}" in out
    assert torch.equal(run.state(1).chunk(3)[0], whole_run.state(7).chunk(3)[0])
