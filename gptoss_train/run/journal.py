"""Bringing a stored evaluation record to the newest format.

JSON Lines files that have each step once, whatever moment a kill came at.
"""

import io
import json
import math
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from gptoss_train.errors import UserError
from gptoss_train.files import write_atomically

EVAL_RECORD_VERSION = 2  # 1 did not say which text it scored, and may lack the losses by source and the lift
_NO_LIFT = {"mean": None, "interval": None}
_UNKNOWN_TEXT = {"text_id": None, "requests": None, "cut": None}


def migrate_eval_record(record: dict[str, Any], path: Path) -> dict[str, Any]:
    """Return a record with every key of the newest format. What was not recorded is null or empty."""
    version = record.get("version", 1)
    if version > EVAL_RECORD_VERSION:
        raise UserError(
            f"{path} has evaluation format {version}, and this release reads formats up to {EVAL_RECORD_VERSION}. "
            "Upgrade gptoss_train."
        )
    return _from_version_1(record) if version == 1 else record


def _from_version_1(record: dict[str, Any]) -> dict[str, Any]:
    sources = {name: {"text_id": None} | figures for name, figures in record.get("sources", {}).items()}
    # A source that was scored alone has the record's own figures.
    alone = [name for name, figures in sources.items() if figures.items() - {("text_id", None)} <= record.items()]
    retrieval = {
        task: {"lift": _NO_LIFT, "lift_by_length": [_NO_LIFT] * len(grid["correct"])} | grid
        for task, grid in record.get("retrieval", {}).items()
    }
    newer = {
        "version": EVAL_RECORD_VERSION,
        "text_id": None,
        "pooled": alone[:1],
        "sources": sources,
        "retrieval": retrieval,
    }
    if "tasks" in record:
        newer["task_texts"] = dict.fromkeys(record["tasks"], _UNKNOWN_TEXT)
    return record | newer


Record = dict[str, Any]
ENTRY_LOSS_PREFIX = "loss/entry/"  # and then the entry's name
_BLOCK_BYTES = 2**16


def _parsed(line: bytes) -> Record | None:
    """None for a line that a kill or a full disk has torn, or that a live run is half way through."""
    try:
        record = json.loads(line)
    except ValueError:
        return None
    return record if isinstance(record, dict) and "step" in record else None


def _records(path: Path) -> Iterator[Record]:
    if path.is_file():
        with path.open("rb") as lines:
            yield from filter(None, map(_parsed, lines))


def _from_the_end(path: Path) -> Iterator[tuple[Record, int]]:
    """Each whole line's record, with the offset of its end. Only as much is read as is asked for."""
    if not path.is_file():
        return
    with path.open("rb") as file:
        start, held = file.seek(0, os.SEEK_END), b""
        while start:
            size = min(start, max(_BLOCK_BYTES, len(held)))
            start = file.seek(start - size)
            lines = io.BytesIO(file.read(size) + held).readlines()
            held = lines.pop(0) if start else b""  # it may begin further back
            end = start + len(held) + sum(map(len, lines))
            for line in reversed(lines):
                if line.endswith(b"\n") and (record := _parsed(line)):
                    yield record, end
                end -= len(line)


def read_records(path: Path) -> list[Record]:
    return list(_records(path))


def read_last_record(path: Path) -> Record:
    """Empty if there is none."""
    return next((record for record, _ in _from_the_end(path)), {})


def logged_steps(path: Path) -> Iterator[Record]:
    """Yield the rows of a run's metrics one at a time, since they may be too many to hold."""
    return (record for record in _records(path) if "stage" in record)


def logged_evaluations(path: Path) -> list[Record]:
    """Return a run's evaluations in the newest format, whichever release wrote them."""
    return [migrate_eval_record(record, path) for record in _records(path) if "stage" in record]


class Journal:
    def __init__(self, path: Path, keep: Callable[[Record], bool]) -> None:
        """Cuts the file after the last record that `keep` accepts."""
        self.path, self._unwritten = path, b""
        self._file = path.open("ab", buffering=0)
        self._file.truncate(next((end for record, end in _from_the_end(path) if keep(record)), 0))

    def append(self, record: Record) -> None:
        """If this raises, as on a full disk, the record is held and goes out with the next one."""
        self._unwritten += json.dumps(_finite(record)).encode() + b"\n"
        while self._unwritten:
            self._unwritten = self._unwritten[self._file.write(self._unwritten) :]

    def close(self) -> None:
        self._file.close()


def _finite(value: Any) -> Any:
    """JSON has no NaN."""
    if isinstance(value, dict):
        return {key: _finite(each) for key, each in value.items()}
    if isinstance(value, list):
        return [_finite(each) for each in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def record_rollback(path: Path, record: Record) -> None:
    write_atomically(path, "".join(json.dumps(each) + "\n" for each in (*read_records(path), record)))


def replaced_ranges(stored: list[list[int]], path: Path) -> list[list[int]]:
    """Each rollback's first and last step: those that a checkpoint has `stored`, and those that came after it."""
    return stored + [record["replaced"] for record in read_records(path) if record["number"] > len(stored)]
