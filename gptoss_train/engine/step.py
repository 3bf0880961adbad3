"""The norms of a step's gradient and update, by layer and role.

QK-clip: a head whose attention logits passed the limit has its queries scaled down after the step.

One optimizer step, with the same maths under every layout.
"""

import contextlib
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from gptoss_train.checkpoint.manifest import WEIGHT
from gptoss_train.config.model import ModelConfig, RopeScaling
from gptoss_train.config.optimization import MUON, StepConfig
from gptoss_train.engine.batches import MicroBatch
from gptoss_train.engine.forward import LossTerm, ModelWithLoss, Objective, PassLayout
from gptoss_train.engine.machine import Machine
from gptoss_train.engine.step_timer import StepTimer
from gptoss_train.kernels.documents import to_device
from gptoss_train.model.counts import ModelCounts
from gptoss_train.model.execution import MetricAccumulator, check_metric_names_unused
from gptoss_train.model.gpt_oss import Attention, GptOss
from gptoss_train.model.weights import build_meta_model, parameter_declarations
from gptoss_train.optim.optimizer import OptimizerUpdate, Rescaling


class NormGroups:
    """The trained parameters, in groups such as layer_03/experts. Those outside the layers go by their role alone."""

    def __init__(self, model: GptOss, freeze: Collection[str]) -> None:
        layers = {id(each): index for index, block in enumerate(model.layers) for each in block.parameters()}
        declared, groups = parameter_declarations(model.config), {}
        for name, parameter in model.named_parameters():
            if (role := declared[name].role) not in freeze:
                groups[name] = f"layer_{layers[id(parameter)]:02d}/{role}" if id(parameter) in layers else str(role)
        self._labels = list(dict.fromkeys(groups.values()))
        self._places = {name: self._labels.index(label) for name, label in groups.items()}

    def squares(self, norms: Mapping[str, Tensor]) -> Tensor:
        """For each group, from the norms of this rank's pieces. They add up over the ranks."""
        if not norms:
            return torch.zeros(len(self._labels), dtype=torch.float64)
        own = torch.stack(list(norms.values())).double().square()
        places = to_device(torch.tensor([self._places[name] for name in norms]), own.device)
        return own.new_zeros(len(self._labels)).index_add_(0, places, own)

    def named(self, prefix: str, squares: Tensor) -> dict[str, Tensor]:
        return {f"{prefix}/{label}": norm for label, norm in zip(self._labels, squares.sqrt(), strict=True)}


def query_rescalings(model: GptOss, bounds: Tensor, limit: float) -> dict[str, Rescaling]:
    """bounds: [layers, heads], over the whole batch. Keys are left alone, because several heads share them."""
    names = {id(each): name for name, each in model.named_parameters()}
    layers = (each for each in model.modules() if isinstance(each, Attention))
    return {
        names[id(parameter)]: Rescaling(factors, length)
        for layer, wanted in zip(layers, limit / bounds.clamp(min=limit), strict=True)
        for parameter, factors, length in layer.logit_scalers(wanted)
    }


@dataclass(frozen=True)
class StepResult:
    """Over all ranks, and the same on each."""

    grad_norm: float  # before clipping
    applied: bool
    flops: float
    metrics: dict[str, float]  # what was tallied, under the names of metrics.jsonl
    tables: dict[str, Tensor]  # likewise, where that is more than one number
    predicted: int  # tokens; with none, the losses are empty sums and mean nothing


class TrainStep:
    """Its weights are zeros until `engine.load` fills them."""

    def __init__(
        self, model: ModelConfig, config: StepConfig, machine: Machine, terms: Mapping[str, LossTerm] | None = None
    ) -> None:
        # DeepSpeed takes seconds to import, which a refused or finished run should not pay.
        from gptoss_train.engine.zero.engine import ZeroEngine

        # Muon's all-to-alls come only at the end of the first step.
        if config.optimizer.name == MUON and machine.mesh.size > 1:
            machine.mesh.warm_up_group(machine.mesh.world)
        self.model = build_meta_model(model, expert_degree=config.parallel.expert)
        self._module = ModelWithLoss(self.model, machine)
        self.engine = ZeroEngine(self._module, self.model, config, machine.device, machine.dtype)
        self._machine, self._mesh, self._loss, self._parallel = machine, machine.mesh, config.loss, config.parallel
        # The head's work is the same on every rank, and has no collective once ZeRO's own hooks are over.
        self.pace = StepTimer(machine.mesh)
        self.model.head.register_forward_pre_hook(self.pace.start)
        self.model.head.register_forward_hook(self.pace.stop, prepend=True)
        self._terms = {name: self.pace.section()(term) for name, term in (terms or {}).items()}
        self._optimizer, self._counts = config.optimizer, ModelCounts.of(model, config.freeze)
        self._norm_groups = NormGroups(self.model, config.freeze)
        names = {id(each): name for name, each in self.model.named_parameters()}
        blocks = (each for each in self.model.modules() if isinstance(each, Attention))
        self._sinks = {names[id(each.sinks)]: model.num_attention_heads for each in blocks}

    def quantize(self, kind: str | None) -> None:
        """As a stage's setting of that name, for every later pass through `engine`."""
        self._module.quantize = kind is not None

    def step(
        self,
        batches: list[MicroBatch],
        layout: PassLayout,
        rope: RopeScaling,
        lr: float,
        norm_limit: float = math.inf,
        before_update: Callable[[], None] = lambda: None,
        measure: bool = False,
        entries: Sequence[str] = (),
    ) -> StepResult:
        """If `before_update` raises, the weights and the optimizer's state are still those of the last step.

        With `measure`, and for a spike that is refused, the metrics have the norms by layer and role.
        Each of the mixture's `entries` that has a token to predict gets its own loss.
        """
        self.pace.begin_step()
        mesh, tally, counts = self._mesh, MetricAccumulator(), self._own_counts(batches, layout)
        totals = mesh.sum(to_device(torch.tensor(list(counts.values()), dtype=torch.float64), mesh.device))
        divisors = dict(zip(counts, totals.clamp(min=1).float(), strict=True))
        bounds = torch.zeros(len(self.model.layers), self.model.config.num_attention_heads, device=mesh.device)
        objective = Objective(
            self._loss, self._terms, divisors, mesh.size, tally, bounds, entries=entries if len(entries) > 1 else ()
        )
        apart = self._parallel.zero_stage == self._parallel.expert == layout.sequence_degree == 1
        with self.pace.section() if apart else contextlib.nullcontext():
            for batch in batches:
                self.engine.backward(self.engine(batch, layout, rope, objective))
        before_update()
        limit = self._optimizer.qk_clip
        update = OptimizerUpdate(lr, query_rescalings(self.model, mesh.max(bounds), limit) if limit else {}, measure)
        grad_norm = self.engine.step(update, norm_limit)
        applied = grad_norm <= norm_limit

        squares = self._own_squares(update, grad_norm, applied)
        for name, own in squares.items():
            tally.sum(name, own)
        tally.max("attention_logit_bounds", bounds.amax(1))
        tally.max("max_attention_logit", bounds.amax())
        for name, count in counts.items():
            tally.sum(name, count)
        for name, value in self._machine.memory_use().items():
            tally.max(name, value)
        for entry in objective.entries:
            tally.sum(f"loss/entry/{entry}", 0.0, per=f"predicted/{entry}")  # this rank may have none of its rows
            tally.sum(f"predicted/{entry}", sum(_predicted(batch, entry) for batch in batches))
        tally.sum("sinks", self._own_sinks())
        tally.join(objective.modules_tally)
        found = tally.reduce(mesh.sum, mesh.device, mesh.rank, mesh.size)
        self.pace.end_step(self._counts.flops([length for each in batches for length in each.lengths]) if apart else 1)
        for entry in objective.entries:
            if not found.pop(f"predicted/{entry}"):
                del found[f"loss/entry/{entry}"]
        if len(entries) == 1 and found["predicted"]:
            found[f"loss/entry/{entries[0]}"] = found["loss"]
        figures = {"idle_experts": (found["expert_load"] == 0).sum()}
        for name in squares:
            figures |= self._norm_groups.named(name, found.pop(name))
        check_metric_names_unused(figures.keys(), taken=found.keys())
        found |= figures
        found["expert_load"] = found["expert_load"] / found["expert_load"].sum(1, keepdim=True).clamp(min=1)
        metrics = {name: float(value) for name, value in found.items() if not value.ndim and name not in counts}
        tables = {name: value for name, value in found.items() if value.ndim}
        return StepResult(grad_norm, applied, float(found["flops"]), metrics, tables, int(found["predicted"]))

    def _own_counts(self, batches: list[MicroBatch], layout: PassLayout) -> dict[str, int]:
        """They add up to the whole batch's. Where a sequence group shares a count, its first rank has it."""
        counted = batches if self._mesh.rank % layout.sequence_degree == 0 else []
        lengths = [length for batch in counted for length in batch.text_lengths]
        return {
            "predicted": sum(int((batch.columns[1] >= 0).sum()) for batch in batches),
            "tokens": sum(lengths),
            "rows": sum(number is not None for batch in counted for number in batch.numbers),
            "flops": self._counts.flops(lengths),
        }

    def _own_squares(self, update: OptimizerUpdate, grad_norm: float, applied: bool) -> dict[str, Tensor]:
        """Of whatever the optimizer measured, which is the same on every rank."""
        if not math.isfinite(grad_norm) or (applied and not update.measures):
            return {}
        clip_norm = self._optimizer.clip_norm or math.inf
        clipped_by = max(1.0, (grad_norm + 1e-6) / clip_norm)  # as DeepSpeed has it
        gradients = {"grad_norm": self._norm_groups.squares(update.gradient_norms) * clipped_by**2}
        return gradients | ({"update_norm": self._norm_groups.squares(update.step_norms)} if applied else {})

    def _own_sinks(self) -> Tensor:
        """[layers, heads], with zeros where other ranks own them."""
        sinks = {name: torch.zeros(size, device=self._mesh.device) for name, size in self._sinks.items()}
        for share in self.engine.shares:
            if share.name in sinks:
                sinks[share.name][share.start : share.stop].copy_(share.tensors[WEIGHT], non_blocking=True)
        return torch.stack(list(sinks.values()))


def _predicted(batch: MicroBatch, entry: str) -> int:
    """Of the tokens of this rank's shard, in that entry's rows."""
    _, labels, _, rows = batch.columns.numpy()
    return int(np.array([each == entry for each in batch.entries])[rows[labels >= 0]].sum())
