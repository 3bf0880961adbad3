import contextlib
import errno
import json
import os
import re
import shutil
import threading
from pathlib import Path
from unittest import mock

import pytest
import torch

import gptoss_train
from gptoss_train.errors import UserError
from gptoss_train.loading.sources import open_source
from gptoss_train.run import saver

FIXTURES = Path(__file__).parents[1] / "fixtures"


def flip_a_bit(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)


DAMAGE = {
    "truncated": lambda folder: os.truncate(folder / "rank-00000.safetensors", 1000),
    "flipped bit": lambda folder: flip_a_bit(folder / "rank-00000.safetensors"),
    "missing file": lambda folder: (folder / "rank-00000.safetensors").unlink(),
    "no manifest": lambda folder: (folder / "manifest.json").unlink(),
    "changed manifest": lambda folder: flip_a_bit(folder / "manifest.json"),
    "changed tokenizer": lambda folder: flip_a_bit(folder / "tokenizer.json"),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_checkpoint_is_named_skipped_and_kept(stopped_at, whole_run, damage):
    run = stopped_at(6)
    DAMAGE[damage](run.checkpoint(6))
    with pytest.raises(UserError, match=r"step-00000006 is damaged.*give \S+step-00000005 \(step 5, after 1 of the 3"):
        open_source(run.dir)
    with pytest.raises(UserError, match="damaged"):
        open_source(run.checkpoint(6))
    out = run.train("checkpoint.keep=1", "checkpoint.every_steps=1")
    assert f"{run.checkpoint(6)} is damaged" in out and f"Resuming from {run.checkpoint(5)}" in out
    assert len(list(run.dir.glob("checkpoints/step-00000006.damaged-*"))) == 1
    assert torch.equal(run.state(7), whole_run.state(7))


def test_with_no_good_checkpoint_the_run_stops_and_touches_nothing(stopped_at):
    run = stopped_at(2)
    DAMAGE["truncated"](run.checkpoint(1))
    DAMAGE["changed tokenizer"](run.checkpoint(2))  # the file that rank 1 checks
    before, message = run.snapshot(), run.refusal(count=2)
    assert str(run.checkpoint(1)) in message and str(run.checkpoint(2)) in message
    assert run.snapshot() == before


@pytest.mark.parametrize("file", ["checkpoints/step-00000002/manifest.json", "run.json"])
def test_a_newer_format_is_refused_and_not_taken_for_damage(stopped_at, file):
    run = stopped_at(2)
    (run.dir / file).write_text(json.dumps(json.loads((run.dir / file).read_text()) | {"format_version": 99}))
    assert "format 99" in run.refusal()
    assert run.saved_steps() == [1, 2]


def test_pruning_keeps_the_newest_and_each_stages_last(run):
    run.train("checkpoint.every_steps=1", "checkpoint.keep=2")
    assert sorted(path.name[-1] for path in (run.dir / "checkpoints").iterdir()) == ["4", "6", "7"]


@contextlib.contextmanager
def disk_full(steps, rank):
    real = saver.write_tensor_file

    def write(path, *rest):
        full = int(path.parent.name[5:13]) in steps and int(os.environ["RANK"]) == rank
        return real(Path("/dev/full") if full else path, *rest)

    with mock.patch.object(saver, "write_tensor_file", write):
        yield


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")
def test_a_full_disk_is_reported_and_leaves_earlier_checkpoints_whole(run):
    out, error = run.attempt("checkpoint.every_steps=1", "checkpoint.keep=1", count=2, fault=[disk_full, [2, 4], 1])
    assert "Step 2 was not saved: rank 1" in out and os.strerror(errno.ENOSPC) in out
    assert "Step 4 could not be saved" in error and f"last good checkpoint is {run.checkpoint(3)}" in error
    assert list((run.dir / "checkpoints").iterdir()) == [run.checkpoint(3)]
    assert "after step 3" in run.train()


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")
def test_three_failed_saves_in_a_row_stop_the_run(run):
    overrides = ("checkpoint.every_steps=1", "stages.pretrain.steps=12")
    error = run.refusal(*overrides, fault=[disk_full, [1, 2, 4, 5, 6], 0])
    assert "3 saves in a row" in error and f"last good checkpoint is {run.checkpoint(3)}" in error
    assert run.records()[-1]["step"] <= 7


@contextlib.contextmanager
def file_system_without(feature):
    real = Path.rename

    def rename(path, target):
        if path.is_dir() and any(path.iterdir()):
            raise OSError(errno.ENOTSUP, os.strerror(errno.ENOTSUP))
        return real(path, target)

    no_locks = mock.patch("fcntl.flock", side_effect=OSError(errno.ENOLCK, os.strerror(errno.ENOLCK)))
    with no_locks if feature == "locks" else mock.patch.object(Path, "rename", rename):
        yield


@pytest.mark.parametrize(("feature", "cause"), [("locks", "has no locks"), ("renames", "cannot rename a folder")])
def test_a_file_system_that_cannot_hold_a_run_is_refused_before_any_work(run, feature, cause):
    message = run.refusal(fault=[file_system_without, feature])
    assert cause in message and "checkpoint.upload" in message
    assert not run.dir.exists()


@contextlib.contextmanager
def a_share_goes_missing():
    real = saver.Saver.__init__

    def make(self, run_dir, shares, *rest):
        real(self, run_dir, shares[1:] if os.environ["RANK"] == "1" else shares, *rest)

    with mock.patch.object(saver.Saver, "__init__", make):
        yield


def test_a_save_whose_shares_leave_a_gap_is_not_committed(run):
    assert "do not cover" in run.refusal(count=2, fault=[a_share_goes_missing])
    assert run.saved_steps() == []


@contextlib.contextmanager
def writes_wait_for_the_next_step():
    from gptoss_train.training.trainer import Trainer

    stepped, real_step, real_write = threading.Event(), Trainer.step, saver.write_tensor_file

    def step(self, *arguments):
        real_step(self, *arguments)
        if self.state.step == 3:
            stepped.set()

    def write(*arguments):
        assert stepped.wait(120), "training waited for the write"
        return real_write(*arguments)

    with mock.patch.object(Trainer, "step", step), mock.patch.object(saver, "write_tensor_file", write):
        yield


def test_training_goes_on_during_a_write_and_does_not_leak_into_it(run, whole_run):
    run.train("checkpoint.every_steps=2", fault=[writes_wait_for_the_next_step])
    assert torch.equal(run.state(2), whole_run.state(2))


class Killed(BaseException):
    pass


@contextlib.contextmanager
def killed_in(target, when):
    """Nothing of the save runs past the `when`-th call of `target`, not even its clean-up."""
    patch, calls = mock.patch(target), []
    real, _ = patch.get_original()

    def call(*arguments, **keywords):
        if "checkpoint" in threading.current_thread().name:
            calls.append(1)
            if len(calls) == when:
                raise Killed
        return real(*arguments, **keywords)

    with mock.patch(target, call), pytest.raises(Killed):
        yield


@pytest.mark.parametrize(
    ("target", "when", "resumes_after"),
    [
        ("os.fsync", 1, None),  # the very first save
        ("gptoss_train.run.saver.write_tensor_file", 2, 1),
        ("gptoss_train.run.saver.write_atomically", 2, 1),  # the manifest
        ("pathlib.Path.rename", 2, 1),  # the commit
        ("pathlib.Path.rename", 3, 2),  # pruning
        ("shutil.rmtree", 1, 2),
    ],
)
def test_a_kill_at_any_phase_of_a_save_does_not_block_the_restart(run, whole_run, target, when, resumes_after):
    overrides = ("checkpoint.every_steps=1", "checkpoint.keep=1")
    run.train(*overrides, fault=[killed_in, target, when])
    out = run.train(*overrides)
    assert f"after step {resumes_after}." in out if resumes_after else "Resuming" not in out
    assert ("never finished" in out) == (resumes_after != 2)
    assert run.curve() == whole_run.curve()
    assert torch.equal(run.state(7), whole_run.state(7))


@pytest.mark.parametrize(
    ("version", "count", "layout"),
    [
        (1, 1, []),
        (1, 2, ["parallel.zero_stage=3", "parallel.expert=2", "memory.recompute=true"]),
        (1, 4, ["parallel.zero_stage=2", "parallel.sequence=2", "memory.offload_optimizer=true"]),
        (2, 1, []),
        (3, 1, []),
        (4, 1, []),
        (5, 1, []),
        (6, 1, []),
        (7, 1, []),
        (8, 1, [f"distill.teacher='{FIXTURES / 'run_v7'}'"]),
    ],
)
def test_a_run_of_each_checkpoint_format_loads_and_resumes(run, version, count, layout):
    """A fixture is a run that was stopped after step 5, with what its code then did next."""
    fixture = FIXTURES / f"run_v{version}"
    expected = json.loads((fixture / "expected.json").read_text())
    shutil.copytree(fixture, run.dir)
    assert json.loads((run.checkpoint(5) / "manifest.json").read_text())["format_version"] == version
    logits = gptoss_train.load_model(run.dir)(torch.arange(40)[None])
    assert logits[0, -1, :8].tolist() == pytest.approx(expected["logits"], abs=1e-5)
    texts = f"data.paths=['{FIXTURES / 'run_v1/texts.jsonl'}']"
    out = run.train(*expected["overrides"], texts, *layout, count=count)
    # The teacher of format 8 is in another place than it was, and its fingerprint must still match.
    moved = [f"Changed from step 6 on: distill.teacher (teacher -> {FIXTURES / 'run_v7'})"] if version == 8 else []
    assert "after step 5" in out and re.findall("Changed.*", out) == moved
    assert [row["loss"] for row in run.records()] == pytest.approx(expected["losses"], rel=1e-5)


def test_a_setting_that_is_newer_than_the_checkpoint_cannot_change_its_past(run):
    shutil.copytree(FIXTURES / "run_v1", run.dir)
    overrides = json.loads((run.dir / "expected.json").read_text())["overrides"]
    assert "freeze ([] -> ['router'])" in run.refusal(*overrides, "freeze=[router]")
