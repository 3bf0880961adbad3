import math

import pytest
import torch

from gptoss_train.kernels.attention.backend import LogitBounds
from gptoss_train.kernels.attention.operation import attention
from gptoss_train.kernels.documents import Documents


@pytest.mark.parametrize("backend", ["torch", "reference"])
@pytest.mark.parametrize("window", [None, 4])
@pytest.mark.parametrize("sink", [-30.0, 0.0, 14.0])
def test_the_bound_is_within_log_keys_above_the_largest_logit_of_the_text_whatever_the_sink(backend, window, sink):
    generator = torch.Generator().manual_seed(0)
    q, k, v = (2 * torch.randn(30, heads, 8, generator=generator) for heads in (4, 2, 2))
    q[20:] *= 100  # padding
    bounds = LogitBounds(torch.zeros(2, 4), torch.arange(30) < 20)
    documents = Documents((12, 8, 10), q.device)
    attention(q, k, v, torch.full((4,), sink), documents, window, backend, watch=bounds.watcher(1))
    pairs = [(i, j) for i in range(20) for j in range(i + 1) if (i < 12) == (j < 12) and i - j < (window or 99)]
    largest = torch.tensor([max(q[i, h] @ k[j, h // 2] for i, j in pairs) for h in range(4)]) / math.sqrt(8)
    assert not bounds.values[0].any()
    assert (largest - 1e-3 <= bounds.values[1]).all() and (bounds.values[1] <= largest + math.log(window or 12)).all()


def test_a_sink_that_takes_all_the_attention_or_a_batch_of_padding_gives_no_nan():
    q, documents = torch.ones(6, 2, 8), Documents((6,), torch.device("cpu"))
    for sink, is_text in ((200.0, True), (0.0, False)):
        bounds = LogitBounds(torch.zeros(1, 2), torch.full((6,), is_text))
        attention(q, q, q, torch.full((2,), sink), documents, None, "torch", watch=bounds.watcher(0))
        assert not bounds.values.any()
