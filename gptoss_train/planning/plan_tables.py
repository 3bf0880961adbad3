"""One layout's estimates for each stage, as the table that `gptoss plan` prints and as the JSON that it writes.

A *stage* is one phase of training, and a *layout* is how the work is spread over the ranks. In the table, the sequence
degree is what torchtitan calls the context-parallel degree, and recomputation is activation checkpointing.
"""

from dataclasses import asdict, dataclass
from typing import Any

from gptoss_train.formatting import GIB, format_duration, format_memory, format_number, format_table
from gptoss_train.model.counts import ModelCounts
from gptoss_train.planning.communication import estimate_traffic, list_communicators, nccl_bytes
from gptoss_train.planning.job_spec import StagePlan
from gptoss_train.planning.peak_memory import estimate_memory
from gptoss_train.planning.run_plan import RunPlan
from gptoss_train.planning.step_time import estimate_step_time

Column = dict[str, str]  # one stage's cells, by the labels of their rows


@dataclass(frozen=True)
class StageSummary:
    """The main estimates for one stage. The fields are the keys of the JSON file."""

    fits: bool
    peak_memory_gib: float  # of one rank's tensors
    host_memory_gib: float  # of one node
    tokens_per_second: float  # over all ranks
    mfu: float
    seq_len: int


def summarize_stage(
    plan: RunPlan,
    stage_plan: StagePlan,
    counts: ModelCounts,
) -> StageSummary:
    """Estimate the memory and the speed of one stage of a plan."""
    cluster = plan.cluster
    stage = stage_plan.stage
    memory = estimate_memory(plan.job, stage_plan)
    step_seconds = estimate_step_time(plan.job, stage_plan, cluster).step
    model_flops = stage.global_batch_size * counts.flops([stage.seq_len])
    return StageSummary(
        fits=plan.fits(stage_plan),
        peak_memory_gib=memory.peak / GIB,
        host_memory_gib=memory.host * cluster.ranks_per_node / GIB,
        tokens_per_second=stage.batch_tokens / step_seconds,
        mfu=model_flops / (step_seconds * cluster.ranks * cluster.device.flops),
        seq_len=stage.seq_len,
    )


def plan_record(plan: RunPlan) -> dict[str, Any]:
    """Return what `gptoss plan out=FILE` writes."""
    counts = ModelCounts.of(plan.job.spec)
    stages = {}
    for stage_plan in plan.stage_plans:
        stages[stage_plan.stage.name] = asdict(summarize_stage(plan, stage_plan, counts))
    return {"parameters": counts.total, "stages": stages}


def format_plan_table(title: str, plan: RunPlan, price_per_gpu_hour: float | None) -> str:
    """Format a plan as a heading, a table with a column for each stage, and the lines that hold for all stages."""
    job = plan.job
    layout = f"ZeRO stage {job.zero_stage}, expert degree {job.expert_degree}"
    if job.overlaps_dispatch:
        layout += " with overlap"
    if job.replicas > 1:
        layout += f", {job.replicas} replicas of {job.replica_size} rank(s)"
    if job.offload_optimizer:
        layout += ", optimizer offloaded"
    if job.offload_activations:
        layout += ", activations offloaded"
    if job.head_groups:
        layout += f", {job.head_groups} group(s) of heads"

    counts = ModelCounts.of(job.spec)
    columns = [_format_column(plan, stage_plan, counts) for stage_plan in plan.stage_plans]
    rows = []
    for label in columns[0]:
        cells = [column[label] for column in columns]
        rows.append([label, *cells])

    lines = [
        f"{title}: {layout}; {format_duration(plan.total_seconds)} in all",
        format_table(rows, indent="  "),
        f"  {_describe_usable_memory(plan)}",
    ]
    if price_per_gpu_hour:
        lines.append(f"  In all, {format_cost(plan.total_seconds, job.ranks, price_per_gpu_hour)}.")
    return "\n".join(lines)


def format_cost(seconds: float, ranks: int, price_per_gpu_hour: float) -> str:
    """Say how many GPU hours `ranks` GPUs use in that time, and what they cost."""
    gpu_hours = seconds / 3600 * ranks
    cost = gpu_hours * price_per_gpu_hour
    return f"{format_number(gpu_hours)} GPU hours, which cost {format_number(cost)} at {price_per_gpu_hour:g} each"


def _describe_usable_memory(plan: RunPlan) -> str:
    """Say how much of a rank's device is left for tensors, and on GPUs how much NCCL takes."""
    text = f"On each rank, {format_memory(plan.usable_bytes)} are usable for tensors."
    if plan.cluster.on_gpu:
        nccl_size = format_memory(nccl_bytes(plan.job, plan.cluster))
        text += f" NCCL takes {nccl_size}, for {len(list_communicators(plan.job))} communicators."
    return text


def _format_column(plan: RunPlan, stage_plan: StagePlan, counts: ModelCounts) -> Column:
    """Format all cells of one stage."""
    summary = summarize_stage(plan, stage_plan, counts)
    return {
        **_format_layout_cells(plan, stage_plan),
        **_format_memory_cells(plan, stage_plan, summary),
        **_format_traffic_cells(plan, stage_plan),
        **_format_time_cells(plan, stage_plan, summary),
    }


def _format_layout_cells(plan: RunPlan, stage_plan: StagePlan) -> Column:
    """Format a stage's batch and how it is divided, with the fewest recomputed layers that would fit."""
    job = plan.job
    stage = stage_plan.stage
    least = plan.with_least_recomputation(stage_plan)
    if least is None:
        # No number of layers leaves memory to spare, so a tight fit will do.
        least = plan.with_least_recomputation(stage_plan, max_fill=1.0)
    return {
        "Stage": stage.name,
        "  sequences x tokens": f"{stage.global_batch_size:,} x {stage.seq_len:,}",
        "  steps": f"{stage.steps:,}",
        **_format_ramp_cells(plan, stage_plan),
        "  RoPE": "plain" if stage.rope.yarn_factor == 1 else f"YaRN x{stage.rope.yarn_factor:g}",
        "  sequence degree": str(stage.sequence_parallel),
        "  recomputation": "on" if stage.recompute else "off",
        "  layers recomputed": f"{stage_plan.recomputed_layers(job)} of {job.sizes.layers}",
        "  the fewest that fit": str(least.recomputed_layers(job)) if least else "none fit",
        "  micro-batches x tokens": f"{stage_plan.split.micro_batches:,} x {stage_plan.micro_batch_tokens:,}",
        "  empty sequences": f"{stage_plan.split.idle_share:.0%}",
    }


def _format_ramp_cells(plan: RunPlan, stage_plan: StagePlan) -> Column:
    """Format how a stage's batch grows and the tokens that it then has, if any stage of the plan has a ramp."""
    if not any(each.stage.ramp_steps for each in plan.stage_plans):
        return {}
    stage = stage_plan.stage
    ramp = stage.ramp
    return {
        "  batch ramp": f"from {ramp.initial:,} in {ramp.steps:,} steps" if ramp.steps else "none",
        "  tokens": f"{stage.total_tokens:,}",
    }


def _format_memory_cells(
    plan: RunPlan,
    stage_plan: StagePlan,
    summary: StageSummary,
) -> Column:
    """Format one rank's peak memory by its parts, and whether it fits."""
    memory = estimate_memory(plan.job, stage_plan)
    if summary.fits:
        verdict = "yes"
    elif memory.needed_on_device > plan.usable_bytes:
        verdict = "NO"
    else:
        verdict = "NO (host)"
    return {
        "Peak memory of one rank": format_memory(memory.peak),
        "  weights": format_memory(memory.weights),
        **({"  teacher's weights": format_memory(memory.teacher)} if plan.job.teacher else {}),
        "  gradients": format_memory(memory.gradients),
        "  optimizer state": format_memory(memory.optimizer),
        "  saved activations": format_memory(memory.saved_activations),
        "  temporaries": format_memory(memory.temporaries),
        "  ZeRO buffers": format_memory(memory.zero_buffers),
        "  reached during": memory.moment,
        "  kernels' scratch on top": format_memory(memory.scratch),
        "Host memory of one node": format_memory(summary.host_memory_gib * GIB),
        "  offloaded activations": format_memory(memory.offloaded_activations * plan.cluster.ranks_per_node),
        "Fits": verdict,
    }


def _format_traffic_cells(plan: RunPlan, stage_plan: StagePlan) -> Column:
    """Format the bytes that one rank sends in a step, by their purpose."""
    traffic = estimate_traffic(plan.job, stage_plan)
    reductions = (*traffic.gradients, traffic.gradient_exchange)
    teacher = plan.job.teacher_in(stage_plan.stage)
    teacher_bytes = estimate_traffic(teacher, stage_plan).sent if teacher else 0
    cells = {
        "Sent by one rank in a step": format_memory(traffic.sent + teacher_bytes),
        "  gradient reduction": format_memory(sum(transfer.sent for transfer in reductions)),
        "  weight gathering": format_memory(sum(transfer.sent for transfer in traffic.weights)),
        "  expert exchange": format_memory(traffic.experts.sent),
        "  attention exchange": format_memory(traffic.attention.sent),
    }
    if plan.job.replicas > 1:
        cells["  sum over replicas"] = format_memory(traffic.replicas.sent)
    if plan.job.muon_sizes.flops:
        cells["  Muon's matrices"] = format_memory(traffic.muon.sent)
    if plan.job.teacher:
        cells["  for the teacher"] = format_memory(teacher_bytes)
    cells["  offload"] = format_memory(traffic.offload_bytes + traffic.offloaded_activation_bytes)
    return cells


def _format_time_cells(
    plan: RunPlan,
    stage_plan: StagePlan,
    summary: StageSummary,
) -> Column:
    """Format a stage's duration and its throughput."""
    time = estimate_step_time(plan.job, stage_plan, plan.cluster)
    cells = {
        "Time of the stage": format_duration(plan.stage_seconds(stage_plan)),
        "  one step": format_duration(time.step),
        "  share spent waiting": f"{time.waiting / time.step:.0%}",
    }
    if time.muon:
        cells["  share spent on Muon"] = f"{time.muon / time.step:.1%}"
    if plan.job.teacher:
        cells["  share spent on the teacher"] = f"{time.teacher / time.step:.0%}"
    cells["  tokens a second"] = f"{summary.tokens_per_second:,.0f}"
    cells["  MFU"] = f"{summary.mfu:.0%}"
    return cells
