"""Small collectives between the ranks' host processes, for control flow and not for tensors of the model.

They run over a gloo group of their own, so they never wait for a GPU. Values travel as JSON, so no rank ever unpickles
what another has sent. On top of them, `Peers.run_on_all_ranks` and `Peers.run_on_rank0` turn an error on one rank into
the same error on all ranks, which leaves no rank waiting in a later collective.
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
from torch import Tensor

from gptoss_train.errors import AllRanksError, ExitStatus, UserError, exit_status, get_error_message

R = TypeVar("R")

_KEEP_ALIVE_SECONDS = 1
# A network file system may take a moment to show a new file to the other nodes.
_VISIBILITY_SECONDS = 10


class Peers:
    """A gloo group of all ranks, with collectives on JSON values.

    Every method but `count_as_waiting` is a collective. Only one thread at a time may use an instance.

    Attributes:
        wait_seconds: The time spent so far in the collectives that come between steps. Straggler detection leaves it
            out of this rank's timings, because it is time spent waiting for the slowest rank.
    """

    def __init__(self) -> None:
        self.rank = dist.get_rank()
        self.size = dist.get_world_size()
        self.group = dist.new_group(backend="gloo")
        self.wait_seconds = 0.0

    @contextlib.contextmanager
    def count_as_waiting(self) -> Iterator[None]:
        """Add the time spent in the context to `wait_seconds`."""
        start = time.perf_counter()
        yield
        self.wait_seconds += time.perf_counter() - start

    def broadcast(self, value: Any) -> Any:
        """Return rank 0's value on every rank."""
        data = _encode(value)
        length = torch.tensor(len(data))
        dist.broadcast(length, 0, self.group)
        if self.rank != 0:
            data = torch.empty(int(length), dtype=torch.uint8)
        dist.broadcast(data, 0, self.group)
        return _decode(data)

    def gather(self, value: Any) -> list[Any]:
        """Return every rank's value on rank 0, and an empty list on the other ranks."""
        data = _encode(value)
        longest = torch.tensor(len(data))
        with self.count_as_waiting():
            dist.all_reduce(longest, dist.ReduceOp.MAX, self.group)
        data = _pad(data, int(longest))

        if self.rank != 0:
            dist.gather(data, None, 0, self.group)
            return []
        buffers = [torch.empty_like(data) for _ in range(self.size)]
        dist.gather(data, buffers, 0, self.group)
        return [_decode(buffer) for buffer in buffers]

    def scatter(self, values: list[Any]) -> Any:
        """Return `values[r]` of rank 0 on rank r. The other ranks' `values` are ignored."""
        parts = []
        if self.rank == 0:
            parts = [_encode(value) for value in values]
        longest = self.broadcast(max(map(len, parts), default=0))
        parts = [_pad(part, longest) for part in parts]

        data = torch.empty(longest, dtype=torch.uint8)
        dist.scatter(data, parts or None, 0, self.group)
        return _decode(data)

    def max(self, values: list[int]) -> list[int]:
        """Return the elementwise maximum of the ranks' lists."""
        largest = torch.tensor(values, dtype=torch.int64)
        with self.count_as_waiting():
            dist.all_reduce(largest, dist.ReduceOp.MAX, self.group)
        return largest.tolist()

    def sum(self, values: Tensor) -> Tensor:
        """Sum a CPU tensor over the ranks, in place, and return it."""
        with self.count_as_waiting():
            dist.all_reduce(values, group=self.group)
        return values

    def first_error(self, message: str | None) -> str | None:
        """Return the error message of the lowest rank that has one, on every rank, or None if no rank has.

        The result names that rank, unless it is rank 0.
        """
        for rank, text in enumerate(self.gather(message)):
            if text is None:
                continue
            text = text or "an error without a message"
            if rank != 0:
                text = f"on rank {rank}: {text}"
            return self.broadcast(text)
        return self.broadcast(None)

    def run_on_all_ranks(self, work: Callable[[], R]) -> R:
        """Call `work` on every rank, and return its result.

        Raises:
            AllRanksError: On every rank, if `work` raised a `UserError` or an `OSError` on any.
        """
        message = None
        status = ExitStatus.OK
        try:
            result = work()
        except (UserError, OSError) as error:
            message = get_error_message(error)
            status = exit_status(error)

        message = self.first_error(message)
        if message:
            shared_error = AllRanksError(message)
            (highest_status,) = self.max([status])
            shared_error.status = ExitStatus(highest_status)
            raise shared_error
        return result

    def run_on_rank0(self, work: Callable[[], R]) -> R | None:
        """Call `work` on rank 0 alone, for however long it takes. The other ranks wait, and return None.

        Errors are shared as in `run_on_all_ranks`.
        """
        if self.rank == 0:
            return self.run_on_all_ranks(lambda: self._run_with_keep_alive(work))
        self.run_on_all_ranks(self._wait_for_rank0)
        return None

    def run_and_broadcast(self, work: Callable[[], R]) -> R:
        """Call `work` as `run_on_rank0` does, and return its result on every rank. JSON must be able to hold it."""
        return self.broadcast(self.run_on_rank0(work))

    def _run_with_keep_alive(self, work: Callable[[], R]) -> R:
        """Call `work`, while a thread broadcasts whether it is still running.

        The broadcasts keep the other ranks from timing out, and those ranks still notice if this one dies.
        """
        done = threading.Event()

        def keep_alive() -> None:
            while self.broadcast(not done.wait(_KEEP_ALIVE_SECONDS)):
                pass

        thread = threading.Thread(target=keep_alive, daemon=True)
        thread.start()
        try:
            return work()
        finally:
            done.set()
            thread.join()

    def _wait_for_rank0(self) -> None:
        """Receive the broadcasts of `_run_with_keep_alive`, until one says that the work is over."""
        while self.broadcast(None):
            pass


def _encode(value: Any) -> Tensor:
    """Return a value's JSON as a tensor of bytes."""
    data = bytearray(json.dumps(value).encode())
    return torch.frombuffer(data, dtype=torch.uint8)


def _decode(data: Tensor) -> Any:
    """Parse a tensor of bytes as JSON."""
    return json.loads(data.numpy().tobytes())


def _pad(data: Tensor, length: int) -> Tensor:
    """Pad encoded JSON to `length` bytes with spaces, which the parser ignores."""
    spaces = torch.full((length - len(data),), ord(" "), dtype=torch.uint8)
    return torch.cat([data, spaces])


def check_shared_folder(key: str, folder: Path, peers: Peers) -> None:
    """Raise on all ranks unless every rank sees a file that rank 0 creates in `folder`. Collective.

    A folder that rank 0 cannot write, such as a read-only cache, passes.

    Args:
        key: The setting that names the folder, for the error message.
    """
    if peers.size == 1:
        return
    probe = folder / peers.broadcast(f".probe-{uuid.uuid4().hex}")
    is_created = peers.rank == 0 and _try_to_create(probe)
    if not peers.broadcast(is_created):
        return
    try:
        peers.run_on_all_ranks(lambda: _check_visible(probe, key))
    finally:
        if peers.rank == 0:
            probe.unlink()


def _try_to_create(probe: Path) -> bool:
    """Create an empty file and its folder, and return whether that worked."""
    try:
        probe.parent.mkdir(parents=True, exist_ok=True)
        probe.touch()
    except OSError:
        return False
    return True


def _check_visible(probe: Path, key: str) -> None:
    """Raise unless the file shows up in its folder's listing within a few seconds."""
    folder = probe.parent
    deadline = time.monotonic() + _VISIBILITY_SECONDS
    while probe not in folder.glob(".probe-*"):
        if time.monotonic() > deadline:
            raise UserError(
                f"{key}={folder.absolute()} is not the folder that rank 0 sees. "
                "Put it on a file system that all nodes share."
            )
        time.sleep(0.1)
