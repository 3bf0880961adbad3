"""Choosing this process's device.

A GPU that torch cannot use is an error that names the cause, and never a silent run on the CPU.
"""

import os
import re
import subprocess
import warnings

import torch

from gptoss_train.errors import UserError
from gptoss_train.launcher import get_rank_info

# The values of CUDA_VISIBLE_DEVICES that hide all GPUs. Slurm sets the last for a job that asked for none.
_NO_VISIBLE_DEVICES = ("", "-1", "NoDevFiles")
_ADVICE = "Install a build of torch that suits the GPU and its driver, as launch/setup.sh does, or use device=cpu."


def choose_device(requested: str) -> torch.device:
    """Return the device for the setting `device`, which is "cpu", "cuda" or "auto".

    A rank's GPU is the one with its local rank as index. "auto" gives the CPU only if the machine has no GPU, or if
    CUDA_VISIBLE_DEVICES hides them all.
    """
    if requested == "cpu":
        return torch.device("cpu")

    # When the driver fails to start, torch only warns.
    with warnings.catch_warnings(record=True, action="always") as caught:
        is_available = torch.cuda.is_available()
    if not is_available:
        torch_warnings = [str(warning.message) for warning in caught or ()]
        _check_cpu_fallback(requested, torch_warnings)
        return torch.device("cpu")

    index = get_rank_info().local_rank
    _check_gpu(requested, index)
    return torch.device("cuda", index)


def _check_cpu_fallback(requested: str, torch_warnings: list[str]) -> None:
    """Raise unless the CPU is what the user would want, given that torch sees no GPU."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    are_gpus_hidden = visible in _NO_VISIBLE_DEVICES
    if not are_gpus_hidden:
        cause = _explain_unusable_gpu(torch_warnings)
        if cause:
            raise UserError(f"device={requested}, but {cause}. {_ADVICE}")

    if requested == "auto":
        return
    if are_gpus_hidden:
        raise UserError(
            f"device=cuda, but CUDA_VISIBLE_DEVICES={visible} hides every GPU. Unset it, or use device=cpu."
        )
    raise UserError("device=cuda, but torch sees no GPU. Check the driver and torch's build, or use device=cpu.")


def _check_gpu(requested: str, index: int) -> None:
    """Raise unless this node has a GPU with that index, and torch has kernels for it."""
    count = torch.cuda.device_count()
    if index >= count:
        raise UserError(
            f"Local rank {index} has no GPU: this node has {count}. Use --nproc-per-node {count}, or unset a stray "
            "LOCAL_RANK. Under srun, use --gpus-per-node and not --gpus-per-task."
        )

    major, minor = torch.cuda.get_device_capability(index)
    if not _has_kernels(10 * major + minor):
        name = torch.cuda.get_device_name(index)
        architectures = ", ".join(torch.cuda.get_arch_list())
        raise UserError(
            f"device={requested}, but torch {torch.__version__} has no kernels for {name} "
            f"(sm_{major}{minor}), only for {architectures}. {_ADVICE}"
        )


def _explain_unusable_gpu(torch_warnings: list[str]) -> str | None:
    """Return why torch sees no GPU, or None if the machine shows none either."""
    gpu, driver = _query_nvidia_smi()
    init_failures = [text for text in torch_warnings if text.startswith("CUDA initialization")]
    if not gpu and not init_failures:
        return None

    if init_failures:
        first_sentence = re.split(r"\. |\n| \(Triggered", init_failures[0])[0]
        cause = first_sentence.rstrip(".")
    elif not torch.version.cuda:
        cause = "it is built without CUDA"
    else:
        cause = f"it is built for CUDA {torch.version.cuda} and finds no device"
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        if visible:
            cause += f" in CUDA_VISIBLE_DEVICES={visible}"

    hardware = f"{gpu} with driver {driver}" if gpu else "GPU"
    return f"torch {torch.__version__} cannot use this machine's {hardware}: {cause}"


def _query_nvidia_smi() -> tuple[str, str]:
    """Return the first GPU's name and the driver's version. Both are empty if the driver reports no GPU."""
    try:
        process = subprocess.run(
            ["nvidia-smi", "--query-gpu=name,driver_version", "--format=csv,noheader"],
            capture_output=True,
            text=True,
            check=True,
            timeout=60,
        )
    except (OSError, subprocess.SubprocessError):
        return "", ""
    first_line = process.stdout.partition("\n")[0]
    name, _, driver = first_line.partition(", ")
    return name, driver


def _has_kernels(capability: int) -> bool:
    """Return whether this build of torch runs on a GPU of a compute capability, such as 90 for an H100."""
    targets = re.findall(r"(sm|compute)_(\d+)", " ".join(torch.cuda.get_arch_list()))
    if not targets:
        # ROCm's builds name their targets in another way.
        return True

    # Machine code (sm) runs on later GPUs of its own generation, and PTX (compute) on any later GPU.
    for kind, number in targets:
        built_for = int(number)
        is_same_generation = built_for // 10 == capability // 10
        if built_for <= capability and (kind == "compute" or is_same_generation):
            return True
    return False
