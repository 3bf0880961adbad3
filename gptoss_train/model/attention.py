"""Grouped-query attention with learned sinks."""

import torch
from torch import Tensor, nn

from gptoss_train.config.model import ModelConfig, Role
from gptoss_train.kernels.attention.operation import SavedAttention
from gptoss_train.kernels.rotary import split_and_rotate
from gptoss_train.model.execution import Execution
from gptoss_train.model.layers import Linear, RmsNorm
from gptoss_train.model.parameters import ZEROS, normal, parameter, residual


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
        self, x: Tensor, cos: Tensor, sin: Tensor, execution: Execution, saved: SavedAttention | None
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
