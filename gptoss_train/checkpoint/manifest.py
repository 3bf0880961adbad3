"""The file that makes a folder a checkpoint: what it holds, where, and the checksums."""

import hashlib
import json
from collections import defaultdict
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Any

from gptoss_train.config.model import ModelConfig, RopeScaling
from gptoss_train.errors import UserError
from gptoss_train.model.weights import parameter_declarations

FORMAT_VERSION = 5
MANIFEST_FILE = "manifest.json"
WEIGHT = "weight"  # the kind of tensor that every parameter has, beside those of the optimizer's state
_STATE_OF_FORMAT_1 = ["exp_avg", "exp_avg_sq"]  # it did not list them, and froze nothing


class CheckpointDamaged(UserError):
    """A checkpoint that is incomplete, or whose bytes have changed."""


@dataclass(frozen=True)
class StoredFile:
    name: str
    size: int
    sha256: str
    ranges: dict[str, list[int]]  # for each parameter in the file, its [start, stop] in the flattened whole


@dataclass(frozen=True)
class Manifest:
    model: ModelConfig
    rope: RopeScaling
    optimizer_state: dict[str, list[str]]  # for each trained parameter, the kinds of tensor stored beside its weight
    training: dict[str, Any]  # what the trainer needs to go on; the store does not look inside
    files: list[StoredFile]
    quantize: str | None = None  # of the stage that it was saved in; formats 1 and 2 have neither of these
    precision: str | None = None  # in which that computed

    def to_text(self) -> str:
        content = asdict(self)
        content["context"] = content.pop("rope")
        return json.dumps({"format_version": FORMAT_VERSION, "sha256": _digest(content), **content})

    @staticmethod
    def read(folder: Path) -> "Manifest":
        try:
            text = (folder / MANIFEST_FILE).read_bytes()
        except FileNotFoundError as error:
            raise CheckpointDamaged(f"{folder} is damaged: {MANIFEST_FILE} is missing or unreadable") from error
        return Manifest.parse(text, folder)

    @staticmethod
    def parse(text: bytes, folder: Path | str) -> "Manifest":
        """Check and decode the bytes of a manifest. `folder` names its checkpoint in errors."""
        try:
            content = json.loads(text)
            version, checksum = int(content.pop("format_version")), content.pop("sha256", None)
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise CheckpointDamaged(f"{folder} is damaged: {MANIFEST_FILE} is missing or unreadable") from error
        if version > FORMAT_VERSION:
            raise UserError(
                f"{folder} has checkpoint format {version}, and this release reads formats up to {FORMAT_VERSION}. "
                "Upgrade gptoss_train."
            )
        if checksum != _digest(content):
            raise CheckpointDamaged(f"{folder} is damaged: {MANIFEST_FILE} does not match its checksum")
        files = [StoredFile(**file) for file in content["files"]]
        if unknown := sorted(content["model"].keys() - {option.name for option in fields(ModelConfig)}):
            raise UserError(
                f"{folder} has model.{', model.'.join(unknown)}, which this code lacks. Open it with the code that "
                "trained it."
            )
        if version == 1:
            content["optimizer_state"] = {name: _STATE_OF_FORMAT_1 for file in files for name in file.ranges}
        model, rope = ModelConfig(**content["model"]), RopeScaling(**content["context"])
        computed = content.get("quantize"), content.get("precision")
        return Manifest(model, rope, content["optimizer_state"], content["training"], files, *computed)

    def pieces(self) -> dict[str, list[tuple[int, int, str]]]:
        """For each parameter, its (start, stop, file name) in order."""
        found = defaultdict(list)
        for file in self.files:
            for name, (start, stop) in file.ranges.items():
                found[name].append((start, stop, file.name))
        return {name: sorted(pieces) for name, pieces in found.items()}

    def uncovered(self) -> list[str]:
        """The parameters whose pieces leave a gap or overlap, and those that only the files have."""
        pieces = self.pieces()

        def covered(name: str, size: int) -> bool:
            own = pieces.get(name, [])
            return [start for start, _, _ in own] + [size] == [0] + [stop for _, stop, _ in own]

        sizes = dict.fromkeys(pieces, 0) | {
            name: each.size for name, each in parameter_declarations(self.model).items()
        }
        return [name for name, size in sizes.items() if not covered(name, size)]


def file_sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _digest(content: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()
