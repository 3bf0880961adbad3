"""The device's memory: what the plan expects of it, and what a finished job leaves on it."""

import contextlib
import json
from unittest import mock

import pytest
import torch

import gptoss_train
from gptoss_train.config.model import ModelConfig
from gptoss_train.config.optimization import StepConfig
from gptoss_train.config.parallelism import MemoryConfig, ParallelConfig
from gptoss_train.config.stages import StageConfig, resolve_stages
from gptoss_train.engine.machine import set_up_machine
from gptoss_train.model.gpt_oss import MixtureOfExperts
from gptoss_train.model.weights import RandomWeights
from gptoss_train.planning.job_spec import JobSpec, StagePlan
from gptoss_train.planning.peak_memory import estimate_memory
from tests.gpu.runs import ON_GPU, SPLIT
from tests.support.runs import command, thorough
from tests.support.tensor_meter import build_train_step, take_step

MODEL = ModelConfig(
    vocab_size=2048,
    hidden_size=128,
    intermediate_size=128,
    num_hidden_layers=4,
    num_attention_heads=8,
    num_key_value_heads=1,
    head_dim=64,
    num_local_experts=8,
    num_experts_per_tok=2,
)


def peak_and_plan(zero_stage, split, seq_len, recompute, offload):
    parallel = ParallelConfig(zero_stage=zero_stage, expert=split, overlap=split > 1)
    machine = set_up_machine(
        StepConfig(parallel=parallel, memory=MemoryConfig(offload_optimizer=offload), device="cuda")
    )
    rows = 2 * machine.mesh.size
    (stage,) = resolve_stages(
        {"only": StageConfig(seq_len=seq_len, batch_tokens=rows * seq_len, steps=1, lr=0.0)}, None, split, recompute
    )
    work = StagePlan.for_stage(stage, machine.mesh.size, 1)
    torch.ones(8, 8, device=machine.device).requires_grad_().matrix_power(2).sum().backward()  # cuBLAS's workspaces
    before = torch.cuda.memory_allocated()
    train_step = build_train_step(RandomWeights(MODEL, stage.rope, 0), machine.config, machine)
    take_step(train_step, work, machine)  # in which the compiler tunes, and ZeRO-3 learns what to prefetch
    torch.cuda.reset_peak_memory_stats()
    take_step(train_step, work, machine)
    train_step.engine.close()
    planned = estimate_memory(JobSpec.from_config(machine.config, MODEL, machine.mesh.size, on_gpu=True), work).peak
    return torch.cuda.max_memory_allocated() - before, planned


@pytest.mark.parametrize(
    ("count", "zero_stage", "seq_len", "recompute", "offload"),
    [
        (1, 1, 1024, False, False),
        (2, 3, 32, False, True),
        thorough(2, 1, 32, False, False),
        thorough(2, 3, 1024, True, False),
        thorough(2, 2, 1024, False, False),
        thorough(1, 3, 32, True, False),
        thorough(1, 1, 32, False, True),
    ],
)
def test_the_planned_peak_is_within_15_percent_of_the_devices(
    gpu_ranks, count, zero_stage, seq_len, recompute, offload
):
    settings = {"zero_stage": zero_stage, "split": count, "seq_len": seq_len, "recompute": recompute}
    measured, planned = max(gpu_ranks(count, peak_and_plan, **settings, offload=offload))
    assert planned == pytest.approx(measured, rel=0.15)


@pytest.mark.parametrize(
    ("count", "layout"), [(1, []), thorough(2, ["parallel.zero_stage=3", *SPLIT])], ids=["one", "two"]
)
def test_the_third_job_of_a_sweep_needs_no_more_than_the_first(gpu_run, count, layout):
    gpu_run.train("--multirun", *ON_GPU, *layout, "run.stop_at_step=2", "optimizer.beta2=0.9,0.95,0.99", count=count)
    journals = sorted(gpu_run.dir.glob("*/metrics.jsonl"))
    first, _, third = (json.loads(path.read_text().splitlines()[-1])["peak_memory_gib"] for path in journals)
    assert third <= first


def peaks_of_a_sweep_of_evaluations(arguments):
    from gptoss_train.evaluation import eval_command as evaluation

    peaks, real = [], evaluation.run_evaluation

    def run_and_measure(*given):
        record = real(*given)
        peaks.append(torch.cuda.max_memory_allocated())
        return record

    with mock.patch.object(evaluation, "run_evaluation", run_and_measure):
        assert command("eval", arguments)["error"] is None
    return peaks


def test_the_third_job_of_a_sweep_of_evaluations_needs_no_more_than_the_first(gpu_run):
    gpu_run.train(*ON_GPU, "run.stop_at_step=1")
    sweep = ["--multirun", f"source={gpu_run.dir}", "parallel.zero_stage=3", "yarn_factor=1,2,4"]
    arguments = [*sweep, "eval.tokens=64", "eval.retrieval.tasks=[]"]
    for first, _, third in gpu_run.ranks(2, peaks_of_a_sweep_of_evaluations, arguments=arguments):
        assert third <= first


class KeepsItsView:
    def on_step(self, run, metrics):
        self.run = run


class Fails:
    def on_step(self, run, metrics):
        raise ZeroDivisionError


def run_out_of_memory(*_):
    raise torch.OutOfMemoryError


def bytes_left_by_train(arguments, ending):
    """As in a notebook, the result or the exception and the callback stay alive."""
    callbacks = [KeepsItsView(), Fails()] if ending == "a callback fails" else [KeepsItsView()]
    out_of_memory = mock.patch.object(MixtureOfExperts, "forward", run_out_of_memory)
    set_up_machine(config := gptoss_train.compose(arguments))
    before = torch.cuda.memory_allocated()
    with out_of_memory if ending == "a pass fails" else contextlib.nullcontext():
        try:
            kept = gptoss_train.train(config, callbacks)
        except (ZeroDivisionError, torch.OutOfMemoryError) as error:
            kept = error
            assert "test_memory.py" in error.__notes__[-1]
    return torch.cuda.memory_allocated() - before, type(kept).__name__


@pytest.mark.parametrize("zero_stage", [1, thorough(2), 3])
def test_train_leaves_nothing_on_the_device_however_it_ends(gpu_run, zero_stage):
    settings = (*ON_GPU, f"parallel.zero_stage={zero_stage}", "run.stop_at_step=2")
    gpu_run.train(*settings)  # libraries take their workspaces once
    endings = {"it stops": "Result", "a callback fails": "ZeroDivisionError", "a pass fails": "OutOfMemoryError"}
    for ending, outcome in endings.items():
        arguments = gpu_run.arguments(*settings, f"run.dir='{gpu_run.dir.with_name(outcome)}'")
        assert gpu_run.ranks(1, bytes_left_by_train, arguments=arguments, ending=ending) == [[0, outcome]]
