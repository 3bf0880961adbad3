"""Decides which of a command's settings change a run that has begun. `resume.py` then applies them.

A resume has two sides: the settings that the *run* has stored, and those that the *command* composes. The command's
side is mostly defaults and presets, which must not change the run. `find_changes` picks out what the user does mean:

1. A preset that is newly chosen sets its keys, and undoes those of the preset that it replaces.
2. A stated key applies, unless a file of the user's merely repeats it. That would undo an earlier override.
3. A key that applies also unsets its alternative, as `steps` unsets `tokens`.

A key is *stated* if the user gave it explicitly, a *preset* is a config file that we ship, and an *entry* is a section
whose name the user chooses: see `stated.py`. A run that began under an earlier release has no record of where its
settings came from (`has_gaps`). There we judge by the values, and ask the user where a wrong guess would do harm.
"""

import json
import re
import shlex
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from gptoss_train.config.parallelism import is_hardware_key, is_layout_key
from gptoss_train.config.stated import USER, ConfigProvenance, StatedKeys, enclosing_entries, find_overruled_keys
from gptoss_train.config.tree import is_under, with_parent_keys
from gptoss_train.errors import UserError
from gptoss_train.remote.urls import is_url, normalize_location
from gptoss_train.secrets import HIDDEN

# If a preset gives one of these keys another value than the run has, it is certainly a new choice.
_PRESET_IDENTITY_KEYS = r"optimizer\.name|(data|tokenizer)\.kind"
# A difference in one of these keys only suggests a new choice. They serve for a run with no record of its presets.
_PRESET_HINT_KEYS = r"model\..+|data\.dataset|tokenizer\.name"
# The keys that an earlier release stored in another form than a file gives them, so that the two cannot be compared.
_RESPELLED_KEYS = re.compile(r"model\..+|freeze|init_from|resume_from|stages\.[^.]+\.(before|after)")

# An interpolation of another setting, such as ${stages.pretrain.lr}.
_SETTING_REFERENCE = re.compile(r"\$\{(\w[\w.]*)\}")
_MISSING = object()


@dataclass(frozen=True)
class ResumeSide:
    """The settings of one side of a resume, which is either the run or the command."""

    flat: dict[str, Any]
    """The values, under their dotted keys."""
    stage_names: list[str]
    provenance: ConfigProvenance


@dataclass(frozen=True)
class ResumeInputs:
    """The run's and the command's settings, and all else that decides how they are merged."""

    run: ResumeSide
    command: ResumeSide
    stated: StatedKeys
    """The keys and config groups that the user gave explicitly in this command."""
    always_from_command: tuple[str, ...]
    """The keys and sections that are exactly as in the command, whatever the run has."""
    is_new_hardware: bool
    """Whether the ranks or the kind of device differ from the run's last launch, or are not known."""

    def is_reset_by_new_hardware(self, key: str) -> bool:
        """Return whether a parallelism or kernel setting takes the command's value because the hardware has changed.

        A setting that saves memory stays as it was, unless the command or one of its presets has a value for it.
        """
        if not self.is_new_hardware:
            return False
        if key in self.command.provenance.writers:
            return is_layout_key(key)
        return is_hardware_key(key)


@dataclass(frozen=True)
class FileChanges:
    """How the command's choice of config files differs from the run's."""

    new_files: set[str]
    """The files that the command newly chooses."""
    new_groups: set[str]
    """The config groups from which the command makes a new choice, which may be `null`."""
    replaced_files: set[str]
    """The run's files that those choices replace."""


@dataclass(frozen=True)
class ResumeChanges:
    """What a command changes in a run."""

    files: FileChanges
    keys: set[str]
    """The dotted keys that take the command's value, and the sections that hold them."""


def group_of(file: str) -> str:
    """Return the config group of a file, such as `recipe` for `recipe/quickstart`."""
    return file.partition("/")[0]


def find_changes(inputs: ResumeInputs) -> ResumeChanges:
    """Return the files and the keys that the command changes. It raises a `UserError` if that is unclear."""
    run = inputs.run
    command = inputs.command
    files = _find_file_changes(inputs)
    if run.provenance.has_gaps:
        _check_unrecorded_files(inputs, files)

    keys = {key for key in inputs.stated if not _is_repeated_by_file(key, inputs, files)}
    keys.update(command.provenance.keys_written_by(*files.new_files))
    keys.update(run.provenance.keys_written_by(*files.replaced_files))
    keys = _with_overruled_keys(keys, inputs)
    if _is_same_location(run.flat["init_from"], command.flat["init_from"]):
        keys.discard("init_from")
    if "experiment" in files.new_groups:
        keys.add("run.experiment")
    return ResumeChanges(files, with_parent_keys(keys | inputs.stated.whole))


def _find_file_changes(inputs: ResumeInputs) -> FileChanges:
    """Compare the command's choice of files with the run's."""
    provenance = inputs.command.provenance
    new_files = {file for file in provenance.files if _is_newly_chosen(file, inputs)}

    new_groups = {group_of(file) for file in new_files}
    for group, option in provenance.choices.items():
        if option is None and group in inputs.stated:
            new_groups.add(group)

    replaced_files = {file for file in inputs.run.provenance.files if group_of(file) in new_groups}
    return FileChanges(new_files, new_groups, replaced_files - provenance.files.keys())


def _is_newly_chosen(file: str, inputs: ResumeInputs) -> bool:
    """Return whether the user chose one of the command's files, and the run was not trained with it."""
    run = inputs.run.provenance
    command = inputs.command.provenance

    # A default is not chosen. Nor is a file new if the experiment that brings it is only repeated.
    chooser = command.files[file]
    if chooser is None:
        return False
    if chooser != USER and not _is_newly_chosen(chooser, inputs):
        return False

    if file not in command.own_files and _differs_from_run(file, _PRESET_IDENTITY_KEYS, inputs):
        return True

    group = group_of(file)
    option = command.choices.get(group)
    is_other_option = run.choices.get(group, option) != option
    if any(group_of(run_file) == group for run_file in run.files):
        # An experiment that the run's experiment was based on is among the run's files, and may now be chosen itself.
        return file not in run.files or (is_other_option and file == f"{group}/{option}")
    if group in run.choices:
        return is_other_option
    return _looks_new(file, inputs)


def _looks_new(file: str, inputs: ResumeInputs) -> bool:
    """Judge by the run's values whether a preset is new, where an earlier release did not record the run's choice.

    It looks only at keys that a resume may not change. So a preset that is wrongly taken for new leads to an error, and
    never to a silent change.
    """
    if group_of(file) != "recipe":
        return _differs_from_run(file, _PRESET_HINT_KEYS, inputs)

    first_stage = inputs.run.stage_names[0]
    if first_stage not in inputs.command.stage_names:
        return bool(_matching_keys(file, r"stages\..+", inputs))

    # Another length alone proves nothing, since it may come from an override that this command leaves out.
    schedule_key = f"stages.{first_stage}.schedule"
    has_other_schedule = inputs.run.flat[schedule_key] != inputs.command.flat[schedule_key]
    return has_other_schedule and _differs_from_run(file, re.escape(f"stages.{first_stage}.seq_len"), inputs)


def _differs_from_run(file: str, pattern: str, inputs: ResumeInputs) -> bool:
    """Return whether one of the command's files and the run set any key that matches `pattern` to different values."""
    for key in _matching_keys(file, pattern, inputs):
        run_value = inputs.run.flat.get(key)
        command_value = inputs.command.flat.get(key)
        if run_value is not None and command_value is not None and run_value != command_value:
            return True
    return False


def _matching_keys(file: str, pattern: str, inputs: ResumeInputs) -> list[str]:
    """Return the keys that match `pattern`, among those that this file of the command was the last to set."""
    keys = inputs.command.provenance.keys_written_by(file)
    return [key for key in keys if re.fullmatch(pattern, key)]


def _is_repeated_by_file(key: str, inputs: ResumeInputs, files: FileChanges) -> bool:
    """Return whether a stated key comes from a file of the user's that said the same at the last launch.

    Suppose that a file says `lr: 1e-3`, and that one launch overrode it with `lr=1e-4`. The next launch gives the file
    alone. If the file still says `1e-3`, the run goes on at 1e-4. If it has been edited, its new value applies.
    """
    run = inputs.run.provenance
    command = inputs.command.provenance
    file = command.writers.get(key)
    if file not in command.own_values or file in files.new_files:
        return False

    run_value = inputs.run.flat.get(key)
    command_value = inputs.command.flat.get(key)
    if file not in run.own_values:
        # The run has no record of what the file said, so only the values can be compared.
        return key in inputs.run.flat and run_value == command_value

    text = command.own_values[file].get(key)
    was_edited = run.own_values[file].get(key, _MISSING) != text
    if was_edited:
        return False
    was_overridden = run.writers.get(key) != file
    if was_overridden or run_value in (None, command_value):
        return True

    # The same text gives another value. So it is a secret, or an interpolation of another setting. It applies, unless
    # it differs only because the command lacks the run's value of that other setting.
    references = _SETTING_REFERENCE.findall(str(text))
    return any(_run_keeps_other_value(reference, inputs, files) for reference in references)


def _run_keeps_other_value(key: str, inputs: ResumeInputs, files: FileChanges) -> bool:
    """Return whether the run has another value for a key than the command, and will keep it."""
    if is_under(key, *inputs.always_from_command):
        return False
    if inputs.command.provenance.writers.get(key) in files.new_files:
        return False
    if key in inputs.stated and not _is_repeated_by_file(key, inputs, files):
        return False
    return inputs.run.flat.get(key) != inputs.command.flat.get(key)


def _with_overruled_keys(keys: set[str], inputs: ResumeInputs) -> set[str]:
    """Return `keys`, which the command changes, together with the alternatives that they unset.

    For example, a new `steps` must also clear the run's `tokens`, or that would win. An alternative is not cleared if
    the run has already been trained with both values.
    """
    overruled = inputs.stated.overruled
    # These are the command's values as the user wrote them, before composition unset any.
    written = dict(inputs.command.flat)
    for key, value in overruled.items():
        if written.get(key) is None:
            written[key] = value

    position_in_run = {key: index for index, key in enumerate(inputs.run.provenance.writers)}
    applied = replace(inputs.stated, keys=frozenset(keys))
    result = set(keys)
    for loser, winner in find_overruled_keys(written, applied).items():
        # An earlier release used `loser` even if `winner` was stated later. Repeating such a command keeps that.
        has_same_values = all(inputs.run.flat.get(key) == written.get(key) for key in (loser, winner))
        has_same_order = position_in_run.get(loser, -1) <= position_in_run.get(winner, -1)
        if loser in overruled and has_same_values and has_same_order:
            result.discard(loser)
        else:
            result.add(loser)
    return result


@dataclass(frozen=True)
class _Disagreement:
    """A place where a user's file differs from the run, with the override that would choose each side."""

    file: str
    override_for_run: str
    override_for_file: str


def _check_unrecorded_files(inputs: ResumeInputs, files: FileChanges) -> None:
    """Refuse a user's file that differs from the run, if the run has no record of what that file said.

    The user may have edited the file since, or may have overridden it when the run began. Only they can say which.
    """
    disagreements = _find_disagreements(inputs, files)
    if not disagreements:
        return
    names = sorted({disagreement.file for disagreement in disagreements})
    for_run = [disagreement.override_for_run for disagreement in disagreements]
    for_file = [disagreement.override_for_file for disagreement in disagreements]
    raise UserError(
        f"{' and '.join(f'{name}.yaml' for name in names)} differs from the run, and the release "
        "that began the run did not record whether that is an edit or was overridden. Say which, once. For "
        f"the run's values, add {shlex.join(for_run)}. For the file's, add {shlex.join(for_file)}."
    )


def _find_disagreements(inputs: ResumeInputs, files: FileChanges) -> list[_Disagreement]:
    """Return the values and the entries in which the user's unrecorded files differ from the run."""
    run = inputs.run
    command = inputs.command
    unrecorded_files = command.provenance.own_values.keys() - run.provenance.own_values.keys() - files.new_files
    run_keys = with_parent_keys(run.flat)
    overridden_keys = with_parent_keys(command.provenance.keys_written_by(USER))

    by_key: dict[str, _Disagreement] = {}
    for key, file in command.provenance.writers.items():
        if file not in unrecorded_files:
            continue
        if is_under(key, *inputs.always_from_command) or inputs.is_reset_by_new_hardware(key):
            continue

        override_for_file = _format_override(key, command.flat.get(key))
        new_entries = [entry for entry in enclosing_entries(key) if entry not in run_keys]
        if new_entries:
            # Any one override of a new entry's own field shows that the user wants the entry.
            entry = new_entries[0]
            if entry not in overridden_keys and key.rpartition(".")[0] in new_entries:
                by_key.setdefault(entry, _Disagreement(file, f"~{entry}", override_for_file))
        elif _is_comparable(key, inputs) and run.flat[key] != command.flat.get(key):
            by_key[key] = _Disagreement(file, _format_override(key, run.flat[key]), override_for_file)
    return list(by_key.values())


def _is_comparable(key: str, inputs: ResumeInputs) -> bool:
    """Return whether an earlier release has stored a key's value in the form in which a file would give it."""
    if key not in inputs.run.flat:
        return False
    if key in inputs.stated.overruled or _RESPELLED_KEYS.fullmatch(key):
        return False
    stored = str(inputs.run.flat[key])
    is_secret = HIDDEN in stored or "${" in stored
    return not is_secret


def _format_override(key: str, value: Any) -> str:
    """Return the command-line override that sets a key to a value."""
    return f"{key}={json.dumps(value, ensure_ascii=False, separators=(',', ':'))}"


def _is_same_location(first: str | None, second: str | None) -> bool:
    """Return whether two paths or URLs are spellings of one place."""
    if first is None or second is None:
        return False
    if is_url(first) or is_url(second):
        return normalize_location(first) == normalize_location(second)
    return Path(first).expanduser().resolve() == Path(second).expanduser().resolve()
