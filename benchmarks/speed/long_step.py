"""What does a real optimizer step on one long document cost, alone and split over two ranks?

    python -m benchmarks.speed.long_step [--lengths 8192 32768 131072]

Each case is a `gptoss train` process of its own, with model=tiny and activation checkpointing: one pretraining step,
then one extension step on a sequence that is a single document. Memory is the largest rank's peak resident size.
"""

import argparse
import json
import platform
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

import torch

from gptoss_train.config.data import DataConfig, TokenizerConfig
from gptoss_train.config.stages import StageConfig, resolve_stages
from gptoss_train.data.pipeline import prepare_corpus
from gptoss_train.data.preparation.preparer import DataPreparer


def check_single_document(text: Path, length: int) -> None:
    """Exit unless the extension's first sequence is one whole document of `length` tokens."""
    data = DataConfig(paths=[str(text)], cache_dir=str(text.parent / "cache"))
    corpus = prepare_corpus(DataPreparer(data, lambda line: None), TokenizerConfig(), 2048, ["main"])
    stages = {
        name: StageConfig(seq_len=size, batch_tokens=size, steps=1, lr=1e-3)
        for name, size in (("pretrain", 256), ("extend", length))
    }
    lengths = corpus.stream(resolve_stages(stages, None, 1, True)[1], 0).sequence(0).lengths
    if lengths != (length,):
        raise SystemExit(f"The sequence holds documents of {lengths} tokens, not one of {length}.")


def run_step(text: Path, length: int, ranks: int) -> dict:
    """Train up to the first extension step, and return that step's metrics."""
    run = text.parent / f"run-{length}-{ranks}"
    launcher = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", f"--nproc-per-node={ranks}"]
    overrides = [
        "data=files", f"data.paths=['{text}']", f"data.cache_dir='{text.parent / 'cache'}'", f"run.dir='{run}'",
        "stages.pretrain.steps=1", "stages.extend.steps=1", f"stages.extend.seq_len={length}",
        f"stages.extend.batch_tokens={length}", f"stages.extend.sequence_parallel={ranks}", "memory.recompute=true",
        "eval.tokens=0", "run.sample_tokens=0", "wandb.mode=disabled", "device=cpu",
    ]  # fmt: skip
    command = [sys.executable, *(launcher if ranks > 1 else []), "-m", "gptoss_train", "train", *overrides]
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    return json.loads((run / "metrics.jsonl").read_text().splitlines()[-1])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--lengths", type=int, nargs="+", default=[8192, 32_768, 131_072])
    lengths = parser.parse_args().lengths
    print(f"{platform.machine()} CPU, {torch.get_num_threads()} threads, torch {torch.__version__}, fp32")
    print(f"{'tokens':>8}{'ranks':>7}{'loss':>12}{'grad norm':>12}{'peak GiB':>10}{'seconds':>9}")
    with tempfile.TemporaryDirectory() as scratch:
        text = Path(scratch) / "long.txt"
        sources = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
        text.write_bytes(b"".join(path.read_bytes() for path in sources))
        for length, ranks in [*((length, 1) for length in lengths), (lengths[-1], 2)]:
            check_single_document(text, length)
            metrics = run_step(text, length, ranks)
            print(
                f"{length:>8}{ranks:>7}{metrics['loss']:>12.7f}{metrics['grad_norm']:>12.7f}{metrics['peak_memory_gib']:>10.2f}"
                f"{length / metrics['tokens_per_second']:>9.0f}",
                flush=True,
            )


if __name__ == "__main__":
    main()
