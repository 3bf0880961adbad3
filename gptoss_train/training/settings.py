"""The settings of a launch: the command's for a new run, and otherwise the run's own with what the user states.

Importing this module does not import torch, so that a new run's bad settings are refused at once.
"""

from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from gptoss_train import secrets
from gptoss_train.config.resume import (
    PER_LAUNCH_KEYS,
    LaunchHardware,
    RunSettings,
    find_removed_entries,
    is_layout_key,
    merge_resumed_settings,
)
from gptoss_train.config.stated import StatedKeys
from gptoss_train.config.stated_checks import check_entries_exist, check_new_run_settings, check_resume_changes
from gptoss_train.config.train import TrainConfig
from gptoss_train.config.tree import flatten, is_under, with_parent_keys
from gptoss_train.errors import UserError

if TYPE_CHECKING:
    from gptoss_train.run.selection import SavedManifest


@dataclass(frozen=True)
class LaunchRequest:
    """What a command asks for, whether or not its run has begun."""

    config: TrainConfig
    stated: StatedKeys
    hardware: LaunchHardware | None = None  # None for a command that does not train


@dataclass(frozen=True)
class LaunchSettings:
    request: LaunchRequest
    config: TrainConfig  # what the run trains under
    to_store: RunSettings
    step: int = -1  # of the checkpoint whose settings these go on from
    kept: dict[str, Any] = field(default_factory=dict)  # the run's own values, where the command would have others
    changed: dict[str, tuple[Any, Any]] = field(default_factory=dict)  # each value before and now, as they are stored
    unnamed_code: list[str] = field(
        default_factory=list
    )  # code that only the run names, which is therefore never imported
    amendment: str | None = None  # the settings that were read in place of the checkpoint's
    has_moved: bool = False  # whether a run that uploads is in another folder than it was

    def are_new(self, is_finished: bool) -> bool:
        """Return whether the next launch must find these settings. A finished run has no use for a layout."""
        stated = () if is_finished else self.request.stated
        return self.has_moved or any(key in stated or not is_layout_key(key) for key in self.changed)


class RestartLaunch(Exception):
    """The run turned out to have settings of its own that the launch must be set up with. All ranks raise it."""

    def __init__(self, settings: LaunchSettings) -> None:
        super().__init__("the launch starts again with the run's own settings")
        self.settings = settings


def may_have_checkpoint(config: TrainConfig) -> bool:
    """Return whether there is any place to look for a checkpoint."""
    return bool(config.resume_from or config.checkpoint.upload or Path(config.run.dir).expanduser().exists())


def resolve_settings(request: LaunchRequest) -> LaunchSettings:
    """Return the checked settings of a launch. A store is asked only if the command cannot stand by itself."""
    request.config.check_job()
    if settings := _after_newest(request, in_store=False):
        return settings
    try:
        return settings_for_new_run(request)
    except UserError:
        if settings := _after_newest(request, in_store=True):
            return settings
        raise


def check_command(config: TrainConfig, stated: StatedKeys) -> None:
    """Refuse settings that are wrong by themselves, unless those of the run that they go on with make them right."""
    try:
        _check_alone(config, stated)
    except UserError:
        config.check_job()
        if not _after_newest(LaunchRequest(config, stated), in_store=True):
            raise


def settings_for_new_run(request: LaunchRequest) -> LaunchSettings:
    """Return the command's own settings, checked."""
    config, stated = request.config, request.stated
    _check_alone(config, stated)
    if config.resume_from is None:
        check_new_run_settings(config, stated)
    removed = find_removed_entries(config, stated)
    to_store = RunSettings(asdict(config), stated.provenance, request.hardware, removed, _uploads_from(config))
    return LaunchSettings(request, config, to_store)


def settings_for_resume(saved: "SavedManifest", request: LaunchRequest, is_branch: bool) -> LaunchSettings:
    """Return the checked settings with which a run goes on from a checkpoint."""
    from gptoss_train.run.stored_settings import read_amendment, read_run_settings

    amendment = None if is_branch else read_amendment(saved)
    stored = read_run_settings(saved, request.config, amendment)
    before = dict(flatten(secrets.redact_settings(stored.values)))
    given = dict(flatten(asdict(request.config)))
    check_entries_exist(request.stated, {*with_parent_keys(before), *stored.removed}, with_parent_keys(given))
    if not is_branch:  # a parent may be a stranger's, who is not to choose what is read from the environment
        stored = replace(stored, values=secrets.resolve_secrets(stored.values))
    config, to_store = merge_resumed_settings(stored, request.config, request.stated, request.hardware, is_branch)
    config.check()
    to_store = replace(to_store, uploads_from=_uploads_from(config))
    has_moved = not _is_same_folder(stored.uploads_from, to_store.uploads_from)
    if request.hardware:
        check_resume_changes(config, request.stated, stored)
        if has_moved and config.checkpoint.upload != request.config.checkpoint.upload:
            raise UserError(
                f"The run in {config.run.dir} was in {stored.uploads_from} when it uploaded to "
                f"{config.checkpoint.upload}. If it has moved, add checkpoint.upload={config.checkpoint.upload}. "
                "If it is a copy, give it another URL, or checkpoint.upload=null."
            )
    now, shown = dict(flatten(to_store.values)), dict(flatten(secrets.redact_settings(to_store.values)))
    kept = {key: shown[key] for key in now if now[key] != given.get(key) and (key in given or now[key] is not None)}
    pairs = {key: (before.get(key), shown.get(key)) for key in before | shown if not is_under(key, *PER_LAUNCH_KEYS)}
    changed = {key: pair for key, pair in pairs.items() if pair[0] != pair[1] and (key in before or _is_named(key))}
    unnamed = _unnamed_code(config, given)
    needed = {key: now[key] for key in kept if not is_under(key, *unnamed)}
    if request.hardware and (advice := secrets.describe_missing_secrets(needed)):
        raise UserError(f"The run's settings had a secret, which was not stored. {' '.join(advice)}")
    step = saved[1].training["progress"]["step"]
    return LaunchSettings(request, config, to_store, step, kept, changed, unnamed, amendment, has_moved)


def _uploads_from(config: TrainConfig) -> str | None:
    return str(Path(config.run.dir).expanduser().resolve()) if config.checkpoint.upload else None


def _is_same_folder(then: str | None, now: str | None) -> bool:
    """Return whether the folder is the recorded one, which an earlier release may have left relative."""
    if then is None or now is None:
        return True
    path = Path(then).expanduser()
    return path.resolve() == Path(now) or (not path.is_absolute() and now.endswith(f"/{path}"))


def _check_alone(config: TrainConfig, stated: StatedKeys) -> None:
    check_entries_exist(stated, (), with_parent_keys(dict(flatten(asdict(config)))))
    config.check()


def _after_newest(request: LaunchRequest, in_store: bool) -> LaunchSettings | None:
    config = request.config
    if not may_have_checkpoint(config):
        return None
    from gptoss_train.training.checkpoint_lookup import find_own_manifest, find_parent_manifest

    own = find_own_manifest(config, in_store)
    saved = own or find_parent_manifest(config, in_store)
    if saved is None or "history" not in saved[1].training:
        return None
    return settings_for_resume(saved, request, is_branch=own is None)


def _is_named(key: str) -> bool:
    """Return whether a key lies in an entry that the user names, and so is not merely newer than the run."""
    return is_under(key, "callbacks", "loss.terms", "data.sources", "stages")


def _unnamed_code(config: TrainConfig, given: dict[str, Any]) -> list[str]:
    """Return the callbacks and loss terms that have a `_target_` which only the run's stored settings name."""
    entries = {f"callbacks.{name}": entry for name, entry in config.callbacks.items()}
    entries |= {f"loss.terms.{name}": entry for name, entry in config.loss.terms.items()}
    return [
        key
        for key, entry in entries.items()
        if any("_target_" in f"{each} {value!r}" and given.get(each) != value for each, value in flatten({key: entry}))
    ]
