"""Ending the whole job, with the right message, when one rank fails or falls silent.

The first rank that knows the cause leaves it in the run folder. The others learn of it when a collective breaks, or,
as NCCL's would rather wait, from a thread that watches for the message.
"""

import contextlib
import os
import re
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path

from gptoss_train import terminal
from gptoss_train.config.parallelism import ParallelConfig
from gptoss_train.distributed.mesh import Mesh
from gptoss_train.errors import AllRanksError, RankFailedError, UserError, get_error_message, is_on_every_rank
from gptoss_train.launcher import TORCHRUN
from gptoss_train.metrics.console import Console
from gptoss_train.resilience.heartbeat import Heartbeat
from gptoss_train.resilience.signals import StopRequests

# The threads count their own polls, one a second, so time in which the whole job was suspended does not count.
_POLL_SECONDS = 1
_POLLS_TO_ANSWER = 5
_SECONDS_TO_RAISE = 2  # for a rank that is about to meet the same error by itself
_MOST_POLLS_BEFORE_CALLING = 60
_BROKEN_LINK = re.compile(r"gloo|NCCL|Timed out|Connection (closed|reset)")


class Watchdog:
    def __init__(
        self,
        logs: Path,
        mesh: Mesh,
        config: ParallelConfig,
        console: Console,
        stop: StopRequests,
        give_up: Callable[[str], None],
    ) -> None:
        """`give_up` is called on another thread, with the cause, when the main thread may never find out."""
        self._mesh, self._config, self._console, self._give_up = mesh, config, console, give_up
        self._stop, self._cpu_seconds = stop, time.process_time()  # as of when `_idle` was last 0
        name = mesh.peers.broadcast(f"{time.strftime('%Y%m%d-%H%M%S')}-{uuid.uuid4().hex[:6]}")
        self._note, self._roll = logs / f"failure-{name}.txt", Heartbeat(logs, name, mesh)
        self._over, self._launcher = threading.Event(), os.getppid()
        self._left = threading.Event()  # by the main thread
        self._seen, self._quiet, self._called_for, self._polls = -1, 0, 0, 0
        self._calling = self._warned = self._raising = False
        self._passes, self._uncalled_for = 0, _POLLS_TO_ANSWER
        self._idle = 0  # the quiet polls since the last save
        self._missing_since: dict[int, int] = {}  # for each rank without a stack, `_quiet` when that was first seen
        self.training = False  # before that, native code may keep a healthy rank from answering for long
        self.is_saving: Callable[[], bool] = lambda: False  # a save has a limit of its own

    def note_pass(self, *_: object) -> None:
        """Of a micro-batch. Some layouts have no collective to show that a long step moves."""
        self._passes += 1

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        for watch in (self._watch_ranks, self._watch_disk):
            threading.Thread(target=watch, name="watchdog", daemon=True).start()
        try:
            yield
        except AllRanksError:
            self._tidy()
            raise
        except Exception as error:
            if is_on_every_rank(error):
                self._tidy()
                raise
            self._raising = True
            if self._mesh.size == 1:
                raise
            raise self._explained(error) from error.__cause__
        except BaseException as error:  # such as an interrupt, which stays what it is
            self._raising = True
            if self._mesh.size > 1:
                self._leave_note(self._describe(error))
            raise
        else:
            self._tidy()
        finally:
            self._over.set()
            self._left.set()

    def _describe(self, error: BaseException) -> str:
        cause = get_error_message(error) if isinstance(error, UserError) else repr(error)
        return f"rank {self._mesh.rank} failed: {cause} (host {self._mesh.hosts[self._mesh.rank]})"

    def _explained(self, error: Exception) -> Exception:
        culprit = self._find_culprit() if isinstance(error, RuntimeError) and _BROKEN_LINK.search(str(error)) else None
        message = culprit or self._describe(error)
        if not self._leave_note(message):
            return RankFailedError(self._read_note())
        if culprit or isinstance(error, UserError):
            return UserError(message)
        error.add_note(f"error: {message}")
        return error

    def _find_culprit(self) -> str | None:
        with contextlib.suppress(OSError):
            for _ in range(_POLLS_TO_ANSWER):
                if self._note.exists():
                    return None
                self._roll.call()
                time.sleep(_POLL_SECONDS)
            if (absent := self._roll.absent()).silent or (absent.behind and self._mesh.rank not in absent.behind):
                return self._roll.describe(absent)
        return None

    def _watch_ranks(self) -> None:
        while not self._over.wait(_POLL_SECONDS):
            message = None
            with contextlib.suppress(OSError, RuntimeError):  # the latter: a script's own kind of process group
                message = self._poll()
            self._polls += 1
            if message and not (self._raising or self._over.is_set()):
                self._over.set()
                self._end_job(message)

    def _end_job(self, message: str) -> None:
        """If `give_up` lets the process live, break off the collective in which the main thread waits."""
        self._give_up(message)
        if self._mesh.size > 1 and not self._left.wait(_SECONDS_TO_RAISE):
            self._mesh.abort()

    def _watch_disk(self) -> None:
        """On a disk that has stalled, the other thread hangs too."""
        polls, stuck, limit = -1, 0, max(2 * _POLLS_TO_ANSWER, 60 * self._config.timeout_minutes)
        while not self._over.wait(_POLL_SECONDS):
            polls, stuck = self._polls, (stuck + 1) * (polls == self._polls)
            if stuck >= limit:
                self._over.set()
                self._end_job(
                    f"The disk of {self._note.parents[1]} has stalled: {self._mesh.describe_rank(self._mesh.rank)} has had no "
                    f"answer from it for {stuck} s (parallel.timeout_minutes). Finished checkpoints are whole."
                )

    def _poll(self) -> str | None:
        """Why the job must end, if it must."""
        if self._mesh.rank_info.launcher == TORCHRUN and os.getppid() != self._launcher:
            return "torchrun was killed. Its workers end too, so that they do not hold the run folder."
        with contextlib.suppress(OSError):  # as on a full disk, where the note may still be there
            self._take_part()
        if self._note.exists():
            return self._read_note()
        return self._judge() if self._calling and self._called_for % _POLLS_TO_ANSWER == 0 < self._called_for else None

    def _take_part(self) -> None:
        collectives = self._mesh.collective_count()
        moves = collectives + self._passes
        self._seen, self._quiet = moves, (self._quiet + 1) * (moves == self._seen)
        self._idle = self._idle + 1 if self._quiet and not self.is_saving() else 0
        if not self._idle:
            self._cpu_seconds = time.process_time()
        patience = 60 * min(self._config.timeout_minutes, self._config.frozen_minutes)
        # A launcher that has lost a rank signals the others, and kills them half a minute later.
        if self._quiet > min(_POLLS_TO_ANSWER if self._stop.signalled else _MOST_POLLS_BEFORE_CALLING, patience / 3):
            self._calling = True
            self._roll.call()
        elif self._calling and not self._raising:
            self._calling = self._warned = False
            self._missing_since = {}
            self._roll.dismiss()
        # A rank that moves on dismisses the roll, and a slower one calls it again. The answers outlast that gap.
        self._uncalled_for = (self._uncalled_for + 1) * (not self._roll.called)
        self._called_for = (self._called_for + 1) * (self._uncalled_for < _POLLS_TO_ANSWER)
        if self._called_for:
            self._roll.beat(collectives)
        elif not self._note.exists():
            self._roll.withdraw()

    def _judge(self) -> str | None:
        absent, config, mesh = self._roll.absent(), self._config, self._mesh
        self._missing_since = {rank: self._missing_since.get(rank, self._quiet) for rank in absent.silent}
        key, waited, ends = "timeout_minutes", self._quiet, True
        if absent.silent:
            # Its answer may only be late.
            if not (missing := self._quiet - min(self._missing_since.values())):
                return None
            # A save may keep the disk too busy for an answer.
            if self.training and config.frozen_minutes < config.timeout_minutes and not self.is_saving():
                key = "frozen_minutes"
            ends = missing >= min(30 * getattr(config, key), _MOST_POLLS_BEFORE_CALLING)
        elif not absent.behind:  # no rank waits for another, so no collective will time out
            if mesh.device.type == "cpu" and time.process_time() - self._cpu_seconds > self._idle / 20:
                return None  # it is computing
            waited, ends = self._idle, self.training and mesh.size > 1  # a lone process may be waiting for a person
        elif mesh.rank in absent.behind:
            return None
        minutes, culprit = getattr(config, key), self._roll.describe(absent)
        if ends and waited >= 60 * minutes:
            message = f"After parallel.{key}={minutes:g}, {culprit}"
            return message if self._leave_note(message, say=True) else self._read_note()
        if not self._warned and (absent.silent or waited >= 10 * minutes):
            self._warned, outlook = True, f" The job ends after parallel.{key}={minutes:g}."
            if mesh.rank == min(set(range(mesh.size)) - {*(absent.silent or absent.behind)}):
                text = f"For {waited} s now, {culprit}.{outlook if ends or absent.silent else ''}"
                self._console.alert("The run is held up", text, on_any_rank=True)
        return None

    def _leave_note(self, message: str, say: bool = False) -> bool:
        """Whether it is the first."""
        try:
            self._note.parent.mkdir(exist_ok=True)
            with self._note.open("x", encoding="utf-8", errors="backslashreplace") as file:
                file.write(terminal.sanitize(message))
        except FileExistsError:
            return False
        except OSError:
            pass  # the others then report a broken connection
        if (
            say and not self._mesh.rank_info.is_node_reporter
        ):  # the rank that reports for this node may be the silent one
            terminal.write_error(message)
        return True

    def _read_note(self) -> str:
        time.sleep(0.2)  # its writer may only just have created it
        return self._note.read_text(encoding="utf-8") or f"Another rank failed, and could not write to {self._note}."

    def _tidy(self) -> None:
        self._over.set()
        with contextlib.suppress(OSError):
            self._roll.withdraw()
            if self._calling:
                self._roll.dismiss()
