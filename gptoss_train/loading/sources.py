"""Opening weights, wherever they come from, in one process or on all ranks.

A *source* is what a user gives as `init_from=` or `source=`: a run folder, a checkpoint, a published model or a peft
adapter in a folder or on the Hub, or a URL of one of those. Opening it checks its settings and its tensors' names and
shapes, and reads no weights yet.
"""

import filecmp
from pathlib import Path
from typing import Any, Protocol

import torch

from gptoss_train.checkpoint.store import Checkpoint
from gptoss_train.convert.compatibility import ExportableWeights
from gptoss_train.convert.download import download_model, fetch_source, is_hub_id
from gptoss_train.convert.model_files import (
    ADAPTER_CONFIG_FILE,
    ADAPTER_WEIGHTS_FILE,
    CONFIG_FILE,
    GENERATION_FILE,
    check_adapter_files,
    has_base_weights,
    list_file_names,
    read_json,
)
from gptoss_train.convert.peft_config import PeftConfig
from gptoss_train.convert.peft_reader import PeftAdapter
from gptoss_train.convert.reader import PublishedModel
from gptoss_train.data.tokenizer.core import Tokenizer
from gptoss_train.distributed.peers import Peers, check_shared_folder
from gptoss_train.errors import UserError
from gptoss_train.model.spec import ModelSpec
from gptoss_train.model.weights import CPU, Weights
from gptoss_train.remote.urls import is_url
from gptoss_train.run.selection import (
    announce_checkpoint,
    find_checkpoint,
    list_candidates,
    open_candidate,
    verify_checkpoint_collective,
)
from gptoss_train.run.state import RunState

_SOURCE_KINDS = (
    "a run folder, a checkpoint folder, a Hugging Face folder or Hub id, a peft adapter, or a folder in OpenAI's "
    "original format"
)

# These fields of generation_config.json are not sampling defaults, and do not pass on to exports.
_NOT_SAMPLING_DEFAULTS = (
    # The special ids come from the run's tokenizer.
    "bos_token_id",
    "eos_token_id",
    "pad_token_id",
    # These describe the file, and not the model.
    "transformers_version",
    "_from_model_config",
)


class ModelSource(Weights, Protocol):
    """Opened weights, with the tokenizer that they came with."""

    @property
    def tokenizer(self) -> Tokenizer | None:
        """The weights' own tokenizer. None if they came without one."""


def open_source(source: str | Path, cache: Path | None = None, device: torch.device = CPU) -> ModelSource:
    """Open the weights that `source` names. A `Path` is never taken for a Hub id.

    What a URL names is first fetched into `cache`. Experts in MXFP4 will be decoded on `device`.
    """
    path = _find_folder(source, cache)
    checkpoint = _open_checkpoint(path)
    if checkpoint is not None:
        return checkpoint

    names = list_file_names(path)
    check_adapter_files(source, names)
    if ADAPTER_CONFIG_FILE in names:
        return _open_adapter(path, str(source), device)
    if CONFIG_FILE not in names:
        raise UserError(f"{source} holds no checkpoint and no {CONFIG_FILE}. Give {_SOURCE_KINDS}.")
    return PublishedModel(path, device)


def _find_folder(source: str | Path, cache: Path | None = None) -> Path:
    """Return the folder that a source names, after downloading it if it is remote."""
    local = fetch_source(source, cache) if isinstance(source, str) else source
    path = Path(local).expanduser()
    if not path.exists():
        if isinstance(source, str) and is_hub_id(source):
            return download_model(source)
        raise UserError(f"{source} does not exist. Give {_SOURCE_KINDS}.")
    if not path.is_dir():
        raise UserError(f"{source} is a file. Give the folder that holds it: {path.parent}")
    return path


def _open_checkpoint(path: Path) -> Checkpoint | None:
    """Open the checkpoint that a folder stands for. None if it is neither a checkpoint nor a run."""
    checkpoint = find_checkpoint(path)
    if checkpoint is not None:
        checkpoint.check_all_declared(ModelSpec(checkpoint).declarations)
    return checkpoint


def _open_adapter(folder: Path, name: str, device: torch.device) -> PeftAdapter:
    """Open the adapter in a folder, over its base. `name` stands for the adapter in messages."""
    base_name = locate_base(folder, name)
    try:
        base_folder = _find_folder(base_name)
        base = _open_checkpoint(base_folder) or PublishedModel(base_folder, device)
    except UserError as error:
        raise UserError(f"The base of the adapter {name} cannot be opened. {error}") from None

    # peft would apply the base's own adapter only in part, and a quantized checkpoint is exported rounded.
    is_quantized = isinstance(base, Checkpoint) and base.manifest.quantize
    if is_quantized or _has_another_adapter(base, folder):
        raise UserError(
            f"The base of the adapter {name} is {base_name}, which has an adapter or a quantized stage of its own. "
            f"Set base_model_name_or_path in {ADAPTER_CONFIG_FILE} to the base alone, or to an export of it."
        )
    # An adapter for one of our checkpoints is made for that checkpoint's export.
    weights = base if isinstance(base, PublishedModel) else ExportableWeights(ModelSpec(base), "hf")
    return PeftAdapter(folder, base, str(base_name), weights)


def locate_base(folder: Path, name: str) -> Path | str:
    """Return the base of the adapter in a folder: another folder, the same one, or a Hub id. It reads only settings.

    A relative path is tried from the working directory, as peft does, and then from the adapter's folder.
    """
    settings = PeftConfig(folder, name)
    if has_base_weights(list_file_names(folder)):
        return folder.absolute()
    for base_name in settings.list_base_names():
        path = Path(base_name).expanduser()
        for candidate in (path, folder / path):
            if candidate.is_dir() and not candidate.samefile(folder):
                return candidate.resolve()
        if not is_hub_id(base_name):
            continue
        if settings.revision not in ("", "main"):
            raise UserError(
                f"The adapter {name} is for revision={settings.revision} of {base_name}, and only the main branch is "
                f"downloaded. Download that one, and set base_model_name_or_path in {ADAPTER_CONFIG_FILE} to it."
            )
        return base_name
    raise UserError(
        f"The adapter {name} has base_model_name_or_path={settings.base_name or 'null'}, which is no folder here and "
        f"no Hub id. Name its base there, in {ADAPTER_CONFIG_FILE}, or put the adapter's files in the base's folder."
    )


def _has_another_adapter(base: PublishedModel | Checkpoint, adapter_folder: Path) -> bool:
    """Return whether a base comes with an adapter, other than a copy of the one in `adapter_folder`."""
    if isinstance(base, Checkpoint):
        return base.adapters is not None
    beside_base = base.folder / ADAPTER_WEIGHTS_FILE
    if not beside_base.exists():
        return False
    own = adapter_folder / ADAPTER_WEIGHTS_FILE
    return not own.samefile(beside_base) and not filecmp.cmp(own, beside_base, shallow=False)


def open_source_collective(
    source: str,
    cache: Path,
    peers: Peers,
    device: torch.device,
) -> ModelSource:
    """Open the weights that `source` names on every rank, with one download at most. Collective."""
    source = fetch_collective(source, cache, peers)
    checkpoint = find_checkpoint_collective(Path(source).expanduser(), peers)
    if checkpoint is not None:
        declarations = ModelSpec(checkpoint).declarations
        peers.run_on_all_ranks(lambda: checkpoint.check_all_declared(declarations))
        return checkpoint

    # Rank 0 goes first, so that the others find a model from the Hub in its cache.
    opened_on_rank0 = peers.run_on_rank0(lambda: open_source(source, device=device))
    return peers.run_on_all_ranks(lambda: opened_on_rank0 or open_source(source, device=device))


def fetch_collective(source: str, cache: Path, peers: Peers) -> str:
    """Return a local path for `source`. Rank 0 fetches a URL into `cache`, which all ranks must see. Collective."""
    if not is_url(source):
        return source
    check_shared_folder("data.cache_dir", cache, peers)
    return peers.run_and_broadcast(lambda: fetch_source(source, cache))


def find_checkpoint_collective(path: Path, peers: Peers) -> Checkpoint | None:
    """Open the checkpoint that `path` stands for. None if it is neither a checkpoint nor a run. Collective.

    Only rank 0 lists the folder, so all ranks get the same checkpoint even of a live run. The ranks divide the work
    of verifying its checksums.
    """
    names = peers.run_and_broadcast(lambda: [str(folder) for folder in list_candidates(path)])
    if not names:
        return None

    def verify(folder: Path) -> Checkpoint:
        return verify_checkpoint_collective(folder, peers)

    folders = [Path(name) for name in names]
    checkpoint = peers.run_on_all_ranks(lambda: open_candidate(path, folders, verify))
    if peers.rank == 0:
        announce_checkpoint(checkpoint)
    return checkpoint


def generation_defaults(weights: Weights) -> dict[str, Any]:
    """Return the sampling defaults, such as `temperature`, of the published model that `weights` descend from.

    They come from its generation_config.json, and pass through a run's checkpoints into the run's exports.
    """
    source = ModelSpec.of(weights).base
    if isinstance(source, PeftAdapter) and not (source.folder / GENERATION_FILE).is_file():
        source = source.base
    if isinstance(source, Checkpoint):
        state = RunState.from_manifest(source.manifest)
        return dict(state.generation) if state else {}
    if not isinstance(source, PublishedModel | PeftAdapter) or not (source.folder / GENERATION_FILE).is_file():
        return {}

    fields = read_json(source.folder / GENERATION_FILE)
    if fields.get("max_length") == source.rope.length:
        # It only repeats the context length, which a run may extend.
        del fields["max_length"]
    return {key: value for key, value in fields.items() if key not in _NOT_SAMPLING_DEFAULTS}
