"""Shards, in which token ids are stored on disk, with their writer and their reader.

A shard is a folder. `tokens.bin` has the ids of its documents end to end, each closed by the separator token.
`documents.bin` has a hash and a length for each document. `shard.json` says how much of both files is valid.

An *in-place* shard points into a binary file of ids that the user has, and does not copy it. In the cache it has no
`tokens.bin`, while in a prepared folder `tokens.bin` is a copy of the user's ids. Its documents may have gaps between
them and may lack the separator, so `documents.bin` also has the start of each.

A token that takes no loss is stored as the complement of its id, `~id`, which is negative. That applies to
conversations, and to ids that come with a loss mask. No separator is added to a conversation or counted in its length.

A *row* is a row of an input file. It usually gives one document. An empty row gives none, and a conversation may give
several.
"""

import hashlib
from bisect import bisect_right
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import asdict, dataclass, field, replace
from functools import lru_cache
from itertools import accumulate
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from numpy.typing import NDArray

from gptoss_train.data import migrate
from gptoss_train.data.cache import read_record, write_record
from gptoss_train.data.store.checksums import Checksum, ChecksummedFile, ChecksummingWriter, FileReader, RepairHint

if TYPE_CHECKING:
    from gptoss_train.data.tokenizer.core import Tokenizer

TOKENS_FILE = "tokens.bin"
DOCUMENTS_FILE = "documents.bin"
STATE_FILE = "shard.json"
DAMAGED_MARKER = "damaged"  # A file of this name makes the next launch rebuild its folder of the cache.

# The record of a document in documents.bin.
DOCUMENT_DTYPE = np.dtype(
    [
        ("hash", "<u8"),  # The hash of its text.
        ("length", "<u4"),  # Its tokens. For plain text that includes the separator, even where that is not stored.
        ("skipped", "<i4"),  # The empty rows just before it, or -1 if the previous document came from the same row.
    ]
)
# An in-place shard adds the offset of the document's first id in the user's file.
IN_PLACE_DOCUMENT_DTYPE = np.dtype([*DOCUMENT_DTYPE.descr, ("start", "<i8")])
# With a tokenizer that can lose text, each record adds how many bytes were lost, for the metric of bits per byte.
LOSSY_DOCUMENT_DTYPE = np.dtype([*DOCUMENT_DTYPE.descr, ("lost_bytes", "<i4")])
# A conversation adds the hashes of its answers, for preparation/duplicates.py. They are padded by repeating the last.
MAX_ANSWER_HASHES = 16
CHAT_DOCUMENT_DTYPE = np.dtype([*DOCUMENT_DTYPE.descr, ("answers", "<u8", (MAX_ANSWER_HASHES,))])

MASKED_TOKEN_DTYPE = "<i4"  # It is signed, so that it can hold the complement of an id.
NO_SEPARATOR_FLAG = 2**62  # It is added to the start of a document whose separator is not stored.
CHUNK_DOCUMENTS = 2**18  # How many documents a pass holds in memory at a time.
MAX_OPEN_SHARDS = 64


def token_dtype(vocab_size: int) -> str:
    """Return the narrowest dtype that holds every id of a vocabulary."""
    return "<u2" if vocab_size <= 2**16 else "<u4"


def rebuild_hint(folder: Path) -> RepairHint:
    """Return the `RepairHint` for a folder of the cache: mark it as damaged, so that the next launch rebuilds it."""
    return RepairHint("The same command prepares it again.", on_damage=(folder / DAMAGED_MARKER).touch)


@dataclass
class ShardState:
    """The content of `shard.json`. The names and the order of the fields are part of the stored format.

    Attributes:
        dtype: The NumPy dtype of the stored ids.
        rows: The rows that have been read from the inputs, including the empty ones.
        documents: The valid records in documents.bin.
        tokens: The sum of their lengths.
        complete: Whether the inputs have been read to their end.
        seals: The checksums: the `Checksum` of each file, by its name.
        offset: For an in-place shard, the bytes before the first id of the user's file. It is None for any other.
        first_rows: For each input that has been begun, the number of its first row within the shard.
        warnings: The first warning of each kind.
        span: Set only in an in-place shard that `Shard.truncated` has cut: how many ids of the user's file are used.
        conversations: Whether the documents are conversations, which packing must not split.
        further: How many documents are not the first of their row. Only a conversation can give several.
        counts_lost_bytes: Whether the document records have `lost_bytes`.
        has_answers: Whether the document records have `answers`.
        mask_sum: A sum of hashes of the masked documents' ids, by which a resume notices another loss mask.
    """

    dtype: str
    rows: int = 0
    documents: int = 0
    tokens: int = 0
    complete: bool = False
    seals: dict[str, Any] = field(default_factory=dict)
    offset: int | None = None
    first_rows: list[int] = field(default_factory=list)
    warnings: dict[str, str] = field(default_factory=dict)
    span: int | None = None
    conversations: bool = False
    further: int = 0
    counts_lost_bytes: bool = False
    has_answers: bool = False
    mask_sum: int = 0


@dataclass(frozen=True)
class Shard:
    """A shard's folder, and how much of it is valid.

    Attributes:
        folder: The folder, in the cache or in a prepared folder.
        state: The part of the files that counts. It may be less than is stored, as another job may be appending.
        repair: What to do if a file of the folder turns out to be damaged.
        external_path: The user's file that holds the ids, if they are not in the folder.
    """

    folder: Path
    state: ShardState
    repair: RepairHint
    external_path: str | None = None

    @property
    def is_in_place(self) -> bool:
        """Whether the ids are laid out as in a user's file. That also holds for its copy in a prepared folder."""
        return self.state.offset is not None

    @property
    def span(self) -> int:
        """The number of stored ids. For an in-place shard it includes the gaps between documents."""
        if not self.is_in_place:
            return self.state.tokens
        if self.state.span:
            return self.state.span
        checksum = self.state.seals.get(TOKENS_FILE)
        stored_bytes = Checksum(*checksum).size if checksum else 0
        return stored_bytes // np.dtype(self.state.dtype).itemsize

    @property
    def document_dtype(self) -> np.dtype:
        """The dtype of the records in documents.bin."""
        if self.is_in_place:
            return IN_PLACE_DOCUMENT_DTYPE
        if self.state.has_answers:
            return CHAT_DOCUMENT_DTYPE
        if self.state.counts_lost_bytes:
            return LOSSY_DOCUMENT_DTYPE
        return DOCUMENT_DTYPE

    @property
    def file_sizes(self) -> dict[str, int]:
        """The valid bytes of each file, by its name."""
        return {
            TOKENS_FILE: self.span * np.dtype(self.state.dtype).itemsize,
            DOCUMENTS_FILE: self.state.documents * self.document_dtype.itemsize,
        }

    def file(self, name: str) -> ChecksummedFile:
        """Return an unopened handle to `TOKENS_FILE` or `DOCUMENTS_FILE`.

        With an `external_path`, the handle to the tokens reads the user's file, against checksums in this folder.
        """
        file = migrate.stored_file(
            path=self.folder / name,
            checksum=self.state.seals.get(name),
            repair=self.repair,
            min_size=self.file_sizes[name],
        )
        if name == DOCUMENTS_FILE or self.external_path is None:
            return file

        cache_dir = self.folder.parents[1]
        if self.external_path.startswith(f"{cache_dir}/"):
            advice = "Delete this copy, and the same command fetches it again."
        else:
            advice = "It has changed since it was first read. Restore it. If it is as it should be, `touch` it."
        return replace(
            file,
            path=Path(self.external_path),
            repair=RepairHint(advice),
            offset=self.state.offset or 0,
        )

    def open_tokens(self, vocab_size: int) -> FileReader:
        """Open the file of ids for verified reads."""
        return migrate.open_token_file(self.file(TOKENS_FILE), self.state.dtype, vocab_size)

    def is_intact(self) -> bool:
        """Return whether the files have their sizes, and no earlier read has found them damaged."""
        has_files = self.file(TOKENS_FILE).is_present() and self.file(DOCUMENTS_FILE).is_present()
        return has_files and not (self.folder / DAMAGED_MARKER).exists()

    def documents(self) -> Iterator[tuple[NDArray[np.void], NDArray[np.int64]]]:
        """Yield chunks of document records, each with the offsets at which its documents start in the shard.

        Yields:
            Up to `CHUNK_DOCUMENTS` records of `document_dtype`, and as many offsets, in ids. In an in-place shard an
            offset may carry `NO_SEPARATOR_FLAG`.
        """
        reader = self.file(DOCUMENTS_FILE).open()
        dtype = self.document_dtype
        tokens_before = 0
        for first in range(0, self.state.documents, CHUNK_DOCUMENTS):
            count = min(CHUNK_DOCUMENTS, self.state.documents - first)
            data = reader.read(first * dtype.itemsize, count * dtype.itemsize)
            records = np.frombuffer(data, dtype)
            if self.is_in_place:
                yield records, records["start"]
            else:
                ends = tokens_before + np.cumsum(records["length"], dtype=np.int64)
                yield records, ends - records["length"]
                tokens_before = int(ends[-1])

    def truncated(self, max_tokens: float) -> "Shard":
        """Return a view of the first documents, up to and including the one that reaches `max_tokens`.

        How far a shard was tokenized beyond the limit depends on its batches and on earlier jobs. Cutting it here gives
        every job the same documents.
        """
        if self.state.tokens < max_tokens:
            return self

        # The sum of the masks is dropped, as it covers whatever was tokenized beyond the limit.
        state = replace(self.state, rows=0, documents=0, tokens=0, further=0, span=None, mask_sum=0)
        for records, _ in self.documents():
            ends = state.tokens + np.cumsum(records["length"], dtype=np.int64)
            kept = records[ends - records["length"] < max_tokens]
            _count_documents(state, kept)
            state.rows += count_rows(kept)
            if len(kept) and self.is_in_place:
                last_start = int(kept["start"][-1])
                state.span = last_start % NO_SEPARATOR_FLAG + int(kept["length"][-1])
                if last_start >= NO_SEPARATOR_FLAG:
                    state.span -= 1
        return replace(self, state=state)

    def save_state(self) -> None:
        """Write `shard.json`, which makes the bytes that the state counts valid for other jobs."""
        write_record(self.folder / STATE_FILE, asdict(self.state))

    def ensure_checksums(self, vocab_size: int) -> None:
        """Add checksums on disk if the shard has content without any. The caller holds the shard's lock."""
        if self.state.seals or not self.state.rows:
            return

        sizes = self.file_sizes
        self.state.seals = {
            TOKENS_FILE: migrate.add_checksums(self.open_tokens(vocab_size), sizes[TOKENS_FILE]),
            DOCUMENTS_FILE: migrate.add_checksums(self.file(DOCUMENTS_FILE).open(), sizes[DOCUMENTS_FILE]),
        }
        self.save_state()


def find_shard(folder: Path, external_path: str | None = None) -> Shard | None:
    """Open a shard of the cache. Returns None if it is missing or known to be damaged.

    For an in-place shard, `external_path` is the user's file that holds the ids.
    """
    record = read_record(folder / STATE_FILE)
    if record is None:
        return None
    shard = Shard(folder, ShardState(**record), rebuild_hint(folder), external_path)
    return shard if shard.is_intact() else None


def count_rows(documents: NDArray[np.void]) -> int:
    """Count the input rows that consecutive document records span, with the empty rows before each."""
    return len(documents) + int(documents["skipped"].sum())


def _count_documents(state: ShardState, documents: NDArray[np.void]) -> None:
    """Add document records to the counts of a shard."""
    state.documents += len(documents)
    state.further += int((documents["skipped"] < 0).sum())
    state.tokens += int(documents["length"].sum())


def _sum_mask_hashes(documents: NDArray[np.void], ids: NDArray[np.integer]) -> int:
    """Add up the hashes of the documents that have a loss mask. A sum does not depend on their order or files."""
    if ids.min(initial=0) >= 0:
        return 0

    ends = np.cumsum(documents["length"], dtype=np.int64)
    total = 0
    for document in np.split(ids.astype(MASKED_TOKEN_DTYPE), ends[:-1]):
        if document.min() < 0:
            document_hash = hashlib.sha256(document.tobytes()).digest()
            total += int.from_bytes(document_hash[:8], "little")
    return total


class ShardWriter:
    """Appends documents to a shard, after those that its state counts, and keeps that state up to date.

    Nothing counts until `commit`. Whatever a killed job wrote after its last commit is overwritten by the next writer.
    """

    def __init__(self, shard: Shard) -> None:
        shard.folder.mkdir(parents=True, exist_ok=True)
        self._shard = shard
        self._document_dtype = shard.document_dtype
        with ExitStack() as stack:
            token_writer = ChecksummingWriter(shard.file(TOKENS_FILE), checksums_only=bool(shard.external_path))
            self._token_writer = stack.enter_context(token_writer)
            self._document_writer = stack.enter_context(ChecksummingWriter(shard.file(DOCUMENTS_FILE)))
            self._stack = stack.pop_all()

    def append(self, documents: NDArray[np.void], ids: NDArray[np.integer], rows: int) -> None:
        """Append a batch of documents.

        Args:
            documents: Their records, with at least the fields that the shard stores.
            ids: Their ids end to end. For an in-place shard these are the next ids of the user's file, and only their
                checksums are written.
            rows: The input rows that they were made from, including the empty ones.
        """
        state = self._shard.state
        # A shard keeps the dtypes that it began with. Added tokens may have widened the ids since, and the records
        # may have a field that the shard does not store.
        self._token_writer.write(ids.astype(state.dtype, copy=False))
        stored_fields = [name for name, *_ in self._document_dtype.descr]
        records = documents[stored_fields].astype(self._document_dtype)
        self._document_writer.write(records.tobytes())

        state.rows += rows
        _count_documents(state, documents)
        if state.dtype == MASKED_TOKEN_DTYPE:
            state.mask_sum = (state.mask_sum + _sum_mask_hashes(documents, ids)) % 2**64

    def commit(self) -> None:
        """Make everything that has been appended survive a kill."""
        self._shard.state.seals = {
            TOKENS_FILE: self._token_writer.commit(),
            DOCUMENTS_FILE: self._document_writer.commit(),
        }
        self._shard.save_state()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()


class TokenStore:
    """Reads the ids of several shards, addressed as if the shards lay end to end.

    The *start* of a document is its address here, plus `NO_SEPARATOR_FLAG` if its separator is not stored.
    """

    def __init__(self, shards: list[Shard], tokenizer: "Tokenizer") -> None:
        self.shards = shards
        self.starts = [0, *accumulate(shard.span for shard in shards)]  # Each shard's address, and then the end.
        self.has_conversations = any(shard.state.conversations for shard in shards)
        self._separator = tokenizer.separator
        self._dtypes = [np.dtype(shard.state.dtype) for shard in shards]
        vocab_size = tokenizer.size

        # This closure does not refer to `self`, so dropping the store closes its files at once.
        @lru_cache(MAX_OPEN_SHARDS)
        def open_shard(shard_number: int) -> FileReader:
            return shards[shard_number].open_tokens(vocab_size)

        self._open_shard = open_shard

    def shard_at(self, start: int) -> int:
        """Return the number of the shard that holds the document at `start`."""
        return bisect_right(self.starts, start % NO_SEPARATOR_FLAG, hi=len(self.shards)) - 1

    def shards_at(self, starts: NDArray[np.int64]) -> NDArray[np.intp]:
        """Return the number of the shard that holds each of the documents at `starts`."""
        return np.searchsorted(self.starts[:-1], starts % NO_SEPARATOR_FLAG, "right") - 1

    def read(self, start: int, count: int, to_the_end: bool = True) -> NDArray[np.integer]:
        """Read `count` tokens from within one document.

        Args:
            start: The start of the document, plus the offset of the first wanted token within it.
            count: The number of tokens.
            to_the_end: Whether they include the document's last token, which is a separator that may not be stored.

        Returns:
            [count] ids. In a shard with loss masks, an id that takes no loss is its complement.
        """
        shard_number = self.shard_at(start)
        dtype = self._dtypes[shard_number]
        adds_separator = to_the_end and start >= NO_SEPARATOR_FLAG
        stored_count = count - 1 if adds_separator else count

        data = b""
        if stored_count > 0:
            offset = start % NO_SEPARATOR_FLAG - self.starts[shard_number]
            reader = self._open_shard(shard_number)
            data = reader.read(offset * dtype.itemsize, stored_count * dtype.itemsize)
        ids = np.frombuffer(data, dtype)
        if adds_separator:
            return np.append(ids.astype(np.int64), self._separator)
        return ids
