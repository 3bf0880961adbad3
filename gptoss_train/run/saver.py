"""Saving in the background. Each rank writes its own share, and one rename commits the whole."""

import shutil
import socket
import time
import uuid
from collections.abc import Iterator
from concurrent.futures import Future
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from gptoss_train.background import finishes_within, run_in_background
from gptoss_train.checkpoint.manifest import MANIFEST_FILE, Manifest, StoredFile, file_sha256
from gptoss_train.checkpoint.store import ParamShard
from gptoss_train.checkpoint.tensor_file import write_tensor_file
from gptoss_train.data.tokenizer.core import Tokenizer
from gptoss_train.distributed.peers import Peers
from gptoss_train.files import fsync_path, write_atomically
from gptoss_train.run.directory import UNFINISHED_SUFFIX, _CheckpointDir, checkpoint_name


@dataclass(frozen=True)
class SaveOutcome:
    """How a save ended. It is the same on every rank, apart from the times."""

    step: int
    folder: Path
    error: str | None
    paused_seconds: float
    total_seconds: float


class Saver:
    def __init__(
        self, run_dir: _CheckpointDir, shares: list[ParamShard], tokenizer: Tokenizer, keep: int, peers: Peers
    ) -> None:
        self._run_dir = run_dir
        self._checkpoints = run_dir.checkpoints
        self._tokenizer = tokenizer
        self._keep = keep
        self._peers = peers
        self._launch = peers.broadcast(uuid.uuid4().hex[:8])
        self._ranges = {share.name: [share.start, share.stop] for share in shares}
        self._live: dict[str, Tensor] = {}
        self._host: dict[str, Tensor] = {}
        for share in shares:
            for kind, tensor in share.tensors.items():
                key = f"{kind}/{share.name}"
                if share.frozen:
                    self._host[key] = tensor
                else:  # claimed now, so that a host that is too small fails at the start and not at the first save
                    self._live[key], self._host[key] = tensor, torch.zeros(len(tensor), pin_memory=tensor.is_cuda)
        self.share_bytes = sum(copy.nbytes for copy in self._host.values())
        self._moved_at, self._writing_to = 0.0, ""
        self._pending: Future[SaveOutcome] | None = None

    def start(self, step: int, header: Manifest) -> None:
        """Copy the state to host memory, and return while it is written. Call `finish` before starting again.

        `header` lacks only its files.
        """
        began = time.monotonic()
        for key, live in self._live.items():
            self._host[key].copy_(live, non_blocking=True)
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        paused = time.monotonic() - began

        def save() -> SaveOutcome:
            folder = self._checkpoints / checkpoint_name(step)
            error = self._write(folder, header)
            return SaveOutcome(step, folder, error, paused, time.monotonic() - began)

        self._move(self._checkpoints)
        self._pending = run_in_background(save, "checkpoint")

    @property
    def busy(self) -> bool:
        return self._pending is not None and not self._pending.done()

    def silence(self) -> tuple[float, str]:
        """For how long the save has not moved, and the path that it is at: none while it waits for other ranks."""
        return time.monotonic() - self._moved_at if self.busy else 0.0, self._writing_to

    def ends_within(self, seconds: float) -> bool:
        return self._pending is None or finishes_within(self._pending, seconds)

    def finish(self) -> SaveOutcome | None:
        """Wait for the outcome of the last save. It is given once."""
        if self._pending is None:
            return None
        pending, self._pending = self._pending, None
        return pending.result()

    def _write(self, folder: Path, header: Manifest) -> str | None:
        draft = folder.with_name(f"{folder.name}{UNFINISHED_SUFFIX}{self._launch}")
        if self._peers.rank == 0 and self._keep == 1:  # what the last save spared, so that no more than two exist
            self._run_dir.prune(self._keep, upcoming=header)
        try:
            receipt = asdict(self._write_share(draft))
        except OSError as failure:
            receipt = {
                "error": f"rank {self._peers.rank} could not write to {draft} on {socket.gethostname()}: {failure}"
            }
        self._move(None)
        receipts = self._peers.gather(receipt)
        error = None
        if self._peers.rank == 0:
            self._move(folder)
            if error := self._commit(draft, folder, header, receipts):
                shutil.rmtree(draft, ignore_errors=True)  # on a full disk, this gives the space back
            else:
                self._move(self._checkpoints)
                self._run_dir.prune(self._keep)
        self._move(None)
        return self._peers.broadcast(error)

    def _move(self, path: Path | None) -> None:
        self._moved_at, self._writing_to = time.monotonic(), str(path or "")

    def _write_share(self, draft: Path) -> StoredFile:
        draft.mkdir(parents=True, exist_ok=True)
        path = draft / f"rank-{self._peers.rank:05d}.safetensors"
        layout = {key: (tensor.dtype, tuple(tensor.shape)) for key, tensor in self._host.items()}

        def tensors() -> Iterator[Tensor]:
            for tensor in self._host.values():
                yield tensor
                self._move(path)

        self._move(path)
        checksum = write_tensor_file(path, layout, tensors())
        return StoredFile(path.name, path.stat().st_size, checksum, self._ranges)

    def _commit(self, draft: Path, folder: Path, header: Manifest, receipts: list[dict[str, Any]]) -> str | None:
        if errors := [receipt["error"] for receipt in receipts if "error" in receipt]:
            return errors[0]
        manifest = replace(header, files=[StoredFile(**receipt) for receipt in receipts])
        if uncovered := manifest.uncovered():
            return f"the ranks' shares do not cover {', '.join(uncovered[:3])}"
        try:
            self._tokenizer.save(draft)
            for path in sorted(draft.glob("tokenizer*")):
                fsync_path(path)
                manifest.files.append(StoredFile(path.name, path.stat().st_size, file_sha256(path), {}))
            write_atomically(draft / MANIFEST_FILE, manifest.to_text())
            draft.rename(folder)
            fsync_path(self._checkpoints)
        except OSError as failure:
            return f"could not commit {draft}: {failure}"
        return None
