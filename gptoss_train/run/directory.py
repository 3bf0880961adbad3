"""rollbacks.jsonl: each time that the run went back by itself, and the steps that got other batches for it.

A run folder's checkpoints, and what its journals say of them. No other code deletes one or sets one aside.

The run folder: its files, its identity and its lock.
"""

import contextlib
import errno
import fcntl
import json
import os
import re
import shutil
import uuid
from collections.abc import Iterable, Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Any

import yaml

from gptoss_train.checkpoint.manifest import MANIFEST_FILE, CheckpointDamaged, Manifest
from gptoss_train.config.train import TrainConfig
from gptoss_train.distributed.peers import Peers, check_shared_folder
from gptoss_train.errors import UserError
from gptoss_train.files import write_atomically
from gptoss_train.run.retention import prunable, whole_manifest
from gptoss_train.run.state import Health, stage_ends
from gptoss_train.secrets import redact_settings

CONFIG_FILE = "config.yaml"
METRICS_FILE = "metrics.jsonl"
EVALUATIONS_FILE = "evaluations.jsonl"

ROLLBACKS_FILE = "rollbacks.jsonl"

CHECKPOINTS_DIR = "checkpoints"
# These follow the name of a folder that is not to be resumed from.
UNFINISHED_SUFFIX = ".unfinished-"
DAMAGED_SUFFIX = ".damaged-"
DIVERGED_SUFFIX = ".diverged-"


def checkpoint_name(step: int) -> str:
    return f"step-{step:08d}"


def committed(checkpoints: Path) -> dict[int, Path]:
    """The folders of finished saves, by step, oldest first."""
    matches = ((re.fullmatch(r"step-(\d+)", path.name), path) for path in checkpoints.glob("step-*"))
    return dict(sorted((int(match[1]), path) for match, path in matches if match))


def list_checkpoints(path: Path) -> list[Path]:
    """A checkpoint folder itself, or those of a run, oldest first. Empty if `path` is neither."""
    if (path / MANIFEST_FILE).is_file() or any(path.glob("rank-*.safetensors")):
        return [path]
    folders = list((committed(path / CHECKPOINTS_DIR) or committed(path)).values())
    if not folders and (path / CHECKPOINTS_DIR).is_dir():
        raise UserError(f"The run in {path} has not saved a checkpoint yet.")
    return folders


LAUNCHES_FILE = "launches.jsonl"
LAST_UPLOAD_FILE = "last-upload.json"  # in a store
_LAST_UPLOAD_VERSION = 1
_UNDONE = ".undone-from-"  # and a step: an empty file in the run folder
_REMOVING = ".removing"


class _CheckpointDir:
    """A run folder, which need not exist. Making one reads nothing."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.checkpoints = path / CHECKPOINTS_DIR

    def saved_checkpoints(self) -> dict[int, Path]:
        """Return the folders of finished saves by step, oldest first."""
        return committed(self.checkpoints)

    def end_evaluations(self) -> dict[int, dict[str, Any]]:
        """Return the evaluations that ended a stage, by step."""
        return {record["step"]: record for record in self._records(EVALUATIONS_FILE) if record.get("moment") == "end"}

    def expected_step(self) -> int:
        """Return a step that the newest checkpoint must have reached, or 0 if none is known.

        It is the step that the last launch saved as it stopped or finished. In an upload it is the last that arrived.
        """
        if records := self._records(LAUNCHES_FILE):
            return records[-1]["step"] if records[-1].get("event") in ("stop", "end") else 0
        try:
            return decode_last_upload((self.path / LAST_UPLOAD_FILE).read_bytes())
        except OSError:
            return 0

    def prune(self, keep: int, upcoming: Manifest | None = None) -> None:
        """Delete the checkpoints that `prunable` allows.

        Unless this makes room for an `upcoming` save, all but the newest of the unfinished and of the diverged
        folders go too. Damaged ones always stay.
        """
        saves = self.saved_checkpoints()
        outdated = [
            saves[step] for step in prunable(saves, keep, lambda step: read_whole_manifest(saves[step]), upcoming)
        ]
        if upcoming is None:
            outdated += self._marked(UNFINISHED_SUFFIX)[:-1]
            outdated += [folder for folder in self._marked(DIVERGED_SUFFIX)[:-1] if not _is_a_sound_stage_end(folder)]
        for folder in outdated:
            # Renamed first, so that a kill never leaves half a checkpoint under a good name.
            with contextlib.suppress(OSError):  # the next save tries again
                folder.rename(folder.with_name(f".{uuid.uuid4().hex}{_REMOVING}"))
        for folder in self.checkpoints.glob(f".*{_REMOVING}"):
            shutil.rmtree(folder, ignore_errors=True)

    def roll_back(self, first_suspect: int) -> Path | None:
        """Set aside the checkpoints from that step on as diverged. Returns the newest that is left."""
        set_aside(
            [folder for step, folder in reversed(self.saved_checkpoints().items()) if step >= first_suspect],
            DIVERGED_SUFFIX,
        )
        saves = self.saved_checkpoints()
        self.note_undone(max(saves, default=0) + 1)  # last, or the upload could send them again in the meantime
        return next(reversed(saves.values()), None)

    def note_undone(self, first: int) -> None:
        """Record that what has been uploaded from that step on is diverged or damaged, and is to be set aside."""
        (self.path / f"{_UNDONE}{first}").touch()

    def undone(self) -> list[int]:
        """Return the steps given to `note_undone` that the upload has yet to act on."""
        return [int(path.name.removeprefix(_UNDONE)) for path in self.path.glob(f"{_UNDONE}*")]

    def forget_undone(self, steps: Iterable[int]) -> None:
        for step in steps:
            (self.path / f"{_UNDONE}{step}").unlink(missing_ok=True)

    def _records(self, name: str) -> list[dict[str, Any]]:
        """Read a journal, without the lines that a kill has torn."""
        records = []
        with contextlib.suppress(OSError):
            for line in (self.path / name).read_bytes().splitlines():
                with contextlib.suppress(ValueError):
                    records.append(json.loads(line))
        return [record for record in records if isinstance(record, dict) and "step" in record]

    def _marked(self, why: str) -> list[Path]:
        return sorted(self.checkpoints.glob(f"step-*{why}*"))


def encode_last_upload(step: int) -> bytes:
    """Return the content of the file that names a store's newest checkpoint, so that its loss is noticed."""
    return json.dumps({"format_version": _LAST_UPLOAD_VERSION, "step": step}).encode()


def decode_last_upload(content: bytes) -> int:
    """Return the step that `encode_last_upload` was given, or 0 if the content is unreadable."""
    try:
        return int(json.loads(content)["step"])
    except (ValueError, KeyError, TypeError):
        return 0


def set_aside(folders: Iterable[Path], why: str) -> list[Path]:
    """Rename checkpoints, which frees their names for the saves to come. Returns the new paths."""
    return [folder.rename(folder.with_name(f"{folder.name}{why}{uuid.uuid4().hex[:6]}")) for folder in folders]


def read_whole_manifest(folder: Path) -> Manifest | None:
    """Return the `whole_manifest` of a checkpoint's folder."""
    try:
        sizes = {path.name: path.stat().st_size for path in folder.iterdir()}
        return whole_manifest((folder / MANIFEST_FILE).read_bytes(), sizes)
    except OSError:
        return None


def _is_a_sound_stage_end(folder: Path) -> bool:
    manifest = read_whole_manifest(folder)
    if manifest is None or Health.of(manifest).fault:
        return False
    return manifest.training["progress"]["step"] in stage_ends(manifest)


FORMAT_VERSION = 1
_WANDB_VARIABLES = ("WANDB_RUN_ID", "WANDB_PROJECT", "WANDB_ENTITY", "WANDB_NAME")
_FILES_BESIDE_SHARES = 4  # in a checkpoint: its manifest and its tokenizer's
_OTHER_FILE_SYSTEM = "Put run.dir on an ordinary disk, and let checkpoint.upload=URL copy the checkpoints elsewhere."


class RunDir(_CheckpointDir):
    """A run folder as the job that trains in it holds it."""

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self.logs = path / "logs"
        self.config, self.identity, self.stop_file = path / CONFIG_FILE, path / "run.json", path / "STOP"
        self.metrics, self.evaluations = path / METRICS_FILE, path / EVALUATIONS_FILE
        self.rollbacks = path / ROLLBACKS_FILE
        self.records = (self.identity, self.config, self.metrics, self.evaluations, self.rollbacks)
        self._lock_file = path / ".lock"

    @contextlib.contextmanager
    def claimed(self, peers: Peers, doubt: str = "") -> Iterator[None]:
        """Hold the folder for this job. A file system that cannot lock it, or commit a checkpoint, is refused.

        The lock is the kernel's, so it goes when rank 0 does, however that happens. `doubt` is a likelier cause of
        finding it taken than another job.
        """
        with contextlib.ExitStack() as stack:
            peers.run_on_all_ranks(lambda: self._lock(stack, doubt) if peers.rank == 0 else None)
            peers.run_on_all_ranks(lambda: self._check_renaming(peers.size) if peers.rank == 0 else None)
            check_shared_folder("run.dir", self.path, peers)
            yield

    def run_id(self) -> str:
        """Made on first use, and then the same for the life of the run."""
        if not self.identity.exists():
            self._update_identity(format_version=FORMAT_VERSION, id=uuid.uuid4().hex[:12])
        return str(self._read_identity()["id"])

    def wandb_variables(self) -> dict[str, str]:
        """Those that say which run in W&B this is. They are remembered, or a launch without them would split it."""
        stored = self._read_identity().get("wandb", {})
        given = {name: value for name in _WANDB_VARIABLES if (value := os.environ.get(name))}
        if stored | given != stored and not set(given.get("WANDB_RUN_ID", "")) & set("/\\#?%:;,'"):  # W&B refuses such
            self._update_identity(wandb=stored | given)
        return {"WANDB_RUN_ID": self.run_id()} | stored | given

    def has_saved(self) -> bool:
        """It tells a run whose checkpoints have gone missing from one that never had any."""
        return bool(self._read_identity().get("has_saved"))

    def has_saved_before(self, step: int) -> bool:
        return self.has_saved() and self._read_identity().get("first_save", 0) < step

    def forget_saves(self) -> None:
        self._update_identity(has_saved=False)

    def note_save(self, step: int = 0) -> None:
        with contextlib.suppress(OSError):  # the next save tries again
            if not self.has_saved():
                self._update_identity(has_saved=True, first_save=step)

    def amendment(self) -> dict[str, str]:
        """Return the settings of the last launch that changed some and took no step, by its checkpoint's digest."""
        try:
            return dict(self._read_identity()["amendment"])
        except (OSError, ValueError, KeyError, TypeError):  # a bad file is refused when the folder is claimed
            return {}

    def note_amendment(self, amendment: dict[str, str]) -> None:
        self.run_id()
        self._update_identity(amendment=amendment)

    def prepare(self, config: TrainConfig) -> None:
        self.run_id()
        self.checkpoints.mkdir(exist_ok=True)
        self.logs.mkdir(exist_ok=True)
        write_atomically(
            self.config, yaml.safe_dump(redact_settings(asdict(config)), sort_keys=False, allow_unicode=True)
        )

    def _read_identity(self) -> dict[str, Any]:
        return json.loads(self.identity.read_bytes()) if self.identity.exists() else {}

    def _update_identity(self, **fields: object) -> None:
        write_atomically(self.identity, json.dumps(self._read_identity() | fields))

    def _lock(self, stack: contextlib.ExitStack, doubt: str) -> None:
        self._check_ours()
        try:
            is_new = not self.path.exists()
            self.path.mkdir(parents=True, exist_ok=True)
            lock = stack.enter_context(self._lock_file.open("a"))
        except OSError as error:
            raise UserError(f"run.dir={self.path} cannot be written: {error}. Choose another folder.") from None
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if not os.fstat(lock.fileno()).st_nlink:  # a refused job has just removed it
                self._lock(stack, doubt)
                return
        except BlockingIOError:
            if doubt:
                raise UserError(f"Another process is training in {self.path}. {doubt}") from None
            raise UserError(
                f"Another job is training in {self.path}. Wait for it, stop it by creating {self.stop_file}, "
                "or choose another run.dir."
            ) from None
        except OSError as error:
            if error.errno not in (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP):
                raise
            if is_new:
                self._remove_if_unused()
            raise UserError(
                f"The file system of run.dir={self.path} has no locks ({error.strerror}), so two jobs could write "
                f"the same run. {_OTHER_FILE_SYSTEM} On Lustre, mounting with `-o flock` gives locks."
            ) from None
        if is_new:
            stack.callback(self._remove_if_unused)

    def _check_renaming(self, ranks: int) -> None:
        """Rename a folder of as many files as a checkpoint has, which is how a save is committed."""
        parent = self.checkpoints if self.checkpoints.is_dir() else self.path  # the former may be a mount of its own
        draft = parent / f".probe-{uuid.uuid4().hex}"
        renamed = draft.with_name(f"{draft.name}-renamed")
        try:
            draft.mkdir()
            for number in range(ranks + _FILES_BESIDE_SHARES):  # gcsfuse renames folders up to a number of files
                (draft / str(number)).touch()
        except OSError as error:
            shutil.rmtree(draft, ignore_errors=True)
            raise UserError(f"{parent} cannot be written: {error}. Make room, or choose another run.dir.") from None
        try:
            draft.rename(renamed)
        except OSError as error:
            raise UserError(
                f"The file system of run.dir={self.path} cannot rename a folder ({error.strerror}), so no checkpoint "
                f"could be saved there. {_OTHER_FILE_SYSTEM}"
            ) from None
        finally:
            shutil.rmtree(draft, ignore_errors=True)
            shutil.rmtree(renamed, ignore_errors=True)

    def _remove_if_unused(self) -> None:
        """A run that was refused leaves no folder behind."""
        with contextlib.suppress(OSError):
            if list(self.path.iterdir()) == [self._lock_file]:
                self._lock_file.unlink()
                self.path.rmdir()

    def _check_ours(self) -> None:
        if self.identity.exists():
            try:
                identity = self._read_identity()
                version = int(identity["format_version"])
                is_ours = "id" in identity
            except (ValueError, KeyError, TypeError):
                version, is_ours = 0, False
            if not is_ours and version <= FORMAT_VERSION:
                if not self._has_own_checkpoint():
                    raise self._not_a_run(self.identity)
                raise UserError(f"{self.identity} is unreadable. Remove it to go on under a new W&B id.")
            if version > FORMAT_VERSION:
                raise UserError(
                    f"{self.path} has run folder format {version}, and this release reads formats up to "
                    f"{FORMAT_VERSION}. Upgrade gptoss_train."
                )
        elif not self._has_own_checkpoint():
            for path in (*self.records, self.path / LAUNCHES_FILE):
                if path.exists():
                    raise self._not_a_run(path)

    def _has_own_checkpoint(self) -> bool:
        """Tell this trainer's checkpoints by their files, since other trainers also write `checkpoints/step-N`."""
        for folder in filter(Path.is_dir, self.checkpoints.glob("step-" + "[0-9]" * 8 + "*")):
            if (folder / "rank-00000.safetensors").exists():
                return True
            with contextlib.suppress(CheckpointDamaged):
                return bool(Manifest.read(folder))
        return False

    def _not_a_run(self, path: Path) -> UserError:
        return UserError(f"run.dir={self.path} is not a run, and {path.name} would be lost. Choose another.")
