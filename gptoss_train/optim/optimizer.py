"""How each parameter is updated. The engine, the checkpoints and the planner all follow this.

What the optimizer is told for one step, and what it tells of it.

AdamW and Muon, on the flat fp32 tensors that ZeRO gives each rank.
"""

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.linalg import vector_norm
from torch.optim.adamw import adamw

from gptoss_train.config.model import ModelConfig, Role
from gptoss_train.config.optimization import ADAMW, MUON, OptimizerConfig, StepConfig
from gptoss_train.model.parameters import Declaration
from gptoss_train.model.weights import parameter_declarations

# The names of the fp32 tensors, each of the parameter's shape, that an algorithm keeps.
STATE = {ADAMW: ("exp_avg", "exp_avg_sq"), MUON: ("momentum",)}


@dataclass(frozen=True)
class UpdateRule:
    """Parameters with equal rules form one group of the optimizer."""

    algorithm: str
    lr_ratio: float  # to the stage's rate
    weight_decay: float  # for each unit of the stage's rate, so that no `lr_ratio` changes how fast a weight shrinks

    @property
    def state(self) -> tuple[str, ...]:
        return STATE[self.algorithm]


def update_rules(config: StepConfig, model: ModelConfig) -> dict[str, UpdateRule]:
    """By parameter. A frozen one has no entry."""
    return {
        name: _rule(declared, config.optimizer, model)
        for name, declared in parameter_declarations(model).items()
        if declared.role not in config.freeze
    }


def optimizer_state(config: StepConfig, model: ModelConfig) -> dict[str, list[str]]:
    """As a checkpoint lists it."""
    return {name: list(rule.state) for name, rule in update_rules(config, model).items()}


def _rule(declared: Declaration, config: OptimizerConfig, model: ModelConfig) -> UpdateRule:
    widening, decay = config.width_mult(model), config.weight_decay * bool(declared.matrices)
    if declared.is_hidden_matrix:
        # What a step does to a matrix's output grows with the width under Adam, and with its square root under Muon.
        return UpdateRule(config.name, 1 / (math.sqrt(widening) if config.name == MUON else widening), decay)
    # An embedding is a table of vectors, unless it is the head too.
    is_vectors = not declared.matrices or (declared.role is Role.EMBEDDING and not model.tie_word_embeddings)
    return UpdateRule(
        ADAMW, (config.vector_lr_ratio if is_vectors else 1) / (widening if declared.makes_logits else 1), decay
    )


class ShardSlice(NamedTuple):
    """The part of one parameter that this rank updates."""

    name: str
    start: int  # in the flattened whole
    stop: int
    offset: int  # in its flat tensor

    def of(self, flat: Tensor) -> Tensor:
        return flat.narrow(0, self.offset, self.stop - self.start)


class Rescaling(NamedTuple):
    """Multiplies a flattened parameter's first values: `length` of them by each factor in turn."""

    factors: Tensor
    length: int


@dataclass
class OptimizerUpdate:
    lr: float
    rescalings: Mapping[str, Rescaling] = field(default_factory=dict)  # by parameter, after the step
    measures: bool = False
    # Of this rank's pieces, by parameter. They are filled if it `measures`, and the first also for a refused spike.
    gradient_norms: dict[str, Tensor] = field(default_factory=dict)  # after clipping
    step_norms: dict[str, Tensor] = field(default_factory=dict)  # without weight decay and rescaling

    def rescale(self, flat: Tensor, pieces: Iterable[ShardSlice]) -> None:
        for piece in (piece for piece in pieces if piece.name in self.rescalings):
            factors, length = self.rescalings[piece.name]
            if (count := min(piece.stop, len(factors) * length) - piece.start) > 0:
                first, skipped = divmod(piece.start, length)
                reached = factors[first : first + math.ceil((skipped + count) / length)].to(flat.device)
                piece.of(flat)[:count] *= reached.repeat_interleave(length)[skipped : skipped + count]


_MEASURED_ELEMENTS = 2**24  # at a time, so that measuring a step takes little memory


class FlatGroup(NamedTuple):
    """What one of ZeRO's flat tensors holds."""

    rule: UpdateRule
    pieces: list[ShardSlice]
    orthogonalise: Callable[[Tensor], None] | None  # under Muon


class ShardedOptimizer(torch.optim.Optimizer):
    """ZeRO replaces each group's parameters by flat tensors, and steps them in the same order on every rank.

    DeepSpeed learns the gradient norm inside its own step, so `allowed` is the only place to refuse a spike.
    """

    def __init__(self, groups: list[dict[str, Any]], config: OptimizerConfig, allowed: Callable[[], bool]) -> None:
        super().__init__(groups, {"lr": 0.0})
        self._config, self._allowed = config, allowed
        self._parts: dict[Tensor, FlatGroup] = {}
        self.update = OptimizerUpdate(lr=0.0)  # for the step to come

    def adopt(self, master: Tensor, part: FlatGroup, updates: int) -> None:
        """Makes the state at once, so that a checkpoint has somewhere to go."""
        self._parts[master] = part
        self.state[master] = {kind: torch.zeros_like(master) for kind in part.rule.state}
        self.state[master]["step"] = torch.tensor(float(updates), device=master.device)

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        update, allowed = self.update, self._allowed()
        for master in (master for group in self.param_groups for master in group["params"]):
            part = self._parts[master]
            if update.measures or not allowed:
                update.gradient_norms |= {piece.name: vector_norm(piece.of(master.grad)) for piece in part.pieces}
            if allowed:
                (self._muon if part.rule.algorithm == MUON else self._adamw)(master, master.grad, part)
                update.rescale(master, part.pieces)

    def _adamw(self, master: Tensor, gradient: Tensor, part: FlatGroup) -> None:
        config, state, update, ratio = self._config, self.state[master], self.update, part.rule.lr_ratio
        first, second, lr = state["exp_avg"], state["exp_avg_sq"], update.lr * ratio
        adamw(
            [master], [gradient], [first], [second], [], [state["step"]], fused=True, amsgrad=False, maximize=False,
            beta1=config.beta1, beta2=config.beta2, eps=config.eps, lr=lr, weight_decay=part.rule.weight_decay / ratio,
        )  # fmt: skip
        if update.measures:
            # The fused step keeps nothing, so it is worked out again from the moments.
            correction = (1 - config.beta2 ** state["step"]).sqrt()
            size, eps = lr * correction / (1 - config.beta1 ** state["step"]), config.eps * correction
            for piece in part.pieces:
                moments = zip(*(piece.of(each).split(_MEASURED_ELEMENTS) for each in (first, second)), strict=True)
                norms = [vector_norm(mean / square.sqrt().add_(eps)) for mean, square in moments]
                update.step_norms[piece.name] = size * vector_norm(torch.stack(norms))

    def _muon(self, master: Tensor, gradient: Tensor, part: FlatGroup) -> None:
        """The gradient's memory becomes the step's."""
        assert part.orthogonalise
        update, momentum, beta = self.update, self.state[master]["momentum"], self._config.momentum
        momentum.lerp_(gradient, 1 - beta)
        step, lr = gradient.lerp_(momentum, beta), update.lr * part.rule.lr_ratio  # Nesterov's
        part.orthogonalise(step)
        master.mul_(1 - update.lr * part.rule.weight_decay).sub_(step, alpha=lr)
        if update.measures:
            update.step_norms |= {piece.name: lr * vector_norm(piece.of(step)) for piece in part.pieces}
