"""Runs that began before the readers told splits apart and heeded masks."""

import shutil

import yaml

from gptoss_train.checkpoint.manifest import MANIFEST_FILE, Manifest
from tests.support.runs import TinyRun, command, write_corpus
from tests.training.earlier_release import without_run_settings

NEWER_KEYS = ("reader_version", "ignore_fields", "allow_missing_shards", "allow_unclosed")


def as_of_the_first_reader(run):
    """Take out of a run what that release did not store, and could not be told."""
    without_run_settings(run)
    for step in run.saved_steps():
        manifest = Manifest.read(run.checkpoint(step))
        history = manifest.training["history"]
        older = {key: value for key, value in history["settings"].items() if not key.endswith(NEWER_KEYS)}
        history["settings"] = older | {"data.split": "train"}
        (run.checkpoint(step) / MANIFEST_FILE).write_text(manifest.to_text())
    config = yaml.safe_load((run.dir / "config.yaml").read_text())
    config["data"] = {key: value for key, value in config["data"].items() if key not in NEWER_KEYS} | {"split": "train"}
    (run.dir / "config.yaml").write_text(yaml.safe_dump(config))


def test_a_run_that_began_on_test_files_is_stopped_and_may_keep_its_rows(ranks, tmp_path):
    (folder := tmp_path / "corpus").mkdir()
    for seed, name in enumerate(("train.jsonl", "test.jsonl")):
        write_corpus(folder / name, seed)
    whole, begun = (TinyRun(ranks, folder, tmp_path / name) for name in ("whole", "begun"))
    whole.train("data.reader_version=1", "data.split=all", "run.stop_at_step=2")
    shutil.copytree(whole.dir, begun.dir, symlinks=True)
    whole.train("run.stop_at_step=4")
    as_of_the_first_reader(begun)

    assert command("inspect", [f"source={begun.dir}", "step=1"])["error"] is None
    refusal = begun.refusal("run.stop_at_step=4")
    assert "test.jsonl" in refusal
    assert "data.split=all" in refusal
    begun.train("run.stop_at_step=4", "data.split=all")
    assert begun.curve() == whole.curve()
