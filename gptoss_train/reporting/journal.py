"""JSON Lines files that have each step once, whatever moment a kill came at."""

import json
import math
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from gptoss_train.errors import UserError
from gptoss_train.evaluation.report import VERSION

Record = dict[str, Any]

CONFIG_FILE, METRICS_FILE, EVALUATIONS_FILE = "config.yaml", "metrics.jsonl", "evaluations.jsonl"
ENTRY_LOSS = "loss/entry/"  # and then the entry's name


def _whole_lines(path: Path) -> Iterator[tuple[Record, int]]:
    """Each record with the offset of its end. A line that a kill or a full disk has torn is passed over."""
    if not path.exists():
        return
    end = 0
    with path.open("rb") as file:
        for line in file:
            end += len(line)
            try:
                record = json.loads(line)
            except ValueError:
                continue
            if line.endswith(b"\n") and isinstance(record, dict) and "step" in record:
                yield record, end


def read_records(path: Path) -> list[Record]:
    return [record for record, _ in _whole_lines(path)]


def logged_records(path: Path) -> Iterator[Record]:
    """One at a time, for a reader of a run that may be live, or from another release."""
    if not path.is_file():
        return
    with path.open("rb") as lines:
        for line in lines:
            try:
                record = json.loads(line)
            except ValueError:
                continue  # a live run may be half way through a line
            if isinstance(record, dict) and {"step", "stage"} <= record.keys():
                yield known_format(record, path)


def known_format(record: Record, path: Path) -> Record:
    if (version := record.get("version", VERSION)) > VERSION:
        raise UserError(
            f"{path} has evaluation format {version}, and this release reads formats up to {VERSION}. "
            "Upgrade gptoss_train."
        )
    return record


class Journal:
    def __init__(self, path: Path, keep: Callable[[Record], bool]) -> None:
        """Cuts the file after the last record that `keep` accepts."""
        self.path, self._unwritten = path, b""
        self._file = path.open("ab", buffering=0)
        self._file.truncate(max((end for record, end in _whole_lines(path) if keep(record)), default=0))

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
