"""A run's journal of steps after a crash, and the estimate of the time left."""

import json
import random
import re
import time
from unittest import mock

import pytest

from gptoss_train.metrics.console import Console
from gptoss_train.run import journal
from gptoss_train.run.journal import Journal, read_last_record


@pytest.mark.parametrize("seed", range(20))
def test_a_journal_is_cut_after_the_last_whole_line_that_holds(tmp_path, monkeypatch, seed):
    rng, path = random.Random(seed), tmp_path / "metrics.jsonl"
    monkeypatch.setattr(journal, "_BLOCK_BYTES", rng.choice([1, 7, 64, 4096]))
    lines = [json.dumps({"step": step, "x": "é" * rng.randrange(40)}).encode() + b"\n" for step in range(1, 30)]
    lines = [rng.choice([b"", b"", b"\n", b"\0\0\n", b'{"step": 1\n', b"[1]\n"]) + line for line in lines]
    path.write_bytes(b"".join(lines) + rng.choice([b"", b'{"step": 1}', b'{"st']))
    assert read_last_record(path)["step"] == 29
    kept = rng.randrange(30)
    Journal(path, lambda record: record["step"] <= kept).close()
    assert path.read_bytes() == b"".join(lines[:kept])


def test_resuming_parses_only_the_tail_of_the_metrics(tmp_path):
    path = tmp_path / "metrics.jsonl"
    path.write_text("".join(json.dumps({"step": step}) + "\n" for step in range(100_000)))
    with mock.patch.object(journal.json, "loads", wraps=json.loads) as loads:
        Journal(path, lambda record: record["step"] < 99_990).close()
    assert loads.call_count == 11


def test_the_eta_leaves_out_the_first_step_and_is_steady(capsys, monkeypatch):
    monkeypatch.setattr("gptoss_train.metrics.console._SECONDS_BETWEEN_LINES", -1)
    console, row = Console(True), {"stage": "s", "loss": 1, "tokens_per_second": 1, "grad_norm": 1, "lr": 1, "mfu": 0}
    for step, seconds in enumerate([300, *[1] * 298, 11], 1):
        console.show_step(row | {"step": step}, step, 1300, seconds)
    first, second, *_, last = (re.findall(r"ETA (\S+)", line) for line in capsys.readouterr().out.splitlines())
    assert (first, second, last) == ([], ["0:21:38"], ["0:17:30"])  # 1,298 steps of 1 s, and then 1,000 of 1.05 s


def test_goodput_accounts_for_all_the_time_of_all_launches(run):
    began = time.time()
    run.train("run.stop_at_step=3", "checkpoint.every_steps=1")
    first = run.records()
    run.checkpoint(3).rename(run.dir / "lost")  # as if it had been killed before that save
    time.sleep(0.3)
    out = run.train("eval.tokens=128")
    rows, end = run.records(), run.records("launches")[-1]
    seconds = {key.removeprefix("seconds/"): value for key, value in end.items() if key.startswith("seconds/")}
    assert seconds["lost_steps"] == pytest.approx(first[2]["seconds/steps"] - first[1]["seconds/steps"], abs=0.002)
    assert seconds["between_launches"] >= 0.3 and min(seconds.values()) > 0
    opening = run.records("launches")[0]
    assert began <= (start := opening["unix_time"] - opening["seconds/start_up"])
    assert sum(seconds.values()) == pytest.approx(end["unix_time"] - start, abs=0.25)
    assert end["goodput"] == pytest.approx(rows[-1]["seconds/steps"] / sum(seconds.values()), abs=0.002)
    assert f"Goodput: {end['goodput']:.1%}"[:-3] in out
    assert [each["event"] for each in run.records("launches")] == ["begin", "stop", "begin", "end"]
