"""What a step minimises: cross-entropy, the routers' auxiliary losses, and the user's own terms.

One micro-batch through the model, under a layout.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

from gptoss_train.config.model import RopeScaling
from gptoss_train.config.optimization import LossConfig
from gptoss_train.config.parallelism import choose_tile_tokens
from gptoss_train.distributed.expert_parallel import ExpertParallelExchange
from gptoss_train.distributed.sequence_parallel import SequenceParallelAttention
from gptoss_train.engine.batches import MicroBatch
from gptoss_train.engine.machine import Machine
from gptoss_train.kernels.attention.backend import LogitBounds
from gptoss_train.kernels.documents import Documents, to_device
from gptoss_train.kernels.experts.dispatch import TokenDispatcher
from gptoss_train.kernels.fusion import upcast
from gptoss_train.model.execution import Attend, ExecutionContext, LocalAttention, MetricAccumulator
from gptoss_train.model.gpt_oss import GptOss, balance_loss
from gptoss_train.model.kv_cache import KvCache
from gptoss_train.planning.job_spec import StagePlan


@dataclass(frozen=True)
class Tokens:
    """This rank's shard of a micro-batch, flat. It may begin and end anywhere in a document, and it has padding."""

    hidden: Tensor  # [tokens, hidden]: what the head takes, in the model's precision
    router_logits: Tensor  # [layers, tokens, experts], in fp32
    labels: Tensor  # [tokens]: the next token, or a negative number where none is predicted
    positions: Tensor  # [tokens]: the place in the token's document


# Gives one value for each token. Their mean over the whole batch's predicted tokens joins the loss.
LossTerm = Callable[[Tokens], Tensor]


@dataclass(frozen=True)
class Objective:
    """Of one step. Its methods take this rank's sums, log them, and give their part in what the rank differentiates."""

    config: LossConfig
    terms: Mapping[str, LossTerm]
    totals: Mapping[str, Tensor]  # the whole batch's "predicted", "tokens" and "rows"
    ranks: int
    tally: MetricAccumulator
    logit_bounds: Tensor | None = None  # [layers, heads], which the passes raise
    modules_tally: MetricAccumulator = field(
        default_factory=MetricAccumulator
    )  # apart, so that no module can add to a figure of the run's
    entries: Sequence[str] = ()  # of the mixture, if each is to have its own loss

    def built_in(self, cross_entropy: Tensor, balance: Tensor, z: Tensor) -> Tensor:
        return (
            self._part("loss", cross_entropy, "predicted")
            + self._part("balance_loss", balance, "rows", self.config.balance_coef)
            + self._part("router_z_loss", z, "tokens", self.config.router_z_coef)
        )

    def by_entry(self, entries: Sequence[str | None], membership: Tensor, losses: Tensor) -> None:
        """entries: [rows]; membership: [rows, tokens]; losses: [tokens]."""
        for entry, loss in zip(entries, (membership * losses).sum(1), strict=True):
            if entry is not None:
                self.tally.sum(f"loss/entry/{entry}", loss)

    def users(self, tokens: Tokens) -> Tensor:
        # ZeRO-3 needs the same backward pass on every rank, even if a term reads the logits on some ranks only.
        total = tokens.router_logits[:0].sum()
        for name, term in self.terms.items():
            values = upcast(term(tokens)).where(tokens.labels >= 0, 0)
            total = total + self._part(f"loss/{name}", values.sum(), "predicted")
        return total

    def _part(self, name: str, value: Tensor, per: str, coefficient: float = 1.0) -> Tensor:
        self.tally.sum(name, value, per)
        # ZeRO averages gradients over the ranks. Undo that, and divide by the whole batch's count instead.
        return coefficient * self.ranks / self.totals[per] * value


@dataclass(frozen=True)
class PassLayout:
    """The part of the layout that may change between stages."""

    sequence_degree: int
    micro_rows: int
    recompute_layers: int = 0

    @staticmethod
    def of(work: StagePlan) -> "PassLayout":
        return PassLayout(work.stage.sequence_parallel, work.split.micro_batch_size, work.stage.recomputed_layers)


@dataclass(frozen=True)
class CachedPass:
    """Flat tokens that `cache` has been told of. It gives the picks' logits, or with labels their losses and hits."""

    cache: KvCache
    tokens: Sequence[int]
    positions: Tensor
    picks: Sequence[int]  # places among the tokens; one may come several times
    labels: Sequence[int] | None = None  # for each pick

    def padded(self, tokens: int) -> "CachedPass":
        more = tokens - len(self.tokens)
        return replace(self, tokens=[*self.tokens, *[0] * more], positions=F.pad(self.positions, (0, more)))


class ModelWithLoss(nn.Module):
    """The module that ZeRO wraps."""

    def __init__(self, model: GptOss, machine: Machine) -> None:
        super().__init__()
        self.model, self._machine = model, machine
        self.quantize = False  # whether passes round the routed experts to MXFP4
        self._chunk_tokens = machine.loss_chunk_tokens(model.config)
        parallel = machine.config.parallel
        self._exchange = TokenDispatcher()
        if parallel.expert > 1:
            self._exchange = ExpertParallelExchange(machine.mesh.subgroup(parallel.expert), parallel.overlap)

    def forward(
        self, batch: MicroBatch | CachedPass, layout: PassLayout, rope: RopeScaling, objective: Objective | None = None
    ) -> Tensor | tuple[Tensor, Tensor]:
        """This rank's part of the objective. Without one, each token's loss and hit."""
        if isinstance(batch, CachedPass):
            return self._cached(batch, rope)
        tokens, labels, positions, rows = batch.columns.to(self._machine.device, non_blocking=True)
        group = self._machine.mesh.subgroup(layout.sequence_degree) if layout.sequence_degree > 1 else None
        execution = self._execution(batch, layout, rope, group, objective)
        if objective:
            membership = (rows == torch.arange(len(batch.numbers), device=rows.device)[:, None]).float()
            execution = replace(
                execution, membership=membership, router_logits=bool(objective.terms), tally=objective.modules_tally
            )
        hidden, routing = self.model.hidden(tokens, positions, execution)
        if objective is None or routing is None:
            return self.model.head(hidden, labels, self._chunk_tokens, True)

        watch = partial(objective.by_entry, batch.entries, membership) if objective.entries else None
        cross_entropy = self.model.head(hidden, labels, self._chunk_tokens, False, watch)
        objective.tally.sum("expert_load", routing.counts.sum(1))
        whole_rows = routing.counts.detach().clone()
        if group:
            dist.all_reduce(whole_rows, group=group)
        balance = balance_loss(whole_rows, routing.probabilities, self.model.config.num_experts_per_tok)
        total = objective.built_in(cross_entropy, balance, routing.z.mean())
        if routing.logits is None:
            return total
        return total + objective.users(Tokens(hidden, routing.logits, labels, positions))

    def _cached(self, work: CachedPass, rope: RopeScaling) -> Tensor | tuple[Tensor, Tensor]:
        def sent(values: Sequence[int]) -> Tensor:
            return to_device(torch.tensor(values, dtype=torch.int64), self._machine.device)

        config = self._machine.config
        tile = self._tile(len(work.tokens), config.memory.moe_tile_tokens)
        execution = ExecutionContext(
            work.cache, rope, self._exchange, config.experts.backend, 0, tile, quantize=self.quantize
        )
        hidden, _ = self.model.hidden(sent(work.tokens), work.positions, execution)
        labels = None if work.labels is None else sent(work.labels)
        return self.model.head(hidden[sent(work.picks)], labels, self._chunk_tokens, True)

    def _tile(self, tokens: int, limit: int | None) -> int:
        held = self.model.config.num_local_experts // self._exchange.degree
        return choose_tile_tokens(tokens, limit, held, self._exchange.overlap)

    def _execution(
        self,
        batch: MicroBatch,
        layout: PassLayout,
        rope: RopeScaling,
        group: dist.ProcessGroup | None,
        objective: Objective | None,
    ) -> ExecutionContext:
        config, exchange, backend = self._machine.config, self._exchange, self._machine.attention.backend
        documents = Documents(batch.lengths, self._machine.device)
        bounds = None
        if objective and objective.logit_bounds is not None:
            bounds = LogitBounds(objective.logit_bounds, batch.is_text.to(self._machine.device, non_blocking=True))
        attend: Attend = LocalAttention(documents, backend, bounds)
        if group:
            attend = SequenceParallelAttention(documents, backend, group, bounds)
        limit = config.memory.moe_tile_tokens if layout.recompute_layers or objective is None else None
        tile = self._tile(batch.columns.shape[1], limit)
        experts = config.experts.backend
        return ExecutionContext(attend, rope, exchange, experts, layout.recompute_layers, tile, quantize=self.quantize)
