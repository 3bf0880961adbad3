"""Streams, events and collectives that only note who waits for whom, and the replay of those notes on queues."""

import contextlib
import heapq
import os
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any
from unittest import mock

import torch.distributed as dist

COMPUTE = "compute"
HOST_LINK = "PCIe"
_COLLECTIVES = (
    "all_gather", "all_gather_into_tensor", "all_reduce", "all_to_all_single", "reduce", "reduce_scatter_tensor",
)  # fmt: skip


@dataclass(eq=False)
class Task:
    """A kernel, a transfer or a meeting point of streams. `replay` fills in `launch`, `start` and `followers`."""

    name: str
    kind: str
    queue: str | None  # which runs one task at a time; None for a mere meeting point
    seconds: float
    after: list["Task"]
    not_before: "Task | None" = None  # waits for its launch, not its end
    slowdown: float = 0.0  # the least that a transfer adds to the step, even beside kernels
    launch: float = 0.0  # from when it waits for its queue alone
    start: float = 0.0
    followers: list["Task"] = field(default_factory=list)

    @property
    def end(self) -> float:
        """The time at which the task is done."""
        return self.start + self.seconds

    @property
    def needs(self) -> list["Task"]:
        """The tasks that must have their times before this one can get its own."""
        if self.not_before is None:
            return self.after
        return [*self.after, self.not_before]

    @property
    def ready(self) -> float:
        """The earliest time at which the task could start if its queue were free."""
        return max([task.end for task in self.after] + [self.not_before.launch if self.not_before else 0.0])


class Stream:
    """Stands for CUDA's streams and events, and for a collective's handle. Each is a place in the work so far."""

    def __init__(self, device: "Device", last: Task | None = None) -> None:
        self.device = device
        self.last = last
        self.tensors: object = None  # a collective's, which stay alive until it is waited for

    def wait_stream(self, other: "Stream") -> None:
        self.last = self.device.meet(self, other)

    wait_event = wait_stream

    def record(self, stream: "Stream | None" = None) -> None:
        self.last = (stream or self.device.current).last

    def record_event(self) -> "Stream":
        return Stream(self.device, self.last)

    def wait(self) -> None:
        self.device.current.wait_stream(self)
        self.tensors = None

    def synchronize(self) -> None:
        self.device.host.wait_stream(self)

    def query(self) -> bool:
        return False


class Device:
    """A GPU that notes its work as tasks. The host takes no time to issue work, but issues none while it waits."""

    def __init__(self) -> None:
        self.tasks: list[Task] = []
        self.host = Stream(self)
        self.default = Stream(self)
        self.current = self.default
        self._streams = [self.default]
        self._communicators: dict[str, Stream] = {}
        self._collective: Task | None = None

    def meet(self, *streams: Stream) -> Task:
        """Add and return a meeting point, which comes after the work so far on these streams."""
        return self._add_task(streams, name="", kind="", queue=None, seconds=0.0)

    def kernel(self, name: str, kind: str, seconds: float) -> None:
        """Add a kernel to the current stream. All streams share the device's units and memory, and so one queue."""
        self.current.last = self._add_task([self.current, self.host], name, kind, COMPUTE, seconds)

    def host_copy(self, name: str, kind: str, seconds: float) -> None:
        """Add an asynchronous copy to or from pinned memory to the current stream. It takes the link, and no kernel."""
        self.current.last = self._add_task([self.current, self.host], name, kind, HOST_LINK, seconds)

    def collective(
        self, name: str, kind: str, seconds: float, link: str, communicator: str, overlap_cost: float = 0.0
    ) -> None:
        """Add a transfer over `link` to its communicator's stream. It waits for the current stream."""
        stream = self._communicators.setdefault(communicator, Stream(self))
        task = self._add_task([stream, self.current, self.host], name, kind, link, seconds)
        task.slowdown = overlap_cost * seconds
        if os.environ.get("NCCL_LAUNCH_ORDER_IMPLICIT") == "1":
            task.not_before = self._collective
        stream.last = task
        self._collective = task

    def synchronize(self, *_: object) -> None:
        """Make the host wait for all work so far."""
        self.host.last = self.meet(self.host, *self._streams, *self._communicators.values())

    @contextlib.contextmanager
    def standing_in(self) -> Iterator[None]:
        """Stand in for DeepSpeed's accelerator, so that it takes a GPU's branches, and for CUDA's streams."""
        from deepspeed.accelerator import get_accelerator

        accelerator = type(get_accelerator())
        stream = staticmethod(self._new_stream)
        lacking = ("is_synchronized_device", "resolves_data_dependency", "handles_memory_backpressure")
        with (
            mock.patch.multiple(accelerator, Stream=stream, Event=staticmethod(lambda **_: Stream(self))),
            mock.patch.multiple(accelerator, **dict.fromkeys(lacking, lambda _: False)),
            mock.patch.multiple(
                get_accelerator(),
                stream=self._on,
                current_stream=lambda *_: self.current,
                default_stream=lambda *_: self.default,
                synchronize=self.synchronize,
            ),
            mock.patch.multiple(
                "torch.cuda",
                Stream=lambda *_: self._new_stream(),
                stream=self._on,
                current_stream=lambda *_: self.current,
            ),
            mock.patch("torch.Tensor.record_stream", lambda *_: None),
            mock.patch.multiple(dist, **{name: self._with_handle(getattr(dist, name)) for name in _COLLECTIVES}),
        ):
            yield

    def _add_task(self, streams: Iterable[Stream], name: str, kind: str, queue: str | None, seconds: float) -> Task:
        task = Task(name, kind, queue, seconds, after=[stream.last for stream in streams if stream.last])
        self.tasks.append(task)
        return task

    def _new_stream(self) -> Stream:
        self._streams.append(Stream(self))
        return self._streams[-1]

    @contextlib.contextmanager
    def _on(self, stream: Stream) -> Iterator[None]:
        before = self.current
        self.current = stream
        yield
        self.current = before

    def _with_handle(self, collective: Callable[..., Any]) -> Callable[..., Stream | None]:
        """Wrap a collective so that its handle is a `Stream`, and a blocking call waits for that."""

        def call(*args: Any, async_op: bool = False, **kwargs: Any) -> Stream | None:
            collective(*args, **kwargs)
            handle = Stream(self, self._collective)
            handle.tensors = args
            if async_op:
                return handle
            handle.wait()
            return None

        return call


def replay(tasks: list[Task]) -> None:
    """Give each task its start. A queue takes its tasks in the order in which they become ready."""
    order = {task: number for number, task in enumerate(tasks)}
    missing = {task: len(task.needs) for task in tasks}
    free: dict[str, float] = {}  # the time from which each queue is free
    for task in tasks:
        for need in task.needs:
            need.followers.append(task)
    ready = [(0.0, order[task]) for task in tasks if not task.needs]
    while ready:
        time, number = heapq.heappop(ready)
        task = tasks[number]
        task.launch = time
        task.start = max(time, free.get(task.queue or "", 0.0))
        if task.queue:
            free[task.queue] = task.end
        for follower in task.followers:
            missing[follower] -= 1
            if not missing[follower]:
                heapq.heappush(ready, (follower.ready, order[follower]))


def holding_up(task: Task) -> Task:
    """Return the transfer that a kernel waited for."""
    while task.queue in (None, COMPUTE) and task.after:
        task = max(task.after, key=lambda earlier: earlier.end)
    while task.not_before and task.not_before.launch == task.launch > max(earlier.end for earlier in task.after):
        task = task.not_before
    return task
