"""What an optimizer step depends on, besides the model, the rows and the learning rate."""

import math
from dataclasses import dataclass, field
from typing import Any

from gptoss_train.config.model import ModelConfig, Role
from gptoss_train.config.parallelism import MachineConfig
from gptoss_train.config.tree import Section
from gptoss_train.config.validation import check_choice, require_positive, require_range, require_targets
from gptoss_train.errors import UserError

ADAMW, MUON = "adamw", "muon"


@dataclass(kw_only=True)
class OptimizerConfig(Section):
    name: str = ADAMW  # of what updates the matrices of attention and of the experts; AdamW updates the rest
    beta1: float = 0.9
    beta2: float = 0.95
    eps: float = 1e-8
    weight_decay: float = 0.1
    clip_norm: float = 1.0  # 0 turns clipping off
    momentum: float = 0.95  # Muon's
    vector_lr_ratio: float = 1.0  # the rate of the embedding, norms, biases and sinks, over the stage's
    qk_clip: float | None = None  # the largest attention logit allowed
    base_width: int | None = None  # the hidden_size at which the rates were tuned

    def width_mult(self, model: ModelConfig) -> float:
        return model.hidden_size / (self.base_width or model.hidden_size)


@dataclass(kw_only=True)
class LossConfig(Section):
    balance_coef: float = 0.01
    router_z_coef: float = 0.0
    terms: dict[str, Any] = field(default_factory=dict)  # the user's own, each a `_target_` and its arguments


@dataclass(kw_only=True)
class StepConfig(MachineConfig):
    optimizer: OptimizerConfig = field(default_factory=OptimizerConfig)
    loss: LossConfig = field(default_factory=LossConfig)
    freeze: list[str] = field(default_factory=list)  # the roles that are not trained

    def check(self) -> None:
        super().check()
        require_range("optimizer", self.optimizer, 0, 0.99999, "beta1", "beta2", "momentum")
        check_choice("optimizer.name", self.optimizer.name, (ADAMW, MUON))
        require_positive("optimizer", self.optimizer, "eps", "vector_lr_ratio", "qk_clip", "base_width")
        require_range("optimizer", self.optimizer, 0, math.inf, "weight_decay", "clip_norm")
        require_range("loss", self.loss, 0, math.inf, "balance_coef", "router_z_coef")
        require_targets("loss.terms", self.loss.terms)
        for role in self.freeze:
            check_choice("freeze", role, list(Role))
        if set(self.freeze) == set(Role):
            raise UserError("freeze names every role, which leaves nothing to train. Take one out.")

    def check_freeze(self, model: ModelConfig) -> None:
        """Against the architecture, which may be that of `init_from`."""
        if model.tie_word_embeddings and (Role.EMBEDDING in self.freeze) != (Role.HEAD in self.freeze):
            raise UserError(
                f"freeze=[{','.join(self.freeze)}] has only one of embedding and head, which are one matrix in this "
                "model (model.tie_word_embeddings=true). Name both, or neither."
            )
        if self.optimizer.qk_clip and (role := Role.NORMS if model.qk_norm else Role.ATTENTION) in self.freeze:
            raise UserError(
                f"optimizer.qk_clip={self.optimizer.qk_clip:g} rescales the queries' weights, and freeze has {role}. "
                "Drop one of the two."
            )
