"""The one differentiable attention operation, over any back end."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from gptoss_train.kernels.attention.bounds import Watcher
from gptoss_train.kernels.attention.cpu import TORCH_CPU
from gptoss_train.kernels.attention.cuda import FLASH2, FLASH4, TORCH_CUDA
from gptoss_train.kernels.attention.kernel import AttentionKernel, Inputs
from gptoss_train.kernels.attention.twin import attention_twin, lse_twin
from gptoss_train.kernels.documents import Documents


@dataclass
class SavedAttention:
    """Carries the kernel's result from the forward pass to its recomputation, so that the kernel runs once."""

    result: tuple[Tensor, Tensor] | None = None


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    sinks: Tensor,
    documents: Documents,
    window: int | None,
    backend: str,
    saved: SavedAttention | None = None,
    watch: Watcher | None = None,
) -> Tensor:
    if backend == "reference":
        if watch:
            with torch.no_grad():
                watch(lse_twin(q, k, sinks, documents, window), sinks)
        return attention_twin(q, k, v, sinks, documents, window)
    kernel = kernel_of(backend, q.device)
    q, k, v = q.contiguous(), k.contiguous(), v.contiguous()
    return _Attention.apply(q, k, v, sinks, documents, window, kernel, saved, watch)


def attention_and_lse(
    q: Tensor, k: Tensor, v: Tensor, sinks: Tensor, documents: Documents, window: int | None, backend: str
) -> tuple[Tensor, Tensor]:
    """Without gradients. The log-sum-exp, [heads, tokens], counts the sink, and lets a caller add further keys."""
    if backend == "reference":
        return attention_twin(q, k, v, sinks, documents, window), lse_twin(q, k, sinks, documents, window)
    inputs = Inputs(q.contiguous(), k.contiguous(), v.contiguous(), sinks, documents, window)
    return kernel_of(backend, q.device).forward(inputs)


def kernel_of(backend: str, device: torch.device) -> AttentionKernel:
    built_in = TORCH_CPU if device.type == "cpu" else TORCH_CUDA
    kernels: dict[str, AttentionKernel] = {"flash4": FLASH4, "flash2": FLASH2, "torch": built_in}
    return kernels[backend]


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        sinks: Tensor,
        documents: Documents,
        window: int | None,
        kernel: AttentionKernel,
        saved: SavedAttention | None,
        watch: Watcher | None,
    ) -> Tensor:
        if saved and saved.result:
            (out, lse), saved.result = saved.result, None
        else:
            out, lse = kernel.forward(Inputs(q, k, v, sinks, documents, window))
            out = out.contiguous()
            if watch:
                watch(lse, sinks)
            if saved:
                saved.result = out.detach(), lse
        ctx.save_for_backward(q, k, v, sinks, out, lse)
        ctx.documents, ctx.window, ctx.kernel = documents, window, kernel
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, sinks, out, lse = ctx.saved_tensors
        inputs = Inputs(q, k, v, sinks, ctx.documents, ctx.window)
        return *ctx.kernel.backward(inputs, out, lse, grad.contiguous()), None, None, None, None, None
