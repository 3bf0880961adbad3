"""Packed and windowed attention on torch's CPU flash kernel, which supports neither packing nor a window.

The kernel takes a dense batch, so the flat tokens are viewed as one, in either of two ways:

- A layer with full attention makes a batch of neighbouring documents of one length. A document of medium length is
  further cut into *strips* of queries, each of which is given only the keys up to its own last query.
- A windowed layer makes a batch of small blocks of queries, each beside the *band* of keys that it can reach. A mask
  hides the keys that are outside a query's window or document.
"""

import functools
import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from gptoss_train.kernels.attention.backend import AttentionInputs, WithSinks
from gptoss_train.kernels.documents import Documents
from gptoss_train.kernels.fusion import accumulation_dtype

# Both want [batch, heads, tokens, dim], and are silently wrong unless the last stride is 1.
_flash = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
_flash_backward = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward
_NO_DROPOUT = 0.0

# The number of queries that share one band of keys.
_BLOCK_QUERIES = 32
# The kernel's causal mode skips keys only in whole blocks of 512. Below `_LONG_DOCUMENT`, strips waste less.
_STRIP_QUERIES = 64
_LONG_DOCUMENT = 2048


def _to_batch(x: Tensor, length: int) -> Tensor:
    """View [batch * length, heads, ...] as [batch, heads, length, ...]."""
    return x.unflatten(0, (-1, length)).transpose(1, 2)


@dataclass(frozen=True)
class _Strip:
    """The queries of one kernel call, in each document of a batch. Their keys run from 0 to the last of them."""

    queries: slice
    # None for a whole document, which the kernel's causal mode handles.
    mask: Tensor | None

    def of_queries(self, batch: Tensor) -> Tensor:
        """Return the strip's queries of a [batch, heads, tokens, ...] tensor, as a view."""
        return batch[:, :, self.queries]

    def of_keys(self, batch: Tensor) -> Tensor:
        """Return the keys that the strip can see of a [batch, heads, tokens, ...] tensor, as a view."""
        return batch[:, :, : self.queries.stop]


@functools.cache
def _largest_strip_mask(dtype: torch.dtype) -> Tensor:
    """Return the causal mask of the longest document's last strip. Any other strip's is a lower right corner of it."""
    all_masked = torch.full((_STRIP_QUERIES, _LONG_DOCUMENT), -math.inf, dtype=dtype)
    return all_masked.triu(_LONG_DOCUMENT - _STRIP_QUERIES + 1)


def _cut_into_strips(length: int, dtype: torch.dtype) -> Iterator[_Strip]:
    """Yield the strips of a document of this length. A short or a long document is a single strip, with no mask."""
    if not 2 * _STRIP_QUERIES < length < _LONG_DOCUMENT:
        yield _Strip(slice(0, length), None)
        return
    for start in range(0, length, _STRIP_QUERIES):
        stop = min(start + _STRIP_QUERIES, length)
        mask = _largest_strip_mask(dtype)[start - stop :, -stop:]
        yield _Strip(slice(start, stop), mask)


def _batch_documents(documents: Documents, *tensors: Tensor) -> Iterator[tuple[int, list[Tensor]]]:
    """Yield each run of neighbouring documents of one length: that length, and the run as a batch of each tensor."""
    start = 0
    for length, run in itertools.groupby(documents.lengths):
        stop = start + length * len(list(run))
        yield length, [_to_batch(x[start:stop], length) for x in tensors]
        start = stop


def _full_forward(inputs: AttentionInputs) -> tuple[Tensor, Tensor]:
    """Run the forward pass of a layer whose queries see their whole document."""
    flat_out = torch.empty_like(inputs.q)
    tokens, heads, _ = inputs.q.shape
    flat_lse = inputs.q.new_empty(tokens, heads, dtype=accumulation_dtype(inputs.q))
    batches = _batch_documents(
        inputs.documents,
        inputs.q,
        inputs.k,
        inputs.v,
        flat_out,
        flat_lse,
    )
    for length, (q, k, v, out, lse) in batches:
        for strip in _cut_into_strips(length, q.dtype):
            out[:, :, strip.queries], lse[:, :, strip.queries] = _flash(
                strip.of_queries(q),
                strip.of_keys(k),
                strip.of_keys(v),
                _NO_DROPOUT,
                is_causal=strip.mask is None,
                attn_mask=strip.mask,
            )
    return flat_out, flat_lse.T


def _full_backward(
    inputs: AttentionInputs,
    flat_out: Tensor,
    flat_lse: Tensor,
    flat_grad: Tensor,
) -> tuple[Tensor, ...]:
    """Run the backward pass of a layer whose queries see their whole document."""
    flat_dq = torch.empty_like(inputs.q)
    # A key gets a gradient from every later strip, so these are sums.
    flat_dk = torch.zeros_like(inputs.k, dtype=accumulation_dtype(inputs.k))
    flat_dv = torch.zeros_like(inputs.v, dtype=accumulation_dtype(inputs.v))
    batches = _batch_documents(
        inputs.documents,
        flat_grad,
        inputs.q,
        inputs.k,
        inputs.v,
        flat_out,
        flat_lse.T.contiguous(),
        flat_dq,
        flat_dk,
        flat_dv,
    )
    for length, (grad, q, k, v, out, lse, dq, dk, dv) in batches:
        for strip in _cut_into_strips(length, grad.dtype):
            strip_dq, strip_dk, strip_dv = _flash_backward(
                strip.of_queries(grad),
                strip.of_queries(q),
                strip.of_keys(k),
                strip.of_keys(v),
                strip.of_queries(out),
                strip.of_queries(lse),
                _NO_DROPOUT,
                is_causal=strip.mask is None,
                attn_mask=strip.mask,
            )
            strip.of_queries(dq).copy_(strip_dq)
            strip.of_keys(dk).add_(strip_dk)
            strip.of_keys(dv).add_(strip_dv)
    return flat_dq, flat_dk.to(flat_dq.dtype), flat_dv.to(flat_dq.dtype)


class _Bands:
    """Makes a batch of the blocks of queries and their bands of keys, so that a sliding window takes linear time."""

    def __init__(self, documents: Documents, window: int, dtype: torch.dtype) -> None:
        self._tokens = documents.tokens
        self._end_padding = -documents.tokens % _BLOCK_QUERIES
        # A band is a block's own keys, and this many before them.
        self._lookback = math.ceil((window - 1) / _BLOCK_QUERIES) * _BLOCK_QUERIES
        self._band_keys = self._lookback + _BLOCK_QUERIES

        # How far each key of a band lies before each query of its block: [queries, keys].
        query_indices = torch.arange(_BLOCK_QUERIES) + self._lookback
        distance = query_indices[:, None] - torch.arange(self._band_keys)
        # A query sees back to the edge of its window, or to the start of its document.
        furthest = self._pad(documents.positions).clamp(max=window - 1)
        furthest = furthest.view(-1, 1, _BLOCK_QUERIES, 1)
        visible = (distance >= 0) & (distance <= furthest)
        self.mask = torch.where(visible, 0.0, -math.inf).to(dtype)

    def batch_queries(self, x: Tensor) -> Tensor:
        """Turn [tokens, heads, ...] into [blocks, heads, queries of a block, ...]."""
        return _to_batch(self._pad(x), _BLOCK_QUERIES)

    def batch_keys(self, x: Tensor) -> Tensor:
        """Turn [tokens, kv_heads, dim] into [blocks, kv_heads, keys of a band, dim]. The bands overlap in memory."""
        padded = self._pad(x, before=self._lookback)
        return padded.unfold(0, self._band_keys, _BLOCK_QUERIES).transpose(2, 3)

    def unbatch_queries(self, x: Tensor) -> Tensor:
        """Undo `batch_queries`."""
        return x.transpose(1, 2).flatten(0, 1)[: self._tokens]

    def sum_keys(self, x: Tensor) -> Tensor:
        """Add up each key's gradients from all the bands that it lies in. This is the transpose of `batch_keys`."""
        # [blocks, blocks of a band, keys of a block, kv_heads, dim]. A band's last block is the queries' own.
        parts = x.transpose(1, 2).unflatten(1, (-1, _BLOCK_QUERIES))
        total = parts[:, -1].to(accumulation_dtype(x), copy=True)
        for blocks_back in range(1, parts.shape[1]):
            total[:-blocks_back] += parts[blocks_back:, -1 - blocks_back]
        return total.flatten(0, 1)[: self._tokens].to(x.dtype)

    def _pad(self, x: Tensor, before: int = 0) -> Tensor:
        """Add `before` tokens of zeros at the start, and fill the last block."""
        if not before and not self._end_padding:
            return x
        other_axes = (0, 0) * (x.ndim - 1)
        return F.pad(x, (*other_axes, before, self._end_padding))


# Every windowed layer of a pass has the same mask.
_cached_bands = functools.lru_cache(maxsize=1)(_Bands)


def _get_bands(inputs: AttentionInputs) -> _Bands | None:
    """Return the bands of a windowed layer. None if the window hides no key, which makes it a full layer."""
    if not inputs.window or inputs.window >= inputs.documents.longest:
        return None
    return _cached_bands(inputs.documents, inputs.window, inputs.q.dtype)


def _forward(inputs: AttentionInputs) -> tuple[Tensor, Tensor]:
    """Return the output and the log-sum-exp, without sinks, by bands or by strips."""
    bands = _get_bands(inputs)
    if bands is None:
        return _full_forward(inputs)
    q = bands.batch_queries(inputs.q)
    k = bands.batch_keys(inputs.k)
    v = bands.batch_keys(inputs.v)
    out, lse = _flash(q, k, v, attn_mask=bands.mask)
    return bands.unbatch_queries(out), bands.unbatch_queries(lse).T


def _backward(
    inputs: AttentionInputs,
    out: Tensor,
    lse: Tensor,
    grad: Tensor,
) -> tuple[Tensor, ...]:
    """Return dq, dk and dv, by bands or by strips."""
    bands = _get_bands(inputs)
    if bands is None:
        return _full_backward(inputs, out, lse, grad)
    dq, dk, dv = _flash_backward(
        bands.batch_queries(grad),
        bands.batch_queries(inputs.q),
        bands.batch_keys(inputs.k),
        bands.batch_keys(inputs.v),
        bands.batch_queries(out),
        bands.batch_queries(lse.T.contiguous()),
        _NO_DROPOUT,
        is_causal=False,
        attn_mask=bands.mask,
    )
    return bands.unbatch_queries(dq), bands.sum_keys(dk), bands.sum_keys(dv)


TORCH_CPU = WithSinks(_forward, _backward)
