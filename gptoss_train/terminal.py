"""The one way to the terminal. Whatever leaves through it has no secrets and no control characters.

Results and progress go through `write` and `aside`. Warnings are ordinary `logging` calls, which this module shows, or
hands to a running job so that they also reach its log and W&B.
"""

import contextlib
import io
import logging
import os
import re
import sys
import warnings
from collections.abc import Callable, Iterator
from typing import Any, TextIO

from gptoss_train.launcher import get_rank_info
from gptoss_train.secrets import redact

# Control characters but tab and newline, line separators, what reorders the text around it, and halves of a pair.
_UNSAFE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u061c\u200e\u200f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")

_listeners: list[Callable[[str], None]] = []


def escape_control_characters(text: str) -> str:
    """Spell out the characters that a terminal would obey."""
    return _UNSAFE.sub(lambda match: ascii(match[0])[1:-1], text)


def sanitize(text: str) -> str:
    """Return a message as it may be shown, logged or sent."""
    return escape_control_characters(redact(text))


def sanitize_for_stdout(text: str) -> str:
    """Return a message as `write` would show it, for the progress bar to draw around."""
    return _in_encoding(sanitize(text), sys.stdout)


def write(text: str) -> None:
    """Show a result or a line of progress on standard output."""
    _send(sanitize(text) + "\n", sys.stdout)


def write_stderr(text: str) -> None:
    """Show a line on standard error, apart from the command's result."""
    _send(sanitize(text) + "\n", sys.stderr)


def write_error(text: str) -> None:
    """Show why a command fails."""
    write_stderr(f"error: {text}")


def write_content(text: str, stream: TextIO) -> bool:
    """Pass on a document or a model's output, and return whether anyone still reads it.

    A file or a pipe gets the text as it is, since it is the command's result. Only a terminal gets it escaped.
    """
    return _send(escape_control_characters(text) if stream.isatty() else text, stream)


def write_in_signal_handler(line: bytes) -> None:
    """Show a fixed line without Python's buffers, which a signal handler must not enter."""
    with contextlib.suppress(OSError):
        os.write(2, line + b"\n")


@contextlib.contextmanager
def redirect_warnings(listener: Callable[[str], None]) -> Iterator[None]:
    """Hand the package's warnings to `listener`, from any thread, in place of showing them."""
    _listeners.append(listener)
    try:
        yield
    finally:
        _listeners.remove(listener)


def _in_encoding(text: str, stream: TextIO) -> str:
    """Spell out the characters that the stream's encoding lacks."""
    encoding = stream.encoding or "utf-8"
    return text.encode(encoding, "backslashreplace").decode(encoding)


def _send(text: str, stream: TextIO) -> bool:
    """Write at once, and return whether that worked. A lost reader never ends a job."""
    try:
        stream.write(_in_encoding(text, stream))
        stream.flush()
    except BrokenPipeError:  # a reader such as `head` has had enough, and Python would try again at exit
        with open(os.devnull, "w") as nowhere:  # noqa: PTH123
            os.dup2(nowhere.fileno(), stream.fileno())
        return False
    except OSError:
        if not _listeners and stream is sys.stdout:  # outside a job, the output is the command's result
            raise
        return False
    return True


class SafeFormatter(logging.Formatter):
    """Makes the log lines of other libraries safe to show. conf/command.yaml names it."""

    def format(self, record: logging.LogRecord) -> str:
        return sanitize(super().format(record))


class _WarningHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        text = record.getMessage()
        if _listeners:
            _listeners[-1](text)
        elif get_rank_info().is_node_reporter:
            write_stderr(f"warning: {text}")


def take_over_process() -> None:
    """For a command, which owns its process: make other code's warnings safe, and bear a closed output."""
    format_warning = warnings.formatwarning

    def format_safely(*details: Any, **named: Any) -> str:
        return sanitize(format_warning(*details, **named))

    warnings.formatwarning = format_safely
    sys.stdout = sys.stdout or io.StringIO()
    sys.stderr = sys.stderr or io.StringIO()


def show_warnings() -> None:
    """Send the package's warnings through this module alone, whatever else the process has done to `logging`."""
    logger = logging.getLogger("gptoss_train")
    logger.setLevel(logging.WARNING)
    logger.addHandler(_WarningHandler())
    logger.propagate = False
