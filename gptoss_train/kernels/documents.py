"""Document boundaries in a flat run of tokens.

The model has no batch axis. A micro-batch is one run of tokens in which documents lie end to end, as in flash-attn's
"varlen" interface, and `Documents` says where each one begins.
"""

import itertools
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor


def to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """Copy a host tensor to the device without making the host wait."""
    if device.type == "cuda":
        tensor = tensor.pin_memory()
    return tensor.to(device, non_blocking=True)


@dataclass(frozen=True)
class Documents:
    """The lengths of documents that lie end to end, and the tensors that kernels derive from them.

    The lengths stay on the host, so nothing has to be read back from the device.
    """

    lengths: tuple[int, ...]
    device: torch.device

    @cached_property
    def starts(self) -> tuple[int, ...]:
        """The index of each document's first token, followed by the total number of tokens."""
        return (0, *itertools.accumulate(self.lengths))

    @property
    def tokens(self) -> int:
        """The total number of tokens."""
        return self.starts[-1]

    @cached_property
    def longest(self) -> int:
        """The length of the longest document."""
        return max(self.lengths)

    @cached_property
    def cu_seqlens(self) -> Tensor:
        """`starts` as an int32 tensor on the device, which is how flash kernels take it."""
        return to_device(torch.tensor(self.starts, dtype=torch.int32), self.device)

    @cached_property
    def positions(self) -> Tensor:
        """Each token's position in its own document: [tokens]."""
        starts = self.cu_seqlens.long()
        document_start = starts[:-1].repeat_interleave(starts.diff(), output_size=self.tokens)
        return torch.arange(self.tokens, device=self.device) - document_start

    def between(self, start: int, stop: int) -> "Documents":
        """Return the boundaries within tokens start..stop. Of a document that is cut, only the inside part counts."""
        lengths = []
        for begin, end in itertools.pairwise(self.starts):
            overlap = min(end, stop) - max(begin, start)
            if overlap > 0:
                lengths.append(overlap)
        return Documents(tuple(lengths), self.device)
