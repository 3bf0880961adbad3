"""The table and the pictures of `gptoss compare`."""

import re
import shutil
from pathlib import Path

import numpy as np
import pytest
from matplotlib.image import imread

from gptoss_train.tools.compare import read_runs
from gptoss_train.tools.compare_charts import comparison_chart
from tests.support.runs import command
from tests.tools.run_folders import write_run

FIXTURES = Path(__file__).parents[1] / "fixtures"


def compare(tmp_path, *sources):
    listed = ",".join(f"'{source}'" for source in sources)
    result = command("compare", [f"sources=[{listed}]", f"out={tmp_path / 'out'}"])
    return result["error"] or [re.split(r"\s{2,}", line) for line in result["out"].splitlines()]


def test_a_sweep_gives_the_settings_that_differ_the_results_and_two_pictures(tmp_path):
    write_run(tmp_path / "sweep/lr=1e-1", 0.1, seed=0)
    write_run(tmp_path / "sweep/lr=0.02", 0.02, speed=100, held_out=2.25, callbacks={"a": {"_target_": "os.abort"}})
    lines = compare(tmp_path, tmp_path / "sweep", tmp_path / "sweep/lr=0.02")
    assert lines[1:3] == [
        ["1 lr=0.02", "4", "400", "0:00:04", "0", "7.5000"],
        ["2 lr=1e-1", "4", "400", "0:00:08", "0", "7.5000"],
    ]
    assert ["1 lr=0.02", "4", "2.2500", "1.2500", "3/8"] in lines
    settings = lines[lines.index(["Settings that differ", "run 1", "run 2"]) + 1 : -3]
    assert settings == [["stages.only.lr", "0.02", "0.1"], ["callbacks.a._target_", "os.abort", "-"]]
    assert all(imread(tmp_path / f"out/loss_by_{axis}.png").std() > 0 for axis in ("tokens", "time"))


def test_a_branch_is_drawn_from_its_fork_with_a_clock_of_its_own(tmp_path):
    runs = read_runs([write_run(tmp_path / "trunk"), write_run(tmp_path / "branch", first=3, last=5)])
    assert runs[1].seconds.tolist() == [2, 4, 6]
    training, held_out = comparison_chart(runs, [run.tokens for run in runs], "tokens").axes
    assert np.array_equal(training.lines[1].get_xydata(), [[300, 7], [400, 6], [500, 5]])
    assert [line.get_xydata().tolist() for line in held_out.lines] == [[[400, 2.5]], [[500, 2.5]]]


def test_odd_runs_are_shown_as_they_are(tmp_path):
    diverged = write_run(tmp_path / r"a/_$\frac$ ${x} [b]", held_out=None)
    (diverged / "metrics.jsonl").write_text(
        re.sub(r'"loss": \d', '"loss": null', (diverged / "metrics.jsonl").read_text())
    )
    write_run(tmp_path / "a/not begun", last=0, held_out=None)
    lines = compare(tmp_path, tmp_path / "a")
    assert lines[1][0] == r"1 _$\frac$ ${x} [b]" and lines[1][-1] == "not finite" and lines[2][1:] == ["-"] * 5


def test_a_run_of_the_first_release_has_the_defaults_of_settings_that_came_later(tmp_path, whole_run):
    lines = compare(tmp_path, FIXTURES / "run_v1", whole_run.dir)
    assert lines[2][1:3] == ["7", "1,280"]
    later = [line for line in lines if re.match(r"optimizer|diagnostics|freeze|.*warmup_steps", line[0])]
    assert later == [["optimizer.vector_lr_ratio", "1.0", "10.0"]]  # The older run had one rate for everything.


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (shutil.rmtree, "is not a folder"),
        (lambda run: (run / "metrics.jsonl").unlink(), "has a metrics.jsonl"),
        (
            lambda run: (run / "config.yaml").write_text("!!python/object/apply:os.abort []"),
            "config.yaml is missing or",
        ),
    ],
)
def test_what_is_no_run_is_refused_by_name(tmp_path, spoil, message):
    spoil(write_run(tmp_path / "run"))
    assert message in compare(tmp_path, tmp_path / "run") and not (tmp_path / "out").exists()
