"""Tracing each setting of the running Hydra job to the file or the override that wrote it."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, cast

from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra._internal.config_repository import CachingConfigRepository, ConfigRepository
from hydra._internal.config_search_path_impl import ConfigSearchPathImpl
from hydra._internal.defaults_list import create_defaults_list
from hydra.core.default_element import GroupDefault, ResultDefault
from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override
from hydra.plugins.config_source import ConfigResult
from omegaconf import OmegaConf

from gptoss_train.config.stated import USER, ConfigProvenance, StatedKeys, enclosing_entries
from gptoss_train.config.tree import flatten, is_under, with_parent_keys
from gptoss_train.errors import UserError
from gptoss_train.secrets import redact_settings

_PACKAGE = Path(__file__).resolve().parents[1]
CONF_DIR = _PACKAGE / "conf" if (_PACKAGE / "conf").is_dir() else _PACKAGE.parent / "conf"  # a wheel, or a checkout

# Any other file in these folders is the user's own, who has put it into a checkout.
PRESETS = {
    "data": {"chat", "files", "fineweb_edu", "hub", "pg19", "stdlib", "tokens"},
    "experiment": {
        "extend_20b_8xh100", "extend_base_20b", "gpt_oss_120b_64xh100", "gpt_oss_20b_32xh100", "gpt_oss_20b_8xh100",
        "gpt_oss_20b_muon_8xh100", "lite_502m_1xh100", "retrieval", "retrieval_131k", "retrieval_4_keys",
        "serve_20b_8xh100",
    },
    "model": {"gpt_oss_120b", "gpt_oss_20b", "lite_502m", "tiny"},
    "optimizer": {"adamw", "muon", "tuned/adamw_quickstart", "tuned/muon_quickstart"},
    "recipe": {"extend_131k", "long_131k", "quickstart"},
    "tokenizer": {"bpe", "hf", "o200k_harmony"},
}  # fmt: skip


def job_overrides() -> list[str]:
    """Return the running job's overrides as they were typed. Once interpolated, they may no longer parse."""
    return cast(list[str], OmegaConf.to_container(HydraConfig.get().overrides.task, resolve=False))


def trace() -> StatedKeys:
    """Return what the user stated for the running job, and where all its settings came from."""
    job = HydraConfig.get()
    search_path = ConfigSearchPathImpl()
    for source in job.runtime.config_sources:
        search_path.append(source.provider, f"{source.schema}://{source.path}")
    repository = CachingConfigRepository(ConfigRepository(search_path))
    overrides = OverridesParser.create().parse_overrides(job_overrides())
    listed = create_defaults_list(repository, job.job.config_name, overrides, prepend_hydra=False, skip_missing=False)
    loaded = [(each, repository.load_config(str(each.config_path))) for each in listed.defaults]
    files = [(each, result) for each, result in loaded if result and not _is_schema(each, result)]
    own = {USER, *(str(each.config_path) for each, result in files if not _is_ours(each, result))}
    for each, result in files:
        if _is_ours(each, result):
            _check_hides_nothing(str(each.config_path), repository)

    choosers = {group: str(each.config_path) for each, result in files for group in _overridden_groups(result)}
    choosers |= {each.key_or_group: USER for each in overrides if each not in listed.config_overrides}
    writers: dict[str, str] = {}
    own_values = {}
    for each, result in files:
        file = str(each.config_path)
        embedded = ConfigLoaderImpl._embed_result_config(result, each.package).config
        content = cast(dict[str, Any], OmegaConf.to_container(embedded, resolve=False))
        _write(writers, content, file)
        if file in own:
            own_values[file] = redact_settings({key: value for key, value in flatten(content) if key in writers})
    own_stages = [key.split(".")[1] for key, writer in writers.items() if writer in own and key.startswith("stages.")]
    removed, assumed = _apply(writers, listed.config_overrides)

    choices = {group: option for group, option in job.runtime.choices.items() if not group.startswith("hydra/")}
    chosen_by = {str(each.config_path): _chooser(each, choosers, choices) for each, _ in files}
    chosen_by = {file: USER if chooser in own else chooser for file, chooser in chosen_by.items()}
    keys = {key for key, writer in writers.items() if writer in own}
    groups = {group for group, chooser in choosers.items() if chooser in own}
    return StatedKeys(
        keys=frozenset(keys | groups),
        whole=frozenset(removed),
        provenance=ConfigProvenance(writers, chosen_by, choices, sorted(own - {USER}), own_values),
        user_file_stages=tuple(dict.fromkeys(own_stages)),
        assumed=frozenset(assumed),
    )


def _is_schema(default: ResultDefault, result: ConfigResult) -> bool:
    return result.is_schema_source and str(default.config_path).endswith("_schema")


def _is_ours(default: ResultDefault, result: ConfigResult) -> bool:
    group, _, option = str(default.config_path).removesuffix(".yaml").partition("/")
    in_our_folder = Path(result.path.removeprefix("file://")).resolve() == CONF_DIR.resolve()
    return in_our_folder and (not option or option in PRESETS.get(group, ()))


def _check_hides_nothing(preset: str, repository: CachingConfigRepository) -> None:
    """Refuse a file of the user's that differs from our preset of the same name, which Hydra takes in its place."""
    if "/" not in preset:
        return
    ours, *others = (each for each in repository.get_sources() if each.is_config(preset))
    for source in others:
        if source.load_config(preset).config != ours.load_config(preset).config:
            raise UserError(
                f"{source.path}/{preset}.yaml has the name of a preset of ours, which would be used in its place. "
                "Give the file another name."
            )


def _overridden_groups(result: ConfigResult) -> list[str]:
    defaults = [each for each in result.defaults_list or () if isinstance(each, GroupDefault)]
    return [str(each.group).lstrip("/") for each in defaults if each.override]


def _chooser(default: ResultDefault, choosers: dict[str, str], choices: dict[str, Any]) -> str | None:
    """Return the file or the user that brought a file in, or None if a command's own defaults did."""
    group, _, option = str(default.config_path).partition("/")
    if choices.get(group) == option:
        return choosers.get(group)
    return default.parent if default.parent and "/" in default.parent else None


def _apply(writers: dict[str, str], overrides: list[Override]) -> tuple[set[str], set[str]]:
    """Note the overrides in `writers`. Returns the keys that they remove, and the entries that they assume."""
    removed: set[str] = set()
    assumed: set[str] = set()
    for override in overrides:
        key = override.key_or_group
        if not override.is_add() and not override.is_force_add():
            assumed |= set(enclosing_entries(key)) - with_parent_keys(writers)
        if override.is_delete():
            removed.add(key)
            for each in [each for each in writers if is_under(each, key)]:
                del writers[each]
        else:
            _write(writers, {key: override.value()}, USER)
    return removed, assumed


def _write(writers: dict[str, str], content: Any, writer: str) -> None:
    for key in _keys(content):
        if not is_under(key, "hydra") and "defaults" not in key.split(".")[:2]:
            writers.pop(key, None)
            writers[key] = writer


def _keys(content: dict[str, Any], prefix: str = "") -> Iterator[str]:
    """Yield the dotted key of each value, and of each empty entry."""
    for name, value in content.items():
        if isinstance(value, dict) and value:
            yield from _keys(value, f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}"
