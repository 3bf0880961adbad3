"""The scripts of examples/ run as they are on a tiny recipe."""

import contextlib
import io
import math
import re
import runpy
from unittest import mock

import gguf
import pytest

import gptoss_train
from tests.support.ranks import ROOT
from tests.support.runs import BLOCKS


def script(name, arguments):
    """Runs on each rank."""
    path, out = str(ROOT / "examples" / f"{name}.py"), io.StringIO()
    with mock.patch("sys.argv", [path, *arguments]), contextlib.redirect_stdout(out):
        runpy.run_path(path, run_name="__main__")
    return out.getvalue()


def example(run, name, *overrides, count=1):
    return run.ranks(count, script, name=name, arguments=run.arguments(*overrides))[0]


def test_every_example_is_tested_here():
    tested = set(re.findall(r'example\(run, "(\w+)"', (ROOT / "tests/test_examples.py").read_text()))
    assert {path.stem for path in (ROOT / "examples").glob("*.py")} == tested


def test_stop_when_good(run):
    assert "after step 5" in example(run, "stop_when_good", "parallel.zero_stage=3", count=2)
    rows, router = run.records(), gptoss_train.load_model(run.dir).layers[0].moe.router.weight.detach()
    assert rows[-1]["smooth_loss"] == pytest.approx(sum(row["loss"] for row in rows) / 5)
    assert rows[-1]["router_norm"] == pytest.approx(float(router.norm()))


def test_own_loss(run):
    example(run, "own_loss", "model.initializer_range=1e-4")
    assert run.records()[0]["loss/decisive"] == pytest.approx(0.01 * math.log(4), rel=1e-4)  # four even experts
    term = ("loss.terms.decisive._target_=examples.own_loss.RouterEntropy", "loss.terms.decisive.scale=0.01")
    run.train(*term, "model.initializer_range=1e-4", "stages.extend.steps=4")
    assert run.records()[-1]["loss/decisive"] > 0


def test_learning_rates(run):
    out = example(run, "learning_rates", "eval.tokens=256", "eval.retrieval.tasks=[]")
    table = re.findall(r"^lr (\S+) +held-out loss (\S+)", out, re.MULTILINE)
    assert [lr for lr, _ in table] == ["0.001", "0.003", "0.01"] and len({loss for _, loss in table}) == 3


def test_extend_frozen(run):
    experts = 2 * 4 * (3 * 24 * 16 + 2 * 16 + 24)
    moved, total = re.search(r"changed (\S+) of (\S+) param", example(run, "extend_frozen").replace(",", "")).groups()
    assert int(total) - int(moved) == experts


def test_text_to_llama_cpp(run):
    stages = ["stages.chat.steps=2", "stages.chat.batch_tokens=256", "stages.serve.steps=1"]
    assert "llama-completion -m" in example(run, "text_to_llama_cpp", *stages, *BLOCKS)
    tensors = gguf.GGUFReader(f"{run.dir}-gguf/model.gguf").tensors
    assert [row["stage"] for row in run.records()][-4:] == ["extend", "chat", "chat", "serve"]
    assert {each.tensor_type.name for each in tensors} == {"F32", "MXFP4"}
