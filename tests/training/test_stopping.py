import contextlib
import fcntl
import os
import signal
import time
from unittest import mock

import pytest


@contextlib.contextmanager
def after_step_two(event):
    """On the last rank only."""
    from gptoss_train.training.trainer import Trainer

    real_step, real_clock, late = Trainer.step, time.monotonic, [0]

    def step(self, *arguments):
        real_step(self, *arguments)
        if self.state.step == 2 and os.environ["RANK"] == "1":
            if event == "file":
                self._run.run_dir.stop_file.touch()
            elif event == "clock":
                late[0] = 3600
            else:
                os.kill(os.getpid(), getattr(signal, event))
        self._mesh.peers.gather(None)

    clock = mock.patch("gptoss_train.resilience.signals.time", mock.Mock(monotonic=lambda: real_clock() + late[0]))
    with mock.patch.object(Trainer, "step", step), clock:
        yield


@pytest.mark.parametrize(
    ("event", "reason"),
    [
        ("SIGTERM", "signal"),
        ("SIGINT", "signal"),
        ("SIGUSR1", "signal"),
        ("file", "stop file"),
        ("clock", "max_minutes"),
    ],
)
def test_a_request_to_one_rank_makes_all_save_the_same_step_and_exit(run, event, reason):
    out = run.train("run.max_minutes=60", count=2, fault=[after_step_two, event])
    assert "Stopped after step 2" in out and reason in out
    assert run.saved_steps() == [2] and len(list(run.checkpoint(2).glob("rank-*"))) == 2
    assert not (run.dir / "STOP").exists()


def test_saves_also_come_by_the_clock(run):
    run.train("checkpoint.every_minutes=1e-9", "run.until=pretrain", count=2)
    assert run.saved_steps() == [1, 2, 3, 4]


def test_a_second_job_on_a_live_folder_is_refused(stopped_at):
    run = stopped_at(2)
    with (run.dir / ".lock").open("a") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        before = run.snapshot()
        assert "Another job is training" in run.refusal(count=2)
        assert run.snapshot() == before


@contextlib.contextmanager
def signal_in_the_first_pass_of_an_evaluation():
    from gptoss_train.engine import inference as scoring

    real = scoring.make_micro_batches

    def signal_and_make(*arguments, **options):
        signal.raise_signal(signal.SIGTERM)
        return real(*arguments, **options)

    with mock.patch.object(scoring, "make_micro_batches", signal_and_make):
        yield


def test_a_request_does_not_wait_for_an_evaluation_to_end(run):
    out = run.train("eval.tokens=128", count=2, fault=[signal_in_the_first_pass_of_an_evaluation])
    assert "Stopped after step 4" in out and run.saved_steps() == [4] and run.records("evaluations") == []
    assert "after pretrain" in run.train("eval.tokens=128", "run.until=pretrain")
