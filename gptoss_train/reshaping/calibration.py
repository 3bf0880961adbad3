"""Fitting a converted dense model to a sliding window and a clamp, from its activations on some text.

Both change what the model computes, and the fit leaves less for training to heal:

- A dense model parks attention on a document's first token, which a window hides. So each head of a layer that gets a
  window has its sink set to the logit that best reproduces the head's output.
- A neuron whose linear half passes the clamp is scaled down, and its row of `down` is scaled up, which is exact. A gate
  that passes the clamp is scaled in the same way if that changes the neuron's output less than the clamp would.

Each layer is fitted to the inputs that it gets in the unchanged model.
"""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from gptoss_train.config.model import ModelConfig
from gptoss_train.convert.dense import SINK_OFF
from gptoss_train.convert.dense_config import WIDE_SWIGLU_LIMIT
from gptoss_train.data.sequence import PackedSequence
from gptoss_train.engine.machine import Machine
from gptoss_train.kernels.attention.operation import SavedAttention, attention_and_lse
from gptoss_train.model.gpt_oss import MixtureOfExperts
from gptoss_train.model.spec import ModelSpec, Transform
from gptoss_train.reshaping.layerwise import LayerwiseModel, TextBatch

# The sinks that are tried for a head lie this far from the mean log-sum-exp of its windows.
_SINK_OFFSETS = torch.arange(-12, 12.01, 0.25)
# The factors that are tried for a gate. They begin with 1, so that a gate stays as it is in a tie.
_GATE_SCALES = 2 ** -torch.arange(0, 4.01, 0.5)
# The share of the clamp that the largest linear half on the text may reach. Other text gets the rest.
_LINEAR_FILL = 0.75


@dataclass(frozen=True)
class _LayerFit:
    """What changes in one layer. A part that stays as it is has None."""

    sinks: Tensor | None  # [heads]
    scales: Tensor | None  # [2 * width]: the factors of the gates, and then those of the linear halves


@dataclass(frozen=True)
class _ApplyFit(Transform):
    """Gives a model the sinks and the scales that were fitted to each of its layers."""

    fits: Sequence[_LayerFit]

    def read(self, inner: ModelSpec, name: str, start: int, stop: int, kind: str | None) -> Tensor:
        """Read a range, and change it as its layer's fit says."""
        values = inner.read(name, start, stop, kind)
        if not name.startswith("layers."):
            return values
        _, layer, name_in_layer = name.split(".", 2)
        fit = self.fits[int(layer)]
        if name_in_layer == "attention.sinks" and fit.sinks is not None:
            return fit.sinks[start:stop]
        if fit.scales is None:
            return values

        width = inner.config.intermediate_size
        if name_in_layer == "moe.gate_up":
            return values * fit.scales[torch.arange(start, stop) % (2 * width)]
        if name_in_layer == "moe.gate_up_bias":
            # What is scaled is the linear half with its offset.
            offsets = torch.tensor([0, inner.config.swiglu_offset]).repeat_interleave(width)[start:stop]
            return (values + offsets) * fit.scales[start:stop] - offsets
        if name_in_layer == "moe.down":
            neuron_scales = fit.scales.view(2, width).prod(0)
            return values / neuron_scales[torch.arange(start, stop) // inner.config.hidden_size]
        return values


@dataclass(frozen=True)
class FitPlan:
    """What can be fitted in a model. It is true if there is anything."""

    # The new window of each layer whose sinks are off, by the layer's index.
    windows: dict[int, int]
    # The new clamp, if the model has one expert and is not clamped yet.
    limit: float | None

    @staticmethod
    def of(model: ModelSpec, target: ModelConfig) -> "FitPlan":
        """Find what `target`, which has the same layers, changes in a model that was converted from a dense one."""
        config = model.config
        windows = {}
        for layer, (old, new) in enumerate(zip(config.windows, target.windows, strict=True)):
            if new is None or new == old:
                continue
            sinks = model.read(f"layers.{layer}.attention.sinks", 0, config.num_attention_heads)
            # bf16 does not hold SINK_OFF exactly.
            if sinks.max() < SINK_OFF / 2:
                windows[layer] = new

        gets_clamp = config.swiglu_limit == WIDE_SWIGLU_LIMIT != target.swiglu_limit
        # Scaling would take the values of packed experts off their grid.
        is_packed = any(declared.is_on_grid for declared in model.declarations.values())
        can_scale = config.num_local_experts == 1 and not is_packed
        return FitPlan(windows, target.swiglu_limit if gets_clamp and can_scale else None)

    def __bool__(self) -> bool:
        return bool(self.windows or self.limit)


def fit_model(
    dense: ModelSpec,
    plan: FitPlan,
    sequences: Sequence[PackedSequence],
    machine: Machine,
    progress: Callable[[str], None],
) -> ModelSpec:
    """Return a converted dense model with weights that suit the plan's windows and clamp, and its old settings."""
    model = LayerwiseModel(dense, sequences, machine, progress)
    fits = []
    for layer, block in enumerate(model.layers()):
        sink_errors = _SinkErrors(plan.windows[layer]) if layer in plan.windows else None
        clamp_errors = _ClampErrors(plan.limit, dense.config.swiglu_offset) if plan.limit else None
        for batch in model.batches:
            execution = model.make_context(batch)
            if sink_errors:
                execution = replace(execution, attend=sink_errors.watch(batch))
            with block.moe.register_forward_pre_hook(clamp_errors.watch(batch)) if clamp_errors else nullcontext():
                model.run(block, batch, execution)
        fits.append(
            _LayerFit(
                sinks=sink_errors.choose_sinks() if sink_errors else None,
                scales=clamp_errors.choose_scales() if clamp_errors else None,
            )
        )
    return dense.with_transforms(_ApplyFit(fits))


class _SinkErrors:
    """The squared error of each head's output under a window, for each sink that is tried."""

    def __init__(self, window: int) -> None:
        self._window = window
        # Both are [heads, candidates], once a batch has been seen.
        self._candidates: Tensor | None = None
        self._errors = torch.zeros(())

    def watch(self, batch: TextBatch) -> Callable[..., Tensor]:
        """Return the batch's own attention, which also adds to the errors."""

        def attend(
            layer: int, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor, window: int | None, saved: SavedAttention | None
        ) -> Tensor:
            wanted = batch.attend(layer, q, k, v, sinks, window, saved)
            documents = batch.attend.documents
            windowed, lse = attention_and_lse(q, k, v, sinks, documents, self._window, batch.attend.backend)
            self._add(wanted[batch.is_text].float(), windowed[batch.is_text].float(), lse.T[batch.is_text])
            return wanted

        return attend

    def choose_sinks(self) -> Tensor:
        """Return the best sink of each head, [heads]."""
        assert self._candidates is not None
        return self._candidates.gather(1, self._errors.argmin(1, keepdim=True))[:, 0].cpu()

    def _add(self, wanted: Tensor, windowed: Tensor, lse: Tensor) -> None:
        """Add some tokens' errors. The outputs are [tokens, heads, dim], and the log-sum-exps [tokens, heads]."""
        if self._candidates is None:
            self._candidates = lse.mean(0)[:, None] + _SINK_OFFSETS.to(lse.device)
        # A sink s multiplies the windowed output by sigmoid(lse - s). The square of `wanted` is the same for every s.
        square = windowed.square().sum(-1)
        product = (windowed * wanted).sum(-1)
        errors = []
        for sinks in self._candidates.T:
            factor = torch.sigmoid(lse - sinks)
            errors.append((factor * (factor * square - 2 * product)).sum(0, dtype=torch.float64))
        self._errors = self._errors + torch.stack(errors, dim=1)


class _ClampErrors:
    """How far each neuron's linear half reaches, and its output's squared error for each scale of a clamped gate."""

    def __init__(self, limit: float, offset: float) -> None:
        self._limit = limit
        # How far below zero the linear half, with its offset, can go without being clamped. It can go further above.
        self._linear_room = limit - offset
        # These are [width] and [candidates, width], once a batch has been seen.
        self._largest_linear = torch.zeros(())
        self._errors = torch.zeros(())

    def watch(self, batch: TextBatch) -> Callable[..., None]:
        """Return a hook for the mixture of experts, which adds the batch's tokens."""

        def add(moe: MixtureOfExperts, arguments: tuple[Tensor, ...]) -> None:
            assert moe.gate_up_bias is not None
            projected = arguments[0][batch.is_text] @ moe.gate_up[0]
            gate, linear = (projected.float() + moe.gate_up_bias[0]).chunk(2, dim=1)
            linear += moe.swiglu.offset
            self._largest_linear = torch.maximum(self._largest_linear, linear.abs().amax(0))

            def swish(x: Tensor) -> Tensor:
                return x * torch.sigmoid(moe.swiglu.alpha * x)

            wanted = swish(gate)
            errors = []
            for scale in _GATE_SCALES.tolist():
                found = swish((scale * gate).clamp_(max=self._limit)) / scale
                errors.append(found.sub_(wanted).mul_(linear).square_().sum(0))
            self._errors = self._errors + torch.stack(errors)

        return add

    def choose_scales(self) -> Tensor:
        """Return the factors of the gates, and then those of the linear halves: [2 * width]."""
        gates = _GATE_SCALES[self._errors.argmin(0).cpu()]
        if self._linear_room <= 0:
            return torch.cat([gates, torch.ones_like(gates)])
        linears = (_LINEAR_FILL * self._linear_room / self._largest_linear.cpu()).clamp(max=1)
        return torch.cat([gates, linears])
