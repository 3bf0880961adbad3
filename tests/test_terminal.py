"""Whatever the commands show is safe for a terminal, and a run's warnings reach its log and W&B."""

import contextlib
import io
import os
import queue
import re
import subprocess
import sys
import threading
from pathlib import Path

import pytest

import gptoss_train
from gptoss_train.cli.main import run_command
from gptoss_train.terminal import get_logger, redirect_warnings
from tests.data.corpora import prose, write_jsonl
from tests.support.ranks import environment
from tests.support.runs import GPTOSS
from tests.support.wandb_runs import wandb_launch

CLEAR_SCREEN = "\x1b[2J"


def test_only_one_module_writes_to_the_terminal():
    package = Path(gptoss_train.__file__).parent
    ways_round = re.compile(r"(?<![\w.])print\b(?=[(,)])|std(out|err)\.write|os\.write\([12],|sys\.exit\(f?\"")
    found = {path.name for path in package.rglob("*.py") if ways_round.search(path.read_text())}
    assert found == {"terminal.py"}


def test_every_module_takes_its_logger_from_the_terminal():
    package = Path(gptoss_train.__file__).parent
    assert not [path.name for path in package.rglob("*.py") if "getLogger(__name__)" in path.read_text()]


def test_a_warning_is_shown_though_the_caller_has_turned_logging_off():
    script = """
import logging, logging.config
from gptoss_train.terminal import get_logger
logger = get_logger("gptoss_train.run.saver")
logging.config.dictConfig({"version": 1})
logging.disable(logging.CRITICAL)
logger.warning("not saved")
"""
    done = subprocess.run([sys.executable, "-c", script], env=environment(), capture_output=True, text=True)
    assert done.stderr == "warning: not saved\n"


def test_a_warning_that_is_stuck_on_a_disk_does_not_hold_back_the_next():
    heard = queue.Queue()
    disk_answers = threading.Event()

    def listener(text):
        heard.put(text)
        if text == "first":
            disk_answers.wait()

    logger = get_logger("gptoss_train.run.saver")
    with redirect_warnings(listener):
        try:
            for text in ("first", "second"):
                threading.Thread(target=logger.warning, args=[text]).start()
                assert heard.get(timeout=60) == text
        finally:
            disk_answers.set()


def test_control_characters_in_a_file_name_are_spelled_out(tmp_path, capsys):
    write_jsonl(tmp_path / "texts/a.jsonl", prose(200))
    (tmp_path / f"texts/{CLEAR_SCREEN}.txt").touch()
    data = ["data=files", f"data.paths=['{tmp_path}/texts']", f"data.cache_dir='{tmp_path}/cache'"]
    run_command("prepare", [*data, "~stages.extend"])
    shown = "".join(capsys.readouterr())
    assert r"\x1b[2J" in shown and CLEAR_SCREEN not in shown


def test_control_characters_stay_out_of_a_runs_output_and_log(run):
    run.dir = run.dir.with_name(CLEAR_SCREEN)
    out = run.train("run.stop_at_step=1")
    for text in (out, (run.dir / "logs/train.log").read_text()):
        assert r"\x1b[2J" in text and CLEAR_SCREEN not in text


@contextlib.contextmanager
def latin_1_output():
    with contextlib.redirect_stdout(io.TextIOWrapper(io.BytesIO(), "latin-1")) as stream:
        yield stream.buffer


def test_generate_spells_out_what_latin_1_lacks(whole_run):
    with latin_1_output() as written:
        run_command("generate", [f"source={whole_run.dir}", "prompt=café 北", "max_tokens=2"])
        assert written.getvalue().startswith(b"caf\xe9 \\u5317")


def test_a_run_finishes_when_latin_1_lacks_what_it_shows(run):
    run.dir = run.dir.with_name("北")
    run.train("run.until=pretrain", "run.sample_tokens=32", fault=[latin_1_output])
    assert run.saved_steps() == [4]


@pytest.mark.parametrize("arguments", [["plan"], ["plan", "--help"]])
def test_a_reader_that_has_gone_causes_no_traceback(arguments):
    reader, writer = os.pipe()
    os.close(reader)
    with os.fdopen(writer, "wb") as pipe:
        done = subprocess.run([*GPTOSS, *arguments], stdout=pipe, stderr=subprocess.PIPE, text=True)
    assert (done.returncode, done.stderr) == (0, "")


def test_warnings_from_the_data_and_the_settings_reach_the_log_and_wandb(run, tmp_path):
    (empty := tmp_path / "empty.txt").touch()
    paths = f"data.paths=['{run.corpus}','{empty}']"
    run.train(paths, "parallel.overlap=true", "wandb.mode=offline", "run.stop_at_step=1")
    alerts = " ".join(alert.text for alert in wandb_launch(run.dir)["alert"])
    for text in (alerts, (run.dir / "logs/train.log").read_text()):
        assert "empty.txt is empty" in text and "parallel.overlap has no effect" in text
