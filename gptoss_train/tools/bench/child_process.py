"""A child process: it takes one task from its parent, and reports to it in lines of JSON.

Running a task in a child process of every rank, and ending them all when one fails.

A rank that runs out of memory leaves the others waiting in a collective, and the kernel's OOM killer leaves nothing to
catch. So the ranks that were launched only watch. They hold no GPU memory, and agree over gloo.
"""

import contextlib
import json
import os
import re
import signal
import subprocess
import tempfile
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import IO, Any

from gptoss_train.config.commands import BenchConfig
from gptoss_train.config.model import ModelConfig, RopeScaling
from gptoss_train.distributed.mesh import Mesh
from gptoss_train.engine.machine import set_up_machine
from gptoss_train.errors import UserError
from gptoss_train.tools.bench.hardware_survey import take_survey
from gptoss_train.tools.bench.timed_steps import time_stages

Record = dict[str, Any]


def survey_task(expert: int, sequence_degrees: list[int]) -> Record:
    return {"survey": {"expert": expert, "sequence_degrees": sequence_degrees}}


def steps_task(model: ModelConfig, start: RopeScaling | None) -> Record:
    return {"model": asdict(model), "start": asdict(start) if start else None}


def run_child(config: BenchConfig) -> None:
    """It never returns: closed connections would make the other ranks fail too, and hide which one was the cause."""
    orphaned = threading.Thread(target=_exit_with_parent, daemon=True)
    orphaned.start()
    with contextlib.suppress(OSError):  # when the host runs out of memory, the kernel is to end this process first
        Path("/proc/self/oom_score_adj").write_text("1000")
    order = json.loads(os.environ["GPTOSS_BENCH_ORDER"])
    with os.fdopen(order["reports"], "w", buffering=1) as reports:
        try:
            for result in _results(config, order["task"]):
                reports.write(json.dumps({"result": asdict(result)}) + "\n")
            last: Record = {"done": True}
        except UserError as error:
            last = {"error": str(error), "details": ""}
        except Exception as error:
            last = {"error": f"{type(error).__name__}: {error}", "details": traceback.format_exc()}
        reports.write(json.dumps(last) + "\n")
    orphaned.join()


def _results(config: BenchConfig, task: Record) -> Iterator[Any]:
    machine = set_up_machine(config)
    if "survey" in task:
        yield take_survey(machine, **task["survey"])
    else:
        start = RopeScaling(**task["start"]) if task["start"] else None
        yield from time_stages(config, ModelConfig(**task["model"]), start, machine)


def _exit_with_parent() -> None:
    os.read(0, 1)  # the parent holds this pipe open, and never writes to it
    os._exit(1)


OUT_OF_MEMORY, CRASHED, FAILED, TIMED_OUT = "out of memory", "crashed", "failed", "timed out"

_POLL_SECONDS = 0.25
_LOG_CHARACTERS = 4000
# As Python, torch's two allocators, CUDA, NCCL, cuBLAS, C++ and the kernel say it.
_NO_MEMORY = re.compile(r"MemoryError|out of memory|can(no|')t allocate memory|ALLOC_FAILED|bad_alloc", re.IGNORECASE)


@dataclass(frozen=True)
class Failure:
    kind: str
    message: str  # one line
    details: str = ""  # a traceback, or the end of the child's output


def supervise(
    command: list[str], task: Record, mesh: Mesh, timeout_minutes: float, on_result: Callable[[Record], None]
) -> Failure | None:
    """Every rank calls it, gets rank 0's results as they come, and returns the same."""
    deadline, passed_on = time.monotonic() + 60 * timeout_minutes, 0
    with tempfile.TemporaryFile() as reports, tempfile.TemporaryFile() as log:
        order = json.dumps({"task": task, "reports": reports.fileno()})
        # The children meet through the store that the parents met through, so they need no port of their own.
        variables = os.environ | {"GPTOSS_BENCH_ORDER": order, "TORCHELASTIC_USE_AGENT_STORE": "True"}
        with subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=log, stderr=log, env=variables, pass_fds=[reports.fileno()]
        ) as child:
            try:
                working, failed, late = True, False, False
                while working and not failed and not late:
                    time.sleep(_POLL_SECONDS)
                    lines = _lines(reports)
                    working, failed, late = mesh.any(
                        not any("done" in line for line in lines),
                        child.poll() is not None or any("error" in line for line in lines),
                        time.monotonic() > deadline,
                    )
                    for result in mesh.peers.broadcast([line for line in lines[passed_on:] if "result" in line]):
                        on_result(result["result"])
                        passed_on += 1
                if failed:
                    time.sleep(2 * _POLL_SECONDS)  # a killed process's connections close before it is seen to end
                own = _own_failure(mesh.rank, child.poll(), _lines(reports), _text(log)[-_LOG_CHARACTERS:])
            finally:
                child.kill()
    failures = [Failure(**each) for each in mesh.peers.broadcast(mesh.peers.gather(own and asdict(own))) if each]
    if not working:
        return None
    timed_out = Failure(TIMED_OUT, f"It took more than bench.timeout_minutes={timeout_minutes:g}.")
    # A process that dies makes the others fail, and not the other way round.
    return min(failures, key=lambda each: (OUT_OF_MEMORY, CRASHED, FAILED).index(each.kind), default=timed_out)


def _own_failure(rank: int, status: int | None, lines: list[Record], log: str) -> Failure | None:
    if report := next((line for line in lines if "error" in line), None):
        message = f"Rank {rank}: {report['error'].splitlines()[0]}"
        if _NO_MEMORY.search(report["error"] + report["details"]):
            return Failure(OUT_OF_MEMORY, message)
        return Failure(FAILED, message, report["details"])
    if status is None:
        return None
    if status == -signal.SIGKILL:
        return Failure(
            OUT_OF_MEMORY, f"Rank {rank} got SIGKILL, which the kernel sends when the host's memory is full."
        )
    ending = f"with status {status}" if status >= 0 else f"on signal {-status} ({signal.strsignal(-status)})"
    return Failure(OUT_OF_MEMORY if _NO_MEMORY.search(log) else CRASHED, f"Rank {rank} ended {ending}.", log)


def _text(file: IO[bytes]) -> str:
    """Without moving the file's position, which the child shares."""
    return os.pread(file.fileno(), os.fstat(file.fileno()).st_size, 0).decode(errors="replace")


def _lines(reports: IO[bytes]) -> list[Record]:
    *whole, _ = _text(reports).split("\n")
    return [json.loads(line) for line in whole]
