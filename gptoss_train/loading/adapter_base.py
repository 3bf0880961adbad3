"""Finding the *base* of weights that have adapters: the weights without adapters that their training began from.

A peft adapter names its base. A run's base is its `init_from`, or the base of that if it had adapters itself. A run
records only that name, so whoever relies on the base compares its values first.
"""

import contextlib
from dataclasses import dataclass
from pathlib import Path

from gptoss_train.checkpoint.manifest import Manifest
from gptoss_train.checkpoint.store import Checkpoint
from gptoss_train.config.model import Role
from gptoss_train.convert.download import is_hub_id
from gptoss_train.convert.model_files import ADAPTER_CONFIG_FILE
from gptoss_train.convert.peft_reader import PeftAdapter
from gptoss_train.convert.peft_writer import list_adapted
from gptoss_train.convert.reader import PublishedModel
from gptoss_train.convert.writer import are_equal
from gptoss_train.errors import UserError
from gptoss_train.loading.sources import ModelSource, locate_base, open_source
from gptoss_train.model.spec import ModelSpec
from gptoss_train.model.weights import Weights
from gptoss_train.run.directory import list_checkpoints
from gptoss_train.run.selection import find_newest_manifest
from gptoss_train.run.state import RunState


@dataclass(frozen=True)
class Base:
    """A base, with its Hub id or its absolute path."""

    weights: PublishedModel | Checkpoint
    name: str


def has_expert_adapters(weights: Weights) -> bool:
    """Return whether the experts of some weights have adapters."""
    adapters = ModelSpec.of(weights).adapters
    return adapters is not None and Role.EXPERTS in adapters.roles


def read_init_from(source: ModelSource) -> str | None:
    """Return the `init_from` of a checkpoint's run. None for a run from random weights, and for other weights."""
    return _init_from_of(source.manifest) if isinstance(source, Checkpoint) else None


def open_base(source: ModelSource, stated_name: str | None, cache: Path) -> Base | None:
    """Open the base that the user has named, or else that of `source`. None if the latter cannot be opened."""
    if stated_name:
        stated = open_source(stated_name, cache)
        if isinstance(stated, PeftAdapter) or ModelSpec(stated).adapters:
            raise UserError(
                f"base={stated_name} has adapters itself. Name the weights beneath them, or a merged export."
            )
        return _describe(stated, stated_name)

    visited = set()
    while not isinstance(source, PeftAdapter):
        name = read_init_from(source)
        if name is None or name in visited:
            return None
        visited.add(name)
        try:
            source = open_source(name, cache)
        except UserError:
            return None
        if not isinstance(source, PeftAdapter) and not ModelSpec(source).adapters:
            return _describe(source, name)
    return _describe(source.base, source.base_name)


def lies_beneath(base: ModelSpec, adapted: ModelSpec, chunks: int | None = None) -> bool:
    """Return whether a base has a model's adapted matrices. Given a number of `chunks`, only those of each are read."""
    for mapping in list_adapted(adapted):
        declared = base.declarations.get(mapping.parameter)
        if declared is None or declared.shape != adapted.declarations[mapping.parameter].shape:
            return False
        if not are_equal(base, adapted, mapping, chunks):
            return False
    return True


def find_base_folder(source: ModelSource) -> Path | None:
    """Return the folder on this machine that an adapter of `source` would take its base from, if there is one.

    That of a published model is its own. This reads only settings, and downloads nothing.
    """
    if isinstance(source, PublishedModel):
        return source.folder
    if isinstance(source, PeftAdapter):
        return source.base.folder
    if isinstance(source, Checkpoint):
        # What the run began from may be gone or damaged by now.
        with contextlib.suppress(UserError):
            return _follow_init_from(source.manifest)
    return None


def _follow_init_from(manifest: Manifest) -> Path | None:
    """Follow `init_from` back through runs with adapters, to a published model's folder. None if it ends elsewhere."""
    visited = set()
    while manifest.adapters:
        name = _init_from_of(manifest)
        if name is None or name in visited:
            return None
        visited.add(name)
        folder = Path(name).expanduser()
        if (folder / ADAPTER_CONFIG_FILE).is_file():
            location = locate_base(folder, name)
            return location if isinstance(location, Path) else None
        parent = find_newest_manifest(list_checkpoints(folder))
        if parent is None:
            return folder if folder.is_dir() else None
        manifest = parent.manifest
    return None


def _init_from_of(manifest: Manifest) -> str | None:
    state = RunState.from_manifest(manifest)
    return state.settings["init_from"] if state else None


def _describe(weights: ModelSource, name: str) -> Base:
    assert isinstance(weights, PublishedModel | Checkpoint)
    is_on_hub = is_hub_id(name) and not Path(name).exists()
    return Base(weights, name if is_on_hub else str(weights.folder.resolve()))
