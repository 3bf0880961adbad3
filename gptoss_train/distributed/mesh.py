"""Joining the job, with or without a launcher, and its process groups."""

import atexit
import contextlib
import functools
import logging
import os
import resource
import socket
import sys
import threading
import time
import uuid
from collections.abc import Iterator
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from gptoss_train.distributed.peers import Peers
from gptoss_train.errors import RankFailedError, UserError, is_on_every_rank
from gptoss_train.kernels.documents import to_device
from gptoss_train.launcher import TORCHRUN, RankInfo, check_master_address, export_rank_variables, get_rank_info

logger = logging.getLogger(__name__)

_SOCKETS_PER_RANK = 16  # our gloo groups', the store's and NCCL's, with room to spare
_SECONDS_BEFORE_REMINDING = 30
_SECONDS_TO_LEAVE_TOGETHER = 5
_SECONDS_TO_FAIL_TOGETHER = 5
_UNUSED_TAG = 2**20


class Mesh:
    def __init__(self, device: torch.device, place: RankInfo | None = None) -> None:
        self.rank_info = place or get_rank_info()
        self.device, self.rank, self.size = device, dist.get_rank(), dist.get_world_size()
        self.world, self.peers = dist.group.WORLD, Peers()
        self.background_peers = Peers()  # for the thread that writes checkpoints
        self.hosts: list[str] = self.peers.broadcast(self.peers.gather(socket.gethostname()))
        self.local_size = self.hosts.count(self.hosts[self.rank])
        self._neighbours: dict[int, dist.ProcessGroup] = {}
        self.aborted = False
        # A barrier on a group that has not been used takes the GPU whose index is the rank modulo the node's GPUs.
        # That is another rank's wherever a node has more GPUs than ranks, and DeepSpeed begins with a barrier.
        dist.all_reduce(torch.zeros(1, device=device))

    def describe_rank(self, rank: int) -> str:
        return f"rank {rank} on {self.hosts[rank]}"

    def subgroup(self, degree: int) -> dist.ProcessGroup:
        """This rank's group of `degree` consecutive ranks, which share a node where they can. All ranks must call."""
        if degree not in self._neighbours:
            self._neighbours[degree] = dist.new_subgroups(degree)[0]
            self.warm_up_group(self._neighbours[degree])
        return self._neighbours[degree]

    def warm_up_group(self, group: dist.ProcessGroup | None) -> None:
        """Have NCCL take its buffers for a group's all-to-alls and reductions. All of the group's ranks must call.

        It would otherwise do so at their first use, when torch's allocator may hold all of the GPU's memory.
        """
        probe = torch.zeros(dist.get_world_size(group) * 2**16, device=self.device)
        dist.all_to_all_single(torch.empty_like(probe), probe, group=group)
        dist.all_reduce(probe, group=group)

    def sum(self, values: Tensor) -> Tensor:
        """Sums over all ranks, in place."""
        if self.size > 1:
            dist.all_reduce(values)
        return values

    def max(self, values: Tensor) -> Tensor:
        """The largest over all ranks, in place."""
        if self.size > 1:
            dist.all_reduce(values, dist.ReduceOp.MAX)
        return values

    def any(self, *flags: bool) -> list[bool]:
        """For each flag, whether any rank raised it."""
        if self.size == 1:
            return list(flags)
        with self.peers.waiting():
            return self.sum(to_device(torch.tensor(flags, dtype=torch.int32), self.device)).bool().tolist()

    def collective_count(self) -> int:
        """By this rank, apart from those of saves. Any thread may ask."""
        groups: list[Any] = list(dist.distributed_c10d._world.pg_map)
        return sum(each._get_sequence_number_for_group() for each in groups if each is not self.background_peers.group)

    @contextlib.contextmanager
    def abort_on_failure(self) -> Iterator[None]:
        """Make an exception on some of the ranks raise on the others too, though no process ends.

        If all ranks raise at the same point they are still in step, and can go on to another run.
        """
        try:
            yield
        except BaseException as error:
            if self.size > 1 and not (self.aborted or is_on_every_rank(error) or self._all_have_failed_here()):
                self.abort()
            raise

    def abort(self) -> None:
        """Break this rank's connections for good, so that whoever waits in a collective with it raises at once.

        Any thread may call it.
        """
        self.aborted = True
        for group in list(dist.distributed_c10d._world.pg_map):
            if "gloo" in dist.get_backend_config(group):
                _close_connections(group)
        if self.device.type == "cuda" and dist.is_initialized():
            dist.distributed_c10d._abort_process_group()

    def _all_have_failed_here(self) -> bool:
        key = f"gptoss_train/failed-after/{self.collective_count()}"
        return _all_ranks_arrive(dist.distributed_c10d._get_default_store(), key, _SECONDS_TO_FAIL_TOGETHER)


def _close_connections(group: Any) -> None:
    """gloo cannot abort a group, but it closes all of a group's connections when a receive times out."""
    for peer in range(group.size()):
        if peer != group.rank():  # each is tried, as a peer that has already closed its end gives no timeout
            with contextlib.suppress(RuntimeError):
                group.recv([torch.zeros(1, device="cpu")], peer, _UNUSED_TAG).wait(timedelta(milliseconds=1))


def init_distributed(device: torch.device, timeout_minutes: float) -> Mesh:
    """A process joins once. Later runs in it, such as a sweep's, get the same mesh."""
    # Groups made without a timeout, as DeepSpeed's are, read these.
    timeout = timedelta(minutes=timeout_minutes)
    dist.distributed_c10d.default_pg_timeout = timeout
    # NCCL aborts the process and names no one, so it comes after the run's own watch for a silent rank.
    dist.distributed_c10d.default_pg_nccl_timeout = timeout + timedelta(minutes=2)
    backend = "nccl" if device.type == "cuda" else "gloo"
    if dist.is_initialized() and backend not in dist.get_backend_config():
        raise UserError(
            f"device={device.type} needs {backend}, and this process has joined with {dist.get_backend()}. "
            "Use the same device throughout a process."
        )
    mesh = _join(device, backend)
    if mesh.aborted:
        raise RankFailedError(
            "A rank failed in an earlier run of this job, which broke its connections. Launch it again."
        )
    if mesh.world is not dist.group.WORLD:
        raise UserError(
            "The process group of an earlier run has been destroyed, and DeepSpeed cannot take another. "
            "Call destroy_process_group only after the last run."
        )
    return mesh


@functools.cache
def _join(device: torch.device, backend: str) -> Mesh:
    if device.type == "cuda":
        torch.cuda.set_device(device)
    place = get_rank_info()
    check_master_address(place)
    export_rank_variables(place)
    if dist.is_initialized():  # by the user's script
        return Mesh(device, place)
    timeout = dist.distributed_c10d.default_pg_timeout
    # Several communicators run at once, and can deadlock unless every GPU starts their kernels in the host's order.
    # AMD's RCCL reads the variable too, and crashes with it: https://github.com/ROCm/aorta/issues/512
    if not torch.version.hip:
        os.environ.setdefault("NCCL_LAUNCH_ORDER_IMPLICIT", "1")
    store: dist.Store = dist.HashStore()
    if place.size > 1:
        store = _meet(place, timeout)
        # Each gloo group keeps a socket to every other rank, which passes the usual limit of 1,024 on a large job.
        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (min(soft + _SOCKETS_PER_RANK * place.size, hard), hard))
    try:
        dist.init_process_group(backend, store=store, rank=place.rank, world_size=place.size)
        atexit.register(_leave, store)
        return Mesh(device, place)
    except RuntimeError as error:
        raise UserError(
            f"Rank {place.rank} could not connect: {str(error).splitlines()[0]}. If a node's name does not resolve "
            "to an address that the others can reach, set GLOO_SOCKET_IFNAME to a network interface that does."
        ) from None


def _meet(place: RankInfo, timeout: timedelta) -> dist.Store:
    where = f"{os.environ.get('MASTER_ADDR')}:{os.environ['MASTER_PORT']}"
    who = f"This is rank {place.rank} of {place.size}, according to {place.launcher}"
    advice = "Start every rank, or set WORLD_SIZE=1 to run alone."
    waiting = f"{who}. It is still waiting for the others at {where}. {advice}"
    reminder = threading.Timer(_SECONDS_BEFORE_REMINDING, logger.warning, [waiting])
    if place.is_node_reporter and place.launcher != TORCHRUN:  # which starts no rank until all nodes are there
        reminder.start()
    try:
        store, *_ = next(dist.rendezvous("env://", timeout=timeout))
        store.set_timeout(timeout)
        return dist.PrefixStore(_fresh_prefix(store, place.rank, place.size, timeout), store)
    except (RuntimeError, ValueError) as error:
        raise UserError(
            f"{who}, and the ranks did not meet at {where}: {str(error).splitlines()[0]} {advice}"
        ) from None
    finally:
        reminder.cancel()


def _leave(store: dist.Store) -> None:
    """Destroy the process groups as the process ends, unless that could hang.

    Under NCCL it is a collective. A rank that leaves alone just exits, and its launcher then ends the others.
    """
    if dist.is_initialized() and (dist.get_backend() == "gloo" or _all_ranks_are_leaving(store)):
        dist.destroy_process_group()
    # A thread of gloo's may still be freeing the last collective's tensors, for which it needs the GIL. If it asks for
    # that once Python has begun to finalise, the process aborts.
    time.sleep(0.2)


def _all_ranks_are_leaving(store: dist.Store) -> bool:
    if hasattr(sys, "last_value"):  # after an uncaught exception, this rank may have a collective that nobody joins
        return False
    return _all_ranks_arrive(store, "leaving", _SECONDS_TO_LEAVE_TOGETHER)


def _all_ranks_arrive(store: dist.Store, key: str, seconds: float) -> bool:
    """Return whether every rank calls this with `key` within `seconds`. It needs no collective."""
    deadline, size = time.monotonic() + seconds, dist.get_world_size()
    with contextlib.suppress(dist.DistError):  # the store has gone with rank 0
        arrived = store.add(key, 1)
        while arrived < size and time.monotonic() < deadline:
            time.sleep(0.02)
            arrived = store.add(key, 0)
        return arrived == size
    return False


def _fresh_prefix(store: dist.Store, rank: int, size: int, timeout: timedelta) -> str:
    """Agree on a name that no earlier attempt used.

    torchrun's store outlives a restart with the dead workers' addresses in it, and its restart count can differ between
    nodes. So each rank asks under a name of its own, and rank 0 answers until all have confirmed.
    """
    name = uuid.uuid4().hex
    if rank:
        store.set(f"asking/{rank}", name)
        prefix = store.get(f"answer/{name}").decode()
        store.add(f"confirmed/{prefix}", 1)
        return prefix
    deadline = time.monotonic() + timeout.total_seconds()
    while (confirmed := store.add(f"confirmed/{name}", 0)) < size - 1:
        if time.monotonic() > deadline:
            raise UserError(f"Only {confirmed + 1} of {size} ranks joined within parallel.timeout_minutes.")
        for other in range(1, size):
            store.set(f"answer/{store.get(f'asking/{other}').decode()}", name)
        time.sleep(0.02)
    return name
