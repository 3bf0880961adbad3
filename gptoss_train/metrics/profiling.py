"""The `profile` option: a torch profiler trace of a few steps on rank 0."""

import contextlib
from collections.abc import Callable, Iterator
from pathlib import Path

import torch.profiler

from gptoss_train.config.train import ProfileConfig


@contextlib.contextmanager
def profiled(config: ProfileConfig, trace: Path, say: Callable[[str], None]) -> Iterator[Callable[[], None]]:
    """Yields the function to call after each step."""

    def write(profiler: torch.profiler.profile) -> None:
        trace.parent.mkdir(exist_ok=True)
        profiler.export_chrome_trace(str(trace))
        say(f"Wrote the profiler trace {trace}.")

    warmup = min(config.wait, 1)
    schedule = torch.profiler.schedule(wait=config.wait - warmup, warmup=warmup, active=config.steps, repeat=1)
    with torch.profiler.profile(schedule=schedule, on_trace_ready=write, record_shapes=True) as profiler:
        yield profiler.step
