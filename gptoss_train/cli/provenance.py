"""Traces each setting of the running Hydra job to the file or the override that wrote it.

Hydra hands over only the merged values. To tell which of them the user set explicitly (*stated*, as `config/stated.py`
calls it), we go through the job's defaults list again: first its files in the order in which Hydra merges them, and
then the command line's overrides.

A key's *writer* is the file that last set it. A file's *chooser* is the file that selected it from its config group, or
that included it. Either is `USER` for the command line.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra._internal.config_repository import CachingConfigRepository, ConfigRepository
from hydra._internal.config_search_path_impl import ConfigSearchPathImpl
from hydra._internal.defaults_list import create_defaults_list
from hydra.core.default_element import GroupDefault, ResultDefault
from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.types import Override
from hydra.plugins.config_source import ConfigResult
from omegaconf import OmegaConf

from gptoss_train.cli.overrides import parse_overrides
from gptoss_train.config.stated import USER, ConfigProvenance, StatedKeys, enclosing_entries
from gptoss_train.config.tree import flatten, is_under, with_parent_keys
from gptoss_train.errors import UserError
from gptoss_train.secrets import redact_settings

# conf/ lies inside the package in a wheel, and beside it in a checkout.
_PACKAGE_DIR = Path(__file__).resolve().parents[1]
CONF_DIR = _PACKAGE_DIR / "conf" if (_PACKAGE_DIR / "conf").is_dir() else _PACKAGE_DIR.parent / "conf"

PRESETS = {
    "data": {"chat", "files", "fineweb_edu", "hub", "pg19", "stdlib", "tokens"},
    "experiment": {
        "adapt_120b_1gpu",
        "adapt_20b_1gpu",
        "extend_20b_8xh100",
        "extend_base_20b",
        "gpt_oss_120b_512xh100",
        "gpt_oss_120b_64xh100",
        "gpt_oss_20b_32xh100",
        "gpt_oss_20b_8xh100",
        "gpt_oss_20b_muon_8xh100",
        "lite_502m_1xh100",
        "prune_20b_8xh100",
        "retrieval",
        "retrieval_131k",
        "retrieval_4_keys",
        "serve_20b_8xh100",
    },
    "model": {"gpt_oss_120b", "gpt_oss_20b", "lite_502m", "tiny"},
    "optimizer": {"adamw", "muon", "tuned/adamw_quickstart", "tuned/muon_quickstart"},
    "recipe": {"extend_131k", "heal", "long_131k", "quickstart"},
    "tokenizer": {"bpe", "hf", "o200k_harmony"},
}
"""The options that we ship in each config group. Any other file in conf/ was put there by the user."""


@dataclass(frozen=True)
class _ConfigFile:
    """One entry of a job's defaults list, with what Hydra loaded for it."""

    default: ResultDefault
    loaded: ConfigResult

    @property
    def name(self) -> str:
        """The file's place in its config folder, such as `recipe/quickstart`."""
        return str(self.default.config_path)

    def is_schema(self) -> bool:
        """Return whether this is a command's dataclass, which the defaults list names like a file."""
        return self.loaded.is_schema_source and self.name.endswith("_schema")

    def is_preset(self) -> bool:
        """Return whether we ship this file, as an option of a group or as a command's top-level config."""
        group, _, option = self.name.removesuffix(".yaml").partition("/")
        folder = Path(self.loaded.path.removeprefix("file://"))
        is_in_conf_dir = folder.resolve() == CONF_DIR.resolve()
        return is_in_conf_dir and (not option or option in PRESETS.get(group, ()))

    def content(self) -> dict[str, Any]:
        """Return the file's nested values under their full keys, with interpolations as they are written."""
        embedded = ConfigLoaderImpl._embed_result_config(self.loaded, self.default.package).config
        return cast(dict[str, Any], OmegaConf.to_container(embedded, resolve=False))

    def overridden_groups(self) -> list[str]:
        """Return the config groups from which the file chooses with `- override /GROUP: OPTION`."""
        groups = []
        for entry in self.loaded.defaults_list or []:
            if isinstance(entry, GroupDefault) and entry.override:
                groups.append(str(entry.group).lstrip("/"))
        return groups


def job_overrides() -> list[str]:
    """Return the running job's overrides as they were typed. Once interpolated, they might not parse."""
    return cast(list[str], OmegaConf.to_container(HydraConfig.get().overrides.task, resolve=False))


def typed_keys() -> set[str]:
    """Return the keys and the config groups on the running job's command line."""
    return {override.key_or_group for override in parse_overrides(job_overrides())}


def trace_stated_keys() -> StatedKeys:
    """Return what the user stated for the running job, and where all its settings came from."""
    overrides = parse_overrides(job_overrides())
    files, value_overrides = _load_defaults_list(overrides)
    user_files = {file.name for file in files if not file.is_preset()}
    user_writers = user_files | {USER}

    # Hydra merges the files in this order, and then applies the overrides.
    writers: dict[str, str] = {}
    user_values = {}
    for file in files:
        content = file.content()
        _record_writes(writers, content, file.name)
        if file.name in user_files:
            settings = {key: value for key, value in flatten(content) if key in writers}
            user_values[file.name] = redact_settings(settings)
    user_file_stages = _list_stages_written_by(writers, user_files)
    removed, assumed = _record_overrides(writers, value_overrides)

    group_overrides = [override for override in overrides if override not in value_overrides]
    group_choosers = _find_group_choosers(files, group_overrides)
    all_choices = HydraConfig.get().runtime.choices
    choices = {group: option for group, option in all_choices.items() if not group.startswith("hydra/")}
    file_choosers = {}
    for file in files:
        chooser = _find_chooser(file, group_choosers, choices)
        file_choosers[file.name] = USER if chooser in user_writers else chooser

    stated_keys = {key for key, writer in writers.items() if writer in user_writers}
    stated_groups = {group for group, chooser in group_choosers.items() if chooser in user_writers}
    return StatedKeys(
        keys=frozenset(stated_keys | stated_groups),
        whole=frozenset(removed),
        provenance=ConfigProvenance(
            writers=writers,
            files=file_choosers,
            choices=choices,
            own_files=sorted(user_files),
            own_values=user_values,
        ),
        user_file_stages=user_file_stages,
        assumed=frozenset(assumed),
    )


def _load_defaults_list(overrides: list[Override]) -> tuple[list[_ConfigFile], list[Override]]:
    """Return the running job's files in the order of merging, and its overrides of values, as opposed to groups."""
    job = HydraConfig.get()
    search_path = ConfigSearchPathImpl()
    for source in job.runtime.config_sources:
        search_path.append(source.provider, f"{source.schema}://{source.path}")
    repository = CachingConfigRepository(ConfigRepository(search_path))
    defaults_list = create_defaults_list(
        repository,
        job.job.config_name,
        overrides,
        prepend_hydra=False,
        skip_missing=False,
    )

    files = []
    for default in defaults_list.defaults:
        loaded = repository.load_config(str(default.config_path))
        if not loaded:
            continue
        file = _ConfigFile(default, loaded)
        if file.is_schema():
            continue
        if file.is_preset():
            _check_no_user_file_is_shadowed(file.name, repository)
        files.append(file)
    return files, defaults_list.config_overrides


def _check_no_user_file_is_shadowed(preset: str, repository: CachingConfigRepository) -> None:
    """Refuse a user's file that has the name of one of our presets and other content. Hydra would ignore it."""
    if "/" not in preset:
        return
    ours, *others = [source for source in repository.get_sources() if source.is_config(preset)]
    for source in others:
        if source.load_config(preset).config != ours.load_config(preset).config:
            raise UserError(
                f"{source.path}/{preset}.yaml has the name of a preset of ours, which would be used in its place. "
                "Give the file another name."
            )


def _find_group_choosers(files: list[_ConfigFile], group_overrides: list[Override]) -> dict[str, str]:
    """Return, for each config group whose default was overridden, the file that did so, or `USER`.

    The command line wins over a file, and a later file over an earlier one.
    """
    choosers = {}
    for file in files:
        for group in file.overridden_groups():
            choosers[group] = file.name
    for override in group_overrides:
        choosers[override.key_or_group] = USER
    return choosers


def _find_chooser(file: _ConfigFile, group_choosers: dict[str, str], choices: dict[str, Any]) -> str | None:
    """Return the file or `USER` that selected or included `file`, or None if a command's own defaults list did."""
    group, _, option = file.name.partition("/")
    if choices.get(group) == option:
        return group_choosers.get(group)
    # Another file's defaults list includes this one, as when an experiment is based on another.
    parent = file.default.parent
    return parent if parent and "/" in parent else None


def _list_stages_written_by(writers: dict[str, str], files: set[str]) -> tuple[str, ...]:
    """Return the names of the stages that have a key from one of `files`, in the order of those keys."""
    names = []
    for key, writer in writers.items():
        if writer not in files or not key.startswith("stages."):
            continue
        name = key.split(".")[1]
        if name not in names:
            names.append(name)
    return tuple(names)


def _record_overrides(writers: dict[str, str], overrides: list[Override]) -> tuple[set[str], set[str]]:
    """Record the command line's overrides in `writers`.

    Returns the keys that they remove, and the *assumed* entries: the stages, sources and the like that they change or
    remove though no file has them. Only a resumed run can have those.
    """
    removed: set[str] = set()
    assumed: set[str] = set()
    for override in overrides:
        key = override.key_or_group
        if not override.is_add() and not override.is_force_add():
            assumed |= set(enclosing_entries(key)) - with_parent_keys(writers)
        if not override.is_delete():
            _record_writes(writers, {key: override.value()}, USER)
            continue
        removed.add(key)
        for written_key in list(writers):
            if is_under(written_key, key):
                del writers[written_key]
    return removed, assumed


def _record_writes(writers: dict[str, str], content: dict[str, Any], writer: str) -> None:
    """Make `writer` the newest writer of each setting in nested `content`.

    A key that is written again moves to the end of `writers`, whose order is that of the last writes.
    """
    for key in _written_keys(content):
        belongs_to_hydra = is_under(key, "hydra") or "defaults" in key.split(".")[:2]
        if not belongs_to_hydra:
            writers.pop(key, None)
            writers[key] = writer


def _written_keys(content: dict[str, Any], prefix: str = "") -> Iterator[str]:
    """Yield the dotted key of each value in nested dicts. Unlike `flatten`, it counts an empty entry too."""
    for name, value in content.items():
        if isinstance(value, dict) and value:
            yield from _written_keys(value, f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}"
