"""Downloading weights, from the Hugging Face Hub or from a URL, into a local folder.

A Hub model goes into the Hub client's usual cache. A URL may name a run's remote copy, a checkpoint, a published
model or an adapter. Small files come first, so that what we cannot read is refused before its weights are downloaded.
"""

import os
import re
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from gptoss_train import terminal
from gptoss_train.convert.model_files import (
    ADAPTER_CONFIG_FILE,
    ADAPTER_WEIGHTS_FILE,
    CONFIG_FILE,
    INDEX_FILE,
    SIDECAR_FILES,
    WEIGHT_FILES,
    check_adapter_files,
    check_model_files,
    has_base_weights,
    match_names,
    read_json,
    select_weight_files,
)
from gptoss_train.convert.peft_config import PeftConfig
from gptoss_train.convert.reader import read_architecture
from gptoss_train.errors import UserError
from gptoss_train.files import check_free_space
from gptoss_train.remote.copies import fetch_files, local_copy_path, user_cache
from gptoss_train.remote.filesystem import RemotePath
from gptoss_train.remote.retry import retry_hub_request
from gptoss_train.remote.urls import check_no_credentials, is_url
from gptoss_train.run.download import Listing, fetch_newest_checkpoint, fetch_newest_manifest, has_checkpoint

T = TypeVar("T")


def is_hub_id(name: str) -> bool:
    """Return whether a name has the form `owner/model`, and `owner` is not a local folder.

    A mistyped path such as `runs/tpyo` has that form too, and should fail without waiting for the network.
    """
    has_hub_form = re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name, re.ASCII) is not None
    return has_hub_form and not Path(name).parent.exists()


def download_settings(name: str) -> Path:
    """Download the config.json of a model, or the settings of an adapter, and return their folder."""
    return _download_snapshot(name, [CONFIG_FILE, ADAPTER_CONFIG_FILE])


def download_model(
    name: str,
    with_weights: bool = True,
    check_settings: Callable[[Path], object] = read_architecture,
) -> Path:
    """Download what the cache lacks of a model's config, tokenizer and weights, and return their folder.

    For an adapter, that is what its own repository holds. `check_settings` gets the folder with a model's config.json,
    so that it can refuse the model before its weights are downloaded.
    """
    folder = download_settings(name)
    if (folder / ADAPTER_CONFIG_FILE).is_file():
        return _download_adapter(name, folder, with_weights)
    check_settings(folder)

    # A model that is wholly cached needs no listing, and so opens without a network.
    is_cached = _has_all_weights(folder, read_json(folder / CONFIG_FILE))
    return _download_whole_model(name, folder, {} if is_cached else _list_file_sizes(name), with_weights)


def _download_adapter(name: str, folder: Path, with_weights: bool) -> Path:
    """Download an adapter whose settings are in `folder`, and the base too if the same repository has it."""
    # This refuses an adapter that we cannot apply before its weights are downloaded.
    PeftConfig(folder, name)
    # An adapter that is wholly cached needs no listing. Only a listing shows whether a config.json comes with weights.
    is_cached = (folder / ADAPTER_WEIGHTS_FILE).exists()
    has_config = (folder / CONFIG_FILE).exists()
    if is_cached and (not has_config or _has_all_weights(folder, read_json(folder / CONFIG_FILE))):
        return _download_snapshot(name, list(SIDECAR_FILES))
    if is_cached and _is_hub_offline():
        return folder

    file_sizes = _list_file_sizes(name)
    check_adapter_files(name, file_sizes)
    if has_base_weights(file_sizes):
        read_architecture(folder)
        _download_whole_model(name, folder, file_sizes, with_weights)
    patterns = [*SIDECAR_FILES, ADAPTER_WEIGHTS_FILE] if with_weights else SIDECAR_FILES
    return _download_files(name, folder, file_sizes, *patterns)


def _is_hub_offline() -> bool:
    from huggingface_hub import constants

    return constants.HF_HUB_OFFLINE


def _download_whole_model(name: str, folder: Path, file_sizes: dict[str, int], with_weights: bool) -> Path:
    """Download the tokenizer and the weights of a model whose config.json is in `folder`."""
    settings = read_json(folder / CONFIG_FILE)
    check_model_files(name, file_sizes, settings)
    download = partial(_download_files, name, folder, file_sizes)
    folder = download(CONFIG_FILE, *SIDECAR_FILES)
    if not with_weights:
        return folder

    # Only the top level is downloaded, because OpenAI's repositories hold the weights twice more in subfolders.
    named_file = settings.get("transformers_weights")
    folder = download(str(named_file)) if named_file else download(INDEX_FILE, WEIGHT_FILES)

    # An index may name shards that the pattern does not match.
    missing_shards = [path for path in select_weight_files(folder, settings) if not path.exists()]
    if missing_shards:
        folder = download(*(os.path.relpath(path, folder) for path in missing_shards))
    return folder


def _download_files(name: str, folder: Path, file_sizes: dict[str, int], *patterns: str) -> Path:
    """Download the files that match the patterns, if the disk has room for those that `folder` lacks."""
    wanted = match_names(file_sizes, *patterns)
    missing = [file for file in wanted if not (folder / file).exists()]
    check_free_space(
        folder,
        sum(file_sizes[file] for file in missing),
        f"Downloading {name}",
        "Free some space, or set HF_HOME to another folder.",
    )
    return _download_snapshot(name, list(patterns), required_files=missing)


def _has_all_weights(folder: Path, settings: dict[str, Any]) -> bool:
    """Return whether the cache's folder holds every weight file of the model."""
    try:
        files = select_weight_files(folder, settings) or list(folder.glob(WEIGHT_FILES))
    except UserError:
        return False
    has_shards = any("-of-" in path.name for path in files)
    if has_shards and not (folder / INDEX_FILE).exists():
        return False
    return bool(files) and all(path.exists() for path in files)


def _list_file_sizes(name: str) -> dict[str, int]:
    """Ask the Hub for the name and the size in bytes of each file of a model."""
    from huggingface_hub import HfApi

    info = _call_hub(name, lambda: HfApi().model_info(name, files_metadata=True))
    return {file.rfilename: file.size or 0 for file in info.siblings or ()}


def _download_snapshot(name: str, patterns: list[str], required_files: Sequence[str] = ()) -> Path:
    """Download the files that match the patterns, and return the snapshot's folder."""
    from huggingface_hub import hf_hub_download, snapshot_download

    def download() -> Path:
        folder = Path(snapshot_download(name, allow_patterns=patterns))
        # Under a rate limit, the client may return whatever part of the snapshot it has, and raise no error.
        for file in required_files:
            if not (folder / file).exists():
                hf_hub_download(name, file)
        return folder

    return _call_hub(name, download)


def _call_hub(name: str, request: Callable[[], T]) -> T:
    """Make a request about the model `name`. Retry while the Hub is busy, and turn any failure into a UserError."""
    try:
        return retry_hub_request(request, terminal.write_stderr)
    except Exception as error:  # The client's errors share no base class.
        reason = str(error).strip().partition("\n")[0]
        raise UserError(
            f"{name} is not a folder here, and the Hub gave no model of that name ({reason}). "
            "Check the name, the network and `hf auth login`."
        ) from None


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
        settings_only: Fetch only what describes the architecture, a checkpoint's manifest or config.json.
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
    settings_files = match_names(files, CONFIG_FILE, ADAPTER_CONFIG_FILE)
    fetch_files({root / name: files[name] for name in settings_files}, terminal.write_stderr)
    if ADAPTER_CONFIG_FILE in files:
        PeftConfig(root, source)
    if CONFIG_FILE in files:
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
    """Refuse a URL that holds neither a model's settings nor an adapter that we can read."""
    check_adapter_files(source, files)
    if CONFIG_FILE in files or ADAPTER_CONFIG_FILE in files:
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
