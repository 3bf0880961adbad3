"""Finds, in any table of training documents, the text that any source holds out.

Each source chooses its own held-out text, so sources that share documents can disagree. All held-out documents go into
one sorted set, and each training table is read once against it. The cost therefore grows with the number of sources,
and not with the number of pairs of them.

A training document is matched in one of two ways:

- It has the hash of a held-out document. It is then dropped, or cut short if only the end of that one is held out.
- It has the same text in another form, which duplicates.py finds. Those matches are worked out for each table, and are
  then looked up by the training document's hash just like the others.
"""

import hashlib
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from gptoss_train.data.cache import DataCache, digest, read_record, write_record
from gptoss_train.data.preparation.duplicates import (
    AliasFinder,
    Hashes,
    HeldOutConversations,
    concatenate_hashes,
    find_equal_pairs,
    select_conversations,
)
from gptoss_train.data.store.index import DocumentChunk, DocumentTable, SourceIndex
from gptoss_train.data.store.shards import CHUNK_DOCUMENTS, NO_SEPARATOR_FLAG, Shard

# An *entry* here says that any training document with a certain hash has held-out text, and from which token on.
_ENTRY_DTYPE = np.dtype(
    [
        ("hash", "<u8"),  # The hash of the training document.
        ("held_out", "<u8"),  # The hash of the held-out document whose text it has.
        ("first_token", "<i8"),  # The token of the training document at which that text begins.
        ("owner", "<i4"),  # The number of the `HeldOutText` that the held-out document belongs to.
    ]
)
# A row of several packed texts begins and ends in mid-text. A piece shorter than this could match by chance.
_MIN_PART_BYTES = 32


@dataclass(frozen=True)
class HeldOutText:
    """The documents that one source holds out.

    Attributes:
        source: The source's name.
        documents: The table of its held-out documents.
        cut_hash: The hash of a document whose beginning is trained on and whose end is held out, if there is one.
        cut_at: The offset, in tokens, at which the held-out end of that document begins.
        is_share: Whether the text was split off the training files, and does not come from validation files.
        is_exact: Whether only a document with the same hash counts as a copy, and not one that differs in white space
            or in format. It is set for runs that began under version 1 of the input readers.
    """

    source: str
    documents: DocumentTable
    cut_hash: int | None = None
    cut_at: int = 0
    is_share: bool = False
    is_exact: bool = False

    @property
    def key(self) -> str:
        """A digest of the text."""
        return digest(self.documents.fingerprint, self.cut_hash, self.cut_at)

    def hashes(self) -> Hashes:
        """Return the hashes of all its documents."""
        return concatenate_hashes(self.documents.hashes())

    def shards(self) -> list[Shard]:
        """List the shards that hold its documents. The list is empty if the tokens are gone."""
        store = self.documents.store
        if not store.shards:
            return []

        shard_numbers: set[int] = set()
        for chunk in self.documents.chunks():
            shard_numbers.update(np.unique(store.shards_at(chunk.starts)).tolist())
        return [store.shards[number] for number in sorted(shard_numbers)]

    def first_held_out_tokens(self, hashes: Hashes) -> NDArray[np.int64]:
        """Return the token from which each of these documents is held out."""
        is_cut = hashes == np.uint64(self.cut_hash or 0)
        return np.where(is_cut, self.cut_at, 0)


def make_held_out_text(
    source: str,
    documents: DocumentTable,
    index: SourceIndex,
    is_exact: bool,
) -> HeldOutText:
    """Build a source's `HeldOutText`, which includes finding the document that is cut in two, if there is one.

    `documents` is the held-out table of `index`, or a selection from it.
    """
    if not documents or index.has_held_out_inputs:
        return HeldOutText(source, documents, is_exact=is_exact)

    # holdout.py holds out the documents with the lowest hashes, and cuts at most the last of those.
    highest_hash, start = max(map(_find_highest_hash, documents.chunks()))
    shard_number = documents.store.shard_at(start)
    offset = start % NO_SEPARATOR_FLAG - documents.store.starts[shard_number]

    # It is cut if it begins within one of the documents that its shard lists.
    for records, document_offsets in index.shards[shard_number].documents():
        tokens_before = offset - document_offsets % NO_SEPARATOR_FLAG
        is_cut = (tokens_before > 0) & (tokens_before < records["length"])
        if is_cut.any():
            return HeldOutText(
                source=source,
                documents=documents,
                cut_hash=highest_hash,
                cut_at=int(tokens_before[is_cut][0]),
                is_share=True,
                is_exact=is_exact,
            )
    return HeldOutText(source, documents, is_share=True, is_exact=is_exact)


def _find_highest_hash(chunk: DocumentChunk) -> tuple[int, int]:
    """Return the highest hash in a chunk, and the start of its document."""
    number = chunk.hashes.argmax()
    return int(chunk.hashes[number]), int(chunk.starts[number])


@dataclass(frozen=True)
class Overlap:
    """How a training table overlaps with held-out text. The field names are stored.

    Attributes:
        documents: How many training documents have held-out text.
        key: A digest of those documents' hashes, and of their lengths without that text.
        owners: The `HeldOutText.key` of each held-out text that they overlap with.
    """

    documents: int
    key: str
    owners: list[str]


class _SortedEntries:
    """Entries of `_ENTRY_DTYPE`, sorted by hash. Among equal hashes, the one that holds out the most comes first."""

    def __init__(self, parts: list[NDArray[np.void]]) -> None:
        entries = np.concatenate([np.empty(0, _ENTRY_DTYPE), *parts])
        order = np.lexsort((entries["held_out"], entries["owner"], entries["first_token"], entries["hash"]))
        entries = entries[order]
        is_distinct = np.ones(len(entries), bool)
        is_distinct[1:] = entries[1:] != entries[:-1]
        self._entries = entries[is_distinct]
        self._hashes = self._entries["hash"].copy()

    def __len__(self) -> int:
        return len(self._entries)

    def first_matches(self, hashes: Hashes) -> tuple[NDArray[np.intp], NDArray[np.void]]:
        """Return the indices of the `hashes` that have an entry, and the first entry of each."""
        if not len(self):
            return np.empty(0, np.intp), np.empty(0, _ENTRY_DTYPE)

        # Leaving out the last hash keeps every slot within the array.
        slots = self._hashes[:-1].searchsorted(hashes)
        indices = np.flatnonzero(self._hashes[slots] == hashes)
        return indices, self._entries[slots[indices]]

    def all_matches(self, hashes: Hashes) -> tuple[NDArray[np.intp], NDArray[np.void]]:
        """Return the indices of the `hashes` that have entries, and a copy of all those entries.

        A hash with several entries appears once for each, so the two arrays have one length.
        """
        indices, _ = self.first_matches(hashes)
        matched, slots = find_equal_pairs(hashes[indices], self._hashes)
        return indices[matched], self._entries[slots]


class HeldOutSet:
    """The documents that any of several sources holds out. It takes 36 bytes for each document or alias.

    An alias is the hash of a document's normalized text (duplicates.py).

    Args:
        texts: What each source holds out. Empty ones are left out.
        alias_finder: Finds the normalized texts in both held-out and training shards.
        cache: Where the results for large tables are kept. It may be read-only.
    """

    def __init__(self, texts: Sequence[HeldOutText], alias_finder: AliasFinder, cache: DataCache) -> None:
        self.texts = [text for text in texts if text.documents]
        self._alias_finder = alias_finder
        self._cache = cache
        self._text_keys = [text.key for text in self.texts]
        search_flags = [[text.is_share, text.is_exact] for text in self.texts]
        self._key = digest(self._text_keys, search_flags)
        self._copies_by_table: dict[tuple[Path, str], _SortedEntries] = {}

    def find_overlap(self, table: DocumentTable) -> Overlap:
        """Compare a training table with the set. The cache keeps the result for a large table."""
        if len(table) < CHUNK_DOCUMENTS:
            return self._compute_overlap(table)

        path = self._cache.record_path("overlap", digest(self._key, table.fingerprint))
        record = read_record(path)
        if record:
            return Overlap(**record)

        overlap = self._compute_overlap(table)

        # A run on prepared folders needs no cache that it can write to.
        with suppress(OSError):
            write_record(path, asdict(overlap))
        return overlap

    def trainable_chunks(self, table: DocumentTable) -> Iterator[DocumentChunk]:
        """Yield the documents of a table without their held-out text."""
        for chunk in table.chunks():
            lengths, _ = self._trainable_lengths(table, chunk)
            yield chunk.shortened(lengths)

    def find_in_table(self, table: DocumentTable) -> Hashes:
        """Return the sorted hashes of the held-out documents whose held-out text also occurs in `table`.

        This is the reverse of `find_overlap`. It tells which held-out documents are spoilt because `table` was trained
        on.
        """
        held_out_hashes = []
        if self.texts:
            for chunk in table.chunks():
                for entries in self._entries_for(table):
                    indices, matches = entries.all_matches(chunk.hashes)
                    reaches_held_out_text = matches["first_token"] < chunk.lengths[indices]
                    held_out_hashes.append(matches["held_out"][reaches_held_out_text])
        return np.unique(concatenate_hashes(held_out_hashes))

    def _compute_overlap(self, table: DocumentTable) -> Overlap:
        """Read a table once, and count and hash the documents that lose tokens."""
        document_count = 0
        remainder = hashlib.sha256()
        owners: set[int] = set()
        for chunk in table.chunks():
            lengths, chunk_owners = self._trainable_lengths(table, chunk)
            overlaps = lengths < chunk.lengths
            document_count += int(overlaps.sum())
            remainder.update(chunk.hashes[overlaps].tobytes())
            remainder.update(lengths[overlaps].tobytes())
            owners.update(np.unique(chunk_owners[overlaps]).tolist())
        return Overlap(
            documents=document_count,
            key=remainder.hexdigest(),
            owners=[self._text_keys[owner] for owner in sorted(owners)],
        )

    def _trainable_lengths(
        self,
        table: DocumentTable,
        chunk: DocumentChunk,
    ) -> tuple[NDArray[np.int64], NDArray[np.int32]]:
        """Find how much of each document in `chunk`, a part of the training table `table`, may be trained on.

        Returns:
            For each document, the tokens before its first held-out one, and the number of the `HeldOutText` that holds
            that token out. A document without held-out text keeps its length, and its number means nothing.
        """
        lengths = chunk.lengths.copy()
        owners = np.zeros(len(lengths), np.int32)
        for entries in self._entries_for(table):
            indices, matches = entries.first_matches(chunk.hashes)
            is_shorter = matches["first_token"] < lengths[indices]
            lengths[indices[is_shorter]] = matches["first_token"][is_shorter]
            owners[indices[is_shorter]] = matches["owner"][is_shorter]
        return lengths, owners

    def _entries_for(self, table: DocumentTable) -> tuple[_SortedEntries, _SortedEntries]:
        """Return two sets of entries: for exact copies of held-out documents, and for other forms in `table`."""
        key = (table.places.path, table.fingerprint)
        if key not in self._copies_by_table:
            self._copies_by_table[key] = _SortedEntries(list(self._find_copies(table)))
        return self._by_hash, self._copies_by_table[key]

    def _find_copies(self, table: DocumentTable) -> Iterator[NDArray[np.void]]:
        """Yield entries for the documents of `table` that have held-out text under another hash."""
        is_searched = self._select_texts_to_search(table)
        if not is_searched.any():
            return

        # Conversations that share an answer with a held-out one.
        copies, originals = self._conversations.find_copies(table.store)
        indices, matches = self._by_hash.all_matches(originals)
        matches["hash"] = copies[indices]
        yield matches

        # Documents that are the normalized form of a held-out text.
        if len(self._by_alias):
            for hashes in table.hashes():
                _, matches = self._by_alias.all_matches(hashes)
                yield matches[is_searched[matches["owner"]]]

        # Documents that have a held-out text once they are normalized themselves.
        for aliases in self._alias_finder.find(table.store.shards):
            for entries in (self._by_hash, self._by_alias):
                indices, matches = entries.all_matches(aliases["hash"])
                matches["hash"] = aliases["document"][indices]
                matches["first_token"][aliases["is_part"][indices]] = 0
                has_other_hash = matches["hash"] != matches["held_out"]
                yield matches[is_searched[matches["owner"]] & has_other_hash]

    def _select_texts_to_search(self, table: DocumentTable) -> NDArray[np.bool_]:
        """Return, for each held-out text, whether `table` is searched for other forms of it.

        Text that was split off the table's own source is matched by exact hash only. The source's sequences are then
        the same whether or not other sources hold out text.
        """
        table_folders = {shard.folder for shard in table.store.shards}
        flags = []
        for text, text_folders in zip(self.texts, self._shard_folders, strict=True):
            is_share_of_table = text.is_share and not table_folders.isdisjoint(text_folders)
            flags.append(not text.is_exact and not is_share_of_table)
        return np.array(flags, bool)

    @cached_property
    def _shard_folders(self) -> list[set[Path]]:
        """The folders of the shards of each text's source."""
        stores = [text.documents.store for text in self.texts]
        return [{shard.folder for shard in store.shards} for store in stores]

    @cached_property
    def _by_hash(self) -> _SortedEntries:
        """The held-out documents under their own hashes."""
        parts = []
        for owner, text in enumerate(self.texts):
            hashes = text.hashes()
            parts.append(self._make_entries(owner, hashes, held_out=hashes))
        return _SortedEntries(parts)

    @cached_property
    def _by_alias(self) -> _SortedEntries:
        """The held-out documents under the hashes of their normalized texts, where those differ from their own."""
        parts = []
        for owner, text in enumerate(self.texts):
            if text.is_exact:
                continue

            hashes = np.unique(text.hashes())
            for shard_aliases in self._alias_finder.find(text.shards()):
                is_fragment = shard_aliases["is_part"] & (shard_aliases["size"] < _MIN_PART_BYTES)
                aliases = shard_aliases[np.isin(shard_aliases["document"], hashes) & ~is_fragment]
                entries = self._make_entries(owner, aliases["hash"], held_out=aliases["document"])
                entries["first_token"][aliases["is_part"]] = 0
                parts.append(entries)
        return _SortedEntries(parts)

    @cached_property
    def _conversations(self) -> HeldOutConversations:
        """The conversations among all held-out texts."""
        chunks = []
        for text in self.texts:
            chunks += list(select_conversations(text.documents.store, text.documents.hashes()))
        return HeldOutConversations(chunks)

    def _make_entries(self, owner: int, hashes: Hashes, held_out: Hashes) -> NDArray[np.void]:
        """Return entries which say that a document with one of `hashes` has the text of the document in `held_out`.

        Args:
            owner: The number of the held-out text.
            hashes: [entries], the hashes under which the documents may occur in a training table.
            held_out: [entries], their own hashes.
        """
        entries = np.empty(len(hashes), _ENTRY_DTYPE)
        entries["hash"] = hashes
        entries["held_out"] = held_out
        entries["first_token"] = self.texts[owner].first_held_out_tokens(held_out)
        entries["owner"] = owner
        return entries
