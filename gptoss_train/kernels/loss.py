"""The output head and cross-entropy as one operation, a chunk of tokens at a time.

Shapes: hidden is [tokens, hidden]; weight is [vocabulary, hidden]; labels are [tokens], negative where nothing is
predicted.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from gptoss_train.kernels.fusion import accumulation_dtype, fused, upcast
from gptoss_train.kernels.matmul import weight_grad_fp32

Watch = Callable[[Tensor], None]  # is shown each token's loss, which has no gradient


def cross_entropy_reference(hidden: Tensor, weight: Tensor, labels: Tensor) -> Tensor:
    log_probabilities = (hidden @ weight.T).log_softmax(-1)
    return -log_probabilities[labels >= 0].gather(1, labels[labels >= 0, None]).sum()


def default_chunk_tokens(vocab_size: int, on_gpu: bool) -> int:
    """A GPU wants large products, to hide the update of the fp32 weight gradient. A CPU wants to stay in its cache."""
    return max(256, (2**30 if on_gpu else 2**21) // vocab_size // 256 * 256)


def cross_entropy(
    hidden: Tensor, weight: Tensor, labels: Tensor, chunk_tokens: int, watch: Watch | None = None
) -> Tensor:
    """The loss summed over the predicted tokens, in fp32 or better."""
    return _CrossEntropy.apply(hidden, weight, labels, chunk_tokens, watch)


@torch.no_grad()
def score_tokens(hidden: Tensor, weight: Tensor, labels: Tensor, chunk_tokens: int) -> tuple[Tensor, Tensor]:
    """Each token's loss, and whether its label was the likeliest token. Both are 0 where nothing is predicted."""
    losses, hits = [], []
    for part, wanted in zip(hidden.split(chunk_tokens), labels.split(chunk_tokens), strict=True):
        logits = upcast(part @ weight.T)
        losses.append(-logits.log_softmax(-1).gather(1, wanted.clamp(min=0)[:, None])[:, 0] * (wanted >= 0))
        hits.append(logits.argmax(-1) == wanted)
    return torch.cat(losses), torch.cat(hits)


@fused(logits=0, labels=0)
def _loss_and_gradient(logits: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    """Each token's loss, and the gradient of their sum."""
    exact, index = upcast(logits), labels.clamp(min=0)[:, None]
    predicted = (labels >= 0)[:, None].to(exact.dtype)
    top = exact.amax(-1, keepdim=True)
    shares = (exact - top).exp_()
    total = shares.sum(-1, keepdim=True)
    picked = exact.gather(1, index) - top - total.log()
    # The label's entry is written last, on its own: subtracting 1 from a rounded probability would lose its digits.
    gradient = shares.mul_(predicted / total).to(logits.dtype)
    return -picked * predicted, gradient.scatter_(1, index, (picked.expm1() * predicted).to(logits.dtype))


class _CrossEntropy(torch.autograd.Function):
    """The gradients are taken in the forward pass, while each chunk's logits exist, so no product runs twice."""

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, labels: Tensor, chunk_tokens: int, watch: Watch | None
    ) -> Tensor:
        grad_hidden = torch.empty_like(hidden) if ctx.needs_input_grad[0] else None
        grad_weight = torch.zeros_like(weight, dtype=accumulation_dtype(weight)) if ctx.needs_input_grad[1] else None
        losses = []
        for start in range(0, len(hidden), chunk_tokens):
            chunk = slice(start, start + chunk_tokens)
            loss, grad_logits = _loss_and_gradient(hidden[chunk] @ weight.T, labels[chunk])
            losses.append(loss)
            if grad_hidden is not None:
                torch.mm(grad_logits, weight, out=grad_hidden[chunk])
            if grad_weight is not None:
                weight_grad_fp32(grad_logits, hidden[chunk], grad_weight)
            del grad_logits  # before the next chunk's logits exist
        ctx.save_for_backward(grad_hidden, grad_weight)
        ctx.dtype = hidden.dtype
        each = torch.cat(losses)
        if watch:
            watch(each[:, 0])
        return each.sum()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return *(None if x is None else _scaled(x, grad, ctx.dtype) for x in ctx.saved_tensors), None, None, None


@fused(x=0)
def _scaled(x: Tensor, scale: Tensor, dtype: torch.dtype) -> Tensor:
    return (upcast(x) * scale).to(dtype)
