"""Nested settings, under the dotted keys that users type.

The base of the settings' dataclasses, which notices what a program assigns to them.
"""

import dataclasses
from collections.abc import Iterable, Iterator
from typing import Any, Self


def flatten(values: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in values.items():
        if isinstance(value, dict):
            yield from flatten(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def is_under(key: str, *sections: str) -> bool:
    """Return whether the dotted `key` is one of `sections`, or lies in one."""
    return any(f"{key}.".startswith(f"{section}.") for section in sections)


def with_parent_keys(keys: Iterable[str]) -> set[str]:
    """Return the dotted keys, and all the sections that hold them."""
    return {key.rsplit(".", cut)[0] for key in keys for cut in range(key.count(".") + 1)}


def unflatten(flat: dict[str, Any]) -> dict[str, Any]:
    """Undo `flatten`."""
    values: dict[str, Any] = {}
    for key, value in flat.items():
        *path, name = key.split(".")
        section = values
        for part in path:
            section = section.setdefault(part, {})
        section[name] = value
    return values


class Section:
    """Remembers the fields that were assigned after it was built, even those that got the value they had."""

    __slots__ = ("_assigned", "_composition", "_is_copy")  # Slots stay out of vars(), asdict() and comparisons.

    def __new__(cls, *_: Any, **given: Any) -> Self:
        section = super().__new__(cls)
        object.__setattr__(section, "_is_copy", given.keys() == getattr(cls, "__dataclass_fields__", {}).keys())
        return section

    def __setattr__(self, name: str, value: Any) -> None:
        if name in vars(self):
            earlier = [each for each in assigned_fields(self) if each != name]
            object.__setattr__(self, "_assigned", (*earlier, name))
        object.__setattr__(self, name, value)


def assigned_fields(section: object) -> tuple[str, ...]:
    """Return the names of the fields that were assigned, in the order of their last assignments."""
    return getattr(section, "_assigned", ())


def is_copy(section: object) -> bool:
    """Return whether a section was built with a value for every field, as `dataclasses.replace` builds one."""
    return getattr(section, "_is_copy", False)


def composition_of(section: object) -> Any:
    """Return what `mark_composed` left on a section, or None if a program built the section."""
    return getattr(section, "_composition", None)


def mark_composed(config: Section, composition: object) -> None:
    """Attach `composition` to every section of `config`, and forget the assignments so far."""
    for _, section in sections(config):
        object.__setattr__(section, "_composition", composition)
        object.__setattr__(section, "_assigned", ())


def sections(value: object, prefix: str = "") -> Iterator[tuple[str, Section]]:
    """Yield each section in a tree of settings, outermost first, with the prefix of its keys."""
    if isinstance(value, Section):
        yield prefix, value
    children = vars(value) if dataclasses.is_dataclass(value) else value
    if isinstance(children, dict):
        for name, child in children.items():
            yield from sections(child, f"{prefix}{name}.")
