"""Finding the rank that the others wait for, through files, since no collective can tell.

While the roll is called, a thread of every live rank leaves its stack in a file whose name says how many collectives
that rank has begun. All ranks begin the same ones in the same order. So the culprit has no file, or the lowest count.
A rank keeps touching its file, so that one which answers and then freezes does not pass for alive.
"""

import gc
import os
import re
import sys
import threading
import traceback
from dataclasses import dataclass
from pathlib import Path
from types import FrameType

from gptoss_train.distributed.mesh import Mesh

_MOST_NAMED = 8
_MOST_MISSED_ANSWERS = 4  # counted by the reader's own, since hosts' clocks differ


@dataclass(frozen=True)
class Absent:
    silent: list[int]  # their processes do not run
    behind: list[int]  # they run, and have not come to the collective that the others wait in


class Heartbeat:
    def __init__(self, folder: Path, name: str, mesh: Mesh) -> None:
        self._folder, self._prefix, self._mesh = folder, f"stack-{name}-rank-", mesh
        self._call = folder / f".roll-call-{name}"
        self._answer: Path | None = None
        self._answers = 0
        self._touched: dict[int, tuple[int, int]] = {}  # by rank: its file's time, and `_answers` when that was new

    @property
    def called(self) -> bool:
        return self._call.exists()

    def call(self) -> None:
        self._folder.mkdir(exist_ok=True)
        self._call.touch()

    def dismiss(self) -> None:
        self._call.unlink(missing_ok=True)

    def beat(self, collectives: int) -> None:
        path = self._path(self._mesh.rank, collectives)
        if path == self._answer:
            path.touch()
        else:
            text = f"{self._mesh.describe_rank(self._mesh.rank)} has begun {collectives} collectives.\n{_stacks()}"
            path.write_text(text, encoding="utf-8", errors="backslashreplace")
            self.withdraw()
            self._answer = path
        self._answers += 1

    def withdraw(self) -> None:
        if self._answer:
            self._answer.unlink(missing_ok=True)
            self._answer = None

    def absent(self) -> Absent:
        found = (re.search(r"(\d+)-at-(\d+)\.txt$", path.name) for path in self._folder.glob(f"{self._prefix}*"))
        counts = dict(sorted((int(match[1]), int(match[2])) for match in found if match))
        if self._mesh.rank not in counts:  # then files prove nothing, as on a full disk
            return Absent([], [])
        lowest = min(counts.values())
        behind = [rank for rank, count in counts.items() if count == lowest < max(counts.values())]
        frozen = [rank for rank in behind[:_MOST_NAMED] if self._has_frozen(rank, lowest)]
        silent = [rank for rank in range(self._mesh.size) if rank not in counts or rank in frozen]
        return Absent(silent, [rank for rank in behind if rank not in frozen])

    def describe(self, absent: Absent) -> str:
        stacks = self._folder / f"{self._prefix}*"
        if not (ranks := absent.silent or absent.behind):
            return f"every rank is stuck at the same point, such as a callback or a shared disk. See {stacks}"
        names = ", ".join(map(self._mesh.describe_rank, ranks[:_MOST_NAMED]))
        names += f" and {len(ranks) - _MOST_NAMED} more" * (len(ranks) > _MOST_NAMED)
        how = "silent: frozen, killed or cut off" if absent.silent else "stuck: alive, but not where the others wait"
        return f"{names} {'is' if len(ranks) == 1 else 'are'} {how}. Each live rank's stack is in {stacks}"

    def _path(self, rank: int, collectives: int) -> Path:
        return self._folder / f"{self._prefix}{rank:05d}-at-{collectives}.txt"

    def _has_frozen(self, rank: int, collectives: int) -> bool:
        try:
            with self._path(rank, collectives).open("rb") as file:  # NFS may answer a plain stat from its cache
                touched = os.fstat(file.fileno()).st_mtime_ns
        except FileNotFoundError:  # it has just moved on
            return False
        if rank not in self._touched or self._touched[rank][0] != touched:
            self._touched[rank] = touched, self._answers
        return self._answers - self._touched[rank][1] > _MOST_MISSED_ANSWERS


def _stacks() -> str:
    """The main thread's comes first."""
    frames = _frames()
    return "".join(
        f"\nThread {thread.name}, most recent call last:\n{''.join(traceback.format_stack(frames[thread.ident]))}"
        for thread in threading.enumerate()
        if thread.ident in frames and thread is not threading.current_thread()
    )


def _frames() -> dict[int, FrameType]:
    """Python 3.11 can deadlock if it collects garbage while it lists the threads (CPython's gh-106883)."""
    was_collecting = gc.isenabled()
    gc.disable()
    try:
        return sys._current_frames()
    finally:
        if was_collecting:
            gc.enable()
