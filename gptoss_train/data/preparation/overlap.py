"""Finding and dropping the text that any source holds out.

Each source chooses its own held-out text, so sources that share documents can disagree. All held-out documents go into
one sorted set, and each table of training documents is read once against it. aliases.py finds the same text in other
forms.
"""

import hashlib
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from gptoss_train.data.cache import digest, read_record, write_record
from gptoss_train.data.preparation.aliases import AliasFinder
from gptoss_train.data.preparation.copies import HeldOutConversations, conversations_among
from gptoss_train.data.preparation.sorting import Chunk, equal_pairs
from gptoss_train.data.store.index import DocumentTable, SourceIndex
from gptoss_train.data.store.shards import CHUNK_DOCUMENTS, NO_SEPARATOR_FLAG, Shard

# A document with this `hash` has the text of the document `held_out`, of the text `owner`, from `first_token` on.
_ENTRY = np.dtype([("hash", "<u8"), ("held_out", "<u8"), ("first_token", "<i8"), ("owner", "<i4")])
_LEAST_PART_BYTES = 32  # a packed row begins and ends in mid-text, and a shorter piece says nothing of its document


@dataclass(frozen=True)
class HeldOutText:
    """The documents that one source holds out."""

    source: str
    documents: DocumentTable
    cut_hash: int | None = None  # of the one document whose end alone is held out
    cut_at: int = 0  # the tokens before that end
    is_share: bool = False  # whether it was chosen among the source's training inputs
    is_exact: bool = False  # whether only documents with the same hash count as copies, as under the first reader

    @property
    def key(self) -> str:
        return digest(self.documents.fingerprint, self.cut_hash, self.cut_at)

    def hashes(self) -> NDArray[np.uint64]:
        return np.concatenate([np.empty(0, np.uint64), *self.documents.hashes()])

    def shards(self) -> list[Shard]:
        """List the shards that hold its documents."""
        store, numbers = self.documents.store, set[int]()
        for _, starts, _ in self.documents.chunks() if store.shards else ():
            numbers.update(np.unique(store.shards_at(starts)).tolist())
        return [store.shards[number] for number in sorted(numbers)]

    def first_tokens(self, hashes: NDArray[np.uint64]) -> NDArray[np.int64]:
        """Return the token from which each of these documents is held out."""
        return np.where(hashes == np.uint64(self.cut_hash or 0), self.cut_at, 0)


def held_out_text(source: str, documents: DocumentTable, index: SourceIndex, is_exact: bool) -> HeldOutText:
    """Describe the held-out `documents` of an index, and find the one that is cut in two, if any is.

    A share holds out the lowest hashes, so only the highest of them can be cut. Its shard tells where it begins.
    """
    if not documents or any(use["held_out"] for use in index.record["shards"]):
        return HeldOutText(source, documents, is_exact=is_exact)
    highest, start = max((int(hashes.max()), int(starts[hashes.argmax()])) for hashes, starts, _ in documents.chunks())
    shard = documents.store.shard_at(start)
    offset = start % NO_SEPARATOR_FLAG - documents.store.starts[shard]
    for records, starts in index.shards[shard].documents():
        tokens_before = offset - starts % NO_SEPARATOR_FLAG
        is_cut = (tokens_before > 0) & (tokens_before < records["length"])
        if is_cut.any():
            return HeldOutText(source, documents, highest, int(tokens_before[is_cut][0]), True, is_exact)
    return HeldOutText(source, documents, is_share=True, is_exact=is_exact)


@dataclass(frozen=True)
class Overlap:
    """The training documents of one table that hold held-out text."""

    documents: int
    key: str  # a digest of what is left of them
    owners: list[str]  # the keys of the held-out texts that they belong to


class HeldOutSet:
    """The documents that any of several sources holds out. It takes 36 bytes for each, and as many for each alias."""

    def __init__(self, texts: Sequence[HeldOutText], finder: AliasFinder) -> None:
        self.texts = [text for text in texts if text.documents]
        self._finder = finder
        self._keys = [text.key for text in self.texts]
        self._key = digest(self._keys, [[text.is_share, text.is_exact] for text in self.texts])
        self._copies: dict[tuple[Path, str], _Known] = {}

    def overlap(self, table: DocumentTable, cache: Path) -> Overlap:
        """Compare a table with the set. The cache remembers the result for a large one."""
        if len(table) < CHUNK_DOCUMENTS:
            return self._compare(table)
        path = cache / "records" / f"overlap-{digest(self._key, table.fingerprint)}.json"
        if record := read_record(path):
            return Overlap(**record)
        overlap = self._compare(table)
        with suppress(OSError):  # prepared folders need no cache
            write_record(path, asdict(overlap))
        return overlap

    def trainable(self, table: DocumentTable) -> Iterator[Chunk]:
        """Yield the documents of a table without their held-out text."""
        for hashes, starts, whole in table.chunks():
            lengths, _ = self._trainable_lengths(table, hashes, whole)
            starts = np.where(
                lengths < whole, starts % NO_SEPARATOR_FLAG, starts
            )  # the part before a cut has no separator
            is_kept = lengths > 0
            yield hashes[is_kept], starts[is_kept], lengths[is_kept]

    def find_in_table(self, table: DocumentTable) -> NDArray[np.uint64]:
        """Return the sorted hashes of the held-out documents of which a table holds held-out text."""
        found = [np.empty(0, np.uint64)]
        for hashes, _, whole in table.chunks() if self.texts else ():
            for known in (self._documents, self._copies_in(table)):
                places, matches = known.all_matches(hashes)
                found.append(matches["held_out"][matches["first_token"] < whole[places]])
        return np.unique(np.concatenate(found))

    def _compare(self, table: DocumentTable) -> Overlap:
        count = 0
        content = hashlib.sha256()
        owners: set[int] = set()
        for hashes, _, whole in table.chunks():
            lengths, chunk_owners = self._trainable_lengths(table, hashes, whole)
            is_held_out = lengths < whole
            count += int(is_held_out.sum())
            content.update(hashes[is_held_out].tobytes() + lengths[is_held_out].tobytes())
            owners.update(np.unique(chunk_owners[is_held_out]).tolist())
        return Overlap(count, content.hexdigest(), [self._keys[owner] for owner in sorted(owners)])

    def _trainable_lengths(
        self, table: DocumentTable, hashes: NDArray[np.uint64], whole: NDArray[np.int64]
    ) -> tuple[NDArray[np.int64], NDArray[np.int32]]:
        """Return how many tokens of each document come before any held-out one, and the text that decides that."""
        lengths, owners = whole.copy(), np.zeros(len(hashes), np.int32)
        for known in (self._documents, self._copies_in(table)):
            places, matches = known.first_matches(hashes)
            is_shorter = matches["first_token"] < lengths[places]
            lengths[places[is_shorter]] = matches["first_token"][is_shorter]
            owners[places[is_shorter]] = matches["owner"][is_shorter]
        return lengths, owners

    @cached_property
    def _documents(self) -> "_Known":
        """The held-out documents under their own hashes."""
        hashes = (text.hashes() for text in self.texts)
        return _Known([self._entries(owner, each, each) for owner, each in enumerate(hashes)])

    @cached_property
    def _aliases(self) -> "_Known":
        """The held-out documents under the hashes of their bare texts, where those are others."""
        entries = []
        for owner, text in enumerate(self.texts):
            hashes = np.unique(text.hashes())
            for aliases in self._finder.of_shards([] if text.is_exact else text.shards()):
                is_fragment = aliases["is_part"] & (aliases["size"] < _LEAST_PART_BYTES)
                own = aliases[np.isin(aliases["document"], hashes) & ~is_fragment]
                entries.append(self._entries(owner, own["hash"], own["document"]))
                entries[-1]["first_token"][own["is_part"]] = 0
        return _Known(entries)

    @cached_property
    def _conversations(self) -> HeldOutConversations:
        tables = [text.documents for text in self.texts]
        return HeldOutConversations(rows for each in tables for rows in conversations_among(each.store, each.hashes()))

    def _copies_in(self, table: DocumentTable) -> "_Known":
        """Return the hashes under which a table has held-out text in another form."""
        key = table.places.path, table.fingerprint
        if key not in self._copies:
            self._copies[key] = _Known(list(self._find_copies(table)))
        return self._copies[key]

    def _find_copies(self, table: DocumentTable) -> Iterator[NDArray[np.void]]:
        """A source's own share is known by its hashes alone, so its rows do not depend on what else is held out."""
        folders = {shard.folder for shard in table.store.shards}
        pairs = zip(self.texts, self._folders, strict=True)
        counts = np.array([not text.is_exact and not (text.is_share and folders & own) for text, own in pairs], bool)
        if not counts.any():
            return
        copies, originals = self._conversations.copies_in(table.store)
        places, matches = self._documents.all_matches(originals)
        matches["hash"] = copies[places]
        yield matches
        for hashes in table.hashes() if len(self._aliases.entries) else ():
            _, matches = self._aliases.all_matches(hashes)
            yield matches[counts[matches["owner"]]]
        for aliases in self._finder.of_shards(table.store.shards):
            for known in (self._documents, self._aliases):
                places, matches = known.all_matches(aliases["hash"])
                matches["hash"] = aliases["document"][places]
                matches["first_token"][aliases["is_part"][places]] = 0
                yield matches[counts[matches["owner"]] & (matches["hash"] != matches["held_out"])]

    @cached_property
    def _folders(self) -> list[set[Path]]:
        return [{shard.folder for shard in text.documents.store.shards} for text in self.texts]

    def _entries(self, owner: int, hashes: NDArray[np.uint64], held_out: NDArray[np.uint64]) -> NDArray[np.void]:
        entries = np.empty(len(hashes), _ENTRY)
        entries["hash"], entries["held_out"], entries["owner"] = hashes, held_out, owner
        entries["first_token"] = self.texts[owner].first_tokens(held_out)
        return entries


class _Known:
    """Entries that are sorted by hash. Among equal hashes, the one that holds out the most comes first."""

    def __init__(self, parts: list[NDArray[np.void]]) -> None:
        entries = np.concatenate([np.empty(0, _ENTRY), *parts])
        entries = entries[np.lexsort((entries["held_out"], entries["owner"], entries["first_token"], entries["hash"]))]
        is_new = np.ones(len(entries), bool)
        is_new[1:] = entries[1:] != entries[:-1]
        self.entries = entries[is_new]
        self._hashes = self.entries["hash"].copy()

    def first_matches(self, hashes: NDArray[np.uint64]) -> tuple[NDArray[np.intp], NDArray[np.void]]:
        """Return the places of the hashes that are known, and the first entry of each."""
        slots = self._hashes[:-1].searchsorted(hashes)
        places = np.flatnonzero(self._hashes[slots] == hashes) if len(self._hashes) else slots[:0]
        return places, self.entries[slots[places]]

    def all_matches(self, hashes: NDArray[np.uint64]) -> tuple[NDArray[np.intp], NDArray[np.void]]:
        """Return every entry that has one of the hashes, with the place of that hash."""
        places, _ = self.first_matches(hashes)
        among_places, slots = equal_pairs(hashes[places], self._hashes)
        return places[among_places], self.entries[slots]
