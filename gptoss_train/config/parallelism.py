"""How the work is spread over the ranks: the settings, which layouts can run, and how a batch is split under one.

A layout is a choice of ZeRO stage, replicas, expert-parallel degree, sequence-parallel degree and micro-batch size.
Apart from `precision`, nothing here changes the maths. Sequence parallelism here is what torchtitan calls context
parallelism: the ranks that share one sequence form a *sequence group*, and the groups are data parallel to each other.

Within an MoE layer, a *tile* is the part of a micro-batch's tokens that goes through the experts at once. A *chunk* is
the part of a tile that is routed to some of each rank's experts, and that is sent and computed by itself.
"""

import math
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Annotated

from annotated_types import Gt, Le

from gptoss_train.config.model import MXFP4_BLOCK, ModelConfig
from gptoss_train.config.stages import Stage
from gptoss_train.config.tree import Section
from gptoss_train.config.validation import (
    MAX_MINUTES,
    NonNegativeInt,
    OneOf,
    PositiveFloat,
    PositiveInt,
    RankCount,
    check_fields,
    divisors,
)
from gptoss_train.errors import UserError
from gptoss_train.formatting import format_choices

ATTENTION_BACKENDS = ("flash4", "flash2", "torch", "reference")

DeviceName = Annotated[str, OneOf("auto", "cpu", "cuda")]
Precision = Annotated[str, OneOf("auto", "bf16", "fp32")]

# The layout keys whose values may not even run on other hardware.
_HARDWARE_KEYS = re.compile(
    r"parallel\.(replicas|expert|sequence|overlap)|(attention|experts)\.backend|compile|data\.workers"
    r"|stages\.[^.]+\.(sequence_parallel|micro_batch_tokens)"
)
# The layout keys that save memory, and that run on any hardware.
_MEMORY_KEYS = re.compile(r"parallel\.zero_stage|memory\..+|stages\.[^.]+\.recompute(_layers)?")

# To overlap with compute, a layer's all-to-all is cut into chunks, of which only the first and the last are waited for.
_MIN_CHUNKS_PER_LAYER = 4
_MAX_CHUNKS_PER_TILE = 8


@dataclass(kw_only=True)
class ParallelConfig(Section):
    """How the ranks divide the work, and how long they wait for each other. None of it changes the maths."""

    zero_stage: Annotated[int, OneOf(1, 2, 3)] = 1
    """What ZeRO shards among the ranks. Stage 1 shards the optimizer's state, 2 also the gradients, and 3 also the
    weights."""
    replicas: RankCount = 1
    """The number of groups of consecutive ranks that each hold the whole model, as in HSDP. ZeRO shards within a group,
    and the groups sum their gradients once in a step. It must divide the ranks, and `expert` must divide a group."""
    expert: RankCount = 1
    """The expert-parallel degree, which is the number of ranks that share a layer's experts. It must divide both the
    experts and the ranks."""
    sequence: RankCount = 1
    """The sequence-parallel (context-parallel) degree, which is the number of ranks that share one sequence. It must
    divide the ranks, the query heads and `seq_len`."""
    timeout_minutes: Annotated[float, Gt(0), Le(MAX_MINUTES)] = 30.0
    """How long the job waits for a rank that is stuck, or for a disk. Preparing data does not count."""
    overlap: bool = False
    """Whether to overlap expert parallelism's all-to-all with the experts' computation."""
    frozen_minutes: PositiveFloat = 5.0
    """How long training waits for a rank whose process has stopped sending heartbeats."""

    @property
    def disk_timeout_seconds(self) -> float:
        """How long a rank waits for its disk. It is below the collectives' timeout, so the error names the disk."""
        return 0.8 * 60 * self.timeout_minutes


@dataclass(kw_only=True)
class MemoryConfig(Section):
    """Ways to trade time for GPU memory. None of them changes the maths."""

    recompute: bool | None = None
    """Whether to use activation checkpointing, which recomputes a layer's activations in the backward pass. If unset,
    it is used if `offload_activations` or `attention_head_groups` is set."""
    offload_optimizer: bool = False
    """Whether to keep the master weights and the optimizer's state in host memory."""
    moe_tile_tokens: PositiveInt = 16_384
    """With activation checkpointing, the most tokens that go through the experts at a time. With
    `attention_head_groups`, it also bounds the norms, the projections and the router."""
    loss_chunk_tokens: PositiveInt | None = None
    """The number of tokens whose logits exist at once. If unset, it is chosen for the device and the vocabulary."""
    recompute_layers: NonNegativeInt | None = None
    """With activation checkpointing, the number of layers that it applies to, counted from the first. If unset, it
    applies to all. `gptoss plan` gives the fewest that fit."""
    offload_activations: bool = False
    """Whether what activation checkpointing keeps of each layer waits in pinned host memory for the backward pass. It
    changes no number, and nothing on a CPU."""
    attention_head_groups: PositiveInt | None = None
    """If set, a checkpointed or evaluated layer runs in pieces: attention in this many groups of heads, and the rest in
    tiles of `moe_tile_tokens`. It must divide the KV heads. Sequence parallelism takes fewer groups if its ranks could
    not share a group's heads."""

    @property
    def recomputes(self) -> bool:
        """Whether the stages that do not say otherwise use activation checkpointing."""
        if self.recompute is not None:
            return self.recompute
        return self.offload_activations or self.attention_head_groups is not None


@dataclass(kw_only=True)
class AttentionConfig(Section):
    """The attention kernel."""

    backend: Annotated[str, OneOf("auto", *ATTENTION_BACKENDS)] = "auto"
    """The attention kernel. `auto` takes the first of the others that can run, and a named one never falls back.
    `reference` takes memory that is quadratic in the length, and is the only one for fp32 on a GPU."""


@dataclass(kw_only=True)
class ExpertsConfig(Section):
    """The kernel of the routed experts."""

    backend: Annotated[str, OneOf("auto", "grouped", "looped")] = "auto"
    """`grouped` is one grouped matmul for all experts, and `looped` an ordinary matmul for each. `auto` is `looped` on
    a CPU or under expert parallelism, and otherwise `grouped`. A named one runs on any device."""


@dataclass(kw_only=True)
class MachineConfig(Section):
    """The settings that any pass of a model over several ranks needs, whether it trains or evaluates."""

    parallel: ParallelConfig = field(default_factory=ParallelConfig)
    memory: MemoryConfig = field(default_factory=MemoryConfig)
    attention: AttentionConfig = field(default_factory=AttentionConfig)
    experts: ExpertsConfig = field(default_factory=ExpertsConfig)
    device: DeviceName = "auto"
    """The kind of device. `auto` takes a GPU if there is one, and fails if torch cannot use that GPU."""
    precision: Precision = "auto"
    """The type to compute in. `auto` is bf16 on a GPU and fp32 on a CPU. Training in bf16 keeps fp32 master weights and
    sums gradients in fp32."""
    compile: bool | None = None
    """Whether to fuse small operations with `torch.compile`. If unset, they are fused on a GPU only."""

    def check(self) -> None:
        """Refuse values that are out of range, in these sections and among a subclass's top-level fields."""
        check_fields(self.parallel, "parallel")
        check_fields(self.memory, "memory")
        check_fields(self.attention, "attention")
        check_fields(self.experts, "experts")
        check_fields(self)


def uses_bf16(precision: str, on_gpu: bool) -> bool:
    """Return whether a value of the `precision` setting means bf16. `auto` means bf16 on a GPU and fp32 on a CPU."""
    return precision == "bf16" or (precision == "auto" and on_gpu)


def is_layout_key(key: str) -> bool:
    """Return whether a dotted key is a layout setting, which says how the work is spread over the hardware."""
    return is_hardware_key(key) or _MEMORY_KEYS.fullmatch(key) is not None


def is_hardware_key(key: str) -> bool:
    """Return whether a dotted key is a part of the layout that suits only the hardware it was chosen for."""
    return _HARDWARE_KEYS.fullmatch(key) is not None


def valid_expert_degrees(model: ModelConfig, ranks: int) -> list[int]:
    """Return the expert-parallel degrees that divide both the experts and the ranks."""
    return divisors(math.gcd(model.num_local_experts, ranks))


def choose_teacher_expert_degree(teacher: ModelConfig, student_degree: int) -> int:
    """Return a teacher's expert-parallel degree: the student's, or 1 if that does not divide the teacher's experts."""
    return 1 if teacher.num_local_experts % student_degree else student_degree


def valid_replica_counts(expert: int, ranks: int) -> list[int]:
    """Return the numbers of replicas that give each one whole expert-parallel groups. `expert` divides the ranks."""
    return divisors(ranks // expert)


def valid_sequence_degrees(model: ModelConfig, seq_len: int, ranks: int) -> list[int]:
    """Return the sequence-parallel degrees that can run.

    A degree divides the ranks, the sequence and the query heads, and either divides the KV heads or replicates them.
    """
    kv_heads = model.num_key_value_heads
    candidates = divisors(math.gcd(ranks, seq_len, model.num_attention_heads))
    return [degree for degree in candidates if kv_heads % degree == 0 or degree % kv_heads == 0]


def choose_head_groups(groups: int, model: ModelConfig, sequence_degree: int) -> int:
    """Return the most groups of heads, of the divisors of `groups`, whose heads a sequence group's ranks can share."""

    def can_be_shared(count: int) -> bool:
        heads = model.num_attention_heads // count
        kv_heads = model.num_key_value_heads // count
        return heads % sequence_degree == 0 and (kv_heads % sequence_degree == 0 or sequence_degree % kv_heads == 0)

    return max(filter(can_be_shared, divisors(groups)), default=1)


def check_head_groups(groups: int | None, model: ModelConfig) -> None:
    """Refuse a value of `memory.attention_head_groups` that would split a KV head."""
    kv_heads = model.num_key_value_heads
    if groups is not None and kv_heads % groups:
        raise UserError(
            f"memory.attention_head_groups={groups} does not divide the {kv_heads} KV heads. "
            f"Use {format_choices(divisors(kv_heads))}."
        )


def check_offloading(memory: MemoryConfig, stages: list[Stage]) -> None:
    """Refuse `memory.offload_activations` in a run that has nothing to offload."""
    if not memory.offload_activations or any(stage.recomputed_layers for stage in stages):
        return
    last = stages[-1]
    key = "recompute_layers" if last.recompute else "recompute"
    value = "1 or more" if last.recompute else "true"
    raise UserError(
        "memory.offload_activations=true offloads what activation checkpointing keeps, and no stage checkpoints a "
        f"layer. Set stages.{last.name}.{key} to {value}, or memory.offload_activations=false."
    )


def check_expert_degree(degree: int, model: ModelConfig, ranks: int) -> None:
    """Refuse a value of `parallel.expert` that cannot run on this many ranks."""
    valid = valid_expert_degrees(model, ranks)
    if degree not in valid:
        raise UserError(
            f"parallel.expert={degree} does not divide both the {model.num_local_experts} experts "
            f"and the {ranks} rank(s). Use {format_choices(valid)}."
        )


def check_replicas(replicas: int, expert: int, ranks: int) -> None:
    """Refuse a value of `parallel.replicas` that cannot run on this many ranks, under a valid expert degree."""
    valid = valid_replica_counts(expert, ranks)
    if replicas in valid:
        return
    if ranks % replicas:
        raise UserError(
            f"parallel.replicas={replicas} does not divide the {ranks} rank(s). Use {format_choices(valid)}."
        )
    raise UserError(
        f"parallel.replicas={replicas} leaves each replica {ranks // replicas} of the {ranks} ranks, which "
        f"parallel.expert={expert} does not divide. Use {format_choices(valid)}, or lower parallel.expert."
    )


def check_sequence_degree(key: str, degree: int, model: ModelConfig, seq_len: int, ranks: int) -> None:
    """Refuse a sequence-parallel degree that cannot run on this many ranks. `key` is the setting that gave it."""
    valid = valid_sequence_degrees(model, seq_len, ranks)
    if degree not in valid:
        raise UserError(
            f"{key}={degree} must divide the {ranks} rank(s), the {model.num_attention_heads} query heads and "
            f"the {seq_len} tokens of a sequence, and divide the {model.num_key_value_heads} KV heads or be a multiple "
            f"of them. Use {format_choices(valid)}."
        )


def check_layout(model: ModelConfig, stages: list[Stage], parallel: ParallelConfig, ranks: int) -> None:
    """Refuse a layout under which any stage cannot run."""
    check_expert_degree(parallel.expert, model, ranks)
    check_replicas(parallel.replicas, parallel.expert, ranks)
    for stage in stages:
        degree = stage.sequence_parallel
        degree_key = "parallel.sequence" if degree == parallel.sequence else f"stages.{stage.name}.sequence_parallel"
        check_sequence_degree(degree_key, degree, model, stage.seq_len, ranks)
        if stage.quantize:
            _check_quantizable(model, stage)
        _check_micro_batch_tokens(stage)


def _check_quantizable(model: ModelConfig, stage: Stage) -> None:
    """Refuse to quantize experts whose matrices do not divide into MXFP4's blocks."""
    for name in ("hidden_size", "intermediate_size"):
        size = getattr(model, name)
        if size % MXFP4_BLOCK:
            raise UserError(
                f"stages.{stage.name}.quantize needs model.{name} to be a multiple of {MXFP4_BLOCK}, and it is {size}."
            )


def _check_micro_batch_tokens(stage: Stage) -> None:
    """Refuse `micro_batch_tokens` unless it is one rank's share of N sequences, where N divides the batch size."""
    valid = [size * stage.seq_len // stage.sequence_parallel for size in divisors(stage.global_batch_size)]
    if stage.micro_batch_tokens is not None and stage.micro_batch_tokens not in valid:
        raise UserError(
            f"stages.{stage.name}.micro_batch_tokens={stage.micro_batch_tokens} does not divide the batch of "
            f"{stage.global_batch_size} sequence(s), of which a rank holds {valid[0]} tokens each. "
            f"Use {format_choices(valid)}."
        )


@dataclass(frozen=True)
class BatchSplit:
    """How a batch's sequences are divided among the sequence groups, and into micro-batches.

    Every group runs the same number of equally large micro-batches, as ZeRO-3 and the experts' all-to-all require.
    Where the sequences do not divide evenly, empty ones fill the gaps, so any number of ranks can run any batch. A
    *slot* is the place of one sequence, real or empty.
    """

    num_sequences: int
    groups: int
    """The number of sequence groups, which is the data-parallel degree."""
    micro_batch_size: int
    """The most sequences in one micro-batch."""

    @property
    def sequences_per_group(self) -> int:
        """The number of sequences that each group runs, counting empty ones."""
        return math.ceil(self.num_sequences / self.groups)

    @property
    def num_slots(self) -> int:
        """The number of sequences that all groups run, counting empty ones."""
        return self.sequences_per_group * self.groups

    @property
    def micro_batches(self) -> int:
        """The number of micro-batches that each group runs."""
        return math.ceil(self.sequences_per_group / self.micro_batch_size)

    @property
    def idle_share(self) -> float:
        """The share of the slots that hold an empty sequence."""
        return 1 - self.num_sequences / self.num_slots

    def round_robin(self, group: int) -> list[list[int | None]]:
        """Return one group's micro-batches, as indices of sequences, if the groups take sequences in turn."""
        return self.to_micro_batches(range(group, self.num_slots, self.groups))

    def to_micro_batches(self, slots: Iterable[int]) -> list[list[int | None]]:
        """Cut one group's slots into micro-batches. A slot beyond the last sequence is empty, and becomes None."""
        indices = [slot if slot < self.num_sequences else None for slot in slots]
        size = self.micro_batch_size
        return [indices[start : start + size] for start in range(0, len(indices), size)]


def choose_experts_per_chunk(local_experts: int, is_chunked: bool) -> int:
    """Return how many of a rank's experts run at once.

    A tile is cut into chunks if its all-to-all is to overlap with compute, or if its experts have to be decoded.
    """
    if not is_chunked:
        return local_experts
    return math.ceil(local_experts / _MAX_CHUNKS_PER_TILE)


def choose_tile_tokens(tokens: int, limit: int | None, local_experts: int, overlap: bool) -> int:
    """Return how many of a micro-batch's `tokens` go through the experts at once.

    Args:
        tokens: The tokens of the micro-batch on this rank.
        limit: The most tokens that memory allows in a tile, or None for any number.
        local_experts: The number of experts on this rank.
        overlap: Whether the all-to-all is to overlap with compute, for which it needs several chunks. More tiles
            are made only if the rank has too few experts for that, since each tile adds to the experts' gradients.
    """
    tiles = math.ceil(tokens / (limit or tokens))
    if overlap:
        tiles = max(tiles, math.ceil(_MIN_CHUNKS_PER_LAYER / local_experts))
    return math.ceil(tokens / tiles)
