"""How each parameter is updated. The engine, the checkpoints and the planner all follow this."""

import math
from dataclasses import dataclass

from gptoss_train.config.model import ModelConfig, Role
from gptoss_train.config.step import ADAMW, MUON, OptimizerConfig, StepConfig
from gptoss_train.model.parameters import Declaration
from gptoss_train.model.weights import declarations

# The names of the fp32 tensors, each of the parameter's shape, that an algorithm keeps.
STATE = {ADAMW: ("exp_avg", "exp_avg_sq"), MUON: ("momentum",)}


@dataclass(frozen=True)
class Rule:
    """Parameters with equal rules form one group of the optimizer."""

    algorithm: str
    lr_ratio: float  # to the stage's rate
    weight_decay: float  # for each unit of the stage's rate, so that no `lr_ratio` changes how fast a weight shrinks

    @property
    def state(self) -> tuple[str, ...]:
        return STATE[self.algorithm]


def update_rules(config: StepConfig, model: ModelConfig) -> dict[str, Rule]:
    """By parameter. A frozen one has no entry."""
    return {
        name: _rule(declared, config.optimizer, model)
        for name, declared in declarations(model).items()
        if declared.role not in config.freeze
    }


def optimizer_state(config: StepConfig, model: ModelConfig) -> dict[str, list[str]]:
    """As a checkpoint lists it."""
    return {name: list(rule.state) for name, rule in update_rules(config, model).items()}


def _rule(declared: Declaration, config: OptimizerConfig, model: ModelConfig) -> Rule:
    widening, decay = config.widening(model), config.weight_decay * bool(declared.matrices)
    if declared.is_hidden_matrix:
        # What a step does to a matrix's output grows with the width under Adam, and with its square root under Muon.
        return Rule(config.name, 1 / (math.sqrt(widening) if config.name == MUON else widening), decay)
    # An embedding is a table of vectors, unless it is the head too.
    is_vectors = not declared.matrices or (declared.role is Role.EMBEDDING and not model.tie_word_embeddings)
    return Rule(
        ADAMW, (config.vector_lr_ratio if is_vectors else 1) / (widening if declared.makes_logits else 1), decay
    )
