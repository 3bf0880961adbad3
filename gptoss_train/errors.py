"""The exceptions that users are meant to read."""

import contextlib
from collections.abc import Iterator


class UserError(Exception):
    """A fault that the user can mend. Its message names the cause and the way out, and is shown with no traceback."""


class SharedError(UserError):
    """A fault that every rank meets or has been told of, so one rank on each node reports it."""


class FinalError(SharedError):
    """A restart would only train its way back to it."""


class RankFailed(SharedError):
    """Another rank's failure, after which the ranks cannot work together again."""


def mark_on_every_rank(error: BaseException) -> BaseException:
    """For a user's own exception, of which the other ranks have been told."""
    vars(error)["_on_every_rank"] = True
    return error


def is_on_every_rank(error: BaseException) -> bool:
    """If so, the ranks are still in step and may go on to another run."""
    return (isinstance(error, SharedError) and not isinstance(error, RankFailed)) or "_on_every_rank" in vars(error)


@contextlib.contextmanager
def as_user_error(before: str = "", after: str = "") -> Iterator[None]:
    """For somebody else's code and data, which may fail in any way."""
    try:
        yield
    except (Exception, SystemExit) as error:
        cause = str(error) if isinstance(error, UserError) else f"{type(error).__name__}: {error}"
        if error.__cause__ and str(error.__cause__) not in cause:
            cause += f" ({error.__cause__})"
        raise UserError(f"{before}{' '.join(cause.split()).rstrip('.')}.{after}") from None
