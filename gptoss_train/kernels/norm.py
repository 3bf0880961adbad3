"""RMSNorm, computed in fp32."""

from typing import Any

import torch
from torch import Tensor

from gptoss_train.kernels.fusion import fused, upcast


def rms_norm_reference(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + eps) * weight


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    """x: [tokens, hidden]."""
    return _RmsNorm.apply(x, weight, eps)


@fused(x=0)
def _forward(x: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    exact = upcast(x)
    scale = torch.rsqrt(torch.linalg.vector_norm(exact, dim=-1, keepdim=True).square() / x.shape[-1] + eps)
    return (exact * scale).mul_(weight).to(x.dtype), scale


@fused(grad=0, x=0, scale=0)
def _backward(grad: Tensor, x: Tensor, weight: Tensor, scale: Tensor) -> tuple[Tensor, Tensor]:
    unit = x * scale
    product = grad * unit
    grad_weight = product.sum(0)
    along = product.mul_(weight).mean(-1, keepdim=True)
    grad_x = unit.mul_(-along).addcmul_(upcast(grad), weight).mul_(scale)
    return grad_x.to(x.dtype), grad_weight.to(weight.dtype)


class _RmsNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        out, scale = _forward(x, weight, eps)
        ctx.save_for_backward(x, weight, scale)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return *_backward(grad, *ctx.saved_tensors), None
