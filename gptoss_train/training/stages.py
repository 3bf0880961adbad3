"""The learning rate within a stage.

A stage on these ranks: its layout, what the user is told of it, and its batches.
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
from gptoss_train.metrics.console import Console
from gptoss_train.model.counts import ModelCounts
from gptoss_train.planning.search import choose_micro_batch_size
from gptoss_train.run.state import count_substitutions
from gptoss_train.training.startup import PreparedRun


def learning_rate(stage: Stage, done: int) -> float:
    """For the step that follows `done` steps. The decay would reach its floor one step after the last."""
    warmup = stage.warmup_length
    if done < warmup:
        return stage.lr * (done + 1) / warmup
    start = max(warmup, stage.steps - round(stage.decay * stage.steps)) if stage.schedule == "wsd" else warmup
    progress = max(done - start, 0) / max(stage.steps - start, 1)
    height = (1 + math.cos(math.pi * progress)) / 2 if stage.schedule == "cosine" else 1 - progress
    return stage.lr * (stage.final_lr_ratio + (1 - stage.final_lr_ratio) * height)


def lay_out(stage: Stage, setup: PreparedRun, console: Console) -> PassLayout:
    mesh = setup.machine.mesh
    gpu_bytes, first_defaults = setup.machine.gpu_bytes, setup.history.has_first_defaults
    rows = choose_micro_batch_size(setup.config, setup.weights.config, stage, mesh.size, gpu_bytes, first_defaults)
    if stage.sequence_parallel > 1:
        mesh.subgroup(stage.sequence_parallel)  # connected now, whenever the stage begins
    split = BatchSplit(stage.global_batch_size, mesh.size // stage.sequence_parallel, rows)
    if split.idle_share:
        console.warn(
            f"The {stage.global_batch_size} row(s) of stages.{stage.name}.batch_tokens do not divide among {split.groups} "
            f"groups of ranks. The result is the same, but {split.idle_share:.0%} of the work is wasted."
        )
    for warning in setup.streams[stage.name].warnings():
        console.warn(warning)
    for warning in setup.corpus.held_out_warnings(stage.seq_len, stage.sources) if setup.config.eval.tokens else ():
        console.warn(warning)
    return PassLayout(stage.sequence_parallel, min(rows, split.sequences_per_group), stage.recomputed_layers)


def announce(stage: Stage, layout: PassLayout, setup: PreparedRun, console: Console) -> None:
    layers = setup.weights.config.num_hidden_layers
    recomputed = f", {min(stage.recomputed_layers, layers)} of {layers} layers recomputed" if stage.recompute else ""
    console.info(
        f"Stage {stage.name}: {stage.steps:,} step(s) of {stage.global_batch_size:,} x {stage.seq_len:,} tokens, "
        f"{describe_rope(stage.rope.yarn_factor)}{', MXFP4 experts' * bool(stage.quantize)}, micro-batches of "
        f"{layout.micro_rows * stage.seq_len // layout.sequence_degree:,} tokens for each rank{recomputed}"
    )
    if note := describe_no_extension(stage, setup):
        console.info(f"  It {note}")
    for line in setup.streams[stage.name].describe():
        console.info(f"  {line}")


def describe_no_extension(stage: Stage, setup: PreparedRun) -> str | None:
    """Say what a stage named `extend` does, if the weights that it is given have its context already."""
    position = setup.stages.index(stage)
    before = setup.stages[position - 1].rope if position else setup.start
    if stage.name != "extend" or stage.rope != before:
        return None
    return (
        f"is fine-tuning, and adds no context: the weights already had {before.length:,} tokens with "
        f"{describe_rope(before.yarn_factor)}."
    )


def remaining_batches(stage: Stage, layout: PassLayout, setup: PreparedRun) -> Iterator[list[MicroBatch]]:
    """This rank's part of each step that the stage has left."""
    config, progress, stream = setup.config, setup.progress, setup.streams[stage.name]
    steps_before, counts = progress.step - progress.stage_step, ModelCounts.of(setup.weights.config, config.freeze)

    def batch(done: int) -> list[MicroBatch]:
        first = first_sequence_index(
            stage, done, count_substitutions(steps_before + done + 1, config.guard.skip_batches, progress.replaced)
        )
        shape = (stage.global_batch_size, stage.seq_len, layout.micro_rows, layout.sequence_degree)
        workload = CostModel(lambda number: stream.lengths(first + number), counts, config.parallel)
        return make_micro_batches(lambda number: stream.sequence(first + number), *shape, setup.machine.mesh, workload)

    seconds = config.parallel.disk_timeout_seconds
    try:
        yield from prefetch(batch, range(progress.stage_step, stage.steps), seconds)
    except TimeoutError:
        mesh = setup.machine.mesh
        raise UserError(
            f"The disk of the data has stalled: {mesh.describe_rank(mesh.rank)} could not read the batch of step "
            f"{progress.step + 1} within {seconds:.0f} s (parallel.timeout_minutes)."
        ) from None
