import random
import re
from dataclasses import replace

import pytest

from gptoss_train.config.model import ModelConfig
from gptoss_train.config.optimization import StepConfig
from gptoss_train.config.parallelism import ParallelConfig, check_layout
from gptoss_train.config.stages import StageConfig, resolve_stages
from gptoss_train.planning.hardware import rated_peak_flops
from gptoss_train.planning.job_spec import JobSpec, StagePlan
from gptoss_train.planning.peak_memory import estimate_memory
from gptoss_train.planning.run_plan import choose_micro_batch_size
from gptoss_train.planning.search import memory_fit_warnings
from tests.planning.plans import GIB, overrides_in

SHARDED = StepConfig(parallel=ParallelConfig(zero_stage=3))
STAGES = resolve_stages(
    {
        "pretrain": StageConfig(seq_len=4096, batch_tokens=2**22, steps=100, lr=1.0),
        "extend": StageConfig(seq_len=131_072, batch_tokens=2**23, steps=10),
    },
    None,
    1,
    False,
)


def applied(overrides, stages):
    machine, stages = StepConfig(), {stage.name: stage for stage in stages}
    for override in overrides:
        (section, *path), text = override.split("=")[0].split("."), override.split("=")[1]
        value = {"true": True, "false": False, "null": None}[text] if text.isalpha() else int(text)
        if section == "stages":
            stages[path[0]] = replace(stages[path[0]], **{path[1]: value})
        else:
            setattr(getattr(machine, section), path[0], value)
    return machine, list(stages.values())


@pytest.mark.parametrize(("zero_stage", "gib"), [(1, 146.1), (2, 77.9), (3, 43.8)])
def test_state_of_20b_on_8_gpus_is_what_zero_arithmetic_gives(zero_stage, gib):
    job = JobSpec.from_config(StepConfig(parallel=ParallelConfig(zero_stage=zero_stage)), ModelConfig(), 8, on_gpu=True)
    found = estimate_memory(job, StagePlan.for_stage(STAGES[0], 8, 1))
    # Stage 1 keeps these beside their fp32 sums, for all but the experts' matrices.
    bf16_gradients = 2 * (20_914_757_184 - 24 * 32 * 3 * 2880**2) * (zero_stage == 1)
    assert (found.weights + found.gradients + found.optimizer - bf16_gradients) / GIB == pytest.approx(gib, abs=0.1)


def test_a_derived_micro_batch_grows_with_the_gpu_and_always_fits():
    counts = []
    for gib in (47, 64, 80, 141, 1000):
        counts.append(choose_micro_batch_size(SHARDED, ModelConfig(), STAGES[0], 32, gib * GIB))
        fixed = replace(STAGES[0], micro_batch_tokens=counts[-1] * 4096)
        assert not memory_fit_warnings(SHARDED, ModelConfig(), [fixed], 32, gib * GIB, True)
    assert counts == sorted(counts) and counts[0] == 1 and counts[-1] * 4096 == 65_536


def test_a_cpu_takes_4096_tokens_and_a_given_micro_batch_is_kept():
    short = replace(STAGES[0], seq_len=256)
    assert choose_micro_batch_size(SHARDED, ModelConfig(), short, 2, None) == 16
    given = replace(short, micro_batch_tokens=65_536, sequence_parallel=2)
    assert choose_micro_batch_size(SHARDED, ModelConfig(), given, 2, GIB) == 512


def test_only_the_later_stage_that_will_not_fit_gets_a_warning():
    (warning,) = memory_fit_warnings(SHARDED, ModelConfig(), STAGES, 8, 80 * GIB, True)
    assert warning.startswith("Stage extend is not expected to fit")
    assert re.search(r"stages.extend.sequence_parallel=[248] stages.extend.recompute=true", warning)


@pytest.mark.parametrize("seed", range(12))
@pytest.mark.thorough
def test_a_warnings_overrides_are_a_valid_layout_that_ends_every_warning(seed):
    rng = random.Random(seed)
    ranks, capacity = rng.choice([16, 24, 32, 40, 128]), rng.choice([48, 80, 141]) * GIB
    model = ModelConfig(num_hidden_layers=rng.randint(6, 24), num_local_experts=rng.choice([12, 32]))
    stages = [replace(STAGES[0], micro_batch_tokens=rng.choice([None, 2**17])), STAGES[1]]
    warnings = memory_fit_warnings(StepConfig(), model, stages, ranks, capacity, True)
    machine, stages = applied(overrides_in(warnings[0]), stages)
    check_layout(model, stages, machine.parallel, ranks)
    assert not memory_fit_warnings(machine, model, stages, ranks, capacity, True)


def test_a_model_too_large_for_any_layout_says_so():
    assert "No layout fits 2 rank(s)" in memory_fit_warnings(SHARDED, ModelConfig(), STAGES, 2, 16 * GIB, False)[0]


@pytest.mark.parametrize(
    ("name", "teraflops"),
    [
        ("NVIDIA H100 80GB HBM3", 989),
        ("NVIDIA H100 PCIe", 756),
        ("NVIDIA A100-SXM4-40GB", 312),
        ("NVIDIA A10", None),
        ("NVIDIA B200", 2250),
        ("NVIDIA GB200", 2500),
        ("NVIDIA B300 SXM6 AC", 2250),
    ],
)
def test_a_gpus_rated_speed_is_found_from_its_cuda_name(name, teraflops):
    assert rated_peak_flops(name) == (teraflops and teraflops * 1e12)
