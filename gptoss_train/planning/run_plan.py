"""The plan for a whole run under one layout, with the micro-batches that the settings leave open.

The package's docstring defines stages and layouts. Several functions take `max_fill`, which is the share of a device's
usable memory that a plan may fill.
"""

import bisect
import math
from dataclasses import dataclass, replace
from functools import cached_property

from gptoss_train.config.commands import ClusterConfig
from gptoss_train.config.model import ModelConfig
from gptoss_train.config.optimization import StepConfig
from gptoss_train.config.stages import Stage
from gptoss_train.formatting import GIB
from gptoss_train.model.spec import ModelSpec
from gptoss_train.planning.communication import nccl_bytes
from gptoss_train.planning.hardware import CPU, Cluster
from gptoss_train.planning.job_spec import JobSpec, StagePlan
from gptoss_train.planning.peak_memory import MemoryEstimate, estimate_memory
from gptoss_train.planning.step_time import estimate_step_time

SAFE_FILL = 0.9  # the largest share of the usable memory that the planner fills by its own choice

# Micro-batches with more tokens for each rank than these gain little speed.
_CPU_MICRO_BATCH_TOKENS = 4096
_GPU_MICRO_BATCH_TOKENS = 32_768
# The limit is higher where ZeRO-3 gathers the experts' weights for each micro-batch. The search also stops here.
MAX_MICRO_BATCH_TOKENS = 65_536

# A run that began under version 1 of the default settings (`first_defaults`) keeps the micro-batch sizes which that
# version derived, because another size would change its rounding. That version assumed these two constants for NCCL's
# memory and for the experts' imbalance, whatever the layout and the weights.
_FIRST_DEFAULTS_NCCL_BYTES = 2 * GIB
_FIRST_DEFAULTS_IMBALANCE = 1.25


@dataclass(frozen=True)
class RunPlan:
    """A layout for all stages of a run on a cluster."""

    job: JobSpec
    stage_plans: list[StagePlan]
    cluster: Cluster

    @staticmethod
    def for_stages(job: JobSpec, stages: list[Stage], cluster: Cluster) -> "RunPlan":
        """Plan the stages as `train` would run them: as they are configured, with any unset micro-batch derived."""
        stage_degrees = {stage.sequence_parallel for stage in stages}
        job = replace(job, sequence_degrees=job.sequence_degrees | stage_degrees, ranks_per_node=cluster.ranks_per_node)
        plan = RunPlan(job, [], cluster)
        return replace(plan, stage_plans=[plan_stage(plan, stage, plan.usable_bytes) for stage in stages])

    @cached_property
    def usable_bytes(self) -> float:
        """The bytes of one rank's device that are left for tensors under this layout."""
        return self.cluster.usable_bytes(nccl_bytes(self.job, self.cluster))

    def memory(self, stage_plan: StagePlan) -> MemoryEstimate:
        """Estimate one rank's memory in a stage."""
        return estimate_memory(self.job, stage_plan)

    def fits(self, stage_plan: StagePlan, max_fill: float = 1.0) -> bool:
        """Return whether a stage is expected to fit both a rank's device and its share of the host."""
        memory = self.memory(stage_plan)
        fits_device = memory.needed_on_device <= max_fill * self.usable_bytes
        return fits_device and memory.host <= self.cluster.host_memory_bytes

    def fits_all(self, max_fill: float = 1.0) -> bool:
        """Return whether every stage is expected to fit."""
        return all(self.fits(stage_plan, max_fill) for stage_plan in self.stage_plans)

    def stage_seconds(self, stage_plan: StagePlan) -> float:
        """Estimate the seconds of all the steps of a stage."""
        return self.count_full_steps(stage_plan) * estimate_step_time(self.job, stage_plan, self.cluster).step

    def count_full_steps(self, stage_plan: StagePlan) -> float:
        """Estimate how many steps of the full batch take as long as a stage, whose batch may begin smaller.

        Between the first batch and the full one, a step's time is taken to be linear in the sequences of a rank.
        """
        stage = stage_plan.stage
        if stage.initial_batch_tokens is None:
            return stage.steps
        split = stage_plan.split
        first_stage = replace(stage.without_ramp(), batch_tokens=stage.initial_batch_tokens)
        first_plan = StagePlan.for_stage(first_stage, self.job.ranks, split.micro_batch_size)
        growth = split.sequences_per_group - first_plan.split.sequences_per_group
        if not growth:
            return stage.steps

        first_seconds = estimate_step_time(self.job, first_plan, self.cluster).step
        full_seconds = estimate_step_time(self.job, stage_plan, self.cluster).step
        steps_per_sequence = (1 - first_seconds / full_seconds) / growth
        spared = stage.steps * split.sequences_per_group - stage.ramp.count_sequences(stage.steps, split.groups)
        return stage.steps - spared * steps_per_sequence

    @property
    def total_seconds(self) -> float:
        """The estimated seconds of all the steps of all stages."""
        return sum(self.stage_seconds(stage_plan) for stage_plan in self.stage_plans)

    def with_least_recomputation(self, stage_plan: StagePlan, max_fill: float = SAFE_FILL) -> StagePlan | None:
        """Return a stage with the fewest recomputed layers at which its micro-batch fits. None if none do."""
        layers = self.job.sizes.layers

        def recomputing(count: int) -> StagePlan:
            """Return the stage's plan with `count` recomputed layers."""
            stage = replace(
                stage_plan.stage,
                recompute=count > 0,
                recompute_layers=count if 0 < count < layers else None,
            )
            return replace(stage_plan, stage=stage)

        def fits_when_recomputing(count: int) -> bool:
            return self.fits(recomputing(count), max_fill)

        if fits_when_recomputing(0):
            return recomputing(0)
        # This is the first count that fits, or `layers + 1` if none does.
        fewest = bisect.bisect_left(range(layers + 1), True, key=fits_when_recomputing)
        return recomputing(fewest) if fewest <= layers else None

    def with_explicit_micro_batches(self) -> "RunPlan":
        """Return the same plan, with every stage's micro-batch as a setting, so that its overrides name it."""
        stage_plans = [make_micro_batch_explicit(stage_plan) for stage_plan in self.stage_plans]
        return replace(self, stage_plans=stage_plans)

    def to_overrides(self, configured_job: JobSpec, configured_stages: list[Stage]) -> list[str]:
        """Return the overrides that give this plan, when added to the command that gave the configured layout.

        The degrees, the ZeRO stage, `recompute` and any replicas are always there. The other keys are there only where
        they change.
        """
        job = self.job
        settings: dict[str, object] = {
            "parallel.zero_stage": job.zero_stage,
            "parallel.expert": job.expert_degree,
        }
        if job.replicas > 1 or configured_job.replicas > 1:
            settings["parallel.replicas"] = job.replicas
        if job.overlap != configured_job.overlap:
            settings["parallel.overlap"] = job.overlap
        if job.offload_optimizer != configured_job.offload_optimizer:
            settings["memory.offload_optimizer"] = job.offload_optimizer
        if job.offload_activations != configured_job.offload_activations:
            settings["memory.offload_activations"] = job.offload_activations
        if job.head_groups != configured_job.head_groups:
            settings["memory.attention_head_groups"] = job.head_groups or "null"
        if job.moe_tile_tokens != configured_job.moe_tile_tokens:
            settings["memory.moe_tile_tokens"] = job.moe_tile_tokens
        if job.loss_chunk_tokens != configured_job.loss_chunk_tokens:
            settings["memory.loss_chunk_tokens"] = job.loss_chunk_tokens

        for stage_plan, configured in zip(self.stage_plans, configured_stages, strict=True):
            stage = stage_plan.stage
            prefix = f"stages.{stage.name}"
            settings[f"{prefix}.sequence_parallel"] = stage.sequence_parallel
            settings[f"{prefix}.recompute"] = stage.recompute
            limits_layers = stage.recompute_layers is not None or configured.recompute_layers is not None
            if stage.recompute and limits_layers:
                settings[f"{prefix}.recompute_layers"] = stage_plan.recomputed_layers(job)
            if stage.micro_batch_tokens != configured.micro_batch_tokens:
                settings[f"{prefix}.micro_batch_tokens"] = stage.micro_batch_tokens or "null"
        return [f"{key}={str(value).lower()}" for key, value in settings.items()]


def plan_stage(plan: RunPlan, stage: Stage, usable_bytes: float) -> StagePlan:
    """Plan a stage with its configured micro-batch, or else the largest useful one that fits, or else one sequence."""
    job = plan.job
    tokens = stage.micro_batch_tokens or _largest_useful_micro_batch_tokens(job)
    # Those are one rank's tokens, and a sequence-parallel group shares its sequences.
    largest_size = max(1, tokens * stage.sequence_parallel // stage.seq_len)
    largest = StagePlan.for_stage(stage, job.ranks, largest_size)
    if stage.micro_batch_tokens or not job.on_gpu:
        return largest

    def needed_bytes(micro_batch_size: int) -> float:
        return plan.memory(StagePlan.for_stage(stage, job.ranks, micro_batch_size)).needed_on_device

    sizes_above_one = range(2, largest.split.micro_batch_size + 1)
    fitting_size = 1 + bisect.bisect(sizes_above_one, SAFE_FILL * usable_bytes, key=needed_bytes)

    # Keep that number of micro-batches, but spread the sequences evenly over them.
    split = StagePlan.for_stage(stage, job.ranks, fitting_size).split
    even_size = math.ceil(split.sequences_per_group / split.micro_batches)
    return StagePlan.for_stage(stage, job.ranks, even_size)


def _largest_useful_micro_batch_tokens(job: JobSpec) -> int:
    """Return the number of tokens for each rank beyond which a micro-batch gains little speed."""
    if not job.on_gpu:
        return _CPU_MICRO_BATCH_TOKENS
    gathers_experts = job.zero_stage == 3 and job.expert_holders > 1
    if job.is_first_estimate:
        gathers_experts &= job.expert_parallel
    return MAX_MICRO_BATCH_TOKENS if gathers_experts else _GPU_MICRO_BATCH_TOKENS


def make_micro_batch_explicit(stage_plan: StagePlan) -> StagePlan:
    """Return the same plan of a stage, with its micro-batch written into the stage's settings."""
    stage = replace(stage_plan.stage, micro_batch_tokens=stage_plan.micro_batch_tokens)
    return replace(stage_plan, stage=stage)


def plan_training(
    config: StepConfig,
    model: ModelSpec | ModelConfig,
    stages: list[Stage],
    ranks: int,
    capacity_bytes: float,
    on_gpu: bool,
    first_defaults: bool = False,
    host_bytes: float = math.inf,
    teacher: ModelSpec | None = None,
) -> RunPlan:
    """Return the plan that `train` follows on the devices that it has.

    Args:
        config: The settings of the layout, the kernels and the optimizer.
        model: A `ModelSpec` is taken as it is. A `ModelConfig` gets the transforms of `config`, such as `freeze`.
        stages: The stages to plan.
        ranks: The world size.
        capacity_bytes: The memory of one rank's device.
        on_gpu: Whether the devices are GPUs.
        first_defaults: Whether the run began under version 1 of the default settings, and so keeps the micro-batch
            sizes which that version derived.
        host_bytes: One rank's share of its host's memory.
        teacher: The model that the run distills from.
    """
    # The plan assumes the default GPU's speeds with the real device's memory. Speeds only order the layouts that fit.
    cluster = Cluster.from_config(ClusterConfig(gpus=ranks, gpu=None if on_gpu else CPU))
    cluster = replace(cluster, device_memory_bytes=capacity_bytes, host_memory_bytes=host_bytes)
    plan = RunPlan.for_stages(JobSpec.from_config(config, model, ranks, on_gpu, teacher=teacher), stages, cluster)
    if not first_defaults:
        return plan

    job = replace(plan.job.as_first_estimated(), configured_imbalance=_FIRST_DEFAULTS_IMBALANCE)
    usable_bytes = cluster.usable_bytes(_FIRST_DEFAULTS_NCCL_BYTES if ranks > 1 else 0)
    first_plan = RunPlan(job, [], cluster)
    return replace(plan, stage_plans=[plan_stage(first_plan, stage, usable_bytes) for stage in stages])


def choose_micro_batch_size(
    config: StepConfig,
    model: ModelSpec | ModelConfig,
    stage: Stage,
    ranks: int,
    gpu_bytes: int | None,
    first_defaults: bool = False,
    teacher: ModelSpec | None = None,
) -> int:
    """Return the most sequences in one sequence-parallel group's micro-batch.

    `gpu_bytes` is the memory of one GPU, and None on a CPU. The other arguments are those of `plan_training`.
    """
    plan = plan_training(
        config=config,
        model=model,
        stages=[stage],
        ranks=ranks,
        capacity_bytes=gpu_bytes or math.inf,
        on_gpu=gpu_bytes is not None,
        first_defaults=first_defaults,
        teacher=teacher,
    )
    return plan.stage_plans[0].split.micro_batch_size
