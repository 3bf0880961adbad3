"""The sidecar files of an export: the tokenizer, the chat templates and generation_config.json.

A published source's own files are copied byte for byte, and so are those of an adapter or else of its base. For one of
our checkpoints they are written anew.
"""

import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

from gptoss_train.convert import huggingface, original
from gptoss_train.convert.model_files import CONFIG_FILE, GENERATION_FILE, SIDECAR_FILES, read_json, write_json
from gptoss_train.convert.peft_reader import PeftAdapter
from gptoss_train.convert.reader import PublishedModel
from gptoss_train.convert.writer import WeightWriter
from gptoss_train.data.tokenizer.core import Tokenizer
from gptoss_train.data.tokenizer.hf_files import (
    CHAT_TEMPLATE_FILE,
    CHAT_TEMPLATES_FOLDER,
    DEFAULT_TEMPLATE,
    TOKENIZER_FILE,
)
from gptoss_train.errors import UserError
from gptoss_train.files import fsync_path, write_atomically
from gptoss_train.loading.sources import ModelSource, generation_defaults

_SPECIAL_ID_KEYS = ("bos_token_id", "eos_token_id", "pad_token_id")


def load_tokenizer_if_readable(source: ModelSource, report: Callable[[str], None]) -> Tokenizer | None:
    """Return the source's tokenizer, or None if it has none or if unreadable files can be copied as they are."""
    try:
        tokenizer = source.tokenizer
    except UserError as error:
        if _find_folder_with(TOKENIZER_FILE, source) is None:
            raise
        report(f"note: the tokenizer's files are copied without being read. {error}")
        return None
    if tokenizer is None:
        report("note: the source has no tokenizer.json, so the export has none.")
    return tokenizer


def write_config_and_sidecars(
    folder: Path,
    source: ModelSource,
    tokenizer: Tokenizer | None,
    writer: WeightWriter,
    is_original: bool,
) -> None:
    """Write every file of a safetensors export but the weights, in OpenAI's original format or Hugging Face's."""
    write_sidecars(folder, source, tokenizer, needs_special_ids=not is_original)
    weights = writer.weights
    if is_original:
        config_json = original.write_config(weights.config, weights.rope)
    else:
        config_json = huggingface.write_config(weights.config, weights.rope, packed=writer.has_packed_experts)
        config_json |= special_token_ids(source, tokenizer)
        config_json["dtype"] = str(writer.dtype).removeprefix("torch.")
    write_json(folder / CONFIG_FILE, config_json)


def write_sidecars(folder: Path, source: ModelSource, tokenizer: Tokenizer | None, needs_special_ids: bool) -> None:
    """Write the sidecar files. With `needs_special_ids`, those ids alone call for a generation_config.json."""
    tokenizer_folder = _find_folder_with(TOKENIZER_FILE, source) or _find_folder_with(CONFIG_FILE, source)
    if tokenizer_folder:
        _copy_files(tokenizer_folder, folder, *SIDECAR_FILES)
    if tokenizer and not (folder / TOKENIZER_FILE).exists():
        _save_tokenizer(tokenizer, folder)

    generation_folder = _find_folder_with(GENERATION_FILE, source)
    if generation_folder:
        _copy_files(generation_folder, folder, GENERATION_FILE)
        return
    special_ids = special_token_ids(source, tokenizer)
    generation = generation_defaults(source)
    if generation or (special_ids and needs_special_ids):
        write_json(folder / GENERATION_FILE, special_ids | generation)


def special_token_ids(source: ModelSource, tokenizer: Tokenizer | None) -> dict[str, Any]:
    """Return the start, end and padding ids for config.json. A published source's own values take precedence."""
    ids: dict[str, Any] = {}
    if tokenizer:
        ids = {f"{role}_id": token_id for role, token_id in tokenizer.role_ids.items()}
        if len(tokenizer.stop_ids) > 1:
            ids["eos_token_id"] = tokenizer.stop_ids
    config_folder = _find_folder_with(CONFIG_FILE, source)
    if config_folder:
        published = read_json(config_folder / CONFIG_FILE)
        ids |= {key: value for key, value in published.items() if value is not None}
    return {key: ids[key] for key in _SPECIAL_ID_KEYS if key in ids}


def _find_folder_with(file_name: str, source: ModelSource) -> Path | None:
    """Return the folder of a published model or of an adapter if it has that file, or else that of its base."""
    if isinstance(source, PublishedModel | PeftAdapter) and (source.folder / file_name).is_file():
        return source.folder
    return _find_folder_with(file_name, source.base) if isinstance(source, PeftAdapter) else None


def _copy_files(source_folder: Path, folder: Path, *patterns: str) -> None:
    paths = [path for pattern in patterns for path in source_folder.glob(pattern) if path.is_file()]
    for path in paths:
        copy = folder / path.relative_to(source_folder)
        copy.parent.mkdir(exist_ok=True)
        shutil.copyfile(path, copy)
        fsync_path(copy)


def _save_tokenizer(tokenizer: Tokenizer, folder: Path) -> None:
    """Save a tokenizer, with each chat template in the file in which transformers looks for it."""
    tokenizer.save(folder)
    for name, template in tokenizer.metadata.templates.items():
        if name == DEFAULT_TEMPLATE:
            path = folder / CHAT_TEMPLATE_FILE
        else:
            path = folder / CHAT_TEMPLATES_FOLDER / f"{Path(name).name}.jinja"
        path.parent.mkdir(exist_ok=True)
        write_atomically(path, template)
