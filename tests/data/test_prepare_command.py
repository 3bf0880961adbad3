import pytest
import yaml

from gptoss_train.cli.main import run_command
from gptoss_train.errors import UserError
from tests.data.corpora import prose, write_jsonl


@pytest.fixture
def overrides(tmp_path, monkeypatch):
    monkeypatch.delenv("RANK", raising=False)
    path = write_jsonl(tmp_path / "texts.jsonl", [*prose(200), None])
    return ["data=files", f"data.paths=['{path}']", f"data.cache_dir='{tmp_path / 'cache'}'", "parallel.zero_stage=3"]


def test_prepare_ends_with_the_summary_also_when_all_is_cached(overrides, capsys):
    outputs = []
    for _ in range(2):
        run_command("prepare", overrides)
        outputs.append(capsys.readouterr())
    (first, _), (again, warnings) = outputs
    assert "Tokenizing" in first and "Tokenizing" not in again
    assert first.endswith(again)
    assert first.count("1 null or empty row(s) skipped") == 1
    assert "warning: Stage extend sees no long documents" in warnings


def test_array_tasks_leave_only_the_index_to_build(overrides, tmp_path):
    for task in range(2):
        run_command("prepare", [*overrides, f"array.task={task}", "array.tasks=2"])
    (tokens,) = tmp_path.glob("cache/shards/*/tokens.bin")
    written = tokens.stat().st_mtime_ns
    assert not (tmp_path / "cache" / "indexes").exists()
    run_command("prepare", overrides)
    assert tokens.stat().st_mtime_ns == written
    assert len(list(tmp_path.glob("cache/indexes/*/index.json"))) == 1


@pytest.mark.parametrize("array", [["array.task=2", "array.tasks=2"], ["array.task=0"], ["array.tasks=2"]])
def test_a_task_outside_its_array_is_refused(overrides, array):
    with pytest.raises(UserError, match="count from 0"):
        run_command("prepare", [*overrides, *array])


def test_under_torchrun_only_rank_0_prepares(overrides, tmp_path, monkeypatch):
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setenv("TORCHELASTIC_RUN_ID", "job")
    run_command("prepare", overrides)
    assert not (tmp_path / "cache").exists()
    monkeypatch.delenv("TORCHELASTIC_RUN_ID")  # a RANK that a cluster has left in the shell
    run_command("prepare", overrides)
    assert list(tmp_path.glob("cache/indexes/*/index.json"))


@pytest.mark.parametrize(
    "choices",
    [
        [],
        ["data=fineweb_edu", "tokenizer=o200k_harmony", "data.max_tokens=1e9", "model=gpt_oss_20b"],
        ["data=pg19", "tokenizer=hf", "tokenizer.name=x", "experiment=retrieval"],
        ["data=hub", "data.dataset=a/b", "+data.sources.mine.paths=[x]", "+stages.extend.mixture.mine.weight=2"],
    ],
)
def test_prepare_composes_the_same_settings_as_train(choices, capsys):
    def composed(command):
        run_command(command, [*choices, "--cfg", "job"])
        return yaml.safe_load(capsys.readouterr().out)

    assert composed("prepare") == {
        **composed("train"),
        "array": {"task": None, "tasks": None},
        "out": None,
        "verify": False,
    }
