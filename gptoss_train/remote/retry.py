"""Trying again when a server is busy or a connection drops."""

import re
import time
from collections.abc import Callable, Iterator
from typing import TypeVar

R = TypeVar("R")

HUB_ATTEMPTS, MAX_BACKOFF_SECONDS = 10, 30.0
_LONGEST_ASKED_PAUSE = 600.0
_UNANNOUNCED_LIMIT_PAUSE = 60.0  # so that the attempts outlast the Hub's window of 300 s


def backoff_seconds(failures: int, error: BaseException | None = None) -> float:
    """Return the seconds to wait before the next attempt: doubling from 1, or as many as the server asked for."""
    backoff = min(2.0 ** min(failures - 1, 16), MAX_BACKOFF_SECONDS)
    asked = max(map(_asked_pause, _responses(error)), default=0.0)
    return max(backoff, min(asked, _LONGEST_ASKED_PAUSE))


def retryable_status(error: BaseException) -> int | None:
    """The HTTP status behind an error, if it is one that passes."""
    statuses = (getattr(response, "status_code", 0) for response in _responses(error))
    return next((status for status in statuses if status in (408, 429) or status >= 500), None)


def retry_hub_request(work: Callable[[], R], report: Callable[[str], None]) -> R:
    for failures in range(1, HUB_ATTEMPTS):
        try:
            return work()
        except Exception as error:  # the Hub's client and `datasets` share no base class
            if not (status := retryable_status(error)):
                raise
            pause = backoff_seconds(failures, error)
            report(f"The Hub answered HTTP {status}. Trying again in {pause:.0f} s.")
            time.sleep(pause)
    return work()


def _asked_pause(response: object) -> float:
    """Read a response's `Retry-After`, and the Hub's `RateLimit: "api";r=REQUESTS_LEFT;t=SECONDS_TO_RESET`."""
    headers = getattr(response, "headers", {})
    retry_after = str(headers.get("Retry-After", "")).strip()
    pauses = [float(retry_after)] if retry_after.isdecimal() else []
    if getattr(response, "status_code", None) != 429:
        return max(pauses, default=0.0)
    for limit in str(headers.get("RateLimit", "")).split(","):
        fields = dict(re.findall(r";\s*(\w+)\s*=\s*(\d+)", limit))
        if fields.get("r") == "0" and "t" in fields:
            pauses.append(float(fields["t"]) + 1)  # the header has whole seconds
    return max(pauses, default=_UNANNOUNCED_LIMIT_PAUSE)


def _responses(error: BaseException | None) -> Iterator[object]:
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        if (response := getattr(error, "response", None)) is not None:
            yield response
        error = error.__cause__ or error.__context__
