"""Where would a step's time go? An estimate, from a replay of one rank's real step at the planner's rates.

    python -m benchmarks.simulation.timeline experiment=gpt_oss_20b_8xh100 [OVERRIDE ...]
        [--stage NAME] [--trace FOLDER]

The step runs on meta tensors, as in trace_real_models.py. Its kernels and collectives are then replayed on a compute
queue and a queue for each kind of link, with the waits that the code issued. Each row is one document, and under expert
parallelism this rank is the busiest in every layer. ui.perfetto.dev opens the traces.
"""

import argparse
import json
import multiprocessing
import re
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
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
from gptoss_train.formatting import GIB
from gptoss_train.loading.resolve import build_spec
from gptoss_train.model.counts import ModelCounts, count_attention_pairs
from gptoss_train.model.spec import ModelSpec
from gptoss_train.model.weights import RandomWeights
from gptoss_train.planning.hardware import (
    ALL_TO_ALL_OVERLAP_COST,
    NETWORK_RING_OVERLAP_COST,
    NODE_RING_OVERLAP_COST,
    Cluster,
)
from gptoss_train.planning.hardware import DeviceSpec as Gpu
from gptoss_train.planning.job_spec import JobSpec
from gptoss_train.planning.peak_memory import estimate_memory
from gptoss_train.planning.search import RunPlan
from gptoss_train.planning.step_time import estimate_step_time
from gptoss_train.tools.bench.timed_steps import random_batches
from tests.support.tensor_meter import build_train_step


def _bytes(*values: Any) -> int:
    tensors = (each for each in tree_leaves(values) if isinstance(each, Tensor) and each.is_meta)
    return sum(min(each.nbytes, each.untyped_storage().nbytes()) for each in tensors)


def _arithmetic(name: str, args: Any, kwargs: Any, gpu: Gpu, vocab_size: int) -> tuple[str, float]:
    """Return an operation's kind and the seconds of its FLOPs, if it is a matmul or attention."""
    efficiency = gpu.efficiency
    if name in ("mm", "addmm", "addmm_", "_grouped_mm"):
        left, right = args[1:3] if name.startswith("add") else args[:2]
        at_peak = 2 * left.numel() * right.shape[-1] / gpu.flops
        # Apart from the loss, only the looped experts give `mm` a place for its result.
        is_looped = name == "mm" and "out" in kwargs and vocab_size not in right.shape
        if name == "_grouped_mm" or is_looped:
            return "experts' matmuls", at_peak / efficiency.experts
        return "dense matmuls", at_peak / efficiency.dense
    if name in ("bmm", "baddbmm"):
        left, right = args[-2:]
        return "Muon's matmuls", 2 * left.numel() * right.shape[-1] / gpu.flops / efficiency.dense
    if name.startswith("_flash_attention"):
        backward, left = name.endswith("backward"), kwargs.get("window_size_left")
        (tokens, heads, dim), length = args[backward].shape, args[8 if backward else 5]
        keys = count_attention_pairs(length, left and left + 1) / length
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
        result, name = super().__torch_dispatch__(operation, types, args, kwargs), operation._opname
        if operation.namespace == "c10d":
            self._collective(name, args)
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
        fused = super().fuse(function)

        def call(*args: Any) -> Any:
            result = fused(*args)
            self._kernel(function.__name__, _bytes(args, result))
            return result

        return call

    def _kernel(self, name: str, moved: int, kind: str = "", arithmetic_seconds: float = 0) -> None:
        if moved:
            other = "small operations" if self.device.current is self.device.default else "ZeRO's copies"
            self.device.kernel(name, kind or other, max(self._cluster.memory_seconds(moved), arithmetic_seconds))

    def _collective(self, name: str, args: Any) -> None:
        cluster, group, sent = self._cluster, group_of(args), bytes_sent(name, args)
        size = group.size()
        on_node = sum(rank < cluster.ranks_per_node for rank in dist.get_process_group_ranks(group))
        if name == "alltoall_base_":
            kind = "sequence exchange" if args[0].ndim > 2 and args[0].is_floating_point() else "expert exchange"
            if args[0].ndim == 1 and args[0].is_floating_point() and group.group_name == dist.group.WORLD.group_name:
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
    """Of one step."""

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


def estimate(config: PlanConfig, name: str) -> Estimate:
    cluster = Cluster.from_config(config.cluster)
    recorder = Recorder(cluster, config.model.vocab_size)
    job = JobSpec.from_config(config, config.model, cluster.ranks, True, config.cluster.expert_imbalance)
    plan = RunPlan.for_stages(job, config.resolved_stages(), cluster)
    (work,) = (each for each in plan.stage_plans if each.stage.name == name)
    stage, device = work.stage, recorder.device
    weights, passes, marks = RandomWeights(config.model, stage.rope, 0), work.split.micro_batches, []
    with pretend_cluster(config, config.model, job, work, recorder) as machine, device.standing_in():
        batches = random_batches(config.model, work, machine)
        if len(batches[-1].numbers) == work.split.micro_batch_size:
            del batches[2:]
        del batches[2:-1]
        with recorder:
            learner = build_train_step(weights, config, machine)
            # ZeRO-3 learns the order of the layers.
            learner.run(batches[:1] * 2, PassLayout.of(work), ModelSpec(weights), 1e-5)
            device.synchronize()
            first, recorder.peak, recorder.sent, backward = len(device.tasks), 0, 0, learner.engine.backward
            learner.engine.backward = lambda loss: (backward(loss), marks.append((len(device.tasks), recorder.sent)))
            learner.run(batches, PassLayout.of(work), ModelSpec(weights), 1e-5)
    replay(device.tasks)
    # The second micro-batch stands for those that were left out.
    (begin, sent_before), (end, sent_after), more = marks[0], marks[:2][-1], passes - len(batches)
    tasks, seconds = device.tasks[first:], Counter[str]()
    repeated, clock = set(device.tasks[begin:end]), device.tasks[first - 1].end
    for task in sorted((task for task in tasks if task.queue == COMPUTE), key=lambda task: task.start):
        count = 1 + more * (task in repeated)
        seconds[task.kind] += count * task.seconds
        if task.start > clock:
            seconds[f"waiting for {holding_up(task).kind}"] += count * (task.start - clock)
        clock = task.end
    # The queues run side by side for free. On a GPU a transfer slows the kernels beside it, unless they wait for it.
    for kinds in (("weight gathering", "gradient reduction"), ("expert exchange",)):
        least = sum(task.slowdown * (1 + more if task in repeated else 1) for task in tasks if task.kind in kinds)
        waited = sum(seconds[f"waiting for {kind}"] for kind in kinds)
        seconds["slowed by traffic"] += max(0.0, least - waited)
    return Estimate(
        f"{name}: {passes} micro-batch(es) of {work.micro_batch_tokens:,} tokens on each of {job.ranks} ranks",
        dict(seconds.most_common()),
        estimate_step_time(job, work, cluster).step,
        stage.batch_tokens / job.ranks,
        stage.global_batch_size
        * ModelCounts.of(build_spec(config.model, config)).flops([stage.seq_len])
        / job.ranks
        / cluster.device.flops,
        recorder.sent + more * (sent_after - sent_before),
        recorder.peak,
        estimate_memory(job, work).peak,
        plan.usable_bytes,
        _events([task for task in tasks if task.queue]),
    )


def _events(tasks: list[Task]) -> list[dict[str, Any]]:
    """Chrome's trace format, with a track for each queue."""
    queues, began = sorted({task.queue for task in tasks}), min(task.start for task in tasks)
    names = [{"ph": "M", "name": "thread_name", "pid": 0, "tid": n, "args": {"name": q}} for n, q in enumerate(queues)]
    return names + [
        {"ph": "X", "name": task.name, "cat": task.kind, "pid": 0, "tid": queues.index(task.queue)}
        | {"ts": (task.start - began) * 1e6, "dur": task.seconds * 1e6}
        for task in tasks
    ]


def compose(overrides: list[str]) -> PlanConfig:
    found: list[PlanConfig] = []
    gpus = [f"cluster.gpus={count}" for count in re.findall(r"experiment=\w+_(\d+)xh100", " ".join(overrides))]
    ConfigStore.instance().store("train_schema", PlanConfig)
    run_app("plan", PlanConfig, found.append, [*gpus, *overrides])
    return found[0]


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
            found = pool.submit(estimate, config, name).result()
            step = sum(found.seconds.values())
            print(f"Estimate for {found.title}")
            for kind, seconds in found.seconds.items():
                print(f"  {kind:<32}{seconds:>8.2f} s{seconds / step:>6.0%}")
            print(
                f"  {'one step':<32}{step:>8.2f} s, plan {found.planned_seconds / step - 1:+.1%}\n"
                f"  {found.tokens / step:,.0f} tokens/s for each GPU, MFU {found.seconds_at_peak / step:.1%}, "
                f"{found.sent / 1e12:.2f} TB sent\n"
                f"  peak {found.peak / GIB:.1f} GiB, plan {found.planned_peak / GIB:.1f}, "
                f"usable {found.usable / GIB:.1f}",
                flush=True,
            )
            if arguments.trace:
                arguments.trace.mkdir(parents=True, exist_ok=True)
                (arguments.trace / f"{name}.json").write_text(json.dumps({"traceEvents": found.events}))


if __name__ == "__main__":
    main()
