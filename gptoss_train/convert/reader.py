"""Reading the weights of a folder in Hugging Face's or OpenAI's original format.

Opening a folder checks every tensor's name, shape and type against config.json, and reads no weights. After that, any
range of one of our parameters can be read, so that a rank reads only its own shard of the model.
`convert.tensor_mapping` describes how the stored tensors differ from our parameters.
"""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from gptoss_train.config.model import MXFP4_BLOCK, ModelConfig, RopeScaling
from gptoss_train.convert import huggingface, original
from gptoss_train.convert.model_files import (
    CONFIG_FILE,
    INDEX_FILE,
    SINGLE_FILE,
    adapter_error,
    check_model_files,
    check_no_adapter,
    is_huggingface_config,
    list_file_names,
    read_json,
    select_weight_files,
)
from gptoss_train.convert.tensor_mapping import (
    NAN_SCALE,
    TensorMapping,
    TensorNames,
    deinterleave,
    map_tensors,
    unpack_mxfp4,
)
from gptoss_train.data.tokenizer import core as tokenizing
from gptoss_train.data.tokenizer.core import Tokenizer
from gptoss_train.data.tokenizer.hf_files import TOKENIZER_FILE
from gptoss_train.errors import UserError
from gptoss_train.kernels.packed import BAND_BYTE_ROWS
from gptoss_train.model.weights import CPU
from gptoss_train.terminal import get_logger

logger = get_logger(__name__)

# The original format has no tokenizer files. A model with at least this vocabulary uses o200k_harmony.
_HARMONY_SIZE = 200_019
_HARMONY_HUB_ID = "openai/gpt-oss-20b"

# A tied head is compared with the embedding this many rows at a time.
_COMPARED_ROWS = 4096

# transformers also accepts these names without the prefix "model.".
_BASE_MODEL_PREFIXES = ("embed_tokens.", "layers.", "norm.")
_FLOAT_DTYPES = ("BF16", "F16", "F32", "F64")

# Two kinds of tensor may go unread. Buffers follow from the config, and no logit depends on a value head.
_BUFFER_NAME = re.compile(r"rotary_emb\.(original_)?inv_freq$|\._extra_state$")
_VALUE_HEAD_NAME = re.compile(r"^(v_head|value_head)\.")
_ADAPTER_NAME = re.compile(r"(^|\.)lora_", re.IGNORECASE)


@dataclass(frozen=True)
class _StoredTensor:
    """A tensor as the header of its safetensors file describes it."""

    file: Path
    name: str
    dtype: str
    shape: tuple[int, ...]


class PublishedModel:
    """The weights in a Hugging Face folder, or in a folder in OpenAI's original format.

    Experts in MXFP4 travel to `device` in 4 bits and are decoded there, since a CPU takes minutes to decode OpenAI's
    release.
    """

    def __init__(self, folder: Path, device: torch.device = CPU) -> None:
        self.folder = folder
        self._device = device
        self.config, self.rope, self._names = read_architecture(folder)

        self._tensors = _list_tensors(folder, read_json(folder / CONFIG_FILE))
        if self._names is huggingface.TENSOR_NAMES:
            self._add_base_model_prefix()
        if self.config.tie_word_embeddings:
            self._resolve_tied_head()

        mappings = [self._detect_packing(mapping) for mapping in map_tensors(self.config, self._names)]
        _check_tensors(folder, mappings, self._tensors)
        self._mappings: dict[str, list[TensorMapping]] = {}
        for mapping in mappings:
            self._mappings.setdefault(mapping.parameter, []).append(mapping)

    @cached_property
    def tokenizer(self) -> Tokenizer | None:
        """The folder's tokenizer, or o200k_harmony for OpenAI's original release, or None if there is neither."""
        if (self.folder / TOKENIZER_FILE).is_file():
            return Tokenizer.load(self.folder)
        if self._names is not original.TENSOR_NAMES or self.config.vocab_size < _HARMONY_SIZE:
            return None
        try:
            return tokenizing.download_tokenizer(_HARMONY_HUB_ID, tokenizing.END_OF_TEXT)
        except UserError:
            raise UserError(
                f"{self.folder} uses the o200k_harmony tokenizer, which could not be fetched from the Hub. "
                f"Check the network, or put the {TOKENIZER_FILE} of {_HARMONY_HUB_ID} in that folder."
            ) from None

    def read(self, name: str, start: int, stop: int) -> Tensor:
        """Return the elements from `start` to `stop` of one of our parameters, flattened and in fp32."""
        if name not in self._mappings:
            first_name = next(iter(self._mappings))
            raise UserError(f"{self.folder} has no parameter {name}. Its first is {first_name}.")
        mappings = self._mappings[name]
        size = mappings[-1].stop
        if not 0 <= start <= stop <= size:
            raise UserError(f"{name} has {size:,} values in {self.folder}, so {start}..{stop} is not a range of it.")

        is_packed = any(mapping.packed for mapping in mappings)
        device = self._device if is_packed else CPU
        result = torch.empty(stop - start, dtype=torch.float32, device=device)
        for mapping in mappings:
            wanted_start = max(start, mapping.start)
            wanted_stop = min(stop, mapping.stop)
            if wanted_start >= wanted_stop:
                continue
            # Files are read in whole rows, so a chunk may reach beyond the wanted range at either end.
            for chunk_start, chunk in self._read_chunks(mapping, wanted_start, wanted_stop):
                first = max(wanted_start, chunk_start)
                last = min(wanted_stop, chunk_start + len(chunk))
                result[first - start : last - start] = chunk[first - chunk_start : last - chunk_start]
        return result

    @cached_property
    def packed(self) -> frozenset[str]:
        """The names of our parameters that the files store in whole blocks of MXFP4."""
        first_mappings = [mappings[0] for mappings in self._mappings.values()]
        packed = [mapping for mapping in first_mappings if mapping.packed]
        return frozenset(mapping.parameter for mapping in packed if mapping.shape[1] % MXFP4_BLOCK == 0)

    def read_packed(self, name: str, start: int, stop: int) -> Tensor:
        """Return bytes start..stop of a packed matrix, in the order of `kernels.packed`. Nothing is decoded."""
        (mapping,) = self._mappings[name]
        _, inputs, outputs = mapping.shape
        expert_bytes = inputs // MXFP4_BLOCK * BAND_BYTE_ROWS * outputs
        result = torch.empty(stop - start, dtype=torch.uint8)
        for expert in range(start // expert_bytes, math.ceil(stop / expert_bytes)):
            offset = expert * expert_bytes
            first = max(start, offset)
            last = min(stop, offset + expert_bytes)
            bands = self._read_expert_bands(mapping, expert).flatten()
            result[first - start : last - start] = bands[first - offset : last - offset]
        return result

    def _read_expert_bands(self, mapping: TensorMapping, expert: int) -> Tensor:
        """Read one expert's packed matrix, as uint8 [bands, 17, outputs]."""
        blocks_name, scales_name = mapping.stored_shapes
        blocks = self._read_slice(blocks_name, slice(expert, expert + 1))[0]
        scales = self._read_slice(scales_name, slice(expert, expert + 1))[0]
        if scales.max() == NAN_SCALE:
            raise UserError(f"{self.folder}: {mapping.name} has a scale that stands for NaN. Fetch the model again.")
        bands = torch.cat([blocks, scales[..., None]], dim=-1).permute(1, 2, 0)
        return deinterleave(bands) if mapping.is_interleaved else bands

    def stored_name(self, name: str, index: int) -> str:
        """Return the files' name for the tensor that holds element `index` of one of our parameters."""
        mappings = self._mappings[name]
        for mapping in mappings:
            if index < mapping.stop:
                return mapping.name
        return mappings[-1].name

    def _add_base_model_prefix(self) -> None:
        """List the tensors that were saved without "model." under their full names."""
        for name in list(self._tensors):
            full_name = f"model.{name}"
            if name.startswith(_BASE_MODEL_PREFIXES) and full_name not in self._tensors:
                self._tensors[full_name] = self._tensors.pop(name)

    def _detect_packing(self, mapping: TensorMapping) -> TensorMapping:
        """Return the mapping's MXFP4 form if the files hold its blocks or scales, and otherwise the mapping itself."""
        packed = mapping.as_packed()
        is_stored_packed = any(name in self._tensors for name in packed.stored_shapes)
        return packed if is_stored_packed else mapping

    def _resolve_tied_head(self) -> None:
        """Decide what `tie_word_embeddings=true` means for these files, as transformers does.

        A tied matrix may be stored under either name or under both. Two matrices that differ are not tied.
        """
        embedding = self._names.top["embedding.weight"]
        head = self._names.top["head.weight"]
        if head not in self._tensors:
            return
        self._tensors.setdefault(embedding, self._tensors[head])
        if self._are_equal(head, embedding):
            del self._tensors[head]
            return
        self.config.tie_word_embeddings = False
        logger.warning(
            f"{self.folder} has tie_word_embeddings=true, but {head} differs from {embedding}. Both are used."
        )

    def _are_equal(self, first_name: str, second_name: str) -> bool:
        """Compare two stored matrices, a few rows at a time."""
        shape = self._tensors[first_name].shape
        if shape != self._tensors[second_name].shape:
            return False
        for start in range(0, shape[0], _COMPARED_ROWS):
            rows = slice(start, min(start + _COMPARED_ROWS, shape[0]))
            first = self._read_slice(first_name, rows).float()
            second = self._read_slice(second_name, rows).float()
            if not torch.equal(first, second):
                return False
        return True

    def _read_chunks(self, mapping: TensorMapping, start: int, stop: int) -> Iterator[tuple[int, Tensor]]:
        """Read whole rows that cover `start` to `stop` of the flattened parameter, one expert at a time.

        Yields each chunk's offset in the flattened parameter, and its values, flattened in our layout.
        """
        width = mapping.shape[-1] if len(mapping.shape) > 1 else 1
        first_row = (start - mapping.start) // width
        stop_row = math.ceil((stop - mapping.start) / width)

        def as_chunk(row: int, rows: Tensor) -> tuple[int, Tensor]:
            if mapping.is_interleaved:
                rows = deinterleave(rows)
            return mapping.start + row * width, rows.flatten()

        if not mapping.is_expert_matrix:
            yield as_chunk(first_row, self._read_slice(mapping.name, slice(first_row, stop_row)))
            return

        rows_per_expert = mapping.shape[1]
        first_expert = first_row // rows_per_expert
        stop_expert = math.ceil(stop_row / rows_per_expert)
        for expert in range(first_expert, stop_expert):
            rows_before = expert * rows_per_expert
            first = max(first_row - rows_before, 0)
            last = min(stop_row - rows_before, rows_per_expert)
            yield as_chunk(rows_before + first, self._read_expert_rows(mapping, expert, first, last))

    def _read_expert_rows(self, mapping: TensorMapping, expert: int, start: int, stop: int) -> Tensor:
        """Read the rows from `start` to `stop` of one expert's [inputs, outputs] matrix."""
        this_expert = slice(expert, expert + 1)
        inputs = slice(start, stop)
        all_outputs = slice(None)
        if not mapping.is_transposed:
            return self._read_slice(mapping.name, this_expert, inputs)[0]
        if not mapping.packed:
            return self._read_slice(mapping.name, this_expert, all_outputs, inputs)[0].T

        covering_blocks = slice(start // MXFP4_BLOCK, math.ceil(stop / MXFP4_BLOCK))
        blocks_name, scales_name = mapping.stored_shapes
        blocks = self._read_slice(blocks_name, this_expert, all_outputs, covering_blocks)[0]
        scales = self._read_slice(scales_name, this_expert, all_outputs, covering_blocks)[0]
        if scales.max() == NAN_SCALE:
            raise UserError(f"{self.folder}: {mapping.name} has a scale that stands for NaN. Fetch the model again.")

        rows = unpack_mxfp4(blocks.to(self._device), scales.to(self._device)).T
        skipped = start % MXFP4_BLOCK
        return rows[skipped : skipped + stop - start]

    def _read_slice(self, name: str, *index: slice) -> Tensor:
        # The file is mapped anew for each read. A lasting map would keep every page that was read in memory.
        tensor = self._tensors[name]
        with safe_open(tensor.file, "pt") as file:
            return file.get_slice(tensor.name)[index]


def read_architecture(folder: Path) -> tuple[ModelConfig, RopeScaling, TensorNames]:
    """Read a folder's config.json, in either format. Returns the architecture, the RoPE and the tensor names."""
    check_no_adapter(folder, list_file_names(folder))
    path = folder / CONFIG_FILE
    settings = read_json(path)
    model_format = huggingface if is_huggingface_config(settings) else original
    try:
        config, rope = model_format.read_config(settings)
        config.check()
    except UserError as error:
        raise UserError(f"{path}: {error}") from None
    return config, rope, model_format.TENSOR_NAMES


def _list_tensors(folder: Path, settings: dict[str, Any]) -> dict[str, _StoredTensor]:
    """List the tensors in the files that transformers would choose, or else in all files, as OpenAI's loader does."""
    check_model_files(folder, list_file_names(folder), settings)
    _check_no_adapter_tensors(folder)

    selected_files = select_weight_files(folder, settings)
    files = selected_files or _list_safetensors_files(folder)
    if not files:
        raise UserError(f"{folder} has no .safetensors files. Pickled weights (.bin, .pt) are never read.")
    if not selected_files and is_huggingface_config(settings):
        names = ", ".join(path.name for path in files)
        logger.warning(f"{folder} has no {SINGLE_FILE} and no index, so transformers cannot load it. Reading {names}.")

    tensors: dict[str, _StoredTensor] = {}
    for path in files:
        for tensor in _read_header(path):
            # transformers takes the last copy of a tensor, which is right only if the index names that copy.
            if tensor.name in tensors and not _is_in_index(tensor, folder, settings):
                earlier_file = tensors[tensor.name].file
                raise UserError(f"{tensor.name} is in both {earlier_file} and {path}. Remove the stale file.")
            tensors[tensor.name] = tensor
    return tensors


def _list_safetensors_files(folder: Path) -> list[Path]:
    # macOS leaves a hidden ._NAME beside each file that it copies to another file system.
    return sorted(folder.glob("[!.]*.safetensors"))


def _read_header(path: Path) -> list[_StoredTensor]:
    """List the tensors of a safetensors file without reading their values."""
    tensors = []
    try:
        with safe_open(path, "pt") as file:
            for name in file.keys():  # noqa: SIM118
                view = file.get_slice(name)
                tensors.append(_StoredTensor(path, name, view.get_dtype(), tuple(view.get_shape())))
    except (OSError, SafetensorError) as error:
        raise UserError(
            f"{path} is missing or incomplete ({error}). Fetch it again; in a git clone, with `git lfs pull`."
        ) from None
    return tensors


def _is_in_index(tensor: _StoredTensor, folder: Path, settings: dict[str, Any]) -> bool:
    """Return whether the model's index places a tensor in the file in which it was found."""
    index_path = folder / str(settings.get("transformers_weights") or INDEX_FILE)
    if not index_path.is_file():
        return False
    indexed_file = read_json(index_path)["weight_map"].get(tensor.name)
    return folder / str(indexed_file) == tensor.file


def _check_no_adapter_tensors(folder: Path) -> None:
    """Refuse an adapter's tensor in any safetensors file of the folder, whether the model uses that file or not."""
    for path in _list_safetensors_files(folder):
        try:
            tensors = _read_header(path)
        except UserError:
            # If the model needs this file, the error is raised again when its tensors are listed.
            continue
        for tensor in tensors:
            if _ADAPTER_NAME.search(tensor.name):
                raise adapter_error(folder, f"{tensor.name} in {path.name}")


def _check_tensors(folder: Path, mappings: list[TensorMapping], tensors: dict[str, _StoredTensor]) -> None:
    """Refuse files whose tensors are not exactly those that the config implies, apart from harmless extra ones."""
    missing = []
    misshapen = []
    mistyped = []
    unused = dict(tensors)
    for mapping in mappings:
        allowed_dtypes = ("U8",) if mapping.packed else _FLOAT_DTYPES
        for name, shape in mapping.stored_shapes.items():
            tensor = unused.pop(name, None)
            if tensor is None:
                missing.append(name)
            elif tensor.shape != shape:
                misshapen.append(f"{name} is {list(tensor.shape)}, not {list(shape)}")
            elif tensor.dtype not in allowed_dtypes:
                mistyped.append(f"{name} is {tensor.dtype}")

    value_head = [name for name in unused if _VALUE_HEAD_NAME.search(name)]
    unexpected = [name for name in unused if name not in value_head and not _BUFFER_NAME.search(name)]
    mismatches = {
        "Missing": missing,
        "Misshapen": misshapen,
        "Of the wrong type": mistyped,
        "Unused": unexpected,
    }
    sentences = [f"{kind}: {_format_first_three(names)}." for kind, names in mismatches.items() if names]
    if sentences:
        raise UserError(
            f"The tensors in {folder} do not fit its {CONFIG_FILE}. {' '.join(sentences)} Check that all of the files "
            f"come from the same model, and correct {CONFIG_FILE}, or remove tensors that the model does not use."
        )
    if value_head:
        names = _format_first_three(value_head)
        logger.warning(f"{folder} has a value head, on which no logit depends. Unused: {names}.")


def _format_first_three(items: list[str]) -> str:
    text = "; ".join(items[:3])
    if len(items) > 3:
        text += f"; and {len(items) - 3} more"
    return text
