"""Making shards on all cores, in bounded memory, so that a kill costs seconds."""

import math
import os
import time
from bisect import bisect_right
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from itertools import count, islice
from pathlib import Path
from typing import Any

import numpy as np

from gptoss_train.data.cache import ProgressFn, digest, read_or_compute_record, read_record, write_record
from gptoss_train.data.preparation.batches import Encoded, Job
from gptoss_train.data.preparation.holdout import Holdout, text_hash
from gptoss_train.data.preparation.inputs import InputReader
from gptoss_train.data.preparation.workload import usable_cores
from gptoss_train.data.slices import BLOCK_POSITIONS
from gptoss_train.data.sources.input_types import ArrayInput, ChatInput, SourceInput, TextInput
from gptoss_train.data.sources.token_arrays import TokenArray
from gptoss_train.data.store.checksums import write_sealed
from gptoss_train.data.store.shards import (
    CONVERSATION_DTYPE,
    DAMAGED_FILE,
    STATE_FILE,
    TOKENS_FILE,
    Shard,
    ShardState,
    ShardWriter,
    find_shard,
    remade,
    token_dtype,
)
from gptoss_train.data.tokenizer.decoded_text import may_lose_bytes
from gptoss_train.errors import UserError
from gptoss_train.files import file_lock

GROUP_BYTES = 16_000_000  # smaller inputs share a shard
BUSY_BYTES_PER_WORKER = 2_000_000  # the tokenizer needs nearly 200 times the text that it works on
COMMIT_SECONDS = 5.0
REPORT_SECONDS = 10.0


def group_inputs(inputs: Sequence[SourceInput]) -> list[list[SourceInput]]:
    """The inputs of each shard."""
    groups: list[list[SourceInput]] = []
    size = 0
    for item in inputs:
        if not groups or size + item.size > GROUP_BYTES or ArrayInput in (type(item), type(groups[-1][-1])):
            groups.append([])
            size = 0
        groups[-1].append(item)
        size += item.size
    return groups


@dataclass(frozen=True)
class _Range:
    """The documents at some positions of a block. The range that begins at 0 has all the held-out ones too."""

    start: int
    stop: int
    holdout: Holdout

    def filtered(self, text: bytes) -> bytes:
        hashed = text_hash(text)
        is_held_out = hashed < self.holdout.below or hashed == self.holdout.cut_hash
        position = 0 if is_held_out else hashed % BLOCK_POSITIONS
        return text if self.start <= position < self.stop else b""


class ShardBuilder:
    """Works with threads, as the tokenizer releases the interpreter's lock: nothing forks under torch or gloo."""

    def __init__(
        self, reader: InputReader, cache: Path, workers: int | None, report: ProgressFn, opening: str = ""
    ) -> None:
        """`opening` is reported before the first real work."""
        self._reader, self._cache, self._report, self._opening = reader, cache, report, opening
        self._tokenizer, self._workers = reader.tokenizer, workers or usable_cores()
        self._reported_at, self._unreported_tokens = time.monotonic(), 0

    def shards_up_to(self, group: list[SourceInput], stop: int, holdout: Holdout, title: str) -> list[Shard]:
        """Return shards that hold, once each, at least the documents of `group` at the positions below `stop`.

        Ranges that are already tokenized are kept, and one more is added for the rest.
        """
        content = self._content(group)
        whole = find_shard(self._folder(content))
        ranges = self._ranges(content, holdout)
        if (whole and whole.state.complete) or (stop == BLOCK_POSITIONS and not ranges):
            return [self.shard(group, math.inf, title)]
        while (start := ranges[-1].stop if ranges else 0) < stop:
            read_or_compute_record(self._range_record(content, holdout, start), lambda: {"stop": stop}, self._report)
            ranges = self._ranges(content, holdout)
        return [self.shard(group, math.inf, title, each) for each in ranges if each.start < stop]

    def progress(self, group: list[SourceInput], holdout: Holdout | None) -> tuple[int, bool]:
        """Return the tokens that the cache has of `group`, and whether they are all. No input is read."""
        if isinstance(group[0], ArrayInput):
            record = read_record(self._array_record(group[0]))
            state = record and read_record(self._cache / "shards" / record["shard"] / STATE_FILE)
            return (state["tokens"], state["complete"]) if state else (0, False)
        if (record := read_record(self._content_record(group))) is None:
            return 0, False
        content = record["digest"]
        whole = find_shard(self._folder(content))
        ranges = self._ranges(content, holdout) if holdout else []
        if not ranges or (whole and whole.state.complete):
            return (whole.state.tokens, whole.state.complete) if whole else (0, False)
        states = [shard.state for each in ranges if (shard := find_shard(self._folder(content, each)))]
        is_all = ranges[-1].stop == BLOCK_POSITIONS and sum(state.complete for state in states) == len(ranges)
        return sum(state.tokens for state in states), is_all

    def knows(self, group: list[SourceInput]) -> bool:
        """Whether the cache has seen these inputs as they are now."""
        return self._content_record(group).exists()

    def has_moved(self, group: list[SourceInput], holdout: Holdout | None) -> bool:
        """Read `group` to tell whether the cache has its tokens from before it was touched or moved."""
        content = digest([item.content_digest(None) for item in group])
        return bool(find_shard(self._folder(content)) or (holdout and self._ranges(content, holdout)))

    def shard(self, group: list[SourceInput], enough_tokens: float, title: str, only: _Range | None = None) -> Shard:
        """Take `group` to its end or past `enough_tokens`, going on from what is already there."""
        array = self._reader.array(group[0]) if isinstance(group[0], ArrayInput) else None
        folder = self._array_folder(group[0], array) if array else self._folder(self._content(group), only)
        array = None if array and array.masks else array  # masked ids are copied, as the rows of a table are

        def finished(state: ShardState) -> bool:
            return state.complete or state.tokens >= enough_tokens

        with file_lock(folder, self._report):
            path = array.path if array else None
            shard = find_shard(folder, path) or Shard(folder, self._fresh(group, array), remade(folder), path)
            state = shard.state
            if state.rows and not state.seals:
                self._add_checksums(shard)
            if finished(state):
                return shard
            if self._opening:
                self._report(self._opening)
                self._opening = ""
            if state.rows:
                self._report(f"{title}: going on after {state.documents:,} documents")
            self._fill(shard, group, self._jobs(group, array, shard, only), finished, title)
            (folder / DAMAGED_FILE).unlink(missing_ok=True)
        return shard

    def _fresh(self, group: list[SourceInput], array: TokenArray | None) -> ShardState:
        if isinstance(group[0], ChatInput):
            return ShardState(CONVERSATION_DTYPE, conversations=True, has_answers=not self._reader.is_first_reader)
        if any(map(self._reader.may_mask, group)):
            return ShardState(CONVERSATION_DTYPE)
        if array:
            return ShardState(array.dtype, offset=array.offset)
        is_lossy = isinstance(group[0], TextInput) and may_lose_bytes(self._tokenizer)
        return ShardState(token_dtype(self._tokenizer.size), counts_lost_bytes=is_lossy)

    def _fill(
        self,
        shard: Shard,
        group: list[SourceInput],
        jobs: Iterator[Job],
        finished: Callable[[ShardState], bool],
        title: str,
    ) -> None:
        state, committed_at = shard.state, time.monotonic()
        # The rows that were skipped after the last document are counted with the next.
        last_row = (
            sum(int(records["skipped"].sum()) + len(records) for records, _ in shard.documents()) if state.rows else 0
        )
        with ShardWriter(shard) as writer, self._pool() as pool:
            for done in self._in_order(pool, jobs):
                rows = state.rows + done.kept + 1
                done.documents["skipped"] = np.diff(rows, prepend=last_row) - 1
                last_row = int(rows[-1]) if len(rows) else last_row
                self._heed_remarks(done, state, group)
                if not state.conversations and state.dtype == CONVERSATION_DTYPE and done.ids.min(initial=0) < 0:
                    state.conversations = self._reader.masks_prompts(group[0])
                writer.append(done.documents, done.ids, done.rows)
                self._progress(title, state, len(done.ids))
                if finished(state):
                    break
                if time.monotonic() - committed_at >= COMMIT_SECONDS:
                    writer.commit()
                    committed_at = time.monotonic()
            else:
                state.complete = True
            writer.commit()

    def _heed_remarks(self, done: Encoded, state: ShardState, group: list[SourceInput]) -> None:
        """Stop at a batch's fault, and keep its warnings. A run of the first reader has begun, and is only warned."""
        for kind, (row, text) in (done.warnings | done.faults).items():
            which = bisect_right(state.first_rows, state.rows + row) - 1
            number = state.rows + row - state.first_rows[which] + 1
            remark = f"Document {number:,} of {group[which].label} {text}"
            if kind in done.faults and not self._reader.is_first_reader:
                raise UserError(remark)
            state.warnings.setdefault(kind, remark)

    def _jobs(
        self, group: list[SourceInput], array: TokenArray | None, shard: Shard, only: _Range | None
    ) -> Iterator[Job]:
        state, reader = shard.state, self._reader
        if array:
            state.first_rows = [0]
            return reader.batches.of_spans(array, reader.spans(array, shard.span, state.rows))

        def rows() -> Iterator[Any]:
            state.first_rows, number = [], 0
            for item in group:
                state.first_rows.append(number)
                for row in reader.rows(item):
                    number += 1
                    yield row

        remaining = islice(rows(), state.rows, None)
        return reader.jobs(group[0], map(only.filtered, remaining) if only else remaining)

    def _folder(self, content: str, only: _Range | None = None) -> Path:
        part = [asdict(only)] if only else []
        return self._cache / "shards" / digest(self._reader.fingerprint, content, *part)

    def _content(self, group: list[SourceInput]) -> str:
        """Files are read for this only when they have been touched or moved, which then costs no tokenizing."""
        record = self._content_record(group)
        return read_or_compute_record(
            record, lambda: {"digest": digest([i.content_digest(None) for i in group])}, self._report
        )["digest"]

    def _content_record(self, group: list[SourceInput]) -> Path:
        return self._cache / "records" / f"content-{digest([item.stamp for item in group])}.json"

    def _ranges(self, content: str, holdout: Holdout) -> list[_Range]:
        """List a group's consecutive ranges. The first job to need one has chosen where it stops."""
        ranges, start = [], 0
        while record := read_record(self._range_record(content, holdout, start)):
            ranges.append(_Range(start, record["stop"], holdout))
            start = record["stop"]
        return ranges

    def _range_record(self, content: str, holdout: Holdout, start: int) -> Path:
        key = digest(self._reader.fingerprint, content, asdict(holdout), start)
        return self._cache / "records" / f"range-{key}.json"

    def _array_folder(self, item: SourceInput, array: TokenArray) -> Path:
        """A new file is read once, not first for a digest. One that looks like an old one must match its checksums."""

        def choose() -> dict[str, str]:
            if array.masks:
                return {"shard": self._folder(item.stamp).name}
            content = item.content_digest(None)
            folders = (self._folder(digest(content, array.dtype, attempt)) for attempt in count())
            return {"shard": next(folder.name for folder in folders if _claim(folder) or _stands_for(folder, array))}

        return self._cache / "shards" / read_or_compute_record(self._array_record(item), choose, self._report)["shard"]

    def _array_record(self, item: SourceInput) -> Path:
        return self._cache / "records" / f"array-{digest(item.stamp, self._reader.fingerprint)}.json"

    def _add_checksums(self, shard: Shard) -> None:
        """To a shard of format 1."""

        def checked(name: str, size: int) -> Iterator[bytes]:
            for chunk in shard.file(name).chunks(size):
                if name == TOKENS_FILE and np.frombuffer(chunk, shard.state.dtype).max() >= self._tokenizer.size:
                    raise shard.file(name).damaged("is damaged: it has an id that no text gives")
                yield chunk

        sizes = shard.sizes.items()
        shard.state.seals = {name: write_sealed(shard.folder / name, checked(name, size), True) for name, size in sizes}
        write_record(shard.folder / STATE_FILE, asdict(shard.state))

    @contextmanager
    def _pool(self) -> Iterator[ThreadPoolExecutor]:
        # The library's own threads would ignore data.workers.
        name = "TOKENIZERS_PARALLELISM"
        before, os.environ[name] = os.environ.get(name), "false"
        pool = ThreadPoolExecutor(self._workers, "tokenize")
        try:
            yield pool
        finally:
            pool.shutdown(cancel_futures=True)
            if before is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = before

    def _in_order(self, pool: ThreadPoolExecutor, jobs: Iterable[Job]) -> Iterator[Encoded]:
        """Whichever worker finishes first."""
        pending: deque[tuple[Future[Encoded], int]] = deque()
        busy = 0
        for job, size in jobs:
            while pending and (pending[0][0].done() or busy + size > self._workers * BUSY_BYTES_PER_WORKER):
                future, done = pending.popleft()
                busy -= done
                yield future.result()
            pending.append((pool.submit(job), size))
            busy += size
        yield from (future.result() for future, _ in pending)

    def _progress(self, title: str, state: ShardState, tokens: int) -> None:
        self._unreported_tokens += tokens
        if (elapsed := time.monotonic() - self._reported_at) >= REPORT_SECONDS:
            rate = self._unreported_tokens / elapsed
            self._report(f"{title}: {state.documents:,} documents, {state.tokens:,} tokens, {rate:,.0f} tokens/s")
            self._reported_at, self._unreported_tokens = time.monotonic(), 0


def _claim(folder: Path) -> bool:
    try:
        folder.mkdir(parents=True)
    except FileExistsError:
        return False
    return True


def _stands_for(folder: Path, array: TokenArray) -> bool:
    """Not if it is unfinished, since two files may differ in the part that it has not read."""
    if (shard := find_shard(folder, array.path)) is None or not shard.state.complete:
        return False
    try:
        deque(shard.file(TOKENS_FILE).chunks(shard.sizes[TOKENS_FILE]), maxlen=0)
    except UserError:
        return False
    return True
