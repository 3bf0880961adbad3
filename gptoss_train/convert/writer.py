"""Writing weights as sharded safetensors files, holding no more than one shard's tensors at a time."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from gptoss_train.checkpoint.tensor_file import write_tensor_file
from gptoss_train.config.model import MXFP4_BLOCK
from gptoss_train.convert.model_files import INDEX_FILE, write_json
from gptoss_train.convert.tensor_mapping import TensorMapping, interleave, pack_mxfp4
from gptoss_train.kernels.mxfp4 import fake_quantize_mxfp4
from gptoss_train.model.weights import Weights

_RUN = 2**20  # about this many values are converted at once


@dataclass(frozen=True)
class WeightWriter:
    weights: Weights
    pieces: list[TensorMapping]
    dtype: torch.dtype  # of all that is not packed

    @property
    def size(self) -> int:
        """The bytes of all tensors."""
        return sum(map(self._size, self.pieces))

    def write(
        self, folder: Path, shard_bytes: float, index: bool, metadata: dict[str, str], report: Callable[[str], None]
    ) -> None:
        shards = self._shards(shard_bytes)
        weight_map: dict[str, str] = {}
        for number, shard in enumerate(shards, 1):
            name = "model.safetensors" if len(shards) == 1 else f"model-{number:05}-of-{len(shards):05}.safetensors"
            report(f"Writing {name}")
            layout = {key: entry for piece in shard for key, entry in self._layout(piece).items()}
            tensors = (tensor for piece in shard for tensor in self.tensors(piece))
            write_tensor_file(folder / name, layout, tensors, metadata)
            weight_map |= dict.fromkeys(layout, name)
        if index and len(shards) > 1:
            write_json(folder / INDEX_FILE, {"metadata": {"total_size": self.size}, "weight_map": weight_map})

    def _layout(self, piece: TensorMapping) -> dict[str, tuple[torch.dtype, tuple[int, ...]]]:
        dtype = torch.uint8 if piece.packed else self.dtype
        return {name: (dtype, shape) for name, shape in piece.stored_shapes.items()}

    def _size(self, piece: TensorMapping) -> int:
        return sum(dtype.itemsize * math.prod(shape) for dtype, shape in self._layout(piece).values())

    def _shards(self, shard_bytes: float) -> list[list[TensorMapping]]:
        shards: list[list[TensorMapping]] = []
        room = 0.0
        for piece in self.pieces:
            if self._size(piece) > room:
                shards.append([])
                room = shard_bytes
            shards[-1].append(piece)
            room -= self._size(piece)
        return shards

    def tensors(self, piece: TensorMapping) -> list[Tensor]:
        """Those of `piece.stored_shapes`."""
        tensors = [torch.empty(shape, dtype=dtype) for dtype, shape in self._layout(piece).values()]
        for matrix, first, values in _runs(self.weights, piece):
            values = interleave(values) if piece.interleaved else values
            values = values.T if piece.transposed else values
            axis, offset = int(piece.transposed), first // MXFP4_BLOCK if piece.packed else first
            for tensor, part in zip(tensors, pack_mxfp4(values) if piece.packed else [values], strict=True):
                target = tensor[matrix] if piece.is_expert_matrix else tensor
                target.narrow(axis, offset, part.shape[axis]).copy_(part)
        return tensors


def exact_in_bf16(weights: Weights, pieces: list[TensorMapping]) -> bool:
    return all(values.equal(values.bfloat16().float()) for piece in pieces for *_, values in _runs(weights, piece))


def exact_in_mxfp4(weights: Weights, pieces: list[TensorMapping]) -> bool:
    """Of the experts' matrices."""
    experts = [piece for piece in pieces if piece.is_expert_matrix]
    return all(not piece.shape[1] % MXFP4_BLOCK for piece in experts) and all(
        values.equal(fake_quantize_mxfp4(values)) for piece in experts for *_, values in _runs(weights, piece)
    )


def _runs(weights: Weights, piece: TensorMapping) -> Iterator[tuple[int, int, Tensor]]:
    """The piece in runs of rows: the expert (0 if it has none), the first row and the values. No block is split."""
    matrices, count, *rest = piece.shape if piece.is_expert_matrix else (1, *piece.shape)
    width = math.prod(rest)
    step = max(_RUN // width // MXFP4_BLOCK, 1) * MXFP4_BLOCK
    for matrix in range(matrices):
        for first in range(0, count, step):
            start, rows = piece.start + (matrix * count + first) * width, min(step, count - first)
            yield matrix, first, weights.read(piece.parameter, start, start + rows * width).view(rows, *rest)
