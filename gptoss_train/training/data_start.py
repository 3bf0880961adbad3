"""Working out which data `gptoss train` would need for a command, without starting to train.

That depends on whether the run is new, resumes its own checkpoint, or branches from that of `resume_from` (its parent).
The answer is a `DataStart`: the stages that are left, the tokenizer, and the text that is already held out.
`gptoss prepare`, `gptoss inspect` and the first check of a GPU job all ask this module, so they agree on the data.
"""

from dataclasses import replace
from pathlib import Path

from gptoss_train.config.stages import StageConfig
from gptoss_train.config.stated import StatedKeys
from gptoss_train.config.train import TrainConfig
from gptoss_train.config.validation import settings_from_dict
from gptoss_train.data.history import DataHistory, DataStart
from gptoss_train.data.tokenizer.additions import apply_tokenizer_config
from gptoss_train.data.tokenizer.core import Tokenizer
from gptoss_train.errors import UserError
from gptoss_train.loading.resolve import Fetch, ResolvedModel, resolve_model
from gptoss_train.run.resume import read_run_settings
from gptoss_train.run.selection import SavedManifest, find_newest_manifest
from gptoss_train.run.state import History, RunState
from gptoss_train.training.checkpoint_lookup import find_own_manifest, find_parent_manifest
from gptoss_train.training.settings import LaunchRequest, settings_for_new_run, settings_for_resume

# Two runs have the same data if they agree in all settings under `_DATA_KEYS`, apart from `_IRRELEVANT_DATA_KEYS`.
_DATA_KEYS = ("data", "tokenizer", "init_from", "model.vocab_size")
_IRRELEVANT_DATA_KEYS = ("data.cache_dir", "data.workers", "data.max_prepare_minutes")


def find_start(config: TrainConfig, stated: StatedKeys, with_weights: bool) -> DataStart:
    """Return the `DataStart` that follows from the run's own checkpoint, or else from its parent's, or from neither.

    No checkpoint's weights are read. The weights of `init_from` are downloaded and checked if `with_weights` is set.
    """
    request = LaunchRequest(config, stated)
    saved = find_own_manifest(config, in_store=True)
    start = _start_after_checkpoint(saved, request, is_branch=False)
    return start or find_first_start(request, with_weights)


def find_first_start(request: LaunchRequest, with_weights: bool) -> DataStart:
    """Return the `DataStart` of a run without a checkpoint of its own: a branch if it has a parent, or a new run."""
    saved = find_parent_manifest(request.config, in_store=True)
    start = _start_after_checkpoint(saved, request, is_branch=True)
    return start or start_of_new_run(settings_for_new_run(request).config, with_weights)


def start_of_new_run(config: TrainConfig, with_weights: bool) -> DataStart:
    """Return the `DataStart` of a new run, whatever `run.dir` holds."""
    model = resolve_model(config, stated=None, fetch=Fetch.WEIGHTS if with_weights else Fetch.TOKENIZER)
    start = DataStart.for_new_run(
        config=config,
        model=model.spec.config,
        tokenizer=model.choose_tokenizer(),
        rope=model.start_rope,
    )
    return replace(start, parent=read_data_history(model))


def read_data_history(model: ResolvedModel) -> DataHistory | None:
    """Return which text the starting weights were trained on and which was held out, if their checkpoint says so."""
    if model.checkpoint is None:
        return None
    folder, manifest = model.checkpoint
    return DataHistory.from_checkpoint(folder, RunState.from_manifest(manifest))


def with_stored_stages(config: TrainConfig, checkpoints: list[Path]) -> TrainConfig:
    """Return `config`, which was read from a run's config.yaml, with the stages that the run really trained under.

    That changes only the runs of old releases, whose checkpoints store no settings. Their stages are rebuilt from the
    newest checkpoint, since the present release might read the file differently.
    """
    saved = find_newest_manifest(checkpoints)
    state = saved.state if saved else None
    if saved is None or state is None or state.history.run_settings:
        return config
    stages = read_run_settings(saved, config).values["stages"]
    return replace(config, stages=settings_from_dict(stages, dict[str, StageConfig]))


def _start_after_checkpoint(saved: SavedManifest | None, request: LaunchRequest, is_branch: bool) -> DataStart | None:
    """Return the `DataStart` that follows from a checkpoint, or None if `gptoss train` could not resume from it.

    If the user has not named a run, the default folder may hold an unrelated one. So a checkpoint with other data
    settings then gives None too.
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
    new_history = History.from_config(config, start.stages, streams={})
    changes = state.history.changes(new_history, *_DATA_KEYS)
    has_same_data = all(change.startswith(_IRRELEVANT_DATA_KEYS) for change in changes)
    if not is_named and not has_same_data:
        return None

    assert isinstance(start.tokenizer, Tokenizer)
    return replace(start, tokenizer=apply_tokenizer_config(start.tokenizer, config.tokenizer))
