"""Packed and windowed attention on torch's CPU flash kernel, which knows neither."""

import functools
import itertools
import math
from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from gptoss_train.kernels.attention.backend import AttentionInputs, WithSinks
from gptoss_train.kernels.documents import Documents
from gptoss_train.kernels.fusion import accumulation_dtype

# Both want [batch, heads, tokens, dim], and are silently wrong unless the last stride is 1.
_flash = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
_flash_backward = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward

_BLOCK = 32  # queries that share one band of keys
# The kernel's causal mode skips keys only in whole blocks of 512. Below this length, strips of queries waste less.
_LONG, _STRIP = 2048, 64


def _batched(x: Tensor, length: int) -> Tensor:
    return x.unflatten(0, (-1, length)).transpose(1, 2)


def _flat(x: Tensor) -> Tensor:
    return x.transpose(1, 2).flatten(0, 1)


@functools.cache
def _strip_mask(dtype: torch.dtype) -> Tensor:
    """The last strip of the longest document. Every other strip's mask is a lower right corner of it."""
    return torch.full((_STRIP, _LONG), -math.inf, dtype=dtype).triu(_LONG - _STRIP + 1)


def _strips(documents: Documents, *tensors: Tensor) -> Iterator[tuple[list[Tensor], slice, Tensor | None]]:
    """Neighbouring documents of one length as a batch of each tensor, with a strip of its queries and their mask.

    A strip's keys run from 0 to its last query. It has no mask when it is a whole document.
    """
    start = 0
    for length, run in itertools.groupby(documents.lengths):
        stop = start + length * len(list(run))
        batches = [_batched(x[start:stop], length) for x in tensors]
        if 2 * _STRIP < length < _LONG:
            for first in range(0, length, _STRIP):
                last = min(first + _STRIP, length)
                yield batches, slice(first, last), _strip_mask(tensors[0].dtype)[first - last :, -last:]
        else:
            yield batches, slice(0, length), None
        start = stop


def _full_forward(inputs: AttentionInputs) -> tuple[Tensor, Tensor]:
    out, lse = torch.empty_like(inputs.q), inputs.q.new_empty(inputs.q.shape[:2], dtype=accumulation_dtype(inputs.q))
    for (q, k, v, outs, lses), strip, mask in _strips(inputs.documents, inputs.q, inputs.k, inputs.v, out, lse):
        k, v = k[:, :, : strip.stop], v[:, :, : strip.stop]
        outs[:, :, strip], lses[:, :, strip] = _flash(q[:, :, strip], k, v, 0.0, mask is None, attn_mask=mask)
    return out, lse.T


def _full_backward(inputs: AttentionInputs, out: Tensor, lse: Tensor, grad: Tensor) -> tuple[Tensor, ...]:
    dq = torch.empty_like(inputs.q)
    dk, dv = (torch.zeros_like(x, dtype=accumulation_dtype(x)) for x in (inputs.k, inputs.v))
    tensors = grad, inputs.q, out, lse.T.contiguous(), dq, inputs.k, inputs.v, dk, dv
    for batches, strip, mask in _strips(inputs.documents, *tensors):
        grads, q, outs, lses, dqs = (x[:, :, strip] for x in batches[:5])
        k, v, dks, dvs = (x[:, :, : strip.stop] for x in batches[5:])
        parts = _flash_backward(grads, q, k, v, outs, lses, 0.0, mask is None, attn_mask=mask)
        dqs.copy_(parts[0])
        dks += parts[1]
        dvs += parts[2]
    return dq, dk.to(dq.dtype), dv.to(dq.dtype)


class _Bands:
    """Each block of queries beside the band of keys that it can reach, as one batch: linear in time and memory."""

    def __init__(self, documents: Documents, window: int, dtype: torch.dtype) -> None:
        self.tokens, self.tail = documents.tokens, -documents.tokens % _BLOCK
        self.reach = math.ceil((window - 1) / _BLOCK) * _BLOCK
        distance = torch.arange(_BLOCK)[:, None] + self.reach - torch.arange(self.reach + _BLOCK)
        furthest = self._padded(documents.positions).clamp(max=window - 1).view(-1, 1, _BLOCK, 1)
        self.mask = torch.where((distance >= 0) & (distance <= furthest), 0.0, -math.inf).to(dtype)

    def _padded(self, x: Tensor, before: int = 0) -> Tensor:
        return F.pad(x, (0, 0) * (x.ndim - 1) + (before, self.tail)) if before or self.tail else x

    def queries(self, x: Tensor) -> Tensor:
        return _batched(self._padded(x), _BLOCK)

    def keys(self, x: Tensor) -> Tensor:
        return self._padded(x, self.reach).unfold(0, self.reach + _BLOCK, _BLOCK).transpose(2, 3)

    def unbatch_queries(self, x: Tensor) -> Tensor:
        return _flat(x)[: self.tokens]

    def sum_keys(self, x: Tensor) -> Tensor:
        """The transpose of `keys`: every key lies in several bands."""
        parts = x.transpose(1, 2).unflatten(1, (-1, _BLOCK))
        total = parts[:, -1].to(accumulation_dtype(x), copy=True)
        for back in range(1, parts.shape[1]):
            total[:-back] += parts[back:, -1 - back]
        return total.flatten(0, 1)[: self.tokens].to(x.dtype)


_latest_bands = functools.lru_cache(maxsize=1)(_Bands)  # every windowed layer of a pass has the same mask


def _bands(inputs: AttentionInputs) -> _Bands | None:
    documents, window = inputs.documents, inputs.window
    return _latest_bands(documents, window, inputs.q.dtype) if window and window < documents.longest else None


def _forward(inputs: AttentionInputs) -> tuple[Tensor, Tensor]:
    if not (bands := _bands(inputs)):
        return _full_forward(inputs)
    q, k, v = bands.queries(inputs.q), bands.keys(inputs.k), bands.keys(inputs.v)
    out, lse = _flash(q, k, v, attn_mask=bands.mask)
    return bands.unbatch_queries(out), bands.unbatch_queries(lse).T


def _backward(inputs: AttentionInputs, out: Tensor, lse: Tensor, grad: Tensor) -> tuple[Tensor, ...]:
    if not (bands := _bands(inputs)):
        return _full_backward(inputs, out, lse, grad)
    grad, q, out, lse = (bands.queries(x) for x in (grad, inputs.q, out, lse.T.contiguous()))
    k, v = bands.keys(inputs.k), bands.keys(inputs.v)
    dq, dk, dv = _flash_backward(grad, q, k, v, out, lse, 0.0, False, attn_mask=bands.mask)
    return bands.unbatch_queries(dq), bands.sum_keys(dk), bands.sum_keys(dv)


TORCH_CPU = WithSinks(_forward, _backward)
