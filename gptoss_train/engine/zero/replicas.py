"""Replicas: ZeRO shards within each group of consecutive ranks, and the groups sum their gradients once in a step.

A rank's *counterparts* are the ranks at the same place in the other replicas, which hold the same shards. They sum
ZeRO's fp32 gradient buffers when DeepSpeed asks for the gradient's norm, which is after its own last reduction and
before it checks for overflow or clips. One all-reduce over all ranks gives that norm, so all replicas clip by the same
bits and skip the same steps.

Each replica then takes the same step by itself. Equal kernels on equal devices give equal bits, and a checksum verifies
that after every step.

A rank *owns* one of the equal pieces into which the counterparts cut each of their shards. It alone reads that piece
from a checkpoint and writes it to one, so neither costs more than without replicas.
"""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from deepspeed.runtime.bf16_optimizer import BF16_Optimizer
from deepspeed.runtime.zero.stage3 import DeepSpeedZeroOptimizer_Stage3
from torch import Tensor

from gptoss_train.checkpoint.manifest import WEIGHT
from gptoss_train.checkpoint.store import ParamShard
from gptoss_train.config.parallelism import ParallelConfig
from gptoss_train.distributed.mesh import Mesh
from gptoss_train.engine.zero.process_groups import get_group, get_replica_size, get_zero_group
from gptoss_train.errors import AllRanksError
from gptoss_train.model.spec import ModelSpec
from gptoss_train.planning.parameter_sizes import replica_bucket_size


class Replicas:
    """This rank's dealings with its counterparts. With a single replica, no method communicates or changes anything.

    Attributes:
        count: The number of replicas.
        index: The replica that this rank is in.
        size: The number of ranks in each.
        rank: This rank's place in its replica.
    """

    def __init__(self, parallel: ParallelConfig, mesh: Mesh, spec: ModelSpec) -> None:
        """Make the process groups, and have NCCL allocate their buffers while the device is empty. Collective."""
        self.count = parallel.replicas
        self.size = get_replica_size(parallel)
        self.index, self.rank = divmod(mesh.rank, self.size)
        self._parallel = parallel
        self._mesh = mesh
        self._bucket_size = replica_bucket_size(sum(declared.size for declared in spec.declarations.values()))
        if self.count == 1:
            return
        self._counterparts = get_group("replicas", mesh.size, self.size)
        dist.all_reduce(torch.zeros(1, device=mesh.device), group=get_zero_group(parallel))

    def get_exchange_group(self) -> dist.ProcessGroup | None:
        """Return a group of this replica's ranks for Muon's all-to-alls. Collective, the first time."""
        if self.count == 1:
            return self._mesh.world
        if self.size == 1:
            # A lone rank sends nothing, so it needs no further communicator.
            return get_zero_group(self._parallel)
        return self._mesh.subgroup(self.size)

    def sum_gradients_in_step(self, zero: Any) -> None:
        """Have each step of DeepSpeed's optimizer `zero` sum the replicas' gradients, and use the norm of that sum.

        The norm that DeepSpeed would take can differ in its last bit between replicas, whose rings add in other orders.
        Under offload it would even be that of one replica's gradient, since it is taken on the way to the host.
        """
        if self.count == 1:
            return

        def sum_gradients() -> Tensor:
            return self._sum_gradients(_list_gradient_buffers(zero))

        if isinstance(zero, DeepSpeedZeroOptimizer_Stage3):
            zero._get_norm_groups = lambda: [sum_gradients()]
        elif isinstance(zero, BF16_Optimizer):
            list_gradients = zero.get_grads_for_norm

            def get_grads_for_norm(for_clipping: bool = False) -> Any:
                """Return the gradients to clip, or else a dense one that has the right norm, and none of experts."""
                return list_gradients(for_clipping=True) if for_clipping else ([sum_gradients()], {})

            zero.get_grads_for_norm = get_grads_for_norm
        else:
            # This check would see only one replica's gradients. A norm that is not finite counts as an overflow too.
            zero.has_overflow = lambda partition_gradients=True: False
            zero.scaled_global_norm = sum_gradients

    def cut_own_piece(self, shard: ParamShard) -> ParamShard:
        """Return the piece of a shard that this rank owns, as live views. It may be empty."""
        piece = self._own_slice(shard.stop - shard.start)
        tensors = {kind: tensor[piece] for kind, tensor in shard.tensors.items()}
        return ParamShard(shard.name, shard.start + piece.start, shard.start + piece.stop, tensors)

    def share_pieces(self, shards: Iterable[ParamShard]) -> None:
        """Overwrite each piece of the shards with its owner's weights and optimizer state. Collective."""
        if self.count == 1:
            return
        self._mesh.begin_batch(self._counterparts)
        for shard in shards:
            piece = self._own_slice(shard.stop - shard.start)
            for tensor in shard.tensors.values():
                tensor[: piece.start].zero_()
                tensor[piece.stop :].zero_()
                for bucket in self._stage_on_device([tensor]):
                    # As bytes, the sum with the others' zeros keeps every bit.
                    dist.all_reduce(bucket.view(torch.uint8), group=self._counterparts)

    def check_weights_equal(self, shards: Sequence[ParamShard]) -> None:
        """Raise on all ranks if the checksum of any shard's weights differs between counterparts. Collective.

        Nothing tells which replica is right, so none may overwrite another, and the step must not be saved.
        """
        if self.count == 1:
            return
        mesh = self._mesh
        differences = torch.zeros(self.size, dtype=torch.int64, device=mesh.device)
        mesh.begin_batch(self._counterparts)
        if shards:
            # Integers give the same sum in any order. It wraps around, and a wider one would copy the weights.
            sums = [shard.tensors[WEIGHT].view(torch.int32).sum(dtype=torch.int32) for shard in shards]
            checksums = torch.stack(sums).to(mesh.device)
            largest = checksums.clone()
            dist.all_reduce(largest, dist.ReduceOp.MAX, group=self._counterparts)
            differences[self.rank] += (checksums != largest).sum()

        differences = mesh.sum(differences)
        if differences.any():
            counterparts = range(int(differences.nonzero()[0]), mesh.size, self.size)
            names = ", ".join(f"{rank} on {mesh.hosts[rank]}" for rank in counterparts)
            raise AllRanksError(
                f"The replicas' weights differ after a step, among the ranks {names}. One of those devices is faulty, "
                "or they are of different kinds. The step is not saved. Resume on equal, sound nodes, or with "
                "parallel.replicas=1."
            )

    def _sum_gradients(self, buffers: list[Tensor]) -> Tensor:
        """Sum gradients over the replicas, in place, and return the norm of the whole model's. Collective."""
        squared_norm = torch.zeros((), dtype=torch.float64, device=self._mesh.device)
        self._mesh.begin_batch(self._counterparts)
        for bucket in self._stage_on_device(buffers):
            dist.all_reduce(bucket, group=self._counterparts)
            # Each value is counted by just one of the ranks that now hold it.
            own_piece = bucket[self._own_slice(len(bucket))]
            squared_norm += torch.linalg.vector_norm(own_piece, dtype=torch.float64).square()
        return self._mesh.sum(squared_norm).sqrt().to(buffers[0].device, torch.float32)

    def _stage_on_device(self, tensors: Iterable[Tensor]) -> Iterator[Tensor]:
        """Yield tensors a flat bucket at a time, on the device. A bucket of a host tensor is copied back afterwards."""
        for tensor in tensors:
            for bucket in tensor.view(-1).split(self._bucket_size):
                staged = bucket.to(self._mesh.device)
                yield staged
                if staged is not bucket:
                    bucket.copy_(staged)

    def _own_slice(self, length: int) -> slice:
        """Return this replica's piece of `length` values."""
        return slice(length * self.index // self.count, length * (self.index + 1) // self.count)


def _list_gradient_buffers(zero: Any) -> list[Tensor]:
    """Return the fp32 tensors that hold this rank's shard of the gradients, at the time when `zero` takes their norm.

    Their padding is zero.
    """
    if isinstance(zero, BF16_Optimizer):
        # It keeps whole gradients, of which the step reads only these parts.
        return list(zero.fp32_groups_gradient_flat_partition)

    if isinstance(zero, DeepSpeedZeroOptimizer_Stage3):
        if not zero.offload_optimizer:
            return [zero.grad_partitions_flat_buffer]
        if torch.cuda.is_initialized():
            # Their copies to the host may still be under way.
            torch.cuda.synchronize()
        return [master.grad for master in zero.fp32_partitioned_groups_flat]

    if zero.cpu_offload:
        return [master.grad for master in zero.single_partition_of_fp32_groups]
    buffers: list[Tensor] = []
    for index in range(len(zero.bit16_groups)):
        # In bf16 a group's gradients are one flat tensor, and in fp32 each parameter has its own.
        flat = zero._get_preflattened_grad_partition(index)
        buffers += zero.averaged_gradients[index] if flat is None else [flat]
    return buffers
