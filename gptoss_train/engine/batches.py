"""From a step's sequences to this rank's flat micro-batches, made ahead of the step that needs them.

The ranks form *groups* of `sequence_degree` neighbours for sequence parallelism, which torchtitan calls context
parallelism. Without it, a group is one rank. Each group takes some of the step's sequences, lays a few of them end to
end as a micro-batch, and gives each of its ranks one shard of those tokens. Every group needs the same number of
sequences, so *empty* sequences, which are all padding, fill the gaps.

The sequences are spread over the groups by cost, so that no group waits long for another. Attention is quadratic, so a
sequence that is one long document costs several times one that packs short documents.

The ranks wait for each other at *sync points*: after every micro-batch, or only at the end of the step. A *bin* is the
sequences that one group works on between two sync points, and a *plan* has a bin for each sync point and group. The
aim is that the bins of each sync point cost the same.

Each rank works out the whole plan by itself, so the arithmetic is in integers and every tie is broken by order.
"""

import heapq
import itertools
from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator, Sequence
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
from gptoss_train.model.counts import ModelCounts

# The indices of some sequences in their batch.
Bin = list[int]
# The bins by sync point, and then by group.
BinPlan = list[list[Bin]]

# A swap is made only if it saves more than the costliest bin's cost divided by this.
_SMALLEST_GAIN_DIVISOR = 1000
# The limit on swaps bounds the time that balancing takes on the host.
_MAX_SWAPS = 64


def balance_by_cost(split: BatchSplit, costs: Sequence[int], lockstep: bool) -> list[list[list[int | None]]]:
    """Return each group's micro-batches, with even work. The step never takes longer than with round-robin.

    Args:
        split: The numbers of sequences and groups, and the micro-batch size.
        costs: The cost of each sequence, and then of each empty one.
        lockstep: Whether there is a sync point after every micro-batch, and not only at the end of the step.

    Returns:
        The indices of the sequences, by group and micro-batch. None is an empty sequence.
    """
    groups = split.groups
    per_group = split.sequences_per_group
    bin_size = split.micro_batch_size if lockstep else per_group
    # The size of the bins at each sync point. The last may be smaller.
    bin_sizes = [min(bin_size, per_group - start) for start in range(0, per_group, bin_size)]
    costliest_first = sorted(range(len(costs)), key=lambda sequence: -costs[sequence])

    # Two or three plans are tried, and the fastest wins. The first is round-robin. The second gives each sync point
    # sequences of like cost, which is the best possible with one sequence in a bin.
    round_robin = []
    like_costs = []
    start = 0
    for size in bin_sizes:
        stop = start + size * groups
        in_order = list(range(start, stop))
        round_robin.append([in_order[group::groups] for group in range(groups)])
        neighbours_in_cost = costliest_first[start:stop]
        like_costs.append(_fill_bins(neighbours_in_cost, [size] * groups, costs))
        start = stop
    plans = [round_robin, _assign_to_groups(like_costs, costs)]

    if 1 < bin_size < per_group:
        # The third fills all bins at once: with several sequences in a bin, a cheap one can make up for a costly one.
        bins = _fill_bins(costliest_first, bin_sizes * groups, costs)
        # Bins of one size and of like cost then share a sync point.
        bins.sort(key=lambda members: (-len(members), -_total_cost(members, costs)))
        by_sync_point = [bins[first : first + groups] for first in range(0, len(bins), groups)]
        plans.append(_assign_to_groups(by_sync_point, costs))

    # Round-robin comes first, so it wins a tie.
    best = min(plans, key=lambda plan: _estimate_durations(plan, costs))
    micro_batches = []
    for group_bins in zip(*best, strict=True):
        sequences = [sequence for members in group_bins for sequence in members]
        micro_batches.append(split.to_micro_batches(sequences))
    return micro_batches


def _fill_bins(costliest_first: list[int], sizes: list[int], costs: Sequence[int]) -> list[Bin]:
    """Put the sequences into bins of these sizes, with costs as even as can quickly be found.

    Each sequence goes to the cheapest bin that has room. Swaps then lighten the costliest bin, while any can.
    """
    bins: list[Bin] = [[] for _ in sizes]
    # A place that is still free will hold at least the cheapest sequence, so it counts as that.
    smallest_cost = costs[costliest_first[-1]]
    # This is a heap of the (load, index) of the bins that have room.
    open_bins = sorted((size * smallest_cost, index) for index, size in enumerate(sizes))
    for sequence in costliest_first:
        load, index = heapq.heappop(open_bins)
        bins[index].append(sequence)
        if len(bins[index]) < sizes[index]:
            heapq.heappush(open_bins, (load + costs[sequence] - smallest_cost, index))

    for _ in range(_MAX_SWAPS):
        if not _swap_once(bins, costs):
            break
    return bins


def _swap_once(bins: list[Bin], costs: Sequence[int]) -> bool:
    """Lighten the costliest bin by swapping one sequence with another bin. Returns whether a swap was made.

    The other bins are tried from the cheapest up.
    """
    loads = [_total_cost(members, costs) for members in bins]
    by_load = sorted((load, index) for index, load in enumerate(loads))
    heaviest_load, heaviest_index = by_load.pop()
    heavy = bins[heaviest_index]
    heavy_by_cost = sorted(heavy, key=costs.__getitem__)

    for load, index in by_load:
        light = bins[index]
        gain, from_heavy, from_light = _find_best_swap(heavy_by_cost, light, heaviest_load - load, costs)
        if gain * _SMALLEST_GAIN_DIVISOR > heaviest_load:
            heavy[heavy.index(from_heavy)] = from_light
            light[light.index(from_light)] = from_heavy
            return True
    return False


def _find_best_swap(
    heavy_by_cost: Bin,
    light: Bin,
    gap: int,
    costs: Sequence[int],
) -> tuple[int, int, int]:
    """Find the swap between two bins that lowers the larger of their costs most. The ideal one moves half of the gap.

    Args:
        heavy_by_cost: The costlier bin, with its cheapest sequence first.
        light: The cheaper bin.
        gap: The difference of the two bins' costs.
        costs: Each sequence's cost.

    Returns:
        By how much the larger cost falls, the heavy bin's sequence, and the light bin's.
    """
    swaps = []
    for from_light in light:
        ideal = bisect_left(heavy_by_cost, costs[from_light] + gap // 2, key=costs.__getitem__)
        for from_heavy in heavy_by_cost[max(ideal - 1, 0) : ideal + 1]:
            moved = costs[from_heavy] - costs[from_light]
            gain = min(moved, gap - moved)
            swaps.append((gain, from_heavy, from_light))
    return max(swaps)


def _assign_to_groups(bins_by_sync_point: list[list[Bin]], costs: Sequence[int]) -> BinPlan:
    """Give each sync point's costliest bin to the group with the least work so far, which evens the totals too."""
    # For each sync point, its (cost, bin) pairs with the costliest first.
    ranked = []
    for bins in bins_by_sync_point:
        pairs = [(_total_cost(members, costs), members) for members in bins]
        ranked.append(sorted(pairs, reverse=True))

    def spread(sync_point: int) -> int:
        """Return by how much a sync point's costliest bin exceeds its cheapest."""
        largest_cost, _ = ranked[sync_point][0]
        smallest_cost, _ = ranked[sync_point][-1]
        return largest_cost - smallest_cost

    plan = [list(bins) for bins in bins_by_sync_point]
    totals = [0] * len(plan[0])
    most_uneven_first = sorted(range(len(plan)), key=spread, reverse=True)
    for sync_point in most_uneven_first:
        idlest_first = sorted(range(len(totals)), key=totals.__getitem__)
        for group, (cost, members) in zip(idlest_first, ranked[sync_point], strict=True):
            plan[sync_point][group] = members
            totals[group] += cost
    return plan


def _estimate_durations(plan: BinPlan, costs: Sequence[int]) -> tuple[int, int]:
    """Return the step's cost if the groups wait for each other at every sync point, and if they do only at its end."""
    loads = [[_total_cost(members, costs) for members in bins] for bins in plan]
    in_lockstep = sum(max(sync_point_loads) for sync_point_loads in loads)
    independently = max(sum(group_loads) for group_loads in zip(*loads, strict=True))
    return in_lockstep, independently


def _total_cost(members: Bin, costs: Sequence[int]) -> int:
    """Return the cost of a bin's sequences together."""
    return sum(map(costs.__getitem__, members))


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
    # The lengths of the real documents, without those of padding.
    text_lengths: tuple[int, ...]
    # Which of the micro-batch's tokens this rank holds.
    shard: slice
    # [4, shard tokens]: each token's id, its label, its position in its document, and the index of its sequence in this
    # micro-batch, which is -1 in padding.
    columns: Tensor
    # [tokens], of all the shards: false in padding.
    is_text: Tensor
    # The name of the data mixture's entry that each sequence comes from. An empty sequence has None.
    entries: tuple[str | None, ...]


@dataclass(frozen=True)
class CostModel:
    """Counts each sequence's FLOPs, and spreads the sequences over the groups by them. All ranks need the same one."""

    # Maps a sequence's index in its batch to the lengths of its documents. Every rank calls it for every sequence, so
    # it must not read the tokens.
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

    # The sequences are read in rising order, because the data stream caches only the documents that it packed last.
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
        batches.append(_flatten(numbers, sequences, seq_len, shard, mesh.device))
    return batches


def _flatten(
    numbers: list[int | None],
    sequences: list[PackedSequence],
    seq_len: int,
    shard: slice,
    device: torch.device,
) -> MicroBatch:
    """Lay the sequences end to end as a micro-batch, and keep one shard of their tokens.

    The tensors stay on the host. They are pinned if `device` is a GPU.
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
    """Yield `make(number)` for each number. A thread makes the next item while the caller uses the current one.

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
