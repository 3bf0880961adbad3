"""The exceptions that users are meant to read, and the exit status that each leads to."""

import contextlib
from collections.abc import Iterable, Iterator
from enum import IntEnum

# Why a launcher must not start a failed job again.
NO_RESTART_SAME_ERROR = "A restart would end in the same error."
NO_RESTART_STOPPED = "A restart would go on with a run that was told to stop."


class ExitStatus(IntEnum):
    """How a command ends. launch/slurm.sh and the table in docs/launch.md know these numbers."""

    OK = 0  # the work is done or was stopped on request, and all of it is saved and uploaded
    FAILED = 1
    NOT_UPLOADED = 74  # EX_IOERR of sysexits.h
    STORE_UNREACHABLE = 75  # EX_TEMPFAIL
    INTERRUPTED = 130


class UserError(Exception):
    """A fault that the user can mend. Its message names the cause and the way out, and is shown with no traceback."""

    status = ExitStatus.FAILED
    no_restart: str | None = None  # FINAL or STOPPED


class AllRanksError(UserError):
    """A fault that every rank meets or has been told of, so one rank on each node reports it."""


class UnrecoverableError(AllRanksError):
    """A restart would only train its way back to it."""

    no_restart: str | None = NO_RESTART_SAME_ERROR


class NotUploadedError(AllRanksError):
    """The run is saved in its folder, but the store of `checkpoint.upload` lacks some of it."""

    status = ExitStatus.NOT_UPLOADED
    interrupted = False  # as in `Result`: the rest of a sweep is to end too


class RankFailedError(AllRanksError):
    """Another rank's failure, after which the ranks cannot work together again."""


def exit_status(error: BaseException) -> ExitStatus:
    """Return the status of a command that ends with this exception."""
    if isinstance(error, KeyboardInterrupt):
        return ExitStatus.INTERRUPTED
    return error.status if isinstance(error, UserError) else ExitStatus.FAILED


def convert_error(error: UserError, kind: type[UserError]) -> UserError:
    """Return an error of another class with the same message and exit status."""
    new = kind(get_error_message(error))
    new.status = error.status
    return new


def most_severe_status(statuses: Iterable[int]) -> ExitStatus:
    """Return the one status for several failed ranks or jobs. That a folder holds the only copy matters most."""
    found = set(statuses)
    return next(
        (each for each in (ExitStatus.NOT_UPLOADED, ExitStatus.STORE_UNREACHABLE) if each in found), ExitStatus.FAILED
    )


def get_error_message(error: BaseException) -> str:
    """Return an exception's message, or the name of its class if it has none."""
    return str(error) or type(error).__name__


def mark_on_every_rank(error: BaseException) -> BaseException:
    """For a user's own exception, of which the other ranks have been told."""
    vars(error)["_on_every_rank"] = True
    return error


def is_on_every_rank(error: BaseException) -> bool:
    """If so, the ranks are still in step and may go on to another run."""
    return (isinstance(error, AllRanksError) and not isinstance(error, RankFailedError)) or "_on_every_rank" in vars(
        error
    )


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
