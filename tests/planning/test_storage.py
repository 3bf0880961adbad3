"""The sizes that `plan` states, against those on disk and against arithmetic."""

import pytest

from gptoss_train import compose
from gptoss_train.loading.resolve import build_spec
from gptoss_train.planning.plan_report import checkpoint_bytes, describe_storage
from tests.support.runs import TinyRun


def described(*overrides):
    config = compose(overrides)
    return describe_storage(config, build_spec(config.model, config), config.resolved_stages())


@pytest.mark.parametrize("settings", [[], ["optimizer=muon", "freeze=[embedding]"]])
def test_a_checkpoint_has_the_stated_size(run: TinyRun, settings):
    run.train(*settings, "run.stop_at_step=1")
    config = compose(run.arguments(*settings))
    content = (run.checkpoint(1) / "rank-00000.safetensors").read_bytes()
    header = 8 + int.from_bytes(content[:8], "little")
    assert checkpoint_bytes(config, build_spec(config.model, config)) == len(content) - header


def test_the_plan_states_each_source_and_the_checkpoints_without_reading_data():
    text = described(
        "model=gpt_oss_20b", "recipe=long_131k", "data=files", "data.paths=[s3://absent/web]",
        "+data.sources.books.paths=[absent]", "stages.extend.mixture.long.source=books",
    )  # fmt: skip
    # 24,000 x 4,194,304 + 0.3 x 1,200 x 8,388,608 tokens and 2% more, at 4.052 bytes and 0.3M a second.
    assert "main: 105.8B tokens, 428.5 GB on disk, 97.9 hours of CPU time\n" in text
    assert "books: 7.2B tokens, 29.1 GB on disk, 6.7 hours of CPU time, and more if" in text
    assert "A checkpoint takes 251.0 GB" in text  # 20.9B parameters, each with two moments
    # The newest 3, the end of pretraining, 2 from before a rise, 1 from before a router's collapse, and a draft.
    assert "keep=3, run.dir needs room for up to 8:" in text


@pytest.mark.parametrize(
    ("overrides", "words"),
    [
        (["data=fineweb_edu", "data.max_tokens=1e9"], "main: 1.0B tokens, 2.1 GB on disk, 56 min of CPU time"),
        (["data=fineweb_edu", "data.prepare_all=true"], "main: all of it. For each 1.0B tokens, 2.1 GB"),
        (["data=tokens", "data.paths=[absent]"], "main: already tokenized"),
    ],
)
def test_the_plan_follows_what_the_settings_take_of_a_source(overrides, words):
    assert words in described(*overrides)
