"""The command, on real ranks with real child processes."""

import contextlib
import json
import os
import subprocess
import sys
from unittest import mock

import pytest

from gptoss_train.distributed.mesh import choose_device, init_distributed
from gptoss_train.tools.bench.child_process import supervise
from tests.planning.plans import plan, rows
from tests.support.ranks import ROOT, environment
from tests.support.runs import TINY, command

SETTINGS = [
    *(f"{key}={value}" for key, value in TINY.items() if key != "stages.pretrain.batch_tokens"),
    "stages.pretrain.batch_tokens=320", "stages.pretrain.micro_batch_tokens=32", "stages.extend.sequence_parallel=2",
    "parallel.zero_stage=3", "parallel.expert=2", "data=files", "data.paths=[missing.txt]",
]  # fmt: skip

# Under any layout but the configured one, rank 1 asks for more memory than there is, while rank 0 waits for it.
GREEDY_RANK = """
import os, sys
if os.environ.get("RANK") == "1" and "stages.pretrain.micro_batch_tokens=null" in sys.orig_argv:
    import torch
    from gptoss_train.engine import machine
    machine.verify_backend = lambda *_: torch.empty(2**60, dtype=torch.uint8)
"""


@contextlib.contextmanager
def children_in(folder):
    with contextlib.chdir(folder), mock.patch.dict(os.environ, PYTHONPATH=f"{ROOT}:{folder}"):
        yield


def speeds(out):
    return [float(cell.replace(",", "")) for cell in rows(out, "tokens a second")[0]]


@pytest.mark.thorough
def test_two_ranks_time_each_stage_and_outlive_a_layout_in_which_one_runs_out_of_memory(ranks, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(GREEDY_RANK)
    arguments = [
        *SETTINGS,
        "bench.layouts=1",
        "bench.steps=1",
        "bench.seconds=0",
        "bench.micro_batches=2",
        "out=b.json",
    ]
    fault = [__name__, "children_in", str(tmp_path)]
    first, second = ranks(2, command, name="bench", arguments=arguments, fault=fault)
    assert first["error"] is None and second == {"out": "", "error": None}, first
    assert {path.name for path in tmp_path.iterdir()} - {"__pycache__"} == {"sitecustomize.py", "b.json"}
    out, found = first["out"], json.loads((tmp_path / "b.json").read_text())

    assert [layout["outcome"] for layout in found["layouts"]] == ["finished", "out of memory"]
    assert found["layouts"][1]["failure"].startswith("Rank 1") and "Traceback" not in out
    assert rows(out, "planner's 1")[0][0] == "out of memory" and "The configured layout is the fastest" in out

    pretrain, extend = found["stages"].values()
    assert (pretrain["micro_batches"], pretrain["timed_micro_batches"]) == (5, 2) and "Scaled to 5 micro-batches" in out
    assert extend["tokens_per_second"] == pytest.approx(256 / extend["timed_seconds"][0])
    as_planned = speeds(plan(*SETTINGS, "device=cpu", "cluster.gpus=2"))
    for index, stage in enumerate((pretrain, extend)):
        assert (
            stage["mfu"] > 0 and stage["peak_memory_gib"] > 0 and 1 < stage["busiest_rank"] <= stage["busiest_expert"]
        )
        assert stage["planned_tokens_per_second"] == pytest.approx(as_planned[index], abs=1)
        agreed = speeds(plan(*SETTINGS, *stage["cluster"]))[index]
        assert agreed == pytest.approx(stage["tokens_per_second"], rel=2e-3, abs=1)
    assert len(found["hardware"]["matmul_flops"]) == 2
    kinds = {link["kind"] for link in found["hardware"]["links"]}
    assert kinds == {"pairs within a node", "all-reduce within a node", "all-to-all in groups of 2"}


def supervised(scripts, minutes):
    """Runs on each rank: its script as the child, which then waits for ever, as in a collective."""
    mesh = init_distributed(choose_device("cpu"), 30)
    script = f"import os, sys, time\n{scripts[mesh.rank]}\ntime.sleep(3600)"
    failure = supervise([sys.executable, "-c", script], {}, mesh, minutes, print)
    return [failure.kind, failure.message, failure.details]


@pytest.mark.parametrize(
    ("scripts", "minutes", "kind", "words"),
    [
        (["", "os.kill(os.getpid(), 9)"], 10, "out of memory", "Rank 1 got SIGKILL"),
        (["sys.exit('a driver fault')", ""], 10, "crashed", "Rank 0 ended with status 1. a driver fault"),
        (["", ""], 0.001, "timed out", "bench.timeout_minutes=0.001"),
    ],
)
def test_all_ranks_learn_why_a_child_gave_no_report(ranks, scripts, minutes, kind, words):
    first, second = ranks(2, supervised, scripts=scripts, minutes=minutes)
    assert first == second and first[0] == kind and words in " ".join(first[1:])


@contextlib.contextmanager
def no_children():
    with mock.patch("subprocess.Popen", side_effect=AssertionError("work began before the refusal")):
        yield


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("bench.micro_batches=1", "bench.micro_batches=1 must be 2 or more"),
        ("cluster.link_gbps=0", "cluster.link_gbps=0.0 must be greater than 0"),
        ("cluster.gpus=8", "this job has 2 rank(s)"),
        ("cluster.gpu=h100", "this job runs on CPUs"),
        ("parallel.expert=3 bench.layouts=2", "Use 1 or 2."),
        ("experiment=gpt_oss_120b_64xh100", "bench.fit=true"),
        ("out=.", "is not a plain file"),
        ("out=log/below-a-file.json", "cannot be written"),
    ],
)
def test_bad_input_is_refused_in_one_line_before_any_work(ranks, arguments, words):
    first, second = ranks(2, command, name="bench", arguments=arguments.split(), fault=[__name__, "no_children"])
    assert first == second and first["out"] == "" and words in first["error"] and "\n" not in first["error"]


@pytest.mark.parametrize(("arguments", "expected"), [(["bench", "seed=1"], "bench"), (["seed=1"], "train")])
def test_the_launch_script_runs_the_command_that_is_named_first(arguments, expected):
    variables = environment(PYTHON="echo", NPROC_PER_NODE="2")
    line = subprocess.check_output([ROOT / "launch/torchrun.sh", *arguments], env=variables, text=True)
    assert line.endswith(f"-m gptoss_train {expected} seed=1\n")
