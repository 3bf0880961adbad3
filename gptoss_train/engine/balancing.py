"""Dealing a step's rows by cost, so that no sequence group waits long for another.

A row of one long document costs several times a row of short ones. Each rank works out the whole deal by itself, so
the arithmetic is in integers and every tie is broken by order.
"""

import heapq
from bisect import bisect_left
from collections.abc import Sequence

from gptoss_train.config.parallelism import BatchSplit

Hand = list[int]  # the rows that one group works on between two meetings of the ranks
Deal = list[list[Hand]]  # [meeting][group]

_CLOSE_ENOUGH = 1000  # hands count as even within one part in so many
_MOST_SWAPS = 64  # bounds the host's time


def balance_by_cost(split: BatchSplit, costs: Sequence[int], lockstep: bool) -> list[list[list[int | None]]]:
    """What `split.round_robin` gives each group, but with even work. It never takes longer than dealing in turn.

    `costs` has an entry for each row, and then for each empty row that fills a gap. With `lockstep` the ranks meet at
    every micro-batch, and without it only at the end of the step.
    """
    groups, each = split.groups, split.sequences_per_group
    stretch = split.micro_batch_size if lockstep else each
    starts = range(0, each, stretch)
    sizes = [min(stretch, each - start) for start in starts]
    runs = [range(start * groups, (start + size) * groups) for start, size in zip(starts, sizes, strict=True)]
    rows = sorted(range(len(costs)), key=lambda row: -costs[row])

    in_turn = [[list(run[group::groups]) for group in range(groups)] for run in runs]
    # With one row in a hand, nothing beats giving each meeting rows of like cost.
    alike = [_even_hands(rows[run.start : run.stop], [len(run) // groups] * groups, costs) for run in runs]
    deals = [in_turn, _seat(alike, costs)]
    if 1 < stretch < each:
        # With more, a cheap row can also make up for a dear one.
        hands = _even_hands(rows, sizes * groups, costs)
        hands.sort(key=lambda hand: (-len(hand), -_cost(hand, costs)))
        deals.append(_seat([hands[at : at + groups] for at in range(0, len(hands), groups)], costs))
    best = min(deals, key=lambda deal: _durations(deal, costs))
    return [split.to_micro_batches([row for hand in hands for row in hand]) for hands in zip(*best, strict=True)]


def _even_hands(dearest_first: list[int], sizes: list[int], costs: Sequence[int]) -> list[Hand]:
    """Each row goes to the cheapest hand that has room. Swaps then lighten the dearest hand, while any can."""
    hands: list[Hand] = [[] for _ in sizes]
    # A place that is still free will hold at least the cheapest row.
    least = costs[dearest_first[-1]]
    heap = sorted((size * least, number) for number, size in enumerate(sizes))
    for row in dearest_first:
        load, number = heapq.heappop(heap)
        hands[number].append(row)
        if len(hands[number]) < sizes[number]:
            heapq.heappush(heap, (load + costs[row] - least, number))
    for _ in range(_MOST_SWAPS):
        if not _swap(hands, costs):
            break
    return hands


def _swap(hands: list[Hand], costs: Sequence[int]) -> bool:
    """Trade a row of the dearest hand for one of the cheapest hand that has a useful one. False if none has."""
    *others, (top, dearest) = sorted((_cost(hand, costs), number) for number, hand in enumerate(hands))
    own = sorted(hands[dearest], key=costs.__getitem__)
    for load, number in others:
        gap, trades = top - load, []
        for theirs in hands[number]:
            at = bisect_left(own, costs[theirs] + gap // 2, key=costs.__getitem__)
            for mine in own[max(at - 1, 0) : at + 1]:
                moved = costs[mine] - costs[theirs]
                trades.append((min(moved, gap - moved), mine, theirs))
        gain, mine, theirs = max(trades)
        if gain * _CLOSE_ENOUGH > top:
            hands[dearest][hands[dearest].index(mine)] = theirs
            hands[number][hands[number].index(theirs)] = mine
            return True
    return False


def _seat(meetings: list[list[Hand]], costs: Sequence[int]) -> Deal:
    """Give each meeting's dearest hand to the group with the least work so far, which evens the totals too."""
    ranked = [sorted(((_cost(hand, costs), hand) for hand in hands), reverse=True) for hands in meetings]
    totals, deal = [0] * len(meetings[0]), [list(hands) for hands in meetings]
    for meeting in sorted(range(len(ranked)), key=lambda at: ranked[at][-1][0] - ranked[at][0][0]):  # most uneven first
        idlest_first = sorted(range(len(totals)), key=totals.__getitem__)
        for group, (cost, hand) in zip(idlest_first, ranked[meeting], strict=True):
            deal[meeting][group] = hand
            totals[group] += cost
    return deal


def _durations(deal: Deal, costs: Sequence[int]) -> tuple[int, int]:
    """Of the step if the groups wait for each other at every meeting, and if they only do at its end."""
    loads = [[_cost(hand, costs) for hand in hands] for hands in deal]
    return sum(map(max, loads)), max(map(sum, zip(*loads, strict=True)))


def _cost(hand: Hand, costs: Sequence[int]) -> int:
    return sum(map(costs.__getitem__, hand))
