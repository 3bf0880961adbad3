"""Loss masks and labels that lie beside a binary file of ids, with one value for each id.

datatrove writes `X.ds.loss`. Other writers name them after the ids: OLMo's `token_ids_part_0.npy` has
`labels_mask_part_0.npy`, and GPT-NeoX's `X_text_document.bin` has `X_label_document.bin`.
"""

import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gptoss_train.data.sources.headers import read_numpy_header
from gptoss_train.data.sources.input_file import LocalFile, opened, unreadable_file_error
from gptoss_train.errors import UserError

DATATROVE_MASK = ".ds.loss"
_MASK_WORDS = {"mask", "masks", "loss"}
_LABEL_WORDS = {"label", "labels"}
_BOUNDARY_WORDS = {"position", "positions", "offsets", "lengths", "lens", "seqlens", "role"}
_QUALIFIERS = {
    "token", "tokens", "id", "ids", "input", "inputs", "text", "attention", "completion", "assistant", "target",
    "seq", "doc", "document", "cu",
}  # fmt: skip
_SIDE_WORDS = _MASK_WORDS | _LABEL_WORDS | _BOUNDARY_WORDS
_CHUNK_VALUES = 2**24


def _words(name: str) -> list[str]:
    return re.findall(r"[^\W_]+", name.rpartition("/")[2].rpartition(".")[0].lower())


def is_mask(name: str) -> bool:
    """Return whether a side file holds a mask or labels, and not the documents' boundaries."""
    return name.endswith(DATATROVE_MASK) or not (_MASK_WORDS | _LABEL_WORDS).isdisjoint(_words(name))


def side_files(names: Iterable[str]) -> dict[str, list[str]]:
    """Given the binary files of one folder, return for each file of ids the others that describe it."""
    families: dict[tuple[str, ...], list[str]] = defaultdict(list)
    for name in sorted(names):
        families[tuple(word for word in _words(name) if word not in _SIDE_WORDS | _QUALIFIERS)].append(name)
    found: dict[str, list[str]] = {}
    for family in families.values():
        if sides := [name for name in family if not _SIDE_WORDS.isdisjoint(_words(name))]:
            found |= {name: sides for name in family if name not in sides}
    return found


@dataclass(frozen=True)
class Mask:
    label: str  # its path or its URL
    path: str
    dtype: str
    offset: int  # the bytes before the first value
    count: int
    has_labels: bool  # whether its values are ids and -100, and not 1 and 0

    def hides_any(self) -> bool:
        starts = range(0, self.count, _CHUNK_VALUES)
        return not all(
            self._learnt(self._read(start, min(_CHUNK_VALUES, self.count - start))).all() for start in starts
        )

    def read_loss_mask(self, position: int, ids: NDArray[np.integer]) -> NDArray[np.bool_]:
        """Return which of `ids` are predicted. They begin at `position` in their file."""
        values = self._read(position, len(ids))
        learnt = self._learnt(values)
        if self.has_labels and (values != ids)[learnt].any():
            raise UserError(f"{self.label} has labels that are neither -100 nor the ids themselves. Write it again.")
        return learnt

    def _learnt(self, values: NDArray[Any]) -> NDArray[np.bool_]:
        if self.has_labels:
            return ~np.isin(values, np.array([-100, -1]).astype(values.dtype))  # they wrap around in unsigned types
        if ((values != 0) & (values != 1)).any():
            raise UserError(
                f"{self.label} has other values than 0 and 1, and weights cannot be heeded. Write it again."
            )
        return np.asarray(values != 0)

    def _read(self, start: int, count: int) -> NDArray[Any]:
        try:
            return np.fromfile(self.path, self.dtype, count, offset=self.offset + start * np.dtype(self.dtype).itemsize)
        except OSError as error:
            raise unreadable_file_error(self.label, error) from None


def open_mask(file: LocalFile, label: str, ids_label: str, count: int) -> Mask:
    """Open the mask of a file that has `count` ids. Without a header, its size tells its type."""
    try:
        with opened(file) as stream:
            is_numpy = stream.read(6) == b"\x93NUMPY"
            stream.seek(0)
            header = read_numpy_header(stream, label, "biuf") if is_numpy else None
    except OSError as error:
        raise unreadable_file_error(label, error) from None
    offset = header.size if header else 0
    choices = [header.dtype] if header else ["u1", "<u2", "<u4", "<u8"]
    dtype = next((each for each in choices if offset + count * np.dtype(each).itemsize == file.size), None)
    if dtype is None:
        raise UserError(
            f"{label} is named as the loss mask of {ids_label}, but does not have a value for each of its {count:,} "
            "ids. Fetch it again. If it is something else, rename it."
        )
    has_labels = _MASK_WORDS.isdisjoint(_words(label)) and not label.endswith(DATATROVE_MASK)
    return Mask(label, file.real, dtype, offset, count, has_labels and np.dtype(dtype).itemsize > 1)
