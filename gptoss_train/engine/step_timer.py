"""How long this rank takes over work that is its own. A step's time cannot tell, as all wait for the slowest."""

import contextlib
import time
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from gptoss_train.distributed.mesh import Mesh


class StepTiming(NamedTuple):
    between_steps: float  # seconds on the host: reading the batch, callbacks, logging
    computing: float  # seconds on the device, in sections that have no collective
    work: float  # in those sections, in a unit that all ranks share


class StepTimer:
    def __init__(self, mesh: Mesh) -> None:
        self._mesh, self._on_gpu = mesh, mesh.device.type == "cuda"
        self._marks: list[Any] = []
        self._open = 0
        self._between, self._left_at = 0.0, self._own_clock()
        self.lap = StepTiming(0.0, 0.0, 1.0)  # of the last step

    def begin_step(self) -> None:
        self._marks, self._open, self._between = [], 0, self._own_clock() - self._left_at

    def end_step(self, work: float) -> None:
        """Once the host has waited for the step's metrics, so that reading the device's clock costs no wait."""
        pairs = zip(self._marks[::2], self._marks[1::2], strict=True)
        seconds = sum(begin.elapsed_time(end) / 1000 if self._on_gpu else end - begin for begin, end in pairs)
        self.lap, self._left_at = StepTiming(self._between, seconds, work), self._own_clock()

    def start(self, *_: object) -> None:
        """A section within another adds nothing."""
        self._open += 1
        if self._open == 1:
            self._mark()

    def stop(self, *_: object) -> None:
        self._open -= 1
        if self._open == 0:
            self._mark()

    @contextlib.contextmanager
    def section(self) -> Iterator[None]:
        self.start()
        try:
            yield
        finally:
            self.stop()

    def _mark(self) -> None:
        if self._mesh.size > 1:
            stream = torch.cuda.current_stream() if self._on_gpu else None
            self._marks.append(stream.record_event(torch.cuda.Event(True)) if stream else time.perf_counter())

    def _own_clock(self) -> float:
        return time.perf_counter() - self._mesh.peers.wait_seconds
