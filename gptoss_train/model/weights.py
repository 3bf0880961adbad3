"""Where a model's values come from.

Random initialisation, our checkpoints and published models are all `Weights`: they give any range of a flattened
parameter. A model is built empty on the meta device and then filled range by range, so a rank only ever reads its own
shard, and initialising, resuming and importing are one code path.

A parameter's `Declaration` gives its shape, its role and its initialisation (see `parameters`).
"""

import hashlib
import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Protocol, runtime_checkable

import torch
from torch import Tensor

from gptoss_train.config.lora import Adapters
from gptoss_train.config.model import MXFP4_BLOCK, ModelConfig, RopeScaling
from gptoss_train.kernels.packed import BAND_BYTE_ROWS, encode
from gptoss_train.model.gpt_oss import GptOss
from gptoss_train.model.parameters import Declaration, Init, collect_declarations

CPU = torch.device("cpu")
# The RoPE of a model that is given none. With no YaRN factor, the lengths have no effect.
PLAIN_ROPE = RopeScaling(original_length=1, length=1)

# How many consecutive values of a parameter are drawn from one seed.
_SEED_BLOCK_VALUES = 2**18
# Loading holds no more than this many values at once, beside the model.
_READ_CHUNK_VALUES = 2**26


class Weights(Protocol):
    """The values of a model's parameters, with the architecture and the RoPE that they are meant for."""

    @property
    def config(self) -> ModelConfig:
        """The architecture."""

    @property
    def rope(self) -> RopeScaling:
        """The RoPE scaling with which the weights were last trained."""

    def read(self, name: str, start: int, stop: int) -> Tensor:
        """Return elements start..stop of the whole parameter, flattened, in fp32.

        The result is usually on the CPU. A source that decodes or rounds MXFP4 on a GPU may leave it there.

        The `read` of a checkpoint or a `ModelSpec` goes beyond this protocol. Its optional fourth argument names
        another kind of tensor to read in place of the weights, such as the optimizer's "exp_avg".
        """


@runtime_checkable
class PackedWeights(Protocol):
    """`Weights` that may store some of the routed experts' matrices in MXFP4."""

    @property
    def packed(self) -> frozenset[str]:
        """The names of those matrices."""

    def read_packed(self, name: str, start: int, stop: int) -> Tensor:
        """Return bytes start..stop of one of them, flattened, in the order that `kernels.packed` describes."""


@runtime_checkable
class AdaptedWeights(Protocol):
    """`Weights` that may have adapters. Their `read` gives a matrix and its adapter apart, so use a `ModelSpec`."""

    @property
    def adapters(self) -> Adapters | None:
        """The adapters, if there are any."""


@dataclass(frozen=True)
class RandomWeights:
    """The initial weights of a new model. They are the same however the model is sharded."""

    config: ModelConfig
    rope: RopeScaling
    seed: int
    # The model's width divided by `optimizer.base_width`. It scales the initialisation as in muP.
    width_mult: float = 1.0

    @cached_property
    def _declarations(self) -> dict[str, Declaration]:
        return parameter_declarations(self.config)

    def read(self, name: str, start: int, stop: int) -> Tensor:
        """Draw elements start..stop of a parameter."""
        init = self._declarations[name].init_at(self.width_mult)
        return draw_initial_values(name, init, self.seed, start, stop)


def draw_initial_values(name: str, init: Init, seed: int, start: int, stop: int) -> Tensor:
    """Draw elements start..stop of a parameter. Each depends on the seed, the name and its index, and nothing else."""
    if not init.std or start == stop:
        return torch.full((stop - start,), init.mean, dtype=torch.float32)

    first_block = start // _SEED_BLOCK_VALUES
    block_count = math.ceil(stop / _SEED_BLOCK_VALUES) - first_block
    blocks = torch.empty(block_count, _SEED_BLOCK_VALUES)
    for index, block in enumerate(blocks, first_block):
        digest = hashlib.sha256(f"{seed}/{name}/{index}".encode()).digest()
        generator = torch.Generator().manual_seed(int.from_bytes(digest[:8]))
        block.normal_(init.mean, init.std, generator=generator)
    offset = first_block * _SEED_BLOCK_VALUES
    return blocks.flatten()[start - offset : stop - offset]


def read_encoded(read: Callable[[int, int], Tensor], declared: Declaration, start: int, stop: int) -> Tensor:
    """Return bytes start..stop of a matrix in MXFP4, given a function that reads any range of its values."""
    if start == stop:
        return torch.empty(0, dtype=torch.uint8)
    outputs = declared.shape[-1]
    band_bytes = BAND_BYTE_ROWS * outputs
    band_values = MXFP4_BLOCK * outputs
    first_band = start // band_bytes
    stop_band = math.ceil(stop / band_bytes)
    values = read(first_band * band_values, stop_band * band_values)
    offset = first_band * band_bytes
    return encode(values.view(-1, outputs)).flatten()[start - offset : stop - offset]


def build_meta_model(config: ModelConfig, rope: RopeScaling | None = None, expert_degree: int = 1) -> GptOss:
    """Build a model on the meta device, where it takes no memory. Its RoPE is plain unless another is given."""
    with torch.device("meta"):
        return GptOss(config, rope or PLAIN_ROPE, expert_degree)


def parameter_declarations(config: ModelConfig) -> dict[str, Declaration]:
    """Return the declarations of an architecture's parameters, by name and in order. A tied head has no entry.

    Nothing is frozen, quantized or added. `ModelSpec.declarations` has those changes.
    """
    return collect_declarations(build_meta_model(config))


def allocate(parameter: torch.nn.Parameter, values: Tensor, requires_grad: bool = True) -> None:
    """Give a meta parameter real storage. It stays the same object, so a tied head stays tied."""
    torch.utils.swap_tensors(parameter, torch.nn.Parameter(values, requires_grad=requires_grad))


def held_dtype(parameter: Tensor, dtype: torch.dtype) -> torch.dtype:
    """Return the dtype of a parameter in a model that computes in `dtype`. A packed one stays bytes."""
    return dtype if parameter.is_floating_point() else parameter.dtype


def fill(
    target: Tensor,
    read: Callable[..., Tensor],
    name: str,
    start: int,
    stop: int,
    kind: str | None = None,
) -> None:
    """Copy elements start..stop of a parameter to the beginning of the flat `target`, a chunk at a time.

    `read` is a `Weights.read`. Given `kind`, that tensor is copied and not the weights, as in `ModelSpec.read`.
    """
    for begin in range(start, stop, _READ_CHUNK_VALUES):
        end = min(begin + _READ_CHUNK_VALUES, stop)
        chunk = target[begin - start : end - start]
        if kind is None:
            chunk.copy_(read(name, begin, end))
        else:
            chunk.copy_(read(name, begin, end, kind))
