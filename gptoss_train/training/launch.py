"""What lasts for as long as this process trains a run, through its rollbacks too."""

import contextlib
from functools import partial

from gptoss_train.background import finishes_within, in_background
from gptoss_train.config.train import TrainConfig
from gptoss_train.errors import UserError
from gptoss_train.remote.urls import redacted
from gptoss_train.reporting.console import Console
from gptoss_train.reporting.tracking import Tracker
from gptoss_train.runtime.machine import Machine
from gptoss_train.training.failure import Watchdog, leave_job
from gptoss_train.training.persistence.folder import RunFolder
from gptoss_train.training.persistence.parent import check_apart
from gptoss_train.training.stopping import StopRequests

_SECONDS_TO_LOG = 3


class Launch:
    """It holds the run folder until `stack` is closed."""

    def __init__(
        self, config: TrainConfig, machine: Machine, folder: RunFolder, may_exit: bool, stack: contextlib.ExitStack
    ) -> None:
        self.config, self.machine, self.folder = config, machine, folder
        mesh = machine.mesh
        self.tracker = Tracker(lambda text: self.console.warn(text))
        self.console: Console = Console(mesh.rank == 0, self.tracker.alert)
        self.stop = StopRequests(folder.stop_file if mesh.rank == 0 else None, config.run.max_minutes)
        if mesh.place.doubt:
            self.console.warn(mesh.place.doubt)
        if config.resume_from is not None:
            mesh.peers.together(lambda: check_apart(str(config.resume_from), folder))
        if not stack.enter_context(folder.claimed(mesh.peers, mesh.place.doubt)):
            self.console.warn(
                f"The file system of {folder.path} has no locks, so a second job there would go unnoticed."
            )
        self.opened = stack.enter_context(contextlib.ExitStack())  # by one attempt
        stack.push(self._end)  # it comes first, as closing the engine may hang after a failure
        request_stop = None if may_exit else self.stop.request
        give_up = partial(leave_job, mesh=mesh, last_words=self._fail, request_stop=request_stop)
        self.watchdog = Watchdog(folder.logs, mesh, config.parallel, self.console, give_up)

    def _end(self, _: object, error: BaseException | None, __: object) -> None:
        if error is None:
            self.tracker.close()
        else:
            self._fail(str(error) if isinstance(error, UserError) else repr(error))

    def _fail(self, message: str) -> None:
        message = redacted(message)
        if self.machine.mesh.rank == 0:  # the disk may be what failed
            finishes_within(in_background(lambda: self.console.log(f"error: {message}"), "log"), _SECONDS_TO_LOG)
        self.tracker.fail(message)
