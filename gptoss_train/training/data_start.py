"""Where a command's run would start, as far as its data depends on that: its stages, tokenizer and held-out text.

`gptoss prepare`, `gptoss inspect` and the first check of a GPU job all ask this module, so they agree on the data.
"""

from dataclasses import replace
from pathlib import Path

from gptoss_train.config.stages import StageConfig
from gptoss_train.config.stated import StatedKeys
from gptoss_train.config.train import TrainConfig
from gptoss_train.config.validation import settings_from_dict
from gptoss_train.data.record import DataHistory, DataStart
from gptoss_train.data.tokenizer.additions import apply_tokenizer_config
from gptoss_train.data.tokenizer.core import Tokenizer
from gptoss_train.errors import UserError
from gptoss_train.loading.resolve import Fetch, ResolvedModel, resolve_model
from gptoss_train.run.resume import read_run_settings
from gptoss_train.run.selection import SavedManifest, find_newest_manifest
from gptoss_train.run.state import History, RunState
from gptoss_train.training.checkpoint_lookup import find_own_manifest, find_parent_manifest
from gptoss_train.training.settings import LaunchRequest, settings_for_new_run, settings_for_resume

# Two runs have the same data if they agree in the first settings, apart from the second.
_DATA_KEYS = ("data", "tokenizer", "init_from", "model.vocab_size")
_IRRELEVANT_DATA_KEYS = ("data.cache_dir", "data.workers", "data.max_prepare_minutes")


def find_start(config: TrainConfig, stated: StatedKeys, with_weights: bool) -> DataStart:
    """Return the start after the run's own checkpoint, or else after its parent's, or else that of a new run.

    No checkpoint's weights are read. Those of `init_from` are downloaded and checked only `with_weights`.
    """
    request = LaunchRequest(config, stated)
    saved = find_own_manifest(config, in_store=True)
    start = _start_after_checkpoint(saved, request, is_branch=False)
    return start or find_first_start(request, with_weights)


def find_first_start(request: LaunchRequest, with_weights: bool) -> DataStart:
    """Return the start of a run that has no checkpoint of its own: after its parent's, or else that of a new run."""
    saved = find_parent_manifest(request.config, in_store=True)
    start = _start_after_checkpoint(saved, request, is_branch=True)
    return start or start_of_new_run(settings_for_new_run(request).config, with_weights)


def start_of_new_run(config: TrainConfig, with_weights: bool) -> DataStart:
    """Return the start of a new run, whatever `run.dir` holds."""
    model = resolve_model(config, None, fetch=Fetch.WEIGHTS if with_weights else Fetch.TOKENIZER)
    start = DataStart.for_new_run(
        config=config,
        model=model.spec.config,
        tokenizer=model.choose_tokenizer(),
        rope=model.start_rope,
    )
    return replace(start, parent=read_data_history(model))


def read_data_history(model: ResolvedModel) -> DataHistory | None:
    """Return what the starting weights were trained on and held out from, if they are a checkpoint that records it."""
    if model.checkpoint is None:
        return None
    folder, manifest = model.checkpoint
    return DataHistory.from_checkpoint(folder, RunState.from_manifest(manifest))


def with_stored_stages(config: TrainConfig, checkpoints: list[Path]) -> TrainConfig:
    """Return the settings of a run's config.yaml, with stages that mean what they did to the release that wrote it."""
    saved = find_newest_manifest(checkpoints)
    state = saved.state if saved else None
    if saved is None or state is None or state.history.run_settings:
        return config
    stages = read_run_settings(saved, config).values["stages"]
    return replace(config, stages=settings_from_dict(stages, dict[str, StageConfig]))


def _start_after_checkpoint(saved: SavedManifest | None, request: LaunchRequest, is_branch: bool) -> DataStart | None:
    """Return the start after a checkpoint, or None if `gptoss train` could not go on from there.

    Unless the user has named the run, one with other data merely lies in the default folder, and is passed over.
    """
    state = saved.state if saved else None
    if saved is None or state is None:
        return None
    is_named = is_branch or "run.dir" in request.stated or "checkpoint.upload" in request.stated
    try:
        config = settings_for_resume(saved, request, is_branch).config
    except UserError:
        if is_named:
            raise
        return None

    begun_stages = state.begun_stages
    if list(config.stages)[: len(begun_stages)] != begun_stages:
        return None
    start = DataStart.from_checkpoint(config, saved.folder, saved.manifest.model, state)
    changes = state.history.changes(History.from_config(config, start.stages, {}), *_DATA_KEYS)
    has_same_data = all(change.startswith(_IRRELEVANT_DATA_KEYS) for change in changes)
    if not is_named and not has_same_data:
        return None

    assert isinstance(start.tokenizer, Tokenizer)
    return replace(start, tokenizer=apply_tokenizer_config(start.tokenizer, config.tokenizer))
