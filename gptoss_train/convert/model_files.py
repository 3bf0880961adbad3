"""The files of a published model: those that are read, and those that would make it another model than the one read.

The checks take names alone, so that a model on the Hub or in a store is refused before its weights are fetched. Any
other file is harmless, since transformers does not load it either: a model card, a trainer's state, a subfolder.

Typed values from a config.json.
"""

import json
import math
from collections.abc import Collection, Mapping
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

from gptoss_train.data.tokenizer import core as tokenizing
from gptoss_train.data.tokenizer.hf_files import CHAT_TEMPLATE_FILE, CHAT_TEMPLATES_FOLDER
from gptoss_train.errors import UserError
from gptoss_train.files import write_atomically

CONFIG_FILE = "config.json"
GENERATION_FILE = "generation_config.json"
SINGLE_FILE = "model.safetensors"
INDEX_FILE = "model.safetensors.index.json"
WEIGHT_FILES = "model*.safetensors"
SIDECAR_FILES = (
    tokenizing.TOKENIZER_FILE, tokenizing.TOKENIZER_CONFIG_FILE, "special_tokens_map.json", "added_tokens.json",
    "vocab.json", "merges.txt", "tokenizer.model", CHAT_TEMPLATE_FILE, f"{CHAT_TEMPLATES_FOLDER}/*.jinja", GENERATION_FILE,
)  # fmt: skip
ADAPTER_CONFIG_FILE = "adapter_config.json"

_ADAPTER_FILES = (ADAPTER_CONFIG_FILE, "adapter_model.safetensors", "adapter_model.bin", "adapters.safetensors")
_SHARDS = "model-*-of-*.safetensors"
_PICKLED_FILES = ("pytorch_model.bin", "pytorch_model.bin.index.json")


def match_names(names: Collection[str], *patterns: str) -> list[str]:
    """Return the names that match one of the patterns, sorted."""
    return sorted(name for name in names if any(fnmatch(name, pattern) for pattern in patterns))


def list_file_names(folder: Path) -> list[str]:
    return [path.name for path in folder.glob("[!.]*")]


def adapter_files(names: Collection[str]) -> list[str]:
    return match_names(names, *_ADAPTER_FILES)


def check_no_adapter(where: str | Path, names: Collection[str]) -> None:
    """Refuse a model whose files include an adapter, which transformers would apply as it loads."""
    if found := adapter_files(names):
        raise adapter_refusal(where, ", ".join(found))


def adapter_refusal(where: str | Path, evidence: str) -> UserError:
    return UserError(
        f"{where} holds a LoRA or other PEFT adapter ({evidence}), and adapters are not applied. Merge it first, with "
        "peft.AutoPeftModelForCausalLM.from_pretrained(ADAPTER).merge_and_unload().save_pretrained(NEW), and put the "
        "tokenizer's files in NEW. For weights that are already merged, or for the base alone, use a copy without it."
    )


def check_model_files(where: str | Path, names: Collection[str], settings: Mapping[str, Any]) -> None:
    """Refuse a model whose files leave in doubt which weights are meant. `settings` are those of its config.json."""
    check_no_adapter(where, names)
    if "model_type" not in settings or settings.get("transformers_weights"):
        return
    # Saving in shards leaves an earlier single file in place, and transformers then loads that one.
    if SINGLE_FILE in names and (shards := match_names(names, _SHARDS)):
        raise UserError(
            f"{where} has two sets of weights: {SINGLE_FILE}, and shards such as {shards[0]}. Remove the stale set, "
            f'or name the right one in {CONFIG_FILE}, as in "transformers_weights": "{INDEX_FILE}".'
        )
    if not match_names(names, SINGLE_FILE, INDEX_FILE) and (pickled := match_names(names, *_PICKLED_FILES)):
        raise UserError(
            f"The weights of {where} are in {pickled[0]}. Pickled weights are never read: save them as {SINGLE_FILE}. "
            "If another .safetensors file holds the ones that you want, give it that name."
        )


def read_field(settings: Mapping[str, Any], key: str, default: Any) -> Any:
    """The value, of the default's type. Every number in these files is positive."""
    value = settings.get(key, default)
    if isinstance(default, bool):
        valid, wanted = isinstance(value, bool), "true or false"
    elif isinstance(default, int | float):
        valid = type(value) in (int, float) and 0 < value < math.inf and value == type(default)(value)
        wanted = "a whole number above 0" if isinstance(default, int) else "a number above 0"
    else:
        valid, wanted = isinstance(value, type(default)), "a list" if isinstance(default, list) else "an object"
    if not valid:
        raise UserError(f"{key}={json.dumps(value)} must be {wanted}.")
    return type(default)(value)


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise UserError(f"{path} cannot be read as JSON: {error}") from None
    if not isinstance(content, dict):
        raise UserError(f"{path} must hold a JSON object.")
    return content


def select_weight_files(folder: Path, settings: dict[str, Any]) -> list[Path]:
    """Return the files that transformers loads: what the config names, or else the single file, or else the shards."""
    single = folder / SINGLE_FILE
    index = folder / INDEX_FILE
    named = settings.get("transformers_weights")
    if "model_type" not in settings and not index.is_file():
        return []
    if not (path := folder / str(named) if named else next(filter(Path.is_file, (single, index)), None)):
        return []
    if not path.name.endswith((".safetensors", ".safetensors.index.json")):
        raise UserError(f"{folder / CONFIG_FILE} names the weights {named}, and only .safetensors files are read.")
    if named and (Path(str(named)).is_absolute() or ".." in Path(str(named)).parts):
        raise UserError(f"{folder / CONFIG_FILE} names the weights {named}, which must lie in that folder.")
    if path.suffix == ".safetensors":
        return [path]
    if not isinstance(weight_map := read_json(path).get("weight_map"), dict):
        raise UserError(f"{path} has no weight_map. Fetch it again, or delete it.")
    return sorted({folder / str(name) for name in weight_map.values()})


def write_json(path: Path, content: dict[str, Any]) -> None:
    write_atomically(path, json.dumps(content, indent=2) + "\n")
