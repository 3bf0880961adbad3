"""`gptoss plan out=FILE`."""

import json
import os

import pytest

from tests.planning.plans import plan, rows
from tests.support.runs import command

OLD = '{"parameters": 1, "stages": {}}'
LONG_20B = ("model=gpt_oss_20b", "recipe=long_131k")


@pytest.fixture(autouse=True)
def in_an_empty_folder(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)


def test_the_file_has_the_configured_layouts_figures_even_where_another_is_better(tmp_path):
    out = plan(*LONG_20B, "stages.extend.sequence_parallel=1", "out=new/folder/plan.json")
    found = json.loads((tmp_path / "new/folder/plan.json").read_text())
    assert "Best layout" in out
    assert list(found) == ["parameters", "stages"] and found["parameters"] == 20_914_757_184
    assert list(found["stages"]) == ["pretrain", "extend"]
    stages = list(found["stages"].values())
    for stage in stages:
        assert list(stage) == ["fits", "peak_memory_gib", "host_memory_gib", "tokens_per_second", "mfu", "seq_len"]
        assert stage["host_memory_gib"] == pytest.approx(12 * 20_914_757_184 / 2**30)  # weights and moments in fp32
    assert [(stage["fits"], stage["seq_len"]) for stage in stages] == [(True, 4096), (False, 131_072)]
    assert rows(out, "Peak memory of one rank")[0] == [f"{stage['peak_memory_gib']:.1f} GiB" for stage in stages]
    assert rows(out, "tokens a second")[0] == [f"{stage['tokens_per_second']:,.0f}" for stage in stages]
    assert rows(out, "MFU")[0] == [f"{stage['mfu']:.0%}" for stage in stages]


def test_an_impossible_layout_is_an_error_and_leaves_the_old_file(tmp_path):
    (tmp_path / "plan.json").write_text(OLD)
    result = command("plan", [*LONG_20B, "cluster.gpus=2", "out=plan.json"])
    assert "out=plan.json describes the layout as configured" in result["error"] and "Use 1 or 2." in result["error"]
    assert not result["out"] and (tmp_path / "plan.json").read_text() == OLD


@pytest.mark.parametrize(
    ("out", "message"),
    [
        (".", "is not a plain file"),
        ("missing/", "is not a plain file"),
        ("file/plan.json", "cannot be written"),
        ("loop", "cannot be written"),
        ("x" * 300, "cannot be written"),
        ("s3://bucket/plan.json", "must be a local path"),
        ("''", "out is empty"),
    ],
)
def test_a_place_that_cannot_be_written_is_refused_before_any_output(tmp_path, out, message):
    (tmp_path / "file").touch()
    (tmp_path / "loop").symlink_to("loop")
    result = command("plan", [f"out={out}"])
    assert message in result["error"] and not result["out"]


def test_a_write_that_fails_leaves_the_old_file_whole(tmp_path, monkeypatch):
    def full_disk(_):
        raise OSError(28, os.strerror(28))

    (tmp_path / "plan.json").write_text(OLD)
    monkeypatch.setattr(os, "fsync", full_disk)
    assert "out=plan.json cannot be written (No space left" in command("plan", ["out=plan.json"])["error"]
    assert [path.read_text() for path in tmp_path.iterdir()] == [OLD]


def test_a_link_stays_a_link(tmp_path):
    (tmp_path / "latest.json").symlink_to("plan.json")
    plan("out=latest.json")
    assert (tmp_path / "latest.json").is_symlink() and json.loads((tmp_path / "plan.json").read_text())["stages"]


def test_each_job_of_a_sweep_writes_its_own_file(tmp_path):
    plan(*LONG_20B, "cluster.gpus=8,16", "out=plan.json", "--multirun")
    files = sorted(tmp_path.glob("*.json"))
    assert [path.name for path in files] == ["plan-cluster.gpus=16.json", "plan-cluster.gpus=8.json"]
    on_16, on_8 = (json.loads(path.read_text())["stages"]["pretrain"] for path in files)
    assert on_16["tokens_per_second"] > 1.5 * on_8["tokens_per_second"]
