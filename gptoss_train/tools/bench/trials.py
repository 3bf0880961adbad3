"""The layouts that `gptoss bench` tries, their measurements beside their plans, and the JSON that `out=` gets.

A *layout* is a choice of parallel degrees, sharding, micro-batch size and activation checkpointing. A *candidate* is a
layout to try, and a *trial* is a candidate with its measurements.

The *planner* is the cost model behind `gptoss plan`, and a device's *ratings* are the nominal speeds that it assumes. A
trial can *calibrate* the planner: it finds the `cluster.*` settings with which the planner gives the measured time.
"""

import bisect
import math
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from gptoss_train.config.commands import BenchConfig, ClusterConfig
from gptoss_train.config.model import ModelConfig, RopeScaling
from gptoss_train.config.parallelism import check_layout
from gptoss_train.config.stages import Stage
from gptoss_train.errors import AllRanksError, UserError
from gptoss_train.formatting import GIB
from gptoss_train.loading.description import list_packable
from gptoss_train.loading.resolve import build_spec
from gptoss_train.loading.teacher import check_teacher_layout, describe_teacher
from gptoss_train.model.counts import ModelCounts
from gptoss_train.model.spec import NoWeights
from gptoss_train.planning.hardware import CPU, GIGABIT, Cluster, identify_gpu
from gptoss_train.planning.job_spec import JobSpec, StagePlan
from gptoss_train.planning.peak_memory import estimate_memory
from gptoss_train.planning.run_plan import SAFE_FILL, RunPlan
from gptoss_train.planning.search import rank_plans
from gptoss_train.planning.step_time import estimate_step_time
from gptoss_train.tools.bench.child_process import ChildFailure
from gptoss_train.tools.bench.hardware_survey import BETWEEN_NODES, NODE_REDUCTION, HardwareSurvey
from gptoss_train.tools.bench.timed_steps import StageTiming

ComposeFn = Callable[[list[str]], BenchConfig]  # gives the settings of the user's command with more overrides
ClusterValues = dict[str, Any]  # settings under `cluster`, by key

# Calibration searches this range of factors on the hardware's speed.
_MIN_SPEED_FACTOR = 1e-6
_MAX_SPEED_FACTOR = 1e3


@dataclass(frozen=True)
class Candidate:
    """A layout to try.

    Attributes:
        name: "configured" for the user's layout, or a name such as "planner's 2" for the planner's second best.
        overrides: The command-line overrides that turn the user's command into this layout.
        config: The settings with those overrides applied.
        model: The architecture, which `bench.fit` may have cut to fewer layers.
        start_rope: The RoPE of the starting weights, if there are any.
        packed: The names of the matrices that training would hold packed.
        plan: The planner's estimate of the layout on the surveyed hardware.
    """

    name: str
    overrides: list[str]
    config: BenchConfig
    model: ModelConfig
    start_rope: RopeScaling | None
    packed: frozenset[str]
    plan: RunPlan


def find_layout_error(
    config: BenchConfig,
    model: ModelConfig,
    start_rope: RopeScaling | None,
    ranks: int,
) -> str | None:
    """Return the message with which `train` would refuse the configured layout, or None if it would not."""
    stages = config.timed_stages(start_rope)
    parallel = config.parallel
    teacher = describe_teacher(config, stages, model)
    try:
        check_layout(model, stages, parallel, ranks)
        if teacher:
            check_teacher_layout(teacher.config, stages, ranks)
    except UserError as error:
        return str(error)
    return None


def list_candidates(
    config: BenchConfig,
    model: ModelConfig,
    start_rope: RopeScaling | None,
    cluster: Cluster,
    compose: ComposeFn,
    packed: frozenset[str] = frozenset(),
) -> list[Candidate]:
    """Return the configured layout if it can run, and then the planner's `bench.layouts` best that differ from it.

    With `bench.fit`, a configured layout that does not fit in memory is dropped. The model is then cut to as many
    layers as fit, and the planner's layouts for that model are tried.

    Args:
        config: The command's settings.
        model: The architecture that `train` would build.
        start_rope: The RoPE of the starting weights, if there are any.
        cluster: The surveyed hardware.
        compose: Gives the settings of the same command with further overrides.
        packed: The names of the matrices that training would hold packed.
    """
    stages = config.timed_stages(start_rope)
    candidates = []
    if find_layout_error(config, model, start_rope, cluster.ranks) is None:
        plan = _plan_as_configured(config, model, packed, start_rope, cluster)
        candidates.append(
            Candidate(
                name="configured",
                overrides=[],
                config=config,
                model=model,
                start_rope=start_rope,
                packed=packed,
                plan=plan,
            )
        )

    num_proposals = config.bench.layouts
    layer_overrides: list[str] = []
    configured_fits = bool(candidates) and candidates[0].plan.fits_all()
    if config.bench.fit and not configured_fits:
        model, layer_overrides = _truncate_to_fit(config, model, packed, stages, cluster)
        candidates = []
        num_proposals = max(num_proposals, 1)

    job = _make_job(config, model, packed, cluster)
    proposals = []
    if num_proposals:
        proposals = rank_plans(job, stages, cluster)[:num_proposals]
    for place, proposal in enumerate(proposals, start=1):
        # A proposal is applied through command-line overrides, so the printed overrides are exactly what was timed.
        overrides = [*layer_overrides, *proposal.to_overrides(job, stages)]
        changed_config = compose(overrides)
        plan = _plan_as_configured(changed_config, model, packed, start_rope, cluster)
        if candidates and plan == candidates[0].plan:
            # The same layout is not timed twice.
            name = f"configured, and planner's {place}"
            candidates[0] = replace(candidates[0], name=name, overrides=overrides)
        else:
            candidates.append(
                Candidate(
                    name=f"planner's {place}",
                    overrides=overrides,
                    config=changed_config,
                    model=model,
                    start_rope=start_rope,
                    packed=packed,
                    plan=plan,
                )
            )

    if not candidates:
        raise AllRanksError(f"No layout fits {cluster.ranks} x {cluster.name}. With bench.fit=true, fewer layers may.")
    return candidates


def _make_job(config: BenchConfig, model: ModelConfig, packed: frozenset[str], cluster: Cluster) -> JobSpec:
    return JobSpec.from_config(
        config=config,
        model=build_spec(NoWeights(model, packed=packed & list_packable(model)), config),
        ranks=cluster.ranks,
        on_gpu=cluster.on_gpu,
        imbalance=config.cluster.expert_imbalance,
        teacher=describe_teacher(config, config.timed_stages(None), model),
    )


def _plan_as_configured(
    config: BenchConfig,
    model: ModelConfig,
    packed: frozenset[str],
    start_rope: RopeScaling | None,
    cluster: Cluster,
) -> RunPlan:
    """Return the plan that `gptoss plan` gives for these settings."""
    job = _make_job(config, model, packed, cluster)
    return RunPlan.for_stages(job, config.timed_stages(start_rope), cluster)


def _truncate_to_fit(
    config: BenchConfig,
    model: ModelConfig,
    packed: frozenset[str],
    stages: list[Stage],
    cluster: Cluster,
) -> tuple[ModelConfig, list[str]]:
    """Return the model with as many of its first layers as fit, and the overrides that cut it so.

    Raises:
        AllRanksError: If not even the fewest layers fit, or if a model that comes from `init_from` would need cutting.
    """

    def truncate(layers: int) -> ModelConfig:
        layer_types = model.layer_types
        if layer_types:
            layer_types = layer_types[:layers]
        return replace(model, num_hidden_layers=layers, layer_types=layer_types)

    def list_plans(layers: int) -> list[RunPlan]:
        return rank_plans(_make_job(config, truncate(layers), packed, cluster), stages, cluster)

    def is_too_deep(layers: int) -> bool:
        # The last resorts are left out, since they would measure the host's speed or that of small pieces.
        plans = [plan for plan in list_plans(layers) if not (plan.job.offloads or plan.job.head_groups)]
        return not any(plan.fits_all(SAFE_FILL) for plan in plans)

    if config.init_from and list_plans(model.num_hidden_layers):
        # Those weights cannot be cut, so any layout will do.
        return model, []

    # Layers come in pairs: one with sliding-window attention, and one with full attention.
    depths = [*range(2, model.num_hidden_layers, 2), model.num_hidden_layers]
    first_too_deep = bisect.bisect_left(depths, True, key=is_too_deep)
    layers = depths[max(0, first_too_deep - 1)]
    if not list_plans(layers):
        raise AllRanksError(
            f"Not even {layers} layer(s) of this model fit {cluster.ranks} x {cluster.name}. "
            "Use more ranks, a smaller model or shorter sequences."
        )
    if layers == model.num_hidden_layers:
        return model, []
    if config.init_from:
        raise AllRanksError(
            f"Only {layers} layers fit, and bench.fit cannot cut init_from={config.init_from}. "
            "Set init_from=null, and name the architecture with model=."
        )

    truncated = truncate(layers)
    overrides = [f"model.num_hidden_layers={layers}"]
    if truncated.layer_types:
        overrides.append(f"model.layer_types=[{','.join(truncated.layer_types)}]")
    return truncated, overrides


@dataclass(frozen=True)
class BenchFigures:
    """One stage's speed and memory, measured or planned. The fields are keys of the JSON file."""

    step_seconds: float
    tokens_per_second: float  # over all ranks
    mfu: float
    peak_memory_gib: float


@dataclass
class Trial:
    """A candidate, with the timings of the stages that finished, and the failure that ended it early, if any."""

    candidate: Candidate
    survey: HardwareSurvey
    timings: dict[str, StageTiming] = field(default_factory=dict)  # by stage
    failure: ChildFailure | None = None

    @property
    def plan(self) -> RunPlan:
        """The planner's estimate of the candidate."""
        return self.candidate.plan

    @property
    def finished_stages(self) -> list[StagePlan]:
        """The plans of the stages that were timed. Stages finish in order."""
        return self.plan.stage_plans[: len(self.timings)]

    @property
    def total_seconds(self) -> float:
        """The seconds that all steps of the finished stages would take, at the measured speed."""
        return self._measured_seconds(self.finished_stages)

    def add_timing(self, timing: StageTiming) -> StagePlan:
        """Record the timing of the next stage, and return that stage's plan."""
        stage_plan = self.plan.stage_plans[len(self.timings)]
        self.timings[stage_plan.stage.name] = timing
        return stage_plan

    def measured_figures(self, stage_plan: StagePlan) -> BenchFigures:
        """Return what was measured of a finished stage."""
        timing = self.timings[stage_plan.stage.name]
        return self._make_figures(
            stage_plan.stage,
            step_seconds=timing.step_seconds,
            peak_flops=self.survey.peak_flops,
            peak_memory_gib=timing.peak_memory_gib,
        )

    def planned_figures(self, stage_plan: StagePlan) -> BenchFigures:
        """Return what the planner estimates for a stage."""
        plan = self.plan
        return self._make_figures(
            stage_plan.stage,
            step_seconds=estimate_step_time(plan.job, stage_plan, plan.cluster).step,
            peak_flops=plan.cluster.device.flops,
            peak_memory_gib=estimate_memory(plan.job, stage_plan).peak / GIB,
        )

    def calibrate(self, stage_names: Sequence[str]) -> ClusterValues | None:
        """Return the `cluster.*` values with which the plan gives the measured time of these stages together.

        Returns None if no values do.
        """
        config = self.candidate.config
        values = _measure_cluster(config.cluster, self.survey)
        if config.parallel.expert > 1:
            # The timed steps had this imbalance, whatever the planner would assume of a real run.
            imbalance = max(timing.busiest_rank for timing in self.timings.values())
            values["expert_imbalance"] = round(imbalance, 3)

        config = replace(config, cluster=replace(config.cluster, **values))
        cluster = Cluster.from_config(config.cluster)
        plan = RunPlan.for_stages(
            job=_make_job(config, self.candidate.model, self.candidate.packed, cluster),
            stages=config.timed_stages(self.candidate.start_rope),
            cluster=cluster,
        )
        # Only the full batch was timed, so the fit leaves any ramp out.
        timed_plans = [stage_plan for stage_plan in plan.stage_plans if stage_plan.stage.name in stage_names]
        stage_plans = [replace(stage_plan, stage=stage_plan.stage.without_ramp()) for stage_plan in timed_plans]

        fitted_values = _fit_speed_to_measurement(
            plan=replace(plan, stage_plans=stage_plans),
            cluster_config=config.cluster,
            measured_seconds=self._measured_seconds(stage_plans),
        )
        return None if fitted_values is None else values | fitted_values

    def _measured_seconds(self, stage_plans: list[StagePlan]) -> float:
        """Return the seconds that all steps of these stages would take, at the measured speed."""
        seconds = 0.0
        for stage_plan in stage_plans:
            seconds += self.plan.count_full_steps(stage_plan) * self.timings[stage_plan.stage.name].step_seconds
        return seconds

    def _make_figures(
        self,
        stage: Stage,
        step_seconds: float,
        peak_flops: float,
        peak_memory_gib: float,
    ) -> BenchFigures:
        """Derive a stage's throughput and MFU from the time of its step. `peak_flops` is one rank's."""
        counts = ModelCounts.of(self.plan.job.spec)
        model_flops = stage.global_batch_size * counts.flops([stage.seq_len])
        world_size = len(self.survey.hosts)
        return BenchFigures(
            step_seconds=step_seconds,
            tokens_per_second=stage.batch_tokens / step_seconds,
            mfu=model_flops / (step_seconds * peak_flops * world_size),
            peak_memory_gib=peak_memory_gib,
        )


def find_fastest_trial(trials: list[Trial]) -> Trial | None:
    """Return the fastest of the trials that finished every stage, or None if none did."""
    finished = [trial for trial in trials if not trial.failure]
    return min(finished, key=lambda trial: trial.total_seconds, default=None)


def describe_cluster(stated: ClusterConfig, survey: HardwareSurvey) -> ClusterValues:
    """Return the `cluster.*` values that describe the surveyed hardware to the planner.

    `stated` has the user's own values. They take precedence, except for `gpus` and `gpus_per_node`.
    """
    detected_gpu = identify_gpu(survey.device) if survey.on_gpu else CPU
    values: ClusterValues = {
        "gpus": len(survey.hosts),
        "gpus_per_node": max(len(node) for node in survey.nodes),
        "gpu": stated.gpu or detected_gpu or "h100",
        "host_memory_gib": stated.host_memory_gib or _round_as_printed(survey.host_bytes / GIB),
    }
    if survey.on_gpu:
        values["gpu_memory_gib"] = stated.gpu_memory_gib or _round_as_printed(survey.capacity_bytes / GIB)
    if not stated.gpu and not detected_gpu:
        # An unknown GPU is planned as an H100, but with its own measured FLOP/s and memory bandwidth.
        for key, measured in _measure_device_rates(survey).items():
            values[key] = getattr(stated, key) or measured
    return values


def _measure_cluster(stated: ClusterConfig, survey: HardwareSurvey) -> ClusterValues:
    """Return the values of `describe_cluster`, with measured speeds in place of ratings.

    The links get the slowest measured bandwidth. A device that the planner does not know also gets its measured FLOP/s
    and memory bandwidth.
    """
    values = describe_cluster(stated, survey)
    if identify_gpu(survey.device) is None:
        values |= _measure_device_rates(survey)

    # The settings are nominal bandwidths, and the planner assumes that collectives reach only a fraction of them. So
    # each measured bandwidth is divided by that fraction.
    efficiency = Cluster.from_config(replace(stated, **values)).device.efficiency
    node_rates = survey.link_rates(NODE_REDUCTION)
    if node_rates:
        rating = min(node_rates) / efficiency.node_ring
        values["link_gbps"] = _round_as_printed(rating / GIGABIT)
    network_rates = survey.link_rates(BETWEEN_NODES)
    if network_rates:
        rating = min(network_rates) / efficiency.network_all_to_all
        values["network_gbps"] = _round_as_printed(rating / GIGABIT)
    return values


def _measure_device_rates(survey: HardwareSurvey) -> ClusterValues:
    """Return the measured FLOP/s and memory bandwidth, as `cluster.*` values."""
    return {
        "tflops": _round_as_printed(survey.peak_flops / 1e12),
        "memory_gb_per_second": _round_as_printed(survey.memory_rate / 1e9),
    }


def _fit_speed_to_measurement(
    plan: RunPlan,
    cluster_config: ClusterConfig,
    measured_seconds: float,
) -> ClusterValues | None:
    """Return the changes to `cluster_config` with which the plan's stages take `measured_seconds`, if any do.

    It bisects on one speed factor. A factor up to 1 becomes `cluster.efficiency`. A larger one multiplies the FLOP/s
    and all bandwidths. No factor is enough if the plan's fixed costs, such as launching kernels, already take longer
    than was measured.
    """
    ratings = {
        "tflops": plan.cluster.device.flops / 1e12,
        "memory_gb_per_second": plan.cluster.device.memory_rate / 1e9,
        "link_gbps": plan.cluster.device.link_rate / GIGABIT,
        "network_gbps": plan.cluster.network_rate / GIGABIT,
    }

    def changes_at(factor: float) -> ClusterValues:
        changes = {}
        if factor > 1:
            for key, rating in ratings.items():
                changes[key] = _round_as_printed(rating * factor)
        changes["efficiency"] = _round_as_printed(min(factor, 1))
        return changes

    def is_too_slow(factor: float) -> bool:
        cluster = Cluster.from_config(replace(cluster_config, **changes_at(factor)))
        return replace(plan, cluster=cluster).total_seconds > measured_seconds

    low = _MIN_SPEED_FACTOR
    high = _MAX_SPEED_FACTOR
    if is_too_slow(high) or not is_too_slow(low):
        return None
    while high > 1.0001 * low:
        middle = math.sqrt(low * high)
        if is_too_slow(middle):
            low = middle
        else:
            high = middle
    return changes_at(high)


def _round_as_printed(value: float) -> float:
    """Round to four digits. Values are rounded before they are used, so that the printed ones give the same plan."""
    return float(f"{value:.4g}")


def to_cluster_overrides(values: ClusterValues) -> list[str]:
    """Write `cluster.*` values as overrides for the command line."""
    return [f"cluster.{key}={value}" for key, value in values.items()]


def bench_record(trials: list[Trial], slow_hardware: list[str]) -> dict[str, Any]:
    """Return what `gptoss bench out=FILE` writes.

    The entries of the fastest layout are repeated at the top level, or those of the first if none finished.
    """
    chosen = find_fastest_trial(trials) or trials[0]
    layouts = [_trial_record(trial) for trial in trials]
    return {
        **layouts[trials.index(chosen)],
        "layouts": layouts,
        "slow": slow_hardware,
        "hardware": asdict(chosen.survey),
    }


def _trial_record(trial: Trial) -> dict[str, Any]:
    """Return one entry of `layouts` in the JSON file."""

    def calibration_overrides(stage_names: list[str]) -> list[str] | None:
        values = trial.calibrate(stage_names) if stage_names else None
        return to_cluster_overrides(values) if values else None

    stages = {}
    for stage_plan in trial.finished_stages:
        name = stage_plan.stage.name
        planned = asdict(trial.planned_figures(stage_plan))
        stages[name] = {
            **asdict(trial.measured_figures(stage_plan)),
            **{f"planned_{key}": value for key, value in planned.items()},
            **asdict(trial.timings[name]),
            "cluster": calibration_overrides([name]),
        }

    return {
        "parameters": ModelCounts.of(trial.plan.job.spec).total,
        "layers": trial.candidate.model.num_hidden_layers,  # fewer than the model's if `bench.fit` has cut it
        "stages": stages,
        "layout": trial.candidate.name,
        "overrides": trial.candidate.overrides,
        "outcome": trial.failure.kind if trial.failure else "finished",
        "failure": trial.failure.message if trial.failure else None,
        "cluster": calibration_overrides(list(stages)),
    }
