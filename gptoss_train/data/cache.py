"""The data cache: its layout, its keys, and the small JSON records that describe what it holds.

Everything in `data.cache_dir` is stored under a digest of what it was made from, so jobs can share one cache and
nothing in it goes stale.

    shards/KEY/         token ids (store/shards.py)
    indexes/KEY/        a source's sorted tables of documents, or a selection from one (store/index.py)
    tokenizers/KEY/     a trained or downloaded tokenizer
    records/KIND-KEY    small results. Each kind is described by the module of preparation/ that writes it:
        content         the digest of some input files, under their paths, sizes and dates (shard_builder.py)
        array           the shard that indexes a binary file of ids (shard_builder.py)
        range           how far a random part of some input files is tokenized (shard_builder.py)
        holdout         which documents of a source are held out (holdout.py)
        index, extent   the index of a whole source, or the latest one of a random part (preparer.py)
        tokenizer       the BPE that was trained on some sources (tokenizer_cache.py)
        positions       the tokens in each hash bucket of an index (slicing.py)
        aliases         the hashes of a shard's normalized texts (duplicates.py)
        overlap         how a training table overlaps with held-out text (overlap.py)
        checked         a note that a source's first rows have no loss masks (reader_v1_checks.py)

A *record* is a JSON file with a format version and a checksum. A *pointer* is a record that names a folder of the
cache. Its key comes from the paths, sizes and dates of the inputs, so the folder is found without reading them.

Work on the cache reports its progress through `DataCache.report`. Warnings go through `logging`.
"""

import hashlib
import json
import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from gptoss_train.errors import UserError
from gptoss_train.files import file_lock, write_atomically
from gptoss_train.remote.copies import FETCHED_DIR

FORMAT_VERSION = 4  # migrate.py lists the older formats.
CACHE_FOLDERS = ("tokenizers", "shards", "indexes", "records", FETCHED_DIR)
REPORT_SECONDS = 10.0  # The time between two progress lines of a long loop.
DELETE_AND_RETRY = "Delete it, and it will be prepared again."

ProgressFn = Callable[[str], None]  # Shows the user one line of progress.


def digest(*values: object) -> str:
    """Return a cache key of 24 hex digits for any values that JSON can hold."""
    serialized = json.dumps(values, sort_keys=True)
    return hashlib.sha256(serialized.encode()).hexdigest()[:24]


def write_record(path: Path, record: dict[str, Any]) -> None:
    """Write a record atomically, with the format version and a checksum."""
    path.parent.mkdir(parents=True, exist_ok=True)
    content = {"version": FORMAT_VERSION, "checksum": digest(record), **record}
    write_atomically(path, json.dumps(content, indent=1) + "\n")


def read_record(path: Path, advice: str = DELETE_AND_RETRY) -> dict[str, Any] | None:
    """Read and verify a record. Returns None if it has not been written.

    Args:
        path: The record's file.
        advice: The last sentence of the error for a damaged record, which tells the user what to do.

    Raises:
        UserError: If the record is damaged, or has a newer format than this program reads.
    """
    try:
        record = json.loads(path.read_bytes())
        version = int(record.pop("version"))
        checksum = record.pop("checksum", None)
    except (FileNotFoundError, NotADirectoryError):
        return None
    except (ValueError, KeyError, TypeError, AttributeError):
        raise UserError(f"{path} is damaged. {advice}") from None

    if version > FORMAT_VERSION:
        raise UserError(
            f"{path} has format version {version}, and this gptoss_train reads up to {FORMAT_VERSION}. "
            "Upgrade it, or prepare the data again in another folder."
        )

    # Format 1 has no checksum, so a record that has one and claims format 1 may have a damaged version.
    must_match = version > 1 or checksum
    if must_match and checksum != digest(record):
        raise UserError(f"{path} is damaged: it does not match its checksum. {advice}")
    return record


def read_or_compute_record(path: Path, compute: Callable[[], dict[str, Any]], report: ProgressFn) -> dict[str, Any]:
    """Return the record at `path`. The first job to need it computes and writes it, while the others wait."""
    record = read_record(path)
    if record is not None:
        return record

    with file_lock(path, report):
        record = read_record(path)
        if record is None:
            record = compute()
            write_record(path, record)
    return record


@dataclass(frozen=True)
class DataCache:
    """A cache folder, with the callback through which all work on it reports progress."""

    root: Path
    report: ProgressFn

    def shard_folder(self, key: str) -> Path:
        """Return the folder of one shard of tokens."""
        return self.root / "shards" / key

    def index_folder(self, key: str) -> Path:
        """Return the folder of a source's index, or of a selection from one."""
        return self.root / "indexes" / key

    def tokenizer_folder(self, key: str) -> Path:
        """Return the folder of a trained or downloaded tokenizer."""
        return self.root / "tokenizers" / key

    def record_path(self, kind: str, key: str) -> Path:
        """Return the path of a record. `kind` says what the record holds, and begins its name."""
        return self.root / "records" / f"{kind}-{key}.json"

    def read_or_compute(self, path: Path, compute: Callable[[], dict[str, Any]]) -> dict[str, Any]:
        """Return the record at `path`, computing it first if no job has."""
        return read_or_compute_record(path, compute, self.report)

    def lock(self, path: Path, remove_stale: bool = False) -> AbstractContextManager[None]:
        """Keep other jobs from making `path`. `remove_stale` deletes the temporary folders that killed jobs left."""
        return file_lock(path, self.report, remove_stale=remove_stale)


class ReportTimer:
    """Limits a long loop to one line of progress every `REPORT_SECONDS`."""

    def __init__(self) -> None:
        self._started_at = time.monotonic()

    @property
    def elapsed(self) -> float:
        """The seconds since the last line."""
        return time.monotonic() - self._started_at

    def is_due(self) -> bool:
        """Return whether it is time for another line."""
        return self.elapsed >= REPORT_SECONDS

    def restart(self) -> None:
        """Note that a line has just been reported."""
        self._started_at = time.monotonic()
