"""Settings under which a run cannot work, which are refused, and those that are only unlikely to be meant."""

import itertools
import math
from collections.abc import Callable, Iterator

from gptoss_train.config.model import ModelConfig, Role, RopeScaling
from gptoss_train.config.stages import Stage
from gptoss_train.config.train import TrainConfig
from gptoss_train.data.sampling.stream import SequenceStream
from gptoss_train.data.tokenizer.core import Tokenizer
from gptoss_train.errors import UserError

# Whether this launch brings a key's value. What a run has already begun with is never refused.
IsNew = Callable[[str], bool]


def doubtful_settings(config: TrainConfig, model: ModelConfig, stages: list[Stage]) -> Iterator[str]:
    """Yield a warning for each setting that is carried out exactly, but may not be what the user wants."""
    if model.num_experts_per_tok == 1 < model.num_local_experts and Role.ROUTER not in config.freeze:
        yield (
            "With model.num_experts_per_tok=1 the softmax over the chosen experts is always 1, so the language loss "
            "never reaches the router, and only the auxiliary losses move it. Use 2 or more."
        )
    if config.parallel.overlap and config.parallel.expert == 1:
        yield "parallel.overlap has no effect with parallel.expert=1."
    if config.memory.recompute_layers and not any(stage.recompute for stage in stages):
        yield "memory.recompute_layers has no effect without memory.recompute=true."
    for stage in stages:
        if config.stages[stage.name].recompute_layers and not stage.recompute:
            yield f"stages.{stage.name}.recompute_layers has no effect without stages.{stage.name}.recompute=true."
    for before, stage in itertools.pairwise(stages):
        if before.quantize and not stage.quantize:
            yield (
                f"Stage {stage.name} trains exact experts again, which undoes the work of stage {before.name} for "
                f"serving. To keep it, set stages.{stage.name}.quantize={before.quantize}."
            )


def check_schedules(config: TrainConfig, stages: list[Stage], is_new: IsNew) -> None:
    """Refuse a warm-up or a QK-clip under which training cannot work."""
    for stage in stages:
        key = f"stages.{stage.name}.warmup_steps"
        if stage.warmup_length > stage.steps and is_new(key):
            raise UserError(
                f"{key}={stage.warmup_length} is more than the stage's {stage.steps} steps, so it would never reach "
                f"its learning rate. Use {key}={stage.steps} or fewer, or lengthen the stage."
            )
    longest = max(stage.seq_len for stage in stages)
    limit = config.optimizer.qk_clip
    if limit and limit <= math.log(longest) and is_new("optimizer.qk_clip"):
        raise UserError(
            f"optimizer.qk_clip={limit:g} limits a bound that is {math.log(longest):.1f} when a query attends evenly "
            f"to {longest:,} keys, so it would shrink the queries without end. Use at least twice that."
        )


def check_new_tokens(config: TrainConfig, known: Tokenizer, tokenizer: Tokenizer) -> None:
    """Refuse to add tokens to trained weights whose rows for them are frozen. `known` came with the weights."""
    new = tokenizer.ids_to_tokens(range(known.size, tokenizer.size))
    frozen = " and ".join(role for role in (Role.EMBEDDING, Role.HEAD) if role in config.freeze)
    if new and frozen:
        raise UserError(
            f"The run adds {len(new)} token(s), such as {new[0]}, and freeze has {frozen}, so they could not be "
            f"learned. Take {frozen} out of freeze, or start from weights that have these tokens."
        )


def check_extensions(
    stages: list[Stage], start: RopeScaling | None, streams: dict[str, SequenceStream], is_new: IsNew
) -> None:
    """Refuse a stage that claims a longer context and has no text that reaches into it."""
    befores = [start, *(stage.rope for stage in stages)]
    for before, stage in zip(befores, stages, strict=False):
        key = f"stages.{stage.name}"
        adds_context = before is not None and stage.seq_len > before.length
        is_open = stage.name in streams and (is_new(f"{key}.seq_len") or is_new(f"{key}.mixture"))
        if before and adds_context and is_open and streams[stage.name].lacks_text_beyond(before.length):
            raise UserError(
                f"Stage {stage.name} would extend the context from {before.length:,} tokens to {stage.seq_len:,}, but "
                f"it has no long documents: none is longer than {before.length:,} tokens. Add a source of long "
                f"documents to {key}.mixture, or drop the stage with '~{key}'."
            )
