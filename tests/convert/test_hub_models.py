"""Models on the Hub that are refused before their weights are fetched."""

import json

import pytest

from gptoss_train.convert.huggingface import write_config
from gptoss_train.errors import UserError
from gptoss_train.loading.sources import open_source
from tests.convert.published import BLOCKY
from tests.loading.test_sources import MODEL, hub  # noqa: F401
from tests.support.models import PLAIN

BASE = {"config.json": json.dumps(write_config(BLOCKY, PLAIN, packed=False)).encode(), "model.safetensors": b"large"}
ADAPTER = {"adapter_config.json": b"{}", "adapter_model.safetensors": b"small"}


@pytest.mark.parametrize(
    ("files", "message"),
    [
        (ADAPTER, "merge_and_unload"),
        (BASE | ADAPTER, "merge_and_unload"),
        (BASE | {"model-00001-of-00002.safetensors": b"newer"}, "two sets of weights"),
    ],
)
def test_a_repository_that_means_another_model_is_refused_by_its_id(hub, files, message):  # noqa: F811
    hub.files = files
    with pytest.raises(UserError, match=f"^{MODEL}[ /].*{message}"):
        open_source(MODEL)
    assert not [path for path in hub.requests if "safetensors" in path]
