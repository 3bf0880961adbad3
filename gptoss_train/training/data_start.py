"""Where a command's run would start, as far as its data depends on that.

`gptoss prepare`, `gptoss inspect` and the first check of a GPU job all ask this, so they agree on the data.
"""

from dataclasses import replace
from pathlib import Path

from gptoss_train.checkpoint.store import Checkpoint
from gptoss_train.config.model import ModelConfig, RopeScaling
from gptoss_train.config.stages import StageConfig
from gptoss_train.config.stated import StatedKeys
from gptoss_train.config.train import TrainConfig
from gptoss_train.config.validation import settings_from_dict
from gptoss_train.convert.fetch import fetch_source
from gptoss_train.convert.hub import download_model, is_hub_id
from gptoss_train.convert.model_files import CONFIG_FILE
from gptoss_train.convert.reader import read_architecture
from gptoss_train.data.history import DataHistory, DataStart
from gptoss_train.data.tokenizer.additions import apply_tokenizer_config
from gptoss_train.data.tokenizer.core import Tokenizer
from gptoss_train.data.tokenizer.hf_files import TOKENIZER_FILE
from gptoss_train.errors import UserError
from gptoss_train.loading.resolve import tokenizer_for
from gptoss_train.loading.sources import open_source
from gptoss_train.run.directory import list_checkpoints
from gptoss_train.run.history import History
from gptoss_train.run.selection import SavedManifest, find_newest_manifest
from gptoss_train.run.stored_settings import read_run_settings
from gptoss_train.training.checkpoint_lookup import find_own_manifest, find_parent_manifest
from gptoss_train.training.settings import LaunchRequest, settings_for_new_run, settings_for_resume

_DECIDING = ("data", "tokenizer", "init_from", "model.vocab_size")
_NOT_DECIDING = ("data.cache_dir", "data.workers", "data.max_prepare_minutes")


def find_start(config: TrainConfig, stated: StatedKeys, with_weights: bool) -> DataStart:
    """Find the run's own checkpoint, or else its parent's, or else the start of a new run.

    No checkpoint's weights are read. Those of `init_from` are downloaded and checked only `with_weights`.
    """
    request = LaunchRequest(config, stated)
    if start := _going_on(find_own_manifest(config, in_store=True), request, is_branch=False):
        return start
    return first_start(request, with_weights)


def first_start(request: LaunchRequest, with_weights: bool) -> DataStart:
    """Return the start of a run that has no checkpoint of its own."""
    if start := _going_on(find_parent_manifest(request.config, in_store=True), request, is_branch=True):
        return start
    return start_of_new_run(settings_for_new_run(request).config, with_weights)


def with_stored_stages(config: TrainConfig, checkpoints: list[Path]) -> TrainConfig:
    """Return the settings of a run's config.yaml, with stages that mean what they did to the release that wrote it."""
    saved = find_newest_manifest(checkpoints)
    if saved is None or saved[1].training["history"].get("run_settings"):
        return config
    return replace(
        config, stages=settings_from_dict(read_run_settings(saved, config).values["stages"], dict[str, StageConfig])
    )


def start_of_new_run(config: TrainConfig, with_weights: bool) -> DataStart:
    """Return the start of a new run, whatever `run.dir` holds."""
    if (name := config.init_from) is None:
        return DataStart.for_new_run(config, config.model, config.tokenizer, None)
    if not with_weights and (found := _read_settings(_settings_folder(name, config))):
        folder, model, rope = found
        start = DataStart.for_new_run(
            config, model, apply_tokenizer_config(Tokenizer.load(folder), config.tokenizer), rope
        )
        saved = find_newest_manifest(list_checkpoints(folder))
        return replace(start, parent=DataHistory.from_checkpoint(folder, saved[1].training) if saved else None)
    source = open_source(name, config.data.cache)
    start = DataStart.for_new_run(config, source.config, tokenizer_for(source, config.tokenizer), source.rope)
    parent = (
        DataHistory.from_checkpoint(source.folder, source.manifest.training) if isinstance(source, Checkpoint) else None
    )
    return replace(start, parent=parent)


def _going_on(saved: SavedManifest | None, request: LaunchRequest, is_branch: bool) -> DataStart | None:
    """Return the start after a checkpoint. None if `train` could not go on from there.

    Unless the user has named it, a run on other data merely lies in the default folder, and is passed over.
    """
    if saved is None or "history" not in saved[1].training:
        return None
    folder, manifest = saved
    is_named = is_branch or "run.dir" in request.stated or "checkpoint.upload" in request.stated
    try:
        config = settings_for_resume(saved, request, is_branch).config
    except UserError:
        if is_named:
            raise
        return None
    past = History.stored(manifest.training["history"])
    begun = past.stages.index(manifest.training["progress"]["stage"]) + 1
    if list(config.stages)[:begun] != past.stages[:begun]:
        return None
    start = DataStart.from_checkpoint(config, folder, manifest.model, manifest.training)
    changes = past.changes(History.from_config(config, start.stages, {}), *_DECIDING)
    if not is_named and not all(change.startswith(_NOT_DECIDING) for change in changes):
        return None
    assert isinstance(start.tokenizer, Tokenizer)
    return replace(start, tokenizer=apply_tokenizer_config(start.tokenizer, config.tokenizer))


def _settings_folder(name: str, config: TrainConfig) -> Path:
    """Return a local folder with the settings and the tokenizer of `name`, and perhaps none of its weights."""
    if not Path(name).expanduser().exists() and is_hub_id(name):
        return download_model(name, with_weights=False)
    return Path(fetch_source(name, config.data.cache, settings_only=True, with_tokenizer=True)).expanduser()


def _read_settings(path: Path) -> tuple[Path, ModelConfig, RopeScaling] | None:
    """Find the folder of a model's tokenizer, and the model's settings. None if `path` lacks either."""
    if not path.is_dir():
        return None
    if found := find_newest_manifest(list_checkpoints(path)):
        return found[0], found[1].model, found[1].rope
    if (path / CONFIG_FILE).is_file() and (path / TOKENIZER_FILE).is_file():
        return path, *read_architecture(path)[:2]
    return None
