"""Which layouts can run, and how a step's rows are shared out under one."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

from gptoss_train.config.model import MXFP4_BLOCK, ModelConfig
from gptoss_train.config.require import divisors, either
from gptoss_train.config.stages import Stage
from gptoss_train.errors import UserError

# To overlap, a layer's exchange is cut into pieces, of which the first and the last are waited for.
_FEWEST_PIECES, _MOST_PIECES_OF_A_TILE = 4, 8


def expert_degrees(model: ModelConfig, ranks: int) -> list[int]:
    return divisors(math.gcd(model.num_local_experts, ranks))


def sequence_degrees(model: ModelConfig, seq_len: int, ranks: int) -> list[int]:
    """A degree splits the ranks, the row and the query heads, and either splits the KV heads or replicates them."""
    kv_heads = model.num_key_value_heads
    candidates = divisors(math.gcd(ranks, seq_len, model.num_attention_heads))
    return [degree for degree in candidates if kv_heads % degree == 0 or degree % kv_heads == 0]


def check_expert_degree(degree: int, model: ModelConfig, ranks: int) -> None:
    if degree not in (allowed := expert_degrees(model, ranks)):
        raise UserError(
            f"parallel.expert={degree} does not divide both the {model.num_local_experts} experts "
            f"and the {ranks} rank(s). Use {either(allowed)}."
        )


def check_sequence_degree(key: str, degree: int, model: ModelConfig, seq_len: int, ranks: int) -> None:
    if degree not in (allowed := sequence_degrees(model, seq_len, ranks)):
        raise UserError(
            f"{key}={degree} must divide the {ranks} rank(s), the {model.num_attention_heads} query heads and "
            f"the {seq_len} tokens of a row, and divide the {model.num_key_value_heads} KV heads or be a multiple "
            f"of them. Use {either(allowed)}."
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
        allowed = [rows * stage.seq_len // degree for rows in divisors(stage.rows)]
        if stage.micro_batch_tokens not in (None, *allowed):
            raise UserError(
                f"{key}.micro_batch_tokens={stage.micro_batch_tokens} does not divide the batch of {stage.rows} "
                f"row(s), of which a rank holds {allowed[0]} tokens each. Use {either(allowed)}."
            )


@dataclass(frozen=True)
class Split:
    """How rows are dealt to the sequence groups, each of which works on its own rows.

    Every group runs the same number of equally large micro-batches, as ZeRO-3 and the expert exchange require.
    Where the rows do not divide evenly, empty rows fill the gaps, so any number of ranks can run any batch.
    """

    rows: int
    groups: int
    micro_rows: int  # the most rows in one micro-batch

    @property
    def rows_per_group(self) -> int:
        return math.ceil(self.rows / self.groups)

    @property
    def places(self) -> int:
        """The rows of all groups, with the empty ones."""
        return self.rows_per_group * self.groups

    @property
    def micro_batches(self) -> int:
        return math.ceil(self.rows_per_group / self.micro_rows)

    @property
    def idle_share(self) -> float:
        return 1 - self.rows / self.places

    def deal(self, group: int) -> list[list[int | None]]:
        """The row numbers in each of one group's micro-batches, when rows are dealt in turn. None is an empty row."""
        return self.cut(range(group, self.places, self.groups))

    def cut(self, numbers: Iterable[int]) -> list[list[int | None]]:
        """One group's rows as micro-batches. Numbers beyond the last row stand for empty rows, and become None."""
        mine = [number if number < self.rows else None for number in numbers]
        return [mine[start : start + self.micro_rows] for start in range(0, len(mine), self.micro_rows)]


def experts_at_a_time(held: int, overlap: bool) -> int:
    """How many of a rank's experts work on a tile together."""
    return math.ceil(held / _MOST_PIECES_OF_A_TILE) if overlap else held


def tile_tokens(tokens: int, limit: int | None, held: int, overlap: bool) -> int:
    """How many of a micro-batch's tokens go through the experts at once.

    Pieces are cut by expert where that gives enough, since each further tile costs a sum of the experts' gradients.
    """
    tiles = max(math.ceil(tokens / (limit or tokens)), math.ceil(_FEWEST_PIECES / held) if overlap else 1)
    return math.ceil(tokens / tiles)
