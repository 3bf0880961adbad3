"""Where a run stands. A checkpoint stores this, and the next step depends on nothing else.

What a checkpoint records of its run: where it stands, and which of the run's weights are known to be sound.
"""

import math
import statistics
from collections.abc import Container, Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate
from typing import Any

from gptoss_train.checkpoint.manifest import Manifest
from gptoss_train.resilience.divergence import DivergenceDetector

_RECENT_NORMS = 32
_NORMS_BEFORE_JUDGING = 8


@dataclass
class TrainState:
    stage: str = ""
    stage_step: int = 0  # steps done in that stage
    step: int = 0
    tokens: int = 0
    skipped: int = 0
    skipped_in_a_row: int = 0
    recent_norms: list[float] = field(default_factory=list)  # of this stage's last applied steps
    losses: DivergenceDetector = field(default_factory=DivergenceDetector)
    replaced: list[list[int]] = field(default_factory=list)  # each rollback's first and last step of other batches
    once_even_layers: list[int] = field(default_factory=list)  # whose routers have ever spread their load
    routers_even_at: int | None = None  # the last step in which all of those did

    @staticmethod
    def stored(fields: dict[str, Any]) -> "TrainState":
        losses = DivergenceDetector(**fields.get("losses", {"since": fields.get("step", 0)}))
        return replace(TrainState(**fields), losses=losses)

    def enter_stage(self, stage: str) -> None:
        if stage != self.stage:
            self.stage, self.stage_step, self.recent_norms = stage, 0, []
            self.losses = self.losses.for_next_stage(self.step)

    def advance(self, tokens: int, grad_norm: float, applied: bool) -> None:
        """A skipped step still uses up its batch and its place in the schedule."""
        self.step += 1
        self.stage_step += 1
        self.tokens += tokens
        if applied:
            self.skipped_in_a_row = 0
            self.recent_norms = [*self.recent_norms, grad_norm][-_RECENT_NORMS:]
        else:
            self.skipped += 1
            self.skipped_in_a_row += 1

    def record_balanced_layers(self, layers: set[int]) -> None:
        """Record the layers whose routers spread their load in this step."""
        if layers.issuperset(self.once_even_layers):
            self.routers_even_at = self.step
        self.once_even_layers = sorted(layers.union(self.once_even_layers))

    def grad_norm_limit(self, spike_factor: float | None) -> float:
        if spike_factor is None or len(self.recent_norms) < _NORMS_BEFORE_JUDGING:
            return math.inf
        return spike_factor * statistics.median(self.recent_norms)


HEALTH_KEY = "health"  # in a manifest's `training`
HIGH_LOSSES_FOR_FAULT = 3  # in a row; fewer may be hard batches


@dataclass(frozen=True)
class Health:
    """The guards' findings at the time of a save."""

    # For each guard, the last step whose weights it has seen to be sound.
    sound_steps: list[int] = field(default_factory=list)
    fault: str | None = None  # what is wrong with this checkpoint's own weights, as a clause
    stage_ends: list[int] = field(default_factory=list)  # earlier steps at which a stage ended, perhaps to go on later

    @staticmethod
    def of(manifest: Manifest) -> "Health":
        """Read it from a manifest. For formats that do not store it, work it out from the losses that they do store."""
        if stored := manifest.training.get(HEALTH_KEY):
            return Health(**stored)
        progress = manifest.training.get("progress")
        if not progress:
            return Health()
        losses = progress.get("losses", {})
        first_suspect = progress["step"]
        if rising_from := losses.get("rising_from"):
            first_suspect = max(rising_from - 1, losses["since"] + 1)
        is_high = losses.get("wild_in_a_row") or losses.get("high_in_a_row", 0) >= HIGH_LOSSES_FOR_FAULT
        fault = f"the loss had been high since step {losses['high_from']}" if is_high else None
        return Health([first_suspect - 1], fault)


def stage_ends(manifest: Manifest) -> set[int]:
    """Return the steps, up to the checkpoint's own, at which a stage ended under the settings of that time."""
    progress, history = manifest.training.get("progress"), manifest.training.get("history")
    if not progress or not history:
        return set()
    planned = accumulate(_stage_steps(history, name) for name in history["stages"])
    return {step for step in (*planned, *Health.of(manifest).stage_ends) if step <= progress["step"]}


def describe_position(manifest: Manifest) -> str:
    """Say which step and stage a checkpoint is of, and how much of its recipe was still to come."""
    progress, history = manifest.training.get("progress"), manifest.training.get("history")
    if not progress or not history:
        return "of no known step"
    stage, done = progress["stage"], progress["stage_step"]
    steps = _stage_steps(history, stage)
    place = f"the end of stage {stage}" if done == steps else f"after {done:,} of the {steps:,} steps of stage {stage}"
    later = history["stages"][history["stages"].index(stage) + 1 :]
    return f"step {progress['step']}, {place}" + (f", before stage {later[0]}" if later else "")


def _stage_steps(history: dict[str, Any], stage: str) -> int:
    return history["settings"][f"stages.{stage}.steps"]


def count_substitutions(step: int, skip_batches: Container[int], replaced: Sequence[Sequence[int]]) -> int:
    """How many batches this step has passed over. A second rollback must not meet the first one's again."""
    return (step in skip_batches) + sum(first <= step <= last for first, last in replaced)
