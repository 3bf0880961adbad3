"""Finding the checkpoint that a run goes on from."""

import uuid
from collections.abc import Iterable
from pathlib import Path

from gptoss_train.checkpoint.distributed import newest_good_together
from gptoss_train.checkpoint.store import DAMAGED, Checkpoint, committed
from gptoss_train.config.step import StepConfig
from gptoss_train.errors import SharedError, UserError
from gptoss_train.optim.rules import optimizer_state
from gptoss_train.parallel.peers import Peers
from gptoss_train.training.persistence.folder import RunFolder


def find_resume_point(folder: RunFolder, peers: Peers) -> tuple[Checkpoint | None, dict[Path, str]]:
    """The newest good checkpoint, and the fault of each newer one. It changes nothing."""
    saves = list(committed(folder.checkpoints).values())
    if peers.broadcast(bool(saves)):
        return newest_good_together(saves, peers)
    if peers.broadcast(folder.has_saved() or any(folder.checkpoints.glob(f"step-*{DAMAGED}*"))):
        raise SharedError(
            f"The run in {folder.path} has saved before, but {folder.checkpoints} holds no checkpoint now. "
            "Restore one. To start again, choose another run.dir or remove this one."
        )
    return None, {}


def check_state(checkpoint: Checkpoint, config: StepConfig) -> None:
    """That it holds the state which the optimizer declares."""
    stored, wanted = checkpoint.manifest.optimizer_state, optimizer_state(config, checkpoint.config)
    if name := next((name for name in wanted | stored if stored.get(name) != wanted.get(name)), None):
        raise UserError(
            f"{checkpoint.folder} has the optimizer state {stored.get(name, [])} for {name}, and this run needs "
            f"{wanted.get(name, [])}. Choose a new run.dir, with init_from={checkpoint.folder} to keep the weights."
        )


def set_aside(folders: Iterable[Path], why: str) -> list[Path]:
    """Free their names for the saves to come."""
    return [folder.rename(folder.with_name(f"{folder.name}{why}{uuid.uuid4().hex[:6]}")) for folder in folders]
