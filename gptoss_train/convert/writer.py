"""Writing weights as safetensors files, in Hugging Face's or OpenAI's original format.

`convert.tensor_mapping` describes how those formats differ from our parameters, and how they pack experts in MXFP4.

The weights are converted a chunk of rows at a time, and each tensor is written as soon as it is whole. An export
therefore needs the memory of its largest tensor, and not that of the model.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from gptoss_train.checkpoint.store import write_tensor_file
from gptoss_train.config.model import MXFP4_BLOCK
from gptoss_train.convert.model_files import INDEX_FILE, SINGLE_FILE, write_json
from gptoss_train.convert.tensor_mapping import TensorMapping, interleave, pack_mxfp4
from gptoss_train.kernels.mxfp4 import fake_quantize_mxfp4
from gptoss_train.model.weights import Weights

# About this many values are converted at once.
_CHUNK_VALUES = 2**20


class _RowChunk(NamedTuple):
    """Consecutive rows of a parameter as our model holds it. `expert` is 0 unless it is a stack of expert matrices."""

    expert: int
    first_row: int
    values: Tensor


@dataclass(frozen=True)
class WeightWriter:
    """Converts `weights` into the tensors that `mappings` lists. A tensor gets `dtype` unless it is in MXFP4."""

    weights: Weights
    mappings: list[TensorMapping]
    dtype: torch.dtype

    @property
    def total_bytes(self) -> int:
        """The size of all tensors together."""
        return sum(self._stored_bytes(mapping) for mapping in self.mappings)

    @property
    def has_packed_experts(self) -> bool:
        """Whether the experts' matrices are written in MXFP4."""
        return any(mapping.packed for mapping in self.mappings)

    def write(
        self,
        folder: Path,
        shard_bytes: float,
        with_index: bool,
        metadata: dict[str, str],
        report: Callable[[str], None],
    ) -> None:
        """Write the weights into `folder`, as files of at most `shard_bytes` each unless one tensor is larger.

        Every file's header gets `metadata`. If there are several files, `with_index` also writes transformers'
        model.safetensors.index.json.
        """
        shards = self._split_into_shards(shard_bytes)
        weight_map = {}
        for number, shard in enumerate(shards, start=1):
            file_name = SINGLE_FILE if len(shards) == 1 else f"model-{number:05}-of-{len(shards):05}.safetensors"
            report(f"Writing {file_name}")
            header = {}
            for mapping in shard:
                header.update(self._header_entries(mapping))
            # This is a generator, so that only one mapping's tensors are in memory at a time.
            tensors = (tensor for mapping in shard for tensor in self.convert(mapping))
            write_tensor_file(folder / file_name, header, tensors, metadata)
            weight_map.update(dict.fromkeys(header, file_name))

        if with_index and len(shards) > 1:
            index = {
                "metadata": {"total_size": self.total_bytes},
                "weight_map": weight_map,
            }
            write_json(folder / INDEX_FILE, index)

    def convert(self, mapping: TensorMapping) -> list[Tensor]:
        """Build the stored tensors of one mapping, in the order of `mapping.stored_shapes`.

        We hold an expert's matrix as [inputs, outputs]. A format may store it transposed, as [outputs, inputs]. MXFP4
        is always transposed, with blocks of [outputs, inputs / 32, 16] and scales of [outputs, inputs / 32].
        """
        tensors = [torch.empty(shape, dtype=dtype) for dtype, shape in self._header_entries(mapping).values()]
        # This is the axis of a stored matrix along which our rows run. In MXFP4 it counts blocks of 32 rows.
        axis = 1 if mapping.is_transposed else 0
        for expert, first_row, values in _read_row_chunks(self.weights, mapping):
            if mapping.is_interleaved:
                values = interleave(values)
            if mapping.is_transposed:
                values = values.T
            parts = pack_mxfp4(values) if mapping.packed else [values]
            offset = first_row // MXFP4_BLOCK if mapping.packed else first_row

            for tensor, part in zip(tensors, parts, strict=True):
                target = tensor[expert] if mapping.is_expert_matrix else tensor
                target.narrow(axis, offset, part.shape[axis]).copy_(part)
        return tensors

    def _header_entries(self, mapping: TensorMapping) -> dict[str, tuple[torch.dtype, tuple[int, ...]]]:
        """Return the type and the shape of each stored tensor of a mapping, by name."""
        dtype = torch.uint8 if mapping.packed else self.dtype
        return {name: (dtype, shape) for name, shape in mapping.stored_shapes.items()}

    def _stored_bytes(self, mapping: TensorMapping) -> int:
        entries = self._header_entries(mapping).values()
        return sum(dtype.itemsize * math.prod(shape) for dtype, shape in entries)

    def _split_into_shards(self, shard_bytes: float) -> list[list[TensorMapping]]:
        """Group the mappings in order, and begin a new file whenever the next one does not fit."""
        shards: list[list[TensorMapping]] = []
        free_bytes = 0.0
        for mapping in self.mappings:
            size = self._stored_bytes(mapping)
            if size > free_bytes:
                shards.append([])
                free_bytes = shard_bytes
            shards[-1].append(mapping)
            free_bytes -= size
        return shards


def is_exact_in_bf16(weights: Weights, mappings: list[TensorMapping]) -> bool:
    """Return whether casting the given tensors to bf16 would change no value."""
    for mapping in mappings:
        for chunk in _read_row_chunks(weights, mapping):
            if not chunk.values.equal(chunk.values.bfloat16().float()):
                return False
    return True


def is_exact_in_mxfp4(weights: Weights, mappings: list[TensorMapping]) -> bool:
    """Return whether packing the experts' matrices in MXFP4 is possible and would change no value."""
    expert_matrices = [mapping for mapping in mappings if mapping.is_expert_matrix]
    input_sizes = [mapping.shape[1] for mapping in expert_matrices]
    if any(size % MXFP4_BLOCK for size in input_sizes):
        return False
    for mapping in expert_matrices:
        for chunk in _read_row_chunks(weights, mapping):
            if not chunk.values.equal(fake_quantize_mxfp4(chunk.values)):
                return False
    return True


def _read_row_chunks(weights: Weights, mapping: TensorMapping) -> Iterator[_RowChunk]:
    """Read a mapping's values in chunks of whole rows. A chunk lies within one expert, and cuts no MXFP4 block."""
    stacked_shape = mapping.shape if mapping.is_expert_matrix else (1, *mapping.shape)
    experts, row_count, *row_shape = stacked_shape
    width = math.prod(row_shape)
    blocks_per_column = max(_CHUNK_VALUES // width // MXFP4_BLOCK, 1)
    rows_per_chunk = blocks_per_column * MXFP4_BLOCK

    for expert in range(experts):
        for first_row in range(0, row_count, rows_per_chunk):
            rows = min(rows_per_chunk, row_count - first_row)
            start = mapping.start + (expert * row_count + first_row) * width
            values = weights.read(mapping.parameter, start, start + rows * width)
            yield _RowChunk(expert, first_row, values.view(rows, *row_shape))
