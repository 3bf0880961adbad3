"""Grouped-query attention with learned sinks.

What the routers did in one pass, and the auxiliary losses on it.

The dropless mixture of experts.

The whole model.
"""

import functools
import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from gptoss_train.config.model import ModelConfig, Role, RopeScaling
from gptoss_train.kernels.attention.operation import SavedAttention
from gptoss_train.kernels.attention.selection import choose_backend
from gptoss_train.kernels.documents import Documents
from gptoss_train.kernels.experts.backends import ExpertWeights, SwigluParams, swiglu_reference
from gptoss_train.kernels.experts.routed import RoutingPlan, plan_routing, routed_experts
from gptoss_train.kernels.rotary import split_and_rotate
from gptoss_train.model.execution import ExecutionContext, LocalAttention, MetricAccumulator
from gptoss_train.model.layers import Embedding, Head, Linear, RmsNorm, Router
from gptoss_train.model.parameters import ZEROS, normal, parameter, residual
from gptoss_train.model.rope import rope_cos_sin


class Attention(nn.Module):
    def __init__(self, config: ModelConfig, layer: int) -> None:
        super().__init__()
        self.config, self.layer, self.window = config, layer, config.windows[layer]
        hidden, bias, role = config.hidden_size, config.attention_bias, Role.ATTENTION
        q, kv = config.num_attention_heads * config.head_dim, config.num_key_value_heads * config.head_dim
        self.qkv = Linear(hidden, q, kv, kv, bias=bias, role=role, init=normal(config))
        self.out = Linear(q, hidden, bias=bias, role=role, init=residual(config))
        self.sinks = parameter(config.num_attention_heads, role=Role.SINKS, init=ZEROS)
        if config.qk_norm:
            self.q_norm = RmsNorm(config.head_dim, config.rms_norm_eps)
            self.k_norm = RmsNorm(config.head_dim, config.rms_norm_eps)

    def forward(
        self, x: Tensor, cos: Tensor, sin: Tensor, execution: ExecutionContext, saved: SavedAttention | None
    ) -> Tensor:
        qkv = self.qkv(x).unflatten(1, (-1, self.config.head_dim))
        if self.config.qk_norm:
            q, k, v = qkv.split([self.config.num_attention_heads, *[self.config.num_key_value_heads] * 2], dim=1)
            q, k = self.q_norm(q.flatten(0, 1)).view_as(q), self.k_norm(k.flatten(0, 1)).view_as(k)
            qkv = torch.cat([q, k, v], dim=1)
        q, k, v = split_and_rotate(qkv, cos, sin, self.config.num_key_value_heads)
        sinks = self.sinks.clamp(*self.config.sink_range) if self.config.sink_range else self.sinks
        return self.out(execution.attend(self.layer, q, k, v, sinks, self.window, saved).flatten(1))

    def logit_scalers(self, factors: Tensor) -> list[tuple[Tensor, Tensor, int]]:
        """How to multiply each head's logits by its factor, or by less: parameters, each with the factors for its
        first runs of values, and the length of a run."""
        size = self.config.head_dim
        if self.config.qk_norm:  # it would undo a change of q, and all heads share its gain
            return [(self.q_norm.weight, factors.amin(0, keepdim=True), size)]
        bias = [] if self.qkv.bias is None else [(self.qkv.bias, factors, size)]
        return [(self.qkv.weight, factors, size * self.config.hidden_size), *bias]


class RoutingStats(NamedTuple):
    """Sums over the real tokens of each row that this rank holds. The model stacks them along a first, layer axis."""

    counts: Tensor  # [rows, experts]: how often each expert was chosen
    probabilities: Tensor  # [rows, experts]: the softmax over all experts
    z: Tensor  # []: the squared log-sum-exp of the logits
    logits: Tensor | None = None  # [tokens, experts], not summed; only if the pass asks for them


def sum_routing(logits: Tensor, experts: Tensor, membership: Tensor) -> RoutingStats:
    """logits: [tokens, experts]. experts: [tokens, top]. membership: [rows, tokens]."""
    membership = membership.to(logits.dtype)
    chosen = torch.zeros_like(logits).scatter_(1, experts, 1.0)
    z = (membership.sum(0) * logits.logsumexp(-1).square()).sum()
    return RoutingStats(membership @ chosen, membership @ logits.softmax(-1), z)


def balance_loss(counts: Tensor, probabilities: Tensor, top: int) -> Tensor:
    """Summed over rows and averaged over layers. A row scores 1 when routing is even, experts / top when collapsed.

    Both are [layers, rows, experts]. `counts` must cover whole rows. `probabilities` may cover a part of each, since
    the loss is linear in them: the parts' losses add up to the whole's.
    """
    tokens = (counts.sum(-1, keepdim=True) / top).clamp(min=1)
    return counts.shape[-1] * (counts / (top * tokens) * probabilities / tokens).sum((1, 2)).mean()


class SharedExpert(nn.Module):
    def __init__(self, config: ModelConfig, form: SwigluParams) -> None:
        super().__init__()
        hidden, width = config.hidden_size, config.num_shared_experts * config.intermediate_size
        self.gate_up = Linear(hidden, width, width, bias=config.mlp_bias, role=Role.EXPERTS, init=normal(config))
        self.down = Linear(width, hidden, bias=config.mlp_bias, role=Role.EXPERTS, init=residual(config))
        self.form = form

    def forward(self, x: Tensor) -> Tensor:
        return self.down(swiglu_reference(self.gate_up(x), self.form))


class MixtureOfExperts(nn.Module):
    """`gate_up` holds the gate's columns, then the linear ones. The published formats interleave the two."""

    def __init__(self, config: ModelConfig, expert_degree: int) -> None:
        super().__init__()
        hidden, width, self.top = config.hidden_size, config.intermediate_size, config.num_experts_per_tok
        self.expert_count = config.num_local_experts
        held = self.expert_count // expert_degree
        self.form = SwigluParams(config.swiglu_limit or math.inf, config.swiglu_alpha, config.swiglu_offset)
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

    def schedule(self, experts: Tensor, execution: ExecutionContext, keep: bool) -> RoutingPlan:
        exchange, backend = execution.exchange, execution.experts_backend
        return plan_routing(
            experts, self.expert_count, exchange, backend, execution.tile_tokens, keep, execution.quantize
        )

    def forward(self, x: Tensor, weights: Tensor, work: RoutingPlan) -> Tensor:
        shared = None if self.shared is None else self.shared(x)
        matrices = ExpertWeights(self.gate_up, self.gate_up_bias, self.down)
        routed = routed_experts(x, weights, matrices, self.down_bias, self.form, work)
        return routed if shared is None else routed + shared


@dataclass
class _Carried:
    """What a block hands from its forward pass to its recomputation, besides its input."""

    attention: SavedAttention | None = None
    experts: RoutingPlan | None = None


class Block(nn.Module):
    def __init__(self, config: ModelConfig, layer: int, expert_degree: int) -> None:
        super().__init__()
        self.attention_norm = RmsNorm(config.hidden_size, config.rms_norm_eps)
        self.attention = Attention(config, layer)
        self.moe_norm = RmsNorm(config.hidden_size, config.rms_norm_eps)
        self.moe = MixtureOfExperts(config, expert_degree)

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor, execution: ExecutionContext) -> tuple[Tensor, ...]:
        """The new x, then the fields of `RoutingStats` that the pass asks for."""
        if self.attention.layer < execution.recompute_layers and torch.is_grad_enabled():
            carried = _Carried(SavedAttention() if self.attention.window is None else None)
            return checkpoint(self._run, x, cos, sin, execution, carried, use_reentrant=False, preserve_rng_state=False)
        return self._run(x, cos, sin, execution, None)

    def _run(
        self, x: Tensor, cos: Tensor, sin: Tensor, execution: ExecutionContext, carried: _Carried | None
    ) -> tuple[Tensor, ...]:
        keep, carried = carried is None and torch.is_grad_enabled(), carried or _Carried()
        if carried.experts:  # this is the recomputation, whose metrics would count twice
            execution = replace(execution, tally=MetricAccumulator())
        x = x + self.attention(self.attention_norm(x), cos, sin, execution, carried.attention)
        normed = self.moe_norm(x)
        logits, weights, experts = self.moe.route(normed)
        routing: tuple[Tensor, ...] = ()
        if execution.membership is not None:
            sums = sum_routing(logits, experts, execution.membership)
            routing = sums.counts, sums.probabilities, sums.z, *[logits] * execution.router_logits
        carried.experts = carried.experts or self.moe.schedule(experts, execution, keep)
        return x + self.moe(normed, weights, carried.experts), *routing


class GptOss(nn.Module):
    """Its parameters start empty; `weights.build_model` gives a filled one. A pass may override `rope`."""

    def __init__(self, config: ModelConfig, rope: RopeScaling, expert_degree: int = 1) -> None:
        super().__init__()
        self.config, self.rope = config, rope
        self.embedding = Embedding(config)
        self.layers = nn.ModuleList(Block(config, layer, expert_degree) for layer in range(config.num_hidden_layers))
        # A tied head must keep the embedding's size at any width, so this norm shrinks in its place.
        self.norm = RmsNorm(config.hidden_size, config.rms_norm_eps, makes_logits=config.tie_word_embeddings)
        self.head = Head(config, self.embedding)

    def forward(self, input_ids: Tensor) -> Tensor:
        """[batch, tokens] to logits, [batch, tokens, vocabulary]. Each row is one document."""
        if input_ids.ndim != 2:
            raise ValueError(f"input_ids must be [batch, tokens], not {list(input_ids.shape)}.")
        batch, length = input_ids.shape
        documents = Documents((length,) * batch, input_ids.device)
        backend = choose_backend("auto", input_ids.device, self.norm.weight.dtype).backend
        hidden, _ = self.hidden(
            input_ids.flatten(), documents.positions, ExecutionContext(LocalAttention(documents, backend))
        )
        return self.head(hidden).unflatten(0, (batch, length))

    def hidden(
        self, tokens: Tensor, positions: Tensor, execution: ExecutionContext
    ) -> tuple[Tensor, RoutingStats | None]:
        """Flat [tokens] to what the head takes, [tokens, hidden]."""
        x, rope = self.embedding(tokens), execution.rope or self.rope
        windowed = full = rope_cos_sin(self.config, rope, positions, False, x.dtype)
        if self.config.unrotated_fraction:
            full = rope_cos_sin(self.config, rope, positions, True, x.dtype)
        routings = []
        for block, window in zip(self.layers, self.config.windows, strict=True):
            x, *routing = block(x, *(windowed if window else full), execution)
            routings.append(routing)
        stacked = [torch.stack(field) for field in zip(*routings, strict=True)]
        return self.norm(x), RoutingStats(*stacked) if stacked else None
