"""Takes a source from its settings to its shards and its index in the cache. Each step is done once.

Results are stored under digests of their content. A *pointer* is a small JSON file, keyed by the sizes and dates of the
inputs, that names a result. So an unchanged source is not read, and one that was only touched or moved is read but not
tokenized. A *group* is the list of input files that make one shard (shard_builder.py).

Each result is made from the one before it, and a change of settings redoes only what depends on it:

| Result | It depends on |
| --- | --- |
| The holdout rule (holdout.py) | The inputs, `val_fraction` and `max_tokens` |
| A shard | The content of one group of inputs, and the tokenizer |
| The index | The part of each shard that is taken, and the holdout rule |

Any number of jobs may prepare the same source at once. Each result is made under a lock, and is published atomically.
"""

import math
import os
import shutil
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gptoss_train.config.data import DataConfig, TokenizerConfig, source_key
from gptoss_train.data import migrate
from gptoss_train.data.cache import DataCache, ProgressFn, digest, read_record, write_record
from gptoss_train.data.preparation.duplicates import AliasFinder
from gptoss_train.data.preparation.holdout import HoldoutRule, make_holdout_rule, text_inputs
from gptoss_train.data.preparation.indexing import write_index
from gptoss_train.data.preparation.input_reader import InputReader
from gptoss_train.data.preparation.overlap import HeldOutSet, HeldOutText
from gptoss_train.data.preparation.shard_builder import InputGroup, ShardBuilder, group_inputs
from gptoss_train.data.preparation.source_resolver import SourceResolver
from gptoss_train.data.preparation.tokenizer_cache import TokenizerCache
from gptoss_train.data.slices import BLOCK_POSITIONS
from gptoss_train.data.store.index import IndexedShard, IndexLocation, SourceIndex, open_index
from gptoss_train.data.store.origins import ShardInputsFn
from gptoss_train.data.store.shards import find_shard
from gptoss_train.data.tokenizer.core import MIN_BPE_VOCAB_SIZE, Tokenizer
from gptoss_train.errors import UserError


@dataclass(frozen=True)
class Extent:
    """The random part of a source that is tokenized: the documents at the positions below `reach`.

    A position is a hash bucket, and a source has `BLOCK_POSITIONS` of them in each of its `blocks` (data/slices.py).

    For example, with 2 blocks of 1,024 positions, a reach of 1,100 takes all of the even-numbered groups of inputs, and
    76 positions of the odd-numbered ones.
    """

    blocks: int
    reach: int

    @property
    def share(self) -> float:
        """The fraction of the source that it covers."""
        return self.reach / (self.blocks * BLOCK_POSITIONS)

    def positions_in_group(self, group_number: int) -> int:
        """Return how many of its block's positions the extent takes of a group of inputs."""
        block_start = group_number % self.blocks * BLOCK_POSITIONS
        return min(max(self.reach - block_start, 0), BLOCK_POSITIONS)


class DataPreparer:
    """Prepares the sources of one `DataConfig` in its cache.

    The `find_` methods only read the cache, and return None for what is not there. The `make_` methods fill it. Methods
    take a source by its name in `data`, and those that take a tokenizer work only on raw sources, and not on the
    sources of prepared folders.

    Args:
        data: The data settings.
        report: Gets every line of progress.
        holds_gpus: Whether this job has GPUs waiting. If so, work of more than data.max_prepare_minutes is refused.
    """

    def __init__(self, data: DataConfig, report: ProgressFn, holds_gpus: bool = False) -> None:
        self.data = data
        self.report = report
        self.holds_gpus = holds_gpus
        self.workers = data.workers or _count_usable_cores()
        self.cache = DataCache(data.cache, report)
        self.sources = SourceResolver(data, self.cache)
        self.tokenizers = TokenizerCache(data, self.cache, self.sources)
        # Finding an index looks at all of its shards, so each is kept under the path of its pointer.
        self._open_indexes: dict[Path, SourceIndex] = {}

    def make_tokenizer(
        self,
        config: TokenizerConfig,
        vocab_size: int,
        names: Sequence[str] = (),
        for_chat: bool = False,
    ) -> Tokenizer:
        """Load the tokenizer, and first train or download it if the cache lacks it.

        Args:
            config: The `tokenizer` section of the settings.
            vocab_size: The size up to which a BPE is trained.
            names: The run's sources. A BPE learns from nothing that any of them holds out.
            for_chat: Whether the tokenizer's chat template is needed too.
        """
        if config.kind == "bpe":
            check_bpe_size(vocab_size)
            return self.tokenizers.make_bpe(config, vocab_size, names)
        return self.tokenizers.make_named(config, for_chat)

    def find_local_tokenizer(self, config: TokenizerConfig, for_chat: bool = False) -> Tokenizer | None:
        """Load the tokenizer `config.name`, if that takes no download."""
        return self.tokenizers.find_named(config, for_chat)

    def find_holdout_rule(self, name: str, tokenizer: Tokenizer) -> HoldoutRule | None:
        """Return the rule that splits held-out text off a source's training inputs, if one has been chosen."""
        _, held_out_inputs = self.sources.open_raw(name).inputs()
        if held_out_inputs:
            return HoldoutRule()
        record = read_record(self.cache.record_path("holdout", self._holdout_key(name, tokenizer)))
        return HoldoutRule(**record) if record else None

    def make_holdout_rule(self, name: str, tokenizer: Tokenizer) -> HoldoutRule:
        """Return a source's holdout rule, choosing it if needed. With held-out inputs, the rule splits nothing off."""
        train_inputs, held_out_inputs = self.sources.open_raw(name).inputs()
        if held_out_inputs:
            return HoldoutRule()

        reader = self._make_reader(name, tokenizer)
        return make_holdout_rule(
            self.cache,
            key=self._holdout_key(name, tokenizer),
            inputs=[reader.as_text(source_input) for source_input in train_inputs],
            config=self.data.by_name[name],
        )

    def find_index(self, name: str, tokenizer: Tokenizer, blocks: int | None = None) -> SourceIndex | None:
        """Open an index of a source. Returns None if there is none, or if any of its shards is missing or damaged.

        Args:
            name: The source.
            tokenizer: The tokenizer whose ids are wanted.
            blocks: Without it, the index of the whole source is opened. With it, the index of the latest `Extent` that
                has this number of blocks is opened.
        """
        key = self._index_key(name, tokenizer)
        pointer_path = self._index_pointer_path(key, blocks)
        if pointer_path in self._open_indexes:
            return self._open_indexes[pointer_path]

        pointer = read_record(pointer_path)
        if pointer is None and blocks:
            return None

        location = IndexLocation.from_pointer(self.cache.root, migrate.upgrade_pointer(pointer, key))
        index = open_index(location, tokenizer)
        if index is None or not all(shard.is_intact() for shard in index.shards):
            return None
        self._open_indexes[pointer_path] = index
        return index

    def make_index(self, name: str, tokenizer: Tokenizer, extent: Extent | None = None) -> tuple[SourceIndex, bool]:
        """Tokenize a source and index it, skipping whatever the cache already has.

        Args:
            name: The source.
            tokenizer: The tokenizer whose ids are wanted.
            extent: The random part of the training inputs to take, or None for all. Held-out inputs are always taken
                whole.

        Returns:
            The index, and whether this call built it.
        """
        train_groups, held_out_groups = self.input_groups(name)
        holdout = self.make_holdout_rule(name, tokenizer)
        builder = self.make_shard_builder(name, tokenizer, announcement=self._describe_work(name, extent))
        if extent:
            train_shards = _build_extent(builder, name, train_groups, extent, holdout)
        else:
            train_shards = self._build_side(builder, name, train_groups, is_held_out=False)
        held_out_shards = self._build_side(builder, name, held_out_groups, is_held_out=True)
        shards = train_shards + held_out_shards

        # A small random part of a sound source may well be empty.
        has_every_document = extent is None or extent.share == 1
        self._check_has_text(name, shards if has_every_document else held_out_shards)

        # An extent that has become the whole source, with one shard for each group, is indexed as the whole source.
        is_whole = has_every_document and len(train_shards) == len(train_groups)
        extent_fields: dict[str, Any] = {}
        pointer_blocks = None
        if extent and not is_whole:
            extent_fields = {
                "reach": extent.reach,
                "share": extent.share,
                "groups": [indexed.group for indexed in shards],
            }
            pointer_blocks = extent.blocks

        location, is_new = self._write_index_once(shards, holdout, tokenizer, extent_fields)
        pointer_path = self._index_pointer_path(self._index_key(name, tokenizer), pointer_blocks)
        write_record(pointer_path, location.to_pointer())
        self._open_indexes.pop(pointer_path, None)
        index = open_index(location, tokenizer)
        assert index is not None
        return index, is_new

    def make_task_shards(
        self,
        name: str,
        tokenizer: Tokenizer,
        task: int,
        tasks: int,
        extent: Extent | None = None,
    ) -> None:
        """Tokenize the share of one task of a job array. `make_index` later finds it done, and reads no input.

        Args:
            name: The source.
            tokenizer: The tokenizer whose ids are wanted.
            task: This task's number, from 0. It takes every `tasks`-th group of inputs from this number on.
            tasks: The number of tasks. Under `max_tokens`, each stops once it has its share of that.
            extent: As for `make_index`.
        """
        holdout = self.make_holdout_rule(name, tokenizer)
        builder = self.make_shard_builder(name, tokenizer)
        max_tokens = self.data.by_name[name].max_tokens or math.inf
        train_groups, held_out_groups = self.input_groups(name)

        def build_share(groups: list[InputGroup], side_extent: Extent | None) -> None:
            numbers = list(range(len(groups)))
            if side_extent:
                numbers = [number for number in numbers if side_extent.positions_in_group(number)]

            task_tokens = 0
            for number in numbers[task::tasks]:
                if task_tokens >= max_tokens / tasks:
                    break
                title = f"{name}, shard {number + 1} of {len(groups)}"
                if side_extent:
                    stop = side_extent.positions_in_group(number)
                    shards = builder.build_positions(groups[number], title, stop, holdout)
                else:
                    shards = [builder.build(groups[number], title, max_tokens)]

                documents = sum(shard.state.documents for shard in shards)
                tokens = sum(shard.state.tokens for shard in shards)
                self.report(f"{title}: done, with {documents:,} document(s) and {tokens:,} tokens")
                task_tokens += tokens

        build_share(train_groups, extent)

        # Held-out inputs are always tokenized whole.
        build_share(held_out_groups, side_extent=None)

    def sample_document_lengths(
        self,
        name: str,
        tokenizer: Tokenizer,
        group_numbers: list[int],
        stop: int,
    ) -> NDArray[np.int64]:
        """Tokenize a thin slice of some groups of a source, and return the lengths of its training documents.

        The shards stay in the cache and become part of a later extent, so the work is not wasted.

        Args:
            name: The source.
            tokenizer: The tokenizer whose ids are wanted.
            group_numbers: Which groups of training inputs to read.
            stop: The documents at the positions below this, within their block, are taken.
        """
        holdout = self.make_holdout_rule(name, tokenizer)
        announcement = f"Tokenizing a little of {name}, to learn how much of it the run needs"
        builder = self.make_shard_builder(name, tokenizer, announcement)
        groups, _ = self.input_groups(name)
        shards = []
        for number in group_numbers:
            title = f"{name}, shard {number + 1}"
            shards += builder.build_positions(groups[number], title, stop, holdout)

        lengths = [np.empty(0, np.int64)]
        for shard in shards:
            for records, _ in shard.documents():
                # The shards also have the held-out documents, and may reach beyond `stop`.
                is_training = records["hash"] >= np.uint64(holdout.below)
                is_in_range = records["hash"] % np.uint64(BLOCK_POSITIONS) < stop
                sampled = records[is_training & is_in_range]
                lengths.append(sampled["length"].astype(np.int64))
        return np.concatenate(lengths)

    def make_shard_builder(self, name: str, tokenizer: Tokenizer, announcement: str = "") -> ShardBuilder:
        """Return a builder for the shards of a raw source, which reports `announcement` before any real work."""
        return ShardBuilder(
            reader=self._make_reader(name, tokenizer),
            cache=self.cache,
            workers=self.workers,
            announcement=announcement,
        )

    def make_held_out_set(self, texts: Sequence[HeldOutText], tokenizer: Tokenizer) -> HeldOutSet:
        """Join held-out texts into a set with which training tables can be compared."""
        return HeldOutSet(texts, AliasFinder(tokenizer, self.cache, self.workers), self.cache)

    def input_groups(self, name: str) -> tuple[list[InputGroup], list[InputGroup]]:
        """Return the training inputs and the held-out inputs of a raw source, in the groups that each make a shard."""
        train_inputs, held_out_inputs = self.sources.open_raw(name).inputs()
        return group_inputs(train_inputs), group_inputs(held_out_inputs)

    def shard_inputs(self, name: str, index: SourceIndex) -> ShardInputsFn:
        """Return the function that lists the inputs from which each shard of a source's index was made."""
        prepared = self.sources.find_prepared(name)
        if prepared:
            return prepared.folder.shard_inputs(prepared.name)

        train_groups, held_out_groups = self.input_groups(name)

        def list_inputs(shard_number: int) -> list[tuple[str, int]]:
            indexed = index.indexed_shards[shard_number]
            groups = held_out_groups if indexed.is_held_out else train_groups
            group = groups[indexed.group]
            if len(group) == 1:
                return [(group[0].label, 0)]

            # Only the shard's own state has the first rows. The index does not repeat them.
            shard = find_shard(indexed.shard.folder)
            stored_first_rows = shard.state.first_rows if shard else []
            first_rows = migrate.upgrade_first_rows(stored_first_rows, text_inputs(group))
            labels = [source_input.label for source_input in group]
            return list(zip(labels, first_rows, strict=False))

        return list_inputs

    def _make_reader(self, name: str, tokenizer: Tokenizer) -> InputReader:
        return InputReader(source_key(name), self.data.by_name[name], tokenizer)

    def _describe_work(self, name: str, extent: Extent | None) -> str:
        """Return the line that announces the tokenizing of a source."""
        train_inputs, held_out_inputs = self.sources.open_raw(name).inputs()
        input_count = len(train_inputs) + len(held_out_inputs)
        verb = "Reading the ids of" if self.data.by_name[name].kind == "tokens" else "Tokenizing"
        share = f"{extent.share:.2%} of " if extent and extent.share < 1 else ""
        return f"{verb} {share}{name}: {input_count:,} input(s), into {self.cache.root}"

    def _build_side(
        self,
        builder: ShardBuilder,
        name: str,
        groups: list[InputGroup],
        is_held_out: bool,
    ) -> list[IndexedShard]:
        """Tokenize the training groups or the held-out groups of a source in order, up to its `max_tokens`.

        The limit applies to each side by itself. The last shard is cut after the document that reaches it, and the
        groups after that are never read.
        """
        remaining_tokens = self.data.by_name[name].max_tokens or math.inf
        noun = "held-out shard" if is_held_out else "shard"
        shards = []
        for number, group in enumerate(groups):
            if remaining_tokens <= 0:
                break
            title = f"{name}, {noun} {number + 1} of {len(groups)}"
            shard = builder.build(group, title, remaining_tokens).truncated(remaining_tokens)
            shards.append(IndexedShard(shard, is_held_out, number))
            remaining_tokens -= shard.state.tokens
        return shards

    def _check_has_text(self, name: str, shards: list[IndexedShard]) -> None:
        """Refuse a source if its training shards, or its held-out shards, are all without documents.

        The usual cause is a wrong `text_field`, which makes every row look empty.
        """
        key = source_key(name)
        train_inputs, held_out_inputs = self.sources.open_raw(name).inputs()
        for is_held_out, inputs in ((False, train_inputs), (True, held_out_inputs)):
            states = [indexed.shard.state for indexed in shards if indexed.is_held_out == is_held_out]
            if not states or any(state.documents for state in states):
                continue

            side = "held-out" if is_held_out else "training"
            reason = "every row is null or empty"
            if shards[0].shard.state.conversations:
                reason = "no row has a message of the assistant to learn"
            raise UserError(
                f"The {side} inputs of {key} have no text: {reason}. Check {inputs[0].label} and {key}.text_field."
            )

    def _write_index_once(
        self,
        shards: list[IndexedShard],
        holdout: HoldoutRule,
        tokenizer: Tokenizer,
        extent_fields: dict[str, Any],
    ) -> tuple[IndexLocation, bool]:
        """Write the index of `shards` unless the cache has it. Returns its location, and whether it was written.

        The index is named by a digest of its shards and its rule, so inputs that were only moved find their old index.
        """
        external_paths = {}
        for indexed in shards:
            if indexed.shard.external_path:
                external_paths[indexed.shard.folder.name] = indexed.shard.external_path
        shard_entries = [indexed.to_json() for indexed in shards]
        key = digest(shard_entries, asdict(holdout), *extent_fields.values())
        location = IndexLocation(str(self.cache.root), key, external_paths)

        with self.cache.lock(location.folder, remove_stale=True):
            if open_index(location, tokenizer) is not None:
                return location, False
            # On a file system without locks, another job may just have finished the folder, so it is opened again.
            if location.folder.exists() and open_index(location, tokenizer) is None:
                shutil.rmtree(location.folder)
            write_index(location.folder, shards, holdout, tokenizer, extent_fields)
        return location, True

    def _holdout_key(self, name: str, tokenizer: Tokenizer) -> str:
        """Return the cache key of a source's holdout rule."""
        # Ids are decoded for the choice, so it depends on the tokenizer. For text it does not.
        if self.data.by_name[name].kind == "tokens":
            return self._index_key(name, tokenizer)
        return self.sources.split_key(name)

    def _index_key(self, name: str, tokenizer: Tokenizer) -> str:
        """Return a key for a source's inputs, as their sizes and dates show them, and for the tokenizer."""
        kind = self.data.by_name[name].kind
        return digest(self.sources.split_key(name), tokenizer.fingerprint_for(kind))

    def _index_pointer_path(self, index_key: str, blocks: int | None) -> Path:
        """Return the record that names the index of a whole source, or with `blocks` the latest index of an extent."""
        if blocks:
            return self.cache.record_path("extent", digest(index_key, blocks))
        return self.cache.record_path("index", index_key)


def _build_extent(
    builder: ShardBuilder,
    name: str,
    groups: list[InputGroup],
    extent: Extent,
    holdout: HoldoutRule,
) -> list[IndexedShard]:
    """Tokenize the training documents of an extent. A group may give no shard, or several."""
    shards = []
    for number, group in enumerate(groups):
        stop = extent.positions_in_group(number)
        if not stop:
            continue
        title = f"{name}, shard {number + 1} of {len(groups)}"
        for shard in builder.build_positions(group, title, stop, holdout):
            shards.append(IndexedShard(shard, is_held_out=False, group=number))
    return shards


def _count_usable_cores() -> int:
    """Count the cores that this process may run on, which a cluster's scheduler may have limited."""
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def check_bpe_size(vocab_size: int) -> None:
    """Refuse a vocabulary that is too small for a byte-level BPE."""
    if vocab_size < MIN_BPE_VOCAB_SIZE:
        raise UserError(
            f"model.vocab_size={vocab_size} is too small for tokenizer=bpe, which needs a token for every byte "
            f"and a separator. Use {MIN_BPE_VOCAB_SIZE} or more."
        )
