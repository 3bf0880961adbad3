"""Opening a model from a run, a checkpoint, an export or the Hub."""

import hashlib
import json
import re
import socket
import subprocess
import sys
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from threading import Thread
from types import SimpleNamespace
from urllib.parse import unquote, urlsplit

import pytest
import torch
from huggingface_hub import constants

from gptoss_train import load_model
from gptoss_train.checkpoint.manifest import WEIGHT, Manifest
from gptoss_train.checkpoint.store import ParamShard
from gptoss_train.config.commands import ExportConfig
from gptoss_train.errors import UserError
from gptoss_train.loading.sources import open_source
from gptoss_train.model.spec import build_model
from gptoss_train.run.directory import RunDir
from gptoss_train.run.saver import Saver
from gptoss_train.tools.export import export
from tests.convert.published import BLOCKY, TOKENS, save_hf, small_tokenizer, stock_model
from tests.support.models import YARN, NoisyWeights, relative_error

MODEL, COMMIT = "example/small", "c" * 40


class HubHandler(BaseHTTPRequestHandler):
    """The three routes of the Hub that a download takes, for one model."""

    def answer(self):
        path, files = unquote(urlsplit(self.path).path), self.server.files
        self.server.requests.append(path)
        status, headers = 200, {"X-Repo-Commit": COMMIT}
        if path.startswith(f"/api/models/{MODEL}/tree/"):
            entries = [{"type": "file", "path": name, "size": len(files[name]), "oid": COMMIT} for name in files]
            body = json.dumps(entries).encode()
        elif path.startswith(f"/api/models/{MODEL}"):
            body = json.dumps({"id": MODEL, "sha": COMMIT, "siblings": [{"rfilename": n} for n in files]}).encode()
        else:
            name = re.sub(f"^/{MODEL}/resolve/(main|{COMMIT})/", "", path)
            body = files.get(name, b"")
            if name not in files:
                status = 404
                headers = {"X-Error-Code": "RepoNotFound" if name == path else "EntryNotFound"}
        self.send_response(status)
        for name, value in {**headers, "ETag": hashlib.sha1(body).hexdigest(), "Content-Length": len(body)}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    do_GET = do_HEAD = answer

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """The real client, pointed at a server on loopback and an empty cache."""
    server = ThreadingHTTPServer(("127.0.0.1", 0), HubHandler)
    server.files, server.requests, url = {}, [], f"http://127.0.0.1:{server.server_port}"
    Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    settings = {
        "ENDPOINT": url,
        "HUGGINGFACE_CO_URL_TEMPLATE": url + "/{repo_id}/resolve/{revision}/{filename}",
        "HF_HUB_CACHE": str(tmp_path / "cache"),
        "HF_HUB_OFFLINE": False,
        "HF_HUB_DISABLE_TELEMETRY": True,
        "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
    }
    for name, value in settings.items():
        monkeypatch.setattr(constants, name, value)
    resolve = socket.getaddrinfo

    def only_the_server(host, port, *args, **options):
        assert (host, port) == server.server_address
        return resolve(host, port, *args, **options)

    monkeypatch.setattr(socket, "getaddrinfo", only_the_server)
    monkeypatch.chdir(tmp_path)
    yield server
    server.shutdown()
    server.server_close()


def save_run(folder, weights):
    alone = SimpleNamespace(rank=0, broadcast=lambda value: value, gather=lambda value: [value])
    shares = [ParamShard(name, 0, value.numel(), {WEIGHT: value.flatten()}) for name, value in weights.tensors.items()]
    saver = Saver(RunDir(folder), shares, small_tokenizer(), 1, alone)
    saver.start(7, Manifest(weights.config, weights.rope, {}, {}, []))
    return saver.finish().folder


def test_a_run_its_checkpoint_and_its_export_give_the_same_logits(tmp_path):
    weights = NoisyWeights(BLOCKY, YARN)
    checkpoint, want = save_run(tmp_path / "run", weights), build_model(weights)(TOKENS)
    export(ExportConfig(source=str(tmp_path / "run"), out=str(tmp_path / "hf")))
    for source in (tmp_path / "run", str(checkpoint), tmp_path / "hf"):
        assert torch.equal(load_model(source)(TOKENS), want)
        assert open_source(source).tokenizer.fingerprint == small_tokenizer().fingerprint
    assert relative_error(stock_model(tmp_path / "hf")(TOKENS).logits, want) < 1e-4
    with pytest.raises(UserError, match="no export wrote"):
        export(ExportConfig(source=str(tmp_path / "run"), out=str(checkpoint), overwrite=True))


def test_model_is_in_eval_mode_and_fp32_unless_told_otherwise(tmp_path):
    save_hf(tmp_path, dtype=torch.bfloat16)
    model = load_model(tmp_path)
    assert not model.training and {p.dtype for p in model.parameters()} == {torch.float32}
    assert load_model(tmp_path, dtype=torch.bfloat16)(TOKENS).dtype == torch.bfloat16


def test_hub_id_fetches_only_the_top_level_model_and_then_works_offline(hub, tmp_path, monkeypatch):
    folder = save_hf(tmp_path / "uploaded", max_shard_size="200KB")
    small_tokenizer().save(folder)
    hub.files = {path.name: path.read_bytes() for path in folder.iterdir()}
    hub.files |= {"original/model.safetensors": b"again", "original/config.json": b"{}", "metal/model.bin": b"again"}
    want = load_model(folder)(TOKENS)
    assert torch.equal(load_model(MODEL)(TOKENS), want)
    assert not [path for path in hub.requests if "original" in path or "metal" in path]
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    hub.requests.clear()
    assert torch.equal(load_model(MODEL)(TOKENS), want)
    assert open_source(MODEL).tokenizer.fingerprint == small_tokenizer().fingerprint
    assert not hub.requests


def test_hub_model_of_another_architecture_is_refused_before_its_weights_are_fetched(hub):
    hub.files = {"config.json": b'{"model_type": "llama"}', "model.safetensors": b"large"}
    with pytest.raises(UserError, match="model_type=llama"):
        open_source(MODEL)
    assert not [path for path in hub.requests if "safetensors" in path]


def test_unknown_hub_id_gets_one_line(hub):
    with pytest.raises(UserError, match=r"^example/smal is not a folder here, and the Hub gave no model .*login`\.$"):
        open_source("example/smal")


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("runs/tpyo", "does not exist"),
        ("tpyo", "does not exist"),
        ("./a/b", "does not exist"),
        ("a/b/c", "does not exist"),
        (Path(MODEL), "does not exist"),
        ("runs", "holds no checkpoint and no config.json"),
        ("runs/model.safetensors", "Give the folder that holds it"),
    ],
)
def test_a_wrong_local_path_is_reported_without_asking_the_hub(hub, tmp_path, source, message):
    (tmp_path / "runs").mkdir()
    (tmp_path / "runs/model.safetensors").touch()
    with pytest.raises(UserError, match=message):
        open_source(source)
    assert not hub.requests


def test_importing_the_package_does_not_import_torch():
    code = "import sys, gptoss_train; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True, timeout=600)
