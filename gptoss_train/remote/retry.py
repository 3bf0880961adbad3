"""A retry loop with exponential backoff, and its policy for the Hugging Face Hub.

The Hub's policy retries only HTTP 408, 429 and 5xx. The policy for object stores such as S3, which also retries a
dropped connection, is in `filesystem.py`.
"""

import re
import time
from collections.abc import Callable, Iterator
from typing import TypeVar

R = TypeVar("R")

HUB_ATTEMPTS = 10
MAX_BACKOFF_SECONDS = 30.0

_MAX_REQUESTED_PAUSE_SECONDS = 600.0

# For a rate limit that does not say when it ends. With this pause, the attempts outlast the Hub's window of 300 s.
_DEFAULT_RATE_LIMIT_PAUSE_SECONDS = 60.0

_REQUEST_TIMEOUT = 408
_TOO_MANY_REQUESTS = 429
_FIRST_SERVER_ERROR = 500


def call_with_retries(request: Callable[[], R], choose_pause: Callable[[Exception, int], float | None]) -> R:
    """Call `request` until it returns.

    After each failure, `choose_pause` is given the error and the number of failures so far. It returns the seconds to
    wait before the next attempt, or None to have the error raised.
    """
    failures = 0
    while True:
        try:
            return request()
        except Exception as error:  # The errors of the object stores and of the Hub share no base class.
            failures += 1
            pause = choose_pause(error, failures)
            if pause is None:
                raise
        time.sleep(pause)


def retry_hub_request(request: Callable[[], R], report: Callable[[str], None]) -> R:
    """Call `request`, which asks the Hugging Face Hub, and try again while the Hub says that it is busy."""

    def choose_pause(error: Exception, failures: int) -> float | None:
        status = retryable_status(error)
        if not status or failures >= HUB_ATTEMPTS:
            return None
        pause = backoff_seconds(failures, error)
        report(f"The Hub answered HTTP {status}. Trying again in {pause:.0f} s.")
        return pause

    return call_with_retries(request, choose_pause)


def backoff_seconds(failures: int, error: BaseException | None = None) -> float:
    """Return the seconds to wait before the next attempt.

    The backoff doubles from 1 s up to 30 s. If the response behind `error` asks for a longer pause, that is granted, up
    to 10 minutes.
    """
    doublings = min(failures - 1, 16)  # An upload may fail for days, and the power must not overflow.
    backoff = min(2.0**doublings, MAX_BACKOFF_SECONDS)
    requested = max(map(_requested_pause, _iterate_responses(error)), default=0.0)
    return max(backoff, min(requested, _MAX_REQUESTED_PAUSE_SECONDS))


def retryable_status(error: BaseException) -> int | None:
    """Return the HTTP status behind an error, if it is transient (408, 429 or 5xx), and otherwise None."""
    for response in _iterate_responses(error):
        status = getattr(response, "status_code", 0)
        if status in (_REQUEST_TIMEOUT, _TOO_MANY_REQUESTS) or status >= _FIRST_SERVER_ERROR:
            return status
    return None


def _requested_pause(response: object) -> float:
    """Return the seconds that a response asks the client to wait.

    It reads `Retry-After`, and the Hub's `RateLimit: "api";r=REQUESTS_LEFT;t=SECONDS_TO_RESET`.
    """
    headers = getattr(response, "headers", {})
    pauses = []
    retry_after = str(headers.get("Retry-After", "")).strip()
    if retry_after.isdecimal():
        pauses.append(float(retry_after))
    if getattr(response, "status_code", None) != _TOO_MANY_REQUESTS:
        return max(pauses, default=0.0)

    for limit in str(headers.get("RateLimit", "")).split(","):
        fields = dict(re.findall(r";\s*(\w+)\s*=\s*(\d+)", limit))
        if fields.get("r") == "0" and "t" in fields:
            pauses.append(float(fields["t"]) + 1)  # The header has only whole seconds.
    return max(pauses, default=_DEFAULT_RATE_LIMIT_PAUSE_SECONDS)


def _iterate_responses(error: BaseException | None) -> Iterator[object]:
    """Yield the HTTP response of an error and of each of its causes, where they have one."""
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        response = getattr(error, "response", None)
        if response is not None:
            yield response
        error = error.__cause__ or error.__context__
