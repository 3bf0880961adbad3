"""The settings as a tree of sections, and the dotted keys by which users name its leaves.

`Section` is the base of the settings' dataclasses. It records which fields a user's Python program assigns. A resume
applies only the settings that the user gave explicitly, and an assignment counts even if its value equals the default.
`stated.py` reads these records.
"""

import dataclasses
from collections.abc import Iterable, Iterator
from typing import Any, Self


def flatten(values: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield the dotted key and the value of each leaf of nested dicts. A list is a leaf, and an empty dict has none."""
    for name, value in values.items():
        if isinstance(value, dict):
            yield from flatten(value, f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}", value


def unflatten(flat: dict[str, Any]) -> dict[str, Any]:
    """Turn values under dotted keys into nested dicts."""
    values: dict[str, Any] = {}
    for key, value in flat.items():
        *path, name = key.split(".")
        section = values
        for part in path:
            section = section.setdefault(part, {})
        section[name] = value
    return values


def to_flat_dict(config: Any) -> dict[str, Any]:
    """Return the values of a dataclass of settings under their dotted keys."""
    return dict(flatten(dataclasses.asdict(config)))


def is_under(key: str, *sections: str) -> bool:
    """Return whether a dotted key is one of `sections`, or lies inside one."""
    return any(f"{key}.".startswith(f"{section}.") for section in sections)


def with_parent_keys(keys: Iterable[str]) -> set[str]:
    """Return the dotted keys and those of all the sections that hold them: `a.b.c` also gives `a.b` and `a`."""
    result = set()
    for key in keys:
        result.add(key)
        while "." in key:
            key = key.rpartition(".")[0]
            result.add(key)
    return result


class Section:
    """A dataclass of settings that remembers which fields were assigned after it was built."""

    # As slots, these records stay out of vars(), asdict() and comparisons. The functions below read them.
    __slots__ = ("_assigned", "_composition", "_is_copy")

    def __new__(cls, *_: Any, **given: Any) -> Self:
        section = super().__new__(cls)
        # `dataclasses.replace` passes every field by keyword, which is how its copies are recognized.
        fields = getattr(cls, "__dataclass_fields__", {})
        object.__setattr__(section, "_is_copy", given.keys() == fields.keys())
        return section

    def __setattr__(self, name: str, value: Any) -> None:
        # A field's first assignment is the constructor's, and does not count.
        if name in vars(self):
            others = [field for field in assigned_fields(self) if field != name]
            object.__setattr__(self, "_assigned", (*others, name))
        object.__setattr__(self, name, value)


def walk_sections(value: object, prefix: str = "") -> Iterator[tuple[str, Section]]:
    """Yield `(prefix, section)` for each section of a config, outermost first. A prefix is like `model.`."""
    if isinstance(value, Section):
        yield prefix, value
    children = vars(value) if dataclasses.is_dataclass(value) else value
    if isinstance(children, dict):
        for name, child in children.items():
            yield from walk_sections(child, f"{prefix}{name}.")


def assigned_fields(section: object) -> tuple[str, ...]:
    """Return the names of the fields that were assigned, in the order of their last assignments."""
    return getattr(section, "_assigned", ())


def is_copy(section: object) -> bool:
    """Return whether a section was built with a value for every field, as `dataclasses.replace` builds one."""
    return getattr(section, "_is_copy", False)


def attach_composition(config: Section, composition: object) -> None:
    """Attach the record of how Hydra composed `config` to each of its sections, and forget the assignments so far."""
    for _, section in walk_sections(config):
        object.__setattr__(section, "_composition", composition)
        object.__setattr__(section, "_assigned", ())


def get_composition(section: object) -> Any:
    """Return what `attach_composition` left on a section, or None if a program built the section."""
    return getattr(section, "_composition", None)
