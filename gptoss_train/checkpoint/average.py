"""The mean of several sources' weights, read by range like any one of them."""

import json
from dataclasses import asdict
from typing import Any

import torch
from torch import Tensor

from gptoss_train.checkpoint.source import ModelSource, open_source
from gptoss_train.config.model import ModelConfig
from gptoss_train.errors import UserError


class AveragedWeights:
    """The first source gives the RoPE settings. `notes` are for the user."""

    def __init__(self, first: ModelSource, others: list[str]) -> None:
        self.config, self.rope = first.config, first.rope
        self._sources, self.notes = [first], []
        for name in others:
            other = open_source(name)
            ours, theirs = _architecture(first.config), _architecture(other.config)
            if different := [key for key in ours if ours[key] != theirs[key]]:
                listed = (f"model.{key} ({json.dumps(theirs[key])}, not {json.dumps(ours[key])})" for key in different)
                raise UserError(
                    f"average_with has {name}, whose architecture differs from the source's: {'; '.join(listed)}. "
                    "Only weights of one architecture can be averaged."
                )
            if len({each.tokenizer.fingerprint_for("tokens") for each in (first, other) if each.tokenizer}) > 1:
                raise UserError(
                    f"average_with has {name}, whose tokenizer differs from the source's, so their embeddings are of "
                    "different tokens. Average checkpoints of one run, or of its branches."
                )
            if other.rope != first.rope:
                self.notes.append(f"{name} was trained for another length or YaRN factor. The source's are exported.")
            self._sources.append(other)

    def read(self, name: str, start: int, stop: int) -> Tensor:
        total = torch.zeros(stop - start, dtype=torch.float64)
        for source in self._sources:
            total += source.read(name, start, stop)
        return total.div_(len(self._sources)).float()


def _architecture(config: ModelConfig) -> dict[str, Any]:
    """The settings that decide what a model computes from its weights."""
    settings = asdict(config)
    del settings["initializer_range"]
    # Which layers slide may be written out or left unset.
    usual = ModelConfig(num_hidden_layers=config.num_hidden_layers, sliding_window=config.sliding_window)
    return settings | {"layer_types": None if config.windows == usual.windows else config.layer_types}
