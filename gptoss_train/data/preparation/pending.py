"""How much of a source is left to tokenize, judged by the sizes of its files and by what the cache holds."""

import math
from collections.abc import Mapping, Sequence

from gptoss_train.data.preparation.preparer import DataPreparer
from gptoss_train.data.preparation.shard_builder import group_inputs
from gptoss_train.data.preparation.workload import PreparationCost, check_workloads, token_bytes, tokens_in_file
from gptoss_train.data.slices import count_blocks
from gptoss_train.data.sources.hub_source import HubSource
from gptoss_train.data.sources.input_types import ArrayInput, SourceInput
from gptoss_train.data.tokenizer.core import Tokenizer
from gptoss_train.errors import UserError

_MOST_PROBED_BYTES = 2 * 10**9  # that are read to tell whether a source has only moved


class Pending:
    """The work that is left for one tokenizer. Without one, as before a BPE is trained, the cache has no tokens."""

    def __init__(self, preparation: DataPreparer, tokenizer: Tokenizer | None, vocabulary: int) -> None:
        self._preparation, self._tokenizer = preparation, tokenizer
        self._vocabulary = tokenizer.size if tokenizer else vocabulary

    def check(self, wanted: Mapping[str, float]) -> None:
        """Refuse if the disk or the time is lacking to have so many training tokens of each source in the cache."""
        preparation = self._preparation
        workloads = {name: self._workload(name, tokens) for name, tokens in wanted.items()}
        try:
            check_workloads(workloads, preparation.data, preparation.holds_gpus)
        except UserError:
            left = {name: each for name, each in workloads.items() if each.tokens and not self._has_moved(name)}
            check_workloads(left, preparation.data, preparation.holds_gpus)

    def source_tokens(self, name: str) -> float:
        """Estimate the tokens in all of a source's training inputs."""
        train, _ = self._preparation.sources.open_raw(name).inputs()
        return self._size_of(name, train, held_out=False)[1]

    def is_tokenized(self, name: str) -> bool:
        """Whether the cache has the shards of all of a source's training inputs."""
        return not self._unfinished(name, self._preparation.sources.open_raw(name).inputs()[0])[0]

    def _workload(self, name: str, wanted: float) -> PreparationCost:
        preparation, tokenizer = self._preparation, self._tokenizer
        if preparation.sources.find_prepared(name) or (tokenizer and preparation.find_index(name, tokenizer)):
            return PreparationCost(0, 0, 0, 0)
        config, source = preparation.data.by_name[name], preparation.sources.open_raw(name)
        if isinstance(source, HubSource) and source.needs_download:
            file, size = source.stored_size(config.split)
            return PreparationCost.estimate(
                min(wanted, tokens_in_file(file, size)), config.kind, self._vocabulary, size
            )
        train, held_out = source.inputs()
        tokens = read_bytes = 0.0
        for inputs, limit, is_held_out in ((train, wanted, False), (held_out, config.max_tokens or math.inf, True)):
            unfinished, begun, done = self._unfinished(name, inputs)
            if not unfinished or done >= limit:
                continue
            size, estimate = self._size_of(name, unfinished, is_held_out)
            left = max(0.0, min(estimate - begun, limit - done))
            tokens += left
            share_read = left / max(estimate, 1)
            if config.max_tokens is None:  # a random sample reads at least one block of the inputs to its end
                sizes = [sum(item.size for item in group) for group in group_inputs(inputs)]
                share_read = max(share_read, 1 / count_blocks(sizes))
            read_bytes += size * share_read
        in_place = all(isinstance(item, ArrayInput) for item in train)
        return PreparationCost.estimate(tokens, config.kind, self._vocabulary, read_bytes, in_place and bool(train))

    def _unfinished(self, name: str, inputs: Sequence[SourceInput]) -> tuple[list[SourceInput], int, int]:
        """Return the inputs that are not wholly tokenized, the tokens that the cache has of them, and those of all."""
        if self._tokenizer is None:
            return list(inputs), 0, 0
        encoder = self._preparation.encoder(name, self._tokenizer)
        holdout = self._preparation.find_holdout(name, self._tokenizer)
        unfinished, begun, done = [], 0, 0
        for group in group_inputs(inputs):
            tokens, is_complete = encoder.progress(group, holdout)
            done += tokens
            if not is_complete:
                unfinished += group
                begun += tokens
        return unfinished, begun, done

    def _size_of(self, name: str, inputs: Sequence[SourceInput], held_out: bool) -> tuple[float, float]:
        """Return the stored bytes of some inputs of one side, and their estimated tokens."""
        config, source = self._preparation.data.by_name[name], self._preparation.sources.open_raw(name)
        if isinstance(source, HubSource):  # its inputs have nominal sizes
            file, size = source.stored_size(str(config.val_split) if held_out else config.split)
            size *= len(inputs) / max(len(source.inputs()[held_out]), 1)
            return size, tokens_in_file(file, size)
        width = token_bytes(config.kind, self._vocabulary)
        tokens = sum(
            item.size / width if isinstance(item, ArrayInput) else tokens_in_file(item.label, item.size)
            for item in inputs
        )
        return sum(item.size for item in inputs), tokens

    def _has_moved(self, name: str) -> bool:
        """Whether the files only look new, because they were touched or moved. One group of them is read for this."""
        preparation, tokenizer = self._preparation, self._tokenizer
        source = preparation.sources.open_raw(name)
        if tokenizer is None or isinstance(source, HubSource) or not (preparation.cache / "shards").is_dir():
            return False
        encoder = preparation.encoder(name, tokenizer)
        groups = group_inputs(source.inputs()[0])
        if not groups or encoder.knows(groups[0]) or sum(item.size for item in groups[0]) > _MOST_PROBED_BYTES:
            return False
        return encoder.has_moved(groups[0], preparation.make_holdout(name, tokenizer))
