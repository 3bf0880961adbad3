"""Spreading a step's sequences over the data-parallel groups by cost, so that no group waits long for another.

Attention is quadratic, so a sequence that is one long document costs several times one that packs short documents.

The ranks wait for each other at *sync points*: after every micro-batch, or only at the end of the step. A *bin* is the
sequences that one group works on between two sync points, and a *plan* has a bin for each sync point and group. The
aim is that the bins of each sync point cost the same.

Each rank works out the whole plan by itself, so the arithmetic is in integers and every tie is broken by order.
"""

import heapq
from bisect import bisect_left
from collections.abc import Sequence

from gptoss_train.config.parallelism import BatchSplit

# The indices of some sequences in their batch.
Bin = list[int]
# The bins by sync point, and then by group.
BinPlan = list[list[Bin]]

# A swap must gain more than one part in so many of the costliest bin.
_SMALLEST_GAIN_DIVISOR = 1000
# This bounds the host's time.
_MAX_SWAPS = 64


def balance_by_cost(split: BatchSplit, costs: Sequence[int], lockstep: bool) -> list[list[list[int | None]]]:
    """Return each group's micro-batches, with even work. The step never takes longer than with round-robin.

    Args:
        split: The numbers of sequences and groups, and the micro-batch size.
        costs: An entry for each sequence, and then for each empty one that fills a gap.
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

    # With one sequence in a bin, nothing beats giving each sync point sequences of like cost.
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
        # With more in a bin, a cheap sequence can also make up for a costly one.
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
    """Swap a sequence of the costliest bin for one of the cheapest bin that has a useful one. False if none has."""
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
