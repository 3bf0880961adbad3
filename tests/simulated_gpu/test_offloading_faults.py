"""The simulated GPU catches each mistake that offloading could make with its stream and its buffers."""

import contextlib
from unittest import mock

import pytest
import torch

from gptoss_train.model.offload import OffloadedStash, Offloader
from tests.gpu.test_offloading import CHECKPOINTED, model_on_device
from tests.simulated_gpu.test_rules import collecting_faults
from tests.support.pieces import run_pass


def copy_with_no_wait_for_the_tensor(offloader):
    return mock.patch.object(offloader.stream, "wait_stream", lambda stream: None)


def use_with_no_wait_for_the_copy(offloader):
    return mock.patch.object(torch.cuda.current_stream(), "wait_event", lambda event: None)


def device_memory_freed_too_early(offloader):
    return mock.patch.object(OffloadedStash, "__exit__", lambda stash, *_: stash._leaving.clear())


def page_reused_by_a_second_stream(offloader):
    """A page is free once its copy is queued, but only for the stream that it is queued on."""
    real = Offloader.open_stash

    def open_stash(self, layer):
        self.stream = torch.cuda.Stream() if layer == 0 else self.stream
        return real(self, layer)

    stack = contextlib.ExitStack()
    stack.enter_context(mock.patch.object(Offloader, "open_stash", open_stash))
    stack.enter_context(mock.patch.object(torch.cuda.current_stream(), "wait_event", lambda event: None))
    return stack


def faults_of_two_passes(plant):
    model, offloader = model_on_device(2), Offloader(torch.device("cuda"))
    with collecting_faults() as found, globals()[plant](offloader):
        for _ in range(2):
            run_pass(model, [40], offloader=offloader, **CHECKPOINTED)
    return "\n".join(found)


@pytest.mark.parametrize(
    ("plant", "fault"),
    [
        (copy_with_no_wait_for_the_tensor, "reads in copy_ at model/offload.py"),
        (use_with_no_wait_for_the_copy, "writes in copy_ at model/offload.py"),
        (device_memory_freed_too_early, "may reuse memory that was freed"),
        (page_reused_by_a_second_stream, "use the same pinned memory"),
    ],
)
def test_a_fault_that_is_planted_in_offloading_is_caught(simulated_ranks, plant, fault):
    (found,) = simulated_ranks(1, faults_of_two_passes, plant=plant.__name__)
    assert fault in found
