"""launch/gpu_check.sh: what it would run on a node's GPUs, and its rehearsal on simulated ones."""

import json
import re
import subprocess
import sys

import pytest

from gptoss_train.config.commands import ClusterConfig
from gptoss_train.config.model import ModelConfig
from gptoss_train.errors import UserError
from gptoss_train.planning.hardware import Cluster
from gptoss_train.tools.bench.trials import list_candidates
from tests.bench.hardware import compose
from tests.support.ranks import ROOT, environment


def gpu_check(python, *arguments, parts="bench_20b", **variables):
    """Returns what it printed. With no `parts` it runs them all."""
    variables = environment(PYTHON=str(python), PARTS=parts, **variables)
    done = subprocess.run([ROOT / "launch/gpu_check.sh", *arguments], env=variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert all(f"{part}: passed" in done.stdout for part in parts.split())
    return done.stdout


@pytest.fixture(scope="module")
def overrides(tmp_path_factory):
    """Those that the script gives to `bench` when Python says that it sees a GPU."""
    folder = tmp_path_factory.mktemp("gpu_check")
    python = folder / "python"
    python.write_text('#!/bin/sh\nprintf "%s\\n" "$@"\n')
    python.chmod(0o755)
    gpu_check(python, folder)
    launcher, _, rest = (folder / "bench_20b.txt").read_text().partition("-m\ngptoss_train\nbench\n")
    assert "torch.distributed.run" in launcher and "--nproc-per-node\ngpu\n" in launcher
    return rest.splitlines()


def tried(overrides, **cluster):
    config, cluster = compose(*overrides), Cluster.from_config(ClusterConfig(**cluster))
    (candidate,) = list_candidates(config, config.model, None, cluster, lambda more: compose(*overrides, *more))
    return candidate


def test_eight_gpus_run_the_whole_of_20b_as_shipped(overrides):
    candidate = tried(overrides, gpus=8)
    assert candidate.model == ModelConfig() and candidate.overrides == []
    assert [work.stage.seq_len for work in candidate.plan.stage_plans] == [4096, 131_072]


@pytest.mark.parametrize("gpus", [1, 4])
def test_fewer_gpus_run_a_slice_that_fits(overrides, gpus):
    candidate = tried(overrides, gpus=gpus)
    layers = candidate.config.model.num_hidden_layers
    assert candidate.model == candidate.config.model == ModelConfig(num_hidden_layers=layers)
    assert 2 * gpus <= layers < 24 and candidate.plan.fits_all()


def test_a_gpu_that_holds_no_slice_is_told_so(overrides):
    with pytest.raises(UserError, match="Not even 2 layer"):
        tried(overrides, gpus=1, gpu_memory_gib=4)


@pytest.fixture
def bare_machine(tmp_path):
    """A search path on which the packages that the script says it does not need are missing."""
    for name in ("wandb", "datasets", "lm_eval"):
        (tmp_path / f"{name}.py").write_text(f"raise ModuleNotFoundError('No module named {name}', name='{name}')")
    return str(tmp_path)


def test_the_rehearsal_passes_every_test_of_the_kernels(simulated_gpu, bare_machine, tmp_path):
    out = gpu_check(sys.executable, "--rehearse", tmp_path, parts="kernel_tests", PYTHONPATH=bare_machine)
    assert re.search(r"= \d\d passed in ", out), out


@pytest.mark.thorough
def test_the_rehearsal_takes_real_steps_of_both_stages_on_two_ranks(simulated_gpu, bare_machine, tmp_path):
    gpu_check(sys.executable, "--rehearse", tmp_path, PYTHONPATH=bare_machine)
    found = json.loads((tmp_path / "bench_20b.json").read_text())
    assert list(found["stages"]) == ["pretrain", "extend"] and len(found["hardware"]["hosts"]) == 2
    assert found["hardware"]["device"] == "Simulated H100"
    assert all(stage["tokens_per_second"] > 0 for stage in found["stages"].values())


def test_the_script_runs_every_file_of_tests_that_needs_a_gpu():
    script = (ROOT / "launch/gpu_check.sh").read_text()
    needing = [
        path for path in ROOT.glob("tests/**/test_*.py") if re.search(r"mark\.gpu|gpu_r(anks|un)\b", path.read_text())
    ]
    assert needing and all(str(path.relative_to(ROOT)) in script for path in needing)


@pytest.mark.thorough
def test_the_whole_rehearsal_passes(simulated_gpu, bare_machine, tmp_path):
    out = gpu_check(sys.executable, "--rehearse", tmp_path, parts="", PYTHONPATH=bare_machine)
    assert "step_20b_slice: passed" in out
