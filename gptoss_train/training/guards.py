"""What watches a run's steps for faults that raise no exception.

The loss of the present weights on a batch that the run has trained on.

A step's loss is taken before its update, so it says nothing of the weights that are saved after it. Scoring the same
batch again does. Text, RoPE and quantisation are the same both times, so only the weights can make a difference.

What is checked after each step, before each save and at a stage's end, and what follows.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, NoReturn

import torch

from gptoss_train.config.stages import Stage
from gptoss_train.engine.batches import MicroBatch
from gptoss_train.engine.forward import PassLayout
from gptoss_train.engine.step import StepResult, TrainStep
from gptoss_train.engine.step_timer import StepTiming
from gptoss_train.metrics.console import Console
from gptoss_train.resilience.divergence import RouterCollapseDetector
from gptoss_train.resilience.stragglers import StragglerDetector
from gptoss_train.run.journal import ENTRY_LOSS_PREFIX
from gptoss_train.run.selection import find_weight_fault
from gptoss_train.run.state import HIGH_LOSSES_FOR_FAULT, Health
from gptoss_train.training.persistence.checkpoints import Checkpoints
from gptoss_train.training.rollback import Setback, answer
from gptoss_train.training.stages import remaining_batches
from gptoss_train.training.startup import PreparedRun


class LossProbe:
    """All ranks call its methods, and get the same numbers. It changes no weight and no state of the optimizer."""

    def __init__(
        self,
        setup: PreparedRun,
        learner: TrainStep,
        layouts: Mapping[str, PassLayout],
        read: Callable[[Callable[[], Any]], Any],
    ) -> None:
        """Data is read through `read`, which tells every rank of a failure."""
        self._setup = setup
        self._learner = learner
        self._layouts = layouts
        self._read = read
        self._held: dict[int, list[MicroBatch]] = {}  # by step

    def hold(self, step: int, batch: list[MicroBatch]) -> None:
        """Keep this step's batch in place of the last, so that a save needs no data."""
        self._held = {step: batch}

    @torch.no_grad()
    def loss(self, step: int) -> float:
        """Return the cross-entropy on the batch of a step of the current stage.

        Any batch but the held one is read again, which must not happen while the next step's is being read.
        """
        setup, mesh = self._setup, self._setup.machine.mesh
        stage = next(stage for stage in setup.stages if stage.name == setup.progress.stage)
        batch = self._held.get(step) or self._read(lambda: self._batch_of(stage, step))
        self._learner.quantize(stage.quantize)
        totals = torch.zeros(2, dtype=torch.float64, device=mesh.device)
        for micro_batch in batch:
            losses, _ = self._learner.engine(micro_batch, self._layouts[stage.name], stage.rope)
            totals[0] += losses.sum(dtype=torch.float64)
            totals[1] += int((micro_batch.columns[1] >= 0).sum())
        nats, predicted = mesh.sum(totals).tolist()
        return nats / max(predicted, 1)

    def _batch_of(self, stage: Stage, step: int) -> list[MicroBatch]:
        progress = self._setup.progress
        stage_step = progress.stage_step - (progress.step - step)
        before = replace(self._setup, progress=replace(progress, step=step - 1, stage_step=stage_step - 1))
        (batch,) = remaining_batches(replace(stage, steps=stage_step), self._layouts[stage.name], before)
        return batch


_FEWEST_AT_THE_END = 3  # steps that are worse than guessing, with no step left to recover in


class Guards:
    """All ranks call its methods, and come to the same verdicts."""

    def __init__(self, setup: PreparedRun, checkpoints: Checkpoints, probe: LossProbe, console: Console) -> None:
        self._probe = probe
        self._setup, self._checkpoints, self._console = setup, checkpoints, console
        self._config, self._progress, self._model = setup.config.guard, setup.progress, setup.weights.config
        # A trained router, such as the release's, may be far from even, and no balance loss is asking it to change.
        may_begin_uneven = setup.config.init_from is not None and setup.config.loss.balance_coef == 0
        self._routers = RouterCollapseDetector(
            self._model.num_local_experts, self._model.num_experts_per_tok, may_begin_uneven
        )
        self._stragglers = StragglerDetector(setup.machine.mesh)
        self._loss: float | None = None  # of the last step that was applied
        self._loss_step = 0
        self._fault = (
            find_weight_fault(setup.resumed) if setup.resumed and self._is_on else None
        )  # of the present weights
        self._closed_at: int | None = None  # the step at which a stage's final weights were examined

    def observe(self, result: StepResult, batch: list[MicroBatch]) -> None:
        """Before any of the user's code runs, as that may end the run with a save of this step."""
        progress, loss = self._progress, result.metrics["loss"]
        if not (result.applied and math.isfinite(loss)):
            progress.losses.skip(progress.step)
            return
        if not loss:  # its rows had nothing to predict, as in the first part of a long conversation
            return
        entries = {name: value for name, value in result.metrics.items() if name.startswith(ENTRY_LOSS_PREFIX)}
        margin, self._loss = self._config.divergence_margin or math.inf, loss
        progress.losses.observe(progress.step, loss, entries, margin, self._model.vocab_size)
        progress.record_balanced_layers(self._routers.even_layers(result.tables["expert_load"]))
        self._probe.hold(progress.step, batch)
        self._loss_step = progress.step
        self._fault = None

    def judge_step(self, result: StepResult, lap: StepTiming, seconds: float) -> None:
        progress, losses = self._progress, self._progress.losses
        if not result.applied:
            self._report_skip(result.grad_norm)
        elif warning := self._routers.observe(result.tables["expert_load"]):
            spared = f" The last checkpoint up to step {progress.routers_even_at}, if there is one, is never pruned."
            self._console.alert("A router has collapsed", warning + (spared if progress.once_even_layers else ""))
        for warning in self._stragglers.observe(lap, seconds):
            self._console.alert("A rank is slow", warning)
        stuck = progress.skipped_in_a_row >= self._config.max_bad_steps
        if self._is_on and (losses.score >= self._config.divergence_steps or (stuck and self._is_wild)):
            self._diverge()
        if stuck:
            cause = f"{progress.skipped_in_a_row} steps in a row were skipped, up to step {progress.step}."
            answer(Setback(cause, diverged=False), self._setup, self._checkpoints, self._console)

    def examine_stage(self) -> bool:
        """Take a loss on a stage's final weights, and return whether they are sound. If not, call `reject_stage`."""
        progress, losses = self._progress, self._progress.losses
        if not self._is_on or self._closed_at == progress.step:
            return True
        if self._is_wild:
            self._diverge()
        references = self._last_batch_reference()
        if losses.settled_step is not None:
            references[losses.settled_step] = losses.settled_loss
        elif not references and losses.guessing is not None:
            references[progress.step] = losses.guessing
        self._fault = None
        for step, loss in sorted(references.items()):
            if fault := self._find_harm(step, loss):
                self._fault = fault
                losses.note_harm(progress.step, step)
                break
        self._closed_at = progress.step
        return self._fault is None

    def reject_stage(self) -> NoReturn:
        """Go back from the end of a stage that `examine_stage` has found unsound."""
        cause = f"The run has diverged at the end of stage {self._progress.stage}: {self._fault}."
        answer(Setback(cause, diverged=True), self._setup, self._checkpoints, self._console)

    def examine_checkpoint(self, last: bool) -> Health:
        """Take a loss on the weights that are about to be saved. They are the `last` if no step is about to follow."""
        progress, losses = self._progress, self._progress.losses
        is_closed = self._closed_at == progress.step
        if self._is_on and not is_closed:
            for step, loss in self._last_batch_reference().items():
                self._fault = self._find_harm(step, loss) or self._describe_high_loss()

        if is_closed and not self._fault:
            sound_step = losses.first_suspect - 1 if losses.score and losses.first_suspect else progress.step
        else:
            # A rise that is too small to count here may still begin with the next step, which then goes back further.
            is_final = last and not self._fault and not self._config.max_rollbacks
            first_suspect = losses.first_suspect or (progress.step + 1 if is_final else progress.step)
            sound_step = min(first_suspect - 1, losses.last_settled(progress.step))
        router_steps = [] if progress.routers_even_at is None else [progress.routers_even_at]
        return Health([sound_step, *router_steps], self._fault)

    def warn_of_high_loss(self) -> None:
        """Warn at a stop, where no step follows that could settle it."""
        if self._fault:
            self._console.alert(
                "The loss is high",
                f"The run may have begun to diverge: {self._fault}. Its last healthy checkpoint, if it has one, is "
                "spared, and a resume decides. Until then, other commands take this one only when it is named.",
            )

    def _last_batch_reference(self) -> dict[int, float]:
        """Return the loss of this launch's last applied step, by step, if that is of the current stage."""
        progress = self._progress
        if self._loss is None or self._loss_step <= progress.step - progress.stage_step:
            return {}
        return {self._loss_step: self._loss}

    def _find_harm(self, step: int, earlier_loss: float) -> str | None:
        """Describe how much worse the weights have become on the batch of `step`, if that is beyond the margin."""
        loss = self._probe.loss(step)
        if loss <= earlier_loss + (self._config.divergence_margin or math.inf):
            return None
        return (
            f"after step {self._progress.step} the loss on the batch of step {step} is {loss:.3g}, up from "
            f"{earlier_loss:.3g} or less"
        )

    def _describe_high_loss(self) -> str | None:
        losses = self._progress.losses
        if losses.wild_in_a_row or losses.high_in_a_row >= HIGH_LOSSES_FOR_FAULT:
            return f"the loss has been high from step {losses.high_from} to step {self._progress.step}"
        return None

    @property
    def _is_on(self) -> bool:
        return self._config.divergence_margin is not None

    @property
    def _is_wild(self) -> bool:
        return self._progress.losses.wild_in_a_row >= _FEWEST_AT_THE_END

    def _diverge(self) -> None:
        progress, losses = self._progress, self._progress.losses
        now = "high" if self._loss is None else f"{self._loss:.3g}"
        usual = " and ".join(f"{level:.3g}" for level in losses.levels.values()) or f"{losses.guessing:.3g}"
        cause = (
            f"The run has diverged: its loss began to rise at step {losses.rising_from}, from {usual} or less, and is "
            f"{now} at step {progress.step}."
        )
        answer(Setback(cause, diverged=True), self._setup, self._checkpoints, self._console)

    def _report_skip(self, grad_norm: float) -> None:
        progress = self._progress
        why = f"its gradient norm of {grad_norm:.3g} is a spike" if math.isfinite(grad_norm) else "it is not finite"
        text = f"Step {progress.step} was skipped: {why}. That makes {progress.skipped} so far."
        self._console.alert("A step was skipped", text)
