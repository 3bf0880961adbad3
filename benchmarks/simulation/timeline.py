"""Where would a step's time go? An estimate, from a replay of one rank's real step at the planner's speeds.

    python -m benchmarks.simulation.timeline experiment=gpt_oss_20b_8xh100 [OVERRIDE ...]
        [--stage NAME] [--trace FOLDER]

The step runs on meta tensors, as in trace_real_models.py. Its kernels and collectives are then replayed on a compute
queue and a queue for each kind of link, with the waits that the code issued. Each sequence is one document, and under
expert parallelism this rank is the busiest in every layer. Offloaded activations travel on a queue of their own.
OpenAI's releases have packed experts. ui.perfetto.dev opens the traces.
"""

import argparse
import json
import multiprocessing
import re
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch.distributed as dist
from hydra.core.config_store import ConfigStore
from torch import Tensor
from torch.utils._pytree import tree_leaves

from benchmarks.simulation.queues import COMPUTE, Device, Task, holding_up, replay
from benchmarks.simulation.trace_real_models import MetaMeter, bytes_sent, group_of, pretend_cluster
from gptoss_train.cli.app import run_app
from gptoss_train.config.commands import PlanConfig
from gptoss_train.engine.forward import PassLayout
from gptoss_train.engine.step import TrainStep
from gptoss_train.formatting import GIB
from gptoss_train.kernels import packed
from gptoss_train.loading.description import list_packable
from gptoss_train.loading.resolve import build_spec
from gptoss_train.loading.teacher import describe_teacher
from gptoss_train.model.counts import ModelCounts, count_attention_pairs
from gptoss_train.model.spec import NoWeights
from gptoss_train.planning.hardware import (
    ALL_TO_ALL_OVERLAP_COST,
    HOST_LINK_RATE,
    NETWORK_RING_OVERLAP_COST,
    NODE_RING_OVERLAP_COST,
    Cluster,
)
from gptoss_train.planning.hardware import DeviceSpec as Gpu
from gptoss_train.planning.job_spec import JobSpec, StagePlan
from gptoss_train.planning.peak_memory import estimate_memory
from gptoss_train.planning.run_plan import RunPlan
from gptoss_train.planning.step_time import estimate_step_time
from gptoss_train.tools.bench.timed_steps import random_batches


def _bytes(*values: Any) -> int:
    """Return the bytes of the device's tensors among the values. An expanded tensor counts as its storage."""
    tensors = (leaf for leaf in tree_leaves(values) if isinstance(leaf, Tensor) and leaf.is_meta)
    return sum(min(tensor.nbytes, tensor.untyped_storage().nbytes()) for tensor in tensors)


def _arithmetic(name: str, args: Any, kwargs: Any, gpu: Gpu, vocab_size: int) -> tuple[str, float]:
    """Return an operation's kind and the seconds of its FLOPs, if it is a matmul or attention."""
    efficiency = gpu.efficiency
    if name in ("mm", "addmm", "addmm_", "_grouped_mm"):
        left, right = args[1:3] if name.startswith("add") else args[:2]
        at_peak = 2 * left.numel() * right.shape[-1] / gpu.flops
        # Apart from the loss, only the experts give a matmul a place for its result.
        is_looped = "out" in kwargs and vocab_size not in (*left.shape, *right.shape)
        if name == "_grouped_mm" or is_looped:
            return "experts' matmuls", at_peak / efficiency.experts
        return "dense matmuls", at_peak / efficiency.dense
    if name in ("bmm", "baddbmm"):
        left, right = args[-2:]
        return "Muon's matmuls", 2 * left.numel() * right.shape[-1] / gpu.flops / efficiency.dense
    if name.startswith("_flash_attention"):
        backward = name.endswith("backward")
        tokens, heads, dim = args[1 if backward else 0].shape  # of the queries
        length = args[8 if backward else 5]  # of the longest document
        keys_to_the_left = kwargs.get("window_size_left")
        window = keys_to_the_left and keys_to_the_left + 1
        keys = count_attention_pairs(length, window) / length
        flops = (10 if backward else 4) * heads * dim * tokens * keys
        return "attention", flops / gpu.flops / efficiency.attention(keys, backward)
    return "", 0


class Recorder(MetaMeter):
    """Gives each operation its time: that of its arithmetic, or of its reads and writes if that is longer."""

    def __init__(self, cluster: Cluster, vocab_size: int) -> None:
        super().__init__()
        self.device = Device()
        self._cluster = cluster
        self._vocab_size = vocab_size

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = super().__torch_dispatch__(operation, types, args, kwargs)
        name = operation._opname
        if operation.namespace == "c10d":
            self._collective(name, args)
        elif name == "copy_" and args[0].is_meta != args[1].is_meta and self.device.current is not self.device.default:
            self.device.host_copy(name, "offload", args[0].nbytes / HOST_LINK_RATE)
        elif name in ("_local_scalar_dense", "_to_copy", "copy_") and _bytes(args) and not _bytes(result):
            self.device.current.synchronize()
        elif not (self.fusing or operation.is_view or "empty" in name or name == "_unsafe_view"):
            moved = _bytes(args, result)
            if name in ("index_select", "embedding", "index", "gather"):
                moved = 2 * _bytes(result)
            elif name in ("copy_", "zero_", "fill_") or name.startswith("new_") or name.endswith("_like"):
                moved -= _bytes(args[0])
            elif name == "_fused_adamw_":
                moved += _bytes(args[0], args[2:4])
            self._kernel(name, moved, *_arithmetic(name, args, kwargs or {}, self._cluster.device, self._vocab_size))
        return result

    def fuse(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """Stand in for the compiler, and record each call of a fused function as one kernel."""
        fused = super().fuse(function)

        def call(*args: Any) -> Any:
            result = fused(*args)
            kind = "decoding" if function.__module__ == packed.__name__ else ""
            self._kernel(function.__name__, _bytes(args, result), kind)
            return result

        return call

    def _kernel(self, name: str, moved: int, kind: str = "", arithmetic_seconds: float = 0) -> None:
        """Record a kernel that reads and writes `moved` bytes."""
        if moved:
            other = "small operations" if self.device.current is self.device.default else "ZeRO's copies"
            self.device.kernel(name, kind or other, max(self._cluster.memory_seconds(moved), arithmetic_seconds))

    def _collective(self, name: str, args: Any) -> None:
        """Record a collective, with its kind told from its arguments and its time from the cluster's links."""
        cluster = self._cluster
        group = group_of(args)
        sent = bytes_sent(name, args)
        size = group.size()
        on_node = sum(rank < cluster.ranks_per_node for rank in dist.get_process_group_ranks(group))
        if name == "alltoall_base_":
            kind = "sequence exchange" if args[0].ndim > 2 and args[0].is_floating_point() else "expert exchange"
            if args[0].ndim == 1 and self.device.current is not self.device.default:
                kind = "gradient reduction"
            elif args[0].ndim == 1 and args[0].is_floating_point() and group.group_name == dist.group.WORLD.group_name:
                kind = "Muon's exchange"
            sent *= max(1, args[0].numel() / max(args[1].numel(), 1))  # the busiest rank takes in more than it sends
            seconds = cluster.all_to_all_seconds(sent, size, on_node)
            overlap_cost = ALL_TO_ALL_OVERLAP_COST
        else:
            kind = "weight gathering" if "gather" in name else "gradient reduction"
            seconds = cluster.ring_seconds(sent, size, on_node)
            overlap_cost = NODE_RING_OVERLAP_COST if on_node == size else NETWORK_RING_OVERLAP_COST
        link = "NVLink" if on_node == size else "network"
        self.device.collective(name, kind, seconds, link, group.group_name, overlap_cost)


@dataclass(frozen=True)
class Estimate:
    """The time, traffic and memory of one step on one rank, as replayed and as planned."""

    title: str
    seconds: dict[str, float]  # of the compute queue, by what it does or waits for
    planned_seconds: float
    tokens: float  # for each GPU
    seconds_at_peak: float  # that the model's FLOPs would take at the rated speed
    sent: float
    peak: float
    planned_peak: float
    usable: float
    events: list[dict[str, Any]]


@dataclass(frozen=True)
class _RecordedStep:
    """The tasks of a step in which only the first, the second and perhaps the last micro-batch were run."""

    previous: Task  # the last task before the step
    tasks: list[Task]
    second_pass: set[Task]  # It stands for the micro-batches that were left out.
    left_out: int
    sent: float  # bytes, of the whole step

    def repeats(self, task: Task) -> int:
        """Return how often a task would run in the whole step."""
        return 1 + self.left_out if task in self.second_pass else 1


def _record_step(config: PlanConfig, job: JobSpec, stage_plan: StagePlan, recorder: Recorder) -> _RecordedStep:
    """Run a warm-up step and a recorded step on meta tensors."""
    device = recorder.device
    spec = job.spec.for_stage(stage_plan.stage)
    layout = PassLayout.of(stage_plan)
    marks = []  # the tasks and the bytes sent so far, after each backward pass
    cluster = pretend_cluster(config, config.model, job, recorder, config.cluster.gpus_per_node)
    with cluster as machine, device.standing_in():
        batches = random_batches(config.model, stage_plan, machine)
        # A last micro-batch is run only if it is smaller than the others.
        if len(batches[-1].numbers) == stage_plan.split.micro_batch_size:
            del batches[2:]
        del batches[2:-1]
        with recorder:
            train_step = TrainStep(spec, config, machine, teacher=job.teacher.spec if job.teacher else None)
            train_step.engine.load(spec.read)
            weight = stage_plan.stage.distill_weight
            take_step = partial(train_step.run, layout=layout, spec=spec, lr=1e-5, distill_weight=weight)
            # ZeRO-3 learns the order of the layers, and has its buffers, in two passes.
            take_step(batches[:1] * (2 if job.zero_stage > 1 else 1))
            device.synchronize()

            first = len(device.tasks)
            recorder.peak = 0
            recorder.sent = 0
            backward = train_step.engine.backward

            def backward_and_mark(loss: Tensor) -> None:
                backward(loss)
                marks.append((len(device.tasks), recorder.sent))

            train_step.engine.backward = backward_and_mark
            take_step(batches)

    begin, sent_before = marks[0]
    end, sent_after = marks[1] if len(marks) > 1 else marks[0]
    left_out = stage_plan.split.micro_batches - len(batches)
    return _RecordedStep(
        previous=device.tasks[first - 1],
        tasks=device.tasks[first:],
        second_pass=set(device.tasks[begin:end]),
        left_out=left_out,
        sent=recorder.sent + left_out * (sent_after - sent_before),
    )


def _seconds_by_kind(step: _RecordedStep) -> dict[str, float]:
    """Return the compute queue's seconds in a replayed step, by what it does or waits for, the largest first."""
    seconds = Counter[str]()
    kernels = [task for task in step.tasks if task.queue == COMPUTE]
    clock = step.previous.end
    for task in sorted(kernels, key=lambda task: task.start):
        seconds[task.kind] += step.repeats(task) * task.seconds
        if task.start > clock:
            seconds[f"waiting for {holding_up(task).kind}"] += step.repeats(task) * (task.start - clock)
        clock = task.end

    # The queues run side by side for free. On a GPU a transfer slows the kernels beside it, unless they wait for it.
    for kinds in (("weight gathering", "gradient reduction"), ("expert exchange",)):
        least = sum(task.slowdown * step.repeats(task) for task in step.tasks if task.kind in kinds)
        waited = sum(seconds[f"waiting for {kind}"] for kind in kinds)
        seconds["slowed by traffic"] += max(0.0, least - waited)
    return dict(seconds.most_common())


def estimate(config: PlanConfig, name: str, may_pack: bool = True) -> Estimate:
    """Record and replay one step of the stage `name`. It makes a process group, so it needs a process of its own.

    Without `may_pack`, the frozen experts of OpenAI's releases are held in bf16.
    """
    if config.memory.offload_optimizer:
        raise SystemExit("The replay has no host to run the optimizer on. Add memory.offload_optimizer=false.")
    is_packed = may_pack and str(config.init_from).startswith("openai/gpt-oss-")
    weights = NoWeights(config.model, packed=list_packable(config.model) if is_packed else frozenset())
    spec = build_spec(weights, config)
    cluster = Cluster.from_config(config.cluster)
    recorder = Recorder(cluster, config.model.vocab_size)
    teacher = describe_teacher(config, config.resolved_stages(), config.model)
    job = JobSpec.from_config(config, spec, cluster.ranks, True, config.cluster.expert_imbalance, teacher)
    plan = RunPlan.for_stages(job, config.resolved_stages(), cluster)
    (stage_plan,) = (candidate for candidate in plan.stage_plans if candidate.stage.name == name)
    stage = stage_plan.stage

    step = _record_step(config, job, stage_plan, recorder)
    replay(recorder.device.tasks)

    passes = f"{stage_plan.split.micro_batches} micro-batch(es) of {stage_plan.micro_batch_tokens:,} tokens"
    sequence_flops = ModelCounts.of(spec).flops([stage.seq_len])
    return Estimate(
        title=f"{name}: {passes} on each of {job.ranks} ranks",
        seconds=_seconds_by_kind(step),
        planned_seconds=estimate_step_time(job, stage_plan, cluster).step,
        tokens=stage.batch_tokens / job.ranks,
        seconds_at_peak=stage.global_batch_size * sequence_flops / job.ranks / cluster.device.flops,
        sent=step.sent,
        peak=recorder.peak,
        planned_peak=estimate_memory(job, stage_plan).peak,
        usable=plan.usable_bytes,
        events=_trace_events([task for task in step.tasks if task.queue]),
    )


def _trace_events(tasks: list[Task]) -> list[dict[str, Any]]:
    """Return the tasks in Chrome's trace format, with a track for each queue."""
    queues = sorted({task.queue for task in tasks})
    began = min(task.start for task in tasks)
    events: list[dict[str, Any]] = []
    for track, queue in enumerate(queues):
        events.append({"ph": "M", "name": "thread_name", "pid": 0, "tid": track, "args": {"name": queue}})
    for task in tasks:
        events.append(
            {
                "ph": "X",
                "name": task.name,
                "cat": task.kind,
                "pid": 0,
                "tid": queues.index(task.queue),
                "ts": (task.start - began) * 1e6,
                "dur": task.seconds * 1e6,
            }
        )
    return events


def compose(overrides: list[str]) -> PlanConfig:
    """Return the settings as `gptoss plan` reads them. An experiment's name gives the number of GPUs."""
    configs: list[PlanConfig] = []
    gpus = [f"cluster.gpus={count}" for count in re.findall(r"experiment=\w+_(\d+)xh100", " ".join(overrides))]
    if re.search(r"experiment=\w+_1gpu", " ".join(overrides)):
        gpus = ["cluster.gpus=1"]
    ConfigStore.instance().store("train_schema", PlanConfig)
    run_app("plan", PlanConfig, configs.append, [*gpus, *overrides])
    return configs[0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("overrides", nargs="*", help="as for `gptoss plan`")
    parser.add_argument("--stage", help="unset: each")
    parser.add_argument("--trace", type=Path, metavar="FOLDER", help="gets STAGE.json")
    arguments = parser.parse_args()
    config = compose(arguments.overrides)
    # A process for each stage, because each has a process group and an engine of its own.
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
        for name in [arguments.stage] if arguments.stage else config.stages:
            result = pool.submit(estimate, config, name).result()
            step = sum(result.seconds.values())
            print(f"Estimate for {result.title}")
            for kind, seconds in result.seconds.items():
                print(f"  {kind:<32}{seconds:>8.2f} s{seconds / step:>6.0%}")
            print(
                f"  {'one step':<32}{step:>8.2f} s, plan {result.planned_seconds / step - 1:+.1%}\n"
                f"  {result.tokens / step:,.0f} tokens/s for each GPU, MFU {result.seconds_at_peak / step:.1%}, "
                f"{result.sent / 1e12:.2f} TB sent\n"
                f"  peak {result.peak / GIB:.1f} GiB, plan {result.planned_peak / GIB:.1f}, "
                f"usable {result.usable / GIB:.1f}",
                flush=True,
            )
            if arguments.trace:
                arguments.trace.mkdir(parents=True, exist_ok=True)
                (arguments.trace / f"{name}.json").write_text(json.dumps({"traceEvents": result.events}))


if __name__ == "__main__":
    main()
