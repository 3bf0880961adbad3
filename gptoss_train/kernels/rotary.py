"""Splitting the joint projection into q, k and v, with RoPE applied to q and k."""

from typing import Any

import torch
from torch import Tensor

from gptoss_train.kernels.fusion import fused


def rotate_reference(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    first, second = x.chunk(2, dim=-1)
    cos, sin = cos[:, None], sin[:, None]
    return torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1)


def split_and_rotate(qkv: Tensor, cos: Tensor, sin: Tensor, kv_heads: int) -> tuple[Tensor, Tensor, Tensor]:
    """qkv: [tokens, heads + 2 * kv_heads, dim]. cos, sin: [tokens, dim / 2], in fp32 or better."""
    return _SplitAndRotate.apply(qkv, cos, sin, kv_heads)


def _rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    cos, sin = torch.cat([cos, cos], -1)[:, None], torch.cat([-sin, sin], -1)[:, None]
    return (x.unflatten(-1, (2, -1)).flip(-2).flatten(-2) * sin).addcmul_(x, cos).to(x.dtype)


@fused(qkv=0, cos=0, sin=0)
def _forward(qkv: Tensor, cos: Tensor, sin: Tensor, kv_heads: int) -> tuple[Tensor, Tensor, Tensor]:
    q, k, v = qkv.split([qkv.shape[1] - 2 * kv_heads, kv_heads, kv_heads], dim=1)
    # A view of v would keep the whole projection alive until the backward pass.
    return _rotate(q, cos, sin), _rotate(k, cos, sin), v.clone(memory_format=torch.contiguous_format)


@fused(grad_q=0, grad_k=0, grad_v=0, cos=0, sin=0)
def _backward(grad_q: Tensor, grad_k: Tensor, grad_v: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    return torch.cat([_rotate(grad_q, cos, -sin), _rotate(grad_k, cos, -sin), grad_v], dim=1)


class _SplitAndRotate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, qkv: Tensor, cos: Tensor, sin: Tensor, kv_heads: int) -> tuple[Tensor, Tensor, Tensor]:
        ctx.save_for_backward(cos, sin)
        return _forward(qkv, cos, sin, kv_heads)

    @staticmethod
    def backward(ctx: Any, grad_q: Tensor, grad_k: Tensor, grad_v: Tensor) -> tuple[Tensor | None, ...]:
        return _backward(grad_q, grad_k, grad_v, *ctx.saved_tensors), None, None, None
