"""Muon and QK-clip for one plain process, from their definitions and by the parameters' names."""

import math

import torch

from gptoss_train.model.gpt_oss import Attention


def newton_schulz(matrix):
    """The quintic, applied to each singular value."""
    u, values, vh = torch.linalg.svd(matrix.double(), full_matrices=False)
    values = values / values.norm().clamp(min=1e-7)
    for _ in range(5):
        values = 3.4445 * values - 4.7750 * values**3 + 2.0315 * values**5
    return (u * values) @ vh


def own_matrices(name, tensor, config):
    """Views of q, k and v, or of each expert's gate, up and down."""
    if name.endswith("qkv.weight"):
        kv = config.num_key_value_heads * config.head_dim
        return tensor.split([len(tensor) - 2 * kv, kv, kv])
    if name.endswith("shared.gate_up.weight"):
        return tensor.chunk(2)
    if name.endswith("moe.gate_up"):
        return [half for expert in tensor for half in expert.chunk(2, dim=1)]
    return list(tensor) if tensor.ndim == 3 else [tensor]


class PlainMuon:
    def __init__(self, named, config, lr, settings):
        self.named = {name: weight for name, weight in named.items() if weight.requires_grad}
        self.config, self.lr, self.settings = config, lr, settings
        self.momenta = {name: torch.zeros_like(weight) for name, weight in self.named.items()}

    @torch.no_grad()
    def step(self):
        beta = self.settings.momentum
        for name, weight in self.named.items():
            self.momenta[name] = beta * self.momenta[name] + (1 - beta) * weight.grad
            direction = beta * self.momenta[name] + (1 - beta) * weight.grad
            weight *= 1 - self.lr * self.settings.weight_decay
            for matrix, towards in zip(*(own_matrices(name, x, self.config) for x in (weight, direction)), strict=True):
                matrix -= self.lr * 0.2 * math.sqrt(max(matrix.shape)) * newton_schulz(towards)


def watch_logits(model):
    """[layers, heads], which each pass over one document raises to its largest log-sum-exp, without the sink."""
    config = model.config
    bounds = torch.zeros(config.num_hidden_layers, config.num_attention_heads)

    def look(layer, q, k, v, sinks, window, saved):
        keys = k.repeat_interleave(q.shape[1] // k.shape[1], dim=1)
        logits = q.transpose(0, 1) @ keys.permute(1, 2, 0) / math.sqrt(config.head_dim)
        visible = torch.ones(len(q), len(q)).tril().triu(1 - (window or len(q))).bool()
        bounds[layer] = bounds[layer].maximum(logits.where(visible, -math.inf).logsumexp(-1).amax(-1))
        return q

    @torch.no_grad()
    def hook(module, arguments):
        x, cos, sin, execution, _ = arguments
        Attention.forward(module, x, cos, sin, type(execution)(look), None)

    for block in model.layers:
        block.attention.register_forward_pre_hook(hook)
    return bounds


@torch.no_grad()
def clip_queries(model, bounds, limit):
    size = model.config.head_dim
    for block, layer in zip(model.layers, bounds.tolist(), strict=True):
        if model.config.qk_norm:
            block.attention.q_norm.weight *= min(1, limit / max(layer))
            continue
        for head, bound in enumerate(layer):
            for tensor in block.attention.qkv.parameters():
                tensor[head * size : (head + 1) * size] *= min(1, limit / bound)


def nearest_mxfp4(matrices):
    """[experts, inputs, outputs], by trying every point at every likely scale."""
    grid = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6], dtype=torch.float64)
    blocks = matrices.double().unflatten(1, (-1, 32))
    points = [grid * 2.0**exponent for exponent in range(-12, 4)]
    tried = torch.stack([each[(blocks.abs()[..., None] - each).abs().argmin(-1)].copysign(blocks) for each in points])
    best = (tried - blocks).square().sum(3, keepdim=True).argmin(0, keepdim=True)
    return tried.take_along_dim(best, 0)[0].flatten(1, 2).to(matrices.dtype)
