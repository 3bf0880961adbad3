"""A bound on each head's largest attention logit, from what every kernel returns anyway.

A query's log-sum-exp is at least its largest logit, and exceeds it by at most the logarithm of the keys that it sees.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

Watcher = Callable[[Tensor, Tensor], None]  # is shown the log-sum-exp and the sinks


@dataclass(frozen=True)
class LogitBounds:
    values: Tensor  # [layers, heads]: it starts at zero, and is raised in place
    is_text: Tensor  # [tokens], of all the documents. The amount of padding depends on the layout, so it is left out.

    def watcher(self, layer: int, heads: slice = slice(None), tokens: slice = slice(None)) -> Watcher:
        """For a kernel that works on these heads, and whose last queries are these tokens."""
        values, is_text = self.values[layer, heads], self.is_text[tokens]

        def watch(lse: Tensor, sinks: Tensor) -> None:
            largest = lse[:, -len(is_text) :].where(is_text, -torch.inf).amax(1)
            # The sink is no logit of a query and a key, and rescaling those would never lower it.
            without_sink = largest + (-(sinks - largest).clamp(max=0).expm1()).log()
            torch.maximum(values, without_sink.to(values.dtype), out=values)

        return watch
