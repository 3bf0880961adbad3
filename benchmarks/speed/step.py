"""How fast is a whole training step beside transformers, and what do the engine, data and logging add to it?

    python -m benchmarks.speed.step [--model small] [--shapes 8x512 1x4096] [--only TEXT ...] [--apart]

Each contender has a process of its own, and they take one step each in turn, on the same rows with the same optimizer.
The text is Python's standard library as one document, so that packing saves us no work. On a CPU the peak is that of
the whole process.
"""

import contextlib
import functools
import multiprocessing
import os
import resource
import sys
import sysconfig
import tempfile
from collections.abc import Callable
from dataclasses import replace
from multiprocessing.connection import Connection
from pathlib import Path

import torch

from benchmarks.speed import step_loops
from benchmarks.speed.timing import DEVICE, MODELS, Result, Shape, Table, describe_failure, now, options
from gptoss_train.config.data import DataConfig
from gptoss_train.config.stages import StageConfig
from gptoss_train.config.train import RunConfig, TrainConfig, WandbConfig
from gptoss_train.model.counts import ModelCounts

Loop = Callable[[TrainConfig, step_loops.Turn], None]
LOOPS: dict[str, Loop] = {"gptoss train": step_loops.engine, "gptoss model in a bare loop": step_loops.bare}
if DEVICE.type == "cuda":
    for kernel in ("flash_attention_4", "flex_attention"):
        LOOPS[f"transformers, {kernel}"] = functools.partial(step_loops.peer, attention=kernel, experts="grouped_mm")
else:  # eager attention is the only kind with which transformers trains gpt-oss on a CPU
    peer = functools.partial(step_loops.peer, attention="eager", experts="grouped_mm")
    LOOPS["transformers, grouped_mm experts"] = peer
    LOOPS["transformers, eager experts"] = functools.partial(peer, experts="eager")
    LOOPS["transformers, tuned malloc"] = functools.partial(peer, keep_memory=True)


def peak_bytes() -> int:
    if DEVICE.type == "cuda":
        return torch.cuda.max_memory_allocated()
    if sys.platform == "darwin":
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    # On Linux ru_maxrss starts from the parent's.
    return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) * 1024


def serve(name: str, config: TrainConfig, pipe: Connection) -> None:
    """Sends each step's time and the peak so far, or a failure. The first step includes the start-up."""
    pipe.recv()
    began = now()

    def turn() -> None:
        nonlocal began
        pipe.send((now() - began, peak_bytes()))
        if not pipe.recv():
            os._exit(0)  # `train` would save a checkpoint on its way out
        began = now()

    with (Path(config.run.dir).parent / f"{os.getpid()}.log").open("w") as log, contextlib.redirect_stdout(log):
        try:
            LOOPS[name](config, turn)
        except Exception as error:  # a peer may be missing, or run out of memory
            pipe.send(describe_failure(error))


def take_turns(names: list[str], config: TrainConfig, warm_up: int, rounds: int) -> dict[str, Result | str]:
    spawn, pipes, processes = multiprocessing.get_context("spawn"), {}, []
    for name in names:
        pipes[name], far_end = spawn.Pipe()
        processes.append(spawn.Process(target=serve, args=(name, config, far_end), daemon=True))
        processes[-1].start()
        far_end.close()
    results: dict[str, Result | str] = {name: Result([], 0) for name in names}
    for step in range(warm_up + rounds):
        for name, result in results.items():
            if isinstance(result, Result):
                try:
                    pipes[name].send(True)
                    reply = pipes[name].recv()
                except (EOFError, OSError):
                    reply = "its process died"
                timed = [reply[0]] * (step >= warm_up)
                results[name] = reply if isinstance(reply, str) else Result(result.times + timed, reply[1])
    for name, process in zip(names, processes, strict=True):
        if isinstance(results[name], Result):
            pipes[name].send(False)
        process.join()
    return results


def write_text(path: Path) -> Path:
    sources = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    path.write_bytes(b"".join(source.read_bytes() for source in sources)[: 2**21].decode(errors="ignore").encode())
    return path


def with_shape(config: TrainConfig, shape: Shape, steps: int, folder: Path) -> TrainConfig:
    # Twice the steps, so that the stage's end and its checkpoint are never reached.
    stage = StageConfig(
        seq_len=shape.length, batch_tokens=shape.tokens, steps=2 * steps, lr=1e-4, micro_batch_tokens=shape.tokens
    )
    return replace(config, stages={"pretrain": stage}, run=RunConfig(dir=tempfile.mkdtemp(dir=folder)))


def main() -> None:
    parser = options(__doc__, ("8x512 1x4096", "4x4096"), gpu_model="small")
    parser.add_argument("--only", nargs="+", default=[""], metavar="TEXT", help="contenders whose names hold one")
    parser.add_argument("--apart", action="store_true", help="one contender at a time, for a model that fills the GPU")
    parser.add_argument("--warm-up", type=int, default=2, help="untimed steps, 1 or more")
    parser.add_argument("--wandb", choices=("disabled", "offline"), default="disabled")
    arguments = parser.parse_args()
    model, table = MODELS[arguments.model], Table(arguments, "Tokens/s")
    names = [name for name in LOOPS if any(text in name for text in arguments.only)]
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        folder = Path(scratch)
        data = DataConfig(kind="files", paths=[str(write_text(folder / "text.txt"))], cache_dir=str(folder / "cache"))
        base = TrainConfig(model=model, data=data, compile=arguments.compile, wandb=WandbConfig(mode=arguments.wandb))
        for shape in arguments.shapes:
            config, results = with_shape(base, shape, arguments.warm_up + arguments.rounds, folder), {}
            step_loops.corpus(config)
            for group in [[name] for name in names] if arguments.apart else [names]:
                results |= take_turns(group, config, arguments.warm_up, arguments.rounds)
            flops = ModelCounts.of(model).flops([shape.length] * shape.rows)
            table.add(str(shape), flops, results, lambda result, n=shape.tokens: f"{n / result.seconds:,.0f}")


if __name__ == "__main__":
    main()
