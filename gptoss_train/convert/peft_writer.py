"""Writing a model's adapters as peft saves LoRA, with the other tensors in which the model differs from its base.

An experts' matrix is a bare parameter, which peft adapts through `target_parameters`. It wraps the experts' module once
for each matrix, in the order of the module's parameters, so the first matrix's wrapper lies within the second's.

A tensor without an adapter is carried whole, in one of the `modules_to_save`. That cannot be done for the sinks, whose
module holds the adapted projections, nor for the bias of an adapted matrix. peft loads any tensor in the file that has
the name of one of the model's parameters, so those are stored under these names.
"""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from gptoss_train.checkpoint.store import write_tensor_file
from gptoss_train.config.lora import Adapters
from gptoss_train.convert import huggingface
from gptoss_train.convert.model_files import ADAPTER_WEIGHTS_FILE
from gptoss_train.convert.peft_config import KEY_PREFIX, WRAPPED_MODULE, module_of
from gptoss_train.convert.tensor_mapping import TensorMapping, interleave, map_tensors
from gptoss_train.convert.writer import WeightWriter
from gptoss_train.model.spec import ModelSpec


def list_adapted(spec: ModelSpec) -> list[TensorMapping]:
    """List transformers' tensors that have an adapter in a model."""
    mappings = map_tensors(spec.config, huggingface.TENSOR_NAMES)
    return [mapping for mapping in mappings if spec.declarations[mapping.parameter].adapter]


@dataclass(frozen=True)
class PeftWriter:
    """Writes the adapters of `spec` in `dtype`, and the tensors that `whole` lists.

    `whole` must list all the tensors of a module or none, apart from sinks and modules that have an adapter.
    """

    spec: ModelSpec
    whole: WeightWriter
    dtype: torch.dtype

    @property
    def total_bytes(self) -> int:
        """The size of all tensors together."""
        adapters = sum(declared.size for declared in self.spec.declarations.values() if declared.is_adapter)
        return adapters * self.dtype.itemsize + self.whole.total_bytes

    def describe(self, base_name: str | None) -> dict[str, Any]:
        """Build the content of adapter_config.json."""
        matrices = [mapping for mapping in self._adapted if mapping.is_expert_matrix]
        projections = [mapping for mapping in self._adapted if not mapping.is_expert_matrix]
        saved = [mapping for mapping in self.whole.mappings if not self._is_loaded_in_place(mapping)]
        return {
            "peft_type": "LORA",
            "task_type": "CAUSAL_LM",
            "base_model_name_or_path": base_name,
            "inference_mode": True,
            "r": self._adapters.rank,
            "lora_alpha": self._adapters.alpha,
            "lora_dropout": 0.0,
            "bias": "none",
            "target_modules": sorted({module_of(mapping).rpartition(".")[2] for mapping in projections}),
            "target_parameters": sorted({mapping.name.split(".", 3)[3] for mapping in matrices}) or None,
            "modules_to_save": list(dict.fromkeys(module_of(mapping) for mapping in saved)) or None,
        }

    def write(self, folder: Path, metadata: dict[str, str]) -> None:
        """Write adapter_model.safetensors, one tensor at a time."""
        header: dict[str, tuple[torch.dtype, tuple[int, ...]]] = {}
        for mapping in self._adapted:
            experts, inputs, outputs = mapping.shape if mapping.is_expert_matrix else (1, *reversed(mapping.shape))
            inner = experts * self._adapters.rank
            wrappers = self._list_wrappers(mapping)
            outer_wrappers = len(wrappers) - 1 - wrappers.index(mapping)
            module = KEY_PREFIX + module_of(mapping) + WRAPPED_MODULE * outer_wrappers
            header[f"{module}.lora_A.weight"] = (self.dtype, (inner, inputs))
            header[f"{module}.lora_B.weight"] = (self.dtype, (outputs, inner))
        for mapping in self.whole.mappings:
            module, _, attribute = mapping.name.rpartition(".")
            wrapped = module + WRAPPED_MODULE * len(self._list_wrappers(mapping))
            header[f"{KEY_PREFIX}{wrapped}.{attribute}"] = (self.whole.dtype_of(mapping), mapping.shape)

        factors = (factor.to(self.dtype) for mapping in self._adapted for factor in self._convert_factors(mapping))
        whole = (tensor for mapping in self.whole.mappings for tensor in self.whole.convert(mapping))
        write_tensor_file(folder / ADAPTER_WEIGHTS_FILE, header, itertools.chain(factors, whole), metadata)

    @property
    def _adapters(self) -> Adapters:
        assert self.spec.adapters is not None
        return self.spec.adapters

    @cached_property
    def _adapted(self) -> list[TensorMapping]:
        return list_adapted(self.spec)

    def _list_wrappers(self, mapping: TensorMapping) -> list[TensorMapping]:
        """List the adapted tensors in a tensor's module, from that of the innermost wrapper on."""
        return [other for other in self._adapted if module_of(other) == module_of(mapping)]

    def _is_loaded_in_place(self, mapping: TensorMapping) -> bool:
        return mapping.name.endswith(".sinks") or bool(self._list_wrappers(mapping))

    def _convert_factors(self, mapping: TensorMapping) -> Iterator[Tensor]:
        """Yield the lora_A and the lora_B of one tensor."""
        adapter = self.spec.declarations[mapping.parameter].adapter
        a = self._read_whole(f"{adapter}.a")
        b = self._read_whole(f"{adapter}.b")
        if mapping.is_expert_matrix:
            # In lora_A an expert's rows are consecutive. In lora_B the experts' columns alternate.
            yield a.mT.flatten(0, 1)
            yield (interleave(b) if mapping.is_interleaved else b).permute(2, 1, 0).flatten(1)
            return

        # q, k and v have rows of their own in both.
        projections = [other for other in self._adapted if other.parameter == mapping.parameter]
        yield a.split(self._adapters.rank)[projections.index(mapping)]
        yield b.split([other.shape[0] for other in projections])[projections.index(mapping)]

    def _read_whole(self, name: str) -> Tensor:
        declared = self.spec.declarations[name]
        return self.spec.read(name, 0, declared.size).view(declared.shape)


def complete_modules(mappings: list[TensorMapping], changed: set[str], spec: ModelSpec) -> list[TensorMapping]:
    """Return the `changed` tensors among `mappings`, and those that share one of the `modules_to_save` with them."""
    wrapped = {module_of(mapping) for mapping in list_adapted(spec)}
    saved = {module_of(mapping) for mapping in mappings if mapping.name in changed} - wrapped
    return [mapping for mapping in mappings if mapping.name in changed or module_of(mapping) in saved]


def with_vocabulary(mapping: TensorMapping, tokens: int) -> TensorMapping:
    """Return a mapping of only the first rows of the embedding or the head. Any other mapping stays as it is."""
    if mapping.parameter not in ("embedding.weight", "head.weight"):
        return mapping
    return replace(mapping, shape=(tokens, *mapping.shape[1:]))
