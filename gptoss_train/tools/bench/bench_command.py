"""The course of `gptoss bench`: the cheap refusals, the hardware, and then real training steps under each layout.

The launched ranks run this module and never touch a GPU. All measuring is done by their child processes:

1. `hardware_survey` times each rank's matmuls and the links, and names those that are slow.
2. `trials` lists the layouts to try: the configured one, and the planner's best for the surveyed hardware.
3. `timed_steps` times training steps of each stage under each layout.
4. `trials` finds the `cluster.*` settings with which `gptoss plan` gives the measured time.

`child_process` starts and watches the children, and `bench_report` words the results.
"""

import shlex
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace

import torch

from gptoss_train.config.commands import BenchConfig
from gptoss_train.config.model import ModelConfig, RopeScaling
from gptoss_train.config.stated import StatedKeys
from gptoss_train.distributed.device import choose_device
from gptoss_train.distributed.mesh import Mesh, init_distributed
from gptoss_train.errors import AllRanksError, UserError
from gptoss_train.formatting import GIB
from gptoss_train.loading.resolve import Fetch, resolve_model
from gptoss_train.metrics.console import Console
from gptoss_train.outputs import check_result_file, write_result_file
from gptoss_train.planning.hardware import CPU, Cluster
from gptoss_train.planning.peak_memory import estimate_memory
from gptoss_train.tools.bench import bench_report
from gptoss_train.tools.bench.child_process import (
    OUT_OF_MEMORY,
    ChildFailure,
    JsonObject,
    make_steps_task,
    make_survey_task,
    supervise,
)
from gptoss_train.tools.bench.hardware_survey import HardwareSurvey, find_slow_hardware
from gptoss_train.tools.bench.timed_steps import StageTiming
from gptoss_train.tools.bench.trials import (
    Candidate,
    ComposeFn,
    Trial,
    bench_record,
    describe_cluster,
    find_fastest_trial,
    find_layout_error,
    list_candidates,
)

ChildCommandFn = Callable[[list[str]], list[str]]  # gives the command line of a child, with more overrides

# A planned peak above this multiple of a rank's memory is beyond the planner's error.
_CERTAIN_OOM_FACTOR = 1.3


def run_bench(
    config: BenchConfig,
    stated: StatedKeys,
    layout_typed: bool,
    compose: ComposeFn,
    child_command: ChildCommandFn,
) -> None:
    """Measure the hardware, time each candidate layout, and print and write the results. Collective.

    Args:
        config: The settings.
        stated: The keys that the user stated.
        layout_typed: Whether the command line sets the layout. An impossible layout is refused if it does. If the
            layout is a recipe's, and other layouts are to be tried, it is left out.
        compose: Gives the settings of the same command with further overrides.
        child_command: Gives the command line of a child process with further overrides.
    """
    mesh = init_distributed(torch.device("cpu"), config.parallel.timeout_minutes)
    peers = mesh.peers
    console = Console(enabled=mesh.rank == 0)
    out = config.out if mesh.rank == 0 else None

    peers.run_on_all_ranks(lambda: _check_cluster_settings(config, mesh.size))
    model, start_rope = _resolve_architecture(config, stated, mesh, console)
    peers.run_on_all_ranks(lambda: config.check_freeze(model))
    layout_error = find_layout_error(config, model, start_rope, mesh.size)
    if layout_error and layout_typed:
        raise AllRanksError(layout_error)
    if layout_error and not config.bench.layouts and not config.bench.fit:
        raise AllRanksError(f"{layout_error} Or let the planner choose, with bench.fit=true.")
    peers.run_on_all_ranks(lambda: check_result_file("bench", out) if out else None)

    if layout_error:
        console.warn(f"The configured layout is left out: {layout_error}")
        survey_task = make_survey_task(expert_degree=1, sequence_degrees=[])
    else:
        sequence_degrees = [stage.sequence_parallel for stage in config.timed_stages(start_rope)]
        survey_task = make_survey_task(config.parallel.expert, sequence_degrees)

    children = _ChildRunner(child_command, mesh, console)
    survey = children.survey_hardware(survey_task, config.bench.timeout_minutes)
    surveyed_values = describe_cluster(config.cluster, survey)
    cluster = Cluster.from_config(replace(config.cluster, **surveyed_values))
    slow_hardware = find_slow_hardware(survey, cluster)
    console.info(bench_report.describe_hardware(survey, slow_hardware))

    candidates = list_candidates(
        config=config,
        model=model,
        start_rope=start_rope,
        cluster=cluster,
        compose=compose,
    )
    trials = []
    for candidate in candidates:
        _announce_candidate(candidate, model.num_hidden_layers, console)
        trials.append(children.run_trial(candidate, survey))

    if len(trials) > 1 or config.bench.layouts:
        console.info(f"\n{bench_report.describe_layouts(trials)}")
    best = find_fastest_trial(trials)
    if best:
        console.info(f"\n{bench_report.describe_calibration(best)}")
        console.info(f"\n{bench_report.describe_caveats(survey)}")

    def write_record() -> None:
        if out:
            write_result_file("bench", out, bench_record(trials, slow_hardware))

    # The file is written even if no layout finished, since it records how each one failed.
    peers.run_on_all_ranks(write_record)
    if best is None:
        raise AllRanksError(_explain_why_none_finished(trials))


def _announce_candidate(candidate: Candidate, model_layers: int, console: Console) -> None:
    """Print a layout's name and overrides, and say if it has fewer than the whole model's layers."""
    heading = f"Layout: {candidate.name}. {shlex.join(candidate.overrides)}"
    console.info(f"\n{heading.rstrip()}")
    layers = candidate.model.num_hidden_layers
    if layers < model_layers:
        console.info(f"  This is a slice: {layers} of the model's {model_layers} layers fit these ranks.")


def _check_cluster_settings(config: BenchConfig, ranks: int) -> None:
    """Refuse `cluster.*` settings that describe other hardware than this job has."""
    stated = config.cluster
    on_cpu = choose_device(config.device).type == CPU
    # This refuses a GPU that the planner does not know.
    Cluster.from_config(stated)
    if stated.gpus not in (None, ranks):
        raise UserError(
            f"cluster.gpus={stated.gpus}, but this job has {ranks} rank(s), and bench measures those. "
            f"Drop the setting, or start {stated.gpus} with launch/torchrun.sh bench."
        )
    if stated.gpu and (stated.gpu.lower() == CPU) != on_cpu:
        devices = "CPUs" if on_cpu else "GPUs"
        raise UserError(
            f"cluster.gpu={stated.gpu}, but this job runs on {devices}, and bench measures those. "
            "Drop the setting, or use `gptoss plan` for other hardware."
        )


def _resolve_architecture(
    config: BenchConfig,
    stated: StatedKeys,
    mesh: Mesh,
    console: Console,
) -> tuple[ModelConfig, RopeScaling | None]:
    """Return the architecture that `train` would build, and the RoPE of its starting weights. Collective."""

    def resolve_on_rank0() -> JsonObject:
        resolved = resolve_model(config, stated, fetch=Fetch.SETTINGS)
        return {
            "model": asdict(resolved.spec.config),
            "start_rope": asdict(resolved.start_rope) if resolved.start_rope else None,
            "note": resolved.note,
        }

    result = mesh.peers.run_and_broadcast(resolve_on_rank0)
    if result["note"]:
        console.info(f"{result['note']} The weights are random.")
    start_rope = RopeScaling(**result["start_rope"]) if result["start_rope"] else None
    return ModelConfig(**result["model"]), start_rope


@dataclass(frozen=True)
class _ChildRunner:
    """Runs each measurement in new child processes, and prints what they find.

    New children start with an empty device, so neither the memory nor the failure of one layout reaches the next.
    """

    child_command: ChildCommandFn
    mesh: Mesh
    console: Console

    def survey_hardware(self, task: JsonObject, timeout_minutes: float) -> HardwareSurvey:
        """Have the children measure the devices and links, and end the command if they cannot. Collective."""
        results: list[JsonObject] = []
        failure = supervise(
            command=self.child_command([]),
            task=task,
            mesh=self.mesh,
            timeout_minutes=timeout_minutes,
            on_result=results.append,
        )
        if failure:
            if failure.details:
                self.console.info(failure.details)
            raise AllRanksError(f"The hardware could not be measured. {failure.message}")

        survey = HardwareSurvey.from_json(results[0])
        if survey.warning:
            self.console.warn(survey.warning)
        return survey

    def run_trial(self, candidate: Candidate, survey: HardwareSurvey) -> Trial:
        """Have the children time a layout's stages, up to the first that fails or is sure not to fit. Collective."""
        trial = Trial(candidate, survey)

        def record_stage(fields: JsonObject) -> None:
            stage_plan = trial.add_timing(StageTiming(**fields))
            self.console.info(bench_report.describe_stage(trial, stage_plan))

        stage_names, untried_failure = _list_stages_worth_trying(candidate, survey.capacity_bytes)
        child_failure = None
        if stage_names:
            stop_override = f"run.until='{stage_names[-1]}'"
            child_failure = supervise(
                command=self.child_command([*candidate.overrides, stop_override]),
                task=make_steps_task(candidate.model, candidate.start_rope),
                mesh=self.mesh,
                timeout_minutes=candidate.config.bench.timeout_minutes,
                on_result=record_stage,
            )

        if len(trial.timings) < len(candidate.plan.stage_plans):
            trial.failure = child_failure or untried_failure
        if trial.failure:
            self.console.info(bench_report.describe_failure(trial.failure))
        return trial


def _list_stages_worth_trying(candidate: Candidate, capacity_bytes: int) -> tuple[list[str], ChildFailure | None]:
    """Return the stages before the first that is sure to run out of memory, and the failure to record for that one.

    Filling a host's memory for minutes, to learn what is already sure, would harm whatever else runs there.
    """
    names: list[str] = []
    for stage_plan in candidate.plan.stage_plans:
        peak_bytes = estimate_memory(candidate.plan.job, stage_plan).peak
        if peak_bytes > _CERTAIN_OOM_FACTOR * capacity_bytes:
            message = (
                f"Stage {stage_plan.stage.name} was not tried: by estimate a rank needs {peak_bytes / GIB:,.1f} "
                f"GiB, and it has {capacity_bytes / GIB:,.1f}."
            )
            return names, ChildFailure(OUT_OF_MEMORY, message)
        names.append(stage_plan.stage.name)
    return names, None


def _explain_why_none_finished(trials: list[Trial]) -> str:
    """Name the kinds of failure, with the way out if memory was one."""
    kinds = sorted({trial.failure.kind for trial in trials if trial.failure})
    message = f"No layout finished: {', '.join(kinds)}."
    if OUT_OF_MEMORY in kinds:
        message += " bench.layouts=3 tries the planner's layouts, and bench.fit=true fewer layers."
    return message
