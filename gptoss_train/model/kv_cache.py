"""The keys and values of some growing texts. A windowed layer keeps only its window, in a ring.

A pass brings flat tokens, in pieces. A piece attends to itself in the ordinary kernel, and here to its text's past.
Shapes here: queries are [texts, kv_heads, heads per KV head, tokens, dim]; keys and values are
[texts, kv_heads, tokens, dim].
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from gptoss_train.config.model import ModelConfig
from gptoss_train.kernels.attention.operation import SavedAttention, attention_and_lse
from gptoss_train.kernels.attention.selection import choose_backend
from gptoss_train.kernels.documents import Documents, to_device
from gptoss_train.kernels.fusion import upcast

Part = tuple[Tensor, Tensor]  # the output over some of the keys, and its log-sum-exp
Indices = NDArray[np.int64]


@dataclass(frozen=True)
class _Reads:
    """The tokens of a pass that see cached keys, laid out by text."""

    texts: slice
    keys: int  # the most that any of those texts has
    tokens: Tensor  # [texts, most tokens]: their places in the pass, with some filler
    real: Tensor  # where the flattened `tokens` has no filler
    visible: Tensor | None  # [texts, most tokens or 1, keys]; None: all


@dataclass(frozen=True)
class _Writes:
    tokens: Tensor
    texts: Tensor
    slots: Tensor


class KvCache:
    """An `Attend`. Call `extend` or `branch` before each forward pass. Tokens beyond those announced are padding."""

    def __init__(
        self,
        config: ModelConfig,
        capacity: int,
        device: torch.device,
        dtype: torch.dtype,
        texts: int = 1,
        backend: str | None = None,
    ) -> None:
        def rows(window: int | None) -> Tensor:
            # Zeros, as a shorter text's unused rows get no weight but still enter a product.
            shape = texts, config.num_key_value_heads, min(window or capacity, capacity), config.head_dim
            return torch.zeros(shape, device=device, dtype=dtype)

        self.keys = [rows(window) for window in config.windows]
        self.values = [rows(window) for window in config.windows]
        self.capacity, self.lengths = capacity, np.zeros(texts, np.int64)
        self._device, self._windows = device, set(config.windows)
        self._backend = backend or choose_backend("auto", device, dtype).backend

    @property
    def nbytes(self) -> int:
        return sum(tensor.untyped_storage().nbytes() for tensor in (*self.keys, *self.values))

    def extend(self, counts: Sequence[int]) -> Tensor:
        """Make way for so many tokens at the end of each text, and give their positions."""
        ends = self.lengths + counts
        if ends.max() > self.capacity:
            raise ValueError(f"{ends.max()} tokens do not fit a cache of {self.capacity}")
        texts, positions = self._announce([[count] * bool(count) for count in counts])
        for window in self._windows:
            size = min(window or self.capacity, self.capacity)
            kept = np.flatnonzero(positions >= ends[texts] - size)
            self._writes[window] = _Writes(*map(self._sent, (kept, texts[kept], positions[kept] % size)))
        self.lengths = ends
        return self._sent(positions)

    def branch(self, lengths: Sequence[Sequence[int]]) -> Tensor:
        """For each text, the lengths of some ways to go on. They do not see each other, and they are not kept."""
        return self._sent(self._announce(lengths)[1])

    def keep(self, texts: Sequence[int]) -> None:
        """Drop all other texts."""
        self.lengths, kept = self.lengths[list(texts)], self._sent(np.array(texts))
        for tensors in (self.keys, self.values):
            for layer, tensor in enumerate(tensors):
                tensors[layer] = tensor[kept]

    def __call__(
        self,
        layer: int,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        sinks: Tensor,
        window: int | None,
        saved: SavedAttention | None,
    ) -> Tensor:
        keys, values, count = self.keys[layer], self.values[layer], self._pieces.tokens
        out, lse = attention_and_lse(q[:count], k[:count], v[:count], sinks, self._pieces, window, self._backend)
        if reads := self._reads[window]:
            queries = q[reads.tokens].transpose(1, 2).unflatten(1, (keys.shape[1], -1))
            held = keys[reads.texts, :, : reads.keys], values[reads.texts, :, : reads.keys]
            flash = reads.visible is None and self._backend != "reference"
            part = _attend_flash(queries, *held) if flash else _attend(queries, *held, reads.visible)
            past_out, past_lse = (x.flatten(1, 2).transpose(1, 2).flatten(0, 1)[reads.real] for x in part)
            tokens = reads.tokens.flatten()[reads.real]
            share = (past_lse - lse.T[tokens]).sigmoid()[..., None]
            out[tokens] = upcast(out[tokens]).lerp(upcast(past_out), share).to(out.dtype)
        # Only now: the new rows overwrite some that the first of the new queries could still see.
        if writes := self._writes.get(window):
            keys[writes.texts, :, writes.slots] = k[writes.tokens]
            values[writes.texts, :, writes.slots] = v[writes.tokens]
        return F.pad(out, (0, 0, 0, 0, 0, len(q) - count)) if len(q) > count else out

    def _announce(self, pieces: Sequence[Sequence[int]]) -> tuple[Indices, Indices]:
        """Each token's text and position. The layers of one window all read and write the same places."""
        sizes = np.array([size for own in pieces for size in own], np.int64)
        texts = np.repeat(np.arange(len(pieces)), [sum(own) for own in pieces])
        offsets = np.arange(len(texts)) - np.repeat(sizes.cumsum() - sizes, sizes)
        self._pieces = Documents(tuple(sizes.tolist()), self._device)
        self._reads = {window: self._plan_reads(texts, offsets, window) for window in self._windows}
        self._writes: dict[int | None, _Writes] = {}
        return texts, self.lengths[texts] + offsets

    def _plan_reads(self, texts: Indices, offsets: Indices, window: int | None) -> _Reads | None:
        readers = np.flatnonzero((self.lengths[texts] > 0) & (offsets < (window or math.inf) - 1))
        if not len(readers):
            return None
        span = slice(texts[readers[0]], texts[readers[-1]] + 1)
        counts = np.bincount(texts[readers] - span.start)
        real = np.arange(counts.max()) < counts[:, None]
        tokens = np.zeros(real.shape, np.int64)
        tokens[real] = readers
        size = min(window or self.capacity, self.capacity)
        keys, visible = min(int(self.lengths[span].max()), size), None
        if window or np.ptp(self.lengths[span]):
            last = self._sent(self.lengths[span] - 1)[:, None, None]
            age = (last - torch.arange(keys, device=self._device)) % size  # position p lies in slot p % size
            visible = age <= last
            if window:
                visible = visible & (age + self._sent(offsets[tokens])[..., None] < window - 1)
        return _Reads(span, keys, self._sent(tokens), self._sent(np.flatnonzero(real)), visible)

    def _sent(self, values: Indices) -> Tensor:
        return to_device(torch.from_numpy(values), self._device)


def _attend(q: Tensor, k: Tensor, v: Tensor, visible: Tensor | None) -> Part:
    scores = torch.einsum("bhgqd,bhkd->bhgqk", upcast(q) / math.sqrt(q.shape[-1]), upcast(k))
    if visible is not None:
        # Not minus infinity: a query that sees none of these keys must get a finite output, of no weight.
        scores.masked_fill_(~visible[:, None, None], torch.finfo(scores.dtype).min)
    top = scores.amax(-1, keepdim=True)
    total = scores.sub_(top).exp_().sum(-1, keepdim=True)
    return torch.einsum("bhgqk,bhkd->bhgqd", scores, upcast(v)) / total, (top + total.log())[..., 0]


def _attend_flash(q: Tensor, k: Tensor, v: Tensor) -> Part:
    """Every key is visible, so the heads that share keys can pass as more queries. No score matrix is made."""
    aten = torch.ops.aten
    flash = aten._scaled_dot_product_flash_attention_for_cpu if q.is_cpu else aten._scaled_dot_product_flash_attention
    out, lse, *_ = flash(q.flatten(2, 3).contiguous(), k, v)
    return out.reshape(q.shape), lse.reshape(q.shape[:-1])
