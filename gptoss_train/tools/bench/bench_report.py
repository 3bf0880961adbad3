"""The text that `gptoss bench` prints: the hardware, each stage's timing, and the comparison of layouts."""

import shlex
import statistics
import textwrap

from gptoss_train.formatting import format_duration, format_table, wrap_text
from gptoss_train.planning.job_spec import StagePlan
from gptoss_train.tools.bench.child_process import ChildFailure
from gptoss_train.tools.bench.hardware_survey import HardwareSurvey, format_gigabits, format_tflops
from gptoss_train.tools.bench.timed_steps import StageTiming
from gptoss_train.tools.bench.trials import BenchFigures, ClusterValues, Trial, find_fastest_trial, to_cluster_overrides


def describe_hardware(survey: HardwareSurvey, slow_hardware: list[str]) -> str:
    """Give each rank's matmul speed, a table of the links, and a warning for each sentence in `slow_hardware`."""
    lines = [
        f"{survey.description}, on {len(survey.nodes)} node(s).",
        "",
        "Matmuls, in TFLOP/s for each rank",
    ]
    for node in survey.nodes:
        first_rank = node[0]
        host = survey.hosts[first_rank]
        ranks = f"ranks {first_rank}-{node[-1]}" if len(node) > 1 else f"rank {first_rank}"
        speeds = "  ".join(format_tflops(survey.matmul_flops[rank]) for rank in node)
        lines.append(f"  {host}, {ranks}:  {speeds}")

    if survey.links:
        rows = [["Links, in Gbit/s that each rank sends", "count", "slowest", "median", "fastest"]]
        for kind in survey.link_kinds:
            rates = survey.link_rates(kind)
            row = [
                f"  {kind}",
                str(len(rates)),
                format_gigabits(min(rates)),
                format_gigabits(statistics.median(rates)),
                format_gigabits(max(rates)),
            ]
            rows.append(row)
        lines.append(format_table(rows))

    if slow_hardware:
        lines += [f"warning: {sentence}" for sentence in slow_hardware]
    else:
        lines.append("No rank or link stands out as slow.")
    return "\n".join(lines)


def describe_stage(trial: Trial, stage_plan: StagePlan) -> str:
    """Give a finished stage's measured figures beside the plan's, and say how they were measured."""
    stage = stage_plan.stage
    timing = trial.timings[stage.name]
    heading = (
        f"  Stage {stage.name}: {stage.global_batch_size:,} x {stage.seq_len:,} tokens, in {timing.micro_batches:,} "
        f"micro-batch(es) of {timing.micro_batch_tokens:,} for each rank"
    )

    measured = trial.measured_figures(stage_plan)
    planned = trial.planned_figures(stage_plan)
    rows = [["", "measured", "plan (estimate)"]]
    planned_cells = _format_figures(planned)
    for label, measured_cell in _format_figures(measured).items():
        rows.append([label, measured_cell, planned_cells[label]])

    routing = (
        f"Routing, of random tokens by random weights: the busiest expert took {timing.busiest_expert:.2f} times the "
        f"mean, and the busiest rank {timing.busiest_rank:.2f} times (expert degree {trial.plan.job.expert_degree})."
    )
    body = [
        format_table(rows),
        wrap_text(_describe_method(timing)),
        wrap_text(routing),
    ]
    return heading + "\n" + textwrap.indent("\n".join(body), "    ")


def _format_figures(figures: BenchFigures) -> dict[str, str]:
    """Format one column of a stage's table, by the labels of its rows."""
    return {
        "tokens/s": f"{figures.tokens_per_second:,.0f}",
        "MFU": f"{figures.mfu:.1%}",
        "peak memory": f"{figures.peak_memory_gib:,.2f} GiB",
        "one step": format_duration(figures.step_seconds),
    }


def _describe_method(timing: StageTiming) -> str:
    """Say whether whole steps were timed, or shorter ones from which the step's time was extrapolated."""
    seconds = timing.timed_seconds
    if not timing.single_seconds:
        fastest = min(seconds)
        slowest = max(seconds)
        return f"{len(seconds)} whole step(s) took {fastest:.3g} to {slowest:.3g} s. The figures are the median's."

    single = statistics.median(timing.single_seconds)
    several = statistics.median(seconds)
    return (
        f"Scaled to {timing.micro_batches} micro-batches along the line through steps of 1 ({single:.3g} s) and of "
        f"{timing.timed_micro_batches} ({several:.3g} s), each the median of {len(seconds)}."
    )


def describe_failure(failure: ChildFailure) -> str:
    """Give a failure's traceback or log, if it has one, and then its kind and its message."""
    summary = f"{failure.kind.capitalize()}. {failure.message}"
    text = f"{failure.details.strip()}\n{summary}"
    return textwrap.indent(text.strip(), "  ")


def describe_layouts(trials: list[Trial]) -> str:
    """Give a table with a row for each layout, and the overrides of the fastest."""
    header = ["Layout"]
    # All layouts have the same stages.
    for stage_plan in trials[0].plan.stage_plans:
        header.append(f"{stage_plan.stage.name} tokens/s")
    header += ["peak memory", "all steps"]
    rows = [_format_layout_row(trial, len(header)) for trial in trials]
    table = format_table([header, *rows])

    best = find_fastest_trial(trials)
    if best is None:
        return table
    if not best.candidate.overrides:
        return f"{table}\nThe configured layout is the fastest."
    advice = f"The fastest is: {best.candidate.name}. To use it, add these at the end of the command:"
    overrides = shlex.join(best.candidate.overrides)
    return f"{table}\n{advice}\n  {overrides}"


def _format_layout_row(trial: Trial, num_columns: int) -> list[str]:
    """Format one layout's cells. The kind of a failure stands in the column of the stage that failed."""
    stages = [trial.measured_figures(stage_plan) for stage_plan in trial.finished_stages]
    row = [f"  {trial.candidate.name}"]
    row += [f"{figures.tokens_per_second:,.0f}" for figures in stages]
    if trial.failure:
        row.append(trial.failure.kind)
        row += ["-"] * (num_columns - len(row))
    else:
        peak_memory_gib = max(figures.peak_memory_gib for figures in stages)
        row += [f"{peak_memory_gib:,.2f} GiB", format_duration(trial.total_seconds)]
    return row


def describe_calibration(trial: Trial) -> str:
    """Give the `cluster.*` overrides with which `gptoss plan` matches the whole trial, and each stage by itself.

    One efficiency seldom suits both a stage of short sequences, which is mostly matmuls, and one of long sequences,
    which is mostly attention.
    """
    run_values = trial.calibrate(list(trial.timings))
    if run_values is None:
        return "No cluster.* values make the plan agree: its fixed costs alone are more than these steps took."

    order = ", after that layout's overrides" if trial.candidate.overrides else ""
    lines = [
        f"For its estimate to match the measured time of all steps, give `gptoss plan` these{order}:",
        f"  {' '.join(to_cluster_overrides(run_values))}",
    ]
    if len(trial.timings) > 1:
        lines.append("To match one stage's tokens/s, end with:")
        for name in trial.timings:
            stage_values = trial.calibrate([name])
            lines.append(f"  {name}: {_describe_stage_calibration(stage_values, run_values)}")
    return "\n".join(lines)


def _describe_stage_calibration(stage_values: ClusterValues | None, run_values: ClusterValues) -> str:
    """Give the overrides that turn the whole run's calibration into one stage's."""
    if stage_values is None:
        return "nothing does, as the plan's fixed costs alone are more than its step took"
    if run_values.keys() - stage_values.keys():
        # The run's line raises rates that this stage leaves alone, so the stage needs a line of its own.
        return f"in place of that line, {' '.join(to_cluster_overrides(stage_values))}"
    changes = {}
    for key, value in stage_values.items():
        # The efficiency is always given, so that the line is never empty.
        if key == "efficiency" or run_values.get(key) != value:
            changes[key] = value
    return " ".join(to_cluster_overrides(changes))


def describe_caveats(survey: HardwareSurvey) -> str:
    """Say what the measurements leave out, and on a CPU how they differ in kind from the plan's figures."""
    text = (
        "Each sequence was one document, as the plan assumes. Reading data, evaluation and checkpoints were not timed."
    )
    if not survey.on_gpu:
        text += (
            " On a CPU, measured memory is the whole process's, and measured MFU is against a burst of matmuls at "
            f"{format_tflops(survey.peak_flops)} TFLOP/s. The plan counts only tensors, and against cluster.tflops."
        )
    return wrap_text(text)
