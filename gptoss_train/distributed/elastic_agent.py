"""torchrun's elastic agent, changed where it would lose a checkpoint or a job.

The agent is the process on each node that starts, watches and restarts that node's ranks. torchrun has no settings for
the following, so this module subclasses it:

- A second signal does not interrupt the save that the first one began.
- A failure that a restart cannot mend is not restarted.
- A node that has finished waits for rank 0, and one that has lost the rendezvous host waits for its replacement.
- Ranks that a signal has killed are named.
"""

import os
import signal
import socket
import time
from types import FrameType
from typing import Any, ClassVar
from unittest import mock

from torch.distributed import run as torchrun
from torch.distributed.elastic.agent.server.api import RunResult, WorkerGroup, WorkerState
from torch.distributed.elastic.agent.server.local_elastic_agent import LocalElasticAgent
from torch.distributed.elastic.multiprocessing import api as multiprocessing_api
from torch.distributed.elastic.rendezvous import RendezvousConnectionError
from torch.distributed.launcher import api as launcher_api

from gptoss_train import terminal
from gptoss_train.errors import NO_RESTART_SAME_ERROR, NO_RESTART_STOPPED

# This is the time that rank 0 gets to close W&B and write the summary, once the other ranks have ended.
_EXIT_SECONDS = 90
_DEFAULT_JOIN_SECONDS = 600


class _Agent(LocalElasticAgent):
    """torchrun's agent for one node, with the changes that the module's docstring lists."""

    # How many restarts the agent had left when it last started its ranks, or None if it has started none. torchrun
    # does not hand its agent to the caller, so `run_agent` reads the number from the class.
    restarts_left: ClassVar[int | None] = None
    _got_signal = False

    def run(self, *arguments: Any) -> RunResult:
        """Run the ranks. After a signal, still join the barrier at which the nodes end."""
        try:
            return super().run(*arguments)
        except multiprocessing_api.SignalException:
            self._got_signal = True
            # Nodes that got no signal wait for this one at the end, and rank 0 may be on one of them.
            if self._wait_for_success(seconds=0):
                self._exit_barrier_timeout = _EXIT_SECONDS
                self._exit_barrier()
            raise

    def _invoke_run(self, *arguments: Any) -> RunResult:
        """Run torchrun's loop. Losing the rendezvous is no failure if this node's ranks go on to succeed."""
        try:
            return super()._invoke_run(*arguments)
        except RendezvousConnectionError:
            # The first node may have left because the job is over.
            result = self._wait_for_success(seconds=_EXIT_SECONDS)
            if result:
                return result
            raise

    def _start_workers(self, worker_group: WorkerGroup) -> dict[int, Any]:
        _Agent.restarts_left = self._remaining_restarts
        return super()._start_workers(worker_group)

    def _monitor_workers(self, worker_group: WorkerGroup) -> RunResult:
        """Poll the ranks. Give up the remaining restarts if a failed rank asks for that, and name any killed ranks."""
        result = super()._monitor_workers(worker_group)

        # A rank that a signal has killed cannot report it. The ranks are listed in the order of their failures, because
        # this agent may itself have killed the later ones.
        killed = []
        for rank, failure in result.failures.items():
            # The message comes from torchelastic's error file, which a failing rank writes.
            if failure.message in (NO_RESTART_SAME_ERROR, NO_RESTART_STOPPED):
                self._remaining_restarts = 0
                _Agent.restarts_left = 0
            if failure.exitcode < 0:
                killed.append(f"rank {rank} got {failure.signal_name()}")
        if killed and not self._got_signal:
            terminal.write_stderr(f"torchrun on {socket.gethostname()}: {', then '.join(killed)}.")
        return result

    def _restart_workers(self, worker_group: WorkerGroup) -> None:
        terminal.write_stderr(f"torchrun on {socket.gethostname()} starts its ranks again.")
        super()._restart_workers(worker_group)

    def _wait_for_success(self, seconds: float) -> RunResult | None:
        """Return the result if this node's ranks are healthy and all succeed within `seconds`, and otherwise None."""
        if self._worker_group.state != WorkerState.HEALTHY:
            return None
        deadline = time.monotonic() + seconds
        while True:
            result = self._monitor_workers(self._worker_group)
            if result.state == WorkerState.SUCCEEDED:
                return result
            if result.state != WorkerState.HEALTHY or time.monotonic() > deadline:
                return None
            time.sleep(0.1)


def run_agent(arguments: list[str]) -> None:
    """Run torchrun with these command-line arguments, and with our agent in place of its own.

    The rendezvous uses a TCP store on the first node. If that node is missing or lost, the others wait for it as
    many seconds as the environment variable JOIN_SECONDS says. Losing it uses up one restart.
    """
    options = torchrun.parse_args(arguments)
    join_seconds = float(os.environ.get("JOIN_SECONDS", _DEFAULT_JOIN_SECONDS))
    if options.nnodes != "1":
        # Otherwise the surviving nodes reuse the old MASTER_ADDR and MASTER_PORT after a restart, which a new node
        # is not told.
        os.environ.setdefault("TORCH_DISABLE_SHARE_RDZV_TCP_STORE", "1")

    deadline = time.monotonic() + join_seconds
    with (
        mock.patch.object(launcher_api, "LocalElasticAgent", _Agent),
        mock.patch.object(multiprocessing_api, "_terminate_process_handler", _handle_signal),
    ):
        while True:
            try:
                return torchrun.run(options)
            except RendezvousConnectionError:
                restarts_left = _Agent.restarts_left
                if restarts_left is None:
                    # No ranks have started since the last wait began.
                    if time.monotonic() > deadline:
                        raise
                elif not restarts_left or "SLURM_JOB_ID" in os.environ:
                    # Slurm replaces a node by requeueing the whole job.
                    raise
                else:
                    terminal.write_stderr("torchrun has lost the first node, and waits for it.")
                    options.max_restarts = restarts_left - 1
                    _Agent.restarts_left = None
                    deadline = time.monotonic() + join_seconds
                time.sleep(1)


def _handle_signal(number: int, _: FrameType | None) -> None:
    """Raise torchrun's exception for a signal, and ignore later signals.

    A second signal, as when a preemption follows the scheduler's warning of its time limit, would cut the save short.
    """
    for later in (signal.SIGTERM, signal.SIGUSR1, signal.SIGHUP):
        signal.signal(later, signal.SIG_IGN)
    raise multiprocessing_api.SignalException(f"Got signal {number}", sigval=signal.Signals(number))
