"""What an attention back end provides, and two things that follow from any flash kernel's log-sum-exp.

`WithSinks` gives exact sinks to a kernel that has none. `LogitBounds` tracks each head's largest attention logit,
for the metrics and for QK-clip, without forming the logits.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from gptoss_train.kernels.documents import Documents
from gptoss_train.kernels.fusion import fused, upcast

# A callback that gets a kernel's log-sum-exp, [heads, tokens], and the sinks, [heads].
LogitWatcher = Callable[[Tensor, Tensor], None]


@dataclass(frozen=True)
class AttentionInputs:
    """The arguments of one attention call. The tensors are contiguous.

    Attributes:
        q: [tokens, heads, dim].
        k, v: [tokens, kv_heads, dim].
        sinks: [heads].
        documents: The boundaries that no query sees across.
        window: The number of keys that a query sees, its own included. None on a layer with full attention.
    """

    q: Tensor
    k: Tensor
    v: Tensor
    sinks: Tensor
    documents: Documents
    window: int | None


class AttentionKernel(Protocol):
    """The two passes of a back end, outside autograd."""

    def forward(self, inputs: AttentionInputs) -> tuple[Tensor, Tensor]:
        """Return the output and the log-sum-exp, both with the sink counted."""

    def backward(
        self,
        inputs: AttentionInputs,
        out: Tensor,
        lse: Tensor,
        grad: Tensor,
    ) -> tuple[Tensor, ...]:
        """Return the gradients of q, k, v and the sinks."""


@dataclass(frozen=True)
class WithSinks:
    """An `AttentionKernel` made of the two passes of a flash kernel that has no sinks.

    A flash backward pass rebuilds each probability as exp(score - lse). Given the output and log-sum-exp that count
    the sink, it therefore yields the exact dq, dk and dv. Rescaling the output under autograd would not: flash kernels
    drop the gradient that flows into their log-sum-exp.
    """

    plain_forward: Callable[[AttentionInputs], tuple[Tensor, Tensor]]
    plain_backward: Callable[[AttentionInputs, Tensor, Tensor, Tensor], tuple[Tensor, ...]]

    def forward(self, inputs: AttentionInputs) -> tuple[Tensor, Tensor]:
        """Return the output and the log-sum-exp, both with the sink counted."""
        out, lse = self.plain_forward(inputs)
        return _add_sinks(out, lse, inputs.sinks)

    def backward(
        self,
        inputs: AttentionInputs,
        out: Tensor,
        lse: Tensor,
        grad: Tensor,
    ) -> tuple[Tensor, ...]:
        """Return the gradients of q, k, v and the sinks."""
        dq, dk, dv = self.plain_backward(inputs, out, lse, grad)
        return dq, dk, dv, _sink_gradient(grad, out, lse, inputs.sinks)


@fused(out=0, lse=1)
def _add_sinks(out: Tensor, lse: Tensor, sinks: Tensor) -> tuple[Tensor, Tensor]:
    """Add the sinks to the softmax denominator, and rescale the output to match."""
    lse_with_sinks = torch.logaddexp(lse, sinks.to(lse.dtype)[:, None])
    # The probability that is left for the keys: [tokens, heads, 1].
    keys_probability = (lse - lse_with_sinks).exp().T[..., None]
    out = (out * keys_probability).to(out.dtype)
    return out, lse_with_sinks.contiguous()


@fused(grad=0, out=0, lse=1)
def _sink_gradient(grad: Tensor, out: Tensor, lse: Tensor, sinks: Tensor) -> Tensor:
    """Return -sum over tokens of (the sink's probability * <grad, out>), for each head."""
    sink_probability = (sinks[:, None] - lse).exp()
    grad_dot_out = (upcast(grad) * out).sum(-1).T
    return -(sink_probability * grad_dot_out).sum(1).to(sinks.dtype)


@dataclass(frozen=True)
class LogitBounds:
    """A running upper bound on each head's largest attention logit.

    A query's log-sum-exp is at least its largest logit, and exceeds it by at most the logarithm of the number of keys
    that it sees. Every kernel returns the log-sum-exp anyway.
    """

    # [layers, heads]. It starts at zero, and is updated in place.
    values: Tensor
    # [tokens], of the whole micro-batch: false in padding. Padding is left out of the bounds, because its amount
    # depends on the number of ranks.
    is_text: Tensor

    def split_heads(self, groups: int) -> list["LogitBounds"]:
        """Return views of the bounds, one for each of so many equal groups of consecutive heads."""
        return [LogitBounds(values, self.is_text) for values in self.values.chunk(groups, dim=1)]

    def watcher(self, layer: int, heads: slice = slice(None), tokens: slice = slice(None)) -> LogitWatcher:
        """Return the callback that updates one layer's bounds from a kernel's log-sum-exp.

        Under sequence (context) parallelism a kernel works on only some `heads`, or on only some of the micro-batch's
        `tokens`. Any queries that it has before those tokens are ignored.
        """
        values = self.values[layer, heads]
        is_text = self.is_text[tokens]

        def watch(lse: Tensor, sinks: Tensor) -> None:
            """Increase the bounds to the largest log-sum-exp of any token that is not padding."""
            own_queries = lse[:, -len(is_text) :]
            largest = own_queries.where(is_text, -torch.inf).amax(1)
            # The sink is taken out of the log-sum-exp, because QK-clip rescales only the query-key logits.
            keys_probability = -(sinks - largest).clamp(max=0).expm1()
            without_sink = largest + keys_probability.log()
            torch.maximum(values, without_sink.to(values.dtype), out=values)

        return watch
