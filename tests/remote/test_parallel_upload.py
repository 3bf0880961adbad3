"""A checkpoint's files go several at a time, and its manifest only after them all."""

import threading
from contextlib import closing
from unittest.mock import Mock

import fsspec
import pytest

from gptoss_train.remote.filesystem import MAX_PARALLEL_FILES, RemotePath, StoreUnreachable
from gptoss_train.run.directory import RunDir
from gptoss_train.run.mirror import Mirror

RANKS = 3 * MAX_PARALLEL_FILES


@pytest.fixture
def folder(tmp_path):
    folder = RunDir(tmp_path / "run")
    (checkpoint := folder.checkpoints / "step-00000001").mkdir(parents=True)
    for name in ["manifest.json", *(f"rank-{rank:05d}" for rank in range(RANKS))]:
        (checkpoint / name).write_text(name)
    folder.run_id()
    return folder


def in_store(tmp_path):
    return {path.name: path.read_text() for path in tmp_path.glob("store/checkpoints/*/*")}


def test_a_bounded_number_of_files_is_in_flight_and_the_manifest_follows_them_all(folder, tmp_path, monkeypatch):
    together, in_flight, before_manifest = threading.Barrier(MAX_PARALLEL_FILES, timeout=60), [], []

    def put(self, path, name, on_progress, original=RemotePath.put):
        if path.name.startswith("rank"):
            together.wait()
        if path.name == "manifest.json":
            before_manifest.extend(in_store(tmp_path))
        original(self, path, name, on_progress)

    monkeypatch.setattr(RemotePath, "put", put)
    with closing(Mirror(f"file://{tmp_path}/store", None, folder, Mock(), in_flight.append)) as mirror:
        mirror.sync()
    assert max(map(len, in_flight)) == MAX_PARALLEL_FILES and in_flight[-1] == []
    assert sorted(before_manifest) == [f"rank-{rank:05d}" for rank in range(RANKS)]
    assert in_store(tmp_path) == {path.name: path.name for path in folder.checkpoints.glob("*/*")}


def test_one_failed_file_holds_back_the_manifest_and_no_other_is_sent_twice(folder, tmp_path, monkeypatch):
    sent, failing = [], {"rank-00005"}

    def put(self, path, name, on_progress, original=RemotePath.put):
        if path.name in failing:
            raise StoreUnreachable("dropped")
        original(self, path, name, on_progress)
        sent.append(path.name)

    monkeypatch.setattr(RemotePath, "put", put)
    mirror = Mirror(f"file://{tmp_path}/store", None, folder, Mock(), lambda _: None)
    with pytest.raises(StoreUnreachable):
        mirror.sync()
    assert "manifest.json" not in in_store(tmp_path) and mirror.pending_checkpoints()
    failing.clear()
    mirror.sync()
    mirror.close()
    assert sorted(name for name in sent if name != "run.json") == sorted(in_store(tmp_path))
    assert len(in_store(tmp_path)) == RANKS + 1 and sent[-1] == "manifest.json"


def test_s3_gets_connections_for_all_files_and_keeps_the_users_own_settings(monkeypatch):
    monkeypatch.setitem(fsspec.config.conf, "s3", {"anon": True, "config_kwargs": {"read_timeout": 7}})
    system = RemotePath("s3://lab/run")._system  # it makes no request
    assert system.config_kwargs == {
        "max_pool_connections": MAX_PARALLEL_FILES * system.max_concurrency,
        "read_timeout": 7,
    }
