"""Checks on single values, worded alike everywhere."""

import math
from collections.abc import Iterable, Mapping, Sequence

from gptoss_train.errors import UserError


def either(values: Iterable[object]) -> str:
    """'1, 2 or 4'."""
    *first, last = (str(value) for value in values)
    return f"{', '.join(first)} or {last}" if first else last


def divisors(number: int) -> list[int]:
    small = [d for d in range(1, math.isqrt(number) + 1) if number % d == 0]
    return sorted({*small, *(number // d for d in small)})


def require_choice(key: str, value: object, choices: Sequence[object]) -> None:
    if value not in choices:
        raise UserError(f"{key}={value} is not supported. Use {either(choices)}.")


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
