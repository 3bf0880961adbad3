"""Merges a run's stored settings with those of the command that resumes it, or that branches a new run from it.

Every checkpoint stores all the settings, so a resume needs only `run.dir`. The stored ones hold, except where the user
*states* a setting, that is, gives it explicitly. A preset (a file that we ship in conf/) changes them only if it is
newly chosen, and a file of the user's only where it was edited. What belongs to one launch, such as `run.stop_at_step`,
always comes from the command.

`resume_changes.py` decides which keys the command changes. This module merges the two trees of settings accordingly.
An *entry* is a section whose name the user chooses, such as a stage. The *user's code* is callbacks and loss terms.
"""

from dataclasses import asdict, dataclass, field, fields, replace
from typing import Any, TypeVar

from gptoss_train.config.data import SourceConfig
from gptoss_train.config.resume_changes import (
    ResumeChanges,
    ResumeInputs,
    ResumeSide,
    find_changes,
    group_of,
)
from gptoss_train.config.stages import sort_stages
from gptoss_train.config.stated import ConfigProvenance, StatedKeys, is_entry
from gptoss_train.config.train import TrainConfig
from gptoss_train.config.tree import flatten, is_under, to_flat_dict, with_parent_keys
from gptoss_train.config.validation import settings_from_dict
from gptoss_train.secrets import USER_CODE_SECTIONS

C = TypeVar("C", bound=TrainConfig)

PER_LAUNCH_KEYS = ("run.dir", "run.until", "run.stop_at_step", "run.max_minutes", "profile", "device")
"""The settings that hold for one invocation only, and that a resume therefore never takes from the run."""

IN_PYTHON_KEY = "_in_python_"
"""Marks a loss term that a program gave to `train` as an object, and that no settings can build."""

# The keys that a branch does not inherit. Its parent may be a stranger's run, so it takes over no code to run and no
# place to write to.
_KEYS_NOT_INHERITED = (
    "resume_from",
    "checkpoint.upload",
    "wandb.project",
    "wandb.entity",
    "wandb.name",
    "callbacks",
    "eval.task_dir",
)

# The keys that describe a source. Its reader version is not among them, since a run keeps that for good.
_SOURCE_KEYS = {source_field.name for source_field in fields(SourceConfig)} - {"reader_version"}


@dataclass(frozen=True)
class LaunchHardware:
    """The world size and the kind of device, which decide whether stored parallelism settings still apply."""

    ranks: int
    device: str | None
    """`cpu` or `cuda`, or None if it was not recorded."""

    def matches(self, other: "LaunchHardware") -> bool:
        """Return whether a layout for one launch suits the other. An unknown device matches any."""
        is_same_device = self.device is None or other.device is None or self.device == other.device
        return self.ranks == other.ranks and is_same_device


@dataclass(frozen=True)
class RunSettings:
    """All the settings that a run was trained under, and where they came from. Checkpoints store these fields."""

    values: dict[str, Any]
    """The nested settings, as `asdict` gives them."""
    provenance: ConfigProvenance = field(default_factory=ConfigProvenance)
    hardware: LaunchHardware | None = None
    """What the launch that stored these settings ran on, if that is known."""
    removed: list[str] = field(default_factory=list)
    """The entries that the user has taken out, so that a command which removes them can be repeated."""
    uploads_from: str | None = None
    """The run's local folder, if `checkpoint.upload` is set. A resume compares it, to notice a moved or copied run.
    It is absolute, except that an earlier release stored it as typed."""


def merge_resumed_settings(
    stored: RunSettings, config: C, stated: StatedKeys, hardware: LaunchHardware | None, is_branch: bool = False
) -> tuple[C, RunSettings]:
    """Apply what a command states to the stored settings of a run.

    Args:
        stored: The run's settings, from its checkpoint.
        config: The command's settings. Those that `train` lacks, such as `out` of `prepare`, stay as they are.
        stated: What the command states.
        hardware: What this launch runs on, or None for a command that does not train.
        is_branch: Whether the command begins a new run from that checkpoint.

    Returns:
        The merged settings as a config to run with, and as a record to store.
    """
    command_values = train_config_to_dict(config)
    always_from_command = (*stated.whole, *PER_LAUNCH_KEYS)
    if is_branch:
        always_from_command += _KEYS_NOT_INHERITED
    is_same_hardware = hardware and stored.hardware and hardware.matches(stored.hardware)
    inputs = ResumeInputs(
        run=_make_side(stored.values, stored.provenance),
        command=_make_side(command_values, stated.provenance),
        stated=stated,
        always_from_command=always_from_command,
        is_new_hardware=not is_same_hardware,
    )
    changes = find_changes(inputs)

    values = _merge_section(stored.values, command_values, prefix="", inputs=inputs, changes=changes)
    stage_order = _merge_stage_order(list(values["stages"]), inputs, changes)
    values["stages"] = {name: values["stages"][name] for name in stage_order}
    merged = _build_config(values, stated)

    to_store = RunSettings(
        values=asdict(merged),
        provenance=_merge_provenance(values, inputs, changes),
        hardware=hardware,
        removed=sorted({*stored.removed, *find_removed_entries(config, stated)}),
    )
    return replace(config, **vars(merged)), to_store


def train_config_to_dict(config: TrainConfig) -> dict[str, Any]:
    """Return the nested settings of `train`, without those that a command such as `prepare` adds."""
    values = asdict(config)
    return {train_field.name: values[train_field.name] for train_field in fields(TrainConfig)}


def find_removed_entries(config: TrainConfig, stated: StatedKeys) -> list[str]:
    """Return the keys of the stages, sources and other entries that the user has taken out of `config`."""
    present = with_parent_keys(to_flat_dict(config))
    return sorted(key for key in stated.whole if is_entry(key) and key not in present)


def _make_side(values: dict[str, Any], provenance: ConfigProvenance) -> ResumeSide:
    return ResumeSide(dict(flatten(values)), list(values["stages"]), provenance)


def _merge_section(
    run: dict[str, Any], command: dict[str, Any], prefix: str, inputs: ResumeInputs, changes: ResumeChanges
) -> dict[str, Any]:
    """Merge the run's and the command's nested values of one section, and of the sections inside it.

    `prefix` is what the section's dotted keys begin with, such as `stages.extend.`. It is empty at the top level.
    """
    redefined = _find_redefined_names(run, command, prefix, changes)
    is_user_code = _is_user_code(prefix)

    merged = {}
    for name in run | command:
        key = f"{prefix}{name}"
        if name in redefined or is_under(key, *inputs.always_from_command):
            # The command decides, also by leaving the key out.
            if name in command:
                merged[name] = command[name]
        elif name not in command:
            if not _is_abandoned_entry(key, inputs, changes):
                merged[name] = run[name]
        elif name not in run and (is_entry(key) or is_user_code):
            # The run gains an entry only if the user means it, and not from a default or a repeated preset.
            if key in changes.keys:
                merged[name] = command[name]
        elif isinstance(command[name], dict) and isinstance(run.get(name, {}), dict):
            merged[name] = _merge_section(run.get(name, {}), command[name], f"{key}.", inputs, changes)
        elif key in changes.keys or inputs.is_reset_by_new_hardware(key):
            merged[name] = command[name]
        elif name in run:
            merged[name] = run[name]
        # Otherwise the setting was added after the run began. Left out, it gets the schema's default, not a preset's.
    return merged


def _is_user_code(prefix: str) -> bool:
    """Return whether the section with this prefix holds callbacks or loss terms, or the arguments of one."""
    return is_under(prefix.removesuffix("."), *USER_CODE_SECTIONS)


def _find_redefined_names(
    run: dict[str, Any], command: dict[str, Any], prefix: str, changes: ResumeChanges
) -> set[str]:
    """Return the names in a section whose stored values no longer apply, so that the command's are taken.

    That happens when a source or the tokenizer gets another `kind`, and when the user's code gets another `_target_`.
    """

    def is_changed(name: str) -> bool:
        applies = f"{prefix}{name}" in changes.keys
        return applies and run.get(name) != command.get(name)

    if _is_user_code(prefix):
        # A loss term that was passed as a Python object is now named in the settings.
        moves_into_settings = IN_PYTHON_KEY in run and f"{prefix}_target_" in changes.keys
        if is_changed("_target_") or moves_into_settings:
            return {*run, *command}
        return set()

    if not is_changed("kind"):
        return set()
    if prefix == "tokenizer.":
        return {"name", "separator"}
    if prefix == "data." and command["kind"] == "tokens":
        # A prepared folder brings the other sources too.
        return _SOURCE_KEYS | {"sources"}
    return _SOURCE_KEYS


def _is_abandoned_entry(key: str, inputs: ResumeInputs, changes: ResumeChanges) -> bool:
    """Return whether to drop an entry, such as a stage, that the run has and the command lacks.

    It is dropped if the file that defined it has been replaced, or if the user has deleted it from that file.
    """
    if not is_entry(key):
        return False
    files = changes.files.replaced_files | set(inputs.command.provenance.own_files)
    keys_from_files = inputs.run.provenance.keys_written_by(*files)
    return any(is_under(written_key, key) for written_key in keys_from_files)


def _merge_stage_order(names: list[str], inputs: ResumeInputs, changes: ResumeChanges) -> list[str]:
    """Return the merged stages' `names` in the order in which they run.

    The command's order holds if the user has stated one for all the stages. Otherwise the run's order stays, and each
    new stage goes ahead of the stage that follows it in the command.
    """
    command_order = [name for name in inputs.command.stage_names if name in names]

    provenance = inputs.command.provenance
    chosen_files = changes.files.new_files | set(provenance.own_files)
    keys_in_files = with_parent_keys(provenance.keys_written_by(*chosen_files))
    is_order_stated = inputs.stated.orders_stages or all(f"stages.{name}" in keys_in_files for name in names)
    if is_order_stated and len(command_order) == len(names):
        return command_order

    order = [name for name in names if name in inputs.run.stage_names]
    position = len(order)
    for name in reversed(command_order):
        if name in order:
            position = order.index(name)
        else:
            order.insert(position, name)
    return order


def _build_config(values: dict[str, Any], stated: StatedKeys) -> TrainConfig:
    """Turn merged values into a config, with its stages in order."""
    # The arguments of the user's code have no schema, and are taken as they are.
    typed_values = dict(values)
    typed_values["callbacks"] = {}
    typed_values["loss"] = values["loss"] | {"terms": {}}
    config: TrainConfig = settings_from_dict(typed_values, TrainConfig)
    config.callbacks = values["callbacks"]
    config.loss.terms = values["loss"]["terms"]

    for name, stage in config.stages.items():
        for side in ("before", "after"):
            # If the stage that `before` or `after` names is gone, this stage stays where it is.
            if getattr(stage, side) not in config.stages and f"stages.{name}.{side}" not in stated:
                setattr(stage, side, None)
    config.stages = sort_stages(config.stages, strict=False)
    return config


def _merge_provenance(values: dict[str, Any], inputs: ResumeInputs, changes: ResumeChanges) -> ConfigProvenance:
    """Return where the merged `values` came from, for the next resume to go by."""
    run = inputs.run.provenance
    command = inputs.command.provenance

    # The keys that this command changes become the most recently written.
    present = with_parent_keys(key for key, _ in flatten(values))
    writers = {}
    for key, writer in run.writers.items():
        if key in present and key not in changes.keys:
            writers[key] = writer
    for key, writer in command.writers.items():
        if key in present and key in changes.keys:
            writers[key] = writer

    # The command's choice from a group is recorded where it is new, and where the run has no record of one.
    recorded_groups = set(changes.files.new_groups)
    choices = dict(run.choices)
    for group, option in command.choices.items():
        if group not in run.choices and inputs.stated.is_chosen(group):
            recorded_groups.add(group)
        if group in recorded_groups:
            choices[group] = option

    files = dict(run.files)
    for file in changes.files.replaced_files:
        del files[file]
    for file, chooser in command.files.items():
        if group_of(file) in recorded_groups:
            files[file] = chooser

    return ConfigProvenance(
        writers=writers,
        files=files,
        choices=choices,
        own_files=sorted({*run.own_files, *command.own_files}),
        own_values=run.own_values | command.own_values,
        has_gaps=run.has_gaps,
    )
