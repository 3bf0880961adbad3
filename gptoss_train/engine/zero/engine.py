"""DeepSpeed's configuration.

A model and its optimizer under ZeRO, behind plain tensors.
"""

import contextlib
import math
from collections.abc import Callable, Collection, Iterator
from typing import Any

import deepspeed
import torch
import torch.distributed as dist
from deepspeed.runtime.bf16_optimizer import BF16_Optimizer
from deepspeed.runtime.zero.parameter_offload import FWD_MODULE_STACK
from deepspeed.utils import groups as process_groups
from torch import Tensor, nn

from gptoss_train.checkpoint.manifest import WEIGHT
from gptoss_train.checkpoint.store import ParamShard
from gptoss_train.config.model import ModelConfig
from gptoss_train.config.optimization import MUON, StepConfig
from gptoss_train.config.parallelism import MachineConfig
from gptoss_train.engine.zero.placement import LocalRange, expert_group_name, held_ranges, place, updated_spans
from gptoss_train.model.gpt_oss import GptOss
from gptoss_train.model.weights import Weights, fill, parameter_declarations
from gptoss_train.optim.muon import RankRange, ShardedOrthogonalizer, assign_owners
from gptoss_train.optim.optimizer import (
    FlatGroup,
    OptimizerUpdate,
    ShardedOptimizer,
    ShardSlice,
    UpdateRule,
    update_rules,
)
from gptoss_train.planning.parameter_sizes import ParameterSizes, ZeroBuckets


def deepspeed_settings(
    machine: MachineConfig,
    device: torch.device,
    dtype: torch.dtype,
    model: ModelConfig,
    clip_norm: float,
    freeze: Collection[str],
) -> dict[str, Any]:
    buckets = ZeroBuckets.of(
        ParameterSizes.of(model), ParameterSizes.of(model, without=freeze), machine.parallel.expert
    )
    stage, bucket, on_gpu = machine.parallel.zero_stage, buckets.size, device.type == "cuda"
    zero: dict[str, Any] = {
        "stage": stage,
        "overlap_comm": on_gpu and stage > 1,  # stage 1 forbids it when accumulation is ours
        "reduce_bucket_size": bucket,
        "allgather_bucket_size": bucket - bucket % 8,
        # Stage 2, and stage 1 in fp32 or with offload, then reduce each gradient to its owner, for half the bytes of an
        # all-reduce. With overlap_comm, the price is that the host waits for the device before each reduction.
        "use_multi_rank_bucket_allreduce": False,
    }
    if stage == 3:
        zero |= {
            "reduce_bucket_size": buckets.stage3_reduce_size,
            "stage3_prefetch_bucket_size": buckets.prefetch_size,
            "stage3_max_live_parameters": buckets.max_live_parameters,
            "stage3_max_reuse_distance": 0,  # release each layer after use, so that the peak is predictable
            "stage3_param_persistence_threshold": buckets.persistence_threshold,
            "sub_group_size": bucket,
        }
    if machine.memory.offload_optimizer:
        zero["offload_optimizer"] = {"device": "cpu", "pin_memory": on_gpu}
    return {
        "zero_optimization": zero,
        "zero_allow_untested_optimizer": True,  # its list lacks subclasses
        "zero_force_ds_cpu_optimizer": False,
        # DeepSpeed scales gradients wrongly once its own accumulation count changes, so it is never told of one.
        "train_micro_batch_size_per_gpu": 1,
        "gradient_accumulation_steps": 1,
        "managed_gradient_accumulation": False,
        "gradient_clipping": clip_norm,
        "bf16": {"enabled": dtype == torch.bfloat16},
        # By default both the sum over micro-batches and the sum over ranks are taken in bf16.
        "data_types": {"grad_accum_dtype": "fp32"},
        "communication_data_type": "fp32",
        "timers": {"throughput": {"enabled": False}},  # it synchronises the device at every pass
    }


class ZeroEngine:
    """`module` is what gets called, and `model`, on the meta device, is the part of it that has the parameters."""

    def __init__(
        self, module: nn.Module, model: GptOss, config: StepConfig, device: torch.device, dtype: torch.dtype
    ) -> None:
        self._model, self._parallel, self._norm_limit = model, config.parallel, math.inf
        self._device, self._dtype = device, dtype
        self._declared, self._rules = parameter_declarations(model.config), update_rules(config, model.config)
        settings = deepspeed_settings(config, device, dtype, model.config, config.optimizer.clip_norm, config.freeze)
        place(model, config.parallel, device, dtype, settings, config.freeze)
        self._optimizer = ShardedOptimizer(self._groups(), config.optimizer, self._within_limit)
        self._engine, self._zero, *_ = deepspeed.initialize(model=module, optimizer=self._optimizer, config=settings)
        self._connect_expert_groups()
        self.shares: list[ParamShard] = []  # filled by `load`

    def __call__(self, *args: Any) -> Any:
        result = self._engine(*args)
        if self._parallel.zero_stage == 3 and not torch.is_grad_enabled():
            # DeepSpeed has prefetched for a backward pass. A gather that nothing waits for would keep its buffers.
            self._zero.parameter_offload.get_param_coordinator()._clean_inflight_param_registry()
        return result

    def backward(self, loss: Tensor) -> None:
        """Adds to the gradients. They are averaged over all ranks, and not divided by anything else."""
        self._engine.backward(loss, scale_wrt_gas=False)

    def step(self, update: OptimizerUpdate, norm_limit: float = math.inf) -> float:
        """Returns the gradient norm before clipping. Nothing changes if that is not finite or passes the limit."""
        self._optimizer.update, self._norm_limit = update, norm_limit
        self._engine.step()
        return math.nan if self._zero.overflow else float(self._zero._global_grad_norm)

    def load(self, read: Callable[..., Tensor], updates: int | None = None) -> None:
        """Fill this rank's share from `Weights.read`. Given the count of `updates` so far, the state too."""
        self.shares, trained = [], {share.name: share for share in self._trained_shares(updates or 0)}
        for held in held_ranges(self._model, self._parallel):
            share = trained.get(held.name) if held.name in self._rules else _frozen_share(held)
            if share and share.frozen:
                fill(held.storage, read, held.name, held.start, held.stop)
            if share and share.stop > share.start:
                self.shares.append(share)
                for kind, tensor in share.tensors.items():
                    if kind == WEIGHT:
                        fill(tensor, read, share.name, share.start, share.stop)
                    elif updates is not None:
                        fill(tensor, read, share.name, share.start, share.stop, kind)
        if self._parallel.zero_stage < 3:
            self._zero.update_lp_params()
        else:
            self._zero._partition_all_parameters()
            for index in range(len(self._masters())):
                self._zero._reassign_or_swap_out_partitioned_parameters(index)

    def close(self) -> None:
        self.shares.clear()  # a user's callback may keep its view of the run, and so this list
        _destroy(self._engine)

    def _connect_expert_groups(self) -> None:
        """Have NCCL take the buffers now that it would take in the first step, when the device may be full."""
        if not any(group.get("moe") for group in self._groups()):
            return
        name = expert_group_name(self._parallel.expert)
        probe = torch.zeros(1, device=self._device)
        dist.all_reduce(probe, group=process_groups._get_expert_data_parallel_group(name))
        if self._parallel.zero_stage == 3 or isinstance(self._zero, BF16_Optimizer):  # these sum the norm over it
            dist.all_reduce(probe, group=process_groups._get_expert_parallel_group(name))

    def _within_limit(self) -> bool:
        return self._norm_limit == math.inf or float(self._zero._global_grad_norm) <= self._norm_limit

    def _masters(self) -> list[Tensor]:
        """The flat fp32 tensors that the optimizer updates."""
        if self._parallel.zero_stage == 3:
            return self._zero.fp32_partitioned_groups_flat
        if isinstance(self._zero, BF16_Optimizer):
            return self._zero.fp32_groups_flat_partition
        return self._zero.single_partition_of_fp32_groups

    def _groups(self) -> list[dict[str, Any]]:
        degree = self._parallel.expert
        groups: dict[tuple[bool, UpdateRule], dict[str, Any]] = {}
        for name, rule in self._rules.items():
            group: dict[str, Any] = {"params": [], "names": []}
            if split := degree > 1 and self._declared[name].split_by_expert:
                group |= {"moe": True, "name": expert_group_name(degree)}
            group = groups.setdefault((split, rule), group)
            group["params"].append(self._model.get_parameter(name))
            group["names"].append(name)
        # Stage 3 reduces a block's gradients in this order, and holds the last bucket back until the next block's come.
        # With the experts first, their long reduction starts at once, and no other is left queuing behind it.
        return sorted(groups.values(), key=lambda group: "moe" not in group)

    def _contents(self) -> list[list[str]]:
        """The parameters that each of the flat tensors is a part of. It is the same on every rank."""
        groups = [group["names"] for group in self._optimizer.param_groups]
        if self._parallel.zero_stage < 3:
            return groups
        names = {id(parameter): name for name, parameter in self._model.named_parameters()}
        return [[names[id(parameter)] for parameter in group] for group in self._zero.fp16_groups]

    def _part(self, master: Tensor, names: list[str]) -> FlatGroup:
        held, pieces, rule = {}, [], self._rules[names[0]]
        for name in names:
            held[name], offset = self._locate(name, master)
            start, stop, _ = held[name][dist.get_rank()]
            if stop > start:
                pieces.append(ShardSlice(name, start, stop, offset))
        if rule.algorithm != MUON:
            return FlatGroup(rule, pieces, None)
        assignments = assign_owners(self._declared, held, dist.get_world_size())
        return FlatGroup(rule, pieces, ShardedOrthogonalizer(assignments, pieces, self._device, self._dtype))

    def _locate(self, name: str, master: Tensor) -> tuple[list[RankRange], int]:
        """What every rank updates of a parameter, and where this rank's span begins in `master`."""
        parameter: Any = self._model.get_parameter(name)
        declared, degree = self._declared[name], self._parallel.expert
        if self._parallel.zero_stage == 3:  # each parameter is cut by itself
            _, offset, _ = self._zero.grad_position[self._zero.get_param_id(parameter)]
            return updated_spans(declared, degree, 0, parameter.ds_tensor.ds_numel), offset
        # The parameter is a view of its group's flat weights, which are cut as a whole.
        spans = updated_spans(declared, degree, parameter.storage_offset(), master.numel())
        mapping, own = parameter._hp_mapping, spans[dist.get_rank()]
        assert own.stop - own.start == (mapping.lp_fragment_address.numel if mapping else 0)
        return spans, mapping.hp_fragment_address.start if mapping else 0

    def _trained_shares(self, updates: int) -> Iterator[ParamShard]:
        for master, names in zip(self._masters(), self._contents(), strict=True):
            part = self._part(master, names)
            self._optimizer.adopt(master, part, updates)
            flat = {WEIGHT: master.detach()} | {kind: self._optimizer.state[master][kind] for kind in part.rule.state}
            for piece in part.pieces:
                yield ParamShard(
                    piece.name, piece.start, piece.stop, {kind: piece.of(each) for kind, each in flat.items()}
                )


def _frozen_share(held: LocalRange) -> ParamShard:
    """The device may have rounded its copy, so the host keeps the exact values for checkpoints."""
    start, stop = (held.start + (held.stop - held.start) * part // held.copies for part in (held.copy, held.copy + 1))
    return ParamShard(held.name, start, stop, {WEIGHT: torch.empty(stop - start)}, frozen=True)


@contextlib.contextmanager
def sharded_for_inference(
    module: nn.Module, model: GptOss, weights: Weights, machine: MachineConfig, device: torch.device, dtype: torch.dtype
) -> Iterator[nn.Module]:
    """Lay the weights out as in training, with no optimizer. It gives what to call in place of `module`."""
    settings = deepspeed_settings(machine, device, dtype, model.config, 0.0, ())
    settings["zero_optimization"].pop("offload_optimizer", None)
    place(model, machine.parallel, device, dtype, settings, ())
    for held in held_ranges(model, machine.parallel):
        fill(held.storage, weights.read, held.name, held.start, held.stop)
    if machine.parallel.zero_stage < 3:
        yield module
        return
    del settings["managed_gradient_accumulation"]
    engine = deepspeed.initialize(model=module, config=settings)[0]
    try:
        yield engine
    finally:
        _destroy(engine)


def _destroy(engine: Any) -> None:
    engine.destroy()
    # A forward pass that has raised leaves its modules on this global stack, where they would keep their weights.
    own = set(engine.module.modules())
    FWD_MODULE_STACK[:] = [module for module in FWD_MODULE_STACK if module not in own]
