"""Reading a folder in a published format, range by range."""

import json
import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from gptoss_train.checkpoint.formats import huggingface, original
from gptoss_train.checkpoint.formats.mxfp4 import BLOCK, NAN_SCALE, dequantise
from gptoss_train.checkpoint.formats.pieces import Naming, Piece, deinterleave, list_pieces
from gptoss_train.config.model import ModelConfig, RopeScaling
from gptoss_train.data import tokenizer as tokenizing
from gptoss_train.data.tokenizer import Tokenizer
from gptoss_train.errors import UserError

CONFIG_FILE, GENERATION_FILE, INDEX_FILE = "config.json", "generation_config.json", "model.safetensors.index.json"
WEIGHT_FILES = "model*.safetensors"
COMPANION_FILES = (
    tokenizing.MODEL_FILE, tokenizing.CONFIG_FILE, "special_tokens_map.json", "added_tokens.json",
    "chat_template.jinja", GENERATION_FILE,
)  # fmt: skip

_HARMONY_ID, _HARMONY_SIZE = "openai/gpt-oss-20b", 200_019
_COMPARED_ROWS = 4096
_FLOATS = ("BF16", "F16", "F32", "F64")


@dataclass(frozen=True)
class _Entry:
    file: Path
    dtype: str
    shape: tuple[int, ...]


class PublishedModel:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.config, self.rope, self._naming = read_settings(folder)
        self._entries = _list_tensors(folder)
        pieces = [
            piece.as_packed() if piece.as_packed().stored_shapes.keys() & self._entries.keys() else piece
            for piece in list_pieces(self.config, self._naming)
        ]
        if self.config.tie_word_embeddings:
            self._drop_copy_of_embedding()
        _check_tensors(folder, pieces, self._entries)
        self._pieces: dict[str, list[Piece]] = defaultdict(list)
        for piece in pieces:
            self._pieces[piece.parameter].append(piece)

    @cached_property
    def tokenizer(self) -> Tokenizer | None:
        if (self.folder / tokenizing.MODEL_FILE).is_file():
            return Tokenizer.load(self.folder)
        if self._naming is not original.NAMING or self.config.vocab_size < _HARMONY_SIZE:
            return None
        try:
            return tokenizing.download_tokenizer(_HARMONY_ID, tokenizing.END_OF_TEXT)
        except UserError:
            raise UserError(
                f"{self.folder} uses the o200k_harmony tokenizer, which could not be fetched from the Hub. "
                f"Check the network, or put the {tokenizing.MODEL_FILE} of {_HARMONY_ID} in that folder."
            ) from None

    def read(self, name: str, start: int, stop: int) -> Tensor:
        out = torch.empty(stop - start, dtype=torch.float32)
        for piece in self._pieces[name]:
            low, high = max(start, piece.start), min(stop, piece.stop)
            if low >= high:
                continue
            for offset, values in self._runs(piece, low - piece.start, high - piece.start):
                offset += piece.start
                first, last = max(low, offset), min(high, offset + len(values))
                out[first - start : last - start] = values[first - offset : last - offset]
        return out

    def _drop_copy_of_embedding(self) -> None:
        """Some trainers store a tied matrix under both of its names."""
        embedding, head = (self._naming.top[name] for name in ("embedding.weight", "head.weight"))
        if head not in self._entries or embedding not in self._entries:
            return
        shape = self._entries[embedding].shape
        parts = (slice(start, min(start + _COMPARED_ROWS, shape[0])) for start in range(0, shape[0], _COMPARED_ROWS))
        same = (torch.equal(self._slice(head, part).float(), self._slice(embedding, part).float()) for part in parts)
        if self._entries[head].shape != shape or not all(same):
            raise UserError(
                f"{self.folder / CONFIG_FILE} has tie_word_embeddings=true, but {head} differs from {embedding}. "
                "Set it to false to use both."
            )
        del self._entries[head]

    def _runs(self, piece: Piece, start: int, stop: int) -> Iterator[tuple[int, Tensor]]:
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

    def _expert_rows(self, piece: Piece, expert: int, first: int, last: int) -> Tensor:
        """Rows first..last of one expert's [in, out] matrix."""
        one, every = slice(expert, expert + 1), slice(None)
        if not piece.transposed:
            return self._slice(piece.name, one, slice(first, last))[0]
        if not piece.packed:
            return self._slice(piece.name, one, every, slice(first, last))[0].T
        groups = slice(first // BLOCK, math.ceil(last / BLOCK))
        blocks, scales = (self._slice(name, one, every, groups)[0] for name in piece.stored_shapes)
        if scales.max() == NAN_SCALE:
            raise UserError(f"{self.folder}: {piece.name} has a scale that stands for NaN. Fetch the model again.")
        return dequantise(blocks, scales).T[first % BLOCK :][: last - first]

    def _slice(self, name: str, *index: slice) -> Tensor:
        # Mapped afresh each time: a lasting map would keep every page that was read in this process's memory.
        with safe_open(self._entries[name].file, "pt") as file:
            return file.get_slice(name)[index]


def read_settings(folder: Path) -> tuple[ModelConfig, RopeScaling, Naming]:
    path = folder / CONFIG_FILE
    settings = read_json(path)
    published = huggingface if "model_type" in settings else original
    try:
        config, rope = published.read_config(settings)
        config.check()
    except UserError as error:
        raise UserError(f"{path}: {error}") from None
    return config, rope, published.NAMING


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise UserError(f"{path} cannot be read as JSON: {error}") from None
    if not isinstance(content, dict):
        raise UserError(f"{path} must hold a JSON object.")
    return content


def _weight_files(folder: Path) -> list[Path]:
    """Those in the index, as transformers has it, or else all of them, as OpenAI's loader has it."""
    if not (folder / INDEX_FILE).is_file():
        # macOS leaves a hidden ._NAME beside each file that it copies to another file system.
        if files := sorted(folder.glob("[!.]*.safetensors")):
            return files
        raise UserError(f"{folder} has no .safetensors files. Pickled weights (.bin, .pt) are never read.")
    weight_map = read_json(folder / INDEX_FILE).get("weight_map")
    if not isinstance(weight_map, dict):
        raise UserError(f"{folder / INDEX_FILE} has no weight_map. Fetch it again, or delete it.")
    shards, single = sorted({folder / str(name) for name in weight_map.values()}), folder / "model.safetensors"
    if single not in shards and all(path.is_file() for path in (single, *shards)):
        raise UserError(
            f"{folder} has two sets of weights: {single.name}, which transformers loads, and the shards of "
            f"{INDEX_FILE}. Remove the stale one."
        )
    return shards


def _list_tensors(folder: Path) -> dict[str, _Entry]:
    entries: dict[str, _Entry] = {}
    for path in _weight_files(folder):
        try:
            with safe_open(path, "pt") as file:
                names = file.keys()
                for name in names:
                    if name in entries:
                        raise UserError(f"{name} is in both {entries[name].file} and {path}. Remove the stale file.")
                    tensor = file.get_slice(name)
                    entries[name] = _Entry(path, tensor.get_dtype(), tuple(tensor.get_shape()))
        except (OSError, SafetensorError) as error:
            raise UserError(
                f"{path} is missing or incomplete ({error}). Fetch it again; in a git clone, with `git lfs pull`."
            ) from None
    return entries


def _check_tensors(folder: Path, pieces: list[Piece], entries: dict[str, _Entry]) -> None:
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
    faults["Unused"] = list(unused)
    report = [
        f"{kind}: {'; '.join(names[:3])}{f'; and {len(names) - 3} more' if len(names) > 3 else ''}."
        for kind, names in faults.items()
        if names
    ]
    if report:
        raise UserError(
            f"The tensors in {folder} do not fit its {CONFIG_FILE}. {' '.join(report)} "
            "Check that all of the files come from the same model."
        )
