"""Real runs keep the checkpoints that a user would want, and no command takes a wrecked or an older one in silence."""

import contextlib
import json
import math
import re
import shutil
from dataclasses import replace
from pathlib import Path
from unittest import mock

import pytest
import torch

from gptoss_train import load_model
from gptoss_train.config.commands import ExportConfig
from gptoss_train.errors import UserError
from gptoss_train.tools.export import export
from tests.support.faults import Favour, wrecked_at
from tests.support.runs import thorough

FIXTURES = Path(__file__).parents[1] / "fixtures"
EVERY_STEP = ("checkpoint.every_steps=1", "checkpoint.keep=1")


def tear(checkpoint):
    (checkpoint / "rank-00000.safetensors").write_bytes(b"torn")


def run_of_format_3(run):
    """Copy a run that was stopped after step 5, and return the overrides that go on with it."""
    shutil.copytree(FIXTURES / "run_v3", run.dir)
    overrides = json.loads((run.dir / "expected.json").read_text())["overrides"]
    return [*overrides, f"data.paths=['{FIXTURES / 'run_v1/texts.jsonl'}']"]


def test_lengthening_a_finished_stage_keeps_the_finished_model(stopped_at):
    run = stopped_at(7)
    run.train("stages.extend.steps=6", *EVERY_STEP)
    assert run.saved_steps() == [4, 7, 10]


def test_a_stage_that_was_cut_short_at_an_older_releases_checkpoint_keeps_it(run):
    overrides = [each for each in run_of_format_3(run) if not each.startswith(("checkpoint.", "eval.tokens"))]
    overrides += ["+stages.last.steps=1", "run.until=extend"]
    run.train(*overrides, "eval.tokens=128", "eval.retrieval.tasks=[]", "stages.extend.steps=1")
    run.train(*overrides, "stages.extend.steps=4", *EVERY_STEP)
    assert run.saved_steps() == [5, 8]


@pytest.mark.parametrize(
    ("step", "count", "layout"),
    [
        (4, 1, []),
        (7, 1, []),
        (7, 2, ["parallel.zero_stage=3", "parallel.expert=2", "parallel.sequence=2"]),
    ],
)
def test_a_last_update_that_wrecks_the_weights_is_a_divergence_with_evaluation_off(run, step, count, layout):
    message = run.refusal(*EVERY_STEP, *layout, count=count, fault=[wrecked_at, [step]])
    assert "diverged at the end of stage" in message and f"healthy checkpoint is {run.checkpoint(step - 1)}" in message
    assert run.saved_steps()[-1] == step - 1 and run.records()[-1]["step"] == step
    assert len(list(run.dir.glob(f"checkpoints/step-{step:08d}.diverged-*"))) == 1


def test_a_wrecked_end_of_a_stage_is_rolled_back(run):
    scored = ("eval.tokens=128", "eval.retrieval.tasks=[]")
    assert "rolls back to it" in run.train(*EVERY_STEP, *scored, "guard.max_rollbacks=1", fault=[wrecked_at, [4]])
    assert max(record["loss"] for record in run.records("evaluations")) < 6
    assert [record["replaced"] for record in run.records("rollbacks")] == [[4, 4]]
    assert run.saved_steps() == [4, 7] and max(row["loss"] for row in run.records()) < 6


@contextlib.contextmanager
def forgets_everything_at(number):
    """After that step every weight is zero, so the loss is a blind guess's and stays so."""
    from gptoss_train.training.trainer import Trainer

    real = Trainer.step

    def step(self, stage, batch):
        if self.state.step == number:
            self.train_step.engine.load(lambda name, start, stop: torch.zeros(stop - start), None)
        real(self, stage, batch)

    with mock.patch.object(Trainer, "step", step):
        yield


def test_a_short_stage_that_undoes_the_training_before_it_is_a_divergence(run):
    overrides = ("stages.pretrain.steps=30", "stages.pretrain.lr=2e-2", "stages.extend.steps=4")
    message = run.refusal(*overrides, fault=[forgets_everything_at, 31])
    assert run.records()[-1]["loss"] == pytest.approx(math.log(300), abs=0.01)
    assert "end of stage extend" in message and "batch of step 31" in message
    assert run.saved_steps() == [30]


def test_harder_data_in_a_last_stage_of_one_step_is_no_divergence(run, tmp_path):
    other = tmp_path / "digits.jsonl"
    other.write_text("".join(json.dumps({"text": str(7**number)}) + "\n" for number in range(100, 300)))
    source = ["+data.sources.digits.kind=files", f"+data.sources.digits.paths=['{other}']"]
    stage = "+stages.last={steps:1,seq_len:128,batch_tokens:128,lr:1e-4,mixture:{digits:{source:digits,weight:1}}}"
    run.train("stages.pretrain.steps=30", "stages.pretrain.lr=2e-2", "tokenizer.sample_mb=1", *source, stage)
    *_, before, last = (row["loss"] for row in run.records())
    assert last > before + 2 and run.saved_steps() == [30, 33, 34]


def test_a_stop_on_the_update_that_wrecks_keeps_the_sound_checkpoint_and_export_refuses(run, tmp_path):
    overrides = (*EVERY_STEP, "stages.pretrain.steps=8")
    assert "may have begun to diverge" in run.train(*overrides, "run.stop_at_step=3", fault=[wrecked_at, [3]])
    assert run.saved_steps() == [2, 3]
    with pytest.raises(UserError, match=r"may have diverged.*give \S+step-00000002 .*give \S+step-00000003"):
        export(ExportConfig(source=str(run.dir), out=str(tmp_path / "out")))
    assert not (tmp_path / "out").exists()
    # A new learning rate must not make the wrecked loss the baseline.
    assert f"healthy checkpoint is {run.checkpoint(2)}" in run.refusal(*overrides, "stages.pretrain.lr=5e-5")


@pytest.mark.parametrize("loss", [267.0, None])
def test_an_older_releases_checkpoint_with_a_wrecked_closing_evaluation_is_taken_only_by_name(run, loss, caplog):
    run_of_format_3(run)
    with (run.dir / "evaluations.jsonl").open("a") as file:
        file.write(json.dumps({"step": 5, "stage": "extend", "moment": "end", "tokens": 99, "loss": loss}) + "\n")
    with pytest.raises(UserError, match="held-out loss"):
        load_model(run.dir)
    load_model(run.checkpoint(5))
    assert "may have diverged" in caplog.text


def test_the_last_checkpoint_before_a_routers_collapse_outlives_a_resume(run):
    term = f"loss.terms.t._target_={Favour.__module__}.Favour"
    overrides = (*EVERY_STEP, term, "stages.pretrain.steps=24", "stages.pretrain.lr=3e-2", "run.until=pretrain")
    run.train(*overrides, "run.stop_at_step=20")
    run.train(*overrides)
    busy = {row["step"]: max(sum(sorted(layer)[2:]) for layer in row["expert_load"]) for row in run.records()}
    assert busy[24] > 0.99
    assert run.saved_steps() == [max(step for step, share in busy.items() if share < 0.9), 24]


@pytest.mark.parametrize("key", ["init_from", thorough("resume_from")])
def test_another_run_does_not_start_from_an_older_checkpoint_of_a_damaged_one(stopped_at, tmp_path, key):
    parent = stopped_at(7)
    tear(parent.checkpoint(7))
    message = replace(parent, dir=tmp_path / "child").refusal(f"{key}={parent.dir}", count=2)
    assert f"{parent.checkpoint(7)} is damaged" in message and f"give {parent.checkpoint(6)}" in message


def test_a_finished_run_that_has_lost_its_last_checkpoint_is_not_loaded_from_an_older_one(stopped_at):
    run = stopped_at(7)
    shutil.rmtree(run.checkpoint(7))
    with pytest.raises(UserError, match=r"step-00000007 is missing.*give \S+step-00000006"):
        load_model(run.dir)


def test_loading_a_run_says_which_step_and_stage_it_took(whole_run, capsys):
    load_model(whole_run.dir)
    load_model(whole_run.checkpoint(3))
    newest, named = capsys.readouterr().err.splitlines()
    assert newest == f"Using {whole_run.checkpoint(7)}: step 7, the end of stage extend."
    assert named.endswith("step 3, after 3 of the 4 steps of stage pretrain, before stage extend.")


def test_a_resume_takes_the_uploaded_copy_of_a_damaged_checkpoint(run, whole_run, tmp_path):
    upload = f"checkpoint.upload=file://{tmp_path}/store"
    run.train(upload, "run.stop_at_step=6")
    tear(run.checkpoint(6))
    out = run.train(upload)
    assert re.search(r"step-00000006 is damaged.*copy from file://", out) and "after step 6" in out
    assert torch.equal(run.state(7), whole_run.state(7))
    assert len(list(run.dir.glob("checkpoints/step-00000006.damaged-*"))) == 1
