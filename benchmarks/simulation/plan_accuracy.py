"""How close is the plan's memory to the peak of the tensors in real training steps?

    python -m benchmarks.simulation.plan_accuracy
    torchrun --standalone --nproc-per-node 2 -m benchmarks.simulation.plan_accuracy
    python -m tests.simulated_gpu 1 python -m benchmarks.simulation.plan_accuracy --gpu
    python -m tests.simulated_gpu 2 torchrun --nproc-per-node 2 -m benchmarks.simulation.plan_accuracy --gpu

Each case builds the real engine and takes an optimizer step of two micro-batches. The peak is the worst rank's. With
--gpu the cases are the ways to fit one GPU: packed experts, adapters, offload and layers in pieces. scaled_targets.py
measures whole runs of the experiments for one GPU.
"""

import argparse
import contextlib
import gc
import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
import yaml

from gptoss_train.cli.provenance import CONF_DIR
from gptoss_train.config.lora import LoraConfig
from gptoss_train.config.model import ModelConfig, Role
from gptoss_train.config.optimization import StepConfig
from gptoss_train.config.parallelism import ExpertsConfig, MemoryConfig, ParallelConfig
from gptoss_train.config.stages import StageConfig, resolve_stages
from gptoss_train.engine.machine import Machine, set_up_machine
from gptoss_train.engine.step import TrainStep
from gptoss_train.loading.description import list_packable
from gptoss_train.loading.resolve import build_spec
from gptoss_train.loading.teacher import make_teacher_spec
from gptoss_train.model.spec import ModelSpec
from gptoss_train.model.weights import RandomWeights, read_encoded
from gptoss_train.planning.job_spec import JobSpec, StagePlan
from gptoss_train.planning.peak_memory import estimate_memory
from tests.support.tensor_meter import TensorMeter, take_step

CPU_TARGET = 0.15
GPU_TARGET = 0.10
LITE = {"tie_word_embeddings": True, "attention_bias": False, "mlp_bias": False, "num_shared_experts": 1}
SCALED_20B = ModelConfig(
    vocab_size=1024,
    hidden_size=64,
    intermediate_size=64,
    num_hidden_layers=3,
    num_attention_heads=12,
    num_key_value_heads=2,
    head_dim=8,
    sliding_window=16,
)
# Attention is slow on a CPU, so this shape gets its many tokens from short sequences, which take the same memory.
MICRO_BATCH_SIZES = {"long": 8}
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
    # These two have the proportions of gpt-oss-20b's layers, with few tokens and with many.
    "experts": (replace(SCALED_20B, hidden_size=128, intermediate_size=128, num_attention_heads=24), 128),
    "long": (replace(SCALED_20B, num_local_experts=4), 192),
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
    device: str = "cpu"
    compile: bool | None = None
    packed: bool = False  # whether the weights store their experts in MXFP4
    lora_rank: int | None = None
    offload_activations: bool = False
    head_groups: int | None = None
    tile_tokens: int = 256
    teacher: bool = False  # whether it distills from the same shape with twice the experts, in MXFP4

    def describe(self) -> str:
        """Return the settings that differ from their defaults."""
        return " ".join(f"{key}={value}" for key, value in vars(self).items() if value != getattr(Case, key, None))


@dataclass(frozen=True)
class _RandomPackedWeights(RandomWeights):
    """Random weights whose experts count as stored in MXFP4."""

    @property
    def packed(self) -> frozenset[str]:
        return list_packable(self.config)

    def read_packed(self, name: str, start: int, stop: int) -> torch.Tensor:
        return read_encoded(partial(self.read, name), self._declarations[name], start, stop)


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
        for shape, zero_stage in itertools.product(("state", "activations", "logits"), (1, 3)):
            yield Case(shape, precision, zero_stage, recompute=zero_stage == 3, teacher=True)
    yield Case("lite_502m", zero_stage=3)


def on_gpu(shape: str, **settings: Any) -> Case:
    """Return a case in a GPU's default precision. It is recomputed, unless the settings say otherwise."""
    return Case(shape, **{"precision": "bf16", "device": "cuda", "recompute": True} | settings)


PACKED = {"packed": True, "freeze": ("experts",)}
ADAPTED = {"packed": True, "lora_rank": 8, "freeze": ("embedding", "head", "router")}


def gpu_cases(ranks: int) -> Iterator[Case]:
    """Yield the cases on a GPU, for a job of so many ranks."""
    layouts: list[dict[str, Any]] = [{}, {"zero_stage": 2}, {"zero_stage": 3, "offload": True}]
    long_layouts = [{}, {"zero_stage": 3, "offload": True}]
    if ranks > 1:
        split = {"zero_stage": 3, "expert": ranks}
        layouts = [{"zero_stage": 3}, split, {"zero_stage": 2, "expert": ranks, "overlap": True}]
        long_layouts = [{"zero_stage": 3}, split | {"overlap": True}, {"zero_stage": 3, "sequence": ranks}]

    for layout, weights in itertools.product(layouts, (PACKED, ADAPTED, {"lora_rank": 8})):
        yield on_gpu("experts", **layout, **weights)
    activations = (
        {},
        {"offload_activations": True},
        {"head_groups": 2},
        {"offload_activations": True, "head_groups": 2},
    )
    for layout, settings in itertools.product(long_layouts, activations):
        yield on_gpu("long", **layout, **settings, **ADAPTED)

    both = {"offload_activations": True, "head_groups": 2, **long_layouts[-1]}
    yield on_gpu("long", **ADAPTED, recompute=False)
    yield on_gpu("long", **both)
    yield on_gpu("long", **both, **PACKED)
    yield on_gpu("long", **both, **ADAPTED, layers=2)
    yield on_gpu("long", **both, **ADAPTED, compile=False)
    yield on_gpu("long", **both, **ADAPTED, tile_tokens=1536)
    yield on_gpu("long", **both | {"head_groups": 1}, **ADAPTED, tile_tokens=128)
    yield on_gpu("long", offload_activations=True)
    yield on_gpu("long", offload_activations=True, tile_tokens=1536)
    yield on_gpu("long", offload_activations=True, compile=False)
    yield on_gpu("experts", **both)
    yield on_gpu("experts", **both, **ADAPTED, tile_tokens=32)
    yield on_gpu("experts", **PACKED, compile=False)
    for shape, layout in itertools.product(("experts", "long"), long_layouts):
        yield on_gpu(shape, **layout, teacher=True)


def measure(case: Case) -> tuple[float, float, str]:
    """Return the measured peak bytes, the planned ones, and the moment at which the plan expects them. Collective."""
    model, seq_len = SHAPES[case.shape]
    settings = MemoryConfig(
        recompute=case.recompute,
        offload_optimizer=case.offload,
        offload_activations=case.offload_activations,
        attention_head_groups=case.head_groups,
        moe_tile_tokens=case.tile_tokens,
        # A GPU's own chunk would hold all the logits of so small a model.
        loss_chunk_tokens=96 if case.device == "cuda" else None,
    )
    parallel = ParallelConfig(zero_stage=case.zero_stage, expert=case.expert, overlap=case.overlap)
    config = StepConfig(
        parallel=parallel,
        memory=settings,
        experts=ExpertsConfig(backend=case.experts),
        lora=LoraConfig(rank=case.lora_rank),
        device=case.device,
        precision=case.precision,
        compile=case.compile,
    )
    config.freeze = list(case.freeze)
    config.optimizer.name = case.optimizer
    machine = set_up_machine(config)
    ranks = machine.mesh.size
    size = MICRO_BATCH_SIZES.get(case.shape, 1)
    batch_tokens = 2 * size * seq_len * ranks // case.sequence
    stage_config = StageConfig(seq_len=seq_len, batch_tokens=batch_tokens, steps=1, lr=0.0)
    (stage,) = resolve_stages({"only": stage_config}, None, case.sequence, case.recompute, case.layers)
    teacher = None
    if case.teacher:
        stage = replace(stage, distill_weight=0.5)
        teacher_model = replace(model, num_local_experts=2 * model.num_local_experts)
        teacher = make_teacher_spec(_RandomPackedWeights(teacher_model, stage.rope, 1))
    stage_plan = StagePlan.for_stage(stage, ranks, size)
    spec = build_spec((_RandomPackedWeights if case.packed else RandomWeights)(model, stage.rope, 0), config)
    with contextlib.redirect_stdout(None):
        peak = (_measure_gpu if machine.on_gpu else _measure_cpu)(spec, teacher, stage_plan, machine)
    (peak,) = machine.mesh.peers.max([peak])

    # In the shape "long" every token goes to every expert, so the plan is told that routing is even.
    imbalance = 1 if case.shape == "long" else None
    job = JobSpec.from_config(config, spec, ranks, machine.on_gpu, imbalance, teacher)
    planned = estimate_memory(job, stage_plan)
    return peak, planned.peak + (0 if machine.on_gpu else planned.offloaded), planned.moment


def _measure_cpu(spec: ModelSpec, teacher: ModelSpec | None, stage_plan: StagePlan, machine: Machine) -> int:
    """Return the most bytes of live tensors, from building the engine to the end of a step."""
    with TensorMeter() as meter:
        train_step = TrainStep(spec, machine.config, machine, teacher=teacher)
        take_step(train_step, stage_plan, machine)
    train_step.close()
    return meter.peak


def _measure_gpu(spec: ModelSpec, teacher: ModelSpec | None, stage_plan: StagePlan, machine: Machine) -> int:
    """Return the most bytes on the device, from building the engine to the end of a step."""
    before = torch.cuda.memory_allocated()
    train_step = TrainStep(spec, machine.config, machine, teacher=teacher)
    take_step(train_step, stage_plan, machine)
    train_step.close()
    return torch.cuda.max_memory_allocated() - before


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--shapes", nargs="+", choices=list(SHAPES), default=[*SHAPES][:-1])
    parser.add_argument("--gpu", action="store_true", help="measure a GPU's peak, on the cases for one GPU")
    parser.add_argument("--teacher", action="store_true", help="the cases that distill, in place of the others")
    arguments = parser.parse_args()
    target = GPU_TARGET if arguments.gpu else CPU_TARGET
    mesh = set_up_machine(StepConfig(device="cuda" if arguments.gpu else "cpu")).mesh
    show = print if mesh.rank == 0 else lambda *_, **__: None
    show(f"{'measured MiB':>12}{'planned':>9}{'error':>8}  {'moment':<22}case")
    errors = []
    for case in (gpu_cases if arguments.gpu else cases)(mesh.size):
        if case.shape not in arguments.shapes or arguments.teacher != case.teacher:
            continue
        measured, planned, moment = measure(case)
        errors.append(planned / measured - 1)
        settings = case.describe()
        show(f"{measured / 2**20:>12.2f}{planned / 2**20:>9.2f}{errors[-1]:>+8.1%}  {moment:<22}{settings}", flush=True)
        gc.collect()
    misses = sum(abs(error) > target for error in errors)
    show(f"{len(errors)} case(s): {min(errors):+.1%} to {max(errors):+.1%}, {misses} beyond {target:.0%}")


if __name__ == "__main__":
    main()
