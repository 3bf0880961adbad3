import contextlib
import json
import os
import socket
from unittest import mock

import pytest

from gptoss_train.reporting.tracking import resolve_mode


def wandb_rows(folder):
    """The rows in a W&B offline file: blocks of 32 KiB, holding pieces of protobuf records."""
    from wandb.proto.wandb_internal_pb2 import Record

    data, at, pending = next(folder.glob("*.wandb")).read_bytes(), 7, b""
    while at + 7 <= len(data):
        if (left := -at % 32768) and left < 7:
            at += left
            continue
        length, kind = int.from_bytes(data[at + 4 : at + 6], "little"), data[at + 6]
        pending, at = pending + data[at + 7 : at + 7 + length], at + 7 + length
        if kind in (1, 4):  # a whole record, or the last piece of one
            items, pending = Record.FromString(pending).history.item, b""
            if items:
                yield {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in items}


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
    assert [path.name[-12:] for path in launches] == [json.loads((run.dir / "run.json").read_text())["id"]] * 2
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
            mock.patch("gptoss_train.reporting.tracking._SECONDS_TO_CONNECT", 2),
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
