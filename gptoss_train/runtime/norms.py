"""The norms of a step's gradient and update, by layer and role."""

from collections.abc import Collection, Mapping

import torch
from torch import Tensor

from gptoss_train.kernels.documents import to_device
from gptoss_train.model.transformer import GptOss
from gptoss_train.model.weights import declarations


class NormGroups:
    """The trained parameters, in groups such as layer_03/experts. Those outside the layers go by their role alone."""

    def __init__(self, model: GptOss, freeze: Collection[str]) -> None:
        layers = {id(each): index for index, block in enumerate(model.layers) for each in block.parameters()}
        declared, groups = declarations(model.config), {}
        for name, parameter in model.named_parameters():
            if (role := declared[name].role) not in freeze:
                groups[name] = f"layer_{layers[id(parameter)]:02d}/{role}" if id(parameter) in layers else str(role)
        self._labels = list(dict.fromkeys(groups.values()))
        self._places = {name: self._labels.index(label) for name, label in groups.items()}

    def squares(self, norms: Mapping[str, Tensor]) -> Tensor:
        """For each group, from the norms of this rank's pieces. They add up over the ranks."""
        if not norms:
            return torch.zeros(len(self._labels), dtype=torch.float64)
        own = torch.stack(list(norms.values())).double().square()
        places = to_device(torch.tensor([self._places[name] for name in norms]), own.device)
        return own.new_zeros(len(self._labels)).index_add_(0, places, own)

    def named(self, prefix: str, squares: Tensor) -> dict[str, Tensor]:
        return {f"{prefix}/{label}": norm for label, norm in zip(self._labels, squares.sqrt(), strict=True)}
