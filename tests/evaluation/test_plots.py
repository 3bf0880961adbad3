"""The pictures that `gptoss plot` draws of a run."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from matplotlib.image import imread

from gptoss_train.tools import charts, score_charts
from gptoss_train.tools.plots import draw_run
from tests.evaluation.conftest import call

FIXTURES = Path(__file__).parents[1] / "fixtures"


def steps(losses, stages):
    return [
        {"step": at, "stage": stage, "loss": loss}
        for at, (loss, stage) in enumerate(zip(losses, stages, strict=True), 1)
    ]


def test_a_live_run_with_a_torn_last_line_gives_four_pictures(run, tmp_path):
    for name in ("metrics.jsonl", "evaluations.jsonl"):
        (tmp_path / name).write_text((run.dir / name).read_text() + '{"step": 9, "sta')
    printed = call("plot", [f"source={tmp_path}"])
    names = ("loss", "expert_load", "loss_by_position", "retrieval")
    assert printed.split() == [f"{tmp_path}/plots/{name}.png" for name in names]
    assert all(imread(path).std() > 0.05 for path in printed.split())


def test_a_run_that_diverged_at_once_and_has_no_evaluation_is_still_drawn(tmp_path):
    (tmp_path / "metrics.jsonl").write_text('{"step": 1, "stage": "$\\\\x$", "loss": null, "expert_load": [[null]]}\n')
    assert draw_run(tmp_path, tmp_path) == [tmp_path / "loss.png"]


def test_the_loss_chart_marks_where_a_stage_begins_and_leaves_a_gap_for_a_lost_step():
    (axes,) = charts.loss_chart(steps([4, 3, None, 2], "aabb"), []).axes
    training, mark = axes.lines
    np.testing.assert_array_equal(training.get_xydata(), [[1, 4], [2, 3], [3, np.nan], [4, 2]])
    assert list(mark.get_xdata()) == [2.5, 2.5] and [text.get_text() for text in axes.texts] == ["a", "b"]


def test_a_long_run_is_drawn_as_means():
    (axes,) = charts.loss_chart(steps([1, None, 5] * 1000, "a" * 3000), []).axes
    assert axes.lines[0].get_xydata().tolist() == [[step, 3] for step in range(2, 3000, 3)]


def test_expert_load_is_shown_by_layer_against_an_even_share():
    load = [[0.25, 0.25, 0.25, 0.25], [0.5, 0.5, 0, 0]]
    latest, history, _ = charts.expert_chart([{"step": 1, "stage": "a", "expert_load": load}]).axes
    assert latest.images[0].get_array().tolist() == [[1, 1, 1, 1], [2, 2, 0, 0]]
    assert [list(line.get_ydata()) for line in history.lines] == [[1], [2]]


def test_the_retrieval_grid_has_lengths_across_and_depths_down():
    grid = {"chance": 0.5, "lengths": [8, 16, 32], "depths": [0, 0.5, 1], "trials": [[4, 4]] * 3}
    grid["lift"] = {"mean": None, "interval": None}
    axes, _ = score_charts.retrieval_chart({"t": grid | {"correct": [[4, 4], [1, 3], [0, 2]]}}).axes
    assert axes.images[0].get_array().tolist() == [[1, 0.25, 0], [1, 0.75, 0.5]]
    assert {text.get_position(): text.get_text() for text in axes.texts}[2, 1] == "2/4"
    assert [label.get_text() for label in axes.get_yticklabels()] == ["0-50%", "50-100%"]


def test_grids_with_nothing_correct_give_way_to_the_lift():
    lifts = [{"mean": 0.5, "interval": [0.25, 0.75]}, {"mean": 0.1, "interval": None}]
    grid = {"chance": 0.5, "lengths": [8, 16], "depths": [0, 1], "trials": [[4], [4]], "correct": [[0], [0]]}
    (axes,) = score_charts.retrieval_chart({"t": grid | {"lift": lifts[0], "lift_by_length": lifts}}).axes
    points, _, (bars,) = axes.containers[0]
    assert points.get_xydata().tolist() == [[8, 0.5], [16, 0.1]] and not axes.images
    assert bars.get_segments()[0].tolist() == [[8, 0.25], [8, 0.75]]


@pytest.mark.parametrize("version", [1, 2])
def test_a_result_of_each_format_is_drawn_and_a_newer_one_is_refused(tmp_path, version):
    file = shutil.copy(FIXTURES / f"evaluation_v{version}.json", tmp_path / "book.json")
    pictures = call("plot", [f"source={file}"]).split()
    assert pictures == [f"{tmp_path}/book-plots/{name}.png" for name in ("loss_by_position", "retrieval")]
    file.write_text(json.dumps(json.loads(file.read_text()) | {"version": 3}))
    assert "evaluation format 3" in call("plot", [f"source={file}"])


@pytest.mark.parametrize(
    ("source", "message"),
    [("nowhere", "does not exist"), (".", "has no step in metrics.jsonl"), ("notes.txt", "is not a result")],
)
def test_what_is_not_a_run_is_refused_and_nothing_is_written(tmp_path, source, message):
    (tmp_path / "notes.txt").write_text("[]")
    assert message in call("plot", [f"source={tmp_path / source}"])
    assert [path.name for path in tmp_path.iterdir()] == ["notes.txt"]
