"""The sampling defaults that weights bring in generation_config.json. They pass through a run and into its exports."""

from pathlib import Path
from typing import Any, Protocol

import torch

from gptoss_train.checkpoint.store import Checkpoint
from gptoss_train.convert.fetch import fetch_source
from gptoss_train.convert.hub import download_model, is_hub_id
from gptoss_train.convert.model_files import CONFIG_FILE, GENERATION_FILE, check_no_adapter, list_file_names, read_json
from gptoss_train.convert.reader import PublishedModel
from gptoss_train.data.tokenizer.core import Tokenizer
from gptoss_train.distributed.peers import Peers, check_shared_folder
from gptoss_train.errors import UserError
from gptoss_train.model.spec import GrownWeights, RestatedWeights
from gptoss_train.model.weights import CPU, Weights
from gptoss_train.remote.urls import is_url
from gptoss_train.run.selection import (
    announce_checkpoint,
    find_checkpoint,
    list_candidates,
    open_candidate,
    verify_checkpoint_collective,
)

_KINDS = "a run folder, a checkpoint folder, a Hugging Face folder or Hub id, or a folder in OpenAI's original format"


class ModelSource(Weights, Protocol):
    @property
    def tokenizer(self) -> Tokenizer | None:
        """None when the weights came without one."""


def open_source(source: str | Path, cache: Path | None = None, device: torch.device = CPU) -> ModelSource:
    """Checks the settings and every tensor's name and shape, and reads no weights yet. A `Path` is never a Hub id.

    What a URL names is first fetched into `cache`. Experts in MXFP4 will be decoded on `device`.
    """
    path = Path(fetch_source(source, cache) if isinstance(source, str) else source).expanduser()
    if not path.exists():
        if isinstance(source, str) and is_hub_id(source):
            return PublishedModel(download_model(source), device)
        raise UserError(f"{source} does not exist. Give {_KINDS}.")
    if not path.is_dir():
        raise UserError(f"{source} is a file. Give the folder that holds it: {path.parent}")
    if (checkpoint := find_checkpoint(path)) is not None:
        return checkpoint
    check_no_adapter(source, list_file_names(path))
    if not (path / CONFIG_FILE).is_file():
        raise UserError(f"{source} holds no checkpoint and no {CONFIG_FILE}. Give {_KINDS}.")
    return PublishedModel(path, device)


def find_checkpoint_collective(path: Path, peers: Peers) -> Checkpoint | None:
    """`find_checkpoint`. Every rank must call it."""
    names = peers.run_and_broadcast(lambda: [str(folder) for folder in list_candidates(path)])
    if not names:
        return None
    checkpoint = peers.run_on_all_ranks(
        lambda: open_candidate(
            path, [Path(name) for name in names], lambda folder: verify_checkpoint_collective(folder, peers)
        )
    )
    if peers.rank == 0:
        announce_checkpoint(checkpoint)
    return checkpoint


def fetch_collective(source: str, cache: Path, peers: Peers) -> str:
    """`local_source`, into a `cache` that all ranks see. Every rank must call it."""
    if not is_url(source):
        return source
    check_shared_folder("data.cache_dir", cache, peers)
    return peers.run_and_broadcast(lambda: fetch_source(source, cache))


def open_source_collective(source: str, cache: Path, peers: Peers, device: torch.device) -> ModelSource:
    """`open_source`. Every rank must call it."""
    source = fetch_collective(source, cache, peers)
    if checkpoint := find_checkpoint_collective(Path(source).expanduser(), peers):
        return checkpoint
    first = peers.run_on_rank0(lambda: open_source(source, device=device))  # a download happens once
    return peers.run_on_all_ranks(lambda: first or open_source(source, device=device))


GENERATION_KEY = "generation"  # in a manifest's `training`
# The special ids come from the run's tokenizer. The other two describe the file, and not the model.
_LEFT_OUT = ("bos_token_id", "eos_token_id", "pad_token_id", "transformers_version", "_from_model_config")


def generation_defaults(weights: Weights) -> dict[str, Any]:
    """Return the fields such as `do_sample` and `temperature` of the published model that `weights` descend from."""
    if isinstance(weights, GrownWeights | RestatedWeights):
        return generation_defaults(weights.original)
    if isinstance(weights, Checkpoint):
        return dict(weights.manifest.training.get(GENERATION_KEY, {}))
    if not isinstance(weights, PublishedModel) or not (weights.folder / GENERATION_FILE).is_file():
        return {}
    fields = read_json(weights.folder / GENERATION_FILE)
    if fields.get("max_length") == weights.rope.length:  # It only repeats the context, which a run may extend.
        del fields["max_length"]
    return {key: value for key, value in fields.items() if key not in _LEFT_OUT}
