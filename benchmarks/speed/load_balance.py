"""How much waiting does dealing rows by cost save, against dealing them in turn?

    python -m benchmarks.speed.load_balance [--paths FILES] [--long-paths FILES] [--only counted|timed]

Counted: the sequences of 20b's extension stage come from the data pipeline, and each micro-batch is charged its FLOPs.
The stage is that of recipe=long_131k, but with a mixture of 40% long and 60% short, where the recipe has 70% long.
The ranks' busy share is their mean work over the sum of each micro-batch's busiest group. The limit is the best that
any assignment of whole sequences, one in each micro-batch, can reach. It is counted twice: on the documents as they
are, and with those of the short entry cut to the length of a web page.

Timed: two real ranks train model=tiny on the CPU, with half of the tokens in documents that fill a row and half in
short ones, cut from the same text. Each step is taken under both deals, in alternating order, and the time includes
making its micro-batches. It needs two idle cores. The ratio of the busier rank's CPU time is given too: where it is
well above the speed-up, something else was using them.

The text is Python's standard library, unless --paths names files. --long-paths gives the long entry its own source.
"""

import argparse
import functools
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
from gptoss_train.data.sequence import PackedSequence
from gptoss_train.engine.batches import CostModel, make_micro_batches
from gptoss_train.engine.forward import PassLayout
from gptoss_train.engine.machine import set_up_machine
from gptoss_train.engine.step import TrainStep
from gptoss_train.loading.resolve import build_spec
from gptoss_train.model.counts import ModelCounts
from gptoss_train.model.weights import RandomWeights

WEB_PAGE_TOKENS = 1024
TIMED_ROWS, TIMED_SHORT_TOKENS = 8, 256


def compose(*overrides: str) -> tuple[TrainConfig, Stage]:
    """The settings, and their extension stage."""
    found: list[TrainConfig] = []
    run_app("train", TrainConfig, found.append, list(overrides))
    return found[0], found[0].resolved_stages(None)[-1]


def prepare(config: TrainConfig, stage: Stage) -> Corpus:
    return prepare_corpus(
        DataPreparer(config.data, lambda line: None), config.tokenizer, config.model.vocab_size, stage.sources
    )


def data_overrides(arguments: argparse.Namespace, scratch: Path) -> list[str]:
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


def workload_of(step: int, config: TrainConfig, stage: Stage, stream: SequenceStream, counts: ModelCounts) -> CostModel:
    return CostModel(lambda number: stream.lengths(step * stage.global_batch_size + number), counts, config.parallel)


def duration(deal: list[list[list[int | None]]], flops: list[int]) -> int:
    """The sum over the micro-batches of the busiest group's FLOPs."""
    work = [[sum(flops[number] for number in batch if number is not None) for batch in group] for group in deal]
    return sum(map(max, zip(*work, strict=True)))


def counted(arguments: argparse.Namespace, scratch: Path) -> None:
    overrides = ["model=gpt_oss_20b", "recipe=long_131k", *data_overrides(arguments, scratch)]
    overrides += ["stages.extend.mixture.long.weight=0.4", "stages.extend.mixture.short.weight=0.6"]
    if arguments.long_paths:
        overrides += [f"+data.sources.books.paths={arguments.long_paths}", "stages.extend.mixture.long.source=books"]
    cut = [*short_source(overrides, WEB_PAGE_TOKENS, scratch), "stages.extend.mixture.short.source=short"]
    count_busy(overrides, arguments.steps)
    count_busy(overrides + cut, arguments.steps)
    time_host(overrides, arguments.steps)


def count_busy(overrides: list[str], count: int) -> None:
    config, stage = compose(*overrides)
    stream, counts = prepare(config, stage).stream(stage, config.seed), ModelCounts.of(config.model)
    print(
        f"\n20b, {count} steps of {stage.global_batch_size} x {stage.seq_len:,} tokens", *stream.describe(), sep="\n  "
    )
    steps = [
        [
            counts.flops(stream.sequence(step * stage.global_batch_size + number).lengths)
            for number in range(stage.global_batch_size)
        ]
        for step in range(count)
    ]
    print("\n| Groups | Rows in a micro-batch | Busy, in turn | Busy, by cost | Its worst step | Limit | Speed-up |")
    print("| --- " * 7 + "|")
    for groups, micro_rows in ((8, 1), (16, 1), (8, 2), (16, 2)):
        split, means = BatchSplit(stage.global_batch_size, groups, micro_rows), [sum(flops) / groups for flops in steps]
        in_turn = sum(duration([split.round_robin(group) for group in range(groups)], flops) for flops in steps)
        by_cost = [
            duration(workload_of(step, config, stage, stream, counts).balance(split, stage.seq_len), flops)
            for step, flops in enumerate(steps)
        ]
        worst = min(mean / taken for mean, taken in zip(means, by_cost, strict=True))
        least = sum(sum(sorted(flops, reverse=True)[::groups]) for flops in steps)
        limit = f"{sum(means) / least:.1%}" if micro_rows == 1 else ""
        print(
            f"| {groups} | {micro_rows} | {sum(means) / in_turn:.1%} | {sum(means) / sum(by_cost):.1%} | {worst:.1%} "
            f"| {limit} | {in_turn / sum(by_cost):.2f} |"
        )


def time_host(overrides: list[str], count: int) -> None:
    config, _ = compose(*overrides)
    stage, counts = config.resolved_stages(None)[0], ModelCounts.of(config.model)
    stream, split = prepare(config, stage).stream(stage, config.seed), BatchSplit(stage.global_batch_size, 64, 4)
    began = time.process_time()
    for step in range(count):
        workload_of(step, config, stage, stream, counts).balance(split, stage.seq_len)
    seconds = (time.process_time() - began) / count
    print(
        f"\nBalancing pretraining's {stage.global_batch_size:,} sequences over 64 groups takes the host "
        f"{seconds * 1e3:.0f} ms a step.\n"
    )


def timed(arguments: argparse.Namespace, scratch: Path) -> None:
    length = arguments.length
    overrides = [
        *data_overrides(arguments, scratch), "device=cpu", f"stages.extend.seq_len={length}",
        f"stages.extend.batch_tokens={TIMED_ROWS * length}",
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
    print("\n| ZeRO stage | Tokens/s, in turn | Tokens/s, by cost | Speed-up | Its range | By CPU time | By FLOPs |")
    print("| --- " * 7 + "|", flush=True)
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    for zero in arguments.zero_stages:
        own = [f"--rounds={arguments.rounds}", "--as-rank", *overrides, f"parallel.zero_stage={zero}"]
        command = [*launcher, "--nproc-per-node=2", "-m", __spec__.name, *own]
        subprocess.run(command, check=True, env=os.environ | {"OMP_NUM_THREADS": "1"})


def time_on_this_rank(overrides: list[str], rounds: int) -> None:
    config, stage = compose(*overrides)
    machine, counts, layout = set_up_machine(config), ModelCounts.of(config.model), PassLayout(1, 1)
    stream, mesh = prepare(config, stage).stream(stage, config.seed), machine.mesh
    spec = build_spec(RandomWeights(config.model, stage.rope, config.seed), config)
    learner = TrainStep(spec, config, machine)

    def row(step: int, number: int) -> PackedSequence:
        return stream.sequence(step * stage.global_batch_size + number)

    def seconds(step: int, by_cost: bool) -> tuple[float, float]:
        """By the clock, and of the busier rank's CPU."""
        workload = workload_of(step, config, stage, stream, counts) if by_cost else None
        began, cpu_began = time.perf_counter(), time.thread_time()
        batches = make_micro_batches(
            functools.partial(row, step), stage.global_batch_size, stage.seq_len, 1, 1, mesh, workload
        )
        learner.run(batches, layout, spec, 0.0)  # the weights stay, so both deals route alike
        return time.perf_counter() - began, max(mesh.peers.gather(time.thread_time() - cpu_began), default=0.0)

    seconds(0, True)
    split, times, gains = BatchSplit(stage.global_batch_size, 2, 1), [], []
    for step in range(rounds):
        times.append({by_cost: seconds(step, by_cost) for by_cost in (step % 2 == 0, step % 2 == 1)})
        workload = workload_of(step, config, stage, stream, counts)
        flops = workload.costs(split, stage.seq_len)
        deals = [split.round_robin(0), split.round_robin(1)], workload.balance(split, stage.seq_len)
        gains.append(duration(deals[0], flops) / duration(deals[1], flops))
    learner.engine.close()
    if mesh.rank == 0:
        in_turn, by_cost = (stage.batch_tokens / statistics.mean(each[deal][0] for each in times) for deal in (0, 1))
        ratios = [each[False][0] / each[True][0] for each in times]
        by_cpu = sum(each[False][1] for each in times) / sum(each[True][1] for each in times)
        print(
            f"| {config.parallel.zero_stage} | {in_turn:,.0f} | {by_cost:,.0f} | {by_cost / in_turn:.2f} "
            f"| {min(ratios):.2f} to {max(ratios):.2f} | {by_cpu:.2f} | {statistics.mean(gains):.2f} |"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--paths", nargs="+", help="files, folders or globs, as in data.paths")
    parser.add_argument("--long-paths", nargs="+", help="counted: the same, for the mixture's long entry")
    parser.add_argument("--only", choices=("counted", "timed"))
    parser.add_argument("--steps", type=int, default=50, help="counted: how many steps")
    parser.add_argument("--rounds", type=int, default=4, help="timed: how many steps under each deal")
    parser.add_argument("--length", type=int, default=8192, help="timed: the tokens in a row")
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
