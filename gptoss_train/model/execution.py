"""How a forward pass is carried out. The caller passes this in, so the model knows no process group and no cache."""

from dataclasses import dataclass, field
from typing import Protocol

from torch import Tensor

from gptoss_train.config.model import RopeScaling
from gptoss_train.kernels.attention.bounds import LogitBounds
from gptoss_train.kernels.attention.operation import SavedAttention, attention
from gptoss_train.kernels.documents import Documents
from gptoss_train.kernels.experts.route import ExpertExchange
from gptoss_train.model.tally import Tally


class Attend(Protocol):
    """Finds the keys that this rank's queries may see, and attends to them. Shapes are those of `attention`."""

    def __call__(
        self,
        layer: int,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        sinks: Tensor,
        window: int | None,
        saved: SavedAttention | None,
    ) -> Tensor: ...


@dataclass(frozen=True)
class LocalAttention:
    """Every token of the documents is at hand."""

    documents: Documents
    backend: str
    bounds: LogitBounds | None = None

    def __call__(
        self,
        layer: int,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        sinks: Tensor,
        window: int | None,
        saved: SavedAttention | None,
    ) -> Tensor:
        watch = self.bounds.watcher(layer) if self.bounds else None
        return attention(q, k, v, sinks, self.documents, window, self.backend, saved, watch)


@dataclass(frozen=True)
class Execution:
    attend: Attend
    rope: RopeScaling | None = None  # unset: the model's own
    exchange: ExpertExchange = field(default_factory=ExpertExchange)
    experts_backend: str = "auto"
    recompute_layers: int = 0  # the first so many
    tile_tokens: int | None = None  # the most tokens that go through the experts at once
    # [rows, tokens]: 1 where a token belongs to a row and is not padding. Given, the pass sums up the routing.
    membership: Tensor | None = None
    router_logits: bool = False  # whether it also returns those
    tally: Tally = field(default_factory=Tally)  # what a module records here in a training step is logged
    quantize: bool = False  # whether the routed experts are rounded to MXFP4
