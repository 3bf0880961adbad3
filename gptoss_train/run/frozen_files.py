"""Storing a run's frozen weights in its folder, once, before the first step.

They are read from the model's spec, and not from the device, which may have rounded them. So they are exact, and no
rank keeps a copy. `checkpoint.frozen` describes the files.

How the weights are cut into files depends on the model alone, and a file is named after its content. The same weights
therefore give the same files under any layout and in any run. A file that the folder already has is not written again,
and one that the run's starting checkpoint has becomes a hard link, which outlives that checkpoint and takes no space.
"""

import hashlib
import os
import shutil
import uuid
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from gptoss_train.checkpoint.frozen import FrozenWeights
from gptoss_train.checkpoint.manifest import WEIGHT, FrozenFile, frozen_file_name, list_pieces
from gptoss_train.checkpoint.store import Checkpoint, TensorLayout, encode_tensor_file, write_tensor_file
from gptoss_train.config.model import MXFP4_BLOCK, Role
from gptoss_train.distributed.peers import Peers
from gptoss_train.errors import UserError
from gptoss_train.files import fsync_path
from gptoss_train.kernels.packed import count_packed_bytes
from gptoss_train.model.parameters import PACKED, Declaration
from gptoss_train.model.spec import ModelSpec, Transform
from gptoss_train.run.directory import FROZEN_DRAFT_SUFFIX, RunDir, checkpoint_name

# The most bytes in a file, if its unpacked values need fp32. A rank holds one parameter's part of one file at a time.
FILE_BYTES = 2**28
# The most values, or bytes of packed values, that are asked of the source at once.
_READ_ELEMENTS = 2**24


@dataclass(frozen=True)
class FilePlan:
    """What one file is to hold: for each of its parameters, a [start, stop] of values."""

    is_packed: bool
    ranges: dict[str, list[int]] = field(default_factory=dict)


@dataclass(frozen=True)
class ReadStoredBytes(Transform):
    """Reads packed matrices from the run's own files. A source that has them unpacked would encode them again."""

    stored: FrozenWeights

    def read(self, inner: ModelSpec, name: str, start: int, stop: int, kind: str | None) -> Tensor:
        """Read a range, from those files if it is one of bytes that they hold."""
        if kind == PACKED and name in self.stored.packed:
            return self.stored.read_packed(name, start, stop)
        return inner.read(name, start, stop, kind)


def store_frozen_weights(
    spec: ModelSpec,
    is_resumed: bool,
    run_dir: RunDir,
    peers: Peers,
    info: Callable[[str], None],
) -> FrozenWeights:
    """See to it that the run folder has the model's frozen weights, and return them as it stores them. Collective.

    `is_resumed` says that the spec's base is a checkpoint of this run or of its parent, whose frozen weights go on as
    they are. If the base is a checkpoint, it must have been verified.
    """
    source = spec.base.frozen if isinstance(spec.base, Checkpoint) else None
    folder = run_dir.frozen
    plans = plan_files(spec.declarations)
    known: list[FrozenFile] = []
    if source and is_resumed and _has_same_parameters(source, spec.declarations):
        known = source.files
    elif (source and source.files) or peers.broadcast(any(folder.glob("*"))):
        # Only its checksum shows whether a file exists already.
        known = _run_in_rounds([partial(_describe_file, spec, plan) for plan in plans], folder, peers)

    # What an earlier launch has left goes first, to make room.
    peers.run_on_rank0(lambda: run_dir.prune_frozen(in_use=(file.name for file in known)))
    if known:
        tasks = [partial(_provide_file, spec, file, folder, source) for file in known]
    else:
        tasks = [partial(_write_file, spec, plan, folder) for plan in plans]
        if plans:
            info(f"Storing the frozen weights in {folder}, once for all checkpoints.")
    files = _run_in_rounds(tasks, folder, peers)

    # They are read as any of the run's checkpoints would read them.
    return FrozenWeights(run_dir.checkpoints / checkpoint_name(0), files, spec.declarations)


def _has_same_parameters(stored: FrozenWeights, declarations: Mapping[str, Declaration]) -> bool:
    """Return whether the files hold exactly the model's frozen parameters, none of which has grown since."""
    pieces = list_pieces(stored.files)
    stored_sizes = {name: ranges[-1].stop for name, ranges in pieces.items()}
    sizes = {name: declared.size for name, declared in declarations.items() if declared.frozen}
    return stored_sizes == sizes


def _run_in_rounds(tasks: Sequence[Callable[[], FrozenFile]], folder: Path, peers: Peers) -> list[FrozenFile]:
    """Share the tasks among the ranks, and return all their files. Collective.

    The ranks meet after each file. So no collective waits for long, and the watchdog sees them make progress.
    """

    def run(share: Sequence[Callable[[], FrozenFile]]) -> list[dict[str, Any]]:
        try:
            folder.mkdir(exist_ok=True)
            return [asdict(task()) for task in share]
        except OSError as error:
            raise UserError(
                f"The frozen weights cannot be written to {folder}: {error}. Make room, or choose another run.dir."
            ) from None

    files = []
    for first in range(0, len(tasks), peers.size):
        index = first + peers.rank
        own = peers.run_on_all_ranks(partial(run, tasks[index : index + 1]))
        for share in peers.broadcast(peers.gather(own)):
            files += [FrozenFile(**fields) for fields in share]
    return files


def plan_files(declarations: Mapping[str, Declaration]) -> list[FilePlan]:
    """Cut the frozen parameters into files.

    Each role has files of its own, so that runs which freeze different roles still share those of the experts.
    """
    groups: dict[tuple[Role, bool], dict[str, Declaration]] = defaultdict(dict)
    for name, declared in declarations.items():
        if declared.frozen:
            groups[declared.role, declared.is_packed][name] = declared

    plans = []
    for (_, is_packed), group in groups.items():
        plans += _plan_group(group, is_packed)
    return plans


def _plan_group(group: Mapping[str, Declaration], is_packed: bool) -> list[FilePlan]:
    """Fill one file after another with these parameters. A packed matrix is cut only between its bands."""
    plans: list[FilePlan] = []
    free_bytes = 0
    for name, declared in group.items():
        unit_values = MXFP4_BLOCK * declared.shape[-1] if is_packed else 1
        unit_bytes = count_packed_bytes(unit_values) if is_packed else torch.float32.itemsize
        start = 0
        while start < declared.size:
            if free_bytes < unit_bytes:
                plans.append(FilePlan(is_packed))
                free_bytes = max(FILE_BYTES, unit_bytes)
            units = min(free_bytes // unit_bytes, (declared.size - start) // unit_values)
            stop = start + units * unit_values
            plans[-1].ranges[name] = [start, stop]
            free_bytes -= units * unit_bytes
            start = stop
    return plans


def _describe_file(spec: ModelSpec, plan: FilePlan) -> FrozenFile:
    return FileContent(spec, plan).describe()


def _write_file(spec: ModelSpec, plan: FilePlan, folder: Path) -> FrozenFile:
    return FileContent(spec, plan).write(folder)


def _provide_file(spec: ModelSpec, file: FrozenFile, folder: Path, source: FrozenWeights | None) -> FrozenFile:
    """Put a file into `folder`, unless it is there. It is taken from the verified files of `source` if they have it."""
    target = folder / file.name
    verified = source.locate(file.name) if source and file in source.files else None
    is_verified = verified is not None and target.is_file() and target.samefile(verified)
    if is_verified or not file.find_damage(target):
        return file
    if verified is None:
        return _write_file(spec, FilePlan(file.is_packed, file.ranges), folder)
    link_or_copy(verified, target)
    return file


def link_or_copy(source: Path, target: Path) -> None:
    """Make `target` a hard link to `source`, or a copy where that is not possible. It appears whole or not at all."""
    draft = _draft_path(target.parent)
    try:
        try:
            os.link(source.resolve(), draft)
        except OSError:
            shutil.copyfile(source, draft)
            fsync_path(draft)
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)
    fsync_path(target.parent)


class FileContent:
    """The bytes of one planned file, which are read from the model each time that they are needed."""

    def __init__(self, spec: ModelSpec, plan: FilePlan) -> None:
        self._spec = spec
        self._plan = plan
        self._dtypes = {name: self._choose_dtype(name) for name in plan.ranges}

    def describe(self) -> FrozenFile:
        """Return the name, size and checksum that the file has, without writing it."""
        checksum = hashlib.sha256()
        size = 0
        for data in encode_tensor_file(self._make_layout(), self._iterate_tensors()):
            checksum.update(data)
            size += len(data)
        return self._make_entry(checksum.hexdigest(), size)

    def write(self, folder: Path) -> FrozenFile:
        """Write the file into `folder`. It appears whole or not at all."""
        draft = _draft_path(folder)
        try:
            checksum = write_tensor_file(draft, self._make_layout(), self._iterate_tensors())
            file = self._make_entry(checksum, draft.stat().st_size)
            draft.replace(folder / file.name)
        finally:
            draft.unlink(missing_ok=True)
        fsync_path(folder)
        return file

    def _make_entry(self, checksum: str, size: int) -> FrozenFile:
        return FrozenFile(
            name=frozen_file_name(checksum),
            size=size,
            sha256=checksum,
            ranges=self._plan.ranges,
            is_packed=self._plan.is_packed,
        )

    def _choose_dtype(self, name: str) -> torch.dtype:
        """Return the smallest dtype that holds a parameter's range exactly."""
        if self._plan.is_packed:
            return torch.uint8
        for chunk in self._iterate_chunks(name):
            rounded = chunk.bfloat16().float()
            if not torch.equal(rounded, chunk):
                return torch.float32
        return torch.bfloat16

    def _make_layout(self) -> TensorLayout:
        """Return the dtype and the shape of each of the file's tensors, all of which are flat."""
        kind = PACKED if self._plan.is_packed else WEIGHT
        layout = {}
        for name, dtype in self._dtypes.items():
            length = len(self._list_elements(name))
            layout[f"{kind}/{name}"] = (dtype, (length,))
        return layout

    def _iterate_tensors(self) -> Iterator[Tensor]:
        """Yield the file's tensors on the host, one at a time."""
        for name, dtype in self._dtypes.items():
            length = len(self._list_elements(name))
            tensor = torch.empty(length, dtype=dtype)
            targets = tensor.split(_READ_ELEMENTS)
            for target, chunk in zip(targets, self._iterate_chunks(name), strict=True):
                target.copy_(chunk)
            yield tensor

    def _iterate_chunks(self, name: str) -> Iterator[Tensor]:
        """Read what the file holds of a parameter from the model, a chunk at a time."""
        elements = self._list_elements(name)
        kind = PACKED if self._plan.is_packed else None
        for start in elements[::_READ_ELEMENTS]:
            stop = min(start + _READ_ELEMENTS, elements.stop)
            yield self._spec.read(name, start, stop, kind)

    def _list_elements(self, name: str) -> range:
        """Return the indices of what the file holds of a parameter: of its values, or of its bytes if it is packed."""
        start, stop = self._plan.ranges[name]
        if self._plan.is_packed:
            return range(count_packed_bytes(start), count_packed_bytes(stop))
        return range(start, stop)


def _draft_path(folder: Path) -> Path:
    return folder / f".{uuid.uuid4().hex}{FROZEN_DRAFT_SUFFIX}"
