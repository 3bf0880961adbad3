"""The training loops that step.py compares. Each calls `turn` after every step."""

import ctypes
import itertools
import platform
from collections.abc import Callable, Iterator
from unittest import mock

import torch
from torch import Tensor

from benchmarks.speed.timing import DEVICE, DTYPE, peer_config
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

Turn = Callable[[], None]


def corpus(config: TrainConfig) -> Corpus:
    (stage,) = config.resolved_stages()
    return prepare_corpus(
        DataPreparer(config.data, lambda line: None), config.tokenizer, config.model.vocab_size, list(stage.mixture)
    )


def _steps(config: TrainConfig) -> Iterator[tuple[list[PackedSequence], float]]:
    """The rows and the learning rate that `train` has at each step."""
    (stage,) = config.resolved_stages()
    stream = corpus(config).stream(stage, config.seed)
    for done in itertools.count():
        yield (
            [stream.sequence(done * stage.global_batch_size + number) for number in range(stage.global_batch_size)],
            learning_rate(stage, done),
        )


def _optimizer(model: torch.nn.Module, config: TrainConfig) -> Callable[[float], None]:
    """Clipping and fused AdamW on fp32 masters, as in `train`."""
    settings, weights = config.optimizer, list(model.parameters())
    masters = [p if p.dtype == torch.float32 else p.detach().float() for p in weights]
    copies = [(weight, master) for weight, master in zip(weights, masters, strict=True) if weight is not master]
    adam = torch.optim.AdamW(
        masters, 0.0, (settings.beta1, settings.beta2), settings.eps, settings.weight_decay, fused=True
    )

    @torch.no_grad()
    def step(lr: float) -> None:
        for weight, master in copies:
            master.grad, weight.grad = weight.grad.float(), None
        torch.nn.utils.clip_grad_norm_(masters, settings.clip_norm)
        adam.param_groups[0]["lr"] = lr
        adam.step()
        adam.zero_grad()
        for weight, master in copies:
            weight.copy_(master)

    return step


def engine(config: TrainConfig, turn: Turn) -> None:
    """What `gptoss train` runs, with its data, DeepSpeed engine and logging."""
    check_in = Trainer.synchronize
    with mock.patch.object(Trainer, "synchronize", lambda run: (check_in(run), turn())[0]):
        train(config)


def bare(config: TrainConfig, turn: Turn) -> None:
    """Our model and its objective alone."""
    (stage,), machine = config.resolved_stages(), set_up_machine(config)
    spec = ModelSpec(RandomWeights(config.model, stage.rope, config.seed))
    model = build_model(spec, DEVICE, DTYPE)
    forward, update, layout = (
        ModelWithLoss(model, machine),
        _optimizer(model, config),
        PassLayout(1, stage.global_batch_size, stage.recomputed_layers),
    )
    steps = [
        (
            *make_micro_batches(
                rows.__getitem__, stage.global_batch_size, stage.seq_len, stage.global_batch_size, 1, machine.mesh
            ),
            lr,
        )
        for rows, lr in itertools.islice(_steps(config), stage.steps)
    ]
    for batch, lr in steps:
        forward(
            batch, layout, spec, bare_objective(config, stage.batch_tokens, stage.global_batch_size, DEVICE)
        ).backward()
        update(lr)
        turn()


def peer(config: TrainConfig, turn: Turn, attention: str, experts: str, keep_memory: bool = False) -> None:
    """transformers, with no balance loss, and with each row as one document."""
    from transformers import AutoModelForCausalLM

    if keep_memory and platform.libc_ver()[0] == "glibc":
        # Its tensors outgrow the 64 MiB that `keep_freed_memory` covers: never map a block, and never trim the heap.
        ctypes.CDLL(None).mallopt(-4, 0)
        ctypes.CDLL(None).mallopt(-1, -1)
    with DEVICE:
        model = AutoModelForCausalLM.from_config(
            peer_config(config.model), dtype=DTYPE, attn_implementation=attention, experts_implementation=experts
        )
    (stage,), update = config.resolved_stages(), _optimizer(model.train(), config)
    if stage.recompute:
        model.gradient_checkpointing_enable()
    steps: list[tuple[Tensor, float]] = [
        (torch.stack([torch.from_numpy(row.tokens).long() for row in rows]).to(DEVICE), lr)
        for rows, lr in itertools.islice(_steps(config), stage.steps)
    ]
    for tokens, lr in steps:
        model(tokens, labels=tokens, use_cache=False).loss.backward()
        update(lr)
        turn()
