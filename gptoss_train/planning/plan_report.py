"""What `gptoss plan` prints and writes.

The report estimates the configured layout and proposes a better one. It then says what a number of days would train,
what the run puts on disk, and what the estimates assume. It reads no data and no weights.

The package's docstring defines a layout and a stage. A *recipe* is a run's stages with their settings.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from gptoss_train.config.commands import PlanConfig
from gptoss_train.config.data import MAIN_SOURCE
from gptoss_train.config.model import ModelConfig
from gptoss_train.config.parallelism import check_head_groups, check_layout
from gptoss_train.config.stages import Stage, check_ramps_fit
from gptoss_train.config.train import TrainConfig
from gptoss_train.data.preparation.preparer import DataPreparer, check_bpe_size
from gptoss_train.data.preparation.run_tokenizer import check_vocab_size
from gptoss_train.data.preparation.workload import PreparationCost
from gptoss_train.data.slices import DataDemand
from gptoss_train.errors import UserError
from gptoss_train.formatting import GIB, format_bytes, format_memory, format_number, wrap_text
from gptoss_train.loading.resolve import ResolvedModel
from gptoss_train.loading.teacher import check_teacher_layout, describe_teacher
from gptoss_train.model.counts import ModelCounts
from gptoss_train.model.spec import ModelSpec
from gptoss_train.optim.optimizer import list_optimizer_state, state_dtype
from gptoss_train.planning.hardware import Cluster
from gptoss_train.planning.job_spec import (
    BALANCED_IMBALANCE,
    BF16_BYTES,
    FP32_BYTES,
    JobSpec,
    uneven_imbalance,
)
from gptoss_train.planning.peak_memory import estimate_memory
from gptoss_train.planning.plan_tables import format_cost, format_plan_table, plan_record
from gptoss_train.planning.run_plan import SAFE_FILL, RunPlan
from gptoss_train.planning.search import find_best_plan
from gptoss_train.run.retention import checkpoints_kept_for_guards

_SECONDS_PER_DAY = 86_400
_MAX_SUGGESTED_GPUS = 1024
_TYPICAL_EXPERT_DEGREE = 8
_WORTH_CHANGING = 0.97  # Another layout is proposed if it takes at most this share of the configured layout's time.
_ENOUGH_TOKENS_PER_PARAMETER = 20  # the compute-optimal figure of Hoffmann et al. (2022), for dense models
_KNOWN_TOKENIZER_SIZES = {"openai/gpt-oss-20b": 200_019, "openai/gpt-oss-120b": 200_019}


@dataclass(frozen=True)
class PlanReport:
    """The text that `gptoss plan` prints, and the JSON that it writes to the file `out`."""

    text: str
    record: dict[str, Any] | None  # It describes the configured layout, and is None if `train` would refuse that.


def make_plan_report(
    config: PlanConfig,
    resolved: ResolvedModel,
    layout_typed: bool,
    presets: Mapping[str, ModelConfig],
) -> PlanReport:
    """Estimate the configured layout, and search for a better one.

    Args:
        config: The settings of the run and of the cluster.
        resolved: The model that `train` would build. Its weights are not read.
        layout_typed: Whether the user typed any key of the layout on the command line. An impossible layout is then
            an error, as it is if `out` asks for its figures. Otherwise the layout comes from a config file, which may
            just be meant for more ranks, so the report says so and goes on.
        presets: The model presets, by name. With `cluster.days`, the report says how many tokens each would train.
    """
    spec = resolved.spec
    # Only a run that starts from existing weights has a note. Those bring their own tokenizer, which needs no check.
    note = resolved.note or _check_tokenizer_fits(config)
    config.check_freeze(spec.config)
    cluster = Cluster.from_config(config.cluster)
    stages = config.resolved_stages(resolved.start_rope)
    for stage in stages:
        check_ramps_fit(stage)
    teacher = describe_teacher(config, stages, spec.config)
    job = JobSpec.from_config(
        config=config,
        model=spec,
        ranks=cluster.ranks,
        on_gpu=cluster.on_gpu,
        imbalance=config.cluster.expert_imbalance,
        teacher=teacher,
    )

    check_head_groups(config.memory.attention_head_groups, spec.config)
    parallel = config.parallel
    try:
        check_layout(spec.config, stages, parallel, cluster.ranks)
        if teacher:
            check_teacher_layout(teacher.config, stages, cluster.ranks)
    except UserError as error:
        if layout_typed:
            raise
        if config.out is not None:
            raise UserError(
                f"out={config.out} describes the layout as configured, which `train` would refuse: {error} "
                "Without out, `gptoss plan` proposes a layout."
            ) from None
        configured = None
        configured_text = f"As configured, `train` would refuse: {error}"
    else:
        configured = RunPlan.for_stages(job, stages, cluster)
        configured_text = format_plan_table("As configured", configured, config.cluster.price_per_gpu_hour)

    advice = _advise_on_layout(
        config=config,
        job=job,
        stages=stages,
        cluster=cluster,
        configured=configured,
    )
    other_models = _describe_other_models(
        config=config,
        job=job,
        stages=stages,
        cluster=cluster,
        presets=presets,
    )
    paragraphs = [
        note,
        _describe_job(job, cluster),
        configured_text,
        *advice,
        other_models,
        describe_storage(config, spec, stages),
        _describe_assumptions(config, job, cluster),
    ]
    return PlanReport(
        text="\n\n".join(paragraph for paragraph in paragraphs if paragraph),
        record=plan_record(configured) if configured else None,
    )


def _check_tokenizer_fits(config: TrainConfig) -> str:
    """Refuse a tokenizer with more tokens than a new model's vocabulary, as `train` would.

    Returns a note if that cannot be told without a download, and otherwise an empty string.
    """
    preparer = DataPreparer(config.data, lambda _: None)
    vocab_size = config.model.vocab_size

    if config.tokenizer.kind == "bpe":
        if config.data.kind != "tokens":
            check_bpe_size(vocab_size)
        elif all(Path(path).expanduser().is_dir() for path in config.data.paths):
            # Prepared data brings its own tokenizer.
            prepared = preparer.sources.find_prepared(MAIN_SOURCE)
            if prepared:
                check_vocab_size(prepared.folder.tokenizer.base_size, vocab_size)
        return ""

    tokenizer = preparer.find_local_tokenizer(config.tokenizer)
    num_tokens = tokenizer.base_size if tokenizer else _KNOWN_TOKENIZER_SIZES.get(str(config.tokenizer.name))
    if not num_tokens:
        return (
            f"tokenizer.name={config.tokenizer.name} has not been downloaded, so the plan cannot tell whether it fits "
            f"model.vocab_size={vocab_size}. `train` refuses one with more tokens."
        )
    check_vocab_size(num_tokens, vocab_size)
    return ""


def _describe_job(job: JobSpec, cluster: Cluster) -> str:
    """Name the model's size and precision, and the hardware."""
    precision = "bf16" if job.bf16 else "fp32"
    nodes = math.ceil(cluster.ranks / cluster.ranks_per_node)
    memory = format_memory(cluster.device_memory_bytes)
    return (
        f"{ModelCounts.of(job.spec).describe()}, in {precision}.\n"
        f"{cluster.ranks} x {cluster.name} on {nodes} node(s), with {memory} for each rank."
    )


def _advise_on_layout(
    config: PlanConfig,
    job: JobSpec,
    stages: list[Stage],
    cluster: Cluster,
    configured: RunPlan | None,
) -> list[str]:
    """Return the paragraphs on the best layout: its table, its overrides, and what it trains in `cluster.days`.

    `configured` is None if `train` would refuse the configured layout. If that layout is good enough, it stands in for
    the best one, so that nobody changes a working layout for a gain that is within the planner's error.
    """
    best = find_best_plan(job, stages, cluster)
    if best is None:
        return [_explain_why_nothing_fits(job, stages, cluster)]

    paragraphs = []
    if configured and _is_good_enough(configured, best):
        best = configured
        introduction = "The configured layout is the best that fits, or within 3% of its time. As overrides:"
    else:
        paragraphs.append(format_plan_table("Best layout", best, config.cluster.price_per_gpu_hour))
        introduction = "To use the best layout, add these at the end of the command:"
    paragraphs.append(f"{introduction}\n  {' '.join(best.to_overrides(job, stages))}")

    if config.cluster.days:
        paragraphs.append(_describe_recipe_for_days(config, best, config.cluster.days))
    return paragraphs


def _is_good_enough(configured: RunPlan, best: RunPlan) -> bool:
    """Return whether the configured layout fits and is nearly as fast as the best one.

    If the best layout fits with memory to spare, the configured one must too.
    """
    max_fill = SAFE_FILL if best.fits_all(SAFE_FILL) else 1.0
    return configured.fits_all(max_fill) and best.total_seconds > _WORTH_CHANGING * configured.total_seconds


def _explain_why_nothing_fits(job: JobSpec, stages: list[Stage], cluster: Cluster) -> str:
    """Say which stages fit in no layout, and how many GPUs would be enough."""
    ranks = _find_enough_ranks(job, stages, cluster)
    advice = f"Try cluster.gpus={ranks}." if ranks else "It takes more memory, a smaller model or shorter sequences."

    with_any_host = find_best_plan(job, stages, replace(cluster, host_memory_bytes=math.inf))
    if with_any_host and cluster.on_gpu:
        host_bytes = max(estimate_memory(with_any_host.job, each).host for each in with_any_host.stage_plans)
        node_gib = math.ceil(host_bytes * cluster.ranks_per_node / GIB)
        advice += f" These GPUs would do on a host with cluster.host_memory_gib={node_gib} or more."

    too_large = [stage.name for stage in stages if find_best_plan(job, [stage], cluster) is None]
    if too_large:
        reason = " ".join(f"Stage {name} fits in none." for name in too_large)
    else:
        reason = "Each stage fits by itself, but not under one ZeRO stage and expert degree."
    return f"No layout fits {cluster.ranks} x {cluster.name}. {advice} {reason}"


def _find_enough_ranks(job: JobSpec, stages: list[Stage], cluster: Cluster) -> int | None:
    """Return the smallest power of two above the cluster's number of GPUs on which some layout fits."""
    if not cluster.on_gpu:
        return None
    ranks = 2 ** cluster.ranks.bit_length()
    while ranks <= _MAX_SUGGESTED_GPUS:
        if find_best_plan(replace(job, ranks=ranks), stages, replace(cluster, ranks=ranks)):
            return ranks
        ranks *= 2
    return None


def _describe_recipe_for_days(config: PlanConfig, plan: RunPlan, days: float) -> str:
    """Say what a plan trains in `days` days, and give the overrides that scale the recipe to that length."""
    overrides = []
    for stage_plan, scaled in zip(plan.stage_plans, _scale_to_days(plan, days), strict=True):
        stage = stage_plan.stage
        steps = scaled.steps
        prefix = f"stages.{stage.name}"
        if not steps:
            return f"{days:g} day(s) are too short for a step of {prefix}, with the stages in the recipe's proportions."
        if config.stages[stage.name].tokens:
            overrides.append(f"{prefix}.tokens={scaled.total_tokens}")
        else:
            overrides.append(f"{prefix}.steps={steps}")
        if scaled.ramp_steps:
            overrides.append(f"{prefix}.ramp_steps={scaled.ramp_steps}")
        if stage.warmup_steps and stage.warmup_steps > steps / 2:
            # The warmup would take most of the shortened stage, so it keeps its share instead.
            overrides.append(f"{prefix}.warmup_steps={stage.warmup_steps * steps // stage.steps}")

    text = f"In {days:g} day(s), that layout trains {_describe_tokens_in_days(plan, days)}."
    price = config.cluster.price_per_gpu_hour
    if price:
        text += f" That is {format_cost(days * _SECONDS_PER_DAY, plan.cluster.ranks, price)}."
    text += " With the stages in the same proportions:"
    return f"{wrap_text(text)}\n  {' '.join(overrides)}"


def _describe_other_models(
    config: PlanConfig,
    job: JobSpec,
    stages: list[Stage],
    cluster: Cluster,
    presets: Mapping[str, ModelConfig],
) -> str:
    """Say what each other preset would train in `cluster.days`. Returns an empty string if that is not set."""
    days = config.cluster.days
    other_models = {name: model for name, model in presets.items() if model != job.model}
    if not days or not other_models:
        return ""

    introduction = (
        f"Other models in {days:g} day(s), each in its best layout. With fewer than about "
        f"{_ENOUGH_TOKENS_PER_PARAMETER} tokens for each active parameter, a smaller model usually ends at a lower "
        "loss."
    )
    lines = [wrap_text(introduction)]
    for name, model in other_models.items():
        other_job = JobSpec.from_config(
            config=config,
            model=model,
            ranks=cluster.ranks,
            on_gpu=cluster.on_gpu,
            imbalance=config.cluster.expert_imbalance,
            teacher=job.teacher.spec if job.teacher else None,
        )
        plan = find_best_plan(other_job, stages, cluster)
        outcome = _describe_tokens_in_days(plan, days) if plan else "does not fit"
        lines.append(f"  model={name:<14}{outcome}")
    return "\n".join(lines)


def _scale_to_days(plan: RunPlan, days: float) -> list[Stage]:
    """Return the stages with their steps and their ramps scaled by one factor, to take `days` days together."""
    total_seconds = plan.total_seconds
    stages = []
    for stage_plan in plan.stage_plans:
        stage = stage_plan.stage
        steps = int(stage.steps * days * _SECONDS_PER_DAY / total_seconds)
        ramp_steps = math.ceil(stage.ramp_steps * steps / stage.steps) if stage.ramp_steps else None
        stages.append(replace(stage, steps=steps, ramp_steps=ramp_steps))
    return stages


def _describe_tokens_in_days(plan: RunPlan, days: float) -> str:
    """Say how many tokens a plan trains in `days` days, in all and for each active parameter."""
    tokens = sum(stage.total_tokens for stage in _scale_to_days(plan, days))
    unit, unit_tokens = ("B", 1e9) if tokens >= 1e9 else ("M", 1e6)
    total = format_number(tokens / unit_tokens) + unit
    per_parameter = format_number(tokens / ModelCounts.of(plan.job.spec).active)
    return f"{total} tokens, {per_parameter} for each active parameter"


def describe_storage(
    config: TrainConfig,
    spec: ModelSpec,
    stages: Sequence[Stage],
) -> str:
    """Say how much disk and CPU time the data takes to prepare, and how much disk the checkpoints take."""
    demand = DataDemand(stages)
    lines = [f"To prepare in {config.data.cache_dir}, by estimate. A source that has less takes less:"]
    used_sources = [source for stage in stages for source in stage.sources]
    for name in config.data.text_sources(used_sources):
        cost = _describe_preparation(name, config, spec.config.vocab_size, demand)
        lines.append(f"  {name}: {cost}")

    size = checkpoint_bytes(config, spec)
    keep = config.checkpoint.keep
    ends_of_earlier_stages = len(stages) - 1
    kept_for_rollbacks = sum(checkpoints_kept_for_guards(keep))
    being_written = 1
    count = keep + ends_of_earlier_stages + kept_for_rollbacks + being_written
    frozen = frozen_bytes(spec, FP32_BYTES)
    room = f"up to {count}"
    if frozen:
        room += " and the frozen weights"
        least, most = format_bytes(frozen_bytes(spec, BF16_BYTES)), format_bytes(frozen)
        in_bf16 = "" if least == most else f", or in {least} if bf16 holds them exactly"
        lines.append(f"The frozen weights are stored once, in {most}{in_bf16}.")
    lines.append(
        f"A checkpoint takes {format_bytes(size)}. With checkpoint.keep={keep}, run.dir needs "
        f"room for {room}: {format_bytes(count * size + frozen)}."
    )
    return "\n".join(lines)


def checkpoint_bytes(config: TrainConfig, spec: ModelSpec) -> int:
    """Count the bytes of the trained weights in fp32, and of the optimizer's state in its own precision."""
    state_by_parameter = list_optimizer_state(spec, config.optimizer)
    state_bytes = state_dtype(config.optimizer).itemsize
    total = 0
    for name, state in state_by_parameter.items():
        total += spec.declarations[name].size * (FP32_BYTES + state_bytes * len(state))
    return total


def frozen_bytes(spec: ModelSpec, value_bytes: int) -> int:
    """Count the bytes of the frozen weights, if each value that is not packed is stored in `value_bytes`."""
    return sum(declared.held_bytes(value_bytes) for declared in spec.declarations.values() if declared.frozen)


def _describe_preparation(
    name: str,
    config: TrainConfig,
    vocab_size: int,
    demand: DataDemand,
) -> str:
    """Say what it takes to tokenize as much of one source as the run needs."""
    source = config.data.by_name.get(name)
    if source is None or source.kind == "tokens":
        return "already tokenized"
    if source.kind == "stdlib":
        return "about 8 MB of text, which takes seconds"

    tokens = demand.min_tokens(name, config.data)
    if math.isinf(tokens):
        return f"all of it. For each {PreparationCost.estimate(1e9, source.kind, vocab_size).describe()}"
    text = PreparationCost.estimate(tokens, source.kind, vocab_size).describe()
    min_length = max(need.min_length for need in demand.needs(name, config.data))
    if min_length and source.max_tokens is None:
        text += f", and more if it has documents of under {min_length:,} tokens"
    return text


def _describe_assumptions(config: PlanConfig, job: JobSpec, cluster: Cluster) -> str:
    """List what the estimates assume, with the settings that change it."""
    node_memory_gib = cluster.host_memory_bytes * cluster.ranks_per_node / GIB
    attention = "flash attention" if job.flash_attention else "attention with quadratic memory"
    text = (
        f"These are estimates. They assume {_describe_efficiency(config, job, cluster)}, "
        f"cluster.network_gbps={config.cluster.network_gbps:g} for each rank between nodes, "
        f"cluster.host_memory_gib={node_memory_gib:.0f}, "
        f"{_describe_imbalance(job)}, documents as long as a sequence, and {attention}. "
        "Evaluation and checkpoints add time. docs/design/planner.md has the rest."
    )
    return wrap_text(text)


def _describe_efficiency(config: PlanConfig, job: JobSpec, cluster: Cluster) -> str:
    """Say which shares of the rated FLOP/s the kernels are assumed to reach."""
    if config.cluster.efficiency:
        return f"cluster.efficiency={config.cluster.efficiency:g} of the rated FLOP/s"
    efficiency = cluster.device.efficiency
    attention = efficiency.attention(math.inf, backward=False, flash2=job.flash2)
    return (
        f"{efficiency.experts:.0%} of the rated FLOP/s in the experts' matmuls, {efficiency.dense:.0%} in the others "
        f"and up to {attention:.0%} in attention (cluster.efficiency sets one share for all)"
    )


def _describe_imbalance(job: JobSpec) -> str:
    """Say how unevenly the router is assumed to load the ranks."""
    if job.configured_imbalance is not None:
        return f"cluster.expert_imbalance={job.configured_imbalance:g}"
    if not job.uneven_router:
        return f"cluster.expert_imbalance={BALANCED_IMBALANCE:g}"
    degree = job.expert_degree if job.expert_parallel else _TYPICAL_EXPERT_DEGREE
    return (
        "a router as uneven as that of OpenAI's release "
        f"(cluster.expert_imbalance={uneven_imbalance(job.model, degree):g} at expert degree {degree})"
    )
