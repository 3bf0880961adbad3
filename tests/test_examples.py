"""The scripts of examples/, and the Python of the manual, run as they are on a tiny recipe."""

import contextlib
import io
import math
import re
import runpy
import shlex
import shutil
import subprocess
from unittest import mock

import gguf
import pytest

import gptoss_train
from tests.support.ranks import ROOT, environment
from tests.support.runs import BLOCKS, GPTOSS, TINY, command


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


def block(code, arguments):
    """Runs on each rank, with the tiny settings last."""
    compose = gptoss_train.compose
    with mock.patch.object(gptoss_train, "compose", lambda overrides: compose([*overrides, *arguments])):
        exec(code, {"__name__": "page"})


def test_the_whole_programs_in_the_manual_run(run):
    pages = (ROOT / "README.md").read_text() + (ROOT / "docs/extending.md").read_text()
    programs = re.findall(r"```python\n(import .*?)```", pages, re.DOTALL)
    for number, code in enumerate(programs):
        run.dir = run.dir.with_name(str(number))
        run.ranks(1, block, code=code, arguments=run.arguments())
        assert run.saved_steps()
    assert programs


def test_the_tutorials_commands_lead_from_text_to_a_model_in_transformers(run, tmp_path):
    page = (ROOT / "docs/tutorial.md").read_text()
    for folder in ("my_texts", "my_conf/experiment"):
        (tmp_path / folder).mkdir(parents=True)
    shutil.copy(run.corpus, tmp_path / "my_texts")
    (tmp_path / "held_out.txt").write_text("tea is not on the train " * 40)
    (tmp_path / "my_conf/experiment/mine.yaml").write_text(re.search(r"```yaml\n(.*?)```", page, re.DOTALL)[1])
    tiny = [f"{key}={value}" for key, value in TINY.items()]
    smaller = {"prepare": tiny, "train": tiny, "eval": ["eval.retrieval.trials=1"]}
    for name, *arguments in map(shlex.split, re.findall(r"^gptoss (.*)", page, re.MULTILINE)):
        (outcome,) = run.ranks(
            1,
            command,
            name=name,
            arguments=arguments + smaller.get(name, []),
            fault=["contextlib", "chdir", str(tmp_path)],
        )
        assert outcome["error"] is None
    with contextlib.chdir(tmp_path), contextlib.redirect_stdout(io.StringIO()) as out:
        exec(re.search(r"```python\n(.*?)```", page, re.DOTALL)[1], {})
    assert out.getvalue().startswith("It was a dark night, and") and (tmp_path / "scores.json").exists()


@pytest.mark.thorough
def test_the_commands_for_branching_run(run, tmp_path):
    page = (ROOT / "docs/branching.md").read_text()
    small = [
        each for each in run.arguments() if not re.match(r"run\.dir|stages\.pretrain\.steps|stages\.extend\.seq", each)
    ]
    for name, *arguments in map(shlex.split, re.findall(r"^gptoss (.*)", page, re.MULTILINE)):
        arguments = [re.sub(r"(steps=\d)\d0", r"\1", each) for each in arguments]
        arguments += [*small, "stages.extend.batch_tokens=2048"] * (name == "train")
        with contextlib.chdir(tmp_path):
            subprocess.run([*GPTOSS, name, *arguments], env=environment(), check=True)
    assert len(list(tmp_path.glob("runs/extensions/*/checkpoints/step-00000006"))) == 2
    assert (tmp_path / "mean/config.json").exists() and (tmp_path / "comparison/loss_by_time.png").exists()


def test_links_within_the_manual_lead_somewhere():
    for source in (ROOT / "README.md", *(ROOT / "docs").glob("*.md")):
        for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", source.read_text()):
            target = source.parent / file if file else source
            assert target.exists(), (source, file)
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE) if anchor else [""]
            assert anchor in [re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings], source
