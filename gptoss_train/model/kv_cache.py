"""The key-value cache of a batch of growing texts. A windowed layer keeps only its window, in a ring buffer.

A *text* is one sequence of the batch: a prompt, and whatever has been generated after it. A forward pass has a flat
list of tokens, made of *pieces*, each of which is a run of new tokens for one text. A piece attends to itself in the
ordinary training kernel, and here to its text's cached past. The two results are merged by their log-sum-exps. So
prefilling, decoding and scoring several continuations of one context differ only in their pieces.

Shapes of the cached attention: queries are [texts, kv_heads, heads per KV head, tokens, dim]; keys and values are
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

Indices = NDArray[np.int64]


@dataclass(frozen=True)
class _ReadPlan:
    """The tokens of a pass that see cached keys, laid out by text."""

    # The texts from the first to the last that has such a token.
    texts: slice
    # The most cached keys that any of those texts has.
    keys: int
    # [texts, most tokens]: the tokens' indices in the pass. A text with fewer tokens is filled up with index 0.
    tokens: Tensor
    # The indices in the flattened `tokens` that are not filler.
    real: Tensor
    # [texts, most tokens or 1, keys]: whether a token may see a key. None if every token sees every key.
    visible: Tensor | None


@dataclass(frozen=True)
class _WritePlan:
    """The tokens of a pass whose keys and values are kept, each with its text and its slot there."""

    tokens: Tensor
    texts: Tensor
    slots: Tensor


class KvCache:
    """Attention that remembers each text's keys and values from pass to pass. It is an `ExecutionContext.attend`.

    Call `extend` or `branch` before each forward pass, to announce its tokens. Any tokens beyond those are padding.
    """

    def __init__(
        self,
        config: ModelConfig,
        capacity: int,
        device: torch.device,
        dtype: torch.dtype,
        texts: int = 1,
        backend: str | None = None,
    ) -> None:
        """Allocate the whole cache, for `texts` texts of up to `capacity` tokens each.

        `backend` is the attention back end. If it is None, the fastest that can run is used.
        """
        self.capacity = capacity
        # The tokens that each text has so far.
        self.lengths = np.zeros(texts, np.int64)
        self._device = device
        self._windows = set(config.windows)

        def make_buffer(window: int | None) -> Tensor:
            shape = (texts, config.num_key_value_heads, self._count_slots(window), config.head_dim)
            # They must be zeros, because a shorter text's unused slots get no weight but still enter a matmul.
            return torch.zeros(shape, device=device, dtype=dtype)

        self.keys = [make_buffer(window) for window in config.windows]
        self.values = [make_buffer(window) for window in config.windows]
        self._backend = backend or choose_backend("auto", device, dtype).backend

        # The announced pass. All layers with one window read and write the same slots, so the plans go by window.
        self._pieces = Documents((), device)
        self._reads: dict[int | None, _ReadPlan | None] = {}
        self._writes: dict[int | None, _WritePlan] = {}

    @property
    def nbytes(self) -> int:
        """The memory that the keys and values take."""
        buffers = self.keys + self.values
        return sum(buffer.untyped_storage().nbytes() for buffer in buffers)

    def extend(self, counts: Sequence[int]) -> Tensor:
        """Announce `counts[i]` new tokens for text i, which the cache will keep. Returns their positions."""
        ends = self.lengths + counts
        if ends.max() > self.capacity:
            raise ValueError(f"{ends.max()} tokens do not fit a cache of {self.capacity}")

        pieces = [[count] if count else [] for count in counts]
        texts, positions = self._announce(pieces)
        for window in self._windows:
            slots = self._count_slots(window)
            # Of a piece that is longer than the ring, only the end is kept.
            kept = np.flatnonzero(positions >= ends[texts] - slots)
            self._writes[window] = _WritePlan(
                tokens=self._to_device(kept),
                texts=self._to_device(texts[kept]),
                slots=self._to_device(positions[kept] % slots),
            )
        self.lengths = ends
        return self._to_device(positions)

    def branch(self, lengths: Sequence[Sequence[int]]) -> Tensor:
        """Announce, for each text, continuations of these lengths. Returns their tokens' positions.

        The continuations do not see each other, and the cache does not keep them.
        """
        _, positions = self._announce(lengths)
        return self._to_device(positions)

    def keep(self, texts: Sequence[int]) -> None:
        """Drop all texts but those with these indices. The texts that stay are numbered anew, in this order."""
        self.lengths = self.lengths[list(texts)]
        kept = self._to_device(np.array(texts))
        # One layer is replaced at a time, so that the cache never exists twice.
        for buffers in (self.keys, self.values):
            for layer, buffer in enumerate(buffers):
                buffers[layer] = buffer[kept]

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
        """Attend to the announced pieces and to the cache, and then store the new keys and values."""
        count = self._pieces.tokens
        out, lse = attention_and_lse(
            q[:count],
            k[:count],
            v[:count],
            sinks,
            documents=self._pieces,
            window=window,
            backend=self._backend,
        )
        reads = self._reads[window]
        if reads:
            self._merge_past(layer, q, reads, out, lse)

        # The writes come last, because they overwrite slots that the first of the new queries could still see.
        writes = self._writes.get(window)
        if writes:
            self.keys[layer][writes.texts, :, writes.slots] = k[writes.tokens]
            self.values[layer][writes.texts, :, writes.slots] = v[writes.tokens]

        padding = len(q) - count
        if padding > 0:
            return F.pad(out, (0, 0, 0, 0, 0, padding))
        return out

    def _merge_past(
        self,
        layer: int,
        q: Tensor,
        reads: _ReadPlan,
        out: Tensor,
        lse: Tensor,
    ) -> None:
        """Attend to the cached keys, and mix the result into `out`, in place."""
        keys = self.keys[layer][reads.texts, :, : reads.keys]
        values = self.values[layer][reads.texts, :, : reads.keys]
        kv_heads = keys.shape[1]
        # [texts, tokens, heads, dim] becomes [texts, kv_heads, heads per KV head, tokens, dim].
        queries = q[reads.tokens].transpose(1, 2)
        queries = queries.unflatten(1, (kv_heads, -1))
        if reads.visible is None and self._backend != "reference":
            past_out, past_lse = _attend_flash(queries, keys, values)
        else:
            past_out, past_lse = _attend_masked(queries, keys, values, reads.visible)
        past_out = _flatten_tokens(past_out)[reads.real]
        past_lse = _flatten_tokens(past_lse)[reads.real]

        tokens = reads.tokens.flatten()[reads.real]
        # This is the probability that the softmax over all keys gives to the cached ones.
        past_share = (past_lse - lse.T[tokens]).sigmoid()[..., None]
        merged = upcast(out[tokens]).lerp(upcast(past_out), past_share)
        out[tokens] = merged.to(out.dtype)

    def _announce(self, pieces: Sequence[Sequence[int]]) -> tuple[Indices, Indices]:
        """Plan a pass over pieces of these lengths, given by text. Returns each token's text and position."""
        sizes = np.array([size for text_pieces in pieces for size in text_pieces], np.int64)
        tokens_per_text = [sum(text_pieces) for text_pieces in pieces]
        texts = np.repeat(np.arange(len(pieces)), tokens_per_text)
        piece_starts = np.repeat(sizes.cumsum() - sizes, sizes)
        offsets = np.arange(len(texts)) - piece_starts

        self._pieces = Documents(tuple(sizes.tolist()), self._device)
        self._reads = {window: self._plan_reads(texts, offsets, window) for window in self._windows}
        self._writes = {}
        return texts, self.lengths[texts] + offsets

    def _plan_reads(self, texts: Indices, offsets: Indices, window: int | None) -> _ReadPlan | None:
        """Find the tokens that see cached keys, from each token's text and its offset in its piece."""
        has_past = self.lengths[texts] > 0
        reaches_past = offsets < (window or math.inf) - 1
        readers = np.flatnonzero(has_past & reaches_past)
        if not len(readers):
            return None

        # The readers are laid out as [texts, most readers], for the texts from the first to the last that has one.
        reader_texts = texts[readers]
        span = slice(reader_texts[0], reader_texts[-1] + 1)
        readers_per_text = np.bincount(reader_texts - span.start)
        is_real = np.arange(readers_per_text.max()) < readers_per_text[:, None]
        tokens = np.zeros(is_real.shape, np.int64)
        tokens[is_real] = readers

        lengths = self.lengths[span]
        slots = self._count_slots(window)
        keys = min(int(lengths.max()), slots)
        visible = None
        do_lengths_differ = np.ptp(lengths) > 0
        if window or do_lengths_differ:
            last_position = self._to_device(lengths - 1)[:, None, None]
            # Position p lies in slot p % slots. A slot's age is how far it lies before the text's last token.
            age = (last_position - torch.arange(keys, device=self._device)) % slots
            visible = age <= last_position
            if window:
                query_offsets = self._to_device(offsets[tokens])[..., None]
                visible = visible & (age + query_offsets < window - 1)
        return _ReadPlan(
            texts=span,
            keys=keys,
            tokens=self._to_device(tokens),
            real=self._to_device(np.flatnonzero(is_real)),
            visible=visible,
        )

    def _count_slots(self, window: int | None) -> int:
        """Return how many tokens of a text a layer with this window keeps."""
        return min(window or self.capacity, self.capacity)

    def _to_device(self, values: Indices) -> Tensor:
        return to_device(torch.from_numpy(values), self._device)


def _flatten_tokens(x: Tensor) -> Tensor:
    """Turn [texts, kv_heads, heads per KV head, tokens, ...] into [texts * tokens, heads, ...]."""
    return x.flatten(1, 2).transpose(1, 2).flatten(0, 1)


def _attend_masked(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    visible: Tensor | None,
) -> tuple[Tensor, Tensor]:
    """Return the attention output over the visible keys and its log-sum-exp, from a matrix of scores."""
    scaled_q = upcast(q) / math.sqrt(q.shape[-1])
    scores = torch.einsum("bhgqd,bhkd->bhgqk", scaled_q, upcast(k))
    del scaled_q
    if visible is not None:
        # The fill is not minus infinity: a query that sees none of these keys must get a finite output, of no weight.
        lowest = torch.finfo(scores.dtype).min
        scores.masked_fill_(~visible[:, None, None], lowest)
    largest = scores.amax(-1, keepdim=True)
    exponentials = scores.sub_(largest).exp_()
    total = exponentials.sum(-1, keepdim=True)
    out = torch.einsum("bhgqk,bhkd->bhgqd", exponentials, upcast(v)) / total
    lse = largest + total.log()
    return out, lse[..., 0]


def _attend_flash(q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
    """Return the attention output over all the keys and its log-sum-exp, with no matrix of scores."""
    if q.is_cpu:
        flash = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
    else:
        flash = torch.ops.aten._scaled_dot_product_flash_attention
    # Every key is visible, so the query heads that share a key head can be treated as further query tokens.
    queries = q.flatten(2, 3).contiguous()
    out, lse, *_ = flash(queries, k, v)
    return out.reshape(q.shape), lse.reshape(q.shape[:-1])
