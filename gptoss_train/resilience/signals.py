"""Requests to save and stop: signals, the STOP file, run.max_minutes, and another job using `checkpoint.upload`.

A request only sets a flag on the rank that receives it. The ranks compare their flags after each step, and all of them
then raise `StopTraining` at the same point, where they can still save together.
"""

import contextlib
import signal
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from types import FrameType

from gptoss_train import terminal
from gptoss_train.launcher import TORCHRUN, get_rank_info

SIGNAL_REASON = "a signal arrived"


class StopTraining(Exception):
    """Raised on all ranks at once when the run is to save and end. Its message is the reason.

    Attributes:
        interrupted: Whether the whole job is to end, with any later runs of a sweep, and not just this run.
    """

    def __init__(self, reason: str, interrupted: bool = False) -> None:
        super().__init__(reason)
        self.interrupted = interrupted


class StopRequests:
    """The requests to stop that this rank has received.

    Attributes:
        signalled: Whether a signal has arrived, or `request` was called.
        preempted: Whether a signal other than Ctrl-C has arrived, which presumably comes from a scheduler.
        upload_conflict: Whether the URL of `checkpoint.upload` has turned out to belong to another job.
    """

    def __init__(self, stop_file: Path | None, max_minutes: float | None) -> None:
        """Start the clock of `max_minutes`. Only one rank needs to look for the `stop_file`."""
        self.signalled = False
        self.preempted = False
        self.upload_conflict = False
        self._stop_file = stop_file
        self._deadline = None
        if max_minutes:
            self._deadline = time.monotonic() + 60 * max_minutes

    @contextlib.contextmanager
    def handle_signals(self) -> Iterator[None]:
        """Take signals as requests to stop while the context lasts, and then restore the previous handlers."""
        previous_handlers = {}
        for number in _list_stop_signals():
            previous_handlers[number] = signal.signal(number, self._on_signal)
        try:
            yield
        finally:
            for number, handler in previous_handlers.items():
                # A handler that was not set from Python is reported as None.
                signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def request(self) -> None:
        """Ask the run to stop, as a signal does. Any thread may call it."""
        self.signalled = True

    def report_upload_conflict(self) -> None:
        """Ask the run to stop, because another job uploads to the same URL. Any thread may call it."""
        self.upload_conflict = True

    def poll(self, seconds_needed: float) -> dict[str, bool]:
        """Return every possible reason to stop, with whether it holds on this rank.

        Args:
            seconds_needed: The time that one more step and a save would take.
        """
        has_stop_file = self._stop_file is not None and self._stop_file.exists()
        is_out_of_time = self._deadline is not None and time.monotonic() + seconds_needed > self._deadline
        return {
            SIGNAL_REASON: self.signalled,
            "the stop file was found": has_stop_file,
            "checkpoint.upload is another job's": self.upload_conflict,
            "run.max_minutes is used up": is_out_of_time,
        }

    def remove_stop_file(self) -> None:
        """Delete the STOP file, so that a resumed run does not stop at once."""
        if self._stop_file:
            self._stop_file.unlink(missing_ok=True)

    def _on_signal(self, number: int, _: FrameType | None) -> None:
        """Note a signal. A second Ctrl-C raises `KeyboardInterrupt`, for a user who will not wait for the save."""
        if number != signal.SIGINT:
            self.preempted = True
        elif get_rank_info().launcher != TORCHRUN:
            # Under torchrun, Ctrl-C goes to the agent, and a second one is the agent's to handle.
            if self.signalled:
                raise KeyboardInterrupt
            terminal.write_in_signal_handler(b"Saving after this step. Press Ctrl-C again to quit without saving.")
        self.signalled = True


def _list_stop_signals() -> list[signal.Signals]:
    """Return the signals that the calling thread should take as requests to stop."""
    if threading.current_thread() is not threading.main_thread():
        # Python delivers signals to the main thread alone.
        return []
    numbers = [signal.SIGTERM, signal.SIGINT, signal.SIGUSR1]
    is_under_nohup = signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
    if not is_under_nohup:
        numbers.append(signal.SIGHUP)
    return numbers
