"""The stages of a recipe, as the user writes them (`StageConfig`) and with every default filled in (`Stage`).

A stage is a phase of training, such as pretraining, and has nothing to do with pipeline parallelism. A run trains its
stages in order. Each has its own sequence length, batch size, learning-rate schedule and data mixture. Context
extension is a stage with longer sequences, whose YaRN factor follows from the lengths before it.
"""

import math
import sys
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Annotated, Any

from annotated_types import Gt, Le

from gptoss_train.config.batch_ramp import BatchRamp
from gptoss_train.config.data import MAIN_SOURCE, MixtureEntry
from gptoss_train.config.distill import DistillConfig
from gptoss_train.config.model import MXFP4, ModelConfig, RopeScaling, with_integer_bounds, yarn_bounds
from gptoss_train.config.tree import Section
from gptoss_train.config.validation import (
    MAX_BATCH_SIZE,
    MAX_BATCH_TOKENS,
    MAX_STEPS,
    Fraction,
    NonNegativeFloat,
    NonNegativeInt,
    OneOf,
    PositiveFloat,
    RankCount,
    SequenceLength,
    YarnFactor,
    check_fields,
)
from gptoss_train.errors import UserError
from gptoss_train.formatting import format_choices

ALL_LAYERS = sys.maxsize
"""The value of `Stage.recomputed_layers` when every layer uses activation checkpointing."""

NO_QUANTIZATION = "none"
"""The value of `quantize` that turns it off. Unset, it would be inherited from the previous stage."""

_BatchTokens = Annotated[int, Gt(0), Le(MAX_BATCH_TOKENS)]
_StepCount = Annotated[int, Gt(0), Le(MAX_STEPS)]


@dataclass(kw_only=True)
class StageConfig(Section):
    """One stage of the recipe, which is a phase of training with its own length, learning rate and data."""

    seq_len: SequenceLength | None = None
    """The number of tokens in a sequence. If unset, it is the previous stage's."""
    batch_tokens: _BatchTokens | None = None
    """The number of tokens in one optimizer step, over all ranks. It must be a multiple of `seq_len`, for at most
    2^22 sequences. If unset, it is the previous stage's."""
    initial_batch_tokens: _BatchTokens | None = None
    """The number of tokens in the stage's first step, from which the batch grows to `batch_tokens`. It must be a
    multiple of `seq_len`, and needs `ramp_steps`. No later stage inherits it."""
    ramp_steps: _StepCount | None = None
    """The number of steps over which the batch grows, linearly and in whole sequences. The step after them is the
    first with `batch_tokens`. It needs `initial_batch_tokens`, and may not exceed the stage's steps."""
    steps: _StepCount | None = None
    """The stage's length in optimizer steps. A stage needs either this or `tokens`."""
    tokens: PositiveFloat | None = None
    """The stage's length in tokens, such as `1e9`, in place of `steps`. It is rounded up to whole steps, and a
    ramp's smaller batches count for what they hold."""
    before: str | None = None
    """The name of the stage that this one goes ahead of. With neither this nor `after`, an added stage goes last."""
    after: str | None = None
    """The name of the stage that this one follows."""

    lr: NonNegativeFloat | None = None
    """The peak learning rate. If unset, it is the previous stage's."""
    schedule: Annotated[str, OneOf("cosine", "linear", "wsd")] = "cosine"
    """How the learning rate falls after the warm-up. `wsd` (warm-up, stable, decay) holds it, and then decays it
    linearly. Each stage has its own schedule."""
    warmup: Fraction = 0.05
    """The share of the steps over which the learning rate rises to its peak."""
    warmup_steps: NonNegativeInt | None = None
    """The warm-up as a number of steps, in place of `warmup`. It may not exceed the stage's steps."""
    decay: Fraction = 0.2
    """The share of the steps over which `wsd` decays. Setting it on a stage with another schedule is an error."""
    final_lr_ratio: Fraction = 0.1
    """The learning rate at which the decay ends, as a share of `lr`."""

    yarn_factor: YarnFactor | None = None
    """YaRN's scale. If unset, it is `seq_len` over the pretrained length: after pretraining at 4,096, a stage at
    131,072 gets 32, and a shorter stage after that keeps 32. Set 1 to train longer sequences with plain RoPE, whose
    length then counts as the pretrained one."""
    yarn_betas: list[float] | None = None
    """YaRN's betas, as `[fast,slow]`. If unset, weights that have YaRN keep theirs, and a new extension takes betas
    near 32 and 1 that put the ends of YaRN's ramp on whole frequency indices, so llama.cpp computes the same model."""
    mixture: dict[str, MixtureEntry] = field(default_factory=dict)
    """The data sources that the stage mixes, as named entries with weights. If empty, it is the previous stage's, or
    else the source `main` alone, which is `data` itself."""
    quantize: Annotated[str, OneOf(MXFP4, NO_QUANTIZATION)] | None = None
    """`mxfp4` trains and evaluates the experts fake-quantized, as they will be served, and `none` turns that off. If
    unset, it is the previous stage's."""
    distill_weight: Fraction | None = None
    """The weight of distillation in this stage. With 0 the teacher does not run. If unset, it is `distill.weight`."""

    micro_batch_tokens: _BatchTokens | None = None
    """The tokens in one micro-batch on one rank. It must be N x `seq_len` / the sequence-parallel degree, where N
    divides the batch's sequences. If unset, a value that fits in memory is chosen."""
    sequence_parallel: RankCount | None = None
    """The number of ranks that share a sequence in this stage. If unset, it is `parallel.sequence`."""
    recompute: bool | None = None
    """Whether this stage uses activation checkpointing. If unset, it is `memory.recompute`."""
    recompute_layers: NonNegativeInt | None = None
    """The number of layers that activation checkpointing applies to in this stage. If unset, it is
    `memory.recompute_layers`."""


@dataclass(frozen=True)
class Stage:
    """One stage of the recipe with its defaults filled in. `StageConfig` describes the fields of the same names."""

    name: str
    seq_len: int
    batch_tokens: int
    steps: int
    lr: float
    schedule: str
    warmup: float
    decay: float
    final_lr_ratio: float
    rope: RopeScaling
    """The RoPE scaling that this stage trains with."""
    mixture: dict[str, MixtureEntry]
    """The stage's data. It is never empty, and every entry names its source."""
    micro_batch_tokens: int | None
    sequence_parallel: int
    recompute: bool
    recompute_layers: int | None = None
    """How many layers use activation checkpointing if `recompute` is set. None stands for all layers."""
    warmup_steps: int | None = None
    longest_warmup: int = sys.maxsize
    """A cap on `warmup` x `steps`. A resume sets it, so that lengthening a stage does not lengthen its warm-up."""
    quantize: str | None = None
    """`mxfp4`, or None for no quantization."""
    initial_batch_tokens: int | None = None
    ramp_steps: int | None = None
    distill_weight: float = 0.0
    """It is 0 in a run that has no teacher."""

    @property
    def warmup_length(self) -> int:
        """The number of warm-up steps, whether it was given as a number or as a share."""
        if self.warmup_steps is not None:
            return self.warmup_steps
        return min(round(self.warmup * self.steps), self.longest_warmup)

    @property
    def recomputed_layers(self) -> int:
        """How many layers, from the first, use activation checkpointing. It may be more than the model has."""
        if not self.recompute:
            return 0
        return ALL_LAYERS if self.recompute_layers is None else self.recompute_layers

    @property
    def global_batch_size(self) -> int:
        """The number of sequences in one optimizer step after any ramp, over all ranks."""
        return self.batch_tokens // self.seq_len

    @property
    def ramp(self) -> BatchRamp:
        """The batch size of each step, in sequences. It is constant for a stage that sets no ramp."""
        initial_tokens = self.initial_batch_tokens or self.batch_tokens
        return BatchRamp(initial_tokens // self.seq_len, self.global_batch_size, self.ramp_steps or 0)

    @property
    def total_tokens(self) -> int:
        """The number of tokens in all the stage's batches."""
        return self.tokens_in_steps(self.steps)

    def without_ramp(self) -> "Stage":
        """Return the stage with its full batch in every step."""
        return replace(self, initial_batch_tokens=None, ramp_steps=None)

    def tokens_in_steps(self, steps: int) -> int:
        """Return the number of tokens in the stage's first `steps` batches."""
        return self.ramp.count_sequences(steps) * self.seq_len

    def batch_tokens_after(self, steps_done: int) -> int:
        """Return the number of tokens in the batch that follows `steps_done` of the stage's steps."""
        return self.ramp.size(steps_done) * self.seq_len

    @property
    def sources(self) -> list[str]:
        """The names of the sources that the stage draws on."""
        return sorted({entry.source for entry in self.mixture.values() if entry.source and entry.weight})

    @property
    def extends_context(self) -> bool:
        """Whether the sequences are longer than in pretraining. An earlier stage may have reached this length."""
        return self.seq_len > self.rope.original_length


def resolve_stages(
    written: dict[str, StageConfig],
    start: RopeScaling | None,
    sequence_parallel: int,
    recompute: bool,
    recompute_layers: int | None = None,
    model: ModelConfig | None = None,
    distill: DistillConfig | None = None,
) -> list[Stage]:
    """Check the stages, put them in order, and fill in their defaults.

    Args:
        written: The stages by name, as the user wrote them.
        start: The RoPE scaling of the weights that the run begins from, or None for random weights.
        sequence_parallel: The value of `parallel.sequence`, for the stages that set none.
        recompute: The value of `memory.recompute`, likewise.
        recompute_layers: The value of `memory.recompute_layers`, likewise.
        model: The architecture, for which a stage that turns YaRN on gets betas with integer bounds. Without it, the
            betas are 32 and 1.
        distill: The run's teacher, and the weight for the stages that set none.
    """
    if not written:
        raise UserError("The recipe has no stages. Choose one, such as recipe=quickstart.")

    stages: list[Stage] = []
    previous = None
    for name, config in sort_stages(written).items():
        key = f"stages.{name}"
        _check_stage_config(key, config)
        seq_len = int(_get_or_inherit(key, "seq_len", config, previous))
        batch_tokens = int(_get_or_inherit(key, "batch_tokens", config, previous))
        lr = _get_or_inherit(key, "lr", config, previous)
        _check_batch_size(key, batch_tokens, seq_len)
        ramp = _resolve_ramp(key, config, batch_tokens, seq_len)

        stage = Stage(
            name=name,
            seq_len=seq_len,
            batch_tokens=batch_tokens,
            steps=_resolve_steps(key, config, ramp, seq_len),
            lr=lr,
            schedule=config.schedule,
            warmup=config.warmup,
            decay=config.decay,
            final_lr_ratio=config.final_lr_ratio,
            rope=_resolve_rope(previous.rope if previous else start, seq_len, config, model),
            mixture=_resolve_mixture(config, previous),
            micro_batch_tokens=config.micro_batch_tokens,
            sequence_parallel=config.sequence_parallel or sequence_parallel,
            recompute=recompute if config.recompute is None else config.recompute,
            recompute_layers=recompute_layers if config.recompute_layers is None else config.recompute_layers,
            warmup_steps=config.warmup_steps,
            quantize=_resolve_quantize(config, previous),
            initial_batch_tokens=config.initial_batch_tokens,
            ramp_steps=config.ramp_steps,
            distill_weight=distill.weight_of_stage(config.distill_weight) if distill else 0.0,
        )
        stages.append(stage)
        previous = stage
    return stages


def sort_stages(written: dict[str, StageConfig], strict: bool = True) -> dict[str, StageConfig]:
    """Move the stages that have `before` or `after` to their places. The others keep their order.

    If a stage cannot be placed, it is refused when `strict`, and otherwise no stage is moved.
    """
    order = []

    def place(anchor: str) -> None:
        """Append a stage, between the stages that place themselves before and after it."""
        for name, stage in written.items():
            if stage.before == anchor and stage.after is None:
                place(name)
        order.append(anchor)
        for name, stage in written.items():
            if stage.after == anchor and stage.before is None:
                place(name)

    for name, stage in written.items():
        if stage.before is None and stage.after is None:
            place(name)

    unplaced = [name for name in written if name not in order]
    if not unplaced:
        return {name: written[name] for name in order}
    if strict:
        raise UserError(_explain_unplaced(written, unplaced))
    return written


def check_yarn_betas(written: dict[str, StageConfig], stages: list[Stage], model: ModelConfig) -> None:
    """Refuse `yarn_betas` that would do nothing, or that give no rising ramp for the heads of `model`."""
    for stage in stages:
        key = f"stages.{stage.name}"
        betas = written[stage.name].yarn_betas
        if betas is None:
            continue
        if stage.rope.yarn_factor == 1:
            raise UserError(
                f"{key}.yarn_betas={betas} has no effect, since that stage has plain RoPE. Set it on a stage with "
                f"longer sequences, or set {key}.yarn_factor."
            )
        low, high = yarn_bounds(model.head_dim, model.rope_theta, stage.rope)
        if low >= high:
            raise UserError(
                f"{key}.yarn_betas={betas} puts YaRN's ramp outside the head's frequencies, for a pretrained length of "
                f"{stage.rope.original_length:,}. Use values nearer to [32,1], or null."
            )


def _explain_unplaced(written: dict[str, StageConfig], unplaced: list[str]) -> str:
    """Return the error message for stages whose `before` or `after` gives them no place."""
    for name in unplaced:
        key = f"stages.{name}"
        stage = written[name]
        if stage.before is not None and stage.after is not None:
            return f"{key} has both before={stage.before} and after={stage.after}. Drop one."
        side = "after" if stage.before is None else "before"
        anchor = getattr(stage, side)
        others = [other for other in written if other != name]
        if anchor not in others:
            return f"{key}.{side}={anchor} names no other stage. Use {format_choices([*others, 'null'])}."
    return f"The stages {', '.join(unplaced)} are placed only by each other. Drop `before` or `after` from one."


def _check_stage_config(key: str, config: StageConfig) -> None:
    """Refuse the values that are wrong whatever the other stages are."""
    check_fields(config, key)
    betas = config.yarn_betas
    if betas is None:
        return
    is_descending_pair = len(betas) == 2 and 1e-30 < betas[1] < betas[0] < 1e30
    if not is_descending_pair:
        raise UserError(f"{key}.yarn_betas={betas} must be [fast,slow], with fast above slow above 0, as in [32,1].")


def _check_whole_sequences(key: str, name: str, tokens: int, seq_len: int) -> None:
    """Refuse the stage's field `name` unless its `tokens` are a whole number of sequences."""
    sequences, rest = divmod(tokens, seq_len)
    if rest:
        nearest = [size * seq_len for size in (sequences, sequences + 1) if size > 0]
        raise UserError(
            f"{key}.{name}={tokens} is not a multiple of {key}.seq_len={seq_len}. Use {format_choices(nearest)}."
        )


def _check_batch_size(key: str, batch_tokens: int, seq_len: int) -> None:
    """Refuse a batch that is not a whole and plausible number of sequences."""
    _check_whole_sequences(key, "batch_tokens", batch_tokens, seq_len)
    batch_size = batch_tokens // seq_len
    if batch_size > MAX_BATCH_SIZE:
        raise UserError(
            f"{key}.batch_tokens={batch_tokens} is {batch_size:,} sequences, which is beyond any real use. "
            f"The limit is {MAX_BATCH_SIZE:,} sequences."
        )


def _get_or_inherit(key: str, name: str, config: StageConfig, previous: Stage | None) -> Any:
    """Return the field `name` of a stage, or the previous stage's if it is unset."""
    value = getattr(config, name)
    if value is not None:
        return value
    if previous is None:
        raise UserError(f"{key}.{name} is not set, and the first stage has no other to take it from.")
    return getattr(previous, name)


def _resolve_ramp(key: str, config: StageConfig, batch_tokens: int, seq_len: int) -> BatchRamp:
    """Return a stage's batch sizes. Refuse half a ramp, and one that shrinks or begins with a part of a sequence."""
    initial = config.initial_batch_tokens
    steps = config.ramp_steps
    batch_size = batch_tokens // seq_len
    if initial is None and steps is None:
        return BatchRamp(batch_size, batch_size, steps=0)
    if initial is None:
        raise UserError(f"{key}.ramp_steps={steps} needs a batch to grow from. Set {key}.initial_batch_tokens too.")
    if steps is None:
        raise UserError(f"{key}.initial_batch_tokens={initial} needs steps to grow over. Set {key}.ramp_steps too.")
    if initial > batch_tokens:
        raise UserError(
            f"{key}.initial_batch_tokens={initial} is more than {key}.batch_tokens={batch_tokens}, and a batch can "
            f"only grow. Lower it, or set it and {key}.ramp_steps to null."
        )
    _check_whole_sequences(key, "initial_batch_tokens", initial, seq_len)
    return BatchRamp(initial // seq_len, batch_size, steps)


def _resolve_steps(key: str, config: StageConfig, ramp: BatchRamp, seq_len: int) -> int:
    """Return a stage's number of steps. `tokens` wins over `steps`."""
    if config.tokens:
        steps = ramp.count_steps(math.ceil(config.tokens / seq_len))
        if steps > MAX_STEPS:
            raise UserError(f"{key}.tokens={config.tokens:g} is beyond any real use. The limit is {MAX_STEPS:,} steps.")
        return steps
    if config.steps is None:
        raise UserError(f"{key} has no length. Set {key}.steps or {key}.tokens.")
    return config.steps


def _resolve_mixture(config: StageConfig, previous: Stage | None) -> dict[str, MixtureEntry]:
    """Return a stage's mixture, with each entry's source filled in."""
    if config.mixture:
        return {label: replace(entry, source=entry.source or label) for label, entry in config.mixture.items()}
    if previous:
        return previous.mixture
    return {MAIN_SOURCE: MixtureEntry(source=MAIN_SOURCE)}


def _resolve_quantize(config: StageConfig, previous: Stage | None) -> str | None:
    """Return the format to which a stage quantizes the experts, or None if it does not."""
    if config.quantize is None:
        return previous.quantize if previous else None
    return None if config.quantize == NO_QUANTIZATION else config.quantize


def _resolve_rope(
    before: RopeScaling | None, seq_len: int, config: StageConfig, model: ModelConfig | None
) -> RopeScaling:
    """Return the RoPE scaling of a stage. `before` is that of the weights as it begins, or None for random ones."""
    before = before or RopeScaling(seq_len, seq_len)

    yarn_factor = config.yarn_factor
    if yarn_factor is None:
        # A shorter stage after an extension keeps the extension's factor.
        stretch = seq_len / before.original_length if seq_len > before.length else 1.0
        yarn_factor = max(before.yarn_factor, stretch)
    if yarn_factor == 1:
        # With plain RoPE, longer sequences count as more pretraining.
        pretrained_length = max(before.original_length, seq_len)
        return RopeScaling(pretrained_length, pretrained_length)

    rope = replace(before, length=max(before.length, seq_len), yarn_factor=float(yarn_factor))
    if config.yarn_betas is not None:
        fast, slow = config.yarn_betas
        return replace(rope, beta_fast=float(fast), beta_slow=float(slow))
    turns_yarn_on = before.yarn_factor == 1
    if turns_yarn_on and model is not None:
        return with_integer_bounds(model, rope)
    return rope


def check_ramps_fit(stage: Stage, is_checked: Callable[[str], bool] = lambda _: True) -> None:
    """Refuse a warm-up or a ramp of the batch that is longer than its stage, if `is_checked` for its dotted key."""
    key = f"stages.{stage.name}.warmup_steps"
    if stage.warmup_length > stage.steps and is_checked(key):
        raise UserError(
            f"{key}={stage.warmup_length} is more than the stage's {stage.steps} steps, so it would never reach "
            f"its learning rate. Use {key}={stage.steps} or fewer, or lengthen the stage."
        )
    key = f"stages.{stage.name}.ramp_steps"
    if stage.ramp.steps > stage.steps and is_checked(key):
        raise UserError(
            f"{key}={stage.ramp_steps} is more than the stage's {stage.steps} steps, so the stage would end in the "
            "middle of its ramp. Shorten the ramp, or lengthen the stage."
        )
