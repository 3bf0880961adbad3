"""The chunked loss of distillation against torch's own losses in float64."""

import pytest
import torch
import torch.nn.functional as F

from gptoss_train.kernels.distillation import TeacherTargets, distillation_loss, distillation_loss_reference
from gptoss_train.kernels.fusion import fusion
from tests.support.models import relative_error
from tests.support.runs import thorough
from tests.support.tensor_meter import TensorMeter


def make_case(seed, tokens=37, vocabulary=53, dtype=torch.float64):
    """The teacher is of another width. Some tokens are not predicted, and some have no weight."""
    generator = torch.Generator().manual_seed(seed)

    def draw(*shape):
        return (0.5 * torch.randn(shape, generator=generator)).bfloat16().to(dtype)

    labels = torch.randint(vocabulary, (tokens,), generator=generator)
    labels[torch.rand(tokens, generator=generator) < 0.2] = -100
    weight = [0.3, 1.0, 0.75][seed % 3]
    weights = weight * (torch.rand(tokens, generator=generator) < 0.8).to(torch.promote_types(dtype, torch.float32))
    teacher = TeacherTargets(draw(tokens, 24), draw(vocabulary, 24), weights)
    return draw(tokens, 16).requires_grad_(), draw(vocabulary, 16).requires_grad_(), labels, teacher


def by_torch(hidden, head, labels, teacher):
    logits = hidden @ head.T
    cross_entropy = F.cross_entropy(logits, labels, reduction="none")
    log_q = (teacher.hidden @ teacher.head.T).log_softmax(-1)
    divergence = F.kl_div(logits.log_softmax(-1), log_q, reduction="none", log_target=True).sum(-1)
    divergence = divergence * (labels >= 0) * (teacher.weights > 0)
    return ((1 - teacher.weights) * cross_entropy + teacher.weights * divergence).sum(), cross_entropy, divergence


def run_chunked(hidden, head, labels, teacher, chunk_tokens):
    seen = []
    loss = distillation_loss(hidden, head, labels, teacher, chunk_tokens, lambda *losses: seen.extend(losses))
    return loss, *seen


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(
    ("dtype", "chunk_tokens", "compiled", "limit"),
    [
        (torch.float64, 1, False, 1e-12),
        (torch.float64, 100, False, 1e-12),
        (torch.float32, 8, False, 1e-5),
        (torch.bfloat16, 8, False, 1e-2),
        thorough(torch.float32, 8, True, 1e-5),
    ],
    ids=str,
)
def test_the_losses_and_both_gradients_match_float64(seed, dtype, chunk_tokens, compiled, limit):
    exact = make_case(seed)
    expected = by_torch(*exact)
    case = make_case(seed, dtype=dtype)
    with fusion(compiled):
        found = run_chunked(*case, chunk_tokens)
        found += torch.autograd.grad(1.5 * found[0], case[:2])
    expected += torch.autograd.grad(1.5 * expected[0], exact[:2])
    assert max(map(relative_error, found, expected)) < limit


def test_the_reference_implementation_is_torchs_loss():
    case = make_case(0)
    assert relative_error(distillation_loss_reference(*case), by_torch(*case)[0]) < 1e-14


def test_a_model_has_no_divergence_from_itself_and_learns_nothing_from_it():
    hidden, head, labels, _ = make_case(0, dtype=torch.float32)
    itself = TeacherTargets(hidden.detach(), head.detach(), torch.ones(len(labels)))
    loss, _, divergence = run_chunked(hidden, head, labels, itself, chunk_tokens=8)
    assert loss == 0 and not divergence.any()
    assert max(gradient.abs().max() for gradient in torch.autograd.grad(loss, (hidden, head))) < 1e-6


def test_neither_models_logits_ever_exist_whole():
    tokens, vocabulary = 2048, 1024
    case = make_case(0, tokens, vocabulary, torch.float32)
    with TensorMeter() as meter:
        run_chunked(*case, chunk_tokens=32)[0].backward()
    assert meter.peak < tokens * vocabulary * 4 / 4
