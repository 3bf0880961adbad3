"""Telling a divergence from a spike, by the losses alone. docs/unattended.md gives the rule in words.

Noticing a router that has collapsed onto a part of its experts.
"""

import math
import statistics
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from torch import Tensor

_WINDOW, _FEWEST = 64, 8  # an entry's losses that give its level
_WILD_WEIGHT = 5  # a loss that is worse than guessing counts as so many high ones
_RECOVERY = 4  # a normal step takes back so many high ones
_RISING = 0.25  # of the margin: from here on, the weights may already be harmed
_LONGEST_RISE = 200  # steps before the loss is high; what lasts longer is a plateau, and its weights are worth keeping


@dataclass
class DivergenceDetector:
    """Checkpoints store it, so a resumed run judges as the uninterrupted one does."""

    since: int = 0  # the steps that were done when it began to watch; their weights count as healthy
    guessing: float | None = None  # the loss of an even guess, or the first loss if that is higher
    recent: dict[str, list[float]] = field(default_factory=dict)  # by entry of the mixture, as their losses differ
    levels: dict[str, float] = field(default_factory=dict)
    rising_from: int | None = None
    high_from: int | None = None
    score: int = 0
    high_in_a_row: int = 0
    wild_in_a_row: int = 0
    first_loss: float | None = None  # since it began to watch
    # The last step whose loss gave no cause for doubt, and that loss. A stage's final weights are tried on its batch.
    settled_step: int | None = None
    settled_loss: float = 0.0

    @property
    def first_suspect(self) -> int | None:
        """The first step whose update may have done harm. A loss shows the harm of the step before it."""
        return None if self.rising_from is None else max(self.rising_from - 1, self.since + 1)

    def skip(self, step: int) -> None:
        self.rising_from, self.high_from = self.rising_from or step, self.high_from or step

    def note_harm(self, step: int, sound_until: int) -> None:
        """Record that the weights after `step` are worse than those that met the batch of step `sound_until`."""
        rising_from = max(sound_until + 1, step - _LONGEST_RISE)
        self.rising_from = min(self.rising_from or rising_from, rising_from)
        self.high_from = self.high_from or self.rising_from

    def last_settled(self, step: int) -> int:
        """Return the last step whose checkpoint `note_harm` could still go back to, as things stand after `step`."""
        if self.settled_step is None or self.settled_step == step:
            return step
        return max(self.settled_step - 1, step - _LONGEST_RISE - 2)

    def for_next_stage(self, step: int) -> "DivergenceDetector":
        """A loss that is worse than guessing must not become that stage's baseline."""
        if not self.wild_in_a_row:
            return DivergenceDetector(step)
        return replace(self, recent={}, levels={}, first_loss=None, settled_step=None)

    def observe(self, step: int, loss: float, entries: Mapping[str, float], margin: float, vocab_size: int) -> None:
        self.guessing = max(math.log(vocab_size), loss) if self.guessing is None else self.guessing
        above = [each - self.levels[name] for name, each in entries.items() if name in self.levels]
        excess = max(statistics.fmean(above) if above else 0.0, loss - self.guessing)
        wild = loss > self.guessing + margin
        self.high_in_a_row = (self.high_in_a_row + 1) * (excess > margin)
        self.wild_in_a_row = (self.wild_in_a_row + 1) * wild
        self.score = max(0, self.score + (_WILD_WEIGHT if wild else 1 if excess > margin else -_RECOVERY))
        self.high_from = (self.high_from or step) if self.score else None
        rising_from = max(self.rising_from or step, (self.high_from or step) - _LONGEST_RISE)
        self.rising_from = rising_from if self.score or excess > _RISING * margin else None
        self._settle(step, loss, margin)
        for name, each in entries.items():
            earlier = self.recent.get(name, [])
            self.recent[name] = recent = [*earlier, each][-_WINDOW:]
            if len(recent) >= _FEWEST and not self.score:
                level = statistics.quantiles(recent, n=4)[-1]
                # Once the window is full the level only falls, so that a slow climb cannot take it along.
                self.levels[name] = min(level, self.levels.get(name, level)) if len(earlier) == _WINDOW else level

    def _settle(self, step: int, loss: float, margin: float) -> None:
        if self.rising_from is not None:
            return
        if self.first_loss is None:
            self.first_loss = loss
        # Harm in the first steps is taken into the levels, so there the first loss is the only sound measure.
        is_early = step - self.since <= _LONGEST_RISE
        if not is_early or loss <= self.first_loss + _RISING * margin:
            self.settled_step = step
            self.settled_loss = loss


_STEPS = 20  # over which the load is averaged
_COLLAPSED, _RECOVERED = 0.99, 0.9  # the share of the choices that the busier half of a layer's experts has
_UNEVEN_FROM_THE_START = 0.95  # the same share, in the first step alone


class RouterCollapseDetector:
    def __init__(self, experts: int, top: int, may_begin_uneven: bool = False) -> None:
        """With `may_begin_uneven`, a layer whose load is lopsided in the first step does not count as collapsed."""
        self._experts, self._busy = experts, max(top, experts // 2)
        self._loads: list[Tensor] = []
        self._warned = False
        self._may_begin_uneven = may_begin_uneven
        self._began_uneven: Tensor | None = None  # for each layer

    def observe(self, load: Tensor) -> str | None:
        """load: [layers, experts], as shares. Gives a warning once for each collapse."""
        if self._busy == self._experts:
            return None
        if self._began_uneven is None:
            limit = _UNEVEN_FROM_THE_START if self._may_begin_uneven else math.inf
            self._began_uneven = self._busy_share(load) >= limit
        self._loads.append(load)
        if len(self._loads) < _STEPS:
            return None
        mean, self._loads = sum(self._loads[1:], self._loads[0]) / _STEPS, []
        shares = self._busy_share(mean).masked_fill(self._began_uneven, 0)
        if self._warned or shares.max() < _COLLAPSED:
            self._warned &= bool(shares.max() >= _RECOVERED)
            return None
        self._warned, layers = True, (shares >= _COLLAPSED).nonzero().flatten().tolist()
        return (
            f"The router has collapsed in layer {', '.join(map(str, layers))}: over the last {_STEPS} steps, "
            f"{self._busy} of {self._experts} experts had {shares.max():.1%} of the choices. The others have stopped "
            "learning. Raise loss.balance_coef, or lower the rate."
        )

    def even_layers(self, load: Tensor) -> set[int]:
        """Return the layers whose load in one step is far from a collapse."""
        return set((self._busy_share(load) < _RECOVERED).nonzero().flatten().tolist())

    def _busy_share(self, load: Tensor) -> Tensor:
        return load.topk(self._busy).values.sum(1)
