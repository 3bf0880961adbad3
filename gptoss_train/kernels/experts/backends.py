"""The experts' MLP on rows that are sorted by expert: a matmul, a clamped SwiGLU, and a second matmul.

There are three back ends with one interface, `ExpertKernel`:

- `GroupedExperts` runs all experts in one grouped matmul. It is what a GPU with all the experts uses.
- `FusedLoopedExperts` runs an ordinary matmul for each expert, with the same compiled activation.
- `LoopedExperts` also runs the activation one expert at a time, in place. It is what an uncompiled CPU uses.

A *row* is one token's copy for one of the experts that it chose. A `Route` says how many rows each expert has (see
`dispatch`). `width` is an expert's intermediate size. The first matmul's output is called `projected`: it holds the
gate's columns, and then those of the *linear* half, which is the up projection. `weights` are always routing weights.

An adapter adds (x @ a) @ b to a matmul's output. Its gradients go through that same narrow middle, so nothing of the
size of the adapted matrix is ever formed.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from gptoss_train.kernels.experts.dispatch import Route
from gptoss_train.kernels.experts.gradient_sum import GradientSum, GradientSums
from gptoss_train.kernels.experts.weights import ExpertAdapters, ExpertWeights
from gptoss_train.kernels.fusion import accumulation_dtype, fused, upcast
from gptoss_train.kernels.matmul import weight_grad_fp32

_silu_backward = torch.ops.aten.silu_backward.grad_input
_clamp_backward = torch.ops.aten.hardtanh_backward.grad_input


@dataclass(frozen=True)
class SwigluParams:
    """The constants of gpt-oss's activation. The defaults give a plain SwiGLU.

    Attributes:
        limit: The gate is clamped to at most this, and the linear half to this on both sides.
        alpha: The gate is gate * sigmoid(alpha * gate). At 1.702 that is close to GELU.
        offset: A constant that is added to the linear half, after the clamp.
    """

    limit: float = math.inf
    alpha: float = 1.0
    offset: float = 0.0


def swiglu_reference(x: Tensor, swiglu: SwigluParams) -> Tensor:
    """Apply the clamped SwiGLU from its definition: [..., 2 * width] to [..., width]."""
    gate, linear = x.chunk(2, dim=-1)
    gate = gate.clamp(max=swiglu.limit)
    linear = linear.clamp(-swiglu.limit, swiglu.limit)
    swish = gate * torch.sigmoid(swiglu.alpha * gate)
    return swish * (linear + swiglu.offset)


@fused(x=0, experts=0)
def swiglu_forward(x: Tensor, bias: Tensor | None, experts: Tensor, swiglu: SwigluParams) -> Tensor:
    """Add each row's bias and apply the activation, in fp32. Returns [rows, width], in the dtype of `x`.

    Args:
        x: [rows, 2 * width], the first matmul's output.
        bias: [experts, 2 * width].
        experts: [rows], the expert of each row.
        swiglu: The activation's constants.
    """
    gate, linear = _add_bias_and_split(x, bias, experts)
    gate = gate.clamp(max=swiglu.limit)
    linear = linear.clamp(-swiglu.limit, swiglu.limit)
    return (gate * torch.sigmoid(swiglu.alpha * gate) * (linear + swiglu.offset)).to(x.dtype)


@fused(grad=0, x=0, weights=0, experts=0)
def swiglu_backward(
    grad: Tensor,
    x: Tensor,
    weights: Tensor,
    bias: Tensor | None,
    experts: Tensor,
    swiglu: SwigluParams,
) -> tuple[Tensor, Tensor, Tensor]:
    """Differentiate routing weight * activation. The activation is computed again, so only `x` has to be saved.

    Args:
        grad: [rows, width], the gradient of that product.
        x: [rows, 2 * width], the first matmul's output.
        weights: [rows], the routing weight of each row.
        bias: [experts, 2 * width].
        experts: [rows], the expert of each row.
        swiglu: The activation's constants.

    Returns:
        The gradient of `x`, the weighted activation itself, and the gradient of the weights.
    """
    gate, linear = _add_bias_and_split(x, bias, experts)
    clamped_gate = gate.clamp(max=swiglu.limit)
    shifted_linear = linear.clamp(-swiglu.limit, swiglu.limit) + swiglu.offset
    sigmoid = torch.sigmoid(swiglu.alpha * clamped_gate)
    swish = clamped_gate * sigmoid
    hidden = swish * shifted_linear

    # The last factor of each gradient is a mask, which is zero where the clamp was active.
    grad_hidden = grad * weights[:, None]
    grad_gate = (
        grad_hidden
        * shifted_linear
        * (sigmoid + swiglu.alpha * swish * (1 - sigmoid))  # the derivative of swish
        * (gate <= swiglu.limit)
    )
    grad_linear = grad_hidden * swish * (linear.abs() <= swiglu.limit)
    grad_x = torch.cat([grad_gate.to(x.dtype), grad_linear.to(x.dtype)], dim=-1)
    weighted_hidden = (hidden * weights[:, None]).to(x.dtype)
    grad_weights = (hidden * grad).sum(-1)
    return grad_x, weighted_hidden, grad_weights


def _add_bias_and_split(x: Tensor, bias: Tensor | None, experts: Tensor) -> tuple[Tensor, ...]:
    """Return the gate's half and the linear half, in fp32 or better."""
    x = upcast(x)
    if bias is not None:
        x = x + bias.index_select(0, experts)
    return x.chunk(2, dim=-1)


class ExpertGradients(NamedTuple):
    """The result of a back end's backward pass."""

    # [rows, hidden]: the gradient of the input rows.
    rows: Tensor
    # [rows]: the gradient of the routing weights.
    weights: Tensor
    # A function that completes the parameters' sums. It is deferred, so that it can run while an all-to-all sends the
    # two gradients above back to their ranks.
    finish: Callable[[], None]


class ExpertKernel(Protocol):
    """A back end's two passes, outside autograd. An instance is made for one set of rows, sorted by expert."""

    def __init__(
        self,
        matrices: ExpertWeights,
        swiglu: SwigluParams,
        rows: Tensor,
        route: Route,
    ) -> None: ...

    def project(self) -> Tensor:
        """Run only the first matmul, and return its output in the form that `backward` takes."""

    def forward(self) -> tuple[Tensor, Tensor]:
        """Return each row's result, without the second bias or its routing weight, and what `project` returns."""

    def backward(
        self,
        projected: Tensor,
        grad: Tensor,
        weights: Tensor,
        sums: GradientSums | None,
    ) -> ExpertGradients:
        """Differentiate routing weight * result.

        The results are not needed: a routing weight's gradient is <grad, hidden @ down>, which equals
        <grad @ down.T, hidden>, and grad @ down.T is needed anyway. So activation checkpointing does not repeat the
        second matmul, or the all-to-all that returns the results.

        Args:
            projected: What `project` or `forward` returned.
            grad: [rows, hidden], the gradient of that product.
            weights: [rows], the routing weight of each row.
            sums: Where the adapters' gradients are added, or else the other parameters'. None if all are frozen.
        """


class GroupedExperts:
    """An `ExpertKernel` on torch's grouped matmul.

    In bf16 on Hopper and Blackwell the experts' row counts stay on the device. Elsewhere torch copies them to the host,
    and loops over the experts.
    """

    def __init__(
        self,
        matrices: ExpertWeights,
        swiglu: SwigluParams,
        rows: Tensor,
        route: Route,
    ) -> None:
        self._gate_up = _align(matrices.gate_up)
        self._bias = matrices.bias
        self._down = _align(matrices.down)
        self._adapters = matrices.adapters and ExpertAdapters(*map(_align, matrices.adapters))
        self._swiglu = swiglu
        self._rows = _align(rows)
        self._route = route
        # Where each expert's rows end.
        self._ends = route.counts.cumsum(0, dtype=torch.int32)
        row_indices = torch.arange(len(rows), dtype=torch.int32, device=rows.device)
        self._row_experts = torch.searchsorted(self._ends, row_indices, right=True)

    def project(self) -> Tensor:
        """Return the first matmul's output, without its bias: [rows, 2 * width]."""
        projected = self._matmul(self._rows, self._gate_up)
        if self._adapters:
            narrow = self._matmul(self._rows, self._adapters.gate_up_a)
            projected += self._matmul(narrow, self._adapters.gate_up_b)
        return projected

    def forward(self) -> tuple[Tensor, Tensor]:
        """Return each row's result, and the first matmul's output."""
        projected = self.project()
        hidden = swiglu_forward(projected, self._bias, self._row_experts, self._swiglu)
        results = self._matmul(hidden, self._down)
        if self._adapters:
            narrow = self._matmul(hidden, self._adapters.down_a)
            results += self._matmul(narrow, self._adapters.down_b)
        return results, projected

    def backward(
        self,
        projected: Tensor,
        grad: Tensor,
        weights: Tensor,
        sums: GradientSums | None,
    ) -> ExpertGradients:
        """Return the gradients of the rows and the routing weights, and leave the parameters' for later."""
        adapters = self._adapters
        grad = _align(grad)
        grad_hidden = self._matmul(grad, self._down.mT)
        if adapters:
            grad_down_narrow = self._matmul(grad, adapters.down_b.mT)
            grad_hidden += self._matmul(grad_down_narrow, adapters.down_a.mT)
        grad_projected, weighted_hidden, grad_weights = swiglu_backward(
            grad_hidden,
            projected,
            weights,
            self._bias,
            self._row_experts,
            self._swiglu,
        )
        del grad_hidden

        grad_rows = self._matmul(grad_projected, self._gate_up.mT)
        if adapters:
            grad_gate_up_narrow = self._matmul(grad_projected, adapters.gate_up_b.mT)
            grad_rows += self._matmul(grad_gate_up_narrow, adapters.gate_up_a.mT)

        def add_parameter_gradients() -> None:
            if sums is None:
                return
            held = self._route.held
            if adapters:
                factors = (
                    (self._rows, grad_gate_up_narrow),
                    (self._matmul(self._rows, adapters.gate_up_a), grad_projected),
                    (weighted_hidden, grad_down_narrow),
                    (self._matmul(weighted_hidden, adapters.down_a), grad),
                )
                for total, (left, right) in zip(sums.adapters, factors, strict=True):
                    total.add(held, self._matrix_gradient(left, right))
                return
            self._add_matrix_gradient(sums.gate_up, self._rows, grad_projected)
            self._add_matrix_gradient(sums.down, weighted_hidden, grad)
            if sums.bias:
                sums.bias.add(held, self._bias_gradient(grad_projected))

        return ExpertGradients(grad_rows, grad_weights, add_parameter_gradients)

    def _matmul(self, rows: Tensor, matrices: Tensor) -> Tensor:
        """Multiply each row by its expert's matrix: [rows, in] x [experts, in, out] to [rows, out]."""
        if not len(rows):  # Under expert parallelism a rank may get no rows.
            return rows.new_empty(0, matrices.shape[2])
        return F.grouped_mm(rows, matrices, offs=self._ends)

    def _matrix_gradient(self, rows: Tensor, grad: Tensor) -> Tensor:
        """Return rows.T @ grad over each expert's rows: [experts, in, out]."""
        if not len(rows):
            return rows.new_zeros(len(self._ends), rows.shape[1], grad.shape[1])
        gradient = F.grouped_mm(rows.T, grad, offs=self._ends)
        if _is_blackwell_or_later(rows.device):
            # There the kernel writes stale sums for an expert with no rows (pytorch/pytorch#172439).
            is_unused = self._route.counts == 0
            return gradient.masked_fill_(is_unused[:, None, None], 0)
        return gradient

    def _add_matrix_gradient(self, total: GradientSum, rows: Tensor, grad: Tensor) -> None:
        """Add rows.T @ grad over each expert's rows to the sum."""
        route = self._route
        if total.can_take_whole(route.held):
            total.add(route.held, self._matrix_gradient(rows, grad))
            return
        # The grouped matmul can only make a new tensor, in its operands' dtype. Ordinary ones add to the sum itself.
        by_expert = zip(rows.split(route.sizes), grad.split(route.sizes), strict=True)
        for expert, (expert_rows, expert_grad) in enumerate(by_expert, route.first_expert):
            total.add_product(expert, expert_rows, expert_grad)

    def _bias_gradient(self, grad: Tensor) -> Tensor:
        """Return the sum of `grad` over each expert's rows, in fp32 or better: [experts, 2 * width]."""
        one_hot = torch.arange(len(self._ends), device=grad.device) == self._row_experts[:, None]
        return weight_grad_fp32(one_hot.to(grad.dtype), grad)


def _align(x: Tensor) -> Tensor:
    """Return `x` or a copy, with the address and strides in multiples of 16 bytes that grouped_mm needs.

    A weight in one of ZeRO's flat buffers can lie anywhere.
    """
    is_dense = x.is_contiguous() and x.stride(-2) == x.shape[-1]
    byte_offset = x.storage_offset() * x.element_size()
    if is_dense and byte_offset % 16 == 0:
        return x
    return x.clone(memory_format=torch.contiguous_format)


def _is_blackwell_or_later(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.get_device_capability(device)[0] >= 10


class FusedLoopedExperts(GroupedExperts):
    """An `ExpertKernel` with an ordinary matmul for each expert, which needs the row counts on the host.

    It is the "looped" back end under torch.compile, which makes the activation of all experts one pass over memory.
    """

    def _matmul(self, rows: Tensor, matrices: Tensor) -> Tensor:
        """Multiply each expert's rows by its matrix, straight into the output."""
        sizes = self._route.sizes
        out = rows.new_empty(len(rows), matrices.shape[2])
        by_expert = zip(rows.split(sizes), matrices, out.split(sizes), strict=True)
        for expert_rows, matrix, expert_out in by_expert:
            torch.mm(expert_rows, matrix, out=expert_out)
        return out

    def _matrix_gradient(self, rows: Tensor, grad: Tensor) -> Tensor:
        """Return rows.T @ grad for each expert. An expert with no rows gets zeros."""
        sizes = self._route.sizes
        out = rows.new_empty(len(sizes), rows.shape[1], grad.shape[1])
        by_expert = zip(rows.split(sizes), grad.split(sizes), out, strict=True)
        for expert_rows, expert_grad, expert_out in by_expert:
            torch.mm(expert_rows.T, expert_grad, out=expert_out)
        return out


class LoopedExperts:
    """An `ExpertKernel` that finishes one expert before it starts the next, so its activations stay in a CPU's cache.

    Without torch.compile, every pass over memory counts. So the matmuls apply the activation's constants: the first
    gives alpha * gate and linear + offset, and the second divides by alpha. What is left is torch's own SiLU, since
    gate * sigmoid(alpha * gate) = silu(alpha * gate) / alpha.

    Here `projected` is [2, rows, width]: those two halves, already clamped.
    """

    def __init__(
        self,
        matrices: ExpertWeights,
        swiglu: SwigluParams,
        rows: Tensor,
        route: Route,
    ) -> None:
        self._matrices = matrices
        self._swiglu = swiglu
        self._rows = rows
        self._route = route
        self._width = matrices.down.shape[1]
        bounds = [
            [-torch.inf, swiglu.alpha * swiglu.limit],
            [swiglu.offset - swiglu.limit, swiglu.offset + swiglu.limit],
        ]
        # The bounds are rounded to the rows' dtype, so that the backward pass finds a clamped value equal to its bound.
        self._gate_bounds, self._linear_bounds = torch.tensor(bounds, dtype=rows.dtype).tolist()

    def project(self) -> Tensor:
        """Return the first matmul's two clamped halves."""
        return self._run_forward(results=None)

    def forward(self) -> tuple[Tensor, Tensor]:
        """Return each row's result, and the first matmul's two clamped halves."""
        results = torch.empty_like(self._rows)
        projected = self._run_forward(results.split(self._route.sizes))
        return results, projected

    def backward(
        self,
        projected: Tensor,
        grad: Tensor,
        weights: Tensor,
        sums: GradientSums | None,
    ) -> ExpertGradients:
        """Return the gradients of the rows and the routing weights, and add the parameters' to their sums."""
        gate_up, _, down, adapters = self._matrices
        matrix_sums = None if adapters else sums
        width = self._width
        grad_rows = torch.empty_like(self._rows)
        grad_weights = torch.empty_like(weights)
        grad_bias = grad.new_empty(len(down), 2 * width, dtype=accumulation_dtype(grad))
        grad_adapters = adapters and ExpertAdapters(*map(torch.empty_like, adapters))

        by_expert = self._split_by_expert(
            self._rows,
            *projected,
            grad,
            weights[:, None],
            grad_rows,
            grad_weights,
        )
        for expert, (x, gate, linear, grad_result, weight, grad_x, grad_weight) in enumerate(by_expert):
            held_expert = self._route.first_expert + expert

            # Back through the second matmul, and the routing weight.
            swish = F.silu(gate).mul_(1 / self._swiglu.alpha)
            grad_hidden = grad_result @ down[expert].T
            if adapters:
                grad_narrow = grad_result @ adapters.down_b[expert].T
                grad_hidden.addmm_(grad_narrow, adapters.down_a[expert].T)
            hidden = swish * linear
            torch.sum(grad_hidden * hidden, 1, dtype=grad_weight.dtype, out=grad_weight)
            if matrix_sums:
                matrix_sums.down.add_product(held_expert, hidden.mul_(weight), grad_result)
            if adapters and grad_adapters:
                torch.mm(hidden.mul_(weight).T, grad_narrow, out=grad_adapters.down_a[expert])
                torch.mm((hidden @ adapters.down_a[expert]).T, grad_result, out=grad_adapters.down_b[expert])
            grad_hidden.mul_(weight)

            # Back through the activation, in place. The linear half gets its 1 / alpha from `swish`, and the gate's
            # two factors, alpha and 1 / alpha, cancel.
            grad_projected = x.new_empty(len(x), 2 * width)
            grad_gate, grad_linear = grad_projected.split(width, dim=1)
            _clamp_backward(swish.mul_(grad_hidden), linear, *self._linear_bounds, grad_input=grad_linear)
            _silu_backward(grad_hidden.mul_(linear), gate, grad_input=grad_hidden)
            _clamp_backward(grad_hidden, gate, *self._gate_bounds, grad_input=grad_gate)

            # Back through the first matmul.
            torch.mm(grad_projected, gate_up[expert].T, out=grad_x)
            if matrix_sums:
                matrix_sums.gate_up.add_product(held_expert, x, grad_projected)
                torch.sum(grad_projected, 0, dtype=grad_bias.dtype, out=grad_bias[expert])
            if adapters and grad_adapters:
                grad_narrow = grad_projected @ adapters.gate_up_b[expert].T
                grad_x.addmm_(grad_narrow, adapters.gate_up_a[expert].T)
                torch.mm(x.T, grad_narrow, out=grad_adapters.gate_up_a[expert])
                torch.mm((x @ adapters.gate_up_a[expert]).T, grad_projected, out=grad_adapters.gate_up_b[expert])

        if matrix_sums and matrix_sums.bias:
            matrix_sums.bias.add(self._route.held, grad_bias)
        if sums and grad_adapters:
            for total, gradient in zip(sums.adapters, grad_adapters, strict=True):
                total.add(self._route.held, gradient)
        return ExpertGradients(grad_rows, grad_weights, finish=lambda: None)

    def _run_forward(self, results: tuple[Tensor, ...] | None) -> Tensor:
        """Return `projected`. Given each expert's part of the `results`, also fill those."""
        gate_up, bias, down, adapters = self._matrices
        width = self._width
        alpha = self._swiglu.alpha
        if bias is None:
            bias = gate_up.new_zeros(len(down), 2 * width)

        projected = self._rows.new_empty(2, len(self._rows), width)
        by_expert = self._split_by_expert(self._rows, *projected)
        for expert, (x, gate, linear) in enumerate(by_expert):
            if not len(x):
                continue
            matrix = gate_up[expert]
            shift = bias[expert]
            # gate = alpha * (x @ matrix + bias), and linear = x @ matrix + bias + offset, each on its own columns.
            torch.addmm(shift[:width], x, matrix[:, :width], beta=alpha, alpha=alpha, out=gate)
            torch.addmm(shift[width:] + self._swiglu.offset, x, matrix[:, width:], out=linear)
            if adapters:
                narrow = x @ adapters.gate_up_a[expert]
                gate.addmm_(narrow, adapters.gate_up_b[expert, :, :width], alpha=alpha)
                linear.addmm_(narrow, adapters.gate_up_b[expert, :, width:])
            gate.clamp_(*self._gate_bounds)
            linear.clamp_(*self._linear_bounds)
            if not results:
                continue

            hidden = F.silu(gate).mul_(linear)
            # With beta=0, the uninitialised results are overwritten and never read.
            results[expert].addmm_(hidden, down[expert], beta=0, alpha=1 / alpha)
            if adapters:
                results[expert].addmm_(hidden @ adapters.down_a[expert], adapters.down_b[expert], alpha=1 / alpha)
        return projected

    def _split_by_expert(self, *tensors: Tensor) -> Iterator[tuple[Tensor, ...]]:
        """Yield, for each expert, its rows of each of the tensors."""
        return zip(*(x.split(self._route.sizes) for x in tensors), strict=True)
