"""Reading a folder that `prepare out=` wrote, where it lies or through a copy.

It has the cache's shards/ and indexes/, a tokenizer, and a manifest, which is written last.
"""

import logging
from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import Any

from gptoss_train.data.cache import ProgressFn, read_record
from gptoss_train.data.store.index import COPY_AGAIN, Location, SourceIndex, open_index
from gptoss_train.data.store.origins import Inputs
from gptoss_train.data.store.shards import TOKENS_FILE
from gptoss_train.data.store.tokenizers import tokenizer_checksums
from gptoss_train.data.tokenizer.core import Tokenizer
from gptoss_train.errors import UserError
from gptoss_train.remote.copies import fetch_files, invalidate_copies, local_copy_path
from gptoss_train.remote.filesystem import RemotePath, StoreUnreachable
from gptoss_train.remote.urls import is_url

logger = logging.getLogger(__name__)

PREPARED_MANIFEST, UNFINISHED_MARKER = "prepared.json", ".unfinished"


def shard_name(source_number: int, number: int) -> str:
    return f"{source_number}-{number:05d}"


_FIRST_SHARD = shard_name(0, 0)


def origins_file(source_number: int) -> str:
    return f"origins/{source_number}.json"


class PreparedFolder:
    def __init__(self, name: str, root: Path, remote: RemotePath | None, report: ProgressFn) -> None:
        """`name` is as the user wrote it. What is needed of `remote` is fetched into `root`."""
        self.name, self.root, self._remote, self._report = name, root, remote, report
        manifest = read_record(root / PREPARED_MANIFEST, COPY_AGAIN)
        assert manifest is not None
        self.sources: dict[str, dict[str, Any]] = manifest["sources"]
        self.tokenizer_settings: dict[str, Any] = manifest["tokenizer"]["settings"]
        self._tokenizer_files: dict[str, list[Any]] = manifest["tokenizer"]["files"]  # each one's size and SHA-256

    @cached_property
    def tokenizer(self) -> Tokenizer:
        self._require({name: size for name, (size, _) in self._tokenizer_files.items()})
        found = tokenizer_checksums(self.root)
        for name, expected in self._tokenizer_files.items():
            if found.get(name) != expected:
                if self._remote:
                    invalidate_copies(self.root)
                raise UserError(f"{self.root / name} is damaged: it does not match its checksum. {COPY_AGAIN}")
        return Tokenizer.load(self.root)

    def index(self, source: str) -> SourceIndex:
        self._require(self.sources[source]["files"])
        kind = "fetched" if is_url(self.name) else "prepared"
        index = open_index(Location(str(self.root), self.sources[source]["index"], kind=kind), self.tokenizer)
        if index is None:
            raise UserError(f"The index of '{source}' in {self.name} is damaged. {COPY_AGAIN}")
        return index

    def verify(self) -> int:
        """Read every byte of every source against its checksum, and count them."""
        for source in self.sources:
            self.inputs(source)
        return sum(self.index(source).verify() for source in self.sources)

    def training_inputs(self, source: str) -> list[str]:
        """List the names of the inputs from which a source's training text was prepared."""
        inputs = self.inputs(source)
        shards = self.index(source).record["shards"]
        return [name for number, use in enumerate(shards) if not use["held_out"] for name, _ in inputs(number)]

    def inputs(self, source: str) -> Inputs:
        self._require(self.sources[source]["files"])
        record = read_record(self.root / self.sources[source]["origins"], COPY_AGAIN) or {}
        return lambda number: [tuple(each) for each in record["shards"][number]]

    def _require(self, sizes: dict[str, int]) -> None:
        if outside := [name for name in sizes if ".." in Path(name).parts or Path(name).is_absolute()]:
            raise UserError(
                f"{self.name}/{PREPARED_MANIFEST} lists {outside[0]}, which lies outside the folder. {COPY_AGAIN}"
            )
        if self._remote:
            self._check(sizes, lambda name: self._listed[name].size if name in self._listed else None)
            fetch_files({self.root / name: self._listed[name] for name in sizes}, self._report)
        self._check(sizes, lambda name: path.stat().st_size if (path := self.root / name).is_file() else None)

    @cached_property
    def _listed(self) -> dict[str, Any]:
        assert self._remote is not None
        return self._remote.files()

    def _check(self, sizes: dict[str, int], size_of: Callable[[str], int | None]) -> None:
        for name, size in sizes.items():
            if (found := size_of(name)) != size:
                fault = "is missing" if found is None else f"is damaged: it has {found:,} bytes, not {size:,}"
                raise UserError(f"{self.name}/{name} {fault}. {COPY_AGAIN}")


def open_prepared(path: str, cache: Path, report: ProgressFn) -> PreparedFolder | None:
    """None if `path` is something else."""
    name = path.rstrip("/") or path
    if not is_url(name):
        root = Path(name).expanduser().absolute()
        if not (root / PREPARED_MANIFEST).is_file() and any(root.glob(f"shards/{_FIRST_SHARD}/{TOKENS_FILE}")):
            raise _incomplete(name)
        return PreparedFolder(name, root, None, report) if _is_manifest(root / PREPARED_MANIFEST) else None
    remote, root = RemotePath(name), local_copy_path(name, cache)
    try:
        manifest = remote.file(PREPARED_MANIFEST)
    except StoreUnreachable as error:
        if not (root / PREPARED_MANIFEST).is_file():
            raise
        logger.warning(f"{error} Using the copy in {root}.")
        return PreparedFolder(name, root, None, report)
    if manifest is None:
        if remote.file(f"shards/{_FIRST_SHARD}/{TOKENS_FILE}"):
            raise _incomplete(name)
        return None
    fetch_files({root / PREPARED_MANIFEST: manifest}, report)
    return PreparedFolder(name, root, remote, report)


def _is_manifest(path: Path) -> bool:
    """A folder of texts may have a file of this name too."""
    return path.is_file() and any(path.with_name(name).exists() for name in ("shards", "indexes", "tokenizer.json"))


def _incomplete(name: str) -> UserError:
    return UserError(
        f"{name} has shards but no {PREPARED_MANIFEST}, so writing or copying it never finished. {COPY_AGAIN}"
    )
