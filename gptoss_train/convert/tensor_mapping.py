"""How our parameters map to the tensors of a published format. Import and export both follow this mapping.

The formats differ from our layout in five ways. They use other names. Some store q, k and v apart, where we hold one
matrix. They interleave the gate and linear columns of the experts' first matrix, where we hold two halves. Some
transpose the experts' matrices. And they may pack those matrices in MXFP4, as a tensor of blocks and one of scales.
"""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from gptoss_train.config.model import MXFP4_BLOCK, ModelConfig
from gptoss_train.errors import UserError
from gptoss_train.model.weights import parameter_declarations

# An MXFP4 block has 32 values of 4 bits, two to a byte. Its scale is a further byte, which holds a biased exponent.
BLOCK_BYTES = MXFP4_BLOCK // 2


@dataclass(frozen=True)
class TensorNames:
    """The names that one format gives to our parameters, and how it lays out the experts."""

    top: Mapping[str, str]
    """Maps our name to the format's, for the parameters outside the layers."""

    layer_prefix: str
    """What comes before a layer's number in the format's names."""

    layer: Mapping[str, str]
    """Maps our name to the format's within a layer. A name with `{}` stands for three tensors: q, k and v."""

    packed_separator: str
    """What joins the name of a packed matrix to "blocks" or "scales"."""

    transposes_experts: bool
    """Whether unpacked expert matrices are [experts, outputs, inputs], as packed ones always are."""

    def translate(self, parameter: str) -> str:
        """Return the format's name for one of our parameters, or refuse a parameter that gpt-oss does not have."""
        if parameter in self.top:
            return self.top[parameter]
        match = re.fullmatch(r"layers\.(\d+)\.(.+)", parameter)
        if match and match[2] in self.layer:
            layer_number, name_in_layer = match.groups()
            return f"{self.layer_prefix}{layer_number}.{self.layer[name_in_layer]}"
        raise UserError(
            f"This model has the parameter {parameter}, for which gpt-oss's formats have no place. "
            "Keep it as a checkpoint, which gptoss_train.load_model opens."
        )


@dataclass(frozen=True)
class TensorMapping:
    """One of our parameters, or a range of its rows, that a format stores under one name."""

    name: str
    """The tensor's name in the format."""

    parameter: str
    """The parameter's name in our model."""

    start: int
    """Where the range begins in the flattened parameter."""

    shape: tuple[int, ...]
    """The range's shape in our layout."""

    names: TensorNames
    """The format's conventions."""

    packed: bool = False
    """Whether the format stores the range in MXFP4."""

    @property
    def stop(self) -> int:
        """Where the range ends in the flattened parameter."""
        return self.start + math.prod(self.shape)

    @property
    def is_expert_matrix(self) -> bool:
        """Whether this is a stack of the experts' matrices, which we hold as [experts, inputs, outputs]."""
        return len(self.shape) == 3

    @property
    def is_transposed(self) -> bool:
        """Whether the format stores the matrices as [experts, outputs, inputs]."""
        return self.is_expert_matrix and (self.packed or self.names.transposes_experts)

    @property
    def is_interleaved(self) -> bool:
        """Whether the format alternates gate and linear columns here."""
        return self.parameter.endswith(("moe.gate_up", "moe.gate_up_bias"))

    @property
    def stored_shapes(self) -> dict[str, tuple[int, ...]]:
        """The names and shapes in the file: of one tensor, or of the blocks and then the scales."""
        if not self.is_transposed:
            return {self.name: self.shape}
        experts, inputs, outputs = self.shape
        if not self.packed:
            return {self.name: (experts, outputs, inputs)}

        stem = self.name + self.names.packed_separator
        blocks = math.ceil(inputs / MXFP4_BLOCK)
        return {
            stem + "blocks": (experts, outputs, blocks, BLOCK_BYTES),
            stem + "scales": (experts, outputs, blocks),
        }

    def as_packed(self) -> "TensorMapping":
        """Return the mapping for a model in MXFP4, in which only the experts' matrices are packed."""
        return replace(self, packed=self.is_expert_matrix)


def map_tensors(config: ModelConfig, names: TensorNames) -> list[TensorMapping]:
    """List the unpacked tensors in which a format stores a model, in the order of our parameters."""
    heads = {
        "q": config.num_attention_heads,
        "k": config.num_key_value_heads,
        "v": config.num_key_value_heads,
    }
    mappings = []
    for parameter, declaration in parameter_declarations(config).items():
        name = names.translate(parameter)
        if "{}" not in name:
            mappings.append(TensorMapping(name, parameter, 0, declaration.shape, names))
            continue

        start = 0
        for projection, head_count in heads.items():
            shape = (head_count * config.head_dim, *declaration.shape[1:])
            mapping = TensorMapping(name.format(projection), parameter, start, shape, names)
            mappings.append(mapping)
            start = mapping.stop
    return mappings


def interleave(rows: Tensor) -> Tensor:
    """Reorder columns from two halves, [gate | linear], to gate, linear, gate, linear and so on."""
    gate, linear = rows.chunk(2, dim=-1)
    return torch.stack([gate, linear], dim=-1).flatten(-2)


def deinterleave(rows: Tensor) -> Tensor:
    """Reorder alternating gate and linear columns into two halves, [gate | linear]."""
    gate = rows[..., 0::2]
    linear = rows[..., 1::2]
    return torch.cat([gate, linear], dim=-1)


def to_bands(blocks: Tensor, scales: Tensor) -> Tensor:
    """Reorder one matrix in MXFP4 from OpenAI's layout to that of `kernels.packed`, which is [bands, 17, outputs].

    Args:
        blocks: uint8 [outputs, bands, 16].
        scales: uint8 [outputs, bands].
    """
    return torch.cat([blocks, scales[..., None]], dim=-1).permute(1, 2, 0)


def from_bands(bands: Tensor) -> tuple[Tensor, Tensor]:
    """Return the blocks and the scales that `to_bands` makes these bands of."""
    by_output = bands.permute(2, 0, 1)
    return by_output[..., :-1], by_output[..., -1]
