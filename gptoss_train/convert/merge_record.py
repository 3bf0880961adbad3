"""The record of which matrices of an export have had an adapter merged into them.

Such a matrix lies close to the grid that its base was stored on, so rounding it to the nearest value can undo the
adapter. The record lets a later conversion treat it with the same care as the merge itself. It lies in the metadata of
every weights file.
"""

from collections.abc import Set
from pathlib import Path

from safetensors import safe_open

# The value under this key is our names of the matrices, with spaces between them.
_KEY = "merged_adapters_v1"


def record_merged(names: Set[str]) -> dict[str, str]:
    """Return the metadata that records some matrices as merged. It is empty if there are none."""
    return {_KEY: " ".join(sorted(names))} if names else {}


def read_merged(weights_file: Path) -> frozenset[str]:
    """Return the matrices that a weights file records as merged."""
    with safe_open(weights_file, "pt") as file:
        metadata = file.metadata() or {}
    return frozenset(metadata.get(_KEY, "").split())
