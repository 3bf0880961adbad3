"""The mixture as it reads on paper.

The one differentiable operation of the routed experts, over any back end and any exchange.
"""

import collections
import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from gptoss_train.kernels.experts.backends import (
    ExpertKernel,
    ExpertWeights,
    FusedLoopedExperts,
    GroupedExperts,
    LoopedExperts,
    SwigluParams,
    swiglu_reference,
)
from gptoss_train.kernels.experts.dispatch import (
    Permutation,
    Route,
    RowTransfer,
    TokenDispatcher,
    combine,
    gather,
    gradient_of_bias,
    gradient_through_bias,
    sort_by_expert,
    sum_rows,
)
from gptoss_train.kernels.fusion import is_fusing
from gptoss_train.kernels.mxfp4 import fake_quantize_mxfp4


def routed_experts_reference(
    x: Tensor,
    weights: Tensor,
    experts: Tensor,
    gate_up: Tensor,
    gate_up_bias: Tensor,
    down: Tensor,
    down_bias: Tensor,
    form: SwigluParams,
) -> Tensor:
    """weights, experts: [tokens, top]."""
    hidden = swiglu_reference(torch.einsum("th,tchw->tcw", x, gate_up[experts]) + gate_up_bias[experts], form)
    results = torch.einsum("tcw,tcwh->tch", hidden, down[experts]) + down_bias[experts]
    return torch.einsum("tc,tch->th", weights, results)


@dataclass(frozen=True)
class Tile:
    tokens: slice
    dispatch: Permutation
    routes: list[Route]


@dataclass
class RoutingPlan:
    """A layer's work for one micro-batch. Recomputation uses the forward pass's again."""

    experts: Tensor  # [tokens, top]
    tiles: list[Tile]
    kernel: type[ExpertKernel]
    overlap: bool
    keep: bool  # whether the backward pass gets the first product, or works it out again
    quantize: bool  # whether both passes use the matrices rounded to MXFP4
    done: bool = False


def plan_routing(
    experts: Tensor,
    expert_count: int,
    exchange: TokenDispatcher,
    backend: str,
    tile_tokens: int | None,
    keep: bool,
    quantize: bool = False,
) -> RoutingPlan:
    size = tile_tokens or len(experts)
    spans = [slice(start, start + size) for start in range(0, len(experts), size)]
    dispatches = [sort_by_expert(experts[span], expert_count, exchange.degree) for span in spans]
    # All tiles are planned together, so the exchange asks the device only once.
    routes = exchange.routes(torch.stack([dispatch.counts for dispatch in dispatches]))
    tiles = [Tile(*tile) for tile in zip(spans, dispatches, routes, strict=True)]
    kernels: dict[str, type[ExpertKernel]] = {
        "grouped": GroupedExperts,
        "looped": FusedLoopedExperts if is_fusing() else LoopedExperts,
    }
    kernel = kernels[choose_experts_backend(backend, experts.is_cpu)]
    return RoutingPlan(experts, tiles, kernel, exchange.overlap, keep, quantize)


def choose_experts_backend(backend: str, on_cpu: bool) -> str:
    return backend if backend != "auto" else "looped" if on_cpu else "grouped"


def routed_experts(
    x: Tensor, weights: Tensor, matrices: ExpertWeights, down_bias: Tensor | None, form: SwigluParams, work: RoutingPlan
) -> Tensor:
    """For each token, the sum of weight * its expert's result. weights: [tokens, top], in fp32 or better.

    A second call with the same `work` is a recomputation. That only hands its arguments to the backward pass, and its
    result is uninitialised, so it must be the last operation of what is recomputed.
    """
    return _Mixture.apply(x, weights, *matrices, down_bias, form, work)


def _in_turns(tiles: list[Iterator[None]], overlap: bool) -> None:
    """A tile pauses after it has sent its rows, and after it has sent the answers.

    With `overlap`, the next tile's rows and the last one's answers travel while a tile computes.
    """
    if not overlap:
        for tile in tiles:
            collections.deque(tile, maxlen=0)
        return
    for newest in range(len(tiles) + 2):
        for tile in reversed(tiles[max(newest - 2, 0) : newest + 1]):
            next(tile, None)


def _in_use(matrices: ExpertWeights, work: RoutingPlan) -> ExpertWeights:
    """Each pass rounds them anew, so that no layer keeps a copy. Their gradients pass straight through."""
    return (
        ExpertWeights(fake_quantize_mxfp4(matrices.gate_up), matrices.bias, fake_quantize_mxfp4(matrices.down))
        if work.quantize
        else matrices
    )


def _returned(trips: list[RowTransfer]) -> Tensor:
    return [trip.wait_combine() for trip in trips][-1]


def _joined(parts: list[Tensor]) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts)


class _Sums:
    """The gradients of the matrices, over tiles."""

    def __init__(self, like: ExpertWeights) -> None:
        self._like, self._begun = like, set[int | None]()
        self.total: ExpertWeights | None = None

    def add(self, held: slice, gradients: ExpertWeights) -> None:
        if self.total is None and len(gradients.down) == len(self._like.down):
            self.total = gradients
        else:
            self.total = self.total or ExpertWeights._make(x if x is None else torch.empty_like(x) for x in self._like)
            for total, part in zip(self.total.of(held), gradients, strict=True):
                if total is not None and part is not None:
                    (total.add_ if held.start in self._begun else total.copy_)(part)
        self._begun.add(held.start)


class _Mixture(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weights: Tensor, *rest: Any) -> Tensor:
        *parameters, form, work = rest
        matrices, down_bias = ExpertWeights(*parameters[:3]), parameters[3]
        outs: list[Tensor] = []
        kept: list[Tensor | None] = []

        def compute(route: Route, trip: RowTransfer) -> None:
            rows = trip.wait_dispatch()
            results, projected = work.kernel(matrices.of(route.held), form, rows, route).forward()
            trip.combine(results)
            if work.keep:  # rows that did not travel are cheaper to gather again than to keep
                kept.extend([rows if route.crosses_ranks else None, projected])

        def run(tile: Tile) -> Iterator[None]:
            rows = gather(x[tile.tokens], tile.dispatch)
            trips = [route.dispatch(rows) for route in tile.routes]
            del rows
            yield
            for route, trip in zip(tile.routes, trips, strict=True):
                compute(route, trip)
            yield
            outs.append(combine(_returned(trips), weights[tile.tokens], down_bias, tile.dispatch))

        if not work.done:
            matrices = _in_use(matrices, work)
            _in_turns([run(tile) for tile in work.tiles], work.overlap)
        ctx.save_for_backward(x, weights, *parameters, *kept)
        ctx.form, ctx.work, work.done = form, work, True
        return _joined(outs) if outs else torch.empty_like(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weights, gate_up, bias, down, down_bias, *saved = ctx.saved_tensors
        work: RoutingPlan = ctx.work
        matrices, trained = _in_use(ExpertWeights(gate_up, bias, down), work), any(ctx.needs_input_grad[2:5])
        kept: Iterator[Any] = iter(saved) if work.keep else itertools.repeat(None)
        sums, grad_x, grad_weights = _Sums(matrices), list[Tensor](), list[Tensor]()

        def compute(route: Route, again: RowTransfer | None, grads: RowTransfer, shares: RowTransfer) -> None:
            rows, projected = next(kept), next(kept)
            kernel = work.kernel(matrices.of(route.held), ctx.form, again.wait_dispatch() if again else rows, route)
            projected = kernel.project() if projected is None else projected
            found = kernel.backward(projected, grads.wait_dispatch(), shares.wait_dispatch(), trained)
            del projected
            grads.combine(found.rows)
            shares.combine(found.weights)
            if trained:
                sums.add(route.held, found.matrices())

        def send_tile(tile: Tile) -> list[tuple[RowTransfer | None, RowTransfer, RowTransfer]]:
            dispatch, at_hand = tile.dispatch, work.keep and tile.routes[0].crosses_ranks
            rows = None if at_hand else gather(x[tile.tokens], dispatch)
            grads, shares = gather(grad[tile.tokens], dispatch), weights[tile.tokens].flatten()[dispatch.choices]
            return [
                (None if rows is None else route.dispatch(rows), route.dispatch(grads), route.dispatch(shares))
                for route in tile.routes
            ]

        def run(tile: Tile) -> Iterator[None]:
            trips = send_tile(tile)
            yield
            for route, each in zip(tile.routes, trips, strict=True):
                compute(route, *each)
            grads, shares = [each[1] for each in trips], [each[2] for each in trips]
            del trips, each
            yield
            grad_x.append(sum_rows(_returned(grads), tile.dispatch.rows))
            grad_weights.append(_returned(shares)[tile.dispatch.rows])

        _in_turns([run(tile) for tile in work.tiles], work.overlap)
        by_weight, by_bias = _joined(grad_weights), None
        if down_bias is not None:
            by_weight += gradient_through_bias(grad, down_bias, work.experts)
            by_bias = gradient_of_bias(grad, weights, down_bias, work.experts) if ctx.needs_input_grad[5] else None
        return _joined(grad_x), by_weight, *(sums.total or [None] * 3), by_bias, None, None
