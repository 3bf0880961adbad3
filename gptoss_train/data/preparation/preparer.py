"""From a source's settings to its tokenizer, shards and index in the cache. Each step is done once.

Results are stored under their content. A record under the inputs' sizes and dates points to each, so that an unchanged
source is not read, and one that was only touched or moved is read but not worked on.
"""

import json
import math
import shutil
import time
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from itertools import accumulate
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from gptoss_train.config.data import MAIN_SOURCE, DataConfig, TokenizerConfig, source_key
from gptoss_train.data.cache import ProgressFn, digest, read_or_compute_record, read_record, write_record
from gptoss_train.data.chat.messages import plain_text
from gptoss_train.data.preparation.aliases import AliasFinder
from gptoss_train.data.preparation.holdout import HeldOutHashes, Holdout, Sample, choose_holdout, text_hash
from gptoss_train.data.preparation.indexing import Use, write_index
from gptoss_train.data.preparation.inputs import InputReader
from gptoss_train.data.preparation.overlap import HeldOutSet, HeldOutText
from gptoss_train.data.preparation.shard_builder import REPORT_SECONDS, ShardBuilder, group_inputs
from gptoss_train.data.preparation.source_resolver import Sources
from gptoss_train.data.slices import BLOCK_POSITIONS
from gptoss_train.data.sources.input_types import SourceInput, TextInput
from gptoss_train.data.store.index import Location, SourceIndex, describe_use, open_index
from gptoss_train.data.store.origins import Inputs
from gptoss_train.data.store.shards import NO_SEPARATOR_FLAG, Shard, find_shard
from gptoss_train.data.store.tokenizers import find_tokenizer, keep_tokenizer
from gptoss_train.data.tokenizer.core import MIN_BPE_VOCAB_SIZE, Tokenizer, download_tokenizer, train_bpe
from gptoss_train.errors import UserError
from gptoss_train.files import file_lock


@dataclass(frozen=True)
class Extent:
    """The documents of a source at the positions below `reach`, as data/slices.py places them."""

    blocks: int
    reach: int

    @property
    def share(self) -> float:
        return self.reach / (self.blocks * BLOCK_POSITIONS)

    def stop_in(self, group: int) -> int:
        """Return how many of its block's positions are taken of a group of inputs."""
        return min(max(self.reach - group % self.blocks * BLOCK_POSITIONS, 0), BLOCK_POSITIONS)


class DataPreparer:
    """The `find_` methods only read the cache, and give None for what is not there. The `make_` methods fill it."""

    def __init__(self, data: DataConfig, report: ProgressFn, holds_gpus: bool = False) -> None:
        """With `holds_gpus`, work of more than data.max_prepare_minutes is refused."""
        self.holds_gpus = holds_gpus
        self.data, self.report, self.cache = data, report, data.cache
        self.sources = Sources(data, self.cache, report)
        self._found: dict[Path, SourceIndex] = {}  # by pointer, since opening one looks at all of its shards

    def make_tokenizer(
        self, config: TokenizerConfig, vocab_size: int, names: Sequence[str] = (), for_chat: bool = False
    ) -> Tokenizer:
        """Train or fetch the tokenizer. A BPE learns from nothing that any of the named sources holds out."""
        if config.kind == "bpe":
            return self._make_bpe(config, vocab_size, names)
        return self.find_local_tokenizer(config, for_chat) or keep_tokenizer(
            download_tokenizer(str(config.name), config.separator, self.report), self._tokenizer_folder(config)
        )

    def find_bpe(self, config: TokenizerConfig, vocab_size: int, names: Sequence[str]) -> Tokenizer | None:
        pointer = self._bpe_pointer(config, vocab_size, names)
        record = read_record(pointer) or {"name": pointer.stem.removeprefix("tokenizer-")}  # format 1 had no pointer
        return find_tokenizer(self.cache / "tokenizers" / record["name"])

    def _bpe_pointer(self, config: TokenizerConfig, vocab_size: int, names: Sequence[str]) -> Path:
        others = sorted(self._split_key(name) for name in names if name != MAIN_SOURCE)
        key = digest(self._split_key(MAIN_SOURCE), vocab_size, config.sample_mb, *others)
        return self.cache / "records" / f"tokenizer-{key}.json"

    def find_local_tokenizer(self, config: TokenizerConfig, for_chat: bool = False) -> Tokenizer | None:
        """A named one, if that takes no download."""
        if (path := Path(str(config.name)).expanduser()).exists():
            return Tokenizer.load(path, config.separator)
        former = self.cache / "tokenizers" / digest(config.name, config.separator)  # format 2 kept no chat template
        return find_tokenizer(self._tokenizer_folder(config)) or (None if for_chat else find_tokenizer(former))

    def _tokenizer_folder(self, config: TokenizerConfig) -> Path:
        return self.cache / "tokenizers" / digest(config.name, config.separator, "with its conventions")

    def find_index(self, name: str, tokenizer: Tokenizer, blocks: int | None = None) -> SourceIndex | None:
        """Find the index of the whole source, or with `blocks` the newest index of an extent of it."""
        key = self._index_key(name, tokenizer)
        path = self._index_pointer(key, blocks)
        if path in self._found:
            return self._found[path]
        pointer = read_record(path)
        if pointer is None and blocks:
            return None
        index = open_index(Location(str(self.cache), **pointer or {"name": key}), tokenizer)  # format 1 had no pointer
        if index is None or not all(shard.is_whole() for shard in index.shards):
            return None
        self._found[path] = index
        return index

    def make_index(self, name: str, tokenizer: Tokenizer, extent: Extent | None = None) -> tuple[SourceIndex, bool]:
        """Tokenize the source, or an extent of it, and build its index. Returns it, and whether this call built it."""
        train, held_out = self.sources.open_raw(name).inputs()
        holdout = self.make_holdout(name, tokenizer)
        verb = "Reading the ids of" if self.data.by_name[name].kind == "tokens" else "Tokenizing"
        part = f"{extent.share:.2%} of " if extent and extent.share < 1 else ""
        opening = f"{verb} {part}{name}: {len(train) + len(held_out):,} input(s), into {self.cache}"
        encoder = self.encoder(name, tokenizer, opening)
        if extent:
            numbered = list(self._uses_up_to(name, encoder, group_inputs(train), extent, holdout))
        else:
            numbered = list(enumerate(self._uses(name, encoder, train, False)))
        is_whole = extent is None or (extent.share == 1 and len(numbered) == len(group_inputs(train)))
        numbered += enumerate(self._uses(name, encoder, held_out, True))
        uses = [use for _, use in numbered]
        self._require_text(name, [use for use in uses if use[1] or extent is None or extent.share == 1])
        described: dict[str, object] = {}
        if extent and not is_whole:
            described = {"reach": extent.reach, "share": extent.share, "groups": [number for number, _ in numbered]}
        users_files = {shard.folder.name: shard.users_file for shard, _ in uses if shard.users_file}
        content = digest([describe_use(*use) for use in uses], asdict(holdout), *described.values())
        location = Location(str(self.cache), content, users_files)
        with file_lock(location.folder, self.report, remove_stale=True):
            if is_new := open_index(location, tokenizer) is None:
                if location.folder.exists() and open_index(location, tokenizer) is None:
                    shutil.rmtree(location.folder)
                write_index(location.folder, uses, holdout, tokenizer, described)
        pointer = self._index_pointer(self._index_key(name, tokenizer), extent.blocks if extent and described else None)
        write_record(pointer, {"name": content, "users_files": users_files})
        self._found.pop(pointer, None)
        index = open_index(location, tokenizer)
        assert index is not None
        return index, is_new

    def make_shards(self, name: str, tokenizer: Tokenizer, task: int, tasks: int, extent: Extent | None = None) -> None:
        """One array task's share of the tokenizing. `make_index` then finds it done, and need not read the source."""
        holdout, encoder = self.make_holdout(name, tokenizer), self.encoder(name, tokenizer)
        cap = self.data.by_name[name].max_tokens or math.inf
        for inputs, part in zip(self.sources.open_raw(name).inputs(), (extent, None), strict=True):
            groups, tokens = group_inputs(inputs), 0
            numbers = [number for number in range(len(groups)) if part is None or part.stop_in(number)]
            for number in numbers[task::tasks]:
                if tokens >= cap / tasks:
                    break
                title = f"{name}, shard {number + 1} of {len(groups)}"
                if part:
                    shards = encoder.shards_up_to(groups[number], part.stop_in(number), holdout, title)
                else:
                    shards = [encoder.shard(groups[number], cap, title)]
                documents, made = (
                    sum(each.state.documents for each in shards),
                    sum(each.state.tokens for each in shards),
                )
                self.report(f"{title}: done, with {documents:,} document(s) and {made:,} tokens")
                tokens += made

    def sample_lengths(self, name: str, tokenizer: Tokenizer, numbers: list[int], stop: int) -> NDArray[np.int64]:
        """Tokenize some groups of inputs at the positions below `stop`. Returns their training documents' lengths."""
        holdout = self.make_holdout(name, tokenizer)
        encoder = self.encoder(name, tokenizer, f"Tokenizing a little of {name}, to learn how much of it the run needs")
        groups, shards = group_inputs(self.sources.open_raw(name).inputs()[0]), []
        for number in numbers:
            shards += encoder.shards_up_to(groups[number], stop, holdout, f"{name}, shard {number + 1}")
        lengths = [np.empty(0, np.int64)]
        for shard in shards:
            for records, _ in shard.documents():
                hashes = records["hash"]
                is_sampled = (hashes >= np.uint64(holdout.below)) & (hashes % np.uint64(BLOCK_POSITIONS) < stop)
                lengths.append(records["length"][is_sampled].astype(np.int64))
        return np.concatenate(lengths)

    def encoder(self, name: str, tokenizer: Tokenizer, opening: str = "") -> ShardBuilder:
        return ShardBuilder(self._reader(name, tokenizer), self.cache, self.data.workers, self.report, opening)

    def make_held_out_set(self, texts: Sequence[HeldOutText], tokenizer: Tokenizer) -> HeldOutSet:
        return HeldOutSet(texts, AliasFinder(tokenizer, self.cache, self.data.workers, self.report))

    def find_holdout(self, name: str, tokenizer: Tokenizer) -> Holdout | None:
        if self.sources.open_raw(name).inputs()[1]:
            return Holdout()
        record = read_record(self._holdout_record(name, self._reader(name, tokenizer)))
        return Holdout(**record) if record else None

    def make_holdout(self, name: str, tokenizer: Tokenizer) -> Holdout:
        return self._holdout(name, self._reader(name, tokenizer))

    def _index_pointer(self, key: str, blocks: int | None) -> Path:
        return self.cache / "records" / (f"extent-{digest(key, blocks)}.json" if blocks else f"index-{key}.json")

    def _require_text(self, name: str, uses: Sequence[Use]) -> None:
        key = source_key(name)
        for side in {side for _, side in uses}:
            if not any(shard.state.documents for shard, each in uses if each == side):
                chats = uses[0][0].state.conversations
                fault = "no row has a message of the assistant to learn" if chats else "every row is null or empty"
                raise UserError(
                    f"The {'held-out' if side else 'training'} inputs of {key} have no text: {fault}. "
                    f"Check {self.sources.open_raw(name).inputs()[side][0].label} and {key}.text_field."
                )

    def _uses_up_to(
        self, name: str, encoder: ShardBuilder, groups: list[list[SourceInput]], extent: Extent, holdout: Holdout
    ) -> Iterator[tuple[int, Use]]:
        """Yield the training shards of an extent, each with the number of its group."""
        for number, group in enumerate(groups):
            if stop := extent.stop_in(number):
                for shard in encoder.shards_up_to(group, stop, holdout, f"{name}, shard {number + 1} of {len(groups)}"):
                    yield number, (shard, False)

    def shard_inputs(self, name: str, index: SourceIndex) -> Inputs:
        if part := self.sources.find_prepared(name):
            return part[0].inputs(part[1])
        sides = [group_inputs(inputs) for inputs in self.sources.open_raw(name).inputs()]
        uses = zip(index.record["shards"], index.groups, strict=True)
        groups = [sides[use["held_out"]][number] for use, number in uses]

        def inputs(number: int) -> list[tuple[str, int]]:
            shard = find_shard(index.shards[number].folder) if len(groups[number]) > 1 else None
            # Format 1 did not keep them.
            counts = (sum(1 for _ in item.texts()) for item in _texts(groups[number][:-1]))
            first_rows = (shard and shard.state.first_rows) or [0, *accumulate(counts)]
            return [(item.label, row) for item, row in zip(groups[number], first_rows, strict=False)]

        return inputs

    def _reader(self, name: str, tokenizer: Tokenizer) -> InputReader:
        return InputReader(source_key(name), self.data.by_name[name], tokenizer)

    def _uses(self, name: str, encoder: ShardBuilder, inputs: Sequence[SourceInput], held_out: bool) -> Iterator[Use]:
        groups, left = group_inputs(inputs), self.data.by_name[name].max_tokens or math.inf
        for number, group in enumerate(groups, 1):
            if left <= 0:
                return
            title = f"{name}, {'held-out ' if held_out else ''}shard {number} of {len(groups)}"
            yield (shard := _leading_part(encoder.shard(group, left, title), left)), held_out
            left -= shard.state.tokens

    def _holdout(self, name: str, reader: InputReader | None) -> Holdout:
        """Text needs no `reader`."""
        config, (train, held_out) = self.data.by_name[name], self.sources.open_raw(name).inputs()
        if held_out:
            return Holdout()
        texts = [reader.as_text(item) for item in train] if reader else _texts(train)
        spelt = config.kind == "tokens"
        record = self._holdout_record(name, reader)
        choice = read_or_compute_record(
            record, lambda: asdict(choose_holdout(texts, config.val_fraction, config.max_tokens, spelt)), self.report
        )
        return Holdout(**choice)

    def _holdout_record(self, name: str, reader: InputReader | None) -> Path:
        spelt = self.data.by_name[name].kind == "tokens"
        key = self._index_key(name, reader.tokenizer) if reader and spelt else self._split_key(name)
        return self.cache / "records" / f"holdout-{key}.json"

    def _make_bpe(self, config: TokenizerConfig, vocab_size: int, names: Sequence[str]) -> Tokenizer:
        check_bpe_size(vocab_size)
        if found := self.find_bpe(config, vocab_size, names):
            return found
        holdout, train = self._holdout(MAIN_SOURCE, None), self.sources.open_raw(MAIN_SOURCE).inputs()[0]
        if not train:
            raise UserError(
                "data.paths is empty, and tokenizer=bpe learns from that text. Give one of the training sources "
                "there, or name a tokenizer: tokenizer=hf tokenizer.name=ID_OR_FOLDER."
            )
        held_out = self._held_out_hashes(names)
        sample = Sample(_texts(train), int(config.sample_mb * 1e6), self.data.max_tokens)
        texts = []
        for text in sample:
            if (size := held_out.trainable_bytes(text)) > 0:
                texts.append(holdout.training_part(text)[:size])
        if self.data.kind == "chat":
            texts = [plain_text(json.loads(text)).encode() for text in texts if text]
        folder = self.cache / "tokenizers" / digest(sorted(map(text_hash, texts)), vocab_size)
        with file_lock(folder, self.report, remove_stale=True):
            if (tokenizer := find_tokenizer(folder)) is None:
                self.report(f"Training a tokenizer of up to {vocab_size:,} tokens")
                decoded = (text.decode(errors="ignore") for text in texts)  # a cut may split a character
                tokenizer = keep_tokenizer(train_bpe(decoded, vocab_size), folder)
        write_record(self._bpe_pointer(config, vocab_size, names), {"name": folder.name})
        return tokenizer

    def _held_out_hashes(self, names: Sequence[str]) -> HeldOutHashes:
        """Read what the named sources hold out, besides the main source's own share. No tokenizer is needed."""
        found = HeldOutHashes()
        reported_at = time.monotonic()
        for number, name in enumerate(sorted({MAIN_SOURCE, *names}), 1):
            if time.monotonic() - reported_at > REPORT_SECONDS:
                self.report(f"Keeping the held-out text of {name}, source {number:,}, out of the tokenizer's sample")
                reported_at = time.monotonic()
            train, held_out = self.sources.open_raw(name).inputs()
            found.add_inputs(_texts(held_out))
            if (name != MAIN_SOURCE or self.data.kind == "chat") and not held_out:  # a conversation has copies
                found.add_share(self._holdout(name, None), _texts(train), self.data.by_name[name].max_tokens)
        return found

    def _split_key(self, name: str) -> str:
        config = self.data.by_name[name]
        return digest(self.sources.open_raw(name).stamp, config.val_fraction, config.max_tokens)

    def _index_key(self, name: str, tokenizer: Tokenizer) -> str:
        return digest(self._split_key(name), tokenizer.fingerprint_for(self.data.by_name[name].kind))


def _texts(inputs: Sequence[SourceInput]) -> list[TextInput]:
    return [item for item in inputs if isinstance(item, TextInput)]


def _leading_part(shard: Shard, cap: float) -> Shard:
    """A shard's documents, up to the one that reaches `cap` tokens."""
    if shard.state.tokens < cap:
        return shard
    documents = tokens = skipped = further = 0
    span = None
    for chunk, _ in shard.documents():
        taken = chunk[tokens + np.cumsum(chunk["length"], dtype=np.int64) - chunk["length"] < cap]
        documents, tokens = documents + len(taken), tokens + int(taken["length"].sum())
        skipped += int(taken["skipped"].sum())
        further += int((taken["skipped"] < 0).sum())
        if len(taken) and shard.state.offset is not None:
            unclosed, start = divmod(int(taken["start"][-1]), NO_SEPARATOR_FLAG)
            span = start + int(taken["length"][-1]) - unclosed
    state = replace(
        shard.state, rows=documents + skipped, documents=documents, tokens=tokens, span=span, further=further
    )
    state.mask_sum = 0  # it covers whatever was tokenized beyond the cap
    return replace(shard, state=state)


def check_bpe_size(vocab_size: int) -> None:
    if vocab_size < MIN_BPE_VOCAB_SIZE:
        raise UserError(
            f"model.vocab_size={vocab_size} is too small for tokenizer=bpe, which needs a token for every byte "
            f"and a separator. Use {MIN_BPE_VOCAB_SIZE} or more."
        )
