"""The checkpoint of another run, from which `resume_from` begins a new one. It is only ever read."""

from pathlib import Path

from gptoss_train.checkpoint.store import Checkpoint
from gptoss_train.config.train import TrainConfig
from gptoss_train.convert.fetch import fetch_source
from gptoss_train.distributed.peers import Peers
from gptoss_train.errors import AllRanksError, UserError
from gptoss_train.loading.sources import fetch_collective, find_checkpoint_collective
from gptoss_train.remote.filesystem import StoreUnreachable
from gptoss_train.remote.urls import is_url
from gptoss_train.run.directory import CHECKPOINTS_DIR, committed, list_checkpoints
from gptoss_train.run.selection import SavedManifest, find_newest_manifest


def find_own_manifest(config: TrainConfig, in_store: bool) -> SavedManifest | None:
    """Find the run's newest checkpoint in its folder, or else, if `in_store`, among its uploads."""
    found = find_newest_manifest(list(committed(Path(config.run.dir).expanduser() / CHECKPOINTS_DIR).values()))
    if found or not in_store or config.checkpoint.upload is None:
        return found
    try:
        return _newest_under(config.checkpoint.upload, config)
    except StoreUnreachable:  # the launcher is to try again, as the run's own settings may be there
        raise
    except UserError:  # a new run has no uploads
        return None


def find_parent_manifest(config: TrainConfig, in_store: bool) -> SavedManifest | None:
    """Find the checkpoint of `resume_from`. One under a URL is looked for only if `in_store`."""
    if not config.resume_from or (is_url(config.resume_from) and not in_store):
        return None
    return _newest_under(config.resume_from, config)


def _newest_under(name: str, config: TrainConfig) -> SavedManifest | None:
    path = Path(fetch_source(name, config.data.cache, settings_only=True, with_tokenizer=True)).expanduser()
    return find_newest_manifest(list_checkpoints(path))


def open_parent(resume_from: str, cache: Path, peers: Peers) -> Checkpoint:
    """A run folder stands for its newest checkpoint. Every rank must call it."""
    path = Path(fetch_collective(resume_from, cache, peers)).expanduser()
    if (checkpoint := find_checkpoint_collective(path, peers)) is None:
        problem = "holds no checkpoint" if peers.broadcast(path.exists()) else "does not exist"
        raise AllRanksError(
            f"resume_from={resume_from} {problem}. Give a run folder, or a folder in its {CHECKPOINTS_DIR}/. "
            "Exported and published weights have no optimizer state: use init_from for those."
        )
    return checkpoint
