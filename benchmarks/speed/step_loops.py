"""The training loops that step.py compares. Each calls `after_step` after every step."""

import ctypes
import platform
from collections.abc import Callable
from unittest import mock

import torch

from benchmarks.speed.timing import DEVICE, DTYPE, transformers_config
from gptoss_train import train
from gptoss_train.config.train import TrainConfig
from gptoss_train.data.corpus import Corpus
from gptoss_train.data.pipeline import prepare_corpus
from gptoss_train.data.preparation.preparer import DataPreparer
from gptoss_train.data.sequence import PackedSequence
from gptoss_train.engine.batches import make_micro_batches
from gptoss_train.engine.forward import ModelWithLoss, PassLayout
from gptoss_train.engine.machine import set_up_machine
from gptoss_train.model.spec import ModelSpec, build_model
from gptoss_train.model.weights import RandomWeights
from gptoss_train.training.stages import learning_rate
from gptoss_train.training.trainer import Trainer
from tests.support.tensor_meter import bare_objective

AfterStep = Callable[[], None]


def prepare(config: TrainConfig) -> Corpus:
    """Prepare the sources of the run's only stage, in silence."""
    (stage,) = config.resolved_stages()
    return prepare_corpus(
        DataPreparer(config.data, lambda line: None), config.tokenizer, config.model.vocab_size, list(stage.mixture)
    )


def _read_steps(config: TrainConfig) -> list[tuple[list[PackedSequence], float]]:
    """Return the sequences and the learning rate that `train` has at each step."""
    (stage,) = config.resolved_stages()
    stream = prepare(config).stream(stage, config.seed)
    steps = []
    for step in range(stage.steps):
        first = step * stage.global_batch_size
        sequences = [stream.sequence(first + number) for number in range(stage.global_batch_size)]
        steps.append((sequences, learning_rate(stage, step)))
    return steps


def _make_optimizer_step(model: torch.nn.Module, config: TrainConfig) -> Callable[[float], None]:
    """Return a function of the learning rate that clips and runs fused AdamW on fp32 masters, as `train` does."""
    settings = config.optimizer
    weights = list(model.parameters())
    masters = [p if p.dtype == torch.float32 else p.detach().float() for p in weights]
    copies = [(weight, master) for weight, master in zip(weights, masters, strict=True) if weight is not master]
    adam = torch.optim.AdamW(
        masters, 0.0, (settings.beta1, settings.beta2), settings.eps, settings.weight_decay, fused=True
    )

    @torch.no_grad()
    def step(lr: float) -> None:
        for weight, master in copies:
            master.grad = weight.grad.float()
            weight.grad = None
        torch.nn.utils.clip_grad_norm_(masters, settings.clip_norm)
        adam.param_groups[0]["lr"] = lr
        adam.step()
        adam.zero_grad()
        for weight, master in copies:
            weight.copy_(master)

    return step


def trainer_loop(config: TrainConfig, after_step: AfterStep) -> None:
    """Run what `gptoss train` runs, with its data, DeepSpeed engine and logging."""
    synchronize = Trainer.synchronize

    def synchronize_and_report(trainer: Trainer) -> bool:
        is_save_due = synchronize(trainer)
        after_step()
        return is_save_due

    with mock.patch.object(Trainer, "synchronize", synchronize_and_report):
        train(config)


def bare_loop(config: TrainConfig, after_step: AfterStep) -> None:
    """Train our model and its objective alone, on batches that were made beforehand."""
    (stage,) = config.resolved_stages()
    batch_size = stage.global_batch_size
    machine = set_up_machine(config)
    spec = ModelSpec(RandomWeights(config.model, stage.rope, config.seed))
    model = build_model(spec, DEVICE, DTYPE)
    forward = ModelWithLoss(model, machine)
    optimizer_step = _make_optimizer_step(model, config)
    layout = PassLayout(sequence_degree=1, micro_batch_size=batch_size, recompute_layers=stage.recomputed_layers)

    steps = []
    for sequences, lr in _read_steps(config):
        (batch,) = make_micro_batches(
            read_sequence=sequences.__getitem__,
            count=batch_size,
            seq_len=stage.seq_len,
            micro_batch_size=batch_size,
            sequence_degree=1,
            mesh=machine.mesh,
        )
        steps.append((batch, lr))

    for batch, lr in steps:
        objective = bare_objective(config, stage.batch_tokens, batch_size, DEVICE)
        forward(batch, layout, spec, objective).backward()
        optimizer_step(lr)
        after_step()


def transformers_loop(
    config: TrainConfig, after_step: AfterStep, attention: str, experts: str, keep_memory: bool = False
) -> None:
    """Train transformers' model, with no balance loss, and with each sequence as one document."""
    from transformers import AutoModelForCausalLM

    if keep_memory and platform.libc_ver()[0] == "glibc":
        # Its tensors outgrow the 64 MiB that `keep_freed_memory` covers: never map a block, and never trim the heap.
        ctypes.CDLL(None).mallopt(-4, 0)
        ctypes.CDLL(None).mallopt(-1, -1)
    with DEVICE:
        model = AutoModelForCausalLM.from_config(
            transformers_config(config.model),
            dtype=DTYPE,
            attn_implementation=attention,
            experts_implementation=experts,
        )
    (stage,) = config.resolved_stages()
    optimizer_step = _make_optimizer_step(model.train(), config)
    if stage.recompute:
        model.gradient_checkpointing_enable()

    steps = []
    for sequences, lr in _read_steps(config):
        tokens = torch.stack([torch.from_numpy(sequence.tokens).long() for sequence in sequences])
        steps.append((tokens.to(DEVICE), lr))

    for tokens, lr in steps:
        model(tokens, labels=tokens, use_cache=False).loss.backward()
        optimizer_step(lr)
        after_step()
