"""The state of a run, as read from the fixtures of each checkpoint format."""

import copy
from pathlib import Path

import pytest

from gptoss_train.checkpoint.manifest import Manifest
from gptoss_train.run.state import RunState

FIXTURES = Path(__file__).parents[1] / "fixtures"


def manifest_of(version):
    return Manifest.read(FIXTURES / f"run_v{version}/checkpoints/step-00000005")


@pytest.mark.parametrize("version", [1, 2, 3, 4, 5, 6, 7, 8])
def test_every_format_gives_the_same_position(version):
    state = RunState.from_manifest(manifest_of(version))
    assert (state.step, state.stage, state.begun_stages) == (5, "extend", ["pretrain", "extend"])
    assert state.stage_ends() == {4}


@pytest.mark.parametrize("version", [1, 2, 3, 4])
def test_a_format_without_a_health_vouches_only_for_the_step_before(version):
    state = RunState.from_manifest(manifest_of(version))
    assert state.health_is_inferred
    assert state.health.sound_steps == [4]


@pytest.mark.parametrize("version", [1, 5])
def test_changing_a_state_leaves_its_manifest_as_it_was_stored(version):
    """An amendment is found by a hash of the stored state."""
    manifest = manifest_of(version)
    stored = copy.deepcopy(manifest.training)
    state = RunState.from_manifest(manifest)
    state.progress.recent_norms.append(1.0)
    state.progress.losses.recent.setdefault("loss/entry/main", []).append(1.0)
    state.settings["resume_from"] = "elsewhere"
    assert manifest.training == stored


def test_the_newest_format_is_written_as_it_was_read():
    manifest = manifest_of(8)
    written = RunState.from_manifest(manifest).to_json()
    assert list(written) == list(manifest.training)
    assert written == manifest.training
