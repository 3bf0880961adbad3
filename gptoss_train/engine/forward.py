"""One micro-batch's forward pass through the model, and the objective that a training step minimises.

The objective is the cross-entropy or its blend with a teacher's KL, the routers' auxiliary losses and the user's own
terms. Each rank differentiates its own *sum* of each, divided by the whole batch's count. So no way of spreading the
batch changes the gradient.

A *layout* is how the work is spread over the ranks. Its sequence parallelism is what torchtitan calls context
parallelism. A token is *predicted* if it has a label, and is a *hit* if that label has the largest logit.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

from gptoss_train.config.optimization import LossConfig
from gptoss_train.config.parallelism import check_head_groups, choose_head_groups, choose_tile_tokens
from gptoss_train.distributed.expert_parallel import ExpertParallelExchange
from gptoss_train.distributed.sequence_parallel import SequenceParallelAttention
from gptoss_train.engine.batches import MicroBatch
from gptoss_train.engine.machine import Machine
from gptoss_train.kernels.attention.backend import LogitBounds
from gptoss_train.kernels.distillation import TeacherTargets, distillation_loss
from gptoss_train.kernels.documents import Documents, to_device
from gptoss_train.kernels.experts.dispatch import TokenDispatcher
from gptoss_train.kernels.fusion import upcast
from gptoss_train.model.execution import Attend, ExecutionContext, LocalAttention, MetricAccumulator
from gptoss_train.model.gpt_oss import GptOss, balance_loss
from gptoss_train.model.kv_cache import KvCache
from gptoss_train.model.offload import Offloader
from gptoss_train.model.spec import ModelSpec
from gptoss_train.planning.job_spec import StagePlan

# The attention over a micro-batch's own documents.
_BatchAttention = LocalAttention | SequenceParallelAttention


@dataclass(frozen=True)
class Tokens:
    """What a loss term is given: this rank's shard of a micro-batch, flat.

    It may begin and end anywhere in a document, and it has padding.
    """

    hidden: Tensor  # [tokens, hidden]: what the head takes, in the model's precision
    router_logits: Tensor  # [layers, tokens, experts], in fp32
    labels: Tensor  # [tokens]: the next token, or a negative number where none is predicted
    positions: Tensor  # [tokens]: the position in the token's document


# Gives one value for each token. Their mean over the whole batch's predicted tokens joins the loss.
LossTerm = Callable[[Tokens], Tensor]


@dataclass(frozen=True)
class Objective:
    """The loss of one step. Its methods take this rank's sums, log them, and weight them for the backward pass."""

    config: LossConfig
    terms: Mapping[str, LossTerm]
    # The whole batch's counts, by name: "predicted" tokens, "tokens" without padding, and "rows" (sequences).
    totals: Mapping[str, Tensor]
    # The number of ranks over which ZeRO averages gradients, which are those of one replica.
    ranks: int
    # The built-in metrics.
    metrics: MetricAccumulator
    # [layers, heads]: a bound on each head's largest attention logit so far. Each forward pass updates it in place.
    logit_bounds: Tensor | None = None
    # What modules record. It is kept apart, so that no module can add to a built-in metric.
    module_metrics: MetricAccumulator = field(default_factory=MetricAccumulator)
    # The names of the data mixture's entries, if the loss is also to be logged for each of them.
    entries: Sequence[str] = ()

    def built_in_loss(self, language: Tensor, balance: Tensor, z: Tensor) -> Tensor:
        """Return this rank's part of the language loss and the routers' two losses, from its sums of them."""
        return (
            self._weight(language, per="predicted")
            + self._log_and_weight("balance_loss", balance, per="rows", coefficient=self.config.balance_coef)
            + self._log_and_weight("router_z_loss", z, per="tokens", coefficient=self.config.router_z_coef)
        )

    def user_loss(self, tokens: Tokens) -> Tensor:
        """Call the user's terms, and return this rank's part of their sum."""
        # The sum starts as a zero that depends on the routers' logits. ZeRO-3 needs the same backward pass on every
        # rank, even if a term reads those logits on some ranks only.
        total = tokens.router_logits[:0].sum()
        for name, term in self.terms.items():
            values = upcast(term(tokens)).where(tokens.labels >= 0, 0)
            total = total + self._log_and_weight(f"loss/{name}", values.sum(), per="predicted")
        return total

    def log_token_losses(
        self,
        entries: Sequence[str | None],
        membership: Tensor,
        cross_entropy: Tensor,
        divergence: Tensor | None = None,
    ) -> None:
        """Log the cross-entropy, also for each sequence's mixture entry, and under distillation the KL.

        entries: [sequences]. membership: [sequences, tokens]. The two losses: [tokens].
        """
        self.metrics.sum("loss", cross_entropy.sum(), per="predicted")
        if divergence is not None:
            self.metrics.sum("loss/distill", divergence.sum(), per="distilled")
        if not self.entries:
            return
        sequence_losses = (membership * cross_entropy).sum(1)
        for entry, loss in zip(entries, sequence_losses, strict=True):
            if entry is not None:
                self.metrics.sum(f"loss/entry/{entry}", loss)

    def _log_and_weight(
        self,
        name: str,
        value: Tensor,
        per: str,
        coefficient: float = 1.0,
    ) -> Tensor:
        """Log a sum as a mean over the count named `per`, and return its part in this rank's loss."""
        self.metrics.sum(name, value, per)
        return self._weight(value, per, coefficient)

    def _weight(self, value: Tensor, per: str, coefficient: float = 1.0) -> Tensor:
        """Return a sum's part in this rank's loss, for a mean over the count named `per`."""
        # ZeRO averages gradients over the ranks. This undoes that, and divides by the whole batch's count instead.
        return coefficient * self.ranks / self.totals[per] * value


@dataclass(frozen=True)
class PassLayout:
    """The part of the layout that may change between the stages of training, such as pretraining and extension."""

    # The number of ranks that share a micro-batch under sequence parallelism.
    sequence_degree: int
    # The number of sequences in a micro-batch.
    micro_batch_size: int
    # How many layers use activation checkpointing, counted from the first.
    recompute_layers: int = 0

    @staticmethod
    def of(plan: StagePlan) -> "PassLayout":
        """Return the layout that the planner has worked out for a stage."""
        return PassLayout(
            sequence_degree=plan.stage.sequence_parallel,
            micro_batch_size=plan.split.micro_batch_size,
            recompute_layers=plan.stage.recomputed_layers,
        )


@dataclass(frozen=True)
class CachedPass:
    """The inputs of a forward pass with a key-value cache, which `KvCache.extend` or `branch` has prepared for them.

    The pass returns the logits of the tokens in `picks`, or with `labels` the losses and hits of those tokens.
    """

    cache: KvCache
    tokens: Sequence[int]
    positions: Tensor
    # The indices of the tokens whose outputs are wanted. One may come several times.
    picks: Sequence[int]
    # One for each pick.
    labels: Sequence[int] | None = None

    def padded(self, tokens: int) -> "CachedPass":
        """Return the same pass, padded to a length of `tokens`."""
        padding = tokens - len(self.tokens)
        return replace(
            self,
            tokens=list(self.tokens) + [0] * padding,
            positions=F.pad(self.positions, (0, padding)),
        )


@dataclass(frozen=True)
class TeacherPass:
    """A micro-batch for a teacher. The pass returns what its head would take, and the head's matrix."""

    batch: MicroBatch


class ModelWithLoss(nn.Module):
    """The module that ZeRO wraps. It gives the model what it needs of the layout, and computes the loss.

    ZeRO-3 gathers weights only inside this module's `forward`, so training, scoring and cached passes all go through
    that one method.
    """

    def __init__(self, model: GptOss, machine: Machine) -> None:
        super().__init__()
        self.model = model
        self._machine = machine
        self._loss_chunk_tokens = machine.loss_chunk_tokens(model.config)
        parallel = machine.config.parallel
        self._dispatcher = TokenDispatcher()
        if parallel.expert > 1:
            self._dispatcher = ExpertParallelExchange(machine.mesh.subgroup(parallel.expert), parallel.overlap)
        memory = machine.config.memory
        check_head_groups(memory.attention_head_groups, model.config)
        self._offloader = None
        if memory.offload_activations and machine.device.type == "cuda":
            self._offloader = Offloader(machine.device)

    def forward(
        self,
        batch: MicroBatch | CachedPass | TeacherPass,
        layout: PassLayout,
        spec: ModelSpec,
        objective: Objective | None = None,
        teacher: TeacherTargets | None = None,
    ) -> Tensor | tuple[Tensor, Tensor]:
        """Run one pass through the model. All ranks must call it.

        Args:
            batch: This rank's shard of a micro-batch, or tokens for a key-value cache.
            layout: The layout that a micro-batch was made for.
            spec: This model as the pass is to use it, with its RoPE and quantization. `for_stage` gives one.
            objective: The step's loss, for a training pass.
            teacher: What that pass distills from, if anything.

        Returns:
            With an `objective`, this rank's part of it. Without one, each token's loss and hit. For a `CachedPass` or
            a `TeacherPass`, what that class describes.
        """
        if isinstance(batch, CachedPass):
            return self._run_cached(batch, spec)
        if isinstance(batch, TeacherPass):
            hidden, _ = self._run_layers(batch.batch, layout, spec)
            # The detached matrix keeps its values when ZeRO-3 releases the parameter.
            return hidden, self.model.head(hidden, use=lambda _, matrix: matrix.detach())
        if objective is None:
            hidden, labels = self._run_layers(batch, layout, spec)
            return self.model.head(hidden, labels, self._loss_chunk_tokens, per_token=True)
        return self._compute_loss(batch, layout, spec, objective, teacher)

    def _compute_loss(
        self,
        batch: MicroBatch,
        layout: PassLayout,
        spec: ModelSpec,
        objective: Objective,
        teacher: TeacherTargets | None,
    ) -> Tensor:
        """Run a training pass, and return this rank's part of the objective."""
        device = self._machine.device
        tokens, labels, positions, sequence_indices = batch.columns.to(device, non_blocking=True)
        bounds = None
        if objective.logit_bounds is not None:
            bounds = LogitBounds(objective.logit_bounds, batch.is_text.to(device, non_blocking=True))
        sequences = torch.arange(len(batch.numbers), device=device)
        membership = (sequence_indices == sequences[:, None]).float()
        del sequences
        attend = self._make_attend(batch, layout, bounds)
        execution = self._make_context(
            spec,
            attend=attend,
            tokens=len(tokens),
            # Without activation checkpointing every tile's activations are kept, so small tiles would save nothing.
            limit_tiles=layout.recompute_layers > 0,
        )
        execution = replace(
            execution,
            recompute_layers=layout.recompute_layers,
            offloader=self._offloader,
            head_groups=self._split_heads(attend, layout) if layout.recompute_layers else (),
            membership=membership,
            router_logits=bool(objective.terms),
            tally=objective.module_metrics,
        )
        hidden, routing = self.model.hidden(tokens, positions, execution)
        assert routing is not None

        watch = partial(objective.log_token_losses, batch.entries, membership)
        chunk_tokens = self._loss_chunk_tokens
        if teacher is None:
            language = self.model.head(hidden, labels, chunk_tokens, watch=watch)
        else:
            distill = partial(distillation_loss, labels=labels, teacher=teacher, chunk_tokens=chunk_tokens, watch=watch)
            language = self.model.head(hidden, use=distill)

        objective.metrics.sum("expert_load", routing.counts.sum(1))
        # The balance loss needs the counts of whole sequences.
        counts = routing.counts.detach().clone()
        if layout.sequence_degree > 1:
            dist.all_reduce(counts, group=self._machine.mesh.subgroup(layout.sequence_degree))
        balance = balance_loss(counts, routing.probabilities, self.model.config.num_experts_per_tok)

        loss = objective.built_in_loss(language, balance, routing.z.mean())
        if routing.logits is None:  # The logits are returned only if the user has loss terms.
            return loss
        return loss + objective.user_loss(Tokens(hidden, routing.logits, labels, positions))

    def _run_layers(self, batch: MicroBatch, layout: PassLayout, spec: ModelSpec) -> tuple[Tensor, Tensor]:
        """Run a pass without gradients up to the head. Returns the head's input and the labels of this rank's shard."""
        tokens, labels, positions, _ = batch.columns.to(self._machine.device, non_blocking=True)
        attend = self._make_attend(batch, layout, bounds=None)
        execution = self._make_context(spec, attend, len(tokens))
        execution = replace(execution, head_groups=self._split_heads(attend, layout))
        hidden, _ = self.model.hidden(tokens, positions, execution)
        return hidden, labels

    def _run_cached(self, cached: CachedPass, spec: ModelSpec) -> Tensor | tuple[Tensor, Tensor]:
        """Return the logits at the picks, or with labels their losses and hits."""
        execution = self._make_context(spec, cached.cache, len(cached.tokens))
        tokens = self._to_device(cached.tokens)
        hidden, _ = self.model.hidden(tokens, cached.positions, execution)
        labels = None if cached.labels is None else self._to_device(cached.labels)
        picked = hidden[self._to_device(cached.picks)]
        return self.model.head(picked, labels, self._loss_chunk_tokens, per_token=True)

    def _make_attend(self, batch: MicroBatch, layout: PassLayout, bounds: LogitBounds | None) -> _BatchAttention:
        """Return the attention over a micro-batch's documents, across ranks if they share it."""
        documents = Documents(batch.lengths, self._machine.device)
        backend = self._machine.attention.backend
        if layout.sequence_degree == 1:
            return LocalAttention(documents, backend, bounds)
        group = self._machine.mesh.subgroup(layout.sequence_degree)
        return SequenceParallelAttention(documents, backend, group, bounds)

    def _split_heads(self, attend: _BatchAttention, layout: PassLayout) -> list[Attend]:
        """Return the attention of each group of heads, or nothing unless `memory.attention_head_groups` is set."""
        most_groups = self._machine.config.memory.attention_head_groups
        if most_groups is None:
            return []
        groups = choose_head_groups(most_groups, self.model.config, layout.sequence_degree)
        if attend.bounds is None:
            return [attend] * groups
        return [replace(attend, bounds=bounds) for bounds in attend.bounds.split_heads(groups)]

    def _make_context(
        self,
        spec: ModelSpec,
        attend: Attend,
        tokens: int,
        limit_tiles: bool = True,
    ) -> ExecutionContext:
        """Return the context of a pass in which this rank has `tokens` tokens.

        The experts take the tokens a *tile* at a time. With `limit_tiles`, a tile has at most `memory.moe_tile_tokens`.
        """
        config = self._machine.config
        tile_limit = config.memory.moe_tile_tokens if limit_tiles else None
        experts_held = self.model.config.num_local_experts // self._dispatcher.degree
        return ExecutionContext(
            attend=attend,
            rope=spec.rope,
            dispatcher=self._dispatcher,
            experts_backend=config.experts.backend,
            tile_tokens=choose_tile_tokens(tokens, tile_limit, experts_held, self._dispatcher.overlap),
            quantize=spec.quantize is not None,
        )

    def _to_device(self, values: Sequence[int]) -> Tensor:
        return to_device(torch.tensor(values, dtype=torch.int64), self._machine.device)
