"""The `Trainer`, which takes a prepared run through its stages. `Trainer._train_stages` is the training loop.

A stage is a training phase, such as pretraining or context extension, and the recipe is the run's list of stages. The
guards are the checks for divergence in `guards.py`. A launch is one invocation of `gptoss train`.

Every rank runs the same loop, and makes each decision from values that all ranks share. So whatever ends the loop early
is raised on all ranks at once, between two steps, where they can still save together:

- `StopTraining`: a signal, the STOP file, a limit or a callback asks for a stop.
- `DataUnreadable` and `UserCodeFailed`: the run saves, and then the error goes on to the caller.
- `RolledBack`: a guard has discarded the latest steps, and the caller builds a new trainer from an earlier checkpoint.
"""

import contextlib
import traceback
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import TypeVar

import torch

from gptoss_train.config.stages import Stage
from gptoss_train.data.sequence import PackedSequence
from gptoss_train.engine.batches import MicroBatch
from gptoss_train.engine.inference import INFERENCE_TOKENS, Decoder, Scores, make_scorer
from gptoss_train.engine.step import TrainStep
from gptoss_train.errors import AllRanksError, UserError
from gptoss_train.evaluation.evaluator import Evaluation, evaluate
from gptoss_train.evaluation.tasks.task_suite import TaskSuite
from gptoss_train.loading.inference import refuse_non_finite
from gptoss_train.metrics.console import Console
from gptoss_train.metrics.goodput import GoodputTimer, TimeCategory
from gptoss_train.metrics.logger import MetricLogger
from gptoss_train.model.spec import ModelSpec
from gptoss_train.resilience.signals import SIGNAL_REASON, StopRequests, StopTraining
from gptoss_train.resilience.watchdog import TrainerActivity, Watchdog
from gptoss_train.run.directory import RunDir
from gptoss_train.run.frozen_files import ReadStoredBytes
from gptoss_train.run.journal import Record
from gptoss_train.run.saver import CheckpointManager
from gptoss_train.training.guards import Guards, LossProbe
from gptoss_train.training.interface import Result
from gptoss_train.training.reporter import DrawPlots, Reporter, sample_initial_experts, show_summary
from gptoss_train.training.stages import choose_layout, describe_stage, iterate_batches, learning_rate
from gptoss_train.training.startup import PreparedRun
from gptoss_train.training.user_code import (
    GuardedLossTerms,
    UserCode,
    UserCodeFailed,
    UserCodeRunner,
    find_handled_events,
)

R = TypeVar("R")


class DataUnreadable(AllRanksError):
    """Raised on all ranks when one of them cannot read its data in the middle of a run."""


@dataclass(frozen=True)
class JobServices:
    """The objects that `job.py` opens once for the process. They outlast a rollback, unlike a trainer and its model."""

    run_dir: RunDir
    console: Console
    loggers: MetricLogger
    stop_requests: StopRequests
    watchdog: Watchdog
    user_code: UserCode
    draw_plots: DrawPlots | None


class Trainer:
    """Owns the model, optimizer, checkpoints, guards and logging of a run, from one checkpoint onward.

    Building a trainer, and every method but `summarize`, is a collective.

    Attributes:
        state: The run's counters, which each step advances and each checkpoint stores.
        train_step: The sharded model with its optimizer.
        was_stopped: Whether `train` ended on a request to stop.
    """

    def __init__(
        self,
        run: PreparedRun,
        services: JobServices,
        goodput: GoodputTimer,
        cleanup: contextlib.ExitStack,
    ) -> None:
        """Build the model, load its weights and optimizer state, and set up checkpoints, guards and logging.

        Args:
            goodput: A timer that has run since the start-up began, so that the start-up counts too.
            cleanup: Takes all that has to be closed, even if building fails halfway. The caller closes it, because a
                failure must be reported before the engine is closed, which may hang.
        """
        self.config = run.config
        self.state = run.state
        self.was_stopped = False
        self._run = run
        self._mesh = run.machine.mesh
        self._console = services.console
        self._loggers = services.loggers
        self._stop_requests = services.stop_requests
        self._goodput = goodput
        self._initial_step = run.state.step
        # This has the RoPE and the quantization that the present weights were last trained with.
        self._trained_spec = run.spec

        # Only the stages that are left have a stream of data.
        self._stages = [stage for stage in run.stages if stage.name in run.streams]
        self._layouts = {stage.name: choose_layout(run, stage) for stage in self._stages}
        self._initial_experts = self._mesh.peers.run_on_rank0(lambda: sample_initial_experts(run))

        events = find_handled_events(services.user_code, self._mesh.peers)
        loss_terms = GuardedLossTerms(services.user_code, run.machine.device)
        self.train_step = _build_train_step(run, loss_terms, services.watchdog, cleanup)

        self._user_code = UserCodeRunner(
            run=run,
            code=services.user_code,
            events=events,
            loss_terms=loss_terms,
            shards=self.train_step.shards,
        )
        self._checkpoints = _build_checkpoint_manager(run, self.train_step, self._user_code, self._console)
        cleanup.callback(self._checkpoints.finish_after_failure)
        cleanup.enter_context(services.watchdog.follow(self._describe_activity))

        probe = LossProbe(run, self.train_step, self._layouts, self._read_data)
        self._guards = Guards(run, self._checkpoints, probe, self._console)
        self._reporter = Reporter(
            run,
            user_code=self._user_code,
            console=self._console,
            loggers=self._loggers,
            goodput=goodput,
            draw_plots=services.draw_plots,
            cleanup=cleanup,
        )

    def train(self) -> Result:
        """Train until the recipe ends or a stop is requested, and return once the last step is saved.

        Raises:
            DataUnreadable: After saving, if a batch could not be read.
            UserCodeFailed: After saving, if a callback or a loss term has raised.
            RolledBack: If the run is to begin again from an earlier checkpoint.
        """
        # The outer handler also covers the saves of the inner ones, since a save calls the callbacks.
        try:
            try:
                finished = self._train_stages()
            except StopTraining as stop:
                self._save_and_stop(str(stop), stop.interrupted)
                return self._make_result(finished=False, interrupted=stop.interrupted)
            except DataUnreadable:
                self._save_and_stop("its data cannot be read")
                raise
        except UserCodeFailed as failure:
            self._console.write_log("".join(traceback.format_exception(failure.error)))
            self._save_and_stop("a callback or a loss term failed")
            raise
        return self._make_result(finished, interrupted=False)

    def _train_stages(self) -> bool:
        """Run the training loop, and return whether the whole recipe is done."""
        self.save_branch_point()
        for stage in self._stages:
            self._enter_stage(stage)
            for batch in self._iterate_batches(stage):
                self.step(stage, batch)
                is_save_due = self.synchronize()
                if is_save_due:
                    self._save()
                if self._is_evaluation_due(stage):
                    self._evaluate(stage, "during")
            self._finish_stage(stage)
            if stage.name == self.config.run.until:
                return stage is self._stages[-1]
        return True

    def step(self, stage: Stage, batch: list[MicroBatch]) -> None:
        """Take one optimizer step on this rank's part of a batch, log it, and let the guards judge it."""
        self._stop_if_callback_asked()
        state = self.state
        lr = learning_rate(stage, state.stage_step)
        result = self.train_step.run(
            batch,
            self._layouts[stage.name],
            self._run.spec.for_stage(stage),
            lr,
            norm_limit=state.grad_norm_limit(self.config.guard.spike_factor),
            before_update=self._user_code.check_loss_terms,
            measure=_is_multiple(state.step + 1, self.config.diagnostics.every_steps),
            entries=self._run.streams[stage.name].entry_names,
            distill_weight=stage.distill_weight,
        )
        state.advance(stage.batch_tokens_after(state.stage_step), result.grad_norm, result.applied)

        # The guards see the step before the callbacks do, since a callback may end the run with a save of this step.
        self._guards.observe(result, batch)
        self._reporter.log_step(stage, result, lr)
        self._guards.check_step(result, self.train_step.timing, self._reporter.step_seconds)
        if state.stage_step == stage.steps:
            self._check_final_weights(stage)

    def synchronize(self) -> bool:
        """Agree with the other ranks after a step on whether to stop, and return whether a checkpoint is due.

        Raises:
            StopTraining: If any rank has been asked to stop.
        """
        if self.state.step == self.config.run.stop_at_step:
            raise StopTraining("run.stop_at_step is reached")
        self._checkpoints.check_stall()
        is_due, is_writing = self._share_flags_or_stop(self._checkpoints.is_due(), self._checkpoints.is_writing)
        if not is_writing:
            # Any background save is over on all ranks, so its outcome can be reported with no wait.
            self._checkpoints.wait()
        return is_due

    def summarize(self) -> None:
        """Log the end of the launch, and on rank 0 show the run's summary."""
        self._reporter.log_launch("end")
        if self._mesh.rank == 0:
            show_summary(
                self._run,
                checkpoint=self._checkpoints.newest,
                initial_experts=self._initial_experts,
                goodput=self._goodput,
                console=self._console,
            )

    # Stages

    def _enter_stage(self, stage: Stage) -> None:
        """Switch to a stage and announce it. If it has taken no step yet, evaluate the weights that it begins with."""
        self._stop_if_callback_asked()
        self.state.enter_stage(stage.name)
        # The allocator's cached blocks have the sizes of the previous stage.
        torch.cuda.empty_cache()
        if self.state.stage_step < stage.steps:
            for line in describe_stage(self._run, stage, self._layouts[stage.name]):
                self._console.info(line)
        if self.state.stage_step == 0:
            self._evaluate_before_stage(stage)
        self._trained_spec = self._run.spec.for_stage(stage)
        self._reporter.restart_clock()

    def _finish_stage(self, stage: Stage) -> None:
        """Check, save and evaluate a stage's final weights."""
        # An earlier launch may have taken the last step, and left the weights unchecked.
        self._check_final_weights(stage)
        self._save(is_last=True)
        is_evaluated = self._reporter.has_end_evaluation()
        if not is_evaluated:
            self._evaluate(stage, "end")
        self._wait_for_save()
        if not is_evaluated:
            self._mesh.peers.run_on_rank0(self._reporter.log_plots)

    def _check_final_weights(self, stage: Stage) -> None:
        """Roll back or abort if a stage's final weights have diverged. Save and score them first, for debugging."""
        are_healthy = self._guards.probe_stage_end()
        self._goodput.record(TimeCategory.SAVING)
        if not are_healthy:
            self._save(is_last=True)
            # An evaluation that is labelled "end" would count as the stage's result.
            self._evaluate(stage, "during")
            self._guards.reject_stage()

    def _iterate_batches(self, stage: Stage) -> Iterator[list[MicroBatch]]:
        """Yield this rank's micro-batches for each step that the stage has left."""
        batches = iterate_batches(self._run, stage, self._layouts[stage.name], self.state)
        while True:
            batch = self._read_data(lambda: next(batches, None))
            if not batch:
                return
            yield batch

    def _read_data(self, read: Callable[[], R]) -> R:
        """Call `read`, and return its result. If it fails on any rank, all ranks raise `DataUnreadable`."""
        message = None
        try:
            data = read()
        except UserError as error:
            message = str(error)
        (has_failed,) = self._mesh.any(message is not None)
        if has_failed:
            raise DataUnreadable(self._mesh.peers.first_error(message))
        return data

    # Evaluation

    def _is_evaluation_due(self, stage: Stage) -> bool:
        """Return whether to evaluate after this step. A stage's last step gets the final evaluation instead."""
        is_due = _is_multiple(self.state.step, self.config.eval.every_steps) or self._are_tasks_due()
        return is_due and self.state.stage_step < stage.steps

    def _are_tasks_due(self) -> bool:
        """Return whether the run has evaluation tasks, and eval.task_every_steps falls on this step."""
        return self._run.tasks is not None and _is_multiple(self.state.step, self.config.eval.task_every_steps)

    def _evaluate_before_stage(self, stage: Stage) -> None:
        """Take the baselines of a stage that begins with imported weights, or changes the RoPE or the quantization.

        "before" scores the weights with the RoPE and the quantization that they were trained with. "untrained" scores
        them with the stage's own, before any step has adapted them.
        """
        old = self._trained_spec
        is_imported = self.state.step == 0 and self.config.init_from is not None
        changes_quantization = stage.quantize != old.quantize
        if is_imported or changes_quantization or stage.rope != old.rope:
            self._evaluate(stage, "before", spec=old)

        changes_yarn = stage.rope.yarn_factor != old.rope.yarn_factor or stage.rope.betas != old.rope.betas
        if changes_quantization or changes_yarn:
            self._evaluate(stage, "untrained")

    def _evaluate(self, stage: Stage, moment: str, spec: ModelSpec | None = None) -> None:
        """Score held-out text of the stage's sources and of eval.sources at the stage's length, and tasks if due.

        Args:
            moment: When in the stage this is, as evaluations.jsonl records it: "during", at its "end", or one of the
                two baselines of `_evaluate_before_stage`, "before" and "untrained".
            spec: The RoPE and quantization to run the model with, if not the stage's.
        """
        wants_tasks = moment == "end" or (moment == "during" and self._are_tasks_due())
        tasks = self._run.tasks if wants_tasks else None
        if not self.config.eval.tokens and not tasks:
            return

        spec = spec or self._run.spec.for_stage(stage)
        record = {
            "step": self.state.step,
            "stage": stage.name,
            "moment": moment,
            "seq_len": stage.seq_len,
            "yarn_factor": spec.rope.yarn_factor,
            "quantize": spec.quantize,
            "held_out_by_run": None if self._run.corpus.may_have_trained_on_held_out else True,
            **self._score_held_out_text(stage, spec).to_json(),
        }
        if tasks:
            record |= self._run_tasks(tasks, stage, spec)
        self._reporter.log_evaluation(record)

    def _score_held_out_text(self, stage: Stage, spec: ModelSpec) -> Evaluation:
        """Score the held-out text. A request to stop is heeded between two forward passes."""
        if not self.config.eval.tokens:
            return Evaluation.empty()
        layout = self._layouts[stage.name]
        score = make_scorer(forward=self.train_step.engine, layout=layout, spec=spec, mesh=self._mesh)

        def score_unless_stopped(sequences: Sequence[PackedSequence]) -> Scores:
            self._share_flags_or_stop()
            return score(sequences)

        return evaluate(
            score=score_unless_stopped,
            corpus=self._run.corpus,
            source_names=stage.sources,
            seq_len=stage.seq_len,
            config=self.config.eval,
            pretrained_len=spec.rope.original_length,
            run_read=self._read_data,
        )

    def _run_tasks(self, tasks: TaskSuite, stage: Stage, spec: ModelSpec) -> Record:
        """Run the evaluation tasks, and return their part of the evaluation's record."""
        # A forward pass gets no more tokens than a training micro-batch has, since those are known to fit in memory.
        layout = self._layouts[stage.name]
        training_tokens = layout.micro_batch_size * stage.seq_len // layout.sequence_degree
        decoder = Decoder(
            forward=self.train_step.engine,
            spec=spec,
            machine=self._run.machine,
            pass_tokens=min(training_tokens, INFERENCE_TOKENS),
            between=self._share_flags_or_stop,
        )
        return tasks.run(decoder, stage.seq_len)

    # Saving and stopping

    def save_branch_point(self) -> None:
        """Save a run that begins from `resume_from` before its first step, so that it needs that checkpoint no more."""
        if self._run.is_branch:
            self._save(is_last=True)
            self._wait_for_save()

    def _save(self, is_last: bool = False) -> None:
        """Start to save the present step in the background. `is_last` says that no step is about to follow."""
        self._loggers.flush()
        if self._checkpoints.needs_save():
            health = self._guards.probe_checkpoint(is_last)
            self._checkpoints.start_save(self._trained_spec, health)
            self._reporter.restart_clock()
        self._goodput.record(TimeCategory.SAVING)

    def _wait_for_save(self) -> None:
        """Wait for a save that the run cannot do without, and raise if it fails."""
        self._checkpoints.wait_or_raise()
        self._goodput.record(TimeCategory.SAVING)

    def _stop_if_callback_asked(self) -> None:
        """Raise `StopTraining` if a callback has called `run.stop()`. All ranks know of that already."""
        if self._user_code.is_stop_requested:
            raise StopTraining("a callback asked for it")

    def _share_flags_or_stop(self, *flags: bool) -> list[bool]:
        """Return whether each flag is true on any rank, and check for requests to stop in the same all-reduce.

        Raises:
            StopTraining: If any rank has been asked to stop.
        """
        # run.max_minutes must leave time for another step and a save, with a margin.
        seconds_needed = 2 * self._reporter.next_step_seconds + 1.5 * self._checkpoints.save_seconds
        reasons = self._stop_requests.poll(seconds_needed)
        shared = self._mesh.any(*flags, *reasons.values())
        shared_flags = shared[: len(flags)]
        shared_reasons = shared[len(flags) :]
        for reason, applies in zip(reasons, shared_reasons, strict=True):
            if applies:
                raise StopTraining(reason, interrupted=True)
        return shared_flags

    def _save_and_stop(self, reason: str, interrupted: bool = False) -> None:
        """Save the present step, and tell the user that the run has stopped and why."""
        self.was_stopped = True
        if reason == SIGNAL_REASON:
            (is_preempted,) = self._mesh.any(self._stop_requests.preempted)
            if is_preempted:
                # This comes first, in case the save takes longer than the job has left.
                self._loggers.mark_preempted()
        self._save(is_last=True)
        self._wait_for_save()
        self._stop_requests.remove_stop_file()

        self._reporter.log_launch("stop")
        self._console.end_bar()
        self._guards.warn_if_diverging()
        self._console.write_log(self._goodput.describe())
        text = f"Stopped after step {self.state.step}, because {reason}. The run can be resumed."
        self._console.info(text)
        self._loggers.alert("The run has stopped", text, "WARN" if interrupted else "INFO")

    def _make_result(self, finished: bool, interrupted: bool) -> Result:
        """Describe where the run stands, for the caller of `train`."""
        return Result(
            finished=finished,
            checkpoint=self._checkpoints.newest,
            step=self.state.step,
            dir=self._run.run_dir.path,
            interrupted=interrupted,
        )

    def _describe_activity(self) -> TrainerActivity:
        """Tell the watchdog's thread what the trainer is doing."""
        return TrainerActivity(
            is_training=self.state.step > self._initial_step,
            is_saving=self._checkpoints.is_writing,
        )


def _build_train_step(
    run: PreparedRun,
    loss_terms: GuardedLossTerms,
    watchdog: Watchdog,
    cleanup: contextlib.ExitStack,
) -> TrainStep:
    """Shard the model over the ranks, and load its weights, and on a resume its optimizer's state. Collective."""
    spec = run.spec.with_transforms(ReadStoredBytes(run.frozen))
    # Non-finite weights are refused, except in the run's own checkpoint: there the guards can roll back instead.
    is_own_checkpoint = run.resumed is not None and not run.is_branch
    if not is_own_checkpoint:
        spec = refuse_non_finite(spec)
    updates_done = run.state.step - run.state.skipped if run.resumed else None
    return TrainStep(
        spec,
        run.config,
        run.machine,
        loss_terms.terms,
        teacher=run.teacher,
        updates_done=updates_done,
        on_forward=watchdog.record_forward_pass,
        cleanup=cleanup,
    )


def _build_checkpoint_manager(
    run: PreparedRun,
    train_step: TrainStep,
    user_code: UserCodeRunner,
    console: Console,
) -> CheckpointManager:
    """Set up the saving of this rank's shards, together with the run's live state."""
    return CheckpointManager(
        run_dir=run.run_dir,
        config=run.config,
        mesh=run.machine.mesh,
        shards=train_step.shards,
        frozen_files=run.frozen.files,
        tokenizer=run.corpus.tokenizer,
        spec=run.spec,
        precision="fp32" if run.machine.dtype == torch.float32 else "bf16",
        state=run.make_run_state(),
        resumed_from=run.resumed.folder if run.resumed else None,
        is_branch=run.is_branch,
        info=console.info,
        on_saved=user_code.on_checkpoint,
    )


def _is_multiple(step: int, interval: int | None) -> bool:
    """Return whether a step falls on an interval. An interval of None means never."""
    return interval is not None and step % interval == 0
