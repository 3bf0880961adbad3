import math

import pytest
import torch

from gptoss_train.model.gpt_oss import balance_loss, sum_routing

EXPERTS, TOP = 8, 2


def routed(choices, membership=None):
    """The sums of a router that is certain of these choices."""
    experts = torch.tensor(choices)
    logits = torch.full((len(experts), EXPERTS), -50.0).scatter(1, experts, 0.0)
    return sum_routing(logits, experts, torch.ones(1, len(experts)) if membership is None else torch.tensor(membership))


def loss(*layers):
    counts, probabilities = torch.stack([x.counts for x in layers]), torch.stack([x.probabilities for x in layers])
    return float(balance_loss(counts, probabilities, TOP))


def test_even_routing_scores_one_and_collapsed_routing_experts_over_top():
    assert loss(routed([[0, 1], [2, 3], [4, 5], [6, 7]])) == pytest.approx(1)
    assert loss(routed([[0, 1]] * 4)) == pytest.approx(4)


def test_layers_collapsed_on_different_experts_score_as_collapsed():
    assert loss(routed([[0, 1]] * 4), routed([[6, 7]] * 4)) == pytest.approx(4)


def test_rows_are_scored_apart_and_padding_is_left_out():
    two_rows_and_an_empty_one = [[1, 1, 0, 0], [0, 0, 1, 0], [0, 0, 0, 0]]
    routing = routed([[0, 1], [2, 3], [4, 5], [6, 7]], two_rows_and_an_empty_one)
    assert loss(routing) == pytest.approx(2 + 4 + 0)
    assert float(routing.z) == pytest.approx(3 * math.log(2) ** 2)
