"""Counting the bytes of live tensors, real or meta, through training steps of the real engine."""

import weakref
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from gptoss_train.config.optimization import StepConfig
from gptoss_train.engine.forward import Objective, PassLayout
from gptoss_train.engine.machine import Machine
from gptoss_train.engine.step import StepResult, TrainStep
from gptoss_train.loading.resolve import build_spec
from gptoss_train.model.execution import MetricAccumulator
from gptoss_train.model.spec import ModelSpec
from gptoss_train.model.weights import Weights
from gptoss_train.planning.job_spec import StagePlan
from gptoss_train.tools.bench.timed_steps import random_batches


class TensorMeter(TorchDispatchMode):
    """Sees every storage that an operation makes, until it is freed. It does not see a kernel's own scratch."""

    def __init__(self) -> None:
        super().__init__()
        self.live: dict[int, int] = {}
        self.now = self.peak = 0

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # nothing is compiled here, and the guard against it is slow

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = operation(*args, **(kwargs or {}))
        if not (operation.is_view or operation._schema.is_mutable):
            self.count(result)
        return result

    def count(self, result: Any) -> None:
        for tensor in tree_leaves(result):
            if self.counts(tensor) and id(storage := tensor.untyped_storage()) not in self.live:
                self.live[id(storage)] = storage.nbytes()
                self.now += storage.nbytes()
                weakref.finalize(storage, self._free, id(storage))
        self.peak = max(self.peak, self.now)

    def counts(self, value: Any) -> bool:
        return isinstance(value, torch.Tensor) and not value.is_meta

    def _free(self, key: int) -> None:
        self.now -= self.live.pop(key)


def build_train_step(weights: Weights, config: StepConfig, machine: Machine) -> TrainStep:
    train_step = TrainStep(build_spec(weights.config, config), config, machine)
    train_step.engine.load(weights.read)
    return train_step


def take_step(train_step: TrainStep, work: StagePlan, machine: Machine) -> StepResult:
    spec = ModelSpec.from_config(train_step.model.config, work.stage.rope)
    batches = random_batches(spec.config, work, machine)
    return train_step.run(batches, PassLayout.of(work), spec, 1e-5, distill_weight=work.stage.distill_weight)


def bare_objective(config: StepConfig, tokens: int, rows: int, device: torch.device) -> Objective:
    """For passes without the engine, over a batch of this size."""
    totals = torch.tensor([tokens, tokens, rows], dtype=torch.float32).to(device)
    return Objective(
        config.loss, {}, dict(zip(("predicted", "tokens", "rows"), totals, strict=True)), 1, MetricAccumulator()
    )
