"""Bringing a run back from `checkpoint.upload`, when its folder has no checkpoint."""

import contextlib
import shutil
from collections.abc import Iterator

from gptoss_train.checkpoint.remote import fetch_newest, uploaded
from gptoss_train.checkpoint.store import committed
from gptoss_train.errors import SharedError
from gptoss_train.parallel.peers import Peers
from gptoss_train.remote.fetch import fetch_all
from gptoss_train.remote.store import Remote, Unreachable
from gptoss_train.reporting.console import Console
from gptoss_train.training.persistence.folder import RunFolder

_DRAFT = ".restoring"


@contextlib.contextmanager
def restored(url: str | None, folder: RunFolder, peers: Peers, console: Console) -> Iterator[None]:
    """If the run is then refused, what was brought is removed: it may be another run's. Every rank must call it."""
    brought = url is not None and peers.broadcast(peers.on_first(lambda: _restore(url, folder, console)))
    try:
        yield
    except SharedError as refusal:
        if not brought:
            raise
        if peers.rank == 0:
            for checkpoint in committed(folder.checkpoints).values():
                shutil.rmtree(checkpoint)
            for path in folder.records:
                path.unlink(missing_ok=True)
            with contextlib.suppress(OSError):
                folder.checkpoints.rmdir()
        raise SharedError(
            f"{refusal} The run is the one in checkpoint.upload={url}. A new run needs a URL of its own."
        ) from None


def _restore(url: str, folder: RunFolder, console: Console) -> bool:
    remote = Remote(url)  # a missing package is refused at every launch
    if committed(folder.checkpoints):
        return False
    try:
        if not (files := remote.files()):
            remote.require_bucket()
    except Unreachable as error:
        console.warn(
            f"checkpoint.upload cannot be reached, so this run begins anew, and will not overwrite a run that is "
            f"there. To resume such a run, stop this one, remove {folder.path} and try again. {error}"
        )
        return False
    if not (folders := list(uploaded(files).values())):
        return False
    console.say(f"{folder.path} has no checkpoint. Restoring the run from {url}.")
    draft = folder.path / _DRAFT
    records = {draft / path.name: files[path.name] for path in folder.records if path.name in files}
    checkpoint = fetch_newest(remote.url, files, folders, draft, console.say).folder
    fetch_all(records, lambda _: None)
    for path in records:
        path.replace(folder.path / path.name)
    for path in checkpoint.glob(".*"):
        path.unlink()
    folder.checkpoints.mkdir(exist_ok=True)
    checkpoint.rename(folder.checkpoints / checkpoint.name)
    shutil.rmtree(draft)
    folder.run_id()
    folder.note_save()
    return True
