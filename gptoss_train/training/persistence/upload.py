"""`checkpoint.upload`: a copy of the run folder in a store, which a thread of rank 0 keeps up to date.

The thread only reads the run folder, and training never waits for it. A checkpoint's manifest goes last, so whatever
has one is whole.
"""

import contextlib
import json
import os
import shutil
import threading
import time
from collections.abc import Iterator
from pathlib import Path

from gptoss_train.checkpoint.manifest import MANIFEST
from gptoss_train.checkpoint.remote import Files, uploaded
from gptoss_train.checkpoint.store import CHECKPOINTS, committed
from gptoss_train.config.train import CheckpointConfig
from gptoss_train.remote.retry import pause_after
from gptoss_train.remote.store import Remote, RemoteError, Unreachable
from gptoss_train.reporting.console import Console
from gptoss_train.training.persistence.folder import RunFolder

POLL_SECONDS = 0.5
LAST_PATIENCE_SECONDS = 45.0  # once training is over: for this long with no byte sent
_REFUSED_PAUSE_SECONDS = 300.0
_HELD = ".uploading"


@contextlib.contextmanager
def uploading(config: CheckpointConfig, folder: RunFolder, console: Console) -> Iterator[None]:
    """At its end it waits for what is left, as long as that moves."""
    uploader = _Uploader(config, folder, console)
    try:
        yield
    except (Exception, SystemExit):
        uploader.finish()
        raise
    else:
        uploader.finish()
    finally:
        uploader.abandon()


class _Uploader:
    def __init__(self, config: CheckpointConfig, folder: RunFolder, console: Console) -> None:
        self._url, self._keep, self._folder, self._console = str(config.upload), config.upload_keep, folder, console
        self._remote, self._held = Remote(self._url, patient=False), folder.path / _HELD
        self._done: set[Path] = set()
        self._sent: set[Path] = set()  # the files of checkpoints that are not done
        self._furthest: dict[str, int] = {}  # bytes
        self._ending, self._abandoned = threading.Event(), False
        self._moved_at, self._fault = time.monotonic(), ""
        self._thread = threading.Thread(target=self._serve, name="upload", daemon=True)
        self._thread.start()

    def finish(self) -> None:
        self._moved_at = time.monotonic()
        self._ending.set()
        self._thread.join(1)
        if self._thread.is_alive() and self._waiting():
            self._console.say(f"Waiting for the upload to {self._url}.")
        while self._thread.is_alive() and time.monotonic() - self._moved_at < LAST_PATIENCE_SECONDS:
            self._thread.join(POLL_SECONDS)
        if left := self._waiting():
            self._console.warn(
                f"{left[-1]} was not uploaded to {self._url}. {self._fault or 'The store does not answer.'} "
                "The same command uploads what is missing."
            )

    def abandon(self) -> None:
        self._abandoned = True
        self._ending.set()
        shutil.rmtree(self._held, ignore_errors=True)

    def _serve(self) -> None:
        failures = 0
        while not self._abandoned:
            last = self._ending.is_set()
            try:
                if self._waiting() or (last and self._done):
                    self._catch_up()
            except Exception as error:  # nothing here may end training
                failures, passing = failures + 1, isinstance(error, Unreachable | FileNotFoundError)
                self._fault = str(error) if isinstance(error, RemoteError) else f"{error!r}."
                if last and not passing:
                    return
                if failures % 20 == 1 and not self._abandoned:
                    self._console.warn(f"The upload to {self._url} will be tried again. {self._fault}")
                self._ending.wait(pause_after(failures) if passing else _REFUSED_PAUSE_SECONDS)
                time.sleep(2 * POLL_SECONDS * last)
            else:
                failures = 0
                if last:
                    return
                self._ending.wait(POLL_SECONDS)

    def _waiting(self) -> list[Path]:
        return [folder for folder in committed(self._folder.checkpoints).values() if folder not in self._done]

    def _catch_up(self) -> None:
        """The newest first, since that is the one that a lost run needs."""
        while not self._abandoned:
            files, waiting = self._remote.files(), self._waiting()
            self._check_ours(files)
            self._send_records()
            if waiting:
                self._send(waiting[-1], files)
                self._done.add(waiting[-1])
            if self._keep:
                self._prune(self._keep)
            if len(waiting) < 2:
                return

    def _check_ours(self, files: Files) -> None:
        identity = files.get(self._folder.identity.name)
        if identity and uploaded(files) and json.loads(identity.read()).get("id") != self._folder.run_id():
            raise RemoteError("It holds another run's checkpoints, which are left as they are. Choose another URL.")

    def _send(self, folder: Path, files: Files) -> None:
        began, name = time.monotonic(), f"{CHECKPOINTS}/{folder.name}"
        if there := files.get(f"{name}/{MANIFEST}"):
            if there.read() == (folder / MANIFEST).read_bytes():
                return
            self._remote.remove(f"{name}/{MANIFEST}")  # the run has gone back, and saved this step anew
        with self._holding(folder) as held:
            for path in sorted(held.iterdir(), key=lambda path: path.name == MANIFEST):
                if folder / path.name not in self._sent and not self._abandoned:
                    self._put(path, f"{name}/{path.name}")
                    self._sent.add(folder / path.name)
        self._console.say(f"Uploaded {self._remote.url}/{name} in {time.monotonic() - began:.1f} s.")

    @contextlib.contextmanager
    def _holding(self, folder: Path) -> Iterator[Path]:
        """Links keep its files while the run prunes it."""
        shutil.rmtree(self._held, ignore_errors=True)
        try:
            held = shutil.copytree(folder, self._held, copy_function=os.link)
        except OSError:  # a file system without links
            held = folder
        try:
            yield held
        finally:
            shutil.rmtree(self._held, ignore_errors=True)

    def _send_records(self) -> None:
        """Before a manifest, so that they never end earlier than a checkpoint."""
        for path in self._folder.records:
            if path.exists():
                self._put(path, path.name)

    def _put(self, path: Path, name: str) -> None:
        def sent(size: int) -> None:
            if size > self._furthest.get(name, 0):  # or a file that always fails half-way would be waited for for ever
                self._furthest[name], self._moved_at = size, time.monotonic()

        self._remote.put(path, name, sent)
        sent(path.stat().st_size)

    def _prune(self, keep: int) -> None:
        """Those that the run folder still has stay too, and so does each stage's last."""
        files, here = self._remote.files(), committed(self._folder.checkpoints)
        earlier = [(step, name) for step, name in uploaded(files).items() if step <= max(here)]
        for step, name in earlier[:-keep]:
            if step not in here and not _ends_a_stage(files[f"{name}/{MANIFEST}"].read()):
                inside = [each for each in files if each.startswith(f"{name}/")]
                for each in sorted(inside, key=lambda each: not each.endswith(MANIFEST)):
                    self._remote.remove(each)


def _ends_a_stage(manifest: bytes) -> bool:
    training = json.loads(manifest)["training"]
    progress = training["progress"]
    return progress["stage_step"] == training["history"]["settings"][f"stages.{progress['stage']}.steps"]
