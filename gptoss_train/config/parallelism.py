"""How the work is laid on the hardware. Apart from precision, none of it changes the maths.

Which layouts can run, and how a step's rows are shared out under one.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field

from gptoss_train.config import limits
from gptoss_train.config.model import MXFP4_BLOCK, ModelConfig
from gptoss_train.config.stages import Stage
from gptoss_train.config.tree import Section
from gptoss_train.config.validation import check_choice, divisors, require_at_most, require_positive, require_range
from gptoss_train.errors import UserError
from gptoss_train.formatting import format_choices

ATTENTION_BACKENDS = ("flash4", "flash2", "torch", "reference")


def uses_bf16(precision: str, on_gpu: bool) -> bool:
    """Return whether a value of the `precision` setting means bf16. `auto` means bf16 on a GPU and fp32 on a CPU."""
    return precision == "bf16" or (precision == "auto" and on_gpu)


@dataclass(kw_only=True)
class ParallelConfig(Section):
    zero_stage: int = 1
    expert: int = 1
    sequence: int = 1
    timeout_minutes: float = 30.0  # how long a rank waits for one that is behind
    overlap: bool = False  # the experts' rows travel while others are computed
    frozen_minutes: float = 5.0  # in training, the wait for a rank whose process gives no sign of life

    @property
    def disk_timeout_seconds(self) -> float:
        """For a rank's wait on its disk. It ends before the others' wait for that rank, so that the cause is named."""
        return 0.8 * 60 * self.timeout_minutes


@dataclass(kw_only=True)
class MemoryConfig(Section):
    recompute: bool = False
    offload_optimizer: bool = False
    moe_tile_tokens: int = 16_384  # with recomputation, the experts take this many tokens at a time
    loss_chunk_tokens: int | None = None  # unset: sized for the device and the vocabulary
    recompute_layers: int | None = None  # with recomputation, how many layers it applies to; unset: all


@dataclass(kw_only=True)
class AttentionConfig(Section):
    backend: str = "auto"

    def check(self) -> None:
        check_choice("attention.backend", self.backend, ("auto", *ATTENTION_BACKENDS))


@dataclass(kw_only=True)
class ExpertsConfig(Section):
    backend: str = "auto"


@dataclass(kw_only=True)
class MachineConfig(Section):
    parallel: ParallelConfig = field(default_factory=ParallelConfig)
    memory: MemoryConfig = field(default_factory=MemoryConfig)
    attention: AttentionConfig = field(default_factory=AttentionConfig)
    experts: ExpertsConfig = field(default_factory=ExpertsConfig)
    device: str = "auto"
    precision: str = "auto"
    compile: bool | None = None  # fuse small operations with torch.compile; unset: on a GPU only

    def check(self) -> None:
        check_choice("parallel.zero_stage", self.parallel.zero_stage, (1, 2, 3))
        require_positive("parallel", self.parallel, "expert", "sequence", "timeout_minutes", "frozen_minutes")
        require_at_most("parallel", self.parallel, limits.RANKS, "expert", "sequence")
        require_at_most("parallel", self.parallel, limits.MINUTES, "timeout_minutes")
        require_positive("memory", self.memory, "moe_tile_tokens", "loss_chunk_tokens")
        require_range("memory", self.memory, 0, math.inf, "recompute_layers")
        self.attention.check()
        check_choice("experts.backend", self.experts.backend, ("auto", "grouped", "looped"))
        check_choice("device", self.device, ("auto", "cpu", "cuda"))
        check_choice("precision", self.precision, ("auto", "bf16", "fp32"))


# To overlap, a layer's exchange is cut into pieces, of which the first and the last are waited for.
_FEWEST_PIECES, _MOST_PIECES_OF_A_TILE = 4, 8


def valid_expert_degrees(model: ModelConfig, ranks: int) -> list[int]:
    return divisors(math.gcd(model.num_local_experts, ranks))


def valid_sequence_degrees(model: ModelConfig, seq_len: int, ranks: int) -> list[int]:
    """A degree splits the ranks, the row and the query heads, and either splits the KV heads or replicates them."""
    kv_heads = model.num_key_value_heads
    candidates = divisors(math.gcd(ranks, seq_len, model.num_attention_heads))
    return [degree for degree in candidates if kv_heads % degree == 0 or degree % kv_heads == 0]


def check_expert_degree(degree: int, model: ModelConfig, ranks: int) -> None:
    if degree not in (allowed := valid_expert_degrees(model, ranks)):
        raise UserError(
            f"parallel.expert={degree} does not divide both the {model.num_local_experts} experts "
            f"and the {ranks} rank(s). Use {format_choices(allowed)}."
        )


def check_sequence_degree(key: str, degree: int, model: ModelConfig, seq_len: int, ranks: int) -> None:
    if degree not in (allowed := valid_sequence_degrees(model, seq_len, ranks)):
        raise UserError(
            f"{key}={degree} must divide the {ranks} rank(s), the {model.num_attention_heads} query heads and "
            f"the {seq_len} tokens of a row, and divide the {model.num_key_value_heads} KV heads or be a multiple "
            f"of them. Use {format_choices(allowed)}."
        )


def check_layout(model: ModelConfig, stages: list[Stage], expert: int, sequence: int, ranks: int) -> None:
    """`expert` and `sequence` are the values of `parallel.expert` and `parallel.sequence`."""
    check_expert_degree(expert, model, ranks)
    for stage in stages:
        key, degree = f"stages.{stage.name}", stage.sequence_parallel
        degree_key = "parallel.sequence" if degree == sequence else f"{key}.sequence_parallel"
        check_sequence_degree(degree_key, degree, model, stage.seq_len, ranks)
        for name in ("hidden_size", "intermediate_size") if stage.quantize else ():
            if (size := getattr(model, name)) % MXFP4_BLOCK:
                raise UserError(
                    f"{key}.quantize needs model.{name} to be a multiple of {MXFP4_BLOCK}, and it is {size}."
                )
        allowed = [rows * stage.seq_len // degree for rows in divisors(stage.global_batch_size)]
        if stage.micro_batch_tokens not in (None, *allowed):
            raise UserError(
                f"{key}.micro_batch_tokens={stage.micro_batch_tokens} does not divide the batch of {stage.global_batch_size} "
                f"row(s), of which a rank holds {allowed[0]} tokens each. Use {format_choices(allowed)}."
            )


@dataclass(frozen=True)
class BatchSplit:
    """How rows are dealt to the sequence groups, each of which works on its own rows.

    Every group runs the same number of equally large micro-batches, as ZeRO-3 and the expert exchange require.
    Where the rows do not divide evenly, empty rows fill the gaps, so any number of ranks can run any batch.
    """

    num_sequences: int
    groups: int
    micro_batch_size: int  # the most rows in one micro-batch

    @property
    def sequences_per_group(self) -> int:
        return math.ceil(self.num_sequences / self.groups)

    @property
    def num_slots(self) -> int:
        """The rows of all groups, with the empty ones."""
        return self.sequences_per_group * self.groups

    @property
    def micro_batches(self) -> int:
        return math.ceil(self.sequences_per_group / self.micro_batch_size)

    @property
    def idle_share(self) -> float:
        return 1 - self.num_sequences / self.num_slots

    def round_robin(self, group: int) -> list[list[int | None]]:
        """The row numbers in each of one group's micro-batches, when rows are dealt in turn. None is an empty row."""
        return self.to_micro_batches(range(group, self.num_slots, self.groups))

    def to_micro_batches(self, numbers: Iterable[int]) -> list[list[int | None]]:
        """One group's rows as micro-batches. Numbers beyond the last row stand for empty rows, and become None."""
        mine = [number if number < self.num_sequences else None for number in numbers]
        return [mine[start : start + self.micro_batch_size] for start in range(0, len(mine), self.micro_batch_size)]


def choose_experts_per_chunk(held: int, overlap: bool) -> int:
    """How many of a rank's experts work on a tile together."""
    return math.ceil(held / _MOST_PIECES_OF_A_TILE) if overlap else held


def choose_tile_tokens(tokens: int, limit: int | None, held: int, overlap: bool) -> int:
    """How many of a micro-batch's tokens go through the experts at once.

    Pieces are cut by expert where that gives enough, since each further tile costs a sum of the experts' gradients.
    """
    tiles = max(math.ceil(tokens / (limit or tokens)), math.ceil(_FEWEST_PIECES / held) if overlap else 1)
    return math.ceil(tokens / tiles)
