import logging
import os
import shutil
import socket

import pytest
import torch

from tests.simulated_gpu.launch import Unavailable, build_shim
from tests.simulated_gpu.pools import SimulatedRanks
from tests.support.ranks import Ranks, environment, environment_with_gpus
from tests.support.runs import TinyRun, write_corpus

# Folders and files that are cheap to give ranks of their own, which evens out the two workers.
FEW_RANKS = {
    "docs", "evaluation", "metrics", "remote", "run", "tools",
    "test_api", "test_examples", "test_guard", "test_stopping",
}  # fmt: skip

# The quick tier has the tests in these folders that need no ranks, apart from those in the slow files.
QUICK_FOLDERS = {
    "checkpoint",
    "config",
    "convert",
    "data",
    "engine",
    "evaluation",
    "kernels",
    "loading",
    "model",
    "optim",
}
SLOW_FILES = {
    "test_defaults", "test_fusion", "test_gpu_path", "test_held_out_record", "test_hub", "test_prepare",
    "test_prepare_command", "test_prepared_folder", "test_ruler", "test_slices", "test_tasks", "test_tokenizer",
}  # fmt: skip

os.environ["WANDB_ERROR_REPORTING"] = "false"
if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)  # a second would spin while it waits for a core


def pytest_addoption(parser):
    text = "fail the tests that need the simulated GPU, and do not skip them, if it cannot run here"
    parser.addoption("--require-simulated-gpu", action="store_true", help=text)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    for item in items:
        if is_quick(item):
            item.add_marker(pytest.mark.quick)
        if config.pluginmanager.hasplugin("xdist"):
            item.add_marker(pytest.mark.xdist_group(group_of(item)))


def is_quick(item):
    if item.get_closest_marker("thorough") or {"ranks", "gpu_ranks", "simulated_gpu"} & set(item.fixturenames):
        return False
    return item.path.parent.name in QUICK_FOLDERS and item.path.stem not in SLOW_FILES


def group_of(item):
    """One worker keeps the ranks alive and takes most tests that use them. The other takes the rest, by file."""
    if {"gpu_ranks", "simulated_ranks"} & set(item.fixturenames):
        return "gpu_ranks"
    on_ranks = "ranks" in item.fixturenames and "launch" not in item.fixturenames
    elsewhere = {item.path.stem, item.path.parent.name} & FEW_RANKS
    return "ranks" if on_ranks and not elsewhere else item.path.stem


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_teardown(item, nextitem):
    """A worker that has finished one of the two large groups ends its ranks, which hold many gigabytes by then."""
    group = group_of(item)
    if nextitem is None or group not in ("ranks", "gpu_ranks") or group_of(nextitem) == group:
        return
    # Without xdist the groups are interleaved, and the ranks are needed again at once.
    if "PYTEST_XDIST_WORKER" in os.environ:
        for fixture in (item.funcargs or {}).values():
            if isinstance(fixture, Ranks):
                fixture.close()


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device in pytest's own process: test_gpu_check.py runs it on the simulated GPU")


@pytest.fixture
def caplog(caplog):
    """The package's warnings do not reach the root logger, on which pytest listens."""
    logger = logging.getLogger("gptoss_train")
    logger.addHandler(caplog.handler)
    yield caplog
    logger.removeHandler(caplog.handler)


@pytest.fixture(scope="session")
def ranks(tmp_path_factory):
    # A job may import DeepSpeed before the product has chosen its device.
    pools = Ranks(tmp_path_factory.mktemp, environment(DS_ACCELERATOR="cpu"))
    yield pools
    pools.close()


@pytest.fixture(scope="session")
def simulated_gpu(pytestconfig):
    """Makes sure that `python -m tests.simulated_gpu` can run."""
    try:
        build_shim()
    except Unavailable as obstacle:
        (pytest.fail if pytestconfig.getoption("require_simulated_gpu") else pytest.skip)(str(obstacle))


@pytest.fixture(scope="session")
def simulated_ranks(simulated_gpu, tmp_path_factory):
    pools = SimulatedRanks(tmp_path_factory.mktemp)
    yield pools
    pools.close()


@pytest.fixture(scope="session")
def gpu_ranks(request, tmp_path_factory):
    """Ranks with a device each: those that torch sees, or else simulated ones."""
    if not torch.cuda.is_available():
        yield request.getfixturevalue("simulated_ranks")
        return
    pools = Ranks(tmp_path_factory.mktemp, environment_with_gpus())

    def on_enough_gpus(count, function, **arguments):
        if count > torch.cuda.device_count():
            pytest.skip(f"needs {count} GPUs")
        return pools(count, function, **arguments)

    yield on_enough_gpus
    pools.close()


@pytest.fixture(scope="session")
def corpus_file(tmp_path_factory):
    return write_corpus(tmp_path_factory.mktemp("corpus") / "texts.jsonl")


@pytest.fixture
def run(ranks, corpus_file, tmp_path):
    """A tiny run that has not begun."""
    return TinyRun(ranks, corpus_file, tmp_path / "run")


@pytest.fixture(scope="session")
def whole_run(ranks, corpus_file, tmp_path_factory):
    """The same run, never interrupted, with a checkpoint at every step. Do not change it."""
    whole = TinyRun(ranks, corpus_file, tmp_path_factory.mktemp("whole") / "run")
    whole.train("checkpoint.every_steps=1")
    return whole


@pytest.fixture
def stopped_at(run, whole_run):
    """Makes `run` what `whole_run` would be had it been killed after saving a step."""

    def copy(step):
        shutil.copytree(whole_run.dir, run.dir)
        for later in range(step + 1, 8):
            shutil.rmtree(run.checkpoint(later))
        if step < 7:  # a killed launch does not record its end
            launches = run.dir / "launches.jsonl"
            launches.write_text(launches.read_text().splitlines(keepends=True)[0])
        return run

    return copy


@pytest.fixture
def master_port(monkeypatch):
    """Bound but not listening: a job may take the port, and the system gives it to no one else."""
    with socket.socket() as reserved:
        reserved.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        reserved.bind(("127.0.0.1", 0))
        monkeypatch.setenv("MASTER_PORT", str(reserved.getsockname()[1]))
        yield
