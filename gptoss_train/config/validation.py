"""Checks on single values, worded alike everywhere.

Settings that were changed from Python, brought to the plain types that the command line would give.
"""

import dataclasses
import difflib
import math
import numbers
import os
from collections.abc import Mapping, Sequence
from types import NoneType, UnionType
from typing import Any, get_args, get_origin, get_type_hints

from gptoss_train.errors import UserError
from gptoss_train.formatting import format_choices


def divisors(number: int) -> list[int]:
    small = [d for d in range(1, math.isqrt(number) + 1) if number % d == 0]
    return sorted({*small, *(number // d for d in small)})


def check_choice(key: str, value: object, choices: Sequence[object]) -> None:
    if value not in choices:
        raise UserError(f"{key}={value} is not supported. Use {format_choices(choices)}.")


def require_positive(prefix: str, section: object, *names: str) -> None:
    """Each named field of `section` is unset, or finite and above zero."""
    for name in names:
        value = getattr(section, name)
        if value is not None and not 0 < value < math.inf:
            raise UserError(f"{prefix}.{name}={value} must be greater than 0.")


def require_range(prefix: str, section: object, low: float, high: float, *names: str) -> None:
    """Each named field of `section` is unset, or finite and within [low, high]."""
    for name in names:
        value = getattr(section, name)
        if value is not None and not (low <= value <= high and math.isfinite(value)):
            bounds = f"{low:g} or more" if high == math.inf else f"between {low:g} and {high:g}"
            raise UserError(f"{prefix}.{name}={value} must be {bounds}.")


def require_at_most(prefix: str, section: object, most: int, *names: str) -> None:
    """Each named field of `section` is unset, or at most `most`."""
    for name in names:
        if (value := getattr(section, name)) is not None and value > most:
            raise UserError(f"{prefix}.{name}={value} is beyond any real use. The limit is {most:,}.")


def require_targets(prefix: str, entries: Mapping[str, object]) -> None:
    """Each entry is null, which turns it off, or has a `_target_`. Nothing is imported."""
    for name, entry in entries.items():
        if entry is not None and not (isinstance(entry, Mapping) and isinstance(entry.get("_target_"), str)):
            raise UserError(f"{prefix}.{name} names no class. Set {prefix}.{name}._target_=my_module.MyClass.")


_EXPECTED = {
    bool: "True or False",
    int: "a whole number",
    float: "a number",
    str: "text",
    list: "a list",
    dict: "a dict",
}


def normalize_settings(value: Any, kind: Any, key: str = "config") -> Any:
    """A deep copy of type `kind`. Paths, tuples and NumPy's values are converted, and anything else is refused."""
    if isinstance(kind, UnionType):
        (inner,) = set(get_args(kind)) - {NoneType}
        return None if value is None else normalize_settings(value, inner, key)
    if dataclasses.is_dataclass(kind) and isinstance(kind, type) and isinstance(value, kind):
        kinds = get_type_hints(kind)
        for name in vars(value).keys() - kinds.keys():
            close = difflib.get_close_matches(name, kinds, n=1)
            hint = f"Did you mean {close[0]}?" if close else f"It has {', '.join(kinds)}."
            raise UserError(f"There is no setting {key}.{name}. {hint}")
        return kind(
            **{name: normalize_settings(getattr(value, name), each, f"{key}.{name}") for name, each in kinds.items()}
        )

    value = value.tolist() if hasattr(value, "tolist") else value
    value = os.fspath(value) if isinstance(value, os.PathLike) else value
    wanted, item = get_origin(kind) or kind, (Any, *get_args(kind))[-1]
    if wanted in (list, Any) and isinstance(value, list | tuple):
        return [normalize_settings(each, item, f"{key}[{index}]") for index, each in enumerate(value)]
    if wanted in (dict, Any) and isinstance(value, Mapping):
        return {str(name): normalize_settings(each, item, f"{key}[{name!r}]") for name, each in value.items()}
    if wanted in (str, Any) and isinstance(value, str):
        return str(value)
    if (wanted is Any and isinstance(value, int | float | None)) or (wanted is bool and isinstance(value, bool)):
        return value
    is_number = isinstance(value, numbers.Real) and not isinstance(value, bool)
    if is_number and (wanted is float or (wanted is int and value % 1 == 0)):
        return wanted(value)
    expected = "text, a number, a list or a dict" if wanted is Any else _EXPECTED.get(wanted, f"a {wanted.__name__}")
    raise UserError(f"{key} is {value!r}, and must be {expected}.")


def settings_from_dict(value: Any, kind: Any, key: str = "config") -> Any:
    """Settings as a run's config.yaml has them. Those that are newer than the run get their defaults."""
    if dataclasses.is_dataclass(kind) and isinstance(kind, type) and isinstance(value, Mapping):
        kinds = get_type_hints(kind)
        for name in value.keys() - kinds.keys():
            raise UserError(f"this release has no setting {key}.{name}. Upgrade gptoss_train.")
        return kind(**{name: settings_from_dict(each, kinds[name], f"{key}.{name}") for name, each in value.items()})
    if get_origin(kind) is dict and isinstance(value, Mapping):
        return {name: settings_from_dict(each, get_args(kind)[1], f"{key}.{name}") for name, each in value.items()}
    return normalize_settings(value, kind, key)
