"""The replay of a step, and what it shows of the order in which the code issues its work."""

import json
import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import pytest

from benchmarks.simulation import timeline
from benchmarks.simulation.queues import Device, Stream, holding_up, replay

SLICES = {
    "20b": ["experiment=gpt_oss_20b_8xh100", "model.num_hidden_layers=10", "stages.pretrain.batch_tokens=524288"],
    "120b": ["experiment=gpt_oss_120b_64xh100", "model.num_hidden_layers=4"],
}


def test_a_transfer_runs_beside_kernels_until_one_waits_for_it():
    device = Device()
    device.kernel("before", "", 1)
    device.collective("transfer", "rows", 5, "link", "group")
    handle = Stream(device, device.tasks[-1])
    device.kernel("beside", "", 2)
    handle.wait()
    device.kernel("after", "", 1)
    replay(device.tasks)
    assert {task.name: task.start for task in device.tasks if task.name} == {
        "before": 0, "transfer": 1, "beside": 1, "after": 6,
    }  # fmt: skip
    assert holding_up(device.tasks[-1]).kind == "rows"


@pytest.mark.parametrize(("implicit", "start"), [("0", 0), ("1", 3)])
def test_with_implicit_order_a_collective_waits_for_the_launch_of_the_one_before(monkeypatch, implicit, start):
    monkeypatch.setenv("NCCL_LAUNCH_ORDER_IMPLICIT", implicit)
    device = Device()
    device.collective("first", "", 3, "network", "replicas")
    device.collective("second", "", 4, "network", "replicas")
    device.collective("other", "", 1, "NVLink", "node")
    replay(device.tasks)
    assert [task.start for task in device.tasks] == [0, 3, start]


@pytest.fixture(scope="module")
def estimates():
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
        return {
            name: pool.submit(timeline.estimate, timeline.compose(overrides), "pretrain").result(600)
            for name, overrides in SLICES.items()
        }


@pytest.mark.parametrize("name", SLICES)
@pytest.mark.thorough
def test_the_plan_agrees_with_the_replay(estimates, name):
    found = estimates[name]
    assert found.planned_seconds == pytest.approx(sum(found.seconds.values()), rel=0.1)
    assert found.planned_peak == pytest.approx(found.peak, rel=0.15)
    assert json.dumps(found.events, allow_nan=False) and min(event.get("ts", 0) for event in found.events) == 0


@pytest.mark.thorough
def test_the_experts_of_20b_take_what_their_flops_give_at_564_teraflops(estimates):
    # 10 layers, 4 experts for each of 65,536 tokens, and 11 products of 2,880 x 2,880 with recomputation.
    assert estimates["20b"].seconds["experts' matmuls"] == pytest.approx(10 * 4 * 65_536 * 11 * 2 * 2880**2 / 564e12)


@pytest.mark.thorough
def test_the_looped_experts_of_120b_run_at_the_same_rate_on_the_busiest_rank(estimates):
    flops = 4 * 4 * 1.25 * 65_536 * 11 * 2 * 2880**2
    assert estimates["120b"].seconds["experts' matmuls"] == pytest.approx(flops / 564e12, rel=0.01)


def on_the_links(found, kind):
    return [event for event in found.events if event.get("cat") == kind]


@pytest.mark.parametrize(
    ("name", "kind", "share"),
    [("20b", "gradient reduction", 0.25), ("20b", "weight gathering", 0.25), ("120b", "expert exchange", 0.1)],
)
@pytest.mark.thorough
def test_traffic_is_hidden_behind_compute(estimates, name, kind, share):
    """What is left belongs to the embedding and the outermost layers."""
    found = estimates[name]
    travelling = sum(event["dur"] for event in on_the_links(found, kind)) / 1e6
    assert found.seconds.get(f"waiting for {kind}", 0) < share * travelling


@pytest.mark.thorough
def test_the_forward_pass_never_gathers_more_than_four_blocks_ahead_of_the_device(estimates):
    """Two are prefetched, and the host may be two further. Unchecked, the gathers would finish in the third layer."""
    found = estimates["20b"]
    gathers = on_the_links(found, "weight gathering")
    largest = max(event["dur"] for event in gathers if event["dur"] < 2600)  # the experts' gate_up
    gathered = sorted(event["ts"] for event in gathers if event["dur"] == largest)[:10]
    attended = sorted(event["ts"] for event in found.events if event["name"] == "_flash_attention_forward")[:10]
    assert all(gathered[layer + 4] > attended[layer] for layer in range(6))
