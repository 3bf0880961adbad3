"""Does the plan hold at real sizes? One rank's whole training step of 20b and 120b, on tensors that have no data.

    python -m benchmarks.simulation.trace_real_models [--cases 0 1]

The real model, exchanges and DeepSpeed engine run on meta tensors, in a fake process group of the real size, through
torch's CUDA flash-attention operators. Routing is even. With `compile`, a fused function is taken to allocate only its
results. The activation peak is that of a forward and backward pass by itself, less the weights and their gradients.
"""

import argparse
import contextlib
import math
import multiprocessing
import os
from collections import defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, replace
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
import torch.distributed._tools.fake_collectives  # lets collectives take meta tensors
from torch import Tensor
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils._pytree import tree_leaves, tree_map

from gptoss_train.config.model import ModelConfig
from gptoss_train.config.optimization import StepConfig
from gptoss_train.config.parallelism import ParallelConfig
from gptoss_train.config.stages import StageConfig, resolve_stages
from gptoss_train.distributed.expert_parallel import ExpertParallelExchange
from gptoss_train.distributed.mesh import Mesh
from gptoss_train.engine.forward import ModelWithLoss, PassLayout
from gptoss_train.engine.machine import Machine
from gptoss_train.kernels.attention.selection import BackendChoice
from gptoss_train.kernels.experts import dispatch
from gptoss_train.kernels.experts import routed as experts_operation
from gptoss_train.kernels.fusion import set_fusion
from gptoss_train.model.offload import PAGE_BYTES, Offloader
from gptoss_train.model.spec import ModelSpec
from gptoss_train.model.weights import RandomWeights, build_meta_model, parameter_declarations
from gptoss_train.planning.activations import estimate_activations
from gptoss_train.planning.communication import estimate_traffic
from gptoss_train.planning.job_spec import JobSpec, StagePlan
from gptoss_train.planning.peak_memory import estimate_memory
from gptoss_train.tools.bench.timed_steps import random_batches
from tests.support.tensor_meter import TensorMeter, bare_objective, build_train_step, take_step

META = torch.device("meta")
MODELS = {"20b": ModelConfig(), "120b": ModelConfig(num_hidden_layers=36, num_local_experts=128)}


@dataclass(frozen=True)
class Case:
    """A model of `MODELS`, and the layout that it is traced in."""

    model: str
    ranks: int
    zero_stage: int
    expert: int
    sequence: int
    seq_len: int = 131_072
    micro_batch_size: int = 1
    recompute: bool = True
    compile: bool = True
    layers: int | None = None  # unset: all
    freeze: tuple[str, ...] = ()
    optimizer: str = "adamw"


CASES = [
    Case("20b", 8, 3, 1, 8),
    Case("20b", 8, 2, 8, 8),
    Case("20b", 32, 3, 1, 1),
    Case("20b", 32, 1, 8, 1, 4096, recompute=False, compile=False),
    Case("120b", 64, 3, 8, 4),
    Case("120b", 64, 3, 1, 8),
    Case("20b", 2, 3, 2, 2, freeze=("experts", "embedding", "head")),
    Case("20b", 32, 1, 8, 1, 4096, optimizer="muon"),
    Case("120b", 64, 3, 8, 4, optimizer="muon"),
]


def group_of(args: Any) -> dist.ProcessGroup:
    """Return the process group among the arguments of a c10d operator."""
    return dist.ProcessGroup.unbox(next(arg for arg in args if isinstance(arg, torch.ScriptObject)))


def bytes_sent(collective: str, args: Any) -> float:
    """Return the bytes that rank 0 sends to other ranks in a collective. Reductions and gathers go around a ring."""
    size = group_of(args).size()
    if collective == "alltoall_base_" and (splits := args[4]):
        return args[1].nbytes * (1 - splits[0] / max(sum(splits), 1))
    whole = max((leaf.nbytes for leaf in tree_leaves(args) if isinstance(leaf, Tensor)), default=0)
    return whole * (1 - 1 / size) * (2 if collective == "allreduce_" else 1)


class MetaMeter(TensorMeter):
    """Counts the memory and traffic of meta tensors. A value that the host reads is 0 for a flag, and otherwise 1."""

    def __init__(self) -> None:
        super().__init__()
        self.fusing = False
        self.sent = 0.0
        self.collectives: dict[tuple[str, int], set[str]] = defaultdict(set)  # by each group's name and size

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if operation is torch.ops.aten._local_scalar_dense.default and args[0].is_meta:
            # ZeRO-2 keeps its flag for an overflow in a byte, and would skip the optimizer's step.
            return False if args[0].dtype in (torch.bool, torch.uint8) else 1
        if operation is torch.ops.aten._to_copy.default and args[0].is_meta and kwargs.get("device", META) != META:
            return torch.ones(args[0].shape, dtype=kwargs.get("dtype") or args[0].dtype)
        if operation is torch.ops.aten.copy_.default and args[1].is_meta and not args[0].is_meta:
            return args[0]
        if operation is torch.ops.aten.zeros_like.default and kwargs.get("device") == META:
            return operation(*args, **kwargs)  # DeepSpeed's placeholders, which are meta on a GPU too
        if operation.namespace == "c10d":
            self.sent += bytes_sent(operation._opname, args)
            group = group_of(args)
            self.collectives[group.group_name, group.size()].add(operation._opname)
        return super().__torch_dispatch__(operation, types, args, kwargs)

    def counts(self, value: Any) -> bool:
        """Return whether a value takes memory on the simulated device."""
        return isinstance(value, Tensor) and value.is_meta and not self.fusing

    def fuse(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """Stand in for the compiler. The results' shapes are worked out once, and nothing else is allocated."""
        known: dict[Any, Any] = {}

        def call(*args: Any) -> Any:
            key = tuple(arg.shape for arg in args if isinstance(arg, Tensor))
            if key not in known:
                self.fusing = True
                known[key] = function(*args)
                self.fusing = False
            return tree_map(lambda result: result.new_empty(result.shape), known[key])

        return call


def list_hosts(ranks: int, ranks_per_node: int) -> list[str]:
    """Return a name for each rank's node."""
    return [f"node{rank // ranks_per_node}" for rank in range(ranks)]


@contextlib.contextmanager
def pretend_cluster(
    config: StepConfig, model: ModelConfig, job: JobSpec, meter: MetaMeter, ranks_per_node: int = 8
) -> Iterator[Machine]:
    """Make this process rank 0 of a fake process group, and yield a machine whose engine runs on meta tensors."""
    os.environ |= {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": str(job.ranks), "DS_ACCELERATOR": "cpu"}
    os.environ.setdefault("NCCL_LAUNCH_ORDER_IMPLICIT", "1")  # as `init_distributed` does
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=job.ranks)
    from deepspeed.accelerator import get_accelerator

    from gptoss_train.engine.zero import engine

    def as_on_a_gpu(machine: StepConfig, _: torch.device, *rest: Any, real: Any = engine.deepspeed_settings) -> Any:
        return real(machine, torch.device("cuda"), *rest)

    tile_rows: list[int] = []

    def noting_rows(experts: Tensor, *rest: Any, real: Any = experts_operation.sort_by_expert) -> Any:
        tile_rows.append(experts.numel())
        return real(experts, *rest)

    def even_sizes(_: ExpertParallelExchange, sent: Tensor, received: Tensor) -> Any:
        """Return the split sizes of even routing, where this rank receives `job.expert_load` times its share."""
        sent.cpu()
        rows = torch.tensor(tile_rows[-len(sent) :])
        experts = model.num_local_experts
        sizes = ((rows[:, None] + torch.arange(experts)) // experts).view(sent.shape)
        return [sizes.tolist(), (sizes * job.expert_load).long().tolist()]

    def count_evenly(experts: int) -> list[int]:
        """Return the next tile's rows for each expert, under even routing."""
        rows = tile_rows.pop(0)
        return [(rows + expert) // experts for expert in range(experts)]

    def even_chunks(counts: Tensor, _: list[int], real: Any = dispatch._chunk_routes) -> Any:
        return real(counts, count_evenly(len(counts)))

    def even_route(counts: Tensor) -> dispatch.Route:
        route = dispatch.Route(slice(None), counts)
        vars(route)["sizes"] = count_evenly(len(counts))
        return route

    def with_offloader(module: ModelWithLoss, *args: Any, real: Any = ModelWithLoss.__init__) -> None:
        """Build the module as on a GPU, where it offloads."""
        real(module, *args)
        module._offloader = Offloader(META) if job.offload_activations else None

    page = torch.empty(PAGE_BYTES, dtype=torch.uint8)
    set_fusion(job.fused)
    with (
        mock.patch.multiple(
            get_accelerator(),
            device_name=lambda *_: "meta",
            current_device_name=lambda: "meta",
            on_accelerator=lambda tensor: tensor.is_meta,
            available_memory=lambda *_: math.inf,
        ),
        mock.patch.object(engine, "deepspeed_settings", as_on_a_gpu),
        mock.patch.object(engine, "fill", lambda *_: None),
        mock.patch.object(experts_operation, "sort_by_expert", noting_rows),
        mock.patch.multiple(dispatch, _chunk_routes=even_chunks, _whole_route=even_route),
        mock.patch.object(ModelWithLoss, "__init__", with_offloader),
        mock.patch.object(Offloader, "_get_page", lambda *_: page),
        mock.patch.object(ExpertParallelExchange, "_sizes_to_host", even_sizes),
        mock.patch("gptoss_train.kernels.fusion._compile", meter.fuse),
        mock.patch("deepspeed.runtime.zero.partitioned_param_coordinator.assert_ints_same_as_other_ranks"),
        mock.patch("gptoss_train.distributed.mesh.Peers"),
        contextlib.redirect_stdout(None),  # DeepSpeed reports on this machine's memory
    ):
        memory = replace(config.memory, loss_chunk_tokens=job.loss_chunk_tokens)  # as on a GPU
        mesh = Mesh(META)
        mesh.peers.first_error.return_value = None
        mesh.hosts = list_hosts(job.ranks, ranks_per_node)
        yield Machine(replace(config, memory=memory), mesh, torch.bfloat16, BackendChoice("torch"), None)


def trace(case: Case) -> list[tuple[float, float]]:
    """Return (traced, planned) bytes: the activations' peak, a step and an evaluation's peak, and a step's traffic."""
    meter = MetaMeter()
    model = MODELS[case.model]
    model = replace(model, num_hidden_layers=case.layers or model.num_hidden_layers)
    config = StepConfig(
        parallel=ParallelConfig(zero_stage=case.zero_stage, expert=case.expert),
        compile=case.compile,
        freeze=list(case.freeze),
    )
    config.optimizer.name = case.optimizer
    # ZeRO's buffers are all there by the second micro-batch.
    sequences = 2 * case.micro_batch_size * case.ranks // case.sequence
    stage_config = StageConfig(seq_len=case.seq_len, batch_tokens=sequences * case.seq_len, steps=1, lr=0.0)
    (stage,) = resolve_stages({"only": stage_config}, None, case.sequence, case.recompute)
    job = JobSpec.from_config(config, model, case.ranks, on_gpu=True, imbalance=1)
    stage_plan = StagePlan.for_stage(stage, case.ranks, case.micro_batch_size)
    weights = RandomWeights(model, stage.rope, 0)
    with pretend_cluster(config, model, job, meter) as machine:
        bare = build_meta_model(model, stage.rope, case.expert).bfloat16()
        for parameter, declared in zip(bare.parameters(), parameter_declarations(model).values(), strict=True):
            parameter.register_post_accumulate_grad_hook(lambda parameter: setattr(parameter, "grad", None))
            parameter.requires_grad_(declared.role not in case.freeze)
        batch = random_batches(model, stage_plan, machine)[0]
        objective = bare_objective(config, 1, 1, META)
        with meter:
            ModelWithLoss(bare, machine)(batch, PassLayout.of(stage_plan), ModelSpec(weights), objective).backward()
            traced = meter.peak
            train_step = build_train_step(weights, config, machine)
            meter.peak = meter.sent = 0  # it has counted the placeholders that a new model starts with
            take_step(train_step, stage_plan, machine)
            sent = meter.sent
            with torch.no_grad():
                train_step.engine(batch, PassLayout.of(stage_plan), ModelSpec(weights))  # as an evaluation does
    return [
        (traced, estimate_activations(job, stage_plan).peak),
        (meter.peak, estimate_memory(job, stage_plan).peak),
        (sent, estimate_traffic(job, stage_plan).sent),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--cases", nargs="+", type=int, choices=range(len(CASES)), default=range(len(CASES)))
    chosen = [CASES[number] for number in parser.parse_args().cases]
    headings = "".join(f"{name + ' GiB, plan':>24}" for name in ("activations", "whole step", "sent"))
    print(f"model  ranks  zero  expert  sequence   length  recompute  compile{headings}  optimizer, frozen")
    # A process for each case, because each has a process group of its own size.
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
        for case, figures in zip(chosen, pool.map(trace, chosen), strict=True):
            pairs = (f"{got / 2**30:>9.1f}{plan / 2**30:>7.1f}{plan / got - 1:>+8.1%}" for got, plan in figures)
            print(
                f"{case.model:<5}{case.ranks:>7}{case.zero_stage:>6}{case.expert:>8}{case.sequence:>10}{case.seq_len:>9,}"
                f"{case.recompute!s:>11}{case.compile!s:>9}{''.join(pairs)}  {case.optimizer}",
                *case.freeze,
                flush=True,
            )


if __name__ == "__main__":
    main()
