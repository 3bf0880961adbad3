"""Naming a rank that is steadily slower than the others."""

from collections.abc import Iterator

import numpy as np

from gptoss_train.distributed.mesh import Mesh
from gptoss_train.engine.step_timer import StepTiming

_STEPS, _STEADY = 10, 9  # it is judged over so many steps, and must be slow in so many of them
_SLOWER = 1.25
_NOISE_SECONDS = 0.025
_SHARE_OF_STEP = 0.1  # that a delay between steps must come to


class StragglerDetector:
    def __init__(self, mesh: Mesh) -> None:
        self._mesh = mesh
        self._laps: list[tuple[float, ...]] = []
        self._named: set[int] = set()

    def observe(self, lap: StepTiming, step_seconds: float) -> list[str]:
        """Every rank must call it. Rank 0 gets the warnings, one for a rank in a launch."""
        self._laps.append((*lap, step_seconds))
        if len(self._laps) < _STEPS:
            return []
        laps, self._laps = self._laps, []
        if self._mesh.size == 1 or not (gathered := self._mesh.peers.gather(laps)):
            return []
        new = {rank: how for rank, how in find_slow_ranks(np.array(gathered)) if rank not in self._named}
        self._named |= new.keys()
        return [
            f"{self._mesh.describe_rank(rank)} is steadily slower than the others, and they wait for it: {how}."
            for rank, how in new.items()
        ]


def find_slow_ranks(laps: np.ndarray) -> Iterator[tuple[int, str]]:
    """laps: [ranks, steps, the fields of `StepTiming` and the step's seconds]."""
    between, computing, work, whole = np.moveaxis(laps, -1, 0)

    def usual(values: np.ndarray) -> np.ndarray:
        return np.quantile(values, 0.5, axis=0, method="lower")  # of two ranks, the faster

    # Long documents take more time, and short ones more time for each FLOP. Only a slow rank has both.
    ratio = np.minimum(computing / usual(computing).clip(1e-9), computing / work / usual(computing / work).clip(1e-30))
    slow_device = (ratio > _SLOWER) & (computing - usual(computing) > _NOISE_SECONDS)
    delay = between - usual(between)
    slow_host = delay > np.maximum(_NOISE_SECONDS, _SHARE_OF_STEP * usual(whole))
    for rank in range(len(laps)):
        if slow_device[rank].sum() >= _STEADY:
            yield (
                rank,
                f"it computes for {np.median(ratio[rank]):.2f} times as long. Check its device's clocks and load",
            )
        elif slow_host[rank].sum() >= _STEADY:
            yield rank, f"it takes {np.median(delay[rank]):.2f} s more between steps. Check its disk, CPU and callbacks"
