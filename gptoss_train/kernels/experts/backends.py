"""The experts' activation: a clamped SwiGLU. Its input holds the gate's columns, then the linear ones.

What a back end of the experts provides.

The experts' two projections as grouped matmuls over rows sorted by expert.

The experts one at a time, with ordinary matrix products. These need the counts on the host.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from gptoss_train.kernels.experts.dispatch import Route
from gptoss_train.kernels.fusion import fused, upcast
from gptoss_train.kernels.matmul import weight_grad_fp32


@dataclass(frozen=True)
class SwigluParams:
    limit: float = math.inf
    alpha: float = 1.0
    offset: float = 0.0


def swiglu_reference(x: Tensor, form: SwigluParams) -> Tensor:
    gate, linear = x.chunk(2, dim=-1)
    gate, linear = gate.clamp(max=form.limit), linear.clamp(-form.limit, form.limit)
    return gate * torch.sigmoid(form.alpha * gate) * (linear + form.offset)


def _biased(x: Tensor, bias: Tensor | None, experts: Tensor) -> tuple[Tensor, ...]:
    return (upcast(x) if bias is None else upcast(x) + bias.index_select(0, experts)).chunk(2, dim=-1)


@fused(x=0, experts=0)
def swiglu_forward(x: Tensor, bias: Tensor | None, experts: Tensor, form: SwigluParams) -> Tensor:
    """x: [rows, 2 * width]. bias: [experts, 2 * width]. experts: [rows], the expert of each row."""
    gate, linear = _biased(x, bias, experts)
    gate, linear = gate.clamp(max=form.limit), linear.clamp(-form.limit, form.limit)
    return (gate * torch.sigmoid(form.alpha * gate) * (linear + form.offset)).to(x.dtype)


@fused(grad=0, x=0, weights=0, experts=0)
def swiglu_backward(
    grad: Tensor, x: Tensor, weights: Tensor, bias: Tensor | None, experts: Tensor, form: SwigluParams
) -> tuple[Tensor, Tensor, Tensor]:
    """`grad` is that of weight * activation. Gives the gradient of x, that product, and the gradient of the weights."""
    gate, linear = _biased(x, bias, experts)
    clamped, shifted = gate.clamp(max=form.limit), linear.clamp(-form.limit, form.limit) + form.offset
    sigmoid = torch.sigmoid(form.alpha * clamped)
    opened = clamped * sigmoid
    hidden, weighted = opened * shifted, grad * weights[:, None]
    grad_gate = weighted * shifted * (sigmoid + form.alpha * opened * (1 - sigmoid)) * (gate <= form.limit)
    grad_linear = weighted * opened * (linear.abs() <= form.limit)
    grad_x = torch.cat([grad_gate.to(x.dtype), grad_linear.to(x.dtype)], dim=-1)
    return grad_x, (hidden * weights[:, None]).to(x.dtype), (hidden * grad).sum(-1)


class ExpertWeights(NamedTuple):
    """The parameters that expert parallelism splits, or their gradients."""

    gate_up: Tensor
    bias: Tensor | None
    down: Tensor

    def of(self, held: slice) -> "ExpertWeights":
        return ExpertWeights(self.gate_up[held], None if self.bias is None else self.bias[held], self.down[held])


class ExpertGradients(NamedTuple):
    rows: Tensor
    weights: Tensor  # [rows]: of the routing weights
    matrices: Callable[[], ExpertWeights]  # nothing waits for these, so they may be worked out while the others travel


class ExpertKernel(Protocol):
    """The experts of one route at work on their rows, which are sorted by expert."""

    def __init__(self, matrices: ExpertWeights, form: SwigluParams, rows: Tensor, route: Route) -> None: ...

    def project(self) -> Tensor:
        """The first product, in the form that `backward` takes it."""

    def forward(self) -> tuple[Tensor, Tensor]:
        """Each row's result, without the second bias or its routing weight, and what `project` gives."""

    def backward(self, projected: Tensor, grad: Tensor, weights: Tensor, trained: bool) -> ExpertGradients:
        """`grad` is that of weight * result, for each row. Unless `trained`, nobody asks for the matrices' gradients.

        The results are not needed: a weight's gradient is <grad, hidden @ down>, which is <grad @ down.T, hidden>, and
        grad @ down.T is needed anyway. So recomputation skips the second product, and the results' way back.
        """


def _aligned(x: Tensor) -> Tensor:
    """grouped_mm wants addresses and strides in multiples of 16 bytes. A weight in a flat buffer can lie anywhere."""
    ready = x.is_contiguous() and x.stride(-2) == x.shape[-1] and x.storage_offset() * x.element_size() % 16 == 0
    return x if ready else x.clone(memory_format=torch.contiguous_format)


def _zeroes_empty_groups(device: torch.device) -> bool:
    # On Blackwell the kernel writes stale sums for an expert with no rows (pytorch/pytorch#172439).
    return device.type != "cuda" or torch.cuda.get_device_capability(device)[0] < 10


class GroupedExperts:
    """In bf16 on Hopper and Blackwell the counts stay on the device. Elsewhere torch reads them back, and loops."""

    def __init__(self, matrices: ExpertWeights, form: SwigluParams, rows: Tensor, route: Route) -> None:
        self._gate_up, self._bias, self._down = _aligned(matrices.gate_up), matrices.bias, _aligned(matrices.down)
        self._form, self._rows, self._route = form, _aligned(rows), route
        self._ends = route.counts.cumsum(0, dtype=torch.int32)
        numbers = torch.arange(len(rows), dtype=torch.int32, device=rows.device)
        self._experts = torch.searchsorted(self._ends, numbers, right=True)

    def project(self) -> Tensor:
        return self._product(self._rows, self._gate_up)

    def forward(self) -> tuple[Tensor, Tensor]:
        projected = self.project()
        return self._product(swiglu_forward(projected, self._bias, self._experts, self._form), self._down), projected

    def backward(self, projected: Tensor, grad: Tensor, weights: Tensor, trained: bool) -> ExpertGradients:
        grad = _aligned(grad)
        grad_projected, hidden, grad_weights = swiglu_backward(
            self._product(grad, self._down.mT), projected, weights, self._bias, self._experts, self._form
        )

        def matrices() -> ExpertWeights:
            gate_up, down = self._matrix_gradient(self._rows, grad_projected), self._matrix_gradient(hidden, grad)
            return ExpertWeights(gate_up, self._bias_gradient(grad_projected), down)

        return ExpertGradients(self._product(grad_projected, self._gate_up.mT), grad_weights, matrices)

    def _product(self, rows: Tensor, matrices: Tensor) -> Tensor:
        """[rows, in] x [experts, in, out] to [rows, out]. Under expert parallelism a rank may get no rows."""
        return F.grouped_mm(rows, matrices, offs=self._ends) if len(rows) else rows.new_empty(0, matrices.shape[2])

    def _matrix_gradient(self, rows: Tensor, grad: Tensor) -> Tensor:
        if not len(rows):
            return rows.new_zeros(len(self._ends), rows.shape[1], grad.shape[1])
        gradient = F.grouped_mm(rows.T, grad, offs=self._ends)
        if _zeroes_empty_groups(rows.device):
            return gradient
        return gradient.masked_fill_((self._route.counts == 0)[:, None, None], 0)

    def _bias_gradient(self, grad: Tensor) -> Tensor | None:
        if self._bias is None:
            return None
        # As a matrix product the sum over rows is taken in fp32.
        membership = torch.arange(len(self._bias), device=grad.device) == self._experts[:, None]
        return weight_grad_fp32(membership.to(grad.dtype), grad).to(self._bias.dtype)


_silu_backward = torch.ops.aten.silu_backward.grad_input
_clamp_backward = torch.ops.aten.hardtanh_backward.grad_input


def _bounds(form: SwigluParams, dtype: torch.dtype) -> list[list[float]]:
    """Of the two products. They are rounded to `dtype`, so that a clamped value equals its bound."""
    bounds = [[-torch.inf, form.alpha * form.limit], [form.offset - form.limit, form.offset + form.limit]]
    return torch.tensor(bounds, dtype=dtype).tolist()


class FusedLoopedExperts(GroupedExperts):
    """With `compile`, where the activation is one pass over memory, only the products differ from the grouped ones."""

    def _product(self, rows: Tensor, matrices: Tensor) -> Tensor:
        out, sizes = rows.new_empty(len(rows), matrices.shape[2]), self._route.sizes
        for part, matrix, result in zip(rows.split(sizes), matrices, out.split(sizes), strict=True):
            torch.mm(part, matrix, out=result)
        return out

    def _matrix_gradient(self, rows: Tensor, grad: Tensor) -> Tensor:
        sizes = self._route.sizes
        out = rows.new_empty(len(sizes), rows.shape[1], grad.shape[1])
        for part, grad_part, result in zip(rows.split(sizes), grad.split(sizes), out, strict=True):
            torch.mm(part.T, grad_part, out=result)
        return out


class LoopedExperts:
    """Without `compile`, every pass over memory counts, and one expert's activations stay in a CPU's cache.

    So the products apply the activation's constants: the first gives alpha * gate and linear + offset, and the second
    divides by alpha. `projected` is [2, rows, width]: those two halves, clamped.
    """

    def __init__(self, matrices: ExpertWeights, form: SwigluParams, rows: Tensor, route: Route) -> None:
        self._matrices, self._form, self._rows, self._counts = matrices, form, rows, route.sizes
        self._width, self._bounds = matrices.down.shape[1], _bounds(form, rows.dtype)

    def project(self) -> Tensor:
        return self._run(None)

    def forward(self) -> tuple[Tensor, Tensor]:
        results = torch.empty_like(self._rows)
        return results, self._run(results.split(self._counts))

    def backward(self, projected: Tensor, grad: Tensor, weights: Tensor, trained: bool) -> ExpertGradients:
        (gate_up, bias, down), width, (gate_bounds, linear_bounds) = self._matrices, self._width, self._bounds
        grad_rows, grad_weights = torch.empty_like(self._rows), torch.empty_like(weights)
        grad_gate_up, grad_down = (x.new_empty(x.shape if trained else 0) for x in (gate_up, down))
        grad_bias = grad.new_empty(len(down), 2 * width)
        pieces = self._each(*projected, grad, weights[:, None], grad_rows, grad_weights)
        for expert, (x, gate, linear, grad_result, weight, grad_x, grad_weight) in enumerate(pieces):
            # The gate's two factors, alpha and 1 / alpha, cancel. The linear half gets its 1 / alpha from `opened`.
            opened, grad_hidden = F.silu(gate).mul_(1 / self._form.alpha), grad_result @ down[expert].T
            hidden = opened * linear
            torch.sum(grad_hidden * hidden, 1, dtype=grad_weight.dtype, out=grad_weight)
            if trained:
                torch.mm(hidden.mul_(weight).T, grad_result, out=grad_down[expert])
            grad_projected = x.new_empty(len(x), 2 * width)
            grad_gate, grad_linear = grad_projected.split(width, dim=1)
            _clamp_backward(opened.mul_(grad_hidden.mul_(weight)), linear, *linear_bounds, grad_input=grad_linear)
            _silu_backward(grad_hidden.mul_(linear), gate, grad_input=grad_hidden)
            _clamp_backward(grad_hidden, gate, *gate_bounds, grad_input=grad_gate)
            torch.mm(grad_projected, gate_up[expert].T, out=grad_x)
            if trained:
                torch.mm(x.T, grad_projected, out=grad_gate_up[expert])
                torch.sum(grad_projected, 0, out=grad_bias[expert])
        matrices = ExpertWeights(grad_gate_up, None if bias is None else grad_bias, grad_down)
        return ExpertGradients(grad_rows, grad_weights, lambda: matrices)

    def _run(self, results: tuple[Tensor, ...] | None) -> Tensor:
        (gate_up, bias, down), width, form = self._matrices, self._width, self._form
        shifts = gate_up.new_zeros(len(down), 2 * width) if bias is None else bias
        projected = self._rows.new_empty(2, len(self._rows), width)
        for expert, (x, gate, linear) in enumerate(self._each(*projected)):
            if not len(x):
                continue
            first, shift = gate_up[expert], shifts[expert]
            torch.addmm(shift[:width], x, first[:, :width], beta=form.alpha, alpha=form.alpha, out=gate)
            torch.addmm(shift[width:] + form.offset, x, first[:, width:], out=linear)
            gate.clamp_(*self._bounds[0])
            linear.clamp_(*self._bounds[1])
            if results:
                results[expert].addmm_(F.silu(gate).mul_(linear), down[expert], beta=0, alpha=1 / form.alpha)
        return projected

    def _each(self, *tensors: Tensor) -> Iterator[tuple[Tensor, ...]]:
        """Each expert's rows, and its part of each of `tensors`."""
        return zip(*(x.split(self._counts) for x in (self._rows, *tensors)), strict=True)
