"""The launch scripts, with real torchrun nodes on loopback."""

import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from tests.support.ranks import PATIENCE, ROOT, environment, wait_until
from tests.support.runs import thorough

ENDLESS = ("stages.pretrain.steps=1000000", "checkpoint.every_steps=5")


@pytest.fixture
def launch(tmp_path, master_port):
    started = []

    def start(script, arguments, cwd=tmp_path, **variables):
        settings = {"PYTHON": sys.executable, "NPROC_PER_NODE": "1", "MASTER_ADDR": "127.0.0.1"} | variables
        log = tmp_path / f"node{len(started)}.log"
        with log.open("w") as file:
            command = [ROOT / "launch" / script, *arguments]
            process = subprocess.Popen(command, cwd=cwd, env=environment(**settings), stdout=file, stderr=file)
        process.log = log
        started.append(process)
        return process

    yield start
    for process in started:
        process.kill()
        process.wait()


def two_nodes(launch, arguments, static, folders=None, **variables):
    shared = {"NNODES": "2", **variables}
    own = [
        ({"NODE_RANK": str(node)} if static else {}) | ({"cwd": folders[node]} if folders else {}) for node in (0, 1)
    ]
    return [launch("torchrun.sh", arguments, **shared, **each) for each in own]


def finished(*nodes):
    return [node.wait(PATIENCE) for node in nodes], "".join(node.log.read_text() for node in nodes)


def workers(node):
    lists = Path(f"/proc/{node.pid}/task").glob("*/children")
    return [int(pid) for path in lists for pid in path.read_text().split()]


@pytest.mark.parametrize("static", [thorough(True, id="static"), pytest.param(False, id="c10d")])
def test_two_nodes_make_one_run_with_one_copy_of_each_line(launch, run, whole_run, static):
    statuses, output = finished(*two_nodes(launch, run.arguments("wandb.mode=auto"), static))
    assert statuses == [0, 0], output
    lines = output.splitlines()
    assert len(set(lines)) == len(lines) and output.count("Stage extend") == 1
    assert "deepspeed" not in output.lower() and "warn" not in output.lower() and "\x1b" not in output
    assert [row[2] for row in run.curve()] == pytest.approx([row[2] for row in whole_run.curve()], rel=1e-5)
    (wandb_run,) = run.dir.glob("wandb/offline-run-*")
    assert wandb_run.name.endswith(json.loads((run.dir / "run.json").read_text())["id"])
    assert (run.dir / "logs/train.log").read_text().count("Stage extend") == 1


@pytest.mark.thorough
@pytest.mark.parametrize("key", ["run.dir", "data.cache_dir"])
def test_a_folder_that_one_node_cannot_see_is_refused(launch, run, tmp_path, key):
    folders = [tmp_path / "first", tmp_path / "second"]
    for folder in folders:
        folder.mkdir()
    nodes = two_nodes(launch, run.arguments(f"{key}=relative"), True, folders)
    statuses, _ = finished(*nodes)
    assert all(statuses)
    for node in nodes:
        (line,) = [line for line in node.log.read_text().splitlines() if line.startswith("error: ")]
        assert "on rank 1" in line and key in line and "all nodes share" in line
    assert not [path for folder in folders for path in folder.rglob("*") if path.is_file()], "work was done first"


@pytest.mark.thorough
def test_an_error_on_one_rank_ends_every_node_with_its_message(launch, run, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(
        "import os\n"
        "if os.environ.get('RANK') == '1':\n"
        "    from gptoss_train.training import trainer\n"
        "    trainer.learning_rate = lambda stage, done: 1e-4 if done < 2 else {}['the third rate']\n"
    )
    nodes = two_nodes(launch, run.arguments(), True, PYTHONPATH=f"{ROOT}:{tmp_path}")
    statuses, _ = finished(*nodes)
    assert all(statuses)
    assert all("error: rank 1 failed: KeyError('the third rate')" in node.log.read_text() for node in nodes)


@pytest.mark.skipif(sys.platform != "linux", reason="finds the workers in /proc")
@pytest.mark.thorough
def test_max_restarts_recovers_from_a_killed_worker_and_sigterm_then_saves(launch, run):
    node = launch("torchrun.sh", run.arguments(*ENDLESS), NPROC_PER_NODE="2", MAX_RESTARTS="1", MASTER_PORT="")
    wait_until(run.checkpoint(5).exists, node)
    os.kill(workers(node)[-1], signal.SIGKILL)
    wait_until(lambda: "Stage pretrain" in node.log.read_text().partition("Resuming from")[2], node)
    node.terminate()
    _, output = finished(node)
    steps = [row["step"] for row in run.records()]
    assert steps == list(range(1, len(steps) + 1)) and steps[-1] == run.saved_steps()[-1] > 5
    assert "got SIGKILL" in output
    assert f"Stopped after step {steps[-1]}, because a signal arrived" in output


@pytest.mark.parametrize("signalled", [0, thorough(1)])
def test_signals_to_one_node_stop_both_with_a_save_and_no_traceback(launch, run, signalled):
    nodes = two_nodes(launch, run.arguments(*ENDLESS), static=False, MAX_RESTARTS="1")
    wait_until(run.checkpoint(5).exists, nodes[0])
    for number in (signal.SIGUSR1, signal.SIGTERM):
        nodes[signalled].send_signal(number)
        time.sleep(0.02)
    statuses, output = finished(*nodes)
    assert statuses[signalled] > 128 and statuses[1 - signalled] == 0, output
    assert f"Stopped after step {run.saved_steps()[-1]}," in output
    assert "Traceback" not in output and "frame #" not in output
    assert output.count("torchrun on ") == 1


@pytest.mark.thorough
def test_a_diverged_job_is_not_restarted(launch, run):
    statuses, output = finished(*two_nodes(launch, run.arguments("stages.pretrain.lr=10"), False, MAX_RESTARTS="2"))
    assert statuses == [1, 1] and output.count("Stage pretrain") == 1, output
    assert output.count("A restart would end in the same error") == 2


def stand_in_slurm(folder):
    """srun runs its command here, and scontrol notes what it was asked."""
    folder.mkdir()
    (folder / "srun").write_text('#!/bin/sh\nshift\nexec "$@"\n')
    (folder / "scontrol").write_text(f'#!/bin/sh\necho "$@" >> "{folder}/calls"\necho 127.0.0.1\n')
    for name in ("srun", "scontrol"):
        (folder / name).chmod(0o755)
    return {
        "PATH": f"{folder}:{os.environ['PATH']}", "SLURM_JOB_ID": "7", "SLURM_JOB_NODELIST": "here",
        "SLURM_JOB_NUM_NODES": "1", "SLURM_SUBMIT_DIR": str(ROOT), "MAX_RESTARTS": "0",
    }  # fmt: skip


@pytest.mark.thorough
def test_the_slurm_script_saves_and_requeues_at_the_time_limit_but_not_after_an_error(launch, run, tmp_path):
    variables = stand_in_slurm(tmp_path / "slurm")
    calls = tmp_path / "slurm/calls"
    statuses, output = finished(launch("slurm.sh", ["sead=1"], **variables))
    assert statuses == [1] and "Did you mean seed?" in output and "requeue" not in calls.read_text()

    job = launch("slurm.sh", run.arguments(*ENDLESS, "wandb.name='two words'"), **variables)
    wait_until(run.checkpoint(5).exists, job)
    job.send_signal(signal.SIGUSR1)
    statuses, output = finished(job)
    assert statuses == [0] and calls.read_text().splitlines()[-1] == "requeue 7"
    assert f"Stopped after step {run.saved_steps()[-1]}" in output
    assert "name: two words" in (run.dir / "config.yaml").read_text()
