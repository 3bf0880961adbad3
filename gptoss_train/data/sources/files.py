"""Sources made of users' files: what text and tokens have in common, and text."""

import hashlib
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from gptoss_train.config.data import SourceConfig
from gptoss_train.config.require import either
from gptoss_train.data.cache import CACHE_FOLDERS, digest
from gptoss_train.data.leftovers import unfinished_downloads
from gptoss_train.data.sources.conversations import reader_for
from gptoss_train.data.sources.file import File, identity, unreadable
from gptoss_train.data.sources.listing import Listing
from gptoss_train.data.sources.source import Input
from gptoss_train.data.sources.tables import TABLE_FORMATS
from gptoss_train.errors import UserError
from gptoss_train.remote.store import RemoteFile
from gptoss_train.remote.urls import is_url


class FileSource:
    """Text or conversations. It looks at each file's size and date, and reads none."""

    def __init__(self, key: str, config: SourceConfig, cache: Path) -> None:
        if not config.paths and not config.val_paths:
            raise no_paths(key)
        self._reader = reader_for(key, config)
        # The cache may lie inside a folder of texts, and its records are JSON.
        self._cached = tuple(f"{cache.resolve() / folder}/" for folder in CACHE_FOLDERS)
        self.ignored: list[str] = []  # files in the folders and globs that no reader knows
        held_out = self._find(f"{key}.val_paths", config.val_paths)
        train = {real: file for real, file in self._find(f"{key}.paths", config.paths).items() if real not in held_out}
        if config.paths and not train:
            raise UserError(f"Every file of {key}.paths is also in {key}.val_paths. Leave some to train on.")
        sides = [sorted(found.values(), key=lambda file: file.name) for found in (train, held_out)]
        self._train, self._held_out = ([self._input(file) for file in side] for side in sides)
        self.stamp = digest(*([item.stamp for item in inputs] for inputs in self.inputs()))
        files, own = sides[0] + sides[1], tuple(config.whole_file_extensions)
        self.warnings = list(unfinished_downloads((file.name for file in files), self.ignored))
        if empty := [file.name for file in files if not file.size and not file.name.lower().endswith(own)]:
            self.warnings.append(f"{empty[0]} is empty ({len(empty):,} such file(s)). A download may have failed.")

    def inputs(self) -> tuple[Sequence[Input], Sequence[Input]]:
        return self._train, self._held_out

    def _listing(self, pattern: str) -> Listing:
        return Listing(pattern, self._cached)

    def _choose(self, listing: Listing) -> list[File]:
        return [listing.file(name) for name in listing if self._reader.format(name)]

    def _formats(self, names: list[str]) -> str:
        """Advice for one who gave only these files."""
        key, suffixes = self._reader.key, {Path(name).suffix.lower() for name in names}
        if suffixes & {".idx", ".bin", ".npy", ".ds"}:
            return f"For files of token ids, set {'data' if key == 'data' else f'{key}.kind'}=tokens."
        known = f"Use {either(self._reader.formats)} (each also as .gz or .zst), or {either(TABLE_FORMATS)}."
        whole = f" To read other files whole, such as source code, name their extensions: '{key}.extensions=[.py,.rs]'."
        return known + whole * (self._reader.config.kind == "files")

    def _input(self, file: File) -> Input:
        self._reader.check_size(file)
        config = self._reader.config
        reading = [self._reader.format(file.name), self._reader.field, config.encoding, config.csv_delimiter]
        stamp, content = digest(reading, *identity(file)), partial(file_content, file, reading)
        return self._reader.input_kind(file.name, file.size, stamp, content, partial(self._reader.read, file))

    def _find(self, key: str, patterns: list[str]) -> dict[str | int, File]:
        """The files, each once, by their real paths."""
        found: dict[str | int, File] = {}
        for pattern in patterns:
            if not (listing := self._listing(pattern)).exists:
                place = "" if is_url(pattern) else f" (looked from {Path.cwd()})"
                raise UserError(f"{key}: {pattern} does not exist{place}. Check the path.")
            names = list(listing)
            if not (files := self._choose(listing)):
                fault = (
                    "has an unknown extension"
                    if len(listing.named) == len(names) == 1
                    else "holds no file that can be read"
                )
                unfinished = "".join(f" {warning}" for warning in unfinished_downloads([], names))
                raise UserError(f"{key}: {pattern} {fault}. {self._formats(names)}{unfinished}")
            chosen = {file.name for file in files}
            self.ignored += [name for name in names if name not in chosen]
            found |= {identity(file)[0]: file for file in files}
        return found


def no_paths(key: str) -> UserError:
    return UserError(f"{key}.paths is empty. Give files, folders or globs: {key}.paths=[books,web/*.jsonl].")


def file_content(file: File, reading: object, first_bytes: int | None) -> str:
    if isinstance(file, RemoteFile) and file.version and not first_bytes:
        return digest(reading, *identity(file))  # or it would be downloaded twice
    try:
        with file.open() as stream:
            hashed = hashlib.sha256(stream.read(first_bytes)) if first_bytes else hashlib.file_digest(stream, "sha256")  # type: ignore[call-overload]
    except OSError as error:
        raise unreadable(file.name, error) from None
    return digest(reading, hashed.hexdigest())
