"""Sources made of users' files: what text and tokens have in common, and text."""

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path

from gptoss_train.config.data import SourceConfig
from gptoss_train.data.cache import CACHE_FOLDERS, digest
from gptoss_train.data.download_checks import finished_name, missing_shards, shard_numbers, unfinished_download
from gptoss_train.data.sources.arrow_tables import TABLE_FORMATS
from gptoss_train.data.sources.chat_reader import reader_for
from gptoss_train.data.sources.input_file import File, beside, identity, unreadable_file_error
from gptoss_train.data.sources.input_types import SourceInput
from gptoss_train.data.sources.listing import Listing, names_in
from gptoss_train.data.sources.skipped import check_skipped, holds_no_data, is_archive, possible_data
from gptoss_train.data.sources.splits import (
    ALL_SPLITS,
    CARD,
    TEST,
    TRAIN_SPLIT,
    VALIDATION,
    find_splits,
    has_word,
    split_in,
)
from gptoss_train.data.sources.text_reader import PLAIN_FORMATS
from gptoss_train.errors import UserError
from gptoss_train.formatting import format_choices
from gptoss_train.remote.filesystem import RemoteFile
from gptoss_train.remote.urls import is_url

_CARD_BYTES = 2**22

Files = dict[str | int, File]  # each once, by its real path


@dataclass(frozen=True)
class _Found:
    """The files that one of the user's paths stands for."""

    where: str  # the setting and the path
    listing: Listing
    files: list[File]  # that a reader knows
    skipped: list[str]
    splits: dict[str, str]  # by name, if some are validation or test files

    def of_split(self, split: str | None) -> list[File]:
        return [file for file in self.files if self.splits.get(file.name) == split]


class FileSource:
    """Text or conversations. It looks at each file's name, size and date, and reads only a folder's README."""

    def __init__(self, key: str, config: SourceConfig, cache_dir: Path) -> None:
        if not config.paths and not config.val_paths:
            raise no_paths_error(key)
        self._key, self._config, self._reader = key, config, reader_for(key, config)
        # The cache may lie inside a folder of texts, and its records are JSON.
        self._cached = tuple(f"{cache_dir.resolve() / folder}/" for folder in CACHE_FOLDERS)
        self._names_in = cache(names_in)
        self._marks_in = cache(self._find_marks)
        self.notes: list[str] = []  # on the files that their names keep from training
        self.warnings: list[str] = []
        self.trained_test_files: list[str] = []  # only the first reader takes them unasked

        for_scoring = [self._find("val_paths", pattern) for pattern in config.val_paths]
        for_training = [self._find("paths", pattern) for pattern in config.paths]
        train, held_out = self._divide(for_training, for_scoring)
        every = [*for_training, *for_scoring]
        self._check_complete(every, [*train.values(), *held_out.values()])
        self.ignored = [name for found in every for name in found.skipped]  # files that no reader knows

        sides = [sorted(files.values(), key=lambda file: file.name) for files in (train, held_out)]
        self._train, self._held_out = ([self._input(file) for file in side] for side in sides)
        self.stamp = digest(*([item.stamp for item in inputs] for inputs in self.inputs()))

    def inputs(self) -> tuple[Sequence[SourceInput], Sequence[SourceInput]]:
        return self._train, self._held_out

    def _listing(self, pattern: str) -> Listing:
        return Listing(pattern, self._cached)

    def _choose(self, listing: Listing) -> list[File]:
        return [listing.file(name) for name in listing if self._reader.format(name)]

    def _is_companion(self, name: str) -> bool:
        """Return whether a file that was not chosen belongs to one that was."""
        return False

    def _possible_data(self, names: list[str]) -> list[str]:
        """Judge files that no reader knows. One who names extensions has chosen among a folder's kinds of text."""
        return list(filter(is_archive, names)) if self._config.extensions else possible_data(names)

    def _formats(self, names: list[str]) -> str:
        """Return the advice for one who gave these files, which no reader knows."""
        key, suffixes = self._key, {Path(name).suffix.lower() for name in names}
        if suffixes & {".idx", ".bin", ".npy", ".ds"}:
            return f"For files of token ids, set {'data' if key == 'data' else f'{key}.kind'}=tokens."
        known = f"Use {format_choices(self._reader.formats)} (each also as .gz, .zst, .xz or .bz2), or {format_choices(TABLE_FORMATS)}."
        whole = f" To read other files whole, such as source code, name their extensions: '{key}.extensions=[.py,.rs]'."
        return known + whole if self._config.kind == "files" else known

    def _input(self, file: File) -> SourceInput:
        self._reader.check_size(file)
        config = self._config
        reading = [self._reader.format(file.name), self._reader.field, config.encoding, config.csv_delimiter]
        reading += config.ignore_fields
        stamp, content = digest(reading, *identity(file)), partial(file_content, file, reading)
        return self._reader.input_kind(file.name, file.size, stamp, content, partial(self._reader.read, file))

    def _find(self, setting: str, pattern: str) -> _Found:
        where = f"{self._key}.{setting}: {pattern}"
        if not (listing := self._listing(pattern)).exists:
            place = "" if is_url(pattern) else f" (looked from {Path.cwd()})"
            raise UserError(f"{where} does not exist{place}. Check the path.")
        names = list(listing)
        if not (files := self._choose(listing)):
            is_one = len(listing.named) == len(names) == 1
            fault = "has an unknown extension" if is_one else "holds no file that can be read"
            raise UserError(f"{where} {fault}. {unfinished_download(names) or self._formats(names)}")
        chosen = {file.name for file in files}
        skipped = [name for name in names if name not in chosen and not self._is_companion(name)]
        paths = {} if listing.is_one_file else {listing.relative(file.name): file.name for file in files}
        splits = find_splits(paths, {path for path in paths if self._is_document(path)}, _card(listing, files[0]))
        return _Found(where, listing, files, skipped, {paths[path]: split for path, split in splits.items()})

    def _is_document(self, name: str) -> bool:
        return self._reader.format(name) in PLAIN_FORMATS

    def _divide(self, for_training: list[_Found], for_scoring: list[_Found]) -> tuple[Files, Files]:
        """Return the files to train on and those to hold out, and note what is left."""
        config, key = self._config, self._key
        held_out = _by_real_path([file for found in for_scoring for file in self._to_score(found)])
        taken = _by_real_path([file for found in for_training for file in self._to_train_on(found)])
        train = {real: file for real, file in taken.items() if real not in held_out}
        if config.paths and not train:
            raise UserError(f"Every file of {key}.paths is also in {key}.val_paths. Leave some to train on.")
        if config.is_first_reader:
            meant = _by_real_path([file for found in for_training for file in _training_split(found, TRAIN_SPLIT)])
            self.trained_test_files = sorted(file.name for real, file in train.items() if real not in meant)
            return train, held_out

        if not config.val_paths and config.val_fraction is None:
            beside_training = (found for found in for_training if found.of_split(TRAIN_SPLIT))
            validation = _by_real_path([file for found in beside_training for file in found.of_split(VALIDATION)])
            held_out = {real: file for real, file in validation.items() if real not in train}
            if held_out:
                self.notes.append(f"{key}.paths: holding out the validation split, {_described(held_out)}.")
        for setting, searches in (("paths", for_training), ("val_paths", for_scoring)):
            found_files = _by_real_path([file for found in searches for file in found.files])
            if left := {real: file for real, file in found_files.items() if real not in train and real not in held_out}:
                way_out = f"{key}.split=all takes every file" if setting == "paths" else "Name a file to take it"
                self.notes.append(f"{key}.{setting}: leaving out other splits, {_described(left)}. {way_out}.")
        return train, held_out

    def _to_train_on(self, found: _Found) -> list[File]:
        split = self._config.split
        if self._config.is_first_reader:
            return found.files
        if files := _training_split(found, split):
            return files
        raise UserError(
            f"{found.where} has no file of the split '{split}', by their names. It has "
            f"{_described(_by_real_path(found.files))}. To train on them all the same, set {self._key}.split=all."
        )

    def _to_score(self, found: _Found) -> list[File]:
        """Of a whole data set, only the validation split is scored, or else the test split."""
        if self._config.is_first_reader or not found.of_split(TRAIN_SPLIT):
            return found.files
        return found.of_split(VALIDATION) or found.of_split(TEST)

    def _check_complete(self, searches: list[_Found], files: list[File]) -> None:
        """Refuse a source of which a part is missing, or cannot be read. A run of the first reader goes on."""
        for fault in self._download_faults(searches, files):
            if not self._config.is_first_reader:
                raise UserError(fault)
            self.warnings.append(fault)
        for found in [] if self._config.is_first_reader else searches:
            if unknown := self._possible_data(found.skipped):
                read = {file.name: file.size for file in found.files}
                sizes = {name: found.listing.size(name) for name in unknown}
                glob = f"{found.listing.root}/**/*{Path(max(read, key=read.__getitem__)).suffix}"
                check_skipped(found.where, read, sizes, self._formats(unknown), glob)
        own = tuple(self._config.whole_file_extensions)
        if empty := [file.name for file in files if not file.size and not file.name.lower().endswith(own)]:
            self.warnings.append(f"{empty[0]} is empty ({len(empty):,} such file(s)). A download may have failed.")

    def _download_faults(self, searches: list[_Found], files: list[File]) -> Iterator[str]:
        if fault := unfinished_download(mark for found in searches for mark in self._marks_of_downloads(found)):
            yield fault
        for file in files:
            if not file.size and is_archive(file.name):
                yield f"{file.name} is empty, as a failed download leaves it. Fetch it again, or remove it."
        if self._config.allow_missing_shards:
            return
        used = {file.name for file in files}
        present = shard_numbers(name for found in searches for name in found.listing)
        for found in searches:
            own = [] if found.listing.is_one_file else [file for file in found.files if file.name in used]
            # A chapter-1-of-3.txt is no shard.
            sizes = {file.name: file.size for file in own if "000" in file.name or not self._is_document(file.name)}
            for fault in missing_shards(sizes, present, found.listing.would_find):
                yield f"{fault} Finish the download, or set {self._key}.allow_missing_shards=true."

    def _marks_of_downloads(self, found: _Found) -> Iterator[str]:
        """Yield the files such as `a.bin.part` in a path's folders, and those that lie beside what it names."""
        listing = found.listing
        folders = {name.rpartition("/")[0] for name in listing.named if not is_url(name)}
        marks = {name: finished for name in found.skipped if (finished := finished_name(name))}
        for folder in folders:
            marks |= {name: finished for name, finished in self._marks_in(folder).items() if listing.matches(finished)}
        yield from (name for name, done in marks.items() if self._reader.format(done) or not holds_no_data(done))

    def _find_marks(self, folder: str) -> dict[str, str]:
        return {name: finished for name in self._names_in(folder) if (finished := finished_name(name))}


def _card(listing: Listing, file: File) -> bytes:
    """Read the start of the README in a folder that has `file`, or nothing."""
    if not listing.is_folder or (card := beside(file, f"{listing.root}/{CARD}")) is None:
        return b""
    try:
        with card.open() as stream:
            return stream.read(_CARD_BYTES)
    except OSError as error:
        raise unreadable_file_error(card.name, error) from None


def _training_split(found: _Found, split: str) -> list[File]:
    """Return the files of one split. Those that the path itself names, as `test-*` does, are meant."""
    listing = found.listing
    if split == ALL_SPLITS or listing.is_one_file:
        return found.files
    if split == TRAIN_SPLIT:
        files = [file for file in found.files if found.splits.get(file.name, TRAIN_SPLIT) == TRAIN_SPLIT]
        return files or (found.files if split_in(listing.own_name) in (VALIDATION, TEST) else [])
    by_name = [file for file in found.files if has_word(listing.relative(file.name), split)]
    return found.of_split(split) or by_name


def _by_real_path(files: list[File]) -> Files:
    return {identity(file)[0]: file for file in files}


def _described(files: Files) -> str:
    names = sorted(file.name for file in files.values())
    return " and ".join(names) if len(names) <= 2 else f"{len(names):,} files from {names[0]} to {names[-1]}"


def no_paths_error(key: str) -> UserError:
    return UserError(f"{key}.paths is empty. Give files, folders or globs: {key}.paths=[books,web/*.jsonl].")


def file_content(file: File, reading: object, first_bytes: int | None) -> str:
    if isinstance(file, RemoteFile) and file.version and not first_bytes:
        return digest(reading, *identity(file))  # or it would be downloaded twice
    try:
        with file.open() as stream:
            hashed = hashlib.sha256(stream.read(first_bytes)) if first_bytes else hashlib.file_digest(stream, "sha256")  # type: ignore[call-overload]
    except OSError as error:
        raise unreadable_file_error(file.name, error) from None
    return digest(reading, hashed.hexdigest())
