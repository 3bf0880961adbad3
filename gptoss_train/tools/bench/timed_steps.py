"""Timing real training steps of each stage, on random tokens and random weights. Every rank's child process runs this.

A *stage* is one phase of training, such as pretraining or context extension.

A whole step of a large batch can take minutes. If a step has more than `bench.micro_batches` micro-batches, steps of
one micro-batch and of that many are timed instead, and the whole step's time is extrapolated from the two.
"""

import contextlib
import math
import statistics
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from gptoss_train.config.commands import BenchConfig, TrialConfig
from gptoss_train.config.model import MXFP4_BLOCK, ModelConfig, RopeScaling
from gptoss_train.data.sequence import PackedSequence
from gptoss_train.engine.batches import MicroBatch, make_micro_batches
from gptoss_train.engine.forward import PassLayout
from gptoss_train.engine.machine import Machine
from gptoss_train.engine.step import StepResult, TrainStep
from gptoss_train.errors import UserError
from gptoss_train.kernels.packed import encode
from gptoss_train.loading.resolve import build_spec
from gptoss_train.loading.teacher import describe_teacher, make_teacher_spec
from gptoss_train.model.spec import ModelSpec
from gptoss_train.model.weights import RandomWeights, parameter_declarations
from gptoss_train.planning.job_spec import StagePlan
from gptoss_train.planning.run_plan import plan_training

_WARMUP_MICRO_BATCHES = 3  # The first compiles, and ZeRO-3 prefetches only from the third.
_WEIGHT_SAMPLE_SIZE = 2**18  # the values drawn on the host to find a parameter's mean and standard deviation


@dataclass(frozen=True)
class StageTiming:
    """What was measured of one stage. The fields are keys of the JSON file.

    Attributes:
        step_seconds: The time of a whole step, measured or extrapolated.
        micro_batches: The number of micro-batches in a whole step.
        micro_batch_tokens: The tokens that one rank has in a micro-batch.
        timed_micro_batches: The number of micro-batches in the timed steps.
        timed_seconds: The time of each step with `timed_micro_batches` micro-batches.
        single_seconds: The time of each step with one micro-batch. It is empty unless `step_seconds` is extrapolated.
        peak_memory_gib: The highest peak memory of any rank.
        busiest_expert: The busiest expert's tokens, divided by the mean over experts.
        busiest_rank: The busiest rank's tokens, divided by the mean over the ranks of an expert-parallel group.
    """

    step_seconds: float
    micro_batches: int
    micro_batch_tokens: int
    timed_micro_batches: int
    timed_seconds: list[float]
    single_seconds: list[float]
    peak_memory_gib: float
    busiest_expert: float
    busiest_rank: float


class OnDeviceRandomWeights:
    """Random weights with the mean and the standard deviation of the real initialization, but drawn on the device.

    The real initialization is drawn on one core of the host, which takes minutes for a large model's shard. Here only a
    small sample of each range is drawn that way. The matrices named in `packed` count as stored in MXFP4.
    """

    def __init__(
        self,
        weights: RandomWeights,
        generator: torch.Generator,
        packed: frozenset[str] = frozenset(),
    ) -> None:
        self.config = weights.config
        self.rope = weights.rope
        self.packed = packed
        self._weights = weights
        self._declarations = parameter_declarations(weights.config)
        self._generator = generator

    def read(self, name: str, start: int, stop: int) -> Tensor:
        """Return values for a range of a flattened parameter, as [stop - start] in fp32."""
        sample = self._weights.read(name, start, min(stop, start + _WEIGHT_SAMPLE_SIZE))
        if stop - start <= _WEIGHT_SAMPLE_SIZE:
            return sample
        values = torch.empty(stop - start, device=self._generator.device)
        return values.normal_(
            mean=float(sample.mean()),
            std=float(sample.std()),
            generator=self._generator,
        )

    def read_packed(self, name: str, start: int, stop: int) -> Tensor:
        """Return a range of a packed matrix's bytes. Its first bands repeat, since encoding all would take minutes."""
        declared = self._declarations[name]
        outputs = declared.shape[-1]
        band_values = MXFP4_BLOCK * outputs
        sample_size = min(declared.size, band_values * math.ceil(_WEIGHT_SAMPLE_SIZE / band_values))
        sample = encode(self._weights.read(name, 0, sample_size).view(-1, outputs)).flatten()
        repeats = math.ceil((stop - start) / len(sample))
        return sample.to(self._generator.device).roll(-start).repeat(repeats)[: stop - start]


def random_batches(
    model: ModelConfig,
    stage_plan: StagePlan,
    machine: Machine,
    count: int | None = None,
) -> list[MicroBatch]:
    """Return this rank's micro-batches of random tokens. Each sequence is one document, as the planner assumes.

    Args:
        model: The architecture, whose vocabulary the tokens are drawn from.
        stage_plan: The stage's sequence length and batch, and how the batch is split.
        machine: This rank's process groups.
        count: The number of full micro-batches to make. None makes those of a whole step.
    """
    stage = stage_plan.stage
    split = stage_plan.split

    def make_sequence(index: int) -> PackedSequence:
        tokens = np.random.default_rng(index).integers(0, model.vocab_size, stage.seq_len)
        labels = np.roll(tokens, -1)
        return PackedSequence(tokens, labels, lengths=(stage.seq_len,))

    num_sequences = stage.global_batch_size
    if count is not None:
        num_sequences = count * split.micro_batch_size * split.groups
    return make_micro_batches(
        make_sequence,
        num_sequences,
        stage.seq_len,
        split.micro_batch_size,
        stage.sequence_parallel,
        machine.mesh,
    )


def time_stages(
    config: BenchConfig,
    model: ModelConfig,
    start_rope: RopeScaling | None,
    packed: frozenset[str],
    machine: Machine,
) -> Iterator[StageTiming]:
    """Build the engine as `train` would, and yield the timing of each stage in turn. Collective."""
    mesh = machine.mesh
    stages = config.timed_stages(start_rope)
    generator = torch.Generator(machine.device).manual_seed(config.seed + mesh.rank)
    initialization = RandomWeights(model, stages[0].rope, config.seed)
    spec = build_spec(OnDeviceRandomWeights(initialization, generator, packed), config)
    teacher = describe_teacher(config, stages, model)
    if teacher:
        teacher_packed = frozenset(name for name, declared in teacher.declarations.items() if declared.is_packed)
        teacher_initialization = RandomWeights(teacher.config, teacher.rope, config.seed)
        teacher = make_teacher_spec(OnDeviceRandomWeights(teacher_initialization, generator, teacher_packed))

    # `train` sizes its micro-batches by the real device, whatever `cluster` says.
    plan = plan_training(
        config=config,
        model=spec,
        stages=stages,
        ranks=mesh.size,
        capacity_bytes=machine.capacity_bytes,
        on_gpu=machine.on_gpu,
        teacher=teacher,
    )
    machine.verify_attention(model)
    train_step = TrainStep(spec, config, machine, teacher=teacher)
    for stage_plan in plan.stage_plans:
        _reset_peak_memory(machine)
        yield _time_stage(
            train_step=train_step,
            stage_spec=spec.for_stage(stage_plan.stage),
            stage_plan=stage_plan,
            machine=machine,
            settings=config.bench,
        )


def _time_stage(
    train_step: TrainStep,
    stage_spec: ModelSpec,
    stage_plan: StagePlan,
    machine: Machine,
    settings: TrialConfig,
) -> StageTiming:
    """Warm up, and time steps of one stage until there are `bench.steps` of them and `bench.seconds` have passed."""
    split = stage_plan.split
    layout = PassLayout.of(stage_plan)
    extrapolates = split.micro_batches > settings.micro_batches
    batches = random_batches(
        model=stage_spec.config,
        stage_plan=stage_plan,
        machine=machine,
        count=settings.micro_batches if extrapolates else None,
    )

    def time_step(micro_batches: list[MicroBatch]) -> tuple[float, StepResult]:
        # A step ends by reading a sum over all ranks, so the host's clock covers every device's work.
        start = time.perf_counter()
        # A learning rate of 0 costs the same as any other, and keeps the routers from learning their one batch.
        result = train_step.run(
            micro_batches, layout, stage_spec, lr=0.0, distill_weight=stage_plan.stage.distill_weight
        )
        _check_applied(result)
        return time.perf_counter() - start, result

    # Warm up on at least `_WARMUP_MICRO_BATCHES` micro-batches in all, in the shortest steps that will be timed.
    shortest_step = batches[:1] if extrapolates else batches
    short_warmup_steps = math.ceil((_WARMUP_MICRO_BATCHES - 1) / len(shortest_step))
    for _ in range(short_warmup_steps):
        time_step(shortest_step)
    # Gradient accumulation allocates buffers of its own, so the last warm-up step has two micro-batches if it can.
    time_step(batches[:2] if extrapolates else batches)

    timed_seconds: list[float] = []
    single_seconds: list[float] = []

    def needs_more_steps() -> bool:
        has_too_few = len(timed_seconds) < settings.steps
        is_too_short = sum(timed_seconds + single_seconds) < settings.seconds
        # Clocks differ, and every rank must take the same number of steps.
        (any_rank_needs_more,) = machine.mesh.any(has_too_few or is_too_short)
        return any_rank_needs_more

    while needs_more_steps():
        if extrapolates:
            seconds, _ = time_step(shortest_step)
            single_seconds.append(seconds)
        seconds, result = time_step(batches)
        timed_seconds.append(seconds)

    step_seconds = statistics.median(timed_seconds)
    if extrapolates:
        step_seconds = extrapolate_step_seconds(
            single=statistics.median(single_seconds),
            several=step_seconds,
            count=len(batches),
            wanted=split.sequences_per_group / split.micro_batch_size,
        )
    expert_load = result.tables["expert_load"]
    return StageTiming(
        step_seconds=step_seconds,
        micro_batches=split.micro_batches,
        micro_batch_tokens=stage_plan.micro_batch_tokens,
        timed_micro_batches=len(batches),
        timed_seconds=timed_seconds,
        single_seconds=single_seconds,
        peak_memory_gib=result.metrics["peak_memory_gib"],
        busiest_expert=load_imbalance(expert_load, stage_spec.config.num_local_experts),
        busiest_rank=load_imbalance(expert_load, machine.config.parallel.expert),
    )


def _check_applied(result: StepResult) -> None:
    """Refuse the timing of a step that skipped the optimizer."""
    if not result.applied:
        raise UserError(
            f"A step was skipped, with a loss of {result.metrics['loss']:g} and a gradient norm of {result.grad_norm}."
        )


def extrapolate_step_seconds(
    single: float,
    several: float,
    count: int,
    wanted: float,
) -> float:
    """Return the seconds of a step of `wanted` micro-batches, from those of a step of one and of a step of `count`.

    The time is linear in the number of micro-batches, but not proportional to it. The optimizer runs once in a step,
    and at ZeRO stage 1 so does the gradient reduction.

    Args:
        single: The seconds of a step of one micro-batch.
        several: The seconds of a step of `count` micro-batches.
        count: The number of micro-batches in that step, at least 2.
        wanted: The number of micro-batches in a whole step. A last one that is not full counts as a fraction.
    """
    seconds_per_micro_batch = (several - single) / (count - 1)
    if not 0 < seconds_per_micro_batch < several / count:
        # The line gives a micro-batch or the optimizer a negative time, which is noise. Scale in proportion instead.
        seconds_per_micro_batch = several / count
    return several + (wanted - count) * seconds_per_micro_batch


def load_imbalance(expert_load: Tensor, groups: int) -> float:
    """Return the ratio of the largest load to the mean, among equal groups of experts, averaged over the layers.

    Args:
        expert_load: [layers, experts], each expert's share of its layer's tokens.
        groups: The number of groups of consecutive experts. Give the expert-parallel degree to compare ranks, or the
            number of experts to compare single experts.
    """
    load_by_group = expert_load.unflatten(1, (groups, -1)).sum(2)
    return max(1.0, groups * float(load_by_group.amax(1).mean()))


def _reset_peak_memory(machine: Machine) -> None:
    """Reset the peak-memory counter, so that each stage reports its own peak."""
    if machine.on_gpu:
        # `train` does the same between stages.
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats(machine.device)
    else:
        # This resets the peak resident set size, and works only on Linux.
        with contextlib.suppress(OSError):
            Path("/proc/self/clear_refs").write_text("5")
