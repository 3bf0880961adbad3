"""How unevenly a router loads the ranks of an expert group. An imbalance is the busiest rank's rows over the mean.

What an estimate depends on: the settings that hold for a whole launch, and those of one stage.
"""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from gptoss_train.config.model import ModelConfig, Role
from gptoss_train.config.optimization import MUON, StepConfig
from gptoss_train.config.parallelism import BatchSplit, choose_experts_per_chunk, choose_tile_tokens
from gptoss_train.config.stages import Stage
from gptoss_train.config.train import TrainConfig
from gptoss_train.kernels.experts.routed import choose_experts_backend
from gptoss_train.kernels.loss import default_chunk_tokens
from gptoss_train.model.weights import parameter_declarations
from gptoss_train.optim.optimizer import update_rules
from gptoss_train.planning.parameter_sizes import MuonSizes, ParameterSizes, ZeroBuckets

BALANCED_IMBALANCE = 1.25  # of a router that a balance loss keeps even

# In OpenAI's gpt-oss-20b one of 8 ranks takes up to 35% of a layer's rows, and one of the 32 experts up to 20%.
_DEGREES = (1, 8, 32)
_UNEVEN_IMBALANCES = (1, 0.35 * 8, 0.20 * 32)
_OPENAI_RELEASE = "openai/gpt-oss-"


def has_uneven_router(config: StepConfig) -> bool:
    """Return whether the run begins from a trained router that may be as uneven as that of OpenAI's release."""
    if not isinstance(config, TrainConfig) or config.init_from is None:
        return False
    evened_out = config.loss.balance_coef > 0 and Role.ROUTER not in config.freeze
    # A balance loss evens out the release only in time, and its first step has to fit too.
    return not evened_out or config.init_from.startswith(_OPENAI_RELEASE)


def uneven_imbalance(model: ModelConfig, degree: int) -> float:
    """Return the imbalance of an uneven router among `degree` ranks, interpolated between the published figures."""
    imbalance = float(np.exp(np.interp(np.log(degree), np.log(_DEGREES), np.log(_UNEVEN_IMBALANCES))))
    # A token chooses an expert at most once.
    possible = model.num_local_experts / model.num_experts_per_tok
    return round(min(imbalance, possible), 2)


@dataclass(frozen=True)
class JobSpec:
    """One launch. Counts of parameters are for one rank."""

    model: ModelConfig
    sizes: ParameterSizes
    trained: ParameterSizes  # without the frozen parameters
    state: int  # the values that the optimizer keeps beside the fp32 weights, on all ranks
    muon: MuonSizes
    ranks: int
    on_gpu: bool
    width: int  # bytes of a weight or an activation
    fused: bool
    flash: bool  # whether attention's memory is linear in the length
    flash2: bool  # whether the settings name a back end that is FlashAttention-2
    zero_stage: int
    expert: int
    sequence_degrees: frozenset[int]  # of all the stages, since the launch connects their groups at its start
    overlap: bool
    grouped: bool  # the experts' back end
    offload: bool
    tile_tokens: int
    loss_chunk_tokens: int
    imbalance: float | None  # as stated; unset: what suits the router
    uneven_router: bool

    @staticmethod
    def from_config(
        config: StepConfig, model: ModelConfig, ranks: int, on_gpu: bool, imbalance: float | None = None
    ) -> "JobSpec":
        bf16 = config.precision == "bf16" or (config.precision == "auto" and on_gpu)
        declared, rules = parameter_declarations(model), update_rules(config, model)
        stages = config.resolved_stages() if isinstance(config, TrainConfig) else []
        return JobSpec(
            model=model,
            sizes=ParameterSizes.of(model),
            trained=ParameterSizes.of(model, without=config.freeze),
            state=sum(declared[name].size * len(rule.state) for name, rule in rules.items()),
            muon=MuonSizes.of(declared[name] for name, rule in rules.items() if rule.algorithm == MUON),
            ranks=ranks,
            on_gpu=on_gpu,
            width=2 if bf16 else 4,
            fused=on_gpu if config.compile is None else config.compile,
            flash=config.attention.backend != "reference" and (bf16 or not on_gpu),
            flash2=config.attention.backend in ("flash2", "torch"),
            zero_stage=config.parallel.zero_stage,
            expert=config.parallel.expert,
            sequence_degrees=frozenset(stage.sequence_parallel for stage in stages),
            overlap=config.parallel.overlap,
            grouped=choose_experts_backend(config.experts.backend, not on_gpu) == "grouped",
            offload=config.memory.offload_optimizer,
            tile_tokens=config.memory.moe_tile_tokens,
            loss_chunk_tokens=config.memory.loss_chunk_tokens or default_chunk_tokens(model.vocab_size, on_gpu),
            imbalance=imbalance,
            uneven_router=has_uneven_router(config),
        )

    @property
    def held(self) -> float:
        """The parameters that this rank computes with."""
        return self.sizes.dense + self.sizes.experts / self.expert

    @property
    def owned_parameters(self) -> float:
        """The parameters that this rank saves, and at ZeRO stage 3 keeps."""
        return self.sizes.total / self.ranks

    @property
    def differentiated(self) -> float:
        """Of those that it computes with, the ones that get gradients."""
        return self.trained.dense + self.trained.experts / self.expert

    @property
    def updated_parameters(self) -> float:
        """Of those that it owns, the ones that are trained."""
        return self.trained.total / self.ranks

    @property
    def backpropagates(self) -> bool:
        """Whether the backward pass goes on beyond the head."""
        return self.model.tie_word_embeddings or self.trained.total > self.trained.head

    @property
    def expert_replicas(self) -> int:
        """The ranks that hold the same experts."""
        return self.ranks // self.expert

    @property
    def held_experts(self) -> int:
        return self.model.num_local_experts // self.expert

    @property
    def overlaps(self) -> bool:
        return self.overlap and self.expert > 1

    @property
    def routes(self) -> int:
        """The pieces that a tile is cut into, by expert."""
        return math.ceil(self.held_experts / choose_experts_per_chunk(self.held_experts, self.overlaps))

    @property
    def buckets(self) -> ZeroBuckets:
        return ZeroBuckets.of(self.sizes, self.trained, self.expert)

    @cached_property
    def expert_load(self) -> float:
        """The rows that the busiest rank's experts take, for each row that it sends."""
        if self.imbalance is not None:
            return min(self.imbalance, self.expert)
        if self.uneven_router:
            return uneven_imbalance(self.model, self.expert)
        return min(BALANCED_IMBALANCE, self.expert)


@dataclass(frozen=True)
class StagePlan:
    """How one rank works through a stage's step."""

    stage: Stage
    split: BatchSplit

    @staticmethod
    def for_stage(stage: Stage, ranks: int, micro_rows: int) -> "StagePlan":
        groups = ranks // stage.sequence_parallel
        return StagePlan(
            stage,
            BatchSplit(stage.global_batch_size, groups, min(micro_rows, math.ceil(stage.global_batch_size / groups))),
        )

    @property
    def micro_batch_tokens(self) -> int:
        """In one micro-batch."""
        return self.split.micro_batch_size * self.stage.seq_len // self.stage.sequence_parallel

    @property
    def step_tokens(self) -> int:
        """In one optimizer step, empty rows included."""
        return self.split.sequences_per_group * self.stage.seq_len // self.stage.sequence_parallel

    def tile(self, job: JobSpec) -> int:
        """The tokens that go through the experts at once."""
        limit = job.tile_tokens if self.stage.recomputed_layers else None
        return choose_tile_tokens(self.micro_batch_tokens, limit, job.held_experts, job.overlaps)

    def tiles(self, job: JobSpec) -> int:
        return math.ceil(self.micro_batch_tokens / self.tile(job))

    def recomputed(self, job: JobSpec) -> int:
        """How many layers are."""
        return min(self.stage.recomputed_layers, job.sizes.layers) * job.backpropagates
