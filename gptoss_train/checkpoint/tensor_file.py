"""Writing a safetensors file one tensor at a time.

The library's own writer needs every tensor at once. It also gives neither a checksum nor the operating system's error
when the disk is full.
"""

import hashlib
import json
import math
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import BinaryIO

import torch
from torch import Tensor

# The dtype and the shape of each tensor, by name and in the order of the file.
TensorLayout = Mapping[str, tuple[torch.dtype, tuple[int, ...]]]

_DTYPE_NAMES = {torch.float32: "F32", torch.bfloat16: "BF16", torch.uint8: "U8"}
_HEADER_ALIGNMENT = 8

# A single sync at the end could take so long that a slow disk would pass for a stalled one.
_BYTES_BETWEEN_SYNCS = 2**30


def write_tensor_file(
    path: Path,
    layout: TensorLayout,
    tensors: Iterable[Tensor],
    metadata: Mapping[str, str] | None = None,
) -> str:
    """Write host tensors, which come in the order of `layout`, and sync the file. Returns the file's SHA-256."""
    header = _encode_header(layout, metadata or {})
    checksum = hashlib.sha256(header)
    synced_bytes = 0
    with path.open("wb") as file:
        file.write(header)
        for (name, expected), tensor in zip(layout.items(), tensors, strict=True):
            shape = tuple(tensor.shape)
            if (tensor.dtype, shape) != expected:
                raise ValueError(f"{name} is {tensor.dtype} {shape}, not {expected}")

            raw_bytes = tensor.contiguous().flatten().view(torch.uint8)
            data = raw_bytes.numpy().data
            file.write(data)
            checksum.update(data)
            if file.tell() - synced_bytes >= _BYTES_BETWEEN_SYNCS:
                _sync(file)
                synced_bytes = file.tell()
        _sync(file)
    return checksum.hexdigest()


def _encode_header(layout: TensorLayout, metadata: Mapping[str, str]) -> bytes:
    """Return all that precedes the tensors' bytes: the length of the JSON header, and that header with its padding."""
    header: dict[str, object] = {"__metadata__": {"format": "pt", **metadata}}
    start = 0
    for name, (dtype, shape) in layout.items():
        stop = start + math.prod(shape) * dtype.itemsize
        header[name] = {
            "dtype": _DTYPE_NAMES[dtype],
            "shape": shape,
            "data_offsets": [start, stop],
        }
        start = stop

    text = json.dumps(header).encode()
    padding = -len(text) % _HEADER_ALIGNMENT
    text += b" " * padding
    return len(text).to_bytes(8, "little") + text


def _sync(file: BinaryIO) -> None:
    file.flush()
    os.fsync(file.fileno())
