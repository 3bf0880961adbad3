"""What a run puts on disk, and the CPU time of its tokenizing. It reads no data and needs no network.

Whether the model's vocabulary holds the tokenizer, as far as that can be told without the data or a download.

What `gptoss plan` prints and writes.
"""

import math
import textwrap
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from gptoss_train.config.commands import PlanConfig
from gptoss_train.config.data import SourceConfig
from gptoss_train.config.model import ModelConfig
from gptoss_train.config.parallelism import check_layout
from gptoss_train.config.stages import Stage
from gptoss_train.config.train import TrainConfig
from gptoss_train.data.preparation.preparer import DataPreparer, check_bpe_size
from gptoss_train.data.preparation.run_tokenizer import check_vocab_size
from gptoss_train.data.preparation.workload import PreparationCost
from gptoss_train.data.slices import DataDemand
from gptoss_train.errors import UserError
from gptoss_train.formatting import format_bytes
from gptoss_train.loading.resolve import Architecture
from gptoss_train.model.counts import ModelCounts
from gptoss_train.model.weights import parameter_declarations
from gptoss_train.optim.optimizer import optimizer_state
from gptoss_train.planning.hardware import GIB, Cluster
from gptoss_train.planning.job_spec import BALANCED_IMBALANCE, JobSpec, uneven_imbalance
from gptoss_train.planning.peak_memory import COMFORTABLE
from gptoss_train.planning.plan_tables import format_plan_table, format_size, in_days, models_in_days, plan_record
from gptoss_train.planning.search import RunPlan, find_best_plan
from gptoss_train.run.retention import checkpoints_kept_for_guards

_FP32_BYTES = 4


def describe_storage(config: TrainConfig, model: ModelConfig, stages: Sequence[Stage]) -> str:
    """Return the paragraph of `gptoss plan` on the data to prepare and on the checkpoints."""
    data, demand = config.data, DataDemand(stages)
    lines = [f"To prepare in {data.cache_dir}, by estimate. A source that has less takes less:"]
    for name in data.text_sources(source for stage in stages for source in stage.sources):
        lines.append(f"  {name}: {_describe_source(name, config, model, demand)}")

    size = checkpoint_bytes(config, model)
    keep = config.checkpoint.keep
    # The newest `keep`, the last of each earlier stage, the sound ones that are spared, and one while it is written.
    count = keep + (len(stages) - 1) + sum(checkpoints_kept_for_guards(keep)) + 1
    lines.append(
        f"A checkpoint takes {format_bytes(size)}. With checkpoint.keep={keep}, run.dir needs "
        f"room for up to {count}: {format_bytes(count * size)}."
    )
    return "\n".join(lines)


def checkpoint_bytes(config: TrainConfig, model: ModelConfig) -> int:
    """Count the bytes of every weight and of the optimizer's state. A checkpoint stores both in fp32."""
    state = optimizer_state(config, model)
    values = sum(each.size * (1 + len(state.get(name, ()))) for name, each in parameter_declarations(model).items())
    return _FP32_BYTES * values


def _describe_source(name: str, config: TrainConfig, model: ModelConfig, demand: DataDemand) -> str:
    source: SourceConfig | None = config.data.by_name.get(name)
    if source is None or source.kind == "tokens":
        return "already tokenized"
    if source.kind == "stdlib":
        return "about 8 MB of text, which takes seconds"
    tokens = demand.min_tokens(name, config.data)
    if math.isinf(tokens):
        return f"all of it. For each {PreparationCost.estimate(1e9, source.kind, model.vocab_size).describe()}"
    described = PreparationCost.estimate(tokens, source.kind, model.vocab_size).describe()
    min_length = max(need.min_length for need in demand.needs(name, config.data))
    if min_length and source.max_tokens is None:
        return f"{described}, and more if it has documents of under {min_length:,} tokens"
    return described


_KNOWN_SIZES = {"openai/gpt-oss-20b": 200_019, "openai/gpt-oss-120b": 200_019}


def check_tokenizer(config: TrainConfig) -> str:
    """Raises what `train` would. Returns a note if it cannot tell."""
    preparation, chosen, size = DataPreparer(config.data, lambda _: None), config.tokenizer, config.model.vocab_size
    if chosen.kind == "bpe":
        if config.data.kind != "tokens":
            check_bpe_size(size)
        elif all(Path(path).expanduser().is_dir() for path in config.data.paths) and (
            part := preparation.sources.find_prepared("main")
        ):
            check_vocab_size(part.folder.tokenizer.base_size, size)
        return ""
    tokenizer = preparation.find_local_tokenizer(chosen)
    if not (tokens := tokenizer.base_size if tokenizer else _KNOWN_SIZES.get(str(chosen.name))):
        return (
            f"tokenizer.name={chosen.name} has not been downloaded, so the plan cannot tell whether it fits "
            f"model.vocab_size={size}. `train` refuses one with more tokens."
        )
    check_vocab_size(tokens, size)
    return ""


_MOST_GPUS = 1024
_TYPICAL_EXPERT_DEGREE = 8
_WORTH_CHANGING = 0.97  # of the configured layout's time
_NO_COMMON_LAYOUT = "Each stage fits by itself, but not under one ZeRO stage and expert degree."


@dataclass(frozen=True)
class PlanReport:
    text: str
    record: dict[str, Any] | None  # of the layout as configured, unless `train` would refuse that


def make_plan_report(
    config: PlanConfig, architecture: Architecture, layout_typed: bool, presets: Mapping[str, ModelConfig]
) -> PlanReport:
    """Estimate the configured layout, and search for a better one.

    An impossible layout is refused if the user typed it, or asked for its figures in a file. Otherwise it is a
    recipe's, which may just be meant for more ranks. `presets` are the other models that `cluster.days` answers for.
    """
    model = architecture.model
    note = architecture.origin or check_tokenizer(config)
    config.check_freeze(model)
    cluster = Cluster.from_config(config.cluster)
    stages = config.resolved_stages(architecture.rope)
    job = JobSpec.from_config(config, model, cluster.ranks, cluster.on_gpu, config.cluster.expert_imbalance)
    counts = ModelCounts.of(model, config.freeze)
    try:
        check_layout(model, stages, config.parallel.expert, config.parallel.sequence, cluster.ranks)
    except UserError as error:
        if layout_typed:
            raise
        if config.out is not None:
            raise UserError(
                f"out={config.out} describes the layout as configured, which `train` would refuse: {error} "
                "Without out, `gptoss plan` proposes a layout."
            ) from None
        given = None
        configured = f"As configured, `train` would refuse: {error}"
    else:
        given = RunPlan.for_stages(job, stages, cluster)
        configured = format_plan_table("As configured", given, counts, config.cluster.price_per_gpu_hour)

    paragraphs = [
        note,
        _heading(job, counts, cluster),
        configured,
        *_advice(config, job, stages, given),
        _other_models(config, model, stages, presets),
        describe_storage(config, model, stages),
        _assumptions(config, job),
    ]
    return PlanReport("\n\n".join(filter(None, paragraphs)), plan_record(given, counts) if given else None)


def _heading(job: JobSpec, counts: ModelCounts, cluster: Cluster) -> str:
    nodes = math.ceil(cluster.ranks / cluster.ranks_per_node)
    return (
        f"{counts.describe()}, in {'bf16' if job.width == 2 else 'fp32'}.\n"
        f"{cluster.ranks} x {cluster.name} on {nodes} node(s), with {format_size(cluster.capacity)} for each rank."
    )


def _advice(config: PlanConfig, job: JobSpec, stages: list[Stage], given: RunPlan | None) -> Iterator[str]:
    cluster = Cluster.from_config(config.cluster)
    if (best := find_best_plan(job, stages, cluster)) is None:
        ranks = _ranks_that_fit(job, stages, cluster)
        way_out = f"Try cluster.gpus={ranks}." if ranks else "It takes more memory, a smaller model or a shorter row."
        too_large = [stage.name for stage in stages if find_best_plan(job, [stage], cluster) is None]
        which = " ".join(f"Stage {name} fits in none." for name in too_large) or _NO_COMMON_LAYOUT
        yield f"No layout fits {cluster.ranks} x {cluster.name}. {way_out} {which}"
        return
    fits = given is not None and given.fits_all(COMFORTABLE if best.fits_all(COMFORTABLE) else 1.0)
    if given and fits and best.total_seconds > _WORTH_CHANGING * given.total_seconds:
        best, lead = given, "The configured layout is the best that fits, or within 3% of its time. As overrides:"
    else:
        yield format_plan_table(
            "Best layout", best, ModelCounts.of(job.model, config.freeze), config.cluster.price_per_gpu_hour
        )
        lead = "To use the best layout, add these at the end of the command:"
    yield f"{lead}\n  {' '.join(best.overrides(job, stages))}"
    if config.cluster.days:
        yield in_days(config, best, config.cluster.days)


def _ranks_that_fit(job: JobSpec, stages: list[Stage], cluster: Cluster) -> int | None:
    """The smallest larger power of two on which some layout fits."""
    ranks = 2 ** cluster.ranks.bit_length()
    while cluster.on_gpu and ranks <= _MOST_GPUS:
        if find_best_plan(replace(job, ranks=ranks), stages, replace(cluster, ranks=ranks)):
            return ranks
        ranks *= 2
    return None


def _other_models(
    config: PlanConfig, model: ModelConfig, stages: list[Stage], presets: Mapping[str, ModelConfig]
) -> str:
    others = {name: preset for name, preset in presets.items() if preset != model}
    return models_in_days(config, stages, others, config.cluster.days) if config.cluster.days and others else ""


def _assumptions(config: PlanConfig, job: JobSpec) -> str:
    cluster = Cluster.from_config(config.cluster)
    text = (
        f"These are estimates. They assume {_kernel_rates(config, job, cluster)}, "
        f"cluster.network_gbps={config.cluster.network_gbps:g} for each rank between nodes, "
        f"cluster.host_memory_gib={cluster.host_capacity * cluster.ranks_per_node / GIB:.0f}, "
        f"{_imbalance(job)}, documents as long as a row, and "
        f"{'flash attention' if job.flash else 'attention with quadratic memory'}. "
        "Evaluation and checkpoints add time. docs/scaling.md has the rest."
    )
    return textwrap.fill(text, 110)


def _kernel_rates(config: PlanConfig, job: JobSpec, cluster: Cluster) -> str:
    if config.cluster.efficiency:
        return f"cluster.efficiency={config.cluster.efficiency:g} of the rated FLOP/s"
    efficiency = cluster.device.efficiency
    attention = efficiency.attention(math.inf, backward=False, flash2=job.flash2)
    return (
        f"{efficiency.experts:.0%} of the rated FLOP/s in the experts' matmuls, {efficiency.dense:.0%} in the others "
        f"and up to {attention:.0%} in attention (cluster.efficiency sets one share for all)"
    )


def _imbalance(job: JobSpec) -> str:
    if job.imbalance is not None:
        return f"cluster.expert_imbalance={job.imbalance:g}"
    if not job.uneven_router:
        return f"cluster.expert_imbalance={BALANCED_IMBALANCE:g}"
    degree = job.expert if job.expert > 1 else _TYPICAL_EXPERT_DEGREE
    return (
        "a router as uneven as that of OpenAI's release "
        f"(cluster.expert_imbalance={uneven_imbalance(job.model, degree):g} at expert degree {degree})"
    )
