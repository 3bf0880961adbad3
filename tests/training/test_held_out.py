"""A run's record of its held-out text, through resumes, branches, `init_from`, `inspect` and `eval`."""

import contextlib
import json
import re
import shutil
from dataclasses import replace
from pathlib import Path
from unittest import mock

import pytest

from gptoss_train.training.startup import PreparedRun
from tests.data.corpora import prose, write_jsonl
from tests.support.runs import TinyRun, command
from tests.training.launches import small_slices

TEXTS = prose(40, words=(12, 24))
SCORING = ["eval.tokens=4096", "eval.retrieval.tasks=[]"]


@pytest.fixture
def run(ranks, tmp_path):
    return TinyRun(ranks, Path(write_jsonl(tmp_path / "texts.jsonl", TEXTS)), tmp_path / "run")


def exam(run, texts, name="exam"):
    return f"+data.sources.{name}.val_paths=['{write_jsonl(run.dir.parent / f'{name}.jsonl', texts)}']"


def second_stage_on(run, texts):
    path = write_jsonl(run.dir.parent / "later.jsonl", texts)
    return [
        f"+data.sources.later.paths=['{path}']",
        "data.sources.later.val_fraction=0",
        "+stages.extend.mixture.later.weight=1",
    ]


def evaluate(run, *arguments, source=None):
    """The record that `eval` writes, or its refusal."""
    out = run.dir.parent / "scores.json"
    arguments = [f"source='{source or run.dir}'", f"out='{out}'", *SCORING, *arguments]
    (result,) = run.ranks(1, command, name="eval", arguments=arguments)
    return result["error"] or json.loads(out.read_text())


@contextlib.contextmanager
def as_an_earlier_release():
    """Its checkpoints have no record, and it drops nothing."""
    make_state = PreparedRun.make_run_state
    with (
        mock.patch.object(PreparedRun, "make_run_state", lambda run: replace(make_state(run), data_record=None)),
        mock.patch("gptoss_train.data.run_corpus.drop_held_out", lambda _, corpus, *rest: (corpus, set())),
    ):
        yield


def test_a_test_set_is_dropped_from_training_and_is_scored_by_the_run_and_by_eval(run, tmp_path):
    settings = [exam(run, TEXTS[:10]), "data.val_fraction=0.1", *SCORING]
    run.train(*settings, count=2)
    shown = command("inspect", [f"source='{run.dir}'", "step=5"])["out"]
    assert any(text in shown for text in TEXTS[10:]) and not any(f"| {text}<" in shown for text in TEXTS[:10])
    scores, logged = evaluate(run), run.records("evaluations")[-1]
    assert scores["held_out_by_run"] is True
    assert scores["sources"]["exam"]["loss"] == pytest.approx(logged["sources"]["exam"]["loss"], rel=1e-5)


@pytest.mark.parametrize("cache", ["kept", "lost"])
def test_what_a_finished_stage_held_out_stays_out_of_a_stage_that_is_added_later(run, tmp_path, cache):
    held_out = write_jsonl(tmp_path / "held.jsonl", prose(5, 1, (12, 24)))
    settings = [f"data.val_paths=['{held_out}']", *second_stage_on(run, prose(30, 2, (12, 24)))]
    run.train(*settings)
    if cache == "lost":
        shutil.rmtree(tmp_path / "cache")
    last = write_jsonl(tmp_path / "last.jsonl", [*prose(5, 1, (12, 24)), *prose(8, 3, (12, 24))])
    added = [f"+data.sources.last.paths=['{last}']", "data.sources.last.val_fraction=0"]
    out = run.train(*settings, *added, "+stages.final.steps=1", "+stages.final.mixture.last.weight=1")
    assert "last: 8 document(s)" in out


@pytest.mark.parametrize("how", ["resume", "cache lost", "branch", "init_from"])
def test_text_that_an_earlier_stage_trained_on_cannot_become_a_test_set(run, tmp_path, how):
    settings = ["data.val_fraction=0", *second_stage_on(run, prose(30, 2, (12, 24)))]
    run.train(*settings, "run.stop_at_step=5")
    if how == "cache lost":
        shutil.rmtree(tmp_path / "cache")
    elif how != "resume":
        settings.append(f"{'resume_from' if how == 'branch' else how}='{run.dir}'")
        run = replace(run, dir=tmp_path / "child")
    settings += [exam(run, [*TEXTS[:3], "A text that no stage has seen."]), "run.stop_at_step=6"]
    refusal = run.refusal(*settings)
    assert "3 of the 4 held-out document(s) of the source 'exam' were already trained on" in refusal
    assert "'main' of stage pretrain" in refusal and "data.val_skip_trained=true" in refusal


def test_val_paths_are_held_out_and_scored_though_no_stage_draws_on_their_source(run, tmp_path):
    held_out = write_jsonl(tmp_path / "held.jsonl", prose(5, 1, (12, 24)))
    settings = second_stage_on(run, [*prose(5, 1, (12, 24)), *prose(8, 3, (12, 24))])
    out = run.train(*settings, "+stages.pretrain.mixture.later.weight=1", f"data.val_paths=['{held_out}']", *SCORING)
    assert "later: 8 document(s)" in out and "main" in run.records("evaluations")[-1]["sources"]


def test_a_fine_tune_is_compared_with_its_parents_files_or_else_labelled(run, tmp_path):
    write_jsonl(run.corpus, [f"{text}\n" for text in TEXTS])
    run.train("data.val_fraction=0", "run.stop_at_step=1")
    child = replace(run, corpus=Path(write_jsonl(tmp_path / "new.jsonl", prose(30, 2))), dir=tmp_path / "child")
    settings = [f"init_from='{run.dir}'", exam(run, TEXTS[:3]), "run.stop_at_step=1"]
    seen = "3 of the 3 held-out document(s) of the source 'exam' were already trained on"
    assert seen in command("prepare", child.arguments(*settings))["error"]
    shutil.rmtree(tmp_path / "cache")
    assert seen in child.refusal(*settings)

    shutil.rmtree(tmp_path / "cache")
    run.corpus.rename(tmp_path / "elsewhere")
    child.train(*settings, *SCORING)
    assert child.records("evaluations")[0]["held_out_by_run"] is None
    scores = evaluate(child)
    assert scores["held_out_by_run"] is None and "may have been trained on" in scores["text"]


@contextlib.contextmanager
def sampling(has_record=True):
    with small_slices(), contextlib.nullcontext() if has_record else as_an_earlier_release():
        yield


@pytest.mark.parametrize("has_record", [True, False], ids=["cache lost", "earlier release"])
def test_only_the_sample_that_a_finished_stage_took_counts_as_trained_on(run, tmp_path, has_record):
    texts = prose(200, words=(12, 24))
    write_jsonl(run.corpus, texts)
    settings = ["data.val_fraction=0", *second_stage_on(run, prose(30, 2, (12, 24)))]
    out = run.train(*settings, "run.stop_at_step=5", fault=(sampling, has_record))
    sampled = re.search(r"main: .* a random sample of [\d,]+ tokens in (\d+) document", out)[1]
    if has_record:
        shutil.rmtree(tmp_path / "cache")
    assert run.refusal(*settings, exam(run, texts), fault=(sampling,)).startswith(f"{sampled} of the 200 held-out")


def test_a_run_of_an_earlier_release_that_trained_on_its_test_set_is_told_how_to_go_on(run, tmp_path):
    unseen = "A text that no stage has seen."
    settings = [exam(run, [*TEXTS[:3], unseen]), "data.val_fraction=0.1", *SCORING]
    whole = replace(run, dir=tmp_path / "whole")
    whole.train(*settings, fault=(as_an_earlier_release,))
    run.train(*settings, "run.stop_at_step=2", fault=(as_an_earlier_release,))
    assert "of the source 'exam' were already trained on" in run.refusal(*settings)
    run.train(*settings, "data.val_skip_trained=true")
    assert run.curve() == whole.curve()
    sizes = [each.records("evaluations")[-1]["sources"]["exam"]["bytes"] for each in (run, whole)]
    assert sizes[0] < sizes[1] and evaluate(run)["sources"]["exam"]["bytes"] == sizes[0]


def test_held_out_files_change_on_a_resume_only_when_asked_and_the_old_ones_stay_out(run, tmp_path):
    first = write_jsonl(tmp_path / "first.jsonl", TEXTS[:5])
    whole = replace(run, dir=tmp_path / "whole")
    whole.train(f"data.val_paths=['{first}']")
    run.train(f"data.val_paths=['{first}']", "run.stop_at_step=2")
    write_jsonl(Path(first), [*TEXTS[:5], "One more text."])
    assert "held-out text of the source 'main' has changed since step 2" in run.refusal(f"data.val_paths=['{first}']")
    out = run.train(f"data.val_paths=['{write_jsonl(tmp_path / 'second.jsonl', prose(5, 1))}']")
    assert "Changed from step 3 on: the held-out text of 'main'" in out
    assert run.curve() == whole.curve()


@pytest.mark.parametrize("fault", [None, (as_an_earlier_release,)], ids=["recorded", "earlier release"])
def test_eval_refuses_a_share_that_has_changed_and_labels_text_that_is_asked_for(run, tmp_path, fault):
    run.train("data.val_fraction=0.2", "run.until=pretrain", fault=fault)
    named = evaluate(run, f"data.val_paths=['{run.corpus}']", f"data.cache_dir='{tmp_path}/cache'")
    write_jsonl(run.corpus, [*TEXTS[::2], *prose(5, 1)])
    assert "no longer gives the held-out text" in evaluate(run)
    assert named["held_out_by_run"] is False and "that the weights were trained on" in named["text"]


def test_eval_scores_the_sources_that_the_run_used_also_from_a_checkpoint_alone(run, tmp_path):
    unused = write_jsonl(tmp_path / "unused.jsonl", prose(30, 2))
    mixture = ["+stages.pretrain.mixture.main.weight=1", "+stages.pretrain.mixture.unused.weight=0"]
    run.train(f"+data.sources.unused.paths=['{unused}']", *mixture, *SCORING, "run.until=pretrain")
    logged = run.records("evaluations")[-1]
    for source in (run.dir, shutil.copytree(run.checkpoint(4), tmp_path / "alone")):
        scores = evaluate(run, source=source)
        assert list(scores["sources"]) == ["main"]
        assert scores["loss"] == pytest.approx(logged["loss"], rel=1e-5)
