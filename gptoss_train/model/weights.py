"""Filling a model. Random initialisation, checkpoints and imported models are all read the same way, range by range,
so a rank only ever asks for its own share.
"""

import hashlib
import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Protocol

import torch
from torch import Tensor

from gptoss_train.config.model import ModelConfig, RopeScaling
from gptoss_train.model.gpt_oss import GptOss
from gptoss_train.model.parameters import Declaration, collect_declarations

_BLOCK = 2**18  # random values that share a seed
_READ_VALUES = 2**26  # loading holds no more than this at once, beside the model
CPU = torch.device("cpu")


class Weights(Protocol):
    @property
    def config(self) -> ModelConfig: ...

    @property
    def rope(self) -> RopeScaling: ...

    def read(self, name: str, start: int, stop: int) -> Tensor:
        """Elements start..stop of the whole parameter, flattened, in fp32.

        They are on the CPU, unless the weights were opened for a device and MXFP4 was decoded or rounded there.
        """


@dataclass(frozen=True)
class RandomWeights:
    """Each value depends on the seed, the parameter's name and its place, and on nothing else."""

    config: ModelConfig
    rope: RopeScaling
    seed: int
    widening: float = 1.0  # the model's width over `optimizer.base_width`

    @cached_property
    def _declarations(self) -> dict[str, Declaration]:
        return parameter_declarations(self.config)

    def read(self, name: str, start: int, stop: int) -> Tensor:
        init = self._declarations[name].init_at(self.widening)
        if not init.std or start == stop:
            return torch.full((stop - start,), init.mean, dtype=torch.float32)
        first = start // _BLOCK
        values = torch.empty(math.ceil(stop / _BLOCK) - first, _BLOCK)
        for number, block in enumerate(values, first):
            digest = hashlib.sha256(f"{self.seed}/{name}/{number}".encode()).digest()
            block.normal_(init.mean, init.std, generator=torch.Generator().manual_seed(int.from_bytes(digest[:8])))
        return values.flatten()[start - first * _BLOCK : stop - first * _BLOCK]


def build_meta_model(config: ModelConfig, rope: RopeScaling | None = None, expert_degree: int = 1) -> GptOss:
    """A model on the meta device, which takes no memory. Unless given another, its own RoPE is plain."""
    with torch.device("meta"):
        return GptOss(config, rope or RopeScaling(1, 1), expert_degree)


def parameter_declarations(config: ModelConfig) -> dict[str, Declaration]:
    """Every parameter of the whole model, in order. A tied head has no entry of its own."""
    return collect_declarations(build_meta_model(config))


def allocate(parameter: torch.nn.Parameter, values: Tensor, trained: bool = True) -> None:
    """Give a meta parameter real storage. It stays the same object, so a tied head stays tied."""
    torch.utils.swap_tensors(parameter, torch.nn.Parameter(values, trained))


def fill(target: Tensor, read: Callable[..., Tensor], name: str, start: int, stop: int, *kind: str) -> None:
    """Copy elements start..stop of a parameter, or of its optimizer state of that `kind`, into a flat tensor."""
    for begin in range(start, stop, _READ_VALUES):
        end = min(begin + _READ_VALUES, stop)
        target[begin - start : end - start].copy_(read(name, begin, end, *kind))
