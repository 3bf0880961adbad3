"""Python 3.11 collects garbage inside C calls, and our threads must not meet the faults that come of it."""

import ast
import faulthandler
import gc
import multiprocessing
import threading
from concurrent.futures import ProcessPoolExecutor
from types import SimpleNamespace
from unittest import mock

import pytest
from matplotlib.figure import Figure

from gptoss_train import compose
from gptoss_train.metrics.wandb_logger import WandbLogger
from gptoss_train.resilience.heartbeat import Heartbeat
from gptoss_train.terminal import redirect_warnings


@pytest.fixture(scope="module")
def new_process():
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        yield lambda function, *arguments: pool.submit(function, *arguments).result()


def threads_that_parse_python(folder):
    names, warnings, parse = set(), [], ast.parse

    def noted(*arguments, **options):
        names.add(threading.current_thread().name)
        return parse(*arguments, **options)

    tracker, picture = WandbLogger(), folder / "plot.png"
    Figure().savefig(picture)
    with mock.patch("ast.parse", noted), redirect_warnings(warnings.append):
        tracker.start(compose(["wandb.mode=offline", f"run.dir='{folder}'"]), {"WANDB_RUN_ID": "one"})
        tracker.image(1, {"plot": picture})
        tracker.alert("A title", "A text")
        tracker.close()
    return names, warnings


def test_wandb_parses_no_python_beside_the_main_thread(new_process, tmp_path):
    names, warnings = new_process(threads_that_parse_python, tmp_path)
    assert names <= {"MainThread"} and not warnings
    assert list(tmp_path.glob("wandb/offline-run-*/files/media/images/*.png"))


def answer_with_a_collection_due(folder):
    """It falls on each allocation in turn. Freeing a thread's locals takes the lock that listing threads holds."""
    faulthandler.dump_traceback_later(60, exit=True)
    heartbeat, over = Heartbeat(folder, "job", SimpleNamespace(rank=0, describe_rank=str)), threading.Event()
    for allocations in range(1, 30):
        for _ in range(3):
            threading.Thread(target=over.wait).start()
        gc.disable()
        gc.collect(0)
        cycle = [threading.local()]
        cycle.append(cycle)
        del cycle
        gc.set_threshold(gc.get_count()[0] + allocations)
        gc.enable()
        heartbeat.beat(allocations)
    over.set()
    faulthandler.cancel_dump_traceback_later()
    return gc.isenabled()


def test_a_rank_sends_its_heartbeat_whenever_garbage_is_collected(new_process, tmp_path):
    assert new_process(answer_with_a_collection_due, tmp_path)
    assert (tmp_path / "stack-job-rank-00000-at-29.txt").read_text().count("most recent call last") >= 87
