"""Matmuls of bf16 operands whose results stay in fp32.

CUDA has these built in. On a CPU the operands are upcast first, which gives the same sums.
"""

from typing import Any

import torch
from torch import Tensor

from gptoss_train.kernels.fusion import accumulation_dtype, upcast


def matmul_fp32(rows: Tensor, matrix: Tensor, bias: Tensor | None = None) -> Tensor:
    """Return rows @ matrix + bias, in fp32 or better."""
    if _has_mixed_precision_matmul(rows):
        out = torch.mm(rows, matrix, out_dtype=torch.float32)
        return out if bias is None else out.add_(bias)
    if bias is None:
        return upcast(rows) @ upcast(matrix)
    return torch.addmm(upcast(bias), upcast(rows), upcast(matrix))


def weight_grad_fp32(left: Tensor, right: Tensor, total: Tensor | None = None) -> Tensor:
    """Return left.T @ right, in fp32 or better. That is a weight's gradient, since it sums over the tokens.

    Given `total`, the result is added to that tensor, in place.
    """
    if _has_mixed_precision_matmul(left):
        if total is None:
            return torch.mm(left.T, right, out_dtype=torch.float32)
        return torch.addmm(total, left.T, right, out_dtype=total.dtype, out=total)
    if total is None:
        return upcast(left).T @ upcast(right)
    return total.addmm_(upcast(left).T, upcast(right))


def _has_mixed_precision_matmul(x: Tensor) -> bool:
    """Return whether `x` is narrower than fp32, and on a device whose matmul takes `out_dtype`."""
    return not x.is_cpu and x.dtype != accumulation_dtype(x)


def linear_fp32(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Apply a linear layer with an fp32 result, without saving an fp32 copy of `x`. x: [tokens, inputs]."""
    return _LinearFp32.apply(x, weight, bias)


class _LinearFp32(torch.autograd.Function):
    """Saves the inputs as they are, and rounds the output's gradient to their dtype for the matmuls."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x, weight)
        return matmul_fp32(x, weight.T, bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        narrow_grad = grad.to(x.dtype)
        grad_weight = None
        if ctx.needs_input_grad[1]:
            grad_weight = weight_grad_fp32(narrow_grad, x).to(weight.dtype)
        grad_bias = None
        if ctx.needs_input_grad[2]:
            grad_bias = grad.sum(0).to(weight.dtype)
        return narrow_grad @ weight, grad_weight, grad_bias
