"""The options of lite_502m, against a float64 model that shares no code with ours."""

import math
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

from gptoss_train.model.spec import build_model
from tests.support.models import PLAIN, SMALL, YARN, NoisyWeights, relative_error

OPTIONS = {
    "tie_word_embeddings": True, "attention_bias": False, "mlp_bias": False, "num_shared_experts": 1,
    "swiglu_alpha": 1.0, "swiglu_limit": None, "swiglu_offset": 0.0, "sink_range": [-1.0, 1.5],
    "unrotated_fraction": 0.25,
}  # fmt: skip
LITE = replace(SMALL, sliding_window=20, **OPTIONS)


def norm(x, weight):
    return x / (x.square().mean(-1, keepdim=True) + 1e-5).sqrt() * weight


def rotate(x, rope, full):
    """x: [tokens, heads, d]."""
    d, theta, factor = LITE.head_dim, LITE.rope_theta, rope.yarn_factor
    low, high = (d / 2 * math.log(rope.original_length / (2 * math.pi * r)) / math.log(theta) for r in (32, 1))
    low, high = max(low, 0), min(high, d - 1)
    rates = []
    for i in range(d // 2):
        plain, ramp = theta ** (-2 * i / d), min(max((i - low) / (high - low), 0), 1)
        rates.append(0.0 if full and i < d // 8 else plain * (1 - ramp) + plain / factor * ramp)
    angles = torch.arange(len(x))[:, None, None] * torch.tensor(rates, dtype=torch.float64)
    turned = torch.complex(*x.chunk(2, -1)) * torch.exp(1j * angles) * (0.1 * math.log(factor) + 1)
    return torch.cat([turned.real, turned.imag], -1)


def attention(x, w, rope, full):
    heads, kv_heads, d = LITE.num_attention_heads, LITE.num_key_value_heads, LITE.head_dim
    q, k, v = (x @ w["attention.qkv.weight"].T).view(len(x), -1, d).split([heads, kv_heads, kv_heads], 1)
    q, k = rotate(q, rope, full), rotate(k, rope, full)
    back = torch.arange(len(x))[:, None] - torch.arange(len(x))
    visible = (back >= 0) & (back < (len(x) if full else LITE.sliding_window))
    outs = []
    for head, sink in enumerate(w["attention.sinks"].clamp(*LITE.sink_range)):
        group = head // (heads // kv_heads)
        weights = (q[:, head] @ k[:, group].T / math.sqrt(d)).exp() * visible
        outs.append(weights @ v[:, group] / (weights.sum(1, keepdim=True) + sink.exp()))
    return torch.cat(outs, 1) @ w["attention.out.weight"].T


def experts(x, w):
    def mlp(gate_up, down):
        gate, linear = (x @ gate_up).chunk(2, -1)
        return (F.silu(gate) * linear) @ down

    best, chosen = (x @ w["moe.router.weight"].T).topk(LITE.num_experts_per_tok)
    out = mlp(w["moe.shared.gate_up.weight"].T, w["moe.shared.down.weight"].T)
    for expert in range(LITE.num_local_experts):
        share = (best.softmax(-1) * (chosen == expert)).sum(1, keepdim=True)
        out = out + share * mlp(w["moe.gate_up"][expert], w["moe.down"][expert])
    return out


def reference(tensors, rope, tokens):
    x = tensors["embedding.weight"][tokens]
    for layer in range(LITE.num_hidden_layers):
        w = {name.removeprefix(f"layers.{layer}."): tensor for name, tensor in tensors.items()}
        x = x + attention(norm(x, w["attention_norm.weight"]), w, rope, full=layer % 2 == 1)
        x = x + experts(norm(x, w["moe_norm.weight"]), w)
    return norm(x, tensors["norm.weight"]) @ tensors["embedding.weight"].T


@pytest.mark.parametrize("rope", [PLAIN, YARN])
def test_logits_and_every_gradient_match_the_reference(rope):
    weights = NoisyWeights(LITE, rope)
    for layer in range(LITE.num_hidden_layers):
        weights.tensors[f"layers.{layer}.attention.sinks"] = torch.tensor([-3.0, 0.5, 2.5, -0.25])  # two are clamped
    model = build_model(weights)
    tensors = {name: tensor.double().requires_grad_() for name, tensor in weights.tensors.items()}
    tokens = torch.randint(LITE.vocab_size, (150,), generator=torch.Generator().manual_seed(0))
    logits = model(tokens[None])[0], reference(tensors, rope, tokens)
    assert relative_error(*logits) < 1e-4
    for each in logits:
        F.cross_entropy(each[:-1], tokens[1:]).backward()
    assert model.head.weight is model.embedding.weight
    for name, parameter in model.named_parameters():
        assert relative_error(parameter.grad, tensors[name].grad) < 1e-4, name
