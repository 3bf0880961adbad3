"""Sorting tokens by expert, and summing the experts' results back into tokens. No step needs atomics or the host.

How a tile's rows reach their experts. These base classes are for a rank that holds every expert.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar

import torch
from torch import Tensor

from gptoss_train.kernels.fusion import fused, upcast
from gptoss_train.kernels.matmul import matmul_fp32, weight_grad_fp32


@dataclass(frozen=True)
class Permutation:
    """Rows are sorted by their expert's place on its rank, and then by that rank."""

    experts: Tensor  # [tokens, top]: the expert of each choice
    rows: Tensor  # [tokens, top]: the row of each choice
    choices: Tensor  # [rows]: the flat index of each row's choice
    counts: Tensor  # [experts on a rank, ranks]: rows for each expert


def sort_by_expert(experts: Tensor, expert_count: int, ranks: int = 1) -> Permutation:
    held = expert_count // ranks
    keys = experts if ranks == 1 else experts % held * ranks + experts // held
    ordered, choices = keys.flatten().sort(stable=True)
    rows = torch.empty_like(choices).scatter_(0, choices, torch.arange(len(choices), device=experts.device))
    edges = torch.searchsorted(ordered, torch.arange(expert_count + 1, device=experts.device))
    return Permutation(experts, rows.view_as(experts), choices, edges.diff().view(held, ranks))


def gather(x: Tensor, dispatch: Permutation) -> Tensor:
    """[tokens, hidden] to [rows, hidden]."""
    return x.index_select(0, dispatch.choices // dispatch.rows.shape[1])


def combine(results: Tensor, weights: Tensor, bias: Tensor | None, dispatch: Permutation) -> Tensor:
    """For each token, the sum of weight * (its expert's result + that expert's bias)."""
    return _combine(results, weights, bias, dispatch.rows, dispatch.experts)


def gradient_through_bias(grad: Tensor, bias: Tensor, experts: Tensor) -> Tensor:
    """The part of the routing weights' gradient that comes through `combine`'s bias."""
    return matmul_fp32(grad, bias.T).gather(1, experts)


def gradient_of_bias(grad: Tensor, weights: Tensor, bias: Tensor, experts: Tensor) -> Tensor:
    # As a matrix product the sum over tokens is taken in fp32, which the backward of bias[experts] is not.
    dense = grad.new_zeros(len(grad), len(bias)).scatter_(1, experts, weights.to(grad.dtype))
    return weight_grad_fp32(dense, grad).to(bias.dtype)


@fused(x=0, rows=0)
def sum_rows(x: Tensor, rows: Tensor) -> Tensor:
    """The backward pass of `gather`."""
    total = upcast(x.index_select(0, rows[:, 0]))
    for choice in range(1, rows.shape[1]):
        total += x.index_select(0, rows[:, choice])
    return total.to(x.dtype)


def _choice(results: Tensor, bias: Tensor | None, rows: Tensor, experts: Tensor) -> Tensor:
    picked = upcast(results.index_select(0, rows))
    return picked if bias is None else picked.add_(bias.index_select(0, experts))


@fused(results=0, weights=0, rows=0, experts=0)
def _combine(results: Tensor, weights: Tensor, bias: Tensor | None, rows: Tensor, experts: Tensor) -> Tensor:
    total = _choice(results, bias, rows[:, 0], experts[:, 0]).mul_(weights[:, :1])
    for choice in range(1, rows.shape[1]):
        total.addcmul_(_choice(results, bias, rows[:, choice], experts[:, choice]), weights[:, choice, None])
    return total.to(results.dtype)


class RowTransfer:
    """Values on their way to the experts, one for each row, and their answers on the way back."""

    def __init__(self, values: Tensor) -> None:
        self._values = [values]

    def wait_dispatch(self) -> Tensor:
        """Sorted by expert. It can be asked for once."""
        return self._values.pop()

    def combine(self, values: Tensor) -> None:
        self._values.append(values)

    def wait_combine(self) -> Tensor:
        """Waits for this trip's answers. Once all trips of the tile have, the result has every row's."""
        return self._values.pop()


@dataclass(frozen=True)
class Route:
    """To some of the experts on each rank."""

    held: slice  # which ones
    counts: Tensor  # the rows that arrive for each
    crosses_ranks: ClassVar[bool] = False

    @cached_property
    def sizes(self) -> list[int]:
        """The counts, on the host."""
        return self.counts.tolist()

    def dispatch(self, values: Tensor) -> RowTransfer:
        """`values` has all the tile's rows. The answers may overwrite it."""
        return RowTransfer(values)


class TokenDispatcher:
    overlap: bool = False

    @property
    def degree(self) -> int:
        return 1

    def routes(self, counts: Tensor) -> list[list[Route]]:
        """Each tile's routes. counts: [tiles, experts on a rank, ranks]."""
        return [[Route(slice(None), tile[:, 0])] for tile in counts]
