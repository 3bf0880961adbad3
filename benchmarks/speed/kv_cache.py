"""How large is the key-value cache of lite_502m at 131,072 tokens, beside the same model with every layer full?

    python -m benchmarks.speed.kv_cache

It allocates and fills the real tensors in bf16, so it needs 3 GiB of memory.
"""

import resource
import sys
from dataclasses import replace
from pathlib import Path

import torch
import yaml

from gptoss_train.config.model import FULL_ATTENTION, ModelConfig
from gptoss_train.model.kv_cache import KvCache

TOKENS = 131_072
GIB = 2**30


def peak_resident_bytes() -> int:
    """Return this process's peak resident size. macOS reports it in bytes, and Linux in KiB."""
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def filled_cache_bytes(config: ModelConfig) -> int:
    """Allocate and fill a model's cache, and return its size."""
    cache = KvCache(config, TOKENS, torch.device("cpu"), torch.bfloat16)
    for tensor in (*cache.keys, *cache.values):
        tensor.fill_(1)  # pages that were never written take no memory
    return cache.nbytes


def main() -> None:
    lite = ModelConfig(**yaml.safe_load((Path(__file__).parents[2] / "conf/model/lite_502m.yaml").read_text()))
    models = {"alternating": lite, "all full": replace(lite, layer_types=[FULL_ATTENTION] * lite.num_hidden_layers)}
    before = peak_resident_bytes()
    sizes = []
    for name, config in models.items():  # the smaller first, as the peak only ever rises
        sizes.append(filled_cache_bytes(config))
        grown = peak_resident_bytes() - before
        print(f"{name}: {sizes[-1]:,} bytes = {sizes[-1] / GIB:.2f} GiB; the process grew by {grown / GIB:.2f} GiB")
    print(f"ratio: {sizes[1] / sizes[0]:.2f}x")


if __name__ == "__main__":
    main()
