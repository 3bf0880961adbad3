"""The speed of the links between pairs of ranks, and of the collectives that training runs over them.

What each rank's device and links do, with no model. Every rank's child process runs this.

Naming the ranks and links that are slow, beside their like or beside what the plan assumes.
"""

import functools
import itertools
import os
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from gptoss_train.distributed.mesh import Mesh
from gptoss_train.engine.machine import Machine
from gptoss_train.planning.hardware import GIGABIT, Cluster

WITHIN_NODE, BETWEEN_NODES = "pairs within a node", "pairs between nodes"
NODE_REDUCTION = "all-reduce within a node"

_GPU_BYTES, _CPU_BYTES = 2**28, 2**23  # enough to hide the latency
_REPEATS = 4

Pair = tuple[int, int]


@dataclass(frozen=True)
class Link:
    kind: str  # links of one kind should be equally fast
    ranks: list[int]
    rate: float  # bytes a second that each rank sends, by the slowest of them


def measure_links(mesh: Mesh, nodes: list[list[int]], expert: int, sequence_degrees: list[int]) -> list[Link]:
    """Rank 0 gets them all. `nodes` lists each node's ranks."""
    if mesh.size == 1:
        return []
    elements = (_GPU_BYTES if mesh.device.type == "cuda" else _CPU_BYTES) // 4
    sent, received = torch.zeros(2, elements, device=mesh.device)
    own: list[tuple[str, list[int], float]] = []

    for kind, pairs in pairs_to_measure(nodes).items():
        for turn in schedule_in_rounds(pairs):
            mesh.any(False)  # a turn starts together, so that links are as busy as in training
            for pair in (pair for pair in turn if mesh.rank in pair):
                swap = functools.partial(_swap, sent, received, sum(pair) - mesh.rank)
                own.append((kind, list(pair), sent.nbytes / best_seconds(swap, mesh.device)))

    for kind, groups in groups_to_measure(nodes, expert, sequence_degrees).items():
        group = dist.new_subgroups_by_enumeration(groups)[0]
        mesh.any(False)
        for ranks in (ranks for ranks in groups if mesh.rank in ranks):
            even = slice(elements - elements % len(ranks))
            if kind.startswith("all-reduce"):  # which is two trips around a ring
                trips, run = 2, functools.partial(dist.all_reduce, sent[even], group=group)
            else:
                trips, run = 1, functools.partial(dist.all_to_all_single, received[even], sent[even], group=group)
            own.append((kind, ranks, trips * sent[even].nbytes * (1 - 1 / len(ranks)) / best_seconds(run, mesh.device)))

    slowest: dict[tuple[str, tuple[int, ...]], float] = {}
    for kind, ranks, rate in itertools.chain.from_iterable(mesh.peers.gather(own)):
        slowest[kind, tuple(ranks)] = min(rate, slowest.get((kind, tuple(ranks)), rate))
    return [Link(kind, list(ranks), rate) for (kind, ranks), rate in slowest.items()]


def pairs_to_measure(nodes: list[list[int]]) -> dict[str, list[Pair]]:
    """All pairs within a node. Between nodes, each rank meets its like on the node before and the node after."""
    ring = list(itertools.pairwise(nodes)) + ([(nodes[0], nodes[-1])] if len(nodes) > 2 else [])
    return {
        WITHIN_NODE: [pair for node in nodes for pair in itertools.combinations(node, 2)],
        BETWEEN_NODES: [pair for one, other in ring for pair in zip(one, other, strict=False)],
    }


def schedule_in_rounds(pairs: list[Pair]) -> list[list[Pair]]:
    """No rank is in two pairs of one turn."""
    turns: list[tuple[set[int], list[Pair]]] = []
    for pair in pairs:
        if not any(busy.isdisjoint(pair) for busy, _ in turns):
            turns.append((set(), []))
        busy, turn = next(each for each in turns if each[0].isdisjoint(pair))
        busy.update(pair)
        turn.append(pair)
    return [turn for _, turn in turns]


def groups_to_measure(nodes: list[list[int]], expert: int, sequence_degrees: list[int]) -> dict[str, list[list[int]]]:
    """Each node, and the groups of the configured layout."""
    ranks = list(range(sum(map(len, nodes))))
    groups = {NODE_REDUCTION: [node for node in nodes if len(node) > 1]}
    if len(nodes) > 1:
        groups["all-reduce over all ranks"] = [ranks]
    if 1 < expert < len(ranks):
        groups["all-reduce among an expert's holders"] = [ranks[first::expert] for first in range(expert)]
    for degree in sorted({expert, *sequence_degrees} - {1}):
        groups[f"all-to-all in groups of {degree}"] = [ranks[first : first + degree] for first in ranks[::degree]]
    return {kind: each for kind, each in groups.items() if each}


def best_seconds(operation: Callable[[], object], device: torch.device) -> float:
    """The first run connects, or loads a kernel. Whatever else disturbs a run only ever adds time."""
    seconds = []
    for _ in range(1 + _REPEATS):
        began = time.perf_counter()
        operation()
        finish(device)
        seconds.append(time.perf_counter() - began)
    return min(seconds[1:])


def finish(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def _swap(sent: Tensor, received: Tensor, other: int) -> None:
    both = [dist.P2POp(dist.irecv, received, other), dist.P2POp(dist.isend, sent, other)]
    for request in dist.batch_isend_irecv(both):
        request.wait()


_WINDOWS, _WINDOW_SECONDS = 3, 0.3
_LONG_MATMUL_SECONDS = 0.005


@dataclass(frozen=True)
class HardwareSurvey:
    """Rates are for each second. Sizes are the smallest that any rank has."""

    device: str  # as CUDA names it, or CPU
    on_gpu: bool
    bf16: bool
    description: str
    warning: str | None
    nodes: list[list[int]]  # each one's ranks
    hosts: list[str]  # of each rank
    capacity_bytes: int  # of a rank
    host_bytes: int  # of a node
    peak_flops: float  # what MFU is counted against, as in training
    matmul_flops: list[float]  # of each rank
    memory_rate: float  # of the slowest rank
    links: list[Link]

    @staticmethod
    def from_json(record: dict[str, Any]) -> "HardwareSurvey":
        return replace(HardwareSurvey(**record), links=[Link(**link) for link in record["links"]])

    def rates(self, kind: str) -> list[float]:
        return [link.rate for link in self.links if link.kind == kind]


def take_survey(machine: Machine, expert: int, sequence_degrees: list[int]) -> HardwareSurvey:
    """Only rank 0's has the links."""
    mesh = machine.mesh

    def from_each(value: Any) -> list[Any]:
        return mesh.peers.broadcast(mesh.peers.gather(value))

    firsts = from_each(mesh.rank - mesh.rank_info.local_rank)
    nodes = [[rank for rank, own in enumerate(firsts) if own == first] for first in sorted(set(firsts))]
    return HardwareSurvey(
        device=machine.name,
        on_gpu=machine.on_gpu,
        bf16=machine.dtype == torch.bfloat16,
        description=machine.describe(),
        warning=machine.attention.warning,
        nodes=nodes,
        hosts=mesh.hosts,
        capacity_bytes=min(from_each(machine.capacity_bytes)),
        host_bytes=min(from_each(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))),
        matmul_flops=from_each(_matmul_flops(machine)),
        peak_flops=max(from_each(machine.peak_flops())),
        memory_rate=min(from_each(_memory_rate(machine))),
        links=measure_links(mesh, nodes, expert, sequence_degrees),
    )


def choose_matmul_size(device: torch.device, dtype: torch.dtype) -> int:
    """Return the side of square matrices that fill a GPU: 8,192, or less if a smaller matmul is already slow."""
    for size in (1024, 2048, 4096):
        square = torch.ones(size, size, device=device, dtype=dtype)
        if best_seconds(partial(torch.mm, square, square), device) > _LONG_MATMUL_SECONDS:
            return size
    return 8192


def _matmul_flops(machine: Machine) -> float:
    """Sustained, on all ranks at once and on random values: a hot or power-limited GPU is fast in a burst of zeros."""
    size, queued = (choose_matmul_size(machine.device, machine.dtype), 8) if machine.on_gpu else (512, 1)
    left, right, product = torch.randn(3, size, size, device=machine.device, dtype=machine.dtype)
    rates = []
    for _ in range(1 + _WINDOWS):
        machine.mesh.any(False)
        began, products = time.perf_counter(), 0
        while (seconds := time.perf_counter() - began) < _WINDOW_SECONDS:
            for _ in range(queued):
                torch.mm(left, right, out=product)
            finish(machine.device)
            products += queued
        rates.append(2 * size**3 * products / seconds)
    return max(rates[1:])


def _memory_rate(machine: Machine) -> float:
    """Bytes read and written by a copy that is too large for the caches."""
    source, target = torch.ones(2, 2**28 if machine.on_gpu else 2**24, device=machine.device)
    return 2 * source.nbytes / best_seconds(lambda: target.copy_(source), machine.device)


# Slow is below these shares. Healthy links vary more than healthy devices, and nothing reaches its rating.
_RANK_OF_OTHERS, _RANK_OF_RATING = 0.8, 0.4
_LINK_OF_OTHERS, _LINK_OF_RATING = 0.6, 0.25
_CPU_LINK_OF_RATING = 0.1  # a CPU's is only a guess


def find_slow_hardware(survey: HardwareSurvey, cluster: Cluster) -> list[str]:
    """A sentence for each."""
    found = list(_slow_ranks(survey, cluster))
    ratings = {WITHIN_NODE: cluster.device.link_rate, BETWEEN_NODES: cluster.network_rate}
    for kind in dict.fromkeys(link.kind for link in survey.links):
        found += _slow_links(survey, kind, ratings.get(kind))
    return found


def tflops(rate: float) -> str:
    return f"{rate / 1e12:,.0f}" if rate >= 1e14 else f"{rate / 1e12:.3g}"


def gigabits(rate: float) -> str:
    return f"{rate / GIGABIT:,.0f}" if rate >= 100 * GIGABIT else f"{rate / GIGABIT:.3g}"


def _healthy(rates: list[float]) -> float:
    """The upper quartile: a median would be a slow one's rate when one of two nodes is slow."""
    return sorted(rates)[len(rates) * 3 // 4]


def _slow_ranks(survey: HardwareSurvey, cluster: Cluster) -> Iterator[str]:
    healthy, rated = _healthy(survey.matmul_flops), cluster.device.flops
    for rank, rate in enumerate(survey.matmul_flops):
        lead = f"Rank {rank} ({survey.hosts[rank]}) is slow: its matmuls reach {tflops(rate)} TFLOP/s"
        if rate < _RANK_OF_OTHERS * healthy:
            yield f"{lead}, and others' {tflops(healthy)}."
        elif survey.on_gpu and survey.bf16 and rate < _RANK_OF_RATING * rated:
            yield f"{lead}, of a rated {tflops(rated)}."


def _slow_links(survey: HardwareSurvey, kind: str, rated: float | None) -> Iterator[str]:
    """Only pairs have a rating."""
    links, hosts = [link for link in survey.links if link.kind == kind], survey.hosts
    healthy = _healthy(survey.rates(kind))
    slow = [link for link in links if link.rate < _LINK_OF_OTHERS * healthy]
    beside = f"where others reach {gigabits(healthy)}"
    if rated and healthy < rated * (_LINK_OF_RATING if survey.on_gpu else _CPU_LINK_OF_RATING):
        assumed = f"where the plan assumes a rating of {gigabits(rated)}"
        if len(links) == 1:
            slow, beside = links, assumed
        else:
            yield f"The links of the {kind} are slow: {gigabits(healthy)} Gbit/s, {assumed}."

    # A bad port or slot shows in every link of its rank, which is the thing to name.
    blamed = set()
    for rank in sorted({rank for link in slow for rank in link.ranks}):
        own = [link for link in links if rank in link.ranks]
        if len(own) > 1 and all(link in slow for link in own):
            blamed.add(rank)
            fastest = gigabits(max(link.rate for link in own))
            yield f"Every link of rank {rank} ({hosts[rank]}) is slow, in {kind}: at most {fastest} Gbit/s, {beside}."
    for link in (link for link in slow if blamed.isdisjoint(link.ranks)):
        if rated:
            subject = "The link between " + " and ".join(f"rank {rank} ({hosts[rank]})" for rank in link.ranks)
        else:
            subject = f"For ranks {', '.join(map(str, link.ranks))}, the {kind}"
        yield f"{subject} is slow: {gigabits(link.rate)} Gbit/s, {beside}."
