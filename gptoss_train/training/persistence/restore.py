"""Bringing a run back from `checkpoint.upload`, when its folder is lost or has been left behind."""

import contextlib
import shutil
from collections.abc import Iterator

from gptoss_train.checkpoint.remote import Files, fetch_newest, uploaded
from gptoss_train.checkpoint.store import DIVERGED, committed
from gptoss_train.errors import SharedError
from gptoss_train.parallel.peers import Peers
from gptoss_train.remote.fetch import fetch_all
from gptoss_train.remote.store import Remote, RemoteError, Unreachable
from gptoss_train.reporting.console import Console
from gptoss_train.reporting.journal import last_record
from gptoss_train.training.persistence.folder import RunFolder
from gptoss_train.training.persistence.mirror import stored_id

_DRAFT = ".restoring"


@contextlib.contextmanager
def restored(url: str | None, folder: RunFolder, peers: Peers, console: Console) -> Iterator[None]:
    """A refusal within it then says where the run came from. Every rank must call it."""
    brought = url is not None and peers.from_first(lambda: _restore(url, folder, console))
    try:
        yield
    except SharedError as refusal:
        if not brought:
            raise
        raise SharedError(
            f"{refusal} ({folder.path} now holds the run from checkpoint.upload={url}. If you meant another run, give "
            "it a folder and a URL of its own.)"
        ) from None


def _restore(url: str, folder: RunFolder, console: Console) -> bool:
    remote, here = Remote(url), committed(folder.checkpoints)  # a missing package is refused at every launch
    if not here and any(folder.checkpoints.glob(f"step-*{DIVERGED}*")):
        return False  # it has gone back to its start
    try:
        if not (files := remote.files()):
            remote.require_bucket()
        if not (folders := _ahead(files, folder, max(here)) if here else list(uploaded(files).values())):
            return False
    except RemoteError as error:
        if here:
            return False  # the upload warns of it
        if not isinstance(error, Unreachable):
            raise
        console.warn(
            f"checkpoint.upload cannot be reached, so this run begins anew, and will not overwrite a run that is "
            f"there. To resume such a run, stop this one, remove {folder.path} and try again. {error}"
        )
        return False
    console.say(
        f"{folder.path} {'is behind its upload' if here else 'has no checkpoint'}. Restoring the run from {url}."
    )
    draft = folder.path / _DRAFT
    checkpoint = fetch_newest(remote.url, files, folders, draft, console.say).folder
    usable = [path for path in folder.records if path != folder.identity or stored_id(files.get(path.name))]
    records = {draft / path.name: files[path.name] for path in usable if path.name in files}
    fetch_all(records, lambda _: None)
    for path in checkpoint.glob(".*"):
        path.unlink()
    folder.checkpoints.mkdir(exist_ok=True)
    moves = [(path, folder.path / path.name) for path in records]
    # Beside older checkpoints, a journal that came before its own would pass for a run that has gone back.
    moves.insert(0 if here else len(moves), (checkpoint, folder.checkpoints / checkpoint.name))
    for path, target in moves:
        path.replace(target)
    shutil.rmtree(draft)
    folder.run_id()
    folder.note_save()
    return True


def _ahead(files: Files, folder: RunFolder, newest: int) -> list[str]:
    """This run's uploads from another folder. Where this one has logged those steps, it has gone back on purpose."""
    later = {step: name for step, name in uploaded(files).items() if step > newest}
    if not later or stored_id(files.get(folder.identity.name)) != folder.run_id():
        return []
    logged = last_record(folder.metrics).get("step", 0)
    return list(later.values()) if max(later) > logged else []
