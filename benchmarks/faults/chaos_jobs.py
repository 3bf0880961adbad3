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
PATIENCE = 600
WRECKING_RATE = 3.0

forks = multiprocessing.get_context("forkserver")


def rank_main(arguments: list[str], variables: dict[str, str], log: Path, poison: tuple[int, str] | None) -> None:
    from gptoss_train.cli.main import main

    os.environ.update(variables)
    descriptor = os.open(log, os.O_WRONLY | os.O_APPEND)
    os.dup2(descriptor, 1)
    os.dup2(descriptor, 2)
    signal.signal(signal.SIGUSR2, lambda *_: time.sleep(PATIENCE))  # the main thread hangs, and the others live
    if poison:
        _poison(*poison)
    sys.argv = ["gptoss", "train", *arguments]
    main()


def _poison(step: int, kind: str) -> None:
    """That step's own batch gives gradients that are not finite, or an update that wrecks the weights."""
    from gptoss_train.training.trainer import Trainer

    take_step = Trainer.step

    def poisoned(run, stage, batch):
        number = run.state.step + 1
        if number != step or any(first <= step <= last for first, last in run.state.replaced):
            return take_step(run, stage, batch)
        if kind == "wrecking":
            return take_step(run, replace(stage, lr=WRECKING_RATE), batch)
        engine = run.train_step.engine
        with mock.patch.object(engine, "backward", lambda loss, real=engine.backward: real(loss * math.nan)):
            return take_step(run, stage, batch)

    Trainer.step = poisoned


class Job:
    def __init__(
        self, run: Path, overrides: list[str], layout: tuple[int, list[str]], poison: tuple[int, str] | None = None
    ) -> None:
        self.run, self.log, (ranks, settings) = run, run.with_suffix(".log"), layout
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
        return set(self.run.glob("checkpoints/*.unfinished-*"))

    def saving(self) -> bool:
        return bool(self.drafts() - self.drafts_before)

    def first_step(self) -> int | None:
        match = re.search(r"^step (\d+) ", self.log.read_text(), re.MULTILINE)
        return int(match[1]) if match else None

    def wait_until(self, condition) -> None:
        deadline = time.monotonic() + PATIENCE
        while not condition():
            if time.monotonic() > deadline or not all(process.is_alive() for process in self.processes):
                self.kill(random.Random(0))
                raise SystemExit(f"The job ended or hung before it was killed:\n{self.log.read_text()}")
            time.sleep(0.004)

    def kill(self, rng: random.Random) -> None:
        """One rank dies, and the others a moment later, as when a launcher notices."""
        for process in rng.sample(self.processes, len(self.processes)):
            process.kill()
            process.join()
            time.sleep(rng.uniform(0, 0.01))

    def finish(self) -> str:
        for process in self.processes:
            process.join(PATIENCE)
        if any(process.exitcode != 0 for process in self.processes):
            self.kill(random.Random(0))
            raise SystemExit(f"The job failed:\n{self.log.read_text()}")
        return self.log.read_text()


def losses(run: Path) -> list[tuple[int, float]]:
    whole_lines = (run / "metrics.jsonl").read_text().split("\n")[:-1]
    return [(row["step"], row["loss"]) for row in map(json.loads, whole_lines)]


def state(run: Path, step: int) -> list[bytes]:
    """The weights and Adam's state."""
    return [path.read_bytes() for path in sorted(run.glob(f"checkpoints/step-{step:08d}/rank-*"))]


def reserve_port() -> socket.socket:
    """Bound but not listening: a job may take the port, and the system gives it to no one else."""
    reserved = socket.socket()
    reserved.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    reserved.bind(("127.0.0.1", 0))
    return reserved
