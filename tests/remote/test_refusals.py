"""Google's and Azure's ways to say 401 and 403. A refusal ends at once, and a busy store is tried again."""

import base64
import json
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread
from unittest import mock

import fsspec
import pytest

from gptoss_train.remote.filesystem import RemoteError, RemoteFile, RemotePath, StoreUnreachable


def error_of(class_name, **attributes):
    return type(class_name, (Exception,), attributes)("the cause")


def wrapped(cause):
    error = RuntimeError("Failed to remove: the cause")
    error.__cause__ = cause
    return error


@pytest.mark.parametrize(
    ("error", "is_refusal"),
    [
        (OSError("Forbidden: b/lab/o\nthe cause"), True),
        (error_of("HttpError", code=401), True),
        (error_of("RefreshError", retryable=False), True),
        (error_of("HttpResponseError", status_code=403), True),
        (error_of("ClientAuthenticationError", status_code=None), True),
        (wrapped(error_of("HttpResponseError", status_code=403)), True),
        (OSError("Connection reset: the cause"), False),
        (error_of("HttpError", code=503), False),
        (error_of("RefreshError", retryable=True), False),
        (error_of("HttpResponseError", status_code=429), False),
    ],
)
def test_errors_shaped_as_the_clients_raise_them_are_told_apart(error, is_refusal, monkeypatch):
    monkeypatch.setattr("gptoss_train.remote.filesystem.PATIENCE_SECONDS", 1.5)
    monkeypatch.setattr("gptoss_train.remote.filesystem.backoff_seconds", lambda failures: 0 if failures < 3 else 2)
    with (
        mock.patch("fsspec.implementations.memory.MemoryFileSystem.rm_file", side_effect=error) as request,
        pytest.raises(RemoteError, match="the cause") as raised,
    ):
        RemotePath("memory://lab").remove("file")
    assert (request.call_count, raised.type) == ((1, RemoteError) if is_refusal else (3, StoreUnreachable))


class Refusing(BaseHTTPRequestHandler):
    def refuse(self):
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        body = json.dumps({"error": {"code": self.server.status, "message": self.server.message}}).encode()
        self.send_response(self.server.status, self.server.message)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = refuse

    def log_message(self, *_):
        pass


@pytest.fixture(params=["gs", "abfs"])
def refusing(request, monkeypatch):
    """A server of our own, and a URL for which the real client asks it. No client looks for credentials elsewhere."""
    monkeypatch.setenv("NO_GCE_CHECK", "true")
    monkeypatch.setenv("GCSFS_NO_TELEMETRY", "1")
    monkeypatch.setenv("GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT", "false")
    monkeypatch.setenv("no_proxy", "*")
    pytest.importorskip("gcsfs" if request.param == "gs" else "adlfs")
    with ThreadingHTTPServer(("127.0.0.1", 0), Refusing) as server:
        Thread(target=server.serve_forever, daemon=True).start()
        endpoint, key = f"http://127.0.0.1:{server.server_port}", base64.b64encode(b"test").decode()
        options = {
            "gs": {"token": "anon", "project": "test", "endpoint_url": endpoint},
            "abfs": {"connection_string": f"AccountName=test;AccountKey={key};BlobEndpoint={endpoint}/test;"},
        }
        monkeypatch.setitem(fsspec.config.conf, request.param, options[request.param])
        yield server, f"{request.param}://lab/run"
        server.shutdown()


@pytest.mark.parametrize("status", [401, 403])
def test_the_real_clients_refusals_end_with_their_cause(refusing, status, tmp_path):
    server, url = refusing
    server.status, server.message = status, "Not for you"
    (tmp_path / "file").write_text("content")
    remote = RemotePath(url)
    requests = (
        remote.files,
        lambda: remote.file("file"),
        lambda: remote.put(tmp_path / "file", "file", lambda: None),
        lambda: remote.write("file", b"content"),
        lambda: remote.content("file"),
        lambda: remote.remove("file"),
        RemoteFile(remote, "lab/run/file", f"{url}/file", 7, "").read,
    )
    for request in requests:
        with pytest.raises(RemoteError, match=r"Not for you.*Check the name and the credentials") as raised:
            request()
        assert raised.type is RemoteError


@pytest.mark.thorough
def test_a_401_that_the_client_itself_repeats_is_not_taken_for_silence(refusing):
    server, url = refusing
    server.status, server.message = 401, "Invalid Credentials"
    with pytest.raises(RemoteError, match=r"Invalid Credentials.*Check the name and the credentials"):
        RemotePath(url).file("file")
