"""RMSNorm and RoPE: the two operations of a block that are bound by memory, and not by matmuls.

Each computes in fp32 and has a backward pass of its own. Under autograd they would save fp32 copies of the activations,
and make several more passes over them.

RoPE pairs dimension i of a head with dimension i + head_dim / 2, and not with its neighbour.
"""

from typing import Any

import torch
from torch import Tensor

from gptoss_train.kernels.fusion import accumulation_dtype, fused, upcast


def rms_norm_reference(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    """Compute RMSNorm from its definition, in the dtype of `x`."""
    mean_square = x.square().mean(-1, keepdim=True)
    return x * torch.rsqrt(mean_square + eps) * weight


def rms_norm(x: Tensor, weight: Tensor, eps: float, tile_tokens: int | None = None) -> Tensor:
    """Divide each token by its root mean square, and multiply by `weight`. x: [tokens, hidden].

    With `tile_tokens`, both passes take that many tokens at a time, which bounds their fp32 intermediates.
    """
    if tile_tokens and tile_tokens < len(x):
        return _TiledRmsNormFunction.apply(x, weight, eps, tile_tokens)
    return _RmsNormFunction.apply(x, weight, eps)


class _RmsNormFunction(torch.autograd.Function):
    """Saves only the input and one scale for each token."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        out, scale = _rms_norm_forward(x, weight, eps)
        ctx.save_for_backward(x, weight, scale)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, scale = ctx.saved_tensors
        grad_x, grad_weight = _rms_norm_backward(grad, x, weight, scale)
        return grad_x, grad_weight.to(weight.dtype), None


class _TiledRmsNormFunction(torch.autograd.Function):
    """Does the work of `_RmsNormFunction` a tile of tokens at a time."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, eps: float, tile_tokens: int) -> Tensor:
        ctx.tiles = [slice(start, start + tile_tokens) for start in range(0, len(x), tile_tokens)]
        out = torch.empty_like(x)
        scale = x.new_empty(len(x), 1, dtype=accumulation_dtype(x))
        for tile in ctx.tiles:
            out[tile], scale[tile] = _rms_norm_forward(x[tile], weight, eps)
        ctx.save_for_backward(x, weight, scale)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, scale = ctx.saved_tensors
        grad_x = torch.empty_like(x)
        grad_weight = torch.zeros_like(weight, dtype=scale.dtype)
        for tile in ctx.tiles:
            grad_x[tile], tile_grad_weight = _rms_norm_backward(grad[tile], x[tile], weight, scale[tile])
            grad_weight += tile_grad_weight
        return grad_x, grad_weight.to(weight.dtype), None, None


@fused(x=0)
def _rms_norm_forward(x: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    """Return the output, and each token's 1 / RMS, [tokens, 1]."""
    exact = upcast(x)
    # vector_norm makes no tensor of squares.
    sum_of_squares = torch.linalg.vector_norm(exact, dim=-1, keepdim=True).square()
    mean_square = sum_of_squares / x.shape[-1]
    scale = torch.rsqrt(mean_square + eps)
    return (exact * scale).mul_(weight).to(x.dtype), scale


@fused(grad=0, x=0, scale=0)
def _rms_norm_backward(
    grad: Tensor,
    x: Tensor,
    weight: Tensor,
    scale: Tensor,
) -> tuple[Tensor, Tensor]:
    """Return the gradients of `x` and, in fp32 or better, of `weight`."""
    normalized = x * scale
    product = grad * normalized
    grad_weight = product.sum(0)
    # The output does not depend on the norm of x, so the gradient loses its component along x.
    along_x = product.mul_(weight).mean(-1, keepdim=True)
    # grad_x = (grad * weight - normalized * along_x) * scale, in the memory of `normalized`.
    grad_x = normalized.mul_(-along_x)
    grad_x.addcmul_(upcast(grad), weight)
    grad_x.mul_(scale)
    return grad_x.to(x.dtype), grad_weight


def rotate_reference(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Apply RoPE from its definition. x: [tokens, heads, dim]."""
    first, second = x.chunk(2, dim=-1)
    cos = cos[:, None]
    sin = sin[:, None]
    rotated_first = first * cos - second * sin
    rotated_second = second * cos + first * sin
    return torch.cat([rotated_first, rotated_second], dim=-1)


def split_and_rotate(
    qkv: Tensor,
    cos: Tensor,
    sin: Tensor,
    kv_heads: int,
) -> tuple[Tensor, Tensor, Tensor]:
    """Split the joint projection into q, k and v, and apply RoPE to q and k.

    Args:
        qkv: [tokens, heads + 2 * kv_heads, dim].
        cos, sin: [tokens, dim / 2], in fp32 or better.
        kv_heads: The number of key-value heads.
    """
    return _SplitAndRotate.apply(qkv, cos, sin, kv_heads)


class _SplitAndRotate(torch.autograd.Function):
    """Saves only the angles, and writes the projection's gradient in one piece."""

    @staticmethod
    def forward(
        ctx: Any,
        qkv: Tensor,
        cos: Tensor,
        sin: Tensor,
        kv_heads: int,
    ) -> tuple[Tensor, Tensor, Tensor]:
        ctx.save_for_backward(cos, sin)
        return _rotary_forward(qkv, cos, sin, kv_heads)

    @staticmethod
    def backward(ctx: Any, grad_q: Tensor, grad_k: Tensor, grad_v: Tensor) -> tuple[Tensor | None, ...]:
        cos, sin = ctx.saved_tensors
        return _rotary_backward(grad_q, grad_k, grad_v, cos, sin), None, None, None


@fused(qkv=0, cos=0, sin=0)
def _rotary_forward(
    qkv: Tensor,
    cos: Tensor,
    sin: Tensor,
    kv_heads: int,
) -> tuple[Tensor, Tensor, Tensor]:
    """Return q, k and v, each contiguous."""
    heads = qkv.shape[1] - 2 * kv_heads
    q, k, v = qkv.split([heads, kv_heads, kv_heads], dim=1)
    q = _rotate(q, cos, sin)
    k = _rotate(k, cos, sin)
    # A view of v would keep the whole projection alive until the backward pass.
    v = v.clone(memory_format=torch.contiguous_format)
    return q, k, v


@fused(grad_q=0, grad_k=0, grad_v=0, cos=0, sin=0)
def _rotary_backward(
    grad_q: Tensor,
    grad_k: Tensor,
    grad_v: Tensor,
    cos: Tensor,
    sin: Tensor,
) -> Tensor:
    """Return the gradient of qkv. The transpose of a rotation is the rotation by the opposite angle."""
    grad_q = _rotate(grad_q, cos, -sin)
    grad_k = _rotate(grad_k, cos, -sin)
    return torch.cat([grad_q, grad_k, grad_v], dim=1)


def _rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Apply RoPE in two passes over a whole head: (x with its halves swapped) * (-sin, sin) + x * (cos, cos)."""
    cos = torch.cat([cos, cos], -1)[:, None]
    sin = torch.cat([-sin, sin], -1)[:, None]
    halves = x.unflatten(-1, (2, -1))
    out = halves.flip(-2).flatten(-2) * sin
    return out.addcmul_(x, cos).to(x.dtype)
