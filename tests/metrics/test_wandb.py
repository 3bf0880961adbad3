"""What a run logs to W&B and to other loggers, and that a logger's failure never stops it."""

import contextlib
import json
import os
import signal
import socket
from pathlib import Path
from unittest import mock

import pytest

from gptoss_train.config.train import TrainConfig
from gptoss_train.metrics.logger import MetricLogger
from gptoss_train.metrics.wandb_logger import WandbLogger, resolve_mode
from tests.support.faults import LONG, wrecked_at
from tests.support.wandb_runs import wandb_launch, wandb_rows


def test_metrics_have_every_figure_at_every_step(whole_run):
    rows = whole_run.records()
    assert [row["step"] for row in rows] == list(range(1, 8))
    assert [row["tokens"] for row in rows] == [128, 256, 384, 512, 768, 1024, 1280]
    for row in rows:
        assert all(row[key] > 0 for key in ("loss", "grad_norm", "lr", "tokens_per_second", "mfu", "peak_memory_gib"))
        assert [sum(layer) for layer in row["expert_load"]] == pytest.approx([1, 1], abs=1e-4)
        assert [len(layer) for layer in row["sinks"]] == [4, 4]
    assert rows[0]["loss"] == pytest.approx(5.7, abs=0.1)  # ln(300)


def test_wandb_keeps_one_id_across_restarts_and_gets_the_same_figures(run):
    run.train("wandb.mode=auto", "run.stop_at_step=2", "eval.tokens=128", count=2)
    run.train("wandb.mode=auto", "run.until=pretrain", "eval.tokens=128")
    launches = sorted(run.dir.glob("wandb/offline-run-*"))
    # A folder is offline-run-TIME-ID, with a further suffix if both launches begin in the same second.
    assert [path.name.split("-")[3] for path in launches] == [json.loads((run.dir / "run.json").read_text())["id"]] * 2
    rows = [row for launch in launches for row in wandb_rows(launch)]
    steps = [row for row in rows if "loss" in row]
    assert [(row["step"], row["loss"]) for row in steps] == [(row["step"], row["loss"]) for row in run.records()]
    assert {"reserved_memory_gib", "allocator_retries"} <= steps[0].keys()
    assert {"mfu", "peak_memory_gib", "expert_load/layer_01_max", "sinks/layer_00_mean"} <= steps[0].keys()
    assert [row["eval/loss"] for row in rows if "eval/loss" in row] == [run.records("evaluations")[0]["loss"]]
    assert [row["loss/entry/main"] for row in steps] == [row["loss"] for row in steps]
    assert [row["eval/source/main/loss"] for row in rows if "eval/loss" in row] == [
        run.records("evaluations")[0]["loss"]
    ]
    assert len(list(launches[1].rglob("*.png"))) >= 3


@contextlib.contextmanager
def broken_wandb(how):
    import wandb

    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))  # ours, and not listening
        nowhere = {"WANDB_API_KEY": "0" * 40, "WANDB_BASE_URL": f"http://127.0.0.1:{closed.getsockname()[1]}"}
        wandb.teardown()
        with (
            {
                "no key": contextlib.nullcontext,
                "no server": lambda: mock.patch.dict(os.environ, nowhere),
                "not installed": lambda: mock.patch.dict("sys.modules", wandb=None),
                "failing log": lambda: mock.patch.object(wandb.Run, "log", side_effect=BrokenPipeError),
            }[how](),
            mock.patch("gptoss_train.metrics.wandb_logger._SECONDS_TO_CONNECT", 2),
        ):
            yield
        wandb.teardown()


@pytest.mark.parametrize(
    ("how", "warning"),
    [
        ("no key", "logs offline"),
        ("no server", "logs offline"),
        ("not installed", "goes on"),
        ("failing log", "goes on"),
    ],
)
def test_no_wandb_failure_stops_training(run, whole_run, how, warning):
    mode = "online" if "offline" in warning else "offline"
    out = run.train(f"wandb.mode={mode}", "run.stop_at_step=2", fault=[broken_wandb, how])
    assert warning in out and run.curve() == whole_run.curve()[:2]
    if mode == "online":
        assert [row["step"] for row in wandb_rows(next(run.dir.glob("wandb/offline-run-*")))] == [1, 2]


def test_auto_is_online_only_with_a_key(monkeypatch, tmp_path):
    for name in ("WANDB_API_KEY", "WANDB_MODE", "WANDB_BASE_URL"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
    assert resolve_mode("auto") == "offline"
    (tmp_path / "netrc").write_text("machine api.wandb.ai login user password secret\n")
    assert resolve_mode("auto") == "online"
    monkeypatch.chdir(tmp_path)
    (tmp_path / "wandb").mkdir()
    (tmp_path / "wandb/settings").write_text("[default]\nmode = offline\n")  # as `wandb offline` leaves it
    assert resolve_mode("auto") == "offline"
    for word, mode in {"dryrun": "offline", "OFFLINE": "offline", "run": "online", "disabled": "disabled"}.items():
        monkeypatch.setenv("WANDB_MODE", word)
        assert resolve_mode("auto") == mode


def test_a_user_who_is_logged_in_is_told_why_wandb_stays_offline(monkeypatch, caplog):
    monkeypatch.delenv("WANDB_MODE", raising=False)
    monkeypatch.setenv("WANDB_API_KEY", "secret")
    monkeypatch.delattr("wandb.Settings.update_from_system_settings")  # as before wandb 0.24
    monkeypatch.setattr(WandbLogger, "_serve", lambda *_: None)
    (tracker := WandbLogger()).start(TrainConfig(), {})
    (warning,) = caplog.messages
    assert tracker.mode == "offline" and "logs offline" in warning and "update_from_system_settings" in warning


@contextlib.contextmanager
def with_variables(variables):
    import wandb

    wandb.teardown()  # it reads them once
    with mock.patch.dict(os.environ, variables):
        yield
    wandb.teardown()


def test_wandb_takes_its_own_variables_and_gives_each_job_of_an_agent_a_folder(run):
    names = {"MODE": "dryrun", "PROJECT": "p", "NAME": "${n}", "RUN_GROUP": "g", "TAGS": "a,b", "SWEEP_ID": "s"}
    for job, overrides, project in (("one", [], "p"), ("two", ["wandb.project=typed", "seed=1"], "typed")):
        variables = {f"WANDB_{name}": value for name, value in (names | {"RUN_ID": job}).items()}
        if job == "two":  # a sweep has the last word on the project
            del variables["WANDB_SWEEP_ID"]
            run.dir = run.dir / job
        run.train("wandb.mode=auto", "run.stop_at_step=1", *overrides, fault=[with_variables, variables])
        found = wandb_launch(run.dir if job == "two" else run.dir / job)["run"][0]
        assert (found.run_id, found.project, found.display_name) == (job, project, "${n}")
        assert (found.run_group, list(found.tags)) == ("g", ["a", "b"])
    run.train("wandb.mode=offline", "seed=1", "run.stop_at_step=2")
    found = wandb_launch(run.dir)["run"][0]
    assert (found.run_id, found.project) == ("two", "typed")  # the run keeps its own setting


class Signal:
    def __init__(self, name):
        self.number = getattr(signal, name)

    def on_step(self, run, metrics):
        signal.raise_signal(self.number)


@pytest.mark.parametrize(("name", "preempted"), [("SIGTERM", 1), ("SIGINT", 0)])
def test_a_stop_raises_an_alert_and_only_a_preemption_is_to_be_requeued(run, name, preempted):
    run.train("wandb.mode=offline", f"callbacks.s._target_={__name__}.Signal", f"callbacks.s.name={name}")
    found = wandb_launch(run.dir)
    assert (len(found["preempting"]), found["exit"][0].exit_code) == (preempted, preempted)
    assert [alert.text[:20] for alert in found["alert"]] == ["Stopped after step 1"]


def test_a_rollback_and_a_failure_raise_alerts_in_one_run_that_ends_as_failed(run):
    message = run.refusal(*LONG, "wandb.mode=offline", "guard.max_rollbacks=1", fault=[wrecked_at, [6], True])
    found = wandb_launch(run.dir)
    assert [(each.title, each.level) for each in found["alert"]] == [
        ("The run rolls back", "WARN"),
        ("The run has failed", "ERROR"),
    ]
    assert found["alert"][1].text == message and found["exit"][0].exit_code == 1 and not found["preempting"]


class FileLogger(MetricLogger):
    """What a logger for another dashboard would be."""

    def __init__(self, path):
        self.path = path

    def note(self, *entry):
        with self.path.open("a") as file:
            file.write(json.dumps(entry) + "\n")

    def log(self, event):
        if scalars := event.scalars():
            self.note("log", event.record["step"], scalars.get("loss"), scalars.get("eval/loss"))

    def alert(self, title, text, level="WARN"):
        self.note("alert", title, level)

    def close(self):
        self.note("close")


def logging_to_a_file(path):
    return mock.patch("gptoss_train.training.job.WandbLogger", lambda: FileLogger(Path(path)))


def test_one_more_logger_gets_every_curve_the_alerts_and_a_close(run, tmp_path):
    path = tmp_path / "logged.jsonl"
    run.train("run.stop_at_step=3", "eval.tokens=128", "eval.every_steps=2", fault=[logging_to_a_file, str(path)])
    losses = [row["loss"] for row in run.records()]
    (evaluation,) = run.records("evaluations")
    entries = [json.loads(line) for line in path.read_text().splitlines()]
    assert [entry for entry in entries if entry[0] == "log"] == [
        ["log", 1, losses[0], None],
        ["log", 2, losses[1], None],
        ["log", 2, None, evaluation["loss"]],
        ["log", 3, losses[2], None],
    ]
    assert entries[-2:] == [["alert", "The run has stopped", "INFO"], ["close"]]
