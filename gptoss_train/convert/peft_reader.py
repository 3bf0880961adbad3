"""Reading a LoRA adapter that peft saved, together with its base, as weights that have adapters.

peft may adapt any matrices, each with a rank and a scale of its own. Our adapters have one rank and one scale, and
cover whole roles. So the factors are padded to the largest rank, and each scale is folded into `b`. Padding is like a
new adapter, with a random `a` and a zero `b`, so it changes nothing and can still learn. An adapter on another matrix,
such as the head, is added to that matrix as it is read.

The adapter's file may also hold whole tensors, such as those of `modules_to_save`. They replace the base's.
"""

import re
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from gptoss_train.checkpoint.store import Checkpoint
from gptoss_train.config.model import ModelConfig, RopeScaling
from gptoss_train.convert import huggingface
from gptoss_train.convert.model_files import (
    ADAPTER_CONFIG_FILE,
    ADAPTER_WEIGHTS_FILE,
    CONFIG_FILE,
    MERGE_ADVICE,
    check_adapter_files,
    list_file_names,
)
from gptoss_train.convert.peft_config import KEY_PREFIX, WRAPPED_MODULE, PeftConfig, Target, module_of
from gptoss_train.convert.reader import PublishedModel, format_first_three, read_architecture
from gptoss_train.convert.tensor_files import FLOAT_DTYPES, StoredTensor, TensorFiles, read_header
from gptoss_train.convert.tensor_mapping import TensorMapping, deinterleave, map_tensors
from gptoss_train.data.tokenizer.core import Tokenizer
from gptoss_train.data.tokenizer.hf_files import TOKENIZER_FILE
from gptoss_train.errors import UserError
from gptoss_train.model.parameters import PACKED
from gptoss_train.model.spec import ModelSpec, NoWeights
from gptoss_train.model.weights import Weights, draw_initial_values

_EMBEDDING = "model.embed_tokens.weight"
_HEAD = "lm_head.weight"

# The module as peft has wrapped it, and which of the two factors this is.
_FACTOR_NAME = re.compile(r"(.+)\.lora_(?:embedding_)?([AB])(?:\.weight)?")
# With the embeddings, peft also saves these copies of the `modules_to_save`, which it never uses.
_UNUSED_COPY = re.compile(r"\.(original_module|modules_to_save)\.")

# This version of peft exchanged the inputs and the outputs of gpt-oss's experts.
_SWAPPING_VERSION = "0.19.0"

# A merge reads both factors of one matrix again and again.
_CACHED_FACTORS = 4


class _Pair(NamedTuple):
    """The stored tensors that peft calls lora_A and lora_B."""

    a: StoredTensor
    b: StoredTensor


@dataclass(frozen=True)
class _Factors:
    """One stored adapter. If it `is_swapped`, lora_A is on the side of the matrix's outputs, and not of its inputs."""

    target: Target
    pair: _Pair
    is_swapped: bool

    def read(self) -> tuple[Tensor, Tensor]:
        """Return `a` and `b` as our `Adapter` lays them out, in fp32 and without the scale."""
        a, b = (_check_finite(stored.read().float(), stored) for stored in self.pair)
        mapping = self.target.mapping
        if not mapping.is_expert_matrix:
            return (b.T, a.T) if self.is_swapped else (a, b)

        # In lora_A an expert's rows are consecutive. In lora_B the experts' columns alternate.
        experts = mapping.shape[0]
        a = a.view(experts, self.target.rank, -1)
        b = b.view(-1, self.target.rank, experts).permute(2, 1, 0)
        inputs_side, outputs_side = (b, a) if self.is_swapped else (a, b)
        return inputs_side.mT, deinterleave(outputs_side) if mapping.is_interleaved else outputs_side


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
        pairs, whole = _sort_tensors(folder / ADAPTER_WEIGHTS_FILE)
        self._whole = TensorFiles(whole)

        config, self.rope = _read_architecture(folder, base_weights)
        if _EMBEDDING in whole and whole[_EMBEDDING].shape:
            config = replace(config, vocab_size=whole[_EMBEDDING].shape[0])
        untied = replace(config, tie_word_embeddings=False)
        self._factors = _match_factors(folder, settings, settings.list_targets(untied), pairs)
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
        if mapping.name in self._whole.tensors:
            values = _check_finite(self._whole.read(mapping, start, stop), self._whole.tensors[mapping.name])
        else:
            values = self._base.read(self._name_in_base(mapping.parameter), start, stop)
        factors = self._factors.get(mapping.name)
        if factors is None or self._declarations[mapping.parameter].adapter:
            return values

        a, b = factors.read()
        width = mapping.shape[-1]
        rows = b[start // width : (stop - 1) // width + 1]
        product = factors.target.scale * rows.double() @ a.double()
        if mapping.is_interleaved:
            product = deinterleave(product)
        skipped = start % width
        return values + product.flatten()[skipped : skipped + stop - start].float()

    def _build_adapter(self, name: str) -> Tensor:
        """Return all of one adapter's `a` or `b`, flattened: a new adapter, with the stored factors put in."""
        assert self.adapters is not None
        declared = self._declarations[name]
        values = draw_initial_values(name, declared.init, 0, 0, declared.size).view(declared.shape)
        adapter, _, factor_name = name.rpartition(".")
        (matrix,) = (key for key, other in self._declarations.items() if other.adapter == adapter)

        # q, k and v each have a mapping. Any other matrix has one.
        for index, mapping in enumerate(self._mappings[matrix]):
            factors = self._factors.get(mapping.name)
            if factors is None:
                continue
            a, b = factors.read()
            b = b * (factors.target.scale / self.adapters.scale)
            rank = factors.target.rank
            if mapping.is_expert_matrix and factor_name == "a":
                values[:, :, :rank] = a
            elif mapping.is_expert_matrix:
                values[:, :rank] = b
            elif factor_name == "a":
                values.narrow(0, index * self.adapters.rank, rank).copy_(a)
            else:
                first_row = mapping.start // mapping.shape[1]
                values[first_row : first_row + len(b), :rank] = b
        return values.flatten()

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
            raise _misfit_error(self.folder, problems)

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


def _sort_tensors(path: Path) -> tuple[dict[str, _Pair], dict[str, StoredTensor]]:
    """Return a file's pairs of factors by their wrapped module, and its other tensors by transformers' names."""
    factors: dict[str, dict[str, StoredTensor]] = {}
    whole = {}
    problems = []
    for tensor in read_header(path):
        name = tensor.name.removeprefix(KEY_PREFIX)
        factor = _FACTOR_NAME.fullmatch(name)
        if tensor.dtype not in FLOAT_DTYPES:
            problems.append(f"{tensor.name} is {tensor.dtype}")
        elif factor:
            factors.setdefault(factor[1], {})[factor[2]] = tensor
        elif not _UNUSED_COPY.search(name):
            whole[name.replace(WRAPPED_MODULE, "")] = tensor

    for module, pair in factors.items():
        if len(pair) != 2 or any(len(tensor.shape) != 2 for tensor in pair.values()):
            problems.append(f"the lora_A and lora_B of {module} are not two matrices")
    if problems:
        raise _misfit_error(path.parent, problems)
    return {module: _Pair(pair["A"], pair["B"]) for module, pair in factors.items()}, whole


def _match_factors(
    folder: Path,
    settings: PeftConfig,
    targets: list[Target],
    pairs: dict[str, _Pair],
) -> dict[str, _Factors]:
    """Find each target's factors, and refuse a file that has other factors than the settings ask for.

    The adapters of one module are nested, so their names do not say which matrix each belongs to. Their shapes do.
    """
    unused = dict(pairs)
    matches = []
    problems = []
    for target in targets:
        in_module = [key for key in unused if key.replace(WRAPPED_MODULE, "") == module_of(target.mapping)]
        fitting = [key for key in in_module if _list_orientations(target, unused[key])]
        if fitting:
            matches.append((target, unused.pop(fitting[0])))
        else:
            problems.append(f"{target.mapping.name} has no factors of rank {target.rank} that fit it")
    problems += [
        f"{pair.a.name} is {list(pair.a.shape)}, which the settings do not ask for" for pair in unused.values()
    ]
    if problems:
        raise _misfit_error(folder, problems)
    if not targets:
        raise _misfit_error(folder, ["no matrix of the model has an adapter"])

    # The factors of a square matrix fit either way round. peft treats all the experts' matrices alike.
    orientations = {False, True}
    for target, pair in matches:
        if target.mapping.is_expert_matrix:
            orientations &= _list_orientations(target, pair)
    if not orientations:
        raise _misfit_error(folder, ["the experts' factors are transposed for some matrices and not for others"])
    are_experts_swapped = orientations.pop() if len(orientations) == 1 else settings.version == _SWAPPING_VERSION

    factors = {}
    for target, pair in matches:
        is_swapped = are_experts_swapped if target.mapping.is_expert_matrix else _is_embedding_pair(pair)
        factors[target.mapping.name] = _Factors(target, pair, is_swapped)
    return factors


def _list_orientations(target: Target, pair: _Pair) -> set[bool]:
    """Return the values of `is_swapped` with which a pair of factors fits a target."""
    if target.mapping.is_expert_matrix:
        experts, inputs, outputs = target.mapping.shape
        # peft takes a single expert for a linear layer, whose axes are the other way round.
        possible = {True} if experts == 1 else {False, True}
    else:
        experts = 1
        outputs, inputs = target.mapping.shape
        possible = {_is_embedding_pair(pair)}

    inner = experts * target.rank
    shapes = {
        False: ((inner, inputs), (outputs, inner)),
        True: ((inner, outputs), (inputs, inner)),
    }
    return {is_swapped for is_swapped in possible if shapes[is_swapped] == (pair.a.shape, pair.b.shape)}


def _is_embedding_pair(pair: _Pair) -> bool:
    return pair.a.name.endswith("lora_embedding_A")


def _check_finite(values: Tensor, stored: StoredTensor) -> Tensor:
    """Return values that were read from the adapter's file, unless they hold NaN or infinity."""
    if not values.isfinite().all():
        raise UserError(
            f"{stored.file}: {stored.name} holds NaN or infinity. Use an earlier checkpoint of the adapter."
        )
    return values


def _misfit_error(folder: Path, problems: list[str]) -> UserError:
    return UserError(
        f"The adapter in {folder} does not fit its {ADAPTER_CONFIG_FILE} and its base: {format_first_three(problems)}. "
        f"Check that these belong together. {MERGE_ADVICE}"
    )
