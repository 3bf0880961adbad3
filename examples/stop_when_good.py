"""Train with two callbacks: one stops the run at a target loss, and the other logs a custom metric.

python examples/stop_when_good.py [overrides]
torchrun --standalone --nproc-per-node 2 examples/stop_when_good.py [overrides]
"""

import math
import statistics
import sys
from typing import Any

import gptoss_train


class StopWhenGood(gptoss_train.Callback):
    """Stops the run once the mean loss of the last `steps` steps is below `loss`. A single step's loss is too noisy."""

    def __init__(self, loss: float, steps: int = 5) -> None:
        self.loss = loss
        self.steps = steps
        self.losses: list[float] = []

    def on_step(self, run: gptoss_train.RunView, metrics: dict[str, Any]) -> None:
        if math.isnan(metrics["loss"]):  # The step had no token to predict.
            return
        self.losses.append(metrics["loss"])
        metrics["smooth_loss"] = statistics.mean(self.losses[-self.steps :])
        if len(self.losses) >= self.steps and metrics["smooth_loss"] < self.loss:
            run.stop()


class LogRouterNorm(gptoss_train.Callback):
    """Logs the norm of the first layer's router matrix. Only rank 0's additions to the metrics are logged."""

    def on_step(self, run: gptoss_train.RunView, metrics: dict[str, Any]) -> None:
        if run.rank == 0:
            metrics["router_norm"] = run.weight("layers.0.moe.router.weight").norm()


if __name__ == "__main__":
    config = gptoss_train.compose(["run.dir=runs/stop_when_good", *sys.argv[1:]])
    result = gptoss_train.train(config, callbacks=[StopWhenGood(loss=6.0), LogRouterNorm()])
    print(f"The weights after step {result.step} are in {result.checkpoint}.")
