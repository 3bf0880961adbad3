"""Reads a *prepared folder*: tokenized data that `gptoss prepare out=` wrote, which needs no cache or input files.

    prepared.json         the manifest, which is written last: each source's settings, and the size of every file
    tokenizer.json        the tokenizer, with tokenizer_config.json
    indexes/N/            the index of source number N, as in the cache
    shards/N-00000/       its shards
    origins/N.json        the input files that each of those shards was made from

A folder in an object store is read through a local copy, to which each source is fetched when it is first needed.
"""

import hashlib
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from gptoss_train.data import migrate
from gptoss_train.data.cache import DataCache, ProgressFn, read_record
from gptoss_train.data.store.index import COPY_AGAIN, IndexLocation, SourceIndex, open_index
from gptoss_train.data.store.origins import ShardInputsFn
from gptoss_train.data.store.shards import TOKENS_FILE
from gptoss_train.data.tokenizer.core import Tokenizer
from gptoss_train.data.tokenizer.hf_files import TOKENIZER_CONFIG_FILE, TOKENIZER_FILE
from gptoss_train.errors import UserError
from gptoss_train.remote.copies import fetch_files, invalidate_copies, local_copy_path
from gptoss_train.remote.filesystem import RemoteFile, RemotePath, StoreUnreachable
from gptoss_train.remote.urls import is_url
from gptoss_train.terminal import get_logger

logger = get_logger(__name__)

PREPARED_MANIFEST = "prepared.json"
UNFINISHED_MARKER = ".unfinished"  # This file exists while the folder is being written.


def shard_name(source_number: int, shard_number: int) -> str:
    """Return the name of a shard's folder within a prepared folder."""
    return f"{source_number}-{shard_number:05d}"


# A folder that has this file but no manifest is an unfinished prepared folder, and not a folder of inputs.
_FIRST_TOKENS_FILE = f"shards/{shard_name(0, 0)}/{TOKENS_FILE}"


def tokenizer_checksums(folder: Path) -> dict[str, list[Any]]:
    """Return the size and the SHA-256 of each tokenizer file in `folder`, by name.

    A changed byte could leave a tokenizer valid and make it give other ids, so loading it is no proof that it is sound.
    """
    checksums = {}
    for name in (TOKENIZER_FILE, TOKENIZER_CONFIG_FILE):
        path = folder / name
        if path.is_file():
            content = path.read_bytes()
            checksums[name] = [len(content), hashlib.sha256(content).hexdigest()]
    return checksums


class PreparedFolder:
    """A prepared folder whose manifest has been read.

    Args:
        name: The path or URL as the user wrote it, for messages.
        root: The local folder, which must have the manifest.
        remote: If it is set, files are fetched from there into `root` as they are needed.
        report: Gets the progress of those downloads.

    Attributes:
        sources: Each source's entry in the manifest, by its name.
        tokenizer_settings: The `tokenizer` section of the settings that the folder was prepared with.
    """

    def __init__(
        self,
        name: str,
        root: Path,
        remote: RemotePath | None,
        report: ProgressFn,
    ) -> None:
        self.name = name
        self.root = root
        self._remote = remote
        self._report = report
        manifest = read_record(root / PREPARED_MANIFEST, COPY_AGAIN)
        assert manifest is not None
        self.sources: dict[str, dict[str, Any]] = manifest["sources"]
        self.tokenizer_settings: dict[str, Any] = manifest["tokenizer"]["settings"]
        self._tokenizer_checksums: dict[str, list[Any]] = manifest["tokenizer"]["files"]

    @cached_property
    def tokenizer(self) -> Tokenizer:
        """The tokenizer that made the ids, checked against the manifest."""
        sizes = {name: size for name, (size, _) in self._tokenizer_checksums.items()}
        self._fetch_and_check(sizes)
        actual = tokenizer_checksums(self.root)
        for name, expected in self._tokenizer_checksums.items():
            if actual.get(name) != expected:
                if self._remote:
                    invalidate_copies(self.root)
                raise UserError(f"{self.root / name} is damaged: it does not match its checksum. {COPY_AGAIN}")
        return Tokenizer.load(self.root)

    def open_index(self, source: str) -> SourceIndex:
        """Open the index of one source."""
        self._fetch_and_check(self.sources[source]["files"])
        location = IndexLocation(
            root=str(self.root),
            name=self.sources[source]["index"],
            kind="fetched" if is_url(self.name) else "prepared",
        )
        index = open_index(location, self.tokenizer)
        if index is None:
            raise UserError(f"The index of '{source}' in {self.name} is damaged. {COPY_AGAIN}")
        return index

    def shard_inputs(self, source: str) -> ShardInputsFn:
        """Return the function that lists the inputs from which each shard of a source was made."""
        self._fetch_and_check(self.sources[source]["files"])
        origins_path = self.root / self.sources[source]["origins"]
        origins = read_record(origins_path, COPY_AGAIN) or {}

        def list_inputs(shard_number: int) -> list[tuple[str, int]]:
            return [(label, first_row) for label, first_row in origins["shards"][shard_number]]

        return list_inputs

    def list_training_inputs(self, source: str) -> list[str]:
        """List the labels of the inputs from which a source's training text was prepared."""
        list_inputs = self.shard_inputs(source)
        labels = []
        for shard_number, indexed in enumerate(self.open_index(source).indexed_shards):
            if not indexed.is_held_out:
                labels += [label for label, _ in list_inputs(shard_number)]
        return labels

    def verify(self) -> int:
        """Check every source against its checksums. Returns the number of bytes."""
        for source in self.sources:
            self.shard_inputs(source)  # Reading the record of origins verifies it.
        return sum(self.open_index(source).verify() for source in self.sources)

    def _fetch_and_check(self, sizes: dict[str, int]) -> None:
        """Make sure that `root` has these files, given by relative path, with these sizes."""
        for name in sizes:
            if ".." in Path(name).parts or Path(name).is_absolute():
                raise UserError(
                    f"{self.name}/{PREPARED_MANIFEST} lists {name}, which lies outside the folder. {COPY_AGAIN}"
                )

        if self._remote:
            for name, size in sizes.items():
                remote_file = self._remote_files.get(name)
                self._check_size(name, size, actual=remote_file.size if remote_file else None)
            downloads = {self.root / name: self._remote_files[name] for name in sizes}
            fetch_files(downloads, self._report)
        for name, size in sizes.items():
            path = self.root / name
            actual = path.stat().st_size if path.is_file() else None
            self._check_size(name, size, actual)

    @cached_property
    def _remote_files(self) -> dict[str, RemoteFile]:
        """All files of the folder in the object store, by relative path."""
        assert self._remote is not None
        return self._remote.files()

    def _check_size(self, name: str, expected: int, actual: int | None) -> None:
        """Refuse a file whose size differs from the manifest's. `actual` is None if the file is missing."""
        if actual == expected:
            return
        problem = "is missing" if actual is None else f"is damaged: it has {actual:,} bytes, not {expected:,}"
        raise UserError(f"{self.name}/{name} {problem}. {COPY_AGAIN}")


class PreparedSource(NamedTuple):
    """One source of a prepared folder. `name` is its name there, which may differ from its name in a run."""

    folder: PreparedFolder
    name: str

    @property
    def stored_settings(self) -> dict[str, Any]:
        """The `SourceConfig` that it was prepared with, as the manifest has it."""
        return self.folder.sources[self.name]["settings"]

    @property
    def settings(self) -> dict[str, Any]:
        """The stored settings, with the keys that are newer than the folder filled in."""
        return migrate.upgrade_source_settings(self.stored_settings)


def open_prepared_folder(path: str, cache: DataCache) -> PreparedFolder | None:
    """Open the prepared folder at a local path or a URL. Returns None if `path` is something else.

    A folder in an object store is copied into `cache` as its files are needed.

    Raises:
        UserError: If `path` has the shards of a prepared folder but no manifest.
    """
    name = path.rstrip("/") or path
    if is_url(name):
        return _open_remote(name, cache)

    root = Path(name).expanduser().absolute()
    if not (root / PREPARED_MANIFEST).is_file():
        if any(root.glob(_FIRST_TOKENS_FILE)):
            raise _unfinished_error(name)
        return None

    # A folder of texts may have a file called prepared.json too.
    if not any((root / entry).exists() for entry in ("shards", "indexes", TOKENIZER_FILE)):
        return None
    return PreparedFolder(name, root, remote=None, report=cache.report)


def _open_remote(url: str, cache: DataCache) -> PreparedFolder | None:
    """Fetch the manifest at `url`. If the store cannot be reached, an earlier copy of the folder is used."""
    remote = RemotePath(url)
    root = local_copy_path(url, cache.root)
    try:
        manifest = remote.file(PREPARED_MANIFEST)
    except StoreUnreachable as error:
        if not (root / PREPARED_MANIFEST).is_file():
            raise
        logger.warning(f"{error} Using the copy in {root}.")
        return PreparedFolder(url, root, remote=None, report=cache.report)

    if manifest is None:
        if remote.file(_FIRST_TOKENS_FILE):
            raise _unfinished_error(url)
        return None
    fetch_files({root / PREPARED_MANIFEST: manifest}, cache.report)
    return PreparedFolder(url, root, remote=remote, report=cache.report)


def _unfinished_error(name: str) -> UserError:
    return UserError(
        f"{name} has shards but no {PREPARED_MANIFEST}, so writing or copying it never finished. {COPY_AGAIN}"
    )
