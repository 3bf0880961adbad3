"""A source's documents, sorted by length and then by hash, for training and held out.

That order depends on the texts alone, not on the files that held them. It also lets a histogram of lengths answer
everything that a stream needs at start-up, so that only the documents of a row are ever looked up.

A part of one of an index's tables, kept as a table of its own over the same shards.
"""

import io
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import lru_cache
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gptoss_train.data.cache import digest, read_record
from gptoss_train.data.store.checksums import CheckedFile, Remedy, Seal, SealedFile, sums_of
from gptoss_train.data.store.shards import CHUNK_DOCUMENTS, DAMAGED_FILE, Shard, ShardState, remade
from gptoss_train.data.store.tokens import TokenStore
from gptoss_train.data.tokenizer.core import Tokenizer
from gptoss_train.remote.copies import invalidate_copies

PLACE = np.dtype([("hash", "<u8"), ("start", "<i8")])
LENGTH_CLASS = np.dtype([("length", "<i8"), ("count", "<i8"), ("hash_sum", "<u8")])
RECORD_FILE = "index.json"
SIDES = ("train", "held_out")
COPY_AGAIN = "Copy the prepared folder again, or write it anew with `gptoss prepare out=`."
_PAGE_PLACES, _KEPT_PAGES = 256, 1024


class Places:
    """The PLACE of each document, read as it is needed."""

    def __init__(self, file: SealedFile, documents: int) -> None:
        self._file, self.count = CheckedFile(file), documents
        self.path = file.path
        self._header = 10 + int.from_bytes(self._file.read(8, 2), "little")  # as NumPy's format 1.0 has it
        self._page = lru_cache(_KEPT_PAGES)(lambda page: self.read(page * _PAGE_PLACES, _PAGE_PLACES)["start"])

    def read(self, first: int, most: int) -> NDArray[np.void]:
        size = min(most, self.count - first) * PLACE.itemsize
        return np.frombuffer(self._file.read(self._header + first * PLACE.itemsize, size), PLACE)

    def start(self, number: int) -> int:
        return self._page(number // _PAGE_PLACES).item(number % _PAGE_PLACES)


@dataclass(frozen=True)
class DocumentTable:
    histogram: NDArray[np.void]  # LENGTH_CLASS, by rising length
    places: Places  # in the same order
    store: TokenStore
    first: int = 0  # among the places

    def __len__(self) -> int:
        return int(self.histogram["count"].sum())

    @property
    def tokens(self) -> int:
        return int(self.histogram["length"] @ self.histogram["count"])

    @property
    def longest(self) -> int:
        return int(self.histogram["length"].max(initial=0))

    @property
    def fingerprint(self) -> str:
        return digest(self.histogram.tobytes().hex())

    def with_min_length(self, length: int) -> "DocumentTable":
        shorter = self.histogram["length"] < length
        return replace(
            self, histogram=self.histogram[~shorter], first=self.first + int(self.histogram["count"][shorter].sum())
        )

    def with_max_length(self, length: int) -> "DocumentTable":
        return replace(self, histogram=self.histogram[self.histogram["length"] <= length])

    def start(self, number: int) -> int:
        return self.places.start(self.first + number)

    def hashes(self) -> Iterator[NDArray[np.uint64]]:
        return (hashes for hashes, _, _ in self.chunks())

    def chunks(self) -> Iterator[tuple[NDArray[np.uint64], NDArray[np.int64], NDArray[np.int64]]]:
        """Yield the documents' hashes, starts and lengths, a bounded number at a time."""
        class_ends = np.cumsum(self.histogram["count"])
        for done in range(0, len(self), CHUNK_DOCUMENTS):
            places = self.places.read(self.first + done, min(CHUNK_DOCUMENTS, len(self) - done))
            classes = class_ends.searchsorted(done + np.arange(len(places)), "right")
            yield places["hash"], places["start"], self.histogram["length"][classes]


@dataclass(frozen=True)
class Location:
    """All that a rank needs to open an index. It travels as JSON."""

    root: str  # holds shards/ and indexes/
    name: str
    users_files: dict[str, str] = field(default_factory=dict)  # for each shard that is in place
    kind: str = "cache"  # or prepared, or fetched for the copy of a prepared folder

    @property
    def folder(self) -> Path:
        return Path(self.root, "indexes", self.name)

    def remedy(self, folder: Path) -> Remedy:
        if self.kind == "cache":
            return remade(folder)
        if self.kind == "prepared":
            return Remedy(COPY_AGAIN)
        return Remedy(
            f"The same command fetches it again. If that does not help: {COPY_AGAIN}", lambda: invalidate_copies(folder)
        )


@dataclass(frozen=True)
class SourceIndex:
    train: DocumentTable
    held_out: DocumentTable
    location: Location
    record: dict[str, Any]
    files: dict[str, SealedFile]  # its own

    @property
    def shards(self) -> list[Shard]:
        """The leading part of each that the source takes."""
        return self.train.store.shards

    @property
    def groups(self) -> list[int]:
        """For each shard, the number of its group among the training inputs, or among the held-out ones."""
        numbers = {False: count(), True: count()}
        return self.record.get("groups") or [next(numbers[use["held_out"]]) for use in self.record["shards"]]

    @property
    def skipped(self) -> int:
        """Null or empty rows."""
        return sum(use["skipped"] for use in self.record["shards"])

    @property
    def copies(self) -> int:
        """Training documents that were dropped for being held-out ones too."""
        return self.record["copies"]

    def verify(self) -> int:
        """Read every byte against its checksum, and count them."""
        files = [(file, size_of(file)) for file in self.files.values()]
        files += [(shard.file(name), size) for shard in self.shards for name, size in shard.sizes.items()]
        return sum(len(chunk) for file, size in files for chunk in file.chunks(size))


def describe_use(shard: Shard, held_out: bool) -> dict[str, Any]:
    """A shard in an index's record."""
    state = shard.state
    skipped = state.rows - state.documents + state.further
    counts = {"documents": state.documents, "tokens": state.tokens, "skipped": skipped}
    counts |= {"further": state.further} if state.further else {}
    stored = {"dtype": state.dtype, "seals": state.seals, "offset": state.offset, "span": state.span}
    stored |= {"conversations": True} if state.conversations else {}
    stored |= {"counts_lost_bytes": True} if state.counts_lost_bytes else {}
    stored |= {"has_answers": True} if state.has_answers else {}
    stored |= {"mask_sum": state.mask_sum} if state.mask_sum else {}
    return {"name": shard.folder.name, "held_out": held_out, **counts, **stored}


def open_index(location: Location, tokenizer: Tokenizer) -> SourceIndex | None:
    """None if it is missing, or known to be damaged. Its shards are not looked at."""
    folder, remedy = location.folder, location.remedy(location.folder)
    advice = "Delete it, and it will be prepared again." if location.kind == "cache" else remedy.advice
    if (record := read_record(folder / RECORD_FILE, advice)) is None or (folder / DAMAGED_FILE).exists():
        return None
    files = table_files(folder, record, SIDES, remedy)
    if not all(file.is_there(1) for file in files.values()):
        return None
    store = TokenStore([_shard(location, record, use) for use in record["shards"]], tokenizer)
    return SourceIndex(open_table(files, "train", store), open_table(files, "held_out", store), location, record, files)


def table_files(folder: Path, record: dict[str, Any], sides: Iterable[str], remedy: Remedy) -> dict[str, SealedFile]:
    seals = {name: Seal(*seal) for name, seal in record.get("seals", {}).items()}
    names = (f"{side}.{kind}.npy" for side in sides for kind in ("lengths", "places"))
    return {name: SealedFile(folder / name, sums_of(folder / name), seals.get(name), remedy) for name in names}


def open_table(files: dict[str, SealedFile], side: str, store: TokenStore) -> DocumentTable:
    lengths = files[f"{side}.lengths.npy"]
    try:
        classes = np.load(io.BytesIO(b"".join(lengths.chunks(size_of(lengths)))))
    except (EOFError, ValueError):
        raise lengths.damaged("is damaged") from None
    return DocumentTable(classes, Places(files[f"{side}.places.npy"], int(classes["count"].sum())), store)


def _shard(location: Location, record: dict[str, Any], use: dict[str, Any]) -> Shard:
    folder = Path(location.root, "shards", use["name"])
    rows = use["documents"] + use["skipped"] - use.get("further", 0)
    dtype = use.get("dtype") or record["dtype"]  # format 1 has one for all
    state = ShardState(
        dtype,
        rows,
        use["documents"],
        use["tokens"],
        seals=use.get("seals", {}),
        offset=use.get("offset"),
        span=use.get("span"),
        conversations=use.get("conversations", False),
        further=use.get("further", 0),
        counts_lost_bytes=use.get("counts_lost_bytes", False),
        has_answers=use.get("has_answers", False),
        mask_sum=use.get("mask_sum", 0),
    )
    return Shard(folder, state, location.remedy(folder), location.users_files.get(use["name"]))


def size_of(file: SealedFile) -> int:
    return file.seal.size if file.seal else file.path.stat().st_size


SIDE = "selected"


@dataclass(frozen=True)
class Selection:
    folder: Path
    documents: DocumentTable
    verify: Callable[[], int]  # reads every byte against its checksum, and counts them


def open_selection(folder: Path, index: SourceIndex) -> Selection | None:
    """Open a selection of `index`. None if it is missing, or known to be damaged."""
    record = read_record(folder / RECORD_FILE)
    if record is None or (folder / DAMAGED_FILE).exists():
        return None
    files = table_files(folder, record, [SIDE], remade(folder))
    if not all(file.is_there(1) for file in files.values()):
        return None

    def verify() -> int:
        return sum(len(chunk) for file in files.values() for chunk in file.chunks(size_of(file)))

    return Selection(folder, open_table(files, SIDE, index.train.store), verify)
