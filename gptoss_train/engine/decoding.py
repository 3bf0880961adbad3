"""Forward passes over cached texts, under training's layouts. Each rank has texts of its own.

Sharded weights need every rank in every pass, although one rank's texts may take more passes than another's. So the
work on a batch of texts is written as a generator of passes, and `Decoder.run` keeps the ranks' generators in step.
"""

import itertools
from bisect import bisect_left
from collections.abc import Callable, Generator, Iterator, Sequence
from typing import Any, TypeVar

import numpy as np
import torch

from gptoss_train.engine.forward import CachedPass, PassLayout
from gptoss_train.engine.machine import Machine
from gptoss_train.model.kv_cache import KvCache
from gptoss_train.model.spec import ModelSpec

R = TypeVar("R")

# Yields the passes that it needs, is sent what the model gives for each, and returns its result.
PassGenerator = Generator[CachedPass, Any, R]

# A cached pass has no use for the layout, but the model's forward takes one.
_NO_LAYOUT = PassLayout(sequence_degree=1, micro_rows=1)


class Decoder:
    """Runs passes through a model with a key-value cache, on all ranks at once."""

    def __init__(
        self,
        forward: Callable[..., Any],
        spec: ModelSpec,
        machine: Machine,
        pass_tokens: int,
        between: Callable[[], object] = lambda: None,
    ) -> None:
        """Wrap a model that is already on its devices.

        Args:
            forward: A `ModelWithLoss`, or the engine around one.
            spec: That model as the passes are to use it, with their RoPE and quantization.
            machine: This rank's device.
            pass_tokens: The most tokens that a rank puts through the model at once.
            between: All ranks call it before each pass. It may raise, to stop them all.
        """
        self.machine = machine
        self.pass_tokens = pass_tokens
        self._forward = forward
        self._spec = spec
        self._between = between

    def cache(self, capacity: int, texts: int) -> KvCache:
        """Make an empty cache for so many texts of up to `capacity` tokens."""
        return KvCache(
            self._spec.config,
            capacity,
            device=self.machine.device,
            dtype=self.machine.dtype,
            texts=texts,
            backend=self.machine.attention.backend,
        )

    def prefill(
        self,
        cache: KvCache,
        texts: Sequence[Sequence[int]],
        picks: Sequence[Sequence[int]],
    ) -> Iterator[tuple[CachedPass, list[tuple[int, int]]]]:
        """Yield the passes that put the texts, packed end to end, into an empty cache.

        Args:
            cache: The empty cache. Each pass is announced to it just before it is yielded.
            texts: Each text's token ids.
            picks: For each text, the rising positions whose outputs are wanted.

        Yields:
            A pass, and the origin of each of its picks: the number of the text, and the index in `picks[text]`.
        """
        tokens = list(itertools.chain(*texts))
        text_edges = np.cumsum([0, *map(len, texts)])
        flat_picks = []
        origins = []
        for text, positions in enumerate(picks):
            for index, position in enumerate(positions):
                flat_picks.append(int(text_edges[text]) + position)
                origins.append((text, index))

        for start in range(0, len(tokens), self.pass_tokens):
            stop = start + self.pass_tokens
            tokens_per_text = np.diff(text_edges.clip(start, stop)).tolist()
            inside = slice(bisect_left(flat_picks, start), bisect_left(flat_picks, stop))
            cached = CachedPass(
                cache=cache,
                tokens=tokens[start:stop],
                positions=cache.extend(tokens_per_text),
                picks=[pick - start for pick in flat_picks[inside]],
            )
            yield cached, origins[inside]

    @torch.no_grad()
    def run(self, work: PassGenerator[R] | None) -> R | None:
        """Run this rank's passes, and return its generator's result. Collective.

        A rank that has no work, or is done with it, runs idle passes until all are done.
        """
        output = None
        result = None
        while True:
            cached = None
            if work is not None:
                try:
                    cached = work.send(output)
                except StopIteration as end:
                    work = None
                    result = end.value

            self._between()
            own_tokens = len(cached.tokens) if cached else 0
            (most_tokens,) = self.machine.mesh.peers.max([own_tokens])
            if not most_tokens:
                return result

            if cached is None:
                cached = self._make_idle_pass()
            if self.machine.config.parallel.expert > 1:
                # Expert parallelism needs as many tiles on every rank.
                cached = cached.padded(most_tokens)
            output = self._forward(cached, _NO_LAYOUT, self._spec)

    def _make_idle_pass(self) -> CachedPass:
        """Return a pass over one token, whose output nobody wants."""
        cache = self.cache(capacity=1, texts=1)
        return CachedPass(cache, tokens=[0], positions=cache.extend([1]), picks=[])
