"""The files in a published model's folder: their names, their JSON, and which of them hold the weights.

The `check_*` functions need only the files' names and config.json, so that a model on the Hub or in an object store is
refused before its weights are fetched. They refuse a folder in which transformers and this package would pick different
weights. A file that neither loads is harmless: a model card, a trainer's state or a subfolder.
"""

import json
import math
from collections.abc import Collection, Mapping
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

from gptoss_train.data.tokenizer.hf_files import (
    CHAT_TEMPLATE_FILE,
    CHAT_TEMPLATES_FOLDER,
    TOKENIZER_CONFIG_FILE,
    TOKENIZER_FILE,
)
from gptoss_train.errors import UserError
from gptoss_train.files import write_atomically

CONFIG_FILE = "config.json"
GENERATION_FILE = "generation_config.json"
SINGLE_FILE = "model.safetensors"
INDEX_FILE = "model.safetensors.index.json"
WEIGHT_FILES = "model*.safetensors"
ADAPTER_CONFIG_FILE = "adapter_config.json"
ADAPTER_WEIGHTS_FILE = "adapter_model.safetensors"

# The way out for an adapter that we cannot read.
MERGE_ADVICE = (
    "If the versions of peft and transformers that trained it load it, merge it there with "
    "peft.AutoPeftModelForCausalLM.from_pretrained(ADAPTER).merge_and_unload().save_pretrained(NEW), and put the "
    "tokenizer's files in NEW."
)

# Sidecar files lie beside the weights, and describe the tokenizer, the chat templates and how to sample.
SIDECAR_FILES = (
    TOKENIZER_FILE,
    TOKENIZER_CONFIG_FILE,
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.json",
    "merges.txt",
    "tokenizer.model",
    CHAT_TEMPLATE_FILE,
    f"{CHAT_TEMPLATES_FOLDER}/*.jinja",
    GENERATION_FILE,
)

_ADAPTER_FILES = (
    ADAPTER_CONFIG_FILE,
    ADAPTER_WEIGHTS_FILE,
    "adapter_model.bin",
    "adapters.safetensors",
)
_SHARD_FILES = "model-*-of-*.safetensors"
_PICKLED_FILES = ("pytorch_model.bin", "pytorch_model.bin.index.json")


def read_json(path: Path) -> dict[str, Any]:
    """Read a file that must hold a JSON object."""
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise UserError(f"{path} cannot be read as JSON: {error}") from None
    if not isinstance(content, dict):
        raise UserError(f"{path} must hold a JSON object.")
    return content


def write_json(path: Path, content: dict[str, Any]) -> None:
    """Write a JSON object atomically, indented as transformers indents it."""
    write_atomically(path, json.dumps(content, indent=2) + "\n")


def read_field(settings: Mapping[str, Any], key: str, default: Any) -> Any:
    """Return a field of config.json, converted to the type of `default`.

    Every number in a config.json must be positive, so any other number is refused.
    """
    value = settings.get(key, default)
    expected_type = type(default)
    if isinstance(default, int | float) and not isinstance(default, bool):
        is_positive = type(value) in (int, float) and 0 < value < math.inf
        is_valid = is_positive and value == expected_type(value)
    else:
        is_valid = isinstance(value, expected_type)

    if not is_valid:
        descriptions = {
            bool: "true or false",
            int: "a whole number above 0",
            float: "a number above 0",
            list: "a list",
            dict: "an object",
        }
        raise UserError(f"{key}={json.dumps(value)} must be {descriptions[expected_type]}.")
    return expected_type(value)


def is_huggingface_config(settings: Mapping[str, Any]) -> bool:
    """Return whether a config.json is Hugging Face's. That of OpenAI's original format names no architecture."""
    return "model_type" in settings


def list_file_names(folder: Path) -> list[str]:
    """List the names in a folder, without the hidden ones."""
    return [path.name for path in folder.glob("[!.]*")]


def match_names(names: Collection[str], *patterns: str) -> list[str]:
    """Return the names that match one of the glob patterns, sorted."""
    return sorted(name for name in names if any(fnmatch(name, pattern) for pattern in patterns))


def list_adapter_files(names: Collection[str]) -> list[str]:
    """Return the `names` that are files of an adapter, as peft or MLX saves one."""
    return match_names(names, *_ADAPTER_FILES)


def check_adapter_files(where: str | Path, names: Collection[str]) -> None:
    """Refuse an adapter's files unless they are peft's settings and safetensors. Files with no adapter pass."""
    found = list_adapter_files(names)
    missing = [name for name in (ADAPTER_CONFIG_FILE, ADAPTER_WEIGHTS_FILE) if name not in names]
    if found and missing:
        raise UserError(
            f"{where} holds an adapter ({', '.join(found)}) that has no {missing[0]}. Only peft's format is read, and "
            f"never its pickles. {MERGE_ADVICE} For the base alone, use a copy without the adapter."
        )


def has_base_weights(names: Collection[str]) -> bool:
    """Return whether the files in an adapter's folder include a whole model, which is then the adapter's base."""
    weights = match_names(names, "[!.]*.safetensors", INDEX_FILE, *_PICKLED_FILES)
    return CONFIG_FILE in names and any("/" not in name and name not in _ADAPTER_FILES for name in weights)


def check_model_files(where: str | Path, names: Collection[str], settings: Mapping[str, Any]) -> None:
    """Refuse a model whose files leave it unclear which weights are meant.

    `names` are the files' names, and `settings` is the content of config.json.
    """
    check_adapter_files(where, names)
    if not is_huggingface_config(settings) or settings.get("transformers_weights"):
        return

    # Saving in shards leaves an earlier single file in place, and transformers then loads that stale file.
    shards = match_names(names, _SHARD_FILES)
    if SINGLE_FILE in names and shards:
        raise UserError(
            f"{where} has two sets of weights: {SINGLE_FILE}, and shards such as {shards[0]}. Remove the stale set, "
            f'or name the right one in {CONFIG_FILE}, as in "transformers_weights": "{INDEX_FILE}".'
        )

    pickled = match_names(names, *_PICKLED_FILES)
    if pickled and not match_names(names, SINGLE_FILE, INDEX_FILE):
        raise UserError(
            f"The weights of {where} are in {pickled[0]}. Pickled weights are never read: save them as {SINGLE_FILE}. "
            "If another .safetensors file holds the ones that you want, give it that name."
        )


def select_weight_files(folder: Path, settings: dict[str, Any]) -> list[Path]:
    """Return the weight files that transformers would load, or an empty list if it would find none.

    transformers takes the file that config.json names, or else the single file, or else the shards in the index.
    """
    if not is_huggingface_config(settings) and not (folder / INDEX_FILE).is_file():
        # OpenAI's format has no index, and the caller then takes every .safetensors file.
        return []

    named_file = settings.get("transformers_weights")
    if named_file:
        _check_named_weights(folder, str(named_file))
        path = folder / str(named_file)
    elif (folder / SINGLE_FILE).is_file():
        path = folder / SINGLE_FILE
    elif (folder / INDEX_FILE).is_file():
        path = folder / INDEX_FILE
    else:
        return []

    if path.suffix == ".safetensors":
        return [path]
    weight_map = read_json(path).get("weight_map")
    if not isinstance(weight_map, dict):
        raise UserError(f"{path} has no weight_map. Fetch it again, or delete it.")
    return sorted({folder / str(name) for name in weight_map.values()})


def _check_named_weights(folder: Path, name: str) -> None:
    """Refuse a `transformers_weights` field that names a pickle, or a file outside the folder."""
    config_path = folder / CONFIG_FILE
    path = Path(name)
    if not path.name.endswith((".safetensors", ".safetensors.index.json")):
        raise UserError(f"{config_path} names the weights {name}, and only .safetensors files are read.")
    if path.is_absolute() or ".." in path.parts:
        raise UserError(f"{config_path} names the weights {name}, which must lie in that folder.")
