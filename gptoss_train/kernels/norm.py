"""RMSNorm, computed in fp32.

It has a backward pass of its own, so that it saves only its input and one scale for each token. Autograd would save
fp32 copies of the activations.
"""

from typing import Any

import torch
from torch import Tensor

from gptoss_train.kernels.fusion import fused, upcast


def rms_norm_reference(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    """Compute RMSNorm from its definition, in the dtype of `x`."""
    mean_square = x.square().mean(-1, keepdim=True)
    return x * torch.rsqrt(mean_square + eps) * weight


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    """Divide each token by its root mean square, and multiply by `weight`. x: [tokens, hidden]."""
    return _RmsNorm.apply(x, weight, eps)


class _RmsNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        out, scale = _forward(x, weight, eps)
        ctx.save_for_backward(x, weight, scale)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, scale = ctx.saved_tensors
        grad_x, grad_weight = _backward(grad, x, weight, scale)
        return grad_x, grad_weight, None


@fused(x=0)
def _forward(x: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    """Return the output, and each token's 1 / RMS, [tokens, 1]."""
    exact = upcast(x)
    mean_square = torch.linalg.vector_norm(exact, dim=-1, keepdim=True).square() / x.shape[-1]
    scale = torch.rsqrt(mean_square + eps)
    return (exact * scale).mul_(weight).to(x.dtype), scale


@fused(grad=0, x=0, scale=0)
def _backward(grad: Tensor, x: Tensor, weight: Tensor, scale: Tensor) -> tuple[Tensor, Tensor]:
    """Return the gradients of `x` and `weight`."""
    normalized = x * scale
    product = grad * normalized
    grad_weight = product.sum(0)
    # The output does not depend on a token's length, so the gradient loses its component along the token.
    along_x = product.mul_(weight).mean(-1, keepdim=True)
    grad_x = normalized.mul_(-along_x).addcmul_(upcast(grad), weight).mul_(scale)
    return grad_x.to(x.dtype), grad_weight.to(weight.dtype)
