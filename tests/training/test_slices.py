"""Whole commands on a source of which the run needs only a part."""

import contextlib
import json
import re
import shlex
import shutil
from pathlib import Path
from unittest import mock

import pytest

from gptoss_train.engine.machine import Machine
from tests.data.corpora import prose, write_jsonl
from tests.support.runs import TinyRun, command
from tests.training.launches import small_slices

CONSTANT = ["stages.pretrain.warmup=0", "stages.pretrain.final_lr_ratio=1"]  # so a stage's length changes no step


def said(name, *arguments, may_tokenize=True):
    with small_slices(may_tokenize):
        result = command(name, list(arguments))
    assert result["error"] is None, result["error"]
    return result["out"]


@pytest.fixture
def run(ranks, tmp_path):
    return TinyRun(ranks, Path(write_jsonl(tmp_path / "texts.jsonl", prose(3000, words=(3, 9)))), tmp_path / "run")


def test_prepare_train_inspect_and_eval_agree_through_a_lengthening_and_a_branch(run, tmp_path):
    settings = [*CONSTANT, "eval.tokens=256", "eval.retrieval.tasks=[]"]
    ready = (small_slices, False, str(tmp_path / "rows"))
    assert re.search(r" \d+\.\d\d% of the source is tokenized", said("prepare", *run.arguments(*settings)))
    second_step = said("inspect", *run.arguments(*settings), "step=2", may_tokenize=False)
    assert "epochs of a random sample" in run.train(*settings, "run.until=pretrain", fault=ready)

    longer = [*settings, "stages.pretrain.steps=12"]
    assert "goes on from" in said("prepare", *run.arguments(*longer))
    last_step = said("inspect", *run.arguments(*longer), "step=12", may_tokenize=False)
    run.train(*longer, fault=ready)
    rows = [tuple(json.loads(line)[1]) for line in (tmp_path / "rows").read_text().splitlines()]
    assert len(set(rows)) == len(rows) == 12 * 4 + 3 * 2
    for step, before in ((2, second_step), (12, last_step)):
        after = said("inspect", f"source='{run.dir}'", f"step={step}", may_tokenize=False)
        assert after.splitlines()[1:] == before.splitlines()[1:]

    branch = TinyRun(run.ranks, run.corpus, tmp_path / "branch")
    branch.train(*longer, f"resume_from={run.checkpoint(4)}", fault=(small_slices, False))
    assert branch.curve() == run.curve()[4:]

    report = tmp_path / "report.json"
    said("eval", f"source='{run.dir}'", *settings[2:], f"out='{report}'", may_tokenize=False)
    assert json.loads(report.read_text())["loss"] == pytest.approx(run.records("evaluations")[-1]["loss"], rel=1e-5)


def test_eval_of_named_text_tokenizes_little_besides_what_is_held_out(run, tmp_path):
    run.train("eval.tokens=256", fault=(small_slices,))
    cache, report = tmp_path / "other_cache", tmp_path / "report.json"
    text = ("data=files", f"data.paths=['{run.corpus}']", f"data.cache_dir='{cache}'")
    said("eval", f"source='{run.dir}'", *text, "eval.tokens=256", "eval.retrieval.tasks=[]", f"out='{report}'")
    assert json.loads(report.read_text())["loss"] == pytest.approx(run.records("evaluations")[-1]["loss"], rel=1e-5)
    assert sum(path.stat().st_size for path in cache.rglob("tokens.bin")) < run.corpus.stat().st_size / 4


def test_a_sampled_run_goes_on_from_a_prepared_folder_on_two_ranks(run, tmp_path):
    whole = TinyRun(run.ranks, run.corpus, tmp_path / "whole")
    whole.train(fault=(small_slices,))
    run.train("run.stop_at_step=2", fault=(small_slices,))
    assert "3,000" not in said("prepare", *run.arguments())
    counts = re.findall(r"([\d,]+) document\(s\) and", said("prepare", *run.arguments(), f"out='{tmp_path}/out'"))
    assert sum(int(count.replace(",", "")) for count in counts) == 3000
    run.corpus.unlink()
    shutil.rmtree(tmp_path / "cache")
    run.train("data=tokens", f"data.paths=['{tmp_path}/out']", count=2, fault=(small_slices, False))
    assert [row[2] for row in run.curve()] == pytest.approx([row[2] for row in whole.curve()], rel=1e-5)


@contextlib.contextmanager
def as_before_slices():
    with mock.patch("gptoss_train.training.startup.DataDemand", return_value=None):
        yield


def test_a_run_that_began_on_whole_sources_keeps_them_in_every_stage(run, tmp_path):
    whole = TinyRun(run.ranks, run.corpus, tmp_path / "whole")
    whole.train(fault=(as_before_slices,))
    run.train("run.stop_at_step=2", fault=(as_before_slices,))
    shutil.rmtree(tmp_path / "cache")
    said("prepare", *run.arguments())
    run.train("run.stop_at_step=3", fault=(small_slices, False))
    assert "random sample" not in run.train(fault=(small_slices, False))
    assert run.curve() == whole.curve()


def test_prepare_passes_over_a_run_on_other_data_that_lies_in_the_default_folder(run, tmp_path, monkeypatch):
    run.train("run.stop_at_step=1")
    monkeypatch.chdir(tmp_path)
    shutil.copytree(run.dir, "runs/tiny-quickstart")
    unnamed = [each for each in run.arguments() if not each.startswith("run.dir")]
    assert "goes on from" in said("prepare", *unnamed)
    out = said("prepare", *unnamed, f"data.paths=['{write_jsonl(tmp_path / 'other.jsonl', prose(99, 1))}']")
    assert "goes on from" not in out and "Training a tokenizer" in out


@contextlib.contextmanager
def holding_gpus():
    """Only the preparation is told so. Opening any weights fails."""
    with (
        mock.patch.object(Machine, "on_gpu", True),
        mock.patch("gptoss_train.training.startup._open_init_from", side_effect=RuntimeError("went on")),
        contextlib.suppress(RuntimeError),
    ):
        yield


@pytest.mark.parametrize("weights", ["none", "folder", "url"])
def test_a_gpu_job_is_sent_to_a_prepare_command_after_which_it_goes_on(run, whole_run, tmp_path, weights):
    source = {"none": "null", "folder": whole_run.dir, "url": f"file://{whole_run.dir}"}[weights]
    settings = ["data.max_prepare_minutes=1e-6", f"init_from={source}"]
    refusal = run.refusal(*settings, fault=(holding_gpus,))
    assert not list(tmp_path.rglob("*.safetensors")) and not list(tmp_path.rglob("tokens.bin"))
    program, name, *arguments = shlex.split(refusal.splitlines()[-1])
    assert (program, name, arguments) == ("gptoss", "prepare", run.arguments(*settings))
    assert command(name, arguments)["error"] is None
    assert run.attempt(*settings, fault=(holding_gpus,))[1] is None
