"""A resume applies what is newly said, keeps it for the next launch, and refuses what would do nothing."""

import copy
import shutil
from dataclasses import replace

import pytest
import yaml

import gptoss_train
from gptoss_train.config.optimization import OptimizerConfig
from gptoss_train.config.resume import RunSettings, merge_resumed_settings, train_config_to_dict
from gptoss_train.config.stated import finalize_config
from gptoss_train.config.tree import flatten
from tests.training.earlier_release import without_run_settings
from tests.training.launches import goes_on, launch, settings_of, stages_of


def experiment(folder, text):
    (folder / "mine/experiment").mkdir(parents=True, exist_ok=True)
    (folder / "mine/experiment/y.yaml").write_text(f"# @package _global_\n{text}")
    return f"--config-dir={folder / 'mine'}", "experiment=y", "recipe=quickstart"


def resumed(first, second):
    """Returns the flat settings of a run that began with one config and goes on with another."""
    config, stated = finalize_config(first)
    stored = RunSettings(train_config_to_dict(config), stated.provenance)
    return dict(flatten(merge_resumed_settings(stored, *finalize_config(second), hardware=None)[1].values))


def test_ones_own_file_undoes_an_override_only_where_it_is_edited(tmp_path):
    def composed(text, *overrides):
        return gptoss_train.compose([*experiment(tmp_path, text)[1:], *overrides], tmp_path / "mine")

    text = "stages: {a: {steps: 6, lr: 3.0e-3}, b: {steps: 2}, c: {tokens: 9000, lr: '${stages.a.lr}'}}"
    first = composed(text, "stages.a.lr=1e-4", "stages.a.tokens=800", "~stages.b", "stages.c.steps=5")
    assert resumed(first, composed(text)) == dict(flatten(train_config_to_dict(first)))
    now = resumed(first, composed(text.replace("3.0e-3", "2.0e-3").replace("9000", "7000")))
    assert [now[f"stages.{key}"] for key in ("a.lr", "c.lr", "c.tokens", "a.tokens")] == [2e-3, 2e-3, 7000, 800]
    assert "stages.b.steps" not in now


def test_a_file_that_differs_from_an_earlier_releases_run_is_refused_until_the_command_takes_a_side(run, tmp_path):
    mine = experiment(tmp_path, "optimizer: {beta2: 0.9, eps: 1.0e-6}\nstages: {b: {steps: 2}}")
    run.train(*mine, "optimizer.beta2=0.8", "~stages.b", "run.stop_at_step=1")
    without_run_settings(run)
    assert "add optimizer.beta2=0.8 '~stages.b'. For the file's, add optimizer.beta2=0.9" in run.refusal(*mine)
    run.train(*mine, "optimizer.beta2=0.8", "~stages.b", "run.stop_at_step=2")
    run.train(*mine, "run.stop_at_step=3")
    assert settings_of(run)["optimizer.beta2"] == 0.8 and stages_of(run) == ["pretrain", "extend"]


def test_an_earlier_releases_run_whose_tokens_won_over_steps_goes_on_under_its_own_command(run, tmp_path):
    mine = experiment(tmp_path, "stages: {pretrain: {tokens: 640}}")
    run.train(*mine, "stages.pretrain.tokens=640", "stages.pretrain.steps=null", "run.stop_at_step=1")
    without_run_settings(run)
    written = yaml.safe_load((run.dir / "config.yaml").read_text())
    written["stages"]["pretrain"]["steps"] = 4
    (run.dir / "config.yaml").write_text(yaml.safe_dump(written, sort_keys=False))
    run.train(*mine, "run.stop_at_step=2")
    run.train(*mine, "run.until=pretrain")
    assert run.saved_steps()[-1] == 640 // 128


def test_of_a_copied_section_only_the_changed_fields_are_stated_and_of_a_new_one_all():
    first = gptoss_train.compose(["stages.pretrain.lr=1e-4", "optimizer.weight_decay=0", "loss.balance_coef=0.5"])
    config = gptoss_train.compose()
    config.stages = config.stages | {"pretrain": replace(config.stages["pretrain"], steps=9)}
    config.optimizer = replace(config.optimizer, beta2=0.98)
    config.loss = copy.deepcopy(config.loss)
    changes = {"stages.pretrain.steps": 9, "optimizer.beta2": 0.98}
    assert resumed(first, config) == dict(flatten(train_config_to_dict(first))) | changes
    config.optimizer = OptimizerConfig(beta2=0.98)
    assert resumed(first, config)["optimizer.weight_decay"] == 0.1


def test_another_spelling_of_init_from_is_no_change(tmp_path):
    first, second = (gptoss_train.compose([f"init_from='{tmp_path}/own{end}'"]) for end in ("", "/"))
    assert resumed(first, second)["init_from"] == f"{tmp_path}/own"


@pytest.mark.parametrize("evaluation", ["eval.tokens=0", "eval.tokens=128"])
def test_a_last_stage_that_is_cut_short_at_its_checkpoint_ends_there_for_good(run, evaluation):
    run.train("~stages.extend", evaluation, "run.stop_at_step=2")
    goes_on(run, "stages.pretrain.steps=2")
    assert "already finished, at step 2" in goes_on(run)


def test_the_settings_of_a_launch_with_nothing_to_do_are_kept_also_in_its_upload(stopped_at, tmp_path):
    run, upload = stopped_at(4), f"checkpoint.upload=file://{tmp_path}/store"
    goes_on(run, "run.until=pretrain", "stages.extend.lr=1e-5", upload)
    goes_on(run, "run.stop_at_step=5")
    assert settings_of(run)["stages.extend.lr"] == 1e-5 and (tmp_path / "store/checkpoints/step-00000005").is_dir()
    goes_on(run, "run.stop_at_step=5", "+stages.more.steps=1")
    shutil.rmtree(run.dir)
    goes_on(run, upload, "run.stop_at_step=6")
    assert stages_of(run)[-1] == "more"


def test_a_run_in_another_folder_uploads_only_once_its_url_is_stated_again(run, tmp_path):
    upload = f"checkpoint.upload=file://{tmp_path}/store"
    run.train(upload, "run.stop_at_step=1")
    moved = replace(run, dir=run.dir.rename(tmp_path / "moved"))
    message = launch(moved)["error"]
    assert upload in message and "checkpoint.upload=null" in message
    goes_on(moved, upload, "run.stop_at_step=1")
    goes_on(moved, "run.stop_at_step=2")
    assert (tmp_path / "store/checkpoints/step-00000002").is_dir()


def test_a_change_that_nothing_would_use_is_refused_on_a_resume_and_a_branch(run, tmp_path):
    run.train("stages.pretrain.schedule=cosine", "run.stop_at_step=1")
    for each, origin in ((run, []), (replace(run, dir=tmp_path / "branch"), [f"resume_from='{run.dir}'"])):
        assert "schedule=wsd" in launch(each, *origin, "stages.pretrain.decay=0.5")["error"]
        assert "no mixture names it" in launch(each, *origin, f"+data.sources.best.paths=['{run.corpus}']")["error"]


def test_a_sweep_that_is_narrowed_to_one_job_goes_on_with_that_job(run):
    run.train("--multirun", "seed=1,2", "run.stop_at_step=1")
    run.train("--multirun", "seed=2", "run.stop_at_step=2")
    assert [replace(run, dir=path).saved_steps() for path in sorted(run.dir.iterdir())] == [[1], [1, 2]]


def test_a_folder_name_that_no_disk_takes_is_refused():
    with pytest.raises(gptoss_train.UserError, match="too long"):
        gptoss_train.compose([f"run.dir=runs/{'x' * 270}"])


@pytest.mark.parametrize("value", ["https://h.invalid/hook?token=x&y=2", "c2VrcmV0MQ==", "p4ss!w0rd#(1"])
def test_a_value_from_the_environment_is_never_parsed_as_an_override(value, monkeypatch):
    monkeypatch.setenv("HOOK", value)
    config = gptoss_train.compose(["callbacks.n._target_=builtins.dict", "callbacks.n.url=${oc.env:HOOK}"])
    assert config.callbacks["n"]["url"] == value
