"""The random part of a large source that each mixture entry trains on.

Every document has a position, and a slice is a range of positions. The position follows from a hash of the text, so a
slice is a uniform sample however the source is sorted. To bound what must be read, the shards of a very large source
are first dealt into blocks like cards, and the positions run through one block after another.

The entries of a run take consecutive slices, in the order of the stages, so none repeats another's text. An entry that
finds too little left takes the whole source.
"""

import math
from collections.abc import Sequence, Set
from dataclasses import asdict, dataclass, field, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gptoss_train.config.data import DataConfig, SourceConfig
from gptoss_train.config.stages import Stage

# These decide which documents a stage gets: changing one changes the later stages of existing runs.
BLOCK_POSITIONS = 1024
BLOCK_SHARDS, BLOCK_BYTES = 16, 4 * 10**9  # a block has at least this much of the source
MIN_SLICE_TOKENS = 2**24  # in a slice, so that a small source is always taken whole
_SPARE = 1.02  # for rows that are packed more tightly than those of the entry's first slice


@dataclass(frozen=True)
class Slice:
    start: int
    stop: int
    fingerprint: str = ""  # of its documents


@dataclass(frozen=True)
class SourceSlices:
    """What a run takes of one source. An entry has more than one slice if its stage has been lengthened."""

    blocks: int
    stages: dict[str, dict[str, list[Slice]]] = field(default_factory=dict)  # by stage, and then by entry

    @property
    def end(self) -> int:
        return self.blocks * BLOCK_POSITIONS

    @property
    def slices(self) -> list[Slice]:
        return [each for entries in self.stages.values() for slices in entries.values() for each in slices]

    def is_whole(self, part: Slice) -> bool:
        return (part.start, part.stop) == (0, self.end)

    @property
    def is_sampled(self) -> bool:
        """Whether any entry takes less than the whole source, or the source is only scored."""
        return not self.slices or not all(map(self.is_whole, self.slices))


SlicesBySource = dict[str, SourceSlices]  # by source


@dataclass(frozen=True)
class Need:
    """The text that one mixture entry needs for its whole stage, in order to repeat none."""

    stage: str
    entry: str
    source: str
    tokens: float
    min_length: int


@dataclass(frozen=True)
class DataDemand:
    """The stages that a run has yet to finish, and the slices that it is bound to. Without one, sources are whole."""

    stages: Sequence[Stage]
    assigned: SlicesBySource = field(default_factory=dict)  # by the stages that have begun
    current: str | None = None  # the stage that has begun and is not left yet
    whole: Set[str] = frozenset()  # sources that are needed whole, whatever the stages say
    with_taken: bool = False  # whether all the slices in `taken` are needed too

    @staticmethod
    def from_checkpoint(stages: Sequence[Stage], training: dict[str, Any]) -> "DataDemand | None":
        """Return the demand of a run that goes on from a checkpoint. None if the run began before slices existed."""
        history, current = training["history"], training["progress"]["stage"]
        if (stored := slices_in(training)) is None:
            return None
        begun = history["stages"][: history["stages"].index(current) + 1]
        taken = {}
        for name, source in stored.items():
            kept = {stage: entries for stage, entries in source.stages.items() if stage in begun}
            if kept or not source.stages:
                taken[name] = replace(source, stages=kept)
        return DataDemand([stage for stage in stages if stage.name not in begun[:-1]], taken, current)

    def needs(self, source: str, data: DataConfig) -> list[Need]:
        """List what is needed of one source, in the order in which slices are handed out."""
        return [need for stage in self.stages for need in _needs_of(stage, data) if need.source == source]

    def min_tokens(self, source: str, data: DataConfig) -> float:
        """Return a lower bound on the tokens to prepare of a source that never runs out."""
        config, needs = data.by_name[source], self.needs(source, data)
        if not may_be_sampled(config) or data.prepare_all or source in self.whole:
            return config.max_tokens or math.inf
        return sum(max(need.tokens, MIN_SLICE_TOKENS) for need in needs)


def may_be_sampled(config: SourceConfig) -> bool:
    """Ids need no tokenizing, and `max_tokens` is the user's own choice of a part."""
    return config.kind in ("files", "hub", "chat") and config.max_tokens is None


def count_blocks(shard_sizes: Sequence[int]) -> int:
    return max(1, min(len(shard_sizes) // BLOCK_SHARDS, sum(shard_sizes) // BLOCK_BYTES))


def positions(hashes: NDArray[np.uint64], shards: NDArray[np.int64], blocks: int) -> NDArray[np.int64]:
    """Place documents by their shards and the low bits of their hashes. The high bits decide what is held out."""
    return shards % blocks * BLOCK_POSITIONS + (hashes % np.uint64(BLOCK_POSITIONS)).astype(np.int64)


def slices_to_json(slices: SlicesBySource | None) -> dict[str, Any] | None:
    return None if slices is None else {name: asdict(source) for name, source in slices.items()}


def slices_from_json(stored: dict[str, Any] | None) -> SlicesBySource | None:
    def source(blocks: int, stages: dict[str, Any]) -> SourceSlices:
        parsed = {
            stage: {entry: [Slice(**each) for each in slices] for entry, slices in entries.items()}
            for stage, entries in stages.items()
        }
        return SourceSlices(blocks, parsed)

    return None if stored is None else {name: source(**fields) for name, fields in stored.items()}


def slices_in(training: dict[str, Any]) -> SlicesBySource | None:
    """Read the slices from the `training` section of a checkpoint's manifest."""
    return slices_from_json(training["history"]["settings"].get("slices"))


def _needs_of(stage: Stage, data: DataConfig) -> list[Need]:
    entries = {label: entry for label, entry in sorted(stage.mixture.items()) if entry.weight}
    total_weight = sum(entry.weight for entry in entries.values())
    rounding = (len(entries) + 1) * stage.seq_len  # entries take turns in whole rows
    needs = []
    for label, entry in entries.items():
        source = entry.source or label
        tokens = stage.steps * stage.batch_tokens * entry.weight / total_weight
        (stored_source,) = data.text_sources([source])
        needs.append(Need(stage.name, label, stored_source, math.ceil(_SPARE * tokens + rounding), entry.min_length))
    return needs
