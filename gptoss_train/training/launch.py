"""What lasts for as long as this process trains a run, through its rollbacks too."""

import contextlib
import os
import time

import torch

from gptoss_train import terminal
from gptoss_train.background import finishes_within, run_in_background
from gptoss_train.config.train import TrainConfig
from gptoss_train.engine.machine import Machine, free_closed_engines
from gptoss_train.errors import UserError
from gptoss_train.evaluation.tasks.task_suite import TaskSuite
from gptoss_train.metrics.console import Console
from gptoss_train.metrics.wandb_logger import WandbLogger
from gptoss_train.resilience.signals import StopRequests
from gptoss_train.resilience.watchdog import Watchdog
from gptoss_train.run.directory import RunDir
from gptoss_train.run.resume import check_outside_parent

_SECONDS_TO_LOG = 3
_SECONDS_FOR_OTHERS = 2  # to report, since a launcher ends them as soon as one rank exits


class Launch:
    """It holds the run folder until `stack` is closed."""

    def __init__(
        self, config: TrainConfig, machine: Machine, folder: RunDir, may_exit: bool, stack: contextlib.ExitStack
    ) -> None:
        self.config, self.machine, self.folder = config, machine, folder
        self._may_exit = may_exit
        self.tasks: TaskSuite | None = None
        mesh = machine.mesh
        self.tracker = WandbLogger()
        self.console = Console(mesh.rank == 0, self.tracker.alert)
        stack.enter_context(self.console.capture_warnings())
        self.stop = StopRequests(folder.stop_file if mesh.rank == 0 else None, config.run.max_minutes)
        if mesh.rank_info.warning:
            self.console.warn(mesh.rank_info.warning)
        if config.resume_from is not None:
            mesh.peers.run_on_all_ranks(lambda: check_outside_parent(str(config.resume_from), folder))
        stack.enter_context(folder.claimed(mesh.peers, mesh.rank_info.warning))
        self.opened = stack.enter_context(contextlib.ExitStack())  # by one attempt
        stack.push(self._end)  # it comes first, as closing the engine may hang after a failure
        self.watchdog = Watchdog(folder.logs, mesh, config.parallel, self.console, self.stop, self._give_up)

    def clear(self) -> None:
        """Of what the last attempt opened, so that the next has room for its model."""
        self.opened.close()
        self.watchdog.training = False
        free_closed_engines()
        torch.cuda.empty_cache()

    def _give_up(self, message: str) -> None:
        """From the watchdog's thread. A process that must live on is asked to stop instead."""
        mesh = self.machine.mesh
        if mesh.rank_info.is_node_reporter:
            terminal.write_error(message)
        self._fail(message)
        if self._may_exit:
            time.sleep(_SECONDS_FOR_OTHERS)
            os._exit(1)
        self.stop.request()

    def _end(self, _: object, error: BaseException | None, __: object) -> None:
        if error is None:
            self.tracker.close()
        else:
            self._fail(str(error) if isinstance(error, UserError) else repr(error))

    def _fail(self, message: str) -> None:
        if self.machine.mesh.rank == 0:  # the disk may be what failed
            finishes_within(run_in_background(lambda: self.console.log(f"error: {message}"), "log"), _SECONDS_TO_LOG)
        self.tracker.fail(message)
