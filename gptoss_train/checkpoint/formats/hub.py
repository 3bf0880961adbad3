"""Fetching a model from the Hugging Face Hub into its usual cache."""

import os
import re
from pathlib import Path

from gptoss_train.checkpoint.formats.reader import (
    COMPANION_FILES,
    CONFIG_FILE,
    INDEX_FILE,
    WEIGHT_FILES,
    chosen_files,
    read_json,
    read_settings,
)
from gptoss_train.errors import UserError
from gptoss_train.remote.retry import while_hub_is_busy


def is_hub_id(name: str) -> bool:
    """`owner/model`, unless `owner` is a folder here: `runs/tpyo` is a slip, and should not wait for a network."""
    return bool(re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name, re.ASCII)) and not Path(name).parent.exists()


def download_model(name: str) -> Path:
    read_settings(folder := _download(name, CONFIG_FILE))  # another architecture is refused before its weights come
    settings = read_json(folder / CONFIG_FILE)
    weights = [str(named)] if (named := settings.get("transformers_weights")) else [INDEX_FILE, WEIGHT_FILES]
    # The release's repository holds the weights twice more, in subfolders.
    folder = _download(name, CONFIG_FILE, *weights, *COMPANION_FILES)
    shards = [os.path.relpath(path, folder) for path in chosen_files(folder, settings) if not path.exists()]
    return _download(name, *shards) if shards else folder


def _download(name: str, *patterns: str) -> Path:
    from huggingface_hub import snapshot_download

    try:
        return Path(while_hub_is_busy(lambda: snapshot_download(name, allow_patterns=list(patterns)), print))
    except Exception as error:  # the client's errors share no base class
        reason = str(error).strip().partition("\n")[0]
        raise UserError(
            f"{name} is not a folder here, and the Hub gave no model of that name ({reason}). "
            "Check the name, the network and `hf auth login`."
        ) from None
