"""What MFU do a windowed and a full layer reach together, forward and backward?

    python -m benchmarks.speed.layer_pair [--model 20b_slice] [--shapes 4x4096 1x131072]

There is no head and no optimizer. Above 32,768 tokens the layers use activation checkpointing, as they would in
training, and the repeated work does not count. MFU is against the GPU's rated speed, or against the measured matmul
speed where none is known.
"""

from collections.abc import Callable
from dataclasses import replace

import torch

from benchmarks.speed.timing import DEVICE, DTYPE, MODELS, Shape, Table, make_parser, noise, randomize, time_in_turns
from gptoss_train.config.model import RopeScaling
from gptoss_train.config.parallelism import MemoryConfig
from gptoss_train.kernels.attention.selection import choose_backend
from gptoss_train.kernels.documents import Documents
from gptoss_train.model.counts import ModelCounts
from gptoss_train.model.execution import ExecutionContext, LocalAttention
from gptoss_train.model.gpt_oss import GptOss, balance_loss
from gptoss_train.model.weights import build_meta_model
from gptoss_train.planning.hardware import rated_peak_flops

MAX_TOKENS_WITHOUT_CHECKPOINTING = 32_768


def make_contender(model: GptOss, shape: Shape, backend: str) -> dict[str, Callable[[], object]]:
    """Return a call that runs the layers forward and backward, under its name in the table."""
    recompute = shape.tokens > MAX_TOKENS_WITHOUT_CHECKPOINTING
    documents = Documents((shape.length,) * shape.sequences, DEVICE)
    execution = ExecutionContext(
        LocalAttention(documents, backend),
        recompute_layers=model.config.num_hidden_layers if recompute else 0,
        tile_tokens=MemoryConfig().moe_tile_tokens if recompute else None,
        membership=torch.eye(shape.sequences, device=DEVICE).repeat_interleave(shape.length, dim=1),
    )
    tokens = torch.randint(model.config.vocab_size, (shape.tokens,), device=DEVICE)
    grad = noise(shape.tokens, model.config.hidden_size)

    def forward_and_backward() -> None:
        hidden, routing = model.hidden(tokens, documents.positions, execution)
        balance = balance_loss(routing.counts, routing.probabilities, model.config.num_experts_per_tok)
        torch.autograd.backward([hidden, balance], [grad, None])
        model.zero_grad()

    name = f"{backend}, recomputed" if recompute else backend
    return {name: forward_and_backward}


def main() -> None:
    arguments = make_parser(__doc__, cpu_shapes="8x512 1x4096", gpu_shapes="4x4096 1x131072").parse_args()
    config = replace(MODELS[arguments.model], num_hidden_layers=2, vocab_size=4096)
    table = Table(arguments, "MFU")
    model = randomize(build_meta_model(config, RopeScaling(4096, 4096)))
    rated = rated_peak_flops(torch.cuda.get_device_name()) if DEVICE.type == "cuda" else None
    peak = rated or table.matmul_flops
    backend = choose_backend("auto", DEVICE, DTYPE).backend
    for shape in arguments.shapes:
        head_flops = 6 * config.vocab_size * config.hidden_size * shape.tokens
        flops = ModelCounts.of(config).flops([shape.length] * shape.sequences) - head_flops
        results = time_in_turns(make_contender(model, shape, backend), arguments.rounds)
        table.add(str(shape), flops, results, lambda result, flops=flops: f"{flops / result.seconds / peak:.1%}")


if __name__ == "__main__":
    main()
