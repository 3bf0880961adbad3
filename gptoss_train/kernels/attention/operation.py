"""Attention as the definition states it, with a tokens x tokens matrix for each document.

The one differentiable attention operation, over any back end.
"""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from gptoss_train.kernels.attention.backend import AttentionInputs, AttentionKernel, LogitWatcher
from gptoss_train.kernels.attention.cpu import TORCH_CPU
from gptoss_train.kernels.attention.cuda import FLASH2, FLASH4, TORCH_CUDA
from gptoss_train.kernels.documents import Documents
from gptoss_train.kernels.fusion import upcast


def attention_reference(
    q: Tensor, k: Tensor, v: Tensor, sinks: Tensor, documents: Documents, window: int | None
) -> Tensor:
    pieces = zip(*(upcast(x).split(list(documents.lengths)) for x in (q, k, v)), strict=True)
    return torch.cat([_one_document(q, k, v, upcast(sinks), window) for q, k, v in pieces]).to(q.dtype)


def lse_reference(q: Tensor, k: Tensor, sinks: Tensor, documents: Documents, window: int | None) -> Tensor:
    pieces = zip(*(upcast(x).split(list(documents.lengths)) for x in (q, k)), strict=True)
    return torch.cat([_logits(q, k, upcast(sinks), window).logsumexp(-1) for q, k in pieces], dim=1)


def _one_document(q: Tensor, k: Tensor, v: Tensor, sinks: Tensor, window: int | None) -> Tensor:
    v = v.repeat_interleave(q.shape[1] // v.shape[1], dim=1)
    return torch.einsum("hqk,khd->qhd", _logits(q, k, sinks, window).softmax(-1)[..., :-1], v)


def _logits(q: Tensor, k: Tensor, sinks: Tensor, window: int | None) -> Tensor:
    """[heads, queries, keys and then the sink]."""
    tokens, heads, dim = q.shape
    k = k.repeat_interleave(heads // k.shape[1], dim=1)
    place = torch.arange(tokens, device=q.device)
    distance = place[:, None] - place
    visible = (distance >= 0) & (distance < (window or tokens))
    scores = (torch.einsum("qhd,khd->hqk", q, k) / math.sqrt(dim)).masked_fill(~visible, -math.inf)
    return torch.cat([scores, sinks[:, None, None].expand(heads, tokens, 1)], dim=-1)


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
    watch: LogitWatcher | None = None,
) -> Tensor:
    if backend == "reference":
        if watch:
            with torch.no_grad():
                watch(lse_reference(q, k, sinks, documents, window), sinks)
        return attention_reference(q, k, v, sinks, documents, window)
    kernel = get_kernel(backend, q.device)
    q, k, v = q.contiguous(), k.contiguous(), v.contiguous()
    return _Attention.apply(q, k, v, sinks, documents, window, kernel, saved, watch)


def attention_and_lse(
    q: Tensor, k: Tensor, v: Tensor, sinks: Tensor, documents: Documents, window: int | None, backend: str
) -> tuple[Tensor, Tensor]:
    """Without gradients. The log-sum-exp, [heads, tokens], counts the sink, and lets a caller add further keys."""
    if backend == "reference":
        return attention_reference(q, k, v, sinks, documents, window), lse_reference(q, k, sinks, documents, window)
    inputs = AttentionInputs(q.contiguous(), k.contiguous(), v.contiguous(), sinks, documents, window)
    return get_kernel(backend, q.device).forward(inputs)


def get_kernel(backend: str, device: torch.device) -> AttentionKernel:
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
        watch: LogitWatcher | None,
    ) -> Tensor:
        if saved and saved.result:
            (out, lse), saved.result = saved.result, None
        else:
            out, lse = kernel.forward(AttentionInputs(q, k, v, sinks, documents, window))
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
        inputs = AttentionInputs(q, k, v, sinks, ctx.documents, ctx.window)
        return *ctx.kernel.backward(inputs, out, lse, grad.contiguous()), None, None, None, None, None
