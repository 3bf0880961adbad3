"""From a step's sequences to this rank's flat micro-batches, made ahead of the step that needs them.

The ranks form *groups* of `sequence_degree` neighbours. Each group takes some of the step's sequences, lays a few of
them end to end as a micro-batch, and gives each of its ranks one shard of those tokens.
"""

import itertools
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

# Padding is cut into documents of this length, so that attention over it is cheap.
_PADDING_DOCUMENT_LENGTH = 128
# How long an abandoned prefetch is waited for.
_PREFETCH_EXIT_SECONDS = 10


@dataclass(frozen=True)
class MicroBatch:
    """Some sequences, laid end to end, of which this rank holds one shard. Its tensors are on the host."""

    # Each sequence's index in its batch. None is an empty sequence, which fills a gap.
    numbers: list[int | None]
    # The length of every document in the sequences, padding included.
    lengths: tuple[int, ...]
    # The same without padding.
    text_lengths: tuple[int, ...]
    # This rank's tokens.
    shard: slice
    # [4, shard tokens]: each token's id, its label, its position in its document, and its sequence (-1 in padding).
    columns: Tensor
    # [tokens], of all the shards: false in padding.
    is_text: Tensor
    # The entry of the data mixture that each sequence comes from.
    entries: tuple[str | None, ...]


@dataclass(frozen=True)
class CostModel:
    """What it takes to spread sequences over the groups by their FLOPs. It must be the same on every rank."""

    # Gives the lengths of a sequence's documents. It is asked about every sequence, so it must read no tokens.
    lengths: Callable[[int], tuple[int, ...]]
    counts: ModelCounts
    parallel: ParallelConfig

    def costs(self, split: BatchSplit, seq_len: int) -> list[int]:
        """Return the FLOPs of each sequence, and then of each empty one. Padding goes through the model like text."""
        costs = []
        for number in range(split.num_slots):
            lengths = self.lengths(number) if number < split.num_sequences else ()
            costs.append(self.counts.flops(_add_padding(lengths, seq_len)))
        return costs

    def balance(self, split: BatchSplit, seq_len: int) -> list[list[list[int | None]]]:
        """Return each group's micro-batches, as the indices of their sequences."""
        # ZeRO-1 reduces gradients once in a step. Its other stages and expert parallelism communicate in every pass.
        lockstep = self.parallel.zero_stage > 1 or self.parallel.expert > 1
        return balance_by_cost(split, self.costs(split, seq_len), lockstep)


def make_micro_batches(
    read_sequence: Callable[[int], PackedSequence],
    count: int,
    seq_len: int,
    micro_batch_size: int,
    sequence_degree: int,
    mesh: Mesh,
    cost_model: CostModel | None = None,
) -> list[MicroBatch]:
    """Read this rank's part of a step's sequences, and make its micro-batches.

    Args:
        read_sequence: Gives a sequence by its index in the batch.
        count: The number of sequences in the whole batch.
        seq_len: The tokens in each, padding included.
        micro_batch_size: The most sequences in a micro-batch.
        sequence_degree: The number of ranks that share a micro-batch.
        mesh: This rank's place in the job.
        cost_model: If given, the groups get their sequences by cost. Otherwise they get them round-robin.
    """
    group, rank_in_group = divmod(mesh.rank, sequence_degree)
    split = BatchSplit(count, mesh.size // sequence_degree, micro_batch_size)
    if cost_model and split.groups > 1:
        assigned = cost_model.balance(split, seq_len)[group]
    else:
        assigned = split.round_robin(group)

    # They are read in the stream's order, as it keeps only the latest blocks of documents laid out.
    wanted = sorted(number for number in itertools.chain(*assigned) if number is not None)
    unused = {number: read_sequence(number) for number in wanted}

    batches = []
    for numbers in assigned:
        sequences = []
        for number in numbers:
            # Popping frees each sequence as soon as it has been copied into its micro-batch.
            sequences.append(PackedSequence.empty(seq_len) if number is None else unused.pop(number))
        tokens = len(sequences) * seq_len
        shard_start = rank_in_group * tokens // sequence_degree
        shard_stop = (rank_in_group + 1) * tokens // sequence_degree
        shard = slice(shard_start, shard_stop)
        batches.append(
            _flatten(
                numbers=numbers,
                sequences=sequences,
                seq_len=seq_len,
                shard=shard,
                device=mesh.device,
            )
        )
    return batches


def _flatten(
    numbers: list[int | None],
    sequences: list[PackedSequence],
    seq_len: int,
    shard: slice,
    device: torch.device,
) -> MicroBatch:
    """Lay the sequences end to end, and keep one shard of their tokens.

    Args:
        numbers: Each sequence's index in its batch, or None for an empty one.
        sequences: The sequences themselves.
        seq_len: The tokens in each, padding included.
        shard: This rank's part of all their tokens.
        device: Where the tensors are bound for, which decides whether they are pinned.
    """
    lengths: list[int] = []
    text_lengths: list[int] = []
    for sequence in sequences:
        lengths.extend(_add_padding(sequence.lengths, seq_len))
        text_lengths.extend(sequence.lengths)

    document_lengths = np.array(lengths)
    document_starts = np.repeat(document_lengths.cumsum() - document_lengths, document_lengths)
    positions = np.arange(len(sequences) * seq_len) - document_starts
    # A sequence's padding comes after all its text. is_text: [sequences, seq_len].
    text_tokens = np.array([sum(sequence.lengths) for sequence in sequences])
    is_text = np.arange(seq_len) < text_tokens[:, None]
    index_of_sequence = np.arange(len(sequences))[:, None]
    sequence_indices = np.where(is_text, index_of_sequence, -1).ravel()
    token_ids = np.concatenate([sequence.tokens for sequence in sequences])
    labels = np.concatenate([sequence.labels for sequence in sequences])

    # As one tensor, they go to the device in one copy.
    columns = np.stack([column[shard] for column in (token_ids, labels, positions, sequence_indices)])
    return MicroBatch(
        numbers=numbers,
        lengths=tuple(document_lengths.tolist()),
        text_lengths=tuple(text_lengths),
        shard=shard,
        columns=_pin(torch.from_numpy(columns), device),
        is_text=_pin(torch.from_numpy(is_text.ravel()), device),
        entries=tuple(sequence.entry for sequence in sequences),
    )


def _pin(tensor: Tensor, device: torch.device) -> Tensor:
    """Return the tensor in pinned memory if it is bound for a GPU."""
    if device.type != "cuda":
        return tensor
    # This runs on the prefetching thread, and a new thread starts on GPU 0.
    with torch.cuda.device(device):
        return tensor.pin_memory()


def _add_padding(lengths: tuple[int, ...], seq_len: int) -> tuple[int, ...]:
    """Append the short documents of padding that fill a sequence."""
    whole_documents, rest = divmod(seq_len - sum(lengths), _PADDING_DOCUMENT_LENGTH)
    padded = lengths + (_PADDING_DOCUMENT_LENGTH,) * whole_documents
    return (*padded, rest) if rest else padded


def prefetch(make: Callable[[int], R], numbers: Iterable[int], seconds: float) -> Iterator[R]:
    """Yield `make` of each number, with the next one being made on a thread while the last is in use.

    Args:
        make: Makes one item, such as a step's micro-batches.
        numbers: What to call it with, in order.
        seconds: The longest wait for one item, after which `TimeoutError` is raised.
    """
    futures = (run_in_background(partial(make, number), "prefetch") for number in numbers)
    pending = next(futures, None)
    while pending:
        if not finishes_within(pending, seconds):
            raise TimeoutError
        result = pending.result()
        pending = next(futures, None)
        try:
            yield result
        except GeneratorExit:
            # A thread that is in torch when Python ends would abort the process.
            if pending:
                finishes_within(pending, _PREFETCH_EXIT_SECONDS)
            raise
