"""torchrun as launch/torchrun.sh runs it, with the same arguments. However it ends, it says so in one line."""

import logging
import os
import signal
import socket
import sys


def main() -> None:
    # Its store prints a C++ stack whenever a node leaves. The level is read at import, and the ranks keep the user's.
    quieted = "TORCH_CPP_LOG_LEVEL" not in os.environ
    os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "FATAL")
    from torch.distributed import DistError
    from torch.distributed.elastic.multiprocessing.api import SignalException
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
    from torch.distributed.elastic.rendezvous import RendezvousError

    from gptoss_train.parallel.agent import run_agent

    if quieted:
        del os.environ["TORCH_CPP_LOG_LEVEL"]
    if "LOGLEVEL" not in os.environ:
        logging.disable(logging.ERROR)
    try:
        run_agent(sys.argv[1:])
    except (SignalException, KeyboardInterrupt) as stop:
        number = signal.Signals(getattr(stop, "sigval", signal.SIGINT))
        print(f"torchrun on {socket.gethostname()} has stopped, on {number.name}.", file=sys.stderr)
        sys.exit(128 + number)
    except ChildFailedError as error:
        # One that a signal ended is the cause, unless that was torchrun's own.
        rank, first = min(error.failures.items(), key=lambda item: (item[1].exitcode in (1, -signal.SIGTERM), item[0]))
        how = f"got {first.signal_name()}" if first.exitcode < 0 else f"ended with status {first.exitcode}"
        sys.exit(f"torchrun on {socket.gethostname()} gives up: rank {rank} {how}, and no restart is left.")
    except (RendezvousError, DistError) as error:
        cause = str(error).partition("\n")[0].removesuffix(" See inner exception for details.") or type(error).__name__
        sys.exit(
            f"torchrun on {socket.gethostname()} gives up: another node has ended, or has not joined within "
            f"JOIN_SECONDS. {cause}"
        )


if __name__ == "__main__":
    main()
