"""Splitting the joint projection into q, k and v, with RoPE applied to q and k.

RoPE rotates the first half of a head against its second half. The two steps are one operation, so that its backward
pass writes the projection's gradient in one piece and saves nothing but the angles.

Shapes: cos and sin are [tokens, dim / 2], in fp32 or better.
"""

from typing import Any

import torch
from torch import Tensor

from gptoss_train.kernels.fusion import fused


def rotate_reference(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Apply RoPE from its definition. x: [tokens, heads, dim]."""
    first, second = x.chunk(2, dim=-1)
    cos = cos[:, None]
    sin = sin[:, None]
    return torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1)


def split_and_rotate(qkv: Tensor, cos: Tensor, sin: Tensor, kv_heads: int) -> tuple[Tensor, Tensor, Tensor]:
    """Return the rotated q, the rotated k, and v. qkv: [tokens, heads + 2 * kv_heads, dim]."""
    return _SplitAndRotate.apply(qkv, cos, sin, kv_heads)


class _SplitAndRotate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, qkv: Tensor, cos: Tensor, sin: Tensor, kv_heads: int) -> tuple[Tensor, Tensor, Tensor]:
        ctx.save_for_backward(cos, sin)
        return _forward(qkv, cos, sin, kv_heads)

    @staticmethod
    def backward(ctx: Any, grad_q: Tensor, grad_k: Tensor, grad_v: Tensor) -> tuple[Tensor | None, ...]:
        cos, sin = ctx.saved_tensors
        return _backward(grad_q, grad_k, grad_v, cos, sin), None, None, None


@fused(qkv=0, cos=0, sin=0)
def _forward(qkv: Tensor, cos: Tensor, sin: Tensor, kv_heads: int) -> tuple[Tensor, Tensor, Tensor]:
    heads = qkv.shape[1] - 2 * kv_heads
    q, k, v = qkv.split([heads, kv_heads, kv_heads], dim=1)
    q = _rotate(q, cos, sin)
    k = _rotate(k, cos, sin)
    # A view of v would keep the whole projection alive until the backward pass.
    v = v.clone(memory_format=torch.contiguous_format)
    return q, k, v


@fused(grad_q=0, grad_k=0, grad_v=0, cos=0, sin=0)
def _backward(grad_q: Tensor, grad_k: Tensor, grad_v: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Return the gradient of qkv. The transpose of a rotation is the rotation by the opposite angle."""
    grad_q = _rotate(grad_q, cos, -sin)
    grad_k = _rotate(grad_k, cos, -sin)
    return torch.cat([grad_q, grad_k, grad_v], dim=1)


def _rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Apply RoPE in two passes over a whole head: (x with its halves swapped) * (-sin, sin) + x * (cos, cos)."""
    cos = torch.cat([cos, cos], -1)[:, None]
    sin = torch.cat([-sin, sin], -1)[:, None]
    out = x.unflatten(-1, (2, -1)).flip(-2).flatten(-2) * sin
    return out.addcmul_(x, cos).to(x.dtype)
