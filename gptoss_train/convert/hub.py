"""Fetching a model from the Hugging Face Hub into its usual cache."""

import os
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeVar

from gptoss_train import terminal
from gptoss_train.convert.model_files import (
    ADAPTER_CONFIG_FILE,
    CONFIG_FILE,
    INDEX_FILE,
    SIDECAR_FILES,
    WEIGHT_FILES,
    check_model_files,
    check_no_adapter,
    list_file_names,
    match_names,
    read_json,
    select_weight_files,
)
from gptoss_train.convert.reader import read_architecture
from gptoss_train.errors import UserError
from gptoss_train.files import check_free_space
from gptoss_train.remote.retry import retry_hub_request

R = TypeVar("R")


def is_hub_id(name: str) -> bool:
    """`owner/model`, unless `owner` is a folder here: `runs/tpyo` is a slip, and should not wait for a network."""
    return bool(re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name, re.ASCII)) and not Path(name).parent.exists()


def download_model(name: str, with_weights: bool = True) -> Path:
    """Return the folder of a model's settings, tokenizer and weights, after downloading what the cache lacks."""
    folder = _snapshot(name, [CONFIG_FILE, ADAPTER_CONFIG_FILE])
    check_no_adapter(name, list_file_names(folder))
    read_architecture(folder)  # another architecture is refused before its weights come
    settings = read_json(folder / CONFIG_FILE)
    sizes = {} if _has_weights(folder, settings) else _file_sizes(name)
    check_model_files(name, sizes, settings)

    def download(*patterns: str) -> Path:
        missing = [file for file in match_names(sizes, *patterns) if not (folder / file).exists()]
        needed = sum(sizes[file] for file in missing)
        check_free_space(folder, needed, f"Downloading {name}", "Free some space, or set HF_HOME to another folder.")
        return _snapshot(name, list(patterns), missing)

    folder = download(CONFIG_FILE, *SIDECAR_FILES)
    if not with_weights:
        return folder
    # The release's repository holds the weights twice more, in subfolders.
    named = settings.get("transformers_weights")
    folder = download(str(named)) if named else download(INDEX_FILE, WEIGHT_FILES)
    shards = [os.path.relpath(path, folder) for path in select_weight_files(folder, settings) if not path.exists()]
    return download(*shards) if shards else folder


def _has_weights(folder: Path, settings: dict[str, Any]) -> bool:
    try:
        files = select_weight_files(folder, settings) or list(folder.glob(WEIGHT_FILES))
    except UserError:
        return False
    is_unindexed_shard = any("-of-" in path.name for path in files) and not (folder / INDEX_FILE).exists()
    return bool(files) and not is_unindexed_shard and all(path.exists() for path in files)


def _file_sizes(name: str) -> dict[str, int]:
    from huggingface_hub import HfApi

    info = _from_hub(name, lambda: HfApi().model_info(name, files_metadata=True))
    return {file.rfilename: file.size or 0 for file in info.siblings or ()}


def _snapshot(name: str, patterns: list[str], required: Sequence[str] = ()) -> Path:
    from huggingface_hub import hf_hub_download, snapshot_download

    def download() -> Path:
        folder = Path(snapshot_download(name, allow_patterns=patterns))
        # Under a rate limit, the client may give whatever part of the snapshot it has, with no error.
        for file in required:
            if not (folder / file).exists():
                hf_hub_download(name, file)
        return folder

    return _from_hub(name, download)


def _from_hub(name: str, request: Callable[[], R]) -> R:
    try:
        return retry_hub_request(request, terminal.write_stderr)
    except Exception as error:  # the client's errors share no base class
        reason = str(error).strip().partition("\n")[0]
        raise UserError(
            f"{name} is not a folder here, and the Hub gave no model of that name ({reason}). "
            "Check the name, the network and `hf auth login`."
        ) from None
