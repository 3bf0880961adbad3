"""Does the plan hold for the experiments for one GPU? Whole runs of `gptoss train`, scaled down, on the device.

    python -m tests.simulated_gpu 1 python -m benchmarks.simulation.scaled_targets [--targets 20b] [--layers 2]

Each starts from random weights in the release's format, and loads, evaluates, trains and saves. The widths,
the vocabulary and every count of tokens are 1/45 of the real ones, so the tensors keep their proportions. The experts
are as many as in the real model. There are 2 KV heads in place of 8, and so 2 groups of heads.
"""

import argparse
import json
import random
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from benchmarks.simulation.plan_accuracy import GPU_TARGET, SCALED_20B
from gptoss_train import compose
from gptoss_train.config.model import RopeScaling
from gptoss_train.engine.machine import free_closed_engines
from gptoss_train.formatting import GIB
from tests.convert.published import save_hf_mxfp4
from tests.data.chats import conversations, harmony_tokenizer, write_rows
from tests.data.corpora import WORDS
from tests.support.runs import command

SCALE = 45
VOCAB_SIZE = 4480
ROPE = RopeScaling(original_length=91, length=91 * 32, yarn_factor=32.0)


@dataclass(frozen=True)
class Target:
    """An experiment with any further overrides, at its real size, and the number of its model's experts."""

    overrides: tuple[str, ...]
    experts: int
    shortcuts: tuple[str, ...] = ()  # overrides of the small run alone


# The real command has tiles of 8,192, which the simulated GPU would take far longer over.
MILLION = ("stages.extend.seq_len=1048576", "stages.extend.batch_tokens=1048576", "memory.moe_tile_tokens=65536")
# So little held-out text and so few conversations would leave a long padding, over which attention is slow.
UNPADDED = ("stages.extend.steps=1", "eval.tokens=0", "eval.sources=[]", "~stages.extend.mixture.replay")
TARGETS = {
    "20b": Target(("experiment=adapt_20b_1gpu",), experts=32),
    "20b_lora": Target(("experiment=adapt_20b_1gpu", "lora.rank=16"), experts=32),
    "120b": Target(("experiment=adapt_120b_1gpu",), experts=128),
    "20b_1m": Target(("experiment=adapt_20b_1gpu", *MILLION), 32, UNPADDED),
}


def scale_down(target: Target, folder: Path, layers: int) -> list[str]:
    """Write a stand-in for the release and some data into `folder`, and return the overrides of the small run."""
    real = compose(target.overrides)
    seq_len = real.stages["extend"].seq_len * ROPE.length // 131_072
    model = replace(SCALED_20B, vocab_size=VOCAB_SIZE, num_hidden_layers=layers, num_local_experts=target.experts)
    harmony_tokenizer().save(save_hf_mxfp4(folder / "release", model, ROPE))

    # Memory does not depend on the documents' lengths. Short ones are quicker, but an extension needs a few long ones.
    rng = random.Random(0)
    lengths = [100] * 400 + [ROPE.length // 2] * (4 if seq_len > ROPE.length else 0)
    text = write_rows(folder / "text.jsonl", [{"text": " ".join(rng.choices(WORDS, k=words))} for words in lengths])
    chats = write_rows(folder / "chats.jsonl", conversations(60, turns=1, words=1))

    return [
        *target.overrides,
        f"init_from='{folder / 'release'}'",
        f"run.dir='{folder / 'run'}'",
        "data=files",
        "data.name=null",
        f"data.paths=['{text}']",
        f"data.cache_dir='{folder / 'cache'}'",
        "data.sources.replay.dataset=null",
        f"data.sources.replay.paths=['{chats}']",
        "stages.extend.mixture.long.source=main",
        "stages.extend.mixture.long.min_length=64",
        f"stages.extend.seq_len={seq_len}",
        f"stages.extend.batch_tokens={seq_len}",
        "stages.extend.steps=2",
        f"memory.moe_tile_tokens={real.memory.moe_tile_tokens // SCALE}",
        f"memory.loss_chunk_tokens={real.memory.loss_chunk_tokens // SCALE}",
        f"memory.attention_head_groups={model.num_key_value_heads}",
        # A rank cannot be 1/45 of the real one.
        *(["lora.rank=1"] if real.lora.rank else []),
        "eval.tokens=1",
        "eval.retrieval.lengths=[256]",
        "eval.retrieval.trials=1",
        # A model of the real size prints no sample.
        "run.sample_tokens=0",
        "wandb.mode=disabled",
        "device=cuda",
        *target.shortcuts,
    ]


def measure(overrides: list[str], folder: Path) -> tuple[float, float]:
    """Return the device's peak bytes over a whole run, and those that `gptoss plan` gives for the same overrides."""
    _run("plan", [*overrides, f"out='{folder / 'plan.json'}'"])
    planned = json.loads((folder / "plan.json").read_text())["stages"]["extend"]["peak_memory_gib"] * GIB
    free_closed_engines()
    before = torch.cuda.memory_allocated()
    _run("train", overrides)
    return torch.cuda.max_memory_allocated() - before, planned


def _run(name: str, overrides: list[str]) -> None:
    error = command(name, overrides)["error"]
    assert error is None, error


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--targets", nargs="+", choices=list(TARGETS), default=list(TARGETS))
    parser.add_argument("--layers", type=int, default=2)
    arguments = parser.parse_args()
    print(f"{'measured MiB':>12}{'planned':>9}{'error':>8}  target")
    for name in arguments.targets:
        with tempfile.TemporaryDirectory() as temporary:
            folder = Path(temporary)
            measured, planned = measure(scale_down(TARGETS[name], folder, arguments.layers), folder)
        error = planned / measured - 1
        verdict = f", beyond {GPU_TARGET:.0%}" if abs(error) > GPU_TARGET else ""
        print(f"{measured / 2**20:>12.2f}{planned / 2**20:>9.2f}{error:>+8.1%}  {name}{verdict}", flush=True)


if __name__ == "__main__":
    main()
