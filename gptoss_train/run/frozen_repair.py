"""Verifying the frozen weights of a run that resumes."""

from collections.abc import Callable

from gptoss_train.checkpoint.store import Checkpoint
from gptoss_train.distributed.peers import Peers
from gptoss_train.errors import AllRanksError
from gptoss_train.run.directory import RunDir
from gptoss_train.run.selection import find_frozen_damage_collective


def verify_and_repair(
    checkpoint: Checkpoint, run_dir: RunDir, url: str | None, peers: Peers, info: Callable[[str], None]
) -> None:
    """Verify the frozen weights of the run's own checkpoint. Collective."""
    damage = find_frozen_damage_collective(checkpoint, peers)
    if damage:
        raise AllRanksError(str(checkpoint.frozen.make_damage_error(damage)))
