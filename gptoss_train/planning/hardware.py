"""The share of its ratings that hardware reaches in published measurements. docs/plan-rates.md cites each one.

The devices that we know, and the cluster that a plan is made for.
"""

import math
import os
from dataclasses import dataclass, replace

import numpy as np

from gptoss_train.config.commands import ClusterConfig
from gptoss_train.config.validation import check_choice

# What a transfer still adds to a step while kernels run beside it, as a share of the time that it takes alone.
# NCCL's kernels take SMs and memory bandwidth from the others.
NODE_RING_OVERLAP_COST = 0.58
NETWORK_RING_OVERLAP_COST = 0.29
ALL_TO_ALL_OVERLAP_COST = 0.37


@dataclass(frozen=True)
class Efficiency:
    """What one generation of devices reaches, as shares of its rated speeds."""

    dense: float  # matmuls
    experts: float  # matmuls of a few thousand rows each, grouped or in a loop
    attention_forward: tuple[tuple[int, float], ...]  # at head size 64, by the mean number of keys that a query sees
    attention_backward: float  # as a share of the forward pass's rate
    flash2_limit: float  # the most that FlashAttention-2 reaches, which is also torch's own kernel
    memory: float
    node_ring: float
    node_all_to_all: float
    network_ring: float = 0.63
    network_all_to_all: float = 0.86
    all_to_all_latency: float = 35e-6  # seconds for each call

    def attention(self, keys: float, backward: bool, flash2: bool = False) -> float:
        """Return the share of the rated FLOP/s that attention reaches when a query sees `keys` keys on average."""
        counts, shares = zip(*self.attention_forward, strict=True)
        share = float(np.interp(math.log2(keys), np.log2(counts), shares))
        if backward:
            share *= self.attention_backward
        return min(share, self.flash2_limit) if flash2 else share

    def with_kernels_at(self, share: float) -> "Efficiency":
        """Return a copy in which every matmul and attention kernel reaches the same share."""
        return replace(
            self, dense=share, experts=share, attention_forward=((1, share),), attention_backward=1, flash2_limit=1
        )


# Each share is written as the measured TFLOP/s or GB/s over the rating of the GPU that it was measured on.
HOPPER = Efficiency(
    dense=755 / 989,
    experts=564 / 989,
    attention_forward=(
        (128, 100 / 989),
        (256, 197 / 989),
        (512, 265 / 989),
        (1024, 371 / 989),
        (2048, 420 / 989),
        (4096, 460 / 989),
        (8192, 473 / 989),
    ),
    attention_backward=474 / 473,
    flash2_limit=299 / 989,
    memory=0.7,
    node_ring=370 / 450,
    node_all_to_all=370 / 450,
)

BLACKWELL = Efficiency(
    dense=1439 / 2250,
    experts=786 / 2250,
    attention_forward=(
        (128, 149 / 2500),
        (512, 457 / 2500),
        (1024, 696 / 2500),
        (2048, 902 / 2500),
        (4096, 1063 / 2500),
        (8192, 1164 / 2500),
    ),
    attention_backward=1209 / 1418,
    flash2_limit=HOPPER.flash2_limit,
    memory=0.7,
    node_ring=527 / 900,
    node_all_to_all=584 / 900,
)

# Earlier GPUs borrow Hopper's shares. FlashAttention-2 was written for them, so it has no lower limit there.
BEFORE_HOPPER = replace(HOPPER, flash2_limit=1)

# A guess, as a CPU's ratings are.
CPU_CORE = Efficiency(
    dense=0.688,
    experts=0.688,
    attention_forward=((1, 0.506),),
    attention_backward=1,
    flash2_limit=1,
    memory=0.7,
    node_ring=0.7,
    node_all_to_all=0.7,
    network_ring=0.7,
    network_all_to_all=0.7,
)

GIB = 2**30
GIGABIT = 1e9 / 8  # in bytes
CPU = "cpu"


@dataclass(frozen=True)
class DeviceSpec:
    """Rated figures. Rates are for each second, and a link's is for one direction."""

    memory_gib: float
    flops: float  # dense bf16
    memory_rate: float
    link_rate: float  # to the other devices of its node
    efficiency: Efficiency
    nvlink: bool = True


DEVICES = {
    "h100": DeviceSpec(79.1, 989e12, 3.35e12, 450e9, HOPPER),
    "h100_pcie": DeviceSpec(79.1, 756e12, 2.0e12, 64e9, HOPPER, nvlink=False),
    "h100_nvl": DeviceSpec(93.0, 835e12, 3.9e12, 64e9, HOPPER, nvlink=False),
    "h200": DeviceSpec(139.7, 989e12, 4.8e12, 450e9, HOPPER),
    "h200_nvl": DeviceSpec(139.7, 835e12, 4.8e12, 64e9, HOPPER, nvlink=False),
    "b200": DeviceSpec(178.3, 2250e12, 7.7e12, 900e9, BLACKWELL),
    "gb200": DeviceSpec(184.0, 2500e12, 8.0e12, 900e9, BLACKWELL),
    "b300": DeviceSpec(267.7, 2250e12, 8.0e12, 900e9, BLACKWELL),
    "a100": DeviceSpec(79.1, 312e12, 2.0e12, 300e9, BEFORE_HOPPER),
    "a100_40gb": DeviceSpec(39.4, 312e12, 1.55e12, 300e9, BEFORE_HOPPER),
    "l40s": DeviceSpec(44.4, 362e12, 864e9, 32e9, BEFORE_HOPPER, nvlink=False),
    "rtx_4090": DeviceSpec(23.5, 165e12, 1.0e12, 32e9, BEFORE_HOPPER, nvlink=False),
    CPU: DeviceSpec(
        0, 100e9, 10e9, 2e9, CPU_CORE, nvlink=False
    ),  # roughly one core; its memory is a share of the host's
}


def known_gpu(device_name: str) -> str | None:
    """Our name for the GPU that CUDA calls `device_name`."""
    words = set(device_name.lower().replace("-", " ").split())
    matches = [name for name in DEVICES if name != CPU and words >= set(name.split("_"))]
    return max(matches, key=len, default=None)


def rated_peak_flops(device_name: str) -> float | None:
    """The rated bf16 speed of the GPU that CUDA calls `device_name`."""
    return DEVICES[name].flops if (name := known_gpu(device_name)) else None


@dataclass(frozen=True)
class Cluster:
    name: str
    device: DeviceSpec
    ranks: int
    ranks_per_node: int
    capacity: float  # bytes of one rank's device
    host_capacity: float  # bytes of one rank's share of its node
    network_rate: float

    @staticmethod
    def from_config(config: ClusterConfig) -> "Cluster":
        name = (config.gpu or "h100").lower()
        ranks = config.gpus or (1 if name == CPU else 8)
        check_choice("cluster.gpu", name, list(DEVICES))
        per_node = min(ranks, config.gpus_per_node)
        if config.host_memory_gib:
            host = config.host_memory_gib * GIB / per_node
        else:
            host = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / per_node if name == CPU else 128 * GIB
        capacity = (config.gpu_memory_gib or DEVICES[name].memory_gib) * GIB or host
        rated = DEVICES[name]
        device = replace(
            rated,
            flops=(config.tflops or 0) * 1e12 or rated.flops,
            memory_rate=(config.memory_gb_per_second or 0) * 1e9 or rated.memory_rate,
            link_rate=(config.link_gbps or 0) * GIGABIT or rated.link_rate,
        )
        if config.efficiency:
            device = replace(device, efficiency=device.efficiency.with_kernels_at(config.efficiency))
        return Cluster(name, device, ranks, per_node, capacity, host, config.network_gbps * GIGABIT)

    @property
    def on_gpu(self) -> bool:
        return self.name != CPU

    def usable_bytes(self, nccl_bytes: float) -> float:
        """Return what is left for tensors beside fragmentation, the CUDA context or the interpreter, and NCCL."""
        return max(0.0, 0.95 * self.capacity - GIB - nccl_bytes)

    def memory_seconds(self, touched: float) -> float:
        """Return the time to read or write bytes of the device's memory."""
        return touched / (self.device.memory_rate * self.device.efficiency.memory)

    def ring_seconds(self, sent: float, group: int, on_node: int) -> float:
        """Return the time to send bytes around a ring of `group` ranks, of which `on_node` share this rank's node."""
        efficiency = self.device.efficiency
        rate = self.device.link_rate * efficiency.node_ring
        if on_node < group:  # the ring leaves the node through the network ports of all its members there
            rate = min(rate, on_node * self.network_rate * efficiency.network_ring)
        return sent / rate

    def all_to_all_seconds(self, sent: float, group: int, on_node: int, calls: float = 1) -> float:
        """Return the time to send bytes in all-to-alls. What goes to other nodes has only this rank's own port."""
        if group == 1:
            return 0.0
        efficiency = self.device.efficiency
        far = sent * (group - on_node) / (group - 1)
        node_seconds = (sent - far) / (self.device.link_rate * efficiency.node_all_to_all)
        network_seconds = far / (self.network_rate * efficiency.network_all_to_all)
        return calls * efficiency.all_to_all_latency + max(node_seconds, network_seconds)
