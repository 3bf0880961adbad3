"""The package's only way to the terminal. Each message that leaves through it loses its secrets and control characters.

Results and progress go through `write` and `write_stderr`. Warnings are `logging` calls on a logger from
`get_logger`. This module shows them, or hands them to the running job, so that they also reach its log file and W&B.
A document or a model's output is no message: `write_content` passes it on as it is, and escapes it only for a terminal.
"""

import contextlib
import io
import logging
import os
import re
import sys
import time
import warnings
from collections.abc import Callable, Iterator
from typing import Any, TextIO

from gptoss_train.launcher import get_rank_info
from gptoss_train.secrets import redact

_UNSAFE_CHARACTERS = re.compile(
    "["
    "\x00-\x08\x0b-\x1f\x7f-\x9f"  # control characters, apart from tab and newline
    "\u2028\u2029"  # line and paragraph separators
    "\u061c\u200e\u200f\u202a-\u202e\u2066-\u2069"  # marks that reorder the text around them
    "\ud800-\udfff"  # halves of a surrogate pair
    "]"
)

_PACKAGE_LOGGER = logging.getLogger("gptoss_train")

# A stack of listeners, of which only the last gets the warnings. A job adds its own for as long as it runs.
_warning_listeners: list[Callable[[logging.LogRecord], None]] = []
_SECONDS_BETWEEN_PROGRESS_LINES = 10


def escape_control_characters(text: str) -> str:
    """Replace the characters that a terminal would obey by their backslash escapes."""
    return _UNSAFE_CHARACTERS.sub(lambda match: ascii(match[0])[1:-1], text)


def sanitize(text: str) -> str:
    """Return a message without secrets and control characters, so that it may be shown, logged or sent."""
    return escape_control_characters(redact(text))


def sanitize_for_stdout(text: str) -> str:
    """Return a message exactly as `write` would show it, for the progress bar, which does its own writing."""
    return _escape_unencodable(sanitize(text), sys.stdout)


def write(text: str) -> None:
    """Show a result or a line of progress on standard output."""
    _write_and_flush(sanitize(text) + "\n", sys.stdout)


def write_stderr(text: str) -> None:
    """Show a line on standard error, which keeps it out of the command's result."""
    _write_and_flush(sanitize(text) + "\n", sys.stderr)


def write_error(text: str) -> None:
    """Show why a command fails."""
    write_stderr(f"error: {text}")


def write_content(text: str, stream: TextIO) -> bool:
    """Write a document or a model's output, and return whether anyone still reads the stream.

    A file or a pipe gets the text as it is, since it is the command's result. Only a terminal gets it escaped.
    """
    if stream.isatty():
        text = escape_control_characters(text)
    return _write_and_flush(text, stream)


def write_in_signal_handler(line: bytes) -> None:
    """Show a fixed line on standard error without Python's buffers, which a signal handler must not enter."""
    with contextlib.suppress(OSError):
        os.write(2, line + b"\n")


@contextlib.contextmanager
def redirect_warning_records(listener: Callable[[logging.LogRecord], None]) -> Iterator[None]:
    """Hand the log record of each of the package's warnings, from any thread, to `listener` in place of showing it."""
    _warning_listeners.append(listener)
    try:
        yield
    finally:
        _warning_listeners.remove(listener)


def redirect_warnings(listener: Callable[[str], None]) -> contextlib.AbstractContextManager[None]:
    """Hand the text of each of the package's warnings, from any thread, to `listener` in place of showing it."""
    return redirect_warning_records(lambda record: listener(record.getMessage()))


class SafeFormatter(logging.Formatter):
    """Sanitizes the log lines of other libraries. conf/command.yaml names this class."""

    def format(self, record: logging.LogRecord) -> str:
        """Return the record's line without secrets and control characters."""
        return sanitize(super().format(record))


def get_logger(name: str) -> logging.Logger:
    """Return a logger for a module's warnings, which works however the process has configured `logging`.

    A user's script or a library may call `logging.disable` or `dictConfig`, and that must not hide a failed save. The
    logger therefore stays out of the registry of `logging.getLogger`, and passes its records to the package's handlers.
    """
    logger = _AlwaysOnLogger(name)
    logger.parent = _PACKAGE_LOGGER
    return logger


def install_warning_handler() -> None:
    """Send the package's warnings through this module, and not to the root logger."""
    _PACKAGE_LOGGER.addHandler(_WarningHandler())
    _PACKAGE_LOGGER.propagate = False


def install_process_hooks() -> None:
    """Sanitize the Python warnings of all other code, and tolerate a closed standard output or error.

    Only the `gptoss` command calls this. The Python API leaves its caller's process as it is.
    """
    format_warning = warnings.formatwarning

    def format_sanitized(*args: Any, **kwargs: Any) -> str:
        return sanitize(format_warning(*args, **kwargs))

    warnings.formatwarning = format_sanitized
    sys.stdout = sys.stdout or io.StringIO()
    sys.stderr = sys.stderr or io.StringIO()


class _AlwaysOnLogger(logging.Logger):
    """Logs every warning, even under `logging.disable`."""

    def isEnabledFor(self, level: int) -> bool:
        return level >= logging.WARNING


class _WarningHandler(logging.Handler):
    """Gives each warning to the newest listener. With no listener, one rank on each node shows it."""

    def handle(self, record: logging.LogRecord) -> bool:
        # The base class takes a lock here. A listener that is stuck on a stalled disk would then hold back the
        # watchdog's warning about that very stall.
        self.emit(record)
        return True

    def emit(self, record: logging.LogRecord) -> None:
        if _warning_listeners:
            _warning_listeners[-1](record)
        elif get_rank_info().is_node_reporter:
            write_stderr(f"warning: {record.getMessage()}")


def _escape_unencodable(text: str, stream: TextIO) -> str:
    """Replace the characters that the stream's encoding lacks by their backslash escapes."""
    encoding = stream.encoding or "utf-8"
    return text.encode(encoding, "backslashreplace").decode(encoding)


def _write_and_flush(text: str, stream: TextIO) -> bool:
    """Write to a stream at once, and return whether that worked. A closed pipe never ends a training job."""
    try:
        stream.write(_escape_unencodable(text, stream))
        stream.flush()
    except BrokenPipeError:
        # A reader such as `head` has had enough. Python would try to flush again at exit, and complain.
        with open(os.devnull, "w") as devnull:  # noqa: PTH123
            os.dup2(devnull.fileno(), stream.fileno())
        return False
    except OSError:
        # Outside a job, standard output is the command's result, and losing it is a failure.
        is_in_job = bool(_warning_listeners)
        if stream is sys.stdout and not is_in_job:
            raise
        return False
    return True


def throttle(show: Callable[[str], None]) -> Callable[[str], None]:
    """Return a function that passes a line of progress on to `show` only if the last one was some seconds ago."""
    last_line_time = time.monotonic()

    def show_if_due(line: str) -> None:
        nonlocal last_line_time
        now = time.monotonic()
        if now - last_line_time > _SECONDS_BETWEEN_PROGRESS_LINES:
            last_line_time = now
            show(line)

    return show_if_due
