"""A model and its optimizer under DeepSpeed's ZeRO, behind plain tensors.

DeepSpeed shards, gathers and reduces. Accumulation over micro-batches, the optimizer, loading and saving are ours.
`ZeroEngine` finds this rank's part of each parameter in DeepSpeed's flat tensors and offers it as a `ParamShard`, so
that nothing else has to know which of DeepSpeed's three optimizer classes is at work.

A *master* is one of those flat tensors: this rank's shard of the fp32 weights of a group of parameters. A *rule* is a
parameter's algorithm, learning rate and decay (see `optim.optimizer`). "Stage" here always means the ZeRO stage.
"""

import contextlib
import math
from collections.abc import Callable, Iterator
from typing import Any

import deepspeed
import torch
import torch.distributed as dist
from deepspeed.runtime.bf16_optimizer import BF16_Optimizer
from deepspeed.runtime.zero.parameter_offload import FWD_MODULE_STACK
from torch import Tensor, nn

from gptoss_train.checkpoint.manifest import WEIGHT
from gptoss_train.checkpoint.store import ParamShard
from gptoss_train.config.model import Role
from gptoss_train.config.optimization import MUON, StepConfig
from gptoss_train.config.parallelism import MachineConfig
from gptoss_train.distributed.mesh import Mesh
from gptoss_train.engine.zero.expert_gradients import take_over_expert_gradients
from gptoss_train.engine.zero.placement import allocate_model, list_local_ranges, list_updated_ranges
from gptoss_train.engine.zero.process_groups import (
    expert_group_name,
    get_expert_data_parallel_group,
    get_expert_norm_group,
    use_replica_groups,
)
from gptoss_train.engine.zero.replicas import Replicas
from gptoss_train.model.gpt_oss import GptOss
from gptoss_train.model.spec import ModelSpec
from gptoss_train.model.weights import fill
from gptoss_train.optim.muon import RankRange, ShardedOrthogonalizer, assign_owners
from gptoss_train.optim.optimizer import (
    FlatGroup,
    OptimizerUpdate,
    ShardedOptimizer,
    ShardSlice,
    UpdateRule,
    make_update_rules,
)
from gptoss_train.planning.parameter_sizes import ZeroBuckets


def deepspeed_settings(
    machine: MachineConfig,
    device: torch.device,
    dtype: torch.dtype,
    spec: ModelSpec,
    clip_norm: float,
) -> dict[str, Any]:
    """Return DeepSpeed's configuration.

    Args:
        machine: The ZeRO stage, the expert degree and whether the optimizer is offloaded.
        device: This rank's device. Communication overlaps computation only on a GPU.
        dtype: The dtype of the weights that the passes compute with.
        spec: The model, whose sizes decide those of the buckets.
        clip_norm: The gradient norm to clip to. 0 turns clipping off.
    """
    return {
        "zero_optimization": _zero_settings(machine, spec, on_gpu=device.type == "cuda"),
        # DeepSpeed accepts only the optimizer classes on its own list, and ours is not among them.
        "zero_allow_untested_optimizer": True,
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
        # This timer would synchronise the device at every pass.
        "timers": {"throughput": {"enabled": False}},
    }


def _zero_settings(machine: MachineConfig, spec: ModelSpec, on_gpu: bool) -> dict[str, Any]:
    """Return the `zero_optimization` section, with the bucket sizes whose memory the planner counts."""
    stage = machine.parallel.zero_stage
    buckets = ZeroBuckets.for_model(spec, machine.parallel.expert)
    settings: dict[str, Any] = {
        "stage": stage,
        # Stage 1 forbids overlap unless DeepSpeed manages the gradient accumulation.
        "overlap_comm": on_gpu and stage > 1,
        "reduce_bucket_size": buckets.size,
        "allgather_bucket_size": buckets.size - buckets.size % 8,
        # Stage 2, and stage 1 in fp32 or with offload, then reduce each gradient to its owner, for half the bytes of an
        # all-reduce. With overlap_comm, the price is that the host waits for the device before each reduction.
        "use_multi_rank_bucket_allreduce": False,
    }
    if stage == 3:
        settings |= {
            "stage3_prefetch_bucket_size": buckets.prefetch_size,
            "stage3_max_live_parameters": buckets.max_live_parameters,
            # Each layer is released after use, so that the peak is predictable.
            "stage3_max_reuse_distance": 0,
            "stage3_param_persistence_threshold": buckets.persistence_threshold,
            "sub_group_size": buckets.size,
        }
    if machine.memory.offload_optimizer:
        settings["offload_optimizer"] = {"device": "cpu", "pin_memory": on_gpu}
    return settings


class ZeroEngine:
    """DeepSpeed's engine around our model and optimizer. All its methods are collective."""

    def __init__(
        self,
        module: nn.Module,
        model: GptOss,
        spec: ModelSpec,
        config: StepConfig,
        mesh: Mesh,
        dtype: torch.dtype,
    ) -> None:
        """Allocate and shard the model, with weights of zero until `load` fills them.

        Args:
            module: The module that DeepSpeed wraps and calls: the model with its loss.
            model: The submodule that has the parameters, still on the meta device.
            spec: What `model` was built from.
            config: The settings of the parallelism and the optimizer.
            mesh: This rank's device and its place in the job.
            dtype: The dtype of the weights that the passes compute with.
        """
        device = mesh.device
        self._model = model
        self._spec = spec
        self._parallel = config.parallel
        self._device = device
        self._dtype = dtype
        self._rules = make_update_rules(spec, config.optimizer)
        self._norm_limit = math.inf
        self.replicas = Replicas(config.parallel, mesh, spec)
        # This rank's parts of the trained weights in fp32, and of the optimizer's state. `load` lists them.
        self._updated_shards: list[ParamShard] = []
        # The pieces of those that this rank owns. Over all ranks of all replicas, they hold each value once.
        self.shards: list[ParamShard] = []
        # Sinks are logged at every step, and frozen ones are in no shard. These are their whole values, by name.
        self.frozen_sinks: dict[str, Tensor] = {}

        settings = deepspeed_settings(config, device, dtype, spec, config.optimizer.clip_norm)
        with contextlib.ExitStack() as groups:
            groups.enter_context(use_replica_groups(config.parallel))
            allocate_model(
                model,
                spec=spec,
                parallel=config.parallel,
                device=device,
                dtype=dtype,
                settings=settings,
            )
            self._optimizer = ShardedOptimizer(
                self._make_param_groups(), config.optimizer, config.seed, self._within_limit
            )
            # `_zero` is DeepSpeed's wrapper of our optimizer, which owns the flat tensors.
            self._engine, self._zero, *_ = deepspeed.initialize(
                model=module,
                optimizer=self._optimizer,
                config=settings,
            )
            self.replicas.sum_gradients_in_step(self._zero)
            self._warm_up_expert_groups()
            self._expert_gradients = take_over_expert_gradients(model, self._zero, mesh)
            self._groups = groups.pop_all()

    def __call__(self, *args: Any) -> Any:
        """Run the module's forward pass."""
        result = self._engine(*args)
        if self._parallel.zero_stage == 3 and not torch.is_grad_enabled():
            # DeepSpeed has prefetched for a backward pass. A gather that nothing waits for would keep its buffers.
            self._zero.parameter_offload.get_param_coordinator()._clean_inflight_param_registry()
        return result

    def backward(self, loss: Tensor) -> None:
        """Add to the gradients. They are averaged over each replica's ranks, and `step` sums the replicas'."""
        self._engine.backward(loss, scale_wrt_gas=False)

    def step(self, update: OptimizerUpdate, norm_limit: float = math.inf) -> float:
        """Update the weights, and return the gradient norm before clipping.

        Nothing changes if that norm is not finite or passes the limit.
        """
        self._optimizer.update = update
        self._norm_limit = norm_limit
        self._expert_gradients.before_step()
        self._engine.step()
        self._expert_gradients.after_step()
        self.replicas.check_weights_equal(self._updated_shards)
        if self._zero.overflow:
            return math.nan
        return float(self._zero._global_grad_norm)

    def load(self, read: Callable[..., Tensor], updates_done: int | None = None) -> None:
        """Fill this rank's part of the model, and list its shards of the trained parameters in `shards`.

        Args:
            read: A `Weights.read`. Frozen sinks apart, it is asked only for the ranges that this rank keeps.
            updates_done: For a resume, the optimizer's steps so far. Its state is then read too.
        """
        trained_shards = {shard.name: shard for shard in self._register_masters(updates_done or 0)}
        self._updated_shards = list(trained_shards.values())
        self.shards = []
        for local in list_local_ranges(self._model, self._spec, self._parallel):
            declared = self._spec.declarations[local.name]
            if declared.frozen:
                # It has no master copy from which DeepSpeed could fill the device's.
                fill(local.storage, read, local.name, local.start, local.stop, local.kind)
                if declared.role is Role.SINKS:
                    self.frozen_sinks[local.name] = read(local.name, 0, declared.size).to(self._device, copy=True)
            elif local.name in trained_shards:
                shard = self.replicas.cut_own_piece(trained_shards[local.name])
                _fill_shard(shard, read, with_state=updates_done is not None)
                if shard.stop > shard.start:
                    self.shards.append(shard)
        self.replicas.share_pieces(self._updated_shards)
        self._copy_masters_to_model()

    def close(self) -> None:
        """Let go of the model, so that its memory can be freed."""
        # The list is emptied in place, because a user's callback may still hold a reference to it.
        self.shards.clear()
        self._expert_gradients.close()
        self._updated_shards.clear()
        with self._groups:
            _destroy(self._engine)

    def _make_param_groups(self) -> list[dict[str, Any]]:
        """Group the trained parameters by their rule, and by whether expert parallelism splits them."""
        degree = self._parallel.expert
        groups: dict[tuple[bool, UpdateRule], dict[str, Any]] = {}
        for name, rule in self._rules.items():
            is_split = degree > 1 and self._spec.declarations[name].split_by_expert
            group = groups.setdefault((is_split, rule), {"params": [], "names": []})
            if is_split:
                group.update(moe=True, name=expert_group_name(degree))
            group["params"].append(self._model.get_parameter(name))
            group["names"].append(name)
        # Stage 3 reduces a block's gradients in this order, and holds the last bucket back until the next block's come.
        # With the experts first, their reduction starts at once where it is DeepSpeed's, as under offload.
        return sorted(groups.values(), key=lambda group: "moe" not in group)

    def _warm_up_expert_groups(self) -> None:
        """Make NCCL allocate its buffers for the experts' groups now. In the first step the device may be full."""
        trains_experts = any(self._spec.declarations[name].split_by_expert for name in self._rules)
        if self._parallel.expert == 1 or not trains_experts:
            return
        probe = torch.zeros(1, device=self._device)
        dist.all_reduce(probe, group=get_expert_data_parallel_group(self._parallel))
        # These two optimizers also sum the gradient's norm over the expert-parallel group, unless the replicas take it.
        sums_norm = self._parallel.zero_stage == 3 or isinstance(self._zero, BF16_Optimizer)
        if sums_norm and self.replicas.count == 1:
            dist.all_reduce(probe, group=get_expert_norm_group(self._parallel))

    def _within_limit(self) -> bool:
        """Return whether the gradient norm of the step in progress allows the update."""
        # Reading the norm waits for the device, so it is not read unless there is a limit.
        if self._norm_limit == math.inf:
            return True
        return float(self._zero._global_grad_norm) <= self._norm_limit

    def _get_masters(self) -> list[Tensor]:
        """Return this rank's flat fp32 tensors, which the optimizer updates.

        DeepSpeed has a class for stage 3, one for stage 1 in bf16 without offload, and one for all the rest. Each keeps
        these tensors under another name.
        """
        if self._parallel.zero_stage == 3:
            return self._zero.fp32_partitioned_groups_flat
        if isinstance(self._zero, BF16_Optimizer):
            return self._zero.fp32_groups_flat_partition
        return self._zero.single_partition_of_fp32_groups

    def _list_names_by_master(self) -> list[list[str]]:
        """Return, for each master, the names of its group's parameters. The result is the same on every rank."""
        if self._parallel.zero_stage < 3:
            return [group["names"] for group in self._optimizer.param_groups]
        # Stage 3 cuts each group into smaller ones.
        names = {id(parameter): name for name, parameter in self._model.named_parameters()}
        return [[names[id(parameter)] for parameter in group] for group in self._zero.fp16_groups]

    def _register_masters(self, updates_done: int) -> Iterator[ParamShard]:
        """Tell the optimizer what each flat tensor holds, and yield this rank's shard of each trained parameter."""
        for master, names in zip(self._get_masters(), self._list_names_by_master(), strict=True):
            group = self._describe_master(master, names)
            self._optimizer.register(master, group, updates_done)
            flat_tensors = {WEIGHT: master.detach()}
            for state in group.rule.state:
                flat_tensors[state] = self._optimizer.state[master][state]
            for part in group.slices:
                views = {kind: part.view(flat) for kind, flat in flat_tensors.items()}
                yield ParamShard(part.name, part.start, part.stop, views)

    def _describe_master(self, master: Tensor, names: list[str]) -> FlatGroup:
        """Work out which parts of the named parameters a flat tensor holds, and under Muon who owns each matrix."""
        ranges_by_name = {}
        slices = []
        for name in names:
            ranges, offset = self._locate(name, master)
            ranges_by_name[name] = ranges
            local = ranges[self.replicas.rank]
            if local.stop > local.start:
                slices.append(ShardSlice(name, local.start, local.stop, offset))

        rule = self._rules[names[0]]
        if rule.algorithm != MUON:
            return FlatGroup(rule, slices, orthogonalize=None)
        assignments = assign_owners(self._spec.declarations, ranges_by_name, self.replicas.size)
        group = self.replicas.get_exchange_group()
        return FlatGroup(rule, slices, ShardedOrthogonalizer(assignments, slices, group, self._device, self._dtype))

    def _locate(self, name: str, master: Tensor) -> tuple[list[RankRange], int]:
        """Return the range of a parameter that each of a replica's ranks updates, and where ours begins in `master`."""
        parameter: Any = self._model.get_parameter(name)
        declared = self._spec.declarations[name]
        parallel = self._parallel
        if parallel.zero_stage == 3:
            # Each parameter is cut by itself.
            _, offset, _ = self._zero.grad_position[self._zero.get_param_id(parameter)]
            ranges = list_updated_ranges(declared, parallel, offset=0, partition_size=parameter.ds_tensor.ds_numel)
            return ranges, offset

        # The parameter is a view of its group's flat weights, which are cut as a whole.
        ranges = list_updated_ranges(declared, parallel, parameter.storage_offset(), partition_size=master.numel())
        local = ranges[self.replicas.rank]
        # DeepSpeed knows only this rank's range, and has no mapping if that is empty.
        mapping = parameter._hp_mapping
        if not mapping:
            assert local.stop == local.start
            return ranges, 0
        assert local.stop - local.start == mapping.lp_fragment_address.numel
        return ranges, mapping.hp_fragment_address.start

    def _copy_masters_to_model(self) -> None:
        """Give the model the fp32 weights in its own dtype, as DeepSpeed does after each step."""
        if self._parallel.zero_stage < 3:
            self._zero.update_lp_params()
            return
        self._zero._partition_all_parameters()
        for index in range(len(self._get_masters())):
            self._zero._reassign_or_swap_out_partitioned_parameters(index)


def _fill_shard(shard: ParamShard, read: Callable[..., Tensor], with_state: bool) -> None:
    """Read a shard's weights. Its optimizer state is read too if `with_state` is set, and otherwise stays zero."""
    for kind, tensor in shard.tensors.items():
        if kind == WEIGHT:
            fill(tensor, read, shard.name, shard.start, shard.stop)
        elif with_state:
            fill(tensor, read, shard.name, shard.start, shard.stop, kind)


@contextlib.contextmanager
def shard_for_inference(
    module: nn.Module,
    model: GptOss,
    spec: ModelSpec,
    machine: MachineConfig,
    device: torch.device,
    dtype: torch.dtype,
) -> Iterator[nn.Module]:
    """Load and shard the weights as in training, with no optimizer, for the duration of a `with` block. Collective.

    Args:
        module: The module that would be called without ZeRO.
        model: The submodule that has the parameters, still on the meta device.
        spec: What `model` was built from, and where its weights are read.
        machine: The ZeRO stage and the expert degree.
        device: This rank's device.
        dtype: The dtype to compute in.

    Yields:
        What to call in place of `module`.
    """
    settings = deepspeed_settings(machine, device, dtype, spec, 0.0)  # There is no gradient to clip.
    settings["zero_optimization"].pop("offload_optimizer", None)
    with use_replica_groups(machine.parallel):
        allocate_model(
            model,
            spec=spec,
            parallel=machine.parallel,
            device=device,
            dtype=dtype,
            settings=settings,
        )
        for local in list_local_ranges(model, spec, machine.parallel):
            fill(local.storage, spec.read, local.name, local.start, local.stop, local.kind)
        if machine.parallel.zero_stage < 3:
            # These stages shard nothing but the optimizer's state and the gradients.
            yield module
            return

        del settings["managed_gradient_accumulation"]
        engine, *_ = deepspeed.initialize(model=module, config=settings)
        try:
            yield engine
        finally:
            _destroy(engine)


def _destroy(engine: Any) -> None:
    """Remove all that DeepSpeed keeps of an engine."""
    engine.destroy()
    # A forward pass that has raised leaves its modules on this global stack, where they would keep their weights.
    modules = set(engine.module.modules())
    FWD_MODULE_STACK[:] = [module for module in FWD_MODULE_STACK if module not in modules]
