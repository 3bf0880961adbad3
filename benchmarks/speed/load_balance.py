"""How much waiting does balancing sequences by their cost save, against handing them out round-robin?

    python -m benchmarks.speed.load_balance [--paths FILES] [--long-paths FILES] [--only counted|timed]

Counted: the sequences of 20b's extension stage come from the data pipeline, and each micro-batch is charged its FLOPs.
The stage is that of recipe=long_131k. The ranks' busy share is their mean work over the sum of each micro-batch's
busiest group. The limit is the best that any assignment of whole sequences, one in each micro-batch, can reach. It is
counted twice: on the documents as they are, and with those of the short entry cut to the length of a web page.

Timed: two real ranks train model=tiny on the CPU, with half of the tokens in documents that fill a sequence and
half in short ones, cut from the same text. Each step is taken both ways, in alternating order, and the time includes
making its micro-batches. It needs two idle cores. The ratio of the busier rank's CPU time is given too: where it is
well above the speed-up, something else was using them.

The text is Python's standard library, unless --paths names files. --long-paths gives the long entry its own source.
"""

import argparse
import json
import os
import platform
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch

from gptoss_train.cli.app import run_app
from gptoss_train.config.parallelism import BatchSplit
from gptoss_train.config.stages import Stage
from gptoss_train.config.train import TrainConfig
from gptoss_train.data.corpus import Corpus
from gptoss_train.data.pipeline import prepare_corpus
from gptoss_train.data.preparation.preparer import DataPreparer
from gptoss_train.data.sampling.stream import SequenceStream
from gptoss_train.engine.batches import CostModel, make_micro_batches
from gptoss_train.engine.forward import PassLayout
from gptoss_train.engine.machine import set_up_machine
from gptoss_train.engine.step import TrainStep
from gptoss_train.loading.resolve import build_spec
from gptoss_train.model.counts import ModelCounts
from gptoss_train.model.weights import RandomWeights

WEB_PAGE_TOKENS = 1024
TIMED_SEQUENCES = 8
TIMED_SHORT_TOKENS = 256

# For each data-parallel group, its micro-batches, as the indices of their sequences. None is an empty sequence.
Assignment = list[list[list[int | None]]]


def compose(*overrides: str) -> tuple[TrainConfig, Stage]:
    """Return the settings that the overrides give, and their extension stage."""
    configs: list[TrainConfig] = []
    run_app("train", TrainConfig, configs.append, list(overrides))
    return configs[0], configs[0].resolved_stages(None)[-1]


def prepare(config: TrainConfig, stage: Stage) -> Corpus:
    """Prepare the sources of a stage, in silence."""
    return prepare_corpus(
        DataPreparer(config.data, lambda line: None), config.tokenizer, config.model.vocab_size, stage.sources
    )


def data_overrides(arguments: argparse.Namespace, scratch: Path) -> list[str]:
    """Return the overrides that choose the text and the cache."""
    overrides = [f"data.cache_dir='{scratch / 'cache'}'"]
    if arguments.paths:
        overrides += ["data=files", f"data.paths={arguments.paths}"]
    return overrides


def short_source(overrides: list[str], tokens: int, scratch: Path) -> list[str]:
    """Cut the main source's training text into documents of `tokens` tokens. Returns overrides that name it `short`."""
    corpus = prepare(*compose(*overrides))
    documents = corpus.indexes["main"].train
    path = scratch / f"short-{tokens}.jsonl"
    with path.open("w") as file:
        for chunk in documents.chunks():
            for start, length in zip(chunk.starts.tolist(), chunk.lengths.tolist(), strict=True):
                for offset in range(start, start + length - tokens, tokens):
                    text = corpus.tokenizer.decode(documents.store.read(offset, tokens))
                    print(json.dumps({"text": text}), file=file)
    return [f"+data.sources.short.paths=['{path}']", "+data.sources.short.val_fraction=0"]


def make_cost_model(
    step: int, config: TrainConfig, stage: Stage, stream: SequenceStream, counts: ModelCounts
) -> CostModel:
    """Return the costs of one step's sequences, as the trainer would balance them."""
    first = step * stage.global_batch_size
    return CostModel(lambda number: stream.lengths(first + number), counts, config.parallel)


def round_robin(split: BatchSplit, groups: int) -> Assignment:
    """Return the assignment that ignores the costs."""
    return [split.round_robin(group) for group in range(groups)]


def critical_path_flops(assignment: Assignment, flops: list[int]) -> int:
    """Return the sum over the micro-batches of the busiest group's FLOPs."""
    total = 0
    for simultaneous in zip(*assignment, strict=True):
        total += max(sum(flops[number] for number in batch if number is not None) for batch in simultaneous)
    return total


def counted(arguments: argparse.Namespace, scratch: Path) -> None:
    """Count the FLOPs of 20b's extension stage, and time the host's work of balancing."""
    overrides = ["model=gpt_oss_20b", "recipe=long_131k", *data_overrides(arguments, scratch)]
    if arguments.long_paths:
        overrides += [f"+data.sources.books.paths={arguments.long_paths}", "stages.extend.mixture.long.source=books"]
    cut = [*short_source(overrides, WEB_PAGE_TOKENS, scratch), "stages.extend.mixture.short.source=short"]
    count_busy(overrides, arguments.steps)
    count_busy(overrides + cut, arguments.steps)
    time_host(overrides, arguments.steps)


def count_busy(overrides: list[str], count: int) -> None:
    """Print the share of `count` steps in which ranks compute, for several layouts."""
    config, stage = compose(*overrides)
    stream = prepare(config, stage).stream(stage, config.seed)
    counts = ModelCounts.of(config.model)
    batch_size = stage.global_batch_size
    print(f"\n20b, {count} steps of {batch_size} x {stage.seq_len:,} tokens", *stream.describe(), sep="\n  ")
    flops_by_step = []
    for step in range(count):
        indices = range(step * batch_size, (step + 1) * batch_size)
        flops_by_step.append([counts.flops(stream.sequence(index).lengths) for index in indices])

    print("\n| Groups | Micro-batch size | Busy, round-robin | Busy, by cost | Its worst step | Limit | Speed-up |")
    print("| --- " * 7 + "|")
    for groups, micro_batch_size in ((2, 1), (4, 1), (8, 1), (16, 1), (8, 2), (16, 2)):
        split = BatchSplit(batch_size, groups, micro_batch_size)
        means = [sum(flops) / groups for flops in flops_by_step]
        unbalanced = sum(critical_path_flops(round_robin(split, groups), flops) for flops in flops_by_step)
        balanced = []
        for step, flops in enumerate(flops_by_step):
            assignment = make_cost_model(step, config, stage, stream, counts).balance(split, stage.seq_len)
            balanced.append(critical_path_flops(assignment, flops))

        worst = min(mean / longest for mean, longest in zip(means, balanced, strict=True))
        # At best, the costliest sequences all run at the same time, then the next costliest, and so on.
        least = sum(sum(sorted(flops, reverse=True)[::groups]) for flops in flops_by_step)
        limit = f"{sum(means) / least:.1%}" if micro_batch_size == 1 else ""
        print(
            f"| {groups} | {micro_batch_size} | {sum(means) / unbalanced:.1%} | {sum(means) / sum(balanced):.1%} "
            f"| {worst:.1%} | {limit} | {unbalanced / sum(balanced):.2f} |"
        )


def time_host(overrides: list[str], count: int) -> None:
    """Print the CPU time that balancing one step of pretraining takes."""
    config, _ = compose(*overrides)
    stage = config.resolved_stages(None)[0]
    counts = ModelCounts.of(config.model)
    stream = prepare(config, stage).stream(stage, config.seed)
    split = BatchSplit(stage.global_batch_size, 64, 4)
    began = time.process_time()
    for step in range(count):
        make_cost_model(step, config, stage, stream, counts).balance(split, stage.seq_len)
    seconds = (time.process_time() - began) / count
    print(
        f"\nBalancing pretraining's {stage.global_batch_size:,} sequences over 64 groups takes the host "
        f"{seconds * 1e3:.0f} ms a step.\n"
    )


def timed(arguments: argparse.Namespace, scratch: Path) -> None:
    """Launch two ranks for each ZeRO stage, which time real steps."""
    length = arguments.length
    overrides = [
        *data_overrides(arguments, scratch), "device=cpu", f"stages.extend.seq_len={length}",
        f"stages.extend.batch_tokens={TIMED_SEQUENCES * length}",
    ]  # fmt: skip
    overrides += short_source(overrides, TIMED_SHORT_TOKENS, scratch)
    overrides.append(f"+stages.extend.mixture={{long:{{source:main,min_length:{length}}},short:{{source:short}}}}")
    config, stage = compose(*overrides)
    described = prepare(config, stage).stream(stage, config.seed).describe()
    print(
        f"tiny on two ranks, {arguments.rounds} steps of {stage.global_batch_size} x {length:,} tokens",
        *described,
        sep="\n  ",
    )
    print(
        "\n| ZeRO stage | Tokens/s, round-robin | Tokens/s, by cost | Speed-up | Its range | By CPU time | By FLOPs |"
    )
    print("| --- " * 7 + "|", flush=True)
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    for zero in arguments.zero_stages:
        rank_options = [f"--rounds={arguments.rounds}", "--as-rank", *overrides, f"parallel.zero_stage={zero}"]
        command = [*launcher, "--nproc-per-node=2", "-m", __spec__.name, *rank_options]
        subprocess.run(command, check=True, env=os.environ | {"OMP_NUM_THREADS": "1"})


def time_on_this_rank(overrides: list[str], rounds: int) -> None:
    """Time `rounds` steps both ways, and print their row of the table on rank 0. Collective."""
    config, stage = compose(*overrides)
    machine = set_up_machine(config)
    mesh = machine.mesh
    counts = ModelCounts.of(config.model)
    layout = PassLayout(sequence_degree=1, micro_batch_size=1)
    stream = prepare(config, stage).stream(stage, config.seed)
    spec = build_spec(RandomWeights(config.model, stage.rope, config.seed), config)
    train_step = TrainStep(spec, config, machine)

    def time_step(step: int, by_cost: bool) -> tuple[float, float]:
        """Return a step's seconds by the clock, and of the busier rank's CPU."""
        cost_model = make_cost_model(step, config, stage, stream, counts) if by_cost else None
        began = time.perf_counter()
        cpu_began = time.thread_time()
        batches = make_micro_batches(
            read_sequence=lambda number: stream.sequence(step * stage.global_batch_size + number),
            count=stage.global_batch_size,
            seq_len=stage.seq_len,
            micro_batch_size=1,
            sequence_degree=1,
            mesh=mesh,
            cost_model=cost_model,
        )
        train_step.run(batches, layout, spec, lr=0.0)  # The weights stay, so the tokens are routed alike both ways.
        seconds = time.perf_counter() - began
        return seconds, max(mesh.peers.gather(time.thread_time() - cpu_began), default=0.0)

    time_step(0, by_cost=True)  # a warm-up
    split = BatchSplit(stage.global_batch_size, 2, 1)
    # Both are keyed by whether the step was balanced by cost.
    clock_seconds: dict[bool, list[float]] = {False: [], True: []}
    cpu_seconds = {False: 0.0, True: 0.0}
    flops_ratios = []
    for step in range(rounds):
        order = (True, False) if step % 2 == 0 else (False, True)
        for by_cost in order:
            clock, cpu = time_step(step, by_cost)
            clock_seconds[by_cost].append(clock)
            cpu_seconds[by_cost] += cpu
        cost_model = make_cost_model(step, config, stage, stream, counts)
        flops = cost_model.costs(split, stage.seq_len)
        balanced_flops = critical_path_flops(cost_model.balance(split, stage.seq_len), flops)
        flops_ratios.append(critical_path_flops(round_robin(split, 2), flops) / balanced_flops)
    train_step.engine.close()

    if mesh.rank == 0:
        unbalanced = stage.batch_tokens / statistics.mean(clock_seconds[False])
        balanced = stage.batch_tokens / statistics.mean(clock_seconds[True])
        ratios = [slow / fast for slow, fast in zip(clock_seconds[False], clock_seconds[True], strict=True)]
        cpu_ratio = cpu_seconds[False] / cpu_seconds[True]
        print(
            f"| {config.parallel.zero_stage} | {unbalanced:,.0f} | {balanced:,.0f} | {balanced / unbalanced:.2f} "
            f"| {min(ratios):.2f} to {max(ratios):.2f} | {cpu_ratio:.2f} | {statistics.mean(flops_ratios):.2f} |"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--paths", nargs="+", help="files, folders or globs, as in data.paths")
    parser.add_argument("--long-paths", nargs="+", help="counted: the same, for the mixture's long entry")
    parser.add_argument("--only", choices=("counted", "timed"))
    parser.add_argument("--steps", type=int, default=50, help="counted: how many steps")
    parser.add_argument("--rounds", type=int, default=4, help="timed: how many steps each way")
    parser.add_argument("--length", type=int, default=8192, help="timed: the tokens in a sequence")
    parser.add_argument("--zero-stages", type=int, nargs="+", choices=(1, 2, 3), default=[1, 3], help="timed")
    parser.add_argument("--as-rank", nargs="+", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.as_rank:
        return time_on_this_rank(arguments.as_rank, arguments.rounds)
    print(f"{platform.machine()}, {os.cpu_count()} cores, torch {torch.__version__}")
    with tempfile.TemporaryDirectory() as scratch:
        for measure in (counted, timed):
            if arguments.only in (None, measure.__name__):
                measure(arguments, Path(scratch))


if __name__ == "__main__":
    main()
