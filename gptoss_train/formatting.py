"""Describe this module."""

from collections.abc import Iterable


def format_bytes(count: float) -> str:
    """Format a size in the decimal units in which disks are sold."""
    for unit, size in (("TB", 1e12), ("GB", 1e9), ("MB", 1e6)):
        if count >= size:
            return f"{count / size:,.1f} {unit}"
    return f"{count / 1e3:,.1f} kB"


def format_choices(values: Iterable[object]) -> str:
    """'1, 2 or 4'."""
    *first, last = (str(value) for value in values)
    return f"{', '.join(first)} or {last}" if first else last
