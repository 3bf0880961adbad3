"""Finding the rank that the others wait for, through files in the run folder, since no collective can tell.

Heartbeats are sent on demand. A rank that has made no progress for a while creates a request file. While that exists,
a thread of every live rank keeps a heartbeat file, which holds its stack trace, and whose name says how many
collectives the rank has begun. All ranks begin the same collectives in the same order, so the culprit either has no
file or has the lowest count. A rank keeps touching its file, so that one which freezes later does not pass for alive.
"""

import gc
import os
import re
import sys
import threading
import traceback
from dataclasses import dataclass, field
from pathlib import Path
from types import FrameType

from gptoss_train.distributed.mesh import Mesh

_MAX_RANKS_NAMED = 8
# Missed beats are counted in the reader's own beats, since the hosts' clocks differ.
_MAX_MISSED_BEATS = 4
_FILE_NAME = re.compile(r"(?P<rank>\d+)-at-(?P<collectives>\d+)\.txt$")


@dataclass(frozen=True)
class MissingRanks:
    """The ranks that the others wait for.

    Attributes:
        unresponsive: Ranks that send no heartbeat, because their process is frozen, killed or cut off.
        lagging: Ranks that run, but have not come to the collective that the others wait in.
    """

    unresponsive: list[int] = field(default_factory=list)
    lagging: list[int] = field(default_factory=list)

    @property
    def culprits(self) -> list[int]:
        """The ranks to blame. A rank may lag only because it waits for an unresponsive one."""
        return self.unresponsive or self.lagging


@dataclass(frozen=True)
class _LastChange:
    """The modification time of another rank's heartbeat file, and this rank's count of beats when that was new."""

    mtime_ns: int
    beats: int


class Heartbeat:
    """This rank's end of the protocol: it requests heartbeats, sends its own, and reads those of the others."""

    def __init__(self, folder: Path, launch_id: str, mesh: Mesh) -> None:
        """Keep the files in `folder`. `launch_id`, which all ranks share, tells them from those of earlier jobs."""
        self._folder = folder
        self._mesh = mesh
        self._prefix = f"stack-{launch_id}-rank-"
        self._request_file = folder / f".roll-call-{launch_id}"
        self._heartbeat_file: Path | None = None
        self._beats = 0
        self._last_changes: dict[int, _LastChange] = {}

    def is_requested(self) -> bool:
        """Return whether any rank is asking for heartbeats."""
        return self._request_file.exists()

    def request(self) -> None:
        """Ask all ranks for heartbeats."""
        self._folder.mkdir(exist_ok=True)
        self._request_file.touch()

    def cancel_request(self) -> None:
        """Stop asking for heartbeats. A rank that still needs them asks again."""
        self._request_file.unlink(missing_ok=True)

    def beat(self, collectives: int) -> None:
        """Show that this rank is alive, and how many collectives it has begun."""
        path = self._path(self._mesh.rank, collectives)
        if path == self._heartbeat_file:
            path.touch()
        else:
            name = self._mesh.describe_rank(self._mesh.rank)
            path.write_text(
                f"{name} has begun {collectives} collectives.\n{_format_stacks()}",
                encoding="utf-8",
                errors="backslashreplace",
            )
            self.remove()
            self._heartbeat_file = path
        self._beats += 1

    def remove(self) -> None:
        """Delete this rank's heartbeat file, if it has one."""
        if self._heartbeat_file:
            self._heartbeat_file.unlink(missing_ok=True)
            self._heartbeat_file = None

    def find_missing_ranks(self) -> MissingRanks:
        """Read all ranks' heartbeats, and return the ranks that the others wait for."""
        counts = self._read_collective_counts()
        if self._mesh.rank not in counts:
            # If even this rank's file is missing, as on a full disk, the files prove nothing.
            return MissingRanks()

        lowest = min(counts.values())
        behind = []
        if lowest < max(counts.values()):
            behind = [rank for rank, count in counts.items() if count == lowest]
        frozen = [rank for rank in behind[:_MAX_RANKS_NAMED] if self._has_frozen(rank, lowest)]
        return MissingRanks(
            unresponsive=[rank for rank in range(self._mesh.size) if rank not in counts or rank in frozen],
            lagging=[rank for rank in behind if rank not in frozen],
        )

    def describe(self, missing: MissingRanks) -> str:
        """Return the part of a message that names the culprits, and says where the stack traces are."""
        stacks = self._folder / f"{self._prefix}*"
        ranks = missing.culprits
        if not ranks:
            return f"every rank is stuck at the same point, such as a callback or a shared disk. See {stacks}"

        names = ", ".join(map(self._mesh.describe_rank, ranks[:_MAX_RANKS_NAMED]))
        if len(ranks) > _MAX_RANKS_NAMED:
            names += f" and {len(ranks) - _MAX_RANKS_NAMED} more"
        verb = "is" if len(ranks) == 1 else "are"
        if missing.unresponsive:
            condition = "silent: frozen, killed or cut off"
        else:
            condition = "stuck: alive, but not where the others wait"
        return f"{names} {verb} {condition}. Each live rank's stack is in {stacks}"

    def _path(self, rank: int, collectives: int) -> Path:
        return self._folder / f"{self._prefix}{rank:05d}-at-{collectives}.txt"

    def _read_collective_counts(self) -> dict[int, int]:
        """Return the number of collectives of each rank that has a heartbeat file, in the order of the ranks."""
        pairs = []
        for path in self._folder.glob(f"{self._prefix}*"):
            match = _FILE_NAME.search(path.name)
            if match:
                pairs.append((int(match["rank"]), int(match["collectives"])))
        # A rank has two files for a moment when its count rises. Sorting makes the higher count win.
        return dict(sorted(pairs))

    def _has_frozen(self, rank: int, collectives: int) -> bool:
        """Return whether a rank has stopped touching its heartbeat file."""
        try:
            # The file is opened, because NFS may answer a plain stat from its cache.
            with self._path(rank, collectives).open("rb") as file:
                mtime_ns = os.fstat(file.fileno()).st_mtime_ns
        except FileNotFoundError:
            # The rank has just moved on.
            return False

        last_change = self._last_changes.get(rank)
        if last_change is None or last_change.mtime_ns != mtime_ns:
            self._last_changes[rank] = _LastChange(mtime_ns, self._beats)
            return False
        return self._beats - last_change.beats > _MAX_MISSED_BEATS


def _format_stacks() -> str:
    """Return the stacks of all threads but the calling one, beginning with the main thread's."""
    frames = _get_current_frames()
    sections = []
    for thread in threading.enumerate():
        if thread.ident in frames and thread is not threading.current_thread():
            stack = "".join(traceback.format_stack(frames[thread.ident]))
            sections.append(f"\nThread {thread.name}, most recent call last:\n{stack}")
    return "".join(sections)


def _get_current_frames() -> dict[int, FrameType]:
    """Return each thread's innermost frame, by the thread's id."""
    # Python 3.11 can deadlock if it collects garbage while it lists the threads (CPython's gh-106883).
    was_collecting = gc.isenabled()
    gc.disable()
    try:
        return sys._current_frames()
    finally:
        if was_collecting:
            gc.enable()
