"""The jobs that chaos.py disturbs.

Ranks are real processes running the real command. They are forked from one that has done the imports, which saves
each restart several seconds.
"""

import json
import math
import multiprocessing
import os
import random
import re
import signal
import socket
import sys
import time
from dataclasses import replace
from pathlib import Path
from unittest import mock

# The number of ranks, and the overrides.
LAYOUTS = [
    (2, ["parallel.zero_stage=2", "parallel.expert=2"]),
    (1, ["parallel.zero_stage=1"]),
    (3, ["parallel.zero_stage=3"]),
    (2, ["parallel.zero_stage=3", "parallel.sequence=2", "memory.recompute=true"]),
    (4, ["parallel.zero_stage=1", "parallel.expert=2", "parallel.sequence=4"]),
    (1, ["parallel.zero_stage=3", "memory.offload_optimizer=true"]),
    (2, ["parallel.zero_stage=2", "memory.offload_optimizer=true"]),
    (4, ["parallel.zero_stage=3", "parallel.expert=4"]),
]
SMALL = [
    "model.vocab_size=320", "model.hidden_size=32", "model.intermediate_size=32", "model.num_hidden_layers=2",
    "model.head_dim=8", "model.sliding_window=16", "stages.pretrain.seq_len=32", "stages.pretrain.batch_tokens=192",
    "stages.extend.seq_len=128", "stages.extend.batch_tokens=256", "checkpoint.every_steps=2", "checkpoint.keep=2",
]  # fmt: skip
TIMEOUT_SECONDS = 600
WRECKING_LR = 3.0

forks = multiprocessing.get_context("forkserver")


def rank_main(arguments: list[str], variables: dict[str, str], log: Path, poison: tuple[int, str] | None) -> None:
    """Run `gptoss train` as one rank, with its output in `log`. SIGUSR2 makes the rank hang."""
    from gptoss_train.cli.main import main

    os.environ.update(variables)
    descriptor = os.open(log, os.O_WRONLY | os.O_APPEND)
    os.dup2(descriptor, 1)
    os.dup2(descriptor, 2)
    signal.signal(signal.SIGUSR2, lambda *_: time.sleep(TIMEOUT_SECONDS))  # the main thread hangs, and the others live
    if poison:
        _poison(*poison)
    sys.argv = ["gptoss", "train", *arguments]
    main()


def _poison(step: int, kind: str) -> None:
    """Make that step's original batch give an update that wrecks the weights, or gradients that are not finite."""
    from gptoss_train.training.trainer import Trainer

    real_step = Trainer.step

    def poisoned_step(trainer, stage, batch):
        was_replaced = any(first <= step <= last for first, last in trainer.state.replaced)
        if trainer.state.step + 1 != step or was_replaced:
            return real_step(trainer, stage, batch)
        if kind == "wrecking":
            return real_step(trainer, replace(stage, lr=WRECKING_LR), batch)
        engine = trainer.train_step.engine
        with mock.patch.object(engine, "backward", lambda loss, real=engine.backward: real(loss * math.nan)):
            return real_step(trainer, stage, batch)

    Trainer.step = poisoned_step


class Job:
    """One launch of a run, with a process for each rank. It starts at once."""

    def __init__(
        self, run: Path, overrides: list[str], layout: tuple[int, list[str]], poison: tuple[int, str] | None = None
    ) -> None:
        ranks, settings = layout
        self.run = run
        self.log = run.with_suffix(".log")
        self.log.write_text("")
        self.reserved = reserve_port()
        port = self.reserved.getsockname()[1]
        shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port), "WORLD_SIZE": str(ranks)}
        arguments = [*overrides, *settings, f"run.dir='{run}'"]
        self.drafts_before = self.drafts()
        self.processes = [
            forks.Process(
                target=rank_main, args=(arguments, shared | {"RANK": rank, "LOCAL_RANK": rank}, self.log, poison)
            )
            for rank in map(str, range(ranks))
        ]
        for process in self.processes:
            process.start()

    def drafts(self) -> set[Path]:
        """Return the run's unfinished checkpoints."""
        return set(self.run.glob("checkpoints/*.unfinished-*"))

    def saving(self) -> bool:
        """Return whether this launch has a save in progress."""
        return bool(self.drafts() - self.drafts_before)

    def first_step(self) -> int | None:
        """Return the first step that this launch has logged, if any."""
        match = re.search(r"^step (\d+) ", self.log.read_text(), re.MULTILINE)
        return int(match[1]) if match else None

    def wait_until(self, condition) -> None:
        """Poll until `condition()` holds. Exit if the job ends or hangs first."""
        deadline = time.monotonic() + TIMEOUT_SECONDS
        while not condition():
            if time.monotonic() > deadline or not all(process.is_alive() for process in self.processes):
                self.kill(random.Random(0))
                raise SystemExit(f"The job ended or hung before it was killed:\n{self.log.read_text()}")
            time.sleep(0.004)

    def kill(self, rng: random.Random) -> None:
        """Kill one rank, and the others a moment later, as when a launcher notices."""
        for process in rng.sample(self.processes, len(self.processes)):
            process.kill()
            process.join()
            time.sleep(rng.uniform(0, 0.01))

    def finish(self) -> str:
        """Wait for the job to end, and return its output. Exit if it fails."""
        for process in self.processes:
            process.join(TIMEOUT_SECONDS)
        if any(process.exitcode != 0 for process in self.processes):
            self.kill(random.Random(0))
            raise SystemExit(f"The job failed:\n{self.log.read_text()}")
        return self.log.read_text()


def losses(run: Path) -> list[tuple[int, float]]:
    """Return each logged step with its loss. A line that is half written is left out."""
    whole_lines = (run / "metrics.jsonl").read_text().split("\n")[:-1]
    return [(row["step"], row["loss"]) for row in map(json.loads, whole_lines)]


def state(run: Path, step: int) -> list[bytes]:
    """Return the files of a checkpoint that hold the weights and Adam's state, one for each rank."""
    return [path.read_bytes() for path in sorted(run.glob(f"checkpoints/step-{step:08d}/rank-*"))]


def latest_step(run: Path) -> int:
    """Return the step of a run's newest checkpoint, or 0 if it has none."""
    folders = run.glob("checkpoints/step-" + "?" * 8)
    return max((int(folder.name.removeprefix("step-")) for folder in folders), default=0)


def reserve_port() -> socket.socket:
    """Return a socket that is bound but not listening: a job may take its port, and nothing else is given it."""
    reserved = socket.socket()
    reserved.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    reserved.bind(("127.0.0.1", 0))
    return reserved
