"""A wrapper of torchrun for launch/torchrun.sh. It takes the same arguments, and reports a failure in one line.

Plain torchrun follows a rank's one-line error with a long traceback of its own, and exits with status 1. This entry
point leaves that traceback out, so that the rank's error stays in view, and passes the rank's exit status on.
"""

import logging
import os
import signal
import socket
import sys

from gptoss_train import terminal
from gptoss_train.errors import NO_RESTART_SAME_ERROR, NO_RESTART_STOPPED, ExitStatus, most_severe_status


def main() -> None:
    """Run this node's elastic agent with the arguments in `sys.argv`, and exit with the job's status."""
    # Until there are ranks, there is nothing to save, so Ctrl-C may simply end the process.
    signal.signal(signal.SIGINT, signal.SIG_DFL)

    # The rendezvous store prints a C++ stack whenever a node leaves. torch reads the log level when it is imported, so
    # the variable can be removed afterwards, and the ranks keep the user's level.
    has_user_log_level = "TORCH_CPP_LOG_LEVEL" in os.environ
    os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "FATAL")
    from torch.distributed import DistError
    from torch.distributed.elastic.multiprocessing.api import SignalException
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
    from torch.distributed.elastic.rendezvous import RendezvousError

    from gptoss_train.distributed.elastic_agent import run_agent

    if not has_user_log_level:
        del os.environ["TORCH_CPP_LOG_LEVEL"]
    if "LOGLEVEL" not in os.environ:
        logging.disable(logging.ERROR)

    agent = f"torchrun on {socket.gethostname()}"
    try:
        run_agent(sys.argv[1:])
    except SignalException as stop:
        terminal.write_stderr(f"{agent} has stopped, on {stop.sigval.name}.")
        sys.exit(128 + stop.sigval)
    except ChildFailedError as error:
        failures = error.failures.values()
        reason = _explain_no_restart([failure.message for failure in failures])
        terminal.write_stderr(f"{agent} gives up, for the reason above. {reason}")
        sys.exit(int(most_severe_status(failure.exitcode for failure in failures)))
    except (RendezvousError, DistError) as error:
        first_line = str(error).partition("\n")[0]
        cause = first_line.removesuffix(" See inner exception for details.") or type(error).__name__
        terminal.write_stderr(
            f"{agent} gives up: another node has ended, or has not joined within JOIN_SECONDS. {cause}"
        )
        sys.exit(int(ExitStatus.FAILED))


def _explain_no_restart(rank_messages: list[str]) -> str:
    """Return why the agent does not restart the job, given what its failed ranks left in their error files."""
    for message in rank_messages:
        if message in (NO_RESTART_SAME_ERROR, NO_RESTART_STOPPED):
            return message
    return "No restart is left."


if __name__ == "__main__":
    main()
