"""Hydra's own options, under a program that has commands."""

import os
import subprocess
import sys

import pytest
import yaml

from gptoss_train import compose
from tests.support.runs import command

TWO_ENTRIES = ["+stages.pretrain.mixture.b.source=main", "+stages.pretrain.mixture.a.source=main"]


def test_a_sweep_keeps_every_entry_that_the_command_line_adds(run):
    more = ["+stages.late.steps=1", "+stages.last.steps=1", "run.stop_at_step=1"]
    run.train("--multirun", "seed=1,2", *TWO_ENTRIES, *more)
    for seed in (1, 2):
        stages = yaml.safe_load((run.dir / f"seed={seed}/config.yaml").read_text())["stages"]
        assert list(stages) == ["pretrain", "extend", "late", "last"]
        assert list(stages["pretrain"]["mixture"]) == ["b", "a"]


def test_an_entry_that_is_deleted_and_added_again_goes_last():
    config = compose(["+stages.late.steps=1", "~stages.extend", "+stages.extend.steps=2"])
    assert [(name, stage.steps) for name, stage in config.stages.items()][1:] == [("late", 1), ("extend", 2)]


def test_the_settings_of_each_job_of_a_sweep_can_be_shown():
    shown = command("train", ["--multirun", "seed=1,2", *TWO_ENTRIES, "--cfg", "job"])["out"]
    jobs = list(yaml.safe_load_all(shown))
    assert [(job["seed"], list(job["stages"]["pretrain"]["mixture"])) for job in jobs] == [
        (1, ["b", "a"]),
        (2, ["b", "a"]),
    ]


def test_a_glob_sweeps_over_a_groups_options(tmp_path):
    assert command("plan", ["--multirun", "optimizer=glob(*)", f"out={tmp_path}/plan.json"])["error"] is None
    names = sorted(str(path.relative_to(tmp_path)) for path in tmp_path.rglob("*.json"))
    assert len(names) == 2 and "adamw" in names[0] and "muon" in names[1]


def test_a_sweep_leaves_a_file_of_hydras_name_alone(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (mine := tmp_path / "runs/multirun.yaml").parent.mkdir()
    mine.write_text("mine")
    assert command("plan", ["--multirun", "seed=1,2"])["error"] is None
    assert mine.read_text() == "mine"


@pytest.mark.parametrize(
    "flags", [["--resolve"], ["--run", "--multirun"], ["--cfg", "job", "--info"], ["--experimental-rerun", "a.pickle"]]
)
def test_options_that_cannot_work_are_refused_by_name(flags):
    assert flags[0] in command("train", flags)["error"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["experiment=null"], "experiment=null is not an option"),
        (["--multirun", "recipe=quickstart,null"], "recipe=null is not an option"),
        (["experiment=7"], """quote it: 'experiment="7"'"""),
    ],
)
def test_a_groups_option_that_is_no_name_is_refused(arguments, message):
    assert message in command("train", arguments)["error"]


def test_bash_completes_commands_keys_and_groups(tmp_path):
    (program := tmp_path / "gptoss").write_text(f'#!/bin/sh\nexec "{sys.executable}" -m gptoss_train "$@"\n')
    program.chmod(0o755)
    script = """
        eval "$(gptoss train -sc install=bash)"
        function=$(complete -p gptoss | sed 's/.*-F \\([^ ]*\\).*/\\1/')
        for line in 'gptoss ex' 'gptoss export form' 'gptoss train +stages.more.steps=1 optimizer=m'; do
            typed=($line)
            COMP_LINE=$line COMP_POINT=${#line} COMP_CWORD=$((${#typed[@]} - 1)) $function
            echo "${COMPREPLY[*]}"
        done
    """
    environment = os.environ | {"PATH": f"{tmp_path}:{os.environ['PATH']}"}
    done = subprocess.run(["bash", "-c", script], env=environment, capture_output=True, text=True, check=True)
    assert done.stdout.splitlines() == ["export", "format=", "optimizer=muon"], done.stderr
