"""Small agreements between ranks. They travel as JSON between hosts, so they never wait on a GPU and never unpickle.

Proof that every rank sees a folder.
"""

import contextlib
import json
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from gptoss_train.errors import AllRanksError, ExitStatus, UserError, exit_status, get_error_message

R = TypeVar("R")


def _encode(value: Any) -> torch.Tensor:
    return torch.frombuffer(bytearray(json.dumps(value).encode()), dtype=torch.uint8)


def _decode(data: torch.Tensor) -> Any:
    return json.loads(data.numpy().tobytes())


def _padded(data: torch.Tensor, length: int) -> torch.Tensor:
    return torch.cat([data, torch.full((length - len(data),), ord(" "), dtype=torch.uint8)])


class Peers:
    """All ranks, over a channel of their own. One thread at a time may use it."""

    def __init__(self) -> None:
        self.rank, self.size = dist.get_rank(), dist.get_world_size()
        self.group = dist.new_group(backend="gloo")
        self.wait_seconds = 0.0  # seconds in the agreements that come between steps

    @contextlib.contextmanager
    def waiting(self) -> Iterator[None]:
        began = time.perf_counter()
        yield
        self.wait_seconds += time.perf_counter() - began

    def broadcast(self, value: Any) -> Any:
        """Rank 0's value, on every rank."""
        data = _encode(value)
        length = torch.tensor(len(data))
        dist.broadcast(length, 0, self.group)
        data = data if self.rank == 0 else torch.empty(int(length), dtype=torch.uint8)
        dist.broadcast(data, 0, self.group)
        return _decode(data)

    def gather(self, value: Any) -> list[Any]:
        """Every rank's value on rank 0, and an empty list elsewhere."""
        data = _encode(value)
        longest = torch.tensor(len(data))
        with self.waiting():
            dist.all_reduce(longest, dist.ReduceOp.MAX, self.group)
        data = _padded(data, int(longest))
        gathered = [torch.empty_like(data) for _ in range(self.size)] if self.rank == 0 else None
        dist.gather(data, gathered, 0, self.group)
        return [_decode(each) for each in gathered or ()]

    def scatter(self, values: list[Any]) -> Any:
        """Rank 0 gives a value for each rank, and each gets its own."""
        parts = [_encode(value) for value in values] if self.rank == 0 else []
        data = torch.empty(self.broadcast(max(map(len, parts), default=0)), dtype=torch.uint8)
        dist.scatter(data, [_padded(part, len(data)) for part in parts] or None, 0, self.group)
        return _decode(data)

    def max(self, values: list[int]) -> list[int]:
        """The largest over the ranks of each value."""
        largest = torch.tensor(values, dtype=torch.int64)
        with self.waiting():
            dist.all_reduce(largest, dist.ReduceOp.MAX, self.group)
        return largest.tolist()

    def sum(self, values: torch.Tensor) -> torch.Tensor:
        """Sums a host's tensor over the ranks, in place."""
        with self.waiting():
            dist.all_reduce(values, group=self.group)
        return values

    def first_error(self, complaint: str | None) -> str | None:
        """The lowest rank's complaint, on every rank. It names that rank unless it is rank 0."""
        for rank, text in enumerate(self.gather(complaint)):
            if text is not None:
                text = text or "an error without a message"
                return self.broadcast(f"on rank {rank}: {text}" if rank else text)
        return self.broadcast(None)

    def run_on_all_ranks(self, work: Callable[[], R]) -> R:
        """Run `work` on every rank. If it refuses on any, all raise that refusal."""
        complaint, status = None, ExitStatus.OK
        try:
            result = work()
        except (UserError, OSError) as error:
            complaint, status = get_error_message(error), exit_status(error)
        if complaint := self.first_error(complaint):
            refusal = AllRanksError(complaint)
            refusal.status = ExitStatus(self.max([status])[0])
            raise refusal
        return result

    def run_on_rank0(self, work: Callable[[], R]) -> R | None:
        """Run `work` on rank 0 alone, for however long it takes. The others wait, and get None."""
        return self.run_on_all_ranks(
            lambda: self._work_and_beat(work) if self.rank == 0 else self._wait_while_beating()
        )

    def run_and_broadcast(self, work: Callable[[], R]) -> R:
        """As `on_first`, and every rank gets the result, which JSON must be able to hold."""
        return self.broadcast(self.run_on_rank0(work))

    def _work_and_beat(self, work: Callable[[], R]) -> R:
        # The heartbeat keeps the others from timing out, and they still notice if this rank dies.
        done = threading.Event()

        def beat() -> None:
            while self.broadcast(not done.wait(1)):
                pass

        heart = threading.Thread(target=beat, daemon=True)
        heart.start()
        try:
            return work()
        finally:
            done.set()
            heart.join()

    def _wait_while_beating(self) -> None:
        while self.broadcast(None):
            pass


_VISIBILITY_SECONDS = 10  # a network file system may take a moment to show a new file


def check_shared_folder(key: str, folder: Path, peers: Peers) -> None:
    """`key` is the setting that names the folder. One that rank 0 cannot write, such as a read-only cache, passes."""
    if peers.size == 1:
        return
    probe = folder / peers.broadcast(f".probe-{uuid.uuid4().hex}")

    def leave_probe() -> bool:
        try:
            folder.mkdir(parents=True, exist_ok=True)
            probe.touch()
        except OSError:
            return False
        return True

    def look() -> None:
        deadline = time.monotonic() + _VISIBILITY_SECONDS
        while probe not in folder.glob(".probe-*"):
            if time.monotonic() > deadline:
                raise UserError(
                    f"{key}={folder.absolute()} is not the folder that rank 0 sees. "
                    "Put it on a file system that all nodes share."
                )
            time.sleep(0.1)

    if peers.broadcast(peers.rank == 0 and leave_probe()):
        try:
            peers.run_on_all_ranks(look)
        finally:
            if peers.rank == 0:
                probe.unlink()
