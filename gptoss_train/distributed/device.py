"""Choosing this process's device. A GPU that torch cannot use is an error, never a silent run on the CPU."""

import os
import re
import subprocess
import warnings

import torch

from gptoss_train.errors import UserError
from gptoss_train.launcher import get_rank_info

_HIDDEN = ("", "-1", "NoDevFiles")  # the last is Slurm's, for a job that asked for no GPU
_WAY_OUT = "Install a build of torch that suits the GPU and its driver, as launch/setup.sh does, or use device=cpu."


def choose_device(requested: str) -> torch.device:
    if requested == "cpu":
        return torch.device("cpu")
    # When the driver fails to start, torch only warns.
    with warnings.catch_warnings(record=True, action="always") as caught:
        available = torch.cuda.is_available()
    if not available:
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        if visible not in _HIDDEN and (cause := _why_unusable([str(warning.message) for warning in caught or ()])):
            raise UserError(f"device={requested}, but {cause}. {_WAY_OUT}")
        if requested == "auto":
            return torch.device("cpu")
        if visible in _HIDDEN:
            raise UserError(
                f"device=cuda, but CUDA_VISIBLE_DEVICES={visible} hides every GPU. Unset it, or use device=cpu."
            )
        raise UserError("device=cuda, but torch sees no GPU. Check the driver and torch's build, or use device=cpu.")
    index, count = get_rank_info().local_rank, torch.cuda.device_count()
    if index >= count:
        raise UserError(
            f"Local rank {index} has no GPU: this node has {count}. Use --nproc-per-node {count}, or unset a stray "
            "LOCAL_RANK. Under srun, use --gpus-per-node and not --gpus-per-task."
        )
    major, minor = torch.cuda.get_device_capability(index)
    if not _has_kernels(10 * major + minor):
        raise UserError(
            f"device={requested}, but torch {torch.__version__} has no kernels for {torch.cuda.get_device_name(index)} "
            f"(sm_{major}{minor}), only for {', '.join(torch.cuda.get_arch_list())}. {_WAY_OUT}"
        )
    return torch.device("cuda", index)


def _why_unusable(torch_warnings: list[str]) -> str | None:
    """Why torch sees no GPU, or None if the machine shows none either."""
    gpu, driver = _nvidia_gpu()
    failure = next((text for text in torch_warnings if text.startswith("CUDA initialization")), None)
    if not gpu and not failure:
        return None
    if failure:
        cause = re.split(r"\. |\n| \(Triggered", failure)[0].rstrip(".")
    elif not torch.version.cuda:
        cause = "it is built without CUDA"
    else:
        cause = f"it is built for CUDA {torch.version.cuda} and finds no device"
        if visible := os.environ.get("CUDA_VISIBLE_DEVICES"):
            cause += f" in CUDA_VISIBLE_DEVICES={visible}"
    which = f"{gpu} with driver {driver}" if gpu else "GPU"
    return f"torch {torch.__version__} cannot use this machine's {which}: {cause}"


def _nvidia_gpu() -> tuple[str, str]:
    """The first GPU's name and the driver's version. Both are empty if the driver reports no GPU."""
    query = ["nvidia-smi", "--query-gpu=name,driver_version", "--format=csv,noheader"]
    try:
        listing = subprocess.run(query, capture_output=True, text=True, check=True, timeout=60).stdout
    except (OSError, subprocess.SubprocessError):
        return "", ""
    name, _, driver = listing.partition("\n")[0].partition(", ")
    return name, driver


def _has_kernels(capability: int) -> bool:
    """Machine code (sm) runs on later GPUs of its own generation, and PTX (compute) on any later GPU."""
    targets = re.findall(r"(sm|compute)_(\d+)", " ".join(torch.cuda.get_arch_list()))  # ROCm's builds have neither
    return not targets or any(
        int(built) <= capability and (kind == "compute" or int(built) // 10 == capability // 10)
        for kind, built in targets
    )
