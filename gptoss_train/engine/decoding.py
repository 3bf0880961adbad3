"""Forward passes over cached texts, under training's layouts. Each rank has texts of its own."""

import itertools
from bisect import bisect_left
from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
import torch

from gptoss_train.config.model import ModelConfig, RopeScaling
from gptoss_train.engine.forward import CachedPass, PassLayout
from gptoss_train.engine.machine import Machine
from gptoss_train.model.kv_cache import KvCache

R = TypeVar("R")

# Yields the passes that it needs, is sent what the model gives for each, and returns its result.
PassGenerator = Generator[CachedPass, Any, R]


@dataclass(frozen=True)
class Decoder:
    """`forward` is a `ModelWithLoss`, or the engine around one. All ranks call `between` before each pass."""

    forward: Callable[..., Any]
    model: ModelConfig
    rope: RopeScaling
    machine: Machine
    pass_tokens: int  # the most that a rank puts through the model at once
    between: Callable[[], object] = lambda: None

    def cache(self, capacity: int, texts: int) -> KvCache:
        machine = self.machine
        return KvCache(self.model, capacity, machine.device, machine.dtype, texts, machine.attention.backend)

    def prefill(
        self, cache: KvCache, texts: Sequence[Sequence[int]], picks: Sequence[Sequence[int]]
    ) -> Iterator[tuple[CachedPass, list[tuple[int, int]]]]:
        """The passes that put the texts into an empty cache, packed. `picks` has rising positions in each text.

        With each pass come its picks, as the number of the text and the index in `picks[text]`.
        """
        flat, edges = list(itertools.chain(*texts)), np.cumsum([0, *map(len, texts)])
        places = [int(edges[text]) + position for text, own in enumerate(picks) for position in own]
        origins = [(text, index) for text, own in enumerate(picks) for index in range(len(own))]
        for start in range(0, len(flat), self.pass_tokens):
            stop = start + self.pass_tokens
            positions = cache.extend(np.diff(edges.clip(start, stop)).tolist())
            inside = slice(bisect_left(places, start), bisect_left(places, stop))
            yield CachedPass(cache, flat[start:stop], positions, [at - start for at in places[inside]]), origins[inside]

    @torch.no_grad()
    def run(self, work: PassGenerator[R] | None) -> R | None:
        """All ranks must call. Sharded weights need every rank in every pass, so one that is done runs empty ones."""
        machine, output, result = self.machine, None, None
        while True:
            try:
                wanted = work.send(output) if work else None
            except StopIteration as end:
                wanted, work, result = None, None, end.value
            self.between()
            (most,) = machine.mesh.peers.max([len(wanted.tokens) if wanted else 0])
            if not most:
                return result
            if wanted is None:
                cache = self.cache(1, 1)
                wanted = CachedPass(cache, [0], cache.extend([1]), picks=[])
            # The experts' exchange needs as many tiles on every rank.
            padded = wanted.padded(most) if machine.config.parallel.expert > 1 else wanted
            output = self.forward(padded, PassLayout(1, 1), self.rope)
