"""torchrun as launch/torchrun.sh runs it, with the same arguments. However it ends, it says so in one line."""

import logging
import os
import signal
import socket
import sys

from gptoss_train import terminal
from gptoss_train.errors import NO_RESTART_SAME_ERROR, NO_RESTART_STOPPED, most_severe_status


def main() -> None:
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # until there are ranks, there is nothing to save
    # Its store prints a C++ stack whenever a node leaves. The level is read at import, and the ranks keep the user's.
    quieted = "TORCH_CPP_LOG_LEVEL" not in os.environ
    os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "FATAL")
    from torch.distributed import DistError
    from torch.distributed.elastic.multiprocessing.api import SignalException
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
    from torch.distributed.elastic.rendezvous import RendezvousError

    from gptoss_train.distributed.elastic_agent import run_agent

    if quieted:
        del os.environ["TORCH_CPP_LOG_LEVEL"]
    if "LOGLEVEL" not in os.environ:
        logging.disable(logging.ERROR)
    try:
        run_agent(sys.argv[1:])
    except SignalException as stop:
        number = stop.sigval
        terminal.write_stderr(f"torchrun on {socket.gethostname()} has stopped, on {number.name}.")
        sys.exit(128 + number)
    except ChildFailedError as error:
        failures = error.failures.values()
        why = next(
            (each.message for each in failures if each.message in (NO_RESTART_SAME_ERROR, NO_RESTART_STOPPED)),
            "No restart is left.",
        )
        terminal.write_stderr(f"torchrun on {socket.gethostname()} gives up, for the reason above. {why}")
        sys.exit(int(most_severe_status(each.exitcode for each in failures)))
    except (RendezvousError, DistError) as error:
        cause = str(error).partition("\n")[0].removesuffix(" See inner exception for details.") or type(error).__name__
        terminal.write_stderr(
            f"torchrun on {socket.gethostname()} gives up: another node has ended, or has not joined within "
            f"JOIN_SECONDS. {cause}"
        )
        sys.exit(1)


if __name__ == "__main__":
    main()
