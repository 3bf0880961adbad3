"""When a run saves, and what it tells the user about that."""

import time
from collections.abc import Callable
from dataclasses import asdict, replace
from pathlib import Path

from gptoss_train.checkpoint.manifest import Manifest
from gptoss_train.checkpoint.store import ParamShard
from gptoss_train.config.model import RopeScaling
from gptoss_train.errors import AllRanksError, UserError
from gptoss_train.loading.sources import GENERATION_KEY, generation_defaults
from gptoss_train.metrics.console import Console
from gptoss_train.optim.optimizer import optimizer_state
from gptoss_train.run.saver import SaveOutcome, Saver
from gptoss_train.run.state import HEALTH_KEY, Health
from gptoss_train.training.startup import PreparedRun

_SLOW_DISK_BYTES_PER_SECOND = 2e8
_SECONDS_BEFORE_WARNING = 120
_FAILED_SAVES_THAT_STOP = 3  # in a row


class Checkpoints:
    """All ranks call its methods at the same points of the loop."""

    def __init__(
        self, setup: PreparedRun, shares: list[ParamShard], console: Console, on_saved: Callable[[Path], None]
    ) -> None:
        self._config, self._setup, self._console, self._on_saved = setup.config.checkpoint, setup, console, on_saved
        peers = setup.machine.mesh.background_peers
        self._saver = Saver(setup.folder, shares, setup.corpus.tokenizer, self._config.keep, peers)
        self.newest = setup.resumed.folder if setup.resumed else None
        self.save_seconds = self._saver.shard_bytes / _SLOW_DISK_BYTES_PER_SECOND  # until one has been timed
        self._last_step, self._last_time = None if setup.branches else setup.progress.step, time.monotonic()
        self._generation = generation_defaults(setup.weights)
        # A stage that was cut short at an existing checkpoint ended there, which that checkpoint cannot know.
        evaluated = setup.folder.end_evaluations() if peers.rank == 0 else {}
        self._earlier_stage_ends = [step for step in evaluated if step <= setup.progress.step]
        self._failed: SaveOutcome | None = None
        self._failures_in_a_row = 0
        self._warned = self._hung = False

    @property
    def writing(self) -> bool:
        """On this rank."""
        return self._saver.is_busy

    def due(self) -> bool:
        """By this rank's clock: the ranks must still agree."""
        progress, steps, minutes = self._setup.progress, self._config.every_steps, self._config.every_minutes
        overdue = minutes is not None and time.monotonic() - self._last_time > 60 * minutes
        return (overdue or (steps is not None and progress.step % steps == 0)) and not progress.skipped_in_a_row

    def lacks_this_step(self) -> bool:
        """Wait for the save in the background, and return whether the present step is still to be saved."""
        self.wait()
        return self._setup.progress.step != self._last_step or self._failed is not None

    def start(self, rope: RopeScaling, quantize: str | None, health: Health) -> None:
        """Begin to save the present step. Ask `lacks_this_step` first."""
        setup, progress, model = self._setup, self._setup.progress, self._setup.weights.config
        self._last_step, self._last_time = progress.step, time.monotonic()
        start = asdict(setup.start) if setup.start else None
        training = {"progress": asdict(progress), "history": asdict(setup.history), "start": start}
        training[GENERATION_KEY] = self._generation
        training |= setup.corpus.for_checkpoint()
        training[HEALTH_KEY] = asdict(replace(health, stage_ends=self._earlier_stage_ends))
        precision = "fp32" if setup.machine.dtype.itemsize == 4 else "bf16"
        header = Manifest(model, rope, optimizer_state(setup.config, model), training, [], quantize, precision)
        self._saver.start(progress.step, header)
        self._warned = False

    def check_progress(self) -> None:
        """Of the save in the background, on this rank."""
        mesh, limit = self._setup.machine.mesh, self._setup.config.parallel.disk_timeout_seconds
        seconds, path = self._saver.stalled_seconds, self._saver.current_path
        if seconds < (min(limit / 3, _SECONDS_BEFORE_WARNING) if path else limit / 2):  # another may just be slower
            return
        where = (
            f"{mesh.describe_rank(mesh.rank)} hangs in writing {path}" if path else "it waits for another rank's write"
        )
        text = f"The checkpoint of step {self._last_step} has stalled for {seconds:.0f} s: {where}."
        # It is asked twice, as the whole process may have been suspended.
        if path and seconds > limit and not self._saver.finishes_within(1) and self._saver.stalled_seconds > limit:
            self._hung = True
            raise UserError(f"{text} The limit follows parallel.timeout_minutes. {self.describe_newest()}")
        if not self._warned:
            self._warned = True
            self._console.alert("A checkpoint has stalled", text, on_any_rank=bool(path))

    def wait(self) -> None:
        while not self._saver.finishes_within(1):
            self.check_progress()
        self._report(self._saver.finish())

    def linger(self) -> None:
        """After a failure, a process that is alone still finishes its save, for as long as that moves."""
        while self._setup.machine.mesh.size == 1 and not self._hung and not self._saver.finishes_within(1):
            self._hung = self._saver.stalled_seconds > _SECONDS_BEFORE_WARNING

    def require(self) -> None:
        """Wait for a save that the run cannot do without."""
        self.wait()
        if failed := self._failed:
            raise AllRanksError(f"Step {failed.step} could not be saved: {failed.error}. {self.describe_newest()}")

    def describe_newest(self) -> str:
        return f"The last good checkpoint is {self.newest}." if self.newest else "There is no checkpoint yet."

    def _report(self, saved: SaveOutcome | None) -> None:
        if saved is None:
            return
        self._failed = saved if saved.error else None
        self._failures_in_a_row = self._failures_in_a_row + 1 if saved.error else 0
        if self._failures_in_a_row >= _FAILED_SAVES_THAT_STOP:
            raise AllRanksError(
                f"{self._failures_in_a_row} saves in a row have failed, so further training would be lost. Step "
                f"{saved.step} could not be saved: {saved.error}. {self.describe_newest()} Once the disk can be "
                "written, run the same command."
            )
        if saved.error:
            text = f"Step {saved.step} was not saved: {saved.error}. Earlier checkpoints are whole."
            self._console.alert("A checkpoint was not saved", text)
        else:
            self.newest, self.save_seconds = saved.folder, saved.total_seconds
            if self._setup.machine.mesh.rank == 0:
                self._setup.folder.record_save(saved.step)
            self._console.info(
                f"Saved {saved.folder} in {saved.total_seconds:.2f} s; training paused {saved.paused_seconds:.2f} s."
            )
            self._on_saved(saved.folder)
