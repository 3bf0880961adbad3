"""How fast, and in how much memory, is a binary file of ids opened, and a folder of very many files checked?

    python -m benchmarks.speed.token_files [--megabytes 200 2000] [--documents 2000000 20000000]
        [--files 100000 1000000]

Each size is measured beside a plain pass over the same input: reading the file with the page cache emptied of it,
or asking for each file's size. Each measurement has a process of its own.
"""

import argparse
import os
import tempfile
import time
from pathlib import Path

import numpy as np

from benchmarks.speed.data_pipeline import peak_mebibytes, run_in_new_process
from gptoss_train.config.data import MAIN_SOURCE, DataConfig, TokenizerConfig
from gptoss_train.data.pipeline import check_sources, prepare_corpus
from gptoss_train.data.preparation.preparer import DataPreparer
from gptoss_train.data.sources.stdlib_source import StdlibSource
from gptoss_train.data.tokenizer.core import train_bpe

SHORT_DOCUMENT = 8  # tokens; all have one length, which is the hardest case for the sort
CHUNK = 2**24


def write_ids(path: Path, text: np.ndarray, separator: int, count: int, length: int | None) -> None:
    """Write a file of `count` ids.

    Without `length` they are the ids of `text`, cut at random into documents of 1,000 tokens on average. With `length`
    they are drawn from `text` at random, in documents of that many tokens.
    """
    rng = np.random.default_rng(0)
    with path.open("wb") as file:
        for start in range(0, count, CHUNK):
            size = min(CHUNK, count - start)
            if length:
                ids = rng.choice(text, size)
                ids[length - 1 :: length] = separator
            else:
                ids = np.resize(np.roll(text, start), size)
                ids[rng.integers(size, size=size // 1000)] = separator
            ids[-1] = separator
            file.write(ids)
        os.fsync(file.fileno())


def evict_from_page_cache(path: Path) -> None:
    """Drop a file from the page cache, so that the next read comes from the disk."""
    with path.open("rb") as file:
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def read_seconds(path: Path) -> float:
    """Return the seconds that a plain read of the file takes."""
    evict_from_page_cache(path)
    began = time.perf_counter()
    with path.open("rb") as file:
        while file.read(2**20):
            pass
    return time.perf_counter() - began


def open_seconds(path: Path, tokenizer: Path, cache: Path) -> tuple[float, float]:
    """Return the seconds from the file to the finished index, and the peak resident MiB."""
    evict_from_page_cache(path)
    data = DataConfig(kind="tokens", paths=[str(path)], dtype="uint16", cache_dir=str(cache))
    began = time.perf_counter()
    prepare_corpus(
        preparer=DataPreparer(data, lambda line: None),
        tokenizer=TokenizerConfig(kind="hf", name=str(tokenizer)),
        vocab_size=2**16,
        trained=[MAIN_SOURCE],
    )
    return time.perf_counter() - began, peak_mebibytes()


def check_seconds(folder: Path, cache: Path) -> tuple[float, float, float]:
    """Return the seconds of a plain listing of the files and of our check of them, and the peak resident MiB."""
    began = time.perf_counter()
    sum(entry.stat().st_size for inner in os.scandir(folder) for entry in os.scandir(inner))
    plain = time.perf_counter() - began

    began = time.perf_counter()
    check_sources(DataPreparer(DataConfig(paths=[str(folder)], cache_dir=str(cache)), print), [MAIN_SOURCE])
    return plain, time.perf_counter() - began, peak_mebibytes()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--megabytes", type=int, nargs="*", default=[200, 2000])
    parser.add_argument("--documents", type=int, nargs="*", default=[2_000_000, 20_000_000])
    parser.add_argument("--files", type=int, nargs="*", default=[100_000, 1_000_000])
    parser.add_argument("--scratch", help="where to write; its disk is the one that is measured")
    options = parser.parse_args()

    modules = [text.decode() for item in StdlibSource().inputs()[0] for text in item.texts()]
    tokenizer = train_bpe(modules, 32_768)
    text = np.concatenate(tokenizer.encode_batch(modules)).astype("<u2")
    cases = [(f"{size:,} MB", size * 500_000, None) for size in options.megabytes]
    cases += [(f"{count:,} short documents", count * SHORT_DOCUMENT, SHORT_DOCUMENT) for count in options.documents]
    with tempfile.TemporaryDirectory(dir=options.scratch) as scratch:
        root = Path(scratch)
        tokenizer.save(root / "tokenizer")
        print("| Input | Plain read, MB/s | Opening, MB/s | Ratio | Tokens/s | Peak memory |\n|" + " --- |" * 6)
        for number, (label, count, length) in enumerate(cases):
            path = root / "ids.bin"
            write_ids(path, text, tokenizer.separator, count, length)
            plain = run_in_new_process(read_seconds, path)
            seconds, peak = run_in_new_process(open_seconds, path, root / "tokenizer", root / f"cache-{number}")
            speeds = f"{count / 5e5 / plain:,.0f} | {count / 5e5 / seconds:,.0f} | {plain / seconds:.2f}"
            print(f"| {label} | {speeds} | {count / 1e6 / seconds:.1f}M | {peak:.0f} MiB |", flush=True)
        print("\n| Files | Plain listing | Checking | Peak memory |\n|" + " --- |" * 4)
        made = 0
        for count in sorted(options.files):
            for number in range(made, count):
                folder = root / "files" / str(number // 1000)
                folder.mkdir(parents=True, exist_ok=True)
                (folder / f"{number}.txt").touch()
            made = count
            plain, seconds, peak = run_in_new_process(check_seconds, root / "files", root / "cache")
            print(f"| {count:,} | {plain:.1f} s | {seconds:.1f} s | {peak:.0f} MiB |", flush=True)


if __name__ == "__main__":
    main()
