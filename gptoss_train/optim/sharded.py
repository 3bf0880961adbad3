"""AdamW and Muon, on the flat fp32 tensors that ZeRO gives each rank."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.linalg import vector_norm
from torch.optim.adamw import adamw

from gptoss_train.config.step import MUON, OptimizerConfig
from gptoss_train.optim.rules import Rule
from gptoss_train.optim.update import Piece, Update

_MEASURED_ELEMENTS = 2**24  # at a time, so that measuring a step takes little memory


class Part(NamedTuple):
    """What one of ZeRO's flat tensors holds."""

    rule: Rule
    pieces: list[Piece]
    orthogonalise: Callable[[Tensor], None] | None  # under Muon


class ShardedOptimizer(torch.optim.Optimizer):
    """ZeRO replaces each group's parameters by flat tensors, and steps them in the same order on every rank.

    DeepSpeed learns the gradient norm inside its own step, so `allowed` is the only place to refuse a spike.
    """

    def __init__(self, groups: list[dict[str, Any]], config: OptimizerConfig, allowed: Callable[[], bool]) -> None:
        super().__init__(groups, {"lr": 0.0})
        self._config, self._allowed = config, allowed
        self._parts: dict[Tensor, Part] = {}
        self.update = Update(lr=0.0)  # for the step to come

    def adopt(self, master: Tensor, part: Part, updates: int) -> None:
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

    def _adamw(self, master: Tensor, gradient: Tensor, part: Part) -> None:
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

    def _muon(self, master: Tensor, gradient: Tensor, part: Part) -> None:
        """The gradient's memory becomes the step's."""
        assert part.orthogonalise
        update, momentum, beta = self.update, self.state[master]["momentum"], self._config.momentum
        momentum.lerp_(gradient, 1 - beta)
        step, lr = gradient.lerp_(momentum, beta), update.lr * part.rule.lr_ratio  # Nesterov's
        part.orthogonalise(step)
        master.mul_(1 - update.lr * part.rule.weight_decay).sub_(step, alpha=lr)
        if update.measures:
            update.step_norms |= {piece.name: lr * vector_norm(piece.of(step)) for piece in part.pieces}
