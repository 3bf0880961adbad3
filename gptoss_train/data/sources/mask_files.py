"""Loss masks and labels that lie in a file of their own beside a binary file of ids, with one value for each id.

datatrove writes `X.ds.loss`. Other writers name such a *sidecar* after the ids: OLMo's `token_ids_part_0.npy` has
`labels_mask_part_0.npy`, and GPT-NeoX's `X_text_document.bin` has `X_label_document.bin`. So two files belong together
if their names differ only in _SIDECAR_WORDS and _QUALIFIER_WORDS.
"""

import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gptoss_train.data.sources.input_file import LocalFile, base_name, open_checked, unreadable_file_error
from gptoss_train.data.sources.token_headers import NUMPY_MAGIC, read_numpy_header
from gptoss_train.errors import UserError

DATATROVE_MASK = ".ds.loss"

# A file is a sidecar if its name has a word from one of these three sets.
_MASK_WORDS = {"mask", "masks", "loss"}
_LABEL_WORDS = {"label", "labels"}
_BOUNDARY_WORDS = {
    "position",
    "positions",
    "offsets",
    "lengths",
    "lens",
    "seqlens",
    "role",
}
_SIDECAR_WORDS = _MASK_WORDS | _LABEL_WORDS | _BOUNDARY_WORDS
# Words that may appear in only one of the two names, and are ignored when the names are compared.
_QUALIFIER_WORDS = {
    "token",
    "tokens",
    "id",
    "ids",
    "input",
    "inputs",
    "text",
    "attention",
    "completion",
    "assistant",
    "target",
    "seq",
    "doc",
    "document",
    "cu",
}

# The types that a mask without a header may have.
_RAW_DTYPES = ("u1", "<u2", "<u4", "<u8")
_VALUES_PER_READ = 2**24


def is_mask_file(name: str) -> bool:
    """Return whether a sidecar holds a mask or labels, as opposed to the documents' boundaries."""
    if name.endswith(DATATROVE_MASK):
        return True
    return not (_MASK_WORDS | _LABEL_WORDS).isdisjoint(_name_words(name))


def match_sidecars(names: Iterable[str]) -> dict[str, list[str]]:
    """Given the binary files of one folder, return the sidecars of each file of ids that has any."""
    ignored_words = _SIDECAR_WORDS | _QUALIFIER_WORDS
    families: dict[tuple[str, ...], list[str]] = defaultdict(list)
    for name in sorted(names):
        distinctive_words = tuple(word for word in _name_words(name) if word not in ignored_words)
        families[distinctive_words].append(name)

    sidecars_by_ids = {}
    for family in families.values():
        sidecars = [name for name in family if not _SIDECAR_WORDS.isdisjoint(_name_words(name))]
        for name in family:
            if sidecars and name not in sidecars:
                sidecars_by_ids[name] = sidecars
    return sidecars_by_ids


def _name_words(name: str) -> list[str]:
    """Split a file's name, without its folder and its extension, into lowercase words."""
    stem = base_name(name).rpartition(".")[0]
    return re.findall(r"[^\W_]+", stem.lower())


@dataclass(frozen=True)
class MaskFile:
    """A loss mask or labels on disk, with one value for each id in a file of token ids.

    Attributes:
        label: Its path or its URL, for messages.
        path: The local file.
        dtype: The type of its values, as NumPy writes it.
        offset: The bytes before the first value.
        count: The number of values.
        has_labels: Whether its values are the ids and -100, as opposed to 1 and 0.
    """

    label: str
    path: str
    dtype: str
    offset: int
    count: int
    has_labels: bool

    def masks_any_token(self) -> bool:
        """Return whether any token is left out of the loss. It stops reading at the first such token."""
        for start in range(0, self.count, _VALUES_PER_READ):
            values = self._read(start, min(_VALUES_PER_READ, self.count - start))
            if not self._to_loss_mask(values).all():
                return True
        return False

    def read_loss_mask(
        self,
        position: int,
        ids: NDArray[np.integer],
    ) -> NDArray[np.bool_]:
        """Return which of `ids` count in the loss. They begin at `position` in their file."""
        values = self._read(position, len(ids))
        loss_mask = self._to_loss_mask(values)
        if self.has_labels and (values != ids)[loss_mask].any():
            raise UserError(f"{self.label} has labels that are neither -100 nor the ids themselves. Write it again.")
        return loss_mask

    def _to_loss_mask(self, values: NDArray[Any]) -> NDArray[np.bool_]:
        """Turn the file's values into flags that are True for each token that is trained on."""
        if self.has_labels:
            # The cast matters, as -100 and -1 wrap around in an unsigned type.
            ignored_labels = np.array([-100, -1]).astype(values.dtype)
            return ~np.isin(values, ignored_labels)
        if ((values != 0) & (values != 1)).any():
            raise UserError(
                f"{self.label} has other values than 0 and 1, and weights are not supported. Write it again."
            )
        return np.asarray(values != 0)

    def _read(self, start: int, count: int) -> NDArray[Any]:
        """Read `count` values, from the one with the index `start` on."""
        byte_offset = self.offset + start * np.dtype(self.dtype).itemsize
        try:
            return np.fromfile(self.path, self.dtype, count, offset=byte_offset)
        except OSError as error:
            raise unreadable_file_error(self.label, error) from None


def open_mask_file(file: LocalFile, label: str, ids_label: str, count: int) -> MaskFile:
    """Open a mask, and refuse one that lacks a value for each id. Without a header, its size tells its type.

    Args:
        file: The mask, or its local copy.
        label: The mask's own path or URL, whose name says whether it holds labels or a 0/1 mask.
        ids_label: The name of the file of ids, for messages.
        count: The number of ids in that file.
    """
    try:
        with open_checked(file) as stream:
            is_numpy = stream.read(len(NUMPY_MAGIC)) == NUMPY_MAGIC
            stream.seek(0)
            header = read_numpy_header(stream, label, kinds="biuf") if is_numpy else None
    except OSError as error:
        raise unreadable_file_error(label, error) from None

    offset = header.header_bytes if header else 0
    candidates = (header.dtype,) if header else _RAW_DTYPES
    dtype = None
    for candidate in candidates:
        if offset + count * np.dtype(candidate).itemsize == file.size:
            dtype = candidate
            break
    if dtype is None:
        raise UserError(
            f"{label} is named as the loss mask of {ids_label}, but does not have a value for each of its {count:,} "
            "ids. Fetch it again. If it is something else, rename it."
        )
    is_named_as_labels = _MASK_WORDS.isdisjoint(_name_words(label)) and not label.endswith(DATATROVE_MASK)
    return MaskFile(
        label=label,
        path=file.real_path,
        dtype=dtype,
        offset=offset,
        count=count,
        has_labels=is_named_as_labels and np.dtype(dtype).itemsize > 1,
    )
