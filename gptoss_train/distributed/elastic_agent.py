"""torchrun's agent, mended where it would lose a save or a job. It has no settings for these things."""

import os
import signal
import socket
import time
from types import FrameType
from typing import Any, ClassVar
from unittest import mock

from torch.distributed import run
from torch.distributed.elastic.agent.server.api import RunResult, WorkerGroup, WorkerState
from torch.distributed.elastic.agent.server.local_elastic_agent import LocalElasticAgent
from torch.distributed.elastic.multiprocessing import api as processes
from torch.distributed.elastic.rendezvous import RendezvousConnectionError
from torch.distributed.launcher import api as launcher

from gptoss_train import terminal
from gptoss_train.errors import NO_RESTART_SAME_ERROR, NO_RESTART_STOPPED

_SECONDS_TO_END = 90  # for rank 0 to close W&B and sum up, once the other ranks have ended


class _Agent(LocalElasticAgent):
    restarts_left: ClassVar[int | None] = None  # of the last agent that started any ranks
    _signalled = False

    def run(self, *arguments: Any) -> RunResult:
        try:
            return super().run(*arguments)
        except processes.SignalException:
            self._signalled = True
            # Nodes that got no signal wait for this one at the end, and rank 0 may be on one of them.
            if self._worker_group.state == WorkerState.HEALTHY and self._succeeded_within(0):
                self._exit_barrier_timeout = _SECONDS_TO_END
                self._exit_barrier()
            raise

    def _invoke_run(self, *arguments: Any) -> RunResult:
        try:
            return super()._invoke_run(*arguments)
        except RendezvousConnectionError:
            # The first node may have left because the job is over.
            if self._worker_group.state == WorkerState.HEALTHY and (result := self._succeeded_within(_SECONDS_TO_END)):
                return result
            raise

    def _start_workers(self, worker_group: WorkerGroup) -> dict[int, Any]:
        _Agent.restarts_left = self._remaining_restarts
        return super()._start_workers(worker_group)

    def _monitor_workers(self, worker_group: WorkerGroup) -> RunResult:
        result = super()._monitor_workers(worker_group)
        if any(failure.message in (NO_RESTART_SAME_ERROR, NO_RESTART_STOPPED) for failure in result.failures.values()):
            self._remaining_restarts = _Agent.restarts_left = 0
        # A rank that a signal ended could not say so. The first comes first: this agent may have killed the later ones.
        killed = [
            f"rank {rank} got {each.signal_name()}" for rank, each in result.failures.items() if each.exitcode < 0
        ]
        if killed and not self._signalled:
            terminal.write_stderr(f"torchrun on {socket.gethostname()}: {', then '.join(killed)}.")
        return result

    def _restart_workers(self, worker_group: WorkerGroup) -> None:
        terminal.write_stderr(f"torchrun on {socket.gethostname()} starts its ranks again.")
        super()._restart_workers(worker_group)

    def _succeeded_within(self, seconds: float) -> RunResult | None:
        deadline = time.monotonic() + seconds
        while (result := self._monitor_workers(self._worker_group)).state == WorkerState.HEALTHY:
            if time.monotonic() > deadline:
                break
            time.sleep(0.1)
        return result if result.state == WorkerState.SUCCEEDED else None


def run_agent(arguments: list[str]) -> None:
    """The nodes meet through a store on the first. If that one is lost, the others wait for its replacement."""
    parsed, patience = run.parse_args(arguments), float(os.environ.get("JOIN_SECONDS", 600))
    if parsed.nnodes != "1":  # or a node that has lived through a restart keeps an address that a new one is never told
        os.environ.setdefault("TORCH_DISABLE_SHARE_RDZV_TCP_STORE", "1")
    deadline = time.monotonic() + patience
    with (
        mock.patch.object(launcher, "LocalElasticAgent", _Agent),
        mock.patch.object(processes, "_terminate_process_handler", _on_signal),
    ):
        while True:
            try:
                return run.run(parsed)
            except RendezvousConnectionError:
                if (left := _Agent.restarts_left) is not None:
                    if not left or "SLURM_JOB_ID" in os.environ:  # Slurm replaces a node by requeueing the job
                        raise
                    terminal.write_stderr("torchrun has lost the first node, and waits for it.")
                    parsed.max_restarts, _Agent.restarts_left, deadline = left - 1, None, time.monotonic() + patience
                elif time.monotonic() > deadline:
                    raise
                time.sleep(1)


def _on_signal(number: int, _: FrameType | None) -> None:
    """A second signal, as when a pre-emption follows the warning of the time limit, would abandon the ranks' save."""
    for later in (signal.SIGTERM, signal.SIGUSR1, signal.SIGHUP):
        signal.signal(later, signal.SIG_IGN)
    raise processes.SignalException(f"Got signal {number}", sigval=signal.Signals(number))
