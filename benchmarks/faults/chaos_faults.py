"""The faults of `chaos.py --only mixed`. One run of two ranks meets them all, and is launched again when it has ended.

Each fault returns how the job ended, or raises AssertionError. The ranks wait 12 s for each other, not 30 minutes.
"""

import contextlib
import json
import os
import random
import re
import shutil
import signal
import socket
import statistics
import subprocess
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from benchmarks.faults.chaos_jobs import LAYOUTS, PATIENCE, SMALL, Job, losses, reserve_port, state

TORCHRUN = Path(__file__).resolve().parents[2] / "launch/torchrun.sh"
WENT_ON, STOPPED = "went on", "stopped, and named the culprit"
LAYOUT, SECONDS_TO_END = LAYOUTS[0], 120


@dataclass
class Target:
    run: Path
    overrides: list[str]
    rng: random.Random
    struck_at: float = 0.0

    @property
    def step(self) -> int:
        """Of the newest checkpoint."""
        return max((int(path.name[5:]) for path in self.run.glob("checkpoints/step-" + "?" * 8)), default=0)

    @contextlib.contextmanager
    def training(self) -> Iterator[Job]:
        """At a random moment, some steps into a launch."""
        job, target = Job(self.run, self.overrides, LAYOUT), self.step + self.rng.randint(1, 12)
        try:
            job.wait_until(lambda: self.step >= target)
            time.sleep(self.rng.uniform(0, 0.05))
            self.struck_at = time.monotonic()
            yield job
        finally:
            job.kill(self.rng)
            for spoilt in self.run.glob("checkpoints/*.unfinished-*"):  # pruning spares only the latest draft
                if int(spoilt.name[5:13]) > self.step + 4:
                    shutil.rmtree(spoilt)

    def spoil_a_save(self, job: Job, rank: int, make: Callable[[Path], None]) -> int:
        """Has `make` put something where a rank will write its file of a coming save. Returns that step."""
        seen: set[Path] = set()
        job.wait_until(lambda: seen.update(job.drafts() - job.drafts_before) or seen)
        step = self.step // 2 * 2 + 20
        (draft := self.run / f"checkpoints/step-{step:08d}{seen.pop().suffix}").mkdir()
        make(draft / f"rank-{rank:05d}.safetensors")
        return step


def fails(job: Job, *patterns: str, but: int | None = None) -> str:
    """Every rank `but` that one must end by itself."""
    live, deadline = [each for rank, each in enumerate(job.processes) if rank != but], time.monotonic() + SECONDS_TO_END
    for process in live:
        process.join(max(0, deadline - time.monotonic()))
    said = job.log.read_text()
    errors = "\n".join(re.findall(r"^error: .*", said, re.MULTILINE))
    assert all(process.exitcode == 1 for process in live), f"the ranks did not end:\n{said}"
    assert "Traceback" not in said and all(re.search(each, errors) for each in patterns), f"no {patterns} in:\n{said}"
    return STOPPED


def _signalled(target: Target, number: int, state: str) -> str:
    with target.training() as job:
        rank = target.rng.randrange(2)
        os.kill(job.processes[rank].pid, number)
        culprit = f"rank {rank} on {re.escape(socket.gethostname())} is {state}"
        return fails(job, culprit, but=rank if state == "silent" else None)


def killed_rank(target: Target) -> str:
    return _signalled(target, signal.SIGKILL, "silent")


def frozen_rank(target: Target) -> str:
    return _signalled(target, signal.SIGSTOP, "silent")


def stuck_rank(target: Target) -> str:
    return _signalled(target, signal.SIGUSR2, "stuck")


def stalled_disk(target: Target) -> str:
    """A rank's file of a coming save is a pipe that no one reads, so the system call never returns."""
    with target.training() as job:
        rank = target.rng.randrange(2)
        target.spoil_a_save(job, rank, os.mkfifo)
        fails(job, rf"rank {rank} on \S+ hangs in writing", "last good checkpoint")
        assert "warning: The checkpoint of step" in job.log.read_text(), "no warning came first"
        return STOPPED


def full_disk(target: Target) -> str:
    """A rank's file of a coming save is /dev/full."""
    with target.training() as job:
        rank = target.rng.randrange(2)
        step = target.spoil_a_save(job, rank, lambda path: path.symlink_to("/dev/full"))
        job.wait_until(lambda: target.step > step)
        said = job.log.read_text()
        assert re.search(f"was not saved: rank {rank} .*No space left", said), said
        return WENT_ON


def damaged_shard(target: Target) -> str:
    """One bit of the tokens flips. The next launch makes the shard again."""
    with target.training() as job:
        (shard,) = target.run.parent.glob("cache/shards/*/tokens.bin")
        with shard.open("r+b") as file:
            at = target.rng.randrange(shard.stat().st_size)
            os.pwrite(file.fileno(), bytes([os.pread(file.fileno(), 1, at)[0] ^ 1]), at)
        fails(job, f"{re.escape(str(shard))} is damaged")
        assert target.step == losses(target.run)[-1][0], "the last step was not saved"
        return STOPPED


def poisoned_batch(target: Target) -> str:
    """On a copy of the run, as a batch is passed over. A rollback must equal passing over those batches by hand."""
    step, kind = target.step + target.rng.randint(5, 20), target.rng.choice(["wrecking", "wrecking", "not finite"])
    overrides = [*target.overrides, f"run.stop_at_step={step + 130}"]
    poisoned, by_hand = (target.run.with_name(name) for name in ("poisoned", "by_hand"))
    for copy in (poisoned, by_hand):
        shutil.rmtree(copy, ignore_errors=True)
        shutil.copytree(target.run, copy, ignore=shutil.ignore_patterns("*.unfinished-*"))
    target.struck_at = time.monotonic()
    said, curve = Job(poisoned, overrides, LAYOUT, (step, kind)).finish(), dict(losses(poisoned))
    before, after = (statistics.median(curve[each] for each in range(end - 4, end)) for end in (step, step + 131))
    assert after < before + 0.5, f"the loss went from {before} to {after}:\n{said}"
    if kind == "not finite":
        assert f"Step {step} was skipped" in said, said
        return WENT_ON
    assert "diverged" in said, said
    (record,) = map(json.loads, (poisoned / "rollbacks.jsonl").read_text().splitlines())
    first, last = record["replaced"]
    Job(by_hand, [*overrides, f"guard.skip_batches={list(range(first, last + 1))}"], LAYOUT).finish()
    assert first <= step <= last and state(poisoned, step + 130) == state(by_hand, step + 130), said
    return WENT_ON


def replaced_node(target: Target) -> str:
    """Two nodes of launch/torchrun.sh meet through c10d. Either is killed, and a new one takes its place."""
    log, nodes = target.run.with_suffix(".log"), []
    command = [TORCHRUN, *target.overrides, *LAYOUT[1], f"run.dir='{target.run}'", "parallel.timeout_minutes=2"]

    def wait_until(condition) -> None:
        deadline = time.monotonic() + PATIENCE
        while not condition():
            assert time.monotonic() < deadline and all(each.poll() is None for each in nodes), log.read_text()
            time.sleep(0.02)

    def kill(node: subprocess.Popen) -> None:
        ranks = [pid for path in Path(f"/proc/{node.pid}/task").glob("*/children") for pid in path.read_text().split()]
        node.kill()
        for pid in ranks:
            os.kill(int(pid), signal.SIGKILL)
        node.wait()

    with reserve_port() as reserved, log.open("w") as output, contextlib.ExitStack() as stack:
        port = str(reserved.getsockname()[1])
        shared = {"NNODES": "2", "NPROC_PER_NODE": "1", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}
        shared |= {"MAX_RESTARTS": "2", "PYTHON": sys.executable}

        def start() -> None:
            nodes.append(subprocess.Popen(command, env=os.environ | shared, stdout=output, stderr=output))
            stack.callback(kill, nodes[-1])

        start()
        wait_until(lambda: _is_listening(int(port)))  # so the first is the one that has the store
        start()
        goal = target.step + target.rng.randint(1, 12)
        wait_until(lambda: target.step >= goal)
        target.struck_at = time.monotonic()
        kill(nodes.pop(target.rng.randrange(2)))
        time.sleep(target.rng.uniform(0, 20))
        goal = target.step + 6
        start()
        wait_until(lambda: target.step >= goal)
    return WENT_ON


def _is_listening(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


FAULTS = [killed_rank, frozen_rank, stuck_rank, replaced_node, stalled_disk, full_disk, damaged_shard, poisoned_batch]


def mixed(scratch: Path, overrides: list[str], count: int, rng: random.Random) -> bool:
    stages = ["stages.pretrain.steps=300", "stages.extend.steps=1000000", "stages.extend.warmup_steps=10"]
    overrides = [*overrides, *SMALL, *stages, "parallel.timeout_minutes=0.2", "guard.max_rollbacks=1"]
    target, outcomes, wrong = Target(scratch / "mixed", overrides, rng), defaultdict(list), 0
    Job(target.run, [*overrides, "run.stop_at_step=20"], LAYOUT).finish()
    for fault in rng.sample((FAULTS * count)[:count], count):
        try:
            outcome = fault(target)
        except AssertionError as error:
            outcome, wrong = "WRONG", wrong + 1
            print(f"{fault.__name__} at step {target.step}: {error}", flush=True)
        outcomes[fault.__name__, outcome].append(time.monotonic() - target.struck_at)
    last, calm = target.step + 10, scratch / "undisturbed"
    for run in (target.run, calm):
        Job(run, [*overrides, f"run.stop_at_step={last}"], LAYOUT).finish()
    same = len(state(calm, last)) == 2 and state(calm, last) == state(target.run, last)
    same_curve = losses(calm) == losses(target.run)
    print(f"mixed: {count} faults, {last} steps")
    for (name, outcome), seconds in sorted(outcomes.items()):
        print(f"  {name:<15} {len(seconds):2} x {outcome}, within {max(seconds):.0f} s")
    print(f"  weights and Adam state bit for bit: {same}; every step's loss logged once and equal: {same_curve}")
    return same and same_curve and not wrong
