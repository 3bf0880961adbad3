"""The plan for a layout, and the search for the fastest layout that fits.

What training asks of the planner.
"""

import bisect
import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

from gptoss_train.config.commands import ClusterConfig
from gptoss_train.config.model import ModelConfig
from gptoss_train.config.optimization import StepConfig
from gptoss_train.config.parallelism import valid_expert_degrees, valid_sequence_degrees
from gptoss_train.config.stages import Stage
from gptoss_train.config.validation import divisors
from gptoss_train.planning.communication import nccl_bytes
from gptoss_train.planning.hardware import CPU, GIB, Cluster
from gptoss_train.planning.job_spec import JobSpec, StagePlan
from gptoss_train.planning.peak_memory import COMFORTABLE, MOST_TOKENS, choose_pass, estimate_memory
from gptoss_train.planning.step_time import estimate_step_time

_LEAN_TILE_TOKENS, _LEAN_CHUNK_TOKENS = 4096, 1024


@dataclass(frozen=True)
class RunPlan:
    job: JobSpec
    stage_plans: list[StagePlan]  # one for each stage
    cluster: Cluster

    @staticmethod
    def for_stages(job: JobSpec, stages: list[Stage], cluster: Cluster) -> "RunPlan":
        """As `train` would run these stages."""
        job = replace(job, sequence_degrees=job.sequence_degrees | {stage.sequence_parallel for stage in stages})
        plan = RunPlan(job, [], cluster)
        return replace(plan, stage_plans=[choose_pass(job, stage, plan.usable_bytes) for stage in stages])

    @cached_property
    def usable_bytes(self) -> float:
        """The bytes of one rank's device that are left for tensors under this layout."""
        return self.cluster.usable_bytes(nccl_bytes(self.job, self.cluster))

    def fits(self, work: StagePlan, share: float = 1.0) -> bool:
        found = estimate_memory(self.job, work)
        return found.needed <= share * self.usable_bytes and found.host <= self.cluster.host_capacity

    def fits_all(self, share: float = 1.0) -> bool:
        return all(self.fits(work, share) for work in self.stage_plans)

    def seconds(self, work: StagePlan) -> float:
        return work.stage.steps * estimate_step_time(self.job, work, self.cluster).step

    @property
    def total_seconds(self) -> float:
        return sum(map(self.seconds, self.stage_plans))

    def least_recomputation(self, work: StagePlan, share: float = COMFORTABLE) -> StagePlan | None:
        """The same micro-batch, with only as many layers recomputed as it takes to fit."""
        layers = self.job.sizes.layers

        def recomputing(count: int) -> StagePlan:
            stage = replace(work.stage, recompute=count > 0, recompute_layers=count if 0 < count < layers else None)
            return replace(work, stage=stage)

        count = bisect.bisect_left(range(layers + 1), True, key=lambda count: self.fits(recomputing(count), share))
        return recomputing(count) if count <= layers else None

    def with_stated_micro_batches(self) -> "RunPlan":
        """Return the same plan, with every stage's micro-batch as a setting that its overrides name."""
        passes = [
            replace(work, stage=replace(work.stage, micro_batch_tokens=work.micro_batch_tokens))
            for work in self.stage_plans
        ]
        return replace(self, stage_plans=passes)

    def overrides(self, given: JobSpec, stages: list[Stage]) -> list[str]:
        """What turns the command behind `given` and `stages` into this plan, when added at its end."""
        job = self.job
        settings: dict[str, object] = {"parallel.zero_stage": job.zero_stage, "parallel.expert": job.expert}
        if job.overlap != given.overlap:
            settings["parallel.overlap"] = job.overlap
        for key, new, old in (
            ("offload_optimizer", job.offload, given.offload),
            ("moe_tile_tokens", job.tile_tokens, given.tile_tokens),
            ("loss_chunk_tokens", job.loss_chunk_tokens, given.loss_chunk_tokens),
        ):
            if new != old:
                settings[f"memory.{key}"] = new
        for work, before in zip(self.stage_plans, stages, strict=True):
            key = f"stages.{work.stage.name}"
            settings[f"{key}.sequence_parallel"] = work.stage.sequence_parallel
            settings[f"{key}.recompute"] = work.stage.recompute
            if work.stage.recompute and (work.stage.recompute_layers, before.recompute_layers) != (None, None):
                settings[f"{key}.recompute_layers"] = work.recomputed(job)
            if work.stage.micro_batch_tokens != before.micro_batch_tokens:
                settings[f"{key}.micro_batch_tokens"] = work.stage.micro_batch_tokens or "null"
        return [f"{key}={str(value).lower()}" for key, value in settings.items()]


def find_best_plan(job: JobSpec, stages: list[Stage], cluster: Cluster) -> RunPlan | None:
    return next(iter(rank_plans(job, stages, cluster)), None)


def rank_plans(job: JobSpec, stages: list[Stage], cluster: Cluster) -> list[RunPlan]:
    """The layouts with memory to spare, or failing that, those that fit at all. The fastest comes first.

    Smaller tiles and chunks, and then offload, come in only where nothing fits without them.
    """
    plain = replace(job, offload=False)
    lean = replace(
        plain,
        tile_tokens=min(job.tile_tokens, _LEAN_TILE_TOKENS),
        loss_chunk_tokens=min(job.loss_chunk_tokens, _LEAN_CHUNK_TOKENS),
    )
    for share, base in itertools.product((COMFORTABLE, 1.0), (plain, lean, replace(lean, offload=job.on_gpu))):
        layouts = itertools.product((1, 2, 3), valid_expert_degrees(job.model, job.ranks))
        jobs = (
            replace(base, zero_stage=zero_stage, expert=expert, overlap=job.overlap or (job.on_gpu and expert > 1))
            for zero_stage, expert in layouts
        )
        if plans := [plan for each in jobs if (plan := _best_degrees(each, stages, cluster, share))]:
            return sorted(plans, key=lambda plan: plan.total_seconds)
    return []


def _best_degrees(job: JobSpec, stages: list[Stage], cluster: Cluster, share: float) -> RunPlan | None:
    """Return the fastest plan over the stages' sequence degrees.

    Every degree but 1 and the experts' opens a communicator, whose memory all the stages then lack. So the stages
    share at most one such degree.
    """
    free = frozenset({1, job.expert})
    possible = {degree for stage in stages for degree in valid_sequence_degrees(job.model, stage.seq_len, job.ranks)}
    plans = []
    for opened in (set(), *({degree} for degree in sorted(possible - free))):
        plan = _best_passes(replace(job, sequence_degrees=free | opened), stages, cluster, share)
        if plan is None:
            continue
        used = frozenset(work.stage.sequence_parallel for work in plan.stage_plans)
        if opened <= used:
            plans.append(replace(plan, job=replace(job, sequence_degrees=used)))
    return min(plans, key=lambda plan: plan.total_seconds, default=None)


def _best_passes(job: JobSpec, stages: list[Stage], cluster: Cluster, share: float) -> RunPlan | None:
    """Return the fastest plan in which each stage takes one of the job's sequence degrees."""
    plan = RunPlan(job, [], cluster)
    for stage in stages:
        degrees = sorted(job.sequence_degrees.intersection(valid_sequence_degrees(job.model, stage.seq_len, job.ranks)))
        passes = [work for each in degrees for work in _passes(plan, replace(stage, sequence_parallel=each), share)]
        if not passes:
            return None
        plan.stage_plans.append(min(passes, key=plan.seconds))
    return plan


def _passes(plan: RunPlan, stage: Stage, share: float) -> Iterator[StagePlan]:
    """Those that fit. Memory buys either a larger micro-batch or less recomputation."""
    job = plan.job
    derived = replace(stage, recompute=True, recompute_layers=None, micro_batch_tokens=None)
    for each in (replace(derived, recompute=False), derived):
        if plan.fits(StagePlan.for_stage(each, job.ranks, 1), share):
            work = choose_pass(job, each, plan.usable_bytes)
            if plan.fits(work, share):
                yield work
    for rows in divisors(stage.global_batch_size):
        work = StagePlan.for_stage(derived, job.ranks, rows)
        if rows > 1 and (work.split.micro_batch_size < rows or work.micro_batch_tokens > MOST_TOKENS or not job.on_gpu):
            return
        fixed = replace(work, stage=replace(derived, micro_batch_tokens=work.micro_batch_tokens))
        if (least := plan.least_recomputation(fixed, share)) is None:
            return
        yield least


# Another micro-batch rounds differently, so a run that began under version 1 of the defaults keeps the micro-batches
# of that version. It allowed the same for NCCL and for the imbalance, whatever the layout and the weights.
_FIRST_NCCL_BYTES = 2 * GIB
_FIRST_IMBALANCE = 1.25


def choose_micro_batch_size(
    config: StepConfig,
    model: ModelConfig,
    stage: Stage,
    ranks: int,
    gpu_bytes: int | None,
    first_defaults: bool = False,
) -> int:
    """Return the most rows in a sequence group's micro-batch. `gpu_bytes` is None on a CPU."""
    plan = training_plan(config, model, [stage], ranks, gpu_bytes or math.inf, gpu_bytes is not None, first_defaults)
    return plan.stage_plans[0].split.micro_batch_size


def memory_fit_warnings(
    config: StepConfig,
    model: ModelConfig,
    stages: list[Stage],
    ranks: int,
    capacity_bytes: int,
    on_gpu: bool,
    first_defaults: bool = False,
) -> list[str]:
    """Return a warning for each stage that is not expected to fit in a rank's GPU or its share of the host."""
    given = training_plan(config, model, stages, ranks, capacity_bytes, on_gpu, first_defaults)
    too_large = [work for work in given.stage_plans if not given.fits(work)]
    if not too_large:
        return []
    if best := find_best_plan(given.job, stages, given.cluster):
        if first_defaults:  # this run would not derive the micro-batches that the search did
            best = best.with_stated_micro_batches()
        way_out = f"Every stage should fit with: {' '.join(best.overrides(given.job, stages))}"
    else:
        way_out = f"No layout fits {ranks} rank(s) of this size. `gptoss plan` says how many would."
    return [
        f"Stage {work.stage.name} is not expected to fit: it needs about {estimate_memory(given.job, work).needed / GIB:,.1f} "
        f"GiB on each rank, where {given.usable_bytes / GIB:,.1f} of {capacity_bytes / GIB:,.1f} are usable. {way_out}"
        for work in too_large
    ]


def training_plan(
    config: StepConfig,
    model: ModelConfig,
    stages: list[Stage],
    ranks: int,
    capacity_bytes: float,
    on_gpu: bool,
    first_defaults: bool = False,
) -> RunPlan:
    """Return the plan that `train` follows on devices of this size.

    `first_defaults` says that the run began under version 1 of the defaults.
    """
    # The rated speeds only rank the layouts that fit, so any GPU may pass for the default one.
    cluster = Cluster.from_config(ClusterConfig(gpus=ranks, gpu=None if on_gpu else CPU))
    cluster = replace(cluster, capacity=capacity_bytes, host_capacity=math.inf)
    plan = RunPlan.for_stages(JobSpec.from_config(config, model, ranks, on_gpu), stages, cluster)
    if not first_defaults:
        return plan
    job = replace(plan.job, imbalance=_FIRST_IMBALANCE)
    usable = cluster.usable_bytes(_FIRST_NCCL_BYTES if ranks > 1 else 0)
    return replace(plan, stage_plans=[choose_pass(job, stage, usable) for stage in stages])
