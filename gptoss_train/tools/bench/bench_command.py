"""The course of `gptoss bench`: the cheap refusals, the hardware, and then real steps under each layout."""

import shlex
from collections.abc import Callable
from dataclasses import asdict, replace

import torch

from gptoss_train.config.commands import BenchConfig
from gptoss_train.config.model import ModelConfig, RopeScaling
from gptoss_train.config.stated import StatedKeys
from gptoss_train.distributed.device import choose_device
from gptoss_train.distributed.mesh import Mesh, init_distributed
from gptoss_train.errors import AllRanksError, UserError
from gptoss_train.loading.resolve import find_architecture
from gptoss_train.metrics.console import Console
from gptoss_train.outputs import check_result_file, write_result_file
from gptoss_train.planning.hardware import CPU, GIB, Cluster
from gptoss_train.planning.peak_memory import estimate_memory
from gptoss_train.tools.bench import bench_report as report
from gptoss_train.tools.bench.calibration import describe_cluster
from gptoss_train.tools.bench.child_process import OUT_OF_MEMORY, Failure, Record, steps_task, supervise, survey_task
from gptoss_train.tools.bench.hardware_survey import HardwareSurvey, find_slow_hardware
from gptoss_train.tools.bench.timed_steps import StageTiming
from gptoss_train.tools.bench.trials import (
    Candidate,
    Compose,
    Trial,
    bench_record,
    fastest,
    layout_fault,
    list_candidates,
)

ChildCommand = Callable[[list[str]], list[str]]  # starts a child process, with these overrides at the end

_HOPELESS = 1.3  # of a rank's memory: a planned peak above it is beyond the planner's error


def run_bench(
    config: BenchConfig, stated: StatedKeys, layout_typed: bool, compose: Compose, child_command: ChildCommand
) -> None:
    """Every rank calls it. An impossible layout is refused, unless it is a recipe's and others are to be tried."""
    mesh = init_distributed(torch.device("cpu"), config.parallel.timeout_minutes)
    peers, console = mesh.peers, Console(enabled=mesh.rank == 0)
    out = config.out if mesh.rank == 0 else None
    peers.run_on_all_ranks(lambda: _check_cluster(config, mesh.size))
    model, start = _architecture(config, stated, mesh, console)
    peers.run_on_all_ranks(lambda: config.check_freeze(model))
    fault = layout_fault(config, model, start, mesh.size)
    if fault and (layout_typed or not (config.bench.layouts or config.bench.fit)):
        raise AllRanksError(fault if layout_typed else f"{fault} Or let the planner choose, with bench.fit=true.")
    peers.run_on_all_ranks(lambda: check_result_file("bench", out) if out else None)
    if fault:
        console.warn(f"The configured layout is left out: {fault}")

    degrees = [stage.sequence_parallel for stage in config.timed_stages(start)]
    task = survey_task(1, []) if fault else survey_task(config.parallel.expert, degrees)
    survey = _survey(child_command([]), task, config, mesh, console)
    cluster = Cluster.from_config(replace(config.cluster, **describe_cluster(config.cluster, survey)))
    slow = find_slow_hardware(survey, cluster)
    console.info(report.describe_hardware(survey, slow))

    trials = []
    for candidate in list_candidates(config, model, start, cluster, compose):
        console.info(f"\nLayout: {candidate.name}. {shlex.join(candidate.overrides)}".rstrip())
        if (layers := candidate.model.num_hidden_layers) < model.num_hidden_layers:
            console.info(
                f"  This is a slice: {layers} of the model's {model.num_hidden_layers} layers fit these ranks."
            )
        trials.append(_try(candidate, survey, child_command, mesh, console))

    if len(trials) > 1 or config.bench.layouts:
        console.info(f"\n{report.describe_layouts(trials)}")
    if best := fastest(trials):
        console.info(f"\n{report.describe_agreement(best)}\n\n{report.describe_limits(survey)}")
    peers.run_on_all_ranks(lambda: write_result_file("bench", out, bench_record(trials, slow)) if out else None)
    if best is None:
        raise AllRanksError(_why_none_finished(trials))


def _check_cluster(config: BenchConfig, ranks: int) -> None:
    given, on_cpu = config.cluster, choose_device(config.device).type == CPU
    Cluster.from_config(given)  # it refuses a GPU that it does not know
    if given.gpus not in (None, ranks):
        raise UserError(
            f"cluster.gpus={given.gpus}, but this job has {ranks} rank(s), and bench measures those. "
            f"Drop the setting, or start {given.gpus} with launch/torchrun.sh bench."
        )
    if given.gpu and (given.gpu.lower() == CPU) != on_cpu:
        raise UserError(
            f"cluster.gpu={given.gpu}, but this job runs on {'CPUs' if on_cpu else 'GPUs'}, and bench measures those. "
            "Drop the setting, or use `gptoss plan` for other hardware."
        )


def _architecture(
    config: BenchConfig, stated: StatedKeys, mesh: Mesh, console: Console
) -> tuple[ModelConfig, RopeScaling | None]:
    """Return the model to time and the RoPE that it starts with. Only rank 0 looks at `init_from`."""
    found = mesh.peers.run_and_broadcast(lambda: asdict(find_architecture(config, stated)))
    if found["origin"]:
        console.info(f"{found['origin']} The weights are random.")
    return ModelConfig(**found["model"]), RopeScaling(**found["rope"]) if found["rope"] else None


def _survey(command: list[str], task: Record, config: BenchConfig, mesh: Mesh, console: Console) -> HardwareSurvey:
    results: list[Record] = []
    if failure := supervise(command, task, mesh, config.bench.timeout_minutes, results.append):
        if failure.details:
            console.info(failure.details)
        raise AllRanksError(f"The hardware could not be measured. {failure.message}")
    survey = HardwareSurvey.from_json(results[0])
    if survey.warning:
        console.warn(survey.warning)
    return survey


def _try(
    candidate: Candidate, survey: HardwareSurvey, child_command: ChildCommand, mesh: Mesh, console: Console
) -> Trial:
    trial, plan = Trial(candidate, survey), candidate.plan

    def on_stage(timing: Record) -> None:
        console.info(report.describe_stage(trial, trial.add(StageTiming(**timing))))

    # Filling a host's memory for minutes, to learn what is already sure, would harm whatever else runs there.
    peaks = [estimate_memory(plan.job, work).peak for work in plan.stage_plans]
    hopeful = next((index for index, peak in enumerate(peaks) if peak > _HOPELESS * survey.capacity_bytes), len(peaks))
    failure = None
    if hopeful:
        command = child_command([*candidate.overrides, f"run.until='{plan.stage_plans[hopeful - 1].stage.name}'"])
        task = steps_task(candidate.model, candidate.start)
        failure = supervise(command, task, mesh, candidate.config.bench.timeout_minutes, on_stage)
    if len(trial.timings) < len(peaks):
        trial.failure = failure or Failure(
            OUT_OF_MEMORY,
            f"Stage {plan.stage_plans[hopeful].stage.name} was not tried: by estimate a rank needs "
            f"{peaks[hopeful] / GIB:,.1f} GiB, and it has {survey.capacity_bytes / GIB:,.1f}.",
        )
        console.info(report.describe_failure(trial.failure))
    return trial


def _why_none_finished(trials: list[Trial]) -> str:
    kinds = sorted({trial.failure.kind for trial in trials if trial.failure})
    way_out = " bench.layouts=3 tries the planner's layouts, and bench.fit=true fewer layers."
    return f"No layout finished: {', '.join(kinds)}.{way_out if OUT_OF_MEMORY in kinds else ''}"
