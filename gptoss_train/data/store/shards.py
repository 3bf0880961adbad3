"""Tokens on disk.

A shard is a folder. `tokens.bin` has the ids of its documents end to end, each closed by the separator, and
`documents.bin` has a hash and a length for each. `shard.json` says how much of both is valid.

A shard that is *in place* stands for a user's binary file, and has no `tokens.bin`. Its documents may have gaps
between them and may lack the separator, so each also has its start.

In a shard of conversations no separator is stored, and a token that is not predicted is the complement of its id.
Ids that come with a loss mask are stored in the same way.
"""

import hashlib
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from gptoss_train.data.cache import read_record, write_record
from gptoss_train.data.store.checksums import CheckedFile, Remedy, Seal, SealedFile, SealingWriter, sums_of

# `skipped` counts the empty rows just before the document, and is -1 if the last document came from the same row.
# `length` counts the separator, stored or not.
DOCUMENT = np.dtype([("hash", "<u8"), ("length", "<u4"), ("skipped", "<i4")])
PLACED_DOCUMENT = np.dtype([*DOCUMENT.descr, ("start", "<i8")])
LOSSY_DOCUMENT = np.dtype([*DOCUMENT.descr, ("lost_bytes", "<i4")])  # see data/lost_bytes.py
MAX_ANSWER_HASHES = 16  # of a conversation. One with fewer repeats its last. See data/preparation/copies.py.
CHAT_DOCUMENT = np.dtype([*DOCUMENT.descr, ("answers", "<u8", (MAX_ANSWER_HASHES,))])
NO_SEPARATOR_FLAG = 2**62  # added to the start of a document whose separator is not stored
TOKENS_FILE, DOCUMENTS_FILE, STATE_FILE = "tokens.bin", "documents.bin", "shard.json"
DAMAGED_FILE = "damaged"  # in a folder of the cache that the next launch is to make again
CHUNK_DOCUMENTS = 2**18
CONVERSATION_DTYPE = "<i4"


def token_dtype(vocabulary: int) -> str:
    return "<u2" if vocabulary <= 2**16 else "<u4"


def remade(folder: Path) -> Remedy:
    return Remedy("The same command prepares it again.", (folder / DAMAGED_FILE).touch)


@dataclass
class ShardState:
    dtype: str
    rows: int = 0  # read from the inputs: documents and skipped rows
    documents: int = 0
    tokens: int = 0
    complete: bool = False
    seals: dict[str, Any] = field(default_factory=dict)  # by file; format 1 has none
    offset: int | None = None  # in place: the bytes before the file's first id
    first_rows: list[int] = field(default_factory=list)  # of each input that has been begun; format 1 has none
    warnings: dict[str, str] = field(default_factory=dict)  # the first of each kind
    span: int | None = None  # in place: the ids that a capped source takes, where more have been read
    conversations: bool = False
    further: int = 0  # documents after the first of their row, as a conversation of several turns gives
    counts_lost_bytes: bool = False  # for text under a tokenizer that may lose some
    has_answers: bool = False  # whether its documents have the hashes of their answers
    mask_sum: int = 0  # of the hashes of its masked documents' ids, so that a resume notices another mask


@dataclass(frozen=True)
class Shard:
    folder: Path
    state: ShardState
    remedy: Remedy
    users_file: str | None = None  # where its ids are, if not in the folder

    @property
    def span(self) -> int:
        """The ids that are stored."""
        if self.state.offset is None:
            return self.state.tokens
        return self.state.span or self.state.seals.get(TOKENS_FILE, [0])[0] // np.dtype(self.state.dtype).itemsize

    @property
    def document_dtype(self) -> np.dtype:
        if self.state.offset is not None:
            return PLACED_DOCUMENT
        if self.state.has_answers:
            return CHAT_DOCUMENT
        return LOSSY_DOCUMENT if self.state.counts_lost_bytes else DOCUMENT

    @property
    def sizes(self) -> dict[str, int]:
        width, count = np.dtype(self.state.dtype).itemsize, self.state.documents
        return {TOKENS_FILE: self.span * width, DOCUMENTS_FILE: count * self.document_dtype.itemsize}

    def file(self, name: str) -> SealedFile:
        path, seal = self.folder / name, Seal(*self.state.seals[name]) if self.state.seals else None
        if name == DOCUMENTS_FILE or self.users_file is None:
            return SealedFile(path, sums_of(path), seal, self.remedy)
        advice = "It has changed since it was first read. Restore it. If it is as it should be, `touch` it."
        if self.users_file.startswith(f"{self.folder.parents[1]}/"):
            advice = "Delete this copy, and the same command fetches it again."
        return SealedFile(Path(self.users_file), sums_of(path), seal, Remedy(advice), self.state.offset or 0)

    def is_whole(self) -> bool:
        """As far as sizes tell, and no read has shown otherwise."""
        there = all(self.file(name).is_there(size) for name, size in self.sizes.items())
        return there and not (self.folder / DAMAGED_FILE).exists()

    def documents(self) -> Iterator[tuple[NDArray[np.void], NDArray[np.int64]]]:
        """Records and their starts, a bounded number at a time."""
        file, kind, end = CheckedFile(self.file(DOCUMENTS_FILE)), self.document_dtype, 0
        for first in range(0, self.state.documents, CHUNK_DOCUMENTS):
            count = min(CHUNK_DOCUMENTS, self.state.documents - first)
            records = np.frombuffer(file.read(first * kind.itemsize, count * kind.itemsize), kind)
            ends = end + np.cumsum(records["length"], dtype=np.int64)
            yield records, records["start"] if kind == PLACED_DOCUMENT else ends - records["length"]
            end = int(ends[-1])


def find_shard(folder: Path, users_file: str | None = None) -> Shard | None:
    """In the cache. None if it is missing or known to be damaged."""
    if (record := read_record(folder / STATE_FILE)) is None:
        return None
    shard = Shard(folder, ShardState(**record), remade(folder), users_file)
    return shard if shard.is_whole() else None


def _mask_sum(documents: NDArray[np.void], ids: NDArray[np.integer]) -> int:
    """Add up the hashes of the documents that have a mask. A sum does not depend on their order or their files."""
    if ids.min(initial=0) >= 0:
        return 0
    parts = np.split(ids.astype(CONVERSATION_DTYPE), np.cumsum(documents["length"], dtype=np.int64)[:-1])
    digests = (hashlib.sha256(part.tobytes()).digest() for part in parts if part.min() < 0)
    return sum(int.from_bytes(digest[:8], "little") for digest in digests)


class ShardWriter:
    """Goes on from the shard's state, and keeps that up to date."""

    def __init__(self, shard: Shard) -> None:
        shard.folder.mkdir(parents=True, exist_ok=True)
        self._folder, self._state = shard.folder, shard.state
        self._document_dtype = shard.document_dtype
        with ExitStack() as stack:
            self._tokens = stack.enter_context(SealingWriter(shard.file(TOKENS_FILE), bool(shard.users_file)))
            self._documents = stack.enter_context(SealingWriter(shard.file(DOCUMENTS_FILE)))
            self._stack = stack.pop_all()

    def append(self, documents: NDArray[np.void], ids: NDArray[np.integer], rows: int) -> None:
        self._tokens.write(ids.astype(self._state.dtype, copy=False))  # added tokens may have widened them since
        fields = [name for name, *_ in self._document_dtype.descr]  # a shard that format 3 began has no lost bytes
        self._documents.write(documents[fields].astype(self._document_dtype).tobytes())
        self._state.rows += rows
        self._state.documents += len(documents)
        self._state.further += int((documents["skipped"] < 0).sum())
        self._state.tokens += int(documents["length"].sum())
        if self._state.dtype == CONVERSATION_DTYPE:
            self._state.mask_sum = (self._state.mask_sum + _mask_sum(documents, ids)) % 2**64

    def commit(self) -> None:
        self._state.seals = {TOKENS_FILE: self._tokens.commit(), DOCUMENTS_FILE: self._documents.commit()}
        write_record(self._folder / STATE_FILE, asdict(self._state))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()
