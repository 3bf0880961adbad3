"""Which device a process takes, on machines that stand-ins describe."""

import subprocess
import sys
import warnings

import pytest
import torch

from gptoss_train.distributed.mesh import choose_device
from gptoss_train.errors import UserError
from tests.support.nvidia import path_with_gpus
from tests.support.ranks import ROOT, environment

CPU = torch.device("cpu")
CU126 = ["sm_50", "sm_60", "sm_70", "sm_75", "sm_80", "sm_86", "sm_90"]
CU130 = ["sm_75", "sm_80", "sm_86", "sm_90", "sm_100", "sm_120"]


@pytest.fixture(autouse=True)
def torch_sees_no_gpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    for name in ("CUDA_VISIBLE_DEVICES", "LOCAL_RANK"):
        monkeypatch.delenv(name, raising=False)


@pytest.fixture
def h100(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", path_with_gpus(tmp_path, "550.54.15", "9.0"))


@pytest.fixture
def old_driver(monkeypatch):
    def is_available():
        warnings.warn(
            "CUDA initialization: The NVIDIA driver on your system is too old (found version 12040). Please update "
            "your GPU driver. (Triggered internally at /pytorch/c10/cuda/CUDAFunctions.cpp:119.)",
            stacklevel=1,
        )
        return False

    monkeypatch.setattr(torch.cuda, "is_available", is_available)


@pytest.mark.parametrize("has_nvidia_smi", [False, True], ids=["laptop", "login node"])
def test_a_machine_with_no_gpu_gets_the_cpu(monkeypatch, tmp_path, has_nvidia_smi):
    monkeypatch.setenv("PATH", path_with_gpus(tmp_path, "580.65.06") if has_nvidia_smi else str(tmp_path))
    assert choose_device("auto") == CPU
    with pytest.raises(UserError, match="device=cuda, but torch sees no GPU"):
        choose_device("cuda")


@pytest.mark.parametrize("requested", ["auto", "cuda"])
@pytest.mark.parametrize(("cuda", "cause"), [(None, "built without CUDA"), ("13.0", "built for CUDA 13.0")])
def test_a_gpu_that_only_nvidia_smi_sees_is_an_error(monkeypatch, h100, requested, cuda, cause):
    monkeypatch.setattr(torch.version, "cuda", cuda)
    with pytest.raises(UserError, match=f"device={requested}.* Stand-in with driver 550.54.15.*{cause}.*device=cpu"):
        choose_device(requested)
    assert choose_device("cpu") == CPU


def test_torchs_warning_is_enough_and_is_given_as_the_cause(monkeypatch, tmp_path, old_driver):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(UserError, match=r"too old \(found version 12040\)\. Install .*device=cpu"):
        choose_device("auto")


def test_a_visible_device_that_does_not_exist_is_named(monkeypatch, h100):
    monkeypatch.setattr(torch.version, "cuda", "12.6")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "8")
    with pytest.raises(UserError, match="CUDA_VISIBLE_DEVICES=8"):
        choose_device("auto")


@pytest.mark.parametrize("visible", ["", "-1", "NoDevFiles"])
def test_gpus_hidden_on_purpose_leave_the_cpu(monkeypatch, h100, old_driver, visible):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert choose_device("auto") == CPU
    with pytest.raises(UserError, match=f"CUDA_VISIBLE_DEVICES={visible} hides"):
        choose_device("cuda")


@pytest.mark.parametrize(
    ("built_for", "capability", "runs"),
    [(CU130, (9, 0), True), (CU130, (8, 9), True), (CU130, (10, 3), True), (CU130, (7, 0), False),
     (CU126, (7, 0), True), (CU126, (10, 0), False), (["sm_90a"], (9, 0), True),
     (["sm_90", "compute_90"], (12, 0), True), (["gfx942"], (9, 4), True)],
)  # fmt: skip
def test_a_gpu_is_taken_only_if_torch_has_kernels_for_it(monkeypatch, built_for, capability, runs):
    monkeypatch.setenv("LOCAL_RANK", "1")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: built_for)
    monkeypatch.setattr(torch.cuda, "get_device_capability", {1: capability}.get)
    monkeypatch.setattr(torch.cuda, "get_device_name", {1: "the second GPU"}.get)
    if runs:
        assert choose_device("auto") == torch.device("cuda", 1)
    else:
        with pytest.raises(UserError, match=r"no kernels for the second GPU .*device=cpu"):
            choose_device("auto")


@pytest.mark.parametrize(
    "command",
    [
        [sys.executable, "-m", "gptoss_train", "train"],
        [sys.executable, "-m", "gptoss_train", "eval", "source=run"],
        [sys.executable, "-m", "gptoss_train", "generate", "source=run"],
        [ROOT / "launch/torchrun.sh"],
    ],
    ids=["train", "eval", "generate", "torchrun.sh"],
)
def test_each_command_refuses_an_unusable_gpu_in_one_line(h100, tmp_path, command):
    # No machine has this GPU, so torch finds none even where the tests have a real one.
    variables = environment(CUDA_VISIBLE_DEVICES="999", PYTHON=sys.executable, NPROC_PER_NODE="")
    result = subprocess.run(command, cwd=tmp_path, env=variables, capture_output=True, text=True)
    (line,) = result.stderr.splitlines()
    assert result.returncode == 1 and line.startswith("error: ") and "driver 550.54.15" in line and "device=cpu" in line


def test_torchrun_asks_for_the_number_of_ranks_where_there_is_no_gpu(tmp_path):
    variables = environment(PYTHON=sys.executable, NPROC_PER_NODE="")
    result = subprocess.run([ROOT / "launch/torchrun.sh"], cwd=tmp_path, env=variables, capture_output=True, text=True)
    assert result.returncode == 1 and "shows no GPU" in result.stderr and "NPROC_PER_NODE=2" in result.stderr
