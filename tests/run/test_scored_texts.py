"""Only losses of one text share a table, a block of the summary or a curve."""

import json
import re
import shutil

import pytest

from gptoss_train.tools import charts
from gptoss_train.tools.compare import format_comparison, read_runs
from gptoss_train.tools.compare_charts import comparison_chart
from tests.support.runs import TinyRun, write_corpus
from tests.tools.run_folders import write_run

MEASURES = "eval.tokens=256", "eval.retrieval.tasks=[]"


@pytest.fixture(scope="module")
def extended(ranks, corpus_file, tmp_path_factory):
    """A run that pretrains on `main` and extends on `books`, and what it printed."""
    folder = tmp_path_factory.mktemp("extended")
    books = write_corpus(folder / "books.jsonl", seed=1)
    run = TinyRun(ranks, corpus_file, folder / "run")
    source = f"+data.sources.books.paths=['{books}']", "+stages.extend.mixture={books: {weight: 1}, main: {weight: 0}}"
    return run, run.train(*MEASURES, *source, "eval.sources=[main]")


def tables(*folders):
    """By title, each row's cells."""
    found = [
        [re.split(r"\s{2,}", line) for line in each.splitlines()]
        for each in format_comparison(read_runs(folders)).split("\n\n")
    ]
    return {head[0]: rows for head, *rows in found}


def rewrite(folder, change):
    path = folder / "evaluations.jsonl"
    path.write_text("".join(json.dumps(change(json.loads(line))) + "\n" for line in path.read_text().splitlines()))


def test_the_summary_lists_each_loss_under_its_text(extended):
    run, printed = extended
    blocks = [block.splitlines() for block in printed.partition("Summary")[2].split("Held-out text of ")[1:]]
    shown = [(block[0].split(",")[0], re.findall(r": (\d\.\d{4})", "\n".join(block))) for block in blocks]
    records = run.records("evaluations")

    def losses(name, part):
        return name, [f"{record['sources'][name]['loss']:.4f}" for record in part]

    assert shown == [losses("main", records[:1]), losses("books", records[1:]), losses("main", records[1:])]


def test_the_loss_chart_has_a_curve_for_each_text_from_before_its_stage(extended):
    run, _ = extended
    records = run.records("evaluations")
    points = [[record["step"], record["loss"]] for record in records]
    lines = charts.loss_chart(run.records(), records).axes[0].lines
    assert {line.get_label(): line.get_xydata().tolist() for line in lines if "held out" in line.get_label()} == {
        "held out, main at 32 tokens": points[:1],
        "held out, books at 128 tokens": points[1:],
    }


def test_compare_gives_the_loss_of_each_source(extended):
    run, _ = extended
    found = tables(run.dir)
    for name, figures in run.records("evaluations")[-1]["sources"].items():
        assert found[f"Held out, extend at 128 tokens: {name}"][0][2] == f"{figures['loss']:.4f}"


def test_runs_share_a_table_and_a_panel_by_what_their_files_hold_and_not_by_their_names(extended, tmp_path):
    first, _ = extended
    corpora = {
        "moved": shutil.copy(first.corpus, tmp_path / "moved.jsonl"),
        "other": write_corpus(tmp_path / "other.jsonl", 2),
    }
    for name, corpus in corpora.items():
        TinyRun(first.ranks, corpus, tmp_path / name).train(*MEASURES, "run.until=pretrain", "seed=1")
    folders = first.dir, tmp_path / "moved", tmp_path / "other"
    pretraining = [rows for title, rows in tables(*folders).items() if "pretrain at 32" in title]
    assert [[row[0][0] for row in rows] for rows in pretraining] == [["1", "2"], ["3"]]
    runs = read_runs(folders)
    panels = comparison_chart(runs, [run.tokens for run in runs], "tokens").axes
    assert [len(axes.lines) for axes in panels if "at 32" in axes.get_title()] == [2, 1]


def test_an_older_record_joins_the_text_that_has_its_counts_and_settings(extended, tmp_path):
    run, _ = extended

    def as_version_1(record):
        for figures in (record, *record["sources"].values()):
            figures.pop("text_id", None)
        record.pop("pooled", None)
        record["sources"]["main"]["bytes"] += record["seq_len"] // 128  # The extension scored other text of it.
        return record | {"version": 1}

    rewrite(shutil.copytree(run.dir, tmp_path / "older"), as_version_1)
    held_out = [rows for title, rows in tables(run.dir, tmp_path / "older").items() if title.startswith("Held out")]
    assert [[row[0][0] for row in rows] for rows in held_out] == [["1", "2"], ["1", "2"], ["1"], ["2"]]


def test_runs_with_other_prompts_share_no_row_of_tasks(tmp_path):
    folders = [write_run(tmp_path / name) for name in "abc"]
    for folder, prompts in zip(folders, ("all", "all", "few"), strict=True):
        tasks = {"tasks": {"pick": {"acc,none": 0.5}}, "task_texts": {"pick": {"text_id": prompts}}}
        rewrite(
            folder,
            lambda record, tasks=tasks: record | tasks | {"version": 2, "text_id": "a", "pooled": [], "sources": {}},
        )
    assert tables(*folders)["Tasks, as last run"] == [
        ["pick acc (text all)", "0.5000", "0.5000", "-"],
        ["pick acc (text few)", "-", "-", "0.5000"],
    ]


def test_a_last_loss_that_is_not_finite_is_shown_as_such(tmp_path):
    rewrite(write_run(tmp_path / "run"), lambda record: record | {"loss": None, "bits_per_byte": None})
    assert tables(tmp_path / "run")["Held out, only at 10 tokens"][0][2] == "not finite"
