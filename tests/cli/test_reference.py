"""The generated reference of settings and commands."""

import re

import pytest
import yaml

from docs import generate
from gptoss_train.cli.main import COMMANDS
from gptoss_train.cli.provenance import PRESETS
from gptoss_train.config.tree import flatten
from gptoss_train.planning.hardware import DEVICES
from tests.support.runs import command


def test_the_pages_are_up_to_date():
    for path, text in generate.render_pages().items():
        assert path.read_text(encoding="utf-8") == text, f"{path.name} is stale. Run: python -m docs.generate"


@pytest.mark.parametrize("name", COMMANDS)
def test_every_setting_is_described_in_a_whole_sentence(name):
    settings = generate.list_settings(generate.SCHEMAS[name])
    undescribed = [setting.key for setting in settings if not setting.description.endswith(".")]
    assert not undescribed, "Write a docstring below each of these fields, in gptoss_train/config/."


def test_every_preset_is_described():
    presets = [(group, option) for group, options in PRESETS.items() for option in options]
    undescribed = [preset for preset in presets if not generate.describe_preset(*preset).endswith(".")]
    assert not undescribed, "Begin each of these files in conf/ with a comment."


@pytest.mark.parametrize("name", COMMANDS)
def test_every_key_that_a_command_prints_is_on_a_page(name):
    pages = "".join((generate.REFERENCE_DIR / page).read_text() for page in ("settings.md", "commands.md"))
    printed = yaml.safe_load(command(name, ["--cfg", "job"])["out"])
    keys = {re.sub(r"^stages\.\w+", "stages.NAME", key) for key, _ in flatten(printed)}
    assert [key for key in sorted(keys) if f"| `{key}` |" not in pages] == []


def test_the_description_of_cluster_gpu_names_every_device_of_the_planner():
    settings = {setting.key: setting for setting in generate.list_settings(generate.SCHEMAS["plan"])}
    assert [name for name in DEVICES if f"`{name}`" not in settings["cluster.gpu"].description] == []
