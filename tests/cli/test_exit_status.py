"""The status says whether a run is safe, and the launch scripts heed it."""

import contextlib
import os
import shutil
import subprocess
import sys
from unittest import mock

import pytest

from tests.support.ranks import PATIENCE, ROOT, environment


def ending(arguments, is_store_away=False):
    """Runs on each rank. Returns the command's status, why it forbids a restart, and its alerts."""
    from gptoss_train.cli import main

    statuses = [0]
    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.object(sys, "argv", ["gptoss", "train", *arguments]))
        stack.enter_context(mock.patch.object(main, "_exit", statuses.append))
        stack.enter_context(mock.patch.object(main, "time"))
        forbid = stack.enter_context(mock.patch.object(main, "forbid_restart"))
        alert = stack.enter_context(mock.patch("gptoss_train.metrics.wandb_logger.WandbLogger.alert"))
        if is_store_away:
            stack.enter_context(mock.patch("gptoss_train.remote.filesystem.PATIENCE_SECONDS", 0))
            stack.enter_context(
                mock.patch("fsspec.implementations.local.LocalFileSystem.info", side_effect=TimeoutError)
            )
        main.main()
    return {"status": statuses[-1], "restarts": not forbid.called, "alerts": str(alert.mock_calls)}


def block(store, step):
    """Put a file where that step's folder belongs."""
    obstacle = store / f"checkpoints/step-{step:08d}"
    obstacle.parent.mkdir(parents=True)
    shutil.copy(__file__, obstacle)
    return obstacle


def test_a_failed_last_upload_has_its_own_status_and_an_alert_and_the_same_command_mends_it(stopped_at, tmp_path):
    run, obstacle = stopped_at(6), block(tmp_path / "store", 7)
    arguments = run.arguments(f"checkpoint.upload=file://{tmp_path}/store")
    ended = run.ranks(2, ending, arguments=arguments)
    assert [(each["status"], each["restarts"]) for each in ended] == [(74, True)] * 2
    assert "step-00000007 was not uploaded" in ended[0]["alerts"]
    obstacle.unlink()
    assert run.ranks(1, ending, arguments=arguments)[0]["status"] == 0
    assert (obstacle / "manifest.json").read_bytes() == (run.checkpoint(7) / "manifest.json").read_bytes()


class AskToStop:
    def on_step(self, run, metrics):
        (run.dir / "STOP").touch()


def test_a_stopped_sweep_whose_upload_failed_ends_and_is_not_restarted(run, tmp_path):
    block(tmp_path / "store/seed=1", 1)
    settings = (f"checkpoint.upload=file://{tmp_path}/store", f"callbacks.stop._target_={__name__}.AskToStop")
    (ended,) = run.ranks(1, ending, arguments=["--multirun", *run.arguments("seed=1,2", *settings)])
    assert (ended["status"], ended["restarts"]) == (74, False)
    assert not (run.dir / "seed=2").exists()


def test_with_an_empty_folder_a_store_that_is_away_fails_every_rank_for_a_restart(run, tmp_path):
    arguments = run.arguments(f"checkpoint.upload=file://{tmp_path}/store", "run.stop_at_step=1")
    ended = run.ranks(2, ending, arguments=arguments, is_store_away=True)
    assert [(each["status"], each["restarts"]) for each in ended] == [(75, True)] * 2
    assert not run.dir.exists()


def test_a_command_that_needs_the_uploads_settings_also_fails_for_a_restart(run, tmp_path):
    arguments = [f"run.dir={run.dir}", f"checkpoint.upload=file://{tmp_path}/store", "run.until=a_stored_stage"]
    assert run.ranks(1, ending, arguments=arguments, is_store_away=True)[0]["status"] == 75


def test_torchrun_passes_on_the_status_of_its_ranks(tmp_path):
    launcher = [sys.executable, "-m", "gptoss_train.cli.torchrun", "--standalone", "--local-addr=127.0.0.1"]
    command = [*launcher, "--nproc-per-node=2", "--no-python", "sh", "-c", "exit 74"]
    assert subprocess.run(command, env=environment(), timeout=PATIENCE).returncode == 74


@pytest.mark.parametrize(("status", "requeues"), [(75, 2), (74, 0)])
def test_slurm_requeues_a_few_times_for_a_store_that_is_away_and_for_nothing_else(tmp_path, status, requeues):
    scripts = {"srun": f"exit {status}", "scontrol": f'echo "$@" >> "{tmp_path}/calls"', "sleep": ""}
    for name, body in scripts.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{body}\n")
        (tmp_path / name).chmod(0o755)
    variables = {
        "PATH": f"{tmp_path}:{os.environ['PATH']}", "SLURM_JOB_ID": "7", "SLURM_JOB_NODELIST": "here",
        "SLURM_JOB_NUM_NODES": "1", "SLURM_SUBMIT_DIR": str(tmp_path), "STORE_REQUEUES": "2",
    }  # fmt: skip
    statuses = [
        subprocess.run([ROOT / "launch/slurm.sh"], env=variables, timeout=PATIENCE).returncode for _ in range(3)
    ]
    assert statuses == [0] * requeues + [status] * (3 - requeues)
    assert (tmp_path / "calls").read_text().count("requeue 7") == requeues
