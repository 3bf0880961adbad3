"""Presents the `training` section of a checkpoint's manifest as a typed state, for callers that have only the dict."""

from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

from gptoss_train.config.model import RopeScaling

if TYPE_CHECKING:
    from gptoss_train.data.history import RunStateView


def as_state(training: "RunStateView | dict[str, Any]") -> "RunStateView":
    """Return a typed state as it is, and wrap the dict of a checkpoint that a run wrote."""
    if not isinstance(training, dict):
        return training
    stages = training["history"]["stages"]
    stage = training["progress"]["stage"]
    return SimpleNamespace(
        step=training["progress"]["step"],
        stage=stage,
        stages=stages,
        begun_stages=stages[: stages.index(stage) + 1],
        settings=training["history"]["settings"],
        init_rope=RopeScaling(**training["start"]) if training["start"] else None,
        data_record=training.get("data"),
    )
