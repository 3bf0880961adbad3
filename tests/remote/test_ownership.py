"""A job never replaces or disables what another job uploaded, and a resume takes the newest good copy."""

import hashlib
import json
import random
import shutil
import time
from contextlib import closing, suppress
from pathlib import Path
from unittest.mock import Mock, patch

import pytest

from gptoss_train.checkpoint.store import Checkpoint
from gptoss_train.errors import UserError
from gptoss_train.loading.sources import open_source
from gptoss_train.remote.filesystem import RemotePath, StoreUnreachable
from gptoss_train.run.directory import RunDir
from gptoss_train.run.download import fetch_run_records
from gptoss_train.run.lock import claim_run_dir
from gptoss_train.run.mirror import Mirror
from gptoss_train.run.restore import restore_from_upload
from gptoss_train.terminal import redirect_warnings
from tests.data.corpora import flip
from tests.support.runs import TinyRun

WEIGHTS = "rank-00000.safetensors"
WRITER = {"format_version": 1, "id": "killed", "host": "node7", "folder": "/scratch/run", "released": False}


@pytest.fixture(scope="module")
def finished(ranks, corpus_file, tmp_path_factory):
    """Holds a run and its upload after step 2, and at the end. `fork` left step 2 at another rate, with no upload."""
    root = tmp_path_factory.mktemp("ownership")
    run, upload = TinyRun(ranks, corpus_file, root / "run"), f"checkpoint.upload=file://{root}/store"
    run.train(upload, "run.stop_at_step=2")
    for source, copy in (("run", "early"), ("run", "fork"), ("store", "early-store")):
        shutil.copytree(root / source, root / copy)
    run.train(upload, "run.stop_at_step=null")
    fork = TinyRun(ranks, corpus_file, root / "fork")
    fork.train("checkpoint.upload=null", "stages.pretrain.lr=2e-4", "run.stop_at_step=3")
    return root


@pytest.fixture
def copy(finished, tmp_path):
    return lambda name, to=None: shutil.copytree(finished / name, tmp_path / (to or name))


@pytest.fixture
def quick_heartbeat(monkeypatch):
    monkeypatch.setattr("gptoss_train.run.ownership.HEARTBEAT_SECONDS", 0.05)
    monkeypatch.setattr("gptoss_train.run.ownership.SILENCE_SECONDS", 0.5)


class Alone:
    """The peers of a process that has none."""

    rank, size = 0, 1
    run_on_all_ranks = run_on_rank0 = run_and_broadcast = staticmethod(lambda work: work())
    broadcast = first_error = staticmethod(lambda value: value)


def restore(store, folder):
    folder.mkdir(exist_ok=True)
    messages = []
    with (
        redirect_warnings(messages.append),
        restore_from_upload(f"file://{store}", RunDir(folder), Alone, messages.append),
    ):
        return str(messages)


def mirror(store, folder, keep=None):
    return closing(Mirror(f"file://{store}", keep, RunDir(folder), Mock(), lambda _: None))


def upload(store, folder, keep=None):
    with mirror(store, folder, keep) as job:
        job.sync()


def steps(folder):
    return sorted(int(path.parent.name[5:]) for path in folder.glob("checkpoints/step-????????/manifest.json"))


def content(folder):
    files = (path for path in folder.rglob("*") if path.is_file() and path.name != "writer.json")
    return {path.relative_to(folder): path.read_bytes() for path in files}


def checkpoint(folder, step):
    return folder / f"checkpoints/step-{step:08d}"


def as_an_earlier_release_left_it(*folders):
    for folder in folders:
        for name in ("writer.json", "uploads.json", "last-upload.json", ".undone-from-*"):
            for path in folder.glob(name):
                path.unlink()


class Remount:
    def __init__(self, store):
        self.store = Path(store)

    def on_step(self, run, metrics):
        if self.store.is_file():
            self.store.unlink()
            self.store.with_name("away").rename(self.store)


def test_a_stale_folder_that_trains_while_the_store_is_away_leaves_the_finished_upload_alone(copy, run, tmp_path):
    copy("early", "run")
    before, store = content(copy("store", "away")), tmp_path / "store"
    store.write_text("not mounted")
    remount = (f"callbacks.back._target_={__name__}.Remount", f"callbacks.back.store={store}")
    _, error = run.attempt(f"checkpoint.upload=file://{store}", "run.stop_at_step=3", *remount)
    assert content(store) == before
    assert "Another job has uploaded step 7" in error


@pytest.mark.parametrize("is_old", [False, True])
def test_a_job_that_was_suspended_leaves_its_successors_upload_alone(copy, finished, is_old):
    store, first = copy("early-store"), copy("early")
    if is_old:
        as_an_earlier_release_left_it(store, first)
    with mirror(store, first) as job:
        job.sync()
        shutil.copytree(finished / "store", store, dirs_exist_ok=True)
        before = content(store)
        shutil.copytree(checkpoint(finished / "fork", 3), checkpoint(first, 4))
        with suppress(UserError):
            job.sync()
    assert content(store) == before


@pytest.mark.usefixtures("quick_heartbeat")
def test_a_second_job_is_refused_while_the_first_lives_and_then_takes_over_at_once(copy, tmp_path, monkeypatch):
    # A heartbeat that comes late on a busy machine must not pass for a dead job.
    monkeypatch.setattr("gptoss_train.run.ownership.SILENCE_SECONDS", 60)
    store = copy("early-store")
    with mirror(store, copy("early")) as first:
        first.sync()
        for second in (tmp_path / "empty", shutil.copytree(tmp_path / "early", tmp_path / "copied")):
            with pytest.raises(UserError, match=f"Another job is uploading .* from {tmp_path}/early on"):
                restore(store, second)
    assert "Waiting" not in restore(store, tmp_path / "empty")
    assert steps(tmp_path / "empty") == [2]


@pytest.mark.usefixtures("quick_heartbeat")
@pytest.mark.parametrize(("age", "waits"), [(0, True), (3600, False)])
def test_a_new_node_takes_over_from_a_job_that_was_killed(copy, finished, tmp_path, age, waits):
    store, node = copy("early-store"), tmp_path / "node"
    (store / "writer.json").write_text(json.dumps(WRITER | {"unix_time": time.time() - age}))
    assert ("node7" in restore(store, node)) == waits
    for step in (4, 7):
        shutil.copytree(checkpoint(finished / "run", step), checkpoint(node, step))
    upload(store, node)
    assert steps(store) == [2, 4, 7]


@pytest.mark.thorough
def test_several_ranks_start_again_with_the_settings_of_the_run_that_they_restore(run, tmp_path):
    url = f"checkpoint.upload=file://{tmp_path}/store"
    run.train(url, "parallel.timeout_minutes=7", "run.stop_at_step=1", count=2)
    shutil.rmtree(run.dir)
    assert "after step 1" in run.train(url, "run.stop_at_step=2", count=2)
    assert "timeout_minutes: 7" in (run.dir / "config.yaml").read_text()


def test_a_job_stops_training_once_another_has_its_store(copy, finished, run):
    copy("early", "run")
    store = copy("early-store")
    overtake = [f"callbacks.other.{each}" for each in (f"_target_={__name__}.Overtake", f"by={finished}/store")]
    endless = ("stages.pretrain.steps=2000", "checkpoint.every_steps=1", "run.stop_at_step=60")
    out, error = run.attempt(f"checkpoint.upload=file://{store}", *overtake, *endless)
    assert "because checkpoint.upload is another job's" in out and "Another job has uploaded step 999" in error


class Overtake:
    def __init__(self, by):
        self.by = Path(by)

    def on_step(self, run, metrics):
        target = checkpoint(Path(run.config.checkpoint.upload.removeprefix("file://")), 999)
        if not target.exists():
            shutil.copytree(checkpoint(self.by, 7), target)
        time.sleep(0.2)


def test_a_fork_that_is_behind_keeps_its_checkpoint_apart_and_never_uploads_it(copy, finished):
    store, fork = copy("store"), copy("fork")
    restore(store, fork)
    upload(store, fork)
    assert steps(fork) == [2, 7] and content(store) == content(finished / "store")
    (kept,) = fork.glob("checkpoints/step-00000003.superseded-*")
    assert (kept / "metrics.jsonl").read_bytes() == (finished / "fork/metrics.jsonl").read_bytes()


def test_a_fork_that_is_ahead_is_refused_before_it_trains(copy, finished):
    store, ahead = copy("early-store"), copy("run")
    upload(store, copy("fork"))
    with pytest.raises(UserError, match=r"uploaded step 3 .* choose an empty run\.dir"):
        restore(store, ahead)
    assert content(ahead) == content(finished / "run")


def test_an_earlier_releases_folder_goes_on_though_it_has_pruned_the_stores_newest(copy):
    store, run = copy("early-store"), copy("run")
    as_an_earlier_release_left_it(store, run)
    shutil.rmtree(checkpoint(run, 2))
    restore(store, run)
    upload(store, run)
    assert steps(store) == [2, 4, 7]


@pytest.mark.parametrize("is_old", [False, True])
def test_a_folder_that_has_lost_its_last_checkpoint_fetches_it(copy, is_old):
    store, run = copy("store"), copy("run")
    if is_old:
        as_an_earlier_release_left_it(store, run)
    shutil.rmtree(checkpoint(run, 7))
    restore(store, run)
    upload(store, run)
    assert steps(store) == steps(run) == [2, 4, 7]


@pytest.mark.parametrize("is_old", [False, True])
def test_a_rollback_that_the_store_missed_sets_its_uploads_aside_at_the_next_launch(copy, is_old):
    store, run = copy("store"), copy("run")
    RunDir(run).roll_back(5)
    if is_old:
        as_an_earlier_release_left_it(store, run)
    restore(store, run)
    upload(store, run)
    assert steps(store) == steps(run) == [2, 4]
    assert open_source(f"file://{store}", store.with_name("cache")).folder.name == "step-00000004"


def test_a_diverged_checkpoint_that_is_still_kept_never_disables_a_later_upload(copy, finished):
    store, run = copy("store"), copy("run")
    RunDir(run).roll_back(5)
    upload(store, run)
    shutil.copytree(checkpoint(finished / "run", 7), checkpoint(run, 7))
    upload(store, run)
    shutil.rmtree(checkpoint(run, 7))
    restore(store, run)
    upload(store, run)
    assert steps(store) == steps(run) == [2, 4, 7]


def test_a_folder_that_has_lost_its_last_checkpoint_neither_trains_nor_uploads_without_a_restore(copy, finished):
    store, run = copy("store"), copy("run")
    shutil.rmtree(checkpoint(run, 7))
    with (
        patch.object(RemotePath, "files", side_effect=StoreUnreachable("No answer.")),
        pytest.raises(StoreUnreachable, match="step 7"),
    ):
        restore(store, run)
    with pytest.raises(UserError, match="has step 7, and this launch went on from step 4"):
        upload(store, run)
    assert content(store) == content(finished / "store")


@pytest.mark.parametrize("source", ["file://{}", "file://{}/checkpoints", "{}", "{}/checkpoints"])
@pytest.mark.parametrize("loss", ["manifest", "folder", "an earlier release's manifest"])
def test_an_upload_that_has_lost_its_last_checkpoint_is_not_taken_for_the_run(copy, tmp_path, source, loss):
    store = copy("store")
    assert (store / "last-upload.json").read_text() == '{"format_version": 1, "step": 7}'
    (checkpoint(store, 7) / "manifest.json").unlink()
    if loss == "folder":
        shutil.rmtree(checkpoint(store, 7))
    elif loss != "manifest":
        as_an_earlier_release_left_it(store)
    with pytest.raises(UserError, match=r"step-00000007 is .* give \S+step-00000004"):
        open_source(source.format(store), tmp_path / "cache")


def test_a_runs_folder_of_checkpoints_is_refused_once_the_last_is_gone(copy):
    shutil.rmtree(checkpoint(run := copy("run"), 7))
    with pytest.raises(UserError, match="step-00000007 is missing"):
        open_source(run / "checkpoints")


def test_a_list_of_uploads_in_format_1_is_read(copy):
    store, run = copy("early-store"), copy("run")
    digest = hashlib.sha256((checkpoint(store, 2) / "manifest.json").read_bytes()).hexdigest()[:24]
    stored = {"format_version": 1, "writer": None, "manifests": [digest], "versions": {}}
    (run / "uploads.json").write_text(json.dumps(stored))
    shutil.rmtree(checkpoint(run, 2))
    (run / "metrics.jsonl").write_text("")
    upload(store, run)
    assert steps(store) == [2, 4, 7]


def test_the_copy_for_inspect_forgets_a_checkpoint_that_was_set_aside(copy, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    store = copy("store")
    assert steps(fetch_run_records(f"file://{store}", with_checkpoints=True)) == [2, 4, 7]
    (checkpoint(store, 7) / "manifest.json").rename(checkpoint(store, 7) / "manifest.json.set-aside")
    assert steps(fetch_run_records(f"file://{store}", with_checkpoints=True)) == [2, 4]


@pytest.mark.parametrize("name", ["config.yaml", "run.json", "checkpoints/step-5/model.bin"])
def test_a_url_with_somebody_elses_files_is_refused(tmp_path, name):
    (theirs := tmp_path / "store" / name).parent.mkdir(parents=True)
    theirs.write_text("mine")
    with pytest.raises(UserError, match=f"its {name} would be lost"):
        restore(tmp_path / "store", tmp_path / "run")


@pytest.mark.parametrize("theirs", ["step-1000.pt", "step-1000/model.pth", "step-00001000/manifest.json"])
@pytest.mark.parametrize("name", ["config.yaml", "launches.jsonl", "run.json"])
def test_another_trainers_folder_is_refused_as_run_dir(tmp_path, theirs, name):
    (path := tmp_path / "checkpoints" / theirs).parent.mkdir(parents=True)
    path.write_text("{}")
    (tmp_path / name).write_text('{"format_version": 1}')
    with pytest.raises(UserError, match=f"{name} would be lost"), claim_run_dir(RunDir(tmp_path), Alone):
        pass


def test_the_run_folder_is_refused_as_its_own_upload(copy):
    with pytest.raises(UserError, match=r"is run\.dir itself"):
        restore(run := copy("run"), run)


@pytest.mark.parametrize("name", [WEIGHTS, "manifest.json"])
def test_a_damaged_newest_checkpoint_is_fetched_from_the_upload(copy, finished, name):
    store, run = copy("store"), copy("run")
    flip(checkpoint(run, 7) / name)
    restore(store, run)
    assert content(checkpoint(run, 7)) == content(checkpoint(finished / "run", 7))
    assert len(list(run.glob("checkpoints/step-00000007.damaged-*"))) == 1


def test_a_damaged_checkpoint_never_replaces_its_whole_upload(copy, finished):
    store, run = copy("store"), copy("run")
    (checkpoint(run, 4) / WEIGHTS).write_bytes(b"torn")
    upload(store, run)
    assert content(store) == content(finished / "store")


@pytest.mark.parametrize("name", [WEIGHTS, "manifest.json"])
def test_an_upload_that_was_changed_is_sent_again(copy, finished, name):
    store, run = copy("store"), copy("run")
    upload(store, run)
    flip(checkpoint(store, 7) / name)
    restore(store, run)
    upload(store, run)
    assert content(store) == content(finished / "store")


def test_a_folder_goes_on_from_its_own_checkpoint_if_all_later_uploads_are_damaged(copy):
    store, run = copy("store"), copy("early")
    for step in (4, 7):
        flip(checkpoint(store, step) / WEIGHTS)
    restore(store, run)
    upload(store, run)
    assert steps(store) == steps(run) == [2]


@pytest.mark.parametrize("seed", range(8))
def test_no_order_of_launches_in_several_folders_loses_the_newest_upload_or_a_stages_end(whole_run, tmp_path, seed):
    """Each launch restores, saves a few steps, and uploads, unless the store is away for one or both of these."""
    rng, store, newest = random.Random(seed), tmp_path / "store", 0
    for _ in range(10):
        folder = tmp_path / rng.choice("abc")
        if rng.random() < 0.2:
            shutil.rmtree(folder, ignore_errors=True)
        if not steps(folder) or rng.random() < 0.6:
            restore(store, folder)
        if not (folder / "run.json").exists():
            shutil.copy(whole_run.dir / "run.json", folder)
        with mirror(store, folder, keep=1) as job:
            reached = max(steps(folder), default=0)
            for step in range(reached + 1, min(reached + rng.randint(1, 2), 7) + 1):
                shutil.copytree(whole_run.checkpoint(step), checkpoint(folder, step))
            if rng.random() < 0.8:
                with suppress(UserError):
                    job.sync()
        assert max(steps(store), default=0) >= newest
        newest = max(steps(store), default=0)
        assert newest < 4 or 4 in steps(store)
        for step in steps(store):
            Checkpoint(checkpoint(store, step)).verify()
