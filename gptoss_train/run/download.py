"""Reading a run from an object store: listing its checkpoints, and fetching one of them or the run's records.

A run's remote copy, its "upload", has the layout of a run folder (see `run.directory`). Its "records" are the small
files beside the checkpoints: run.json, config.yaml and the .jsonl journals. A checkpoint's manifest is sent last, so a
folder in the store that has a manifest is complete. Files are read from a local cache, which `remote.copies` keeps.
"""

import re
import shutil
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TYPE_CHECKING

from gptoss_train import terminal
from gptoss_train.checkpoint.manifest import (
    FROZEN_DIR,
    MANIFEST_FILE,
    MISSING,
    CheckpointDamaged,
    FrozenWeightsDamaged,
    Manifest,
    is_frozen_file_name,
)
from gptoss_train.errors import UserError
from gptoss_train.remote.copies import fetch_files, invalidate_copies, local_copy_path, user_cache
from gptoss_train.remote.filesystem import RemoteFile, RemotePath
from gptoss_train.remote.urls import check_no_credentials, is_url
from gptoss_train.run.directory import (
    CHECKPOINTS_DIR,
    CONFIG_FILE,
    EVALUATIONS_FILE,
    FROZEN_FOLDER,
    LAST_UPLOAD_FILE,
    RECORD_FILES,
    ROLLBACKS_FILE,
    RunDir,
    checkpoint_name,
    decode_last_upload,
)
from gptoss_train.run.retention import parse_complete_manifest

if TYPE_CHECKING:  # Fetching a run's records, as `gptoss plot` does, must not import torch.
    from gptoss_train.checkpoint.store import Checkpoint

# All the files under one URL, by their names relative to it.
Listing = dict[str, RemoteFile]

# A store has no cheap way to rename a folder, so an uploaded checkpoint is set aside by renaming its manifest to this.
SET_ASIDE_MANIFEST = f"{MANIFEST_FILE}.set-aside"

# The folder of a checkpoint, under the URL of a run or of its folder of checkpoints.
_CHECKPOINT_FOLDER = rf"(?P<folder>(?:{CHECKPOINTS_DIR}/)?step-(?P<step>\d+))"

_VERIFY_THREADS = 8

# Copies of records are kept apart from copies of weights, which another command may be reading.
_RECORDS_CACHE = "records"
_TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json")


def uploaded_checkpoints(files: Listing) -> dict[int, str]:
    """Return the names of the checkpoint folders that have their manifest, by step and oldest first."""
    pattern = re.compile(rf"{_CHECKPOINT_FOLDER}/{MANIFEST_FILE}")
    checkpoints = []
    for name in files:
        match = pattern.fullmatch(name)
        if match:
            checkpoints.append((int(match["step"]), match["folder"]))
    return dict(sorted(checkpoints))


def files_under(folder: str, files: Listing) -> Listing:
    """Return the files in one folder of a listing, by their names within that folder."""
    prefix = f"{folder}/"
    return {name.removeprefix(prefix): file for name, file in files.items() if name.startswith(prefix)}


def list_unused_frozen_files(files: Listing, in_use: Iterable[str]) -> list[str]:
    """Return the store's files of frozen weights that are not `in_use`, and that no manifest there lists."""
    unused = set(filter(is_frozen_file_name, files_under(FROZEN_FOLDER, files))) - set(in_use)
    for name, file in files.items():
        if unused and name.endswith((f"/{MANIFEST_FILE}", f"/{SET_ASIDE_MANIFEST}")):
            try:
                unused -= {listed.name for listed in Manifest.parse(file.read(), name).frozen_files}
            except CheckpointDamaged:
                return []  # It may need any of them once it is mended.
    return sorted(unused)


def read_uploaded_manifest(files: Listing, folder: str) -> Manifest | None:
    """Return the manifest of an uploaded checkpoint, or None if the checkpoint is incomplete."""
    stored = files_under(folder, files)
    sizes = {name: file.size for name, file in stored.items()}
    return parse_complete_manifest(stored[MANIFEST_FILE].read(), sizes)


def download_checkpoint(
    url: str,
    files: Listing,
    folder: str,
    root: Path,
    info: Callable[[str], None],
) -> "Checkpoint":
    """Copy the checkpoint in the store's `folder` to the same name under `root`, and verify it.

    The frozen weights are left out.

    If it is damaged, the `CheckpointDamaged` names its URL, and the next call fetches it anew.
    """
    from gptoss_train.checkpoint.store import Checkpoint

    copy = root / folder

    def find_file(name: str) -> RemoteFile:
        # A name with a slash would let a manifest write outside its own folder.
        file = None if "/" in name else files.get(str(Path(folder, name)))
        if file is None:
            raise CheckpointDamaged(f"{copy} is damaged: {name} is missing")
        return file

    try:
        fetch_files({copy / MANIFEST_FILE: find_file(MANIFEST_FILE)})
        checkpoint = Checkpoint(copy)
        fetch_files({copy / file.name: find_file(file.name) for file in checkpoint.manifest.files}, info)
        verify = checkpoint.verify_own_files
        with ThreadPoolExecutor(_VERIFY_THREADS) as pool:
            jobs = [pool.submit(verify, part, _VERIFY_THREADS) for part in range(_VERIFY_THREADS)]
            for job in jobs:
                job.result()
    except CheckpointDamaged as error:
        invalidate_copies(copy)
        raise CheckpointDamaged(str(error).replace(str(root), url)) from None
    return checkpoint


def _download_frozen_weights(checkpoint: "Checkpoint", url: str, files: Listing, root: Path) -> None:
    """Fetch and verify the frozen weights of a checkpoint that has been copied from `url` to a folder under `root`."""
    folder = checkpoint.folder.relative_to(root)
    names = [file.name for file in checkpoint.frozen.files]
    own = files_under(str(folder / FROZEN_DIR), files)
    if own.keys() >= set(names):  # It was put there by a tool that follows links.
        uploaded = own
        copies = checkpoint.folder / FROZEN_DIR
        location = f"{url}/{folder / FROZEN_DIR}"
    else:
        checkpoint_url = f"{url}/{folder}" if folder.name else url
        location = f"{checkpoint_url.rpartition('/')[0]}/{FROZEN_DIR}"
        uploaded = RemotePath(location).files()
        copies = checkpoint.folder.parent / FROZEN_DIR

    damage = dict.fromkeys((name for name in names if name not in uploaded), MISSING)
    if not damage:
        fetch_files({copies / name: uploaded[name] for name in names}, terminal.write_stderr)
        damage = checkpoint.frozen.find_damage()
        for name in damage:
            checkpoint.frozen.locate(name).unlink(missing_ok=True)  # The next call fetches it anew.
    if damage:
        name, problem = next(iter(damage.items()))
        raise FrozenWeightsDamaged(
            f"The frozen weights are damaged: {location}/{name} {problem}. All of the run's checkpoints share them. "
            f"Copy it there from the run folder's {FROZEN_FOLDER}."
        )


def has_checkpoint(files: Listing) -> bool:
    """Return whether a listing is that of one checkpoint, or of a run with at least one."""
    return MANIFEST_FILE in files or bool(uploaded_checkpoints(files))


def fetch_newest_manifest(files: Listing, root: Path, beside: Iterable[str]) -> Path:
    """Fetch the newest checkpoint's manifest, and any of its files that `beside` names. Returns the local folder."""
    folder = "." if MANIFEST_FILE in files else list(uploaded_checkpoints(files).values())[-1]
    names = [str(Path(folder, name)) for name in (MANIFEST_FILE, *beside)]
    fetch_files({root / name: files[name] for name in names if name in files})
    return root / folder


def fetch_newest_checkpoint(url: str, files: Listing, root: Path, cache: Path) -> Path:
    """Fetch the checkpoint that `url` stands for, by the rule in `run.selection`. Returns the folder of its copy.

    `files` is the listing of `url`, and `root` is the folder within `cache` that holds the local copy of `url`.
    """
    if MANIFEST_FILE in files:
        checkpoint = download_checkpoint(url, files, ".", root, terminal.write_stderr)
    else:
        checkpoint = _download_newest(url, files, root)
    _download_frozen_weights(checkpoint, url, files, root)

    # The run's settings come too, because they name its held-out text.
    checkpoint_url = f"{url}/{checkpoint.folder.relative_to(root)}"
    run_url, separator, _ = checkpoint_url.rpartition(f"/{CHECKPOINTS_DIR}/")
    config = RemotePath(run_url).file(CONFIG_FILE) if separator else None
    if config:
        fetch_files({local_copy_path(config.name, cache): config})
    return checkpoint.folder


def _download_newest(url: str, files: Listing, root: Path) -> "Checkpoint":
    """Fetch a run's newest checkpoint, unless it is damaged or diverged, or the upload has lost a newer one."""
    from gptoss_train.run.selection import describe_alternative, open_newest

    checkpoints = uploaded_checkpoints(files)
    folders_by_url = {f"{url}/{folder}": folder for folder in checkpoints.values()}
    locations = list(folders_by_url)

    def read_manifest(location: str) -> Manifest | None:
        return read_uploaded_manifest(files, folders_by_url[location])

    def download(location: str) -> "Checkpoint":
        return download_checkpoint(url, files, folders_by_url[location], root, terminal.write_stderr)

    newest_step = max(checkpoints)
    parent = checkpoints[newest_step].rpartition("step-")[0]
    for step in sorted(_list_expected_steps(url, files, root), reverse=True):
        folder = f"{parent}{checkpoint_name(step)}"
        if step > newest_step and f"{folder}/{SET_ASIDE_MANIFEST}" not in files:
            raise UserError(
                f"The run saved step {step}, but {url}/{folder} is missing or incomplete. Wait for its upload, or run "
                f"its `gptoss train` command again. {describe_alternative(locations, read_manifest)}"
            )
    return open_newest(locations, download, read_manifest)


def _list_expected_steps(url: str, files: Listing, root: Path) -> list[int]:
    """Return steps that the run is known to have saved, from last-upload.json and from its end-of-stage evaluations."""
    run_url, _, last_part = url.rpartition("/")

    def find_record(name: str) -> RemoteFile | None:
        if last_part == CHECKPOINTS_DIR and name not in files:
            return RemotePath(run_url).file(name)
        return files.get(name)

    steps = []
    last_upload = find_record(LAST_UPLOAD_FILE)
    if last_upload:
        steps.append(decode_last_upload(last_upload.read()))
    else:
        # Earlier releases wrote no such file, so every checkpoint of which any file has arrived counts.
        for name in files:
            match = re.match(rf"{_CHECKPOINT_FOLDER}/", name)
            if match:
                steps.append(int(match["step"]))

    evaluations = find_record(EVALUATIONS_FILE)
    if evaluations:
        copy = RunDir(root)
        fetch_files({copy.evaluations_file: evaluations})
        steps.append(max(copy.end_evaluations(), default=0))
    return steps


def fetch_run_records(source: str, with_checkpoints: bool = False) -> Path:
    """Return a local path with the records of a run, and none of its weights. A local `source` is returned as it is.

    The copy of a URL includes the records of the runs under it, such as those of a sweep. `with_checkpoints` fetches
    what `gptoss inspect` needs instead: the config, the rollbacks, every manifest, and the newest tokenizer.
    """
    if not is_url(source):
        return Path(source).expanduser()
    check_no_credentials("source", source)
    run_url = re.sub(rf"/{CHECKPOINTS_DIR}/step-\d+/*$", "", source)
    files = RemotePath(run_url).files()
    root = local_copy_path(run_url, user_cache() / _RECORDS_CACHE)

    names = [name for name in files if _is_record_to_plot(name)]
    if not names:
        raise UserError(f"{run_url} holds no run. Give the URL of a run's checkpoint.upload.")
    if with_checkpoints:
        names = _list_files_to_inspect(files)

    _remove_stale_copies(root, files)
    fetch_files({root / name: files[name] for name in names}, terminal.write_stderr)
    return root


def _is_record_to_plot(name: str) -> bool:
    parts = name.split("/")
    if ".." in parts:  # Its copy would lie outside the cache.
        return False
    return parts[-1] in RECORD_FILES and parts[-1] != ROLLBACKS_FILE


def _list_files_to_inspect(files: Listing) -> list[str]:
    """Return the names of the files that determine which batches a run's steps got."""
    pattern = re.compile(rf"{CHECKPOINTS_DIR}/step-\d+/{re.escape(MANIFEST_FILE)}")
    manifests = [name for name in files if pattern.fullmatch(name)]
    names = [CONFIG_FILE, ROLLBACKS_FILE, *manifests]
    if manifests:
        names += [manifests[-1].replace(MANIFEST_FILE, name) for name in _TOKENIZER_FILES]
    return [name for name in names if name in files]


def _remove_stale_copies(root: Path, files: Listing) -> None:
    """Remove the copies of files that have left the store, such as a checkpoint that a rollback has set aside."""

    def is_stale(copy: Path) -> bool:
        return str(copy.relative_to(root)) not in files

    for manifest in list(RunDir(root).checkpoints.glob(f"step-*/{MANIFEST_FILE}")):
        if is_stale(manifest):
            shutil.rmtree(manifest.parent)
    for path in list(root.rglob("*")):
        if path.name in RECORD_FILES and is_stale(path):
            path.unlink()
