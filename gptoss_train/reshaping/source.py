"""Opening what `gptoss reshape` starts from, which unlike other sources may be a dense model."""

from collections.abc import Callable
from pathlib import Path

from gptoss_train.config.model import ModelConfig
from gptoss_train.convert.dense import DenseModel, read_dense_architecture
from gptoss_train.convert.dense_config import is_dense_config
from gptoss_train.convert.download import download_model, download_settings, fetch_source, is_hub_id
from gptoss_train.convert.model_files import CONFIG_FILE, read_json
from gptoss_train.loading.resolve import describe_source
from gptoss_train.loading.sources import ModelSource, open_source
from gptoss_train.remote.urls import is_url


def open_gpt_oss_or_dense(name: str, cache: Path, check: Callable[[ModelConfig, bool], object]) -> ModelSource:
    """Open a source. `check` gets a remote one's architecture, and whether it is dense, before any large download."""
    is_on_hub = is_hub_id(name)
    folder = download_settings(name) if is_on_hub else Path(fetch_source(name, settings_only=True)).expanduser()
    config_file = folder / CONFIG_FILE
    if config_file.is_file() and is_dense_config(read_json(config_file)):
        config, _ = read_dense_architecture(folder)
        check(config, True)
        if is_on_hub:
            return DenseModel(download_model(name, check_settings=read_dense_architecture))
        return DenseModel(Path(fetch_source(name, cache)).expanduser())

    described = describe_source(name) if is_on_hub or is_url(name) else None
    if described:
        check(described.config, False)
    return open_source(name, cache)
