"""What MFU do a windowed and a full layer reach together, forward and backward?

    python -m benchmarks.speed.layer_pair [--model 20b_slice] [--shapes 4x4096 1x131072]

There is no head and no optimizer. Above 32,768 tokens the layers are recomputed, as they would be in training, and the
repeated work does not count. MFU is against the GPU's rated speed, or the measured matmul rate where none is known.
"""

from collections.abc import Callable
from dataclasses import replace

import torch

from benchmarks.speed.timing import DEVICE, DTYPE, MODELS, Shape, Table, fill, noise, options, race
from gptoss_train.config.model import RopeScaling
from gptoss_train.config.parallelism import MemoryConfig
from gptoss_train.kernels.attention.selection import choose_backend
from gptoss_train.kernels.documents import Documents
from gptoss_train.model.counts import ModelCounts
from gptoss_train.model.execution import ExecutionContext, LocalAttention
from gptoss_train.model.gpt_oss import GptOss, balance_loss
from gptoss_train.model.weights import build_meta_model
from gptoss_train.planning.hardware import rated_peak_flops

MOST_TOKENS_KEPT = 32_768


def passing(model: GptOss, shape: Shape, backend: str) -> tuple[str, Callable[[], None]]:
    recompute = shape.tokens > MOST_TOKENS_KEPT
    documents = Documents((shape.length,) * shape.rows, DEVICE)
    membership = torch.eye(shape.rows, device=DEVICE).repeat_interleave(shape.length, dim=1)
    tile_tokens = MemoryConfig().moe_tile_tokens if recompute else None
    layers = model.config.num_hidden_layers * recompute
    execution = ExecutionContext(
        LocalAttention(documents, backend), recompute_layers=layers, tile_tokens=tile_tokens, membership=membership
    )
    tokens = torch.randint(model.config.vocab_size, (shape.tokens,), device=DEVICE)
    grad = noise(shape.tokens, model.config.hidden_size)

    def work() -> None:
        hidden, routing = model.hidden(tokens, documents.positions, execution)
        balance = balance_loss(routing.counts, routing.probabilities, model.config.num_experts_per_tok)
        torch.autograd.backward([hidden, balance], [grad, None])
        model.zero_grad()

    return f"{backend}{', recomputed' * recompute}", work


def main() -> None:
    arguments = options(__doc__, ("8x512 1x4096", "4x4096 1x131072")).parse_args()
    config = replace(MODELS[arguments.model], num_hidden_layers=2, vocab_size=4096)
    table, model = Table(arguments, "MFU"), fill(build_meta_model(config, RopeScaling(4096, 4096)))
    peak = (DEVICE.type == "cuda" and rated_peak_flops(torch.cuda.get_device_name())) or table.rate
    backend = choose_backend("auto", DEVICE, DTYPE).backend
    for shape in arguments.shapes:
        head = 6 * config.vocab_size * config.hidden_size * shape.tokens
        flops = ModelCounts.of(config).flops([shape.length] * shape.rows) - head
        results = race(dict([passing(model, shape, backend)]), arguments.rounds)
        table.add(str(shape), flops, results, lambda result, flops=flops: f"{flops / result.seconds / peak:.1%}")


if __name__ == "__main__":
    main()
