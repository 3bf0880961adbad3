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

from benchmarks.faults.chaos_jobs import LAYOUTS, SMALL, TIMEOUT_SECONDS, Job, latest_step, losses, reserve_port, state

TORCHRUN = Path(__file__).resolve().parents[2] / "launch/torchrun.sh"
WENT_ON = "went on"
STOPPED = "stopped, and named the culprit"
LAYOUT = LAYOUTS[0]
SECONDS_TO_END = 120


@dataclass
class Target:
    """The run that meets the faults. `struck_at` is the time of the latest fault."""

    run: Path
    overrides: list[str]
    rng: random.Random
    struck_at: float = 0.0

    @property
    def step(self) -> int:
        """The step of the newest checkpoint."""
        return latest_step(self.run)

    @contextlib.contextmanager
    def training(self) -> Iterator[Job]:
        """Launch the run, and yield its job at a random moment some steps later. The job is killed afterwards."""
        job = Job(self.run, self.overrides, LAYOUT)
        target = self.step + self.rng.randint(1, 12)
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
        """Have `make` put something where a rank will write its file of a coming save. Returns that step."""
        seen: set[Path] = set()
        job.wait_until(lambda: seen.update(job.drafts() - job.drafts_before) or seen)
        step = self.step // 2 * 2 + 20
        draft = self.run / f"checkpoints/step-{step:08d}{seen.pop().suffix}"
        draft.mkdir()
        make(draft / f"rank-{rank:05d}.safetensors")
        return step


def check_failure(job: Job, *patterns: str, except_rank: int | None = None) -> str:
    """Check that the ranks end by themselves, with errors that match every pattern and with no traceback."""
    processes = [process for rank, process in enumerate(job.processes) if rank != except_rank]
    deadline = time.monotonic() + SECONDS_TO_END
    for process in processes:
        process.join(max(0, deadline - time.monotonic()))
    output = job.log.read_text()
    errors = "\n".join(re.findall(r"^error: .*", output, re.MULTILINE))
    assert all(process.exitcode == 1 for process in processes), f"the ranks did not end:\n{output}"
    names_the_cause = all(re.search(pattern, errors) for pattern in patterns)
    assert names_the_cause and "Traceback" not in output, f"no {patterns} in:\n{output}"
    return STOPPED


def _signalled(target: Target, number: int, state: str) -> str:
    """Send a signal to a random rank, and check that the job's error names that rank and its `state`."""
    with target.training() as job:
        rank = target.rng.randrange(2)
        os.kill(job.processes[rank].pid, number)
        culprit = f"rank {rank} on {re.escape(socket.gethostname())} is {state}"
        return check_failure(job, culprit, except_rank=rank if state == "silent" else None)


def killed_rank(target: Target) -> str:
    """Kill one rank."""
    return _signalled(target, signal.SIGKILL, "silent")


def frozen_rank(target: Target) -> str:
    """Stop one rank's whole process, with its heartbeat."""
    return _signalled(target, signal.SIGSTOP, "silent")


def stuck_rank(target: Target) -> str:
    """Hang one rank's main thread, while its heartbeat goes on."""
    return _signalled(target, signal.SIGUSR2, "stuck")


def stalled_disk(target: Target) -> str:
    """Make a rank's file of a coming save a pipe that no one reads, so that the system call never returns."""
    with target.training() as job:
        rank = target.rng.randrange(2)
        target.spoil_a_save(job, rank, os.mkfifo)
        check_failure(job, rf"rank {rank} on \S+ hangs in writing", "last good checkpoint")
        assert "warning: The checkpoint of step" in job.log.read_text(), "no warning came first"
        return STOPPED


def full_disk(target: Target) -> str:
    """Make a rank's file of a coming save a link to /dev/full."""
    with target.training() as job:
        rank = target.rng.randrange(2)
        step = target.spoil_a_save(job, rank, lambda path: path.symlink_to("/dev/full"))
        job.wait_until(lambda: target.step > step)
        output = job.log.read_text()
        assert re.search(f"was not saved: rank {rank} .*No space left", output), output
        return WENT_ON


def damaged_shard(target: Target) -> str:
    """Flip one bit of the prepared tokens. The next launch makes the shard again."""
    with target.training() as job:
        (shard,) = target.run.parent.glob("cache/shards/*/tokens.bin")
        with shard.open("r+b") as file:
            at = target.rng.randrange(shard.stat().st_size)
            (byte,) = os.pread(file.fileno(), 1, at)
            os.pwrite(file.fileno(), bytes([byte ^ 1]), at)
        check_failure(job, f"{re.escape(str(shard))} is damaged")
        assert target.step == losses(target.run)[-1][0], "the last step was not saved"
        return STOPPED


def poisoned_batch(target: Target) -> str:
    """Poison one batch, in a copy of the run. A rollback must equal skipping the same batches by hand."""
    step = target.step + target.rng.randint(5, 20)
    kind = target.rng.choice(["wrecking", "wrecking", "not finite"])
    overrides = [*target.overrides, f"run.stop_at_step={step + 130}"]
    poisoned, by_hand = (target.run.with_name(name) for name in ("poisoned", "by_hand"))
    for copy in (poisoned, by_hand):
        shutil.rmtree(copy, ignore_errors=True)
        shutil.copytree(target.run, copy, ignore=shutil.ignore_patterns("*.unfinished-*"))
    target.struck_at = time.monotonic()
    output = Job(poisoned, overrides, LAYOUT, (step, kind)).finish()
    curve = dict(losses(poisoned))
    before = statistics.median(curve[number] for number in range(step - 4, step))
    after = statistics.median(curve[number] for number in range(step + 127, step + 131))
    assert after < before + 0.5, f"the loss went from {before} to {after}:\n{output}"
    if kind == "not finite":
        assert f"Step {step} was skipped" in output, output
        return WENT_ON
    assert "diverged" in output, output
    (record,) = map(json.loads, (poisoned / "rollbacks.jsonl").read_text().splitlines())
    first, last = record["replaced"]
    Job(by_hand, [*overrides, f"guard.skip_batches={list(range(first, last + 1))}"], LAYOUT).finish()
    assert first <= step <= last and state(poisoned, step + 130) == state(by_hand, step + 130), output
    return WENT_ON


def replaced_node(target: Target) -> str:
    """Kill one of two nodes of launch/torchrun.sh, which meet through c10d, and start another in its place."""
    log = target.run.with_suffix(".log")
    nodes: list[subprocess.Popen] = []
    command = [TORCHRUN, *target.overrides, *LAYOUT[1], f"run.dir='{target.run}'", "parallel.timeout_minutes=2"]

    def wait_until(condition) -> None:
        deadline = time.monotonic() + TIMEOUT_SECONDS
        while not condition():
            assert time.monotonic() < deadline and all(node.poll() is None for node in nodes), log.read_text()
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
    """Put one run through `count` faults. Returns whether each was handled, and the run equals an undisturbed one."""
    stages = ["stages.pretrain.steps=300", "stages.extend.steps=1000000", "stages.extend.warmup_steps=10"]
    overrides = [*overrides, *SMALL, *stages, "parallel.timeout_minutes=0.2", "guard.max_rollbacks=1"]
    target = Target(scratch / "mixed", overrides, rng)
    outcomes = defaultdict(list)
    wrong = 0
    Job(target.run, [*overrides, "run.stop_at_step=20"], LAYOUT).finish()
    for fault in rng.sample((FAULTS * count)[:count], count):
        try:
            outcome = fault(target)
        except AssertionError as error:
            outcome = "WRONG"
            wrong += 1
            print(f"{fault.__name__} at step {target.step}: {error}", flush=True)
        outcomes[fault.__name__, outcome].append(time.monotonic() - target.struck_at)
    last = target.step + 10
    reference = scratch / "undisturbed"
    for run in (target.run, reference):
        Job(run, [*overrides, f"run.stop_at_step={last}"], LAYOUT).finish()
    same = len(state(reference, last)) == 2 and state(reference, last) == state(target.run, last)
    same_curve = losses(reference) == losses(target.run)
    print(f"mixed: {count} faults, {last} steps")
    for (name, outcome), seconds in sorted(outcomes.items()):
        print(f"  {name:<15} {len(seconds):2} x {outcome}, within {max(seconds):.0f} s")
    print(f"  weights and Adam state bit for bit: {same}; every step's loss logged once and equal: {same_curve}")
    return same and same_curve and not wrong
