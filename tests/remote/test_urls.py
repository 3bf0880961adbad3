import sys

import pytest

from gptoss_train.cli.overrides import prepare_overrides
from gptoss_train.errors import UserError
from gptoss_train.remote.filesystem import RemotePath
from gptoss_train.secrets import redact
from tests.support.runs import command


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("train", ["run.dir=s3://bucket/x"]),
        ("prepare", ["data.cache_dir=gs://bucket/x"]),
        ("prepare", ["out=s3://bucket/x"]),
        ("prepare", ["tokenizer=hf", "tokenizer.name=s3://bucket/x"]),
        *((name, ["source=run", "out=s3://bucket/x"]) for name in ("export", "eval", "plot")),
        ("compare", ["sources=[run]", "out=s3://bucket/x"]),
        ("bench", ["out=s3://bucket/x"]),
    ],
)
def test_a_url_never_becomes_a_local_folder(tmp_path, monkeypatch, name, arguments):
    monkeypatch.chdir(tmp_path)
    assert f"{arguments[-1]} is a URL" in command(name, arguments)["error"]
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    "setting",
    [
        "checkpoint.upload='s3://KEY:se/cret@bucket/x'",
        "init_from='https://cret@127.0.0.1/x'",
        "resume_from='s3://bucket/x?secret=cret'",
        "data.paths=['https://127.0.0.1/a.jsonl?X-Amz-Credential=KEY&X-Amz-Signature=cret']",
    ],
)
def test_a_url_with_credentials_is_refused_without_repeating_them(setting):
    error = command("train", ["data=files", setting])["error"]
    assert "has a login or a query" in error
    assert "cret" not in error and "KEY:" not in error


def test_only_secrets_are_redacted(monkeypatch):
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "a-long-secret")
    assert redact("denied: a-long-secret") == "denied: ***"
    for url in ("abfs://container@account.example/a", "http://127.0.0.1:9000/a@b", "s3://bucket/part-??.jsonl"):
        assert redact(url) == url


def test_a_store_that_is_unknown_or_not_installed_is_named():
    with pytest.raises(UserError, match="s4://bucket cannot be used"):
        RemotePath("s4://bucket")
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(sys.modules, "adlfs", None)
        with pytest.raises(UserError, match="pip install adlfs"):
            RemotePath("az://bucket")


def test_a_name_that_looks_like_a_number_stays_as_typed(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    typed = ["run.dir=2026_01_05", "data.paths=[3e-4,a/1.10,7,1.10]", "seed=1_000"]
    assert prepare_overrides(typed) == ['run.dir="2026_01_05"', 'data.paths=["3e-4",a/1.10,7,"1.10"]', "seed=1_000"]
    (tmp_path / "1.1").mkdir()
    with pytest.raises(UserError, match=r"looks like the number 1\.1.*Quote"):
        prepare_overrides(["run.dir=1.10"])
