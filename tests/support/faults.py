"""Faults that tests plant in a run: wrecked weights, scaled gradients, a collapsing router and idle steps."""

import contextlib
import os
from dataclasses import replace
from unittest import mock

LONG = ("stages.pretrain.steps=24", "~stages.extend", "guard.divergence_steps=15", "checkpoint.keep=1")


@contextlib.contextmanager
def wrecked_at(steps, for_good=False):
    """Those steps' own batches make a huge update."""
    from gptoss_train.training.trainer import Trainer

    real = Trainer.step

    def step(self, stage, batch):
        number = self.state.step + 1
        own = for_good or not any(first <= number <= last for first, last in self.state.replaced)
        real(self, replace(stage, lr=5.0) if own and number in steps else stage, batch)

    with mock.patch.object(Trainer, "step", step):
        yield


class Favour:
    """A loss term that drives every token to the first two experts."""

    def __call__(self, tokens):
        return -10 * tokens.router_logits.log_softmax(-1)[..., :2].mean((0, 2))


@contextlib.contextmanager
def gradients_scaled(factor, steps):
    """On the last rank only, in these steps, unless guard.skip_batches has replaced their batch."""
    from gptoss_train.engine.zero.engine import ZeroEngine
    from gptoss_train.training.trainer import Trainer

    real_step, real_backward, scale = Trainer.step, ZeroEngine.backward, [1.0]

    def step(self, *arguments):
        bad = self.state.step + 1 in set(steps) - set(self.config.guard.skip_batches)
        scale[0] = float(factor) if bad and int(os.environ["RANK"]) == int(os.environ["WORLD_SIZE"]) - 1 else 1.0
        real_step(self, *arguments)

    with (
        mock.patch.object(Trainer, "step", step),
        mock.patch.object(ZeroEngine, "backward", lambda self, loss: real_backward(self, loss * scale[0])),
    ):
        yield


@contextlib.contextmanager
def steps_that_change_nothing():
    with mock.patch("gptoss_train.engine.zero.engine.ZeroEngine._within_limit", return_value=False):
        yield
