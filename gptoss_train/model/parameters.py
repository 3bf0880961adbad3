"""A module declares each parameter where it makes it. Everything else reads the declaration, and never the name."""

import math
from dataclasses import dataclass

import torch
from torch import nn

from gptoss_train.config.model import ModelConfig, Role


@dataclass(frozen=True)
class Init:
    """A normal distribution, or with no spread a constant."""

    mean: float = 0.0
    std: float = 0.0


ZEROS, ONES = Init(), Init(mean=1.0)


def normal(config: ModelConfig) -> Init:
    return Init(std=config.initializer_range)


def residual(config: ModelConfig) -> Init:
    """For a matrix that adds to the residual stream, whose variance would otherwise grow with depth."""
    return Init(std=config.initializer_range / math.sqrt(2 * config.num_hidden_layers))


@dataclass(frozen=True)
class Declaration:
    shape: tuple[int, ...]
    role: Role
    init: Init
    matrices: tuple[int, ...]
    per_expert: bool
    split_by_expert: bool
    makes_logits: bool

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def is_hidden_matrix(self) -> bool:
        """Both its sides grow with the model's width. These are Muon's."""
        return bool(self.matrices) and self.role in (Role.ATTENTION, Role.EXPERTS)

    def init_at(self, widening: float) -> Init:
        """In a model so many times as wide as the one for which `init` was chosen."""
        divisor = widening if self.makes_logits else math.sqrt(widening) if self.is_hidden_matrix else 1
        return Init(self.init.mean / divisor, self.init.std / divisor)


def parameter(
    *shape: int,
    role: Role,
    init: Init,
    matrices: tuple[int, ...] = (),
    per_expert: bool = False,
    split_by_expert: bool = False,
    makes_logits: bool = False,
) -> nn.Parameter:
    """An empty parameter, which `weights.py` fills.

    role: what `freeze` calls it.
    matrices: the output widths of the matrices that it holds side by side, such as q, k and v. Only a parameter that
        has some gets weight decay, and counts in the FLOPs. It is [outputs, inputs], or with `per_expert`
        [experts, inputs, outputs].
    per_expert: its first axis is the experts, of which a token uses a few.
    split_by_expert: moreover, expert parallelism gives each rank a block of that axis.
    makes_logits: sums over the hidden size, of which there are as many at any width, are proportional to it. That
        goes without saying for the head's and the router's matrices. `optimizer.base_width` shrinks it most.
    """
    empty = nn.Parameter(torch.empty(shape))
    per_expert |= split_by_expert
    makes_logits |= bool(matrices) and role in (Role.HEAD, Role.ROUTER)
    vars(empty)["declared"] = Declaration(shape, Role(role), init, matrices, per_expert, split_by_expert, makes_logits)
    return empty


def collect_declarations(module: nn.Module) -> dict[str, Declaration]:
    """Of a module that is still empty. A tied parameter appears once."""
    for name, _ in module.named_buffers():
        raise TypeError(f"{name} is a buffer, and those are neither filled nor saved. Work it out in `forward`.")
    found = {}
    for name, empty in module.named_parameters():
        if "declared" not in vars(empty):
            raise TypeError(f"{name} has no role. Make it with `parameter` from {__name__}, not with nn.Parameter.")
        found[name] = vars(empty)["declared"]
    return found
