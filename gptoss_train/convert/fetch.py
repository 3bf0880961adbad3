"""Describe this module."""

import re
from pathlib import Path

from gptoss_train import terminal
from gptoss_train.checkpoint.manifest import MANIFEST_FILE
from gptoss_train.convert.model_files import (
    CONFIG_FILE,
    SIDECAR_FILES,
    check_model_files,
    check_no_adapter,
    match_names,
    read_json,
)
from gptoss_train.errors import UserError
from gptoss_train.remote.copies import fetch_files, local_copy_path, user_cache
from gptoss_train.remote.filesystem import RemotePath
from gptoss_train.remote.urls import check_no_credentials, is_url
from gptoss_train.run.directory import CHECKPOINTS_DIR
from gptoss_train.run.download import _RUN_SETTINGS, _fetch_source, uploaded


def fetch_source(
    source: str, cache: Path | None = None, settings_only: bool = False, with_tokenizer: bool = False
) -> str:
    """`source` itself, or for a URL the folder of its copy. That of a run is its newest checkpoint.

    `settings_only` fetches no weights, and no tokenizer either unless `with_tokenizer`.
    """
    if not is_url(source):
        return source
    check_no_credentials("source", source)
    remote, cache = RemotePath(source), cache or user_cache()
    files, root = remote.files(), local_copy_path(source, cache)
    companions = SIDECAR_FILES if with_tokenizer else ()
    if folders := ["."] if MANIFEST_FILE in files else list(uploaded(files).values()):
        if settings_only:
            names = [str(Path(folders[-1], name)) for name in (MANIFEST_FILE, *companions)]
            fetch_files({root / name: files[name] for name in names if name in files}, lambda _: None)
            return str(root / folders[-1])
        folder = _fetch_source(remote.url, files, root).folder
        run, in_run, _ = f"{remote.url}/{folder.relative_to(root)}".rpartition(f"/{CHECKPOINTS_DIR}/")
        if in_run and (settings := RemotePath(run).file(_RUN_SETTINGS)):  # they name its held-out text
            fetch_files({local_copy_path(settings.name, cache): settings}, lambda _: None)
        return str(folder)
    check_no_adapter(source, files)
    if CONFIG_FILE not in files:
        if files:
            fault = f"holds no whole checkpoint and no {CONFIG_FILE}"
        else:
            fault = "is a file" if remote.file() else "does not exist"
        raise UserError(f"{source} {fault}. Give a run's checkpoint.upload, a checkpoint in it, or a model's folder.")
    fetch_files({root / CONFIG_FILE: files[CONFIG_FILE]}, terminal.write_stderr)
    check_model_files(source, files, read_json(root / CONFIG_FILE))
    weights = [name for name in files if re.fullmatch(r"[^./][^/]*\.safetensors(\.index\.json)?", name)]
    names = match_names(files, *companions) if settings_only else [*match_names(files, *SIDECAR_FILES), *weights]
    fetch_files({root / name: files[name] for name in names}, terminal.write_stderr)
    for path in [path for pattern in ("[!.]*", *SIDECAR_FILES) for path in root.glob(pattern)]:
        if path.is_file() and str(path.relative_to(root)) not in files:
            path.unlink()  # of a model that was there before
    return str(root)
