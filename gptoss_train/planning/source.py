"""The architecture and context of `init_from`, found without reading or downloading any weights."""

from pathlib import Path

from gptoss_train.checkpoint.formats.hub import is_hub_id
from gptoss_train.checkpoint.formats.reader import CONFIG_FILE, read_settings
from gptoss_train.checkpoint.manifest import MANIFEST, Manifest
from gptoss_train.checkpoint.remote import local_source
from gptoss_train.checkpoint.source import open_source
from gptoss_train.config.model import ModelConfig, RopeScaling
from gptoss_train.remote.urls import is_url

_HUB_SECONDS = 3


def describe_source(name: str) -> tuple[ModelConfig, RopeScaling] | None:
    """None for a Hub id whose settings can be neither fetched nor found in the Hub's cache."""
    path = Path(local_source(name, settings_only=True)).expanduser()
    if is_url(name) and (path / MANIFEST).is_file():
        manifest = Manifest.read(path)
        return manifest.model, manifest.rope
    folder = _hub_folder(name) if not path.exists() and is_hub_id(name) else path
    if folder is None:
        return None
    if (folder / CONFIG_FILE).is_file():
        return read_settings(folder)[:2]
    source = open_source(folder)
    return source.config, source.rope


def _hub_folder(name: str) -> Path | None:
    import huggingface_hub as hub

    if isinstance(cached := hub.try_to_load_from_cache(name, CONFIG_FILE), str):
        return Path(cached).parent
    try:
        # This asks once. A download would keep trying for half a minute on a machine with no network.
        hub.get_hf_file_metadata(hub.hf_hub_url(name, CONFIG_FILE), timeout=_HUB_SECONDS)
        return Path(hub.hf_hub_download(name, CONFIG_FILE)).parent
    except Exception:  # the client's errors share no base class
        return None
