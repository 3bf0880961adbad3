"""The one differentiable attention operation, over any back end, and its reference implementation.

The package's docstring gives the shapes, and says what sinks are.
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
    q: Tensor,
    k: Tensor,
    v: Tensor,
    sinks: Tensor,
    documents: Documents,
    window: int | None,
) -> Tensor:
    """Compute attention from its definition, with a tokens x tokens matrix for each document."""
    by_document = zip(
        _split(q, documents),
        _split(k, documents),
        _split(v, documents),
        strict=True,
    )
    outputs = []
    for queries, keys, values in by_document:
        outputs.append(_attend_document(queries, keys, values, upcast(sinks), window))
    return torch.cat(outputs).to(q.dtype)


def lse_reference(
    q: Tensor,
    k: Tensor,
    sinks: Tensor,
    documents: Documents,
    window: int | None,
) -> Tensor:
    """Compute each query's log-sum-exp, with the sink counted, from its definition."""
    results = []
    for queries, keys in zip(_split(q, documents), _split(k, documents), strict=True):
        results.append(_document_logits(queries, keys, upcast(sinks), window).logsumexp(-1))
    return torch.cat(results, dim=1)


def _split(x: Tensor, documents: Documents) -> tuple[Tensor, ...]:
    """Return each document's part of `x`, in fp32 or better."""
    return upcast(x).split(list(documents.lengths))


def _attend_document(q: Tensor, k: Tensor, v: Tensor, sinks: Tensor, window: int | None) -> Tensor:
    """Return one document's output. Neighbouring query heads share a key-value head."""
    v = v.repeat_interleave(q.shape[1] // v.shape[1], dim=1)
    probabilities = _document_logits(q, k, sinks, window).softmax(-1)
    # The last column is the sink's, which has no value.
    return torch.einsum("hqk,khd->qhd", probabilities[..., :-1], v)


def _document_logits(q: Tensor, k: Tensor, sinks: Tensor, window: int | None) -> Tensor:
    """Return one document's masked logits: [heads, queries, keys + 1], with the sink in the last column."""
    tokens, heads, dim = q.shape
    k = k.repeat_interleave(heads // k.shape[1], dim=1)
    position = torch.arange(tokens, device=q.device)
    distance = position[:, None] - position
    visible = (distance >= 0) & (distance < (window or tokens))
    scores = torch.einsum("qhd,khd->hqk", q, k) / math.sqrt(dim)
    scores = scores.masked_fill(~visible, -math.inf)
    sink_column = sinks[:, None, None].expand(heads, tokens, 1)
    return torch.cat([scores, sink_column], dim=-1)


@dataclass
class SavedAttention:
    """Carries the kernel's output and log-sum-exp from the forward pass to its recomputation.

    Under activation checkpointing the quadratic part of a layer then runs only once.
    """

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
    """Attend causally within each document. Returns [tokens, heads, dim].

    Args:
        q: [tokens, heads, dim], with RoPE applied.
        k: [tokens, kv_heads, dim], with RoPE applied.
        v: [tokens, kv_heads, dim].
        sinks: [heads], each head's logit that joins the softmax denominator.
        documents: The boundaries that no query sees across.
        window: The number of keys that a query sees, its own included. None on a layer with full attention.
        backend: "flash4", "flash2", "torch" or "reference".
        saved: For activation checkpointing. The forward pass leaves its result there, and the recomputation takes that
            in place of running the kernel.
        watch: A callback that gets the log-sum-exp and the sinks whenever the kernel runs.
    """
    if backend == "reference":
        if watch:
            with torch.no_grad():
                watch(lse_reference(q, k, sinks, documents, window), sinks)
        return attention_reference(q, k, v, sinks, documents, window)

    kernel = get_kernel(backend, q.device)
    q = q.contiguous()
    k = k.contiguous()
    v = v.contiguous()
    return _AttentionFunction.apply(q, k, v, sinks, documents, window, kernel, saved, watch)


def attention_and_lse(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    sinks: Tensor,
    documents: Documents,
    window: int | None,
    backend: str,
) -> tuple[Tensor, Tensor]:
    """Return the output and the log-sum-exp, without gradients.

    The log-sum-exp counts the sink, and lets the caller merge in the attention over further keys.
    """
    if backend == "reference":
        out = attention_reference(q, k, v, sinks, documents, window)
        return out, lse_reference(q, k, sinks, documents, window)
    inputs = AttentionInputs(
        q=q.contiguous(),
        k=k.contiguous(),
        v=v.contiguous(),
        sinks=sinks,
        documents=documents,
        window=window,
    )
    return get_kernel(backend, q.device).forward(inputs)


def get_kernel(backend: str, device: torch.device) -> AttentionKernel:
    """Return the kernel that a back end's name stands for on this device. "reference" has none."""
    kernels: dict[str, AttentionKernel] = {
        "flash4": FLASH4,
        "flash2": FLASH2,
        "torch": TORCH_CPU if device.type == "cpu" else TORCH_CUDA,
    }
    return kernels[backend]


class _AttentionFunction(torch.autograd.Function):
    """Runs a back end's two passes under autograd, and saves only the inputs, the output and the log-sum-exp."""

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
            # This is the recomputation. From here on autograd holds the tensors, and frees them when it is done.
            out, lse = saved.result
            saved.result = None
        else:
            inputs = AttentionInputs(q, k, v, sinks, documents, window)
            out, lse = kernel.forward(inputs)
            out = out.contiguous()
            if watch:
                watch(lse, sinks)
            if saved:
                saved.result = (out.detach(), lse)

        ctx.save_for_backward(q, k, v, sinks, out, lse)
        ctx.documents = documents
        ctx.window = window
        ctx.kernel = kernel
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, sinks, out, lse = ctx.saved_tensors
        inputs = AttentionInputs(q, k, v, sinks, ctx.documents, ctx.window)
        dq, dk, dv, dsinks = ctx.kernel.backward(inputs, out, lse, grad.contiguous())
        return dq, dk, dv, dsinks, None, None, None, None, None
