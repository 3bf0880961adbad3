"""Verifying the frozen weights of a run that resumes, and replacing the files that are missing or damaged.

All of a run's checkpoints share those files, so going back to an older checkpoint is no help, and none is set aside.
But any file with the right checksum will do. It is looked for in the run folder and in the run's upload, and is
otherwise made again from the weights that the run began with. A run that is restored from its upload gets its frozen
weights in just this way.
"""

import contextlib
import shutil
from collections.abc import Callable
from pathlib import Path

from gptoss_train.checkpoint.manifest import FROZEN_DIR, MISSING, FrozenFile, FrozenWeightsDamaged
from gptoss_train.checkpoint.store import Checkpoint
from gptoss_train.distributed.peers import Peers
from gptoss_train.errors import UserError
from gptoss_train.model.spec import ModelSpec
from gptoss_train.remote.copies import fetch_files
from gptoss_train.remote.filesystem import RemoteError, RemotePath
from gptoss_train.run.directory import FROZEN_FOLDER, RunDir
from gptoss_train.run.frozen_files import FileContent, FilePlan, link_or_copy, plan_files
from gptoss_train.run.ownership import UploadHistory
from gptoss_train.run.selection import find_frozen_damage_collective
from gptoss_train.terminal import get_logger

logger = get_logger(__name__)


def verify_and_repair(
    checkpoint: Checkpoint,
    run_dir: RunDir,
    url: str | None,
    open_start: Callable[[], ModelSpec],
    peers: Peers,
    info: Callable[[str], None],
) -> None:
    """Verify the frozen weights of one of the run's own checkpoints, and repair them or else raise. Collective.

    Args:
        url: The value of `checkpoint.upload`.
        open_start: Returns the model as the run began with it, or raises `UserError`. Only rank 0 may call it.
        info: Shows a line of progress.
    """
    damage = find_frozen_damage_collective(checkpoint, peers)
    if damage:
        peers.run_on_rank0(lambda: _Repair(checkpoint, damage, run_dir, info).run(url, open_start))


class _Repair:
    """Replaces the bad files of a checkpoint's frozen weights, on rank 0. `damage` says what is wrong with each."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        damage: dict[str, str],
        run_dir: RunDir,
        info: Callable[[str], None],
    ) -> None:
        self._checkpoint = checkpoint
        self._damage = dict(damage)
        self._run_dir = run_dir
        self._info = info
        self._origins: set[str] = set()

    def run(self, url: str | None, open_start: Callable[[], ModelSpec]) -> None:
        """Try each source in turn, and raise if a file is still bad."""
        self._take_local_copies()
        store_error = None
        if url and self._damage:
            try:
                self._fetch(RemotePath(url))
            except RemoteError as error:
                store_error = error
        if self._damage:
            with contextlib.suppress(UserError):  # Those weights need not exist any more.
                self._make_again(open_start())
        if not self._damage:
            self._info(f"The frozen weights are whole again, from {' and '.join(sorted(self._origins))}.")
            return

        message = str(self._checkpoint.frozen.make_damage_error(self._damage))
        if store_error:
            raise type(store_error)(f"{message} checkpoint.upload may have them. {store_error}")
        sources = "Neither checkpoint.upload nor init_from has them" if url else "They cannot be made from init_from"
        raise FrozenWeightsDamaged(f"{message} {sources}. No checkpoint was changed.")

    def _list_bad_files(self) -> list[FrozenFile]:
        return [file for file in self._checkpoint.frozen.files if file.name in self._damage]

    def _take_local_copies(self) -> None:
        """Look in the run folder, whose checkpoints have files of their own if it was copied with links followed."""
        own_folders = self._run_dir.checkpoints.glob(f"step-*/{FROZEN_DIR}")
        folders = [self._run_dir.frozen, *(folder for folder in own_folders if not folder.is_symlink())]
        for file in self._list_bad_files():
            copies = (folder / file.name for folder in folders)
            good = next((path for path in copies if not file.find_damage(path)), None)
            if good:
                self._install(file, good, origin=str(good.parent))

    def _fetch(self, remote: RemotePath) -> None:
        """Download what the upload has. A copy that is damaged there too is noted, so that it is sent again."""
        uploaded = remote.files(FROZEN_FOLDER)
        files = [file for file in self._list_bad_files() if file.name in uploaded]
        staging = self._run_dir.restore_staging
        fetch_files({staging / file.name: uploaded[file.name] for file in files}, self._info)
        for file in files:
            if file.find_damage(staging / file.name):
                UploadHistory(self._run_dir, remote.url).record_damaged(file.name)
            else:
                self._install(file, staging / file.name, origin=remote.url)
        shutil.rmtree(staging, ignore_errors=True)

    def _make_again(self, start: ModelSpec) -> None:
        """Write the files anew from the starting weights, and keep those that come out as they were."""
        spec = start.with_vocabulary(self._checkpoint.config.vocab_size)
        possible = plan_files(spec.declarations)
        staging = self._run_dir.restore_staging
        staging.mkdir(exist_ok=True)
        try:
            for file in self._list_bad_files():
                plan = FilePlan(file.is_packed, file.ranges)
                if plan in possible and FileContent(spec, plan).write(staging) == file:
                    self._install(file, staging / file.name, origin="the weights that the run began with")
        finally:
            shutil.rmtree(staging, ignore_errors=True)

    def _install(self, file: FrozenFile, good: Path, origin: str) -> None:
        """Put a good copy of a file where the checkpoint reads it."""
        path = self._checkpoint.frozen.locate(file.name)
        path.parent.mkdir(exist_ok=True)
        link_or_copy(good, path)
        problem = self._damage.pop(file.name)
        self._origins.add(origin)
        # A run that is being restored lacks every file, and should not get a warning for each.
        if problem != MISSING:
            logger.warning(f"{path} {problem}. It is replaced from {origin}.")
