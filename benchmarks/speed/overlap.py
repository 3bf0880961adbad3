"""How much of a slow link's cost does `parallel.overlap` hide?

    python -m benchmarks.speed.overlap [--mbit 400] [--experts 8] [--backend grouped]

Two real ranks take whole optimizer steps with the experts split between them, in a network namespace of their own,
whose loopback is throttled and freed in turns. The link's cost is the time that throttling adds to a step without
overlap. It needs Linux, `unshare` and `tc`.
"""

import argparse
import functools
import itertools
import os
import statistics
import subprocess
import sys
from collections import defaultdict
from dataclasses import replace
from pathlib import Path

import torch.distributed as dist

from benchmarks.speed.timing import MODELS, time_call
from gptoss_train.config.optimization import StepConfig
from gptoss_train.config.parallelism import ExpertsConfig, ParallelConfig
from gptoss_train.config.stages import StageConfig, resolve_stages
from gptoss_train.engine.machine import set_up_machine
from gptoss_train.model.weights import RandomWeights
from gptoss_train.planning.job_spec import StagePlan
from tests.support.tensor_meter import build_train_step, take_step

SEQUENCES = 16
SEQ_LEN = 128


def loopback_bytes() -> int:
    """Return the bytes that the loopback interface has carried so far."""
    return int(Path("/proc/net/dev").read_text().split("lo:")[1].split()[0])


def throttle(mbit: int | None) -> None:
    """Limit the loopback interface to `mbit` Mbit/s, or free it for None. Collective."""
    limit = ["tbf", "rate", f"{mbit}mbit", "burst", "128kb", "latency", "2s"] if mbit else ["pfifo"]
    if dist.get_rank() == 0:
        subprocess.run(["tc", "qdisc", "replace", "dev", "lo", "root", *limit], check=True)
    dist.barrier()


def measure(arguments: argparse.Namespace, recompute: bool) -> str:
    """Time steps with and without overlap, on a free and on a slow link, and return the table's row. Collective."""
    model = replace(MODELS["cpu"], num_local_experts=arguments.experts, intermediate_size=1024, vocab_size=512)
    stage_config = StageConfig(seq_len=SEQ_LEN, batch_tokens=SEQUENCES * SEQ_LEN, steps=1, lr=0.0)
    (stage,) = resolve_stages({"only": stage_config}, start=None, sequence_parallel=1, recompute=recompute)
    plan = StagePlan.for_stage(stage, 2, SEQUENCES)
    weights = RandomWeights(model, stage.rope, 0)
    steps = {}
    for overlap in (False, True):
        parallel = ParallelConfig(expert=2, overlap=overlap)
        config = StepConfig(parallel=parallel, experts=ExpertsConfig(backend=arguments.backend), device="cpu")
        machine = set_up_machine(config)
        steps[overlap] = functools.partial(take_step, build_train_step(weights, config, machine), plan, machine)

    times = defaultdict(list)
    for _ in range(1 + arguments.rounds):
        for mbit, overlap in itertools.product((None, arguments.mbit), steps):
            throttle(mbit)
            before = loopback_bytes()
            times[bool(mbit), overlap].append(time_call(steps[overlap]))
            sent = loopback_bytes() - before
    # The first round is a warm-up.
    free, free_overlapped, slow, slow_overlapped = (statistics.median(seconds[1:]) for seconds in times.values())
    return (
        f"| {'on' if recompute else 'off'} | {sent / 2**20:,.0f} | {free:.2f} | {free_overlapped:.2f} | {slow:.2f} | "
        f"{slow_overlapped:.2f} | {(slow - slow_overlapped) / (slow - free):.0%} |"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--mbit", type=int, default=400, help="the link's speed, for both directions together")
    parser.add_argument("--experts", type=int, default=8)
    parser.add_argument("--backend", choices=("looped", "grouped"), default="grouped")
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--inside", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if not arguments.inside:
        namespace = ["unshare", "--map-root-user", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
        launch = ["-m", "torch.distributed.run", "--master-addr=127.0.0.1", "--nproc-per-node=2", *sys.argv, "--inside"]
        variables = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
        raise SystemExit(subprocess.run([*namespace, sys.executable, *launch], env=variables).returncode)
    lines = [measure(arguments, recompute) for recompute in (False, True)]
    if dist.get_rank() == 0:
        print("| Checkpointing | MiB a step | Free link, s | With overlap | Slow link, s | With overlap | Hidden |")
        print("| --- " * 7 + "|", *lines, sep="\n")


if __name__ == "__main__":
    main()
