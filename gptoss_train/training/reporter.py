"""Turning steps and evaluations into records, which every rank's callbacks see and rank 0 keeps."""

import math
import time

from gptoss_train.config.stages import Stage
from gptoss_train.engine.step import StepResult
from gptoss_train.metrics.goodput import EVALUATION, LOST, START_UP, STEPS, GoodputTimer
from gptoss_train.metrics.logger import Records
from gptoss_train.metrics.profiling import profiled
from gptoss_train.model.execution import check_metric_names_unused
from gptoss_train.run.journal import Record, read_records
from gptoss_train.training.launch import Launch
from gptoss_train.training.startup import PreparedRun
from gptoss_train.training.summary import describe_evaluation
from gptoss_train.training.user_code import Hooks

_TABLE_VALUES_PER_STEP = 512  # a model with more has its tables logged only every few steps


class Reporter:
    def __init__(self, setup: PreparedRun, hooks: Hooks, launch: Launch, ledger: GoodputTimer) -> None:
        config, folder, progress, mesh = setup.config, setup.folder, setup.progress, setup.machine.mesh
        console, stack = launch.console, launch.opened
        self._setup, self._progress, self._hooks, self._console, self._ledger = setup, progress, hooks, console, ledger
        self._peak_flops = mesh.peers.broadcast(setup.machine.peak_flops() if mesh.rank == 0 else None) * mesh.size
        self._records = None
        self._after_step = lambda: None
        if mesh.rank == 0:
            launch.tracker.start(config, folder.wandb_variables())
            self._records = Records(folder.path, self._survives_resume, launch.tracker, console)
            stack.callback(self._records.close)
            console.info(f"Run folder: {folder.path}. W&B: {launch.tracker.mode}.")
            if config.profile.steps:
                trace = folder.path / "profile" / f"step-{progress.step + config.profile.wait + 1}.json"
                self._after_step = stack.enter_context(profiled(config.profile, trace, console.info))
        ledger.carry_over(*mesh.peers.broadcast(self._records and [self._records.latest, self._records.kept]))
        ledger.book(START_UP)
        self.note_launch("begin")
        stack.callback(console.end_bar)
        self._clock, self.step_seconds = time.perf_counter(), 0.0

    def note_launch(self, event: str) -> None:
        if self._records:
            where = {"step": self._progress.step, "event": event, "ranks": self._setup.machine.mesh.size}
            self._records.launch(where | self._ledger.figures())

    def restart_clock(self) -> None:
        """The time so far is no part of the next step."""
        self._clock = time.perf_counter()

    def step(self, stage: Stage, result: StepResult, lr: float) -> None:
        began, self._clock = self._clock, time.perf_counter()
        self.step_seconds = self._clock - began
        self._ledger.book(STEPS if result.applied else LOST)
        row = self._row(stage, result, lr)
        try:
            self._hooks.on_step(row)
        finally:  # the step was taken, and will be saved
            if self._records:
                self._records.step(row)
                self._console.show_step(row, self._progress.stage_step, stage.steps, self.step_seconds)
        self._after_step()

    def evaluation(self, record: Record) -> None:
        if self._records:
            self._records.evaluation(record)
            for line in describe_evaluation(record):
                self._console.info(line)
            for task, error in record.get("task_errors", {}).items():
                self._console.warn(f"The task {task} failed, and training goes on: {error}")
        self._hooks.on_evaluation(record)
        self._ledger.book(EVALUATION)
        self.restart_clock()

    def has_end_evaluation(self) -> bool:
        """Of this step, from an earlier launch. All ranks must ask."""
        records = read_records(self._setup.folder.evaluations) if self._records else []
        found = any((record["step"], record["moment"]) == (self._progress.step, "end") for record in records)
        return bool(self._setup.machine.mesh.peers.broadcast(found))

    def send_plots(self) -> None:
        if self._records:
            self._records.send_plots(self._progress.step)
        self._ledger.book(EVALUATION)

    def sync(self) -> None:
        if self._records:
            self._records.sync()

    def _row(self, stage: Stage, result: StepResult, lr: float) -> Record:
        progress = self._progress
        row: Record = {
            "step": progress.step,
            "stage": stage.name,
            "loss": result.metrics["loss"],
            "grad_norm": result.grad_norm,
            "lr": lr,
            "tokens": progress.tokens,
            "tokens_per_second": stage.batch_tokens / self.step_seconds,
            "mfu": result.flops / self.step_seconds / self._peak_flops,
            "skipped": not result.applied,
            "skipped_steps": progress.skipped,
            "rollbacks": len(progress.replaced),
        }
        check_metric_names_unused({*result.metrics, *result.tables} - {"loss"}, taken=row.keys())
        row |= self._ledger.figures() | result.metrics
        if not result.predicted:  # the user's terms are means over those tokens too. The journal writes NaN as null.
            row |= {name: math.nan for name in result.metrics if name == "loss" or name.startswith("loss/")}
        every = math.ceil(sum(table.numel() for table in result.tables.values()) / _TABLE_VALUES_PER_STEP)
        if progress.step % every == 0 or progress.stage_step in (1, stage.steps):
            row |= {name: table.round(decimals=5).tolist() for name, table in result.tables.items()}
        return row

    def _survives_resume(self, record: Record) -> bool:
        """A later stage's opening evaluations share a step with the previous stage's end, and are redone."""
        step, stage = self._progress.step, self._progress.stage
        return record["step"] < step or (record["step"], record.get("stage")) == (step, stage)
