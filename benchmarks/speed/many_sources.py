"""Does the time of `gptoss prepare` grow in proportion to the number of sources?

    python -m benchmarks.speed.many_sources [--few 20] [--many 200] [--documents 100]

Every source is in the mixture and holds out a share. All of them also hold the documents of one test set, so each is
written again without those. The command runs in this process on an empty cache, after a first run that pays for the
imports. The time is CPU time, which other jobs on the machine do not change.
"""

import argparse
import contextlib
import io
import json
import random
import tempfile
import time
from pathlib import Path

from gptoss_train.cli.main import run_command

WORDS = ("tide", "moon", "coast", "bread", "oven", "map", "sailor", "river", "snow", "gull", "lamp", "north")


def documents(count: int, seed: int) -> list[str]:
    """Return `count` texts of random words."""
    rng = random.Random(seed)
    return [" ".join(rng.choices(WORDS, k=rng.randint(50, 150))) for _ in range(count)]


def write(path: Path, texts: list[str]) -> Path:
    """Write texts as JSON Lines, and return the path."""
    path.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    return path


def measure(sources: int, count: int) -> tuple[float, int]:
    """Prepare so many sources of `count` documents. Returns the seconds, and the files in the cache."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        test = documents(5, seed=-1)
        main, *others = (write(folder / f"{seed}.jsonl", documents(count, seed + 2) + test) for seed in range(sources))
        defined = [f"s{number}:{{paths:[{path}]}}" for number, path in enumerate(others)]
        defined.append(f"test:{{val_paths:[{write(folder / 'test.jsonl', test)}]}}")
        entries = ["main:{weight:1}", *(f"s{number}:{{weight:1}}" for number in range(len(others)))]
        arguments = [
            "data=files",
            f"data.paths=[{main}]",
            f"data.cache_dir={folder}/cache",
            f"run.dir={folder}/run",
            f"+data.sources={{{','.join(defined)}}}",
            f"+stages.pretrain.mixture={{{','.join(entries)}}}",
            "stages.pretrain.steps=10",
            "~stages.extend",
        ]
        began = time.process_time()
        with contextlib.redirect_stdout(io.StringIO()):
            run_command("prepare", arguments)
        return time.process_time() - began, sum(path.is_file() for path in (folder / "cache").rglob("*"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--few", type=int, default=20)
    parser.add_argument("--many", type=int, default=200)
    parser.add_argument("--documents", type=int, default=100, help="in each source")
    options = parser.parse_args()
    measure(2, options.documents)
    seconds = {}
    for sources in (options.few, options.many):
        seconds[sources], files = measure(sources, options.documents)
        print(f"{sources} sources: {seconds[sources]:.1f} s, {files:,} files in the cache")
    ratio = seconds[options.many] / seconds[options.few]
    print(f"Ratio: {ratio:.1f}, for {options.many / options.few:g} times the sources")


if __name__ == "__main__":
    main()
