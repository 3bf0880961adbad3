"""Which layouts to try.

A layout's measurements beside its plan, and the record that `out=` holds.
"""

import bisect
from collections.abc import Callable
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from gptoss_train.config.commands import BenchConfig
from gptoss_train.config.model import ModelConfig, RopeScaling
from gptoss_train.config.parallelism import check_layout
from gptoss_train.config.stages import Stage
from gptoss_train.errors import AllRanksError, UserError
from gptoss_train.model.counts import ModelCounts
from gptoss_train.planning.hardware import GIB, Cluster
from gptoss_train.planning.job_spec import JobSpec, StagePlan
from gptoss_train.planning.peak_memory import COMFORTABLE, estimate_memory
from gptoss_train.planning.search import RunPlan, rank_plans
from gptoss_train.planning.step_time import estimate_step_time
from gptoss_train.tools.bench.calibration import Values, agreeing, as_overrides, measure_cluster
from gptoss_train.tools.bench.child_process import Failure
from gptoss_train.tools.bench.hardware_survey import HardwareSurvey
from gptoss_train.tools.bench.timed_steps import StageTiming

Compose = Callable[[list[str]], BenchConfig]  # the user's command, with these overrides at its end


@dataclass(frozen=True)
class Candidate:
    name: str
    overrides: list[str]
    config: BenchConfig  # with them applied
    model: ModelConfig
    start: RopeScaling | None
    plan: RunPlan


def layout_fault(config: BenchConfig, model: ModelConfig, start: RopeScaling | None, ranks: int) -> str | None:
    """Why `train` would refuse the configured layout."""
    try:
        check_layout(model, config.timed_stages(start), config.parallel.expert, config.parallel.sequence, ranks)
    except UserError as error:
        return str(error)
    return None


def plan_of(config: BenchConfig, model: ModelConfig, start: RopeScaling | None, cluster: Cluster) -> RunPlan:
    """As `gptoss plan` gives it."""
    return RunPlan.for_stages(_job(config, model, cluster), config.timed_stages(start), cluster)


def list_candidates(
    config: BenchConfig, model: ModelConfig, start: RopeScaling | None, cluster: Cluster, compose: Compose
) -> list[Candidate]:
    """The configured layout if it can run, and then the planner's that differ from it."""
    found, wanted, stages = [], config.bench.layouts, config.timed_stages(start)
    if layout_fault(config, model, start, cluster.ranks) is None:
        found.append(Candidate("configured", [], config, model, start, plan_of(config, model, start, cluster)))
    cut: list[str] = []
    if config.bench.fit and not (found and found[0].plan.fits_all()):
        model, cut = _slice_that_fits(config, model, start, cluster)
        found, wanted = [], max(wanted, 1)
    job = _job(config, model, cluster)
    for place, proposal in enumerate(rank_plans(job, stages, cluster)[:wanted] if wanted else (), 1):
        # It is applied as the user would apply it, so the line that is printed is the one that was timed.
        overrides = [*cut, *proposal.overrides(job, stages)]
        changed = compose(overrides)
        plan = plan_of(changed, model, start, cluster)
        if found and plan == found[0].plan:
            found[0] = replace(found[0], name=f"configured, and planner's {place}", overrides=overrides)
        else:
            found.append(Candidate(f"planner's {place}", overrides, changed, model, start, plan))
    if not found:
        raise AllRanksError(f"No layout fits {cluster.ranks} x {cluster.name}. With bench.fit=true, fewer layers may.")
    return found


def _job(config: BenchConfig, model: ModelConfig, cluster: Cluster) -> JobSpec:
    return JobSpec.from_config(config, model, cluster.ranks, cluster.on_gpu, config.cluster.expert_imbalance)


def _slice_that_fits(
    config: BenchConfig, model: ModelConfig, start: RopeScaling | None, cluster: Cluster
) -> tuple[ModelConfig, list[str]]:
    """The model's first layers, and the overrides that cut it so. They go in pairs, a sliding one and a full one."""

    def first(layers: int) -> ModelConfig:
        return replace(model, num_hidden_layers=layers, layer_types=model.layer_types and model.layer_types[:layers])

    def plans(layers: int) -> list[RunPlan]:
        return rank_plans(_job(config, first(layers), cluster), config.timed_stages(start), cluster)

    def too_large(layers: int) -> bool:
        # More layers are not worth an offloaded optimizer, which would time the host.
        return not any(plan.fits_all(COMFORTABLE) and not plan.job.offload for plan in plans(layers))

    depths = [*range(2, model.num_hidden_layers, 2), model.num_hidden_layers]
    layers = depths[max(0, bisect.bisect_left(depths, True, key=too_large) - 1)]
    if not plans(layers):
        raise AllRanksError(
            f"Not even {layers} layer(s) of this model fit {cluster.ranks} x {cluster.name}. "
            "Use more ranks, a smaller model or shorter rows."
        )
    if layers == model.num_hidden_layers:
        return model, []
    if config.init_from:
        raise AllRanksError(
            f"Only {layers} layers fit, and bench.fit cannot cut init_from={config.init_from}. "
            "Set init_from=null, and name the architecture with model=."
        )
    kinds = first(layers).layer_types
    cut = [f"model.num_hidden_layers={layers}", *([f"model.layer_types=[{','.join(kinds)}]"] if kinds else [])]
    return first(layers), cut


@dataclass(frozen=True)
class BenchFigures:
    """Of one stage, measured or planned."""

    step_seconds: float
    tokens_per_second: float  # over all ranks
    mfu: float
    peak_memory_gib: float


@dataclass
class Trial:
    candidate: Candidate
    survey: HardwareSurvey
    timings: dict[str, StageTiming] = field(default_factory=dict)  # of the stages that finished
    failure: Failure | None = None

    @property
    def plan(self) -> RunPlan:
        return self.candidate.plan

    @property
    def finished(self) -> list[StagePlan]:
        return self.plan.stage_plans[: len(self.timings)]

    @property
    def total_seconds(self) -> float:
        """Of all the steps of the stages that finished."""
        return sum(work.stage.steps * self.timings[work.stage.name].step_seconds for work in self.finished)

    def add(self, timing: StageTiming) -> StagePlan:
        """Stages finish in order."""
        work = self.plan.stage_plans[len(self.timings)]
        self.timings[work.stage.name] = timing
        return work

    def measured(self, work: StagePlan) -> BenchFigures:
        timing = self.timings[work.stage.name]
        return self._figures(work.stage, timing.step_seconds, self.survey.peak_flops, timing.peak_memory_gib)

    def planned(self, work: StagePlan) -> BenchFigures:
        job, cluster = self.plan.job, self.plan.cluster
        seconds, peak = estimate_step_time(job, work, cluster).step, estimate_memory(job, work).peak / GIB
        return self._figures(work.stage, seconds, cluster.device.flops, peak)

    def cluster_values(self, *names: str) -> Values | None:
        """With which the plan gives the measured time of those stages together."""
        candidate, config = self.candidate, self.candidate.config
        values = measure_cluster(config.cluster, self.survey)
        if config.parallel.expert > 1:
            values["expert_imbalance"] = round(max(timing.busiest_rank for timing in self.timings.values()), 3)
        config = replace(config, cluster=replace(config.cluster, **values))
        plan = plan_of(config, candidate.model, candidate.start, Cluster.from_config(config.cluster))
        return agreeing(plan, config.cluster, values, {name: self.timings[name].step_seconds for name in names})

    def _figures(self, stage: Stage, seconds: float, peak_flops: float, peak_memory_gib: float) -> BenchFigures:
        flops = stage.global_batch_size * ModelCounts.of(self.candidate.model, self.candidate.config.freeze).flops(
            [stage.seq_len]
        )
        mfu = flops / (seconds * peak_flops * len(self.survey.hosts))
        return BenchFigures(seconds, stage.batch_tokens / seconds, mfu, peak_memory_gib)


def fastest(trials: list[Trial]) -> Trial | None:
    return min((trial for trial in trials if not trial.failure), key=lambda trial: trial.total_seconds, default=None)


def bench_record(trials: list[Trial], slow: list[str]) -> dict[str, Any]:
    """The fastest layout's own entries stand at the top, or the first one's if none finished."""
    chosen = fastest(trials) or trials[0]
    layouts = [_trial_record(trial) for trial in trials]
    return layouts[trials.index(chosen)] | {"layouts": layouts, "slow": slow, "hardware": asdict(chosen.survey)}


def _trial_record(trial: Trial) -> dict[str, Any]:
    def cluster(*names: str) -> list[str] | None:
        values = trial.cluster_values(*names) if names else None
        return as_overrides(values) if values else None

    stages = {
        work.stage.name: asdict(trial.measured(work))
        | {f"planned_{key}": value for key, value in asdict(trial.planned(work)).items()}
        | asdict(trial.timings[work.stage.name])
        | {"cluster": cluster(work.stage.name)}
        for work in trial.finished
    }
    return {
        "parameters": ModelCounts.of(trial.candidate.model).total,
        "layers": trial.candidate.model.num_hidden_layers,  # of a slice, where `bench.fit` has cut the model
        "stages": stages,
        "layout": trial.candidate.name,
        "overrides": trial.candidate.overrides,
        "outcome": trial.failure.kind if trial.failure else "finished",
        "failure": trial.failure.message if trial.failure else None,
        "cluster": cluster(*stages),
    }
