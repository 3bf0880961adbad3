"""Setting up this rank's hardware and its memory allocators, and freeing a run's memory when the run ends."""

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
from gptoss_train.distributed.mesh import Mesh, choose_device, init_distributed
from gptoss_train.errors import UserError
from gptoss_train.formatting import GIB
from gptoss_train.kernels.attention.selection import BackendChoice, choose_backend, verify_backend
from gptoss_train.kernels.fusion import set_fusion
from gptoss_train.kernels.loss import default_chunk_tokens
from gptoss_train.planning.hardware import physical_memory_bytes, rated_peak_flops

# The parameters of mallopt, from glibc's malloc.h.
_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3
_MAX_GARBAGE_COLLECTIONS = 4
_MATMUL_TIMINGS = 10


@dataclass(frozen=True)
class Machine:
    """One rank's place in the job, with the dtype and the attention back end that it computes with.

    It describes a single process and its device, and not a node. `mesh` is our own `Mesh`, and not torch's DeviceMesh.
    """

    config: MachineConfig
    mesh: Mesh
    dtype: torch.dtype
    attention: BackendChoice
    # The memory of the job's smallest GPU, so that all ranks derive the same micro-batches. None on CPUs.
    gpu_bytes: int | None

    @property
    def device(self) -> torch.device:
        """This rank's device."""
        return self.mesh.device

    @property
    def on_gpu(self) -> bool:
        """Whether the device is a GPU."""
        return self.device.type == "cuda"

    @property
    def name(self) -> str:
        """The GPU's model, or "CPU"."""
        return torch.cuda.get_device_name(self.device) if self.on_gpu else "CPU"

    @property
    def capacity_bytes(self) -> int:
        """The GPU's memory, or this rank's share of the host's."""
        return self.gpu_bytes or physical_memory_bytes() // self.mesh.local_size

    def describe(self) -> str:
        """Return the job's hardware as a phrase for the console."""
        precision = "bf16" if self.dtype == torch.bfloat16 else "fp32"
        return f"{self.mesh.size} x {self.name}, {precision}, attention back end: {self.attention.backend}"

    def verify_attention(self, model: ModelConfig) -> None:
        """Raise if the attention back end gives wrong results for this model on any rank. All ranks must call it."""
        backend = self.attention.backend
        self.mesh.peers.run_on_all_ranks(lambda: verify_backend(backend, model, self.device, self.dtype))

    def loss_chunk_tokens(self, model: ModelConfig) -> int:
        """Return the number of tokens whose logits the chunked cross-entropy holds at once."""
        return self.config.memory.loss_chunk_tokens or default_chunk_tokens(model.vocab_size, self.on_gpu)

    def peak_memory_gib(self) -> float:
        """Return the peak so far: of the tensors on a GPU, and of the whole process on a CPU."""
        if self.on_gpu:
            return torch.cuda.max_memory_allocated(self.device) / GIB
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        # macOS reports bytes, and Linux KiB.
        peak_bytes = peak if sys.platform == "darwin" else peak * 1024
        return peak_bytes / GIB

    def memory_use(self) -> dict[str, float]:
        """Return the memory figures so far, under their names in metrics.jsonl."""
        peak = self.peak_memory_gib()
        reserved = peak
        retries = 0
        if self.on_gpu:
            statistics = torch.cuda.memory_stats(self.device)
            reserved = statistics.get("reserved_bytes.all.peak", 0) / GIB
            # A retry empties the allocator's cache, which stalls the GPU.
            retries = statistics.get("num_alloc_retries", 0)
        return {
            "peak_memory_gib": peak,
            "reserved_memory_gib": reserved,
            "allocator_retries": retries,
        }

    def peak_flops(self) -> float:
        """Return the FLOP/s that MFU is counted against: a known GPU's rated bf16 speed, or else a measured one."""
        rated = rated_peak_flops(self.name) if self.on_gpu else None
        return rated or self._measure_matmul_flops()

    def _measure_matmul_flops(self) -> float:
        """Return this rank's FLOP/s in the fastest of a few square matmuls."""
        size = 4096 if self.on_gpu else 512
        dtype = self.dtype if self.on_gpu else torch.float32
        x = torch.ones(size, size, device=self.device, dtype=dtype)
        seconds = []
        for _ in range(_MATMUL_TIMINGS):
            began = time.perf_counter()
            # Reading a value waits for the device.
            float(torch.mm(x, x)[0, 0])
            seconds.append(time.perf_counter() - began)
        return 2 * size**3 / min(seconds)


def set_up_machine(config: MachineConfig) -> Machine:
    """Set up this rank's device, and initialise torch.distributed. All ranks must call it.

    It also settles, for the whole process, whether the kernels are compiled and how many threads torch uses.
    """
    device, dtype = set_up_device(config.device, config.precision)
    on_gpu = device.type == "cuda"
    # Otherwise DeepSpeed chooses a device by itself when it is imported.
    os.environ["DS_ACCELERATOR"] = device.type
    mesh = init_distributed(device, config.parallel.timeout_minutes)

    if on_gpu and config.memory.offload_optimizer and torch.get_num_threads() == 1:
        # torchrun leaves each rank one thread, but with the optimizer offloaded its step runs on the CPU.
        cores = len(os.sched_getaffinity(0))
        torch.set_num_threads(max(1, cores // mesh.local_size))
    set_fusion(on_gpu if config.compile is None else config.compile)

    gpu_bytes = torch.cuda.get_device_properties(device).total_memory if on_gpu else 0
    # Only rank 0 receives the gathered sizes.
    all_gpu_bytes = mesh.peers.gather(gpu_bytes)
    smallest_gpu_bytes = mesh.peers.broadcast(min(all_gpu_bytes, default=0))
    attention = mesh.peers.run_on_all_ranks(lambda: choose_attention(config.attention.backend, device, dtype))
    return Machine(
        config=config,
        mesh=mesh,
        dtype=dtype,
        attention=attention,
        gpu_bytes=smallest_gpu_bytes or None,
    )


def set_up_device(requested: str, precision: str) -> tuple[torch.device, torch.dtype]:
    """Choose this process's device and the dtype to compute in, and make both ready. It joins no process group.

    A `precision` of "auto" is bf16 on a GPU, and fp32 on a CPU.
    """
    # Buffers of ever-changing sizes, as experts make them, would otherwise fragment the GPU's memory.
    if "PYTORCH_CUDA_ALLOC_CONF" not in os.environ:
        os.environ.setdefault("PYTORCH_ALLOC_CONF", "expandable_segments:True")
    # Without this, flash-attn-4 compiles at every launch.
    os.environ.setdefault("FLASH_ATTENTION_CUTE_DSL_CACHE_ENABLED", "1")

    device = choose_device(requested)
    if device.type == "cpu":
        keep_freed_memory()
        return device, torch.bfloat16 if precision == "bf16" else torch.float32

    torch.cuda.set_device(device)
    torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction = False
    if torch.cuda.memory_allocated(device):
        # An earlier job in this process has left tensors on the GPU.
        free_closed_engines()
        torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats(device)
    return device, torch.float32 if precision == "fp32" else torch.bfloat16


def choose_attention(requested: str, device: torch.device, dtype: torch.dtype) -> BackendChoice:
    """Choose the attention back end, or refuse a dtype that the device cannot compute in."""
    if device.type == "cuda" and dtype == torch.bfloat16:
        # bf16 came with Ampere.
        generation = torch.cuda.get_device_capability(device)[0]
        if generation < 8:
            raise UserError(f"{torch.cuda.get_device_name(device)} has no bf16. Use precision=fp32 or device=cpu.")
    return choose_backend(requested, device, dtype)


def keep_freed_memory() -> None:
    """Have malloc keep freed blocks of less than 64 MiB, so that this process can reuse them.

    By default glibc hands them back to the system, so every step takes a page fault for each 4 KiB of activations.
    """
    if platform.libc_ver()[0] != "glibc":
        return
    mallopt = ctypes.CDLL(None).mallopt
    # The first value is the most that an older glibc accepts. It stays in force if the second is refused.
    mallopt(_M_MMAP_THRESHOLD, 2**25)
    mallopt(_M_MMAP_THRESHOLD, 2**26)
    mallopt(_M_TRIM_THRESHOLD, 2**30)


def free_closed_engines() -> None:
    """Run the garbage collector until it has freed the tensors of DeepSpeed engines that have been closed.

    DeepSpeed's objects refer to each other in cycles, some of which become garbage only once others are collected.
    """
    for _ in range(_MAX_GARBAGE_COLLECTIONS):
        if not gc.collect():
            return


def keep_traceback_as_text(error: BaseException | None) -> None:
    """Replace the tracebacks of an exception and of its causes by their text, which is attached with `add_note`.

    A traceback's frames would keep the model and its activations alive while a notebook or a script has the exception.
    """
    if error is None or error.__traceback__ is None:
        return
    frames = "".join(traceback.format_tb(error.__traceback__)).rstrip()
    error.add_note(f"It was raised at:\n{frames}")
    error.__traceback__ = None
    keep_traceback_as_text(error.__cause__)
    keep_traceback_as_text(error.__context__)
