"""The exceptions that users are meant to read, and the exit status that each leads to.

A `UserError` is shown as one line with no traceback. Any other exception is a bug, of ours or of the user's own code,
and keeps its traceback. In a job of several ranks it also matters which ranks raise an error. If all of them do, none
is left waiting in a collective, and only one on each node needs to report it.
"""

import contextlib
from collections.abc import Iterable, Iterator
from enum import IntEnum

# The reasons why a launcher must not restart a failed job. They are shown to the user as they are.
NO_RESTART_SAME_ERROR = "A restart would end in the same error."
NO_RESTART_STOPPED = "A restart would go on with a run that was told to stop."

_ON_EVERY_RANK = "_on_every_rank"


class ExitStatus(IntEnum):
    """The exit statuses of the commands. launch/slurm.sh knows these numbers too."""

    OK = 0
    """The work is done, or was stopped on request. The last step is saved, and uploaded if `checkpoint.upload` is
    set."""
    FAILED = 1
    """The command refused its input, or failed. The message says what is saved."""
    NOT_UPLOADED = 74  # EX_IOERR of sysexits.h
    """The last step is saved in `run.dir`, but its copy at `checkpoint.upload` is incomplete. Keep that disk."""
    STORE_UNREACHABLE = 75  # EX_TEMPFAIL of sysexits.h
    """An object store that the command needs does not answer. Run the same command later."""
    INTERRUPTED = 130
    """Ctrl-C ended the command without a save: there was no run to save, or it was pressed a second time."""


class UserError(Exception):
    """An error that the user can fix. Its message names the cause and the remedy, and is shown with no traceback."""

    status = ExitStatus.FAILED
    """The exit status of a command that ends with this error."""
    no_restart: str | None = None
    """Why the launcher must not restart the job: `NO_RESTART_SAME_ERROR`, `NO_RESTART_STOPPED`, or None if it may."""


class AllRanksError(UserError):
    """An error that every rank has met or has been told of, so that only one rank on each node reports it."""


class UnrecoverableError(AllRanksError):
    """An error that a restarted job would run into again, such as a divergence."""

    no_restart: str | None = NO_RESTART_SAME_ERROR


class NotUploadedError(AllRanksError):
    """The run is saved in its folder, but the object store of `checkpoint.upload` lacks some of it."""

    status = ExitStatus.NOT_UPLOADED
    interrupted = False
    """Whether the run ended because a stop was requested. If so, the rest of a sweep ends too."""


class RankFailedError(AllRanksError):
    """Another rank has failed in a way that leaves the ranks unable to work together again."""


def exit_status(error: BaseException) -> ExitStatus:
    """Return the status of a command that ends with this exception."""
    if isinstance(error, KeyboardInterrupt):
        return ExitStatus.INTERRUPTED
    if isinstance(error, UserError):
        return error.status
    return ExitStatus.FAILED


def most_severe_status(statuses: Iterable[int]) -> ExitStatus:
    """Return the one status that stands for several failed ranks or jobs.

    A missing upload matters most, because a run folder then holds the only copy.
    """
    seen = set(statuses)
    for status in (ExitStatus.NOT_UPLOADED, ExitStatus.STORE_UNREACHABLE):
        if status in seen:
            return status
    return ExitStatus.FAILED


def convert_error(error: UserError, kind: type[UserError]) -> UserError:
    """Return an error of the class `kind` with the same message and exit status."""
    converted = kind(get_error_message(error))
    converted.status = error.status
    return converted


def get_error_message(error: BaseException) -> str:
    """Return an exception's message, or the name of its class if it has none."""
    return str(error) or type(error).__name__


def mark_on_every_rank(error: BaseException) -> BaseException:
    """Note on an exception of the user's code that the other ranks have been told of it, and return it."""
    vars(error)[_ON_EVERY_RANK] = True
    return error


def is_on_every_rank(error: BaseException) -> bool:
    """Return whether all ranks are raising this error, so that they may go on to a sweep's next job together."""
    if _ON_EVERY_RANK in vars(error):
        return True
    return isinstance(error, AllRanksError) and not isinstance(error, RankFailedError)


@contextlib.contextmanager
def as_user_error(before: str = "", after: str = "") -> Iterator[None]:
    """Turn any failure of the block into a one-line `UserError`, whose message is `before`, the cause and `after`.

    This is for third-party code and the user's data, which may fail in any way.
    """
    try:
        yield
    except (Exception, SystemExit) as error:
        cause = str(error)
        if not isinstance(error, UserError):
            cause = f"{type(error).__name__}: {cause}"
        if error.__cause__ and str(error.__cause__) not in cause:
            cause += f" ({error.__cause__})"
        one_line = " ".join(cause.split()).rstrip(".")
        raise UserError(f"{before}{one_line}.{after}") from None
