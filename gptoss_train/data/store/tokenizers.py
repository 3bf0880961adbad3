"""A saved tokenizer with checksums: a changed byte could leave it valid, and give other ids."""

import hashlib
import shutil
from pathlib import Path
from typing import Any

from gptoss_train.data.cache import read_record, write_record
from gptoss_train.data.tokenizer.core import Tokenizer
from gptoss_train.data.tokenizer.hf_files import TOKENIZER_CONFIG_FILE, TOKENIZER_FILE
from gptoss_train.files import atomic_directory

_RECORD = "checksums.json"


def tokenizer_checksums(folder: Path) -> dict[str, list[Any]]:
    """The size and the SHA-256 of each file that is there."""
    contents = {
        name: path.read_bytes() for name in (TOKENIZER_FILE, TOKENIZER_CONFIG_FILE) if (path := folder / name).is_file()
    }
    return {name: [len(content), hashlib.sha256(content).hexdigest()] for name, content in contents.items()}


def find_tokenizer(folder: Path) -> Tokenizer | None:
    """In the cache. None if it is missing or damaged."""
    found, record = tokenizer_checksums(folder), read_record(folder / _RECORD)  # format 1 has no record
    if TOKENIZER_FILE not in found or record not in (None, found):
        return None
    return Tokenizer.load(folder, for_a_new_run=True)


def keep_tokenizer(tokenizer: Tokenizer, folder: Path) -> Tokenizer:
    """Gives it as later launches will find it."""
    if find_tokenizer(folder) is None:
        shutil.rmtree(folder, ignore_errors=True)
    with atomic_directory(folder) as draft:
        tokenizer.save(draft)
        write_record(draft / _RECORD, tokenizer_checksums(draft))
    return Tokenizer.load(folder, for_a_new_run=True)
