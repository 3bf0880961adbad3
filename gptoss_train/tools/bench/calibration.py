"""`cluster.*` values: those that describe the hardware found, and those that make the plan give a measured time."""

import math
from dataclasses import replace
from typing import Any

from gptoss_train.config.commands import ClusterConfig
from gptoss_train.planning.hardware import CPU, GIB, GIGABIT, Cluster, known_gpu
from gptoss_train.planning.search import RunPlan
from gptoss_train.planning.step_time import estimate_step_time
from gptoss_train.tools.bench.hardware_survey import BETWEEN_NODES, NODE_REDUCTION, HardwareSurvey

Values = dict[str, Any]

_SLOWEST, _FASTEST = 1e-6, 1e3  # the range of `pace` that is searched


def describe_cluster(given: ClusterConfig, survey: HardwareSurvey) -> Values:
    """What `plan` must be told to plan for these ranks. The user's own values stand, but for the ranks' layout."""
    known = known_gpu(survey.device) if survey.on_gpu else CPU
    values: Values = {
        "gpus": len(survey.hosts),
        "gpus_per_node": max(map(len, survey.nodes)),
        "gpu": given.gpu or known or "h100",
        "host_memory_gib": given.host_memory_gib or _rounded(survey.host_bytes / GIB),
    }
    if survey.on_gpu:
        values["gpu_memory_gib"] = given.gpu_memory_gib or _rounded(survey.capacity_bytes / GIB)
    if not (given.gpu or known):  # an H100 only lends its name and its links
        values |= {key: getattr(given, key) or value for key, value in _device_rates(survey).items()}
    return values


def measure_cluster(given: ClusterConfig, survey: HardwareSurvey) -> Values:
    """`described`, with the slowest links, and with the device's own rates where it has no rating."""
    values = describe_cluster(given, survey)
    if known_gpu(survey.device) is None:
        values |= _device_rates(survey)
    efficiency = Cluster.from_config(replace(given, **values)).device.efficiency
    for key, kind, share in (
        ("link_gbps", NODE_REDUCTION, efficiency.node_ring),
        ("network_gbps", BETWEEN_NODES, efficiency.network_all_to_all),
    ):
        if rates := survey.rates(kind):
            values[key] = _rounded(min(rates) / share / GIGABIT)
    return values


def agreeing(plan: RunPlan, given: ClusterConfig, values: Values, step_seconds: dict[str, float]) -> Values | None:
    """`values`, with the efficiency at which the named stages together take as long as they were measured to.

    If an efficiency of 1 is too slow, every rate is raised by one factor. None if no rates are enough.
    """
    passes = [work for work in plan.stage_plans if work.stage.name in step_seconds]
    wanted = sum(work.stage.steps * step_seconds[work.stage.name] for work in passes)
    base = Cluster.from_config(replace(given, **values))
    rates = {
        "tflops": base.device.flops / 1e12,
        "memory_gb_per_second": base.device.memory_rate / 1e9,
        "link_gbps": base.device.link_rate / GIGABIT,
        "network_gbps": base.network_rate / GIGABIT,
    }

    def at(pace: float) -> Values:
        raised = {key: _rounded(rate * pace) for key, rate in rates.items()} if pace > 1 else {}
        return values | raised | {"efficiency": _rounded(min(pace, 1))}

    def too_slow(pace: float) -> bool:
        cluster = Cluster.from_config(replace(given, **at(pace)))
        return sum(work.stage.steps * estimate_step_time(plan.job, work, cluster).step for work in passes) > wanted

    low, high = _SLOWEST, _FASTEST
    if too_slow(high) or not too_slow(low):
        return None
    while high > 1.0001 * low:
        middle = math.sqrt(low * high)
        low, high = (middle, high) if too_slow(middle) else (low, middle)
    return at(high)


def as_overrides(values: Values) -> list[str]:
    return [f"cluster.{key}={value}" for key, value in values.items()]


def _device_rates(survey: HardwareSurvey) -> Values:
    return {"tflops": _rounded(survey.peak_flops / 1e12), "memory_gb_per_second": _rounded(survey.memory_rate / 1e9)}


def _rounded(value: float) -> float:
    """Values are rounded before they are used, so that the printed ones give the same plan."""
    return float(f"{value:.4g}")
