"""The state of a run, as a checkpoint stores it beside the weights and the optimizer's state.

`TrainState` changes with every step. `RunState` adds all else that a resumed run needs, and is the only reader and
writer of a manifest's `training` section. The names of these classes' fields are stored keys.
"""

import copy
import math
import statistics
from collections.abc import Container, Sequence
from dataclasses import asdict, dataclass, field
from itertools import accumulate
from typing import Any

from gptoss_train.checkpoint.manifest import Manifest
from gptoss_train.checkpoint.migrate import migrate_training
from gptoss_train.config.model import RopeScaling
from gptoss_train.resilience.divergence import DivergenceDetector
from gptoss_train.run.history import History

# With this many high losses in a row, weights count as diverged. Fewer may just be hard batches.
HIGH_LOSSES_FOR_FAULT = 3

_GRAD_NORM_WINDOW = 32
_MIN_GRAD_NORMS_FOR_LIMIT = 8


@dataclass
class TrainState:
    """The counters and running statistics of a run. The next step depends on no other state of the trainer.

    Attributes:
        stage: The name of the current stage. Empty before the first.
        stage_step: The steps done in that stage.
        step: The steps done in the whole run, including skipped ones.
        tokens: The tokens in the batches of those steps.
        skipped: The steps whose update was not applied.
        skipped_in_a_row: How many of the latest steps were skipped.
        recent_norms: The gradient norms of this stage's last applied steps.
        losses: The state of the divergence detector.
        replaced: For each rollback, the first and the last step that got other batches.
        once_even_layers: The layers whose router has ever balanced its load.
        routers_even_at: The last step in which all of those layers were balanced.
    """

    stage: str = ""
    stage_step: int = 0
    step: int = 0
    tokens: int = 0
    skipped: int = 0
    skipped_in_a_row: int = 0
    recent_norms: list[float] = field(default_factory=list)
    losses: DivergenceDetector = field(default_factory=DivergenceDetector)
    replaced: list[list[int]] = field(default_factory=list)
    once_even_layers: list[int] = field(default_factory=list)
    routers_even_at: int | None = None

    def enter_stage(self, stage: str) -> None:
        """Reset the statistics that belong to one stage, unless the run is already in `stage`."""
        if stage == self.stage:
            return
        self.stage = stage
        self.stage_step = 0
        self.recent_norms = []
        self.losses = self.losses.for_next_stage(self.step)

    def advance(self, tokens: int, grad_norm: float, applied: bool) -> None:
        """Count one step. A skipped step still uses up its batch and its place in the schedule."""
        self.step += 1
        self.stage_step += 1
        self.tokens += tokens
        if applied:
            self.skipped_in_a_row = 0
            self.recent_norms = [*self.recent_norms, grad_norm][-_GRAD_NORM_WINDOW:]
        else:
            self.skipped += 1
            self.skipped_in_a_row += 1

    def record_balanced_layers(self, layers: set[int]) -> None:
        """Record the layers whose routers balanced their load in this step."""
        if layers.issuperset(self.once_even_layers):
            self.routers_even_at = self.step
        self.once_even_layers = sorted(layers.union(self.once_even_layers))

    def grad_norm_limit(self, spike_factor: float | None) -> float:
        """Return the gradient norm above which the next step counts as a spike, and is skipped."""
        if spike_factor is None or len(self.recent_norms) < _MIN_GRAD_NORMS_FOR_LIMIT:
            return math.inf
        return spike_factor * statistics.median(self.recent_norms)


@dataclass(frozen=True)
class Health:
    """What the guards knew about a run's weights when a checkpoint was saved.

    Attributes:
        sound_steps: The last step whose weights were healthy by the divergence guard, and then, if there is one, the
            last by the guard against router collapse.
        fault: What is wrong with this checkpoint's own weights, as a clause for a message. None if nothing is.
        stage_ends: Earlier steps at which a stage ended. That stage may have been lengthened since.
    """

    sound_steps: list[int] = field(default_factory=list)
    fault: str | None = None
    stage_ends: list[int] = field(default_factory=list)


@dataclass(frozen=True, kw_only=True)
class RunState:
    """All that a checkpoint stores about its run, whichever format it was saved in.

    Attributes:
        progress: Where the run stands.
        history: The settings and the data that it was trained under.
        init_rope: The RoPE settings of the weights of `init_from`. None for a run from random weights.
        generation: The sampling defaults of those weights, which pass on to exports.
        data_record: The JSON record of the text that is held out and trained on, which `data` reads and writes.
        health: The guards' findings.
        health_is_inferred: Whether `health` was worked out from earlier losses, with none taken on these weights.
    """

    progress: TrainState
    history: History
    init_rope: RopeScaling | None
    generation: dict[str, Any]
    data_record: dict[str, Any] | None
    health: Health = field(default_factory=Health)
    health_is_inferred: bool = False

    @staticmethod
    def from_manifest(manifest: Manifest) -> "RunState | None":
        """Read the state from a manifest. Returns None for a checkpoint that no run wrote.

        The caller may change the result's `progress` and `history.settings`, which share nothing with the manifest.
        """
        if "history" not in manifest.training:
            return None
        training = migrate_training(manifest.training)
        progress = copy.deepcopy(training["progress"])
        progress["losses"] = DivergenceDetector(**progress["losses"])
        init_rope = training["start"]
        return RunState(
            progress=TrainState(**progress),
            history=History(**training["history"]),
            init_rope=RopeScaling(**init_rope) if init_rope else None,
            generation=dict(training["generation"]),
            data_record=training["data"],
            health=Health(**training["health"]),
            health_is_inferred=training["health_is_inferred"],
        )

    def to_json(self) -> dict[str, Any]:
        """Return a manifest's `training` section. It is a snapshot, which later steps do not change."""
        training: dict[str, Any] = {
            "progress": asdict(self.progress),
            "history": asdict(self.history),
            "start": asdict(self.init_rope) if self.init_rope else None,
            "generation": self.generation,
        }
        if self.data_record:
            training["data"] = self.data_record
        training["health"] = asdict(self.health)
        return training

    @property
    def step(self) -> int:
        """The steps done in the whole run."""
        return self.progress.step

    @property
    def stage(self) -> str:
        """The name of the stage that the checkpoint was saved in."""
        return self.progress.stage

    @property
    def stages(self) -> list[str]:
        """The names of all stages, in order."""
        return self.history.stages

    @property
    def begun_stages(self) -> list[str]:
        """The names of the stages up to and including the current one."""
        return self.history.stages_through(self.stage)

    @property
    def settings(self) -> dict[str, Any]:
        """The history's flat settings."""
        return self.history.settings

    def stage_ends(self) -> set[int]:
        """Return the steps, up to this one, at which a stage ended under the settings of that time."""
        planned = accumulate(self.history.stage_steps(name) for name in self.stages)
        return {step for step in (*planned, *self.health.stage_ends) if step <= self.step}

    def describe_position(self) -> str:
        """Say which step and stage the run had reached, and which stage was to come next."""
        steps_done = self.progress.stage_step
        steps = self.history.stage_steps(self.stage)
        if steps_done == steps:
            text = f"step {self.step}, the end of stage {self.stage}"
        else:
            text = f"step {self.step}, after {steps_done:,} of the {steps:,} steps of stage {self.stage}"

        later_stages = self.stages[len(self.begun_stages) :]
        if later_stages:
            text += f", before stage {later_stages[0]}"
        return text


def count_substitutions(step: int, skip_batches: Container[int], replaced: Sequence[Sequence[int]]) -> int:
    """Return how often a step's batch has been replaced, by `guard.skip_batches` and by rollbacks.

    The count selects the batch that the step gets, so a second rollback does not meet the first one's batches again.
    """
    count = 1 if step in skip_batches else 0
    for first, last in replaced:
        if first <= step <= last:
            count += 1
    return count
