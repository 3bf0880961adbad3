"""A command replaces only its own earlier output."""

import json
import shutil
from pathlib import Path

import pytest
from matplotlib.figure import Figure

from tests.support.runs import command

EARLIER_EVALUATION = Path(__file__).parent / "fixtures/evaluation_v1.json"


@pytest.fixture(autouse=True)
def in_an_empty_folder(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(
    "content",
    [
        b'{"text": "One."}\n{"text": "Two."}\n',
        b'{"model_type": "gpt_oss"}',
        b"\xff\x00",
        EARLIER_EVALUATION.read_bytes(),
    ],
    ids=["a corpus", "a config", "binary", "another command's result"],
)
def test_plan_spares_a_file_that_it_did_not_write(content):
    Path("mine.json").write_bytes(content)
    result = command("plan", ["out=mine.json"])
    assert Path("mine.json").read_bytes() == content
    assert "mine.json exists, and `gptoss plan` did not write it" in result["error"]


def test_plan_replaces_an_empty_file_and_then_its_own():
    Path("plan.json").touch()
    for seq_len in (64, 128):
        assert command("plan", ["out=plan.json", f"stages.pretrain.seq_len={seq_len}"])["error"] is None
        assert json.loads(Path("plan.json").read_text())["stages"]["pretrain"]["seq_len"] == seq_len


def test_eval_spares_the_text_that_it_would_score_and_replaces_an_earlier_releases_result(whole_run, ranks, tmp_path):
    def evaluate(out):
        arguments = [f"source={whole_run.dir}", f"out={out}", "eval.tokens=128"]
        return ranks(1, command, name="eval", arguments=arguments)[0]["error"]

    texts = shutil.copy(whole_run.corpus, tmp_path / "texts.jsonl")
    refusal = evaluate(texts)
    assert texts.read_bytes() == whole_run.corpus.read_bytes()
    assert "`gptoss eval` did not write it" in refusal
    scores = shutil.copy(EARLIER_EVALUATION, tmp_path / "scores.json")
    assert evaluate(scores) is None
    assert json.loads(scores.read_text())["source"] == str(whole_run.dir)
    assert evaluate(scores) is None


@pytest.mark.parametrize("name", ["plot", "compare"])
def test_pictures_replace_their_own_and_spare_the_users(whole_run, name):
    arguments = [f"source={whole_run.dir}" if name == "plot" else f"sources=[{whole_run.dir}]", "out=pictures"]
    command(name, arguments)
    assert command(name, arguments)["error"] is None
    first, *others = sorted(Path("pictures").iterdir())
    for path in others:
        path.unlink()
    Figure().savefig(first)
    before = first.read_bytes()
    refusal = command(name, arguments)["error"]
    assert {path: path.read_bytes() for path in Path("pictures").iterdir()} == {first: before}
    assert f"{first} exists" in refusal
