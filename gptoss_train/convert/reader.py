"""Reading a folder in a published format, range by range."""

import logging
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
    adapter_refusal,
    check_model_files,
    check_no_adapter,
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
from gptoss_train.errors import UserError
from gptoss_train.model.weights import CPU

logger = logging.getLogger(__name__)

_HARMONY_ID, _HARMONY_SIZE = "openai/gpt-oss-20b", 200_019
_COMPARED_ROWS = 4096
_WITHIN_BASE_MODEL = ("embed_tokens.", "layers.", "norm.")  # transformers also takes these without "model."
_FLOATS = ("BF16", "F16", "F32", "F64")
# Tensors that may go unread. Buffers follow from the config, and no logit depends on a value head.
_BUFFER = re.compile(r"rotary_emb\.(original_)?inv_freq$|\._extra_state$")
_VALUE_HEAD = re.compile(r"^(v_head|value_head)\.")
_ADAPTER_TENSOR = re.compile(r"(^|\.)lora_", re.IGNORECASE)


@dataclass(frozen=True)
class _Entry:
    file: Path
    name: str
    dtype: str
    shape: tuple[int, ...]


class PublishedModel:
    def __init__(self, folder: Path, device: torch.device = CPU) -> None:
        """MXFP4 goes to `device` in 4 bits and is decoded there. A CPU takes minutes over OpenAI's release."""
        self.folder = folder
        self._device = device
        self.config, self.rope, self._naming = read_architecture(folder)
        settings = read_json(folder / CONFIG_FILE)
        self._entries = _list_tensors(folder, settings)
        for name in [name for name in self._entries if name.startswith(_WITHIN_BASE_MODEL)]:
            if self._naming is huggingface.NAMING and f"model.{name}" not in self._entries:
                self._entries[f"model.{name}"] = self._entries.pop(name)
        if self.config.tie_word_embeddings:
            self._settle_tie()
        pieces = [self._as_stored(piece) for piece in map_tensors(self.config, self._naming)]
        _check_tensors(folder, pieces, self._entries)
        self._pieces: dict[str, list[TensorMapping]] = {}
        for piece in pieces:
            self._pieces.setdefault(piece.parameter, []).append(piece)

    @cached_property
    def tokenizer(self) -> Tokenizer | None:
        if (self.folder / tokenizing.TOKENIZER_FILE).is_file():
            return Tokenizer.load(self.folder)
        if self._naming is not original.NAMING or self.config.vocab_size < _HARMONY_SIZE:
            return None
        try:
            return tokenizing.download_tokenizer(_HARMONY_ID, tokenizing.END_OF_TEXT)
        except UserError:
            raise UserError(
                f"{self.folder} uses the o200k_harmony tokenizer, which could not be fetched from the Hub. "
                f"Check the network, or put the {tokenizing.TOKENIZER_FILE} of {_HARMONY_ID} in that folder."
            ) from None

    def read(self, name: str, start: int, stop: int) -> Tensor:
        if name not in self._pieces:
            raise UserError(f"{self.folder} has no parameter {name}. Its first is {next(iter(self._pieces))}.")
        size = self._pieces[name][-1].stop
        if not 0 <= start <= stop <= size:
            raise UserError(f"{name} has {size:,} values in {self.folder}, so {start}..{stop} is not a range of it.")
        is_packed = any(piece.packed for piece in self._pieces[name])
        out = torch.empty(stop - start, dtype=torch.float32, device=self._device if is_packed else CPU)
        for piece in self._pieces[name]:
            low, high = max(start, piece.start), min(stop, piece.stop)
            if low >= high:
                continue
            for offset, values in self._runs(piece, low - piece.start, high - piece.start):
                offset += piece.start
                first, last = max(low, offset), min(high, offset + len(values))
                out[first - start : last - start] = values[first - offset : last - offset]
        return out

    def stored_name(self, name: str, index: int) -> str:
        """Return the files' name for the tensor that holds element `index` of a parameter, or else its last part."""
        pieces = self._pieces[name]
        return next((piece for piece in pieces if index < piece.stop), pieces[-1]).name

    def _as_stored(self, piece: TensorMapping) -> TensorMapping:
        has_packed = piece.as_packed().stored_shapes.keys() & self._entries.keys()
        return piece.as_packed() if has_packed else piece

    def _settle_tie(self) -> None:
        """As transformers does: a tied matrix may be stored under either name or both, and two that differ stay so."""
        embedding, head = (self._naming.top[name] for name in ("embedding.weight", "head.weight"))
        if head not in self._entries:
            return
        shape = self._entries.setdefault(embedding, self._entries[head]).shape
        parts = (slice(start, min(start + _COMPARED_ROWS, shape[0])) for start in range(0, shape[0], _COMPARED_ROWS))
        same = (torch.equal(self._slice(head, part).float(), self._slice(embedding, part).float()) for part in parts)
        if self._entries[head].shape == shape and all(same):
            del self._entries[head]
        else:
            self.config.tie_word_embeddings = False
            logger.warning(
                f"{self.folder} has tie_word_embeddings=true, but {head} differs from {embedding}. Both are used."
            )

    def _runs(self, piece: TensorMapping, start: int, stop: int) -> Iterator[tuple[int, Tensor]]:
        """Flat runs of whole rows in our layout, each with its offset, that cover start..stop of the piece."""
        width = piece.shape[-1] if len(piece.shape) > 1 else 1
        first, last = start // width, math.ceil(stop / width)
        if not piece.is_expert_matrix:
            rows = self._slice(piece.name, slice(first, last))
            yield first * width, (deinterleave(rows) if piece.interleaved else rows).flatten()
            return
        inputs = piece.shape[1]
        for expert in range(first // inputs, math.ceil(last / inputs)):
            low, high = max(first - expert * inputs, 0), min(last - expert * inputs, inputs)
            rows = self._expert_rows(piece, expert, low, high)
            yield (expert * inputs + low) * width, (deinterleave(rows) if piece.interleaved else rows).flatten()

    def _expert_rows(self, piece: TensorMapping, expert: int, first: int, last: int) -> Tensor:
        """Rows first..last of one expert's [in, out] matrix."""
        one, every = slice(expert, expert + 1), slice(None)
        if not piece.transposed:
            return self._slice(piece.name, one, slice(first, last))[0]
        if not piece.packed:
            return self._slice(piece.name, one, every, slice(first, last))[0].T
        groups = slice(first // MXFP4_BLOCK, math.ceil(last / MXFP4_BLOCK))
        blocks, scales = (self._slice(name, one, every, groups)[0] for name in piece.stored_shapes)
        if scales.max() == NAN_SCALE:
            raise UserError(f"{self.folder}: {piece.name} has a scale that stands for NaN. Fetch the model again.")
        values = unpack_mxfp4(blocks.to(self._device), scales.to(self._device))
        return values.T[first % MXFP4_BLOCK :][: last - first]

    def _slice(self, name: str, *index: slice) -> Tensor:
        # Mapped afresh each time: a lasting map would keep every page that was read in this process's memory.
        with safe_open(self._entries[name].file, "pt") as file:
            return file.get_slice(self._entries[name].name)[index]


def read_architecture(folder: Path) -> tuple[ModelConfig, RopeScaling, TensorNames]:
    check_no_adapter(folder, list_file_names(folder))
    path = folder / CONFIG_FILE
    settings = read_json(path)
    published = huggingface if "model_type" in settings else original
    try:
        config, rope = published.read_config(settings)
        config.check()
    except UserError as error:
        raise UserError(f"{path}: {error}") from None
    return config, rope, published.NAMING


def _all_files(folder: Path) -> list[Path]:
    # macOS leaves a hidden ._NAME beside each file that it copies to another file system.
    return sorted(folder.glob("[!.]*.safetensors"))


def _list_tensors(folder: Path, settings: dict[str, Any]) -> dict[str, _Entry]:
    """List the tensors of the files that transformers would choose, or else of all, as OpenAI's loader does."""
    check_model_files(folder, list_file_names(folder), settings)
    _refuse_adapter_tensors(folder)
    chosen = select_weight_files(folder, settings)
    files = chosen or _all_files(folder)
    if not files:
        raise UserError(f"{folder} has no .safetensors files. Pickled weights (.bin, .pt) are never read.")
    if not chosen and "model_type" in settings:
        names = ", ".join(path.name for path in files)
        logger.warning(f"{folder} has no {SINGLE_FILE} and no index, so transformers cannot load it. Reading {names}.")
    entries: dict[str, _Entry] = {}
    for path in files:
        for entry in _tensors_in(path):
            if entry.name in entries and not _is_indexed_in(path, entry.name, folder, settings):
                first = entries[entry.name].file
                raise UserError(f"{entry.name} is in both {first} and {path}. Remove the stale file.")
            entries[entry.name] = entry
    return entries


def _tensors_in(path: Path) -> list[_Entry]:
    try:
        with safe_open(path, "pt") as file:
            slices = {name: file.get_slice(name) for name in file.keys()}  # noqa: SIM118
            return [_Entry(path, name, each.get_dtype(), tuple(each.get_shape())) for name, each in slices.items()]
    except (OSError, SafetensorError) as error:
        raise UserError(
            f"{path} is missing or incomplete ({error}). Fetch it again; in a git clone, with `git lfs pull`."
        ) from None


def _is_indexed_in(shard: Path, name: str, folder: Path, settings: dict[str, Any]) -> bool:
    """Return whether the index puts a tensor in this shard. transformers takes the last copy, whatever it says."""
    index = folder / str(settings.get("transformers_weights") or INDEX_FILE)
    return index.is_file() and folder / str(read_json(index)["weight_map"].get(name)) == shard


def _refuse_adapter_tensors(folder: Path) -> None:
    """Refuse an adapter in any file, be that one of the model's or another beside them."""
    for path in _all_files(folder):
        try:
            entries = _tensors_in(path)
        except UserError:  # It is named later, if the model needs it.
            continue
        for entry in entries:
            if _ADAPTER_TENSOR.search(entry.name):
                raise adapter_refusal(folder, f"{entry.name} in {path.name}")


def _check_tensors(folder: Path, pieces: list[TensorMapping], entries: dict[str, _Entry]) -> None:
    """Refuse unless the config and the files have the same tensors, but for those that are known to be harmless."""
    faults: dict[str, list[str]] = {"Missing": [], "Misshapen": [], "Of the wrong type": []}
    unused = dict(entries)
    for piece in pieces:
        for name, shape in piece.stored_shapes.items():
            entry = unused.pop(name, None)
            if entry is None:
                faults["Missing"].append(name)
            elif entry.shape != shape:
                faults["Misshapen"].append(f"{name} is {list(entry.shape)}, not {list(shape)}")
            elif entry.dtype not in (("U8",) if piece.packed else _FLOATS):
                faults["Of the wrong type"].append(f"{name} is {entry.dtype}")
    faults["Unused"] = [name for name in unused if not _BUFFER.search(name) and not _VALUE_HEAD.search(name)]
    if report := [f"{kind}: {_first_few(names)}." for kind, names in faults.items() if names]:
        raise UserError(
            f"The tensors in {folder} do not fit its {CONFIG_FILE}. {' '.join(report)} Check that all of the files "
            f"come from the same model, and correct {CONFIG_FILE}, or remove tensors that the model does not use."
        )
    if value_head := [name for name in unused if _VALUE_HEAD.search(name)]:
        logger.warning(f"{folder} has a value head, on which no logit depends. Unused: {_first_few(value_head)}.")


def _first_few(names: list[str]) -> str:
    rest = f"; and {len(names) - 3} more" if len(names) > 3 else ""
    return "; ".join(names[:3]) + rest
