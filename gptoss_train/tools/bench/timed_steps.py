"""Tokens and weights that cost nothing to make.

Timing real steps of each stage. Every rank's child process runs this.
"""

import contextlib
import statistics
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from gptoss_train.config.commands import BenchConfig, TrialConfig
from gptoss_train.config.model import ModelConfig, RopeScaling
from gptoss_train.data.sequence import PackedSequence
from gptoss_train.engine.batches import MicroBatch, make_micro_batches
from gptoss_train.engine.forward import PassLayout
from gptoss_train.engine.machine import Machine
from gptoss_train.engine.step import StepResult, TrainStep
from gptoss_train.errors import UserError
from gptoss_train.model.weights import RandomWeights
from gptoss_train.planning.job_spec import StagePlan
from gptoss_train.planning.search import training_plan

_SAMPLE = 2**18


def random_batches(model: ModelConfig, work: StagePlan, machine: Machine, count: int | None = None) -> list[MicroBatch]:
    """This rank's part of a whole step, or of `count` full micro-batches. Each row is one document."""
    stage, split = work.stage, work.split

    def row(number: int) -> PackedSequence:
        tokens = np.random.default_rng(number).integers(0, model.vocab_size, stage.seq_len)
        return PackedSequence(tokens, np.roll(tokens, -1), (stage.seq_len,))

    rows = stage.global_batch_size if count is None else count * split.micro_batch_size * split.groups
    return make_micro_batches(row, rows, stage.seq_len, split.micro_batch_size, stage.sequence_parallel, machine.mesh)


def read_random_on_device(weights: RandomWeights, generator: torch.Generator) -> Callable[[str, int, int], Tensor]:
    """Like `weights.read`, but a large range only shares its distribution, and is drawn on the generator's device.

    One core of the host would take minutes over a large model's share.
    """

    def read(name: str, start: int, stop: int) -> Tensor:
        sample = weights.read(name, start, min(stop, start + _SAMPLE))
        if stop - start <= _SAMPLE:
            return sample
        values = torch.empty(stop - start, device=generator.device)
        return values.normal_(float(sample.mean()), float(sample.std()), generator=generator)

    return read


_WARM_UP_PASSES = 3  # the first compiles, and ZeRO-3 prefetches only from the third


@dataclass(frozen=True)
class StageTiming:
    """Of one stage."""

    step_seconds: float  # of a whole step
    micro_batches: int  # in a whole step
    micro_batch_tokens: int
    timed_micro_batches: int  # fewer than `micro_batches` if `step_seconds` is scaled
    timed_seconds: list[float]  # of each step with that many
    single_seconds: list[float]  # of each step with one micro-batch; empty unless scaled
    peak_memory_gib: float
    busiest_expert: float
    busiest_rank: float


def time_stages(
    config: BenchConfig, model: ModelConfig, start: RopeScaling | None, machine: Machine
) -> Iterator[StageTiming]:
    stages, mesh = config.timed_stages(start), machine.mesh
    # `train` sizes its micro-batches by the real device, whatever `cluster` says.
    plan = training_plan(config, model, stages, mesh.size, machine.capacity_bytes, machine.on_gpu)
    machine.verify_attention(model)
    learner = TrainStep(model, config, machine)
    generator = torch.Generator(machine.device).manual_seed(config.seed + mesh.rank)
    learner.engine.load(read_random_on_device(RandomWeights(model, stages[0].rope, config.seed), generator))
    for work in plan.stage_plans:
        _forget_peak(machine)
        learner.quantize(work.stage.quantize)
        yield _time_stage(learner, work, machine, config.bench)


def _time_stage(learner: TrainStep, work: StagePlan, machine: Machine, settings: TrialConfig) -> StageTiming:
    split, model = work.split, learner.model.config
    scaled = split.micro_batches > settings.micro_batches
    batches = random_batches(model, work, machine, settings.micro_batches if scaled else None)
    shortest = batches[:1] if scaled else batches
    for _ in range(0, _WARM_UP_PASSES - 1, len(shortest)):
        _step(learner, shortest, work)
    if scaled:  # gradients are first added to in a step of two, which needs other buffers
        _step(learner, batches[:2], work)
    else:
        _step(learner, batches, work)

    timed: list[float] = []
    single: list[float] = []
    # Clocks differ, and every rank must take the same number of steps.
    while machine.mesh.any(len(timed) < settings.steps or sum(timed + single) < settings.seconds)[0]:
        if scaled:
            single.append(_step(learner, shortest, work)[0])
        seconds, result = _step(learner, batches, work)
        timed.append(seconds)
    seconds = statistics.median(timed)
    if scaled:
        seconds = extrapolate_step_seconds(
            statistics.median(single), seconds, len(batches), split.sequences_per_group / split.micro_batch_size
        )
    return StageTiming(
        step_seconds=seconds,
        micro_batches=split.micro_batches,
        micro_batch_tokens=work.micro_batch_tokens,
        timed_micro_batches=len(batches),
        timed_seconds=timed,
        single_seconds=single,
        peak_memory_gib=result.metrics["peak_memory_gib"],
        busiest_expert=load_imbalance(result.tables["expert_load"], model.num_local_experts),
        busiest_rank=load_imbalance(result.tables["expert_load"], machine.config.parallel.expert),
    )


def _step(learner: TrainStep, batches: list[MicroBatch], work: StagePlan) -> tuple[float, StepResult]:
    """A step ends by reading a sum over all ranks, so the host's clock covers every device's work."""
    began = time.perf_counter()
    # A rate of 0 costs the same as any other, and keeps the routers from learning the one batch that they see.
    result = learner.step(batches, PassLayout.of(work), work.stage.rope, 0.0)
    if not result.applied:
        raise UserError(
            f"A step was skipped, with a loss of {result.metrics['loss']:g} and a gradient norm of {result.grad_norm}."
        )
    return time.perf_counter() - began, result


def extrapolate_step_seconds(single: float, several: float, count: int, wanted: float) -> float:
    """The seconds of a step of `wanted` micro-batches, from those of a step of one and a step of `count`.

    The optimizer, and at ZeRO stage 1 the reduction, are paid once in a step, so the time is not in proportion.
    """
    each = (several - single) / (count - 1)
    if not 0 < each < several / count:  # noise: neither a micro-batch nor the optimizer takes negative time
        each = several / count
    return several + (wanted - count) * each


def load_imbalance(expert_load: Tensor, holders: int) -> float:
    """The largest load over the mean, averaged over layers, when `holders` share out the experts in order.

    expert_load: [layers, experts], with rows that sum to 1.
    """
    return max(1.0, holders * float(expert_load.unflatten(1, (holders, -1)).sum(2).amax(1).mean()))


def _forget_peak(machine: Machine) -> None:
    if machine.on_gpu:
        torch.cuda.empty_cache()  # as `train` does between stages
        torch.cuda.reset_peak_memory_stats(machine.device)
    else:
        with contextlib.suppress(OSError):  # Linux only
            Path("/proc/self/clear_refs").write_text("5")
