"""Running work that a stalled disk or object store may never let finish.

`concurrent.futures.ThreadPoolExecutor` joins its threads at exit, so one stalled write would keep a failed job alive.
These threads are daemons instead.
"""

import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import Any, TypeVar

R = TypeVar("R")


def run_in_background(work: Callable[[], R], name: str) -> Future[R]:
    """Call `work` on a new daemon thread with this name, and return the future of its result or exception."""
    future: Future[R] = Future()

    def run() -> None:
        try:
            future.set_result(work())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, name=name, daemon=True).start()
    return future


def finishes_within(future: Future[Any], seconds: float) -> bool:
    """Wait for a future for at most `seconds`, and return whether it is done.

    It waits a second at a time, so that time in which the whole process was suspended does not count.
    """
    while seconds > 0 and not future.done():
        wait([future], min(seconds, 1))
        seconds -= 1
    return future.done()
