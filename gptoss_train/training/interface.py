"""The public types of training: what a user's callback is, what it sees, and what `train` returns.

Importing this module does not import torch.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

from gptoss_train.config.train import TrainConfig

if TYPE_CHECKING:
    from torch import Tensor

# The methods of `Callback`.
EVENTS = ("on_step", "on_evaluation", "on_checkpoint")


class RunView(Protocol):
    """A run in progress, as a callback on one rank sees it."""

    @property
    def step(self) -> int:
        """The optimizer steps done, over all stages."""

    @property
    def stage(self) -> str:
        """The name of the current stage, which is a training phase such as "pretrain"."""

    @property
    def rank(self) -> int:
        """This process's rank in the job."""

    @property
    def dir(self) -> Path:
        """The run folder."""

    @property
    def config(self) -> TrainConfig:
        """A copy of the settings, with the architecture that is being trained."""

    def weight(self, name: str) -> "Tensor":
        """Return a copy of a whole parameter, in fp32 on the CPU. Not all ranks have to call it."""

    def stop(self) -> None:
        """Make all ranks save and stop before the next step. A call on one rank is enough."""


class Callback:
    """The base class for code that watches a run, and may stop it. Every rank calls it, and each method is optional."""

    def on_step(self, run: RunView, metrics: dict[str, Any]) -> None:
        """Observe a step, before its metrics are logged. What rank 0 adds to `metrics` is logged too."""

    def on_evaluation(self, run: RunView, record: dict[str, Any]) -> None:
        """Observe an evaluation. `record` is its line of evaluations.jsonl."""

    def on_checkpoint(self, run: RunView, path: Path) -> None:
        """Observe a finished checkpoint. Saves run in the background, so `run.step` may be some steps further on."""


@dataclass(frozen=True)
class Result:
    """How a call of `train` ended. It is the same on every rank.

    Attributes:
        finished: Whether all of the run's stages are done.
        checkpoint: The newest checkpoint.
        step: The optimizer steps done, over all stages.
        dir: The run folder.
        interrupted: Whether a signal, the STOP file or run.max_minutes stopped the run.
    """

    finished: bool
    checkpoint: Path | None
    step: int
    dir: Path
    interrupted: bool = False
