"""The plan against the simulated GPU's peak, under the ways to fit one GPU."""

from pathlib import Path

import pytest

from benchmarks.simulation import plan_accuracy, scaled_targets


def measure_case(ranks, number):
    measured, planned, _ = plan_accuracy.measure(list(plan_accuracy.gpu_cases(ranks))[number])
    return measured, planned


def cases():
    """All of the benchmark's cases. Only the one that has every setting at once runs by default."""
    everything = plan_accuracy.on_gpu(
        "long", zero_stage=3, offload=True, offload_activations=True, head_groups=2, **plan_accuracy.ADAPTED
    )
    for ranks in (1, 2):
        for number, case in enumerate(plan_accuracy.gpu_cases(ranks)):
            marks = () if case == everything else pytest.mark.thorough
            yield pytest.param(ranks, number, marks=marks, id=f"{ranks} {case.describe()}")


@pytest.mark.parametrize(("count", "number"), list(cases()))
def test_a_steps_planned_peak_is_within_10_percent_of_the_devices(simulated_ranks, count, number):
    measured, planned = simulated_ranks(count, measure_case, ranks=count, number=number)[0]
    assert planned == pytest.approx(measured, rel=0.1)


def measure_target(overrides, folder):
    return scaled_targets.measure(overrides, Path(folder))


@pytest.mark.thorough
@pytest.mark.parametrize("name", scaled_targets.TARGETS)
def test_a_scaled_down_runs_planned_peak_is_within_10_percent_of_the_devices(simulated_ranks, tmp_path, name):
    overrides = scaled_targets.scale_down(scaled_targets.TARGETS[name], tmp_path, layers=2)
    ((measured, planned),) = simulated_ranks(1, measure_target, overrides=overrides, folder=str(tmp_path))
    assert planned == pytest.approx(measured, rel=0.1)
