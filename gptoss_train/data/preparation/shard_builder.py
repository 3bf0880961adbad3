"""Tokenizes inputs into the shards of the cache, on all cores and in bounded memory.

A *group* is the list of inputs that make one shard: one large file, or several small ones. A shard is named by the
content of its group, and is committed every few seconds, so a killed job loses only a few seconds of work.

A run that needs only a random part of a source tokenizes only the documents in a range of *positions*, which are hash
buckets (data/slices.py). A group then has one shard for each such range.
"""

import math
import os
import time
from bisect import bisect_right
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from gptoss_train.data.cache import DataCache, ReportTimer, digest, read_record
from gptoss_train.data.preparation.holdout import HoldoutRule, text_hash
from gptoss_train.data.preparation.input_reader import InputReader
from gptoss_train.data.preparation.tokenizing import EncodedBatch, EncodeJob
from gptoss_train.data.slices import BLOCK_POSITIONS
from gptoss_train.data.sources.input_types import ArrayInput, ChatInput, SourceInput, TextInput
from gptoss_train.data.sources.token_arrays import TokenArray
from gptoss_train.data.store.shards import (
    DAMAGED_MARKER,
    MASKED_TOKEN_DTYPE,
    STATE_FILE,
    TOKENS_FILE,
    Shard,
    ShardState,
    ShardWriter,
    count_rows,
    find_shard,
    rebuild_hint,
    token_dtype,
)
from gptoss_train.data.tokenizer.decoded_text import may_lose_bytes
from gptoss_train.errors import UserError

GROUP_BYTES = 16_000_000  # Consecutive inputs share a shard up to this total size.
COMMIT_SECONDS = 5.0
# This bounds the text that is being tokenized at once, as the tokenizer needs nearly 200 times as much memory.
_IN_FLIGHT_BYTES_PER_WORKER = 2_000_000

InputGroup = list[SourceInput]


def group_inputs(inputs: Sequence[SourceInput]) -> list[InputGroup]:
    """Divide consecutive inputs into the groups that each make a shard. A binary file of ids is a group by itself."""
    groups: list[InputGroup] = []
    size = 0
    for source_input in inputs:
        starts_group = (
            not groups
            or size + source_input.size > GROUP_BYTES
            or isinstance(source_input, ArrayInput)
            or isinstance(groups[-1][-1], ArrayInput)
        )
        if starts_group:
            groups.append([])
            size = 0
        groups[-1].append(source_input)
        size += source_input.size
    return groups


def total_size(inputs: Iterable[SourceInput]) -> int:
    """Return the stored bytes of some inputs."""
    return sum(source_input.size for source_input in inputs)


class CachedTokens(NamedTuple):
    """How many tokens the cache has of a group, and whether that is all of the group."""

    tokens: int = 0
    is_complete: bool = False


@dataclass(frozen=True)
class _PositionRange:
    """The documents whose hash bucket is from `start` up to `stop`. The field names are part of a cache key.

    The range that starts at 0 also has all held-out documents, so that they do not depend on how much is tokenized.
    """

    start: int
    stop: int
    holdout: HoldoutRule

    def keep_or_blank(self, text: bytes) -> bytes:
        """Return `text` if it lies in the range, and an empty row otherwise."""
        document_hash = text_hash(text)
        is_held_out = document_hash < self.holdout.below or document_hash == self.holdout.cut_hash
        position = 0 if is_held_out else document_hash % BLOCK_POSITIONS
        return text if self.start <= position < self.stop else b""


class ShardBuilder:
    """Makes the shards of one source, and tells what the cache already has of them.

    It uses threads, as the tokenizer releases the interpreter's lock, and nothing may fork under torch or gloo. Batches
    are appended in the order of the inputs, so a shard has the same bytes for any number of workers.

    Args:
        reader: Reads and encodes the source's inputs.
        cache: The cache that gets the shards.
        workers: The number of threads.
        announcement: A line that is reported once, before the first real work.
    """

    def __init__(
        self,
        reader: InputReader,
        cache: DataCache,
        workers: int,
        announcement: str = "",
    ) -> None:
        self._reader = reader
        self._cache = cache
        self._workers = workers
        self._announcement = announcement
        self._report_timer = ReportTimer()
        self._tokens_since_report = 0

    def build(self, group: InputGroup, title: str, max_tokens: float = math.inf) -> Shard:
        """Return the shard of a group, and first tokenize what it lacks. The work of a killed job is continued.

        Args:
            group: The inputs.
            title: The words with which each line of progress begins.
            max_tokens: The work stops at the end of the batch that reaches so many tokens.
        """
        if not isinstance(group[0], ArrayInput):
            folder = self._shard_folder(self._content_digest(group))
            return self._build(folder, group, title, max_tokens)

        array = self._reader.open_array(group[0])
        folder = self._array_folder(group[0], array)

        # Ids with a loss mask cannot stay in place. They are copied, as the rows of a table are.
        in_place_array = None if array.masks else array
        return self._build(folder, group, title, max_tokens, in_place_array=in_place_array)

    def build_positions(
        self,
        group: InputGroup,
        title: str,
        stop: int,
        holdout: HoldoutRule,
    ) -> list[Shard]:
        """Return shards that hold, once each, at least the documents of a group at the positions below `stop`.

        The ranges that are already tokenized are kept, and one more is added for the rest.

        Args:
            group: The inputs, which must be text or conversations.
            title: The words with which each line of progress begins.
            stop: A position within the group's block, from 1 to `BLOCK_POSITIONS`.
            holdout: The source's rule. The documents that it holds out all go into the first range.
        """
        content = self._content_digest(group)
        whole = find_shard(self._shard_folder(content))
        ranges = self._read_ranges(content, holdout)
        has_whole_shard = whole is not None and whole.state.complete
        if has_whole_shard or (stop == BLOCK_POSITIONS and not ranges):
            return [self.build(group, title)]

        # Another job may claim the next range first, and with a lower stop.
        while not ranges or ranges[-1].stop < stop:
            start = ranges[-1].stop if ranges else 0
            next_record = self._range_record_path(content, holdout, start)
            self._cache.read_or_compute(next_record, lambda: {"stop": stop})
            ranges = self._read_ranges(content, holdout)

        shards = []
        for positions in ranges:
            if positions.start < stop:
                folder = self._shard_folder(content, positions)
                shards.append(self._build(folder, group, title, max_tokens=math.inf, positions=positions))
        return shards

    def count_cached_tokens(self, group: InputGroup, holdout: HoldoutRule | None) -> CachedTokens:
        """Tell how much of a group is tokenized, without reading any input.

        Args:
            group: The inputs.
            holdout: The source's rule, or None if none has been chosen. There are then no ranges of positions to count.
        """
        if isinstance(group[0], ArrayInput):
            return self._count_cached_array_tokens(group[0])

        content_record = read_record(self._content_record_path(group))
        if content_record is None:
            return CachedTokens()

        content = content_record["digest"]
        whole = find_shard(self._shard_folder(content))
        ranges = self._read_ranges(content, holdout) if holdout else []
        if whole and (whole.state.complete or not ranges):
            return CachedTokens(whole.state.tokens, whole.state.complete)
        if not ranges:
            return CachedTokens()

        shards = [find_shard(self._shard_folder(content, positions)) for positions in ranges]
        are_complete = all(shard is not None and shard.state.complete for shard in shards)
        return CachedTokens(
            tokens=sum(shard.state.tokens for shard in shards if shard),
            is_complete=are_complete and ranges[-1].stop == BLOCK_POSITIONS,
        )

    def has_seen(self, group: InputGroup) -> bool:
        """Return whether the cache knows these inputs with their present paths, sizes and dates."""
        return self._content_record_path(group).exists()

    def has_content(self, group: InputGroup, holdout: HoldoutRule) -> bool:
        """Read a group to tell whether the cache has its tokens from before its files were touched or moved."""
        content = _read_content_digest(group)
        if find_shard(self._shard_folder(content)):
            return True
        return bool(self._read_ranges(content, holdout))

    def _build(
        self,
        folder: Path,
        group: InputGroup,
        title: str,
        max_tokens: float,
        in_place_array: TokenArray | None = None,
        positions: _PositionRange | None = None,
    ) -> Shard:
        """Open or begin the shard in `folder`, and fill it under its lock.

        Args:
            folder: The shard's folder in the cache.
            group: The inputs.
            title: The words with which each line of progress begins.
            max_tokens: The work stops at the end of the batch that reaches so many tokens.
            in_place_array: The group's one binary file, if the shard is to leave the ids in it.
            positions: If it is set, the documents outside this range count as empty rows.
        """
        external_path = in_place_array.path if in_place_array else None
        with self._cache.lock(folder):
            shard = find_shard(folder, external_path)
            if shard is None:
                shard = Shard(
                    folder=folder,
                    state=self._new_state(group, in_place_array),
                    repair=rebuild_hint(folder),
                    external_path=external_path,
                )
            shard.ensure_checksums(self._reader.tokenizer.size)
            state = shard.state
            if state.complete or state.tokens >= max_tokens:
                return shard

            if self._announcement:
                self._cache.report(self._announcement)
                self._announcement = ""
            if state.rows:
                self._cache.report(f"{title}: going on after {state.documents:,} documents")
            if in_place_array:
                state.first_rows = [0]
                jobs = self._reader.jobs_for_array(
                    array=in_place_array,
                    position=shard.span,
                    documents_before=state.rows,
                )
            else:
                jobs = self._jobs_for_remaining_rows(group, state, positions)
            self._fill(shard, group, jobs, max_tokens, title)
            (folder / DAMAGED_MARKER).unlink(missing_ok=True)
        return shard

    def _new_state(self, group: InputGroup, in_place_array: TokenArray | None) -> ShardState:
        """Choose the format of a new shard from the kind of its inputs."""
        reader = self._reader
        if isinstance(group[0], ChatInput):
            return ShardState(
                dtype=MASKED_TOKEN_DTYPE,
                conversations=True,
                has_answers=not reader.is_first_reader,
            )

        if any(map(reader.may_have_mask, group)):
            return ShardState(MASKED_TOKEN_DTYPE)
        if in_place_array:
            return ShardState(in_place_array.dtype, offset=in_place_array.offset)
        is_lossy = isinstance(group[0], TextInput) and may_lose_bytes(reader.tokenizer)
        return ShardState(token_dtype(reader.tokenizer.size), counts_lost_bytes=is_lossy)

    def _jobs_for_remaining_rows(
        self,
        group: InputGroup,
        state: ShardState,
        positions: _PositionRange | None,
    ) -> Iterator[EncodeJob]:
        """Return the jobs for the rows that the shard lacks.

        Inputs cannot seek, so the rows that it has are read and passed over.
        """
        rows: Iterator[Any] = islice(self._read_rows(group, state), state.rows, None)
        if positions:
            rows = map(positions.keep_or_blank, rows)
        return self._reader.jobs_for_rows(group[0], rows)

    def _read_rows(self, group: InputGroup, state: ShardState) -> Iterator[Any]:
        """Yield all rows of a group, and note in `state` the row at which each input begins."""
        state.first_rows = []
        row_count = 0
        for source_input in group:
            state.first_rows.append(row_count)
            for row in self._reader.rows(source_input):
                row_count += 1
                yield row

    def _fill(
        self,
        shard: Shard,
        group: InputGroup,
        jobs: Iterator[EncodeJob],
        max_tokens: float,
        title: str,
    ) -> None:
        """Run the jobs and append their batches to the shard, until they end or it has `max_tokens`.

        The caller holds the shard's lock, and `jobs` encode the rows that follow those already in it. The shard's state
        is updated in place. `group` and `title` are used only in messages.
        """
        state = shard.state
        committed_at = time.monotonic()

        # The row of the latest document, counted from 1. Any empty rows after it are counted with the next document.
        previous_row = 0
        if state.rows:
            previous_row = sum(count_rows(records) for records, _ in shard.documents())

        with ShardWriter(shard) as writer, _tokenizer_threads(self._workers) as pool:
            for batch in self._run_in_order(pool, jobs):
                rows = state.rows + batch.document_rows + 1
                batch.documents["skipped"] = np.diff(rows, prepend=previous_row) - 1
                if len(rows):
                    previous_row = int(rows[-1])
                self._handle_problems(batch, state, group)
                # Ids count as conversations only once a batch shows that they really mask something.
                is_undecided = state.dtype == MASKED_TOKEN_DTYPE and not state.conversations
                if is_undecided and batch.ids.min(initial=0) < 0:
                    state.conversations = self._reader.has_prompt_masks(group[0])

                writer.append(batch.documents, batch.ids, batch.row_count)
                self._report_progress(title, state, new_tokens=len(batch.ids))
                if state.tokens >= max_tokens:
                    break
                if time.monotonic() - committed_at >= COMMIT_SECONDS:
                    writer.commit()
                    committed_at = time.monotonic()
            else:
                state.complete = True
            writer.commit()

    def _run_in_order(self, pool: ThreadPoolExecutor, jobs: Iterable[EncodeJob]) -> Iterator[EncodedBatch]:
        """Yield the results in the order of the jobs, whichever worker finishes first."""
        max_in_flight = self._workers * _IN_FLIGHT_BYTES_PER_WORKER
        in_flight = 0
        submitted: deque[tuple[Future[EncodedBatch], int]] = deque()
        for job in jobs:
            while submitted:
                oldest, oldest_size = submitted[0]
                if not oldest.done() and in_flight + job.size <= max_in_flight:
                    break
                submitted.popleft()
                in_flight -= oldest_size
                yield oldest.result()
            submitted.append((pool.submit(job.run), job.size))
            in_flight += job.size
        for future, _ in submitted:
            yield future.result()

    def _handle_problems(self, batch: EncodedBatch, state: ShardState, group: InputGroup) -> None:
        """Raise a batch's error, and store its warnings in `state`.

        Under reader version 1 an error is only a warning, since the run has already trained on these inputs.
        """
        for kind, problem in (batch.warnings | batch.errors).items():
            shard_row = state.rows + problem.row
            input_number = bisect_right(state.first_rows, shard_row) - 1
            input_row = shard_row - state.first_rows[input_number] + 1
            message = f"Document {input_row:,} of {group[input_number].label} {problem.text}"
            if kind in batch.errors and not self._reader.is_first_reader:
                raise UserError(message)
            state.warnings.setdefault(kind, message)

    def _report_progress(self, title: str, state: ShardState, new_tokens: int) -> None:
        """Count the tokens of a batch, and report the shard's size and the speed if a line is due."""
        self._tokens_since_report += new_tokens
        if not self._report_timer.is_due():
            return

        speed = self._tokens_since_report / self._report_timer.elapsed
        self._cache.report(f"{title}: {state.documents:,} documents, {state.tokens:,} tokens, {speed:,.0f} tokens/s")
        self._report_timer.restart()
        self._tokens_since_report = 0

    def _shard_folder(self, content: str, positions: _PositionRange | None = None) -> Path:
        """Return the folder of the shard for inputs of this content, or for one range of positions of them."""
        if positions is None:
            key = digest(self._reader.fingerprint, content)
        else:
            key = digest(self._reader.fingerprint, content, asdict(positions))
        return self._cache.shard_folder(key)

    def _content_digest(self, group: InputGroup) -> str:
        """Return a digest of a group's content. Its files are read for this only if they are new, touched or moved."""
        path = self._content_record_path(group)
        return self._cache.read_or_compute(path, lambda: {"digest": _read_content_digest(group)})["digest"]

    def _content_record_path(self, group: InputGroup) -> Path:
        """Return the path of the record that maps a group's paths, sizes and dates to the digest of its content."""
        stamps = [source_input.stamp for source_input in group]
        return self._cache.record_path("content", digest(stamps))

    def _read_ranges(self, content: str, holdout: HoldoutRule) -> list[_PositionRange]:
        """List a group's consecutive ranges. The first job to need a range has chosen where it stops."""
        ranges = []
        start = 0
        while record := read_record(self._range_record_path(content, holdout, start)):
            ranges.append(_PositionRange(start, record["stop"], holdout))
            start = record["stop"]
        return ranges

    def _range_record_path(self, content: str, holdout: HoldoutRule, start: int) -> Path:
        """Return the path of the record that has the stop of the range of positions from `start`."""
        key = digest(self._reader.fingerprint, content, asdict(holdout), start)
        return self._cache.record_path("range", key)

    def _array_folder(self, array_input: ArrayInput, array: TokenArray) -> Path:
        """Return the folder of the shard for a binary file, choosing it first if the file is new."""

        def make_pointer() -> dict[str, str]:
            return {"shard": self._choose_folder(array_input, array).name}

        record = self._cache.read_or_compute(self._array_record_path(array_input), make_pointer)
        return self._cache.shard_folder(record["shard"])

    def _choose_folder(self, array_input: ArrayInput, array: TokenArray) -> Path:
        """Choose the shard for a binary file that the cache has not seen with this path, size and date.

        The file may be huge and should be read only once, so its digest covers only its index and its two ends. Two
        files can therefore share a digest. A shard under that digest is reused only if the file matches all its
        checksums, and otherwise the next `attempt` gives another folder.
        """
        if array.masks:
            return self._shard_folder(array_input.stamp)

        content = array_input.content_digest(None)
        attempt = 0
        while True:
            folder = self._shard_folder(digest(content, array.dtype, attempt))
            if _try_to_create(folder) or _is_shard_of(folder, array):
                return folder
            attempt += 1

    def _array_record_path(self, array_input: ArrayInput) -> Path:
        """Return the path of the record that maps the path, size and date of a binary file to its shard."""
        return self._cache.record_path("array", digest(array_input.stamp, self._reader.fingerprint))

    def _count_cached_array_tokens(self, array_input: ArrayInput) -> CachedTokens:
        pointer = read_record(self._array_record_path(array_input))
        if not pointer:
            return CachedTokens()
        state = read_record(self._cache.shard_folder(pointer["shard"]) / STATE_FILE)
        return CachedTokens(state["tokens"], state["complete"]) if state else CachedTokens()


def _read_content_digest(group: InputGroup) -> str:
    """Read a group's inputs to their end, and return a digest of them."""
    return digest([source_input.content_digest(None) for source_input in group])


@contextmanager
def _tokenizer_threads(workers: int) -> Iterator[ThreadPoolExecutor]:
    """Start a pool of threads, and meanwhile turn off the tokenizers library's own, which would ignore data.workers."""
    variable = "TOKENIZERS_PARALLELISM"
    previous = os.environ.get(variable)
    os.environ[variable] = "false"
    pool = ThreadPoolExecutor(workers, thread_name_prefix="tokenize")
    try:
        yield pool
    finally:
        pool.shutdown(cancel_futures=True)
        if previous is None:
            os.environ.pop(variable, None)
        else:
            os.environ[variable] = previous


def _try_to_create(folder: Path) -> bool:
    """Create a folder. Returns False if it is there already."""
    try:
        folder.mkdir(parents=True)
    except FileExistsError:
        return False
    return True


def _is_shard_of(folder: Path, array: TokenArray) -> bool:
    """Return whether a binary file matches all the checksums of the in-place shard in `folder`."""
    shard = find_shard(folder, array.path)
    # An unfinished shard proves nothing, since two files may differ in the part that it has not read.
    if shard is None or not shard.state.complete:
        return False

    try:
        shard.file(TOKENS_FILE).verify(shard.file_sizes[TOKENS_FILE])
    except UserError:
        return False
    return True
