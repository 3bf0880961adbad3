import subprocess
import sys

import pytest

from tests.support.ranks import environment
from tests.support.runs import thorough


@pytest.mark.parametrize(
    ("part", "verdict"),
    [
        ("same", "bit for bit: True"),
        thorough("changing", "worst relative error"),
        thorough("mixed", "bit for bit: True"),
    ],
)
def test_a_run_survives_faults_at_random_moments(part, verdict):
    command = [sys.executable, "-m", "benchmarks.faults.chaos", "--kills", "3", "--faults", "8", "--only", part]
    done = subprocess.run(command, env=environment(), capture_output=True, text=True)
    assert done.returncode == 0 and verdict in done.stdout, done.stdout + done.stderr
