"""Products of bf16 operands whose sums stay in fp32, which only CUDA has built in."""

from typing import Any

import torch
from torch import Tensor

from gptoss_train.kernels.fusion import accumulation_dtype, upcast


def matmul_fp32(rows: Tensor, matrix: Tensor, bias: Tensor | None = None) -> Tensor:
    if rows.is_cpu or rows.dtype == accumulation_dtype(rows):
        return (
            upcast(rows) @ upcast(matrix) if bias is None else torch.addmm(upcast(bias), upcast(rows), upcast(matrix))
        )
    out = torch.mm(rows, matrix, out_dtype=torch.float32)
    return out if bias is None else out.add_(bias)


def weight_grad_fp32(left: Tensor, right: Tensor, total: Tensor | None = None) -> Tensor:
    """left.T @ right, in fp32 or better. Given `total`, it is added to that, in place."""
    if left.is_cpu or left.dtype == accumulation_dtype(left):
        return upcast(left).T @ upcast(right) if total is None else total.addmm_(upcast(left).T, upcast(right))
    if total is None:
        return torch.mm(left.T, right, out_dtype=torch.float32)
    return torch.addmm(total, left.T, right, out_dtype=total.dtype, out=total)


def linear_fp32(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """A linear layer with an fp32 result, that keeps no fp32 copy of x. x: [tokens, inputs]."""
    return _LinearFp32.apply(x, weight, bias)


class _LinearFp32(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x, weight)
        return matmul_fp32(x, weight.T, bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        narrow = grad.to(x.dtype)
        grad_weight = weight_grad_fp32(narrow, x).to(weight.dtype) if ctx.needs_input_grad[1] else None
        grad_bias = grad.sum(0).to(weight.dtype) if ctx.needs_input_grad[2] else None
        return narrow @ weight, grad_weight, grad_bias
