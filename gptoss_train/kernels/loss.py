"""The output head and cross-entropy as one operation, a chunk of tokens at a time.

The logits of a long sequence would be by far the largest tensor of a step. Here only one chunk's logits exist at once,
and their gradients are taken before the next chunk's are computed.

Shapes: hidden is [tokens, hidden]; weight is [vocabulary, hidden]; labels are [tokens], negative where nothing is
predicted.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from gptoss_train.kernels.fusion import accumulation_dtype, fused, upcast
from gptoss_train.kernels.matmul import weight_grad_fp32

# A callback that gets each token's loss, [tokens], without a gradient.
LossWatcher = Callable[[Tensor], None]
# Takes a chunk's logits and its range of the tokens. Returns each token's loss, [tokens, 1], and the logits' gradient.
ChunkLoss = Callable[[Tensor, slice], tuple[Tensor, Tensor]]

_CHUNK_MULTIPLE = 256
# The number of logits in one chunk. On a GPU, large matmuls outweigh the update of the fp32 weight gradient that each
# chunk costs. On a CPU, a chunk should stay in the cache.
_GPU_CHUNK_LOGITS = 2**30
_CPU_CHUNK_LOGITS = 2**21
# Scoring takes a chunk's softmax in this many parts, so that its fp32 copies need no more memory than training does.
SOFTMAX_PARTS = 4


def cross_entropy_reference(hidden: Tensor, weight: Tensor, labels: Tensor) -> Tensor:
    """Compute the summed loss from all the logits at once."""
    log_probabilities = (hidden @ weight.T).log_softmax(-1)
    is_predicted = labels >= 0
    return -log_probabilities[is_predicted].gather(1, labels[is_predicted, None]).sum()


def default_chunk_tokens(vocab_size: int, on_gpu: bool) -> int:
    """Return the number of tokens in a chunk, for when `memory.loss_chunk_tokens` is unset."""
    logits = _GPU_CHUNK_LOGITS if on_gpu else _CPU_CHUNK_LOGITS
    multiples = logits // vocab_size // _CHUNK_MULTIPLE
    return max(multiples, 1) * _CHUNK_MULTIPLE


def cross_entropy(
    hidden: Tensor,
    weight: Tensor,
    labels: Tensor,
    chunk_tokens: int,
    watch: LossWatcher | None = None,
) -> Tensor:
    """Return the loss summed over the predicted tokens, in fp32 or better.

    Args:
        hidden: [tokens, hidden], after the final norm.
        weight: [vocabulary, hidden], the head's matrix.
        labels: [tokens], negative where nothing is predicted.
        chunk_tokens: The number of tokens whose logits exist at once.
        watch: A callback that gets each token's loss.
    """
    losses = []

    def differentiate(logits: Tensor, chunk: slice) -> tuple[Tensor, Tensor]:
        loss, gradient = _loss_and_gradient(logits, labels[chunk])
        losses.append(loss[:, 0])
        return loss, gradient

    total = chunked_head_loss(hidden, weight, chunk_tokens, differentiate)
    if watch:
        watch(torch.cat(losses))
    return total


def chunked_head_loss(hidden: Tensor, weight: Tensor, chunk_tokens: int, differentiate: ChunkLoss) -> Tensor:
    """Return the sum of any loss of the logits `hidden @ weight.T`, which `differentiate` takes chunk by chunk."""
    return _ChunkedHeadLoss.apply(hidden, weight, chunk_tokens, differentiate)


@torch.no_grad()
def score_tokens(
    hidden: Tensor,
    weight: Tensor,
    labels: Tensor,
    chunk_tokens: int,
) -> tuple[Tensor, Tensor]:
    """Return each token's loss, and whether its label was the likeliest token.

    Both are [tokens], and 0 where nothing is predicted.
    """
    losses: list[Tensor] = []
    hits = []
    for chunk, targets in zip(hidden.split(chunk_tokens), labels.split(chunk_tokens), strict=True):
        logits = chunk @ weight.T
        hits.append(logits.argmax(-1) == targets)
        losses += map(_token_losses, logits.chunk(SOFTMAX_PARTS), targets.chunk(SOFTMAX_PARTS))
        del logits  # They must be freed before the next chunk's exist.
    return torch.cat(losses), torch.cat(hits)


def _token_losses(logits: Tensor, labels: Tensor) -> Tensor:
    """Return each token's loss, in fp32 or better."""
    index = labels.clamp(min=0)[:, None]
    log_probability = upcast(logits).log_softmax(-1).gather(1, index)[:, 0]
    is_predicted = labels >= 0
    return -log_probability * is_predicted


class _ChunkedHeadLoss(torch.autograd.Function):
    """Takes the gradients in the forward pass, while each chunk's logits exist, so that no matmul runs twice.

    The backward pass only scales them by the gradient of the sum.
    """

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, chunk_tokens: int, differentiate: ChunkLoss) -> Tensor:
        # A gradient that nobody needs is skipped: the head's if that is frozen, and the input's if all before it is.
        grad_hidden = None
        if ctx.needs_input_grad[0]:
            grad_hidden = torch.empty_like(hidden)
        grad_weight = None
        if ctx.needs_input_grad[1]:
            grad_weight = torch.zeros_like(weight, dtype=accumulation_dtype(weight))

        chunk_losses = []
        for start in range(0, len(hidden), chunk_tokens):
            chunk = slice(start, start + chunk_tokens)
            loss, grad_logits = differentiate(hidden[chunk] @ weight.T, chunk)
            chunk_losses.append(loss)
            if grad_hidden is not None:
                torch.mm(grad_logits, weight, out=grad_hidden[chunk])
            if grad_weight is not None:
                weight_grad_fp32(grad_logits, hidden[chunk], grad_weight)
            del grad_logits  # It must be freed before the next chunk's logits exist.

        ctx.save_for_backward(grad_hidden, grad_weight)
        ctx.dtype = hidden.dtype
        return torch.cat(chunk_losses).sum()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        grad_hidden, grad_weight = ctx.saved_tensors
        if grad_hidden is not None:
            grad_hidden = _scale(grad_hidden, grad, ctx.dtype)
        if grad_weight is not None:
            grad_weight = _scale(grad_weight, grad, ctx.dtype)
        return grad_hidden, grad_weight, None, None


@fused(logits=0, labels=0)
def _loss_and_gradient(logits: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    """Return each token's loss, [tokens, 1], and the gradient of their sum with respect to the logits."""
    exact = upcast(logits)
    index = labels.clamp(min=0)[:, None]
    mask = (labels >= 0)[:, None].to(exact.dtype)

    largest = exact.amax(-1, keepdim=True)
    exponentials = (exact - largest).exp_()
    total = exponentials.sum(-1, keepdim=True)
    log_probability = exact.gather(1, index) - largest - total.log()

    # The gradient is the softmax, less 1 at the label. The label's entry is written last, on its own, because
    # subtracting 1 from a rounded probability would lose its digits.
    gradient = exponentials.mul_(mask / total).to(logits.dtype)
    loss = -log_probability * mask
    at_label = (log_probability.expm1() * mask).to(logits.dtype)
    return loss, gradient.scatter_(1, index, at_label)


@fused(x=0)
def _scale(x: Tensor, scale: Tensor, dtype: torch.dtype) -> Tensor:
    """Multiply in fp32, and round once to `dtype`."""
    return (upcast(x) * scale).to(dtype)
