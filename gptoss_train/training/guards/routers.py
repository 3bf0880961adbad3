"""Noticing a router that has collapsed onto a part of its experts."""

from torch import Tensor

_STEPS = 20  # over which the load is averaged
_COLLAPSED, _RECOVERED = 0.99, 0.9  # the share of the choices that the busier half of a layer's experts has


class RouterWatch:
    def __init__(self, experts: int, top: int) -> None:
        self._experts, self._busy = experts, max(top, experts // 2)
        self._loads: list[Tensor] = []
        self._warned = False

    def observe(self, load: Tensor) -> str | None:
        """load: [layers, experts], as shares. Gives a warning once for each collapse."""
        if self._busy == self._experts:
            return None
        self._loads.append(load)
        if len(self._loads) < _STEPS:
            return None
        mean, self._loads = sum(self._loads[1:], self._loads[0]) / _STEPS, []
        shares = mean.topk(self._busy).values.sum(1)
        if self._warned or shares.max() < _COLLAPSED:
            self._warned &= bool(shares.max() >= _RECOVERED)
            return None
        self._warned, layers = True, (shares >= _COLLAPSED).nonzero().flatten().tolist()
        return (
            f"The router has collapsed in layer {', '.join(map(str, layers))}: over the last {_STEPS} steps, "
            f"{self._busy} of {self._experts} experts had {shares.max():.1%} of the choices. The others have stopped "
            "learning. Raise loss.balance_coef, or lower the rate."
        )
