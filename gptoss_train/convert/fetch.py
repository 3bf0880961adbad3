"""Turning a URL of weights into a local folder, be it a run's upload, one checkpoint or a published model."""

import re
from pathlib import Path

from gptoss_train import terminal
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
from gptoss_train.run.download import Listing, fetch_newest_checkpoint, fetch_newest_manifest, has_checkpoint

# A file of weights or their index, which is not hidden and lies in no subfolder.
_WEIGHTS_FILE = re.compile(r"[^./][^/]*\.safetensors(\.index\.json)?")


def fetch_source(
    source: str,
    cache: Path | None = None,
    settings_only: bool = False,
    with_tokenizer: bool = False,
) -> str:
    """Fetch the weights under a URL, and return the folder of their copy. Any other `source` is returned as it is.

    Args:
        source: A URL, a path or a Hub id. The URL of a run stands for its newest checkpoint.
        cache: The folder for the copy. By default it is the user's cache.
        settings_only: Fetch only the manifest or config.json, and no weights.
        with_tokenizer: With `settings_only`, fetch the tokenizer and the other small files too.
    """
    if not is_url(source):
        return source
    check_no_credentials("source", source)
    remote = RemotePath(source)
    files = remote.files()
    cache = cache or user_cache()
    root = local_copy_path(source, cache)
    sidecar_files = SIDECAR_FILES if with_tokenizer else ()

    if has_checkpoint(files):
        if settings_only:
            return str(fetch_newest_manifest(files, root, beside=sidecar_files))
        return str(fetch_newest_checkpoint(remote.url, files, root, cache))

    _check_is_published_model(source, remote, files)
    fetch_files({root / CONFIG_FILE: files[CONFIG_FILE]}, terminal.write_stderr)
    check_model_files(source, files, read_json(root / CONFIG_FILE))
    if settings_only:
        names = match_names(files, *sidecar_files)
    else:
        weights = [name for name in files if _WEIGHTS_FILE.fullmatch(name)]
        names = [*match_names(files, *SIDECAR_FILES), *weights]
    fetch_files({root / name: files[name] for name in names}, terminal.write_stderr)
    _remove_stale_copies(root, files)
    return str(root)


def _check_is_published_model(source: str, remote: RemotePath, files: Listing) -> None:
    """Refuse a URL that has only an adapter, or that has no config.json."""
    check_no_adapter(source, files)
    if CONFIG_FILE in files:
        return
    if files:
        problem = f"holds no whole checkpoint and no {CONFIG_FILE}"
    elif remote.file():
        problem = "is a file"
    else:
        problem = "does not exist"
    raise UserError(f"{source} {problem}. Give a run's checkpoint.upload, a checkpoint in it, or a model's folder.")


def _remove_stale_copies(root: Path, files: Listing) -> None:
    """Remove the files of another model that was under the same URL before."""
    for pattern in ("[!.]*", *SIDECAR_FILES):
        for path in list(root.glob(pattern)):
            if path.is_file() and str(path.relative_to(root)) not in files:
                path.unlink()
