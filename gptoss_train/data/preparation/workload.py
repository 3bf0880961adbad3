"""Estimates what preparing will cost before it begins, and refuses work that needs too much disk space or time.

The estimates rest on the sizes of the input files and on what the cache already holds, so almost no input is read.

The disk is checked for every job. The time is checked only for a job that holds GPUs, which is told to run
`gptoss prepare` on CPUs first.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import numpy as np

from gptoss_train.data.preparation.preparer import DataPreparer
from gptoss_train.data.preparation.shard_builder import group_inputs, total_size
from gptoss_train.data.slices import count_blocks
from gptoss_train.data.sources.hub_source import HubSource
from gptoss_train.data.sources.input_types import ArrayInput, SourceInput
from gptoss_train.data.sources.text_reader import COMPRESSIONS
from gptoss_train.data.store.shards import MASKED_TOKEN_DTYPE, token_dtype
from gptoss_train.data.tokenizer.core import Tokenizer
from gptoss_train.errors import UserError
from gptoss_train.files import check_free_space
from gptoss_train.formatting import format_bytes

# The command line replaces these words with the command itself.
PREPARE_COMMAND_PLACEHOLDER = "gptoss prepare (with the same settings)"

# The manual's page on the data pipeline says where these figures come from.
_TEXT_BYTES_PER_TOKEN = 4.4
_COMPRESSED_BYTES_PER_TOKEN = 1.8
_PARQUET_BYTES_PER_TOKEN = 3.0
_INDEX_BYTES_PER_TOKEN = 52 / 1000  # A document's records, with those of the sort, at 1,000 tokens to a document.
_TEXT_TOKENS_PER_CPU_SECOND = 3e5
_TEXT_TOKENS_PER_PROCESS_SECOND = 1e7
_IDS_PER_CPU_SECOND = 2e7
_IDS_PER_PROCESS_SECOND = 1e8
_READ_BYTES_PER_SECOND = 1e8

_MAX_PROBED_BYTES = 2 * 10**9  # The most that is read to tell whether a source has only been moved.


@dataclass(frozen=True)
class PreparationCost:
    """The estimated cost of preparing a part of one source.

    Attributes:
        tokens: The tokens that are still to be made.
        disk_bytes: The space that their shards and their index take in the cache.
        cpu_seconds: The work, summed over all threads.
        min_seconds: The time that one process needs, however many threads it has.
    """

    tokens: float
    disk_bytes: float
    cpu_seconds: float
    min_seconds: float

    @staticmethod
    def estimate(
        tokens: float,
        kind: str,
        vocab_size: int,
        read_bytes: float = 0.0,
        in_place: bool = False,
    ) -> "PreparationCost":
        """Estimate the cost of preparing so many tokens.

        Args:
            tokens: The tokens to prepare.
            kind: The kind of the source. Ids are much faster to prepare than text.
            vocab_size: The size of the tokenizer, which decides the bytes of a stored id.
            read_bytes: The input that must be read. For a random slice it is far more than what is tokenized.
            in_place: Whether the ids stay in the user's files, so that only the index takes space.
        """
        copied_bytes_per_token = 0 if in_place else _stored_bytes_per_token(kind, vocab_size)
        disk_bytes = tokens * (_INDEX_BYTES_PER_TOKEN + copied_bytes_per_token)
        if kind == "tokens":
            cpu_seconds = tokens / _IDS_PER_CPU_SECOND
            min_seconds = tokens / _IDS_PER_PROCESS_SECOND
        else:
            cpu_seconds = tokens / _TEXT_TOKENS_PER_CPU_SECOND
            min_seconds = max(tokens / _TEXT_TOKENS_PER_PROCESS_SECOND, read_bytes / _READ_BYTES_PER_SECOND)
        return PreparationCost(tokens, disk_bytes, cpu_seconds, min_seconds)

    def seconds(self, threads: int) -> float:
        """Return the wall-clock time for one process with so many threads."""
        return max(self.cpu_seconds / threads, self.min_seconds)

    def describe(self) -> str:
        """Return the tokens, the disk space and the CPU time as a phrase."""
        return (
            f"{_format_tokens(self.tokens)} tokens, {format_bytes(self.disk_bytes)} on disk, "
            f"{_format_rough_time(self.cpu_seconds)} of CPU time"
        )


_NO_COST = PreparationCost(tokens=0, disk_bytes=0, cpu_seconds=0, min_seconds=0)


class _InputSize(NamedTuple):
    """The stored bytes of some inputs, and the estimated tokens in them."""

    stored_bytes: float
    tokens: float


@dataclass
class _CacheStatus:
    """How far the cache has got with some inputs.

    Attributes:
        unfinished_inputs: The inputs that are not tokenized to their end.
        unfinished_tokens: The tokens that the cache already has of those inputs.
        total_tokens: The tokens that it has of all the inputs.
    """

    unfinished_inputs: list[SourceInput] = field(default_factory=list)
    unfinished_tokens: int = 0
    total_tokens: int = 0


class WorkEstimator:
    """Estimates the work that is left for one tokenizer.

    Args:
        preparer: Has the sources, the cache and the limits.
        tokenizer: The tokenizer, or None before a BPE is trained. The cache then counts as empty.
        vocab_size: The size that the tokenizer will have, if there is none yet.
    """

    def __init__(self, preparer: DataPreparer, tokenizer: Tokenizer | None, vocab_size: int) -> None:
        self._preparer = preparer
        self._tokenizer = tokenizer
        self._vocab_size = tokenizer.size if tokenizer else vocab_size

    def check(self, wanted_tokens: Mapping[str, float]) -> None:
        """Refuse if caching the wanted training tokens of every source needs too much disk space or time.

        Args:
            wanted_tokens: The tokens of each source, including what the cache already has. Infinity means all of it.
        """
        costs = {name: self._estimate_cost(name, tokens) for name, tokens in wanted_tokens.items()}
        try:
            self._check_costs(costs)
        except UserError:
            # Recognizing moved files means reading some, which is worth it only in order to avoid a refusal.
            real_costs = {}
            for name, cost in costs.items():
                if cost.tokens and not self._has_moved(name):
                    real_costs[name] = cost
            self._check_costs(real_costs)

    def estimate_source_tokens(self, name: str) -> float:
        """Estimate the tokens in all of a source's training inputs."""
        train_inputs, _ = self._preparer.sources.open_raw(name).inputs()
        return self._estimate_size(name, train_inputs, is_held_out=False).tokens

    def is_tokenized(self, name: str) -> bool:
        """Return whether the cache has complete shards for all of a source's training inputs."""
        train_inputs, _ = self._preparer.sources.open_raw(name).inputs()
        return not self._read_cache_status(name, train_inputs).unfinished_inputs

    def _check_costs(self, costs: Mapping[str, PreparationCost]) -> None:
        """Refuse work that would fill the cache's disk, or keep this job's GPUs waiting. `costs` are by source."""
        costs = {name: cost for name, cost in costs.items() if cost.tokens > 0}
        if not costs:
            return

        breakdown = "; ".join(f"{name}: {cost.describe()}" for name, cost in costs.items())
        check_free_space(
            self._preparer.cache.root,
            sum(cost.disk_bytes for cost in costs.values()),
            f"Preparing the data (by estimate, {breakdown})",
            "Free some space, choose another data.cache_dir, or take less of a source with its max_tokens.",
        )

        threads = self._preparer.workers
        max_minutes = self._preparer.data.max_prepare_minutes
        seconds = sum(cost.seconds(threads) for cost in costs.values())
        if self._preparer.holds_gpus and max_minutes is not None and seconds > 60 * max_minutes:
            raise UserError(
                f"Preparing the data would keep the GPUs idle for about {_format_rough_time(seconds)} on {threads} "
                f"thread(s), which is over data.max_prepare_minutes={max_minutes:g} (by estimate, {breakdown}). Add "
                "data.max_prepare_minutes=null to wait for it here. Or run this first, on CPUs that see the same "
                f"data.cache_dir and run.dir:\n  {PREPARE_COMMAND_PLACEHOLDER}"
            )

    def _estimate_cost(self, name: str, wanted_tokens: float) -> PreparationCost:
        """Estimate what it costs to have `wanted_tokens` for training, and all held-out inputs, in the cache."""
        preparer = self._preparer
        if preparer.sources.find_prepared(name):
            return _NO_COST
        if self._tokenizer and preparer.find_index(name, self._tokenizer):
            return _NO_COST

        config = preparer.data.by_name[name]
        source = preparer.sources.open_raw(name)
        if isinstance(source, HubSource) and source.needs_download:
            file_name, size = source.stored_size(config.split)
            tokens = min(wanted_tokens, _estimate_text_tokens(file_name, size))
            return PreparationCost.estimate(
                tokens=tokens,
                kind=config.kind,
                vocab_size=self._vocab_size,
                read_bytes=size,
            )

        train_inputs, held_out_inputs = source.inputs()
        wanted_held_out_tokens = config.max_tokens or math.inf
        train = self._estimate_remaining(name, train_inputs, wanted_tokens, is_held_out=False)
        held_out = self._estimate_remaining(name, held_out_inputs, wanted_held_out_tokens, is_held_out=True)
        return PreparationCost.estimate(
            tokens=train.tokens + held_out.tokens,
            kind=config.kind,
            vocab_size=self._vocab_size,
            read_bytes=train.stored_bytes + held_out.stored_bytes,
            in_place=bool(train_inputs) and all(isinstance(entry, ArrayInput) for entry in train_inputs),
        )

    def _estimate_remaining(
        self,
        name: str,
        inputs: Sequence[SourceInput],
        wanted_tokens: float,
        is_held_out: bool,
    ) -> _InputSize:
        """Estimate the bytes that are still to be read of one side's inputs, and the tokens still to be made.

        Args:
            name: The source.
            inputs: All its training inputs, or all its held-out ones.
            wanted_tokens: The tokens that the cache should have of them in the end.
            is_held_out: Which of the two sides that is.
        """
        status = self._read_cache_status(name, inputs)
        if not status.unfinished_inputs or status.total_tokens >= wanted_tokens:
            return _InputSize(stored_bytes=0.0, tokens=0.0)

        size = self._estimate_size(name, status.unfinished_inputs, is_held_out)
        tokens_left_in_inputs = size.tokens - status.unfinished_tokens
        tokens_still_wanted = wanted_tokens - status.total_tokens
        tokens = max(0.0, min(tokens_left_in_inputs, tokens_still_wanted))
        share_read = tokens / max(size.tokens, 1)
        if self._preparer.data.by_name[name].max_tokens is None:
            # A random slice reads at least one block of the inputs (data/slices.py) to its end.
            blocks = count_blocks([total_size(group) for group in group_inputs(inputs)])
            share_read = max(share_read, 1 / blocks)
        return _InputSize(stored_bytes=size.stored_bytes * share_read, tokens=tokens)

    def _read_cache_status(self, name: str, inputs: Sequence[SourceInput]) -> _CacheStatus:
        """Look up how much of each group of these inputs is tokenized, without reading any of them."""
        if self._tokenizer is None:
            return _CacheStatus(unfinished_inputs=list(inputs))

        builder = self._preparer.make_shard_builder(name, self._tokenizer)
        holdout = self._preparer.find_holdout_rule(name, self._tokenizer)
        status = _CacheStatus()
        for group in group_inputs(inputs):
            cached = builder.count_cached_tokens(group, holdout)
            status.total_tokens += cached.tokens
            if not cached.is_complete:
                status.unfinished_inputs += group
                status.unfinished_tokens += cached.tokens
        return status

    def _estimate_size(self, name: str, inputs: Sequence[SourceInput], is_held_out: bool) -> _InputSize:
        """Estimate the bytes and the tokens of some of a source's training inputs, or of its held-out inputs."""
        config = self._preparer.data.by_name[name]
        source = self._preparer.sources.open_raw(name)
        if isinstance(source, HubSource):
            # Its inputs have only nominal sizes, so they get equal shares of their split.
            train_inputs, held_out_inputs = source.inputs()
            side_inputs = held_out_inputs if is_held_out else train_inputs
            split = str(config.val_split) if is_held_out else config.split
            file_name, split_size = source.stored_size(split)
            size = split_size * (len(inputs) / max(len(side_inputs), 1))
            return _InputSize(size, _estimate_text_tokens(file_name, size))

        tokens = 0.0
        for source_input in inputs:
            if isinstance(source_input, ArrayInput):
                tokens += source_input.size / _stored_bytes_per_token(config.kind, self._vocab_size)
            else:
                tokens += _estimate_text_tokens(source_input.label, source_input.size)
        return _InputSize(total_size(inputs), tokens)

    def _has_moved(self, name: str) -> bool:
        """Return whether a source's files only look new, because they were touched or moved.

        This reads the files of its first shard.
        """
        preparer = self._preparer
        is_from_hub = isinstance(preparer.sources.open_raw(name), HubSource)
        if self._tokenizer is None or is_from_hub or not (preparer.cache.root / "shards").is_dir():
            return False

        builder = preparer.make_shard_builder(name, self._tokenizer)
        groups, _ = preparer.input_groups(name)
        if not groups or builder.has_seen(groups[0]) or total_size(groups[0]) > _MAX_PROBED_BYTES:
            return False
        return builder.has_content(groups[0], preparer.make_holdout_rule(name, self._tokenizer))


def _stored_bytes_per_token(kind: str, vocab_size: int) -> int:
    """Return the size of an id in the shards of a source of this kind."""
    dtype = MASKED_TOKEN_DTYPE if kind == "chat" else token_dtype(vocab_size)
    return np.dtype(dtype).itemsize


def _estimate_text_tokens(file_name: str, size: float) -> float:
    """Guess the tokens in a file of text from its extension and its size in bytes."""
    suffix = Path(file_name).suffix.lower()
    if suffix == ".parquet":
        return size / _PARQUET_BYTES_PER_TOKEN
    if suffix in COMPRESSIONS:
        return size / _COMPRESSED_BYTES_PER_TOKEN
    return size / _TEXT_BYTES_PER_TOKEN


def _format_tokens(count: float) -> str:
    """Format a count of tokens in millions, billions or trillions, as in "1.5B"."""
    for unit, size in (("T", 1e12), ("B", 1e9), ("M", 1e6)):
        if count >= size:
            return f"{count / size:,.1f}{unit}"
    return f"{count:,.0f}"


def _format_rough_time(seconds: float) -> str:
    """Format an estimate of time. It stays in hours however long it is, as CPU time is counted in those."""
    if seconds >= 7200:
        return f"{seconds / 3600:,.1f} hours"
    if seconds >= 120:
        return f"{seconds / 60:.0f} min"
    return f"{seconds:.0f} s"
