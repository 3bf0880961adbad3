"""The settings with which the process groups are created."""

import subprocess
import sys

import pytest

from tests.support.ranks import environment

JOIN = """
import os, sys, torch
from gptoss_train.distributed.mesh import init_distributed as join

torch.distributed.init_process_group = lambda *_, **__: sys.exit(print(os.environ["NCCL_LAUNCH_ORDER_IMPLICIT"]))
join(torch.device("cpu"), 1)
"""


@pytest.mark.parametrize(("own", "seen"), [({}, "1"), ({"NCCL_LAUNCH_ORDER_IMPLICIT": "0"}, "0")])
def test_nccl_keeps_the_hosts_launch_order_from_the_first_group_unless_the_user_says_otherwise(monkeypatch, own, seen):
    monkeypatch.delenv("NCCL_LAUNCH_ORDER_IMPLICIT", raising=False)
    assert subprocess.check_output([sys.executable, "-c", JOIN], env=environment(**own), text=True).strip() == seen
