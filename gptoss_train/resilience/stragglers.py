"""Naming a straggler: a rank that is steadily slower than the others.

A step's duration cannot tell which rank is slow, since all wait for the slowest. So each rank times the parts of a step
that involve no other rank, and rank 0 compares those timings every few steps.
"""

from collections.abc import Iterator

import numpy as np

from gptoss_train.distributed.mesh import Mesh

# A rank is a straggler if it is slow in nearly all steps of a window.
_WINDOW_STEPS = 10
_MIN_SLOW_STEPS = 9
# A device is slow if it takes this many times as long as the median device.
_SLOW_DEVICE_RATIO = 1.25
# A host is slow if its delay between steps comes to this fraction of a step.
_SLOW_HOST_FRACTION = 0.1
# Differences below this never count.
_NOISE_SECONDS = 0.025


class StragglerDetector:
    """Collects this rank's step timings, and compares them with the other ranks' at the end of each window."""

    def __init__(self, mesh: Mesh) -> None:
        self._mesh = mesh
        self._window: list[list[float]] = []
        self._reported_ranks: set[int] = set()

    def observe(
        self,
        host_seconds: float,
        compute_seconds: float,
        work: float,
        step_seconds: float,
    ) -> list[str]:
        """Record one step, and return warnings on rank 0. No rank is reported twice. Collective.

        Args:
            host_seconds: The time on the host between steps: reading the batch, callbacks and logging.
            compute_seconds: The time on the device, in sections that have no collective.
            work: The work done in those sections, in a unit that all ranks share.
            step_seconds: The duration of the whole step.
        """
        self._window.append([host_seconds, compute_seconds, work, step_seconds])
        if len(self._window) < _WINDOW_STEPS:
            return []
        window = self._window
        self._window = []
        if self._mesh.size == 1:
            return []
        timings = self._mesh.peers.gather(window)
        if not timings:
            return []

        warnings = []
        for rank, symptom in find_slow_ranks(np.array(timings)):
            if rank not in self._reported_ranks:
                self._reported_ranks.add(rank)
                name = self._mesh.describe_rank(rank)
                warnings.append(f"{name} is steadily slower than the others, and they wait for it: {symptom}.")
        return warnings


def find_slow_ranks(timings: np.ndarray) -> Iterator[tuple[int, str]]:
    """Yield each straggler's rank, with a description of how it is slow.

    Args:
        timings: [ranks, steps, 4], where the last axis holds the arguments of `StragglerDetector.observe`.
    """
    host_seconds, compute_seconds, work, step_seconds = np.moveaxis(timings, -1, 0)

    # A rank with long documents takes more time, and a rank with short ones more time for each FLOP. Only a rank with
    # a slow device takes more of both.
    median_compute = _median_over_ranks(compute_seconds)
    seconds_per_work = compute_seconds / work
    time_ratio = compute_seconds / median_compute.clip(1e-9)
    cost_ratio = seconds_per_work / _median_over_ranks(seconds_per_work).clip(1e-30)
    slowdown = np.minimum(time_ratio, cost_ratio)
    is_above_noise = compute_seconds - median_compute > _NOISE_SECONDS
    is_device_slow = (slowdown > _SLOW_DEVICE_RATIO) & is_above_noise

    host_delay = host_seconds - _median_over_ranks(host_seconds)
    tolerated_delay = np.maximum(_NOISE_SECONDS, _SLOW_HOST_FRACTION * _median_over_ranks(step_seconds))
    is_host_slow = host_delay > tolerated_delay

    for rank in range(len(timings)):
        if is_device_slow[rank].sum() >= _MIN_SLOW_STEPS:
            ratio = np.median(slowdown[rank])
            yield rank, f"it computes for {ratio:.2f} times as long. Check its device's clocks and load"
        elif is_host_slow[rank].sum() >= _MIN_SLOW_STEPS:
            delay = np.median(host_delay[rank])
            yield rank, f"it takes {delay:.2f} s more between steps. Check its disk, CPU and callbacks"


def _median_over_ranks(values: np.ndarray) -> np.ndarray:
    """Reduce [ranks, steps] to [steps] by the lower median, so that with two ranks the faster one is the reference."""
    return np.quantile(values, 0.5, axis=0, method="lower")
