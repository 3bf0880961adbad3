"""Work that a stalled disk or store may never let finish. Its thread does not keep the process alive."""

import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import Any, TypeVar

R = TypeVar("R")


def run_in_background(work: Callable[[], R], name: str) -> Future[R]:
    future: Future[R] = Future()

    def run() -> None:
        try:
            future.set_result(work())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, name=name, daemon=True).start()
    return future


def finishes_within(future: Future[Any], seconds: float) -> bool:
    """Time in which the whole process was suspended does not count."""
    while seconds > 0 and not future.done():
        wait([future], min(seconds, 1))
        seconds -= 1
    return future.done()
