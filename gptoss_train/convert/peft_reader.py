"""Reading a LoRA adapter that peft saved, together with its base, as weights that have adapters.

peft may adapt any matrices, each with a rank and a scale of its own. Our adapters have one rank and one scale, and
cover whole roles. So the factors are padded to the largest rank, and each scale is folded into `b`. Padding is like a
new adapter, with a random `a` and a zero `b`, so it changes nothing and can still learn. An adapter on another matrix,
such as the head, is added to that matrix as it is read.

The adapter's file may also hold whole tensors, such as those of `modules_to_save`. They replace the base's.
"""

from dataclasses import replace
from functools import cached_property, lru_cache
from pathlib import Path

import torch
from torch import Tensor

from gptoss_train.checkpoint.store import Checkpoint
from gptoss_train.config.model import ModelConfig, RopeScaling
from gptoss_train.convert import huggingface
from gptoss_train.convert.merge_record import read_merged
from gptoss_train.convert.model_files import (
    ADAPTER_CONFIG_FILE,
    ADAPTER_WEIGHTS_FILE,
    CONFIG_FILE,
    check_adapter_files,
    list_file_names,
)
from gptoss_train.convert.peft_config import PeftConfig
from gptoss_train.convert.peft_tensors import check_finite, match_factors, misfit_error, sort_tensors
from gptoss_train.convert.reader import PublishedModel, format_first_three, read_architecture
from gptoss_train.convert.tensor_files import TensorFiles
from gptoss_train.convert.tensor_mapping import TensorMapping, map_tensors
from gptoss_train.data.tokenizer.core import Tokenizer
from gptoss_train.data.tokenizer.hf_files import TOKENIZER_FILE
from gptoss_train.errors import UserError
from gptoss_train.model.parameters import PACKED
from gptoss_train.model.spec import ModelSpec, NoWeights
from gptoss_train.model.weights import Weights, draw_initial_values

_EMBEDDING = "model.embed_tokens.weight"
_HEAD = "lm_head.weight"

# A merge reads both factors of one matrix again and again.
_CACHED_FACTORS = 4


class PeftAdapter:
    """The model that a peft adapter makes of its base. `read` gives a matrix and its adapter apart.

    Attributes:
        folder: The adapter's folder. A config.json there takes the place of the base's, as it does in transformers.
        base: The base as it was opened. It has no adapters.
        base_name: The base's Hub id, or its folder.
    """

    def __init__(self, folder: Path, base: PublishedModel | Checkpoint, base_name: str, base_weights: Weights) -> None:
        """Check the adapter's tensors against its settings. `base_weights` are those that transformers would load."""
        self.folder = folder
        self.base = base
        self.base_name = base_name
        self._base = ModelSpec.of(base_weights)
        check_adapter_files(folder, list_file_names(folder))
        settings = PeftConfig(folder)
        pairs, whole = sort_tensors(folder / ADAPTER_WEIGHTS_FILE)
        self._whole = TensorFiles(whole)

        config, self.rope = _read_architecture(folder, base_weights)
        if _EMBEDDING in whole and whole[_EMBEDDING].shape:
            config = replace(config, vocab_size=whole[_EMBEDDING].shape[0])
        untied = replace(config, tie_word_embeddings=False)
        self._factors = match_factors(folder, settings, settings.list_targets(untied), pairs)
        self._check_whole_tensors(untied, settings)
        self.config = config if self._keeps_head_tied() else untied
        self.adapters = settings.describe_adapters(untied)

        self._mappings: dict[str, list[TensorMapping]] = {}
        for mapping in map_tensors(self.config, huggingface.TENSOR_NAMES):
            self._mappings.setdefault(mapping.parameter, []).append(mapping)
        self._declarations = ModelSpec(NoWeights(self.config, adapters=self.adapters)).declarations
        self._check_base_fits()
        self._read_adapter = lru_cache(_CACHED_FACTORS)(self._build_adapter)

    @cached_property
    def tokenizer(self) -> Tokenizer | None:
        """The tokenizer in the adapter's folder, or else the base's."""
        if not (self.folder / TOKENIZER_FILE).is_file():
            return self.base.tokenizer
        own = Tokenizer.load(self.folder)
        if own.metadata.stops or self.base.tokenizer is None:
            return own
        # The stop tokens are in generation_config.json, which trainers do not save with an adapter.
        stops = [token for token in self.base.tokenizer.metadata.stops if own.backend.token_to_id(token) is not None]
        (separator,) = own.ids_to_tokens([own.separator])
        return Tokenizer(own.backend, separator, own.split_special_tokens, replace(own.metadata, stops=stops))

    @cached_property
    def packed(self) -> frozenset[str]:
        """The matrices that the base stores in MXFP4, and that the adapter's file does not replace."""
        stored_packed = [name for name, declared in self._base.declarations.items() if declared.is_on_grid]
        return frozenset(name for name in stored_packed if self._mappings[name][0].name not in self._whole.tensors)

    @cached_property
    def merged(self) -> frozenset[str]:
        """The matrices that the file stores whole and merged, and those whose adapters `read` merges, as the head's."""
        adapted = {factors.target.mapping.parameter for factors in self._factors.values()}
        merged_on_read = {name for name in adapted if not self._declarations[name].adapter}
        return read_merged(self.folder / ADAPTER_WEIGHTS_FILE) | merged_on_read

    def read_packed(self, name: str, start: int, stop: int) -> Tensor:
        """Return bytes start..stop of one of the `packed` matrices."""
        return self._base.read(name, start, stop, PACKED)

    def read(self, name: str, start: int, stop: int) -> Tensor:
        """Return elements start..stop of one of our parameters, flattened and in fp32."""
        if self._declarations[name].is_adapter:
            return self._read_adapter(name)[start:stop].clone()
        parts = []
        for mapping in self._mappings[name]:
            first = max(start, mapping.start)
            last = min(stop, mapping.stop)
            if first < last:
                parts.append(self._read_tensor(mapping, first, last))
        return torch.cat(parts) if parts else torch.empty(0)

    def _read_tensor(self, mapping: TensorMapping, start: int, stop: int) -> Tensor:
        """Read a range that lies within one of transformers' tensors, with any adapter that we do not keep apart."""
        stored = self._whole.tensors.get(mapping.name)
        if stored is None:
            values = self._base.read(self._name_in_base(mapping.parameter), start, stop)
        else:
            values = self._whole.read(mapping, start, stop)
            check_finite(values, stored)

        factors = self._factors.get(mapping.name)
        is_kept_apart = self._declarations[mapping.parameter].adapter is not None
        if factors is None or is_kept_apart:
            return values
        return values + factors.read_product(start, stop)

    def _build_adapter(self, name: str) -> Tensor:
        """Return all of one adapter's `a` or `b`, flattened: a new adapter, with the stored factors put in."""
        assert self.adapters is not None
        declared = self._declarations[name]
        flat = draw_initial_values(name, declared.init, seed=0, start=0, stop=declared.size)
        values = flat.view(declared.shape)
        adapter, _, factor_name = name.rpartition(".")
        (matrix,) = (key for key, other in self._declarations.items() if other.adapter == adapter)

        # q, k and v each have a mapping. Any other matrix has one.
        for index, mapping in enumerate(self._mappings[matrix]):
            factors = self._factors.get(mapping.name)
            if factors is None:
                continue
            a, b = factors.read()
            if factor_name == "a":
                stored = a
                first_row = index * self.adapters.rank
            else:
                stored = b * (factors.target.scale / self.adapters.scale)
                first_row = mapping.start // mapping.shape[1]
            corner = tuple(slice(size) for size in stored.shape)
            values[first_row:][corner] = stored
        return flat

    def _name_in_base(self, parameter: str) -> str:
        is_tied_head = parameter == "head.weight" and self._base.config.tie_word_embeddings
        return "embedding.weight" if is_tied_head else parameter

    def _keeps_head_tied(self) -> bool:
        """Return whether the adapter leaves the embedding and the head equal, if they were."""
        if _EMBEDDING in self._factors or _HEAD in self._factors:
            return False
        replaced = self._whole.tensors.keys() & {_EMBEDDING, _HEAD}
        if len(replaced) == 2:
            return self._whole.are_equal(_EMBEDDING, _HEAD)
        return not replaced and self._base.config.tie_word_embeddings

    def _check_whole_tensors(self, config: ModelConfig, settings: PeftConfig) -> None:
        """Refuse a whole tensor that the model has no place for, and a module that should be saved and is not."""
        unused = dict(self._whole.tensors)
        problems = []
        for mapping in map_tensors(config, huggingface.TENSOR_NAMES):
            tensor = unused.pop(mapping.name, None)
            if tensor is None and settings.is_saved_whole(mapping):
                problems.append(f"{mapping.name} is among the modules_to_save, and is missing")
            elif tensor is not None and tensor.shape != mapping.shape:
                problems.append(f"{tensor.name} is {list(tensor.shape)}, not {list(mapping.shape)}")
        problems += [f"{tensor.name} has no place in the model" for tensor in unused.values()]
        if problems:
            raise misfit_error(self.folder, problems)

    def _check_base_fits(self) -> None:
        """Refuse a base that lacks a tensor which the adapter leaves to it, or that has a further one."""
        in_base = self._base.declarations
        problems = [f"it has {name}" for name in in_base if name not in self._mappings and name != "head.weight"]
        for name, mappings in self._mappings.items():
            if all(mapping.name in self._whole.tensors for mapping in mappings):
                continue
            shape = self._declarations[name].shape
            declared = in_base.get(self._name_in_base(name))
            if declared is None or declared.shape != shape:
                problems.append(f"it has no {mappings[0].name} that fits {list(shape)}")
        if problems:
            raise UserError(
                f"The adapter in {self.folder} does not fit the base {self.base_name}: {format_first_three(problems)}. "
                f"Correct base_model_name_or_path in {ADAPTER_CONFIG_FILE}, or the {CONFIG_FILE} beside it."
            )


def _read_architecture(folder: Path, base: Weights) -> tuple[ModelConfig, RopeScaling]:
    """Return the architecture and the RoPE in the adapter's folder, or else those of its base."""
    if not (folder / CONFIG_FILE).is_file():
        return base.config, base.rope
    config, rope, _tensor_names = read_architecture(folder)
    return config, rope
