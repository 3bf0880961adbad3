"""Writing weights as safetensors files, in Hugging Face's or OpenAI's original format.

`convert.tensor_mapping` describes how those formats differ from our parameters, and how they pack experts in MXFP4.

The weights are converted a chunk of rows at a time, and each tensor is written as soon as it is whole. An export
therefore needs the memory of its largest tensor, and not that of the model.
"""

import itertools
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from gptoss_train.checkpoint.store import write_tensor_file
from gptoss_train.config.model import MXFP4_BLOCK
from gptoss_train.convert.model_files import INDEX_FILE, SINGLE_FILE, write_json
from gptoss_train.convert.tensor_mapping import TensorMapping, from_bands, interleave
from gptoss_train.formatting import format_memory
from gptoss_train.kernels.mxfp4 import fake_quantize_mxfp4
from gptoss_train.kernels.packed import BAND_BYTE_ROWS, count_packed_bytes, encode
from gptoss_train.model.weights import PackedWeights, Weights

# About this many values are converted at once.
_CHUNK_VALUES = 2**20


class _RowChunk(NamedTuple):
    """Consecutive rows of a parameter as our model holds it. `expert` is 0 unless it is a stack of expert matrices."""

    expert: int
    first_row: int
    # The rows' range in the flattened parameter.
    start: int
    stop: int


@dataclass(frozen=True)
class WeightWriter:
    """Converts `weights` into the tensors that `mappings` lists.

    A tensor that is not in MXFP4 gets `dtype`, unless `other_dtypes` has its name. Experts that the weights store
    packed are written in MXFP4 with the very same bytes.
    """

    weights: Weights
    mappings: list[TensorMapping]
    dtype: torch.dtype
    other_dtypes: Mapping[str, torch.dtype] = field(default_factory=dict)

    def dtype_of(self, mapping: TensorMapping) -> torch.dtype:
        """Return the type of a mapping's stored tensors."""
        return torch.uint8 if mapping.packed else self.other_dtypes.get(mapping.name, self.dtype)

    @property
    def total_bytes(self) -> int:
        """The size of all tensors together."""
        return sum(self._stored_bytes(mapping) for mapping in self.mappings)

    @property
    def has_packed_experts(self) -> bool:
        """Whether the experts' matrices are written in MXFP4."""
        return any(mapping.packed for mapping in self.mappings)

    def describe(self) -> str:
        """Return the precision and the size of what is written, as a phrase."""
        precision = "bf16" if self.dtype == torch.bfloat16 else "fp32"
        if self.has_packed_experts:
            precision = f"MXFP4 experts, the rest in {precision}"
        return f"{precision}, {format_memory(self.total_bytes)}"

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
                header.update(self.header_entries(mapping))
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
        tensors = [torch.empty(shape, dtype=dtype) for dtype, shape in self.header_entries(mapping).values()]
        # This is the axis of a stored matrix along which our rows run. In MXFP4 it counts blocks of 32 rows.
        axis = 1 if mapping.is_transposed else 0
        for chunk in _split_rows(mapping):
            parts = self._convert_chunk(mapping, chunk)
            offset = chunk.first_row // MXFP4_BLOCK if mapping.packed else chunk.first_row
            for tensor, part in zip(tensors, parts, strict=True):
                target = tensor[chunk.expert] if mapping.is_expert_matrix else tensor
                target.narrow(axis, offset, part.shape[axis]).copy_(part)
        return tensors

    def _convert_chunk(self, mapping: TensorMapping, chunk: _RowChunk) -> tuple[Tensor, ...]:
        """Return some rows as the format stores them: one tensor, or the blocks and the scales."""
        read = _read_bands if mapping.packed else _read_rows
        rows = read(self.weights, mapping, chunk)
        if mapping.is_interleaved:
            rows = interleave(rows)
        if mapping.packed:
            return from_bands(rows)
        return (rows.T if mapping.is_transposed else rows,)

    def header_entries(self, mapping: TensorMapping) -> dict[str, tuple[torch.dtype, tuple[int, ...]]]:
        """Return the type and the shape of each stored tensor of a mapping, by name."""
        return {name: (self.dtype_of(mapping), shape) for name, shape in mapping.stored_shapes.items()}

    def _stored_bytes(self, mapping: TensorMapping) -> int:
        entries = self.header_entries(mapping).values()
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


def choose_lossless_dtypes(
    weights: Weights,
    mappings: list[TensorMapping],
) -> tuple[torch.dtype, dict[str, torch.dtype]]:
    """Return the `dtype` and the `other_dtypes` of a writer that changes no value.

    The model is in bf16 if that holds every value. Otherwise it is in fp32, but matrices that bf16 holds, such as
    frozen ones, are still stored at half the size.
    """
    exact = [mapping for mapping in mappings if _is_exact_in_bf16(weights, mapping)]
    if len(exact) == len(mappings):
        return torch.bfloat16, {}
    matrices = [mapping for mapping in exact if len(mapping.shape) > 1 and not mapping.parameter.endswith("bias")]
    return torch.float32, {mapping.name: torch.bfloat16 for mapping in matrices}


def _is_exact_in_bf16(weights: Weights, mapping: TensorMapping) -> bool:
    """Return whether casting a tensor to bf16 would change no value."""
    if _is_stored_packed(weights, mapping):
        return True
    chunks = (_read_rows(weights, mapping, chunk) for chunk in _split_rows(mapping))
    return all(rows.equal(rows.bfloat16().float()) for rows in chunks)


def is_exact_in_mxfp4(weights: Weights, mappings: list[TensorMapping]) -> bool:
    """Return whether packing the experts' matrices in MXFP4 is possible and would change no value."""
    expert_matrices = [mapping for mapping in mappings if mapping.is_expert_matrix]
    input_sizes = [mapping.shape[1] for mapping in expert_matrices]
    if any(size % MXFP4_BLOCK for size in input_sizes):
        return False
    for mapping in expert_matrices:
        if _is_stored_packed(weights, mapping):
            continue
        chunks = (_read_rows(weights, mapping, chunk) for chunk in _split_rows(mapping))
        if not all(rows.equal(fake_quantize_mxfp4(rows)) for rows in chunks):
            return False
    return True


def are_equal(first: Weights, second: Weights, mapping: TensorMapping, chunks: int | None = None) -> bool:
    """Return whether two models have the same values in a tensor. Given a number of `chunks`, only those are read."""
    are_both_packed = _is_stored_packed(first, mapping) and _is_stored_packed(second, mapping)
    for chunk in itertools.islice(_split_rows(mapping), chunks):
        # The same bytes need no decoding. Other bytes may still stand for the same values.
        if are_both_packed and _read_bands(first, mapping, chunk).equal(_read_bands(second, mapping, chunk)):
            continue
        if not _read_rows(first, mapping, chunk).cpu().equal(_read_rows(second, mapping, chunk).cpu()):
            return False
    return True


def _split_rows(mapping: TensorMapping) -> Iterator[_RowChunk]:
    """Divide a mapping into chunks of whole rows. A chunk lies within one expert, and cuts no MXFP4 block."""
    stacked_shape = mapping.shape if mapping.is_expert_matrix else (1, *mapping.shape)
    experts, row_count, *row_shape = stacked_shape
    width = math.prod(row_shape)
    blocks_per_column = max(_CHUNK_VALUES // width // MXFP4_BLOCK, 1)
    rows_per_chunk = blocks_per_column * MXFP4_BLOCK

    for expert in range(experts):
        for first_row in range(0, row_count, rows_per_chunk):
            rows = min(rows_per_chunk, row_count - first_row)
            start = mapping.start + (expert * row_count + first_row) * width
            yield _RowChunk(expert, first_row, start, start + rows * width)


def _is_stored_packed(weights: Weights, mapping: TensorMapping) -> bool:
    return isinstance(weights, PackedWeights) and mapping.parameter in weights.packed


def _read_rows(weights: Weights, mapping: TensorMapping, chunk: _RowChunk) -> Tensor:
    """Read a chunk of a matrix as [rows, columns], or of a vector as [rows]."""
    values = weights.read(mapping.parameter, chunk.start, chunk.stop)
    return values.view(-1, mapping.shape[-1]) if len(mapping.shape) > 1 else values


def _read_bands(weights: Weights, mapping: TensorMapping, chunk: _RowChunk) -> Tensor:
    """Read a chunk of an expert's matrix in MXFP4, as the weights store it or else rounded: [bands, 17, outputs]."""
    if not _is_stored_packed(weights, mapping):
        return encode(_read_rows(weights, mapping, chunk))
    assert isinstance(weights, PackedWeights)
    start = count_packed_bytes(chunk.start)
    stop = count_packed_bytes(chunk.stop)
    return weights.read_packed(mapping.parameter, start, stop).view(-1, BAND_BYTE_ROWS, mapping.shape[-1])
