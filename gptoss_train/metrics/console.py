"""What the user reads: a progress bar on a terminal, and plain lines anywhere else and in the run's log file."""

import contextlib
import logging
import math
import sys
import time
from collections.abc import Mapping
from datetime import timedelta
from pathlib import Path
from typing import Any

import rich.console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

from gptoss_train import terminal
from gptoss_train.evaluation.eval_record import describe_model, format_task_lines, source_losses
from gptoss_train.metrics.logger import EvaluationEvent, MetricEvent, MetricLogger, StepEvent, StepWork
from gptoss_train.run.journal import Record

_SECONDS_BETWEEN_LINES = 10
# The ETA follows the mean duration of about this many of the latest steps.
_ETA_WINDOW_STEPS = 200
_MAX_ETA_SECONDS = timedelta.max.days * 86_400
# An evaluation's "moment" says when in a stage it was made. Both of the first two come before the stage's first step:
# "before" has the RoPE and the quantization that the weights were trained with, and "untrained" has the stage's own.
_MOMENT_TEMPLATES = {
    "before": "before {stage}",
    "untrained": "on entering {stage}",
    "during": "at step {step}",
    "end": "after {stage}",
}


class Console:
    """Shows lines and a progress bar, and copies the lines to a log file.

    It is `enabled` on rank 0 alone. No text passes through rich's markup, and a failed write never stops training.
    """

    def __init__(self, enabled: bool) -> None:
        self._enabled = enabled
        self._log_file: Path | None = None
        self._unwritten_lines: list[str] = []
        self._bar: Progress | None = None
        self._last_line_time = 0.0
        self._steps_shown = 0
        self._mean_step_seconds = 0.0
        self._mean_step_work = 0.0

    def info(self, text: str) -> None:
        """Show a line, and log it."""
        if self._enabled:
            self._show(text)
            self.write_log(text)

    def warn(self, text: str, any_rank: bool = False) -> None:
        """Show a warning, and log it. With `any_rank` it is shown even if this console is not enabled."""
        if self._enabled or any_rank:
            self._show(f"warning: {text}")
            self.write_log(f"warning: {text}")

    def capture_warnings(self, loggers: MetricLogger | None = None) -> contextlib.AbstractContextManager[None]:
        """Show the package's `logging` warnings on this console while the context lasts, and send them as alerts.

        A warning's `extra` may give its alert a "title", and may set "any_rank" if rank 0 cannot know of it.
        """

        def handle(record: logging.LogRecord) -> None:
            text = record.getMessage()
            if loggers:
                # The default title is the text itself, because W&B drops an alert whose title it has just seen.
                loggers.alert(getattr(record, "title", text), text)
            self.warn(text, any_rank=getattr(record, "any_rank", False))

        return terminal.redirect_warning_records(handle)

    def open_log(self, path: Path) -> None:
        """Append all lines to this file, beginning with those that have been shown already."""
        self._log_file = path

    def write_log(self, text: str) -> None:
        """Write a line to the log file without showing it. Lines that cannot be written are held until they can."""
        timestamp = time.strftime("%Y-%m-%d %H:%M:%S")
        self._unwritten_lines.append(f"{timestamp} {terminal.sanitize(text)}\n")
        if self._log_file is None:
            return
        with contextlib.suppress(OSError):
            with self._log_file.open("a", encoding="utf-8", errors="backslashreplace") as file:
                file.writelines(self._unwritten_lines)
            self._unwritten_lines.clear()

    def show_step(
        self,
        record: Record,
        stage_step: int,
        stage_steps: int,
        seconds: float,
        work: StepWork | None = None,
    ) -> None:
        """Advance the progress bar by a step that took `seconds`, and write a line every few seconds.

        The ETA goes by `work`, since a batch may grow. Without it, all steps count as equal.
        """
        if not self._enabled:
            return
        is_first = self._steps_shown == 0
        is_last = stage_step == stage_steps
        figures = _format_step_figures(record)
        # The first step compiles and allocates, so its duration says nothing of the others'.
        if not is_first:
            work = work or StepWork(done=1, left=stage_steps - stage_step)
            figures += f"  ETA {self._update_eta(seconds, work)}"
        self._steps_shown += 1

        # While a bar is shown, rich replaces stdout with a proxy, whose `isatty` is false before rich 15.
        if self._bar or sys.stdout.isatty():
            self._draw_bar(record["stage"], stage_step, stage_steps, figures)

        now = time.monotonic()
        if is_first or is_last or now - self._last_line_time > _SECONDS_BETWEEN_LINES:
            self._last_line_time = now
            line = (
                f"step {record['step']} ({record['stage']} {stage_step}/{stage_steps})  {figures}  "
                f"grad norm {record['grad_norm']:.3f}  lr {record['lr']:.2e}  MFU {record['mfu']:.0%}"
            )
            self.write_log(line)
            if not self._bar:
                self._show(line)
        if is_last:
            self.end_bar()

    def end_bar(self) -> None:
        """Stop the progress bar, if there is one. The next step begins a new bar and a new ETA."""
        bar = self._bar
        self._bar = None
        self._steps_shown = 0
        if bar:
            with contextlib.suppress(OSError):
                bar.stop()

    def _update_eta(self, seconds: float, work: StepWork) -> timedelta:
        """Take a step's duration and work into their running means, and return the time left in the stage."""
        window = min(self._steps_shown, _ETA_WINDOW_STEPS)
        self._mean_step_seconds += (seconds - self._mean_step_seconds) / window
        self._mean_step_work += (work.done - self._mean_step_work) / window
        seconds_left = round(work.left / self._mean_step_work * self._mean_step_seconds)
        return timedelta(seconds=min(seconds_left, _MAX_ETA_SECONDS))

    def _draw_bar(self, stage: str, stage_step: int, stage_steps: int, figures: str) -> None:
        """Update the progress bar, and start one if there is none."""
        if self._bar is None:
            self._bar = Progress(
                TextColumn("{task.description}", markup=False),
                BarColumn(bar_width=None),
                MofNCompleteColumn(),
                TextColumn("{task.fields[figures]}", markup=False),
                console=rich.console.Console(),
                refresh_per_second=2,
            )
            self._bar.add_task(terminal.sanitize_for_stdout(stage), total=stage_steps, figures=figures)
            self._bar.start()
        self._bar.update(self._bar.task_ids[0], completed=stage_step, figures=figures)

    def _show(self, text: str) -> None:
        """Write a line to standard output, above the progress bar if there is one."""
        with contextlib.suppress(OSError):
            if self._bar:
                self._bar.console.out(terminal.sanitize_for_stdout(text), highlight=False)
            else:
                terminal.write(text)


class ConsoleLogger(MetricLogger):
    """Shows steps and evaluations on a console. It ignores alerts, whose text the console has shown already."""

    def __init__(self, console: Console) -> None:
        self._console = console

    def log(self, event: MetricEvent) -> None:
        """Show a step or an evaluation."""
        if isinstance(event, StepEvent):
            self._console.show_step(event.record, event.stage_step, event.stage_steps, event.seconds, event.work)
        elif isinstance(event, EvaluationEvent):
            for line in _describe_evaluation(event.record):
                self._console.info(line)


def _format_step_figures(record: Record) -> str:
    """Format a step's loss and throughput, for the progress bar and for the plain lines."""
    # A step that was applied has a NaN loss only if its batch had no token to predict.
    has_no_targets = math.isnan(record["loss"]) and not record["skipped"]
    loss = "nothing to predict" if has_no_targets else f"loss {record['loss']:.4f}"
    if "loss/distill" in record:
        loss += f"  KL {record['loss/distill']:.4f}"
    return f"{loss}  {record['tokens_per_second']:,.0f} tokens/s"


def _describe_evaluation(record: Record) -> list[str]:
    """Return the lines that a run shows for an evaluation as soon as it is over."""
    lines = []
    has_only_tasks = "tasks" in record and not record["tokens"] and not record["sources"]
    if not has_only_tasks:
        line = f"Held-out loss {describe_moment(record)}: {describe_loss(record)}"
        for source, loss in source_losses(record).items():
            line += f"; {source} {loss:.4f}"
        lines.append(line)
    return lines + describe_tasks(record)


def describe_moment(record: Mapping[str, Any]) -> str:
    """Say when in the run an evaluation was made, at which length, and with which RoPE and quantization."""
    moment = _MOMENT_TEMPLATES[record["moment"]].format(**record)
    return f"{moment}, at {record['seq_len']:,} tokens with {describe_model(record)}"


def describe_loss(figures: Mapping[str, Any]) -> str:
    """Format the held-out loss of an evaluation or of one of its sources, with the bits per byte if they are known."""
    if figures["loss"] is None:
        return "not available"
    if figures["bits_per_byte"] is None:
        return f"{figures['loss']:.4f}"
    return f"{figures['loss']:.4f} ({figures['bits_per_byte']:.3f} bits per byte)"


def describe_tasks(record: Record) -> list[str]:
    """Return a heading and the scores of an evaluation's tasks, or no lines if it has none."""
    lines = list(format_task_lines(record))
    if not lines:
        return []
    return [f"Tasks {describe_moment(record)}", *lines]
