"""No secret reaches a file, a service or the terminal."""

import contextlib
import random
import string
from dataclasses import asdict

import pytest
import yaml

from gptoss_train import Callback, UserError, compose
from gptoss_train.cli.main import show_error
from gptoss_train.secrets import redact, redact_settings
from tests.support.runs import command
from tests.support.wandb_runs import wandb_launch

SECRET, OTHER = "xoxb-41c7e0aa93d2", "sk-7b20f3d1c6e48"
NOTIFY = f"callbacks.notify._target_={__name__}.Notify"


class Notify(Callback):
    def __init__(self, **arguments):
        self.arguments = arguments

    def on_step(self, run, metrics):
        print(f"got {sorted(str(value)[::-1] for value in self.arguments.values())}")


class Fails(Notify):
    def on_step(self, run, metrics):
        raise UserError(f"The server refused {self.arguments}.")


@contextlib.contextmanager
def with_variables(variables):
    with pytest.MonkeyPatch.context() as patch:
        for name, value in variables.items():
            patch.setenv(name, value)
        yield


def files_with(folder, *secrets):
    files = (path for path in folder.rglob("*") if path.is_file())
    return [path for path in files if any(secret.encode() in path.read_bytes() for secret in secrets)]


def test_a_callback_gets_its_secrets_and_no_file_or_service_does(run, tmp_path):
    arguments = ["callbacks.notify.url='https://chat.test/${oc.env:ROOM}/post'", f"callbacks.notify.api_key={OTHER}"]
    places = ["wandb.mode=offline", f"checkpoint.upload=file://{tmp_path}/store", "run.stop_at_step=1"]
    out = run.train(NOTIFY, *arguments, *places, fault=[with_variables, {"ROOM": SECRET}])
    assert SECRET[::-1] in out and OTHER[::-1] in out
    assert "https://chat.test/${oc.env:ROOM}/post" in (tmp_path / "store/config.yaml").read_text()
    assert wandb_launch(run.dir)["run"]
    assert files_with(tmp_path, SECRET, OTHER) == []


def test_a_failure_that_quotes_a_secret_is_logged_without_it(run, tmp_path):
    arguments = [f"callbacks.notify._target_={__name__}.Fails", "callbacks.notify.room=${oc.env:ROOM}"]
    run.refusal(*arguments, fault=[with_variables, {"ROOM": SECRET}])
    assert "The server refused" in (run.dir / "logs/train.log").read_text()
    assert files_with(tmp_path, SECRET) == []


def test_the_trainers_own_settings_are_stored_as_they_are_wherever_they_came_from(run):
    run.train("stages.pretrain.lr=${oc.env:LR}", "run.stop_at_step=1", fault=[with_variables, {"LR": "0.00012"}])
    assert "lr: 0.00012" in (run.dir / "config.yaml").read_text()


@pytest.mark.parametrize("seed", range(5))
def test_no_part_of_a_query_is_shown_whatever_it_holds(seed, capsys):
    rng = random.Random(seed)
    for _ in range(40):
        marks = rng.choices(string.punctuation, k=3)
        url = f"https://store.test/a?{rng.choice(['', 'flag&'])}scope={''.join(marks)}&sig={SECRET}"
        show_error(UserError(rng.choice(["{} failed.", "Cannot read '{}'.", "It is [{}, b]."]).format(url)))
        shown = capsys.readouterr().err
        assert "store.test/a" in shown and SECRET not in shown, url


def test_a_sweep_does_not_show_the_login_of_a_url(capfd):
    command("plan", ["--multirun", "seed=1,2", f"callbacks.notify.url='https://me:{SECRET}@chat.test'", NOTIFY])
    shown = "".join(capfd.readouterr())
    assert "chat.test" in shown and SECRET not in shown


def test_a_resume_reads_a_secret_again_and_is_refused_without_it(run):
    arguments = [NOTIFY, "callbacks.notify.room=${oc.env:ROOM}"]
    run.train(*arguments, "run.stop_at_step=1", fault=[with_variables, {"ROOM": SECRET}])
    assert "Set the environment variable ROOM" in run.refusal(NOTIFY, "run.stop_at_step=2")
    assert OTHER[::-1] in run.train(NOTIFY, "run.stop_at_step=2", fault=[with_variables, {"ROOM": OTHER}])
    assert files_with(run.dir, SECRET, OTHER) == []


def as_stored(*overrides, **variables):
    with with_variables(variables):
        return redact_settings(asdict(compose([NOTIFY, *overrides])))["callbacks"]["notify"]


@pytest.mark.parametrize(
    ("written", "value"),
    [
        ("'${oc.decode:${oc.env:GIVEN}}'", f"{{key: {SECRET}}}"),
        ("'${oc.decode:${oc.env:GIVEN}}'", "4172093318"),
        ("'${oc.env:GIVEN,none}'", SECRET),
        ("[plain,'${oc.env:GIVEN}']", SECRET),
        ("'https://me:${oc.env:GIVEN}@chat.test/a?key=${oc.env:GIVEN}'", SECRET),
    ],
)
def test_an_argument_from_the_environment_is_stored_as_it_was_written(written, value):
    stored = as_stored(f"callbacks.notify.a={written}", "callbacks.notify.b=${callbacks.notify.a}", GIVEN=value)
    assert stored["a"] == yaml.safe_load(written)
    assert SECRET not in str(stored) and value not in str(stored)


@pytest.mark.parametrize(
    "argument",
    [f"url='https://me:{SECRET}@chat.test/${{oc.env:JOB}}'", f"url='https://chat.test/${{oc.env:JOB}}?key={SECRET}'",
     "password=41720933", f"credentials={{user:me,key:{SECRET}}}", f"bot_token={SECRET}"],
)  # fmt: skip
def test_a_credential_in_plain_text_is_not_stored(argument):
    stored = str(as_stored(f"callbacks.notify.{argument}", JOB="7"))
    assert "***" in stored and SECRET not in stored and "41720933" not in stored


def test_ordinary_arguments_are_not_taken_for_secrets():
    arguments = ["out='v${seed}.txt'", "think_token='<|think|>'", "stop_token=5", "use_auth_token=true"]
    stored = as_stored("seed=${oc.env:TASK}", *(f"callbacks.notify.{each}" for each in arguments), TASK="1")
    assert list(stored.values())[1:] == ["v1.txt", "<|think|>", 5, True]


def test_the_path_of_a_secret_url_is_hidden_by_itself():
    as_stored("callbacks.notify.url=${oc.env:HOOK}", HOOK="https://chat.test/services/T0/9f2c41d7")
    assert redact("Max retries exceeded with url: /services/T0/9f2c41d7") == "Max retries exceeded with url: ***"
