from dataclasses import replace
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
import yaml

from gptoss_train.config.model import FULL_ATTENTION, SLIDING_ATTENTION, ModelConfig, RopeScaling
from gptoss_train.kernels.attention import cpu
from gptoss_train.kernels.documents import Documents
from gptoss_train.model.counts import ModelCounts
from gptoss_train.model.execution import ExecutionContext, LocalAttention
from gptoss_train.model.spec import build_model
from gptoss_train.model.weights import RandomWeights, build_meta_model, parameter_declarations
from tests.support.models import (
    PLAIN,
    SMALL,
    YARN,
    in_transformers_layout,
    noisy_model,
    relative_error,
    transformers_reference,
)


def preset(name):
    return ModelConfig(**yaml.safe_load((Path(__file__).parents[2] / f"conf/model/{name}.yaml").read_text()))


def random_tokens(*shape, seed=0):
    return torch.randint(SMALL.vocab_size, shape, generator=torch.Generator().manual_seed(seed))


def packed_logits(model, tokens, lengths, **options):
    documents = Documents(lengths, tokens.device)
    execution = ExecutionContext(LocalAttention(documents, "torch"), **options)
    return model.head(model.hidden(tokens, documents.positions, execution)[0])


@pytest.mark.parametrize(
    ("rope", "changes"),
    [
        (PLAIN, {}),
        (YARN, {}),
        (RopeScaling(4096, 131072, 32.0), {"num_hidden_layers": 3, "num_key_value_heads": 1, "num_experts_per_tok": 3}),
        (YARN, {"intermediate_size": 40, "layer_types": [FULL_ATTENTION, SLIDING_ATTENTION], "sliding_window": 50}),
    ],
)
def test_logits_and_every_gradient_match_transformers(rope, changes):
    ours = noisy_model(rope, **changes)
    theirs, tokens = transformers_reference(ours), random_tokens(2, 333)
    logits = ours(tokens), theirs(tokens).logits
    assert relative_error(*logits) < 1e-4
    for each in logits:
        F.cross_entropy(each[:, :-1].flatten(0, 1), tokens[:, 1:].flatten()).backward()
    gradients = in_transformers_layout(ours.config, {name: p.grad for name, p in ours.named_parameters()})
    for name, parameter in theirs.named_parameters():
        assert relative_error(gradients[name], parameter.grad) < 1e-4, name


@pytest.mark.parametrize(
    ("name", "total", "active"),
    [
        ("gpt_oss_20b", 20_914_757_184, 3_608_307_264),
        ("gpt_oss_120b", 116_829_156_672, 5_132_849_472),
        ("lite_502m", 501_836_640, 247_032_672),
    ],
)
def test_presets_have_the_published_parameter_counts(name, total, active):
    assert sum(p.numel() for p in build_meta_model(preset(name), PLAIN).parameters()) == total
    counts = ModelCounts.of(preset(name))
    assert (counts.total, counts.active) == (total, active)


@pytest.mark.parametrize(("length", "gigaflop"), [(4096, 22.9), (131_072, 60.4)])
def test_flops_count_only_the_keys_that_are_visible(length, gigaflop):
    counts = ModelCounts.of(preset("gpt_oss_20b"))
    assert round(counts.flops([length]) / length / 1e9, 1) == gigaflop
    assert counts.flops([length // 2] * 2) == 2 * counts.flops([length // 2]) < counts.flops([length])


def test_sliding_layer_cannot_see_128_tokens_back():
    model, tokens = noisy_model(num_hidden_layers=1), random_tokens(1, 300)
    embedded = []
    model.embedding.register_forward_hook(lambda module, args, out: embedded.append(out))
    (gradient,) = torch.autograd.grad(model(tokens)[0, 200].sum(), embedded)
    assert gradient.abs().sum(1).nonzero().flatten().tolist() == list(range(73, 201))


@pytest.mark.parametrize("kind", [SLIDING_ATTENTION, FULL_ATTENTION])
def test_replacing_a_document_leaves_its_neighbours_unchanged(kind):
    model, lengths = noisy_model(layer_types=[kind] * 2), (150, 70, 200)
    tokens = random_tokens(420)
    other = torch.cat([tokens[:150], random_tokens(70, seed=1), tokens[220:]])
    before, after = (packed_logits(model, each, lengths).split(lengths) for each in (tokens, other))
    assert relative_error(after[0], before[0]) < 1e-6 > relative_error(after[2], before[2])
    assert relative_error(after[1], before[1]) > 0.1
    assert relative_error(before[2], model(tokens[None, 220:])[0]) < 1e-5


@pytest.mark.parametrize(
    "options", [{"recompute_layers": 2}, {"recompute_layers": 1}, {"recompute_layers": 2, "tile_tokens": 96}]
)
def test_recomputation_changes_no_gradient_and_runs_full_attention_once(options, monkeypatch):
    model, tokens, calls = noisy_model(num_shared_experts=1), random_tokens(400), []

    def gradients(**options):
        return torch.autograd.grad(packed_logits(model, tokens, (400,), **options).square().sum(), model.parameters())

    expected, real = gradients(), cpu._full_forward
    monkeypatch.setattr(cpu, "_full_forward", lambda inputs: calls.append(1) or real(inputs))
    for got, want in zip(gradients(**options), expected, strict=True):
        assert relative_error(got, want) < 1e-5
    assert len(calls) == 1


def test_initial_weights_depend_only_on_seed_name_and_place():
    config = replace(SMALL, vocab_size=20_000)
    weights = RandomWeights(config, PLAIN, seed=3)
    whole = build_model(weights).state_dict()
    assert whole.keys() == parameter_declarations(config).keys()
    assert all(value.isfinite().all() for value in whole.values())
    assert torch.equal(weights.read("head.weight", 262_000, 600_001), whole["head.weight"].flatten()[262_000:600_001])
    assert float(whole["head.weight"].std()) == pytest.approx(0.02, rel=0.01)
    assert not torch.equal(whole["head.weight"], whole["embedding.weight"])
    assert not torch.equal(weights.read("head.weight", 0, 9), replace(weights, seed=4).read("head.weight", 0, 9))
    deeper = build_model(RandomWeights(replace(config, num_hidden_layers=3), PLAIN, seed=3)).state_dict()
    assert torch.equal(deeper["layers.1.moe.gate_up"], whole["layers.1.moe.gate_up"])
