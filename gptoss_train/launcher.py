"""Decides whether this process is one rank of a job, from the environment variables that launchers leave behind.

Shells, batch scripts and notebooks inherit such variables without being ranks, so no single variable proves anything.
torchrun's variables are always trusted. Another launcher's are trusted only if MASTER_ADDR is set too.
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

# Launchers, as messages name them.
TORCHRUN = "torchrun"
_SRUN = "srun"
_PLAIN_VARIABLES = "RANK and WORLD_SIZE"


@dataclass(frozen=True)
class RankInfo:
    """This process's rank, world size and launcher. The defaults describe a process that runs alone."""

    rank: int = 0
    size: int = 1
    """The world size."""
    local_rank: int = 0
    launcher: str = ""
    """What started the process, as messages name it."""
    warning: str = ""
    """A message for the user, if the process runs alone although a launcher started it as one of several."""

    @property
    def is_node_reporter(self) -> bool:
        """Whether this is the one rank on its node that shows an error which all ranks have."""
        return self.size == 1 or self.local_rank == 0


@dataclass(frozen=True)
class _LauncherVariables:
    """The names of the environment variables through which a launcher gives a process its rank and world size."""

    launcher: str
    rank: str = "RANK"
    size: str = "WORLD_SIZE"
    local_rank: str = "LOCAL_RANK"

    def read(self) -> RankInfo | None:
        """Return the ranks that the variables give, or None if they are missing or contradict each other."""
        rank = _read_number(self.rank)
        size = _read_number(self.size)
        if rank is None or size is None or rank >= size:
            return None
        return RankInfo(rank, size, _read_number(self.local_rank) or 0, self.launcher)


# The innermost launcher comes first, since mpirun starts its own daemons through srun.
_TASK_LAUNCHERS = (
    _LauncherVariables("mpirun", "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK"),
    _LauncherVariables("mpirun", "PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID"),
    # A batch script has no STEP variables, so it is not mistaken for a task.
    _LauncherVariables(_SRUN, "SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID"),
)


def get_rank_info() -> RankInfo:
    """Work out this process's rank, world size and launcher. It neither imports torch nor communicates."""
    if "TORCHELASTIC_RUN_ID" in os.environ:
        from_torchrun = _LauncherVariables(TORCHRUN).read()
        if from_torchrun:
            return from_torchrun

    # LOCAL_RANK chooses the GPU even of a process that runs alone.
    alone = RankInfo(local_rank=_read_number("LOCAL_RANK") or 0)

    # The user's script, or an earlier run in this process, may have joined a group already.
    dist = sys.modules.get("torch.distributed")
    if dist and dist.is_initialized():
        return RankInfo(dist.get_rank(), dist.get_world_size(), alone.local_rank, "the process group")

    if os.environ.get("WORLD_SIZE") == "1" or _is_notebook():
        return alone
    task = _read_other_launchers()
    if task is None or task.size == 1:
        return alone
    # `srun --pty` gives an interactive shell, which runs as one task by itself.
    if task.launcher == _SRUN and "SLURM_PTY_PORT" in os.environ:
        return alone
    if os.environ.get("MASTER_ADDR"):
        return task

    warning = (
        f"This process is one of {task.size} tasks according to {task.launcher}, and each trains by itself because "
        "MASTER_ADDR is not set. For one job, set it to the first node's address, or start one torchrun on each node, "
        "as launch/slurm.sh does."
    )
    return replace(alone, launcher=task.launcher, warning=warning)


def export_rank_variables(rank_info: RankInfo) -> None:
    """Set the environment variables from which torch and DeepSpeed read this process's rank and world size."""
    os.environ["RANK"] = str(rank_info.rank)
    os.environ["WORLD_SIZE"] = str(rank_info.size)
    os.environ["LOCAL_RANK"] = str(rank_info.local_rank)
    if rank_info.size > 1:
        os.environ.setdefault("MASTER_PORT", "29500")
    # DeepSpeed refuses a value that differs from LOCAL_RANK, as it does where mpirun has started torchrun.
    if "OMPI_COMM_WORLD_LOCAL_RANK" in os.environ:
        os.environ["OMPI_COMM_WORLD_LOCAL_RANK"] = str(rank_info.local_rank)


def check_master_address(rank_info: RankInfo) -> None:
    """Refuse RANK and WORLD_SIZE without MASTER_ADDR.

    The tasks of srun or mpirun get only a warning, since each may be meant as a separate run. RANK and WORLD_SIZE can
    only mean one job.
    """
    if rank_info.warning and rank_info.launcher == _PLAIN_VARIABLES:
        raise UserError(
            f"RANK={os.environ['RANK']} and WORLD_SIZE={os.environ['WORLD_SIZE']} make this process one rank of a job, "
            "but MASTER_ADDR is not set. Set it to the first node's address, or set WORLD_SIZE=1 to run alone."
        )


def forbid_restart(reason: str) -> None:
    """Tell the elastic agent of launch/torchrun.sh not to restart this job.

    The reason goes into the file where torchrun looks for a rank's error.
    """
    error_file = os.environ.get("TORCHELASTIC_ERROR_FILE")
    if not error_file:
        return
    record = {"message": reason, "timestamp": int(time.time())}
    with contextlib.suppress(OSError):
        write_atomically(Path(error_file), json.dumps(record))


def without_launcher_flags(arguments: list[str]) -> list[str]:
    """Drop the --local-rank or --local_rank that torch.distributed.launch and deepspeed add, with its value.

    Both launchers set LOCAL_RANK as well.
    """
    flags = ("--local-rank", "--local_rank")
    kept = []
    previous = ""
    for argument in arguments:
        is_flag = argument.partition("=")[0] in flags
        is_value_of_flag = previous in flags
        if not is_flag and not is_value_of_flag:
            kept.append(argument)
        previous = argument
    return kept


def _read_other_launchers() -> RankInfo | None:
    """Return the rank and world size from the innermost launcher other than torchrun, or None if there is none."""
    # Plain variables come from deepspeed, a Kubernetes operator or the user's own script.
    candidates = [_LauncherVariables(_PLAIN_VARIABLES)]
    candidates += [variables for variables in _TASK_LAUNCHERS if variables.local_rank in os.environ]
    for variables in candidates:
        rank_info = variables.read()
        if rank_info:
            return rank_info
    return None


def _read_number(variable: str) -> int | None:
    text = os.environ.get(variable, "")
    return int(text) if text.isdecimal() else None


def _is_notebook() -> bool:
    """Return whether this is a Jupyter kernel, and not a worker process that one has started."""
    return "ipykernel.kernelapp" in sys.modules and multiprocessing.parent_process() is None
