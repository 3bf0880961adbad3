"""How far a mean can be trusted."""

import math

import numpy as np
from numpy.typing import ArrayLike


def interval(sums: ArrayLike, counts: ArrayLike = 1) -> tuple[float, float] | None:
    """Student's 95% interval for the mean of values that come in independent groups. None with under two groups."""
    sums, counts = np.broadcast_arrays(np.asarray(sums, np.float64), counts)
    if (groups := len(sums)) < 2 or not np.isfinite(sums).all():
        return None
    mean = float(sums.sum() / counts.sum())
    error = math.sqrt(np.square(sums - mean * counts).sum() * groups / (groups - 1)) / float(counts.sum())
    spread = _student(groups - 1) * error
    return mean - spread, mean + spread


def _student(freedom: int) -> float:
    """The 97.5% quantile. With t = sqrt(freedom) tan(a), the density of a is proportional to cos(a)^(freedom - 1)."""
    edges = np.linspace(0, min(math.pi / 2, 10 / math.sqrt(freedom)), 10_001)
    mass = np.cumsum(np.cos((edges[1:] + edges[:-1]) / 2) ** (freedom - 1))
    return math.sqrt(freedom) * math.tan(np.interp(0.95 * mass[-1], mass, edges[1:]))
