"""What a back end provides, and exact sinks for kernels that have none.

A bound on each head's largest attention logit, from what every kernel returns anyway.

A query's log-sum-exp is at least its largest logit, and exceeds it by at most the logarithm of the keys that it sees.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from gptoss_train.kernels.documents import Documents
from gptoss_train.kernels.fusion import fused, upcast


@dataclass(frozen=True)
class AttentionInputs:
    q: Tensor
    k: Tensor
    v: Tensor
    sinks: Tensor
    documents: Documents
    window: int | None


class AttentionKernel(Protocol):
    def forward(self, inputs: AttentionInputs) -> tuple[Tensor, Tensor]:
        """The output and the log-sum-exp, both with the sink counted."""

    def backward(self, inputs: AttentionInputs, out: Tensor, lse: Tensor, grad: Tensor) -> tuple[Tensor, ...]:
        """The gradients of q, k, v and the sinks."""


@dataclass(frozen=True)
class WithSinks:
    """Adds sinks to a flash kernel.

    A flash backward pass rebuilds each probability as exp(score - lse). Given the output and log-sum-exp that count
    the sink, it therefore yields the exact dq, dk and dv. Rescaling the output under autograd would not: flash kernels
    drop the gradient that flows into their log-sum-exp.
    """

    plain_forward: Callable[[AttentionInputs], tuple[Tensor, Tensor]]
    plain_backward: Callable[[AttentionInputs, Tensor, Tensor, Tensor], tuple[Tensor, ...]]

    def forward(self, inputs: AttentionInputs) -> tuple[Tensor, Tensor]:
        return _count_sinks(*self.plain_forward(inputs), inputs.sinks)

    def backward(self, inputs: AttentionInputs, out: Tensor, lse: Tensor, grad: Tensor) -> tuple[Tensor, ...]:
        return *self.plain_backward(inputs, out, lse, grad), _sink_gradient(grad, out, lse, inputs.sinks)


@fused(out=0, lse=1)
def _count_sinks(out: Tensor, lse: Tensor, sinks: Tensor) -> tuple[Tensor, Tensor]:
    total = torch.logaddexp(lse, sinks.to(lse.dtype)[:, None])
    return (out * (lse - total).exp().T[..., None]).to(out.dtype), total.contiguous()


@fused(grad=0, out=0, lse=1)
def _sink_gradient(grad: Tensor, out: Tensor, lse: Tensor, sinks: Tensor) -> Tensor:
    share = (sinks[:, None] - lse).exp()
    return -(share * (upcast(grad) * out).sum(-1).T).sum(1).to(sinks.dtype)


LogitWatcher = Callable[[Tensor, Tensor], None]  # is shown the log-sum-exp and the sinks


@dataclass(frozen=True)
class LogitBounds:
    values: Tensor  # [layers, heads]: it starts at zero, and is raised in place
    is_text: Tensor  # [tokens], of all the documents. The amount of padding depends on the layout, so it is left out.

    def watcher(self, layer: int, heads: slice = slice(None), tokens: slice = slice(None)) -> LogitWatcher:
        """For a kernel that works on these heads, and whose last queries are these tokens."""
        values, is_text = self.values[layer, heads], self.is_text[tokens]

        def watch(lse: Tensor, sinks: Tensor) -> None:
            largest = lse[:, -len(is_text) :].where(is_text, -torch.inf).amax(1)
            # The sink is no logit of a query and a key, and rescaling those would never lower it.
            without_sink = largest + (-(sinks - largest).clamp(max=0).expm1()).log()
            torch.maximum(values, without_sink.to(values.dtype), out=values)

        return watch
