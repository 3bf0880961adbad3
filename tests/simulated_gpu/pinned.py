"""Asynchronous copies between pinned memory and the device, which are in flight until the host waits for them.

The target of a download holds NaN until then, and the source of an upload must not change. Two copies that use the
same bytes must be ordered, unless both only read them.
"""

import functools

import torch

from tests.simulated_gpu import streams
from tests.simulated_gpu.faults import call_site, report
from tests.simulated_gpu.races import address_range

_in_flight = []


class _Transfer:
    def __init__(self, pinned, values):
        stream = streams.current_stream()
        self.stream_id = stream.id
        self.tick = stream.clock[stream.id]
        self.pinned = pinned.data  # which autograd does not watch
        self.values = values.detach().clone()
        self.origin = call_site()

    def overlaps(self, tensor):
        start, stop = address_range(self.pinned)
        other_start, other_stop = address_range(tensor)
        return start < other_stop and other_start < stop

    def precedes(self, clock):
        return clock.covers(self.stream_id, self.tick)


class _Download(_Transfer):
    def hide(self):
        self.pinned.fill_(torch.nan if self.pinned.is_floating_point() else 1)

    def finish(self):
        self.pinned.copy_(self.values)


class _UploadOfDownload(_Transfer):
    """Its source is hidden from the host, so there is nothing to compare."""

    def finish(self):
        pass


class _Upload(_Transfer):
    def finish(self):
        if not torch.equal(self.pinned.nan_to_num(), self.values.nan_to_num()):
            report(f"race: the host changes pinned memory while the copy at {self.origin} reads it")


def download(pinned, values):
    """Starts a copy to the host. `values` is the host alias of its source."""
    with streams.lock:
        _report_unordered(pinned, _Transfer)
        for earlier in _earlier_transfers(pinned):
            earlier.finish()
            _in_flight.remove(earlier)
        transfer = _Download(pinned, values)
        transfer.hide()
        _in_flight.append(transfer)


def upload(target, pinned):
    """Starts a copy to the device. `target` is the host alias of its target."""
    with streams.lock:
        _report_unordered(pinned, _Download)
        # The device sees what it has itself written to pinned memory, which the host does not yet.
        downloads = [each for each in _earlier_transfers(pinned) if isinstance(each, _Download)]
        for earlier in downloads:
            earlier.finish()
        target.copy_(pinned)
        if downloads:
            for earlier in downloads:
                earlier.hide()
            _in_flight.append(_UploadOfDownload(pinned, pinned))
        else:
            _in_flight.append(_Upload(pinned, pinned))


def _report_unordered(pinned, kind):
    """Reports the transfers of this kind, and of the same memory, that the current stream may overtake."""
    clock = streams.current_stream().clock
    for other in _in_flight:
        if isinstance(other, kind) and not other.precedes(clock) and other.overlaps(pinned):
            report(f"race: the copies at {call_site()} and at {other.origin} use the same pinned memory")


def _earlier_transfers(pinned):
    """Returns the transfers of the same memory that the current stream is sure to have finished."""
    clock = streams.current_stream().clock
    return [each for each in _in_flight if each.precedes(clock) and each.overlaps(pinned)]


def _finish_awaited_transfers():
    for transfer in [each for each in _in_flight if each.precedes(streams.finished)]:
        _in_flight.remove(transfer)
        transfer.finish()


def _watching_downloads(read):
    @functools.wraps(read)
    def checked(tensor, *args, **kwargs):
        if tensor.is_cpu and type(tensor) is torch.Tensor and tensor.numel():
            for transfer in list(_in_flight):
                if isinstance(transfer, _Download) and transfer.overlaps(tensor):
                    report(f"race: the host reads pinned memory at {call_site()}, before the copy at {transfer.origin}")
        return read(tensor, *args, **kwargs)

    return checked


def install():
    streams.after_host_wait.append(_finish_awaited_transfers)
    # Values that leave torch may be written to a file, where nobody would see that they are NaN.
    torch.Tensor.numpy = _watching_downloads(torch.Tensor.numpy)
