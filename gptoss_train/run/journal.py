"""Journals: the append-only JSON Lines files in which a run records its steps, evaluations, launches and rollbacks.

Every record has a `step`. A kill or a full disk may leave half a line, which readers skip. A resumed run first cuts
each journal back to its checkpoint, so every step appears once.
"""

import io
import json
import math
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from gptoss_train.errors import UserError

Record = dict[str, Any]

# In a step's record, the loss of each entry of the data mixture is under this prefix and the entry's name.
ENTRY_LOSS_PREFIX = "loss/entry/"

# A record of version 1 does not identify the held-out text, and may lack the losses by source and retrieval's `lift`.
EVAL_RECORD_VERSION = 2

_BLOCK_BYTES = 2**16
_NO_LIFT = {"mean": None, "interval": None}
_UNKNOWN_TASK_TEXT = {"text_id": None, "requests": None, "cut": None}


class Journal:
    """A journal that is open for appending."""

    def __init__(self, path: Path, keep: Callable[[Record], bool]) -> None:
        """Open the file, and cut it after the last record that `keep` accepts."""
        self.path = path
        self._unwritten = b""
        self._file = path.open("ab", buffering=0)

        kept_bytes = 0
        for record, end in _read_backwards(path):
            if keep(record):
                kept_bytes = end
                break
        self._file.truncate(kept_bytes)

    def append(self, record: Record) -> None:
        """Write one record. If this raises, as on a full disk, the record is held and goes out with the next one."""
        line = json.dumps(_replace_non_finite(record)) + "\n"
        self._unwritten += line.encode()
        while self._unwritten:
            written = self._file.write(self._unwritten)
            self._unwritten = self._unwritten[written:]

    def close(self) -> None:
        """Close the file."""
        self._file.close()


def iterate_records(path: Path) -> Iterator[Record]:
    """Yield a journal's records one at a time. A missing file has none."""
    if not path.is_file():
        return
    with path.open("rb") as lines:
        for line in lines:
            record = _parse_line(line)
            if record:
                yield record


def read_records(path: Path) -> list[Record]:
    """Return all of a journal's records. A missing file has none."""
    return list(iterate_records(path))


def read_last_record(path: Path) -> Record:
    """Return a journal's last complete record without reading the rest, or an empty dict if it has none."""
    for record, _ in _read_backwards(path):
        return record
    return {}


def _parse_line(line: bytes) -> Record | None:
    """Decode a line. Returns None if it was cut short, or if a live run is halfway through writing it."""
    try:
        record = json.loads(line)
    except ValueError:
        return None
    if isinstance(record, dict) and "step" in record:
        return record
    return None


def _read_backwards(path: Path) -> Iterator[tuple[Record, int]]:
    """Yield each complete line's record and the offset of the line's end, last line first.

    The file is read in blocks from its end, and only as far as the caller asks.
    """
    if not path.is_file():
        return
    with path.open("rb") as file:
        block_start = file.seek(0, os.SEEK_END)
        partial_line = b""
        while block_start:
            # A block is at least as long as the partial line, so a very long line takes only a few reads.
            block_bytes = min(block_start, max(_BLOCK_BYTES, len(partial_line)))
            block_start = file.seek(block_start - block_bytes)
            block = file.read(block_bytes) + partial_line
            lines = io.BytesIO(block).readlines()

            # The block's first line may begin further back.
            partial_line = lines.pop(0) if block_start else b""
            end = block_start + len(block)
            for line in reversed(lines):
                record = _parse_line(line) if line.endswith(b"\n") else None
                if record:
                    yield record, end
                end -= len(line)


def _replace_non_finite(value: Any) -> Any:
    """Replace NaN and infinity by None at any depth, since JSON has neither."""
    if isinstance(value, dict):
        return {key: _replace_non_finite(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_replace_non_finite(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return None
    return value


def migrate_eval_record(record: Record, path: Path) -> Record:
    """Return an evaluation's record with every key of the newest format. What was not recorded is null or empty.

    `path` names the record's file in errors.
    """
    version = record.get("version", 1)
    if version > EVAL_RECORD_VERSION:
        raise UserError(
            f"{path} has evaluation format {version}, and this release reads formats up to {EVAL_RECORD_VERSION}. "
            "Upgrade gptoss_train."
        )
    if version == 1:
        return _migrate_eval_version_1(record)
    return record


def _migrate_eval_version_1(record: Record) -> Record:
    """Add the keys of version 2. `pooled` lists the data sources over which the record's own loss was taken."""
    sources = {}
    pooled: list[str] = []
    for name, stored in record.get("sources", {}).items():
        figures = {"text_id": None} | stored
        sources[name] = figures
        # A source that was scored alone has the same figures as the record itself.
        known_figures = figures.items() - {("text_id", None)}
        if not pooled and known_figures <= record.items():
            pooled.append(name)

    retrieval = {}
    for task, grid in record.get("retrieval", {}).items():
        lift_by_length = [_NO_LIFT] * len(grid["correct"])
        retrieval[task] = {"lift": _NO_LIFT, "lift_by_length": lift_by_length} | grid

    migrated = record | {
        "version": EVAL_RECORD_VERSION,
        "text_id": None,
        "pooled": pooled,
        "sources": sources,
        "retrieval": retrieval,
    }
    if "tasks" in record:
        migrated["task_texts"] = dict.fromkeys(record["tasks"], _UNKNOWN_TASK_TEXT)
    return migrated
