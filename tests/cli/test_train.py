import os
import pty
import shlex
import subprocess
import sys

import pytest
import yaml

from gptoss_train.cli.main import run_command
from gptoss_train.errors import UserError
from tests.support.ranks import PATIENCE, environment
from tests.support.runs import GPTOSS


def composed(capsys, *arguments):
    run_command("train", [*arguments, "--cfg", "job", "--resolve"])
    return yaml.safe_load(capsys.readouterr().out)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("model.hiden_size=8", "There is no setting model.hiden_size. Did you mean model.hidden_size?"),
        ("+model.hiden_size=8", "There is no setting model.hiden_size."),
        ("stages.pretrian.steps=8", "There is no stages.pretrian. Did you mean stages.pretrain?"),
        ("+stages.anneal.stepz=8", "stages.anneal.stepz"),
        ("+stages.anneal.lr=0.1", "stages.anneal has no length"),
        ("model=huge", "model=huge does not exist. Use one of: gpt_oss_120b, gpt_oss_20b"),
        ("steps=4", "as in stages.pretrain.steps."),
        ("data.paths=books", "Write 'data.paths=[first,second]'"),
        ("runs/tiny", "Write key=value"),
        ("--steps=4", "There is no option --steps=4."),
        ("seed=abc", "seed: Value 'abc'"),
        ("model.num_key_value_heads=3", "does not divide the 4 query heads. Use 1, 2 or 4."),
        ("model.hidden_size=20", "Use 24."),
        ("stages.extend.batch_tokens=200", "not a multiple of stages.extend.seq_len=128. Use 128 or 256."),
        ("stages.pretrain.micro_batch_tokens=96", "Use 32, 64 or 128."),
        ("stages.pretrain.steps=0", "stages.pretrain.steps=0 must be greater than 0."),
        ("experts.backend=fused", "experts.backend=fused is not supported. Use auto, grouped or looped."),
        ("memory.recompute_layers=-1", "memory.recompute_layers=-1 must be 0 or more."),
        ("stages.extend.recompute_layers=-1", "stages.extend.recompute_layers=-1 must be 0 or more."),
        ("parallel.zero_stage=0", "Use 1, 2 or 3."),
        ("parallel.expert=2", "parallel.expert=2 does not divide both the 4 experts and the 1 rank(s). Use 1."),
        ("stages.extend.sequence_parallel=2", "stages.extend.sequence_parallel=2 must divide"),
        ("attention.backend=flash4", "attention.backend=flash4 needs a CUDA GPU"),
        ("device=cuda", "hides every GPU"),
        ("data.paths=[nowhere.txt]", "nowhere.txt"),
        ("init_from=./nowhere", "nowhere does not exist"),
        ("run.until=anneal", "Use pretrain or extend."),
        ("run.dir=${nope}", "run.dir"),
    ],
)
def test_a_bad_setting_is_refused_in_one_line_before_any_work(run, override, message):
    out, error = run.attempt(override)
    assert message in error and "\n" not in error and not out
    assert not run.dir.exists()


def test_an_impossible_layout_is_refused_with_the_values_that_work(run):
    assert "Use 1, 2 or 4." in run.refusal("parallel.expert=3", count=4)
    assert "Use 1, 2 or 4." in run.refusal("parallel.sequence=8", count=4)


def test_a_tokenizer_larger_than_the_vocabulary_is_refused(run, whole_run):
    overrides = ["tokenizer=hf", f"tokenizer.name='{whole_run.checkpoint(7)}'", "model.vocab_size=280"]
    assert "300 tokens, more than model.vocab_size=280" in run.refusal(*overrides)


def test_a_refusal_is_one_line_and_a_failing_exit(tmp_path):
    done = subprocess.run([*GPTOSS, "train", "sead=1"], cwd=tmp_path, env=environment(), capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (1, "")
    assert done.stderr == "error: There is no setting sead. Did you mean seed?\n"
    assert not list(tmp_path.iterdir())


def test_ranks_that_cannot_connect_name_the_setting_that_helps(tmp_path):
    variables = environment(GLOO_SOCKET_IFNAME="nowhere0")
    done = subprocess.run([*GPTOSS, "train"], cwd=tmp_path, env=variables, capture_output=True, text=True)
    (line,) = done.stderr.splitlines()
    assert done.returncode == 1 and "nowhere0" in line and "set GLOO_SOCKET_IFNAME" in line


@pytest.mark.parametrize("arguments", [["--help"], ["train", "--help"]])
def test_help_imports_nothing_heavy(arguments):
    command = [sys.executable, "-X", "importtime", *GPTOSS[1:], *arguments]
    done = subprocess.run(command, env=environment(), capture_output=True, text=True, check=True)
    imported = {line.split("|")[-1].strip() for line in done.stderr.splitlines()}
    assert "gptoss_train.cli.main" in imported and not imported & {"torch", "wandb", "datasets", "matplotlib"}
    assert "train" in done.stdout


def test_stages_can_be_added_and_omitted_fields_set(capsys):
    config = composed(capsys, "+stages.anneal.tokens=1e9", "stages.anneal.lr=0.5", "stages.extend.yarn_factor=16")
    assert list(config["stages"]) == ["pretrain", "extend", "anneal"]
    assert (config["stages"]["anneal"]["tokens"], config["stages"]["anneal"]["lr"]) == (1e9, 0.5)
    assert config["stages"]["extend"]["yarn_factor"] == 16
    assert config["run"]["dir"] == "runs/tiny-quickstart"


def test_the_default_recipe_extends_at_least_eightfold(capsys):
    stages = composed(capsys)["stages"]
    assert stages["extend"]["seq_len"] >= 8 * stages["pretrain"]["seq_len"]


def test_a_recipe_may_come_from_the_users_own_folder(capsys, tmp_path):
    (tmp_path / "recipe").mkdir()
    recipe = "# @package _global_\nstages:\n  only: {seq_len: 8, batch_tokens: 8, steps: 1, lr: 1e-3}\n"
    (tmp_path / "recipe/mine.yaml").write_text(recipe)
    config = composed(capsys, "recipe=mine", "--config-dir", str(tmp_path), "stages.only.warmup=0.5")
    assert list(config["stages"]) == ["only"] and config["stages"]["only"]["warmup"] == 0.5


@pytest.mark.parametrize("path", ["bücher/a.txt", "it's (new).txt", "a=${b}.txt"])
def test_a_path_that_hydra_cannot_read_gets_quoting_that_works(capsys, path):
    with pytest.raises(UserError, match="quote it") as refusal:
        run_command("train", [f"data.paths=[{path}]"])
    (advice,) = shlex.split(str(refusal.value).partition("quote it: ")[2])
    assert composed(capsys, "data=files", advice)["data"]["paths"] == [path]


@pytest.mark.parametrize("path", ["runs/sweep/seed=1", "läufe/first try"])
def test_a_path_that_can_only_be_text_needs_no_quoting(capsys, path):
    assert composed(capsys, f"run.dir={path}")["run"]["dir"] == path


def test_flags_may_come_before_the_overrides(capsys):
    run_command("train", ["--cfg", "job", "seed=1", "--resolve", "~stages.extend"])
    assert list(yaml.safe_load(capsys.readouterr().out)["stages"]) == ["pretrain"]


def test_a_sweeps_jobs_get_folders_named_by_what_varies(run):
    run.train("--multirun", "seed=1,2", "run.stop_at_step=1")
    assert sorted(path.name for path in run.dir.iterdir()) == ["seed=1", "seed=2"]
    assert len({path.read_text() for path in run.dir.glob("*/metrics.jsonl")}) == 2


def test_the_summary_shows_held_out_loss_before_and_after_extension_and_a_sample(run):
    options = ("eval.tokens=256", "eval.every_steps=2", "run.sample_tokens=5")
    run.train(*options, "run.stop_at_step=4")  # saved, and not yet evaluated
    summary = run.train(*options).partition("Summary")[2]
    assert "before extend, at 128 tokens with plain RoPE" in summary
    assert "after extend, at 128 tokens with YaRN x4" in summary and "Sample" in summary
    moments = [(record["step"], record["moment"]) for record in run.records("evaluations")]
    assert moments == [(2, "during"), (4, "end"), (4, "before"), (4, "untrained"), (6, "during"), (7, "end")]


def test_evaluating_changes_no_training_step_and_agrees_across_layouts(run, whole_run):
    options = ("eval.tokens=384", "eval.every_steps=1")
    run.train(*options)
    assert run.curve() == whole_run.curve()
    alone, run.dir = [record["loss"] for record in run.records("evaluations")], run.dir.with_name("sharded")
    layout = ("parallel.zero_stage=3", "parallel.expert=2", "stages.extend.sequence_parallel=2")
    run.train(*options, *layout, count=2)
    assert [record["loss"] for record in run.records("evaluations")] == pytest.approx(alone, rel=1e-5)
    assert [row[2] for row in run.curve()] == pytest.approx([row[2] for row in whole_run.curve()], rel=1e-5)


@pytest.mark.parametrize("zero", [1, 2, 3])
@pytest.mark.usefixtures("whole_run")  # which has prepared the data
def test_deepspeed_prints_nothing(run, zero):
    out = run.train(f"parallel.zero_stage={zero}", "precision=bf16", "run.stop_at_step=1", count=2)
    ours = ("Run folder", "Stage", "  main", "step 1", "Saved", "Stopped")
    assert all(line.startswith(ours) for line in out.partition("attention back end: torch\n")[2].splitlines())


def test_train_warns_when_a_later_stage_will_not_fit(run):
    huge = ("stages.extend.seq_len=16777216", "stages.extend.batch_tokens=16777216", "model.hidden_size=2048")
    out = run.train(*huge, "run.stop_at_step=1")
    assert [line for line in out.splitlines() if line.startswith("warning") and "extend" in line and "GiB" in line]


def test_the_profile_option_writes_a_trace(run):
    run.train("profile.steps=1", "run.until=pretrain")
    assert "aten::" in (run.dir / "profile/step-3.json").read_text()


def test_a_terminal_gets_a_progress_bar_and_the_log_plain_lines(run, tmp_path):
    reader, terminal = pty.openpty()
    variables = environment(TERM="xterm", COLUMNS="120")
    process = subprocess.Popen([*GPTOSS, "train", *run.arguments()], env=variables, stdout=terminal, stderr=terminal)
    os.close(terminal)
    shown = b""
    try:
        while chunk := os.read(reader, 4096):
            shown += chunk
    except OSError:  # how Linux says that the other end has closed
        pass
    assert process.wait(PATIENCE) == 0
    assert all(text in shown.decode() for text in ("━", "ETA", "4/4", "\x1b[")) and b"eepspeed" not in shown.lower()
    log = (run.dir / "logs/train.log").read_text()
    assert "step 4 (pretrain 4/4)" in log and "\x1b" not in log and "━" not in log
