"""Reading ranges of our parameters from the tensors of a published format's safetensors files.

`convert.tensor_mapping` describes how those tensors differ from our parameters. A read takes whole rows from a file,
or in MXFP4 whole bands of 32 rows, and no more of them than the range touches.
"""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from gptoss_train.config.model import MXFP4_BLOCK
from gptoss_train.convert.tensor_mapping import TensorMapping, deinterleave, to_bands
from gptoss_train.errors import UserError
from gptoss_train.kernels.fusion import fusion
from gptoss_train.kernels.packed import BAND_BYTE_ROWS, LARGEST_SAFE_SCALE, decode
from gptoss_train.model.weights import CPU

FLOAT_DTYPES = ("BF16", "F16", "F32", "F64")

_NAN_SCALE = 255

# Two matrices are compared this many rows at a time.
_COMPARED_ROWS = 4096


@dataclass(frozen=True)
class StoredTensor:
    """A tensor as the header of its safetensors file describes it."""

    file: Path
    name: str
    dtype: str
    shape: tuple[int, ...]

    def read(self, *index: slice) -> Tensor:
        """Read a slice of the tensor, in its stored dtype."""
        # The file is mapped anew for each read. A lasting map would keep every page that was read in memory.
        with safe_open(self.file, "pt") as file:
            return file.get_slice(self.name)[index or slice(None)]


def read_header(path: Path) -> list[StoredTensor]:
    """List the tensors of a safetensors file without reading their values."""
    tensors = []
    try:
        with safe_open(path, "pt") as file:
            for name in file.keys():  # noqa: SIM118
                view = file.get_slice(name)
                tensors.append(StoredTensor(path, name, view.get_dtype(), tuple(view.get_shape())))
    except (OSError, SafetensorError) as error:
        raise UserError(
            f"{path} is missing or incomplete ({error}). Fetch it again; in a git clone, with `git lfs pull`."
        ) from None
    return tensors


@dataclass(frozen=True)
class TensorFiles:
    """Stored tensors, under the names that the mappings use. MXFP4 travels to `device` in 4 bits, to be decoded."""

    tensors: Mapping[str, StoredTensor]
    device: torch.device = CPU

    def read(self, mapping: TensorMapping, start: int, stop: int) -> Tensor:
        """Return those of elements start..stop of a flattened parameter that lie within `mapping`, in fp32."""
        start = max(start, mapping.start)
        stop = max(start, min(stop, mapping.stop))
        result = torch.empty(stop - start, dtype=torch.float32, device=self.device if mapping.packed else CPU)
        if start < stop:
            _copy_overlaps(self._read_chunks(mapping, start, stop), result, start)
        return result

    def read_packed(self, mapping: TensorMapping, start: int, stop: int) -> Tensor:
        """Return bytes start..stop of a packed matrix, in the order of `kernels.packed`. Nothing is decoded."""
        _, inputs, outputs = mapping.shape
        bands_per_expert = inputs // MXFP4_BLOCK
        band_bytes = BAND_BYTE_ROWS * outputs

        def read_chunks() -> Iterator[tuple[int, Tensor]]:
            ranges = _split_by_expert(start // band_bytes, math.ceil(stop / band_bytes), bands_per_expert)
            for expert, first, last in ranges:
                offset = (expert * bands_per_expert + first) * band_bytes
                yield offset, self._read_bands(mapping, expert, first, last).flatten()

        result = torch.empty(stop - start, dtype=torch.uint8)
        if start < stop:
            _copy_overlaps(read_chunks(), result, start)
        return result

    def are_equal(self, first_name: str, second_name: str) -> bool:
        """Compare two stored matrices, a few rows at a time."""
        first = self.tensors[first_name]
        second = self.tensors[second_name]
        if first.shape != second.shape:
            return False
        row_count = first.shape[0]
        for start in range(0, row_count, _COMPARED_ROWS):
            rows = slice(start, min(start + _COMPARED_ROWS, row_count))
            if not torch.equal(first.read(rows).float(), second.read(rows).float()):
                return False
        return True

    def _read_chunks(self, mapping: TensorMapping, start: int, stop: int) -> Iterator[tuple[int, Tensor]]:
        """Read whole rows that cover `start` to `stop` of the flattened parameter, one expert at a time.

        Yields each chunk's offset in the flattened parameter, and its values, flattened in our layout.
        """
        width = mapping.shape[-1] if len(mapping.shape) > 1 else 1
        first_row = (start - mapping.start) // width
        stop_row = math.ceil((stop - mapping.start) / width)
        if not mapping.is_expert_matrix:
            rows = self.tensors[mapping.name].read(slice(first_row, stop_row))
            yield mapping.start + first_row * width, _in_our_order(rows, mapping).flatten()
            return

        rows_per_expert = mapping.shape[1]
        for expert, first, last in _split_by_expert(first_row, stop_row, rows_per_expert):
            offset = (expert * rows_per_expert + first) * width
            yield offset, self._read_expert_rows(mapping, expert, first, last).flatten()

    def _read_expert_rows(self, mapping: TensorMapping, expert: int, start: int, stop: int) -> Tensor:
        """Read the rows from `start` to `stop` of one expert's [inputs, outputs] matrix."""
        if mapping.packed:
            bands = self._read_bands(mapping, expert, start // MXFP4_BLOCK, math.ceil(stop / MXFP4_BLOCK))
            skipped = start % MXFP4_BLOCK
            return _decode_uncompiled(bands.to(self.device))[skipped : skipped + stop - start]

        tensor = self.tensors[mapping.name]
        this_expert = slice(expert, expert + 1)
        if mapping.is_transposed:
            rows = tensor.read(this_expert, slice(None), slice(start, stop))[0].T
        else:
            rows = tensor.read(this_expert, slice(start, stop))[0]
        return _in_our_order(rows, mapping)

    def _read_bands(self, mapping: TensorMapping, expert: int, start: int, stop: int) -> Tensor:
        """Read some bands of one expert's packed matrix, as uint8 [bands, 17, outputs]. All their values are finite."""
        index = (slice(expert, expert + 1), slice(None), slice(start, stop))
        stored_blocks, stored_scales = (self.tensors[name] for name in mapping.stored_shapes)
        scales = stored_scales.read(*index)[0]
        bands = _in_our_order(to_bands(stored_blocks.read(*index)[0], scales), mapping).contiguous()

        where = f"{stored_scales.file.parent}: {mapping.name}"
        largest_scale = int(scales.max())
        if largest_scale == _NAN_SCALE:
            raise UserError(f"{where} has a scale that stands for NaN. Fetch the model again.")
        if largest_scale > LARGEST_SAFE_SCALE and not _decode_uncompiled(bands).isfinite().all():
            raise UserError(f"{where} holds NaN or infinity, since a scale overflows. Fetch the model again.")
        return bands


def _split_by_expert(start: int, stop: int, per_expert: int) -> Iterator[tuple[int, int, int]]:
    """Cut a range of rows or bands where an expert ends. Yields each expert, and the range within that expert."""
    for expert in range(start // per_expert, math.ceil(stop / per_expert)):
        before = expert * per_expert
        yield expert, max(start - before, 0), min(stop - before, per_expert)


def _copy_overlaps(chunks: Iterator[tuple[int, Tensor]], result: Tensor, start: int) -> None:
    """Fill `result`, which begins at `start`, from chunks that come with their offsets and may reach beyond it."""
    for offset, chunk in chunks:
        first = max(start, offset)
        last = min(start + len(result), offset + len(chunk))
        result[first - start : last - start] = chunk[first - offset : last - offset]


def _in_our_order(columns: Tensor, mapping: TensorMapping) -> Tensor:
    return deinterleave(columns) if mapping.is_interleaved else columns


def _decode_uncompiled(bands: Tensor) -> Tensor:
    # Every range has another size, and would be compiled anew.
    with fusion(False):
        return decode(bands, torch.float32)
