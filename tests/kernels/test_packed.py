"""Packed experts and the experts' adapters, beside plain matrices and float64."""

import random

import pytest
import torch

from gptoss_train.kernels.experts.dispatch import TokenDispatcher
from gptoss_train.kernels.experts.routed import plan_routing, routed_experts, routed_experts_reference
from gptoss_train.kernels.experts.weights import ExpertAdapters, ExpertWeights, prepare_adapter
from gptoss_train.kernels.fusion import _variant_key, fusion
from gptoss_train.kernels.packed import decode, encode
from tests.kernels.cases import GPT_OSS, Case
from tests.kernels.watch import Watch
from tests.support.adapted import random_bytes, values_of

HIDDEN, WIDTH, SCALE = 64, 96, 1.7


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64])
def test_decoding_is_exact_for_every_code_and_every_finite_scale(dtype):
    packed = random_bytes(3, 96, 3000, torch.Generator().manual_seed(0), scales=(0, 253))
    assert len(packed[:, :, 16].unique()) == 253
    assert torch.equal(decode(packed, dtype).double(), values_of(packed))


@pytest.mark.thorough
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_compiled_decoding_is_exact_too(dtype):
    packed = random_bytes(3, 96, 3000, torch.Generator().manual_seed(0), scales=(0, 253))
    with fusion(True):
        assert torch.equal(decode(packed, dtype).double(), values_of(packed))


def test_values_on_the_grid_are_encoded_without_loss():
    values = values_of(random_bytes(2, 64, 300, torch.Generator().manual_seed(1), scales=(10, 240)))
    assert torch.equal(values_of(encode(values.float())), values)


class Mixture:
    """Random frozen experts on the grid, and a random routing in which some experts get no token."""

    def __init__(self, case, seed, experts=None, tokens=None):
        draw = random.Random(seed)
        self.case, self.experts = case, experts or draw.choice([3, 8, 17, 32])
        self.tokens = tokens or draw.choice([1, 2, 9, 70])
        self.tile, self.keep = draw.choice([None, 4, 32]), draw.random() < 0.5
        scores = torch.rand(self.tokens, self.experts, generator=case.generator)
        scores[:, draw.sample(range(self.experts), self.experts // 3)] = -1
        self.chosen = scores.topk(2).indices.to(case.device)
        shapes = [(HIDDEN, 2 * WIDTH), (WIDTH, HIDDEN)]
        packed = [random_bytes(self.experts, *shape, case.generator, scales=(120, 123)) for shape in shapes]
        self.packed = [each.to(case.device) for each in packed]
        self.plain = [values_of(each).to(case.device, case.dtype) for each in packed]
        self.bias, self.down_bias = case.noise(self.experts, 2 * WIDTH, scale=0.5), case.noise(self.experts, HIDDEN)

    def inputs(self, rank=None):
        case, experts = self.case, self.experts
        inputs = {"x": case.noise(self.tokens, HIDDEN), "weights": case.noise(self.tokens, 2, dtype=case.upcast)}
        if rank:
            shapes = {"a1": (HIDDEN, rank), "b1": (rank, 2 * WIDTH), "a2": (WIDTH, rank), "b2": (rank, HIDDEN)}
            inputs |= {name: case.noise(experts, *shape, scale=0.1) for name, shape in shapes.items()}
        return inputs

    def fast(self, backend, is_packed):
        def run(x, weights, a1=None, b1=None, a2=None, b2=None):
            adapters = None
            if a1 is not None:
                adapters = ExpertAdapters(*prepare_adapter(a1, b1, SCALE), *prepare_adapter(a2, b2, SCALE))
            gate_up, down = self.packed if is_packed else self.plain
            plan = plan_routing(
                self.chosen, self.experts, TokenDispatcher(), backend, self.tile, self.keep, is_packed=is_packed
            )
            matrices = ExpertWeights(gate_up, self.bias, down, adapters)
            return routed_experts(x, weights, matrices, self.down_bias, GPT_OSS, plan)

        return run

    def reference(self, x, weights, a1, b1, a2, b2):
        gate_up, down = self.plain[0].double() + SCALE * a1 @ b1, self.plain[1].double() + SCALE * a2 @ b2
        biases = self.bias.double(), self.down_bias.double()
        return routed_experts_reference(x, weights, self.chosen, gate_up, biases[0], down, biases[1], GPT_OSS)


def output_and_gradients(function, inputs):
    leaves = {name: x.detach().requires_grad_() for name, x in inputs.items()}
    out = function(**leaves)
    return out, *torch.autograd.grad(out, list(leaves.values()), torch.ones_like(out).cumsum(1).sin())


@pytest.mark.parametrize("backend", ["looped", "grouped"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("seed", range(6))
def test_packing_changes_no_bit_of_the_output_or_of_a_gradient(seed, dtype, backend):
    mixture = Mixture(Case(dtype, seed=seed), seed)
    inputs = mixture.inputs(rank=seed % 2 * 4)
    packed, plain = (output_and_gradients(mixture.fast(backend, each), inputs) for each in (True, False))
    assert all(torch.equal(*pair) for pair in zip(packed, plain, strict=True))


@pytest.mark.parametrize(
    ("backend", "dtype"),
    [("looped", torch.float64), ("looped", torch.bfloat16), ("grouped", torch.float32), ("grouped", torch.bfloat16)],
)
@pytest.mark.parametrize("seed", range(6))
def test_adapters_match_the_merged_matrices_in_float64(seed, backend, dtype):
    case = Case(dtype, seed=seed)
    mixture = Mixture(case, seed)
    inputs = mixture.inputs(rank=[1, 3, 8, 11, 16, 2][seed])
    case.compare(mixture.fast(backend, is_packed=seed % 2 == 0), mixture.reference, **inputs)


@pytest.mark.parametrize("backend", ["looped", "grouped"])
def test_adapters_pass_no_gradient_through_an_active_clamp(backend):
    case = Case(torch.float32)
    mixture = Mixture(case, 0, experts=4, tokens=40)
    mixture.bias *= 16
    case.compare(mixture.fast(backend, is_packed=True), mixture.reference, **mixture.inputs(rank=4))


@pytest.mark.parametrize("backend", ["looped", "grouped"])
def test_no_more_than_an_eighth_of_the_experts_is_ever_decoded(backend):
    mixture = Mixture(Case(), 0, experts=32, tokens=60)
    inputs = mixture.inputs()
    with Watch() as watch:
        output_and_gradients(mixture.fast(backend, is_packed=True), inputs)
    floats = [x for _, arguments in watch.calls for x in arguments.values() if getattr(x, "dtype", 0) == torch.float32]
    assert max(x.untyped_storage().nbytes() for x in floats) == mixture.plain[0].nbytes // 8


def test_another_routing_compiles_nothing_more(monkeypatch):
    compiled = []
    monkeypatch.setattr("gptoss_train.kernels.fusion._compile", lambda f: compiled.append(f.__name__) or f)
    # Keys of its own keep these uncompiled stand-ins from other tests, and their compiled functions from this one.
    marker = object()
    monkeypatch.setattr("gptoss_train.kernels.fusion._variant_key", lambda *given: (marker, _variant_key(*given)))
    with fusion(True):
        for seed in range(4):
            mixture = Mixture(Case(torch.float64, seed=seed), seed, experts=29, tokens=70)
            output_and_gradients(mixture.fast("looped", is_packed=True), mixture.inputs())
    assert compiled.count("swiglu_forward") == compiled.count("swiglu_backward") == 1


def test_experts_that_have_adapters_cannot_be_trained_as_well():
    mixture = Mixture(Case(), 0)
    mixture.plain[0].requires_grad_()
    with pytest.raises(ValueError, match="must be frozen"):
        output_and_gradients(mixture.fast("looped", is_packed=False), mixture.inputs(rank=2))
