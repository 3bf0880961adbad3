"""The settings of a launch. A launch is one invocation of `gptoss train`, so a run that is resumed has several.

A new run gets the command's settings. A run that has begun keeps its own, which its checkpoints store, and only what
the command states is applied to them. A key is "stated" if the user typed it or wrote it in a file of their own.
A branch is a run that begins from the checkpoint, and so from the settings, of its parent, which `resume_from` names.

Importing this module does not import torch, so that a new run's bad settings are refused at once.
"""

from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from gptoss_train import secrets
from gptoss_train.config.parallelism import is_layout_key
from gptoss_train.config.resume import (
    PER_LAUNCH_KEYS,
    LaunchHardware,
    RunSettings,
    find_removed_entries,
    merge_resumed_settings,
)
from gptoss_train.config.stated import StatedKeys
from gptoss_train.config.stated_checks import check_entries_exist, check_new_run_settings, check_resume_changes
from gptoss_train.config.train import TrainConfig
from gptoss_train.config.tree import flatten, is_under, to_flat_dict, with_parent_keys
from gptoss_train.errors import UserError

if TYPE_CHECKING:
    from gptoss_train.run.selection import SavedManifest

# The sections whose entries the user names. A key that is new in any other section just comes from a newer release.
_USER_NAMED_SECTIONS = ("callbacks", "loss.terms", "data.sources", "stages")


@dataclass(frozen=True)
class LaunchRequest:
    """What a command asks for, whether or not its run has begun. `hardware` is None if the command does not train."""

    config: TrainConfig
    stated: StatedKeys
    hardware: LaunchHardware | None = None


@dataclass(frozen=True)
class LaunchSettings:
    """The checked settings of a launch, and how they relate to those of the checkpoint that it goes on from.

    Attributes:
        config: The settings that the run trains under.
        to_store: The same settings with a note of where each came from, as checkpoints will store them.
        step: The step of the checkpoint, or -1 for a new run.
        kept: The stored values that stay in force, although the command alone would give other values.
        changed: The old and the new value of each setting that changes, without secrets.
        unnamed_code: The callbacks and loss terms that only the stored settings name. They are never imported.
        amendment: The YAML that was read in place of the checkpoint's settings, if any. A launch that changes settings
            but saves no checkpoint leaves it in the run folder.
        has_moved: Whether the run has `checkpoint.upload`, and its folder is not the one that it last uploaded from.
    """

    request: LaunchRequest
    config: TrainConfig
    to_store: RunSettings
    step: int = -1
    kept: dict[str, Any] = field(default_factory=dict)
    changed: dict[str, tuple[Any, Any]] = field(default_factory=dict)
    unnamed_code: list[str] = field(default_factory=list)
    amendment: str | None = None
    has_moved: bool = False

    def has_changes_to_keep(self, is_finished: bool) -> bool:
        """Return whether this launch changes settings that later launches must keep, even if it saves no checkpoint."""
        if self.has_moved:
            return True
        for key in self.changed:
            if not is_layout_key(key):
                return True
            # A layout key (parallelism, micro-batch size and the like) is kept only if the user stated it, and a
            # finished run has no use for one.
            if key in self.request.stated and not is_finished:
                return True
        return False


class RestartLaunch(Exception):
    """Raised on all ranks when a checkpoint that was found late changes settings that the job was already set up with.

    The caller runs the job again with `settings`.
    """

    def __init__(self, settings: LaunchSettings) -> None:
        super().__init__("the launch starts again with the run's own settings")
        self.settings = settings


def may_have_checkpoint(config: TrainConfig) -> bool:
    """Return whether there is any place to look for a checkpoint."""
    if config.resume_from or config.checkpoint.upload:
        return True
    return Path(config.run.dir).expanduser().exists()


def resolve_settings(request: LaunchRequest) -> LaunchSettings:
    """Return the checked settings of a launch, merged with those of its checkpoint if it has one.

    An object store is searched for a checkpoint only if the command's settings are invalid without stored ones.
    """
    request.config.check_job()
    settings = _settings_from_newest_checkpoint(request, in_store=False)
    if settings:
        return settings
    try:
        return settings_for_new_run(request)
    except UserError:
        settings = _settings_from_newest_checkpoint(request, in_store=True)
        if settings:
            return settings
        raise


def check_command(config: TrainConfig, stated: StatedKeys) -> None:
    """Refuse a command's settings unless they are valid, by themselves or merged with those of its checkpoint."""
    try:
        _check_standalone(config, stated)
    except UserError:
        config.check_job()
        if not _settings_from_newest_checkpoint(LaunchRequest(config, stated), in_store=True):
            raise


def settings_for_new_run(request: LaunchRequest) -> LaunchSettings:
    """Check and return the command's own settings."""
    config = request.config
    stated = request.stated
    _check_standalone(config, stated)
    if config.resume_from is None:
        check_new_run_settings(config, stated)
    to_store = RunSettings(
        values=asdict(config),
        provenance=stated.provenance,
        hardware=request.hardware,
        removed=find_removed_entries(config, stated),
        uploads_from=_resolve_upload_folder(config),
    )
    return LaunchSettings(request, config, to_store)


def settings_for_resume(saved: "SavedManifest", request: LaunchRequest, is_branch: bool) -> LaunchSettings:
    """Apply the command's stated keys to the settings in a checkpoint, and check and return the result.

    The checkpoint is the run's own, or with `is_branch` its parent's.
    """
    from gptoss_train.run.resume import read_amendment, read_run_settings

    amendment = None if is_branch else read_amendment(saved)
    stored = read_run_settings(saved, request.config, amendment)
    old_values = _flatten_without_secrets(stored)
    command_values = to_flat_dict(request.config)
    stored_keys = {*with_parent_keys(old_values), *stored.removed}
    check_entries_exist(request.stated, stored_keys, with_parent_keys(command_values))

    # A parent may be a stranger's run, which must not choose what is read from the environment.
    if not is_branch:
        stored = replace(stored, values=secrets.resolve_secrets(stored.values))
    config, to_store = merge_resumed_settings(stored, request.config, request.stated, request.hardware, is_branch)
    config.check()
    to_store = replace(to_store, uploads_from=_resolve_upload_folder(config))
    has_moved = not _is_same_folder(stored.uploads_from, to_store.uploads_from)

    new_values = _flatten_without_secrets(to_store)
    kept = _find_kept_values(to_store, command_values)
    unnamed_code = _find_unnamed_code(config, command_values)
    # These checks concern only a command that trains.
    if request.hardware:
        check_resume_changes(config, request.stated, stored)
        if has_moved:
            _check_upload_is_stated(config, request.config, stored)
        _check_no_secret_is_missing(kept, unnamed_code)

    state = saved.state
    assert state is not None
    return LaunchSettings(
        request=request,
        config=config,
        to_store=to_store,
        step=state.step,
        kept={key: new_values[key] for key in kept},
        changed=_find_changes(old_values, new_values),
        unnamed_code=unnamed_code,
        amendment=amendment,
        has_moved=has_moved,
    )


def _settings_from_newest_checkpoint(request: LaunchRequest, in_store: bool) -> LaunchSettings | None:
    """Return the settings that follow from the run's newest checkpoint or else its parent's, or None without either.

    Object stores are searched only if `in_store` is set.
    """
    if not may_have_checkpoint(request.config):
        return None
    from gptoss_train.training.checkpoint_lookup import find_own_manifest, find_parent_manifest

    saved = find_own_manifest(request.config, in_store)
    is_branch = saved is None
    if is_branch:
        saved = find_parent_manifest(request.config, in_store)
    if saved is None or saved.state is None:
        return None
    return settings_for_resume(saved, request, is_branch)


def _check_standalone(config: TrainConfig, stated: StatedKeys) -> None:
    """Refuse settings that are wrong when no stored settings complete them."""
    check_entries_exist(stated, (), with_parent_keys(to_flat_dict(config)))
    config.check()


def _flatten_without_secrets(settings: RunSettings) -> dict[str, Any]:
    """Return settings under their dotted keys, in the form in which they are stored and shown."""
    return dict(flatten(secrets.redact_settings(settings.values)))


def _find_kept_values(settings: RunSettings, command_values: dict[str, Any]) -> dict[str, Any]:
    """Return the settings that differ from what the command alone would give. A missing key counts as None."""
    return {key: value for key, value in flatten(settings.values) if value != command_values.get(key)}


def _find_changes(old_values: dict[str, Any], new_values: dict[str, Any]) -> dict[str, tuple[Any, Any]]:
    """Return the old and the new value of each changed setting, apart from those that hold for one launch only."""
    changes = {}
    for key in old_values | new_values:
        is_from_newer_release = key not in old_values and not is_under(key, *_USER_NAMED_SECTIONS)
        if is_from_newer_release or is_under(key, *PER_LAUNCH_KEYS):
            continue
        old = old_values.get(key)
        new = new_values.get(key)
        if old != new:
            changes[key] = (old, new)
    return changes


def _find_unnamed_code(config: TrainConfig, command_values: dict[str, Any]) -> list[str]:
    """Return the keys of the callbacks and loss terms with a `_target_` that only the run's stored settings name."""
    entries = {f"callbacks.{name}": entry for name, entry in config.callbacks.items()}
    entries |= {f"loss.terms.{name}": entry for name, entry in config.loss.terms.items()}

    unnamed = []
    for entry_key, entry in entries.items():
        for key, value in flatten({entry_key: entry}):
            # Lists are not flattened, so a `_target_` may also lie within a value.
            names_code = "_target_" in key or "_target_" in repr(value)
            if names_code and command_values.get(key) != value:
                unnamed.append(entry_key)
                break
    return unnamed


def _check_no_secret_is_missing(kept: dict[str, Any], unnamed_code: list[str]) -> None:
    """Refuse to go on with a stored setting whose secret was left out when it was stored."""
    needed = {key: value for key, value in kept.items() if not is_under(key, *unnamed_code)}
    advice = secrets.describe_missing_secrets(needed)
    if advice:
        raise UserError(f"The run's settings had a secret, which was not stored. {' '.join(advice)}")


def _check_upload_is_stated(config: TrainConfig, command_config: TrainConfig, stored: RunSettings) -> None:
    """Refuse to upload from another folder to the stored URL, unless the command names it. The folder may be a copy."""
    url = config.checkpoint.upload
    if url != command_config.checkpoint.upload:
        raise UserError(
            f"The run in {config.run.dir} was in {stored.uploads_from} when it uploaded to {url}. If it has moved, "
            f"add checkpoint.upload={url}. If it is a copy, give it another URL, or checkpoint.upload=null."
        )


def _resolve_upload_folder(config: TrainConfig) -> str | None:
    """Return the absolute path of the run folder if the run uploads, and otherwise None."""
    if not config.checkpoint.upload:
        return None
    return str(Path(config.run.dir).expanduser().resolve())


def _is_same_folder(recorded: str | None, current: str | None) -> bool:
    """Return whether the run uploads from the recorded folder, which an earlier release may have left relative."""
    if recorded is None or current is None:
        return True
    path = Path(recorded).expanduser()
    if path.resolve() == Path(current):
        return True
    return not path.is_absolute() and current.endswith(f"/{path}")
