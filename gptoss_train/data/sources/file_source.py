"""The data source for files of text or conversations. `TokenSource` extends it to files of token ids.

It expands the user's paths, keeps the files that a reader knows, divides them into training and held-out files, and
refuses a download that is incomplete. All of that goes by names, sizes and dates: the only file that it reads is a
folder's README. A source with reader_version 1 (`config.is_first_reader`) ignores splits and only warns of an
incomplete download, so that an older run resumes with the same data.

A folder of a Hub data set is typical. With `data.paths=[wiki]` and no further setting:

    wiki/README.md                                read as the data set card
    wiki/data/train-00000-of-00002.parquet        trained on
    wiki/data/train-00001-of-00002.parquet        trained on; without it, the source is refused
    wiki/data/validation-00000-of-00001.parquet   held out
    wiki/data/test-00000-of-00001.parquet         left out, with a note
"""

import hashlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path

from gptoss_train.config.data import SourceConfig
from gptoss_train.data.cache import CACHE_FOLDERS, digest
from gptoss_train.data.download_checks import (
    check_little_is_skipped,
    describe_missing_shards,
    describe_partial_files,
    download_target,
    find_shard_numbers,
    is_archive,
    is_non_data_file,
    select_possible_data,
)
from gptoss_train.data.sources.arrow_tables import TABLE_FORMATS
from gptoss_train.data.sources.chat_reader import make_reader
from gptoss_train.data.sources.input_file import (
    InputFile,
    PathListing,
    canonical_name,
    file_identity,
    find_sibling,
    list_folder,
    parent_folder,
    unreadable_file_error,
)
from gptoss_train.data.sources.input_types import SourceInput
from gptoss_train.data.sources.splits import (
    ALL_SPLITS,
    CARD_FILE,
    TEST_SPLIT,
    TRAIN_SPLIT,
    VALIDATION_SPLIT,
    contains_word,
    find_splits,
    split_of_name,
)
from gptoss_train.data.sources.text_reader import PLAIN_FORMATS, kind_setting
from gptoss_train.errors import UserError
from gptoss_train.formatting import format_choices
from gptoss_train.remote.filesystem import RemoteFile
from gptoss_train.remote.urls import is_url

_MAX_CARD_BYTES = 2**22

# Files by their canonical names, so that one which is reached by two paths counts once.
_FileSet = dict[str, InputFile]


@dataclass(frozen=True)
class _ExpandedPath:
    """The files that one of the user's paths, folders or globs expands to.

    Attributes:
        where: The setting and the path, for messages.
        listing: All the files that it matches.
        files: The matched files that a reader knows, of whichever split.
        skipped: The names of the matched files whose format no reader knows.
        splits: The split of each file that has one, by name. It is empty if all files are for training.
    """

    where: str
    listing: PathListing
    files: list[InputFile]
    skipped: list[str]
    splits: dict[str, str]

    def files_in_split(self, split: str) -> list[InputFile]:
        """Return the files that their names or the data set card assign to a split."""
        return [file for file in self.files if self.splits.get(file.name) == split]

    def select_split(self, split: str) -> list[InputFile]:
        """Return the files that the setting `split` asks for."""
        listing = self.listing
        if split == ALL_SPLITS or listing.is_one_file:
            return self.files
        if split != TRAIN_SPLIT:
            # A split of another name, such as `train_sft`, is found as a word in the files' paths.
            by_name = []
            for file in self.files:
                if contains_word(listing.relative_name(file.name), split):
                    by_name.append(file)
            return self.files_in_split(split) or by_name

        training_files = []
        for file in self.files:
            # A file that has no split is for training.
            if self.splits.get(file.name, TRAIN_SPLIT) == TRAIN_SPLIT:
                training_files.append(file)
        # A user whose path asks for held-out files by name, as `test-*` does, wants to train on them.
        if not training_files and split_of_name(listing.path_ending) in (VALIDATION_SPLIT, TEST_SPLIT):
            return self.files
        return training_files


class FileSource:
    """A source made of the files in the settings `paths` and `val_paths`.

    Attributes:
        stamp: A digest that changes whenever the documents may have.
        notes: Messages that say which files are not trained on because of their split.
        warnings: Messages about files that may be damaged or missing.
        ignored: The files whose format no reader knows.
        trained_test_files: The validation and test files that are trained on because reader_version 1 ignores splits.
    """

    def __init__(self, key: str, config: SourceConfig, cache_dir: Path) -> None:
        """List and check the files.

        Args:
            key: The key of the source's settings, such as `data` or `data.sources.code`, for messages.
            config: Those settings.
            cache_dir: The cache of prepared data, whose files are never taken for inputs.

        Raises:
            UserError: A path has nothing to read or lacks the wanted split, or its download is incomplete.
        """
        if not config.paths and not config.val_paths:
            raise no_paths_error(key)
        self._key = key
        self._config = config
        self._reader = make_reader(key, config)
        # The cache may lie inside a folder of texts, where its own JSON files would be taken for data.
        self._cache_prefixes = tuple(f"{cache_dir.resolve() / folder}/" for folder in CACHE_FOLDERS)
        self._list_folder = cache(list_folder)
        self._partial_files_in = cache(self._find_partial_files_in)
        self.notes: list[str] = []
        self.warnings: list[str] = []
        self.trained_test_files: list[str] = []

        val_paths = [self._expand("val_paths", pattern) for pattern in config.val_paths]
        train_paths = [self._expand("paths", pattern) for pattern in config.paths]
        all_paths = [*train_paths, *val_paths]
        train, held_out = self._choose_train_and_held_out(train_paths, val_paths)
        self._check_complete(all_paths, used_files=[*train.values(), *held_out.values()])
        self.ignored = [name for path in all_paths for name in path.skipped]

        self._train_inputs = self._make_inputs(train)
        self._held_out_inputs = self._make_inputs(held_out)
        self.stamp = digest(
            [item.stamp for item in self._train_inputs],
            [item.stamp for item in self._held_out_inputs],
        )

    def inputs(self) -> tuple[Sequence[SourceInput], Sequence[SourceInput]]:
        """Return the inputs to train on, and those to hold out, each sorted by name."""
        return self._train_inputs, self._held_out_inputs

    # `TokenSource` overrides the next six methods.

    def _list(self, pattern: str) -> PathListing:
        """List the files that one of the user's paths matches."""
        return PathListing(pattern, excluded_prefixes=self._cache_prefixes)

    def _select_readable(self, listing: PathListing) -> list[InputFile]:
        """Return the listed files that hold documents."""
        return [listing.file(name) for name in listing if self._reader.format(name)]

    def _is_sidecar(self, name: str) -> bool:
        """Return whether a file only accompanies a data file, as an index does. Files of text have no such sidecars."""
        return False

    def _select_possible_data(self, unreadable: list[str]) -> list[str]:
        """Return the unreadable files that the user may have meant to train on."""
        if self._config.extensions:
            # A user who names extensions has already chosen among the folder's kinds of text.
            return [name for name in unreadable if is_archive(name)]
        return select_possible_data(unreadable)

    def _format_advice(self, unreadable: list[str]) -> str:
        """Return the advice for a user who gave these files, which no reader knows."""
        extensions = {Path(name).suffix.lower() for name in unreadable}
        if extensions & {".idx", ".bin", ".npy", ".ds"}:
            return f"For files of token ids, set {kind_setting(self._key, 'tokens')}."
        advice = (
            f"Use {format_choices(self._reader.text_formats)} (each also as .gz, .zst, .xz or .bz2), "
            f"or {format_choices(TABLE_FORMATS)}."
        )
        if self._config.kind == "files":
            advice += (
                " To read other files whole, such as source code, name their extensions: "
                f"'{self._key}.extensions=[.py,.rs]'."
            )
        return advice

    def _make_input(self, file: InputFile) -> SourceInput:
        """Describe one file as an input, without reading it."""
        reader = self._reader
        reader.check_size(file)
        read_settings = [
            reader.format(file.name),
            reader.cache_tag,
            self._config.encoding,
            self._config.csv_delimiter,
            *self._config.ignore_fields,
        ]
        return reader.input_type(
            label=file.name,
            size=file.size,
            stamp=digest(read_settings, *file_identity(file)),
            content_digest=partial(digest_file_content, file, read_settings),
            texts=partial(reader.read, file),
        )

    def _make_inputs(self, files: _FileSet) -> list[SourceInput]:
        return [self._make_input(file) for file in sorted(files.values(), key=lambda file: file.name)]

    def _expand(self, setting: str, pattern: str) -> _ExpandedPath:
        """Find the files of one path and their splits. Refuses a path that has nothing to read."""
        where = f"{self._key}.{setting}: {pattern}"
        listing = self._list(pattern)
        if not listing.exists:
            looked_from = "" if is_url(pattern) else f" (looked from {Path.cwd()})"
            raise UserError(f"{where} does not exist{looked_from}. Check the path.")

        names = list(listing)
        files = self._select_readable(listing)
        if not files:
            is_one_named_file = len(listing.named) == len(names) == 1
            problem = "has an unknown extension" if is_one_named_file else "holds no file that can be read"
            advice = describe_partial_files(names) or self._format_advice(names)
            raise UserError(f"{where} {problem}. {advice}")

        selected = {file.name for file in files}
        return _ExpandedPath(
            where=where,
            listing=listing,
            files=files,
            skipped=[name for name in names if name not in selected and not self._is_sidecar(name)],
            splits=self._find_splits(listing, files),
        )

    def _find_splits(
        self,
        listing: PathListing,
        files: list[InputFile],
    ) -> dict[str, str]:
        """Return the split of each file that has one, by its full name. A file that is named by itself has none."""
        if listing.is_one_file:
            return {}
        full_names = {listing.relative_name(file.name): file.name for file in files}
        documents = {path for path in full_names if self._is_document_file(path)}
        splits = find_splits(full_names, documents, card=_read_card(listing, files[0]))
        return {full_names[path]: split for path, split in splits.items()}

    def _is_document_file(self, name: str) -> bool:
        """Return whether a file is read whole, as one document."""
        return self._reader.format(name) in PLAIN_FORMATS

    def _choose_train_and_held_out(
        self,
        train_paths: list[_ExpandedPath],
        val_paths: list[_ExpandedPath],
    ) -> tuple[_FileSet, _FileSet]:
        """Return the files to train on and those to hold out, and add any others to `notes`.

        What is held out is decided by the first of these rules that applies:

        1. The files in `val_paths`. They are taken out of the training files too.
        2. No file, if `val_fraction` is set. Data preparation then holds out documents by their hashes.
        3. The validation split of each path that also has a training split.
        """
        config = self._config
        held_out = _file_set(self._held_out_files(path) for path in val_paths)
        train = _without(_file_set(self._training_files(path) for path in train_paths), held_out)
        if config.paths and not train:
            raise UserError(
                f"Every file of {self._key}.paths is also in {self._key}.val_paths. Leave some to train on."
            )

        if config.is_first_reader:
            training_split = _file_set(path.select_split(TRAIN_SPLIT) for path in train_paths)
            self.trained_test_files = sorted(file.name for file in _without(train, training_split).values())
            return train, held_out

        if not config.val_paths and config.val_fraction is None:
            # Unless the user has said what to hold out, a data set's own validation split is held out.
            data_sets = [path for path in train_paths if path.files_in_split(TRAIN_SPLIT)]
            held_out = _without(_file_set(path.files_in_split(VALIDATION_SPLIT) for path in data_sets), train)
            if held_out:
                self.notes.append(f"{self._key}.paths: holding out the validation split, {_describe_files(held_out)}.")

        used = train | held_out
        self._note_unused(
            setting="paths",
            paths=train_paths,
            used=used,
            advice=f"{self._key}.split=all takes every file",
        )
        self._note_unused("val_paths", val_paths, used, advice="Name a file to take it")
        return train, held_out

    def _training_files(self, path: _ExpandedPath) -> list[InputFile]:
        """Return the training files of one of `paths`, and refuse a path that lacks the configured `split`."""
        if self._config.is_first_reader:
            return path.files
        files = path.select_split(self._config.split)
        if not files:
            raise UserError(
                f"{path.where} has no file of the split '{self._config.split}', by their names. It has "
                f"{_describe_files(_file_set([path.files]))}. To train on them all the same, set {self._key}.split=all."
            )
        return files

    def _held_out_files(self, path: _ExpandedPath) -> list[InputFile]:
        """Return the files to hold out of one of `val_paths`. A whole data set gives its validation or test split."""
        if self._config.is_first_reader or not path.files_in_split(TRAIN_SPLIT):
            return path.files
        return path.files_in_split(VALIDATION_SPLIT) or path.files_in_split(TEST_SPLIT)

    def _note_unused(
        self,
        setting: str,
        paths: list[_ExpandedPath],
        used: _FileSet,
        advice: str,
    ) -> None:
        """Add a message to `notes` about the readable files of `setting` that are neither trained on nor held out."""
        unused = _without(_file_set(path.files for path in paths), used)
        if unused:
            self.notes.append(f"{self._key}.{setting}: leaving out other splits, {_describe_files(unused)}. {advice}.")

    def _check_complete(
        self,
        paths: list[_ExpandedPath],
        used_files: list[InputFile],
    ) -> None:
        """Refuse a source of which a part is missing or cannot be read. With reader_version 1 it only warns."""
        for problem in self._find_download_problems(paths, used_files):
            if not self._config.is_first_reader:
                raise UserError(problem)
            self.warnings.append(problem)
        if not self._config.is_first_reader:
            for path in paths:
                self._check_little_is_skipped(path)

        # Empty files of source code, such as __init__.py, are normal.
        may_be_empty = tuple(self._config.whole_file_extensions)
        empty = []
        for file in used_files:
            if file.size == 0 and not file.name.lower().endswith(may_be_empty):
                empty.append(file.name)
        if empty:
            self.warnings.append(f"{empty[0]} is empty ({len(empty):,} such file(s)). A download may have failed.")

    def _check_little_is_skipped(self, path: _ExpandedPath) -> None:
        """Refuse a path if much of what may be its data is in files that no reader knows."""
        possible_data = self._select_possible_data(path.skipped)
        if not possible_data:
            return
        largest = max(path.files, key=lambda file: file.size)
        check_little_is_skipped(
            path.where,
            read={file.name: file.size for file in path.files},
            skipped={name: path.listing.size(name) for name in possible_data},
            advice=self._format_advice(possible_data),
            readable_glob=f"{path.listing.root}/**/*{Path(largest.name).suffix}",
        )

    def _find_download_problems(
        self,
        paths: list[_ExpandedPath],
        used_files: list[InputFile],
    ) -> Iterator[str]:
        """Yield a message for each sign of an unfinished download."""
        partial_files = describe_partial_files(name for path in paths for name in self._find_partial_files(path))
        if partial_files:
            yield partial_files
        for file in used_files:
            if file.size == 0 and is_archive(file.name):
                yield f"{file.name} is empty, as a failed download leaves it. Fetch it again, or remove it."
        if not self._config.allow_missing_shards:
            for problem in self._find_missing_shards(paths, used_files):
                yield f"{problem} Finish the download, or set {self._key}.allow_missing_shards=true."

    def _find_missing_shards(
        self,
        paths: list[_ExpandedPath],
        used_files: list[InputFile],
    ) -> Iterator[str]:
        """Yield a message for each gap in a series of N-of-M files. Another path may supply the missing file."""
        used_names = {file.name for file in used_files}
        present = find_shard_numbers(name for path in paths for name in path.listing)
        for path in paths:
            if path.listing.is_one_file:
                continue
            sizes = {}
            for file in path.files:
                if file.name not in used_names:
                    continue
                # A file that is read whole is a shard only if its number is padded, unlike chapter-1-of-3.txt.
                may_be_shard = "000" in file.name or not self._is_document_file(file.name)
                if may_be_shard:
                    sizes[file.name] = file.size
            yield from describe_missing_shards(
                sizes=sizes,
                present=present,
                would_be_read=path.listing.would_list,
            )

    def _find_partial_files(self, path: _ExpandedPath) -> list[str]:
        """Return the partial downloads of data, such as `a.bin.part`, in a path's folders or beside its files."""
        targets = _download_targets(path.skipped)
        local_folders = {parent_folder(name) for name in path.listing.named if not is_url(name)}
        for folder in local_folders:
            for name, target in self._partial_files_in(folder).items():
                if path.listing.matches_sibling(target):
                    targets[name] = target

        partial_files = []
        for name, target in targets.items():
            # The unfinished download of a picture or a licence costs no data.
            if self._reader.format(target) or not is_non_data_file(target):
                partial_files.append(name)
        return partial_files

    def _find_partial_files_in(self, folder: str) -> dict[str, str]:
        return _download_targets(self._list_folder(folder))


def no_paths_error(key: str) -> UserError:
    """Return the error for a source of files that names none."""
    return UserError(f"{key}.paths is empty. Give files, folders or globs: {key}.paths=[books,web/*.jsonl].")


def digest_file_content(
    file: InputFile,
    read_settings: object,
    first_bytes: int | None,
) -> str:
    """Return a digest of a file's content and of the settings with which it is read.

    Args:
        read_settings: The settings that decide which documents the bytes give, such as the format and the field.
        first_bytes: How much of the file to read, or None for all of it.
    """
    if isinstance(file, RemoteFile) and file.version and not first_bytes:
        # The object store's version id is hashed in place of the content, or the file would be downloaded twice.
        return digest(read_settings, *file_identity(file))
    try:
        with file.open() as stream:
            if first_bytes:
                head = stream.read(first_bytes)
                hashed = hashlib.sha256(head)
            else:
                hashed = hashlib.file_digest(stream, "sha256")  # type: ignore[call-overload]
    except OSError as error:
        raise unreadable_file_error(file.name, error) from None
    return digest(read_settings, hashed.hexdigest())


def _read_card(listing: PathListing, any_file: InputFile) -> bytes:
    """Return the start of a folder's README, or b"" if it has none. `any_file` tells which file system it is on."""
    if not listing.is_folder:
        return b""
    card = find_sibling(any_file, f"{listing.root}/{CARD_FILE}")
    if card is None:
        return b""
    try:
        with card.open() as stream:
            return stream.read(_MAX_CARD_BYTES)
    except OSError as error:
        raise unreadable_file_error(card.name, error) from None


def _download_targets(names: Iterable[str]) -> dict[str, str]:
    """Map each partial file among `names` to the name that it will have once it is complete."""
    targets = {}
    for name in names:
        target = download_target(name)
        if target:
            targets[name] = target
    return targets


def _file_set(file_lists: Iterable[list[InputFile]]) -> _FileSet:
    return {canonical_name(file): file for files in file_lists for file in files}


def _without(files: _FileSet, excluded: _FileSet) -> _FileSet:
    return {name: file for name, file in files.items() if name not in excluded}


def _describe_files(files: _FileSet) -> str:
    """Name a set of files in a message: both if there are two, and otherwise the first and the last."""
    names = sorted(file.name for file in files.values())
    if len(names) <= 2:
        return " and ".join(names)
    return f"{len(names):,} files from {names[0]} to {names[-1]}"
