"""resume_from."""

import contextlib
import shutil
from dataclasses import replace
from unittest import mock

import pytest
import torch

from tests.support.runs import command, write_corpus


def test_with_nothing_changed_a_branch_is_its_parents_continuation_and_leaves_it_alone(run, whole_run):
    before = whole_run.snapshot()
    assert f"Branching from {whole_run.checkpoint(2)}" in run.train(f"resume_from={whole_run.checkpoint(2)}")
    assert run.curve() == whole_run.curve()[2:]
    assert torch.equal(run.state(7), whole_run.state(7))
    assert whole_run.snapshot() == before
    assert (run.dir / "run.json").read_text() != (whole_run.dir / "run.json").read_text()


def test_a_branch_from_a_stages_end_does_not_warn_that_it_has_nothing_to_plot(run, whole_run):
    with_wandb = ("wandb.mode=offline", "run.stop_at_step=5")
    assert "could not be drawn" not in run.train(f"resume_from={whole_run.checkpoint(4)}", *with_wandb)


def test_a_branch_may_change_layout_and_schedule_and_outlives_its_parent(stopped_at, whole_run, tmp_path):
    parent = stopped_at(2)
    branch, before = replace(parent, dir=tmp_path / "branch"), parent.snapshot()
    changes = ("stages.pretrain.steps=6", "stages.pretrain.schedule=linear", "stages.pretrain.final_lr_ratio=0")
    out = branch.train(f"resume_from={parent.dir}", *changes, "run.stop_at_step=3", "parallel.zero_stage=3", count=2)
    assert "stages.pretrain.steps (4 -> 6)" in out and parent.snapshot() == before
    assert torch.equal(branch.state(2), whole_run.state(2))
    shutil.rmtree(parent.dir)
    assert "Resuming" in branch.train(f"resume_from={parent.dir}/", *changes, "run.stop_at_step=4")
    assert "resume_from (" in branch.refusal(f"resume_from={whole_run.dir}", *changes)
    branch.train(*changes, "run.until=pretrain")
    assert [row["lr"] for row in branch.records()] == pytest.approx([1e-4 * left / 6 for left in (4, 3, 2, 1)])

    twig = replace(parent, dir=tmp_path / "twig")
    twig.train(f"resume_from={branch.dir}", *changes, "stages.extend.seq_len=64", "stages.extend.steps=1")
    assert [(row["step"], row["stage"]) for row in twig.records()] == [(7, "extend")]


@pytest.mark.parametrize(
    ("source", "folder"),
    [("", ""), ("checkpoints/step-00000001", ""), ("checkpoints", "more"), ("", "checkpoints/x"), ("", "../link")],
)
def test_a_branch_inside_its_parent_is_refused(stopped_at, source, folder):
    parent = stopped_at(2)
    (parent.dir.parent / "link").symlink_to(parent.dir)
    before = parent.snapshot(), sorted(parent.dir.rglob("*"))
    message = replace(parent, dir=parent.dir / folder).refusal(f"resume_from={parent.dir / source}")
    assert "would write into its parent" in message
    assert (parent.snapshot(), sorted(parent.dir.rglob("*"))) == before


@pytest.mark.parametrize("change", ["optimizer=muon", "seed=1", "model.hidden_size=32", "data.val_fraction=0.3"])
def test_a_branch_cannot_rewrite_its_parents_past(run, whole_run, change):
    message = run.refusal(f"resume_from={whole_run.checkpoint(2)}", change)
    assert change.split("=")[0] in message and f"init_from={whole_run.checkpoint(2)}" in message
    assert not run.dir.exists()


def test_weights_without_optimizer_state_are_pointed_to_init_from(run, whole_run, tmp_path):
    assert "does not exist" in run.refusal(f"resume_from={tmp_path / 'out'}", count=2)
    command("export", [f"source={whole_run.dir}", f"out={tmp_path / 'out'}"])
    assert "use init_from" in run.refusal(f"resume_from={tmp_path / 'out'}")


@contextlib.contextmanager
def removed_after_its_check(folder):
    from gptoss_train.training import startup as setup

    def prepare_data(*arguments, real=setup.prepare_data, **options):
        shutil.rmtree(folder)
        return real(*arguments, **options)

    with mock.patch.object(setup, "prepare_data", prepare_data):
        yield


def test_a_parent_that_is_pruned_under_a_branch_is_named_and_the_branch_can_begin_again(stopped_at, tmp_path):
    parent = stopped_at(3)
    branch, fault = replace(parent, dir=tmp_path / "branch"), [removed_after_its_check, str(parent.checkpoint(3))]
    assert "was removed while it was in use" in branch.refusal(f"resume_from={parent.dir}", fault=fault)
    branch.train(f"resume_from={parent.dir}", "run.stop_at_step=3")
    assert branch.saved_steps() == [2, 3]


def test_a_branch_may_end_its_stage_at_the_fork_and_go_on_with_other_text(run, whole_run, tmp_path):
    other = write_corpus(tmp_path / "other.jsonl", seed=1)
    anneal = [
        f"+data.sources.other.paths=['{other}']",
        "+stages.anneal.steps=2",
        "+stages.anneal.mixture.other.weight=1",
    ]
    out = run.train(f"resume_from={whole_run.checkpoint(2)}", "stages.pretrain.steps=2", "~stages.extend", *anneal)
    assert [(row["step"], row["stage"]) for row in run.records()] == [(3, "anneal"), (4, "anneal")]
    assert "other: 100.0% of the tokens" in out
