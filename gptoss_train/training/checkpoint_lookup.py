"""Finding the checkpoint that a command's settings point to: the run's own, or that of `resume_from`.

The run that `resume_from` names is the *parent*, and is only ever read. Either checkpoint may be in an object store.
A checkpoint's manifest (its JSON metadata) is enough to resolve the settings, so a parent's weights are fetched only
when a run really branches from them.
"""

from pathlib import Path

from gptoss_train.checkpoint.store import Checkpoint
from gptoss_train.config.train import TrainConfig
from gptoss_train.convert.download import fetch_source
from gptoss_train.distributed.peers import Peers
from gptoss_train.errors import AllRanksError, UserError
from gptoss_train.loading.sources import fetch_collective, find_checkpoint_collective
from gptoss_train.remote.filesystem import StoreUnreachable
from gptoss_train.remote.urls import is_url
from gptoss_train.run.directory import CHECKPOINTS_DIR, RunDir, list_checkpoints
from gptoss_train.run.selection import SavedManifest, find_newest_manifest


def find_own_manifest(config: TrainConfig, in_store: bool) -> SavedManifest | None:
    """Return the manifest of the run's newest checkpoint, or None if it has none.

    If the run folder has no checkpoint and `in_store` is set, the object store of `checkpoint.upload` is searched too.
    """
    run_dir = RunDir(Path(config.run.dir).expanduser())
    saved = find_newest_manifest(list(run_dir.saved_checkpoints().values()))
    if saved or not in_store or config.checkpoint.upload is None:
        return saved
    try:
        return _fetch_newest_manifest(config.checkpoint.upload, config.data.cache)
    except StoreUnreachable:  # The run's own settings may be there, so the launcher must try again.
        raise
    except UserError:  # A new run has uploaded nothing yet.
        return None


def find_parent_manifest(config: TrainConfig, in_store: bool) -> SavedManifest | None:
    """Return the manifest of the checkpoint of `resume_from`, or None. A URL is searched only if `in_store` is set."""
    if not config.resume_from:
        return None
    if is_url(config.resume_from) and not in_store:
        return None
    return _fetch_newest_manifest(config.resume_from, config.data.cache)


def open_parent(resume_from: str, cache: Path, peers: Peers) -> Checkpoint:
    """Fetch, verify and open the checkpoint of `resume_from`, or the newest one if it names a run. Collective."""
    path = Path(fetch_collective(resume_from, cache, peers)).expanduser()
    checkpoint = find_checkpoint_collective(path, peers)
    if checkpoint is None:
        problem = "holds no checkpoint" if peers.broadcast(path.exists()) else "does not exist"
        raise AllRanksError(
            f"resume_from={resume_from} {problem}. Give a run folder, or a folder in its {CHECKPOINTS_DIR}/. "
            "Exported and published weights have no optimizer state: use init_from for those."
        )
    return checkpoint


def _fetch_newest_manifest(source: str, cache: Path) -> SavedManifest | None:
    """Return the newest manifest at a path or a URL. From a URL, the checkpoint's tokenizer is downloaded too."""
    folder = fetch_source(source, cache, settings_only=True, with_tokenizer=True)
    return find_newest_manifest(list_checkpoints(Path(folder).expanduser()))
