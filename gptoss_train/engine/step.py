"""One optimizer step, with the same maths under every *layout*, which is how the work is spread over the ranks.

`TrainStep` owns the model on its devices and the optimizer. A step counts the whole batch's tokens, runs the forward
and backward pass of each micro-batch, updates the weights, and reduces all its metrics in one collective.

`StepTimer` times the work that is a rank's own, to find stragglers. A step's wall time cannot tell which rank is slow,
because all wait for the slowest. So only *sections* that have no collective are timed, and the host's time between
steps, less what it spent waiting for other ranks.

A token is *predicted* if it has a label. The *entries* are the named parts of the data mixture. Sequence parallelism
(`sequence_degree`) is what torchtitan calls context parallelism. "Collective" means that all ranks must make the call.
"""

import contextlib
import math
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from gptoss_train.checkpoint.manifest import WEIGHT
from gptoss_train.checkpoint.store import ParamShard
from gptoss_train.config.optimization import MUON, StepConfig
from gptoss_train.distributed.mesh import Mesh
from gptoss_train.engine.batches import MicroBatch
from gptoss_train.engine.forward import LossTerm, ModelWithLoss, Objective, PassLayout
from gptoss_train.engine.machine import Machine
from gptoss_train.engine.teacher import Teacher
from gptoss_train.kernels.documents import to_device
from gptoss_train.loading.inference import defer_read_errors
from gptoss_train.model.counts import ModelCounts
from gptoss_train.model.execution import MetricAccumulator, check_metric_names_unused
from gptoss_train.model.gpt_oss import Attention, GptOss
from gptoss_train.model.spec import ModelSpec
from gptoss_train.optim.optimizer import OptimizerUpdate, Rescaling


class StepTiming(NamedTuple):
    """How long one rank took over its own part of a step."""

    between_steps: float  # seconds on the host before the step: reading the batch, callbacks, logging
    computing: float  # seconds on the device, in the timed sections
    work: float  # the FLOPs of those sections, or 1 if they are the same work on every rank


class StepTimer:
    """Adds up the timed sections of each step. On a GPU it uses events, so the host never waits for it."""

    def __init__(self, mesh: Mesh) -> None:
        self._mesh = mesh
        self._on_gpu = mesh.device.type == "cuda"
        # The start and the end of each section, in turn: CUDA events on a GPU, and seconds on a CPU.
        self._marks: list[Any] = []
        self._open_sections = 0
        self._seconds_between_steps = 0.0
        self._last_step_end = self._read_busy_clock()
        self.last_step = StepTiming(between_steps=0.0, computing=0.0, work=1.0)

    def begin_step(self) -> None:
        """Forget the last step's sections, and note the time since it ended."""
        self._marks = []
        self._open_sections = 0
        self._seconds_between_steps = self._read_busy_clock() - self._last_step_end

    def end_step(self, work: float) -> None:
        """Set `last_step`. Call it once the host has the step's metrics, so that reading the events costs no wait."""
        seconds = 0.0
        begins = self._marks[::2]
        ends = self._marks[1::2]
        for begin, end in zip(begins, ends, strict=True):
            if self._on_gpu:
                milliseconds = begin.elapsed_time(end)
                seconds += milliseconds / 1000
            else:
                seconds += end - begin
        self.last_step = StepTiming(self._seconds_between_steps, seconds, work)
        self._last_step_end = self._read_busy_clock()

    def start_section(self, *_hook_arguments: object) -> None:
        """Begin a timed section. One that lies within another adds nothing. It can be a module's hook."""
        self._open_sections += 1
        if self._open_sections == 1:
            self._mark()

    def stop_section(self, *_hook_arguments: object) -> None:
        """End the innermost timed section. It can be a module's hook."""
        self._open_sections -= 1
        if self._open_sections == 0:
            self._mark()

    @contextlib.contextmanager
    def section(self) -> Iterator[None]:
        """Time a block, or as a decorator a function."""
        self.start_section()
        try:
            yield
        finally:
            self.stop_section()

    def _mark(self) -> None:
        """Note the present moment, on the device's clock."""
        # A lone rank has no other to be compared with.
        if self._mesh.size == 1:
            return
        if self._on_gpu:
            event = torch.cuda.Event(enable_timing=True)
            self._marks.append(torch.cuda.current_stream().record_event(event))
        else:
            self._marks.append(time.perf_counter())

    def _read_busy_clock(self) -> float:
        """Return the seconds on a clock that stands still while this rank waits for others."""
        return time.perf_counter() - self._mesh.peers.wait_seconds


@dataclass(frozen=True)
class StepResult:
    """What a step did, over all ranks. It is the same on each."""

    # The gradient's norm before clipping.
    grad_norm: float
    # False if the weights were left alone, because that norm was not finite or passed its limit.
    applied: bool
    flops: float
    # The metrics that are one number, under their names in metrics.jsonl.
    metrics: dict[str, float]
    # The metrics that are vectors or matrices, such as each layer's load on each expert.
    tables: dict[str, Tensor]
    # The number of predicted tokens. With none, the losses are empty sums and mean nothing.
    predicted: int


class TrainStep:
    """A model and its optimizer, sharded over the ranks, and the step that trains them."""

    def __init__(
        self,
        spec: ModelSpec,
        config: StepConfig,
        machine: Machine,
        loss_terms: Mapping[str, LossTerm] | None = None,
        *,
        teacher: ModelSpec | None = None,
        updates_done: int | None = None,
        on_forward: Callable[..., None] | None = None,
        cleanup: contextlib.ExitStack | None = None,
    ) -> None:
        """Build the model, and load this rank's shard of its weights. Collective.

        Args:
            spec: The model. If it has no weights, they are zeros until `engine.load` fills them.
            config: The layout, the optimizer and the loss.
            machine: This rank's device.
            loss_terms: The user's additions to the loss, by name.
            teacher: The frozen model that steps may distill from.
            updates_done: For a resume, the optimizer's steps so far. The optimizer's state is then loaded too.
            on_forward: A forward hook for the head, which is therefore called once in every pass.
            cleanup: A stack on which `close` is registered before the weights are loaded. Closing may hang after a
                failure, so this lets the caller report a failed load first, and close the engine afterwards.
        """
        # DeepSpeed takes seconds to import, which a refused or finished run should not pay.
        from gptoss_train.engine.zero.engine import ZeroEngine

        self._config = config
        self._machine = machine
        self._mesh = machine.mesh
        if config.optimizer.name == MUON and self._mesh.size > 1 and config.parallel.replicas == 1:
            # Muon's all-to-alls come only at the end of the first step, when the device may be too full for NCCL's
            # buffers. So those are allocated now. Replicas use a subgroup, which gets them when it is made.
            self._mesh.warm_up_group(self._mesh.world)

        self.model = spec.build_meta_model(config.parallel.expert)
        self.engine = ZeroEngine(
            module=ModelWithLoss(self.model, machine),
            model=self.model,
            spec=spec,
            config=config,
            mesh=machine.mesh,
            dtype=machine.dtype,
        )
        self._teacher_cleanup = contextlib.ExitStack()
        if cleanup is not None:
            cleanup.callback(self.close)
        self._counts = ModelCounts.of(spec)
        self._parameter_names = {id(parameter): name for name, parameter in self.model.named_parameters()}
        self._attention_layers = [module for module in self.model.modules() if isinstance(module, Attention)]
        self._norm_groups = _NormGroups(self.model, spec)

        # The head is always timed, since its work is the same on every rank. The timer's hooks lie inside ZeRO's, so
        # that no collective falls between them.
        self._timer = StepTimer(self._mesh)
        self.model.head.register_forward_pre_hook(self._timer.start_section)
        self.model.head.register_forward_hook(self._timer.stop_section, prepend=True)
        if on_forward is not None:
            self.model.head.register_forward_hook(on_forward)
        self._loss_terms: dict[str, LossTerm] = {}
        for name, term in (loss_terms or {}).items():
            # The user's terms have no collective either.
            timed = self._timer.section()
            self._loss_terms[name] = timed(term)

        if spec.has_weights:
            # If reading fails on any rank, all ranks raise that error.
            with defer_read_errors(spec, self._mesh.peers) as weights:
                self.engine.load(weights.read, updates_done)
        self._teacher = None if teacher is None else Teacher(teacher, machine, self._teacher_cleanup)

    @property
    def shards(self) -> list[ParamShard]:
        """This rank's parts of the trained weights in fp32 and of the optimizer's state, as live views.

        No two ranks list the same value, even if they are in different replicas.
        """
        return self.engine.shards

    @property
    def timing(self) -> StepTiming:
        """How long this rank took over its own part of the last step."""
        return self._timer.last_step

    def close(self) -> None:
        """Let go of the model and its teacher, so that their memory can be freed."""
        self._teacher = None
        self._teacher_cleanup.close()
        self.engine.close()

    def run(
        self,
        batches: list[MicroBatch],
        layout: PassLayout,
        spec: ModelSpec,
        lr: float,
        *,
        norm_limit: float = math.inf,
        before_update: Callable[[], None] | None = None,
        measure: bool = False,
        entries: Sequence[str] = (),
        distill_weight: float = 0.0,
    ) -> StepResult:
        """Take one optimizer step. Collective.

        Args:
            batches: This rank's micro-batches.
            layout: The layout that they were made for.
            spec: The model as this stage uses it, from `ModelSpec.for_stage`.
            lr: The stage's learning rate at this step.
            norm_limit: The update is skipped if the gradient's norm is above this.
            before_update: A callback for after the last backward pass. If it raises, the weights and the optimizer's
                state are still those of the last step.
            measure: Whether to log the norms of the gradient and of the update for each layer and role. A step that
                passes `norm_limit` logs the gradient's norms in any case.
            entries: The entries of the data mixture. The loss is also logged for each one that has a predicted token.
            distill_weight: The weight of the teacher's KL. With 0 the teacher does not run.
        """
        self._timer.begin_step()
        local_counts = self._count_local(batches, layout)
        teacher = self._teacher if distill_weight else None
        assert teacher or not distill_weight, "a step that distills needs a teacher"
        if teacher:
            local_counts["distilled"] = sum(map(teacher.count_targets, batches))
        objective = self._make_objective(local_counts, entries)
        logit_bounds = objective.logit_bounds
        assert logit_bounds is not None

        # Passes that have no collective are all this rank's own work, so they can be timed whole.
        parallel = self._config.parallel
        is_independent = parallel.zero_stage == 1 and parallel.expert == 1 and layout.sequence_degree == 1
        with self._timer.section() if is_independent else contextlib.nullcontext():
            for batch in batches:
                targets = teacher.predict(batch, layout, distill_weight) if teacher else None
                loss = self.engine(batch, layout, spec, objective, targets)
                # The head has taken its gradients already, so the backward pass does not need them.
                del targets
                self.engine.backward(loss)
                del loss
        if before_update is not None:
            before_update()

        update = OptimizerUpdate(lr, rescalings=self._plan_qk_clip(logit_bounds), measures=measure)
        grad_norm = self.engine.step(update, norm_limit)
        applied = grad_norm <= norm_limit

        squared_norms = self._sum_squared_norms(update, grad_norm, applied)
        self._record_metrics(objective, logit_bounds, batches, squared_norms | local_counts)
        mesh = self._mesh
        reduced = objective.metrics.reduce(mesh.sum, mesh.device, mesh.rank, mesh.size)
        self._timer.end_step(work=self._count_padded_flops(batches) if is_independent else 1)

        _finish_entry_losses(reduced, entries)
        self._derive_metrics(reduced, list(squared_norms))
        metrics = {}
        tables = {}
        for name, value in reduced.items():
            if value.ndim:
                tables[name] = value
            elif name not in local_counts:
                metrics[name] = float(value)
        return StepResult(
            grad_norm=grad_norm,
            applied=applied,
            flops=float(reduced["flops"]),
            metrics=metrics,
            tables=tables,
            predicted=int(reduced["predicted"]),
        )

    def _count_local(self, batches: list[MicroBatch], layout: PassLayout) -> dict[str, int]:
        """Count this rank's part of the batch, so that the ranks' counts add up to the whole batch's.

        The counts are of the "predicted" tokens, all "tokens" of text, the "rows", which are the sequences, and the
        "flops". Padding and empty sequences are in none of them, since their amount depends on the layout.
        """
        # The ranks of a sequence-parallel group have the same sequences, which only the first of them counts.
        is_first_of_group = self._mesh.rank % layout.sequence_degree == 0
        predicted = 0
        sequences = 0
        lengths: list[int] = []
        for batch in batches:
            labels = batch.columns[1]
            predicted += int((labels >= 0).sum())
            if is_first_of_group:
                sequences += len(batch.numbers) - batch.numbers.count(None)
                lengths.extend(batch.text_lengths)
        return {
            "predicted": predicted,
            "tokens": sum(lengths),
            "rows": sequences,
            "flops": self._counts.flops(lengths),
        }

    def _count_padded_flops(self, batches: list[MicroBatch]) -> int:
        """Count the FLOPs that this rank has really spent, which includes those on padding."""
        return self._counts.flops(length for batch in batches for length in batch.lengths)

    def _make_objective(self, local_counts: dict[str, int], entries: Sequence[str]) -> Objective:
        """Sum the counts over the ranks, and return the objective that divides by them. Collective."""
        mesh = self._mesh
        counts = torch.tensor(list(local_counts.values()), dtype=torch.float64)
        totals = mesh.sum(to_device(counts, mesh.device)).clamp(min=1).float()
        layers = len(self.model.layers)
        heads = self.model.config.num_attention_heads
        return Objective(
            config=self._config.loss,
            terms=self._loss_terms,
            totals=dict(zip(local_counts, totals, strict=True)),
            ranks=self.engine.replicas.size,
            metrics=MetricAccumulator(),
            logit_bounds=torch.zeros(layers, heads, device=mesh.device),
            # The loss of a lone entry is the run's loss.
            entries=entries if len(entries) > 1 else (),
        )

    def _plan_qk_clip(self, logit_bounds: Tensor) -> dict[str, Rescaling]:
        """Return how to scale down the queries of each head whose logits passed `optimizer.qk_clip`. Collective.

        Keys are left alone, because several heads share them. logit_bounds: [layers, heads].
        """
        limit = self._config.optimizer.qk_clip
        if not limit:
            return {}
        factors = limit / self._mesh.max(logit_bounds).clamp(min=limit)
        rescalings = {}
        for attention, head_factors in zip(self._attention_layers, factors, strict=True):
            for parameter, parameter_factors, length in attention.logit_scalers(head_factors):
                rescalings[self._parameter_names[id(parameter)]] = Rescaling(parameter_factors, length)
        return rescalings

    def _sum_squared_norms(self, update: OptimizerUpdate, grad_norm: float, applied: bool) -> dict[str, Tensor]:
        """Return this rank's part of each group's squared "grad_norm" and "update_norm".

        The result has both if the step was applied and measured, and only "grad_norm" if it was skipped for a large but
        finite gradient. Otherwise it is empty. It has the same keys on every rank.
        """
        if not math.isfinite(grad_norm) or (applied and not update.measures):
            return {}
        # The optimizer saw the gradient after clipping. This is the factor by which DeepSpeed divided it.
        clip_norm = self._config.optimizer.clip_norm or math.inf
        clipped_by = max(1.0, (grad_norm + 1e-6) / clip_norm)
        squares = {"grad_norm": self._norm_groups.sum_squares(update.gradient_norms) * clipped_by**2}
        if applied:
            squares["update_norm"] = self._norm_groups.sum_squares(update.step_norms)
        if self.engine.replicas.index > 0:
            # The first replica has the same norms.
            return {name: torch.zeros_like(values) for name, values in squares.items()}
        return squares

    def _record_metrics(
        self,
        objective: Objective,
        logit_bounds: Tensor,
        batches: list[MicroBatch],
        sums: Mapping[str, Tensor | int],
    ) -> None:
        """Add the given `sums`, and all else that is logged of a step, to what the passes have recorded."""
        metrics = objective.metrics
        for name, value in sums.items():
            metrics.sum(name, value)
        metrics.max("attention_logit_bounds", logit_bounds.amax(1))
        metrics.max("max_attention_logit", logit_bounds.amax())
        for name, use in self._machine.memory_use().items():
            metrics.max(name, use)
        for entry in objective.entries:
            # Every rank must record the name, and this one may have had none of the entry's sequences.
            metrics.sum(f"loss/entry/{entry}", 0.0, per=f"predicted/{entry}")
            predicted = sum(_count_predicted(batch, entry) for batch in batches)
            metrics.sum(f"predicted/{entry}", predicted)
        metrics.sum("sinks", self._collect_local_sinks())
        metrics.merge(objective.module_metrics)

    def _collect_local_sinks(self) -> Tensor:
        """Return the sinks, [layers, heads], with zeros where other ranks own them. Rank 0 owns frozen ones."""
        heads = self.model.config.num_attention_heads
        sinks = {}
        for attention in self._attention_layers:
            name = self._parameter_names[id(attention.sinks)]
            sinks[name] = torch.zeros(heads, device=self._mesh.device)
        for shard in self.shards:
            if shard.name in sinks:
                owned = sinks[shard.name][shard.start : shard.stop]
                owned.copy_(shard.tensors[WEIGHT], non_blocking=True)
        if self._mesh.rank == 0:
            sinks |= {name: values for name, values in self.engine.frozen_sinks.items() if name in sinks}
        return torch.stack(list(sinks.values()))

    def _derive_metrics(self, reduced: dict[str, Tensor], norm_names: list[str]) -> None:
        """Turn the reduced squared norms into norms, and the experts' counts into shares, in place."""
        expert_load = reduced["expert_load"]
        derived = {"idle_experts": (expert_load == 0).sum()}
        for name in norm_names:
            derived |= self._norm_groups.name_norms(name, reduced.pop(name))
        check_metric_names_unused(derived.keys(), taken=reduced.keys())
        reduced.update(derived)
        reduced["expert_load"] = expert_load / expert_load.sum(1, keepdim=True).clamp(min=1)


def _count_predicted(batch: MicroBatch, entry: str) -> int:
    """Count the predicted tokens of this rank's shard that lie in the sequences of one mixture entry."""
    _, labels, _, sequence_indices = batch.columns.numpy()
    is_of_entry = np.array([sequence_entry == entry for sequence_entry in batch.entries])
    return int(is_of_entry[sequence_indices[labels >= 0]].sum())


def _finish_entry_losses(reduced: dict[str, Tensor], entries: Sequence[str]) -> None:
    """Edit `reduced` so that it has a "loss/entry/NAME" for exactly those entries that had a predicted token."""
    if len(entries) == 1:
        if reduced["predicted"]:
            reduced[f"loss/entry/{entries[0]}"] = reduced["loss"]
        return
    for entry in entries:
        if not reduced.pop(f"predicted/{entry}"):
            del reduced[f"loss/entry/{entry}"]


class _NormGroups:
    """The groups of trained parameters whose norms are logged, such as layer_03/experts.

    A parameter outside the layers goes by its role alone.
    """

    def __init__(self, model: GptOss, spec: ModelSpec) -> None:
        prefixes = {}
        for index, block in enumerate(model.layers):
            for parameter in block.parameters():
                prefixes[id(parameter)] = f"layer_{index:02d}/"

        labels = {}
        for name, parameter in model.named_parameters():
            declared = spec.declarations[name]
            if not declared.frozen:
                prefix = prefixes.get(id(parameter), "")
                labels[name] = f"{prefix}{declared.role}"
        self._labels = list(dict.fromkeys(labels.values()))
        self._group_indices = {name: self._labels.index(label) for name, label in labels.items()}

    def sum_squares(self, norms: Mapping[str, Tensor]) -> Tensor:
        """Return this rank's part of each group's squared norm, from the norms of its shards by parameter name."""
        if not norms:
            return torch.zeros(len(self._labels), dtype=torch.float64)
        squares = torch.stack(list(norms.values())).double().square()
        group_indices = torch.tensor([self._group_indices[name] for name in norms])
        groups = to_device(group_indices, squares.device)
        return squares.new_zeros(len(self._labels)).index_add_(0, groups, squares)

    def name_norms(self, prefix: str, squares: Tensor) -> dict[str, Tensor]:
        """Return each group's norm as a metric, from the squares that have been summed over the ranks."""
        names = [f"{prefix}/{label}" for label in self._labels]
        return dict(zip(names, squares.sqrt(), strict=True))
