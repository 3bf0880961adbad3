"""Reading a dense model of the Llama family as a gpt-oss with one expert, which computes the same function.

Its MLP is (silu(g) * u) @ down, and an expert is (g' * sigmoid(alpha * g') * (u' + 1)) @ down'. They are equal for

    g' = g / alpha        u' = u - 1        down' = alpha * down

as long as no activation reaches the clamp. Attention is the same once the sinks take no share of it.
"""

from pathlib import Path

import torch
from torch import Tensor

from gptoss_train.config.model import ModelConfig, Role, RopeScaling
from gptoss_train.convert import huggingface
from gptoss_train.convert.dense_config import list_biased_projections, read_dense_config
from gptoss_train.convert.model_files import (
    CONFIG_FILE,
    MERGE_ADVICE,
    list_adapter_files,
    list_file_names,
    read_json,
    write_json,
)
from gptoss_train.convert.reader import PublishedModel
from gptoss_train.convert.tensor_mapping import TensorMapping, TensorNames, map_tensors
from gptoss_train.data.tokenizer.hf_files import TOKENIZER_CONFIG_FILE, TOKENIZER_FILE
from gptoss_train.errors import UserError
from gptoss_train.model.weights import parameter_declarations

# A sink with this logit takes nothing from any softmax. It gets no gradient either, so training never turns it on.
SINK_OFF = -10_000.0


def read_dense_architecture(folder: Path) -> tuple[ModelConfig, RopeScaling]:
    """Read a dense model's config.json, and return the architecture and the RoPE of the equivalent gpt-oss."""
    path = folder / CONFIG_FILE
    settings = read_json(path)
    if list_adapter_files(list_file_names(folder)):
        raise UserError(f"{folder} holds an adapter for a dense model, which cannot be read. {MERGE_ADVICE}")
    try:
        config, rope = read_dense_config(settings)
        config.check()
    except UserError as error:
        raise UserError(f"{path}: {error}") from None
    return config, rope


class DenseModel(PublishedModel):
    """The weights in a dense model's Hugging Face folder, under the names and in the layout of our parameters."""

    def __init__(self, folder: Path) -> None:
        settings = read_json(folder / CONFIG_FILE)
        self._model_type = settings["model_type"]
        self._biased = list_biased_projections(settings)
        super().__init__(folder)
        self._declarations = parameter_declarations(self.config)
        # The last of the MLP's parameters that was read. It is transposed whole, and then read in many ranges.
        self._rewritten: dict[str, Tensor] = {}

    def read(self, name: str, start: int, stop: int) -> Tensor:
        """Return the elements from `start` to `stop` of one of our parameters, flattened and in fp32."""
        if name in self._mappings:
            return super().read(name, start, stop)
        role = self._declarations[name].role
        if role is Role.SINKS:
            return torch.full((stop - start,), SINK_OFF)
        if role is not Role.EXPERTS:
            # This is the router, which has no choice to make, or a bias that attention lacks.
            return torch.zeros(stop - start)
        if name not in self._rewritten:
            self._rewritten.clear()
            self._rewritten[name] = self._rewrite_mlp(name).flatten()
        return self._rewritten[name][start:stop].clone()

    def stored_name(self, name: str, index: int) -> str:
        """Return the files' name for the tensor that holds element `index` of a parameter, or else for its MLP."""
        return super().stored_name(name, index) if name in self._mappings else _name_mlp(name)

    def pin_tokenizer_class(self, folder: Path) -> None:
        """Have transformers read a copy of the tokenizer's files, in a gpt-oss's `folder`, as it reads them here.

        Beside a Mistral it takes tokenizer.json as it is. Beside a gpt-oss it would rebuild the class that is named.
        """
        path = folder / TOKENIZER_CONFIG_FILE
        if self._model_type == "mistral" and path.is_file() and (folder / TOKENIZER_FILE).is_file():
            write_json(path, read_json(path) | {"tokenizer_class": "PreTrainedTokenizerFast"})

    def _read_architecture(self) -> tuple[ModelConfig, RopeScaling, TensorNames]:
        return *read_dense_architecture(self.folder), huggingface.TENSOR_NAMES

    def _map_tensors(self) -> list[TensorMapping]:
        """List the stored tensors. Those of the MLPs belong to no one parameter, and so go by their own names."""
        mappings = []
        for mapping in map_tensors(self.config, self._names):
            projection = mapping.name.split(".")[-2].removesuffix("_proj")
            is_missing_bias = mapping.name.endswith(".bias") and projection not in self._biased
            is_gpt_oss_only = ".mlp." in mapping.name or mapping.name.endswith(".sinks")
            if not is_missing_bias and not is_gpt_oss_only:
                mappings.append(mapping)

        hidden = self.config.hidden_size
        width = self.config.intermediate_size
        shapes = {"gate": (width, hidden), "up": (width, hidden), "down": (hidden, width)}
        for layer in range(self.config.num_hidden_layers):
            for projection, shape in shapes.items():
                stem = f"model.layers.{layer}.mlp.{projection}_proj"
                mappings.append(TensorMapping(f"{stem}.weight", f"{stem}.weight", 0, shape, self._names))
                if projection in self._biased:
                    mappings.append(TensorMapping(f"{stem}.bias", f"{stem}.bias", 0, shape[:1], self._names))
        return mappings

    def _rewrite_mlp(self, name: str) -> Tensor:
        """Return one of the expert's four parameters, from the MLP's tensors."""
        mlp = _name_mlp(name)
        alpha = self.config.swiglu_alpha

        def read_matrix(projection: str) -> Tensor:
            return self._tensors[f"{mlp}.{projection}_proj.weight"].read().float().T

        def read_bias(projection: str, size: int) -> Tensor:
            if projection not in self._biased:
                return torch.zeros(size)
            return self._tensors[f"{mlp}.{projection}_proj.bias"].read().float()

        width = self.config.intermediate_size
        if name.endswith("gate_up"):
            return torch.cat([read_matrix("gate") / alpha, read_matrix("up")], dim=1)
        if name.endswith("gate_up_bias"):
            return torch.cat([read_bias("gate", width) / alpha, read_bias("up", width) - self.config.swiglu_offset])
        if name.endswith("down"):
            return read_matrix("down") * alpha
        return read_bias("down", self.config.hidden_size)


def _name_mlp(parameter: str) -> str:
    """Return the files' name for the MLP in the layer of one of our parameters."""
    _, layer, *_ = parameter.split(".")
    return f"model.layers.{layer}.mlp"
