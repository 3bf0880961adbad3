"""Resolves the name of a source to raw inputs that need preparing, or to a source of a prepared folder.

A source is a prepared one if its paths name a prepared folder, or FOLDER/SOURCE. The folder in `data.paths`, the *main
folder*, also brings its other sources along, so that mixtures can name them without any further settings.

For a folder /data/mix that was prepared with the sources main and books:

    data.paths=[/data/mix]                        main is its main, and books is known too
    data.paths=[/data/mix/books]                  main is its books
    data.sources.novels.paths=[/data/mix/books]   novels is its books
"""

from collections.abc import Iterable
from dataclasses import fields
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from gptoss_train.config.data import MAIN_SOURCE, DataConfig, SourceConfig, source_key
from gptoss_train.data.cache import DataCache, digest
from gptoss_train.data.preparation.reader_v1_checks import (
    check_prepared_masks,
    check_text_has_no_masks,
    find_test_files,
)
from gptoss_train.data.sources.file_source import FileSource
from gptoss_train.data.sources.hub_source import HubSource
from gptoss_train.data.sources.input_types import DataSource
from gptoss_train.data.sources.splits import ALL_SPLITS
from gptoss_train.data.sources.stdlib_source import StdlibSource
from gptoss_train.data.sources.token_source import TokenSource
from gptoss_train.data.store.prepared_folder import PreparedFolder, PreparedSource, open_prepared_folder
from gptoss_train.errors import UserError
from gptoss_train.formatting import format_choices
from gptoss_train.remote.urls import is_url

# Probing each of many paths would be slow, and a prepared folder among the rest is refused when they are listed.
_MAX_PROBED_PATHS = 16


class _FolderMatch(NamedTuple):
    """A path of a source's settings that leads to a prepared folder."""

    path: str
    folder: PreparedFolder
    source_name: str | None  # It is set if the path has the form FOLDER/SOURCE.


class SourceResolver:
    """Opens sources by name. The files of each are listed once, when it is first asked for."""

    def __init__(self, data: DataConfig, cache: DataCache) -> None:
        self._data = data
        self._cache = cache
        self._raw_sources: dict[str, DataSource] = {}
        self._prepared_sources: dict[str, PreparedSource | None] = {}
        self._folders: dict[str, PreparedFolder | None] = {}

    def find_prepared(self, name: str) -> PreparedSource | None:
        """Return the prepared folder's source that `name` refers to, or None if it refers to raw inputs.

        Raises:
            UserError: If there is no such source, or its settings contradict the prepared folder that they name.
        """
        if name not in self._prepared_sources:
            self._prepared_sources[name] = self._find_by_paths(name) or self._find_in_main_folder(name)
        return self._prepared_sources[name]

    def open_raw(self, name: str) -> DataSource:
        """Open a source for which `find_prepared` returns None."""
        if name not in self._raw_sources:
            self._raw_sources[name] = self._make_raw_source(name)
        return self._raw_sources[name]

    def kind(self, name: str) -> str:
        """Return the kind of a source. For a prepared one, that is the kind of what it was prepared from."""
        prepared = self.find_prepared(name)
        return prepared.settings["kind"] if prepared else self._data.by_name[name].kind

    def split_key(self, name: str) -> str:
        """Return a cache key for what decides which text of a raw source is trained on, and which is held out."""
        config = self._data.by_name[name]
        return digest(self.open_raw(name).stamp, config.val_fraction, config.max_tokens)

    def list_held_out_only(self) -> list[str]:
        """List the sources that have `val_paths` and nothing to train on, including those of the main folder."""
        settings_by_name = {}
        if self._main_folder:
            for name in self._main_folder.sources:
                settings_by_name[name] = PreparedSource(self._main_folder, name).settings
        for name, config in self._data.by_name.items():
            settings_by_name[name] = source_settings(config)
        return [
            name
            for name, settings in settings_by_name.items()
            if settings["val_paths"] and not settings["paths"] and name != MAIN_SOURCE
        ]

    def report_splits(self, names: Iterable[str]) -> None:
        """Report which files of these sources are held out or left out because of their names."""
        for name in self._data.text_sources(names):
            source = self._find_file_source(name)
            if source is not None:
                for note in source.notes:
                    self._cache.report(note)

    def check_no_test_files_trained(self, names: Iterable[str]) -> None:
        """Refuse a run or a prepared folder that trains on test files, because reader version 1 knew no splits.

        The user can go on with the same text by setting the source's `split` to all.
        """
        for name in self._data.text_sources(names):
            if self._data.settings_of(name).split == ALL_SPLITS:
                continue

            key = self._settings_key(name)
            prepared = self.find_prepared(name)
            if prepared:
                test_files = find_test_files(prepared)
                cause = (
                    f"{prepared.folder.name} was prepared by a release that took every file of a folder for training"
                )
                advice = "prepare the folder again, and start a new run.dir"
            else:
                source = self._find_file_source(name)
                test_files = source.trained_test_files if source else []
                cause = f"This run began under a release that took every file of {key}.paths for training"
                advice = "start a new run.dir, with init_from to keep the weights"
            if test_files:
                raise UserError(
                    f"{cause}, and so also {len(test_files):,} validation or test file(s), such as {test_files[0]}. "
                    "A model that has trained on them cannot be scored on them. To go on with the same rows, add "
                    f"{key}.split=all. To train without those files, {advice}."
                )

    def check_loss_masks_applied(self, names: Iterable[str]) -> None:
        """Refuse a new run whose tokens may come from reader version 1, if the inputs have loss masks."""
        for name in self._data.text_sources(names):
            config = self._data.settings_of(name)
            if config.is_first_reader:
                continue

            key = self._settings_key(name)
            prepared = self.find_prepared(name)
            if prepared:
                check_prepared_masks(key, prepared, self._cache)
            elif config.kind == "files" and (source := self._find_file_source(name)):
                check_text_has_no_masks(key, config, source, self._cache)

    def _settings_key(self, name: str) -> str:
        """Return a source's key in the settings. A source that only the main folder has gets the main source's."""
        return source_key(name if name in self._data.by_name else MAIN_SOURCE)

    def _make_raw_source(self, name: str) -> DataSource:
        """Open a source with the reader for its kind. This lists its files, and refuses paths that are missing."""
        key = source_key(name)
        config = self._data.by_name[name]
        if config.dataset:
            return HubSource(key, config, self._cache.root, self._cache.report)
        if config.kind in ("files", "chat"):
            return FileSource(key, config, self._cache.root)
        if config.kind == "tokens":
            return TokenSource(key, config, self._cache.root, self._cache.report)
        return StdlibSource()

    def _find_file_source(self, name: str) -> FileSource | None:
        """Return a source if it is made of raw files of text or of conversations."""
        if self.find_prepared(name):
            return None
        source = self.open_raw(name)
        return source if isinstance(source, FileSource) else None

    @cached_property
    def _main_folder(self) -> PreparedFolder | None:
        """The prepared folder in `data.paths`. It need not have a source that is called main."""
        if self._data.kind not in ("tokens", "files", "chat"):
            return None
        match = self._match_folder(self._data)
        return match.folder if match else None

    def _find_by_paths(self, name: str) -> PreparedSource | None:
        """Return the prepared source that a source's own paths name."""
        config = self._data.by_name.get(name)
        match = None if config is None else self._match_folder(config)
        if config is None or match is None:
            return None

        folder = match.folder
        if match.source_name:
            stored_name = match.source_name
        elif len(folder.sources) == 1:
            (stored_name,) = folder.sources
        else:
            stored_name = name

        key = source_key(name)
        if stored_name not in folder.sources:
            choices = format_choices(f"{folder.name}/{choice}" for choice in folder.sources)
            raise UserError(f"{key}.paths: {folder.name} has no source '{stored_name}'. Name one, as in {choices}.")

        prepared = PreparedSource(folder, stored_name)
        _check_settings_fit_folder(key, config, match.path, prepared.settings)
        return prepared

    def _find_in_main_folder(self, name: str) -> PreparedSource | None:
        """Return the main folder's source of this name, unless the settings define it differently.

        The settings may still have the definition from which the folder's source was prepared. The folder then stands
        in for it, so the same settings work before and after `prepare out=`.
        """
        config = self._data.by_name.get(name)
        folder = None if name == MAIN_SOURCE else self._main_folder
        if folder and name in folder.sources:
            prepared = PreparedSource(folder, name)
            if not config or prepared.stored_settings.items() <= source_settings(config).items():
                return prepared
        if config is None:
            known_names = dict.fromkeys(self._data.by_name)
            if folder:
                known_names |= dict.fromkeys(folder.sources)
            raise UserError(
                f"There is no source '{name}'. Use {format_choices(known_names)}, or define data.sources.{name}."
            )
        return None

    def _match_folder(self, config: SourceConfig) -> _FolderMatch | None:
        """Find the first of a source's paths that is a prepared folder, or has the form FOLDER/SOURCE."""
        paths = config.paths + config.val_paths
        if config.kind != "tokens":
            paths = [path for path in paths if not is_url(path)]
        for path in filter(None, paths[:_MAX_PROBED_PATHS]):
            folder = self._open_folder(path)
            if folder:
                return _FolderMatch(path, folder, source_name=None)

            parent, _, last_part = path.rstrip("/").rpartition("/")
            may_name_source = parent and not parent.endswith("/") and "." not in last_part
            if may_name_source and not Path(path).expanduser().exists():
                folder = self._open_folder(parent)
                if folder:
                    return _FolderMatch(path, folder, source_name=last_part)
        return None

    def _open_folder(self, path: str) -> PreparedFolder | None:
        """Return the prepared folder at `path`, or None. Each path is probed once."""
        if path not in self._folders:
            self._folders[path] = open_prepared_folder(path, self._cache)
        return self._folders[path]


def source_settings(config: SourceConfig) -> dict[str, Any]:
    """Return a source's settings in the form in which a prepared folder stores them."""
    names = [field.name for field in fields(SourceConfig) if field.name != "retrieval"]
    return {name: getattr(config, name) for name in names}


def _check_settings_fit_folder(
    key: str,
    config: SourceConfig,
    path: str,
    stored: dict[str, Any],
) -> None:
    """Refuse settings that ask for anything other than what the prepared source at `path` was made with.

    Args:
        key: The source's key in the settings, for the error.
        config: The source's settings in this run.
        path: The one of its paths that leads to the prepared folder.
        stored: The settings that the source was prepared with.
    """
    given_paths = set(config.paths)
    if config.val_paths != stored["val_paths"]:
        given_paths.update(config.val_paths)
    if given_paths - {path}:
        raise UserError(
            f"{key}: {path} is a prepared folder, which has its own held-out text and must be the only path of its "
            "source. Give the others a source of their own, and mix the two."
        )

    if config.ignore_fields and config.ignore_fields != stored["ignore_fields"]:
        raise UserError(f"{key}.ignore_fields cannot change {path}. Drop the setting, or prepare it again with it.")

    for name in ("val_fraction", "max_tokens"):
        value = getattr(config, name)
        if value is not None and value != stored[name]:
            stored_value = "null" if stored[name] is None else stored[name]
            raise UserError(
                f"{key}.{name}={value} cannot change {path}, which was prepared with "
                f"{name}={stored_value}. Drop the setting, or prepare it again."
            )
