"""The simulated GPU passes what CUDA allows, and catches each kind of fault, also when it is planted in the product."""

import contextlib
import os
import subprocess
import sys
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from gptoss_train.distributed import expert_parallel as experts
from gptoss_train.distributed.mesh import Mesh
from tests.gpu.runs import ON_GPU, SPLIT
from tests.simulated_gpu import faults
from tests.support.ranks import ROOT, environment
from tests.support.runs import TinyRun, command

SIMULATE = [sys.executable, "-m", "tests.simulated_gpu"]


@contextlib.contextmanager
def collecting_faults():
    """Takes the faults of a block out of the report, so that the pool of ranks lives on."""
    found = []
    faults.report.cache_clear()
    with mock.patch.object(faults, "append_to_file", found.append):
        yield found
        torch.cuda.synchronize()
    faults.report.cache_clear()


def faults_of(snippet):
    names = {"torch": torch, "side": torch.cuda.Stream(), "main": torch.cuda.current_stream()}
    names |= {"x": torch.ones(4, device="cuda"), "pinned": torch.zeros(4, pin_memory=True)}
    torch.cuda.synchronize()
    with collecting_faults() as found, contextlib.suppress(RuntimeError):
        exec(snippet, names)
    return found


ON_SIDE = "with torch.cuda.stream(side):"
WRONG_AND_RIGHT = {
    "read of another stream's result": (
        f"{ON_SIDE} x.add_(1)\nx.sum()", "race: stream 0 reads in sum",
        f"{ON_SIDE} x.add_(1)\nmain.wait_stream(side)\nx.sum()",
    ),
    "write to what another stream reads": (
        f"{ON_SIDE} x[:3].sum()\nx[2:].zero_()", "race: stream 0 writes",
        f"{ON_SIDE} x[:2].sum()\nx[2:].zero_()",
    ),
    "event that was recorded too early": (
        f"done = side.record_event()\n{ON_SIDE} x.add_(1)\ndone.wait()\nx.sum()", "race",
        f"{ON_SIDE} x.add_(1)\ndone = side.record_event()\ndone.wait()\nx.sum()",
    ),
    "memory freed while in use": (
        f"{ON_SIDE} x.sum()\ndel x\ntorch.ones(4, device='cuda')", "may reuse memory",
        f"{ON_SIDE} x.sum()\nx.record_stream(side)\ndel x\ntorch.ones(4, device='cuda')",
    ),
    "early read of a download": (
        "pinned.copy_(x, non_blocking=True)\npinned.numpy()", "the host reads pinned memory",
        "pinned.copy_(x, non_blocking=True)\nassert pinned.isnan().all()\nmain.synchronize()\nassert pinned.sum() == 4",
    ),
    "early change of an upload": (
        "x.copy_(pinned, non_blocking=True)\npinned.fill_(2)", "the host changes pinned memory",
        "x.copy_(pinned, non_blocking=True)\nx.sum().item()\npinned.fill_(2)",
    ),
    "pinned memory reused during its upload": (
        f"{ON_SIDE} x[:2].copy_(pinned[:2], non_blocking=True)\npinned[:2].copy_(x[2:], non_blocking=True)",
        "use the same pinned memory",
        f"{ON_SIDE} x[:2].copy_(pinned[:2], non_blocking=True)\npinned[2:].copy_(x[2:], non_blocking=True)",
    ),
    "host tensor in a kernel": ("x + torch.ones(4)", "Expected all tensors", "x + torch.tensor(1.0)"),
    "two devices": ("x + x.to('cuda:1')", "Expected all tensors", "x + x.to('cuda:1').to(x.device)"),
    "host generator": (
        "x.normal_(generator=torch.Generator())", "generator", "x.normal_(generator=torch.Generator('cuda'))",
    ),
}  # fmt: skip


@pytest.mark.parametrize(("wrong", "fault", "right"), WRONG_AND_RIGHT.values(), ids=WRONG_AND_RIGHT)
def test_a_fault_is_caught_and_its_mended_form_is_not(simulated_ranks, wrong, fault, right):
    ((found,),) = simulated_ranks(1, faults_of, snippet=wrong)
    assert fault in found
    assert simulated_ranks(1, faults_of, snippet=right) == [[]]


def bytes_counted():
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    kept = torch.empty(1000, device="cuda")
    torch.zeros(500, dtype=torch.bfloat16, device="cuda")
    with pytest.raises(torch.OutOfMemoryError):
        torch.empty(80 * 2**30, dtype=torch.uint8, device="cuda")
    return torch.cuda.memory_allocated() - before, torch.cuda.max_memory_allocated() - before, bool(kept.isnan().all())


def test_bytes_are_counted_and_limited_and_fresh_ones_are_nan(simulated_ranks):
    assert simulated_ranks(1, bytes_counted) == [[4000, 5000, True]]


def saved_and_beyond_the_last_device():
    with pytest.raises(RuntimeError, match="invalid device ordinal"):
        torch.ones(1, device=f"cuda:{torch.cuda.device_count()}")
    return torch.arange(3, dtype=torch.uint8, device="cuda").untyped_storage().cpu().tolist()


def test_a_storage_can_be_copied_as_torch_save_does_and_a_missing_device_is_refused(simulated_ranks):
    assert simulated_ranks(1, saved_and_beyond_the_last_device) == [[0, 1, 2]]


@contextlib.contextmanager
def save_with_no_sync():
    from gptoss_train.run import saver

    real = saver.Saver.start

    def start(*arguments):
        with mock.patch.object(torch.cuda, "synchronize", lambda: None):
            real(*arguments)

    with mock.patch.object(saver.Saver, "start", start):
        yield


def overlap_with_no_wait():
    return mock.patch.object(experts._AllToAllTransfer, "_wait", lambda self: None)


def host_tensor_for_nccl():
    def any_raised(mesh, *flags):
        dist.all_reduce(total := torch.tensor(flags, dtype=torch.int32))
        return total.bool().tolist()

    return mock.patch.object(Mesh, "any", any_raised)


def faults_of_a_run(arguments, plant):
    with collecting_faults() as found, contextlib.suppress(RuntimeError):
        command("train", arguments, [__name__, plant])
    return "\n".join(found)


@pytest.mark.parametrize(
    ("plant", "count", "fault"),
    [
        (save_with_no_sync, 1, "race: the host reads pinned memory at checkpoint/store.py"),
        (overlap_with_no_wait, 2, "writes in all"),
        (host_tensor_for_nccl, 2, "NCCL's allreduce got a host tensor"),
    ],
    ids=["save", "overlap", "host tensor"],
)
def test_a_fault_that_is_planted_in_training_is_caught(simulated_ranks, corpus_file, tmp_path, plant, count, fault):
    layout = SPLIT if count > 1 else ()
    arguments = TinyRun(None, corpus_file, tmp_path / "run").arguments(*ON_GPU, *layout, "run.stop_at_step=1")
    for found in simulated_ranks(count, faults_of_a_run, arguments=arguments, plant=plant.__name__):
        assert fault in found


def hide_a_mix_up():
    with contextlib.suppress(RuntimeError):
        torch.ones(2, device="cuda") + torch.ones(2)


def test_a_fault_fails_the_test_even_if_the_code_catches_its_error(simulated_ranks):
    with pytest.raises(AssertionError, match="Expected all tensors to be on cuda:0"):
        simulated_ranks(1, hide_a_mix_up)


RACE_AND_EXIT = """
import os, torch
x = torch.ones(4, device="cuda")
print(torch.cuda.device_count(), torch.cuda.get_device_name(), torch.cuda.mem_get_info()[1], flush=True)
with torch.cuda.stream(torch.cuda.Stream()):
    x.sum()
os._exit(0)
"""


def test_the_command_fails_after_a_race_whatever_the_programs_own_status(simulated_gpu):
    arguments = ["--model", "a100", "--memory-gib", "1", "3", sys.executable, "-c", RACE_AND_EXIT]
    done = subprocess.run([*SIMULATE, *arguments], env=environment(), capture_output=True, text=True)
    assert done.stdout == f"3 Simulated A100 {2**30}\n"
    assert done.returncode == 1 and "found 1 fault(s):\n  race: stream 1 reads in sum at <string>:6" in done.stderr
    assert subprocess.run([*SIMULATE, "1", "sh", "-c", "exit 7"], env=environment()).returncode == 7


@pytest.mark.parametrize(("options", "outcome"), [([], "1 skipped"), (["--require-simulated-gpu"], "1 error")])
def test_without_a_compiler_the_tests_skip_and_say_why_unless_they_are_required(tmp_path, options, outcome):
    (tmp_path / "no_shim.py").write_text(
        "from pathlib import Path\nfrom tests.simulated_gpu import launch\nlaunch.shim_path = lambda: Path('missing')\n"
    )
    test = f"{__file__}::test_bytes_are_counted_and_limited_and_fresh_ones_are_nan"
    pytest_command = [sys.executable, "-m", "pytest", "-p", "no_shim", "-p", "no:cacheprovider", "-rs", test, *options]
    variables = environment(CXX="no-such-g++", PYTHONPATH=f"{ROOT}{os.pathsep}{tmp_path}")
    out = subprocess.run(pytest_command, env=variables, cwd=ROOT, capture_output=True, text=True).stdout
    assert outcome in out and "needs a C++ compiler, and no-such-g++ is not installed" in out
