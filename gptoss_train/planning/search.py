"""The search for the fastest layout that fits.

`gptoss plan` and `gptoss bench` ask for the best layouts, in order (`rank_plans`). Training asks whether each stage
will fit, and for a layout that does if one will not (`memory_fit_warnings`).

The package's docstring defines stages and layouts, and `run_plan` defines `max_fill`.
"""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

from gptoss_train.config.model import ModelConfig
from gptoss_train.config.optimization import StepConfig
from gptoss_train.config.parallelism import valid_expert_degrees, valid_replica_counts
from gptoss_train.config.stages import Stage
from gptoss_train.config.validation import divisors
from gptoss_train.formatting import GIB
from gptoss_train.model.spec import ModelSpec
from gptoss_train.planning.activations import ActivationMemory, estimate_activations
from gptoss_train.planning.hardware import Cluster
from gptoss_train.planning.job_spec import JobSpec, StagePlan
from gptoss_train.planning.peak_memory import MemoryEstimate, estimate_memory
from gptoss_train.planning.run_plan import (
    MAX_MICRO_BATCH_TOKENS,
    SAFE_FILL,
    RunPlan,
    make_micro_batch_explicit,
    plan_stage,
    plan_training,
)

# The search falls back on these when nothing fits with the configured sizes.
_SMALL_MOE_TILE_TOKENS = 4096
_SMALL_LOSS_CHUNK_TOKENS = 1024


# What tells the ways to run a stage apart: its name, sequence degree, micro-batch size and recomputed layers.
_StageKey = tuple[str, int, int, int]


def _stage_key(stage_plan: StagePlan) -> _StageKey:
    stage = stage_plan.stage
    return stage.name, stage.sequence_parallel, stage_plan.split.micro_batch_size, stage.recomputed_layers


@dataclass(frozen=True)
class _CachingPlan(RunPlan):
    """A plan that keeps its estimates, since the search asks for the same ones many times.

    Plans that differ only in `job.sequence_degrees` may share all three caches, since those degrees change only NCCL's
    memory. Plans that also differ in their replicas may share `activations`.
    """

    activations: dict[_StageKey, ActivationMemory]
    memories: dict[_StageKey, MemoryEstimate] = field(default_factory=dict)
    seconds: dict[_StageKey, float] = field(default_factory=dict)

    def memory(self, stage_plan: StagePlan) -> MemoryEstimate:
        key = _stage_key(stage_plan)
        if key not in self.activations:
            self.activations[key] = estimate_activations(self.job, stage_plan)
        if key not in self.memories:
            self.memories[key] = estimate_memory(self.job, stage_plan, self.activations[key])
        return self.memories[key]

    def stage_seconds(self, stage_plan: StagePlan) -> float:
        key = _stage_key(stage_plan)
        if key not in self.seconds:
            self.seconds[key] = super().stage_seconds(stage_plan)
        return self.seconds[key]


def find_best_plan(job: JobSpec, stages: list[Stage], cluster: Cluster) -> RunPlan | None:
    """Return the fastest layout that fits, or None if none does."""
    plans = rank_plans(job, stages, cluster)
    return plans[0] if plans else None


def rank_plans(job: JobSpec, stages: list[Stage], cluster: Cluster) -> list[RunPlan]:
    """Return the best plans for each ZeRO stage and expert degree under which the stages fit, the fastest first.

    Each has a plan without replicas, and one with the best number of them if that is faster.

    Layouts with memory to spare are preferred to those that only just fit. A smaller `memory.moe_tile_tokens` and
    `memory.loss_chunk_tokens`, and then optimizer offload, come in only where nothing fits without them. Layers in
    pieces and offloaded activations come last, where not even a tight fit is left.
    """
    for alternatives in _list_memory_settings(replace(job, ranks_per_node=cluster.ranks_per_node)):
        for max_fill, base_jobs in itertools.product((SAFE_FILL, 1.0), alternatives):
            candidates = itertools.chain.from_iterable(map(_vary_sharding, base_jobs))
            plans: list[RunPlan] = []
            for candidate in candidates:
                plans += _search_replicas(candidate, stages, cluster, max_fill)
            if plans:
                return sorted(plans, key=lambda plan: plan.total_seconds)
    return []


def _list_memory_settings(job: JobSpec) -> Iterator[list[list[JobSpec]]]:
    """Yield the job under the usual ways to save memory, and then under the last resorts.

    Each is a list in the order of preference, in which the jobs of one entry compete by their speed.
    """
    plain = replace(job, offload_optimizer=False, offload_activations=False, head_groups=None)
    with_small_tiles = replace(
        plain,
        moe_tile_tokens=min(job.moe_tile_tokens, _SMALL_MOE_TILE_TOKENS),
        loss_chunk_tokens=min(job.loss_chunk_tokens, _SMALL_LOSS_CHUNK_TOKENS),
    )
    with_offload = replace(with_small_tiles, offload_optimizer=job.on_gpu)
    yield [[plain], [with_small_tiles], [with_offload]]

    def vary_activations(base: JobSpec) -> list[JobSpec]:
        """Return the job with its layers in the smallest pieces, with its activations offloaded, and with both."""
        in_pieces = replace(base, head_groups=job.model.num_key_value_heads)
        if not job.on_gpu:
            return [in_pieces]
        return [in_pieces, replace(base, offload_activations=True), replace(in_pieces, offload_activations=True)]

    # Packed experts are decoded for each tile, so here a large tile may be worth more than the optimizer's place.
    with_large_tiles = replace(with_offload, moe_tile_tokens=job.moe_tile_tokens)
    bases = [plain]
    for base in (with_small_tiles, with_large_tiles, with_offload):
        if base not in bases:
            bases.append(base)
    yield [[variant for base in bases for variant in vary_activations(base)]]


def _vary_sharding(job: JobSpec) -> Iterator[JobSpec]:
    """Yield the job under every ZeRO stage and every valid expert degree, without replicas."""
    expert_degrees = valid_expert_degrees(job.model, job.ranks)
    for zero_stage, expert_degree in itertools.product((1, 2, 3), expert_degrees):
        yield replace(
            job,
            zero_stage=zero_stage,
            replicas=1,
            expert_degree=expert_degree,
            overlap=job.overlap or (job.on_gpu and expert_degree > 1),
        )


def _search_replicas(job: JobSpec, stages: list[Stage], cluster: Cluster, max_fill: float) -> list[RunPlan]:
    """Return the fastest plan without replicas, and the fastest with them if that is faster. Empty if none fits."""
    activations: dict[_StageKey, ActivationMemory] = {}
    plans = []
    for replicas in _list_replica_counts(job, cluster):
        empty_plan = _CachingPlan(replace(job, replicas=replicas), [], cluster, activations)
        plan = _search_sequence_degrees(empty_plan, stages, max_fill)
        if plan is None:
            # Smaller replicas would need still more memory.
            break
        plans.append(plan)
    if not plans:
        return []
    fastest = min(plans, key=lambda plan: plan.total_seconds)
    return [fastest] if fastest is plans[0] else [plans[0], fastest]


def _list_replica_counts(job: JobSpec, cluster: Cluster) -> list[int]:
    """Return the numbers of replicas that are worth a search, in rising order from 1."""
    per_node = cluster.ranks_per_node
    counts = [1]
    if job.zero_stage == 1:
        # It already reduces only once in a step.
        return counts
    for count in valid_replica_counts(job.expert_degree, job.ranks)[1:]:
        size = job.ranks // count
        # Any other replica would lie across the border of a node that it does not fill.
        if size % per_node == 0 or per_node % size == 0:
            counts.append(count)
    return counts


def _search_sequence_degrees(empty_plan: _CachingPlan, stages: list[Stage], max_fill: float) -> RunPlan | None:
    """Return the fastest plan over the stages' sequence-parallel degrees, or None if none fits.

    Every degree but 1 and the expert degree needs another NCCL communicator, which takes memory from all the
    stages. So the stages share at most one such extra degree.
    """
    job = empty_plan.job
    cluster = empty_plan.cluster
    # Most layouts of a large model fail here, since no way to run a stage changes its weights and their state.
    memory = empty_plan.memory(StagePlan.for_stage(replace(stages[0], sequence_parallel=1), job.ranks, 1))
    if memory.weights + memory.gradients + memory.optimizer > max_fill * cluster.usable_bytes(0):
        return None

    free_degrees = frozenset({1, job.expert_degree})
    valid_degrees: set[int] = set()
    for stage in stages:
        valid_degrees.update(job.list_sequence_degrees(stage))

    plans: list[RunPlan] = []
    # The free degree 1 stands for the choice of no extra degree.
    for extra_degree in (1, *sorted(valid_degrees - free_degrees)):
        candidate = replace(job, sequence_degrees=free_degrees | {extra_degree})
        stage_plans = _search_stages(replace(empty_plan, job=candidate), stages, max_fill)
        if stage_plans is None:
            continue
        used_degrees = frozenset(stage_plan.stage.sequence_parallel for stage_plan in stage_plans)
        if extra_degree == 1 or extra_degree in used_degrees:
            plans.append(RunPlan(replace(job, sequence_degrees=used_degrees), stage_plans, cluster))
    return min(plans, key=lambda plan: sum(map(empty_plan.stage_seconds, plan.stage_plans)), default=None)


def _search_stages(plan: RunPlan, stages: list[Stage], max_fill: float) -> list[StagePlan] | None:
    """Return the fastest way to run each stage with one of the job's sequence degrees, or None if one has none."""
    job = plan.job
    stage_plans = []
    for stage in stages:
        valid_degrees = job.list_sequence_degrees(stage)
        options: list[StagePlan] = []
        for degree in sorted(job.sequence_degrees.intersection(valid_degrees)):
            options += _fitting_stage_plans(plan, replace(stage, sequence_parallel=degree), max_fill)
        if not options:
            return None
        stage_plans.append(min(options, key=plan.stage_seconds))
    return stage_plans


def _fitting_stage_plans(
    plan: RunPlan,
    stage: Stage,
    max_fill: float,
) -> Iterator[StagePlan]:
    """Yield the ways to run a stage that fit. Memory buys either a larger micro-batch or less recomputation."""
    job = plan.job
    all_recomputed = replace(stage, recompute=True, recompute_layers=None, micro_batch_tokens=None)
    none_recomputed = replace(all_recomputed, recompute=False)

    # These come first, so that a tie goes to the plan that leaves the micro-batch to be derived.
    for variant in (none_recomputed, all_recomputed):
        if plan.fits(StagePlan.for_stage(variant, job.ranks, 1), max_fill):
            derived = plan_stage(plan, variant, plan.usable_bytes)
            if plan.fits(derived, max_fill):
                yield derived

    # Then each micro-batch size is tried in rising order, with as little recomputation as it needs.
    for size in divisors(stage.global_batch_size):
        sized = StagePlan.for_stage(all_recomputed, job.ranks, size)
        exceeds_batch = sized.split.micro_batch_size < size
        is_useful = job.on_gpu and sized.micro_batch_tokens <= MAX_MICRO_BATCH_TOKENS
        if size > 1 and (exceeds_batch or not is_useful):
            return
        fitting = plan.with_least_recomputation(make_micro_batch_explicit(sized), max_fill)
        if fitting is None:
            return
        yield fitting


def memory_fit_warnings(
    config: StepConfig,
    model: ModelSpec | ModelConfig,
    stages: list[Stage],
    ranks: int,
    capacity_bytes: int,
    on_gpu: bool,
    first_defaults: bool = False,
    host_bytes: float = math.inf,
    teacher: ModelSpec | None = None,
) -> list[str]:
    """Return a warning for each stage that is not expected to fit in a rank's GPU or its share of the host.

    A warning gives the overrides of a layout that fits, if there is one. The arguments are those of `plan_training`.
    """
    configured = plan_training(
        config=config,
        model=model,
        stages=stages,
        ranks=ranks,
        capacity_bytes=capacity_bytes,
        on_gpu=on_gpu,
        first_defaults=first_defaults,
        host_bytes=host_bytes,
        teacher=teacher,
    )
    too_large = [stage_plan for stage_plan in configured.stage_plans if not configured.fits(stage_plan)]
    if not too_large:
        return []

    best = find_best_plan(configured.job, stages, configured.cluster)
    if best is None:
        advice = f"No layout fits {ranks} rank(s) of this size. `gptoss plan` says how many would."
    else:
        if first_defaults:
            # This run would not derive the micro-batches that the search did.
            best = best.with_explicit_micro_batches()
        advice = f"Every stage should fit with: {' '.join(best.to_overrides(configured.job, stages))}"

    warnings = []
    for stage_plan in too_large:
        memory = estimate_memory(configured.job, stage_plan)
        if memory.needed_on_device > configured.usable_bytes:
            usable = f"{configured.usable_bytes / GIB:,.1f} of {capacity_bytes / GIB:,.1f} are usable"
            shortage = f"{memory.needed_on_device / GIB:,.1f} GiB on each rank, where {usable}"
        else:
            shortage = f"{memory.host / GIB:,.1f} GiB of host memory for each rank, which has {host_bytes / GIB:,.1f}"
        warnings.append(f"Stage {stage_plan.stage.name} is not expected to fit: it needs about {shortage}. {advice}")
    return warnings
