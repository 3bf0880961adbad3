"""How fast is text prepared, in how much memory, and how fast are rows drawn?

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
BARE_TOKENS = 20_000_000  # enough to know the rate
# Row lengths, with the pretrained length where they extend it.
SHAPES = [(256, None), (4096, None), (4096, 256), (131_072, 4096)]


def write_input(path: Path, text: str, megabytes: int) -> None:
    rng = random.Random(0)
    with path.open("w", encoding="utf-8") as file:
        written = 0
        while written < megabytes * 1e6:
            length = min(int(rng.lognormvariate(7.8, 1.1)) + 20, len(text))
            start = rng.randrange(len(text) - length + 1)
            written += file.write(json.dumps({"id": written, "text": text[start : start + length]}) + "\n")


def bare_rate(path: Path, tokenizer_folder: Path) -> tuple[float, float]:
    """Tokens per second of the library's fastest call, and the cores that it kept busy. Reading is not counted."""
    backend = tokenizers.Tokenizer.from_file(str(tokenizer_folder / "tokenizer.json"))
    tokens, seconds, busy = 0, 0.0, 0.0
    with path.open(encoding="utf-8") as file:
        while tokens < BARE_TOKENS and (batch := [json.loads(line)["text"] for line in islice(file, BARE_BATCH)]):
            start, busy_before = time.perf_counter(), time.process_time()
            tokens += sum(map(len, backend.encode_batch_fast(batch, add_special_tokens=False)))
            seconds += time.perf_counter() - start
            busy += time.process_time() - busy_before
    return tokens / seconds, busy / seconds


def prepared(path: Path, tokenizer_folder: Path, cache: Path) -> Corpus:
    data = DataConfig(paths=[str(path)], cache_dir=str(cache))
    return prepare_corpus(
        DataPreparer(data, lambda line: None),
        TokenizerConfig(kind="hf", name=str(tokenizer_folder)),
        2**31,
        [MAIN_SOURCE],
    )


def prepare_rate(path: Path, tokenizer_folder: Path, cache: Path) -> tuple[float, float, float]:
    """Tokens per second from the file to the finished index, the cores kept busy, and the peak resident MiB."""
    start, busy_before = time.perf_counter(), time.process_time()
    index = prepared(path, tokenizer_folder, cache).indexes[MAIN_SOURCE]
    seconds, busy = time.perf_counter() - start, time.process_time() - busy_before
    return (index.train.tokens + index.held_out.tokens) / seconds, busy / seconds, peak_mebibytes()


def peak_mebibytes() -> float:
    if (status := Path("/proc/self/status")).exists():  # ru_maxrss would count the parent's peak too
        return int(status.read_text().split("VmHWM:")[1].split()[0]) / 2**10
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20


def loader_lines(path: Path, tokenizer_folder: Path, cache: Path) -> list[str]:
    corpus, lines = prepared(path, tokenizer_folder, cache), []
    for seq_len, pretrained in SHAPES:
        lengths = {"pretrain": pretrained or seq_len, "measured": seq_len}
        stages = {
            name: StageConfig(seq_len=length, batch_tokens=length, steps=1, lr=1.0) for name, length in lengths.items()
        }
        start = time.perf_counter()
        stream = corpus.stream(resolve_stages(stages, None, 1, False)[-1], 0)
        stream.sequence(10**9)
        first, start = time.perf_counter() - start, time.perf_counter()
        rows = 20_000_000 // seq_len
        tokens = sum(sum(stream.sequence(10**9 + index).lengths) for index in range(rows))
        rate, kind = tokens / (time.perf_counter() - start), "extension" if pretrained else "pretraining"
        padding = 1 - tokens / (rows * seq_len)
        lines.append(f"| {kind} | {seq_len:,} | {rate / 1e6:.1f}M | {padding:.2%} | {first * 1000:.0f} ms |")
    return lines


def alone(function: Callable[..., Any], *arguments: Path) -> Any:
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
        folder, path = Path(scratch, "tokenizer"), Path(scratch, "input.jsonl")
        tokenizer.save(folder)
        for number, megabytes in enumerate(options.megabytes):
            write_input(path, "\n".join(modules), megabytes)
            runs = []
            for repeat in range(1 if number else options.repeats):
                cache = Path(scratch, f"cache-{number}-{repeat}")
                runs.append((*alone(bare_rate, path, folder), *alone(prepare_rate, path, folder, cache)))
            bare, bare_cores, rate, cores, peak = map(statistics.median, zip(*runs, strict=True))
            print(
                f"| {megabytes} MB | {bare / 1e6:.2f}M on {bare_cores:.1f} cores | {rate / 1e6:.2f}M on {cores:.1f} "
                f"cores | {rate / bare:.2f} | {peak:.0f} MiB |"
            )
        print("\n| Rows | Length | Tokens/s, one thread | Padding | Start-up to row 10^9 |\n|" + " --- |" * 5)
        print("\n".join(alone(loader_lines, path, folder, cache)))


if __name__ == "__main__":
    main()
