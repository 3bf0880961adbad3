"""Whether this process is one rank of a job, going by the variables that launchers leave behind.

Shells, batch scripts and notebooks inherit such variables without being ranks, so no single one proves anything.
"""

import contextlib
import json
import multiprocessing
import os
import sys
import time
from dataclasses import dataclass, replace
from pathlib import Path

from gptoss_train.errors import UserError
from gptoss_train.files import write_atomically

TORCHRUN, _VARIABLES = "torchrun", "RANK and WORLD_SIZE"

# The variables of the rank, of the number of ranks, and of the rank on its node. The innermost launcher comes first:
# mpirun starts its own daemons through srun.
_TASK_LAUNCHERS = (
    ("mpirun", "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK"),
    ("mpirun", "PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID"),
    ("srun", "SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID"),  # a batch script has no STEP variables
)


@dataclass(frozen=True)
class RankInfo:
    rank: int = 0
    size: int = 1
    local_rank: int = 0
    launcher: str = ""  # as messages name it
    warning: str = ""  # why a process that is alone may have been meant as a rank

    @property
    def is_node_reporter(self) -> bool:
        """Whether it is the one on its node that shows an error which all ranks have."""
        return self.size == 1 or self.local_rank == 0


def get_rank_info() -> RankInfo:
    if "TORCHELASTIC_RUN_ID" in os.environ and (place := _read(TORCHRUN, "RANK", "WORLD_SIZE", "LOCAL_RANK")):
        return place
    alone = RankInfo(local_rank=_number("LOCAL_RANK") or 0)  # that still chooses its GPU
    if (dist := sys.modules.get("torch.distributed")) and dist.is_initialized():  # by a script, or an earlier run
        return RankInfo(dist.get_rank(), dist.get_world_size(), alone.local_rank, "the process group")
    if os.environ.get("WORLD_SIZE") == "1" or _is_notebook():
        return alone
    # The first come from deepspeed, a Kubernetes operator or the user's own script.
    candidates = [_read(_VARIABLES, "RANK", "WORLD_SIZE", "LOCAL_RANK")]
    candidates += [_read(*names) for names in _TASK_LAUNCHERS if names[-1] in os.environ]
    if (task := next(filter(None, candidates), None)) is None or task.size == 1:
        return alone
    if task.launcher == "srun" and "SLURM_PTY_PORT" in os.environ:  # a shell, which runs as one task alone
        return alone
    if os.environ.get("MASTER_ADDR"):
        return task
    warning = (
        f"This process is one of {task.size} tasks according to {task.launcher}, and each trains by itself because "
        "MASTER_ADDR is not set. For one job, set it to the first node's address, or start one torchrun on each node, "
        "as launch/slurm.sh does."
    )
    return replace(alone, launcher=task.launcher, warning=warning)


def export_rank_variables(place: RankInfo) -> None:
    """In the variables that torch and DeepSpeed read."""
    os.environ |= {"RANK": str(place.rank), "WORLD_SIZE": str(place.size), "LOCAL_RANK": str(place.local_rank)}
    if place.size > 1:
        os.environ.setdefault("MASTER_PORT", "29500")
    # DeepSpeed refuses one that differs, as that of torchrun's task does.
    if "OMPI_COMM_WORLD_LOCAL_RANK" in os.environ:
        os.environ["OMPI_COMM_WORLD_LOCAL_RANK"] = str(place.local_rank)


def check_master_address(place: RankInfo) -> None:
    """Tasks of srun or mpirun may each be a run of their own, but a RANK among several has no such meaning."""
    if place.warning and place.launcher == _VARIABLES:
        raise UserError(
            f"RANK={os.environ['RANK']} and WORLD_SIZE={os.environ['WORLD_SIZE']} make this process one rank of a job, "
            "but MASTER_ADDR is not set. Set it to the first node's address, or set WORLD_SIZE=1 to run alone."
        )


def forbid_restart(reason: str) -> None:
    """Leave `reason` in the file where torchrun looks for a rank's error. The agent of launch/torchrun.sh heeds it."""
    if path := os.environ.get("TORCHELASTIC_ERROR_FILE"):
        with contextlib.suppress(OSError):
            write_atomically(Path(path), json.dumps({"message": reason, "timestamp": int(time.time())}))


def without_launcher_flags(arguments: list[str]) -> list[str]:
    """torch.distributed.launch and deepspeed add --local-rank or --local_rank, and set LOCAL_RANK as well."""
    flags, kept = ("--local-rank", "--local_rank"), []
    for previous, argument in zip(["", *arguments], arguments, strict=False):
        if previous not in flags and argument.partition("=")[0] not in flags:
            kept.append(argument)
    return kept


def _read(launcher: str, rank_name: str, size_name: str, local_name: str) -> RankInfo | None:
    rank, size = _number(rank_name), _number(size_name)
    if rank is None or size is None or rank >= size:
        return None
    return RankInfo(rank, size, _number(local_name) or 0, launcher)


def _number(name: str) -> int | None:
    return int(text) if (text := os.environ.get(name, "")).isdecimal() else None


def _is_notebook() -> bool:
    return "ipykernel.kernelapp" in sys.modules and multiprocessing.parent_process() is None
