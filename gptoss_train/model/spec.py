"""Weights with a larger vocabulary, for tokens that a run adds."""

from dataclasses import replace

import torch
from torch import Tensor

from gptoss_train.checkpoint.manifest import WEIGHT
from gptoss_train.config.model import ModelConfig, Role
from gptoss_train.model.gpt_oss import GptOss
from gptoss_train.model.weights import RandomWeights, Weights, allocate, build_meta_model, fill, parameter_declarations


def build_model(weights: Weights, device: torch.device | str = "cpu", dtype: torch.dtype = torch.float32) -> GptOss:
    model = build_meta_model(weights.config, weights.rope)
    for name, parameter in model.named_parameters():
        values = torch.empty(parameter.shape, device=device, dtype=dtype)
        fill(values.view(-1), weights.read, name, 0, values.numel())
        allocate(parameter, values)
    return model


_MULTIPLE = 64  # of a grown vocabulary, for the head's products
_ROWS_AT_ONCE = 4096


def with_room_for(tokens: int, weights: Weights, seed: int) -> Weights:
    if tokens <= weights.config.vocab_size:
        return weights
    config = replace(weights.config, vocab_size=tokens + -tokens % _MULTIPLE)
    if isinstance(weights, RandomWeights):
        return replace(weights, config=config)
    return GrownWeights(weights, RandomWeights(config, weights.rope, seed))


class GrownWeights:
    """A new row is the mean of the old ones, so its logit is the mean logit and takes almost no probability.

    An embedding that is not also the head gets a fresh row added, so that the new tokens differ from the start.
    """

    def __init__(self, weights: Weights, fresh: RandomWeights) -> None:
        self.config, self.rope, self.original, self._fresh = fresh.config, weights.rope, weights, fresh
        self._old, self._means = parameter_declarations(weights.config), dict[str, Tensor]()

    def read(self, name: str, start: int, stop: int, *kind: str) -> Tensor:
        """A checkpoint's optimizer state, which `kind` names, goes on with zeros."""
        edge = min(max(self._old[name].size, start), stop)
        old = self.original.read(name, start, edge, *kind) if edge > start else torch.empty(0)
        if edge == stop:
            return old
        return torch.cat([old, self._new(name, edge, stop) if kind in ((), (WEIGHT,)) else torch.zeros(stop - edge)])

    def _new(self, name: str, start: int, stop: int) -> Tensor:
        declared = self._old[name]
        (rows, width), size = declared.shape, declared.size
        if name not in self._means:
            edges = range(0, size, step := _ROWS_AT_ONCE * width)
            parts = (self.original.read(name, edge, min(edge + step, size)).view(-1, width) for edge in edges)
            self._means[name] = torch.stack([part.double().sum(0) for part in parts]).sum(0).div_(rows).float()
        values = self._means[name][torch.arange(start, stop) % width]
        is_input_alone = declared.role is Role.EMBEDDING and not self.config.tie_word_embeddings
        return values + self._fresh.read(name, start, stop) if is_input_alone else values


class RestatedWeights:
    """The same tensors as the weights of a model with other settings."""

    def __init__(self, original: Weights, config: ModelConfig) -> None:
        self.original = original
        self.config = config
        self.rope = original.rope

    def read(self, name: str, start: int, stop: int) -> Tensor:
        return self.original.read(name, start, stop)
