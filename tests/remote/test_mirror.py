"""A run folder and its upload that have come to differ."""

import shutil

import pytest

from tests.support.runs import TinyRun


@pytest.fixture(scope="module")
def finished(ranks, corpus_file, tmp_path_factory):
    """Holds a run as it was after step 2, and its upload at the end."""
    root = tmp_path_factory.mktemp("mirror")
    run, settings = TinyRun(ranks, corpus_file, root / "run"), [f"checkpoint.upload=file://{root}/store"]
    run.train(*settings, "run.stop_at_step=2")
    shutil.copytree(run.dir, root / "early")
    run.train(*settings)
    return root


@pytest.fixture
def store(finished, tmp_path):
    return shutil.copytree(finished / "store", tmp_path / "store")


def steps(store):
    return sorted(int(path.parent.name[5:]) for path in store.glob("checkpoints/*/manifest.json"))


def test_a_folder_that_was_left_behind_catches_up_from_the_upload(finished, store, run, whole_run):
    shutil.copytree(finished / "early", run.dir)
    assert "is behind its upload" in run.train(f"checkpoint.upload=file://{store}")
    assert run.curve() == whole_run.curve()
    assert steps(store) == [2, 4, 7]


def test_a_run_goes_back_only_when_its_last_checkpoint_is_removed_from_the_upload_too(finished, store, run):
    shutil.copytree(finished / "run", run.dir)
    shutil.rmtree(run.checkpoint(7))
    settings = [f"checkpoint.upload=file://{store}", "run.stop_at_step=5"]
    assert "already finished" in run.train(*settings)
    assert steps(store) == steps(run.dir) == [2, 4, 7]
    for place in (run.dir, store):
        shutil.rmtree(place / "checkpoints/step-00000007")
    run.train(*settings)
    assert steps(store) == [2, 4, 5]
    shutil.rmtree(run.dir)
    assert "after step 5" in run.train(settings[0])


def test_the_newest_checkpoint_is_uploaded_first(finished, run, tmp_path):
    shutil.copytree(finished / "run", run.dir)
    out = run.train(f"checkpoint.upload=file://{tmp_path / 'empty'}")
    assert [int(line[-8:]) for line in out.splitlines() if line.startswith("Uploaded")] == [7, 4, 2]


def test_what_the_store_has_lost_is_sent_again(finished, store, run):
    shutil.copytree(finished / "run", run.dir)
    (weights := store / "checkpoints/step-00000007/rank-00000.safetensors").unlink()
    (store / "run.json").write_text("")
    run.train(f"checkpoint.upload=file://{store}")
    assert weights.read_bytes() == (run.checkpoint(7) / weights.name).read_bytes()
    assert (store / "run.json").read_text() == (run.dir / "run.json").read_text()
