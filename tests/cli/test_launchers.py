"""Which variables make a process one rank of a job."""

import os
import subprocess
import sys
import types

import pytest

from gptoss_train.errors import UserError
from gptoss_train.launcher import check_master_address, get_rank_info, without_launcher_flags
from tests.support.ranks import PATIENCE, environment
from tests.support.runs import GPTOSS, thorough

ADDRESS = "MASTER_ADDR=127.0.0.1"
SRUN = "SLURM_PROCID=5 SLURM_NTASKS=8 SLURM_STEP_NUM_TASKS=8 SLURM_LOCALID=1"
OPEN_MPI = "OMPI_COMM_WORLD_RANK=2 OMPI_COMM_WORLD_SIZE=4 OMPI_COMM_WORLD_LOCAL_RANK=0"


def variables(text):
    return dict(pair.split("=") for pair in text.split())


@pytest.fixture
def place(monkeypatch):
    monkeypatch.delitem(sys.modules, "torch.distributed", raising=False)

    def under(text):
        with monkeypatch.context() as patch:
            patch.setattr(os, "environ", variables(text))
            found = get_rank_info()
            check_master_address(found)
        return found

    return under


@pytest.mark.parametrize(
    ("left", "expected"),
    [
        (f"TORCHELASTIC_RUN_ID=x RANK=3 WORLD_SIZE=16 LOCAL_RANK=3 {ADDRESS} {OPEN_MPI} {SRUN}", (3, 16, 3)),
        (f"RANK=9 WORLD_SIZE=16 LOCAL_RANK=1 {ADDRESS} {SRUN}", (9, 16, 1)),  # deepspeed
        (f"RANK=2 WORLD_SIZE=4 {ADDRESS}", (2, 4, 0)),  # a Kubernetes operator
        (f"{SRUN} {ADDRESS}", (5, 8, 1)),
        (f"{OPEN_MPI} {SRUN} {ADDRESS}", (2, 4, 0)),
        (f"{OPEN_MPI} {SRUN} {ADDRESS} SLURM_PTY_PORT=1", (2, 4, 0)),
        (f"PMI_RANK=3 PMI_SIZE=4 MPI_LOCALRANKID=1 {ADDRESS}", (3, 4, 1)),
        (f"PMI_RANK=5 PMI_SIZE=8 {SRUN} {ADDRESS}", (5, 8, 1)),  # srun --mpi=pmi2
    ],
)
def test_the_innermost_launcher_counts(place, left, expected):
    found = place(left)
    assert (found.rank, found.size, found.local_rank) == expected


@pytest.mark.parametrize(
    "left",
    [
        "RANK=3", "LOCAL_RANK=1", "LOCAL_RANK=-1 RANK=-1 WORLD_SIZE=", f"WORLD_SIZE=8 {ADDRESS}", "RANK=master",
        "TORCHELASTIC_RUN_ID=x", f"SLURM_PROCID=0 SLURM_NTASKS=8 SLURM_LOCALID=0 {ADDRESS}",
        f"{SRUN} {ADDRESS} SLURM_PTY_PORT=1", f"{SRUN} {ADDRESS} WORLD_SIZE=1",
    ],
)  # fmt: skip
def test_stray_variables_leave_a_process_alone_and_able_to_report(place, left):
    found = place(left)
    assert (found.rank, found.size, found.is_node_reporter, found.warning) == (0, 1, True, "")


def test_a_notebook_in_a_pod_is_alone(place, monkeypatch):
    monkeypatch.setitem(sys.modules, "ipykernel.kernelapp", types.ModuleType("kernelapp"))
    monkeypatch.setattr("multiprocessing.parent_process", lambda: None)
    assert place(f"RANK=2 WORLD_SIZE=4 {ADDRESS}").size == 1


def test_without_an_address_tasks_are_warned_and_ranks_are_refused(place):
    assert place(SRUN).size == 1 and "srun" in place(SRUN).warning and "MASTER_ADDR" in place(OPEN_MPI).warning
    with pytest.raises(UserError, match=r"RANK=1 and WORLD_SIZE=2 .* MASTER_ADDR"):
        place("RANK=1 WORLD_SIZE=2")


def test_the_flag_of_older_launchers_is_dropped_wherever_it_stands():
    given = ["--local-rank=1", "train", "seed=1", "--local_rank", "1", "--multirun", "--local_rank=1"]
    assert without_launcher_flags(given) == ["train", "seed=1", "--multirun"]


@pytest.mark.parametrize(
    "task",
    [
        "SLURM_PROCID={0} SLURM_STEP_NUM_TASKS=2 SLURM_LOCALID={0}",
        thorough("RANK={0} WORLD_SIZE=2 LOCAL_RANK={0} " + OPEN_MPI),
    ],
)
def test_tasks_of_another_launcher_make_one_job(run, whole_run, master_port, task):
    command = [*GPTOSS, "--local_rank=0", "train", *run.arguments()]
    tasks = [subprocess.Popen(command, env=environment(**variables(f"{ADDRESS} {task.format(n)}"))) for n in (0, 1)]
    assert [each.wait(PATIENCE) for each in tasks] == [0, 0] and len(list(run.checkpoint(7).glob("rank-*"))) == 2
    assert [row[2] for row in run.curve()] == pytest.approx([row[2] for row in whole_run.curve()], rel=1e-5)
