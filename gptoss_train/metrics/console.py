"""What the user reads: a progress bar on a terminal, plain lines anywhere else and in the log file."""

import contextlib
import math
import sys
import time
from collections.abc import Callable
from datetime import timedelta
from pathlib import Path

import rich.console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

from gptoss_train import terminal
from gptoss_train.run.journal import Record

_SECONDS_BETWEEN_LINES = 10
_STEPS_IN_ETA = 200
_LONGEST_ETA = timedelta.max.days * 86_400


class Console:
    """It enabled on rank 0 only. Nothing passes through markup, and a failed write never stops training."""

    def __init__(self, enabled: bool, on_alert: Callable[[str, str], None] = lambda title, text: None) -> None:
        self._enabled, self._on_alert = enabled, on_alert
        self._log: Path | None = None
        self._unlogged: list[str] = []
        self._bar: Progress | None = None
        self._last_line = 0.0
        self._steps_seen, self._step_seconds = 0, 0.0

    def log_to(self, path: Path) -> None:
        """Lines said so far go there too."""
        self._log = path

    def info(self, text: str) -> None:
        if self._enabled:
            self._show(text)
            self.log(text)

    def warn(self, text: str) -> None:
        self.alert(text, text)  # W&B drops an alert whose title it has just seen

    def capture_warnings(self) -> contextlib.AbstractContextManager[None]:
        """Treat whatever the package logs as this console's own warning, for as long as the context lasts."""
        return terminal.redirect_warnings(self.warn)

    def alert(self, title: str, text: str, on_any_rank: bool = False) -> None:
        """Show a warning, log it, and send it under `title` to someone who is not watching."""
        self._on_alert(title, text)
        if self._enabled or on_any_rank:
            self._show(f"warning: {text}")
            self.log(f"warning: {text}")

    def show_step(self, record: Record, done: int, steps: int, seconds: float) -> None:
        """Report that `done` of a stage's `steps` are done."""
        if not self._enabled:
            return
        first = self._steps_seen == 0
        is_empty = math.isnan(record["loss"]) and not record["skipped"]
        loss = "nothing to predict" if is_empty else f"loss {record['loss']:.4f}"
        figures = f"{loss}  {record['tokens_per_second']:,.0f} tokens/s"
        if not first:  # that one compiles and allocates
            self._step_seconds += (seconds - self._step_seconds) / min(self._steps_seen, _STEPS_IN_ETA)
            figures += f"  ETA {timedelta(seconds=min(round((steps - done) * self._step_seconds), _LONGEST_ETA))}"
        self._steps_seen += 1
        if self._bar or sys.stdout.isatty():  # a bar replaces stdout, which before rich 15 then denies being a terminal
            self._draw_bar(record["stage"], done, steps, figures)
        if first or done == steps or time.monotonic() - self._last_line > _SECONDS_BETWEEN_LINES:
            self._last_line = time.monotonic()
            line = (
                f"step {record['step']} ({record['stage']} {done}/{steps})  {figures}  "
                f"grad norm {record['grad_norm']:.3f}  lr {record['lr']:.2e}  MFU {record['mfu']:.0%}"
            )
            self.log(line)
            if not self._bar:
                self._show(line)
        if done == steps:
            self.end_bar()

    def end_bar(self) -> None:
        bar, self._bar, self._steps_seen = self._bar, None, 0
        if bar:
            with contextlib.suppress(OSError):
                bar.stop()

    def _draw_bar(self, stage: str, done: int, steps: int, figures: str) -> None:
        if self._bar is None:
            name, rest = (TextColumn(text, markup=False) for text in ("{task.description}", "{task.fields[figures]}"))
            columns = (name, BarColumn(bar_width=None), MofNCompleteColumn(), rest)
            self._bar = Progress(*columns, console=rich.console.Console(), refresh_per_second=2)
            self._bar.add_task(terminal.sanitize_for_stdout(stage), total=steps, figures=figures)
            self._bar.start()
        self._bar.update(self._bar.task_ids[0], completed=done, figures=figures)

    def _show(self, text: str) -> None:
        with contextlib.suppress(OSError):
            if self._bar:
                self._bar.console.out(terminal.sanitize_for_stdout(text), highlight=False)
            else:
                terminal.write(text)

    def log(self, text: str) -> None:
        """To the log file alone."""
        self._unlogged.append(f"{time.strftime('%Y-%m-%d %H:%M:%S')} {terminal.sanitize(text)}\n")
        if self._log:
            with contextlib.suppress(OSError):
                with self._log.open("a", encoding="utf-8", errors="backslashreplace") as file:
                    file.writelines(self._unlogged)
                self._unlogged.clear()
