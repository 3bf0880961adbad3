"""Adding layers without changing the function.

An added layer is a copy of an earlier one, with zeros in the two projections that add to the residual stream. Those get
a gradient in the first step, and from then on so does the rest of the layer.
"""

import torch
from torch import Tensor

from gptoss_train.model.parameters import PACKED
from gptoss_train.model.spec import ModelSpec
from gptoss_train.reshaping.shape import list_layer_origins, with_layers

_OUTPUT_PROJECTIONS = ("attention.out.weight", "attention.out.bias", "moe.down", "moe.down_bias")


class DeeperWeights:
    """The weights of `inner`, with pairs of layers added up to `layers`."""

    def __init__(self, inner: ModelSpec, layers: int) -> None:
        self.config = with_layers(inner.config, layers)
        self.rope = inner.rope
        self._inner = inner
        self._origins = list_layer_origins(inner.config.num_hidden_layers, layers)

        packed = set()
        for name in ModelSpec.from_config(self.config).declarations:
            origin = self._find_origin(name)
            if origin and inner.declarations[origin].is_on_grid:
                packed.add(name)
        self.packed = frozenset(packed)

    def read(self, name: str, start: int, stop: int) -> Tensor:
        """Return elements start..stop of a flattened parameter."""
        origin = self._find_origin(name)
        return self._inner.read(origin, start, stop) if origin else torch.zeros(stop - start)

    def read_packed(self, name: str, start: int, stop: int) -> Tensor:
        """Return bytes start..stop of one of the `packed` matrices."""
        origin = self._find_origin(name)
        assert origin is not None
        return self._inner.read(origin, start, stop, PACKED)

    def _find_origin(self, name: str) -> str | None:
        """Return the parameter of `inner` that has this one's values, or None if they are zeros."""
        if not name.startswith("layers."):
            return name
        _, layer, name_in_layer = name.split(".", 2)
        origin = self._origins[int(layer)]
        is_added = self._origins.index(origin) != int(layer)
        if is_added and name_in_layer in _OUTPUT_PROJECTIONS:
            return None
        return f"layers.{origin}.{name_in_layer}"
