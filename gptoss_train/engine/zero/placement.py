"""Keeping the host from running far ahead of the device under ZeRO-3.

Giving a meta model its storage, in the form that ZeRO and expert parallelism need.
"""

import functools
from collections import deque
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

import deepspeed
import torch
import torch.distributed as dist
from deepspeed.accelerator import get_accelerator
from deepspeed.moe.layer import MoE
from deepspeed.utils import groups, set_z3_leaf_modules

from gptoss_train.config.parallelism import ParallelConfig
from gptoss_train.model.gpt_oss import Block, GptOss
from gptoss_train.model.parameters import Declaration
from gptoss_train.model.weights import allocate, parameter_declarations
from gptoss_train.optim.muon import RankRange


def hold_host_back(model: GptOss) -> None:
    """A block's weights are gathered only once the device has finished the block two before it.

    The host allocates them when it issues the gather, and their memory is not reused until the device is done with
    them. In the forward pass DeepSpeed waits only for the gathers themselves, so the host could take memory for many
    blocks, and the allocator would then stall to free it. The backward pass is held back by its reductions.
    """
    if get_accelerator().is_synchronized_device():
        return
    finished: deque[Any] = deque(maxlen=2)

    def before(*_: object) -> None:
        if len(finished) == 2:
            finished[0].synchronize()

    def after(*_: object) -> None:
        finished.append(get_accelerator().Event())
        finished[-1].record()

    for block in model.layers:
        block.register_forward_pre_hook(before, prepend=True)
        block.register_forward_hook(after)


class _ExpertMarker(MoE):
    """Stages 1 and 2 reduce expert gradients over the right ranks only if the model holds an instance of `MoE`."""

    def __init__(self, experts: int, degree: int) -> None:
        torch.nn.Module.__init__(self)
        self.num_experts, self.num_local_experts = experts, experts // degree
        self.expert_group_name = expert_group_name(degree)

    def set_deepspeed_parallelism(self, *_: object) -> None:
        pass


class _Partitioner(deepspeed.zero.Init):
    """Gives the gathers of weights communicators of their own.

    NCCL launches collectives in the order they were issued, over all communicators. A gather that queued behind a
    reduction of gradients would hold up every exchange issued after it.
    """

    def get_partition_dp_group(self, param: Any) -> dist.ProcessGroup:
        return _gathering_group(dist.get_world_size() // param.ds_process_group.size())


@functools.cache
def _gathering_group(stride: int) -> dist.ProcessGroup:
    ranks = range(dist.get_world_size())
    return dist.new_subgroups_by_enumeration([list(ranks[first::stride]) for first in range(stride)])[0]


def expert_group_name(degree: int) -> str:
    return f"ep_size_{degree}"


def place(
    model: GptOss,
    parallel: ParallelConfig,
    device: torch.device,
    dtype: torch.dtype,
    settings: dict[str, Any],
    freeze: Collection[str],
) -> None:
    """Allocate zeros. At stage 3 each parameter is partitioned before the next one exists."""
    deepspeed.init_distributed(dist.get_backend())
    degree, group_name, partitioned = parallel.expert, expert_group_name(parallel.expert), parallel.zero_stage == 3
    if degree > 1:
        groups._create_expert_and_data_parallel(degree)
    # Gathered one by one, weights need no copy out of a common buffer. But they queue, which an exchange of rows would
    # wait for. Only the partitioner is told, since the engine would stop prefetching.
    zero = settings["zero_optimization"] | {"stage3_allgather_sequential": degree == 1}
    own = settings | {"zero_optimization": zero}
    partitioner = _Partitioner(config_dict_or_path=own, dtype=dtype) if partitioned else None
    for _, parameter, declared in _parameters(model):
        trained = declared.role not in freeze
        allocate(parameter, torch.zeros(parameter.shape, device=device, dtype=dtype), trained)
        if degree > 1 and declared.split_by_expert and (trained or partitioned):  # stages 1 and 2 ignore the frozen
            parameter.allreduce, parameter.group_name = False, group_name
            # Without these, stage 3 would average different experts' gradients, and say nothing.
            parameter.ds_zero_placement_family = "autoep_expert" if partitioned else None
            parameter.ds_zero_partition_group_name = group_name
            parameter.ds_zero_partition_process_group = groups._get_expert_data_parallel_group(group_name)
        if partitioner:
            partitioner._convert_to_zero_parameters([parameter])
    if partitioned:
        # A block is gathered whole, so that the same collectives run on every rank and recomputation finds its weights.
        set_z3_leaf_modules(model, [Block])
        hold_host_back(model)
        if not model.embedding.weight.requires_grad and any(each.requires_grad for each in model.layers.parameters()):
            model.layers[0].register_forward_pre_hook(_differentiate_input)
    elif any(hasattr(parameter, "group_name") for parameter in model.parameters()):
        model.add_module("expert_marker", _ExpertMarker(model.config.num_local_experts, degree))


def _differentiate_input(_: object, arguments: tuple[Any, ...]) -> tuple[Any, ...]:
    """Stage 3 reduces a block's gradients when its input's is ready. If it has none, that is before they exist."""
    x, *rest = arguments
    return x if x.requires_grad else x.detach().requires_grad_(), *rest


class LocalRange(NamedTuple):
    """The range, in the flattened whole, of the weights that this rank keeps of one parameter."""

    name: str
    parameter: Any
    start: int
    stop: int
    copy: int  # which of the ranks that keep this range it is
    copies: int

    @property
    def storage(self) -> torch.Tensor:
        return getattr(self.parameter, "ds_tensor", self.parameter).detach().view(-1)


def held_ranges(model: GptOss, parallel: ParallelConfig) -> Iterator[LocalRange]:
    for name, parameter, declared in _parameters(model):
        degree = parallel.expert if declared.split_by_expert else 1
        size, (copy, block) = declared.size // degree, divmod(dist.get_rank(), degree)
        if parallel.zero_stage < 3:
            yield LocalRange(name, parameter, block * size, (block + 1) * size, copy, dist.get_world_size() // degree)
        else:
            each = parameter.ds_tensor.ds_numel  # the last ranks' partitions end in padding
            start = min(each * dist.get_rank(parameter.ds_process_group), size)
            yield LocalRange(name, parameter, block * size + start, block * size + min(start + each, size), 0, 1)


def updated_spans(declared: Declaration, degree: int, before: int, each: int) -> list[RankRange]:
    """What every rank updates of a parameter, in the order of the ranks. Some of the spans may be empty.

    The ranks that hold the same values take `each` in turn, from a run in which `before` values precede them.
    """
    degree = degree if declared.split_by_expert else 1
    size, spans = declared.size // degree, []
    for rank in range(dist.get_world_size()):
        turn, block = divmod(rank, degree)
        start, stop = (block * size + min(max(each * edge - before, 0), size) for edge in (turn, turn + 1))
        spans.append(RankRange(start, stop, rank))
    return spans


def _parameters(model: GptOss) -> Iterator[tuple[str, Any, Declaration]]:
    """Untyped, because DeepSpeed keeps its state in attributes that it adds to them."""
    declared = parameter_declarations(model.config)
    return ((name, parameter, declared[name]) for name, parameter in model.named_parameters())
