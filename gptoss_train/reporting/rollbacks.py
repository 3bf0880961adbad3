"""rollbacks.jsonl: each time that the run went back by itself, and the steps that got other batches for it."""

import json
from collections.abc import Container, Sequence
from pathlib import Path

from gptoss_train.files import write_atomically
from gptoss_train.reporting.journal import Record, read_records

ROLLBACKS_FILE = "rollbacks.jsonl"


def record_rollback(path: Path, record: Record) -> None:
    write_atomically(path, "".join(json.dumps(each) + "\n" for each in (*read_records(path), record)))


def replaced_ranges(stored: list[list[int]], path: Path) -> list[list[int]]:
    """Each rollback's first and last step: those that a checkpoint has `stored`, and those that came after it."""
    return stored + [record["replaced"] for record in read_records(path) if record["number"] > len(stored)]


def substitutions(step: int, skip_batches: Container[int], replaced: Sequence[Sequence[int]]) -> int:
    """How many batches this step has passed over. A second rollback must not meet the first one's again."""
    return (step in skip_batches) + sum(first <= step <= last for first, last in replaced)
