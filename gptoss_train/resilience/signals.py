"""Requests to save and stop: signals, the stop file and the wall-clock budget."""

import contextlib
import signal
import threading
import time
from collections.abc import Iterator
from pathlib import Path

from gptoss_train import terminal
from gptoss_train.launcher import TORCHRUN, get_rank_info

SIGNAL = "a signal arrived"
_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1, signal.SIGHUP)


class StopTraining(Exception):
    """Raised on all ranks at once, with the reason, when the run is to save and end."""

    def __init__(self, reason: str, interrupted: bool = False) -> None:
        """It is `interrupted` if the whole job is to end, and not just this run."""
        super().__init__(reason)
        self.interrupted = interrupted


class StopRequests:
    """What this rank has been asked. The ranks compare notes after each step."""

    def __init__(self, stop_file: Path | None, max_minutes: float | None) -> None:
        self._stop_file, self.signalled = stop_file, False
        self.upload_conflict = False  # by another job
        self.preempted = False  # by a signal that no person at the terminal sent
        self._deadline = time.monotonic() + 60 * max_minutes if max_minutes else None

    @contextlib.contextmanager
    def listening(self) -> Iterator[None]:
        under_nohup = signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
        numbers = [number for number in _SIGNALS if not (under_nohup and number == signal.SIGHUP)]
        if threading.current_thread() is not threading.main_thread():  # Python gives signals to that one alone
            numbers = []
        previous = {number: signal.signal(number, self._on_signal) for number in numbers}
        try:
            yield
        finally:
            for number, handler in previous.items():
                signal.signal(number, signal.SIG_DFL if handler is None else handler)  # None was not set from Python

    def request(self) -> None:
        """As a signal does."""
        self.signalled = True

    def flags(self, seconds_needed: float) -> dict[str, bool]:
        """Each reason to stop, and whether it holds. `seconds_needed` is for one more step and a save."""
        return {
            SIGNAL: self.signalled,
            "the stop file was found": self._stop_file is not None and self._stop_file.exists(),
            "checkpoint.upload is another job's": self.upload_conflict,
            "run.max_minutes is used up": self._deadline is not None
            and time.monotonic() + seconds_needed > self._deadline,
        }

    def acknowledge(self) -> None:
        """So that the same command resumes."""
        if self._stop_file:
            self._stop_file.unlink(missing_ok=True)

    def _on_signal(self, number: int, _: object) -> None:
        if number == signal.SIGINT and get_rank_info().launcher != TORCHRUN:
            if self.signalled:
                raise KeyboardInterrupt
            terminal.write_in_signal_handler(b"Saving after this step. Press Ctrl-C again to quit without saving.")
        self.preempted |= number != signal.SIGINT
        self.signalled = True
