"""What an estimate depends on: the settings that hold for a whole job, and those of one stage.

A *stage* is one phase of training, such as pretraining or context extension, unless it is called a ZeRO stage. A
*layout* is how the work is spread over the ranks. Its sequence parallelism is what torchtitan calls context
parallelism, and its *recomputation* is activation checkpointing. "Dense" parameters are all that expert parallelism
does not divide among the ranks. A *replica* is a group of consecutive ranks among which ZeRO shards the whole model.

The formulas also use a few terms of the routed experts' kernel:

- A *tile* is a run of a micro-batch's tokens that goes through the experts at once.
- A *chunk* is a set of a rank's experts that work on a tile together. A tile has several chunks when the token
  dispatch overlaps with the matmuls, or when the experts are *packed* in 4 bits, and so are decoded chunk by chunk.
- A recomputed layer runs *in pieces* if `memory.attention_head_groups` is set: attention one group of heads at a time,
  and all the rest one tile at a time.
- The *imbalance* of an expert-parallel group is the number of tokens that its busiest rank receives, over the mean.
"""

import math
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from gptoss_train.config.commands import ClusterConfig
from gptoss_train.config.model import ModelConfig, Role
from gptoss_train.config.optimization import MUON, StepConfig
from gptoss_train.config.parallelism import (
    BatchSplit,
    choose_experts_per_chunk,
    choose_head_groups,
    choose_teacher_expert_degree,
    choose_tile_tokens,
    uses_bf16,
    valid_sequence_degrees,
)
from gptoss_train.config.stages import Stage
from gptoss_train.config.train import TrainConfig
from gptoss_train.kernels.experts.routed import choose_experts_backend
from gptoss_train.kernels.loss import default_chunk_tokens
from gptoss_train.loading.resolve import build_spec
from gptoss_train.model.parameters import Declaration
from gptoss_train.model.spec import ModelSpec
from gptoss_train.optim.muon import BATCH_COPIES, BATCH_ELEMENTS
from gptoss_train.optim.optimizer import make_update_rules, state_dtype
from gptoss_train.planning.hardware import is_all_to_all_faster
from gptoss_train.planning.parameter_sizes import MuonSizes, ParameterSizes, ZeroBuckets

BF16_BYTES = 2
FP32_BYTES = 4
FP64_BYTES = 8

BALANCED_IMBALANCE = 1.25  # of a router that a balance loss keeps even

# In OpenAI's gpt-oss-20b one of 8 ranks takes up to 35% of a layer's tokens, and one of the 32 experts up to 20%.
_MEASURED_DEGREES = (1, 8, 32)
_MEASURED_IMBALANCES = (1, 0.35 * 8, 0.20 * 32)
_OPENAI_HUB_PREFIX = "openai/gpt-oss-"


@dataclass(frozen=True)
class JobSpec:
    """The model, the optimizer, the kernels and the part of the layout that all stages of a job share.

    Attributes:
        spec: The model, with its transforms.
        model: The architecture of `spec`.
        sizes: The sizes of all parameters.
        trainable: The sizes without the frozen parameters.
        packed: The sizes of the packed parameters alone.
        expert_matrices: The sizes of the routed experts' trained matrices alone.
        elements: The elements of the tensors that hold all parameters. A packed matrix's elements are bytes.
        weight_bytes: The bytes of those tensors.
        optimizer_state_bytes: The bytes that the optimizer keeps beside the fp32 master weights, in one replica.
        bf16_state: Whether that state is in bf16.
        muon_sizes: The sizes of the matrices that Muon updates.
        ranks: The world size.
        on_gpu: Whether the ranks have GPUs.
        dtype_bytes: The bytes of one weight or activation in the forward pass.
        fused: Whether torch.compile fuses the pointwise operations.
        flash_attention: Whether attention's memory is linear in the sequence length.
        flash2: Whether the settings name an attention back end that is FlashAttention-2.
        zero_stage: 1 shards the optimizer's state, 2 also the gradients, and 3 also the weights.
        replicas: The number of replicas, which sum their gradients once in a step.
        expert_degree: The number of ranks among which each layer's experts are divided.
        sequence_degrees: The sequence-parallel degrees of all stages. A job opens all their groups at its start.
        overlap: The setting `parallel.overlap`, which has an effect only under expert parallelism.
        experts_backend: The setting `experts.backend`.
        offload_optimizer: Whether the master weights and the optimizer's state are on the host.
        offload_activations: Whether what the recomputed layers keep is on the host.
        head_groups: The most groups of heads, if the recomputed layers run in pieces.
        moe_tile_tokens: The most tokens in a tile, in a stage with recomputation.
        loss_chunk_tokens: The number of tokens whose logits the chunked cross-entropy holds at once.
        configured_imbalance: The setting `cluster.expert_imbalance`. If it is unset, `uneven_router` decides.
        uneven_router: Whether the router may be as uneven as that of OpenAI's weights.
        ranks_per_node: The cluster's ranks on each node.
        is_first_estimate: Whether memory is counted as the first release counted it (see `as_first_estimated`).
        unsharded_teacher: The job of the model that is distilled from. `teacher` gives it under this job's layout.
        longest_document: The most tokens that attend to each other, if that can be fewer than a sequence has.
    """

    spec: ModelSpec = field(compare=False, repr=False)
    model: ModelConfig
    sizes: ParameterSizes
    trainable: ParameterSizes
    packed: ParameterSizes
    expert_matrices: ParameterSizes
    elements: ParameterSizes
    weight_bytes: ParameterSizes
    optimizer_state_bytes: int
    bf16_state: bool
    muon_sizes: MuonSizes
    ranks: int
    on_gpu: bool
    dtype_bytes: int
    fused: bool
    flash_attention: bool
    flash2: bool
    zero_stage: int
    replicas: int
    expert_degree: int
    sequence_degrees: frozenset[int]
    overlap: bool
    experts_backend: str
    offload_optimizer: bool
    offload_activations: bool
    head_groups: int | None
    moe_tile_tokens: int
    loss_chunk_tokens: int
    configured_imbalance: float | None
    uneven_router: bool
    ranks_per_node: int = ClusterConfig.gpus_per_node
    is_first_estimate: bool = False
    unsharded_teacher: "JobSpec | None" = None
    longest_document: int | None = None

    @staticmethod
    def from_config(
        config: StepConfig,
        model: ModelSpec | ModelConfig,
        ranks: int,
        on_gpu: bool,
        imbalance: float | None = None,
        teacher: ModelSpec | None = None,
    ) -> "JobSpec":
        """Gather what the estimates need from a job's settings.

        Args:
            config: The settings of the layout, the kernels and the optimizer.
            model: A `ModelSpec` is taken as it is. A `ModelConfig` gets the transforms of `config`, such as `freeze`.
            ranks: The world size.
            on_gpu: Whether the ranks have GPUs.
            imbalance: The imbalance to assume, in place of the one that suits the router.
            teacher: The frozen model that the stages with a `distill_weight` run too.
        """
        spec = model if isinstance(model, ModelSpec) else build_spec(model, config)
        bf16 = uses_bf16(config.precision, on_gpu)
        dtype_bytes = BF16_BYTES if bf16 else FP32_BYTES
        stages = config.resolved_stages() if isinstance(config, TrainConfig) else []

        optimizer_state_size = 0
        muon_declarations = []
        for name, rule in make_update_rules(spec, config.optimizer).items():
            declaration = spec.declarations[name]
            optimizer_state_size += declaration.size * len(rule.state)
            if rule.algorithm == MUON:
                muon_declarations.append(declaration)

        return JobSpec(
            spec=spec,
            model=spec.config,
            sizes=ParameterSizes.of(spec),
            trainable=ParameterSizes.of(spec, trainable_only=True),
            packed=ParameterSizes.measure(spec, lambda declared: declared.size if declared.is_packed else 0),
            expert_matrices=ParameterSizes.measure(spec, _size_if_trained_expert_matrix),
            elements=ParameterSizes.of_elements(spec),
            weight_bytes=ParameterSizes.measure(spec, lambda declared: declared.held_bytes(dtype_bytes)),
            optimizer_state_bytes=optimizer_state_size * state_dtype(config.optimizer).itemsize,
            bf16_state=config.optimizer.state_precision == "bf16",
            muon_sizes=MuonSizes.of(muon_declarations),
            ranks=ranks,
            on_gpu=on_gpu,
            dtype_bytes=dtype_bytes,
            fused=on_gpu if config.compile is None else config.compile,
            flash_attention=config.attention.backend != "reference" and (bf16 or not on_gpu),
            flash2=config.attention.backend in ("flash2", "torch"),
            zero_stage=config.parallel.zero_stage,
            replicas=config.parallel.replicas,
            expert_degree=config.parallel.expert,
            sequence_degrees=frozenset(stage.sequence_parallel for stage in stages),
            overlap=config.parallel.overlap,
            experts_backend=config.experts.backend,
            offload_optimizer=config.memory.offload_optimizer,
            offload_activations=config.memory.offload_activations and on_gpu,
            head_groups=config.memory.attention_head_groups,
            moe_tile_tokens=config.memory.moe_tile_tokens,
            loss_chunk_tokens=config.memory.loss_chunk_tokens or default_chunk_tokens(spec.config.vocab_size, on_gpu),
            configured_imbalance=imbalance,
            uneven_router=_has_uneven_router(config, spec),
            unsharded_teacher=JobSpec.from_config(config, teacher, ranks, on_gpu, imbalance) if teacher else None,
        )

    @cached_property
    def teacher(self) -> "JobSpec | None":
        """The teacher's side of the job. It has forward passes alone, under the same layout."""
        teacher = self.unsharded_teacher
        if teacher is None:
            return None
        return replace(
            teacher,
            ranks=self.ranks,
            zero_stage=self.zero_stage,
            replicas=self.replicas,
            expert_degree=choose_teacher_expert_degree(teacher.model, self.expert_degree),
            overlap=self.overlap,
            moe_tile_tokens=self.moe_tile_tokens,
            ranks_per_node=self.ranks_per_node,
            offload_optimizer=False,
            offload_activations=False,
            uneven_router=True,
            longest_document=teacher.spec.rope.length,
        )

    def teacher_in(self, stage: Stage) -> "JobSpec | None":
        """Return the teacher's side of the job if it runs in a stage."""
        return self.teacher if stage.distill_weight else None

    def list_sequence_degrees(self, stage: Stage) -> list[int]:
        """Return the sequence-parallel degrees under which the model, and any teacher, can run a stage."""
        degrees = valid_sequence_degrees(self.model, stage.seq_len, self.ranks)
        teacher = self.teacher_in(stage)
        return [degree for degree in degrees if degree in teacher.list_sequence_degrees(stage)] if teacher else degrees

    @property
    def bf16(self) -> bool:
        """Whether the forward and backward passes run in bf16, and not in fp32."""
        return self.dtype_bytes == BF16_BYTES

    @property
    def grouped_experts(self) -> bool:
        """Whether the experts use a grouped matmul, and not a loop."""
        return choose_experts_backend(self.experts_backend, not self.on_gpu, self.expert_degree) == "grouped"

    @property
    def offloads(self) -> bool:
        """Whether a step moves the optimizer's tensors or activations between the device and the host."""
        return self.offload_optimizer or self.offload_activations

    @property
    def has_packed_experts(self) -> bool:
        """Whether any of the routed experts' matrices is held in 4 bits."""
        return self.packed.experts > 0

    def adapter_rank(self, role: Role) -> int:
        """Return the rank of the adapters on a role's matrices, or 0 if those have none."""
        adapters = self.spec.adapters
        return adapters.rank if adapters and role in adapters.roles else 0

    def as_first_estimated(self) -> "JobSpec":
        """Return the job as the first release saw it, which packed nothing and left all gradients to DeepSpeed."""
        return replace(
            self,
            is_first_estimate=True,
            packed=ParameterSizes.measure(self.spec, lambda _: 0),
            elements=self.sizes,
            weight_bytes=ParameterSizes.measure(self.spec, lambda declared: declared.size * self.dtype_bytes),
        )

    @property
    def replica_size(self) -> int:
        """The number of ranks in one replica."""
        return self.ranks // self.replicas

    @property
    def local_weight_bytes(self) -> float:
        """The bytes of the *local* parameters, with which one rank computes: all dense ones, and its own experts."""
        return self.weight_bytes.dense + self.weight_bytes.experts / self.expert_degree

    @property
    def local_gradients(self) -> float:
        """The number of one rank's local parameters that get a gradient."""
        return self.trainable.dense + self.trainable.experts / self.expert_degree

    @property
    def updated_parameters(self) -> float:
        """The number of trainable parameters in one rank's shard."""
        return self.trainable.total / self.replica_size

    @property
    def backpropagates(self) -> bool:
        """Whether the backward pass goes on beyond the head, because something before the head is trained."""
        if self.model.tie_word_embeddings:
            return self.trainable.total > 0
        return self.trainable.total > self.trainable.head

    @property
    def layer_passes(self) -> int:
        """A micro-batch's passes through a layer, without recomputation: 2, or 1 if the layers have no backward."""
        return 2 if self.backpropagates else 1

    @property
    def expert_parallel(self) -> bool:
        """Whether the experts are divided among ranks, so that tokens are dispatched to other ranks."""
        return self.expert_degree > 1

    @property
    def expert_holders(self) -> int:
        """The number of ranks of one replica that hold the same experts."""
        return self.replica_size // self.expert_degree

    @property
    def direct_gradients(self) -> float:
        """The local expert matrices' values whose gradients bypass DeepSpeed (see `engine.zero.expert_gradients`)."""
        has_buffers = self.zero_stage == 3 or (self.zero_stage == 1 and self.bf16)
        if not has_buffers or self.offload_optimizer or self.is_first_estimate:
            return 0
        return self.expert_matrices.experts / self.expert_degree

    @property
    def has_main_grads(self) -> bool:
        """Whether the experts' matmuls add those gradients to the optimizer's in place."""
        return self.direct_gradients > 0 and (self.zero_stage == 1 or self.expert_holders == 1)

    @property
    def reduces_directly(self) -> bool:
        """Whether each of those gradients is reduced by itself, straight into its shards."""
        return self.direct_gradients > 0 and not self.has_main_grads

    @property
    def sends_bf16_gradients(self) -> bool:
        """Whether that reduction is an all-to-all of bf16 values."""
        nodes = min(self.expert_holders, math.ceil(self.replica_size / self.ranks_per_node))
        return self.reduces_directly and self.bf16 and is_all_to_all_faster(self.expert_holders, nodes)

    @property
    def experts_per_rank(self) -> int:
        """The number of a layer's experts that one rank holds."""
        return self.model.num_local_experts // self.expert_degree

    @property
    def overlaps_dispatch(self) -> bool:
        """Whether tokens travel to and from their experts while the matmuls of other tokens run."""
        return self.overlap and self.expert_parallel

    @property
    def experts_per_chunk(self) -> int:
        """The number of a rank's experts that work on a tile together."""
        return choose_experts_per_chunk(self.experts_per_rank, self.overlaps_dispatch or self.has_packed_experts)

    @property
    def chunks_per_tile(self) -> int:
        """The number of chunks of experts that a tile goes through, one after the other."""
        return math.ceil(self.experts_per_rank / self.experts_per_chunk)

    @cached_property
    def buckets(self) -> ZeroBuckets:
        """The bucket sizes that the engine gives to DeepSpeed."""
        return ZeroBuckets.of(self.sizes, self.elements, self.trainable, self.expert_degree, bool(self.spec.adapters))

    @cached_property
    def expert_load(self) -> float:
        """The imbalance: the tokens that the busiest rank's experts receive, for each token that the rank sends."""
        if self.configured_imbalance is not None:
            return min(self.configured_imbalance, self.expert_degree)
        if self.uneven_router:
            return uneven_imbalance(self.model, self.expert_degree)
        return min(BALANCED_IMBALANCE, self.expert_degree)


def _size_if_trained_expert_matrix(declared: Declaration) -> int:
    return declared.size if declared.split_by_expert and declared.is_hidden_matrix and not declared.frozen else 0


@dataclass(frozen=True)
class StagePlan:
    """A stage of training, with the way in which its global batch is split into micro-batches."""

    stage: Stage
    split: BatchSplit

    @staticmethod
    def for_stage(stage: Stage, ranks: int, micro_batch_size: int) -> "StagePlan":
        """Split a stage's batch among `ranks`, into micro-batches of at most `micro_batch_size` sequences."""
        groups = ranks // stage.sequence_parallel
        sequences_per_group = math.ceil(stage.global_batch_size / groups)
        split = BatchSplit(
            num_sequences=stage.global_batch_size,
            groups=groups,
            micro_batch_size=min(micro_batch_size, sequences_per_group),
        )
        return StagePlan(stage, split)

    @property
    def micro_batch_tokens(self) -> int:
        """The tokens that one rank has in a micro-batch."""
        return self.split.micro_batch_size * self.stage.seq_len // self.stage.sequence_parallel

    @property
    def step_tokens(self) -> int:
        """The tokens that one rank has in an optimizer step, with those of the empty sequences that pad the batch."""
        return self.split.sequences_per_group * self.stage.seq_len // self.stage.sequence_parallel

    def tile_tokens(self, job: JobSpec) -> int:
        """Return the number of tokens that go through the experts at once."""
        limit = job.moe_tile_tokens if self.stage.recomputed_layers else None
        return choose_tile_tokens(self.micro_batch_tokens, limit, job.experts_per_rank, job.overlaps_dispatch)

    def num_tiles(self, job: JobSpec) -> int:
        """Return the number of tiles in a micro-batch."""
        return math.ceil(self.micro_batch_tokens / self.tile_tokens(job))

    def recomputed_layers(self, job: JobSpec) -> int:
        """Return the number of layers whose forward pass runs again in the backward pass. They are the first ones."""
        if not job.backpropagates:
            return 0
        return min(self.stage.recomputed_layers, job.sizes.layers)

    def layers_in_pieces(self, job: JobSpec) -> int:
        """Return the number of layers that run in pieces. They are the first ones."""
        return self.recomputed_layers(job) if job.head_groups else 0

    def head_groups(self, job: JobSpec) -> int:
        """Return the number of groups of heads in a layer that runs in pieces."""
        return choose_head_groups(job.head_groups or 1, job.model, self.stage.sequence_parallel)

    def quantizes_experts(self, job: JobSpec) -> bool:
        """Return whether each pass of this stage rounds the experts' weights (fake quantization).

        Packed experts need no rounding.
        """
        return not job.has_packed_experts and job.spec.for_stage(self.stage).quantize is not None


def _has_uneven_router(config: StepConfig, spec: ModelSpec) -> bool:
    """Return whether the run begins from a trained router that may be as uneven as that of OpenAI's weights."""
    if not isinstance(config, TrainConfig) or config.init_from is None:
        return False
    is_kept_even = config.loss.balance_coef > 0 and Role.ROUTER not in spec.frozen_roles
    # A balance loss takes many steps to even out OpenAI's router, and the first step has to fit in memory too.
    return not is_kept_even or config.init_from.startswith(_OPENAI_HUB_PREFIX)


def uneven_imbalance(model: ModelConfig, degree: int) -> float:
    """Return the imbalance of an uneven router among `degree` ranks, interpolated between the published figures."""
    log_imbalance = np.interp(
        x=np.log(degree),
        xp=np.log(_MEASURED_DEGREES),
        fp=np.log(_MEASURED_IMBALANCES),
    )
    # A token chooses an expert at most once.
    highest_possible = model.num_local_experts / model.num_experts_per_tok
    return round(min(float(np.exp(log_imbalance)), highest_possible), 2)


@dataclass(frozen=True)
class MuonCost:
    """What Muon's orthogonalization costs one rank in an optimizer step. All is 0 under AdamW."""

    flops: float = 0  # of the busiest rank
    updated_parameters: float = 0
    sent_bytes: float = 0
    buffer_bytes: float = 0


def estimate_muon_cost(job: JobSpec) -> MuonCost:
    """Estimate the FLOPs, the traffic and the buffers of Muon's step on one rank.

    Muon needs each matrix whole. One that ZeRO has sharded is sent to a single owner, which sends the update back.
    The ranks do this in *rounds*, one for each of ZeRO's flat tensors. A *block* is the smallest part of a parameter
    that holds only whole matrices (see `optim.muon`). Every replica does all of the work.
    """
    ranks = job.replica_size
    sizes = job.muon_sizes
    total_values = sizes.dense + sizes.experts
    if not total_values:
        return MuonCost()
    values_per_rank = total_values / ranks

    if job.zero_stage == 3:
        # ZeRO-3 shards every parameter. But if a rank's experts divide evenly among their holders, no expert is cut.
        sharded_values = sizes.dense if ranks > 1 else 0
        if job.experts_per_rank % job.expert_holders:
            sharded_values += sizes.experts
        values_per_round = min(values_per_rank, job.buckets.size + sizes.largest_block)
    else:
        # ZeRO-1 and ZeRO-2 cut one matrix at each border between two ranks.
        sharded_values = min(total_values, (ranks - 1) * sizes.largest_block)
        values_per_round = values_per_rank

    flops = sizes.flops / ranks
    if ranks > 1:
        # In each round, the ranks wait for one that may have a matrix more than the mean.
        rounds = math.ceil(values_per_rank / values_per_round)
        flops += rounds * sizes.costliest_block_flops / 2

    # The values that an owner receives in a round, and those of the batch of matrices that it works on.
    received_values = 0.0
    if sharded_values:
        mean_received = sharded_values / ranks * values_per_round / values_per_rank
        received_values = max(mean_received, sizes.largest_block)
    batch_values = BATCH_COPIES * min(max(BATCH_ELEMENTS, sizes.largest_block), values_per_round)

    # A rank's share of the sharded values goes to the owners and comes back, except for what it owns itself.
    exchanged_bytes = 2 * job.dtype_bytes * sharded_values / ranks
    return MuonCost(
        flops=flops,
        updated_parameters=values_per_rank,
        sent_bytes=exchanged_bytes * (1 - 1 / ranks),
        buffer_bytes=job.dtype_bytes * (received_values + max(batch_values, 2 * received_values)),
    )
