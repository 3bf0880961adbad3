"""What `gptoss bench` prints."""

import shlex
import statistics
import textwrap

from gptoss_train.planning.job_spec import StagePlan
from gptoss_train.tools.bench.calibration import as_overrides
from gptoss_train.tools.bench.child_process import Failure
from gptoss_train.tools.bench.hardware_survey import HardwareSurvey, gigabits, tflops
from gptoss_train.tools.bench.trials import BenchFigures, Trial, fastest


def describe_hardware(survey: HardwareSurvey, slow: list[str]) -> str:
    lines = [f"{survey.description}, on {len(survey.nodes)} node(s).", "", "Matmuls, in TFLOP/s for each rank"]
    for node in survey.nodes:
        ranks = f"ranks {node[0]}-{node[-1]}" if len(node) > 1 else f"rank {node[0]}"
        lines.append(f"  {survey.hosts[node[0]]}, {ranks}:  {'  '.join(tflops(survey.matmul_flops[r]) for r in node)}")
    if survey.links:
        rows = [["Links, in Gbit/s that each rank sends", "count", "slowest", "median", "fastest"]]
        for kind in dict.fromkeys(link.kind for link in survey.links):
            rates = survey.rates(kind)
            spread = (min(rates), statistics.median(rates), max(rates))
            rows.append([f"  {kind}", str(len(rates)), *map(gigabits, spread)])
        lines.append(_table(rows))
    return "\n".join([*lines, *([f"warning: {each}" for each in slow] or ["No rank or link stands out as slow."])])


def describe_stage(trial: Trial, work: StagePlan) -> str:
    stage, timing = work.stage, trial.timings[work.stage.name]
    labels = ["tokens/s", "MFU", "peak memory", "one step"]
    columns = zip(labels, _cells(trial.measured(work)), _cells(trial.planned(work)), strict=True)
    rows = [["", "measured", "plan (estimate)"], *map(list, columns)]
    timed = timing.timed_seconds
    how = f"{len(timed)} whole step(s) took {min(timed):.3g} to {max(timed):.3g} s. The figures are the median's."
    if timing.single_seconds:
        how = (
            f"Scaled to {timing.micro_batches} micro-batches along the line through steps of 1 "
            f"({statistics.median(timing.single_seconds):.3g} s) and of {timing.timed_micro_batches} "
            f"({statistics.median(timed):.3g} s), each the median of {len(timed)}."
        )
    routing = (
        f"Routing, of random tokens by random weights: the busiest expert took {timing.busiest_expert:.2f} times the "
        f"mean, and the busiest rank {timing.busiest_rank:.2f} times (expert degree {trial.plan.job.expert})."
    )
    heading = (
        f"  Stage {stage.name}: {stage.global_batch_size:,} x {stage.seq_len:,} tokens, in {timing.micro_batches:,} "
        f"micro-batch(es) of {timing.micro_batch_tokens:,} for each rank"
    )
    return "\n".join([heading, textwrap.indent("\n".join([_table(rows), _fill(how), _fill(routing)]), "    ")])


def describe_failure(failure: Failure) -> str:
    return textwrap.indent(f"{failure.details.strip()}\n{failure.kind.capitalize()}. {failure.message}".strip(), "  ")


def describe_layouts(trials: list[Trial]) -> str:
    names = [work.stage.name for work in trials[0].plan.stage_plans]
    rows = [["Layout", *(f"{name} tokens/s" for name in names), "peak memory", "all steps"]]
    for trial in trials:
        figures = [trial.measured(work) for work in trial.finished]
        cells = [f"{each.tokens_per_second:,.0f}" for each in figures]
        if trial.failure:
            cells += [trial.failure.kind, *["-"] * (len(names) - len(cells) + 1)]
        else:
            cells += [f"{max(each.peak_memory_gib for each in figures):,.2f} GiB", _duration(trial.total_seconds)]
        rows.append([f"  {trial.candidate.name}", *cells])
    if (best := fastest(trials)) is None:
        return _table(rows)
    if not best.candidate.overrides:
        return f"{_table(rows)}\nThe configured layout is the fastest."
    advice = f"The fastest is: {best.candidate.name}. To use it, add these at the end of the command:"
    return f"{_table(rows)}\n{advice}\n  {shlex.join(best.candidate.overrides)}"


def describe_agreement(trial: Trial) -> str:
    if (whole := trial.cluster_values(*trial.timings)) is None:
        return "No cluster.* values make the plan agree: its fixed costs alone are more than these steps took."
    layout = ", after that layout's overrides" if trial.candidate.overrides else ""
    lines = [f"For its estimate to match the measured time of all steps, give `gptoss plan` these{layout}:"]
    lines.append(f"  {' '.join(as_overrides(whole))}")
    if len(trial.timings) > 1:
        lines.append("To match one stage's tokens/s, end with:")
        for name in trial.timings:
            if own := trial.cluster_values(name):
                changed = {key: value for key, value in own.items() if key == "efficiency" or whole.get(key) != value}
                # The line above may have raised rates that this stage leaves alone. It then needs a line of its own.
                start = "" if whole.keys() <= own.keys() else "in place of that line, "
                lines.append(f"  {name}: {start}{' '.join(as_overrides(own if start else changed))}")
            else:
                lines.append(f"  {name}: nothing does, as the plan's fixed costs alone are more than its step took")
    return "\n".join(lines)


def describe_limits(survey: HardwareSurvey) -> str:
    text = "Each row was one document, as the plan assumes. Reading data, evaluation and checkpoints were not timed."
    if not survey.on_gpu:
        text += (
            " On a CPU, measured memory is the whole process's, and measured MFU is against a burst of matmuls at "
            f"{tflops(survey.peak_flops)} TFLOP/s. The plan counts only tensors, and against cluster.tflops."
        )
    return _fill(text)


def _cells(figures: BenchFigures) -> list[str]:
    speed, memory = f"{figures.tokens_per_second:,.0f}", f"{figures.peak_memory_gib:,.2f} GiB"
    return [speed, f"{figures.mfu:.1%}", memory, _duration(figures.step_seconds)]


def _duration(seconds: float) -> str:
    for unit, length in (("days", 86_400), ("hours", 3600), ("min", 60)):
        if seconds >= 2 * length:
            return f"{seconds / length:,.1f} {unit}"
    return f"{seconds:.3g} s"


def _table(rows: list[list[str]]) -> str:
    first, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    return "\n".join(
        label.ljust(first) + "".join(cell.rjust(width + 3) for cell, width in zip(cells, widths, strict=True))
        for label, *cells in rows
    )


def _fill(text: str) -> str:
    return textwrap.fill(text, 110)
