"""The manifest: the JSON file that says what a checkpoint holds, in which files, and with which checksums.

A parameter is stored flattened, in pieces. Each rank's file holds the range of each parameter that this rank owned, so
a checkpoint can be read under any other parallel layout. Frozen parameters are in files that all the checkpoints of a
run share (see `checkpoint.frozen`). The manifest is written last and carries its own checksum.

Importing this module does not import torch.
"""

import hashlib
import json
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from gptoss_train.checkpoint.migrate import migrate_manifest
from gptoss_train.config.lora import Adapters
from gptoss_train.config.model import ModelConfig, RopeScaling
from gptoss_train.errors import UserError

if TYPE_CHECKING:
    from gptoss_train.model.parameters import Declaration

FORMAT_VERSION = 8
MANIFEST_FILE = "manifest.json"
RANK_FILE_GLOB = "rank-*.safetensors"
# The folder of the frozen weights, beside the checkpoints. Each checkpoint's link to it has the same name.
FROZEN_DIR = "frozen"
_FROZEN_NAME_DIGITS = 32

# What `StoredFile.find_damage` says of a file that does not exist.
MISSING = "is missing"

# The kind of tensor that every parameter has. The optimizer's state adds other kinds, such as "exp_avg".
WEIGHT = "weight"


class CheckpointDamaged(UserError):
    """A checkpoint is incomplete, or its bytes have changed since it was saved."""


class FrozenWeightsDamaged(UserError):
    """A file of frozen weights is missing or has changed. It is no checkpoint's fault, and an older one is no help."""


@dataclass(frozen=True)
class StoredFile:
    """One file of a checkpoint."""

    name: str
    size: int  # in bytes
    sha256: str
    ranges: dict[str, list[int]]  # for each parameter in the file, its [start, stop] in the flattened parameter

    def find_damage(self, path: Path, with_checksum: bool = True) -> str | None:
        """Return how the file at `path` differs from this one, as in "is missing", or None if it does not."""
        if not path.is_file():
            return MISSING
        size = path.stat().st_size
        if size != self.size:
            return f"has {size} bytes, not {self.size}"
        if with_checksum and file_sha256(path) != self.sha256:
            return "does not match its checksum"
        return None


@dataclass(frozen=True)
class FrozenFile(StoredFile):
    """One file of frozen weights. Its ranges count values, even if it holds their bytes in MXFP4."""

    is_packed: bool


class StoredRange(NamedTuple):
    """A range of a flattened parameter, and the file that holds it."""

    start: int
    stop: int
    file_name: str

    def overlaps(self, start: int, stop: int) -> bool:
        """Return whether it has any of the elements start..stop."""
        return max(self.start, start) < min(self.stop, stop)


@dataclass(frozen=True)
class Manifest:
    """The description of one checkpoint.

    Attributes:
        model: The architecture.
        rope: The RoPE settings that the weights were last trained with.
        optimizer_state: For each trained parameter, the kinds of tensor that are stored beside its weight.
        training: The state of the run, exactly as it was stored. Read it through `run.state.RunState`.
        files: The checkpoint's own files, except the manifest itself.
        quantize: "mxfp4" if the weights were last trained with quantization-aware training, and otherwise None.
        precision: The precision in which they were trained, "bf16" or "fp32". Formats 1 and 2 did not record it.
        adapters: The adapters that are stored beside the weights, which do not include them.
        frozen_files: The files of the frozen parameters. Formats 1 to 5 had those in the ranks' files.
    """

    model: ModelConfig
    rope: RopeScaling
    optimizer_state: dict[str, list[str]]
    training: dict[str, Any]
    files: list[StoredFile]
    quantize: str | None = None
    precision: str | None = None
    adapters: Adapters | None = None
    frozen_files: list[FrozenFile] = field(default_factory=list)

    def to_text(self) -> str:
        """Return the content of the manifest's file, in the newest format."""
        content = asdict(self)
        content["context"] = content.pop("rope")  # The file has `rope` under this key.
        header = {"format_version": FORMAT_VERSION, "sha256": _content_sha256(content)}
        return json.dumps(header | content)

    @staticmethod
    def read(folder: Path) -> "Manifest":
        """Read and check the manifest of a checkpoint folder."""
        try:
            text = (folder / MANIFEST_FILE).read_bytes()
        except FileNotFoundError as error:
            raise _unreadable(folder) from error
        return Manifest.parse(text, folder)

    @staticmethod
    def parse(text: bytes, folder: Path | str) -> "Manifest":
        """Check and decode the bytes of a manifest of any format. `folder` names its checkpoint in errors."""
        try:
            content = json.loads(text)
            version = int(content.pop("format_version"))
            checksum = content.pop("sha256", None)
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise _unreadable(folder) from error

        if version > FORMAT_VERSION:
            raise UserError(
                f"{folder} has checkpoint format {version}, and this release reads formats up to {FORMAT_VERSION}. "
                "Upgrade gptoss_train."
            )
        if checksum != _content_sha256(content):
            raise CheckpointDamaged(f"{folder} is damaged: {MANIFEST_FILE} does not match its checksum")
        _check_model_keys(content["model"], folder)

        content = migrate_manifest(content, version)
        adapters = content["adapters"]
        frozen_files = [FrozenFile(**file) for file in content["frozen_files"]]
        # The names become paths that are written to, so they must not lead out of their folder.
        if not all(is_frozen_file_name(file.name) for file in frozen_files):
            raise _unreadable(folder)
        return Manifest(
            model=ModelConfig(**content["model"]),
            rope=RopeScaling(**content["context"]),
            optimizer_state=content["optimizer_state"],
            training=content["training"],
            files=[StoredFile(**file) for file in content["files"]],
            quantize=content["quantize"],
            precision=content["precision"],
            adapters=adapters and Adapters(adapters["rank"], adapters["alpha"], tuple(adapters["roles"])),
            frozen_files=frozen_files,
        )

    @property
    def world_size(self) -> int:
        """The number of ranks that saved the checkpoint."""
        return sum(file.name.startswith("rank-") for file in self.files)

    @property
    def packed(self) -> frozenset[str]:
        """The matrices that are stored in MXFP4."""
        return list_packed(self.frozen_files)

    def pieces(self) -> dict[str, list[StoredRange]]:
        """Return the stored ranges of each parameter, in order."""
        return list_pieces([*self.files, *self.frozen_files])

    def uncovered(self, declarations: "Mapping[str, Declaration]") -> list[str]:
        """Return the declared parameters whose stored ranges leave a gap or overlap."""
        pieces = self.pieces()
        uncovered = []
        for name, declaration in declarations.items():
            if not _cover_exactly(pieces.get(name, []), declaration.size):
                uncovered.append(name)
        return uncovered


def list_pieces(files: Iterable[StoredFile]) -> dict[str, list[StoredRange]]:
    """Return the ranges that the files hold of each parameter, in order."""
    pieces = defaultdict(list)
    for file in files:
        for name, (start, stop) in file.ranges.items():
            pieces[name].append(StoredRange(start, stop, file.name))
    return {name: sorted(ranges) for name, ranges in pieces.items()}


def list_packed(files: Iterable[FrozenFile]) -> frozenset[str]:
    """Return the matrices that the files hold in MXFP4."""
    return frozenset(name for file in files if file.is_packed for name in file.ranges)


def frozen_file_name(sha256: str) -> str:
    """Return the name of the file of frozen weights that has this checksum."""
    return f"{sha256[:_FROZEN_NAME_DIGITS]}.safetensors"


def is_frozen_file_name(name: str) -> bool:
    """Return whether `frozen_file_name` could have given this name."""
    return re.fullmatch(rf"[0-9a-f]{{{_FROZEN_NAME_DIGITS}}}\.safetensors", name) is not None


def rank_file_name(rank: int) -> str:
    """Return the name of the file that holds one rank's shards."""
    return f"rank-{rank:05d}.safetensors"


def file_sha256(path: Path) -> str:
    """Return the SHA-256 of a file's content, in hexadecimal."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _content_sha256(content: dict[str, Any]) -> str:
    text = json.dumps(content, sort_keys=True)
    return hashlib.sha256(text.encode()).hexdigest()


def _cover_exactly(ranges: list[StoredRange], size: int) -> bool:
    """Return whether sorted ranges follow one another from 0 to `size`."""
    position = 0
    for stored in ranges:
        if stored.start != position:
            return False
        position = stored.stop
    return position == size


def _check_model_keys(model: dict[str, Any], folder: Path | str) -> None:
    """Refuse an architecture with settings that `ModelConfig` lacks. A fork of this code may have saved it."""
    known = {setting.name for setting in fields(ModelConfig)}
    unknown = sorted(model.keys() - known)
    if unknown:
        raise UserError(
            f"{folder} has model.{', model.'.join(unknown)}, which this code lacks. Open it with the code that "
            "trained it."
        )


def _unreadable(folder: Path | str) -> CheckpointDamaged:
    return CheckpointDamaged(f"{folder} is damaged: {MANIFEST_FILE} is missing or unreadable")
