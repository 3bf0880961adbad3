"""A run in progress: the verbs that the training loop is made of."""

import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import TypeVar

import torch

from gptoss_train.config.stages import Stage
from gptoss_train.data.sequence import PackedSequence
from gptoss_train.engine.batches import MicroBatch
from gptoss_train.engine.decoding import Decoder
from gptoss_train.engine.scoring import INFERENCE_TOKENS, Scores, make_scorer
from gptoss_train.engine.step import TrainStep
from gptoss_train.errors import AllRanksError, UserError
from gptoss_train.evaluation.evaluator import Evaluation, evaluate
from gptoss_train.loading.inference import FiniteWeights, defer_read_errors
from gptoss_train.metrics.goodput import SAVING, GoodputTimer
from gptoss_train.resilience.signals import SIGNAL, StopTraining
from gptoss_train.training.guards import Guards, LossProbe
from gptoss_train.training.launch import Launch
from gptoss_train.training.persistence.checkpoints import Checkpoints
from gptoss_train.training.reporter import Reporter
from gptoss_train.training.stages import announce, lay_out, learning_rate, remaining_batches
from gptoss_train.training.startup import PreparedRun
from gptoss_train.training.summary import summarize, watch_experts
from gptoss_train.training.user_code import Hooks, UserCode

R = TypeVar("R")


class Unreadable(AllRanksError):
    """Data that could not be read in the middle of a run."""


class Trainer:
    """What it opens is closed with `launch.opened`."""

    def __init__(self, setup: PreparedRun, code: UserCode, launch: Launch, ledger: GoodputTimer) -> None:
        console = launch.console
        self._setup, self._launch, self._console, self._stop, self._ledger = setup, launch, console, launch.stop, ledger
        self.config, self.state, self._mesh = setup.config, setup.progress, setup.machine.mesh
        self.stages = [stage for stage in setup.stages if stage.name in setup.streams]
        self._layouts = {stage.name: lay_out(stage, setup, console) for stage in self.stages}
        self._rope, self._quantize = setup.weights.rope, setup.quantize  # that the weights were last trained with
        self._experts_at_start = self._mesh.peers.run_on_rank0(lambda: watch_experts(setup, console))
        self._hooks = Hooks(code, setup)
        self.train_step = TrainStep(setup.weights.config, setup.config, setup.machine, self._hooks.terms)
        self.train_step.model.head.register_forward_hook(launch.watchdog.note_pass)
        engine = self.train_step.engine
        launch.opened.callback(engine.close)
        # A run's own checkpoint is left to the guards, which can roll it back.
        weights = setup.weights if setup.resumed and not setup.branches else FiniteWeights(setup.weights)
        with defer_read_errors(weights, self._mesh.peers) as held:
            engine.load(held.read, self.state.step - self.state.skipped if setup.resumed else None)
        self._hooks.shares = engine.shares
        self.checkpoints = Checkpoints(setup, engine.shares, console, self._hooks.on_checkpoint)
        launch.opened.callback(self.checkpoints.linger)
        saves = weakref.ref(self.checkpoints)  # the watchdog outlives a rollback, and must not keep its model
        launch.watchdog.is_saving = lambda: getattr(saves(), "writing", False)
        probe = LossProbe(setup, self.train_step, self._layouts, self._read)
        self._guards = Guards(setup, self.checkpoints, probe, console)
        self._reporter = Reporter(setup, self._hooks, launch, ledger)

    def save_branch_point(self) -> None:
        """A new branch saves before its first step, which fixes its fork whatever becomes of its parent."""
        if self._setup.branches:
            self.save(last=True)
            self._require_save()

    def enter(self, stage: Stage) -> None:
        self._stop_if_a_callback_asked()
        self.state.enter_stage(stage.name)
        torch.cuda.empty_cache()  # its blocks have the last stage's sizes
        if self.state.stage_step < stage.steps:
            announce(stage, self._layouts[stage.name], self._setup, self._console)
        if self.state.stage_step == 0:
            self._evaluate_on_entering(stage)
        self._rope, self._quantize = stage.rope, stage.quantize
        self._reporter.restart_clock()

    def batches(self, stage: Stage) -> Iterator[list[MicroBatch]]:
        batches = remaining_batches(stage, self._layouts[stage.name], self._setup)
        while batch := self._read(lambda: next(batches, None)):
            yield batch

    def step(self, stage: Stage, batch: list[MicroBatch]) -> None:
        self._stop_if_a_callback_asked()
        progress, guard, layout = self.state, self.config.guard, self._layouts[stage.name]
        lr, norm_limit = learning_rate(stage, progress.stage_step), progress.grad_norm_limit(guard.spike_factor)
        every = self.config.diagnostics.every_steps
        measure = every is not None and (progress.step + 1) % every == 0
        entries, check = self._setup.streams[stage.name].entry_names, self._hooks.check_terms
        self.train_step.quantize(stage.quantize)
        result = self.train_step.step(batch, layout, stage.rope, lr, norm_limit, check, measure, entries)
        progress.advance(stage.batch_tokens, result.grad_norm, result.applied)
        self._launch.watchdog.training = True
        self._guards.observe(result, batch)
        self._reporter.step(stage, result, lr)
        self._guards.judge_step(result, self.train_step.pace.lap, self._reporter.step_seconds)
        if progress.stage_step == stage.steps:
            self._judge_stage(stage)

    def synchronize(self) -> bool:
        """Whether a checkpoint is due, or else `StopTraining`. All ranks get the same answer."""
        if self.state.step == self.config.run.stop_at_step:
            raise StopTraining("run.stop_at_step is reached")
        self.checkpoints.check_progress()
        due, writing = self._agree(self.checkpoints.due(), self.checkpoints.writing)
        if not writing:
            self.checkpoints.wait()
        return due

    def evaluation_due(self, stage: Stage) -> bool:
        due = self._is_due(self.config.eval.every_steps) or self._tasks_due()
        return due and self.state.stage_step < stage.steps

    def evaluate(self, stage: Stage, moment: str) -> None:
        """On held-out text of the stage's sources, at its length, on that of `eval.sources`, and on tasks if due."""
        setup, settings, rope = self._setup, self.config.eval, stage.rope
        tasks = setup.tasks if moment == "end" or (moment == "during" and self._tasks_due()) else None
        if not settings.tokens and not tasks:
            return
        engine, layout, found = self.train_step.engine, self._layouts[stage.name], Evaluation.empty()
        self.train_step.quantize(stage.quantize)
        score = make_scorer(engine, layout, rope, self._mesh)

        def interruptible(rows: Sequence[PackedSequence]) -> Scores:
            self._agree()
            return score(rows)

        if settings.tokens:
            short = rope.original_length
            found = evaluate(interruptible, setup.corpus, stage.sources, stage.seq_len, settings, short, self._read)
        where = {"step": self.state.step, "stage": stage.name, "moment": moment, "seq_len": stage.seq_len}
        record = where | {"yarn_factor": rope.yarn_factor, "quantize": stage.quantize} | found.to_json()
        if tasks:
            # No more tokens at once than a training pass has, whose memory is known to fit.
            tokens = min(layout.micro_rows * stage.seq_len // layout.sequence_degree, INFERENCE_TOKENS)
            decoder = Decoder(engine, setup.weights.config, rope, setup.machine, tokens, self._agree)
            record |= tasks.run(decoder, stage.seq_len)
        self._reporter.evaluation(record)

    def save(self, last: bool = False) -> None:
        """It goes on in the background. It is the `last` if no step is about to follow it."""
        self._reporter.sync()
        if self.checkpoints.lacks_this_step():
            self.checkpoints.start(self._rope, self._quantize, self._guards.examine_checkpoint(last))
            self._reporter.restart_clock()
        self._ledger.book(SAVING)

    def leave(self, stage: Stage) -> None:
        self._judge_stage(stage)  # an earlier launch may have taken the last step
        self.save(last=True)
        if not (evaluated := self._reporter.has_end_evaluation()):
            self.evaluate(stage, "end")
        self._require_save()
        if not evaluated:
            self._mesh.peers.run_on_rank0(self._reporter.send_plots)

    def stop(self, stop: StopTraining) -> None:
        if str(stop) == SIGNAL and self._mesh.any(self._stop.preempted)[0]:
            self._launch.tracker.mark_preempted()  # now, in case the save takes longer than the job has left
        self.save(last=True)
        self._require_save()
        self._stop.acknowledge()
        self._reporter.note_launch("stop")
        self._console.end_bar()
        self._guards.warn_of_high_loss()
        self._console.log(self._ledger.describe())
        text = f"Stopped after step {self.state.step}, because {stop}. The run can be resumed."
        self._console.info(text)
        self._launch.tracker.alert("The run has stopped", text, "WARN" if stop.interrupted else "INFO")

    def summarize(self) -> None:
        self._reporter.note_launch("end")
        if self._mesh.rank == 0:
            summarize(self._setup, self.checkpoints.newest, self._ledger, self._console, self._experts_at_start)

    def _judge_stage(self, stage: Stage) -> None:
        """Go back if the stage's final weights are unsound. They are saved and scored first, to be looked into."""
        is_sound = self._guards.examine_stage()
        self._ledger.book(SAVING)
        if not is_sound:
            self.save(last=True)
            self.evaluate(stage, "during")  # "end" would count as the stage's result
            self._guards.reject_stage()

    def _evaluate_on_entering(self, stage: Stage) -> None:
        """Score weights that come from another run or another kind of stage: as they were, and as `stage` uses them."""
        is_imported = self.state.step == 0 and self.config.init_from is not None
        if is_imported or (stage.rope, stage.quantize) != (self._rope, self._quantize):
            self.evaluate(replace(stage, rope=self._rope, quantize=self._quantize), "before")
        before = (self._rope.yarn_factor, self._rope.betas, self._quantize)
        if (stage.rope.yarn_factor, stage.rope.betas, stage.quantize) != before:
            self.evaluate(stage, "untrained")

    def _is_due(self, every: int | None) -> bool:
        return every is not None and self.state.step % every == 0

    def _tasks_due(self) -> bool:
        return self._setup.tasks is not None and self._is_due(self.config.eval.task_every_steps)

    def _require_save(self) -> None:
        self.checkpoints.require()
        self._ledger.book(SAVING)

    def _read(self, work: Callable[[], R]) -> R:
        """If the data fails on one rank, all raise `Unreadable`, at a point where they can still save."""
        fault = None
        try:
            result = work()
        except UserError as error:
            fault = str(error)
        if self._mesh.any(fault is not None)[0]:
            raise Unreadable(self._mesh.peers.first_error(fault))
        return result

    def _stop_if_a_callback_asked(self) -> None:
        if self._hooks.stop_asked:
            raise StopTraining("a callback asked for it")

    def _agree(self, *flags: bool) -> list[bool]:
        """For each flag, whether any rank raised it. Raises `StopTraining` if any was asked to."""
        reasons = self._stop.flags(2 * self._reporter.step_seconds + 1.5 * self.checkpoints.save_seconds)
        raised = self._mesh.any(*flags, *reasons.values())
        if any(asked := raised[len(flags) :]):
            raise StopTraining(list(reasons)[asked.index(True)], interrupted=True)
        return raised[: len(flags)]
