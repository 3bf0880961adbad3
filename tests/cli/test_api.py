"""The Python interface, in processes that are the user's."""

import json
import subprocess
import sys
import textwrap
from pathlib import Path

import hydra
import numpy as np
import pytest
import yaml

import gptoss_train
from gptoss_train.config.model import Role
from gptoss_train.config.stages import StageConfig
from gptoss_train.config.validation import normalize_settings
from tests.support.ranks import PATIENCE, ROOT, TORCHRUN, environment
from tests.support.runs import GPTOSS, command


def python(code, *arguments, cwd, launcher=(sys.executable,)):
    (cwd / "script.py").write_text(textwrap.dedent(code))
    options = {"env": environment(), "cwd": cwd, "capture_output": True, "text": True, "timeout": PATIENCE}
    done = subprocess.run([*launcher, "script.py", *arguments], **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_compose_gives_what_the_command_line_does(tmp_path):
    (tmp_path / "recipe").mkdir()
    stage = "{seq_len: 8, batch_tokens: 8, steps: 1, lr: 0.1}"
    (tmp_path / "recipe/ours.yaml").write_text(f"# @package _global_\nstages: {{only: {stage}}}\n")
    overrides = ["model=lite_502m", "recipe=ours", "+stages.more.steps=3", "run.until=only", "callbacks.a._target_=b.C"]
    config = gptoss_train.compose(overrides, config_dir=tmp_path)
    printed = command("train", [*overrides, "--config-dir", str(tmp_path), "--cfg", "job"])["out"]
    printed = yaml.safe_load(printed)
    assert isinstance(config, gptoss_train.TrainConfig) and config.run.dir == "runs/lite_502m-ours"
    assert vars(config.model) == printed["model"] and config.callbacks == printed["callbacks"]
    assert {name: vars(stage) for name, stage in config.stages.items()} == printed["stages"]
    assert gptoss_train.compose().run.dir == "runs/tiny-quickstart"


@pytest.mark.parametrize("start", ["", "---\n"])
@pytest.mark.parametrize("body", ["seed: 1\n", "defaults:\n  - override /data: pg19\n"])
def test_an_experiment_that_does_not_begin_with_hydras_header_is_told_so(tmp_path, start, body):
    (tmp_path / "experiment").mkdir()
    (tmp_path / "experiment/mine.yaml").write_text(start + body)
    with pytest.raises(gptoss_train.UserError, match="must begin with the line: # @package _global_"):
        gptoss_train.compose(["experiment=mine"], tmp_path)


def test_compose_works_inside_the_users_own_hydra_app(tmp_path):
    (tmp_path / "mine.yaml").write_text("answer: 42\n")
    with hydra.initialize_config_dir(str(tmp_path), version_base="1.3"):
        assert gptoss_train.compose(["seed=3"]).seed == 3
        assert hydra.compose("mine").answer == 42


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: gptoss_train.compose(["sed=1"]), "Did you mean seed"),
        (lambda: gptoss_train.compose(["model=huge"]), "model=huge does not exist"),
        (lambda: gptoss_train.compose(["seed=1,2"]), "seed=1,2"),
        (lambda: gptoss_train.compose(["--help"]), "for the command line"),
        (lambda: gptoss_train.compose("seed=1"), r"compose\(\['seed=1'\]\)"),
        (lambda: gptoss_train.compose(config_dir="nowhere"), "not a folder"),
        (lambda: gptoss_train.train(["seed=1"]), "what gptoss_train.compose returns"),
        (lambda: gptoss_train.train(gptoss_train.compose(), gptoss_train.Callback()), "a list and a dict"),
        (lambda: gptoss_train.train(gptoss_train.TrainConfig()), "no stages"),
    ],
)
def test_bad_input_raises_and_does_not_exit(call, message):
    with pytest.raises(gptoss_train.UserError, match=message):
        call()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("config.stages['extend'].learning_rate = 1", r"no setting config.stages\['extend'\].learning_rate"),
        ("config.sed = 1", "Did you mean seed"),
        ("config.freeze = 'experts'", "must be a list"),
        ("config.seed = 1.5", "must be a whole number"),
        ("config.seed = None", "must be a whole number"),
        ("config.memory.recompute = 'false'", "must be True or False"),
        ("config.stages['more'] = {'steps': 1}", "must be a StageConfig"),
        ("config.callbacks['a'] = {'_target_': 'b.C', 'model': object()}", "must be text, a number"),
    ],
)
def test_a_bad_change_to_a_composed_config_is_refused(change, message):
    exec(change, {"config": (config := gptoss_train.TrainConfig(stages={"extend": StageConfig()}))})
    with pytest.raises(gptoss_train.UserError, match=message):
        gptoss_train.train(config)


def test_paths_and_numpys_numbers_give_what_the_overrides_do():
    typed = ["data.paths=[a,b]", "init_from=c", "seed=3", "stages.extend.lr=0.5", "stages.extend.steps=40"]
    want = gptoss_train.compose(["data=files", *typed, "freeze=[experts]", "callbacks.x={_target_:a.B,at:[d,2]}"])
    config = gptoss_train.compose(["data=files", *typed[:2]])
    config.data.paths, config.init_from, config.seed = (Path("a"), "b"), Path("c"), np.int64(3)
    config.stages["extend"].lr, config.stages["extend"].steps, config.freeze = np.float32(0.5), 4e1, [Role.EXPERTS]
    config.callbacks["x"] = {"_target_": "a.B", "at": [Path("d"), np.int32(2)]}
    assert repr(normalize_settings(config, gptoss_train.TrainConfig)) == repr(want)


def test_runs_follow_each_other_in_one_process_and_off_the_main_thread(run, whole_run, tmp_path):
    code = """
        import concurrent.futures, copy, signal, sys
        import gptoss_train, wandb

        class StopAtTwo(gptoss_train.Callback):
            def on_step(self, run, metrics):
                if run.step == 2:
                    run.stop()

        config = gptoss_train.compose(sys.argv[1:])
        assert "torch" not in sys.modules
        untouched, handler, own = copy.deepcopy(config), signal.getsignal(signal.SIGINT), wandb.init(mode="offline")
        first = gptoss_train.train(config, [StopAtTwo()], {"nothing": lambda tokens: 0 * tokens.hidden.sum(-1)})
        assert (first.finished, first.step, first.checkpoint.name) == (False, 2, "step-00000002")
        assert config == untouched and signal.getsignal(signal.SIGINT) is handler and wandb.run is own
        own.log({"still": 1})
        config.loss.terms["nothing"] = None
        with concurrent.futures.ThreadPoolExecutor() as thread:
            second = thread.submit(gptoss_train.train, config).result()
        assert second.finished and second == gptoss_train.train(config)
        gptoss_train.load_model(second.checkpoint)
    """
    out = python(code, *run.arguments("wandb.mode=offline"), cwd=tmp_path)
    assert "loss.terms.nothing._target_ (__main__.<lambda> -> null)" in out and "already finished" in out
    assert run.curve() == whole_run.curve()


@pytest.mark.thorough
def test_a_script_under_torchrun_may_bring_its_own_process_group_and_callbacks_on_one_rank(run, whole_run, tmp_path):
    code = """
        import sys
        import torch.distributed as dist
        import gptoss_train

        class Norm(gptoss_train.Callback):
            def on_step(self, run, metrics):
                metrics["norm"] = run.weight("layers.0.moe.down").norm()

        dist.init_process_group("gloo")
        config = gptoss_train.compose(sys.argv[1:])
        assert gptoss_train.train(config, [Norm()] if dist.get_rank() == 0 else []).finished
        dist.destroy_process_group()
    """
    launcher = [*TORCHRUN, "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]
    python(code, *run.arguments("parallel.zero_stage=3"), cwd=tmp_path, launcher=launcher)
    norm = gptoss_train.load_model(whole_run.dir).layers[0].moe.down.detach().norm()
    assert run.records()[-1]["norm"] == pytest.approx(float(norm), rel=1e-5)


def test_the_command_ends_with_the_users_traceback_and_no_other_command_imports_their_code(run, tmp_path):
    (tmp_path / "mine.py").write_text(
        "open('imported', 'w').close()\n"
        "class Fails:\n"
        "    def on_step(self, run, metrics):\n"
        "        if run.rank == 1 and run.step == 2:\n"
        "            raise ValueError('my own mistake')\n"
    )
    arguments = run.arguments("callbacks.fails._target_=mine.Fails")
    launcher = [*TORCHRUN, "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2", *GPTOSS[1:], "train"]
    options = {"env": environment(), "cwd": tmp_path, "capture_output": True, "text": True, "timeout": PATIENCE}
    done = subprocess.run([*launcher, *arguments], **options)
    assert done.returncode and 'mine.py", line 5, in on_step' in done.stderr and run.saved_steps() == [2]

    (tmp_path / "imported").unlink()
    commands = {
        "eval": [f"source={run.dir}", "eval.tokens=64", "eval.retrieval.tasks=[]"],
        "generate": [f"source={run.dir}", "max_tokens=1"],
        "export": [f"source={run.dir}", "out=exported"],
        "plan": arguments,
        "train": run.arguments(f"init_from={run.dir}", "run.dir=other", "run.stop_at_step=1"),
    }
    code = """
        import json, sys
        from gptoss_train.cli.main import run_command
        for name, arguments in json.loads(sys.argv[1]).items():
            run_command(name, arguments)
    """
    python(code, json.dumps(commands), cwd=tmp_path)
    assert (tmp_path / "exported/config.json").exists() and not (tmp_path / "imported").exists()


def test_the_interface_is_typed():
    assert (ROOT / "gptoss_train/py.typed").exists()
    assert all(getattr(gptoss_train, name) for name in gptoss_train.__all__)


@pytest.mark.parametrize("choice", ["optimizer=mine", "+optimizer=mine"])
def test_a_users_own_optimizer_group_is_chosen_with_or_without_a_plus(tmp_path, choice):
    (tmp_path / "optimizer").mkdir()
    (tmp_path / "optimizer/mine.yaml").write_text("beta2: 0.5")
    chosen = gptoss_train.compose([choice], config_dir=tmp_path).optimizer
    assert (chosen.name, chosen.beta2) == ("adamw", 0.5)
