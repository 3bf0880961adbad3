"""How fast is text prepared, in how much memory, and how fast are sequences drawn?

    python -m benchmarks.speed.data_pipeline [--megabytes 50 500] [--tokenizer ID_OR_FOLDER] [--scratch FOLDER]

The input is JSON Lines of passages from Python's standard library, with the long-tailed lengths of web pages.
Each measurement has a process of its own, so that its peak memory is its own.
"""

import argparse
import json
import multiprocessing
import os
import platform
import random
import resource
import statistics
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import tokenizers

from gptoss_train.config.data import MAIN_SOURCE, DataConfig, TokenizerConfig
from gptoss_train.config.stages import StageConfig, resolve_stages
from gptoss_train.data.corpus import Corpus
from gptoss_train.data.pipeline import prepare_corpus
from gptoss_train.data.preparation.preparer import DataPreparer
from gptoss_train.data.sources.stdlib_source import StdlibSource
from gptoss_train.data.tokenizer.core import Tokenizer, download_tokenizer, train_bpe

BARE_BATCH = 1000  # documents
BARE_TOKENS = 20_000_000  # enough to know the speed
# Sequence lengths, with the pretrained length where they extend it.
SHAPES = [(256, None), (4096, None), (4096, 256), (131_072, 4096)]


def write_input(path: Path, text: str, megabytes: int) -> None:
    """Write `megabytes` of JSON Lines, whose documents are random passages of `text`."""
    rng = random.Random(0)
    with path.open("w", encoding="utf-8") as file:
        written = 0
        while written < megabytes * 1e6:
            length = min(int(rng.lognormvariate(7.8, 1.1)) + 20, len(text))
            start = rng.randrange(len(text) - length + 1)
            written += file.write(json.dumps({"id": written, "text": text[start : start + length]}) + "\n")


def measure_tokenizer(path: Path, tokenizer_folder: Path) -> tuple[float, float]:
    """Return the tokens a second of the library's fastest call, and the cores it kept busy. Reading is not counted."""
    backend = tokenizers.Tokenizer.from_file(str(tokenizer_folder / "tokenizer.json"))
    tokens = 0
    seconds = 0.0
    cpu_seconds = 0.0
    with path.open(encoding="utf-8") as file:
        while tokens < BARE_TOKENS:
            batch = [json.loads(line)["text"] for line in islice(file, BARE_BATCH)]
            if not batch:
                break
            start = time.perf_counter()
            cpu_start = time.process_time()
            tokens += sum(map(len, backend.encode_batch_fast(batch, add_special_tokens=False)))
            seconds += time.perf_counter() - start
            cpu_seconds += time.process_time() - cpu_start
    return tokens / seconds, cpu_seconds / seconds


def prepare(path: Path, tokenizer_folder: Path, cache: Path) -> Corpus:
    """Prepare one file as the main source, or open it if the cache has it."""
    data = DataConfig(paths=[str(path)], cache_dir=str(cache))
    return prepare_corpus(
        preparer=DataPreparer(data, lambda line: None),
        tokenizer=TokenizerConfig(kind="hf", name=str(tokenizer_folder)),
        vocab_size=2**31,
        trained=[MAIN_SOURCE],
    )


def measure_preparation(path: Path, tokenizer_folder: Path, cache: Path) -> tuple[float, float, float]:
    """Return the tokens a second from the file to the finished index, the cores kept busy, and the peak MiB."""
    start = time.perf_counter()
    cpu_start = time.process_time()
    index = prepare(path, tokenizer_folder, cache).indexes[MAIN_SOURCE]
    seconds = time.perf_counter() - start
    cpu_seconds = time.process_time() - cpu_start
    tokens = index.train.tokens + index.held_out.tokens
    return tokens / seconds, cpu_seconds / seconds, peak_mebibytes()


def peak_mebibytes() -> float:
    """Return this process's peak resident size."""
    status = Path("/proc/self/status")
    if status.exists():  # On Linux, ru_maxrss would count the parent's peak too.
        return int(status.read_text().split("VmHWM:")[1].split()[0]) / 2**10
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20


def measure_sampling(path: Path, tokenizer_folder: Path, cache: Path) -> list[str]:
    """Draw sequences of each shape from far into a run, and return a table's row for each shape."""
    corpus = prepare(path, tokenizer_folder, cache)
    lines = []
    for seq_len, pretrained_len in SHAPES:
        lengths = {"pretrain": pretrained_len or seq_len, "measured": seq_len}
        stages = {
            name: StageConfig(seq_len=length, batch_tokens=length, steps=1, lr=1.0) for name, length in lengths.items()
        }
        start = time.perf_counter()
        stream = corpus.stream(resolve_stages(stages, None, 1, False)[-1], 0)
        stream.sequence(10**9)
        startup_seconds = time.perf_counter() - start

        count = 20_000_000 // seq_len
        start = time.perf_counter()
        tokens = sum(sum(stream.sequence(10**9 + index).lengths) for index in range(count))
        speed = tokens / (time.perf_counter() - start)

        kind = "extension" if pretrained_len else "pretraining"
        padding = 1 - tokens / (count * seq_len)
        lines.append(f"| {kind} | {seq_len:,} | {speed / 1e6:.1f}M | {padding:.2%} | {startup_seconds * 1000:.0f} ms |")
    return lines


def run_in_new_process(function: Callable[..., Any], *arguments: Path) -> Any:
    """Call a function in a new process, so that the peak memory is that of the call alone."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--megabytes", type=int, nargs="+", default=[50, 500])
    parser.add_argument("--tokenizer", help="a Hub id or a folder; by default, a BPE of 32,768 trained on the text")
    parser.add_argument("--repeats", type=int, default=3, help="interleaved pairs of runs on the first size")
    parser.add_argument("--scratch", help="where to write; it needs twice the largest size")
    options = parser.parse_args()

    modules = [text.decode() for item in StdlibSource().inputs()[0] for text in item.texts()]
    if options.tokenizer is None:
        tokenizer = train_bpe(modules, 32_768)
    else:
        name = options.tokenizer
        tokenizer = Tokenizer.load(name) if Path(name).exists() else download_tokenizer(name, None)
    print(
        f"{os.cpu_count()} cores ({platform.machine()}), Python {platform.python_version()}, "
        f"tokenizers {tokenizers.__version__}, numpy {np.__version__}, a vocabulary of {tokenizer.size:,}\n"
    )
    print("| Input | Bare tokenizer, tokens/s | prepare, tokens/s | Ratio | Peak memory |\n|" + " --- |" * 5)
    with tempfile.TemporaryDirectory(dir=options.scratch) as scratch:
        folder = Path(scratch, "tokenizer")
        path = Path(scratch, "input.jsonl")
        tokenizer.save(folder)
        for number, megabytes in enumerate(options.megabytes):
            write_input(path, "\n".join(modules), megabytes)
            runs = []
            for repeat in range(1 if number else options.repeats):
                cache = Path(scratch, f"cache-{number}-{repeat}")
                tokenizing = run_in_new_process(measure_tokenizer, path, folder)
                preparing = run_in_new_process(measure_preparation, path, folder, cache)
                runs.append((*tokenizing, *preparing))
            bare, bare_cores, speed, cores, peak = map(statistics.median, zip(*runs, strict=True))
            print(
                f"| {megabytes} MB | {bare / 1e6:.2f}M on {bare_cores:.1f} cores | {speed / 1e6:.2f}M on {cores:.1f} "
                f"cores | {speed / bare:.2f} | {peak:.0f} MiB |"
            )
        print("\n| Stage | Length | Tokens/s, one thread | Padding | Start-up to sequence 10^9 |\n|" + " --- |" * 5)
        print("\n".join(run_in_new_process(measure_sampling, path, folder, cache)))


if __name__ == "__main__":
    main()
