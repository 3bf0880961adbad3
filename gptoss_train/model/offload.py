"""Where a checkpointed block's tensors wait for its backward pass: on the device, or in pinned host memory.

Each block has a *stash* for each pass. An offloaded one copies on a stream of its own, while the block computes:

    forward:   a tensor's copy to the host starts when it is put, and the block's end waits for all the copies
    backward:  the next block's backward pass starts the copies back, and the first `take` waits for them

Only the streams wait, and never the host. A device tensor is held until the compute stream has waited for its copy, so
`record_stream` is not needed, and the memory in use does not depend on how far the host runs ahead.
"""

import weakref
from collections import defaultdict
from collections.abc import Hashable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

# torch rounds a pinned block up to a power of two, so a large tensor is spread over pages of this size.
PAGE_BYTES = 2**25


class Stash:
    """Named lists of tensors that stay on their device. They are put inside a `with` block, and each is taken once."""

    def __init__(self) -> None:
        self._tensors: dict[Hashable, list[Tensor]] = {}

    def __enter__(self) -> "Stash":
        return self

    def __exit__(self, *_: object) -> None:
        pass

    def put(self, name: Hashable, *tensors: Tensor) -> None:
        """Keep the values of these tensors, which must not change afterwards."""
        self._tensors[name] = [tensor.detach() for tensor in tensors]

    def take(self, name: Hashable) -> list[Tensor]:
        """Return the tensors of this name on the device, and forget them."""
        if name not in self._tensors:
            raise RuntimeError("A layer that is offloaded or runs in pieces allows only one backward pass.")
        return self._tensors.pop(name)

    def prefetch_earlier(self) -> None:
        """Start to bring the previous block's stash to the device, since its backward pass comes next."""


@dataclass(frozen=True)
class _HostCopy:
    """A tensor's bytes in pinned pages, of which the last may be partly used."""

    shape: torch.Size
    dtype: torch.dtype
    pages: list[Tensor]


class Offloader:
    """The stream and the pinned pages that all of a model's passes share.

    Pinning is slow, so pages are used again. Only this one stream touches them, so a page is free as soon as the copy
    out of it has been queued. The pages of a pass that is abandoned go back to torch, whose allocator waits for them.
    """

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.stream = torch.cuda.Stream(device)
        self._free_pages: dict[int, list[Tensor]] = defaultdict(list)
        # The reference is weak, so that a stash goes when its pass's autograd graph does.
        self._newest: weakref.ref[OffloadedStash] | None = None

    def open_stash(self, layer: int) -> "OffloadedStash":
        """Return an empty stash for a block. The blocks of a pass must ask in order."""
        earlier = self._newest() if self._newest and layer > 0 else None
        stash = OffloadedStash(self, earlier)
        self._newest = weakref.ref(stash)
        return stash

    def copy_to_host(self, tensor: Tensor) -> _HostCopy:
        """Queue the copy of a contiguous tensor into free pages."""
        pages = []
        for piece in _split_bytes(tensor):
            pages.append(self._get_page(len(piece)))
            with torch.cuda.stream(self.stream):
                pages[-1][: len(piece)].copy_(piece, non_blocking=True)
        return _HostCopy(tensor.shape, tensor.dtype, pages)

    def copy_to_device(self, source: _HostCopy, target: Tensor) -> None:
        """Queue the copy of a tensor's pages into `target`, and free them."""
        for piece, page in zip(_split_bytes(target), source.pages, strict=True):
            with torch.cuda.stream(self.stream):
                piece.copy_(page[: len(piece)], non_blocking=True)
            self._free_pages[len(page)].append(page)

    def _get_page(self, size: int) -> Tensor:
        """Return a free page whose size is the first power of two that holds `size` bytes."""
        size = 1 << (size - 1).bit_length()
        if self._free_pages[size]:
            return self._free_pages[size].pop()
        return torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=True)


class OffloadedStash(Stash):
    """A stash whose tensors are on the host from the end of its `with` block until they are prefetched."""

    def __init__(self, offloader: Offloader, earlier: "OffloadedStash | None") -> None:
        super().__init__()
        self._offloader = offloader
        self._earlier = earlier
        self._compute_stream = torch.cuda.current_stream(offloader.device)
        self._on_host: dict[Hashable, list[_HostCopy]] = {}
        # The tensors whose copies to the host the compute stream has not yet waited for.
        self._leaving: list[Tensor] = []
        # Makes the compute stream wait for the copies back. It acts only once.
        self._wait_for_arrival: weakref.finalize | None = None

    def __exit__(self, *_: object) -> None:
        """Wait for the copies to the host, also after an error, and let go of the device's tensors."""
        self._compute_stream.wait_stream(self._offloader.stream)
        self._leaving.clear()

    def put(self, name: Hashable, *tensors: Tensor) -> None:
        """Start to copy these tensors to the host, once the work that is queued has produced them."""
        sources = [tensor.detach().contiguous() for tensor in tensors]
        self._leaving += sources
        self._offloader.stream.wait_stream(self._compute_stream)
        self._on_host[name] = [self._offloader.copy_to_host(source) for source in sources]

    def take(self, name: Hashable) -> list[Tensor]:
        """Return the tensors of this name on the device, and forget them."""
        self._prefetch()
        assert self._wait_for_arrival is not None
        self._wait_for_arrival()
        return super().take(name)

    def prefetch_earlier(self) -> None:
        """Start to bring the previous block's stash to the device, since its backward pass comes next."""
        if self._earlier:
            self._earlier._prefetch()
            self._earlier = None

    def _prefetch(self) -> None:
        """Start to copy everything back to the device, unless that has been done."""
        if self._wait_for_arrival is not None:
            return
        offloader = self._offloader
        for name, copies in self._on_host.items():
            self._tensors[name] = [
                torch.empty(copy.shape, dtype=copy.dtype, device=offloader.device) for copy in copies
            ]
        # Work that is queued may still use the memory that these tensors have been given.
        offloader.stream.wait_stream(self._compute_stream)
        for name, copies in self._on_host.items():
            for copy, target in zip(copies, self._tensors[name], strict=True):
                offloader.copy_to_device(copy, target)
        self._on_host.clear()

        # If the backward pass fails, the wait still comes before the tensors are freed. Otherwise a late copy could
        # overwrite whatever gets their memory next.
        arrival = offloader.stream.record_event()
        self._wait_for_arrival = weakref.finalize(self, self._compute_stream.wait_event, arrival)
        self._wait_for_arrival.atexit = False


def _split_bytes(tensor: Tensor) -> Iterator[Tensor]:
    """Yield views of a contiguous tensor's bytes, one for each page."""
    flat = tensor.view(-1).view(torch.uint8)
    for start in range(0, len(flat), PAGE_BYTES):
        yield flat[start : start + PAGE_BYTES]
