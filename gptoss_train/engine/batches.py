"""From rows to this rank's flat micro-batches, made ahead of the step that needs them."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from gptoss_train.background import finishes_within, run_in_background
from gptoss_train.config.parallelism import BatchSplit, ParallelConfig
from gptoss_train.data.sequence import PackedSequence
from gptoss_train.distributed.mesh import Mesh
from gptoss_train.engine.balancing import balance_by_cost
from gptoss_train.model.counts import ModelCounts

R = TypeVar("R")

_PADDING_LENGTH = 128  # padding is cut into short documents, so that attention over it is cheap
_SECONDS_TO_END = 10


@dataclass(frozen=True)
class MicroBatch:
    """Some rows, laid end to end. The ranks of a sequence group each hold one shard of them."""

    numbers: list[int | None]  # of the rows in their batch; None is an empty row
    lengths: tuple[int, ...]  # of every document in the rows, padding included
    text_lengths: tuple[int, ...]  # the same without padding
    shard: slice
    columns: Tensor  # [4, shard tokens], on the host: tokens, labels, positions, and the row (-1 in padding)
    is_text: Tensor  # [tokens] of all shards, on the host: false in padding
    entries: tuple[str | None, ...]  # of the mixture, for each row


@dataclass(frozen=True)
class CostModel:
    """What it takes to deal rows by cost. It must be the same on every rank."""

    lengths: Callable[[int], tuple[int, ...]]  # of the documents in a row; asked of every row, so it reads no tokens
    counts: ModelCounts
    parallel: ParallelConfig

    def costs(self, split: BatchSplit, seq_len: int) -> list[int]:
        """The FLOPs of each row, and then of each empty one. Padding goes through the model like text."""
        lengths = (self.lengths(number) if number < split.num_sequences else () for number in range(split.num_slots))
        return [self.counts.flops(_with_padding(each, seq_len)) for each in lengths]

    def deal(self, split: BatchSplit, seq_len: int) -> list[list[list[int | None]]]:
        """Each group's micro-batches."""
        # ZeRO-1 reduces gradients once in a step. Its other stages and the expert exchange talk in every pass.
        lockstep = self.parallel.zero_stage > 1 or self.parallel.expert > 1
        return balance_by_cost(split, self.costs(split, seq_len), lockstep)


def make_micro_batches(
    row: Callable[[int], PackedSequence],
    count: int,
    seq_len: int,
    micro_rows: int,
    sequence_degree: int,
    mesh: Mesh,
    workload: CostModel | None = None,
) -> list[MicroBatch]:
    """This rank's part of rows 0..count. They are dealt by cost if there is a `workload`, and otherwise in turn."""
    group, place = divmod(mesh.rank, sequence_degree)
    split = BatchSplit(count, mesh.size // sequence_degree, micro_rows)
    dealt = workload.deal(split, seq_len)[group] if workload and split.groups > 1 else split.round_robin(group)
    # Read in the stream's order, as it keeps only the latest blocks of documents laid out.
    own = {number: row(number) for number in sorted(n for numbers in dealt for n in numbers if n is not None)}
    batches = []
    for numbers in dealt:
        rows = [PackedSequence.empty(seq_len) if number is None else own.pop(number) for number in numbers]
        lengths = np.array([length for each in rows for length in _with_padding(each.lengths, seq_len)])
        total = len(rows) * seq_len
        is_text = np.arange(seq_len) < np.array([[sum(each.lengths)] for each in rows])
        shard = slice(place * total // sequence_degree, (place + 1) * total // sequence_degree)
        whole = (
            np.concatenate([each.tokens for each in rows]),
            np.concatenate([each.labels for each in rows]),
            np.arange(total) - np.repeat(lengths.cumsum() - lengths, lengths),
            np.where(is_text, np.arange(len(rows))[:, None], -1).ravel(),
        )
        columns = torch.from_numpy(np.stack([column[shard] for column in whole]))
        text = torch.from_numpy(is_text.ravel())
        if mesh.device.type == "cuda":
            with torch.cuda.device(mesh.device):  # a new thread starts on GPU 0
                columns, text = columns.pin_memory(), text.pin_memory()
        text_lengths = tuple(length for each in rows for length in each.lengths)
        entries = tuple(each.entry for each in rows)
        batches.append(MicroBatch(numbers, tuple(lengths.tolist()), text_lengths, shard, columns, text, entries))
    return batches


def _with_padding(lengths: tuple[int, ...], seq_len: int) -> tuple[int, ...]:
    whole, rest = divmod(seq_len - sum(lengths), _PADDING_LENGTH)
    return lengths + (_PADDING_LENGTH,) * whole + (rest,) * (rest > 0)


def prefetch(make: Callable[[int], R], numbers: Iterable[int], seconds: float) -> Iterator[R]:
    """`make` of each number, with the next one being made while the last is in use. `TimeoutError` after `seconds`."""
    begun = (run_in_background(partial(make, number), "prefetch") for number in numbers)
    ready = next(begun, None)
    while ready:
        if not finishes_within(ready, seconds):
            raise TimeoutError
        result, ready = ready.result(), next(begun, None)
        try:
            yield result
        except GeneratorExit:
            if ready:  # a thread that is in torch when Python ends would abort the process
                finishes_within(ready, _SECONDS_TO_END)
            raise
