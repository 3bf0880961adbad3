"""Tracks which settings the user gave explicitly, and resolves conflicts between keys by that.

A setting is *stated* if the user gave it on the command line, in a YAML file of their own, or in Python, even with its
default value. What a default or a *preset* (a file that we ship in conf/) supplies is not stated. The distinction
matters in two places. A resume applies only stated settings to the run's stored ones. And where two keys are
*alternatives* for one thing, such as a stage's `steps` and `tokens`, the one stated last *overrules* the other.

`cli/provenance.py` works out what was stated when Hydra composes a config. This module keeps that with the config,
and adds what a *program* (the user's own script, which calls `compose` and `train`) assigns afterwards. An *entry* is a
section whose name the user chooses, such as a stage.
"""

import re
from collections.abc import Iterator, Mapping, Set
from dataclasses import dataclass, field, replace
from typing import Any

from gptoss_train.config.optimization import OptimizerConfig
from gptoss_train.config.stages import NO_QUANTIZATION, sort_stages
from gptoss_train.config.train import TrainConfig
from gptoss_train.config.tree import (
    assigned_fields,
    attach_composition,
    get_composition,
    is_copy,
    is_under,
    to_flat_dict,
    walk_sections,
    with_parent_keys,
)
from gptoss_train.config.validation import normalize_settings

USER = "user"
"""What `ConfigProvenance` has in place of a file's name, for the command line or the user's program."""

# The key of a stage, of an entry of its mixture, of a source, of a callback or of a loss term.
_ENTRY = re.compile(r"stages\.[^.]+(\.mixture\.[^.]+)?|(data\.sources|callbacks|loss\.terms)\.[^.]+")

# For each pattern of a section, its pairs of alternatives as {key: alternative}. When both are set, the alternative
# would win. So it is unset when the key is stated after it.
_ALTERNATIVES = {
    r"stages\.[^.]+": {"steps": "tokens", "warmup": "warmup_steps", "before": "after", "after": "before"},
    r"eval\.retrieval": {"tokens": "trials"},
}

# The folder of conf/ that has the tuned values for each pair of an optimizer and a recipe.
_TUNED_PRESETS = "optimizer/tuned/"


@dataclass(frozen=True)
class ConfigProvenance:
    """Where a config's settings came from. Checkpoints store these fields.

    A file is named by its place in the config folder, as in `recipe/quickstart`.
    """

    writers: dict[str, str] = field(default_factory=dict)
    """For each dotted key, the file that last set it, or `USER`. The keys are in the order in which they were set."""
    files: dict[str, str | None] = field(default_factory=dict)
    """For each file that was used, what chose it: another file, `USER`, or None if it is a default."""
    choices: dict[str, str | None] = field(default_factory=dict)
    """The option that was selected in each config group, such as `{"recipe": "quickstart"}`."""
    own_files: list[str] = field(default_factory=list)
    """The files that the user wrote, as opposed to presets."""
    own_values: dict[str, dict[str, Any]] = field(default_factory=dict)
    """For each of the user's files, its dotted keys and values, before any override."""
    has_gaps: bool = False
    """Whether the run began under a release that recorded no provenance, so that these fields are incomplete."""

    def keys_written_by(self, *writers: str) -> list[str]:
        """Return the keys that have their values from any of these files, or from `USER`, in the order of writing."""
        return [key for key, writer in self.writers.items() if writer in writers]


@dataclass(frozen=True, eq=False)
class StatedKeys(Set[str]):
    """The set of the dotted keys that the user stated, and of the config groups that they chose, such as `recipe`."""

    keys: frozenset[str] = frozenset()
    whole: frozenset[str] = frozenset()
    """The keys that the user removed, or replaced whole. A resume keeps none of the run's values under them."""
    provenance: ConfigProvenance = field(default_factory=ConfigProvenance)
    orders_stages: bool = False
    """Whether a program has reordered the stages, or has replaced them all."""
    user_file_stages: tuple[str, ...] = ()
    """The stages that the user's files mention, in the files' order."""
    assumed: frozenset[str] = frozenset()
    """The entries that an override changes or removes though the config lacks them. A resumed run may have them."""
    overruled: dict[str, Any] = field(default_factory=dict)
    """For each key that was unset because its alternative was stated later, the value that it had."""

    def __contains__(self, key: object) -> bool:
        return key in self.keys

    def __iter__(self) -> Iterator[str]:
        return iter(self.keys)

    def __len__(self) -> int:
        return len(self.keys)

    @classmethod
    def _from_iterable(cls, keys: Any) -> frozenset[Any]:
        # `Set` builds the results of &, | and - through this, and they have no provenance.
        return frozenset(keys)

    def mentions(self, section: str) -> bool:
        """Return whether `section` is stated, or any key under it."""
        return any(is_under(key, section) for key in self.keys)

    def is_chosen(self, group: str) -> bool:
        """Return whether the user or their experiment chose from a config group, which otherwise has our default."""
        if group in self.keys:
            return True
        file = f"{group}/{self.provenance.choices.get(group)}"
        return self.provenance.files.get(file) is not None


NOTHING_STATED = StatedKeys()


@dataclass(frozen=True)
class _Composition:
    """A snapshot of a config as Hydra composed it. Comparing with it shows what a program has changed since."""

    stated: StatedKeys
    flat_values: dict[str, Any]
    stage_order: list[str]

    def __deepcopy__(self, _: object) -> "_Composition":
        # A deep copy of a config must still be recognized as coming from the same composition.
        return self


def is_entry(key: str) -> bool:
    """Return whether a dotted key is that of a stage, a mixture's entry, a source, a callback or a loss term."""
    return _ENTRY.fullmatch(key) is not None


def enclosing_entries(key: str) -> list[str]:
    """Return the entries that a dotted key names or lies in, outermost first."""
    return sorted(filter(is_entry, with_parent_keys([key])))


def record_composition(config: TrainConfig, stated: StatedKeys) -> None:
    """Resolve a newly composed config's conflicts in place, and attach `stated` to it for `stated_settings`."""
    stated = _resolve_conflicts(config, stated)
    attach_composition(config, _Composition(stated, to_flat_dict(config), list(config.stages)))


def stated_settings(config: TrainConfig) -> StatedKeys:
    """Return what was stated when `config` was composed, together with what a program has assigned or changed since.

    A program states a key by assigning to it, by changing its value in place, as when it appends to a list, or by
    replacing a section that holds it.
    """
    composed = _find_composition(config)
    # A config that a program built from nothing is compared with the schema's defaults.
    baseline = composed or _Composition(NOTHING_STATED, to_flat_dict(TrainConfig()), [])
    before = baseline.flat_values
    now = to_flat_dict(config)

    assigned = []
    for prefix, section in walk_sections(config):
        assigned += [prefix + name for name in assigned_fields(section)]
    removed = _leaves_and_entries(before) - _leaves_and_entries(now)
    whole = removed | _find_replaced_sections(config, composed, assigned_sections=set(assigned) - now.keys())

    # Later writes go last, so the order here decides between alternatives such as `steps` and `tokens`.
    written = _find_changed_keys(before, now)
    written += [key for key in now if is_under(key, *whole)]
    written += [key for key in assigned if key in now]

    stated = baseline.stated
    writers = {key: writer for key, writer in stated.provenance.writers.items() if key not in removed}
    for key in written:
        writers.pop(key, None)
        writers[key] = USER

    return replace(
        stated,
        keys=(stated.keys - removed) | set(written),
        whole=stated.whole | whole,
        provenance=replace(stated.provenance, writers=writers),
        orders_stages="stages" in whole or _is_reordered(baseline.stage_order, list(config.stages)),
    )


def finalize_config(config: TrainConfig) -> tuple[TrainConfig, StatedKeys]:
    """Return a copy of a program's config, as the command line would give it, and what the program has stated."""
    finalized: TrainConfig = normalize_settings(config, TrainConfig)
    stated = _resolve_conflicts(finalized, stated_settings(config))
    for name, stage in config.stages.items():
        # Only an assigned None turns quantization off. A stage that was merely built without it inherits it.
        if stage.quantize is None and "quantize" not in assigned_fields(stage):
            finalized.stages[name].quantize = None
    return finalized, stated


def find_overruled_keys(flat_values: dict[str, Any], stated: StatedKeys) -> dict[str, str]:
    """Return the keys that must be unset, each with the key that the user stated in its place.

    For example, if a recipe gives a stage `tokens` and the command line gives it `steps`, the result is
    `{"stages.NAME.tokens": "stages.NAME.steps"}`. Left set, the recipe's `tokens` would win.
    """
    writers = stated.provenance.writers
    position = {key: index for index, key in enumerate(writers)}

    overruled = {}
    for key in stated:
        alternative = _get_alternative(key)
        if alternative is None or flat_values.get(key) is None:
            continue
        is_later = position.get(key, -1) > position.get(alternative, -1)
        # Within one file, the order of two keys says nothing.
        in_one_file = writers.get(key) == writers.get(alternative) != USER
        if flat_values.get(alternative) is None or (is_later and not in_one_file):
            overruled[alternative] = key

    # A stated `val_fraction` replaces the `val_split` of a preset.
    for key in stated:
        if not key.endswith("val_fraction"):
            continue
        split_key = key.removesuffix("val_fraction") + "val_split"
        has_both = flat_values.get(key) is not None and flat_values.get(split_key) is not None
        if has_both and split_key not in stated:
            overruled[split_key] = key
    return overruled


def _get_alternative(key: str) -> str | None:
    """Return the dotted key that says the same thing as `key` and would win over it, if there is one."""
    section, _, name = key.rpartition(".")
    for pattern, alternatives in _ALTERNATIVES.items():
        if name in alternatives and re.fullmatch(pattern, section):
            return f"{section}.{alternatives[name]}"
    return None


def _find_composition(config: TrainConfig) -> _Composition | None:
    """Return the composition of the outermost section that has one. A copy by `dataclasses.replace` has none."""
    for _, section in walk_sections(config):
        composition = get_composition(section)
        if composition is not None:
            return composition
    return None


def _find_replaced_sections(
    config: TrainConfig, composition: _Composition | None, assigned_sections: set[str]
) -> set[str]:
    """Return the keys of the sections that a program has replaced whole, so that all their values count as stated.

    These are the sections that it assigned and the entries that it built. A copy of a composed section, as in
    `config.model = replace(config.model, head_dim=32)`, states only the values that differ. So such a copy is left
    out, and so are the sections and dicts around it.
    """
    sections = {prefix.removesuffix("."): section for prefix, section in walk_sections(config)}
    replaced = set(assigned_sections)
    for key, section in sections.items():
        if is_entry(key) and get_composition(section) is None:
            replaced.add(key)
    if composition is None:
        return replaced | {"stages", "data"}

    composed_keys = with_parent_keys(composition.flat_values)
    copies = []
    for key, section in sections.items():
        origin = get_composition(section)
        is_from_composition = is_copy(section) if origin is None else origin is composition
        if key in composed_keys and is_from_composition:
            copies.append(key)
    return replaced - with_parent_keys(copies)


def _resolve_conflicts(config: TrainConfig, stated: StatedKeys) -> StatedKeys:
    """Change `config` in place so that what was stated takes effect, and return `stated` with `overruled` filled in.

    This unsets overruled alternatives, turns a stated `quantize=null` into `none`, sorts the stages, and drops tuned
    optimizer settings that do not suit the run.
    """
    writers = stated.provenance.writers
    unset = _unset_overruled_keys(config, stated)
    for name, stage in config.stages.items():
        # A stated `quantize=null` means no quantization, and not the previous stage's.
        if stage.quantize is None and writers.get(f"stages.{name}.quantize") == USER:
            stage.quantize = NO_QUANTIZATION
    config.stages = sort_stages(config.stages, strict=False)
    _drop_unsuited_tuning(config, writers)
    return replace(stated, overruled=stated.overruled | unset)


def _unset_overruled_keys(config: TrainConfig, stated: StatedKeys) -> dict[str, Any]:
    """Unset each key whose alternative was stated later, and return the values that those keys had."""
    sections = dict(walk_sections(config))
    values = to_flat_dict(config)
    unset = {}
    for key in find_overruled_keys(values, stated):
        if values[key] is None:
            continue
        unset[key] = values[key]
        section_key, _, name = key.rpartition(".")
        setattr(sections[f"{section_key}."], name, None)
    return unset


def _drop_unsuited_tuning(config: TrainConfig, writers: Mapping[str, str]) -> None:
    """Undo the optimizer settings that were tuned on a recipe, unless the run trains that recipe from random weights.

    A run may merely start from a recipe's file, and then replace its stages or bring its own weights.
    """
    stage_prefixes = tuple(f"stages.{name}." for name in config.stages)
    trains_recipe = any(
        key.startswith(stage_prefixes) and writer.startswith("recipe/") for key, writer in writers.items()
    )
    if trains_recipe and config.init_from is None:
        return
    for name, default in vars(OptimizerConfig()).items():
        if writers.get(f"optimizer.{name}", "").startswith(_TUNED_PRESETS):
            setattr(config.optimizer, name, default)


def _find_changed_keys(before: dict[str, Any], now: dict[str, Any]) -> list[str]:
    """Return the keys of the flat settings `now` that are new, or that have another value than `before`."""
    changed = []
    for key, value in now.items():
        if key not in before or before[key] != value:
            changed.append(key)
    return changed


def _leaves_and_entries(flat_values: dict[str, Any]) -> set[str]:
    """Return the keys of flat settings, and those of the entries that hold them."""
    return {key for key in with_parent_keys(flat_values) if key in flat_values or is_entry(key)}


def _is_reordered(before: list[str], now: list[str]) -> bool:
    """Return whether `now` differs from `before` by more than stages that were removed, or added at the end."""
    kept = [name for name in before if name in now]
    return now[: len(kept)] != kept
