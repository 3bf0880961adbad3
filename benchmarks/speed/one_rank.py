"""How long does one rank of a cluster compute in a step, and in which kernels? It needs only one GPU.

    python -m benchmarks.speed.one_rank experiment=gpt_oss_20b_8xh100 [OVERRIDE ...]
        [--stage NAME] [--micro-batches 3] [--kernels 25]

This process is rank 0 of a fake process group of the real size. It holds that rank's shards and runs its real kernels.
A copy within the GPU stands in for each collective, so **the time leaves out the links** and any wait for other ranks.
Routing is even, and each sequence is one document. The whole step is extrapolated as in `gptoss bench`.
"""

import argparse
import contextlib
import os
import re
from collections import Counter
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
from torch import Tensor
from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity, profile
from torch.testing._internal.distributed.fake_pg import FakeStore

from benchmarks.simulation.timeline import compose
from benchmarks.simulation.trace_real_models import list_hosts
from benchmarks.speed.timing import time_call
from gptoss_train.config.commands import PlanConfig
from gptoss_train.config.parallelism import check_layout
from gptoss_train.distributed.mesh import Mesh
from gptoss_train.engine.batches import MicroBatch
from gptoss_train.engine.forward import PassLayout
from gptoss_train.engine.machine import Machine, choose_attention, set_up_device
from gptoss_train.engine.step import TrainStep
from gptoss_train.formatting import GIB
from gptoss_train.kernels.fusion import set_fusion
from gptoss_train.loading.resolve import build_spec
from gptoss_train.model.counts import ModelCounts
from gptoss_train.model.layers import Router
from gptoss_train.model.spec import ModelSpec
from gptoss_train.model.weights import RandomWeights
from gptoss_train.planning.communication import nccl_bytes
from gptoss_train.planning.hardware import Cluster
from gptoss_train.planning.job_spec import JobSpec, StagePlan
from gptoss_train.planning.peak_memory import estimate_memory
from gptoss_train.planning.run_plan import RunPlan
from gptoss_train.tools.bench.timed_steps import OnDeviceRandomWeights, extrapolate_step_seconds, random_batches

# A kernel is of the first kind whose pattern is in its name.
KINDS = {
    "attention": r"flash",
    "matmuls": r"nvjet|gemm|cutlass",
    "fused operations": r"^triton_",
    "copies and casts": r"copy|Memcpy|Memset|Fill",
    "other operations": r"",
}


class _Done:
    """The handle of a collective that was a kernel on the stream of its caller."""

    def __init__(self) -> None:
        self._event = torch.cuda.current_stream().record_event()

    def wait(self) -> None:
        torch.cuda.current_stream().wait_event(self._event)


def _all_gather(output_tensor: Tensor, input_tensor: Tensor, *_: Any, **__: Any) -> _Done:
    """Fill every rank's part with this rank's."""
    parts = output_tensor.detach().view(-1, input_tensor.numel())
    own = input_tensor.detach().flatten()
    for part in parts:
        part.copy_(own)
    return _Done()


def _reduce_scatter(output: Tensor, input: Tensor, *_: Any, **__: Any) -> _Done:
    """Keep this rank's part of its own input."""
    output.copy_(input.flatten()[: output.numel()].view_as(output))
    return _Done()


def _all_to_all(output: Tensor, input: Tensor, *_: Any, **__: Any) -> _Done:
    """Receive what was sent. Where the sizes differ, the input is repeated or cut."""
    if output.numel() == input.numel():
        output.copy_(input.view_as(output))
    elif input.numel():
        repeats = -(-output.numel() // input.numel())
        output.copy_(input.flatten().repeat(repeats)[: output.numel()].view_as(output))
    else:
        output.zero_()
    return _Done()


@contextlib.contextmanager
def pretend_cluster(config: PlanConfig, job: JobSpec) -> Iterator[Machine]:
    """Make this process rank 0 of a fake process group, and yield a machine with the real GPU."""
    os.environ |= {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": str(job.ranks), "DS_ACCELERATOR": "cuda"}
    device, dtype = set_up_device("cuda", config.precision)
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=job.ranks)
    set_fusion(job.fused)
    with (
        mock.patch.multiple(
            dist,
            all_gather_into_tensor=_all_gather,
            reduce_scatter_tensor=_reduce_scatter,
            all_to_all_single=_all_to_all,
            # These leave this rank's tensor as it is.
            **dict.fromkeys(("all_reduce", "reduce", "broadcast", "barrier"), lambda *_, **__: _Done()),
        ),
        mock.patch("deepspeed.runtime.zero.partitioned_param_coordinator.assert_ints_same_as_other_ranks"),
        mock.patch("gptoss_train.distributed.mesh.Peers", **{"return_value.first_error.return_value": None}),
    ):
        mesh = Mesh(device)
        mesh.hosts = list_hosts(job.ranks, config.cluster.gpus_per_node)
        yield Machine(config, mesh, dtype, choose_attention(config.attention.backend, device, dtype), None)


def route_evenly(train_step: TrainStep, tokens: int) -> None:
    """Add noise to the routers' logits. A router that is gathered from copies of one shard has equal rows."""
    model = train_step.model
    noise = 100 * torch.rand(tokens, model.config.num_local_experts, device="cuda")
    for module in model.modules():
        if isinstance(module, Router):
            module.register_forward_hook(lambda _module, _inputs, logits: logits + noise[: len(logits)])


def print_profile(profiler: profile, count: int) -> None:
    """Print the device's time by kind of kernel, and then the `count` kernels that took longest."""
    kernels = [event for event in profiler.events() if event.device_type == DeviceType.CUDA]
    by_name = Counter[str]()
    calls = Counter[str]()
    by_kind = Counter[str]()
    idle = 0.0
    clock = began = min(kernel.time_range.start for kernel in kernels)
    for kernel in sorted(kernels, key=lambda kernel: kernel.time_range.start):
        idle += max(0.0, kernel.time_range.start - clock)
        clock = max(clock, kernel.time_range.end)
        by_name[kernel.name] += kernel.time_range.elapsed_us()
        calls[kernel.name] += 1
    for name, microseconds in by_name.items():
        by_kind[next(kind for kind, pattern in KINDS.items() if re.search(pattern, name))] += microseconds

    print("  The profiled step. Kernels on different streams overlap, so the shares may pass 100%.")
    for kind, microseconds in [*by_kind.most_common(), ("idle", idle)]:
        print(f"    {microseconds / 1e3:>9.1f} ms {microseconds / (clock - began):>6.1%}  {kind}")
    for name, microseconds in by_name.most_common(count):
        short = re.sub(r"void |at::native::|\(anonymous namespace\)::", "", name)[:150]
        print(f"    {microseconds / 1e3:>9.1f} ms {microseconds / (clock - began):>6.1%} {calls[name]:>6} x {short}")


def count_retries() -> int:
    """Return how often the allocator has had to empty its cache, which stalls the GPU."""
    return torch.cuda.memory_stats().get("num_alloc_retries", 0)


def measure_stage(
    train_step: TrainStep,
    spec: ModelSpec,
    plan: RunPlan,
    stage_plan: StagePlan,
    machine: Machine,
    arguments: argparse.Namespace,
) -> None:
    """Time steps of one micro-batch and of several, profile the latter, and print the results."""
    stage = stage_plan.stage
    split = stage_plan.split
    layout = PassLayout.of(stage_plan)
    batches = random_batches(spec.config, stage_plan, machine, arguments.micro_batches)

    def time_step(micro_batches: list[MicroBatch]) -> float:
        def step() -> None:
            result = train_step.run(micro_batches, layout, spec.for_stage(stage), lr=0.0)
            assert result.applied, result.metrics

        return time_call(step)

    # The first step compiles, and ZeRO-3 prefetches only from the third pass.
    time_step(batches[:1])
    time_step(batches[:2])
    torch.cuda.reset_peak_memory_stats()
    retries_before = count_retries()
    single = time_step(batches[:1])
    several = time_step(batches)
    wanted = split.sequences_per_group / split.micro_batch_size
    seconds = extrapolate_step_seconds(single, several, len(batches), wanted)

    ranks = plan.job.ranks
    recomputed = min(layout.recompute_layers, spec.config.num_hidden_layers)
    flops = stage.global_batch_size * ModelCounts.of(spec).flops([stage.seq_len]) / ranks
    print(
        f"{stage.name}: {split.micro_batches} micro-batch(es) of {stage_plan.micro_batch_tokens:,} tokens on each of "
        f"{ranks} ranks, {recomputed} layers recomputed, {machine.describe()}\n"
        f"  1 micro-batch {single:.3f} s, {len(batches)} of them {several:.3f} s, the whole step {seconds:.2f} s\n"
        f"  {stage.batch_tokens / ranks / seconds:,.0f} tokens/s for each GPU, "
        f"MFU {flops / seconds / machine.peak_flops():.1%} without the links\n"
        f"  peak {torch.cuda.max_memory_allocated() / GIB:.1f} GiB, "
        f"reserved {torch.cuda.max_memory_reserved() / GIB:.1f}, "
        f"plan {estimate_memory(plan.job, stage_plan).peak / GIB:.1f}, "
        f"{count_retries() - retries_before} retries of the allocator",
        flush=True,
    )
    if arguments.kernels:
        with profile(activities=[ProfilerActivity.CUDA]) as profiler:
            time_step(batches)
        print_profile(profiler, arguments.kernels)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("overrides", nargs="*", help="as for `gptoss plan`")
    parser.add_argument("--stage", help="unset: each")
    parser.add_argument("--micro-batches", type=int, default=3, help="in a timed step, 2 or more")
    parser.add_argument("--kernels", type=int, default=25, help="how many to list; with 0 nothing is profiled")
    arguments = parser.parse_args()

    config = compose(arguments.overrides)
    stages = config.resolved_stages()
    cluster = Cluster.from_config(config.cluster)
    parallel = config.parallel
    check_layout(config.model, stages, parallel, cluster.ranks)
    job = JobSpec.from_config(config, config.model, cluster.ranks, True, config.cluster.expert_imbalance)
    plan = RunPlan.for_stages(job, stages, cluster)
    with pretend_cluster(config, job) as machine:
        # The allocator may not have what NCCL would take.
        free_bytes, total_bytes = torch.cuda.mem_get_info()
        torch.cuda.set_per_process_memory_fraction((free_bytes - nccl_bytes(plan.job, cluster)) / total_bytes)
        initialization = RandomWeights(config.model, stages[0].rope, config.seed)
        spec = build_spec(OnDeviceRandomWeights(initialization, torch.Generator(machine.device)), config)
        train_step = TrainStep(spec, config, machine)
        route_evenly(train_step, max(stage_plan.micro_batch_tokens for stage_plan in plan.stage_plans))
        for stage_plan in plan.stage_plans:
            if arguments.stage in (None, stage_plan.stage.name):
                torch.cuda.empty_cache()
                measure_stage(train_step, spec, plan, stage_plan, machine, arguments)


if __name__ == "__main__":
    main()
