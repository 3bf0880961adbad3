"""Timing the work that is a rank's own, to find stragglers.

A step's wall time cannot tell which rank is slow, because all wait for the slowest. So only *sections* that have no
collective are timed, and the host's time between steps, less what it spent waiting for other ranks.
"""

import contextlib
import time
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from gptoss_train.distributed.mesh import Mesh


class StepTiming(NamedTuple):
    """How long one rank took over its own part of a step."""

    between_steps: float  # seconds on the host before the step: reading the batch, callbacks, logging
    computing: float  # seconds on the device, in the timed sections
    work: float  # done in those sections, in a unit that all ranks share


class StepTimer:
    """Adds up the timed sections of each step. On a GPU it uses events, so the host never waits for it."""

    def __init__(self, mesh: Mesh) -> None:
        self._mesh = mesh
        self._on_gpu = mesh.device.type == "cuda"
        # The start and the end of each section, in turn: CUDA events on a GPU, and seconds on a CPU.
        self._marks: list[Any] = []
        self._open_sections = 0
        self._seconds_between_steps = 0.0
        self._last_step_end = self._read_busy_clock()
        self.last_step = StepTiming(between_steps=0.0, computing=0.0, work=1.0)

    def begin_step(self) -> None:
        """Forget the last step's sections, and note the time since it ended."""
        self._marks = []
        self._open_sections = 0
        self._seconds_between_steps = self._read_busy_clock() - self._last_step_end

    def end_step(self, work: float) -> None:
        """Set `last_step`. Call it once the host has the step's metrics, so that reading the events costs no wait."""
        seconds = 0.0
        begins = self._marks[::2]
        ends = self._marks[1::2]
        for begin, end in zip(begins, ends, strict=True):
            if self._on_gpu:
                milliseconds = begin.elapsed_time(end)
                seconds += milliseconds / 1000
            else:
                seconds += end - begin
        self.last_step = StepTiming(self._seconds_between_steps, seconds, work)
        self._last_step_end = self._read_busy_clock()

    def start_section(self, *_hook_arguments: object) -> None:
        """Begin a timed section. One that lies within another adds nothing. It can be a module's hook."""
        self._open_sections += 1
        if self._open_sections == 1:
            self._mark()

    def stop_section(self, *_hook_arguments: object) -> None:
        """End the innermost timed section. It can be a module's hook."""
        self._open_sections -= 1
        if self._open_sections == 0:
            self._mark()

    @contextlib.contextmanager
    def section(self) -> Iterator[None]:
        """Time a block, or as a decorator a function."""
        self.start_section()
        try:
            yield
        finally:
            self.stop_section()

    def _mark(self) -> None:
        """Note the present moment, on the device's clock."""
        # A lone rank has no other to be compared with.
        if self._mesh.size == 1:
            return
        if self._on_gpu:
            event = torch.cuda.Event(enable_timing=True)
            self._marks.append(torch.cuda.current_stream().record_event(event))
        else:
            self._marks.append(time.perf_counter())

    def _read_busy_clock(self) -> float:
        """Return the seconds on a clock that stands still while this rank waits for others."""
        return time.perf_counter() - self._mesh.peers.wait_seconds
