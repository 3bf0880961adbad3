"""A recipe's stages: as the user writes them, and with every default filled in."""

import math
import sys
from dataclasses import dataclass, field, replace
from itertools import chain

from gptoss_train.config import limits
from gptoss_train.config.data import MAIN_SOURCE, MixtureEntry
from gptoss_train.config.model import MXFP4, ModelConfig, RopeScaling, with_integer_bounds, yarn_bounds
from gptoss_train.config.tree import Section
from gptoss_train.config.validation import check_choice, require_at_most, require_positive, require_range
from gptoss_train.errors import UserError
from gptoss_train.formatting import format_choices

ALL_LAYERS = sys.maxsize
NO_QUANTIZATION = "none"  # the value of `quantize` that turns it off


@dataclass(kw_only=True)
class StageConfig(Section):
    """Unset, `seq_len`, `batch_tokens`, `lr`, `mixture` and `quantize` are the previous stage's."""

    seq_len: int | None = None
    batch_tokens: int | None = None  # for one optimizer step, over all ranks
    steps: int | None = None
    tokens: float | None = None  # in place of steps
    before: str | None = None  # the stage that this one goes ahead of
    after: str | None = None  # the stage that this one follows

    lr: float | None = None
    schedule: str = "cosine"  # cosine, linear or wsd (warm-up, stable, decay)
    warmup: float = 0.05  # share of the steps
    warmup_steps: int | None = None  # in place of warmup
    decay: float = 0.2  # share of the steps over which wsd decays
    final_lr_ratio: float = 0.1

    yarn_factor: float | None = None  # unset: seq_len over the pretrained length
    yarn_betas: list[float] | None = None  # [fast, slow]; unset: the weights' own, or those with whole-number bounds
    mixture: dict[str, MixtureEntry] = field(default_factory=dict)
    quantize: str | None = None  # mxfp4: the experts are trained and evaluated as they will be served; none: exactly

    micro_batch_tokens: int | None = None  # for each rank; unset: a value that fits
    sequence_parallel: int | None = None  # unset: parallel.sequence
    recompute: bool | None = None  # unset: memory.recompute
    recompute_layers: int | None = None  # unset: memory.recompute_layers


@dataclass(frozen=True)
class Stage:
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
    mixture: dict[str, MixtureEntry]  # never empty, and every entry names its source
    micro_batch_tokens: int | None
    sequence_parallel: int
    recompute: bool
    recompute_layers: int | None = None  # unset: all
    warmup_steps: int | None = None
    longest_warmup: int = sys.maxsize  # the most steps that `warmup` may come to
    quantize: str | None = None

    @property
    def warmup_length(self) -> int:
        by_share = min(round(self.warmup * self.steps), self.longest_warmup)
        return by_share if self.warmup_steps is None else self.warmup_steps

    @property
    def recomputed_layers(self) -> int:
        """The first so many layers are recomputed. It may be more than the model has."""
        return 0 if not self.recompute else ALL_LAYERS if self.recompute_layers is None else self.recompute_layers

    @property
    def global_batch_size(self) -> int:
        """Rows of `seq_len` tokens in one optimizer step."""
        return self.batch_tokens // self.seq_len

    @property
    def sources(self) -> list[str]:
        """The names of those that the stage draws on."""
        return sorted({entry.source for entry in self.mixture.values() if entry.source and entry.weight})

    @property
    def extends_context(self) -> bool:
        """Whether the rows are longer than those of pretraining. The weights may already have been trained on such."""
        return self.seq_len > self.rope.original_length


def resolve_stages(
    written: dict[str, StageConfig],
    start: RopeScaling | None,
    sequence_parallel: int,
    recompute: bool,
    recompute_layers: int | None = None,
    model: ModelConfig | None = None,
) -> list[Stage]:
    """Check the stages and fill in their defaults. `start` is the RoPE of the weights that the run begins from.

    A stage that turns YaRN on gets whole-number bounds for the heads of `model`, or with none, betas of 32 and 1.
    """
    if not written:
        raise UserError("The recipe has no stages. Choose one, such as recipe=quickstart.")
    stages: list[Stage] = []
    for name, stage in in_order(written).items():
        key = f"stages.{name}"
        _check_values(key, stage)
        previous = stages[-1] if stages else None
        seq_len, batch_tokens, lr = (_inherit(key, stage, previous, f) for f in ("seq_len", "batch_tokens", "lr"))
        seq_len, batch_tokens = int(seq_len), int(batch_tokens)
        if batch_tokens % seq_len:
            below = batch_tokens // seq_len * seq_len
            raise UserError(
                f"{key}.batch_tokens={batch_tokens} is not a multiple of {key}.seq_len={seq_len}. "
                f"Use {f'{below} or ' if below else ''}{below + seq_len}."
            )
        steps = math.ceil(stage.tokens / batch_tokens) if stage.tokens else stage.steps
        if steps is None:
            raise UserError(f"{key} has no length. Set {key}.steps or {key}.tokens.")
        if steps > limits.STEPS and stage.tokens:
            raise UserError(
                f"{key}.tokens={stage.tokens:g} is beyond any real use. The limit is {limits.STEPS:,} steps."
            )
        if batch_tokens // seq_len > limits.BATCH_ROWS:
            raise UserError(
                f"{key}.batch_tokens={batch_tokens} is {batch_tokens // seq_len:,} rows, which is beyond any real use. "
                f"The limit is {limits.BATCH_ROWS:,} rows."
            )
        mixture = {label: replace(entry, source=entry.source or label) for label, entry in stage.mixture.items()}
        if not mixture:
            mixture = previous.mixture if previous else {MAIN_SOURCE: MixtureEntry(source=MAIN_SOURCE)}
        quantize = previous.quantize if previous and stage.quantize is None else stage.quantize
        stages.append(
            Stage(
                name=name,
                seq_len=seq_len,
                batch_tokens=batch_tokens,
                steps=steps,
                lr=lr,
                schedule=stage.schedule,
                warmup=stage.warmup,
                decay=stage.decay,
                final_lr_ratio=stage.final_lr_ratio,
                rope=next_rope(previous.rope if previous else start, seq_len, stage, model),
                mixture=mixture,
                micro_batch_tokens=stage.micro_batch_tokens,
                sequence_parallel=stage.sequence_parallel or sequence_parallel,
                recompute=recompute if stage.recompute is None else stage.recompute,
                recompute_layers=recompute_layers if stage.recompute_layers is None else stage.recompute_layers,
                warmup_steps=stage.warmup_steps,
                quantize=None if quantize == NO_QUANTIZATION else quantize,
            )
        )
    return stages


def in_order(written: dict[str, StageConfig], strict: bool = True) -> dict[str, StageConfig]:
    """Move the stages that have `before` or `after` to their places. The others keep their order.

    Stages that cannot be placed are refused if `strict`, and otherwise nothing is moved.
    """

    def around(anchor: str) -> list[str]:
        ahead = [name for name, stage in written.items() if stage.before == anchor and stage.after is None]
        behind = [name for name, stage in written.items() if stage.after == anchor and stage.before is None]
        return [*chain(*map(around, ahead)), anchor, *chain(*map(around, behind))]

    unmoved = [name for name, stage in written.items() if stage.before is None and stage.after is None]
    order = list(chain(*map(around, unmoved)))
    unplaced = [name for name in written if name not in order]
    if unplaced and strict:
        raise UserError(_why_unplaced(written, unplaced))
    return written if unplaced else {name: written[name] for name in order}


def _why_unplaced(written: dict[str, StageConfig], unplaced: list[str]) -> str:
    for name in unplaced:
        key, stage = f"stages.{name}", written[name]
        if stage.before is not None and stage.after is not None:
            return f"{key} has both before={stage.before} and after={stage.after}. Drop one."
        side, anchor = ("after", stage.after) if stage.before is None else ("before", stage.before)
        if anchor not in written or anchor == name:
            others = [each for each in written if each != name]
            return f"{key}.{side}={anchor} names no other stage. Use {format_choices([*others, 'null'])}."
    return f"The stages {', '.join(unplaced)} are placed only by each other. Drop `before` or `after` from one."


def next_rope(before: RopeScaling | None, seq_len: int, stage: StageConfig, model: ModelConfig | None) -> RopeScaling:
    """Return the RoPE scaling of weights that had `before` and go on to `stage`, with rows of `seq_len`."""
    before = before or RopeScaling(seq_len, seq_len)
    length = max(before.length, seq_len)
    yarn_factor = stage.yarn_factor
    if yarn_factor is None:
        # A shorter stage after an extension keeps the extension's factor.
        stretch = seq_len / before.original_length if seq_len > before.length else 1.0
        yarn_factor = max(before.yarn_factor, stretch)
    if yarn_factor == 1:
        length = max(before.original_length, seq_len)
        return RopeScaling(length, length)
    rope = replace(before, length=length, yarn_factor=float(yarn_factor))
    if stage.yarn_betas is not None:
        fast, slow = stage.yarn_betas
        return replace(rope, beta_fast=float(fast), beta_slow=float(slow))
    if before.yarn_factor == 1 and model is not None:
        return with_integer_bounds(model, rope)
    return rope


def check_betas(written: dict[str, StageConfig], stages: list[Stage], model: ModelConfig) -> None:
    """Refuse `yarn_betas` that would do nothing, or that give no rising ramp for the heads of `model`."""
    for stage in stages:
        key, betas = f"stages.{stage.name}", written[stage.name].yarn_betas
        if betas is None:
            continue
        if stage.rope.yarn_factor == 1:
            raise UserError(
                f"{key}.yarn_betas={betas} has no effect, since that stage has plain RoPE. Set it on a stage with "
                f"longer rows, or set {key}.yarn_factor."
            )
        low, high = yarn_bounds(model.head_dim, model.rope_theta, stage.rope)
        if low >= high:
            raise UserError(
                f"{key}.yarn_betas={betas} puts YaRN's ramp outside the head's frequencies, for a pretrained length of "
                f"{stage.rope.original_length:,}. Use values nearer to [32,1], or null."
            )


def _inherit(key: str, stage: StageConfig, previous: Stage | None, name: str) -> float:
    value = getattr(stage, name)
    if value is None and previous is None:
        raise UserError(f"{key}.{name} is not set, and the first stage has no other to take it from.")
    return getattr(previous, name) if value is None else value


def _check_values(key: str, stage: StageConfig) -> None:
    require_positive(key, stage, "batch_tokens", "steps", "tokens", "micro_batch_tokens", "sequence_parallel")
    require_at_most(key, stage, limits.ROW_TOKENS, "seq_len")
    require_at_most(key, stage, limits.BATCH_TOKENS, "batch_tokens", "micro_batch_tokens")
    require_at_most(key, stage, limits.STEPS, "steps")
    require_at_most(key, stage, limits.RANKS, "sequence_parallel")
    require_range(key, stage, 2, math.inf, "seq_len")
    require_range(key, stage, 0, math.inf, "lr", "recompute_layers", "warmup_steps")
    require_range(key, stage, 0, 1, "warmup", "decay", "final_lr_ratio")
    require_range(key, stage, 1, math.inf, "yarn_factor")
    if (betas := stage.yarn_betas) is not None and not (len(betas) == 2 and 1e-30 < betas[1] < betas[0] < 1e30):
        raise UserError(f"{key}.yarn_betas={betas} must be [fast,slow], with fast above slow above 0, as in [32,1].")
    check_choice(f"{key}.schedule", stage.schedule, ("cosine", "linear", "wsd"))
    if stage.quantize is not None:
        check_choice(f"{key}.quantize", stage.quantize, (MXFP4, NO_QUANTIZATION))
