"""The plan against the real engine. benchmarks/ has many more cases."""

import gc
import itertools
import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import pytest
from torch.profiler import ProfilerActivity, profile

from benchmarks.simulation import trace_real_models
from gptoss_train.config.model import ModelConfig
from gptoss_train.config.optimization import StepConfig
from gptoss_train.config.parallelism import ParallelConfig
from gptoss_train.config.stages import StageConfig, resolve_stages
from gptoss_train.engine.machine import set_up_machine
from gptoss_train.model.weights import RandomWeights
from gptoss_train.planning.job_spec import JobSpec, StagePlan
from gptoss_train.planning.peak_memory import estimate_memory
from tests.support.tensor_meter import build_train_step, take_step

TINY = ModelConfig(
    vocab_size=2048,
    hidden_size=128,
    intermediate_size=128,
    num_hidden_layers=4,
    num_attention_heads=4,
    num_key_value_heads=2,
    head_dim=32,
    num_local_experts=4,
    num_experts_per_tok=2,
)


def allocators_peak_and_plan(zero_stage, seq_len, recompute):
    """torch's own record of allocations, which unlike the benchmarks' meter includes the kernels' scratch."""
    machine = set_up_machine(StepConfig(parallel=ParallelConfig(zero_stage=zero_stage)))
    (stage,) = resolve_stages(
        {"only": StageConfig(seq_len=seq_len, batch_tokens=2 * seq_len, steps=1, lr=0.0)}, None, 1, recompute
    )
    weights, work = RandomWeights(TINY, stage.rope, 0), StagePlan.for_stage(stage, 1, 1)
    gc.collect()  # an earlier engine, freed while recording, would count against this one
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as recording:
        train_step = build_train_step(weights, machine.config, machine)
        take_step(train_step, work, machine)
    train_step.engine.close()
    events = sorted(recording.profiler.kineto_results.events(), key=lambda event: event.start_ns())
    changes = (event.nbytes() for event in events if event.name() == "[memory]")
    return max(itertools.accumulate(changes)), estimate_memory(
        JobSpec.from_config(machine.config, TINY, 1, on_gpu=False), work
    ).peak


@pytest.mark.parametrize(("zero_stage", "seq_len", "recompute"), [(1, 1024, False), (2, 32, False), (3, 1024, True)])
def test_planned_peak_is_within_15_percent_of_the_allocators(ranks, zero_stage, seq_len, recompute):
    ((measured, planned),) = ranks(
        1, allocators_peak_and_plan, zero_stage=zero_stage, seq_len=seq_len, recompute=recompute
    )
    assert planned == pytest.approx(measured, rel=0.15)


@pytest.mark.thorough
def test_planned_memory_and_traffic_match_a_traced_step_of_120b_layers_on_64_ranks():
    case = trace_real_models.Case("120b", ranks=64, zero_stage=3, expert=8, sequence=4, layers=4)
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        activations, step, sent = pool.submit(trace_real_models.trace, case).result(600)
    assert activations[1] == pytest.approx(activations[0], rel=0.15)
    assert step[1] == pytest.approx(step[0], rel=0.15)
    assert sent[1] == pytest.approx(sent[0], rel=0.05)
