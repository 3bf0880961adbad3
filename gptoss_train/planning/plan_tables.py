"""What a plan costs, and what a number of days would train.

A layout's figures for each stage, as the table that `gptoss plan` prints and as the record that it writes.
"""

import textwrap
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any

from gptoss_train.config.commands import PlanConfig
from gptoss_train.config.model import ModelConfig
from gptoss_train.config.stages import Stage
from gptoss_train.model.counts import ModelCounts
from gptoss_train.planning.communication import estimate_traffic, list_communicators, nccl_bytes
from gptoss_train.planning.hardware import GIB, Cluster
from gptoss_train.planning.job_spec import JobSpec, StagePlan
from gptoss_train.planning.peak_memory import estimate_memory
from gptoss_train.planning.search import RunPlan, find_best_plan
from gptoss_train.planning.step_time import estimate_step_time

_DAY = 86_400
_ENOUGH_TOKENS = 20  # for each parameter: the compute-optimal figure of Hoffmann et al. (2022), for dense models


def cost(seconds: float, ranks: int, price: float) -> str:
    hours = seconds / 3600 * ranks
    return f"{_amount(hours)} GPU hours, which cost {_amount(hours * price)} at {price:g} each"


def in_days(config: PlanConfig, plan: RunPlan, days: float) -> str:
    """With the overrides that stretch the recipe to so many days."""
    price, overrides = config.cluster.price_per_gpu_hour, []
    for work, count in zip(plan.stage_plans, _steps(plan, days), strict=True):
        stage, key = work.stage, f"stages.{work.stage.name}"
        if not count:
            return f"{days:g} day(s) are too short for a step of {key}, with the stages in the recipe's proportions."
        by_tokens = config.stages[stage.name].tokens
        overrides.append(f"{key}.tokens={count * stage.batch_tokens}" if by_tokens else f"{key}.steps={count}")
        if stage.warmup_steps and stage.warmup_steps > count / 2:
            overrides.append(f"{key}.warmup_steps={stage.warmup_steps * count // stage.steps}")
    spent = f" That is {cost(days * _DAY, plan.cluster.ranks, price)}." if price else ""
    lead = f"In {days:g} day(s), that layout trains {_trained(plan, days)}.{spent}"
    return f"{textwrap.fill(f'{lead} With the stages in the same proportions:', 110)}\n  {' '.join(overrides)}"


def models_in_days(config: PlanConfig, stages: list[Stage], models: Mapping[str, ModelConfig], days: float) -> str:
    cluster = Cluster.from_config(config.cluster)
    lead = (
        f"Other models in {days:g} day(s), each in its best layout. With fewer than about {_ENOUGH_TOKENS} tokens "
        "for each active parameter, a smaller model usually ends at a lower loss."
    )
    lines = [textwrap.fill(lead, 110)]
    for name, model in models.items():
        job = JobSpec.from_config(config, model, cluster.ranks, cluster.on_gpu, config.cluster.expert_imbalance)
        plan = find_best_plan(job, stages, cluster)
        lines.append(f"  model={name:<14}{_trained(plan, days) if plan else 'does not fit'}")
    return "\n".join(lines)


def _steps(plan: RunPlan, days: float) -> list[int]:
    return [int(work.stage.steps * days * _DAY / plan.total_seconds) for work in plan.stage_plans]


def _trained(plan: RunPlan, days: float) -> str:
    tokens = sum(
        count * work.stage.batch_tokens for count, work in zip(_steps(plan, days), plan.stage_plans, strict=True)
    )
    shown = f"{_amount(tokens / 1e9)}B" if tokens >= 1e9 else f"{_amount(tokens / 1e6)}M"
    return f"{shown} tokens, {_amount(tokens / ModelCounts.of(plan.job.model).active)} for each active parameter"


def _amount(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


@dataclass(frozen=True)
class StageFigures:
    """The main estimates for one stage. The fields are the keys of the JSON file."""

    fits: bool
    peak_memory_gib: float  # of one rank's tensors
    host_memory_gib: float  # of one node
    tokens_per_second: float  # over all ranks
    mfu: float
    seq_len: int

    @staticmethod
    def of(plan: RunPlan, work: StagePlan, counts: ModelCounts) -> "StageFigures":
        cluster, stage = plan.cluster, work.stage
        held = estimate_memory(plan.job, work)
        seconds = estimate_step_time(plan.job, work, cluster).step
        flops = stage.global_batch_size * counts.flops([stage.seq_len])
        return StageFigures(
            fits=plan.fits(work),
            peak_memory_gib=held.peak / GIB,
            host_memory_gib=held.host * cluster.ranks_per_node / GIB,
            tokens_per_second=stage.batch_tokens / seconds,
            mfu=flops / (seconds * cluster.ranks * cluster.device.flops),
            seq_len=stage.seq_len,
        )


def plan_record(plan: RunPlan, counts: ModelCounts) -> dict[str, Any]:
    """Return what `gptoss plan out=FILE` writes."""
    stages = {work.stage.name: asdict(StageFigures.of(plan, work, counts)) for work in plan.stage_plans}
    return {"parameters": counts.total, "stages": stages}


def format_plan_table(title: str, plan: RunPlan, counts: ModelCounts, price_per_gpu_hour: float | None) -> str:
    """Return a table with a column for each stage."""
    job = plan.job
    columns = [_column(plan, work, counts) for work in plan.stage_plans]
    label_width = max(map(len, columns[0]))
    widths = [max(map(len, column.values())) + 3 for column in columns]
    lines = [
        f"{title}: ZeRO stage {job.zero_stage}, expert degree {job.expert}"
        f"{' with overlap' if job.overlaps else ''}"
        f"{', optimizer offloaded' if job.offload else ''}; {_duration(plan.total_seconds)} in all"
    ]
    for label in columns[0]:
        cells = (column[label].rjust(width) for column, width in zip(columns, widths, strict=True))
        lines.append(f"  {label.ljust(label_width)}{''.join(cells)}".rstrip())
    lines.append(f"  {_usable_memory(plan)}")
    if price_per_gpu_hour:
        lines.append(f"  In all, {cost(plan.total_seconds, job.ranks, price_per_gpu_hour)}.")
    return "\n".join(lines)


def format_size(count: float) -> str:
    """Format a number of bytes."""
    if count >= GIB:
        return f"{count / GIB:,.1f} GiB"
    return f"{count / 2**20:,.1f} MiB" if count else "0"


def _usable_memory(plan: RunPlan) -> str:
    usable = f"On each rank, {format_size(plan.usable_bytes)} are usable for tensors."
    if not plan.cluster.on_gpu:
        return usable
    taken = nccl_bytes(plan.job, plan.cluster)
    return f"{usable} NCCL takes {format_size(taken)}, for {len(list_communicators(plan.job))} communicators."


def _verdict(plan: RunPlan, work: StagePlan) -> str:
    if plan.fits(work):
        return "yes"
    return "NO" if estimate_memory(plan.job, work).needed > plan.usable_bytes else "NO (host)"


def _column(plan: RunPlan, work: StagePlan, counts: ModelCounts) -> dict[str, str]:
    job, stage = plan.job, work.stage
    figures = StageFigures.of(plan, work, counts)
    held = estimate_memory(job, work)
    moved = estimate_traffic(job, work)
    time = estimate_step_time(job, work, plan.cluster)
    least = plan.least_recomputation(work) or plan.least_recomputation(work, 1.0)
    return {
        "Stage": stage.name,
        "  rows x tokens": f"{stage.global_batch_size:,} x {stage.seq_len:,}",
        "  steps": f"{stage.steps:,}",
        "  RoPE": "plain" if stage.rope.yarn_factor == 1 else f"YaRN x{stage.rope.yarn_factor:g}",
        "  sequence degree": str(stage.sequence_parallel),
        "  recomputation": "on" if stage.recompute else "off",
        "  layers recomputed": f"{work.recomputed(job)} of {job.sizes.layers}",
        "  the fewest that fit": str(least.recomputed(job)) if least else "none fit",
        "  micro-batches x tokens": f"{work.split.micro_batches:,} x {work.micro_batch_tokens:,}",
        "  empty rows": f"{work.split.idle_share:.0%}",
        "Peak memory of one rank": format_size(held.peak),
        "  weights": format_size(held.weights),
        "  gradients": format_size(held.gradients),
        "  optimizer state": format_size(held.optimizer),
        "  saved activations": format_size(held.saved),
        "  temporaries": format_size(held.working),
        "  ZeRO buffers": format_size(held.buffers),
        "  reached during": held.moment,
        "Host memory of one node": format_size(figures.host_memory_gib * GIB),
        "Fits": _verdict(plan, work),
        "Sent by one rank in a step": format_size(moved.sent),
        "  gradient reduction": format_size(sum(flow.sent for flow in moved.gradients)),
        "  weight gathering": format_size(sum(flow.sent for flow in moved.weights)),
        "  expert exchange": format_size(moved.experts.sent),
        "  attention exchange": format_size(moved.attention.sent),
        **({"  Muon's matrices": format_size(moved.muon.sent)} if time.muon else {}),
        "  offload": format_size(moved.host),
        "Time of the stage": _duration(plan.seconds(work)),
        "  one step": _duration(time.step),
        "  share spent waiting": f"{time.waiting / time.step:.0%}",
        **({"  share spent on Muon": f"{time.muon / time.step:.1%}"} if time.muon else {}),
        "  tokens a second": f"{figures.tokens_per_second:,.0f}",
        "  MFU": f"{figures.mfu:.0%}",
    }


def _duration(seconds: float) -> str:
    for unit, length in (("days", 86_400), ("hours", 3600), ("min", 60)):
        if seconds >= 2 * length:
            return f"{seconds / length:,.1f} {unit}"
    return f"{seconds:.3g} s"
