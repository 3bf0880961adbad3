"""Declaring parameters.

A module declares each parameter where it makes it: its role (attention, experts, norms and so on), its initialisation
and the meaning of its axes. The optimizer, the sharding, the checkpoints, the counts and the memory planner all read
that `Declaration`, and never the parameter's name. So a new parameter needs no change anywhere else.

An *empty* parameter or module has no values yet, and is usually on the meta device. Only an empty parameter carries its
declaration. Once the model is loaded, look it up in `ModelSpec.declarations`.
"""

import math
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from gptoss_train.config.model import MXFP4, MXFP4_BLOCK, ModelConfig, Role
from gptoss_train.kernels.packed import packed_shape

# The attribute of an empty parameter that holds its declaration.
_DECLARATION = "declared"
# The kind of read that gives the bytes of a matrix in MXFP4. Its range counts those bytes.
PACKED = MXFP4


@dataclass(frozen=True)
class Init:
    """The normal distribution that a parameter is drawn from. With a `std` of 0 it is a constant."""

    mean: float = 0.0
    std: float = 0.0


ZEROS = Init()
ONES = Init(mean=1.0)


def normal(config: ModelConfig) -> Init:
    """Return the initialisation of an ordinary matrix."""
    return Init(std=config.initializer_range)


def residual(config: ModelConfig) -> Init:
    """Return the initialisation of a matrix that adds to the residual stream, whose variance would grow with depth."""
    return Init(std=config.initializer_range / math.sqrt(2 * config.num_hidden_layers))


@dataclass(frozen=True)
class Declaration:
    """All that the rest of the package knows about a parameter. `parameter` explains the fields that a module gives."""

    shape: tuple[int, ...]
    role: Role
    init: Init
    matrices: tuple[int, ...]
    per_expert: bool
    split_by_expert: bool
    makes_logits: bool

    # The transforms of a `ModelSpec` set the rest.
    # A frozen parameter has no gradient and no optimizer state.
    frozen: bool = False
    # The format to which the forward pass rounds it, such as "mxfp4".
    quantize: str | None = None
    # Whether its values are known to lie on MXFP4's grid, because their source stores them packed.
    is_on_grid: bool = False
    # Whether it is held in MXFP4, as the bytes that `kernels.packed` describes. `shape` is still that of its values.
    is_packed: bool = False
    # The name of the module that holds its adapter, whose two parameters are `a` and `b`.
    adapter: str | None = None
    # Whether it is one of those two.
    is_adapter: bool = False

    @property
    def size(self) -> int:
        """The number of elements."""
        return math.prod(self.shape)

    @property
    def held_size(self) -> int:
        """The number of elements of the tensor that holds it, which are bytes if it is packed."""
        return math.prod(packed_shape(self.shape)) if self.is_packed else self.size

    def held_bytes(self, value_bytes: int) -> int:
        """Return the bytes that it takes, if it is packed or else each value takes `value_bytes`."""
        return self.held_size if self.is_packed else self.size * value_bytes

    @property
    def held_kind(self) -> str | None:
        """The `kind` for which `ModelSpec.read` gives the elements of that tensor."""
        return PACKED if self.is_packed else None

    @property
    def is_packable(self) -> bool:
        """Whether it is a stack of the routed experts' matrices that divides into MXFP4's blocks."""
        return self.split_by_expert and self.is_hidden_matrix and self.shape[1] % MXFP4_BLOCK == 0

    @property
    def is_hidden_matrix(self) -> bool:
        """Whether it is a matrix both of whose sides grow with the model's width. Muon updates only these."""
        return bool(self.matrices) and not self.is_adapter and self.role in (Role.ATTENTION, Role.EXPERTS)

    def init_at(self, width_mult: float) -> Init:
        """Return `init` scaled as in muP, for a model `width_mult` times as wide as the one that it was chosen for."""
        if self.makes_logits:
            divisor = width_mult
        elif self.is_hidden_matrix:
            divisor = math.sqrt(width_mult)
        else:
            divisor = 1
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
    """Make an empty parameter that carries its declaration. It gets its values when the model is loaded.

    Args:
        shape: Its shape on this rank.
        role: The part of the model that it belongs to. The `freeze` setting selects parameters by it.
        init: The distribution that a new model draws it from.
        matrices: The output widths of the matrices that it holds side by side, such as q, k and v. Leave it empty for
            a bias or a scale, which then gets no weight decay and counts no FLOPs. A parameter with matrices is
            [outputs, inputs], or with `per_expert` [experts, inputs, outputs].
        per_expert: Whether its first axis is the experts, of which a token uses a few.
        split_by_expert: Whether expert parallelism gives each rank a block of that axis. It implies `per_expert`.
        makes_logits: Whether it acts as an output layer in muP's sense, with a number of outputs that does not grow
            with the width. `optimizer.base_width` divides its initial values and its learning rate by the ratio of the
            widths. The head's and the router's matrices get this by their role.
    """
    is_logit_matrix = bool(matrices) and role in (Role.HEAD, Role.ROUTER)
    empty = nn.Parameter(torch.empty(shape))
    vars(empty)[_DECLARATION] = Declaration(
        shape=shape,
        role=Role(role),
        init=init,
        matrices=matrices,
        per_expert=per_expert or split_by_expert,
        split_by_expert=split_by_expert,
        makes_logits=makes_logits or is_logit_matrix,
    )
    return empty


def redeclare(empty: Tensor, **changes: Any) -> None:
    """Change fields of an empty parameter's declaration, as in `redeclare(weight, frozen=True)`."""
    vars(empty)[_DECLARATION] = replace(vars(empty)[_DECLARATION], **changes)


def make_packed(empty: Tensor) -> nn.Parameter:
    """Return an empty parameter of bytes, to hold a frozen matrix in place of this one."""
    packed = nn.Parameter(torch.empty(packed_shape(empty.shape), dtype=torch.uint8), requires_grad=False)
    vars(packed)[_DECLARATION] = replace(vars(empty)[_DECLARATION], is_packed=True, frozen=True)
    return packed


def collect_declarations(module: nn.Module) -> dict[str, Declaration]:
    """Return the declarations of a module that is still empty, by name. A tied parameter appears once."""
    for name, _ in module.named_buffers():
        raise TypeError(f"{name} is a buffer, and those are neither filled nor saved. Work it out in `forward`.")

    declarations = {}
    for name, empty in module.named_parameters():
        if _DECLARATION not in vars(empty):
            raise TypeError(f"{name} has no role. Make it with `parameter` from {__name__}, not with nn.Parameter.")
        declarations[name] = vars(empty)[_DECLARATION]
    return declarations
