"""What `gptoss plan` prints."""

import math
import textwrap
from collections.abc import Iterator, Mapping
from dataclasses import replace

from gptoss_train.config.commands.plan import PlanConfig
from gptoss_train.config.layout import check_layout
from gptoss_train.config.model import ModelConfig, RopeScaling
from gptoss_train.config.stages import Stage
from gptoss_train.errors import UserError
from gptoss_train.model.counts import Counts
from gptoss_train.planning.budget import cost, in_days, models_in_days
from gptoss_train.planning.hardware import GIB, Cluster
from gptoss_train.planning.job import Job, Pass
from gptoss_train.planning.memory import COMFORTABLE, memory
from gptoss_train.planning.search import Plan, best_plan
from gptoss_train.planning.source import describe_source
from gptoss_train.planning.timing import ATTENTION_EFFICIENCY, DENSE_EFFICIENCY, GROUPED_EFFICIENCY, step_time
from gptoss_train.planning.traffic import traffic
from gptoss_train.planning.vocabulary import check_tokenizer

_MOST_GPUS = 1024
_WORTH_CHANGING = 0.97  # of the configured layout's time
_NO_COMMON_LAYOUT = "Each stage fits by itself, but not under one ZeRO stage and expert degree."


def report(config: PlanConfig, layout_typed: bool, presets: Mapping[str, ModelConfig] | None = None) -> str:
    """An impossible layout is refused if the user typed it. One from a recipe may just be meant for more ranks.

    `presets` are the other models that `cluster.days` answers for.
    """
    model, start, note = _model(config)
    config.check_freeze(model)
    cluster, stages = Cluster.of(config.cluster), config.resolved_stages(start)
    job = Job.of(config, model, cluster.ranks, cluster.on_gpu, config.cluster.expert_imbalance)
    counts, given = Counts.of(model, config.freeze), None
    try:
        check_layout(model, stages, config.parallel.expert, config.parallel.sequence, cluster.ranks)
        given = Plan.of(job, stages, cluster)
        configured = _table("As configured", given, counts, config)
    except UserError as error:
        if layout_typed:
            raise
        configured = f"As configured, `train` would refuse: {error}"
    nodes = math.ceil(cluster.ranks / cluster.ranks_per_node)
    heading = (
        f"{counts.describe()}, in {'bf16' if job.width == 2 else 'fp32'}.\n"
        f"{cluster.ranks} x {cluster.name} on {nodes} node(s). Of {_size(cluster.capacity)} on each, "
        f"{_size(cluster.usable)} are usable for tensors."
    )
    advice = list(_advice(config, job, stages, given))
    if config.cluster.days and (others := {name: each for name, each in (presets or {}).items() if each != model}):
        advice.append(models_in_days(config, stages, others, config.cluster.days))
    parts = [note, heading, configured, *advice, _assumptions(config, job)]
    return "\n\n".join(part for part in parts if part)


def _model(config: PlanConfig) -> tuple[ModelConfig, RopeScaling | None, str]:
    if (name := config.init_from) is None:
        return config.model, None, check_tokenizer(config)
    if found := describe_source(name):
        return *found, f"The architecture and context are those of init_from={name}."
    note = (
        f"warning: init_from={name} is not a folder here, and the Hub did not give its settings. The plan assumes the "
        "architecture of model.*, and that the weights were pretrained at the first stage's length. "
        "Set model= to match them."
    )
    return config.model, None, note


def _advice(config: PlanConfig, job: Job, stages: list[Stage], given: Plan | None) -> Iterator[str]:
    cluster = Cluster.of(config.cluster)
    if (best := best_plan(job, stages, cluster)) is None:
        ranks = _ranks_that_fit(job, stages, cluster)
        way_out = f"Try cluster.gpus={ranks}." if ranks else "It takes more memory, a smaller model or a shorter row."
        too_large = [stage.name for stage in stages if best_plan(job, [stage], cluster) is None]
        which = " ".join(f"Stage {name} fits in none." for name in too_large) or _NO_COMMON_LAYOUT
        yield f"No layout fits {cluster.ranks} x {cluster.name}. {way_out} {which}"
        return
    fits = given is not None and given.fits_all(COMFORTABLE if best.fits_all(COMFORTABLE) else 1.0)
    if given and fits and best.total_seconds > _WORTH_CHANGING * given.total_seconds:
        best, lead = given, "The configured layout is the best that fits, or within 3% of its time. As overrides:"
    else:
        yield _table("Best layout", best, Counts.of(job.model, config.freeze), config)
        lead = "To use the best layout, add these at the end of the command:"
    yield f"{lead}\n  {' '.join(best.overrides(job, stages))}"
    if config.cluster.days:
        yield in_days(config, best, config.cluster.days)


def _ranks_that_fit(job: Job, stages: list[Stage], cluster: Cluster) -> int | None:
    """The smallest larger power of two on which some layout fits."""
    ranks = 2 ** cluster.ranks.bit_length()
    while cluster.on_gpu and ranks <= _MOST_GPUS:
        if best_plan(replace(job, ranks=ranks), stages, replace(cluster, ranks=ranks)):
            return ranks
        ranks *= 2
    return None


def _table(title: str, plan: Plan, counts: Counts, config: PlanConfig) -> str:
    job = plan.job
    columns = [_column(plan, work, counts) for work in plan.passes]
    label_width, widths = max(map(len, columns[0])), [max(map(len, column.values())) + 3 for column in columns]
    lines = [
        f"{title}: ZeRO stage {job.zero_stage}, expert degree {job.expert}"
        f"{' with overlap' if job.overlaps else ''}"
        f"{', optimizer offloaded' if job.offload else ''}; {_duration(plan.total_seconds)} in all"
    ]
    for label in columns[0]:
        cells = (column[label].rjust(width) for column, width in zip(columns, widths, strict=True))
        lines.append(f"  {label.ljust(label_width)}{''.join(cells)}".rstrip())
    if price := config.cluster.price_per_gpu_hour:
        lines.append(f"  In all, {cost(plan.total_seconds, job.ranks, price)}.")
    return "\n".join(lines)


def _column(plan: Plan, work: Pass, counts: Counts) -> dict[str, str]:
    job, cluster, stage = plan.job, plan.cluster, work.stage
    held, moved, time = memory(job, work), traffic(job, work), step_time(job, work, cluster)
    utilisation = stage.rows * counts.flops([stage.seq_len]) / (time.step * job.ranks * cluster.device.flops)
    least = plan.least_recomputation(work) or plan.least_recomputation(work, 1.0)
    verdict = "yes" if plan.fits(work) else "NO" if held.needed > cluster.usable else "NO (host)"
    return {
        "Stage": stage.name,
        "  rows x tokens": f"{stage.rows:,} x {stage.seq_len:,}",
        "  steps": f"{stage.steps:,}",
        "  RoPE": "plain" if stage.rope.yarn_factor == 1 else f"YaRN x{stage.rope.yarn_factor:g}",
        "  sequence degree": str(stage.sequence_parallel),
        "  recomputation": "on" if stage.recompute else "off",
        "  layers recomputed": f"{work.recomputed(job)} of {job.sizes.layers}",
        "  the fewest that fit": str(least.recomputed(job)) if least else "none fit",
        "  micro-batches x tokens": f"{work.split.micro_batches:,} x {work.tokens:,}",
        "  empty rows": f"{work.split.idle_share:.0%}",
        "Peak memory of one rank": _size(held.peak),
        "  weights": _size(held.weights),
        "  gradients": _size(held.gradients),
        "  optimizer state": _size(held.optimizer),
        "  saved activations": _size(held.saved),
        "  temporaries": _size(held.working),
        "  ZeRO buffers": _size(held.buffers),
        "  reached during": held.moment,
        "Host memory of one node": _size(held.host * cluster.ranks_per_node),
        "Fits": verdict,
        "Sent by one rank in a step": _size(moved.sent),
        "  gradient reduction": _size(sum(flow.sent for flow in moved.gradients)),
        "  weight gathering": _size(sum(flow.sent for flow in moved.weights)),
        "  expert exchange": _size(moved.experts.sent),
        "  attention exchange": _size(moved.attention.sent),
        **({"  Muon's matrices": _size(moved.muon.sent)} if time.muon else {}),
        "  offload": _size(moved.host),
        "Time of the stage": _duration(plan.seconds(work)),
        "  one step": _duration(time.step),
        "  share spent waiting": f"{time.waiting / time.step:.0%}",
        **({"  share spent on Muon": f"{time.muon / time.step:.1%}"} if time.muon else {}),
        "  tokens a second": f"{stage.batch_tokens / time.step:,.0f}",
        "  MFU": f"{utilisation:.0%}",
    }


def _assumptions(config: PlanConfig, job: Job) -> str:
    cluster, given = Cluster.of(config.cluster), config.cluster
    reached = (
        f"cluster.efficiency={given.efficiency:g} of the rated FLOP/s"
        if given.efficiency
        else f"{GROUPED_EFFICIENCY:.0%} of the rated FLOP/s in grouped products, {DENSE_EFFICIENCY:.0%} in dense ones "
        f"and {ATTENTION_EFFICIENCY:.0%} in attention (cluster.efficiency sets one share for all)"
    )
    text = (
        f"These are estimates. They assume {reached}, "
        f"cluster.network_gbps={given.network_gbps:g} for each rank between nodes, "
        f"cluster.host_memory_gib={cluster.host_capacity * cluster.ranks_per_node / GIB:.0f}, "
        f"cluster.expert_imbalance={given.expert_imbalance:g}, documents as long as a row, and "
        f"{'flash attention' if job.flash else 'attention with quadratic memory'}. "
        "Evaluation and checkpoints add time. docs/scaling.md has the rest."
    )
    return textwrap.fill(text, 110)


def _size(count: float) -> str:
    return f"{count / GIB:,.1f} GiB" if count >= GIB else f"{count / 2**20:,.1f} MiB" if count else "0"


def _duration(seconds: float) -> str:
    for unit, length in (("days", 86_400), ("hours", 3600), ("min", 60)):
        if seconds >= 2 * length:
            return f"{seconds / length:,.1f} {unit}"
    return f"{seconds:.3g} s"
