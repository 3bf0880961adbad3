"""What the user states is done or refused, and nothing else changes a run."""

import contextlib
import functools
import random
import shutil
from dataclasses import replace
from pathlib import Path
from unittest import mock

import pytest
import yaml
from hydra._internal.core_plugins.file_config_source import FileConfigSource

import gptoss_train
from tests.support.runs import command
from tests.training.earlier_release import without_run_settings
from tests.training.launches import goes_on, launch, settings_of, stages_of

CHOICES = {
    "stages.pretrain.lr": [1e-4, 2e-4, 3e-3], "stages.pretrain.final_lr_ratio": [0.25, 1.0],
    "stages.pretrain.decay": [0.0, 0.5], "stages.extend.steps": [2, 88], "stages.extend.lr": [1e-5, 7e-4],
    "optimizer.weight_decay": [0.0, 0.1], "optimizer.qk_clip": [50.0, None], "optimizer.beta2": [0.9, 0.95],
    "loss.balance_coef": [0.0, 0.01], "guard.skip_batches": [[], [30]], "checkpoint.keep": [3, 5],
    "memory.recompute": [True, False], "parallel.zero_stage": [1, 2], "diagnostics.every_steps": [None, 50],
    "parallel.timeout_minutes": [30.0, 45.0], "attention.backend": ["auto", "reference"],
}  # fmt: skip


def test_over_random_overrides_a_resume_changes_only_what_was_stated(run):
    chance = random.Random(0)
    run.train("stages.pretrain.steps=20", "run.stop_at_step=1")
    expected = settings_of(run)
    for step in range(2, 9):
        stated = {key: chance.choice(CHOICES[key]) for key in chance.sample(sorted(CHOICES), chance.randint(0, 6))}
        stated["run.stop_at_step"] = step
        goes_on(run, *(f"{key}={'null' if value is None else value}" for key, value in stated.items()))
        expected |= stated
        assert settings_of(run) == expected
        assert run.saved_steps()[-1] == step


@pytest.mark.parametrize("is_earlier", [False, True])
def test_a_run_and_its_branch_go_on_with_nothing_but_their_folders(stopped_at, whole_run, is_earlier, tmp_path):
    run = stopped_at(5)
    if is_earlier:
        without_run_settings(run)
    branch = replace(run, dir=tmp_path / "branch")
    goes_on(branch, f"resume_from='{run.checkpoint(5)}'")
    assert "keeps its own settings" in goes_on(run)
    assert run.curve() == whole_run.curve() and branch.curve() == whole_run.curve()[5:]


def test_a_branch_has_the_settings_of_its_checkpoint_and_none_of_its_parents_job(run, tmp_path):
    upload = f"checkpoint.upload=file://{tmp_path}/store"
    run.train("stages.pretrain.decay=0", "stages.pretrain.warmup=0", upload, "wandb.name=trunk", "run.stop_at_step=1")
    goes_on(run, "stages.pretrain.lr=5e-4", "run.stop_at_step=2")
    assert (tmp_path / "store/checkpoints/step-00000002").is_dir()
    branch = replace(run, dir=tmp_path / "branch")
    goes_on(branch, f"resume_from='{run.checkpoint(1)}'", "run.stop_at_step=2")
    assert [each.records()[-1]["lr"] for each in (run, branch)] == [5e-4, 1e-4]
    assert settings_of(branch)["checkpoint.upload"] is settings_of(branch)["wandb.name"] is None


def test_a_run_that_comes_back_from_its_upload_brings_its_settings(run, tmp_path):
    upload = f"checkpoint.upload=file://{tmp_path}/store"
    run.train(upload, "precision=bf16", "+stages.more.steps=1", "run.stop_at_step=1")
    began_with = settings_of(run)
    for step, stated in ((2, {}), (3, {"stages.more.steps": 2})):
        shutil.rmtree(run.dir)
        out = goes_on(run, upload, f"run.stop_at_step={step}", *(f"{key}={value}" for key, value in stated.items()))
        assert "CPU, bf16" in out and settings_of(run) == began_with | stated | {"run.stop_at_step": step}


def test_what_belongs_to_one_launch_or_to_other_hardware_does_not_stick(run):
    layout = ["parallel.expert=2", "parallel.zero_stage=2", "stages.extend.sequence_parallel=2"]
    run.train(*layout, "device=cpu", "run.until=pretrain", "run.max_minutes=99", "run.stop_at_step=1", count=2)
    goes_on(run, "run.stop_at_step=2", count=2)
    assert settings_of(run)["parallel.expert"] == 2
    goes_on(run)
    now = settings_of(run)
    assert [now[key] for key in ("parallel.expert", "parallel.zero_stage", "device")] == [1, 2, "auto"]
    assert run.saved_steps()[-1] == 7 and now["run.max_minutes"] is None


@contextlib.contextmanager
def presets_of_a_later_release():
    load = FileConfigSource.load_config

    def changed(source, config_path):
        result = load(source, config_path)
        if config_path == "optimizer/muon":
            result.config.beta1 = 0.5
        if config_path == "recipe/quickstart":
            result.config.stages.pretrain.decay = 0.9
            result.config.stages.anneal = {"steps": 9}
        return result

    with mock.patch.object(FileConfigSource, "load_config", changed):
        yield


@pytest.mark.parametrize("is_earlier", [False, True])
def test_a_preset_that_we_change_does_not_reach_a_run_whose_command_repeats_it(run, is_earlier):
    presets = ["optimizer=muon", "recipe=quickstart"]
    run.train(*presets, "run.stop_at_step=1")
    began_with = settings_of(run)
    if is_earlier:
        without_run_settings(run)
        began_with["data.reader_version"] = 1
    assert "stages.pretrain.seq_len (32 -> 4096)" in launch(run, "recipe=long_131k")["error"]
    for step in (2, 3):
        goes_on(run, *presets, f"run.stop_at_step={step}", fault=presets_of_a_later_release)
        assert settings_of(run) == began_with | {"run.stop_at_step": step}
    assert "optimizer (muon -> adamw)" in run.refusal("optimizer=adamw")
    assert "model.hidden_size (24 ->" in launch(run, "model=lite_502m")["error"]


def test_ones_own_yaml_changes_a_run_and_so_does_a_newly_chosen_experiment(run, tmp_path):
    def experiment(name, text):
        (tmp_path / "mine/experiment").mkdir(parents=True, exist_ok=True)
        (tmp_path / f"mine/experiment/{name}.yaml").write_text(f"# @package _global_\n{text}")
        return f"--config-dir={tmp_path / 'mine'}", f"experiment={name}", "recipe=quickstart"

    run.train(*experiment("a", "optimizer: {beta2: 0.9}\nstages: {x: {steps: 1}, y: {steps: 1}}"), "run.stop_at_step=1")
    goes_on(run, *experiment("a", "optimizer: {beta2: 0.95, eps: 1e-6}\nstages: {y: {steps: 1}}"), "run.stop_at_step=2")
    assert settings_of(run)["optimizer.beta2"] == 0.95 and stages_of(run) == ["pretrain", "extend", "y"]
    goes_on(run, *experiment("b", "optimizer: {clip_norm: 2}"), "run.stop_at_step=3")
    now = settings_of(run)
    assert [now["optimizer.eps"], now["optimizer.clip_norm"], now["stages.pretrain.lr"]] == [1e-8, 2, 1e-4]
    assert stages_of(run) == ["pretrain", "extend"]


def test_a_stage_that_only_the_run_has_is_changed_and_removed_by_its_name(run):
    run.train("~stages.extend", "+stages.x.steps=1", "+stages.y.tokens=1000", "run.stop_at_step=1")
    assert "Did you mean stages.x?" in launch(run, "stages.xx.steps=2")["error"]
    for step in (2, 3):
        goes_on(run, "~stages.x", "stages.y.steps=2", f"run.stop_at_step={step}")
    goes_on(run, "+stages.z.steps=1", "+stages.z.before=y")
    assert [row["stage"] for row in run.records()] == ["pretrain"] * 4 + ["z", "y", "y"]


def test_an_earlier_releases_stage_keeps_the_mixture_that_it_fell_back_to(run):
    source = f"+data.sources.mine.paths=['{run.corpus}']", "+stages.pretrain.mixture.mine.weight=1"
    run.train(*source, "+stages.extend.mixture.main.weight=1", "run.stop_at_step=5")
    without_run_settings(run)
    written = yaml.safe_load((run.dir / "config.yaml").read_text())
    written["stages"]["extend"]["mixture"] = {}
    (run.dir / "config.yaml").write_text(yaml.safe_dump(written, sort_keys=False))
    shown = run.ranks(1, command, name="inspect", arguments=[f"source='{run.dir}'", "step=6"])[0]["out"]
    run.train(*source)
    assert "loss/entry/main" in run.records()[-1] and "main" in shown and "mine" not in shown


def test_prepare_and_inspect_go_by_the_runs_own_settings(stopped_at):
    run = stopped_at(2)
    prepared = goes_on(run, name="prepare")
    assert "goes on from" in prepared and "stdlib" not in prepared
    in_full = run.ranks(1, command, name="inspect", arguments=run.arguments("step=3"))[0]["out"]
    assert goes_on(run, "step=3", name="inspect") == in_full != ""


@pytest.mark.parametrize(
    ("override", "way_out"),
    [("optimizer.weight_decay=0", "new run.dir"), ("guard.skip_batches=[6]", "new run.dir"),
     ("eval.every_steps=1", "gptoss eval")],
)  # fmt: skip
def test_new_settings_on_a_finished_run_are_refused_by_name(stopped_at, override, way_out):
    run = stopped_at(7)
    before, message = run.snapshot(), run.refusal(override)
    assert override.partition("=")[0] in message and way_out in message
    assert run.snapshot() == before


class Counts(gptoss_train.Callback):
    def __init__(self, start=0):
        self.start = start

    def on_step(self, run, metrics):
        metrics["count"] = self.start + run.step


def test_a_callback_keeps_its_arguments_but_is_never_imported_from_the_runs_settings(run):
    target = f"callbacks.c._target_={__name__}.Counts"
    run.train(target, "callbacks.c.start=10", "run.stop_at_step=1")
    assert "callbacks.c=null" in run.refusal()
    run.train(target)
    assert run.records()[-1]["count"] == 17
    assert "already finished" in run.train()


def penalty(tokens, scale):
    return scale * tokens.hidden.square().sum(-1)


def from_python(overrides, change="", scale=None):
    """Runs on a rank. Returns the refusal, if there is one."""
    config = gptoss_train.compose(overrides)
    exec(change, {"config": config})
    try:
        gptoss_train.train(config, loss_terms={"mine": functools.partial(penalty, scale=scale)} if scale else {})
    except gptoss_train.UserError as refusal:
        return str(refusal)
    return None


def test_what_a_program_assigns_is_stated_even_if_it_is_the_default(run):
    run.train("optimizer.beta2=0.9", "optimizer.eps=1e-6", "+stages.x.steps=1", "run.stop_at_step=1")
    change = "config.optimizer.beta2 = 0.95; config.guard.skip_batches.append(9); del config.stages['extend']"
    change += f"; config.run.dir = {str(run.dir)!r}"
    assert run.ranks(1, from_python, overrides=["run.stop_at_step=2"], change=change) == [None]
    now = settings_of(run)
    assert [now["optimizer.beta2"], now["optimizer.eps"], now["guard.skip_batches"]] == [0.95, 1e-6, [9]]
    assert stages_of(run) == ["pretrain", "x"]


def test_a_term_that_is_changed_under_partial_is_reported_and_one_that_is_left_out_is_refused(run):
    def train(step, *overrides, **options):
        return run.ranks(1, from_python, overrides=run.arguments(f"run.stop_at_step={step}", *overrides), **options)[0]

    assert train(1, scale=0.1) is train(2, scale=0.1) is train(3, scale=0.2) is None
    changes = [line for line in Path(run.dir, "logs/train.log").read_text().splitlines() if "Changed from" in line]
    assert len(changes) == 1 and "step 3 on: loss.terms.mine.scale (0.1 -> 0.2)" in changes[0]
    assert "loss.terms.mine=null" in train(4)
    assert train(4, "loss.terms.mine=null") is None
