"""Reading the weights of a folder in Hugging Face's or OpenAI's original format.

Opening a folder checks every tensor's name, shape and type against config.json, and reads no weights. After that, any
range of one of our parameters can be read, so that a rank reads only its own shard of the model.
`convert.tensor_mapping` describes how the stored tensors differ from our parameters.
"""

import re
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from gptoss_train.config.model import MXFP4_BLOCK, ModelConfig, RopeScaling
from gptoss_train.convert import huggingface, original
from gptoss_train.convert.merge_record import read_merged
from gptoss_train.convert.model_files import (
    ADAPTER_CONFIG_FILE,
    ADAPTER_WEIGHTS_FILE,
    CONFIG_FILE,
    INDEX_FILE,
    MERGE_ADVICE,
    SINGLE_FILE,
    check_model_files,
    has_base_weights,
    is_huggingface_config,
    list_file_names,
    read_json,
    select_weight_files,
)
from gptoss_train.convert.tensor_files import FLOAT_DTYPES, StoredTensor, TensorFiles, read_header
from gptoss_train.convert.tensor_mapping import TensorMapping, TensorNames, map_tensors
from gptoss_train.data.tokenizer import core as tokenizing
from gptoss_train.data.tokenizer.core import Tokenizer
from gptoss_train.data.tokenizer.hf_files import TOKENIZER_FILE
from gptoss_train.errors import UserError
from gptoss_train.model.weights import CPU
from gptoss_train.terminal import get_logger

logger = get_logger(__name__)

# The original format has no tokenizer files. A model with at least this vocabulary uses o200k_harmony.
_HARMONY_SIZE = 200_019
_HARMONY_HUB_ID = "openai/gpt-oss-20b"

# transformers also accepts these names without the prefix "model.".
_BASE_MODEL_PREFIXES = ("embed_tokens.", "layers.", "norm.")

# Two kinds of tensor may go unread. Buffers follow from the config, and no logit depends on a value head.
_BUFFER_NAME = re.compile(r"rotary_emb\.(original_)?inv_freq$|\._extra_state$")
_VALUE_HEAD_NAME = re.compile(r"^(v_head|value_head)\.")
_ADAPTER_NAME = re.compile(r"(^|\.)lora_", re.IGNORECASE)


class PublishedModel:
    """The weights in a Hugging Face folder, or in a folder in OpenAI's original format.

    Experts in MXFP4 travel to `device` in 4 bits and are decoded there, since a CPU takes minutes to decode OpenAI's
    release. An adapter in the folder is not applied: `convert.peft_reader` does that.
    """

    def __init__(self, folder: Path, device: torch.device = CPU) -> None:
        self.folder = folder
        self.config, self.rope, self._names = self._read_architecture()

        self._tensors = _list_tensors(folder, read_json(folder / CONFIG_FILE))
        self._files = TensorFiles(self._tensors, device)
        if self.is_huggingface:
            self._add_base_model_prefix()
        if self.config.tie_word_embeddings:
            self._resolve_tied_head()

        mappings = self._map_tensors()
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

        parts = [self._files.read(mapping, start, stop) for mapping in mappings]
        return parts[0] if len(parts) == 1 else torch.cat(parts)

    @cached_property
    def packed(self) -> frozenset[str]:
        """The names of our parameters that the files store in whole blocks of MXFP4."""
        first_mappings = [mappings[0] for mappings in self._mappings.values()]
        packed = [mapping for mapping in first_mappings if mapping.packed]
        return frozenset(mapping.parameter for mapping in packed if mapping.shape[1] % MXFP4_BLOCK == 0)

    def read_packed(self, name: str, start: int, stop: int) -> Tensor:
        """Return bytes start..stop of a packed matrix, in the order of `kernels.packed`. Nothing is decoded."""
        (mapping,) = self._mappings[name]
        return self._files.read_packed(mapping, start, stop)

    @cached_property
    def merged(self) -> frozenset[str]:
        """The names of the matrices into which an export of ours has merged an adapter."""
        first_tensor = next(iter(self._tensors.values()))
        return read_merged(first_tensor.file)

    @property
    def is_huggingface(self) -> bool:
        """Whether the folder is in Hugging Face's format, and not in OpenAI's."""
        return self._names is huggingface.TENSOR_NAMES

    def stored_name(self, name: str, index: int) -> str:
        """Return the files' name for the tensor that holds element `index` of one of our parameters."""
        mappings = self._mappings[name]
        for mapping in mappings:
            if index < mapping.stop:
                return mapping.name
        return mappings[-1].name

    def _read_architecture(self) -> tuple[ModelConfig, RopeScaling, TensorNames]:
        """Return the architecture, the RoPE and the format's tensor names."""
        return read_architecture(self.folder)

    def _map_tensors(self) -> list[TensorMapping]:
        """List the tensors that the files must hold."""
        return [self._detect_packing(mapping) for mapping in map_tensors(self.config, self._names)]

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
        if self._files.are_equal(head, embedding):
            del self._tensors[head]
            return
        self.config.tie_word_embeddings = False
        logger.warning(
            f"{self.folder} has tie_word_embeddings=true, but {head} differs from {embedding}. Both are used."
        )


def read_architecture(folder: Path) -> tuple[ModelConfig, RopeScaling, TensorNames]:
    """Read a folder's config.json, in either format. Returns the architecture, the RoPE and the tensor names."""
    path = folder / CONFIG_FILE
    settings = read_json(path)
    names = list_file_names(folder)
    if ADAPTER_CONFIG_FILE in names and not has_base_weights(names):
        # Beside an adapter alone, this says how a trainer loaded the base, and not how the base is stored.
        settings.pop("quantization_config", None)
    model_format = huggingface if is_huggingface_config(settings) else original
    try:
        config, rope = model_format.read_config(settings)
        config.check()
    except UserError as error:
        raise UserError(f"{path}: {error}") from None
    return config, rope, model_format.TENSOR_NAMES


def _list_tensors(folder: Path, settings: dict[str, Any]) -> dict[str, StoredTensor]:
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

    tensors: dict[str, StoredTensor] = {}
    for path in files:
        for tensor in read_header(path):
            # transformers takes the last copy of a tensor, which is right only if the index names that copy.
            if tensor.name in tensors and not _is_in_index(tensor, folder, settings):
                earlier_file = tensors[tensor.name].file
                raise UserError(f"{tensor.name} is in both {earlier_file} and {path}. Remove the stale file.")
            tensors[tensor.name] = tensor
    return tensors


def _list_safetensors_files(folder: Path) -> list[Path]:
    # macOS leaves a hidden ._NAME beside each file that it copies to another file system.
    return sorted(path for path in folder.glob("[!.]*.safetensors") if path.name != ADAPTER_WEIGHTS_FILE)


def _is_in_index(tensor: StoredTensor, folder: Path, settings: dict[str, Any]) -> bool:
    """Return whether the model's index places a tensor in the file in which it was found."""
    index_path = folder / str(settings.get("transformers_weights") or INDEX_FILE)
    if not index_path.is_file():
        return False
    indexed_file = read_json(index_path)["weight_map"].get(tensor.name)
    return folder / str(indexed_file) == tensor.file


def _check_no_adapter_tensors(folder: Path) -> None:
    """Refuse an adapter's tensor in any file but peft's own, whether the model uses that file or not."""
    for path in _list_safetensors_files(folder):
        try:
            tensors = read_header(path)
        except UserError:
            # If the model needs this file, the error is raised again when its tensors are listed.
            continue
        for tensor in tensors:
            if _ADAPTER_NAME.search(tensor.name):
                raise UserError(
                    f"{folder} holds an adapter ({tensor.name} in {path.name}) outside {ADAPTER_WEIGHTS_FILE}, where "
                    f"peft saves one. {MERGE_ADVICE} For the base alone, use a copy without the adapter."
                )


def _check_tensors(folder: Path, mappings: list[TensorMapping], tensors: dict[str, StoredTensor]) -> None:
    """Refuse files whose tensors are not exactly those that the config implies, apart from harmless extra ones."""
    missing = []
    misshapen = []
    mistyped = []
    unused = dict(tensors)
    for mapping in mappings:
        allowed_dtypes = ("U8",) if mapping.packed else FLOAT_DTYPES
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
    sentences = [f"{kind}: {format_first_three(names)}." for kind, names in mismatches.items() if names]
    if sentences:
        raise UserError(
            f"The tensors in {folder} do not fit its {CONFIG_FILE}. {' '.join(sentences)} Check that all of the files "
            f"come from the same model, and correct {CONFIG_FILE}, or remove tensors that the model does not use."
        )
    if value_head:
        names = format_first_three(value_head)
        logger.warning(f"{folder} has a value head, on which no logit depends. Unused: {names}.")


def format_first_three(items: list[str]) -> str:
    text = "; ".join(items[:3])
    if len(items) > 3:
        text += f"; and {len(items) - 3} more"
    return text
