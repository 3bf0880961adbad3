"""The folder that an export goes into, where the export appears whole or not at all.

An export is written into a hidden staging folder inside `out`, and then moved into place. It replaces only what an
earlier export wrote: the weights' metadata records a digest of each sidecar file (the tokenizer, the chat templates and
generation_config.json), so that a file that the user has since edited is not lost.
"""

import contextlib
import fcntl
import json
import os
import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from safetensors import SafetensorError, safe_open

from gptoss_train.checkpoint.manifest import file_sha256
from gptoss_train.config.commands import ExportConfig
from gptoss_train.convert.gguf_writer import GGUF_FILE
from gptoss_train.convert.model_files import (
    ADAPTER_CONFIG_FILE,
    ADAPTER_WEIGHTS_FILE,
    CONFIG_FILE,
    GENERATION_FILE,
    INDEX_FILE,
    SIDECAR_FILES,
    WEIGHT_FILES,
    list_adapter_files,
    list_file_names,
)
from gptoss_train.convert.reader import PublishedModel
from gptoss_train.errors import UserError
from gptoss_train.files import check_replaceable, fsync_path, not_replaceable_error
from gptoss_train.formatting import format_memory
from gptoss_train.loading.adapter_base import find_base_folder, lies_beneath
from gptoss_train.loading.sources import ModelSource
from gptoss_train.model.spec import ModelSpec

# Beside an adapter, this folder may hold settings for its base, with links to the base's weights.
BASE_FOLDER = "base"

_STAGING_FOLDER = ".unfinished-export"

# The weights' metadata holds the digests of the sidecar files under this key.
_DIGESTS_KEY = "companions_v1"


@dataclass(frozen=True)
class _ExportFiles:
    """The glob patterns of the files of one kind of export."""

    # The first of these is removed first and moved in last. Without it, no tool takes old and new files for a model.
    settings: tuple[str, ...]
    sidecars: tuple[str, ...]
    weights: str
    links: tuple[str, ...] = ()


_MODEL_FILES = _ExportFiles((CONFIG_FILE, INDEX_FILE), SIDECAR_FILES, WEIGHT_FILES)
_GGUF_FILES = _ExportFiles((), (), GGUF_FILE)
_ADAPTER_FILES = _ExportFiles(
    settings=(ADAPTER_CONFIG_FILE, CONFIG_FILE),
    sidecars=(*SIDECAR_FILES, f"{BASE_FOLDER}/{CONFIG_FILE}", f"{BASE_FOLDER}/{GENERATION_FILE}"),
    weights=ADAPTER_WEIGHTS_FILE,
    links=(f"{BASE_FOLDER}/*.safetensors", f"{BASE_FOLDER}/*.safetensors.index.json"),
)


class ExportFolder:
    """The folder `out` of an export's settings."""

    def __init__(self, settings: ExportConfig) -> None:
        self.path = Path(str(settings.out)).expanduser()
        self._settings = settings
        self._files = _GGUF_FILES if settings.is_gguf else _MODEL_FILES
        if settings.format == "peft":
            self._files = _ADAPTER_FILES

    def check(self) -> None:
        """Refuse a folder in which the export would replace, or be mixed with, anything but an earlier export."""
        out = self.path
        if not out.exists():
            return
        if not out.is_dir():
            raise UserError(f"out={out} is a file. Name a folder.")
        for name in (str(self._settings.source), *self._settings.average_with):
            source_path = Path(name).expanduser()
            if source_path.exists() and out.samefile(source_path):
                raise UserError(f"out={out} is the source itself. Name another folder.")
        foreign_files = self._list_foreign_files()
        if foreign_files:
            file = foreign_files[0].relative_to(out)
            raise UserError(f"out={out} holds {file}, which no export wrote in this format. Name another folder.")

        # A config or a tokenizer counts as an export's only if it lies beside an export's weights.
        replaced_files = _list_files(out, self._files)
        weight_files = list(out.glob(self._files.weights))
        check_replaceable("export", weight_files)
        if replaced_files and not weight_files:
            raise not_replaceable_error("export", replaced_files[0])

        is_empty = all(path.name == _STAGING_FOLDER for path in out.iterdir())
        if not is_empty and not self._settings.overwrite:
            raise UserError(f"out={out} is not empty. Name another folder, or add overwrite=true to replace its model.")

    def check_spares_base(self, source: ModelSource) -> None:
        """Refuse to replace the base of an adapter, or the base that this export is to name."""
        if self._files is _GGUF_FILES:
            return
        base = find_base_folder(source)
        if base and self._replaces_files_of(base):
            raise UserError(f"out={self.path} holds the base that the adapters need. Name another folder.")

        # A run's `init_from` may be a URL, or relative to another folder, and its base may have moved.
        spec = ModelSpec(source)
        if self._files is not _MODEL_FILES or not spec.adapters:
            return
        is_base_elsewhere = base is not None and _holds_matrices_beneath(base, spec, chunks=1)
        if not is_base_elsewhere and _holds_matrices_beneath(self.path, spec):
            raise UserError(
                f"out={self.path} has the very matrices that the adapters lie on, so it may be the base that they "
                "need. Name another folder, or delete that model yourself."
            )

    def _replaces_files_of(self, base: Path) -> bool:
        """Return whether the export would write where a base has its files."""
        written = {self.path.resolve()}
        if self._files is _ADAPTER_FILES:
            written.add(self.path.resolve() / BASE_FOLDER)
        # The base's weights may be links to files in another folder.
        needed = {base.resolve(), *(path.resolve().parent for path in base.glob("*.safetensors"))}
        return bool(written & needed)

    @contextlib.contextmanager
    def staging(self, needed_bytes: int) -> Iterator[Path]:
        """Yield an empty folder to write the export in. If the block succeeds, its files are moved into place."""
        self.path.mkdir(parents=True, exist_ok=True)
        with _lock(self.path):
            staging = self.path / _STAGING_FOLDER
            shutil.rmtree(staging, ignore_errors=True)
            staging.mkdir()
            try:
                self._check_free_space(needed_bytes)
                yield staging
                # Files may have appeared, or been edited, while the weights were written.
                self.check()
                self._check_no_sidecar_is_lost(staging)
                self._move_into_place(staging)
            finally:
                shutil.rmtree(staging, ignore_errors=True)

    def record_sidecars(self, staging: Path) -> dict[str, str]:
        """Return the metadata by which a later export recognises the sidecar files that this one has written.

        It refuses, before the weights are written, if those files would replace one that the user added or edited.
        """
        self._check_no_sidecar_is_lost(staging)
        return {_DIGESTS_KEY: json.dumps(self._digest_sidecars(staging))}

    def _list_foreign_files(self) -> list[Path]:
        """List the files that belong to a checkpoint, or that would stay and be loaded with the export."""
        out = self.path
        # A GGUF file may lie beside a model in safetensors.
        own_files = _list_files(out, _MODEL_FILES if self._files is _GGUF_FILES else self._files)
        found = [*out.glob("[!.]*.safetensors"), *(out / name for name in list_adapter_files(list_file_names(out)))]
        not_links = [path for path in _glob_all(out, *self._files.links) if not path.is_symlink()]
        return [path for path in found if path not in own_files] + not_links

    def _check_free_space(self, needed_bytes: int) -> None:
        """Refuse an export that would not fit on the disk beside any earlier one, which is removed only at the end."""
        free_bytes = shutil.disk_usage(self.path).free
        if free_bytes < needed_bytes:
            raise UserError(
                f"out={self.path} has {format_memory(free_bytes)} free, and the export needs "
                f"{format_memory(needed_bytes)}."
            )

    def _check_no_sidecar_is_lost(self, staging: Path) -> None:
        """Refuse if moving the export into place would remove a file that the user added or edited."""
        recorded_digests = self._read_recorded_digests()
        new_digests = self._digest_sidecars(staging)
        for name, digest in self._digest_sidecars(self.path).items():
            # If the earlier export recorded no digests, only the chat templates are taken to be the user's.
            is_chat_template = name.endswith(".jinja")
            was_exported = not is_chat_template if recorded_digests is None else recorded_digests.get(name) == digest
            if not was_exported and new_digests.get(name) != digest:
                raise UserError(
                    f"{self.path / name} is not known to be the earlier export's own, and would be lost. Move it away "
                    "and put it back after the export, or choose another out=."
                )

    def _read_recorded_digests(self) -> dict[str, str] | None:
        """Read what `record_sidecars` gave the earlier export's weights. None if they have no such record."""
        for path in self.path.glob(self._files.weights):
            with contextlib.suppress(SafetensorError, KeyError), safe_open(path, "pt") as file:
                metadata = file.metadata() or {}
                return json.loads(metadata[_DIGESTS_KEY])
        return None

    def _digest_sidecars(self, folder: Path) -> dict[str, str]:
        """Return the SHA-256 of each sidecar file, by its path within the folder."""
        paths = sorted(path for path in _glob_all(folder, *self._files.sidecars) if path.is_file())
        return {str(path.relative_to(folder)): file_sha256(path) for path in paths}

    def _move_into_place(self, staging: Path) -> None:
        """Move the export file by file, because the folder may be a mount point, or hold a model card."""
        # A GGUF export is one file, which replaces the earlier one at once.
        if self._files is not _GGUF_FILES:
            for path in _list_files(self.path, self._files):
                path.unlink()
        if self._files is _ADAPTER_FILES:
            with contextlib.suppress(OSError):
                (self.path / BASE_FOLDER).rmdir()
        for path in reversed(_list_files(staging, self._files)):
            destination = self.path / path.relative_to(staging)
            destination.parent.mkdir(exist_ok=True)
            path.replace(destination)
        fsync_path(self.path)


def _holds_matrices_beneath(folder: Path, spec: ModelSpec, chunks: int | None = None) -> bool:
    """Return whether a folder has a readable model with the matrices beneath some adapters. See `lies_beneath`."""
    with contextlib.suppress(UserError):
        return lies_beneath(ModelSpec(PublishedModel(folder)), spec, chunks)
    return False


@contextlib.contextmanager
def _lock(out: Path) -> Iterator[None]:
    """Keep other exports out of a folder."""
    descriptor = os.open(out, os.O_RDONLY)
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise UserError(f"Another export is writing to out={out}. Wait for it, or name another folder.") from None
        except OSError:
            # Some network file systems cannot lock a folder.
            pass
        yield
    finally:
        os.close(descriptor)


def _list_files(folder: Path, files: _ExportFiles) -> list[Path]:
    return _glob_all(folder, *files.settings, *files.sidecars, *files.links, files.weights)


def _glob_all(folder: Path, *patterns: str) -> list[Path]:
    return [path for pattern in patterns for path in folder.glob(pattern)]
