"""Does a run survive any single fault at any moment, and how long does a save pause it?

    python -m benchmarks.faults.chaos [--kills 50] [--faults 50] [--seed 0] [--only same changing mixed pause]

same      SIGKILL, on one layout. The final weights and Adam state must equal the uninterrupted run's, bit for bit.
changing  Another layout at each restart. Its first step must match that step taken on the old layout to 1e-5.
mixed     The faults of chaos_faults.py, in a random order. After each the job must go on by itself, or end by itself
          and name the culprit. The final state must equal the uninterrupted run's, bit for bit.
pause     The pause for a save, as a share of the time until that save is committed.

A third of the kills are aimed at a save in progress.
"""

import argparse
import itertools
import os
import random
import re
import shutil
import statistics
import sys
import sysconfig
import tempfile
import time
from collections import Counter
from pathlib import Path

from benchmarks.faults.chaos_faults import mixed
from benchmarks.faults.chaos_jobs import LAYOUTS, SMALL, Job, forks, latest_step, losses, state

LARGE = ["model.vocab_size=320", "model.hidden_size=512", "model.intermediate_size=512", "model.num_local_experts=16"]
STEPS_PER_KILL = 8


def kill_at_random(job: Job, rng: random.Random, may_be_early: bool) -> tuple[str, tuple[int, float] | None]:
    """Kill the job at a random moment. Returns what it was doing, and its first step and loss if it got so far."""
    aim = rng.choice(["start-up" if may_be_early else "step", "step", "save"])
    first = None
    if aim == "start-up":
        deadline = time.monotonic() + rng.uniform(0, 1.5)
        job.wait_until(lambda: time.monotonic() > deadline or job.first_step())
    else:
        job.wait_until(job.first_step)
        first = losses(job.run)[job.first_step() - 1]
        target = first[0] + rng.randrange(4)
        job.wait_until(lambda: (job.run / "metrics.jsonl").read_bytes().count(b"\n") >= target)
        if aim == "save":
            job.wait_until(job.saving)
        time.sleep(rng.uniform(0, 0.004 if aim == "save" else 0.04))
    job.kill(rng)

    if job.saving():
        return "in a save", first
    if job.first_step():
        return "in a step", first
    return "in start-up", first


def same_layout(scratch: Path, overrides: list[str], kills: int, rng: random.Random) -> bool:
    """Kill and resume a run on one layout, and return whether it ends exactly as an uninterrupted run does."""
    reference = scratch / "reference"
    killed = scratch / "killed"
    steps = kills * STEPS_PER_KILL + 20
    overrides = [*overrides, *SMALL, f"stages.pretrain.steps={kills}", f"stages.extend.steps={steps - kills}"]
    Job(reference, overrides, LAYOUTS[0]).finish()
    moments = Counter[str]()
    for _ in range(kills):
        moment, _ = kill_at_random(Job(killed, overrides, LAYOUTS[0]), rng, may_be_early=True)
        moments[moment] += 1
    Job(killed, overrides, LAYOUTS[0]).finish()

    reference_state = state(reference, steps)
    same_state = len(reference_state) == 2 and reference_state == state(killed, steps)
    same_curve = losses(reference) == losses(killed)
    print(f"same layout: {kills} kills {dict(moments)}, {steps} steps")
    print(f"  weights and Adam state bit for bit: {same_state}; every step's loss logged once and equal: {same_curve}")
    return same_state and same_curve


def changing_layout(scratch: Path, overrides: list[str], kills: int, rng: random.Random) -> bool:
    """Resume a run on another layout after each kill, and return whether each first step matches the old layout's."""
    run = scratch / "changing"
    copy = scratch / "copy"
    errors = []
    moments = Counter[str]()
    overrides = [*overrides, *SMALL, f"stages.pretrain.steps={kills}", "stages.extend.steps=100000"]
    layouts = [LAYOUTS[0]]
    for _ in range(kills):
        layouts.append(rng.choice([layout for layout in LAYOUTS if layout != layouts[-1]]))
    moment, _ = kill_at_random(Job(run, overrides, layouts[0]), rng, may_be_early=False)
    moments[moment] += 1
    for number, (old, new) in enumerate(itertools.pairwise(layouts), 1):
        shutil.rmtree(copy, ignore_errors=True)
        shutil.copytree(run, copy)
        step = 1 + latest_step(run)
        last_step = f"run.stop_at_step={step}"
        Job(copy, [*overrides, last_step], old).finish()
        if number < kills:
            moment, first = kill_at_random(Job(run, overrides, new), rng, may_be_early=False)
            moments[moment] += 1
        else:
            Job(run, [*overrides, last_step], new).finish()
            first = losses(run)[-1]
        first_step, first_loss = first
        _, reference_loss = losses(copy)[-1]
        errors.append(abs(first_loss / reference_loss - 1) if first_step == step else float("inf"))
    once_each = [step for step, _ in losses(run)] == list(range(1, step + 1))
    print(f"changing layout: {kills} kills {dict(moments)}, {step} steps")
    print(f"  first step against the old layout: worst relative error {max(errors):.1e}; each step once: {once_each}")
    return max(errors) < 1e-5 and once_each


def pause(scratch: Path, overrides: list[str], kills: int, rng: random.Random) -> bool:
    """Print how long a save pauses training, beside the time until it is committed, which a blocking save takes."""
    # With nothing to do after a stage, training waits for the commit.
    stages = ["stages.pretrain.steps=1", "stages.pretrain.batch_tokens=256", "~stages.extend"]
    stages += [f"+stages.again{number}.steps=1" for number in range(4)]
    log = Job(scratch / "pause", [*overrides, *LARGE, *stages], LAYOUTS[1]).finish()
    saves = [tuple(map(float, times)) for times in re.findall(r"in ([\d.]+) s; training paused ([\d.]+) s", log)]
    size = max((scratch / "pause").glob("checkpoints/*/rank-*")).stat().st_size
    total, paused = (statistics.median(column) for column in zip(*saves, strict=True))
    print(f"pause: {size / 2**20:.0f} MiB; blocking {total:.2f} s, paused {paused:.2f} s ({paused / total:.0%})")
    return True


def main() -> None:
    parts = {"same": same_layout, "changing": changing_layout, "mixed": mixed, "pause": pause}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--faults", type=int, default=50)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--only", nargs="+", choices=parts, default=list(parts))
    options = parser.parse_args()
    os.environ.update(OMP_NUM_THREADS="1", CUDA_VISIBLE_DEVICES="", DS_ACCELERATOR="cpu")
    ours = [f"gptoss_train.{name}" for name in ("cli.train_commands", "training.job", "engine.zero.engine")]
    forks.set_forkserver_preload([*ours, "torch._dynamo", "deepspeed.runtime.zero.stage3"])
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        text = shutil.copy(Path(sysconfig.get_path("stdlib")) / "argparse.py", scratch / "text.txt")
        overrides = ["data=files", f"data.paths=['{text}']", f"data.cache_dir='{scratch / 'cache'}'"]
        overrides += ["eval.tokens=0", "run.sample_tokens=0", "wandb.mode=disabled"]
        counts = dict.fromkeys(parts, options.kills) | {"mixed": options.faults}
        passed = [parts[name](scratch, overrides, counts[name], random.Random(options.seed)) for name in options.only]
    sys.exit(not all(passed))


if __name__ == "__main__":
    main()
