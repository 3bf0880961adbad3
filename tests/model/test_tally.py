import random
from unittest import mock

import pytest
import torch

from gptoss_train.kernels.documents import Documents
from gptoss_train.model.execution import ExecutionContext, LocalAttention, MetricAccumulator
from gptoss_train.model.gpt_oss import Attention
from tests.support.models import noisy_model

CPU = torch.device("cpu")


def reduced(tallies):
    """As each of so many ranks would have it. Each may call the collective only once."""
    sent = []
    for rank, tally in enumerate(tallies):
        tally.reduce(lambda flat: sent.append(flat) or flat, CPU, rank, len(tallies))
    assert len(sent) == len(tallies)
    return [tally.reduce(lambda _: sum(sent), CPU, rank, len(tallies)) for rank, tally in enumerate(tallies)]


@pytest.mark.parametrize("seed", range(5))
def test_sums_means_and_maxima_agree_with_plain_python_in_any_order_of_recording(seed):
    rng = random.Random(seed)
    values = [[rng.uniform(-9, -1) for _ in range(rng.randint(1, 4))] for _ in range(rng.randint(1, 5))]
    tallies = [MetricAccumulator() for _ in values]
    for tally, own in zip(tallies, values, strict=True):
        calls = [(tally.sum, "count", 1), (tally.sum, "total", None), (tally.max, "largest", None)]
        for value in own:
            for record, name, constant in rng.sample(calls, 3):
                record(name, constant or value)
            tally.sum("mean", torch.tensor(value, dtype=torch.float64, requires_grad=True), per="count")
            tally.max("extremes", torch.tensor([value, -value], dtype=torch.float64))
    flat = [value for own in values for value in own]
    for found in reduced(tallies):
        assert float(found["total"]) == pytest.approx(sum(flat)) and found["count"] == len(flat)
        assert float(found["mean"]) == pytest.approx(sum(flat) / len(flat))
        assert found["largest"] == max(flat) and found["extremes"].tolist() == [max(flat), -min(flat)]


@pytest.mark.parametrize("recompute_layers", [0, 1, 2])
def test_a_metric_in_a_recomputed_layer_counts_once(recompute_layers):
    model, documents, real = noisy_model(), Documents((20,), CPU), Attention.forward

    def forward(self, x, cos, sin, execution, saved):
        execution.tally.sum("rows_seen", len(x))
        return real(self, x, cos, sin, execution, saved)

    execution = ExecutionContext(LocalAttention(documents, "torch"), recompute_layers=recompute_layers)
    with mock.patch.object(Attention, "forward", forward):
        model.hidden(torch.arange(20), documents.positions, execution)[0].sum().backward()
    assert reduced([execution.tally])[0]["rows_seen"] == 2 * 20


def test_a_name_that_is_taken_or_a_divisor_that_does_not_exist_is_an_error():
    ours, theirs = MetricAccumulator(), MetricAccumulator()
    ours.sum("tokens", 3)
    theirs.max("tokens", 1)
    with pytest.raises(ValueError, match="already has a metric called 'tokens'"):
        ours.merge(theirs)
    ours.sum("mean", 1, per="token")
    with pytest.raises(ValueError, match="per='token'"):
        reduced([ours])
