"""The settings of a run that goes on: its own, changed only by what the user states.

A preset changes them only if it is newly chosen, and a file of the user's only where it was edited. What belongs to
one launch always comes from the command.
"""

import json
import re
import shlex
from dataclasses import asdict, dataclass, field, fields, replace
from pathlib import Path
from typing import Any, TypeVar

from gptoss_train.config.data import SourceConfig
from gptoss_train.config.stages import in_order
from gptoss_train.config.stated import ENTRY, USER, ConfigProvenance, StatedKeys, entries_of, overruled_keys
from gptoss_train.config.train import TrainConfig
from gptoss_train.config.tree import flatten, is_under, with_parent_keys
from gptoss_train.config.validation import settings_from_dict
from gptoss_train.errors import UserError
from gptoss_train.remote.urls import is_url, normalize_location
from gptoss_train.secrets import HIDDEN

C = TypeVar("C", bound=TrainConfig)

PER_LAUNCH_KEYS = ("run.dir", "run.until", "run.stop_at_step", "run.max_minutes", "profile", "device")
IN_PYTHON_KEY = "_in_python_"  # marks a loss term that was given to `train`, and that no settings can build

# A branch is a job of its own, and its parent may be a stranger's: it inherits no code to run and no place to write to.
_OF_ONE_JOB = (
    "resume_from", "checkpoint.upload", "wandb.project", "wandb.entity", "wandb.name", "callbacks", "eval.task_dir",
)  # fmt: skip
# These may not even run on other hardware.
_FOR_THE_HARDWARE = re.compile(
    r"parallel\.(expert|sequence|overlap)|(attention|experts)\.backend|compile|data\.workers"
    r"|stages\.[^.]+\.(sequence_parallel|micro_batch_tokens)"
)
_FOR_THE_MEMORY = re.compile(r"parallel\.zero_stage|memory\..+|stages\.[^.]+\.recompute(_layers)?")
_FREE_FORM = ("callbacks", "loss.terms")
_SOURCE_FIELDS = {each.name for each in fields(SourceConfig)} - {"reader_version"}  # which is the run's for good
# By these keys a preset is told from the others of its group.
_NAMES_A_PRESET = re.compile(r"optimizer\.name|(data|tokenizer)\.kind")
_SUGGESTS_A_PRESET = re.compile(r"model\..+|data\.dataset|tokenizer\.name")
# The record of an earlier release spells these in its own way.
_RESPELT = re.compile(r"model\..+|freeze|init_from|resume_from|stages\.[^.]+\.(before|after)")
_REFERENCE = re.compile(r"\$\{(\w[\w.]*)\}")  # an interpolation of another setting


@dataclass(frozen=True)
class LaunchHardware:
    ranks: int
    device: str | None  # cpu or cuda; None if it was not recorded

    def matches(self, other: "LaunchHardware") -> bool:
        return self.ranks == other.ranks and (self.device == other.device or None in (self.device, other.device))


@dataclass(frozen=True)
class RunSettings:
    """All that a run was trained under, and where it came from."""

    values: dict[str, Any]  # nested, as `asdict` gives them
    provenance: ConfigProvenance = field(default_factory=ConfigProvenance)
    hardware: LaunchHardware | None = None
    removed: list[str] = field(default_factory=list)  # the entries that the user has taken out
    uploads_from: str | None = None  # the run's folder, if it uploads: in full, or as typed under an earlier release


def merge_resumed_settings(
    stored: RunSettings, config: C, stated: StatedKeys, hardware: LaunchHardware | None, is_branch: bool = False
) -> tuple[C, RunSettings]:
    """Apply to a run's `stored` settings what is `stated` in the command's `config`.

    Returns the result twice: as a config, and with its provenance.
    """
    merge = _Merge(stored, train_config_to_dict(config), stated, hardware, is_branch)
    values = merge.values()
    plain: dict[str, Any] = values | {"callbacks": {}, "loss": values["loss"] | {"terms": {}}}
    merged: TrainConfig = settings_from_dict(plain, TrainConfig)
    merged.callbacks, merged.loss.terms = values["callbacks"], values["loss"]["terms"]
    for name, stage in merged.stages.items():
        for side in ("before", "after"):
            if getattr(stage, side) not in merged.stages and f"stages.{name}.{side}" not in stated:
                setattr(stage, side, None)  # the stage that placed it is gone, and it stays where it is
    merged.stages = in_order(merged.stages, strict=False)
    removed = sorted({*stored.removed, *find_removed_entries(config, stated)})
    settings = RunSettings(asdict(merged), merge.provenance(dict(flatten(values))), hardware, removed)
    return replace(config, **vars(merged)), settings


def train_config_to_dict(config: TrainConfig) -> dict[str, Any]:
    """Return the nested settings of `train`, without those that a command such as `prepare` adds."""
    values = asdict(config)
    return {each.name: values[each.name] for each in fields(TrainConfig)}


def find_removed_entries(config: TrainConfig, stated: StatedKeys) -> list[str]:
    """Return the stages, sources and other entries that the user has taken out of `config`."""
    present = with_parent_keys(set(dict(flatten(asdict(config)))))
    return sorted(key for key in stated.whole if ENTRY.fullmatch(key) and key not in present)


def is_layout_key(key: str) -> bool:
    """Return whether `key` only says how the work is laid on the hardware."""
    return bool(_FOR_THE_HARDWARE.fullmatch(key) or _FOR_THE_MEMORY.fullmatch(key))


class _Merge:
    """Decides for each key whether it has the run's value or the command's."""

    def __init__(
        self,
        stored: RunSettings,
        given: dict[str, Any],
        stated: StatedKeys,
        hardware: LaunchHardware | None,
        is_branch: bool,
    ) -> None:
        self._stored = stored
        self._given = given
        self._stated = stated
        self._then, self._now = stored.provenance, stated.provenance
        self._flat_stored, self._flat_given = dict(flatten(stored.values)), dict(flatten(given))
        self._has_moved = not (hardware and stored.hardware and hardware.matches(stored.hardware))
        self._whole = (*stated.whole, *PER_LAUNCH_KEYS, *(_OF_ONE_JOB if is_branch else ()))

        self._new_files = {file for file in self._now.files if self._is_newly_chosen(file)}
        self._new_groups = {_group(file) for file in self._new_files}
        self._new_groups |= {group for group, option in self._now.choices.items() if option is None and group in stated}
        self._replaced_files = {file for file in self._then.files if _group(file) in self._new_groups}
        self._replaced_files -= self._now.files.keys()

        self._check_unrecorded_files()
        keys = {key for key in stated if not self._is_repeated(key)}
        keys |= {key for key, writer in self._now.writers.items() if writer in self._new_files}
        keys |= {key for key, writer in self._then.writers.items() if writer in self._replaced_files}
        keys = self._with_overruled(keys)
        if _is_same_place(self._flat_stored["init_from"], self._flat_given["init_from"]):
            keys.discard("init_from")
        if "experiment" in self._new_groups:
            keys.add("run.experiment")
        self._applied = with_parent_keys(keys | stated.whole)

    def values(self) -> dict[str, Any]:
        values = self._section(self._stored.values, self._given, "")
        order = self._stage_order(list(values["stages"]))
        values["stages"] = {name: values["stages"][name] for name in order}
        return values

    def provenance(self, flat: dict[str, Any]) -> ConfigProvenance:
        """Return the provenance of the merged settings, whose keys `flat` has."""
        then, now = self._then, self._now
        writers = {key: writer for key, writer in then.writers.items() if key not in self._applied}
        writers |= {key: writer for key, writer in now.writers.items() if key in self._applied}
        present = with_parent_keys(set(flat))
        chosen = {group for group in now.choices if self._stated.is_chosen(group)}
        recorded = self._new_groups | (chosen - then.choices.keys())
        files = {file: chooser for file, chooser in then.files.items() if file not in self._replaced_files}
        return ConfigProvenance(
            {key: writer for key, writer in writers.items() if key in present},
            files | {file: chooser for file, chooser in now.files.items() if _group(file) in recorded},
            then.choices | {group: option for group, option in now.choices.items() if group in recorded},
            sorted({*then.own_files, *now.own_files}),
            then.own_values | now.own_values,
            then.has_gaps,
        )

    def _is_repeated(self, key: str) -> bool:
        """Return whether a file of the user's only repeats itself, and so must not undo an override."""
        file = self._now.writers.get(key)
        if file not in self._now.own_values or file in self._new_files:
            return False
        stored, given = self._flat_stored.get(key), self._flat_given.get(key)
        if file not in self._then.own_values:
            return key in self._flat_stored and stored == given
        written = self._now.own_values[file].get(key)
        if self._then.own_values[file].get(key, ...) != written:
            return False
        if self._then.writers.get(key) != file or stored in (None, given):
            return True
        # The same text gives another value: it is a secret, or an interpolation of something that may have changed.
        return any(self._keeps_another_value(each) for each in _REFERENCE.findall(str(written)))

    def _keeps_another_value(self, key: str) -> bool:
        is_given = is_under(key, *self._whole) or self._now.writers.get(key) in self._new_files
        is_given = is_given or (key in self._stated and not self._is_repeated(key))
        return not is_given and self._flat_stored.get(key) != self._flat_given.get(key)

    def _with_overruled(self, keys: set[str]) -> set[str]:
        """Add to the `keys` that apply those that they unset, unless the run has been trained with both."""
        overruled = self._stated.overruled
        written = self._flat_given | {key: overruled[key] for key in overruled if self._flat_given.get(key) is None}
        order = {key: place for place, key in enumerate(self._then.writers)}
        keys = set(keys)
        for key, rival in overruled_keys(written, replace(self._stated, keys=frozenset(keys))).items():
            # An earlier release let `key` win even if its rival was stated later. That command goes on as it began.
            is_as_begun = all(self._flat_stored.get(each) == written.get(each) for each in (key, rival))
            if key in overruled and is_as_begun and order.get(key, -1) <= order.get(rival, -1):
                keys.discard(key)
            else:
                keys.add(key)
        return keys

    def _check_unrecorded_files(self) -> None:
        """Refuse a file that differs from a run of an earlier release, as it may have been edited or overridden."""
        if not self._then.has_gaps:
            return
        files = self._now.own_values.keys() - self._then.own_values.keys() - self._new_files
        present = with_parent_keys(self._flat_stored)
        typed = with_parent_keys(key for key, writer in self._now.writers.items() if writer == USER)
        choices: dict[str, tuple[str, str, str]] = {}  # the file, and an override for each side
        for key, file in self._now.writers.items():
            if file not in files or is_under(key, *self._whole) or self._is_for_new_hardware(key):
                continue
            stored, given = self._flat_stored.get(key), self._flat_given.get(key)
            if absent := [entry for entry in entries_of(key) if entry not in present]:
                if absent[0] not in typed and key.rpartition(".")[0] in absent:
                    choices.setdefault(absent[0], (file, f"~{absent[0]}", f"{key}={_typed(given)}"))
            elif key in self._flat_stored and stored != given and key not in self._stated.overruled:
                is_secret = HIDDEN in str(stored) or "${" in str(stored)
                if not is_secret and not _RESPELT.fullmatch(key):
                    choices[key] = (file, f"{key}={_typed(stored)}", f"{key}={_typed(given)}")
        if choices:
            names, of_run, of_file = zip(*choices.values(), strict=True)
            raise UserError(
                f"{' and '.join(f'{name}.yaml' for name in sorted(set(names)))} differs from the run, and the release "
                "that began the run did not record whether that is an edit or was overridden. Say which, once. For "
                f"the run's values, add {shlex.join(of_run)}. For the file's, add {shlex.join(of_file)}."
            )

    def _section(self, stored: dict[str, Any], given: dict[str, Any], prefix: str) -> dict[str, Any]:
        merged = {}
        redefined = self._redefined_names(stored, given, prefix)
        for name in stored | given:
            key = f"{prefix}{name}"
            if name in redefined or is_under(key, *self._whole):
                if name in given:
                    merged[name] = given[name]
            elif name not in given:
                if not self._is_abandoned(key):
                    merged[name] = stored[name]
            elif name not in stored and (ENTRY.fullmatch(key) or is_under(prefix[:-1], *_FREE_FORM)):
                if key in self._applied:
                    merged[name] = given[name]
            elif isinstance(given[name], dict) and isinstance(inner := stored.get(name, {}), dict):
                merged[name] = self._section(inner, given[name], f"{key}.")
            elif key in self._applied or self._is_for_new_hardware(key):
                merged[name] = given[name]
            elif name in stored:  # a key that is newer than the run gets the schema's default, and no preset's
                merged[name] = stored[name]
        return merged

    def _redefined_names(self, stored: dict[str, Any], given: dict[str, Any], prefix: str) -> set[str]:
        """Return the keys that lose their meaning because a source, a tokenizer or a class becomes another."""

        def changes(name: str) -> bool:
            return f"{prefix}{name}" in self._applied and stored.get(name) != given.get(name)

        if is_under(prefix[:-1], *_FREE_FORM):
            is_built_now = IN_PYTHON_KEY in stored and f"{prefix}_target_" in self._applied
            return {*stored, *given} if changes("_target_") or is_built_now else set()
        if not changes("kind"):
            return set()
        if prefix == "tokenizer.":
            return {"name", "separator"}
        # A prepared folder brings the other sources too.
        return _SOURCE_FIELDS | ({"sources"} if prefix == "data." and given["kind"] == "tokens" else set())

    def _is_abandoned(self, entry: str) -> bool:
        """Return whether the file that brought an entry has been replaced, or is the user's and has lost it."""
        writers = {writer for key, writer in self._then.writers.items() if is_under(key, entry)}
        return bool(ENTRY.fullmatch(entry) and writers & {*self._replaced_files, *self._now.own_files})

    def _is_for_new_hardware(self, key: str) -> bool:
        """Return whether the command's layout applies. What saves memory stays, unless a preset has a value for it."""
        has_a_value = key in self._now.writers
        return self._has_moved and bool(_FOR_THE_HARDWARE.fullmatch(key) or (has_a_value and is_layout_key(key)))

    def _is_newly_chosen(self, file: str) -> bool:
        chooser, group = self._now.files[file], _group(file)
        if chooser is None or (chooser != USER and not self._is_newly_chosen(chooser)):
            return False
        if self._differs(file, _NAMES_A_PRESET) and file not in self._now.own_files:
            return True
        option = self._now.choices.get(group)
        is_other_option = self._then.choices.get(group, option) != option
        if any(_group(each) == group for each in self._then.files):
            return file not in self._then.files or (is_other_option and file == f"{group}/{option}")
        return is_other_option if group in self._then.choices else self._looks_new(file)

    def _looks_new(self, file: str) -> bool:
        """Judge a preset by the run's values, where an earlier release did not record the run's choice.

        Only keys that no resume may change count, so a wrong guess ends in a refusal.
        """
        first = f"stages.{next(iter(self._stored.values['stages']))}"
        if _group(file) != "recipe":
            return self._differs(file, _SUGGESTS_A_PRESET)
        stage_keys = self._keys_of(file, r"stages\..+")
        if first.removeprefix("stages.") not in self._given["stages"]:
            return bool(stage_keys)
        # The length alone may be an override that this command leaves out.
        has_other_schedule = self._flat_stored[f"{first}.schedule"] != self._flat_given[f"{first}.schedule"]
        return has_other_schedule and self._differs(file, re.compile(re.escape(f"{first}.seq_len")))

    def _differs(self, file: str, pattern: re.Pattern[str]) -> bool:
        pairs = [(self._flat_stored.get(key), self._flat_given.get(key)) for key in self._keys_of(file, pattern)]
        return any(None not in (then, now) and then != now for then, now in pairs)

    def _keys_of(self, file: str, pattern: re.Pattern[str] | str = ".*") -> list[str]:
        return [key for key, writer in self._now.writers.items() if writer == file and re.fullmatch(pattern, key)]

    def _stage_order(self, names: list[str]) -> list[str]:
        """Keep the run's order, and put each new stage ahead of the one that follows it in the command."""
        given = [name for name in self._given["stages"] if name in names]
        files = {*self._now.own_files, *self._new_files}
        in_files = with_parent_keys({key for key, writer in self._now.writers.items() if writer in files})
        is_stated = self._stated.orders_stages or all(f"stages.{name}" in in_files for name in names)
        if is_stated and len(given) == len(names):
            return given
        order = [name for name in names if name in self._stored.values["stages"]]
        place = len(order)
        for name in reversed(given):
            if name in order:
                place = order.index(name)
            else:
                order.insert(place, name)
        return order


def _is_same_place(first: str | None, second: str | None) -> bool:
    if first is None or second is None:
        return False
    if is_url(first) or is_url(second):
        return normalize_location(first) == normalize_location(second)
    return Path(first).expanduser().resolve() == Path(second).expanduser().resolve()


def _typed(value: Any) -> str:
    """Return a value as an override gives it."""
    return json.dumps(value, ensure_ascii=False, separators=(",", ":"))


def _group(file: str) -> str:
    return file.partition("/")[0]
