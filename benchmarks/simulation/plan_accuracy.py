"""How close is the plan's memory to the peak of the tensors in real training steps?

    python -m benchmarks.simulation.plan_accuracy
    torchrun --standalone --nproc-per-node 2 -m benchmarks.simulation.plan_accuracy

Each case builds the real engine and takes an optimizer step of two micro-batches. The peak is the worst rank's.
"""

import argparse
import contextlib
import gc
import itertools
from collections.abc import Iterator
from dataclasses import dataclass

import torch
import torch.distributed as dist
import yaml

from gptoss_train.cli.provenance import CONF_DIR
from gptoss_train.config.model import ModelConfig, Role
from gptoss_train.config.optimization import StepConfig
from gptoss_train.config.parallelism import ExpertsConfig, MemoryConfig, ParallelConfig
from gptoss_train.config.stages import StageConfig, resolve_stages
from gptoss_train.engine.machine import set_up_machine
from gptoss_train.model.weights import RandomWeights
from gptoss_train.planning.job_spec import JobSpec, StagePlan
from gptoss_train.planning.peak_memory import estimate_memory
from tests.support.tensor_meter import TensorMeter, build_train_step, take_step

TARGET = 0.15
LITE = {"tie_word_embeddings": True, "attention_bias": False, "mlp_bias": False, "num_shared_experts": 1}
# Each model, with the length of its sequences.
SHAPES = {
    "state": (
        ModelConfig(
            vocab_size=4096,
            hidden_size=128,
            intermediate_size=128,
            num_hidden_layers=4,
            num_attention_heads=4,
            num_key_value_heads=2,
            head_dim=32,
            num_local_experts=16,
            num_experts_per_tok=4,
        ),
        32,
    ),
    "activations": (
        ModelConfig(
            vocab_size=512,
            hidden_size=64,
            intermediate_size=64,
            num_hidden_layers=4,
            num_attention_heads=4,
            num_key_value_heads=1,
            head_dim=24,
            num_local_experts=4,
            num_experts_per_tok=2,
        ),
        1024,
    ),
    "logits": (
        ModelConfig(
            vocab_size=4096,
            hidden_size=64,
            intermediate_size=128,
            num_hidden_layers=2,
            num_attention_heads=4,
            num_key_value_heads=2,
            head_dim=16,
            num_local_experts=4,
            num_experts_per_tok=2,
            **LITE,
        ),
        512,
    ),
    "lite_502m": (ModelConfig(**yaml.safe_load((CONF_DIR / "model/lite_502m.yaml").read_text())), 64),  # needs 10 GiB
}


@dataclass(frozen=True)
class Case:
    """A model of `SHAPES`, and the settings that it is trained with."""

    shape: str
    precision: str = "fp32"
    zero_stage: int = 1
    expert: int = 1
    sequence: int = 1
    recompute: bool = False
    offload: bool = False
    layers: int | None = None  # that use activation checkpointing
    overlap: bool = False
    experts: str = "auto"
    freeze: tuple[str, ...] = ()
    optimizer: str = "adamw"


def cases(ranks: int) -> Iterator[Case]:
    """Yield the cases for a job of so many ranks."""
    degrees = sorted({1, ranks})
    both = (False, True)
    for precision in ("fp32", "bf16"):
        for zero_stage in (1, 2, 3):
            yield from (Case("state", precision, zero_stage, expert) for expert in degrees)
            yield Case("state", precision, zero_stage, offload=True)
            yield Case("state", precision, zero_stage, ranks, freeze=("experts",))
            yield Case("state", precision, zero_stage, freeze=("embedding", "head", "attention"))
            yield from (Case("state", precision, zero_stage, expert, optimizer="muon") for expert in degrees)
        for freeze in (("experts",), ("attention", "embedding"), tuple(str(role) for role in Role if role != "head")):
            yield Case("activations", precision, 3, freeze=freeze)
        for expert, sequence, recompute in itertools.product(degrees, degrees, both):
            # The ZeRO stage varies with the other settings, so that all three occur.
            zero_stage = 2 if recompute else 1
            if expert > 1:
                zero_stage += 1
            yield Case("activations", precision, zero_stage, expert, sequence, recompute)
        for layers, expert in itertools.product((1, 2, 3), degrees):
            yield Case("activations", precision, 3, expert, recompute=True, layers=layers)
        for recompute, experts in itertools.product(both, ("looped", "grouped")):
            yield Case("activations", precision, 2, ranks, recompute=recompute, overlap=True, experts=experts)
        for zero_stage, recompute in ((1, False), (2, True), (3, True)):
            yield Case("logits", precision, zero_stage, recompute=recompute)
    yield Case("lite_502m", zero_stage=3)


def measure(case: Case) -> tuple[float, float, str]:
    """Return the measured peak bytes, the planned ones, and the moment at which the plan expects them. Collective."""
    model, seq_len = SHAPES[case.shape]
    settings = MemoryConfig(recompute=case.recompute, offload_optimizer=case.offload, moe_tile_tokens=256)
    parallel = ParallelConfig(zero_stage=case.zero_stage, expert=case.expert, overlap=case.overlap)
    config = StepConfig(
        parallel=parallel,
        memory=settings,
        experts=ExpertsConfig(backend=case.experts),
        device="cpu",
        precision=case.precision,
    )
    config.freeze = list(case.freeze)
    config.optimizer.name = case.optimizer
    machine = set_up_machine(config)
    ranks = machine.mesh.size
    stage_config = StageConfig(seq_len=seq_len, batch_tokens=2 * seq_len * ranks // case.sequence, steps=1, lr=0.0)
    (stage,) = resolve_stages({"only": stage_config}, None, case.sequence, case.recompute, case.layers)
    stage_plan = StagePlan.for_stage(stage, ranks, 1)
    weights = RandomWeights(model, stage.rope, 0)
    with TensorMeter() as meter, contextlib.redirect_stdout(None):
        train_step = build_train_step(weights, config, machine)
        take_step(train_step, stage_plan, machine)
    train_step.engine.close()
    peak = torch.tensor(meter.peak)
    dist.all_reduce(peak, dist.ReduceOp.MAX)
    job = JobSpec.from_config(config, model, ranks, on_gpu=False)
    planned = estimate_memory(job, stage_plan)
    return int(peak), planned.peak + planned.offloaded, planned.moment


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--shapes", nargs="+", choices=list(SHAPES), default=["state", "activations", "logits"])
    shapes = parser.parse_args().shapes
    mesh = set_up_machine(StepConfig(device="cpu")).mesh
    show = print if mesh.rank == 0 else lambda *_, **__: None
    show(f"{'measured MiB':>12}{'planned':>9}{'error':>8}  {'moment':<22}case")
    errors = []
    for case in cases(mesh.size):
        if case.shape not in shapes:
            continue
        measured, planned, moment = measure(case)
        errors.append(planned / measured - 1)
        settings = " ".join(f"{key}={value}" for key, value in vars(case).items() if value != getattr(Case, key, None))
        show(f"{measured / 2**20:>12.2f}{planned / 2**20:>9.2f}{errors[-1]:>+8.1%}  {moment:<22}{settings}", flush=True)
        gc.collect()
    misses = sum(abs(error) > TARGET for error in errors)
    show(f"{len(errors)} case(s): {min(errors):+.1%} to {max(errors):+.1%}, {misses} beyond {TARGET:.0%}")


if __name__ == "__main__":
    main()
