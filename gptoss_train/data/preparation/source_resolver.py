"""What each source's name stands for: inputs to prepare, or a part of a prepared folder."""

from collections.abc import Iterable
from dataclasses import fields
from functools import cached_property
from os.path import commonprefix
from pathlib import Path
from typing import Any, NamedTuple

from gptoss_train.config.data import FIRST_READER_VERSION, MAIN_SOURCE, DataConfig, SourceConfig, source_key
from gptoss_train.data.cache import ProgressFn
from gptoss_train.data.preparation.earlier import check_first_rows, check_prepared
from gptoss_train.data.sources.file_source import FileSource
from gptoss_train.data.sources.hub_source import HubSource
from gptoss_train.data.sources.input_types import DataSource
from gptoss_train.data.sources.splits import ALL_SPLITS, TRAIN_SPLIT, find_splits
from gptoss_train.data.sources.stdlib_source import StdlibSource
from gptoss_train.data.sources.text_reader import PLAIN_FORMATS, TextReader
from gptoss_train.data.sources.token_source import TokenSource
from gptoss_train.data.store.prepared_folder import PreparedFolder, open_prepared
from gptoss_train.errors import UserError
from gptoss_train.formatting import format_choices
from gptoss_train.remote.urls import is_url


class Part(NamedTuple):
    folder: PreparedFolder
    name: str


_MOST_PROBED = 16  # asking about each of many paths would be slow, and a folder among the rest is refused later


class Sources:
    """Each is listed once, when it is first asked for."""

    def __init__(self, data: DataConfig, cache: Path, report: ProgressFn) -> None:
        self._data, self._cache, self._report = data, cache, report
        self._raw: dict[str, DataSource] = {}
        self._parts: dict[str, Part | None] = {}
        self._folders: dict[str, PreparedFolder | None] = {}

    def open_raw(self, name: str) -> DataSource:
        """Of a source that is not `prepared`."""
        if name not in self._raw:
            key, config = source_key(name), self._data.by_name[name]
            if config.dataset:
                self._raw[name] = HubSource(key, config, self._cache, self._report)
            elif config.kind in ("files", "chat"):
                self._raw[name] = FileSource(key, config, self._cache)
            elif config.kind == "tokens":
                self._raw[name] = TokenSource(key, config, self._cache, self._report)
            else:
                self._raw[name] = StdlibSource()
        return self._raw[name]

    def report_splits(self, names: Iterable[str]) -> None:
        """Say which files of these sources are held out or left out for their names."""
        for name in self._data.text_sources(names):
            if not self.find_prepared(name) and isinstance(source := self.open_raw(name), FileSource):
                for note in source.notes:
                    self._report(note)

    def check_no_test_files_trained(self, names: Iterable[str]) -> None:
        """Stop a run, or a prepared folder, that is from before splits were told apart and trains on test files."""
        for name in self._data.text_sources(names):
            key = source_key(name if name in self._data.by_name else MAIN_SOURCE)
            if self._data.settings_of(name).split == ALL_SPLITS:
                continue
            if part := self.find_prepared(name):
                found = _test_files_in(*part)
                cause = f"{part[0].name} was prepared by a release that took every file of a folder for training"
                way_out = "prepare the folder again, and start a new run.dir"
            else:
                found = source.trained_test_files if isinstance(source := self.open_raw(name), FileSource) else []
                cause = f"This run began under a release that took every file of {key}.paths for training"
                way_out = "start a new run.dir, with init_from to keep the weights"
            if found:
                raise UserError(
                    f"{cause}, and so also {len(found):,} validation or test file(s), such as {found[0]}. A model "
                    f"that has trained on them cannot be scored on them. To go on with the same rows, add "
                    f"{key}.split=all. To train without those files, {way_out}."
                )

    def check_loss_masks_applied(self, names: Iterable[str]) -> None:
        """Keep a new run off tokens in which an earlier release has not heeded marks or masks."""
        for name in self._data.text_sources(names):
            key = source_key(name if name in self._data.by_name else MAIN_SOURCE)
            config = self._data.settings_of(name)
            if config.is_first_reader:
                continue
            if part := self.find_prepared(name):
                check_prepared(key, *part, self._cache)
            elif config.kind == "files" and isinstance(source := self.open_raw(name), FileSource):
                check_first_rows(key, config, source, self._cache)

    def find_prepared(self, name: str) -> Part | None:
        if name not in self._parts:
            self._parts[name] = self._named(name) or self._beside_main(name)
        return self._parts[name]

    def kind(self, name: str) -> str:
        """For a part of a prepared folder, that of what it was prepared from."""
        part = self.find_prepared(name)
        return part[0].sources[part[1]]["settings"]["kind"] if part else self._data.by_name[name].kind

    def only_held_out(self) -> list[str]:
        """The sources with `val_paths` and nothing to train on, also among those of the main folder."""
        settings = (
            {name: each["settings"] for name, each in self._main_folder.sources.items()} if self._main_folder else {}
        )
        settings |= {name: settings_of(config) for name, config in self._data.by_name.items()}
        return [
            name for name, each in settings.items() if each["val_paths"] and not each["paths"] and name != MAIN_SOURCE
        ]

    @cached_property
    def _main_folder(self) -> PreparedFolder | None:
        """The one in `data.paths`. It need not have a source that is called main."""
        found = self._find(self._data) if self._data.kind in ("tokens", "files", "chat") else None
        return found[1] if found else None

    def _named(self, name: str) -> Part | None:
        """By the source's own paths."""
        if (config := self._data.by_name.get(name)) is None or (found := self._find(config)) is None:
            return None
        key, (path, folder, wanted) = source_key(name), found
        wanted = wanted or (next(iter(folder.sources)) if len(folder.sources) == 1 else name)
        if wanted not in folder.sources:
            raise UserError(
                f"{key}.paths: {folder.name} has no source '{wanted}'. Name one, as in "
                f"{format_choices(f'{folder.name}/{each}' for each in folder.sources)}."
            )
        _check_unchanged(key, config, path, folder.sources[wanted]["settings"])
        return Part(folder, wanted)

    def _find(self, config: SourceConfig) -> tuple[str, PreparedFolder, str | None] | None:
        """The first path that is a prepared folder or FOLDER/SOURCE, its folder, and the source that it names."""
        paths = [path for path in config.paths + config.val_paths if not is_url(path) or config.kind == "tokens"]
        for path in filter(None, paths[:_MOST_PROBED]):
            if folder := self._folder(path):
                return path, folder, None
            parent, _, last = path.rstrip("/").rpartition("/")
            may_be_source = parent and not parent.endswith("/") and "." not in last
            if may_be_source and not Path(path).expanduser().exists() and (folder := self._folder(parent)):
                return path, folder, last
        return None

    def _beside_main(self, name: str) -> Part | None:
        """The main folder also stands for sources that are undefined, or still as it found them."""
        config, folder = self._data.by_name.get(name), None if name == MAIN_SOURCE else self._main_folder
        stored = folder.sources if folder else {}
        if (
            folder
            and name in stored
            and (not config or stored[name]["settings"].items() <= settings_of(config).items())
        ):
            return Part(folder, name)
        if config is None:
            known = format_choices({**self._data.by_name, **stored})
            raise UserError(f"There is no source '{name}'. Use {known}, or define data.sources.{name}.")
        return None

    def _folder(self, path: str) -> PreparedFolder | None:
        if path not in self._folders:
            self._folders[path] = open_prepared(path, self._cache, self._report)
        return self._folders[path]


def settings_of(config: SourceConfig) -> dict[str, Any]:
    return {each.name: getattr(config, each.name) for each in fields(SourceConfig) if each.name != "retrieval"}


def _test_files_in(folder: PreparedFolder, source: str) -> list[str]:
    """List the validation and test files that version 1 of the readers has put among a source's training text."""
    settings = folder.sources[source]["settings"]
    if settings.get("reader_version", FIRST_READER_VERSION) != FIRST_READER_VERSION or not settings["paths"]:
        return []
    names = folder.training_inputs(source)
    root = commonprefix(names).rpartition("/")[0]  # noqa: RUF071  (the names may be URLs)
    paths = {name.removeprefix(f"{root}/"): name for name in names}
    reader = TextReader("data", SourceConfig(extensions=settings.get("extensions", [])))
    splits = find_splits(paths, {path for path in paths if reader.format(path) in PLAIN_FORMATS})
    named = {Path(path).name for path in settings["paths"]}
    found = [paths[path] for path, split in splits.items() if split != TRAIN_SPLIT and Path(path).name not in named]
    return sorted(found) if len(found) < len(names) else []


def _check_unchanged(key: str, config: SourceConfig, path: str, then: dict[str, Any]) -> None:
    others = config.paths + ([] if config.val_paths == then["val_paths"] else config.val_paths)
    if set(others) - {path}:
        raise UserError(
            f"{key}: {path} is a prepared folder, which has its own held-out text and must be the only path of its "
            "source. Give the others a source of their own, and mix the two."
        )
    if config.ignore_fields not in ([], then.get("ignore_fields")):
        raise UserError(f"{key}.ignore_fields cannot change {path}. Drop the setting, or prepare it again with it.")
    for name in ("val_fraction", "max_tokens"):
        if getattr(config, name) not in (None, then[name]):
            raise UserError(
                f"{key}.{name}={getattr(config, name)} cannot change {path}, which was prepared with "
                f"{name}={'null' if then[name] is None else then[name]}. Drop the setting, or prepare it again."
            )
