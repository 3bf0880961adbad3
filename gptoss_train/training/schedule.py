"""The learning rate within a stage."""

import math

from gptoss_train.config.stages import Stage


def learning_rate(stage: Stage, done: int) -> float:
    """For the step that follows `done` steps. The decay would reach its floor one step after the last."""
    warmup = stage.warmup_length
    if done < warmup:
        return stage.lr * (done + 1) / warmup
    start = max(warmup, stage.steps - round(stage.decay * stage.steps)) if stage.schedule == "wsd" else warmup
    progress = max(done - start, 0) / max(stage.steps - start, 1)
    height = (1 + math.cos(math.pi * progress)) / 2 if stage.schedule == "cosine" else 1 - progress
    return stage.lr * (stage.final_lr_ratio + (1 - stage.final_lr_ratio) * height)
