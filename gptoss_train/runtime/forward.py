"""One micro-batch through the model, under a layout."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

from gptoss_train.config.layout import tile_tokens
from gptoss_train.config.model import RopeScaling
from gptoss_train.kernels.attention.bounds import LogitBounds
from gptoss_train.kernels.documents import Documents, to_device
from gptoss_train.kernels.experts.route import ExpertExchange
from gptoss_train.model.balance import balance_loss
from gptoss_train.model.cache import KvCache
from gptoss_train.model.execution import Attend, Execution, LocalAttention
from gptoss_train.model.transformer import GptOss
from gptoss_train.parallel.experts import ExpertParallelExchange
from gptoss_train.parallel.sequence import SequenceParallelAttention
from gptoss_train.planning.job import Pass
from gptoss_train.runtime.batches import MicroBatch
from gptoss_train.runtime.machine import Machine
from gptoss_train.runtime.objective import Objective, Tokens


@dataclass(frozen=True)
class Layout:
    """The part of the layout that may change between stages."""

    sequence_degree: int
    micro_rows: int
    recompute_layers: int = 0

    @staticmethod
    def of(work: Pass) -> "Layout":
        return Layout(work.stage.sequence_parallel, work.split.micro_rows, work.stage.recomputed)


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
        self._exchange = ExpertExchange()
        if parallel.expert > 1:
            self._exchange = ExpertParallelExchange(machine.mesh.neighbours(parallel.expert), parallel.overlap)

    def forward(
        self, batch: MicroBatch | CachedPass, layout: Layout, rope: RopeScaling, objective: Objective | None = None
    ) -> Tensor | tuple[Tensor, Tensor]:
        """This rank's part of the objective. Without one, each token's loss and hit."""
        if isinstance(batch, CachedPass):
            return self._cached(batch, rope)
        tokens, labels, positions, rows = batch.columns.to(self._machine.device, non_blocking=True)
        group = self._machine.mesh.neighbours(layout.sequence_degree) if layout.sequence_degree > 1 else None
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
        execution = Execution(work.cache, rope, self._exchange, config.experts.backend, 0, tile, quantize=self.quantize)
        hidden, _ = self.model.hidden(sent(work.tokens), work.positions, execution)
        labels = None if work.labels is None else sent(work.labels)
        return self.model.head(hidden[sent(work.picks)], labels, self._chunk_tokens, True)

    def _tile(self, tokens: int, limit: int | None) -> int:
        held = self.model.config.num_local_experts // self._exchange.degree
        return tile_tokens(tokens, limit, held, self._exchange.overlap)

    def _execution(
        self,
        batch: MicroBatch,
        layout: Layout,
        rope: RopeScaling,
        group: dist.ProcessGroup | None,
        objective: Objective | None,
    ) -> Execution:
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
        return Execution(attend, rope, exchange, experts, layout.recompute_layers, tile, quantize=self.quantize)
