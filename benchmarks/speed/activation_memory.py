"""How much of the device's memory do offloading and groups of heads save?

    python -m tests.simulated_gpu 1 python -m benchmarks.speed.activation_memory [--tokens 512] [--zero-stage 1]

Leave out the first four words on a real GPU. The model has the 64 heads and 8 KV heads of gpt-oss-20b at an eighth of
its widths, with 8 narrow experts of which a token takes 4. It trains adapters on one sequence, in 16 tiles. The
figure is the step's peak, less what the device held before it. It is measured at two depths, whose
difference gives the cost of a layer.
"""

import argparse
from dataclasses import replace
from typing import Any

import torch

from gptoss_train.config.lora import LoraConfig
from gptoss_train.config.model import ModelConfig
from gptoss_train.config.optimization import StepConfig
from gptoss_train.config.parallelism import MemoryConfig, ParallelConfig
from gptoss_train.config.stages import StageConfig, resolve_stages
from gptoss_train.engine.forward import PassLayout
from gptoss_train.engine.machine import set_up_machine
from gptoss_train.engine.step import TrainStep
from gptoss_train.loading.resolve import build_spec
from gptoss_train.model.weights import RandomWeights
from gptoss_train.planning.job_spec import StagePlan
from gptoss_train.tools.bench.timed_steps import random_batches

MODEL = ModelConfig(vocab_size=1024, hidden_size=352, intermediate_size=176, head_dim=8, num_local_experts=8)
DEPTHS = (2, 4)
TILES = 16
SETTINGS: dict[str, dict[str, Any]] = {
    "`recompute`": {},
    "`offload_activations`": {"offload_activations": True},
    "`attention_head_groups=8`": {"attention_head_groups": 8},
    "Both": {"offload_activations": True, "attention_head_groups": 8},
}


def measure_peak(arguments: argparse.Namespace, layers: int, settings: dict[str, Any]) -> int:
    """Return the most bytes that a training step adds to the device."""
    tokens = arguments.tokens
    tile_tokens = tokens // TILES
    config = StepConfig(
        memory=MemoryConfig(recompute=True, moe_tile_tokens=tile_tokens, loss_chunk_tokens=tile_tokens, **settings),
        parallel=ParallelConfig(zero_stage=arguments.zero_stage),
        lora=LoraConfig(rank=1),
        freeze=["embedding", "head"],
        device="cuda",
    )
    machine = set_up_machine(config)
    stage_config = StageConfig(seq_len=tokens, batch_tokens=tokens, steps=1, lr=0.0)
    (stage,) = resolve_stages({"only": stage_config}, start=None, sequence_parallel=1, recompute=True)
    work = StagePlan.for_stage(stage, 1, 1)
    spec = build_spec(RandomWeights(replace(MODEL, num_hidden_layers=layers), stage.rope, 0), config)
    train_step = TrainStep(spec, config, machine)
    torch.ones(8, 8, device=machine.device).requires_grad_().matrix_power(2).sum().backward()  # cuBLAS's workspaces
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    train_step.run(random_batches(spec.config, work, machine), PassLayout.of(work), spec, 1e-5)
    peak = torch.cuda.max_memory_allocated() - before
    train_step.close()
    return peak


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--tokens", type=int, default=512)
    parser.add_argument("--zero-stage", type=int, default=1)
    arguments = parser.parse_args()

    unit = arguments.tokens * MODEL.hidden_size * torch.bfloat16.itemsize
    print("In tensors of [tokens, hidden]:\n")
    print(f"| Setting | Peak of {DEPTHS[0]} layers | Peak of {DEPTHS[1]} layers | A further layer |")
    print("| --- | --- | --- | --- |")
    for name, settings in SETTINGS.items():
        shallow, deep = (measure_peak(arguments, layers, settings) / unit for layers in DEPTHS)
        per_layer = (deep - shallow) / (DEPTHS[1] - DEPTHS[0])
        print(f"| {name} | {shallow:.1f} | {deep:.1f} | {per_layer:.2f} |", flush=True)


if __name__ == "__main__":
    main()
