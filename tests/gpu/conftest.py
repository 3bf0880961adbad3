import pytest

from tests.support.runs import TinyRun


@pytest.fixture
def gpu_run(gpu_ranks, corpus_file, tmp_path):
    """A tiny run on the ranks that have GPUs, which has not begun."""
    return TinyRun(gpu_ranks, corpus_file, tmp_path / "gpu_run")
