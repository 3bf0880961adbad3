"""What a user's callback is, and what it sees. Importing this does not import torch."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

from gptoss_train.config.train import TrainConfig

if TYPE_CHECKING:
    from torch import Tensor


EVENTS = ("on_step", "on_evaluation", "on_checkpoint")


class RunView(Protocol):
    """A run in progress, as one rank sees it."""

    @property
    def step(self) -> int:
        """The optimizer steps done, over all stages."""

    @property
    def stage(self) -> str:
        """The current stage's name."""

    @property
    def rank(self) -> int: ...

    @property
    def dir(self) -> Path:
        """The run folder."""

    @property
    def config(self) -> TrainConfig:
        """A copy of the settings, with the architecture that is being trained."""

    def weight(self, name: str) -> "Tensor":
        """A copy of a whole parameter, in fp32 on the CPU. One rank may ask for it, or several."""

    def stop(self) -> None:
        """Have all ranks save and stop before the next step. One rank may ask for it, or several."""


class Callback:
    """Watches a run, and may stop it. Every rank calls it, and each method is optional."""

    def on_step(self, run: RunView, metrics: dict[str, Any]) -> None:
        """After a step, before its row is logged. What rank 0 adds to `metrics` is logged too."""

    def on_evaluation(self, run: RunView, record: dict[str, Any]) -> None:
        """After an evaluation, with its line of evaluations.jsonl."""

    def on_checkpoint(self, run: RunView, path: Path) -> None:
        """Once a checkpoint is whole. Saves run in the background, so `run.step` may be some steps further on."""


@dataclass(frozen=True)
class Result:
    """How a launch ended. It is the same on every rank."""

    finished: bool  # whether the whole recipe is done
    checkpoint: Path | None  # the newest
    step: int
    dir: Path  # the run folder
    interrupted: bool = False  # by a signal, the stop file or run.max_minutes
