"""Orthogonalising matrices whose parts lie on several ranks. Each goes to its owner, and comes back."""

from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from gptoss_train.optim.muon import orthogonalise
from gptoss_train.optim.ownership import Assignment
from gptoss_train.optim.update import Piece


class Orthogonaliser:
    """For one of ZeRO's flat tensors. Every rank calls it at the same point of a step."""

    def __init__(
        self, assignments: Sequence[Assignment], pieces: Sequence[Piece], device: torch.device, dtype: torch.dtype
    ) -> None:
        rank, ranks = dist.get_rank(), range(dist.get_world_size())
        self._device, self._dtype = device, dtype
        origins = {piece.name: piece.offset - piece.start for piece in pieces}  # where its first value would lie
        cut = [each for each in assignments if len(each.spans) > 1]
        self._exchanges = bool(cut)
        self._whole = [
            (each.slab, origins[each.name] + each.slab.start)
            for each in assignments
            if len(each.spans) == 1 and each.owner == rank
        ]
        # For each other rank: the places in the flat tensor that go to it, and those in the owned slabs that it fills.
        sent: list[list[slice]] = [[] for _ in ranks]
        received: list[list[slice]] = [[] for _ in ranks]
        self._owned, self._owned_size = [], 0
        for each in cut:
            for start, stop, holder in each.spans:
                if holder == rank:
                    sent[each.owner].append(slice(origins[each.name] + start, origins[each.name] + stop))
                if each.owner == rank:
                    origin = self._owned_size - each.slab.start
                    received[holder].append(slice(origin + start, origin + stop))
            if each.owner == rank:
                self._owned.append((each.slab, self._owned_size))
                self._owned_size += each.slab.size
        self._sent, self._received = sent, received

    def __call__(self, flat: Tensor) -> None:
        """In place. Under offload `flat` is on the host, and the work is still the device's."""
        owned = torch.empty(self._owned_size, device=self._device, dtype=self._dtype)
        if self._exchanges:
            self._move(flat, self._sent, owned, self._received)
        matrices = [
            matrix
            for values, places in ((flat, self._whole), (owned, self._owned))
            for slab, start in places
            for matrix in slab.matrices(values[start : start + slab.size])
        ]
        orthogonalise(matrices, self._device, self._dtype)
        if self._exchanges:
            self._move(owned, self._received, flat, self._sent)

    def _move(self, source: Tensor, taken: list[list[slice]], target: Tensor, filled: list[list[slice]]) -> None:
        outgoing, send, parts = self._buffer(taken)
        for place, part in parts:
            part.copy_(source[place])
        incoming, receive, parts = self._buffer(filled)
        dist.all_to_all_single(incoming, outgoing, receive, send)
        for place, part in parts:
            target[place].copy_(part)

    def _buffer(self, by_rank: list[list[slice]]) -> tuple[Tensor, list[int], list[tuple[slice, Tensor]]]:
        """Room for these places end to end, each rank's count of values, and each place with its part of the room."""
        counts = [sum(place.stop - place.start for place in places) for places in by_rank]
        buffer = torch.empty(sum(counts), device=self._device, dtype=self._dtype)
        places = [place for places in by_rank for place in places]
        parts = buffer.split([place.stop - place.start for place in places]) if places else ()
        return buffer, counts, list(zip(places, parts, strict=True))
