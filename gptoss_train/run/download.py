"""Weights under a URL: a run's upload, one checkpoint of it, or a published folder. They are read from a local copy.

The records of a run that is under a URL, without its weights.
"""

import re
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from gptoss_train import terminal
from gptoss_train.checkpoint.manifest import MANIFEST_FILE, CheckpointDamaged, Manifest
from gptoss_train.checkpoint.store import Checkpoint
from gptoss_train.data.cache import ProgressFn
from gptoss_train.errors import UserError
from gptoss_train.remote.copies import fetch_files, invalidate_copies, local_copy_path, user_cache
from gptoss_train.remote.filesystem import RemoteFile, RemotePath
from gptoss_train.remote.urls import check_no_credentials, is_url
from gptoss_train.run.directory import (
    CHECKPOINTS_DIR,
    CONFIG_FILE,
    EVALUATIONS_FILE,
    LAST_UPLOAD_FILE,
    METRICS_FILE,
    ROLLBACKS_FILE,
    _CheckpointDir,
    checkpoint_name,
    decode_last_upload,
)
from gptoss_train.run.retention import whole_manifest
from gptoss_train.run.selection import describe_alternative, take_newest

SET_ASIDE = f"{MANIFEST_FILE}.set-aside"  # the manifest of an upload that the run has gone back from
_RUN_SETTINGS = "config.yaml"
_VERIFYING_THREADS = 8

Files = dict[str, RemoteFile]  # by their names under one URL


def uploaded(files: Files) -> dict[int, str]:
    """The folders that have their manifest, and so are whole, by step, oldest first."""
    matches = (re.fullmatch(rf"((?:{CHECKPOINTS_DIR}/)?step-(\d+))/{MANIFEST_FILE}", name) for name in files)
    return dict(sorted((int(match[2]), match[1]) for match in matches if match))


def fetch_checkpoint(url: str, files: Files, name: str, root: Path, report: ProgressFn) -> Checkpoint:
    """Copy the checkpoint in the store's folder `name` to the same name under `root`. Raises `CheckpointDamaged` if it is."""
    folder = root / name

    def remote(file_name: str) -> RemoteFile:
        if "/" in file_name or (found := files.get(str(Path(name, file_name)))) is None:
            raise CheckpointDamaged(f"{folder} is damaged: {file_name} is missing")
        return found

    try:
        fetch_files({folder / MANIFEST_FILE: remote(MANIFEST_FILE)}, lambda _: None)
        checkpoint = Checkpoint(folder)
        fetch_files({folder / file.name: remote(file.name) for file in checkpoint.manifest.files}, report)
        with ThreadPoolExecutor(_VERIFYING_THREADS) as pool:
            list(pool.map(lambda part: checkpoint.verify(part, _VERIFYING_THREADS), range(_VERIFYING_THREADS)))
    except CheckpointDamaged as fault:
        invalidate_copies(folder)
        raise CheckpointDamaged(str(fault).replace(str(root), url)) from None
    return checkpoint


def files_in(folder: str, files: Files) -> dict[str, RemoteFile]:
    """Return the files under a folder of the store, by their names within it."""
    return {name.removeprefix(f"{folder}/"): file for name, file in files.items() if name.startswith(f"{folder}/")}


def read_uploaded_manifest(files: Files, name: str) -> Manifest | None:
    """Return the `whole_manifest` of the checkpoint `name`."""
    stored = files_in(name, files)
    sizes = {each: file.size for each, file in stored.items()}
    return whole_manifest(stored[MANIFEST_FILE].read(), sizes)


def _fetch_source(url: str, files: Files, root: Path) -> Checkpoint:
    """Fetch the checkpoint that `url` stands for, by the rule for a run folder."""
    if MANIFEST_FILE in files:
        return fetch_checkpoint(url, files, ".", root, terminal.write_stderr)
    saves = uploaded(files)
    names = {f"{url}/{name}": name for name in saves.values()}

    def read(name: str) -> Manifest | None:
        return read_uploaded_manifest(files, names[name])

    newest = saves[max(saves)]
    prefix = newest.rpartition("step-")[0]
    expected = [step for step in _expected_steps(url, files, root) if step > max(saves)]
    if lost := [step for step in expected if f"{prefix}{checkpoint_name(step)}/{SET_ASIDE}" not in files]:
        raise UserError(
            f"The run saved step {max(lost)}, but {url}/{prefix}{checkpoint_name(max(lost))} is missing or incomplete. "
            f"Wait for its upload, or run its `gptoss train` command again. {describe_alternative(list(names), read)}"
        )
    return take_newest(
        list(names), lambda name: fetch_checkpoint(url, files, names[name], root, terminal.write_stderr), read
    )


def _expected_steps(url: str, files: Files, root: Path) -> list[int]:
    """Return steps whose checkpoints the upload should hold, by its other files. `root` is the folder of its copy."""
    run, _, last_part = url.rpartition("/")

    def record(name: str) -> RemoteFile | None:
        if last_part == CHECKPOINTS_DIR and name not in files:
            return RemotePath(run).file(name)
        return files.get(name)

    if last_upload := record(LAST_UPLOAD_FILE):
        steps = [decode_last_upload(last_upload.read())]
    else:  # earlier releases wrote none, so every checkpoint that has a file there counts
        matches = (re.match(rf"(?:{CHECKPOINTS_DIR}/)?step-(\d+)/", name) for name in files)
        steps = [int(match[1]) for match in matches if match]
    if evaluations := record(EVALUATIONS_FILE):
        fetch_files({root / EVALUATIONS_FILE: evaluations}, lambda _: None)
        steps.append(max(_CheckpointDir(root).end_evaluations(), default=0))
    return steps


_RECORDS = (CONFIG_FILE, METRICS_FILE, EVALUATIONS_FILE, "run.json")
_RECORDS_CACHE = "records"  # apart from copies of weights, which another command may be reading
_CHECKPOINT = re.compile(r"/checkpoints/step-\d+/*$")


def fetch_run_records(source: str, with_checkpoints: bool = False) -> Path:
    """`source` itself, or the folder of its copy. That has the runs under it too, as of a sweep.

    `with_checkpoints` brings each checkpoint's manifest and the newest one's tokenizer, in place of the journals.
    """
    if not is_url(source):
        return Path(source).expanduser()
    check_no_credentials("source", source)
    source = _CHECKPOINT.sub("", source)
    files = RemotePath(source).files()
    root = local_copy_path(source, user_cache() / _RECORDS_CACHE)
    names = [name for name in files if name.rpartition("/")[2] in _RECORDS and ".." not in name.split("/")]
    if not names:
        raise UserError(f"{source} holds no run. Give the URL of a run's checkpoint.upload.")
    if with_checkpoints:
        manifests = [name for name in files if re.fullmatch(r"checkpoints/step-\d+/manifest\.json", name)]
        beside = [
            name.replace("manifest", each) for name in manifests[-1:] for each in ("tokenizer", "tokenizer_config")
        ]
        names = [name for name in (CONFIG_FILE, ROLLBACKS_FILE, *manifests, *beside) if name in files]
    _drop_stale_copies(root, set(files))
    fetch_files({root / name: files[name] for name in names}, terminal.write_stderr)
    return root


def _drop_stale_copies(root: Path, stored: set[str]) -> None:
    """Remove the copies of what the store no longer has, such as a checkpoint that a rollback has set aside."""
    for manifest in list(root.glob("checkpoints/step-*/manifest.json")):
        if str(manifest.relative_to(root)) not in stored:
            shutil.rmtree(manifest.parent)
    for path in list(root.rglob("*")):
        if path.name in (*_RECORDS, ROLLBACKS_FILE) and str(path.relative_to(root)) not in stored:
            path.unlink()
