"""What the trainer needs for one stage: its learning rate, its micro-batch size, its batches and its description.

A stage is a training phase, such as pretraining or context extension, and not a pipeline stage. Its `sequence_parallel`
(the key parallel.sequence) is the degree of what torchtitan calls context parallelism.
"""

import math
from collections.abc import Iterator

from gptoss_train.config.parallelism import BatchSplit
from gptoss_train.config.stages import Stage
from gptoss_train.data.sampling.stream import first_sequence_index
from gptoss_train.engine.batches import CostModel, MicroBatch, make_micro_batches, prefetch
from gptoss_train.engine.forward import PassLayout
from gptoss_train.errors import UserError
from gptoss_train.evaluation.eval_record import describe_rope
from gptoss_train.model.counts import ModelCounts
from gptoss_train.planning.run_plan import choose_micro_batch_size
from gptoss_train.run.state import TrainState, count_substitutions
from gptoss_train.terminal import get_logger
from gptoss_train.training.startup import PreparedRun

logger = get_logger(__name__)


def learning_rate(stage: Stage, steps_done: int) -> float:
    """Return the learning rate of the step that follows `steps_done` steps of a stage.

    It rises linearly over the warm-up, stays at its peak if the schedule is "wsd", and then decays: along a cosine if
    the schedule is "cosine", and otherwise linearly. The decay would reach `final_lr_ratio` of the peak one step after
    the last.
    """
    warmup_steps = stage.warmup_length
    if steps_done < warmup_steps:
        return stage.lr * (steps_done + 1) / warmup_steps

    decay_start = warmup_steps
    if stage.schedule == "wsd":
        decay_start = max(warmup_steps, stage.steps - round(stage.decay * stage.steps))
    progress = max(steps_done - decay_start, 0) / max(stage.steps - decay_start, 1)

    # This falls from 1 to 0 over the decay.
    factor = 1 - progress
    if stage.schedule == "cosine":
        factor = (1 + math.cos(math.pi * progress)) / 2
    return stage.lr * (stage.final_lr_ratio + (1 - stage.final_lr_ratio) * factor)


def choose_layout(run: PreparedRun, stage: Stage) -> PassLayout:
    """Return a stage's micro-batch size, sequence-parallel degree and activation checkpointing. Collective.

    It also creates the stage's sequence-parallel process group, and warns of idle ranks and of problems with the data.
    """
    mesh = run.machine.mesh
    micro_batch_size = choose_micro_batch_size(
        config=run.config,
        model=run.spec,
        stage=stage,
        ranks=mesh.size,
        gpu_bytes=run.machine.gpu_bytes,
        first_defaults=run.history.has_first_defaults,
        teacher=run.teacher,
    )
    if stage.sequence_parallel > 1:
        # The group is created before the model takes the GPU's memory, however much later the stage begins.
        mesh.subgroup(stage.sequence_parallel)

    data_parallel_groups = mesh.size // stage.sequence_parallel
    split = BatchSplit(stage.global_batch_size, data_parallel_groups, micro_batch_size)
    if split.idle_share:
        logger.warning(
            f"The {stage.global_batch_size} sequence(s) of stages.{stage.name}.batch_tokens do not divide among "
            f"{split.groups} groups of ranks. The result is the same, but {split.idle_share:.0%} of the work is wasted."
        )
    for warning in run.streams[stage.name].warnings():
        logger.warning(warning)
    if run.config.eval.tokens:
        for warning in run.corpus.held_out_warnings(stage.seq_len, stage.sources):
            logger.warning(warning)

    return PassLayout(
        sequence_degree=stage.sequence_parallel,
        micro_batch_size=min(micro_batch_size, split.sequences_per_group),
        recompute_layers=stage.recomputed_layers,
    )


def iterate_batches(
    run: PreparedRun,
    stage: Stage,
    layout: PassLayout,
    state: TrainState,
) -> Iterator[list[MicroBatch]]:
    """Yield this rank's micro-batches for each step of the stage that comes after `state`.

    A background thread reads one batch ahead.
    """
    config = run.config
    mesh = run.machine.mesh
    stream = run.streams[stage.name]
    counts = ModelCounts.of(run.spec)
    steps_before_stage = state.step - state.stage_step

    def read_batch(stage_steps_done: int) -> list[MicroBatch]:
        step = steps_before_stage + stage_steps_done + 1
        # A step gets a different batch for each time that guard.skip_batches or a rollback has replaced it.
        substitutions = count_substitutions(step, config.guard.skip_batches, state.replaced)
        first = first_sequence_index(stage, stage_steps_done, substitutions)
        cost_model = CostModel(lambda index: stream.lengths(first + index), counts, config.parallel)
        return make_micro_batches(
            lambda index: stream.sequence(first + index),
            stage.ramp.size(stage_steps_done),
            stage.seq_len,
            layout.micro_batch_size,
            layout.sequence_degree,
            mesh,
            cost_model,
        )

    timeout_seconds = config.parallel.disk_timeout_seconds
    try:
        yield from prefetch(read_batch, range(state.stage_step, stage.steps), timeout_seconds)
    except TimeoutError:
        raise UserError(
            f"The disk of the data has stalled: {mesh.describe_rank(mesh.rank)} could not read the batch of step "
            f"{state.step + 1} within {timeout_seconds:.0f} s (parallel.timeout_minutes)."
        ) from None


def describe_stage(run: PreparedRun, stage: Stage, layout: PassLayout) -> Iterator[str]:
    """Yield the lines that announce a stage: its size, its micro-batches and its data."""
    details = [
        f"{stage.steps:,} step(s) of {stage.global_batch_size:,} x {stage.seq_len:,} tokens",
        describe_rope(stage.rope.yarn_factor),
    ]
    if stage.quantize:
        details.append("MXFP4 experts")
    micro_batch_tokens = layout.micro_batch_size * stage.seq_len // layout.sequence_degree
    details.append(f"micro-batches of {micro_batch_tokens:,} tokens for each rank")
    if stage.recompute:
        layers = run.spec.config.num_hidden_layers
        details.append(f"{min(stage.recomputed_layers, layers)} of {layers} layers recomputed")
    yield f"Stage {stage.name}: {', '.join(details)}"

    if stage.ramp_steps:
        yield f"  {_describe_ramp(stage, groups=run.machine.mesh.size // layout.sequence_degree)}"
    note = explain_if_no_context_is_added(run, stage, subject="It")
    if note:
        yield f"  {note}"
    adapters = run.config.lora.adapters
    if adapters:
        ratio = run.config.optimizer.adapter_lr_ratio(run.spec.config, adapters.alpha)
        yield f"  The adapters have rank {adapters.rank}, and {ratio:.2g} times the stage's learning rate."
    if run.teacher and stage.distill_weight:
        yield f"  {_describe_distillation(stage, context=run.teacher.rope.length)}"
    for line in run.streams[stage.name].describe():
        yield f"  {line}"


def _describe_distillation(stage: Stage, context: int) -> str:
    """Say how much weight the teacher has in a stage, and on which tokens."""
    text = f"The teacher's KL has the weight {stage.distill_weight:g}"
    if stage.seq_len > context:
        return f"{text} on the first {context:,} tokens of each document, which is as far as its context goes."
    return f"{text}."


def _describe_ramp(stage: Stage, groups: int) -> str:
    """Say how a stage's batch grows, and how much work is lost where it does not divide among the groups of ranks."""
    ramp = stage.ramp
    text = (
        f"The batch grows from {ramp.initial:,} to {ramp.final:,} sequence(s) over the first {ramp.steps:,} step(s), "
        f"so the stage has {stage.total_tokens:,} tokens."
    )
    slots = groups * ramp.count_sequences(ramp.steps, groups)
    empty_slots = slots - ramp.count_sequences(ramp.steps)
    if empty_slots:
        text += f" In those steps, empty sequences take {empty_slots / slots:.0%} of the ranks' work."
    return text


def explain_if_no_context_is_added(run: PreparedRun, stage: Stage, subject: str) -> str | None:
    """Return a sentence that begins with `subject`, if a stage is named "extend" but leaves the RoPE as it was."""
    position = run.stages.index(stage)
    previous_rope = run.stages[position - 1].rope if position > 0 else run.init_rope
    if stage.name != "extend" or stage.rope != previous_rope:
        return None
    return (
        f"{subject} is fine-tuning, and adds no context: the weights already had {stage.rope.length:,} tokens with "
        f"{describe_rope(stage.rope.yarn_factor)}."
    )
