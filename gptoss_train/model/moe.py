"""The dropless mixture of experts."""

import functools
import math

from torch import Tensor, nn

from gptoss_train.config.model import ModelConfig, Role
from gptoss_train.kernels.experts.kernel import Matrices
from gptoss_train.kernels.experts.operation import Schedule, mixture, schedule
from gptoss_train.kernels.experts.swiglu import Swiglu, swiglu_twin
from gptoss_train.model.execution import Execution
from gptoss_train.model.layers import Linear, Router
from gptoss_train.model.parameters import ZEROS, normal, parameter, residual


class SharedExpert(nn.Module):
    def __init__(self, config: ModelConfig, form: Swiglu) -> None:
        super().__init__()
        hidden, width = config.hidden_size, config.num_shared_experts * config.intermediate_size
        self.gate_up = Linear(hidden, width, width, bias=config.mlp_bias, role=Role.EXPERTS, init=normal(config))
        self.down = Linear(width, hidden, bias=config.mlp_bias, role=Role.EXPERTS, init=residual(config))
        self.form = form

    def forward(self, x: Tensor) -> Tensor:
        return self.down(swiglu_twin(self.gate_up(x), self.form))


class MixtureOfExperts(nn.Module):
    """`gate_up` holds the gate's columns, then the linear ones. The published formats interleave the two."""

    def __init__(self, config: ModelConfig, expert_degree: int) -> None:
        super().__init__()
        hidden, width, self.top = config.hidden_size, config.intermediate_size, config.num_experts_per_tok
        self.expert_count = config.num_local_experts
        held = self.expert_count // expert_degree
        self.form = Swiglu(config.swiglu_limit or math.inf, config.swiglu_alpha, config.swiglu_offset)
        self.router = Router(hidden, self.expert_count, bias=config.mlp_bias, role=Role.ROUTER, init=normal(config))
        split = functools.partial(parameter, held, role=Role.EXPERTS, split_by_expert=True)
        self.gate_up = split(hidden, 2 * width, init=normal(config), matrices=(width, width))
        self.gate_up_bias = split(2 * width, init=ZEROS) if config.mlp_bias else None
        self.down = split(width, hidden, init=residual(config), matrices=(hidden,))
        # The second bias is added on the token's own rank, so every rank holds all of it.
        whole = functools.partial(parameter, self.expert_count, role=Role.EXPERTS, per_expert=True)
        self.down_bias = whole(hidden, init=ZEROS) if config.mlp_bias else None
        self.shared = SharedExpert(config, self.form) if config.num_shared_experts else None

    def route(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The logits, [tokens, experts], then the weights and the chosen experts, both [tokens, top]."""
        logits = self.router(x)
        best, experts = logits.topk(self.top, dim=-1)
        return logits, best.softmax(-1), experts

    def schedule(self, experts: Tensor, execution: Execution, keep: bool) -> Schedule:
        exchange, backend = execution.exchange, execution.experts_backend
        return schedule(experts, self.expert_count, exchange, backend, execution.tile_tokens, keep, execution.quantize)

    def forward(self, x: Tensor, weights: Tensor, work: Schedule) -> Tensor:
        shared = None if self.shared is None else self.shared(x)
        matrices = Matrices(self.gate_up, self.gate_up_bias, self.down)
        routed = mixture(x, weights, matrices, self.down_bias, self.form, work)
        return routed if shared is None else routed + shared
