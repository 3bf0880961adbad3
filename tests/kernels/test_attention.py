import sys
from unittest import mock

import pytest
import torch

from gptoss_train.kernels.attention.operation import attention
from gptoss_train.kernels.documents import Documents
from gptoss_train.model.execution import ExecutionContext, LocalAttention
from tests.kernels.cases import Case, random_attention_shape
from tests.kernels.watch import Watch
from tests.simulated_gpu.flash_attention import Problem, stand_in_modules
from tests.support.models import noisy_model

CPU = torch.device("cpu")


@pytest.fixture(autouse=True)
def flash_attn(monkeypatch):
    for name, module in stand_in_modules().items():
        monkeypatch.setitem(sys.modules, name, module)


@pytest.fixture(params=["torch", "flash2", "flash4"])
def backend(request):
    return request.param


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("window", [128, None])
def test_output_and_every_gradient_match_float64(backend, window, dtype):
    Case(dtype).attention(backend, (200, 1, 70), window)


@pytest.mark.parametrize("seed", range(24))
def test_any_documents_window_and_heads_match_float64(seed):
    Case(torch.float64, seed=seed).attention("torch", **random_attention_shape(seed))


@pytest.mark.parametrize("length", [513, 2047, 2048])
def test_documents_longer_than_the_cpu_kernels_key_block_match_float64(length):
    Case(torch.float64).attention("torch", (3, length), None, heads=1, kv_heads=1, dim=8)


@pytest.mark.parametrize("window", [128, None])
def test_documents_of_one_token_match_float64(backend, window):
    Case().attention(backend, (1, 1, 1), window)


def test_equal_scores_share_evenly_with_the_sink(backend):
    zeros, values = torch.zeros(3, 1, 8), torch.tensor([3.0, 9.0, 6.0])[:, None, None].expand(3, 1, 8)
    for name in (backend, "reference"):
        out = attention(zeros, zeros, values, torch.zeros(1), Documents((3,), CPU), 2, name)
        assert out[:, 0, 0].tolist() == pytest.approx([3 / 2, 12 / 3, 15 / 3])


def test_query_sees_127_keys_back_and_not_128(backend):
    case = Case()
    q, k, v = (case.noise(260, 2, 8).requires_grad_() for _ in range(3))
    attention(q, k, v, torch.ones(2), Documents((260,), CPU), 128, backend)[200].sum().backward()
    assert v.grad.abs().sum((1, 2)).nonzero().flatten().tolist() == list(range(73, 201))


@pytest.mark.parametrize(("name", "unlimited"), [("flash2", (-1, -1)), ("flash4", (None, None))])
def test_even_layers_reach_flash_attn_with_window_127_and_odd_layers_fully_causal(name, unlimited):
    model, documents = noisy_model(num_hidden_layers=4), Documents((20, 10), CPU)
    with (
        mock.patch.object(Problem, "forward", autospec=True, side_effect=Problem.forward) as forward,
        mock.patch.object(Problem, "backward", autospec=True, side_effect=Problem.backward) as backward,
    ):
        hidden, _ = model.hidden(
            torch.arange(30), documents.positions, ExecutionContext(LocalAttention(documents, name))
        )
        hidden.sum().backward()
    for calls in (forward.call_args_list, reversed(backward.call_args_list)):
        problems = [call.args[0] for call in calls]
        assert [(each.causal, each.window) for each in problems] == [(True, (127, 0)), (True, unlimited)] * 2


def watched(tokens, window):
    q, k, v = (torch.zeros(tokens, 1, 8, requires_grad=True) for _ in range(3))
    with Watch() as watch:
        attention(q, k, v, torch.zeros(1), Documents((tokens,), CPU), window, "torch").sum().backward()
    return watch


@pytest.mark.parametrize("window", [128, None])
@pytest.mark.parametrize("tokens", [2000, 4096])
def test_no_tensor_grows_with_the_square_of_the_length(tokens, window):
    assert watched(tokens, window).largest <= 160 * (tokens + 32)


def test_a_windowed_layer_scores_a_fixed_number_of_keys_for_each_query():
    calls = watched(8192, 128).arguments("_scaled_dot_product_flash")
    assert [call["query"].shape[:3].numel() * call["key"].shape[2] for call in calls] == [8192 * 160] * 2


def test_documents_know_their_positions_and_can_be_cut():
    documents = Documents((3, 1, 2), CPU)
    assert documents.positions.tolist() == [0, 1, 2, 0, 0, 1]
    assert documents.cu_seqlens.tolist() == [0, 3, 4, 6]
    assert documents.between(2, 5).lengths == (1, 1, 1)
