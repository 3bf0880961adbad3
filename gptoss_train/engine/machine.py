"""Memory between steps and between runs: what the C library keeps, and what a finished run gives back.

Setting up this rank's hardware.
"""

import ctypes
import gc
import os
import platform
import resource
import sys
import time
import traceback
from dataclasses import dataclass

import torch

from gptoss_train.config.model import ModelConfig
from gptoss_train.config.parallelism import MachineConfig
from gptoss_train.distributed.device import choose_device
from gptoss_train.distributed.mesh import Mesh, init_distributed
from gptoss_train.errors import UserError
from gptoss_train.kernels.attention.selection import BackendChoice, choose_backend, verify_backend
from gptoss_train.kernels.fusion import set_fusion
from gptoss_train.kernels.loss import default_chunk_tokens
from gptoss_train.planning.hardware import rated_peak_flops

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # from glibc's malloc.h
_MOST_COLLECTIONS = 4


def keep_freed_memory() -> None:
    """Let this process reuse freed blocks of less than 64 MiB.

    By default glibc hands them back to the system, so every step takes a page fault for each 4 KiB of activations.
    """
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_THRESHOLD, 2**25)  # the most that an older glibc accepts
        mallopt(_M_MMAP_THRESHOLD, 2**26)
        mallopt(_M_TRIM_THRESHOLD, 2**30)


def free_closed_engines() -> None:
    """Free the tensors of engines that have been closed.

    DeepSpeed's objects refer to each other in cycles, some of which become garbage only once others are collected.
    """
    for _ in range(_MOST_COLLECTIONS):
        if not gc.collect():
            return


def keep_traceback_as_text(error: BaseException | None) -> None:
    """Turn the tracebacks of an exception and its causes into notes.

    Their frames hold the model and its activations, for as long as a notebook or a script keeps the exception.
    """
    if error is None or error.__traceback__ is None:
        return
    error.add_note("It was raised at:\n" + "".join(traceback.format_tb(error.__traceback__)).rstrip())
    error.__traceback__ = None
    keep_traceback_as_text(error.__cause__)
    keep_traceback_as_text(error.__context__)


@dataclass(frozen=True)
class Machine:
    config: MachineConfig
    mesh: Mesh
    dtype: torch.dtype
    attention: BackendChoice
    gpu_bytes: int | None  # of the smallest GPU, so that all ranks derive the same micro-batches

    @property
    def device(self) -> torch.device:
        return self.mesh.device

    @property
    def on_gpu(self) -> bool:
        return self.device.type == "cuda"

    @property
    def name(self) -> str:
        return torch.cuda.get_device_name(self.device) if self.on_gpu else "CPU"

    @property
    def capacity_bytes(self) -> int:
        """The GPU's memory, or this rank's share of the host's."""
        return self.gpu_bytes or host_bytes() // self.mesh.local_size

    def describe(self) -> str:
        precision = "bf16" if self.dtype == torch.bfloat16 else "fp32"
        return f"{self.mesh.size} x {self.name}, {precision}, attention back end: {self.attention.backend}"

    def verify_attention(self, model: ModelConfig) -> None:
        self.mesh.peers.run_on_all_ranks(lambda: verify_backend(self.attention.backend, model, self.device, self.dtype))

    def loss_chunk_tokens(self, model: ModelConfig) -> int:
        return self.config.memory.loss_chunk_tokens or default_chunk_tokens(model.vocab_size, self.on_gpu)

    def peak_memory_gib(self) -> float:
        """Of the tensors on a GPU; of the whole process on a CPU."""
        if self.on_gpu:
            return torch.cuda.max_memory_allocated(self.device) / 2**30
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**30 if sys.platform == "darwin" else 2**20)

    def memory_use(self) -> dict[str, float]:
        """So far, under the names of metrics.jsonl. A retry empties the allocator's cache, which stalls the GPU."""
        peak, statistics = self.peak_memory_gib(), torch.cuda.memory_stats(self.device) if self.on_gpu else {}
        return {
            "peak_memory_gib": peak,
            "reserved_memory_gib": statistics.get("reserved_bytes.all.peak", 0) / 2**30 if self.on_gpu else peak,
            "allocator_retries": statistics.get("num_alloc_retries", 0),
        }

    def peak_flops(self) -> float:
        """What MFU is counted against: a known GPU's rated bf16 speed, or else this rank's measured matmul rate."""
        if self.on_gpu and (rated := rated_peak_flops(self.name)):
            return rated
        size = 4096 if self.on_gpu else 512
        x = torch.ones(size, size, device=self.device, dtype=self.dtype if self.on_gpu else torch.float32)
        seconds = []
        for _ in range(10):
            began = time.perf_counter()
            float(torch.mm(x, x)[0, 0])
            seconds.append(time.perf_counter() - began)
        return 2 * size**3 / min(seconds)


def host_bytes() -> int:
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def set_up_device(requested: str, precision: str) -> tuple[torch.device, torch.dtype]:
    """Choose this process's device and the type to compute in, and make both ready. It joins no process group."""
    # Buffers of ever-changing sizes, as experts make them, would otherwise fragment the GPU's memory.
    if "PYTORCH_CUDA_ALLOC_CONF" not in os.environ:
        os.environ.setdefault("PYTORCH_ALLOC_CONF", "expandable_segments:True")
    os.environ.setdefault("FLASH_ATTENTION_CUTE_DSL_CACHE_ENABLED", "1")  # or flash-attn-4 compiles at every launch
    device = choose_device(requested)
    if device.type == "cpu":
        keep_freed_memory()
        return device, torch.bfloat16 if precision == "bf16" else torch.float32

    torch.cuda.set_device(device)
    torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction = False
    if torch.cuda.memory_allocated(device):  # an earlier job in this process has left some
        free_closed_engines()
        torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats(device)
    return device, torch.float32 if precision == "fp32" else torch.bfloat16


def choose_attention(requested: str, device: torch.device, dtype: torch.dtype) -> BackendChoice:
    """Choose the attention back end, or refuse a type that the device cannot compute in."""
    if device.type == "cuda" and dtype == torch.bfloat16 and torch.cuda.get_device_capability(device)[0] < 8:
        raise UserError(f"{torch.cuda.get_device_name(device)} has no bf16. Use precision=fp32 or device=cpu.")
    return choose_backend(requested, device, dtype)


def set_up_machine(config: MachineConfig) -> Machine:
    """Set up this rank's device, and join the job. Every rank calls it."""
    device, dtype = set_up_device(config.device, config.precision)
    on_gpu = device.type == "cuda"
    os.environ["DS_ACCELERATOR"] = device.type
    mesh = init_distributed(device, config.parallel.timeout_minutes)
    if on_gpu and config.memory.offload_optimizer and torch.get_num_threads() == 1:
        # torchrun leaves each rank one thread, and Adam is now the host's work.
        torch.set_num_threads(max(1, len(os.sched_getaffinity(0)) // mesh.local_size))
    set_fusion(on_gpu if config.compile is None else config.compile)
    sizes = mesh.peers.gather(torch.cuda.get_device_properties(device).total_memory if on_gpu else 0)
    gpu_bytes = mesh.peers.broadcast(min(sizes, default=0)) or None
    attention = mesh.peers.run_on_all_ranks(lambda: choose_attention(config.attention.backend, device, dtype))
    return Machine(config, mesh, dtype, attention, gpu_bytes)
