"""Plain-text forms of tables, durations, sizes and lists, so that every command writes them alike."""

import textwrap
from collections.abc import Iterable, Sequence

GIB = 2**30
_MIB = 2**20

_COLUMN_GAP = 3
_LINE_WIDTH = 110
_TIME_UNITS = {"days": 86_400, "hours": 3600, "min": 60}
_DECIMAL_UNITS = {"TB": 1e12, "GB": 1e9, "MB": 1e6}


def format_table(rows: Sequence[Sequence[str]], indent: str = "") -> str:
    """Lay out rows of cells in columns, with the first column aligned left and the others aligned right.

    A header is simply the first row. Unlike rich's tables, the result does not depend on the terminal's width, and
    brackets in a cell are not read as markup.
    """
    columns = zip(*rows, strict=True)
    label_width, *widths = [max(map(len, column)) for column in columns]

    lines = []
    for label, *cells in rows:
        line = indent + label.ljust(label_width)
        for cell, width in zip(cells, widths, strict=True):
            line += cell.rjust(width + _COLUMN_GAP)
        lines.append(line.rstrip())
    return "\n".join(lines)


def format_duration(seconds: float) -> str:
    """Format a time in the largest unit that gives a number of 2 or more, as in "0.312 s" or "12.4 days"."""
    for unit, unit_seconds in _TIME_UNITS.items():
        if seconds >= 2 * unit_seconds:
            return f"{seconds / unit_seconds:,.1f} {unit}"
    return f"{seconds:.3g} s"


def format_bytes(count: float) -> str:
    """Format the size of a file or a transfer in the decimal units in which disks are sold, as in "1.5 GB"."""
    for unit, unit_bytes in _DECIMAL_UNITS.items():
        if count >= unit_bytes:
            return f"{count / unit_bytes:,.1f} {unit}"
    return f"{count / 1e3:,.1f} kB"


def format_memory(count: float) -> str:
    """Format a number of bytes of memory in binary units, as in "63.7 GiB" or "12.0 MiB"."""
    if count == 0:
        return "0"
    if count >= GIB:
        return f"{count / GIB:,.1f} GiB"
    return f"{count / _MIB:,.1f} MiB"


def format_number(value: float) -> str:
    """Format a number with at least three significant digits, as in "2.35" or "12,345"."""
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def format_choices(values: Iterable[object]) -> str:
    """Join alternatives for a message, as in "1, 2 or 4"."""
    *leading, last = [str(value) for value in values]
    if not leading:
        return last
    return f"{', '.join(leading)} or {last}"


def wrap_text(text: str) -> str:
    """Break a paragraph into lines of a fixed width."""
    return textwrap.fill(text, _LINE_WIDTH)
