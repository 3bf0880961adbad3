"""Which settings the user stated: on the command line, in a YAML file of their own, or in Python.

A value is stated even if it equals the default. What a preset of ours or a default supplies is not stated.

Keeping the optimizer settings that were tuned on a recipe from runs that merely start from its file.
"""

import re
from collections.abc import Iterator, Mapping, Set
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from gptoss_train.config.optimization import OptimizerConfig
from gptoss_train.config.stages import NO_QUANTIZATION, in_order
from gptoss_train.config.train import TrainConfig
from gptoss_train.config.tree import (
    assigned_fields,
    composition_of,
    flatten,
    is_copy,
    is_under,
    mark_composed,
    sections,
    with_parent_keys,
)
from gptoss_train.config.validation import normalize_settings

USER = "user"  # in place of a file's name: the command line or a program
ENTRY = re.compile(r"stages\.[^.]+(\.mixture\.[^.]+)?|(data\.sources|callbacks|loss\.terms)\.[^.]+")  # users name these

# Two ways to say one thing. The second key would win, so it is unset when the first is stated after it.
_RIVALS = {
    r"stages\.[^.]+\.": [("steps", "tokens"), ("warmup", "warmup_steps"), ("before", "after"), ("after", "before")],
    r"eval\.retrieval\.": [("tokens", "trials")],
}


@dataclass(frozen=True)
class ConfigProvenance:
    """Where settings came from. A file is named by its place in the config folder, as `recipe/quickstart` is."""

    writers: dict[str, str] = field(default_factory=dict)  # each key's last writer, a file or USER; the newest last
    files: dict[str, str | None] = field(default_factory=dict)  # what chose each: a preset, USER, or None by default
    choices: dict[str, str | None] = field(default_factory=dict)  # each group's option
    own_files: list[str] = field(default_factory=list)  # those of the files that are the user's
    own_values: dict[str, dict[str, Any]] = field(default_factory=dict)  # what each of those says, before any override
    has_gaps: bool = False  # the run began under a release that recorded none of this


@dataclass(frozen=True, eq=False)
class StatedKeys(Set[str]):
    """The set of the dotted keys that the user stated, and of the groups that they chose, such as `recipe`."""

    keys: frozenset[str] = frozenset()
    whole: frozenset[str] = frozenset()  # keys that were removed, or replaced with all that is under them
    provenance: ConfigProvenance = field(default_factory=ConfigProvenance)
    orders_stages: bool = False
    own_stages: tuple[str, ...] = ()  # those that the user's files mention, in the files' order
    assumed: frozenset[str] = frozenset()  # entries that an override changes or removes, and that only a run can have
    overruled: dict[str, Any] = field(default_factory=dict)  # the values that were unset for their rivals' sake

    def __contains__(self, key: object) -> bool:
        return key in self.keys

    def __iter__(self) -> Iterator[str]:
        return iter(self.keys)

    def __len__(self) -> int:
        return len(self.keys)

    @classmethod
    def _from_iterable(cls, keys: Any) -> frozenset[Any]:
        return frozenset(keys)

    def mentions(self, section: str) -> bool:
        """Return whether `section` is stated, or any key under it."""
        return any(is_under(key, section) for key in self.keys)

    def is_chosen(self, group: str) -> bool:
        """Return whether the user or their experiment chose from `group`, which otherwise has our default."""
        file = f"{group}/{self.provenance.choices.get(group)}"
        return group in self.keys or self.provenance.files.get(file) is not None


NOTHING_STATED = StatedKeys()


@dataclass(frozen=True)
class _Composition:
    stated: StatedKeys
    values: dict[str, Any]  # flat
    stages: list[str]

    def __deepcopy__(self, _: object) -> "_Composition":
        return self


def entries_of(key: str) -> list[str]:
    """Return the entries that a dotted key names or lies in, outermost first."""
    return sorted(each for each in with_parent_keys([key]) if ENTRY.fullmatch(each))


def note_composed(config: TrainConfig, stated: StatedKeys) -> None:
    """Carry out what follows from `stated`, and remember it in `config`, so that later changes can be told apart."""
    stated = _carry_out(config, stated)
    mark_composed(config, _Composition(stated, dict(flatten(asdict(config))), list(config.stages)))


def stated_settings(config: TrainConfig) -> StatedKeys:
    """Return what was stated when `config` was composed, and what a program has assigned or changed since."""
    found = next(filter(None, (composition_of(section) for _, section in sections(config))), None)
    composition = found or _Composition(NOTHING_STATED, dict(flatten(asdict(TrainConfig()))), [])
    stated = composition.stated
    before, now = composition.values, dict(flatten(asdict(config)))

    assigned = [prefix + name for prefix, section in sections(config) for name in assigned_fields(section)]
    built = [prefix[:-1] for prefix, section in sections(config) if composition_of(section) is None]
    whole = {key for key in assigned if key not in now}
    whole |= {key for key in built if ENTRY.fullmatch(key)}
    if found:
        whole -= _holders_of_copies(config, found)
    whole |= (removed := _paths(before) - _paths(now))
    if found is None:
        whole |= {"stages", "data"}

    changed = [key for key in now if key not in before or before[key] != now[key]]
    replaced = [key for key in now if any(is_under(key, each) for each in whole)]
    writers = {key: writer for key, writer in stated.provenance.writers.items() if key not in removed}
    written = [*changed, *replaced, *(key for key in assigned if key in now)]
    for key in written:
        writers.pop(key, None)
        writers[key] = USER
    return replace(
        stated,
        keys=(stated.keys - removed) | set(written),
        whole=stated.whole | whole,
        provenance=replace(stated.provenance, writers=writers),
        orders_stages="stages" in whole or _is_reordered(composition.stages, list(config.stages)),
    )


def finalize_config(config: TrainConfig) -> tuple[TrainConfig, StatedKeys]:
    """Return a copy of settings that a program may have changed, as the command line would give them."""
    plain: TrainConfig = normalize_settings(config, TrainConfig)
    stated = _carry_out(plain, stated_settings(config))
    for name, stage in config.stages.items():
        if stage.quantize is None and "quantize" not in assigned_fields(stage):
            plain.stages[name].quantize = None  # a stage that was built without it inherits it
    return plain, stated


def overruled_keys(values: dict[str, Any], stated: StatedKeys) -> dict[str, str]:
    """Map each key that must be unset to its rival, which the user stated later. `values` are flat."""
    writers = stated.provenance.writers
    order = {key: place for place, key in enumerate(writers)}
    overruled = {}
    for key, rival in _rivals(stated):
        is_later = order.get(key, -1) > order.get(rival, -1)
        in_one_file = writers.get(key) == writers.get(rival) != USER
        if values.get(key) is not None and (values.get(rival) is None or (is_later and not in_one_file)):
            overruled[rival] = key
    for key in stated:
        split = key.removesuffix("val_fraction") + "val_split"
        if values.get(key) is not None and values.get(split) is not None and split not in stated:
            overruled[split] = key
    return overruled


def _rivals(stated: StatedKeys) -> Iterator[tuple[str, str]]:
    for key in stated:
        prefix = key[: key.rfind(".") + 1]
        for pattern, pairs in _RIVALS.items():
            if re.fullmatch(pattern, prefix):
                yield from ((key, prefix + rival) for name, rival in pairs if key == prefix + name)


def _holders_of_copies(config: TrainConfig, composition: _Composition) -> set[str]:
    """Return the keys of the sections that were copied from composed ones, and of the sections and dicts around them.

    Of a copy, only the values that differ count as stated.
    """
    composed = with_parent_keys(composition.values)
    return with_parent_keys(
        prefix[:-1]
        for prefix, section in sections(config)
        if prefix[:-1] in composed
        and (is_copy(section) if composition_of(section) is None else composition_of(section) is composition)
    )


def _carry_out(config: TrainConfig, stated: StatedKeys) -> StatedKeys:
    """Change `config` as follows from `stated`. Returns `stated` with a record of the values that were unset."""
    by_prefix, values = dict(sections(config)), dict(flatten(asdict(config)))
    overruled = {key: values[key] for key in overruled_keys(values, stated) if values[key] is not None}
    for key in overruled:
        section, _, name = key.rpartition(".")
        setattr(by_prefix[f"{section}."], name, None)
    for name, stage in config.stages.items():
        if stage.quantize is None and stated.provenance.writers.get(f"stages.{name}.quantize") == USER:
            stage.quantize = NO_QUANTIZATION
    config.stages = in_order(config.stages, strict=False)
    drop_unsuited_tuning(config, stated.provenance.writers)
    return replace(stated, overruled=stated.overruled | overruled)


def _paths(flat: dict[str, Any]) -> set[str]:
    """Return the keys of `flat`, and the entries that hold them."""
    return {key for key in with_parent_keys(flat) if key in flat or ENTRY.fullmatch(key)}


def _is_reordered(before: list[str], now: list[str]) -> bool:
    kept = [name for name in before if name in now]
    return now[: len(kept)] != kept


_TUNED = "optimizer/tuned/"  # in conf/, a file for each optimizer and recipe


def drop_unsuited_tuning(config: TrainConfig, writers: Mapping[str, str]) -> None:
    """Put back the usual values, unless the run trains a stage of the recipe from random weights.

    `writers` has the file that set each dotted key.
    """
    stages = tuple(f"stages.{name}." for name in config.stages)
    uses_recipe = any(key.startswith(stages) and writer.startswith("recipe/") for key, writer in writers.items())
    if uses_recipe and config.init_from is None:
        return
    for name, usual in vars(OptimizerConfig()).items():
        if writers.get(f"optimizer.{name}", "").startswith(_TUNED):
            setattr(config.optimizer, name, usual)
