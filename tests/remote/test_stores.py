import itertools
import json
import re
import shutil
import socket
import subprocess
import uuid
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread

import fsspec
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

from gptoss_train.config.data import DataConfig, TokenizerConfig
from gptoss_train.errors import UserError
from gptoss_train.loading.inference import load_model
from gptoss_train.remote import copies as fetch
from gptoss_train.remote.filesystem import RemotePath, StoreUnreachable
from tests.data import peer_files
from tests.data.corpora import flip, prepare, prose, stored, write_jsonl
from tests.remote.s3 import KEY, SECRET, as_client, serving
from tests.support.ranks import environment, wait_until
from tests.support.runs import GPTOSS, TinyRun, command, thorough


class Store:
    def __init__(self, relay, variables):
        self.relay, self.variables = relay, variables
        direct = f"http://127.0.0.1:{relay.port}"
        self.files = fsspec.filesystem("s3", key=KEY, secret=SECRET, endpoint_url=direct, use_listings_cache=False)
        self.files.mkdir("lab")

    def new_url(self, holding=None):
        url = f"s3://lab/{uuid.uuid4().hex}"
        if holding:
            self.files.put(f"{holding}/", url, recursive=True)
        return url

    def steps(self, url):
        return sorted(int(name.split("/")[-2][5:]) for name in self.files.glob(f"{url}/checkpoints/*/manifest.json"))

    def drop_every(self, count, sending):
        """Of the larger pieces that travel. Gives a list that grows with each drop."""
        turns, dropped = itertools.cycle([False] * (count - 1) + [True]), []

        def drops(data, direction):
            if drop := direction == sending and len(data) > 1000 and next(turns):
                dropped.append(data)
            return drop

        self.relay.drops = drops
        return dropped


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with serving(tmp_path_factory.mktemp("s3")) as (relay, variables), as_client(variables):
        yield Store(relay, variables)


@pytest.fixture
def store(server):
    yield server
    server.relay.drops = lambda *_: False


def remote(tmp_path, *paths, **settings):
    return DataConfig(paths=list(paths), cache_dir=str(tmp_path / "cache"), **{"val_fraction": 0} | settings)


@pytest.fixture
def texts(tmp_path):
    write_jsonl(tmp_path / "texts" / "deep" / "a b.jsonl", prose(99))
    pq.write_table(pa.table({"text": prose(50, 1)}), tmp_path / "texts" / "b.parquet")
    (tmp_path / "texts" / "README.md").write_text("Not a document")
    return tmp_path / "texts"


def test_text_is_streamed_through_dropped_connections_and_read_again_only_if_it_changes(store, tmp_path, texts):
    url, dropped = store.new_url(texts), store.drop_every(3, sending=False)
    assert stored(prepare(remote(tmp_path, url))) == sorted(prose(99) + prose(50, 1))
    assert dropped and not (tmp_path / "cache" / "fetched").exists()
    store.relay.drops = lambda *_: False
    assert stored(prepare(remote(tmp_path, f"{url}/*.parquet"))) == sorted(prose(50, 1))
    prepare(remote(tmp_path, f"{url}/"), report=(lines := []).append)
    assert not lines
    store.files.pipe(f"{url}/deep/a b.jsonl", b'{"text": "new"}')
    assert stored(prepare(remote(tmp_path, f"{url}/deep/a b.jsonl"))) == ["new"]
    with pytest.raises(UserError, match=f"{url}/absent does not exist"):
        prepare(remote(tmp_path, f"{url}/absent"))


def test_a_web_server_that_ignores_ranges_gives_the_same_text(tmp_path, texts):
    class Quiet(SimpleHTTPRequestHandler):
        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Quiet, directory=texts)) as web:
        Thread(target=web.serve_forever, daemon=True).start()
        assert stored(prepare(remote(tmp_path, f"http://127.0.0.1:{web.server_port}/b.parquet"))) == sorted(
            prose(50, 1)
        )
        web.shutdown()


@pytest.mark.parametrize("name", ["megatron_sentences", "datatrove"])
def test_binary_files_are_fetched(store, tmp_path, name):
    data = remote(tmp_path, f"{store.new_url(peer_files.FIXTURES / 'peers')}/{name}", kind="tokens")
    assert stored(prepare(data, peer_files.tokenizer())) == sorted(peer_files.TEXTS)


def test_the_copy_of_a_prepared_folder_is_mended_and_serves_while_the_store_is_away(store, tmp_path):
    data = remote(tmp_path, store.new_url(peer_files.FIXTURES / "prepared_v2"), kind="tokens", val_fraction=None)
    whole = stored(prepare(data, TokenizerConfig()))
    assert len(whole) == 38
    flip(next(tmp_path.rglob("tokens.bin")))
    with pytest.raises(UserError, match=r"tokens\.bin is damaged.*fetches it again"):
        stored(prepare(data, TokenizerConfig()))
    assert stored(prepare(data, TokenizerConfig())) == whole
    store.relay.drops = lambda *_: True
    with as_client({}, patience=0):
        assert stored(prepare(data, TokenizerConfig(), report=(lines := []).append)) == whole
    assert "Using the copy" in lines[0]


def test_a_download_goes_on_where_it_stopped(store, tmp_path, monkeypatch):
    monkeypatch.setattr(fetch, "_CHUNK_BYTES", 10_000)
    store.files.pipe(url := store.new_url(), content := uuid.uuid4().hex.encode() * 2000)
    store.relay.drops = lambda data, _: b"bytes=30000-" in data
    with as_client({}, patience=0), pytest.raises(UserError, match="Check the network"):
        fetch.fetch_files({tmp_path / "copy": RemotePath(url).file()}, print)
    store.relay.drops = lambda data, _: b"bytes=0-" in data
    fetch.fetch_files({tmp_path / "copy": RemotePath(url).file()}, print)
    assert (tmp_path / "copy").read_bytes() == content


@pytest.fixture(scope="module")
def uploaded(server, ranks, corpus_file, tmp_path_factory):
    """A run that stopped after step 5, whose connections kept dropping."""
    run, url = TinyRun(ranks, corpus_file, tmp_path_factory.mktemp("uploaded") / "run"), server.new_url()
    # The weights take 22 pieces, and must fit between two drops.
    dropped = server.drop_every(25, sending=True)
    settings = [f"checkpoint.upload={url}", "checkpoint.every_steps=2", "run.stop_at_step=5"]
    out = run.train(*settings, fault=(as_client, server.variables))
    server.relay.drops = lambda *_: False
    assert dropped
    return run, url, out


def copy_of(store, url):
    store.files.copy(f"{url}/", new := store.new_url(), recursive=True)
    return new


def test_every_checkpoint_arrives_whole_and_no_credential_is_kept(store, uploaded):
    run, url, out = uploaded
    assert store.steps(url) == run.saved_steps() == [2, 4, 5]
    for path in (path for path in run.dir.rglob("*") if path.is_file()):
        assert SECRET.encode() not in path.read_bytes() and KEY.encode() not in path.read_bytes()
        if path.parent.name.startswith("step-"):
            assert store.files.cat(f"{url}/{path.relative_to(run.dir)}") == path.read_bytes()
    assert SECRET not in out


@pytest.mark.parametrize("count", [1, thorough(2)])
def test_a_lost_run_resumes_from_its_newest_whole_upload(store, uploaded, run, whole_run, count):
    url = copy_of(store, uploaded[1])
    store.files.pipe(f"{url}/checkpoints/step-00000005/rank-00000.safetensors", b"torn")
    client = {"count": count, "fault": (as_client, store.variables)}
    assert re.search(
        r"seed \(0 -> 1\).*checkpoint\.upload", run.refusal(f"checkpoint.upload={url}", "seed=1", **client)
    )
    assert "after step 4" in run.train(
        f"checkpoint.upload={url}", "checkpoint.upload_keep=1", "checkpoint.keep=1", **client
    )
    assert [row[2] for row in run.curve()] == pytest.approx(
        [row[2] for row in whole_run.curve()], rel=1e-5 * (count - 1), abs=0
    )
    assert json.loads((run.dir / "run.json").read_text()) == json.loads((uploaded[0].dir / "run.json").read_text())
    assert store.steps(url) == [4, 7]


def test_commands_take_an_upload_as_their_source(store, uploaded, run, whole_run, tmp_path):
    first, url, _ = uploaded
    for source, step in ((url, 5), (f"{url}/checkpoints/step-00000002/", 2)):
        torch.testing.assert_close(load_model(source).state_dict(), load_model(first.checkpoint(step)).state_dict())
    assert command("export", [f"source={url}", f"out='{tmp_path}/hf'"])["error"] is None
    torch.testing.assert_close(
        load_model(store.new_url(tmp_path / "hf")).state_dict(), load_model(first.dir).state_dict()
    )
    assert command("inspect", [f"source={url}", "step=2"]) == command("inspect", [f"source='{first.dir}'", "step=2"])
    assert "loss.png" in command("plot", [f"source={url}", f"out='{tmp_path}/plots'"])["out"]
    run.train(f"resume_from={url}/checkpoints/step-00000004", fault=(as_client, store.variables))
    assert run.curve() == whole_run.curve()[4:]
    started = TinyRun(run.ranks, run.corpus, tmp_path / "started")
    assert "step-00000005" in started.train(
        f"init_from={url}", "~stages.pretrain", "run.stop_at_step=1", fault=(as_client, store.variables)
    )


def test_a_store_that_is_away_never_ends_training_and_another_runs_upload_is_left_alone(store, uploaded, stopped_at):
    run, client = stopped_at(2), (as_client, store.variables)
    store.relay.drops = lambda *_: True
    assert "step-00000007 was not uploaded" in run.refusal(f"checkpoint.upload={uploaded[1]}", fault=(*client, 0))
    assert run.saved_steps() == [1, 2, 3, 4, 5, 6, 7]
    store.relay.drops = lambda *_: False
    assert "belongs to another run" in run.refusal(f"checkpoint.upload={uploaded[1]}", fault=client)
    assert store.steps(uploaded[1]) == [2, 4, 5]
    run.train(f"checkpoint.upload={(own := store.new_url())}", fault=client)
    assert store.steps(own) == [1, 2, 3, 4, 5, 6, 7]


def test_an_empty_folder_does_not_begin_anew_while_the_store_is_away(store, uploaded, run):
    store.relay.drops = lambda *_: True
    error = run.refusal(f"checkpoint.upload={uploaded[1]}", fault=(as_client, store.variables, 0))
    assert "may hold the run, so nothing was trained" in error and not run.dir.exists()


def test_a_kill_in_mid_upload_leaves_the_last_whole_checkpoint_to_resume_from(store, uploaded, run, whole_run):
    url, reached = copy_of(store, uploaded[1]), []

    def holds_back_the_last_weights(data, _):
        if b"step-00000007/rank-00000" in data:
            reached.append(True)
        elif reached and len(data) > 2000:
            wait_until(lambda: process.poll() is not None)
            return True
        return False

    store.relay.drops = holds_back_the_last_weights
    # Step 6 is not saved, since the clock would decide whether its upload comes before that of step 7.
    arguments = run.arguments(f"checkpoint.upload={url}", "checkpoint.every_steps=7")
    process = subprocess.Popen([*GPTOSS, "train", *arguments], env=environment(**store.variables))
    try:
        wait_until(lambda: reached, process)
    finally:
        process.kill()
        process.wait()
    store.relay.drops = lambda *_: False
    assert store.steps(url) == [2, 4, 5]
    shutil.rmtree(run.dir)
    assert "after step 5" in run.train(f"checkpoint.upload={url}", fault=(as_client, store.variables))
    assert run.curve() == whole_run.curve()
    assert store.steps(url) == [2, 4, 5, 6, 7]


def test_a_wrong_bucket_is_refused_before_a_new_run_trains(store, run):
    assert "no bucket absent" in run.refusal("checkpoint.upload=s3://absent/run", fault=(as_client, store.variables))


def test_a_store_that_never_answers_is_given_up_on(store, monkeypatch):
    monkeypatch.setattr("gptoss_train.remote.filesystem._MIN_WAIT_SECONDS", 0.2)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        endpoint = f"http://127.0.0.1:{silent.getsockname()[1]}"
        monkeypatch.setitem(fsspec.config.conf, "s3", {"endpoint_url": endpoint})
        with as_client({}, patience=0), pytest.raises(StoreUnreachable, match="no answer"):
            RemotePath("s3://lab/run").files()
