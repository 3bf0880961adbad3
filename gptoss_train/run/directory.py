"""The layout of a run folder, and `RunDir`, through which all other code reads and changes one.

    run.json            the run's id, its W&B variables, whether it has ever saved, and any amendment
    config.yaml         the settings of the last launch
    metrics.jsonl       a record for each step
    evaluations.jsonl   a record for each evaluation
    launches.jsonl      a record for each time that a launch began, stopped or finished
    rollbacks.jsonl     a record for each rollback
    uploads.json        which of the remote copy's checkpoints this folder has saved or restored
    STOP                created by the user, to make the run save and stop
    logs/  plots/  profile/
    checkpoints/step-00000100/
    checkpoints/frozen/ the frozen weights, which the checkpoints share

A "launch" is one invocation of `gptoss train` on the folder, so a run that was resumed has several. The .jsonl files
are "journals" (see run/journal.py), and each of their lines is a "record". A "rollback" is the run's automatic return
to an earlier checkpoint after its loss has diverged. A checkpoint that must not be resumed from is "set aside": renamed
with a suffix that says why, and kept until `prune` allows otherwise. An "amendment" holds the settings of a launch that
saved no checkpoint. A run's "upload" is its remote copy at the URL `checkpoint.upload`, which has the same layout and
two files of its own.

Importing this module does not import torch.
"""

import contextlib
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

from gptoss_train.checkpoint.manifest import (
    FROZEN_DIR,
    MANIFEST_FILE,
    RANK_FILE_GLOB,
    CheckpointDamaged,
    Manifest,
    is_frozen_file_name,
    rank_file_name,
)
from gptoss_train.config.train import TrainConfig
from gptoss_train.errors import UserError
from gptoss_train.files import write_atomically
from gptoss_train.run.journal import Record, iterate_records, migrate_eval_record, read_records
from gptoss_train.run.retention import is_healthy_stage_end, read_complete_manifest, select_prunable
from gptoss_train.secrets import redact_settings

RUN_FORMAT_VERSION = 1

CHECKPOINTS_DIR = "checkpoints"
FROZEN_FOLDER = f"{CHECKPOINTS_DIR}/{FROZEN_DIR}"
IDENTITY_FILE = "run.json"
CONFIG_FILE = "config.yaml"
METRICS_FILE = "metrics.jsonl"
EVALUATIONS_FILE = "evaluations.jsonl"
ROLLBACKS_FILE = "rollbacks.jsonl"

# These small files are uploaded beside the checkpoints, in this order.
RECORD_FILES = (IDENTITY_FILE, CONFIG_FILE, METRICS_FILE, EVALUATIONS_FILE, ROLLBACKS_FILE)

# Only the remote copy has these files. The first names its newest checkpoint, and the second the job that writes to it.
LAST_UPLOAD_FILE = "last-upload.json"
WRITER_FILE = "writer.json"

# The suffixes of checkpoints that must not be resumed from. A few random characters follow each.
UNFINISHED_SUFFIX = ".unfinished-"
DAMAGED_SUFFIX = ".damaged-"
DIVERGED_SUFFIX = ".diverged-"
SUPERSEDED_SUFFIX = ".superseded-"  # Another job resumed from an earlier step, and the upload has that job's steps.

# A file of frozen weights has this suffix until it is complete.
FROZEN_DRAFT_SUFFIX = ".draft"

_REMOVING_SUFFIX = ".removing"
_UNDONE_PREFIX = ".undone-from-"
_LAST_UPLOAD_VERSION = 1
_WANDB_VARIABLES = ("WANDB_RUN_ID", "WANDB_PROJECT", "WANDB_ENTITY", "WANDB_NAME")
_FORBIDDEN_IN_WANDB_ID = "/\\#?%:;,'"


class RunDir:
    """A run folder, which need not exist. Creating the object reads nothing.

    Only rank 0 of the job that holds the folder's lock may call the methods that write. See `run.lock`.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self.checkpoints = path / CHECKPOINTS_DIR
        self.frozen = path / FROZEN_FOLDER
        self.logs = path / "logs"
        self.plots = path / "plots"
        self.log_file = self.logs / "train.log"
        self.identity_file = path / IDENTITY_FILE
        self.config_file = path / CONFIG_FILE
        self.metrics_file = path / METRICS_FILE
        self.evaluations_file = path / EVALUATIONS_FILE
        self.launches_file = path / "launches.jsonl"
        self.rollbacks_file = path / ROLLBACKS_FILE
        self.uploads_file = path / "uploads.json"
        self.stop_file = path / "STOP"
        self.lock_file = path / ".lock"
        self.upload_staging = path / ".uploading"
        self.restore_staging = path / ".restoring"

    @staticmethod
    def containing(checkpoint: Path) -> "RunDir | None":
        """Return the run that holds a checkpoint folder, or None if the checkpoint lies outside any run."""
        parent = checkpoint.resolve().parent
        if parent.name != CHECKPOINTS_DIR:
            return None
        return RunDir(parent.parent)

    @property
    def record_files(self) -> list[Path]:
        """The paths of `RECORD_FILES` in this folder."""
        return [self.path / name for name in RECORD_FILES]

    def profile_trace(self, step: int) -> Path:
        """Return the path for a profiler trace that begins at `step`."""
        return self.path / "profile" / f"step-{step}.json"

    # Settings

    def prepare(self, config: TrainConfig) -> None:
        """Create run.json and the subfolders if need be, and store the launch's settings without their secrets."""
        self.run_id()
        self.checkpoints.mkdir(exist_ok=True)
        self.logs.mkdir(exist_ok=True)
        settings = redact_settings(asdict(config))
        write_atomically(self.config_file, yaml.safe_dump(settings, sort_keys=False, allow_unicode=True))

    def read_config(self) -> Any:
        """Return the parsed, unchecked settings of the last launch. Raises `OSError` or `yaml.YAMLError`."""
        return yaml.safe_load(self.config_file.read_bytes())

    # Journals

    def read_steps(self) -> Iterator[Record]:
        """Yield the metrics of each step, one record at a time, since a long run may have too many to hold at once."""
        for record in iterate_records(self.metrics_file):
            if "stage" in record:
                yield record

    def read_evaluations(self) -> list[Record]:
        """Return the record of each evaluation, in the newest format."""
        path = self.evaluations_file
        return [migrate_eval_record(record, path) for record in iterate_records(path) if "stage" in record]

    def end_evaluations(self) -> dict[int, Record]:
        """Return the records of the evaluations that ended a stage, by step and as they were stored."""
        records = _read_records_if_possible(self.evaluations_file)
        return {record["step"]: record for record in records if record.get("moment") == "end"}

    def read_rollbacks(self) -> list[Record]:
        """Return the record of each rollback."""
        return read_records(self.rollbacks_file)

    def record_rollback(self, record: Record) -> None:
        """Add a rollback to its journal, atomically, since a resume reads it to know which steps get other batches."""
        lines = [json.dumps(rollback) + "\n" for rollback in (*self.read_rollbacks(), record)]
        write_atomically(self.rollbacks_file, "".join(lines))

    def replaced_ranges(self, in_checkpoint: list[list[int]]) -> list[list[int]]:
        """Return, for each rollback, the first and the last step whose batches it replaced with other data.

        `in_checkpoint` has the ranges that the resumed checkpoint stores. The journal adds those of later rollbacks.
        """
        ranges = list(in_checkpoint)
        for record in self.read_rollbacks():
            if record["number"] > len(in_checkpoint):
                ranges.append(record["replaced"])
        return ranges

    def expected_step(self) -> int:
        """Return a step that the newest checkpoint must have reached, or 0 if none is known.

        It is the step that the last launch saved as it stopped or finished. A folder that is itself an upload has no
        journal of launches, so there it is the step of the last checkpoint that arrived.
        """
        launches = _read_records_if_possible(self.launches_file)
        if launches:
            last = launches[-1]
            return last["step"] if last.get("event") in ("stop", "end") else 0
        try:
            return decode_last_upload((self.path / LAST_UPLOAD_FILE).read_bytes())
        except OSError:
            return 0

    # Checkpoints

    def saved_checkpoints(self) -> dict[int, Path]:
        """Return the folders of the finished saves by step, oldest first."""
        return _list_saved(self.checkpoints)

    def checkpoints_with_suffix(self, suffix: str) -> list[Path]:
        """Return the folders that carry a suffix such as `DIVERGED_SUFFIX`, oldest first."""
        return sorted(self.checkpoints.glob(f"step-*{suffix}*"))

    def unfinished_checkpoints(self) -> list[Path]:
        """Return the folders of the saves that never finished, oldest first."""
        return self.checkpoints_with_suffix(UNFINISHED_SUFFIX)

    def prune(self, keep: int, upcoming: Manifest | None = None) -> None:
        """Delete the checkpoints that the rule in `run.retention` allows.

        With `upcoming`, this only makes room for that save. Without it, old unfinished and diverged folders are deleted
        too. The newest of each kind stays, and so does a healthy one that ended a stage. Damaged checkpoints all stay.
        """
        saved = self.saved_checkpoints()
        steps = select_prunable(saved, keep, lambda step: read_complete_manifest(saved[step]), upcoming)
        outdated = [saved[step] for step in steps]
        if upcoming is None:
            outdated += self.unfinished_checkpoints()[:-1]
            for folder in self.checkpoints_with_suffix(DIVERGED_SUFFIX)[:-1]:
                if not is_healthy_stage_end(folder):
                    outdated.append(folder)

        # Each is renamed first, so that a kill never leaves half a checkpoint under a good name.
        for folder in outdated:
            with contextlib.suppress(OSError):  # The next save tries again.
                folder.rename(folder.with_name(f".{uuid.uuid4().hex}{_REMOVING_SUFFIX}"))
        for folder in self.checkpoints.glob(f".*{_REMOVING_SUFFIX}"):
            shutil.rmtree(folder, ignore_errors=True)

    def prune_frozen(self, in_use: Iterable[str]) -> None:
        """Delete the files of frozen weights that no checkpoint lists, even one that is set aside, and half-made ones.

        `in_use` names the files that the running job needs. No other thread or rank may be writing such a file.
        """
        with contextlib.suppress(OSError):  # The next launch tries again.
            for draft in self.frozen.glob(f".*{FROZEN_DRAFT_SUFFIX}"):
                draft.unlink()
            unused = {path.name for path in self.frozen.iterdir() if is_frozen_file_name(path.name)} - set(in_use)
            for folder in self.checkpoints.glob("step-*") if unused else ():
                try:
                    unused -= {file.name for file in Manifest.read(folder).frozen_files}
                except UserError:
                    if UNFINISHED_SUFFIX not in folder.name:
                        return  # It may need any of them once it is mended.
            for name in unused:
                (self.frozen / name).unlink()

    def roll_back(self, first_suspect: int) -> Path | None:
        """Set aside the checkpoints from step `first_suspect` on as diverged. Returns the newest that is left."""
        newest_first = reversed(self.saved_checkpoints().items())
        set_aside([folder for step, folder in newest_first if step >= first_suspect], DIVERGED_SUFFIX)

        # The mark comes last, or the uploader could act on it and then send those checkpoints again.
        remaining = self.saved_checkpoints()
        newest_step = max(remaining, default=0)
        self.mark_undone(newest_step + 1)
        return remaining.get(newest_step)

    def mark_undone(self, first_step: int) -> None:
        """Tell the uploader to set aside the remote checkpoints from `first_step` on, as diverged or damaged.

        This "undone mark" is an empty file in the run folder, so it outlasts this launch if the object store cannot be
        reached. run/mirror.py acts on the mark and then removes it.
        """
        (self.path / f"{_UNDONE_PREFIX}{first_step}").touch()

    def undone_marks(self) -> list[int]:
        """Return the steps given to `mark_undone` that the uploader has yet to act on."""
        marks = self.path.glob(f"{_UNDONE_PREFIX}*")
        return [int(mark.name.removeprefix(_UNDONE_PREFIX)) for mark in marks]

    def clear_undone_marks(self, steps: Iterable[int]) -> None:
        """Remove the marks that `mark_undone` made for these steps."""
        for step in steps:
            (self.path / f"{_UNDONE_PREFIX}{step}").unlink(missing_ok=True)

    # The identity, in run.json

    def run_id(self) -> str:
        """Return the id that the run keeps for life. The first call creates it."""
        if not self.identity_file.exists():
            self._update_identity(format_version=RUN_FORMAT_VERSION, id=uuid.uuid4().hex[:12])
        return str(self._read_identity()["id"])

    def wandb_variables(self) -> dict[str, str]:
        """Return the environment variables that tell W&B which of its runs this is.

        Variables that the user sets are stored, or a later launch without them would begin a second run in W&B.
        """
        stored = self._read_identity().get("wandb", {})
        variables = dict(stored)
        for name in _WANDB_VARIABLES:
            if os.environ.get(name):
                variables[name] = os.environ[name]

        given_id = os.environ.get("WANDB_RUN_ID", "")
        is_valid_id = set(given_id).isdisjoint(_FORBIDDEN_IN_WANDB_ID)
        if variables != stored and is_valid_id:
            self._update_identity(wandb=variables)
        return {"WANDB_RUN_ID": self.run_id()} | variables

    def has_saved(self) -> bool:
        """Return whether the run has ever saved, which tells lost checkpoints from a run that never had any."""
        return bool(self._read_identity().get("has_saved"))

    def has_saved_before(self, step: int) -> bool:
        """Return whether the run's first save was of a step before `step`."""
        return self.has_saved() and self._read_identity().get("first_save", 0) < step

    def record_save(self, step: int = 0) -> None:
        """Record the run's first save. Later calls change nothing."""
        with contextlib.suppress(OSError):  # The next save tries again.
            if not self.has_saved():
                self._update_identity(has_saved=True, first_save=step)

    def forget_saves(self) -> None:
        """Make the run count as one that has never saved, as it does after a rollback to its start."""
        self._update_identity(has_saved=False)

    def read_amendment(self, checkpoint_id: str) -> str | None:
        """Return the settings that the last `write_amendment` stored, or None if they are for another checkpoint."""
        try:
            amendments = dict(self._read_identity()["amendment"])
        except (OSError, ValueError, KeyError, TypeError):  # A bad file is refused when the folder is claimed.
            return None
        return amendments.get(checkpoint_id)

    def write_amendment(self, checkpoint_id: str, settings: str) -> None:
        """Store settings, as YAML, that a resume takes in place of those in the checkpoint. See `run.resume`."""
        self.run_id()
        self._update_identity(amendment={checkpoint_id: settings})

    def check_usable(self) -> None:
        """Refuse a folder in which a run would overwrite another program's files, or that a newer release wrote."""
        if self.identity_file.exists():
            self._check_identity()
        elif not self._has_our_checkpoint():
            for path in (*self.record_files, self.launches_file):
                if path.exists():
                    raise self._not_a_run_error(path)

    def _read_identity(self) -> dict[str, Any]:
        if not self.identity_file.exists():
            return {}
        return json.loads(self.identity_file.read_bytes())

    def _update_identity(self, **fields: object) -> None:
        write_atomically(self.identity_file, json.dumps(self._read_identity() | fields))

    def _check_identity(self) -> None:
        try:
            identity = self._read_identity()
            version = int(identity["format_version"])
            has_id = "id" in identity
        except (ValueError, KeyError, TypeError):
            version = 0
            has_id = False

        if version > RUN_FORMAT_VERSION:
            raise UserError(
                f"{self.path} has run folder format {version}, and this release reads formats up to "
                f"{RUN_FORMAT_VERSION}. Upgrade gptoss_train."
            )
        if has_id:
            return
        if self._has_our_checkpoint():
            raise UserError(f"{self.identity_file} is unreadable. Remove it to go on under a new W&B id.")
        raise self._not_a_run_error(self.identity_file)

    def _has_our_checkpoint(self) -> bool:
        """Return whether the folder has a checkpoint in our format. Other trainers also write `checkpoints/step-N`."""
        eight_digits = "[0-9]" * 8
        for folder in self.checkpoints.glob(f"step-{eight_digits}*"):
            if not folder.is_dir():
                continue
            if (folder / rank_file_name(0)).exists():
                return True
            with contextlib.suppress(CheckpointDamaged):
                Manifest.read(folder)
                return True
        return False

    def _not_a_run_error(self, path: Path) -> UserError:
        return UserError(f"run.dir={self.path} is not a run, and {path.name} would be lost. Choose another.")


def checkpoint_name(step: int) -> str:
    """Return the name of the folder of a step's checkpoint."""
    return f"step-{step:08d}"


def checkpoint_step(folder: Path) -> int:
    """Return the step in the name of a checkpoint's folder, which may carry a suffix."""
    return int(folder.stem.removeprefix("step-"))


def link_to_frozen_weights(checkpoint: Path) -> None:
    """Give a checkpoint's folder its link to the frozen weights beside it, so that a copy can take them along."""
    # Some file systems have no links. Reading the checkpoint needs none.
    with contextlib.suppress(OSError):
        (checkpoint / FROZEN_DIR).symlink_to(Path("..", FROZEN_DIR), target_is_directory=True)


def list_checkpoints(path: Path) -> list[Path]:
    """Return the checkpoint folders that `path` stands for, oldest first.

    `path` may be one checkpoint, a run folder, or a run's folder of checkpoints. For anything else the list is empty.
    """
    if (path / MANIFEST_FILE).is_file() or any(path.glob(RANK_FILE_GLOB)):
        return [path]
    run_dir = RunDir(path)
    saved = run_dir.saved_checkpoints() or _list_saved(path)
    if not saved and run_dir.checkpoints.is_dir():
        raise UserError(f"The run in {path} has not saved a checkpoint yet.")
    return list(saved.values())


def set_aside(folders: Iterable[Path], suffix: str) -> list[Path]:
    """Rename checkpoints with a suffix, which frees their names for the saves to come. Returns the new paths."""
    renamed = []
    for folder in folders:
        name = f"{folder.name}{suffix}{uuid.uuid4().hex[:6]}"
        renamed.append(folder.rename(folder.with_name(name)))
    return renamed


def encode_last_upload(step: int) -> bytes:
    """Return the content of the file that names an upload's newest checkpoint, so that its loss is noticed."""
    return json.dumps({"format_version": _LAST_UPLOAD_VERSION, "step": step}).encode()


def decode_last_upload(content: bytes) -> int:
    """Return the step that `encode_last_upload` was given, or 0 if the content is unreadable."""
    try:
        return int(json.loads(content)["step"])
    except (ValueError, KeyError, TypeError):
        return 0


def _list_saved(parent: Path) -> dict[int, Path]:
    """Return the finished saves that lie directly in `parent` by step, oldest first."""
    saved = []
    for folder in parent.glob("step-*"):
        if re.fullmatch(r"step-\d+", folder.name):
            saved.append((checkpoint_step(folder), folder))
    return dict(sorted(saved))


def _read_records_if_possible(path: Path) -> list[Record]:
    """Read a journal that only serves a cross-check. If it cannot be read, that must not block the checkpoints."""
    try:
        return read_records(path)
    except OSError:
        return []
