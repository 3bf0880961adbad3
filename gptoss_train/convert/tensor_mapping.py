"""How our parameters map to a published format's tensors. Import and export both follow this one table.

MXFP4 as OpenAI stores it: two values in a byte, and a byte for each block's scale.
"""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor

from gptoss_train.config.model import MXFP4_BLOCK, ModelConfig
from gptoss_train.errors import UserError
from gptoss_train.kernels.mxfp4 import CPU_CHUNK_VALUES, GRID, find_nearest_grid_points, power_of_two
from gptoss_train.model.weights import parameter_declarations


@dataclass(frozen=True)
class TensorNames:
    top: Mapping[str, str]  # our name to theirs
    layer_prefix: str
    layer: Mapping[str, str]  # likewise, within a layer; a name with {} stands for three tensors: q, k and v
    packed_separator: str  # between an expert matrix's name and "blocks" or "scales"
    transposes_experts: bool  # whether plain expert matrices are [experts, out, in], as MXFP4 ones always are


@dataclass(frozen=True)
class TensorMapping:
    """A parameter of ours, or a run of its rows, that the format stores under one name."""

    name: str
    parameter: str
    start: int  # within the flattened parameter
    shape: tuple[int, ...]  # as we hold it
    naming: TensorNames
    packed: bool = False  # in MXFP4

    @property
    def stop(self) -> int:
        return self.start + math.prod(self.shape)

    @property
    def is_expert_matrix(self) -> bool:
        """We hold these as [experts, in, out]."""
        return len(self.shape) == 3

    @property
    def transposed(self) -> bool:
        return self.is_expert_matrix and (self.packed or self.naming.transposes_experts)

    @property
    def interleaved(self) -> bool:
        return self.parameter.endswith(("moe.gate_up", "moe.gate_up_bias"))

    @property
    def stored_shapes(self) -> dict[str, tuple[int, ...]]:
        """The tensor in the file, or the blocks and then the scales."""
        if not self.transposed:
            return {self.name: self.shape}
        experts, inputs, outputs = self.shape
        if not self.packed:
            return {self.name: (experts, outputs, inputs)}
        stem, groups = self.name + self.naming.packed_separator, (experts, outputs, math.ceil(inputs / MXFP4_BLOCK))
        return {stem + "blocks": (*groups, MXFP4_BLOCK // 2), stem + "scales": groups}

    def as_packed(self) -> "TensorMapping":
        return replace(self, packed=self.is_expert_matrix)


def map_tensors(config: ModelConfig, naming: TensorNames) -> list[TensorMapping]:
    pieces = []
    for parameter, declared in parameter_declarations(config).items():
        name, shape = _their_name(parameter, naming), declared.shape
        if "{}" not in name:
            pieces.append(TensorMapping(name, parameter, 0, shape, naming))
            continue
        start = 0
        for letter in "qkv":
            rows = config.head_dim * (config.num_attention_heads if letter == "q" else config.num_key_value_heads)
            pieces.append(TensorMapping(name.format(letter), parameter, start, (rows, *shape[1:]), naming))
            start = pieces[-1].stop
    return pieces


def _their_name(parameter: str, naming: TensorNames) -> str:
    if parameter in naming.top:
        return naming.top[parameter]
    if (match := re.fullmatch(r"layers\.(\d+)\.(.+)", parameter)) and match[2] in naming.layer:
        return f"{naming.layer_prefix}{match[1]}.{naming.layer[match[2]]}"
    raise UserError(
        f"This model has the parameter {parameter}, for which gpt-oss's formats have no place. "
        "Keep it as a checkpoint, which gptoss_train.load_model opens."
    )


def interleave(rows: Tensor) -> Tensor:
    """[gate | linear] columns to gate, linear, gate, linear, ..."""
    return torch.stack(rows.chunk(2, dim=-1), dim=-1).flatten(-2)


def deinterleave(rows: Tensor) -> Tensor:
    return torch.cat([rows[..., 0::2], rows[..., 1::2]], dim=-1)


NAN_SCALE = 255


def unpack_mxfp4(blocks: Tensor, scales: Tensor) -> Tensor:
    """uint8 [..., groups, 16] and [..., groups] to fp32 [..., groups * 32]."""
    values = torch.tensor([*GRID, *(-value for value in GRID)], device=blocks.device)
    pairs = torch.stack([values.repeat(16), values.repeat_interleave(16)], dim=1)  # the low nibble comes first
    return F.embedding(blocks.int(), pairs).flatten(-2).mul_(power_of_two(scales.int() - 127)[..., None]).flatten(-2)


def pack_mxfp4(values: Tensor) -> tuple[Tensor, Tensor]:
    """Finite fp32 [..., groups * 32] to blocks and scales, with the least squared error that the format allows."""
    chunks = [_quantise(chunk) for chunk in values.reshape(-1, MXFP4_BLOCK).split(CPU_CHUNK_VALUES // MXFP4_BLOCK)]
    blocks, scales = (torch.cat(field) for field in zip(*chunks, strict=True))
    return blocks.view(*values.shape[:-1], -1, MXFP4_BLOCK // 2), scales.view(*values.shape[:-1], -1)


def _quantise(values: Tensor) -> tuple[Tensor, Tensor]:
    points, exponents = find_nearest_grid_points(values.abs())
    halves = points.mul_(2).to(torch.uint8)
    codes = halves.minimum((halves >> 1) + 2).minimum((halves >> 2) + 4)  # 0, 1, 2, 3, 4, 6, 8, 12 to 0..7
    codes |= values.signbit().view(torch.uint8) << 3
    return codes[:, 0::2] | codes[:, 1::2] << 4, (exponents + 127).to(torch.uint8)
