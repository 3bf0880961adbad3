"""Handing out the slices of one source, and tokenizing only as far as they reach.

Estimates decide how much is tokenized. Exact counts decide where a slice ends, so the rows never depend on an estimate,
on what the cache already held, or on how the work was shared.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from gptoss_train.data import slices as slicing
from gptoss_train.data.cache import digest, read_or_compute_record
from gptoss_train.data.preparation.indexing import make_selection
from gptoss_train.data.preparation.pending import Pending
from gptoss_train.data.preparation.preparer import DataPreparer, Extent
from gptoss_train.data.preparation.shard_builder import group_inputs
from gptoss_train.data.preparation.sorting import Chunk
from gptoss_train.data.slices import BLOCK_POSITIONS, DataDemand, Need, Slice, SourceSlices, count_blocks, positions
from gptoss_train.data.store.index import DocumentTable, Selection, SourceIndex
from gptoss_train.data.tokenizer.core import Tokenizer
from gptoss_train.errors import UserError

_MARGIN = 1.1  # over an estimate, since falling short means reading the inputs again
_PILOT_SHARDS = 3  # evenly spaced, from which the first estimate is made
_NEARLY_ALL = 0.8  # of a source: beyond this it is tokenized whole, which serves every other run too
_LEAST_GROWTH, _BLIND_GROWTH = 1.05, 4  # of what is tokenized; the latter while it has no document that is long enough

Rate = Callable[[int], float]  # the tokens at one position, in documents of at least a given length


@dataclass(frozen=True)
class SlicedSource:
    index: SourceIndex  # of all that is tokenized
    record: SourceSlices
    selections: dict[tuple[int, int], Selection]  # by start and stop, for the stages that are still to train
    held_out: Selection | None  # in place of the index's own
    is_new: bool  # whether the index was built just now


class Slicer:
    def __init__(
        self, preparation: DataPreparer, name: str, tokenizer: Tokenizer, demand: DataDemand, whole: SourceIndex | None
    ) -> None:
        """`whole` is the index of the whole source, if that is prepared."""
        self._preparation, self._name, self._tokenizer, self._demand = preparation, name, tokenizer, demand
        self._needs = demand.needs(name, preparation.data)
        self._taken = demand.assigned.get(name) or SourceSlices(count_blocks(self._shard_sizes()))
        self._blocks, self._end = self._taken.blocks, self._taken.end
        self._index = whole or preparation.find_index(name, tokenizer, self._blocks)
        self._pending = Pending(preparation, tokenizer, tokenizer.size)
        self._counts: dict[int, NDArray[np.int64]] = {}

    def prepare(self) -> SlicedSource:
        """Tokenize what the cache lacks, and open the slices of the stages that are still to train."""
        is_new = False
        while isinstance(plan := self._plan(), int):
            self._index, is_new = self._preparation.make_index(self._name, self._tokenizer, self._checked(plan))
            self._counts.clear()
        index = self._index
        assert index is not None
        selections: dict[tuple[int, int], Selection] = {}
        for need in self._needs:
            parts = plan.stages[need.stage][need.entry]
            for part in parts:
                if not plan.is_whole(part):
                    selections[part.start, part.stop] = self._select("train", part)
            plan.stages[need.stage][need.entry] = self._fingerprinted(parts, selections)
        for part in plan.slices if self._demand.with_taken else []:
            if not plan.is_whole(part):
                selections[part.start, part.stop] = self._select("train", part)
        held_out = None
        if plan.is_sampled and self._blocks > 1:  # the same text, however many blocks are tokenized later
            held_out = self._select("held_out", Slice(0, BLOCK_POSITIONS))
        return SlicedSource(index, plan, selections, held_out, is_new)

    def next_extent(self) -> Extent | None:
        """Return what is to be tokenized next. None if the cache has enough."""
        plan = self._plan()
        return self._checked(plan) if isinstance(plan, int) else None

    @property
    def _reach(self) -> int:
        """The first position that is not tokenized."""
        return self._index.record.get("reach", self._end) if self._index else 0

    def _plan(self) -> SourceSlices | int:
        """Return every entry's slices, or else the position up to which the source should be tokenized first."""
        stages = {stage: dict(entries) for stage, entries in self._taken.stages.items()}
        cursor = max((each.stop for each in self._taken.slices), default=0)
        if not self._needs and self._taken.is_sampled and not self._demand.with_taken:
            cursor = 0  # only its held-out text is needed
        if self._index is None or cursor > self._reach:
            return self._first_estimate(cursor)
        for number, need in enumerate(self._needs):
            parts = stages.setdefault(need.stage, {}).setdefault(need.entry, [])
            if not (missing := self._missing_tokens(need, parts)):
                continue
            if stop := self._stop_for(cursor, missing, need.min_length):
                added = [Slice(cursor, stop)]
            elif self._reach < self._end:
                return self._next_estimate(cursor, [replace(need, tokens=missing), *self._needs[number + 1 :]])
            elif parts:
                added = [*self._unseen_by(parts, cursor), Slice(0, self._end)]
            else:
                added = [Slice(0, self._end)]
            stages[need.stage][need.entry] = [*parts, *added]
            cursor = added[-1].stop
        if not self._needs and self._reach < self._held_out_reach():
            return self._held_out_reach()
        return SourceSlices(self._blocks, stages)

    def _unseen_by(self, parts: list[Slice], cursor: int) -> list[Slice]:
        """Return the rest of the source for a lengthened stage: what no entry has, and then what only others have."""
        starts = [0, *(part.stop for part in parts)]
        stops = [*(part.start for part in parts), cursor]
        ranges = [(cursor, self._end), *zip(starts, stops, strict=True)]
        return [Slice(start, stop) for start, stop in ranges if start < stop]

    def _missing_tokens(self, need: Need, parts: list[Slice]) -> float:
        """Return what an entry needs beyond the slices that it has. It is infinite if it must take the whole source."""
        if any(map(self._taken.is_whole, parts)):
            return 0
        if not parts:
            return math.inf if self._takes_whole(need) else need.tokens
        counts = self._tokens_by_position(need.min_length)
        return max(0, need.tokens - sum(int(counts[part.start : part.stop].sum()) for part in parts))

    def _takes_whole(self, need: Need) -> bool:
        """A stage that has begun with no slice has begun on the whole source."""
        if need.entry in self._taken.stages.get(need.stage, {}):
            return False
        return self._preparation.data.prepare_all or need.stage == self._demand.current

    def _stop_for(self, start: int, tokens: float, min_length: int) -> int | None:
        """Find where a slice from `start` has enough tokens. None if what is tokenized does not hold them."""
        assert self._index is not None
        stop = start
        for wanted, length in ((slicing.MIN_SLICE_TOKENS, 0), (tokens, min_length)):
            if start >= self._reach or wanted > self._index.train.with_min_length(length).tokens:
                return None
            totals = np.cumsum(self._tokens_by_position(length)[start:])
            stop = max(stop, start + int(totals.searchsorted(wanted)) + 1)
        return stop if stop <= self._reach else None

    def _tokens_by_position(self, min_length: int) -> NDArray[np.int64]:
        """Count the training tokens at each tokenized position, in documents of at least `min_length`."""
        index, reach = self._index, self._reach
        assert index is not None

        def count() -> dict[str, list[int]]:
            counts = np.zeros(self._end, np.int64)
            for hashes, starts, lengths in index.train.with_min_length(min_length).chunks():
                np.add.at(counts, self._positions(hashes, starts), lengths)
            return {"tokens": counts[:reach].tolist()}

        if min_length not in self._counts:
            path = self._preparation.cache / "records" / f"positions-{self._key(min_length, reach)}.json"
            self._counts[min_length] = np.array(
                read_or_compute_record(path, count, self._preparation.report)["tokens"], np.int64
            )
        return self._counts[min_length]

    def _positions(self, hashes: NDArray[np.uint64], starts: NDArray[np.int64]) -> NDArray[np.int64]:
        """The source's own held-out inputs count as part of the first block."""
        assert self._index is not None
        uses = zip(self._index.groups, self._index.record["shards"], strict=True)
        groups = np.array([0 if use["held_out"] else group for group, use in uses])
        return positions(hashes, groups[self._index.train.store.shards_at(starts)], self._blocks)

    def _first_estimate(self, cursor: int) -> int:
        """Estimate the reach from a thin slice of a few shards, unless the source is clearly needed whole."""
        preparation, name = self._preparation, self._name
        if cursor == self._end or any(map(self._takes_whole, self._needs)) or self._pending.is_tokenized(name):
            return self._end
        shard_sizes = self._shard_sizes()
        total = self._pending.source_tokens(name)
        wanted = max(self._demand.min_tokens(name, preparation.data), slicing.MIN_SLICE_TOKENS)
        if not shard_sizes or wanted > _NEARLY_ALL * total:
            return self._end
        if not self._needs:
            return max(cursor, self._held_out_reach())
        block = range(0, len(shard_sizes), self._blocks)
        pilots = sorted({block[(2 * step + 1) * len(block) // (2 * _PILOT_SHARDS)] for step in range(_PILOT_SHARDS)})
        share = max(sum(shard_sizes[number] for number in pilots), 1) / sum(shard_sizes)
        width = min(BLOCK_POSITIONS, math.ceil(BLOCK_POSITIONS * slicing.MIN_SLICE_TOKENS / 4 / max(total * share, 1)))
        lengths = preparation.sample_lengths(name, self._tokenizer, pilots, width)
        if not len(lengths):
            return self._end

        def rate(min_length: int) -> float:
            return int(lengths[lengths >= min_length].sum()) / width / (share * self._blocks)

        # The slices that the current stage has already are taken to be enough for it.
        new = [need for need in self._needs if need.stage != self._demand.current]
        reach = max(1, cursor + _positions_for(new, rate))
        return self._end if reach > _NEARLY_ALL * self._end else reach

    def _next_estimate(self, cursor: int, needs: Sequence[Need]) -> int:
        """Estimate the reach from all that is tokenized, which has proved too little for the first of `needs`."""
        reach = self._reach
        if math.isinf(needs[0].tokens):
            return self._end
        if not reach:
            return self._first_estimate(cursor)

        def rate(min_length: int) -> float:
            return int(self._tokens_by_position(min_length).sum()) / reach

        growth = _LEAST_GROWTH if rate(needs[0].min_length) else _BLIND_GROWTH
        return min(self._end, max(cursor + _positions_for(needs, rate), math.ceil(growth * reach)))

    def _held_out_reach(self) -> int:
        """A block's held-out documents are tokenized with its first position. Held-out inputs need none."""
        sources = self._preparation.sources
        return 0 if sources.find_prepared(self._name) or sources.open_raw(self._name).inputs()[1] else 1

    def _checked(self, reach: int) -> Extent:
        """Refuse to tokenize up to `reach` if the disk or the time for it is lacking."""
        if reach == self._end:
            wanted = math.inf
        elif self._reach:
            wanted = int(self._tokens_by_position(0).sum()) * reach / self._reach
        else:
            wanted = self._pending.source_tokens(self._name) * reach / self._end
        self._pending.check({self._name: wanted})
        return Extent(self._blocks, reach)

    def _select(self, side: str, part: Slice) -> Selection:
        """Open the table of one side's documents within a slice, and first write it if the cache lacks it."""
        index = self._index
        assert index is not None
        documents: DocumentTable = getattr(index, side)

        def chunks() -> Iterator[Chunk]:
            for hashes, starts, lengths in documents.chunks():
                found = self._positions(hashes, starts)
                within = (part.start <= found) & (found < part.stop)
                yield hashes[within], starts[within], lengths[within]

        folder = self._preparation.cache / "indexes" / self._key(side, part.start, part.stop)
        return make_selection(folder, index, chunks, self._preparation.report)

    def _fingerprinted(self, parts: list[Slice], selections: dict[tuple[int, int], Selection]) -> list[Slice]:
        """Record each slice's documents. A stream's own fingerprint covers only an entry's first slice."""
        assert self._index is not None
        found = []
        for part in parts:
            selection = selections.get((part.start, part.stop))
            found.append(
                replace(part, fingerprint=(selection.documents if selection else self._index.train).fingerprint)
            )
        changed = [then.fingerprint not in ("", now.fingerprint) for then, now in zip(parts, found, strict=True)]
        if any(changed) and not changed[0]:
            raise UserError(
                f"The text of the source '{self._name}' has changed since stage {self._demand.current} was lengthened. "
                "Put it back, or choose a new run.dir, with init_from to keep the weights."
            )
        return found

    def _shard_sizes(self) -> list[int]:
        train, _ = self._preparation.sources.open_raw(self._name).inputs()
        return [sum(item.size for item in group) for group in group_inputs(train)]

    def _key(self, *values: object) -> str:
        assert self._index is not None
        return digest(self._index.record, self._index.train.fingerprint, self._blocks, *values)


def _positions_for(needs: Sequence[Need], rate: Rate) -> int:
    """Estimate the positions that the needs take. Where no document was long enough, it is only a lower bound."""
    every = max(rate(0), 1.0)
    widths = (max(slicing.MIN_SLICE_TOKENS / every, need.tokens / (rate(need.min_length) or every)) for need in needs)
    return sum(math.ceil(_MARGIN * width) for width in widths)
