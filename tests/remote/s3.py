"""An S3 server on the loopback, behind a relay that can drop connections. MinIO if it is on the PATH, or else moto."""

import contextlib
import os
import shutil
import socket
import socketserver
import subprocess
import sys
import threading

import pytest

from tests.support.ranks import wait_until

KEY, SECRET = "test-access-key", "test-secret-do-not-print"


class Relay(socketserver.ThreadingTCPServer):
    daemon_threads = True

    def __init__(self, port):
        super().__init__(("127.0.0.1", 0), _Connection)
        self.port = port
        self.drops = lambda data, sending: False  # is shown all bytes, and whether they go to the server
        threading.Thread(target=self.serve_forever, daemon=True).start()


class _Connection(socketserver.BaseRequestHandler):
    def handle(self):
        with socket.create_connection(("127.0.0.1", self.server.port)) as server:
            threading.Thread(target=self.pass_on, args=(server, self.request, False), daemon=True).start()
            self.pass_on(self.request, server, True)

    def pass_on(self, source, target, sending):
        with contextlib.suppress(OSError):
            while (data := source.recv(2**14)) and not self.server.drops(data, sending):
                target.sendall(data)
        for end in (source, target):
            with contextlib.suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)


@contextlib.contextmanager
def serving(folder):
    """Yields the relay, and the environment of a client."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    command = [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", str(port)]
    if shutil.which("minio"):
        command = [
            "minio",
            "server",
            "--address",
            f"127.0.0.1:{port}",
            "--certs-dir",
            folder / "certs",
            folder / "data",
        ]
    settings = {"MINIO_ROOT_USER": KEY, "MINIO_ROOT_PASSWORD": SECRET, "MINIO_BROWSER": "off", "MINIO_UPDATE": "off"}
    with (folder / "log").open("w") as log:
        process = subprocess.Popen(command, env=os.environ | settings, stdout=log, stderr=log)

    def listens():
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    try:
        wait_until(listens, process)
        relay = Relay(port)
        yield relay, {
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{relay.server_address[1]}", "AWS_ACCESS_KEY_ID": KEY,
            "AWS_SECRET_ACCESS_KEY": SECRET, "AWS_DEFAULT_REGION": "us-east-1", "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_CONFIG_FILE": os.devnull, "AWS_SHARED_CREDENTIALS_FILE": os.devnull, "no_proxy": "*",
            "AWS_MAX_ATTEMPTS": "1", "XDG_CACHE_HOME": str(folder / "cache"),
        }  # fmt: skip
        relay.shutdown()
    finally:
        process.kill()
        process.wait()


@contextlib.contextmanager
def as_client(variables, patience=None):
    """With a `patience`, failures are given up on after so many seconds."""
    with pytest.MonkeyPatch.context() as patch:
        for name, value in variables.items():
            patch.setenv(name, value)
        patch.setattr("gptoss_train.run.ownership.SILENCE_SECONDS", 0.5)
        if patience is not None:
            patch.setattr("gptoss_train.remote.filesystem.PATIENCE_SECONDS", patience)
            patch.setattr("gptoss_train.run.upload.FINAL_TIMEOUT_SECONDS", patience)
            patch.setattr("s3fs.S3FileSystem.retries", 1)
        yield
