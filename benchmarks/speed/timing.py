"""What the speed benchmarks share: models, options, timing in turns, and the table of results.

A *contender* is one of the implementations that a benchmark compares. The first is the one that the others are held
against.
"""

import argparse
import contextlib
import importlib.metadata
import platform
import re
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from gptoss_train.config.model import ModelConfig
from gptoss_train.engine.machine import keep_freed_memory
from gptoss_train.kernels.fusion import fusion, set_fusion
from gptoss_train.tools.bench.hardware_survey import choose_matmul_size
from tests.support.tensor_meter import TensorMeter


def _model(layers: int, hidden: int, heads: tuple[int, int, int], experts: tuple[int, int], vocab: int) -> ModelConfig:
    """Return a model's settings. `heads` is (query, key-value, size), and `experts` is (all, active)."""
    return ModelConfig(
        num_hidden_layers=layers, hidden_size=hidden, intermediate_size=hidden, vocab_size=vocab,
        num_attention_heads=heads[0], num_key_value_heads=heads[1], head_dim=heads[2],
        num_local_experts=experts[0], num_experts_per_tok=experts[1],
    )  # fmt: skip


MODELS = {
    "rehearsal": _model(2, 32, (4, 2, 16), (4, 2), 512),
    "cpu": _model(4, 256, (8, 2, 32), (8, 2), 4096),
    "small": _model(8, 1024, (16, 2, 64), (16, 4), 32_768),
    "20b_slice": ModelConfig(num_hidden_layers=2),
}


@dataclass(frozen=True)
class Shape:
    """The size of a batch: so many sequences of one length."""

    sequences: int
    length: int

    @staticmethod
    def parse(text: str) -> "Shape":
        """Read a shape such as "8x512"."""
        return Shape(*map(int, text.split("x")))

    @property
    def tokens(self) -> int:
        """The tokens of all sequences."""
        return self.sequences * self.length

    def __str__(self) -> str:
        return f"{self.sequences} x {self.length:,}"


def make_parser(doc: str, cpu_shapes: str, gpu_shapes: str, gpu_model: str = "20b_slice") -> argparse.ArgumentParser:
    """Return a parser with the shared options. Their defaults depend on whether there is a GPU."""
    on_gpu = torch.cuda.is_available()
    shapes = gpu_shapes if on_gpu else cpu_shapes
    default_shapes = [Shape.parse(text) for text in shapes.split()]
    parser = argparse.ArgumentParser(description=doc, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", choices=MODELS, default=gpu_model if on_gpu else "cpu")
    parser.add_argument("--shapes", nargs="+", type=Shape.parse, default=default_shapes, metavar="SEQUENCESxLENGTH")
    parser.add_argument("--rounds", type=int, default=5, help="timed runs of each contender")
    parser.add_argument("--compile", action=argparse.BooleanOptionalAction, default=on_gpu, help="fuse our kernels")
    return parser


DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
DTYPE = torch.bfloat16 if DEVICE.type == "cuda" else torch.float32


def now() -> float:
    """Wait for the device to finish its work, and return the time in seconds."""
    if DEVICE.type == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter()


def time_call(work: Callable[[], object]) -> float:
    """Return the seconds that `work` takes, on the device too."""
    began = now()
    work()
    return now() - began


def noise(*shape: int) -> torch.Tensor:
    """Return a tensor of standard normal values, on the benchmark's device and in its dtype."""
    return torch.randn(shape, device=DEVICE, dtype=DTYPE)


def randomize(module: torch.nn.Module) -> torch.nn.Module:
    """Give a module on the meta device random weights. They are drawn on the device, where that is quick."""
    module = module.to(DTYPE).to_empty(device=DEVICE)
    for name, parameter in module.named_parameters():
        mean = 1.0 if name.endswith("norm.weight") else 0.0
        torch.nn.init.normal_(parameter, mean=mean, std=0.02)
    return module


def transformers_config(model: ModelConfig, **settings: str) -> Any:
    """Return the same architecture as a config of transformers, with plain RoPE."""
    from transformers import GptOssConfig

    names = (
        "vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "head_dim",
        "num_key_value_heads", "num_local_experts", "num_experts_per_tok", "sliding_window",
    )  # fmt: skip
    scaling = {"rope_type": "default", "rope_theta": model.rope_theta}
    return GptOssConfig(**{name: getattr(model, name) for name in names}, rope_parameters=scaling, **settings)


def describe_failure(error: BaseException) -> str:
    """Return an exception as one short line, which fits in a table's cell."""
    return f"{type(error).__name__}: {' '.join(str(error).split())[:120]}"


@dataclass(frozen=True)
class Result:
    """A contender's seconds in each timed run, and its peak memory."""

    times: list[float]
    peak_bytes: int

    @property
    def seconds(self) -> float:
        """The median time."""
        return statistics.median(self.times)


def time_in_turns(contenders: dict[str, Callable[[], object]], rounds: int) -> dict[str, Result | str]:
    """Time the contenders in turns, so that a change in the machine's speed hits all. A string is a failure."""
    results: dict[str, Result | str] = {}
    for name, work in contenders.items():
        try:
            work()
            results[name] = Result([], _peak_bytes(work))
        except Exception as error:  # a library may be missing, or run out of memory
            results[name] = describe_failure(error)
    for _ in range(rounds):
        for name, result in results.items():
            if isinstance(result, Result):
                result.times.append(time_call(contenders[name]))
    return results


def _peak_bytes(work: Callable[[], object]) -> int:
    """Return the peak bytes of the tensors that `work` makes. On a CPU they are counted without the compiler."""
    if DEVICE.type == "cpu":
        with fusion(False), TensorMeter() as meter:
            work()
        return meter.peak
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    work()
    return torch.cuda.max_memory_allocated() - before


class Table:
    """A Markdown table that is printed row by row, so that a benchmark that is cut short loses nothing."""

    def __init__(self, arguments: argparse.Namespace, *extra_columns: str) -> None:
        """Set up the allocator and the compiler, measure the matmul FLOP/s, and print the heading."""
        keep_freed_memory()
        set_fusion(arguments.compile)
        size = choose_matmul_size(DEVICE, DTYPE) if DEVICE.type == "cuda" else 1024
        x = noise(size, size)
        self.matmul_flops = 2 * size**3 / min(time_call(lambda: torch.mm(x, x)) for _ in range(20))
        print(f"{_hardware()}; {str(DTYPE).removeprefix('torch.')} matmul {self.matmul_flops / 1e9:,.0f} GFLOP/s")
        print(_versions())
        print(f"Model {arguments.model}; compile {arguments.compile}; median of {arguments.rounds} runs, in turns\n")
        columns = ("Case", "What", "ms", "Fastest, ms", "Time / first", "Peak MiB", "Of matmul speed", *extra_columns)
        self._print(*columns)
        self._print(*["---"] * len(columns))

    def add(self, case: str, flops: float, results: dict[str, Result | str], *extra: Callable[[Result], str]) -> None:
        """Print a row for each contender in one case, and exit if the first contender failed."""
        first = next(iter(results.values()))
        for name, result in results.items():
            if isinstance(result, str):
                self._print(case, name, f"did not run ({result})")
                continue
            self._print(
                case,
                name,
                f"{result.seconds * 1e3:,.1f}",
                f"{min(result.times) * 1e3:,.1f}",
                f"{result.seconds / first.seconds:.2f}" if isinstance(first, Result) else "",
                f"{result.peak_bytes / 2**20:,.0f}",
                f"{flops / result.seconds / self.matmul_flops:.0%}",
                *(column(result) for column in extra),
            )
        if isinstance(first, str):
            raise SystemExit(f"{case}: {first}")

    @staticmethod
    def _print(*cells: str) -> None:
        print(f"| {' | '.join(cells)} |", flush=True)


def _hardware() -> str:
    """Return the name of the GPU, or of the CPU with its threads."""
    if DEVICE.type == "cuda":
        return f"{torch.cuda.get_device_name()}, CUDA {torch.version.cuda}"
    listing = Path("/proc/cpuinfo")
    name = re.search(r"model name\s*: (.*)", listing.read_text()) if listing.exists() else None
    return f"{name[1] if name else platform.machine()}, {torch.get_num_threads()} thread(s)"


def _versions() -> str:
    """Return the versions of Python and of the installed libraries that bear on speed."""
    versions = [f"Python {platform.python_version()}"]
    for package in ("torch", "triton", "deepspeed", "transformers", "flash-attn", "flash-attn-4"):
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions.append(f"{package} {importlib.metadata.version(package)}")
    return ", ".join(versions)
