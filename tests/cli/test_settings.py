"""Settings that once went wrong in silence: default folders, sweeps, sizes and spellings."""

import argparse
import re

import pytest

from gptoss_train import UserError, compose
from gptoss_train.cli.main import run_command
from tests.support.runs import command


@pytest.fixture
def experiments(tmp_path, monkeypatch):
    """Writes the user's own, and composes with them."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mine/experiment").mkdir(parents=True)

    def composed(name, *overrides, text=None):
        if text:
            (tmp_path / f"mine/experiment/{name}.yaml").write_text(f"# @package _global_\n{text}\n")
        return compose([f"experiment={name}", *overrides], config_dir="mine")

    return composed


def test_each_experiment_has_a_default_folder_of_its_own(experiments):
    assert compose().run.dir == "runs/tiny-quickstart"
    assert experiments("a", text="seed: 1").run.dir == "runs/tiny-quickstart-a"
    alone = "defaults: [override /recipe: null]\nstages: {only: {seq_len: 8, batch_tokens: 8, lr: 1, steps: 1}}"
    assert experiments("b", text=alone).run.dir == "runs/tiny-b"
    assert experiments("c", text="checkpoint: {keep: 1}").run.dir == "runs/tiny-quickstart-c"


def test_a_whole_number_is_taken_however_it_is_spelt(experiments):
    config = experiments("a", "stages.pretrain.steps=1e3", "guard.skip_batches=[2.0,1e1]", text="seed: 2.5e2")
    found = [config.stages["pretrain"].steps, config.seed, *config.guard.skip_batches]
    assert found == [1000, 250, 2, 10] and {type(each) for each in found} == {int}
    for bad in ("2.5", "inf", "nan"):
        with pytest.raises(UserError, match="steps"):
            compose([f"stages.pretrain.steps={bad}"])


@pytest.mark.parametrize(
    "absurd",
    [
        "model.num_hidden_layers=100000", "model.num_local_experts=1e9", "model.vocab_size=1e12",
        "model.hidden_size=1e9", "stages.pretrain.seq_len=1073741824", "stages.pretrain.steps=1e18",
        "stages.pretrain.tokens=1e30", "stages.pretrain.batch_tokens=4294967296", "eval.tokens=1e18",
        "parallel.timeout_minutes=1e30", "eval.retrieval.lengths=[1e12]",
    ],
)  # fmt: skip
def test_a_size_beyond_any_use_is_refused_with_its_limit(absurd):
    with pytest.raises(UserError, match=rf"{absurd.partition('=')[0]}=.*(limit is|at most) \d"):
        compose([absurd])


def test_a_primary_config_without_the_schema_is_refused(tmp_path):
    (tmp_path / "mine.yaml").write_text("seed: 1\n")
    arguments = ["--config-path", str(tmp_path), "--config-name", "mine", f"hydra.run.dir='{tmp_path}'"]
    assert "use --config-dir" in command("train", arguments)["error"]


@pytest.mark.parametrize("count", [1, 2])
def test_a_sweep_goes_on_past_a_failing_job_and_ends_with_a_table(run, count):
    out, error = run.attempt("--multirun", "stages.pretrain.lr=-1,10,1e-4", "run.until=pretrain", count=count)
    table = re.findall(r"^stages.pretrain.lr=(\S+) +(done|failed: \w+ \w+|failed)", out, re.MULTILINE)
    assert table == [("-1", "failed"), ("10", "failed: The run"), ("0.0001", "done")]
    assert error.startswith("2 of the sweep's 3 job(s) failed")
    assert (run.dir / "stages.pretrain.lr=0.0001/checkpoints/step-00000004").is_dir()


def test_a_router_that_cannot_learn_is_warned_of(run):
    assert "never reaches the router" in run.train("model.num_experts_per_tok=1", "run.stop_at_step=1")


@pytest.mark.thorough
def test_plan_refuses_the_vocabularies_that_train_does_and_names_the_stage_that_cannot_fit(run, whole_run):
    for small in (
        ["model.vocab_size=128"],
        ["model.vocab_size=280", "tokenizer=hf", f"tokenizer.name={whole_run.checkpoint(7)}"],
    ):
        assert command("plan", run.arguments(*small))["error"] == run.refusal(*small)
    assert "200019 tokens" in command("plan", ["tokenizer=o200k_harmony"])["error"]
    long = [
        "model=lite_502m",
        "cluster.gpus=1",
        "stages.extend.seq_len=16777216",
        "stages.extend.batch_tokens=16777216",
    ]
    assert re.search("No layout fits .* Stage extend fits in none", command("plan", long)["out"])


def test_hydras_parser_passes_the_check_of_help_texts_that_python_3_14_makes(monkeypatch, capsys):
    add_argument = argparse.ArgumentParser.add_argument

    def checked(parser, *names, **options):
        assert isinstance(options.get("help", ""), str)
        return add_argument(parser, *names, **options)

    monkeypatch.setattr(argparse.ArgumentParser, "add_argument", checked)
    with pytest.raises(SystemExit):
        run_command("generate", ["--hydra-help"])
    assert "Install or Uninstall shell completion" in capsys.readouterr().out
