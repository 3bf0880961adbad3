"""Settings that a run accepts, but that are unlikely to do what was meant."""

import math
from collections.abc import Iterator

from gptoss_train.config.stages import Stage
from gptoss_train.config.train import TrainConfig


def doubtful_settings(config: TrainConfig, stages: list[Stage]) -> Iterator[str]:
    if config.parallel.overlap and config.parallel.expert == 1:
        yield "parallel.overlap has no effect with parallel.expert=1."
    if config.memory.recompute_layers and not any(stage.recompute for stage in stages):
        yield "memory.recompute_layers has no effect without memory.recompute=true."
    for stage in stages:
        if config.stages[stage.name].recompute_layers and not stage.recompute:
            yield f"stages.{stage.name}.recompute_layers has no effect without stages.{stage.name}.recompute=true."
        if stage.warmup_length > stage.steps:
            yield f"stages.{stage.name}.warmup_steps is more than its {stage.steps} steps, so it never reaches its lr."
    longest = max(stage.seq_len for stage in stages)
    if (limit := config.optimizer.qk_clip) and limit <= math.log(longest):
        yield (
            f"optimizer.qk_clip={limit:g} limits a bound that is {math.log(longest):.1f} when a query attends evenly "
            f"to {longest:,} keys, so it will shrink the queries without end. Use at least twice that."
        )
