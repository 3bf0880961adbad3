"""What preparing will cost, estimated before it begins, and the refusals of too little disk and too much time."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from gptoss_train.config.data import DataConfig
from gptoss_train.data.sources.text_reader import COMPRESSIONS
from gptoss_train.data.store.shards import CONVERSATION_DTYPE, token_dtype
from gptoss_train.errors import UserError
from gptoss_train.files import check_free_space
from gptoss_train.formatting import format_bytes

# The command line replaces these words with the command itself.
PREPARE_COMMAND_PLACEHOLDER = "gptoss prepare (with the same settings)"

# docs/data.md says where these estimates come from.
_TEXT_BYTES_PER_TOKEN, _COMPRESSED_BYTES_PER_TOKEN, _PARQUET_BYTES_PER_TOKEN = 4.4, 1.8, 3.0
_INDEX_BYTES_PER_TOKEN = 52 / 1000  # a document's records, with those of the sort, at 1,000 tokens to a document
_TEXT_TOKENS_PER_CPU_SECOND, _TEXT_TOKENS_PER_PROCESS_SECOND = 3e5, 1e7
_IDS_PER_CPU_SECOND, _IDS_PER_PROCESS_SECOND = 2e7, 1e8
_READ_BYTES_PER_SECOND = 1e8


@dataclass(frozen=True)
class PreparationCost:
    """The estimated cost of preparing a part of one source."""

    tokens: float
    disk_bytes: float
    cpu_seconds: float
    least_seconds: float  # for one process, however many threads it has

    @staticmethod
    def estimate(
        tokens: float, kind: str, vocab_size: int, read_bytes: float = 0.0, in_place: bool = False
    ) -> "PreparationCost":
        """Estimate the cost of `tokens` from `read_bytes` of input. Ids that stay `in_place` are not copied."""
        disk_bytes = tokens * (_INDEX_BYTES_PER_TOKEN + (0 if in_place else token_bytes(kind, vocab_size)))
        if kind == "tokens":
            return PreparationCost(tokens, disk_bytes, tokens / _IDS_PER_CPU_SECOND, tokens / _IDS_PER_PROCESS_SECOND)
        least_seconds = max(tokens / _TEXT_TOKENS_PER_PROCESS_SECOND, read_bytes / _READ_BYTES_PER_SECOND)
        return PreparationCost(tokens, disk_bytes, tokens / _TEXT_TOKENS_PER_CPU_SECOND, least_seconds)

    def seconds(self, threads: int) -> float:
        return max(self.cpu_seconds / threads, self.least_seconds)

    def describe(self) -> str:
        return (
            f"{describe_tokens(self.tokens)} tokens, {format_bytes(self.disk_bytes)} on disk, "
            f"{describe_seconds(self.cpu_seconds)} of CPU time"
        )


def token_bytes(kind: str, vocab_size: int) -> int:
    return np.dtype(CONVERSATION_DTYPE if kind == "chat" else token_dtype(vocab_size)).itemsize


def tokens_in_file(name: str, size: float) -> float:
    """Guess the tokens in a file of text from its extension and its size."""
    suffix = Path(name).suffix.lower()
    if suffix == ".parquet":
        return size / _PARQUET_BYTES_PER_TOKEN
    return size / (_COMPRESSED_BYTES_PER_TOKEN if suffix in COMPRESSIONS else _TEXT_BYTES_PER_TOKEN)


def check_workloads(workloads: Mapping[str, PreparationCost], data: DataConfig, holds_gpus: bool) -> None:
    """Refuse work that would fill the cache's disk, or keep this job's GPUs waiting. `workloads` are by source."""
    workloads = {name: each for name, each in workloads.items() if each.tokens > 0}
    if not workloads:
        return
    sizes = "; ".join(f"{name}: {each.describe()}" for name, each in workloads.items())
    check_free_space(
        data.cache,
        sum(each.disk_bytes for each in workloads.values()),
        f"Preparing the data (by estimate, {sizes})",
        "Free some space, choose another data.cache_dir, or take less of a source with its max_tokens.",
    )
    threads, limit = data.workers or usable_cores(), data.max_prepare_minutes
    seconds = sum(each.seconds(threads) for each in workloads.values())
    if holds_gpus and limit is not None and seconds > 60 * limit:
        raise UserError(
            f"Preparing the data would keep the GPUs idle for about {describe_seconds(seconds)} on {threads} "
            f"thread(s), which is over data.max_prepare_minutes={limit:g} (by estimate, {sizes}). Add "
            "data.max_prepare_minutes=null to wait for it here. Or run this first, on CPUs that see the same "
            f"data.cache_dir and run.dir:\n  {PREPARE_COMMAND_PLACEHOLDER}"
        )


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def describe_tokens(count: float) -> str:
    for unit, size in (("T", 1e12), ("B", 1e9), ("M", 1e6)):
        if count >= size:
            return f"{count / size:,.1f}{unit}"
    return f"{count:,.0f}"


def describe_seconds(seconds: float) -> str:
    if seconds >= 7200:
        return f"{seconds / 3600:,.1f} hours"
    return f"{seconds / 60:.0f} min" if seconds >= 120 else f"{seconds:.0f} s"
