"""Assigning a step's rows to the ranks by their cost, which leaves the gradients as they are."""

import contextlib
import itertools
import random
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from gptoss_train.config.model import ModelConfig
from gptoss_train.config.parallelism import BatchSplit, ParallelConfig
from gptoss_train.data.sequence import PackedSequence
from gptoss_train.engine.batches import CostModel, balance_by_cost, make_micro_batches
from gptoss_train.model.counts import ModelCounts
from tests.support import parity
from tests.support.models import SMALL

LENGTH = 1024
NARROW = ModelCounts.of(SMALL)
LONG, SHORT = (LENGTH,), (128,) * 8


def draw_costs(rng, split):
    """Rows of short documents, of one, and in between. Empty rows are the cheapest."""
    kinds = [(290, 310), (290, 310), (790, 790), (300, 790)]
    return [rng.randint(*rng.choice(kinds)) for _ in range(split.num_sequences)] + [290] * (
        split.num_slots - split.num_sequences
    )


def in_turn(split):
    return [split.round_robin(group) for group in range(split.groups)]


def duration(assignment, costs, lockstep):
    work = [
        [sum(costs[-1 if number is None else number] for number in batch) for batch in group] for group in assignment
    ]
    return sum(map(max, zip(*work, strict=True))) if lockstep else max(map(sum, work))


def every_assignment(rows, sizes):
    if not sizes:
        yield []
        return
    for first in itertools.combinations(rows, sizes[0]):
        for rest in every_assignment([row for row in rows if row not in first], sizes[1:]):
            yield [first, *rest]


@pytest.mark.parametrize("lockstep", [True, False])
def test_each_row_is_assigned_once_in_the_same_shapes_and_never_slower_than_in_turn(lockstep):
    rng = random.Random(0)
    for _ in range(400):
        split = BatchSplit(rng.randint(1, 40), rng.randint(1, 9), rng.randint(1, 6))
        costs = draw_costs(rng, split)
        assignment = balance_by_cost(split, costs, lockstep)
        numbers = [number for group in assignment for batch in group for number in batch if number is not None]
        assert sorted(numbers) == list(range(split.num_sequences))
        assert [list(map(len, group)) for group in assignment] == [list(map(len, group)) for group in in_turn(split)]
        assert duration(assignment, costs, lockstep) <= duration(in_turn(split), costs, lockstep)


@pytest.mark.parametrize("lockstep", [True, False])
@pytest.mark.parametrize(
    "split", [BatchSplit(6, 2, 1), BatchSplit(6, 3, 1), BatchSplit(5, 2, 2), BatchSplit(8, 2, 2), BatchSplit(7, 2, 3)]
)
def test_the_assignment_is_close_to_the_best_of_all(split, lockstep):
    rng, shape = random.Random(1), list(map(len, split.round_robin(0)))
    flat = list(every_assignment(range(split.num_slots), shape * split.groups))
    assignments = [[bins[at : at + len(shape)] for at in range(0, len(bins), len(shape))] for bins in flat]
    for _ in range(6):
        costs = draw_costs(rng, split)
        best = min(duration(assignment, costs, lockstep) for assignment in assignments)
        allowed = 1 if lockstep and split.micro_batch_size == 1 else 1.02
        assert duration(balance_by_cost(split, costs, lockstep), costs, lockstep) <= allowed * best


@pytest.mark.parametrize("micro_rows", [1, 2, 3])
def test_groups_that_meet_at_every_micro_batch_also_get_even_totals(micro_rows):
    rng, split = random.Random(2), BatchSplit(64, 8, micro_rows)
    steps = [draw_costs(rng, split) for _ in range(20)]
    busiest = sum(duration(balance_by_cost(split, costs, True), costs, False) for costs in steps)
    assert sum(map(sum, steps)) / split.groups > 0.98 * busiest


@pytest.mark.parametrize("lockstep", [True, False])
def test_rows_of_one_cost_are_assigned_in_turn(lockstep):
    split = BatchSplit(22, 4, 4)
    assert balance_by_cost(split, [5] * split.num_slots, lockstep) == in_turn(split)


def numbers_on_each_rank(lengths, ranks, degree=1, **parallel):
    """Also checks that a rank reads its own rows and no others, in the stream's order."""
    workload, found = CostModel(lengths.__getitem__, NARROW, ParallelConfig(**parallel)), []
    for rank in range(ranks):
        row = mock.Mock(
            side_effect=lambda n: PackedSequence(*[PackedSequence.empty(LENGTH).tokens + n + 1] * 2, lengths[n])
        )
        mesh = SimpleNamespace(rank=rank, size=ranks, device=torch.device("cpu"))
        batches = make_micro_batches(row, len(lengths), LENGTH, 1, degree, mesh, workload)
        found.append([number for batch in batches for number in batch.numbers])
        assert [call.args[0] for call in row.call_args_list] == sorted(set(found[-1]) - {None})
        assert [int(batch.columns[0, 0]) - 1 for batch in batches] == [-1 if n is None else n for n in found[-1]]
    return found


def test_ranks_reach_one_assignment_alone_and_long_rows_meet_long_ones():
    lengths = [LONG, SHORT] * 4 + [SHORT]
    first, first_too, second, second_too = numbers_on_each_rank(lengths, 4, degree=2, zero_stage=3)
    assert (first, second) == (first_too, second_too)
    assert set(first + second) == {*range(9), None}
    assert [n in (0, 2, 4, 6) for n in first] == [n in (0, 2, 4, 6) for n in second]


@pytest.mark.parametrize(
    ("parallel", "together"),
    [({"zero_stage": 1}, True), ({"zero_stage": 1, "expert": 2}, False), ({"zero_stage": 2}, False)],
)
def test_only_totals_count_where_ranks_meet_once_in_a_step(parallel, together):
    # Above the cost of a short row, two long ones weigh about as much as three of the middle kind.
    middle = (850, 174)
    first, _ = numbers_on_each_rank([LONG, LONG, middle, middle, middle, SHORT], 2, **parallel)
    assert ((0 in first) == (1 in first)) == together


def test_one_group_asks_for_no_lengths():
    mesh = SimpleNamespace(rank=1, size=2, device=torch.device("cpu"))
    workload = CostModel(mock.Mock(side_effect=AssertionError), NARROW, ParallelConfig())
    batches = make_micro_batches(lambda number: PackedSequence.empty(8), 3, 8, 2, 2, mesh, workload)
    assert [batch.numbers for batch in batches] == [[0, 1], [2]]


def test_padding_and_empty_rows_cost_what_short_documents_do():
    workload = CostModel([SHORT, (128,), LONG].__getitem__, ModelCounts.of(ModelConfig()), ParallelConfig())
    short, padded, long, empty = workload.costs(BatchSplit(3, 2, 1), LENGTH)
    assert short == padded == empty < long


def under_layout_by_cost(**layout):
    """Runs on each rank. Every other row passes for a long one, so that round-robin is never the best."""
    moved = []

    def by_cost(row, *rest):
        workload = CostModel(
            lambda number: () if number % 2 else (160,), NARROW, ParallelConfig(zero_stage=layout["zero"])
        )
        batches = make_micro_batches(row, *rest, workload)
        moved.append(
            [batch.numbers for batch in batches] != [batch.numbers for batch in make_micro_batches(row, *rest)]
        )
        return batches

    with mock.patch.object(parity, "make_micro_batches", by_cost):
        return parity.under_layout(**layout) | {"moved": moved}


@pytest.mark.parametrize("layout", [{"zero": 1}, {"zero": 3, "expert": 2}], ids=["zero1", "zero3-expert2"])
def test_rows_assigned_by_cost_give_the_gradients_of_one_plain_process(ranks, layout):
    results = ranks(2, under_layout_by_cost, **layout)
    assert all(results[0]["moved"]), "the assignment was meant to differ in every step"
    found = parity.errors(results)
    assert max(found["loss"], found["norm"]) < 1e-5 and max(found["gradients"], found["weights"]) < 1e-4, found


@contextlib.contextmanager
def costs_checked_against_rows():
    from gptoss_train.training import stages

    def checked(row, count, *rest):
        assert [rest[-1].lengths(number) for number in range(count)] == [row(number).lengths for number in range(count)]
        return make_micro_batches(row, count, *rest)

    with mock.patch.object(stages, "make_micro_batches", checked):
        yield


def test_a_run_balances_the_rows_that_it_trains_on_also_in_a_skipped_batch(run):
    overrides = ("guard.skip_batches=[2,6]", "stages.extend.batch_tokens=640", "stages.extend.micro_batch_tokens=128")
    run.train(*overrides, "parallel.zero_stage=2", count=2, fault=[costs_checked_against_rows])
    balanced = run.records()
    run.dir = run.dir.with_name("alone")
    run.train(*overrides)
    for key in ("loss", "grad_norm"):
        assert [row[key] for row in balanced] == pytest.approx([row[key] for row in run.records()], rel=1e-5)
