"""Keys, and the versioned and checksummed records that describe prepared data."""

import hashlib
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from gptoss_train.errors import UserError
from gptoss_train.files import file_lock, write_atomically
from gptoss_train.remote.copies import FETCHED_DIR

FORMAT_VERSION = 4  # 1 had no checksums, 2 no conversations, and 3 no lost bytes and one document for each row
CACHE_FOLDERS = ("tokenizers", "shards", "indexes", "records", FETCHED_DIR)

ProgressFn = Callable[[str], None]


def digest(*values: object) -> str:
    """A key for anything that JSON can hold."""
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()[:24]


def write_record(path: Path, record: dict[str, Any]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    write_atomically(
        path, json.dumps({"version": FORMAT_VERSION, "checksum": digest(record), **record}, indent=1) + "\n"
    )


def read_record(path: Path, remedy: str = "Delete it, and it will be prepared again.") -> dict[str, Any] | None:
    """None if it has not been written."""
    try:
        record = json.loads(path.read_bytes())
        version, checksum = int(record.pop("version")), record.pop("checksum", None)
    except (FileNotFoundError, NotADirectoryError):
        return None
    except (ValueError, KeyError, TypeError, AttributeError):
        raise UserError(f"{path} is damaged. {remedy}") from None
    if version > FORMAT_VERSION:
        raise UserError(
            f"{path} has format version {version}, and this gptoss_train reads up to {FORMAT_VERSION}. "
            "Upgrade it, or prepare the data again in another folder."
        )
    if (version > 1 or checksum) and checksum != digest(record):
        raise UserError(f"{path} is damaged: it does not match its checksum. {remedy}")
    return record


def read_or_compute_record(path: Path, compute: Callable[[], dict[str, Any]], report: ProgressFn) -> dict[str, Any]:
    """The record at `path`, which the first job to ask computes."""
    if (record := read_record(path)) is None:
        with file_lock(path, report):
            if (record := read_record(path)) is None:
                write_record(path, record := compute())
    return record
